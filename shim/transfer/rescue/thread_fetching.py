"""Fetches a thread for a rescue, with the proof for each stored message that has been deleted on the service."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import from_json

from shim.legacy import serialization
from shim.legacy.client import LegacyClient
from shim.legacy.history import RemoteHistory, fetch_history, load_stored_run_ids
from shim.legacy.threads import merge_thread_fields
from shim.model.errors import BackendError
from shim.model.objects import Json, Message, Thread
from shim.store import listing
from shim.store.repository import Repository
from shim.transfer.rescue.context import PARSE_ERRORS
from shim.transfer.rescue.queue import Task


class ThreadSnapshot(NamedTuple):
    """A stored thread before its first request. The response says nothing about what is stored or modified later."""

    thread: Thread
    messages: dict[str, Message]
    """The messages that have an id in the remote thread, by that id."""
    run_ids: set[str]
    """The remote ids of the stored runs."""


@dataclass
class FetchedThread:
    """A remote thread, and how it differs from `snapshot`."""

    body: Json
    history: RemoteHistory
    snapshot: ThreadSnapshot | None
    unlisted_ids: list[str] = field(default_factory=list)
    """The remote ids of the snapshot's messages that `history` lacks."""
    deleted_ids: set[str] = field(default_factory=set)
    """Those of `unlisted_ids` for which the service returned a 404."""
    problem: str | None = None
    """The reason why `history` may be incomplete."""


def load_snapshot(repository: Repository, remote_id: str) -> ThreadSnapshot | None:
    """Returns the snapshot of the thread `remote_id`, or of the thread that a rollout created it as a copy of."""
    thread = listing.find_thread_by_remote_id(repository, remote_id) or repository.find(Thread, remote_id)
    if thread is None:
        return None
    messages = {
        entry.remote_ids[remote_id]: entry
        for entry in repository.iter_history(thread.id)
        if isinstance(entry, Message) and remote_id in entry.remote_ids
    }
    return ThreadSnapshot(thread, messages, load_stored_run_ids(repository, thread.id))


def fetch_thread(client: LegacyClient, task: Task, snapshot: ThreadSnapshot | None) -> FetchedThread:
    """Runs in a worker thread. Raises BackendError, with the status 404 only if the thread itself returns one."""
    id = task.item.id
    body = from_json(task.listed_json) if task.listed_json else None
    if body is None or (snapshot and _differs_from_backup(body, snapshot.thread)):  # Either one may be the newer.
        body = {**client.wait_for(client.get("threads", id)), "id": id}
    try:
        fetched = FetchedThread(body, fetch_history(client, id, snapshot.run_ids if snapshot else ()), snapshot)
    except BackendError as error:
        if error.status != 404:
            raise
        client.wait_for(client.get("threads", id))
        raise BackendError(error.message) from None
    if fetched.history.run_list_error:
        fetched.problem = f"Its runs could not be listed. {fetched.history.run_list_error}"
    if snapshot:
        listed_ids = {message["id"] for message in fetched.history.messages}
        fetched.unlisted_ids = [message_id for message_id in snapshot.messages if message_id not in listed_ids]
        if snapshot.thread.backed_up_at:
            _confirm_deletions(client, id, fetched)
    return fetched


def _differs_from_backup(remote_thread: Json, stored: Thread) -> bool:
    if not stored.backed_up_at:
        return False
    try:
        listed_thread = serialization.parse_thread(remote_thread, stored.id, stored.created_at)
        return merge_thread_fields(stored, listed_thread) != stored
    except PARSE_ERRORS:  # It is reported when the thread is saved.
        return False


def _confirm_deletions(client: LegacyClient, thread_id: str, fetched: FetchedThread) -> None:
    for id in fetched.unlisted_ids:
        try:
            client.wait_for(client.get("threads", thread_id, "messages", id))
            fetched.problem = f"The service's list of its messages is incomplete: it lacks {id}."
        except BackendError as error:
            if error.is_missing_object:
                fetched.deleted_ids.add(id)
            elif error.is_transient:
                fetched.problem = f"The list lacks the message {id}, which could not be fetched. {error}"
    if fetched.deleted_ids:  # Every message returns a 404 once the thread itself is gone.
        client.wait_for(client.get("threads", thread_id))
