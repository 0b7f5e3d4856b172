"""Writes run events to the store. Callers lock the thread first, and publish the events only after the commit.

A run that fails, expires or restarts is also logged. The record omits `last_error`, which can quote the conversation.
"""

import logging
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shim.engine.runner import heartbeat, tracing
from shim.model import lifecycle
from shim.model.content import uses_tool
from shim.model.errors import NotFoundError, sanitize_identifier
from shim.model.events import Change, Event
from shim.model.objects import Entry, Message, Run, RunError, Step, Thread
from shim.model.outcomes import build_outcome
from shim.store import outcomes
from shim.store.leases import NO_LEASE, Lease, find_latest_run
from shim.store.repository import Repository

logger = logging.getLogger("shim")

_MAX_FRAMES = 8


def log_run_problem(run: Run, problem: str, cause: str, note: str = "", level: int = logging.WARNING) -> None:
    log_problem_by_id(run.id, run.thread_id, run.backend_name, run.request_id, problem, cause, note, level)


def log_problem_by_id(
    run_id: str,
    thread_id: str,
    backend_name: str,
    request_id: str | None,
    problem: str,
    cause: str,
    note: str = "",
    level: int = logging.WARNING,
) -> None:
    """Logs one line. `problem` is a verb phrase such as "failed", and `cause` contains only a status and codes."""
    values = run_id, thread_id, problem, backend_name, cause, request_id or "none", f". {note}" if note else ""
    logger.log(level, "Run %s of thread %s %s on '%s': %s (request id %s)%s", *map(_escape_unprintable, values))


def format_raise_location(exception: Exception) -> str:
    """Formats the innermost traceback frames. The exception's message is omitted, since it may contain any value."""
    frames = traceback.extract_tb(exception.__traceback__)[::-1][:_MAX_FRAMES]
    locations = (f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}" for frame in frames)
    return "Raised at " + " < ".join(locations)


def _escape_unprintable(value: object) -> str:
    """Escapes characters such as line breaks, which an id from an import or a legacy service may contain."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(value))


class Failure(NamedTuple):
    """Why a run failed: `error` is for the app, and the other fields are for the log and the trace."""

    error: RunError
    cause: str
    """A status and codes. It contains no message text or credential."""
    note: str = ""
    """Additional text for the log. It never quotes the backend."""
    request_id: str | None = None
    """The backend's id for the failed request, if there was one."""


WORKER_DIED = Failure(
    RunError(
        "server_error", "Sorry, something went wrong. The process or event loop that was running this run has ended."
    ),
    "worker_died",
)


def save_events(repository: Repository, events: Iterable[Event]) -> None:
    """Saves the subject of each `Change` in `events`."""
    for event in events:
        if not isinstance(event, Change):
            continue
        if isinstance(event.subject, Run):
            _save_run(repository, event.subject)
        elif isinstance(event.subject, Message | Step):
            _save_entry(repository, event.subject, event.verb)


def _save_run(repository: Repository, run: Run) -> None:
    if lifecycle.needs_worker(run):
        repository.update(run)
    else:
        repository.update(run, **NO_LEASE.to_columns())
        outcomes.add_outcome(repository, build_outcome(run))
    if run.status == "incomplete" and not run.has_partial_message:  # DashScope reports this status as a failure.
        cause = sanitize_identifier(run.incomplete_reason) or "token_limit"
        repository.after_commit.append(partial(log_run_problem, run, "ended incomplete", cause))


def _save_entry(repository: Repository, entry: Entry, verb: str | None) -> None:
    if verb == "created":
        repository.add(entry)
        if isinstance(entry, Message):
            repository.increment_message_count(entry.thread_id, 1)
    elif verb == "in_progress":
        return  # The "created" event had the same subject.
    elif isinstance(entry, Message):
        # The app may have updated or deleted the message while the model was generating it.
        if stored := repository.find(Message, entry.id, thread_id=entry.thread_id):
            repository.update(replace(entry, metadata=stored.metadata, unknown_fields=stored.unknown_fields))
    elif entry.ends_turn and entry.status == "completed":
        repository.move_step_to_end(
            entry
        )  # The model may have generated text after its calls, and the outputs come last.
    else:
        repository.update(entry)


def list_open_entries(repository: Repository, run: Run) -> list[Entry]:
    """Returns the `in_progress` steps and message of `run`, as last saved."""
    return [entry for entry in repository.list_run_entries(run.thread_id, run.id) if entry.status == "in_progress"]


def save_termination(
    repository: Repository,
    run: Run,
    status: lifecycle.TerminationStatus,
    failure: Failure | None = None,
    partial_output: Iterable[Entry] = (),
) -> list[Event]:
    """Ends `run` early with `status`, and returns the events. `partial_output` has newer states of its open entries."""
    if run.status == "cancelling":  # An acknowledged cancellation takes precedence.
        status, failure = "cancelled", None
    newer_entries = {entry.id: entry for entry in partial_output}
    entries = [newer_entries.get(entry.id, entry) for entry in list_open_entries(repository, run)]
    events = lifecycle.terminate_run(run, entries, status, time.time(), failure.error if failure else None)
    save_events(repository, events)
    cancel_descendants(repository, run)
    if failure:
        repository.after_commit.append(partial(log_run_problem, run, "failed", failure.cause, failure.note))
    elif status == "expired":
        cause = "no_tool_outputs" if run.status == "requires_action" else "unfinished"
        repository.after_commit.append(partial(log_run_problem, run, "expired", cause))
    return events


def request_cancellation(repository: Repository, run: Run) -> Run:
    """Returns the active `run` as `cancelling`. Its worker terminates it or, if it has none, this function does."""
    latest = find_latest_run(repository, run.thread_id)
    cancelling = lifecycle.transition_run(run, "cancelling", time.time())
    if latest and latest.lease.worker:
        repository.update(cancelling, cancelling=True)
        outcomes.add_outcome(repository, build_outcome(cancelling))
        repository.after_commit.append(partial(heartbeat.interrupt_worker, latest.lease.worker))
        cancel_descendants(repository, cancelling)
    else:
        save_termination(repository, cancelling, "cancelled")
        repository.after_commit.append(partial(tracing.trace_termination, run, "cancelled", None))
    return cancelling


def cancel_descendants(repository: Repository, run: Run) -> None:
    for descendant in iterate_descendants(repository, run):
        if "cancelling" in lifecycle.TRANSITIONS[descendant.status]:
            request_cancellation(repository, descendant)


def iterate_descendants(repository: Repository, run: Run) -> Iterator[Run]:
    """Yields the runs that connected agents started for `run`, at any depth, locking and reading each just before."""
    if not uses_tool(run, "connected_agent"):
        return
    children = repository.get(Thread, run.thread_id).child_threads
    for thread_id in (id for id, run_id in children.items() if run_id == run.id):
        with suppress(NotFoundError):
            repository.lock_thread(thread_id)
            latest = find_latest_run(repository, thread_id)
            # The app may have started a later run on that thread. Such a run has no ancestors.
            if latest and latest.run.ancestors:
                yield latest.run


def may_have_delivered_output(repository: Repository, run: Run, lease: Lease) -> bool:
    """Returns whether the app may have received output of the current turn, which must then not restart."""
    if run.remote_id:  # The remote run is still active, and a second one would add a second assistant message.
        return True
    for entry in reversed(repository.list_run_entries(run.thread_id, run.id)):
        if isinstance(entry, Step) and entry.ends_turn and entry.status == "completed":
            break  # This step ended the previous turn.
        if lease.streamed or entry.status != "in_progress":  # Polling returns no text of an open message.
            return True
    return False
