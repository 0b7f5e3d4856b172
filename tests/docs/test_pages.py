"""Executes each page of the manual from top to bottom, as docs/contributing.md describes."""

import re
import sys
import types
from pathlib import Path

import openai
import pytest

import shim
from shim.testing import Call, HttpError
from tests.docs.pages import PAGES, list_blocks, parse_blocks, parse_commands, read_page, replace_all
from tests.support.commands import run_python, run_shim_command
from tests.support.foundry import FakeCredential, build_project_url
from tests.support.gateway import serve_in_thread
from tests.support.legacy_service import LegacyService
from tests.support.sandbox import sandbox_setting  # noqa: F401

TRACING_PAGE = "docs/guides/logs-and-traces.md"
EXCLUDED_PAGES = {
    "migration_guide.md": "test_migration_guide.py executes each of its sections as a separate app.",
    "docs/reference/cli.md": "It has no Python, and its commands name placeholder files.",
    TRACING_PAGE: "A tracer provider cannot be uninstalled, so test_tracing_page executes it in a subprocess.",
}
# The arguments that exclude a command from execution. test_markdown.py still parses the command.
EXCLUDED_ARGUMENTS = {
    "run": "It replaces the process with the reader's own program.",
    "serve": "It serves until it is interrupted.",
    "console": "It serves until it is interrupted.",
    "demo": "test_examples.py executes it.",
    "--from": "It contacts a remote service. test_migration_guide.py executes it against a fake.",
}
# A block is not executed if it uses one of these client attributes and the installed openai lacks it, as 1.30 does.
OPTIONAL_SDK_RESOURCES = ("responses", "vector_stores")

EXECUTED_PAGES = [
    page for page in PAGES if page not in EXCLUDED_PAGES and (list_blocks(page, "python") or list_blocks(page, "sh"))
]
SLOW_PAGES = {"docs/guides/sandbox.md"}

RESPONSES_BY_QUESTION = {
    "Where is order 1042?": "It has shipped.",
    "When will it arrive?": "On Friday.",
    "What is the weather in Paris?": Call("get_weather", {"city": "Paris"}),
    "When are tacos served?": Call("file_search", {"query": "tacos"}),
    "What is 2 to the power of 64?": Call("code_interpreter", {"code": "2**64"}),
    "What is 12313 x 13232?": Call("calculator", {"payload__input__text": "12313 x 13232"}),
    "Can you find order 1042 for me?": Call("orders", {"query": "Where is order 1042?"}),
}
RESPONSES_BY_TOOL_OUTPUT = {
    "sunny": "It is sunny in Paris.",
    "Tacos are served on Tuesday.": "On Tuesday[doc1].",
    "162925616": "It is 162925616.",
}


def generate_response(body):
    """Plays the model: returns the response that the manual shows for the last input item of the request `body`."""
    if body["model"] == "no-such-model":
        return HttpError(404, "The model does not exist.", "model_not_found", headers={"x-request-id": "req_123"})
    last_item = body["input"] if isinstance(body["input"], str) else str(body["input"][-1])
    responses = RESPONSES_BY_TOOL_OUTPUT if "function_call_output" in last_item else RESPONSES_BY_QUESTION
    return next((response for text, response in responses.items() if text in last_item), f"I am {body['model']}.")


@pytest.fixture
def addresses(backend, monkeypatch):
    """Points the SDKs at the scripted backend. Returns the replacement for each address that the manual uses."""
    backend.default = generate_response
    backend.on("GET", "/v1/models", lambda request: {"data": [{"id": "gpt-6-luna"}, {"id": "qwen3"}]})
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-manual")
    yield {"http://127.0.0.1:8080/v1": backend.url}
    shim.uninstall()


@pytest.fixture
def backend_without_hosted_tools(backend):
    backend.hosted = False


@pytest.fixture
def legacy_service(backend):
    return LegacyService(backend)


@pytest.fixture
def gateway(addresses):
    with serve_in_thread() as origin:
        addresses["http://127.0.0.1:8000"] = origin
        yield


