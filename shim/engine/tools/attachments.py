"""Selects the attachments that a run must index, given the copies that the store serves for its thread."""

from dataclasses import replace

from shim.engine.files import copies
from shim.engine.tools.base import RunContext
from shim.model.content import get_vector_store_ids, is_local_id
from shim.model.errors import BackendError
from shim.model.files import VectorStoreFile
from shim.model.objects import Message, Thread


async def list_files_to_index(context: RunContext, thread: Thread) -> list[str]:
    """Returns the queued attachments, except those that are known to be missing. Dequeues those that a copy has."""
    availability = context.availability
    file_ids = [id for id in thread.unindexed_file_ids if id not in availability.unsearchable_ids]
    if not file_ids or not (
        copy_ids := availability.copy_ids.intersection(get_vector_store_ids(thread.tool_resources))
    ):
        return file_ids
    member_ids = await context.backend.runtime.run_in_database_pool(_select_members, context, copy_ids, file_ids)
    if member_ids:
        await context.edit_thread(
            lambda thread: replace(
                thread, unindexed_file_ids=[id for id in thread.unindexed_file_ids if id not in member_ids]
            )
        )
    return [id for id in file_ids if id not in member_ids]


async def queue_lost_attachments(context: RunContext, initial_thread: Thread) -> list[str]:
    """Queues and returns the readable files that only a vector store on a backend contained, which no longer has it.

    `initial_thread` is the thread before this turn replaced any vector store.
    """
    availability, runtime, thread = context.availability, context.backend.runtime, await context.read_thread()
    file_ids = dict.fromkeys(await runtime.run_in_database_pool(list_attached_file_ids, context))
    for id in get_vector_store_ids(initial_thread.tool_resources):
        file_ids |= dict.fromkeys(initial_thread.managed_vector_store_files.get(id, ()))

    vector_store_ids = set(get_vector_store_ids(thread.tool_resources)) - availability.lost_vector_store_ids
    local_ids = set(filter(context.locations.is_local, vector_store_ids))
    handled_ids = await runtime.run_in_database_pool(_select_members, context, local_ids, list(file_ids))
    handled_ids.update(initial_thread.unindexed_file_ids)
    for id in vector_store_ids - local_ids:
        handled_ids.update(thread.managed_vector_store_files.get(id, ()))

    lost_ids = [id for id in file_ids if id not in handled_ids]
    copied_ids = [copy.id for copy in await copies.load_copies(context.locations, "files", lost_ids)]
    availability.copy_ids.update(copied_ids)
    readable_ids = [id for id in lost_ids if id in copied_ids or await _is_on_backend(context, id)]
    if availability.copy_ids.intersection(vector_store_ids):  # Otherwise the model is told of the vector store.
        availability.unsearchable_ids.update(set(lost_ids).difference(readable_ids))
    if readable_ids:
        await context.edit_thread(
            lambda thread: replace(
                thread, unindexed_file_ids=list(dict.fromkeys(thread.unindexed_file_ids + readable_ids))
            )
        )
    return readable_ids


async def _is_on_backend(context: RunContext, file_id: str) -> bool:
    try:
        return not is_local_id(file_id) and await context.locations.find_backend("files", file_id) is not None
    except BackendError:
        return False


def list_attached_file_ids(context: RunContext) -> list[str]:
    """Returns the files that the thread's messages attach to `file_search`. Blocks."""
    with context.call_context.begin_read() as repository:
        messages = (entry for entry in repository.iter_history(context.run.thread_id) if isinstance(entry, Message))
        attachments = [attachment for message in messages for attachment in message.attachments]
    return [attachment["file_id"] for attachment in attachments if {"type": "file_search"} in attachment["tools"]]


def _select_members(context: RunContext, vector_store_ids: set[str], file_ids: list[str]) -> set[str]:
    """Returns the `file_ids` that one of the store's `vector_store_ids` contains, or that the app removed from one."""
    with context.call_context.begin_read() as repository:
        return {
            file_id
            for file_id in file_ids
            if any(repository.contains_id(VectorStoreFile, file_id, store_id=id) for id in vector_store_ids)
        }
