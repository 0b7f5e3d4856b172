"""In process, callers that share a configured backend do not access each other's files and vector stores there."""

from pathlib import Path

import openai
import pytest

import shim
from shim.testing import Backend, HttpError
from tests.support.app import Chat
from tests.support.commands import run_shim_command
from tests.support.foundry import build_agents_client
from tests.support.hosted import HostedTools
from tests.support.hosted_files import HostedFiles, build_page

FILE_SEARCH = [{"type": "file_search"}]


@pytest.fixture
def shared_backend():
    with Backend(lambda request: "Hi.") as server:
        server.hosted_stores = HostedTools(server)
        server.files = HostedFiles(server, server.hosted_stores)
        yield server


@pytest.fixture
def create_shared_backend_client(create_client, shared_backend):
    """A factory of clients that share a backend. Each client's `base_url` is another host, which has no files."""
    return lambda key, **settings: create_client(
        api_key=key, backend_url=shared_backend.url, backend_key="sk-shared", **settings
    )


@pytest.fixture(params=["keys", "tenants"])
def callers(request, create_shared_backend_client):
    """Two clients, and the status that one gets for the other's object."""
    if request.param == "keys":
        return create_shared_backend_client("sk-a"), create_shared_backend_client("sk-b"), 403
    return create_shared_backend_client("sk-a", tenant="a"), create_shared_backend_client("sk-a", tenant="b"), 404


def upload_file(client):
    return client.files.create(file=("a.txt", b"text"), purpose="assistants").id


def list_ids(client, path="/files", **query):
    return [item["id"] for item in client.get(path, cast_to=object, options={"params": query})["data"]]


def get_status(client, method, path, body=None):
    try:
        getattr(client, method)(path, cast_to=object, **({"body": body} if body else {}))
    except openai.APIStatusError as error:
        return error.status_code
    return 200


def test_another_caller_cannot_list_read_delete_or_use_an_upload_or_vector_store(callers, shared_backend):
    owner, other, expected_status = callers
    file_id = upload_file(owner)
    vector_store_id = owner.post("/vector_stores", cast_to=object, body={"file_ids": [file_id]})["id"]
    other_vector_store_id, chat = other.post("/vector_stores", cast_to=object, body={})["id"], Chat(other)
    resources = {"file_search": {"vector_store_ids": [vector_store_id]}}
    image = [{"type": "image_file", "image_file": {"file_id": file_id}}]
    attachments = [{"file_id": file_id, "tools": FILE_SEARCH}]
    calls = [
        ("get", f"/files/{file_id}"),
        ("get", f"/files/{file_id.replace('f', '%66')}"),
        ("get", f"/files/{file_id}/content"),
        ("delete", f"/files/{file_id}"),
        ("get", f"/vector_stores/{vector_store_id}/files"),
        ("delete", f"/vector_stores/{vector_store_id}"),
        ("post", "/vector_stores", {"file_ids": [file_id]}),
        ("post", f"/vector_stores/{other_vector_store_id}/files", {"file_id": file_id}),
        ("post", "/assistants", {"model": "m", "tools": FILE_SEARCH, "tool_resources": resources}),
        ("post", f"/threads/{chat.id}", {"tool_resources": resources}),
        ("post", f"/threads/{chat.id}/messages", {"role": "user", "content": image}),
        ("post", f"/threads/{chat.id}/messages", {"role": "user", "content": "Read it.", "attachments": attachments}),
    ]
    shared_backend.requests.clear()
    assert [get_status(other, *call) for call in calls] == [expected_status] * len(calls)
    assert {request.method for request in shared_backend.requests} <= {"GET"}
    assert (list_ids(other), list_ids(other, "/vector_stores")) == ([], [other_vector_store_id])
    assert (list_ids(owner), list_ids(owner, "/vector_stores")) == ([file_id], [vector_store_id])
    assert get_status(owner, "delete", f"/files/{file_id}") == 200


