"""Splits the files under a path into records: texts that contain an object completely or not at all.

A record is a line with its continuation lines, such as a log entry, an indented JSON value, a CSV row or an `INSERT`
statement. A row of a `COPY` statement, a YAML scalar and a notebook cell are records too.
"""

import gzip
import io
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO, cast

from shim.discovery.decoders import (
    COPY_HEADER_PATTERN,
    CSV_DECODERS,
    DECODERS,
    Decoder,
    decode_base64,
    decode_container_line,
)
from shim.search.encoding import detect_encoding, is_ambiguous_encoding

MAX_RECORD_CHARACTERS = 64_000_000
"""A longer record is split, with a warning."""

_EXCLUDED_DIRECTORIES = {".git", "node_modules", "site-packages", "__pycache__"}
_ARCHIVE_SUFFIXES = {".7z", ".bz2", ".tar", ".tgz", ".xz", ".zip", ".zst"}
_CODE_SUFFIXES = {".py", ".cjs", ".js", ".jsx", ".mjs", ".rb", ".ts", ".tsx"}
_MAX_YAML_DEPTH = 100
_BINARY_SAMPLE_BYTES = 1000
_NOTEBOOK_COMMAND = re.compile(r"^([ \t]*)[%!].*", re.MULTILINE)
_CONTINUATION_START = re.compile(r"[\s,()\]}]|VALUES\b", re.IGNORECASE)
_CONTINUED_ENDINGS = ("{", "[", "(", ",", ":")
_INSERT_START = re.compile(r"(?:INSERT|REPLACE) ", re.IGNORECASE)
_END_OF_COPY = "\\.\n"

WarningCallback = Callable[[str], None]


class TextRecord(NamedTuple):
    """A text to search for ids and objects, and its location."""

    file_name: str
    text: str
    number: int
    """The number of its first line, or of its notebook cell."""
    unit: str = "line"
    is_verbatim: bool = False
    """Whether the lines of `text` are consecutive lines of the file."""
    decoders: tuple[Decoder, ...] = DECODERS

    def format_location(self, line_offset: int = 0) -> str:
        return f"{self.file_name}, {self.unit} {self.number + (line_offset if self.is_verbatim else 0)}"


class SourceCode(NamedTuple):
    """A complete source file, to search for create and update calls."""

    file_name: str
    text: str
    is_python: bool


def read_records(source: Path, warn: WarningCallback) -> Iterator[TextRecord | SourceCode]:
    """Yields the records of every text file under `source`, in order of the files' modification times."""
    for path in sorted(_list_files(source, warn), key=os.path.getmtime):
        try:
            yield from _read_file(path, warn, is_explicit=path == source)
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            warn(f"{path} could not be read to its end: {error}.")


def _list_files(source: Path, warn: WarningCallback) -> Iterator[Path]:
    if not source.is_dir():
        yield source
        return
    tree = os.walk(source, onerror=lambda error: warn(f"A directory was not searched: {error}."))
    for directory, subdirectories, names in tree:
        subdirectories[:] = sorted(set(subdirectories) - _EXCLUDED_DIRECTORIES)
        yield from filter(os.path.isfile, (Path(directory, name) for name in sorted(names)))


def _read_file(path: Path, warn: WarningCallback, *, is_explicit: bool) -> Iterator[TextRecord | SourceCode]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _ARCHIVE_SUFFIXES:
        warn(f"{path} is an archive. Extract it to have it searched.")
        return
    with ExitStack() as stack:
        binary = _open_seekable(path, stack)
        if not (encoding := _detect_text_encoding(binary)):
            if is_explicit:
                warn(f"{path} is not text.")
            return
        name = f"{path} (read as {encoding}, which is a guess)" if is_ambiguous_encoding(encoding) else str(path)
        yield from _read_text(io.TextIOWrapper(binary, encoding=encoding, errors="replace"), name, suffix, warn)


def _detect_text_encoding(binary: BinaryIO) -> str | None:
    """Returns None only for a file that starts as binary data, because a log may contain such data in later lines."""
    has_null_bytes = b"\0" in binary.read(_BINARY_SAMPLE_BYTES)
    encoding = detect_encoding(binary)
    if has_null_bytes and (encoding is None or is_ambiguous_encoding(encoding)):
        return None
    return encoding or "utf-8"


