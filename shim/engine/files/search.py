"""Search of local vector stores, with the API's filters, score threshold and result format."""

import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from shim.engine.context import CallContext
from shim.engine.files import embeddings, indexing
from shim.engine.files.vector_stores import mark_active, require_search_support, require_unexpired
from shim.model.content import is_local_vector_store_id
from shim.model.errors import BackendError, InvalidRequestError, StoreError
from shim.model.files import SearchRequest, VectorStore, VectorStoreFile, matches_filter
from shim.model.objects import Json
from shim.runtime.base import Runtime
from shim.search import require_search_extra
from shim.store import vector_stores
from shim.store.repository import Repository
from shim.store.search_index import Embedding

logger = logging.getLogger("shim")

_ACTIVITY_UPDATE_INTERVAL_SECONDS = 60
"""The maximum age of `last_active_at`, so that most searches need no write."""
_COPY_INDEXING_TIMEOUT_SECONDS = 300
_MIN_POLL_INTERVAL_SECONDS = 0.1
_MAX_POLL_INTERVAL_SECONDS = 2


__all__ = ["ChunkMatch", "Embedding", "search_chunks"]


@dataclass(frozen=True)
class ChunkMatch:
    """A chunk that matches a query."""

    vector_store_id: str
    file_id: str
    text: str
    score: float
    """From 0 to 1: see `shim.search.ranking`."""


def rank_chunks(
    context: CallContext,
    vector_store_ids: list[str],
    query: str,
    limit: int,
    *,
    file_ids: Collection[str] | None = None,
    query_embedding: Embedding | None = None,
) -> list[ChunkMatch]:
    """Returns the `limit` top-scoring chunks, ranked as one collection. Blocks. `file_ids` changes no score."""
    require_search_extra()
    from shim.search import ranking
    from shim.store.search_scan import IndexScan

    with context.database.snapshot() as connection:
        scan = IndexScan(Repository(connection, context.tenant), vector_store_ids)
        if not scan.is_published.any():
            return []
        scores = ranking.compute_keyword_scores(
            scan.lengths, scan.iter_term_occurrences(ranking.extract_query_terms(query))
        )
        if query_embedding:
            scores = ranking.fuse_scores(scores, scan.compute_cosines(query_embedding)) * scan.is_published
        if file_ids is not None:
            scores *= scan.build_file_mask(file_ids)
        return [
            ChunkMatch(*scan.get_chunk(index), float(scores[index]))
            for index in ranking.select_top_indexes(scores, limit)
        ]


async def search_chunks(
    context: CallContext, runtime: Runtime, vector_store_ids: list[str], search: SearchRequest
) -> list[Json]:
    """Returns results in the format of `FileProvider.search`. The caller must have checked access."""
    for id in vector_store_ids:
        if not is_local_vector_store_id(id):
            await _wait_for_copy_index(context, runtime, id)
    query, embedding = "\n".join(search.queries), None
    if model := context.settings.embedding_model:
        try:
            (embedding,) = await embeddings.embed_texts(
                embeddings.connect_embedding_backend(context, runtime), model, [query]
            )
        except BackendError as error:
            logger.warning("The query could not be embedded (%s), so only keyword search is used", error.label)
    return await runtime.run_in_database_pool(_search_index, context, vector_store_ids, query, embedding, search)


async def _wait_for_copy_index(context: CallContext, runtime: Runtime, vector_store_id: str) -> None:
    """Waits until the copy is indexed. The original was, so the app expects a search of every file."""

    def count_pending_files() -> int:
        require_search_support()
        indexing.enqueue_if_pending(context, vector_store_id)
        with context.begin_read() as repository:
            return vector_stores.count_files(repository, store_id=vector_store_id).by_status["in_progress"]

    deadline, interval = time.monotonic() + _COPY_INDEXING_TIMEOUT_SECONDS, _MIN_POLL_INTERVAL_SECONDS
    while pending_count := await runtime.run_in_database_pool(count_pending_files):
        if time.monotonic() > deadline:
            message = (
                f"The copy of vector store {vector_store_id} has {pending_count:,} files left to index. Try again."
            )
            raise InvalidRequestError(message, code="vector_store_indexing", status=409)
        await runtime.sleep(interval)
        interval = min(interval * 1.5, _MAX_POLL_INTERVAL_SECONDS)  # Polls compete with indexing for connections.


def _search_index(
    context: CallContext, vector_store_ids: list[str], query: str, embedding: Embedding | None, search: SearchRequest
) -> list[Json]:
    require_search_support()
    file_ids = None
    with context.begin_read() as repository:
        searched_vector_stores = [require_unexpired(repository.get(VectorStore, id)) for id in vector_store_ids]
        if search.filter:
            files = (file for id in vector_store_ids for file in vector_stores.iterate_files(repository, store_id=id))
            file_ids = {file.id for file in files if matches_filter(file.attributes, search.filter)}
    for vector_store in searched_vector_stores:
        if time.time() - vector_store.last_active_at > _ACTIVITY_UPDATE_INTERVAL_SECONDS:
            with suppress(StoreError), context.begin_write() as repository:  # A read must not fail on a full disk.
                mark_active(repository, vector_store.id)
    matches = rank_chunks(context, vector_store_ids, query, search.limit, file_ids=file_ids, query_embedding=embedding)
    with context.begin_read() as repository:
        return [
            _render_result(match, file)
            for match in matches
            if match.score >= search.score_threshold
            and (file := repository.find(VectorStoreFile, match.file_id, store_id=match.vector_store_id))
        ]


def _render_result(match: ChunkMatch, file: VectorStoreFile) -> Json:
    file_fields = {"file_id": file.id, "filename": file.filename, "attributes": file.attributes}
    return {**file_fields, "score": match.score, "text": match.text}
