"""One turn of a stored run on a legacy service: the request, and the translation of the service's event stream."""

import itertools
import time
from dataclasses import replace
from typing import Any, NamedTuple

from shim.backends.endpoints import build_path
from shim.engine import key_accounts
from shim.engine.context import CallContext, LegacyTurnContext, TurnResult
from shim.engine.runner.persistence import log_run_problem
from shim.legacy import assistants, files, run_parsing, serialization
from shim.legacy.client import LegacyClient
from shim.legacy.sync import RemoteThreadSync
from shim.model import lifecycle
from shim.model.content import build_text_part, list_generated_file_ids
from shim.model.errors import BackendError
from shim.model.events import Change, Event, RawEvent, build_creation_events, build_status_event
from shim.model.objects import BackendItem, Clock, Entry, IdGenerator, Json, Message, Run, Step, Thread, ToolCall
from shim.translation.items import IGNORED_EVENTS, log_unknown_type

_MAX_ATTEMPTS = 24
"""More than the ids that a rejection can name: a proxy assistant, a vector store and 20 files."""
_EVENT_SUFFIXES = {
    "thread.run": {"created", *lifecycle.TRANSITIONS},
    "thread.run.step": {"created", "in_progress", "delta", "completed", "failed", "cancelled", "expired"},
    "thread.message": {"created", "in_progress", "delta", "completed", "incomplete"},
}


