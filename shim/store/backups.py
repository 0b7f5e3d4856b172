"""Reads and writes files and vector stores under ids that a backend assigned. `legacy/files.py` states the invariants.

As in every writer, a file is locked before a vector store.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Literal, TypeVar

from shim.model.content import FILE_PREFIX, VECTOR_STORE_PREFIX
from shim.model.errors import NotFoundError
from shim.model.files import VectorStore, VectorStoreFile
from shim.model.inputs import Page, Paging
from shim.model.objects import File, Thread
from shim.store import bulk, files, search_index, vector_stores
from shim.store.accounts import build_owner_condition
from shim.store.repository import Repository, get_table

T = TypeVar("T", File, VectorStore)

FileState = Literal["missing", "parsed_text", "stored", "deleted"]
SaveResult = Literal["added", "updated", "unchanged", "deleted"]
"""The effect of saving an object. "deleted" means that the store has deleted it or its thread, so it was not saved."""

NO_COPY_ERROR = {
    "code": "server_error",
    "message": "The file was on a legacy service, and the store has no copy of it.",
}


def find_objects(repository: Repository, kind: type[T], ids: list[str]) -> list[T]:
    """Returns the objects of `ids` that exist, with one query if there are none."""
    live_ids = [id for id, is_live in bulk.get_live_states(repository, kind, ids).items() if is_live]
    return [value for id in live_ids if (value := repository.find(kind, id))]


def list_copies(
    repository: Repository, kind: type[T], paging: Paging, owners: Collection[str] | None, **scope: str
) -> Page[T]:
    """Returns one page of the objects that have a backend's id."""
    columns = get_table(kind).c
    conditions = [build_owner_condition(kind, owners)]
    if kind is File:
        conditions.append(~columns.id.startswith(FILE_PREFIX))
        if owners is not None:  # A generated file with no owner belongs to the owner of its thread.
            conditions.append((columns.thread_id == "") | columns.owner.is_not(None))
    else:
        conditions.append(~columns.id.startswith(VECTOR_STORE_PREFIX, autoescape=True))
    return repository.list_page(kind, paging, *conditions, **scope)


def list_uncopied_file_ids(repository: Repository, vector_store_id: str) -> list[str]:
    members = vector_stores.iterate_files(repository, store_id=vector_store_id, status="failed")
    return [member.id for member in members if member.error == NO_COPY_ERROR]


def get_file_state(repository: Repository, id: str) -> FileState:
    if file := repository.find(File, id):
        return "parsed_text" if file.is_parsed_text else "stored"
    return "deleted" if repository.contains_id(File, id) else "missing"


def save_file(
    repository: Repository, file: File, chunks: Iterable[bytes], owner: str | None, *, write: bool = True
) -> SaveResult:
    """Adds `file`, or replaces its parsed text. If its thread was never stored, it is saved as an upload."""
    if write and file.thread_id:
        with suppress(NotFoundError):
            repository.lock_thread_preserving_backup(file.thread_id)
    if file.thread_id and not repository.find(Thread, file.thread_id):
        if repository.contains_id(Thread, file.thread_id):
            return "deleted"
        file = replace(file, thread_id="")
    if write:
        repository.lock_id(file.id)
    state = get_file_state(repository, file.id)
    if state == "deleted":
        return "deleted"
    if state == "stored" or (state == "parsed_text" and file.is_parsed_text):
        return "unchanged"
    if write:
        if state == "parsed_text":
            owner = repository.get_owner(File, file.id)
            files.erase_file(repository, file)
        for chunk_index, data in enumerate(chunks):
            files.write_chunk(repository, file, chunk_index, data)
        repository.add(file, owner=owner)
        _queue_for_indexing(repository, file)
    return "added" if state == "missing" else "updated"


def _queue_for_indexing(repository: Repository, file: File) -> None:
    """Queues `file` in each vector store that has been waiting for its content, or has indexed its parsed text."""
    for id in sorted(member.vector_store_id for member in vector_stores.iterate_files(repository, id=file.id)):
        repository.lock_id(id)
        member = repository.find(VectorStoreFile, file.id, store_id=id)
        if member and (member.error == NO_COPY_ERROR or member.status in ("in_progress", "completed")):
            search_index.remove_file(repository, id, file.id)
            pending = replace(member, filename=file.filename, status="in_progress", error=None, usage_bytes=0)
            repository.update(pending, worker=None, attempts=0)


