"""The building blocks of stream translation: output items, event tables and the `Translator` protocol.

`OutputItemIndex` maps each event to its item, even if the backend changes or omits ids and indexes.

Every event of a Responses stream is translated (`DELTA_EVENTS`, `TEXT_DONE_EVENTS` and `stream.EVENT_HANDLERS`),
ignored (`IGNORED_EVENTS`), or logged once as unknown. `docs/reference/events.md` lists the result for each type.
"""

import logging
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from shim.model.errors import BackendError
from shim.model.events import Event
from shim.model.objects import BackendItem, Entry, Json, Run
from shim.translation.foundry_tools import FOUNDRY_CALL_TYPES
from shim.translation.tool_calls import get_item_arguments

logger = logging.getLogger("shim")

# The other fields of a visible item are stored in its message or call.
_BACKEND_FIELDS = ("id", "call_id", "phase", "namespace", "caller", "container_id", "queries", "action")

Fragment = tuple[str, Any]
"""A channel and a value: a text, refusal or arguments delta, or a citation, url, path, image or attachment."""


@dataclass(eq=False, slots=True)
class OutputItem:
    """One output item, with all fragments that have been streamed for it."""

    type: str
    data: Json
    """The item's latest JSON from the backend."""
    done: bool = False
    fragments: list[Fragment] = field(default_factory=list)
    annotation_count: int = 0
    part_start: int = 0
    """The offset of the current content part in the item's text."""
    is_visible: bool = False
    """Whether the item has been emitted to the app, or is queued to be."""

    def get_text(self, channel: str) -> str:
        return "".join([text for fragment_channel, text in self.fragments if fragment_channel == channel])

    def get_final_texts(self) -> dict[str, str]:
        """Returns the complete text of each channel, according to `data`."""
        if self.type != "message":
            return {"arguments": get_item_arguments(self.data)}
        parts = self.data.get("content") or []
        return {
            "text": "".join(part.get("text") or "" for part in parts if part.get("type") == "output_text"),
            "refusal": "".join(part.get("refusal") or "" for part in parts),
        }


class OutputItemIndex:
    """The items of one response so far, indexed by `output_index` and by id."""

    def __init__(self) -> None:
        self.items: list[OutputItem] = []
        self._by_index: dict[int | None, OutputItem] = {}
        self._by_id: dict[str | None, OutputItem] = {}

    def add_item(self, index: int | None, data: Json) -> OutputItem:
        """Registers and returns the item that an event announces."""
        item = self._by_index.get(index)
        # A delta may precede the event that announces its item.
        if item is None or item.data or item.type != data.get("type"):
            item = OutputItem(str(data.get("type", "")), {})
            self.items.append(item)
        item.data = data
        self._index_item(item, index, data.get("id"), data.get("call_id"))
        return item

    def resolve_delta_item(self, event: Json, type: str) -> OutputItem:
        """Returns the item of `type` that the delta `event` belongs to, creating it if necessary."""
        index = event.get("output_index")
        item = self._by_index.get(index)
        if item and item.type == type:  # The most frequent case.
            return item
        id = event.get("item_id")
        item = self._find_item(type, index, id)
        if item is None:  # A resumed stream starts in the middle of an item.
            item = OutputItem(type, {})
            self.items.append(item)
            self._index_item(item, index, id)
        return item

    def is_ambiguous(self, event: Json, type: str) -> bool:
        """Returns whether `event` identifies no item while several items of `type` are open."""
        if event.get("output_index") in self._by_index or event.get("item_id") in self._by_id:
            return False
        return sum(item.type == type and not item.done for item in self.items) > 1

    def remove_mistyped_item(self, data: Json) -> OutputItem | None:
        """Removes and returns the function call that deltas created under this id, if `data` has another type."""
        item = self._by_id.get(data.get("id"))
        if item is None or item.data or item.type != "function_call" or data.get("type") == item.type:
            return None
        self.items.remove(item)
        return item

    def resolve_done_item(self, index: int | None, data: Json) -> OutputItem:
        """Returns the item that a `done` event finishes, creating it if necessary."""
        item = self._find_item(data.get("type", ""), index, data.get("id") or data.get("call_id"), data.get("call_id"))
        return item or self.add_item(index, data)

    def match_final_output(self, output: list[Json]) -> list[tuple[OutputItem, Json]]:
        """Pairs the terminal event's `output` with the streamed items. Either may omit items or use other ids."""
        matches_by_id = [self._by_id.get(data.get("call_id")) or self._by_id.get(data.get("id")) for data in output]
        claimed = set(matches_by_id)
        unclaimed = [item for item in self.items if item not in claimed]
        pairs = []
        for item, data in zip(matches_by_id, output, strict=True):
            if item is None or item.type != data.get("type"):
                item = next((other for other in unclaimed if other.type == data.get("type")), None)
                if item:
                    unclaimed.remove(item)
            pairs.append((item or self.add_item(None, data), data))
        return pairs

    def list_calls_without_output(self) -> list[OutputItem]:
        """Returns the visible calls of Foundry tools whose output item has not arrived."""
        return [item for item in self.items if item.type in FOUNDRY_CALL_TYPES and item.is_visible and not item.done]

    def build_backend_item(self, item: OutputItem, backend_model_key: str, token_ratio: float | None) -> BackendItem:
        """Returns the data that must accompany the visible `item` when it is replayed to the same backend."""
        preceding_hidden_items: list[Json] = []
        for previous_item in reversed(self.items[: self.items.index(item)]):
            if previous_item.is_visible:
                break
            if previous_item.done and not _is_empty_reasoning(previous_item):
                preceding_hidden_items.insert(
                    0, {key: value for key, value in previous_item.data.items() if value is not None}
                )
        fields = {key: item.data[key] for key in _BACKEND_FIELDS if item.data.get(key)}
        return BackendItem(backend_model_key, preceding_hidden_items, fields, token_ratio)

    def _find_item(self, type: str, index: int | None, id: str | None, call_id: str | None = None) -> OutputItem | None:
        # The index takes precedence because Copilot changes ids between events; llama.cpp sends no index.
        item = self._by_index.get(index)
        if item is None or item.type != type:
            item = self._by_id.get(id) or self._by_id.get(call_id)
        if item is not None and item.type == type:
            return item
        if index is not None and id is not None:
            return None
        return next((item for item in reversed(self.items) if item.type == type and not item.done), None)

    def _index_item(self, item: OutputItem, index: int | None, *ids: str | None) -> None:
        if index is not None:
            self._by_index[index] = item
        self._by_id.update({id: item for id in ids if id})


