"""Tracks each thread's open transactions, which makes an interrupted call safe.

A signal handler or a `__del__` can run between any two instructions, and can do two things there:

- Call shim again. That call is nested. It gets a separate connection, so it cannot commit or roll back the work that
  it interrupted, and it must not wait for that work's locks, which cannot be released before it returns.
- Raise, as Ctrl-C does. No `with` or `finally` guards against that, since the exception can interrupt the cleanup
  itself. So there is a second cleanup, `ensure_transactions_end`, and one exception cannot interrupt both.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import sqlalchemy as sa

from shim.runtime.process import cache_per_process

P = ParamSpec("P")
R = TypeVar("R")

NESTED_WRITE_MESSAGE = (
    "a signal handler or a __del__ tried to write in the middle of another write. Try again after it returns"
)


_get_thread_local = cache_per_process(lambda: threading.local())


def _get_open_transactions() -> "list[Transaction]":
    """Returns the calling thread's or greenlet's open transactions, outermost first."""
    transactions: list[Transaction] = vars(_get_thread_local()).setdefault("transactions", [])
    return transactions


class Transaction(ABC):
    """One transaction on one store. A caller of `begin` must always call `end`."""

    def __init__(self, store: object, write: bool) -> None:
        self._store = store
        self._write = write
        self._open_transactions = _get_open_transactions()
        interrupted = [other for other in self._open_transactions if other._store is store]
        self._is_nested = bool(interrupted)
        self._interrupts_write = self._is_nested and any(other._write for other in interrupted)

    def begin(self) -> sa.Connection:
        self._open_transactions.append(self)
        return self._begin()

    def end(self) -> None:
        """Rolls back uncommitted work, and releases every lock. A second call completes an interrupted first one."""
        if self in self._open_transactions:
            self._end()
            self._open_transactions.remove(self)

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def _begin(self) -> sa.Connection: ...

    @abstractmethod
    def _end(self) -> None:
        """Rolls back and releases locks. Must work after an interruption of `_begin`, `commit` or itself."""


def ensure_transactions_end(function: Callable[P, R]) -> Callable[P, R]:
    """Wraps `function` to end any transaction that it leaves open. For entry points on the app's threads."""

    @wraps(function)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> R:
        transactions = _get_open_transactions()
        initial_count = len(transactions)
        try:
            return function(*arguments, **keywords)
        finally:
            while len(transactions) > initial_count:
                transactions[-1].end()

    return wrapper
