"""The process's heartbeat thread, which renews its workers' leases and interrupts cancelled or expired runs.

The module also tracks the process's workers, so that process exit can wait for them.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from shim.engine.context import CallContext
from shim.model.errors import StoreError
from shim.model.objects import Entry, Run
from shim.runtime.base import EventQueue, Runtime
from shim.runtime.process import cache_per_process, install_exit_hooks, is_exiting_on_ctrl_c, register_exit_callback
from shim.store import leases
from shim.store.database import Database

logger = logging.getLogger("shim")

TICK_INTERVAL_SECONDS = 1.0
RENEWAL_INTERVAL_SECONDS = 5.0
LEASE_SECONDS = 20.0

_EXIT_POLL_SECONDS = 0.01
_EXIT_WARNING_DELAY_SECONDS = 2.0


class MonitoredWorker(Protocol):
    """The part of `Worker` that the heartbeat uses."""

    call_context: CallContext
    lease_token: str
    runtime: Runtime
    queue: EventQueue | None
    renewed_at: float

    @property
    def run(self) -> Run: ...
    @property
    def is_finished(self) -> bool: ...
    def get_partial_output(self) -> list[Entry]: ...
    def release_lease(self) -> None: ...


@dataclass
class _HeartbeatState:
    """The process's workers by token, and whether the heartbeat's thread is running."""

    workers: dict[str, MonitoredWorker] = field(default_factory=dict)
    is_running: bool = False
    lock: threading.Lock = field(default_factory=lambda: threading.Lock())


_get_state = cache_per_process(_HeartbeatState)


def register_worker(worker: MonitoredWorker) -> None:
    install_exit_hooks()
    state = _get_state()
    with state.lock:
        state.workers[worker.lease_token] = worker
        if not state.is_running:
            threading.Thread(target=_run_heartbeat, args=(state,), name="shim-heartbeat", daemon=True).start()
            state.is_running = True


def unregister_worker(worker: MonitoredWorker) -> bool:
    """Returns whether `worker` was registered. Of several concurrent callers, exactly one gets True."""
    return _get_state().workers.pop(worker.lease_token, None) is not None


def has_live_worker(token: str | None) -> bool:
    """Returns whether `token` is the lease token of a worker in this process that can make progress."""
    worker = _get_state().workers.get(token or "")
    if worker is None or worker.is_finished or worker.runtime.is_loop_closed():
        return False
    return _can_make_progress(worker, LEASE_SECONDS)


def has_active_workers() -> bool:
    return any(not worker.is_finished for worker in _list_workers())


def count_runs_without_stream(tenant: str) -> int:
    """Returns the number of runs of `tenant` that are active in this process and have no open event stream."""
    active_workers = (
        worker for worker in _list_workers() if worker.call_context.tenant == tenant and not worker.is_finished
    )
    return sum(worker.queue is None or worker.queue.closed for worker in active_workers)


def interrupt_worker(token: str | None) -> None:
    """Interrupts the worker with `token` if it is in this process. Another process's heartbeat does so at its next
    tick.
    """
    if token and (worker := _get_state().workers.get(token)):
        worker.runtime.interrupt()


def release_all_leases() -> None:
    """Releases every worker's lease, so that recovery need not wait for the leases to expire."""
    for worker in _list_workers():
        worker.release_lease()


@register_exit_callback
def wait_for_all_workers() -> None:
    """Waits for the process's runs, so that a short-lived process does not cause a second billed request."""
    try:
        if not is_exiting_on_ctrl_c():
            _wait_until_finished(_list_workers)
    except KeyboardInterrupt:
        pass
    finally:
        release_all_leases()


def wait_for_worker(worker: MonitoredWorker) -> None:
    """Waits for a run that starts too late for `wait_for_all_workers`."""
    try:
        _wait_until_finished(lambda: [worker])
    except KeyboardInterrupt:
        worker.release_lease()
        raise


def _wait_until_finished(list_workers: Callable[[], list[MonitoredWorker]]) -> None:
    started_at, has_warned = time.monotonic(), False
    while pending_workers := [worker for worker in list_workers() if _will_finish(worker)]:
        if not has_warned and time.monotonic() - started_at > _EXIT_WARNING_DELAY_SECONDS:
            logger.warning("Waiting for %d run(s) to finish before exiting. Ctrl-C skips this", len(pending_workers))
            has_warned = True
        time.sleep(_EXIT_POLL_SECONDS)


def _will_finish(worker: MonitoredWorker) -> bool:
    """Returns whether `worker` has a thread, or a loop on another thread, that continues while the app exits."""
    can_continue = worker.runtime.runs_on_other_thread() and _can_make_progress(worker, LEASE_SECONDS)
    return can_continue and not worker.is_finished and time.time() < worker.run.expires_at


def _list_workers() -> list[MonitoredWorker]:
    return list(_get_state().workers.copy().values())


def _run_heartbeat(state: _HeartbeatState) -> None:
    while True:
        time.sleep(TICK_INTERVAL_SECONDS)
        with state.lock:
            workers = [worker for worker in state.workers.copy().values() if not worker.is_finished]
            if not workers:
                state.is_running = False
                return
        workers_by_database = defaultdict(list)
        for worker in workers:
            workers_by_database[worker.call_context.database].append(worker)
        for database, workers in workers_by_database.items():
            try:
                _check_workers(database, workers)
            except StoreError as error:
                logger.warning("Could not renew the leases of active runs: %s", error)
            except Exception:  # Every run in the process depends on this thread.
                logger.exception("Unexpected error in the heartbeat of active runs")


def _check_workers(database: Database, workers: list[MonitoredWorker]) -> None:
    with database.transaction(write=False) as connection:
        valid_tokens = leases.select_valid_leases(connection, [worker.lease_token for worker in workers])
    now = time.time()
    due_workers = []
    for worker in workers:
        if worker.runtime.is_loop_closed():
            worker.release_lease()
        elif worker.lease_token not in valid_tokens or now >= worker.run.expires_at:
            worker.runtime.interrupt()
        elif 0 <= now - worker.renewed_at < RENEWAL_INTERVAL_SECONDS:  # The clock may have moved backwards.
            continue
        elif _can_make_progress(worker, RENEWAL_INTERVAL_SECONDS):
            due_workers.append(worker)
    if due_workers:
        partial_outputs = {
            worker.lease_token: worker.get_partial_output() if worker.queue else [] for worker in due_workers
        }
        with database.transaction(write=True) as connection:
            leases.renew_leases(connection, now + LEASE_SECONDS, partial_outputs)
        for worker in due_workers:
            worker.renewed_at = now


def _can_make_progress(worker: MonitoredWorker, timeout_seconds: float) -> bool:
    """Returns whether the worker's event loop, if it has one, will resume the run.

    The reader of a stream may block the loop for a long time, and then continue. But an app that blocks the loop while
    it polls is waiting for this run, so that lease must expire for the run to be recovered.
    """
    return (
        bool(worker.queue and worker.runtime.is_loop_running())
        or worker.runtime.get_blocked_seconds() < timeout_seconds
    )
