"""The gateway's HTTP client for backends: httpx's interface over aiohttp, whose reads use far less CPU time."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp
import openai
import yarl

from shim.model.errors import ShimError
from shim.sdk import openai_sdk
from shim.sdk.http import get_environment_proxies

httpx: Any = openai_sdk.get_httpx_module(openai.DefaultAsyncHttpxClient)


def create_http_client() -> Any:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=5, ssl=httpx.create_ssl_context()),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("accept", "accept-encoding", "content-type"),
    )
    mounts = {
        pattern: _SocksTransport(proxy) if proxy and proxy.startswith("socks") else _AiohttpTransport(session, proxy)
        for pattern, proxy in get_environment_proxies(httpx).items()
    }
    return httpx.AsyncClient(transport=_AiohttpTransport(session, None), mounts=mounts, trust_env=False)


class _AiohttpTransport(httpx.AsyncBaseTransport):  # type: ignore[misc]
    """An httpx transport that sends through aiohttp, directly or by one HTTP proxy."""

    def __init__(self, session: aiohttp.ClientSession, proxy: str | None) -> None:
        self._session = session
        self._proxy = proxy

    async def handle_async_request(self, request: Any) -> Any:
        timeout = request.extensions["timeout"]
        is_buffered = isinstance(request.stream, httpx.ByteStream)
        with _convert_aiohttp_errors():
            response = await self._session.request(
                request.method,
                yarl.URL(str(request.url), encoded=True),
                headers=[pair for pair in request.headers.multi_items() if pair[0] != "transfer-encoding"],
                data=(request.content or None) if is_buffered else aiter(request.stream),
                allow_redirects=False,
                proxy=self._proxy,
                timeout=aiohttp.ClientTimeout(connect=timeout["connect"], sock_read=timeout["read"]),
            )
        return httpx.Response(response.status, headers=response.raw_headers, stream=_AiohttpByteStream(response))

    async def aclose(self) -> None:
        await self._session.close()


class _SocksTransport(httpx.AsyncBaseTransport):  # type: ignore[misc]
    """A lazily created httpx transport for SOCKS proxies, which aiohttp does not support."""

    def __init__(self, proxy: str) -> None:
        self._proxy = proxy
        self._transport: Any = None

    async def handle_async_request(self, request: Any) -> Any:
        if self._transport is None:
            limits = httpx.Limits(max_connections=None)
            try:
                self._transport = httpx.AsyncHTTPTransport(proxy=httpx.Proxy(self._proxy), limits=limits)
            except (ImportError, ValueError) as error:
                raise httpx.ProxyError(str(error)) from error
        return await self._transport.handle_async_request(request)

    async def aclose(self) -> None:
        if self._transport:
            await self._transport.aclose()


class _AiohttpByteStream(httpx.AsyncByteStream):  # type: ignore[misc]
    """The body of an aiohttp response as an httpx stream."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _convert_aiohttp_errors():
            async for chunk, _ in self._response.content.iter_chunks():
                if chunk:
                    yield chunk

    async def aclose(self) -> None:
        self._response.release()  # Closes the connection if the response has not been fully read.


@contextmanager
def _convert_aiohttp_errors() -> Iterator[None]:
    try:
        yield
    except aiohttp.SocketTimeoutError as error:
        raise httpx.ReadTimeout(str(error)) from error
    except (TimeoutError, aiohttp.ClientConnectorError) as error:
        raise httpx.ConnectError(str(error)) from error
    except aiohttp.ClientError as error:
        if isinstance(error.__cause__, ShimError):  # Raised while iterating over the request body.
            raise error.__cause__ from None
        raise httpx.ReadError(type(error).__name__) from error  # The message can contain request headers.
