"""Tenants share a store and a backend account, and cannot access each other's objects."""

import http.client
import itertools
from contextlib import closing
from urllib.parse import parse_qsl, urlsplit

import openai
import pytest

import shim
from shim.gateway import create_app
from shim.testing import HttpError
from tests.support.app import Chat
from tests.support.gateway import BACKEND_KEY, create_openai_client, serve_in_thread
from tests.support.settings import write_settings
from tests.support.tools import FILE_SEARCH_TOOLS, build_attachments, build_search_resources

TENANTS = {"a": {"key_envs": ["KEY_A", "KEY_A2"], "owns": ["file-old*"]}, "b": {"key_envs": "KEY_B"}}


@pytest.fixture(autouse=True)
def tenant_keys(monkeypatch):
    for name in ("KEY_A", "KEY_A2", "KEY_B"):
        monkeypatch.setenv(name, f"secret-{name}")


@pytest.fixture
def clients(serve, backend):
    """Clients for tenant a's two keys and tenant b's key. The backend lists uploaded files, two per page."""
    files, numbers = [], itertools.count(1)

    def upload_file(request):
        files.append({"id": f"file-{next(numbers)}"})
        return files[-1]

    def list_files(request):
        after = dict(parse_qsl(urlsplit(request.path).query)).get("after")
        rest = files[files.index({"id": after}) + 1 :] if after else files
        return {"data": rest[:2], "has_more": len(rest) > 2}

    backend.on("POST", "/v1/files", upload_file)
    backend.on("GET", "/v1/files", list_files)
    backend.on("GET", "/v1/files/([^/]+)/content", lambda request, id: id.encode())
    origin = serve({"tenants": TENANTS})
    return [create_openai_client(origin, f"secret-{name}") for name in ("KEY_A", "KEY_A2", "KEY_B")]


def get_error_status(call, *arguments, **keywords):
    with pytest.raises(openai.APIStatusError) as raised:
        call(*arguments, **keywords)
    return raised.value.status_code


def test_objects_are_accessible_only_with_their_tenants_keys(clients, backend, hosted_tools):
    a, a_rotated, b = clients
    backend.default = lambda request: hosted_tools.build_code_reply(request, chart=True)
    chat = Chat(a, tools=[{"type": "code_interpreter"}])
    run = chat.run_and_wait()
    chart = chat.get_newest_message().content[0].image_file.file_id
    assert [assistant.id for assistant in a_rotated.beta.assistants.list()] == [chat.assistant.id]
    assert b.beta.assistants.list().data == []
    chat.client = b
    attempts = [
        chat.get_transcript,
        chat.start_run,
        lambda: chat.get_run(run),
        lambda: chat.list_steps(run),
        lambda: b.files.content(chart),
    ]
    attempts += [
        lambda: b.beta.threads.create_and_run(assistant_id=chat.assistant.id),
        lambda: b.beta.threads.delete(chat.id),
    ]
    assert [get_error_status(attempt) for attempt in attempts] == [404] * 7
    assert get_error_status(a.with_options(api_key=BACKEND_KEY).beta.assistants.list) == 401
    assert {request.headers["authorization"] for request in backend.requests} == {f"Bearer {BACKEND_KEY}"}


def test_files_on_the_backend_belong_to_whoever_uploaded_them(clients):
    a, _, b = clients
    ids = [client.files.create(file=b"x", purpose="assistants").id for client in (a, b, b, b, b, a)]
    assert [file.id for file in a.files.list()] == [ids[0], ids[5]]
    assert b.get("/files?limit=3", cast_to=object)["last_id"] == ids[3]
    assert [a.files.content(id).content.decode() for id in (ids[0], "file-old1")] == [ids[0], "file-old1"]
    assert [
        get_error_status(call, id) for call in (b.files.content, b.files.delete) for id in (ids[0], "file-old1")
    ] == [404] * 4


