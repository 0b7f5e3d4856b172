"""Brings a remote thread's history into the store: once when the thread moves, and again if other code adds to it.

Each operation fetches outside any transaction, and merges with `engine.merge`. `backups` and `sync` do the same, with
the functions at the end of this module.

`RemoteThread.last_synced_message_id` is the sync cursor: remote messages are fetched only from that entry's copy on.
"""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile
from typing import NamedTuple

from shim.engine import access
from shim.engine.context import CallContext
from shim.engine.matching import has_message_form, load_message_form
from shim.engine.merge import MergeMode, MergePlan, apply_merge, plan_merge
from shim.engine.operations import threads
from shim.engine.operations.messages import add_attachments
from shim.engine.runner.recovery import recover_run
from shim.legacy import circuit_breaker, files, outbox, serialization
from shim.legacy.client import LegacyClient, is_same_service
from shim.legacy.history import (
    RemoteHistory,
    build_rows,
    fetch_history,
    fetch_messages_from,
    find_deleted_messages,
    load_stored_run_ids,
)
from shim.model.content import build_code_resources, get_code_file_ids
from shim.model.errors import BackendError, InvalidRequestError
from shim.model.lifecycle import is_active
from shim.model.objects import Json, Message, RemoteThread, Thread
from shim.store import bulk
from shim.store.bulk import Row
from shim.store.documents import load_document
from shim.store.leases import find_latest_run
from shim.store.repository import Repository

logger = logging.getLogger("shim")


class Snapshot(NamedTuple):
    """What the store had of a thread before a fetch."""

    rows: list[Row]
    remote_run_ids: set[str]


def is_backup(thread: Thread | None, backend_name: str) -> bool:
    """Returns whether `thread` is a backup of a remote thread on `backend_name`."""
    return bool(thread and thread.backed_up_at and thread.remote and thread.remote.backend_name == backend_name)


def check_backup_access(context: CallContext, backend_name: str, id: str) -> bool:
    """Returns whether the caller may read the stored thread. If not, raises unless the service's response is to decide.

    That is so for a backup, if the caller's own key goes to the service that the backup came from.
    """
    try:
        access.require_access(context, Thread, id)
    except (InvalidRequestError, BackendError):
        client = LegacyClient(context.create_backend_client(backend_name))
        with context.begin_read() as repository:
            thread = repository.get(Thread, id)
        source_digest = thread.remote.source_digest if thread.remote and is_backup(thread, backend_name) else None
        has_client_key = context.connection.has_client_key(client.backend.endpoint)
        if not (has_client_key and source_digest and is_same_service(source_digest, client.source_digest)):
            raise
        return False
    return True


def merge_thread_fields(stored: Thread, fetched: Thread) -> Thread:
    """Returns `stored` with the metadata and tool resources of `fetched`, retaining its attached files."""
    resources = fetched.tool_resources
    if stored.attached_file_ids:
        resources = resources | build_code_resources(get_code_file_ids(resources) + stored.attached_file_ids)
    return replace(stored, metadata=fetched.metadata, tool_resources=resources)


def move_thread(context: CallContext, backend_name: str, id: str, remote_thread: Json) -> None:
    """Copies the remote thread into the store in one transaction, so that a crash leaves it unmoved."""
    has_access = check_backup_access(context, backend_name, id)
    client = LegacyClient(context.create_backend_client(backend_name))
    snapshot = load_snapshot(context, id)
    history = fetch_history(client, id, snapshot.remote_run_ids)
    for error in history.errors:  # Any other error may be permanent, and must not block the thread.
        if circuit_breaker.is_outage(error) or error.is_rate_limit:
            raise error
    if history.active_run_ids:  # Another process has started a remote run.
        raise InvalidRequestError(f"Thread {id} already has an active run {history.active_run_ids[0]}.")
    newest_id = history.messages[-1]["id"] if history.messages else None
    remote = RemoteThread(
        backend_name,
        id,
        last_synced_message_id=newest_id,
        last_seen_remote_id=None if history.has_transient_error else newest_id,
        source_digest=client.source_digest,
    )
    thread = replace(serialization.parse_thread(remote_thread, id, time.time()), remote=remote)
    deleted_ids = _find_deleted_ids(client, id, snapshot, history)
    rows, owner = parse_history(history, id, remote, history.messages), access.get_owner_for_new_object(context)
    new_owner = {} if has_access else {"owner": owner}  # A thread without a backup gets this owner too.
    with context.begin_write() as repository:
        repository.lock_id(id)
        if not repository.contains_id(Thread, id):
            repository.add(thread, owner=owner)
            _mirror_rows(repository, thread, rows, deleted_ids)
        elif is_backup(stored := repository.lock_thread_preserving_backup(id), backend_name):
            repository.update(replace(thread, unknown_fields=stored.unknown_fields), **new_owner)
            _mirror_rows(repository, thread, rows, deleted_ids)
    add_late_messages(context, id, client.wait_for(fetch_messages_from(client, id, newest_id)))


