"""Pages of the assistant list and the thread list during a rollout, merged from the legacy service and the store.

Objects are sorted by creation second, the service's resolution. Within a second, remote objects come first in the
service's order, and stored ones follow. An object that has the same second in both retains its remote position, so a
thread that moves while the app paginates is neither skipped nor repeated.

The service paginates only by id, and may reject a deleted one. Each process therefore has an index of the positions
of the remote ids that it listed recently. It locates a deleted cursor, and supplies nearby ids from which to resume.
On an index miss, the remote list is read from its start. Only positions are cached: each page fetches the objects
again, so it reflects every update and deletion.
"""

import heapq
import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from shim.backends.pagination import RemoteCursor
from shim.dialects.base import Dialect
from shim.engine import access, declared, key_accounts
from shim.engine.context import CallContext
from shim.legacy import assistant_cache, assistants, circuit_breaker, serialization, threads
from shim.legacy.client import LegacyClient
from shim.model.errors import BackendError, NotFoundError
from shim.model.inputs import Page, Paging
from shim.model.objects import Assistant, Json, Thread
from shim.runtime.process import cache_per_process
from shim.store import listing, outages
from shim.store.accounts import build_assistant_condition
from shim.store.database import Database
from shim.store.listing import Condition, Cursor, T
from shim.store.repository import Repository, get_display_name
from shim.store.vector_stores import filter_deleted_resources

_STORED_BATCH_SIZE = 100
_MAX_INDEXED_SECONDS = 2000
_MAX_CURSOR_IDS = 3

_Direction = Literal[1, -1]
"""1 for oldest first, and -1 for newest first."""


class _SortKey(NamedTuple):
    """An object's position in the merged list."""

    second: int
    is_stored: bool
    position: Cursor

    @classmethod
    def from_rank(cls, second: int, rank: int) -> "_SortKey":
        return cls(second, False, Cursor(second, rank))


_Entry = tuple[_SortKey, Json]


class _PositionIndex:
    """An LRU cache from a creation second to the rank of each remote id within it. Deleted ids are retained."""

    def __init__(self) -> None:
        self._ranks_by_second: OrderedDict[int, dict[str, int]] = OrderedDict()
        self._lock = threading.Lock()

    def add_second(self, second: int, ids: list[str]) -> dict[str, int]:
        """Indexes the `ids` of `second`, given oldest first. Returns the rank of each id."""
        with self._lock:
            ranks = self._ranks_by_second.pop(second, {})
            if not ranks.keys() >= set(ids):
                # A new id is expected to be the newest of its second. Otherwise the ranks are rebuilt.
                indexed_ids = [id for id in ids if id in ranks]
                ranks = dict(ranks) if ids[: len(indexed_ids)] == indexed_ids else {}
                for id in ids:
                    ranks.setdefault(id, len(ranks))
            self._ranks_by_second[second] = ranks
            if len(self._ranks_by_second) > _MAX_INDEXED_SECONDS:
                self._ranks_by_second.popitem(last=False)
            return ranks

    def find_sort_key(self, id: str) -> _SortKey | None:
        with self._lock:
            for second, ranks in self._ranks_by_second.items():
                if id in ranks:
                    return _SortKey.from_rank(second, ranks[id])
        return None

    def build_cursor(self, second: int, direction: _Direction) -> RemoteCursor:
        """Returns the last id of each of the `_MAX_CURSOR_IDS` nearest seconds that precede `second` in `direction`."""
        with self._lock:
            preceding = [other for other in self._ranks_by_second if other * direction < second * direction]
            nearest = sorted(preceding, reverse=direction < 0)[-_MAX_CURSOR_IDS:]
            return tuple(list(self._ranks_by_second[other])[-1 if direction > 0 else 0] for other in nearest)


_get_indexes = cache_per_process(lambda: WeakKeyDictionary[Database, dict[tuple[object, ...], _PositionIndex]]())


