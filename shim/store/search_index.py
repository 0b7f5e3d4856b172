"""The search index of local vector stores: its binary format, and adding, publishing and removing a file's chunks.

A vector store's chunks fill segments of 1,024 slots, in insertion order regardless of file. While a segment has free
slots, each batch's postings are one unbucketed row, and a search reads all such rows. When the segment is full they are
regrouped into buckets by term, and a search reads one bucket for each of its terms. So a search reads few rows even if
every file is tiny, and a write touches only the segments that contain the file. `search_scan.py` has the reads.

Every writer first calls `repository.lock_id(vector_store_id)`. All stored numbers are little-endian. This module needs
no optional dependency.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

import sqlalchemy as sa

from shim.store.database import mark_deletion
from shim.store.repository import Repository, build_column_conditions
from shim.store.schema import search_chunks, search_postings, search_segments, search_vectors

# A posting is one 64-bit number: a term's hash, then a chunk's slot in its segment, then the term's count in the chunk.
TERM_BITS, SLOT_BITS, COUNT_BITS = 44, 10, 10
TERM_SHIFT = SLOT_BITS + COUNT_BITS
SLOTS_PER_SEGMENT = 1 << SLOT_BITS
MAX_TERM_COUNT = (1 << COUNT_BITS) - 1
BUCKET_BITS = 11
"""The number of leading bits of a term's hash that select its bucket."""

SLOT_STRUCT = struct.Struct("<QHB")
"""A segment's record for each chunk: its file's hash, its length in terms, and its state."""
REMOVED, HIDDEN, PUBLISHED = range(3)


def hash_text(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest(), "little")


@lru_cache(maxsize=20_000)
def hash_term(term: str) -> int:
    return hash_text(term) >> TERM_SHIFT


def get_bucket(hashed_term: int) -> int:
    return hashed_term >> (TERM_BITS - BUCKET_BITS)


def build_postings(slot: int, terms: Mapping[str, int]) -> Iterable[int]:
    shifted_slot = slot << COUNT_BITS
    return (hash_term(term) << TERM_SHIFT | shifted_slot | min(count, MAX_TERM_COUNT) for term, count in terms.items())


def pack_postings(postings: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(postings)}Q", *postings)


