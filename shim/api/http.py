"""Transport-independent HTTP types, so that every entry point calls the same routes.

`Routes` dispatches a `Request` and returns a `RouteResult`. `MultipartForm` parses an upload incrementally. `SseBody`
and `FileBody` are the streamed response bodies.
"""

import re
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import parse_qsl, unquote

from pydantic_core import from_json, to_json

from shim.dialects.base import Dialect, check_value_count
from shim.engine.context import CallContext
from shim.engine.files import vector_stores
from shim.engine.operations import assistants, threads
from shim.model.errors import InvalidRequestError
from shim.model.events import Event
from shim.model.objects import Json
from shim.runtime.base import EventQueue, LoopQueue, StreamingBody, ThreadQueue, run_in_pool

_MAX_FORM_PARTS = 20
_MAX_FORM_TEXT_BYTES = 65_536
"""The limit on the total size of a form's headers and fields, excluding the file."""
_CHUNK_BYTES = 256 * 1024


class MultipartForm:
    """An unread multipart form. `fields` and `filename` are populated as `iter_file_content` is consumed."""

    def __init__(self, content_type: str, body: Iterable[bytes]) -> None:
        self.fields: dict[str, str] = {}
        self.filename: str | None = None
        self._content_type = content_type
        self._body = body
        self._part_name = ""
        self._header_name, self._text = bytearray(), bytearray()
        self._file_chunks: list[bytes] = []
        self._part_count = self._text_bytes = 0
        self._has_ended = False

    def iter_file_content(self) -> Iterator[bytes]:
        """Yields the bytes of the part named `file`.

        Raises InvalidRequestError if the form is malformed or truncated.
        """
        from python_multipart import MultipartParser  # Most processes never upload.

        if not (boundary := _parse_header_options(self._content_type).get("boundary")):
            raise InvalidRequestError("An upload must be sent as multipart/form-data.")
        try:
            parser = MultipartParser(
                boundary,
                {
                    "on_part_begin": self._begin_part,
                    "on_header_field": lambda data, start, end: self._append_text(self._header_name, data[start:end]),
                    "on_header_value": lambda data, start, end: self._append_text(self._text, data[start:end]),
                    "on_header_end": self._end_header,
                    "on_part_data": self._add_data,
                    "on_part_end": self._end_part,
                    "on_end": self._end_form,
                },
            )
            for chunk in self._body:
                for start in range(0, len(chunk), _CHUNK_BYTES):  # A file passed as `bytes` arrives as one chunk.
                    parser.write(chunk[start : start + _CHUNK_BYTES])
                    yield b"".join(self._file_chunks)
                    self._file_chunks.clear()
        except ValueError:
            raise InvalidRequestError("We could not parse the form in the body of your request.") from None
        if not self._has_ended:
            raise InvalidRequestError("The form in the body of your request is truncated: expected a closing boundary.")

    def find_field(self, name: str) -> str | None:
        """Reads the form up to the field `name` and returns its value, or None. File content is discarded."""
        for _ in self.iter_file_content():
            if name in self.fields:
                break
        return self.fields.get(name)

    def _begin_part(self) -> None:
        self._part_name, self._part_count = "", self._part_count + 1
        if self._part_count > _MAX_FORM_PARTS:
            raise InvalidRequestError(f"The form has more than {_MAX_FORM_PARTS} parts.")

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            options = _parse_header_options(bytes(self._text))
            self._part_name = options.get("name", "")
            if self._part_name == "file":
                if self.filename is not None:
                    raise InvalidRequestError("Expected one 'file' part in the form, but got several.", param="file")
                self.filename = options.get("filename") or "upload"
        self._header_name.clear()
        self._text.clear()

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        if self._part_name == "file":
            self._file_chunks.append(data[start:end])
        else:
            self._append_text(self._text, data[start:end])

    def _end_part(self) -> None:
        if self._part_name != "file":
            self.fields[self._part_name] = self._text.decode(errors="replace")
        self._text.clear()

    def _end_form(self) -> None:
        self._has_ended = True

    def _append_text(self, buffer: bytearray, data: bytes) -> None:
        self._text_bytes += len(data)
        if self._text_bytes > _MAX_FORM_TEXT_BYTES:
            raise InvalidRequestError(f"The form's fields are over the limit of {_MAX_FORM_TEXT_BYTES:,} bytes.")
        buffer += data


def _parse_header_options(header: str | bytes) -> dict[str, str]:
    from python_multipart.multipart import parse_options_header

    _, options = parse_options_header(header)
    return {name.decode("latin-1"): value.decode(errors="replace") for name, value in options.items()}


