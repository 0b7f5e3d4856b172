"""The run lifecycle: background execution, cancellation, expiry, retries and failures."""

import email.utils
import functools
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import time_machine

from shim.engine.runner import heartbeat
from shim.runtime import client_refcount, threads
from shim.runtime.event_loop import LoopRuntime
from shim.runtime.threads import ThreadRuntime
from shim.testing import Call, Cut, Fail, HttpError, Incomplete, Pause, Raw, Reasoning, Text
from tests.support.app import Chat, get_event_names, get_text_deltas, read_events_until, wait_until
from tests.support.blocking import create_recording_handler
from tests.support.timeouts import set_timeouts


@pytest.fixture
def retry_delays(monkeypatch):
    """The delays between attempts, which are recorded instead of slept."""
    delays = []

    async def record_delay(self, seconds):
        delays.append(seconds)

    for runtime in (ThreadRuntime, LoopRuntime):
        monkeypatch.setattr(runtime, "sleep", record_delay)
    return delays


def test_run_is_returned_as_queued_with_a_stable_id_and_summed_usage(chat, backend):
    for _ in range(3):
        backend.reply(Call("get_weather"))
    backend.reply("Sunny.")
    first = run = chat.start_run()
    for _ in range(3):
        assert (run.status, run.id, run.usage, run.required_action) == ("queued", first.id, None, None)
        run = chat.submit_outputs(chat.wait_for_run(run))
    assert run.expires_at == first.created_at + 600
    run = chat.wait_for_run(run)
    assert (run.status, run.expires_at) == ("completed", None)
    assert run.usage.total_tokens == sum(step.usage.total_tokens for step in chat.list_steps(run))
    assert run.usage.completion_tokens == 4


def test_run_completes_when_its_stream_is_not_read(chat, backend):
    backend.reply(Text(*["word "] * 2000))
    stream = chat.start_run(stream=True)
    assert chat.wait_for_run(chat.runs.list(chat.id).data[0]).status == "completed"
    assert get_text_deltas(stream) == ["word "] * 2000


def test_deltas_are_unbuffered_and_changes_are_saved_before_their_events(chat, backend):
    pauses = [Pause(), Pause()]
    backend.reply(Text("a", pauses[0], "b", pauses[1], "c"))
    for event in chat.start_run(stream=True):
        if event.event == "thread.message.created":
            assert chat.get_newest_message().id == event.data.id
        elif event.event == "thread.message.delta" and pauses:
            pauses.pop(0).release()
        elif event.event == "thread.message.completed":
            assert chat.get_transcript()[-1] == "abc"
    assert event.data.status == chat.get_run(event.data).status == "completed"


@pytest.mark.parametrize("phase", ["before headers", "before output", "in text", "in a call"])
@pytest.mark.parametrize("pooled", [False, True])
def test_cancel_closes_the_upstream_connection_in_each_phase(chat, backend, phase, pooled):
    if pooled:
        chat.assert_usable(backend)
    pause = Pause()
    parts = {
        "before headers": [pause],
        "before output": [Reasoning(), pause],
        "in text": [Text("Half", pause)],
        "in a call": [Call("get_weather", '{"ci', pause)],
    }
    backend.reply(*parts[phase])
    run = chat.start_run()
    assert pause.reached.wait(10)
    cancelling = chat.cancel_run(run)
    assert (cancelling.status, cancelling.cancelled_at) == ("cancelling", None)
    assert backend.requests[-1].disconnected.wait(10)
    run = chat.wait_for_run(run)
    assert (run.status, run.cancelled_at is not None, run.usage.total_tokens) == ("cancelled", True, 0)
    assert {step.status for step in chat.list_steps(run)} <= {"cancelled"}
    chat.assert_usable(backend)


def test_cancel_ends_the_wait_between_retries(chat, backend):
    backend.reply(HttpError(429, headers={"retry-after": "100"}))
    run = chat.start_run()
    wait_until(lambda: backend.requests)
    assert chat.wait_for_run(chat.cancel_run(run)).status == "cancelled"
    assert len(backend.requests) == 1


def test_cancel_at_requires_action_keeps_the_usage(chat, backend):
    backend.reply(Call("get_weather"))
    run = chat.run_and_wait()
    assert chat.cancel_run(run).status == "cancelling"
    assert chat.get_run(run).status == chat.list_steps(run)[0].status == "cancelled"
    assert chat.get_run(run).usage.total_tokens > 0


