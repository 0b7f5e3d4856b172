"""Access control for `/files` and `/vector_stores` requests to a shared backend.

`engine.files.ownership` defines the rule.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import parse_qsl, unquote, urlencode

from pydantic_core import from_json, to_json

from shim.api.common_routes import render_page
from shim.api.http import Request
from shim.backends.client import BackendClient, RequestContent, forward_request
from shim.backends.pagination import RemoteCursor, fetch_page
from shim.dialects.openai_files import MAX_LISTED_FILES
from shim.engine.context import PER_CALL_QUERY_PARAMETERS, CallContext
from shim.engine.files.ownership import BackendAccessControl, is_only_caller
from shim.model.errors import BackendError
from shim.model.inputs import Page, Paging
from shim.model.objects import Json
from shim.runtime.base import HttpResponse

_CREATION_PATH_PATTERN = re.compile(r"/(files|vector_stores(/[^/]+/file_batches)?)")
_BODY_HEADERS = ("content-type", "content-length")


class ListRejectedError(BackendError):
    """A backend's error response to a list request, which the app receives unchanged."""

    def __init__(self, response: HttpResponse) -> None:
        super().__init__("The backend rejected a list request.", status=response.status)
        self.response = response


async def forward_authorized_request(
    context: CallContext,
    backend: BackendClient,
    request: Request,
    headers: Mapping[str, str],
    content: RequestContent,
    *,
    stream: bool,
) -> HttpResponse:
    """Sends an in-process request with the backend's credentials, after an access check if the backend is shared.

    Of the client's `headers`, only those that describe the body are sent.
    """
    query = urlencode(
        [*backend.endpoint.query, *(pair for pair in request.query.items() if pair[0] in PER_CALL_QUERY_PARAMETERS)]
    )
    access_control, is_creation = BackendAccessControl(context), False
    if not context.connection.has_client_key(backend.endpoint):
        path_ids = get_path_ids(request.path)
        is_creation = is_create_request(request.method, request.path)
        if is_creation:
            await backend.runtime.run_in_database_pool(access_control.require_store)
        if request.method == "GET" and request.path.startswith("/files/"):
            await backend.runtime.run_in_request_pool(access_control.require_file_read_access, path_ids[0])
        elif request.method != "GET" or path_ids:
            await backend.runtime.run_in_request_pool(access_control.require_access, request.json(), *path_ids)
        elif not await backend.runtime.run_in_database_pool(is_only_caller, context):
            return await list_accessible_objects(access_control, backend, request.path, query)
    backend = backend.with_headers({name: headers[name] for name in _BODY_HEADERS if name in headers})
    path = f"{request.path}?{query}".removesuffix("?")
    response = await forward_request(
        backend, request.method, path, content, should_stream=lambda _: stream and not is_creation
    )
    if is_creation:
        await backend.runtime.run_in_request_pool(record_created_objects, access_control, response)
    return response


def get_path_ids(path: str) -> list[str]:
    """Returns the ids in a path such as /vector_stores/ID/files/ID/content, where every second segment is one."""
    return [unquote(segment) for segment in path.split("/")[2::2]]


def is_create_request(method: str, path: str) -> bool:
    return method == "POST" and _CREATION_PATH_PATTERN.fullmatch(path) is not None


def record_created_objects(access_control: BackendAccessControl, response: HttpResponse) -> None:
    """Grants the caller the objects that a successful `response` reports, in OpenAI's shape or DashScope's. Blocks."""
    ids = []
    if response.status < 300 and isinstance(response.body, bytes):
        with suppress(ValueError, LookupError, TypeError):
            body = from_json(response.body)
            ids = [body["id"]] if "id" in body else [file["file_id"] for file in body["data"]["uploaded_files"]]
    if ids:
        access_control.record_grants(ids)


async def list_accessible_objects(
    access_control: BackendAccessControl, backend: BackendClient, path: str, raw_query: str
) -> HttpResponse:
    """Returns one page of the caller's objects.

    An SDK stops at an empty page, so this may read several of the backend's pages.
    """
    query = dict(parse_qsl(raw_query))
    cursor_ids = [query[name] for name in ("after", "before") if name in query]
    await backend.runtime.run_in_request_pool(access_control.require_access, None, *cursor_ids)
    page_size = parse_limit(path, query)
    is_backwards = "before" in query and "after" not in query
    cursor_name, step = ("before", -1) if is_backwards else ("after", 1)

    async def send_query(limit: str, after: str | None = None) -> Json:
        """Returns one page. `fetch_page` reads forwards, so a backward page is reversed."""
        page_query = {**query, "limit": limit, **({cursor_name: after} if after else {})}
        response = await forward_request(
            backend, "GET", f"{path}?{urlencode(page_query)}", None, should_stream=lambda _: False
        )
        if response.status != 200:
            raise ListRejectedError(response)
        page = parse_list(response)
        items = page["data"][::step]
        ids = [item["id"] for item in items]
        if (cursor_id := page_query.get(cursor_name)) in ids:  # The backend ignores cursors, so it has no other page.
            return {"data": items[ids.index(cursor_id) :], "has_more": False}
        return {**page, "data": items}

    accessible_by_id: dict[str, Json] = {}
    cursor: RemoteCursor | None = ()
    while cursor is not None and len(accessible_by_id) <= page_size:
        try:
            items, cursor = await fetch_page(send_query, cursor)
        except ListRejectedError as error:
            return error.response
        ids = await backend.runtime.run_in_request_pool(
            access_control.select_listable_ids, [item["id"] for item in items]
        )
        ids.difference_update(cursor_ids)
        accessible_by_id |= {item["id"]: item for item in items if item["id"] in ids}
    items = list(accessible_by_id.values())
    body = render_page(Page(items[:page_size][::step], len(items) > page_size), dict)
    return HttpResponse(200, {"content-type": "application/json"}, to_json(body))


def parse_limit(path: str, query: dict[str, str]) -> int:
    """Returns the `limit` in `query`, or the default of the collection at `path`."""
    default_limit = MAX_LISTED_FILES if path.endswith("/files") else Paging().limit
    return int(query["limit"]) if query.get("limit", "").isdecimal() else default_limit


def parse_list(response: HttpResponse) -> Json:
    """Returns `data`, in which each item has an `id`, and `has_more`, which is None if the backend omits it."""
    assert isinstance(response.body, bytes)
    try:
        page = from_json(response.body)
        return {"data": [{**item, "id": item["id"]} for item in page["data"]], "has_more": page.get("has_more")}
    except (ValueError, LookupError, TypeError):
        raise BackendError("The backend's response to a list request is not a list.") from None
