"""Reads an import file as records with their line numbers.

CSV, JSON Lines and JSON arrays are streamed. A JSON object is parsed in memory, with any records that it contains.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from shim.model.errors import TransferError
from shim.model.objects import Json
from shim.sdk.extras import require_extra
from shim.search.encoding import detect_encoding, is_ambiguous_encoding, read_sample
from shim.transfer.fields import (
    find_aliased_fields,
    find_role,
    get_canonical_names,
    normalize_name,
    reject_ambiguous_names,
)
from shim.transfer.models import MAX_RECORD_CHARACTERS, ImportOptions, ImportReport, InvalidRecordError, SourceRecord

FileOpener = Callable[[Path], AbstractContextManager[BinaryIO]]

# The start of an object, an array, or an object inside a JSON string. A CSV file's title may start with a bracket too.
JSON_START_PATTERN = re.compile(r'[\s\ufeff]*(\{\s*("|\}|$)|\[\s*([\[\]{"]|null\b|$)|"\{\\)')
_EXPORT_HEADER = b'{"object":"shim.export",'
_FORMAT_SAMPLE_CHARACTERS = 10_000

_REQUIRED_FIELDS = {"thread_id", "role", "content"}
_MAX_HEADER_LINE = 20
_NO_QUOTING_ADVICE = "Pass --no-quoting to read quotes as text"
_COPY_ESCAPE = re.compile(r"\\[nrt\\]")

_LIST_NAMES = ("data", "messages", "threads", "assistants", "conversations")
_LIST_KEYS = {convert_case(name) for name in _LIST_NAMES for convert_case in (str, str.title, str.upper)}
_WHITESPACE = re.compile(r"\s*")
_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # Concatenated files have one byte-order mark each.
_RECORD_LIST_START_PATTERN = re.compile(r"\[\s*[\[\]{]")
_QUOTED_JSON_START_PATTERN = re.compile(r'"[\[{]')
_MIN_READ_CHARACTERS = 1_000_000
_MAX_TOKEN_CHARACTERS = 16  # An upper bound for the length of a literal or an escape, such as `-Infinity`.
_MAX_LIST_DEPTH = 10
_MAX_VALUE_DEPTH = 100
_TRUNCATION_ERROR = "the file ends inside a JSON value, so it is truncated"
_JSON_DECODER = json.JSONDecoder(parse_constant=lambda name: None)  # Data frames write NaN for a missing value.


def require_import_extra() -> None:
    """Raises ShimError, with the install command, if the `import` extra is not installed."""
    require_extra("import", "chardet", "dateutil", "yaml")


def read_records(
    path: Path, open_file: FileOpener, options: ImportOptions, report: ImportReport
) -> Iterator[SourceRecord]:
    """Yields the records of a JSON, JSON Lines or CSV file. Raises InvalidRecordError or TransferError."""
    with open_file(path) as binary:
        encoding = _select_encoding(binary, str(path), options, report)
        binary.seek(0)
        try:
            file = io.TextIOWrapper(binary, encoding=encoding, newline="")  # Preserves line endings inside CSV cells.
        except LookupError:
            raise TransferError(f"There is no text encoding called '{encoding}'.") from None
        try:
            yield from _read_text_records(file, str(path), options, report)
        except UnicodeDecodeError as error:
            offset = binary.tell() - len(error.object) + error.start
            binary.seek(0)
            line = binary.read(offset).count(b"\n") + 1
            raise InvalidRecordError(
                f"this is not {encoding} text. Name the file's encoding with --encoding", line
            ) from None


def _select_encoding(binary: BinaryIO, name: str, options: ImportOptions, report: ImportReport) -> str:
    if binary.read(len(_EXPORT_HEADER)) == _EXPORT_HEADER:
        # The export format is UTF-8 with Unix times, so a restore does not need the extra.
        return options.encoding or "utf-8"
    require_import_extra()
    if options.encoding:
        return options.encoding
    if not (encoding := detect_encoding(binary)):
        raise TransferError(f"{name} is not text. If it is JSON or CSV, name its encoding with --encoding.")
    if is_ambiguous_encoding(encoding):
        words = re.split(r"[\s,;\"]+", read_sample(binary).decode(encoding, errors="replace"))
        examples = ", ".join([word[:20] for word in dict.fromkeys(words) if not word.isascii()][:5])
        report.add_note(
            f"Files read as {encoding}, which is a guess that --encoding overrides", f"{name}, with {examples}"
        )
    return encoding


def _read_text_records(file: TextIO, name: str, options: ImportOptions, report: ImportReport) -> Iterator[SourceRecord]:
    sample = file.read(_FORMAT_SAMPLE_CHARACTERS)
    file.seek(0)
    if sample.startswith("\N{BYTE ORDER MARK}"):  # Only some codecs remove it, and it would hide a cell's quote.
        sample = sample.removeprefix(file.read(1))
    if not sample.strip():
        raise TransferError(f"{name} is empty.")
    if JSON_START_PATTERN.match(sample):
        return iter(_JsonReader(file))
    return iter(_CsvReader(file, name, options.has_quoting, report))


class _CsvReader:
    """An iterator over the rows after a CSV file's header."""

    def __init__(self, file: TextIO, name: str, has_quoting: bool, report: ImportReport) -> None:
        csv.field_size_limit(MAX_RECORD_CHARACTERS)
        self._file = file
        self._name = name
        self._report = report
        self._has_quoting = has_quoting
        self._header_line, self._delimiter, header = _find_header(file, name, report)
        self._has_space_after_delimiter = header.count(self._delimiter) == header.count(f"{self._delimiter} ")
        cells = _split_cells(header, self._delimiter)
        self._normalized_header = list(map(normalize_name, cells))
        self._columns = _build_column_names(cells)
        try:
            reject_ambiguous_names(tuple(self._columns))
        except ValueError as error:
            raise InvalidRecordError(str(error), self._header_line) from None
        fields = get_canonical_names(tuple(self._columns))
        self._role_column, self._thread_column = fields.index("role"), fields.index("thread_id")
        self._content_name = self._columns[fields.index("content")]

    def __iter__(self) -> Iterator[SourceRecord]:
        reader = csv.reader(
            self._file,
            delimiter=self._delimiter,
            skipinitialspace=self._has_space_after_delimiter,
            quoting=csv.QUOTE_MINIMAL if self._has_quoting else csv.QUOTE_NONE,
            strict=True,
        )
        line = self._header_line + 1
        try:
            for cells in reader:
                next_line = self._header_line + reader.line_num + 1
                # Spreadsheets pad with empty rows, and concatenated files repeat the header.
                if any(map(str.strip, cells)) and not self._is_header(cells):
                    row = self._build_row(cells, line)
                    if next_line > line + 1:
                        self._reject_embedded_rows(list(row.values()), line)
                    self._report_escapes(row.get(self._content_name, ""), line)
                    yield SourceRecord(line, row, is_csv=True)
                line = next_line
        except csv.Error as error:
            raise InvalidRecordError(
                f"this row has a stray or unclosed quote ({error}). {_NO_QUOTING_ADVICE}", line
            ) from None

    def _report_escapes(self, text: str, line: int) -> None:
        """Reports possible escapes of COPY's text format, which cannot be distinguished from literal backslashes."""
        if text == r"\N" or (self._delimiter == "\t" and _COPY_ESCAPE.search(text)):
            note = r"Texts in which \n or \N was kept as written (from PostgreSQL, use COPY with FORMAT csv)"
            self._report.add_note(note, f"{self._name}, line {line}")

    def _is_header(self, cells: list[str]) -> bool:
        if len(cells) <= self._role_column or find_role(cells[self._role_column]):
            return False
        return list(map(normalize_name, cells)) == self._normalized_header

    def _build_row(self, cells: list[str], line: int) -> dict[str, str]:
        if any(map(str.strip, cells[len(self._columns) :])):
            reason = f"this row has more cells than the header; is there an unquoted {self._delimiter!r} in it?"
            raise InvalidRecordError(reason, line)
        return dict(zip(self._columns, cells, strict=False))

    def _reject_embedded_rows(self, cells: list[str], line: int) -> None:
        """Raises InvalidRecordError if a cell contains rows, as happens between two stray quotes in a file without
        quoting.
        """
        if len(cells) <= self._thread_column:
            return
        thread_ids = ("thread_", cells[self._thread_column])
        for text in self._delimiter.join(cells).splitlines()[1:]:
            embedded_cells = [cell.strip() for cell in text.split(self._delimiter)]
            if len(embedded_cells) < len(self._columns):
                continue
            role, thread_id = embedded_cells[self._role_column], embedded_cells[self._thread_column]
            if find_role(role) and thread_id.startswith(thread_ids):
                raise InvalidRecordError(f"unbalanced quote: the field spans later rows. {_NO_QUOTING_ADVICE}", line)


