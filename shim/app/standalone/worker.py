"""The background job that executes one later turn of a standalone run, whether or not the app reads its events."""

import asyncio
import logging

from shim.app.standalone.registry import RegisteredRun, update_registration
from shim.backends.client import BackendClient
from shim.backends.sse import build_incomplete_stream_error, read_events
from shim.model.errors import BackendError
from shim.model.events import Event
from shim.model.objects import Json
from shim.runtime import client_refcount
from shim.runtime.base import EventQueue, Interrupted

logger = logging.getLogger("shim")


class TurnWorker:
    """Sends the run's current request. Only a request that the backend has not accepted is retried."""

    def __init__(self, run: RegisteredRun, backend: BackendClient, queue: EventQueue | None) -> None:
        self._run = run
        self._request = run.state.request
        self._backend = backend
        self._queue = queue
        self._is_accepted = False
        self._has_ended = False
        self._has_client_reference = False

    def start(self) -> None:
        """The caller must not hold the run's lock."""
        runtime = self._backend.runtime
        client_refcount.acquire_client(runtime.http)
        self._has_client_reference = True
        try:
            runtime.start(self._execute_turn, self._handle_exit)
        except RuntimeError:  # The process is out of threads, or the loop is closed.
            self._handle_exit()

    def publish_events(self, events: list[Event]) -> None:
        """Queues `events`, and ends the queue if they end the turn. The caller holds the run's lock."""
        self._has_ended = self._run.state.has_turn_ended
        if self._has_ended:
            self._run.worker = None
        update_registration(self._run)
        if self._queue and events:
            self._queue.put(events)
        if self._queue and self._has_ended:
            self._queue.put(None)

    def interrupt(self) -> None:
        self._backend.runtime.interrupt()

    async def _execute_turn(self) -> None:
        backend = self._backend
        backend.runtime.enable_interrupts()
        try:
            await backend.create_retrier(lambda error: not self._is_accepted)(self._send_request)
        except BackendError as error:
            self._fail_run(error)
        except Interrupted:
            pass
        except asyncio.CancelledError:
            if not backend.runtime.interrupted:
                raise
        except Exception as error:
            logger.error("Run %s failed with an unexpected %s", self._run.state.run.id, type(error).__name__)
        finally:
            for closable in self._release_client():
                await backend.runtime.close(closable)

    async def _send_request(self) -> None:
        async with self._backend.open_response("POST", "/responses", self._request) as response:
            self._is_accepted = True
            async for backend_event in read_events(self._backend.runtime.iter_chunks(response)):
                self._translate_event(backend_event)  # Reading to the end lets the HTTP client reuse the connection.
            if not self._has_ended:
                raise build_incomplete_stream_error(response.headers.get("content-type"))

    def _translate_event(self, backend_event: Json) -> None:
        with self._run.lock:
            if not self._has_ended:
                self.publish_events(self._run.state.translate_event(backend_event))

    def _fail_run(self, error: BackendError) -> None:
        with self._run.lock:
            if not self._has_ended:
                self.publish_events(self._run.state.fail_run(error))

    def _handle_exit(self) -> None:
        self._release_client()
        self._fail_run(BackendError("The run's worker stopped before the response ended."))

    def _release_client(self) -> set[object]:
        """Returns the parts of the HTTP client whose closing was deferred until this turn released them."""
        had_reference, self._has_client_reference = self._has_client_reference, False
        return client_refcount.release_client(self._backend.runtime.http) if had_reference else set()
