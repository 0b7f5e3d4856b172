"""Scans source code and logs for assistant ids, saved objects, and create and update calls.

A saved object contains both an assistant id and a `model` key, in text that is not valid JSON as a whole.
One pass matches its brackets, and only the candidate spans are parsed.
"""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shim.discovery.decoders import BASE64_PREFIXES, DECODERS, Decoder, apply_decoders
from shim.discovery.python_calls import CALL_PATTERN, NotLiteralError, find_assistant_calls, parse_repr
from shim.discovery.records import SourceCode, TextRecord, read_records
from shim.legacy import serialization
from shim.model.objects import Json
from shim.transfer.fields import replace_surrogates, to_api_format, to_snake_case

MAX_OBJECT_CHARACTERS = 2_000_000

_MAX_OPEN_BRACKETS = 200
_MAX_PARSE_DEPTH = 4
"""The maximum number of times that a span is parsed, as a nested string or object. It makes the time linear."""

_CANDIDATE_MARKERS = ("asst_", *(f'"{prefix}' for prefix in BASE64_PREFIXES))
_TOKEN = re.compile(
    r"""
      "(?!\{"\w)[^"\n]*"                # A string, unless it is unescaped JSON in quotes.
    | (?<![\w'])b?'[^'\n]*(?:''[^'\n]*)*'(?![\w'])  # Python's or SQL's string, and not an apostrophe.
    | [{}()]
    | \bmodel=
    """,
    re.VERBOSE,
)
_MODEL_KEYS = {'"model"', '"Model"', "'model'", "model="}


@dataclass
class _Bracket:
    """An open bracket, and the tokens found directly inside it."""

    start: int
    has_model: bool = False
    has_id: bool = False
    parse_depth: int = 0


def find_saved_objects(text: str, decoders: Sequence[Decoder], parse_depth: int = 0) -> Iterator[Json]:
    """Yields the objects in the output of `decoders`, including those in string literals."""
    if parse_depth > _MAX_PARSE_DEPTH or not _may_contain_object(text):
        return
    for decoded in filter(_may_contain_object, apply_decoders(text, decoders)):
        for start, end, is_string in _find_candidate_spans(decoded):
            value = _parse_span(decoded[start:end])
            if is_string and isinstance(value, str):
                yield from find_saved_objects(value, DECODERS, parse_depth + 1)
            elif isinstance(value, dict):
                yield value


def _may_contain_object(text: str) -> bool:
    return text.startswith(BASE64_PREFIXES) or any(marker in text for marker in _CANDIDATE_MARKERS)


def _find_candidate_spans(text: str) -> Iterator[tuple[int, int, bool]]:
    """Yields (start, end, is_string) for each object or string literal that may contain an assistant or a run."""
    # With the escapes masked, a string literal ends at the next quote.
    masked = text.replace("\\\\", "__").replace('\\"', "__").replace("\\'", "__")
    brackets: deque[_Bracket] = deque(maxlen=_MAX_OPEN_BRACKETS)
    for match in _TOKEN.finditer(masked):
        token = match[0]
        if token in "{(":
            brackets.append(_Bracket(match.start()))
        elif token in "})":
            if not brackets:
                continue
            bracket = brackets.pop()
            is_within_limits = (
                bracket.parse_depth < _MAX_PARSE_DEPTH and match.end() - bracket.start <= MAX_OBJECT_CHARACTERS
            )
            if bracket.has_model and bracket.has_id and is_within_limits:
                bracket.parse_depth += 1
                yield bracket.start, match.end(), False
            if brackets:
                brackets[-1].parse_depth = max(brackets[-1].parse_depth, bracket.parse_depth)
        elif brackets and token in _MODEL_KEYS:
            brackets[-1].has_model = True
        elif brackets and token.startswith("asst_", 1):
            brackets[-1].has_id = True
        elif ("asst_" in token and "odel" in token) or token.startswith(BASE64_PREFIXES, 1):
            yield match.start(), match.end(), True


