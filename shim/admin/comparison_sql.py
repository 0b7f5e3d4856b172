"""The stored results of `shim compare`, and the queries that select the turns to replay.

The results are stored documents (see `store/documents.py`), and their field names are keys of `shim compare --json`. As
in `thread_sql.py`, a text pattern only narrows a search.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import sqlalchemy as sa
from pydantic_core import to_json

from shim.admin.thread_sql import MAX_SEQ
from shim.model.objects import Document, Entry, Message, ToolCall, Usage
from shim.store import schema
from shim.store.documents import dump_document, load_document
from shim.store.repository import Repository, build_column_conditions, load_entry

Difference = Literal["error", "calls", "text", "none"]
"""How two responses differ, most severe first: one failed, in their tool calls, only in their text, or not at all."""


@dataclass(frozen=True, kw_only=True)
class ModelResponse(Document):
    """One model's response in one turn. `side` is the backend name."""

    side: str
    model: str
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    error: str | None = None
    first_token_seconds: float | None = None
    seconds: float | None = None
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True, kw_only=True)
class ComparedTurn(Document):
    """A stored turn, and its replay on another backend or model."""

    comparison_id: str
    created_at: float
    """The time when the comparison began."""
    thread_id: str
    run_id: str
    """Empty for an imported assistant message that has no run id."""
    question: str
    """The model's last input: a message, or tool outputs."""
    stored: ModelResponse
    replayed: ModelResponse
    difference: Difference
    notes: list[str] = field(default_factory=list)
    """Causes of difference other than the models, such as a truncated history."""


def sort_by_severity(turns: list[ComparedTurn]) -> list[ComparedTurn]:
    return sorted(turns, key=lambda turn: get_args(Difference).index(turn.difference))


_turns = schema.compared_turns.c


class ComparisonSummary(NamedTuple):
    """One execution of `shim compare`. `first_turn` supplies its time, backend and model."""

    first_turn: ComparedTurn
    differences: Counter[str]
    """The number of its turns with each kind of difference."""


def add_compared_turn(repository: Repository, turn: ComparedTurn) -> None:
    """Stores `turn`. Raises NotFoundError if its thread has been deleted."""
    repository.lock_thread_preserving_backup(turn.thread_id)
    columns = {"comparison_id": turn.comparison_id, "thread_id": turn.thread_id, "difference": turn.difference}
    repository.connection.execute(
        schema.compared_turns.insert(), {"tenant": repository.tenant, "doc": dump_document(turn), **columns}
    )


def list_newest_comparisons(repository: Repository, limit: int) -> list[ComparisonSummary]:
    first_seq = sa.func.min(_turns.seq)
    first_seqs = sa.select(first_seq).filter_by(tenant=repository.tenant).group_by(_turns.comparison_id)
    query = sa.select(_turns.doc).where(_turns.seq.in_(first_seqs.order_by(first_seq.desc()).limit(limit)))
    counts = sa.select(_turns.difference, sa.func.count().label("turns")).where(
        *build_column_conditions(schema.compared_turns, "comparison_id")
    )
    summaries = []
    for document in repository.connection.scalars(query.order_by(_turns.seq.desc())).all():
        turn = load_document(ComparedTurn, document)
        rows = repository.execute(counts.group_by(_turns.difference), comparison_id=turn.comparison_id)
        summaries.append(ComparisonSummary(turn, Counter({row.difference: row.turns for row in rows})))
    return summaries


def list_compared_turns(repository: Repository, comparison_id: str) -> list[ComparedTurn]:
    """Returns the comparison's turns, the most severe differences first."""
    query = (
        sa.select(_turns.doc)
        .where(*build_column_conditions(schema.compared_turns, "comparison_id"))
        .order_by(_turns.seq)
    )
    turns = [
        load_document(ComparedTurn, document)
        for document in repository.execute(query, comparison_id=comparison_id).scalars()
    ]
    return sort_by_severity(turns)


_entries = schema.entries.c
_IN_THREAD = build_column_conditions(schema.entries, "thread_id")
_SELECT_ENTRIES = sa.select(_entries.seq, _entries.kind, _entries.doc).where(_entries.doc.is_not(None))
_BATCH_SIZE = 500


class PositionedEntry(NamedTuple):
    """An entry and its position in the store."""

    position: int
    entry: Entry


def iter_newest_model_entries(
    repository: Repository, assistant_id: str | None, thread_id: str | None, skipped_thread_ids: Collection[str]
) -> Iterator[PositionedEntry]:
    """Yields the steps, and the messages that may be assistant messages, newest row first.

    The caller may add to `skipped_thread_ids` while iterating. Later batches exclude those threads.
    """
    query = _SELECT_ENTRIES.where(sa.or_(_entries.kind != "message", _entries.doc.contains('"role":"assistant"')))
    if assistant_id:
        query = query.where(_entries.doc.contains(to_json(assistant_id).decode(), autoescape=True))
    # With the bare column, the planner would use an index that starts with it, and then sort the whole tenant.
    query = query.where(*_IN_THREAD) if thread_id else query.where(_entries.tenant + "" == repository.tenant)
    query, before = query.order_by(_entries.seq.desc()).limit(_BATCH_SIZE), MAX_SEQ
    while True:
        batch = query.where(
            _entries.seq < sa.literal(before, sa.BigInteger), _entries.thread_id.not_in([*skipped_thread_ids])
        )
        rows = repository.execute(batch, thread_id=thread_id).all()
        yield from (PositionedEntry(row.seq, load_entry(row.kind, row.doc)) for row in rows)
        if len(rows) < _BATCH_SIZE:
            return
        before = rows[-1].seq


def list_run_entries(repository: Repository, thread_id: str, run_id: str) -> list[PositionedEntry]:
    """Returns the run's messages and steps, oldest first."""
    rows = repository.execute(_SELECT_RUN_ENTRIES, thread_id=thread_id, run_id=run_id)
    return [PositionedEntry(row.seq, load_entry(row.kind, row.doc)) for row in rows]


def get_first_deleted_position(repository: Repository, thread_id: str) -> int:
    """Returns the position of the thread's oldest deleted message, or `MAX_SEQ` if there is none."""
    return repository.execute(_SELECT_FIRST_DELETED_SEQ, thread_id=thread_id).scalar() or MAX_SEQ


def list_messages_with_attachments(repository: Repository, thread_id: str) -> list[tuple[int, Message]]:
    """Returns the messages that may have attachments, with their positions."""
    return [
        (row.seq, load_document(Message, row.doc))
        for row in repository.execute(_SELECT_WITH_ATTACHMENTS, thread_id=thread_id)
    ]


_SELECT_RUN_ENTRIES = _SELECT_ENTRIES.where(*build_column_conditions(schema.entries, "thread_id", "run_id")).order_by(
    _entries.seq
)
_SELECT_FIRST_DELETED_SEQ = sa.select(sa.func.min(_entries.seq)).where(*_IN_THREAD, _entries.doc.is_(None))
_SELECT_WITH_ATTACHMENTS = _SELECT_ENTRIES.where(
    *_IN_THREAD, _entries.kind == "message", _entries.doc.contains('"attachments":[{')
)
