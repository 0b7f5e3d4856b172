"""Background indexing of the files of local vector stores.

- An added file is saved as `in_progress`. These rows are the durable queue, so a killed process loses no work.
- Every read of a vector store or addition to it calls `enqueue_if_pending`, as does the gateway's sweeper. If a pending
  file has no valid lease, the vector store enters this process's `_IndexingQueue`, which `_MAX_THREADS` threads serve
  round-robin.
- An `IndexWorker` leases a batch of files, and the leases are renewed while the process runs. An exiting process waits
  up to `EXIT_TIMEOUT_SECONDS` for its workers, and then releases their leases.

Invariants:

1. Each write checks, under the vector store's lock, that the worker still has the file's lease.
2. A file's chunks become searchable in the transaction that completes it.
3. A file fails after `MAX_ATTEMPTS` expired leases, so it cannot crash processes indefinitely.
"""

import itertools
import logging
import math
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from shim.engine.context import CallContext
from shim.engine.files import embeddings
from shim.model.content import generate_id_suffix
from shim.model.credential import compute_digest
from shim.model.errors import BackendError, ShimError, StoreError
from shim.model.files import VectorStoreFile
from shim.model.objects import File
from shim.runtime.process import cache_per_process, install_exit_hooks, is_exiting_on_ctrl_c, register_exit_callback
from shim.search import extraction, require_search_extra
from shim.store import files, search_index, vector_stores
from shim.store.database import Database
from shim.store.repository import Repository

logger = logging.getLogger("shim")


LEASE_SECONDS = 15.0
MAX_ATTEMPTS = 3

_FILE_BATCH_SIZE = 32
_CHUNK_BATCH_SIZE = 64
EXIT_TIMEOUT_SECONDS = 5.0

_MAX_THREADS = 2

_QueueKey = tuple[Database, str, str]
"""A database, a tenant and the id of a vector store."""


class _LeaseLostError(Exception):
    """Ends work on a file that was cancelled, removed or leased by another worker."""


