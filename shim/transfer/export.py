"""The export format, in JSON Lines: a header with the version, one tenant's records, and an end marker.

Version 2 added each thread's `owner`, a message's `app_key`, and the records `deleted`, `grant` and `account`.
Version 3 added uploads, as `file` records with an `owner`, and `vector_store`, `store_file` and `batch`.
Version 4 added a grant's `owner`, and the record `operator_key`.

`export_tenant` writes the current version. `ExportReader` reads every version into an import's staging database.
"""

import base64
import json
import os
import tempfile
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import to_json

from shim.model.errors import TransferError
from shim.model.files import FileBatch, VectorStore, VectorStoreFile
from shim.model.objects import Assistant, File, Json, Message, Run, Step, Thread
from shim.store import bulk, repository, schema
from shim.store.accounts import get_operator_apps
from shim.store.database import Database
from shim.store.documents import load_document
from shim.store.repository import Repository
from shim.transfer.staging import StagedAssistant, StagedFile, StagedRecord, StagedVectorStore, Staging

EXPORT_VERSION = 4

_RECORD_PREFIX = '{"object":"shim.'
_KINDS_WITH_TOMBSTONES = ("thread", "assistant", "vector_store")


def export_tenant(database: Database, tenant: str, path: Path) -> Counter[str]:
    """Writes a consistent snapshot of `tenant` to `path`, atomically and with mode 0600. Returns the counts by kind."""
    try:
        if path.exists() and not path.is_file():
            raise TransferError(f"Cannot write {path}: it is not a regular file.")
        target = Path(os.path.realpath(path))  # A symbolic link is retained, and its target is replaced.
        if target.is_symlink():
            raise TransferError(f"Cannot write {path}: symbolic link loop.")
        with tempfile.TemporaryDirectory(dir=target.parent) as directory:
            temporary_path = Path(directory, "export")
            counts = _write_export(database, tenant, temporary_path)
            if target.exists() and (risk := _find_overwrite_risk(target, temporary_path)):
                raise TransferError(
                    f"{path} was not replaced: {risk}. Check the settings `store` ({database.name}) and `tenant`. "
                    "If the store was lost, restore it first with `shim import`. Otherwise export to another file."
                )
            temporary_path.replace(target)
    except OSError as error:
        raise TransferError(f"Cannot write {path}: {error.strerror}.") from None
    return counts


