"""Applies the service's deletions to the store. A backup can be the only copy, so each needs all of these:

1. A complete list that is not empty lacks the object. A rescue by id has no such lists, except those of messages.
   An empty list of messages counts if another thread has messages.
2. A request for the object itself returns a 404.
3. The service still responds afterwards, and still has some object.
4. The backup came from this service and account.
5. The store has not changed the object, and did not receive it during the rescue.

`threads` deletes messages when it saves their thread, unless that is empty. All else is deleted at the end of the rescue.
"""

from collections.abc import Iterator
from typing import Any

from shim.engine.merge import MergeMode, MergePlan, apply_merge
from shim.legacy import files
from shim.legacy.client import LegacyClient
from shim.model.content import is_local_file_id, is_local_vector_store_id
from shim.model.errors import BackendError
from shim.model.files import VectorStore
from shim.model.objects import Assistant, File, Thread
from shim.store import bulk, vector_stores
from shim.store.documents import load_document
from shim.store.repository import OwnedObject, Repository, get_table
from shim.transfer.rescue.agents import has_local_changes
from shim.transfer.rescue.context import RescueContext
from shim.transfer.rescue.queue import Origin, Task
from shim.transfer.rescue.verification import MODEL_CLASSES, Kind, RescueItem

UNCONFIRMED = "the service has not confirmed its deletion"
OTHER_SOURCE = "it is not known to be from this service and account"
_CHANGED = "it has been changed in the store"
_THREAD_CHANGED = "the thread has been run or changed in the store"
_STORED_DURING_RESCUE = "it was stored during this rescue"


def find_stored_object(repository: Repository, item: RescueItem) -> OwnedObject | None:
    model_class: Any = MODEL_CLASSES[item.kind]
    stored: OwnedObject | None = repository.find(model_class, item.id)
    return stored


def has_remote_original(stored: OwnedObject) -> bool:
    """Returns whether a legacy service may have had an object with the id of `stored`."""
    if isinstance(stored, Thread):
        return stored.remote is not None and stored.remote.id == stored.id
    if isinstance(stored, Assistant):
        return bool(stored.backup_of or stored.fetched_at)
    return not is_local_file_id(stored.id) and not is_local_vector_store_id(stored.id)


def is_from_source(context: RescueContext, repository: Repository, stored: OwnedObject) -> bool:
    provenance = stored.remote if isinstance(stored, Thread) else stored
    if provenance and provenance.source_digest:
        return provenance.source_digest == context.source.digest
    if isinstance(stored, File | VectorStore):  # Its owner proves nothing, since a rollout copies any backend's files.
        thread = repository.find(Thread, stored.thread_id) if isinstance(stored, File) else None
        return thread is not None and is_from_source(context, repository, thread)
    owner = context.source.owner  # The backups of earlier releases have no digest.
    return owner is not None and repository.get_owner(type(stored), stored.id) == owner


def enqueue_unlisted_backups(context: RescueContext, repository: Repository, kind: Kind) -> None:
    """Queues a request for each of the source's stored objects that the complete list of `kind` lacks."""
    for stored in _iterate_unlisted_objects(context, repository, kind):
        item = RescueItem(kind, stored.id)
        if not is_from_source(context, repository, stored):
            heading = f"Unlisted {kind}s that are not known to be from this service and account, which are retained"
            context.report.add_note(heading, item.id)
        elif context.queue.has_listed_ids(kind):
            context.queue.put(Task(item, Origin.STORE))
        else:  # An empty list proves nothing, so the object is only reported.
            context.queue.add_absent_item(item)


def _iterate_unlisted_objects(context: RescueContext, repository: Repository, kind: Kind) -> Iterator[OwnedObject]:
    model_class: Any = MODEL_CLASSES[kind]
    for id, document in bulk.scan_table(repository, get_table(model_class), "id", "doc"):
        if not context.queue.is_listed(kind, id) and has_remote_original(
            stored := load_document(model_class, document)
        ):
            yield stored


