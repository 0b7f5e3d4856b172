"""The `Dialect` type, and the request validation that all dialects share.

`parse_request` validates a body with a pydantic model and reports the first error in the format of OpenAI's legacy
service. `check_value_count` runs before JSON parsing and bounds memory use: a 3-byte JSON value can take 100 times that
once parsed.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Protocol, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticKnownError

from shim.model import inputs
from shim.model.errors import InvalidRequestError, StoreError
from shim.model.events import Event
from shim.model.inputs import MAX_MESSAGES, Paging
from shim.model.objects import Assistant, Json, Message, Run, Step, Thread

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

MAX_TEXT_LENGTH = 10_485_760
"""The Responses API's limit on a text or tool output. A longer one would fail every later run on its thread."""

MAX_ARRAY_LENGTH = 10_000
"""The default maximum length of a list. It equals the maximum number of files in a vector store."""

Array = Annotated[list[T], Field(max_length=MAX_ARRAY_LENGTH, fail_fast=True)]
"""A list whose validation stops at the first invalid item. Only one error is reported, and each costs memory."""

_MAX_FIELDS = 100
"""An upper bound on the number of fields in any request model."""

_EXPECTED_TYPE_NAMES = {
    "string_type": "a string",
    "int_type": "an integer",
    "int_parsing": "an integer",
    "float_type": "a decimal",
    "bool_type": "a boolean",
    "list_type": "an array",
    "dict_type": "an object",
    "model_type": "an object",
}
_JSON_TYPE_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a decimal",
    bool: "a boolean",
    list: "an array",
    dict: "an object",
}


class BodyModel(BaseModel):
    """An object in a request body. At every depth, a null field counts as absent, because frameworks send both."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)
    cleared_by_null: ClassVar[tuple[str, ...]] = ()
    """The fields for which null clears the stored value."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        fields = {key: item for key, item in value.items() if item is not None or key in cls.cleared_by_null}
        if len(fields) > _MAX_FIELDS:  # pydantic collects an error per unknown field, so pass only the first.
            field_names = {field.alias or name for name, field in cls.model_fields.items()}
            first_unknown = next(key for key in fields if key not in field_names)
            return {key: fields[key] for key in (*field_names, first_unknown) if key in fields}
        return fields

    def as_json(self) -> Json:
        """Returns the non-null fields, including the defaults that the legacy service applied."""
        return self.model_dump(exclude_none=True, by_alias=True)


class RequestModel(Protocol[T_co]):
    """The model of a complete request body. `to_input` converts it to the input of an engine operation."""

    @classmethod
    def model_validate(cls, obj: Any) -> "RequestModel[T_co]": ...
    def to_input(self) -> T_co: ...


def parse_request(model: type[RequestModel[T]], value: object) -> T:
    """Validates `value` with `model` and returns the engine input. Raises InvalidRequestError for the first error."""
    try:
        return model.model_validate(value).to_input()
    except ValidationError as error:
        raise _convert_validation_error(error.errors()[0]) from None


def limit_length(limit: int) -> BeforeValidator:
    """Returns a length validator for a list or dict. Unlike `max_length`, it runs before the items are validated."""

    def check_length(value: object) -> object:
        if isinstance(value, list | dict) and len(value) > limit:
            lengths = {"field_type": "Value", "max_length": limit, "actual_length": len(value)}
            raise PydanticKnownError("too_long", lengths)
        return value

    return BeforeValidator(check_length)


Messages = Annotated[list[T], Field(fail_fast=True), limit_length(MAX_MESSAGES)]
"""A list of at most `MAX_MESSAGES` messages, the limit of a thread."""


def to_stored_json(value: BodyModel | str | None) -> Any:
    """Returns a validated value in its stored JSON form."""
    return value.as_json() if isinstance(value, BodyModel) else value


