"""A SQLite or PostgreSQL store and its transactions. Safe across threads, processes and forks."""

import sqlite3
import threading
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager

import sqlalchemy as sa

from shim.model.errors import StoreError
from shim.runtime.process import cache_per_process, register_at_fork, register_exit_callback
from shim.store import migrations, schema
from shim.store.postgres import COMMIT, PostgresStore
from shim.store.sqlite import Driver, SqliteStore
from shim.store.sqlite_file import SqliteFile, get_sqlite_path

_MIGRATION_TIMEOUT_SECONDS = 30
_MIGRATION_RETRY_DELAY_SECONDS = 0.4

# PostgreSQL's error codes.
_NO_PRIVILEGE, _LOCK_TIMEOUT, _DEADLOCK = "42501", "55P03", "40P01"
_IDLE_TIMEOUT = "25P03"
_LOCK_FAILURES = (_LOCK_TIMEOUT, _DEADLOCK)
_MIGRATION_ADVICE: dict[str | None, str] = {
    _NO_PRIVILEGE: " Run `shim migrate` once as a role that owns them and may create tables.",
    _LOCK_TIMEOUT: " A backup, a long query or another process's upgrade is using them; try again when that is over.",
}

_LOCK_TIMEOUT_EXPLANATION = "Another transaction holds a lock that this one needs, so this one was rolled back"
_ABORT_EXPLANATION = (
    "The server rolled the transaction back, as it does when it restarts, or when this process is frozen or blocked "
    "for longer than idle_in_transaction_session_timeout"
)

_DATABASE_ERRORS = (sa.exc.SQLAlchemyError, sqlite3.Error, OSError)
_ADVISORY_LOCK = sa.select(sa.func.pg_advisory_xact_lock(sa.bindparam("key", type_=sa.BigInteger)))

_databases: dict[sa.URL, "Database"] = {}
_unshared_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_get_databases_lock = cache_per_process(lambda: threading.RLock())
_get_exit_event = cache_per_process(lambda: threading.Event())


class TransactionAbortedError(StoreError):
    """A PostgreSQL session ended before its commit. Nothing was written, so a retry is safe."""


def open_database(store_url: str, *, shares_memory: bool = True) -> "Database":
    """Returns the process's shared Database for `store_url`.

    If `shares_memory` is false, an in-memory URL gets a new, empty Database.
    """
    url = _parse_store_url(store_url)
    with _get_databases_lock():
        if _is_in_memory(url) and not shares_memory:
            _unshared_databases.add(database := Database(url))
            return database
        if (
            url in _databases and _databases[url].is_file_replaced()
        ):  # Existing references to it keep raising StoreError.
            _databases.pop(url).close()
        if url not in _databases:
            _databases[url] = Database(url)
        return _databases[url]


def open_existing_database(store_url: str) -> "Database | None":
    """Returns a read-only Database, or None if the file or shim's tables are missing. The caller closes it.

    Creates and migrates nothing. Raises StoreError if the store needs a migration.
    """
    url = _parse_store_url(store_url)
    if _is_in_memory(url) or ((file := get_sqlite_path(url)) and not file.exists()):
        return None
    with _get_databases_lock():
        _unshared_databases.add(database := Database(url, read_only=True))
    with closing(database), database.transaction(write=False) as connection:
        version = migrations.get_applied_version(connection, database.name)
    if 0 < version < migrations.MIGRATIONS[-1].version:
        raise StoreError(f"The store {database.name} is from an earlier release. Run `shim migrate` first.")
    return database if version else None


def _parse_store_url(store_url: str) -> sa.URL:
    url = sa.make_url(store_url)
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if file := get_sqlite_path(url):
        return url.set(database=str(file.expanduser().resolve()))
    return url


def _is_in_memory(url: sa.URL) -> bool:
    return url.get_backend_name() == "sqlite" and not get_sqlite_path(url)


