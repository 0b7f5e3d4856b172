"""The algorithm that merges messages into a thread.

Messages reach a stored thread from an import, a rescue, a backup refresh and both directions of a rollout. Each caller
passes the thread's `stored` rows and the `incoming` rows, oldest first, to `plan_merge`, which is pure, and then passes
the plan to `apply_merge`. A dry run reports the plan and omits the second call, and the import also uses
a plan to join two files' copies of a thread. Callers take their own locks.

Runs and steps are rows too, and match by id. A stored step also matches the remote message that quotes its calls.

1. Match. Each incoming row is matched with the stored row that is the same message, by the first `IdentityKey` in
   `matching` that applies. The stored rows include tombstones, which are rows without a document.
2. Classify. An unmatched incoming row is an insert. `MergeMode` decides whether a match updates the stored message,
   and whether an unmatched stored message is deleted.
3. Order. `interleave_rows` positions each insert relative to the rows that both lists contain, and otherwise by time.

Invariants:

- No message is lost. Every incoming row is matched or inserted, unless its deletion is pending. The keys that compare
  content match one to one, so a second "yes" in the same second remains a second message. Only `MIRROR` deletes.
- No message is duplicated. An inserted row retains its id, so merging the same rows again inserts nothing.
- No message is resurrected. A tombstone matches as its message did, and is never updated. A deleted message's copy on
  the legacy service is discarded while its id is in `RemoteThread.pending_deletions`.
- Stored rows retain their relative order, and so do inserted rows.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from pydantic_core import from_json, to_json

from shim.engine.matching import IdentityKey, Match, Matcher, has_message_form
from shim.engine.operations.messages import remove_message
from shim.engine.remote_copies import get_plain_text
from shim.model.objects import Message, RemoteThread, Step
from shim.store import bulk
from shim.store.bulk import Row
from shim.store.documents import dump_document, load_document
from shim.store.repository import Repository, parse_tombstone_time
from shim.translation.history import is_replayed

_EPSILON_SECONDS = 1e-5


class MergeMode(Enum):
    """What a merge does in addition to inserting the unmatched incoming rows."""

    APPEND = auto()
    """Nothing. For an import, and for messages that reach the legacy service during a thread's move."""
    REFRESH = auto()
    """Completes unfinished messages. For a rescue and a backup refresh."""
    SYNC = auto()
    """As `REFRESH`, and records remote ids and converts the times of inserts to the store's clock. For a moved thread."""
    MIRROR = auto()
    """Overwrites matched messages and deletes the unmatched stored ones. For the move of a backup."""


@dataclass
class MergePlan:
    """The changes that merge the incoming rows into a thread."""

    mode: MergeMode
    matches: dict[str, Match] = field(default_factory=dict)
    """By incoming id, in incoming order."""
    inserts: list[Row] = field(default_factory=list)
    sequence: list[Row] = field(default_factory=list)
    """The inserts, with the matched stored rows that determine their positions, in incoming order."""
    updates: list[Message] = field(default_factory=list)
    """The new state of each stored message that changes."""
    deletes: list[str] = field(default_factory=list)
    remote_thread_id: str | None = None
    remote_ids: dict[str, str] = field(default_factory=dict)
    """By stored id, the ids in `remote_thread_id` that the store has not recorded."""
    unsent: list[Message] = field(default_factory=list)
    """The stored messages, and the quotations of stored steps, that the remote thread lacks, oldest first."""


class MergeResult(NamedTuple):
    """The effect of a plan on a thread that may have changed since the plan was made."""

    inserted: list[Row]
    orphaned_remote_ids: list[str]
    """The values of `MergePlan.remote_ids` whose stored entry has been deleted or excluded. The caller deletes those copies."""


