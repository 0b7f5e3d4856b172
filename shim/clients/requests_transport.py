"""The HTTP client for runs of the dashscope and Azure SDKs, with the certificates and proxies that `requests` would
use.

Runs do not use `requests` itself, which cannot close a connection from another thread.
"""

import os
import ssl
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import openai
from requests.utils import DEFAULT_CA_BUNDLE_PATH, select_proxy

from shim.runtime.process import cache_per_process
from shim.sdk import openai_sdk, pools
from shim.sdk.http import HttpClient

httpx: Any = openai_sdk.get_httpx_module(openai.DefaultHttpxClient)

Certificate = str | tuple[str, ...] | None
"""A client certificate in the format of `requests`: one path, or the paths of the certificate and its key."""

OptionsGetter = Callable[[str], Mapping[str, Any]]
"""A function that returns the `verify`, `cert` and `proxies` that `requests` would use for a URL."""


def create_http_client(get_options: OptionsGetter, *, is_async: bool = False) -> HttpClient:
    """Returns an HTTP client for one SDK call. Its connection pools are shared with other calls."""
    client_class = httpx.AsyncClient if is_async else httpx.Client
    client: HttpClient = client_class(transport=_Transport(get_options), trust_env=False)
    return client


def is_same_origin(url: str, other_url: str) -> bool:
    return httpx.URL(url).netloc == httpx.URL(other_url).netloc and urlsplit(url).scheme == urlsplit(other_url).scheme


class _Transport(httpx.BaseTransport, httpx.AsyncBaseTransport):  # type: ignore[misc]
    """A transport that chooses the certificates and the proxy for each request's host."""

    def __init__(self, get_options: OptionsGetter) -> None:
        self._get_options = get_options

    def handle_request(self, request: Any) -> Any:
        return self._select_transport(httpx.HTTPTransport, request).handle_request(request)

    async def handle_async_request(self, request: Any) -> Any:
        return await self._select_transport(httpx.AsyncHTTPTransport, request).handle_async_request(request)

    def _select_transport(self, transport_class: type, request: Any) -> Any:
        url = str(request.url)
        options = self._get_options(url)
        proxy = select_proxy(url, options.get("proxies"))
        verify, cert = options.get("verify", True), options.get("cert")
        if request.url.scheme != "https":
            verify, cert = True, None
        try:
            return _get_shared_transport(
                transport_class, proxy, verify, tuple(cert) if isinstance(cert, list) else cert
            )
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            raise httpx.ConnectError(f"its certificates or its proxy cannot be used: {error}") from error


@cache_per_process
def _get_shared_transport(transport_class: type, proxy_url: str | None, verify: bool | str, cert: Certificate) -> Any:
    proxy = None
    if proxy_url:
        proxy_url = proxy_url if "://" in proxy_url else f"http://{proxy_url}"
        context = _create_ssl_context(verify, None) if proxy_url.startswith("https:") else None
        # httpx always resolves host names through a SOCKS proxy, and older versions reject the socks5h scheme.
        proxy = httpx.Proxy(proxy_url.replace("socks5h://", "socks5://"), ssl_context=context)
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=100)
    transport = transport_class(verify=_create_ssl_context(verify, cert), proxy=proxy, limits=limits)
    if transport_class is httpx.AsyncHTTPTransport:
        pools.partition_transport_pools(transport)
    return transport


def _create_ssl_context(verify: bool | str, cert: Certificate) -> ssl.SSLContext:
    context: ssl.SSLContext
    if verify is True:
        context = httpx.create_ssl_context()  # Also reads SSL_CERT_FILE, as the runs of an openai client do.
        context.load_verify_locations(DEFAULT_CA_BUNDLE_PATH)
    elif not verify:
        context = httpx.create_ssl_context(verify=False)
    elif os.path.isdir(verify):
        context = ssl.create_default_context(capath=verify)
    else:
        context = ssl.create_default_context(cafile=verify)
    if isinstance(cert, tuple):
        context.load_cert_chain(*cert)
    elif cert:
        context.load_cert_chain(cert)
    return context
