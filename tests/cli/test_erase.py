"""`shim erase`."""

import sqlite3
import time
from pathlib import Path

import pytest
import time_machine
from azure.ai.agents.models import ConnectedAgentTool

from shim.admin import erasure
from shim.testing import Call, HttpError
from tests.support.app import Chat
from tests.support.commands import run_shim_command
from tests.support.legacy_service import LegacyService
from tests.support.rescue import FakeIdentity, rescue_project
from tests.support.rollout import create_migrated_chat, set_flag
from tests.support.threads import SECONDS_PER_DAY, create_thread, list_thread_ids


@pytest.fixture(autouse=True)
def command_environment(backend, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", "another-key")


def create_thread_with_vector_store(client, **metadata):
    resources = {"file_search": {"vector_stores": [{"file_ids": ["file-a"]}]}}
    return client.beta.threads.create(tool_resources=resources, metadata=metadata).id


def test_erase_previews_and_then_deletes_managed_vector_stores(sync_client, hosted_tools):
    erased_id, retained_id = (
        create_thread_with_vector_store(sync_client, user="1"),
        create_thread_with_vector_store(sync_client, user="2"),
    )
    status, output = run_shim_command("erase", "--metadata", "user=1")
    assert (status, erased_id in output, retained_id in output, "Threads: 1. Vector stores: 1." in output) == (
        0,
        True,
        False,
        True,
    )
    assert (list_thread_ids(), list(hosted_tools.vector_stores)) == ([retained_id, erased_id], ["vs_1", "vs_2"])
    assert run_shim_command("erase", "--metadata", "user=1", "--yes")[0] == 0
    assert (list_thread_ids(), list(hosted_tools.vector_stores)) == ([retained_id], ["vs_2"])


def test_no_filter_and_an_empty_filter_erase_nothing(sync_chat):
    for arguments in ([], ["--text", ""], ["--older-than", ""], ["--metadata", "user="]):
        assert run_shim_command("erase", "--yes", *arguments)[0] == 1
    assert run_shim_command("erase", "--yes", sync_chat.id, "thread_typo")[0] == 1
    run_shim_command("erase", "--yes", sync_chat.id, "--older-than", "1d")
    assert list_thread_ids() == [sync_chat.id]


@pytest.mark.sqlite
def test_text_is_erased_from_free_pages_of_the_database(sync_client, store_url):
    id = create_thread(sync_client, "my-secret " * 2000, user="1")
    with sqlite3.connect("store.db") as connection:
        connection.executescript(
            "pragma secure_delete=off; create table t as select doc from shim_entries; drop table t"
        )
    connection.close()
    assert run_shim_command("erase", id, "--yes", "--no-vacuum")[0] == 0  # Simulates an interruption before VACUUM.
    assert run_shim_command("erase", id, "--yes")[0] == 0
    assert [path.name for path in Path().glob("store.db*") if b"my-secret" in path.read_bytes()] == []


def test_backend_rejection_retains_only_the_affected_thread(sync_client, backend, hosted_tools):
    plain_id, rejected_id, other_account_id = (
        create_thread(sync_client),
        create_thread_with_vector_store(sync_client),
        create_thread_with_vector_store(sync_client),
    )
    backend.on("DELETE", "/v1/vector_stores/vs_1", lambda request: HttpError(401, "Wrong key."))
    del hosted_tools.vector_stores["vs_2"]
    status, output = run_shim_command("erase", plain_id, rejected_id, other_account_id, "--yes")
    assert (status, list_thread_ids()) == (1, [rejected_id])
    assert "Wrong key." in output and f"vs_2 of {other_account_id} was not found" in output


def test_thread_that_becomes_active_during_erasure_is_retained(sync_client, monkeypatch):
    resumed, _ = create_thread(sync_client), create_thread(sync_client)
    erase = erasure.erase_thread

    def add_message_and_erase(*arguments):
        sync_client.beta.threads.messages.create(resumed, role="user", content="Back")
        return erase(*arguments)

    monkeypatch.setattr(erasure, "erase_thread", add_message_and_erase)
    run_shim_command("erase", "--older-than", "0s", "--yes")
    assert list_thread_ids() == [resumed]


@pytest.mark.slow
@pytest.mark.parametrize("is_orphan", [False, True])
def test_threads_of_connected_agents_are_erased(sync_agents, backend, is_orphan):
    connected_tool = ConnectedAgentTool(sync_agents.create_agent(model="m").id, "helper", "Helps.")
    agent, thread = sync_agents.create_agent(model="m", tools=connected_tool.definitions), {"metadata": {"user": "1"}}
    thread["messages"] = [{"role": "user", "content": "Hi"}]
    for response in (Call("helper", {"query": "Hi"}), "Hello.", "Hello."):
        backend.reply(response)
    sync_agents.create_thread_and_process_run(agent_id=agent.id, thread=thread, polling_interval=0.01)
    child, parent = list_thread_ids()
    assert sync_agents.threads.get(child).metadata == {}
    if is_orphan:
        sync_agents.threads.delete(parent)
    run_shim_command("erase", *(["--metadata", "user=1"] if is_orphan else [parent]), "--yes")
    assert list_thread_ids() == []


@pytest.mark.slow
@pytest.mark.parametrize("has_rollout", [True, False])
def test_remote_thread_is_deleted_or_reported(backend, has_rollout):
    legacy_service, chat = create_migrated_chat(backend)
    if not has_rollout:
        Path("shim.toml").unlink()
    output = run_shim_command("erase", chat.id, "--yes")[1]
    assert (list_thread_ids(), chat.id in legacy_service.threads, "delete it there" in output) == (
        [],
        not has_rollout,
        not has_rollout,
    )


@pytest.mark.slow
def test_older_than_skips_a_rescued_thread_that_the_legacy_service_serves(backend, monkeypatch):
    FakeIdentity(monkeypatch)
    project = LegacyService(backend, "foundry")
    with time_machine.travel(time.time() - 100 * SECONDS_PER_DAY):
        thread = project.add_thread("q1", "a1")
    rescue_project(project)
    set_flag(0)
    project.append_turn_message(thread, "user", "q2")  # By other code, so the backup lacks it.
    previewed, erased = (run_shim_command("erase", "--older-than", "90d", *options)[1] for options in ([], ["--yes"]))
    assert list_thread_ids() == [thread] and thread in project.threads
    assert all("Rescued threads that are left out: 1." in output for output in (previewed, erased))
    Path("shim.toml").unlink()
    run_shim_command("erase", "--older-than", "90d", "--yes")
    assert list_thread_ids() == []


@pytest.mark.slow
def test_upload_and_container_that_cannot_be_deleted_are_reported(sync_client, backend, hosted_tools):
    tool = {"type": "code_interpreter"}
    chat, backend.default = Chat(sync_client, None, tools=[tool]), hosted_tools.build_code_reply
    chat.add_message("Sum this.", attachments=[{"file_id": "file-payroll", "tools": [tool]}])
    chat.stream_run()
    backend.on("DELETE", "/v1/containers/.+", lambda request: HttpError(401))
    output = run_shim_command("erase", chat.id, "--yes")[1]
    assert "may not own them: file-payroll." in output and f"cntr_1 of {chat.id} could not be deleted" in output
