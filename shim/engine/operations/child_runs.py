"""The runs that connected agents start for a parent run. This module implements the `ChildRuns` protocol.

- A child is an ordinary polled run, with its own thread, worker and lease, in its parent's process. The parent's worker
  waits for the child's, and uses no connection, transaction or pooled thread meanwhile.
- The transaction that creates a child adds its thread to `child_threads` of every ancestor's thread. Cancellation finds
  the child through that mapping, and `MAX_DESCENDANTS` is checked against it.

Invariants:

1. No child outlives its parent's turn. The transaction that cancels, terminates or restarts a run cancels its
   descendants (`runner/persistence.py`), and a child is created only under the lock of an `in_progress` parent.
2. A thread is locked before its descendants.
"""

import time
from contextlib import suppress
from dataclasses import replace
from weakref import WeakValueDictionary

from shim.engine.context import CallContext
from shim.engine.operations import runs
from shim.engine.runner.worker import Worker
from shim.model.content import build_text_part
from shim.model.errors import InvalidRequestError, NotFoundError
from shim.model.inputs import (
    NewMessage,
    NewRun,
    OptionChanges,
)
from shim.model.lifecycle import is_active
from shim.model.objects import Run, Thread
from shim.runtime.base import Interrupted, Runtime
from shim.store.repository import Repository

MAX_DEPTH = 3
"""The maximum nesting depth of connected agents below the app's run. The classic service allowed 1."""
MAX_DESCENDANTS = 50
"""The maximum number of child runs of one app run, at all depths and over all restarts."""

_workers: WeakValueDictionary[str, Worker] = WeakValueDictionary()
"""The children's workers, by run id. The heartbeat references each worker until it has finished."""


def start_child_run(context: CallContext, parent: Run, assistant_id: str, question: str) -> Run:
    if any(ancestor.assistant_id == assistant_id for ancestor in parent.ancestors):
        raise InvalidRequestError("It is itself waiting for this answer.")
    if len(parent.ancestors) >= MAX_DEPTH:
        raise InvalidRequestError(f"Connected agents may be at most {MAX_DEPTH} levels deep.")
    runs.require_assistant(context, assistant_id)
    request = NewRun(
        assistant_id=assistant_id,
        options=OptionChanges(),
        stream=False,
        metadata={},
        parallel_tool_calls=True,
        last_messages=None,
        additional_messages=[NewMessage(role="user", content=[build_text_part(question)], attachments=[], metadata={})],
    )
    thread = Thread(id=context.generate_id("thread"), created_at=time.time())
    with context.begin_write() as repository:
        root = _register_with_ancestors(repository, parent, thread.id)
        thread = replace(thread, root_metadata=root.metadata)
        repository.add(thread, owner=repository.get_owner(Thread, parent.thread_id))
        worker = runs.queue_run(context, repository, thread.id, parent.backend_name, request, parent)
    _workers[worker.run.id] = worker
    worker.start()
    return worker.queued_run


def _register_with_ancestors(repository: Repository, parent: Run, child_thread_id: str) -> Thread:
    """Adds `child_thread_id` to every ancestor's thread, and returns the root thread.

    Raises InvalidRequestError at `MAX_DESCENDANTS`, or interrupts the worker if the parent's turn has ended.
    """
    run_ids_by_thread = {ancestor.thread_id: ancestor.run_id for ancestor in parent.ancestors} | {
        parent.thread_id: parent.id
    }
    try:
        threads = [repository.lock_thread(id) for id in run_ids_by_thread]
    except NotFoundError:
        raise Interrupted from None
    stored_parent = repository.get(Run, parent.id, thread_id=parent.thread_id)
    if stored_parent.status != "in_progress" or stored_parent.restarts != parent.restarts:
        raise Interrupted
    for thread in threads:
        run_id = run_ids_by_thread[thread.id]
        if list(thread.child_threads.values()).count(run_id) >= MAX_DESCENDANTS:
            raise InvalidRequestError(f"One run may ask connected agents at most {MAX_DESCENDANTS} times in all.")
        repository.update(replace(thread, child_threads=thread.child_threads | {child_thread_id: run_id}))
    return threads[0]


async def wait_for_child_run(context: CallContext, runtime: Runtime, thread_id: str, id: str) -> Run:
    if worker := _workers.get(id):
        await runtime.wait_for_future(worker.turn_context.closed_future)
    return await runtime.run_in_request_pool(_cancel_if_active, context, thread_id, id)


def _cancel_if_active(context: CallContext, thread_id: str, id: str) -> Run:
    run = runs.get_run(context, thread_id, id)
    if is_active(run):  # It is in `requires_action`, and no caller will submit tool outputs.
        with suppress(InvalidRequestError):  # It has ended concurrently.
            runs.cancel_run(context, thread_id, id)
    return run
