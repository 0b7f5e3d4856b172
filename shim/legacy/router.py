"""Routes each request during a rollout to the legacy service or to the store."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from urllib.parse import unquote

from pydantic_core import to_json

from shim.api.common_routes import render_page
from shim.api.http import Request, RouteResult
from shim.api.routes import get_routes
from shim.dialects.base import Dialect, parse_paging, parse_request
from shim.engine.context import CallContext
from shim.engine.operations import rollout, runs, threads
from shim.legacy import assistants, backups, listing, no_rollout, outbox
from shim.legacy.assistant_routes import AssistantRoutes
from shim.legacy.client import LegacyClient
from shim.legacy.history import fetch_history
from shim.legacy.proxy import parse_json_body, proxy_request
from shim.legacy.threads import check_backup_access, is_backup, move_thread, parse_history, pull_remote_messages
from shim.model.content import UPLOAD_PREFIX, VECTOR_STORE_PREFIX
from shim.model.errors import BackendError, InvalidRequestError, NotFoundError, ServiceShutDownError
from shim.model.inputs import Page, Paging
from shim.model.objects import Json, RemoteThread, Thread
from shim.store.repository import load_entry
from shim.translation.history import build_portable_items

_LOCAL_ID_PATTERN = re.compile(rf'(?<!\\)"({VECTOR_STORE_PREFIX}|{UPLOAD_PREFIX})\w{{24}}"'.encode())


class Router:
    """The handler of one request, which forwards it to the legacy service or handles it locally."""

    def __init__(self, dialect: Dialect, context: CallContext, backend_name: str) -> None:
        assert context.settings.rollout
        self._dialect = dialect
        self._context = context
        self._backend_name = backend_name
        self._rollout = context.settings.rollout
        self._assistant_routes = AssistantRoutes(context, backend_name, self._handle_locally)

    def handle_request(self, request: Request) -> RouteResult:
        no_rollout.record_rollout(self._context)
        outbox.send_assistant_changes(self._context, self._backend_name)
        if not _starts_run(request):  # Deletions must not delay a run's first token.
            outbox.send_thread_deletions(self._context, self._backend_name)
        try:
            return self._route_request(request)
        except ServiceShutDownError as shut_down:
            if not self._rollout.is_complete:
                raise BackendError(f"{shut_down} Set the rollout to 100, or remove it.", status=410) from None
            try:
                return self._handle_locally(request)
            except NotFoundError as error:
                raise InvalidRequestError(f"{error} {shut_down}", status=404) from None

    def _route_request(self, request: Request) -> RouteResult:
        match request.method, request.path.split("/")[1:]:
            case "POST", ["assistants"] if self._rollout.is_complete:
                return self._handle_locally(request)
            case "POST", ["assistants"]:
                return self._assistant_routes.create_assistant(request)
            case "GET", ["assistants"]:
                return self._list_objects(listing.list_assistants, request)
            case "GET", ["threads"] if get_routes(self._dialect).has_route("GET", "/threads"):
                return self._list_objects(listing.list_threads, request)
            case _, ["assistants", id, *_]:
                return self._assistant_routes.handle_request(
                    request, unquote(id), has_local_files=self._has_local_files(request)
                )
            case "POST", ["threads"] | ["threads", "runs"] if self._rollout.is_complete:
                return self._handle_locally(request)
            case "POST", ["threads", "runs"] if not self._rollout.is_off:
                return self._create_thread_and_run(request)
            case "POST", ["threads"]:
                return self._create_remote_thread(request)
            case "POST", ["threads", "runs"]:
                result = self._forward_request(request)
                return self._handle_locally(request) if self._lacks_assistant(result, request) else result
            case _, ["threads", id, *subpath]:
                return self._route_thread_request(request, id, subpath)
        return self._handle_locally(request)

    def _has_local_files(self, request: Request) -> bool:
        """Returns whether the body names a local file or vector store, which the legacy service cannot read."""
        return self._rollout.is_complete and bool(_LOCAL_ID_PATTERN.search(request.content))

    def _handle_locally(self, request: Request) -> RouteResult:
        return get_routes(self._dialect).dispatch_request(self._context, request)

    def _forward_request(self, request: Request, first_event: bytes = b"") -> RouteResult:
        if _starts_run(request):  # If the service has recovered, it would run an outdated assistant.
            outbox.send_assistant_changes(self._context, self._backend_name, ignore_open_circuit=True)
        return proxy_request(self._context, self._backend_name, request, first_event)

    def _create_remote_thread(self, request: Request) -> RouteResult:
        result = self._forward_request(request)
        if result.status == 200:
            remote_thread, body = parse_json_body(result), request.json() if request.content else None
            with backups.log_backup_failure(remote_thread["id"]):
                backups.add_backup(self._context, self._backend_name, remote_thread, request.content)
                if isinstance(body, dict) and body.get("messages"):
                    backups.back_up_initial_messages(self._context, self._backend_name, remote_thread["id"])
        return result

    def _list_objects(
        self, load_page: Callable[[Dialect, CallContext, str, Paging], Page[Json]], request: Request
    ) -> RouteResult:
        return RouteResult(
            render_page(load_page(self._dialect, self._context, self._backend_name, parse_paging(request.query)), dict)
        )

    def _route_thread_request(self, request: Request, id: str, subpath: list[str]) -> RouteResult:
        with self._context.begin_read() as repository:
            stored = repository.find(Thread, id)
            is_known = stored or repository.contains_id(Thread, id)
        if not is_known:
            return self._handle_remote_thread(request, id, subpath)
        # A local deletion also deletes the remote thread, through the outbox during an outage.
        if is_backup(stored, self._backend_name):
            has_access = check_backup_access(self._context, self._backend_name, id)
            if not has_access or (request.method, subpath) != ("DELETE", []):
                with suppress(ServiceShutDownError):
                    return self._handle_remote_thread(request, id, subpath)
        return self._handle_stored_thread(request, id, subpath)

    def _handle_remote_thread(self, request: Request, id: str, subpath: list[str]) -> RouteResult:
        if (request.method, subpath) == ("POST", ["runs"]):
            return self._start_run(request, id)
        if self._has_local_files(request):
            client = LegacyClient(self._context.create_backend_client(self._backend_name))
            if not client.wait_for(client.find_active_run(id)):
                move_thread(self._context, self._backend_name, id, client.wait_for(client.get("threads", id)))
                return self._handle_locally(request)
        if subpath == ["history"]:
            return RouteResult({"object": "list", "data": self._fetch_portable_items(id)})
        result = self._forward_request(request)
        if (request.method, subpath, result.status) == ("GET", ["messages"], 200):
            # A backup is refreshed when a run's final status is forwarded, but an app may never request that.
            with backups.log_backup_failure(id):
                if backups.is_backup_outdated(self._context, id, parse_json_body(result)["data"]):
                    backups.refresh_backup(self._context, self._backend_name, id)
        elif request.method != "GET":
            backups.apply_forwarded_write(self._context, self._backend_name, request, id, subpath, result)
        return result

    def _fetch_portable_items(self, id: str) -> list[Json]:
        """Returns the history of a thread that has not moved, as Responses input items."""
        history = fetch_history(LegacyClient(self._context.create_backend_client(self._backend_name)), id, ())
        if history.errors:
            raise history.errors[0]
        rows = parse_history(history, id, RemoteThread(self._backend_name, id), history.messages)
        entries = [load_entry(row.kind, row.doc) for row in rows if row.doc and row.kind != "run"]
        return build_portable_items(entries, Thread(id=id, created_at=0))

    def _handle_stored_thread(self, request: Request, id: str, subpath: list[str]) -> RouteResult:
        reads_messages = request.method == "GET" and subpath[:1] in (["messages"], ["history"])
        # A run on the legacy service pulls the remote messages itself.
        if reads_messages or (_starts_run(request) and not self._rollout.is_off):
            pull_remote_messages(self._context, self._backend_name, id)
        result = no_rollout.dispatch_to_store(self._dialect, self._context, request)
        if request.method == "DELETE" and subpath:
            outbox.send_thread_deletions(self._context, self._backend_name)
        return result

    def _create_thread_and_run(self, request: Request) -> RouteResult:
        """Creates the remote thread first, since the thread id determines the run's backend."""
        body = request.json()
        if not isinstance(body, dict) or (body.get("tool_resources") and not self._dialect.has_run_resources):
            return self._handle_locally(request)
        creation_result = self._forward_request(
            replace(request, path="/threads", content=to_json(body.get("thread") or {}))
        )
        if creation_result.status != 200:
            return creation_result
        thread = parse_json_body(creation_result)
        with backups.log_backup_failure(thread["id"]):
            backups.add_backup(self._context, self._backend_name, thread, request.content)
        run_body = {name: value for name, value in body.items() if name not in ("thread", "tool_resources")}
        if resources := body.get("tool_resources"):
            run_body["tool_resources"] = resources
        run_request = replace(request, path=f"/threads/{thread['id']}/runs", content=to_json(run_body))
        return self._start_run(run_request, thread["id"], new_thread=thread)

    def _start_run(self, request: Request, id: str, new_thread: Json | None = None) -> RouteResult:
        """Starts a run on a thread that has not moved. `new_thread` is the remote thread if this call created it."""
        client, remote_thread, backend_name = (
            LegacyClient(self._context.create_backend_client(self._backend_name)),
            new_thread,
            self._backend_name,
        )
        if not self._rollout.is_off:
            if remote_thread is None and self._rollout.reads_metadata:
                remote_thread = client.wait_for(client.get("threads", id))
            metadata = (remote_thread or {}).get("metadata") or {}
            backend_name = rollout.select_backend(
                self._rollout, rollout.Candidate(id, _get_assistant_id(request), metadata), None
            )

        # A thread with an active run does not move, and the legacy service rejects the second run.
        should_forward = backend_name == self._backend_name or (
            not new_thread and client.wait_for(client.find_active_run(id))
        )
        if should_forward:
            first_event = (
                self._dialect.rendering.format_sse_frame("thread.created", to_json(new_thread)) if new_thread else b""
            )
            result = self._forward_request(request, first_event)
            if not self._lacks_assistant(result, request):
                return result

        remote_thread = remote_thread or client.wait_for(client.get("threads", id))
        move_thread(self._context, self._backend_name, id, remote_thread)
        context = replace(self._context, backend_name=backend_name)
        if not new_thread:
            return get_routes(self._dialect).dispatch_request(context, request)
        threads.require_thread_access(context, id)
        started = runs.create_run(
            context, id, parse_request(self._dialect.requests.new_run, request.json()), is_new_thread=True
        )
        return RouteResult(started.queue or self._dialect.rendering.render_run(started.run))

    def _lacks_assistant(self, result: RouteResult, request: Request) -> bool:
        """Returns whether the legacy service rejected a run because its assistant is local."""
        if result.status != 404 or not isinstance(result.body, bytes):
            return False
        id = _get_assistant_id(request)
        return id.encode() in result.body and assistants.is_local(
            self._context, assistants.find_assistant(self._context, id)
        )


def _starts_run(request: Request) -> bool:
    return request.method == "POST" and request.path.endswith("/runs")


def _get_assistant_id(request: Request) -> str:
    body = request.json()
    return str(body.get("assistant_id")) if isinstance(body, dict) else ""
