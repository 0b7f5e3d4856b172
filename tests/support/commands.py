import os
import subprocess
import sys

from typer.testing import CliRunner

from shim.cli.main import app


def run_shim_command(*arguments):
    """Runs `shim` with `arguments` in this process. Returns the exit status and the output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "200"})
    return result.exit_code, result.output


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr
