"""`shim import --from` sends a key unencrypted only to a loopback address, and never through a proxy."""

from shim.testing import Backend
from tests.support.commands import run_shim_command


def test_key_is_not_sent_over_plain_http(monkeypatch):
    monkeypatch.setenv("OLD_KEY", "sk-old-key")
    monkeypatch.setattr("shim.transfer.rescue.connection.BackendClient", None)  # No request is possible.
    status, output = run_shim_command("import", "--from", "http://service.invalid/v1", "--key-env", "OLD_KEY", "asst_1")
    assert status == 1 and "over plain HTTP only to a loopback address" in output


def test_key_for_loopback_bypasses_proxy(backend, monkeypatch):
    backend.on("GET", "/v1/assistants/asst_1", lambda request: {"id": "asst_1", "model": "m"})
    monkeypatch.setenv("OLD_KEY", "sk-old-key")
    with Backend() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1"))
        status, _ = run_shim_command("import", "--from", backend.url, "--key-env", "OLD_KEY", "asst_1")
    assert (status, proxy.requests, len(backend.requests)) == (0, [], 1)
