"""The dashscope SDK's runs have the certificates and proxies that `requests` would use."""

import ssl

import pytest
import requests
import trustme

import shim
from shim.testing import Backend, Pause
from tests.support.dashscope_app import DashScopeChat
from tests.support.network import enable_tls, get_backend_address, start_socks_proxy
from tests.support.timeouts import disable_retry_backoff


@pytest.fixture(autouse=True)
def default_network_settings(backend, monkeypatch):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    disable_retry_backoff(monkeypatch)
    backend.default = lambda body: "Hi."


@pytest.fixture
def authority(dashscope, backend, monkeypatch):
    """A private certificate authority, whose certificate is in ca.pem."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    monkeypatch.setattr(dashscope, "base_http_api_url", f"https://{get_backend_address(backend)}/api/v1")
    return authority


def set_session_attributes(monkeypatch, **settings):
    """Sets `settings` on every new `requests.Session`, as users must, since the SDK accepts no session."""
    original_init = requests.Session.__init__
    monkeypatch.setattr(requests.Session, "__init__", lambda self: original_init(self) or vars(self).update(settings))


def stream_final_run(dashscope):
    return DashScopeChat(dashscope).stream_run()[-1][1]


def test_a_private_authority_is_trusted_only_when_requests_would(dashscope, backend, authority, monkeypatch, tmp_path):
    enable_tls(backend, authority)
    trustme.CA().cert_pem.write_to_path("other.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "other.pem"))
    assert "CERTIFICATE_VERIFY_FAILED" in str(stream_final_run(dashscope).last_error)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    assert stream_final_run(dashscope).status == "completed"
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    set_session_attributes(monkeypatch, verify=False)
    assert stream_final_run(dashscope).status == "completed"


def test_client_certificate_is_sent_only_to_the_sdks_host(dashscope, backend, authority, monkeypatch, tmp_path):
    enable_tls(backend, authority, ssl.CERT_REQUIRED)
    authority.issue_cert("app.test").private_key_and_cert_chain_pem.write_to_path("app.pem")
    set_session_attributes(monkeypatch, verify=str(tmp_path / "ca.pem"), cert=str(tmp_path / "app.pem"))
    assert stream_final_run(dashscope).status == "completed"
    with Backend(backend.default) as other:
        enable_tls(other, authority, ssl.CERT_OPTIONAL)
        peer_certificates = []
        other._server.verify_request = lambda connection, address: (
            peer_certificates.append(connection.getpeercert()) or True
        )
        shim.install(backend_url=f"https://{get_backend_address(other)}/v1")
        assert (stream_final_run(dashscope).status, peer_certificates) == ("completed", [None])


def test_proxies_are_chosen_for_the_backends_host(dashscope, backend, monkeypatch):
    with Backend(backend.default) as proxy, Backend(backend.default) as other:
        monkeypatch.setenv("http_proxy", get_backend_address(proxy))
        monkeypatch.setenv("all_proxy", f"socks5://{get_backend_address(proxy)}")
        assert stream_final_run(dashscope).status == "completed"
        monkeypatch.setenv("no_proxy", "localhost")
        shim.install(backend_url=other.url.replace("127.0.0.1", "localhost"))
        assert stream_final_run(dashscope).status == "completed"
    assert [request.path for request in proxy.requests] == [
        f"http://{get_backend_address(backend)}/compatible-mode/v1/responses"
    ]
    assert (len(other.requests), backend.requests) == (1, [])


def test_a_cancel_closes_a_connection_through_a_socks_proxy(dashscope, backend, monkeypatch):
    pause = Pause()
    with Backend() as target, start_socks_proxy(target) as proxy:
        target.reply(pause, "Hi.")
        monkeypatch.setenv("all_proxy", f"socks5h://{proxy}")
        chat = DashScopeChat(dashscope)
        run = chat.start_run()
        assert pause.reached.wait(10)
        dashscope.Runs.cancel(run.id, thread_id=chat.id)
        assert target.requests[0].disconnected.wait(10)
        assert chat.wait_for_run(run).status == "cancelled"
