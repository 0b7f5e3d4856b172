"""`shim run`: starts a program with shim installed in it and in its Python child processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from shim.dialects import registry
from shim.model.errors import ShimError
from shim.settings.loading import get_config_path, load_settings
from shim.settings.startup_environment import remove_exported_digests

_BOOTSTRAP_DIRECTORY = Path(__file__).parent / "bootstrap"


def exec_program(command: list[str]) -> NoReturn:
    # Fail early on invalid settings. Keys are not checked: the program may set them.
    registry.parse_declared_assistants(load_settings())
    if command[0].startswith("-") or command[0].endswith((".py", ".pyz")):
        command = [sys.executable, *command]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOTSTRAP_DIRECTORY), os.environ.get("PYTHONPATH")]))
    # Emulate an activated virtual environment, so that `gunicorn` and `python` can import shim.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if get_config_path().exists():
        os.environ["SHIM_CONFIG"] = str(get_config_path().absolute())
    remove_exported_digests()  # The command may be a script that exports the keys and then starts the app.
    try:
        if sys.platform == "win32":  # Windows has no exec. Ctrl-C is delivered to every process of the console.
            signal.signal(signal.SIGINT, lambda *_: None)
            raise SystemExit(subprocess.call(command))
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores SIGPIPE, and the program would inherit that.
        os.execvp(command[0], command)  # Replaces this process, so signals and the exit status need no forwarding.
    except OSError as error:
        raise ShimError(f"Cannot run {command[0]}: {error.strerror}.") from None
