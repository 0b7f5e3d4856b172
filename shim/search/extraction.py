"""Extracts a file's text as chunks with their terms, in bounded memory and time."""

import json
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path, PurePath
from typing import NamedTuple, TextIO

from shim.search import limits, require_search_extra
from shim.search.encoding import detect_encoding
from shim.search.limits import UnreadableFileError

__all__ = ["Chunk", "UnreadableFileError", "extract_chunks"]

_PARSED_FORMATS = {".pdf": "PDF", ".docx": "Word", ".pptx": "PowerPoint", ".html": "HTML", ".htm": "HTML"}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".ipynb")
_BLOCK_CHARACTERS = 32_000
_JSON_ESCAPE_PATTERN = re.compile(
    r"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u(?!00[0-7]|d[89a-f])[0-9a-f]{4}", re.I
)
_MAX_ESCAPE_LENGTH = 12


class Chunk(NamedTuple):
    """A section of a file's text, and the frequency of each term in it."""

    text: str
    terms: Mapping[str, int]


def extract_chunks(filename: str, path: Path, max_tokens: int, overlap_tokens: int) -> Iterator[Chunk]:
    """Yields the chunks of the file at `path`, in the format that the suffix of `filename` indicates. Blocks.

    May raise UnreadableFileError after some chunks, which the caller must then discard.
    """
    require_search_extra()
    from shim.search.ranking import count_terms
    from shim.search.splitting import split_text

    if not (size := path.stat().st_size):
        raise UnreadableFileError("The file is empty.")
    if size > limits.MAX_FILE_BYTES:
        raise UnreadableFileError(f"The file is larger than {limits.MAX_FILE_BYTES // limits.MB} MB.")
    is_empty = True
    with closing(_read_blocks(filename, path)) as blocks:
        for text in split_text(_enforce_text_limit(blocks), max_tokens, overlap_tokens):
            is_empty = False
            yield Chunk(text, count_terms(text))
    if is_empty:
        raise UnreadableFileError("The file has no text.")


def _read_blocks(filename: str, path: Path) -> Generator[str, None, None]:
    from shim.search.parser_process import parse_document

    suffix = PurePath(filename).suffix.lower()
    with parse_document(_PARSED_FORMATS[suffix], path) if suffix in _PARSED_FORMATS else _open_text(path) as file:
        blocks = iter(lambda: file.read(_BLOCK_CHARACTERS), "")
        yield from decode_json_escapes(blocks) if suffix in _JSON_SUFFIXES else blocks


def _open_text(path: Path) -> TextIO:
    with path.open("rb") as binary:
        encoding = detect_encoding(binary)
    if not encoding:
        raise UnreadableFileError("The file is not text, and is not named .pdf, .docx or .pptx.", "unsupported_file")
    return path.open(encoding=encoding, errors="replace")


def decode_json_escapes(blocks: Iterable[str]) -> Iterator[str]:
    """Yields JSON text with each non-ASCII `\\uXXXX` escape replaced by its character, so that it can be searched."""
    remainder = ""
    for block in blocks:
        text = remainder + block
        end = max(len(text) - _MAX_ESCAPE_LENGTH, 0)  # An escape that starts after `end` may end in the next block.
        end = next(
            (match.end() for match in _JSON_ESCAPE_PATTERN.finditer(text) if match.start() < end < match.end()), end
        )
        yield _JSON_ESCAPE_PATTERN.sub(_decode_escape, text[:end])
        remainder = text[end:]
    yield _JSON_ESCAPE_PATTERN.sub(_decode_escape, remainder)


def _decode_escape(match: re.Match[str]) -> str:
    return match[0] if match[0] == "\\\\" else str(json.loads(f'"{match[0].lower()}"'))


def _enforce_text_limit(blocks: Iterator[str]) -> Iterator[str]:
    length = 0
    for block in blocks:
        if (length := length + len(block)) > limits.MAX_TEXT_CHARACTERS:
            raise UnreadableFileError(f"The file has more than {limits.MAX_TEXT_CHARACTERS:,} characters of text.")
        yield block