def _is_empty_reasoning(item: OutputItem) -> bool:
    """Returns whether `item` only refers to server-side state, which `store: false` never creates."""
    return item.type == "reasoning" and not any(map(item.data.get, ("encrypted_content", "content", "summary")))


class StreamedTextKind(NamedTuple):
    """A kind of text that arrives as deltas."""

    item_type: str
    channel: str
    done_field: str
    """The field of the `.done` event that repeats the complete text."""


_TEXT_KINDS = {
    "response.output_text": StreamedTextKind("message", "text", "text"),
    "response.refusal": StreamedTextKind("message", "refusal", "refusal"),
    "response.function_call_arguments": StreamedTextKind("function_call", "arguments", "arguments"),
    "response.code_interpreter_call_code": StreamedTextKind("code_interpreter_call", "arguments", "code"),
}
DELTA_EVENTS = {f"{stem}.delta": text for stem, text in _TEXT_KINDS.items()}
TEXT_DONE_EVENTS = {f"{stem}.done": text for stem, text in _TEXT_KINDS.items()}

IGNORED_EVENTS = {
    # The run emits its own status events.
    "response.created",
    "response.queued",
    "response.in_progress",
    # `response.output_item.done` repeats the part.
    "response.content_part.done",
    # The Assistants API never exposed reasoning. The finished item is stored for replay.
    "response.reasoning_text.delta",
    "response.reasoning_text.done",
    "response.reasoning_part.added",
    "response.reasoning_part.done",
    "response.reasoning_summary_text.delta",
    "response.reasoning_summary_text.done",
    "response.reasoning_summary_part.added",
    "response.reasoning_summary_part.done",
    "response.compaction.compacting",
    # A step has no state between open and done, and the finished item has the results.
    "response.file_search_call.in_progress",
    "response.file_search_call.searching",
    "response.file_search_call.completed",
    "response.web_search_call.in_progress",
    "response.web_search_call.searching",
    "response.web_search_call.completed",
    "response.code_interpreter_call.in_progress",
    "response.code_interpreter_call.interpreting",
    "response.code_interpreter_call.completed",
    "response.image_generation_call.in_progress",
    "response.image_generation_call.generating",
    "response.image_generation_call.partial_image",
    "response.image_generation_call.completed",
    # Keep-alive events.
    "keepalive",
    "ping",
}

HIDDEN_ITEM_TYPES = {"reasoning", "compaction"}
"""The output item types that are never emitted. They are stored with the next visible item."""

KNOWN_PART_TYPES = {"output_text", "refusal", "reasoning_text", "summary_text"}
"""The content part types. The two reasoning types are hidden."""

KNOWN_ANNOTATION_TYPES = {"file_citation", "container_file_citation", "url_citation"}
"""The annotation types. `url_citation` is ignored unless the run has a Foundry tool that its dialect supports."""


def indicates_acceptance(event: Json) -> bool:
    """Returns whether `event` proves that the backend accepted the request.

    Some backends open the stream, and even announce a message, and then reject the request.
    """
    type = str(event.get("type"))
    if type == "response.output_item.added":
        return (event.get("item") or {}).get("type") != "message"
    has_ended = type in ("response.completed", "response.incomplete")
    return type.endswith((".delta", ".done")) or (has_ended and (event.get("response") or {}).get("status") != "failed")


def log_unknown_type(kind: str, type: object) -> None:
    """Warns, once per process, that an event, item, part or annotation of an unknown `type` is dropped."""
    _warn_once(kind, repr(type)[:100])


@lru_cache(maxsize=1000)
def _warn_once(kind: str, type: str) -> None:
    logger.warning("The backend sent an unknown %s, %s. The app is not shown it", kind, type)


class Translator(Protocol):
    """The state of one turn's stream, as the worker uses it.

    `ResponseStreamTranslator` implements it for a Responses stream, and `legacy/runs.py` for a legacy service's stream.
    """

    run: Run
    """The run with all changes from the stream so far, saved or not."""
    has_output: bool
    """Whether a retry is unsafe: a step has been announced, or the user's code has been called."""
    has_ended: bool
    """Whether the stream's terminal event has been translated."""
    deferred_error: BackendError | None
    """A failure with no stated cause. It is the turn's error unless a later event has a specific one."""

    def translate_event(self, event: Json) -> list[Event]:
        """Returns the run events for one upstream `event`. Raises BackendError if it reports a failure."""

    def flush_events(self) -> list[Event]:
        """Returns the events that are still buffered after the stream stopped early or `translate_event` raised."""

    def list_unfinished_entries(self) -> list[Entry]:
        """Returns the open steps and message with their partial output. Safe to call from another thread."""
