"""The vector stores of a run's thread: indexing of attachments, and the rebuild of an expired vector store.

A rebuild has this order, so that a kill or a cancellation at any point loses no data:

1. A replacement is created, and recorded in the thread's `managed_vector_stores` and `replacement_vector_stores`. The
   thread's `tool_resources` still reference the expired vector store.
2. The files are added and indexed. If this is interrupted, the next run resumes with the same replacement.
3. One transaction swaps the two ids in `tool_resources`.
4. The expired vector store is deleted. Until that succeeds it stays in `managed_vector_stores`, so it is deleted with
   the thread.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from shim.engine.files import providers
from shim.engine.files.locations import NOT_FOUND_STATUSES
from shim.engine.files.providers import FileProvider
from shim.engine.tools import attachments
from shim.engine.tools.base import RunContext
from shim.model.content import build_file_search_resources, get_code_file_ids, get_vector_store_ids, uses_tool
from shim.model.errors import BackendError
from shim.model.objects import Json, Thread

logger = logging.getLogger("shim")

T = TypeVar("T")

_INDEXING_TIMEOUT_SECONDS = 60


async def prepare_vector_stores(context: RunContext) -> None:
    """Makes the thread's vector stores searchable before a turn. Raises BackendError if a file of the question fails."""
    thread, availability = await context.read_thread(), context.availability
    if context.run.rounds and not thread.unindexed_file_ids:
        return
    vector_store_ids = get_vector_store_ids(thread.tool_resources)
    file_ids = await attachments.list_files_to_index(context, thread)
    errors = await _index_attachments(context, file_ids)
    for id in vector_store_ids:
        is_checked = any(providers.can_index(context.locations, id, file_id) for file_id in errors)
        if not is_checked and id not in availability.copy_ids:  # A search waits for a copy.
            await _wait_or_rebuild(context, thread, id)
    if (availability.copy_ids | availability.lost_vector_store_ids).intersection(vector_store_ids):
        errors |= await _index_attachments(context, await attachments.queue_lost_attachments(context, thread))
    _report_errors(context, thread, errors)


async def _index_attachments(context: RunContext, file_ids: list[str]) -> dict[str, Json | None]:
    """Returns each file's error, or None if it was indexed."""
    errors: dict[str, Json | None] = {}
    # A thread with both local and backend files has two vector stores. A file in no group stays unindexed.
    groups = await providers.group_indexable_files(context.locations, file_ids, context.run.backend_name)
    context.availability.unsearchable_ids.update(set(file_ids).difference(*groups))
    for group in groups:
        try:
            errors |= await _index_files(context, group)
        except BackendError as error:
            if error.status not in NOT_FOUND_STATUSES or set(group).intersection(context.availability.question_sources):
                raise
            errors |= {id: {"message": error.message} for id in group}
    return errors


def _report_errors(context: RunContext, thread: Thread, errors: dict[str, Json | None]) -> None:
    for file_id, error in errors.items():
        if not error:
            continue
        # Some apps attach every upload to both tools, and expect only one of them to read it.
        if uses_tool(context.run, "code_interpreter") and file_id in get_code_file_ids(thread.tool_resources):
            logger.warning("File %s cannot be indexed, so only the code interpreter has it", file_id)
        elif file_id in context.availability.question_sources:
            raise BackendError(
                f"File {file_id} could not be indexed for file_search. {error['message']}",
                status=400,
                reason="indexing_failed",
            )
        else:
            logger.warning("File %s cannot be indexed, so thread %s continues without it", file_id, thread.id)
        context.availability.unsearchable_ids.add(file_id)


