"""`GET /files` and `GET /vector_stores`, when the store has objects of that collection too.

Newest first, the list has the local objects, then one backend's, and then the copies of those that it does not list.
So each id appears once, and only a page that reaches the copies needs all of the backend's ids.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol
from urllib.parse import urlencode

from shim.api import file_routes
from shim.api.common_routes import render_page
from shim.api.http import Request, RouteResult
from shim.app.handler import encode_response, handle_request
from shim.app.shared_files import ListRejectedError, parse_limit, parse_list
from shim.backends.pagination import PAGE_SIZE
from shim.dialects.registry import OPENAI
from shim.engine.context import CallContext
from shim.engine.files.locations import CollectionName, FileLocations
from shim.model.content import is_local_id
from shim.model.errors import BackendError, StoreError
from shim.model.files import VectorStore
from shim.model.inputs import Page, Paging
from shim.model.objects import File, Json
from shim.runtime.base import HttpResponse
from shim.store import backups, bulk
from shim.store.repository import Repository

logger = logging.getLogger("shim")

_EMPTY_PAGE: Json = {"data": [], "has_more": False}

_Source = Callable[[Json], Awaitable[Json]]
"""Returns the page that a query selects, in the format of `parse_list`."""


class RequestForwarder(Protocol):
    """An entry point's function that sends the request to one backend."""

    async def __call__(self, backend_name: str, list_query: str | None = None) -> HttpResponse:
        """Sends the request. Unless `list_query` is None, it replaces the query string, and the body must be bytes."""


def has_stored_objects(context: CallContext, collection: CollectionName) -> bool:
    """Returns whether the store has listed objects of `collection`, as after a rescue or a change of backend."""
    with suppress(StoreError), context.begin_read() as repository:  # An app that only lists may have no store.
        if collection == "vector_stores":
            return bool(repository.list_page(VectorStore, Paging(1)).items)
        return bool(repository.list_page(File, Paging(1), thread_id="").items) or _has_copies(repository, collection)
    return False


def _has_copies(repository: Repository, collection: CollectionName) -> bool:
    if collection == "files":
        return bool(backups.list_copies(repository, File, Paging(1), None).items)
    return bool(backups.list_copies(repository, VectorStore, Paging(1), None).items)


class MergedList:
    """One list request. `backend_name` is None if no backend hosts files."""

    def __init__(
        self, locations: FileLocations, request: Request, backend_name: str | None, forward: RequestForwarder
    ) -> None:
        self._locations = locations
        self._request = request
        self._collection: CollectionName = "files" if request.path == "/files" else "vector_stores"
        self._backend_name = backend_name
        self._forward = forward

    async def respond(self) -> HttpResponse:
        query = dict(self._request.query)
        after, before = query.pop("after", None), query.pop("before", None)
        is_backwards = bool(before and not after)
        if is_backwards:  # The page is read forwards in the opposite order, and then reversed.
            after, before, query["order"] = before, None, "desc" if query.get("order") == "asc" else "asc"
        try:
            items, has_more = await self._read_page(query, after)
        except ListRejectedError as error:
            return error.response
        if before in (ids := [item["id"] for item in items]):
            items, has_more = items[: ids.index(before)], False
        page = render_page(Page(items[::-1] if is_backwards else items, has_more), dict)
        return encode_response(OPENAI, RouteResult(page), self._request.id)

    async def _read_page(self, query: Json, after: str | None) -> tuple[list[Json], bool]:
        sources: list[_Source] = [self._list_local_objects, self._list_backend_objects, self._list_copies]
        if query.get("order") == "asc":
            sources.reverse()
        if after:
            sources = sources[sources.index(await self._find_source(after)) :]
        limit = parse_limit(self._request.path, query)
        items: list[Json] = []
        for source in sources:
            page = await source({**query, "after": after} if after and source is sources[0] else query)
            items += page["data"]
            if page["has_more"] or len(items) > limit:
                return items[:limit], True
        return items, False

    async def _find_source(self, cursor_id: str) -> _Source:
        if is_local_id(cursor_id):
            return self._list_local_objects
        locations, backend_name = self._locations, self._backend_name
        if not backend_name:
            return self._list_copies
        is_live = await locations.runtime.run_in_database_pool(self._get_live_state, cursor_id)
        if is_live is None:
            return self._list_backend_objects
        if is_live:
            is_on_backend = await locations.has_object(backend_name, self._collection, cursor_id)
        else:  # The app deletes as it lists. A backend that had the object may still accept it as a cursor.
            response = await self._forward(backend_name, urlencode({"after": cursor_id, "limit": "1"}))
            is_on_backend = response.status == 200
        return self._list_backend_objects if is_on_backend else self._list_copies

    def _get_live_state(self, id: str) -> bool | None:
        with self._locations.context.begin_read() as repository:
            return bulk.get_live_states(repository, File if self._collection == "files" else VectorStore, [id]).get(id)

    async def _list_local_objects(self, query: Json) -> Json:
        request = replace(self._request, raw_query=urlencode(query))
        runtime, context = self._locations.runtime, self._locations.context
        return _parse_page(await runtime.run_in_request_pool(handle_request, OPENAI, context, request))

    async def _list_backend_objects(self, query: Json) -> Json:
        locations, backend_name = self._locations, self._backend_name
        if not backend_name:
            return _EMPTY_PAGE
        try:
            response = await self._forward(backend_name, urlencode(query))
        except BackendError as error:
            if backend_name in locations.run_backend_names or "connection_error" not in error.codes:
                raise
            logger.warning("The client's provider cannot be reached, so the list contains only local objects")
            self._backend_name = None
            return _EMPTY_PAGE
        is_unavailable = response.status != 400 and locations.is_not_found_status(backend_name, response.status)
        return _EMPTY_PAGE if is_unavailable else _parse_page(response)

    async def _list_copies(self, query: Json) -> Json:
        runtime, context = self._locations.runtime, self._locations.context
        if not await runtime.run_in_database_pool(self._has_copies):
            return _EMPTY_PAGE
        backend_ids = await self._list_backend_ids()
        return await runtime.run_in_request_pool(file_routes.list_copies, context, self._collection, query, backend_ids)

    def _has_copies(self) -> bool:
        with self._locations.context.begin_read() as repository:
            return _has_copies(repository, self._collection)

    async def _list_backend_ids(self) -> set[str]:
        ids: set[str] = set()
        query = {} if self._collection == "files" else {"limit": str(PAGE_SIZE)}
        while True:
            page = await self._list_backend_objects(query)
            new_ids = [item["id"] for item in page["data"] if item["id"] not in ids]
            ids.update(new_ids)
            if not new_ids or not (page["has_more"] or len(page["data"]) == PAGE_SIZE):
                return ids
            query = {**query, "after": new_ids[-1]}


def _parse_page(response: HttpResponse) -> Json:
    if response.status != 200:
        raise ListRejectedError(response)
    return parse_list(response)
