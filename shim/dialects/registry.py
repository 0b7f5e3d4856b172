"""The supported dialects, and dialect inference for objects that do not record one.

An assistant that is declared in the settings or in a file states no dialect, so it is parsed here too.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from shim.dialects import (
    dashscope_rendering,
    dashscope_requests,
    foundry_rendering,
    foundry_requests,
    openai_rendering,
    openai_requests,
)
from shim.dialects.base import Dialect, parse_request
from shim.dialects.foundry_tools import DEFINITION_MODELS
from shim.model.errors import InvalidRequestError, SettingsError
from shim.model.inputs import NewAssistant
from shim.model.objects import Assistant, Json, Run
from shim.settings.schema import Settings
from shim.translation.tool_calls import HOSTED_CALL_TYPES

OPENAI = Dialect(
    name="openai",
    requests=openai_requests.MODELS,
    rendering=openai_rendering,
    supported_output_types=("code_interpreter", "file_search", "annotations"),
    id_pattern=re.compile(r"[^-]*"),
    suggested_model="gpt-6-luna",
)
DASHSCOPE = Dialect(
    name="dashscope",
    requests=dashscope_requests.MODELS,
    rendering=dashscope_rendering,
    supported_output_types=HOSTED_CALL_TYPES.values(),
    id_pattern=re.compile(r".*-.*"),  # DashScope ids contain a UUID.
    attaches_by_file_ids=True,
    suggested_model="qwen3.7-plus",
    has_request_id_in_body=True,
)
FOUNDRY = replace(
    OPENAI,
    name="foundry",
    requests=foundry_requests.MODELS,
    rendering=foundry_rendering,
    supported_output_types=(*OPENAI.supported_output_types, *DEFINITION_MODELS),
    has_run_resources=True,
    keep_alive=b"",  # The Python SDK raises on an SSE comment, and in-process streams have no timeout.
    run_expiry=30 * 60,
)
DIALECTS = {dialect.name: dialect for dialect in (OPENAI, DASHSCOPE, FOUNDRY)}


def get_run_dialect(run: Run) -> Dialect:
    return DIALECTS[run.dialect] if run.dialect else infer_dialect_from_id(run.id)


def infer_assistant_dialect(assistant: Assistant) -> Dialect:
    """Returns the dialect of the assistant's id, unless only another dialect accepts its tools and options."""
    distinguishing_fields = ("tools", "top_k", "max_tokens", "reasoning_effort", "response_format")
    id_dialect = infer_dialect_from_id(assistant.id)
    for dialect in (id_dialect, *DIALECTS.values()):
        with suppress(InvalidRequestError):
            parse_request(
                dialect.requests.assistant_changes, {name: getattr(assistant, name) for name in distinguishing_fields}
            )
            return dialect
    return id_dialect


def infer_dialect_from_id(id: str) -> Dialect:
    """Returns the first dialect whose `id_pattern` matches `id`, or `OPENAI` if none does."""
    return next((dialect for dialect in DIALECTS.values() if dialect.id_pattern.fullmatch(id)), OPENAI)


SCHEMA_KEYS = ("parameters", "schema", "spec")
"""The keys whose value may be JSON text in a declaration, since a schema can contain null and TOML cannot."""


def parse_assistant(id: str, definition: Json) -> NewAssistant:
    """Parses `definition` in the dialect that has its fields and tools, preferring the dialect of `id`.

    Raises InvalidRequestError with that dialect's message.
    """
    id_dialect = infer_dialect_from_id(id)
    with suppress(InvalidRequestError):
        return parse_request(id_dialect.requests.assistant_declaration, definition)

    def rank_dialect(dialect: Dialect) -> tuple[int, bool]:
        return _count_unknown_names(dialect, definition), dialect is not id_dialect

    return parse_request(min(DIALECTS.values(), key=rank_dialect).requests.assistant_declaration, definition)


def _count_unknown_names(dialect: Dialect, definition: Json) -> int:
    """Counts the fields and tool types in `definition` that `dialect` does not have."""
    try:
        dialect.requests.assistant_declaration.model_validate(definition)
    except ValidationError as error:
        return sum(details["type"] in ("extra_forbidden", "union_tag_invalid") for details in error.errors())
    return 0


def parse_declaration(id: str, declaration: Json) -> NewAssistant:
    """Parses one `[assistants.<id>]` settings table, which may use API version 1. Raises InvalidRequestError."""
    definition = declaration | {
        key: _parse_nested_schemas(declaration[key]) for key in ("tools", "response_format") if key in declaration
    }
    if isinstance(tools := definition.get("tools"), list):
        definition["tools"] = tools = replace_retrieval_tool(tools)
        if {"type": "file_search"} in tools and definition.pop("file_ids", None):
            raise InvalidRequestError(
                "file_search (retrieval in v1) does not accept 'file_ids'. Put the files in a vector store, and "
                'set tool_resources.file_search.vector_store_ids = ["vs_..."]. Files for the code interpreter go in '
                "tool_resources.code_interpreter.file_ids."
            )
    return parse_assistant(id, definition)


def replace_retrieval_tool(tools: list[Any]) -> list[Any]:
    """Returns `tools` with `retrieval`, the version 1 name, replaced by `file_search`."""
    return [{"type": "file_search"} if tool == {"type": "retrieval"} else tool for tool in tools]


def _parse_nested_schemas(value: Any) -> Any:
    """Returns `value` with the JSON text under each of `SCHEMA_KEYS` parsed, at any depth."""
    if isinstance(value, list):
        return list(map(_parse_nested_schemas, value))
    if not isinstance(value, dict):
        return value
    return {
        key: _parse_schema(key, item) if key in SCHEMA_KEYS else _parse_nested_schemas(item)
        for key, item in value.items()
    }


def _parse_schema(key: str, value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"'{key}' must be a table or JSON text: {error}.") from None


def parse_declared_assistants(settings: Settings) -> dict[str, NewAssistant]:
    """Returns the assistants that `settings` declares, by id. Raises SettingsError."""
    assistants = {}
    for id, definition in settings.assistants.items():
        try:
            assistants[id] = parse_declaration(id, definition)
        except InvalidRequestError as error:
            raise SettingsError(f"Invalid value in [assistants.{id}]: {error}") from None
    return assistants
