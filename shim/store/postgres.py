"""The PostgreSQL store: its connection pool and transactions.

No lock, setting or cursor outlives its transaction, so a pooler such as PgBouncer may assign each transaction to a
different server session.

A client can freeze at any instruction, as a serverless instance does. So each transaction sets two timeouts, in the
message that begins it. The server rolls back a transaction at its idle timeout, and the lock timeout is longer than
that. The idle timeout does not run while a statement is partly transferred: see `terminate_stalled_writers`.
"""

from contextlib import suppress
from typing import Any

import sqlalchemy as sa
import tenacity

from shim.runtime.process import cache_per_process
from shim.sdk.monkey_patching import reselect_psycopg_wait_function
from shim.store import schema
from shim.store.transactions import Transaction

LOCK_TIMEOUT_SECONDS = 30.0
WRITE_IDLE_TIMEOUT_SECONDS = 10.0
"""Short enough that a heartbeat which waits this long for a frozen writer still renews its leases in time."""
READ_IDLE_TIMEOUT_SECONDS = 60.0
"""A read locks no rows. It delays only migrations, and occupies a session of the server."""
BULK_IDLE_TIMEOUT_SECONDS = 3600.0
"""For import and export, whose work between two statements grows with the data."""

COMMIT = "COMMIT"

_NESTED_LOCK_TIMEOUT_SECONDS = 0.25
_RESTART_TIMEOUT_SECONDS = 10
# Followed by "starting up", "shutting down" or "in recovery". A connection failure has no error code.
_RESTARTING_MESSAGE = "the database system is"

_SELECT_CAN_WRITE = sa.text(
    "SELECT current_setting('transaction_read_only') = 'off' AND CASE WHEN to_regclass(:table) IS NULL "
    "THEN has_schema_privilege(current_schema(), 'CREATE') "
    "ELSE has_table_privilege(to_regclass(:table), 'INSERT') AND has_table_privilege(to_regclass(:table), 'UPDATE') END"
).bindparams(table=schema.threads.name)

# Each write that is not a bulk one holds this advisory lock in shared mode, only to identify itself in `pg_locks`.
_WRITER_LOCK_KEY = int.from_bytes(b"shim")
_TERMINATE_STALLED_WRITERS = sa.text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE datname = current_database() AND usename = current_user AND wait_event_type = 'Client' "
    "AND state_change < clock_timestamp() - make_interval(secs => :idle_seconds) AND pid IN "
    f"(SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND (classid, objid, objsubid) = ({_WRITER_LOCK_KEY}, 0, 2))"
)

_select_wait_function = cache_per_process(reselect_psycopg_wait_function)


class PostgresStore:
    """The connections to one database."""

    def __init__(self, url: sa.URL, *, read_only: bool = False) -> None:
        self.url = url
        self.read_only = read_only
        self._get_engine = cache_per_process(
            lambda: _create_engine(url, pool_pre_ping=True, pool_size=10, max_overflow=10)
        )
        self._get_engine()  # Raises now if the driver is missing.
        self._has_connected = False

    def transaction(self, write: bool, *, is_bulk: bool = False) -> Transaction:
        return _PostgresTransaction(self, write, is_bulk)

    def connect(self, *, should_retry: bool = True) -> sa.Connection:
        """Returns a pooled connection. `should_retry` retries during a restart, but not for a wrong URL or password."""
        try:
            connection = self._get_engine().connect()
        except sa.exc.OperationalError as error:
            if not (should_retry and (self._has_connected or _RESTARTING_MESSAGE in str(error))):
                raise
            retrying = tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(sa.exc.OperationalError),
                wait=tenacity.wait_random(0.1, 0.3),
                stop=tenacity.stop_after_delay(_RESTART_TIMEOUT_SECONDS),
                reraise=True,
            )
            connection = retrying(self._get_engine().connect)
        self._has_connected = True
        return connection

    def require_writable(self) -> None:
        with self.connect(should_retry=False) as connection:
            if not connection.scalar(_SELECT_CAN_WRITE):
                raise PermissionError("it is read-only, or this role may not create or write shim's tables")

    def connect_outside_pool(self) -> sa.Connection:
        return _create_engine(self.url, poolclass=sa.NullPool).connect()

    def terminate_stalled_writers(self) -> None:
        """Ends this role's write transactions that are past the idle timeout, but that the server counts as active.

        Such a client has frozen inside a pipeline, or while sending parameters or receiving rows.
        """
        with suppress(sa.exc.SQLAlchemyError), self.connect_outside_pool() as connection:
            connection.execute(_TERMINATE_STALLED_WRITERS, {"idle_seconds": WRITE_IDLE_TIMEOUT_SECONDS})

    def is_file_replaced(self) -> bool:
        return False

    def close(self) -> None:
        """Closes the idle connections, and starts a new pool."""
        self._get_engine().dispose()

    def before_fork(self) -> None:
        pass

    def after_fork(self, *, in_child: bool) -> None:
        pass


