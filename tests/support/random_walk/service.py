"""A `LegacyService` and a Responses model whose outputs are unique markers, and which record their inputs."""

import copy
import itertools
import json
import re
import threading
import time
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

from shim.testing import Call, HttpError
from tests.support.legacy_service import LegacyService

RUN_LIFETIME_SECONDS = 600
_MARKER_PATTERN = re.compile(r"(?:user|assistant|arguments|output|document)#\d+")


def find_markers(value):
    """Returns the markers in the JSON value `value`, in order. A marker is a unique text such as "user#12"."""
    return _MARKER_PATTERN.findall(json.dumps(value))


@dataclass
class Turn:
    """One model request and its response."""

    is_legacy: bool
    input_markers: list
    output_marker: str | None
    searched_documents: list = ()
    """The markers in the files that the model's file search could read."""


@dataclass
class Breakpoint:
    """Calls `action` at a request: before the service handles it, or after that but before the response is sent."""

    skipped_request_count: int
    counts_reads: bool
    is_after_handling: bool
    is_kill: bool
    """Whether `action` kills the client. A request that has not been handled is then discarded."""
    action: object = field(repr=False)


class RecordingService(LegacyService):
    """A message that starts with "call" gets a function call, and one that starts with "find" gets a file search.

    Unlike its base class, it reports a new run as queued, expires runs, gives each call its own id, and creates a
    vector store for a thread's attachments.
    """

    def __init__(self, backend, dialect, create_marker):
        super().__init__(backend, dialect)
        self.turns = []
        self.breakpoint = None
        self.lock = threading.RLock()
        self._create_marker = create_marker
        self._action_error = None
        self._is_action_finished = threading.Event()
        self._is_action_finished.set()
        self._responses_api_ids = set()
        """The files and vector stores that were created at an address which outlives the Assistants API."""
        self._handle_backend_request = backend.handle_request
        backend.handle_request, backend.default = self._handle_with_breakpoint, self._build_model_response
        self.storage.validates_references = True
        for (method, path), handler in () if self.is_foundry else self.storage._build_routes().items():
            pattern = "/v1" + path.replace("{}", "([^/]+)")
            backend.on(method, pattern, partial(self.storage._handle_request, path, handler))
        backend.on("POST", ".*/v1/vector_stores/([^/]+)/search", self._search_vector_store)

    def shut_down(self):
        """Deletes everything except the Responses API's files, and its vector stores that contain only those."""
        with self.lock:
            self.intercept = lambda request: HttpError(404, "Resource not found")
            for table in (self.assistants, self.threads, self.messages, self.runs, self.steps):
                table.clear()
            if not self.is_foundry:
                return
            for id in list(self.storage.vector_stores):
                if not {id, *self.storage.file_ids_by_vector_store[id]} <= self._responses_api_ids:
                    del self.storage.vector_stores[id]
            for id in set(self.files) - self._responses_api_ids:
                del self.files[id]

    def clear_breakpoint(self):
        """Removes a breakpoint that has not been reached, or waits for its action to end. Raises the action's error."""
        with self.lock:
            self.breakpoint = None
        self._is_action_finished.wait()
        if self._action_error:
            raise self._action_error

    def add_tool_round(self, thread_id, agent_id, question, file_id, output):
        """Adds a message with an attachment, and a run that calls a function. Returns the model's two markers."""
        attachments = [{"file_id": file_id, "tools": [{"type": "file_search"}]}]
        self._append_requested_message(
            thread_id, {"role": "user", "content": f"call {question}", "attachments": attachments}
        )
        run_id = self.create_run({"assistant_id": agent_id}, thread_id)["id"]
        (call,) = self.steps[run_id][-1]["step_details"]["tool_calls"]
        body = {"tool_outputs": [{"tool_call_id": call["id"], "output": output}]}
        self._submit_tool_outputs(SimpleNamespace(body=body), thread_id, run_id)
        return [turn.output_marker for turn in self.turns[-2:]]

    def is_legacy_file(self, id):
        return id in self.files and not (self.is_foundry and id in self._responses_api_ids)

    def list_active_runs(self):
        with self.lock:
            self._expire_runs()
        return [run for id in self.threads for run in self.runs[id] if run["status"] == "requires_action"]

    def list_stored_markers(self):
        with self.lock:
            return find_markers([self.messages[id] for id in self.threads])

    def _handle_with_breakpoint(self, request):
        if not (breakpoint := self._count_request(request)):
            return self._handle_serially(request)
        try:
            response = self._handle_serially(request) if breakpoint.is_after_handling else None
            try:
                breakpoint.action()
            except Exception as error:
                self._action_error = error
            if breakpoint.is_kill:
                raise ConnectionResetError
            return response if breakpoint.is_after_handling else self._handle_serially(request)
        finally:
            self._is_action_finished.set()

    def _count_request(self, request):
        """Returns the breakpoint if this request reaches it."""
        with self.lock:
            breakpoint = self.breakpoint
            if not breakpoint or (request.method == "GET" and not breakpoint.counts_reads):
                return None
            if breakpoint.skipped_request_count:
                breakpoint.skipped_request_count -= 1
                return None
            self.breakpoint = None
            self._is_action_finished.clear()
            return breakpoint

    def _handle_serially(self, request):
        with self.lock:
            self._expire_runs()
            response = self._handle_backend_request(request)
            if not isinstance(response, dict):
                return response
            if request.method == "POST" and re.search(r"/v1/(files|vector_stores)(\?|$)", request.path):
                self._responses_api_ids.add(response["id"])
            return copy.deepcopy(response)  # Later requests change the original.

    # The legacy service

    def _expire_runs(self):
        for run in itertools.chain.from_iterable(self.runs.values()):
            if run["status"] == "requires_action" and time.time() >= run["expires_at"]:
                self._update_run(run["thread_id"], run["id"], status="expired")

    def _update_run(self, thread_id, id, **changes):
        run = super()._update_run(thread_id, id)
        if not changes or isinstance(run, HttpError):
            return run
        if run["status"] != "requires_action":
            return HttpError(400, f"Cannot cancel run with status '{run['status']}'.")
        self.steps[id][-1]["status"] = changes["status"]
        return super()._update_run(thread_id, id, required_action=None, **changes)

    def build_object(self, id_prefix, kind, **fields):
        if kind == "thread.run":
            fields["expires_at"] = int(time.time()) + RUN_LIFETIME_SECONDS
        return super().build_object(id_prefix, kind, **fields)

    def get_transcript(self, thread_id):
        return super().get_transcript(thread_id) or [""]

    def _create_thread_and_run(self, request):
        return self.storage.find_reference_error(request.body) or super()._create_thread_and_run(request)

    def _append_requested_message(self, thread_id, body):
        for attachment in body.get("attachments") or []:
            resources = self.threads[thread_id].setdefault("tool_resources", {}).setdefault("file_search", {})
            if not set(resources.get("vector_store_ids") or ()) & set(self.storage.vector_stores):
                resources["vector_store_ids"] = [self.storage.add_vector_store()]
            file_ids = self.storage.file_ids_by_vector_store[resources["vector_store_ids"][0]]
            file_ids += {attachment["file_id"]} - set(file_ids)
        return super()._append_requested_message(thread_id, body)

    def _add_step(self, run, status, details):
        for call in details.get("tool_calls", ()):
            marker = self._record_legacy_turn(run, "arguments")
            call["id"], call["function"]["arguments"] = f"call_old{next(self.id_counter)}", json.dumps({"q": marker})
        return super()._add_step(run, status, details)

    def _submit_tool_outputs(self, request, thread_id, id):
        (output,) = request.body["tool_outputs"]
        if not self.steps[id] or output["tool_call_id"] not in json.dumps(self.steps[id][-1]):
            return HttpError(400, "Expected other call ids.")
        body = {**request.body, "tool_outputs": [{**output, "tool_call_id": "call_old"}]}
        return super()._submit_tool_outputs(SimpleNamespace(body=body), thread_id, id)

    def _complete_run(self, body, run, events, text, annotations=()):
        return super()._complete_run(body, run, events, self._record_legacy_turn(run, "assistant"), annotations)

    def _build_run_response(self, body, run, events):
        if body.get("stream"):
            return super()._build_run_response(body, run, events)
        return {**run, "status": "queued", "required_action": None, "usage": None}

    def _record_legacy_turn(self, run, output_kind):
        """The model's input is the thread's messages and completed function calls, in order of creation."""
        steps = [step for item in self.runs[run["thread_id"]] for step in self.steps[item["id"]]]
        entries = self.messages[run["thread_id"]] + [step for step in steps if step["status"] == "completed"]
        entries.sort(key=lambda entry: int(entry["id"].rpartition("old")[2]))
        self.turns.append(Turn(True, find_markers(entries), self._create_marker(output_kind)))
        return self.turns[-1].output_marker

    # The Responses API

    def _build_model_response(self, request):
        tools, last_item = request.get("tools", []), request["input"][-1]
        vector_store_ids = [id for tool in tools for id in tool.get("vector_store_ids", [])]
        for id in set(vector_store_ids) - set(self.storage.vector_stores):
            return HttpError(404, f"Vector store with id ['{id}'] not found.")
        markers = [marker for marker in find_markers(request["input"]) if not marker.startswith("document")]
        documents = find_markers([self._read_files(id) for id in vector_store_ids])
        search_names = [tool["name"] for tool in tools if tool["type"] == "function" and tool["name"] != "f"]
        if last_item["type"] == "function_call_output":
            documents += [marker for marker in find_markers(last_item) if marker.startswith("document")]
        elif "find user#" in json.dumps(last_item) and search_names:
            self.turns.append(Turn(False, markers, None))
            return Call(search_names[0], {"query": "report"})
        is_call = "call user#" in json.dumps(last_item)
        marker = self._create_marker("arguments" if is_call else "assistant")
        self.turns.append(Turn(False, markers, marker, documents))
        return Call("f", {"q": marker}) if is_call else marker

    def _search_vector_store(self, request, id):
        if id not in self.storage.vector_stores:
            return HttpError(404, f"No vector store found with id '{id}'.")
        results = [
            {"file_id": file_id, "filename": "notes.txt", "score": 0.9, "content": [{"type": "text", "text": text}]}
            for file_id, text in self._read_files(id).items()
        ]
        return {"object": "vector_store.search_results.page", "data": results, "has_more": False}

    def _read_files(self, vector_store_id):
        file_ids = self.storage.file_ids_by_vector_store[vector_store_id]
        return {id: self.files[id].decode() for id in file_ids if id in self.files}