def plan_merge(
    stored: list[Row], incoming: list[Row], mode: MergeMode, *, remote: RemoteThread | None = None, now: float = 0
) -> MergePlan:
    """Returns the changes that merge `incoming` into `stored`. Both lists are oldest first.

    `remote` is the stored thread's remote thread, if it has one. Only `MergeMode.SYNC` uses `now`.
    """
    incoming_by_id = {row.id: row for row in incoming}
    matcher = Matcher(stored, incoming_by_id)
    if remote:
        matcher.match_remote_ids()
        matcher.discard_recorded_runs()
    matcher.match_ids()
    matcher.discard_ids(remote.pending_deletions if remote else [])
    if remote:
        matcher.match_source_ids()
    matcher.match_content()

    plan = MergePlan(mode)
    unrecorded: list[Message] = []
    if remote and mode in (MergeMode.REFRESH, MergeMode.SYNC):
        unrecorded = _list_unrecorded_messages(stored, matcher, remote)
        plan.unsent = matcher.match_unrecorded_copies(unrecorded, remote.id)
    if remote and mode is MergeMode.SYNC:
        plan.remote_thread_id, plan.remote_ids = remote.id, _find_new_remote_ids(matcher, remote.id)

    clock = _InsertClock(mode, unrecorded, now)
    for row in incoming_by_id.values():
        if match := matcher.matches.get(row.id):
            plan.matches[row.id] = match
            clock.advance_to(match.stored)
            if not match.is_remote_copy:
                plan.sequence.append(match.stored)
            if update := _plan_update(match, mode, matcher.load_message):
                plan.updates.append(update)
        elif row.id in matcher.unmatched_incoming:
            plan.inserts.append(clock.assign_time(row))
            plan.sequence.append(plan.inserts[-1])
    if mode is MergeMode.MIRROR:
        plan.deletes = [row.id for row in matcher.unmatched_stored.values() if row.is_live_message]
    return plan


def apply_merge(repository: Repository, thread_id: str, plan: MergePlan) -> MergeResult:
    """Writes the plan to a thread that the caller has locked.

    The plan may predate the lock, or cover only the newest rows, so each change is checked against the current row.
    """
    for update in plan.updates:
        if message := repository.find(Message, update.id, thread_id=thread_id):
            repository.update(update if plan.mode is MergeMode.MIRROR else _copy_output(update, message))
    orphaned_remote_ids = []
    for id, remote_id in plan.remote_ids.items():
        assert plan.remote_thread_id
        entry = repository.find(Message, id, thread_id=thread_id) or repository.find(Step, id, thread_id=thread_id)
        if entry:
            repository.update(replace(entry, remote_ids=entry.remote_ids | {plan.remote_thread_id: remote_id}))
        if entry is None or (isinstance(entry, Step) and entry.is_excluded_from_history):
            orphaned_remote_ids.append(remote_id)
    for id in plan.deletes:
        if message := repository.find(Message, id, thread_id=thread_id):
            remove_message(repository, message)
    if not plan.inserts:
        return MergeResult([], orphaned_remote_ids)
    stored = bulk.load_rows(repository, thread_id, with_runs=any(row.kind == "run" for row in plan.inserts))
    stored_ids = {row.id for row in stored}
    allowed_ids = stored_ids | {row.id for row in plan.inserts}
    merged = interleave_rows(stored, [row for row in plan.sequence if row.id in allowed_ids])
    bulk.extend_thread(repository, thread_id, stored, merged)
    return MergeResult([row for row in plan.inserts if row.id not in stored_ids], orphaned_remote_ids)


def interleave_rows(stored: list[Row], sequence: list[Row]) -> list[Row]:
    """Returns `stored` with the rows of `sequence` whose ids it lacks. Runs are ordered separately, and come first.

    A new row precedes a stored row if it does so in `sequence` or, where `sequence` lacks that row, if it is older.
    """
    if not stored:
        return sequence
    stored_ids = {row.id for row in stored}
    positions = {row.id: position for position, row in enumerate(sequence)}
    get_time = cache(_parse_time)

    def precedes(new_row: Row, row: Row) -> bool:
        if row.id in positions:
            return positions[new_row.id] < positions[row.id]
        return get_time(new_row) < get_time(row)

    merged: list[Row] = []
    for is_run in (True, False):
        new_rows = deque(row for row in sequence if row.id not in stored_ids and (row.kind == "run") == is_run)
        for row in stored:
            if (row.kind == "run") == is_run:
                while new_rows and precedes(new_rows[0], row):
                    merged.append(new_rows.popleft())
                merged.append(row)
        merged += new_rows
    return merged


def _parse_time(row: Row) -> float:
    """Returns the row's `created_at`: for a tombstone, the second in its digest, or 0 if it has no digest."""
    if row.doc:
        return float(from_json(row.doc)["created_at"])
    return parse_tombstone_time(row.trace) if row.trace else 0


