"""One interface to local and backend files and vector stores, and the operations that are built on it.

`resolve_provider` selects the implementation for an id. A vector store can index only the files of its provider.
"""

import itertools
import logging
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple, Protocol

from shim.engine.context import CallContext
from shim.engine.files import copies
from shim.engine.files.backend_provider import BackendProvider
from shim.engine.files.local_provider import LOCAL_BACKEND_NAME, LocalProvider
from shim.engine.files.locations import NOT_FOUND_STATUSES, CollectionName, FileLocations
from shim.engine.files.ownership import BackendAccessControl
from shim.model.content import build_file_search_resources, is_local_id
from shim.model.errors import BackendError
from shim.model.files import SearchRequest
from shim.model.objects import Json
from shim.runtime.base import Runtime
from shim.runtime.threads import ThreadRuntime

logger = logging.getLogger("shim")

MISSING_FILE_CODE = "file_not_found"
"""The `code` of an indexing error if the provider does not have the file."""

_THREAD_EXPIRY = {"anchor": "last_active_at", "days": 7}


class FileProvider(Protocol):
    """Files and vector stores in one location. Methods use the API's JSON, and raise BackendError with its statuses."""

    @property
    def backend_name(self) -> str: ...
    @property
    def is_local(self) -> bool: ...
    @property
    def runtime(self) -> Runtime: ...

    async def create_vector_store(self, body: Json, thread_id: str | None = None) -> str:
        """Returns the new id. `thread_id` is the thread that the vector store is for."""

    async def get_vector_store(self, vector_store_id: str) -> Json: ...
    async def delete_vector_store(self, vector_store_id: str) -> None: ...
    async def add_file(self, vector_store_id: str, file_id: str, options: Json) -> Json: ...
    async def get_file_state(self, vector_store_id: str, file_id: str) -> Json: ...

    async def list_files(self, vector_store_id: str) -> dict[str, Json] | None:
        """Returns each file's state by id, or None if the backend rejects the list request. Raises in an outage."""

    async def search(self, vector_store_ids: list[str], search: SearchRequest) -> list[Json]:
        """Returns matching chunks, each with `file_id`, `filename`, `score`, `text` and `attributes`."""

    async def read_file(self, file_id: str) -> tuple[str, AsyncIterator[bytes]]:
        """Returns the file's name, which is untrusted text, and its content."""


def get_provider(locations: FileLocations, backend_name: str | None) -> FileProvider:
    """Returns the provider of `backend_name`. None and `LOCAL_BACKEND_NAME` select the local one."""
    if backend_name is None or backend_name == LOCAL_BACKEND_NAME:
        return LocalProvider(locations.context, locations.runtime)
    return BackendProvider(locations.connect(backend_name), backend_name)


async def resolve_provider(
    locations: FileLocations,
    collection: CollectionName,
    id: str,
    preferred_backend: str | None = None,
) -> FileProvider:
    """Returns the provider that has `id`. Of several backends, `preferred_backend` is queried first."""
    if locations.is_local(id):
        return get_provider(locations, None)
    return get_provider(locations, await locations.locate_object(collection, id, preferred_backend))


def bind_to_current_thread(provider: FileProvider) -> FileProvider:
    """Returns `provider` for blocking code, which calls it through `provider.runtime.wait_for`.

    Such code may occupy a thread of the pool that `LocalProvider` uses. If it waited for a second one, a full pool
    would deadlock, so local operations run on the caller's thread.
    """
    if isinstance(provider, LocalProvider):
        return replace(provider, runtime=ThreadRuntime(provider.runtime.http))
    return provider


def find_local_id(ids: Iterable[str]) -> str | None:
    """Returns the first file or vector store of `ids` that a backend's hosted tools cannot read."""
    return next(filter(is_local_id, ids), None)


def can_index(locations: FileLocations, vector_store_id: str, file_id: str) -> bool:
    """Returns whether both are local, or both on a backend. A run adds no file to a copy, so that it stays a backup."""
    return vector_store_id not in locations.copy_ids and is_local_id(vector_store_id) == locations.is_local(file_id)


