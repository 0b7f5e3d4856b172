"""Writes the settings file in the working directory."""

import itertools
import os
from pathlib import Path

_modification_times = itertools.count(1)


def write_settings(text):
    """Gives each write a distinct mtime, because a file system's timestamps can be too coarse to show an edit."""
    Path("shim.toml").write_text(text)
    os.utime("shim.toml", ns=(0, next(_modification_times)))
