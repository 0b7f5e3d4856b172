"""In-process handling of an openai client's requests.

The SDK builds each request and reads each response, so its pagination, polling, retries and exceptions are unchanged.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from types import ModuleType
from typing import Any

import openai
from pydantic_core import from_json

from shim.api.http import MultipartForm, Request, SseBody
from shim.app.application import App
from shim.app.file_routing import route_file_request
from shim.app.handler import NETWORK_FAILURE_HEADER, build_error_result, encode_response, handle_request
from shim.app.shared_files import forward_authorized_request
from shim.backends.client import classify_network_failure
from shim.backends.endpoints import Endpoint, build_azure_responses_url, identifies_azure_resource
from shim.clients.replayable_body import ReplayableBody
from shim.dialects import openai_rendering
from shim.dialects.registry import OPENAI
from shim.engine.context import CallContext, ClientConnection
from shim.engine.files.locations import CLIENT_BACKEND_NAME, FileLocations
from shim.model.credential import Credential
from shim.model.errors import BackendError, InvalidRequestError, StoreError
from shim.model.objects import Json
from shim.runtime import event_loop
from shim.runtime.base import (
    HttpResponse,
    LoopQueue,
    Runtime,
    StreamingBody,
    ThreadQueue,
    as_async_iterator,
    run_in_pool,
    run_without_loop,
)
from shim.runtime.event_loop import LoopRuntime, mark_loop_responsive
from shim.runtime.threads import ThreadRuntime, get_shared_http_client
from shim.sdk import openai_sdk


class LocalCall:
    """One request of an openai client, for which shim replaces the client's HTTP library."""

    def __init__(self, app: App, client: Any, options: Any) -> None:
        self._app = app
        self._client = client
        self._http_client = openai_sdk.get_http_client(client)
        self._path = "/" + options.url.lstrip("/").partition("?")[0]
        self._max_retries = options.get_max_retries(client.max_retries)
        self._is_azure = isinstance(client, openai.AzureOpenAI | openai.AsyncAzureOpenAI)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._queue: ThreadQueue | LoopQueue | None = None
        self._final_failure: HttpResponse | None = None
        """A network failure after which the request must not run again, although the SDK retries it."""
        self.sdk_client = openai_sdk.create_client_view(
            client, self._send if isinstance(client, openai.OpenAI) else self._asend
        )
        """The client that the SDK is to send this one request with."""
        if not callable(options.post_parser):
            options.post_parser = self._bypass_sse_parsing

    def _send(self, request: Any, *, stream: bool = False, **send_options: Any) -> Any:
        context = self._create_context(request, send_options)
        api_request = Request(request.method, self._path, request.url.query.decode(), request.read())
        return self._convert_response(
            request, self._final_failure or handle_request(OPENAI, context, api_request), stream
        )

    def _create_context(self, request: Any, send_options: Json) -> CallContext:
        if self._http_client.is_closed:
            raise RuntimeError("Cannot send a request, as the client has been closed.")
        connection = self._build_connection(request, send_options)
        return self._app.create_context(OPENAI, connection, self._build_credential(connection.endpoint))

    def _convert_response(self, request: Any, response: HttpResponse, stream: bool) -> Any:
        httpx, body = openai_sdk.get_httpx_module(request), response.body
        if (failure := response.headers.get(NETWORK_FAILURE_HEADER)) and isinstance(body, bytes):
            if response.headers.get("x-should-retry") == "false":
                self._final_failure = response
            error_class = httpx.ReadTimeout if failure == "timeout" else httpx.ConnectError
            raise error_class(from_json(body)["error"]["message"], request=request)
        if isinstance(body, SseBody):
            self._queue = body.queue
        elif not stream and not isinstance(body, bytes):
            body = b"".join(body)
        content = {"content": body} if isinstance(body, bytes) else {"stream": _get_stream_class(httpx)(body)}
        return openai_sdk.set_zero_elapsed(
            httpx.Response(response.status, headers=response.headers, request=request, **content)
        )

    async def _asend(self, request: Any, **options: Any) -> Any:
        self._record_event_loop()
        return await run_in_pool("calls", partial(self._send, request, **options))

    def _record_event_loop(self) -> None:
        self._loop = asyncio.get_running_loop()
        mark_loop_responsive(self._loop)  # The request may read a run before the loop runs its other callbacks.
        event_loop.record_client_loop(self._http_client, self._loop)

    def _build_connection(self, request: Any, send_options: Json) -> ClientConnection:
        url = str(self._client.base_url).partition("?")[0].rstrip("/")
        endpoint = Endpoint(
            url=str(request.url).partition("?")[0].removesuffix(self._path) if self._is_azure else url,
            headers=dict(request.headers),
            timeout=request.extensions["timeout"],
            retries=self._max_retries,
            query=request.url.params.multi_items(),
            send_options=send_options,
            is_client_host=True,
        )
        return ClientConnection(
            endpoint, build_azure_responses_url(url) if self._is_azure else url, self._create_runtime
        )

    def _build_credential(self, endpoint: Endpoint) -> Credential:
        url = str(self._client.base_url)
        return Credential(
            key=endpoint.key or str(self._client.api_key),
            client_url=url,
            is_from_provider=openai_sdk.has_key_provider(self._client),
            is_azure=identifies_azure_resource(url, is_azure_client=self._is_azure),
        )

    def _create_runtime(self, streamed: bool) -> Runtime:
        if self._loop is None:
            return ThreadRuntime(self._http_client)
        if streamed:
            return LoopRuntime(self._http_client, self._loop)
        # A polled run must outlive its caller's loop, which may last for one web request.
        if openai_sdk.is_default_http_client(self._http_client):
            return ThreadRuntime(get_shared_http_client())
        return LoopRuntime(self._http_client, event_loop.select_polled_run_loop(self._http_client, self._loop))

    def _bypass_sse_parsing(self, parsed: Any) -> Any:
        """Passes events to the SDK's stream as objects. Encoding them for the SDK to parse would triple the cost."""
        queue = self._queue
        if queue and isinstance(parsed, openai.Stream | openai.AsyncStream) and not parsed.response.is_stream_consumed:
            response = parsed.response
            events = (
                _iterate_events(queue, response)
                if isinstance(queue, ThreadQueue)
                else _aiterate_events(queue, response)
            )
            openai_sdk.replace_events(parsed, events)
        return parsed


