"""The `Runtime` interface, and the primitives that connect coroutines to blocking code.

These are the event queues between a run and its reader, the thread pools, and response bodies that support both sync
and async iteration. `EventQueue.put` never blocks, so a run never waits for its reader.
"""

import asyncio
import contextvars
import math
import queue
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar
from weakref import WeakSet

from shim.model.events import Event, StreamError
from shim.runtime.process import cache_per_process
from shim.sdk import pools
from shim.sdk.http import HttpClient, HttpxResponse

EventBatch = list[Event] | None
"""The run events translated from one upstream event. An empty list means that `get` timed out; None ends the stream."""

_SLOW_READER_ERROR = StreamError("This stream was read too slowly and has been dropped. The run goes on; retrieve it.")


class EventQueue(Protocol):
    """The producer interface of a queue. Once the reader sets `closed`, later batches are dropped."""

    closed: bool

    def put(self, batch: EventBatch) -> None: ...


class ThreadQueue:
    """A queue whose reader blocks on another thread."""

    def __init__(self) -> None:
        self._batches: queue.SimpleQueue[EventBatch] = queue.SimpleQueue()
        self.closed = False

    def put(self, batch: EventBatch) -> None:
        if not self.closed:
            self._batches.put(batch)

    def get(self, timeout: float | None = None) -> EventBatch:
        try:
            batch = self._batches.get(timeout=timeout)
        except queue.Empty:
            return []
        return None if self.closed else batch

    def close(self) -> None:
        self.closed = True
        self._batches.put(None)


