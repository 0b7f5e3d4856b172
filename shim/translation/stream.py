"""Translation of one turn's Responses stream into run events.

Design:

- A response is a list of output items: messages, function calls, hosted calls and hidden items such as reasoning.
  `OutputItemIndex` maps each event to its item. Each item stores its deltas as `fragments`.
- A backend may interleave items, but the SDK's event handler tracks one at a time. So one item is current, and its
  fragments go directly to its writer, which creates the run events. Later items are queued in order, and their buffered
  fragments are written when the current item is done.
- Each message and hosted call has a separate step. All function calls share one step, which stays open until their
  outputs are submitted.
- A call of a Foundry tool is two items. The second, its output, is merged into the first, which completes it.
- A message is announced at its first text, since it may be hidden commentary. It is closed by the next item or by the
  terminal event, because only that event has the usage and reports whether the output was truncated.

Invariants:

1. Each delta of the current item immediately becomes one delta event.
2. Every announced step or message is closed by the terminal event or returned by `list_unfinished_entries`.
3. A truncated call never reaches `requires_action`, and a completed run always has a message.
4. There is no I/O. The clock and the id generator are injected.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from shim.model.content import get_file_search_options
from shim.model.errors import BackendError
from shim.model.events import CallProgress, Change, Event, build_creation_events, build_status_event
from shim.model.lifecycle import transition_run
from shim.model.objects import BackendItem, Clock, Entry, IdGenerator, Json, Message, Run, Step, ToolCall, Usage
from shim.translation.citations import AnnotationTranslator, SearchCitationWriter, UrlCitationWriter, iter_annotations
from shim.translation.foundry_tools import (
    FOUNDRY_CALL_TYPES,
    FOUNDRY_OUTPUT_ITEM_TYPES,
    FOUNDRY_TOOLS,
    SIDE_EFFECT_ITEM_TYPES,
)
from shim.translation.items import (
    DELTA_EVENTS,
    HIDDEN_ITEM_TYPES,
    IGNORED_EVENTS,
    KNOWN_ANNOTATION_TYPES,
    KNOWN_PART_TYPES,
    TEXT_DONE_EVENTS,
    OutputItem,
    OutputItemIndex,
    log_unknown_type,
)
from shim.translation.response_validation import ResponseValidator
from shim.translation.tool_calls import HOSTED_CALL_TYPES, PreviousTurns, get_function_options, list_chart_ids
from shim.translation.truncation import compute_token_ratio
from shim.translation.writers import TRUNCATED_CALL_ERROR, FunctionCallsWriter, HostedCallWriter, MessageWriter

_TOKEN_LIMIT_REASON = "max_output_tokens"
_INCOMPLETE_REASONS = {_TOKEN_LIMIT_REASON: "max_tokens", "content_filter": "content_filter"}
_NO_PREVIOUS_TURNS = PreviousTurns()
_CALL_TYPES = HOSTED_CALL_TYPES | FOUNDRY_CALL_TYPES
_KNOWN_ITEM_TYPES = {"message", "function_call", *_CALL_TYPES, *FOUNDRY_OUTPUT_ITEM_TYPES, *HIDDEN_ITEM_TYPES}


class ResponseStreamTranslator:
    """The `Translator` for a Responses stream: the state of one response, up to its terminal event."""

    def __init__(
        self,
        run: Run,
        clock: Clock,
        new_id: IdGenerator,
        *,
        supported_output_types: Collection[str],
        validator: ResponseValidator,
        backend_model_key: str = "",
        previous_turns: PreviousTurns = _NO_PREVIOUS_TURNS,
        local_functions: Mapping[str, str] | None = None,
    ) -> None:
        """Creates the translator for the next turn of `run`.

        `supported_output_types` is what the dialect can render: hosted call types, and "annotations".
        `backend_model_key` is stored in each `BackendItem`. `local_functions` maps function names to local tool types.
        """
        self.run = run
        self.has_output = False
        self.has_ended = False
        self.deferred_error: BackendError | None = None
        self.response_id: str | None = None
        self.container_file_annotations: list[Json] = []
        """The annotations that name a file in a code interpreter's container. The reader may remove them."""
        self.local_call_step: Step | None = None
        """The step of the turn's calls, if the turn has ended and at least one of them is of a local tool."""
        cites_urls = any(tool["type"] in FOUNDRY_TOOLS and tool["type"] in supported_output_types for tool in run.tools)
        self.annotator = (
            AnnotationTranslator(cites_urls=cites_urls) if "annotations" in supported_output_types else None
        )

        self._clock = clock
        self._new_id = new_id
        self._visible_item_types = {
            "message",
            "function_call",
            *(item for item, tool in _CALL_TYPES.items() if tool in supported_output_types),
        }
        self._backend_model_key = backend_model_key
        self._validator = validator
        self._used_call_ids = set(previous_turns.list_call_ids())
        self._search_results = previous_turns.get_search_results()
        self._local_functions = local_functions or {}

        self._output = OutputItemIndex()
        self._events: list[Event] = []
        self._queued_items: deque[OutputItem] = deque()
        self._current_item: OutputItem | None = None
        """The item whose deltas `_writer` is emitting."""
        self._writer: MessageWriter | HostedCallWriter | FunctionCallsWriter
        self._open_writer: MessageWriter | HostedCallWriter | None = None
        """The writer of the message or hosted call that is announced and not yet closed."""
        self._calls_writer: FunctionCallsWriter | None = None
        self._step_count = len(previous_turns.entries)
        self._token_ratio: float | None = None
        self._pending_chart_ids = previous_turns.list_pending_chart_ids() if self.annotator else []
        """The file ids of code interpreter images that are not yet in a message."""

    @property
    def output_items(self) -> list[OutputItem]:
        return self._output.items

    def translate_event(self, event: Json) -> list[Event]:
        type = str(event.get("type") or "")
        if text_kind := DELTA_EVENTS.get(type):
            if text := event.get("delta"):
                self._append_fragment(
                    self._output.resolve_delta_item(event, text_kind.item_type), text_kind.channel, text
                )
        elif text_kind := TEXT_DONE_EVENTS.get(type):
            if not self._output.is_ambiguous(event, text_kind.item_type):  # The item's `done` event repeats the text.
                item = self._output.resolve_delta_item(event, text_kind.item_type)
                self._append_missing_text(item, text_kind.channel, event.get(text_kind.done_field) or "")
        elif handler := EVENT_HANDLERS.get(type):
            handler(self, event)
        elif not type and event.get("error"):
            self._handle_error(event)
        elif type not in IGNORED_EVENTS:
            log_unknown_type("event", type)
        events, self._events = self._events, []
        return events

    def flush_events(self) -> list[Event]:
        if isinstance(self._open_writer, MessageWriter):
            self._open_writer.flush_text()
        else:
            self._close_completed_call()
        events, self._events = self._events, []
        return events

    def list_unfinished_entries(self) -> list[Entry]:
        calls, open_writer = (
            self._calls_writer,
            self._open_writer,
        )  # Read once: another thread may be in `translate_event`.
        entries: list[Entry] = [calls.build_step()] if calls else []
        return entries + open_writer.list_unfinished_entries() if open_writer else entries

    # Handlers in `EVENT_HANDLERS`

    def _handle_item_added(self, event: Json) -> None:
        data = event.get("item") or {}
        # OGX streams the arguments of a hosted call as those of a function call, before it announces the item.
        if (mistyped_item := self._output.remove_mistyped_item(data)) and mistyped_item in self._queued_items:
            self._queued_items.remove(mistyped_item)
        item = self._output.add_item(event.get("output_index"), data)
        _log_unknown_contents(item)
        if item.type in SIDE_EFFECT_ITEM_TYPES:  # The call must not be repeated, even if the dialect hides it.
            self.has_output = True
        if self._open_writer and self._open_writer.item.done:
            self._close_open_writer()
        if item.type != "message":
            self._enqueue_item(item)
        if item.type == "code_interpreter_call":  # Model Studio sends the complete code in this event.
            self._append_missing_text(item, "arguments", item.data.get("code") or "")

    def _handle_part_added(self, event: Json) -> None:
        part = event.get("part") or {}
        _log_if_unknown_part(part)
        if part.get("type") == "output_text":
            item = self._output.resolve_delta_item(event, "message")
            item.part_start = len(item.get_text("text"))

    def _handle_annotation(self, event: Json) -> None:
        item = self._output.resolve_delta_item(event, "message")
        self._add_annotation(item, item.part_start, event.get("annotation") or {})

    def _handle_item_done(self, event: Json) -> None:
        data = event.get("item") or {}
        self._finish_item(self._output.resolve_done_item(event.get("output_index"), data), data)
        if self._open_writer and self._open_writer.item.type in SIDE_EFFECT_ITEM_TYPES:
            self._close_completed_call()  # Close immediately, so that the call is saved even if the process crashes.

    def _handle_terminal_event(self, event: Json) -> None:
        self._finish_response(event["type"].removeprefix("response."), event.get("response") or {})

    def _handle_error(self, event: Json) -> None:
        raise BackendError.from_body(event)

    # Items and their text

    def _finish_item(self, item: OutputItem, data: Json) -> None:
        item.data = {**item.data, **{key: value for key, value in data.items() if value is not None}}
        if item.done:
            return
        _log_unknown_contents(item)
        for channel, text in item.get_final_texts().items():
            self._append_missing_text(item, channel, text)
        if item.type in FOUNDRY_CALL_TYPES and item.type in self._visible_item_types and "output" not in item.data:
            self._enqueue_item(item)
            return
        if item.type in FOUNDRY_OUTPUT_ITEM_TYPES and item.type.removesuffix("_output") in self._visible_item_types:
            self._merge_into_call(item)
        for part_start, annotation in list(iter_annotations(item.data))[item.annotation_count :]:
            self._add_annotation(item, part_start, annotation)
        if item.type == "function_call" and not item.fragments and data.get("status") != "incomplete":
            self._append_fragment(item, "arguments", "{}")  # Consumers parse the arguments as JSON.
        item.done = True
        if item is self._current_item:
            self._events += self._writer.finish_item()
        if item.type != "message":
            self._enqueue_item(item)
        self._advance_queue()

    def _merge_into_call(self, output: OutputItem) -> None:
        output.is_visible = True  # It is visible as part of its call, so it must not also be stored as a hidden item.
        for call in self._output.list_calls_without_output():
            if call.data.get("call_id") == output.data.get("call_id"):
                has_failed = "failed" in (call.data.get("status"), output.data.get("status"))
                status = "failed" if has_failed else output.data.get("status")
                self._finish_item(call, {"output": output.data.get("output") or "", "status": status})
                return

    def _finish_calls_without_output(self) -> None:
        """Finishes the calls whose output item has not arrived, so that they do not block the queue."""
        for call in self._output.list_calls_without_output():
            self._finish_item(
                call, {"output": "", "status": "failed" if call.data.get("status") == "failed" else "incomplete"}
            )

    def _append_missing_text(self, item: OutputItem, channel: str, full_text: str) -> None:
        """Appends the suffix of `full_text` that was not streamed. Some backends send text only in a `done` event."""
        streamed = item.get_text(channel)
        if len(full_text) > len(streamed) and full_text.startswith(streamed):
            self._append_fragment(item, channel, full_text[len(streamed) :])

    def _add_annotation(self, item: OutputItem, part_start: int, annotation: Json) -> None:
        item.annotation_count += 1
        if str(annotation.get("type")) not in KNOWN_ANNOTATION_TYPES:
            log_unknown_type("annotation", annotation.get("type"))
        elif annotation["type"] == "container_file_citation":
            self.container_file_annotations.append(annotation)
        if self.annotator and (fragment := self.annotator.translate_annotation(annotation, item, part_start)):
            self._append_fragment(item, *fragment)

    def _append_fragment(self, item: OutputItem, channel: str, value: Any) -> None:
        item.fragments.append((channel, value))
        if item is self._current_item:
            if event := self._writer.write(channel, value):
                self._events.append(event)
        elif item.data.get("phase") != "commentary":
            self._enqueue_item(item)

    # The item queue

    def _enqueue_item(self, item: OutputItem) -> None:
        """Queues `item` for output, if the dialect supports its type."""
        if not item.is_visible and item.type in self._visible_item_types:
            item.is_visible = True
            self._queued_items.append(item)
            if item.type == "message":
                self._finish_calls_without_output()
        self._advance_queue()

    def _advance_queue(self) -> None:
        """Makes the next queued item current, and repeats while the current item is done."""
        while self._queued_items and (self._current_item is None or self._current_item.done):
            item = self._queued_items[0]
            if item.type == "function_call" and not item.data.get("name"):
                return  # The call cannot be announced until its name arrives.
            self._close_open_writer()
            if item.type == "function_call":
                self._writer = self._open_function_call(item)
            elif item.type == "message":
                self._writer = self._open_message(item)
            else:
                self._writer = self._open_hosted_call(item)
            self._current_item = self._queued_items.popleft()
            self._events += filter(None, [self._writer.write(*fragment) for fragment in item.fragments])
            if item.done:
                self._events += self._writer.finish_item()

    def _open_step(self, message_id: str | None = None) -> Step:
        run = self.run
        step = Step(
            id=self._new_id("step"),
            thread_id=run.thread_id,
            run_id=run.id,
            assistant_id=run.assistant_id,
            created_at=self._clock(),
            expires_at=run.expires_at,
            message_id=message_id,
            streams_search_text=run.streams_search_text,
        )
        self.has_output = True
        self.run = replace(run, first_output_at=run.first_output_at or step.created_at)
        self._step_count += 1
        self._events += build_creation_events(step)
        return step

    def _open_message(self, item: OutputItem) -> MessageWriter:
        message_id = self._new_id("message")
        step = self._open_step(message_id)
        message = Message(
            id=message_id,
            thread_id=step.thread_id,
            run_id=step.run_id,
            assistant_id=step.assistant_id,
            created_at=step.created_at,
            role="assistant",
            status="in_progress",
            content=[],
        )
        self._events += build_creation_events(message)
        # As in the legacy service, a chart is the first part of the message after the call that generated it.
        item.fragments[:0] = [("image", file_id) for file_id in self._pending_chart_ids]
        self._pending_chart_ids = []
        writer_args = item, step, message, self._step_count
        if self._search_results:
            self._open_writer = SearchCitationWriter(
                *writer_args, self._search_results, self._emit_event, supports_citations=bool(self.annotator)
            )
        elif self.annotator and self.annotator.cites_urls:
            self._open_writer = UrlCitationWriter(*writer_args, self._emit_event)
        else:
            self._open_writer = MessageWriter(*writer_args)
        return self._open_writer

    def _emit_event(self, event: Event) -> None:
        self._events.append(event)

    def _open_hosted_call(self, item: OutputItem) -> HostedCallWriter:
        call = self._create_call(self._new_id("call"), _CALL_TYPES[item.type])
        if item.type in FOUNDRY_CALL_TYPES:
            call = replace(call, options=get_function_options(item.data))
        self._open_writer = HostedCallWriter(
            item, self._open_step(), call, self.annotator.saved_file_ids if self.annotator else {}
        )
        self._events.append(CallProgress(self._open_writer.step.id, 0, self._open_writer.call, "opened"))
        return self._open_writer

    def _open_function_call(self, item: OutputItem) -> FunctionCallsWriter:
        name = item.data["name"]
        self._validator.check_call(name)
        self._calls_writer = self._calls_writer or FunctionCallsWriter(self._open_step())
        call_id = item.data.get("call_id")
        if not call_id or call_id in self._used_call_ids:  # Bedrock counts from call_0 in every response.
            call_id = self._new_id("call")
        self._used_call_ids.add(call_id)
        call = self._create_call(call_id, self._local_functions.get(name, "function"), name)
        self._events.append(self._calls_writer.open_call(item, call))
        return self._calls_writer

    def _create_call(self, id: str, type: str, name: str = "") -> ToolCall:
        return ToolCall(
            id=id, type=type, name=name, options=get_file_search_options(self.run) if type == "file_search" else {}
        )

    def _close_open_writer(self, usage: Usage | None = None, incomplete_reason: str | None = None) -> None:
        if writer := self._open_writer:
            self._open_writer = self._current_item = None
            self._pending_chart_ids += _list_writer_chart_ids(writer)
            self._events += writer.close(
                self._clock(), self._build_backend_item(writer.item), usage or Usage(), incomplete_reason
            )

    def _close_completed_call(self) -> None:
        """Closes the open hosted call if the backend has completed it, so that later runs have it in their history."""
        if (
            self._open_writer
            and self._open_writer.item.done
            and self._open_writer.item.data.get("status") == "completed"
        ):
            self._close_open_writer()

    def _build_backend_item(self, item: OutputItem) -> BackendItem:
        return self._output.build_backend_item(item, self._backend_model_key, self._token_ratio)

    # The terminal event

    def _finish_response(self, status: str, response: Json) -> None:
        usage = _parse_usage(response.get("usage") or {})
        self.run = replace(self.run, usage=self.run.usage + usage)
        self.response_id = response.get("id")
        if status == "failed" or response.get("status") == "failed":
            if response.get("error"):
                raise BackendError.from_body(response)
            self.deferred_error = BackendError.from_body({})  # Azure sends the cause in a later `error` event.
            return
        self._merge_final_output(response.get("output") or [])
        # A hosted call's results also count as input tokens, which would distort the ratio.
        if not any(item.type in _CALL_TYPES for item in self._output.items):
            self._token_ratio = compute_token_ratio(self._validator.estimated_input_tokens, usage)
        self._validator.check_input(usage)
        if not (stop_reason := self._find_stop_reason(status, response, usage)):
            self._validator.check_output(self._output.items, usage)
        has_message = any(item.is_visible and item.type == "message" for item in self._output.items)
        if not (stop_reason or self._calls_writer or has_message):
            self._emit_fallback_message()
        elif not (stop_reason or self._calls_writer) and self._pending_chart_ids + _list_writer_chart_ids(
            self._open_writer
        ):
            self._enqueue_finished_item(
                self._output.add_item(None, {"type": "message"})
            )  # A message for the remaining charts.

        reason = _INCOMPLETE_REASONS.get(stop_reason, "run_failed") if stop_reason else None
        has_partial_message = isinstance(self._open_writer, MessageWriter) and not self._calls_writer
        self._close_open_writer(None if self._calls_writer else usage, reason)  # The turn's last step gets the usage.
        if stop_reason and stop_reason != _TOKEN_LIMIT_REASON:
            raise BackendError(f"The backend ended its response early: {stop_reason}.", code=stop_reason)
        self._end_run(usage, is_truncated=stop_reason is not None, has_partial_message=has_partial_message)

    def _end_run(self, usage: Usage, *, is_truncated: bool, has_partial_message: bool) -> None:
        """Transitions the run to the status that the response implies. With local calls it stays `in_progress`."""
        self.has_ended = True
        now = self._clock()
        step = self._calls_writer and self._calls_writer.build_step(self._build_backend_item, usage=usage)
        if is_truncated:
            if step:
                self._events.append(
                    build_status_event(replace(step, status="failed", error=TRUNCATED_CALL_ERROR, ended_at=now))
                )
            limit = "max_completion_tokens"
            self.run = transition_run(
                self.run, "incomplete", now, incomplete_reason=limit, has_partial_message=has_partial_message
            )
        elif step:
            self._events.append(Change(step, None))
            if any(call.is_local for call in step.calls):
                self.local_call_step = step
                return
            self.run = transition_run(self.run, "requires_action", now, pending_calls=step.calls)
        else:
            self.run = transition_run(self.run, "completed", now)
        self._events.append(build_status_event(self.run))

    def _merge_final_output(self, output: list[Json]) -> None:
        """Finishes every item, using the terminal event's `output` for data that was not streamed."""
        for item, data in self._output.match_final_output(output):
            if not item.done:
                self._finish_item(item, data)
            elif data.get("call_id"):  # vLLM assigns a new `call_id` here, and expects it in the next request.
                item.data = {**item.data, "call_id": data["call_id"]}
        self._finish_calls_without_output()
        for item in self._output.items:
            if item.is_visible and not item.done:
                self._finish_item(item, {})
        if self._queued_items:
            raise BackendError("The backend sent a function call with no name.", reason="malformed_answer")

    def _find_stop_reason(self, status: str, response: Json, usage: Usage) -> str | None:
        """Returns the reason why the output is incomplete, or None if it is complete."""
        if "incomplete" in (status, response.get("status")):
            reason = str((response.get("incomplete_details") or {}).get("reason") or _TOKEN_LIMIT_REASON)
            return _TOKEN_LIMIT_REASON if reason in ("length", "max_tokens") else reason
        if self._validator.has_reached_limit(usage):
            return _TOKEN_LIMIT_REASON
        if self._calls_writer and any(map(_is_truncated_json, self._calls_writer.list_raw_arguments())):
            return _TOKEN_LIMIT_REASON
        return None

    def _emit_fallback_message(self) -> None:
        """Emits the last commentary, or an empty message. Clients read the newest message as the run's result."""
        commentary = [item for item in self._output.items if item.type == "message" and item.fragments]
        self._enqueue_finished_item(commentary[-1] if commentary else self._output.add_item(None, {"type": "message"}))

    def _enqueue_finished_item(self, item: OutputItem) -> None:
        item.done = True
        self._enqueue_item(item)


