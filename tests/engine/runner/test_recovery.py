"""Several processes on one store, and the recovery of a run whose process exits or is killed."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time

import openai
import pytest
import time_machine

import shim
from shim.engine.runner import heartbeat
from shim.testing import Backend, Pause, Text
from tests.support.app import Chat, get_event_names, read_events_until, simulate_other_process, wait_until
from tests.support.timeouts import set_timeouts

SCRIPT_PREFIX = """
import asyncio, sys, time, openai, shim
from shim.engine.runner import heartbeat
heartbeat.TICK_INTERVAL_SECONDS = heartbeat.RENEWAL_INTERVAL_SECONDS = 0.05
url, thread_id, assistant_id, kind = sys.argv[1:]
def start(stream):
    options = dict(thread_id=thread_id, assistant_id=assistant_id, stream=stream)
    if kind == "sync":
        return shim.OpenAI(base_url=url, api_key="sk-first-key").beta.threads.runs.create(**options)
    async def main():
        client = shim.AsyncOpenAI(base_url=url, api_key="sk-first-key", http_client=openai.DefaultAsyncHttpxClient())
        await client.beta.threads.runs.create(**options)
        await asyncio.sleep(60)
    asyncio.run(main())
"""

pytestmark = pytest.mark.slow


@pytest.fixture
def spawn_process(backend):
    processes = []

    def start_process(chat, code, kind="sync"):
        command = [
            sys.executable,
            "-c",
            SCRIPT_PREFIX + textwrap.dedent(code),
            backend.url,
            chat.id,
            chat.assistant.id,
            kind,
        ]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


def get_latest_run(chat):
    return chat.runs.list(chat.id, limit=1).data[0]


def advance_clock_past_lease():
    return time_machine.travel(time.time() + 30)


def test_killed_worker_with_delivered_text_fails_the_run_and_saves_the_text(
    chat, backend, spawn_process, create_client
):
    pause = Pause()
    backend.reply(Text("Half", pause))
    process = spawn_process(chat, "start(True); time.sleep(60)", "async" if create_client.is_async else "sync")
    assert pause.reached.wait(60)
    database = chat.client._shim.database

    def read_partial_output():
        with database.transaction(write=False) as connection:
            return connection.exec_driver_sql("select draft from shim_runs").scalar() or ""

    # The heartbeat can save the text before the worker commits the message. Until that commit, nothing is delivered.
    wait_until(lambda: "Half" in read_partial_output() and chat.get_newest_message().role == "assistant")
    process.kill()
    process.wait()
    assert get_latest_run(chat).status == "in_progress"
    with advance_clock_past_lease():
        run = get_latest_run(chat)
        assert run.status == "failed" and "process or event loop" in run.last_error.message
        assert (chat.get_transcript()[-1], chat.get_newest_message().incomplete_details.reason) == (
            "Half",
            "run_failed",
        )
        chat.assert_usable(backend)


def test_a_killed_worker_that_had_delivered_nothing_is_replaced(chat, backend, spawn_process, create_client):
    backend.reply(Text("Lost", Pause()))
    backend.reply("Second try.")
    process = spawn_process(chat, "start(False); time.sleep(60)", "async" if create_client.is_async else "sync")
    wait_until(lambda: chat.get_newest_message().role == "assistant", 60)
    process.kill()
    process.wait()
    with advance_clock_past_lease():
        run = chat.wait_for_run(get_latest_run(chat))
    assert (run.status, chat.get_transcript(), len(chat.list_steps(run))) == ("completed", ["Hello?", "Second try."], 1)


def test_ctrl_c_releases_the_lease_immediately(sync_chat, backend, spawn_process):
    pause = Pause()
    backend.reply(pause)
    backend.reply("Second try.")
    process = spawn_process(sync_chat, "start(False); input(); raise KeyboardInterrupt")
    assert pause.reached.wait(60)
    process.communicate("\n")
    with time_machine.travel(time.time(), tick=False):  # No lease can expire.
        assert sync_chat.wait_for_run(get_latest_run(sync_chat)).status == "completed"


def test_another_process_cannot_start_a_second_run_but_can_cancel(sync_chat, backend, spawn_process):
    pause = Pause()
    backend.reply(Text("Half", pause))
    process = spawn_process(sync_chat, "print([event.event for event in start(True)][-1])")
    assert pause.reached.wait(60)
    with pytest.raises(openai.BadRequestError, match="already has an active run"):
        sync_chat.start_run()
    sync_chat.cancel_run(get_latest_run(sync_chat))
    assert process.communicate()[0] == "thread.run.cancelled\n"
    assert backend.requests[0].disconnected.wait(10)


def test_lease_is_renewed_while_the_stream_is_idle(chat, backend, monkeypatch):
    set_timeouts(monkeypatch, lease_renewal=0.05, lease=1.0)
    backend.reply(Text("One", Pause(1.5), " two"))
    assert chat.run_and_wait().status == "completed"
    assert len(backend.requests) == 1


def test_worker_writes_nothing_after_its_run_is_recovered(sync_chat, backend, monkeypatch):
    set_timeouts(monkeypatch, lease_renewal=1000)
    pause = Pause()
    backend.reply(Text("Half", pause, " more"))
    stream = sync_chat.start_run(stream=True)
    run = read_events_until(stream, "thread.message.delta")[0].data
    with advance_clock_past_lease(), simulate_other_process():
        assert sync_chat.get_run(run).status == "failed"
    pause.release()
    assert get_event_names(stream)[-1] == "run.failed"
    assert (sync_chat.get_run(run).status, sync_chat.get_newest_message().status) == ("failed", "incomplete")


@pytest.mark.parametrize(("delivered", "status"), [(True, "failed"), (False, "completed")])
def test_run_fails_or_restarts_when_its_event_loop_closes(sync_chat, backend, delivered, status):
    pause = Pause()
    backend.reply(Text("Half", pause) if delivered else pause)
    backend.reply("Second try.")

    async def main():
        client = shim.AsyncOpenAI(base_url=backend.url, api_key="sk-first-key")
        async for event in await client.beta.threads.runs.create(
            sync_chat.id, assistant_id=sync_chat.assistant.id, stream=True
        ):
            if event.event == ("thread.message.delta" if delivered else "thread.run.in_progress"):
                return await asyncio.to_thread(pause.reached.wait, 10)
        return None

    assert asyncio.run(main())
    assert sync_chat.wait_for_run(get_latest_run(sync_chat)).status == status
    assert sync_chat.get_transcript()[-1] == ("Half" if delivered else "Second try.")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_share_a_store_that_was_open_before_the_fork(sync_client, backend):
    backend.default = lambda request: "Hi."
    shared_chat, child_chats = Chat(sync_client), [Chat(sync_client) for _ in range(3)]

    def run_child(number):
        for count in range(10):
            shared_chat.add_message(f"{number}-{count}")
        assert child_chats[number].run_and_wait().status == "completed"

    children = [multiprocessing.get_context("fork").Process(target=run_child, args=(number,)) for number in range(3)]
    for child in children:
        child.start()
    shared_chat.add_message("parent")
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert sorted(shared_chat.get_transcript()) == sorted(
        ["Hello?", "parent", *(f"{n}-{c}" for n in range(3) for c in range(10))]
    )
    assert [chat.get_transcript() for chat in child_chats] == [["Hello?", "Hi."]] * 3


def test_lease_is_renewed_while_a_stream_reader_blocks_the_loop(sync_chat, backend, monkeypatch):
    set_timeouts(monkeypatch, lease_renewal=0.05, lease=1.0)
    pause = Pause()
    backend.reply(Text("One", pause, " two"))

    async def main():
        runs = shim.AsyncOpenAI(base_url=backend.url, api_key="sk-first-key").beta.threads.runs
        async for event in await runs.create(sync_chat.id, assistant_id=sync_chat.assistant.id, stream=True):
            if event.event == "thread.message.delta" and not pause.released.is_set():
                time.sleep(1.5)
                get_latest_run(sync_chat)
                pause.release()
        return event.data.status

    assert asyncio.run(main()) == "completed"


@pytest.mark.parametrize(
    "code",
    [
        "start(False)",
        "start(True); sys.exit(3)",
        "runs = shim.AsyncOpenAI(base_url=url, api_key='sk-first-key', http_client=openai.DefaultAsyncHttpxClient())"
        ".beta.threads.runs; asyncio.run(runs.create(thread_id, assistant_id=assistant_id))",
        "with openai.DefaultHttpxClient() as http: shim.OpenAI(base_url=url, api_key='sk-first-key', http_client=http)"
        ".beta.threads.runs.create(thread_id, assistant_id=assistant_id)",
        """
        async def main():
            async with openai.DefaultAsyncHttpxClient() as http:
                client = shim.AsyncOpenAI(base_url=url, api_key="sk-first-key", http_client=http)
                await client.beta.threads.runs.create(thread_id, assistant_id=assistant_id)
        asyncio.run(main())
        """,
        """
        import multiprocessing
        def job():
            start(False)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(job)
            pool.close()
            pool.join()
        """,
        """
        from multiprocessing import get_context, util
        def child():
            util.Finalize(None, start, [False], exitpriority=0)
            shim.OpenAI(base_url=url, api_key="sk-first-key").beta.threads.retrieve(thread_id)
        (process := get_context("fork").Process(target=child)).start()
        process.join()
        """,
        "import multiprocessing as m; (p := m.get_context('fork').Process(target=start, args=[False])).start(); p.join()",
    ],
)
def test_a_process_that_exits_finishes_its_turn_first(sync_chat, backend, spawn_process, code):
    backend.reply(Text("One", Pause(0.2), " two"))
    spawn_process(sync_chat, code).communicate()
    assert (get_latest_run(sync_chat).status, sync_chat.get_transcript()[-1], len(backend.requests)) == (
        "completed",
        "One two",
        1,
    )


def test_ctrl_c_ends_the_wait_for_a_turn(sync_chat, backend, spawn_process):
    backend.reply(Text("Half", Pause()))
    logging_setup = (
        "import logging; logging.basicConfig(stream=sys.stdout); heartbeat._EXIT_WARNING_DELAY_SECONDS = 0\n"
    )
    process = spawn_process(
        sync_chat, logging_setup + "next(event for event in start(True) if event.event.endswith('delta'))"
    )
    assert "Ctrl-C skips this" in process.stdout.readline()
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert (get_latest_run(sync_chat).status, sync_chat.get_transcript()[-1]) == ("failed", "Half")


@pytest.mark.parametrize("code", ["main()", "try: main()\nexcept KeyboardInterrupt: raise RuntimeError('Stopped')"])
def test_shutdown_on_ctrl_c_does_not_wait_for_runs(sync_chat, backend, spawn_process, code):
    backend.reply(pause := Pause())
    main = "def main(): start(False); print(flush=True); time.sleep(60)\n"
    process = spawn_process(sync_chat, main + code)
    assert process.stdout.readline() and pause.reached.wait(60)
    process.send_signal(signal.SIGINT)
    assert backend.requests[0].disconnected.wait(20)
    process.wait()
    backend.reply("Second try.")
    with time_machine.travel(time.time(), tick=False):  # No lease can expire.
        assert sync_chat.wait_for_run(get_latest_run(sync_chat)).status == "completed"


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="Python 3.12 starts no thread during atexit")
@pytest.mark.parametrize(
    ("before", "handler"),
    [
        ("pass", "runs().create(**ids)"),
        ("runs().list(ids['thread_id'])", "runs().create(**ids)"),
        ("runs().list(ids['thread_id']); raise KeyboardInterrupt", "runs().create_and_poll(**ids)"),
        ("asyncio.run(warm_up())", "asyncio.run(async_runs.create(**ids))"),
        ("asyncio.run(warm_up())", "asyncio.run(read_stream())"),
    ],
)
def test_a_run_that_an_exit_handler_starts_is_finished(sync_chat, backend, before, handler):
    program = f"""if True:
        import asyncio, atexit
        atexit.register(lambda: {handler})  # Runs after shim's own handler.
        import openai, shim
        options = dict(base_url="{backend.url}", api_key="sk-first-key")
        ids = dict(thread_id="{sync_chat.id}", assistant_id="{sync_chat.assistant.id}")
        def runs():
            return shim.OpenAI(**options).beta.threads.runs
        async def warm_up():  # The SDK's first call needs a thread pool, which an exiting process rejects.
            global async_runs
            async_runs = shim.AsyncOpenAI(**options, http_client=openai.DefaultAsyncHttpxClient()).beta.threads.runs
            await async_runs.list(ids["thread_id"])
        async def read_stream():
            async for event in await async_runs.create(**ids, stream=True):
                pass
        {before}
    """
    backend.reply(Text("One", Pause(0.2), " two"))
    subprocess.run([sys.executable, "-c", program], timeout=60)
    assert (get_latest_run(sync_chat).status, sync_chat.get_transcript()[-1], len(backend.requests)) == (
        "completed",
        "One two",
        1,
    )


def abort_worker(chat, backend):
    """Stops the worker of the chat's run after its request has reached the backend."""
    wait_until(lambda: backend.requests and not backend.requests[-1].disconnected.is_set())
    (worker,) = (candidate for candidate in heartbeat._list_workers() if candidate.run.thread_id == chat.id)
    worker.release_lease()
    worker.runtime.interrupt()
    assert backend.requests[-1].disconnected.wait(10)