class Database:
    """A store on SQLite or PostgreSQL. The first transaction connects, and creates or migrates the tables."""

    def __init__(self, url: sa.URL, *, read_only: bool = False) -> None:
        # The query string can contain a password too.
        self.name = url.set(query={}).render_as_string(hide_password=True)
        self._read_only = read_only
        self._is_ready = read_only
        self._store: SqliteStore | PostgresStore
        try:
            if url.get_backend_name() == "sqlite":
                file = SqliteFile(path, is_default="default" in url.query) if (path := get_sqlite_path(url)) else None
                self._store = SqliteStore(file, read_only=read_only)
            else:
                self._store = PostgresStore(url, read_only=read_only)
        except ImportError as error:
            message = f"The store {self.name} needs a driver ({error}). Install shim's postgres extra."
            raise StoreError(message) from None
        except sa.exc.SQLAlchemyError as error:
            raise self._convert_error(error) from error

    @contextmanager
    def transaction(self, *, write: bool, is_bulk: bool = False) -> Iterator[sa.Connection]:
        """Opens a transaction that commits durably on a normal exit. Any database failure raises StoreError.

        PostgreSQL aborts a transaction that is idle for seconds, so the caller must not wait for the network or a
        stream reader inside it. `is_bulk` extends that timeout, for a caller whose work between two statements grows
        with the data.
        """
        try:
            if write and self._read_only:
                raise PermissionError("it was opened only for reading")
            if not self._is_ready:
                self._ensure_schema()
            with self._run_transaction(write, is_bulk) as connection:
                yield connection
            if write and _get_exit_event().is_set():  # The app's own exit handlers may write after shim's.
                self.close()
        except _DATABASE_ERRORS as error:
            raise self._convert_error(error) from error
        except AssertionError as error:
            # SQLAlchemy asserts its state in `finally` blocks, where a failed assertion masks a KeyboardInterrupt.
            if isinstance(error.__context__, KeyboardInterrupt | SystemExit):
                raise error.__context__ from None
            raise

    @contextmanager
    def snapshot(self, *, is_bulk: bool = False) -> Iterator[sa.Connection]:
        """Opens a read transaction in which every statement sees the same snapshot."""
        with self.transaction(write=False, is_bulk=is_bulk) as connection:
            if isinstance(self._store, PostgresStore):
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection

    def ping(self) -> None:
        """Raises StoreError, without retrying, if the store does not respond."""
        try:
            if self._is_ready and isinstance(self._store, PostgresStore):
                self._store.connect(should_retry=False).close()
        except _DATABASE_ERRORS as error:
            raise self._convert_error(error) from error
        with self.transaction(write=False) as connection:
            connection.execute(sa.select(schema.version))

    def require_writable(self) -> None:
        """Raises StoreError if the store could not be created or written. Writes nothing."""
        try:
            self._store.require_writable()
        except _DATABASE_ERRORS as error:
            raise self._convert_error(error) from error

    def vacuum(self) -> None:
        """Rewrites a SQLite file, which removes leftover copies of deleted rows. Blocks other writers."""
        if isinstance(self._store, SqliteStore):
            try:
                self._store.vacuum()
            except _DATABASE_ERRORS as error:
                advice = "Deleted text may still be in its files. Run `sqlite3 FILE VACUUM` when it is idle."
                raise StoreError(f"{self._convert_error(error)}. {advice}") from error

    def is_file_replaced(self) -> bool:
        """Returns whether the store's file was deleted or replaced after it was opened."""
        return self._store.is_file_replaced()

    def close(self) -> None:
        """Closes the connections, and checkpoints a SQLite store into its main file. A later transaction reconnects."""
        self._store.close()

    def before_fork(self) -> None:
        self._store.before_fork()

    def after_fork(self, *, in_child: bool) -> None:
        self._store.after_fork(in_child=in_child)

    def _ensure_schema(self) -> None:
        with self._run_transaction(write=False) as connection:
            is_current = migrations.is_schema_current(connection, self.name)
        if not is_current:
            self._migrate_schema()
        self._is_ready = True

    def _migrate_schema(self) -> None:
        deadline = time.monotonic() + _MIGRATION_TIMEOUT_SECONDS
        while True:
            try:
                with self._run_transaction(write=True) as connection:
                    acquire_advisory_lock(connection, "schema")
                    if isinstance(self._store, PostgresStore):
                        # Other processes' writes queue behind a step that is waiting for a table, as during pg_dump.
                        connection.exec_driver_sql("SET LOCAL lock_timeout = '100ms'")
                    migrations.apply_migrations(connection, self.name)
                return
            except sa.exc.DBAPIError as error:
                state = _get_sqlstate(error)
                if state not in _LOCK_FAILURES or time.monotonic() > deadline:
                    advice = _MIGRATION_ADVICE.get(state, "")
                    raise StoreError(
                        f"{self._convert_error(error)}. Its tables could not be set up or upgraded.{advice}"
                    ) from error
            time.sleep(_MIGRATION_RETRY_DELAY_SECONDS)

    @contextmanager
    def _run_transaction(self, write: bool, is_bulk: bool = False) -> Iterator[sa.Connection]:
        transaction = self._store.transaction(write, is_bulk=is_bulk)
        try:
            yield transaction.begin()
            transaction.commit()
        except sa.exc.DBAPIError as error:
            if isinstance(self._store, PostgresStore) and _get_sqlstate(error) == _LOCK_TIMEOUT:
                transaction.end()  # First, because a pooler may have no other session free.
                self._store.terminate_stalled_writers()
            raise
        finally:
            transaction.end()

    def _convert_error(self, error: Exception) -> StoreError:
        cause = str(getattr(error, "orig", None) or error).partition("\n")[0]  # Later lines can quote a row.
        message = f"The store {self.name} cannot be used: {cause}"
        if isinstance(self._store, PostgresStore) and _is_aborted_before_commit(error):
            return TransactionAbortedError(f"{message}. {_ABORT_EXPLANATION}")
        if _get_sqlstate(error) == _LOCK_TIMEOUT:
            return StoreError(f"{message}. {_LOCK_TIMEOUT_EXPLANATION}")
        return StoreError(message)


