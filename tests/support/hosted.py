"""Fake vector stores and containers for the scripted backend, with the validation that affects shim."""

import base64
import itertools
from urllib.parse import parse_qsl, urlsplit

from shim.testing import Annotation, HttpError, Item

PNG = b"\x89PNG\r\n\x1a\n a chart"


def build_file_citation(filename="a.txt"):
    return Annotation({"type": "file_citation", "file_id": f"file-{filename}", "filename": filename})


def build_container_file_citation(filename, start=0, end=0, container="cntr_1"):
    fields = {"container_id": container, "file_id": f"cfile_{filename}", "filename": filename}
    return Annotation({"type": "container_file_citation", **fields, "start_index": start, "end_index": end})


def build_file_search_call(request):
    results = [{"file_id": "file-a", "filename": "a.txt", "score": 0.5, "text": "Tacos.", "attributes": {}}]
    includes_results = "file_search_call.results" in request["include"]
    return Item(
        {
            "type": "file_search_call",
            "status": "completed",
            "queries": ["q"],
            "results": results if includes_results else None,
        }
    )


class HostedTools:
    """Serves `/vector_stores` and `/containers` on `backend`.

    A file whose id contains "bad" fails to index, and one whose id contains "gone" does not exist. `expired_ids`
    contains the ids of expired vector stores and containers. A vector store's files are listed 2 per page.
    """

    def __init__(self, backend):
        self.vector_stores = {}
        self.vector_store_settings = {}
        self.file_options = {}  # Keyed by (vector store id, file id).
        self.deleted_files = set()
        self.containers = {}
        self.expired_ids = set()
        self.downloads = {}
        self._id_counter = itertools.count(1)
        backend.on("POST", "/v1/vector_stores", self._create_vector_store)
        backend.on("GET", r"/v1/vector_stores/(\w+)", self._get_vector_store)
        backend.on("POST", r"/v1/vector_stores/(\w+)/files", self._add_file)
        backend.on("GET", r"/v1/vector_stores/(\w+)/files", self._list_files)
        backend.on("GET", r"/v1/vector_stores/(\w+)/files/(.+)", self._finish_indexing)
        backend.on("DELETE", r"/v1/(vector_stores|containers)/(\w+)", self._delete_object)
        backend.on("POST", "/v1/containers", lambda request: self._create_container(request.body["file_ids"]))
        backend.on("GET", r"/v1/containers/(\w+)", self._get_container)
        backend.on("POST", r"/v1/containers/(\w+)/files", self._add_to_container)
        backend.on("GET", r"/v1/containers/(\w+)/files/cfile_(.+)/content", self._download_file)

    def _create_vector_store(self, request):
        if any("gone" in id for id in request.body.get("file_ids", [])):
            return HttpError(404, "No file found with id 'file-gone'.")
        id = f"vs_{next(self._id_counter)}"
        self.vector_stores[id] = dict.fromkeys(request.body.get("file_ids", []), "in_progress")
        self.vector_store_settings[id] = settings = {
            key: value for key, value in request.body.items() if key != "file_ids"
        }
        if chunking := settings.pop("chunking_strategy", None):
            self.file_options |= {(id, file): {"chunking_strategy": chunking} for file in self.vector_stores[id]}
        return {"id": id}

    def _get_vector_store(self, request, vector_store_id):
        if vector_store_id in self.vector_store_settings and vector_store_id not in self.vector_stores:
            return HttpError(404, f"No vector store found with id '{vector_store_id}'.")
        if vector_store_id in self.expired_ids:
            return {**self.vector_store_settings.get(vector_store_id, {}), "status": "expired"}
        files = self.vector_stores.get(vector_store_id, {})
        status = "in_progress" if "in_progress" in files.values() else "completed"
        files.update(dict.fromkeys(files, "completed"))
        return {"status": status}

    def _add_file(self, request, vector_store_id):
        id = request.body["file_id"]
        if vector_store_id not in self.vector_stores:
            return HttpError(404, f"No vector store found with id '{vector_store_id}'.")
        if vector_store_id in self.expired_ids:
            return HttpError(400, f"Vector store {vector_store_id} is expired.")
        if id in self.deleted_files:
            return HttpError(404, f"No file found with id '{id}'.")
        self.vector_stores[vector_store_id][id] = "in_progress"
        self.file_options[vector_store_id, id] = {key: value for key, value in request.body.items() if key != "file_id"}
        return {"status": "in_progress"}

    def _list_files(self, request, vector_store_id):
        files, after = self.vector_stores[vector_store_id], dict(parse_qsl(urlsplit(request.path).query)).get("after")
        remaining = list(files)[list(files).index(after) + 1 if after else 0 :]
        page = [
            {"id": id, "status": files[id], **self.file_options.get((vector_store_id, id), {})} for id in remaining[:2]
        ]
        return {"data": page, "has_more": len(remaining) > 2}

    def _finish_indexing(self, request, vector_store_id, id):
        self.vector_stores[vector_store_id][id] = status = "failed" if "bad" in id else "completed"
        return {"status": status, "last_error": {"message": "The file type is not supported."}}

    def _delete_object(self, request, kind, id):
        deleted = (self.vector_stores if kind == "vector_stores" else self.containers).pop(id, None)
        return HttpError(404) if deleted is None else {"deleted": True}

    def _create_container(self, file_ids):
        if missing_ids := [id for id in file_ids if "gone" in id]:
            return HttpError(404, f"Files {missing_ids} were not found")
        id = f"cntr_{next(self._id_counter)}"
        self.containers[id] = list(file_ids)
        return {"id": id}

    def _get_container(self, request, container):
        return {"status": "expired" if container in self.expired_ids else "running"}

    def _add_to_container(self, request, container):
        if container in self.expired_ids:
            return HttpError(404, "Container is expired.")
        self.containers[container].append(request.body["file_id"])
        return {}

    def _download_file(self, request, container, name):
        is_available = container not in self.expired_ids and name in self.downloads
        return self.downloads[name] if is_available else HttpError(404, "Container is expired.")

    def list_searchable_files(self, request):
        vector_store_ids = [id for tool in request.get("tools", []) for id in tool.get("vector_store_ids", [])]
        vector_store_ids = [id for id in vector_store_ids if id not in self.expired_ids]
        return [
            id
            for vector_store_id in vector_store_ids
            for id, status in self.vector_stores.get(vector_store_id, {}).items()
            if status == "completed"
        ]

    def build_code_reply(self, request, *following_parts, chart=False):
        """Returns a scripted reply that runs `print(42)` in the container that `request` names, or in a new one."""
        (container,) = (tool["container"] for tool in request["tools"] if "container" in tool)
        if any(id in str(request) for id in self.expired_ids):
            return HttpError(400, "Container is expired.")
        if isinstance(container, dict):
            if isinstance(created := self._create_container(container["file_ids"]), HttpError):
                return created
            container = created["id"]
        outputs = [{"type": "logs", "logs": "42"}]
        outputs += [{"type": "image", "url": f"data:image/png;base64,{base64.b64encode(PNG).decode()}"}] * chart
        includes_outputs = "code_interpreter_call.outputs" in request["include"]
        item = {"type": "code_interpreter_call", "status": "completed", "code": "print(42)", "container_id": container}
        return [Item({**item, "outputs": outputs if includes_outputs else None}), *(following_parts or ["It is 42."])]
