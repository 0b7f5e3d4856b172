"""The numbered migrations that upgrade an older store to `schema.py`. They are applied when the store is opened.

All pending migrations run in one transaction, under the schema lock. A process that is killed midway therefore leaves
the older version intact, and of several processes that start at once, one migrates while the others wait.

`shim_migrations` lists the applied migrations. `shim_version` has the number of the last one, so that an earlier
release rejects the store. A store of version 2 to 8 has 1 in `shim_version`.

To add a migration: change `schema.py`, and append a `Migration` that makes the same change in literal SQL. A released
migration never changes. A new field in a document needs none: see `documents.py`. A migration processes rows in
batches, because PostgreSQL's idle timeout limits the time between two statements.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import sqlalchemy as sa
from pydantic_core import from_json

from shim.model.errors import StoreError
from shim.store import schema


@dataclass(frozen=True)
class Migration:
    """The upgrade from the previous schema version to `version`."""

    version: int
    apply: Callable[[sa.Connection], None]


def _add_thread_to_outcomes(connection: sa.Connection) -> None:
    connection.exec_driver_sql("ALTER TABLE shim_outcomes ADD COLUMN remote_thread_id TEXT")
    connection.exec_driver_sql("CREATE INDEX shim_outcomes_thread ON shim_outcomes (tenant, remote_thread_id)")


def _add_accounts_and_tombstones(connection: sa.Connection) -> None:
    connection.exec_driver_sql(
        "CREATE TABLE shim_accounts (fingerprint TEXT NOT NULL, account TEXT NOT NULL, host TEXT NOT NULL, "
        "confirmed_at BIGINT NOT NULL, PRIMARY KEY (fingerprint, account, host))"
    )
    # The runs are read first: on PostgreSQL, the threads are locked from the ALTER until the commit.
    thread_owners = infer_thread_owners(connection)
    connection.exec_driver_sql("ALTER TABLE shim_assistants ADD COLUMN is_placeholder BOOLEAN")
    connection.exec_driver_sql("CREATE INDEX shim_assistants_owner ON shim_assistants (tenant, owner)")
    connection.exec_driver_sql("ALTER TABLE shim_threads ADD COLUMN owner TEXT")
    connection.exec_driver_sql("ALTER TABLE shim_entries ADD COLUMN trace TEXT")
    connection.exec_driver_sql("ALTER TABLE shim_entries ADD COLUMN app_key TEXT")
    update = sa.text("UPDATE shim_threads SET owner = :owner WHERE tenant = :tenant AND id = :id")
    remaining_rows = ({"tenant": tenant, "id": id, "owner": owner} for (tenant, id), owner in thread_owners.items())
    while rows := list(islice(remaining_rows, 5000)):
        connection.execute(update, rows)


def infer_thread_owners(connection: sa.Connection) -> dict[tuple[str, str], str]:
    """Maps each (tenant, thread id) to the owner of the first owned assistant that ran on the thread.

    Other threads get no owner, and stay accessible by id.
    """
    owned_assistants = connection.exec_driver_sql(
        "SELECT tenant, id, owner FROM shim_assistants WHERE owner IS NOT NULL"
    )
    assistant_owners = {(tenant, id): owner for tenant, id, owner in owned_assistants}
    thread_owners: dict[tuple[str, str], str] = {}
    if assistant_owners:
        runs = sa.text("SELECT tenant, thread_id, doc FROM shim_runs WHERE doc IS NOT NULL ORDER BY seq")
        for tenant, thread_id, document in connection.execute(runs, execution_options={"yield_per": 1000}):
            if (tenant, thread_id) not in thread_owners:
                with suppress(ValueError, LookupError):  # No owner, or a corrupt run, which must not stop a migration.
                    thread_owners[tenant, thread_id] = assistant_owners[tenant, from_json(document)["assistant_id"]]
    return thread_owners


def _add_usage_to_outcomes(connection: sa.Connection) -> None:
    for column in ("cached_tokens BIGINT", "reasoning_tokens BIGINT", "model TEXT", "assistant_id TEXT"):
        connection.exec_driver_sql(f"ALTER TABLE shim_outcomes ADD COLUMN {column}")


def _add_search_index(connection: sa.Connection) -> None:
    serial, blob = ("BIGSERIAL", "BYTEA") if connection.dialect.name == "postgresql" else ("INTEGER", "BLOB")
    for statement in (
        f"CREATE TABLE shim_search_segments (id {serial} NOT NULL, tenant TEXT NOT NULL, store_id TEXT NOT NULL, "
        f"slots {blob} NOT NULL, PRIMARY KEY (id))",
        "CREATE INDEX shim_search_segments_store ON shim_search_segments (tenant, store_id, id)",
        "CREATE TABLE shim_search_chunks (segment BIGINT NOT NULL, slot INTEGER NOT NULL, tenant TEXT NOT NULL, "
        "store_id TEXT NOT NULL, file_id TEXT NOT NULL, number INTEGER NOT NULL, text TEXT NOT NULL, "
        "PRIMARY KEY (segment, slot))",
        "CREATE UNIQUE INDEX shim_search_chunks_file ON shim_search_chunks (file_id, store_id, tenant, number)",
        f"CREATE TABLE shim_search_postings (segment BIGINT NOT NULL, bucket INTEGER NOT NULL, data {blob} NOT NULL, "
        "PRIMARY KEY (segment, bucket))",
        "CREATE TABLE shim_search_vectors (segment BIGINT NOT NULL, first_slot INTEGER NOT NULL, "
        f"count INTEGER NOT NULL, model TEXT NOT NULL, data {blob} NOT NULL, PRIMARY KEY (segment, first_slot))",
    ):
        connection.exec_driver_sql(statement)


def _add_uploads_and_vector_stores(connection: sa.Connection) -> None:
    is_sqlite = connection.dialect.name == "sqlite"
    seq, double = ("INTEGER", "DOUBLE") if is_sqlite else ("BIGSERIAL", "DOUBLE PRECISION")
    tables = {
        "shim_vector_stores": "owner TEXT",
        "shim_vector_store_files": "store_id TEXT NOT NULL, batch_id TEXT, status TEXT, usage_bytes BIGINT NOT NULL, "
        f"worker TEXT, lease_until {double}, attempts INTEGER NOT NULL",
        "shim_file_batches": "store_id TEXT NOT NULL",
    }
    for name, columns in tables.items():
        common = f"seq {seq} NOT NULL, tenant TEXT NOT NULL, id TEXT NOT NULL, doc TEXT"
        connection.exec_driver_sql(f"CREATE TABLE {name} ({common}, {columns}, PRIMARY KEY (seq))")
    for column in ("owner TEXT", "purpose TEXT", f"expires_at {double}"):
        connection.exec_driver_sql(f"ALTER TABLE shim_files ADD COLUMN {column}")
    for index in (
        "INDEX shim_files_expiry ON shim_files (tenant, expires_at)",
        "UNIQUE INDEX shim_vector_stores_id ON shim_vector_stores (tenant, id)",
        "UNIQUE INDEX shim_vector_store_files_id ON shim_vector_store_files (tenant, id, store_id)",
        "INDEX shim_vector_store_files_order ON shim_vector_store_files (tenant, store_id, seq)",
        "INDEX shim_vector_store_files_status ON shim_vector_store_files (tenant, status, store_id, seq)",
        "INDEX shim_vector_store_files_batch ON shim_vector_store_files (tenant, batch_id, status)",
        "INDEX shim_vector_store_files_worker ON shim_vector_store_files (worker)",
        "UNIQUE INDEX shim_file_batches_id ON shim_file_batches (tenant, store_id, id)",
    ):
        connection.exec_driver_sql(f"CREATE {index}")


def _add_times_and_pending_calls(connection: sa.Connection) -> None:
    is_sqlite = connection.dialect.name == "sqlite"
    seq, double, blob = ("INTEGER", "DOUBLE", "BLOB") if is_sqlite else ("BIGSERIAL", "DOUBLE PRECISION", "BYTEA")
    for table in ("shim_assistants", "shim_threads"):
        connection.exec_driver_sql(f"ALTER TABLE {table} ADD COLUMN created_at {double}")
    connection.exec_driver_sql("ALTER TABLE shim_threads ADD COLUMN remote_id TEXT")
    _backfill_creation_times(connection)
    for statement in (
        "INDEX shim_assistants_age ON shim_assistants (tenant, created_at, seq) WHERE doc IS NOT NULL",
        "INDEX shim_threads_age ON shim_threads (tenant, created_at, seq) WHERE doc IS NOT NULL",
        "INDEX shim_threads_owner ON shim_threads (tenant, owner, created_at, seq) WHERE doc IS NOT NULL",
        "INDEX shim_threads_remote ON shim_threads (tenant, remote_id) WHERE remote_id IS NOT NULL",
        f"TABLE shim_pending_calls (seq {seq} NOT NULL, tenant TEXT NOT NULL, address TEXT NOT NULL, owner TEXT, "
        "collection TEXT NOT NULL, object_id TEXT NOT NULL, method TEXT NOT NULL, path TEXT NOT NULL, "
        f"content {blob} NOT NULL, claimed_until {double} NOT NULL, PRIMARY KEY (seq))",
        "INDEX shim_pending_calls_order ON shim_pending_calls (tenant, address, collection, seq)",
        "INDEX shim_pending_calls_object ON shim_pending_calls (tenant, object_id, seq)",
        "TABLE shim_old_lists (tenant TEXT NOT NULL, address TEXT NOT NULL, owner TEXT NOT NULL, "
        f"fetched_at {double} NOT NULL, ids TEXT NOT NULL, PRIMARY KEY (tenant, address, owner))",
    ):
        connection.exec_driver_sql(f"CREATE {statement}")


def _backfill_creation_times(connection: sa.Connection) -> None:
    """Fills `created_at` and `remote_id` from the document, in each row whose `created_at` is null."""
    _copy_to_columns(connection, "shim_assistants", "created_at = :created_at")
    _copy_to_columns(connection, "shim_threads", "created_at = :created_at, remote_id = :remote_id")


def _copy_to_columns(connection: sa.Connection, table: str, assignments: str) -> None:
    """Applies `assignments` to each row of `table` whose `created_at` is null, with values from its document.

    Documents are parsed in Python, since PostgreSQL's JSON functions reject one that has a NUL or is corrupt.
    """
    batch = sa.text(
        f"SELECT seq, id, doc FROM {table} WHERE seq > :last AND doc IS NOT NULL AND created_at IS NULL "
        "ORDER BY seq LIMIT 5000"
    )
    last_seq = -1
    while rows := connection.execute(batch, {"last": last_seq}).all():
        values = []
        for seq, id, document in rows:
            created_at, remote_id = 0.0, None
            with suppress(ValueError, LookupError, TypeError):  # No remote thread, or a corrupt document.
                fields = from_json(document)
                created_at = float(fields["created_at"])
                remote_id = fields["twin"]["id"]
            values.append({"seq": seq, "created_at": created_at, "remote_id": None if remote_id == id else remote_id})
        connection.execute(sa.text(f"UPDATE {table} SET {assignments} WHERE seq = :seq"), values)
        last_seq = rows[-1].seq


def _add_failures_and_comparisons(connection: sa.Connection) -> None:
    seq = "INTEGER" if connection.dialect.name == "sqlite" else "BIGSERIAL"
    for statement in (
        "INDEX shim_runs_failed ON shim_runs (tenant, seq, thread_id) "
        """WHERE (doc LIKE '%"status":"failed"%' OR doc LIKE '%"status":"expired"%')""",
        f"TABLE shim_compared_turns (seq {seq} NOT NULL, tenant TEXT NOT NULL, comparison_id TEXT NOT NULL, "
        "thread_id TEXT NOT NULL, difference TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (seq))",
        "INDEX shim_compared_turns_order ON shim_compared_turns (tenant, comparison_id, seq)",
        "INDEX shim_compared_turns_thread ON shim_compared_turns (tenant, thread_id)",
        "INDEX shim_outcomes_figures ON shim_outcomes "
        "(tenant, created_at, side, status, fell_back, first_output_seconds, input_tokens, output_tokens)",
    ):
        connection.execute(sa.text(f"CREATE {statement}"))
    connection.exec_driver_sql("DROP INDEX shim_outcomes_time")  # The new index begins with its columns.


def _add_keys_and_grant_owners(connection: sa.Connection) -> None:
    # A store of version 8 accepted writers of version 1, which leave `created_at` null.
    _backfill_creation_times(connection)
    for statement in (
        "CREATE TABLE shim_keys (fingerprint TEXT NOT NULL, operator_app TEXT, "
        "is_resolved BOOLEAN NOT NULL, PRIMARY KEY (fingerprint))",
        "ALTER TABLE shim_grants ADD COLUMN owner TEXT",
        "CREATE INDEX shim_grants_owner ON shim_grants (tenant, owner)",
        "DROP INDEX shim_grants_tenant",  # The new index begins with its column.
    ):
        connection.exec_driver_sql(statement)


def _add_expiry_and_rollout_to_outcomes(connection: sa.Connection) -> None:
    double = "DOUBLE" if connection.dialect.name == "sqlite" else "DOUBLE PRECISION"
    # The runs are read first: on PostgreSQL, the outcomes are locked from the ALTER until the commit.
    rows = _list_active_run_outcomes(connection)
    for statement in (
        f"ALTER TABLE shim_outcomes ADD COLUMN expires_at {double}",
        "ALTER TABLE shim_outcomes ADD COLUMN rollout TEXT",
        "DROP INDEX shim_outcomes_figures",
        "CREATE INDEX shim_outcomes_figures ON shim_outcomes "
        "(tenant, created_at, side, status, fell_back, first_output_seconds, input_tokens, output_tokens, expires_at)",
    ):
        connection.exec_driver_sql(statement)
    for start in range(0, len(rows), 5000):
        columns, parameters = ", ".join(rows[0]), ", ".join(f":{name}" for name in rows[0])
        insert = sa.text(f"INSERT INTO shim_outcomes ({columns}) VALUES ({parameters}) ON CONFLICT DO NOTHING")
        connection.execute(insert, rows[start : start + 5000])


def _list_active_run_outcomes(connection: sa.Connection) -> list[dict[str, Any]]:
    """Returns a row of `shim_outcomes` for each stored run that has not ended."""
    statuses = ("queued", "in_progress", "requires_action", "cancelling")
    may_be_active = " OR ".join(f"""doc LIKE '%"status":"{status}"%'""" for status in statuses)
    batch = sa.text(
        f"SELECT seq, tenant, id, doc FROM shim_runs WHERE seq > :last "
        f"AND (worker IS NOT NULL OR {may_be_active}) ORDER BY seq LIMIT 5000"
    )
    outcomes, last_seq = [], -1
    while rows := connection.execute(batch, {"last": last_seq}).all():
        for _, tenant, id, document in rows:
            with suppress(ValueError, LookupError, TypeError, AttributeError):  # A corrupt document.
                run = {"status": "queued", "side": "default", **from_json(document)}
                if run["status"] in statuses:
                    outcomes.append({"tenant": tenant, "run_id": id, **_extract_outcome_columns(run)})
        last_seq = rows[-1].seq
    return outcomes


def _extract_outcome_columns(run: dict[str, Any]) -> dict[str, Any]:
    usage, created_at, first_output_at = run.get("usage") or {}, float(run["created_at"]), run.get("first_output_at")
    names = {"model": (run.get("target") or {}).get("model") or run["model"], "assistant_id": run["assistant_id"]}
    return {
        "side": run["side"],
        "created_at": created_at,
        "status": run["status"],
        "fell_back": False,
        "first_output_seconds": first_output_at - created_at if first_output_at else None,
        "expires_at": None if run["status"] == "cancelling" else float(run["expires_at"]),
        **{f"{kind}_tokens": int(usage.get(kind, 0)) for kind in ("input", "output", "cached", "reasoning")},
        **{column: name[:256].replace("\0", "?") for column, name in names.items()},
    }


MIGRATIONS = [
    Migration(2, _add_thread_to_outcomes),
    Migration(3, _add_accounts_and_tombstones),
    Migration(4, _add_usage_to_outcomes),
    Migration(5, _add_search_index),
    Migration(6, _add_uploads_and_vector_stores),
    Migration(7, _add_times_and_pending_calls),
    Migration(8, _add_failures_and_comparisons),
    Migration(9, _add_keys_and_grant_owners),
    Migration(10, _add_expiry_and_rollout_to_outcomes),
]


def is_schema_current(connection: sa.Connection, store_name: str) -> bool:
    """Returns whether no migration is pending. Raises StoreError if the store requires a later release."""
    return get_applied_version(connection, store_name) >= MIGRATIONS[-1].version


def apply_migrations(connection: sa.Connection, store_name: str) -> None:
    """Creates or upgrades the store. The caller holds the store's lock, and commits."""
    current_version = get_applied_version(connection, store_name)
    is_new = current_version == 0
    if is_new:
        schema.metadata.create_all(connection)
        connection.execute(schema.version.insert().values(version=1))
    schema.migrations.create(connection, checkfirst=True)
    for migration in MIGRATIONS:
        if migration.version <= current_version:
            continue
        if not is_new:
            migration.apply(connection)
        connection.execute(schema.migrations.insert().values(version=migration.version))
        connection.execute(schema.version.update().values(version=migration.version))


def get_applied_version(connection: sa.Connection, store_name: str) -> int:
    """Returns the schema version of the store's tables, or 0 if there are none."""
    inspector = sa.inspect(connection)
    if not inspector.has_table(schema.version.name):
        return 0
    required_version: int = connection.execute(sa.select(schema.version)).scalar_one()
    if required_version > (latest_version := MIGRATIONS[-1].version):
        raise StoreError(
            f"The store {store_name} has schema version {required_version}, and this release of shim reads up to "
            f"version {latest_version}. Upgrade shim; the store was not changed."
        )
    if not inspector.has_table(schema.migrations.name):
        return required_version
    return connection.scalar(sa.select(sa.func.max(schema.migrations.c.version))) or required_version
