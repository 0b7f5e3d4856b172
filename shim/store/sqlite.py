"""The SQLite store: one connection per process, on which transactions are serialized.

shim, not SQLAlchemy, begins and ends each transaction: see `Driver`.
"""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import sqlalchemy as sa

from shim.runtime.process import cache_per_process, install_exit_hooks
from shim.store.sqlite_file import SqliteFile
from shim.store.transactions import NESTED_WRITE_MESSAGE, Transaction

BUSY_TIMEOUT_SECONDS = 30.0
"""The timeout for another thread or process to release the write lock."""

SYNCHRONOUS = "FULL"
"""A commit waits for the disk, so that an acknowledged write survives a power failure."""

LOCKED_MESSAGE = "database is locked"
_MAX_BACKOFF_SECONDS = 0.025


def iter_attempts(timeout_seconds: float) -> Iterator[None]:
    """Yields immediately, and then with exponential backoff until `timeout_seconds` have elapsed."""
    deadline, delay = time.monotonic() + timeout_seconds, 0.001
    yield
    while time.monotonic() < deadline:
        time.sleep(delay)
        delay = min(2 * delay, _MAX_BACKOFF_SECONDS)
        yield


class Driver(sqlite3.Connection):
    """A connection on which SQLAlchemy can run statements, and do nothing else.

    After Ctrl-C SQLAlchemy closes a connection, which would erase an in-memory store. It also rolls back one that is
    garbage collected, at which time another transaction may be open.
    """

    def __init__(self, address: str, *, uri: bool = False) -> None:
        super().__init__(address, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False, uri=uri)
        self._cursors: list[sqlite3.Cursor] = []
        self.has_deleted = False
        """Whether the open transaction has deleted user data."""

    def cursor(self, *arguments: Any, **keywords: Any) -> Any:
        cursor = super().cursor(*arguments, **keywords)
        self._cursors.append(cursor)
        return cursor

    def rollback(self) -> None:
        """Does nothing: see `end_transaction`."""

    def close(self) -> None:
        """Does nothing: see `disconnect`."""

    def fetch_rows(self, statement: str) -> list[Any]:
        """Executes `statement` and returns its rows. Closes the cursor, so that it retains no lock."""
        cursor = sqlite3.Cursor(self)
        try:
            return cursor.execute(statement).fetchall()
        finally:
            cursor.close()

    def set_up_for_writing(self) -> None:
        # Switching to WAL ignores the busy timeout, and several processes may open a new store at once.
        if not any(self._try_statement("PRAGMA journal_mode=WAL") for _ in iter_attempts(BUSY_TIMEOUT_SECONDS)):
            raise sqlite3.OperationalError(LOCKED_MESSAGE)
        self.fetch_rows(f"PRAGMA synchronous={SYNCHRONOUS}")
        self.fetch_rows("PRAGMA secure_delete=ON")
        self.fetch_rows("PRAGMA schema_version")  # The first read creates the WAL file.

    def try_begin(self, *, write: bool) -> bool:
        """Begins a transaction. Returns False, without waiting, if another process holds the write lock."""
        # IMMEDIATE takes the write lock first, so that what a writer reads stays true until it commits.
        return (self._try_statement("BEGIN IMMEDIATE") if write else self.fetch_rows("BEGIN")) is not None

    def end_transaction(self, *, commit: bool) -> None:
        # A cursor with unread rows keeps its lock, and a traceback can keep the cursor.
        for cursor in self._cursors:
            cursor.close()
        self._cursors.clear()
        self.has_deleted = False
        if commit:
            self.fetch_rows("COMMIT")  # Unlike commit(), this fails if SQLite has rolled the transaction back.
        elif self.in_transaction:
            self.fetch_rows("ROLLBACK")

    def vacuum(self) -> None:
        """Rewrites the file, and truncates the WAL, through which the new pages are written."""
        is_rewritten = any(self._try_statement("VACUUM") is not None for _ in iter_attempts(BUSY_TIMEOUT_SECONDS))
        if not (is_rewritten and self.truncate_wal(BUSY_TIMEOUT_SECONDS)):
            raise sqlite3.OperationalError(LOCKED_MESSAGE)

    def truncate_wal(self, timeout_seconds: float) -> bool:
        """Checkpoints and truncates the WAL. Returns False on an error, or if it is in use for `timeout_seconds`."""
        with suppress(sqlite3.Error):
            for _ in iter_attempts(timeout_seconds):
                if self._try_statement("PRAGMA wal_checkpoint(TRUNCATE)") == [
                    (0, 0, 0)
                ]:  # Not busy, and nothing is left.
                    return True
        return False

    def disconnect(self) -> None:
        super().close()

    def _try_statement(self, statement: str) -> list[Any] | None:
        """Returns the rows of `statement`, or None if it would have to wait for a lock."""
        try:
            self.fetch_rows("PRAGMA busy_timeout=0")
            return self.fetch_rows(statement)
        except sqlite3.OperationalError as error:
            if str(error) != LOCKED_MESSAGE:
                raise
            return None
        finally:
            self.fetch_rows(f"PRAGMA busy_timeout={BUSY_TIMEOUT_SECONDS * 1000:.0f}")


