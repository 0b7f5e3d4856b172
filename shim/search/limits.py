"""The limits on reading one file, and the error for a file that cannot be read."""

from typing import Literal

MB = 2**20

MAX_FILE_BYTES = 512 * MB
MAX_UNCOMPRESSED_BYTES = 1024 * MB
"""The maximum total size of the members of a Word or PowerPoint archive."""
MAX_TEXT_CHARACTERS = 20_000_000
"""Approximately the legacy service's limit of 5 million tokens, for English text."""
MAX_PARSER_MEMORY_BYTES = 1024 * MB
"""The maximum resident memory of the process that parses a PDF, Word, PowerPoint or HTML file."""
TIMEOUT_SECONDS = 300.0
"""The timeout for parsing, and separately for splitting. The caller's time between chunks is not counted."""


class UnreadableFileError(Exception):
    """Raised if no searchable text can be extracted from a file. The message is the reason."""

    def __init__(self, reason: str, code: Literal["unsupported_file", "invalid_file"] = "invalid_file") -> None:
        super().__init__(reason)
        self.code = code
