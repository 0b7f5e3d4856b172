"""Assistants, threads and messages: defaults, limits, paging, partial updates and error wording."""

import re

import openai
import pytest

from shim.engine.operations import messages as message_operations
from shim.testing import Call, Pause
from tests.support.app import WEATHER_TOOL, Chat


def catch_status_error(call, *arguments, **keywords):
    with pytest.raises(openai.APIStatusError) as raised:
        call(*arguments, **keywords)
    return raised.value


def test_ids_have_the_assistants_api_format(chat, backend):
    backend.reply("Hi.")
    run = chat.run_and_wait()
    ids = [chat.assistant.id, chat.id, chat.get_newest_message().id, run.id, chat.list_steps(run)[0].id]
    assert [re.fullmatch(r"([a-z]+)_[A-Za-z0-9]{24}", id)[1] for id in ids] == ["asst", "thread", "msg", "run", "step"]


def test_an_update_changes_only_the_given_fields(client):
    assistants = client.beta.assistants
    original = assistants.create(
        model="m", name="A", description="D", tools=[WEATHER_TOOL], temperature=0, metadata={"a": "1"}
    )
    updated = assistants.update(original.id, name="B", description=None, metadata=None)
    assert (
        updated.to_dict()
        == assistants.retrieve(original.id).to_dict()
        == {**original.to_dict(), "name": "B", "description": None}
    )
    assert updated.temperature == 0


def test_nulls_at_any_depth_are_treated_as_omitted(client, backend):
    chat = Chat(client, instructions="Inherited.", temperature=None, top_p=None, metadata=None)
    assert chat.add_message("Hi", attachments=None, metadata=None).attachments == []
    resources = {"code_interpreter": {"file_ids": None}, "file_search": None}
    assert client.beta.threads.update(chat.id, tool_resources=resources).tool_resources.code_interpreter.file_ids == []
    backend.reply("Hi.")
    nulls = ["model", "instructions", "additional_instructions", "additional_messages", "tools", "tool_choice"]
    run = chat.run_and_wait(
        extra_body=dict.fromkeys([*nulls, "response_format", "truncation_strategy", "parallel_tool_calls"])
    )
    assert (run.status, run.instructions, len(run.tools), run.temperature) == ("completed", "Inherited.", 1, 1)


