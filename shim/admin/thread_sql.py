"""The SQL for operator searches: threads, failed runs, transcripts, and references to files and vector stores.

Documents are JSON text, so SQL only prefilters, with a pattern that every true match satisfies. The caller then checks
the loaded objects.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Generator, Iterator, Sequence, Set
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic_core import to_json

from shim.model.objects import Entry, Message, Run
from shim.store import schema
from shim.store.documents import load_document
from shim.store.listing import Condition
from shim.store.repository import Repository, build_column_conditions, load_entry

MAX_SEQ = 2**62
"""A `seq` greater than every row's."""

TEXT_FIELDS = ("value", "refusal", "arguments", "input", "output", "logs")
"""The keys, at any depth of an entry, of the text that a search reads."""

_threads, _entries, _runs = schema.threads.c, schema.entries.c, schema.runs.c
_MAY_HAVE_FAILED = sa.text(schema.MAY_HAVE_FAILED)  # Must equal the partial index's condition exactly.
_MAX_PATTERN_LENGTH = 200
_EXTRA_CASE_VARIANTS = "σςẞϴ\N{OHM SIGN}\N{ANGSTROM SIGN}"  # Case conversion does not always produce these.
_ESCAPE_SUFFIX_PATTERN = re.compile(r"[bfnrt]|u?[0-9a-f]{1,4}", re.IGNORECASE)


class ThreadOverview(NamedTuple):
    """The data that a thread list displays for one thread."""

    message_count: int
    first_message: Message | None
    last_entry: Entry | None
    last_run: Run | None


def combine_conditions(conditions: list[Condition]) -> Condition:
    return sa.and_(sa.true(), *conditions)


def build_metadata_prefilter(key: str, value: str) -> Condition:
    """Returns a prefilter for threads whose metadata has `value` at `key`, as a string or as other JSON."""
    key_prefix = f"{to_json(key).decode()}:"
    encoded_values = (to_json(value).decode(), value.replace("\0", ""))
    return sa.or_(
        *(_threads.doc.contains(key_prefix + encoded_value, autoescape=True) for encoded_value in encoded_values)
    )


def build_creation_time_conditions(earliest: float | None, latest: float | None) -> list[Condition]:
    conditions = [] if earliest is None else [_threads.created_at >= earliest]
    return conditions if latest is None else [*conditions, _threads.created_at < latest]


def build_failed_run_prefilter(repository: Repository) -> Condition:
    """Returns a prefilter for threads that have a failed or expired run."""
    failed = sa.select(_runs.thread_id).where(_runs.tenant == repository.tenant, _MAY_HAVE_FAILED)
    # Without ORDER BY, which only a LIMIT preserves, SQLite may use an index of all runs, not that of failed runs.
    return _threads.id.in_(failed.order_by(_runs.seq).limit(sa.literal(MAX_SEQ, sa.BigInteger)))


def iter_failed_run_candidates(repository: Repository, limit: int | None = None, **scope: str) -> Iterator[Run]:
    """Yields the runs that match `schema.MAY_HAVE_FAILED`, newest first."""
    query = sa.select(_runs.doc).where(*build_column_conditions(schema.runs, *scope), _MAY_HAVE_FAILED)
    documents = repository.execute(query.order_by(_runs.seq.desc()).limit(limit), **scope).scalars()
    return (load_document(Run, document) for document in documents)


def prefilter_threads_by_text(repository: Repository, ids: list[str], text: str) -> set[str]:
    """Returns the `ids` of threads with an entry that may contain `text`, ignoring case."""
    entries = _build_entry_candidates_query(repository, text).where(_entries.thread_id == _threads.id)
    query = sa.select(_threads.id).where(_threads.tenant == repository.tenant, _threads.id.in_(ids))
    # As a scalar, the subquery is read for each thread, and only to its first match. PostgreSQL may make EXISTS a join.
    first_match = entries.with_only_columns(_entries.seq).limit(1).scalar_subquery()
    return set(repository.connection.scalars(query.where(first_match.is_not(None))))


def iter_entry_candidates(repository: Repository, thread_id: str, text: str) -> Generator[Entry, None, None]:
    query = _build_entry_candidates_query(repository, text).where(_entries.thread_id == thread_id)
    with repository.connection.execute(query, execution_options={"yield_per": 20}) as rows:
        yield from (load_entry(row.kind, row.doc) for row in rows)


