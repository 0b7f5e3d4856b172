"""The model reads earlier function outputs after a move and after a rollback, and a tool round outlasts the rollout."""

import json

import openai
import pytest

import shim
from shim.testing import HttpError
from tests.support.app import Chat, get_text_deltas
from tests.support.legacy_service import HOSTED_CALLS, LegacyService
from tests.support.rollout import (
    build_sse_frames,
    create_legacy_chat,
    create_migrated_chat,
    end_rollout,
    get_rollout_status,
    reply_with_message_count,
    run_turn,
    set_flag,
)
from tests.support.settings import write_settings

QUOTATION = (
    "[Earlier in this conversation, the assistant called the function f with the arguments {}. The function returned:]"
    "\nsunny"
)


def run_tool_round(chat, question="call it"):
    chat.add_message(question)
    run = chat.stream_run()[-1].data
    list(chat.submit_outputs(run, stream=True))
    return run


def describe_last_input(backend):
    items = [request for request in backend.requests if request.path.endswith("/responses")][-1].body["input"]
    return [item.get("content") or item.get("output") or item["name"] for item in items]


def create_unknown_chat(backend):
    """Returns a chat whose thread was created without shim, and so has no backup."""
    service, chat = create_legacy_chat(backend)
    chat.id = service.add_thread()
    return service, chat


@pytest.mark.parametrize("create_chat", [create_legacy_chat, create_unknown_chat])
def test_moved_thread_has_its_calls_in_order_and_lists_its_runs(backend, create_chat):
    service, chat = create_chat(backend)
    first_run, second_run = run_tool_round(chat), run_tool_round(chat, "call again")
    assert [item["type"] for item in shim.history(chat.client, chat.id)].count("function_call_output") == 2
    set_flag(100)
    run_turn(chat, "q3")
    tool_round = ["f", "sunny", "old got sunny"]
    assert describe_last_input(backend) == ["call it", *tool_round, "call again", *tool_round, "q3"]

    service.shut_down()
    runs = chat.client.beta.threads.runs
    assert [run.id for run in runs.list(chat.id, order="asc")][:2] == [first_run.id, second_run.id]
    call_step, message_step = runs.steps.list(thread_id=chat.id, run_id=first_run.id, order="asc")
    assert call_step.step_details.tool_calls[0].function.output == "sunny"
    assert message_step.step_details.message_creation.message_id == service.messages[chat.id][1]["id"]


def test_dashscope_calls_without_ids_are_replayed(dashscope, backend):
    service, backend.default = LegacyService(backend, "dashscope"), reply_with_message_count
    set_flag(0)
    shim.install()
    assistant_id, thread_id = service.add_assistant()["id"], service.add_thread("call it")
    run = dashscope.Runs.create(thread_id, assistant_id=assistant_id)
    dashscope.Runs.submit_tool_outputs(run.id, thread_id=thread_id, tool_outputs=[{"output": "sunny"}])
    service.steps[run.id][0]["status"] = "in_progress"
    for percent in (100, 0):
        set_flag(percent)
        dashscope.Messages.create(thread_id, content="next")
        assert (
            list(dashscope.Runs.create(thread_id, assistant_id=assistant_id, stream=True))[-1][1].status == "completed"
        )
    assert describe_last_input(backend) == ["call it", "f", "sunny", "old got sunny", "next"]
    assert QUOTATION not in service.get_transcript(thread_id)  # The service has that call itself.


def test_hosted_calls_are_listed_but_not_replayed(backend):
    service, chat = create_unknown_chat(backend)
    run = run_tool_round(chat)
    service.steps[run.id][0]["step_details"]["tool_calls"] = HOSTED_CALLS
    set_flag(100)
    run_turn(chat, "q2")
    assert describe_last_input(backend) == ["call it", "old got sunny", "q2"]
    steps = chat.client.beta.threads.runs.steps.with_raw_response.list(thread_id=chat.id, run_id=run.id, order="asc")
    assert json.loads(steps.content)["data"][0]["step_details"]["tool_calls"] == HOSTED_CALLS


