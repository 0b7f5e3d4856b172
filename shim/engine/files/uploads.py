"""Operations on local files: those that the app uploads, and those that runs generate."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from shim.engine import access
from shim.engine.context import CallContext
from shim.model.content import UPLOAD_PREFIX, generate_id_suffix, is_generated_file_id
from shim.model.errors import InvalidRequestError, NotFoundError, StoreError
from shim.model.files import NewFile
from shim.model.inputs import Page, Paging
from shim.model.objects import File, Thread
from shim.store import backups, files

LOCAL_PURPOSES = ("assistants", "vision", "user_data")
"""The `purpose` values of local uploads. Any other value is for a service that only a backend has."""

MAX_BYTES = 512 * 1024 * 1024
CHUNK_BYTES = 1024 * 1024

_UPLOAD_TIMEOUT_SECONDS = 86_400


class ChunkWriter:
    """Writes a file's content with one transaction per chunk. The file is not visible before `commit`.

    If the process is killed, a generated file's chunks are deleted with its thread, and an upload's when its reserved
    row expires. Only `append` does not block. A write outlives the cancellation of its task, so a lock orders it with
    `discard`.
    """

    def __init__(self, context: CallContext, file: File, owner: str | None = None) -> None:
        self.byte_count = 0
        self._context = context
        self._file = file
        self._owner = owner
        self._lock = threading.Lock()
        self._buffer = bytearray()
        self._chunk_count = 0
        self._is_discarded = False

    @property
    def is_buffer_full(self) -> bool:
        return len(self._buffer) >= CHUNK_BYTES

    def append(self, data: bytes) -> None:
        """Buffers `data`. Raises InvalidRequestError if the file exceeds `MAX_BYTES`."""
        self.byte_count += len(data)
        if self.byte_count > MAX_BYTES:
            message = f"The file is over the limit of {MAX_BYTES:,} bytes."
            raise InvalidRequestError(message, param="file", code="file_too_large", status=413)
        self._buffer += data

    def flush(self) -> None:
        self._write_chunk(None)

    def commit(self, file: File) -> File:
        """Writes the last chunk and the document of `file` in one transaction. Returns `file` with its size."""
        file = replace(file, size=self.byte_count)
        self._write_chunk(file)
        return file

    def discard(self) -> None:
        """Deletes the written chunks. A StoreError is suppressed, so that it does not hide the caller's error."""
        with self._lock:
            self._is_discarded = True
            if not self._chunk_count:
                return
            with suppress(StoreError), self._context.begin_write() as repository:
                if self._file.thread_id:
                    files.erase_file(repository, self._file)
                else:
                    files.erase_upload(repository, self._file.id)

    def _write_chunk(self, completed_file: File | None) -> None:
        file = self._file
        with self._lock:
            if self._is_discarded:
                return
            with self._context.begin_write() as repository:
                if file.thread_id:
                    repository.lock_thread(file.thread_id)
                elif not self._chunk_count:
                    expires_at = file.created_at + _UPLOAD_TIMEOUT_SECONDS
                    files.reserve_upload(repository, file.id, owner=self._owner, expires_at=expires_at)
                files.write_chunk(repository, file, self._chunk_count, bytes(self._buffer))
                if completed_file and file.thread_id:
                    repository.add(completed_file)
                elif completed_file:
                    repository.update(completed_file)
            self._chunk_count += 1
            self._buffer.clear()


def create_upload(context: CallContext, content: Iterable[bytes], parse_fields: Callable[[], NewFile]) -> File:
    """Saves an upload. `parse_fields` is called after `content` is read, since a form's fields may follow its file."""
    owner = access.get_owner_for_new_object(context)
    erase_expired_uploads(context)
    file = File(id=UPLOAD_PREFIX + generate_id_suffix(), thread_id="", created_at=time.time(), filename="")
    writer = ChunkWriter(context, file, owner)
    try:
        for data in content:
            writer.append(data)
            if writer.is_buffer_full:
                writer.flush()
        fields = parse_fields()
        expires_at = file.created_at + fields.ttl_seconds if fields.ttl_seconds else None
        file = writer.commit(replace(file, filename=fields.filename, purpose=fields.purpose, expires_at=expires_at))
    except BaseException:
        writer.discard()
        raise
    access.cache_ownership(context, File, file.id)
    return file


def get_file(context: CallContext, file_id: str) -> File:
    """Returns the file if the caller may access it. No transaction may be open."""
    with context.begin_read() as repository:
        file = repository.get(File, file_id)
    if file.expires_at and file.expires_at <= time.time():
        raise NotFoundError("file", file_id)
    try:
        access.require_access(context, Thread if file.thread_id else File, file.thread_id or file_id)
    except NotFoundError:
        raise NotFoundError("file", file_id) from None  # The error must not disclose the thread's id.
    return file


def list_uploads(context: CallContext, paging: Paging, purpose: str | None) -> Page[File]:
    erase_expired_uploads(context)
    owners = access.get_listable_owners(context, File)
    with context.begin_read() as repository:
        return files.list_uploads(repository, paging, owners, purpose)


def read_content(context: CallContext, file: File) -> Iterator[bytes]:
    """Returns the file's original bytes. Raises InvalidRequestError if the store has only its parsed text."""
    if file.is_parsed_text:
        raise InvalidRequestError(
            f"The content of file {file.id} is not available: the legacy service returned only its parsed text, "
            "which file_search uses. Upload the file again.",
            code="content_unavailable",
        )
    return files.read_chunks(context.database, file)


def delete_file(context: CallContext, file_id: str) -> None:
    file = get_file(context, file_id)
    if is_generated_file_id(file_id):
        with context.begin_write() as repository:
            files.erase_file(repository, file)
    else:  # A copy retains its row, as an upload does, so that the next rescue does not restore it.
        _erase_upload(context, file_id)


def erase_expired_uploads(context: CallContext) -> None:
    with context.begin_read() as repository:
        expired_ids = files.list_expired_ids(repository, time.time())
    for file_id in expired_ids:
        _erase_upload(context, file_id)


def _erase_upload(context: CallContext, file_id: str) -> None:
    with context.begin_write() as repository:
        backups.delete_file(repository, file_id)
