"""Queries on local files. Content is stored in chunks, so that no file is ever entirely in memory.

A row with no document and no purpose is an upload in progress. It has an expiry, so that its chunks are erased even if
its process is killed.
"""

from collections.abc import Collection, Iterator

import sqlalchemy as sa

from shim.model.content import FILE_PREFIX
from shim.model.errors import StoreError
from shim.model.inputs import Page, Paging
from shim.model.objects import File
from shim.store import schema
from shim.store.accounts import build_owner_condition
from shim.store.database import Database, mark_deletion
from shim.store.documents import load_document
from shim.store.repository import Repository, build_column_conditions
from shim.store.transactions import ensure_transactions_end

_files = schema.files.c
_SELECT_EXPIRED_IDS = sa.select(_files.id).where(
    *build_column_conditions(schema.files), _files.expires_at <= sa.bindparam("now_")
)
_LOCK_FILE = sa.select(_files.doc).where(*build_column_conditions(schema.files, "id")).with_for_update(read=True)


def reserve_upload(repository: Repository, id: str, **columns: object) -> None:
    """Inserts a row with no document, for an upload in progress."""
    repository.connection.execute(
        schema.files.insert(), {"tenant": repository.tenant, "id": id, "thread_id": "", **columns}
    )


def lock_file(repository: Repository, id: str) -> File | None:
    """Returns the file, and blocks its deletion until the transaction ends."""
    document = repository.execute(_LOCK_FILE, id=id).scalar()
    return load_document(File, document) if document else None


def list_uploads(
    repository: Repository, paging: Paging, owners: Collection[str] | None, purpose: str | None
) -> Page[File]:
    scope = {"purpose": purpose} if purpose else {}
    is_local = _files.id.startswith(FILE_PREFIX)  # `backups.list_copies` lists the others.
    return repository.list_page(File, paging, build_owner_condition(File, owners), is_local, thread_id="", **scope)


def list_expired_ids(repository: Repository, now: float) -> list[str]:
    return list(repository.execute(_SELECT_EXPIRED_IDS, now=now).scalars())


def erase_upload(repository: Repository, id: str) -> None:
    """Erases the upload's document and chunks. The row is retained as a pagination cursor."""
    mark_deletion(repository.connection)
    row = schema.files.update().filter_by(tenant=repository.tenant, id=id)
    repository.connection.execute(row.values(doc=None, expires_at=None))
    repository.connection.execute(schema.chunks.delete().filter_by(tenant=repository.tenant, file_id=id))


def write_chunk(repository: Repository, file: File, chunk_index: int, data: bytes) -> None:
    row = {
        "tenant": repository.tenant,
        "thread_id": file.thread_id,
        "file_id": file.id,
        "number": chunk_index,
        "data": data,
    }
    repository.connection.execute(schema.chunks.insert(), row)


def erase_file(repository: Repository, file: File) -> None:
    """Erases the chunks and the row of `file`."""
    mark_deletion(repository.connection)
    repository.connection.execute(schema.chunks.delete().filter_by(tenant=repository.tenant, file_id=file.id))
    repository.connection.execute(schema.files.delete().filter_by(tenant=repository.tenant, id=file.id))


def read_chunks(database: Database, file: File) -> Iterator[bytes]:
    """Yields the file's chunks, with one transaction for each, so that a slow reader blocks no writer."""
    chunk_index, remaining_bytes = 0, file.size
    while remaining_bytes:
        data = _read_chunk(database, file, chunk_index)
        if data is None:
            raise StoreError(f"File {file.id} was deleted while it was being read.")
        chunk_index, remaining_bytes = chunk_index + 1, remaining_bytes - len(data)
        yield data


@ensure_transactions_end
def _read_chunk(database: Database, file: File, chunk_index: int) -> bytes | None:
    with database.transaction(write=False) as connection:
        data: bytes | None = connection.scalar(
            sa.select(schema.chunks.c.data).filter_by(file_id=file.id, number=chunk_index)
        )
    return data


def find_linked_file(database: Database, id: str) -> File | None:
    """Returns the linked file of any tenant. The unguessable `id` is the authorization."""
    with database.transaction(write=False) as connection:
        document = connection.scalar(sa.select(schema.files.c.doc).filter_by(id=id))
    file = load_document(File, document) if document else None
    return file if file and file.is_linked else None
