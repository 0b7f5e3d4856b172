"""Handles requests when there is no rollout. The store serves them, apart from what a removed rollout has left behind:

- A run that is still active on the legacy service finishes there, and its thread's backup receives the result.
- A change to a copied assistant is queued, so that the original has it if the rollout resumes.
"""

import re
from contextlib import suppress
from urllib.parse import unquote
from weakref import WeakKeyDictionary

from shim.api.http import Request, RouteResult
from shim.api.routes import get_routes
from shim.dialects.base import Dialect
from shim.engine.context import CallContext
from shim.legacy import assistants, backups, circuit_breaker, outbox, threads
from shim.legacy.proxy import proxy_request, record_listed_runs
from shim.model.errors import BackendError, NotFoundError, ServiceShutDownError
from shim.model.objects import Thread
from shim.model.outcomes import ACTIVE_STATUSES
from shim.settings.schema import LEGACY_BACKEND
from shim.store import outcomes
from shim.store.database import Database

_THREAD_COLLECTION_PATTERN = re.compile(r"/threads/([^/]+)/(?:messages|runs)")
_ASSISTANT_PATTERN = re.compile(r"/assistants/([^/]+)")

_tenants_without_forwarded_runs: WeakKeyDictionary[Database, set[str]] = WeakKeyDictionary()
"""Saves a query in each turn of an app that has never had a rollout from a legacy service."""


def record_rollout(context: CallContext) -> None:
    """Notes that the tenant has a rollout, which may leave runs behind."""
    _tenants_without_forwarded_runs.get(context.database, set()).discard(context.tenant)


def handle_request(dialect: Dialect, context: CallContext, request: Request) -> RouteResult:
    if request.method != "GET" and (match := _ASSISTANT_PATTERN.match(request.path)):
        return _change_assistant(dialect, context, request, unquote(match[1]))
    match = _THREAD_COLLECTION_PATTERN.fullmatch(request.path)
    if match and (backend_name := _find_backend_of_active_run(context, match[1])):
        result = proxy_request(context, backend_name, request)
        # The service rejects a new message or run, unless the active run has just ended.
        backups.apply_forwarded_write(context, backend_name, request, match[1], request.path.split("/")[3:], result)
        return result
    return dispatch_to_store(dialect, context, request)


def _change_assistant(dialect: Dialect, context: CallContext, request: Request, id: str) -> RouteResult:
    stored = assistants.find_assistant(context, id)
    result = dispatch_to_store(dialect, context, request)
    backend_name = stored and (stored.backup_of or (LEGACY_BACKEND if stored.fetched_at else None))
    if backend_name and context.settings.is_legacy_service(backend_name):
        outbox.enqueue_request(context, backend_name, "assistants", id, request.method, request.path, request.content)
    return result


def _find_backend_of_active_run(context: CallContext, thread_id: str) -> str | None:
    """Returns the legacy service on which a forwarded run of the backup is active. Records any that has ended."""
    unaffected_tenants = _tenants_without_forwarded_runs.setdefault(context.database, set())
    if context.tenant in unaffected_tenants:
        return None
    with context.begin_read() as repository:
        if not outcomes.has_forwarded_runs(repository):
            unaffected_tenants.add(context.tenant)
        thread = repository.find(Thread, thread_id) if outcomes.list_active_run_ids(repository, thread_id) else None
    if not thread or not thread.backed_up_at or not (backend_name := _find_legacy_service(context, thread)):
        return None
    threads.check_backup_access(context, backend_name, thread_id)
    with suppress(BackendError), circuit_breaker.connect_with_short_timeout(context, backend_name) as client:
        runs, _ = client.wait_for(client.fetch_page("threads", thread_id, "runs", order="desc", cursor=()))
        record_listed_runs(context, backend_name, client.backend, thread_id, runs)
        return backend_name if runs and runs[0].get("status") in ACTIVE_STATUSES else None
    return None


def _find_legacy_service(context: CallContext, thread: Thread) -> str | None:
    """Returns the name of the legacy service that has the thread under the same id, if it is in the settings."""
    remote = thread.remote
    is_available = remote and remote.id == thread.id and context.settings.is_legacy_service(remote.backend_name)
    return remote.backend_name if remote and is_available else None


def dispatch_to_store(dialect: Dialect, context: CallContext, request: Request) -> RouteResult:
    """Handles `request` in the store, unless it is for a run that only the thread's legacy service has."""
    try:
        return get_routes(dialect).dispatch_request(context, request)
    except NotFoundError as error:
        if error.kind == "run" and (result := _forward_run_request(context, request)):
            return result
        raise


def _forward_run_request(context: CallContext, request: Request) -> RouteResult | None:
    """Returns the legacy service's response, or None if no service has the run."""
    _, _, thread_id, collection, *_ = request.path.split("/")
    with context.begin_read() as repository:
        thread = repository.find(Thread, thread_id)
    if not thread or collection != "runs" or not (backend_name := _find_legacy_service(context, thread)):
        return None
    try:
        result = proxy_request(context, backend_name, request)
    except ServiceShutDownError:
        return None
    return None if result.status in (401, 403, 404) else result
