"""Keeps the backup of a thread up to date while the legacy service serves that thread.

A rescue creates a backup, and so does the creation of a remote thread through shim. Each forwarded write is applied to
it, and it is refreshed when a run ends. The app's request has succeeded by then, so a failure here is only logged: the
next refresh, move or rescue makes the same change.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import unquote

from pydantic_core import from_json

from shim.api.http import Request, RouteResult
from shim.engine import access
from shim.engine.context import CallContext
from shim.engine.merge import MergeMode, is_later_state
from shim.engine.operations import threads as thread_operations
from shim.engine.operations.messages import remove_message
from shim.legacy import circuit_breaker, files, serialization, threads
from shim.legacy.client import LegacyClient
from shim.legacy.history import fetch_messages_from
from shim.legacy.outcomes import OutcomeRecorder
from shim.model.errors import BackendError, InvalidRequestError, StoreError
from shim.model.objects import Json, Message, RemoteThread, Thread
from shim.store import bulk
from shim.store.bulk import Row
from shim.store.repository import Repository

logger = logging.getLogger("shim")


@contextmanager
def log_backup_failure(thread_id: str) -> Iterator[None]:
    try:
        yield
    except (BackendError, InvalidRequestError, StoreError, ValueError) as error:
        logger.warning("The backup of thread %s could not be updated: %s", thread_id, type(error).__name__)


def add_backup(context: CallContext, backend_name: str, remote_thread: Json, request_body: bytes) -> None:
    """Stores a backup, without messages, of a remote thread that the caller has just created with `request_body`."""
    id, now = remote_thread["id"], time.time()
    source_digest = LegacyClient(context.create_backend_client(backend_name)).source_digest
    remote = RemoteThread(backend_name, id, source_digest=source_digest)
    thread = replace(serialization.parse_thread(remote_thread, id, now), remote=remote, backed_up_at=now)
    owner = access.get_owner_for_new_object(context)
    with context.begin_write() as repository:
        repository.lock_id(id)
        if not repository.contains_id(Thread, id):
            repository.add(thread, owner=owner)
    files.back_up_inline_vector_stores(context, backend_name, request_body, remote_thread)


def back_up_initial_messages(context: CallContext, backend_name: str, thread_id: str) -> None:
    threads.check_backup_access(context, backend_name, thread_id)
    with circuit_breaker.connect_with_short_timeout(context, backend_name) as client:
        threads.add_late_messages(context, thread_id, client.wait_for(fetch_messages_from(client, thread_id, None)))


def fetch_and_add_backup(context: CallContext, backend_name: str, thread_id: str, request_body: bytes) -> None:
    """As `add_backup`, for a thread that was created together with a run."""
    with log_backup_failure(thread_id), circuit_breaker.connect_with_short_timeout(context, backend_name) as client:
        add_backup(context, backend_name, client.wait_for(client.get("threads", thread_id)), request_body)


def refresh_backup(context: CallContext, backend_name: str, thread_id: str, ended_run_id: str | None = None) -> None:
    """Stores the thread's new messages, finished runs and generated files, if it has a backup."""
    with log_backup_failure(thread_id):
        with context.begin_read() as repository:
            thread = repository.find(Thread, thread_id)
        if not thread or not thread.remote:
            return
        if not threads.is_backup(thread, backend_name):  # It has been written in the store during the remote run.
            threads.pull_remote_messages(context, backend_name, thread_id)
            return
        threads.check_backup_access(context, backend_name, thread_id)
        snapshot = threads.load_snapshot(context, thread_id)
        if ended_run_id in snapshot.remote_run_ids:
            return
        with circuit_breaker.connect_with_short_timeout(context, backend_name) as client:
            history = threads.fetch_recent_history(client, thread.remote, snapshot, ended_run_id)
        if rows := threads.parse_history(history, thread_id, thread.remote, threads.list_finished_messages(history)):
            with context.begin_write() as repository:
                _merge_into_backup(context, repository, thread_id, rows, snapshot, history.has_transient_error)
            files.back_up_generated_files(context, backend_name, thread_id, threads.load_messages(rows))
        with suppress(LookupError):  # The app may see a run's end only through its messages.
            OutcomeRecorder(context, backend_name, client.backend).update_outcomes(thread_id, history.runs)


def _merge_into_backup(
    context: CallContext,
    repository: Repository,
    thread_id: str,
    fetched: list[Row],
    snapshot: threads.Snapshot,
    has_missing_runs: bool,
) -> None:
    thread = repository.lock_thread_preserving_backup(thread_id)
    if not thread.remote or not thread.backed_up_at:  # The thread has moved during the fetch.
        return
    # Entries that were stored during the fetch follow the fetched ones, even within the same second.
    earlier_ids = {row.id for row in (*snapshot.rows, *fetched)}
    later_rows = [row for row in bulk.load_rows(repository, thread_id) if row.doc and row.id not in earlier_ids]
    plan = threads.plan_thread_merge(repository, thread, fetched + later_rows, MergeMode.REFRESH)
    message_ids = (row.id for row in reversed(fetched) if row.kind == "message")
    remote = replace(
        thread.remote,
        last_synced_message_id=next(message_ids, thread.remote.last_synced_message_id),
        has_missing_runs=has_missing_runs,
    )
    threads.apply_plan(context, repository, replace(thread, remote=remote), plan)


