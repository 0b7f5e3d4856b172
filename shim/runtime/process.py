"""The process lifecycle: per-process state, fork handlers and exit callbacks.

A forked child inherits its parent's memory but none of its threads. A process that gevent has monkey-patched also
counts as a new process: a lock, thread-local or socket created before the patch blocks all greenlets or is shared by
them. So every such primitive that outlives a call is accessed through `cache_per_process`, and its class is looked up at
creation time, never at import time: `lambda: threading.Lock()`.

Exit callbacks run on normal exit, including in multiprocessing and Celery workers, which skip `atexit`.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import wraps
from typing import ParamSpec, TypeVar

from shim.sdk.monkey_patching import get_process_key

P = ParamSpec("P")
T = TypeVar("T")


def cache_per_process(factory: Callable[P, T]) -> Callable[P, T]:
    """Caches like `functools.cache`, except that `factory` is called again after a fork or a monkey-patch.

    Two threads may both call `factory`, but they get the same value. Earlier values stay referenced, because their
    finalizers could close a parent process's connections.
    """
    values: dict[Hashable, T] = {}

    @wraps(factory)
    def get_value(*arguments: P.args, **keywords: P.kwargs) -> T:
        key = (get_process_key(), *arguments, *keywords.items())
        if key not in values:
            values.setdefault(key, factory(*arguments, **keywords))
        return values[key]

    return get_value


def register_at_fork(**callbacks: Callable[[], None]) -> None:
    """Calls `os.register_at_fork` on platforms that support it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**callbacks)


_exit_callbacks: list[Callable[[], None]] = []


@dataclass
class _ExitState:
    """The progress of this process's exit."""

    thread: threading.Thread | None = None
    """The thread that has run the callbacks."""


_get_exit_state = cache_per_process(_ExitState)


def register_exit_callback(callback: Callable[[], None]) -> Callable[[], None]:
    """Registers `callback` at import time. Callbacks run in reverse order, and each must be idempotent."""
    _exit_callbacks.append(callback)
    return callback


@cache_per_process
def install_exit_hooks() -> None:
    """Ensures that the exit callbacks run in this process. Call it before starting work that depends on them."""
    # multiprocessing and Celery workers call `os._exit` after running their framework's hooks.
    if multiprocessing_util := sys.modules.get("multiprocessing.util"):
        multiprocessing_util.Finalize(None, _run_exit_callbacks, exitpriority=100)
    if celery_signals := sys.modules.get("celery.signals"):
        celery_signals.worker_process_shutdown.connect(_run_exit_callbacks, weak=False)


def is_exiting_on_ctrl_c() -> bool:
    """Returns whether the uncaught exception is, or was caused by, Ctrl-C. Exit handlers cannot observe `sys.exit`."""
    error, visited_ids = sys.exc_info()[1] or getattr(sys, "last_value", None), set()
    while error is not None and not isinstance(error, KeyboardInterrupt) and id(error) not in visited_ids:
        visited_ids.add(id(error))
        error = error.__context__
    return isinstance(error, KeyboardInterrupt)


def is_in_exit_handler() -> bool:
    """Returns whether the caller is an exit handler of the app, after which the exit callbacks may not run again."""
    thread = threading.current_thread()
    # The main thread is not alive during `atexit`, so this works even if shim is first used in a handler.
    return thread is _get_exit_state().thread or (thread is threading.main_thread() and not thread.is_alive())


@atexit.register
def _run_exit_callbacks(**_: object) -> None:
    _get_exit_state().thread = threading.current_thread()
    for callback in reversed(_exit_callbacks):
        callback()
