"""HTTP requests to a backend. Every failure is raised as a BackendError with the credentials redacted.

`BackendClient` sends the requests that shim builds. `forward_request` proxies an app's request unchanged, to a legacy
service or from the gateway to its backend.
"""

import copy
import email.utils
import json
import math
import re
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar
from urllib.parse import unquote

from pydantic_core import from_json, to_json
from tenacity import AsyncRetrying

from shim.backends import sse
from shim.backends.endpoints import Endpoint, build_path
from shim.backends.profiles import KINDS, Profile
from shim.backends.retries import create_retrier
from shim.model.errors import BackendError, InvalidRequestError, find_request_id, sanitize_identifier
from shim.model.exclusions import PROBE_HEADER
from shim.model.objects import Json
from shim.runtime.base import HttpResponse, Runtime, StreamingBody
from shim.sdk import openai_sdk
from shim.sdk.http import HttpClient, HttpxResponse

T = TypeVar("T")
RequestContent = bytes | AsyncIterator[bytes] | None

_MAX_ERROR_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True)
class BackendClient:
    """An endpoint, and the runtime through which one run or one call sends requests to it."""

    endpoint: Endpoint
    runtime: Runtime
    profile: Profile = KINDS["standard"]

    def with_timeout(self, seconds: float) -> "BackendClient":
        """Returns a copy whose connect, read, write and pool timeouts are all `seconds`."""
        return self.with_endpoint(timeout=dict.fromkeys(self.endpoint.timeout, seconds))

    def with_headers(self, headers: Mapping[str, str]) -> "BackendClient":
        return self.with_endpoint(headers={**self.endpoint.headers, **headers}) if headers else self

    def with_endpoint(self, **changes: Any) -> "BackendClient":
        return replace(self, endpoint=replace(self.endpoint, **changes))

    def run_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs one of this client's coroutines from blocking code, such as an operation."""
        return self.runtime.run_coroutine(coroutine)

    async def request_json(self, method: str, *path: str, body: Json | None = None) -> Json:
        """Sends one JSON request, and retries transient failures. Each segment of `path` is URL-escaped."""
        response: Json = await self.create_retrier()(self.request_json_once, method, build_path(*path), body)
        return response

    async def request_json_once(self, method: str, path: str, body: Json | None = None) -> Json:
        """Sends one JSON request without retries."""
        async with self.open_response(method, path, body) as response:
            return await self.read_json(response)

    @asynccontextmanager
    async def open_response(self, method: str, path: str, body: Json | None = None) -> AsyncIterator[HttpxResponse]:
        """Yields a successful response with its body unread, and closes it on exit. Otherwise raises BackendError."""
        response = await self.send_request(method, path, None if body is None else to_json(body), self.endpoint.query)
        try:
            with self.translate_errors():
                if not response.is_success:
                    raise await self.read_error(response)
                yield response
        except BackendError as error:
            error.request_id = error.request_id or self.get_request_id(response.headers)
            if error.is_rate_limit:  # Azure reports it in the stream, with the delay in the response headers.
                error.retry_after = _parse_retry_after(response.headers) or error.retry_after
            raise
        finally:
            await self.runtime.close(response)

    async def send_request(
        self, method: str, path: str, content: RequestContent, query: list[tuple[str, str]]
    ) -> HttpxResponse:
        """Returns the response for any status code. The caller must close it."""
        endpoint = self.endpoint
        request = openai_sdk.get_httpx_module(self.runtime.http).Request(
            method,
            endpoint.url + path,
            params=query or None,
            headers={"content-type": "application/json", **endpoint.headers} if content else endpoint.headers,
            content=content,
            extensions={"timeout": dict(endpoint.timeout)},
        )
        options = {**endpoint.send_options, "follow_redirects": False}  # A redirect could send a key to another host.
        with self.translate_errors():
            return await self.runtime.send_request(self._get_http_client(), request, **options)

    async def read_body(self, response: HttpxResponse) -> bytes:
        """Reads the entire body of `response`, and closes it."""
        limit = sse.MAX_EVENT_BYTES if response.is_success else _MAX_ERROR_BYTES
        try:
            with self.translate_errors():
                content = await self._read_until_limit(limit, response)
        finally:
            await self.runtime.close(response)
        if len(content) > limit:
            raise BackendError(
                f"The backend's HTTP {response.status_code} response is over the limit of {limit:,} bytes.",
                reason="answer_too_large",
            )
        return bytes(content)

    async def read_json(self, response: HttpxResponse) -> Json:
        content = await self.read_body(response)
        try:
            return dict(_parse_json(content))
        except (ValueError, TypeError, RecursionError):
            request_line = f"{response.request.method} {response.request.url.path}"
            raise BackendError(
                f"The backend's response to {request_line} is not a JSON object.", reason="malformed_answer"
            ) from None

    def get_request_id(self, headers: Mapping[str, str]) -> str | None:
        """Returns the backend's request id from the response `headers`."""
        return self._redact_token(find_request_id(headers))

    def _redact_token(self, token: str | None) -> str | None:
        return token and sanitize_identifier(self.endpoint.redact(token))

    def create_retrier(self, is_retry_safe: Callable[[BackendError], bool] = lambda error: True) -> AsyncRetrying:
        return create_retrier(self.endpoint.retries, self.runtime, is_retry_safe)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Converts a network error to a BackendError. Redacts any BackendError, and normalizes its rate limit codes."""
        try:
            try:
                yield
            except openai_sdk.get_transport_error_types() as error:
                self.runtime.raise_if_interrupted()  # An interrupt's socket shutdown raises a network error.
                subject = f"The backend at {self.endpoint.name}"
                raise convert_transport_error(error, subject, self.endpoint.timeout["read"]) from error
        except BackendError as error:
            error.message = self.endpoint.redact(error.message)
            error.codes = set(map(self.endpoint.redact, error.codes))
            error.request_id = self._redact_token(error.request_id)
            if error.codes & self.profile.throttle_codes:
                error.codes = {"rate_limit_exceeded"}
            raise

    def _get_http_client(self) -> HttpClient:
        http = self.runtime.http
        if not self.endpoint.is_client_host and http.event_hooks["request"]:
            hooks = {}  # A request hook may add a credential.
        elif PROBE_HEADER in self.endpoint.headers and http.event_hooks["response"]:
            hooks = {"request": http.event_hooks["request"]}  # A response hook may raise for the 404 of a probe.
        else:
            return http
        http_copy = copy.copy(http)  # The connections and proxy are shared.
        http_copy.event_hooks = hooks
        return http_copy

    async def _read_until_limit(self, limit: int, response: HttpxResponse) -> bytearray:
        """Returns the body, but stops reading after the first chunk that exceeds `limit` bytes in total."""
        content = bytearray()
        async for chunk in self.runtime.iter_chunks(response):
            content += chunk
            if len(content) > limit:
                break
        return content

    async def read_error(self, response: HttpxResponse) -> BackendError:
        content = bytes(await self._read_until_limit(_MAX_ERROR_BYTES, response))
        is_over_limit = len(content) > _MAX_ERROR_BYTES
        if response.is_redirect:
            content = f"It redirects to {response.headers.get('location')}. Use the final URL.".encode()
        error = parse_error_response(response.status_code, response.headers, content)
        if response.status_code == 404 and not error.codes:
            error.message += f" Does the backend serve {response.request.url.path}?"
        if is_over_limit:
            error.message += f" The rest is over the limit of {_MAX_ERROR_BYTES:,} bytes."
            error.should_retry = False
        return error


def _parse_json(content: bytes) -> Any:
    """Parses `content`. A lone surrogate, which is valid JSON but cannot be stored, is replaced by U+FFFD."""
    try:
        return from_json(content)
    except ValueError:
        text = json.dumps(json.loads(content), ensure_ascii=False)
        return from_json(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def parse_error_response(status: int, headers: Mapping[str, str], content: bytes) -> BackendError:
    """Returns the BackendError for an unsuccessful response, including the retry hints in `headers`."""
    body: object = content.decode(errors="replace").strip()
    with suppress(ValueError):
        body = from_json(content)
    error = BackendError.from_body(body, status)
    error.headers = headers
    error.request_id = find_request_id(headers) or error.request_id
    error.retry_after = _parse_retry_after(headers) or error.retry_after
    error.should_retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    return error


def classify_network_failure(error: BackendError) -> Literal["timeout", "connection"] | None:
    """Returns the type of network failure that caused `error`, or None if it has another cause."""
    cause = error.__cause__
    if "connection_error" not in error.codes or not isinstance(cause, openai_sdk.get_transport_error_types()):
        return None
    return "timeout" if type(cause).__name__.endswith("Timeout") else "connection"


def convert_transport_error(error: BaseException, subject: str, read_timeout: float | None = None) -> BackendError:
    """Converts the httpx `error` to a BackendError whose message starts with `subject`, such as "The backend"."""
    kind = type(error).__name__
    if kind == "ReadTimeout":
        duration = f" for {read_timeout:g} seconds" if read_timeout else ""
        return BackendError.from_connection_failure(
            f"{subject} stalled: it sent nothing{duration}, and the read timed out.", kind
        )
    if kind == "LocalProtocolError":  # Its message quotes the invalid header, which is usually the key.
        return BackendError(
            f"{subject} was not called: a header, such as the API key, is empty or malformed.",
            reason="malformed_header",
        )
    description = "could not be reached" if kind.startswith(("Connect", "Pool", "Proxy")) else "dropped the connection"
    return BackendError.from_connection_failure(f"{subject} {description} ({kind}: {error}).", kind)


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) / per_second):
                return max(seconds, 0)
    date = email.utils.parsedate_tz(headers.get("retry-after"))
    return max(email.utils.mktime_tz(date) - time.time(), 0) if date else None


_HOP_BY_HOP_HEADERS = {"connection", "keep-alive", "transfer-encoding", "content-encoding", "content-length"}
_ORIGIN_SERVER_HEADERS = {"set-cookie", "date", "server"}


async def forward_request(
    backend: BackendClient,
    method: str,
    path: str,
    content: RequestContent,
    *,
    should_stream: Callable[[HttpxResponse], bool],
) -> HttpResponse:
    """Returns the backend's response. A successful body is streamed if `should_stream`; any other is buffered."""
    validate_path(path.partition("?")[0])
    endpoint = backend.endpoint
    response = await backend.send_request(method, path, content, [])
    dropped_headers = _HOP_BY_HOP_HEADERS if endpoint.is_client_host else _HOP_BY_HOP_HEADERS | _ORIGIN_SERVER_HEADERS
    headers = {name: value for name, value in response.headers.items() if name not in dropped_headers}
    if response.is_success and should_stream(response):
        return HttpResponse(response.status_code, headers, _ForwardedBody(backend.runtime, response))
    body = await backend.read_body(response)
    if not response.is_success and not endpoint.is_client_host:  # The app's key needs no redaction.
        body = endpoint.redact(body.decode(errors="replace")).encode()
    return HttpResponse(response.status_code, headers, body)


def validate_path(path: str) -> None:
    """Raises InvalidRequestError if a server could resolve `path` to another resource, as in path traversal."""
    if not all(_is_plain_segment(unquote(segment)) for segment in path.split("/")[1:]):
        raise InvalidRequestError("Invalid URL.", status=404)


class _ForwardedBody(StreamingBody):
    """The body of a backend's response, forwarded as it arrives."""

    def __init__(self, runtime: Runtime, response: HttpxResponse) -> None:
        self._runtime = runtime
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._runtime.iter_chunks(self._response)

    async def aclose(self) -> None:
        await self._runtime.close(self._response)


def _is_plain_segment(segment: str) -> bool:
    """Returns whether every server parses `segment` as one segment, so the validated path is the one that is used."""
    return segment not in ("", ".", "..") and not re.search(r"[/\\%?#;]", segment)
