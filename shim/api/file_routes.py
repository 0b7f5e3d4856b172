"""The `/files` and `/vector_stores` endpoints for local objects."""

from collections.abc import Set
from urllib.parse import quote

from shim.api.common_routes import render_deletion, render_page
from shim.api.http import FileBody, Request, RouteResult, Routes
from shim.dialects import openai_files, openai_rendering
from shim.dialects.base import parse_paging, parse_request
from shim.engine.context import CallContext
from shim.engine.files import copies, search, uploads, vector_stores
from shim.engine.files.locations import CollectionName
from shim.model.errors import InvalidRequestError
from shim.model.files import NewFile, VectorStore
from shim.model.objects import File, Json

route = Routes()

_POLL_INTERVAL_HEADERS = {"openai-poll-after-ms": "50"}


@route("POST", "/files")
def create_file(context: CallContext, request: Request) -> Json:
    if not (form := request.form):
        raise InvalidRequestError("An upload must be sent as multipart/form-data.")

    def parse_fields() -> NewFile:
        return parse_request(openai_files.NewFile, form.fields | ({"file": form.filename} if form.filename else {}))

    return openai_rendering.render_file(uploads.create_upload(context, form.iter_file_content(), parse_fields))


@route("GET", "/files")
def list_files(context: CallContext, request: Request) -> Json:
    page = uploads.list_uploads(
        context, parse_request(openai_files.FileListQuery, request.query), request.query.get("purpose")
    )
    return render_page(page, openai_rendering.render_file)


def list_copies(context: CallContext, collection: CollectionName, query: Json, excluded_ids: Set[str]) -> Json:
    """Returns one page of the caller's copies, without `excluded_ids`. `app/file_lists.py` merges it into a list."""
    if collection == "files":
        uploads.erase_expired_uploads(context)
        scope = {"purpose": query["purpose"]} if query.get("purpose") else {}
        paging = parse_request(openai_files.FileListQuery, query)
        return render_page(
            copies.list_copies(context, File, paging, excluded_ids, **scope), openai_rendering.render_file
        )
    return render_page(
        copies.list_copies(context, VectorStore, parse_paging(query), excluded_ids),
        lambda copy: openai_files.render_vector_store(vector_stores.count_files(context, copy)),
    )


@route("GET", "/files/{}")
def get_file(context: CallContext, request: Request, id: str) -> Json:
    return openai_rendering.render_file(uploads.get_file(context, id))


@route("GET", "/files/{}/content")
def get_file_content(context: CallContext, request: Request, id: str) -> RouteResult:
    file = uploads.get_file(context, id)
    headers = {
        "content-type": "application/octet-stream",
        "content-length": str(file.size),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
    }
    return RouteResult(FileBody(uploads.read_content(context, file)), headers=headers)


@route("DELETE", "/files/{}")
def delete_file(context: CallContext, request: Request, id: str) -> Json:
    uploads.delete_file(context, id)
    return {"id": id, "object": "file", "deleted": True}


@route("POST", "/vector_stores")
def create_vector_store(context: CallContext, request: Request) -> Json:
    return openai_files.render_vector_store(
        vector_stores.create_vector_store(context, parse_request(openai_files.NewVectorStore, request.json()))
    )


@route("GET", "/vector_stores")
def list_vector_stores(context: CallContext, request: Request) -> Json:
    return render_page(
        vector_stores.list_vector_stores(context, parse_paging(request.query)), openai_files.render_vector_store
    )


@route("GET", "/vector_stores/{}")
def get_vector_store(context: CallContext, request: Request, id: str) -> Json:
    return openai_files.render_vector_store(vector_stores.get_vector_store(context, id))


@route("POST", "/vector_stores/{}")
def update_vector_store(context: CallContext, request: Request, id: str) -> Json:
    return openai_files.render_vector_store(
        vector_stores.update_vector_store(context, id, parse_request(openai_files.VectorStoreChanges, request.json()))
    )


@route("DELETE", "/vector_stores/{}")
def delete_vector_store(context: CallContext, request: Request, id: str) -> Json:
    vector_stores.delete_vector_store(context, id)
    return render_deletion(id, "vector_store")


@route("POST", "/vector_stores/{}/search")
def search_vector_store(context: CallContext, request: Request, id: str) -> Json:
    search_request, runtime = (
        parse_request(openai_files.Search, request.json()),
        context.connection.create_runtime(False),
    )
    results = runtime.run_coroutine(search.search_chunks(context, runtime, [id], search_request))
    return openai_files.render_search_results(search_request.queries, results)


@route("POST", "/vector_stores/{}/files")
def add_vector_store_file(context: CallContext, request: Request, vector_store_id: str) -> Json:
    return openai_files.render_vector_store_file(
        vector_stores.add_file(context, vector_store_id, parse_request(openai_files.NewVectorStoreFile, request.json()))
    )


@route("GET", "/vector_stores/{}/files")
@route("GET", "/vector_stores/{}/file_batches/{}/files")
def list_vector_store_files(
    context: CallContext, request: Request, vector_store_id: str, batch_id: str | None = None
) -> Json:
    page = vector_stores.list_files(
        context,
        vector_store_id,
        parse_paging(request.query),
        parse_request(openai_files.StatusFilter, request.query),
        batch_id,
    )
    return render_page(page, openai_files.render_vector_store_file)


@route("GET", "/vector_stores/{}/files/{}")
def get_vector_store_file(context: CallContext, request: Request, vector_store_id: str, id: str) -> RouteResult:
    return RouteResult(
        openai_files.render_vector_store_file(vector_stores.get_file(context, vector_store_id, id)),
        headers=_POLL_INTERVAL_HEADERS,
    )


@route("GET", "/vector_stores/{}/files/{}/content")
def get_vector_store_file_content(context: CallContext, request: Request, vector_store_id: str, id: str) -> Json:
    file = vector_stores.get_file(context, vector_store_id, id)
    return openai_files.render_file_content(file, vector_stores.list_chunk_texts(context, file))


@route("POST", "/vector_stores/{}/files/{}")
def update_vector_store_file(context: CallContext, request: Request, vector_store_id: str, id: str) -> Json:
    attributes = parse_request(openai_files.FileChanges, request.json())
    return openai_files.render_vector_store_file(vector_stores.update_file(context, vector_store_id, id, attributes))


@route("DELETE", "/vector_stores/{}/files/{}")
def remove_vector_store_file(context: CallContext, request: Request, vector_store_id: str, id: str) -> Json:
    vector_stores.remove_file(context, vector_store_id, id)
    return render_deletion(id, "vector_store.file")


@route("POST", "/vector_stores/{}/file_batches")
def create_batch(context: CallContext, request: Request, vector_store_id: str) -> Json:
    return openai_files.render_file_batch(
        vector_stores.add_batch(context, vector_store_id, parse_request(openai_files.NewBatch, request.json()))
    )


@route("GET", "/vector_stores/{}/file_batches/{}")
def get_batch(context: CallContext, request: Request, vector_store_id: str, id: str) -> RouteResult:
    return RouteResult(
        openai_files.render_file_batch(vector_stores.get_batch(context, vector_store_id, id)),
        headers=_POLL_INTERVAL_HEADERS,
    )


@route("POST", "/vector_stores/{}/file_batches/{}/cancel")
def cancel_batch(context: CallContext, request: Request, vector_store_id: str, id: str) -> Json:
    return openai_files.render_file_batch(vector_stores.cancel_batch(context, vector_store_id, id))
