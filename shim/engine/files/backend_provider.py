"""The `FileProvider` for the files and vector stores on one backend."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from shim.backends.client import BackendClient
from shim.backends.endpoints import build_path
from shim.backends.pagination import RemoteCursor, fetch_page
from shim.model.errors import BackendError
from shim.model.files import SearchRequest
from shim.model.objects import Json
from shim.runtime.base import Runtime

_LIST_UNAVAILABLE_STATUSES = (400, 404, 405, 409, 410, 422, 501)


@dataclass(frozen=True)
class BackendProvider:
    """Sends each operation to the backend's `/files` or `/vector_stores` endpoints."""

    backend: BackendClient
    backend_name: str
    is_local = False

    @property
    def runtime(self) -> Runtime:
        return self.backend.runtime

    async def create_vector_store(self, body: Json, thread_id: str | None = None) -> str:
        return str((await self.backend.request_json("POST", "vector_stores", body=body))["id"])

    async def get_vector_store(self, vector_store_id: str) -> Json:
        return await self.backend.request_json("GET", "vector_stores", vector_store_id)

    async def delete_vector_store(self, vector_store_id: str) -> None:
        await self.backend.request_json("DELETE", "vector_stores", vector_store_id)

    async def list_vector_stores(self) -> dict[str, Json]:
        return {item["id"]: item async for item in self._iterate_objects("vector_stores")}

    async def add_file(self, vector_store_id: str, file_id: str, options: Json) -> Json:
        body = {"file_id": file_id, **options}
        return await self.backend.request_json("POST", "vector_stores", vector_store_id, "files", body=body)

    async def get_file_state(self, vector_store_id: str, file_id: str) -> Json:
        return await self.backend.request_json("GET", "vector_stores", vector_store_id, "files", file_id)

    async def list_files(self, vector_store_id: str) -> dict[str, Json] | None:
        states: dict[str, Json] = {}
        try:
            async for state in self._iterate_objects("vector_stores", vector_store_id, "files"):
                states[state["id"]] = state
        except BackendError as error:
            if states or error.status not in _LIST_UNAVAILABLE_STATUSES:
                raise
            return None
        return states

    async def search(self, vector_store_ids: list[str], search: SearchRequest) -> list[Json]:
        body: Json = {"query": search.queries[0], "max_num_results": search.limit}
        if search.score_threshold:
            body["ranking_options"] = {"score_threshold": search.score_threshold}
        results = []
        for vector_store_id in vector_store_ids:
            page = await self.backend.request_json("POST", "vector_stores", vector_store_id, "search", body=body)
            results += _parse_search_results(page)
        return results

    async def read_file(self, file_id: str) -> tuple[str, AsyncIterator[bytes]]:
        file = await self.backend.request_json("GET", "files", file_id)
        return str(file.get("filename") or file_id), self._stream_content(file_id)

    async def _stream_content(self, file_id: str) -> AsyncIterator[bytes]:
        try:
            async with self.backend.open_response("GET", build_path("files", file_id, "content")) as response:
                async for chunk in self.runtime.iter_chunks(response):
                    yield chunk
        except BackendError as error:
            error.message = f"File {file_id} could not be read. {error.message}"
            raise

    async def _iterate_objects(self, *path: str) -> AsyncIterator[Json]:
        """Yields every object of the list at `path`. An object can repeat if others are deleted between pages."""

        async def send_query(**query: str) -> Json:
            backend = self.backend.with_endpoint(query=[*self.backend.endpoint.query, *query.items()])
            page = await backend.request_json("GET", *path)
            # Some servers serialize an empty list as null.
            return {**page, "data": []} if "data" in page and page["data"] is None else page

        cursor: RemoteCursor | None = ()
        while cursor is not None:
            items, cursor = await fetch_page(send_query, cursor)
            for item in items:
                yield item


def _parse_search_results(page: Json) -> list[Json]:
    try:
        return [
            {
                "file_id": str(result["file_id"]),
                "filename": str(result.get("filename") or result["file_id"]),
                "score": float(result["score"]),
                "text": "\n".join(part["text"] for part in result["content"] if part.get("text")),
                "attributes": result.get("attributes") or {},
            }
            for result in page["data"]
        ]
    except (LookupError, TypeError, ValueError, AttributeError):
        message = "The backend's response is not a page of search results."
        raise BackendError(message, reason="malformed_answer") from None
