"""Detection of a text file's encoding, for file search, import and discovery."""

from functools import partial
from itertools import islice
from typing import BinaryIO

_PRINTABLE_ASCII = bytes(range(0x20, 0x7F)) + b"\t\r\n"
_MAX_LINE_BYTES = 4096
_MAX_SAMPLE_LINES = 2000


def read_sample(binary: BinaryIO) -> bytes:
    """Returns the first lines of the seekable file that are not printable ASCII, and rewinds it.

    ASCII lines are the same in nearly every encoding, and would outweigh the others in chardet's statistics.
    """
    binary.seek(0)
    lines = iter(partial(binary.readline, _MAX_LINE_BYTES), b"")
    sample = b"".join(islice((line for line in lines if line.translate(None, _PRINTABLE_ASCII)), _MAX_SAMPLE_LINES))
    binary.seek(0)
    return sample


def detect_encoding(binary: BinaryIO) -> str | None:
    """Returns the most likely encoding of the seekable file, or None if it is not text. Rewinds the file."""
    import chardet

    sample = read_sample(binary)
    encoding = chardet.detect(sample, max_bytes=len(sample) + 1)["encoding"]
    return "utf-8" if encoding == "ascii" else encoding  # The sample may have only lines with control characters.


def is_ambiguous_encoding(encoding: str) -> bool:
    """Returns whether a detected `encoding` is a statistical guess, which must be reported to the user."""
    return not encoding.lower().startswith("utf")
