"""Stateless decoders, each of which removes one kind of encoding from a record's text.

A decoder yields the texts that its input contains. It yields input that is not in its format unchanged.
"""

import base64
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

Decoder = Callable[[str], Iterator[str]]

BASE64_PREFIXES = ("eyJ", "ewo", "ZXZlbnQ6", "H4sI")
"""The start of JSON (compact and indented), of an event stream and of gzip, in base64."""
COPY_HEADER_PATTERN = re.compile(r"COPY [^\n]{1,9999} FROM stdin;\n", re.IGNORECASE)

_MAX_DECOMPRESSED_BYTES = 16_000_000
_MAX_COMPRESSION_RATIO = 100

_INSERT_HEADER = re.compile(
    r"^(?:INSERT|REPLACE) (?:[^';\n]|\n(?!INSERT|REPLACE)){1,9999}?\bVALUES(?=\s*\()", re.MULTILINE | re.IGNORECASE
)
_ROW_SEPARATOR = re.compile(r"[\s,]*")
_SQL_PUNCTUATION = re.compile(r"['();]")
_STANDARD_STRING = re.compile(r"'[^']*(?:''[^']*)*'(?!')")
_BACKSLASH_STRING = re.compile(r"'[^'\\]*(?:(?:''|\\.)[^'\\]*)*'(?!')", re.DOTALL)
_BACKSLASH_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_CONTROL_CHARACTERS = {"0": "\0", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "Z": "\x1a"}
_MYSQL_JSON = re.compile(r"""[^\n]{0,9999}?'\[?\{\\\"""")
_QUOTED_CELL = re.compile(r'(?<![^,;\t|\n])"([^"]*(?:""[^"]*)*)"(?![^,;\t|\n])')

_ANSI_COLOR = r"(?:\x1b\[[\d;]{1,9}m)?"
_CONTAINER_NAME = r"[\w.-]{1,99}(?:[-_]\d+|[ ])"  # Without a number, only a second space distinguishes it from a table.
_TIMESTAMP = r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)"
_COMPOSE_PREFIX = re.compile(
    rf"""(?:{_ANSI_COLOR}{_CONTAINER_NAME}\ +\|{_ANSI_COLOR}\ {_ANSI_COLOR})?  # docker compose logs
         (?:{_TIMESTAMP}\ )?                                                 # --timestamps
    """,
    re.VERBOSE,
)
_KUBERNETES_ENTRY = re.compile(rf"{_TIMESTAMP} std(?:out|err) ([FP]) (.*)")
_DOCKER_ENTRY = re.compile(r'\{"log": ?(".*"), ?"stream": ?"std(?:out|err)"')


def decode_copy_row(text: str) -> Iterator[str]:
    """Yields the values of a row that follows the header of a PostgreSQL `COPY` statement."""
    if header := COPY_HEADER_PATTERN.match(text):
        yield from map(_decode_backslash_escapes, text[header.end() :].split("\t"))
    else:
        yield text


def decode_insert_statements(text: str) -> Iterator[str]:
    """Yields the string literals of each `INSERT` statement, and the text outside the statements."""
    position = 0
    while header := _INSERT_HEADER.search(text, position):
        yield text[position : header.start()]
        is_mysql = "`" in header[0] or bool(_MYSQL_JSON.match(text, header.end()))
        position, depth = header.end(), 0
        while token := _SQL_PUNCTUATION.search(text, position):
            starts_row = token[0] == "(" and _ROW_SEPARATOR.fullmatch(text, position, token.start())
            if token[0] == ";" or not (depth or starts_row):
                break
            if token[0] != "'":
                position, depth = token.end(), depth + (1 if token[0] == "(" else -1)
                continue
            has_escapes = is_mysql or text.endswith(("E", "e", "unistr("), 0, token.start())
            literal = (_BACKSLASH_STRING if has_escapes else _STANDARD_STRING).match(text, token.start())
            if not literal:  # The statement is truncated.
                yield text[position:]
                return
            yield _decode_sql_string(literal[0][1:-1], has_escapes)
            position = literal.end()
    yield text[position:]


def decode_csv_cells(text: str) -> Iterator[str]:
    """Yields each quoted cell of a CSV row that contains an assistant id, and the text between those cells."""
    position = 0
    for cell in _QUOTED_CELL.finditer(text):
        if "asst_" in cell[1]:
            yield text[position : cell.start()]
            yield cell[1].replace('""', '"')
            position = cell.end()
    yield text[position:]


def decode_doubled_quotes(text: str) -> Iterator[str]:
    """Decodes JSON that has CSV quoting in a file that is not named as CSV."""
    yield text.replace('""', '"') if '""model""' in text else text


def decode_base64(text: str) -> Iterator[str]:
    """Decodes an HTTP body that a recorder has saved in base64, with or without gzip."""
    if text.startswith(BASE64_PREFIXES):
        with suppress(ValueError, zlib.error):
            data = base64.b64decode("".join(text.split()), validate=True)
            if text.startswith("H4sI"):
                max_size = min(_MAX_DECOMPRESSED_BYTES, _MAX_COMPRESSION_RATIO * len(data))
                data = zlib.decompressobj(wbits=31).decompress(data, max_size)
            text = data.decode()
    yield text


DECODERS: tuple[Decoder, ...] = (decode_copy_row, decode_insert_statements, decode_base64, decode_doubled_quotes)
CSV_DECODERS: tuple[Decoder, ...] = (decode_csv_cells, *DECODERS)


def apply_decoders(text: str, decoders: Sequence[Decoder]) -> Iterator[str]:
    """Passes `text` to the first decoder, and each decoder's output to the next."""
    if not decoders:
        yield text
        return
    for decoded in decoders[0](text):
        yield from apply_decoders(decoded, decoders[1:])


def decode_container_line(line: str) -> str:
    """Returns the program's output in one line of a Docker, Compose or Kubernetes log, or any other line unchanged.

    The result has no newline if the container runtime has continued the output in the next line.
    """
    if entry := _KUBERNETES_ENTRY.match(line):
        return entry[2] + ("\n" if entry[1] == "F" else "")
    line = line[prefix.end() :] if (prefix := _COMPOSE_PREFIX.match(line)) else line
    if entry := _DOCKER_ENTRY.match(line):
        with suppress(ValueError):
            return str(json.loads(entry[1]))
    return line


def _decode_sql_string(body: str, has_escapes: bool) -> str:
    if not has_escapes:
        return body.replace("''", "'")
    # A quote after a backslash is not the first of a doubled quote.
    return _decode_backslash_escapes(re.sub(r"(\\.)|'(')", r"\1\2", body))


def _decode_backslash_escapes(text: str) -> str:
    def decode_escape(match: re.Match[str]) -> str:
        escape = match[1]
        return chr(int(escape[1:], 16)) if len(escape) > 1 else _CONTROL_CHARACTERS.get(escape, escape)

    return _BACKSLASH_ESCAPE.sub(decode_escape, text)
