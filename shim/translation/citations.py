"""Translation of annotations: citations, and references to generated files.

`AnnotationTranslator` converts annotations to fragments and reports the generated files that must be saved first. Two
writers handle citation markers in streamed text: `UrlCitationWriter` those that the backend writes for Foundry tools,
and `SearchCitationWriter` also the `[doc1]` markers that the model writes for emulated file search.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from shim.model.events import Event
from shim.model.objects import Json, Message, Step
from shim.translation.items import Fragment, OutputItem
from shim.translation.writers import MessageWriter

CITATION_MARKER_PATTERN = re.compile(r"【\d{1,6}:\d{1,6}†[^【】\n]{0,300}】")
"""A citation marker in the format of the legacy services and Foundry tools."""


@dataclass(frozen=True)
class UrlCitation:
    """A `url_citation` annotation and the message text that it covers."""

    source: Json
    text: str
    occurrence_index: int
    """The number of earlier occurrences of `text` in the message."""
    ends_text: bool
    """Whether `text` was at the end of the message when the annotation arrived."""


@dataclass(frozen=True)
class GeneratedFileSource:
    """The location of a generated file. `key` is a data URL, or a file id in the container `container_id`."""

    key: str
    filename: str
    container_id: str | None = None


class AnnotationTranslator:
    """Translates one turn's annotations, and tracks which generated files have been saved.

    Before translating an event, the caller saves each source from `iter_unsaved_files` and records its new id in
    `saved_file_ids`.
    """

    def __init__(self, *, cites_urls: bool = False) -> None:
        self.cites_urls = cites_urls
        self.saved_file_ids: dict[str, str | None] = {}
        """The stored file's id by source key. None marks a duplicate reference to a chart."""
        self._unmatched_chart_count = 0

    def iter_unsaved_files(self, event: Json) -> Iterator[GeneratedFileSource]:
        """Yields the generated files that `event` refers to and that are not in `saved_file_ids`."""
        for item in list_finished_items(event):
            if item.get("type") == "code_interpreter_call":
                yield from self._iter_inline_images(item)
            for _, annotation in iter_annotations(item):
                yield from self._iter_cited_files(annotation)
        if event.get("type") == "response.output_text.annotation.added":
            yield from self._iter_cited_files(event.get("annotation") or {})

    def _iter_inline_images(self, call: Json) -> Iterator[GeneratedFileSource]:
        for output in call.get("outputs") or []:
            url = output.get("url") or ""
            if url.startswith("data:image/") and url not in self.saved_file_ids:
                self._unmatched_chart_count += 1
                extension = url.removeprefix("data:image/").partition(";")[0][:8]
                yield GeneratedFileSource(url, f"image.{extension}")

    def _iter_cited_files(self, annotation: Json) -> Iterator[GeneratedFileSource]:
        if annotation.get("type") != "container_file_citation" or annotation["file_id"] in self.saved_file_ids:
            return
        if self._unmatched_chart_count and _is_image(annotation) and not _covers_text(annotation):
            # A chart arrives twice: inline in the tool's output, and later as a citation with an empty range.
            self._unmatched_chart_count -= 1
            self.saved_file_ids[annotation["file_id"]] = None
        else:
            filename = PurePosixPath((annotation.get("filename") or "file").replace("\\", "/")).name
            yield GeneratedFileSource(annotation["file_id"], filename, annotation["container_id"])

    def translate_annotation(self, annotation: Json, item: OutputItem, part_start: int) -> Fragment | None:
        """Returns the fragment that `annotation` adds to the message `item`, or None."""
        if annotation.get("type") == "file_citation":
            return "citation", annotation
        if annotation.get("type") == "url_citation" and self.cites_urls:
            return "url", _parse_url_citation(annotation, item.get_text("text"), part_start)
        if annotation.get("type") != "container_file_citation":
            return None
        file_id = self.saved_file_ids.get(
            annotation["file_id"], annotation["file_id"]
        )  # Without a store, use the backend's id.
        if file_id is None:
            return None
        if not _covers_text(annotation):
            return ("late image" if _is_image(annotation) else "attachment"), file_id
        start, end = part_start + annotation["start_index"], part_start + annotation["end_index"]
        return "path", {"file_id": file_id, "text": item.get_text("text")[start:end], "start": start}


def list_finished_items(event: Json) -> list[Json]:
    """Returns the finished output items in `event`."""
    if event.get("type") == "response.output_item.done":
        return [event.get("item") or {}]
    return (event.get("response") or {}).get("output") or []


def iter_annotations(item: Json) -> Iterator[tuple[int, Json]]:
    """Yields each annotation of a message `item`, with the offset of its content part in the message's text."""
    if item.get("type") != "message":
        return
    part_start = 0
    for part in item.get("content") or []:
        for annotation in part.get("annotations") or []:
            yield part_start, annotation
        part_start += len(part.get("text") or "")


def _parse_url_citation(annotation: Json, message_text: str, part_start: int) -> UrlCitation:
    start, end = (part_start + (annotation.get(key) or 0) for key in ("start_index", "end_index"))
    source, text = {key: annotation.get(key) or "" for key in ("url", "title")}, message_text[start:end]
    return UrlCitation(source, text, message_text.count(text, 0, start), ends_text=end >= len(message_text))


