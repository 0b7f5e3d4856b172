"""An object belongs to the account of the key that created it."""

import base64
import inspect
import itertools
import json
from contextlib import contextmanager, nullcontext

import openai
import pytest

import shim
from shim.engine import access, key_accounts
from shim.engine.context import CallContext
from shim.engine.key_accounts import get_url_account
from shim.model.credential import Credential
from shim.testing import Backend, Call, HttpError
from tests.support import version_1
from tests.support.app import Chat
from tests.support.commands import run_shim_command
from tests.support.hosted import PNG
from tests.support.sql import execute_sql
from tests.support.timeouts import set_timeouts

PROJECTS = {"sk-first-key": "proj_a", "sk-rotated": "proj_a", "sk-stranger": "proj_b"}
needs_key_provider_support = pytest.mark.skipif(
    "Callable" not in str(inspect.signature(openai.OpenAI.__init__).parameters["api_key"]), reason="an old SDK"
)


@pytest.fixture(autouse=True)
def backend_projects(backend):
    backend.projects, backend.default = dict(PROJECTS), lambda request: "Hi."


@pytest.fixture
def client_factory(backend):
    return lambda key, **options: shim.OpenAI(**{"base_url": backend.url, "api_key": key, "max_retries": 0, **options})


def clear_process_caches():
    access._ownership_cache.clear()
    key_accounts._key_caches.clear()


