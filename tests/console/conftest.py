import pytest
from starlette.testclient import TestClient

from shim.app.application import App
from shim.console.app import create_app
from tests.support.console import ORIGIN, TOKEN


@pytest.fixture
def open_console(backend, monkeypatch):
    """Returns a factory of authenticated console clients that send the console's origin. It takes shim's settings."""
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)

    def open_console(**settings):
        client = TestClient(create_app(App(**settings), TOKEN), ORIGIN, headers={"origin": ORIGIN})
        client.get(f"/static/icon.svg?token={TOKEN}")
        return client

    return open_console
