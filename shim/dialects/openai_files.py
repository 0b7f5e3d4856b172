"""OpenAI's Files and Vector Stores APIs: request models, then the functions that render responses."""

import time
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from shim.dialects.base import Array, BodyModel, build_tagged_union, limit_length, to_stored_json
from shim.dialects.openai_requests import ChunkingStrategy, Id, MetadataFields
from shim.model import files as inputs
from shim.model.files import (
    BatchWithCounts,
    FileCounts,
    VectorStoreFile,
    VectorStoreWithCounts,
    get_vector_store_status,
)
from shim.model.inputs import Paging
from shim.model.objects import Json

MAX_LISTED_FILES = 10_000


def _validate_scalar(value: object) -> object:
    if not isinstance(value, str | int | float) or (isinstance(value, str) and len(value) > 512):
        raise ValueError("An attribute's value must be a boolean, a number, or a string of at most 512 characters.")
    return value


Scalar = Annotated[Any, AfterValidator(_validate_scalar)]
Attributes = Annotated[dict[Annotated[str, Field(max_length=64)], Scalar], limit_length(16)]
Query = Annotated[str, Field(min_length=1, max_length=16_384)]


class _TextFields(BaseModel):
    """A form or a query string, whose values all arrive as strings."""

    model_config = ConfigDict(defer_build=True)


