"""`shim import --from URL ID...` on a service that is not a Foundry project."""

import json
from pathlib import Path

import pytest

from tests.support.commands import run_shim_command
from tests.support.legacy_runs import add_tool_round
from tests.support.legacy_service import LegacyService
from tests.support.rescue import list_remark_ids, parse_status_row, rescue_project, run_rescue_command
from tests.support.rollout import set_flag

slow = pytest.mark.slow


@pytest.fixture
def service(backend):
    return LegacyService(backend)


def list_texts(client, thread_id):
    return [message.content[0].text.value for message in client.beta.threads.messages.list(thread_id, order="asc")]


def import_from_file(service, thread_id):
    """Stores the thread without a link to the service."""
    Path("saved.jsonl").write_text(
        "\n".join(map(json.dumps, [service.threads[thread_id], *service.messages[thread_id]]))
    )
    assert run_shim_command("import", "saved.jsonl")[0] == 0


@slow
@pytest.mark.parametrize("earlier_state", ["absent", "imported", "continued"])
def test_later_messages_on_the_service_are_visible(service, sync_client, earlier_state):
    service.add_assistant()
    thread, expected_texts = service.add_thread("q1", "a1"), ["q1", "a1", "direct"]
    if earlier_state != "absent":
        import_from_file(service, thread)
    if earlier_state == "continued":
        sync_client.beta.threads.messages.create(thread, role="user", content="local")
        expected_texts.insert(2, "local")
    rescue_project(service, thread)
    service.append_message(thread, "user", "direct")["created_at"] += 5
    set_flag(0)
    assert sorted(list_texts(sync_client, thread)) == sorted(expected_texts)


@slow
def test_message_deleted_from_an_imported_thread_stays_deleted_after_linking(service, sync_client):
    service.add_assistant()
    thread = service.add_thread("q1", "a1")
    import_from_file(service, thread)
    sync_client.beta.threads.messages.delete(service.messages[thread][0]["id"], thread_id=thread)
    rescue_project(service, thread)
    set_flag(0)
    assert list_texts(sync_client, thread) == ["a1"]


def test_unknown_id_fails_without_aborting_the_others(service, sync_client):
    local, remote = sync_client.beta.threads.create().id, service.add_thread("q1")
    assert "Threads that only the store has: 1" in rescue_project(service, local)
    status, output = run_rescue_command(service, "thread_unknown", local, remote)
    assert (status, list_remark_ids(output, "Missing")) == (1, ["thread_unknown"])
    assert "Neither the service nor the store has it." in output
    assert list_texts(sync_client, remote) == ["q1"]


@slow
def test_only_the_key_that_fetched_a_backup_proves_its_deletion(service, monkeypatch):
    service.add_assistant()
    thread = service.add_thread("q1")
    monkeypatch.setenv("KEY", "sk-first")
    monkeypatch.setenv("OTHER_KEY", "sk-second")
    rescue_project(service, "--key-env", "KEY", thread)
    del service.threads[thread]
    assert list_remark_ids(rescue_project(service, "--key-env", "OTHER_KEY", thread), "Retained") == [thread]
    assert list_remark_ids(rescue_project(service, "--key-env", "KEY", thread), "Deleted on the service") == [thread]


def test_dashscope_thread_is_taken_with_its_function_calls(backend):
    service = LegacyService(backend, "dashscope")
    agent, thread = service.add_assistant()["id"], service.add_thread()
    add_tool_round(service, thread, agent)
    output = rescue_project(service, agent, thread)
    assert [parse_status_row(output, kind)[1] for kind in ("Agents", "Messages", "Runs", "Steps")] == [1, 2, 1, 2]
