"""The scripted backend's HTTP server, and the request validation that OpenAI's Responses API is reported to apply."""

import itertools
import json
import re
import selectors
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from shim.model.exclusions import PROBE_HEADER
from shim.model.objects import Json
from shim.testing.script import Action, Cut, HttpError, Part, Pause, Raw, generate_response_events


class RequestValidator:
    """Validates each request. It records the reasoning items that the backend has sent, to check their order."""

    def __init__(self) -> None:
        self._next_id_by_reasoning_id: dict[str, str] = {}
        self._reasoning_id_by_next_id: dict[str, str] = {}

    def record_item(self, previous_item: Json | None, item: Json) -> None:
        """Records that the backend produced `item` directly after `previous_item`."""
        if previous_item and previous_item["type"] == "reasoning":
            self._next_id_by_reasoning_id[previous_item["id"]] = item["id"]
            self._reasoning_id_by_next_id[item["id"]] = previous_item["id"]

    def find_error(self, request: Json) -> HttpError | None:
        for name in ("model", "input"):
            if not request.get(name):
                return HttpError(
                    400, f"Missing required parameter: '{name}'.", "missing_required_parameter", param=name
                )
        if (request.get("max_output_tokens") or 16) < 16:
            return HttpError(400, "Invalid 'max_output_tokens': expected a value >= 16.", param="max_output_tokens")
        items = [] if isinstance(request["input"], str) else request["input"]
        problems = itertools.chain(
            _check_content_types(items),
            [] if request.get("previous_response_id") else _check_call_pairing(items),
            self._check_reasoning_order(items, is_stored=request.get("store") is not False),
            _check_json_mode_input(request),
        )
        return next((HttpError(400, problem, param="input") for problem in problems), None)

    def _check_reasoning_order(self, items: list[Json], *, is_stored: bool) -> Iterator[str]:
        for previous_item, item, next_item in zip([{}, *items], items, [*items[1:], {}], strict=False):
            item_id = item.get("id", "")
            if item.get("type") == "reasoning":
                if not (is_stored or item.get("encrypted_content") or item.get("content")):
                    yield f"Item with id '{item_id}' not found. Items are not persisted when `store` is set to false."
                if not next_item.get("id") or next_item["id"] != self._next_id_by_reasoning_id.get(
                    item_id, next_item["id"]
                ):
                    yield f"Item '{item_id}' of type 'reasoning' was provided without its required following item."
            elif (reasoning_id := self._reasoning_id_by_next_id.get(item_id)) and previous_item.get(
                "id"
            ) != reasoning_id:
                yield f"Item '{item_id}' was provided without its required 'reasoning' item: '{reasoning_id}'."


def _check_content_types(items: list[Json]) -> Iterator[str]:
    for item in items:
        if "role" in item and isinstance(item.get("content"), list):
            is_assistant = item["role"] == "assistant"
            allowed = ("output_text", "refusal") if is_assistant else ("input_text", "input_image", "input_file")
            for part in item["content"]:
                if part.get("type") not in allowed:
                    yield f"Invalid value: '{part.get('type')}'. Supported values are: {', '.join(map(repr, allowed))}."


def _check_call_pairing(items: list[Json]) -> Iterator[str]:
    pending_call_ids: list[str] = []
    for item in items:
        if item.get("type") == "function_call":
            pending_call_ids.append(item["call_id"])
        elif item.get("type") == "function_call_output":
            if item["call_id"] in pending_call_ids:
                pending_call_ids.remove(item["call_id"])
            else:
                yield f"No tool call found for function call output with call_id {item['call_id']}."
    for call_id in pending_call_ids:
        yield f"No tool output found for function call {call_id}."


def _check_json_mode_input(request: Json) -> Iterator[str]:
    is_json_mode = (request.get("text") or {}).get("format") == {"type": "json_object"}
    if is_json_mode and "json" not in json.dumps(request["input"]).lower():
        yield "Response input messages must contain the word 'json' to use 'text.format' of type 'json_object'."


_POLL_INTERVAL_SECONDS = 0.01


@dataclass
class Received:
    """One request that reached the backend. Header names are in lower case."""

    method: str
    path: str
    headers: dict[str, str]
    content: bytes
    body: Json
    refusal: str | None = None
    """The message of the validation error that the request was rejected with, if any."""
    disconnected: threading.Event = field(default_factory=lambda: threading.Event())
    """Set if the client disconnects before the response is complete."""


