"""The environment variables as they were when the app started.

Some apps assign each customer's API key to `os.environ`, so a value that the app sets later must not count, in this
process or in a child process that inherits it. The app's first process therefore exports a digest of each start-up
variable, and a child process keeps only the variables that match a digest.

`shim/__init__.py` imports this module, so it imports only the standard library.
"""

import base64
import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

SDK_KEY_VARIABLES = ("OPENAI_API_KEY", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN", "DASHSCOPE_API_KEY")

_ANY_VALUE = "\0"
"""The value in a digest which records only that a variable was set. No real value contains a NUL."""

_DIGESTS_VARIABLE = "SHIM_STARTUP_SECRET_DIGESTS"
"""A salt and a digest of each start-up variable, separated by commas. "SECRET" makes log scrubbers redact it."""


def had_startup_value(name: str, value: str) -> bool:
    """Returns whether the variable `name` had `value` at start-up, even if this process inherited another value."""
    return _compute_digest(_salt, name, value) in _digests


def was_set_at_startup(name: str) -> bool:
    return had_startup_value(name, _initial_variables.get(name, "")) or had_startup_value(name, _ANY_VALUE)


def get_startup_value(name: str) -> str:
    """Returns the variable's value at the app's start, or "" if it was unset or this process did not inherit it."""
    value = _initial_variables.get(name, "")
    return value if had_startup_value(name, value) else ""


def remove_exported_digests() -> None:
    """Lets a program that this process executes count as a new app, unless this process is itself an app's child."""
    if not _inherited_digests:
        os.environ.pop(_DIGESTS_VARIABLE, None)


def _is_multiprocessing_child(arguments: list[str]) -> bool:
    """Whether a command line is one that the `spawn` or `forkserver` start method builds."""
    modules = ("from multiprocessing.spawn import", "from multiprocessing.forkserver import")
    return any(module in argument for argument in arguments for module in modules)


def _read_process_file(pid: int | str, name: str) -> list[str]:
    return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).split("\0")[:-1]


def _read_initial_environment() -> dict[str, str]:
    """Returns the initial environment of this process or, in a multiprocessing child, of the app's first process.

    Only Linux records it. Elsewhere the result is the current environment, or empty in a multiprocessing child.
    """
    is_child = not _inherited_digests and _is_multiprocessing_child(sys.orig_argv)
    with suppress(OSError):
        pid = "self"
        while is_child and _is_multiprocessing_child(_read_process_file(pid, "cmdline")):
            pid = Path(f"/proc/{pid}/status").read_text().partition("PPid:")[2].split()[0]
        entries = _read_process_file(pid, "environ")
        if entries and all("=" in entry for entry in entries):  # setproctitle overwrites the record.
            return dict(entry.split("=", 1) for entry in entries)
    return {} if is_child else dict(os.environ)


def _compute_digest(salt: str, name: str, value: str) -> str:
    return base64.b64encode(hashlib.sha256(os.fsencode(f"{salt} {name}={value}")).digest()[:6]).decode()


def _export_digests(variables: dict[str, str]) -> str:
    salt = os.urandom(8).hex()
    items = [*variables.items(), *((name, _ANY_VALUE) for name in SDK_KEY_VARIABLES if name in variables)]
    os.environ[_DIGESTS_VARIABLE] = ",".join([salt, *(_compute_digest(salt, *item) for item in items)])
    return os.environ[_DIGESTS_VARIABLE]


_inherited_digests = os.environ.get(_DIGESTS_VARIABLE, "")
_initial_variables = _read_initial_environment()
_salt, *_digest_list = (_inherited_digests or _export_digests(_initial_variables)).split(",")
_digests = frozenset(_digest_list)
