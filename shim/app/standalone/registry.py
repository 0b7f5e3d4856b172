"""The runs of `translate` and `dispatch` that the app may still send a request for."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Protocol

from shim.backends.endpoints import Endpoint
from shim.model.events import Event
from shim.runtime.process import cache_per_process
from shim.translation.standalone import EXPIRY_SECONDS, StandaloneRun

MAX_RUN_COUNT = 10_000
MAX_TOTAL_BYTES = 128 * 2**20
"""The limit on the total size of the retained requests and responses. The run that was used last is retained at any size."""
RETENTION_SECONDS = 2 * EXPIRY_SECONDS
"""How long an unused run is retained. A backend's container, with its files, lasts as long."""


class ActiveTurn(Protocol):
    """The part of `TurnWorker`, which imports this module, that a cancellation uses."""

    def publish_events(self, events: list[Event]) -> None: ...
    def interrupt(self) -> None: ...


@dataclass(eq=False)
class RegisteredRun:
    """A run, and where its requests go. A thread that reads or changes `state` holds `lock`."""

    state: StandaloneRun
    endpoint: Endpoint | None
    """That of the app's own request. None if it is not known, in which case the caller's backend is used."""
    lock: threading.Lock = field(default_factory=lambda: threading.Lock())  # gevent may patch it after this import.
    worker: ActiveTurn | None = None
    """None during the first turn, whose stream the app reads, and between turns."""
    file_count: int = 0
    """The number of files that `update_registration` has seen."""


@dataclass
class _Slot:
    run: RegisteredRun
    keys: set[str]
    size: int
    used_at: float


class Registry:
    """Finds a run by its own id, or by the id of a thread or file that only it has. Evicts the least recently used."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots: OrderedDict[RegisteredRun, _Slot] = OrderedDict()
        self._runs_by_key: dict[str, RegisteredRun] = {}
        self._total_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._slots)

    def put_run(self, run: RegisteredRun, size: int) -> None:
        """Adds `run`, or updates its ids and size, and restarts its retention period."""
        state = run.state
        keys, thread_id = {state.run.id, *state.files}, state.run.thread_id
        with self._lock:
            if state.has_own_thread or thread_id in self._runs_by_key:  # A thread id refers to its newest run.
                keys.add(thread_id)
            self._remove_run(run)
            self._slots[run] = _Slot(run, keys, size, time.time())
            self._runs_by_key.update(dict.fromkeys(keys, run))
            self._total_bytes += size
            self._evict_runs()

    def find_run(self, id: str) -> RegisteredRun | None:
        with self._lock:
            self._evict_runs()
            return self._runs_by_key.get(id)

    def _evict_runs(self) -> None:
        while oldest := next(iter(self._slots.values()), None):
            is_over_limit = len(self._slots) > MAX_RUN_COUNT or self._total_bytes > MAX_TOTAL_BYTES
            if time.time() - oldest.used_at < RETENTION_SECONDS and not (is_over_limit and len(self._slots) > 1):
                return
            self._remove_run(oldest.run)

    def _remove_run(self, run: RegisteredRun) -> None:
        if slot := self._slots.pop(run, None):
            self._total_bytes -= slot.size
            for key in slot.keys:
                if self._runs_by_key.get(key) is run:
                    del self._runs_by_key[key]


@cache_per_process
def get_registry() -> Registry:
    return Registry()


def update_registration(run: RegisteredRun) -> None:
    """Registers `run` if it has just come to need tool outputs or generated a file, and updates it when a turn ends.

    Call it before the app receives the events of that change.
    """
    state, registry = run.state, get_registry()
    has_new_files, run.file_count = len(state.files) > run.file_count, len(state.files)
    if has_new_files or (
        state.has_turn_ended
        and (state.run.pending_calls or registry.find_run(state.run.id) or registry.find_run(state.run.thread_id))
    ):
        registry.put_run(run, state.estimate_size())
