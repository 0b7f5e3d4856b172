"""Each resource limit, configured with a low value."""

import pytest

from tests.support.app import wait_until
from tests.support.timeouts import set_timeouts

pytestmark = pytest.mark.slow


def test_timeout_interrupts_code_and_then_terminates_the_sandbox(start_sandbox, monkeypatch):
    sandbox = start_sandbox(seconds=0.3)
    logs = sandbox.run_code("import time; x = 1; time.sleep(60)").logs
    assert logs.endswith("[Stopped: the code passed the time limit of 0.3 seconds. Variables and files are kept.]\n")
    assert sandbox.run_code("x").logs == "1\n"

    set_timeouts(monkeypatch, sandbox_grace=0.5)
    logs = sandbox.run_code("import signal; signal.alarm(0); print('so far'); time.sleep(60)").logs
    assert logs.startswith("so far\n[The sandbox ended: the code passed the time limit of 0.3 seconds. All variables")
    assert not sandbox.is_alive


def test_background_cpu_use_terminates_the_sandbox(start_sandbox):
    sandbox = start_sandbox(seconds=1)
    sandbox.run_code("import subprocess; subprocess.Popen(['timeout', '30', 'sh', '-c', 'while :; do :; done'])")
    wait_until(lambda: not sandbox.is_alive)
    assert "code kept running after its call was over" in sandbox.run_code("1").logs


def test_oversized_allocation_fails_and_retains_variables(start_sandbox):
    sandbox = start_sandbox(memory_mb=100)
    logs = sandbox.run_code("x = 1; bytearray(120 * 2**20)").logs
    assert logs.endswith(
        "[Stopped: the code ran out of memory, of which it has 100 MB. Variables and files are kept.]\n"
    )
    assert sandbox.run_code("x").logs == "1\n"


def test_incremental_allocation_reaches_the_memory_limit(start_sandbox):
    logs = start_sandbox(memory_mb=64).run_code("held = None\nfor n in range(10**6): held = (held, str(n) * 9)").logs
    # The per-process limit and the sampled total limit are equal, so either may be reached first.
    assert "the code ran out of memory" in logs or "together used more than 64 MB of memory" in logs


def test_memory_limit_applies_to_the_sum_of_all_processes(start_sandbox):
    code = "import os, time; os.fork(); os.fork(); held = b'x' * 30 * 2**20; time.sleep(30)"
    assert "its processes together used more than 100 MB" in start_sandbox(memory_mb=100).run_code(code).logs


def test_process_limit_applies_per_sandbox(start_sandbox):
    code = "import subprocess; started = []\nfor _ in range(8): started.append(subprocess.Popen(['sleep', '30']))"
    for sandbox in (start_sandbox(processes=4), start_sandbox(processes=4)):
        assert sandbox.run_code(code).logs.splitlines()[-1].startswith("BlockingIOError")
        assert sandbox.run_code("len(started)").logs == "3\n"


def test_disk_limit_applies_to_each_writable_directory(start_sandbox):
    sandbox = start_sandbox(disk_mb=1)
    for directory in ("/mnt/data", "/tmp", "/dev/shm"):
        code = f"for n in range(3):\n  with open(f'{directory}/{{n}}', 'wb') as file: file.write(bytes(600_000))"
        assert sandbox.run_code(code).logs.endswith("No space left on device\n")


def test_long_output_is_truncated_in_the_middle(start_sandbox):
    logs = start_sandbox(output_bytes=100).run_code("print('a' * 50 + 'b' * 300_000 + 'c' * 49)").logs
    assert logs == "a" * 50 + "\n[300000 bytes of output are left out here.]\n" + "c" * 49 + "\n"