class _PostgresTransaction(Transaction):
    """A transaction on a connection from the pool or, for a nested call, on a new one."""

    def __init__(self, store: PostgresStore, write: bool, is_bulk: bool) -> None:
        super().__init__(store, write)
        self._is_bulk = is_bulk
        self._postgres = store
        self._connection: sa.Connection | None = None
        self._driver: Any = None
        self._is_inside_pool = False
        """Stays true if an exception interrupted the pool's code, which may then never release its lock."""

    def _begin(self) -> sa.Connection:
        connection, is_read_only = self._connect_and_begin()
        if is_read_only and not (self._postgres.read_only or self._is_nested):
            # After a failover, every pooled connection may point to the former primary. Closing this connection in
            # mid-transaction also makes PgBouncer drop its server connection.
            self._driver = None
            connection.invalidate()
            self._postgres.close()
            connection, _ = self._connect_and_begin()
        return connection

    def _connect_and_begin(self) -> tuple[sa.Connection, bool]:
        """Returns a connection in a new transaction, and whether that transaction is read-only."""
        # A nested call may have interrupted the pool's own code.
        self._connection = (
            self._postgres.connect_outside_pool() if self._is_nested else self._acquire_pooled_connection()
        )
        self._driver = self._connection.connection.driver_connection
        statements = self._build_setup_statements()
        show_read_only = "SHOW transaction_read_only"
        if self._connection.dialect.driver == "psycopg":
            # One message replaces the driver's BEGIN. Its first statement gives the result.
            result = self._connection.exec_driver_sql("; ".join([show_read_only, "BEGIN", *statements]))
        else:
            for statement in [*statements, show_read_only]:
                result = self._connection.exec_driver_sql(statement)
        return self._connection, result.scalar() == "on"

    def _build_setup_statements(self) -> list[str]:
        lock_timeout = _NESTED_LOCK_TIMEOUT_SECONDS if self._interrupts_write else LOCK_TIMEOUT_SECONDS
        statements = [f"SET LOCAL lock_timeout = {lock_timeout * 1000:.0f}"]
        if self._is_bulk:
            idle_timeout = BULK_IDLE_TIMEOUT_SECONDS
        elif self._write:
            idle_timeout = WRITE_IDLE_TIMEOUT_SECONDS
            statements.append(f"SELECT pg_advisory_xact_lock_shared({_WRITER_LOCK_KEY}, 0)")
        else:
            idle_timeout = READ_IDLE_TIMEOUT_SECONDS
        return [*statements, f"SET LOCAL idle_in_transaction_session_timeout = {idle_timeout * 1000:.0f}"]

    def _acquire_pooled_connection(self) -> sa.Connection:
        self._is_inside_pool = True
        try:
            connection = self._postgres.connect()
        except sa.exc.SQLAlchemyError:
            self._is_inside_pool = False
            raise
        self._is_inside_pool = False
        return connection

    def commit(self) -> None:
        assert self._connection
        # psycopg's commit() loses the server's error, such as the idle timeout, when PgBouncer appends one of its own.
        self._connection.exec_driver_sql(COMMIT)
        self._connection.commit()
        self._driver = None

    def _end(self) -> None:
        # Calls the driver directly, since an exception may have left SQLAlchemy's connection in any state.
        if self._driver:
            try:
                self._driver.rollback()
            except self._driver.Error:
                self._driver.close()
            self._driver = None
        if self._is_inside_pool:
            self._postgres.close()
        elif self._connection:
            self._is_inside_pool = not self._is_nested
            with suppress(sa.exc.SQLAlchemyError):  # A broken connection has no transaction left.
                self._connection.close()
            self._connection, self._is_inside_pool = None, False


def _create_engine(url: sa.URL, **pool_options: Any) -> sa.Engine:
    arguments = {} if "connect_timeout" in url.query else {"connect_timeout": 5}
    is_psycopg = url.get_driver_name() == "psycopg"
    if is_psycopg:  # It then sends no BEGIN of its own, but still commits or rolls back an open transaction.
        arguments["autocommit"] = True
    engine = sa.create_engine(url, hide_parameters=True, connect_args=arguments, **pool_options)
    if is_psycopg:
        _select_wait_function()
        sa.event.listen(engine, "connect", _disable_prepare_behind_pooler)
    return engine


def _disable_prepare_behind_pooler(driver: Any, _record: object) -> None:
    """Disables prepared statements behind a pooler, since each belongs to one server session.

    A pooler is detected by a process id that differs from `pg_backend_pid()`.
    """
    if driver.execute("SELECT pg_backend_pid()").fetchone()[0] != driver.info.backend_pid:
        driver.prepare_threshold = None