def build_tagged_union(*, text: Any = None, array: Any = None, **by_type: Any) -> Any:
    """Returns a union discriminated by JSON type or by the `type` field, so errors come from one branch only.

    `text` is the branch for a string and `array` for a list. Each other keyword is a `type` value; write `text_` for
    the type "text".
    """
    branches = {
        tag: branch_type
        for tag, branch_type in {**by_type, "str": text, "list": array}.items()
        if branch_type is not None
    }

    def get_tag(value: Any) -> str:
        if isinstance(value, str | list):
            return f"<{type(value).__name__}>"
        return f"<{value.get('type') if isinstance(value, dict) else getattr(value, 'type', None)}>"

    union: Any = None
    for tag, branch_type in branches.items():
        branch: Any = Annotated[branch_type, Tag(f"<{tag.removesuffix('_')}>")]
        union = branch if union is None else union | branch
    return Annotated[union, Discriminator(get_tag)]


class _PagingQuery(BaseModel):
    """The query parameters of a list request."""

    model_config = ConfigDict(defer_build=True)

    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None
    before: str | None = None

    def to_input(self) -> Paging:
        return Paging(self.limit, self.order, self.after, self.before)


def parse_paging(query: Mapping[str, str]) -> Paging:
    return parse_request(_PagingQuery, {name: value for name, value in query.items() if value})


def _format_param_path(location: tuple[str | int, ...]) -> str:
    """Formats a pydantic error `location` as the legacy service's `param`, such as `tools[0].function`."""
    path = ""
    for part in location:
        if isinstance(part, int):
            path += f"[{part}]"
        elif not part.startswith("<") and part != "[key]":  # pydantic adds these for union tags and dict keys.
            path += f".{part}"
    return path.lstrip(".") or "body"


def _convert_validation_error(details: Mapping[str, Any]) -> InvalidRequestError:
    """Converts one pydantic error to the legacy service's error message and code."""
    param, is_key = _format_param_path(details["loc"]), details["loc"][-1:] == ("[key]",)
    error_type, value, limits = details["type"], details["input"], details.get("ctx", {})
    actual_type = _JSON_TYPE_NAMES.get(type(value), "null")

    def build_error(code: str | None, message: str) -> InvalidRequestError:
        return InvalidRequestError(message, param=param, code=code)

    if error_type == "missing":
        return build_error("missing_required_parameter", f"Missing required parameter: '{param}'.")
    if error_type == "extra_forbidden":
        return build_error("unknown_parameter", f"Unknown parameter: '{param}'.")
    if error_type in _EXPECTED_TYPE_NAMES:
        return build_error(
            "invalid_type",
            f"Invalid type for '{param}': expected {_EXPECTED_TYPE_NAMES[error_type]}, but got {actual_type} instead.",
        )
    if error_type in ("string_too_long", "too_long"):
        noun = "property name" if is_key else actual_type.split()[1]
        return build_error(
            f"{noun.replace(' ', '_')}_above_max_length",
            f"Invalid '{param}': {noun} too long. Expected {actual_type} with maximum length {limits['max_length']}, "
            f"but got {actual_type} with length {len(value)} instead.",
        )
    if error_type in ("greater_than_equal", "less_than_equal"):
        if error_type == "greater_than_equal":
            violation, code_part, operator, limit = "below minimum", "below_min", ">=", limits["ge"]
        else:
            violation, code_part, operator, limit = "above maximum", "above_max", "<=", limits["le"]
        noun = "decimal" if isinstance(limit, float) else "integer"  # pydantic casts `limit` to the field's type.
        bound = f"{operator} {str(limit).removesuffix('.0')}"
        return build_error(
            f"{noun}_{code_part}_value",
            f"Invalid '{param}': {noun} {violation} value. Expected a value {bound}, but got {value} instead.",
        )
    if error_type == "union_tag_invalid":
        expected = limits["expected_tags"].replace("'<str>'", "a string").replace("'<list>'", "an array")
        actual = repr(value.get("type")) if isinstance(value, dict) else actual_type
        supported = expected.replace("<", "").replace(">", "")
        return build_error("invalid_value", f"Invalid '{param}': got {actual:.100}. Supported values are: {supported}.")
    if error_type == "literal_error":
        return build_error(
            "invalid_value", f"Invalid value: {value!r:.100}. Supported values are: {limits['expected']}."
        )
    if error_type == "value_error":
        return build_error(None, str(limits["error"]))
    return build_error("invalid_value", f"Invalid '{param}': {details['msg']}.")


