"""`translate` and `dispatch`: Assistants events and callbacks from a Responses stream that the user opened.

The translation is written once, as an async generator. On a sync stream that generator never suspends, so `Events`
can step through it without an event loop.
"""

import inspect
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from typing import Any, Generic, Literal, Self, TypeVar, overload

import openai
from openai.types.beta import AssistantStreamEvent
from pydantic import BaseModel

from shim.api.http import generate_request_id
from shim.app.standalone.registry import RegisteredRun, update_registration
from shim.backends.client import convert_transport_error
from shim.backends.sse import build_incomplete_stream_error, read_events
from shim.clients.request_recovery import recover_request
from shim.dialects.base import Dialect
from shim.dialects.registry import OPENAI
from shim.model.errors import BackendError
from shim.model.objects import Json
from shim.runtime.base import as_async_iterator, run_without_loop
from shim.sdk import openai_sdk
from shim.translation.standalone import StandaloneRun

DialectName = Literal["openai", "dashscope"]

ResponsesEvent = BaseModel | Mapping[str, object]
"""An event of a Responses stream, as the SDK's object or as a dict."""

ResponsesStream = Iterable[ResponsesEvent] | AsyncIterable[ResponsesEvent]

ResponsesRequest = Mapping[str, object]
"""The keyword arguments of `responses.create`."""

DashScopeEvent = tuple[str, Any]
"""An event's name and its data. The name determines the dashscope class of the data."""

Event = TypeVar("Event", covariant=True)
Handler = TypeVar("Handler", bound=openai.AssistantEventHandler)
AsyncHandler = TypeVar("AsyncHandler", bound=openai.AsyncAssistantEventHandler)


