"""The heartbeat continues after an error, and a run is recovered when its worker's loop or HTTP client closes."""

import asyncio
import logging
import threading
import time

import openai
import pytest
import time_machine

import shim
from shim.engine.runner import heartbeat
from shim.model.errors import StoreError
from shim.sdk import pools
from shim.store import leases
from shim.testing import Call, HttpError, Pause, Text
from tests.support.app import (
    Chat,
    get_event_names,
    get_input_texts,
    read_events_until,
    simulate_other_process,
    wait_until,
)
from tests.support.network import httpx
from tests.support.timeouts import set_timeouts


@pytest.mark.parametrize(
    ("failure", "logged"),
    [(StoreError("It is down."), "Could not renew the leases"), (KeyError("a bug"), "error in the heartbeat")],
)
def test_stalled_run_expires_after_a_heartbeat_error(sync_chat, backend, monkeypatch, caplog, failure, logged):
    failures, select_valid_leases = [failure], leases.select_valid_leases

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return select_valid_leases(*arguments)

    backend.reply(Text("Half", Pause(10)))
    with caplog.at_level(logging.WARNING, "shim"):
        monkeypatch.setattr(leases, "select_valid_leases", fail_once)
        stream = sync_chat.start_run(stream=True)
        run = read_events_until(stream, "thread.message.delta")[0].data
        with time_machine.travel(run.expires_at + 2):
            assert get_event_names(stream)[-1] == "run.expired"
    assert logged in caplog.text


# The test closes the loop without `shutdown_asyncgens`, so asyncio discards the `aclose` call that it has scheduled.
@pytest.mark.filterwarnings("ignore:coroutine method 'aclose' .* was never awaited:RuntimeWarning")
def test_a_run_whose_loop_is_closed_with_its_tasks_pending_fails_without_waiting_for_its_lease(sync_chat, backend):
    backend.reply(Text("Half", Pause()))

    async def read_until_first_delta():
        runs = shim.AsyncOpenAI(base_url=backend.url, api_key="sk-first-key").beta.threads.runs
        stream = await runs.create(sync_chat.id, assistant_id=sync_chat.assistant.id, stream=True)
        run = (await anext(stream)).data
        while (await anext(stream)).event != "thread.message.delta":
            pass
        return run

    with time_machine.travel(time.time(), tick=False):  # No lease can expire.
        loop = asyncio.new_event_loop()
        # Otherwise its pending tasks are logged in a later test.
        loop.set_exception_handler(lambda loop, context: None)
        run = loop.run_until_complete(read_until_first_delta())
        loop.close()
        run = sync_chat.wait_for_run(run)
    assert run.status == "failed" and "process or event loop" in run.last_error.message
    assert sync_chat.get_transcript() == ["Hello?", "Half"]


@pytest.mark.parametrize(("ending", "status"), [("Hi.", "completed"), (HttpError(400), "failed")])
def test_run_continues_after_the_app_closes_the_http_client(create_client, backend, loop, ending, status):
    backend.reply(pause := Pause(), HttpError(500))
    backend.reply(ending)  # The retry is sent after the close.
    http = (httpx.AsyncClient if create_client.is_async else httpx.Client)()
    chat = Chat(create_client(http_client=http, max_retries=1))
    run = chat.start_run()
    assert pause.reached.wait(10)
    loop.run(http.aclose()) if create_client.is_async else http.close()
    assert not backend.requests[0].disconnected.is_set()
    pause.release()
    wait_until(lambda: not heartbeat.has_active_workers())
    chat.client = create_client()
    assert (chat.get_run(run).status, len(backend.requests), http.is_closed) == (status, 2, True)
    (pool,) = pools.partition_pools(http)
    wait_until(lambda: not any(copy.connections for copy in list(pool._partitions.values())))


def test_run_is_recovered_after_the_app_closes_an_unknown_transport(sync_client, backend, monkeypatch):
    monkeypatch.setattr(pools, "_POOL_STATE_ATTRIBUTES", ("_renamed",))
    pause = Pause()
    backend.reply(pause, HttpError(500))
    backend.reply("Second try.")
    http = openai.DefaultHttpxClient()
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="sk-first-key", http_client=http, max_retries=0))
    earlier_threads = set(threading.enumerate())
    run = chat.start_run()
    assert pause.reached.wait(10)
    http.close()
    pause.release()
    # Until the worker wakes, a new connection could reuse the descriptor that it is polling.
    wait_until(lambda: all(thread.name != "shim-run" for thread in set(threading.enumerate()) - earlier_threads))
    chat.client = sync_client
    assert (chat.wait_for_run(run).status, chat.get_transcript()) == ("completed", ["Hello?", "Second try."])


def test_second_turn_restarts_with_its_tool_outputs(sync_chat, backend, monkeypatch):
    set_timeouts(monkeypatch, lease_renewal=1000)
    pause = Pause()
    backend.reply("Let me look.", Call("get_weather"))
    backend.reply(pause)
    backend.reply("Sunny.")
    run = sync_chat.submit_outputs(sync_chat.run_and_wait())
    assert pause.reached.wait(10)
    with time_machine.travel(time.time() + 30), simulate_other_process():
        assert sync_chat.wait_for_run(run).status == "completed"
    assert sync_chat.get_transcript() == ["Hello?", "Let me look.", "Sunny."]
    assert get_input_texts(backend.requests[2]) == ["Hello?", "Let me look.", "function_call", "function_call_output"]
