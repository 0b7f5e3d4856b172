"""The scheduler of a rescue: lists the project, fetches in a thread pool, and passes the results on in batches.

List pages are fetched in the same pool as the tasks. They are sequential, so fetching all of them first would leave
every other worker idle for one round trip per 100 threads.
"""

import sqlite3
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing
from typing import Any, NamedTuple

from pydantic_core import to_json

from shim.backends.pagination import RemoteCursor
from shim.legacy.client import LegacyClient
from shim.model.errors import BackendError, TransferError
from shim.model.objects import Assistant, Json, Thread
from shim.store import bulk
from shim.store.database import Database
from shim.transfer.rescue import deletions, fetching, references
from shim.transfer.rescue.context import RescueContext, RescueResult, Source
from shim.transfer.rescue.fetching import Fetched, Page
from shim.transfer.rescue.queue import Origin, Priority, RescueQueue, Task
from shim.transfer.rescue.saving import TaskResult, save_batch
from shim.transfer.rescue.verification import Kind, RescueItem
from shim.transfer.writer import ImportWriter

_PROGRESS_INTERVAL_SECONDS = 0.5
_KINDS_BY_ID_PREFIX: dict[str, Kind] = {"asst": "agent", "vs_": "vector store", "file": "file", "assistant-": "file"}
_UPLOAD_PURPOSES = ("assistants", "vision")


class RescueProgress(NamedTuple):
    """The progress of a rescue. `task_count` grows while `is_listing` is true."""

    completed_count: int
    task_count: int
    is_listing: bool
    remaining_pause_seconds: float