def get_unicode_forms(text: str) -> set[str]:
    """Returns `text` with its NFC and NFD normalizations."""
    return {text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)}


def _build_entry_candidates_query(repository: Repository, text: str) -> sa.Select[Any]:
    prefilter = sa.or_(*(_build_text_prefilter(repository, form) for form in sorted(get_unicode_forms(text))))
    query = sa.select(_entries.kind, _entries.doc).filter_by(tenant=repository.tenant)
    return query.where(_entries.kind != "message_creation", prefilter)


def _build_text_prefilter(repository: Repository, text: str) -> Condition:
    """Returns a prefilter for entries that contain `text`.

    Only letters and digits are matched, since JSON inside an entry may escape any other character.
    """
    words = re.findall(r"[^\W_]+", text[:_MAX_PATTERN_LENGTH])
    doc, is_sqlite = _entries.doc, repository.connection.dialect.name == "sqlite"

    def build_like_condition(encode_letter: Callable[[str], str]) -> Condition:
        pattern = "%".join(["", *("".join(map(encode_letter, word)) for word in words), ""])
        return (doc.like if is_sqlite else doc.ilike)(pattern, escape="/")

    # Each condition is slower than the previous one, and runs only on the rows that passed it.
    condition = build_like_condition(lambda letter: "_" if _needs_folding(letter) else letter)
    if is_sqlite and (
        word := max((candidate for candidate in words if _needs_folding(candidate[0])), key=len, default="")
    ):
        # GLOB is several times slower if it starts with a character class.
        condition &= sa.or_(
            *(
                doc.bool_op("GLOB")(f"*{first}{_build_case_insensitive_pattern(word[1:])}*")
                for first in _get_case_variants(word[0])
            )
        )
    condition &= doc.regexp_match(_build_phrase_regex(_find_longest_phrase(words)))
    return condition if all(map(str.isascii, words)) else condition | build_like_condition(_build_json_escape_pattern)


def _find_longest_phrase(words: list[str]) -> list[str]:
    """Returns the longest run of `words` in which only the last could end a JSON escape, as "n" or "4" could.

    Such a word matches throughout a sequence of escapes, and the regex would rescan the sequence from each match.
    """
    phrases: list[list[str]] = [[]]
    for word in words:
        phrases[-1].append(word)
        if _ESCAPE_SUFFIX_PATTERN.fullmatch(word):
            phrases.append([])
    return max(phrases, key=lambda phrase: len("".join(phrase)))


def _build_phrase_regex(words: list[str]) -> str:
    """Returns a Python and PostgreSQL regex for consecutive `words` in the value of a `TEXT_FIELDS` key."""
    letters = "".join(_get_case_variants(letter) for letter in sorted(set("".join(words))))
    gap = rf"(?:[^0-9A-Za-z{letters}]|\\[bfnrt]|\\u[0-9A-Fa-f]{{4}})+"
    any_field = "|".join(TEXT_FIELDS)
    return rf'"(?:{any_field})":"[^"]*(?:\\"[^"]*)*' + gap.join(map(_build_case_insensitive_pattern, words))


def _build_case_insensitive_pattern(word: str) -> str:
    """Returns a character class for each letter of `word`, since the databases fold only ASCII case."""
    return "".join(f"[{_get_case_variants(letter)}]" for letter in word)


def _build_json_escape_pattern(letter: str) -> str:
    """Returns the LIKE pattern for `letter` as escaped by `json.dumps` and then embedded in a document."""
    escape = json.dumps(letter)[1:-1].replace("\\", "\\\\")
    return re.sub(r"[0-9a-f]", "_", escape) if _needs_folding(letter) else escape


def get_thread_overview(repository: Repository, thread_id: str) -> ThreadOverview:
    first_document = repository.execute(_SELECT_FIRST_MESSAGE, thread_id=thread_id).scalar()
    entries, runs = (
        list_entries_before(repository, thread_id, MAX_SEQ, 1),
        list_runs_before(repository, thread_id, MAX_SEQ, 1),
    )
    return ThreadOverview(
        repository.get_message_count(thread_id),
        load_document(Message, first_document) if first_document else None,
        entries[0][1] if entries else None,
        runs[0][1] if runs else None,
    )


