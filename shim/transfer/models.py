"""The data types of an import: source records, options, and the report of what was imported, skipped or assumed."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from shim.model.objects import Json

MAX_RECORD_CHARACTERS = 64_000_000


class SourceRecord(NamedTuple):
    """A CSV row or a JSON object, with the field names of its source file."""

    line: int
    fields: Json
    parent_records: tuple[Json, ...] = ()
    """The other fields of each object that contains the record in one of its lists, innermost first."""
    is_parent: bool = False
    """Whether the record itself contained a list of records."""
    is_csv: bool = False
    is_in_messages: bool = False
    """Whether the record is inside a `messages` list."""


class InvalidRecordError(ValueError):
    """An error at `line` of an input file. The code that catches it adds the file's name."""

    def __init__(self, reason: str, line: int) -> None:
        super().__init__(reason)
        self.line = line


class MessageOrder(StrEnum):
    """The direction in which a file lists a thread's messages."""

    oldest_first = "oldest-first"
    newest_first = "newest-first"


class DateOrder(StrEnum):
    """The order of the components in an ambiguous date such as 01/02/25."""

    day_first = "day-first"
    month_first = "month-first"
    year_first = "year-first"


@dataclass(frozen=True)
class ImportOptions:
    """The parsing options of `shim import`. An option that is None is inferred for each file."""

    order: MessageOrder | None = None
    dates: DateOrder | None = None
    encoding: str | None = None
    has_quoting: bool = True
    """Whether a quote at the start of a CSV cell opens a quoted cell, rather than being part of the text."""


_MAX_REPORTED_NAMES = 30


@dataclass
class ImportReport:
    """The counts of the objects that one pass of an import inserted, skipped or flagged."""

    new_counts: Counter[str] = field(default_factory=Counter)
    """The objects that the store lacked, by kind."""
    existing_count: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    ignored_columns: Counter[str] = field(default_factory=Counter)
    ignored_keys: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    first_locations: dict[str, str] = field(default_factory=dict)
    """For each key of `skipped` and `notes`, the line or id of its first occurrence."""

    def add_skipped(self, description: str, location: str, count: int = 1) -> None:
        """Counts `count` records that are not imported. `description` is a plural noun phrase."""
        self.skipped[description] += count
        self.first_locations.setdefault(description, location)

    def add_note(self, heading: str, location: str) -> None:
        """Counts, under `heading`, an object that is imported but that the user should review."""
        self.notes[heading] += 1
        self.first_locations.setdefault(heading, location)

    def format_remarks(self) -> list[str]:
        """Returns one line for each count except `new_counts`."""
        lines = [f"Already in the store, and unchanged: {self.existing_count:,}." if self.existing_count else ""]
        lines += [
            f"Skipped {count:,} {label} (first: {self.first_locations[label]})."
            for label, count in self.skipped.items()
        ]
        lines += [
            _format_ignored_names("columns", self.ignored_columns),
            _format_ignored_names("keys", self.ignored_keys),
        ]
        lines += [f"{label}: {count:,} (first: {self.first_locations[label]})." for label, count in self.notes.items()]
        return [line for line in lines if line]


def _format_ignored_names(kind: str, counts: Counter[str]) -> str:
    names = [f"{name} ({count:,})" for name, count in counts.most_common(_MAX_REPORTED_NAMES)]
    if len(counts) > _MAX_REPORTED_NAMES:
        names.append(f"and {len(counts) - _MAX_REPORTED_NAMES:,} more")
    return f"Ignored {kind}: {', '.join(names)}." if names else ""
