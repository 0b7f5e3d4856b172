"""Executes the programs in examples/ and `shim demo`, each in a subprocess."""

import json

import pytest

from shim.testing import Call, HttpError, Text
from tests.support.app import HAS_RESPONSES
from tests.support.commands import run_python
from tests.support.foundry import configure_as_project
from tests.support.hosted import PNG, build_file_citation
from tests.support.reference import ROOT
from tests.support.sandbox import pandas_sandbox_setting  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def run_example(backend):
    def run_example(name, *arguments):
        addresses = {"OPENAI_BASE_URL": backend.url, "DASHSCOPE_HTTP_BASE_URL": backend.url.replace("/v1", "/api/v1")}
        status, output = run_python(
            ROOT / "examples" / name, *arguments, OPENAI_API_KEY="k", DASHSCOPE_API_KEY="k", **addresses
        )
        assert status == 0, output
        return output

    return run_example


def respond_with_weather(request):
    return Call("get_weather", {"city": "Paris"}) if request["input"][-1].get("role") else "It is sunny."


def test_drop_in(run_example, backend):
    backend.default = respond_with_weather
    assert "user: What is the weather in Paris?\nassistant: It is sunny.\n" in run_example("drop_in.py")
    assert backend.requests[1].body["input"][-1]["output"] == "18 degrees and sunny in Paris"


@pytest.mark.skipif(not HAS_RESPONSES, reason="this SDK has no client.responses")
def test_callbacks(run_example, backend):
    backend.default = respond_with_weather
    assert run_example("callbacks.py") == "[calling get_weather]\nIt is sunny.\n"


def test_demo_needs_no_key_and_stores_nothing(tmp_path):
    status, output = run_python("-m", "shim", "demo")
    assert status == 0 and "scripted" in output
    assert 'tool > get_weather({"city": "Paris"})' in output and "assistant > It is 18 °C and sunny in Paris." in output
    assert list(tmp_path.iterdir()) == []


def test_live_demo_uses_the_configured_backend_and_escapes_its_output(backend):
    backend.reply("[bold]Paris\x1b[2J")
    backend.reply(HttpError(401, "Wrong key."))
    status, output = run_python("-m", "shim", "demo", "--live", "--model", "m", SHIM_BACKEND_URL=backend.url)
    assert "assistant > [bold]Paris\ufffd[2J" in output
    assert status == 1 and "Wrong key." in output and "Traceback" not in output


def test_dashscope_stream(run_example, backend):
    backend.reply(Call("calculator", {"payload__input__text": "12313 x 13232"}))
    backend.reply("It is 162925616.")
    assert '"results": [162925616]}\nIt is 162925616.\n' in run_example("dashscope_stream.py")


def test_hosted_tools(run_example, backend, hosted_tools, tmp_path):
    (tmp_path / "notes.txt").write_text("Sales: 1, 2, 4")
    for method, path in (("POST", "/v1/files"), ("GET", "/v1/files/.+"), ("DELETE", "/v1/files/.+")):
        backend.on(method, path, lambda request: {"id": "file-notes", "filename": "notes.txt"})
    backend.default = lambda request: hosted_tools.build_code_reply(
        request, Text("Sales doubled", build_file_citation(), "."), chart=True
    )
    assert "Saved chart.png\nSales doubled [1].\n[1] notes.txt\n" in run_example("hosted_tools.py", "notes.txt")
    assert ((tmp_path / "chart.png").read_bytes(), hosted_tools.vector_stores) == (PNG, {})


def test_hosted_tools_on_a_backend_that_hosts_none(run_example, backend, tmp_path, monkeypatch, pandas_sandbox_setting):  # noqa: F811
    (tmp_path / "notes.txt").write_text("Sales: 1, 2, 4")
    monkeypatch.setenv("SHIM_SANDBOX", json.dumps(pandas_sandbox_setting))
    backend.hosted = False
    backend.reply(Call("file_search", {"query": "sales"}))
    backend.reply(Call("code_interpreter", {"code": "from matplotlib import pyplot\npyplot.plot([1, 2, 4]);"}))
    backend.reply("Sales doubled[doc1].")
    assert "Saved chart.png\nSales doubled [1].\n[1] notes.txt\n" in run_example("hosted_tools.py", "notes.txt")
    assert (tmp_path / "chart.png").read_bytes()[:8] == PNG[:8]


def test_rollout(run_example, backend):
    backend.default = lambda request: f"I am {request['model']}."
    assert run_example("rollout.py").splitlines()[:2] == ["free: I am gpt-4o.", "beta: I am gpt-6-luna."]


def test_foundry_agents(backend, tmp_path):
    backend.default = respond_with_weather
    assert run_python(ROOT / "examples/foundry_agents.py", **configure_as_project(backend, tmp_path)) == (
        0,
        "It is sunny.\n",
    )
    assert backend.requests[1].body["input"][-1]["output"] == "18 degrees and sunny in Paris"


def test_first_readme_example_runs_as_a_standalone_program(backend):
    backend.reply("It has shipped.")
    program = (ROOT / "README.md").read_text().split("```python\n")[1].partition("```")[0]
    assert run_python("-Wignore", "-c", program, OPENAI_BASE_URL=backend.url, OPENAI_API_KEY="k") == (
        0,
        "It has shipped.\n",
    )
