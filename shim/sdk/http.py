"""The parts of httpx that shim uses. openai 3 replaces httpx with httpx2, so neither is imported by name."""

import socket
import sys
import urllib.request
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from types import FrameType, ModuleType
from typing import Any, Protocol

_MAX_FRAME_DEPTH = 6


class HttpClient(Protocol):
    """An httpx client, sync or async."""

    @property
    def is_closed(self) -> bool: ...
    @property
    def event_hooks(self) -> dict[str, list[Any]]: ...
    @event_hooks.setter
    def event_hooks(self, hooks: dict[str, list[Any]]) -> None: ...
    def send(self, request: Any, *, stream: bool) -> Any: ...


class HttpxResponse(Protocol):
    """An httpx response whose body may not have been read yet."""

    status_code: int
    headers: Mapping[str, str]
    extensions: Mapping[str, Any]
    http_version: str
    is_success: bool
    is_redirect: bool
    is_closed: bool
    is_stream_consumed: bool
    request: Any
    stream: Any

    def iter_bytes(self) -> Iterator[bytes]: ...
    def aiter_bytes(self) -> AsyncIterator[bytes]: ...


def get_environment_proxies(httpx: ModuleType) -> dict[str, str | None]:
    """Returns the proxy variables as `httpx` parses them: a proxy URL, or None for no proxy, by URL pattern."""
    read_proxies = getattr(getattr(httpx, "_utils", None), "get_environment_proxies", _parse_proxy_variables)
    proxies = {}
    for pattern, url in read_proxies().items():
        with suppress(httpx.InvalidURL):  # Older versions raise on NO_PROXY entries that newer ones skip.
            httpx.URL(pattern)
            proxies[pattern] = url
    return proxies


def _parse_proxy_variables() -> dict[str, str | None]:
    variables = urllib.request.getproxies()
    no_proxy_hosts = [host.strip() for host in variables.get("no", "").split(",") if host.strip()]
    if "*" in no_proxy_hosts:
        return {}
    urls = {f"{scheme}://": url for scheme, url in variables.items() if scheme in ("http", "https", "all")}
    proxies = {pattern: url if "://" in url else f"http://{url}" for pattern, url in urls.items()}
    return {**proxies, **{f"all://*{host}": None for host in no_proxy_hosts}}


def find_traced_socket() -> socket.socket | None:
    """Returns the socket of the request whose `trace` callback is running, or None if httpcore's internals differ.

    httpcore exposes a pooled connection only after the response headers arrive, but its stack frame has it earlier.
    """
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MAX_FRAME_DEPTH):
        if frame is None:
            break
        if stream := getattr(frame.f_locals.get("self"), "_network_stream", None):
            return _get_stream_socket(stream)
        frame = frame.f_back
    return None


def find_response_socket(response: HttpxResponse) -> socket.socket | None:
    """Returns the socket that the open `response` uses exclusively, if any. HTTP/2 requests share a socket."""
    stream = response.extensions.get("network_stream")
    return (
        _get_stream_socket(stream)
        if stream and response.http_version == "HTTP/1.1" and not response.is_closed
        else None
    )


def _get_stream_socket(network_stream: Any) -> socket.socket | None:
    stream_socket: socket.socket | None = network_stream.get_extra_info("socket")
    return stream_socket
