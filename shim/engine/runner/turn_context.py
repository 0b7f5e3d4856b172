"""The state that a worker's turns share, and every write that a worker makes to its run.

Each write locks the thread and verifies the worker's lease token first. Events are published only after the commit.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import replace

from shim.backends.client import BackendClient
from shim.backends.sse import build_incomplete_stream_error, read_events
from shim.engine.context import CallContext, TurnResult
from shim.engine.runner import persistence
from shim.engine.runner.persistence import WORKER_DIED, Failure, log_run_problem
from shim.engine.runner.tracer import NO_OP_TRACER
from shim.engine.tools.base import RunContext
from shim.model import lifecycle
from shim.model.errors import BackendError, NotFoundError, StoreError
from shim.model.events import Change, Event, StreamError, build_status_event
from shim.model.objects import Entry, Json, Run
from shim.model.outcomes import Outcome, build_outcome
from shim.runtime.base import EventQueue, Interrupted
from shim.sdk.http import HttpxResponse
from shim.store import outcomes
from shim.store.database import TransactionAbortedError
from shim.store.leases import RELEASED_LEASE, LeasedRun, find_latest_run
from shim.store.repository import Repository
from shim.translation.items import Translator

logger = logging.getLogger("shim")


class LeaseLostError(Exception):
    """The worker's lease expired, and another call has recovered the run."""

    def __init__(self, stored_run: Run) -> None:
        super().__init__()
        self.stored_run = stored_run


