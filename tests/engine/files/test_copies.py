"""The store's copies of a backend's files and vector stores, before and after that backend loses the originals."""

import io
import json
import re
import time
from pathlib import Path

import openai
import pytest
import time_machine
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError

import shim
from shim.app.application import App
from shim.engine.files import indexing
from shim.engine.files.providers import create_inline_vector_stores
from shim.legacy.files import back_up_generated_files, back_up_inline_vector_stores
from shim.model.errors import StoreError
from shim.model.objects import Assistant, File, Message
from shim.store import backups
from shim.testing import Call, HttpError
from tests.support.app import Chat
from tests.support.commands import run_shim_command
from tests.support.file_copies import open_copier
from tests.support.foundry import build_agents_client, wait_for_agent_run
from tests.support.gateway import BACKEND_KEY, create_openai_client, serve_in_thread
from tests.support.hosted import PNG
from tests.support.legacy_service import LegacyService
from tests.support.rollout import end_rollout, set_flag
from tests.support.sandbox import sandbox_setting  # noqa: F401
from tests.support.settings import write_settings
from tests.support.stores import get_vector_stores_resource, search_filenames, upload_file
from tests.support.tools import FILE_SEARCH_TOOLS, build_search_resources

CODE_TOOLS = [{"type": "code_interpreter"}]
POLICY = b"Refunds take 14 days."


@pytest.fixture
def project(backend):
    project = LegacyService(backend, "foundry")
    project.storage.serve_as_openai(backend)

    def respond(body):
        """Searches once, and quotes the result. Rejects an unknown id in a tool or an image, as a backend does."""
        images = [part for item in body["input"] if isinstance(item.get("content"), list) for part in item["content"]]
        named = json.dumps([[tool for tool in body.get("tools", []) if tool["type"] != "function"], images])
        for id in re.findall(r'"((?:assistant-|vs_)\w+)"', named):
            if id not in project.files and id not in project.storage.vector_stores:
                return HttpError(404, f"{id} was not found.")
        if body["input"][-1]["type"] == "function_call_output":
            return body["input"][-1]["output"]  # It has the label that cites each passage.
        has_search_function = any(tool.get("name") == "file_search" for tool in body.get("tools", []))
        return Call("file_search", {"query": "refunds"}) if has_search_function else "Hosted."

    backend.default = respond
    return project


@pytest.fixture
def storage(project):
    return project.storage


@pytest.fixture
def copier(backend, store_url):
    with open_copier(backend, store_url) as copier:
        yield copier


@pytest.fixture
def copied_ids(storage, copier):
    """The ids of a copied file, and of a copied vector store that contains it."""
    file_id = storage.add_file(POLICY, "policy.txt")
    id = storage.add_vector_store(file_id, name="Policies")
    copier.copy_file(file_id)
    copier.copy_vector_store(id)
    return file_id, id


def get_ids(objects):
    return [item.id for item in objects]


def get_last_body(backend):
    return [request.body for request in backend.requests if request.path.endswith("/responses")][-1]


def ask(chat, **options):
    """Returns the text of a completed run's message, and the ids of the files that it cites."""
    chat.add_message("How long do refunds take?", **options)
    run = chat.run_and_wait()
    assert (run.status, run.last_error) == ("completed", None)
    text = chat.client.beta.threads.messages.list(chat.id).data[0].content[0].text
    return text.value, [annotation.file_citation.file_id for annotation in text.annotations]


def add_earlier_message(chat, content="Read this.", **options):
    chat.client.beta.threads.messages.create(chat.id, role="user", content=content, **options)
    chat.client.beta.threads.messages.create(chat.id, role="assistant", content="Done.")


def build_attachments(file_id, tools=FILE_SEARCH_TOOLS):
    return {"attachments": [{"file_id": file_id, "tools": tools}]}


def test_search_is_hosted_until_the_backend_loses_the_vector_store(client, storage, copier, copied_ids):
    file_id, id = copied_ids
    chat = Chat(client, None, tools=FILE_SEARCH_TOOLS, tool_resources=build_search_resources(id))
    assert (ask(chat), copier.get_statuses(id)) == (("Hosted.", []), {file_id: "in_progress"})
    storage.clear()
    text, cited_ids = ask(chat)
    assert ("14 days" in text, cited_ids) == (True, [file_id])


