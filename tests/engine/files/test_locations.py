"""The routing of file and vector store requests to the store or to a backend."""

import openai
import pytest

import shim
from shim.model.content import is_local_file_id, is_local_vector_store_id
from shim.testing import HttpError
from tests.support.kinds import emulate_server
from tests.support.legacy_service import LegacyService
from tests.support.rollout import intercept_once
from tests.support.stores import FakeFileHost, create_indexed_vector_store, get_vector_stores_resource, upload_file

UNAVAILABLE_ERROR = HttpError(503, "Busy.", headers={"retry-after-ms": "1"})


def test_hosting_backend_receives_requests_with_sdk_retries(create_entry_point_client, backend):
    hosting, client = FakeFileHost(backend, "a"), create_entry_point_client()
    intercept_once(backend, "POST", "/v1/files", lambda request: UNAVAILABLE_ERROR)
    assert (upload_file(client).id, get_vector_stores_resource(client).create(name="N").id) == ("file-a", "vs_a3")
    assert [file.id for file in client.files.list()] == ["file-a"]
    assert client.files.content("file-a").content == b"a"
    assert hosting.list_requests() == ["POST /files"] * 2 + [
        "POST /vector_stores",
        "GET /files",
        "GET /files/file-a/content",
    ]
    assert (b"Tacos are served" in backend.requests[1].content, backend.requests[2].body) == (True, {"name": "N"})
    assert [probe.path for probe in backend.probes] == ["/v1/models", "/api/ps", "/v1/vector_stores?limit=1"]


def test_hosted_profile_needs_no_detection_and_no_store(backend, tmp_path):
    hosting = FakeFileHost(backend, "a")
    (tmp_path / "plain").touch()
    client = shim.OpenAI(base_url=backend.url, api_key="k", profile="openai", store="sqlite:///plain/no.db")
    assert (upload_file(client).id, [file.id for file in client.files.list()]) == ("file-a", ["file-a"])
    assert (hosting.list_requests(), backend.probes) == (["POST /files", "GET /files"], [])


def test_non_local_purposes_are_always_forwarded(create_entry_point_client, non_hosting_backend):
    non_hosting_backend.on("POST", "/v1/files", lambda request: {"id": "file-batch"})
    non_hosting_backend.on("GET", "/v1/files", lambda request: {"data": [{"id": "file-batch"}], "has_more": False})
    client = create_entry_point_client()
    assert upload_file(client, "line\n" * 300_000, purpose="batch").id == "file-batch"
    assert non_hosting_backend.requests[0].content.count(b"line\n") == 300_000
    assert [file.id for file in client.files.list(purpose="batch")] == ["file-batch"]
    assert is_local_file_id(upload_file(client, purpose="user_data").id)


def test_an_outage_does_not_send_an_upload_to_the_store(backend):
    client = shim.OpenAI(base_url=backend.url, api_key="k", max_retries=0)
    backend.on("GET", ".*", lambda request: UNAVAILABLE_ERROR)
    backend.on("POST", ".*", lambda request: UNAVAILABLE_ERROR)
    with pytest.raises(openai.InternalServerError):
        upload_file(client)
    FakeFileHost(backend, "a")
    assert upload_file(client).id == "file-a"


@pytest.mark.parametrize(
    ("kind", "route", "is_local"),
    [("ollama", None, True), ("litellm", {"model": "ollama/smol"}, True), ("litellm", {"model": "gpt-6"}, False)],
)
def test_detected_profile_determines_the_upload_location(backend, sync_client, kind, route, is_local):
    FakeFileHost(backend, "a")
    emulate_server(backend, kind, route)
    assert is_local_file_id(upload_file(sync_client).id) == is_local
    assert {probe.method for probe in backend.probes} == {"GET"}


def test_with_backend_url_each_host_receives_only_its_key(create_client, backend, second_backend):
    client_host, backend_host = FakeFileHost(backend, "old"), FakeFileHost(second_backend, "new")
    client = create_client(backend_url=second_backend.url, backend_key="new-key", default_query={"token": "secret"})
    intercept_once(second_backend, "POST", "/v1/files", lambda request: UNAVAILABLE_ERROR)
    assert (upload_file(client).id, get_vector_stores_resource(client).create().id) == ("file-new", "vs_new3")
    assert b"Tacos are served" in second_backend.requests[1].content
    assert [client.files.content(id).content for id in ("file-new", "file-old")] == [b"new", b"old"]
    with client.files.with_streaming_response.content("file-new") as streamed:
        assert streamed.read() == b"new"
    assert [file.id for file in client.files.list(purpose="assistants")] == ["file-new"]
    assert second_backend.requests[-1].path == "/v1/files?purpose=assistants"
    assert upload_file(client, purpose="fine-tune").id == "file-old"
    assert get_vector_stores_resource(client).create(file_ids=["file-old"]).id == "vs_old3"
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve("file-none")
    assert (client_host.get_authorization_headers(), backend_host.get_authorization_headers()) == (
        {"Bearer sk-first-key"},
        {"Bearer new-key"},
    )
    assert not any("secret" in request.path for request in second_backend.requests + second_backend.probes)