def _write_export(database: Database, tenant: str, path: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    path.touch(mode=0o600)
    # A generator owns the snapshot, so that an error in writing the file is not reported as a store error.
    with (
        path.open("w", encoding="utf-8", newline="\n") as file,
        closing(_serialize_records(database, tenant)) as serialized_records,
    ):
        file.write(f'{_RECORD_PREFIX}export","version":{EXPORT_VERSION}}}\n')
        for kind, fields in serialized_records:
            counts[kind] += 1
            file.write(f'{_RECORD_PREFIX}{kind}",{fields}}}\n')
        file.write(f'{_RECORD_PREFIX}end","records":{counts.total()}}}\n')
        file.flush()
        os.fsync(file.fileno())
    return counts


def _find_overwrite_risk(existing_path: Path, new_path: Path) -> str | None:
    """Returns the reason why replacing `existing_path` with `new_path` could lose data, or None."""
    with existing_path.open("rb") as file:
        header = file.read(100)
    if header.startswith(b"SQLite format 3\0"):
        return "it is a SQLite database, and may be the store itself"
    if header and not header.startswith(_RECORD_PREFIX.encode()):  # It may be a compressed backup.
        has_objects = any(any(_read_ids(new_path, kind, with_deleted=True)) for kind in _KINDS_WITH_TOMBSTONES)
        return None if has_objects else "the export would be empty"
    for kind in _KINDS_WITH_TOMBSTONES:
        # A store retains tombstones, so the store that a backup came from contains all of the backup's ids.
        existing_ids = set(_read_ids(existing_path, kind, with_deleted=False))
        if existing_ids and existing_ids.isdisjoint(_read_ids(new_path, kind, with_deleted=True)):
            return f"it has {kind.replace('_', ' ')}s, and this tenant has never had any of them in this store"
    return None


def _read_ids(path: Path, kind: str, *, with_deleted: bool) -> Iterator[str]:
    live_prefix, deleted_prefix = (
        f'{_RECORD_PREFIX}{kind}",'.encode(),
        f'{_RECORD_PREFIX}deleted","kind":"{kind}",'.encode(),
    )
    with path.open("rb") as file:
        for line in file:
            if line.startswith(live_prefix) or (with_deleted and line.startswith(deleted_prefix)):
                with suppress(ValueError, LookupError, TypeError):  # An existing backup may be truncated or corrupt.
                    record = json.loads(line)
                    yield str(record.get("value", record)["id"])


def _serialize_records(database: Database, tenant: str) -> Generator[tuple[str, str], None, None]:
    """Yields the kind of each record, and its other fields as JSON text."""
    with database.snapshot(is_bulk=True) as connection:
        repository = Repository(connection, tenant)
        yield from _serialize_objects(repository)
        yield from _serialize_owners(repository)


def _serialize_objects(repository: Repository) -> Iterator[tuple[str, str]]:
    for kind, table in (
        ("assistant", schema.assistants),
        ("thread", schema.threads),
        ("vector_store", schema.vector_stores),
    ):
        for id, owner, doc in bulk.scan_table(repository, table, "id", "owner", "doc", with_deleted=True):
            if doc:
                yield kind, f'{_serialize_fields(owner=owner)},"value":{doc}'
            else:
                yield "deleted", _serialize_fields(kind=kind, id=id)
    for id, owner, purpose, doc in bulk.scan_table(
        repository, schema.files, "id", "owner", "purpose", "doc", with_deleted=True
    ):
        if doc:
            yield "file", f'{_serialize_fields(owner=owner)},"value":{doc}' if purpose else f'"value":{doc}'
        elif purpose:  # Otherwise it is an upload in progress.
            yield "deleted", _serialize_fields(kind="file", id=id)
    for kind, table in (("run", schema.runs), ("store_file", schema.vector_store_files), ("batch", schema.batches)):
        for (doc,) in bulk.scan_table(repository, table, "doc"):
            yield kind, f'"value":{doc}'
    columns = ("kind", "id", "thread_id", "doc", "trace", "app_key")
    for kind, id, thread_id, doc, tombstone, app_key in bulk.scan_table(
        repository, schema.entries, *columns, with_deleted=True
    ):
        if not doc:
            yield "deleted", _serialize_fields(kind=kind, id=id, thread_id=thread_id, trace=tombstone, app_key=app_key)
        elif app_key:
            yield "message", f'{_serialize_fields(app_key=app_key)},"value":{doc}'
        else:
            yield "message" if kind == "message" else "step", f'"value":{doc}'
    for file_id, number, data in bulk.scan_table(repository, schema.chunks, "file_id", "number", "data"):
        yield "chunk", _serialize_fields(file_id=file_id, number=number, base64=base64.b64encode(data).decode())


def _serialize_owners(repository: Repository) -> Iterator[tuple[str, str]]:
    for id, owner in bulk.scan_table(repository, schema.grants, "id", "owner"):
        yield "grant", _serialize_fields(id=id, owner=owner)
    if not repository.tenant:  # Accounts do not apply to a named tenant, and its export must not contain others' keys.
        for account in bulk.list_accounts(repository):
            yield "account", _serialize_fields(**account)
        for fingerprint, app in get_operator_apps(repository).items():
            yield "operator_key", _serialize_fields(fingerprint=fingerprint, app=app)


def _serialize_fields(**values: object) -> str:
    return json.dumps(values, separators=(",", ":"))[1:-1]


T = TypeVar("T")

_CLASS_BY_KIND: dict[str, Any] = {
    "assistant": Assistant,
    "thread": Thread,
    "run": Run,
    "message": Message,
    "step": Step,
    "file": File,
    "vector_store": VectorStore,
    "store_file": VectorStoreFile,
    "batch": FileBatch,
}
_ACCOUNT_FIELDS = {"fingerprint": str, "account": str, "host": str, "confirmed_at": int}


class ExportReader:
    """Stages the `shim.` records of `staging.sources[-1]`. Its methods raise ValueError or StoreError."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._source_index = len(staging.sources) - 1
        self._version: int | None = None  # None outside an export.
        self._record_count = 0
        self._assistant_owners: dict[str, str | None] = {}

    def add_record(self, line: int, kind: str, record: Json) -> None:
        if kind == "export":
            self.finish_source()
            if record.get("version") not in range(1, EXPORT_VERSION + 1):
                raise ValueError(f"the export has version {record.get('version')}; upgrade shim to read it")
            self._version, self._record_count = record["version"], 0
        elif not self._version or (kind == "end" and record.get("records") != self._record_count):
            raise ValueError("lines of the export are missing")
        elif kind == "end":
            self._version = None
        else:
            self._record_count += 1
            self._add_content(line, kind, record)

    def finish_source(self) -> None:
        if self._version:
            raise ValueError("the export has no end marker, so it is truncated")

    def _add_content(self, line: int, kind: str, record: Json) -> None:
        if kind in _CLASS_BY_KIND:
            self._add_object(line, kind, record)
        elif kind == "deleted":
            self._add_tombstone(line, record)
        elif kind == "chunk":
            data = base64.b64decode(_require_field(record, "base64", str), validate=True)
            self._staging.add_chunk(_require_field(record, "file_id", str), _require_field(record, "number", int), data)
        elif kind == "grant":
            self._staging.grants[_require_field(record, "id", str)] = _get_optional_string(record, "owner")
        elif kind == "operator_key":
            self._staging.operator_apps[_require_field(record, "fingerprint", str)] = _require_field(record, "app", str)
        elif kind == "account":
            self._staging.accounts.append(
                {key: _require_field(record, key, type) for key, type in _ACCOUNT_FIELDS.items()}
            )
        else:
            raise ValueError(f"unknown export record kind '{kind}'")

    def _add_object(self, line: int, kind: str, record: Json) -> None:
        doc = to_json(record.get("value")).decode()
        value = load_document(_CLASS_BY_KIND[kind], doc)
        owner = _get_optional_string(record, "owner")
        if kind == "assistant":
            self._assistant_owners[value.id] = owner
            self._staging.add_assistant(
                value.id, StagedAssistant(value, owner), self._staging.format_location(self._source_index, line)
            )
        elif kind == "file":
            self._staging.files.setdefault(value.id, StagedFile(value, owner))
        elif kind == "vector_store":
            if value.id not in self._staging.vector_stores:  # An earlier export may contain its tombstone.
                self._staging.vector_stores[value.id] = StagedVectorStore(value, owner)
        elif kind == "store_file":
            self._staging.vector_stores[value.vector_store_id].files[value.id] = value
        elif kind == "batch":
            self._staging.vector_stores[value.vector_store_id].batches[value.id] = value
        else:
            if kind == "run" and self._version == 1:
                # Version 1 has no thread owners. A thread gets the first owner among its records, as in
                # `store/migrations.py`.
                owner = self._assistant_owners.get(value.assistant_id)
            thread_id = value.id if kind == "thread" else value.thread_id
            kind = value.type if kind == "step" else kind
            run_id = getattr(value, "run_id", None)
            staged = StagedRecord(thread_id, kind, self._source_index, line, value.id, doc, run_id=run_id, owner=owner)
            self._staging.add_record(staged._replace(app_key=_get_optional_string(record, "app_key")))

    def _add_tombstone(self, line: int, record: Json) -> None:
        kind, id = _require_field(record, "kind", str), _require_field(record, "id", str)
        if kind == "assistant":
            self._staging.add_assistant(
                id, StagedAssistant(None), self._staging.format_location(self._source_index, line)
            )
        elif kind == "file":
            self._staging.files[id] = StagedFile(None)
        elif kind == "vector_store":
            self._staging.vector_stores[id] = StagedVectorStore()
        else:
            thread_id = id if kind == "thread" else _require_field(record, "thread_id", str)
            tombstone, app_key = _get_optional_string(record, "trace"), _get_optional_string(record, "app_key")
            if tombstone:
                repository.parse_tombstone_time(tombstone)  # Validates the tombstone while its line is known.
            self._staging.add_record(
                StagedRecord(
                    thread_id, kind, self._source_index, line, id, doc=None, tombstone=tombstone, app_key=app_key
                )
            )


def _get_optional_string(record: Json, key: str) -> str | None:
    return None if record.get(key) is None else _require_field(record, key, str)


def _require_field(record: Json, key: str, expected_type: type[T]) -> T:
    value = record.get(key)
    if not isinstance(value, expected_type):
        raise ValueError(f"this record's '{key}' is missing or is not of type {expected_type.__name__}")
    return value