def test_parsed_text_is_searched_but_not_served(sync_client, backend, storage, copier):
    file_id, withheld_id = storage.add_file(b"\xff" + POLICY, "policy.pdf"), storage.add_file(b"Secret.")
    id, storage.allows_upload_download = storage.add_vector_store(file_id, withheld_id), False
    copier.copy_file(file_id, id)
    copier.copy_vector_store(id)
    storage.clear()

    chat = Chat(sync_client, None, tools=FILE_SEARCH_TOOLS, tool_resources=build_search_resources(id))
    assert ask(chat)[1] == [file_id]
    assert f"cannot read these files or vector stores: {withheld_id}." in json.dumps(get_last_body(backend))
    assert sync_client.files.retrieve(file_id).bytes == len(POLICY) + 1
    with pytest.raises(openai.BadRequestError, match="only its parsed text"):
        sync_client.files.content(file_id)


@pytest.mark.parametrize("allows_download", [True, False])
def test_copied_vector_store_accepts_a_new_upload(client, storage, copied_ids, allows_download):
    (file_id, id), vector_stores = copied_ids, get_vector_stores_resource(client)
    storage.clear()
    storage.allows_upload_download = allows_download
    new_id = upload_file(client).id

    vector_stores.files.create(vector_store_id=id, file_id=new_id)

    assert (search_filenames(client, id, "tacos"), storage.vector_stores) == (["menu.txt"], {})
    assert get_ids(vector_stores.files.list(id)) == [new_id, file_id]
    assert get_ids(client.files.list()) == [new_id, file_id]


def test_new_vector_store_of_a_copied_file_is_local(sync_client, storage, copied_ids):
    storage.clear()
    id = get_vector_stores_resource(sync_client).create(file_ids=[copied_ids[0]]).id
    chat = Chat(sync_client, None)
    chat.assistant = sync_client.beta.assistants.create(
        model="m",
        tools=FILE_SEARCH_TOOLS,
        tool_resources={"file_search": {"vector_stores": [{"file_ids": [copied_ids[0]]}]}},
    )
    assert id.startswith("vs_shim")
    assert indexing.wait_for_indexing(20) and ask(chat)[1] == [copied_ids[0]]


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_list_has_each_id_once_on_every_page_size(sync_client, storage, copier, order):
    ids = [storage.add_vector_store() for _ in range(5)]
    for id in ids[:4]:
        copier.copy_vector_store(id)
    del storage.vector_stores[ids[0]], storage.vector_stores[ids[1]]
    for limit in (1, 2, 20):
        listed_ids = get_ids(get_vector_stores_resource(sync_client).list(limit=limit, order=order))
        assert listed_ids == ids[:: 1 if order == "asc" else -1]


def test_missing_file_of_a_live_vector_store_does_not_come_from_the_copy(sync_client, storage, copied_ids):
    file_id, id = copied_ids
    storage.file_ids_by_vector_store[id] = []
    with pytest.raises(openai.NotFoundError):
        get_vector_stores_resource(sync_client).files.retrieve(file_id, vector_store_id=id)


@pytest.mark.parametrize("percent", [0, 100, None])
def test_deletion_reaches_the_service_and_the_store(sync_agents, storage, copier, copied_ids, percent):
    file_id, id = copied_ids
    if percent is not None:
        set_flag(percent)

    sync_agents.vector_store_files.delete(id, file_id)
    assert (storage.file_ids_by_vector_store[id], copier.get_statuses(id)) == ([], {})
    sync_agents.vector_stores.delete(id)
    sync_agents.files.delete(file_id)

    assert storage.contents == storage.vector_stores == {}
    assert sync_agents.files.list().data == list(sync_agents.vector_stores.list()) == []
    for get_object, deleted_id in ((sync_agents.files.get, file_id), (sync_agents.vector_stores.get, id)):
        with pytest.raises(ResourceNotFoundError):
            get_object(deleted_id)


def test_outage_serves_reads_and_confirms_no_deletion(backend, installed_shim, project, copier, copied_ids):
    agents, file_id = build_agents_client(backend, retry_total=0), copied_ids[0]
    set_flag(0)
    project.outage = HttpError(503)
    with pytest.raises(HttpResponseError):
        agents.files.delete(file_id)
    assert b"".join(agents.files.get_content(file_id)) == POLICY


def test_deleted_copy_is_detached_from_its_assistant(sync_client, storage, copied_ids):
    chat = Chat(sync_client, None, tools=FILE_SEARCH_TOOLS, tool_resources=build_search_resources(copied_ids[1]))
    storage.clear()
    get_vector_stores_resource(sync_client).delete(copied_ids[1])
    assert ask(chat) == ("Hosted.", [])