class LoopQueue:
    """A queue whose reader and writer are on the same event loop."""

    def __init__(self) -> None:
        self.max_batches = math.inf
        """The maximum queue length. If it is exceeded, the stream ends with an error and the run continues."""
        self._batches: deque[EventBatch] = deque()
        self._has_ended = False
        self.closed = False
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def put(self, batch: EventBatch) -> None:
        if not self._has_ended:
            self._batches.append(batch)
            if len(self._batches) > self.max_batches:
                self._batches, self._has_ended = deque([[_SLOW_READER_ERROR], None]), True
            if self._waiter:
                self._wake_reader()

    async def get(self, timeout: float | None = None) -> EventBatch:
        """Returns the next batch, or an empty list after at most `timeout` seconds.

        A call can time out early because calls share one timer: a timer per call would cost as much as processing the
        delta.
        """
        if not self._batches and not self.closed:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            if timeout and not self._timer:
                self._timer = loop.call_later(timeout, self._handle_timeout)
            await self._waiter
        if self.closed:
            return None
        return self._batches.popleft() if self._batches else []

    def close(self) -> None:
        self.closed = self._has_ended = True
        self._batches.clear()
        self._wake_reader()

    def _handle_timeout(self) -> None:
        self._timer = None
        self._wake_reader()

    def _wake_reader(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            with suppress(RuntimeError):  # The loop is closed, so the reader no longer exists.
                waiter.set_result(None)


T = TypeVar("T")
MainCoroutine = Callable[[], Coroutine[Any, Any, None]]
PoolName = Literal["calls", "store"]
"""The name of a thread pool. API calls can block on the network, so they must not exhaust the database threads."""

_POOL_SIZES: dict[PoolName, int] = {"calls": 64, "store": 8}


class Interrupted(Exception):
    """Raised by a wait that `Runtime.interrupt` has ended."""


class Runtime(ABC):
    """The execution environment of one run or one backend call: its wait primitives and its HTTP client."""

    def __init__(self, http: HttpClient) -> None:
        self.http = http
        self.interrupted = False
        self._is_run = False
        """Set by `start`. A run is interrupted when it expires, so it needs no connection pool timeout."""
        self._responses: WeakSet[HttpxResponse] = WeakSet()

    def raise_if_interrupted(self) -> None:
        if self.interrupted:
            raise Interrupted

    # Methods that other threads call

    @abstractmethod
    def create_queue(self) -> EventQueue: ...

    @abstractmethod
    def start(self, main: MainCoroutine, on_exit: Callable[[], None]) -> None:
        """Runs `main` in the background, then calls `on_exit` whether `main` returns or raises."""

    @abstractmethod
    def interrupt(self) -> None:
        """Ends the current or next network wait."""

    @abstractmethod
    def run_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Blocks until `coroutine` returns. Must not be called on the event loop's thread."""

    def is_loop_closed(self) -> bool:
        """Returns whether the run's event loop is closed, in which case the run can never continue."""
        return False

    def is_loop_running(self) -> bool:
        """Returns whether the run's event loop is running, even if other work is blocking it."""
        return True

    def runs_on_other_thread(self) -> bool:
        """Returns whether the run executes on another thread, so that the caller can safely wait for it."""
        return True

    def get_blocked_seconds(self) -> float:
        """Returns how long the run's event loop has been unresponsive, measured from the first unanswered check."""
        return 0

    # Methods that the coroutine calls

    def enable_interrupts(self) -> None:  # noqa: B027
        """Declares that `main` has started and can handle an interrupt. A call to the store implies it."""

    @abstractmethod
    async def run_in_database_pool(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function`, which blocks only on the store."""

    @abstractmethod
    async def run_in_request_pool(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function`, which blocks on the store and may also block on a backend."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def wait_for_future(self, future: "Future[None]") -> None:
        """Waits for `future`, which another thread or loop completes. An interrupt does not cancel `future`."""

    async def send_request(self, http: HttpClient, request: Any, **options: Any) -> HttpxResponse:
        """Sends the httpx `request`, and returns as soon as the response headers have arrived."""
        self.raise_if_interrupted()
        if pools.partition_pools(self.http) and self._is_run:
            request.extensions["timeout"]["pool"] = None
            # For example, a run downloads a file while streaming.
            if any(not response.is_closed for response in self._responses):
                request.extensions[pools.NESTED_REQUEST_EXTENSION] = True
        try:
            response = await self._send_request(http, request, **options)
        except RuntimeError as error:  # Checking `is_closed` first would race with the app's `close`.
            if not (http.is_closed and pools.partition_pools(self.http) and "client has been closed" in str(error)):
                raise
            response = await self._send_request(pools.copy_as_open_client(http), request, **options)
        self._responses.add(response)
        return response

    @abstractmethod
    async def _send_request(self, http: HttpClient, request: Any, **options: Any) -> HttpxResponse: ...

    @abstractmethod
    def iter_chunks(self, response: HttpxResponse) -> AsyncIterator[bytes]: ...

    @abstractmethod
    async def close(self, closable: Any) -> None:
        """Closes a response, an HTTP client or a connection pool."""


def has_raw_body(response: HttpxResponse) -> bool:
    """Returns whether the body is uncompressed and unread by the app's hooks, so reading can skip httpx's decoders."""
    return not response.is_stream_consumed and "content-encoding" not in response.headers


def run_without_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs `coroutine`, which must never suspend, and returns its result."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("A coroutine suspended outside an event loop.")


async def as_async_iterator(values: Iterable[T]) -> AsyncIterator[T]:
    for value in values:
        yield value


def run_in_pool(pool: PoolName, function: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    """Calls the blocking `function` on the named `pool`. The loop's default executor stays free for DNS lookups."""
    context = contextvars.copy_context()
    return asyncio.get_running_loop().run_in_executor(_get_executor(pool), context.run, function, *arguments)


class ExitSafeExecutor(ThreadPoolExecutor):
    """A thread pool that runs tasks on the caller's thread during interpreter shutdown, so that runs can finish."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> "Future[T]":
        try:
            return super().submit(function, *arguments, **keywords)
        except RuntimeError as error:
            if "cannot schedule" not in str(error):  # After any other error, the task is already queued.
                raise
        future: Future[T] = Future()
        try:
            future.set_result(function(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future


@cache_per_process
def _get_executor(pool: PoolName) -> ExitSafeExecutor:
    return ExitSafeExecutor(_POOL_SIZES[pool], f"shim-{pool}")


class StreamingBody(ABC):
    """A streamed response body. A subclass implements the async methods, and the sync methods drive them."""

    @abstractmethod
    def __aiter__(self) -> AsyncIterator[bytes]: ...

    async def aclose(self) -> None:
        return

    def __iter__(self) -> Iterator[bytes]:
        chunks: Any = aiter(self)
        with suppress(StopAsyncIteration):
            while True:
                yield run_without_loop(anext(chunks))

    def close(self) -> None:
        run_without_loop(self.aclose())


@dataclass(frozen=True)
class HttpResponse:
    """A response that is ready to be sent to the app."""

    status: int
    headers: dict[str, str]
    body: bytes | StreamingBody
