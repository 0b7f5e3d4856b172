"""`shim export`, and restoring an export with `shim import`."""

import json
import os
import stat
from pathlib import Path

import openai
import pytest
import sqlalchemy as sa

import shim
from shim.model.objects import Assistant
from shim.store import accounts, schema
from shim.store.database import open_database
from shim.store.repository import open_repository
from shim.testing import Call, Reasoning, Text
from tests.support.app import WEATHER_TOOL, Chat, get_input_texts
from tests.support.commands import run_shim_command
from tests.support.hosted import PNG, build_file_citation
from tests.transfer.samples import ROWS, format_csv, format_json_lines, list_texts, run_import

SECOND_STORE_URL = "sqlite:///second.db"


def begin_write(url, tenant=""):
    return open_repository(open_database(url), tenant, write=True)


def select_rows(url, *columns):
    with begin_write(url) as repository:
        return sorted(map(tuple, repository.connection.execute(sa.select(*columns))))


def test_export_round_trips_every_object(backend, hosted_tools, tmp_path, monkeypatch):
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k"), tools=[WEATHER_TOOL, {"type": "code_interpreter"}])
    backend.default = lambda request: hosted_tools.build_code_reply(
        request, Text("Look", build_file_citation()), Reasoning(), Call("get_weather"), chart=True
    )
    pending_run = chat.run_and_wait()

    def list_all_objects():
        runs = list(chat.runs.list(chat.id))
        objects = [*chat.client.beta.assistants.list(), chat.client.beta.threads.retrieve(chat.id), *runs]
        return [item.to_dict() for item in [*objects, *chat.messages.list(chat.id), *chat.list_steps(runs[0])]]

    before = list_all_objects()
    assert (
        run_shim_command("export", "first")[1]
        == "Exported 1 assistants, 1 threads, 2 messages, 1 runs, 1 files to first.\n"
    )
    assert stat.S_IMODE((tmp_path / "first").stat().st_mode) == 0o600
    monkeypatch.setenv("SHIM_STORE", "sqlite:///second.db")
    exported = (tmp_path / "first").read_text()
    assert "is truncated" in run_import(tmp_path, "".join(exported.splitlines(keepends=True)[:-1]))[1]
    assert [
        run_shim_command(*command)[0] for command in (["import", "first"], ["import", "first"], ["export", "again"])
    ] == [0] * 3
    assert (tmp_path / "again").read_text() == exported

    chat.client = shim.OpenAI(base_url=backend.url, api_key="k")
    assert list_all_objects() == before
    assert chat.client.files.content(chat.get_newest_message().content[0].image_file.file_id).content == PNG
    backend.reply("Done.")
    assert chat.wait_for_run(chat.submit_outputs(pending_run)).status == "completed" and "reasoning" in get_input_texts(
        backend.requests[-1]
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_is_reported_as_a_file_error(sync_chat, tmp_path, monkeypatch):
    sync_chat.add_message("x" * 100_000)
    (tmp_path / "backup.jsonl").write_text("The last backup.")
    open_path = Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, *args, **kwargs: open_path(Path("/dev/full") if path.name == "export" else path, *args, **kwargs),
    )
    assert run_shim_command("export", "backup.jsonl") == (
        1,
        "Error: Cannot write backup.jsonl: No space left on device.\n",
    )
    assert (tmp_path / "backup.jsonl").read_text() == "The last backup."
    sync_chat.add_message("The store is not left locked.")


def test_missing_store_is_rejected_and_not_created(store_url, tmp_path):
    (tmp_path / "backup").write_text("The last backup.")
    for _ in range(2):  # The second would pass if the first had created the store.
        status, output = run_shim_command("export", "backup")
        assert status == 1 and "There is no store at" in output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["The last backup."]


def test_backup_is_replaced_for_an_emptied_tenant_but_not_an_unused_one(sync_client, tmp_path, monkeypatch):
    run_import(tmp_path, format_csv())
    run_shim_command("export", "backup")
    backup = (tmp_path / "backup").read_text()
    with monkeypatch.context() as patch:
        patch.setenv("SHIM_TENANT", "misspelt")
        assert "backup was not replaced: it has threads" in run_shim_command("export", "backup")[1]
        assert "old was not replaced: the export would be empty" in run_shim_command("export", "old")[1]
    assert (tmp_path / "backup").read_text() == backup
    sync_client.beta.threads.delete("thread_1")
    assert run_shim_command("export", "backup")[0] == 0
    assert "Hello." not in (tmp_path / "backup").read_text()


def test_a_new_store_replaces_a_backup_only_once_it_is_restored(tmp_path, monkeypatch):
    run_import(tmp_path, format_csv())
    run_shim_command("export", "backup")
    monkeypatch.setenv("SHIM_STORE", SECOND_STORE_URL)
    run_import(tmp_path, format_json_lines([{"id": "thread_new"}]))
    status, output = run_shim_command("export", "backup")
    assert status == 1 and "restore it first with `shim import`" in output
    assert "4 messages" in run_shim_command("import", "backup")[1]
    assert "2 threads, 4 messages" in run_shim_command("export", "backup")[1]


