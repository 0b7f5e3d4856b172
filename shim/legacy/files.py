"""Backups of a legacy service's files and vector stores, which the store contains under their remote ids.

A backend serves an id for as long as it has it. After that the backup does: see `engine/files/copies.py`.

Fetching and saving are separate, so that they can run in different threads:

- `list_references` returns the ids that an assistant, thread, message or step names.
- `fetch_file` and `fetch_vector_store` only send requests. They raise BackendError, whose `status` is 404 only if the
  service lacks the object itself. `RemoteVectorStore.file_ids` are further files to fetch.
- `get_file_state`, `save_file`, `save_vector_store` and `delete_backup` only use the caller's transaction. With
  `write=False` they return the same result and change nothing, so a read transaction suffices.

Invariants:

1. Saving is idempotent, and a vector store and its files can be saved in any order.
2. An object that was deleted in the store is never restored.
3. Parsed text is searched, but never served as the file's content. The original bytes replace it, and never the reverse.
4. Saving builds no search index, and so needs no extra. A vector store is indexed when the store first serves it.
"""

import io
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, NamedTuple

from shim.backends.pagination import Paginator
from shim.engine import access
from shim.engine.context import CallContext
from shim.engine.files.copies import find_foreign_file_ids, suppress_backup_failure
from shim.engine.files.locations import CollectionName
from shim.engine.files.uploads import CHUNK_BYTES, LOCAL_PURPOSES
from shim.legacy.client import LegacyClient
from shim.legacy.serialization import parse_thread, parse_timestamp
from shim.model.content import (
    get_code_file_ids,
    get_vector_store_ids,
    is_local_id,
    list_generated_file_ids,
)
from shim.model.errors import BackendError
from shim.model.files import Chunking, VectorStore, VectorStoreFile
from shim.model.objects import Assistant, File, Json, Message, Step, Thread
from shim.store import backups
from shim.store.backups import FileState, SaveResult
from shim.store.repository import Repository

CONTENT_WITHHELD = "content_withheld"
"""The `reason` of a BackendError for an object that exists, but whose content the service does not return."""

_NOT_OFFERED_STATUSES = (400, 403, 404, 405, 410, 501)


class References(NamedTuple):
    """The remote ids that one object names, each once."""

    generated_file_ids: list[str]
    """The files that a run generated. Pass their thread's id to `save_file`."""
    uploaded_file_ids: list[str]
    vector_store_ids: list[str]


def list_references(value: Assistant | Thread | Message | Step) -> References:
    generated_ids, uploaded_ids, vector_store_ids = [], [], []
    if isinstance(value, Message):
        generated_ids = list_generated_file_ids(value)
        uploaded_ids = _find_file_ids([value.content, value.attachments])
    elif isinstance(value, Step):
        for call in value.calls:
            ids = _find_file_ids([call.results, call.raw])
            (generated_ids if call.type == "code_interpreter" else uploaded_ids).extend(ids)
    else:
        uploaded_ids = get_code_file_ids(value.tool_resources)
        uploaded_ids += value.unindexed_file_ids if isinstance(value, Thread) else []
        vector_store_ids = get_vector_store_ids(value.tool_resources)
    return References(
        _select_remote_ids(generated_ids),
        _select_remote_ids(id for id in uploaded_ids if id not in generated_ids),
        _select_remote_ids(vector_store_ids),
    )


def _find_file_ids(value: object) -> list[str]:
    """Returns the value of every `file_id` key in the JSON `value`, at any depth."""
    if isinstance(value, list):
        return [id for item in value for id in _find_file_ids(item)]
    if not isinstance(value, dict):
        return []
    id = value.get("file_id")
    children = [item for key, item in value.items() if key != "attributes"]
    return ([id] if isinstance(id, str) and id else []) + _find_file_ids(children)


def _select_remote_ids(ids: Iterable[str]) -> list[str]:
    return [id for id in dict.fromkeys(ids) if not is_local_id(id)]


@dataclass(frozen=True)
class RemoteFile:
    """A file object, and its content in a temporary file that `save_file` closes."""

    file: File
    content: IO[bytes]


