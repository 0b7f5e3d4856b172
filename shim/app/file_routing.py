"""Routing of `/files` and `/vector_stores` requests: to the store, to backends or, for a list, to both.

Each entry point supplies the function that forwards, since a request to its default backend must be sent unchanged.

A request for a backend's id goes to the backends first, and to the store's copy if none has it. A deletion is confirmed
only after both have made it.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from shim.api.http import Request
from shim.app.file_lists import MergedList, RequestForwarder, has_stored_objects
from shim.app.handler import handle_request
from shim.app.shared_files import get_path_ids
from shim.app.standalone.routes import handle_file_request
from shim.dialects.registry import OPENAI
from shim.engine.context import CallContext
from shim.engine.files import copies, uploads
from shim.engine.files.copies import Copy
from shim.engine.files.locations import CLIENT_BACKEND_NAME, CollectionName, FileLocations
from shim.legacy import file_mirror
from shim.model.content import is_local_file_id
from shim.model.errors import InvalidRequestError, NotFoundError, StoreError
from shim.runtime.base import HttpResponse, Runtime
from shim.settings.schema import DEFAULT_BACKEND
from shim.store.database import open_existing_database

MISSING_STATUSES = (404, 410)

_DELETION_PATH_PATTERN = re.compile(r"/files/[^/]+|/vector_stores/[^/]+(/files/[^/]+)?")


async def route_file_request(
    context: CallContext,
    request: Request,
    forward: RequestForwarder,
    *,
    purpose: str | None = None,
    runtime: Runtime | None = None,
    respond_locally: Callable[[], HttpResponse] | None = None,
) -> HttpResponse:
    """Returns the response to `request`. Raises InvalidRequestError, BackendError or StoreError.

    `purpose` is an upload's form field. `runtime` must be able to run in the caller's thread or event loop, and
    defaults to the connection's. `respond_locally` blocks, and defaults to the routes of the OpenAI dialect.

    During a rollout from a legacy service, `request.form` is read after it has been forwarded.
    """
    respond_locally = respond_locally or partial(handle_request, OPENAI, context, request)
    locations = FileLocations(context, runtime)
    if response := await handle_file_request(context, request, locations.runtime):
        return response
    router = _FileRouter(locations, request, forward, respond_locally)
    return await router.respond(purpose or request.query.get("purpose"))


class _FileRouter:
    """Routes one request."""

    def __init__(
        self,
        locations: FileLocations,
        request: Request,
        forward: RequestForwarder,
        respond_locally: Callable[[], HttpResponse],
    ) -> None:
        self._locations = locations
        self._context = locations.context
        self._run_blocking = locations.runtime.run_in_request_pool
        self._request = request
        self._forward = forward
        self._respond_locally = respond_locally
        self._collection: CollectionName = "files" if request.path.startswith("/files") else "vector_stores"
        self._path_ids = get_path_ids(request.path)
        self._added_file_ids = [file["id"] for file in file_mirror.list_added_files(request)]
        is_in_process = self._context.connection.endpoint.is_client_host
        self._default_backend = CLIENT_BACKEND_NAME if is_in_process else DEFAULT_BACKEND

    async def respond(self, purpose: str | None) -> HttpResponse:
        if self._request.path == "/files" and purpose and purpose not in uploads.LOCAL_PURPOSES:
            return await self._forward(self._default_backend)
        if self._path_ids:
            return await self._respond_for_object()
        return await (self._list_objects() if self._request.method == "GET" else self._create_object())

    async def _list_objects(self) -> HttpResponse:
        locations = self._locations
        if name := await locations.select_backend_for_new_object():
            if not await locations.runtime.run_in_database_pool(has_stored_objects, self._context, self._collection):
                return await self._forward(name)
        else:
            names = [name for name in locations.list_backends()[1:] if await locations.hosts_files(name)]
            name = names[0] if names else None
        return await MergedList(locations, self._request, name, self._forward).respond()

    async def _create_object(self) -> HttpResponse:
        locations, file_ids = self._locations, self._added_file_ids
        if await self._adds_served_copy():
            return await self._respond_with_copied_files()
        if any(map(is_local_file_id, file_ids)):
            return await self._run_blocking(self._respond_locally)
        name = await (
            locations.locate_object("files", file_ids[0]) if file_ids else locations.select_backend_for_new_object()
        )
        if not name:
            return await self._run_blocking(self._respond_locally)
        response = await self._forward(name)
        if locations.has_legacy_service:
            await self._mirror_change(name, response)
        return response

    async def _respond_for_object(self) -> HttpResponse:
        locations, method = self._locations, self._request.method
        copy = next(iter(await self._find_copies(self._collection, self._path_ids[:1])), None)
        is_deletion = method == "DELETE" and _DELETION_PATH_PATTERN.fullmatch(self._request.path)
        is_accessible = bool(copy and method != "GET" and await self._run_blocking(self._can_modify, copy))
        if copies.has_local_changes(copy) and not is_deletion and (method == "GET" or is_accessible):
            return await self._respond_with_copied_files(copy)
        if any(map(is_local_file_id, self._added_file_ids)) or await self._adds_served_copy():
            return await self._add_stored_files(copy)
        try:
            backend_name, response = await self._forward_until_found()
        except Exception:  # Also the exceptions of the client's HTTP library.
            if not copy or method != "GET":
                raise
            return await self._run_blocking(self._respond_locally)
        if copy and await self._should_use_copy(copy, backend_name, response.status):
            return await self._respond_with_copied_files(copy)
        if is_accessible or (locations.has_legacy_service and not copy):
            if is_deletion and response.status < 300:
                await self._run_blocking(file_mirror.apply_deletion, self._context, self._request.path, self._path_ids)
            else:
                await self._mirror_change(backend_name, response)
        return response

    async def _find_copies(self, collection: CollectionName, ids: list[str]) -> list[Copy]:
        def find_copies() -> list[Copy]:
            try:
                return copies.find_copies(self._context, collection, ids)
            except StoreError:  # An app that only uses files may have no store.
                if self._request.method == "DELETE" and open_existing_database(self._context.settings.store):
                    raise
                return []

        return await self._locations.runtime.run_in_database_pool(find_copies) if ids else []

    def _can_modify(self, copy: Copy) -> bool:
        """Returns False for another account's copy. Raises if an unknown account's deletion would miss the copy."""
        if self._request.method != "DELETE":
            return copies.can_access_copy(self._context, copy)
        with suppress(NotFoundError):
            copies.require_copy_access(self._context, copy)
            return True
        return False

    async def _adds_served_copy(self) -> bool:
        file_copies = await self._find_copies("files", self._added_file_ids)
        return await copies.is_any_served_by_store(self._locations, file_copies)

    async def _add_stored_files(self, copy: Copy | None) -> HttpResponse:
        """Adds files that no backend has to the vector store in the path."""
        if not copy or not await copies.is_served_by_store(self._locations, copy):
            raise InvalidRequestError(
                f"Vector store {self._path_ids[0]} is on a backend, which cannot read the files in shim's store. "
                "Put them in a new vector store."
            )
        return await self._respond_with_copied_files(copy)

    async def _respond_with_copied_files(self, copy: Copy | None = None) -> HttpResponse:
        """Responds from the store, after copying the added files that only a backend has."""
        if self._added_file_ids:
            if copy:
                await self._run_blocking(copies.require_copy_access, self._context, copy)
            await self._run_blocking(file_mirror.copy_backend_files, self._context, self._added_file_ids)
        return await self._run_blocking(self._respond_locally)

    async def _should_use_copy(self, copy: Copy, backend_name: str, status: int) -> bool:
        is_read = self._request.method == "GET"
        if not self._locations.is_not_found_status(backend_name, status):
            return status >= 500 and is_read
        has_subpath = self._request.path.count("/") > 2 and self._collection == "vector_stores"
        if is_read and status in MISSING_STATUSES and not has_subpath:
            return True
        # A backend that has the object may have rejected only this request, or may lack only a file or a batch of it.
        return await copies.is_served_by_store(self._locations, copy)

    async def _forward_until_found(self) -> tuple[str, HttpResponse]:
        """Returns the first backend that has the request's object or, if none has, the first one, and its response."""
        locations = self._locations
        backend_names = await locations.list_hosting_backends()
        if not any(locations.is_same_endpoint(name, self._default_backend) for name in backend_names):
            backend_names = [*backend_names, self._default_backend]
        first_response = await self._forward(backend_names[0])
        if first_response.status in MISSING_STATUSES:
            for backend_name in backend_names[1:]:
                response = await self._forward(backend_name)
                if response.status == 400 or not locations.is_not_found_status(backend_name, response.status):
                    return backend_name, response
        return backend_names[0], first_response

    async def _mirror_change(self, backend_name: str, response: HttpResponse) -> None:
        if self._request.method == "POST" and response.status < 300:
            body = response.body if isinstance(response.body, bytes) else b""
            accepted = file_mirror.AcceptedRequest(self._request, self._path_ids, backend_name, body)
            await self._run_blocking(file_mirror.apply_write, self._context, accepted)
