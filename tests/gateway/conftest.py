from contextlib import ExitStack

import pytest

from tests.support.gateway import BACKEND_KEY, serve_in_thread


@pytest.fixture(autouse=True)
def backend_environment(backend, monkeypatch):
    monkeypatch.setenv("SHIM_BACKEND_URL", backend.url)
    monkeypatch.setenv("SHIM_BACKEND_KEY", BACKEND_KEY)


@pytest.fixture
def serve():
    with ExitStack() as gateways:

        def serve(limits=None, **settings):
            return gateways.enter_context(serve_in_thread(gateway={"drain_seconds": 0, **(limits or {})}, **settings))

        yield serve