@pytest.fixture
def foundry_project(backend, addresses, monkeypatch):
    """The SDK requires an HTTPS endpoint. shim handles those calls in process, and sends only runs to the backend."""
    monkeypatch.setitem(sys.modules, "azure.identity", types.SimpleNamespace(DefaultAzureCredential=FakeCredential))
    monkeypatch.setenv("SHIM_BACKEND_URL", backend.url)
    endpoint = build_project_url(backend).replace("http:", "https:")
    addresses["https://ACCOUNT.services.ai.azure.com/api/projects/NAME"] = endpoint


FIXTURES_BY_PAGE = {
    "docs/guides/dashscope.md": ["dashscope"],
    "docs/guides/foundry.md": ["foundry_project"],
    "docs/guides/gateway.md": ["gateway"],
    "docs/guides/rollout.md": ["legacy_service"],
    "docs/guides/sandbox.md": ["backend_without_hosted_tools", "sandbox_setting"],
    "docs/guides/tools.md": ["backend_without_hosted_tools"],
    "docs/reference/files.md": ["backend_without_hosted_tools"],
}


def substitute_addresses(text, addresses):
    """Returns `text` with the test's own servers in place of the manual's addresses. Any other address is an error."""
    text = replace_all(text, addresses)
    for url in re.findall(r"https?://[^\s\"]+", text):
        assert url.startswith(tuple(addresses.values())), f"Add a replacement for {url} to the `addresses` fixture."
    return text


def assert_output_matches(actual, expected, location):
    """In `expected`, an ellipsis matches the random part of an id."""
    pattern = re.escape(expected.rstrip()).replace("…", r"[\w-]+")
    assert re.fullmatch(pattern, actual.rstrip()), f"{location} printed:\n{actual}\nThe page shows:\n{expected}"


def is_supported_by_sdk(source):
    client = openai.OpenAI()
    return all(hasattr(client, name) for name in OPTIONAL_SDK_RESOURCES if f".{name}." in source)


def execute_python(source, filename, line_number, namespace):
    """Executes `source`, and then any test functions that it defines. Tracebacks have the page's line numbers."""
    exec(compile("\n" * line_number + source, filename, "exec"), namespace)
    for name in re.findall(r"^def (test_\w+)", source, re.M):
        namespace[name]()


def execute_commands(script):
    for command in parse_commands(script):
        if EXCLUDED_ARGUMENTS.keys().isdisjoint(command.arguments):
            with pytest.MonkeyPatch.context() as patch:
                for name, value in command.environment.items():
                    patch.setenv(name, value)
                exit_status, output = run_shim_command(*command.arguments)
            assert exit_status == command.exit_status, f"shim {' '.join(command.arguments)}\n{output}"


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] if page in SLOW_PAGES else []) for page in EXECUTED_PAGES]
)
def test_page_produces_the_output_that_it_shows(page, addresses, request, capsys):
    for fixture_name in FIXTURES_BY_PAGE.get(page, []):
        request.getfixturevalue(fixture_name)
    namespace = {"__name__": "__main__"}
    for block in parse_blocks(read_page(page)):
        if block.title:
            assert block.language != "python", "A Python block with a title would be saved but never executed."
            Path(block.title).write_text(substitute_addresses(block.text, addresses), encoding="utf-8")
        elif block.language == "python" and is_supported_by_sdk(block.text):
            execute_python(substitute_addresses(block.text, addresses), page, block.line_number, namespace)
            assert_output_matches(capsys.readouterr().out, block.output, f"{page}:{block.line_number}")
        elif block.language == "sh":
            execute_commands(block.text)


def test_tracing_page(addresses):
    blocks = list_blocks(TRACING_PAGE, "python")
    source = substitute_addresses("".join(block.text for block in blocks), addresses)
    exit_status, output = run_python("-Wignore", "-c", source)
    assert exit_status == 0, output
    assert_output_matches(output, "".join(block.output for block in blocks), TRACING_PAGE)


def test_check_prints_the_table_that_its_guide_shows(addresses):
    (log,) = list_blocks("docs/guides/check.md", "log")
    (table,) = list_blocks("docs/guides/check.md", "toml")
    Path(log.title).write_text(log.text)
    _, output = run_shim_command("check", ".")
    assert table.text in output
