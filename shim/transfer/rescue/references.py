"""Queues the files and vector stores that agents, threads, messages and steps name."""

from collections.abc import Iterable

from shim.legacy.files import list_references
from shim.model.objects import Assistant, Message, Step, Thread
from shim.store import bulk, schema
from shim.store.bulk import Row
from shim.store.documents import load_document
from shim.store.repository import Repository, load_entry
from shim.transfer.rescue.context import RescueContext
from shim.transfer.rescue.queue import Origin, Task
from shim.transfer.rescue.verification import RescueItem


def enqueue_references(
    context: RescueContext, values: Iterable[Assistant | Thread | Message | Step], origin: Origin
) -> None:
    for value in values:
        references = list_references(value)
        thread_id = value.thread_id if isinstance(value, Message | Step) else ""
        items = [RescueItem("file", id, thread_id) for id in references.generated_file_ids]
        items += [RescueItem("file", id) for id in references.uploaded_file_ids]
        items += [RescueItem("vector store", id) for id in references.vector_store_ids]
        for item in items:
            context.queue.put(Task(item, origin))


def load_entries_with_files(rows: list[Row]) -> list[Message | Step]:
    """Parses only the rows that can name a file."""
    return [load_entry(row.kind, row.doc) for row in rows if row.kind != "run" and row.doc and '"file_id"' in row.doc]


def enqueue_stored_references(context: RescueContext, repository: Repository, stored: Assistant | Thread) -> None:
    """Queues what `stored` names. A moved thread, or one that was created in the store, can name remote files."""
    rows = bulk.load_rows(repository, stored.id) if isinstance(stored, Thread) else []
    enqueue_references(context, [stored, *load_entries_with_files(rows)], Origin.STORE)


def enqueue_all_stored_references(context: RescueContext, repository: Repository) -> None:
    """Does so for the agents and threads of the source and of the app. A backup names what its original does."""
    owners = (None, context.source.owner)
    for document, owner in bulk.scan_table(repository, schema.assistants, "doc", "owner"):
        if owner in owners:
            enqueue_stored_references(context, repository, load_document(Assistant, document))
    for document, owner in bulk.scan_table(repository, schema.threads, "doc", "owner"):
        if owner in owners and not (thread := load_document(Thread, document)).backed_up_at:
            enqueue_stored_references(context, repository, thread)