def test_list_has_local_objects_before_those_of_the_client_host(create_client, backend, second_backend):
    FakeFileHost(backend, "old")
    second_backend.hosted = False
    client = create_client(backend_url=second_backend.url)
    vector_stores = get_vector_stores_resource(client)
    newest_first = [*reversed([vector_stores.create().id for _ in range(3)]), "vs_old3", "vs_old2", "vs_old1"]
    assert is_local_vector_store_id(newest_first[0])
    for limit in (2, 3, 20):
        assert [vector_store.id for vector_store in vector_stores.list(limit=limit)] == newest_first
    assert [vector_store.id for vector_store in vector_stores.list(limit=2, order="asc")] == newest_first[::-1]
    assert [vector_store.id for vector_store in vector_stores.list(limit=2, before="vs_old2").data] == newest_first[2:4]
    local_file = upload_file(client)
    assert [file.id for file in client.files.list()] == [local_file.id, "file-old"]
    assert client.files.retrieve("file-old").filename == "old.txt"
    with pytest.raises(openai.BadRequestError, match="vs_old1 is on a backend"):
        vector_stores.files.create("vs_old1", file_id=local_file.id)
    with pytest.raises(openai.BadRequestError, match="file-old was not uploaded to shim's store"):
        vector_stores.files.create(newest_first[0], file_id="file-old")
    backend.projects = {}  # The client's key is now a dummy.
    assert [file.id for file in client.files.list()] == [local_file.id]
    assert second_backend.requests == []


def test_local_objects_are_listed_after_a_change_to_a_hosting_backend(create_entry_point_client, backend):
    local_file = upload_file(shim.OpenAI(base_url=backend.url, api_key="sk-first-key", profile="vllm"))
    FakeFileHost(backend, "a")
    assert [file.id for file in create_entry_point_client().files.list()] == [local_file.id, "file-a"]


@pytest.mark.parametrize(
    ("percent", "new_hosts", "expected"), [(50, True, "file-old"), (100, True, "file-new"), (100, False, "file-shim")]
)
def test_rollout_uploads_to_the_legacy_service_until_complete(
    create_entry_point_client, backend, second_backend, percent, new_hosts, expected
):
    FakeFileHost(backend, "old")
    second_backend.hosted = new_hosts and bool(FakeFileHost(second_backend, "new"))
    client = create_entry_point_client(
        backends={"new": {"url": second_backend.url}}, rollout={"to": "new", "percent": percent}
    )
    assert upload_file(client).id.startswith(expected)
    assert client.files.retrieve("file-old").filename == "old.txt"
    assert not any("authorization" in request.headers for request in second_backend.requests + second_backend.probes)


def test_gateway_uses_only_configured_accounts(start_gateway, backend, second_backend):
    unconfigured_host, second_backend.hosted = FakeFileHost(backend, "old"), False
    client = start_gateway(backend_url=second_backend.url, backend_key="sk-first-key")()
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve("file-old")
    assert (list(client.files.list()), unconfigured_host.get_authorization_headers()) == ([], set())


def test_local_ids_are_not_sent_to_the_legacy_service(backend, second_backend):
    LegacyService(backend)
    second_backend.hosted = False
    legacy_api = openai.OpenAI(base_url=backend.url, api_key="k").beta
    thread, remote_assistant = legacy_api.threads.create(), legacy_api.assistants.create(model="m")
    client = shim.OpenAI(base_url=backend.url, api_key="k", backend_url=second_backend.url, rollout=100)
    resource_arguments = {
        "tool_resources": {"file_search": {"vector_store_ids": [create_indexed_vector_store(client, "tacos").id]}}
    }
    attachments = [{"file_id": upload_file(client).id, "tools": [{"type": "file_search"}]}]
    client.beta.threads.messages.create(thread.id, role="user", content="Read it.", attachments=attachments)
    assistant = client.beta.assistants.create(model="m", **resource_arguments)
    assert (
        client.beta.assistants.retrieve(assistant.id).to_dict()["tool_resources"]
        == resource_arguments["tool_resources"]
    )
    assert client.beta.threads.messages.list(thread.id).data[0].to_dict()["attachments"] == attachments
    with pytest.raises(openai.BadRequestError, match="is on the legacy service"):
        client.beta.assistants.update(remote_assistant.id, **resource_arguments)
    assert not any(b"shim" in request.content for request in backend.requests)


@pytest.mark.parametrize("kind", ["azure", "vllm"])
def test_azure_client_upload_is_routed_by_profile(backend, kind):
    backend.on("POST", "/openai/files", lambda request: {"id": "file-a"})
    origin = backend.url.removesuffix("/v1")
    client = shim.AzureOpenAI(azure_endpoint=origin, api_key="k", api_version="2024-05-01-preview", profile=kind)
    assert is_local_file_id(upload_file(client).id) == (kind == "vllm")
    request_paths = [request.path for request in backend.requests]
    assert request_paths == ["/openai/files?api-version=2024-05-01-preview"] * (kind == "azure")
