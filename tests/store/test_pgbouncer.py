"""PostgreSQL behind a real PgBouncer in transaction mode, which `.ci/pgbouncer` starts."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import shim
from shim.store.migrations import MIGRATIONS
from tests.support import version_1
from tests.support.app import Chat
from tests.support.commands import run_shim_command
from tests.support.sql import execute_sql

POOLER_URL, SERVER_URL = os.environ.get("TEST_PGBOUNCER_URL"), os.environ.get("TEST_POSTGRES_URL")
needs_pgbouncer = pytest.mark.skipif(not (POOLER_URL and SERVER_URL), reason="TEST_PGBOUNCER_URL is not set")


@pytest.fixture
def pooled_url(monkeypatch):
    """The URL of a new database, since PgBouncer rejects the option that would select a schema."""
    import psycopg

    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(SERVER_URL, autocommit=True) as connection:
        connection.execute(f"create database {name}")
        monkeypatch.setenv("SHIM_STORE", url := f"{POOLER_URL.rpartition('/')[0]}/{name}")
        yield url
        connection.execute(f"drop database {name} with (force)")


@needs_pgbouncer
def test_concurrent_clients_create_the_tables_and_complete_runs(pooled_url, backend):
    def run_conversation(number):
        # A distinct URL gives each client a separate connection pool, as a process would have.
        chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k", store=f"{pooled_url}?application_name=app{number}"))
        for _ in range(7):  # psycopg prepares a statement once it has run five times.
            assert chat.stream_run()[-1].event == "thread.run.completed"
        return chat.get_transcript()

    for _ in range(6 * 7):
        backend.reply("Yes.")
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run_conversation, range(6))) == [["Hello?", *["Yes."] * 7]] * 6
    this_database = "(select oid from pg_database where datname = current_database())"
    assert (
        execute_sql(pooled_url, f"select * from pg_locks where locktype = 'advisory' and database = {this_database}")
        == []
    )


@needs_pgbouncer
def test_concurrent_updates_are_serialized(pooled_url):
    assistants = shim.OpenAI(api_key="k").beta.assistants
    id, fields = assistants.create(model="m").id, ("name", "description", "instructions")
    with ThreadPoolExecutor(3) as pool:
        for value in "abcdefgh":
            list(pool.map(lambda change: assistants.update(id, **change), [{field: value} for field in fields]))
            assert [getattr(assistants.retrieve(id), field) for field in fields] == [value] * 3


@needs_pgbouncer
def test_migration_and_export_work_with_server_side_cursors(pooled_url):
    version_1.restore_store(pooled_url)
    assert run_shim_command("migrate")[0] == 0
    assert execute_sql(pooled_url, "select max(version) from shim_migrations") == [(MIGRATIONS[-1].version,)]
    assert run_shim_command("export", "all.jsonl")[0] == 0
    assert (
        version_1.read_export_records("all.jsonl").keys() >= version_1.read_export_records(version_1.EXPORTS[""]).keys()
    )


@pytest.mark.skipif(not SERVER_URL, reason="TEST_POSTGRES_URL is not set")
def test_without_a_pooler_statements_are_prepared(sync_chat):
    for _ in range(7):
        sync_chat.add_message("Again")
    with sync_chat.client._shim.database.transaction(write=False) as connection:
        assert connection.exec_driver_sql("select count(*) from pg_prepared_statements").scalar() > 0
