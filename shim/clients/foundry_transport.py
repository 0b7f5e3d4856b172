"""In-process handling of the azure-ai-agents SDK's requests.

Each `AgentsClient`'s transport is wrapped in one of shim's. A transport is below the SDK's retries and authentication,
so each request has a current token, and shim never handles the app's credential object.

File and vector store requests are routed as an openai client's are. On the project they go to `/openai/v1`, which
outlives the classic endpoints.
"""

import asyncio
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import requests
from azure.core.configuration import ConnectionConfiguration
from azure.core.pipeline import transport
from pydantic_core import to_json

from shim.api.http import MultipartForm, Request
from shim.app.application import App
from shim.app.file_routing import MISSING_STATUSES, route_file_request
from shim.app.handler import build_error_result, encode_response, handle_request
from shim.app.paths import is_file_path, is_local_path
from shim.app.shared_files import forward_authorized_request
from shim.backends.client import BackendClient
from shim.backends.endpoints import Endpoint, build_project_credential, build_project_responses_url
from shim.clients.foundry_responses import AsyncResponse, Response, convert_response
from shim.clients.requests_transport import create_http_client, is_same_origin
from shim.dialects.foundry_requests import remove_unsupported_fields
from shim.dialects.registry import FOUNDRY
from shim.engine.context import CallContext, ClientConnection
from shim.engine.files.locations import FileLocations
from shim.engine.key_accounts import parse_jwt_subject
from shim.model.errors import BackendError, InvalidRequestError, StoreError
from shim.runtime.base import HttpResponse, Runtime, run_in_pool, run_without_loop
from shim.runtime.event_loop import LoopRuntime, mark_loop_responsive
from shim.runtime.threads import ThreadRuntime
from shim.sdk.azure_clients import ClientSettings

_PROJECT_URL_PATTERN = re.compile(r".*?/api/projects/[^/]+")
_HUB_URL_PATTERN = re.compile(r"/agents/v1\.0/subscriptions/.*/(assistants|threads|files|vector_stores)($|[/?])")
_HUB_ERROR_MESSAGE = (
    "shim does not support hub-based projects, which have no Responses endpoint. "
    "Use a Foundry project's endpoint: https://ACCOUNT.services.ai.azure.com/api/projects/PROJECT."
)
_MAX_RETRIES = 3  # azure-core's limit for each kind of failure.