def test_a_vector_store_that_a_run_creates_belongs_to_the_threads_owner(create_shared_backend_client, shared_backend):
    Path(".env").write_text("OPENAI_API_KEY=sk-operator")
    owner = create_shared_backend_client("sk-a")
    chat = Chat(owner, question=None, tools=FILE_SEARCH)
    chat.add_message("Read it.", attachments=[{"file_id": upload_file(owner), "tools": FILE_SEARCH}])
    chat.client = create_shared_backend_client("sk-operator")
    assert chat.run_and_wait().status == "completed"
    (vector_store_id,) = shared_backend.hosted_stores.vector_stores
    statuses = [
        get_status(client, "get", f"/vector_stores/{vector_store_id}")
        for client in (owner, create_shared_backend_client("sk-b"))
    ]
    assert statuses == [200, 403]


def test_a_filtered_list_pages_in_both_directions(callers):
    owner, other, _ = callers
    ids = []
    for _ in range(4):
        ids.append(upload_file(owner))
        upload_file(other), upload_file(other)
    assert list_ids(owner) == ids
    assert list_ids(owner, limit=2, after=ids[0]) == ids[1:3]
    assert list_ids(owner, limit=2, before=ids[3]) == ids[1:3]


def test_filtered_list_reads_every_page_of_a_backend_that_omits_has_more(callers, shared_backend):
    owner, other, _ = callers
    backend_ids = shared_backend.files.ids
    shared_backend.on("GET", "/v1/files", lambda request: {"data": build_page(request, backend_ids)["data"]})
    ids = []
    for _ in range(4):
        ids.append(upload_file(owner))
        upload_file(other)
    assert list_ids(owner) == ids
    assert list_ids(owner, before=ids[3]) == ids[:3]


@pytest.mark.parametrize("has_more", [False, True])
def test_filtered_list_ends_on_a_backend_that_ignores_the_cursor(callers, shared_backend, has_more):
    owner, other, _ = callers
    ids = [upload_file(owner), upload_file(owner)]
    upload_file(other)
    page = {"data": [{"id": id} for id in shared_backend.files.ids], "has_more": has_more}
    shared_backend.on("GET", "/v1/files", lambda request: page)
    assert list_ids(owner) == ids
    assert [list_ids(owner, after=id) for id in ids] == [ids[1:], []]
    assert [list_ids(owner, before=id) for id in ids] == [[], ids[:1]]


def test_a_file_that_predates_shim_is_accessible_until_the_store_has_a_second_caller(callers, shared_backend):
    first, second, _ = callers
    ungranted_id, granted_id = shared_backend.files.add_file(), upload_file(first)
    Chat(first).add_message("Read it.", attachments=[{"file_id": ungranted_id, "tools": FILE_SEARCH}])
    assert (list_ids(first), first.files.content(ungranted_id).content) == ([ungranted_id, granted_id], b"text")
    with pytest.raises(openai.PermissionDeniedError, match=r"trust_all_keys|`owns`"):
        second.files.delete(ungranted_id)
    Chat(second)
    assert (list_ids(first), get_status(first, "get", f"/files/{ungranted_id}")) == ([granted_id], 403)
    assert get_status(first, "get", "/files/file-unknown") == 404


@pytest.mark.parametrize("reason", ["operator", "trust_all_keys", "declared"])
def test_a_file_that_predates_shim_stays_accessible_among_several_keys(
    create_shared_backend_client, shared_backend, reason
):
    Path(".env").write_text("OPENAI_API_KEY=sk-b" if reason == "operator" else "")
    ungranted_id = shared_backend.files.add_file()
    upload_file(create_shared_backend_client("sk-a"))
    declared = {"model": "m", "tool_resources": {"code_interpreter": {"file_ids": [ungranted_id]}}}
    client = create_shared_backend_client(
        "sk-b",
        trust_all_keys=reason == "trust_all_keys",
        assistants={"asst_1": declared} if reason == "declared" else {},
    )
    assert ungranted_id in list_ids(client) and get_status(client, "get", f"/files/{ungranted_id}") == 200


