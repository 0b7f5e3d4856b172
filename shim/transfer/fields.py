"""Normalizes a CSV row or a JSON object: maps field and role aliases to the API's names, and converts the values in
an SDK's serialized object to the API's format.
"""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, TypeVar, cast

from pydantic.alias_generators import to_snake
from pydantic_core import PydanticSerializationError, to_json

from shim.dialects.registry import SCHEMA_KEYS
from shim.model.objects import Json

# Each field's aliases, without case or punctuation, by rank. A record's best-ranked alias is used and the others are
# ignored, except as in `_overrides_rank`. Two aliases of the same rank are an error.
_RANKED_ALIASES_BY_FIELD = {
    "thread_id": ["threadid", "thread", "openaithreadid", "assistantthreadid", "conversationid"],
    "role": ["role", "messagerole authorrole", "sender speaker", "author"],
    "content": ["content", "text message", "contentitems messagetext messagecontent", "body"],
    "created_at": [
        "createdat",
        "created timestamp time date datetime",
        "sentat createdon createdtime createddate createtime creationtime creationdate",
        "insertedat ts",
    ],
    "id": ["messageid", "id", "openaimessageid"],
    "run_id": ["runid"],
    "assistant_id": ["assistantid", "agentid"],
    "deleted": ["deleted isdeleted", "deletedat"],
}
_SERVICE_ID_PREFIXES = {"thread_id": "thread_", "id": "msg_"}
_ALIASES_BY_ROLE = {
    "user": "user human customer",
    "assistant": "assistant ai bot chatbot agent model gpt",
    # A thread cannot contain these roles, so their rows are skipped.
    "system": "system developer",
    "tool": "tool function",
}
THREAD_ROLES = ("user", "assistant")
# MySQL writes a BIT column as a byte or in hexadecimal, and Access writes true as -1.
_FALSE_VALUES = {"false", "f", "no", "n", "off", "0", "0.0", "0x00", "\x00"}
_TRUE_VALUES = {"true", "t", "yes", "y", "on", "1", "1.0", "0x01", "\x01", "-1"}
_ZERO_DATE_PREFIX = "0000-"  # MySQL's default for a date column that cannot be null.

_FIELD_AND_RANK_BY_ALIAS = {
    name: (field, rank)
    for field, ranks in _RANKED_ALIASES_BY_FIELD.items()
    for rank, names in enumerate(ranks)
    for name in names.split()
}
_ROLE_BY_ALIAS = {name: role for role, names in _ALIASES_BY_ROLE.items() for name in names.split()}


def normalize_name(name: str) -> str:
    """Returns `name` in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).lower()


def find_aliased_fields(names: Iterable[str]) -> set[str]:
    """Returns the fields that have an alias in `names`, which are column names or keys."""
    return {
        _FIELD_AND_RANK_BY_ALIAS[name][0] for name in map(normalize_name, names) if name in _FIELD_AND_RANK_BY_ALIAS
    }


def _rank_names(names: tuple[str, ...]) -> dict[str, list[tuple[float, str]]]:
    """Returns (rank, name) for each of `names` that is an alias, by field and with the best rank first."""
    candidates: dict[str, list[tuple[float, str]]] = {}
    for name in names:
        if normalize_name(name) in _FIELD_AND_RANK_BY_ALIAS:
            field, rank = _FIELD_AND_RANK_BY_ALIAS[normalize_name(name)]
            # A database's internal field, such as MongoDB's `_id`, ranks below the app's.
            candidates.setdefault(field, []).append((rank + 0.5 if name.startswith("_") else rank, name))
    return {field: sorted(ranked) for field, ranked in candidates.items()}


@lru_cache(maxsize=1000)
def reject_ambiguous_names(names: tuple[str, ...], fields: tuple[str, ...] = tuple(_RANKED_ALIASES_BY_FIELD)) -> None:
    """Raises ValueError if two of `names` share the best rank for one of `fields`."""
    for field, ((best_rank, best), *others) in _rank_names(names).items():
        if field in fields and others and others[0][0] == best_rank:
            raise ValueError(f"both '{best}' and '{others[0][1]}' could be '{field}'; rename or remove one")


@lru_cache(maxsize=1000)
def get_canonical_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns, for each of `names`, the field of which it is an alias, or else the name in snake case.

    A tie is broken alphabetically, so call `reject_ambiguous_names` before importing a field's value.
    """
    canonical_names = {}
    for field, ((_, best), *others) in _rank_names(names).items():
        canonical_names[best] = field
        canonical_names |= {name: f"other {name}" for _, name in others}
    # Of several spellings of any other name, the one in snake case is used, or else the first.
    used_names = set(canonical_names.values())
    for name in sorted(
        (name for name in names if name not in canonical_names), key=lambda name: name != to_snake_case(name)
    ):
        canonical_names[name] = f"other {name}" if to_snake_case(name) in used_names else to_snake_case(name)
        used_names.add(canonical_names[name])
    return tuple(canonical_names[name] for name in names)