def is_backup_outdated(context: CallContext, thread_id: str, remote_messages: list[Json]) -> bool:
    """Returns whether the thread has a backup that lacks runs, or all or part of one of `remote_messages`."""
    with context.begin_read() as repository:
        if not (thread := repository.find(Thread, thread_id)) or not thread.remote:
            return False
        return thread.remote.has_missing_runs or any(
            _lacks_message(repository, thread_id, remote_message)
            for remote_message in remote_messages
            if not threads.is_possibly_in_progress(remote_message)
        )


def _lacks_message(repository: Repository, thread_id: str, remote_message: Json) -> bool:
    if stored := repository.find(Message, remote_message["id"], thread_id=thread_id):
        return is_later_state(serialization.parse_message(remote_message, thread_id, thread_id, 0), stored)
    return not repository.contains_id(Message, remote_message["id"], thread_id=thread_id)


def apply_forwarded_write(
    context: CallContext, backend_name: str, request: Request, id: str, subpath: list[str], result: RouteResult
) -> None:
    """Applies the service's change to a backup, or to a thread that moved while `request` was in flight.

    A deletion that cannot be applied fails the app's call, which can be repeated.
    """
    if result.status not in (200, 204, 404) or subpath[:1] == ["runs"] or not isinstance(result.body, bytes):
        return
    with context.begin_read() as repository:
        is_stored = repository.find(Thread, id) is not None
    if not is_stored:
        if (request.method, subpath) == ("DELETE", []) and result.status != 404:
            with log_backup_failure(id):
                _add_thread_tombstone(context, id)
        return
    has_access = threads.check_backup_access(context, backend_name, id)
    match request.method, subpath, result.status:
        case "DELETE", ["messages", message_id], status if status != 404 or has_access:
            _delete_message(context, id, unquote(message_id), existed_remotely=status != 404)
        case "DELETE", [], 200 | 204:
            thread_operations.delete_thread(context, id)
        case "POST", _, 200:
            with log_backup_failure(id):  # After an error response, the app would add a message twice.
                _apply_post(context, id, subpath, from_json(result.body))


def _apply_post(context: CallContext, id: str, subpath: list[str], response: Json) -> None:
    match subpath:
        case []:
            _update_thread(context, id, response)
        case ["messages"]:
            _append_message(context, serialization.parse_message(response, id, id, time.time()))
        case ["messages", message_id]:
            _update_message(context, id, unquote(message_id), response)


def _add_thread_tombstone(context: CallContext, id: str) -> None:
    """Deletes a thread that a concurrent rescue may have fetched, so that the rescue does not store it."""
    with context.begin_write() as repository:
        repository.lock_id(id)
        bulk.ensure_thread_row(repository, id)
        repository.delete_thread(id)


def _append_message(context: CallContext, message: Message) -> None:
    """Stores the remote thread's newest message. It needs no merge, so its cost does not grow with the thread."""
    with context.begin_write() as repository:
        thread = repository.lock_thread_preserving_backup(message.thread_id)
        if not repository.contains_id(Message, message.id, thread_id=thread.id):
            repository.add(message)
            repository.increment_message_count(thread.id, 1)
            repository.update(threads.attach_files(thread, [message]))


def _update_thread(context: CallContext, id: str, remote_thread: Json) -> None:
    """Applies a forwarded thread update to the stored thread."""
    with context.begin_write() as repository:
        stored = repository.lock_thread_preserving_backup(id)
        updated = threads.merge_thread_fields(stored, serialization.parse_thread(remote_thread, id, stored.created_at))
        repository.update(replace(updated, backed_up_at=stored.backed_up_at and time.time()))


def _update_message(context: CallContext, thread_id: str, id: str, remote_message: Json) -> None:
    """Applies a forwarded message update to the stored thread."""
    with context.begin_write() as repository:
        repository.lock_thread_preserving_backup(thread_id)
        if stored := repository.find(Message, id, thread_id=thread_id):
            repository.update(replace(stored, metadata=remote_message.get("metadata") or {}))


def _delete_message(context: CallContext, thread_id: str, id: str, *, existed_remotely: bool) -> None:
    """Applies a forwarded message deletion to the stored thread."""
    with context.begin_write() as repository:
        repository.lock_thread_preserving_backup(thread_id)
        if stored := repository.find(Message, id, thread_id=thread_id):
            remove_message(repository, stored)
        elif existed_remotely and not repository.contains_id(Message, id, thread_id=thread_id):
            # A concurrent rescue may have fetched the message. A tombstone prevents its insertion.
            placeholder = Message(id=id, thread_id=thread_id, created_at=time.time(), role="user", content=[])
            repository.add(placeholder)
            repository.delete(placeholder)
