"""The start, eviction and termination of sandboxes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from shim.sandbox import SandboxError, SandboxFileError, bubblewrap, sandboxes
from shim.settings.schema import SandboxSettings
from tests.support.app import wait_until
from tests.support.commands import run_python
from tests.support.reference import ROOT
from tests.support.sandbox import get_descendant_pids, is_running
from tests.support.timeouts import set_timeouts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sandbox_setting")]
DEFAULT_SETTINGS = SandboxSettings()
SLEEP_CODE = "import os; os.system('sleep 60')"


def test_a_key_has_one_sandbox_which_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(4) as executor:
        (sandbox,) = set(executor.map(lambda _: sandboxes.get_or_start(("a",), DEFAULT_SETTINGS), range(4)))
    assert sandbox.run_code("import time; time.sleep(0.2); 1").logs == "1\n"
    sandbox.put_file("file-1", "a", [])
    sandboxes.discard(("a",))
    assert not sandbox.is_alive
    assert sandboxes.get_or_start(("a",), DEFAULT_SETTINGS).paths_by_file_id == {}
    assert sandboxes.get_or_start(("a",), SandboxSettings(seconds=7)).settings.seconds == 7


@pytest.mark.parametrize("is_custom_command", [False, True])
def test_a_kill_ends_the_call_and_every_process(is_custom_command):
    # Without this option, the command behaves like a container, which outlives its client.
    command = [argument for argument in bubblewrap.build_command(DEFAULT_SETTINGS) if argument != "--die-with-parent"]
    initial_pids = get_descendant_pids()
    sandbox = sandboxes.get_or_start(
        ("a",), SandboxSettings(command=command) if is_custom_command else DEFAULT_SETTINGS
    )
    idle_pids = get_descendant_pids()
    with ThreadPoolExecutor() as executor:
        call = executor.submit(sandbox.run_code, SLEEP_CODE)
        wait_until(lambda: get_descendant_pids() - idle_pids)
        started_pids = get_descendant_pids() - initial_pids
        sandbox.kill()
        assert call.result().logs.startswith("[The sandbox ended: it was stopped.")
    wait_until(lambda: not any(map(is_running, started_pids)))
    with pytest.raises(SandboxFileError, match="it was stopped"):
        sandbox.put_file("file-1", "a", [b"1"])


def test_idle_timeout_terminates_only_an_idle_sandbox(sandbox, monkeypatch):
    def generate_content():
        set_timeouts(monkeypatch, sandbox_idle=0)
        yield sandbox.run_code("import time; time.sleep(0.4); 1").logs.encode()
        assert sandbox.is_alive

    sandbox.put_file("file-1", "a", generate_content())
    wait_until(lambda: not sandbox.is_alive)


def test_full_pool_evicts_the_least_recently_used_idle_sandbox(monkeypatch):
    set_timeouts(monkeypatch, sandbox_eviction_age=0, sandbox_pool_wait=0)
    settings = SandboxSettings(max_alive=2)
    first, second = (sandboxes.get_or_start((key,), settings) for key in "ab")
    first.run_code("1")
    third = sandboxes.get_or_start(("c",), settings)
    assert (first.is_alive, second.is_alive) == (True, False)
    downloads = [sandbox.fetch_file(sandbox.put_file("file-1", "a", [b"1"])) for sandbox in (first, third)]
    with pytest.raises(SandboxError, match="All 2 sandboxes are busy"):
        sandboxes.get_or_start(("d",), settings)
    assert list(map(list, downloads)) == [[b"1"], [b"1"]]


APP_SCRIPT = """
import os, sys
from shim.sandbox import sandboxes
from shim.settings.schema import SandboxSettings
sandbox = sandboxes.get_or_start(("a",), SandboxSettings())
sandbox.run_code("x = 1")
"""


def test_forked_child_has_separate_sandboxes():
    code = """
if not os.fork():
    sandbox.kill()
    print(sandbox.is_alive, sandboxes.get_or_start(("a",), SandboxSettings()).run_code("'x' in dir()").logs, end="")
    sys.exit()
os.wait()
print(sandbox.run_code("x").logs, end="")
"""
    assert run_python("-W", "ignore", "-c", APP_SCRIPT + code, PYTHONPATH=str(ROOT)) == (0, "False False\n1\n")


@pytest.mark.parametrize("is_killed", [False, True])
def test_sandboxes_terminate_when_the_app_exits(is_killed):
    command = [
        sys.executable,
        "-c",
        f"{APP_SCRIPT}print(flush=True); " + (f"sandbox.run_code({SLEEP_CODE!r})" if is_killed else "sys.stdin.read()"),
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as app:
        app.stdout.readline()
        started_pids = get_descendant_pids(app.pid)
        if is_killed:
            app.kill()
    assert started_pids
    wait_until(lambda: not any(map(is_running, started_pids)))
