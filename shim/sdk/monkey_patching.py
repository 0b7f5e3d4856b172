"""Support for gevent's monkey-patching when it happens after shim's import, as under `gunicorn --preload -k gevent`."""

import importlib
import os
import ssl
import sys
import threading
from collections.abc import Hashable, Iterable

_fork_depth = 0
"""The number of forks between the process that imported this module and this one."""


def _increment_fork_depth() -> None:
    global _fork_depth
    _fork_depth += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_increment_fork_depth)


def get_process_key() -> Hashable:
    """Returns a value that changes after a fork, and after monkey-patching replaces threads with greenlets.

    A descendant can reuse the pid of an ancestor that has exited, and a fork from C code may run no fork handler, so
    the key has both the pid and `_fork_depth`.

    The marker of a patch is `get_ident`, because profilers also replace `threading.Lock` and tests replace `socket`.
    """
    return os.getpid(), _fork_depth, threading.get_ident


def patch_ssl_contexts(values: Iterable[object]) -> None:
    """Assigns gevent's class to each `SSLContext` in `values` that predates the patch, preserving its settings.

    The original class raises TypeError from `wrap_socket` in a patched process, and a context cannot be copied.
    """
    if monkey := sys.modules.get("gevent.monkey"):
        for value in values:
            if type(value) is monkey.get_original("ssl", "SSLContext"):
                value.__class__ = ssl.SSLContext


def reselect_psycopg_wait_function() -> None:
    """Makes psycopg repeat its import-time choice of wait function. The unpatched one blocks every greenlet."""
    if "gevent.monkey" in sys.modules and (waiting_module := sys.modules.get("psycopg.waiting")):
        importlib.reload(waiting_module)
