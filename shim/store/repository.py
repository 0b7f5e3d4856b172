"""`Repository`, which reads and writes one tenant's objects inside one transaction, and message tombstones.

A tombstone is what remains of a deleted message, so that an import recognizes it under any id: its creation time in
whole seconds, and a short digest. Stored tombstones are compared with new ones, so their format never changes.
"""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, ParamSpec, TypeVar, cast

import sqlalchemy as sa

from shim.model.credential import Grant
from shim.model.errors import NotFoundError
from shim.model.files import FileBatch, VectorStore, VectorStoreFile
from shim.model.inputs import Page, Paging
from shim.model.objects import Assistant, Entry, File, Json, Message, Run, Step, Thread
from shim.store import schema
from shim.store.database import Database, acquire_advisory_lock, mark_deletion
from shim.store.documents import dump_document, load_document

# Enough hex digits to distinguish a thread's messages within one second, and too few to confirm a guessed text.
_TOMBSTONE_DIGEST_LENGTH = 4


def serialize_tombstone_content(role: str, content: list[Json]) -> str:
    """Serializes `role` and `content`, ignoring annotations and line ending style, which vary between copies."""
    parts = [
        part["text"]["value"].replace("\r\n", "\n").replace("\r", "\n") if part["type"] == "text" else part
        for part in content
    ]
    return json.dumps([role, parts], sort_keys=True)


def make_tombstone(thread_id: str, created_at: float, serialized_content: str) -> str:
    second = int(created_at)
    digest = hashlib.sha256(f"{thread_id} {second} {serialized_content}".encode()).hexdigest()
    return f"{second}:{digest[:_TOMBSTONE_DIGEST_LENGTH]}"


def parse_tombstone_time(tombstone: str) -> int:
    """Returns the creation time in `tombstone`, in whole seconds. Raises ValueError if it is malformed."""
    return int(tombstone.partition(":")[0])


T = TypeVar("T", Assistant, Thread, Message, Run, Step, File, VectorStore, VectorStoreFile, FileBatch)
P = ParamSpec("P")
R = TypeVar("R")
StoredObject = Assistant | Thread | Message | Run | Step | File | VectorStore | VectorStoreFile | FileBatch
OwnedObject = Assistant | Thread | File | VectorStore

_TABLES: dict[type, sa.Table] = {
    Assistant: schema.assistants,
    Thread: schema.threads,
    Run: schema.runs,
    Message: schema.entries,
    Step: schema.entries,
    File: schema.files,
    VectorStore: schema.vector_stores,
    VectorStoreFile: schema.vector_store_files,
    FileBatch: schema.batches,
    Grant: schema.grants,
}
_DISPLAY_NAMES = {Step: "run step", VectorStore: "vector store", VectorStoreFile: "file", FileBatch: "file batch"}
_HISTORY_BATCH_SIZE = 500
_NOT_FOUND_ADVICE = {
    "assistant": " If it is from a legacy service, declare it in shim.toml under [assistants.{id}], with its model, "
    "instructions and tools. `shim check SOURCE` recovers those from code and logs.",
    "thread": " If it is from a legacy service, import it with `shim import FILE`, or with `shim import --from URL` "
    "while that service responds. To let such threads start again empty, set adopt_threads = true in shim.toml.",
}


