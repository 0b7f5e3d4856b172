"""Detection of a backend's kind and capabilities."""

import dataclasses
from typing import get_args

import openai
import pytest

import shim
from shim.backends import profiles
from shim.settings.schema import BackendKind, ProfileSettings
from shim.testing import Backend, HttpError, Reasoning
from tests.support.app import Chat, get_input_texts
from tests.support.commands import run_shim_command
from tests.support.kinds import MODELS, emulate_server
from tests.support.probes import list_probes
from tests.support.threads import fill_thread, get_message_numbers
from tests.support.timeouts import set_timeouts

CODE_ASSISTANT = {"model": "smol", "tools": [{"type": "code_interpreter"}]}
SEARCH_ASSISTANT = {
    "model": "smol",
    "tools": [{"type": "file_search"}],
    "tool_resources": {"file_search": {"vector_store_ids": ["vs_1"]}},
}
LOCAL_ROUTE = {"model": "openai/smol", "api_base": "http://127.0.0.1:9/v1"}


def get_paths(requests):
    return [request.path for request in requests]


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://api.openai.com/v1", "OpenAI"),
        ("https://eu.api.openai.com/v1", "OpenAI"),
        ("https://one.openai.azure.com/openai/v1", "Azure OpenAI"),
        ("https://one.services.ai.azure.com/api/projects/p/openai/v1", "Azure AI Foundry"),
        ("http://127.0.0.1:9/api/projects/p/openai/v1", "Azure AI Foundry"),
        ("https://dashscope-intl.aliyuncs.com/compatible-mode/v1", "Model Studio"),
        ("https://api.x.ai/v1", "xAI"),
        ("https://api.openai.com.example.com/v1", None),
        ("https://api.groq.com/openai/v1", None),
    ],
)
def test_hosted_service_is_detected_by_url(url, name):
    assert getattr(profiles.find_profile_by_url(url), "name", None) == name


def test_profile_setting_has_every_kind_and_only_profile_fields():
    assert set(get_args(BackendKind)) == set(profiles.KINDS)
    assert set(ProfileSettings.model_fields) - {field.name for field in dataclasses.fields(profiles.Profile)} == {
        "kind"
    }


@pytest.mark.parametrize("kind", MODELS)
def test_each_kind_is_detected_from_its_model_list(backend, monkeypatch, kind):
    emulate_server(backend, kind)
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    assert f"It is {profiles.KINDS[kind].name}." in " ".join(run_shim_command("check")[1].split())
    assert {request.method for request in backend.probes} == {"GET"}


def test_ollama_is_detected_without_library_models(sync_client, backend):
    emulate_server(backend, "ollama")
    backend.on("GET", "/v1/models", lambda request: {"data": [{"id": "team/smol:latest", "owned_by": "team"}]})
    assert "The backend is Ollama" in Chat(sync_client, **CODE_ASSISTANT).run_and_wait().last_error.message


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm", "ollama"])
def test_context_size_is_detected_once_before_the_first_request(client, backend, kind):
    emulate_server(backend, kind)
    backend.default = lambda request: "Fine."
    chat = Chat(client, model="smol")
    fill_thread(chat, 200)
    assert chat.run_and_wait().status == "completed"
    probe_count = len(backend.probes)
    assert chat.run_and_wait().status == "completed"
    assert len(backend.probes) == probe_count and len(backend.requests) == 2
    assert 30 < len(get_message_numbers(backend.requests[0])) < 55


def test_detection_repeats_after_the_cache_expires(sync_chat, backend, monkeypatch):
    set_timeouts(monkeypatch, backend_detection_ttl=0)
    backend.default = lambda request: "Fine."
    fill_thread(sync_chat, 200)
    sync_chat.run_and_wait()
    emulate_server(backend, "vllm")
    sync_chat.run_and_wait()
    assert [len(get_message_numbers(request)) == 200 for request in backend.requests] == [True, False]


@pytest.mark.parametrize("status", [500, 503])
def test_transient_error_during_detection_is_retried(sync_client, backend, status):
    def fail_once(response):
        responses = iter([HttpError(status, headers={"retry-after-ms": "1"})])
        return lambda request: next(responses, response)

    backend.on("GET", "/v1/models", fail_once({"data": [MODELS["ogx"]]}))
    backend.on("GET", "/v1/vector_stores", fail_once({"data": []}))
    backend.reply("{}")
    assert (
        Chat(sync_client, **SEARCH_ASSISTANT).run_and_wait(response_format={"type": "json_object"}).status
        == "completed"
    )
    assert backend.requests[-1].body["text"]["format"]["type"] == "json_schema"


def test_detection_with_a_rejected_key_does_not_affect_other_keys(create_client, backend):
    def list_models(request):
        return HttpError(401) if "bad" in request.headers["authorization"] else {"data": [MODELS["vllm"]]}

    backend.on("GET", "/v1/models", list_models)
    backend.reply(HttpError(401))
    Chat(create_client(api_key="sk-bad-key"), model="smol").run_and_wait()
    assert "The backend is vLLM" in Chat(create_client(), **CODE_ASSISTANT).run_and_wait().last_error.message


@pytest.mark.parametrize(
    "response", [{"data": "none"}, {"data": [1, {"id": 2, "created": []}]}, b"<html>", HttpError(500)]
)
def test_malformed_model_list_does_not_fail_the_run(sync_chat, backend, response):
    backend.on("GET", "/v1/models", lambda request: response)
    sync_chat.assert_usable(backend)


def test_a_response_hook_that_raises_for_errors_never_sees_a_probe(backend):
    http = openai.DefaultHttpxClient(event_hooks={"response": [lambda response: response.raise_for_status()]})
    Chat(shim.OpenAI(base_url=backend.url, api_key="k", http_client=http)).assert_usable(backend)


class TestHostedTools:
    @pytest.mark.parametrize("assistant", [CODE_ASSISTANT, SEARCH_ASSISTANT])
    def test_unknown_server_is_probed_for_the_tool(self, create_client, backend, assistant):
        backend.reply("Fine.")
        assert Chat(create_client(), **assistant).run_and_wait().status == "completed"
        with Backend(lambda request: "I pretend.", hosted=False) as toolless_backend:
            run = Chat(create_client(base_url=toolless_backend.url), **assistant).run_and_wait()
        assert (
            f"has no '{assistant['tools'][0]['type']}' tool" in run.last_error.message and not toolless_backend.requests
        )

    def test_each_tool_is_probed_separately(self, sync_client, backend):
        emulate_server(backend, "ogx")
        backend.on("GET", "/v1/containers", lambda request: HttpError(404))
        backend.reply("Fine.")
        assert [
            Chat(sync_client, **assistant).run_and_wait().status for assistant in (SEARCH_ASSISTANT, CODE_ASSISTANT)
        ] == ["completed", "failed"]

    def test_openai_is_detected_behind_a_responses_only_proxy(self, sync_client, backend):
        backend.hosted = False
        rejection = HttpError(404, headers={"openai-project": "proj_1"})
        backend.on("GET", "/v1/responses/resp_none", lambda request: rejection)
        backend.reply("Fine.")
        assert Chat(sync_client, **CODE_ASSISTANT).run_and_wait().status == "completed"

    def test_setting_suggested_by_the_error_enables_the_tool(self, create_client, backend, tmp_path):
        backend.hosted = False
        assistant = {**SEARCH_ASSISTANT, "tools": CODE_ASSISTANT["tools"] + SEARCH_ASSISTANT["tools"]}
        (tmp_path / "shim.toml").write_text(
            Chat(create_client(), **assistant).run_and_wait().last_error.message.rpartition("toml:")[2]
        )
        backend.reply("Fine.")
        assert Chat(create_client(), **assistant).run_and_wait().status == "completed"

    @pytest.mark.parametrize("status", [401, 403, 500, 503])
    def test_an_outage_or_a_bad_key_is_not_a_missing_tool(self, create_client, backend, status):
        backend.on("GET", "/v1/containers", lambda request: HttpError(status))
        chat = Chat(create_client(max_retries=0), **CODE_ASSISTANT)
        assert f"'code_interpreter' tool. The backend returned HTTP {status}" in chat.run_and_wait().last_error.message
        backend.on("GET", "/v1/containers", lambda request: {"data": []})
        chat.assert_usable(backend)

    @pytest.mark.parametrize(
        ("route", "status"),
        [
            ({"model": "openai/gpt-6-luna"}, "completed"),
            ({"model": "gpt-6-luna"}, "completed"),
            ({"model": "azure/mine", "api_base": "https://one.openai.azure.com"}, "completed"),
            ({"model": "openai/gpt-6-luna", "use_chat_completions_api": True}, "failed"),
            ({"model": "anthropic/claude"}, "failed"),
            (LOCAL_ROUTE, "failed"),
        ],
    )
    def test_litellm_tools_depend_on_the_model_route(self, sync_client, backend, route, status):
        emulate_server(backend, "litellm", route)
        backend.default = lambda request: "Fine."
        assert Chat(sync_client, **SEARCH_ASSISTANT).run_and_wait().status == status

    def test_attachments_are_not_sent_to_a_backend_that_cannot_search_them(self, sync_client, backend):
        emulate_server(backend, "vllm")
        chat = Chat(sync_client, tools=SEARCH_ASSISTANT["tools"])
        chat.assert_usable(backend)
        chat.add_message("Read this.", attachments=[{"file_id": "file-1", "tools": SEARCH_ASSISTANT["tools"]}])
        assert "has no 'file_search' tool" in chat.run_and_wait().last_error.message
        assert get_paths(backend.requests) == ["/v1/responses"]


