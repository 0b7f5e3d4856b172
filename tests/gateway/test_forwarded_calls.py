"""The URLs of the requests that the gateway forwards, and redaction of their responses."""

import openai
import pytest

from shim.testing import HttpError
from tests.support.gateway import BACKEND_KEY, create_openai_client


@pytest.mark.parametrize(
    ("base", "path"),
    [
        ("/openai/v1", "/openai/deployments/d/chat/completions?api-version=2024-10-21&trace=1"),
        ("/v1", "/v1/chat/completions?trace=1"),
    ],
)
def test_an_azure_clients_deployment_and_version_go_only_to_azure(serve, backend, monkeypatch, base, path):
    monkeypatch.setenv("SHIM_BACKEND_URL", backend.url.removesuffix("/v1") + base)
    backend.on("POST", ".*/chat/completions", lambda request: {"id": "chat_1"})
    client = openai.AzureOpenAI(azure_endpoint=serve(), api_key=BACKEND_KEY, api_version="2024-10-21", max_retries=0)
    assert client.chat.completions.create(model="d", messages=[], extra_query={"trace": "1"}).id == "chat_1"
    assert [request.path for request in backend.requests] == [path]


def test_backend_key_is_redacted_from_a_file_list_error(serve, backend, monkeypatch):
    monkeypatch.setenv("KEY_A", "secret-a")
    monkeypatch.setenv("KEY_B", "secret-b")
    backend.on("GET", "/v1/files", lambda request: HttpError(401, f"Incorrect API key provided: {BACKEND_KEY}."))
    origin = serve({"tenants": {"a": {"key_envs": "KEY_A"}, "b": {"key_envs": "KEY_B"}}})
    with pytest.raises(openai.APIStatusError, match=r"Incorrect API key provided: \[redacted\]") as raised:
        create_openai_client(origin, "secret-a").files.list()
    assert BACKEND_KEY not in raised.value.response.text