async def _index_files(context: RunContext, file_ids: list[str]) -> dict[str, Json | None]:
    """Indexes `file_ids`, which can share a vector store. Returns each file's error, or None if it was indexed."""

    async def add_files() -> dict[str, Json]:
        return {id: await providers.add_file(provider, vector_store_id, id, {}) for id in file_ids}

    provider, vector_store_id = await _ensure_vector_store(context, file_ids[0])
    try:
        states = await add_files()
    except BackendError as error:
        if error.status not in (400, 404) or vector_store_id not in (await context.read_thread()).managed_vector_stores:
            raise
        rejected_id = vector_store_id
        provider, vector_store_id = await _ensure_vector_store(context, file_ids[0])  # It may have just expired.
        if vector_store_id == rejected_id:
            message = "The vector store of thread %s and its files no longer exist; creating a new one"
            logger.warning(message, context.run.thread_id)
            vector_store_id = await _create_empty_vector_store(context, provider, rejected_id)
        states = await add_files()
    errors = {id: await providers.wait_for_file(provider, vector_store_id, id, state) for id, state in states.items()}
    await context.edit_thread(lambda thread: _record_indexing_results(thread, vector_store_id, errors))
    return errors


async def _ensure_vector_store(context: RunContext, file_id: str) -> tuple[FileProvider, str]:
    """Returns the thread's vector store that can index `file_id`, after creating or rebuilding it if necessary."""

    def list_compatible_ids(thread: Thread) -> list[str]:
        # A lost vector store that shim created is replaced. Any other stays attached, beside a new one.
        lost_ids = context.availability.lost_vector_store_ids.difference(thread.managed_vector_stores)
        ids = [id for id in get_vector_store_ids(thread.tool_resources) if id not in lost_ids]
        return [id for id in ids if providers.can_index(context.locations, id, file_id)]

    thread = await context.read_thread()
    for id in list_compatible_ids(thread):
        provider = await _resolve_provider(context, id)
        # Checked first, since an expired vector store and an invalid file cause the same rejection.
        vector_store = await providers.find_vector_store(provider, id)
        if await _rebuild_if_expired(context, provider, thread, id, vector_store):
            thread = await context.read_thread()
    if ids := list_compatible_ids(thread):
        return await _resolve_provider(context, ids[0]), ids[0]
    provider = await providers.resolve_provider(context.locations, "files", file_id, context.run.backend_name)
    return provider, await _create_empty_vector_store(context, provider)


async def _resolve_provider(context: RunContext, vector_store_id: str) -> FileProvider:
    return await providers.resolve_provider(
        context.locations, "vector_stores", vector_store_id, context.run.backend_name
    )


def _record_indexing_results(thread: Thread, vector_store_id: str, errors: dict[str, Json | None]) -> Thread:
    recorded_files = thread.managed_vector_store_files
    if vector_store_id in recorded_files:  # A record that starts later than its vector store would be incomplete.
        indexed_files: dict[str, Json] = {id: {} for id, error in errors.items() if not error}
        recorded_files = recorded_files | {vector_store_id: indexed_files | recorded_files[vector_store_id]}
    # A missing file stays queued, so that each run reports it, and indexes it if a copy appears.
    finished_ids = {id for id, error in errors.items() if (error or {}).get("code") != providers.MISSING_FILE_CODE}
    return replace(
        thread,
        unindexed_file_ids=[id for id in thread.unindexed_file_ids if id not in finished_ids],
        managed_vector_store_files=recorded_files,
    )


async def _wait_or_rebuild(context: RunContext, thread: Thread, vector_store_id: str) -> None:
    """Waits for the vector store's indexing, and rebuilds it if it has expired."""
    try:
        provider = await _resolve_provider(context, vector_store_id)
        vector_store = await _wait_for_vector_store(provider, vector_store_id)
    except BackendError:  # If the failure persists, the search reports it.
        return
    await _rebuild_if_expired(context, provider, thread, vector_store_id, vector_store)


async def _wait_for_vector_store(provider: FileProvider, vector_store_id: str) -> Json:
    """Polls until indexing ends or `_INDEXING_TIMEOUT_SECONDS` elapse, and returns the vector store.

    The legacy service has the same timeout for a thread's vector store, and does not wait for an assistant's.
    """
    elapsed_seconds, intervals = 0.0, providers.iterate_poll_intervals()
    while True:
        vector_store = await providers.find_vector_store(provider, vector_store_id)
        if vector_store.get("status") != "in_progress" or elapsed_seconds >= _INDEXING_TIMEOUT_SECONDS:
            return vector_store
        interval = next(intervals)
        await provider.runtime.sleep(interval)
        elapsed_seconds += interval