def _find_deleted_ids(client: LegacyClient, thread_id: str, snapshot: Snapshot, history: RemoteHistory) -> set[str]:
    """Returns the ids of the backup's messages that the service has deleted. An empty list proves no deletion."""
    listed_ids = {message["id"] for message in history.messages}
    unlisted_messages = load_messages([row for row in snapshot.rows if listed_ids and row.id not in listed_ids])
    stored_ids = {message.remote_ids.get(thread_id, message.id): message.id for message in unlisted_messages}
    deleted_ids, _ = find_deleted_messages(client, thread_id, [id for id in stored_ids if id not in listed_ids])
    return {stored_ids[id] for id in deleted_ids}


def _mirror_rows(repository: Repository, thread: Thread, rows: list[Row], deleted_ids: set[str]) -> None:
    plan = plan_thread_merge(repository, thread, rows, MergeMode.MIRROR)
    apply_merge(repository, thread.id, replace(plan, deletes=[id for id in plan.deletes if id in deleted_ids]))


def add_late_messages(context: CallContext, thread_id: str, remote_messages: list[Json]) -> None:
    """Stores messages that reached the legacy service after the thread was copied. The caller has checked access."""
    if messages := serialization.parse_messages(remote_messages, thread_id, thread_id, time.time()):
        with context.begin_write() as repository:
            thread = repository.lock_thread_preserving_backup(thread_id)
            rows = list(map(bulk.build_message_row, messages))
            apply_plan(context, repository, thread, plan_thread_merge(repository, thread, rows, MergeMode.REFRESH))


def pull_remote_messages(context: CallContext, backend_name: str, thread_id: str) -> None:
    """Pulls new remote messages, with their runs, into a moved thread. If there are none, it makes one small request.

    A backend error is suppressed, and a later call pulls the same messages.
    """
    threads.require_thread_access(context, thread_id)
    recover_run(context, thread_id)
    with context.begin_read() as repository:
        thread = repository.find(Thread, thread_id)
        last_run_id, is_run_active = _get_last_run_state(repository, thread_id)
    # During a run, the remote thread may have messages that the run's worker has not recorded yet.
    if (
        not thread
        or not thread.remote
        or thread.remote.backend_name != backend_name
        or thread.backed_up_at
        or is_run_active
    ):
        return
    with suppress(BackendError), circuit_breaker.connect_with_short_timeout(context, backend_name) as client:
        newest = client.wait_for(client.get("threads", thread.remote.id, "messages", order="desc", limit="1"))
        if newest["data"] and newest["data"][0]["id"] != thread.remote.last_seen_remote_id:
            _pull_history(context, client, thread_id, thread.remote, last_run_id)


def _pull_history(
    context: CallContext, client: LegacyClient, thread_id: str, remote: RemoteThread, last_run_id: str | None
) -> None:
    history = fetch_recent_history(client, remote, load_snapshot(context, thread_id))
    if not (messages := list_finished_messages(history)):
        return
    newest_id = None if history.has_transient_error else messages[-1]["id"]
    rows = parse_history(history, thread_id, remote, [message for message in messages if message.get("content")])
    with context.begin_write() as repository:
        thread = repository.lock_thread(thread_id)
        if thread.remote == remote and _get_last_run_state(repository, thread_id) == (last_run_id, False):
            plan = plan_thread_merge(repository, thread, rows, MergeMode.SYNC)
            apply_plan(
                context, repository, replace(thread, remote=replace(remote, last_seen_remote_id=newest_id)), plan
            )
    files.back_up_generated_files(context, remote.backend_name, thread_id, load_messages(rows))


