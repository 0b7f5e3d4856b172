"""Operations on local vector stores, and on their files and batches.

A function that takes an existing vector store's id assumes that `require_access` has passed.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from shim.engine import access
from shim.engine.context import CallContext
from shim.engine.files import indexing, uploads
from shim.engine.files.copies import find_copies
from shim.model.content import (
    BATCH_PREFIX,
    VECTOR_STORE_PREFIX,
    generate_id_suffix,
    get_code_file_ids,
    get_vector_store_ids,
    is_generated_file_id,
    is_local_file_id,
    is_local_vector_store_id,
    list_message_sources,
)
from shim.model.errors import InvalidRequestError, NotFoundError, ShimError, StoreError
from shim.model.files import (
    BatchWithCounts,
    FileBatch,
    NewVectorStoreFile,
    VectorStore,
    VectorStoreFile,
    VectorStoreWithCounts,
)
from shim.model.inputs import NewMessage, Page, Paging
from shim.model.objects import Json
from shim.search import require_search_extra
from shim.store import files as file_rows
from shim.store import search_index, vector_stores
from shim.store.repository import Repository


def add_file(context: CallContext, vector_store_id: str, file: NewVectorStoreFile) -> VectorStoreFile:
    _validate_new_files(context, [file])
    with context.begin_write() as repository:
        return _insert_files(context, repository, vector_store_id, [file])[0]


def _validate_new_files(context: CallContext, files: list[NewVectorStoreFile]) -> None:
    """Raises unless the caller may add `files` to a local vector store. No transaction may be open."""
    require_search_support()
    for file in files:
        if is_generated_file_id(file.id) or not (is_local_file_id(file.id) or find_copies(context, "files", [file.id])):
            raise InvalidRequestError(
                f"File {file.id} was not uploaded to shim's store, so a vector store there cannot contain it. "
                "If uploads go to a backend, add it to a new vector store."
            )
        uploads.get_file(context, file.id)


def require_search_support() -> None:
    try:
        require_search_extra()
    except ShimError as error:
        raise InvalidRequestError(str(error), code="missing_extra") from None


def _insert_files(
    context: CallContext,
    repository: Repository,
    vector_store_id: str,
    files: list[NewVectorStoreFile],
    batch_id: str | None = None,
) -> list[VectorStoreFile]:
    """Adds or replaces validated `files`, and queues them for indexing after the commit."""
    filenames = {}
    for id in sorted({file.id for file in files}):  # Files are locked before the vector store, as in a deletion.
        if not (upload := file_rows.lock_file(repository, id)):
            raise NotFoundError("file", id)
        filenames[id] = upload.filename
    vector_store, added_files = mark_active(repository, vector_store_id), []
    _mark_changed(repository, vector_store_id)
    for id, attributes, chunking in {file.id: file for file in files}.values():
        file = VectorStoreFile(
            id=id, vector_store_id=vector_store_id, created_at=vector_store.last_active_at, filename=filenames[id]
        )
        if existing_file := repository.find(VectorStoreFile, id, store_id=vector_store_id):
            expected = ("completed", chunking, context.settings.embedding_model)
            if (existing_file.status, existing_file.chunking, existing_file.embedding_model) == expected:
                file = existing_file
            else:
                search_index.remove_file(repository, vector_store_id, id)
        added_files.append(
            replace(file, attributes=attributes, chunking=chunking, batch_id=batch_id, backed_up_at=None)
        )
        vector_stores.put_file(repository, added_files[-1])
    repository.after_commit.append(partial(indexing.enqueue_if_pending, context, vector_store_id))
    return added_files


def mark_active(repository: Repository, vector_store_id: str) -> VectorStore:
    """Locks the vector store and postpones its expiry. Raises InvalidRequestError if it has expired."""
    repository.lock_id(vector_store_id)
    vector_store = replace(require_unexpired(repository.get(VectorStore, vector_store_id)), last_active_at=time.time())
    repository.update(vector_store)
    return vector_store


def _mark_changed(repository: Repository, vector_store_id: str) -> None:
    """Locks the vector store. A backup stops being one, since its original lacks the change that follows."""
    repository.lock_id(vector_store_id)
    if not is_local_vector_store_id(vector_store_id):
        repository.update(replace(repository.get(VectorStore, vector_store_id), backed_up_at=None))


def require_unexpired(vector_store: VectorStore) -> VectorStore:
    if vector_store.has_expired(time.time()):
        raise InvalidRequestError(f"Vector store {vector_store.id} has expired.", code="vector_store_expired")
    return vector_store


def get_file(context: CallContext, vector_store_id: str, id: str) -> VectorStoreFile:
    with context.begin_read() as repository:
        return repository.get(VectorStoreFile, id, store_id=vector_store_id)


def list_files(
    context: CallContext, vector_store_id: str, paging: Paging, status: str | None, batch_id: str | None
) -> Page[VectorStoreFile]:
    scope = {name: value for name, value in (("status", status), ("batch_id", batch_id)) if value}
    with context.begin_read() as repository:
        if batch_id:
            repository.get(FileBatch, batch_id, store_id=vector_store_id)
        return repository.list_page(VectorStoreFile, paging, store_id=vector_store_id, **scope)


def list_chunk_texts(context: CallContext, file: VectorStoreFile) -> list[str]:
    """Returns the text of each chunk of `file` in order, or `[]` unless its status is `completed`."""
    with context.begin_read() as repository:
        return (
            search_index.list_chunk_texts(repository, file.vector_store_id, file.id)
            if file.status == "completed"
            else []
        )


def update_file(context: CallContext, vector_store_id: str, id: str, attributes: Json) -> VectorStoreFile:
    with context.begin_write() as repository:
        _mark_changed(repository, vector_store_id)
        file = repository.get(VectorStoreFile, id, store_id=vector_store_id)
        file = replace(file, attributes=attributes, backed_up_at=None)
        repository.update(file)
    return file


def remove_file(context: CallContext, vector_store_id: str, id: str) -> None:
    with context.begin_write() as repository:
        repository.lock_id(vector_store_id)
        vector_stores.remove_file(repository, repository.get(VectorStoreFile, id, store_id=vector_store_id))


def add_batch(context: CallContext, vector_store_id: str, files: list[NewVectorStoreFile]) -> BatchWithCounts:
    _validate_new_files(context, files)
    batch = FileBatch(id=BATCH_PREFIX + generate_id_suffix(), vector_store_id=vector_store_id, created_at=time.time())
    with context.begin_write() as repository:
        _insert_files(context, repository, vector_store_id, files, batch.id)
        repository.add(batch)
        return _count_batch_files(repository, batch)


def get_batch(context: CallContext, vector_store_id: str, id: str) -> BatchWithCounts:
    with context.begin_read() as repository:
        return _count_batch_files(repository, repository.get(FileBatch, id, store_id=vector_store_id))


def cancel_batch(context: CallContext, vector_store_id: str, id: str) -> BatchWithCounts:
    """Cancels the batch's `in_progress` files. A batch that has none is unchanged."""
    with context.begin_write() as repository:
        repository.lock_id(vector_store_id)
        batch = repository.get(FileBatch, id, store_id=vector_store_id)
        for file in vector_stores.iterate_files(repository, batch_id=id, status="in_progress"):
            repository.update(replace(file, status="cancelled"), worker=None)
            search_index.remove_file(repository, vector_store_id, file.id)
            batch = replace(batch, is_cancelled=True)
        repository.update(batch)
        return _count_batch_files(repository, batch)


