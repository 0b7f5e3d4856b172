"""Requests on assistants during a rollout: routed by the assistant's origin, with fallbacks for an outage."""

from collections.abc import Callable
from contextlib import suppress

from shim.api.http import Request, RouteResult
from shim.backends.client import parse_error_response
from shim.engine.context import CallContext
from shim.engine.operations.assistants import require_assistant_access
from shim.legacy import assistant_cache, assistants, circuit_breaker, files, outbox
from shim.legacy.assistants import AssistantOrigin
from shim.legacy.proxy import parse_json_body, proxy_request
from shim.model.errors import BackendError, InvalidRequestError, ServiceShutDownError, StoreError
from shim.model.objects import Assistant


class AssistantRoutes:
    """The handler of one request that creates, retrieves, updates or deletes an assistant."""

    def __init__(
        self, context: CallContext, backend_name: str, handle_locally: Callable[[Request], RouteResult]
    ) -> None:
        self._context = context
        self._backend_name = backend_name
        self._handle_locally = handle_locally

    def create_assistant(self, request: Request) -> RouteResult:
        context, backend_name = self._context, self._backend_name
        result = proxy_request(context, backend_name, request)
        if result.status == 200:
            remote_assistant = parse_json_body(result)
            with suppress(StoreError, ValueError):  # An error response would make the app create a duplicate.
                assistant_cache.cache_assistant(context, remote_assistant["id"], remote_assistant)
                assistant_cache.warm_list_cache(context, backend_name)
                files.back_up_inline_vector_stores(context, backend_name, request.content, remote_assistant)
        return result

    def handle_request(self, request: Request, id: str, *, has_local_files: bool) -> RouteResult:
        """Handles a request on assistant `id`. `has_local_files` means that the body names a local file or vector store."""
        stored = assistants.find_assistant(self._context, id)
        origin = assistants.get_origin(self._context, stored) if stored else None
        if origin is AssistantOrigin.DECLARED:
            return self._handle_locally(request)
        if has_local_files:
            if origin in (None, AssistantOrigin.CACHED):
                raise InvalidRequestError(
                    f"Assistant {id} is on the legacy service, which cannot read the files and vector stores in "
                    f"shim's store. Declare it in shim.toml under [assistants.{id}], or import it with `shim import`."
                )
            # The update turns a backup into a local assistant, so it must apply to the current version.
            assistant_cache.refresh_stale_assistant(self._context, self._backend_name, id)
            return self._handle_locally(request)
        if origin is AssistantOrigin.LOCAL:
            # An imported assistant also exists remotely, where the threads that have not moved run with it.
            result = self._handle_with_outbox(request, id, stored)
            outbox.send_assistant_changes(self._context, self._backend_name)
            return result
        if assistants.has_unsent_changes(self._context, id):
            return self._handle_with_outbox(request, id, stored)
        if not stored or not self._has_access(id):
            return proxy_request(self._context, self._backend_name, request)
        try:
            result = self._forward_with_short_timeout(request)
        except BackendError as error:
            if isinstance(error, ServiceShutDownError) and origin is AssistantOrigin.BACKUP:
                return self._handle_locally(request)
            if not circuit_breaker.is_outage(error):
                raise
            return self._handle_with_outbox(request, id, stored)
        if request.method != "GET" and (result.status == 200 or (result.status == 404 and _is_deletion(request))):
            self._update_cache(request, stored, result)
        return result

    def _handle_with_outbox(self, request: Request, id: str, stored: Assistant | None) -> RouteResult:
        """Handles `request` in the store and, if it is a write, queues it for the legacy service."""
        result = self._handle_locally(request)
        if request.method != "GET":
            outbox.enqueue_request(
                self._context, self._backend_name, "assistants", id, request.method, request.path, request.content
            )
        if stored and _is_deletion(request):
            self._delete_proxy_assistants(stored)
        return result

    def _forward_with_short_timeout(self, request: Request) -> RouteResult:
        with circuit_breaker.connect_with_short_timeout(self._context, self._backend_name) as client:
            result = proxy_request(self._context, self._backend_name, request, backend=client.backend)
            if result.status in circuit_breaker.OUTAGE_STATUSES:
                raise parse_error_response(result.status, result.headers, b"")
        return result

    def _update_cache(self, request: Request, stored: Assistant, result: RouteResult) -> None:
        if _is_deletion(request):
            assistant_cache.evict_assistant(self._context, stored.id, include_backup=True)
            self._delete_proxy_assistants(stored)
        elif _is_file_request(request):
            assistant_cache.refresh_assistant(self._context, self._backend_name, stored.id, is_cached=True)
        else:
            assistant_cache.cache_assistant(self._context, stored.id, parse_json_body(result))

    def _delete_proxy_assistants(self, stored: Assistant) -> None:
        """Deletes the proxy assistants of `stored`. The app cannot, since lists exclude them."""
        for id in stored.remote_assistant_ids.values():
            outbox.enqueue_deletion(self._context, self._backend_name, "assistants", id)
        outbox.send_assistant_changes(self._context, self._backend_name)

    def _has_access(self, id: str) -> bool:
        try:
            require_assistant_access(self._context, id)
        except (InvalidRequestError, BackendError):
            return False
        return True


def _is_file_request(request: Request) -> bool:
    """Returns whether the path is below `/assistants/{id}`, where the only resource is `files`."""
    return request.path.count("/") > 2


def _is_deletion(request: Request) -> bool:
    return request.method == "DELETE" and not _is_file_request(request)