class IndexWorker:
    """Indexes one leased batch of a vector store's pending files."""

    def __init__(self, context: CallContext, vector_store_id: str) -> None:
        self._context = context
        self._vector_store_id = vector_store_id
        self._worker_token = generate_id_suffix()
        self._embedding_model = context.settings.embedding_model
        self._is_released = False
        self._copy_directory: str | None = None

    def index_batch(self) -> bool:
        """Leases up to `_FILE_BATCH_SIZE` files and indexes them. Returns whether any file was leased."""
        now = time.time()
        with self._context.begin_write() as repository:
            leases = vector_stores.lease_files(
                repository, self._vector_store_id, self._worker_token, now, now + LEASE_SECONDS, _FILE_BATCH_SIZE
            )
        for file, attempts in leases:
            if self._is_released:
                self.release_leases()  # The lease may be newer than the release.
                return False
            with suppress(_LeaseLostError):
                self._process_file(file, attempts)
        return bool(leases)

    def renew_leases(self) -> None:
        with suppress(StoreError), self._context.begin_write() as repository:
            vector_stores.renew_leases(
                repository, self._vector_store_id, self._worker_token, time.time() + LEASE_SECONDS
            )

    def release_leases(self) -> None:
        """Releases the unfinished files, so that the next worker need not wait for the lease to expire."""
        self._is_released = True
        with suppress(StoreError):
            with self._context.begin_write() as repository:
                vector_stores.release_leases(repository, self._vector_store_id, self._worker_token)
            # An exit stops the worker's thread without cleanup, and the next worker cleans up only after a lost lease.
            if self._copy_directory:
                shutil.rmtree(self._copy_directory, ignore_errors=True)

    def _process_file(self, file: VectorStoreFile, attempts: int) -> None:
        if attempts:  # A killed worker does not delete its temporary copy.
            for directory in Path(tempfile.gettempdir()).glob(f"{self._get_directory_prefix(file)}*"):
                shutil.rmtree(directory, ignore_errors=True)
        if attempts >= MAX_ATTEMPTS:
            self._fail_file(
                file, "server_error", f"Indexing was interrupted {attempts} times, by a crash or a store failure."
            )
            return
        try:
            self._index_file(file)
        except extraction.UnreadableFileError as error:
            self._fail_file(file, error.code, str(error))
        except (_LeaseLostError, StoreError):
            raise
        except Exception as error:
            # The exception's message may quote the file.
            cause = error.strerror if isinstance(error, OSError) else type(error).__name__
            logger.error("File %s could not be indexed (%s)", file.id, cause)
            self._fail_file(file, "server_error", f"The file could not be indexed ({cause}).")

    def _index_file(self, file: VectorStoreFile) -> None:
        chunk_count = byte_count = 0
        with self._create_temporary_copy(file) as (filename, path):
            chunks = extraction.extract_chunks(filename, path, file.chunking.max_tokens, file.chunking.overlap_tokens)
            while True:
                batch = list(itertools.islice(chunks, _CHUNK_BATCH_SIZE))
                vectors = self._embed_texts([chunk.text for chunk in batch])
                byte_count += sum(len(chunk.text.encode()) for chunk in batch)
                with self._open_leased_transaction(file) as (repository, file):
                    if chunk_count == 0:  # An earlier attempt may have written chunks.
                        search_index.remove_file(repository, file.vector_store_id, file.id)
                    search_index.add_chunks(repository, file.vector_store_id, file.id, chunk_count, batch, vectors)
                    if len(batch) < _CHUNK_BATCH_SIZE:
                        search_index.publish_file(repository, file.vector_store_id, file.id)
                        file = replace(file, usage_bytes=byte_count, embedding_model=self._embedding_model)
                        repository.update(replace(file, status="completed"), worker=None)
                        return
                chunk_count += len(batch)

    def _embed_texts(self, texts: list[str]) -> list[search_index.Embedding] | None:
        """Disables embedding for this worker after one failure, so that an outage costs one round of retries."""
        if self._embedding_model:
            try:
                backend = embeddings.connect_embedding_backend(self._context)
                return backend.run_coroutine(embeddings.embed_texts(backend, self._embedding_model, texts))
            except Exception as error:  # The app's event loop may have ended, or the backend may have failed.
                cause = error.label if isinstance(error, BackendError) else type(error).__name__
                message = "Embedding failed (%s), so some files of %s have only keyword search until added again"
                logger.warning(message, cause, self._vector_store_id)
                self._embedding_model = None
        return None

    def _fail_file(self, file: VectorStoreFile, code: str, message: str) -> None:
        with self._open_leased_transaction(file) as (repository, file):
            search_index.remove_file(repository, file.vector_store_id, file.id)
            repository.update(replace(file, status="failed", error={"code": code, "message": message}), worker=None)

    @contextmanager
    def _open_leased_transaction(self, file: VectorStoreFile) -> Iterator[tuple[Repository, VectorStoreFile]]:
        """Opens a transaction in which this worker has the lease, and yields the current version of `file`."""
        with self._context.begin_write() as repository:
            if not (leased_file := vector_stores.find_leased_file(repository, file, self._worker_token)):
                raise _LeaseLostError
            yield repository, leased_file

    @contextmanager
    def _create_temporary_copy(self, file: VectorStoreFile) -> Iterator[tuple[str, Path]]:
        """Yields a filename that indicates the format, and a copy of the upload, since PDF and Office parsers seek."""
        with tempfile.TemporaryDirectory(prefix=self._get_directory_prefix(file)) as directory:
            self._copy_directory = directory
            path = Path(directory, "upload")
            try:
                upload = self._copy_upload(file.id, path)
            except StoreError:
                # If the upload was deleted, this raises `_LeaseLostError` instead.
                with self._open_leased_transaction(file):
                    raise
            yield "parsed.txt" if upload.is_parsed_text else upload.filename, path

    def _get_directory_prefix(self, file: VectorStoreFile) -> str:
        return "shim-" + compute_digest("copy", f"{self._context.tenant} {file.vector_store_id} {file.id}")

    def _copy_upload(self, file_id: str, path: Path) -> File:
        with self._context.begin_read() as repository:
            upload = repository.find(File, file_id)
        if upload is None:
            raise extraction.UnreadableFileError("The file has been deleted.")
        with path.open("wb") as copy:
            copy.writelines(files.read_chunks(self._context.database, upload))
        return upload


