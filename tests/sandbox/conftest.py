import itertools

import pytest

from shim.sandbox import sandboxes
from shim.settings.schema import SandboxSettings
from tests.support.sandbox import pandas_sandbox_setting, sandbox_setting  # noqa: F401


@pytest.fixture
def start_sandbox(request):
    """A factory that starts a sandbox under a unique key. Its keywords override `sandbox_setting`."""
    settings, counter = request.getfixturevalue("sandbox_setting"), itertools.count()
    return lambda **changes: sandboxes.get_or_start((str(next(counter)),), SandboxSettings(**settings | changes))


@pytest.fixture
def sandbox(start_sandbox):
    return start_sandbox()