@dataclass(frozen=True, kw_only=True)
class RequestModels:
    """A dialect's model class for each request body that all dialects accept."""

    new_assistant: type[RequestModel[inputs.NewAssistant]]
    assistant_declaration: type[RequestModel[inputs.NewAssistant]]
    """An assistant that is declared in the settings or in a file, rather than sent in a request."""
    assistant_changes: type[RequestModel[inputs.AssistantChanges]]
    new_thread: type[RequestModel[inputs.NewThread]]
    thread_changes: type[RequestModel[inputs.ThreadChanges]]
    new_message: type[RequestModel[inputs.NewMessage]]
    new_run: type[RequestModel[inputs.NewRun]]
    new_thread_and_run: type[RequestModel[inputs.NewThreadAndRun]]
    tool_outputs: type[RequestModel[inputs.ToolOutputs]]
    metadata_change: type[RequestModel[Json | None]]


class Rendering(Protocol):
    """The interface of a `*_rendering` module: id generation, and the JSON of each object, event and error."""

    def generate_id(self, kind: str) -> str: ...
    def render_assistant(self, assistant: Assistant) -> Json: ...
    def render_thread(self, thread: Thread) -> Json: ...
    def render_message(self, message: Message) -> Json: ...
    def render_run(self, run: Run) -> Json: ...
    def render_step(self, step: Step) -> Json: ...
    def render_error(self, error: InvalidRequestError | StoreError) -> Json: ...
    def render_event(self, event: Event, request_id: str) -> tuple[str, Json] | None:
        """Returns the name and data of `event`, or None if the dialect has no such event."""

    def format_sse_frame(self, name: str, data: bytes) -> bytes:
        """Encodes `name` and `data` as one server-sent event."""


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One provider's variant of the Assistants API."""

    name: str
    requests: RequestModels
    rendering: Rendering
    supported_output_types: Collection[str]
    """The output that the dialect can render: hosted call types, and "annotations"."""
    id_pattern: re.Pattern[str]
    """The format of the provider's ids, which is used to infer the dialect of an object that records none."""
    suggested_model: str
    """The model in the declaration that `shim check` suggests for an undeclared assistant."""
    attaches_by_file_ids: bool = False
    """Whether assistants and messages list files in `file_ids`, rather than in tool resources and attachments."""
    has_run_resources: bool = False
    """Whether a run on an existing thread accepts `tool_resources`."""
    has_request_id_in_body: bool = False
    keep_alive: bytes = b": ping\n\n"
    """The bytes that an idle stream sends. Only an SSE comment is ignored by all openai and dashscope SDKs."""
    run_expiry: float | None = None
    """The provider's run timeout in seconds, if it differs from the default of the `run_expiry` setting."""


MAX_VALUES = 1_000_000

_DELIMITERS = (b",", b"[", b"{")
"""Outside strings, one of these bytes precedes each JSON value except the root."""
_NON_STRUCTURAL_BYTES = bytes(byte for byte in range(256) if byte not in b'",[{')
_SLICE_BYTES = 65_536


def check_value_count(content: bytes) -> None:
    """Raises InvalidRequestError if `content` has more than `MAX_VALUES` JSON values. Does not parse it."""
    if len(content) <= MAX_VALUES or _count_delimiters(content) <= MAX_VALUES:
        return
    structure = content.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NON_STRUCTURAL_BYTES)
    value_count = quote_count = 0
    for start in range(0, len(structure), _SLICE_BYTES):
        segments = structure[start : start + _SLICE_BYTES].split(b'"')
        value_count += sum(map(len, segments[quote_count % 2 :: 2]))  # Every second segment is inside a string.
        quote_count += len(segments) - 1
        if value_count > MAX_VALUES:
            message = f"The request body is over the limit of {MAX_VALUES:,} JSON values."
            raise InvalidRequestError(message, code="body_too_large")


def _count_delimiters(content: bytes) -> int:
    return sum(map(content.count, _DELIMITERS))
