"""Renders an assistant's declaration as a table for shim.toml that loads without edits, for any field values."""

import json
import re
from typing import Any

import tomli_w

from shim.dialects import registry
from shim.dialects.openai_requests import MAX_TOOLS
from shim.dialects.registry import SCHEMA_KEYS, parse_declaration
from shim.model.errors import InvalidRequestError
from shim.model.objects import Json

_ESCAPE_CANDIDATE = re.compile(r"[^\n -~]| (?=\n)")


def select_valid_fields(id: str, fields: Json) -> tuple[Json, list[str]]:
    """Returns the fields that shim accepts, converted for TOML, and a note for each excluded field or tool."""
    required = {"name": "", "model": registry.infer_dialect_from_id(id).suggested_model, "instructions": ""}
    candidates = required | _remove_nulls(fields)
    if not _find_validation_error(id, candidates):
        return candidates, []
    valid_fields: Json = required
    exclusion_notes = []

    def add_valid_fields(label: str, addition: Json) -> None:
        if error := _find_validation_error(id, valid_fields | addition):
            exclusion_notes.append(f"Excluded {label}: {error}")
        else:
            valid_fields.update(addition)

    for name, value in candidates.items():
        if name == "tools" and isinstance(value, list) and len(value) <= MAX_TOOLS:
            for tool in value:
                add_valid_fields(f"the tool {json.dumps(tool):.200}", {name: [*valid_fields.get(name, []), tool]})
        else:
            add_valid_fields(f"{name} = {json.dumps(value):.200}", {name: value})
    return valid_fields, exclusion_notes


def render_declaration(id: str, fields: Json, comments: list[str]) -> str:
    """Renders `comments`, and then the table of `fields`, which must come from `select_valid_fields`."""
    # A multi-line TOML string does not preserve CRLF.
    table = tomli_w.dumps({"assistants": {id: fields}}, multiline_strings="\\r\\n" not in json.dumps(fields))
    return escape_toml("".join(f"# {' '.join(comment.split())}\n" for comment in comments) + table).rstrip("\n")


def escape_toml(toml: str, *, ascii_only: bool = False) -> str:
    """Returns equivalent TOML with escapes for non-printable characters and trailing spaces, for a terminal."""

    def escape_character(match: re.Match[str]) -> str:
        character = match[0]
        if character != " " and character.isprintable() and not ascii_only:
            return character
        return f"\\u{ord(character):04x}" if ord(character) <= 0xFFFF else f"\\U{ord(character):08x}"

    return _ESCAPE_CANDIDATE.sub(escape_character, toml)


def _find_validation_error(id: str, fields: Json) -> str | None:
    try:
        parse_declaration(id, fields)
    except InvalidRequestError as error:
        return f"{error!s:.500}"
    return None


def _remove_nulls(value: Any) -> Any:
    """Removes nulls, which TOML lacks. In a schema a null is significant, so such a schema becomes JSON text."""
    if isinstance(value, list):
        return [_remove_nulls(item) for item in value if item is not None]
    if not isinstance(value, dict):
        return value
    return {
        key: json.dumps(item, ensure_ascii=False) if key in SCHEMA_KEYS and _has_null(item) else _remove_nulls(item)
        for key, item in value.items()
        if item is not None
    }


def _has_null(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_null, value.values() if isinstance(value, dict) else value))
    return value is None
