"""One client across forks and event loops, and with fewer connections than runs."""

import asyncio
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import time_machine

import shim
from shim.sdk import pools
from shim.testing import Pause, Text
from tests.support.app import PENDING_STATUSES, Chat, get_input_texts, get_text_deltas, wait_until
from tests.support.commands import run_python
from tests.support.network import httpx, record_client_ports
from tests.support.tools import CODE_INTERPRETER_TOOLS, build_text_with_file_citations

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork")
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


class WrappingTransport(httpx.BaseTransport):
    """A transport that wraps another, like those for retries and tracing."""

    def __init__(self):
        self.inner = httpx.HTTPTransport()

    def handle_request(self, request):
        return self.inner.handle_request(request)


async def ignore_request(request):
    pass


ASYNC_HTTP_CLIENT_FACTORIES = {
    "default": lambda: None,
    "custom": httpx.AsyncClient,
    "hooked": lambda: httpx.AsyncClient(event_hooks={"request": [ignore_request]}),
}


@pytest.fixture(autouse=True)
def default_responses(backend):
    backend.default = lambda body: "Hi."
    backend.on("GET", "/v1/models", lambda request: {"object": "list", "data": []})


def run_in_child_process(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


async def stream_deltas(client, assistant_id):
    thread = {"messages": [{"role": "user", "content": "Hello?"}]}
    stream = await client.beta.threads.create_and_run(assistant_id=assistant_id, thread=thread, stream=True)
    return get_text_deltas([event async for event in stream])


@needs_fork
@pytest.mark.parametrize("kind", ["default", "wrapping", "wrapped after the fork"])
def test_forked_child_opens_a_new_connection_and_leaves_the_parents_open(backend, kind):
    ports = record_client_ports(backend)
    package = openai if kind == "wrapped after the fork" else shim
    http = httpx.Client(transport=WrappingTransport()) if kind == "wrapping" else None
    client = package.OpenAI(base_url=backend.url, api_key="k", http_client=http, max_retries=0)
    client.models.list()

    def run_child():
        with shim.wrap(client):
            client.models.list()
            assert get_text_deltas(Chat(client).stream_run()) == ["Hi."]

    run_in_child_process(run_child)
    assert len(ports) == 2
    client.models.list()
    assert len(ports) == 2


@needs_fork
@pytest.mark.parametrize("package", [shim, openai])
def test_forked_child_of_an_async_app_opens_a_new_connection(sync_chat, backend, loop, package):
    ports = record_client_ports(backend)
    client = package.AsyncOpenAI(base_url=backend.url, api_key="sk-first-key", max_retries=0)
    loop.run(client.get("/models", cast_to=object))

    async def run_child():
        async with shim.wrap(client):
            assert await stream_deltas(client, sync_chat.assistant.id) == ["Hi."]

    run_in_child_process(lambda: asyncio.run(run_child()))
    loop.run(client.get("/models", cast_to=object))
    assert len(ports) == 2
    loop.run(client.close())


@pytest.mark.parametrize("kind", ["default", "hooked"])
def test_one_client_streams_on_successive_loops_in_several_threads(sync_chat, backend, kind):
    client = shim.AsyncOpenAI(
        base_url=backend.url, api_key="sk-first-key", http_client=ASYNC_HTTP_CLIENT_FACTORIES[kind](), max_retries=0
    )

    async def handle_web_request():
        await client.models.list()
        return await stream_deltas(client, sync_chat.assistant.id)

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda _: asyncio.run(handle_web_request()), range(4))) == [["Hi."]] * 4
    (pool,) = pools.partition_pools(client._client)
    assert [connection for partition in pool._partitions.values() for connection in partition.connections] == []


@pytest.mark.parametrize("kind", ASYNC_HTTP_CLIENT_FACTORIES)
def test_a_polled_run_outlives_its_loop_with_one_request(sync_chat, backend, kind):
    client = shim.AsyncOpenAI(
        base_url=backend.url, api_key="sk-first-key", http_client=ASYNC_HTTP_CLIENT_FACTORIES[kind]()
    )
    runs, pause = client.beta.threads.runs, Pause()
    backend.reply(Text("One", pause, " two"))
    if kind == "hooked":  # Only its use on a second loop shows that the hook does not need the first.
        asyncio.run(client.beta.threads.retrieve(sync_chat.id))
    run = asyncio.run(runs.create(sync_chat.id, assistant_id=sync_chat.assistant.id))
    assert pause.reached.wait(10)
    pause.release()
    wait_until(lambda: asyncio.run(runs.retrieve(run.id, thread_id=sync_chat.id)).status not in PENDING_STATUSES)
    assert (sync_chat.get_transcript()[-1], len(backend.requests)) == ("One two", 1)


