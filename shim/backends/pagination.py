"""Cursor pagination that tolerates a missing `has_more` and the deletion of listed objects."""

from collections.abc import Awaitable, Callable

from shim.model.errors import BackendError
from shim.model.objects import Json

PAGE_SIZE = 100

RemoteCursor = tuple[str, ...]
"""The ids of the previous page. The app may delete any of them before the next page is requested."""
SendQuery = Callable[..., Awaitable[Json]]
"""Sends a GET request for one list, with its keyword arguments as query parameters."""


class Paginator:
    """One iteration over a list, starting after `cursor`. No object is returned twice, even if the list restarts."""

    def __init__(self, send_query: SendQuery, cursor: RemoteCursor = ()) -> None:
        self._send_query = send_query
        self._cursor: RemoteCursor | None = cursor
        self._seen_ids: set[str] = set()

    async def fetch_next_page(self) -> list[Json] | None:
        """Returns the next page's objects, or None after the last page."""
        if self._cursor is None:
            return None
        items, self._cursor = await fetch_page(self._send_query, self._cursor)
        unseen_items = [item for item in items if item["id"] not in self._seen_ids]
        self._seen_ids.update(item["id"] for item in items)
        return unseen_items


async def fetch_page(send_query: SendQuery, cursor: RemoteCursor) -> tuple[list[Json], RemoteCursor | None]:
    """Returns the objects after `cursor`, and the next cursor or None at the end of the list. Raises BackendError.

    An empty `cursor` requests the first page. If every id in it has been deleted, the list restarts from there.
    """
    page, previous_ids = await _fetch_first_page_after(send_query, cursor), set(cursor)
    items = page["data"]
    new_items = [item for item in items if item["id"] not in previous_ids]
    # Microsoft's Python SDK never reads `has_more`, so a service may omit it, or send false on a full page.
    has_more = page.get("has_more") is not False or len(items) == PAGE_SIZE
    if items and not new_items and (page.get("has_more") or len(items) == PAGE_SIZE):
        raise BackendError("The service sent the same page twice.")
    # The second id distinguishes the empty page at the end of the list from the one for a deleted cursor.
    next_cursor = (*cursor[-1:], *(item["id"] for item in new_items))
    return new_items, next_cursor if new_items and has_more else None


async def _fetch_first_page_after(send_query: SendQuery, cursor: RemoteCursor) -> Json:
    """Returns the page after the last id of `cursor` that exists. A deleted id gives a 400, a 404 or an empty page."""
    for id in reversed(cursor):
        try:
            if (page := await _fetch_valid_page(send_query, after=id))["data"]:
                return page
        except BackendError as error:
            if error.status not in (400, 404):
                raise
    return await _fetch_valid_page(send_query)


async def _fetch_valid_page(send_query: SendQuery, **query: str) -> Json:
    page = await send_query(limit=str(PAGE_SIZE), **query)
    items = page.get("data")
    if not isinstance(items, list) or not all(isinstance(item, dict) and _is_id(item.get("id")) for item in items):
        raise BackendError("The service's response is not a list of objects with ids.")
    return page


def _is_id(value: object) -> bool:
    return isinstance(value, str) and bool(value) and value.isprintable()