def test_thread_does_not_move_during_an_outage_of_the_step_list(backend):
    service, chat = create_unknown_chat(backend)
    run_tool_round(chat)
    set_flag(100)
    service.intercept = lambda request: "/steps" in request.path and HttpError(503, "Try later.")
    with pytest.raises(openai.APIStatusError, match="Try later"):
        run_turn(chat, "q2")
    service.intercept = lambda request: None
    chat.stream_run()
    assert describe_last_input(backend) == ["call it", "f", "sunny", "old got sunny", "q2"]


def test_steps_that_fail_to_load_do_not_block_the_thread_and_are_copied_later(backend):
    service, chat = create_unknown_chat(backend)
    run_tool_round(chat)
    set_flag(100)
    service.intercept = lambda request: "/steps" in request.path and HttpError(500)
    assert run_turn(chat, "q2") == "new saw 3"
    service.intercept = lambda request: None
    run_turn(chat, "q3")
    assert describe_last_input(backend) == ["call it", "f", "sunny", "old got sunny", "q2", "new saw 3", "q3"]


def test_abandoned_run_does_not_block_the_move(backend):
    service, chat = create_unknown_chat(backend)
    run = run_tool_round(chat)
    run_turn(chat, "q2")
    service.runs[chat.id][0]["status"] = "in_progress"
    set_flag(100)
    assert (run_turn(chat, "q3"), chat.get_run(run).status) == ("new saw 5", "expired")


@pytest.mark.parametrize(
    "changes", [{"status": "unheard_of"}, {"tools": 3}, {"last_error": "?"}, {"created_at": "noon"}]
)
def test_malformed_run_does_not_block_its_thread(backend, caplog, changes):
    service, chat = create_unknown_chat(backend)
    run_tool_round(chat)
    service.runs[chat.id][0] |= changes
    set_flag(100)
    assert run_turn(chat, "q2") == "new saw 3"
    assert f"Runs of thread {chat.id} could not be copied" in caplog.text


def test_rollback_quotes_each_call_once_and_only_on_the_service(backend):
    service, chat = create_migrated_chat(backend)
    set_flag(100)
    run_tool_round(chat)
    for percent in (0, 100, 0):
        set_flag(percent)
        run_turn(chat, "next")
    assert service.get_transcript(chat.id)[2:6] == ["call it", QUOTATION, "new got sunny", "next"]
    assert [text for text in service.get_transcript(chat.id) if text != QUOTATION] == chat.get_transcript()
    assert service.get_transcript(chat.id).count(QUOTATION) == 1
    assert describe_last_input(backend)[2:6] == ["call it", "f", "sunny", "new got sunny"]


def test_call_of_other_code_reaches_a_moved_thread(backend):
    _, chat = create_migrated_chat(backend)
    direct_chat = Chat(openai.OpenAI(base_url=backend.url, api_key="k"), question=None)
    direct_chat.id = chat.id
    run_turn(chat, "q2")
    run_tool_round(direct_chat)
    run_turn(chat, "q3")
    set_flag(100)
    run_turn(chat, "q4")
    assert describe_last_input(backend)[4:9] == ["call it", "f", "sunny", "old got sunny", "q3"]


@pytest.mark.parametrize("is_copy_recorded", [True, False])
def test_deleting_a_question_deletes_the_quotation_of_its_call(backend, is_copy_recorded):
    service, chat = create_migrated_chat(backend)
    set_flag(100)
    run_tool_round(chat)
    set_flag(0)
    if not is_copy_recorded:
        service.on_message_created = lambda message: "got sunny" in str(message["content"]) and HttpError(401)
    chat.stream_run()
    service.on_message_created = lambda message: None
    chat.messages.delete(chat.messages.list(chat.id, order="asc").data[2].id, thread_id=chat.id)
    run_turn(chat, "q3")
    assert service.get_transcript(chat.id) == chat.get_transcript()
    assert not {"call it", QUOTATION} & set(chat.get_transcript())