class LegacyStreamTranslator:
    """The `Translator` for a legacy service's stream.

    Steps and messages retain their remote ids, so their deltas are forwarded unchanged. The run has a local id, so its
    events are recreated.
    """

    def __init__(self, run: Run, remote_thread_id: str, clock: Clock, generate_id: IdGenerator) -> None:
        self.run = run
        self.has_output = self.has_ended = False
        self.deferred_error: BackendError | None = None
        self.messages_with_files: list[Message] = []
        """The finished messages that contain generated files."""
        self._remote_thread_id = remote_thread_id
        self._clock = clock
        self._generate_id = generate_id
        self._open_entries: dict[str, Entry] = {}
        self._texts: dict[str, list[str]] = {}

    def translate_event(self, event: Json) -> list[Event]:
        name, data = str(event.get("type")), event.get("data") or {}
        prefix, _, suffix = name.rpartition(".")
        if name == "error":
            raise BackendError.from_body(event)
        if suffix not in _EVENT_SUFFIXES.get(prefix, ()):
            if name != "thread.created" and name not in IGNORED_EVENTS:
                log_unknown_type("event", name)
            return []
        if suffix == "delta":
            for part in data["delta"].get("content") or []:
                self._texts.setdefault(data["id"], []).append((part.get("text") or {}).get("value") or "")
            return [RawEvent(name, data)]
        if prefix == "thread.run":
            return self._translate_run_event(suffix, data)
        if suffix == "in_progress":
            return []  # `_open_entry` has published it.
        if suffix != "created" and self._open_entries.pop(data["id"], None) is None:
            return []  # The step that was waiting for tool outputs, whose completion shim has published.
        entry = self._parse_message(data) if prefix == "thread.message" else self._parse_step(data)
        # The status comes from the event's name, because DashScope's completed steps can still have `in_progress`.
        if suffix == "created":
            return self._open_entry(replace(entry, status="in_progress"))
        if isinstance(entry, Message) and list_generated_file_ids(entry):
            self.messages_with_files.append(entry)
        return [self._close_entry(entry, suffix)]

    def flush_events(self) -> list[Event]:
        return []

    def list_unfinished_entries(self) -> list[Entry]:
        return [self._add_partial_text(entry) for entry in self._open_entries.copy().values()]

    def _terminate_run(self, status: lifecycle.TerminationStatus) -> list[Event]:
        """Returns the events that end the run with the remote run's `status`."""
        events: list[Event] = []
        if status == "cancelled":
            self.run = lifecycle.transition_run(self.run, "cancelling", self._clock())
            events.append(build_status_event(self.run))
        self.has_ended = True
        return events + lifecycle.terminate_run(self.run, self.list_unfinished_entries(), status, self._clock())

    def _add_partial_text(self, entry: Entry) -> Entry:
        if isinstance(entry, Step):
            return entry
        return replace(entry, content=[build_text_part("".join(self._texts.get(entry.id, [])))])

    def _open_entry(self, entry: Entry) -> list[Event]:
        self.has_output = True
        self.run = replace(self.run, first_output_at=self.run.first_output_at or self._clock())
        self._open_entries[entry.id] = entry
        return build_creation_events(entry)

    def _close_entry(self, entry: Entry, status: Any) -> Event:
        return build_status_event(replace(entry, status=status, ended_at=self._clock()))

    def _parse_message(self, data: Json) -> Message:
        # In a stream, unlike in a saved object, `in_progress` does not mean that the message was truncated.
        status = "incomplete" if data.get("status") == "incomplete" else None
        fields = {**data, "content": data.get("content") or [], "status": status}
        message = serialization.parse_message(fields, self.run.thread_id, self._remote_thread_id, self._clock())
        return replace(message, run_id=self.run.id, assistant_id=self.run.assistant_id)

    def _parse_step(self, data: Json) -> Step:
        return run_parsing.parse_step(data, self.run, self._remote_thread_id, self._clock())

    def _translate_run_event(self, suffix: str, data: Json) -> list[Event]:
        if suffix in ("created", "queued", "in_progress", "cancelling"):
            if self.run.remote_id:
                return []
            self.run = replace(self.run, remote_id=data["id"])
            return [Change(self.run, None)]
        now = self._clock()
        if suffix == "requires_action":
            action = data["required_action"]
            if "submit_tool_outputs" not in action:
                raise BackendError(
                    f"The legacy service requires action '{action.get('type')}', which shim does not support.",
                    reason="unsupported_action",
                )
            events = self._require_tool_outputs(action["submit_tool_outputs"]["tool_calls"], now)
        else:
            self.run = replace(self.run, usage=serialization.parse_usage(data.get("usage")))
            if suffix == "failed":
                error = BackendError.from_body(data.get("last_error") or {"message": "The remote run failed."})
                error.reason = "" if error.codes else "run_failed"
                raise error
            if suffix in ("cancelled", "expired"):
                return self._terminate_run("cancelled" if suffix == "cancelled" else "expired")
            reason = (data.get("incomplete_details") or {}).get("reason")
            events = [self._close_entry(entry, "completed") for entry in reversed(self.list_unfinished_entries())]
            self.run = lifecycle.transition_run(
                self.run, "incomplete" if reason else "completed", now, incomplete_reason=reason
            )
        self.has_ended = True
        return [*events, build_status_event(self.run)]

    def _require_tool_outputs(self, remote_calls: list[Json], now: float) -> list[Event]:
        calls = [
            ToolCall(
                id=call.get("id") or self._generate_id("call"),  # DashScope's are empty.
                name=call["function"]["name"],
                arguments=call["function"].get("arguments") or "",
                backend_item=BackendItem("legacy", [], {"call_id": call.get("id") or ""}),
            )
            for call in remote_calls
        ]
        step = next(
            (entry for entry in self._open_entries.values() if isinstance(entry, Step) and not entry.message_id), None
        )
        events = [
            self._close_entry(entry, "completed")
            for entry in reversed(self.list_unfinished_entries())
            if entry is not step
        ]
        if step is None:
            step = self._parse_step({"id": self._generate_id("step")})
            events += self._open_entry(step)
        self.run = lifecycle.transition_run(self.run, "requires_action", now, pending_calls=calls)
        hosted_calls = [call for call in step.calls if call.raw and call.raw.get("type") not in (None, "function")]
        return [*events, Change(replace(step, calls=[*hosted_calls, *calls]), None)]


class _Request(NamedTuple):
    """The request that starts or continues the run on the legacy service."""

    remote_thread_id: str
    path: str
    body: Json


