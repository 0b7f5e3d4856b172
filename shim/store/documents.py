"""Serializes objects as JSON documents, and defines each field's key and the meaning of a missing key.

A document is a `Document` from `model/` as JSON, with one key for each field. Stores and exports consist of such
documents, and during a deploy two releases read and write them concurrently. So:

- A field's key never changes. To rename a field, put its first name in `STORED_KEYS`.
- A missing key means the empty value of the field's type: None, "", 0, False, [] or {}. `WHEN_MISSING` has the
  exceptions. The default in the class is not used, so it can change without changing stored data.
- A new field needs a default, and no migration. If that default is not the empty value, add the field to
  `WHEN_MISSING`, with the value that older documents must have. Never change an existing value there.
- A key that matches no field is retained in the object's `unknown_fields`, and is written back.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from types import NoneType
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, ValidationError, core_schema, from_json, to_json

from shim.model.errors import StoreError
from shim.model.files import Chunking, FileBatch, VectorStoreFile
from shim.model.objects import (
    Assistant,
    BackendItem,
    Document,
    Message,
    RemoteThread,
    Run,
    SearchProgress,
    Step,
    StoredExclusions,
    Thread,
    ToolCall,
    TraceCheckpoint,
    TruncationPoint,
)

STORED_KEYS: dict[type, dict[str, str]] = {
    Assistant: {"remote_assistant_ids": "twins", "vector_store_backends": "store_places"},
    BackendItem: {"backend_model_key": "origin", "preceding_hidden_items": "lead", "fields": "item"},
    FileBatch: {"vector_store_id": "store_id"},
    Message: {"backend_item": "native", "remote_ids": "twins"},
    RemoteThread: {
        "backend_name": "side",
        "last_synced_message_id": "through",
        "last_seen_remote_id": "read_through",
        "pending_deletions": "deleted",
        "pending_changes": "changes",
    },
    Run: {
        "backend_name": "side",
        "model_override": "target",
        "run_tool_resources": "given_resources",
        "has_partial_message": "has_partial_answer",
        "remote_id": "twin",
        "local_rounds": "plugin_rounds",
    },
    SearchProgress: {"backend_model_key": "origin", "token_budget": "room"},
    Step: {"is_excluded_from_history": "is_forgotten"},
    StoredExclusions: {"backend_model_key": "origin", "expires_at": "until", "token_budget": "room"},
    Thread: {
        "unindexed_file_ids": "unindexed",
        "managed_vector_stores": "own_stores",
        "managed_vector_store_files": "store_files",
        "replacement_vector_stores": "next_stores",
        "attached_file_ids": "attached",
        "exclusions": "omitted",
        "truncation_points": "cuts",
        "backend_items_since": "native_since",
        "remote": "twin",
    },
    ToolCall: {"raw": "verbatim", "backend_item": "native"},
    TraceCheckpoint: {"saved_at": "at"},
    TruncationPoint: {"token_budget": "room", "last_shortened_id": "shortened_through"},
    VectorStoreFile: {"vector_store_id": "store_id"},
}

WHEN_MISSING: dict[type, dict[str, str | bool | float]] = {
    Chunking: {"max_tokens": 800, "overlap_tokens": 400},
    Message: {"status": "completed"},
    Run: {"status": "queued", "tool_choice": "auto", "parallel_tool_calls": True, "backend_name": "default"},
    Step: {"status": "in_progress"},
    VectorStoreFile: {"status": "in_progress"},
    ToolCall: {"type": "function"},
}


D = TypeVar("D", bound=Document)

UnknownKeys = Literal["forbid", "ignore"]

_REQUIRED = object()


class StoredField(NamedTuple):
    """A dataclass field's name, its document key, and its value when that key is missing."""

    name: str
    key: str
    when_missing: Any


def dump_document(value: Document) -> str:
    return to_json(_serialize_value(value), inf_nan_mode="null").decode()


def load_document(kind: type[D], document: str) -> D:
    """Parses `document` as an instance of `kind`. Raises StoreError if it is corrupt."""
    value: D
    try:
        # Nearly every document has known keys only, and is then read in one pass.
        value = _get_validator(kind, "forbid").validate_json(document)
    except ValidationError:
        value = _add_unknown_fields(_load_known_fields(kind, document), from_json(document))
    return value


