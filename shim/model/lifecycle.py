"""The run state machine: valid status transitions, and the termination of a run's open steps and messages."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from shim.model.content import build_text_part
from shim.model.events import Event, build_status_event
from shim.model.objects import Entry, Message, Run, RunError, RunStatus

TRANSITIONS: dict[RunStatus, set[RunStatus]] = {
    "queued": {"in_progress", "cancelling", "failed", "expired"},
    # To queued: the worker died before delivering any output, and the turn restarts.
    "in_progress": {"requires_action", "completed", "incomplete", "failed", "cancelling", "expired", "queued"},
    "requires_action": {"queued", "cancelling", "expired"},
    "cancelling": {"cancelled"},
    "cancelled": set(),
    "failed": set(),
    "completed": set(),
    "incomplete": set(),
    "expired": set(),
}

TerminationStatus = Literal["cancelled", "failed", "expired"]


def is_active(run: Run) -> bool:
    """Returns whether `run` has a non-terminal status. A thread with an active run accepts no new message or run."""
    return bool(TRANSITIONS[run.status])


def needs_worker(run: Run) -> bool:
    """Returns whether a worker makes the next transition of `run`. At `requires_action`, the app does."""
    return is_active(run) and run.status != "requires_action"


def transition_run(run: Run, status: RunStatus, now: float, **changes: Any) -> Run:
    """Returns `run` with `status` and `changes`. Raises AssertionError for a transition not in `TRANSITIONS`."""
    if status not in TRANSITIONS[run.status]:
        raise AssertionError(f"Invalid run status transition from {run.status} to {status}.")
    if status == "in_progress":
        changes["started_at"] = now
    if not TRANSITIONS[status]:
        changes["ended_at"] = now
    return replace(run, **{"status": status, "pending_calls": [], **changes})


def terminate_run(
    run: Run, unfinished_entries: Iterable[Entry], status: TerminationStatus, now: float, error: RunError | None = None
) -> list[Event]:
    """Returns the events that end `run` early with `status`, retaining the content of `unfinished_entries`."""
    events: list[Event] = []
    # Newest first, so that a message ends before the step that created it.
    for entry in reversed(list(unfinished_entries)):
        if isinstance(entry, Message):
            content = entry.content or [build_text_part("")]  # Consumers read content[0] unguarded.
            entry = replace(entry, status="incomplete", incomplete_reason=f"run_{status}", content=content)
        else:
            entry = replace(entry, status=status, error=error)
        events.append(build_status_event(replace(entry, ended_at=now)))
    return [*events, build_status_event(transition_run(run, status, now, error=error))]
