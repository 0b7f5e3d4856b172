"""The background job that takes a run from `queued` to a final status or to `requires_action`."""

import asyncio
import secrets
import time
from dataclasses import replace

from shim.backends.model_advice import format_model_advice
from shim.engine.context import CallContext, TurnResult
from shim.engine.runner import heartbeat, persistence, tracing
from shim.engine.runner.persistence import WORKER_DIED, Failure
from shim.engine.runner.turn import execute_turn
from shim.engine.runner.turn_context import LeaseLostError, TurnContext
from shim.model import lifecycle
from shim.model.errors import BackendError, NotFoundError, StoreError
from shim.model.objects import Entry, Run, RunError
from shim.runtime import client_refcount, process
from shim.runtime.base import Interrupted
from shim.sdk import pools
from shim.store.leases import Lease


class Worker:
    """Executes one run's turns on a thread or a task, whether or not the app reads the event stream.

    The creator saves `run` and `build_lease()` in the transaction that queues the run, and calls `start` after the
    commit. `run` is already `in_progress`, which saves a commit before the first token.
    """

    def __init__(self, call_context: CallContext, queued_run: Run, *, streamed: bool, is_restart: bool = False) -> None:
        """With `is_restart`, the caller only triggered a recovery, so its span is not the parent of the run's span."""
        self.call_context = call_context
        self.queued_run = queued_run
        """The run as the creating call returns it."""
        self.lease_token = secrets.token_hex(16)
        self.renewed_at = time.time()
        backend = call_context.create_backend_client(queued_run.backend_name, streamed=streamed)
        self.runtime = backend.runtime
        self.queue = self.runtime.create_queue() if streamed else None
        checkpoint = queued_run.trace or (None if is_restart else tracing.get_current_checkpoint())
        run = lifecycle.transition_run(
            queued_run, "in_progress", time.time(), backend_url=backend.endpoint.name, request_id=None, trace=checkpoint
        )
        self.turn_context = TurnContext(call_context, backend, run, self.lease_token, self.queue)
        self._is_restart = is_restart
        self._has_client_reference = False

    @property
    def run(self) -> Run:
        return self.turn_context.run

    @property
    def is_finished(self) -> bool:
        return self.turn_context.is_closed

    def get_partial_output(self) -> list[Entry]:
        return self.turn_context.get_partial_output()

    def build_lease(self) -> Lease:
        return Lease(self.lease_token, self.renewed_at + heartbeat.LEASE_SECONDS, streamed=self.queue is not None)

    def start(self) -> None:
        """Starts the background job. If that fails, as when the process is out of threads, the run fails."""
        context = self.turn_context
        client_refcount.acquire_client(self.runtime.http)
        self._has_client_reference = True
        try:
            context.tracer = tracing.create_tracer(context.run, context.backend, for_caller=not self._is_restart)
            heartbeat.register_worker(self)
            self.runtime.start(self._run_job, self.release_lease)
        except Exception as error:
            failure = self._build_failure(error)
            context.close(context.terminate_run(failure), failure)
            self.release_lease()
        if process.is_in_exit_handler():
            heartbeat.wait_for_worker(self)

    def release_lease(self) -> None:
        """Releases the lease of an unfinished run. Called when the worker's thread, task, loop or process ends."""
        if not heartbeat.unregister_worker(self):
            return
        self._release_client()  # If `_run_job` has not done so, its loop is gone and cannot close the client.
        context = self.turn_context
        if not context.is_closed:
            context.close(context.terminate_run(WORKER_DIED), WORKER_DIED)

    async def _run_job(self) -> None:
        try:
            await self._execute_turns()
        finally:
            for closable in self._release_client():
                await self.runtime.close(closable)

    async def _execute_turns(self) -> None:
        context, failure = self.turn_context, None
        try:
            while await execute_turn(context) is TurnResult.RUN_AGAIN:
                pass
        except asyncio.CancelledError:
            if not self.runtime.interrupted:
                raise  # The loop is shutting down, and the runtime calls `release_lease` next.
        except (Interrupted, LeaseLostError, NotFoundError):
            pass  # `terminate_run` reads the cause from the store: cancellation, expiry, recovery or thread deletion.
        except Exception as error:
            http = self.runtime.http
            if http.is_closed and not (pools.partition_pools(http) and isinstance(error, BackendError)):
                return  # The app closed a transport that shim cannot keep open. `release_lease` treats this as a crash.
            failure = self._build_failure(error)
        if not context.is_closed:
            context.close(await self.runtime.run_in_database_pool(context.terminate_run, failure), failure)

    def _release_client(self) -> set[object]:
        """Returns the parts of the HTTP client whose closing was deferred until this run released them."""
        had_reference, self._has_client_reference = self._has_client_reference, False
        return client_refcount.release_client(self.runtime.http) if had_reference else set()

    def _build_failure(self, error: Exception) -> Failure:
        if isinstance(error, BackendError):
            run_error = error.as_run_error()
            advice = format_model_advice(self.run, self.turn_context.backend.profile) if error.is_unknown_model else ""
            run_error = replace(run_error, message=run_error.message + advice)
            return Failure(run_error, error.cause, request_id=error.request_id)
        if isinstance(error, StoreError):
            return Failure(RunError("server_error", str(error)), "store_error", str(error))
        message = f"Sorry, something went wrong. shim raised an unexpected {type(error).__name__}; see its log."
        return Failure(
            RunError("server_error", message), type(error).__name__, persistence.format_raise_location(error)
        )