def _is_aborted_before_commit(error: Exception) -> bool:
    """Returns whether `error` proves that the transaction was rolled back.

    The server's reason for closing a connection can be lost. A COMMIT that fails without one may have succeeded.
    """
    is_disconnected = isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated
    is_before_commit = getattr(error, "statement", None) not in (None, COMMIT)
    return _get_sqlstate(error) == _IDLE_TIMEOUT or (is_disconnected and is_before_commit)


def _get_sqlstate(error: Exception) -> str | None:
    return getattr(getattr(error, "orig", None), "sqlstate", None)


def acquire_advisory_lock(connection: sa.Connection, name: str) -> None:
    """Locks `name`, which needs no row, until the transaction ends. SQLite already serializes its writers."""
    if connection.dialect.name == "postgresql":
        connection.execute(_ADVISORY_LOCK, {"key": zlib.crc32(f"shim {name}".encode())})


def mark_deletion(connection: sa.Connection) -> None:
    """Marks the transaction as deleting data, so that its commit also truncates SQLite's write-ahead log."""
    if isinstance(driver := connection.connection.driver_connection, Driver):
        driver.has_deleted = True


def _list_databases() -> list[Database]:
    return [*_databases.values(), *_unshared_databases]


def _close_at_exit() -> None:
    _get_exit_event().set()
    for database in _list_databases():
        database.close()


def _before_fork() -> None:
    _get_databases_lock().acquire()
    for database in _list_databases():
        database.before_fork()


def _after_fork(*, in_child: bool) -> None:
    for database in _list_databases():
        database.after_fork(in_child=in_child)
    if not in_child:  # The child has a new lock.
        _get_databases_lock().release()


register_exit_callback(_close_at_exit)
register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(in_child=False),
    after_in_child=lambda: _after_fork(in_child=True),
)
