"""Handles the dashscope SDK's Assistant API requests in process."""

import io
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import requests
from pydantic_core import from_json

from shim.api.http import Request
from shim.app.application import App
from shim.app.handler import NETWORK_FAILURE_HEADER, handle_request
from shim.backends.endpoints import Endpoint, build_model_studio_responses_url
from shim.clients.requests_transport import create_http_client, is_same_origin
from shim.dialects.registry import DASHSCOPE
from shim.engine.context import ClientConnection
from shim.model.credential import Credential
from shim.runtime.base import StreamingBody
from shim.runtime.threads import ThreadRuntime
from shim.sdk import openai_sdk

_ASSISTANTS_PATH_PATTERN = re.compile(r"(?P<base>.*?)(?P<path>/(?:assistants|threads)(?:/.*)?)")


class RequestsModuleProxy:
    """A replacement for the `requests` module inside the SDK, whose sessions send Assistant API calls to shim."""

    def __init__(self, get_app: Callable[[], App | None]) -> None:
        class Session(requests.Session):
            def get_adapter(self, url: str) -> Any:
                app = _ASSISTANTS_PATH_PATTERN.fullmatch(urlsplit(url).path) and get_app()
                return _InProcessAdapter(app, self) if app else super().get_adapter(url)

        self.Session = Session

    def __getattr__(self, name: str) -> Any:
        return getattr(requests, name)


class _InProcessAdapter:
    """A `requests` transport adapter that calls shim's entry point instead of the network."""

    def __init__(self, app: App, sdk_session: requests.Session) -> None:
        self._app = app
        self._sdk_session = sdk_session

    def send(self, request: Any, timeout: Any = None, **options: Any) -> requests.Response:
        url = urlsplit(request.url)
        path_match = _ASSISTANTS_PATH_PATTERN.fullmatch(url.path)
        assert path_match
        connect_timeout, read_timeout = timeout if isinstance(timeout, tuple) else (timeout, timeout)
        base_url = f"{url.scheme}://{url.netloc}{path_match['base']}"
        endpoint = Endpoint(
            url=base_url,
            headers={name.lower(): value for name, value in request.headers.items()},
            timeout={"connect": connect_timeout, "read": read_timeout, "write": read_timeout, "pool": read_timeout},
            query=parse_qsl(url.query),
            is_client_host=True,
        )

        def get_options(url: str) -> Mapping[str, Any]:
            if is_same_origin(url, base_url):
                return options
            # A client certificate is a credential, so it is not sent to another host.
            return {**self._sdk_session.merge_environment_settings(url, {}, None, None, None), "cert": None}

        connection = ClientConnection(
            endpoint,
            build_model_studio_responses_url(base_url),
            lambda _: ThreadRuntime(create_http_client(get_options)),
        )
        context = self._app.create_context(DASHSCOPE, connection, Credential(endpoint.key, base_url))
        content = request.body.encode() if isinstance(request.body, str) else request.body or b""
        local_response = handle_request(
            DASHSCOPE, context, Request(request.method, path_match["path"].rstrip("/"), url.query, content)
        )
        if (failure := local_response.headers.get(NETWORK_FAILURE_HEADER)) and isinstance(local_response.body, bytes):
            error_class = requests.ReadTimeout if failure == "timeout" else requests.ConnectionError
            raise error_class(from_json(local_response.body)["message"], request=request)

        response = requests.Response()
        response.request, response.url, response.status_code = request, request.url, local_response.status
        response.raw = (
            io.BytesIO(local_response.body)
            if isinstance(local_response.body, bytes)
            else _RawStream(local_response.body)
        )
        response.headers.update(local_response.headers)
        return response


class _RawStream:
    """A streamed body with the subset of urllib3's interface that `requests` needs to yield chunks unbuffered."""

    def __init__(self, body: StreamingBody) -> None:
        self._body = body
        self.close = body.close

    def stream(self, *arguments: object, **keywords: object) -> Iterator[bytes]:
        try:
            yield from self._body
        except (
            openai_sdk.get_transport_error_types()
        ) as error:  # Raised by a stream that is proxied from a legacy service.
            if type(error).__name__ == "ReadTimeout":
                raise requests.ConnectionError(error) from error
            raise requests.exceptions.ChunkedEncodingError(error) from error