def test_a_run_expires_while_the_model_is_writing(create_client, backend):
    chat = Chat(create_client(run_expiry=1))
    backend.reply(Text("Half", Pause()))
    events = chat.stream_run()
    assert get_event_names(events)[-3:] == ["message.incomplete", "run.step.expired", "run.expired"]
    assert (chat.get_newest_message().incomplete_details.reason, chat.get_transcript()[-1]) == ("run_expired", "Half")
    assert backend.requests[0].disconnected.wait(10)


def test_deleting_the_thread_cancels_its_run(chat, backend):
    backend.reply(Text("Half", Pause()))
    stream = chat.start_run(stream=True)
    read_events_until(stream, "thread.message.delta")
    chat.client.beta.threads.delete(chat.id)
    assert get_event_names(stream)[-1] == "run.cancelled"
    assert backend.requests[0].disconnected.wait(10)


@pytest.mark.parametrize("edit", ["tag", "delete"])
def test_edit_to_an_in_progress_message_is_preserved(chat, backend, edit):
    pause = Pause()
    backend.reply(Text("Half", pause, " more"))
    stream = chat.start_run(stream=True)
    id = read_events_until(stream, "thread.message.delta")[-1].data.id
    if edit == "tag":
        chat.messages.update(id, thread_id=chat.id, metadata={"seen": "yes"})
    else:
        chat.messages.delete(id, thread_id=chat.id)
    pause.release()
    assert get_event_names(stream)[-1] == "run.completed"
    expected = ("Half more", {"seen": "yes"}) if edit == "tag" else ("Hello?", {})
    assert (chat.get_transcript()[-1], chat.get_newest_message().metadata) == expected


@pytest.mark.parametrize(
    "failure_parts",
    [[HttpError(500)], [HttpError(429)], [HttpError(408)], [Reasoning(), Cut()], [Cut(clean=True)], [Fail()]],
)
def test_failure_before_the_first_output_is_retried_transparently(chat, backend, retry_delays, failure_parts):
    backend.reply(*failure_parts)
    backend.reply(*failure_parts)
    backend.reply("Hi.")
    events = chat.stream_run()
    assert (get_text_deltas(events), get_event_names(events).count("run.in_progress"), events[-1].data.status) == (
        ["Hi."],
        1,
        "completed",
    )
    assert 0.25 < retry_delays[0] < 0.5 < retry_delays[1] < 0.75


@pytest.mark.parametrize("max_retries", [0, 3])
def test_max_retries_limits_the_total_request_count(create_client, backend, retry_delays, max_retries):
    backend.default = lambda request: HttpError(503, "Overloaded.")
    run = Chat(create_client(max_retries=max_retries)).run_and_wait()
    assert (run.status, run.last_error.code, len(backend.requests)) == ("failed", "server_error", max_retries + 1)
    assert "something went wrong" in run.last_error.message and "HTTP 503" in run.last_error.message


@pytest.mark.parametrize("form", ["seconds", "milliseconds", "date"])
def test_retry_after_is_obeyed(chat, backend, retry_delays, form):
    headers = {
        "seconds": {"retry-after": "50"},
        "milliseconds": {"retry-after-ms": "50000", "retry-after": "1"},
        "date": {"retry-after": email.utils.formatdate(time.time() + 50, usegmt=True)},
    }
    backend.reply(HttpError(429, headers=headers[form]))
    backend.reply("Hi.")
    assert chat.run_and_wait().status == "completed"
    assert retry_delays == [pytest.approx(50, abs=10 if form == "date" else 0)]


