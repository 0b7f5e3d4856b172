"""Terminal output. Text from models, files and backends is never interpreted as markup or escape sequences."""

import io
import re
import sys
from typing import TYPE_CHECKING

from rich.console import Console

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def create_console(*, stderr: bool = False) -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Stored text may have characters that the output's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def show_progress(*columns: "str | ProgressColumn") -> "Progress":
    """Returns a context manager that draws progress bars on standard error, if that is a terminal."""
    from rich.progress import Progress  # Every command imports this module, and few show progress.

    error_console = create_console(stderr=True)
    return Progress(*columns, console=error_console, transient=True, disable=not error_console.is_terminal)


def replace_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER_PATTERN.sub("\N{REPLACEMENT CHARACTER}", text)


def format_single_line(text: str, max_length: int | None = None) -> str:
    """Returns `text` on one line of at most `max_length` characters, so that it cannot be mistaken for several rows."""
    line = replace_control_characters(" ".join(text.split()))
    return line if max_length is None or len(line) <= max_length else line[: max_length - 1] + "\N{HORIZONTAL ELLIPSIS}"
