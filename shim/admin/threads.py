"""Thread search with a summary of each match, and the transcript of one thread: its messages, tool steps and runs."""

import heapq
import itertools
import json
import math
import re
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import to_json

from shim.admin import thread_sql
from shim.admin.reports import StoreReader, has_failed
from shim.model.content import get_part_text
from shim.model.errors import InvalidRequestError
from shim.model.objects import Entry, Json, Message, Run, Thread
from shim.store import listing
from shim.store.listing import Cursor
from shim.store.repository import Repository

_INITIAL_BATCH_SIZE, _MAX_BATCH_SIZE = 64, 1024
_JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_UNIT_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


@dataclass(frozen=True, kw_only=True)
class ThreadFilter:
    """Conditions that a thread must all meet. Times are Unix seconds."""

    metadata: dict[str, str] = field(default_factory=dict)
    idle_since: float | None = None
    """The time after which the thread has had no message and no run."""
    started_since: float | None = None
    text: str = ""
    """Text to find in a message or a tool call, ignoring case."""
    has_failed_run: bool = False

    @classmethod
    def parse(
        cls, metadata: list[str], older_than: str | None, newer_than: str | None, text: str | None, failed: bool
    ) -> "ThreadFilter":
        """Parses an operator's filter options. Raises InvalidRequestError.

        An empty value is rejected: a script's unset variable produces one, and it would match every thread.
        """
        pairs: dict[str, str] = {}
        for key, _, value in (pair.partition("=") for pair in metadata):
            if not key or not value or pairs.setdefault(key, value) != value:
                raise InvalidRequestError(
                    f"Invalid metadata filter for key {key!r}: expected KEY=VALUE, both non-empty, "
                    "with one value for each key."
                )
        if text is not None and not text.strip():
            raise InvalidRequestError("The text filter is empty: expected text to search for.")
        since = {
            "idle_since": _parse_age_to_timestamp(older_than),
            "started_since": _parse_age_to_timestamp(newer_than),
        }
        return cls(metadata=pairs, **since, text=text or "", has_failed_run=failed)


class ThreadSummary(NamedTuple):
    """A thread in a list."""

    thread: Thread
    message_count: int
    first_message_text: str
    active_at: float
    last_run: Run | None


class ThreadPage(NamedTuple):
    """A page of threads, newest first."""

    summaries: list[ThreadSummary]
    next_cursor: str | None
    """The cursor from which the search continues, or None if it reached the oldest thread."""


def search_threads(
    reader: StoreReader,
    thread_filter: ThreadFilter,
    limit: int,
    after: str | None = None,
    timeout_seconds: float = math.inf,
) -> ThreadPage:
    """Returns up to `limit` matching threads, or fewer after `timeout_seconds`. Raises InvalidRequestError for a bad
    `after`.
    """
    deadline, summaries = time.monotonic() + timeout_seconds, list[ThreadSummary]()
    last_cursor: Cursor | None = None
    for cursor, summary in _scan_threads(reader, thread_filter, _parse_thread_cursor(after) if after else None):
        if last_cursor and (len(summaries) == limit if summary else time.monotonic() > deadline):
            return ThreadPage(summaries, f"{last_cursor.created_at!r}_{last_cursor.seq}")
        last_cursor = cursor
        summaries += [summary] if summary else []
    return ThreadPage(summaries, None)


def iter_matching_threads(reader: StoreReader, thread_filter: ThreadFilter) -> Iterator[ThreadSummary]:
    """Yields every matching thread. No transaction is open while the caller has control."""
    return (summary for _, summary in _scan_threads(reader, thread_filter, None) if summary)


def find_matching_thread(reader: StoreReader, thread_filter: ThreadFilter, id: str) -> ThreadSummary | None:
    """Returns the summary of the thread `id`, or None if it is missing or does not match `thread_filter`."""
    with reader.begin_read() as repository:
        thread = repository.find(Thread, id)
        return _summarize_if_matching(repository, thread_filter, thread) if thread else None


def _scan_threads(
    reader: StoreReader, thread_filter: ThreadFilter, start: Cursor | None
) -> Iterator[tuple[Cursor, ThreadSummary | None]]:
    """Yields the cursor of each scanned thread, with its summary if it matches `thread_filter`."""
    batch_size = _INITIAL_BATCH_SIZE
    while True:
        with reader.begin_read() as repository:  # A long transaction would block SQLite's WAL truncation.
            batch = listing.list_from_cursor(
                repository, Thread, [_build_prefilter(repository, thread_filter)], start, batch_size, oldest_first=False
            )
            start = batch[-1][0] if len(batch) == batch_size else None
            ids = [thread.id for _, thread in batch]
            candidates = (
                thread_sql.prefilter_threads_by_text(repository, ids, thread_filter.text)
                if thread_filter.text
                else set(ids)
            )
        for cursor, thread in batch:
            summary = None
            if thread.id in candidates:
                with reader.begin_read() as repository:
                    summary = _summarize_if_matching(repository, thread_filter, thread)
            yield cursor, summary
        if not start:
            return
        batch_size = min(4 * batch_size, _MAX_BATCH_SIZE)


def _build_prefilter(repository: Repository, thread_filter: ThreadFilter) -> listing.Condition:
    conditions = [thread_sql.build_metadata_prefilter(key, value) for key, value in thread_filter.metadata.items()]
    conditions += thread_sql.build_creation_time_conditions(thread_filter.started_since, thread_filter.idle_since)
    return thread_sql.combine_conditions(
        [*conditions, thread_sql.build_failed_run_prefilter(repository)] if thread_filter.has_failed_run else conditions
    )