def _parse_span(span: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(span, strict=False, parse_constant=lambda name: None)
    if span.startswith("'") and "''" in re.sub(r"\\.", "_", span[1:-1]):  # Only SQL doubles a quote.
        return span[1:-1].replace("''", "'")
    # Python would have doubled the backslashes of JSON's escapes, so these quotes are a shell's or SQL's.
    if span.startswith("'") and re.search(r'\\[n"u]', span.replace("\\\\", "")):
        with suppress(ValueError, RecursionError):
            json.loads(span[1:-1])
            return span[1:-1]
    with suppress(NotLiteralError):
        return parse_repr("Object" + span if span.startswith("(") else span)
    return None


ID_ARGUMENTS = ("assistant_id", "agent_id")

_ASSISTANT_ID = re.compile(r"\basst_(?:[A-Za-z0-9]{24}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\b", re.ASCII)
_MAX_KEY_PATH_LENGTH = 1000
_MAX_DEPTH = 50
# A run's metadata and resources are not the assistant's, and may be specific to one customer.
_RUN_FIELDS = ("model", "instructions", "tools", "temperature", "top_p", "reasoning_effort", "response_format")
# These arguments are not fields of the assistant.
_REQUEST_OPTIONS = {"api_key", "extra_headers", "extra_query", "headers", "timeout", "workspace"}


@dataclass(frozen=True)
class Definition:
    """An assistant's fields in one saved object or call."""

    kind: Literal["assistant", "run", "create", "update"]
    location: str
    fields: Json
    created_at: float = 0
    unresolved_arguments: tuple[str, ...] = ()
    """The arguments of a call that cannot be evaluated statically."""

    @property
    def instructions(self) -> str:
        return str(self.fields.get("instructions", ""))

    @property
    def origin(self) -> str:
        label = f"{self.kind} call" if self.kind in ("create", "update") else f"saved {self.kind}"
        return f"the {label} in {self.location}"


@dataclass
class AssistantOccurrences:
    """A summary of all saved objects of one assistant."""

    preferred: Definition
    origins_by_field: dict[str, dict[int, str]] = field(default_factory=dict)
    """For each field, the origins of its first two distinct values, by hash. Two suffice to report a conflict."""
    run_instructions: set[str] = field(default_factory=set)

    def add_definition(self, definition: Definition) -> None:
        """Adds `definition`, and updates `preferred`.

        An assistant has precedence over a run, which may override fields; then the later `created_at`; then the object
        added last, which is the last one in the most recently modified file.
        """
        self.preferred = max(definition, self.preferred, key=lambda item: (item.kind == "assistant", item.created_at))
        if definition.kind == "run":
            self.run_instructions.add(definition.instructions)
        for name, value_hash in _hash_fields(definition).items():
            if len(origins := self.origins_by_field.setdefault(name, {})) < 2:
                origins.setdefault(value_hash, definition.origin)

    def find_conflicts(self) -> dict[str, str]:
        """Maps each field in which another object differs from `preferred` to that object's origin."""
        return {
            name: origin
            for name, best_hash in _hash_fields(self.preferred).items()
            for value_hash, origin in self.origins_by_field[name].items()
            if value_hash != best_hash
        }


@dataclass
class ScanResult:
    """The ids, saved objects and calls in a file or directory."""

    id_locations: dict[str, str] = field(default_factory=dict)
    """The first location of each assistant id."""
    occurrences: dict[str, AssistantOccurrences] = field(default_factory=dict)
    create_calls: list[Definition] = field(default_factory=list)
    update_calls: dict[str | None, list[Definition]] = field(default_factory=dict)
    """The update calls by assistant id. The key is None if the id cannot be evaluated."""
    warnings: list[str] = field(default_factory=list)
    has_text: bool = False


def scan_source(source: Path) -> ScanResult:
    result = ScanResult()
    for record in read_records(source, result.warnings.append):
        result.has_text = True
        if isinstance(record, SourceCode):
            _collect_calls(result, record)
            continue
        _collect_ids(result, record)
        for saved_object in find_saved_objects(record.text, record.decoders):
            with suppress(ValueError, RecursionError):  # It is not a valid API object.
                _collect_object(result, saved_object, record.format_location())
    return result


def _collect_ids(result: ScanResult, record: TextRecord) -> None:
    if "asst_" not in record.text:
        return
    for line_offset, line in enumerate(record.text.split("\n")):
        for id in _ASSISTANT_ID.findall(line):
            result.id_locations.setdefault(id, record.format_location(line_offset))


def _collect_calls(result: ScanResult, code: SourceCode) -> None:
    if not (match := CALL_PATTERN.search(code.text)):
        return
    try:
        if not code.is_python:
            raise NotLiteralError("only Python is supported")
        for kind, line, arguments, unresolved in find_assistant_calls(code.text):
            id = str(arguments.pop("assistant_id", None) or arguments.pop("agent_id", None))
            fields = _select_fields(_sanitize_object(arguments))
            names = tuple(name for name in unresolved if name not in _REQUEST_OPTIONS)
            call = Definition(kind, f"{code.file_name}, line {line}", fields, unresolved_arguments=names)
            if kind == "create":
                result.create_calls.append(call)
            elif fields or set(names).difference(ID_ARGUMENTS):
                result.update_calls.setdefault(id if _ASSISTANT_ID.fullmatch(id) else None, []).append(call)
    except (NotLiteralError, ValueError) as error:
        line = code.text.count("\n", 0, match.start()) + 1
        method = match[1] or match[2]
        result.warnings.append(f"The {method} call in {code.file_name}, line {line} was not read: {error}.")


def _collect_object(result: ScanResult, saved_object: Json, location: str) -> None:
    values = {to_snake_case(key): value for key, value in saved_object.items() if len(key) < 100}
    is_run = values.get("object") == "thread.run" or str(values.get("id")).startswith("run_")
    id = str(values.get("assistant_id" if is_run else "id"))
    if not _ASSISTANT_ID.fullmatch(id) or not isinstance(values.get("model"), str):
        return
    if "instructions" not in values and "tools" not in values:  # A summary that an app has logged.
        return
    fields = _select_fields(to_api_format(_sanitize_object(values)))
    created_at = 0.0
    with suppress(ValueError):
        created_at = serialization.parse_timestamp(values.get("created_at")) or 0
    if is_run:
        fields = {name: value for name, value in fields.items() if name in _RUN_FIELDS}
    definition = Definition("run" if is_run else "assistant", location, fields, created_at)
    result.id_locations.setdefault(id, location)
    result.occurrences.setdefault(id, AssistantOccurrences(definition)).add_definition(definition)


def _select_fields(values: Json) -> Json:
    """Returns the fields of a declaration, without those that have their default value."""
    fields = serialization.extract_assistant_fields(values) | (
        {"file_ids": values["file_ids"]} if values.get("file_ids") else {}
    )
    if fields.get("response_format") == "auto":
        del fields["response_format"]
    if isinstance(resources := fields.pop("tool_resources", None), dict):
        non_empty = {tool: ids for tool, ids in resources.items() if isinstance(ids, dict) and any(ids.values())}
        fields |= {"tool_resources": non_empty} if non_empty else {}
    return fields


def _sanitize_object(values: Json) -> Json:
    """Returns `values` in a form that can be written as TOML in UTF-8. Raises ValueError."""
    _validate_nesting(values)
    return replace_surrogates(values)


def _validate_nesting(value: object, depth: int = 0, path_length: int = 0) -> None:
    """Raises ValueError if `depth` or `path_length` exceeds its limit. TOML repeats the key path in each header."""
    if depth > _MAX_DEPTH or path_length > _MAX_KEY_PATH_LENGTH:
        raise ValueError("it is nested too deeply")
    if isinstance(value, dict):
        for key, item in value.items():
            _validate_nesting(item, depth + 1, path_length + len(key))
    elif isinstance(value, list):
        for item in value:
            _validate_nesting(item, depth + 1, path_length)


def _hash_fields(definition: Definition) -> dict[str, int]:
    """Returns a hash of each field that an object of `definition.kind` has."""
    names = _RUN_FIELDS if definition.kind == "run" else (*_RUN_FIELDS, "name", "tool_resources")
    values = {name: definition.fields.get(name) for name in names}
    if isinstance(tools := values["tools"], list):
        values["tools"] = list(map(_remove_tool_defaults, tools))
    return {name: hash(json.dumps(value, sort_keys=True)) for name, value in values.items()}


def _remove_tool_defaults(tool: object) -> object:
    """Removes the defaults that the service or an SDK adds to some copies of a tool."""
    match tool:
        case {"function": dict(function)}:
            return {key: value for key, value in function.items() if value}
        case {"type": type}:
            return type
    return tool