@pytest.mark.parametrize(
    ("failure_parts", "code", "cause"),
    [
        ([HttpError(429, "Top up.", "credit_balance_exhausted", "insufficient_quota")], "rate_limit_exceeded", "Top up"),
        ([HttpError(429, "Limit.", "project_spend_limit_exceeded")], "rate_limit_exceeded", "project_spend_limit"),
        ([Fail("insufficient_quota", "No quota.")], "rate_limit_exceeded", "No quota."),
        ([HttpError(429, headers={"retry-after": "900"})], "rate_limit_exceeded", "Try again in 900 seconds."),
        ([HttpError(401, "Incorrect API key provided", "invalid_api_key")], "server_error", "Incorrect API key"),
        ([HttpError(400, "Invalid schema for function")], "invalid_prompt", "Invalid schema for function"),
        ([HttpError(500, "Never.", headers={"x-should-retry": "false"})], "server_error", "Never."),
        ([HttpError(307, headers={"location": "http://127.0.0.1:9/"})], "server_error", "redirects to"),
        ([Text("Half", Cut())], "server_error", "dropped the connection"),
        ([Text("Half", Cut(clean=True))], "server_error", "ended before the response was finished"),
        ([Call("get_weather", "{}"), Cut()], "server_error", "dropped the connection"),
        ([Text("Half", Raw(b"data: {broken\n\n"))], "server_error", "malformed event"),
        ([Text("Half"), Fail("server_error", "Melted.")], "server_error", "Melted."),
        ([Text("Half"), Incomplete("content_filter")], "invalid_prompt", "content_filter"),
    ],
)  # fmt: skip
def test_non_retryable_error_fails_the_run_with_its_cause(chat, backend, failure_parts, code, cause):
    backend.reply(*failure_parts)
    events = chat.stream_run()
    run = chat.get_run(events[-1].data)
    assert (events[-1].event, run.status, run.last_error.code) == ("thread.run.failed", "failed", code)
    assert cause in run.last_error.message
    assert len(backend.requests) == 1
    assert chat.get_transcript()[1:] == get_text_deltas(events)
    chat.assert_usable(backend)


@pytest.mark.parametrize("options", [{"timeout": 0.3}, {"stall_timeout": 0.3}])
def test_a_stall_fails_the_run(create_client, backend, options):
    backend.reply(Text("Half", Pause()))
    chat = Chat(create_client(**options))
    run = chat.stream_run()[-1].data if "timeout" in options else chat.run_and_wait()
    assert run.status == "failed" and "sent nothing for 0.3 seconds" in run.last_error.message


def test_a_pollers_timeout_does_not_limit_the_models_pauses(create_client, backend):
    backend.reply(Text("One", Pause(0.6), " two"))
    assert Chat(create_client(timeout=0.3)).run_and_wait().status == "completed"


def test_an_unreachable_backend_fails_the_run(create_client, retry_delays):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        run = Chat(create_client(base_url=url)).run_and_wait()
    assert f"{url} could not be reached" in run.last_error.message
    assert len(retry_delays) == 2


@pytest.mark.parametrize("ending", [[Incomplete()], []])
def test_truncated_call_never_reaches_requires_action(chat, backend, ending):
    backend.reply(Call("get_weather", {"city": "Oslo"}), Call("get_weather", '{"city": "Par'), *ending)
    events = chat.stream_run()
    run = events[-1].data
    assert (run.status, run.required_action, events[-2].event) == ("incomplete", None, "thread.run.step.failed")
    chat.assert_usable(backend)


def test_exactly_one_of_several_concurrent_runs_starts(chat, backend):
    backend.reply(Pause())

    def try_start_run(_):
        try:
            return chat.start_run()
        except openai.BadRequestError as error:
            return error.body["message"]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(try_start_run, range(6)))
    (run,) = (result for result in results if not isinstance(result, str))
    assert results.count(f"Thread {chat.id} already has an active run {run.id}.") == 5

    with pytest.raises(openai.BadRequestError) as rejection:
        chat.add_message("Me too.")
    pattern = r"Can't add messages to (thread_[a-zA-Z0-9]+) while a run (run_[a-zA-Z0-9]+) is active\."
    thread_id, run_id = re.fullmatch(pattern, rejection.value.body["message"]).groups()
    assert chat.wait_for_run(chat.runs.cancel(run_id, thread_id=thread_id)).status == "cancelled"


def test_an_orphaned_run_expires(chat, backend):
    """test_recovery.py covers the other kind of orphaned run, whose worker was killed."""
    backend.reply(Call("get_weather"))
    run = chat.run_and_wait()
    with time_machine.travel(run.expires_at + 1):
        with pytest.raises(openai.BadRequestError) as rejection:
            chat.submit_outputs(run)
        assert rejection.value.body["message"] == 'Runs in status "expired" do not accept tool outputs.'
        assert (chat.get_run(run).status, chat.get_run(run).required_action) == ("expired", None)
        assert [step.status for step in chat.list_steps(run)] == ["expired"]
        chat.assert_usable(backend)


