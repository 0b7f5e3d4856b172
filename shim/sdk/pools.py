"""Partitions the connection pools of an app's HTTP client by process and by event loop.

httpx shares one pool among all users of a client. A socket that a forked child shares with its parent mixes their
responses, and a socket opened on one event loop is unusable on the next. So each pool is replaced by a proxy that
routes a request to a copy with the same certificates, proxy settings and limits. An unrecognized pool is unchanged.
"""

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from shim.sdk.monkey_patching import get_process_key, patch_ssl_contexts

NESTED_REQUEST_EXTENSION = "shim.nested"
"""Marks a request whose sender already has a connection checked out, and could deadlock waiting for another."""

_POOL_STATE_ATTRIBUTES = ("_connections", "_requests", "_optional_thread_lock")
_MAX_WRAPPER_DEPTH = 5

_pools_by_client: "WeakKeyDictionary[object, list[PartitionedPool]]" = WeakKeyDictionary()


def partition_pools(http: object) -> "list[PartitionedPool]":
    """Returns the pools of the client `http`, and partitions them on the first call."""
    try:
        if http not in _pools_by_client:
            _pools_by_client[http] = [
                pool for transport in list_transports(http) for pool in _partition_recursively(transport)
            ]
        return _pools_by_client[http]
    except TypeError:  # A mock client may be unhashable.
        return []


def partition_transport_pools(transport: object) -> None:
    """Partitions the pools of `transport`, which several clients share."""
    list(_partition_recursively(transport))


def list_transports(http: object) -> list[object]:
    """Returns the default transport of `http`, and those mounted for proxies or specific hosts."""
    mounts = getattr(http, "_mounts", None)
    transports = [getattr(http, "_transport", None), *(mounts.values() if isinstance(mounts, dict) else ())]
    return [transport for transport in transports if transport is not None]


def copy_as_open_client(http: Any) -> Any:
    """Returns an open copy of the closed client `http` that uses the same pools. `http` stays closed."""
    open_client = copy.copy(http)
    open_client._state = type(http._state).OPENED
    return open_client


def _partition_recursively(transport: object, depth: int = 0) -> "Iterator[PartitionedPool]":
    """Partitions and yields the pools of `transport` and of any that it wraps, as retry and tracing transports do."""
    members = getattr(transport, "__dict__", {})
    for name, member in list(members.items()):
        if isinstance(member, PartitionedPool):
            yield member
        elif hasattr(type(member), "handle_request") or hasattr(type(member), "handle_async_request"):
            if name == "_pool" and all(hasattr(member, state) for state in _POOL_STATE_ATTRIBUTES):
                # `setdefault` gives concurrent threads the same proxy.
                members[name] = members.setdefault("_shim_pool", PartitionedPool(member))
                yield members[name]
            elif depth < _MAX_WRAPPER_DEPTH:
                yield from _partition_recursively(member, depth + 1)


class _PartitionKey(NamedTuple):
    """Identifies a group of requests that can share connections."""

    process: Hashable
    loop: asyncio.AbstractEventLoop | None
    is_nested: bool


class PartitionedPool:
    """A proxy for a sync or async httpcore pool that has one copy of the pool per `_PartitionKey`."""

    def __init__(self, original: Any) -> None:
        self._original = original
        """Never used or closed, because its connections may belong to a parent process."""
        self._partitions: dict[_PartitionKey, Any] = {}
        self._closers: dict[_PartitionKey, AsyncGenerator[None, None]] = {}
        self.defer_close: Callable[[object], bool] = lambda pool: False
        """Called before each close. Returns True if the pool is in use and will be closed again afterwards."""

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)

    def handle_request(self, request: Any) -> Any:
        return self._get_partition(
            _PartitionKey(get_process_key(), None, NESTED_REQUEST_EXTENSION in request.extensions)
        ).handle_request(request)

    async def handle_async_request(self, request: Any) -> Any:
        key = _PartitionKey(get_process_key(), _find_running_loop(), NESTED_REQUEST_EXTENSION in request.extensions)
        pool = self._get_partition(key)
        if key.loop and key not in self._closers:
            self._remove_closed_loop_partitions()
            self._closers[key] = _close_at_loop_shutdown(pool, key.process)
            await anext(self._closers[key])
        return await pool.handle_async_request(request)

    def fail_queued_requests(self, marker: object, error: Exception) -> None:
        """Raises `error` in each sync request that is queued for a connection and has `marker` in its extensions."""
        for pool in self._get_process_partitions().values():
            # On AttributeError, the wait ends at a free connection.
            with suppress(AttributeError), pool._optional_thread_lock:
                for pool_request in pool._requests:
                    if pool_request.is_queued() and marker in pool_request.request.extensions.values():
                        pool_request.assign_to_connection(_FailingConnection(error))

    def close(self) -> None:
        if self.defer_close(self):
            return
        for pool in self._get_process_partitions().values():
            pool.close()

    async def aclose(self) -> None:
        if self.defer_close(self):
            return
        for key, pool in self._get_process_partitions().items():
            if key.loop is _find_running_loop():
                await pool.aclose()
            else:
                self._remove_partition(key)

    def __enter__(self) -> "PartitionedPool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> "PartitionedPool":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _get_partition(self, key: _PartitionKey) -> Any:
        if (pool := self._partitions.get(key)) is None:
            pool = copy.copy(self._original)
            patch_ssl_contexts(vars(pool).values())
            for name in _POOL_STATE_ATTRIBUTES:
                setattr(pool, name, type(getattr(pool, name))())
            pool = self._partitions.setdefault(key, pool)
        return pool

    def _get_process_partitions(self) -> dict[_PartitionKey, Any]:
        """Returns this process's partitions. A parent's are untouched, because closing one can shut down its socket."""
        return {key: pool for key, pool in self._partitions.copy().items() if key.process == get_process_key()}

    def _remove_closed_loop_partitions(self) -> None:
        for key in self._get_process_partitions():
            if key.loop and key.loop.is_closed():
                self._remove_partition(key)

    def _remove_partition(self, key: _PartitionKey) -> None:
        self._partitions.pop(key, None)
        self._closers.pop(key, None)


async def _close_at_loop_shutdown(pool: Any, process: Hashable) -> AsyncGenerator[None, None]:
    """Closes `pool` on its event loop when that loop shuts down or this generator is garbage-collected.

    asyncio has no loop shutdown hook, but it finalizes a loop's open async generators.
    """
    try:
        yield
    finally:
        if process == get_process_key() and _find_running_loop():
            await pool.aclose()


def _find_running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:  # The app's other calls may run on trio.
        return None


class _FailingConnection:
    """A fake connection that is assigned to a queued request to wake it with an error."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def handle_request(self, request: object) -> None:
        raise self._error
