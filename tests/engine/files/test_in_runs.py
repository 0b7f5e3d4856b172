"""The use of local files and vector stores in runs."""

import base64
import time

import openai
import pytest
import time_machine

import shim
from shim.app.application import App
from shim.app.environment import build_environment_connection
from shim.dialects.registry import OPENAI
from shim.engine.files.providers import search_vector_stores
from shim.engine.tools.base import RunContext
from shim.engine.tools.run_files import read_file, read_image_data_url
from shim.model.content import is_local_vector_store_id
from shim.model.credential import Credential
from shim.model.errors import BackendError
from shim.model.files import SearchRequest
from shim.model.objects import Run
from shim.runtime.base import run_without_loop
from tests.support.app import Chat
from tests.support.hosted import PNG
from tests.support.stores import (
    FakeFileHost,
    create_indexed_vector_store,
    get_vector_stores_resource,
    search_filenames,
    upload_file,
    wait_for_indexing,
)

FILE_SEARCH = [{"type": "file_search"}]


@pytest.fixture
def local_client(backend):
    """A client whose uploads go to the store."""
    return shim.OpenAI(base_url=backend.url, api_key="sk-first-key", profile="vllm")


def run_with_attachments(chat, *ids):
    chat.add_message("Read this.", attachments=[{"file_id": id, "tools": FILE_SEARCH} for id in ids])
    return chat.run_and_wait()


def get_thread_vector_store_ids(chat):
    return chat.client.beta.threads.retrieve(chat.id).tool_resources.file_search.vector_store_ids


@pytest.fixture
def search_chat(client, backend):
    backend.default = lambda request: "Done."
    return Chat(client, tools=FILE_SEARCH)


def test_local_vector_store_of_attachments_is_deleted_with_the_thread(search_chat, local_client):
    assert run_with_attachments(search_chat, upload_file(local_client, "tacos", "a.txt").id).status == "completed"
    failed_run = run_with_attachments(
        search_chat, upload_file(local_client, "soup", "b.txt").id, upload_file(local_client, "", "empty.txt").id
    )
    assert "could not be indexed for file_search. The file is empty." in failed_run.last_error.message
    (id,) = get_thread_vector_store_ids(search_chat)
    assert (
        sorted(search_filenames(local_client, id, "tacos soup")),
        get_vector_stores_resource(local_client).retrieve(id).expires_after.days,
    ) == (
        ["a.txt", "b.txt"],
        7,
    )
    local_client.beta.threads.delete(search_chat.id)
    assert (list(get_vector_stores_resource(local_client).list()), len(list(local_client.files.list()))) == ([], 3)


def test_local_vector_store_is_rebuilt_if_expired_but_not_if_deleted(search_chat, local_client):
    retained, removed = upload_file(local_client, "tacos", "a.txt"), upload_file(local_client, "soup", "b.txt")
    run_with_attachments(search_chat, retained.id, removed.id)
    (expired_id,) = get_thread_vector_store_ids(search_chat)
    get_vector_stores_resource(local_client).files.delete(removed.id, vector_store_id=expired_id)
    with time_machine.travel(time.time() + 8 * 86_400):
        assert search_chat.run_and_wait().status == "completed"
        (rebuilt_id,) = get_thread_vector_store_ids(search_chat)
        assert (
            [vector_store.id for vector_store in get_vector_stores_resource(local_client).list()],
            rebuilt_id != expired_id,
        ) == (
            [rebuilt_id],
            True,
        )
        assert search_filenames(local_client, rebuilt_id, "tacos soup") == ["a.txt"]
        get_vector_stores_resource(local_client).delete(rebuilt_id)
        assert run_with_attachments(search_chat, removed.id).status == "completed"
        assert [
            search_filenames(local_client, id, "tacos soup") for id in get_thread_vector_store_ids(search_chat)
        ] == [["b.txt"]]


def test_local_and_backend_attachments_get_separate_vector_stores(search_chat, local_client, hosted_tools):
    assert run_with_attachments(search_chat, "file-a", upload_file(local_client).id).status == "completed"
    local_id, backend_id = get_thread_vector_store_ids(search_chat)
    assert (search_filenames(local_client, local_id, "tacos"), hosted_tools.vector_stores[backend_id]) == (
        ["menu.txt"],
        {"file-a": "completed"},
    )
    search_chat.client.beta.threads.delete(search_chat.id)
    assert (list(get_vector_stores_resource(local_client).list()), hosted_tools.vector_stores) == ([], {})


