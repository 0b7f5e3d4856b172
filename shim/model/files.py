"""Local vector stores, their files and batches, the requests on them, and attribute filters.

Each field of a `Document` is a key of a stored document. Read `store/documents.py` before you add or rename one.
"""

import operator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shim.model.objects import Document, Json

FileStatus = Literal["in_progress", "completed", "failed", "cancelled"]

_DAY_SECONDS = 86_400


@dataclass(frozen=True, kw_only=True)
class VectorStore(Document):
    """A set of uploaded files that are searched together."""

    id: str
    created_at: float
    last_active_at: float
    name: str = ""
    description: str | None = None
    metadata: Json = field(default_factory=dict)
    idle_days: int | None = None
    """The number of days after `last_active_at` at which it expires."""
    backed_up_at: float | None = None
    """For a backup with no local change, the time when it was fetched from a legacy service."""
    source_digest: str | None = None
    """The legacy service and account on which a rescue found it, as `RemoteThread.source_digest`."""

    @property
    def expires_at(self) -> float | None:
        return self.last_active_at + self.idle_days * _DAY_SECONDS if self.idle_days else None

    @property
    def expires_after(self) -> Json | None:
        return {"anchor": "last_active_at", "days": self.idle_days} if self.idle_days else None

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now


@dataclass(frozen=True)
class Chunking(Document):
    """The size and overlap of the chunks into which a file is split."""

    max_tokens: int = 800
    overlap_tokens: int = 400

    @classmethod
    def from_strategy(cls, strategy: Json | None) -> "Chunking":
        sizes = (strategy or {}).get("static")
        return cls(sizes["max_chunk_size_tokens"], sizes["chunk_overlap_tokens"]) if sizes else cls()

    @property
    def strategy(self) -> Json:
        sizes = {"max_chunk_size_tokens": self.max_tokens, "chunk_overlap_tokens": self.overlap_tokens}
        return {"type": "static", "static": sizes}


@dataclass(frozen=True, kw_only=True)
class VectorStoreFile(Document):
    """A file's membership of one vector store. `id` is the file id."""

    id: str
    vector_store_id: str
    created_at: float
    filename: str
    attributes: Json = field(default_factory=dict)
    chunking: Chunking = field(default_factory=Chunking)
    batch_id: str | None = None
    status: FileStatus = "in_progress"
    error: Json | None = None
    """The `code` and `message` of a failure."""
    usage_bytes: int = 0
    embedding_model: str | None = None
    """The model that embedded every chunk, or None."""
    backed_up_at: float | None = None
    """As `VectorStore.backed_up_at`."""


@dataclass(frozen=True, kw_only=True)
class FileBatch(Document):
    """Files that were added to a vector store together. Each has this id as its `batch_id`."""

    id: str
    vector_store_id: str
    created_at: float
    is_cancelled: bool = False


class FileCounts(NamedTuple):
    """The number of files in a vector store or batch by status, and the size of their text in bytes."""

    by_status: dict[str, int]
    usage_bytes: int


class VectorStoreWithCounts(NamedTuple):
    """A vector store and its file counts."""

    vector_store: VectorStore
    file_counts: FileCounts


class BatchWithCounts(NamedTuple):
    """A file batch and its file counts."""

    batch: FileBatch
    file_counts: FileCounts


def get_vector_store_status(vector_store: VectorStore, file_counts: FileCounts, now: float) -> str:
    if vector_store.has_expired(now):
        return "expired"
    return "in_progress" if file_counts.by_status["in_progress"] else "completed"


class NewFile(NamedTuple):
    """The metadata of an upload."""

    filename: str
    purpose: str
    ttl_seconds: int | None = None


class NewVectorStoreFile(NamedTuple):
    """A file to add to a vector store."""

    id: str
    attributes: Json
    chunking: Chunking

    @classmethod
    def from_options(cls, id: str, options: Json) -> "NewVectorStoreFile":
        """Builds the request from `options`, which may have `attributes` and `chunking_strategy`."""
        return cls(id, options.get("attributes") or {}, Chunking.from_strategy(options.get("chunking_strategy")))


class SearchRequest(NamedTuple):
    """A search of a vector store."""

    queries: list[str]
    limit: int
    score_threshold: float = 0
    filter: Json | None = None


_COMPARISONS = {"eq": operator.eq, "gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_NEGATED_OPERATORS = {"ne": "eq", "nin": "in"}


def matches_filter(attributes: Json, filter: Json) -> bool:
    """Returns whether `attributes` match `filter`. A missing key or a value of another type matches only `ne` and
    `nin`.
    """
    filter_type = filter["type"]
    if filter_type in ("and", "or"):
        return (all if filter_type == "and" else any)(
            matches_filter(attributes, operand) for operand in filter["filters"]
        )
    if filter_type in _NEGATED_OPERATORS:
        return not matches_filter(attributes, {**filter, "type": _NEGATED_OPERATORS[filter_type]})
    value: Any = attributes.get(filter["key"])
    if filter_type == "in":
        return any(_has_same_json_type(value, operand) and value == operand for operand in filter["value"])
    return _has_same_json_type(value, filter["value"]) and bool(_COMPARISONS[filter_type](value, filter["value"]))


def _has_same_json_type(first: object, second: object) -> bool:
    """Returns whether both values have the same JSON type. Python alone would treat True as 1."""
    return type(first) is type(second) or {type(first), type(second)} == {int, float}