def enqueue_if_pending(context: CallContext, vector_store_id: str) -> None:
    """Enqueues the vector store if it has pending files without a lease. No transaction may be open."""
    with context.begin_read() as repository:
        has_work = vector_stores.has_unleased_files(repository, vector_store_id, time.time())
    if has_work:
        with suppress(ShimError):  # Without the extra, the files remain pending for a process that has it.
            require_search_extra()
            _get_queue().enqueue(context, vector_store_id)


def enqueue_all_pending(context: CallContext) -> None:
    with context.begin_read() as repository:
        vector_store_ids = vector_stores.list_ids_with_unleased_files(repository, time.time())
    for vector_store_id in vector_store_ids:
        enqueue_if_pending(context, vector_store_id)


def wait_for_indexing(timeout_seconds: float = math.inf) -> bool:
    """Waits up to `timeout_seconds` for this process's indexing threads. Returns whether all have exited."""
    deadline = time.monotonic() + timeout_seconds
    while _get_queue().thread_count and time.monotonic() < deadline:
        time.sleep(0.01)
    return not _get_queue().thread_count


def stop_indexing() -> None:
    """Stops this process's indexing, and releases its leases."""
    _get_queue().release_all()


@register_exit_callback
def _finish_indexing() -> None:
    with suppress(KeyboardInterrupt):
        wait_for_indexing(0 if is_exiting_on_ctrl_c() else EXIT_TIMEOUT_SECONDS)
    if _get_queue().thread_count:
        logger.warning("Exiting with files still to be indexed. Indexing resumes when their vector store is next used")
        stop_indexing()


class _IndexingQueue:
    """The vector stores that this process is to index, and their active workers."""

    def __init__(self) -> None:
        self.thread_count = 0
        self._lock = threading.RLock()
        self._pending_contexts: dict[_QueueKey, CallContext] = {}
        self._active_workers: dict[_QueueKey, IndexWorker] = {}
        self._is_renewing = False

    def enqueue(self, context: CallContext, vector_store_id: str) -> None:
        key = (context.database, context.tenant, vector_store_id)
        with self._lock:
            is_queued = key in self._pending_contexts or key in self._active_workers
            self._pending_contexts[key] = context
            if is_queued or self.thread_count >= _MAX_THREADS:
                return
            self.thread_count += 1
            needs_renewer, self._is_renewing = not self._is_renewing, True
        install_exit_hooks()
        try:
            if needs_renewer:
                threading.Thread(target=self._renew_leases, name="shim-index-leases", daemon=True).start()
            threading.Thread(target=self._run_workers, name="shim-index", daemon=True).start()
        except RuntimeError:  # The interpreter is exiting, and a run may be waiting for these files.
            self._run_workers()

    def release_all(self) -> None:
        with self._lock:
            workers = list(self._active_workers.values())
            self._pending_contexts.clear()
            self._active_workers.clear()
        for worker in workers:
            worker.release_leases()

    def _run_workers(self) -> None:
        while task := self._dequeue():
            key, context, worker = task
            has_indexed_files = False
            try:
                has_indexed_files = worker.index_batch()
            except StoreError as error:
                logger.warning("Indexing in %s has stopped, and resumes when it is next used. %s", key[2], error)
            except Exception:
                logger.exception("Indexing in %s has stopped", key[2])
            with self._lock:
                if self._active_workers.get(key) is worker:  # Otherwise `release_all` has removed it.
                    del self._active_workers[key]
                    if has_indexed_files:
                        self._pending_contexts.setdefault(key, context)

    def _dequeue(self) -> tuple[_QueueKey, CallContext, IndexWorker] | None:
        """Returns the next task, or None. A vector store gets one worker, since its lock serializes writers."""
        with self._lock:
            key = next((key for key in self._pending_contexts if key not in self._active_workers), None)
            if key is None:
                self.thread_count -= 1
                return None
            context = self._pending_contexts.pop(key)
            self._active_workers[key] = worker = IndexWorker(context, key[2])
            return key, context, worker

    def _renew_leases(self) -> None:
        while True:
            time.sleep(LEASE_SECONDS / 5)
            with self._lock:
                workers = list(self._active_workers.values())
                if not self.thread_count:
                    self._is_renewing = False
                    return
            for worker in workers:
                worker.renew_leases()


_get_queue = cache_per_process(_IndexingQueue)