def generate_request_id() -> str:
    return str(uuid.uuid4())


@dataclass(frozen=True)
class Request:
    """An Assistants API request from any entry point."""

    method: str
    path: str
    """The path relative to the base URL, still percent-encoded."""
    raw_query: str
    content: bytes
    id: str = field(default_factory=generate_request_id)
    form: MultipartForm | None = None
    """The body of an upload, which is streamed into the store. `content` is then empty."""

    @cached_property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.raw_query))

    def json(self) -> object:
        return parse_json(self.content)


def parse_json(content: bytes) -> object:
    check_value_count(content)
    try:
        return from_json(content or b"{}", allow_inf_nan=False) or {}
    except ValueError as error:
        raise InvalidRequestError(f"We could not parse the JSON body of your request: {error}.") from None


@dataclass(frozen=True)
class RouteResult:
    """A route's response. `body` is JSON, encoded bytes, a run's event queue, or another streamed body."""

    body: Json | bytes | EventQueue | StreamingBody
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


Handler = Callable[..., Json | EventQueue | RouteResult]
"""An endpoint's function. It takes the call context, the request and the ids in the path."""


class Routes:
    """A dialect's route table. Calling it returns a decorator that registers a handler; `{}` matches an id."""

    def __init__(self) -> None:
        self._routes: list[tuple[str, re.Pattern[str], Handler]] = []

    def __call__(self, method: str, template: str) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self._routes.append((method, re.compile(template.replace("{}", "([^/]+)")), handler))
            return handler

        return register

    def include_routes(self, other: "Routes") -> None:
        self._routes += other._routes

    def has_route(self, method: str, path: str) -> bool:
        return any(method == route_method and pattern.fullmatch(path) for route_method, pattern, _ in self._routes)

    def dispatch_request(self, context: CallContext, request: Request) -> RouteResult:
        """Checks access to the path's object and calls the first matching handler. Raises a 404 if none matches."""
        for method, pattern, handler in self._routes:
            if method == request.method and (match := pattern.fullmatch(request.path)):
                ids = [unquote(id) for id in match.groups()]
                # Ownership is checked here for all routes on an existing object, so that no handler can omit the check.
                if ids and request.path.startswith("/threads/"):
                    threads.require_thread_access(context, ids[0])
                elif ids and request.path.startswith("/assistants/"):
                    assistants.require_assistant_access(context, ids[0])
                elif ids and request.path.startswith("/vector_stores/"):
                    vector_stores.require_access(context, ids[0])
                    vector_stores.resume_indexing(context, ids[0])
                result = handler(context, request, *ids)
                return result if isinstance(result, RouteResult) else RouteResult(result)
        raise InvalidRequestError(f"Invalid URL ({request.method} {request.path})", status=404)


KEEP_ALIVE_INTERVAL_SECONDS = 10.0


class SseBody(StreamingBody):
    """A run's events as server-sent events. Iterate synchronously for a ThreadQueue, asynchronously for a LoopQueue."""

    def __init__(self, queue: ThreadQueue | LoopQueue, dialect: Dialect, request_id: str) -> None:
        self.queue = queue
        self.event_name_overrides: dict[str, str] = {}
        """Replacement names for the events that an SDK mishandles."""
        self._request_id = request_id
        self._rendering = dialect.rendering
        self._keep_alive = dialect.keep_alive

    def __iter__(self) -> Iterator[bytes]:
        assert isinstance(self.queue, ThreadQueue)
        while (batch := self.queue.get(KEEP_ALIVE_INTERVAL_SECONDS)) is not None:
            yield self._encode_events(batch)
        yield self._rendering.format_sse_frame("done", b"[DONE]")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        assert isinstance(self.queue, LoopQueue)
        while (batch := await self.queue.get(KEEP_ALIVE_INTERVAL_SECONDS)) is not None:
            yield self._encode_events(batch)
        yield self._rendering.format_sse_frame("done", b"[DONE]")

    async def aclose(self) -> None:
        self.queue.close()

    def _encode_events(self, batch: list[Event]) -> bytes:
        frames = []
        for event in batch:
            if rendered := self._rendering.render_event(event, self._request_id):
                name, data = rendered
                frames.append(
                    self._rendering.format_sse_frame(self.event_name_overrides.get(name, name), to_json(data))
                )
        return b"".join(frames) or self._keep_alive


class FileBody(StreamingBody):
    """A file's content, read from the store in chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await run_in_pool("store", next, self._chunks, b""):
            yield chunk