def _compute_stored_fields(kind: type) -> list[StoredField]:
    keys = STORED_KEYS.get(kind, {})
    return [
        StoredField(field.name, keys.get(field.name, field.name), _get_missing_value(kind, field))
        for field in dataclasses.fields(kind)
        if field.name != "unknown_fields"
    ]


def _get_missing_value(kind: type, field: dataclasses.Field[Any]) -> Any:
    if field.name in WHEN_MISSING.get(kind, {}):
        return WHEN_MISSING[kind][field.name]
    if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
        return _REQUIRED
    if NoneType in get_args(field.type):
        return None
    field_class: Any = get_origin(field.type) or field.type
    if field_class in (str, int, float, bool, list, dict):
        return field_class()
    if isinstance(field_class, type) and issubclass(field_class, Document):
        return load_document(field_class, "{}")
    raise TypeError(f"The type of {kind.__name__}.{field.name} has no empty value. Add the field to WHEN_MISSING.")


def _serialize_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_serialize_value(item) for item in value]
    if not isinstance(value, Document):
        return value
    document = {}
    for name, key, when_missing in get_stored_fields(type(value)):
        if (field_value := getattr(value, name)) != when_missing:
            document[key] = _serialize_value(field_value)
    return document | value.unknown_fields


def _load_known_fields(kind: type, document: str) -> Any:
    try:
        return _get_validator(kind, "ignore").validate_json(document)
    except ValidationError as error:
        first_error = error.errors()[0]  # The error's own text would quote the conversation.
        field_path = ".".join(map(str, first_error["loc"]))
        raise StoreError(f"A stored {kind.__name__.lower()} is damaged ({field_path}: {first_error['msg']}).") from None


def _add_unknown_fields(value: Any, document: Any) -> Any:
    """Returns `value` with the keys of `document` that match no field in `unknown_fields`, recursively."""
    if isinstance(value, list):
        return [_add_unknown_fields(*pair) for pair in zip(value, document, strict=True)]
    if not isinstance(value, Document):
        return value
    unknown_fields, known_fields = dict(document), {}
    for name, key, _ in get_stored_fields(type(value)):
        if key in unknown_fields:
            known_fields[name] = _add_unknown_fields(getattr(value, name), unknown_fields.pop(key))
    return dataclasses.replace(value, unknown_fields=unknown_fields, **known_fields)


def _build_validator(kind: type, unknown_keys: UnknownKeys) -> SchemaValidator:
    return SchemaValidator(_adapt_schema(TypeAdapter(kind).core_schema, unknown_keys))


def _adapt_schema(schema: Any, unknown_keys: UnknownKeys) -> Any:
    """Returns a copy of a pydantic `schema` in which each dataclass uses its stored keys and missing values."""
    if isinstance(schema, list):
        return [_adapt_schema(part, unknown_keys) for part in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {name: _adapt_schema(part, unknown_keys) for name, part in schema.items()}
    if schema.get("type") == "dataclass":
        arguments = schema["schema"]
        arguments["extra_behavior"] = unknown_keys
        by_name = {field["name"]: field for field in arguments["fields"]}
        for name, key, when_missing in get_stored_fields(schema["cls"]):
            by_name[name]["validation_alias"] = key
            if when_missing is not _REQUIRED:
                by_name[name]["schema"] = _set_schema_default(by_name[name]["schema"], when_missing)
    return schema


def _set_schema_default(schema: Any, default: object) -> core_schema.WithDefaultSchema:
    if schema["type"] == "default":
        schema = schema["schema"]
    if isinstance(default, list | dict):  # A factory is much quicker than pydantic's deep copy.
        return core_schema.with_default_schema(schema, default_factory=type(default))
    return core_schema.with_default_schema(schema, default=default)


get_stored_fields: Callable[[type], list[StoredField]] = cache(_compute_stored_fields)
_get_validator: Callable[[type, UnknownKeys], SchemaValidator] = cache(_build_validator)
