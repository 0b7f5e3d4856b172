"""The outbox: updates and deletions that are committed in the store and still have to reach the legacy service.

No key is stored, so a later call of the same account sends them. Each request is idempotent, and the requests on one
object are sent in order. While an assistant has an entry, its stored version takes precedence over the remote one.

Changes are queued with no rollout too, but nothing is sent until there is one.
"""

import logging
import math
import time
from contextlib import suppress
from dataclasses import replace

from pydantic_core import from_json

from shim.backends.endpoints import build_path
from shim.engine import access
from shim.engine.context import CallContext
from shim.legacy import assistant_cache, circuit_breaker
from shim.legacy.client import LegacyClient
from shim.model.errors import BackendError, ServiceShutDownError, StoreError
from shim.model.objects import Thread
from shim.store import outages
from shim.store.outages import OutboxEntry
from shim.store.repository import Repository

logger = logging.getLogger("shim")

_LEASE_SECONDS = 30
_THREAD_DELETION_BUDGET_SECONDS = 0.5
"""The maximum time for which thread deletions delay one of the app's calls. Later calls send the rest."""
_PERMANENT_FAILURE_STATUSES = (400, 404, 405, 413, 422)


def enqueue_request(
    context: CallContext, backend_name: str, collection: str, id: str, method: str, path: str, content: bytes
) -> None:
    entry = OutboxEntry(0, access.get_owner_for_new_object(context), collection, id, method, path, content)
    with context.begin_write() as repository:
        repository.lock_id(id)
        outages.add_entry(repository, context.create_backend_client(backend_name).endpoint.name, entry)


def enqueue_deletion(context: CallContext, backend_name: str, collection: str, id: str) -> None:
    enqueue_request(context, backend_name, collection, id, "DELETE", build_path(collection, id), b"")


def enqueue_message_deletions(
    context: CallContext, repository: Repository, thread: Thread, remote_ids: list[str]
) -> Thread:
    """Queues the deletion of messages of the locked thread's remote thread. Returns `thread`, for the caller to save.

    The ids are added to `RemoteThread.pending_deletions` too, so that no merge restores the messages in the meantime.
    """
    if not (remote := thread.remote) or not remote_ids:
        return thread
    if context.settings.is_legacy_service(remote.backend_name):
        address = context.create_backend_client(remote.backend_name).endpoint.name
        owner = repository.get_owner(Thread, thread.id)
        for id in remote_ids:
            path = build_path("threads", remote.id, "messages", id)
            outages.add_entry(repository, address, OutboxEntry(0, owner, "threads", remote.id, "DELETE", path, b""))
    return replace(thread, remote=replace(remote, pending_deletions=remote.pending_deletions + remote_ids))


def send_assistant_changes(context: CallContext, backend_name: str, *, ignore_open_circuit: bool = False) -> None:
    _send_entries(context, backend_name, "assistants", math.inf, ignore_open_circuit)


def send_thread_deletions(context: CallContext, backend_name: str) -> None:
    """Sends the deletions of threads and of their messages."""
    deadline = time.monotonic() + _THREAD_DELETION_BUDGET_SECONDS
    _send_entries(context, backend_name, "threads", deadline, ignore_open_circuit=False)


def _send_entries(
    context: CallContext, backend_name: str, collection: str, deadline: float, ignore_open_circuit: bool
) -> None:
    """Sends the entries of the caller's account. After a failure, the rest stay queued and nothing is raised."""
    address = context.create_backend_client(backend_name).endpoint.name
    if not ignore_open_circuit and circuit_breaker.is_open(context, address):
        return
    with context.begin_read() as repository:
        owners = outages.list_entry_owners(repository, address)
        if not owners or not outages.find_next_entry(repository, address, collection, owners):
            return
    owners = [owner for owner in owners if access.can_access_owner(context, owner)]
    with suppress(BackendError, StoreError):
        while owners and time.monotonic() < deadline:
            with context.begin_write() as repository:
                if not (entry := outages.find_next_entry(repository, address, collection, owners)):
                    return
                if not outages.lease_entry(repository, entry, _LEASE_SECONDS):
                    continue
            _send_leased_entry(context, backend_name, entry, ignore_open_circuit)


def _send_leased_entry(context: CallContext, backend_name: str, entry: OutboxEntry, ignore_open_circuit: bool) -> None:
    rejection = None
    try:
        with circuit_breaker.connect_with_short_timeout(
            context, backend_name, ignore_open_circuit=ignore_open_circuit
        ) as client:
            client.wait_for(_send_request(client, entry))
    except BackendError as error:
        if circuit_breaker.is_outage(error) or isinstance(error, ServiceShutDownError):
            with context.begin_write() as repository:
                outages.release_entry(repository, entry)
            raise
        if error.is_transient or error.status not in _PERMANENT_FAILURE_STATUSES:
            raise  # The lease is not released, so it delays the next attempt.
        rejection = error if error.status != 404 else None
    with context.begin_write() as repository:
        repository.lock_id(entry.object_id)
        outages.remove_entry(repository, entry)
        if rejection and entry.method != "DELETE":
            assistant_cache.convert_to_local(repository, entry.object_id)
    if rejection:
        message = "'%s' rejected %s %s (%s), so the change applies only to the store"
        logger.error(message, backend_name, entry.method, entry.path, rejection.label)


async def _send_request(client: LegacyClient, entry: OutboxEntry) -> None:
    try:
        await client.backend.request_json_once(
            entry.method, entry.path, from_json(entry.content) if entry.content else None
        )
    except BackendError as error:
        await client.raise_if_shut_down(error.status)
        raise