def _count_batch_files(repository: Repository, batch: FileBatch) -> BatchWithCounts:
    return BatchWithCounts(batch, vector_stores.count_files(repository, batch_id=batch.id))


def create_vector_store(context: CallContext, body: Json, owner: str | None = None) -> VectorStoreWithCounts:
    """Creates a vector store from a request body, for `owner` or else for the caller."""
    files = [NewVectorStoreFile.from_options(id, body) for id in body.get("file_ids") or []]
    _validate_new_files(context, files)
    owner, now = owner or access.get_owner_for_new_object(context), time.time()
    vector_store = _apply_changes(
        VectorStore(id=VECTOR_STORE_PREFIX + generate_id_suffix(), created_at=now, last_active_at=now), body
    )
    with context.begin_write() as repository:
        repository.add(vector_store, owner=owner)
        _insert_files(context, repository, vector_store.id, files)
        return _count_files(repository, vector_store)


def require_access(context: CallContext, vector_store_id: str) -> None:
    """Raises unless the store has the vector store and the caller may access it. No transaction may be open."""
    access.require_access(context, VectorStore, vector_store_id)
    with context.begin_read() as repository:
        repository.get(VectorStore, vector_store_id)


def resume_indexing(context: CallContext, vector_store_id: str) -> None:
    """Erases expired uploads, and enqueues the vector store's pending files. No transaction may be open."""
    with suppress(StoreError):  # A read must not fail on a full disk.
        uploads.erase_expired_uploads(context)
    indexing.enqueue_if_pending(context, vector_store_id)