class RescueJob:
    """One copy of a legacy service's objects into a tenant's store."""

    def __init__(self, client: LegacyClient, database: Database, tenant: str, source: Source, *, write: bool) -> None:
        self._client = client
        self._result = RescueResult()
        self._writer = ImportWriter(database, tenant, self._result.report, write=write)
        self._queue = RescueQueue()
        self._context = RescueContext(source, self._writer, self._queue, self._result)
        self._page_futures: dict[Future[Page], tuple[Kind, RemoteCursor]] = {}
        self._task_futures: dict[Future[Fetched], Task] = {}
        self._completed_count = 0

    def run(
        self,
        ids: list[str],
        worker_count: int,
        on_progress: Callable[[RescueProgress], None],
        on_remark: Callable[[str], None],
    ) -> RescueResult:
        """Copies the objects in `ids`, or all if it is empty. Raises TransferError or StoreError."""
        try:
            with closing(self._queue), ThreadPoolExecutor(worker_count) as pool:

                def process_queue(max_priority: Priority) -> None:
                    # Two tasks per worker, so that no worker is idle while this thread writes.
                    self._process_queue(pool, 2 * worker_count, max_priority, on_progress)

                try:
                    self._enqueue_ids(ids)
                    for kind in () if ids else fetching.COLLECTIONS:
                        self._context.list_states[kind] = False
                        self._submit_page(pool, kind, ())
                    process_queue(Priority.STORED)
                    if not ids:
                        self._enqueue_from_store()
                    process_queue(Priority.STORED)
                    process_queue(Priority.FILE)
                    deletions.delete_absent_objects(self._context, self._client)
                finally:
                    self._client.backend.runtime.interrupt()
                self._report_remarks(on_remark)
        except (sqlite3.Error, OSError) as error:
            raise TransferError(f"Cannot write the rescue's files in the temporary directory: {error}.") from None
        return self._result

    def _process_queue(
        self, pool: Executor, max_in_flight: int, max_priority: Priority, on_progress: Callable[[RescueProgress], None]
    ) -> None:
        retry_policy = self._client.retry_policy
        while True:
            self._submit_tasks(pool, self._queue.pop_tasks(max_in_flight - len(self._task_futures), max_priority))
            futures: list[Future[Any]] = [*self._page_futures, *self._task_futures]
            if not futures:
                return
            done = wait(futures, _PROGRESS_INTERVAL_SECONDS, FIRST_COMPLETED).done
            for page_future in [future for future in self._page_futures if future in done]:
                self._handle_page(pool, page_future)
            if task_futures := [future for future in self._task_futures if future in done]:
                batch = [(self._task_futures.pop(future), _get_result(future)) for future in task_futures]
                save_batch(self._context, batch)
                self._completed_count += len(batch)
            pause_seconds = retry_policy.remaining_pause_seconds if retry_policy else 0
            on_progress(
                RescueProgress(self._completed_count, self._queue.task_count, bool(self._page_futures), pause_seconds)
            )

    def _submit_tasks(self, pool: Executor, tasks: list[Task]) -> None:
        if not tasks:
            return
        with self._writer.begin_read() as repository:
            fetches = [fetching.prepare_fetch(self._context, repository, self._client, task) for task in tasks]
        for task, fetch in zip(tasks, fetches, strict=True):
            self._task_futures[pool.submit(fetch)] = task

    def _enqueue_ids(self, ids: list[str]) -> None:
        for id in ids:
            kind = next((kind for prefix, kind in _KINDS_BY_ID_PREFIX.items() if id.startswith(prefix)), None)
            item = RescueItem(kind or "thread", id)
            self._queue.put(Task(item, Origin.ARGUMENT))
            with self._writer.begin_read() as repository:
                stored = deletions.find_stored_object(repository, item)
                if isinstance(stored, Assistant | Thread):
                    references.enqueue_stored_references(self._context, repository, stored)
            if isinstance(stored, Thread) and stored.remote and stored.remote.id != id:
                self._queue.put(Task(RescueItem("thread", stored.remote.id), Origin.STORE))

    def _enqueue_from_store(self) -> None:
        with self._writer.begin_read() as repository:
            references.enqueue_all_stored_references(self._context, repository)
            for kind, is_complete in self._context.list_states.items():
                if is_complete:
                    deletions.enqueue_unlisted_backups(self._context, repository, kind)

    def _submit_page(self, pool: Executor, kind: Kind, cursor: RemoteCursor) -> None:
        self._page_futures[pool.submit(fetching.fetch_page, self._client, kind, cursor)] = (kind, cursor)

    def _handle_page(self, pool: Executor, future: Future[Page]) -> None:
        kind, cursor = self._page_futures.pop(future)
        try:
            remote_objects, next_cursor = future.result()
        except BackendError as error:
            position = f" after {cursor[-1]}" if cursor else ""
            self._result.listing_errors.append(f"The {kind}s{position} could not be listed. {error}")
            return
        if next_cursor:
            self._submit_page(pool, kind, next_cursor)
        else:
            self._context.list_states[kind] = True
        self._queue.add_listed_ids(kind, [remote_object["id"] for remote_object in remote_objects])
        if kind == "thread":
            self._enqueue_threads(remote_objects)
            return
        for remote_object in remote_objects:
            # A generated file is taken only with its thread, so that it is not restored after that is deleted.
            if kind != "file" or remote_object.get("purpose") in _UPLOAD_PURPOSES:
                listed_json = to_json(remote_object).decode() if kind == "agent" else None
                self._queue.put(Task(RescueItem(kind, remote_object["id"]), Origin.LIST, listed_json))

    def _enqueue_threads(self, remote_threads: list[Json]) -> None:
        with self._writer.begin_read() as repository:
            live_states = bulk.get_live_states(repository, Thread, [thread["id"] for thread in remote_threads])
        for remote_thread in remote_threads:
            item = RescueItem("thread", remote_thread["id"])
            if live_states.get(item.id) is not False:
                priority = Priority.STORED if item.id in live_states else Priority.MISSING
                self._queue.put(Task(item, Origin.LIST, to_json(remote_thread).decode()), priority)
            elif self._queue.mark_seen(item):  # It is deleted in the store, so its messages are not fetched.
                self._result.counts["thread"]["deleted"] += 1

    def _report_remarks(self, on_remark: Callable[[str], None]) -> None:
        for id in self._queue.iterate_skipped_ids("file"):
            self._result.report.add_skipped("files that are not agents' uploads, and that no thread names", id)
        for remark in self._queue.iterate_remarks():
            on_remark(remark)
        for item in self._queue.iterate_missing_items():
            on_remark(item.format_remark("Missing", item.problem or "The store does not contain it."))


def _get_result(future: Future[Fetched]) -> TaskResult:
    try:
        return future.result()
    except BackendError as error:
        return error