class ProjectHandler:
    """Handles one client's requests to a Foundry project, with that client's network settings."""

    def __init__(self, get_app: Callable[[], App | None], client: ClientSettings) -> None:
        self._get_app = get_app
        # The SDK parses its endpoint in the same way, which drops the newline of a value read from a file.
        self._url = urlsplit(client.endpoint)._replace(query="", fragment="").geturl().rstrip("/")
        self._transport = client.transport
        self._config = getattr(client.transport, "connection_config", None) or ConnectionConfiguration()
        self._max_retries = min(client.retries, _MAX_RETRIES)
        self._default_session = requests.Session()
        self._default_session.trust_env = client.uses_environment
        self._newest_token = ""

    def find_app(self, request: Any) -> App | None:
        """Returns the App that handles `request`, or None if the wrapped transport sends it."""
        _, path = self._split_url(request)
        return (
            self._get_app()
            if is_local_path(path) or is_file_path(path) or _HUB_URL_PATTERN.search(request.url)
            else None
        )

    def handle_request(
        self, app: App, request: Any, options: Mapping[str, Any], loop: asyncio.AbstractEventLoop | None
    ) -> HttpResponse:
        """Returns the response. Blocks. `options` are those of the transport's `send`; `loop` is an async client's."""
        url, path = self._split_url(request)
        api_request = Request(request.method, path, urlsplit(request.url).query, _read_content(request))
        try:
            if _HUB_URL_PATTERN.search(request.url):
                raise InvalidRequestError(_HUB_ERROR_MESSAGE)
            connection = self._build_connection(url, request, api_request, options, loop)
            context = app.create_context(FOUNDRY, connection, build_project_credential(url, connection.endpoint.key))
            if is_file_path(api_request.path):
                return _handle_file_request(context, api_request, request, stream=bool(options.get("stream")))
            return handle_request(FOUNDRY, context, api_request)
        except (InvalidRequestError, BackendError, StoreError) as error:
            return encode_response(FOUNDRY, build_error_result(FOUNDRY, error), api_request.id)

    def _split_url(self, request: Any) -> tuple[str, str]:
        """Returns the project's URL and the path below it. The path is "" if `request` is not for a project."""
        url: str = request.url.partition("?")[0]
        if url.startswith(self._url + "/"):
            project_url = self._url
        elif match := _PROJECT_URL_PATTERN.match(
            url
        ):  # Clients that share a policy or a pipeline share one transport too.
            project_url = match[0]
        else:
            return self._url, ""
        return project_url, "/" + url.removeprefix(project_url).lstrip("/")

    def _build_connection(
        self,
        url: str,
        request: Any,
        api_request: Request,
        options: Mapping[str, Any],
        loop: asyncio.AbstractEventLoop | None,
    ) -> ClientConnection:
        connect_timeout = options.get("connection_timeout", self._config.timeout)
        connect_timeout, read_timeout = (
            connect_timeout
            if isinstance(connect_timeout, tuple)
            else (connect_timeout, options.get("read_timeout", self._config.read_timeout))
        )
        endpoint = Endpoint(
            url=url,
            headers={name.lower(): value for name, value in request.headers.items()},
            timeout={"connect": connect_timeout, "read": read_timeout, "write": read_timeout, "pool": read_timeout},
            retries=self._max_retries,
            query=parse_qsl(api_request.raw_query),
            send_options={"auth": self._apply_newest_token},
            is_client_host=True,
        )
        self._newest_token = endpoint.key
        get_options = partial(self._get_network_options, url, options)

        def create_runtime(streamed: bool) -> Runtime:
            # A polled run must outlive its caller's loop, which may last for one web request.
            if loop and streamed:
                return LoopRuntime(create_http_client(get_options, is_async=True), loop)
            return ThreadRuntime(create_http_client(get_options))

        return ClientConnection(endpoint, build_project_responses_url(url), create_runtime)

    def _apply_newest_token(self, request: Any) -> Any:
        """Updates the token in `request`. A run can outlive its first token, but each poll supplies a current one."""
        original_token, newest_token = (
            request.headers.get("authorization", "").removeprefix("Bearer "),
            self._newest_token,
        )
        # One client may act for many users, whose tools see different documents.
        if (
            newest_token != original_token
            and (subject := parse_jwt_subject(original_token))
            and subject == parse_jwt_subject(newest_token)
        ):
            request.headers["authorization"] = f"Bearer {newest_token}"
        return request

    def _get_network_options(self, project_url: str, options: Mapping[str, Any], url: str) -> Mapping[str, Any]:
        session = getattr(self._transport, "session", None)
        session = session if isinstance(session, requests.Session) else self._default_session
        verify = options.get("connection_verify", self._config.verify)
        cert = options.get("connection_cert", self._config.cert)
        network_options = session.merge_environment_settings(
            url, dict(options.get("proxies") or {}), None, verify, cert
        )
        # A client certificate is a credential, so it is not sent to another host.
        return network_options if is_same_origin(url, project_url) else {**network_options, "cert": None}


def _handle_file_request(context: CallContext, api_request: Request, sdk_request: Any, *, stream: bool) -> HttpResponse:
    """Routes a file or vector store request. Blocks. Raises InvalidRequestError, BackendError or StoreError."""
    headers, content, purpose = {}, api_request.content, None
    if isinstance(sdk_request.data, dict):
        purpose = sdk_request.data.get("purpose")
        headers["content-type"], content = _encode_form(sdk_request)
        api_request = replace(api_request, form=MultipartForm(headers["content-type"], [content]))
    locations = FileLocations(context, context.connection.create_runtime(True))

    def respond_locally() -> HttpResponse:
        return handle_request(FOUNDRY, context, _remove_data_sources(api_request))

    async def forward(backend_name: str, list_query: str | None = None) -> HttpResponse:
        request = api_request if list_query is None else replace(api_request, raw_query=list_query)

        def send(backend: BackendClient, body: bytes) -> HttpResponse:
            return locations.runtime.run_coroutine(
                forward_authorized_request(
                    context, backend, request, headers, body, stream=stream and list_query is None
                )
            )

        backend = locations.connect(backend_name)
        if context.settings.is_legacy_service(backend_name):
            classic_backend = context.create_backend_client(backend_name, streamed=True)
            response = send(classic_backend, content)  # The legacy service accepts data sources.
            # The project may still have the object at `/openai/v1`, where runs would find it.
            if response.status not in MISSING_STATUSES or classic_backend.endpoint.url == backend.endpoint.url:
                return response
        return send(backend, content if api_request.form else _remove_data_sources(api_request).content)

    if is_local_path(api_request.path):
        return respond_locally()
    # Routing runs on this thread. For an async client it is a pool thread, and waiting for another could deadlock.
    return run_without_loop(
        route_file_request(context, api_request, forward, purpose=purpose, respond_locally=respond_locally)
    )


