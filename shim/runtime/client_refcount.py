"""Reference counts of the runs that use each of the app's HTTP clients, so that closing a client does not end its runs.

While a count is above zero, a close is deferred, and the last run to finish performs it. An app can also close its HTTP
client directly, which shim observes only at the client's connection pools, so those are counted too.
"""

import threading
from collections import Counter
from dataclasses import dataclass, field

from shim.runtime.process import cache_per_process
from shim.sdk import pools


@dataclass
class _ReferenceCounts:
    """The clients and pools that this process's runs are using, and those whose close is deferred."""

    run_counts: Counter[object] = field(default_factory=Counter)
    deferred_closes: set[object] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=lambda: threading.Lock())


_get_reference_counts = cache_per_process(_ReferenceCounts)


def acquire_client(http: object) -> None:
    counts, client_pools = _get_reference_counts(), pools.partition_pools(http)
    for pool in client_pools:
        pool.defer_close = defer_close
    with counts.lock:
        counts.run_counts.update([http, *client_pools])


def release_client(http: object) -> set[object]:
    """Decrements the counts of `http` and its pools, and returns those that the caller must close."""
    counts, references = _get_reference_counts(), Counter([http, *pools.partition_pools(http)])
    with counts.lock:
        counts.run_counts -= references
        to_close = {
            closable
            for closable in references
            if closable in counts.deferred_closes and closable not in counts.run_counts
        }
        counts.deferred_closes -= to_close
        return to_close


def defer_close(closable: object) -> bool:
    """Returns True if a run is using the client or pool `closable`, in which case the last such run closes it."""
    counts = _get_reference_counts()
    with counts.lock:
        is_in_use = closable in counts.run_counts
        if is_in_use:
            counts.deferred_closes.add(closable)
        return is_in_use


def is_close_deferred(http: object) -> bool:
    return http in _get_reference_counts().deferred_closes
