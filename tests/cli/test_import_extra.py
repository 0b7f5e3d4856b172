"""The commands in an installation without the `import` extra."""

import os
from pathlib import Path

import pytest

from tests.support.commands import run_python, run_shim_command
from tests.support.legacy_service import LegacyService
from tests.transfer.samples import CONVERSATION, ROWS, format_json_lines

pytestmark = pytest.mark.slow

IMPORT_BLOCKING_SCRIPT = "import sys; sys.modules.update(chardet=None, dateutil=None, yaml=None)"


@pytest.fixture
def run_without_extra(tmp_path, backend):
    """A function that runs `shim` in a subprocess. Neither it nor its children can import the extra's modules."""
    directory = tmp_path / "blocked_modules"
    directory.mkdir()
    (directory / "sitecustomize.py").write_text(IMPORT_BLOCKING_SCRIPT)
    defaults = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")])),
        "OPENAI_BASE_URL": backend.url,
        "OPENAI_API_KEY": "sk-test-key",
    }
    return lambda *arguments, **environment: run_python("-m", "shim", *arguments, **defaults | environment)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["demo"], "sunny in Paris"),
        (["check"], "There is no shim.toml"),
        (["run", "app.py"], "Created thread_"),
    ],
)
def test_command_works_without_the_extra(run_without_extra, arguments, expected):
    Path("app.py").write_text("import openai; print('Created', openai.OpenAI().beta.threads.create().id)")
    status, output = run_without_extra(*arguments)
    assert status == 0 and expected in output, output


def test_export_and_restore_work_without_the_extra(run_without_extra):
    Path("rows.jsonl").write_text(format_json_lines(ROWS))
    run_shim_command("import", "rows.jsonl")
    assert run_without_extra("export", "backup.jsonl")[0] == 0
    status, output = run_without_extra("import", "backup.jsonl", SHIM_STORE="sqlite:///restored.db")
    assert status == 0 and f"1 threads, {len(CONVERSATION)} messages" in output, output


def test_rescue_works_without_the_extra(run_without_extra, backend):
    project = LegacyService(backend, "foundry")
    project.add_thread("Hello")
    status, output = run_without_extra(
        "import", "--from", project.url, "--all", "--key-env", "TOKEN", TOKEN="token-from-environment"
    )
    assert status == 0 and "1 threads, 1 messages" in output, output


@pytest.mark.parametrize("arguments", [["import"], ["import", "--encoding", "utf-8"], ["check"]])
def test_command_with_a_path_names_the_missing_extra(run_without_extra, backend, arguments):
    Path("rows.jsonl").write_text(format_json_lines(ROWS))
    status, output = run_without_extra(*arguments, "rows.jsonl")
    assert status == 1 and output.startswith("Error: ") and "pip install 'assistants-shim[import]'" in output, output
    assert not backend.requests
