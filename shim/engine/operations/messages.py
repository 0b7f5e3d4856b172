"""Operations on messages, and the check that a thread with an active run accepts no new message or run."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from shim.engine.context import CallContext
from shim.engine.files import vector_stores
from shim.engine.runner.recovery import recover_run
from shim.model.content import build_code_resources, get_code_file_ids
from shim.model.errors import InvalidRequestError
from shim.model.inputs import MAX_MESSAGES, NewMessage, Page, Paging, get_value_or_default
from shim.model.lifecycle import is_active
from shim.model.objects import Entry, Json, Message, Run, Step, Thread, TruncationPoint
from shim.store.leases import find_latest_run
from shim.store.repository import Repository


def find_active_run(repository: Repository, thread_id: str) -> Run | None:
    latest = find_latest_run(repository, thread_id)
    return latest.run if latest and is_active(latest.run) else None


@contextmanager
def lock_idle_thread(context: CallContext, id: str, error_template: str) -> Iterator[tuple[Repository, Thread]]:
    """Yields a repository and the thread, locked in a write transaction, if the thread has no active run.

    Otherwise raises InvalidRequestError with `error_template`, formatted with the `thread` and `run` ids.
    """
    with context.begin_write() as repository:
        thread = repository.lock_thread(id)
        if not find_active_run(repository, id):
            yield repository, thread
            return
    recover_run(context, id)  # The run may have expired or lost its worker.
    with context.begin_write() as repository:
        thread = repository.lock_thread(id)
        if run := find_active_run(repository, id):
            raise InvalidRequestError(error_template.format(thread=id, run=run.id))
        yield repository, thread


MAX_CODE_FILES = 20


def create_message(context: CallContext, thread_id: str, request: NewMessage) -> Message:
    vector_stores.require_reference_access(context, None, [request])
    error_template = "Can't add messages to {thread} while a run {run} is active."
    with lock_idle_thread(context, thread_id, error_template) as (repository, _):
        return append_messages(context, repository, thread_id, [request])[0]


def append_messages(
    context: CallContext, repository: Repository, thread_id: str, requests: list[NewMessage]
) -> list[Message]:
    """Adds messages to a thread that the caller has locked, and adds their attachments to the thread's tools."""
    if not requests:
        return []
    repository.increment_message_count(thread_id, len(requests))
    if repository.get_message_count(thread_id) > MAX_MESSAGES:
        raise InvalidRequestError(f"Thread {thread_id} has reached the limit of {MAX_MESSAGES} messages.")
    now = time.time()
    messages = [
        Message(
            id=context.generate_id("message"),
            thread_id=thread_id,
            created_at=now,
            role=request.role,
            content=request.content,
            attachments=request.attachments,
            metadata=request.metadata,
        )
        for request in requests
    ]
    repository.add(*messages)
    if attachments := [attachment for message in messages for attachment in message.attachments]:
        repository.update(add_attachments(repository.get(Thread, thread_id), attachments))
    return messages


def add_attachments(thread: Thread, attachments: list[Json]) -> Thread:
    """Returns `thread` with `attachments` added to its tools. Raises InvalidRequestError above `MAX_CODE_FILES`."""

    def list_file_ids(tool_type: str) -> list[str]:
        return [attachment["file_id"] for attachment in attachments if {"type": tool_type} in attachment["tools"]]

    resources = thread.tool_resources
    if code_file_ids := list_file_ids("code_interpreter"):
        resources = resources | build_code_resources(get_code_file_ids(resources) + code_file_ids)
    if len(get_code_file_ids(resources)) > MAX_CODE_FILES:
        raise InvalidRequestError(
            f"A thread can have at most {MAX_CODE_FILES} code_interpreter files.", param="attachments"
        )
    return replace(
        thread,
        tool_resources=resources,
        unindexed_file_ids=list(dict.fromkeys(thread.unindexed_file_ids + list_file_ids("file_search"))),
        attached_file_ids=list(dict.fromkeys(thread.attached_file_ids + code_file_ids)),
    )


def get_message(context: CallContext, thread_id: str, id: str) -> Message:
    recover_run(context, thread_id)
    with context.begin_read() as repository:
        return repository.get(Message, id, thread_id=thread_id)


def list_messages(context: CallContext, thread_id: str, paging: Paging, run_id: str | None) -> Page[Message]:
    recover_run(context, thread_id)
    scope = {"run_id": run_id} if run_id else {}
    with context.begin_read() as repository:
        return repository.list_page(Message, paging, thread_id=thread_id, **scope)


def update_message(context: CallContext, thread_id: str, id: str, metadata: Json | None) -> Message:
    with context.begin_write() as repository:
        repository.lock_thread(thread_id)
        message = repository.get(Message, id, thread_id=thread_id)
        message = replace(message, metadata=get_value_or_default(metadata, message.metadata))
        repository.update(message)
    return message


def delete_message(context: CallContext, thread_id: str, id: str) -> None:
    with context.begin_write() as repository:
        thread = repository.lock_thread(thread_id)
        message = repository.get(Message, id, thread_id=thread_id)
        edited = replace(thread, truncation_points=_advance_truncation_points(repository, thread, message))
        excluded_steps = remove_message(repository, message)
        if remote := thread.remote:
            # A step that has its own id on the service is not a message there.
            quoted_steps = [step for step in excluded_steps if step.remote_ids.get(remote.id) != step.id]
            entries: list[Entry] = [message, *quoted_steps]
            remote_ids = [entry.remote_ids[remote.id] for entry in entries if remote.id in entry.remote_ids]
            edited = context.legacy_service.enqueue_message_deletions(context, repository, edited, remote_ids)
        if edited != thread:
            repository.update(edited)


def remove_message(repository: Repository, message: Message) -> list[Step]:
    """Deletes `message` from its locked thread. Returns the tool steps that later runs skip as a result."""
    dependent_steps = _list_dependent_steps(repository, message)
    for step in dependent_steps:
        repository.update(replace(step, is_excluded_from_history=True))
    repository.delete(message)
    repository.increment_message_count(message.thread_id, -1)
    return dependent_steps


def _advance_truncation_points(repository: Repository, thread: Thread, message: Message) -> list[TruncationPoint]:
    """Returns the thread's truncation points, with references to `message` moved to the next message."""
    if all(message.id not in (point.oldest_id, point.last_shortened_id) for point in thread.truncation_points):
        return thread.truncation_points
    replacement_ids = {
        message.id: next(
            (entry.id for entry in repository.iter_entries_after(message) if isinstance(entry, Message)), None
        )
    }
    return [
        replace(
            point,
            oldest_id=replacement_ids.get(point.oldest_id or "", point.oldest_id),
            last_shortened_id=replacement_ids.get(point.last_shortened_id or "", point.last_shortened_id),
        )
        for point in thread.truncation_points
    ]


def _list_dependent_steps(repository: Repository, message: Message) -> list[Step]:
    """Returns the tool steps that follow a user `message`, or those of its run if it is the run's only message."""
    if message.run_id:
        entries = repository.list_run_entries(message.thread_id, message.run_id)
        if sum(isinstance(entry, Message) for entry in entries) > 1:
            return []
    else:
        entries = list(itertools.takewhile(lambda entry: entry.run_id, repository.iter_entries_after(message)))
    return [entry for entry in entries if isinstance(entry, Step) and entry.calls]
