"""Operations on threads."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from shim.engine import access
from shim.engine.context import CallContext
from shim.engine.files import vector_stores
from shim.engine.files.providers import create_inline_vector_stores
from shim.engine.operations import messages
from shim.engine.runner import heartbeat, persistence
from shim.engine.runner.recovery import recover_run
from shim.engine.tools import registry
from shim.model.inputs import NewThread, Page, Paging, ThreadChanges
from shim.model.objects import Json, Thread
from shim.store import bulk, listing
from shim.store.leases import find_latest_run
from shim.store.repository import Repository
from shim.store.vector_stores import filter_deleted_resources
from shim.translation.history import build_portable_items

logger = logging.getLogger("shim")


def create_thread(context: CallContext, request: NewThread) -> Thread:
    with begin_thread_creation(context, context.generate_id("thread"), request) as (_, thread):
        return thread


@contextmanager
def begin_thread_creation(context: CallContext, id: str, request: NewThread) -> Iterator[tuple[Repository, Thread]]:
    """Creates a thread, and yields it with its transaction still open."""
    vector_stores.require_reference_access(context, request.tool_resources, request.messages)
    owner = access.get_owner_for_new_object(context)
    with (
        create_inline_vector_stores(context, request.tool_resources, for_thread=True) as inlined,
        context.begin_write() as repository,
    ):
        thread = Thread(
            id=id,
            created_at=time.time(),
            metadata=request.metadata,
            tool_resources=inlined.resources,
            managed_vector_stores=inlined.backend_names,
            managed_vector_store_files=inlined.file_options,
        )
        repository.add(thread, owner=owner)
        messages.append_messages(context, repository, id, request.messages)
        yield repository, repository.get(Thread, id)  # The messages' attachments may have changed it.
    access.cache_ownership(context, Thread, id)


def require_thread_access(context: CallContext, id: str) -> None:
    """Raises unless the caller may access the thread. With `adopt_threads`, an unknown `id` becomes the caller's."""
    if context.settings.adopt_threads:
        _adopt_thread(context, id)
    access.require_access(context, Thread, id)


def _adopt_thread(context: CallContext, id: str) -> None:
    """Creates an empty thread with `id`, if that is a well-formed id that the store has never contained."""
    with context.begin_read() as repository:
        if repository.contains_id(Thread, id) or not re.fullmatch(r"thread_[\w-]{1,100}", id, re.ASCII):
            return
    owner = access.get_owner_for_new_object(context)
    with context.begin_write() as repository:
        repository.lock_id(id)
        if not repository.contains_id(Thread, id):
            repository.add(Thread(id=id, created_at=time.time()), owner=owner)
            logger.warning("Thread %s is not in the store; it starts empty, without its earlier messages", id)


def get_thread(context: CallContext, id: str) -> Thread:
    return context.read_thread(id)


def list_threads(context: CallContext, paging: Paging) -> Page[Thread]:
    """Returns one page of the caller's threads and the unowned ones, ordered by `created_at`."""
    with context.begin_read() as repository:
        thread_page = listing.list_page(
            repository, Thread, listing.build_owner_groups(access.get_listable_thread_owners(context)), paging
        )
        return Page(
            [filter_deleted_resources(repository, thread) for thread in thread_page.items], thread_page.has_more
        )


def get_history(context: CallContext, id: str) -> list[Json]:
    """Returns the whole thread as input items that any Responses backend accepts."""
    recover_run(context, id)
    with context.begin_read() as repository:
        return build_portable_items(reversed(list(repository.iter_history(id))), repository.get(Thread, id))


def update_thread(context: CallContext, id: str, changes: ThreadChanges) -> Thread:
    def apply_changes(thread: Thread) -> Thread:
        if remote := thread.remote:
            thread = replace(thread, remote=replace(remote, pending_changes=remote.pending_changes | changes.to_dict()))
        return changes.apply_to(thread)

    vector_stores.require_reference_access(context, changes.tool_resources)
    return context.edit_thread(id, apply_changes)


def delete_thread(context: CallContext, id: str) -> None:
    """Deletes the thread's backend resources and then its rows, so that a failed deletion can be retried."""
    thread = get_thread(context, id)
    registry.release_thread_resources(context, thread)
    context.legacy_service.delete_thread(context, thread)
    with context.begin_write() as repository:
        remote = repository.lock_thread(id).remote
        if latest := find_latest_run(repository, id):
            repository.after_commit.append(partial(heartbeat.interrupt_worker, latest.lease.worker))
            persistence.cancel_descendants(repository, latest.run)
        repository.delete_thread(id)
        if remote:  # Stops an import from restoring the remote copy.
            bulk.ensure_thread_row(repository, remote.id)
