"""Assembles one thread's staged records, from all sources, into the ordered rows that the store receives.

`exclude_deleted_records` applies the deletion markers of every source. `assemble_thread` then derives message ids,
orders each source, and merges the sources with `engine.merge`, so that a message in several sources is imported once.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from pydantic_core import from_json, to_json

from shim.engine.matching import has_same_text, is_generated_id
from shim.engine.merge import MergeMode, interleave_rows, plan_merge
from shim.model.errors import TransferError
from shim.model.inputs import MAX_MESSAGES
from shim.model.objects import Thread
from shim.store import bulk
from shim.store.bulk import Row
from shim.store.documents import dump_document
from shim.transfer.message_ids import derive_message_ids, is_service_id
from shim.transfer.models import ImportReport, MessageOrder
from shim.transfer.ordering import sort_oldest_first
from shim.transfer.staging import DELETION_MARKER, THREAD_KINDS, StagedRecord, Staging

DUPLICATE_MESSAGES = "repeated messages"
EDITED_MESSAGES = "versions of messages that have the same id and different text"
DELETED_MESSAGES = "messages that have been deleted"
DELETED_BY_MARKER = "records that are marked as deleted in another record"


@dataclass(frozen=True)
class AssembledThread:
    """A thread with all its rows in order."""

    id: str
    doc: str | None
    """None if an export contains the thread's tombstone."""
    owner: str | None
    rows: list[Row]
    non_export_ids: set[str]
    """The ids of the messages that are not from an export."""
    has_times: bool
    location: str
    """The source and line of the thread's first record."""


def assemble_thread(
    staging: Staging, staged: list[StagedRecord], order: MessageOrder | None, report: ImportReport
) -> AssembledThread:
    """Raises TransferError if the records do not form one conversation."""
    id, location = staged[0].thread_id, _format_location(staging, staged[0])
    messages = [record for record in staged if record.role]
    untimed = [message for message in messages if message.time is None]
    if untimed and len(untimed) < len(messages):
        raise TransferError(
            f"{_format_location(staging, untimed[0])}: this message has no time, but others in {id} do."
        )

    if untimed:
        messages = _exclude_prefix_sources(staging, messages, report)
    messages = [message._replace(id=id) for message, id in zip(messages, derive_message_ids(messages), strict=True)]
    non_export_rows = _merge_sources(staging, _deduplicate_ids(staging, messages, report), order, report)

    exported_rows = _merge_exports(staged, location, report)
    plan = plan_merge(exported_rows, non_export_rows, MergeMode.APPEND)
    for match in plan.matches.values():
        report.add_skipped(DUPLICATE_MESSAGES if match.stored.doc else DELETED_MESSAGES, location)
    rows = interleave_rows(exported_rows, plan.sequence)
    if bulk.count_messages(rows) > MAX_MESSAGES:
        raise TransferError(f"{location}: {id} has more than {MAX_MESSAGES:,} messages.")

    documents = [record.doc for record in staged if record.kind == "thread"]
    documents += [record.doc for record in staged if record.kind == "saved thread"]
    if len(documents) > 1:
        report.add_skipped("repeated threads", location, len(documents) - 1)
    if not documents:
        created_at = min((message.time for message in messages if message.time), default=staging.now)
        documents = [dump_document(Thread(id=id, created_at=created_at))]
    return AssembledThread(
        id=id,
        doc=None if None in documents else documents[0],
        owner=next((record.owner for record in staged if record.owner), None),
        rows=rows,
        non_export_ids={row.id for row in plan.inserts},
        has_times=not untimed,
        location=location,
    )


def _format_location(staging: Staging, record: StagedRecord) -> str:
    return staging.format_location(record.source, record.line)


def _group_by_source(records: list[StagedRecord]) -> list[list[StagedRecord]]:
    return [list(group) for _, group in itertools.groupby(records, lambda record: record.source)]


def _build_row(message: StagedRecord, default_time: float) -> Row:
    assert message.id and message.doc
    document = f'{{"id":{to_json(message.id).decode()},"created_at":{message.time or default_time},{message.doc[1:]}'
    return Row(message.id, "message", message.run_id, document, None, message.app_key)


def _exclude_prefix_sources(staging: Staging, untimed: list[StagedRecord], report: ImportReport) -> list[StagedRecord]:
    """Excludes each source that is a prefix of the longest one. Without times, no other overlap is detectable."""
    sources = _group_by_source(untimed)
    longest = max(sources, key=len)
    remaining = []
    for messages in sources:
        is_prefix = messages is not longest and all(
            (message.id == other.id or not message.id or not other.id)  # Either source may lack the `id` column.
            and has_same_text(message.doc or "", other.doc or "")
            for message, other in zip(messages, longest, strict=False)
        )
        if is_prefix:
            report.add_skipped(DUPLICATE_MESSAGES, _format_location(staging, messages[0]), len(messages))
        else:
            remaining += messages
    return remaining


