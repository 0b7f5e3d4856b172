"""Recovers a run whose lease has expired, or which has expired in `requires_action`. See the package docstring."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from shim.engine.context import CallContext
from shim.engine.runner import heartbeat, persistence, tracing
from shim.engine.runner.persistence import WORKER_DIED, Failure, log_run_problem
from shim.engine.runner.worker import Worker
from shim.model.lifecycle import TerminationStatus, is_active, needs_worker, transition_run
from shim.model.objects import Entry, Message, Run, Thread
from shim.store.leases import Lease, find_latest_run
from shim.store.repository import Repository
from shim.translation.foundry_tools import can_have_side_effects

MAX_RESTARTS = 2
"""Each restart is billed, and a process that exits before a turn can finish would restart the run indefinitely."""


def recover_run(context: CallContext, thread_id: str) -> None:
    """Terminates or restarts the thread's latest run if necessary. Raises NotFoundError for an unknown thread."""
    with context.begin_read() as repository:
        latest = find_latest_run(repository, thread_id)
        if latest is None:
            repository.get(Thread, thread_id)
    if latest is None or not _needs_recovery(*latest):
        return
    with context.begin_write() as repository:
        repository.lock_thread(thread_id)
        latest = find_latest_run(repository, thread_id)  # A concurrent call may have recovered the run already.
        worker = (
            _terminate_or_restart_run(context, repository, *latest) if latest and _needs_recovery(*latest) else None
        )
    if worker:
        worker.start()


def _needs_recovery(run: Run, lease: Lease) -> bool:
    if needs_worker(run):
        # A clock adjustment or a suspended process can expire the lease of a healthy worker.
        return time.time() >= lease.expires_at and not heartbeat.has_live_worker(lease.worker)
    return is_active(run) and time.time() >= run.expires_at


def _terminate_or_restart_run(context: CallContext, repository: Repository, run: Run, lease: Lease) -> Worker | None:
    """Returns the new worker if the run restarts."""
    if run.status == "cancelling":
        _terminate_run(repository, run, "cancelled", partial_output=lease.partial_output)
    elif time.time() >= run.expires_at:
        _terminate_run(repository, run, "expired", partial_output=lease.partial_output)
    elif persistence.may_have_delivered_output(repository, run, lease):
        _terminate_run(repository, run, "failed", WORKER_DIED, lease.partial_output)
    elif any(map(can_have_side_effects, [run, *persistence.iterate_descendants(repository, run)])):
        reason = "It is not restarted, since it may already have called an OpenAPI tool or an Azure Function."
        _terminate_run(repository, run, "failed", _build_restart_failure(reason))
    elif blocker := _find_restart_blocker(context, run):
        _delete_open_entries(repository, run)
        _terminate_run(repository, run, "failed", _build_restart_failure(blocker))
    else:
        return _restart_run(context, repository, run)
    return None


def _terminate_run(
    repository: Repository,
    run: Run,
    status: TerminationStatus,
    failure: Failure | None = None,
    partial_output: Iterable[Entry] = (),
) -> None:
    persistence.save_termination(repository, run, status, failure, partial_output)
    repository.after_commit.append(partial(tracing.trace_termination, run, status, failure.cause if failure else None))


def _build_restart_failure(reason: str) -> Failure:
    error = replace(WORKER_DIED.error, message=f"{WORKER_DIED.error.message} {reason}")
    return WORKER_DIED._replace(error=error, note=reason)


def _find_restart_blocker(context: CallContext, run: Run) -> str | None:
    """Returns the reason why `run` must not restart, if there is one."""
    if run.ancestors:
        return "A connected agent's run is not restarted: a restarted parent starts a new one."
    if run.restarts >= MAX_RESTARTS:
        return (
            f"It has been restarted {MAX_RESTARTS} times already. If this app's processes exit before the end of a "
            "run, use the gateway (shim serve)."
        )
    if context.settings.find_backend(run.backend_name) is None:
        return f"Its backend, '{run.backend_name}', is no longer in the settings."
    if run.backend_url not in (None, context.create_backend_client(run.backend_name).endpoint.name):
        return f"Its backend, {run.backend_url}, is not the one in this caller's settings."
    return None


def _delete_open_entries(repository: Repository, run: Run) -> None:
    for entry in persistence.list_open_entries(repository, run):
        repository.delete(entry)
        if isinstance(entry, Message):
            repository.increment_message_count(run.thread_id, -1)


def _restart_run(context: CallContext, repository: Repository, run: Run) -> Worker:
    note = "No output had been delivered"
    repository.after_commit.append(partial(log_run_problem, run, "starts its turn again", WORKER_DIED.cause, note))
    _delete_open_entries(repository, run)
    persistence.cancel_descendants(repository, run)
    if run.status != "queued":
        run = transition_run(run, "queued", time.time())
    worker = Worker(context, replace(run, restarts=run.restarts + 1), streamed=False, is_restart=True)
    repository.update(worker.run, **worker.build_lease().to_columns())
    return worker