def test_inline_vector_stores_are_created_locally(create_entry_point_client, non_hosting_backend):
    client = create_entry_point_client()
    inline = {"tool_resources": {"file_search": {"vector_stores": [{"file_ids": [upload_file(client).id]}]}}}
    created_objects = [client.beta.assistants.create(model="m", **inline), client.beta.threads.create(**inline)]
    vector_stores = [
        wait_for_indexing(client, item.tool_resources.file_search.vector_store_ids[0]) for item in created_objects
    ]
    assert [(vector_store.file_counts.completed, bool(vector_store.expires_at)) for vector_store in vector_stores] == [
        (1, False),
        (1, True),
    ]
    with pytest.raises(openai.NotFoundError):
        client.beta.threads.create_and_run(assistant_id=created_objects[0].id + "x", thread=inline)
    client.beta.threads.delete(created_objects[1].id)
    assert (
        [vector_store.id for vector_store in get_vector_stores_resource(client).list()],
        non_hosting_backend.requests,
    ) == (
        [vector_stores[0].id],
        [],
    )
    assert is_local_vector_store_id(vector_stores[0].id)


@pytest.fixture
def create_run_context(backend, second_backend, monkeypatch):
    """A factory of run contexts by API key, in a rollout from a backend that hosts files to one that does not."""
    FakeFileHost(backend, "old")
    second_backend.hosted = False
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-first-key")

    def create_for_key(key="sk-first-key"):
        credential = Credential(key=key, client_url=f"{backend.url}/", is_from_provider=False, is_azure=False)
        call_context = App(backend_url=second_backend.url, rollout=50).create_context(
            OPENAI, build_environment_connection(), credential
        )
        run = Run(id="", thread_id="", assistant_id="", created_at=0, expires_at=0, model="m")
        return RunContext(call_context, call_context.create_backend_client(), run)

    return create_for_key


def search_in_run(context, vector_store_ids, query, limit):
    return search_vector_stores(
        context.locations, vector_store_ids, SearchRequest([query], limit, 0), context.run.backend_name
    )


def test_each_vector_store_is_searched_by_its_provider(
    create_run_context, local_client, backend, second_backend, caplog
):
    local_id, deleted_id = (
        create_indexed_vector_store(local_client, "tacos", "soup").id,
        create_indexed_vector_store(local_client, "tacos").id,
    )
    get_vector_stores_resource(local_client).delete(deleted_id)
    (first, second), _ = run_without_loop(
        search_in_run(create_run_context(), [local_id, deleted_id, "vs_old1"], "tacos", limit=5)
    )
    assert first == {
        "file_id": "file-old",
        "filename": "old.txt",
        "score": 0.99,
        "text": "Tacos at old.",
        "attributes": {},
    }
    assert (second["filename"], second["text"], f"{deleted_id} has been deleted" in caplog.text) == (
        "0.txt",
        "tacos",
        True,
    )
    assert (backend.requests[-1].body, second_backend.requests) == ({"query": "tacos", "max_num_results": 5}, [])
    assert run_without_loop(search_in_run(create_run_context(), [local_id, "vs_old1"], "tacos", limit=1)).passages == [
        first
    ]
    for key, id in (("sk-first-key", "vs_none"), ("sk-first-key", "vs_shimNone"), ("sk-another-key", local_id)):
        with pytest.raises(BackendError, match=f"Vector store {id} could not be searched"):
            run_without_loop(search_in_run(create_run_context(key), [id], "tacos", limit=5))


def test_each_file_is_read_from_its_provider(create_run_context, local_client):
    async def read_whole_file(context, id):
        name, content = await read_file(context, id)
        return name, b"".join([chunk async for chunk in content])

    image, text = upload_file(local_client, PNG, "chart", "vision").id, upload_file(local_client).id
    assert run_without_loop(read_whole_file(create_run_context(), image)) == ("chart", PNG)
    assert run_without_loop(read_whole_file(create_run_context(), "file-old")) == ("old.txt", b"old")
    for key, id in (("sk-first-key", "file-none"), ("sk-another-key", image)):
        with pytest.raises(BackendError, match=f"File {id} could not be read"):
            run_without_loop(read_whole_file(create_run_context(key), id))
    urls = [read_image_data_url(create_run_context().call_context, id) for id in (image, text, "file-old")]
    assert urls == [f"data:image/png;base64,{base64.b64encode(PNG).decode()}", None, None]
