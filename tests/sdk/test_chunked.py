"""Chunked bodies, from a server whose every write the test controls."""

import asyncio
import socket
import ssl
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import h11
import pytest
import trustme

from shim.runtime.event_loop import LoopRuntime
from shim.runtime.threads import ThreadRuntime
from tests.support.network import httpx

RESPONSE_HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"


def encode_chunks(*payloads):
    return b"".join(b"%x\r\n%s\r\n" % (len(payload), payload) for payload in payloads)


class ConnectionPair:
    """Both ends of one connection."""

    def __init__(self, runtime, listener, scheme):
        self.runtime = runtime
        self.listener = listener
        self.url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
        self.server = None

    def start_response(self, timeout=20, extra_data=b""):
        """Starts a response and reads its first chunk. A later response must reuse the same connection."""

        def respond():
            self.server = self.server or self.listener.accept()[0]
            self.server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.server.settimeout(20)
            self.server.recv(65536)
            self.send(RESPONSE_HEAD + encode_chunks(b"first") + extra_data)

        request = self.runtime.http.build_request("GET", self.url, timeout=timeout)
        with ThreadPoolExecutor() as pool:
            pool.submit(respond)
            self.response = self.runtime.run_coroutine(self.runtime.send_request(self.runtime.http, request))
        self.chunks = self.runtime.iter_chunks(self.response)
        assert self.read(5) == b"first"

    def send(self, data):
        self.server.sendall(data)

    def read(self, count=None):
        """Reads `count` bytes, or the rest of the body if `count` is None."""

        async def read_chunks():
            data = b""
            while len(data) != count and (chunk := await anext(self.chunks, None)) is not None:
                data += chunk
            return data

        return self.runtime.run_coroutine(read_chunks())

    def close_response(self):
        self.runtime.run_coroutine(self.runtime.close(self.response))


@pytest.fixture(params=["sync-http", "sync-https", "async-http", "async-https"])
def connection(request):
    kind, scheme = request.param.split("-")
    if kind == "sync":
        runtime = ThreadRuntime(httpx.Client(verify=False))
    else:
        runtime = LoopRuntime(httpx.AsyncClient(verify=False), request.getfixturevalue("loop").loop)
    listener = socket.create_server(("127.0.0.1", 0))
    if scheme == "https":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
        listener = context.wrap_socket(listener, server_side=True)
    with listener:
        wire = ConnectionPair(runtime, listener, scheme)
        yield wire
        wire.server.close()
        wire.close_response()
        runtime.run_coroutine(runtime.close(runtime.http))


def test_complete_chunks_bypass_h11(connection, monkeypatch):
    """Fails if a new httpx or httpcore version disables the fast path."""
    connection.start_response(extra_data=encode_chunks(b"one"))
    connection.send(encode_chunks(b"two"))
    with monkeypatch.context() as patch:
        patch.delattr(h11.Connection, "next_event")
        assert connection.read(6) == b"onetwo"


@pytest.mark.parametrize("comes_with_head", [False, True])
def test_any_read_boundary_delays_no_bytes_and_connection_is_reused(connection, comes_with_head):
    segments = [
        (b"3\r\n", b"one"),
        (b"\r\nA\r\n", b"\r\n1\r\nx\r\n\r\n"),  # Text that looks like chunks.
        (b"\r\n2\r\n", b"\r\n"),
        (b"\r\n3;name=value\r\n", b"two"),
        (b"\r\n005\r\n", LAST_CHUNK),
        (b"\r\n4\r\n", b"last"),
        (b"\r\n0\r\ntrailer: 1\r\n\r\n", b""),
    ]
    body = b"".join(framing + text for framing, text in segments)
    is_text = [flag for framing, text in segments for flag in [False] * len(framing) + [True] * len(text)]
    text = b"".join(text for _, text in segments)
    for split_index in range(1, len(body)):
        connection.start_response(extra_data=body[:split_index] if comes_with_head else b"")
        sent = sum(is_text[:split_index])
        if not comes_with_head:
            connection.send(body[:split_index])
        assert connection.read(sent) == text[:sent]
        connection.send(body[split_index:])
        assert connection.read() == text[sent:]
        connection.close_response()


def test_chunks_that_are_larger_than_a_read_arrive_whole(connection):
    payloads = [b"a", b"b" * 200_000, b"c", b"d" * 2_000_000, b"e"]
    connection.start_response()
    with ThreadPoolExecutor() as pool:
        pool.submit(connection.send, encode_chunks(*payloads) + LAST_CHUNK)
        assert connection.read() == b"".join(payloads)


@pytest.mark.parametrize("last", [b"", b"5\r\nha", b"nonsense\r\n", b"-1\r\n\r\n", b"1\r\ntoo long\r\n"])
def test_truncated_or_malformed_body_raises_a_transport_error(connection, last):
    connection.start_response()
    connection.send(encode_chunks(b"one") + last)
    assert connection.read(3) == b"one"
    connection.server.shutdown(socket.SHUT_WR)
    with pytest.raises(httpx.TransportError):
        connection.read()


def test_connection_reset_raises_a_transport_error(connection):
    connection.start_response()
    connection.server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.server.close()
    with pytest.raises(httpx.TransportError):
        connection.read()


def test_stall_between_chunks_raises_a_read_timeout(connection):
    connection.start_response(timeout=httpx.Timeout(20, read=0.5))
    with pytest.raises(httpx.ReadTimeout):
        connection.read()


@pytest.mark.parametrize("connection", ["async-http", "async-https"], indirect=True)
def test_a_reader_that_blocks_the_loop_does_not_cause_a_timeout(connection):
    async def block_during_a_read():
        read_task = asyncio.ensure_future(anext(connection.chunks))
        await asyncio.sleep(0)
        connection.send(encode_chunks(b"one"))
        time.sleep(0.7)
        return await read_task

    connection.start_response(timeout=httpx.Timeout(20, read=0.5))
    assert connection.runtime.run_coroutine(block_during_a_read()) == b"one"
    connection.send(encode_chunks(b"two") + LAST_CHUNK)
    assert connection.read() == b"two"


def test_app_defined_stream_wrapper_receives_every_chunk(connection):
    recorded = []

    class RecordingStream(httpx.SyncByteStream, httpx.AsyncByteStream):
        def __init__(self, stream):
            self._stream = stream
            self.close, self.aclose = getattr(stream, "close", None), getattr(stream, "aclose", None)

        def __iter__(self):
            return (recorded.append(chunk) or chunk for chunk in self._stream)

        def __aiter__(self):
            return (recorded.append(chunk) or chunk async for chunk in self._stream)

    def wrap_stream(response):
        response.stream = RecordingStream(response.stream)

    async def wrap_stream_async(response):
        wrap_stream(response)

    connection.runtime.http.event_hooks = {
        "response": [wrap_stream if isinstance(connection.runtime, ThreadRuntime) else wrap_stream_async]
    }
    connection.start_response()
    connection.send(encode_chunks(b"one") + LAST_CHUNK)
    assert (connection.read(), recorded) == (b"one", [b"first", b"one"])
