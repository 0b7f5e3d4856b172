"""The drop-in clients are SDK instances, and change only Assistants requests."""

import asyncio
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import shim
from shim.sdk import openai_sdk
from shim.testing import Backend, Call, HttpError, Pause, Text
from tests.support.app import Chat, build_tool_outputs, get_text_deltas, wait_until
from tests.support.commands import run_python


def test_clients_are_real_sdk_instances(backend):
    for kind in ("OpenAI", "AsyncOpenAI"):
        original = getattr(openai, kind)(api_key="k")
        clients = [getattr(shim, kind)(api_key="k"), shim.wrap(original)]
        assert clients[1] is original is shim.wrap(original)
        for client in [*clients, *(client.with_options(timeout=3) for client in clients)]:
            assert isinstance(client, getattr(openai, kind))
            assert client.user_agent == getattr(openai, kind)(api_key="k").user_agent


def test_wrap_applies_to_existing_resources_and_to_no_other_client(backend):
    client = openai.OpenAI(base_url=backend.url, api_key="k")
    sibling, threads = client.copy(), client.beta.threads
    shim.wrap(client, tenant="t")
    thread = threads.create()
    assert client.with_options(max_retries=0).beta.threads.retrieve(thread.id).id == thread.id
    assert backend.requests == []
    with pytest.raises(openai.NotFoundError, match="Invalid URL"):
        sibling.beta.threads.create()
    with pytest.raises(TypeError, match="not str"):
        shim.wrap("sk-key")


def test_requests_to_other_endpoints_are_sent_unmodified(create_client, backend):
    for package in (openai, shim):
        client = create_client(package)
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
        with pytest.raises(openai.NotFoundError):
            client.get("/chatkit/threads", cast_to=object)
    sent_requests = [(request.method, request.path, request.headers, request.body) for request in backend.requests]
    assert len(sent_requests) == 4 and sent_requests[:2] == sent_requests[2:]


def test_raw_and_streaming_responses(chat, backend):
    raw = chat.client.beta.assistants.with_raw_response.retrieve(chat.assistant.id)
    assert (raw.status_code, raw.parse().id, raw.elapsed.seconds) == (200, chat.assistant.id, 0)
    assert raw.headers["x-request-id"]
    with chat.client.beta.threads.with_streaming_response.retrieve(chat.id) as response:
        assert json.loads(response.read())["id"] == chat.id

    backend.reply("One two")
    raw = chat.runs.with_raw_response.create(chat.id, assistant_id=chat.assistant.id, stream=True)
    events = list(chat.client._wrap(raw.parse()) if hasattr(chat.client, "loop") else raw.parse())
    assert get_text_deltas(events) == ["One", " two"]
    polled = chat.runs.with_raw_response.retrieve(events[0].data.id, thread_id=chat.id)
    assert int(polled.headers["openai-poll-after-ms"]) <= 50


def test_the_poll_and_stream_helpers(chat, backend):
    backend.default = lambda request: Call("get_weather") if request["input"][-1].get("role") else "It is sunny."
    threads, ids = chat.client.beta.threads, {"assistant_id": chat.assistant.id}
    thread = {"messages": [{"role": "user", "content": "Weather?"}]}

    for run in (chat.runs.create_and_poll(thread_id=chat.id, **ids), threads.create_and_run_poll(thread=thread, **ids)):
        done = chat.runs.submit_tool_outputs_and_poll(
            run_id=run.id, thread_id=run.thread_id, tool_outputs=build_tool_outputs(run)
        )
        assert done.status == "completed"

    with threads.create_and_run_stream(thread=thread, **ids) as stream:
        run = stream.get_final_run()
    with chat.runs.submit_tool_outputs_stream(
        run_id=run.id, thread_id=run.thread_id, tool_outputs=build_tool_outputs(run)
    ) as output_stream:
        assert list(output_stream.text_deltas) == ["It", " is", " sunny."]
        assert output_stream.get_final_messages()[0].content[0].text.value == "It is sunny."


def test_prebuilt_events_equal_those_that_the_sdk_parses(sync_chat, backend):
    """Skipping serialization in process must have no observable effect."""
    backend.reply("Hi there", Call("get_weather"))
    for event in sync_chat.stream_run():
        parsed = openai._models.construct_type(type_=openai.types.beta.AssistantStreamEvent, value=event.to_dict())
        assert (type(event), type(event.data), event.model_dump()) == (
            type(parsed),
            type(parsed.data),
            parsed.model_dump(),
        )


