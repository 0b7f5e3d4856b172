"""A fake legacy service for every dialect, with fault injection. It shares no code with shim's implementation.

benchmarks/rescue.py imports this module in an environment that has none of the test dependencies.
"""

import itertools
import json
import re
import time
from collections import defaultdict
from functools import partial
from urllib.parse import parse_qsl, urlsplit

from shim.testing import HttpError, Raw
from tests.support.legacy_files import LegacyFiles

HOSTED_CALLS = [
    {"id": "call_bing", "type": "bing_grounding", "bing_grounding": {"requesturl": "https://bing.test/?q=news"}},
    {
        "id": "call_child",
        "type": "connected_agent",
        "connected_agent": {"name": "helper", "arguments": "{}", "output": "42", "thread_id": "thread_child"},
    },
]
CITATION = {
    "type": "url_citation",
    "text": "old",
    "start_index": 0,
    "end_index": 3,
    "url_citation": {"url": "https://news.test/", "title": "News"},
}


class LegacyService:
    """Serves the Assistants API on `backend`, in the `dialect` "openai", "dashscope" or "foundry".

    A run responds "old saw N", where N is the thread's message count. If the last message starts with "call", the run
    calls a function first. As Foundry, the service is the project "p" and also lists threads and has `storage`.
    There, a message that starts with "search" gets `HOSTED_CALLS` and `CITATION`.
    """

    def __init__(self, backend, dialect="openai"):
        self.is_dashscope = dialect == "dashscope"
        self.is_foundry = dialect == "foundry"
        self.outage = None
        """If set, the response to every request, which then has no effect: an HttpError, or a list with a Pause."""
        self.intercept = lambda request: None
        """Called before each request is handled. A truthy result replaces the response."""
        self.on_message_created = lambda message: None
        """Called after a request has created `message`. A truthy result replaces the response."""
        self.accepts_deleted_cursors = False
        """If true, an unknown `after` cursor gives an empty page instead of a 404."""
        self.assistants, self.threads, self.messages, self.runs = {}, {}, {}, {}
        self.steps = defaultdict(list)
        """By run id, oldest first."""
        self.url = backend.url.replace("/v1", "/api/projects/p") if self.is_foundry else backend.url
        self.id_counter = itertools.count()
        prefix = "/api/projects/p" if self.is_foundry else "(?:/api)?/v1"
        for (method, path), handler in self._build_routes().items():
            backend.on(method, prefix + path.replace("{}", "([^/]+)"), partial(self.handle_request, path, handler))
        self.storage = LegacyFiles(self, backend)
        self.files = self.storage.contents

    def add_assistant(self, model="m", **fields):
        assistant = self.build_object("asst", "assistant", model=model, **fields)
        self.assistants[assistant["id"]] = assistant
        return assistant

    def add_thread(self, *texts, **metadata):
        """Returns the id of a new thread in which `texts` alternate between the user and the assistant."""
        thread_id = self._create_thread({"metadata": metadata})["id"]
        for role, text in zip(itertools.cycle(["user", "assistant"]), texts):
            self.append_turn_message(thread_id, role, text)
        return thread_id

    def append_message(self, thread_id, role, text, **fields):
        content = [{"type": "text", "text": {"value": text, "annotations": []}}]
        message = self.build_object("msg", "thread.message", thread_id=thread_id, role=role, content=content, **fields)
        self.messages[thread_id].append(message)
        return message

    def append_turn_message(self, thread_id, role, text, **fields):
        """Like `append_message`, but an assistant message has a `run_id`, as if a run had created it."""
        if role == "assistant":
            fields["run_id"] = "run_1"
        return self.append_message(thread_id, role, text, **fields)

    def add_chart(self, thread_id, file_id, content):
        self.files[file_id] = content
        message = self.append_turn_message(thread_id, "assistant", "A chart.")
        message["content"].append({"type": "image_file", "image_file": {"file_id": file_id}})
        return message

    def shut_down(self):
        """Makes every Assistants route respond with 404, and deletes the files and vector stores."""
        self.intercept = lambda request: HttpError(404, "Resource not found")
        self.storage.clear()

    def get_transcript(self, thread_id):
        return [message["content"][0]["text"]["value"] for message in self.messages[thread_id]]

    def build_object(self, id_prefix, kind, **fields):
        id = f"{id_prefix}_old{'-' * self.is_dashscope}{next(self.id_counter)}"
        return {"id": id, "object": kind, "created_at": int(time.time() * (1000 if self.is_dashscope else 1)), **fields}

    def get_page(self, request, items):
        """Returns the page of `items`, which are oldest first, that the query of `request` selects."""
        query = dict(parse_qsl(urlsplit(request.path).query))
        items = items[:: 1 if query.get("order") == "asc" else -1]
        if after := query.get("after"):
            ids = [item["id"] for item in items]
            if after not in ids and not self.accepts_deleted_cursors:
                return build_not_found_error("object", after)
            items = items[ids.index(after) + 1 :] if after in ids else []
        data = items[: int(query.get("limit", 20))]
        last_id = data[-1]["id"] if data else None
        return {"object": "list", "data": data, "last_id": last_id, "has_more": len(items) > len(data)}

    def _build_routes(self):
        routes = {
            ("POST", "/assistants"): lambda request: self.add_assistant(**request.body),
            ("GET", "/assistants"): lambda request: self.get_page(request, list(self.assistants.values())),
            ("GET", "/assistants/{}"): lambda request, id: self.assistants[id],
            ("POST", "/assistants/{}"): lambda request, id: _update_object(self.assistants, id, request.body),
            ("DELETE", "/assistants/{}"): lambda request, id: {"id": self.assistants.pop(id)["id"], "deleted": True},
            ("POST", "/threads"): lambda request: self._create_thread(request.body or {}),
            ("GET", "/threads/{}"): lambda request, id: self.threads[id],
            ("POST", "/threads/{}"): lambda request, id: _update_object(self.threads, id, request.body),
            ("DELETE", "/threads/{}"): lambda request, id: {"id": self.threads.pop(id)["id"], "deleted": True},
            ("POST", "/threads/{}/messages"): self.create_message,
            ("GET", "/threads/{}/messages"): lambda request, id: self.get_page(request, self.messages[id]),
            ("GET", "/threads/{}/messages/{}"): self._get_message,
            ("DELETE", "/threads/{}/messages/{}"): self._delete_message,
            ("POST", "/threads/{}/runs"): lambda request, id: self.create_run(request.body, id),
            ("GET", "/threads/{}/runs"): lambda request, id: self.get_page(request, self.runs[id]),
            ("GET", "/threads/{}/runs/{}"): lambda request, id, run: self._update_run(id, run),
            ("GET", "/threads/{}/runs/{}/steps"): lambda request, id, run: self.get_page(request, self.steps[run]),
            ("POST", "/threads/{}/runs/{}/cancel"): lambda request, id, run: self._update_run(
                id, run, status="cancelled"
            ),
            ("POST", "/threads/{}/runs/{}/submit_tool_outputs"): self._submit_tool_outputs,
            # The backend tries later routes first, and "/threads/{}" also matches this path.
            ("POST", "/threads/runs"): self._create_thread_and_run,
        }
        if self.is_foundry:
            routes["GET", "/threads"] = lambda request: self.get_page(request, list(self.threads.values()))
        return routes

    def handle_request(self, path, handler, request, *ids):
        if response := self.intercept(request) or self.outage:
            return response
        if self.is_foundry and request.path.count("api-version=") != 1:
            return HttpError(400, "Expected exactly one api-version parameter.")
        if self.is_foundry and not re.match(r"Bearer (token|entra)-", request.headers.get("authorization", "")):
            return HttpError(401, "Expected a bearer token that starts with 'token-' or 'entra-'.")
        for kind, table in (("thread", self.threads), ("assistant", self.assistants)):
            if path.startswith(f"/{kind}s/{{}}") and ids[0] not in table:
                return build_not_found_error(kind, ids[0])
        return handler(request, *ids)

    def _create_thread(self, body):
        if error := self.storage.find_reference_error(body):
            return error
        thread = self.build_object("thread", "thread", metadata=body.get("metadata") or {})
        thread |= _select_fields(body, "tool_resources")
        self.threads[thread["id"]] = thread
        self.messages[thread["id"]], self.runs[thread["id"]] = [], []
        for message in body.get("messages", []):
            self._append_requested_message(thread["id"], message)
        return thread

    def _is_locked(self, thread_id):
        return any(run["status"] == "requires_action" for run in self.runs[thread_id])

    def create_message(self, request, thread_id):
        if self._is_locked(thread_id):
            return HttpError(400, f"Can't add messages to {thread_id} while a run is active.")
        if self.is_dashscope and request.body["role"] != "user":
            return HttpError(400, "The role must be user.")
        if error := self.storage.find_reference_error(request.body):
            return error
        message = self._append_requested_message(thread_id, request.body)
        return self.on_message_created(message) or message

    def _append_requested_message(self, thread_id, body):
        fields = _select_fields(body, "metadata", "attachments", "file_ids")
        if isinstance(body["content"], str):
            return self.append_message(thread_id, body["role"], body["content"], **fields)
        message = self.append_message(thread_id, body["role"], "", **fields)
        message["content"] = [
            {"type": "text", "text": {"value": part["text"], "annotations": []}} if part["type"] == "text" else part
            for part in body["content"]
        ]
        return message

    def _get_message(self, request, thread_id, id):
        messages = (message for message in self.messages[thread_id] if message["id"] == id)
        return next(messages, None) or build_not_found_error("message", id)

    def _delete_message(self, request, thread_id, id):
        self.messages[thread_id] = [message for message in self.messages[thread_id] if message["id"] != id]
        return {"id": id, "deleted": True}

    def _update_run(self, thread_id, id, **changes):
        run = next((run for run in self.runs[thread_id] if run["id"] == id), None)
        return (run.update(changes) or run) if run else build_not_found_error("run", id)

    def _create_thread_and_run(self, request):
        if request.body["assistant_id"] not in self.assistants:
            return build_not_found_error("assistant", request.body["assistant_id"])
        return self.create_run(request.body, self._create_thread(request.body["thread"])["id"])

    def create_run(self, body, thread_id):
        if body["assistant_id"] not in self.assistants:
            return build_not_found_error("assistant", body["assistant_id"])
        if self._is_locked(thread_id):
            return HttpError(400, f"Thread {thread_id} already has an active run.")
        if body.get("tool_resources") and "thread" not in body and not self.is_foundry:
            return HttpError(400, "Unknown parameter: 'tool_resources'.")
        if error := self.storage.find_reference_error(self.threads[thread_id]):
            return error
        for message in body.get("additional_messages") or []:
            self._append_requested_message(thread_id, message)
        run = self.build_object(
            "run", "thread.run", thread_id=thread_id, status="queued", required_action=None, asked=body
        )
        run |= {"assistant_id": body["assistant_id"], "model": self.assistants[body["assistant_id"]]["model"]}
        self.runs[thread_id].append(run)
        events = [("thread.run.created", dict(run))]
        if self.is_foundry and self.get_transcript(thread_id)[-1].startswith("search"):
            return self._complete_run(
                body, run, events + self._build_hosted_step_events(run), "old found it", [CITATION]
            )
        if not self.get_transcript(thread_id)[-1].startswith("call"):
            return self._complete_run(body, run, events, f"old saw {len(self.messages[thread_id])}")
        call = {
            "id": "" if self.is_dashscope else "call_old",
            "type": "function",
            "function": {"name": "f", "arguments": "{}"},
        }
        action = {"type": "submit_tool_outputs", "submit_tool_outputs": {"tool_calls": [call]}}
        run.update(status="requires_action", required_action=action)
        step = self._add_step(run, "in_progress", {"type": "tool_calls", "tool_calls": [call]})
        if not self.is_dashscope:
            events.append(
                ("thread.run.step.created", step | {"step_details": {"type": "tool_calls", "tool_calls": []}})
            )
        return self._build_run_response(body, run, events)

    def _add_step(self, run, status, details):
        ids = {"run_id": run["id"], "thread_id": run["thread_id"], "assistant_id": run.get("assistant_id")}
        step = self.build_object("step", "thread.run.step", type=details["type"], status=status, **ids)
        self.steps[run["id"]].append(step | {"step_details": details})
        return self.steps[run["id"]][-1]

    def _build_hosted_step_events(self, run):
        details = {"type": "tool_calls", "tool_calls": HOSTED_CALLS}
        step = self._add_step(run, "completed", details) | {"step_details": {"type": "tool_calls", "tool_calls": []}}
        indexed = {**details, "tool_calls": [{"index": index, **call} for index, call in enumerate(HOSTED_CALLS)]}
        delta = {"id": step["id"], "object": "thread.run.step.delta", "delta": {"step_details": indexed}}
        return [
            ("thread.run.step.created", step),
            ("thread.run.step.delta", delta),
            ("thread.run.step.completed", {**step, "step_details": details}),
        ]

    def _submit_tool_outputs(self, request, thread_id, id):
        (output,) = request.body["tool_outputs"]
        if output.get("tool_call_id", "") != ("" if self.is_dashscope else "call_old"):
            return HttpError(400, "Expected other call ids.")
        run = self._update_run(thread_id, id)
        if isinstance(run, HttpError) or run["status"] != "requires_action":
            return HttpError(400, f"Run {id} does not accept tool outputs.")
        step = self.steps[id][-1]
        step["step_details"]["tool_calls"][0]["function"]["output"] = output["output"]
        step["status"] = "completed"
        return self._complete_run(
            request.body, run, [("thread.run.step.completed", step)], f"old got {output['output']}"
        )

    def _complete_run(self, body, run, events, text, annotations=()):
        message = self.append_message(run["thread_id"], "assistant", text, run_id=run["id"])
        message["content"][0]["text"]["annotations"] += annotations
        details = {"type": "message_creation", "message_creation": {"message_id": message["id"]}}
        step = self._add_step(run, "completed", details)
        delta = {"id": message["id"], "delta": {"content": [{"index": 0, "type": "text", "text": {"value": text}}]}}
        if annotations:
            delta["delta"]["content"][0]["text"]["annotations"] = [{"index": 0, **item} for item in annotations]
        run.update(status="completed", required_action=None, usage={"prompt_tokens": 7, "completion_tokens": 3})
        events += [
            ("thread.run.step.created", step),
            ("thread.message.created", {**message, "content": []}),
            ("thread.message.delta", {**delta, "object": "thread.message.delta"}),
            ("thread.message.completed", message),
            ("thread.run.step.completed", step),
        ]
        return self._build_run_response(body, run, events)

    def _build_run_response(self, body, run, events):
        frames = [
            f"event:{name}\ndata:{json.dumps(data)}\n\n"
            for name, data in [*events, (f"thread.run.{run['status']}", run)]
        ]
        return (
            [Raw(frame.encode()) for frame in [*frames, "event:done\ndata:[DONE]\n\n"]] if body.get("stream") else run
        )


def build_not_found_error(kind, id):
    return HttpError(404, f"No {kind} found with id '{id}'.")


def _select_fields(body, *names):
    return {name: body[name] for name in names if body.get(name)}


def _update_object(table, id, changes):
    table[id] = {**table[id], **changes}
    return table[id]
