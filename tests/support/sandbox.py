"""Fixtures for tests that run code in a real sandbox. Import them into the test's module, and mark the test `slow`."""

import os
from functools import cache
from pathlib import Path

import pytest

from shim.sandbox import Sandbox, SandboxError, sandbox, sandboxes
from shim.sandbox.bubblewrap import _iter_process_tree
from shim.settings.schema import SandboxSettings


@cache
def _find_sandbox_error(python, code):
    sandbox = Sandbox(SandboxSettings(python=python))
    try:
        sandbox.start()
        return sandbox.run_code(code).logs
    except SandboxError as error:
        return str(error)
    finally:
        sandbox.kill()


def _provide_sandbox_setting(python, code):
    if error := _find_sandbox_error(python, code):
        (pytest.fail if os.environ.get("TEST_REQUIRE_SANDBOX") else pytest.skip)(error)
    yield {"command": "bubblewrap", "python": python}
    for key in list(sandbox._get_pool_state().by_key):
        sandboxes.discard(key)


@pytest.fixture
def sandbox_setting():
    """A working value for `sandbox`, as a table to which limits can be added. It has only the standard library."""
    yield from _provide_sandbox_setting(None, "")


@pytest.fixture
def pandas_sandbox_setting():
    """Like `sandbox_setting`, with pandas and matplotlib from TEST_SANDBOX_PYTHON (default: this interpreter)."""
    code = """
from importlib.util import find_spec
if not (find_spec("pandas") and find_spec("matplotlib")):
    print("Set TEST_SANDBOX_PYTHON to a Python that has pandas and matplotlib.")
"""
    yield from _provide_sandbox_setting(os.environ.get("TEST_SANDBOX_PYTHON"), code)


def get_descendant_pids(pid=None):
    pid = pid or os.getpid()
    return {child for child, _ in _iter_process_tree(pid)} - {pid}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
