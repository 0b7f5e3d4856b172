"""Executes each section of the migration guide: saves its files, and then runs its commands."""

import re
import shlex

import pytest

import shim
from shim.testing import HttpError
from tests.docs.pages import parse_blocks, read_page, replace_all
from tests.support.app import HAS_RESPONSES
from tests.support.commands import run_python, run_shim_command
from tests.support.foundry import configure_as_project
from tests.support.legacy_service import LegacyService

SECTIONS = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", read_page("migration_guide.md"), re.M | re.S))
ANSWER = "On the first of each month."
AGENT = "asst_Zx81kQp0Lm3Rt7Vb2Nc9Yd4F"


def execute_section(section, directory, **replacements):
    """Saves the section's files in `directory` and executes its commands, in order. Returns their combined output."""
    output = ""
    for block in parse_blocks(SECTIONS[section]):
        text = replace_all(block.text, replacements)
        if block.title:
            (directory / block.title).write_text(text)
            continue
        assert block.language == "sh", "Expected a block with a title, or a block of commands."
        for program, *arguments in map(shlex.split, text.splitlines()):
            exit_status, command_output = execute_command(program, arguments)
            assert exit_status == 0, command_output
            output += command_output
    return output


def execute_command(program, arguments):
    if program == "python":
        return run_python(*arguments)
    assert program == "shim"
    # `shim run` replaces its process, and a rescue must import the fake azure-identity from PYTHONPATH.
    needs_subprocess = arguments[0] == "run" or "--all" in arguments
    return run_python("-m", "shim", *arguments) if needs_subprocess else run_shim_command(*arguments)


def test_only_the_tested_sections_contain_python():
    """Python in a new section needs a test in this module."""
    sections = {title for title, text in SECTIONS.items() if "```python" in text}
    assert sections == {"OpenAI", "Azure", "DashScope", "Foundry", "Rollout and rollback", "Leave shim"}


@pytest.mark.parametrize("section", ["OpenAI", "Azure", "DashScope"])
@pytest.mark.slow
def test_unedited_app_runs_after_migration(backend, tmp_path, monkeypatch, section):
    host = backend.url.removesuffix("/v1")
    model, variables = {
        "OpenAI": ("gpt-6-luna", {"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": backend.url}),
        "Azure": ("billing-luna", {"AZURE_OPENAI_API_KEY": "k", "AZURE_OPENAI_ENDPOINT": host}),
        "DashScope": ("qwen3.7-plus", {"DASHSCOPE_API_KEY": "k", "DASHSCOPE_HTTP_BASE_URL": f"{host}/api/v1"}),
    }[section]
    monkeypatch.delenv("OPENAI_BASE_URL")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    backend.default = lambda request: ANSWER if request["model"] == model else HttpError(404, "No such model.")
    backend.on("GET", ".*/models", lambda request: {"data": [{"id": "gpt-6-luna"}]})
    backend.on("GET", "/api/v1/assistants/(.+)", lambda request, id: {"id": id, "model": "qwen-max"})
    assert ANSWER in execute_section(section, tmp_path, **{"https://dashscope.aliyuncs.com": host})


def test_old_threads(create_client, tmp_path):
    execute_section("Old threads", tmp_path)
    messages = create_client().beta.threads.messages
    assert messages.list("thread_Hq4Ws8Ed2Rf6Tg0Yh3Uj7Ik1").data[0].content[0].text.value == ANSWER
    assert messages.list("thread_other").data == []


@pytest.mark.skipif(not HAS_RESPONSES, reason="this SDK has no client.responses")
@pytest.mark.slow
def test_rollout_and_rollback(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    backend.default = lambda request: f"I am {request['model']}."
    output = execute_section("Rollout and rollback", tmp_path)
    execute_section("Leave shim", tmp_path)
    assert "10% of threads go from 'default' to 'successor'" in output and "0% of threads go from" in output
    assert [request.body["model"] for request in backend.requests][1:] == ["gpt-4o", "gpt-6-luna"]
    assert [item["role"] for item in backend.requests[-1].body["input"]] == ["user", "assistant", "user"]


def test_tools(tmp_path):
    execute_section("Tools", tmp_path)
    assistant = shim.OpenAI(api_key="k").beta.assistants.retrieve("asst_Zx81kQp0Lm3Rt7Vb2Nc9Yd4F")
    assert (assistant.tools[0].type, assistant.tools[1].function.parameters["required"]) == ("file_search", ["number"])


def test_self_hosting(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai")
    backend.reply("Hello.")
    execute_section("Self-hosting", tmp_path, **{"http://127.0.0.1:8080/v1": backend.url})
    (request,) = (request for request in backend.requests if request.method == "POST")
    assert (request.body["model"], "authorization" in request.headers) == ("qwen3", False)


@pytest.mark.slow
def test_foundry(backend, tmp_path, monkeypatch):
    variables = configure_as_project(backend, tmp_path)
    project = LegacyService(backend, "foundry")
    project.assistants[AGENT] = {"id": AGENT, "object": "assistant", "model": "gpt-4o", "created_at": 1_750_000_000}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    backend.default = lambda request: ANSWER
    address = {"https://ACCOUNT.services.ai.azure.com/api/projects/PROJECT": variables["PROJECT_ENDPOINT"]}
    output = execute_section("Foundry", tmp_path, **address)
    assert "Imported 1 assistants" in output and output.endswith(ANSWER + "\n")
