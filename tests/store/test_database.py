"""Opening a store, concurrent access to it, and the errors when it cannot be used."""

import os
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
import time_machine

import shim
from shim.engine.runner import persistence
from shim.model.errors import StoreError
from shim.store import sqlite
from shim.testing import Pause, Text
from tests.support.app import Chat, read_events_until
from tests.support.timeouts import set_timeouts


def limit_page_count(client, *, pages):
    with client._shim.database.transaction(write=False) as connection:
        connection.exec_driver_sql(f"PRAGMA max_page_count={pages}")  # SQLite then reports a full disk.


@pytest.mark.sqlite
def test_a_full_disk_is_a_clear_error_and_writes_nothing(sync_chat):
    limit_page_count(sync_chat.client, pages=1)
    messages = [{"role": "user", "content": "Small"}, {"role": "user", "content": "x" * 100_000}]
    with pytest.raises(openai.InternalServerError, match=r"store\.db cannot be used: database or disk is full"):
        sync_chat.start_run(additional_messages=messages)
    assert (sync_chat.get_transcript(), sync_chat.runs.list(sync_chat.id).data) == (["Hello?"], [])


@pytest.mark.sqlite
def test_a_full_disk_during_a_run_fails_the_run(chat, backend):
    pause = Pause()
    backend.reply(Text("Half", pause, "x" * 100_000))
    stream = chat.start_run(stream=True)
    run = read_events_until(stream, "thread.message.delta")[0].data
    limit_page_count(chat.client, pages=1)
    pause.release()
    events = []
    with pytest.raises(openai.APIError, match="disk is full"):
        events.extend(stream)
    assert not [event for event in events if event.event.endswith("completed")]
    limit_page_count(chat.client, pages=1_000_000)
    with time_machine.travel(time.time() + 30):
        assert chat.wait_for_run(run).status == "failed"
        chat.assert_usable(backend)


@pytest.mark.parametrize("kind", ["not a database", "a directory", "under a file"])
def test_an_unreadable_store_is_a_clear_error(tmp_path, kind):
    (tmp_path / "notes").write_text("These are my notes. " * 100)
    paths = {"not a database": tmp_path / "notes", "a directory": tmp_path, "under a file": tmp_path / "notes/x.db"}
    path = paths[kind]
    with pytest.raises(openai.InternalServerError, match=f"The store sqlite:///{path} cannot be used"):
        shim.OpenAI(api_key="k", store=f"sqlite:///{path}").beta.threads.create()
    assert (tmp_path / "notes").read_text() == "These are my notes. " * 100


