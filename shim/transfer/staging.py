"""A temporary database of validated records, so that an invalid record is detected before anything is stored."""

import itertools
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from shim.model.files import FileBatch, VectorStore, VectorStoreFile
from shim.model.objects import Assistant, File, Json
from shim.transfer.models import ImportReport

THREAD_KINDS = ("thread", "saved thread", "mention")
"""A thread from an export, a thread from any other source, and a record that only references a thread's id."""
DELETION_MARKER = "deletion mark"
"""The kind of a row that its file marks as deleted. Its id, time and text are each optional."""

_BATCH_BYTES = 4_000_000


class StagedRecord(NamedTuple):
    """A thread, or one of its messages, steps or runs."""

    thread_id: str
    kind: str
    """A kind of `bulk.Row`, one of `THREAD_KINDS`, or `DELETION_MARKER`."""
    source: int
    line: int
    id: str | None = None
    doc: str | None = ""
    """None for a deleted object. For a message with a `role`, it lacks `id` and `created_at`."""
    time: float | None = None
    role: str | None = None
    """Set for each message that is not from an export."""
    run_id: str | None = None
    owner: str | None = None
    id_seed: str = ""
    """For a message with a `role`, the value from which `message_ids.py` derives its id."""
    original_id: str | None = None
    """The message's id in its source. Assembly replaces `id` with the id for the store."""
    tombstone: str | None = None
    app_key: str | None = None
    """The store's column `app_key`. `tombstone` is its column `trace`."""


class StagedAssistant(NamedTuple):
    """An assistant and its owner. `value` is None if it has been deleted."""

    value: Assistant | None
    owner: str | None = None


class StagedFile(NamedTuple):
    """A file and, for an upload, its owner. `value` is None if it has been deleted."""

    value: File | None
    owner: str | None = None


@dataclass
class StagedVectorStore:
    """A vector store with its files and batches. `value` is None if it has been deleted."""

    value: VectorStore | None = None
    owner: str | None = None
    files: dict[str, VectorStoreFile] = field(default_factory=dict)
    batches: dict[str, FileBatch] = field(default_factory=dict)


@dataclass
class Source:
    """One input file, with its evidence about the order of its messages."""

    name: str
    is_list_page: bool = False
    trend: int = 0
    """The number of time increases minus the number of decreases between consecutive messages, across threads."""


