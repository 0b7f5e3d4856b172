"""The implementation of the engine's `LegacyService` protocol. Every call context refers to this module."""

import logging
from contextlib import suppress

from shim.engine.context import CallContext
from shim.legacy import assistant_cache, assistants, circuit_breaker, outbox
from shim.legacy.client import LegacyClient
from shim.legacy.outbox import enqueue_message_deletions
from shim.legacy.runs import execute_turn
from shim.model.errors import BackendError, InvalidRequestError, ServiceShutDownError
from shim.model.objects import Run, Thread
from shim.settings.schema import Settings

__all__ = [
    "cancel_run",
    "delete_thread",
    "enqueue_message_deletions",
    "execute_turn",
    "get_legacy_backend_name",
    "is_assistant_retrievable",
    "refresh_assistant",
]

logger = logging.getLogger("shim")


def get_legacy_backend_name(settings: Settings) -> str | None:
    """Returns the backend name in `rollout.old` if that backend is a legacy service, and otherwise None."""
    rollout = settings.rollout
    return rollout.old if rollout and settings.is_legacy_service(rollout.old) else None


def refresh_assistant(context: CallContext, id: str) -> None:
    if backend_name := get_legacy_backend_name(context.settings):
        assistant_cache.refresh_stale_assistant(context, backend_name, id)


def is_assistant_retrievable(context: CallContext, id: str) -> bool:
    """Returns whether `id` is a cached or rescued assistant that the legacy service returns for the caller's key."""
    backend_name, stored = get_legacy_backend_name(context.settings), assistants.find_assistant(context, id)
    if not backend_name or not stored or assistants.is_local(context, stored):
        return False
    with suppress(BackendError), circuit_breaker.connect_with_short_timeout(context, backend_name) as client:
        return client.wait_for(client.get("assistants", id)).get("id") == id
    return False


def cancel_run(context: CallContext, run: Run) -> None:
    if not run.remote_id:
        return
    remote = context.read_thread(run.thread_id).remote
    with suppress(
        BackendError, InvalidRequestError
    ):  # The thread's next remote run cancels any run that is still active.
        client = LegacyClient(context.create_backend_client(run.backend_name))
        client.wait_for(client.cancel_run(remote.id if remote else run.thread_id, run.remote_id))


def delete_thread(context: CallContext, thread: Thread) -> None:
    backend_name, remote = get_legacy_backend_name(context.settings), thread.remote
    if remote and remote.backend_name != backend_name and context.settings.is_legacy_service(remote.backend_name):
        outbox.enqueue_deletion(context, remote.backend_name, "threads", remote.id)
    if not backend_name:
        return
    if remote and remote.backend_name == backend_name:
        _delete_remote_thread(context, backend_name, remote.id)
    if not remote or remote.id != thread.id:  # An imported thread may also exist remotely under the same id.
        try:
            _delete_remote_thread(context, backend_name, thread.id)
        except BackendError as error:
            logger.warning("Thread %s may still exist on '%s' (%s)", thread.id, backend_name, error.label)


def _delete_remote_thread(context: CallContext, backend_name: str, thread_id: str) -> None:
    """Sends the deletion, and adds it to the outbox after a transient failure."""
    try:
        with (
            suppress(ServiceShutDownError),
            circuit_breaker.connect_with_short_timeout(context, backend_name) as client,
        ):
            client.wait_for(client.delete("threads", thread_id))
    except BackendError as error:
        if not error.is_transient and not circuit_breaker.is_outage(error):
            raise
        outbox.enqueue_deletion(context, backend_name, "threads", thread_id)
