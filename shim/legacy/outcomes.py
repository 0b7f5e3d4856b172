"""The outcomes of the runs that are forwarded to a legacy service."""

import time

from shim.backends.client import BackendClient
from shim.engine.context import CallContext
from shim.engine.runner import persistence
from shim.legacy import serialization
from shim.model.errors import BackendError
from shim.model.objects import Json
from shim.model.outcomes import ACTIVE_STATUSES, Outcome
from shim.store import outcomes

_RUNNING_STATUSES = ("queued", "in_progress")


class OutcomeRecorder:
    """Times one forwarded request, and records the outcome of the run in its response."""

    def __init__(self, context: CallContext, backend_name: str, backend: BackendClient) -> None:
        self._context = context
        self._backend = backend
        self._backend_name = backend_name
        self._started_at = time.time()
        self._first_output_seconds: float | None = None
        self.request_id: str | None = None

    def record_chunk(self, chunk: bytes) -> None:
        """Records the time of the first chunk of an event stream that contains output."""
        if self._first_output_seconds is None and (b".delta" in chunk or b"requires_action" in chunk):
            self._first_output_seconds = time.time() - self._started_at

    def record_outcome(self, run: Json) -> None:
        """Records any state of `run`."""
        outcome = self._build_outcome(run)
        with self._context.begin_read() as repository:
            recorded_status = outcomes.find_status(repository, outcome.run_id, self._backend_name)
        # Polling must not write, except when the run starts or stops waiting for tool outputs, and when it ends.
        if recorded_status in _RUNNING_STATUSES and outcome.status in _RUNNING_STATUSES:
            return
        if recorded_status == outcome.status:
            return
        with self._context.begin_write() as repository:
            repository.lock_id(outcome.run_id)
            is_new = outcomes.add_outcome(repository, outcome)
        if is_new and outcome.status in outcomes.FAILURE_STATUSES:
            self._log_failure(run)

    def update_outcomes(self, remote_thread_id: str, runs: list[Json]) -> bool:
        """Records those of a thread's listed `runs` that were last seen active. Returns whether any has ended."""
        with self._context.begin_read() as repository:
            active_ids = outcomes.list_active_run_ids(repository, remote_thread_id)
        recorded_runs = [run for run in runs if run["id"] in active_ids]
        for run in recorded_runs:
            self.record_outcome(run)
        return any(run["status"] not in ACTIVE_STATUSES for run in recorded_runs)

    def _build_outcome(self, run: Json) -> Outcome:
        usage = serialization.parse_usage(run.get("usage"))
        created_at = serialization.parse_timestamp(run.get("created_at"))
        # A service truncates times to whole seconds, which would sort this run before earlier stored runs.
        if not created_at or created_at == int(self._started_at):
            created_at = self._started_at
        # Only a run that waits for tool outputs is certain to expire. Any other may end without shim seeing how.
        is_waiting = run["status"] == "requires_action"
        return Outcome(
            run_id=run["id"],
            backend_name=self._backend_name,
            created_at=created_at,
            status=run["status"],
            first_output_seconds=self._first_output_seconds,
            input_tokens=usage.input,
            output_tokens=usage.output,
            remote_thread_id=run.get("thread_id"),
            cached_tokens=usage.cached,
            reasoning_tokens=usage.reasoning,
            model=run.get("model"),
            assistant_id=run.get("assistant_id"),
            expires_at=(serialization.parse_timestamp(run.get("expires_at")) or None) if is_waiting else None,
            rollout=self._context.settings.rollout_state,
        )

    def _log_failure(self, run: Json) -> None:
        error = run.get("last_error")
        cause = self._backend.endpoint.redact(BackendError.from_body(error).cause) if error else "unfinished"
        persistence.log_problem_by_id(
            run["id"], run.get("thread_id", ""), self._backend_name, self.request_id, run["status"], cause
        )
