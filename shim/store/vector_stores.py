"""Queries on local vector stores, their files and batches, and the indexing leases of those files.

A writer first locks the vector store's id. `engine/files/indexing.py` describes the lease protocol.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, get_args

import sqlalchemy as sa

from shim.model.content import (
    VECTOR_STORE_PREFIX,
    build_code_resources,
    build_file_search_resources,
    get_code_file_ids,
    get_vector_store_ids,
    is_local_file_id,
)
from shim.model.files import FileCounts, FileStatus, VectorStore, VectorStoreFile
from shim.model.inputs import Page, Paging
from shim.model.objects import Assistant, File, Thread
from shim.store import bulk, schema, search_index
from shim.store.accounts import build_owner_condition
from shim.store.database import mark_deletion
from shim.store.documents import load_document
from shim.store.repository import Repository, build_column_conditions

T = TypeVar("T", Assistant, Thread)

_files = schema.vector_store_files.c
_IS_DELETED = sa.select(schema.vector_stores.c.id).where(
    *build_column_conditions(schema.vector_stores, "id"), schema.vector_stores.c.doc.is_(None)
)
_DELETE_FILE = schema.vector_store_files.delete().where(
    *build_column_conditions(schema.vector_store_files, "id", "store_id")
)


def list_vector_stores(repository: Repository, paging: Paging, owners: Collection[str] | None) -> Page[VectorStore]:
    is_local = schema.vector_stores.c.id.startswith(VECTOR_STORE_PREFIX, autoescape=True)
    return repository.list_page(VectorStore, paging, build_owner_condition(VectorStore, owners), is_local)


def count_files(repository: Repository, **scope: str) -> FileCounts:
    """Counts the files that have the `store_id` or `batch_id` column value in `scope`, by status."""
    query = sa.select(_files.status, sa.func.count(), sa.func.sum(_files.usage_bytes))
    # Naming the statuses lets an index that starts with the status skip the tenant's other files.
    query = query.where(
        *build_column_conditions(schema.vector_store_files, *scope), _files.status.in_(get_args(FileStatus))
    )
    rows: list[Any] = list(repository.execute(query.group_by(_files.status), **scope))
    counts = dict.fromkeys(get_args(FileStatus), 0) | {status: count for status, count, _ in rows}
    return FileCounts(counts, int(sum(size for _, _, size in rows)))


def iterate_files(repository: Repository, **scope: str) -> Iterator[VectorStoreFile]:
    """Returns the files whose columns have the values in `scope`, oldest first."""
    query = sa.select(_files.doc).where(
        *build_column_conditions(schema.vector_store_files, *scope), _files.doc.is_not(None)
    )
    documents = repository.execute(query.order_by(_files.seq), **scope).scalars().all()
    return (load_document(VectorStoreFile, document) for document in documents)


def put_file(repository: Repository, file: VectorStoreFile) -> None:
    """Inserts `file` as the newest row, with no lease. A worker that leased an earlier row cannot write."""
    repository.execute(_DELETE_FILE, id=file.id, store_id=file.vector_store_id)
    repository.add(file)


def remove_file(repository: Repository, file: VectorStoreFile) -> None:
    """Removes `file` from its vector store. The row is retained as a pagination cursor."""
    mark_deletion(repository.connection)
    row = schema.vector_store_files.update().filter_by(
        tenant=repository.tenant, id=file.id, store_id=file.vector_store_id
    )
    repository.connection.execute(row.values(doc=None, status=None, worker=None, usage_bytes=0))
    search_index.remove_file(repository, file.vector_store_id, file.id)


def erase_file(repository: Repository, file: VectorStoreFile) -> None:
    """Removes `file` from its vector store with its row, so that a later rescue can add it again."""
    remove_file(repository, file)
    repository.execute(_DELETE_FILE, id=file.id, store_id=file.vector_store_id)


def remove_all_files(repository: Repository, id: str) -> None:
    mark_deletion(repository.connection)
    for table in (schema.vector_store_files, schema.batches):
        repository.connection.execute(table.delete().filter_by(tenant=repository.tenant, store_id=id))


def delete_vector_store(repository: Repository, id: str) -> None:
    """Deletes a vector store that has no files. Its row is retained as a tombstone."""
    mark_deletion(repository.connection)
    repository.connection.execute(
        schema.vector_stores.update().filter_by(tenant=repository.tenant, id=id).values(doc=None)
    )


def add_tombstone(repository: Repository, id: str) -> None:
    repository.connection.execute(schema.vector_stores.insert(), {"tenant": repository.tenant, "id": id})


def is_deleted(repository: Repository, id: str) -> bool:
    return repository.execute(_IS_DELETED, id=id).first() is not None


def filter_deleted_resources(repository: Repository, value: T) -> T:
    """Filters deleted ids from `value.tool_resources` on each read, since updating them would scan every thread."""
    resources = value.tool_resources
    if (
        vector_store_ids := [id for id in get_vector_store_ids(resources) if not is_deleted(repository, id)]
    ) != get_vector_store_ids(resources):
        resources = resources | build_file_search_resources(vector_store_ids)
    if file_ids := get_code_file_ids(resources):
        is_live = bulk.get_live_states(repository, File, file_ids)
        if (live_ids := [id for id in file_ids if is_live.get(id, not is_local_file_id(id))]) != file_ids:
            resources = resources | build_code_resources(live_ids)
    return value if resources is value.tool_resources else replace(value, tool_resources=resources)


_IS_UNLEASED = sa.and_(
    _files.status == "in_progress", _files.worker.is_(None) | (_files.lease_until < sa.bindparam("now_"))
)
_UNLEASED_FILES = (
    sa.select(_files.seq, _files.doc, _files.attempts)
    .where(*build_column_conditions(schema.vector_store_files, "store_id"), _IS_UNLEASED)
    .order_by(_files.seq)
)
_LEASED_FILE = sa.select(_files.doc).where(
    *build_column_conditions(schema.vector_store_files, "id", "store_id", "worker")
)


class Lease(NamedTuple):
    """A file that a worker has leased."""

    file: VectorStoreFile
    attempts: int
    """The number of earlier leases on `file` that expired."""


def has_unleased_files(repository: Repository, vector_store_id: str, now: float) -> bool:
    """Returns whether the vector store has a pending file without a valid lease at `now`."""
    return repository.execute(_UNLEASED_FILES.limit(1), store_id=vector_store_id, now=now).first() is not None


def list_ids_with_unleased_files(repository: Repository, now: float) -> list[str]:
    """Omits copies, which are indexed only when they are used."""
    is_local = _files.store_id.startswith(VECTOR_STORE_PREFIX, autoescape=True)
    conditions = [*build_column_conditions(schema.vector_store_files), _IS_UNLEASED, is_local]
    query = sa.select(_files.store_id).where(*conditions).distinct()
    return list(repository.execute(query, now=now).scalars())


def lease_files(
    repository: Repository, vector_store_id: str, worker: str, now: float, lease_until: float, limit: int
) -> list[Lease]:
    """Leases up to `limit` files, oldest first. A file with `attempts > 0` is leased alone, to isolate a crash."""
    repository.lock_id(vector_store_id)
    rows = repository.execute(_UNLEASED_FILES.limit(limit), store_id=vector_store_id, now=now).all()
    rows = [row for row in rows if not row.attempts] or rows[:1]
    update = schema.vector_store_files.update().where(_files.seq.in_([row.seq for row in rows]))
    repository.connection.execute(update.values(worker=worker, lease_until=lease_until, attempts=_files.attempts + 1))
    return [Lease(load_document(VectorStoreFile, row.doc), row.attempts) for row in rows]


def find_leased_file(repository: Repository, file: VectorStoreFile, worker: str) -> VectorStoreFile | None:
    """Locks the vector store and reloads `file`. Returns None if `worker` has lost the lease."""
    repository.lock_id(file.vector_store_id)
    document = repository.execute(_LEASED_FILE, id=file.id, store_id=file.vector_store_id, worker=worker).scalar()
    return load_document(VectorStoreFile, document) if document else None


def renew_leases(repository: Repository, vector_store_id: str, worker: str, lease_until: float) -> None:
    _update_leased_files(repository, vector_store_id, worker, lease_until=lease_until)


def release_leases(repository: Repository, vector_store_id: str, worker: str) -> None:
    """Releases the leases of `worker`, without counting an attempt."""
    _update_leased_files(repository, vector_store_id, worker, worker=None, attempts=_files.attempts - 1)


def _update_leased_files(repository: Repository, vector_store_id: str, worker_token: str, **values: object) -> None:
    repository.lock_id(vector_store_id)
    repository.connection.execute(schema.vector_store_files.update().filter_by(worker=worker_token).values(**values))
