"""Dialect-independent requests to the engine, and pagination. The dialects have validated every value.

In a `*Changes` class, None means that the request omits the field.
"""

from dataclasses import dataclass, field, replace
from typing import Generic, Literal, NamedTuple, TypeVar

from shim.model.errors import NotFoundError
from shim.model.objects import Assistant, Json, Options, Thread

MAX_MESSAGES = 100_000
"""The maximum number of messages in a thread."""

T = TypeVar("T")
WithOptions = TypeVar("WithOptions", bound=Options)


@dataclass(frozen=True, kw_only=True)
class OptionChanges:
    """The options that a request sets on an assistant or a run."""

    model: str | None = None
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_resources: Json | None = None
    temperature: float | None = None
    top_p: float | None = None
    reasoning_effort: str | None = None
    response_format: Json | str | None = None
    top_k: int | None = None
    max_tokens: int | None = None

    def apply_to(self, current: WithOptions) -> WithOptions:
        return replace(
            current,
            model=get_value_or_default(self.model, current.model),
            instructions=get_value_or_default(self.instructions, current.instructions),
            tools=get_value_or_default(self.tools, current.tools),
            tool_resources=current.tool_resources | (self.tool_resources or {}),  # Replaced per tool.
            temperature=get_value_or_default(self.temperature, current.temperature),
            top_p=get_value_or_default(self.top_p, current.top_p),
            reasoning_effort=get_value_or_default(self.reasoning_effort, current.reasoning_effort),
            response_format=get_value_or_default(self.response_format, current.response_format),
            top_k=get_value_or_default(self.top_k, current.top_k),
            max_tokens=get_value_or_default(self.max_tokens, current.max_tokens),
        )


@dataclass(frozen=True, kw_only=True)
class AssistantChanges:
    """An update to an assistant."""

    options: OptionChanges
    name: str | None = None
    description: str | None = None
    metadata: Json | None = None
    cleared: frozenset[str] = frozenset()
    """The names of the fields to set to None."""

    def apply_to(self, current: Assistant) -> Assistant:
        removed: Json = dict.fromkeys(self.cleared)
        current = replace(current, **removed)
        return replace(
            self.options.apply_to(current),
            name=get_value_or_default(self.name, current.name),
            description=get_value_or_default(self.description, current.description),
            metadata=get_value_or_default(self.metadata, current.metadata),
        )

    def to_dict(self) -> Json:
        """Returns the values that are not None, keyed by `Assistant` field name."""
        values = {**vars(self.options), "name": self.name, "description": self.description, "metadata": self.metadata}
        return _remove_none_values(values)


@dataclass(frozen=True)
class NewAssistant:
    """A request to create an assistant: the required `model`, and the optional fields in `details`."""

    model: str
    details: AssistantChanges

    def build_assistant(self, id: str, created_at: float) -> Assistant:
        return self.details.apply_to(Assistant(id=id, created_at=created_at, model=self.model))


@dataclass(frozen=True, kw_only=True)
class NewMessage:
    """A message to add to a thread."""

    role: str
    content: list[Json]
    attachments: list[Json]
    metadata: Json


@dataclass(frozen=True, kw_only=True)
class NewThread:
    """A request for a thread, with its first messages."""

    metadata: Json = field(default_factory=dict)
    tool_resources: Json = field(default_factory=dict)
    messages: list[NewMessage] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ThreadChanges:
    """An update to a thread."""

    metadata: Json | None = None
    tool_resources: Json | None = None

    def apply_to(self, current: Thread) -> Thread:
        resources = current.tool_resources | (self.tool_resources or {})
        return replace(
            current, metadata=get_value_or_default(self.metadata, current.metadata), tool_resources=resources
        )

    def to_dict(self) -> Json:
        """Returns the values that are not None, keyed by `Thread` field name."""
        return _remove_none_values(vars(self))


@dataclass(frozen=True, kw_only=True)
class NewRun:
    """A request for a run. `options` override the assistant's."""

    assistant_id: str
    options: OptionChanges
    stream: bool
    metadata: Json
    parallel_tool_calls: bool
    last_messages: int | None
    additional_instructions: str | None = None
    additional_messages: list[NewMessage] = field(default_factory=list)
    tool_choice: Json | str = "auto"
    max_prompt_tokens: int | None = None
    max_completion_tokens: int | None = None
    streams_search_text: bool = False


class NewThreadAndRun(NamedTuple):
    """A request for a thread and its first run."""

    thread: NewThread
    run: NewRun


class ToolOutput(NamedTuple):
    """The app's output for one function call. An empty `call_id` selects the next call that has no output."""

    call_id: str
    output: str


class ToolOutputs(NamedTuple):
    """The app's outputs for all of a run's pending calls."""

    outputs: list[ToolOutput]
    stream: bool


def get_value_or_default(value: T | None, default: T) -> T:
    return default if value is None else value


def _remove_none_values(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Paging:
    """A request for one page of a list. `after` and `before` are the ids of objects in that list."""

    limit: int = 20
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None
    before: str | None = None

    @property
    def is_backwards(self) -> bool:
        """Whether only `before` is set, which selects the page that ends at that cursor."""
        return bool(self.before and not self.after)

    def slice_page(self, items: list[T]) -> list[T]:
        """Returns one page of `items`, which must all lie between the cursors."""
        return items[-self.limit :] if self.is_backwards else items[: self.limit]

    def select_page(self, items_by_id: dict[str, T], noun: str) -> "Page[T]":
        """Returns one page of a whole list, which is oldest first. Raises NotFoundError for an unknown cursor."""
        ids = list(items_by_id) if self.order == "asc" else list(items_by_id)[::-1]
        for cursor in (self.after, self.before):
            if cursor and cursor not in items_by_id:
                raise NotFoundError(noun, cursor)
        start = ids.index(self.after) + 1 if self.after else 0
        ids = ids[start : ids.index(self.before) if self.before else len(ids)]
        return Page([items_by_id[id] for id in self.slice_page(ids)], len(ids) > self.limit)


@dataclass(frozen=True)
class Page(Generic[T]):
    """The items of one page, and whether more items follow."""

    items: list[T]
    has_more: bool
