"""An unsuccessful run logs one line with its thread, cause and backend request id, and no message text or key."""

import json
import logging

import pytest
import time_machine
from hypothesis import given, settings
from hypothesis import strategies as st

from shim.engine.runner import heartbeat, persistence
from shim.model.errors import BackendError
from shim.model.objects import Run
from shim.store import database
from shim.store.repository import open_repository
from shim.testing import Call, Cut, Fail, HttpError, Incomplete, Pause, Raw, Text
from shim.translation.stream import ResponseStreamTranslator
from tests.support.app import Chat, build_sse_response, read_events_until, simulate_other_process, wait_until
from tests.support.legacy_service import LegacyService
from tests.support.rollout import (
    RUNS_PATH_PATTERN,
    build_partial_stream,
    build_sse_frames,
    create_migrated_chat,
    intercept_once,
    set_flag,
)

slow = pytest.mark.slow
SECRET = "my secret plan"


@pytest.fixture
def get_log_lines(caplog):
    caplog.set_level(logging.DEBUG, "shim")
    yield lambda: [
        record.getMessage() for record in caplog.records if record.name == "shim" and record.levelno > logging.INFO
    ]
    all_lines = [caplog.handler.format(record) for record in caplog.get_records("call") if record.name == "shim"]
    assert not [text for text in all_lines if SECRET in text or "sk-first-key" in text or "\n" in text]


def format_expected_line(run, problem, cause, request_id="req_1", backend_name="default"):
    return f"Run {run.id} of thread {run.thread_id} {problem} on '{backend_name}': {cause} (request id {request_id})"


def load_stored_run(run):
    (store,) = database._databases.values()
    with open_repository(store, "", write=False) as repository:
        return repository.get(Run, run.id, thread_id=run.thread_id)


def test_rejection_is_logged_with_its_codes_and_request_id(sync_chat, backend, get_log_lines):
    backend.reply(HttpError(429, SECRET, "insufficient_quota", "billing", headers={"x-request-id": "req_9"}))
    run = sync_chat.stream_run()[-1].data
    assert get_log_lines() == [format_expected_line(run, "failed", "HTTP 429, billing, insufficient_quota", "req_9")]
    assert load_stored_run(run).request_id == "req_9"


@slow
@pytest.mark.parametrize(
    ("reply", "options", "problem", "cause"),
    [
        ([Text("Half"), Fail("server_error", SECRET)], {}, "failed", "server_error"),
        ([Text("Half"), Fail(f"{SECRET}\nRun run_1 failed")], {}, "failed", "backend_error"),
        ([Text("Half"), Fail("sk-first-key")], {}, "failed", "backend_error"),
        ([Text("Half", Cut(clean=True))], {}, "failed", "stream_cut"),
        ([Text("Half", Cut())], {}, "failed", "RemoteProtocolError"),
        ([Raw(f"data: {SECRET}\n\n".encode())], {}, "failed", "malformed_event"),
        ([SECRET, Incomplete("content_filter")], {}, "failed", "content_filter"),
        ([SECRET], {"tool_choice": "required"}, "failed", "tool_choice_ignored"),
        ([Incomplete()], {}, "ended incomplete", "max_completion_tokens"),
    ],
)
def test_failure_after_the_headers_is_logged_with_its_cause(
    create_client, backend, request_ids, get_log_lines, reply, options, problem, cause
):
    backend.reply(*reply)
    run = Chat(create_client(max_retries=0), SECRET).stream_run(**options)[-1].data
    assert (get_log_lines(), load_stored_run(run).request_id) == ([format_expected_line(run, problem, cause)], "req_1")


@slow
@pytest.mark.parametrize(
    ("headers", "request_id"),
    [
        ({"apim-request-id": "a-1", "x-request-id": "b-2"}, "a-1"),
        ({"x-dashscope-request-id": "c-3"}, "c-3"),
        ({"x-request-id": f"x) {SECRET}\x85Run run_1"}, "none"),
        ({"x-request-id": "sk-first-key"}, "none"),
    ],
)
def test_request_id_is_read_from_response_headers(sync_chat, backend, get_log_lines, headers, request_id):
    backend.reply(HttpError(401, type="", headers=headers))
    run = sync_chat.stream_run()[-1].data
    assert get_log_lines() == [format_expected_line(run, "failed", "HTTP 401", request_id)]


@slow
def test_request_id_is_read_from_a_model_studio_error(sync_chat, backend, get_log_lines):
    error = {"code": "Arrearage", "message": f"<402> {SECRET}", "request_id": "d-4"}
    backend.reply(Raw(f"event:error\ndata:{json.dumps(error)}\n\n".encode()))
    run = sync_chat.stream_run()[-1].data
    assert get_log_lines() == [format_expected_line(run, "failed", "HTTP 402, Arrearage", "d-4")]