def test_rollout_backs_up_foundry_uploads_for_their_project_only(agents, backend, project, storage):
    set_flag(0)
    storage.allows_upload_download = storage.offers_parsed_text = False
    first_id, second_id = (
        agents.files.upload(file=(name, io.BytesIO(content)), purpose="assistants").id
        for name, content in (("policy.txt", POLICY), ("menu.txt", b"Tacos."))
    )
    id = agents.vector_stores.create(file_ids=[second_id], name="Policies").id
    agents.vector_store_files.create(id, file_id=first_id)
    project.shut_down()
    end_rollout()

    assert b"".join(agents.files.get_content(first_id)) == POLICY
    assert (agents.vector_stores.get(id).name, get_ids(agents.files.list().data)) == ("Policies", [second_id, first_id])
    agent = agents.create_agent(
        {"model": "m", "tools": FILE_SEARCH_TOOLS, "tool_resources": build_search_resources(id)}
    )
    thread_id = agents.threads.create(messages=[{"role": "user", "content": "Refunds?"}]).id
    assert (
        wait_for_agent_run(agents, thread_id, agents.runs.create(thread_id, agent_id=agent.id).id).status == "completed"
    )
    assert "14 days" in get_last_body(backend)["input"][-1]["output"]

    other = build_agents_client(backend, "other")
    for call, object_id in ((other.files.get, first_id), (other.files.delete, first_id), (other.vector_stores.get, id)):
        with pytest.raises(HttpResponseError) as error:
            call(object_id)
        assert error.value.status_code in (403, 404)
    assert agents.files.get(first_id).filename == "policy.txt"


class UnseekableFile(io.BytesIO):
    """Reports its length, which the scripted backend needs, but cannot be rewound."""

    def seek(self, offset, whence=io.SEEK_SET):
        return len(self.getvalue()) if whence == io.SEEK_END else self.tell()


def test_rollout_backs_up_an_upload_that_cannot_be_read_twice(client, storage):
    set_flag(0)
    content = POLICY * 100_000
    id = client.files.create(file=("policy.txt", UnseekableFile(content)), purpose="assistants").id
    assert storage.contents[id] == content
    storage.clear()
    assert client.files.content(id).content == content


def test_store_failure_does_not_fail_an_upload(sync_client, storage, monkeypatch, caplog):
    def raise_store_error(*arguments, **options):
        raise StoreError("The disk is full.")

    set_flag(0)
    monkeypatch.setattr(backups, "save_file", raise_store_error)
    assert upload_file(sync_client).id in storage.contents
    assert "could not be backed up (StoreError)" in caplog.text


def test_gateway_backs_up_uploads_during_a_rollout(backend, storage):
    legacy_backend = f'[backends.old]\napi = "assistants"\nurl = "{backend.url}"\n'
    write_settings(f'{legacy_backend}[rollout]\nfrom = "old"\npercent = 0\n')
    with serve_in_thread(backend_url=backend.url, backend_key=BACKEND_KEY) as origin:
        client = create_openai_client(origin)
        file_id = upload_file(client).id
        id = get_vector_stores_resource(client).create(file_ids=[file_id]).id
        assert get_ids(client.files.list()) == [file_id] == list(storage.contents)
        storage.clear()
        assert (search_filenames(client, id, "tacos"), get_ids(client.files.list())) == (["menu.txt"], [file_id])


def test_gateway_serves_a_copy_to_its_tenant_only(backend, storage, copier, monkeypatch):
    keys = {name: f"key-of-tenant-{name}-0123456789" for name in "ab"}
    for name, key in keys.items():
        monkeypatch.setenv(f"KEY_{name}", key)
    tenants = {name: {"key_envs": [f"KEY_{name}"]} for name in keys}
    file_id, copier.tenant = storage.add_file(POLICY), "a"
    copier.copy_file(file_id)
    with serve_in_thread(backend_url=backend.url, backend_key=BACKEND_KEY, gateway={"tenants": tenants}) as origin:
        owner, other = (create_openai_client(origin, key) for key in keys.values())
        for _ in ("from the backend", "from the store"):
            assert (owner.files.content(file_id).content, get_ids(owner.files.list())) == (POLICY, [file_id])
            assert get_ids(other.files.list()) == []
            with pytest.raises(openai.NotFoundError):
                other.files.delete(file_id)
            storage.clear()
        assert owner.files.delete(file_id).deleted and get_ids(owner.files.list()) == []