def test_a_tenant_claims_a_file_that_predates_shim_with_owns(create_shared_backend_client, shared_backend):
    ungranted_id = shared_backend.files.add_file()
    gateway = {"tenants": {"a": {"key_envs": [], "owns": [ungranted_id]}}}
    clients = [create_shared_backend_client("sk-a", tenant=tenant, gateway=gateway) for tenant in "ab"]
    for client in clients:
        Chat(client)
    assert [get_status(client, "get", f"/files/{ungranted_id}") for client in clients] == [200, 403]


def test_any_key_reads_a_file_of_a_declared_vector_store_and_cannot_delete_it(
    create_shared_backend_client, shared_backend
):
    uploader = create_shared_backend_client("sk-a")
    cited_id, private_id = upload_file(uploader), upload_file(uploader)
    shared_backend.on(
        "GET", "/v1/vector_stores/vs_docs/files/(.+)", lambda request, id: {} if id == cited_id else HttpError(404)
    )
    declared = {"model": "m", "tool_resources": {"file_search": {"vector_store_ids": ["vs_docs"]}}}
    client = create_shared_backend_client("sk-b", assistants={"asst_1": declared})
    calls = [("get", f"/files/{cited_id}"), ("delete", f"/files/{cited_id}"), ("get", f"/files/{private_id}")]
    assert [get_status(client, *call) for call in calls] == [200, 403, 403]


def test_nothing_is_uploaded_if_the_store_cannot_record_its_owner(create_shared_backend_client, shared_backend):
    Path("damaged.db").write_text("not a database" * 100)
    with pytest.raises(openai.InternalServerError, match=r"damaged\.db"):
        upload_file(create_shared_backend_client("sk-a", store="sqlite:///damaged.db"))
    assert shared_backend.files.ids == []


def test_a_file_in_the_callers_own_account_is_not_checked(create_shared_backend_client, backend):
    backend.on("GET", "/v1/files/file-own", lambda request: {"id": "file-own"})
    upload_file(create_shared_backend_client("sk-a"))
    assert get_status(create_shared_backend_client("sk-b"), "get", "/files/file-own") == 200


def test_an_outage_of_the_backend_grants_no_access(create_shared_backend_client, shared_backend):
    ungranted_id = shared_backend.files.add_file()
    upload_file(create_shared_backend_client("sk-a"))
    shared_backend.on("GET", "/v1/files/.*", lambda request: HttpError(503))
    assert get_status(create_shared_backend_client("sk-b", max_retries=0), "delete", f"/files/{ungranted_id}") == 502
    assert ungranted_id in shared_backend.files.ids


def test_export_retains_the_owner_of_each_upload(shared_backend, monkeypatch):
    def create_sync_client(key):
        return shim.OpenAI(api_key=key, backend_url=shared_backend.url)

    file_id = upload_file(create_sync_client("sk-a"))
    assert run_shim_command("export", "backup.jsonl")[0] == 0
    monkeypatch.setenv("SHIM_STORE", "sqlite:///restored.db")
    assert run_shim_command("import", "backup.jsonl")[0] == 0
    assert [list_ids(create_sync_client(key)) for key in ("sk-a", "sk-b")] == [[file_id], []]


def test_foundry_projects_do_not_list_each_others_uploads(backend, shared_backend):
    shim.install(backend_url=shared_backend.url)
    try:
        first, second = build_agents_client(backend, "first"), build_agents_client(backend, "second")
        file_id = first.files.upload(file=b"text", filename="a.txt", purpose="assistants").id
        assert [[file.id for file in client.files.list().data] for client in (first, second)] == [[file_id], []]
    finally:
        shim.uninstall()