def _deduplicate_ids(staging: Staging, messages: list[StagedRecord], report: ImportReport) -> list[StagedRecord]:
    """Returns the messages with one version of each id, once per source."""
    versions: dict[str | None, StagedRecord] = {}
    for message in messages:
        previous = versions.get(message.id)
        versions[message.id] = _select_version(staging, previous, message) if previous else message
    if len(versions) == len(messages):
        return messages
    # A duplicate in another source is retained, because it determines how the two sources interleave.
    unique: dict[tuple[int, str | None], StagedRecord] = {}
    for message in messages:
        if (message.source, message.id) in unique:
            report.add_skipped(DUPLICATE_MESSAGES, _format_location(staging, message))
        else:
            version = versions[message.id]
            unique[message.source, message.id] = message._replace(doc=version.doc, time=version.time)
    return list(unique.values())


def _select_version(staging: Staging, first: StagedRecord, second: StagedRecord) -> StagedRecord:
    """Returns the more complete of two records with the same id. Raises TransferError if they are different messages."""
    if first.doc == second.doc:
        return first
    first_fields, second_fields = from_json(first.doc or ""), from_json(second.doc or "")
    if first.role == second.role:
        if "status" in first_fields:  # Only an unfinished message has the key.
            return second if "status" not in second_fields or len(second.doc or "") > len(first.doc or "") else first
        if "status" in second_fields or first_fields["content"] == second_fields["content"]:
            return first
    raise TransferError(
        f"{_format_location(staging, second)}: {second.id} is also the id of a different message, at "
        f"{_format_location(staging, first)}. Remove one of them, or remove their ids."
    )


class _OrderedSource(NamedTuple):
    """One source's messages of a thread, oldest first."""

    messages: list[StagedRecord]
    is_listed_newest_first: bool

    @property
    def time_range(self) -> tuple[float, float]:
        return self.messages[0].time or 0, self.messages[-1].time or 0

    @property
    def sort_key(self) -> tuple[tuple[float, float], int]:
        """Of two newest-first pages with the same time range, the later page has the older messages."""
        first = self.messages[0]
        return self.time_range, -first.source if self.is_listed_newest_first and first.time else first.source


def _merge_sources(
    staging: Staging, messages: list[StagedRecord], order: MessageOrder | None, report: ImportReport
) -> list[Row]:
    """Returns the messages of all sources that are not exports, oldest first, each once."""
    sources = []
    for listed in _group_by_source(messages):
        ordered = sort_oldest_first(staging, listed, order, report)
        is_newest_first = ordered[0] is not listed[0] or staging.sources[listed[0].source].is_list_page
        sources.append(_OrderedSource(ordered, is_newest_first))
    if len(sources) == 1:
        return [_build_row(message, staging.now) for message in sources[0].messages]
    sources.sort(key=lambda source: source.sort_key)

    timeline = _Timeline(staging, report)
    for index, source in enumerate(sources):
        duplicate_count = timeline.add_source(source.messages)
        if index and not duplicate_count and sources[index - 1].time_range == source.time_range:
            report.add_note(
                "File boundaries whose order no timestamp or overlap confirms", source.messages[0].thread_id
            )
    return timeline.list_rows()


class _Timeline:
    """Rows grouped by second. Duplicates have the same second, so adding a source merges only the seconds that it has."""

    def __init__(self, staging: Staging, report: ImportReport) -> None:
        self._staging = staging
        self._report = report
        self._rows_by_second: dict[int, list[Row]] = {}
        self._source_by_id: dict[str, int] = {}

    def add_source(self, messages: list[StagedRecord]) -> int:
        """Adds one source's ordered messages, and returns the number of duplicates among them."""
        groups = itertools.groupby(messages, lambda message: int(message.time or 0))
        return sum(self._merge_second(second, list(group)) for second, group in groups)

    def list_rows(self) -> list[Row]:
        return [row for second in sorted(self._rows_by_second) for row in self._rows_by_second[second]]

    def _merge_second(self, second: int, messages: list[StagedRecord]) -> int:
        rows = self._rows_by_second.setdefault(second, [])
        incoming = [_build_row(message, self._staging.now) for message in messages]
        # Messages without a time have no fingerprint, so only their ids match.
        sequence = plan_merge(rows, incoming, MergeMode.APPEND).sequence if second and rows else incoming
        duplicates = {}
        for message, row, resolved in zip(messages, incoming, sequence, strict=True):
            if resolved.id in self._source_by_id:
                duplicates[resolved.id] = message, row
            else:
                self._source_by_id[row.id] = message.source
        if second or duplicates:
            merged = interleave_rows(rows, sequence)
            rows[:] = [self._select_row(row, *duplicates[row.id]) if row.id in duplicates else row for row in merged]
        else:
            rows += incoming
        return len(duplicates)

    def _select_row(self, existing: Row, message: StagedRecord, duplicate: Row) -> Row:
        """Returns the later source's row if the texts differ, and otherwise the row with more information."""
        assert existing.doc and duplicate.doc
        existing_source = self._source_by_id.pop(existing.id)
        if has_same_text(existing.doc, duplicate.doc):
            self._report.add_skipped(DUPLICATE_MESSAGES, _format_location(self._staging, message))
            selected = max(existing, duplicate, key=lambda row: (not is_generated_id(row.id), len(row.doc or "")))
        else:
            self._report.add_skipped(EDITED_MESSAGES, _format_location(self._staging, message))
            selected = duplicate if message.source > existing_source else existing
        self._source_by_id[selected.id] = max(message.source, existing_source)
        return selected._replace(app_key=existing.app_key or duplicate.app_key)


