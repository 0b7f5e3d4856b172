"""Decides which incoming rows and stored rows are the same entry: the first stage of `merge`.

Each key is one pass over both lists with a hash index, so the time is linear in their length.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from enum import Enum, auto
from typing import NamedTuple

from pydantic_core import from_json

from shim.engine.remote_copies import SOURCE_ID_KEY, get_plain_text, list_copy_texts, quote_function_calls
from shim.model.objects import Message, Run, Step
from shim.store.bulk import Row
from shim.store.documents import load_document
from shim.store.repository import make_tombstone, serialize_tombstone_content

_GENERATED_ID_PATTERN = re.compile(r"msg_[0-9a-f]{24}")


class IdentityKey(Enum):
    """The evidence that an incoming row and a stored row are the same message, in order of precedence."""

    REMOTE_ID = auto()
    """The incoming id is in the stored message's `remote_ids`."""
    ID = auto()
    SOURCE_ID = auto()
    """The incoming message's metadata has the stored id. A crash after sending a copy leaves only this evidence."""
    APP_KEY = auto()
    """The app's row id, with the role and the second. Only imported messages have one."""
    FINGERPRINT = auto()
    """The second, role and text, if an import generated either id. Two ids that a service issued are two messages."""
    TOMBSTONE_DIGEST = auto()
    """The digest of the fingerprint that a tombstone retains, under the same condition."""
    UNRECORDED_COPY = auto()
    """The role and text of the oldest stored message without a remote id, for a copy that lacks its metadata.

    It applies only in the modes `REFRESH` and `SYNC`.
    """


class Match(NamedTuple):
    """An incoming row and the stored row that is the same message."""

    incoming: Row
    stored: Row
    key: IdentityKey

    @property
    def is_remote_copy(self) -> bool:
        """Whether the incoming row is the legacy service's copy, whose text and position can differ from the stored."""
        return self.key in (IdentityKey.REMOTE_ID, IdentityKey.SOURCE_ID, IdentityKey.UNRECORDED_COPY)


def is_generated_id(id: str) -> bool:
    """Returns whether `id` has the format that an import generates for a message without a service's id."""
    return bool(_GENERATED_ID_PATTERN.fullmatch(id))


def has_same_text(document: str, other_document: str) -> bool:
    """Returns whether two message documents have the same role and text."""
    return document == other_document or _parse_fingerprint(document).text == _parse_fingerprint(other_document).text


def has_message_form(row: Row) -> bool:
    """Returns whether `row` is a message, or a step that a message can quote."""
    return row.doc is not None and row.kind in ("message", "tool_calls")


def load_message_form(row: Row) -> Message:
    """Returns the message of `row` or, for a step, its quotation."""
    if row.kind == "message":
        return load_document(Message, row.doc or "")
    return quote_function_calls(load_document(Step, row.doc or ""))


class _MessageFingerprint(NamedTuple):
    thread_id: str
    second: int
    text: str
    """The role and the content, normalized."""


def _parse_fingerprint(document: str) -> _MessageFingerprint:
    fields = from_json(document)
    text = serialize_tombstone_content(fields["role"], fields["content"])
    return _MessageFingerprint(fields["thread_id"], int(fields.get("created_at") or 0), text)


_KeyFunction = Callable[[Row], Hashable]
"""Returns a value that is equal for two rows that are the same message, or None if the row has no such value."""


