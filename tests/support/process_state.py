"""The state that shim shares between all clients in a process."""

from shim.backends.detection import get_detection_cache_entry, get_model_constraints
from shim.engine.runner import heartbeat
from shim.store import database


def reset_process_state():
    """Stops the workers, closes the stores and clears the caches, so that no state leaks into the next test."""
    # An abandoned run would fail, and log its failure, during a later test.
    for worker in heartbeat._list_workers():
        worker.release_lease()
        worker.runtime.interrupt()
    while database._databases:
        database._databases.popitem()[1].close()
    # These caches are keyed by the backend's URL, and the operating system reuses ports.
    get_model_constraints.cache_clear()
    get_detection_cache_entry.cache_clear()