@slow
def test_request_without_a_response_has_no_request_id(create_client, backend, request_ids, get_log_lines):
    chat = Chat(create_client(max_retries=1, stall_timeout=0.3))
    backend.reply(build_sse_response({"type": "error", "code": "server_error", "message": "Again."}))
    backend.reply(Pause())
    run = chat.stream_run()[-1].data
    assert get_log_lines() == [format_expected_line(run, "failed", "ReadTimeout", "none")]


@slow
def test_unexpected_exception_is_logged_with_its_type_and_location(
    sync_chat, backend, request_ids, get_log_lines, monkeypatch
):
    monkeypatch.setattr(ResponseStreamTranslator, "translate_event", lambda *_: {}[SECRET])
    backend.reply("Hi.")
    run = sync_chat.stream_run()[-1].data
    (log_line,) = get_log_lines()
    assert log_line.startswith(format_expected_line(run, "failed", "KeyError") + ". Raised at runner/test_run_log.py:")


@slow
def test_an_expiry_is_logged_once_however_often_the_run_is_read(sync_chat, backend, request_ids, get_log_lines):
    backend.reply(Call("get_weather"))
    run = sync_chat.run_and_wait()
    with time_machine.travel(run.expires_at + 2):
        assert [sync_chat.get_run(run).status for _ in range(2)] == ["expired"] * 2
    assert get_log_lines() == [format_expected_line(run, "expired", "no_tool_outputs")]


@slow
def test_a_dead_workers_request_id_is_in_the_store(sync_chat, backend, request_ids, get_log_lines, monkeypatch):
    monkeypatch.setattr(heartbeat, "_check_workers", lambda *_: None)
    backend.reply(Text("Half", Pause()))
    run = read_events_until(sync_chat.start_run(stream=True), "thread.message.delta")[0].data
    with simulate_other_process(), time_machine.travel(run.created_at + heartbeat.LEASE_SECONDS + 5):
        assert sync_chat.get_run(run).status == "failed"
    assert get_log_lines() == [format_expected_line(run, "failed", "worker_died")]


@slow
def test_cancellation_is_not_logged_as_a_failure(sync_chat, backend, get_log_lines):
    backend.reply(pause := Pause())
    run = sync_chat.start_run()
    assert pause.reached.wait(10)
    assert (sync_chat.wait_for_run(sync_chat.cancel_run(run)).status, get_log_lines()) == ("cancelled", [])


@slow
def test_rollout_fallback_logs_the_failure_and_the_next_backend(sync_chat, backend, request_ids, get_log_lines):
    set_flag(100, "fallback = true", "model")
    backend.reply(HttpError(401, SECRET, type=""))
    backend.reply("Hi.")
    run = sync_chat.stream_run()[-1].data
    assert get_log_lines() == [
        format_expected_line(run, "failed", "HTTP 401", backend_name="next") + ". It goes to 'default'"
    ]
    assert (run.status, load_stored_run(run).request_id) == ("completed", "req_2")


@slow
def test_failure_of_a_stored_run_on_a_legacy_service_is_logged(backend, request_ids, get_log_lines):
    _, chat = create_migrated_chat(backend)
    ending = ("thread.run.failed", {"last_error": {"code": "rate_limit_exceeded", "message": SECRET}})
    intercept_once(
        backend, "POST", RUNS_PATH_PATTERN, lambda request, id: build_partial_stream() + build_sse_frames(ending)
    )
    run = chat.stream_run()[-1].data
    assert get_log_lines() == [format_expected_line(run, "failed", "rate_limit_exceeded", request_ids[-1], "legacy")]


@slow
def test_failure_of_a_proxied_legacy_run_is_logged_once(backend, sync_client, request_ids, get_log_lines):
    set_flag(0)
    LegacyService(backend)
    chat = Chat(sync_client)
    failed = {"id": "run_1", "thread_id": chat.id, "status": "failed", "last_error": {"code": "x", "message": SECRET}}
    backend.on("GET", ".*/runs/run_1", lambda request: failed)
    request_index = len(request_ids)  # The requests for the backup follow it.
    run = chat.runs.retrieve("run_1", thread_id=chat.id)
    expected = format_expected_line(run, "failed", "x", request_ids[request_index], "legacy")
    chat.get_run(run)
    assert wait_until(get_log_lines) == [expected]


@slow
@settings(max_examples=30)
@given(st.text(), st.text())
def test_no_value_inserts_a_line_break(id, code):
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    persistence.logger.addHandler(handler)
    try:
        persistence.log_problem_by_id(id, id, id, id, "failed", BackendError.from_body({"code": code}).cause, code)
    finally:
        persistence.logger.removeHandler(handler)
    assert records[0].getMessage().isprintable()