async def execute_turn(context: LegacyTurnContext) -> TurnResult:
    for attempt_number in itertools.count(1):
        try:
            result = await _send_with_retries(context)
            break
        except BackendError as error:
            await LegacyClient(context.backend).raise_if_shut_down(error.status)
            if attempt_number == _MAX_ATTEMPTS or not await _remove_rejected_reference(context, error):
                raise
    if context.run.status == "expired":
        log_run_problem(context.run, "expired", "run_expired")
    if isinstance(context.translator, LegacyStreamTranslator) and (messages := context.translator.messages_with_files):
        await context.backend.runtime.run_in_request_pool(
            files.back_up_generated_files,
            context.call_context,
            context.run.backend_name,
            context.run.thread_id,
            messages,
        )
    return result


async def _remove_rejected_reference(context: LegacyTurnContext, error: BackendError) -> bool:
    """Removes a reference to a missing object that made the service reject the run. Returns False if there is none."""
    call_context, backend, run = context.call_context, context.backend, context.run
    if run.remote_id or context.translator:
        return False
    # A proxy assistant appears in the service's list of assistants, so someone may have deleted it.
    if await backend.runtime.run_in_database_pool(assistants.remove_missing_proxy_id, call_context, run, error):
        return True
    return await RemoteThreadSync(call_context, backend, run).detach_rejected_resources(error)


async def _send_with_retries(context: LegacyTurnContext) -> TurnResult:
    is_first_turn = context.run.remote_id is None

    def is_retry_safe(error: BackendError) -> bool:
        # A first request that failed with any other status may have started a run. Tool outputs can be resent,
        # since the service rejects a duplicate.
        return context.translator is None and (error.status == 429 or not is_first_turn)

    request: _Request = await context.backend.create_retrier()(_prepare_request, context)
    result: TurnResult = await context.backend.create_retrier(is_retry_safe)(_send_single_request, context, request)
    return result


async def _prepare_request(context: LegacyTurnContext) -> _Request:
    call_context, backend, run = context.call_context, context.backend, context.run
    if run.remote_id:
        return await backend.runtime.run_in_database_pool(_build_tool_outputs_request, call_context, run, run.remote_id)
    remote_thread_id = await RemoteThreadSync(call_context, backend, run).synchronize_thread()
    body = serialization.render_run(
        run, await assistants.resolve_remote_assistant(call_context, backend, run), call_context.dialect
    )
    return _Request(remote_thread_id, build_path("threads", remote_thread_id, "runs"), body)


def _build_tool_outputs_request(context: CallContext, run: Run, remote_run_id: str) -> _Request:
    with context.begin_read() as repository:
        remote = repository.get(Thread, run.thread_id).remote
        steps = [
            entry
            for entry in repository.list_run_entries(run.thread_id, run.id)
            if isinstance(entry, Step) and entry.ends_turn
        ]
    assert remote
    path = build_path("threads", remote.id, "runs", remote_run_id, "submit_tool_outputs")
    return _Request(remote.id, path, serialization.render_tool_outputs(steps[-1]))


async def _send_single_request(context: LegacyTurnContext, request: _Request) -> TurnResult:
    call_context, backend, remote_run_id = context.call_context, context.backend, context.run.remote_id
    translator = LegacyStreamTranslator(context.run, request.remote_thread_id, time.time, call_context.generate_id)
    try:
        with context.trace_request(request.body):
            async with backend.open_response("POST", request.path, {**request.body, "stream": True}) as response:
                await key_accounts.save_response_account(call_context, backend, response)
                return await context.consume_stream(response, translator)
    except BackendError as error:
        if error.status != 400 or not remote_run_id or context.translator:
            raise
        # The tool outputs were rejected. The remote run may have been cancelled or have expired while it waited.
        remote_run = await LegacyClient(backend).get("threads", request.remote_thread_id, "runs", remote_run_id)
        if remote_run["status"] not in ("cancelled", "expired"):
            raise
        events = translator.translate_event({"type": f"thread.run.{remote_run['status']}", "data": remote_run})
        return await context.commit_events(events)
