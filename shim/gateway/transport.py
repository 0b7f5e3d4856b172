"""The gateway's HTTP I/O with its clients, and the limits on it.

Responses are written to the ASGI connection chunk by chunk, unbuffered. `read_body` limits the size of a request body,
and `RunLimiter` the number of a tenant's active runs.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from starlette.requests import Request
from starlette.types import Receive, Send

from shim.engine.runner import heartbeat
from shim.model.errors import InvalidRequestError
from shim.runtime.base import HttpResponse, StreamingBody

STALLED_READER_TIMEOUT_SECONDS = 60.0


async def send_response(response: HttpResponse, receive: Receive, send: Send) -> None:
    headers = response.headers
    if isinstance(response.body, bytes):
        headers = {**headers, "content-length": str(len(response.body))}
    encoded_headers = [(name.encode("latin-1"), value.encode("latin-1", "replace")) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": response.status, "headers": encoded_headers})
    if isinstance(response.body, bytes):
        await send({"type": "http.response.body", "body": response.body})
        return
    try:
        await _StreamWriter(response.body, send).send_body(receive)
    finally:
        await response.body.aclose()


class _StreamWriter:
    """Writes one streamed body to an ASGI connection."""

    def __init__(self, body: StreamingBody, send: Send) -> None:
        self._body = body
        self._send = send
        self._pending_chunk: bytes | None = None

    async def _write_chunks(self) -> None:
        async for chunk in self._body:
            self._pending_chunk = chunk
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
            self._pending_chunk = None
        await self._send({"type": "http.response.body"})

    async def send_body(self, receive: Receive) -> None:
        """Sends until the body ends, the client disconnects, or one chunk is pending at two consecutive checks.

        A timeout on every write would be too expensive.
        """

        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        write_task, disconnect_task = tasks = (
            asyncio.create_task(self._write_chunks()),
            asyncio.create_task(wait_for_disconnect()),
        )
        try:
            previous_chunk = None
            while not (
                write_task.done()
                or disconnect_task.done()
                or (previous_chunk and previous_chunk is self._pending_chunk)
            ):
                previous_chunk = self._pending_chunk
                await asyncio.wait(tasks, timeout=STALLED_READER_TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if write_task.done():
                write_task.result()  # Propagate a backend's disconnect, so that this response is aborted too.
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


MAX_QUEUED_EVENTS = 20_000
"""The maximum backlog of a stream's queue. A slower client loses its stream, but the run continues."""


def iter_limited_body(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    """Returns an iterator over the body of `request`.

    Raises InvalidRequestError (413) as soon as it exceeds `max_bytes`.
    """
    size_error = InvalidRequestError(
        f"The request body is over the limit of {max_bytes:,} bytes.", code="body_too_large", status=413
    )
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise size_error

    async def iter_chunks() -> AsyncIterator[bytes]:
        size = 0
        async for chunk in request.stream():
            if (size := size + len(chunk)) > max_bytes:
                raise size_error
            yield chunk

    return iter_chunks()


async def read_body(request: Request, max_bytes: int) -> bytes:
    return b"".join([chunk async for chunk in iter_limited_body(request, max_bytes)])


class RunLimiter:
    """Limits the number of each tenant's active runs in this process.

    A run counts from its request to the end of its stream, or for as long as it executes without an open stream.
    """

    def __init__(self) -> None:
        self._request_counts: Counter[str] = Counter()

    @contextmanager
    def acquire(self, tenant: str, max_runs: int) -> Iterator[None]:
        if self._request_counts[tenant] + heartbeat.count_runs_without_stream(tenant) >= max_runs:
            message = f"Rate limit is exceeded: {max_runs} runs are active. Try again in 1 seconds."
            raise InvalidRequestError(message, code="rate_limit_exceeded", status=429)
        self._request_counts[tenant] += 1
        try:
            yield
        finally:
            self._request_counts[tenant] -= 1