def test_restore_merges_changes_to_a_declared_assistant(store_url, monkeypatch):
    def add_placeholder(url, changes):
        with begin_write(url) as repository:
            repository.add(Assistant(id="asst_1", created_at=1, model="m", declaration="digest", changes=changes))

    add_placeholder(store_url, {"name": {"a": "Old", "b": "Other"}, "model": {"c": "restored"}})
    run_shim_command("export", "backup")
    add_placeholder(SECOND_STORE_URL, {"name": {"a": "New"}})
    monkeypatch.setenv("SHIM_STORE", SECOND_STORE_URL)
    run_shim_command("import", "backup")
    with begin_write(SECOND_STORE_URL) as repository:
        changes = repository.get(Assistant, "asst_1").changes
    assert changes == {"name": {"a": "New", "b": "Other"}, "model": {"c": "restored"}}


@pytest.mark.sqlite
def test_symlink_is_followed_and_pipe_or_store_path_is_rejected(tmp_path):
    run_import(tmp_path, format_csv())
    (tmp_path / "link").symlink_to("old")
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    assert run_shim_command("export", "link")[0] == 0
    assert (tmp_path / "link").is_symlink() and "shim.end" in (tmp_path / "old").read_text()
    assert "not a regular file" in run_shim_command("export", "pipe")[1] and (tmp_path / "pipe").is_fifo()
    assert run_shim_command("export", "loop")[0] == 1 and (tmp_path / "loop").is_symlink()
    assert "it is a SQLite database" in run_shim_command("export", "store.db")[1]


def test_deleted_objects_remain_deleted_after_a_restore(sync_client, backend, tmp_path, monkeypatch):
    source_records = [*ROWS, {**ROWS[0], "thread_id": "thread_2"}, {"id": "asst_1", "model": "m"}]
    run_import(tmp_path, format_json_lines(source_records))
    run_shim_command("export", "earlier")
    threads = sync_client.beta.threads
    deleted_id = threads.messages.list("thread_1", order="asc").data[1].id
    threads.messages.delete(deleted_id, thread_id="thread_1")
    threads.delete("thread_2")
    sync_client.beta.assistants.delete("asst_1")
    run_shim_command("export", "backup")

    for number, commands in enumerate(([["backup"], ["old"], ["earlier"]], [["old", "earlier", "backup"]])):
        monkeypatch.setenv("SHIM_STORE", f"sqlite:///{number}.db")
        outputs = [run_shim_command("import", *files)[1] for files in commands]
        assert "messages that have been deleted" in outputs[-1]
        client = shim.OpenAI(base_url=backend.url, api_key="k")
        assert list_texts(client) == [ROWS[0]["content"], "Yes", "Yes"]
        assert len(client.beta.threads.messages.list("thread_1", order="asc", after=deleted_id).data) == 2
        assert client.beta.assistants.list().data == []
        with pytest.raises(openai.NotFoundError):
            list_texts(client, "thread_2")


def test_owners_accounts_and_grants_are_restored(store_url, tmp_path, monkeypatch):
    run_import(tmp_path, format_json_lines([*ROWS, {**ROWS[0], "thread_id": "thread_2"}]))
    with begin_write(store_url) as repository:
        repository.connection.execute(schema.threads.update().filter_by(id="thread_2").values(owner="key"))
        repository.connection.execute(schema.accounts.insert().values(("key", "project", "host", 1_700_000_000)))
        accounts.add_grant(repository, "file-ours", None)
        accounts.add_grant(repository, "file-taken", None)
    with begin_write(store_url, "other") as repository:
        accounts.add_grant(repository, "file-theirs", None)
    with begin_write(SECOND_STORE_URL, "other") as repository:
        accounts.add_grant(repository, "file-taken", None)
    run_shim_command("export", "backup")

    monkeypatch.setenv("SHIM_STORE", SECOND_STORE_URL)
    for _ in range(2):
        assert "that another tenant owns (first: file-taken)" in run_shim_command("import", "backup")[1]
    assert select_rows(SECOND_STORE_URL, schema.threads.c.id, schema.threads.c.owner) == [
        ("thread_1", None),
        ("thread_2", "key"),
    ]
    assert select_rows(SECOND_STORE_URL, schema.accounts) == [("key", "project", "host", 1_700_000_000)]
    assert select_rows(SECOND_STORE_URL, schema.grants) == [("file-ours", "", None), ("file-taken", "other", None)]


def test_placeholder_round_trips_and_is_replaced_by_an_imported_assistant(store_url, tmp_path, monkeypatch):
    changes = {"name": {"value": "Renamed"}}
    placeholder = Assistant(id="asst_1", created_at=1, model="declared", declaration="digest", changes=changes)
    with begin_write(store_url) as repository:
        repository.add(placeholder, owner="holder")
    run_shim_command("export", "backup")
    monkeypatch.setenv("SHIM_STORE", SECOND_STORE_URL)
    run_shim_command("import", "backup")
    with begin_write(SECOND_STORE_URL) as repository:
        assert repository.get(Assistant, "asst_1") == placeholder
    assert select_rows(SECOND_STORE_URL, schema.assistants.c.owner) == [("holder",)]

    assert "Imported 1 assistants" in run_import(tmp_path, json.dumps({"id": "asst_1", "model": "real"}))[1]
    assert "Imported 0 assistants" in run_shim_command("import", "backup")[1]
    with begin_write(SECOND_STORE_URL) as repository:
        stored = repository.get(Assistant, "asst_1")
    assert (stored.model, stored.changes, stored.is_placeholder) == ("real", changes, False)
    assert select_rows(SECOND_STORE_URL, schema.assistants.c.owner) == [(None,)]