def test_copied_image_is_sent_inline(sync_client, backend, storage, copier):
    id = storage.add_file(PNG, "receipt.png", "vision")
    copier.copy_file(id)
    storage.clear()
    chat = Chat(sync_client, None)
    add_earlier_message(chat, [{"type": "image_file", "image_file": {"file_id": id}}])
    ask(chat)
    assert get_last_body(backend)["input"][0]["content"][0]["image_url"].startswith("data:image/png;base64,")


def test_copied_code_file_is_uploaded_to_the_container(client, backend, storage, copied_ids):
    uploads = []
    backend.on(
        "POST", "/v1/containers", lambda request: HttpError(404) if request.body["file_ids"] else {"id": "cntr_1"}
    )
    backend.on("POST", "/v1/containers/cntr_1/files", lambda request: uploads.append(request.content) or {"id": "c"})
    chat, missing_id = Chat(client, None, tools=CODE_TOOLS), storage.add_file(b"1,2")
    for id in (copied_ids[0], missing_id):
        add_earlier_message(chat, **build_attachments(id, CODE_TOOLS))
    storage.clear()

    ask(chat)
    ask(chat)

    (form,) = uploads
    assert b'filename="policy.txt"' in form and POLICY in form
    assert get_last_body(backend)["tools"][0]["container"] == "cntr_1"
    assert "1 file(s) or vector store(s) of this conversation are unavailable" in json.dumps(get_last_body(backend))


def test_missing_code_file_of_a_thread_does_not_block_it(sync_client, backend, project):
    chat = Chat(sync_client, None, tools=CODE_TOOLS)
    backend.on("POST", "/v1/containers", lambda request: HttpError(404))
    sync_client.beta.threads.update(chat.id, tool_resources={"code_interpreter": {"file_ids": ["assistant-gone"]}})
    ask(chat)
    assert "are unavailable" in json.dumps(get_last_body(backend))


@pytest.mark.parametrize("is_vector_store_copied", [False, True])
@pytest.mark.parametrize("is_file_copied", [False, True])
@pytest.mark.parametrize("was_indexed", [False, True])
def test_lost_attachment_is_searched_or_reported_in_every_run(
    sync_client, backend, storage, copier, is_vector_store_copied, is_file_copied, was_indexed
):
    file_id, id = storage.add_file(POLICY), storage.add_vector_store()
    if is_vector_store_copied:  # Before the file is attached.
        copier.copy_vector_store(id)
    if is_file_copied:
        copier.copy_file(file_id)
    chat = Chat(sync_client, None, tools=FILE_SEARCH_TOOLS)
    sync_client.beta.threads.update(chat.id, tool_resources=build_search_resources(id))
    add_earlier_message(chat, **build_attachments(file_id))
    if was_indexed:
        ask(chat)
    storage.clear()

    for _ in range(2):
        assert ask(chat)[1] == [file_id] * is_file_copied
        assert is_file_copied or "Say so if one is needed." in json.dumps(get_last_body(backend))


def test_attachment_that_outlasts_its_vector_store_is_indexed_again(sync_client, storage, copier):
    file_id, id = storage.add_file(POLICY), storage.add_vector_store()
    copier.copy_vector_store(id)
    chat = Chat(sync_client, None, tools=FILE_SEARCH_TOOLS)
    sync_client.beta.threads.update(chat.id, tool_resources=build_search_resources(id))
    add_earlier_message(chat, **build_attachments(file_id))
    ask(chat)
    storage.vector_stores.clear()
    for _ in range(2):
        ask(chat)
        assert [storage.file_ids_by_vector_store[id] for id in storage.vector_stores] == [[file_id]]


def test_assistant_vector_store_without_a_copy_fails_by_name(sync_client, project):
    chat = Chat(sync_client, tools=FILE_SEARCH_TOOLS)
    options = {"model": "m", "tools": FILE_SEARCH_TOOLS, "tool_resources": build_search_resources("vs_gone")}
    chat.client = shim.OpenAI(
        base_url=sync_client.base_url, api_key=sync_client.api_key, assistants={"asst_a": options}
    )
    chat.assistant = chat.client.beta.assistants.retrieve("asst_a")
    assert "vs_gone was not found" in chat.run_and_wait().last_error.message


