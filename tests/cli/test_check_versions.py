"""`shim check` on each combination of Python and openai versions."""

import json

import openai
import pytest

from shim.cli.check import diagnostics
from tests.support.commands import run_shim_command


@pytest.fixture
def run_check(backend, monkeypatch):
    """Returns a function that runs `shim check` with the given versions, and returns its exit status and problems."""
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-check-key")
    backend.on("GET", "/v1/models", lambda request: {"data": [{"id": "gpt-6-luna"}]})

    def run_check(python_version, openai_version):
        monkeypatch.setattr(diagnostics, "_PYTHON_VERSION", python_version)
        monkeypatch.setattr(openai, "__version__", openai_version)
        exit_status, output = run_shim_command("check", "--json")
        return exit_status, [finding for finding in json.loads(output)["findings"] if finding["status"] == "problem"]

    return run_check


@pytest.mark.parametrize(("python_minor", "openai_version"), [(14, "1.30.0"), (15, "1.109.1"), (14, "2.7.1")])
def test_an_incompatible_combination_is_a_problem_that_names_the_fix(run_check, python_minor, openai_version):
    exit_status, (problem,) = run_check((3, python_minor), openai_version)
    assert (exit_status, problem["subject"]) == (1, "versions")
    assert f"openai {openai_version} crashes on Python 3.{python_minor}" in problem["detail"]
    assert "pip install 'openai>=2.7.2'" in problem["detail"]


@pytest.mark.parametrize(
    ("python_minor", "openai_version"), [(13, "1.109.1"), (14, "2.7.2"), (15, "2.10.0"), (15, "3.0.0rc1")]
)
def test_a_compatible_combination_passes(run_check, python_minor, openai_version):
    assert run_check((3, python_minor), openai_version) == (0, [])


def test_the_other_checks_still_run(run_check, tmp_path):
    (tmp_path / "shim.toml").write_text("not TOML")
    _, problems = run_check((3, 15), "1.109.1")
    assert [problem["subject"] for problem in problems] == ["versions", "settings"]