class Repository:
    """One tenant's objects, inside one transaction.

    The `scope` keyword arguments filter a query by column, such as `thread_id`, `run_id` or `store_id`.
    """

    def __init__(self, connection: sa.Connection, tenant: str) -> None:
        self.connection = connection
        self.tenant = tenant
        self.after_commit: list[Callable[[], None]] = []
        """The callbacks that `open_repository` calls after the commit."""

    def find(self, kind: type[T], id: str, **scope: str) -> T | None:
        document = self.execute(_build_select(kind, "id", *scope), id=id, **scope).scalar()
        return load_document(kind, document) if document else None

    def get(self, kind: type[T], id: str, **scope: str) -> T:
        stored = self.find(kind, id, **scope)
        if stored is None:
            raise build_not_found_error(get_display_name(kind), id)
        return stored

    def lock_thread(self, id: str) -> Thread:
        """Locks and returns the thread. Every writer of its messages, runs and steps calls this first.

        Clears `backed_up_at`, since the legacy service will lack what is about to be written.
        """
        thread = self.lock_thread_preserving_backup(id)
        if thread.backed_up_at:
            thread = replace(thread, backed_up_at=None)
            self.update(thread)
        return thread

    def lock_thread_preserving_backup(self, id: str) -> Thread:
        """Locks and returns the thread, like `lock_thread`, but leaves `backed_up_at` unchanged."""
        document = self.execute(_LOCK_THREAD, id=id).scalar()
        if not document:
            raise build_not_found_error("thread", id)
        return load_document(Thread, document)

    def lock_id(self, id: str) -> None:
        """Locks `id`. Every writer of an assistant, or of a thread that may not exist yet, calls this first."""
        acquire_advisory_lock(self.connection, f"{self.tenant} {id}")

    def add(self, *objects: StoredObject, **columns: Any) -> None:
        """Inserts new objects, which must all belong in the same table."""
        rows = [
            {"tenant": self.tenant, "doc": dump_document(stored), **_get_insert_columns(stored), **columns}
            for stored in objects
        ]
        self.connection.execute(_build_insert(_TABLES[type(objects[0])]), rows)

    def update(self, stored: StoredObject, **columns: Any) -> None:
        self._set_columns(stored, doc=dump_document(stored), **(columns | get_denormalized_columns(stored)))

    def put(self, value: Assistant | Thread, **columns: Any) -> None:
        """Inserts the object, or replaces the one that has its id, even a deleted one."""
        self.lock_id(value.id)
        if self.contains_id(type(value), value.id):
            self.update(value, **columns)
        else:
            self.add(value, **columns)

    def contains_id(self, kind: type, id: str, **scope: str) -> bool:
        """Returns whether `id` belongs to an existing or deleted object."""
        return self.execute(_build_select(kind, "id", *scope), id=id, **scope).first() is not None

    def get_owner(self, kind: type[OwnedObject], id: str) -> str | None:
        """Returns the fingerprint of the key that created the object, or None if it is missing or unowned."""
        owner: str | None = self.execute(_build_owner_select(kind), id=id).scalar()
        return owner

    def delete(self, stored: Assistant | Entry) -> None:
        if isinstance(stored, Message):
            serialized_content = serialize_tombstone_content(stored.role, stored.content)
            self._set_columns(
                stored, doc=None, trace=make_tombstone(stored.thread_id, stored.created_at, serialized_content)
            )
            self.execute(_DELETE_COMPARED_TURNS, thread_id=stored.thread_id)  # Any of them may contain its text.
        else:
            self._set_columns(stored, doc=None)
        if isinstance(stored, Message) and stored.run_id:
            self.execute(_CLEAR_PARTIAL_OUTPUT, thread_id=stored.thread_id, id=stored.run_id)
        mark_deletion(self.connection)

    def move_step_to_end(self, step: Step) -> None:
        """Makes the step the newest entry of its thread."""
        scope = _get_key_columns(step)
        self.execute(schema.entries.delete().where(*_build_kind_conditions(Step, *scope)), **scope)
        self.add(step)

    def delete_thread(self, id: str) -> None:
        """Deletes the thread with everything that belongs to it, except the outcomes of its runs."""
        mark_deletion(self.connection)
        self.execute(_END_STORED_OUTCOMES, thread_id=id, now=time.time())
        self.detach_remote_outcomes(id)
        for table in (schema.entries, schema.runs, schema.files, schema.chunks, schema.compared_turns):
            self.connection.execute(table.delete().filter_by(tenant=self.tenant, thread_id=id))
        self.connection.execute(
            schema.threads.update().filter_by(tenant=self.tenant, id=id).values(doc=None, messages=0)
        )

    def detach_remote_outcomes(self, thread_id: str) -> None:
        """Ends the outcomes of a deleted thread's proxied runs, and removes `thread_id` from them."""
        self.execute(_END_REMOTE_OUTCOMES, remote_thread_id=thread_id, now=time.time())
        self.execute(_CLEAR_OUTCOME_THREAD, remote_thread_id=thread_id)

    def increment_message_count(self, thread_id: str, added: int) -> None:
        """Adds `added` to the thread's message count, which saves each write from counting rows."""
        self.execute(_INCREMENT_MESSAGE_COUNT, id=thread_id, added=added)

    def get_message_count(self, thread_id: str) -> int:
        return int(self.execute(_SELECT_MESSAGE_COUNT, id=thread_id).scalar_one())

    def list_page(self, kind: type[T], paging: Paging, *conditions: sa.ColumnElement[bool], **scope: str) -> Page[T]:
        seq = _TABLES[kind].c.seq
        parent = {name: id for name, id in scope.items() if name in ("thread_id", "store_id")}
        ascending, backwards = paging.order == "asc", paging.is_backwards
        newer_than, older_than = (paging.after, paging.before) if ascending else (paging.before, paging.after)
        query = _build_select(kind, *scope).where(_TABLES[kind].c.doc.is_not(None), *conditions)
        if newer_than:
            query = query.where(seq > self._get_seq(kind, newer_than, **parent))
        if older_than:
            query = query.where(seq < self._get_seq(kind, older_than, **parent))
        # A backward page is read starting at its cursor, and then reversed.
        reads_oldest_first = ascending != backwards
        query = query.order_by(seq if reads_oldest_first else seq.desc()).limit(paging.limit + 1)
        documents = self.execute(query, **scope).scalars().all()
        items = [load_document(kind, document) for document in documents[: paging.limit]]
        return Page(items[::-1] if backwards else items, len(documents) > paging.limit)

    def iter_history(self, thread_id: str, before: int = 2**62) -> Iterator[Entry]:
        """Yields the messages and tool steps with `seq < before`, newest first, reading batches lazily."""
        while True:
            rows: Sequence[Any] = self.execute(_SELECT_HISTORY, thread_id=thread_id, before=before).all()
            yield from (load_entry(kind, document) for _, kind, document in rows)
            if len(rows) < _HISTORY_BATCH_SIZE:
                return
            before = rows[-1][0]

    def iter_entries_after(self, message: Message) -> Iterator[Entry]:
        """Returns the entries that directly follow `message`, oldest first, up to one batch."""
        query = sa.select(_entries.kind, _entries.doc).where(*build_column_conditions(schema.entries, "thread_id"))
        query = query.where(
            _entries.seq > self._get_seq(Message, message.id, thread_id=message.thread_id), _entries.doc.is_not(None)
        )
        rows = self.execute(query.order_by(_entries.seq).limit(_HISTORY_BATCH_SIZE), thread_id=message.thread_id).all()
        return (load_entry(row.kind, row.doc) for row in rows)

    def list_run_entries(self, thread_id: str, run_id: str) -> list[Entry]:
        """Returns the run's messages and steps, oldest first."""
        rows = self.execute(_SELECT_RUN_ENTRIES, thread_id=thread_id, run_id=run_id)
        return [load_entry(row.kind, row.doc) for row in rows]

    def execute(self, statement: sa.Executable, **values: Any) -> sa.CursorResult[Any]:
        """Executes `statement`, binding the tenant and `values` to conditions from `build_column_conditions`."""
        # PostgreSQL rejects a NUL in a parameter. No id contains one, so the substitute also matches nothing.
        parameters = {f"{name}_": v.replace("\0", "\1") if isinstance(v, str) else v for name, v in values.items()}
        return self.connection.execute(statement, {"tenant_": self.tenant, **parameters})

    def _set_columns(self, stored: StoredObject, **columns: Any) -> None:
        key = _get_key_columns(stored)
        parameters = {f"{name}_": value for name, value in key.items()}
        self.connection.execute(_build_update(type(stored), *key), {"tenant_": self.tenant, **parameters, **columns})

    def _get_seq(self, kind: type, id: str, **parent: str) -> int:
        key = {"id": id, **parent}
        position = self.execute(
            sa.select(_TABLES[kind].c.seq).where(*_build_kind_conditions(kind, *key)), **key
        ).scalar()
        if position is None:
            raise NotFoundError(get_display_name(kind), id)
        return int(position)