class _RemoteList(Protocol):
    """The remote objects of a merged list."""

    def find_object(self, id: str) -> Json | None: ...

    def iterate_objects(self, direction: _Direction, cursor: RemoteCursor) -> Iterator[Json]:
        """Yields at least the objects after `cursor`."""


@dataclass
class _LiveList:
    """A collection as the legacy service returns it."""

    client: LegacyClient
    collection: str

    def find_object(self, id: str) -> Json | None:
        try:
            return self.client.wait_for(self.client.get(self.collection, id))
        except BackendError as error:
            if error.status not in (400, 404):
                raise
        return None

    def iterate_objects(self, direction: _Direction, cursor: RemoteCursor) -> Iterator[Json]:
        return self.client.iterate_collection(self.collection, "asc" if direction > 0 else "desc", cursor)


@dataclass
class _OfflineList:
    """The cached remote objects, oldest first, which replace `_LiveList` during an outage."""

    objects: list[Json]

    def find_object(self, id: str) -> Json | None:
        return next((item for item in self.objects if item["id"] == id), None)

    def iterate_objects(self, direction: _Direction, cursor: RemoteCursor) -> Iterator[Json]:
        return iter(self.objects[::direction])


class _View(Protocol[T]):
    """The rules that determine which version of an object is listed."""

    kind: type[T]
    groups: Sequence[Condition]
    """The stored rows that the caller may list."""

    def render_stored(self, repository: Repository, stored: T) -> Json | None:
        """Returns `stored` in wire format, or None if its stored version is not listed."""

    def find_hidden_ids(
        self, repository: Repository, remote_objects: list[Json], stored: dict[str, T | None]
    ) -> set[str]:
        """Returns the ids of the `remote_objects` that are not listed. `stored` maps a deleted id to None."""


class _ThreadView:
    """Lists the stored version of a thread, unless that is only a backup."""

    def __init__(self, dialect: Dialect, context: CallContext, backend_name: str) -> None:
        self.kind = Thread
        self.groups: Sequence[Condition] = listing.build_owner_groups(access.get_listable_thread_owners(context))
        self._rendering = dialect.rendering
        self._backend_name = backend_name

    def render_stored(self, repository: Repository, stored: Thread) -> Json | None:
        if threads.is_backup(stored, self._backend_name):
            return None
        return self._rendering.render_thread(filter_deleted_resources(repository, stored))

    def find_hidden_ids(
        self, repository: Repository, remote_objects: list[Json], stored: dict[str, Thread | None]
    ) -> set[str]:
        deleted_ids = {id for id, thread in stored.items() if thread is None}
        return deleted_ids | listing.find_linked_remote_ids(repository, [thread["id"] for thread in remote_objects])


class _AssistantView:
    """Lists the stored version of an assistant if it is local or has unsent changes, or if `is_offline`."""

    def __init__(self, dialect: Dialect, context: CallContext, owners: set[str] | None, *, is_offline: bool) -> None:
        self.kind = Assistant
        self.groups: Sequence[Condition] = [build_assistant_condition(owners, list(context.declarations.assistants))]
        self._rendering = dialect.rendering
        self._context = context
        self._is_offline = is_offline

    def render_stored(self, repository: Repository, stored: Assistant) -> Json | None:
        served = declared.resolve_assistant(self._context, stored.id, stored)
        if served and (
            self._is_offline
            or assistants.is_local(self._context, served)
            or outages.find_ids_with_entries(repository, [served.id])
        ):
            return self._rendering.render_assistant(filter_deleted_resources(repository, served))
        return None

    def find_hidden_ids(
        self, repository: Repository, remote_objects: list[Json], stored: dict[str, Assistant | None]
    ) -> set[str]:
        deleted_ids = outages.find_ids_with_entries(
            repository, [id for id, assistant in stored.items() if assistant is None]
        )
        deleted_ids |= {id for tenant, id in self._context.declarations.deleted if tenant == self._context.tenant}
        return deleted_ids | {item["id"] for item in remote_objects if serialization.is_proxy_assistant(item)}


