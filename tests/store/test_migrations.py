"""Migrations are atomic, run once, and lock out an earlier release only if they raise the required version."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import shim
from shim.store import migrations
from shim.store.migrations import MIGRATIONS, Migration
from tests.support import version_1
from tests.support.app import wait_until
from tests.support.commands import run_shim_command
from tests.support.sql import create_store_engine, execute_sql, inspect_schema

EXPECTED_VERSIONS = [(migration.version,) for migration in MIGRATIONS]
NEXT_VERSION = MIGRATIONS[-1].version + 1


def open_store():
    shim.OpenAI(api_key="k", tenant="any").beta.assistants.list()


def start_process(code):
    """Starts a process that imports shim, and runs `code` and opens the store after it reads a line from stdin."""
    program = "import os, shim.store.database as d, shim.store.migrations as m\nprint(flush=True); input()\n"
    program += textwrap.dedent(code) + "\nd.open_database(os.environ['SHIM_STORE']).ping()"
    return subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def get_applied_versions(store_url):
    return execute_sql(store_url, "select version from shim_migrations order by version")


def test_a_migrated_store_has_the_tables_of_a_new_one(store_url):
    open_store()
    expected_layout = inspect_schema(store_url)
    for table in expected_layout:
        execute_sql(store_url, f"drop table {table}")
    version_1.restore_store(store_url + "2" if store_url.startswith("sqlite") else store_url)
    old_url = store_url + "2" if store_url.startswith("sqlite") else store_url + "&connect_timeout=9"
    assert inspect_schema(old_url) != expected_layout
    shim.OpenAI(api_key="k", tenant="any", store=old_url).beta.assistants.list()
    assert inspect_schema(old_url) == expected_layout
    assert get_applied_versions(old_url) == EXPECTED_VERSIONS == [(number,) for number in range(2, NEXT_VERSION)]


def test_a_migrated_store_has_the_version_that_earlier_releases_reject(store_url):
    version_1.restore_store(store_url)
    open_store()
    assert execute_sql(store_url, "select version from shim_version") == [EXPECTED_VERSIONS[-1]]


def test_a_kill_during_a_migration_leaves_the_previous_version_intact(store_url):
    version_1.restore_store(store_url)
    before, documents = inspect_schema(store_url), execute_sql(store_url, "select doc from shim_entries order by seq")
    process = start_process(f"""
        def last_step(connection):
            connection.exec_driver_sql("update shim_entries set doc = null")
            print("halfway", flush=True)
            input()
        m.MIGRATIONS.append(m.Migration({NEXT_VERSION}, last_step))
    """)
    with process:
        print(file=process.stdin, flush=True)
        assert [process.stdout.readline() for _ in range(2)] == ["\n", "halfway\n"]
        process.kill()
    assert inspect_schema(store_url) == before
    open_store()
    assert get_applied_versions(store_url) == EXPECTED_VERSIONS
    assert execute_sql(store_url, "select doc from shim_entries order by seq") == documents


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.slow
def test_concurrent_processes_migrate_once(store_url, is_new):
    if not is_new:
        version_1.restore_store(store_url)
    slow_step = f"m.MIGRATIONS.append(m.Migration({NEXT_VERSION}, lambda connection: __import__('time').sleep(0.3)))"
    processes = [start_process(slow_step) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    for process in processes:
        process.communicate()
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert get_applied_versions(store_url) == [*EXPECTED_VERSIONS, (NEXT_VERSION,)]


def test_a_failed_migration_changes_nothing_and_is_retried(store_url, monkeypatch):
    version_1.restore_store(store_url)
    before = inspect_schema(store_url)
    with monkeypatch.context() as patch:
        broken = Migration(NEXT_VERSION, lambda connection: connection.exec_driver_sql("select * from nowhere"))
        patch.setattr(migrations, "MIGRATIONS", [*MIGRATIONS, broken])
        with pytest.raises(openai.InternalServerError, match="nowhere"):
            open_store()
    assert inspect_schema(store_url) == before
    open_store()
    assert get_applied_versions(store_url) == EXPECTED_VERSIONS


def test_a_store_that_a_later_release_migrated_is_rejected(store_url):
    version_1.restore_store(store_url)
    start_process(f"m.MIGRATIONS.append(m.Migration({NEXT_VERSION}, lambda connection: None))").communicate("\n")
    assert get_applied_versions(store_url)[-1] == (NEXT_VERSION,)
    with pytest.raises(openai.InternalServerError, match=f"has schema version {NEXT_VERSION}.*Upgrade shim"):
        open_store()


needs_postgres = pytest.mark.skipif(not os.environ.get("TEST_POSTGRES_URL"), reason="TEST_POSTGRES_URL is not set")


@needs_postgres
def test_a_migration_that_waits_for_a_backup_blocks_no_other_writer(store_url):
    version_1.restore_store(store_url)
    with create_store_engine(store_url).connect() as backup, ThreadPoolExecutor(1) as pool:
        backup.exec_driver_sql("lock table shim_outcomes in access share mode")
        open_future = pool.submit(open_store)
        wait_until(
            lambda: execute_sql(
                store_url, "select 1 from pg_locks where relation = 'shim_outcomes'::regclass and not granted"
            )
        )
        execute_sql(store_url, "set lock_timeout = '20s'; update shim_outcomes set status = status")
        assert not open_future.done()
        backup.rollback()
        open_future.result()
    assert get_applied_versions(store_url) == EXPECTED_VERSIONS


@needs_postgres
def test_the_error_for_an_unprivileged_role_names_shim_migrate(store_url):
    version_1.restore_store(store_url)
    ((schema,),) = execute_sql(store_url, "select current_schema()")
    execute_sql(store_url, f"create role {schema}; grant usage on schema {schema} to {schema}")
    execute_sql(store_url, f"grant all on all tables in schema {schema} to {schema}")
    try:
        assistants = shim.OpenAI(api_key="k", tenant="second", store=f"{store_url}%20-crole%3D{schema}").beta.assistants
        with pytest.raises(openai.InternalServerError, match="Run `shim migrate` once"):
            assistants.list()
        assert run_shim_command("migrate")[0] == 0
        execute_sql(store_url, f"grant select on all tables in schema {schema} to {schema}")
        assert assistants.list().data
    finally:
        execute_sql(store_url, f"drop owned by {schema}; drop role {schema}")