@dataclass(frozen=True)
class RemoteVectorStore:
    """A vector store, and the states of its files."""

    vector_store: VectorStore
    files: list[VectorStoreFile]
    is_complete: bool
    """Whether `files` proves that other files were removed. A service may empty the list of an expired vector store."""

    @property
    def file_ids(self) -> list[str]:
        return [file.id for file in self.files]

    def exclude_files(self, ids: set[str]) -> "RemoteVectorStore":
        return replace(self, files=[file for file in self.files if file.id not in ids])


async def fetch_file(client: LegacyClient, id: str, vector_store_ids: Iterable[str] = ()) -> RemoteFile:
    """Returns the file's bytes or, if the service withholds them, its parsed text from one of `vector_store_ids`."""
    try:
        download = await client.download_file(id)
    except BackendError as error:
        if error.status not in _NOT_OFFERED_STATUSES:
            raise
        rejection = error
    else:
        return RemoteFile(parse_file(id, download.remote_file), download.content)
    body = await client.get("files", id)  # Raises if it is the file that is missing, rather than its content.
    for vector_store_id in vector_store_ids:
        if text := await _fetch_parsed_text(client, vector_store_id, id):
            size = body["bytes"] if isinstance(body.get("bytes"), int) else None
            file = replace(parse_file(id, body), is_parsed_text=True, original_size=size)
            return RemoteFile(file, io.BytesIO(text.encode(errors="replace")))
    message = f"The service returns neither the content nor the parsed text of file {id}. {rejection.message}"
    raise BackendError(message, reason=CONTENT_WITHHELD)


async def _fetch_parsed_text(client: LegacyClient, vector_store_id: str, file_id: str) -> str:
    """Returns "" unless the service returns the whole text."""
    try:
        page = await client.get("vector_stores", vector_store_id, "files", file_id, "content")
    except BackendError as error:
        if error.status not in _NOT_OFFERED_STATUSES:
            raise
        return ""
    parts = page.get("data") or page.get("content")
    if page.get("has_more") or not isinstance(parts, list):
        return ""
    return "\n".join(part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str))


async def fetch_vector_store(client: LegacyClient, id: str) -> RemoteVectorStore:
    fetched_at, body, states = time.time(), await client.get("vector_stores", id), []
    is_expired = body.get("status") == "expired"
    paginator = Paginator(partial(client.get, "vector_stores", id, "files", order="asc"))
    try:
        while (page := await paginator.fetch_next_page()) is not None:
            states += page
    except BackendError as error:
        if error.status not in _NOT_OFFERED_STATUSES:
            raise
        if not is_expired:
            message = f"The service does not list the files of vector store {id}. {error.message}"
            raise BackendError(message, reason=CONTENT_WITHHELD) from None
    files = [parse_file_state(id, state, fetched_at) for state in states]
    return RemoteVectorStore(parse_vector_store(id, body, fetched_at), files, is_complete=not is_expired)


def parse_file(id: str, body: Json) -> File:
    return File(
        id=id,
        thread_id="",
        created_at=_parse_time(body.get("created_at")) or time.time(),
        filename=str(body.get("filename") or id),
        purpose=str(body.get("purpose") or "assistants"),
        expires_at=_parse_time(body.get("expires_at")),
    )


def parse_vector_store(id: str, body: Json, fetched_at: float) -> VectorStore:
    """Omits `expires_after`. A backup is idle while the service searches the original, so it would expire first."""
    return VectorStore(
        id=id,
        created_at=_parse_time(body.get("created_at")) or fetched_at,
        last_active_at=_parse_time(body.get("last_active_at")) or fetched_at,
        name=str(body.get("name") or ""),
        description=str(body["description"]) if body.get("description") else None,
        metadata=_as_object(body.get("metadata")),
        backed_up_at=fetched_at,
    )


def parse_file_state(vector_store_id: str, state: Json, fetched_at: float) -> VectorStoreFile:
    sizes = _as_object(_as_object(state.get("chunking_strategy")).get("static"))
    max_tokens, overlap_tokens = sizes.get("max_chunk_size_tokens"), sizes.get("chunk_overlap_tokens")
    has_sizes = isinstance(max_tokens, int) and isinstance(overlap_tokens, int) and 0 <= overlap_tokens < max_tokens
    return VectorStoreFile(
        id=state["id"],
        vector_store_id=vector_store_id,
        created_at=_parse_time(state.get("created_at")) or fetched_at,
        filename=state["id"],
        attributes=_as_object(state.get("attributes")),
        chunking=Chunking.from_strategy({"static": sizes} if has_sizes else None),
        status=state["status"] if state.get("status") in ("failed", "cancelled") else "in_progress",
        error=_as_object(state.get("last_error")) or None,
        backed_up_at=fetched_at,
    )


