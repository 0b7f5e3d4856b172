"""The request handler that every entry point calls: it takes a `Request` and returns an HTTP response."""

from pydantic_core import to_json

from shim.api.http import Request, RouteResult, SseBody
from shim.app.standalone.routes import handle_run_request
from shim.backends.client import classify_network_failure
from shim.dialects.base import Dialect
from shim.engine import declared
from shim.engine.context import CallContext
from shim.engine.files.ownership import BackendAccessControl
from shim.legacy import no_rollout
from shim.legacy.proxy import ProxyConnectionError
from shim.legacy.router import Router
from shim.legacy.service import get_legacy_backend_name
from shim.model.errors import BackendError, InvalidRequestError, StoreError
from shim.runtime.base import HttpResponse, LoopQueue, StreamingBody, ThreadQueue
from shim.store.transactions import ensure_transactions_end

NETWORK_FAILURE_HEADER = "x-shim-network-failure"
"""An error response's header, "timeout" or "connection". In process, it becomes the SDK's exception."""


@ensure_transactions_end
def handle_request(dialect: Dialect, context: CallContext, request: Request) -> HttpResponse:
    """Returns the response to `request`. Blocks on the store, and sometimes on a backend."""
    return encode_response(dialect, _route_request(dialect, context, request), request.id)


def encode_response(dialect: Dialect, result: RouteResult, request_id: str) -> HttpResponse:
    body, headers = result.body, {"x-request-id": request_id}
    if isinstance(body, dict):
        headers["content-type"] = "application/json"
        body = to_json({**body, "request_id": request_id} if dialect.has_request_id_in_body else body)
    elif isinstance(body, ThreadQueue | LoopQueue):
        headers["content-type"] = "text/event-stream"
        body = SseBody(body, dialect, request_id)
    assert isinstance(body, bytes | StreamingBody)
    return HttpResponse(result.status, {**headers, **result.headers}, body)


def _route_request(dialect: Dialect, context: CallContext, request: Request) -> RouteResult:
    try:
        if result := handle_run_request(dialect, context, request):
            return result
        if request.content and (ownership := BackendAccessControl(context)).is_enforced():
            ownership.require_access(request.json())
        declared.add_placeholders(context)
        if legacy_backend_name := get_legacy_backend_name(context.settings):
            return Router(dialect, context, legacy_backend_name).handle_request(request)
        return no_rollout.handle_request(dialect, context, request)
    except (InvalidRequestError, BackendError, StoreError) as error:
        return build_error_result(dialect, error)


def build_error_result(dialect: Dialect, error: InvalidRequestError | BackendError | StoreError) -> RouteResult:
    """Returns `error` as a result in the format of `dialect`."""
    if isinstance(error, InvalidRequestError):
        return RouteResult(dialect.rendering.render_error(error), error.status)
    # Any other call may have had an effect, or been retried here already.
    headers = {} if isinstance(error, ProxyConnectionError) else {"x-should-retry": "false"}
    if isinstance(error, StoreError):
        return RouteResult(dialect.rendering.render_error(error), 500, headers)
    if failure := classify_network_failure(error):
        headers[NETWORK_FAILURE_HEADER] = failure
    status = error.status if error.status and 400 <= error.status < 500 else 502
    return RouteResult(dialect.rendering.render_error(InvalidRequestError(error.message)), status, headers)
