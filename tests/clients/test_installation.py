"""`shim.install()` and Azure."""

import itertools

import openai
import pytest
from openai import Client

import shim
from tests.support.app import Chat
from tests.support.blocking import BlockingProxy


@pytest.fixture(autouse=True)
def uninstall_cleanup():
    yield
    shim.uninstall()


def test_install_patches_every_client_and_uninstall_reverts_it(create_client, backend, monkeypatch):
    backend.default = lambda request: "Hi."
    classes = {cls: dict(vars(cls)) for cls in (openai.OpenAI, openai.AsyncOpenAI)}
    existing_client = create_client(openai)
    for name, value in {"base_url": f"{backend.url}/", "api_key": "k", "http_client": None, "_client": None}.items():
        monkeypatch.setattr(openai, name, value)
    shim.install()
    shim.install()

    class Subclass(openai.OpenAI):
        pass

    options = {"base_url": backend.url, "api_key": "k"}
    clients = [
        existing_client,
        create_client(openai).with_options(timeout=9),
        Client(**options),
        Subclass(**options),
        openai,
        create_client(),
    ]
    assert [Chat(client).run_and_wait().status for client in clients] == ["completed"] * 6
    assert len(backend.requests) == 6

    shim.uninstall()
    assert {cls: dict(vars(cls)) for cls in classes} == classes
    with pytest.raises(openai.NotFoundError, match="Invalid URL"):
        existing_client.beta.threads.create()


def test_client_settings_override_installed_settings(create_client):
    shim.install(tenant="installed")
    shim.install()
    thread = create_client(openai).beta.threads.create()
    assert create_client(tenant="installed").beta.threads.retrieve(thread.id).id == thread.id
    with pytest.raises(openai.NotFoundError):
        create_client(tenant="own").beta.threads.retrieve(thread.id)


def test_vector_store_requests_are_forwarded_in_every_sdk_version(sync_client, backend):
    backend.on("POST", "/v1/vector_stores", lambda request: {"id": "vs_1"})
    vector_stores = getattr(sync_client, "vector_stores", None) or sync_client.beta.vector_stores
    assert vector_stores.create(name="Mine").id == "vs_1"


@pytest.mark.parametrize("deployment", [None, "my-deployment"])
@pytest.mark.parametrize("auth_method", ["key", "entra"])
@pytest.mark.parametrize("kind", ["AzureOpenAI", "AsyncAzureOpenAI", "installed"])
def test_azure_clients_use_the_v1_responses_path_with_their_credentials(backend, loop, kind, auth_method, deployment):
    tokens = (f"token-{number}" for number in itertools.count())
    credentials = (
        {"api_key": "azure-key"} if auth_method == "key" else {"azure_ad_token_provider": lambda: next(tokens)}
    )
    if kind == "installed":
        shim.install()
    cls = openai.AzureOpenAI if kind == "installed" else getattr(shim, kind)
    endpoint = backend.url.removesuffix("/v1")
    client = cls(azure_endpoint=endpoint, azure_deployment=deployment, api_version="2024-05-01-preview", **credentials)
    client = client.with_options(timeout=9)
    chat = Chat(BlockingProxy(client, loop) if kind.startswith("Async") else client)
    backend.reply("Hi.")
    assert chat.run_and_wait().status == "completed"
    (request,) = backend.requests
    assert request.path == "/openai/v1/responses"
    assert (
        request.headers["api-key"] == "azure-key"
        if auth_method == "key"
        else "Bearer token-" in request.headers["authorization"]
    )
    assert [assistant.id for assistant in chat.client.beta.assistants.list()] == [chat.assistant.id]
