"""Serves the app's calls on a standalone run: the tool round, the reads that follow it, and generated files."""

import re
from dataclasses import replace
from urllib.parse import urlencode, urlsplit

from pydantic_core import to_json

from shim.api.common_routes import POLL_INTERVAL_HEADERS, render_page
from shim.api.http import Request, RouteResult
from shim.app.standalone.registry import RegisteredRun, get_registry
from shim.app.standalone.worker import TurnWorker
from shim.backends.client import BackendClient, forward_request
from shim.backends.endpoints import Endpoint, build_path
from shim.dialects import openai_rendering
from shim.dialects.base import Dialect, parse_paging, parse_request
from shim.engine.access import OPERATOR_KEY_ADVICE
from shim.engine.context import CallContext
from shim.engine.operations.runs import index_outputs, require_cancellable, require_pending_outputs
from shim.model.errors import InvalidRequestError
from shim.model.objects import File, Message, Step
from shim.runtime.base import HttpResponse, Runtime

_FILE_PATH_PATTERN = re.compile(r"/files/([^/]+)(/content)?")
_UNKNOWN_REQUEST_MESSAGE = (
    "Run {id} cannot continue, because its stream does not show the request that opened it. Pass the keyword arguments "
    "of responses.create to shim.dispatch or shim.translate, as request={{...}}."
)


def handle_run_request(dialect: Dialect, context: CallContext, request: Request) -> RouteResult | None:
    """Returns the response to `request`, or None if it is not for a standalone run."""
    if not get_registry():
        return None
    match request.path.split("/")[1:]:
        case ["threads", thread_id, "runs", run_id, *subpath]:
            run = _find_run(context, run_id)
        case ["threads", thread_id, "messages"] if request.method == "GET":
            run, subpath = _find_run(context, request.query.get("run_id") or thread_id), ["messages"]
        case _:
            return None
    if not run or run.state.run.thread_id != thread_id:
        return None
    if (request.method, subpath) == ("POST", ["submit_tool_outputs"]):
        return _submit_tool_outputs(dialect, context, request, run)
    with run.lock:
        run.state.expire_if_due()
        return _handle_locked_run(dialect, request, run, subpath)


def _handle_locked_run(dialect: Dialect, request: Request, run: RegisteredRun, subpath: list[str]) -> RouteResult:
    state, rendering = run.state, dialect.rendering
    match request.method, subpath:
        case "GET", []:
            return RouteResult(rendering.render_run(state.run), headers=POLL_INTERVAL_HEADERS)
        case "GET", ["messages"]:
            messages = {id: entry for id, entry in state.entries.items() if isinstance(entry, Message)}
            page = parse_paging(request.query).select_page(messages, "message")
            return RouteResult(render_page(page, rendering.render_message))
        case "GET", ["steps"]:
            steps = {id: entry for id, entry in state.entries.items() if isinstance(entry, Step)}
            step_page = parse_paging(request.query).select_page(steps, "run step")
            return RouteResult(render_page(step_page, rendering.render_step))
        case "POST", ["cancel"] if (
            run.worker or state.has_turn_ended
        ):  # Closing the app's own stream ends the first turn.
            require_cancellable(state.run)
            events = state.cancel_run()
            if worker := run.worker:
                worker.publish_events(events)
                worker.interrupt()
            return RouteResult(rendering.render_run(state.run))
    raise InvalidRequestError(
        f"Run {state.run.id} comes from shim.dispatch or shim.translate, so it does not support "
        f"{request.method} {request.path}."
    )


def _submit_tool_outputs(dialect: Dialect, context: CallContext, request: Request, run: RegisteredRun) -> RouteResult:
    submission, state = parse_request(dialect.requests.tool_outputs, request.json()), run.state
    backend = _connect(context, run, context.connection.create_runtime(submission.stream), submission.stream)
    queue = backend.runtime.create_queue() if submission.stream else None
    with run.lock:
        state.expire_if_due()
        require_pending_outputs(state.run)
        if not state.request:
            raise InvalidRequestError(_UNKNOWN_REQUEST_MESSAGE.format(id=state.run.id))
        events = state.submit_outputs(index_outputs(state.run, submission.outputs))
        run.worker = worker = TurnWorker(run, backend, queue)
        worker.publish_events(events)
        queued_run = replace(state.run, status="queued")
    worker.start()
    return RouteResult(queue or dialect.rendering.render_run(queued_run))


async def handle_file_request(context: CallContext, request: Request, runtime: Runtime) -> HttpResponse | None:
    """Returns the object or content of a file that a standalone run generated, or None for any other request."""
    match = _FILE_PATH_PATTERN.fullmatch(request.path) if get_registry() and request.method == "GET" else None
    if not match or not (run := _find_run(context, match[1])) or not (file := run.state.files.get(match[1])):
        return None
    backend, path = _connect(context, run, runtime, streamed=True), ("containers", file.container_id, "files", match[1])
    if match[2]:
        query = f"?{urlencode(backend.endpoint.query)}" if backend.endpoint.query else ""
        return await forward_request(backend, "GET", build_path(*path, "content") + query, None, should_stream=bool)
    body = await backend.request_json("GET", *path)
    created_at, size = body.get("created_at") or run.state.run.created_at, body.get("bytes") or 0
    stored = File(id=match[1], thread_id="", created_at=created_at, filename=file.filename, size=size)
    return HttpResponse(200, {"content-type": "application/json"}, to_json(openai_rendering.render_file(stored)))


def _find_run(context: CallContext, id: str) -> RegisteredRun | None:
    """Raises InvalidRequestError if the run is another key's. A gateway's caller reaches none."""
    caller, settings = context.connection.endpoint, context.settings
    if not caller.is_client_host or not (run := get_registry().find_run(id)):
        return None
    if run.endpoint is None or run.endpoint.key == caller.key or _has_renewed_token(context, run.endpoint):
        return run
    if settings.trust_all_keys or settings.is_operator_key(caller.key):
        return run
    message = f"The request that created '{id}' had another API key. {OPERATOR_KEY_ADVICE}"
    raise InvalidRequestError(message, code="unknown_account", status=403)


def _has_renewed_token(context: CallContext, endpoint: Endpoint) -> bool:
    """Returns whether the caller has the app's current token for the Azure resource that `endpoint` is on."""
    credential = context.credential
    return bool(
        credential and credential.is_from_provider and credential.is_azure and _is_client_host(context, endpoint)
    )


def _is_client_host(context: CallContext, endpoint: Endpoint) -> bool:
    return urlsplit(endpoint.url)[:2] == urlsplit(context.connection.endpoint.url)[:2]


def _connect(context: CallContext, run: RegisteredRun, runtime: Runtime, streamed: bool) -> BackendClient:
    if run.endpoint is None:
        return replace(context.create_backend_client(streamed=streamed), runtime=runtime)
    caller, endpoint = context.connection.endpoint, run.endpoint
    if _is_client_host(context, endpoint):
        endpoint = replace(endpoint, is_client_host=True, send_options=caller.send_options)
    if _has_renewed_token(context, endpoint) and "authorization" in caller.headers:
        endpoint = replace(endpoint, headers={**endpoint.headers, "authorization": caller.headers["authorization"]})
    return BackendClient(replace(endpoint, retries=caller.retries), runtime)