async def group_indexable_files(
    locations: FileLocations, file_ids: list[str], preferred_backend: str
) -> list[list[str]]:
    """Splits `file_ids` into groups that can share a vector store. Omits backend files if no backend hosts files."""
    local_ids = [id for id in file_ids if locations.is_local(id)]
    backend_ids = [id for id in file_ids if not locations.is_local(id)]
    if backend_ids and not await locations.hosts_files(
        await locations.locate_object("files", backend_ids[0], preferred_backend)
    ):
        backend_ids = []
    return [group for group in (local_ids, backend_ids) if group]


class SearchResults(NamedTuple):
    """The chunks that match a search, and the vector stores that could not be searched."""

    passages: list[Json]
    skipped_ids: list[str]


async def search_vector_stores(
    locations: FileLocations,
    vector_store_ids: list[str],
    search: SearchRequest,
    preferred_backend: str,
    optional_ids: Collection[str] = (),
) -> SearchResults:
    """Returns the top-scoring chunks of all providers. A missing vector store is skipped if it is in `optional_ids`."""
    results: list[Json] = []
    local_ids, skipped_ids = [], []
    for id in dict.fromkeys(vector_store_ids):
        try:
            provider = await resolve_provider(locations, "vector_stores", id, preferred_backend)
            if not isinstance(provider, LocalProvider):
                results += await provider.search([id], search)
            elif await provider.prepare_search(id):
                local_ids.append(id)
        except BackendError as error:
            if id not in optional_ids or error.status not in NOT_FOUND_STATUSES:
                error.message = f"Vector store {id} could not be searched. {error.message}"
                raise
            logger.warning("Vector store %s cannot be searched (%s), so the run continues without it", id, error.label)
            skipped_ids.append(id)
    if local_ids:  # One search, so that their scores use the same term statistics.
        results += await get_provider(locations, None).search(local_ids, search)
    return SearchResults(sorted(results, key=lambda result: -result["score"])[: search.limit], skipped_ids)


class InlineVectorStores(NamedTuple):
    """Tool resources with ids instead of inline `vector_stores`, and the values that a `Thread` stores for each id."""

    resources: Json
    backend_names: dict[str, str]
    file_options: dict[str, Json]


@contextmanager
def create_inline_vector_stores(
    context: CallContext, resources: Json, *, for_thread: bool
) -> Iterator[InlineVectorStores]:
    """Creates the inline `vector_stores` of `resources`, and deletes them if the block raises."""
    bodies = resources.get("file_search", {}).get("vector_stores")
    if not bodies:
        yield InlineVectorStores(resources, {}, {})
        return
    (body,), locations = bodies, FileLocations(context)
    file_ids = body.get("file_ids") or []
    file_copies = copies.find_accessible_copies(context, "files", file_ids)
    provider = bind_to_current_thread(
        locations.runtime.run_coroutine(_select_provider(locations, file_ids, file_copies))
    )
    wait_for = provider.runtime.run_coroutine
    id = wait_for(create_expiring_vector_store(provider, body) if for_thread else provider.create_vector_store(body))
    record_owner(context, provider, id)
    # A thread's vector store needs no copy, since a run rebuilds it from the copies of its files.
    if not for_thread and isinstance(provider, BackendProvider) and locations.has_legacy_service:
        copies.back_up_new_vector_store(context, provider.backend, id, body)
    try:
        file_options = dict.fromkeys(file_ids, extract_file_options(body))
        yield InlineVectorStores(
            resources | build_file_search_resources([id]), {id: provider.backend_name}, {id: file_options}
        )
    except Exception:
        with suppress(BackendError):
            wait_for(delete_vector_store(provider, id))
        raise


async def _select_provider(
    locations: FileLocations, file_ids: list[str], file_copies: list[copies.Copy]
) -> FileProvider:
    """Returns the provider for a new vector store of `file_ids`."""
    if await copies.is_any_served_by_store(locations, file_copies):
        return get_provider(locations, None)
    if file_ids:
        return await resolve_provider(locations, "files", find_local_id(file_ids) or file_ids[0])
    return get_provider(locations, await locations.select_backend_for_new_object())