class Events(Generic[Event]):
    """An iterator of Assistants events. Closing the iterator closes the Responses stream that it reads."""

    def __init__(self, events: AsyncGenerator[Event, None], source: ResponsesStream) -> None:
        self._events = events
        self._source = source

    def __iter__(self) -> Iterator[Event]:
        return self

    def __next__(self) -> Event:
        try:
            return run_without_loop(self._events.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        run_without_loop(self._events.aclose())
        run_without_loop(_close_stream(self._source))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncEvents(Generic[Event]):
    """An async iterator of Assistants events. Closing the iterator closes the Responses stream that it reads."""

    def __init__(self, events: AsyncGenerator[Event, None], source: ResponsesStream) -> None:
        self._events = events
        self._source = source

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._events

    async def __anext__(self) -> Event:
        return await self._events.__anext__()

    async def close(self) -> None:
        await self._events.aclose()
        await _close_stream(self._source)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


@overload
def translate(
    stream: AsyncIterable[ResponsesEvent],
    *,
    dialect: Literal["openai"] = ...,
    thread_id: str = ...,
    assistant_id: str = ...,
    request: ResponsesRequest | None = ...,
) -> AsyncEvents[AssistantStreamEvent]: ...
@overload
def translate(
    stream: AsyncIterable[ResponsesEvent],
    *,
    dialect: Literal["dashscope"],
    thread_id: str = ...,
    assistant_id: str = ...,
    request: ResponsesRequest | None = ...,
) -> AsyncEvents[DashScopeEvent]: ...
@overload
def translate(
    stream: Iterable[ResponsesEvent],
    *,
    dialect: Literal["openai"] = ...,
    thread_id: str = ...,
    assistant_id: str = ...,
    request: ResponsesRequest | None = ...,
) -> Events[AssistantStreamEvent]: ...
@overload
def translate(
    stream: Iterable[ResponsesEvent],
    *,
    dialect: Literal["dashscope"],
    thread_id: str = ...,
    assistant_id: str = ...,
    request: ResponsesRequest | None = ...,
) -> Events[DashScopeEvent]: ...
def translate(
    stream: ResponsesStream,
    *,
    dialect: DialectName = "openai",
    thread_id: str = "",
    assistant_id: str = "",
    request: ResponsesRequest | None = None,
) -> Events[object] | AsyncEvents[object]:
    """Returns the Assistants events for `client.responses.create(stream=True)`, or any iterable of Responses events.

    The events are SDK objects: openai's events, or dashscope's `(event, data)` pairs. `request` is needed only to
    submit tool outputs, and only if `stream` is not an SDK's stream.
    """
    _require_stream(stream)
    wire_dialect, build_event = _load_dialect(dialect)
    body, endpoint = recover_request(stream, request)
    state = StandaloneRun(
        body,
        time.time,
        wire_dialect.rendering.generate_id,
        wire_dialect.supported_output_types,
        thread_id,
        assistant_id,
    )
    events = _translate_events(stream, RegisteredRun(state, endpoint), wire_dialect, build_event)
    if isinstance(stream, AsyncIterable):
        return AsyncEvents(events, stream)
    return Events(events, stream)


def _require_stream(stream: object) -> None:
    is_complete_response = isinstance(stream, BaseModel | dict | str | bytes)  # These are iterable too.
    if is_complete_response or not isinstance(stream, Iterable | AsyncIterable):
        hint = "Await the call first" if inspect.isawaitable(stream) else "Pass stream=True to responses.create"
        raise TypeError(f"Expected a stream of Responses events, not {type(stream).__name__}. {hint}.")


def _load_dialect(name: str) -> tuple[Dialect, Callable[[str, Json], object]]:
    """Returns the dialect `name`, and the function that builds its SDK's event objects."""
    if name == "openai":
        return OPENAI, openai_sdk.build_event
    if name != "dashscope":
        raise ValueError(f"Unknown dialect {name!r}. Choose 'openai' or 'dashscope'.")
    # Imported here because dashscope is optional.
    from shim.dialects.registry import DASHSCOPE
    from shim.sdk import dashscope_sdk

    return DASHSCOPE, dashscope_sdk.build_event


@overload
def dispatch(
    stream: AsyncIterable[ResponsesEvent],
    handler: AsyncHandler,
    *,
    thread_id: str = ...,
    assistant_id: str = ...,
    request: ResponsesRequest | None = ...,
) -> Coroutine[Any, Any, AsyncHandler]: ...
@overload
def dispatch(
    stream: Iterable[ResponsesEvent],
    handler: Handler,
    *,
    thread_id: str = ...,
    assistant_id: str = ...,
    request: ResponsesRequest | None = ...,
) -> Handler: ...
def dispatch(
    stream: ResponsesStream,
    handler: openai.AssistantEventHandler | openai.AsyncAssistantEventHandler,
    *,
    thread_id: str = "",
    assistant_id: str = "",
    request: ResponsesRequest | None = None,
) -> object:
    """Calls the callbacks of `handler` until `stream` ends, and returns `handler`. Await it for an async stream."""
    events = translate(stream, thread_id=thread_id, assistant_id=assistant_id, request=request)
    if isinstance(events, AsyncEvents):
        if not isinstance(handler, openai.AsyncAssistantEventHandler):
            raise _build_handler_type_error(handler, openai.AsyncAssistantEventHandler)
        openai_sdk.attach_stream(handler, events)
        return _dispatch_async(events, handler)

    if not isinstance(handler, openai.AssistantEventHandler):
        raise _build_handler_type_error(handler, openai.AssistantEventHandler)
    openai_sdk.attach_stream(handler, events)
    with events:
        handler.until_done()
    return handler


def _build_handler_type_error(handler: object, expected: type) -> TypeError:
    return TypeError(f"This stream needs an instance of {expected.__name__}, not {type(handler).__name__}.")


async def _dispatch_async(events: AsyncEvents[AssistantStreamEvent], handler: AsyncHandler) -> AsyncHandler:
    async with events:
        await handler.until_done()
    return handler


async def _translate_events(
    stream: ResponsesStream, run: RegisteredRun, dialect: Dialect, build_event: Callable[[str, Json], Event]
) -> AsyncGenerator[Event, None]:
    """Yields the first turn's events as SDK objects. If `stream` fails or ends early, they end with a failed run."""
    state, render = run.state, dialect.rendering.render_event
    request_id = generate_request_id()
    failure = build_incomplete_stream_error()
    has_ended, last_events = False, []
    try:
        async for upstream_event in _iter_upstream_events(stream):
            if has_ended:  # A callback may have started the next turn since.
                continue  # Reading to the end lets the HTTP client reuse the connection.
            with run.lock:
                events = state.translate_event(upstream_event)
            if (has_ended := state.has_turn_ended) or state.files:
                update_registration(run)
            if has_ended and run.endpoint and state.run.pending_calls:
                # A callback may submit tool outputs, which can need this stream's connection. So it is released first.
                events, last_events = [], events
            for event in events:
                if rendered := render(event, request_id):
                    yield build_event(*rendered)
    except BackendError as error:
        failure = error
    except openai.APIError as error:
        failure = _convert_sdk_error(error)
    except openai_sdk.get_transport_error_types() as error:
        failure = convert_transport_error(error, "The backend")
    await _close_stream(stream)
    for event in last_events if has_ended else state.fail_run(failure):
        if rendered := render(event, request_id):
            yield build_event(*rendered)


def _convert_sdk_error(error: openai.APIError) -> BackendError:
    if error.__cause__:  # The SDK has wrapped a network error.
        return convert_transport_error(error.__cause__, "The backend")
    return BackendError.from_body(error.body)


def _iter_upstream_events(stream: ResponsesStream) -> AsyncIterator[Json]:
    # An unread SDK stream is read as bytes, which avoids building SDK objects only to serialize them again.
    if isinstance(stream, openai.Stream) and _is_unread(stream):
        return read_events(as_async_iterator(stream.response.iter_bytes()))
    if isinstance(stream, openai.AsyncStream) and _is_unread(stream):
        return read_events(stream.response.aiter_bytes())
    events = stream if isinstance(stream, AsyncIterable) else as_async_iterator(stream)
    return (_serialize_event(event) async for event in events)


def _is_unread(stream: openai.Stream[Any] | openai.AsyncStream[Any]) -> bool:
    """Returns whether the response body contains every event of `stream`. A subclass may yield other events."""
    return type(stream) in (openai.Stream, openai.AsyncStream) and not stream.response.is_stream_consumed


def _serialize_event(event: ResponsesEvent) -> Json:
    if not isinstance(event, BaseModel):
        return dict(event)
    fields = vars(event)
    if isinstance(fields.get("delta"), str):
        return fields  # There is one delta per token, and `model_dump` is slow.
    return event.model_dump(exclude_unset=True, by_alias=True, warnings=False)


async def _close_stream(stream: ResponsesStream) -> None:
    """Closes `stream` if it is closable. The SDK's async streams have an async `close`, and generators `aclose`."""
    close = getattr(stream, "aclose", None) or getattr(stream, "close", None)
    if close is None:
        return
    result = close()
    if inspect.isawaitable(result):
        await result
