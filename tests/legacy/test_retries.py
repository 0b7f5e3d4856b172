"""The retry policy of `shim import --from`."""

import pytest

from shim.testing import HttpError
from tests.support.commands import run_shim_command


def serve_assistant_after(backend, errors):
    """Responds to `GET /assistants/asst_1` with each of `errors`, and then with the assistant."""
    responses = [*errors, {"id": "asst_1", "model": "m"}]
    backend.on("GET", "/v1/assistants/asst_1", lambda request: responses.pop(0))


@pytest.mark.parametrize(
    ("status", "error_count", "expected_exit_code", "expected_request_count"),
    [(429, 7, 0, 8), (500, 4, 0, 5), (500, 5, 1, 5), (400, 1, 1, 1)],
)
def test_only_transient_failures_count_as_attempts(
    backend, monkeypatch, status, error_count, expected_exit_code, expected_request_count
):
    monkeypatch.setattr("shim.legacy.client._INITIAL_BACKOFF_SECONDS", 0.001)
    headers = {"retry-after-ms": "1"} if status == 429 else {}
    serve_assistant_after(backend, [HttpError(status, headers=headers)] * error_count)
    exit_code, _ = run_shim_command("import", "--from", backend.url, "asst_1")
    assert (exit_code, len(backend.requests)) == (expected_exit_code, expected_request_count)


def test_unauthorized_request_without_key_names_the_option(backend):
    backend.on("GET", "/v1/assistants/asst_1", lambda request: HttpError(401))
    exit_code, output = run_shim_command("import", "--from", backend.url, "asst_1")
    assert exit_code == 1 and "Pass --key-env" in output