def _find_header(file: TextIO, name: str, report: ImportReport) -> tuple[int, str, str]:
    """Returns the header's line number, delimiter and text."""
    for number in range(1, _MAX_HEADER_LINE + 1):
        text = file.readline(100_000)
        for delimiter in ",;\t|":
            if find_aliased_fields(_split_cells(text, delimiter)) >= _REQUIRED_FIELDS:
                return number, delimiter, text
        if normalize_name(text) not in ("", "sep"):  # "sep=;" tells Excel the delimiter.
            report.add_skipped("lines above a header", f"{name}, line {number}")
    raise InvalidRecordError("this is neither JSON nor CSV with a header that has thread_id, role and content", 1)


def _split_cells(text: str, delimiter: str) -> list[str]:
    return next(csv.reader([text], delimiter=delimiter), [])


def _build_column_names(header: list[str]) -> list[str]:
    """Returns a unique name for each column."""
    columns: list[str] = []
    for number, cell in enumerate(header, 1):
        name = cell if cell.strip() else f"column {number}"
        while name in columns:
            name += "'"
        columns.append(name)
    return columns


def read_json_text(text: str, line: int) -> Iterator[SourceRecord]:
    """Yields the records in JSON text that is embedded at `line` of a file."""
    try:
        for record in _JsonReader(io.StringIO(text)):
            yield record._replace(line=line)
    except InvalidRecordError as error:
        raise InvalidRecordError(f"in embedded JSON text, {error}", line) from None


