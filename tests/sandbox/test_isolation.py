"""A sandbox denies ordinary access to resources that the test creates on the host."""

import socket
import subprocess
import sys

import pytest

from shim.sandbox import SandboxError

pytestmark = pytest.mark.slow


def get_last_output_line(sandbox, code):
    return sandbox.run_code(code).logs.splitlines()[-1]


def test_host_file_is_unreadable(start_sandbox, tmp_path):
    (tmp_path / ".env").write_text("KEY=1")
    for path in (tmp_path / ".env", __file__):
        assert get_last_output_line(start_sandbox(), f"open({str(path)!r})").startswith("FileNotFoundError")


def test_host_listener_is_unreachable(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"import socket; socket.create_connection({listener.getsockname()}, 5)"
        assert get_last_output_line(sandbox, code).startswith("ConnectionRefusedError")
        socket.create_connection(listener.getsockname()).close()


def test_host_environment_is_not_inherited(start_sandbox, monkeypatch):
    monkeypatch.setenv("APP_SECRET", "swordfish")
    sandbox = start_sandbox()
    names = "HOME LANG MALLOC_ARENA_MAX MPLBACKEND OMP_NUM_THREADS OPENBLAS_NUM_THREADS PATH PWD"
    assert get_last_output_line(sandbox, "import os; print(*sorted(os.environ))") == names
    assert "swordfish" not in sandbox.run_code("os.system('cat /proc/[0-9]*/environ')").logs


def test_sandboxes_share_no_variables_or_files(start_sandbox):
    first, second = start_sandbox(), start_sandbox()
    first.run_code("x = 1\nfor path in ('/mnt/data', '/tmp', '/dev/shm'): open(path + '/mine', 'w').close()")
    code = "import glob; 'x' in dir(), glob.glob('/*/mine') + glob.glob('/*/*/mine')"
    assert get_last_output_line(second, code) == "(False, [])"
    assert get_last_output_line(first, code).count("mine") >= 3


def test_app_packages_are_not_importable(sandbox):
    assert get_last_output_line(sandbox, "import openai") == "ModuleNotFoundError: No module named 'openai'"


def test_only_three_directories_are_writable_and_user_is_not_root(sandbox):
    sandbox.run_code("import os; mounts = {line.split()[1] for line in open('/proc/mounts')} - {'/dev/pts'}")
    code = "print(*sorted(path for path in mounts if os.path.isdir(path) and os.access(path, os.W_OK)))"
    assert get_last_output_line(sandbox, code) == "/dev/shm /mnt/data /tmp"
    assert get_last_output_line(sandbox, "os.getuid() == 0") == "False"


def test_project_files_inside_a_virtual_environment_are_hidden(start_sandbox, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    (packages / "library.py").write_text("answer = 42")
    project_files = [tmp_path / name for name in (".env", "app.py", "lib/app.py", "bin/activate")]
    for path in project_files:
        path.write_text("secret")
    python = str(tmp_path / "bin/python")
    code = f"import library, os; library.answer, list(filter(os.path.exists, {list(map(str, project_files))}))"
    assert get_last_output_line(start_sandbox(python=python), code) == "(42, [])"

    monkeypatch.chdir(packages)
    with pytest.raises(SandboxError, match="could read the app's working directory"):
        start_sandbox(python=python)
