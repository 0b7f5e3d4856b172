"""Requests that the gateway forwards to a backend, with that backend's key.

With several tenants, only two kinds are allowed: requests that store nothing on the backend, and requests for the
tenant's files and vector stores. `FileCall` routes a file request, and `Passthrough` sends a request to one backend.
"""

import io
import re
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import IO
from urllib.parse import parse_qsl, urlencode

from pydantic_core import to_json
from starlette.requests import Request
from starlette.types import Message

from shim.api import http
from shim.api.http import MultipartForm, parse_json
from shim.app import shared_files
from shim.app.file_routing import route_file_request
from shim.backends import endpoints
from shim.backends.client import BackendClient, RequestContent, forward_request, validate_path
from shim.engine.context import CallContext
from shim.engine.files.locations import FileLocations
from shim.engine.files.ownership import BackendAccessControl
from shim.gateway.transport import iter_limited_body, read_body
from shim.model.errors import InvalidRequestError
from shim.runtime.base import HttpResponse, run_in_pool
from shim.settings.schema import DEFAULT_BACKEND

_FORWARDED_HEADERS = {"accept", "content-type", "openai-beta", "user-agent", "x-dashscope-async", "x-dashscope-sse"}
_DEPLOYMENT_PREFIX_PATTERN = re.compile(r"^/deployments/[^/]+")
_STATELESS_REQUEST_PATTERN = re.compile(
    r"GET /models(/[^/]+)?|POST /(chat/completions|completions|responses|embeddings|moderations"
    r"|audio/(speech|transcriptions|translations)|images/(generations|edits)|services/(aigc|embeddings|rerank)/.+)"
)
_FILE_PATH_PATTERN = re.compile(r"/(files|vector_stores)(/.*)?")
_UPLOAD_PATH_PATTERN = re.compile(r"/(files|audio/(transcriptions|translations)|images/edits)")
_CHUNK_BYTES = 1024 * 1024


class Passthrough:
    """One request that the gateway forwards to its backend. `prefix` is the API's, such as /v1, and `path` the rest."""

    def __init__(
        self, context: CallContext, request: Request, prefix: str, path: str, backend: BackendClient | None = None
    ) -> None:
        self._limits = context.settings.gateway
        self._access_control = BackendAccessControl(context)
        self._request = request
        self._path = path
        self._path_without_deployment = _DEPLOYMENT_PREFIX_PATTERN.sub("", path)
        self._query = request.scope["query_string"].decode("latin-1")
        backend = backend or context.create_backend_client(streamed=True)
        url = backend.endpoint.url
        if prefix == "/api/v1":
            url = endpoints.build_model_studio_native_url(url)
        elif prefix == "/openai" and backend.profile.deployments_url:
            url = backend.profile.deployments_url(url)
        elif prefix == "/openai":  # An Azure client in front of another kind of backend.
            self._path = self._path_without_deployment
            self._query = urlencode([(name, value) for name, value in parse_qsl(self._query) if name != "api-version"])
        forwarded_headers = {name: value for name, value in request.headers.items() if name in _FORWARDED_HEADERS}
        self._backend = backend.with_endpoint(url=url, headers={**forwarded_headers, **backend.endpoint.headers})

    async def respond(self) -> HttpResponse:
        validate_path(self._path)
        method, file_path_match = self._request.method, _FILE_PATH_PATTERN.fullmatch(self._path_without_deployment)
        path_ids = shared_files.get_path_ids(self._path_without_deployment) if file_path_match else []
        is_collection = bool(file_path_match) and not path_ids
        content: RequestContent
        if not await run_in_pool("store", self._access_control.is_enforced):
            content = self._stream_body()
        elif is_collection and method == "GET":
            return await shared_files.list_accessible_objects(
                self._access_control, self._backend, self._path, self._query
            )
        elif file_path_match or _STATELESS_REQUEST_PATTERN.fullmatch(f"{method} {self._path_without_deployment}"):
            content = await self._read_authorized_body(*path_ids)
        else:
            message = "This endpoint stores objects that the gateway cannot isolate by tenant."
            raise InvalidRequestError(message, status=403)

        is_creation = shared_files.is_create_request(method, self._path_without_deployment)
        path = f"{self._path}?{self._query}" if self._query else self._path
        response = await forward_request(self._backend, method, path, content, should_stream=lambda _: not is_creation)
        if is_creation:
            await run_in_pool("store", shared_files.record_created_objects, self._access_control, response)
        return response

    def _stream_body(self) -> AsyncIterator[bytes] | None:
        """Returns the request's body as a stream, or None if there is no body."""
        headers = self._request.headers
        if "transfer-encoding" not in headers and headers.get("content-length", "0") == "0":
            return None
        if "content-length" in headers:
            forwarded_headers = {**self._backend.endpoint.headers, "content-length": headers["content-length"]}
            self._backend = self._backend.with_endpoint(headers=forwarded_headers)
        return iter_limited_body(self._request, self._limits.max_upload_bytes)

    async def _read_authorized_body(self, *ids: str) -> RequestContent:
        """Returns the request's body if the tenant may access `ids` and every id in the body."""
        is_form = self._request.headers.get("content-type", "").startswith("multipart/form-data")
        if is_form and _UPLOAD_PATH_PATTERN.fullmatch(self._path_without_deployment):
            return self._stream_body()
        content = await read_body(self._request, self._limits.max_body_bytes)
        body = parse_json(content)
        await run_in_pool("store", self._access_control.require_access, body, *ids)
        if self._path_without_deployment == "/responses" and isinstance(body, dict):
            body["store"] = False  # A stored item could be quoted by its id from any tenant.
        # Serialized again, so that the backend parses exactly what was checked.
        return to_json(body) if content else None