def _open_seekable(path: Path, stack: ExitStack) -> BinaryIO:
    """Opens and decompresses the file. A pipe is copied to a temporary file, because it is read twice."""
    binary: BinaryIO = stack.enter_context(path.open("rb"))
    if not binary.seekable():
        pipe, binary = binary, cast(BinaryIO, stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        shutil.copyfileobj(pipe, binary)
        binary.seek(0)
    return cast(BinaryIO, stack.enter_context(gzip.open(binary))) if path.suffix.lower() == ".gz" else binary


def _read_text(file: TextIO, name: str, suffix: str, warn: WarningCallback) -> Iterator[TextRecord | SourceCode]:
    """Reads the file in the format of `suffix`, and then as lines, which also covers a template or a truncated file."""
    if suffix in (".yaml", ".yml"):
        with suppress(ValueError):
            yield from _read_yaml_scalars(file, name)
            return  # The scalars are all of its text.
    elif suffix == ".ipynb":
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            yield from _read_notebook(file, name)
    elif suffix in _CODE_SUFFIXES:
        yield SourceCode(name, file.read(MAX_RECORD_CHARACTERS), is_python=suffix == ".py")
    file.seek(0)
    yield from _group_lines(_read_lines(file), name, warn, is_csv=suffix in (".csv", ".tsv"))


def _read_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Yields the number and the text of each line. Lines that a container runtime has split are joined."""
    fragments: list[str] = []
    number = first_number = 1
    size = 0
    while line := file.readline(MAX_RECORD_CHARACTERS):
        number += line.endswith("\n")
        fragments.append(decode_container_line(line))
        size += len(fragments[-1])
        if fragments[-1].endswith("\n") or size >= MAX_RECORD_CHARACTERS:
            yield first_number, "".join(fragments)
            fragments, first_number, size = [], number, 0
    if fragments:
        yield first_number, "".join(fragments)


def _group_lines(
    lines: Iterator[tuple[int, str]], name: str, warn: WarningCallback, *, is_csv: bool
) -> Iterator[TextRecord]:
    decoders = CSV_DECODERS if is_csv else DECODERS
    group: list[str] = []
    first_number = size = quote_count = 0
    for number, line in lines:
        is_copy_header = bool(COPY_HEADER_PATTERN.match(line))
        is_oversized = size >= MAX_RECORD_CHARACTERS
        if group and (is_oversized or is_copy_header or not (quote_count % 2 or _is_continuation(group[-1], line))):
            if is_oversized:
                warn(
                    f"{name}, line {first_number}: the record exceeds {MAX_RECORD_CHARACTERS:,} characters and was "
                    f"split at line {number}. An object at that position may have been missed."
                )
            yield TextRecord(name, "".join(group), first_number, is_verbatim=True, decoders=decoders)
            group = []
        if is_copy_header:
            yield from _read_copy_rows(line, lines, name)
            continue
        if not group:
            first_number, size, quote_count = number, 0, 0
        group.append(line)
        size += len(line)
        quote_count += line.count('"') if is_csv else _count_sql_quotes(group[0], line)
    if group:
        yield TextRecord(name, "".join(group), first_number, is_verbatim=True, decoders=decoders)


def _is_continuation(previous_line: str, line: str) -> bool:
    return bool(_CONTINUATION_START.match(line)) or previous_line.rstrip().endswith(_CONTINUED_ENDINGS)


def _count_sql_quotes(first_line: str, line: str) -> int:
    """Counts the quotes in a line of an `INSERT` statement. After an odd total, a string continues in the next line."""
    if not _INSERT_START.match(first_line):
        return 0
    # MySQL, which quotes identifiers with backticks, escapes newlines.
    return 0 if first_line.find("`", 0, 100) >= 0 else line.count("'")


def _read_copy_rows(header: str, lines: Iterator[tuple[int, str]], name: str) -> Iterator[TextRecord]:
    """Consumes the rows of a `COPY` statement. Each record repeats `header`, which identifies its format."""
    for number, line in lines:
        if line == _END_OF_COPY:
            return
        yield TextRecord(name, header + line, number)


def _read_notebook(file: TextIO, name: str) -> Iterator[TextRecord | SourceCode]:
    """Yields the source and the outputs of each cell, and then the code of all cells as one module."""
    cells: list[Any] = json.load(file)["cells"]
    code = []
    for number, cell in enumerate(cells, 1):
        if cell["cell_type"] == "code":
            code.append(_NOTEBOOK_COMMAND.sub(r"\1pass", "".join(cell["source"])))
            yield TextRecord(name, code[-1], number, unit="cell")
        for output in cell.get("outputs", []):
            lines = output.get("text") or output.get("data", {}).get("text/plain", [])
            yield TextRecord(name, "".join(lines), number, unit="cell")
    yield SourceCode(f"{name} (its code)", "\n".join(code), is_python=True)


def _read_yaml_scalars(file: TextIO, name: str) -> Iterator[TextRecord]:
    """Yields the scalars of a file such as a VCR cassette, without expanding aliases. Raises ValueError."""
    import yaml

    depth = 0
    try:
        for event in yaml.parse(file, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_YAML_DEPTH:  # The parser's time is quadratic in the depth.
                raise ValueError(f"nested more than {_MAX_YAML_DEPTH} deep")
            if isinstance(event, yaml.ScalarEvent):
                yield from (TextRecord(name, text, event.start_mark.line + 1) for text in decode_base64(event.value))
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