@pytest.mark.parametrize(
    ("body", "param", "code", "message"),
    [
        ({"model": None}, "model", "missing_required_parameter", "Missing required parameter: 'model'."),
        ({"file_ids": []}, "file_ids", "unknown_parameter", "Unknown parameter: 'file_ids'."),
        ({"metadata": {"modified": True}}, "metadata.modified", "invalid_type",
         "Invalid type for 'metadata.modified': expected a string, but got a boolean instead."),
        ({"name": "x" * 257}, "name", "string_above_max_length",
         "Invalid 'name': string too long. Expected a string with maximum length 256, but got a string with length 257"),
        ({"description": "x" * 513}, "description", "string_above_max_length", "maximum length 512"),
        ({"instructions": "x" * 256_001}, "instructions", "string_above_max_length", "maximum length 256000"),
        ({"metadata": {"k": "x" * 513}}, "metadata.k", "string_above_max_length", "maximum length 512"),
        ({"metadata": {"k" * 65: ""}}, "metadata." + "k" * 65, "property_name_above_max_length", "maximum length 64"),
        ({"metadata": {str(n): "" for n in range(17)}}, "metadata", "object_above_max_length", "maximum length 16"),
        ({"tools": [WEATHER_TOOL] * 129}, "tools", "array_above_max_length", "maximum length 128"),
        ({"temperature": 2.5}, "temperature", "decimal_above_max_value", "Expected a value <= 2, but got 2.5 instead."),
        ({"top_p": -1}, "top_p", "decimal_below_min_value", "Expected a value >= 0, but got -1 instead."),
        ({"tools": [{"type": "retrieval"}]}, "tools[0]", "invalid_value", "got 'retrieval'. Supported values are: 'f"),
        ({"tools": [{"type": "function"}]}, "tools[0].function", "missing_required_parameter", "Missing"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name", "invalid_value", "pattern"),
        ({"response_format": "json"}, "response_format", "invalid_value", "Invalid value: 'json'."),
        ({"response_format": 7}, "response_format", "invalid_value", "got an integer"),
    ],
)  # fmt: skip
def test_an_invalid_assistant_is_rejected_with_the_assistants_api_message(sync_client, body, param, code, message):
    error = catch_status_error(sync_client.beta.assistants.create, model="m", extra_body=body)
    assert (error.status_code, error.type, error.param, error.code) == (400, "invalid_request_error", param, code)
    assert message in error.body["message"]
    assert sync_client.beta.assistants.list().data == []


def test_values_at_the_limits_are_accepted(sync_client):
    fields = {"name": "x" * 256, "description": "x" * 512, "instructions": "x" * 256_000, "temperature": 2, "top_p": 0}
    metadata = {f"{n:064}": "x" * 512 for n in range(16)}
    assistant = sync_client.beta.assistants.create(model="m", tools=[WEATHER_TOOL] * 128, metadata=metadata, **fields)
    assert assistant.to_dict().items() >= {**fields, "metadata": metadata}.items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_completion_tokens": 15}, "Expected a value >= 16, but got 15 instead."),
        ({"max_prompt_tokens": 255}, "Expected a value >= 256, but got 255 instead."),
        ({"truncation_strategy": {"type": "last_messages"}}, "'truncation_strategy.last_messages'"),
        ({"tool_choice": {"type": "function", "function": {"name": "nope"}}}, "the run has no tool 'nope'"),
        ({"tool_choice": "required", "tools": []}, "needs at least one tool"),
        ({"additional_messages": [{"role": "system", "content": "x"}]}, "Supported values are: 'user' or 'assistant'"),
        ({"additional_messages": [{"role": "user", "content": ""}]}, "Message content must be non-empty."),
    ],
)
def test_a_rejected_run_writes_nothing(sync_chat, options, message):
    options = {"additional_messages": [{"role": "user", "content": "Extra"}], **options}
    assert message in catch_status_error(sync_chat.start_run, **options).body["message"]
    assert (sync_chat.get_transcript(), sync_chat.runs.list(sync_chat.id).data) == (["Hello?"], [])


def test_deep_nesting_is_rejected(sync_client):
    schema = {}
    for _ in range(300):
        schema = {"items": schema}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    error = catch_status_error(sync_client.beta.assistants.create, model="m", extra_body={"tools": tools})
    assert error.status_code == 400 and "recursion limit" in error.body["message"]


def test_unknown_ids_are_404s(chat, backend):
    backend.reply("Hi.")
    run = chat.run_and_wait()
    beta, other = chat.client.beta, Chat(chat.client)
    errors = {
        "No assistant found with id 'asst_x'.": catch_status_error(beta.assistants.retrieve, "asst_x"),
        "No thread found with id 'thread_x'.": catch_status_error(chat.messages.list, "thread_x"),
        "No message found with id 'msg_x'.": catch_status_error(chat.messages.retrieve, "msg_x", thread_id=chat.id),
        f"No run found with id '{run.id}'.": catch_status_error(other.get_run, run),
        "No run step found with id 'step_123'.": catch_status_error(
            chat.runs.steps.retrieve, "step_123", thread_id=chat.id, run_id=run.id
        ),
    }
    for message, error in errors.items():
        assert isinstance(error, openai.NotFoundError)
        assert error.body["message"].startswith(message)


def test_state_errors_use_the_assistants_api_messages(chat, backend):
    pause = Pause()
    backend.reply(pause, "Hi.")
    run = chat.start_run()
    assert pause.reached.wait(10)
    update = catch_status_error(chat.runs.update, run.id, thread_id=chat.id, metadata={"a": "b"})
    assert update.body["message"] == "Cannot update run with status 'in_progress'."
    assert (
        catch_status_error(chat.submit_outputs, run, []).body["message"]
        == 'Runs in status "in_progress" do not accept tool outputs.'
    )
    pause.release()
    chat.wait_for_run(run)
    assert catch_status_error(chat.cancel_run, run).body["message"] == "Cannot cancel run with status 'completed'."
    assert chat.runs.update(run.id, thread_id=chat.id, metadata={"a": "b"}).metadata == {"a": "b"}
    assert chat.get_run(run).metadata == {"a": "b"}
    assert catch_status_error(Chat(chat.client, question=None).start_run).code == "invalid_thread"


