"""A hosted call that is unfinished when its response ends."""

from shim.testing import Pause
from tests.support.app import Chat, build_sse_response, read_events_until
from tests.support.response_events import build_event, build_item_added

CODE_CALL = {"type": "code_interpreter_call", "id": "ci_1", "status": "in_progress", "code": ""}
PARTIAL_CALL_EVENTS = (
    build_item_added(0, CODE_CALL),
    build_event("code_interpreter_call_code.delta", 0, item_id="ci_1", delta="print(4"),
)


def get_step_code(step):
    return step.step_details.tool_calls[0].code_interpreter.input


def test_cancel_retains_the_partial_code(sync_client, backend):
    chat = Chat(sync_client, tools=[{"type": "code_interpreter"}])
    backend.reply(build_sse_response(*PARTIAL_CALL_EVENTS), Pause())
    stream = chat.start_run(stream=True)
    run = read_events_until(stream, "thread.run.step.delta")[0].data
    assert next(stream).data.delta.step_details.tool_calls[0].code_interpreter.input == "print(4"
    chat.cancel_run(run)
    assert list(stream)[-1].data.status == "cancelled"
    assert [(step.status, get_step_code(step)) for step in chat.list_steps(run)] == [("cancelled", "print(4")]
    chat.assert_usable(backend)


def test_call_truncated_by_the_token_limit_is_a_failed_step(sync_client, backend):
    chat = Chat(sync_client, tools=[{"type": "code_interpreter"}])
    backend.reply(
        build_sse_response(
            *PARTIAL_CALL_EVENTS,
            build_event("incomplete", response={"incomplete_details": {"reason": "max_output_tokens"}}),
        )
    )
    run = chat.stream_run(max_completion_tokens=256)[-1].data
    step = chat.list_steps(run)[0]
    assert (run.status, step.status, get_step_code(step)) == ("incomplete", "failed", "print(4")
    assert "in the middle of a tool call" in step.last_error.message
    chat.assert_usable(backend)