def _iterate_events(queue: ThreadQueue, response: Any) -> Iterator[object]:
    try:
        while (batch := queue.get()) is not None:
            for event in batch:
                if rendered := openai_rendering.render_event(event):
                    yield _build_sdk_event(rendered, response)
    finally:
        response.close()


async def _aiterate_events(queue: LoopQueue, response: Any) -> AsyncIterator[object]:
    try:
        while (batch := await queue.get()) is not None:
            for event in batch:
                if rendered := openai_rendering.render_event(event):
                    yield _build_sdk_event(rendered, response)
    finally:
        await response.aclose()


def _build_sdk_event(rendered: tuple[str, Json], response: Any) -> object:
    name, data = rendered
    if name == "error":
        raise openai.APIError(data["error"]["message"], response.request, body=data["error"])
    return openai_sdk.build_event(name, data)


@cache
def _get_stream_class(httpx: ModuleType) -> Any:
    """Returns the adapter from a StreamingBody to a byte stream of the `httpx` module."""

    class Stream(httpx.SyncByteStream, httpx.AsyncByteStream):  # type: ignore[misc,name-defined]
        def __init__(self, body: StreamingBody) -> None:
            self._body = body
            self.close, self.aclose = body.close, body.aclose

        def __iter__(self) -> Iterator[bytes]:
            return iter(self._body)

        def __aiter__(self) -> AsyncIterator[bytes]:
            return aiter(self._body)

    return Stream


