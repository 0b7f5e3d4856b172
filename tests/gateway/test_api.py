"""The gateway, called by unpatched SDKs."""

import asyncio
import base64
import http.client
import json
import socket
import ssl
import threading
from urllib.parse import urlsplit

import dashscope
import openai
import pytest
import requests
import trustme

import shim
from shim.engine.runner import heartbeat
from shim.gateway import asgi
from shim.runtime.event_loop import LoopRuntime
from shim.store.database import Database
from shim.testing import Backend, Call, Cut, HttpError, Item, Pause, Raw, Text
from tests.support.app import Chat, get_event_names, get_text_deltas, read_events_until, wait_until
from tests.support.commands import run_shim_command
from tests.support.dashscope_app import DashScopeChat, join_tool_deltas
from tests.support.gateway import BACKEND_KEY, create_openai_client
from tests.support.hosted import PNG
from tests.support.legacy_service import LegacyService
from tests.support.response_events import build_reply_with_usage
from tests.support.rollout import reply_with_message_count, run_turn, set_flag
from tests.support.timeouts import set_timeouts

AUTH_HEADERS = {"authorization": f"Bearer {BACKEND_KEY}"}


@pytest.mark.parametrize("kind", ["openai", "azure"])
def test_a_tool_round_streamed_and_polled_with_no_store_call_on_the_loop(serve, backend, monkeypatch, kind):
    threads, begin = set(), Database._run_transaction
    monkeypatch.setattr(
        Database, "_run_transaction", lambda *a, **k: threads.add(threading.current_thread().name) or begin(*a, **k)
    )
    origin = serve()
    azure = openai.AzureOpenAI(
        azure_endpoint=origin, azure_deployment="d", api_key=BACKEND_KEY, api_version="2024-05-01-preview"
    )
    chat = Chat(azure if kind == "azure" else create_openai_client(origin))
    pause = Pause()
    backend.reply(Call("get_weather"))
    backend.reply(Text("It is", pause, " sunny\0."))
    stream = chat.submit_outputs(chat.run_and_wait(extra_headers={"openai-beta": "assistants=v1"}), stream=True)
    assert get_text_deltas(read_events_until(stream, "thread.message.delta")) == ["It is"]
    pause.release()
    assert get_event_names(stream)[-1] == "run.completed" and chat.get_transcript()[-1] == "It is sunny\0."
    assert {name.partition("_")[0] for name in threads} <= {"shim-calls", "shim-store", "shim-heartbeat"}


def test_the_dashscope_sdk_needs_only_the_base_url(serve, backend, monkeypatch):
    monkeypatch.setattr(dashscope, "api_key", BACKEND_KEY)
    monkeypatch.setattr(dashscope, "base_http_api_url", f"{serve()}/api/v1")
    backend.reply(Call("text_to_image", {"prompt": "猫"}))
    backend.reply(Item({"type": "image_generation_call", "result": base64.b64encode(PNG).decode()}))
    backend.reply("好")
    chat = DashScopeChat(dashscope, "画猫", "text_to_image")
    url = json.loads(join_tool_deltas(chat.stream_run(), "text_to_image")[1])["output"]["results"][0]["url"]
    assert url.startswith(dashscope.base_http_api_url.removesuffix("/api/v1"))
    assert (requests.get(url).content, chat.get_newest_text()) == (PNG, "好")
    assert requests.get(url.replace(".png", "x.png")).status_code == 404
    assert dashscope.Threads.create(api_key="wrong").status_code == 401

    backend.on("POST", "/api/v1/services/.+", lambda request: {"output": {"text": "直通"}})
    assert dashscope.Generation.call(model="m", prompt="你好").output.text == "直通"


def test_generated_files_are_served(serve, backend, hosted_tools):
    backend.default = lambda request: hosted_tools.build_code_reply(request, chart=True)
    chat = Chat(create_openai_client(serve()), tools=[{"type": "code_interpreter"}])
    chat.run_and_wait()
    assert chat.client.files.content(chat.get_newest_message().content[0].image_file.file_id).content == PNG