def test_request_with_another_tenants_id_is_rejected(clients, backend, hosted_tools):
    a, _, b = clients
    backend.default = lambda request: "Fine."
    file_id = a.files.create(file=b"x", purpose="assistants").id
    chat = Chat(a, tools=FILE_SEARCH_TOOLS)
    chat.add_message("Read this", **build_attachments(file_id))
    chat.run_and_wait()
    (vector_store_id,) = a.beta.threads.retrieve(chat.id).tool_resources.file_search.vector_store_ids
    assert a.get(f"/vector_stores/{vector_store_id}", cast_to=object)["status"] == "completed"
    owned_vector_store_id = b.post("/vector_stores", body={}, cast_to=object)["id"]

    backend.requests.clear()
    attempts = {
        "/assistants": {"model": "m", "tool_resources": build_search_resources(vector_store_id)},
        "/threads": {"messages": [{"role": "user", "content": "x", **build_attachments(file_id)}]},
        "/vector_stores": {"file_ids": [file_id]},
        f"/vector_stores/{owned_vector_store_id}/files": {"file_id": file_id},
        f"/vector_stores/{vector_store_id}/search": {"query": "x"},
        "/responses": {"input": [{"content": [{"type": "input_file", "file_id": file_id}]}]},
        "/responses?a": {"previous_response_id": "resp_1"},
        "/responses?b": {"conversation": {"id": "conv_1"}},
        "/responses?c": {"tools": [{"type": "code_interpreter", "container": "cntr_1"}]},
        "/chat/completions": {"messages": [{"content": [{"file": {"file_id": file_id}}]}]},
    }
    assert {get_error_status(b.post, path, body=body, cast_to=object) for path, body in attempts.items()} == {404}
    assert {
        get_error_status(b.get, path, cast_to=object)
        for path in ("/containers", "/responses/resp_1", "/batches", "/Files")
    } == {403}
    assert backend.requests == []


def test_rebuilt_vector_store_belongs_to_the_threads_tenant(clients, backend, hosted_tools):
    a, _, b = clients
    backend.default = lambda request: " ".join(hosted_tools.list_searchable_files(request))
    chat = Chat(a, tools=FILE_SEARCH_TOOLS)
    chat.add_message("Read this", **build_attachments(a.files.create(file=b"x", purpose="assistants").id))
    chat.run_and_wait()
    hosted_tools.expired_ids.add("vs_1")
    assert (chat.run_and_wait().status, chat.get_transcript()[-1]) == ("completed", "file-1")
    assert a.get("/vector_stores/vs_2", cast_to=object)["status"] == "completed"
    assert get_error_status(b.get, "/vector_stores/vs_2", cast_to=object) == 404


def test_stateless_requests_are_forwarded_and_backend_key_is_redacted(clients, backend):
    backend.reply("Hi.")
    backend.reply(HttpError(401, f"Incorrect API key {BACKEND_KEY}"))
    body = {"model": "m", "input": "Hi", "store": True}
    assert clients[2].post("/responses", body=body, cast_to=object)["status"] == "completed"
    assert backend.requests[0].body["store"] is False
    with pytest.raises(openai.AuthenticationError, match=r"Incorrect API key \[redacted\]"):
        clients[2].post("/responses", body=body, cast_to=object)


@pytest.mark.parametrize("remaining_keys", ['["KEY_A2"]', "[]", '["NOT_SET"]', '["KEY_B"]'])
def test_a_key_is_revoked_without_a_restart(remaining_keys):
    settings_prefix = '[gateway.tenants.b]\nkey_envs = "KEY_B"\n[gateway.tenants.a]\n'
    write_settings(f'{settings_prefix}key_envs = ["KEY_A", "KEY_A2"]')
    with serve_in_thread() as origin:
        revoked, rotated = (
            create_openai_client(origin, f"secret-{name}").beta.assistants for name in ("KEY_A", "KEY_A2")
        )
        assistant = revoked.create(model="m")
        write_settings(f"{settings_prefix}key_envs = {remaining_keys}")
        assert get_error_status(revoked.list) == 401
        assert "KEY_A2" not in remaining_keys or rotated.retrieve(assistant.id).id == assistant.id