# Timeouts for other processes' readers to stop blocking the truncation of the WAL.
_CLOSE_TIMEOUT_SECONDS = 5
_DELETE_CHECKPOINT_TIMEOUT_SECONDS = 0.25

_FILE_REPLACED_MESSAGE = "its file was deleted or replaced while this process had it open. Restart the process"
_FOREIGN_WAL_MESSAGE = (
    "its file was replaced, and another process still has the old file's log open. Stop that process, "
    "delete the -wal and -shm files if they are still beside the store, and try again"
)


class SqliteStore:
    """The connection to one file or, without a file, to a database in memory."""

    def __init__(self, file: SqliteFile | None, *, read_only: bool = False) -> None:
        self.file = file
        self.read_only = read_only
        # SQLite has one writer anyway, so threads queue here for a single connection. That also lets a fork wait
        # for a moment when no transaction is open.
        self._get_lock = cache_per_process(lambda: threading.RLock())
        self._driver: Driver | None = None
        self._wal_claim: BinaryIO | None = None
        self._has_forked = False
        self._connection: sa.Connection | None = None
        self._engine = sa.create_engine(
            "sqlite://", creator=lambda: self._driver, poolclass=sa.NullPool, hide_parameters=True
        )

    @property
    def lock(self) -> "threading.RLock":
        return self._get_lock()

    def transaction(self, write: bool, *, is_bulk: bool = False) -> Transaction:
        return _SqliteTransaction(self, write)

    def require_writable(self) -> None:
        if self.file:
            self.file.require_writable()

    def is_file_replaced(self) -> bool:
        return bool(self.file and self.file.is_replaced())

    def vacuum(self) -> None:
        with self.lock:
            self._driver = self._driver or self._connect()
            self._driver.vacuum()

    def close(self) -> None:
        """Checkpoints the WAL into the main file, and disconnects. A later transaction reconnects."""
        if self.file and self.lock.acquire(timeout=_CLOSE_TIMEOUT_SECONDS):
            try:
                if self._has_forked and not self._driver and not self.read_only and self.file.has_wal():
                    # Terminated child processes, such as a Pool's workers, leave their writes in the WAL.
                    with suppress(sqlite3.Error, OSError):
                        self._driver = self._connect()
                if self._driver and not self.read_only and not self._is_file_or_wal_replaced():
                    self._driver.end_transaction(commit=False)
                    # SQLite does this itself only for the last connection, and two may close at the same time.
                    self._driver.truncate_wal(_CLOSE_TIMEOUT_SECONDS)
                self.disconnect()
            finally:
                self.lock.release()

    def before_fork(self) -> None:
        self.lock.acquire()
        self._has_forked = True
        self.disconnect()  # SQLite's record of its file locks would be copied into the child, but the locks would not.

    def after_fork(self, *, in_child: bool) -> None:
        if not in_child:  # The child has a new lock.
            self.lock.release()

    # The caller of each method below must hold `lock`.

    def try_begin(self, *, write: bool) -> sa.Connection | None:
        """Returns the connection in a new transaction, or None if another process holds the write lock."""
        if self._driver and self._is_file_or_wal_replaced():
            self.disconnect()
        self._driver = self._driver or self._connect()
        self._connection = self._connection or self._engine.connect()
        return self._connection if self._driver.try_begin(write=write) else None

    def commit(self, *, write: bool) -> None:
        driver, file = self._driver, self.file
        if not driver:
            raise sqlite3.OperationalError("it was closed in the middle of a transaction")
        # While a long reader, such as a backup, blocks the checkpoint, only the first delete waits. Each later
        # transaction retries.
        timeout_seconds = 0.0
        if file and driver.has_deleted and not file.wal_has_deleted_text:
            file.wal_has_deleted_text, timeout_seconds = True, _DELETE_CHECKPOINT_TIMEOUT_SECONDS
        driver.end_transaction(commit=True)
        if write and self._is_file_or_wal_replaced():
            raise sqlite3.OperationalError(_FILE_REPLACED_MESSAGE)
        if file and file.wal_has_deleted_text:
            file.wal_has_deleted_text = not driver.truncate_wal(timeout_seconds)

    def roll_back(self) -> None:
        self._connection = None  # An exception may have left SQLAlchemy's connection in any state.
        if self._driver:
            self._driver.end_transaction(commit=False)

    def disconnect(self) -> None:
        if not (self.file and (driver := self._driver)):
            return
        self.roll_back()
        if self.file.is_replaced() and not self.file.is_wal_used_by_replacement():
            driver.truncate_wal(0)  # Into the file that was opened, which may only have been moved.
            with suppress(OSError):
                self.file.remove_wal()
        self._driver = None
        driver.disconnect()
        if self._wal_claim:
            self._wal_claim.close()

    def _is_file_or_wal_replaced(self) -> bool:
        return bool(self.file and (self.file.is_replaced() or self.file.is_wal_replaced()))

    def _connect(self) -> Driver:
        if not self.file:
            return Driver(":memory:")
        if self.file.is_replaced():
            raise sqlite3.OperationalError(_FILE_REPLACED_MESSAGE)
        if self.file.is_wal_claimed_for_another_file():
            raise sqlite3.OperationalError(_FOREIGN_WAL_MESSAGE)
        if self.read_only:
            driver = Driver(self.file.build_read_only_uri(), uri=True)
            driver.fetch_rows("PRAGMA query_only=ON")
            return driver
        self.file.create_if_missing()
        install_exit_hooks()
        driver = Driver(str(self.file.path))
        driver.set_up_for_writing()
        self.file.record_identities()
        self._wal_claim = self.file.claim_wal()
        return driver