def save_vector_store(
    repository: Repository,
    vector_store: VectorStore,
    members: list[VectorStoreFile],
    owner: str | None,
    *,
    is_complete: bool,
    write: bool = True,
) -> SaveResult:
    """Adds or updates `vector_store` and `members`. If `is_complete`, removes the older backups of other members."""
    id, fetched_at = vector_store.id, vector_store.backed_up_at or 0
    if write:
        repository.lock_id(id)
    stored = repository.find(VectorStore, id)
    if not stored and repository.contains_id(VectorStore, id):
        return "deleted"
    is_changed = False
    if not stored:
        if write:
            repository.add(vector_store, owner=owner)
    elif _is_older_backup(stored, fetched_at):
        updated = replace(
            stored, name=vector_store.name, description=vector_store.description, metadata=vector_store.metadata
        )
        if (is_changed := updated != stored) and write:
            repository.update(replace(updated, backed_up_at=fetched_at))

    stored_members = {member.id: member for member in vector_stores.iterate_files(repository, store_id=id)}
    for member in members:
        if stored_member := stored_members.pop(member.id, None):
            if _is_older_backup(stored_member, fetched_at):
                is_changed |= _update_member(repository, stored_member, member, write)
        elif not repository.contains_id(VectorStoreFile, member.id, store_id=id):
            is_changed |= put_member(repository, member, write=write)
    for member in stored_members.values():
        if is_complete and _is_older_backup(member, fetched_at):
            is_changed = True
            if write:
                vector_stores.erase_file(repository, member)
    return "added" if not stored else "updated" if is_changed else "unchanged"


def _is_older_backup(stored: VectorStore | VectorStoreFile, fetched_at: float) -> bool:
    return stored.backed_up_at is not None and stored.backed_up_at <= fetched_at


def _update_member(repository: Repository, stored: VectorStoreFile, member: VectorStoreFile, write: bool) -> bool:
    """Applies the service's attributes, and its success with a file that it had failed on. Returns whether either changed."""
    if stored.status in ("failed", "cancelled") and member.status == "in_progress" and stored.error != NO_COPY_ERROR:
        return put_member(repository, member, write=write)
    if write and stored.attributes != member.attributes:
        repository.update(replace(stored, attributes=member.attributes, backed_up_at=member.backed_up_at))
    return stored.attributes != member.attributes


def put_member(repository: Repository, member: VectorStoreFile, *, write: bool = True) -> bool:
    """Adds or replaces `member` in its locked vector store. Returns False if the store has deleted the file."""
    if file := repository.find(File, member.id):
        member = replace(member, filename=file.filename)
    elif repository.contains_id(File, member.id):
        return False
    elif member.status == "in_progress":
        member = replace(member, status="failed", error=NO_COPY_ERROR)
    if write:
        search_index.remove_file(repository, member.vector_store_id, member.id)
        vector_stores.put_file(repository, member)
    return True


def delete_file(repository: Repository, id: str) -> None:
    """Deletes the file from the store and its vector stores. Leaves a tombstone, even if the store lacked the file."""
    repository.lock_id(id)
    if repository.contains_id(File, id):
        files.erase_upload(repository, id)
    else:
        files.reserve_upload(repository, id, purpose="assistants")
    for member in _lock_members(repository, id):
        vector_stores.remove_file(repository, member)


def erase_file(repository: Repository, file: File) -> None:
    """As `delete_file`, but leaves no tombstone, so that a rescue can copy the file for another object that names it."""
    repository.lock_id(file.id)
    files.erase_file(repository, file)
    for member in _lock_members(repository, file.id):
        vector_stores.erase_file(repository, member)


def _lock_members(repository: Repository, file_id: str) -> list[VectorStoreFile]:
    """Locks each vector store that contains the file, and returns the file's row in each."""
    members = sorted(vector_stores.iterate_files(repository, id=file_id), key=lambda member: member.vector_store_id)
    for member in members:
        repository.lock_id(member.vector_store_id)
    return members


def delete_vector_store(repository: Repository, id: str) -> None:
    """Deletes the vector store with its index. Leaves a tombstone, even if the store lacked the vector store."""
    repository.lock_id(id)
    if not repository.contains_id(VectorStore, id):
        vector_stores.add_tombstone(repository, id)
    vector_stores.remove_all_files(repository, id)
    while search_index.delete_newest_segment(repository, id):
        pass
    vector_stores.delete_vector_store(repository, id)