def test_after_two_restarts_a_run_fails_and_names_the_gateway(sync_chat, backend):
    backend.default = lambda request: Pause()
    run = sync_chat.start_run()
    for _ in range(3):
        assert sync_chat.get_run(run).status == "in_progress"
        abort_worker(sync_chat, backend)
    run = sync_chat.get_run(run)
    assert (run.status, len(backend.requests)) == ("failed", 3) and "use the gateway" in run.last_error.message
    sync_chat.assert_usable(backend)


@pytest.mark.parametrize("change", ["backend removed", "backend URL changed"])
def test_orphaned_run_does_not_restart_on_a_different_backend(create_client, backend, change):
    with Backend(lambda request: Pause()) as original_backend:
        settings = {"backends": {"next": {"url": original_backend.url}}, "rollout": {"from": "default", "to": "next"}}
        chat = Chat(create_client(**settings))
        run = chat.start_run()
        abort_worker(chat, original_backend)
    chat.client = (
        create_client()
        if "removed" in change
        else create_client(**{**settings, "backends": {"next": {"url": backend.url}}})
    )
    run = chat.get_run(run)
    assert (run.status, backend.requests) == ("failed", []) and "Its backend, " in run.last_error.message
    chat.assert_usable(backend)


def test_clock_jump_does_not_expire_a_lease_in_the_same_process(chat, backend, monkeypatch):
    set_timeouts(monkeypatch, lease_renewal=1000)
    backend.reply(Text("One", pause := Pause(), " two"))
    stream = chat.start_run(stream=True)
    run = read_events_until(stream, "thread.message.delta")[0].data
    with time_machine.travel(time.time() + 30):
        assert chat.get_run(run).status == "in_progress"
    pause.release()
    assert get_event_names(stream)[-1] == "run.completed"


