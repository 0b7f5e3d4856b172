"""The gateway reads the proxy variables as httpx does."""

import pytest

from shim.sdk.http import get_environment_proxies
from shim.testing import Backend
from tests.support.app import Chat, get_text_deltas
from tests.support.gateway import create_openai_client
from tests.support.network import get_backend_address, httpx, start_socks_proxy


@pytest.mark.parametrize(
    ("variables", "is_proxied"),
    [
        ({"HTTP_PROXY": "{http}", "ALL_PROXY": "socks5://{socks}"}, True),
        ({"HTTP_PROXY": "{http}", "NO_PROXY": "[::1],http://127.0.0.1"}, False),
        ({"ALL_PROXY": "socks5://{socks}"}, True),
    ],
)
def test_run_uses_the_proxy_that_httpx_would_select(serve, backend, monkeypatch, variables, is_proxied):
    backend.reply("Direct.")
    with Backend(lambda body: "Proxied.") as proxy, start_socks_proxy(proxy) as socks:
        client = create_openai_client(serve())  # Created first, so that the client itself uses no proxy.
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(http=get_backend_address(proxy), socks=socks))
        assert get_text_deltas(Chat(client).stream_run()) == ["Proxied." if is_proxied else "Direct."]


def test_proxy_variables_are_parsed_without_the_private_httpx_function(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", "inside.test")
    monkeypatch.delattr(httpx._utils, "get_environment_proxies")
    assert get_environment_proxies(httpx) == {"https://": "http://proxy.test:3128", "all://*inside.test": None}
