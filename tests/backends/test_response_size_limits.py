"""An unbounded response is aborted at a size limit, and is not retried."""

import itertools
import json

import pytest

from shim.backends import client as backend_client
from shim.backends import sse
from shim.backends.client import BackendClient
from shim.backends.endpoints import Endpoint
from shim.model.errors import BackendError
from shim.runtime.base import as_async_iterator, run_without_loop
from shim.runtime.threads import ThreadRuntime, get_shared_http_client
from shim.testing import HttpError, Pause, Raw

MAX_BYTES = 100_000


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", MAX_BYTES)
    monkeypatch.setattr(backend_client, "_MAX_ERROR_BYTES", MAX_BYTES)


def parse_events(chunks):
    async def collect_events():
        return [event async for event in sse.read_events(as_async_iterator(chunks))]

    return run_without_loop(collect_events())


@pytest.mark.parametrize("fragment", [b"x", b"x\r\ndata: "], ids=["line", "frame"])
def test_oversized_event_fails_the_run(sync_chat, backend, small_limits, fragment):
    backend.reply(Raw(b"data: " + fragment * MAX_BYTES), Pause())
    assert (
        sync_chat.run_and_wait().last_error.message
        == "The backend sent an event that is over the limit of 100,000 bytes."
    )
    (request,) = backend.requests
    assert request.disconnected.wait(10)


def test_oversized_error_body_fails_the_run(sync_chat, backend, small_limits):
    backend.reply(HttpError(503, "x" * 2 * MAX_BYTES))
    message = sync_chat.run_and_wait().last_error.message
    assert message.startswith("The backend returned HTTP 503") and message.endswith("over the limit of 100,000 bytes.")
    assert len(backend.requests) == 1


def test_oversized_json_response_is_rejected(backend, small_limits):
    backend.on("GET", "/v1/models", lambda request: [Raw(b"[" * 2 * MAX_BYTES), Pause()])
    with pytest.raises(BackendError, match="over the limit of 100,000 bytes"):
        run_without_loop(
            BackendClient(Endpoint(backend.url, {}), ThreadRuntime(get_shared_http_client())).request_json(
                "GET", "models"
            )
        )
    (request,) = backend.requests
    assert request.disconnected.wait(10)


def test_the_limit_is_on_each_event_and_not_on_the_stream(small_limits):
    chunks = [b'data: {"n":1', *itertools.repeat(b'}\n\ndata: {"n":1' + b" " * 1000, 200), b"}\n\n"]
    assert parse_events(chunks) == [{"n": 1}] * 201


def test_an_event_with_a_large_image_arrives_whole():
    event = {"type": "response.output_item.done", "result": "A" * 20_000_000}
    body = f"data: {json.dumps(event)}\n\n".encode()
    assert parse_events(body[start : start + 4096] for start in range(0, len(body), 4096)) == [event]


@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n", b"\r"])
def test_every_line_ending_is_parsed_at_any_chunk_boundary(line_ending):
    body = b': hello\n\nid: 1\nevent: a\ndata: {"n":\ndata: 1}\n\n\ndata:{"type":"b"}\n\ndata: [DONE]\n\n'.replace(
        b"\n", line_ending
    )
    for split_index in range(len(body)):
        assert parse_events([body[:split_index], b"", body[split_index:]]) == [{"type": "a", "n": 1}, {"type": "b"}]
