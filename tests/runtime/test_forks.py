"""Per-process state after a fork."""

import subprocess
import sys

from tests.support.reference import ROOT

PID_REUSE_SCRIPT = """
import os
from shim.runtime.process import cache_per_process

os.getpid = lambda: 100
get_value = cache_per_process(object)
inherited_value = get_value()
for _ in range(2):
    if os.fork():
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
    assert get_value() is not inherited_value and get_value() is get_value()
    inherited_value = get_value()
"""


def test_descendant_with_an_ancestors_pid_creates_new_values():
    subprocess.run([sys.executable, "-c", PID_REUSE_SCRIPT], cwd=ROOT, check=True, timeout=60)