class NewFile(_TextFields):
    file: str
    purpose: Literal["assistants", "vision", "user_data"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    seconds: int | None = Field(None, ge=3600, le=2_592_000, alias="expires_after[seconds]")

    def to_input(self) -> inputs.NewFile:
        return inputs.NewFile(self.file, self.purpose, self.seconds)


class FileListQuery(_TextFields):
    limit: int = Field(MAX_LISTED_FILES, ge=1, le=MAX_LISTED_FILES)
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None

    def to_input(self) -> Paging:
        return Paging(self.limit, self.order, self.after)


class StatusFilter(_TextFields):
    filter: inputs.FileStatus | None = None

    def to_input(self) -> str | None:
        return self.filter


class Expiry(BodyModel):
    anchor: Literal["last_active_at"]
    days: int = Field(ge=1, le=365)


class VectorStoreChanges(MetadataFields):
    cleared_by_null = ("expires_after",)

    name: str | None = Field(None, max_length=256)
    expires_after: Expiry | None = None

    def to_input(self) -> Json:
        return self.model_dump(exclude_unset=True)


class NewVectorStore(VectorStoreChanges):
    description: str | None = Field(None, max_length=512)
    file_ids: Array[Id] = []
    chunking_strategy: ChunkingStrategy | None = None


class FileChanges(BodyModel):
    attributes: Attributes = {}

    def to_input(self) -> Json:
        return self.attributes


class FileOptions(BodyModel):
    attributes: Attributes = {}
    chunking_strategy: ChunkingStrategy | None = None


class NewVectorStoreFile(FileOptions):
    file_id: Id

    def to_input(self) -> inputs.NewVectorStoreFile:
        return inputs.NewVectorStoreFile.from_options(self.file_id, self.as_json())


class NewBatch(FileOptions):
    file_ids: Array[Id] = []
    files: Array[NewVectorStoreFile] = []

    @model_validator(mode="after")
    def _check_single_file_list(self) -> "NewBatch":
        if bool(self.file_ids) == bool(self.files):
            raise ValueError("Specify either 'file_ids' or 'files', with at least one file.")
        return self

    def to_input(self) -> list[inputs.NewVectorStoreFile]:
        options = self.as_json()
        files_from_ids = [inputs.NewVectorStoreFile.from_options(id, options) for id in self.file_ids]
        return files_from_ids + [file.to_input() for file in self.files]


class ComparisonFilter(BodyModel):
    type: str
    key: str
    value: Scalar


class MembershipFilter(ComparisonFilter):
    value: Array[Scalar]


class CompoundFilter(BodyModel):
    type: str
    filters: "Annotated[list[Filter], Field(max_length=100)]"


Filter: Any = build_tagged_union(
    **dict.fromkeys(("eq", "ne", "gt", "gte", "lt", "lte"), ComparisonFilter),
    **dict.fromkeys(("in", "nin"), MembershipFilter),
    **dict.fromkeys(("and", "or"), CompoundFilter),
)
Queries: Any = build_tagged_union(text=Query, array=Annotated[list[Query], Field(min_length=1, max_length=20)])


class RankingOptions(BodyModel):
    ranker: Literal["none", "auto", "default-2024-11-15"] = "auto"
    score_threshold: float = Field(0.0, ge=0, le=1)


class Search(BodyModel):
    query: Queries
    filters: Filter | None = None
    max_num_results: int = Field(10, ge=1, le=50)
    ranking_options: RankingOptions | None = None
    rewrite_query: bool = False

    def to_input(self) -> inputs.SearchRequest:
        queries = [self.query] if isinstance(self.query, str) else self.query
        threshold = self.ranking_options.score_threshold if self.ranking_options else 0
        return inputs.SearchRequest(queries, self.max_num_results, threshold, to_stored_json(self.filters))


def render_vector_store(counted: VectorStoreWithCounts) -> Json:
    vector_store, file_counts = counted
    return {
        "id": vector_store.id,
        "object": "vector_store",
        "created_at": int(vector_store.created_at),
        "name": vector_store.name,
        "description": vector_store.description,
        "status": get_vector_store_status(vector_store, file_counts, time.time()),
        "usage_bytes": file_counts.usage_bytes,
        "file_counts": _render_file_counts(file_counts),
        "last_active_at": int(vector_store.last_active_at),
        "expires_after": vector_store.expires_after,
        "expires_at": vector_store.expires_at and int(vector_store.expires_at),
        "metadata": vector_store.metadata,
    }


def render_vector_store_file(file: VectorStoreFile) -> Json:
    return {
        "id": file.id,
        "object": "vector_store.file",
        "created_at": int(file.created_at),
        "vector_store_id": file.vector_store_id,
        "status": file.status,
        "last_error": file.error,
        "usage_bytes": file.usage_bytes,
        "chunking_strategy": file.chunking.strategy,
        "attributes": file.attributes,
    }


def render_file_batch(counted: BatchWithCounts) -> Json:
    file_batch, file_counts = counted
    if file_batch.is_cancelled:
        status = "cancelled"
    elif file_counts.by_status["in_progress"]:
        status = "in_progress"
    else:
        status = "failed" if file_counts.by_status["failed"] and not file_counts.by_status["completed"] else "completed"
    return {
        "id": file_batch.id,
        "object": "vector_store.files_batch",
        "created_at": int(file_batch.created_at),
        "vector_store_id": file_batch.vector_store_id,
        "status": status,
        "file_counts": _render_file_counts(file_counts),
    }


def render_file_content(file: VectorStoreFile, texts: list[str]) -> Json:
    file_fields = {"file_id": file.id, "filename": file.filename, "attributes": file.attributes}
    return {**_render_single_page("file_content", [_render_text_part(text) for text in texts]), **file_fields}


def render_search_results(queries: list[str], results: list[Json]) -> Json:
    keys = ("file_id", "filename", "score", "attributes")
    data = [
        {**{key: result[key] for key in keys}, "content": [_render_text_part(result["text"])]} for result in results
    ]
    return {**_render_single_page("search_results", data), "search_query": queries}


def _render_single_page(kind: str, data: list[Json]) -> Json:
    return {"object": f"vector_store.{kind}.page", "data": data, "has_more": False, "next_page": None}


def _render_text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _render_file_counts(file_counts: FileCounts) -> Json:
    return {**file_counts.by_status, "total": sum(file_counts.by_status.values())}