@contextmanager
def open_repository(database: Database, tenant: str, *, write: bool, is_bulk: bool = False) -> Iterator[Repository]:
    """Opens a transaction on the objects of `tenant`, and runs the `after_commit` callbacks after it."""
    with database.transaction(write=write, is_bulk=is_bulk) as connection:
        repository = Repository(connection, tenant)
        yield repository
    for callback in repository.after_commit:
        callback()


def build_not_found_error(noun: str, id: str) -> NotFoundError:
    """Returns the 404 for `id`, with advice on restoring an object from a legacy service.

    The message is identical for an unknown, deleted or inaccessible id, so that it does not reveal which.
    """
    return NotFoundError(noun, id, _NOT_FOUND_ADVICE.get(noun, "").format(id=id))


def get_display_name(kind: type) -> str:
    """Returns the name of `kind` in error messages."""
    return _DISPLAY_NAMES.get(kind, kind.__name__.lower())


def get_table(kind: type) -> sa.Table:
    return _TABLES[kind]


def _get_key_columns(stored: StoredObject) -> dict[str, str]:
    if isinstance(stored, Assistant | Thread | VectorStore):
        return {"id": stored.id}
    if isinstance(stored, VectorStoreFile | FileBatch):
        return {"id": stored.id, "store_id": stored.vector_store_id}
    return {"id": stored.id, "thread_id": stored.thread_id}


def _get_insert_columns(stored: StoredObject) -> dict[str, object]:
    if isinstance(stored, Message | Step):
        return {**_get_key_columns(stored), "run_id": stored.run_id, "kind": get_entry_kind(stored)}
    return {**_get_key_columns(stored), **get_denormalized_columns(stored)}


