from contextlib import ExitStack

import openai
import pytest

import shim
from shim.testing import Backend
from tests.support.blocking import BlockingProxy
from tests.support.gateway import serve_in_thread


@pytest.fixture
def non_hosting_backend(backend):
    """`backend`, configured to host no files or vector stores."""
    backend.hosted = False
    return backend


@pytest.fixture
def start_gateway(backend, monkeypatch):
    """A function that starts a gateway for `backend`, and returns a factory of SDK clients by API key."""
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-first-key")
    with ExitStack() as stack:

        def start_server(**settings):
            origin = stack.enter_context(serve_in_thread(**settings))
            return lambda key="sk-first-key": openai.OpenAI(base_url=f"{origin}/v1", api_key=key)

        yield start_server


@pytest.fixture(params=["sync", "async", "gateway"])
def create_entry_point_client(request, backend):
    """A function that creates a client with `settings`, parametrized by entry point."""

    def create_client(**settings):
        options = {"base_url": backend.url, "api_key": "sk-first-key", **settings}
        if request.param == "gateway":
            return request.getfixturevalue("start_gateway")(**settings)()
        if request.param == "async":
            return BlockingProxy(shim.AsyncOpenAI(**options), request.getfixturevalue("loop"))
        return shim.OpenAI(**options)

    create_client.is_gateway = request.param == "gateway"
    return create_client


@pytest.fixture
def second_backend():
    """A second backend, on another port and therefore another origin."""
    with Backend() as backend:
        yield backend
