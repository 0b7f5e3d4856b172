"""Files that are created on the legacy service during a rollout outlast it with no rescue, unless they are deleted."""

import pytest
from azure.core.exceptions import ResourceNotFoundError

from tests.support.app import wait_until
from tests.support.foundry import run_streamed_turn
from tests.support.legacy_service import LegacyService
from tests.support.rescue import FakeIdentity, rescue_project
from tests.support.rollout import end_rollout, set_flag


@pytest.fixture
def project(backend, monkeypatch):
    FakeIdentity(monkeypatch)
    backend.default = lambda request: "Done."
    set_flag(0)
    return LegacyService(backend, "foundry")


def upload_file(agents):
    return agents.files.upload(file=("notes.txt", b"Notes."), purpose="assistants").id


@pytest.mark.parametrize("has_moved", [False, True])
def test_generated_file_is_backed_up_when_its_run_ends(project, sync_agents, backend, has_moved):
    agent_id, thread_id = project.add_assistant("gpt-4o")["id"], sync_agents.threads.create().id
    if has_moved:
        set_flag(100)
        run_streamed_turn(sync_agents, thread_id, agent_id, "q1")
        set_flag(0)
    file_id, append_message = project.storage.add_file(b"PNG", "chart.png", "assistants_output"), project.append_message

    def append_message_with_chart(thread_id, role, text, **fields):
        message = append_message(thread_id, role, text, **fields)
        message["content"] += [{"type": "image_file", "image_file": {"file_id": file_id}}] * ("run_id" in fields)
        return message

    project.append_message = append_message_with_chart
    run_streamed_turn(sync_agents, thread_id, agent_id, "Draw.")
    wait_until(lambda: any(f"{file_id}/content" in request.path for request in backend.requests))
    sync_agents.messages.list(thread_id).next()
    project.shut_down()
    end_rollout()
    assert b"".join(sync_agents.files.get_content(file_id)) == b"PNG"


def test_inline_vector_store_is_backed_up(project, sync_agents, backend):
    vector_store_id = project.storage.add_vector_store(project.storage.add_file(b"Notes."), name="Inline")
    resources = {"file_search": {"vector_store_ids": [vector_store_id]}}
    backend.on("POST", "/api/projects/p/assistants", lambda request: project.add_assistant(tool_resources=resources))
    sync_agents.create_agent({"model": "m", "tool_resources": {"file_search": {"vector_stores": [{"name": "Inline"}]}}})
    project.shut_down()
    end_rollout()
    assert sync_agents.vector_stores.get(vector_store_id).name == "Inline"


@pytest.mark.slow
def test_upload_that_is_deleted_on_the_service_is_deleted_by_a_rescue(project, sync_agents):
    project.add_assistant("gpt-4o")
    retained_id, deleted_id = upload_file(sync_agents), upload_file(sync_agents)
    vector_store_ids = [sync_agents.vector_stores.create(name=name).id for name in ("retained", "deleted")]
    del project.files[deleted_id], project.storage.vector_stores[vector_store_ids[1]]
    rescue_project(project)
    project.shut_down()
    assert [file.id for file in sync_agents.files.list().data] == [retained_id]
    with pytest.raises(ResourceNotFoundError):
        sync_agents.vector_stores.get(vector_store_ids[1])


def test_deleted_attachment_of_an_unanswered_message_does_not_fail_the_run(project, sync_agents, backend):
    agent_id = project.add_assistant("gpt-4o", tools=[{"type": "file_search"}])["id"]
    set_flag(100)
    thread_id, file_id = sync_agents.threads.create().id, upload_file(sync_agents)
    attachments = [{"file_id": file_id, "tools": [{"type": "file_search"}]}]
    sync_agents.messages.create(thread_id, role="user", content="Read this.", attachments=attachments)
    sync_agents.files.delete(file_id)
    run_streamed_turn(sync_agents, thread_id, agent_id, "Never mind.")
    assert [run.status for run in sync_agents.runs.list(thread_id)] == ["completed"]
    assert "are unavailable" in backend.requests[-1].body["instructions"]