def get_denormalized_columns(stored: StoredObject) -> dict[str, object]:
    """Returns the mutable fields of `stored` that are duplicated in columns for queries."""
    if isinstance(stored, Assistant):
        return {"is_placeholder": stored.is_placeholder, "created_at": stored.created_at}
    if isinstance(stored, Thread):
        remote = stored.remote
        return {"created_at": stored.created_at, "remote_id": remote.id if remote and remote.id != stored.id else None}
    if isinstance(stored, File):
        return {"purpose": stored.purpose, "expires_at": stored.expires_at}
    if isinstance(stored, VectorStoreFile):
        return {"batch_id": stored.batch_id, "status": stored.status, "usage_bytes": stored.usage_bytes}
    return {}


def get_entry_kind(entry: Entry) -> str:
    """Returns the value of the entry's `kind` column."""
    return "message" if isinstance(entry, Message) else entry.type


def load_entry(kind: str, document: str) -> Entry:
    return load_document(Message, document) if kind == "message" else load_document(Step, document)


def _cache_statement(build: Callable[P, R]) -> Callable[P, R]:
    """Applies `functools.cache`, preserving the signature. Building a statement costs more than executing it."""
    return cast(Callable[P, R], cache(build))


def build_column_conditions(table: sa.Table, *names: str) -> list[sa.ColumnElement[bool]]:
    """Returns equality conditions on the tenant and the columns `names`, whose values `Repository.execute` binds."""
    return [table.c[name] == sa.bindparam(f"{name}_") for name in ("tenant", *names)]


def _build_kind_conditions(kind: type, *names: str) -> list[sa.ColumnElement[bool]]:
    conditions = build_column_conditions(_TABLES[kind], *names)
    if kind in (Message, Step):
        conditions.append(_entries.kind == "message" if kind is Message else _entries.kind != "message")
    return conditions


@_cache_statement
def _build_select(kind: type, *names: str) -> sa.Select[Any]:
    return sa.select(_TABLES[kind].c.doc).where(*_build_kind_conditions(kind, *names))


@_cache_statement
def _build_owner_select(kind: type) -> sa.Select[Any]:
    table = _TABLES[kind]
    return sa.select(table.c.owner).where(*build_column_conditions(table, "id"), table.c.doc.is_not(None))


@_cache_statement
def _build_insert(table: sa.Table) -> sa.Insert:
    return table.insert()


@_cache_statement
def _build_update(kind: type, *names: str) -> sa.Update:
    return _TABLES[kind].update().where(*_build_kind_conditions(kind, *names))


_entries = schema.entries.c
_LOCK_THREAD = _build_select(Thread, "id").with_for_update()
_SELECT_MESSAGE_COUNT = sa.select(schema.threads.c.messages).where(*_build_kind_conditions(Thread, "id"))
_INCREMENT_MESSAGE_COUNT = _build_update(Thread, "id").values(
    messages=schema.threads.c.messages + sa.bindparam("added_")
)
_CLEAR_PARTIAL_OUTPUT = _build_update(Run, "thread_id", "id").values(draft=None)
_outcomes = schema.outcomes.c
# Deleting a thread cancels its active run. A proxied run with no `expires_at` may have ended already, in any status.
_END_OUTCOMES = (
    schema.outcomes.update()
    .where(_outcomes.expires_at.is_not(None) | (_outcomes.status == "cancelling"))
    .values(
        status=sa.case((_outcomes.expires_at <= sa.bindparam("now_"), "expired"), else_="cancelled"), expires_at=None
    )
)
_END_STORED_OUTCOMES = _END_OUTCOMES.where(
    *build_column_conditions(schema.outcomes),
    _outcomes.run_id.in_(sa.select(schema.runs.c.id).where(*build_column_conditions(schema.runs, "thread_id"))),
)
_REMOTE_THREAD_CONDITIONS = build_column_conditions(schema.outcomes, "remote_thread_id")
_END_REMOTE_OUTCOMES = _END_OUTCOMES.where(*_REMOTE_THREAD_CONDITIONS)
_CLEAR_OUTCOME_THREAD = schema.outcomes.update().where(*_REMOTE_THREAD_CONDITIONS).values(remote_thread_id="")
_DELETE_COMPARED_TURNS = schema.compared_turns.delete().where(
    *build_column_conditions(schema.compared_turns, "thread_id")
)
_SELECT_RUN_ENTRIES = (
    sa.select(_entries.kind, _entries.doc)
    .where(*build_column_conditions(schema.entries, "thread_id", "run_id"), _entries.doc.is_not(None))
    .order_by(_entries.seq)
)
_SELECT_HISTORY = (
    sa.select(_entries.seq, _entries.kind, _entries.doc)
    .where(
        *build_column_conditions(schema.entries, "thread_id"),
        _entries.seq < sa.bindparam("before_", type_=sa.BigInteger),
    )
    .where(_entries.kind != "message_creation", _entries.doc.is_not(None))
    .order_by(_entries.seq.desc())
    .limit(_HISTORY_BATCH_SIZE)
)