def normalize_field_names(record: Json) -> Json:
    """Returns a copy of `record` with canonical names as its top-level keys."""
    original_names = tuple(record)
    canonical_names, values = get_canonical_names(original_names), list(record.values())
    if outranked := _list_outranked_aliases(original_names):
        selected_names = list(canonical_names)
        for index, field in outranked:
            best_index = selected_names.index(field)
            if _overrides_rank(field, values[index], values[best_index]):
                selected_names[best_index], selected_names[index] = selected_names[index], field
        canonical_names = tuple(selected_names)
    return dict(zip(canonical_names, values, strict=True))


@lru_cache(maxsize=1000)
def _list_outranked_aliases(names: tuple[str, ...]) -> list[tuple[int, str]]:
    """Returns (index, field) for each of `names` that ranks below another alias of the same field."""
    pairs = enumerate(zip(names, get_canonical_names(names), strict=True))
    unused = [
        (index, normalize_name(name)) for index, (name, canonical_name) in pairs if canonical_name == f"other {name}"
    ]
    return [(index, _FIELD_AND_RANK_BY_ALIAS[name][0]) for index, name in unused if name in _FIELD_AND_RANK_BY_ALIAS]


def _overrides_rank(field: str, value: object, best_ranked_value: object) -> bool:
    """Returns whether the outranked `value` replaces `best_ranked_value`.

    A service's id has precedence over an app's key, and any deletion marker over its absence.
    """
    if prefix := _SERVICE_ID_PREFIXES.get(field):
        return str(value).strip().startswith(prefix) and not str(best_ranked_value).strip().startswith(prefix)
    return field == "deleted" and parse_deletion_flag(value) is not False and not parse_deletion_flag(best_ranked_value)


def parse_deletion_flag(value: object) -> bool | None:
    """Returns the boolean in a `deleted` field, False for a null or a zero date, and None for any other value."""
    if is_null(value):
        return False
    text = str(value).strip().lower()
    if text in _FALSE_VALUES or text.startswith(_ZERO_DATE_PREFIX):
        return False
    return True if text in _TRUE_VALUES else None


@lru_cache(maxsize=1000)
def to_snake_case(name: str) -> str:
    return to_snake(name.strip()).replace(" ", "_")


@lru_cache(maxsize=1000)
def find_role(name: str) -> str | None:
    """Returns the role of which `name` is an alias, or None. Accepts an enum member such as `MessageRole.USER`."""
    return _ROLE_BY_ALIAS.get(normalize_name(name.rstrip(". ").rpartition(".")[2]))


def is_null(value: object) -> bool:
    """Returns whether `value`, an id or a timestamp, is null in the notation of a database or a data frame."""
    if isinstance(value, str):
        return value.strip().lower() in ("", "null", "\\n", "none", "nan", "nat", "n/a", "undefined")
    return value is None


_NESTED_FIELDS = {
    "attachments",
    "file_ids",
    "incomplete_details",
    "metadata",
    "response_format",
    "tool_resources",
    "tools",
}
_DOTNET_ROLES = ("user", "assistant")


