"""Helpers for files and vector stores that work with every version of the openai SDK."""

from urllib.parse import parse_qsl, urlsplit

from tests.support.app import wait_until


def get_vector_stores_resource(client):
    return client.vector_stores if hasattr(client, "vector_stores") else client.beta.vector_stores


def upload_file(client, text="Tacos are served on Tuesday.", name="menu.txt", purpose="assistants", **options):
    content = text.encode() if isinstance(text, str) else text
    return client.files.create(file=(name, content), purpose=purpose, **options)


def wait_for_indexing(client, id):
    return wait_until(
        lambda: (
            (vector_store := get_vector_stores_resource(client).retrieve(id)).status != "in_progress" and vector_store
        )
    )


def create_indexed_vector_store(client, *texts, **options):
    """Returns a vector store that has indexed one file for each of `texts`, named 0.txt, 1.txt and so on."""
    ids = [upload_file(client, text, f"{index}.txt").id for index, text in enumerate(texts)]
    return wait_for_indexing(client, get_vector_stores_resource(client).create(file_ids=ids, **options).id)


def search_vector_store(client, id, query, **body):
    """Posts the search request directly, because openai 1.30 has no method for it."""
    return client.post(f"/vector_stores/{id}/search", cast_to=object, body={"query": query, **body})["data"]


def search_filenames(client, id, query, **body):
    return [result["filename"] for result in search_vector_store(client, id, query, **body)]


class FakeFileHost:
    """Serves one file and three vector stores on `backend`. Every id contains `name`."""

    def __init__(self, backend, name):
        self.backend = backend
        self.file = {"id": f"file-{name}", "object": "file", "filename": f"{name}.txt"}
        self.vector_stores = [{"id": f"vs_{name}{number}"} for number in (3, 2, 1)]
        result = {"file_id": self.file["id"], "filename": f"{name}.txt", "score": 0.99}
        results = {"data": [{**result, "content": [{"type": "text", "text": f"Tacos at {name}."}]}]}
        backend.on("POST", "/v1/files", lambda request: self.file)
        backend.on("GET", "/v1/files", lambda request: {"data": [self.file], "has_more": False})
        backend.on("GET", f"/v1/files/file-{name}", lambda request: self.file)
        backend.on("GET", f"/v1/files/file-{name}/content", lambda request: name.encode())
        backend.on("POST", "/v1/vector_stores", lambda request: self.vector_stores[0])
        backend.on("GET", "/v1/vector_stores", self._list_vector_stores)
        backend.on("GET", f"/v1/vector_stores/vs_{name}1", lambda request: self.vector_stores[-1])
        backend.on("POST", f"/v1/vector_stores/vs_{name}1/search", lambda request: results)

    def _list_vector_stores(self, request):
        query = dict(parse_qsl(urlsplit(request.path).query))
        vector_stores, limit = (
            self.vector_stores[:: -1 if query.get("order") == "asc" else 1],
            int(query.get("limit", 20)),
        )
        remaining = vector_stores[vector_stores.index({"id": query["after"]}) + 1 if "after" in query else 0 :]
        return {"data": remaining[:limit], "has_more": len(remaining) > limit}

    def list_requests(self):
        return [
            f"{request.method} {urlsplit(request.path).path.removeprefix('/v1')}" for request in self.backend.requests
        ]

    def get_authorization_headers(self):
        return {request.headers.get("authorization") for request in self.backend.requests + self.backend.probes}