def test_a_rollout_works_through_the_gateway(serve, backend, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    legacy_service, backend.default = LegacyService(backend), reply_with_message_count
    set_flag(0)
    chat = Chat(create_openai_client(serve()), question=None)
    response_texts = [set_flag(percent) or run_turn(chat) for percent in (0, 100, 0)]
    assert (
        response_texts == ["old saw 1", "new saw 3", "old saw 5"]
        and legacy_service.get_transcript(chat.id) == chat.get_transcript()
    )


@pytest.mark.slow
def test_proxied_run_is_counted_if_the_client_disconnects_at_its_end(serve, backend, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    backend.default, is_queued, operation = reply_with_message_count, threading.Event(), LoopRuntime.run_in_request_pool
    LegacyService(backend)
    set_flag(0)

    async def wait_for_a_thread_once(self, *arguments):
        if not is_queued.is_set():
            is_queued.set()
            await asyncio.Event().wait()
        return await operation(self, *arguments)

    monkeypatch.setattr(LoopRuntime, "run_in_request_pool", wait_for_a_thread_once)
    with Chat(create_openai_client(serve())).start_run(stream=True):
        assert is_queued.wait(20)
    wait_until(lambda: [row["runs"] for row in json.loads(run_shim_command("status", "--json")[1])["breakdown"]] == [1])


@pytest.mark.parametrize(
    "headers", [{}, {"authorization": "Bearer "}, {"authorization": f"Basic {BACKEND_KEY}"}, {"api-key": "é"}]
)
def test_every_path_except_health_checks_requires_the_key(serve, backend, headers):
    origin = serve()
    paths = [
        "/v1/assistants",
        "/openai/assistants",
        "/api/v1/assistants",
        "/v1/models",
        "/metrics",
        "/",
        "/healthz",
        "/readyz",
    ]
    assert [requests.get(origin + path, headers=headers).status_code for path in paths] == [401] * 6 + [200] * 2
    assert backend.requests == []


def test_gateway_does_not_start_without_a_key(monkeypatch):
    monkeypatch.delenv("SHIM_BACKEND_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", "for another host")
    status, output = run_shim_command("serve")
    assert status == 1 and "requires an API key" in output


def test_other_paths_stream_to_the_backend_and_to_no_other_host(serve, backend):
    origin, pause = serve(), Pause()
    backend.on("POST", "/v1/chat/completions", lambda request: [Raw(b"data: 1\n\n"), pause, Raw(b"data: 2\n\n"), Cut()])
    with shim.testing.Backend() as other:
        other_host = urlsplit(other.url).netloc
        headers = {**AUTH_HEADERS, "host": other_host, "x-forwarded-host": other_host, "cookie": "a=b"}
        response = requests.post(f"{origin}/v1/chat/completions?a=%2F", headers=headers, json={"a": 1}, stream=True)
        chunks = response.iter_content(None)
        assert next(chunks) == b"data: 1\n\n"
        pause.release()
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            list(chunks)
        for target in (
            f"//{other_host}/v1/models",
            f"/v1//{other_host}/x",
            "/v1/../props",
            "/v1/%2e%2e/props",
            "/props",
        ):
            connection = http.client.HTTPConnection(urlsplit(origin).netloc)
            connection.request("GET", target, headers=AUTH_HEADERS)
            assert connection.getresponse().status == 404
            connection.close()
    (forwarded,) = backend.requests
    assert (forwarded.path, forwarded.body, "cookie" in forwarded.headers, other.requests) == (
        "/v1/chat/completions?a=%2F",
        {"a": 1},
        False,
        [],
    )


def test_requests_over_size_and_run_limits_are_rejected(serve, backend):
    origin = serve({"max_body_bytes": 2000, "max_upload_bytes": 4000, "max_runs": 2})

    def post_for_status(path, body):
        return requests.post(origin + path, headers=AUTH_HEADERS, data=body).status_code

    assert post_for_status("/v1/threads", b" " * 2001) == post_for_status("/v1/threads", iter([b" " * 2001])) == 413
    assert (
        post_for_status("/v1/files", b" " * 4001),
        post_for_status("/v1/threads", b"[" * 1000),
        post_for_status("/v1/threads", b"\xff"),
    ) == (
        413,
        400,
        400,
    )

    backend.default = lambda request: Text("Half", Pause())
    polled, streamed, third = (Chat(create_openai_client(origin)) for _ in range(3))
    run = polled.start_run()
    with streamed.start_run(stream=True) as stream:
        read_events_until(stream, "thread.message.delta")
        with pytest.raises(openai.RateLimitError, match="2 runs are active") as raised:
            third.start_run()
    assert raised.value.response.headers["retry-after"] == "1"
    with pytest.raises(openai.RateLimitError):  # An abandoned run still counts.
        third.start_run()
    polled.wait_for_run(polled.cancel_run(run))
    wait_until(lambda: heartbeat.count_runs_without_stream("") == 1)
    assert third.start_run().status == "queued"


@pytest.mark.slow
def test_keepalives_prevent_a_client_read_timeout(serve, backend, monkeypatch):
    set_timeouts(monkeypatch, stream_keepalive=0.05)
    backend.reply(Text("One", Pause(1.5), " two"))
    assert get_text_deltas(Chat(create_openai_client(serve())).stream_run(timeout=1)) == ["One", " two"]


@pytest.mark.parametrize("reader_behavior", ["reads", "never reads"])
def test_slow_reader_loses_its_stream_but_its_run_completes(serve, backend, monkeypatch, reader_behavior):
    monkeypatch.setattr(asgi, "MAX_QUEUED_EVENTS", 50)
    set_timeouts(monkeypatch, stalled_reader=60 if reader_behavior == "reads" else 0.1)
    origin = serve({"max_runs": 1})
    chat = Chat(create_openai_client(origin))
    backend.reply(Text(*["x" * 20_000] * 400))
    body = json.dumps({"assistant_id": chat.assistant.id, "stream": True})
    with socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect(("127.0.0.1", urlsplit(origin).port))
        head = f"POST /v1/threads/{chat.id}/runs HTTP/1.1\r\nhost: x\r\napi-key: {BACKEND_KEY}\r\nconnection: close\r\n"
        reader.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
        assert chat.wait_for_run(wait_until(lambda: chat.runs.list(chat.id).data)[0]).status == "completed"
        if reader_behavior == "reads":
            received = reader.makefile("rb").read()
            assert b"read too slowly" in received and b"thread.run.completed" not in received
        # The run limit is released, so the error is about the missing assistant (400) and not the limit (429).
        wait_until(lambda: requests.post(f"{origin}/v1/threads/runs", headers=AUTH_HEADERS, json={}).status_code == 400)
    assert len(chat.get_transcript()[-1]) == 8_000_000


def test_metrics_count_runs_retries_and_tokens(serve, backend):
    origin = serve()

    def read_metrics():
        lines = requests.get(f"{origin}/metrics", headers=AUTH_HEADERS).text.splitlines()
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}

    before = read_metrics()
    backend.reply(HttpError(429, headers={"retry-after-ms": "1"}))
    backend.reply(build_reply_with_usage(10, 6, 2, 1))
    backend.reply(HttpError(401))
    chat = Chat(create_openai_client(origin))
    assert [chat.run_and_wait().status, chat.run_and_wait().status] == ["completed", "failed"]
    increases = {name: value - before.get(name, 0) for name, value in read_metrics().items()}
    expected = {
        'shim_runs_total{outcome="completed",side="default"}': 1,
        'shim_runs_total{outcome="failed",side="default"}': 1,
        'shim_tokens_total{kind="output",side="default"}': 2,
        'shim_cached_tokens_total{side="default"}': 6,
        'shim_reasoning_tokens_total{side="default"}': 1,
        'shim_first_token_seconds_count{side="default"}': 1,
        "shim_retries_total": 1,
    }
    assert {name: increases[name] for name in expected} == expected


def test_readiness_depends_on_the_store(serve, tmp_path):
    (tmp_path / "directory").touch()
    origin = serve(store=f"sqlite:///{tmp_path}/directory/store.db")
    assert [requests.get(origin + path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
    (tmp_path / "directory").unlink()
    assert requests.get(f"{origin}/readyz").status_code == 200


def test_the_backend_is_reached_through_a_proxy(serve, backend, monkeypatch):
    backend.on("GET", ".*/v1/models", lambda request: {"data": [{"id": request.path}]})
    with Backend() as stopped_backend:
        client = create_openai_client(serve(backend_url=stopped_backend.url))
    monkeypatch.setenv("http_proxy", backend.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "localhost")
    assert client.models.list().data[0].id == f"{stopped_backend.url}/models"


@pytest.mark.parametrize("is_trusted", [True, False])
def test_the_backends_certificate_is_checked(serve, backend, monkeypatch, tmp_path, is_trusted):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    backend._server.socket = context.wrap_socket(backend._server.socket, server_side=True)
    (authority if is_trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    backend.reply("Hello.")
    run = Chat(create_openai_client(serve(backend_url=backend.url.replace("http", "https")))).run_and_wait()
    assert ("completed" if is_trusted else "certificate verify failed") in f"{run.status} {run.last_error}"


@pytest.mark.parametrize(("fault", "cause"), [(Pause(30), "stalled"), (Cut(), "dropped the connection")])
def test_backend_stall_or_disconnect_is_reported_in_last_error(serve, backend, fault, cause):
    backend.reply(Text("Half", fault))
    chat = Chat(create_openai_client(serve(stall_timeout=0.5)))
    assert cause in chat.run_and_wait().last_error.message
    assert chat.get_transcript()[-1] == "Half"