@pytest.mark.parametrize("create_chat", [create_legacy_chat, create_migrated_chat])
@pytest.mark.parametrize("is_streamed", [True, False])
def test_tool_round_finishes_on_the_service_after_the_rollout_is_removed(backend, create_chat, is_streamed):
    service, chat = create_chat(backend)
    chat.add_message("call it")
    run = chat.stream_run()[-1].data
    end_rollout()
    assert chat.get_run(run).status == "requires_action"
    if is_streamed:
        assert get_text_deltas(list(chat.submit_outputs(run, stream=True))) == ["old got sunny"]
    else:
        chat.submit_outputs(run)
    assert chat.client.beta.threads.runs.poll(run.id, chat.id, poll_interval_ms=10).status == "completed"
    service.shut_down()
    run_turn(chat, "next")
    assert describe_last_input(backend)[-5:] == ["call it", "f", "sunny", "old got sunny", "next"]


def test_active_run_is_listed_and_locks_its_thread_after_the_rollout_is_removed(backend):
    _, chat = create_legacy_chat(backend)
    chat.add_message("call it")
    run = chat.start_run()
    end_rollout()
    assert [listed.status for listed in chat.client.beta.threads.runs.list(chat.id)] == ["requires_action"]
    with pytest.raises(openai.BadRequestError, match="already has an active run"):
        chat.start_run()
    direct_runs = openai.OpenAI(base_url=backend.url, api_key="k").beta.threads.runs
    outputs = [{"tool_call_id": "call_old", "output": "sunny"}]
    direct_runs.submit_tool_outputs(run.id, thread_id=chat.id, tool_outputs=outputs)
    assert chat.get_transcript() == ["call it", "old got sunny"]
    request_count = len(backend.requests)
    assert (chat.get_run(run).status, chat.get_transcript()[-1]) == ("completed", "old got sunny")
    assert len(backend.requests) == request_count


@pytest.mark.parametrize("collection", ["runs", "messages"])
def test_outcome_that_the_app_sees_only_in_a_list_is_counted(backend, collection):
    service, chat = create_legacy_chat(backend)
    chat.add_message("call it")
    chat.start_run()
    service.runs[chat.id][0]["status"] = "failed"
    service.append_message(chat.id, "assistant", "Half", run_id=service.runs[chat.id][0]["id"])
    getattr(chat.client.beta.threads, collection).list(chat.id)
    status = get_rollout_status()["legacy"]
    assert (status["runs"], status["failures"], status["unknown_outcomes"]) == (1, 1, 0)


def test_listing_messages_repairs_a_backup_whose_steps_were_rate_limited(backend):
    service, chat = create_legacy_chat(backend)
    service.intercept = lambda request: "/steps" in request.path and HttpError(429)
    run_tool_round(chat)
    service.intercept = lambda request: None
    chat.get_transcript()
    service.shut_down()
    end_rollout()
    run_turn(chat, "q2")
    assert describe_last_input(backend) == ["call it", "f", "sunny", "old got sunny", "q2"]


def test_run_whose_outputs_were_accepted_is_not_counted_as_expired(backend):
    service, chat = create_legacy_chat(backend)
    chat.add_message("call it")
    run = chat.start_run()
    service.runs[chat.id][0]["expires_at"] = 1
    backend.on("POST", "/v1/threads/.+/submit_tool_outputs", lambda request: build_sse_frames(("ping", {})))
    service.runs[chat.id][0]["status"] = "queued"
    chat.get_run(run)
    service.runs[chat.id][0]["status"] = "requires_action"
    chat.get_run(run)
    assert get_rollout_status()["legacy"]["failures"] == 1
    list(chat.submit_outputs(run, stream=True))
    status = get_rollout_status()["legacy"]
    assert (status["failures"], status["unknown_outcomes"]) == (0, 1)


@pytest.mark.parametrize("response", [None, HttpError(403, "Retired."), HttpError(410)])
def test_unknown_run_is_not_found_with_no_rollout(backend, response):
    service, chat = create_legacy_chat(backend)
    write_settings("adopt_threads = false")
    service.outage = response
    with pytest.raises(openai.NotFoundError, match="No run found"):
        chat.client.beta.threads.runs.retrieve("run_x", thread_id=chat.id)