def test_removed_tenants_files_remain_inaccessible_to_others(clients):
    id = clients[0].files.create(file=b"Secret", purpose="assistants").id
    with serve_in_thread(gateway={"tenants": {"b": TENANTS["b"]}}) as origin:
        assert get_error_status(create_openai_client(origin, "secret-KEY_B").files.content, id) == 404


def test_ids_are_checked_in_chat_messages_but_not_in_function_schemas(clients):
    a, _, b = clients
    id = a.files.create(file=b"Secret", purpose="assistants").id
    messages = [{"role": "system", "content": f"fileid://{id}"}]
    with pytest.raises(openai.NotFoundError, match=f"No file or vector store found with id '{id}'"):
        b.chat.completions.create(model="qwen-long", messages=messages)
    function = {"name": "f", "parameters": {"type": "object", "examples": [{"file_id": "42"}]}}
    assert b.beta.assistants.create(model="m", tools=[{"type": "function", "function": function}]).tools


def test_legacy_service_key_is_redacted_from_errors(serve, backend, monkeypatch):
    monkeypatch.setenv("OLD_KEY", BACKEND_KEY)
    backend.on("GET", "/v1/assistants", lambda request: HttpError(401, f"Incorrect API key {BACKEND_KEY}"))
    legacy_settings = {"api": "assistants", "url": backend.url, "key_env": "OLD_KEY"}
    origin = serve({"tenants": {"b": TENANTS["b"]}}, backends={"legacy": legacy_settings}, rollout=0)
    with pytest.raises(openai.AuthenticationError, match=r"Incorrect API key \[redacted\]"):
        create_openai_client(origin, "secret-KEY_B").beta.assistants.list()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gateway": {"tenants": {**TENANTS, "c": {"key_envs": "KEY_B"}}}}, "two tenants have the same key"),
        ({"gateway": {"tenants": {"a": {"key_envs": "sk-pasted-here"}}}}, "must name a variable that is set"),
        ({"gateway": {"tenants": TENANTS}, "rollout": 10}, "cannot isolate tenants"),
    ],
)
def test_settings_that_break_tenant_isolation_are_rejected(settings, message):
    with pytest.raises(shim.SettingsError, match=message) as raised:
        create_app(**settings)
    assert "sk-pasted-here" not in str(raised.value)


def test_every_id_in_a_forwarded_path_must_be_the_tenants(clients, backend, hosted_tools):
    a, _, b = clients
    numbers = itertools.count()
    backend.on("POST", r"/v1/vector_stores/\w+/file_batches", lambda request: {"id": f"vsfb_{next(numbers)}"})
    backend.on("GET", r"/v1/vector_stores/\w+/(?:files|file_batches)/.+", lambda request: {})

    def create_objects(client):
        vector_store_path = "/vector_stores/" + client.post("/vector_stores", body={}, cast_to=object)["id"]
        file_id = client.files.create(file=b"x", purpose="assistants").id
        batch = client.post(f"{vector_store_path}/file_batches", body={"file_ids": [file_id]}, cast_to=object)["id"]
        return vector_store_path, [f"files/{file_id}", f"files/{file_id}/content", f"file_batches/{batch}/files"]

    (_, foreign_paths), (vector_store_path, owned_paths) = create_objects(a), create_objects(b)
    assert [b.get(f"{vector_store_path}/{path}", cast_to=object) for path in owned_paths] == [{}] * 3
    backend.requests.clear()
    assert {
        get_error_status(call, f"{vector_store_path}/{path}", cast_to=object)
        for path in foreign_paths
        for call in (b.get, b.delete)
    } == {404}
    assert backend.requests == []


@pytest.mark.parametrize("id", ["%2e%2e", "..%2Ffiles%2Ffile-1", "thread_1%3Fa="])
def test_id_cannot_alter_the_path_of_a_legacy_service_request(serve, backend, id):
    with closing(http.client.HTTPConnection(serve(rollout=0).removeprefix("http://"))) as connection:
        connection.request("GET", f"/v1/threads/{id}/messages", headers={"authorization": f"Bearer {BACKEND_KEY}"})
        assert (connection.getresponse().status, backend.requests) == (404, [])
