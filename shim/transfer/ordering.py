"""Orders the messages that one source contains for one thread.

Messages are sorted by time. Ties follow the direction of the listing, which is inferred for each thread: a file that
lists its newest conversation first usually lists each conversation oldest first.
"""

from itertools import pairwise

from shim.model.errors import TransferError
from shim.transfer.models import ImportReport, MessageOrder
from shim.transfer.staging import StagedRecord, Staging

_FORWARDS, _BACKWARDS = 1, -1


def sort_oldest_first(
    staging: Staging, messages: list[StagedRecord], order: MessageOrder | None, report: ImportReport
) -> list[StagedRecord]:
    """Returns `messages` sorted by time. Raises TransferError if the evidence for the order of ties conflicts.

    Ties follow `order` if it is set. Otherwise they follow numeric ids that are listed out of order, if role
    alternation agrees, and otherwise the direction that `_infer_direction` returns.
    """
    forwards, backwards = _sort_by_time(messages), _sort_by_time(messages[::-1])
    if forwards == backwards:
        return forwards
    if order:
        return backwards if order == MessageOrder.newest_first else forwards
    # Ids that are not monotonic are not the file's row numbers, so they are probably a database's keys.
    if len(_find_directions(_parse_numeric_ids(messages))) > 1:
        sorted_by_id = _sort_by_time(sorted(messages, key=lambda message: int(message.original_id or 0)))
        if _count_role_repeats(sorted_by_id) > min(_count_role_repeats(forwards), _count_role_repeats(backwards)):
            report.add_note(
                "Threads whose id order was ignored because their roles contradict it (see --order)",
                _get_thread_id(messages),
            )
        else:
            report.add_note("Threads whose timestamp ties were sorted by id (see --order)", _get_thread_id(messages))
            return sorted_by_id
    # Positive if the roles alternate more often in the listed order, starting with `user`.
    forward_score = _count_role_repeats(backwards) - _count_role_repeats(forwards)
    direction = _infer_direction(staging, messages, forward_score, report)
    if direction is None:
        first = messages[0]
        raise TransferError(
            f"{staging.format_location(first.source, first.line)}: the timestamps in {first.thread_id} do not determine its "
            "order. Pass --order newest-first or --order oldest-first to specify how messages with equal or missing "
            "timestamps are listed."
        )
    return backwards if direction == _BACKWARDS else forwards


def _infer_direction(
    staging: Staging, messages: list[StagedRecord], forward_score: int, report: ImportReport
) -> int | None:
    """Returns the direction in which the source lists ties, or None if the evidence conflicts.

    The evidence, in order of precedence, is the thread's timestamps or descending numeric ids, the timestamps of the
    source's other threads, and role alternation (`forward_score`). Without evidence, a list page is newest first and
    any other source is oldest first.
    """
    source_index = messages[0].source
    source = staging.sources[source_index]
    thread_directions = _find_directions([message.time for message in messages if message.time])
    # Ascending ids may be only the file's row numbers, but descending ids are a database's keys.
    if not thread_directions and _find_directions(_parse_numeric_ids(messages)) == {_BACKWARDS}:
        thread_directions = {_BACKWARDS}
    if thread_directions == {_BACKWARDS} and source.is_list_page:
        return _BACKWARDS  # The API also reverses messages with equal times.
    directions = thread_directions or staging.directions_by_source[source_index]
    if directions == {_FORWARDS}:
        return _FORWARDS
    if directions == {_BACKWARDS}:
        return _BACKWARDS if forward_score <= 0 else None  # A descending SQL sort need not reverse ties.
    if len(thread_directions) > 1:  # The rows are shuffled, so their positions are weak evidence.
        if forward_score > 0:
            report.add_note(
                "Threads whose rows are not sorted by time, and whose ties retain the file's order",
                _get_thread_id(messages),
            )
        return _FORWARDS if forward_score > 0 else None
    if forward_score > 0:
        return _FORWARDS
    if source.is_list_page:
        if forward_score == 0:
            report.add_note(
                "Threads assumed to be newest first, which is the API's default (see --order)", _get_thread_id(messages)
            )
        return _BACKWARDS
    if forward_score < 0 or directions or source.trend < 0:
        return None
    report.add_note("Threads assumed to be oldest first, without evidence (see --order)", _get_thread_id(messages))
    return _FORWARDS


def _get_thread_id(messages: list[StagedRecord]) -> str:
    return messages[0].thread_id


def _sort_by_time(messages: list[StagedRecord]) -> list[StagedRecord]:
    return sorted(messages, key=lambda message: message.time or 0)


def _find_directions(values: list[float]) -> set[int]:
    """Returns the directions in which consecutive values change."""
    return {_FORWARDS if after > before else _BACKWARDS for before, after in pairwise(values) if after != before}


def _parse_numeric_ids(messages: list[StagedRecord]) -> list[float]:
    ids = [message.original_id or "" for message in messages]
    return list(map(int, ids)) if all(map(str.isdecimal, ids)) else []


def _count_role_repeats(messages: list[StagedRecord]) -> int:
    """Counts consecutive messages with the same role, and a first message with the role `assistant`."""
    roles = ["assistant", *(message.role for message in messages)]
    return sum(before == after for before, after in pairwise(roles))
