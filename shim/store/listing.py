"""Lists threads and assistants by `created_at`, which for imported objects differs from row order.

Every query scans one range of an index that has no deleted rows, so a page takes the same time in a store of any size.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from shim.model.errors import NotFoundError
from shim.model.inputs import Page, Paging
from shim.model.objects import Assistant, Thread
from shim.store import schema
from shim.store.documents import load_document
from shim.store.repository import Repository, build_column_conditions, get_display_name, get_table

T = TypeVar("T", Assistant, Thread)
Condition = sa.ColumnElement[bool]

_SELECT_THREAD_BY_REMOTE_ID = sa.select(schema.threads.c.doc).where(
    *build_column_conditions(schema.threads, "remote_id")
)


class Cursor(NamedTuple):
    """A position in a list. `seq` breaks ties in `created_at`."""

    created_at: float
    seq: int


def build_owner_groups(owners: Collection[str] | None) -> list[Condition]:
    """Returns one condition for each of `owners` and one for unowned threads. If `owners` is None, one matches all."""
    owner = schema.threads.c.owner
    return [sa.true()] if owners is None else [owner.is_(None), *(owner == fingerprint for fingerprint in owners)]


def list_page(repository: Repository, kind: type[T], groups: Sequence[Condition], paging: Paging) -> Page[T]:
    """Returns one page of the objects that match any of `groups`, which must be disjoint."""

    def resolve_cursor(id: str | None) -> Cursor | None:
        cursor = find_cursor(repository, kind, groups, id) if id else None
        if id and not cursor:
            raise NotFoundError(get_display_name(kind), id)
        return cursor

    start, end = resolve_cursor(paging.after), resolve_cursor(paging.before)
    if paging.is_backwards:
        start, end = end, None
    oldest_first = (paging.order == "asc") != paging.is_backwards
    rows = list_from_cursor(repository, kind, groups, start, paging.limit + 1, oldest_first=oldest_first)
    items = [item for position, item in rows if not end or (position < end if oldest_first else position > end)]
    return Page(items[: paging.limit][:: -1 if paging.is_backwards else 1], len(items) > paging.limit)


def list_from_cursor(
    repository: Repository,
    kind: type[T],
    groups: Sequence[Condition],
    start: Cursor | None,
    limit: int,
    *,
    oldest_first: bool,
) -> list[tuple[Cursor, T]]:
    """Returns up to `limit` objects after `start`, each with its cursor."""
    columns = get_table(kind).c
    time, seq = columns.created_at, columns.seq
    index_ranges: list[Condition] = [time.is_not(None)]
    if start:  # With both ranges in one condition, SQLite reads every row that ties with `start`.
        tied = (time == start.created_at) & (seq > start.seq if oldest_first else seq < start.seq)
        index_ranges = [tied, time > start.created_at if oldest_first else time < start.created_at]
    rows: list[Any] = []
    for group in groups:
        # For a null owner, PostgreSQL uses the owner index for ordering only if ORDER BY includes that column.
        order = [columns.owner, time, seq] if group.compare(columns.owner.is_(None)) else [time, seq]
        query = _select_undeleted_rows(repository, kind, time, seq, columns.doc).where(group).limit(limit)
        query = query.order_by(*(column if oldest_first else column.desc() for column in order))
        for index_range in index_ranges:
            rows += repository.connection.execute(query.where(index_range))
    rows.sort(key=tuple, reverse=not oldest_first)
    return [(Cursor(row.created_at, row.seq), load_document(kind, row.doc)) for row in rows[:limit]]


def find_cursor(repository: Repository, kind: type[T], groups: Sequence[Condition], id: str) -> Cursor | None:
    """Returns the cursor of the object `id` in `groups`, even a deleted one, or None."""
    columns = get_table(kind).c
    query = sa.select(columns.created_at, columns.seq).filter_by(tenant=repository.tenant)
    row = repository.execute(query.where(columns.id == sa.bindparam("id_"), sa.or_(*groups)), id=id).first()
    if row is None or row.created_at is not None:
        return Cursor(row.created_at, row.seq) if row else None
    # The row was deleted before `created_at` existed. The previous row's time is the best estimate.
    earlier = query.where(columns.seq < row.seq, columns.created_at.is_not(None)).order_by(columns.seq.desc())
    return Cursor(repository.connection.scalar(earlier.limit(1)) or 0, row.seq)


def find_by_ids(
    repository: Repository, kind: type[T], groups: Sequence[Condition], ids: list[str]
) -> dict[str, T | None]:
    """Maps each of `ids` that is in `groups` to its object, or to None if that is deleted."""
    columns = get_table(kind).c
    # `groups` is a selected column, since as a filter it could stop the planner from using the id index.
    query = sa.select(columns.id, columns.doc, sa.or_(*groups)).filter_by(tenant=repository.tenant)
    rows = repository.connection.execute(query.where(columns.id.in_(ids)))
    return {
        id: load_document(kind, document) if document else None for id, document, is_in_group in rows if is_in_group
    }


def find_linked_remote_ids(repository: Repository, remote_ids: list[str]) -> set[str]:
    """Returns the `remote_ids` of threads that shim created on a legacy service for a stored thread."""
    remote_id = schema.threads.c.remote_id
    query = sa.select(remote_id).filter_by(tenant=repository.tenant).where(remote_id.in_(remote_ids))
    return set(repository.connection.scalars(query))


def find_thread_by_remote_id(repository: Repository, remote_id: str) -> Thread | None:
    """Returns the stored thread for which shim created the thread `remote_id` on a legacy service."""
    document = repository.execute(_SELECT_THREAD_BY_REMOTE_ID, remote_id=remote_id).scalar()
    return load_document(Thread, document) if document else None


def _select_undeleted_rows(repository: Repository, kind: type[T], *columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
    return sa.select(*columns).filter_by(tenant=repository.tenant).where(get_table(kind).c.doc.is_not(None))