def list_entries_before(repository: Repository, thread_id: str, seq: int, limit: int) -> list[tuple[int, Entry]]:
    """Returns up to `limit` messages and tool steps before `seq`, with their positions, newest first."""
    rows: Sequence[Any] = repository.execute(_SELECT_ENTRIES_BEFORE, thread_id=thread_id, seq=seq, limit=limit).all()
    return [(row.seq, load_entry(row.kind, row.doc)) for row in rows]


def list_runs_before(repository: Repository, thread_id: str, seq: int, limit: int) -> list[tuple[int, Run]]:
    """Returns up to `limit` runs before `seq`, with their positions, newest first."""
    rows: Sequence[Any] = repository.execute(_SELECT_RUNS_BEFORE, thread_id=thread_id, seq=seq, limit=limit).all()
    return [(row.seq, load_document(Run, row.doc)) for row in rows]


def _get_case_variants(letter: str) -> str:
    lowercase = letter.lower()
    forms = {letter, lowercase, lowercase.upper(), lowercase.title(), *_EXTRA_CASE_VARIANTS}
    return "".join(sorted(form for form in forms if len(form) == 1 and form.casefold() == letter.casefold()))


def _needs_folding(character: str) -> bool:
    return not character.isascii() and len(_get_case_variants(character)) > 1


def _select_newest_before(table: sa.Table, *columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
    query = sa.select(table.c.seq, table.c.doc, *columns).where(
        *build_column_conditions(table, "thread_id"), table.c.doc.is_not(None)
    )
    query = query.where(table.c.seq < sa.bindparam("seq_", type_=sa.BigInteger))
    return query.order_by(table.c.seq.desc()).limit(sa.bindparam("limit_"))


_SELECT_ENTRIES_BEFORE = _select_newest_before(schema.entries, _entries.kind).where(_entries.kind != "message_creation")
_SELECT_RUNS_BEFORE = _select_newest_before(schema.runs)
_SELECT_FIRST_MESSAGE = (
    sa.select(_entries.doc)
    .where(*build_column_conditions(schema.entries, "thread_id"), _entries.kind == "message", _entries.doc.is_not(None))
    .order_by(_entries.seq)
    .limit(1)
)


_JSON_IDENTIFIER = re.compile(r'(?<=")[^"\\\s]+(?=")')
_PARENT_COLUMNS = {
    schema.assistants: schema.assistants.c.id,
    schema.threads: schema.threads.c.id,
    schema.runs: schema.runs.c.thread_id,
    schema.entries: schema.entries.c.thread_id,
    schema.vector_store_files: schema.vector_store_files.c.store_id,
}


class ReferenceScanner:
    """Finds which of `ids` an assistant, thread, run, message, step or vector store refers to.

    Every tenant counts, since tenants may share a backend. Any JSON string that equals an id counts as a reference.
    """

    def __init__(self, ids: Set[str], ignored_parent_ids: Set[str]) -> None:
        """`ignored_parent_ids` are the threads and vector stores whose references do not count."""
        self.referenced_ids: set[str] = set()
        self._ids = ids
        self._ignored_parent_ids = ignored_parent_ids
        self._scanned_seqs = dict.fromkeys(_PARENT_COLUMNS, 0)

    def scan_new_rows(self, repository: Repository, deleted_next: Collection[str] = ()) -> None:
        """Adds the references in the rows inserted since the last call.

        SQLite reuses the highest `seq` values after a deletion, so the scan position stays below the rows of the
        parents in `deleted_next`.
        """
        for table, parent in _PARENT_COLUMNS.items():
            seq, document = table.c.seq, table.c.doc
            last_row = sa.select(seq).where(parent.not_in(deleted_next)).order_by(seq.desc()).limit(1)
            start, self._scanned_seqs[table] = self._scanned_seqs[table], repository.connection.scalar(last_row) or 0
            # An entry has each file id under "file_id". The other tables are far smaller, and are read whole.
            condition = (seq > start) & (
                document.contains("file_id") if table is schema.entries else document.is_not(None)
            )
            for tenant, parent_id, text in _stream_rows(repository, condition, table.c.tenant, parent, document):
                if tenant != repository.tenant or parent_id not in self._ignored_parent_ids:
                    self.referenced_ids.update(id for id in _JSON_IDENTIFIER.findall(text) if id in self._ids)


def _stream_rows(
    repository: Repository, condition: sa.ColumnElement[bool], *columns: sa.ColumnElement[Any]
) -> Iterator[Any]:
    yield from repository.connection.execute(
        sa.select(*columns).where(condition), execution_options={"yield_per": 1000}
    )