def record_owner(
    context: CallContext, provider: FileProvider, vector_store_id: str, thread_id: str | None = None
) -> None:
    """Grants a backend's new vector store to the owner of `thread_id` or, if that is None, to the caller. Blocks."""
    if not provider.is_local:
        BackendAccessControl(context).record_grants([vector_store_id], thread_id)


async def create_expiring_vector_store(provider: FileProvider, body: Json, thread_id: str | None = None) -> str:
    """Creates a vector store with the legacy service's expiry for threads, unless `body` has `expires_after`."""
    try:
        return await provider.create_vector_store({"expires_after": _THREAD_EXPIRY, **body}, thread_id)
    except BackendError as error:
        is_expiry_rejected = "expires_after" in f"{error.message} {error.details.get('param')}"
        if error.status not in (400, 422) or not is_expiry_rejected or "expires_after" in body:
            raise
    logger.warning("The backend rejects expires_after, so a thread's vector store lasts until the thread is deleted")
    return await provider.create_vector_store(body, thread_id)


async def find_vector_store(provider: FileProvider, vector_store_id: str) -> Json:
    """Returns the vector store, or an empty dict if `provider` does not have it."""
    try:
        return await provider.get_vector_store(vector_store_id)
    except BackendError as error:
        if error.status not in NOT_FOUND_STATUSES:
            raise
        return {}


async def delete_vector_store(provider: FileProvider, vector_store_id: str) -> None:
    """Deletes the vector store if it exists."""
    try:
        await provider.delete_vector_store(vector_store_id)
    except BackendError as error:
        if error.status not in (404, 410):
            raise


def extract_file_options(source: Json) -> Json:
    """Returns the options for `add_file`. `source` is a file's state, or the request body of a new vector store."""
    options = {key: source[key] for key in ("chunking_strategy", "attributes") if source.get(key)}
    if options.get("chunking_strategy", {}).get("type") == "other":  # Valid only in responses, where it means unknown.
        del options["chunking_strategy"]
    return options


async def add_file(provider: FileProvider, vector_store_id: str, file_id: str, options: Json) -> Json:
    """Returns the file's state, which is `failed` if the file is rejected. Raises if the vector store is rejected."""
    try:
        return await provider.add_file(vector_store_id, file_id, options)
    except BackendError as error:
        return _to_failed_state(error, vector_store_id, file_id)


async def wait_for_file(provider: FileProvider, vector_store_id: str, file_id: str, state: Json) -> Json | None:
    """Polls until indexing ends, with no timeout. Returns None, or an error with a `message` and an optional `code`."""
    intervals = iterate_poll_intervals()
    while state.get("status") == "in_progress":
        try:
            state = await provider.get_file_state(vector_store_id, file_id)
        except BackendError as error:
            state = _to_failed_state(error, vector_store_id, file_id)
        if state.get("status") == "in_progress":
            await provider.runtime.sleep(next(intervals))
    if state.get("status") in ("failed", "cancelled"):
        last_error = state.get("last_error") or {}
        return {**last_error, "message": last_error.get("message") or "The backend gave no reason."}
    return None


def _to_failed_state(error: BackendError, vector_store_id: str, file_id: str) -> Json:
    """Returns a `failed` state if `error` is a rejection of `file_id`. Otherwise raises `error`."""
    is_vector_store_error = vector_store_id in error.message and file_id not in error.message
    if error.status not in (400, 404) or is_vector_store_error:
        raise error
    code = {"code": MISSING_FILE_CODE} if error.status == 404 else {}
    return {"status": "failed", "last_error": {"message": error.message, **code}}


def iterate_poll_intervals() -> Iterator[float]:
    """Yields the seconds to wait between requests for an indexing status."""
    return itertools.chain([0.05, 0.1, 0.2, 0.4], itertools.repeat(0.8))