async def _create_empty_vector_store(
    context: RunContext, provider: FileProvider, replaced_id: str | None = None
) -> str:
    def attach_to_thread(thread: Thread, id: str) -> Thread:
        return _attach_vector_store(thread, provider, id, {}, replaced_id)

    return await _create_vector_store(context, provider, {"name": context.run.thread_id}, attach_to_thread)


async def _rebuild_if_expired(
    context: RunContext, provider: FileProvider, thread: Thread, vector_store_id: str, vector_store: Json
) -> bool:
    """Rebuilds the vector store if shim created it and its status is `expired`. Returns whether it did.

    Any other expired vector store, and a missing one, is recorded as lost.
    """
    is_expired = vector_store.get("status") == "expired"
    if not is_expired or vector_store_id not in thread.managed_vector_stores:
        if is_expired or not vector_store:
            context.availability.lost_vector_store_ids.add(vector_store_id)
        return False
    logger.info("Vector store %s of thread %s has expired, and is being rebuilt", vector_store_id, thread.id)
    files = await _list_files_to_rebuild(context, provider, thread, vector_store_id)
    new_id, states = await _ensure_replacement(context, provider, thread, vector_store_id, vector_store, files)
    indexed_files = await _reindex_files(context, provider, new_id, files, states)

    def swap_ids(thread: Thread) -> Thread:
        if vector_store_id not in get_vector_store_ids(
            thread.tool_resources
        ):  # The app has changed `tool_resources` meanwhile.
            return thread
        return _attach_vector_store(thread, provider, new_id, indexed_files, vector_store_id)

    is_swapped = new_id in get_vector_store_ids((await context.edit_thread(swap_ids)).tool_resources)
    await _discard_vector_store(context, provider, vector_store_id if is_swapped else new_id)
    return True


async def _list_files_to_rebuild(
    context: RunContext, provider: FileProvider, thread: Thread, expired_id: str
) -> dict[str, Json]:
    """Returns the options of each file of the expired vector store, by file id."""
    recorded_files = thread.managed_vector_store_files.get(expired_id)
    # Only the provider's list has the app's additions and removals, but a backend may empty that list on expiry.
    if (states := await provider.list_files(expired_id) or {}) or provider.is_local:
        return {
            id: (recorded_files or {}).get(id, {}) | providers.extract_file_options(state)
            for id, state in states.items()
        }
    if recorded_files is not None:
        return recorded_files
    return {
        id: {} for id in await context.backend.runtime.run_in_database_pool(attachments.list_attached_file_ids, context)
    }


async def _ensure_replacement(
    context: RunContext,
    provider: FileProvider,
    thread: Thread,
    expired_id: str,
    expired_vector_store: Json,
    files: dict[str, Json],
) -> tuple[str, dict[str, Json]]:
    """Returns the id of the replacement for `expired_id`, and the states of the files that an earlier run added to it."""
    if pending_id := thread.replacement_vector_stores.get(expired_id):
        if (await providers.find_vector_store(provider, pending_id)).get("status") in ("in_progress", "completed"):
            states = await provider.list_files(pending_id) or {}
            if states.keys() <= files.keys():  # Otherwise it contains a file that the app has removed since.
                return pending_id, states
        await _discard_vector_store(context, provider, pending_id)

    def record_replacement(thread: Thread, id: str) -> Thread:
        return replace(thread, replacement_vector_stores=thread.replacement_vector_stores | {expired_id: id})

    body = {
        key: expired_vector_store[key]
        for key in ("name", "description", "metadata", "expires_after")
        if expired_vector_store.get(key)
    }
    return await _create_vector_store(context, provider, body, record_replacement), {}


