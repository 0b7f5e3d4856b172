"""`shim erase` deletes the uploads that only the erased threads use."""

import json
from pathlib import Path

import pytest

import shim
from shim.admin import erasure
from shim.testing import HttpError
from tests.support.app import Chat
from tests.support.commands import run_shim_command
from tests.support.hosted import HostedTools
from tests.support.hosted_files import HostedFiles, build_page

FILE_SEARCH = [{"type": "file_search"}]


@pytest.fixture(autouse=True)
def command_environment(backend, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-first-key")
    backend.default = lambda request: "Noted."


@pytest.fixture(params=["in the store", "on the backend"])
def client(request, sync_client, backend):
    backend.hosted = request.param == "on the backend"
    if backend.hosted:
        HostedFiles(backend, HostedTools(backend))
    return sync_client


def upload_file(client, content=b"text"):
    return client.files.create(file=("a.txt", content), purpose="assistants").id


def list_file_ids(client):
    return {file.id for file in client.files.list().data}


def create_thread(client, *file_ids, customer="1"):
    attachments = [{"file_id": id, "tools": FILE_SEARCH} for id in file_ids]
    message = {"role": "user", "content": "Read it.", "attachments": attachments}
    return client.beta.threads.create(messages=[message], metadata={"customer": customer}).id


def create_indexed_thread(client, file_id):
    """Returns the ids of a thread that has run with the attachment, and of its vector store."""
    chat = Chat(client, question=None, tools=FILE_SEARCH)
    chat.add_message("Read it.", attachments=[{"file_id": file_id, "tools": FILE_SEARCH}])
    chat.run_and_wait()
    return chat.id, client.beta.threads.retrieve(chat.id).tool_resources.file_search.vector_store_ids[0]


def test_an_upload_is_deleted_with_the_last_thread_that_uses_it(client):
    exclusive, shared = upload_file(client), upload_file(client)
    first, second = create_thread(client, exclusive, shared), create_thread(client, exclusive)
    third = create_thread(client, shared, customer="2")
    preview = run_shim_command("erase", first, second)[1]
    assert ("Uploads, at most: 1." in preview, exclusive in preview, shared in preview) == (True, True, False)
    assert list_file_ids(client) == {exclusive, shared}
    status, output = run_shim_command("erase", "--metadata", "customer=1", "--yes")
    assert (status, list_file_ids(client)) == (0, {shared})
    assert "Uploads deleted with them: 1." in output and f"uses them: {shared}." in output
    assert (run_shim_command("erase", third, "--yes")[0], list_file_ids(client)) == (0, set())


@pytest.mark.parametrize("referrer", ["assistant", "declared assistant", "vector store", "image in another thread"])
def test_upload_with_another_reference_is_retained(client, referrer):
    file_id = upload_file(client)
    resources = {"code_interpreter": {"file_ids": [file_id]}}
    if referrer == "assistant":
        client.beta.assistants.create(model="m", tool_resources=resources)
    elif referrer == "declared assistant":
        Path(".env").write_text(
            "SHIM_ASSISTANTS=" + json.dumps({"asst_1": {"model": "m", "tool_resources": resources}})
        )
    elif referrer == "vector store":
        client.post("/vector_stores", cast_to=object, body={"file_ids": [file_id]})
    else:
        Chat(client, question=[{"type": "image_file", "image_file": {"file_id": file_id}}])
    assert run_shim_command("erase", create_thread(client, file_id), "--yes")[0] == 0
    assert list_file_ids(client) == {file_id}


def test_an_indexed_attachment_is_deleted_even_if_its_message_was(client):
    chat = Chat(client, question=None, tools=FILE_SEARCH)
    message = chat.add_message("Read it.", attachments=[{"file_id": upload_file(client), "tools": FILE_SEARCH}])
    assert chat.run_and_wait().status == "completed"
    chat.messages.delete(message.id, thread_id=chat.id)
    assert (run_shim_command("erase", chat.id, "--yes")[0], list_file_ids(client)) == (0, set())


@pytest.mark.sqlite
def test_an_attachments_text_is_removed_from_the_disk(sync_client, backend):
    backend.hosted = False
    chat = Chat(sync_client, question=None, tools=FILE_SEARCH)
    chat.add_message(
        "Read it.", attachments=[{"file_id": upload_file(sync_client, b"passport x4711"), "tools": FILE_SEARCH}]
    )
    assert chat.run_and_wait().status == "completed"
    assert run_shim_command("erase", chat.id, "--yes")[0] == 0
    assert [path.name for path in Path().glob("store.db*") if b"x4711" in path.read_bytes()] == []


def test_rejected_deletion_retains_the_thread_and_its_shared_uploads(sync_client, backend, hosted_tools):
    files = HostedFiles(backend, hosted_tools)
    rejected, shared = upload_file(sync_client), upload_file(sync_client)
    retained_thread, erased_thread = create_thread(sync_client, rejected, shared), create_thread(sync_client, shared)
    backend.on("DELETE", f"/v1/files/{rejected}", lambda request: HttpError(401, "Wrong key."))
    status, output = run_shim_command("erase", retained_thread, erased_thread, "--yes")
    assert (status, "Wrong key." in output, files.ids) == (1, True, [rejected, shared])
    assert sync_client.beta.threads.retrieve(retained_thread).id == retained_thread


def test_keep_uploads_reports_them_and_deletes_none(client):
    file_id = upload_file(client)
    status, output = run_shim_command("erase", create_thread(client, file_id), "--yes", "--keep-uploads")
    assert (status, f"retained: {file_id}." in output, list_file_ids(client)) == (0, True, {file_id})


def test_upload_in_the_vector_store_of_another_thread_is_retained(client):
    file_id, (_, vector_store_id) = upload_file(client), create_indexed_thread(client, upload_file(client))
    client.post(f"/vector_stores/{vector_store_id}/files", cast_to=object, body={"file_id": file_id})
    assert run_shim_command("erase", create_thread(client, file_id), "--yes")[0] == 0
    assert file_id in list_file_ids(client)


@pytest.mark.parametrize("list_without_has_more", ["vector stores", "files"])
def test_file_indexed_on_a_later_page_is_retained_without_has_more(
    sync_client, backend, hosted_tools, list_without_has_more
):
    files = HostedFiles(backend, hosted_tools)
    file_id = upload_file(sync_client)
    thread_id = create_thread(sync_client, file_id)
    hosted_tools.vector_stores.update({f"vs_{index}": {} for index in range(4)})
    hosted_tools.vector_stores["vs_3"] = dict.fromkeys(
        [*(f"file-other{index}" for index in range(4)), file_id], "completed"
    )
    if list_without_has_more == "files":
        path, ids = "/v1/vector_stores/vs_3/files", list(hosted_tools.vector_stores["vs_3"])
    else:
        path, ids = "/v1/vector_stores", list(hosted_tools.vector_stores)
    backend.on("GET", path, lambda request: {"data": build_page(request, ids)["data"]})
    status, output = run_shim_command("erase", thread_id, "--yes")
    assert (status, files.ids) == (0, [file_id])
    assert f"uses them: {file_id}." in output


@pytest.mark.parametrize("status", [400, 404, 405, 501])
def test_upload_is_retained_if_a_vector_store_cannot_be_listed(sync_client, backend, hosted_tools, status):
    files = HostedFiles(backend, hosted_tools)
    thread_id = create_thread(sync_client, file_id := upload_file(sync_client))
    hosted_tools.vector_stores["vs_app"] = {file_id: "completed"}
    rejection = HttpError(status, headers={"x-should-retry": "false"})
    backend.on("GET", "/v1/vector_stores/vs_app/files", lambda request: rejection)
    exit_status, output = run_shim_command("erase", thread_id, "--yes")
    assert (exit_status, files.ids) == (0, [file_id])
    assert f"vs_app, which may use them: {file_id}." in output


@pytest.mark.parametrize("state", ["deleted", "expired", "empty"])
def test_upload_is_deleted_despite_a_vector_store_that_cannot_use_it(sync_client, backend, hosted_tools, state):
    files = HostedFiles(backend, hosted_tools)
    thread_id = create_thread(sync_client, upload_file(sync_client))
    vector_stores = [{"id": "vs_app", "status": "expired" if state == "expired" else "completed"}]

    def list_files(request):
        if state == "deleted":
            vector_stores.clear()
        return {"data": None} if state == "empty" else HttpError(404)

    backend.on("GET", "/v1/vector_stores", lambda request: {"data": vector_stores or None, "has_more": False})
    backend.on("GET", "/v1/vector_stores/vs_app/files", list_files)
    assert (run_shim_command("erase", thread_id, "--yes")[0], files.ids) == (0, [])


def test_managed_vector_store_that_cannot_be_listed_is_reported(sync_client, backend, hosted_tools):
    HostedFiles(backend, hosted_tools)
    thread_id, vector_store_id = create_indexed_thread(sync_client, upload_file(sync_client))
    backend.on("GET", f"/v1/vector_stores/{vector_store_id}/files", lambda request: HttpError(400))
    status, output = run_shim_command("erase", thread_id, "--yes")
    assert (status, f"did not list the files of vector store {vector_store_id}" in output) == (0, True)


def test_upload_attached_to_a_new_thread_during_erasure_is_retained(client, monkeypatch):
    file_id = upload_file(client)
    older, newest = create_thread(client, file_id), create_thread(client, upload_file(client))
    erase = erasure.erase_thread

    def erase_and_attach(context, thread, upload_eraser):
        warnings = erase(context, thread, upload_eraser)
        # The message reuses the deleted message's row id, and does not update its thread's row.
        if thread.id == newest:
            image = [{"type": "image_file", "image_file": {"file_id": file_id}}]
            client.beta.threads.create(messages=[{"role": "user", "content": image}])
        return warnings

    monkeypatch.setattr(erasure, "erase_thread", erase_and_attach)
    assert (run_shim_command("erase", newest, older, "--yes")[0], list_file_ids(client)) == (0, {file_id})


@pytest.mark.parametrize("tenant", ["", "customer"])
def test_operator_file_in_a_customer_thread_is_retained(sync_client, backend, hosted_tools, monkeypatch, tenant):
    files = HostedFiles(backend, hosted_tools)
    file_id = upload_file(sync_client)
    sync_client.beta.threads.delete(create_thread(sync_client))
    monkeypatch.setenv("SHIM_TENANT", tenant)
    thread_id = create_thread(shim.OpenAI(api_key="sk-customer"), file_id)
    assert "may not own them" in run_shim_command("erase", thread_id, "--yes")[1]
    assert files.ids == [file_id]


def test_upload_is_retained_if_an_assistant_uses_its_threads_vector_store(client):
    thread_id, vector_store_id = create_indexed_thread(client, file_id := upload_file(client))
    client.beta.assistants.create(model="m", tool_resources={"file_search": {"vector_store_ids": [vector_store_id]}})
    assert (run_shim_command("erase", thread_id, "--yes")[0], list_file_ids(client)) == (0, {file_id})


def test_file_that_the_app_added_to_a_managed_vector_store_is_reported(sync_client, backend, hosted_tools):
    files = HostedFiles(backend, hosted_tools)
    thread_id, vector_store_id = create_indexed_thread(sync_client, upload_file(sync_client))
    sync_client.post(
        f"/vector_stores/{vector_store_id}/files", cast_to=object, body={"file_id": (added := files.add_file())}
    )
    assert f"retained: {added}." in run_shim_command("erase", thread_id, "--yes")[1]
    assert files.ids == [added]


def test_backend_file_is_retained_while_a_legacy_service_may_use_it(sync_client, backend, hosted_tools, monkeypatch):
    files = HostedFiles(backend, hosted_tools)
    thread_id = create_thread(sync_client, file_id := upload_file(sync_client))
    monkeypatch.setenv("SHIM_ROLLOUT", "50")
    assert "legacy service may use them" in run_shim_command("erase", thread_id, "--yes")[1]
    assert files.ids == [file_id]


def test_upload_missing_from_the_backend_is_reported(sync_client, backend, hosted_tools):
    HostedFiles(backend, hosted_tools)
    status, output = run_shim_command("erase", create_thread(sync_client, "file-unknown"), "--yes")
    assert (status, "in another account: file-unknown." in output) == (0, True)