def test_the_users_http_client_and_headers_are_used(create_client, backend):
    request_paths = []

    def record_path(request):
        request_paths.append(request.url.path)

    async def record_path_async(request):
        record_path(request)

    http_class = openai.DefaultAsyncHttpxClient if create_client.is_async else openai.DefaultHttpxClient
    http = http_class(
        event_hooks={"request": [record_path_async if create_client.is_async else record_path]}, headers={"x-http": "1"}
    )
    client = create_client(
        http_client=http, organization="org-1", default_headers={"x-a": "2"}, default_query={"q": "3"}
    )
    backend.reply("Hi.")
    Chat(client.with_options(default_headers={"x-b": "4"})).run_and_wait(extra_headers={"x-c": "5"})
    (request,) = backend.requests
    expected = {"x-http": "1", "x-a": "2", "x-b": "4", "x-c": "5", "openai-organization": "org-1"}
    assert request.headers.items() >= {**expected, "authorization": "Bearer sk-first-key"}.items()
    assert (request_paths[-1], request.path, "openai-beta" in request.headers) == (
        "/v1/responses",
        "/v1/responses?q=3",
        False,
    )
    assert [probe.path for probe in backend.probes[:2]] == ["/v1/files?q=3&limit=1", "/v1/models?q=3"]
    assert backend.probes[1].headers.items() >= expected.items()


def test_a_mock_transport_works(backend):
    httpx = openai_sdk.get_httpx_module(openai.DefaultHttpxClient())
    done = {"output": [{"type": "message", "content": [{"type": "output_text", "text": "Mocked."}]}]}
    body = f"data: {json.dumps({'type': 'response.completed', 'response': done})}\n\n"
    http = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200, content=body)))
    assert get_text_deltas(Chat(shim.OpenAI(api_key="k", http_client=http)).stream_run()) == ["Mocked."]


@pytest.mark.parametrize("key", [None, "backend-key"])
def test_no_credential_is_sent_to_another_backend(create_client, backend, key):
    http_class = openai.DefaultAsyncHttpxClient if create_client.is_async else openai.DefaultHttpxClient
    http = http_class(auth=("user", "secret"), headers={"x-proxy": "secret"}, cookies={"session": "secret"})

    def sign_request(request):
        request.headers["x-signed"] = "secret"
        return asyncio.sleep(0) if create_client.is_async else None

    http.event_hooks["request"].append(sign_request)
    with Backend(lambda request: "Hi.") as other:
        options = {"api_key": "secret", "default_headers": {"x-key": "secret"}, "default_query": {"key": "secret"}}
        client = create_client(backend_url=other.url, backend_key=key, http_client=http, **options)
        assert Chat(client).run_and_wait().status == "completed"
    (request,) = other.requests
    assert "secret" not in f"{request.headers}{request.path}"
    assert request.headers.get("authorization") == (key and "Bearer backend-key")
    assert backend.requests == []


@pytest.mark.sqlite
def test_neither_keys_nor_text_reach_the_log_and_no_key_reaches_the_store(chat, backend, caplog, tmp_path):
    backend.reply(HttpError(500, "Choked on 'Hello?'"))
    backend.reply(HttpError(401, "Incorrect API key provided: sk-first-key"))
    with caplog.at_level(logging.DEBUG, "shim"):
        run = chat.run_and_wait()
    assert run.last_error.message.endswith("provided: [redacted]")
    assert caplog.records and "sk-first-key" not in caplog.text and "Hello?" not in caplog.text
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("store.db*"))
    assert b"Hello?" in stored and b"sk-first-key" not in stored


def test_closing_the_client_does_not_end_its_run(create_client, backend):
    pause = Pause()
    backend.reply(Text("One", pause, " two"))
    with create_client() as client:
        chat = Chat(client)
        run = chat.start_run()
        assert pause.reached.wait(10)
    assert client.is_closed()
    pause.release()
    chat.client = create_client()
    assert chat.wait_for_run(run).status == "completed"
    assert (chat.get_transcript()[-1], len(backend.requests)) == ("One two", 1)
    wait_until(lambda: client._client.is_closed)


def test_a_polled_run_outlives_the_event_loop_that_began_it(sync_chat, backend):
    pause = Pause()
    backend.reply(Text("One", pause, " two"))

    async def handle_web_request():
        async with shim.AsyncOpenAI(base_url=backend.url, api_key="sk-first-key") as client:
            return await client.beta.threads.runs.create(sync_chat.id, assistant_id=sync_chat.assistant.id)

    run = asyncio.run(handle_web_request())
    pause.release()
    assert sync_chat.wait_for_run(run).status == "completed"
    assert len(backend.requests) == 1


def test_a_sync_client_works_inside_a_running_loop(sync_chat, backend):
    async def run_notebook_cell():
        return get_text_deltas(sync_chat.stream_run())

    backend.reply("Hi.")
    assert asyncio.run(run_notebook_cell()) == ["Hi."]


def test_async_calls_do_not_wait_for_the_loops_default_executor(backend):
    async def main():
        busy = threading.Event()
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        threads = shim.AsyncOpenAI(base_url=backend.url, api_key="k").beta.threads
        await threads.create()  # The SDK itself uses that executor on its first call.
        job = asyncio.get_running_loop().run_in_executor(None, busy.wait, 20)
        await threads.create()
        busy.set()
        return await job

    assert asyncio.run(main())


def test_every_public_name_exists_and_importing_the_client_loads_no_store():
    assert [name for name in shim.__all__ if not getattr(shim, name)] == []
    assert run_python("-c", "import sys; from shim import OpenAI; print('sqlalchemy' in sys.modules)") == (0, "False\n")