@pytest.mark.sqlite
def test_a_store_from_a_later_release_is_rejected_unchanged(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.db")) as connection:
        connection.executescript("create table shim_version (version); insert into shim_version values (99)")
        with pytest.raises(openai.InternalServerError, match="has schema version 99"):
            shim.OpenAI(api_key="k").beta.threads.create()
        assert connection.execute("select name from sqlite_master").fetchall() == [("shim_version",)]


def test_special_characters_are_stored_unchanged(sync_chat):
    text = "'; DROP TABLE shim_entries; --\x00\r\n\U0001f32e %s :name"
    sync_chat.add_message(text)
    assert sync_chat.get_transcript()[-1] == text


def test_one_failed_commit_does_not_lose_the_text_that_was_streamed(sync_chat, backend, monkeypatch):
    save, failures = persistence.save_events, [StoreError("A blip.")]

    def save_with_one_failure(repository, events):
        if failures and any(getattr(event, "verb", None) == "completed" for event in events):
            raise failures.pop()
        save(repository, events)

    monkeypatch.setattr(persistence, "save_events", save_with_one_failure)
    backend.reply("A long answer")
    assert sync_chat.stream_run()[-1].data.last_error.message == "A blip."
    assert sync_chat.get_transcript()[-1] == "A long answer"


def test_an_id_with_a_nul_is_not_found(sync_chat):
    with pytest.raises(openai.NotFoundError):
        sync_chat.runs.create(sync_chat.id, assistant_id="asst_\0")


def test_concurrent_updates_are_all_applied(sync_client):
    id = sync_client.beta.assistants.create(model="m").id
    with ThreadPoolExecutor(3) as pool:
        for value in "abcde":
            changes = [{name: value} for name in ("name", "description", "instructions")]
            list(pool.map(lambda change: sync_client.beta.assistants.update(id, **change), changes))
            assistant = sync_client.beta.assistants.retrieve(id)
            assert assistant.name == assistant.description == assistant.instructions == value


@pytest.mark.sqlite
def test_a_read_does_not_wait_for_a_write_that_waits_for_another_process(sync_chat, tmp_path, monkeypatch):
    begin_failed, try_begin = threading.Event(), sqlite.Driver.try_begin
    monkeypatch.setattr(sqlite.Driver, "try_begin", lambda *a, **k: try_begin(*a, **k) or begin_failed.set())
    with closing(sqlite3.connect(tmp_path / "store.db")) as other_connection, ThreadPoolExecutor(1) as pool:
        other_connection.execute("begin immediate")
        write = pool.submit(sync_chat.add_message, "Later")
        assert begin_failed.wait(10)
        assert sync_chat.get_transcript() == ["Hello?"] and not write.done()
        other_connection.rollback()
        write.result()
    assert sync_chat.get_transcript() == ["Hello?", "Later"]


@pytest.mark.sqlite
def test_a_write_times_out_on_a_lock_that_is_never_released(sync_chat, tmp_path, monkeypatch):
    set_timeouts(monkeypatch, sqlite_busy=0.05)
    with closing(sqlite3.connect(tmp_path / "store.db")) as other_connection:
        other_connection.execute("begin immediate")
        with pytest.raises(openai.InternalServerError, match="database is locked"):
            sync_chat.add_message("Never")
    assert sync_chat.get_transcript() == ["Hello?"]


@pytest.mark.parametrize("address", ["sqlite://", "sqlite:///:memory:"])
def test_each_client_has_a_separate_in_memory_store(address):
    first, second = (shim.OpenAI(api_key="k", store=address) for _ in range(2))
    id = first.beta.assistants.create(model="m").id
    assert [assistant.id for assistant in first.with_options(timeout=5).beta.assistants.list()] == [id]
    assert list(second.beta.assistants.list()) == []


def test_an_in_memory_store_survives_new_settings_and_is_shared_if_set_in_the_environment(monkeypatch):
    client = shim.OpenAI(api_key="k", store="sqlite://")
    id = client.beta.threads.create().id
    assert shim.wrap(client, store="sqlite://", run_expiry=5).beta.threads.retrieve(id).id == id
    try:
        shim.install(store="sqlite://")
        id = openai.OpenAI(api_key="k").beta.threads.create().id
        shim.install(store="sqlite://", run_expiry=5)
        assert openai.OpenAI(api_key="k").beta.threads.retrieve(id).id == id
    finally:
        shim.uninstall()
    monkeypatch.setenv("SHIM_STORE", "sqlite://")
    id = shim.OpenAI(api_key="k").beta.threads.create().id
    assert shim.history(openai.OpenAI(api_key="k"), id) == []


@pytest.mark.skipif(not os.environ.get("TEST_POSTGRES_URL"), reason="TEST_POSTGRES_URL is not set")
def test_a_first_call_waits_for_a_server_that_is_starting_up(monkeypatch):
    import psycopg

    connect, errors = psycopg.connect, [psycopg.OperationalError("FATAL:  the database system is starting up")] * 2

    def connect_during_startup(*arguments, **keywords):
        if errors:
            raise errors.pop()
        return connect(*arguments, **keywords)

    monkeypatch.setattr(psycopg, "connect", connect_during_startup)
    assert Chat(shim.OpenAI(api_key="k")).get_transcript() == ["Hello?"] and not errors