def _list_unrecorded_messages(stored: list[Row], matcher: Matcher, remote: RemoteThread) -> list[Message]:
    """Returns the unmatched messages from `remote.last_synced_message_id` on that need a copy but lack a remote id."""
    start = next((index for index, row in enumerate(stored) if row.id == remote.last_synced_message_id), 0)
    rows = (row for row in stored[start:] if has_message_form(row) and row.id in matcher.unmatched_stored)
    messages = map(matcher.load_message, rows)
    return [message for message in messages if remote.id not in message.remote_ids and is_replayed(message)]


def _find_new_remote_ids(matcher: Matcher, remote_thread_id: str) -> dict[str, str]:
    def needs_remote_id(match: Match) -> bool:
        if not has_message_form(match.stored):  # `apply_merge` reports the copy of a deleted message as orphaned.
            return match.key is IdentityKey.SOURCE_ID
        return remote_thread_id not in matcher.load_message(match.stored).remote_ids

    return {
        match.stored.id: match.incoming.id
        for match in matcher.matches.values()
        if match.incoming.is_live_message
        and remote_thread_id in matcher.load_message(match.incoming).remote_ids
        and needs_remote_id(match)
    }


def _plan_update(match: Match, mode: MergeMode, load_message: Callable[[Row], Message]) -> Message | None:
    """Returns the new state of the matched stored message, or None if it does not change."""
    if mode is MergeMode.APPEND or not match.stored.is_live_message or match.stored.doc == match.incoming.doc:
        return None
    stored = load_message(match.stored)
    if mode is MergeMode.MIRROR:
        update = replace(load_message(match.incoming), id=stored.id)
    elif _is_later_state(load_message(match.incoming), stored):
        update = _copy_output(load_message(match.incoming), stored)
    else:
        return None
    return update if update != stored else None


def _is_later_state(incoming: Message, stored: Message) -> bool:
    if stored.status == "completed":  # A list has no `status` for an unfinished message, but its content only grows.
        is_longer = len(to_json([incoming.content, incoming.unsupported_parts])) > len(
            to_json([stored.content, stored.unsupported_parts])
        )
        return incoming.id == stored.id and is_longer and get_plain_text(incoming).startswith(get_plain_text(stored))
    if incoming.id == stored.id:
        return incoming.status == "completed" or stored.status == "incomplete"
    # The remote copy of an unfinished message has the status `completed` too, but it has no `run_id`.
    return incoming.status == "completed" and incoming.run_id is not None


def _copy_output(source: Message, target: Message) -> Message:
    """Returns `target` with the fields of `source` that a run writes."""
    return replace(
        target,
        content=source.content,
        unsupported_parts=source.unsupported_parts,
        attachments=source.attachments,
        status=source.status,
        incomplete_reason=source.incomplete_reason,
    )


class _InsertClock:
    """Assigns `created_at` to inserts. The legacy service's clock has whole seconds, and may differ from the store's."""

    def __init__(self, mode: MergeMode, unrecorded: list[Message], now: float) -> None:
        self._mode = mode
        self._is_active = mode in (MergeMode.REFRESH, MergeMode.SYNC)
        self._previous_time = 0.0
        messages_awaiting_run = takewhile(lambda message: not message.run_id, reversed(unrecorded))
        self._upper_bounds = sorted([now, *(message.created_at for message in messages_awaiting_run)])

    def advance_to(self, stored: Row) -> None:
        if self._is_active and stored.is_live_message:
            self._previous_time = max(self._previous_time, _parse_time(stored))

    def assign_time(self, row: Row) -> Row:
        """Returns the row with a time that is not before that of any stored row that it follows."""
        if not self._is_active or row.kind == "run":
            return row
        if row.kind != "message":
            step = load_document(Step, row.doc or "")
            if step.created_at >= self._previous_time:
                return row
            return row._replace(doc=dump_document(replace(step, created_at=self._previous_time)))
        message = load_document(Message, row.doc or "")
        if self._mode is MergeMode.SYNC:
            self._previous_time = max(self._previous_time, self._convert_time(message))
            created_at = self._previous_time
        else:
            created_at = max(self._previous_time, message.created_at)
        return (
            row if created_at == message.created_at else bulk.build_message_row(replace(message, created_at=created_at))
        )

    def _convert_time(self, message: Message) -> float:
        if message.run_id and self._previous_time:  # A run's output directly follows its input.
            return self._previous_time
        if message.created_at != int(message.created_at):
            return message.created_at
        # The message is the last of its second, but precedes `now` and the stored messages that await a run.
        index = bisect_right(self._upper_bounds, message.created_at)
        return min([message.created_at + 1, *self._upper_bounds[index : index + 1]]) - _EPSILON_SECONDS
