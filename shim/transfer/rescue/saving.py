"""Saves and verifies the results of a batch of tasks, including the failed ones."""

from dataclasses import replace

from shim.legacy import files
from shim.legacy.files import RemoteFile, RemoteVectorStore
from shim.model.errors import BackendError
from shim.model.files import VectorStore
from shim.model.objects import File
from shim.store.backups import SaveResult
from shim.transfer.rescue import deletions
from shim.transfer.rescue.agents import save_agent
from shim.transfer.rescue.context import PARSE_ERRORS, RescueContext
from shim.transfer.rescue.fetching import Fetched, FetchedAgent
from shim.transfer.rescue.queue import Origin, Task
from shim.transfer.rescue.thread_fetching import FetchedThread
from shim.transfer.rescue.threads import ThreadSaver
from shim.transfer.rescue.verification import RescueItem, verify_items

TaskResult = Fetched | BackendError


def save_batch(context: RescueContext, batch: list[tuple[Task, TaskResult]]) -> None:
    items = _save_agents_and_threads(context, batch)
    for task, result in batch:
        if isinstance(result, RemoteFile):
            items.append(_save_file(context, task.item, result))
        elif isinstance(result, RemoteVectorStore):
            items.append(_save_vector_store(context, task.item, result))
        elif isinstance(result, BackendError):
            items += _handle_fetch_error(context, task, result)
        elif result is None:
            items.append(task.item)
        if task.item.kind in ("file", "vector store") and not isinstance(result, BackendError):
            _record_source(context, task.item)
    with context.writer.begin_read() as repository:
        results = verify_items(repository, items, is_dry_run=not context.writer.is_write_enabled)
    for item, status in results:
        context.result.counts[item.kind][status] += 1
        if status == "missing":
            context.queue.add_missing_item(item)


def _save_agents_and_threads(context: RescueContext, batch: list[tuple[Task, TaskResult]]) -> list[RescueItem]:
    """Uses one transaction, since a commit costs more than a thread. A malformed object does not affect the others."""
    fetched_objects = [(task, result) for task, result in batch if isinstance(result, FetchedAgent | FetchedThread)]
    items: list[RescueItem] = []
    if not fetched_objects:
        return items
    context.result.has_fetched_objects = True
    with context.writer.begin_transaction() as repository:
        for task, fetched in fetched_objects:
            try:
                if isinstance(fetched, FetchedAgent):
                    items.append(save_agent(context, repository, fetched.body))
                else:
                    items += ThreadSaver(context, repository, fetched).save()
            except PARSE_ERRORS as error:
                items.append(task.item.mark_unreadable(error))
    return items


def _save_file(context: RescueContext, item: RescueItem, remote: RemoteFile) -> RescueItem:
    writer = context.writer
    with writer.begin_transaction() as repository:
        result = files.save_file(
            repository, remote, context.source.owner, thread_id=item.thread_id, write=writer.is_write_enabled
        )
    _report_save_result(context, item, result)
    if remote.file.is_parsed_text and result == "added":
        _report_parsed_text(context, item)
    return item


def _record_source(context: RescueContext, item: RescueItem) -> None:
    """Records that the source has the stored file or vector store, so that its 404 can later prove a deletion."""
    with context.writer.begin_transaction() as repository:
        context.writer.lock_id(repository, item.id)
        stored = deletions.find_stored_object(repository, item)
        if isinstance(stored, File | VectorStore) and stored.source_digest != context.source.digest:
            context.writer.apply_write(repository.update, replace(stored, source_digest=context.source.digest))


def _report_parsed_text(context: RescueContext, item: RescueItem) -> None:
    context.result.parsed_text_count += 1
    context.queue.add_remark("Parsed text only", item, "It can be searched, but the service withholds its bytes.")


def _save_vector_store(context: RescueContext, item: RescueItem, remote: RemoteVectorStore) -> RescueItem:
    if not remote.files:  # An empty list proves no removal.
        remote = replace(remote, is_complete=False)
    with context.writer.begin_transaction() as repository:
        result = files.save_vector_store(
            repository, remote, context.source.owner, write=context.writer.is_write_enabled
        )
    _report_save_result(context, item, result)
    if result != "deleted":
        context.queue.add_members(item.id, remote.file_ids)
        for id in remote.file_ids:
            context.queue.put(Task(RescueItem("file", id), Origin.REFERENCE))
    return item


def _report_save_result(context: RescueContext, item: RescueItem, result: SaveResult) -> None:
    if result == "added":
        context.report.new_counts[f"{item.kind}s"] += 1
    elif result == "updated":
        context.report.add_note(f"{item.kind.capitalize()}s that have been updated from the service", item.id)
    elif result == "unchanged":
        context.report.existing_count += 1


def _handle_fetch_error(context: RescueContext, task: Task, error: BackendError) -> list[RescueItem]:
    """Returns the task's item, or no item if the service lacks the object and that is not a failure."""
    item, heading = task.item, f"{task.item.kind.capitalize()}s"
    with context.writer.begin_read() as repository:
        stored = deletions.find_stored_object(repository, item)
    if isinstance(stored, File) and not error.is_missing_object:
        if stored.is_parsed_text:
            _report_parsed_text(context, item)
        return [item]
    is_foreign_id = task.origin is Origin.STORE and stored is None and error.status in (400, 404)
    if not error.is_missing_object and not is_foreign_id:
        return [item._replace(problem=error.message)]

    if stored and not deletions.has_remote_original(stored):
        context.report.add_note(f"{heading} that only the store has", item.id)
    elif stored:
        context.queue.add_absent_item(item)
    elif stored is None and task.origin is Origin.ARGUMENT:
        return [item._replace(problem=f"Neither the service nor the store has it. {error.message}")]
    elif task.origin is not Origin.STORE:
        context.report.add_note(f"{heading} that the service no longer has", item.id)
    return []