def unpack_postings(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // 8}Q", data)


def pack_vector(vector: Sequence[float]) -> bytes:
    """Quantizes the direction of `vector` to one byte per dimension, which changes a cosine by about 0.001."""
    scale = 127 / (max(map(abs, vector), default=0) or 1)
    return struct.pack(f"{len(vector)}b", *[round(value * scale) for value in vector])


PlainChunk = tuple[str, Mapping[str, int]]
"""A text, and the count of each of its terms. A `Chunk` from `shim.search.extraction` is one."""


class Embedding(NamedTuple):
    """A text's vector, and the name of the model that made it."""

    model: str
    vector: Sequence[float]


def add_chunks(
    repository: Repository,
    vector_store_id: str,
    file_id: str,
    first_number: int,
    chunks: Sequence[PlainChunk],
    embeddings: Sequence[Embedding] | None = None,
) -> None:
    """Adds the file's next chunks, with one embedding each or none. To index a file again, remove it first."""
    if embeddings and (len(embeddings) != len(chunks) or len({(e.model, len(e.vector)) for e in embeddings}) > 1):
        raise ValueError("Each chunk needs one embedding, all of one model and size.")
    repository.lock_id(vector_store_id)
    file_columns, added_count = {"tenant": repository.tenant, "store_id": vector_store_id, "file_id": file_id}, 0
    while added_count < len(chunks):
        segment, slots = _get_or_create_open_segment(repository, vector_store_id)
        first_slot = len(slots) // SLOT_STRUCT.size
        batch = chunks[added_count : added_count + SLOTS_PER_SEGMENT - first_slot]
        rows, postings = [], list[int]()
        for offset, (text, terms) in enumerate(batch):
            slot, number = first_slot + offset, first_number + added_count + offset
            rows.append(
                {**file_columns, "number": number, "segment": segment, "slot": slot, "text": text.replace("\0", " ")}
            )
            postings += build_postings(slot, terms)
            slots += SLOT_STRUCT.pack(hash_text(file_id), min(max(sum(terms.values()), 1), 0xFFFF), HIDDEN)
        repository.connection.execute(_ADD_CHUNKS, rows)
        unbucketed_row = {"segment": segment, "bucket": -1 - first_slot, "data": pack_postings(postings)}
        repository.connection.execute(_ADD_POSTINGS, unbucketed_row)
        if embeddings:
            data = b"".join(
                pack_vector(embedding.vector) for embedding in embeddings[added_count : added_count + len(batch)]
            )
            slot_range = {"segment": segment, "first_slot": first_slot, "count": len(batch)}
            repository.connection.execute(_ADD_VECTORS, {**slot_range, "model": embeddings[0].model, "data": data})
        repository.execute(_SET_SLOTS, id=segment, slots=slots)
        if first_slot + len(batch) == SLOTS_PER_SEGMENT:
            _group_postings_into_buckets(repository, segment)
        added_count += len(batch)


def publish_file(repository: Repository, vector_store_id: str, file_id: str) -> None:
    """Makes the file's chunks searchable, and includes them in the vector store's statistics."""
    repository.lock_id(vector_store_id)
    for segment, file_slots, slots in _iter_file_segments(repository, vector_store_id, file_id):
        for slot in file_slots:
            slots[(slot + 1) * SLOT_STRUCT.size - 1] = PUBLISHED
        repository.execute(_SET_SLOTS, id=segment, slots=bytes(slots))


def remove_file(repository: Repository, vector_store_id: str, file_id: str) -> None:
    """Deletes the file's text, terms and vectors, published or not."""
    repository.lock_id(vector_store_id)
    for segment, file_slots, slots in _iter_file_segments(repository, vector_store_id, file_id):
        mark_deletion(repository.connection)
        for slot in file_slots:
            SLOT_STRUCT.pack_into(slots, slot * SLOT_STRUCT.size, 0, 0, REMOVED)
        if any(slots):
            repository.execute(_SET_SLOTS, id=segment, slots=bytes(slots))
            _remove_slots(repository, segment, file_slots)
        else:
            _remove_segment(repository, segment)
    repository.execute(_DELETE_FILE, store_id=vector_store_id, file_id=file_id)


def delete_newest_segment(repository: Repository, vector_store_id: str) -> bool:
    """Deletes the vector store's newest segment, of up to 1,024 chunks. Returns False if there is none.

    Called in successive transactions, it empties a vector store of any size without blocking other writers for long.
    """
    repository.lock_id(vector_store_id)
    if newest := repository.execute(_SELECT_NEWEST_SEGMENT, store_id=vector_store_id).first():
        mark_deletion(repository.connection)
        _remove_segment(repository, newest.id)
    return newest is not None


def list_chunk_texts(repository: Repository, vector_store_id: str, file_id: str) -> list[str]:
    """Returns the texts of the file's chunks, in order."""
    return list(repository.execute(_SELECT_TEXTS, store_id=vector_store_id, file_id=file_id).scalars())


def _get_or_create_open_segment(repository: Repository, vector_store_id: str) -> tuple[int, bytes]:
    newest = repository.execute(_SELECT_NEWEST_SEGMENT, store_id=vector_store_id).first()
    if newest and len(newest.slots) < SLOTS_PER_SEGMENT * SLOT_STRUCT.size:
        return newest.id, newest.slots
    repository.connection.execute(
        search_segments.insert(), {"tenant": repository.tenant, "store_id": vector_store_id, "slots": b""}
    )
    return _get_or_create_open_segment(repository, vector_store_id)


def _group_postings_into_buckets(repository: Repository, segment: int) -> None:
    """Replaces the unbucketed posting rows of a full `segment` with one row per bucket."""
    unbucketed_rows = repository.execute(_SELECT_POSTINGS, segment=segment).all()
    postings = sorted(unpack_postings(b"".join(row.data for row in unbucketed_rows)))
    repository.execute(_DELETE_POSTINGS, segment=segment)
    rows, start = list[dict[str, Any]](), 0
    while start < len(postings):
        bucket = get_bucket(postings[start] >> TERM_SHIFT)
        end = bisect_left(postings, (bucket + 1) << (64 - BUCKET_BITS), start)
        rows.append({"segment": segment, "bucket": bucket, "data": pack_postings(postings[start:end])})
        start = end
    if rows:
        repository.connection.execute(_ADD_POSTINGS, rows)


def _iter_file_segments(
    repository: Repository, vector_store_id: str, file_id: str
) -> Iterator[tuple[int, set[int], bytearray]]:
    """Yields, for each segment with chunks of the file: its id, the file's slot numbers, and all its slot records."""
    slots_by_segment: dict[int, set[int]] = {}
    for row in repository.execute(_SELECT_FILE_SLOTS, store_id=vector_store_id, file_id=file_id).all():
        slots_by_segment.setdefault(row.segment, set()).add(row.slot)
    for segment, file_slots in slots_by_segment.items():
        yield segment, file_slots, bytearray(repository.execute(_SELECT_SLOTS, id=segment).scalar_one())


def _remove_slots(repository: Repository, segment: int, slots: set[int]) -> None:
    updated_rows = []
    rows: Sequence[Any] = repository.execute(_SELECT_POSTINGS, segment=segment).all()
    for bucket, data in rows:
        remaining_postings = [
            posting for posting in unpack_postings(data) if (posting >> COUNT_BITS) % SLOTS_PER_SEGMENT not in slots
        ]
        if len(remaining_postings) * 8 < len(data):
            updated_rows.append({"segment_": segment, "bucket_": bucket, "data": pack_postings(remaining_postings)})
    if updated_rows:
        repository.connection.execute(_SET_POSTINGS, updated_rows)
    repository.execute(_DELETE_SLOT_VECTORS, segment=segment, slots=sorted(slots))


def _remove_segment(repository: Repository, segment: int) -> None:
    for table in (search_chunks, search_postings, search_vectors):
        repository.connection.execute(table.delete().filter_by(segment=segment))
    repository.connection.execute(search_segments.delete().filter_by(id=segment))


_segments, _chunks, _postings = search_segments.c, search_chunks.c, search_postings.c
_file_conditions = build_column_conditions(search_chunks, "store_id", "file_id")
_in_segment = _postings.segment == sa.bindparam("segment_")

_ADD_CHUNKS, _ADD_POSTINGS, _ADD_VECTORS = search_chunks.insert(), search_postings.insert(), search_vectors.insert()
_SELECT_NEWEST_SEGMENT = (
    sa.select(_segments.id, _segments.slots)
    .where(*build_column_conditions(search_segments, "store_id"))
    .order_by(_segments.id.desc())
    .limit(1)
)
_SELECT_SLOTS = sa.select(_segments.slots).where(_segments.id == sa.bindparam("id_"))
_SET_SLOTS = (
    search_segments.update().where(*build_column_conditions(search_segments, "id")).values(slots=sa.bindparam("slots_"))
)
_SELECT_FILE_SLOTS = sa.select(_chunks.segment, _chunks.slot).where(*_file_conditions)
_SELECT_TEXTS = sa.select(_chunks.text).where(*_file_conditions).order_by(_chunks.number)
_DELETE_FILE = search_chunks.delete().where(*_file_conditions)
_SELECT_POSTINGS = sa.select(_postings.bucket, _postings.data).where(_in_segment)
_SET_POSTINGS = search_postings.update().where(_in_segment, _postings.bucket == sa.bindparam("bucket_"))
_DELETE_POSTINGS = search_postings.delete().where(_in_segment)
_DELETE_SLOT_VECTORS = search_vectors.delete().where(
    search_vectors.c.segment == sa.bindparam("segment_"),
    search_vectors.c.first_slot.in_(sa.bindparam("slots_", expanding=True)),
)
