"""Detects changes to a settings file, and distinguishes a file that was emptied or deleted from one being saved."""

import math
import os
import time
from pathlib import Path
from typing import Literal, NamedTuple

MAX_SAVE_SECONDS = 2.0
"""How long an editor may leave a file truncated or missing while it saves."""


class FileVersion(NamedTuple):
    """The file attributes that change when a file is edited or replaced."""

    size: int
    modified_at: int
    inode: int


FileState = FileVersion | Literal["empty", "unavailable"]
"""An "empty" file has had no content for `MAX_SAVE_SECONDS`. The content of an "unavailable" file is not known."""


class WatchedFile:
    """A settings file that need not exist."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._missing_since = math.inf if os.path.exists(path) else -math.inf
        """The latest time at which the file can have been deleted. Infinite while it exists."""

    def read_state(self) -> FileState:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            if self._missing_since == math.inf:
                self._missing_since = self._read_deletion_time()
            empty_since = self._missing_since
        except OSError:
            return "unavailable"
        else:
            self._missing_since = math.inf
            if status.st_size:
                return FileVersion(status.st_size, status.st_mtime_ns, status.st_ino)
            empty_since = _get_change_time(status)
        return "empty" if time.time() - empty_since >= MAX_SAVE_SECONDS else "unavailable"

    def _read_deletion_time(self) -> float:
        """Returns when the file's directory last changed, or infinity if the directory is missing too.

        A deployment may remove the directory of a process that is still serving, which must retain its settings.
        """
        try:
            return min(time.time(), _get_change_time(Path(os.path.realpath(self.path)).parent.stat()))
        except OSError:
            return math.inf


def _get_change_time(status: os.stat_result) -> float:
    # A copy can preserve an old `st_mtime`, and on Windows `st_ctime` is the creation time.
    return max(status.st_mtime, status.st_ctime)
