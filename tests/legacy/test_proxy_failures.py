"""A request that is forwarded to a legacy service fails, and is retried, as it is with the plain SDK."""

import openai
import pytest
import requests

from shim.testing import HttpError, Pause
from tests.support.app import wait_until
from tests.support.legacy_service import LegacyService
from tests.support.network import httpx
from tests.support.rollout import RUNS_PATH_PATTERN, intercept_once, set_flag
from tests.support.timeouts import disable_retry_backoff

SHORT_RETRY_HEADERS = {"retry-after-ms": "1"}


def reset_connection(request, *ids):
    raise ConnectionResetError


FAILURES = {
    "connection": (reset_connection, openai.APIConnectionError),
    "timeout": (lambda request, *ids: [Pause()], openai.APITimeoutError),
    "429": (lambda request, *ids: HttpError(429, headers=SHORT_RETRY_HEADERS), openai.RateLimitError),
    "503": (lambda request, *ids: HttpError(503, headers=SHORT_RETRY_HEADERS), openai.InternalServerError),
}


@pytest.fixture(autouse=True)
def legacy_service(backend, monkeypatch):
    monkeypatch.setattr(openai._base_client.BaseClient, "_calculate_retry_timeout", lambda *_, **__: 0)
    disable_retry_backoff(monkeypatch)
    set_flag(0)
    return LegacyService(backend)


@pytest.mark.parametrize("kind", ["connection", "timeout", "429", "503"])
def test_sdk_retries_and_raises_its_native_exception(create_client, backend, kind):
    handler, exception = FAILURES[kind]
    backend.on("POST", "/v1/threads", handler)
    client = create_client(max_retries=1, timeout=httpx.Timeout(10, read=0.03 if kind == "timeout" else 10))
    with pytest.raises(openai.APIError) as raised:
        client.beta.threads.create()
    assert type(raised.value) is exception
    wait_until(lambda: len(backend.requests) == 2)


def test_transient_failure_is_retried(sync_client, backend, legacy_service):
    intercept_once(backend, "POST", "/v1/threads", reset_connection)
    assert [sync_client.beta.threads.create().id] == list(legacy_service.threads)


@pytest.mark.parametrize("kind", ["connection", "503"])
def test_create_and_run_retries_only_run_creation(sync_client, backend, legacy_service, kind):
    set_flag(0.0001)  # Above 0 percent, shim creates the thread first, since its id selects the backend.
    handler, exception = FAILURES[kind]
    assistant = sync_client.beta.assistants.create(model="m")
    arguments = {"assistant_id": assistant.id, "thread": {"messages": [{"role": "user", "content": "Hi"}]}}
    intercept_once(backend, "POST", RUNS_PATH_PATTERN, handler)
    assert [sync_client.beta.threads.create_and_run(**arguments).thread_id] == list(legacy_service.threads)

    backend.on("POST", RUNS_PATH_PATTERN, handler)
    backend.requests.clear()
    with pytest.raises(exception):
        sync_client.beta.threads.create_and_run(**arguments)
    assert [request.path.rpartition("/")[2] for request in backend.requests] == ["threads", "runs", "runs", "runs"]


def test_the_dashscope_sdk_raises_what_requests_raises(dashscope, backend):
    backend.on("POST", "/api/v1/threads", reset_connection)
    with pytest.raises(requests.ConnectionError):
        dashscope.Threads.create()