def to_api_format(record: Json) -> Json:
    """Returns a copy of `record` with its values in the API's format. Its top-level keys must be canonical."""
    record = dict(record)
    for key in _NESTED_FIELDS.intersection(record):
        if value := record[key]:
            value = _parse_json_cell(value)
            record[key] = value if key == "metadata" else _convert_keys_to_snake_case(value)
    # The format of Vercel's AI SDK.
    if record.get("content") == "" and isinstance(saved_parts := record.get("parts"), list):
        record["content"] = [part for part in saved_parts if _is_text_part(part)] or ""
        record["parts"] = [part for part in saved_parts if not _is_text_part(part)]
    content = record.get("content")
    if isinstance(content, list | dict):
        parts = _convert_keys_to_snake_case(content if isinstance(content, list) else [content])
        record["content"] = list(map(_normalize_content_part, parts))
        # An integer is a role only in the .NET SDK's enum, and `text_annotations` identifies that SDK.
        if parts and isinstance(parts[0], dict) and "text_annotations" in parts[0] and record.get("role") in (0, 1):
            record["role"] = _DOTNET_ROLES[int(record["role"])]
    elif type(content) in (int, float):  # A spreadsheet or a data frame has converted the text to a number.
        record["content"] = str(content)
    for key in ("role", "status"):
        if isinstance(enum := record.get(key), dict) and len(enum) == 1:
            (record[key],) = enum.values()
    if isinstance(status := record.get("status"), str):
        record["status"] = to_snake_case(status)
    return record


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def parse_content_parts(content: object) -> list[Json] | None:
    """Returns the parts if `content` is a JSON array of only API content parts. Any other JSON is message text."""
    if not isinstance(content, str) or not content.startswith("[") or '"type"' not in content:
        return None
    parts = _parse_json_cell(content)
    return parts if isinstance(parts, list) and all(map(_is_api_part, parts)) else None


def _is_api_part(part: Any) -> bool:
    match part:
        case (
            {"type": "text", "text": str() | {"value": str()}}
            | {"type": "image_file", "image_file": {"file_id": str()}}
            | {"type": "image_url", "image_url": {"url": str()}}
            | {"type": "refusal", "refusal": str()}
        ):
            return True
    return False


def _parse_json_cell(value: Any) -> Any:
    """Parses a list or an object that a database column stores as JSON text. A null becomes None."""
    if is_null(value):
        return None
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value  # Plain text, such as the response format "auto".


def _convert_keys_to_snake_case(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_convert_keys_to_snake_case, value))
    if not isinstance(value, dict):
        return value
    renamed: Json = {}
    for key, item in value.items():
        name = to_snake_case(key)
        if name == "schema_":  # openai's `model_dump()` writes the attribute's name instead of its alias.
            name = "schema"
        if renamed.get(name) is None:
            renamed[name] = (
                item if name in SCHEMA_KEYS else _convert_keys_to_snake_case(item)
            )  # A schema's keys are the app's.
    return renamed


def _normalize_content_part(part: Any) -> Any:
    """Returns `part` with a `type`. The .NET SDKs omit it, and have a property for each kind of part."""
    match part:
        case {"type": str()}:
            return part
        case str(text):
            return {"type": "text", "text": text}
        case {"text": {"value": str()}}:
            return {**part, "type": "text"}
        case {"text": str(text)}:
            annotations = part.get("text_annotations") or part.get("annotations")
            annotations = list(map(_normalize_annotation, annotations)) if isinstance(annotations, list) else []
            return {"type": "text", "text": {"value": text, "annotations": annotations}}
        case {"image_file_id": str(id)} | {"file_id": str(id)}:
            return {"type": "image_file", "image_file": {"file_id": id}}
        case {"image_uri": str(url)} | {"image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"refusal": str()}:
            return {**part, "type": "refusal"}
    return part


def _normalize_annotation(annotation: Any) -> Any:
    match annotation:
        case {"input_file_id": str(id)}:
            kind = "file_citation"
        case {"output_file_id": str(id)}:
            kind = "file_path"
        case _:
            return annotation
    indexes = {key: annotation.get(key) for key in ("start_index", "end_index")}
    return {"type": kind, "text": annotation.get("text_to_replace"), **indexes, kind: {"file_id": id}}


T = TypeVar("T")


def replace_surrogates(value: T) -> T:
    """Returns the JSON value with U+FFFD in place of each unpaired surrogate.

    JSON can escape one, such as half of a truncated emoji, but UTF-8 cannot encode it.
    """
    try:
        to_json(value)
    except (PydanticSerializationError, UnicodeError):
        text = json.dumps(value, ensure_ascii=False)
        return cast(T, json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")))
    return value
