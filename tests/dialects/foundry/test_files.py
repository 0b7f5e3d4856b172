"""Files and vector stores, through the real SDK."""

import io

import pytest
from azure.ai.agents import models
from azure.core.exceptions import HttpResponseError

import shim
from shim.testing import Backend, Call, HttpError

BASE_PATH = "/api/projects/p/openai/v1"


def test_requests_use_the_projects_openai_v1_endpoints(agents, backend, tmp_path):
    backend.on("POST", f"{BASE_PATH}/files", lambda request: {"id": "assistant-1", "status": "processed"})
    backend.on("GET", f"{BASE_PATH}/files/assistant-1/content", lambda request: b"\x00 bytes")
    backend.on("POST", f"{BASE_PATH}/vector_stores", lambda request: {"id": "vs_1", "status": "completed"})
    file = agents.files.upload(file=io.BytesIO(b"Notes"), purpose=models.FilePurpose.AGENTS, filename="a.txt")
    assert agents.vector_stores.create_and_poll(file_ids=[file.id], data_sources=[]).id == "vs_1"
    agents.files.save(file.id, "saved", tmp_path)
    upload, vector_store_request, _ = backend.requests
    assert b'filename="a.txt"' in upload.content and b"\nNotes\r" in upload.content
    assert b'name="filename"' not in upload.content
    assert (vector_store_request.body, (tmp_path / "saved").read_bytes()) == (
        {"file_ids": ["assistant-1"]},
        b"\x00 bytes",
    )
    assert all("?" not in request.path and "token" in request.headers["authorization"] for request in backend.requests)


def test_a_retried_upload_resends_the_complete_file(agents, backend):
    responses = iter([HttpError(500), {"id": "assistant-1"}])
    backend.on("POST", f"{BASE_PATH}/files", lambda request: next(responses))
    assert agents.files.upload(file=io.BytesIO(b"Notes"), purpose="assistants", filename="a.txt").id == "assistant-1"
    assert [b"\nNotes\r" in request.content for request in backend.requests] == [True, True]


def test_an_empty_upload_is_rejected(sync_agents):
    with pytest.raises(HttpResponseError, match="file is empty"):
        sync_agents.files.upload(file=b"", purpose="assistants", filename="a.txt")


def test_data_sources_are_rejected_by_name(sync_agents, backend):
    source = models.VectorStoreDataSource(asset_identifier="azureai://a", asset_type="uri_asset")
    for send_request in (
        lambda: sync_agents.vector_stores.create_and_poll(data_sources=[source]),
        lambda: sync_agents.vector_store_files.create("vs_1", data_source=source),
        lambda: sync_agents.vector_store_file_batches.create("vs_1", data_sources=[source]),
    ):
        with pytest.raises(HttpResponseError, match="does not support 'data_source"):
            send_request()
    assert backend.requests == []


@pytest.mark.slow
def test_local_files_are_searched_if_the_backend_has_no_hosted_tools(agents, tmp_path):
    (tmp_path / "menu.txt").write_text("Tacos are served on Tuesday.")
    with Backend(hosted=False) as other_backend:
        shim.install(backend_url=other_backend.url)
        file = agents.files.upload_and_poll(file_path="menu.txt", purpose="assistants")
        vector_store = agents.vector_stores.create_and_poll(file_ids=[file.id], name="menus", polling_interval=0.02)
        search = models.FileSearchTool([vector_store.id])
        agent = agents.create_agent(model="m", tools=search.definitions, tool_resources=search.resources)
        other_backend.reply(Call("file_search", {"query": "tacos"}))
        other_backend.reply("On Tuesday[doc1].")
        thread = {"messages": [{"role": "user", "content": "When?"}]}
        run = agents.create_thread_and_process_run(agent_id=agent.id, thread=thread, polling_interval=0.02)
    message = agents.messages.get_last_message_by_role(run.thread_id, "assistant")
    assert message.file_citation_annotations[0].file_citation.file_id == file.id
    assert [item.id for item in agents.vector_store_files.list(vector_store.id)] == [file.id]
    assert b"".join(agents.files.get_content(file.id)) == b"Tacos are served on Tuesday."
    assert not any("authorization" in request.headers for request in other_backend.requests)