def _is_image(annotation: Json) -> bool:
    return str(annotation.get("filename")).lower().endswith((".png", ".jpg", ".jpeg", ".gif", ".webp"))


def _covers_text(annotation: Json) -> bool:
    return bool((annotation.get("end_index") or 0) > (annotation.get("start_index") or 0))


def remove_citation_markers(text: Json, *, is_from_run: bool) -> str:
    """Returns the value of `text` without citation markers. A model that receives markers starts to invent them."""
    value, segments, position = text["value"], [], 0
    for annotation in text["annotations"]:
        start, end = annotation.get("start_index", 0), annotation.get("end_index", 0)
        if annotation.get("type") == "file_citation" and start >= position and value[start : start + 1] == "【":
            segments.append(value[position:start])
            position = end
    value = "".join([*segments, value[position:]])
    # With Foundry tools the model writes markers, some without an annotation. Text from the app is left unchanged.
    return CITATION_MARKER_PATTERN.sub("", value) if is_from_run else value


class UrlCitationWriter(MessageWriter):
    """A `MessageWriter` that emits a marker and its `url_citation` in one delta, as Foundry's legacy service did.

    Only a delta that is a complete marker is buffered, and only until the next fragment. One fragment can produce two
    deltas, so all deltas are passed to `emit_event` rather than returned.
    """

    def __init__(
        self, item: OutputItem, step: Step, message: Message, step_number: int, emit_event: Callable[[Event], None]
    ) -> None:
        super().__init__(item, step, message, step_number)
        self._emit_event = emit_event
        self._buffered_marker = ""

    def write(self, channel: str, value: Any) -> None:
        if channel == "url":
            self._write_url_citation(value)
            return
        self._flush_marker()
        if channel == "text" and value[0] == "【" and CITATION_MARKER_PATTERN.fullmatch(value):
            self._buffered_marker = value
        elif event := super().write(channel, value):
            self._emit_event(event)

    def flush_text(self) -> None:
        self._flush_marker()

    def _flush_marker(self) -> None:
        if marker := self._buffered_marker:
            self._buffered_marker = ""
            self._emit_event(self._write_text("text", marker))

    def _write_url_citation(self, citation: UrlCitation) -> None:
        if self._buffered_marker and (citation.ends_text or not citation.text):
            marker, self._buffered_marker = self._buffered_marker, ""
            self._emit_event(self._write_marker(marker, "url_citation", citation.source))
        elif (start := self._find_citation_offset(citation)) is not None:
            self._emit_event(
                self._add_annotation(
                    self._write_text("text", ""), "url_citation", citation.text, start, citation.source
                )
            )
        else:  # Clients replace an annotation's text, so it must not be empty.
            self._emit_event(self._write_marker(self._format_next_marker("source"), "url_citation", citation.source))

    def _find_citation_offset(self, citation: UrlCitation) -> int | None:
        """Returns the offset of the cited text, if it was emitted. File citation markers may have shifted it."""
        if not citation.text or self._part.channel != "text":
            return None
        matches = re.finditer(re.escape(citation.text), "".join(self._part.texts))
        match = next(itertools.islice(matches, citation.occurrence_index, None), None)
        return match.start() if match else None


_DOC_MARKER_PATTERN = re.compile(r"([\[【]doc ?\d{1,4}(?:[,，] ?(?:doc ?)?\d{1,4}){0,9}[\]】])", re.IGNORECASE)
_PARTIAL_DOC_MARKER_PATTERN = re.compile(r"[\[【](?:d|do|doc[\d,， doc]{0,100})?\Z", re.IGNORECASE)


class SearchCitationWriter(UrlCitationWriter):
    """A writer that also converts each `[docN]` marker to a file citation.

    Only text that may be a prefix of a marker is buffered. A marker whose number is not in `results` stays plain text.
    """

    def __init__(
        self,
        item: OutputItem,
        step: Step,
        message: Message,
        step_number: int,
        results: Mapping[int, Json],
        emit_event: Callable[[Event], None],
        *,
        supports_citations: bool,
    ) -> None:
        super().__init__(item, step, message, step_number, emit_event)
        self._results = results
        self._supports_citations = supports_citations
        self._buffered_text = ""

    def write(self, channel: str, value: Any) -> None:
        if channel != "text":
            self._flush_buffered_text()
            super().write(channel, value)
            return
        text = self._buffered_text + value
        buffer_start = (
            partial_marker.start() if (partial_marker := _PARTIAL_DOC_MARKER_PATTERN.search(text)) else len(text)
        )
        self._buffered_text = text[buffer_start:]
        for index, segment in enumerate(_DOC_MARKER_PATTERN.split(text[:buffer_start])):
            if index % 2 and (cited_results := self._find_cited_results(segment)):
                for result in cited_results if self._supports_citations else []:
                    super().write("citation", result)
            elif segment:
                super().write("text", segment)

    def flush_text(self) -> None:
        self._flush_buffered_text()
        super().flush_text()

    def _find_cited_results(self, marker: str) -> list[Json]:
        numbers = dict.fromkeys(map(int, re.findall(r"\d+", marker)))
        return [self._results[number] for number in numbers if number in self._results]

    def _flush_buffered_text(self) -> None:
        text, self._buffered_text = self._buffered_text, ""
        if text:
            super().write("text", text)
