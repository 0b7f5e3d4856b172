"""Validation of responses from a backend that ignores part of the request and reports success."""

import json

import pytest

from shim.testing import Call, Incomplete, Raw, Reasoning, Text
from tests.support.app import (
    WEATHER_TOOL,
    Chat,
    build_sse_response,
    build_tool_outputs,
    get_input_texts,
    get_required_tool_calls,
)
from tests.support.kinds import emulate_server
from tests.support.reference import REFERENCE_DIRECTORY, needs_reference
from tests.support.threads import fill_thread, get_message_numbers

JSON_MODE = {"response_format": {"type": "json_object"}}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}}
SEARCH_OPTIONS = {"tools": [{"type": "file_search"}], "tool_resources": {"file_search": {"vector_store_ids": ["vs_1"]}}}


def build_completed_stream(*output, **usage):
    response = {"status": "completed", "incomplete_details": None, "output": output, "usage": usage}
    return build_sse_response({"type": "response.completed", "response": response})


def build_message(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


@pytest.mark.parametrize(("profile", "status"), [(None, "incomplete"), ("openai", "completed")])
def test_output_at_the_token_limit_is_incomplete_unless_the_backend_reports_truncation(
    create_client, backend, profile, status
):
    backend.reply(build_completed_stream(build_message("It is cut in the mid"), output_tokens=256))
    assert Chat(create_client(profile=profile)).run_and_wait(max_completion_tokens=256).status == status


def test_ogx_length_reason_maps_to_max_tokens(sync_chat, backend):
    backend.reply("Once upon", Incomplete("length"))
    assert (sync_chat.run_and_wait().status, sync_chat.get_newest_message().incomplete_details.reason) == (
        "incomplete",
        "max_tokens",
    )


@pytest.mark.parametrize("format", [JSON_MODE, SCHEMA])
@pytest.mark.parametrize("text", ["It is Paris.", '```json\n{"a": 1}\n```', '{"a": NaN}', ""])
def test_prose_where_json_was_required_fails_with_the_cause(chat, backend, format, text):
    backend.reply(text)
    run = chat.run_and_wait(**format)
    assert run.status == "failed" and "had to be JSON" in run.last_error.message
    assert len(backend.requests) == 1 and "completed" not in [item.status for item in chat.messages.list(chat.id)]


@pytest.mark.parametrize(
    ("response", "status"),
    [
        ([Text("I cannot.", refusal=True)], "completed"),
        ([Text("Let me see.", phase="commentary"), '{"a": 1}'], "completed"),
        (["One moment.", Call("get_weather")], "requires_action"),
        (['{"a": ', Incomplete()], "incomplete"),
    ],
)
def test_only_a_complete_final_message_must_be_json(sync_chat, backend, response, status):
    backend.reply(*response)
    assert sync_chat.run_and_wait(**JSON_MODE).status == status


@pytest.mark.parametrize(
    ("response", "status"),
    [
        (build_completed_stream(output_tokens=29), "failed"),
        (build_completed_stream(build_message(""), output_tokens=29), "failed"),
        (build_completed_stream(build_message(""), output_tokens=4), "completed"),
        (build_completed_stream(output_tokens=300, output_tokens_details={"reasoning_tokens": 296}), "completed"),
        (build_completed_stream(Reasoning().data, output_tokens=300), "completed"),
    ],
)
def test_output_tokens_without_output_fail_the_run_above_a_threshold(sync_chat, backend, response, status):
    backend.reply(response)
    run = sync_chat.run_and_wait()
    assert run.status == status and (status == "completed" or "wrote 29 tokens" in run.last_error.message)


def test_tool_choice_none_is_enforced(create_client, backend):
    backend.default = lambda request: Call("get_weather") if request.get("tools") else "No tools."
    assert Chat(create_client()).run_and_wait(tool_choice="none").status == "completed"
    chat = Chat(create_client(profile="openai"))
    run = chat.run_and_wait(tool_choice="none")
    assert backend.requests[-1].body["tool_choice"] == "none"
    assert "ignored 'tool_choice'" in run.last_error.message and chat.list_steps(run) == []


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "get_weather"}}])
def test_missing_forced_call_fails_the_run(sync_chat, backend, choice):
    backend.reply("It is sunny, I guess.")
    assert "ignored 'tool_choice'" in sync_chat.run_and_wait(tool_choice=choice).last_error.message


def test_call_of_a_function_other_than_the_forced_one_fails_the_run(sync_chat, backend):
    backend.reply(Call("refund"))
    run = sync_chat.run_and_wait(tool_choice={"type": "function", "function": {"name": "get_weather"}})
    assert "ignored 'tool_choice': the model called 'refund'" in run.last_error.message


def test_the_app_is_not_asked_to_run_a_hosted_tool(sync_client, backend):
    backend.default = lambda request: Call("file_search")
    assert (
        "does not run the 'file_search' tool" in Chat(sync_client, **SEARCH_OPTIONS).run_and_wait().last_error.message
    )
    options_with_function = {
        **SEARCH_OPTIONS,
        "tools": [*SEARCH_OPTIONS["tools"], {"type": "function", "function": {"name": "file_search"}}],
    }
    assert Chat(sync_client, **options_with_function).run_and_wait().status == "requires_action"