def _get_last_run_state(repository: Repository, thread_id: str) -> tuple[str | None, bool]:
    """Returns the id of the thread's latest run, and whether that run is active."""
    latest = find_latest_run(repository, thread_id)
    return (latest.run.id, is_active(latest.run)) if latest else (None, False)


def load_snapshot(context: CallContext, thread_id: str) -> Snapshot:
    with context.begin_read() as repository:
        return Snapshot(bulk.load_rows(repository, thread_id), load_stored_run_ids(repository, thread_id))


def find_remote_cursor(rows: list[Row], remote: RemoteThread) -> str | None:
    """Returns the remote id of the sync cursor, or None if the whole remote thread has to be compared."""
    row = next((row for row in reversed(rows) if row.id == remote.last_synced_message_id), None)
    return load_message_form(row).remote_ids.get(remote.id) if row and has_message_form(row) else None


def fetch_recent_history(
    client: LegacyClient, remote: RemoteThread, snapshot: Snapshot, ended_run_id: str | None = None
) -> RemoteHistory:
    """Returns the remote history from the sync cursor on."""
    oldest_id = find_remote_cursor(snapshot.rows, remote)
    return fetch_history(
        client, remote.id, snapshot.remote_run_ids, oldest_message_id=oldest_id, ended_run_id=ended_run_id
    )


def list_finished_messages(history: RemoteHistory) -> list[Json]:
    """Returns the messages without the last one, if a run may still be writing it."""
    for last_message in history.messages[-1:]:
        if is_possibly_in_progress(last_message) or last_message.get("run_id") in history.active_run_ids:
            return history.messages[:-1]
    return history.messages


def is_possibly_in_progress(remote_message: Json) -> bool:
    """Returns whether `remote_message` itself shows that a remote run may still be writing it."""
    return remote_message.get("status") == "in_progress" or not remote_message.get("content")


def parse_history(
    history: RemoteHistory, thread_id: str, remote: RemoteThread, remote_messages: list[Json]
) -> list[Row]:
    """Returns the rows of the runs in `history` and of its `remote_messages`, and logs what they lack."""
    messages = serialization.parse_messages(remote_messages, thread_id, remote.id, time.time())
    rows = build_rows(history, messages, thread_id, remote)
    if errors := history.errors:
        logger.warning("Runs of thread %s could not be copied from the legacy service (%s)", thread_id, errors[0].label)
    return rows


def load_messages(rows: list[Row]) -> list[Message]:
    return [load_document(Message, row.doc or "") for row in rows if row.is_live_message]


def plan_thread_merge(repository: Repository, thread: Thread, incoming: list[Row], mode: MergeMode) -> MergePlan:
    """Plans a merge into the locked thread. If `incoming` starts at the sync cursor, no earlier message is parsed."""
    stored = bulk.load_rows(repository, thread.id, with_runs=any(row.kind == "run" for row in incoming))
    first_id = next((row.id for row in incoming if row.kind == "message"), None)
    if mode is MergeMode.REFRESH and thread.remote and first_id and first_id == thread.remote.last_synced_message_id:
        stored = list(dropwhile(lambda row: row.id != first_id, stored)) or stored
    return plan_merge(stored, incoming, mode, remote=thread.remote, now=time.time())


def apply_plan(context: CallContext, repository: Repository, thread: Thread, plan: MergePlan) -> list[str]:
    """Applies the plan to the locked thread, and saves `thread` with the inserted messages' attachments.

    Returns the remote ids of the copies whose stored entry has been deleted. Their deletion is queued.
    """
    inserted, orphaned_remote_ids = apply_merge(repository, thread.id, plan)
    thread = attach_files(thread, load_messages(inserted))
    repository.update(outbox.enqueue_message_deletions(context, repository, thread, orphaned_remote_ids))
    return orphaned_remote_ids


def attach_files(thread: Thread, messages: list[Message]) -> Thread:
    """Returns `thread` with the attachments of `messages` added to its tools, unless they exceed the file limit."""
    if attachments := [attachment for message in messages for attachment in message.attachments]:
        with suppress(InvalidRequestError):
            return add_attachments(thread, attachments)
    return thread
