"""Copies: files and vector stores that the store contains under a backend's ids. `legacy/files.py` writes them.

- A backend serves an id for as long as it has it, so hosted search needs no extra. After that the copy does.
- A vector store that has been changed in the store is always served from there, since no backend has that change.
- A run reads a file's bytes from its copy without asking a backend, since they never change.
- A copy has an owner, as a local object does. A run treats a copy that its caller cannot access as absent.

No function here makes a query unless it is given a backend's id.
"""

import logging
import time
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

from shim.backends.client import BackendClient
from shim.engine import access
from shim.engine.context import CallContext
from shim.engine.files import uploads
from shim.engine.files.locations import CollectionName, FileLocations
from shim.model.content import is_local_id
from shim.model.errors import BackendError, InvalidRequestError
from shim.model.files import NewVectorStoreFile, VectorStore, VectorStoreFile
from shim.model.inputs import Page, Paging
from shim.model.objects import File, Json
from shim.store import backups

logger = logging.getLogger("shim")

Copy = File | VectorStore
T = TypeVar("T", File, VectorStore)

_LIST_BATCH_SIZE = 200


@dataclass
class FileAvailability:
    """What one worker has found out about the files and vector stores of its run. It is never stored."""

    copy_ids: set[str] = field(default_factory=set)
    """The vector stores and attachments whose copies file search uses."""
    code_copy_ids: set[str] = field(default_factory=set)
    """The files whose copies the code interpreter uses."""
    unreadable_ids: set[str] = field(default_factory=set)
    """The thread's files that the code interpreter cannot read. Requests exclude them."""
    unsearchable_ids: set[str] = field(default_factory=set)
    """The files and vector stores that file search does not cover."""
    lost_vector_store_ids: set[str] = field(default_factory=set)
    """The thread's vector stores that are missing or expired, and were not rebuilt."""
    question_sources: list[str] = field(default_factory=list)
    """The files of the run's question, if the thread has files to prepare. Only these can fail the run."""


def find_copies(context: CallContext, collection: CollectionName, ids: Iterable[str]) -> list[Copy]:
    """Returns the copies of `ids`, without an access check. Blocks."""
    if not (backend_ids := [id for id in dict.fromkeys(ids) if not is_local_id(id)]):
        return []
    with (context.file_context or context).begin_read() as repository:
        if collection == "files":
            return [*backups.find_objects(repository, File, backend_ids)]
        return [*backups.find_objects(repository, VectorStore, backend_ids)]


def require_copy_access(context: CallContext, copy: Copy) -> None:
    """Raises unless the caller may access `copy`. No transaction may be open."""
    context = context.file_context or context
    if isinstance(copy, File):
        uploads.get_file(context, copy.id)
    else:
        access.require_access(context, VectorStore, copy.id)


def can_access_copy(context: CallContext, copy: Copy) -> bool:
    try:
        require_copy_access(context, copy)
    except InvalidRequestError:
        return False
    return True


def find_accessible_copies(context: CallContext, collection: CollectionName, ids: Iterable[str]) -> list[Copy]:
    """Returns the copies of `ids` that the caller may access. Blocks, and no transaction may be open."""
    return [copy for copy in find_copies(context, collection, ids) if can_access_copy(context, copy)]


async def load_copies(locations: FileLocations, collection: CollectionName, ids: Iterable[str]) -> list[Copy]:
    """Calls `find_accessible_copies` from a coroutine."""
    if not (backend_ids := [id for id in ids if not is_local_id(id)]):
        return []
    return await locations.runtime.run_in_request_pool(
        find_accessible_copies, locations.context, collection, backend_ids
    )


def list_copies(context: CallContext, kind: type[T], paging: Paging, excluded_ids: Set[str], **scope: str) -> Page[T]:
    """Returns one page of the caller's copies without `excluded_ids`, reading forwards. No transaction may be open."""
    owners, batch = access.get_listable_owners(context, kind), replace(paging, limit=_LIST_BATCH_SIZE)
    items: list[T] = []
    with context.begin_read() as repository:
        while True:
            page = backups.list_copies(repository, kind, batch, owners, **scope)
            items += [item for item in page.items if item.id not in excluded_ids]
            if not page.has_more or len(items) > paging.limit:
                return Page(items[: paging.limit], len(items) > paging.limit)
            batch = replace(batch, after=page.items[-1].id)


def has_original_bytes(copy: Copy) -> bool:
    return isinstance(copy, File) and not copy.is_parsed_text


def has_local_changes(copy: Copy | None) -> bool:
    return isinstance(copy, VectorStore) and copy.backed_up_at is None


async def is_served_by_store(locations: FileLocations, copy: Copy, preferred_backend: str | None = None) -> bool:
    """Returns whether `copy` replaces the original. Raises BackendError if a backend that may have that fails."""
    collection: CollectionName = "files" if isinstance(copy, File) else "vector_stores"
    return has_local_changes(copy) or await locations.find_backend(collection, copy.id, preferred_backend) is None


async def is_any_served_by_store(locations: FileLocations, file_copies: list[Copy]) -> bool:
    """Checks only the oldest of `file_copies`, since a shutdown removes every file that predates it."""
    oldest = min(file_copies, key=lambda copy: copy.created_at, default=None)
    return oldest is not None and await is_served_by_store(locations, oldest)


def find_foreign_file_ids(context: CallContext, backend: BackendClient, ids: list[str]) -> set[str]:
    """Returns the `ids` that the caller may access neither as a copy nor on `backend`. Blocks.

    A backend can accept another account's file into a vector store, and fail it later. The copy of that vector store
    must exclude the file, or it would index the owner's copy.
    """
    file_copies = {copy.id: copy for copy in find_copies(context, "files", ids)}
    foreign_ids = set()
    for id in dict.fromkeys(ids):
        if id in file_copies and can_access_copy(context, file_copies[id]):
            continue
        try:
            backend.run_coroutine(backend.request_json("GET", "files", id))
        except BackendError as error:
            if id in file_copies or not error.is_transient:
                foreign_ids.add(id)
    return foreign_ids


def back_up_new_vector_store(context: CallContext, backend: BackendClient, id: str, body: Json) -> None:
    """Saves a copy of the vector store that `backend` has created from `body`. Blocks, and only logs a failure."""
    now = time.time()
    vector_store = VectorStore(
        id=id, created_at=now, last_active_at=now, metadata=body.get("metadata") or {}, backed_up_at=now
    )
    files = [NewVectorStoreFile.from_options(file_id, body) for file_id in body.get("file_ids") or []]
    members = [
        VectorStoreFile(
            id=file.id, vector_store_id=id, created_at=now, filename=file.id, chunking=file.chunking, backed_up_at=now
        )
        for file in files
    ]
    with suppress_backup_failure(id):
        owner = access.get_owner_for_new_object(context)
        foreign_ids = find_foreign_file_ids(context, backend, [file.id for file in files])
        members = [member for member in members if member.id not in foreign_ids]
        with context.begin_write() as repository:
            backups.save_vector_store(repository, vector_store, members, owner, is_complete=True)


@contextmanager
def suppress_backup_failure(subject: str) -> Iterator[None]:
    """Logs any exception of the block. The backend has made the change, so an error would make the app repeat it."""
    try:
        yield
    except Exception as error:
        cause = error.label if isinstance(error, BackendError) else type(error).__name__
        logger.warning("%s could not be backed up (%s). The next `shim import --from URL` tries again", subject, cause)