def test_paging_in_both_directions(client):
    thread = client.beta.threads.create(messages=[{"role": "user", "content": str(n)} for n in range(25)])
    ids = [message.id for message in client.beta.threads.messages.list(thread.id, order="asc", limit=7)]

    def list_page(**options):
        message_page = client.beta.threads.messages.list(thread.id, **options)
        return [ids.index(message.id) for message in message_page.data], message_page.has_more

    assert list_page() == (list(range(24, 4, -1)), True)
    assert list_page(limit=25) == (list(range(24, -1, -1)), False)
    assert list_page(limit=2, after=ids[10]) == ([9, 8], True)
    assert list_page(limit=2, before=ids[10]) == ([12, 11], True)
    assert list_page(limit=2, before=ids[2], order="asc") == ([0, 1], False)
    assert list_page(after=ids[3], before=ids[6], order="asc") == ([4, 5], False)
    for invalid_options in ({"limit": 0}, {"limit": 101}, {"order": "up"}):
        assert catch_status_error(list_page, **invalid_options).status_code == 400


def test_deleting_while_paging_skips_no_object(sync_client):
    assistants = sync_client.beta.assistants
    for _ in range(5):
        assistants.create(model="m")
    assert [assistants.delete(assistant.id).deleted for assistant in assistants.list(limit=2)] == [True] * 5
    assert assistants.list().data == []


def test_runs_and_steps_page_newest_first(chat, backend):
    backend.reply("Hi.")
    backend.reply("Let me look.", Call("get_weather"))
    backend.reply("Sunny.")
    first = chat.run_and_wait()
    second = chat.wait_for_run(chat.submit_outputs(chat.run_and_wait()))
    assert [run.id for run in chat.runs.list(chat.id, limit=1)] == [second.id, first.id]
    steps = list(chat.runs.steps.list(second.id, thread_id=chat.id, limit=2))
    assert [step.type for step in steps] == ["message_creation", "tool_calls", "message_creation"]
    assert all(step.completed_at for step in steps)
    assert steps[1].step_details.tool_calls[0].function.output == "sunny"
    assert chat.runs.steps.retrieve(steps[1].id, thread_id=chat.id, run_id=second.id) == steps[1]
    assert [m.content[0].text.value for m in chat.messages.list(chat.id, run_id=first.id)] == ["Hi."]


def test_a_deleted_message_is_not_sent_and_a_thread_outlives_its_assistant(chat, backend):
    chat.messages.delete(chat.add_message("A secret").id, thread_id=chat.id)
    chat.assert_usable(backend)
    assert "secret" not in str(backend.requests[0].body)
    chat.client.beta.assistants.delete(chat.assistant.id)
    assert len(chat.get_transcript()) == 3
    assert chat.client.beta.threads.delete(chat.id).deleted
    assert catch_status_error(chat.get_transcript).status_code == 404


def test_a_thread_at_the_message_limit_rejects_new_messages(sync_chat, monkeypatch):
    monkeypatch.setattr(message_operations, "MAX_MESSAGES", 2)
    second = sync_chat.add_message("Two")
    assert "limit of 2 messages" in catch_status_error(sync_chat.add_message, "Three").body["message"]
    sync_chat.messages.delete(second.id, thread_id=sync_chat.id)
    sync_chat.add_message("Three")
    assert sync_chat.get_transcript() == ["Hello?", "Three"]


def test_tenants_are_isolated(create_client):
    chat = Chat(create_client(tenant="a"))
    assert len(create_client(tenant="a", api_key="sk-second-key").beta.assistants.list().data) == 1
    for other_tenant in (create_client(tenant="b").beta, create_client().beta):
        assert other_tenant.assistants.list().data == []
        assert catch_status_error(other_tenant.assistants.retrieve, chat.assistant.id).status_code == 404
        assert catch_status_error(other_tenant.threads.messages.list, chat.id).status_code == 404
        assert catch_status_error(other_tenant.threads.delete, chat.id).status_code == 404
