"""The gateway's ASGI app, and the background task that recovers runs and indexing after a worker is lost.

The store is accessed only through `run_in_pool`, never on the event loop.
"""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from shim.api import http
from shim.api.http import FileBody, SseBody
from shim.app import image_links
from shim.app.application import App
from shim.app.environment import build_environment_connection
from shim.app.handler import build_error_result, encode_response, handle_request
from shim.app.paths import is_file_path, is_local_path
from shim.dialects import registry
from shim.dialects.base import Dialect
from shim.dialects.registry import DASHSCOPE, OPENAI
from shim.engine.context import CallContext
from shim.engine.files import indexing, uploads
from shim.engine.runner import heartbeat, tracing
from shim.engine.runner.recovery import recover_run
from shim.gateway import metrics
from shim.gateway.auth import KeyRegistry
from shim.gateway.backend_transport import create_http_client
from shim.gateway.proxy import FileCall, Passthrough
from shim.gateway.transport import MAX_QUEUED_EVENTS, RunLimiter, read_body, send_response
from shim.model.errors import BackendError, InvalidRequestError, ShimError, StoreError
from shim.runtime.base import HttpResponse, LoopQueue, run_in_pool
from shim.runtime.event_loop import LoopRuntime
from shim.settings.keywords import SettingsKeywords
from shim.store import files, leases
from shim.store.database import Database
from shim.store.repository import open_repository

logger = logging.getLogger("shim")

SWEEP_INTERVAL_SECONDS = 5.0


class Sweeper:
    """The background task that recovers orphaned runs, deletes expired uploads and resumes indexing, for each tenant.

    A run is recovered even if no client polls it, in the dialect that created it.
    """

    def __init__(
        self,
        database: Database,
        get_tenants: Callable[[], set[str]],
        create_context: Callable[[Dialect, str], CallContext],
    ) -> None:
        self._database = database
        self._get_tenants = get_tenants
        self._create_context = create_context

    async def run(self) -> None:
        """Sweeps until cancelled. An exception is logged, and does not prevent the recovery of other runs."""
        while True:
            await asyncio.sleep(SWEEP_INTERVAL_SECONDS)
            with _log_exceptions():
                for tenant, thread_id in await run_in_pool("store", self._list_orphaned_threads):
                    with _log_exceptions():
                        await self._recover_latest_run(tenant, thread_id)
            for tenant in self._get_tenants():
                with _log_exceptions("delete expired uploads or resume indexing"):
                    context = self._create_context(OPENAI, tenant)
                    await run_in_pool("store", uploads.erase_expired_uploads, context)
                    await run_in_pool("store", indexing.enqueue_all_pending, context)

    def _list_orphaned_threads(self) -> list[tuple[str, str]]:
        with self._database.transaction(write=False) as connection:
            return leases.list_orphaned_threads(connection, time.time(), self._get_tenants())

    async def _recover_latest_run(self, tenant: str, thread_id: str) -> None:
        if latest := await run_in_pool("store", self._find_latest_run, tenant, thread_id):
            context = self._create_context(registry.get_run_dialect(latest.run), tenant)
            await run_in_pool("calls", recover_run, context, thread_id)

    def _find_latest_run(self, tenant: str, thread_id: str) -> leases.LeasedRun | None:
        with open_repository(self._database, tenant, write=False) as repository:
            return leases.find_latest_run(repository, thread_id)


@contextmanager
def _log_exceptions(action: str = "recover a run whose worker has died") -> Iterator[None]:
    try:
        yield
    except ShimError as error:
        logger.warning("Could not %s: %s", action, error)
    except Exception:
        logger.exception("Could not %s", action)


_API_PREFIX_PATTERN = re.compile(r"(/v1|/compatible-mode/v1|/openai/v1|/openai|/api/v1)(/.*)", re.DOTALL)
_RUN_START_PATH_PATTERN = re.compile(r"/threads/(.*/)?(runs|submit_tool_outputs)")
# Early Azure clients add this prefix to every path.
_DEPLOYMENT_PREFIX_PATTERN = re.compile(r"^/deployments/[^/]+(?=/(assistants|threads|files|vector_stores))")
_ACCOUNT_HEADERS = ("openai-organization", "openai-project", "x-dashscope-workspace")


def create_app(**settings: Unpack[SettingsKeywords]) -> Starlette:
    """Returns a new gateway. Raises SettingsError if a setting is invalid or no API key is configured."""
    metrics.subscribe_to_outcomes()
    gateway = _Gateway(App(**settings))
    routes = [
        Route("/healthz", JSONResponse({"status": "ok"})),
        Route("/readyz", gateway.handle_readiness),
        Route("/metrics", gateway.handle_metrics),
        Route("/images/{name}", gateway.handle_image),
        Mount("", gateway),
    ]
    return Starlette(routes=routes, lifespan=gateway.lifespan)


