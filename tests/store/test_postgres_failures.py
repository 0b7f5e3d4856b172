"""A frozen client and a failover on real PostgreSQL, both directly and behind PgBouncer in transaction mode."""

import os
import threading
import uuid
from contextlib import contextmanager

import openai
import pytest
import sqlalchemy as sa

import shim
from shim.engine.runner import heartbeat, persistence
from shim.model.errors import StoreError
from shim.store import bulk
from shim.store.database import TransactionAbortedError, open_database
from shim.testing import Pause, Text
from tests.support.app import Chat, simulate_other_process, wait_until
from tests.support.commands import run_shim_command
from tests.support.sql import execute_sql
from tests.support.timeouts import set_timeouts

SERVER_URL = os.environ.get("TEST_POSTGRES_URL")
LOCK_THREADS = "update shim_threads set messages = messages + 100"

pytestmark = pytest.mark.skipif(not SERVER_URL, reason="TEST_POSTGRES_URL is not set")


def run_as_admin(statement):
    import psycopg

    with psycopg.connect(SERVER_URL, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


@pytest.fixture
def database_name():
    run_as_admin(f"create database {(name := f'test_{uuid.uuid4().hex}')}")
    yield name
    run_as_admin(f"drop database {name} with (force)")


@pytest.fixture(params=["TEST_POSTGRES_URL", "TEST_PGBOUNCER_URL"], ids=["direct", "pgbouncer"])
def store_url(request, database_name):
    if not (url := os.environ.get(request.param)):
        pytest.skip(f"{request.param} is not set")
    return f"{url.rpartition('/')[0]}/{database_name}"


@pytest.fixture
def chat(backend):
    return Chat(shim.OpenAI(base_url=backend.url, api_key="k", max_retries=0))


@pytest.fixture
def other_instance(store_url):
    """The same store, with a separate connection pool."""
    return open_database(f"{store_url}?application_name=other")


@pytest.fixture
def short_idle_timeouts(monkeypatch):
    set_timeouts(monkeypatch, postgres_write_idle=1, postgres_read_idle=1)


def wait_for_idle_timeout(database):
    """Returns once the server has ended a new idle read, and so any older transaction with the same timeout."""
    with pytest.raises(StoreError, match="idle-in-transaction timeout"), database.transaction(write=False) as idle:
        pid = idle.exec_driver_sql("select pg_backend_pid()").scalar()
        wait_until(lambda: not run_as_admin(f"select 1 from pg_stat_activity where pid = {pid}"))


@pytest.mark.parametrize("next_step", ["commit", "statement", "executemany"])
def test_a_frozen_writer_is_rolled_back_and_blocks_no_other(chat, other_instance, short_idle_timeouts, next_step):
    expected_error = pytest.raises(TransactionAbortedError, match=r"frozen .* idle_in_transaction_session_timeout")
    with expected_error, other_instance.transaction(write=True) as frozen:
        frozen.exec_driver_sql(LOCK_THREADS)
        chat.add_message("Acknowledged")
        if next_step != "commit":
            parameters = [{"count": 50}] * (2 if next_step == "executemany" else 1)
            frozen.execute(sa.text("update shim_threads set messages = :count"), parameters)
    with other_instance.transaction(write=False) as resumed:
        assert resumed.exec_driver_sql("select messages from shim_threads").scalar() == 2
    assert chat.get_transcript() == ["Hello?", "Acknowledged"]


def test_a_disconnect_at_the_commit_is_not_reported_as_a_rollback(other_instance):
    with pytest.raises(StoreError) as raised, other_instance.transaction(write=True) as connection:
        pid = connection.exec_driver_sql("select pg_backend_pid()").scalar()
        run_as_admin(f"select pg_terminate_backend({pid}, 5000)")
    assert not isinstance(raised.value, TransactionAbortedError)


def test_a_lock_wait_times_out_without_terminating_a_live_holder(chat, other_instance, monkeypatch):
    set_timeouts(monkeypatch, postgres_lock=0.2)
    with other_instance.transaction(write=True) as holder:
        holder.exec_driver_sql("update shim_threads set messages = messages")
        with pytest.raises(openai.InternalServerError, match=r"lock timeout\. Another transaction holds a lock"):
            chat.add_message("Refused")
    chat.add_message("Accepted")
    assert chat.get_transcript() == ["Hello?", "Accepted"]


def test_a_writer_that_froze_inside_a_pipeline_is_terminated(chat, other_instance, short_idle_timeouts, monkeypatch):
    import psycopg

    set_timeouts(monkeypatch, postgres_lock=1.5)
    with pytest.raises((StoreError, psycopg.Error)), other_instance.transaction(write=True) as frozen:
        driver = frozen.connection.driver_connection
        with driver.pipeline():
            driver.execute(f"{LOCK_THREADS} returning 1").fetchall()
            with pytest.raises(openai.InternalServerError, match="lock timeout"):
                chat.add_message("Refused")
            chat.add_message("Retried")
    assert chat.get_transcript() == ["Hello?", "Retried"]


@contextmanager
def freeze_next_save(monkeypatch):
    """Yields an event that is set once a worker has stopped, until the block ends, between its save and its commit."""
    is_frozen, is_resumed, save = threading.Event(), threading.Event(), persistence.save_events

    def save_and_freeze(*arguments):
        save(*arguments)
        if not is_frozen.is_set():
            is_frozen.set()
            is_resumed.wait()

    monkeypatch.setattr(persistence, "save_events", save_and_freeze)
    try:
        yield is_frozen
    finally:
        is_resumed.set()


@pytest.mark.parametrize("is_recovered", [False, True])
def test_a_resumed_worker_leaves_one_assistant_message(
    chat, backend, store_url, short_idle_timeouts, monkeypatch, is_recovered
):
    set_timeouts(monkeypatch, lease_renewal=600)
    backend.reply(pause := Pause(), Text("First."))
    backend.reply("Second.")
    run = chat.start_run()
    assert pause.reached.wait(20)
    with freeze_next_save(monkeypatch) as is_frozen:
        pause.release()
        assert is_frozen.wait(20)
        execute_sql(store_url, "set local lock_timeout = '20s'; update shim_threads set messages = messages")
        if is_recovered:
            execute_sql(store_url, "update shim_runs set lease_until = 0")
            with simulate_other_process():
                assert chat.wait_for_run(run).status == "completed"
    wait_until(lambda: not heartbeat.has_active_workers())
    assert chat.get_run(run).status == "completed"
    assert chat.get_transcript() == ["Hello?", "Second." if is_recovered else "First."]
    assert execute_sql(store_url, "select messages from shim_threads") == [(2,)]


def test_export_and_import_are_exempt_from_the_short_idle_timeout(
    chat, other_instance, store_url, short_idle_timeouts, monkeypatch
):
    def delay_first_call(function_name):
        function = getattr(bulk, function_name)

        def delayed(*arguments, **keywords):
            monkeypatch.setattr(bulk, function_name, function)
            wait_for_idle_timeout(other_instance)
            return function(*arguments, **keywords)

        monkeypatch.setattr(bulk, function_name, delayed)

    delay_first_call("scan_table")
    assert run_shim_command("export", "all.jsonl")[0] == 0
    monkeypatch.setenv("SHIM_TENANT", "restored")
    delay_first_call("insert_threads")
    assert run_shim_command("import", "all.jsonl")[0] == 0
    assert execute_sql(store_url, "select messages from shim_threads where tenant = 'restored'") == [(1,)]


def test_the_timeouts_need_no_extra_round_trip_and_leave_no_session_state(chat, other_instance, tmp_path):
    with other_instance.transaction(write=True) as connection:
        driver = connection.connection.driver_connection
    with (tmp_path / "trace").open("w") as trace_file:
        driver.pgconn.trace(trace_file.fileno())
        with other_instance.transaction(write=True) as connection:
            assert connection.exec_driver_sql("show lock_timeout").scalar() == "30s"
        driver.pgconn.untrace()
    assert (tmp_path / "trace").read_text().count("ReadyForQuery") == 4  # Ping, BEGIN, the statement and COMMIT.
    for name in ["lock_timeout", "idle_in_transaction_session_timeout"] * 3:
        assert driver.execute(f"show {name}").fetchone() == ("0",)


@contextmanager
def demote_server(database_name):
    """Connections that open inside the block stay read-only after it, like those to a former primary."""
    run_as_admin(f"alter database {database_name} set default_transaction_read_only = on")
    run_as_admin(f"select pg_terminate_backend(pid, 5000) from pg_stat_activity where datname = '{database_name}'")
    yield
    run_as_admin(f"alter database {database_name} reset default_transaction_read_only")


@pytest.mark.parametrize("write", [False, True])
def test_a_read_only_connection_is_discarded(chat, database_name, store_url, write):
    with demote_server(database_name):
        with pytest.raises(openai.InternalServerError, match="read-only transaction"):
            chat.add_message("Refused")
        assert chat.get_transcript() == ["Hello?"]
    with open_database(store_url).transaction(write=write) as connection:
        assert connection.exec_driver_sql("show transaction_read_only").scalar() == "off"
    chat.add_message("Accepted")
    assert chat.get_transcript() == ["Hello?", "Accepted"]