def delete_absent_objects(context: RescueContext, client: LegacyClient) -> None:
    """Deletes or retains each stored object that the service seems to lack."""
    is_service_intact = None
    for item in context.queue.iterate_absent_items():
        if is_service_intact is None:
            is_service_intact = _is_service_intact(context, client)
        with context.writer.begin_transaction() as repository:
            if item.kind == "message":
                _delete_absent_message(context, repository, item, is_service_intact)
                continue
            context.writer.lock_id(repository, item.id)
            if item.kind == "thread":
                context.writer.find_thread(repository, item.id)  # Locks its row.
            if stored := find_stored_object(repository, item):
                is_proven = is_service_intact and _is_absent_from_list(context, item)
                reason = _find_retention_reason(context, repository, stored) if is_proven else UNCONFIRMED
                report_decision(context, item, reason)
                if reason is None:
                    context.writer.apply_write(_delete_object, repository, stored)


def _delete_absent_message(
    context: RescueContext, repository: Repository, item: RescueItem, is_service_intact: bool
) -> None:
    """Deletes or retains a message of a thread that is empty on the service."""
    if thread := context.writer.find_thread(repository, item.thread_id):
        is_proven = is_service_intact and context.result.has_fetched_messages
        reason = find_thread_retention_reason(context, repository, thread) if is_proven else UNCONFIRMED
        report_decision(context, item, reason)
        if reason is None:
            plan = MergePlan(MergeMode.REFRESH, deletes=[item.id])
            context.writer.apply_write(apply_merge, repository, thread.id, plan)


def _is_absent_from_list(context: RescueContext, item: RescueItem) -> bool:
    if not context.list_states:
        return True
    is_usable = context.list_states[item.kind] and context.queue.has_listed_ids(item.kind)
    return is_usable and not context.queue.is_listed(item.kind, item.id)


def _is_service_intact(context: RescueContext, client: LegacyClient) -> bool:
    """A service that is shutting down can erase its data before it closes its routes."""
    try:
        agents = client.wait_for(client.get("assistants", limit="1")).get("data")
    except BackendError:
        return False
    return isinstance(agents, list) and (bool(agents) or context.result.has_fetched_objects)


def find_thread_retention_reason(context: RescueContext, repository: Repository, thread: Thread) -> str | None:
    """Returns why the service's deletions do not apply to the thread or to its messages, or None if they do."""
    if not is_from_source(context, repository, thread):
        return OTHER_SOURCE
    return None if thread.backed_up_at else _THREAD_CHANGED


def _find_retention_reason(context: RescueContext, repository: Repository, stored: OwnedObject) -> str | None:
    if not is_from_source(context, repository, stored):
        return OTHER_SOURCE
    if isinstance(stored, Assistant):
        is_changed, stored_at = has_local_changes(repository, stored), stored.fetched_at
    elif isinstance(stored, File):
        members = vector_stores.iterate_files(repository, id=stored.id)
        is_changed, stored_at = any(not member.backed_up_at for member in members), None
    elif isinstance(stored, VectorStore):
        members = vector_stores.iterate_files(repository, store_id=stored.id)
        stored_at = stored.backed_up_at
        is_changed = not stored_at or any(not member.backed_up_at for member in members)
    else:
        is_changed, stored_at = not stored.backed_up_at, stored.backed_up_at
    if is_changed:
        return _CHANGED
    return _STORED_DURING_RESCUE if stored_at and stored_at > context.started_at else None


def _delete_object(repository: Repository, stored: OwnedObject) -> None:
    if isinstance(stored, Thread):
        repository.delete_thread(stored.id)
    elif isinstance(stored, Assistant):
        repository.delete(stored)
    else:
        files.delete_backup(repository, "files" if isinstance(stored, File) else "vector_stores", stored.id)


def report_decision(context: RescueContext, item: RescueItem, retention_reason: str | None) -> None:
    """Reports that a stored object which the service lacks is retained or, if there is no reason to, deleted."""
    if retention_reason:
        context.queue.add_remark("Retained", item, f"The service lacks it, but {retention_reason}.")
    else:
        context.queue.add_remark("Deleted on the service", item, "The rescue deletes the store's copy.")
