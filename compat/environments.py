"""Creates virtual environments that contain shim and pinned third-party packages."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")


def create_environment(name, requirements, python_version=None):
    """Creates `.venvs/<name>`, installs shim and the space-separated `requirements`, and returns the directory.

    `python_version`, such as "3.13", defaults to the version in .python-version.
    """
    command = [ROOT / ".ci/python", *([python_version] if python_version else [])]
    interpreter = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    environment = ROOT / ".venvs" / name
    subprocess.run([UV, "venv", "-q", "--clear", "--python", interpreter, environment], check=True)
    subprocess.run([UV, "pip", "install", "-q", "--python", environment, "-e", ROOT, *requirements.split()], check=True)
    return environment
