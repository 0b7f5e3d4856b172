"""The library and the commands read `.env`, at lower precedence than the process's environment."""

import os
from pathlib import Path

import pytest

import shim
from shim.app.environment import build_environment_connection
from shim.settings.loading import load_settings
from tests.support.app import Chat
from tests.support.commands import run_shim_command


def test_dotenv_overrides_the_file_but_not_the_environment(monkeypatch):
    Path("shim.toml").write_text('tenant = "file"')
    Path(".env").write_text("SHIM_TENANT=dotenv\nDATABASE_URL=unrelated")
    assert load_settings().tenant == "dotenv"
    assert "DATABASE_URL" not in os.environ
    monkeypatch.setenv("SHIM_TENANT", "environment")
    assert load_settings().tenant == "environment"
    monkeypatch.setenv("SHIM_TENANT", "")  # `load_dotenv` would not override it either.
    assert load_settings().tenant == "file"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffSHIM_TENANT=é\r\n",
        'export SHIM_TENANT="é"  # Ours',
        "# Ours\nNO_VALUE\nSHIM_TENANT = 'é'",
        "A=é\nSHIM_TENANT=${A}",
    ],
)
def test_dotenv_syntax_variants_parse_to_the_same_value(text):
    Path(".env").write_bytes(text.encode())
    assert load_settings().tenant == "é"


def test_a_virtual_environment_named_dotenv_is_ignored():
    Path(".env").mkdir()
    assert load_settings().tenant is None


def test_dotenv_may_name_the_settings_file():
    Path("other.toml").write_text('tenant = "other"')
    Path(".env").write_text("SHIM_CONFIG=other.toml")
    assert load_settings().tenant == "other"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"SHIM_STOR=x", r"Unknown setting 'SHIM_STOR' in \S+\.env. Did you mean SHIM_STORE"),
        (b"SHIM_RUN_EXPIRY=-1", r"Bad value for 'SHIM_RUN_EXPIRY' in \S+\.env"),
        ("SHIM_TENANT=a".encode("utf-16"), r"Cannot read \S+\.env: it is not UTF-8"),
    ],
)
def test_an_error_names_the_dotenv_file(content, message):
    Path(".env").write_bytes(content)
    with pytest.raises(shim.SettingsError, match=message):
        shim.OpenAI(api_key="k")


def test_import_writes_to_the_store_configured_in_dotenv(backend, monkeypatch):
    monkeypatch.delenv("SHIM_STORE")
    Path(".env").write_text("SHIM_STORE=sqlite:///app.db")
    Path("messages.csv").write_text("thread_id,role,content\nthread_1,user,Hello\n")
    assert run_shim_command("import", "messages.csv")[0] == 0
    client = shim.OpenAI(base_url=backend.url, api_key="k", store="sqlite:///app.db")
    assert client.beta.threads.messages.list("thread_1").data[0].content[0].text.value == "Hello"


def test_commands_take_the_sdks_variables_from_dotenv(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    Path(".env").write_text("OPENAI_BASE_URL=http://127.0.0.1:9/custom\nOPENAI_API_KEY=sk-dotenv")
    endpoint = build_environment_connection().endpoint
    assert (endpoint.url, endpoint.key) == ("http://127.0.0.1:9/custom", "sk-dotenv")


@pytest.mark.parametrize("variable", ["SHIM_GATEWAY_KEY", "SHIM_TENANT_KEY", "SHIM_BACKEND_KEY_2"])
def test_a_variable_that_a_setting_names_is_not_a_misspelt_setting(backend, monkeypatch, variable):
    Path(".env").write_text(f"{variable}=sk-named")
    backend.reply("Hi.")
    client = shim.OpenAI(base_url=backend.url, api_key="k", backends={"default": {"key_env": variable}})
    assert Chat(client).run_and_wait().status == "completed"
    assert backend.requests[0].headers["authorization"] == "Bearer sk-named"
    monkeypatch.setenv(variable, "sk-named")
    assert load_settings(gateway={"tenants": {"billing": {"key_envs": variable}}}).list_key_variables() == {variable}
    assert load_settings(operator_key_envs=[variable]).list_key_variables() == {variable}
    with pytest.raises(shim.SettingsError, match=variable):
        load_settings()


def test_client_retains_dotenv_values_after_the_file_is_emptied(backend):
    Path(".env").write_text('SHIM_MODELS={"test-model": "successor"}')
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k"))
    Path(".env").write_text("")
    backend.reply("Hi.")
    chat.run_and_wait()
    assert backend.requests[0].body["model"] == "successor"
