import pytest

from tests.support.legacy_service import LegacyService
from tests.support.rescue import FakeIdentity
from tests.support.timeouts import set_timeouts


@pytest.fixture
def identity(monkeypatch):
    set_timeouts(monkeypatch, rescue_backoff=0.001)
    return FakeIdentity(monkeypatch)


@pytest.fixture
def project(backend, identity):
    return LegacyService(backend, "foundry")
