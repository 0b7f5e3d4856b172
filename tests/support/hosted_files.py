"""The `/files` endpoints and the list of vector stores, for the scripted backend."""

import itertools
from urllib.parse import parse_qsl, urlsplit

from shim.testing import HttpError


class HostedFiles:
    """One account's files, in order of creation. `hosted_tools` supplies the vector stores."""

    def __init__(self, backend, hosted_tools):
        self.ids = []
        self._id_counter = itertools.count(1)
        backend.on("POST", "/v1/files", lambda request: {"id": self.add_file()})
        backend.on("GET", "/v1/files", lambda request: build_page(request, self.ids))
        backend.on("GET", "/v1/vector_stores", lambda request: build_page(request, list(hosted_tools.vector_stores)))
        backend.on("GET", "/v1/files/([^/]+)", lambda request, id: {"id": id} if id in self.ids else HttpError(404))
        backend.on(
            "GET", "/v1/files/([^/]+)/content", lambda request, id: b"text" if id in self.ids else HttpError(404)
        )
        backend.on("DELETE", "/v1/files/([^/]+)", self._delete_file)

    def add_file(self):
        self.ids.append(id := f"file-{next(self._id_counter)}")
        return id

    def _delete_file(self, request, id):
        if id not in self.ids:
            return HttpError(404)
        self.ids.remove(id)
        return {"id": id, "deleted": True}


def build_page(request, ids):
    """Returns the requested page of `ids`, with at most 3 items."""
    query = dict(parse_qsl(urlsplit(request.path).query))
    if "before" in query:
        remaining = ids[: ids.index(query["before"])]
        page = remaining[-3:]
    else:
        remaining = ids[ids.index(query["after"]) + 1 :] if "after" in query else ids
        page = remaining[:3]
    return {"object": "list", "data": [{"id": id} for id in page], "has_more": len(remaining) > 3}