def _merge_exports(staged: list[StagedRecord], location: str, report: ImportReport) -> list[Row]:
    """Returns the rows of all exports, each id once. A tombstone in one export applies to the others."""
    exported = [record for record in staged if not record.role and record.kind not in THREAD_KINDS]
    rows: list[Row] = []
    for records in _group_by_source(exported):
        incoming = [
            Row(item.id or "", item.kind, item.run_id, item.doc, item.tombstone, item.app_key) for item in records
        ]
        rows = interleave_rows(rows, incoming)
    if len(rows) < len(exported):
        report.add_skipped("records that are in several exports", location, len(exported) - len(rows))
    digests = {record.id: record.tombstone for record in exported if record.doc is None}
    return [row._replace(doc=None, trace=digests[row.id]) if row.id in digests else row for row in rows]


def exclude_deleted_records(staging: Staging, staged: list[StagedRecord], report: ImportReport) -> list[StagedRecord]:
    """Returns one thread's records without the deletion markers and their targets. Markers do not apply to exports."""
    markers = [record for record in staged if record.kind == DELETION_MARKER]
    is_thread_deleted = staged[0].thread_id in staging.deleted_thread_ids
    if not markers and not is_thread_deleted and not staging.deleted_message_keys:
        return staged
    if is_thread_deleted:
        targets = [record for record in staged if record.role or record.kind in ("saved thread", "mention")]
    else:
        targets = _find_marker_targets(staging, markers, [record for record in staged if record.role])
    target_identities = set(map(id, targets))  # Two records on one line can be equal.
    remaining = []
    for record in staged:
        if id(record) in target_identities:
            report.add_skipped(DELETED_BY_MARKER, _format_location(staging, record))
        elif record.kind != DELETION_MARKER:
            remaining.append(record)
    return remaining


def _find_marker_targets(
    staging: Staging, markers: list[StagedRecord], messages: list[StagedRecord]
) -> list[StagedRecord]:
    """Returns the messages that a marker references by id and, in sources without that id, those that it matches."""
    markers_by_id = {marker.id: marker for marker in markers if marker.id}
    markers_by_second = defaultdict(list)
    for marker in markers:
        if marker.doc:
            markers_by_second[int(marker.time or 0)].append(marker)

    targets = []
    for source_messages in _group_by_source(messages):
        unreferenced = []
        for message in source_messages:
            if _is_deleted_by_service_id(staging, message) or _references_row(
                markers_by_id.get(message.id or ""), message
            ):
                targets.append(message)
            else:
                unreferenced.append(message)
        source_ids = {message.id for message in source_messages if message.id}
        candidates = [
            marker
            for second in {int(message.time or 0) for message in unreferenced}
            for marker in markers_by_second.get(second, [])
            if marker.source != source_messages[0].source and marker.id not in source_ids
        ]
        if candidates:
            targets += _match_markers(candidates, unreferenced)
    return targets


def _match_markers(markers: list[StagedRecord], messages: list[StagedRecord]) -> list[StagedRecord]:
    """Returns the messages that match a marker, with the markers in the role of the stored rows."""
    rows = [  # An app's id is only valid within its source, so a unique generated id replaces it.
        _build_row(record if is_service_id(record.id) else record._replace(id=f"msg_{index:024x}"), default_time=0)
        for index, record in enumerate(markers + messages)
    ]
    marker_rows, message_rows = rows[: len(markers)], rows[len(markers) :]
    matches = plan_merge(marker_rows, message_rows, MergeMode.APPEND).matches
    return [message for message, row in zip(messages, message_rows, strict=True) if row.id in matches]


def _is_deleted_by_service_id(staging: Staging, message: StagedRecord) -> bool:
    """Raises TransferError if a deletion without a thread id matches messages in several threads."""
    if (message.thread_id, message.id) in staging.deleted_message_keys:
        return True
    if (None, message.id) not in staging.deleted_message_keys:
        return False
    if message.id in staging.ambiguous_message_ids:
        raise TransferError(
            f"{_format_location(staging, message)}: several threads have a message {message.id}, and the "
            "record that marks it as deleted has no 'thread_id'. Add 'thread_id' to that record."
        )
    return True


def _references_row(marker: StagedRecord | None, message: StagedRecord) -> bool:
    """Returns whether `marker`, which has the id of `message`, refers to it.

    The id may be a row number, so the time or the text must also match.
    """
    if marker is None:
        return False
    if marker.time and message.time:
        return int(marker.time) == int(message.time)
    return not marker.doc or has_same_text(marker.doc, message.doc or "")