def test_the_hooks_of_an_app_with_one_loop_run_on_that_loop(sync_chat, backend, loop):
    loops = []

    async def record_loop(request):
        loops.append(asyncio.get_running_loop())

    http = httpx.AsyncClient(event_hooks={"request": [record_loop]})
    runs = shim.AsyncOpenAI(base_url=backend.url, api_key="sk-first-key", http_client=http).beta.threads.runs
    sync_chat.wait_for_run(loop.run(runs.create(sync_chat.id, assistant_id=sync_chat.assistant.id)))
    assert set(loops) == {loop.loop}


@pytest.mark.slow
def test_the_background_loop_can_finish_a_run_while_the_process_exits(sync_chat, backend):
    program = f"""
import asyncio, atexit, openai, shim, time
from shim.engine.runner import heartbeat
client = shim.AsyncOpenAI(base_url="{backend.url}", api_key="sk-first-key", http_client=openai.DefaultAsyncHttpxClient())
asyncio.run(client.beta.threads.runs.create("{sync_chat.id}", assistant_id="{sync_chat.assistant.id}"))

@atexit.register
def wait():
    while heartbeat.has_active_workers():
        time.sleep(0.01)
"""
    backend.reply(Text("One", Pause(0.5), " two"))
    assert run_python("-W", "ignore", "-c", program) == (0, "")
    assert (sync_chat.get_transcript()[-1], len(backend.requests)) == ("One two", 1)


@pytest.fixture
def single_connection_client(create_client):
    """A client with one connection and a pool timeout of zero."""
    http = (httpx.AsyncClient if create_client.is_async else httpx.Client)(limits=httpx.Limits(max_connections=1))
    return create_client(http_client=http, timeout=httpx.Timeout(10, pool=0), max_retries=0)


def count_queued_requests(client):
    (pool,) = pools.partition_pools(client._client if isinstance(client, openai.OpenAI) else client.target._client)
    return sum(request.is_queued() for partition in list(pool._partitions.values()) for request in partition._requests)


def test_runs_wait_for_a_connection_until_they_are_cancelled_or_expire(single_connection_client, backend):
    first, cancelled, expired, waiting = (Chat(single_connection_client, question) for question in "1234")
    pause = Pause()
    backend.reply(Text("One", pause, " two"))
    first_run = first.start_run()
    assert pause.reached.wait(10)
    with time_machine.travel(time.time() - 300):  # So that it expires before the others.
        expired_run = expired.start_run()
    cancelled_run, waiting_run = cancelled.start_run(), waiting.start_run()
    wait_until(lambda: count_queued_requests(single_connection_client) == 3)

    cancelled.cancel_run(cancelled_run)
    wait_until(lambda: count_queued_requests(single_connection_client) == 2)
    assert cancelled.wait_for_run(cancelled_run).status == "cancelled"
    with time_machine.travel(expired_run.expires_at + 1):
        wait_until(lambda: count_queued_requests(single_connection_client) == 1)
        assert expired.wait_for_run(expired_run).status == "expired"
        pause.release()
        wait_until(lambda: len(backend.requests) == 2)
        assert [first.wait_for_run(first_run).status, waiting.wait_for_run(waiting_run).status] == ["completed"] * 2
    assert [get_input_texts(request) for request in backend.requests] == [["1"], ["4"]]


def test_file_download_during_a_response_does_not_deadlock(single_connection_client, backend, hosted_tools):
    hosted_tools.downloads = {"out.csv": b"a,b", "chart.png": b"png"}
    backend.default = lambda request: hosted_tools.build_code_reply(request, build_text_with_file_citations())
    chat = Chat(single_connection_client, tools=CODE_INTERPRETER_TOOLS)
    assert chat.run_and_wait().status == "completed"
    (annotation,) = (item for item in chat.get_newest_message().content[0].text.annotations if item.type == "file_path")
    assert single_connection_client.files.content(annotation.file_path.file_id).content == b"a,b"


def test_unrecognized_pool_is_used_unpartitioned(create_client, monkeypatch):
    monkeypatch.setattr(pools, "_POOL_STATE_ATTRIBUTES", ("_renamed",))
    assert Chat(create_client()).run_and_wait().status == "completed"
