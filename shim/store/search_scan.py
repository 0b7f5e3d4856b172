"""Reads the search index into NumPy arrays for one search. Needs the `search` extra."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from shim.store import search_index
from shim.store.repository import Repository, build_column_conditions
from shim.store.schema import search_chunks, search_postings, search_segments, search_vectors
from shim.store.search_index import Embedding

IntArray = NDArray[np.int64]

_SLOT_DTYPE = np.dtype([("file", "<u8"), ("length", "<u2"), ("state", "u1")])


class IndexScan:
    """The chunks of some vector stores, identified by position in one array. `repository` must be a snapshot."""

    def __init__(self, repository: Repository, vector_store_ids: Sequence[str]) -> None:
        self._repository = repository
        if repository.connection.dialect.driver == "psycopg":
            sa.event.listen(repository.connection, "before_cursor_execute", _use_binary_format)
        rows = [
            row
            for id in dict.fromkeys(vector_store_ids)
            for row in repository.execute(_SELECT_SEGMENTS, store_id=id).all()
        ]
        self._segments: list[int] = [row.id for row in rows]
        self._starts = np.cumsum([0, *(len(row.slots) // _SLOT_DTYPE.itemsize for row in rows)])
        self._start_by_segment = dict(zip(self._segments, self._starts.tolist(), strict=False))
        self._slots = np.frombuffer(b"".join(row.slots for row in rows), _SLOT_DTYPE)
        self.is_published: NDArray[np.bool_] = self._slots["state"] == search_index.PUBLISHED
        self.lengths: IntArray = self._slots["length"].astype(np.int64) * self.is_published
        """Each chunk's number of terms, or 0 if it is not published."""

    def build_file_mask(self, file_ids: Collection[str]) -> NDArray[np.bool_]:
        return np.isin(self._slots["file"], np.array([search_index.hash_text(id) for id in file_ids], np.uint64))

    def iter_term_occurrences(self, terms: Sequence[str]) -> Iterator[tuple[IntArray, IntArray]]:
        """Yields, for each of `terms`, the positions of the published chunks that contain it, and its count in each."""
        hashes = [search_index.hash_term(term) for term in terms]
        rows_by_bucket: dict[int, list[tuple[int, bytes]]] = {}
        buckets = sorted({search_index.get_bucket(hashed) for hashed in hashes})
        for statement in (_SELECT_BUCKETS, _SELECT_UNBUCKETED):
            rows: Sequence[Any] = self._repository.execute(statement, segments=self._segments, buckets=buckets).all()
            for segment, bucket, data in rows:
                rows_by_bucket.setdefault(max(bucket, -1), []).append((self._start_by_segment[segment], data))
        unbucketed_postings = _Postings(rows_by_bucket.get(-1, []))
        for hashed in hashes:
            bucket_postings = _Postings(rows_by_bucket.get(search_index.get_bucket(hashed), []))
            positions, counts = np.hstack([unbucketed_postings.find_term(hashed), bucket_postings.find_term(hashed)])
            is_published = self.is_published[positions]
            yield positions[is_published], counts[is_published]

    def compute_cosines(self, query: Embedding) -> NDArray[np.float64]:
        """Returns each chunk's cosine similarity to `query`, or 0 if it has no vector of that model and size."""
        cosines = np.zeros(len(self._slots))
        vector = np.array(query.vector, np.float32)
        vector /= np.linalg.norm(vector) or 1
        for segment, start in self._start_by_segment.items():
            rows: Sequence[Any] = self._repository.execute(_SELECT_VECTORS, segment=segment, model=query.model).all()
            if rows := [(first, count, data) for first, count, data in rows if len(data) == count * len(vector) > 0]:
                positions = [start + slot for first, count, _ in rows for slot in range(first, first + count)]
                values = np.frombuffer(b"".join(data for *_, data in rows), np.int8)
                matrix = values.reshape(len(positions), -1).astype(np.float32)
                norms = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
                cosines[positions] = np.einsum("ij,j->i", matrix, vector) / np.maximum(norms, 1)
        return cosines

    def get_chunk(self, position: int) -> tuple[str, str, str]:
        """Returns the vector store id, file id and text of the chunk at `position`."""
        index = int(np.searchsorted(self._starts, position, side="right")) - 1
        row = self._repository.execute(
            _SELECT_CHUNK, segment=self._segments[index], slot=position - int(self._starts[index])
        ).one()
        return row.store_id, row.file_id, row.text


class _Postings:
    """Rows of postings, each paired with the position of its segment's first chunk."""

    def __init__(self, rows: list[tuple[int, bytes]]) -> None:
        self._postings = np.frombuffer(b"".join(data for _, data in rows), "<u8")
        self._terms = self._postings >> np.uint64(search_index.TERM_SHIFT)
        self._starts = np.array([start for start, _ in rows], np.int64)
        self._ends = np.cumsum([len(data) // 8 for _, data in rows], dtype=np.int64)

    def find_term(self, hashed_term: int) -> IntArray:
        """Returns a two-row array: the positions of the chunks that contain `hashed_term`, and its counts."""
        indexes = np.flatnonzero(self._terms == np.uint64(hashed_term))
        postings = self._postings[indexes].view(np.int64)
        starts = self._starts[np.searchsorted(self._ends, indexes, side="right")]
        return np.array(
            [
                starts + (postings >> search_index.COUNT_BITS & search_index.SLOTS_PER_SEGMENT - 1),
                postings & search_index.MAX_TERM_COUNT,
            ]
        )


def _use_binary_format(_connection: sa.Connection, cursor: Any, *_: object) -> None:
    """Requests binary results. By default PostgreSQL sends bytes as hexadecimal, which slows a search greatly."""
    cursor.format = type(cursor.format).BINARY


_segments, _chunks, _postings, _vectors = search_segments.c, search_chunks.c, search_postings.c, search_vectors.c
_SELECT_SEGMENTS = (
    sa.select(_segments.id, _segments.slots)
    .where(*build_column_conditions(search_segments, "store_id"))
    .order_by(_segments.id)
)
_SELECT_POSTINGS = sa.select(search_postings).where(_postings.segment.in_(sa.bindparam("segments_", expanding=True)))
_SELECT_BUCKETS = _SELECT_POSTINGS.where(_postings.bucket.in_(sa.bindparam("buckets_", expanding=True)))
_SELECT_UNBUCKETED = _SELECT_POSTINGS.where(_postings.bucket < 0)
_SELECT_VECTORS = sa.select(_vectors.first_slot, _vectors["count"], _vectors.data).where(
    _vectors.segment == sa.bindparam("segment_"), _vectors.model == sa.bindparam("model_")
)
_SELECT_CHUNK = sa.select(_chunks.store_id, _chunks.file_id, _chunks.text).where(
    _chunks.segment == sa.bindparam("segment_"), _chunks.slot == sa.bindparam("slot_")
)