@dataclass(frozen=True)
class _NativeResponse(HttpResponse):
    """A response from the client's HTTP library. Routing reads `status` and `body`, and the SDK receives `original`."""

    original: Any


class FileCall(LocalCall):
    """A `/files` or `/vector_stores` request whose path does not show whether its object is local."""

    def __init__(self, app: App, client: Any, options: Any) -> None:
        super().__init__(app, client, options)
        bodies = (options.extra_json, options.json_data)
        self._purpose = next((body["purpose"] for body in bodies if isinstance(body, dict) and "purpose" in body), None)

    def _send(self, request: Any, **options: Any) -> Any:
        return run_without_loop(self._route_request(request, **options))

    async def _asend(self, request: Any, **options: Any) -> Any:
        self._record_event_loop()
        return await self._route_request(request, **options)

    async def _route_request(self, request: Any, *, stream: bool = False, **send_options: Any) -> Any:
        context, api_request = self._create_context(request, send_options), self._convert_request(request)
        locations = FileLocations(context, context.connection.create_runtime(True))
        if not (api_request.form and locations.has_legacy_service):
            return await self._respond(locations, api_request, request, stream, send_options)
        body = ReplayableBody(request.stream)  # The upload is backed up after it has been sent.
        request.stream = _get_stream_class(openai_sdk.get_httpx_module(request))(body)
        api_request = replace(api_request, form=MultipartForm(request.headers["content-type"], body.replay_chunks()))
        try:
            return await self._respond(locations, api_request, request, stream, send_options)
        finally:
            body.close_recording()

    async def _respond(
        self, locations: FileLocations, api_request: Request, request: Any, stream: bool, send_options: Json
    ) -> Any:
        context = locations.context

        async def forward(backend_name: str, list_query: str | None = None) -> HttpResponse:
            if list_query is None and locations.is_same_endpoint(backend_name, CLIENT_BACKEND_NAME):
                return await self._send_unchanged(request, stream, send_options)
            content: Any = api_request.content or None
            if api_request.form:
                content = as_async_iterator(request.stream) if self._loop else iter(request.stream)
            return await forward_authorized_request(
                context,
                locations.connect(backend_name),
                api_request if list_query is None else replace(api_request, raw_query=list_query),
                request.headers,
                content,
                stream=stream and list_query is None,
            )

        try:
            response = await route_file_request(
                context, api_request, forward, purpose=self._purpose, runtime=locations.runtime
            )
            if isinstance(response, _NativeResponse):
                return response.original
            if stream or isinstance(response.body, bytes):
                return self._convert_response(request, response, stream)
            # Buffering the content of a local file blocks on the store.
            return await locations.runtime.run_in_request_pool(self._convert_response, request, response, stream)
        except (BackendError, InvalidRequestError, StoreError) as error:
            if isinstance(error, BackendError) and classify_network_failure(error) and error.__cause__:
                raise error.__cause__ from None  # The SDK retries the request, and converts the exception.
            return self._convert_response(
                request, encode_response(OPENAI, build_error_result(OPENAI, error), api_request.id), stream
            )

    def _convert_request(self, request: Any) -> Request:
        query, content_type = request.url.query.decode(), request.headers.get("content-type", "")
        if content_type.startswith("multipart/"):
            return Request(request.method, self._path, query, b"", form=MultipartForm(content_type, request.stream))
        return Request(request.method, self._path, query, request.read())

    async def _send_unchanged(self, request: Any, stream: bool, send_options: Json) -> _NativeResponse:
        result = self._http_client.send(request, stream=stream, **send_options)
        response = await result if self._loop else result
        body = b""
        # Routing reads a new object's id. It may discard an error response, whose connection must be released.
        if request.method == "POST" or not response.is_success:
            body = await response.aread() if self._loop else response.read()
        return _NativeResponse(response.status_code, {}, body, response)
