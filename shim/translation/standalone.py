"""Presents a response that the app requested as a run, for `translate` and `dispatch`. The store is not used."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from pydantic_core import to_json

from shim.model import lifecycle
from shim.model.errors import BackendError
from shim.model.events import Change, Event, build_creation_events, build_status_event
from shim.model.objects import Clock, Entry, IdGenerator, Json, Message, Run, RunStatus, Step, ToolCall
from shim.translation.continuation import build_next_request, list_replayed_call_ids
from shim.translation.items import DELTA_EVENTS
from shim.translation.response_validation import ResponseValidator
from shim.translation.stream import ResponseStreamTranslator
from shim.translation.tool_calls import PreviousTurns

EXPIRY_SECONDS = 600
"""How long a run waits for tool outputs."""


class ContainerFile(NamedTuple):
    """A file that the backend's code interpreter generated."""

    container_id: str
    filename: str


class StandaloneRun:
    """A run that exists only in memory. It adds the events that a worker would emit before and after each turn."""

    def __init__(
        self,
        request: Json,
        clock: Clock,
        new_id: IdGenerator,
        supported_output_types: Collection[str],
        thread_id: str,
        assistant_id: str,
    ) -> None:
        self.request = request
        """The body of the current turn's request. It is empty if it is not known, and after the run has ended."""
        self.has_turn_ended = False
        self.has_own_thread = not thread_id
        """Whether the thread id was generated for this run."""
        self.entries: dict[str, Entry] = {}
        """The latest announced state of each message and step, oldest first."""
        self.files: dict[str, ContainerFile] = {}
        self._clock = clock
        self._new_id = new_id
        self._supported_output_types = supported_output_types
        self._thread_id = thread_id or new_id("thread")
        self._assistant_id = assistant_id or new_id("assistant")
        self._translator: ResponseStreamTranslator | None = None
        self._is_stored = True

    @property
    def run(self) -> Run:
        """The current state, which exists from the first event on."""
        assert self._translator
        return self._translator.run

    def estimate_size(self) -> int:
        """Returns the size in bytes of what the run retains, as JSON."""
        items = [item.data for item in self._translator.output_items] if self._translator else []
        return len(to_json([self.request, items, self.entries], serialize_unknown=True))

    def translate_event(self, event: Json) -> list[Event]:
        if self._translator is None:
            return self._start_run(event.get("response") or {}) + self.translate_event(event)
        try:
            events = self._translator.translate_event(event)
        except BackendError as error:
            return self.fail_run(error)
        if len(events) == 1 and event.get("type") in DELTA_EVENTS:  # It has changed no entry.
            return events
        self._record_files(self._translator)
        if self._translator.has_ended:
            events[-1] = self._build_last_event(self._translator)
        return self._record_events(events)

    def fail_run(self, error: BackendError) -> list[Event]:
        """Returns the events that end the run as `failed`."""
        if self._translator is None:
            return self._start_run({}) + self.fail_run(error)
        if self._translator.deferred_error and not error.is_backend_reported:
            error = self._translator.deferred_error
        return self._terminate_run("failed", error)

    def cancel_run(self) -> list[Event]:
        cancelling = self._transition_run("cancelling")
        return [cancelling, *self._terminate_run("cancelled")]

    def expire_if_due(self) -> None:
        if self.run.status == "requires_action" and self._clock() >= self.run.expires_at:
            self._terminate_run("expired")

    def submit_outputs(self, outputs: dict[str, str]) -> list[Event]:
        """Starts the next turn with `outputs`, by call id. Returns the events up to the run's `in_progress`."""
        assert self._translator
        calls = [replace(call, output=outputs[call.id]) for call in self.run.pending_calls]
        self.request = build_next_request(self.request, self._translator.output_items, calls, is_stored=self._is_stored)
        (step,) = (
            entry for entry in self.entries.values() if isinstance(entry, Step) and entry.status == "in_progress"
        )
        answered_calls = [replace(call, output=pending.output) for call, pending in zip(step.calls, calls, strict=True)]
        completed = replace(step, status="completed", ended_at=self._clock(), calls=answered_calls)
        events = self._record_events([build_status_event(completed), self._transition_run("queued")])
        return [*events, self._start_turn(self.run)]

    def _start_run(self, response: Json) -> list[Event]:
        fields = {**self.request, **{key: value for key, value in response.items() if value is not None}}
        instructions = fields.get("instructions")
        self._is_stored = False not in (self.request.get("store"), response.get("store"))
        now = self._clock()
        queued = Run(
            id=self._new_id("run"),
            thread_id=self._thread_id,
            assistant_id=self._assistant_id,
            created_at=now,
            expires_at=now + EXPIRY_SECONDS,
            model=fields.get("model") or "",
            instructions=instructions if isinstance(instructions, str) else None,
            tools=[
                _to_assistants_function(tool) for tool in fields.get("tools") or [] if tool.get("type") == "function"
            ],
            temperature=fields.get("temperature"),
            top_p=fields.get("top_p"),
            metadata=fields.get("metadata") or {},
            max_completion_tokens=fields.get("max_output_tokens"),
        )
        return [*build_creation_events(queued), self._start_turn(queued)]

    def _start_turn(self, queued: Run) -> Change:
        self.has_turn_ended = False
        self._translator = ResponseStreamTranslator(
            lifecycle.transition_run(queued, "in_progress", self._clock()),
            self._clock,
            self._new_id,
            supported_output_types=self._supported_output_types,
            validator=ResponseValidator(queued.max_completion_tokens),
            previous_turns=PreviousTurns(list(self.entries.values())),
        )
        return build_status_event(self.run)

    def _transition_run(self, status: RunStatus) -> Change:
        assert self._translator
        self._translator.run = lifecycle.transition_run(self.run, status, self._clock())
        return build_status_event(self.run)

    def _terminate_run(self, status: lifecycle.TerminationStatus, error: BackendError | None = None) -> list[Event]:
        assert self._translator
        flushed, unfinished = self._translator.flush_events(), self._translator.list_unfinished_entries()
        run_error = error.as_run_error() if error else None
        return self._record_events(
            flushed + lifecycle.terminate_run(self.run, unfinished, status, self._clock(), run_error)
        )

    def _record_events(self, events: list[Event]) -> list[Event]:
        assert self._translator
        for subject in (event.subject for event in events if isinstance(event, Change)):
            if isinstance(subject, Run):
                self._translator.run, self.has_turn_ended = subject, not lifecycle.needs_worker(subject)
                self.request = self.request if lifecycle.is_active(subject) else {}
            elif isinstance(subject, Message | Step):
                self.entries[subject.id] = subject
        return events

    def _record_files(self, translator: ResponseStreamTranslator) -> None:
        while translator.container_file_annotations:
            annotation = translator.container_file_annotations.pop(0)
            filename = annotation.get("filename") or annotation["file_id"]
            self.files[annotation["file_id"]] = ContainerFile(annotation.get("container_id") or "", filename)

    def _build_last_event(self, translator: ResponseStreamTranslator) -> Change:
        """Returns the turn's last event, with the backend's ids that the app needs for requests of its own."""
        run, container_ids = translator.run, [file.container_id for file in self.files.values()]
        ids = {"response_id": translator.response_id, "container_id": container_ids[-1] if container_ids else None}
        metadata = run.metadata | {key: id for key, id in ids.items() if id}
        expires_at = self._clock() + EXPIRY_SECONDS
        calls = self._assign_call_ids(run.pending_calls)
        return build_status_event(replace(run, metadata=metadata, pending_calls=calls, expires_at=expires_at))

    def _assign_call_ids(self, calls: list[ToolCall]) -> list[ToolCall]:
        """Returns `calls` with the backend's ids, except where one would occur twice in the next request."""
        used_ids = list_replayed_call_ids(self.request)
        assigned = []
        for call in calls:
            backend_id = str(call.backend_item.fields.get("call_id", call.id)) if call.backend_item else call.id
            assigned.append(replace(call, id=self._new_id("call") if backend_id in used_ids else backend_id))
            used_ids.add(backend_id)
        return assigned


def _to_assistants_function(tool: Json) -> Json:
    keys = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {key: tool[key] for key in keys if tool.get(key) is not None}}