class Backend:
    """A Responses server on loopback. It serves the next queued response, or calls `default` if the queue is empty."""

    def __init__(
        self, default: Callable[[Json], Part | Sequence[Part]] | None = None, *, port: int = 0, hosted: bool = True
    ) -> None:
        self.default = default
        self.hosted = hosted
        """Whether it lists vector stores and containers, from which shim detects hosted tools."""
        self.requests: list[Received] = []
        self.probes: list[Received] = []
        """shim's probe requests, which are not in `requests`."""
        self.server_name = "shim-testing"
        self.projects: dict[str, str] | None = None
        """The project id of each valid key. If set, responses have `openai-project`, and other keys get a 401."""
        self.validator = RequestValidator()
        self.closed = False
        self._replies: deque[Sequence[Part]] = deque()
        self._last_response: Sequence[Part] | None = None
        self._routes: list[tuple[str, str, Callable[..., Json | bytes | HttpError | list[Part]]]] = []
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.backend = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(_POLL_INTERVAL_SECONDS,), daemon=True).start()

    def reply(self, *parts: Part) -> None:
        """Queues one response."""
        self._replies.append(parts)

    def on(self, method: str, path: str, handler: Callable[..., Json | bytes | HttpError | list[Part]]) -> None:
        """Serves another endpoint. `path` is a regular expression; `handler` gets the request and its groups."""
        self._routes.insert(0, (method, path, handler))

    def close(self) -> None:
        self.closed = True
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> "Backend":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def handle_request(self, request: Received) -> Sequence[Part] | Json | bytes:
        is_probe = PROBE_HEADER in request.headers
        (self.probes if is_probe else self.requests).append(request)
        if self.projects is not None and _get_api_key(request.headers) not in self.projects:
            return [HttpError(401, "Incorrect API key provided.", "invalid_api_key")]
        path = request.path.partition("?")[0]
        for method, pattern, handler in self._routes:
            if method == request.method and (match := re.fullmatch(pattern, path)):
                result = handler(request, *match.groups())
                return [result] if isinstance(result, HttpError) else result
        if self.hosted and request.method == "GET" and path.endswith(("/vector_stores", "/containers")):
            return {"object": "list", "data": [], "has_more": False}
        if request.method != "POST" or not path.endswith("/responses"):
            return [HttpError(404, f"Invalid URL ({request.method} {request.path})")]
        if error := self.validator.find_error(request.body):
            request.refusal = error.message
            return [error]
        if not is_probe:
            self._last_response = None
            with suppress(IndexError):
                self._last_response = response = self._replies.popleft()
                return response
        elif self._last_response is not None:  # A queued rejection also applies to probe requests.
            return self._last_response
        if self.default is None:
            return [HttpError(400, "The scripted backend has no reply left. Queue one with backend.reply(...).")]
        parts = self.default(request.body)
        return parts if isinstance(parts, Sequence) and not isinstance(parts, str) else [parts]


def _get_api_key(headers: Mapping[str, str] | Message) -> str:
    return headers.get("api-key") or headers.get("authorization", "").removeprefix("Bearer ")


class _Server(ThreadingHTTPServer):
    """The HTTP server, which ignores client disconnects."""

    backend: Backend
    request_queue_size = 1024

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    """The handler of one connection, which sends the scripted responses."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def do_POST(self) -> None:
        length = int(self.headers.get("content-length", 0))
        content = self.rfile.read(length)
        if len(content) < length or "host" not in self.headers:  # The client disconnected while sending.
            raise ConnectionResetError
        is_json = content and "json" in self.headers.get("content-type", "")
        headers = {name.lower(): value for name, value in self.headers.items()}
        received = Received(self.command, self.path, headers, content, json.loads(content) if is_json else {})
        try:
            response = self.server.backend.handle_request(received)
            if isinstance(response, dict | bytes):
                self._send_complete_response(200, response)
            else:
                self._send_script(list(response), received.body)
        except ConnectionError:
            self.close_connection = True
            received.disconnected.set()

    do_GET = do_DELETE = do_POST

    def _send_script(self, parts: list[Part], request: Json) -> None:
        while parts and isinstance(parts[0], Pause):
            self._wait_for_pause(parts[0])
            del parts[0]
        if parts and isinstance(error := parts[0], HttpError):
            self._send_complete_response(error.status, error.to_body(), **error.headers)
        elif parts and isinstance(parts[0], Raw):
            self._send_stream(part for part in parts if isinstance(part, Raw | Pause | Cut))
        elif request.get("stream"):
            self._send_stream(self._generate_and_record_events(parts, request))
        else:
            *_, last = (
                action for action in self._generate_and_record_events(parts, request) if isinstance(action, dict)
            )
            self._send_complete_response(200, last["response"])

    def _generate_and_record_events(self, parts: list[Part], request: Json) -> Iterator[Action]:
        previous_item = None
        for action in generate_response_events(parts, request):
            if isinstance(action, dict) and action["type"] == "response.output_item.added":
                self.server.backend.validator.record_item(previous_item, action["item"])
                previous_item = action["item"]
            yield action

    def _send_complete_response(self, status: int, body: Json | bytes, **headers: str) -> None:
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        content_type = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        self._send_head(status, {"content-type": content_type, "content-length": str(len(content)), **headers})
        self.wfile.write(content)

    def _send_head(self, status: int, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        backend = self.server.backend
        if project := (backend.projects or {}).get(_get_api_key(self.headers)):
            self.send_header("openai-project", project)
        for name, value in {"server": backend.server_name, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_stream(self, actions: Iterable[Action]) -> None:
        self._send_head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for sequence_number, action in enumerate(actions):
            if isinstance(action, Pause):
                self._wait_for_pause(action)
            elif isinstance(action, Cut):
                self.close_connection = not action.clean
                if self.close_connection:
                    return
                break
            elif isinstance(action, Raw):
                self._send_chunk(action.data)
            else:
                data = json.dumps(
                    {**action, "sequence_number": sequence_number}, ensure_ascii=False, separators=(",", ":")
                )
                self._send_chunk(f"event: {action['type']}\ndata: {data}\n\n".encode())
        self.wfile.write(b"0\r\n\r\n")

    def _send_chunk(self, data: bytes) -> None:
        if data:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def _wait_for_pause(self, pause: Pause) -> None:
        pause.reached.set()
        deadline = time.monotonic() + pause.seconds
        with selectors.DefaultSelector() as selector:
            selector.register(self.connection, selectors.EVENT_READ)
            while (remaining := deadline - time.monotonic()) > 0 and not pause.released.wait(
                min(remaining, _POLL_INTERVAL_SECONDS)
            ):
                if self.server.backend.closed or (
                    selector.select(0) and not socket.socket.recv(self.connection, 1, socket.MSG_PEEK)
                ):
                    raise ConnectionResetError

    def log_message(self, format: str, *arguments: Any) -> None:
        pass
