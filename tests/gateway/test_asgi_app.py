"""`shim.gateway:app`, imported as uvicorn imports it."""

import pytest
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect
from uvicorn.importer import ImportFromStringError, import_from_string

import shim.gateway
from tests.support.gateway import BACKEND_KEY


@pytest.fixture(autouse=True)
def cached_app_cleanup():
    yield
    vars(shim.gateway).pop("app", None)


def test_app_is_created_once_from_the_environment():
    app = import_from_string("shim.gateway:app")
    assert import_from_string("shim.gateway:app") is app
    with TestClient(app) as http:
        response = http.post("/v1/threads", json={}, headers={"authorization": f"Bearer {BACKEND_KEY}"})
        assert (response.status_code, response.json()["object"]) == (200, "thread")
        assert http.post("/v1/threads", json={}).status_code == 401


def test_invalid_settings_fail_the_import(monkeypatch):
    monkeypatch.setenv("SHIM_ROLLOUT", "lots")
    with pytest.raises(shim.SettingsError, match="SHIM_ROLLOUT"):
        import_from_string("shim.gateway:app")


def test_a_misspelt_name_is_not_the_app():
    with pytest.raises(ImportFromStringError, match="application"):
        import_from_string("shim.gateway:application")


def test_websocket_is_rejected(backend):
    http = TestClient(import_from_string("shim.gateway:app"))
    with pytest.raises(WebSocketDisconnect), http.websocket_connect("/v1/realtime", headers={"api-key": BACKEND_KEY}):
        pass
    assert backend.requests == []