def _parse_time(value: object) -> float | None:
    try:
        return parse_timestamp(value)
    except ValueError:
        return None


def _as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def get_file_state(repository: Repository, id: str) -> FileState:
    """Returns what the store has of file `id`. Only a "missing" or "parsed_text" file is worth fetching."""
    return backups.get_file_state(repository, id)


def save_file(
    repository: Repository, remote: RemoteFile, owner: str | None, *, thread_id: str = "", write: bool = True
) -> SaveResult:
    """Saves the file and closes its content. A generated file has a `thread_id`, and is deleted with that thread."""
    is_upload = remote.file.purpose in LOCAL_PURPOSES  # An assistant message that the app created can name one.
    with remote.content as content:
        file = replace(remote.file, thread_id="" if is_upload else thread_id, size=content.seek(0, io.SEEK_END))
        content.seek(0)
        return backups.save_file(repository, file, iter(partial(content.read, CHUNK_BYTES), b""), owner, write=write)


def save_vector_store(
    repository: Repository, remote: RemoteVectorStore, owner: str | None, *, write: bool = True
) -> SaveResult:
    """Saves the vector store, and converges its files on the service's. Changes made in the store are retained."""
    return backups.save_vector_store(
        repository, remote.vector_store, remote.files, owner, is_complete=remote.is_complete, write=write
    )


def delete_backup(repository: Repository, collection: CollectionName, id: str, *, write: bool = True) -> bool:
    """Deletes the backup of an object that the service has deleted. Returns whether there was one to delete.

    A vector store that has been changed in the store is not a backup, and is retained.
    """
    if collection == "files":
        is_backup = repository.find(File, id) is not None
    else:
        is_backup = bool((vector_store := repository.find(VectorStore, id)) and vector_store.backed_up_at)
    if is_backup and write:
        (backups.delete_file if collection == "files" else backups.delete_vector_store)(repository, id)
    return is_backup


def back_up_generated_files(
    context: CallContext, backend_name: str, thread_id: str, messages: Iterable[Message]
) -> None:
    """Saves the generated files of `messages` that the store lacks. Blocks, and logs a failure instead of raising it.

    No transaction may be open.
    """
    for id in dict.fromkeys(id for message in messages for id in list_references(message).generated_file_ids):
        with suppress_backup_failure(id):
            copy_file(context, LegacyClient(context.create_backend_client(backend_name)), id, thread_id=thread_id)


def back_up_inline_vector_stores(context: CallContext, backend_name: str, request_body: bytes, created: Json) -> None:
    """Saves the vector stores that the service made for the new assistant or thread `created`, with their files.

    It does so only if `request_body` has inline `vector_stores`, and otherwise as `back_up_generated_files`.
    """
    if b'"vector_stores"' not in request_body:
        return
    for id in get_vector_store_ids(parse_thread(created, "", 0).tool_resources):
        with suppress_backup_failure(id):
            with context.begin_read() as repository:
                if repository.contains_id(VectorStore, id):
                    continue
            client = LegacyClient(context.create_backend_client(backend_name))
            owner, remote = access.get_owner_for_new_object(context), client.wait_for(fetch_vector_store(client, id))
            remote = remote.exclude_files(find_foreign_file_ids(context, client.backend, remote.file_ids))
            with context.begin_write() as repository:
                save_vector_store(repository, remote, owner)
            for file_id in remote.file_ids:
                with suppress_backup_failure(file_id):
                    copy_file(context, client, file_id, [id])


def copy_file(
    context: CallContext, client: LegacyClient, id: str, vector_store_ids: Iterable[str] = (), *, thread_id: str = ""
) -> None:
    """Fetches and saves the file for the caller, if the store lacks it. Blocks, and no transaction may be open."""
    with context.begin_read() as repository:
        if get_file_state(repository, id) != "missing":
            return
    owner, remote = access.get_owner_for_new_object(context), client.wait_for(fetch_file(client, id, vector_store_ids))
    with context.begin_write() as repository:
        save_file(repository, remote, owner, thread_id=thread_id)
