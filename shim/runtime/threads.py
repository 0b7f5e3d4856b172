"""The runtime of sync apps."""

import contextvars
import socket
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import openai

from shim.runtime.base import (
    EventQueue,
    Interrupted,
    MainCoroutine,
    Runtime,
    ThreadQueue,
    as_async_iterator,
    has_raw_body,
    run_without_loop,
)
from shim.runtime.process import cache_per_process
from shim.sdk import chunked, pools
from shim.sdk.http import HttpClient, HttpxResponse, find_response_socket, find_traced_socket

T = TypeVar("T")


@cache_per_process
def get_shared_http_client() -> HttpClient:
    """Returns the per-process sync HTTP client for runs that cannot use the app's client."""
    return openai.DefaultHttpxClient()


class ThreadRuntime(Runtime):
    """A runtime whose coroutines block their thread instead of suspending.

    Only a socket shutdown wakes a thread that is blocked on that socket. So the runtime tracks each request's socket
    while the request has exclusive use of it, and `interrupt` shuts down the tracked sockets.
    """

    def __init__(self, http: HttpClient) -> None:
        super().__init__(http)
        self._interrupt_event = threading.Event()
        self._interrupt_future: futures.Future[None] = futures.Future()
        """Mirrors `_interrupt_event`, so that `futures.wait` can combine it with another future."""
        self._sockets: dict[int, socket.socket] = {}
        """The sockets in use, by the `id` of their request."""
        self._socket_lock = threading.Lock()

    def create_queue(self) -> EventQueue:
        return ThreadQueue()

    def start(self, main: MainCoroutine, on_exit: Callable[[], None]) -> None:
        def run_main() -> None:
            try:
                run_without_loop(main())
            finally:
                on_exit()

        self._is_run = True
        try:
            threading.Thread(
                target=contextvars.copy_context().run, args=(run_main,), name="shim-run", daemon=True
            ).start()
        except RuntimeError as error:
            if "interpreter shutdown" not in str(error):
                raise
            run_main()  # Python 3.12 cannot start a thread at shutdown, when a run may still call a connected agent.

    def interrupt(self) -> None:
        self.interrupted = True
        self._interrupt_event.set()
        with suppress(futures.InvalidStateError):
            self._interrupt_future.set_result(None)
        self._shut_down_sockets()
        for pool in pools.partition_pools(self.http):
            pool.fail_queued_requests(self._interrupt_event, Interrupted())

    def run_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return run_without_loop(coroutine)

    async def run_in_database_pool(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)

    run_in_request_pool = run_in_database_pool

    async def sleep(self, seconds: float) -> None:
        self._interrupt_event.wait(seconds)
        self.raise_if_interrupted()

    async def wait_for_future(self, future: "futures.Future[None]") -> None:
        futures.wait([future, self._interrupt_future], return_when=futures.FIRST_COMPLETED)
        self.raise_if_interrupted()

    async def _send_request(self, http: HttpClient, request: Any, **options: Any) -> HttpxResponse:
        request_key = id(request)  # A reference to the request would form a cycle that retains its large body.
        request.extensions["trace"] = partial(self._handle_trace_event, request_key)
        request.extensions["shim.sender"] = (
            self._interrupt_event
        )  # Lets `interrupt` find the request in a pool's queue.
        response: HttpxResponse = http.send(request, stream=True, **options)
        if request_key not in self._sockets:  # Falls back to the public API, which is available only after the headers.
            self._track_socket(request_key, find_response_socket(response))
        return response

    def iter_chunks(self, response: HttpxResponse) -> AsyncIterator[bytes]:
        return (
            chunked.read_chunks_directly(response, as_async_iterator(response.stream))
            if has_raw_body(response)
            else as_async_iterator(response.iter_bytes())
        )

    async def close(self, closable: Any) -> None:
        self._untrack_socket(id(getattr(closable, "request", None)))
        closable.close()

    def _handle_trace_event(self, request_key: int, event: str, info: object) -> None:
        if event == "http11.send_request_headers.started":
            self._track_socket(request_key, find_traced_socket())
        elif event == "http11.response_closed.started":  # The connection is about to return to its pool.
            self._untrack_socket(request_key)

    def _track_socket(self, request_key: int, request_socket: socket.socket | None) -> None:
        if request_socket:
            with self._socket_lock:
                self._sockets[request_key] = request_socket
        if self.interrupted:
            self._shut_down_sockets()

    def _untrack_socket(self, request_key: int) -> None:
        with self._socket_lock:
            self._sockets.pop(request_key, None)

    def _shut_down_sockets(self) -> None:
        with self._socket_lock:
            for tracked_socket in self._sockets.values():
                with suppress(OSError):
                    # Bypasses TLS, whose state only the reading thread may change.
                    socket.socket.shutdown(tracked_socket, socket.SHUT_RDWR)