class _MergedListing(Generic[T]):
    """One page request: a slice of the merge of two sorted iterators, the remote objects and the stored rows."""

    def __init__(self, context: CallContext, address: str, view: _View[T], remote: _RemoteList, paging: Paging) -> None:
        self._context = context
        self._view: _View[T] = view
        self._remote = remote
        self._paging = paging
        self._direction: _Direction = 1 if (paging.order == "asc") != paging.is_backwards else -1
        self._ids_at_remote_position: set[str] = set()
        indexes = _get_indexes().setdefault(context.database, {})
        index_key = (context.tenant, context.credential and context.credential.fingerprint, address, view.kind)
        self._index = indexes.get(index_key) or _PositionIndex()
        key_accounts.set_cache_entry(indexes, index_key, self._index)

    def load_page(self) -> Page[Json]:
        paging = self._paging
        start_id, end_id = (paging.before, None) if paging.is_backwards else (paging.after, paging.before)
        end = self._locate_cursor(end_id)[0] if end_id else None
        start, remote_entries = self._locate_cursor(start_id) if start_id else (None, self._iterate_remote(None))
        entries = heapq.merge(
            remote_entries, self._iterate_stored(start), key=lambda entry: entry[0], reverse=self._direction < 0
        )
        items: list[Json] = []
        for key, item in entries:
            if len(items) > paging.limit or (end and not self._precedes(key, end)):
                break
            # `merge` reads one remote entry ahead, so every remote id of this second is already in the set.
            is_duplicate = key.is_stored and item["id"] in self._ids_at_remote_position
            if not is_duplicate and (not start or self._precedes(start, key)):
                items.append(item)
        return Page(items[: paging.limit][:: -1 if paging.is_backwards else 1], len(items) > paging.limit)

    def _precedes(self, first: _SortKey, second: _SortKey) -> bool:
        return first < second if self._direction > 0 else first > second

    def _locate_cursor(self, id: str) -> tuple[_SortKey, Iterator[_Entry]]:
        """Returns the sort key of `id`, and the remote entries from the start of its second. Raises NotFoundError."""
        kind = self._view.kind
        with self._context.begin_read() as repository:
            position = listing.find_cursor(repository, kind, self._view.groups, id)
            stored = repository.find(kind, id) if position else None
            is_stored_version_listed = bool(stored and self._view.render_stored(repository, stored))
        second = int(position.created_at) if position else self._find_remote_second(id)
        remote_entries = self._iterate_remote(second)
        first_entries = list(itertools.islice(remote_entries, 1))  # This indexes the whole second.
        key = self._index.find_sort_key(id)
        if not (key and key.second == second and (id in self._ids_at_remote_position or not is_stored_version_listed)):
            if position is None:
                raise NotFoundError(get_display_name(kind), id)
            key = _SortKey(second, True, position)
        return key, itertools.chain(first_entries, remote_entries)

    def _find_remote_second(self, id: str) -> int:
        if key := self._index.find_sort_key(id):
            return key.second
        if remote_object := self._remote.find_object(id):
            return _get_creation_second(remote_object)
        raise NotFoundError(
            get_display_name(self._view.kind), id, " If it has been deleted, list again from the start."
        )

    def _iterate_stored(self, start: _SortKey | None) -> Iterator[_Entry]:
        view, oldest_first = self._view, self._direction > 0
        # Within a second, the stored rows sort after every remote object.
        after = start and (start.position if start.is_stored else Cursor(start.second, -1))
        while True:
            with self._context.begin_read() as repository:
                rows = listing.list_from_cursor(
                    repository, view.kind, view.groups, after, _STORED_BATCH_SIZE, oldest_first=oldest_first
                )
                items = [(position, view.render_stored(repository, stored)) for position, stored in rows]
            yield from ((_SortKey(int(position.created_at), True, position), item) for position, item in items if item)
            if len(rows) < _STORED_BATCH_SIZE:
                return
            after = rows[-1][0]

    def _iterate_remote(self, first_second: int | None) -> Iterator[_Entry]:
        direction = self._direction
        cursor = () if first_second is None else self._index.build_cursor(first_second, direction)
        for second, group in itertools.groupby(self._remote.iterate_objects(direction, cursor), _get_creation_second):
            remote_objects = list(group)
            ranks = self._index.add_second(second, [item["id"] for item in remote_objects[::direction]])
            if first_second is None or second * direction >= first_second * direction:
                items = self._select_versions(second, remote_objects)
                self._ids_at_remote_position.update(item["id"] for item in items)
                yield from ((_SortKey.from_rank(second, ranks[item["id"]]), item) for item in items)

    def _select_versions(self, second: int, remote_objects: list[Json]) -> list[Json]:
        """Returns the version to list at the position of each of the `remote_objects` of `second`, if there is one."""
        view, items = self._view, []
        with self._context.begin_read() as repository:
            stored_by_id = listing.find_by_ids(
                repository, view.kind, view.groups, [item["id"] for item in remote_objects]
            )
            hidden_ids = view.find_hidden_ids(repository, remote_objects, stored_by_id)
            for remote_object in remote_objects:
                if remote_object["id"] in hidden_ids:
                    continue
                stored = stored_by_id.get(remote_object["id"])
                if not stored or not (stored_version := view.render_stored(repository, stored)):
                    items.append(remote_object)
                elif int(stored.created_at) == second:  # Otherwise it is listed at its stored position.
                    items.append(stored_version)
        return items