def test_search_preceded_by_function_argument_deltas_is_a_file_search_call(sync_client, backend):
    item_reference = {"item_id": "fc_1", "output_index": 0}
    search = {"id": "fc_1", "type": "file_search_call", "status": "completed", "queries": ["q"]}
    backend.reply(
        build_sse_response(
            {"type": "response.function_call_arguments.delta", **item_reference, "delta": "{}"},
            {"type": "response.output_item.added", "output_index": 0, "item": search},
            {"type": "response.completed", "response": {"output": [search, build_message("Found.")]}},
        )
    )
    chat = Chat(sync_client, **SEARCH_OPTIONS)
    run = chat.run_and_wait()
    assert (run.status, chat.list_steps(run)[0].step_details.tool_calls[0].type) == ("completed", "file_search")


def test_done_events_with_no_ids_do_not_mix_up_two_open_calls(sync_chat, backend):
    calls = [{"type": "function_call", "call_id": id, "name": "get_weather", "arguments": f'["{id}"]'} for id in "ab"]
    backend.reply(
        build_sse_response(
            *({"type": "response.output_item.added", "item": {**call, "arguments": ""}} for call in calls),
            *({"type": "response.function_call_arguments.done", "arguments": call["arguments"]} for call in calls),
            {"type": "response.completed", "response": {"output": calls}},
        )
    )
    streamed = ["", ""]
    for event in sync_chat.stream_run():
        for call in event.data.delta.step_details.tool_calls if event.event == "thread.run.step.delta" else []:
            streamed[call.index] += call.function.arguments
    assert streamed == ['["a"]', '["b"]']


class TestOllama:
    @pytest.fixture
    def chat(self, sync_client, backend):
        emulate_server(backend, "ollama")
        return Chat(sync_client, model="smol")

    @pytest.mark.parametrize(("text", "tokens_per_message"), [("1234567890" * 10, 100), ("汉" * 100, 130)])
    def test_dense_text_is_truncated_without_a_backend_rejection(self, chat, backend, text, tokens_per_message):
        fill_thread(chat, 60, text)
        backend.reply("Fine.")
        chat.run_and_wait()
        assert 2048 / 2 < len(get_message_numbers(backend.requests[0])) * tokens_per_message < 2048

    def test_silently_truncated_question_fails_the_run(self, chat, backend):
        backend.reply(build_completed_stream(build_message("Nonsense."), input_tokens=2048, output_tokens=3))
        assert "context of 2,048 tokens" in chat.run_and_wait().last_error.message

    @pytest.mark.parametrize(
        ("output", "measured_tokens", "status"),
        [("word " * 4000, None, "failed"), ("ว" * 780, 2048, "failed"), ("汉" * 1100, 900, "completed")],
        ids=["far too long", "denser than estimated", "less dense"],
    )
    def test_a_tool_output_that_would_push_out_the_question_is_not_sent(
        self, chat, backend, output, measured_tokens, status
    ):
        backend.reply(Call("get_weather"))
        run = chat.run_and_wait()
        probe_response = {"usage": {"input_tokens": measured_tokens}}
        backend.on(
            "POST", "/v1/responses", lambda request: ["Still here."] if request.body["stream"] else probe_response
        )
        assert chat.wait_for_run(chat.submit_outputs(run, build_tool_outputs(run, output))).status == status
        assert len(backend.requests) == 1 + (status == "completed")
        chat.assert_usable(backend)

    def test_image_file_id_fails_only_the_run_for_its_message(self, chat, backend):
        chat.add_message([{"type": "image_file", "image_file": {"file_id": "file-1"}}])
        chat.add_message("What is that?")
        assert "without the image file-1" in chat.run_and_wait().last_error.message
        chat.assert_usable(backend)
        assert get_input_texts(backend.requests[0])[1] == "[An image that is no longer available]"


@needs_reference
@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("litellm-text-1", "completed", ""),
        ("litellm-function-1", "requires_action", ""),
        ("litellm-pass-schema-1", "failed", "had to be JSON"),
        ("ogx-text-1", "completed", ""),
        ("ogx-function-1", "requires_action", ""),
        ("ogx-files-1", "incomplete", ""),
        ("ogx-limit-1", "incomplete", ""),
        ("ogx-long-1", "failed", "exceeds the available context size"),
        ("ollama-text-1", "completed", ""),
        ("ollama-function-1", "requires_action", ""),
        ("ollama-huge-1", "failed", "do not fit"),
        ("ollama-limit-1", "incomplete", ""),
        ("ollama-limit-2", "incomplete", ""),
        ("ollama-search-1", "failed", "no name"),
    ],
)
def test_recordings_of_self_hosted_servers(sync_client, backend, name, status, cause):
    directory = REFERENCE_DIRECTORY / "recordings/self-hosted"
    request = json.loads((directory / f"{name}.request.json").read_text())
    emulate_server(backend, name.partition("-")[0])
    backend.reply(Raw((directory / f"{name}.sse").read_bytes()))
    options = {**(SCHEMA if "text" in request else {}), "max_completion_tokens": request.get("max_output_tokens")}
    run = Chat(sync_client, model="smol", tools=[WEATHER_TOOL]).run_and_wait(**options)
    assert run.status == status and cause in str(run.last_error)
    assert status != "requires_action" or json.loads(get_required_tool_calls(run)[0].function.arguments) == {
        "city": "Paris"
    }