async def _reindex_files(
    context: RunContext, provider: FileProvider, vector_store_id: str, files: dict[str, Json], states: dict[str, Json]
) -> dict[str, Json]:
    """Adds the `files` that are not in `states`, and waits for all. Returns those that were indexed."""
    indexed_files = {}
    # One request per file, since a backend rejects a whole batch for one deleted file.
    states = {id: states.get(id) or await providers.add_file(provider, vector_store_id, id, files[id]) for id in files}
    for id, state in states.items():
        error = await providers.wait_for_file(provider, vector_store_id, id, state)
        if error and error.get("code") == "server_error":  # The file is not the cause, so one retry may succeed.
            retry_state = await providers.add_file(provider, vector_store_id, id, files[id])
            error = await providers.wait_for_file(provider, vector_store_id, id, retry_state)
        if error:
            message = "File %s is deleted or cannot be indexed, so the new vector store of thread %s lacks it"
            logger.warning(message, id, context.run.thread_id)
        else:
            indexed_files[id] = files[id]
    return indexed_files


async def _create_vector_store(
    context: RunContext, provider: FileProvider, body: Json, update_thread: Callable[[Thread, str], Thread]
) -> str:
    """Creates a vector store and returns its id.

    One transaction adds it to `managed_vector_stores` and applies `update_thread(thread, id)`.
    """
    thread_id = context.run.thread_id
    id = await providers.create_expiring_vector_store(provider, body, thread_id)
    await context.backend.runtime.run_in_database_pool(
        providers.record_owner, context.call_context, provider, id, thread_id
    )
    await context.edit_thread(
        lambda thread: update_thread(
            replace(thread, managed_vector_stores=thread.managed_vector_stores | {id: provider.backend_name}), id
        )
    )
    return id


def _attach_vector_store(
    thread: Thread, provider: FileProvider, vector_store_id: str, files: dict[str, Json], replaced_id: str | None
) -> Thread:
    """Returns `thread` with `vector_store_id` in its `tool_resources`, and without `replaced_id`."""
    ids = [*(id for id in get_vector_store_ids(thread.tool_resources) if id != replaced_id), vector_store_id]
    resources, remote = thread.tool_resources | build_file_search_resources(ids), thread.remote
    if remote and replaced_id and not provider.is_local:  # The remote thread may name `replaced_id` too.
        remote_resources = resources | build_file_search_resources([vector_store_id])
        remote = replace(remote, pending_changes=remote.pending_changes | {"tool_resources": remote_resources})
    return replace(
        thread,
        tool_resources=resources,
        managed_vector_store_files={vector_store_id: files} | thread.managed_vector_store_files,
        replacement_vector_stores=_omit_value(thread.replacement_vector_stores, vector_store_id),
        remote=remote,
    )


async def _discard_vector_store(context: RunContext, provider: FileProvider, vector_store_id: str) -> None:
    """Deletes a vector store that the thread does not search. A failure does not fail the run."""

    def remove_references(thread: Thread) -> Thread:
        return replace(
            thread,
            managed_vector_stores=_omit_key(thread.managed_vector_stores, vector_store_id),
            managed_vector_store_files=_omit_key(thread.managed_vector_store_files, vector_store_id),
            replacement_vector_stores=_omit_value(thread.replacement_vector_stores, vector_store_id),
        )

    try:
        await providers.delete_vector_store(provider, vector_store_id)
    except BackendError as error:
        message = "Vector store %s could not be deleted (%s), and will be deleted with its thread"
        logger.warning(message, vector_store_id, error.label)
    else:
        await context.edit_thread(remove_references)


def _omit_key(mapping: dict[str, T], omitted_key: str) -> dict[str, T]:
    return {key: value for key, value in mapping.items() if key != omitted_key}


def _omit_value(mapping: dict[str, str], omitted_value: str) -> dict[str, str]:
    return {key: value for key, value in mapping.items() if value != omitted_value}