class FileCall:
    """A file or vector store request whose path does not show whether its object is local.

    `prefix` and `raw_path` are passed to `Passthrough`. `exit_stack` is closed after the response is sent.
    """

    def __init__(
        self, context: CallContext, request: Request, prefix: str, raw_path: str, exit_stack: ExitStack
    ) -> None:
        self._context = context
        self._locations = FileLocations(context)
        self._request = request
        self._prefix = prefix
        self._raw_path = raw_path
        self._exit_stack = exit_stack
        self._body: IO[bytes] | None = None
        """The body, if it had to be read before its destination was known."""

    async def respond(self, path: str, request_id: str) -> HttpResponse:
        request, locations = self._request, self._locations
        api_request = http.Request(
            request.method, path, request.scope["query_string"].decode("latin-1"), b"", request_id
        )
        purpose = None
        if (request.method, path) == ("POST", "/files"):
            backend_name = await locations.select_backend_for_new_object()
            # Every purpose goes to that backend, so the body need not be parsed, unless it is to be backed up.
            if (
                backend_name
                and not locations.has_legacy_service
                and locations.is_same_endpoint(backend_name, DEFAULT_BACKEND)
            ):
                return await self._forward_request(DEFAULT_BACKEND)
            await self._spool_body()
            purpose = await run_in_pool("calls", self._build_form().find_field, "purpose")
            api_request = replace(api_request, form=self._build_form())
        else:
            api_request = replace(
                api_request, content=await read_body(request, self._context.settings.gateway.max_body_bytes)
            )
            self._body = io.BytesIO(api_request.content)
        return await route_file_request(self._context, api_request, self._forward_request, purpose=purpose)

    async def _spool_body(self) -> None:
        """Copies the body to a temporary file, since the `purpose` field that routes it may follow the upload."""
        self._body = self._exit_stack.enter_context(tempfile.SpooledTemporaryFile(_CHUNK_BYTES))  # noqa: SIM115
        async for chunk in iter_limited_body(self._request, self._context.settings.gateway.max_upload_bytes):
            await run_in_pool("store", self._body.write, chunk)

    def _build_form(self) -> MultipartForm:
        return MultipartForm(self._request.headers.get("content-type", ""), self._read_chunks())

    def _read_chunks(self) -> Iterator[bytes]:
        if self._body:
            self._body.seek(0)
            yield from iter(partial(self._body.read, _CHUNK_BYTES), b"")

    async def _forward_request(self, backend_name: str, list_query: str | None = None) -> HttpResponse:
        chunks = self._read_chunks()

        async def replay_body() -> Message:
            chunk = await run_in_pool("store", next, chunks, b"")
            return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

        scope = dict(self._request.scope)
        if list_query is not None:
            scope["query_string"] = list_query.encode()
        request = Request(scope, replay_body if self._body else self._request.receive)
        backend = (
            None
            if self._locations.is_same_endpoint(backend_name, DEFAULT_BACKEND)
            else self._locations.connect(backend_name)
        )
        response = await Passthrough(self._context, request, self._prefix, self._raw_path, backend).respond()
        if list_query is None or isinstance(body := response.body, bytes):
            return response
        try:
            return replace(response, body=b"".join([chunk async for chunk in body]))
        finally:
            await body.aclose()