@pytest.mark.parametrize(
    ("kind", "route", "fields"),
    [
        ("openai", None, {"text": "json_object"}),
        ("ollama", None, {"text": "json_schema"}),
        ("llama.cpp", None, {"text": "json_schema", "response_format": True}),
        ("litellm", LOCAL_ROUTE, {"text": "json_schema", "extra_body": True}),
    ],
)
def test_json_mode_uses_the_format_that_each_kind_enforces(sync_client, backend, kind, route, fields):
    emulate_server(backend, kind, route)
    backend.reply("{}")
    Chat(sync_client, model="smol", instructions="Use JSON.", response_format={"type": "json_object"}).run_and_wait()
    body = backend.requests[0].body
    extra_fields = {name: True for name in ("response_format", "extra_body") if name in body}
    assert {"text": body["text"]["format"]["type"], **extra_fields} == fields
    assert {item["role"] for item in body["input"]} == {"user"}


class TestSetting:
    def test_configured_hosted_kind_is_not_probed(self, create_client, backend):
        backend.default = lambda request: [Reasoning(), "Fine."]
        chat = Chat(create_client(profile="foundry"), **SEARCH_ASSISTANT)
        chat.run_and_wait(), chat.run_and_wait()
        assert (list_probes(backend), get_input_texts(backend.requests[1])) == ([], ["Hello?", "Fine."])

    @pytest.mark.parametrize("value", ["xai", " xAI", '{"refused_parameters": "metadata"}'])
    def test_profile_is_read_from_the_environment(self, create_client, backend, monkeypatch, value):
        monkeypatch.setenv("SHIM_PROFILE", value)
        backend.reply("Fine.")
        Chat(create_client()).run_and_wait(metadata={"a": "b"})
        assert "metadata" not in backend.requests[0].body

    def test_configured_field_overrides_the_detected_value(self, create_client, backend):
        emulate_server(backend, "vllm")
        backend.reply("Fine.")
        chat = Chat(create_client(profile={"context_tokens": 100_000}), model="smol")
        fill_thread(chat, 200)
        chat.run_and_wait()
        assert len(get_message_numbers(backend.requests[0])) == 200

    @pytest.mark.parametrize(("overrides", "status"), [({}, "completed"), ({"profile": "ollama"}, "failed")])
    def test_named_backend_has_a_separate_profile(self, create_client, backend, overrides, status):
        backend.default = lambda request: "Fine."
        settings = {"backends": {"new": {"url": backend.url, **overrides}}, "rollout": {"from": "default", "to": "new"}}
        assert Chat(create_client(profile="vllm", **settings), **CODE_ASSISTANT).run_and_wait().status == status

    def test_misspelt_kind_is_rejected_with_the_valid_values(self, create_client):
        with pytest.raises(shim.SettingsError, match=r"profile\.kind.*'ollama'"):
            create_client(profile="olama")
