"""`shim run`."""

import signal
import subprocess
import sys

import pytest

from tests.support.commands import run_python, run_shim_command

PROGRAM = """
import os, subprocess, sys, openai
os.environ["SHIM_TENANT"] = "set after the import, as load_dotenv does"
os.chdir("/")
client = openai.OpenAI(api_key="k")
print(sys.argv[1:], client.beta.assistants.retrieve("asst_old").name, getattr(sys, "customised", False), flush=True)
child = "import openai; openai.OpenAI(api_key='k').beta.threads.retrieve(%r)" % client.beta.threads.create().id
sys.exit(subprocess.call([sys.executable, "-c", child]) or 7)
"""


@pytest.mark.parametrize("command", [["app.py"], ["-m", "app"], ["--", "python", "app.py"]])
@pytest.mark.slow
def test_run_forwards_arguments_and_exit_status_and_patches_child_processes(tmp_path, command):
    (tmp_path / "app.py").write_text(PROGRAM)
    (tmp_path / "shim.toml").write_text('[assistants.asst_old]\nmodel = "m"\nname = "Old"')
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.customised = True")
    arguments = ["--help", "two words", "--", "$HOME;"]
    status, output = run_python("-m", "shim", "run", *command, *arguments, PYTHONPATH=str(tmp_path / "site"))
    assert (status, output.splitlines()[0]) == (7, f"{arguments} Old True"), output


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.slow
def test_run_forwards_signals_and_imports_no_sdk_eagerly():
    code = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(3)); "
    code += "print('openai' in sys.modules, flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-m", "shim", "run", "-c", code], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"False\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 3


def test_run_fails_on_invalid_settings(tmp_path):
    (tmp_path / "shim.toml").write_text("stor = 1")
    assert run_shim_command("run", "app.py") == (1, "Error: Unknown setting 'stor' in shim.toml.\n")
