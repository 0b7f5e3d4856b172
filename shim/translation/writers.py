"""Writers that build steps and messages from the fragments of output items, and return the run events.

There is one writer class for a message, one for a hosted call, and one for all function calls of a turn.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shim.model.content import build_code_attachment, build_text_part
from shim.model.events import ArgumentsDelta, CallProgress, Event, ImageDelta, TextDelta, build_status_event
from shim.model.objects import BackendItem, Entry, Json, Message, RunError, Step, ToolCall, Usage
from shim.translation.items import OutputItem
from shim.translation.tool_calls import CODE_INTERPRETER, CodeArgumentParser, add_call_results, to_app_arguments


@dataclass(slots=True)
class _ContentPart:
    """One content part of a message that is being written."""

    channel: str
    texts: list[str] = field(default_factory=list)
    annotations: list[Json] = field(default_factory=list)

    def to_json(self) -> Json:
        text = "".join(self.texts)
        if self.channel == "image":
            return {"type": "image_file", "image_file": {"file_id": text}}
        if self.channel == "refusal":
            return {"type": "refusal", "refusal": text}
        return {"type": "text", "text": {"value": text, "annotations": list(self.annotations)}}


class MessageWriter:
    """The writer of one message and its step.

    Adjacent text parts are joined, because clients read only `content[0]`. Offsets count code points.
    """

    def __init__(self, item: OutputItem, step: Step, message: Message, step_number: int) -> None:
        self.item = item
        self.step = step
        self._message = message
        self._step_number = step_number
        self._parts: list[_ContentPart] = []
        self._part = _ContentPart("")
        self._chart_count = sum(channel == "image" for channel, _ in item.fragments)
        self._deferred_image_ids: list[str] = []
        self._attached_file_ids: dict[str, None] = {}

    def write(self, channel: str, value: Any) -> Event | None:
        """Adds one fragment to the message, and returns its delta event, if any."""
        if channel == "text" or channel == "refusal":
            return self._write_text(channel, value)
        if channel == "citation":
            return self._write_file_citation(value)
        if channel == "image":
            return self._write_chart(value)
        if channel == "path":
            return self._annotate_file_path(value)
        if channel == "attachment":
            self._attached_file_ids[value] = None
        else:  # Deferred, because the SDK treats a new part as the end of the preceding text.
            self._deferred_image_ids.append(value)
        return None

    def _open_part(self, channel: str) -> _ContentPart:
        self._part = _ContentPart(channel)
        self._parts.append(self._part)
        return self._part

    def _add_image(self, file_id: str) -> int:
        """Appends an image part and returns its index."""
        self._open_part("image").texts.append(file_id)
        return len(self._parts) - 1

    def _write_chart(self, file_id: str) -> ImageDelta | None:
        """Adds one of the charts at the start of the message. They share one delta, which also opens the text part.

        The SDK reports an image after the next part's first delta, so that delta's text must be empty. Apps attach a
        chart to the current text part, so that part must already exist.
        """
        self._add_image(file_id)
        if len(self._parts) < self._chart_count:
            return None
        file_ids = [part.texts[0] for part in self._parts]
        self._open_part("text")
        return ImageDelta(self._message.id, 0, file_ids, opens_text=True)

    def _write_text(self, channel: str, text: str) -> TextDelta:
        opens_part = channel != self._part.channel
        if opens_part:
            self._open_part(channel)
        self._part.texts.append(text)
        return TextDelta(self._message.id, len(self._parts) - 1, text, opens_part, channel == "refusal")

    def _write_file_citation(self, citation: Json) -> TextDelta:
        """Writes a citation marker. Responses has only an offset, but Assistants clients replace a marker."""
        marker = self._format_next_marker(citation.get("filename") or "source")
        return self._write_marker(marker, "file_citation", {"file_id": citation["file_id"]})

    def _format_next_marker(self, label: str) -> str:
        annotation_count = sum(len(part.annotations) for part in self._parts)
        return f"【{self._step_number}:{annotation_count}†{label}】"

    def _write_marker(self, marker: str, type: str, source: Json) -> TextDelta:
        delta = self._write_text("text", marker)
        start = sum(map(len, self._part.texts)) - len(marker)
        return self._add_annotation(delta, type, marker, start, source)

    def _annotate_file_path(self, path: Json) -> TextDelta | None:
        """Annotates the link to a generated file, which is already in the text."""
        self._attached_file_ids[path["file_id"]] = None
        # Inserted markers can only have increased the path's offset.
        start = "".join(self._part.texts).find(path["text"], path["start"])
        if start < 0 or not path["text"] or self._part.channel != "text":
            return None
        return self._add_annotation(
            self._write_text("text", ""), "file_path", path["text"], start, {"file_id": path["file_id"]}
        )

    def _add_annotation(self, delta: TextDelta, type: str, text: str, start: int, source: Json) -> TextDelta:
        annotation = {"type": type, "text": text, "start_index": start, "end_index": start + len(text)}
        annotation[type] = source
        delta.annotation = {"index": len(self._part.annotations), **annotation}
        self._part.annotations.append(annotation)
        return delta

    def flush_text(self) -> None:
        """Emits text that was buffered as a possible citation marker. Only subclasses buffer text."""

    def finish_item(self) -> list[Event]:
        self.flush_text()
        return [
            ImageDelta(self._message.id, self._add_image(file_id), [file_id]) for file_id in self._deferred_image_ids
        ]

    def list_unfinished_entries(self) -> list[Entry]:
        return [self.step, self._build_message()]

    def _build_message(self) -> Message:
        content = [part.to_json() for part in self._parts]
        return replace(
            self._message, content=content, attachments=list(map(build_code_attachment, list(self._attached_file_ids)))
        )

    def close(self, now: float, backend_item: BackendItem, usage: Usage, incomplete_reason: str | None) -> list[Event]:
        partial_message = self._build_message()
        message = replace(
            partial_message,
            content=partial_message.content or [build_text_part("")],
            status="incomplete" if incomplete_reason else "completed",
            incomplete_reason=incomplete_reason,
            ended_at=now,
            backend_item=backend_item,
        )
        return [
            build_status_event(message),
            build_status_event(replace(self.step, status="completed", ended_at=now, usage=usage)),
        ]


TRUNCATED_CALL_ERROR = RunError("server_error", "The model's output ended in the middle of a tool call.")


class HostedCallWriter:
    """The writer of one call that the backend executes, which has a separate step."""

    def __init__(self, item: OutputItem, step: Step, call: ToolCall, saved_files: Mapping[str, str | None]) -> None:
        self._saved_files = saved_files
        self.item = item
        self.step = step
        self.call = call

    def write(self, channel: str, text: str) -> Event:
        return ArgumentsDelta(self.step.id, 0, self.call, text)

    def finish_item(self) -> list[Event]:
        self.call = add_call_results(self.call, self.item.data, self._saved_files)
        return [CallProgress(self.step.id, 0, self.call, stage) for stage in ("arguments done", "output")]

    def list_unfinished_entries(self) -> list[Entry]:
        return [self._build_step()]

    def _build_step(self, backend_item: BackendItem | None = None) -> Step:
        return replace(
            self.step, calls=[replace(self.call, arguments=_get_arguments(self.item), backend_item=backend_item)]
        )

    def close(self, now: float, backend_item: BackendItem, usage: Usage, incomplete_reason: str | None) -> list[Event]:
        step = replace(self._build_step(backend_item), status="completed", ended_at=now, usage=usage)
        if incomplete_reason and self.item.data.get("status") != "completed":
            step = replace(step, status="failed", error=TRUNCATED_CALL_ERROR)
        return [build_status_event(step)]


class FunctionCallsWriter:
    """The writer of the single step that contains all function calls of a turn."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.calls: list[tuple[OutputItem, ToolCall]] = []
        self._code_parser: CodeArgumentParser | None = None
        """The parser of the open call's arguments, if it is a call of the emulated code interpreter."""

    def open_call(self, item: OutputItem, call: ToolCall) -> Event:
        self.calls.append((item, call))
        self._code_parser = CodeArgumentParser() if call.type == CODE_INTERPRETER else None
        return CallProgress(self.step.id, len(self.calls) - 1, call, "opened")

    def write(self, channel: str, text: str) -> Event | None:
        if self._code_parser and not (text := self._code_parser.parse_chunk(text)):
            return None
        return ArgumentsDelta(self.step.id, len(self.calls) - 1, self.calls[-1][1], text)

    def finish_item(self) -> list[Event]:
        if self._code_parser is None:
            return []
        return [CallProgress(self.step.id, len(self.calls) - 1, self.calls[-1][1], "arguments done")]

    def list_raw_arguments(self) -> list[str]:
        return [_get_arguments(item) for item, _ in self.calls]

    def build_step(
        self, build_backend_item: Callable[[OutputItem], BackendItem | None] = lambda item: None, **changes: Any
    ) -> Step:
        calls = [
            replace(
                call, arguments=to_app_arguments(call.type, _get_arguments(item)), backend_item=build_backend_item(item)
            )
            for item, call in self.calls
        ]
        return replace(self.step, calls=calls, **changes)


def _get_arguments(item: OutputItem) -> str:
    """Returns the final arguments of a finished `item`, or else its deltas so far."""
    return (item.done and item.get_final_texts()["arguments"]) or item.get_text("arguments")
