"""Parses a document in a child process, which is killed if it exceeds the timeout or the memory limit.

It uses `subprocess`, because the workers of multiprocessing and Celery may not have multiprocessing children.
"""

import io
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import psutil

from shim.search import limits
from shim.search.limits import UnreadableFileError

_SCRIPT_PATH = Path(__file__).with_name("parsers.py")
_BOOTSTRAP_CODE = (
    "import sys; sys.path[:] = sys.argv[3:]; import json, runpy; "
    "runpy.run_path(sys.argv[1])['main'](**json.loads(sys.argv[2]))"
)
_REJECTED_EXIT_CODE = 3  # With this exit code, the child's standard output is the reason.
_POLL_INTERVAL_SECONDS = 0.02


@contextmanager
def parse_document(format: str, path: Path) -> Iterator[TextIO]:
    """Yields a temporary file with the text of the document at `path`. Raises UnreadableFileError."""
    parser_arguments = {
        "format": format,
        "path": str(path),
        "max_uncompressed_bytes": limits.MAX_UNCOMPRESSED_BYTES,
        "max_characters": limits.MAX_TEXT_CHARACTERS,
        "timeout_seconds": limits.TIMEOUT_SECONDS + 10,
        "max_address_space_bytes": limits.MAX_PARSER_MEMORY_BYTES + 1024 * limits.MB,
    }
    command = [
        _find_python_executable(),
        "-c",
        _BOOTSTRAP_CODE,
        str(_SCRIPT_PATH),
        json.dumps(parser_arguments),
        *map(str, sys.path),
    ]
    with tempfile.TemporaryFile() as output:
        # In the app's process session, Ctrl-C would also stop the child, and a valid file would be marked as failed.
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL, start_new_session=True
        ) as child:
            try:
                _wait_within_limits(child, format)
            finally:
                child.kill()
        output.seek(0)
        if child.returncode == _REJECTED_EXIT_CODE:
            raise UnreadableFileError(output.read().decode())
        if child.returncode:
            raise UnreadableFileError(f"The {format} parser stopped with exit code {child.returncode}.")
        with io.TextIOWrapper(output, "utf-8") as text_file:
            yield text_file


def _wait_within_limits(child: "subprocess.Popen[bytes]", format: str) -> None:
    deadline = time.monotonic() + limits.TIMEOUT_SECONDS
    while child.poll() is None:
        if time.monotonic() > deadline:
            raise UnreadableFileError(f"The {format} file took more than {limits.TIMEOUT_SECONDS:g} seconds to read.")
        if _measure_memory_bytes(child.pid) > limits.MAX_PARSER_MEMORY_BYTES:
            raise UnreadableFileError(
                f"The {format} file took more than {limits.MAX_PARSER_MEMORY_BYTES // limits.MB} MB of memory."
            )
        time.sleep(_POLL_INTERVAL_SECONDS)


def _measure_memory_bytes(pid: int) -> int:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        # On Windows, a virtual environment's python.exe is a launcher. The interpreter is its child, and exits with it.
        processes = [process, *process.children()] if sys.platform == "win32" else [process]
        return sum(member.memory_info().rss for member in processes)
    return 0


def _find_python_executable() -> str:
    """Returns the interpreter's path. Under uWSGI or mod_wsgi, `sys.executable` is the server."""
    if Path(sys.executable).name.lower().startswith(("python", "pypy")):
        return sys.executable
    return str(Path(sys.exec_prefix, "bin", f"python3.{sys.version_info.minor}"))
