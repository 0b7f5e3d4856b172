"""Bulk reads and writes of threads as rows. Documents remain JSON text, which avoids the cost of parsing them."""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from shim.model.objects import Json, Message, Thread
from shim.store import schema
from shim.store.documents import dump_document, load_document
from shim.store.repository import Repository, build_column_conditions, get_denormalized_columns, get_table

_INSERT_BATCH_ROWS = 2000


class Row(NamedTuple):
    """A message, step or run of one thread."""

    id: str
    kind: str
    run_id: str | None
    doc: str | None
    """None for a tombstone."""
    trace: str | None = None
    """A tombstone's second and digest. The field names are the columns of `schema.entries`."""
    app_key: str | None = None

    @property
    def is_live_message(self) -> bool:
        return self.kind == "message" and self.doc is not None


class ThreadRows(NamedTuple):
    """A thread and its rows. `doc` is None for a deleted thread."""

    id: str
    doc: str | None
    owner: str | None
    rows: list[Row]


def build_message_row(message: Message) -> Row:
    return Row(message.id, "message", message.run_id, dump_document(message))


def load_rows(repository: Repository, thread_id: str, *, with_runs: bool = False) -> list[Row]:
    """Returns the thread's messages and steps, oldest first and including tombstones, and then optionally its runs."""
    entries, runs = schema.entries, schema.runs
    queries = {entries: sa.select(*(entries.c[name] for name in Row._fields))}
    if with_runs:
        queries[runs] = sa.select(runs.c.id, sa.literal("run"), sa.null(), runs.c.doc, sa.null(), sa.null())
    return [
        Row._make(row)
        for table, query in queries.items()
        for row in repository.execute(
            query.where(*build_column_conditions(table, "thread_id")).order_by(table.c.seq), thread_id=thread_id
        )
    ]


def get_live_states(repository: Repository, kind: type, ids: list[str]) -> dict[str, bool]:
    """Maps each stored id among `ids` to True if its object is live, and to False if it is deleted."""
    rows = repository.execute(_build_state_select(get_table(kind)), ids=ids)
    return {row.id: bool(row.is_live) for row in rows}


@cache
def _build_state_select(table: sa.Table, *scope: str) -> "sa.Select[Any, bool]":
    is_requested = table.c.id.in_(sa.bindparam("ids_", expanding=True))
    return sa.select(table.c.id, table.c.doc.is_not(None).label("is_live")).where(
        *build_column_conditions(table, *scope), is_requested
    )


def get_live_states_in_threads(
    repository: Repository, kind: type, keys: list[tuple[str, str]]
) -> dict[tuple[str, str], bool]:
    """Returns the same as `get_live_states` for messages, runs or steps, whose `keys` are (thread id, id)."""
    query = _build_state_select(get_table(kind), "thread_id")
    states: dict[tuple[str, str], bool] = {}
    for thread_id, thread_keys in itertools.groupby(keys, lambda key: key[0]):
        rows = repository.execute(query, thread_id=thread_id, ids=[id for _, id in thread_keys])
        states |= {(thread_id, row.id): bool(row.is_live) for row in rows}
    return states


def insert_threads(repository: Repository, threads: list[ThreadRows]) -> None:
    """Inserts threads whose ids are not in the store."""
    values = [
        {"tenant": repository.tenant, "id": id, "doc": doc, "owner": owner, "messages": count_messages(rows)}
        | (get_denormalized_columns(load_document(Thread, doc)) if doc else {"created_at": None, "remote_id": None})
        for id, doc, owner, rows in threads
    ]
    if values:
        repository.connection.execute(schema.threads.insert(), values)
    _insert_rows(repository, [(thread.id, row) for thread in threads for row in thread.rows])


def ensure_thread_row(repository: Repository, id: str) -> None:
    """Inserts `id` as a deleted thread, unless the store has that id already."""
    if not repository.contains_id(Thread, id):
        insert_threads(repository, [ThreadRows(id, None, None, [])])


def insert_deleted_assistant(repository: Repository, id: str) -> None:
    repository.connection.execute(schema.assistants.insert(), {"tenant": repository.tenant, "id": id})


def list_accounts(repository: Repository) -> list[Json]:
    """Returns every row of the accounts table, which all tenants share."""
    query = sa.select(schema.accounts).order_by(*schema.accounts.primary_key)
    return [dict(row) for row in repository.connection.execute(query).mappings()]


def add_accounts(repository: Repository, rows: list[Json]) -> None:
    """Inserts the rows whose primary key is not in the accounts table."""
    for row in rows:
        key = {column.name: row[column.name] for column in schema.accounts.primary_key}
        if not repository.connection.execute(sa.select(schema.accounts).filter_by(**key)).first():
            repository.connection.execute(schema.accounts.insert(), row)


def extend_thread(repository: Repository, thread_id: str, stored: list[Row], merged: list[Row]) -> None:
    """Replaces the thread's rows `stored` with `merged`, which contains them in the same order and adds new rows."""
    stored_ids = {row.id for row in stored}
    for table in (schema.entries, schema.runs):
        rows = (row for row in merged if (row.kind == "run") == (table is schema.runs))
        # Rows are ordered by `seq`, so every stored row after the first new row is deleted and inserted again.
        suffix = list(itertools.dropwhile(lambda row: row.id in stored_ids, rows))
        delete = table.delete().where(*build_column_conditions(table, "thread_id", "id"))
        for row in suffix:
            if row.id in stored_ids:
                repository.execute(delete, thread_id=thread_id, id=row.id)
        _insert_rows(repository, [(thread_id, row) for row in suffix])
    repository.increment_message_count(thread_id, count_messages(merged) - count_messages(stored))


def count_messages(rows: list[Row]) -> int:
    return sum(row.is_live_message for row in rows)


def _insert_rows(repository: Repository, rows: list[tuple[str, Row]]) -> None:
    tenant = repository.tenant
    entries = (
        dict(zip(Row._fields, row, strict=True), tenant=tenant, thread_id=id) for id, row in rows if row.kind != "run"
    )
    runs = ({"tenant": tenant, "thread_id": id, "id": row.id, "doc": row.doc} for id, row in rows if row.kind == "run")
    for table, values in ((schema.entries, entries), (schema.runs, runs)):
        while batch := list(itertools.islice(values, _INSERT_BATCH_ROWS)):
            repository.connection.execute(table.insert(), batch)


def scan_table(repository: Repository, table: sa.Table, *columns: str, with_deleted: bool = False) -> Iterator[Any]:
    """Yields `columns` of the tenant's rows in `table`, in insertion order."""
    query = sa.select(*(table.c[name] for name in columns)).where(table.c.tenant == repository.tenant)
    if "doc" in table.c and not with_deleted:
        query = query.where(table.c.doc.is_not(None))
    batch_size = 4 if table is schema.chunks else 1000
    yield from repository.connection.execute(
        query.order_by(*table.primary_key), execution_options={"yield_per": batch_size}
    )