def get_status(call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except openai.APIStatusError as error:
        return error.status_code
    return 200


def get_access_status(client, chat):
    """Returns the HTTP status that `client` gets for the thread and the assistant of `chat`, which must be equal."""
    (status_code,) = {
        get_status(client.beta.threads.retrieve, chat.id),
        get_status(client.beta.assistants.retrieve, chat.assistant.id),
    }
    return status_code


def list_assistant_ids(client):
    return [assistant.id for assistant in client.beta.assistants.list()]


@contextmanager
def fail_account_requests(backend):
    """Makes `backend` respond 503 to every GET, and report no project, inside the block."""
    statuses, projects = [503], backend.projects
    backend.on("GET", ".*", lambda request: HttpError(statuses[-1]))
    backend.projects = None
    yield
    statuses.append(404)
    backend.projects = projects


@pytest.mark.parametrize("projects", [PROJECTS, None])
def test_a_keys_account_is_requested_once_per_store(create_client, backend, projects):
    backend.projects = projects
    chat = Chat(create_client())
    assert chat.run_and_wait().status == "completed"
    clear_process_caches()
    assert (list_assistant_ids(chat.client), chat.get_transcript()) == ([chat.assistant.id], ["Hello?", "Hi."])
    Chat(chat.client)
    assert [request.path for request in backend.requests] == ["/v1/responses"]
    assert [probe.path for probe in backend.probes if "/files" in probe.path] == ["/v1/files?limit=1"]


@pytest.mark.parametrize("learned", ["from a run", "at the first creation"])
def test_a_key_accesses_and_lists_the_objects_of_its_account(create_client, backend, learned):
    with fail_account_requests(backend) if "run" in learned else nullcontext():
        chat = Chat(create_client())
    if "run" in learned:
        chat.run_and_wait()
    del backend.projects["sk-first-key"]
    clear_process_caches()
    rotated, other_account, invalid = (create_client(api_key=key) for key in ("sk-rotated", "sk-stranger", "anything"))
    assert (list_assistant_ids(rotated), list_assistant_ids(other_account)) == ([chat.assistant.id], [])
    assert [get_access_status(client, chat) for client in (rotated, other_account, invalid)] == [200, 404, 401]
    assert get_status(invalid.beta.assistants.list) == 401


def test_a_404_gives_the_same_advice_for_an_unknown_a_deleted_and_another_accounts_id(client_factory):
    owner, other_account = client_factory("sk-first-key"), client_factory("sk-stranger")

    def get_error_body(call, id):
        with pytest.raises(openai.NotFoundError) as raised:
            call(id)
        return raised.value.response.text.replace(id, "ID")

    existing, deleted = Chat(owner), Chat(owner)
    owner.beta.threads.delete(deleted.id)
    threads, owned_assistant = other_account.beta.threads, other_account.beta.assistants.create(model="m")
    calls = [
        threads.retrieve,
        threads.delete,
        threads.messages.list,
        threads.runs.list,
        lambda id: threads.messages.create(id, role="user", content="Hi."),
        lambda id: threads.messages.retrieve("msg_x", thread_id=id),
        lambda id: threads.runs.create(id, assistant_id=owned_assistant.id),
        lambda id: threads.runs.retrieve("run_x", thread_id=id),
        lambda id: threads.runs.cancel("run_x", thread_id=id),
        lambda id: threads.runs.steps.list("run_x", thread_id=id),
    ]
    error_bodies = {get_error_body(call, id) for call in calls for id in (existing.id, deleted.id, "thread_unknown")}
    assert len(error_bodies) == 1, error_bodies
    assert all(
        substring in min(error_bodies)
        for substring in ("No thread found with id 'ID'. If", "shim import", "adopt_threads")
    )
    retrieve = other_account.beta.assistants.retrieve
    assert get_error_body(retrieve, owner.beta.assistants.create(model="m").id) == get_error_body(
        retrieve, "asst_unknown"
    )


def test_another_account_gets_a_404_from_every_route_and_changes_nothing(
    client_factory, backend, hosted_tools, store_url
):
    chat = Chat(
        client_factory("sk-first-key"),
        tools=[{"type": "code_interpreter"}, {"type": "function", "function": {"name": "f"}}],
    )
    backend.default = lambda request: hosted_tools.build_code_reply(request, "A chart.", Call("f"), chart=True)
    run = chat.run_and_wait()
    message, step = chat.get_newest_message(), chat.list_steps(run)[0]
    file_id = message.content[0].image_file.file_id
    other_account = client_factory("sk-stranger")
    owned_chat = Chat(other_account)
    thread, assistant = f"/threads/{chat.id}", f"/assistants/{chat.assistant.id}"
    messages, runs = f"{thread}/messages", f"{thread}/runs"
    outputs = {"tool_outputs": [{"tool_call_id": run.required_action.submit_tool_outputs.tool_calls[0].id}]}
    objects = [thread, assistant, f"{messages}/{message.id}"]
    reads = [*objects, messages, runs, f"{thread}/history", f"{runs}/{run.id}", f"{runs}/{run.id}/steps"]
    reads += [f"{runs}/{run.id}/steps/{step.id}", f"/files/{file_id}", f"/files/{file_id}/content"]
    reads += [thread.replace("thread_", "%74hread_")]
    writes = {
        **{path: {"metadata": {"a": "b"}} for path in [*objects, f"{runs}/{run.id}"]},
        messages: {"role": "user", "content": "Mine now."},
        runs: {"assistant_id": owned_chat.assistant.id},
        f"{runs}/{run.id}/cancel": {},
        f"{runs}/{run.id}/submit_tool_outputs": outputs,
        f"/threads/{owned_chat.id}/runs": {"assistant_id": chat.assistant.id},
        "/threads/runs": {"assistant_id": chat.assistant.id},
    }

    def read_documents():
        return [
            execute_sql(store_url, f"select doc from shim_{name} order by seq")
            for name in ("assistants", "threads", "runs", "entries")
        ]

    before = read_documents()
    assert {get_status(other_account.get, path, cast_to=object) for path in reads} == {404}
    assert {get_status(other_account.post, path, body=body, cast_to=object) for path, body in writes.items()} == {404}
    assert {get_status(other_account.delete, path, cast_to=object) for path in [*objects, f"/files/{file_id}"]} == {404}
    assert read_documents() == before and chat.client.files.content(file_id).content == PNG


@pytest.mark.parametrize("cause", ["no accounts", "owner unknown", "another backend", "another host"])
def test_a_key_with_an_unresolved_account_gets_a_403_that_names_the_setting(client_factory, backend, cause):
    options = {}
    with Backend() as other_backend:
        other_backend.projects = PROJECTS
        if cause == "no accounts":
            backend.projects = None
        with fail_account_requests(backend) if cause == "owner unknown" else nullcontext():
            chat = Chat(client_factory("sk-first-key"))
        if cause == "another backend":
            options = {"backend_url": other_backend.url, "backend_key": "sk-first-key"}
        elif cause == "another host":  # Any host can report any project.
            chat.run_and_wait()
            options = {"base_url": other_backend.url.replace("127.0.0.1", "localhost")}
        with pytest.raises(openai.PermissionDeniedError, match=r"operator_key_envs.*trust_all_keys = true"):
            client_factory("sk-rotated", **options).beta.threads.retrieve(chat.id)
        assert list_assistant_ids(client_factory("sk-rotated", **options)) == []
        assert get_access_status(client_factory("sk-rotated", trust_all_keys=True, **options), chat) == 200


def test_a_run_with_the_operators_backend_key_resolves_no_customers_account(client_factory):
    first, second = (client_factory(key, backend_key="sk-first-key") for key in ("customer-1", "customer-2"))
    chat = Chat(first)
    assert chat.run_and_wait().status == Chat(second).run_and_wait().status == "completed"
    assert get_access_status(second, chat) == 403


@pytest.mark.parametrize("confirmed_seconds", [900, -1])
def test_an_outage_locks_out_no_known_key_and_is_never_a_404(client_factory, backend, monkeypatch, confirmed_seconds):
    set_timeouts(monkeypatch, account_confirmation=confirmed_seconds)
    chat = Chat(client_factory("sk-first-key"))
    assert get_access_status(client_factory("sk-rotated"), chat) == 200
    Chat(client_factory("sk-stranger"))
    backend.projects["sk-new"] = ""
    backend.on("GET", ".*", lambda request: HttpError(503))
    clear_process_caches()
    for key in ("sk-first-key", "sk-rotated"):
        assert (get_access_status(client_factory(key), chat), list_assistant_ids(client_factory(key))) == (
            200,
            [chat.assistant.id],
        )
    assert (
        get_access_status(client_factory("sk-new"), chat)
        == get_status(client_factory("sk-new").beta.assistants.list)
        == 502
    )


def test_the_account_of_a_key_that_may_not_list_files_is_resolved(client_factory, backend):
    backend.on("GET", "/v1/files", lambda request: HttpError(401, "Missing scopes: api.files.read"))
    assert get_access_status(client_factory("sk-rotated"), Chat(client_factory("sk-first-key"))) == 200


def test_a_key_in_a_header_overrides_the_clients_api_key(client_factory):
    chat = Chat(client_factory("unused", default_headers={"Authorization": "Bearer sk-first-key"}))
    assert (
        get_access_status(client_factory("unused", default_headers={"Authorization": "Bearer sk-stranger"}), chat)
        == 404
    )


def test_on_azure_the_resource_is_the_account_and_a_key_must_be_valid_there(backend):
    def create_azure_client(server, **credentials):
        return shim.AzureOpenAI(azure_endpoint=server.url.removesuffix("/v1"), api_version="v", **credentials)

    tokens = (f"token-{number}" for number in itertools.count())
    with Backend() as other:
        for server in (backend, other):
            server.projects = dict.fromkeys(["key-1", "key-2", "fixed-token", *(f"token-{n}" for n in range(40))], "")
            server.on("GET", "/openai/v1/files", lambda request: {"data": []})
        entra = create_azure_client(backend, azure_ad_token_provider=lambda: next(tokens))
        chats = [Chat(create_azure_client(backend, api_key="key-1")), Chat(entra)]
        assert (get_access_status(entra, chats[1]), backend.requests) == (200, [])
        clear_process_caches()
        for client, expected in [
            (create_azure_client(backend, api_key="key-2"), 200),
            (create_azure_client(backend, azure_ad_token="fixed-token"), 200),
            (entra, 200),
            (create_azure_client(other, api_key="key-2-there"), 401),
            (create_azure_client(other, azure_ad_token_provider=lambda: "token-0"), 404),
            (create_azure_client(backend, azure_ad_token="anything"), 401),
            (create_azure_client(backend, api_key=str(entra.base_url)), 401),
        ]:
            assert [get_access_status(client, chat) for chat in chats] == [expected] * 2
        assert list_assistant_ids(create_azure_client(backend, api_key="key-2")) == [
            chat.assistant.id for chat in reversed(chats)
        ]


@needs_key_provider_support
@pytest.mark.parametrize(("projects", "expected"), [(PROJECTS, [200, 404]), (None, [403, 403])])
def test_keys_from_a_provider_are_authorized_by_account(client_factory, backend, projects, expected):
    backend.projects = projects
    chat = Chat(client_factory(lambda: "sk-first-key"))
    clear_process_caches()
    assert [
        get_access_status(client_factory(lambda key=key: key), chat) for key in ("sk-rotated", "sk-stranger")
    ] == expected
    assert get_access_status(client_factory("anything"), chat) in (401, 403)


def build_jwt(subject, serial):
    claims = json.dumps({"iss": "https://login.test", "sub": subject, "jti": serial})
    return f"e30.{base64.urlsafe_b64encode(claims.encode()).decode().rstrip('=')}.signature"


@needs_key_provider_support
def test_jwts_from_a_provider_are_authorized_by_subject_once_the_backend_accepts_them(client_factory, backend):
    backend.projects = dict.fromkeys([build_jwt("app", 1), build_jwt("app", 2), build_jwt("other", 1)], "")
    backend.on("GET", "/v1/models", lambda request: {"data": []})
    chat = Chat(client_factory(lambda: build_jwt("app", 1)))
    clear_process_caches()
    for token, expected in [
        (build_jwt("app", 2), 200),
        (build_jwt("other", 1), 404),
        (build_jwt("app", "forged"), 401),
    ]:
        assert get_access_status(client_factory(lambda token=token: token), chat) == expected
    assert list_assistant_ids(client_factory(lambda: build_jwt("app", 2))) == [chat.assistant.id]
    assert (
        get_access_status(client_factory(lambda: build_jwt("app", "unchecked"), backend_key=build_jwt("app", 1)), chat)
        == 403
    )


@needs_key_provider_support
def test_a_404_response_does_not_resolve_the_account_of_a_jwt(client_factory, backend):
    backend.projects = None
    chat = Chat(client_factory(lambda: build_jwt("app", 1)))
    chat.run_and_wait()
    assert get_access_status(client_factory(lambda: build_jwt("app", "unchecked")), chat) == 403


@needs_key_provider_support
def test_objects_created_by_a_provider_key_with_trust_all_keys_belong_to_its_account(client_factory):
    chat = Chat(client_factory(lambda: "sk-first-key", trust_all_keys=True))
    assert [get_access_status(client_factory(lambda key=key: key), chat) for key in ("sk-rotated", "sk-stranger")] == [
        200,
        404,
    ]


def test_runs_by_other_accounts_do_not_change_a_rotated_keys_list(client_factory, backend):
    chat = Chat(client_factory("sk-first-key"))
    for number in range(6):
        backend.projects[key := f"sk-customer-{number}"] = f"proj_{number}"
        Chat(client_factory(key)).run_and_wait()
    assert list_assistant_ids(client_factory("sk-rotated")) == [chat.assistant.id]


def test_an_azure_apps_first_read_takes_no_write_lock(backend, monkeypatch):
    chat = Chat(shim.AzureOpenAI(azure_endpoint=backend.url.removesuffix("/v1"), api_version="v", api_key="key"))
    clear_process_caches()
    monkeypatch.setattr(CallContext, "begin_write", lambda context: pytest.fail("The call began a write."))
    assert get_access_status(chat.client, chat) == 200


@needs_key_provider_support
def test_with_trust_all_keys_a_providers_tokens_list_each_others_assistants(client_factory, backend):
    backend.projects, tokens = None, (f"token-{number}" for number in itertools.count())
    client = client_factory(lambda: next(tokens), trust_all_keys=True)
    chat = Chat(client)
    assert list_assistant_ids(client) == [chat.assistant.id]


def test_an_outage_blocks_no_creation_and_the_owners_next_call_resolves_its_account(
    client_factory, backend, monkeypatch
):
    with fail_account_requests(backend):
        chat = Chat(client_factory("sk-first-key"))
    assert len(backend.probes) == 1  # One attempt, for an assistant, a thread and a message.
    set_timeouts(monkeypatch, account_retry=0)
    assert list_assistant_ids(chat.client) == [chat.assistant.id]
    assert get_access_status(client_factory("sk-rotated"), chat) == 200


def test_an_azure_client_is_authorized_by_the_project_that_a_proxy_reports(backend):
    def create_azure_client(key):
        return shim.AzureOpenAI(azure_endpoint=backend.url.removesuffix("/v1"), api_version="v", api_key=key)

    chats = [Chat(create_azure_client("sk-first-key")) for _ in range(2)]
    assert [get_access_status(create_azure_client(key), chats[0]) for key in ("sk-rotated", "sk-stranger")] == [
        200,
        404,
    ]
    assert (
        len(list_assistant_ids(create_azure_client("sk-rotated"))),
        list_assistant_ids(create_azure_client("sk-stranger")),
    ) == (2, [])
    backend.projects["sk-unnamed"] = ""
    backend.on("GET", "/openai/v1/files", lambda request: {"data": []})
    assert get_access_status(create_azure_client("sk-unnamed"), chats[0]) == 403
    unverified = Chat(create_azure_client("sk-untried"))
    clear_process_caches()
    assert get_access_status(create_azure_client("sk-rotated"), unverified) == 403


def test_an_azure_resource_is_one_account_under_each_of_its_host_names():
    def get_account(host):
        return get_url_account(Credential("k", f"https://{host}/openai/deployments/d/", is_azure=True))

    names = ["openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"]
    assert len({get_account(f"shop.{name}") for name in names}) == 1
    assert (
        len({get_account(host) for host in ("shop.openai.azure.com", "shop.openai.azure.us", "x.openai.azure.com")})
        == 3
    )


def test_a_revoked_key_loses_access_to_the_objects_of_its_accounts_other_keys(client_factory, backend, monkeypatch):
    chat = Chat(client_factory("sk-rotated"))
    assert get_access_status(client_factory("sk-first-key"), chat) == 200
    del backend.projects["sk-first-key"]
    clear_process_caches()
    assert get_access_status(client_factory("sk-first-key"), chat) == 200
    set_timeouts(monkeypatch, account_confirmation=-1)
    assert get_access_status(client_factory("sk-first-key"), chat) == 401


def test_objects_of_a_key_in_two_projects_return_403_to_a_key_in_one(client_factory, backend):
    chat = Chat(client_factory("sk-first-key"))
    chat.run_and_wait()
    backend.projects["sk-first-key"] = "proj_c"
    Chat(client_factory("sk-first-key")).run_and_wait()
    assert [get_access_status(client_factory(key), chat) for key in ("sk-rotated", "sk-stranger")] == [403, 404]


@pytest.mark.parametrize("owners_client", ["the SDK's", "its own", "its own, closed"])
def test_the_owners_key_never_goes_through_another_callers_http_client(client_factory, owners_client):
    def create_recording_client(keys):
        hooks = {"request": [lambda request: keys.add(request.headers["authorization"])]}
        return openai.DefaultHttpxClient(event_hooks=hooks)

    owners_keys, callers_keys = set(), set()
    chat = Chat(
        client_factory(
            "sk-first-key", http_client=create_recording_client(owners_keys) if "own" in owners_client else None
        )
    )
    if "closed" in owners_client:
        chat.client.close()
    caller = client_factory("sk-rotated", http_client=create_recording_client(callers_keys))
    assert get_access_status(caller, chat) == 200
    assert callers_keys == {"Bearer sk-rotated"}
    assert owners_keys == ({"Bearer sk-first-key"} if "own" in owners_client else set())


def test_accessing_an_owned_object_resolves_the_keys_account(client_factory, backend):
    with fail_account_requests(backend):
        chat = Chat(client_factory("sk-first-key"))
    clear_process_caches()
    chat.add_message("Still here")
    assert get_access_status(client_factory("sk-rotated"), chat) == 200


def test_an_adopted_thread_is_owned_by_its_first_caller(client_factory):
    first, other_account = (
        client_factory(key, adopt_threads=True).beta.threads for key in ("sk-first-key", "sk-stranger")
    )
    assert [get_status(threads.retrieve, "thread_old") for threads in (first, other_account)] == [200, 404]


def test_a_version_1_thread_gets_the_owner_of_its_assistant_or_stays_unowned(backend, store_url):
    backend.projects = None
    version_1.restore_store(store_url)
    first, other = version_1.create_redirected_client(backend), version_1.create_redirected_client(backend, "other")
    with version_1.freeze_at_recording_time():
        for name, expected in [("open_thread", [200, 403]), ("moved_thread", [200, 200])]:
            assert [
                get_status(client.beta.threads.retrieve, version_1.IDS[name]) for client in (first, other)
            ] == expected


def test_the_store_contains_no_key_and_no_project(client_factory, store_url):
    assert get_access_status(client_factory("sk-rotated"), Chat(client_factory("sk-first-key"))) == 200
    rows = execute_sql(store_url, "select * from shim_accounts")
    assert len(rows) == 2 and "sk-" not in str(rows) and "proj" not in str(rows)


@pytest.mark.slow
@pytest.mark.parametrize(("key", "restored"), [("sk-rotated", ["Hello?", "Hi."]), ("sk-stranger", [])])
def test_a_restore_adds_nothing_to_a_thread_that_another_account_has_adopted(
    client_factory, monkeypatch, key, restored
):
    chat = Chat(client_factory("sk-first-key"))
    chat.run_and_wait()
    assert run_shim_command("export", "backup.jsonl")[0] == 0
    monkeypatch.setenv("SHIM_STORE", "sqlite:///second.db")
    adopter = Chat(client_factory(key, adopt_threads=True), question=None)
    adopter.id = chat.id
    adopter.add_message("Mine")
    adopter.run_and_wait()
    exit_status, output = run_shim_command("import", "backup.jsonl")
    assert (exit_status, "another account" in output) == (0, not restored)
    assert adopter.get_transcript() == [*restored, "Mine", "Hi."]
    monkeypatch.setenv("SHIM_TRUST_ALL_KEYS", "true")
    assert run_shim_command("import", "backup.jsonl")[0] == 0
    assert adopter.get_transcript() == ["Hello?", "Hi.", "Mine", "Hi."]