@pytest.fixture
def call_context(backend, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-first-key")
    return App().create_operator_context()


def test_vector_store_that_an_assistant_names_is_backed_up(sync_client, storage, call_context):
    id = storage.add_vector_store(storage.add_file(POLICY))
    assistants = [
        Assistant(id="asst", created_at=0, model="m", tool_resources=build_search_resources(named_id))
        for named_id in ("vs_gone", id)
    ]
    for assistant in assistants:
        created = {"tool_resources": assistant.tool_resources}
        back_up_inline_vector_stores(call_context, "default", b'{"vector_stores": []}', created)
    storage.clear()
    assert search_filenames(sync_client, id, "refunds") == ["notes.txt"]


def test_expired_local_vector_store_does_not_block_its_thread(backend, project):
    client = shim.OpenAI(base_url=backend.url, api_key="k", profile={"hosted_tools": []})
    chat = Chat(client, None, tools=FILE_SEARCH_TOOLS)
    id = get_vector_stores_resource(client).create(expires_after={"anchor": "last_active_at", "days": 1}).id
    client.beta.threads.update(chat.id, tool_resources=build_search_resources(id))
    with time_machine.travel(time.time() + 2 * 86_400):
        ask(chat)
    assert f"cannot read these files or vector stores: {id}." in json.dumps(get_last_body(backend))


def test_generated_file_is_backed_up_and_deleted_with_its_thread(sync_client, storage, copier, call_context):
    thread_id, id = sync_client.beta.threads.create().id, storage.add_file(PNG, "chart.png", "assistants_output")
    content = [{"type": "image_file", "image_file": {"file_id": file_id}} for file_id in ("assistant-gone", id)]
    message = Message(id="msg", thread_id=thread_id, created_at=0, role="assistant", content=content)

    back_up_generated_files(call_context, "default", thread_id, [message])

    storage.clear()
    assert sync_client.files.content(id).content == PNG
    sync_client.beta.threads.delete(thread_id)
    with copier.begin_write() as repository:
        assert not repository.find(File, id)


def test_copies_survive_an_export(sync_client, backend, storage, copier, monkeypatch):
    file_id, storage.allows_upload_download = storage.add_file(POLICY, "policy.pdf"), False
    id = storage.add_vector_store(file_id)
    copier.copy_file(file_id, id)
    copier.copy_vector_store(id)
    storage.clear()
    assert run_shim_command("export", "backup.jsonl")[0] == 0
    monkeypatch.setenv("SHIM_STORE", f"sqlite:///{Path('restored.db').resolve()}")
    assert run_shim_command("import", "backup.jsonl")[0] == 0

    client = shim.OpenAI(base_url=backend.url, api_key="sk-first-key")
    assert search_filenames(client, id, "refunds") == ["policy.pdf"]
    with pytest.raises(openai.BadRequestError):
        client.files.content(file_id)


def test_erase_removes_the_copy_of_an_attachment(sync_client, backend, storage, copier, copied_ids, monkeypatch):
    file_id, id = copied_ids
    chat = Chat(sync_client, None)
    sync_client.beta.threads.update(chat.id, tool_resources=build_search_resources(id))
    add_earlier_message(chat, **build_attachments(file_id))
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", sync_client.api_key)

    assert run_shim_command("erase", chat.id, "--yes")[0] == 0

    with copier.begin_write() as repository:
        assert backups.get_file_state(repository, file_id) == "deleted"
    assert (copier.get_statuses(id), storage.contents) == ({}, {})


@pytest.mark.slow
def test_copied_code_file_is_in_the_sandbox(create_client, backend, storage, copied_ids, sandbox_setting):  # noqa: F811
    chat = Chat(create_client(sandbox=sandbox_setting), None, tools=CODE_TOOLS)
    storage.clear()
    backend.reply(Call("code_interpreter", {"code": "print(open('/mnt/data/policy.txt').read())"}))
    assert ask(chat, **build_attachments(copied_ids[0], CODE_TOOLS))[0] == POLICY.decode()


def test_inline_vector_store_of_a_local_assistant_is_backed_up(sync_client, storage, copied_ids, call_context):
    set_flag(100)
    resources = {"file_search": {"vector_stores": [{"file_ids": [copied_ids[0]]}]}}
    with create_inline_vector_stores(App().create_operator_context(), resources, for_thread=False) as inlined:
        (id,) = inlined.backend_names
    assert storage.file_ids_by_vector_store[id] == [copied_ids[0]]
    storage.clear()
    assert search_filenames(sync_client, id, "refunds") == ["policy.txt"]


def test_check_accepts_a_copy(storage, copied_ids, call_context):
    resources = f'tool_resources.file_search.vector_store_ids = ["{copied_ids[1]}"]'
    write_settings(f'[assistants.asst_a]\nmodel = "m"\ntools = [{{ type = "file_search" }}]\n{resources}\n')
    storage.clear()
    assert "its copy in shim's store is used" in " ".join(run_shim_command("check")[1].split())


@pytest.mark.parametrize("is_copied_first", [True, False])
@pytest.mark.parametrize("is_inline", [False, True])
def test_copied_vector_store_excludes_a_file_of_another_account(backend, storage, copier, is_copied_first, is_inline):
    """The backend accepts a vector store that names the file, and would fail that file later."""
    set_flag(100 if is_inline else 0)
    client = shim.OpenAI(base_url=backend.url, api_key="sk-second-key")
    file_id, copier.owner = storage.add_file(POLICY), "another-key"
    storage.fields[file_id]["created_at"] = int(time.time())
    file_ids = [upload_file(client).id, file_id]
    backend.on("GET", f"/v1/files/{file_id}", lambda request: HttpError(404))
    if is_copied_first:
        copier.copy_file(file_id)

    if is_inline:
        resources = {"file_search": {"vector_stores": [{"file_ids": file_ids}]}}
        client.beta.assistants.create(model="m", tools=FILE_SEARCH_TOOLS, tool_resources=resources)
    else:
        get_vector_stores_resource(client).create(file_ids=file_ids)
    (id,) = storage.vector_stores
    copier.copy_file(file_id)
    storage.clear()

    assert search_filenames(client, id, "refunds tacos") == ["menu.txt"]


def create_redirected_client(backend, **options):
    """Returns a client whose runs go to `backend`, and whose host is the path /client of the same server."""
    url = backend.url.replace("/v1", "/client")
    return shim.OpenAI(base_url=url, api_key="k", backend_url=backend.url, max_retries=0, **options)


def test_deletion_that_the_client_host_forbids_retains_the_copy(backend, storage, copier, copied_ids):
    file_id = copied_ids[0]
    storage.clear()
    backend.on("GET", f"/client/files/{file_id}", lambda request: {"id": file_id})
    backend.on("DELETE", f"/client/files/{file_id}", lambda request: HttpError(403))
    with pytest.raises(openai.APIStatusError):
        create_redirected_client(backend).files.delete(file_id)
    assert copier.read_file(file_id) == (False, POLICY)


def test_copy_is_served_if_the_only_host_rejects_a_dummy_key(backend, copied_ids):
    file_id, id = copied_ids
    for method in ("GET", "POST", "DELETE"):
        backend.on(method, "/client/.*", lambda request: HttpError(401))
    client = create_redirected_client(backend, profile={"hosted_tools": []})
    assert (client.files.content(file_id).content, search_filenames(client, id, "refunds")) == (POLICY, ["policy.txt"])
    assert client.files.delete(file_id).deleted


def test_copy_is_served_if_the_backend_rejects_the_format_of_its_id(sync_client, backend, storage, copied_ids):
    file_id = copied_ids[0]
    backend.on("GET", f"/v1/files/{file_id}(?:/content)?", lambda request: HttpError(400, "Invalid 'file_id'."))
    assert sync_client.files.content(file_id).content == POLICY


def test_searchable_attachment_is_not_reported_as_unavailable(sync_client, backend, storage, copier):
    file_id, storage.allows_upload_download = storage.add_file(POLICY), False
    copier.copy_file(file_id, storage.add_vector_store(file_id))
    backend.on("POST", "/v1/containers", lambda request: HttpError(404))
    chat = Chat(sync_client, None, tools=FILE_SEARCH_TOOLS + CODE_TOOLS)
    add_earlier_message(chat, **build_attachments(file_id, FILE_SEARCH_TOOLS + CODE_TOOLS))
    storage.clear()
    assert ask(chat)[1] == [file_id]
    body = json.dumps(get_last_body(backend))
    assert ("are unavailable" in body, "The code interpreter cannot read 1 file(s)" in body) == (False, True)


def test_erase_does_not_block_the_rescue_of_a_file_that_the_service_retains(
    sync_client, backend, storage, copier, monkeypatch
):
    file_id = storage.add_file(POLICY)
    id = storage.add_vector_store(file_id)  # It has not been rescued, so the store does not know that it uses the file.
    copier.copy_file(file_id)
    chat = Chat(sync_client, None)
    add_earlier_message(chat, **build_attachments(file_id))
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", sync_client.api_key)
    set_flag(100)

    run_shim_command("erase", chat.id, "--yes")

    assert copier.copy_file(file_id) == "added"
    copier.copy_vector_store(id)
    assert copier.get_statuses(id) == {file_id: "in_progress"}