class _Gateway:
    """The ASGI app for all API paths. It authenticates the tenant, then handles or proxies the request."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._keys = KeyRegistry(app.settings).validate_keys()
        self._connection = build_environment_connection(environment=app.settings.environment)
        self._run_limiter = RunLimiter()
        self._http_client: Any = None

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        """Runs the sweeper. On shutdown, waits up to `drain_seconds` for active runs, then releases their leases."""
        sweeper = asyncio.create_task(
            Sweeper(self._app.database, lambda: self._keys.tenants, self._create_context).run()
        )
        yield
        sweeper.cancel()
        deadline = time.monotonic() + self._app.settings.gateway.drain_seconds
        while heartbeat.has_active_workers() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await run_in_pool("store", heartbeat.release_all_leases)
        await run_in_pool("store", indexing.stop_indexing)
        await run_in_pool("store", self._app.database.close)  # uvicorn then re-raises the signal, which skips `atexit`.
        if self._http_client:
            await self._http_client.aclose()
        await run_in_pool("store", tracing.flush_spans)

    def _authenticate_request(self, request: Request) -> str:
        """Returns the tenant of `request`, after reloading the accepted keys if the settings have changed."""
        if (settings := self._app.settings) is not self._keys.settings:
            self._keys = KeyRegistry(settings)
            self._connection = build_environment_connection(environment=settings.environment)
            for problem in self._keys.problems:
                logger.error("A key is not in use. %s", problem)
        return self._keys.authenticate_tenant(request.headers)

    def _create_context(self, dialect: Dialect, tenant: str, request: Request | None = None) -> CallContext:
        self._http_client = http = self._http_client or create_http_client()  # It must be created on the running loop.
        loop, endpoint = asyncio.get_running_loop(), self._connection.endpoint
        settings = self._app.settings.gateway
        if request and not settings.tenants:  # The caller has the backend's key, so it may select an account.
            account_headers = {name: value for name, value in request.headers.items() if name in _ACCOUNT_HEADERS}
            endpoint = replace(endpoint, headers={**endpoint.headers, **account_headers})
        connection = replace(
            self._connection, endpoint=endpoint, create_runtime=lambda streamed: LoopRuntime(http, loop)
        )
        context = replace(self._app.create_context(dialect, connection), tenant=tenant)
        if origin := settings.public_url or (request and str(request.base_url).rstrip("/")):
            context = replace(context, build_file_url=partial(image_links.build_image_url, str(origin)))
        return context

    async def handle_readiness(self, request: Request) -> Response:
        try:
            await run_in_pool("calls", self._app.database.ping)
        except StoreError as error:
            logger.error("Not ready. %s", error)
            return JSONResponse({"status": "The store does not answer."}, 503)
        return JSONResponse({"status": "ok"})

    async def handle_metrics(self, request: Request) -> Response:
        try:
            self._authenticate_request(request)
        except InvalidRequestError as error:
            return JSONResponse(OPENAI.rendering.render_error(error), error.status)
        return Response(await run_in_pool("calls", metrics.render_metrics), media_type="text/plain; version=0.0.4")

    async def handle_image(self, request: Request) -> ASGIApp:
        database = self._app.database
        file = await run_in_pool(
            "store", image_links.find_linked_file, database, f"/images/{request.path_params['name']}"
        )
        if file is None:
            return Response(status_code=404)
        response = HttpResponse(200, {"content-type": "image/png"}, FileBody(files.read_chunks(database, file)))
        return lambda scope, receive, send: send_response(response, receive, send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        request, request_id = Request(scope, receive), http.generate_request_id()
        path_match = _API_PREFIX_PATTERN.fullmatch(
            scope["raw_path"].decode("latin-1").removeprefix(scope.get("root_path", ""))
        )
        dialect = DASHSCOPE if path_match and path_match[1] == "/api/v1" else OPENAI
        with ExitStack() as exit_stack, suppress(ClientDisconnect):
            try:
                context = self._create_context(dialect, self._authenticate_request(request), request)
                if not path_match:
                    raise InvalidRequestError("Invalid URL. The APIs are under /v1, /openai and /api/v1.", status=404)
                if is_local_path(path := _DEPLOYMENT_PREFIX_PATTERN.sub("", path_match[2])):
                    response = await self._handle_assistants_request(
                        dialect, context, request, path.rstrip("/"), request_id, exit_stack
                    )
                elif dialect is OPENAI and is_file_path(path):
                    response = await FileCall(context, request, path_match[1], path_match[2], exit_stack).respond(
                        path, request_id
                    )
                else:
                    response = await Passthrough(context, request, path_match[1], path_match[2]).respond()
            except (InvalidRequestError, BackendError, StoreError) as error:
                response = encode_response(dialect, build_error_result(dialect, error), request_id)
                if response.status == 429:
                    response.headers["retry-after"] = "1"
            await send_response(response, receive, send)

    async def _handle_assistants_request(
        self,
        dialect: Dialect,
        context: CallContext,
        request: Request,
        path: str,
        request_id: str,
        exit_stack: ExitStack,
    ) -> HttpResponse:
        """Handles an Assistants request. The caller closes `exit_stack` after the response has been sent."""
        limits = context.settings.gateway
        if request.method == "POST" and _RUN_START_PATH_PATTERN.fullmatch(path):
            exit_stack.enter_context(self._run_limiter.acquire(context.tenant, limits.max_runs))
        content = await read_body(request, limits.max_body_bytes)
        api_request = http.Request(
            request.method, path, request.scope["query_string"].decode("latin-1"), content, request_id
        )

        def respond_in_trace() -> HttpResponse:
            with tracing.continue_trace(request.headers):
                return handle_request(dialect, context, api_request)

        response = await run_in_pool("calls", respond_in_trace)
        if isinstance(response.body, SseBody) and isinstance(response.body.queue, LoopQueue):
            response.body.queue.max_batches = MAX_QUEUED_EVENTS
            response.headers.update({"cache-control": "no-cache", "x-accel-buffering": "no"})
            if _is_node_sdk_4(request):  # That SDK throws on thread.run.incomplete, which is newer than it.
                response.body.event_name_overrides = {"thread.run.incomplete": "thread.run.completed"}
        return response


def _is_node_sdk_4(request: Request) -> bool:
    version = request.headers.get("x-stainless-package-version", "")
    return request.headers.get("x-stainless-lang") == "js" and version.startswith("4.")
