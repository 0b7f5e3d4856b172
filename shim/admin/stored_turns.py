"""Splits a run's stored entries into turns, and compares the output of two turns."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from decimal import Decimal

from shim.admin.comparison_sql import Difference, ModelResponse, PositionedEntry
from shim.model.content import get_part_text
from shim.model.objects import Entry, Json, Message, Run, Step, ToolCall, Usage, apply_model_override
from shim.translation.citations import remove_citation_markers


def extract_text(entries: list[Entry]) -> str:
    """Returns the text of the messages in `entries` without citation markers, whose numbers are specific to one run."""
    parts = (part for entry in entries if isinstance(entry, Message) for part in entry.content)
    return "\n\n".join(filter(None, map(_get_part_text, parts)))


def extract_calls(entries: list[Entry]) -> list[ToolCall]:
    """Returns the tool calls in `entries`, without their outputs or backend items."""
    calls = (call for entry in entries if isinstance(entry, Step) for call in entry.calls)
    return [ToolCall(id=call.id, type=_get_call_type(call), name=call.name, arguments=call.arguments) for call in calls]


def classify_difference(stored: ModelResponse, replayed: ModelResponse) -> Difference:
    """Returns the most significant difference between `stored` and `replayed`: "error", "calls", "text" or "none".

    Ignores the order of calls and of argument keys, spacing in arguments, and a hosted call's query or code.
    `extract_text` has already removed the citation markers.
    """
    if stored.error or replayed.error:
        return "error"
    if _count_function_calls(stored) != _count_function_calls(replayed) or _get_hosted_call_types(
        stored
    ) != _get_hosted_call_types(replayed):
        return "calls"
    return "none" if stored.text.strip() == replayed.text.strip() else "text"


def _get_call_type(call: ToolCall) -> str:
    """Returns the type of `call`. A legacy service's hosted call has its type only in `raw`."""
    return str((call.raw or {}).get("type") or call.type)


def _get_part_text(part: Json) -> str:
    return remove_citation_markers(part["text"], is_from_run=True) if part["type"] == "text" else get_part_text(part)


def _count_function_calls(response: ModelResponse) -> Counter[tuple[str, str]]:
    """Counts the function calls by name and arguments. A turn's calls are parallel, so their order is irrelevant."""
    return Counter((call.name, _normalize_arguments(call.arguments)) for call in response.calls if not call.is_hosted)


def _get_hosted_call_types(response: ModelResponse) -> set[str]:
    """Returns the hosted calls' types. Arguments are not compared, since their effect appears in the following text."""
    return {call.type for call in response.calls if call.is_hosted}


def _normalize_arguments(arguments: str) -> str:
    """Returns `arguments` with sorted keys and uniform spacing. Decimal prevents two numbers from rounding to one."""
    try:
        return repr(
            json.loads(arguments, parse_float=Decimal, object_hook=lambda mapping: dict(sorted(mapping.items())))
        )
    except (ValueError, ArithmeticError, RecursionError):
        return f"malformed {arguments}"


IMPORTED_BACKEND_NAME = "imported"
"""The backend name of a turn whose run is not in the store."""


@dataclass(frozen=True)
class StoredTurn:
    """One stored model response."""

    run: Run
    """The run's state at the start of the turn."""
    positioned_entries: list[PositionedEntry]
    response: ModelResponse
    is_finished: bool
    """Whether the model completed its response or reached a token limit."""

    @property
    def start_position(self) -> int:
        return self.positioned_entries[0].position

    @property
    def end_position(self) -> int:
        return self.positioned_entries[-1].position

    @property
    def is_imported(self) -> bool:
        return not self.response.model

    @property
    def has_deleted_message(self) -> bool:
        entries = _drop_positions(self.positioned_entries)
        message_ids = {entry.message_id for entry in entries if isinstance(entry, Step) and entry.message_id}
        return not message_ids <= {entry.id for entry in entries}


def split_into_turns(run: Run, positioned_entries: list[PositionedEntry]) -> list[StoredTurn]:
    """Returns the turns of `run`, oldest first.

    A tool call step is moved after its turn's other entries when it receives its outputs, so it marks the turn's end.
    """
    run_state = replace(
        run, status="in_progress", rounds=0, local_rounds=0, usage=Usage(), pending_calls=[], error=None
    )
    turns, start_index, started_at = [], 0, run.created_at
    for index, (_, entry) in enumerate(positioned_entries):
        if isinstance(entry, Step) and entry.ends_turn and entry.status == "completed":
            turn_entries = positioned_entries[start_index : index + 1]
            response = _build_response(run, _drop_positions(turn_entries), started_at)
            turns.append(StoredTurn(run_state, turn_entries, response, is_finished=True))
            local_rounds = run_state.local_rounds + any(call.is_local for call in entry.calls)
            run_state = replace(
                run_state,
                rounds=run_state.rounds + 1,
                local_rounds=local_rounds,
                usage=run_state.usage + response.usage,
            )
            start_index, started_at = index + 1, entry.ended_at or entry.created_at
    if turn_entries := positioned_entries[start_index:]:
        # A run may expire or be cancelled while complete calls await outputs. Usage is set only when a turn ends.
        has_complete_calls = any(
            isinstance(entry, Step) and entry.ends_turn and entry.usage.output for _, entry in turn_entries
        )
        is_finished = has_complete_calls or run.status in ("completed", "incomplete", "requires_action")
        response = _build_response(run, _drop_positions(turn_entries), started_at)
        if not turns:  # A legacy service may report usage only for the whole run.
            response = replace(response, usage=run.usage)
        turns.append(StoredTurn(run_state, turn_entries, response, is_finished))
    return turns


def build_imported_turn(run: Run, positioned_entries: list[PositionedEntry]) -> StoredTurn:
    """Returns `positioned_entries`, whose run is not stored, as one turn of the substitute `run`."""
    entries = _drop_positions(positioned_entries)
    response = ModelResponse(side=IMPORTED_BACKEND_NAME, model="", text=extract_text(entries))
    is_finished = all(entry.status == "completed" for entry in entries)
    return StoredTurn(replace(run, status="in_progress"), positioned_entries, response, is_finished)


def _drop_positions(positioned_entries: list[PositionedEntry]) -> list[Entry]:
    return [entry for _, entry in positioned_entries]


def _build_response(run: Run, entries: list[Entry], started_at: float) -> ModelResponse:
    steps = [entry for entry in entries if isinstance(entry, Step)]
    # A tool call step ends when its outputs are submitted, so its end time does not measure the model.
    has_calls = any(step.ends_turn for step in steps)
    end_times = [entry.ended_at for entry in entries if isinstance(entry, Message) and entry.ended_at and not has_calls]
    response = ModelResponse(
        side=run.backend_name,
        model=apply_model_override(run).model,
        text=extract_text(entries),
        calls=extract_calls(entries),
        first_token_seconds=_compute_duration(started_at, min(entry.created_at for entry in entries)),
        seconds=_compute_duration(started_at, max(end_times)) if end_times else None,
        usage=sum((step.usage for step in steps), Usage()),
    )
    # The times of a run that was copied from a legacy service are whole seconds.
    return replace(response, first_token_seconds=None, seconds=None) if run.id == run.remote_id else response


def _compute_duration(start: float, end: float) -> float | None:
    """Returns `end - start`, or None if that is negative, as with clock skew between a legacy service and shim."""
    return end - start if end >= start else None
