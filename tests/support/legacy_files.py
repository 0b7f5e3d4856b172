"""The files and vector stores of a fake Foundry project. It shares no code with shim's implementation."""

import email
import json
import re
from functools import partial

from shim.testing import HttpError


class LegacyFiles:
    """Serves `/files` and `/vector_stores` at both the classic address and the `/openai/v1` address of `service`."""

    def __init__(self, service, backend):
        self._service = service
        self.contents = {}
        """Each file's bytes, by id."""
        self.fields = {}
        """By id, the fields in which a file differs from a generated chart."""
        self.vector_stores = {}
        self.file_ids_by_vector_store = {}
        self.allows_upload_download = True
        """If false, the content of a file with the purpose `assistants` is a 400, as on OpenAI."""
        self.offers_parsed_text = True
        """Whether a vector store serves the text of its files."""
        self.validates_references = False
        """If true, a thread, message or run that names an unknown file or vector store is a 400."""
        for (method, path), handler in self._build_routes().items() if service.is_foundry else ():
            pattern = path.replace("{}", "([^/]+)")
            checked_handler = partial(self._handle_request, path, handler)
            backend.on(method, "/api/projects/p" + pattern, partial(service.handle_request, path, checked_handler))
            backend.on(method, "/api/projects/p/openai/v1" + pattern, checked_handler)

    def serve_as_openai(self, backend):
        """Also serves the files and vector stores under `/v1`."""
        for (method, path), handler in self._build_routes().items():
            backend.on(method, "/v1" + path.replace("{}", "([^/]+)"), partial(self._handle_request, path, handler))

    def add_file(self, content, filename="notes.txt", purpose="assistants"):
        id = f"assistant-old{next(self._service.id_counter)}"
        self.contents[id], self.fields[id] = content, {"filename": filename, "purpose": purpose}
        return id

    def add_vector_store(self, *file_ids, **fields):
        vector_store = self._service.build_object("vs", "vector_store", **{"name": "", "status": "completed", **fields})
        self.vector_stores[vector_store["id"]] = vector_store
        self.file_ids_by_vector_store[vector_store["id"]] = list(file_ids)
        return vector_store["id"]

    def clear(self):
        self.contents.clear()
        self.vector_stores.clear()

    def find_reference_error(self, body):
        for id in re.findall(r'"((?:assistant-|file-|vs_)[\w-]+)"', json.dumps(body) * self.validates_references):
            if id not in self.contents and id not in self.vector_stores:
                return HttpError(400, f"The file or vector store {id} was not found.")
        return None

    def _build_routes(self):
        get_page = self._service.get_page
        return {
            ("POST", "/files"): self._upload_file,
            ("GET", "/files"): lambda request: {
                "object": "list",
                "data": list(map(self._render_file, self.contents)),
                "has_more": False,
            },
            ("GET", "/files/{}"): lambda request, id: self._render_file(id),
            ("GET", "/files/{}/content"): self._get_content,
            ("DELETE", "/files/{}"): lambda request, id: _delete_object(self.contents, id),
            ("POST", "/vector_stores"): self._create_vector_store,
            ("GET", "/vector_stores"): lambda request: get_page(request, list(self.vector_stores.values())),
            ("GET", "/vector_stores/{}"): lambda request, id: self.vector_stores[id],
            ("DELETE", "/vector_stores/{}"): lambda request, id: _delete_object(self.vector_stores, id),
            ("POST", "/vector_stores/{}/files"): self._add_to_vector_store,
            ("GET", "/vector_stores/{}/files"): lambda request, id: get_page(request, self._list_states(id)),
            ("GET", "/vector_stores/{}/files/{}"): lambda request, id, file_id: _render_state(id, file_id),
            ("GET", "/vector_stores/{}/files/{}/content"): self._get_parsed_text,
            ("DELETE", "/vector_stores/{}/files/{}"): self._remove_from_vector_store,
        }

    def _handle_request(self, path, handler, request, *ids):
        if path.startswith("/files/") and ids[0] not in self.contents:
            return _build_not_found_error("file", ids[0])
        if path.startswith("/vector_stores/") and ids[0] not in self.vector_stores:
            return _build_not_found_error("vector store", ids[0])
        if len(ids) == 2 and ids[1] not in [state["id"] for state in self._list_states(ids[0])]:
            return _build_not_found_error("file", ids[1])
        return handler(request, *ids)

    def _render_file(self, id):
        defaults = {"filename": "chart.png", "purpose": "assistants_output", "created_at": 1_750_000_000}
        size = {"bytes": len(self.contents[id])} if isinstance(self.contents[id], bytes) else {}
        return {"id": id, "object": "file", "status": "processed", **defaults, **size, **self.fields.get(id, {})}

    def _upload_file(self, request):
        form = email.message_from_bytes(
            f"content-type: {request.headers['content-type']}\n\n".encode() + request.content
        )
        parts = {part.get_param("name", header="content-disposition"): part for part in form.get_payload()}
        content, purpose = (parts[name].get_payload(decode=True) for name in ("file", "purpose"))
        return self._render_file(self.add_file(content, parts["file"].get_filename(), purpose.decode()))

    def _get_content(self, request, id):
        if self._render_file(id)["purpose"] == "assistants" and not self.allows_upload_download:
            return HttpError(400, "Not allowed to download files of purpose: assistants")
        return self.contents[id]

    def _get_parsed_text(self, request, id, file_id):
        if not self.offers_parsed_text:
            return HttpError(404, "Resource not found")
        data = [{"type": "text", "text": self.contents[file_id].decode(errors="ignore")}]
        return {"object": "vector_store.file_content.page", "data": data, "has_more": False, "next_page": None}

    def _create_vector_store(self, request):
        fields = {name: value for name, value in request.body.items() if name != "file_ids"}
        return self.vector_stores[self.add_vector_store(*request.body.get("file_ids") or [], **fields)]

    def _list_states(self, id):
        return [_render_state(id, file_id) for file_id in self.file_ids_by_vector_store[id] if file_id in self.contents]

    def _add_to_vector_store(self, request, id):
        file_id = request.body["file_id"]
        if file_id not in self.contents:
            return _build_not_found_error("file", file_id)
        self.file_ids_by_vector_store[id] = list(dict.fromkeys([*self.file_ids_by_vector_store[id], file_id]))
        return _render_state(id, file_id)

    def _remove_from_vector_store(self, request, id, file_id):
        self.file_ids_by_vector_store[id].remove(file_id)
        return {"id": file_id, "deleted": True}


def _render_state(vector_store_id, file_id):
    return {"id": file_id, "object": "vector_store.file", "vector_store_id": vector_store_id, "status": "completed"}


def _delete_object(table, id):
    del table[id]
    return {"id": id, "deleted": True}


def _build_not_found_error(kind, id):
    return HttpError(404, f"No {kind} found with id '{id}'.")