EVENT_HANDLERS: dict[str, Callable[[ResponseStreamTranslator, Json], None]] = {
    "response.output_item.added": ResponseStreamTranslator._handle_item_added,
    "response.content_part.added": ResponseStreamTranslator._handle_part_added,
    "response.output_text.annotation.added": ResponseStreamTranslator._handle_annotation,
    "response.output_item.done": ResponseStreamTranslator._handle_item_done,
    "response.completed": ResponseStreamTranslator._handle_terminal_event,
    "response.incomplete": ResponseStreamTranslator._handle_terminal_event,
    "response.failed": ResponseStreamTranslator._handle_terminal_event,
    "error": ResponseStreamTranslator._handle_error,
}


def _list_writer_chart_ids(writer: MessageWriter | HostedCallWriter | None) -> list[str]:
    return list_chart_ids(writer.call) if isinstance(writer, HostedCallWriter) else []


def _log_unknown_contents(item: OutputItem) -> None:
    if item.type not in _KNOWN_ITEM_TYPES:
        log_unknown_type("output item", item.type)
    elif item.type == "message":
        for part in item.data.get("content") or []:
            _log_if_unknown_part(part)


def _log_if_unknown_part(part: Json) -> None:
    if str(part.get("type")) not in KNOWN_PART_TYPES:
        log_unknown_type("content part", part.get("type"))


def _is_truncated_json(arguments: str) -> bool:
    try:
        from_json(arguments)
    except ValueError as error:
        # Other malformed arguments are the model's error, which the legacy service passed to the app.
        return str(error).startswith("EOF")
    return False


def _parse_usage(usage: Json) -> Usage:
    return Usage(
        usage.get("input_tokens") or 0,
        usage.get("output_tokens") or 0,
        (usage.get("input_tokens_details") or {}).get("cached_tokens") or 0,
        (usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0,
    )
