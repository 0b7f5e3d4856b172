"""Runs on the legacy service that do not complete, and unusual event streams from it."""

import time

import pytest
import time_machine

from shim.legacy import proxy
from shim.testing import HttpError, Pause
from tests.support.app import get_event_names, get_text_deltas, simulate_other_process, wait_until
from tests.support.rollout import (
    RUNS_PATH_PATTERN,
    build_partial_stream,
    build_sse_frames,
    create_legacy_chat,
    create_migrated_chat,
    get_rollout_status,
    intercept_once,
    run_turn,
)
from tests.support.timeouts import set_timeouts

USAGE = {"prompt_tokens": 7, "completion_tokens": 3}
RATE_LIMIT_ERROR = {"code": "rate_limit_exceeded", "message": "Slow down."}


@pytest.mark.parametrize(
    ("ending", "code", "expected_message"),
    [
        (("thread.run.failed", {"last_error": RATE_LIMIT_ERROR}), "rate_limit_exceeded", "Slow down."),
        (("thread.run.failed", {"last_error": None}), "server_error", "The remote run failed."),
        (("error", {"error": {"code": "server_error", "message": "It broke."}}), "server_error", "It broke."),
    ],
)
def test_remote_failure_fails_run_and_retains_partial_output(backend, ending, code, expected_message):
    _, chat = create_migrated_chat(backend)
    intercept_once(
        backend, "POST", RUNS_PATH_PATTERN, lambda request, id: build_partial_stream() + build_sse_frames(ending)
    )
    events = chat.stream_run()
    assert (get_text_deltas(events), get_event_names(events)[-3:]) == (
        ["Half"],
        ["message.incomplete", "run.step.failed", "run.failed"],
    )
    error = chat.get_run(events[-1].data).last_error
    assert error.code == code and expected_message in error.message
    assert (chat.get_transcript()[-1], chat.get_newest_message().incomplete_details.reason) == ("Half", "run_failed")
    assert run_turn(chat).startswith("old saw")


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_remote_cancellation_or_expiry_ends_run_and_retains_partial_output(backend, ending, caplog):
    _, chat = create_migrated_chat(backend)
    intercept_once(
        backend,
        "POST",
        RUNS_PATH_PATTERN,
        lambda request, id: build_partial_stream() + build_sse_frames((f"thread.run.{ending}", {})),
    )
    events = chat.stream_run()
    assert get_event_names(events)[-3:] == ["message.incomplete", f"run.step.{ending}", f"run.{ending}"]
    run = chat.get_run(events[-1].data)
    assert (run.status, run.last_error) == (ending, None)
    assert (chat.get_transcript()[-1], chat.get_newest_message().incomplete_details.reason) == ("Half", f"run_{ending}")
    assert run_turn(chat).startswith("old saw")
    assert ending == "cancelled" or wait_until(lambda: "run_expired" in caplog.text)


@pytest.mark.parametrize("remote_status", ["cancelled", "expired", "failed"])
def test_remote_termination_during_requires_action_ends_run_with_same_status(backend, remote_status):
    service, chat = create_migrated_chat(backend)
    chat.add_message("call it")
    run = chat.run_and_wait()
    service.runs[chat.id][-1]["status"] = remote_status
    backend.on("POST", ".*/submit_tool_outputs", lambda request: HttpError(400, f"The run is {remote_status}."))
    assert get_event_names(chat.submit_outputs(run, stream=True))[-1] == f"run.{remote_status}"
    assert chat.get_run(run).status == remote_status
    assert run_turn(chat).startswith("old saw")


def test_incomplete_remote_run_retains_its_reason(backend):
    _, chat = create_migrated_chat(backend)
    message = {"id": "msg_half", "role": "assistant", "content": [{"type": "text", "text": {"value": "Half"}}]}
    ending = build_sse_frames(
        (
            "thread.message.incomplete",
            {**message, "status": "incomplete", "incomplete_details": {"reason": "max_tokens"}},
        ),
        ("thread.novelty", {}),
        ("thread.run.incomplete", {"incomplete_details": {"reason": "max_completion_tokens"}, "usage": USAGE}),
    )
    backend.on("POST", RUNS_PATH_PATTERN, lambda request, id: build_partial_stream() + ending)
    events = chat.stream_run()
    assert get_event_names(events)[:-1] == [
        "run.created", "run.queued", "run.in_progress", "run.step.created", "run.step.in_progress", "message.created",
        "message.in_progress", "message.delta", "message.incomplete", "run.step.completed",
    ]  # fmt: skip
    run = events[-1].data  # Earlier SDK versions receive this event under another name.
    assert (run.status, run.incomplete_details.reason) == ("incomplete", "max_completion_tokens")
    assert run.usage.total_tokens == 10
    assert (chat.get_transcript()[-1], chat.get_newest_message().incomplete_details.reason) == ("Half", "max_tokens")


def test_remote_run_is_not_restarted_after_worker_loss(backend, monkeypatch):
    set_timeouts(monkeypatch, lease_renewal=1000)
    _, chat = create_migrated_chat(backend)
    requested_thread_ids = []
    backend.on(
        "POST",
        RUNS_PATH_PATTERN,
        lambda request, id: requested_thread_ids.append(id) or [*build_partial_stream(), Pause()],
    )
    run = chat.start_run()
    wait_until(lambda: chat.get_newest_message().id == "msg_half")
    with time_machine.travel(time.time() + 30), simulate_other_process():
        run = chat.get_run(run)
    assert (run.status, requested_thread_ids) == (
        "failed",
        [chat.id],
    ) and "process or event loop" in run.last_error.message


def test_forwarded_run_is_not_counted_until_it_ends(backend):
    service, chat = create_legacy_chat(backend)
    run_turn(chat)
    service.runs[chat.id].append({"id": "run_slow", "status": "in_progress"})
    assert chat.runs.retrieve("run_slow", thread_id=chat.id).status == "in_progress"
    assert get_rollout_status()["legacy"]["runs"] == 1
    service.runs[chat.id][-1]["status"] = "failed"
    assert chat.runs.retrieve("run_slow", thread_id=chat.id).status == "failed"
    assert (get_rollout_status()["legacy"]["runs"], get_rollout_status()["legacy"]["failure_rate"]) == (2, 0.5)


def test_stream_longer_than_tail_buffer_is_forwarded_completely_and_counted(backend):
    _, chat = create_legacy_chat(backend)
    text_chunk = "x" * (proxy._TAIL_BYTES // 10)
    delta = {"id": "msg_1", "delta": {"content": [{"index": 0, "type": "text", "text": {"value": text_chunk}}]}}
    ending = ("thread.run.completed", {"id": "run_long", "status": "completed", "usage": USAGE})
    backend.on(
        "POST", RUNS_PATH_PATTERN, lambda request, id: build_sse_frames(*[("thread.message.delta", delta)] * 12, ending)
    )
    assert get_text_deltas(chat.stream_run()) == [text_chunk] * 12
    assert (get_rollout_status()["legacy"]["runs"], get_rollout_status()["legacy"]["output_tokens"]) == (1, 3)


def test_failed_remote_step_retains_its_error(backend):
    _, chat = create_migrated_chat(backend)
    error = {"last_error": {"code": "server_error", "message": "Boom."}}
    ending = build_sse_frames(("thread.run.step.failed", {"id": "step_half", **error}), ("thread.run.failed", error))
    backend.on("POST", RUNS_PATH_PATTERN, lambda request, id: build_partial_stream() + ending)
    (step,) = chat.list_steps(chat.stream_run()[-1].data)
    assert step.status == "failed" and "Boom." in step.last_error.message
