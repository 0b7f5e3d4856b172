"""The `FileProvider` for local files and vector stores."""

import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from shim.engine.context import CallContext
from shim.engine.files import uploads, vector_stores
from shim.engine.files.search import search_chunks
from shim.model.errors import BackendError, InvalidRequestError
from shim.model.files import NewVectorStoreFile, SearchRequest, VectorStore, VectorStoreFile, get_vector_store_status
from shim.model.objects import Json, Thread
from shim.runtime.base import Runtime
from shim.store import vector_stores as vector_store_rows

logger = logging.getLogger("shim")

T = TypeVar("T")

LOCAL_BACKEND_NAME = "(store)"
"""The backend name that `Thread.managed_vector_stores` records for a local vector store."""


@dataclass(frozen=True)
class LocalProvider:
    """Runs each operation on the store with the caller's access, and reports errors as a backend does."""

    context: CallContext
    runtime: Runtime
    backend_name = LOCAL_BACKEND_NAME
    is_local = True

    async def create_vector_store(self, body: Json, thread_id: str | None = None) -> str:
        def create_for_owner() -> str:
            # The thread's owner owns its vector store, even if the operator's key starts the run.
            with self.context.begin_read() as repository:
                owner = repository.get_owner(Thread, thread_id) if thread_id else None
            return vector_stores.create_vector_store(self.context, body, owner).vector_store.id

        return await self._run_operation(create_for_owner)

    async def get_vector_store(self, vector_store_id: str) -> Json:
        vector_store, file_counts = await self._run_authorized(vector_stores.get_vector_store, vector_store_id)
        return {
            "name": vector_store.name,
            "description": vector_store.description,
            "metadata": vector_store.metadata,
            "expires_after": vector_store.expires_after,
            "status": get_vector_store_status(vector_store, file_counts, time.time()),
        }

    async def delete_vector_store(self, vector_store_id: str) -> None:
        # No access check: shim deletes only the vector stores that it created for an object of the caller's.
        await self._run_operation(vector_stores.delete_vector_store, self.context, vector_store_id)

    async def add_file(self, vector_store_id: str, file_id: str, options: Json) -> Json:
        new_file = NewVectorStoreFile.from_options(file_id, options)
        return _render_state(await self._run_authorized(vector_stores.add_file, vector_store_id, new_file))

    async def get_file_state(self, vector_store_id: str, file_id: str) -> Json:
        return _render_state(await self._run_authorized(vector_stores.get_file, vector_store_id, file_id))

    async def list_files(self, vector_store_id: str) -> dict[str, Json]:
        return await self._run_authorized(_list_file_states, vector_store_id)

    async def prepare_search(self, vector_store_id: str) -> bool:
        """Checks access, which `search` does not, and resumes indexing. Returns False for a deleted vector store."""
        return await self._run_operation(_prepare_search, self._read_context, vector_store_id)

    async def search(self, vector_store_ids: list[str], search: SearchRequest) -> list[Json]:
        try:
            return await search_chunks(self._read_context, self.runtime, vector_store_ids, search)
        except InvalidRequestError as error:
            message = f"Vector store {', '.join(vector_store_ids)} could not be searched. {error}"
            raise BackendError(message, status=error.status, reason="search_failed") from None

    async def read_file(self, file_id: str) -> tuple[str, AsyncIterator[bytes]]:
        file = await self._run_operation(uploads.get_file, self._read_context, file_id)
        return file.filename, self._stream_content(
            await self._run_operation(uploads.read_content, self._read_context, file)
        )

    @property
    def _read_context(self) -> CallContext:
        """The context for reads. A run in a temporary store, as in the playground, reads the app's files."""
        return self.context.file_context or self.context

    async def _stream_content(self, chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
        while chunk := await self.runtime.run_in_database_pool(next, chunks, b""):
            yield chunk

    async def _run_authorized(self, operation: Callable[..., T], vector_store_id: str, *arguments: Any) -> T:
        """Checks access, resumes indexing, and returns `operation(context, vector_store_id, *arguments)`."""
        await self._run_operation(vector_stores.require_access, self.context, vector_store_id)
        await self._run_operation(vector_stores.resume_indexing, self.context, vector_store_id)
        return await self._run_operation(operation, self.context, vector_store_id, *arguments)

    async def _run_operation(self, operation: Callable[..., T], *arguments: Any) -> T:
        """Runs `operation` in the request pool, since an access check can wait for a backend.

        Converts InvalidRequestError to BackendError.
        """
        try:
            return await self.runtime.run_in_request_pool(operation, *arguments)
        except InvalidRequestError as error:
            raise BackendError(str(error), status=error.status) from None


def _prepare_search(context: CallContext, vector_store_id: str) -> bool:
    with context.begin_read() as repository:
        vector_store = repository.find(VectorStore, vector_store_id)
        if not vector_store and vector_store_rows.is_deleted(repository, vector_store_id):
            logger.warning("Vector store %s has been deleted, so it is not searched", vector_store_id)
            return False
    vector_stores.require_access(context, vector_store_id)
    vector_stores.require_search_support()
    if vector_store:
        vector_stores.require_unexpired(vector_store)
    vector_stores.resume_indexing(context, vector_store_id)
    return True


def _list_file_states(context: CallContext, vector_store_id: str) -> dict[str, Json]:
    with context.begin_read() as repository:
        return {
            file.id: _render_state(file)
            for file in vector_store_rows.iterate_files(repository, store_id=vector_store_id)
        }


def _render_state(file: VectorStoreFile) -> Json:
    options = {"attributes": file.attributes, "chunking_strategy": file.chunking.strategy}
    return {"status": file.status, "last_error": file.error, **options}
