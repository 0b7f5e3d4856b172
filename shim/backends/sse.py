"""Parses the bytes of a server-sent event stream into JSON events."""

import io
import re
from collections.abc import AsyncIterator

from pydantic_core import from_json

from shim.model.errors import BackendError
from shim.model.objects import Json

MAX_EVENT_BYTES = 128 * 1024 * 1024
"""The maximum size of an event or a JSON response. A response's last event contains all its images, in base64."""

_SINGLE_FRAME_PATTERN = re.compile(rb"event: ?([\w.]+)\ndata: ?(\{.*)\n\n")
_STATUS_COMMENT_PREFIX = b":HTTP_STATUS/"


async def read_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[Json]:
    splitter = _FrameSplitter()
    buffer = splitter.buffer
    async for chunk in chunks:
        # Fast path: most chunks are exactly one simple frame, and the general parser would be a quarter of their cost.
        if not buffer and (match := _SINGLE_FRAME_PATTERN.fullmatch(chunk)):
            if event := _parse_event(match[1].decode(), match[2]):
                yield event
            continue
        for frame in splitter.split_chunk(chunk):
            if event := _parse_event(*_parse_frame(frame)):
                yield event


class _FrameSplitter:
    """Splits a stream at blank lines. The SDK's splitter has no size limit, and is quadratic in older versions."""

    def __init__(self) -> None:
        self.buffer = bytearray()
        self._ended_with_cr = False

    def split_chunk(self, chunk: bytes) -> list[bytes]:
        """Returns the frames that `chunk` completes, with line endings normalized to LF."""
        if not chunk:
            return []
        completes_crlf = self._ended_with_cr and chunk.startswith(b"\n")
        self._ended_with_cr = chunk.endswith(b"\r")
        if completes_crlf:
            chunk = chunk[1:]
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

        search_start = max(len(self.buffer) - 1, 0)
        self.buffer += chunk
        if len(self.buffer) > MAX_EVENT_BYTES:
            self.buffer.clear()  # The error's traceback would retain the buffer.
            raise BackendError(
                f"The backend sent an event that is over the limit of {MAX_EVENT_BYTES:,} bytes.",
                reason="answer_too_large",
            )
        end = self.buffer.rfind(b"\n\n", search_start)
        if end < 0:
            return []
        complete_frames = bytes(memoryview(self.buffer)[:end])
        del self.buffer[: end + 2]
        return complete_frames.split(b"\n\n")


def _parse_frame(frame: bytes) -> tuple[str | None, bytearray, str | None]:
    """Returns the event name and data of `frame`, and the HTTP status that Model Studio sends in a comment."""
    name, data, status = None, bytearray(), None
    for line in io.BytesIO(frame):
        if line.startswith(b"data:"):
            data += memoryview(line)[5:]
        elif line.startswith(b"event:"):
            name = line[6:].strip().decode(errors="replace")
        elif line.startswith(_STATUS_COMMENT_PREFIX):
            status = line.removeprefix(_STATUS_COMMENT_PREFIX).strip().decode(errors="replace")
    return name, data, status


def _parse_event(name: str | None, data: bytes | bytearray, status: str | None = None) -> Json | None:
    """Returns the event, with `name` as its default `type`, or None for a frame that contains no event."""
    try:
        event = from_json(data, cache_strings="keys")
    except ValueError as error:
        if data.lstrip()[:6] in (b"", b"[DONE]") or name in ("ping", "keepalive"):
            return None
        raise BackendError.from_connection_failure(
            f"The backend sent a truncated or malformed event ({error}).", "malformed_event"
        ) from None
    if type(event) is not dict:
        return None
    if name == "error":
        body = event.get("error") or event
        return {"type": "error", "error": {**body, "http_status": status} if status and type(body) is dict else body}
    if name != event.get("type") and name:
        if name.startswith("thread."):  # From a legacy service.
            return {"type": name, "data": event}
        event.setdefault("type", name)
    return event


def build_incomplete_stream_error(content_type: str | None = None) -> BackendError:
    """Returns the error for a response that ended without a terminal event."""
    if content_type and "event-stream" not in content_type:
        return BackendError(
            f"The backend responded with {content_type}, not with a stream of Responses events.", reason="not_a_stream"
        )
    return BackendError.from_connection_failure(
        "The backend's stream was truncated: it ended before the response was finished.", "stream_cut"
    )
