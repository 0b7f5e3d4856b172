"""The runtime of async apps and of the gateway.

A run is normally a task on the caller's event loop. A polled run that needs an async HTTP client must outlive that
loop, so it uses a per-process background loop where possible.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from shim.runtime.base import EventQueue, ExitSafeExecutor, LoopQueue, MainCoroutine, Runtime, has_raw_body, run_in_pool
from shim.runtime.process import cache_per_process
from shim.sdk import chunked, openai_sdk, pools
from shim.sdk.http import HttpClient, HttpxResponse

T = TypeVar("T")

_unresponsive_since: "WeakKeyDictionary[asyncio.AbstractEventLoop, float]" = WeakKeyDictionary()


def mark_loop_responsive(loop: asyncio.AbstractEventLoop) -> None:
    _unresponsive_since.pop(loop, None)


class LoopRuntime(Runtime):
    """A runtime whose coroutine is a task on an event loop. An interrupt cancels the task."""

    def __init__(self, http: HttpClient, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(http)
        self._loop = loop
        self._task: asyncio.Task[None] | None = None
        self._is_cancellable = False
        """False until the first store call returns: a task that is cancelled before it starts cannot finalize its run.
        """

    def create_queue(self) -> EventQueue:
        return LoopQueue()

    def start(self, main: MainCoroutine, on_exit: Callable[[], None]) -> None:
        def create_task() -> None:
            self._task = self._loop.create_task(main(), name="shim-run")
            self._task.add_done_callback(lambda _: on_exit())

        self._is_run = True
        self._schedule_callback(create_task)

    def interrupt(self) -> None:
        def cancel_task() -> None:
            if self._task and self._is_cancellable:
                self._task.cancel()

        self.interrupted = True
        self._schedule_callback(cancel_task)

    def run_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def is_loop_closed(self) -> bool:
        return self._loop.is_closed()

    def is_loop_running(self) -> bool:
        return self._loop.is_running()

    def runs_on_other_thread(self) -> bool:
        with suppress(RuntimeError):  # The caller has no loop.
            if asyncio.get_running_loop() is self._loop:
                return False
        return self.is_loop_running()

    def get_blocked_seconds(self) -> float:
        now = time.monotonic()
        since = _unresponsive_since.setdefault(self._loop, now)
        if since == now:
            self._schedule_callback(partial(mark_loop_responsive, self._loop))
        return now - since

    def enable_interrupts(self) -> None:
        self._is_cancellable = True

    async def run_in_database_pool(self, function: Callable[..., T], *arguments: Any) -> T:
        with self._suppress_cancellation():
            return await run_in_pool("store", function, *arguments)

    async def run_in_request_pool(self, function: Callable[..., T], *arguments: Any) -> T:
        with self._suppress_cancellation():
            return await run_in_pool("calls", function, *arguments)

    async def sleep(self, seconds: float) -> None:
        self.raise_if_interrupted()
        await asyncio.sleep(seconds)

    async def wait_for_future(self, future: "Future[None]") -> None:
        self.raise_if_interrupted()
        done = asyncio.Event()
        future.add_done_callback(lambda _: self._schedule_callback(done.set))
        await done.wait()

    async def _send_request(self, http: HttpClient, request: Any, **options: Any) -> HttpxResponse:
        response: HttpxResponse = await http.send(request, stream=True, **options)
        return response

    def iter_chunks(self, response: HttpxResponse) -> AsyncIterator[bytes]:
        return (
            chunked.read_chunks_directly(response, aiter(response.stream))
            if has_raw_body(response)
            else response.aiter_bytes()
        )

    async def close(self, closable: Any) -> None:
        with self._suppress_cancellation():
            await closable.aclose()

    @contextmanager
    def _suppress_cancellation(self) -> Iterator[None]:
        """Defers any interrupt inside the block to the next `raise_if_interrupted`."""
        self._is_cancellable = False
        try:
            yield
        finally:
            self._is_cancellable = True

    def _schedule_callback(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The heartbeat detects a closed loop through `is_loop_closed`.
            self._loop.call_soon_threadsafe(callback)


_first_loops: "WeakKeyDictionary[object, asyncio.AbstractEventLoop]" = WeakKeyDictionary()


def record_client_loop(http: object, loop: asyncio.AbstractEventLoop) -> None:
    _first_loops.setdefault(http, loop)


def select_polled_run_loop(http: object, caller_loop: asyncio.AbstractEventLoop) -> asyncio.AbstractEventLoop:
    """Returns the background loop, or `caller_loop` if the client `http` may be bound to it.

    An app's hook or transport can contain a lock or a session that is bound to one loop. That is ruled out if the app
    itself has used the client on more than one loop.
    """
    is_used_across_loops = _first_loops.get(http, caller_loop) is not caller_loop
    if pools.partition_pools(http) and (is_used_across_loops or not openai_sdk.has_app_customizations(http)):
        return _get_background_loop().start()
    return caller_loop


class _BackgroundLoop:
    """An event loop and its thread, which run until the process exits."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def start(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                loop.set_default_executor(ExitSafeExecutor(thread_name_prefix="shim-lookups"))
                threading.Thread(target=loop.run_forever, name="shim-loop", daemon=True).start()
                is_running = threading.Event()  # The exit handler waits only for a running loop.
                loop.call_soon_threadsafe(is_running.set)
                is_running.wait()
                self._loop = loop
            return self._loop


_get_background_loop = cache_per_process(_BackgroundLoop)