@pytest.mark.parametrize(("parts", "expected_texts"), [([Text("Once upon")], ["Once upon"]), ([Reasoning()], [])])
def test_a_token_limit_ends_the_run_as_incomplete(chat, backend, parts, expected_texts):
    backend.reply(*parts, Incomplete())
    run = chat.stream_with_handler(create_recording_handler(chat.client), max_completion_tokens=256).get_final_run()
    assert (run.status, run.incomplete_details.reason) == ("incomplete", "max_completion_tokens")
    assert chat.get_transcript() == ["Hello?", *expected_texts]
    if expected_texts:
        assert (chat.get_newest_message().status, chat.get_newest_message().incomplete_details.reason) == (
            "incomplete",
            "max_tokens",
        )
    chat.assert_usable(backend)
    assert [request.body.get("max_output_tokens") for request in backend.requests] == [256, None]


def test_idle_stream_that_disconnects_ends_as_failed(chat, backend, monkeypatch):
    set_timeouts(monkeypatch, stream_keepalive=0.02)
    pause = Pause()
    unknown_events = Raw(
        b'event: keepalive\ndata: {"type":"keepalive"}\n\ndata: {"type":"response.new_thing.delta"}\n\n'
    )
    backend.reply(Text("Half", unknown_events, pause, " an", Cut(), " answer"))
    lines = []
    with chat.runs.with_streaming_response.create(chat.id, assistant_id=chat.assistant.id, stream=True) as response:
        for line in response.iter_lines():
            lines.append(line)
            if line.startswith(":") and pause.reached.is_set():
                pause.release()
    events = [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]
    assert events[-4:] == ["thread.message.incomplete", "thread.run.step.failed", "thread.run.failed", "done"]
    assert "dropped the connection" in chat.runs.list(chat.id).data[0].last_error.message
    assert chat.get_transcript() == ["Hello?", "Half an"]
    assert len(backend.requests) == 1
    chat.assert_usable(backend)


def test_closing_the_stream_does_not_cancel_the_run(chat, backend):
    pause = Pause()
    backend.reply(Text("One", pause, " two"))
    with chat.start_run(stream=True) as stream:
        run = read_events_until(stream, "thread.message.delta")[0].data
    pause.release()
    assert chat.wait_for_run(run).status == "completed"
    assert chat.get_transcript() == ["Hello?", "One two"]

    backend.reply(Text("Three", Pause(), " four"))
    stream = chat.start_run(stream=True)
    events = read_events_until(stream, "thread.message.delta")
    assert chat.cancel_run(events[0].data).status == "cancelling"
    assert get_event_names(stream) == ["run.cancelling", "message.incomplete", "run.step.cancelled", "run.cancelled"]
    assert backend.requests[1].disconnected.wait(10)
    assert get_text_deltas(events) == chat.get_transcript()[-1:] == ["Three"]
    assert chat.get_newest_message().incomplete_details.reason == "run_cancelled"


@pytest.mark.parametrize("thread_name", ["shim-run", "shim-heartbeat"])
def test_worker_that_cannot_start_fails_its_run_and_releases_its_resources(
    sync_chat, backend, monkeypatch, thread_name
):
    start = threading.Thread.start

    def start_unless_out_of_threads(thread):
        if thread.name == thread_name:
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(
            heartbeat, "_get_state", functools.cache(heartbeat._HeartbeatState)
        )  # As in a process with no run yet.
        patch.setattr(threading.Thread, "start", start_unless_out_of_threads)
        run = sync_chat.stream_run()[-1].data
        assert not heartbeat._list_workers()
    assert (run.status, sync_chat.get_run(run).status) == (
        "failed",
        "failed",
    ) and "RuntimeError" in run.last_error.message
    assert not client_refcount.defer_close(sync_chat.client._client)
    sync_chat.assert_usable(backend)


def test_a_sync_cancel_closes_the_connection_even_if_httpcore_hides_its_socket(sync_chat, backend, monkeypatch):
    monkeypatch.setattr(threads, "find_traced_socket", lambda: None)
    backend.reply(Text("Half", Pause()))
    stream = sync_chat.start_run(stream=True)
    sync_chat.cancel_run(read_events_until(stream, "thread.message.delta")[0].data)
    assert backend.requests[-1].disconnected.wait(10)
    assert get_event_names(stream)[-1] == "run.cancelled"
