"""Vector stores that the backend does not have."""

import pytest

from shim.testing import HttpError
from tests.support.app import Chat
from tests.support.tools import FILE_SEARCH_TOOLS, build_search_resources

DECLARED_ASSISTANT_ID = "asst_" + "a" * 24


@pytest.fixture(autouse=True)
def deleted_vector_store(backend):
    backend.default = lambda body: HttpError(400, "Nope.") if "vs_gone" in str(body) else "Fine."
    backend.on("GET", "/v1/vector_stores/vs_gone", lambda request: HttpError(404, "No such store."))
    backend.on("GET", "/v1/vector_stores/vs_kept", lambda request: {"status": "completed"})


def get_assistant_vector_store_ids(chat):
    return chat.client.beta.assistants.retrieve(chat.assistant.id).tool_resources.file_search.vector_store_ids


def get_searched_vector_store_ids(request):
    return [id for tool in request.body.get("tools", []) for id in tool["vector_store_ids"]]


def test_deleted_vector_store_is_detached_from_its_assistant(client, backend, caplog):
    chat = Chat(client, tools=FILE_SEARCH_TOOLS, tool_resources=build_search_resources("vs_gone"))
    client.beta.threads.update(chat.id, tool_resources=build_search_resources("vs_kept"))
    assert (
        chat.run_and_wait().status,
        get_assistant_vector_store_ids(chat),
        get_searched_vector_store_ids(backend.requests[-1]),
    ) == ("completed", [], ["vs_kept"])
    assert caplog.messages == [f"Vector store vs_gone has been deleted; detached it from assistant {chat.assistant.id}"]


def test_deleted_vector_store_is_detached_unless_it_is_declared(create_client):
    for declared, status, expected_ids in [
        ({}, "completed", []),
        ({"tool_resources": build_search_resources("vs_gone")}, "failed", ["vs_gone"]),
    ]:
        client = create_client(
            assistants={DECLARED_ASSISTANT_ID: {"model": "m", "tools": FILE_SEARCH_TOOLS, **declared}}
        )
        chat = Chat(client)
        chat.assistant = client.beta.assistants.update(
            DECLARED_ASSISTANT_ID, tool_resources=build_search_resources("vs_gone")
        )
        assert (chat.run_and_wait().status, get_assistant_vector_store_ids(chat)) == (status, expected_ids)


def test_vector_store_of_another_account_stays_attached_and_fails_the_run(create_client):
    chat = Chat(create_client(), tools=FILE_SEARCH_TOOLS, tool_resources=build_search_resources("vs_gone"))
    chat.client = create_client(backend_key="sk-another-account")
    chat.client.beta.assistants.update(
        chat.assistant.id, name="Renamed", tool_resources=build_search_resources("vs_gone")
    )
    assert (chat.run_and_wait().status, get_assistant_vector_store_ids(chat)) == ("failed", ["vs_gone"])


def test_404_from_a_proxy_does_not_detach_a_vector_store(sync_client, backend):
    backend.on("GET", "/v1/vector_stores/vs_gone", lambda request: HttpError(404, "Not Found", type=""))
    chat = Chat(sync_client, tools=FILE_SEARCH_TOOLS, tool_resources=build_search_resources("vs_gone"))
    assert (chat.run_and_wait().status, get_assistant_vector_store_ids(chat)) == ("failed", ["vs_gone"])


@pytest.mark.parametrize("state", [HttpError(404, "No such store."), {"status": "expired"}])
def test_unavailable_thread_vector_store_is_excluded_but_stays_attached(sync_client, backend, state):
    backend.on("GET", "/v1/vector_stores/vs_gone", lambda request: state)
    chat = Chat(sync_client, tools=FILE_SEARCH_TOOLS, tool_resources=build_search_resources("vs_kept"))
    sync_client.beta.threads.update(chat.id, tool_resources=build_search_resources("vs_gone"))
    assert [chat.run_and_wait().status for _ in range(2)] == ["completed"] * 2
    posts = [request for request in backend.requests if request.method == "POST"]
    assert list(map(get_searched_vector_store_ids, posts)) == [["vs_kept", "vs_gone"], ["vs_kept"], ["vs_kept"]]
    assert sync_client.beta.threads.retrieve(chat.id).tool_resources.file_search.vector_store_ids == ["vs_gone"]
