"""Finds out, before a turn, which of a run's files and vector stores come from copies, and which are unavailable.

A file of the question, or a resource of the assistant, fails the run by name if it is unavailable. Anything else is in
the thread's past, where it would fail every later run too. So the run continues without it, and the model is told.

Nothing here writes to the store, since a replay uses it too.
"""

from contextlib import suppress

from shim.backends.client import BackendClient
from shim.backends.detection import as_probe_client
from shim.engine.files import copies
from shim.engine.files.copies import Copy
from shim.engine.files.locations import CollectionName
from shim.engine.runner.request import load_question_sources
from shim.engine.tools.base import RunContext
from shim.engine.tools.code_interpreter import list_code_file_ids
from shim.model.content import get_code_file_ids, is_local_file_id
from shim.model.errors import BackendError
from shim.model.objects import Thread
from shim.store import backups


async def resolve_search_copies(context: RunContext, collection: CollectionName, ids: list[str]) -> None:
    """Records which of `ids` file search takes from the store, and the files that those vector stores lack."""
    availability = context.availability
    for copy in await copies.load_copies(context.locations, collection, set(ids) - availability.copy_ids):
        if await _should_search_copy(context, copy):
            availability.copy_ids.add(copy.id)
            if collection == "vector_stores":
                availability.unsearchable_ids.update(
                    await context.backend.runtime.run_in_database_pool(_list_uncopied_file_ids, context, copy.id)
                )


async def _should_search_copy(context: RunContext, copy: Copy) -> bool:
    with suppress(BackendError):
        return await copies.is_served_by_store(context.locations, copy, context.run.backend_name)
    return True  # A run does not change a copy, so it can also use one during an outage.


def _list_uncopied_file_ids(context: RunContext, vector_store_id: str) -> list[str]:
    with (context.call_context.file_context or context.call_context).begin_read() as repository:
        return backups.list_uncopied_file_ids(repository, vector_store_id)


async def resolve_code_files(context: RunContext, thread: Thread) -> None:
    """Records the copies that a hosted code interpreter needs, and the thread's earlier files that it cannot read."""
    availability, backend = context.availability, context.backend
    has_containers, has_sandbox = backend.profile.has_containers, bool(context.call_context.settings.sandbox)
    file_ids = list_code_file_ids(context.run, thread)
    for copy in await copies.load_copies(context.locations, "files", set(file_ids) - availability.code_copy_ids):
        if copies.has_original_bytes(copy) and has_containers and await is_file_missing(backend, copy.id):
            availability.code_copy_ids.add(copy.id)
    if has_sandbox:  # It reports each file that it cannot read.
        return
    for id in set(get_code_file_ids(thread.tool_resources)) - availability.code_copy_ids:
        is_unsupported = id in thread.attached_file_ids and (is_local_file_id(id) or not has_containers)
        # Copies need a container, whose creation one missing file would fail. Otherwise a rejection reveals it.
        if is_unsupported or (availability.code_copy_ids and await is_file_missing(backend, id)):
            availability.unreadable_ids.add(id)
    if availability.unreadable_ids:
        availability.unreadable_ids.difference_update(await load_question_sources(context))


async def is_file_missing(backend: BackendClient, id: str) -> bool:
    """Returns whether `backend` reports that it does not have the file. False in an outage."""
    try:
        await as_probe_client(backend).request_json("GET", "files", id)
    except BackendError as error:
        return error.status == 404
    return False