class TurnContext(RunContext):
    """One worker's access to its run, its backend and its event stream. It lives as long as the worker."""

    def __init__(
        self, call_context: CallContext, backend: BackendClient, run: Run, lease_token: str, queue: EventQueue | None
    ) -> None:
        super().__init__(call_context, backend, run)
        self.queue = queue
        """The app's event stream. None if the run is polled."""
        self.tracer = NO_OP_TRACER
        self.translator: Translator | None = None
        """The translator of the current turn's stream, which buffers the output that is not saved yet."""
        self.is_closed = False
        """Whether the last events have been published. Another thread may set this at process exit."""
        self.closed_future: Future[None] = Future()
        """Resolved by `close`. A parent run waits for it."""
        self._lease_token = lease_token
        self._request_id: str | None = None
        """The backend's id for the latest request, which is saved with the next commit."""
        self._unsaved_events: list[Event] = []
        """The message and step events of a failed commit, which `terminate_run` must still save."""

    # Sending a request

    def reset_turn(self) -> None:
        """Discards the previous turn's stream state. Raises Interrupted if another thread has closed the context."""
        if self.is_closed:
            raise Interrupted
        self.translator = self._request_id = None
        self.tracer.activate_run_span()

    def is_retry_safe(self) -> bool:
        """Returns whether the turn's request may be sent again, because none of its output has been published."""
        return not self.is_closed and not (self.translator and self.translator.has_output)

    @contextmanager
    def trace_request(self, body: Json) -> Iterator[None]:
        """Opens the span of one model request, which includes reading its response."""
        self._request_id = None
        tracer, previous_translator = self.tracer, self.translator
        tracer.start_request_span(self.run, self.backend, body)
        try:
            yield
        except BackendError as error:  # Any other exception terminates the run, which ends the span.
            translator = None if self.translator is previous_translator else self.translator
            tracer.end_request_span(translator, error.request_id, error.cause)
            raise
        else:
            tracer.end_request_span(self.translator, self._request_id)
        finally:
            tracer.activate_run_span()

    async def consume_stream(
        self,
        response: HttpxResponse,
        translator: Translator,
        prepare_event: Callable[[Json], Awaitable[None]] | None = None,
    ) -> TurnResult:
        """Translates `response` to the end of the turn, committing each change and publishing each delta.

        `prepare_event` performs the I/O that a backend event needs before translation. It is not called for a delta.
        """
        self.translator = translator
        runtime, queue = self.backend.runtime, self.queue
        self._request_id = self.backend.get_request_id(response.headers)
        logger.info("Run %s: request %s to '%s'", self.run.id, self._request_id or "none", self.run.backend_name)
        result = TurnResult.FINISHED
        # This is the hot path: the loop runs once per token.
        async for backend_event in read_events(runtime.iter_chunks(response)):
            if runtime.interrupted:
                raise Interrupted
            if self.is_closed:
                continue  # Draining the body returns the connection to its pool.
            if prepare_event and "delta" not in backend_event:
                await prepare_event(backend_event)
            if not (events := translator.translate_event(backend_event)):
                continue
            if Change in map(type, events):
                result = await self.commit_events(events)
                runtime.raise_if_interrupted()
                if translator.has_ended and result is TurnResult.RUN_AGAIN:
                    return result
            elif queue:
                queue.put(events)
        if not self.is_closed:
            runtime.raise_if_interrupted()
            raise translator.deferred_error or build_incomplete_stream_error(response.headers.get("content-type"))
        return result

    # Committing events

    async def commit_events(self, events: list[Event], outcome: Outcome | None = None) -> TurnResult:
        """Saves and then publishes `events`, and returns what the run needs next.

        `outcome` is the run's outcome on the backend that `events` move it away from.

        Raises Interrupted if the app has cancelled the run. The cancellation is then saved and published instead.
        """
        runtime = self.backend.runtime
        try:
            events, is_cancelled = await runtime.run_in_database_pool(self._save_events, events, outcome)
        except TransactionAbortedError:  # For example after the process was suspended. The retry checks the lease too.
            events, is_cancelled = await runtime.run_in_database_pool(self._save_events, events, outcome)
        if lifecycle.needs_worker(self.run):
            if self.queue:
                self.queue.put(events)
            self.tracer.observe_events(events)
            return TurnResult.RUN_AGAIN
        self.close(events)
        if is_cancelled:
            raise Interrupted
        return TurnResult.WAIT_FOR_TOOL_OUTPUTS if self.run.status == "requires_action" else TurnResult.FINISHED

    def _save_events(self, events: list[Event], outcome: Outcome | None) -> tuple[list[Event], bool]:
        """Returns the events to publish, and whether a cancellation has replaced the run's changes in `events`."""
        self._unsaved_events = [event for event in events if _get_changed_run(event) is None]
        events = [
            Change(self._add_request_fields(event.subject), event.verb)
            if isinstance(event, Change) and isinstance(event.subject, Run)
            else event
            for event in events
        ]
        if self._request_id != self.run.request_id and len(events) == len(self._unsaved_events):
            events.insert(0, Change(self._add_request_fields(self.run), None))  # So that the id survives a crash.
        with self.call_context.begin_write() as repository:
            stored_run = self._lock_leased_run(repository).run
            if is_cancelled := stored_run.status == "cancelling":
                events = self._save_termination(repository, stored_run, None)
            else:
                persistence.save_events(repository, events)
                if outcome:
                    self._save_fallback_outcomes(repository, outcome)
        self._unsaved_events = []
        for event in events:
            self.run = _get_changed_run(event) or self.run
        return events, is_cancelled

    def _save_fallback_outcomes(self, repository: Repository, failed_outcome: Outcome) -> None:
        """Ends the run's outcome on the backend where it failed, and starts one on its fallback backend."""
        outcomes.add_outcome(repository, failed_outcome)
        run = repository.get(Run, self.run.id, thread_id=self.run.thread_id)
        outcomes.add_outcome(repository, build_outcome(run, self.call_context.settings.rollout_state))

    def get_partial_output(self) -> list[Entry]:
        """Returns the turn's open entries, including the deltas received since they were saved. Thread-safe."""
        translator = self.translator
        return translator.list_unfinished_entries() if translator and not translator.has_ended else []

    # Terminating the run

    def terminate_run(self, reason: Failure | None) -> list[Event]:
        """Saves the early end of the worker's run, and returns the events to pass to `close`. Blocks on the store.

        reason        The run becomes
        None          expired
        WORKER_DIED   available to another worker, or failed if the app may have received output of this turn
        any other     failed

        A run that the app has cancelled becomes `cancelled` instead of `expired` or `failed`.
        """
        if reason is WORKER_DIED:
            return self._release_lease()
        if reason and reason.request_id:
            self._request_id = reason.request_id
        try:
            with self.call_context.begin_write() as repository:
                return self._save_termination(repository, self._lock_leased_run(repository).run, reason)
        except NotFoundError:  # The thread has been deleted, so there is nothing to save.
            run = lifecycle.transition_run(self.run, "cancelling", time.time())
            return [
                build_status_event(run),
                *lifecycle.terminate_run(run, self.get_partial_output(), "cancelled", time.time()),
            ]
        except LeaseLostError as error:
            is_restarted = lifecycle.needs_worker(error.stored_run)
            return [self._build_lease_error() if is_restarted else build_status_event(error.stored_run)]
        except StoreError as error:
            cause = reason.cause if reason else "store_error"
            log_run_problem(self._add_request_fields(self.run), "could not be saved", cause, str(error), logging.ERROR)
            return [StreamError(str(error))]

    def _release_lease(self) -> list[Event]:
        # If this transaction fails, the lease expires and `recovery` reaches the same result.
        with suppress(NotFoundError, LeaseLostError, StoreError), self.call_context.begin_write() as repository:
            stored_run, lease = self._lock_leased_run(repository)
            if persistence.may_have_delivered_output(repository, stored_run, lease):
                run = self._add_request_fields(stored_run)
                return persistence.save_termination(repository, run, "failed", WORKER_DIED, self.get_partial_output())
            repository.update(stored_run, **RELEASED_LEASE.to_columns())
        return [self._build_lease_error()]

    def _save_termination(self, repository: Repository, run: Run, failure: Failure | None) -> list[Event]:
        translator = self.translator
        events = self._unsaved_events + (translator.flush_events() if translator else [])
        persistence.save_events(repository, events)
        if run.status == "cancelling":
            events.append(build_status_event(run))
        if translator:
            run = replace(run, usage=translator.run.usage, first_output_at=translator.run.first_output_at)
        status: lifecycle.TerminationStatus = "failed" if failure else "expired"
        run = self._add_request_fields(run)
        return events + persistence.save_termination(repository, run, status, failure, self.get_partial_output())

    def close(self, last_events: list[Event], reason: Failure | None = None) -> None:
        """Ends the spans, publishes `last_events` and ends the event stream. Only the first call has an effect."""
        if self.is_closed:
            return
        status = getattr(last_events[-1], "verb", "lost")
        run = getattr(last_events[-1], "subject", self.run)
        # The spans end first, because process exit waits only until `is_closed` is set.
        tracer, self.tracer = self.tracer, NO_OP_TRACER
        tracer.observe_events(last_events)
        tracer.end_run_span(run, status, self.translator, reason.cause if reason else "run_lost")
        if self.is_closed:  # Another thread has closed the context meanwhile.
            return
        self.is_closed = True
        if status not in ("failed", "expired"):  # `persistence` reports those.
            logger.info("Run %s: %s", self.run.id, status)
        if self.queue:
            self.queue.put(last_events)
            self.queue.put(None)
        with suppress(InvalidStateError):  # Process exit can race with the worker's own call.
            self.closed_future.set_result(None)

    def _add_request_fields(self, run: Run) -> Run:
        return replace(run, request_id=self._request_id, trace=self.tracer.get_checkpoint() or self.run.trace)

    def _lock_leased_run(self, repository: Repository) -> LeasedRun:
        """Locks the thread and reads the run. Raises LeaseLostError, or NotFoundError if the thread is deleted."""
        repository.lock_thread(self.run.thread_id)
        latest = find_latest_run(repository, self.run.thread_id)
        if latest is None or latest.lease.worker != self._lease_token:
            raise LeaseLostError(repository.get(Run, self.run.id, thread_id=self.run.thread_id))
        return latest

    def _build_lease_error(self) -> StreamError:
        return StreamError(f"This stream's worker lost the lease on run {self.run.id}. Poll the run for its status.")


def _get_changed_run(event: Event) -> Run | None:
    return event.subject if isinstance(event, Change) and isinstance(event.subject, Run) else None