def _contains_text(repository: Repository, thread_id: str, text: str) -> bool:
    search_forms = set(map(_normalize_text, thread_sql.get_unicode_forms(text)))
    with closing(thread_sql.iter_entry_candidates(repository, thread_id, text)) as entries:
        texts = (entry_text for entry in entries for entry_text in _list_entry_texts(entry))
        variants = (
            _normalize_text(variant)
            for entry_text in texts
            for variant in {entry_text, _decode_json_escapes(entry_text)}
        )
        return any(form in variant for variant in variants for form in search_forms)


def _normalize_text(text: str) -> str:
    return " ".join(text.lower().replace("ς", "σ").split())


def _decode_json_escapes(text: str) -> str:
    """Returns `text` with its JSON escapes decoded, as for a tool output that the app built with `json.dumps`."""
    return _JSON_ESCAPES.sub(lambda match: str(json.loads(f'"{match[0]}"')), text)


def _list_entry_texts(entry: Entry) -> list[str]:
    if isinstance(entry, Message):
        return list(map(get_part_text, entry.content))
    return [
        text
        for call in entry.calls
        for text in (call.arguments, call.output or "", *_iter_text_fields([call.results, call.raw]))
    ]


def _iter_text_fields(value: object) -> Iterator[str]:
    """Yields the text in a hosted call's results, or in a legacy service's JSON for the call."""
    if isinstance(value, dict):
        yield from (child for key, child in value.items() if key in thread_sql.TEXT_FIELDS and isinstance(child, str))
        value = list(value.values())
    for child in value if isinstance(value, list) else ():
        yield from _iter_text_fields(child)


def stringify_metadata(metadata: Json) -> dict[str, str]:
    """Returns `metadata` with its values as strings. DashScope's and imported values may be any JSON."""
    return {key: value if isinstance(value, str) else to_json(value).decode() for key, value in metadata.items()}


def _summarize_if_matching(repository: Repository, thread_filter: ThreadFilter, thread: Thread) -> ThreadSummary | None:
    metadata = stringify_metadata(thread.root_metadata | thread.metadata)
    if not thread_filter.metadata.items() <= metadata.items() or thread.created_at < (thread_filter.started_since or 0):
        return None
    if thread_filter.has_failed_run and not any(
        map(has_failed, thread_sql.iter_failed_run_candidates(repository, thread_id=thread.id))
    ):
        return None
    if thread_filter.text and not _contains_text(repository, thread.id, thread_filter.text):
        return None
    message_count, first_message, last_entry, last_run = thread_sql.get_thread_overview(repository, thread.id)
    active_at = max([thread.created_at, *(item.ended_at or item.created_at for item in (last_entry, last_run) if item)])
    if thread_filter.idle_since is not None and active_at >= thread_filter.idle_since:
        return None
    return ThreadSummary(
        thread,
        message_count,
        " ".join(map(get_part_text, first_message.content)) if first_message else "",
        active_at,
        last_run,
    )


def _parse_age_to_timestamp(age: str | None) -> float | None:
    if age is None:
        return None
    # The unit "m" is rejected: read as minutes when months were meant, it would erase nearly every thread.
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|min|h|d|w)", age.strip().lower())):
        raise InvalidRequestError(f"Invalid age {age!r}: expected a number and one of s, min, h, d or w, such as 90d.")
    return time.time() - float(match[1]) * _UNIT_SECONDS[match[2]]


def _parse_thread_cursor(cursor: str) -> Cursor:
    created_at, _, seq = cursor.partition("_")
    try:
        return Cursor(float(created_at), min(abs(int(seq)), thread_sql.MAX_SEQ))
    except ValueError:
        raise InvalidRequestError(f"Invalid cursor {cursor!r}: expected '<created_at>_<seq>', two numbers.") from None


class Transcript(NamedTuple):
    """One page of a thread's messages, tool steps and runs."""

    thread: Thread
    message_count: int
    """The number of messages in the whole thread."""
    items: list[Entry | Run]
    """Oldest first. A run follows its messages and steps."""
    previous_cursor: str | None
    """The cursor of the previous page, or None."""


def get_transcript(reader: StoreReader, id: str, limit: int, before: str | None = None) -> Transcript:
    """Returns the newest `limit` items before `before`.

    Raises NotFoundError, or InvalidRequestError for an invalid cursor.
    """
    entry_seq, run_seq = _parse_transcript_cursor(before) if before else (thread_sql.MAX_SEQ, thread_sql.MAX_SEQ)
    with reader.begin_read() as repository:
        thread, message_count = repository.get(Thread, id), repository.get_message_count(id)
        entries = thread_sql.list_entries_before(repository, id, entry_seq, limit + 1)
        runs = thread_sql.list_runs_before(repository, id, run_seq, limit + 1)
    newest_rows: list[tuple[int, Entry | Run]] = [
        *itertools.islice(heapq.merge(runs, entries, key=_get_sort_time, reverse=True), limit)
    ]
    for seq, item in newest_rows:
        entry_seq, run_seq = (entry_seq, seq) if isinstance(item, Run) else (seq, run_seq)
    previous_cursor = f"{entry_seq}_{run_seq}" if len(entries) + len(runs) > limit else None
    return Transcript(thread, message_count, [item for _, item in reversed(newest_rows)], previous_cursor)


def _get_sort_time(row: tuple[int, Entry | Run]) -> float:
    _, item = row
    return (item.ended_at or math.inf) if isinstance(item, Run) else item.created_at


def _parse_transcript_cursor(cursor: str) -> tuple[int, int]:
    try:
        entry_seq, run_seq = (min(abs(int(part)), thread_sql.MAX_SEQ) for part in cursor.split("_"))
    except ValueError:
        raise InvalidRequestError(
            f"Invalid cursor {cursor!r}: expected '<entry_seq>_<run_seq>', two integers."
        ) from None
    return entry_seq, run_seq
