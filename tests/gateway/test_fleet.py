"""Several gateways on one store, and recovery after a gateway or the database stops."""

import os
import shlex
import subprocess
import time
import uuid

import openai
import pytest
import requests
import time_machine

from shim.engine.runner import heartbeat
from shim.gateway import asgi
from shim.testing import Call, Pause, Text
from tests.support.app import Chat, get_event_names, get_text_deltas, read_events_until, wait_until
from tests.support.gateway import BACKEND_KEY, GatewayProcess, create_openai_client
from tests.support.sql import execute_sql
from tests.support.timeouts import set_timeouts

POSTGRES_RESTART_COMMAND = os.environ.get("TEST_POSTGRES_RESTART")

pytestmark = pytest.mark.slow


def test_another_gateway_polls_submits_and_cancels_and_sigterm_drains(serve, backend):
    other = create_openai_client(serve())
    with GatewayProcess() as first:
        assert first.origin.startswith("http://127.0.0.1:")
        chat, polled, cancelled = (Chat(create_openai_client(first.origin)) for _ in range(3))
        backend.reply(Call("get_weather"))
        backend.reply("Sunny.")
        run = chat.start_run()
        chat.client, first_client = other, chat.client
        assert chat.wait_for_run(chat.submit_outputs(chat.wait_for_run(run))).status == "completed"

        backend.reply(Text("Half", Pause()))
        stream = cancelled.start_run(stream=True)
        other.beta.threads.runs.cancel(
            read_events_until(stream, "thread.message.delta")[0].data.id, thread_id=cancelled.id
        )
        assert get_event_names(stream)[-1] == "run.cancelled"

        pauses = [Pause(), Pause()]
        for pause in pauses:
            backend.reply(Text("One", pause, " two"))
        chat.client = first_client
        stream = chat.start_run(stream=True)
        read_events_until(stream, "thread.message.delta")
        background = polled.start_run()
        assert pauses[1].reached.wait(10)
        first.process.terminate()
        wait_until(lambda: "Shutting down" in first.read_log())
        pauses[0].release()
        assert get_text_deltas(stream) == [" two"]
        wait_until(lambda: "Waiting for application shutdown" in first.read_log())
        pauses[1].release()
        first.process.wait(20)
        assert (
            f"Run {background.id}: request" in first.read_log()
            and "One two" not in first.read_log()
            and BACKEND_KEY not in first.read_log()
        )
    polled.client = other
    assert (polled.get_run(background).status, polled.get_transcript()[-1]) == ("completed", "One two")


def test_another_gateway_recovers_a_run_after_sigkill_without_polling(serve, backend, monkeypatch):
    set_timeouts(monkeypatch, gateway_sweep=0.05)
    other, pause = create_openai_client(serve()), Pause()
    backend.reply(pause)
    backend.reply("Second try.")
    with GatewayProcess() as first:
        chat = Chat(create_openai_client(first.origin))
        run = chat.start_run()
        assert pause.reached.wait(10)
        first.process.kill()
    with time_machine.travel(time.time() + 30):
        wait_until(lambda: len(backend.requests) == 2)
        chat.client = other
        assert (chat.wait_for_run(run).status, chat.get_transcript()) == ("completed", ["Hello?", "Second try."])


def test_workers_share_their_metrics(backend):
    backend.default = lambda request: "Hi."
    with GatewayProcess("--workers", "2") as gateway:
        wait_until(lambda: gateway.read_log().count("startup complete") == 2, 60)
        assert [Chat(create_openai_client(gateway.origin)).run_and_wait().status for _ in range(10)] == [
            "completed"
        ] * 10
        text = requests.get(f"{gateway.origin}/metrics", headers={"api-key": BACKEND_KEY}).text
        assert 'shim_runs_total{outcome="completed",side="default"} 10.0' in text


@pytest.mark.skipif(
    not POSTGRES_RESTART_COMMAND, reason="TEST_POSTGRES_RESTART is not set to a command that restarts the database"
)
def test_a_database_restart_loses_nothing_and_needs_no_gateway_restart(serve, backend):
    origin, pause = serve(), Pause()
    chat, running = Chat(create_openai_client(origin)), Chat(create_openai_client(origin))
    backend.reply(Text("One", pause, " two"))
    stream = running.start_run(stream=True)
    read_events_until(stream, "thread.message.delta")

    acknowledged = []
    with subprocess.Popen(shlex.split(POSTGRES_RESTART_COMMAND)) as restart:
        while restart.poll() is None or len(acknowledged) < 5:
            try:
                acknowledged.append(chat.add_message("Kept?").id)
            except openai.InternalServerError as error:
                assert "cannot be used" in error.message
    assert restart.returncode == 0
    assert set(acknowledged) <= {message.id for message in chat.messages.list(chat.id, limit=100)}
    pause.release()
    assert get_event_names(stream)[-1] == "run.completed" and running.get_transcript()[-1] == "One two"
    assert requests.get(f"{origin}/readyz").status_code == 200


def test_sweeper_survives_exceptions_and_restarts_a_run_in_its_stored_dialect(
    serve, backend, dashscope, store_url, monkeypatch
):
    failures, recover_run = [RuntimeError("Unexpected."), KeyError("Again.")], asgi.recover_run

    def fail_then_recover_run(*arguments):
        if failures:
            raise failures.pop()
        recover_run(*arguments)

    monkeypatch.setattr(asgi, "recover_run", fail_then_recover_run)
    set_timeouts(monkeypatch, gateway_sweep=0.02)
    backend.reply(pause := Pause())
    backend.reply("Second try.")
    thread = dashscope.Threads.create(messages=[{"role": "user", "content": "Hi"}])
    dashscope.Runs.create(thread.id, assistant_id=dashscope.Assistants.create(model="m").id)
    assert pause.reached.wait(10)
    # Use an id in OpenAI's format, so that only the stored dialect identifies the run as DashScope's.
    ((id, document),) = execute_sql(store_url, "select id, doc from shim_runs")
    heartbeat.release_all_leases()
    execute_sql(store_url, "update shim_runs set id = 'run_a', doc = :doc", doc=document.replace(id, "run_a"))
    serve()
    wait_until(lambda: len(backend.requests) == 2)
    assert dashscope.Runs.wait("run_a", thread_id=thread.id).status == "completed"
    assert uuid.UUID(dashscope.Messages.list(thread.id).data[0].id.removeprefix("message_"))