class _JsonReader:
    """An iterator over the records in a sequence of JSON values.

    `json` decodes the values. This class steps through arrays and `_LIST_KEYS`, because `json` does not report the
    line of an element. A string of JSON text is parsed if it is a record or the value of `messages`. Any other scalar
    in a record's position is yielded as an empty record.
    """

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""  # A buffer, which `_extend_buffer` and `_trim_buffer` advance through the file.
        self._position = 0
        self._line = 1
        self._line_position = 0  # The position at which `_line` was computed.

    def __iter__(self) -> Iterator[SourceRecord]:
        while self._skip_past(_SEPARATORS):
            yield from self._read_records(depth=0)

    def _read_records(self, depth: int) -> Iterator[SourceRecord]:
        self._trim_buffer()
        line, start = self._get_line(), self._position
        if depth > _MAX_LIST_DEPTH:
            raise InvalidRecordError(f"lists are nested more than {_MAX_LIST_DEPTH} deep", line)
        if self._text[start] == "[":
            for _ in self._iterate_elements("]"):
                yield from self._read_records(depth + 1)
            return
        value = self._decode_value()
        if isinstance(value, dict) and not _LIST_KEYS.isdisjoint(value):
            self._position = start
            for child in self._read_children(value, depth):
                yield child._replace(parent_records=(*child.parent_records, value))
            fields = {key: item for key, item in value.items() if key not in _LIST_KEYS or item != []}
            yield SourceRecord(line, fields, is_parent=len(fields) < len(value))
        elif self._position - start > MAX_RECORD_CHARACTERS:
            raise InvalidRecordError(f"this value is over {MAX_RECORD_CHARACTERS:,} characters long", line)
        elif isinstance(value, str) and JSON_START_PATTERN.match(value):
            yield from read_json_text(value, line)
        else:
            yield SourceRecord(line, value if isinstance(value, dict) else {})

    def _read_children(self, parent: Json, depth: int) -> Iterator[SourceRecord]:
        """Yields the records under the `_LIST_KEYS` of the object at `_position`, and empties them in `parent`."""
        for _ in self._iterate_elements("}"):
            key = self._decode_value()
            self._position = self._text.index(":", self._position) + 1
            self._skip_past(_WHITESPACE)
            if not self._is_record_list(key):
                self._decode_value()
                continue
            parent[key] = []
            for child in self._read_records(depth + 1):
                yield child._replace(is_in_messages=True) if key.lower() == "messages" else child

    def _is_record_list(self, key: str) -> bool:
        """Returns whether the value of `key`, which starts at `_position`, contains records."""
        if key not in _LIST_KEYS:
            return False
        if key.lower() == "data":  # A message may have an unrelated `data` field.
            return bool(_RECORD_LIST_START_PATTERN.match(self._text, self._position))
        if key.lower() == "messages" and _QUOTED_JSON_START_PATTERN.match(self._text, self._position):
            return True
        return self._text[self._position] in "[{"

    def _iterate_elements(self, closing_bracket: str) -> Iterator[None]:
        """Yields at each element of the array or object at `_position`. The caller must consume the element."""
        self._position += 1
        while (character := self._skip_past(_SEPARATORS)) != closing_bracket:
            if not character:
                raise InvalidRecordError(_TRUNCATION_ERROR, self._get_line())
            yield
        self._position += 1

    def _decode_value(self) -> Any:
        start = self._position
        try:
            value, end = self._decode_complete_value()
            bracket_count = self._text.count("{", start, end) + self._text.count("[", start, end)
            if bracket_count > _MAX_VALUE_DEPTH and _measure_depth(value) > _MAX_VALUE_DEPTH:
                raise RecursionError
        except json.JSONDecodeError as error:
            self._position = error.pos
            reason = _TRUNCATION_ERROR if error.pos == len(self._text) else f"this is not valid JSON: {error.msg}"
            raise InvalidRecordError(reason, self._get_line()) from None
        except RecursionError:
            reason = f"this value cannot be read: it is nested more than {_MAX_VALUE_DEPTH} deep"
            raise InvalidRecordError(reason, self._get_line()) from None
        except ValueError as error:  # An integer with too many digits.
            raise InvalidRecordError(f"this value cannot be read: {error}", self._get_line()) from None
        self._position = end
        return value

    def _decode_complete_value(self) -> tuple[Any, int]:
        """Returns the value at `_position` and its end. Extends the buffer while it may end inside that value."""
        while True:
            safe_end = len(self._text) - _MAX_TOKEN_CHARACTERS
            try:
                value, end = _JSON_DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_incomplete = error.pos > safe_end or error.msg.startswith("Unterminated")
                if not may_be_incomplete or not self._extend_buffer():
                    raise
            else:
                if end <= safe_end or not self._extend_buffer():  # A prefix of a number is a number too.
                    return value, end

    def _skip_past(self, pattern: re.Pattern[str]) -> str:
        """Advances past `pattern`, and returns the next character, or "" at the end of the file."""
        while True:
            if match := pattern.match(self._text, self._position):
                self._position = match.end()
            if self._position < len(self._text) or not self._extend_buffer():
                return self._text[self._position : self._position + 1]

    def _extend_buffer(self) -> bool:
        """At least doubles the unparsed text, so that retries take linear time. Returns False at the end of the file."""
        text = self._file.read(max(_MIN_READ_CHARACTERS, len(self._text) - self._position))
        self._text += text
        return bool(text)

    def _trim_buffer(self) -> None:
        """Discards the text before `_position`, if that is over half of the buffer."""
        if self._position > len(self._text) // 2:
            self._get_line()
            self._text = self._text[self._position :]
            self._position = self._line_position = 0

    def _get_line(self) -> int:
        self._line += self._text.count("\n", self._line_position, self._position)
        self._line_position = self._position
        return self._line


def _measure_depth(value: object) -> int:
    """Returns the nesting depth of a JSON value, without recursion."""
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [item for parent in containers for item in (parent.values() if isinstance(parent, dict) else parent)]
    return depth
