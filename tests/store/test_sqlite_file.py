"""The SQLite file: checkpoint at exit, backup and restore, deletion or replacement while open, and secure deletion."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import openai
import pytest

import shim
from shim.model.objects import File
from shim.store import files
from shim.store.database import open_database
from shim.store.repository import open_repository
from shim.testing import Pause, Text
from tests.support.app import Chat, read_events_until, wait_until
from tests.support.commands import run_python
from tests.support.gateway import GatewayProcess
from tests.support.sql import execute_sql
from tests.support.timeouts import set_timeouts

pytestmark = pytest.mark.sqlite

SECRET = "my card is 4111"
CREATE_THREAD = "import shim; shim.OpenAI(api_key='k').beta.threads.create()"


def count_threads(path):
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("pragma integrity_check").fetchall() == [("ok",)]
        return connection.execute("select count(*) from shim_threads").fetchone()[0]


def count_threads_without_wal():
    return count_threads(shutil.copy("store.db", "alone.db"))


def copy_database(source, target):
    """Copies a database as `.backup` and `.restore` do in the sqlite3 shell."""
    with closing(sqlite3.connect(source)) as reader, closing(sqlite3.connect(target)) as writer:
        reader.backup(writer)


def close_store(client):
    client._shim.database.close()


def is_on_disk(text):
    return any(text.encode() in path.read_bytes() for path in Path().glob("store.db*"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.slow
def test_wal_is_checkpointed_when_a_child_or_the_program_exits():
    program = """if True:
        import atexit, multiprocessing, os
        atexit.register(lambda: create())  # Runs after shim's own handler.
        import shim
        create = shim.OpenAI(api_key="k").beta.threads.create
        child = multiprocessing.get_context("fork").Process(target=create)
        child.start()
        child.join()
        print(os.listdir())
        create()
    """
    assert run_python("-W", "ignore", "-c", program) == (0, "['store.db']\n")
    assert os.listdir() == ["store.db"] and count_threads_without_wal() == 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.slow
def test_wal_is_checkpointed_after_a_pool_has_terminated_its_workers():
    program = """if True:
        import multiprocessing, shim
        client = shim.OpenAI(api_key="k")
        def create(_):
            client.beta.threads.create()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(create, range(4))
    """
    assert run_python("-W", "ignore", "-c", program) == (0, "")
    assert os.listdir() == ["store.db"] and count_threads_without_wal() == 4


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["1", "2"])
def test_wal_is_checkpointed_when_the_gateway_stops(workers):
    with GatewayProcess("--workers", workers, OPENAI_API_KEY="k") as gateway:
        wait_until(lambda: gateway.read_log().count("startup complete") == int(workers), 60)
        for _ in range(10):
            with openai.OpenAI(base_url=f"{gateway.origin}/v1", api_key="k") as client:
                client.beta.threads.create()
    assert count_threads_without_wal() == 10


def test_wal_is_checkpointed_at_close_while_another_connection_is_open(sync_chat):
    with closing(sqlite3.connect("store.db")) as other:
        other.execute("select * from shim_threads").fetchall()
        close_store(sync_chat.client)
        assert count_threads_without_wal() == 1


@pytest.mark.parametrize("restore", ["while running", "after a stop"])
def test_a_backup_taken_while_running_restores(sync_chat, restore):
    copy_database("store.db", "copy.db")
    sync_chat.add_message("After the backup " * 1000)
    if restore == "while running":
        copy_database("copy.db", "store.db")
    else:
        close_store(sync_chat.client)
        shutil.copy("copy.db", "store.db")
    sync_chat.add_message("After the restore")
    assert sync_chat.get_transcript() == ["Hello?", "After the restore"] and count_threads("store.db") == 1


@pytest.mark.parametrize("names", [["store.db"], ["store.db", "store.db-wal", "store.db-shm"]])
def test_a_deleted_store_rejects_writes_and_a_new_client_creates_another(sync_chat, names):
    for name in names:
        os.remove(name)
    for _ in range(2):
        with pytest.raises(openai.InternalServerError, match="deleted or replaced"):
            sync_chat.add_message("Into nothing")
    assert os.listdir() == []
    Chat(shim.OpenAI(api_key="k"))
    assert count_threads("store.db") == 1


def test_a_write_during_which_the_store_is_deleted_is_not_acknowledged(sync_chat):
    with pytest.raises(shim.ShimError, match="deleted"), sync_chat.client._shim.database.transaction(write=True):
        os.remove("store.db")


@pytest.mark.parametrize("next_step", ["a write", "a stop"])
def test_replacing_the_file_corrupts_neither_the_replacement_nor_the_original(sync_chat, next_step):
    copy_database("store.db", "copy.db")
    sync_chat.client.beta.threads.create()
    os.rename("store.db", "old.db")
    os.rename("copy.db", "store.db")
    replacement = Path("store.db").read_bytes()
    if next_step == "a write":
        with pytest.raises(openai.InternalServerError, match="deleted or replaced"):
            sync_chat.add_message("Too late")
    else:
        close_store(sync_chat.client)
    assert Path("store.db").read_bytes() == replacement
    assert (count_threads("store.db"), count_threads("old.db")) == (1, 2)


@pytest.mark.slow
def test_a_new_process_rejects_a_replacement_until_the_previous_wal_is_removed(sync_chat):
    copy_database("store.db", "copy.db")
    sync_chat.client.beta.threads.create()
    os.rename("store.db", "old.db")
    os.rename("copy.db", "store.db")
    replacement = Path("store.db").read_bytes()
    status, output = run_python("-c", CREATE_THREAD)
    assert status == 1 and "still has the old file's log open" in output
    assert Path("store.db").read_bytes() == replacement
    close_store(sync_chat.client)
    assert run_python("-W", "ignore", "-c", CREATE_THREAD) == (0, "")
    assert (count_threads("store.db"), count_threads("old.db")) == (2, 2)


def test_a_wal_that_another_program_uses_for_the_replacement_is_not_removed(sync_chat):
    close_store(sync_chat.client)
    shutil.copy("store.db", "copy.db")
    sync_chat.get_transcript()
    os.rename("copy.db", "store.db")
    program = """if True:
        import os, sqlite3
        connection = sqlite3.connect("store.db", isolation_level=None)
        connection.execute("delete from shim_threads")
        input("Written\\n")
        os._exit(0)
    """
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"Written\n"
        close_store(sync_chat.client)
        other.communicate(b"\n")
    assert count_threads("store.db") == 0


@pytest.mark.parametrize("names", [["store.db"], ["store.db", "store.db-wal"]])
@pytest.mark.slow
def test_a_new_process_creates_another_store_while_the_deleted_one_is_open(sync_chat, names):
    for name in names:
        os.remove(name)
    assert run_python("-W", "ignore", "-c", f"{CREATE_THREAD}; import os; os._exit(0)") == (0, "")
    with pytest.raises(openai.InternalServerError, match="deleted or replaced"):
        sync_chat.add_message("Into nothing")
    assert count_threads("store.db") == 1


@pytest.mark.slow
def test_a_store_that_is_copied_with_its_wal_after_a_crash_has_every_write():
    assert run_python("-W", "ignore", "-c", f"{CREATE_THREAD}; import os; os._exit(0)") == (0, "")
    for name in os.listdir():
        os.replace(shutil.copy(name, "copy"), name)
    Chat(shim.OpenAI(api_key="k"))
    assert count_threads("store.db") == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_store_that_is_deleted_and_recreated_after_a_fork_rejects_writes(sync_chat):
    subprocess.run([sys.executable, "-c", ""], preexec_fn=lambda: None)  # A fork, which closes the connection.
    inode = os.stat("store.db").st_ino
    os.remove("store.db")
    for number in range(100):  # On ext4, one of these gets the inode if it is free.
        (new := Path(f"new{number}")).touch()
        if new.stat().st_ino == inode:
            break
    new.rename("store.db")
    with pytest.raises(openai.InternalServerError, match="deleted or replaced"):
        sync_chat.add_message("Into another store")


def test_a_deleted_wal_is_recreated_before_the_next_write(sync_chat):
    os.remove("store.db-wal")
    sync_chat.client.beta.threads.create()
    assert os.path.exists("store.db-wal") and count_threads("store.db") == 2


@pytest.mark.parametrize("kind", ["message", "thread", "assistant", "file"])
def test_deleted_text_is_removed_from_disk_immediately(sync_chat, kind):
    client, text = sync_chat.client, SECRET * 1000
    if kind == "assistant":
        id = client.beta.assistants.create(model="m", instructions=text).id
    elif kind == "file":
        file = File(id=(id := "file-shim0"), thread_id=sync_chat.id, created_at=0, filename="a.txt", size=len(text))
        with open_repository(client._shim.database, "", write=True) as repository:
            files.write_chunk(repository, file, 0, text.encode())
            repository.add(file)
    else:
        id = sync_chat.add_message(text).id
        close_store(client)  # Puts the text in the main file. The update then puts it in the WAL too.
        sync_chat.messages.update(id, thread_id=sync_chat.id, metadata={"seen": "yes"})
    assert is_on_disk(SECRET)
    {
        "message": lambda: sync_chat.messages.delete(id, thread_id=sync_chat.id),
        "thread": lambda: client.beta.threads.delete(sync_chat.id),
        "assistant": lambda: client.beta.assistants.delete(id),
        "file": lambda: client.files.delete(id),
    }[kind]()
    assert not is_on_disk(SECRET)
    close_store(client)
    assert not is_on_disk(SECRET)


def test_text_deleted_during_a_backup_is_removed_from_disk_by_the_next_call(sync_chat, monkeypatch):
    set_timeouts(monkeypatch, sqlite_wait_after_delete=0)
    id = sync_chat.add_message(SECRET).id
    with closing(sqlite3.connect("store.db")) as backup:
        backup.execute("begin").execute("select * from shim_threads").fetchall()
        sync_chat.messages.delete(id, thread_id=sync_chat.id)
    assert sync_chat.get_transcript() == ["Hello?"] and not is_on_disk(SECRET)


def test_a_message_deleted_while_streaming_is_removed_from_the_partial_output(
    sync_chat, backend, monkeypatch, store_url
):
    set_timeouts(monkeypatch, lease_renewal=0)
    backend.reply(Text(SECRET, pause := Pause(), "."))
    stream = sync_chat.start_run(stream=True)
    id = read_events_until(stream, "thread.message.delta")[-1].data.id
    wait_until(lambda: SECRET in str(execute_sql(store_url, "select draft from shim_runs")))
    sync_chat.messages.delete(id, thread_id=sync_chat.id)
    lease = execute_sql(store_url, "select lease_until from shim_runs")
    wait_until(lambda: execute_sql(store_url, "select lease_until from shim_runs") != lease)
    assert not is_on_disk(SECRET)
    pause.release()
    assert list(stream)[-1].event == "thread.run.completed" and not is_on_disk(SECRET)


def test_commits_use_full_synchronous_mode(store_url, monkeypatch):
    monkeypatch.undo()  # Restores the setting, which the test suite disables.
    with open_database(store_url).transaction(write=True) as connection:
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2  # FULL.