class Matcher:
    """The matches between two lists of rows, and the rows that remain. Each method applies one or more keys."""

    def __init__(self, stored: list[Row], incoming_by_id: dict[str, Row]) -> None:
        self._stored = {row.id: row for row in stored}
        self._messages: dict[Row, Message] = {}
        self.unmatched_stored = dict(self._stored)
        self.unmatched_incoming = dict(incoming_by_id)
        self.matches: dict[str, Match] = {}

    def load_message(self, row: Row) -> Message:
        """Returns the message of a row for which `has_message_form` is true."""
        if row not in self._messages:
            self._messages[row] = load_message_form(row)
        return self._messages[row]

    def match_remote_ids(self) -> None:
        for row in self._stored.values():
            for remote_id in self.load_message(row).remote_ids.values() if has_message_form(row) else ():
                if remote_id != row.id and remote_id in self.unmatched_incoming:
                    self._add_match(self.unmatched_incoming[remote_id], row, IdentityKey.REMOTE_ID)

    def match_ids(self) -> None:
        for row in list(self.unmatched_incoming.values()):
            if row.id in self._stored:
                self._add_match(row, self._stored[row.id], IdentityKey.ID)

    def match_source_ids(self) -> None:
        for row in list(self.unmatched_incoming.values()):
            if row.is_live_message and SOURCE_ID_KEY in (row.doc or ""):
                source_id = str(self.load_message(row).metadata.get(SOURCE_ID_KEY))
                if source_id in self._stored:
                    self._add_match(row, self._stored[source_id], IdentityKey.SOURCE_ID)

    def discard_recorded_runs(self) -> None:
        """Discards each run that shim started on the legacy service, with its steps. The stored run has another id."""
        runs = (load_document(Run, row.doc) for row in self._stored.values() if row.kind == "run" and row.doc)
        remote_ids = {run.remote_id for run in runs if run.remote_id not in (None, run.id)}
        for row in list(self.unmatched_incoming.values()):
            if row.kind != "message" and (row.run_id or row.id) in remote_ids:
                del self.unmatched_incoming[row.id]

    def discard_ids(self, incoming_ids: list[str]) -> None:
        for id in incoming_ids:
            self.unmatched_incoming.pop(id, None)

    def match_content(self) -> None:
        def get_fingerprint(row: Row) -> Hashable:
            return _parse_fingerprint(row.doc) if row.doc else None

        def compute_digest(row: Row) -> Hashable:
            return make_tombstone(*_parse_fingerprint(row.doc or ""))

        def restrict_to_generated_ids(get_key: _KeyFunction) -> _KeyFunction:
            return lambda row: get_key(row) if is_generated_id(row.id) else None

        self._match_one_to_one(IdentityKey.APP_KEY, lambda row: row.app_key, lambda row: row.app_key)
        for key, get_stored_key, get_incoming_key in (
            (IdentityKey.FINGERPRINT, get_fingerprint, get_fingerprint),
            (IdentityKey.TOMBSTONE_DIGEST, lambda row: row.trace, compute_digest),
        ):
            self._match_one_to_one(key, get_stored_key, restrict_to_generated_ids(get_incoming_key))
            self._match_one_to_one(key, restrict_to_generated_ids(get_stored_key), get_incoming_key)

    def match_unrecorded_copies(self, unrecorded: list[Message], remote_thread_id: str) -> list[Message]:
        """Returns the messages of `unrecorded` that have no copy. Copies are sent in order, so they match in order."""
        queue = deque(unrecorded)
        copy_texts = list_copy_texts(queue[0]) if queue else []
        for row in list(self.unmatched_incoming.values()):
            if not queue:
                break
            if not row.is_live_message:
                continue
            candidate = self.load_message(row)
            is_sent_by_client = remote_thread_id in candidate.remote_ids and candidate.run_id is None
            if is_sent_by_client and (candidate.role, get_plain_text(candidate).strip()) in copy_texts:
                self._add_match(row, self._stored[queue.popleft().id], IdentityKey.UNRECORDED_COPY)
                copy_texts = list_copy_texts(queue[0]) if queue else []
        return list(queue)

    def _match_one_to_one(self, key: IdentityKey, get_stored_key: _KeyFunction, get_incoming_key: _KeyFunction) -> None:
        if not self.unmatched_incoming:
            return
        index: defaultdict[Hashable, deque[Row]] = defaultdict(deque)
        for row in self.unmatched_stored.values():
            if row.kind == "message" and (value := get_stored_key(row)):
                index[value].append(row)
        for row in list(self.unmatched_incoming.values()) if index else []:
            if row.is_live_message and (candidates := index.get(get_incoming_key(row))):
                self._add_match(row, candidates.popleft(), key)

    def _add_match(self, incoming: Row, stored: Row, key: IdentityKey) -> None:
        self.matches[incoming.id] = Match(incoming, stored, key)
        del self.unmatched_incoming[incoming.id]
        self.unmatched_stored.pop(stored.id, None)
