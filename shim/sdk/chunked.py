"""A fast path for reading a chunked HTTP/1.1 body, in which each output token is a separate chunk.

httpx, httpcore and h11 account for about a quarter of the per-token cost. While h11 is at a chunk boundary, complete
chunks can be read directly from the connection, and the remaining bytes are still a valid body. h11 receives everything
else: partial chunks, the last chunk, end of file and malformed data. So only h11 validates the response, and the
connection returns to its pool as usual.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from typing import Any

from shim.sdk.http import HttpxResponse
from shim.sdk.openai_sdk import get_httpx_module

_READ_BYTES = 64 * 1024
_MAX_TICK_SECONDS = 5.0
_CHUNK_SIZE_PATTERN = re.compile(rb"([1-9a-fA-F][0-9a-fA-F]{0,4})\r\n")

_STREAM_LAYERS = (
    (("BoundSyncStream", "BoundAsyncStream"), "_stream"),
    (("ResponseStream", "AsyncResponseStream"), "_httpcore_stream"),
    (("PoolByteStream",), "_stream"),
    (("HTTP11ConnectionByteStream",), "_connection"),
)
"""The stream classes between a response and its connection, each with the attribute that references the next."""


def read_chunks_directly(response: HttpxResponse, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Returns an iterator over the same bytes as `chunks`, which iterates over `response.stream`."""
    if not (parser := _find_h11_connection(response)):
        return chunks
    network_stream: Any = response.extensions.get("network_stream")
    if _has_httpx_class(network_stream, "SyncStream"):
        # `SyncStream.read` resets the socket timeout on each call, which yields the GIL to the run's reader.
        return _read_chunks(response, chunks, parser, network_stream.get_extra_info("socket").recv, is_blocking=True)
    if _has_httpx_class(network_stream, "AnyIOStream") and hasattr(network_stream, "_stream"):
        timeout = response.request.extensions.get("timeout", {}).get("read")
        return _read_chunks(response, chunks, parser, _TimedStream(network_stream, timeout).receive, is_blocking=False)
    return chunks


def _find_h11_connection(response: HttpxResponse) -> Any:
    """Returns the h11 connection, or None if library internals differ or an app-defined layer must see the bytes."""
    if response.headers.get("transfer-encoding") != "chunked":
        return None
    layer = response.stream
    for names, attribute in _STREAM_LAYERS:
        if not _has_httpx_class(layer, *names):
            return None
        layer = getattr(layer, attribute, None)
    parser = getattr(layer, "_h11_state", None)
    return parser if hasattr(getattr(parser, "_receive_buffer", None), "maybe_extract_at_most") else None


async def _read_chunks(
    response: HttpxResponse,
    chunks: AsyncIterator[bytes],
    parser: Any,
    receive: Callable[[int], Any],
    *,
    is_blocking: bool,
) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        yield chunk
        buffered, has_ended = parser.trailing_data
        if has_ended or not buffered.startswith(b"\r\n"):  # h11 buffers a chunk's CRLF until the next read.
            continue
        parser._receive_buffer.maybe_extract_at_most(len(buffered))
        parser.receive_data(b"\r\n")
        data, offset = buffered, 2
        while data:
            while size_match := _CHUNK_SIZE_PATTERN.match(data, offset):
                start = size_match.end()
                end = start + int(size_match[1], 16)
                if data[end : end + 2] != b"\r\n":
                    break
                yield data[start:end]
                offset = end + 2
            if offset < len(data):
                break
            try:
                data, offset = receive(_READ_BYTES) if is_blocking else await receive(_READ_BYTES), 0
            except TimeoutError as error:
                raise get_httpx_module(response).ReadTimeout(str(error)) from error
            except OSError as error:
                raise get_httpx_module(response).ReadError(str(error)) from error
        parser.receive_data(data[offset:])  # Empty data signals end of file to h11.


class _TimedStream:
    """An async connection whose reads share one timer. httpcore's per-read timer is a fifth of the per-token cost.

    Idle time is counted in ticks, so a timeout can fire 10% late, and an app that blocks the loop does not trigger one.
    """

    def __init__(self, network_stream: Any, timeout: float | None) -> None:
        self._network_stream = network_stream
        self._timeout = timeout or 0
        self._tick_seconds = min(self._timeout / 10, _MAX_TICK_SECONDS)
        self._tick_count: int | None = None
        """The number of ticks that the current read has waited, or None between reads."""
        self._timer: asyncio.TimerHandle | None = None
        self._close_task: asyncio.Task[None] | None = None

    async def receive(self, size: int) -> bytes:
        """Reads up to `size` bytes, with the end-of-file and error behaviour of `socket.recv`."""
        self._tick_count = 0
        if self._timeout and not self._timer:
            self._set_timer()
        try:
            data: bytes = await self._network_stream._stream.receive(size)
            return data
        except Exception as error:
            if self._close_task:
                raise TimeoutError from None
            if type(error).__name__ == "EndOfStream":
                return b""
            raise OSError(str(error)) from error
        finally:
            self._tick_count = None

    def _set_timer(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._handle_tick)

    def _handle_tick(self) -> None:
        if self._tick_count is None:
            self._timer = None
        elif self._tick_count * self._tick_seconds < self._timeout:
            self._tick_count += 1
            self._set_timer()
        else:  # Closing ends the read. A cancellation would be indistinguishable from the run's cancellation.
            self._close_task = asyncio.create_task(self._network_stream.aclose())


def _has_httpx_class(value: object, *class_names: str) -> bool:
    return type(value).__name__ in class_names and type(value).__module__.startswith(("httpx", "httpcore"))