def _encode_form(sdk_request: Any) -> tuple[str, bytes]:
    """Returns an upload's content type and body, with Foundry's `filename` field as the file part's name."""
    if not sdk_request.files:  # The SDK omits an empty file.
        raise InvalidRequestError("The file is empty.", param="file")
    fields = dict(sdk_request.data)
    name, content, *part_options = dict(sdk_request.files)["file"]
    content = content.read() if hasattr(content, "read") else content
    if isinstance(sdk_request.files, list):  # azure-core rewinds only a dict's files, so a retry would upload nothing.
        sdk_request.files[:] = [("file", (name, content, *part_options))]
    files = {"file": (fields.pop("filename", None) or name, content, *part_options)}
    form = requests.Request("POST", sdk_request.url, data=fields, files=files).prepare()
    assert isinstance(form.body, bytes)
    return form.headers["content-type"], form.body


def _remove_data_sources(api_request: Request) -> Request:
    """Removes the fields for Azure's data sources. Raises InvalidRequestError unless they are empty."""
    body = api_request.json()
    if not api_request.content or not isinstance(body, dict):
        return api_request
    try:
        remove_unsupported_fields(body.pop("configuration", None))
        return replace(api_request, content=to_json(remove_unsupported_fields(body)))
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None


def _read_content(request: Any) -> bytes:
    """Returns the JSON body, which the app may pass as a file. For an upload's form, a dict, it returns no bytes."""
    content = b"" if isinstance(request.data, dict) else request.data or b""
    content = content.read() if hasattr(content, "read") else content
    return content.encode() if isinstance(content, str) else bytes(content)


class Transport(transport.HttpTransport[Any, Any]):
    """The transport of a sync client."""

    def __init__(self, get_app: Callable[[], App | None], client: ClientSettings) -> None:
        self._wrapped = client.transport
        self._project = ProjectHandler(get_app, client)

    def send(self, request: Any, **options: Any) -> Any:
        if not (app := self._project.find_app(request)):
            return self._wrapped.send(request, **options)
        return convert_response(Response, request, self._project.handle_request(app, request, options, None))

    def open(self) -> None:
        self._wrapped.open()

    def close(self) -> None:
        self._wrapped.close()

    def __enter__(self) -> "Transport":
        self._wrapped.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._wrapped.__exit__(*exception)


class AsyncTransport(transport.AsyncHttpTransport[Any, Any]):
    """The transport of an async client."""

    def __init__(self, get_app: Callable[[], App | None], client: ClientSettings) -> None:
        self._wrapped = client.transport
        self._project = ProjectHandler(get_app, client)

    async def send(self, request: Any, **options: Any) -> Any:
        if not (app := self._project.find_app(request)):
            return await self._wrapped.send(request, **options)
        loop = asyncio.get_running_loop()
        mark_loop_responsive(loop)  # The request may read a run before the loop runs its other callbacks.
        response = await run_in_pool("calls", self._project.handle_request, app, request, options, loop)
        return convert_response(AsyncResponse, request, response)

    async def open(self) -> None:
        await self._wrapped.open()

    async def close(self) -> None:
        await self._wrapped.close()

    async def __aenter__(self) -> "AsyncTransport":
        await self._wrapped.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._wrapped.__aexit__(*exception)