def get_vector_store(context: CallContext, id: str) -> VectorStoreWithCounts:
    with context.begin_read() as repository:
        return _count_files(repository, repository.get(VectorStore, id))


def count_files(context: CallContext, vector_store: VectorStore) -> VectorStoreWithCounts:
    with context.begin_read() as repository:
        return _count_files(repository, vector_store)


def list_vector_stores(context: CallContext, paging: Paging) -> Page[VectorStoreWithCounts]:
    owners = access.get_listable_owners(context, VectorStore)
    with context.begin_read() as repository:
        page = vector_stores.list_vector_stores(repository, paging, owners)
        items = [_count_files(repository, vector_store) for vector_store in page.items]
    for vector_store, file_counts in items:
        if file_counts.by_status["in_progress"]:
            indexing.enqueue_if_pending(context, vector_store.id)
    return Page(items, page.has_more)


def update_vector_store(context: CallContext, id: str, changes: Json) -> VectorStoreWithCounts:
    with context.begin_write() as repository:
        _mark_changed(repository, id)
        vector_store = _apply_changes(repository.get(VectorStore, id), changes)
        if "expires_after" in changes:  # A shorter `expires_after` must not expire it immediately.
            vector_store = replace(vector_store, last_active_at=time.time())
        repository.update(vector_store)
        return _count_files(repository, vector_store)


def delete_vector_store(context: CallContext, id: str) -> None:
    """Deletes the vector store in several transactions, so that a large index does not block other writers.

    If the process is killed between them, the vector store remains, without files.
    """
    while True:
        with context.begin_write() as repository:
            repository.lock_id(id)
            vector_stores.remove_all_files(repository, id)
            if not search_index.delete_newest_segment(repository, id):
                vector_stores.delete_vector_store(repository, id)
                return


def _apply_changes(vector_store: VectorStore, changes: Json) -> VectorStore:
    if "expires_after" in changes:
        vector_store = replace(vector_store, idle_days=(changes["expires_after"] or {}).get("days"))
    return replace(vector_store, **{key: changes[key] for key in ("name", "description", "metadata") if key in changes})


def _count_files(repository: Repository, vector_store: VectorStore) -> VectorStoreWithCounts:
    return VectorStoreWithCounts(vector_store, vector_stores.count_files(repository, store_id=vector_store.id))


def require_reference_access(context: CallContext, resources: Json | None, messages: Sequence[NewMessage] = ()) -> None:
    """Raises unless the caller may access each local object in `resources` and `messages`.

    No transaction may be open.
    """
    message_file_ids = [id for message in messages for id in list_message_sources(message)]
    if generated_id := next(filter(is_generated_file_id, message_file_ids), None):
        raise InvalidRequestError(
            f"File {generated_id} was generated by a run, and cannot be a run's input. Upload a copy with files.create."
        )
    for id in dict.fromkeys(filter(is_local_file_id, message_file_ids + get_code_file_ids(resources or {}))):
        uploads.get_file(context, id)
    for id in filter(is_local_vector_store_id, get_vector_store_ids(resources or {})):
        require_access(context, id)