class _SqliteTransaction(Transaction):
    """A transaction on the store's connection or, for a nested call, on a second connection."""

    def __init__(self, store: SqliteStore, write: bool) -> None:
        super().__init__(store, write)
        self._sqlite = SqliteStore(store.file, read_only=store.read_only) if self._is_nested else store
        self._lock = self._sqlite.lock
        self._needs_rollback = False

    def _begin(self) -> sa.Connection:
        if self._write and self._interrupts_write:
            raise sqlite3.OperationalError(NESTED_WRITE_MESSAGE)
        if self._is_nested and not self._sqlite.file:
            raise sqlite3.OperationalError("it is in memory, and a signal handler or a __del__ interrupted its use")
        lock, timeout_seconds = self._lock, BUSY_TIMEOUT_SECONDS
        for _ in iter_attempts(timeout_seconds):
            if lock.acquire(timeout=timeout_seconds):
                self._needs_rollback = True
                if connection := self._sqlite.try_begin(write=self._write):
                    return connection
                self._needs_rollback = False
                lock.release()  # Lets this process's reads proceed during the backoff.
        raise sqlite3.OperationalError(LOCKED_MESSAGE)

    def commit(self) -> None:
        self._sqlite.commit(write=self._write)
        self._needs_rollback = False

    def _end(self) -> None:
        if self._needs_rollback:
            with suppress(sqlite3.Error):  # The lock must be released even if the disk has failed.
                self._sqlite.roll_back()
            self._needs_rollback = False
        if self._is_nested:
            self._sqlite.disconnect()
        # Only the lock records reliably whether this thread holds it.
        with suppress(RuntimeError):
            self._lock.release()