def list_threads(dialect: Dialect, context: CallContext, backend_name: str, paging: Paging) -> Page[Json]:
    """Returns a page of threads. Fails during an outage, since the app would treat a partial list as complete."""
    with circuit_breaker.connect_with_client_timeout(context, backend_name) as client:
        view = _ThreadView(dialect, context, backend_name)
        return _MergedListing(context, client.address, view, _LiveList(client, "threads"), paging).load_page()


def list_assistants(dialect: Dialect, context: CallContext, backend_name: str, paging: Paging) -> Page[Json]:
    """Returns a page of assistants. During an outage, uses the cached list, and fails if there is none."""
    owners, address = (
        access.get_listable_owners(context, Assistant),
        context.create_backend_client(backend_name).endpoint.name,
    )
    with context.begin_read() as repository:
        cached_list = outages.find_cached_list(repository, address, owners)
    cached_ids = cached_list.ids if cached_list else None
    connect = (
        circuit_breaker.connect_with_client_timeout
        if cached_ids is None
        else circuit_breaker.connect_with_short_timeout
    )
    try:
        with connect(context, backend_name) as client:
            if not paging.after and not paging.before:
                assistant_cache.refresh_stale_list(context, client)
            view = _AssistantView(dialect, context, owners, is_offline=False)
            return _MergedListing(context, address, view, _LiveList(client, "assistants"), paging).load_page()
    except BackendError as error:
        if not error.is_transient and not circuit_breaker.is_outage(error):
            raise
        if cached_ids is None:
            error.message += " The store lacks the service's whole list of assistants, and returns no partial list."
            raise
    view = _AssistantView(dialect, context, owners, is_offline=True)
    return _MergedListing(context, address, view, _load_offline_list(dialect, context, cached_ids), paging).load_page()


def _load_offline_list(dialect: Dialect, context: CallContext, ids: list[str]) -> _OfflineList:
    with context.begin_read() as repository:
        stored = [declared.find_assistant(context, repository, id) for id in ids]
    return _OfflineList(
        [dialect.rendering.render_assistant(item) for item in stored if item and not assistants.is_local(context, item)]
    )


def _get_creation_second(remote_object: Json) -> int:
    return math.floor(serialization.parse_timestamp(remote_object.get("created_at")) or 0)