def test_run_completes_when_its_poller_blocks_the_event_loop(sync_chat, backend, monkeypatch):
    set_timeouts(monkeypatch, lease_renewal=0.05, lease=0.3)
    backend.default = lambda request: "Hi."

    async def main():
        http = openai.DefaultAsyncHttpxClient(auth=("keeps the run", "on this loop"))
        runs = shim.AsyncOpenAI(base_url=backend.url, api_key="sk-first-key", http_client=http).beta.threads.runs
        return sync_chat.wait_for_run(await runs.create(sync_chat.id, assistant_id=sync_chat.assistant.id))

    assert (asyncio.run(main()).status, sync_chat.get_transcript()) == ("completed", ["Hello?", "Hi."])


@pytest.mark.parametrize("poller", ["on the loop", "on a thread"])
def test_run_is_not_restarted_after_its_blocked_loop_resumes(sync_chat, backend, monkeypatch, poller):
    set_timeouts(monkeypatch, lease_renewal=0.05, lease=0.3)
    backend.reply(pause := Pause(), "Late.")

    def has_lease_expired():
        with sync_chat.client._shim.database.transaction(write=False) as connection:
            return connection.exec_driver_sql("select lease_until from shim_runs").scalar() < time.time() - 0.5

    async def main():
        http = openai.DefaultAsyncHttpxClient(auth=("keeps the run", "on this loop"))
        runs = shim.AsyncOpenAI(base_url=backend.url, api_key="sk-first-key", http_client=http).beta.threads.runs
        run = await runs.create(sync_chat.id, assistant_id=sync_chat.assistant.id)
        assert await asyncio.to_thread(pause.reached.wait, 10)
        wait_until(has_lease_expired)
        set_timeouts(monkeypatch, lease_renewal=1000)  # The poll comes before the next renewal.
        set_timeouts(monkeypatch, lease=0.5)
        if poller == "on the loop":
            await runs.retrieve(run.id, thread_id=sync_chat.id)
        else:
            await asyncio.sleep(0)
            await asyncio.to_thread(sync_chat.get_run, run)
        set_timeouts(monkeypatch, lease=20)
        pause.release()
        return await runs.poll(run.id, thread_id=sync_chat.id, poll_interval_ms=10)

    assert (asyncio.run(main()).status, sync_chat.get_transcript()[-1], len(backend.requests)) == (
        "completed",
        "Late.",
        1,
    )