class Staging:
    """The records that an import has read. Threads and file chunks are on disk, and the rest is in memory."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.assistants: dict[str, StagedAssistant] = {}
        self.files: dict[str, StagedFile] = {}
        self.vector_stores: dict[str, StagedVectorStore] = defaultdict(StagedVectorStore)
        self.deleted_assistant_ids: set[str] = set()
        self.deleted_thread_ids: set[str] = set()
        self.deleted_message_keys: set[tuple[str | None, str]] = set()
        """(thread id, `msg_` id) of each message that a file marks as deleted. The thread id is None if not given."""
        self.grants: dict[str, str | None] = {}
        """The owner of each file and vector store on a shared backend, by id."""
        self.operator_apps: dict[str, str] = {}
        self.accounts: list[Json] = []
        self.report = ImportReport()
        self.now = time.time()
        self.record_count = 0
        self._database = sqlite3.connect("")  # A temporary file, which SQLite deletes on close.
        self._database.executescript(f"""
            create table staged ({", ".join(StagedRecord._fields)});
            create table chunks (file_id, number, data, primary key (file_id, number));
        """)
        self._buffered_records: list[StagedRecord] = []
        self._buffered_bytes = 0

    def format_location(self, source: int, line: int) -> str:
        return f"{self.sources[source].name}, line {line}"

    def add_record(self, record: StagedRecord) -> None:
        self._buffered_records.append(record)
        self.record_count += 1
        self._buffered_bytes += len(record.doc or "") + 100
        if self._buffered_bytes > _BATCH_BYTES:
            self._flush_buffer()

    def add_assistant(self, id: str, incoming: StagedAssistant, location: str) -> None:
        """Replaces an earlier assistant with the same `id`, unless it is deleted or `incoming` is a placeholder."""
        if existing := self.assistants.get(id):
            self.report.add_skipped("repeated assistants", location)
            if existing.value is None:
                return
            if incoming.value and (existing.value.is_placeholder or incoming.value.is_placeholder):
                value = merge_assistants(existing.value, incoming.value, self.report)
                incoming = StagedAssistant(value, existing.owner if incoming.value.is_placeholder else incoming.owner)
        self.assistants[id] = incoming

    def add_chunk(self, file_id: str, number: int, data: bytes) -> None:
        self._database.execute("insert or ignore into chunks values (?, ?, ?)", (file_id, number, data))

    def read_chunks(self, file_id: str) -> Iterator[tuple[int, bytes]]:
        return self._database.execute("select number, data from chunks where file_id = ?", [file_id])

    def read_threads(self) -> Iterator[list[StagedRecord]]:
        """Yields each thread's records, in the order in which they were read."""
        self._flush_buffer()
        self._database.execute("create index if not exists by_thread on staged (thread_id)")
        records = map(StagedRecord._make, self._database.execute("select * from staged order by thread_id, rowid"))
        return (list(group) for _, group in itertools.groupby(records, lambda record: record.thread_id))

    @cached_property
    def directions_by_source(self) -> dict[int, set[int]]:
        """For each source, the directions of time within its threads: 1 for ascending, -1 for descending."""
        directions: dict[int, set[int]] = {index: set() for index in range(len(self.sources))}
        query = """
            select distinct source, step > 0 from (
                select source, time - lag(time) over (partition by thread_id, source order by rowid) as step
                from staged where role is not null
            ) where step != 0
        """
        for source, is_forwards in self._database.execute(query):
            directions[source].add(1 if is_forwards else -1)
        return directions

    @cached_property
    def ambiguous_message_ids(self) -> set[str]:
        """The message ids that occur in more than one thread."""
        query = "select id from staged where role is not null group by id having count(distinct thread_id) > 1"
        return {id for (id,) in self._database.execute(query)}

    def has_messages(self) -> bool:
        self._flush_buffer()
        return bool(self._database.execute("select 1 from staged where kind = 'message'").fetchone())

    def _flush_buffer(self) -> None:
        placeholders = ", ".join("?" * len(StagedRecord._fields))
        self._database.executemany(f"insert into staged values ({placeholders})", self._buffered_records)
        self._buffered_records, self._buffered_bytes = [], 0


def merge_assistants(existing: Assistant, incoming: Assistant, report: ImportReport) -> Assistant:
    """Returns `existing`, or `incoming` if it replaces a placeholder, with the `changes` of both.

    Where both change the same field of a declared assistant, the change in `existing` takes precedence.
    """
    base = (
        incoming.inherit_stored_fields(existing)
        if existing.is_placeholder and not incoming.is_placeholder
        else existing
    )
    if _has_inline_changes(existing) or _has_inline_changes(incoming):
        # Extracting inline changes requires the declaration, which an import does not have.
        if (_has_inline_changes(existing) and incoming.changes) or (_has_inline_changes(incoming) and existing.changes):
            report.add_note("Declared assistants that retain only their existing changes", existing.id)
        elif existing.is_placeholder:
            return replace(base, changes=None)
        return existing
    if not incoming.changes:
        return base
    existing_changes = existing.changes or {}
    field_names = incoming.changes | existing_changes
    return replace(
        base, changes={name: incoming.changes.get(name, {}) | existing_changes.get(name, {}) for name in field_names}
    )


def _has_inline_changes(assistant: Assistant) -> bool:
    """Returns whether `assistant` is declared and in export format 1, which applies its changes to its fields."""
    return assistant.declaration is not None and assistant.changes is None
