"""The read-only commands do not create, migrate or modify the store."""

import json
import os
import time
from pathlib import Path

import pytest
import time_machine

import shim
from shim.model.errors import StoreError
from shim.store.database import open_existing_database
from shim.testing import Call
from tests.support import version_1
from tests.support.commands import run_python, run_shim_command
from tests.support.sql import execute_sql, snapshot_store

ASSISTANT_ID = "asst_" + "a" * 24


@pytest.fixture(autouse=True)
def backend_environment(backend, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", "k")


def run_check_and_status():
    """Returns the store finding of `shim check`, and the run count of `shim status`."""
    findings = json.loads(run_shim_command("check", "--json")[1])["findings"]
    metrics_by_backend = json.loads(run_shim_command("status", "--json", "--hours", 1e6)[1])["sides"]
    return findings[1]["detail"], sum(metrics["runs"] for metrics in metrics_by_backend.values())


def test_missing_store_is_not_created(store_url):
    Path("shim.toml").write_text(f'[assistants.{ASSISTANT_ID}]\nmodel = "m"')
    detail, run_count = run_check_and_status()
    assert detail.endswith("does not exist yet, and can be created. Assistants: 1.") and run_count == 0
    assert snapshot_store(store_url) == {} and open_existing_database(store_url) is None


@pytest.mark.sqlite
def test_database_without_shim_tables_is_not_a_store(store_url):
    execute_sql(store_url, "create table notes (text)")
    before = snapshot_store(store_url)
    assert open_existing_database(store_url) is None and snapshot_store(store_url) == before


@pytest.mark.parametrize("command", ["check", "status", "threads"])
def test_an_unmigrated_store_is_reported_and_not_upgraded(store_url, command):
    version_1.restore_store(store_url)
    before = snapshot_store(store_url)
    status, output = run_shim_command(command, "--json")
    assert status == 1 and "Run `shim migrate` first." in output
    assert snapshot_store(store_url) == before


def test_a_migrated_version_1_store_is_read_and_not_written(store_url):
    version_1.restore_store(store_url)
    [(assistant_count,)] = execute_sql(store_url, "select count(doc) from shim_assistants where tenant = ''")
    [(run_count,)] = execute_sql(
        store_url, "select count(*) from shim_outcomes where tenant = '' and status != 'requires_action'"
    )
    run_count += 1  # The store has a run whose process died, and which has expired since.
    assert run_shim_command("migrate")[0] == 0
    before = snapshot_store(store_url)
    detail, reported_count = run_check_and_status()
    assert detail.endswith(f"can be written. Assistants: {assistant_count}.") and reported_count == run_count > 0
    with pytest.raises(StoreError, match="only for reading"), open_existing_database(store_url).transaction(write=True):
        pass
    assert snapshot_store(store_url) == before


def test_checking_edited_settings_does_not_affect_a_running_app(store_url):
    shim.OpenAI(assistants={ASSISTANT_ID: {"model": "live"}}).beta.assistants.retrieve(ASSISTANT_ID)
    before = snapshot_store(store_url)
    Path("shim.toml").write_text(f'[assistants.{ASSISTANT_ID}]\nmodel = "draft"')
    assert "Model draft" in run_shim_command("check")[1]
    assert snapshot_store(store_url) == before


def test_a_store_that_cannot_be_written_is_a_problem(store_url, monkeypatch):
    version_1.restore_store(store_url)
    assert run_shim_command("migrate")[0] == 0
    if store_url.startswith("sqlite"):
        monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # File permissions do not apply to root.
    else:
        monkeypatch.setenv("SHIM_STORE", store_url + "%20-cdefault_transaction_read_only%3Don")
    detail, run_count = run_check_and_status()
    assert "cannot be used" in detail and run_count > 0


@pytest.mark.sqlite
@pytest.mark.slow
def test_write_ahead_log_of_a_killed_writer_is_not_checkpointed(store_url):
    run_python("-Wignore", "-c", "import os, shim; shim.OpenAI().beta.threads.create(); os._exit(0)")
    before = snapshot_store(store_url)
    assert "can be written" in run_python("-m", "shim", "check", "--json")[1]
    assert before["store.db-wal"] and snapshot_store(store_url) == before


def test_listing_reading_and_previewing_recover_no_run(store_url, sync_chat, backend):
    backend.reply(Call("get_weather"))
    sync_chat.stream_run()
    before = snapshot_store(store_url)
    with time_machine.travel(time.time() + 3600):  # The app's next read would expire the run.
        for command in (
            ["threads"],
            ["threads", sync_chat.id],
            ["threads", "--text", "hello"],
            ["erase", sync_chat.id],
        ):
            status, output = run_shim_command(*command)
            assert status == 0 and sync_chat.id in output
    assert snapshot_store(store_url) == before and len(backend.requests) == 1
