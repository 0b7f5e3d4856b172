"""The history of a remote thread: fetches its messages, runs and steps, and converts them to rows in thread order.

Only a finished run is stored, together with its steps. Neither changes again, so each run's steps are fetched once.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import TypeVar

from shim.backends.pagination import Paginator
from shim.legacy import run_parsing
from shim.legacy.client import LegacyClient
from shim.model.errors import BackendError, ServiceShutDownError, StoreError
from shim.model.objects import Json, Message, RemoteThread, Run, Step
from shim.model.outcomes import ACTIVE_STATUSES
from shim.runtime.base import ExitSafeExecutor
from shim.store import bulk, leases
from shim.store.bulk import Row
from shim.store.documents import dump_document, load_document
from shim.store.repository import Repository

T = TypeVar("T")

_MAX_CONCURRENT_REQUESTS = 8


@dataclass
class RemoteHistory:
    """What a legacy service returned for one thread. Each list is oldest first."""

    messages: list[Json]
    runs: list[Json] = field(default_factory=list)
    steps: dict[str, list[Json]] = field(default_factory=dict)
    """By run id, for the finished runs that the store lacks."""
    run_list_error: BackendError | None = None
    run_errors: dict[str, BackendError] = field(default_factory=dict)
    """By run id, the reason why `build_rows` omits a finished run: its steps could not be fetched or parsed."""

    @property
    def active_run_ids(self) -> list[str]:
        """The newest run, if it is active. An older run with an active status has been abandoned."""
        return [run["id"] for run in self.runs[-1:] if run.get("status") in ACTIVE_STATUSES]

    @property
    def errors(self) -> list[BackendError]:
        return [*filter(None, [self.run_list_error]), *self.run_errors.values()]

    @property
    def has_transient_error(self) -> bool:
        return any(error.is_transient for error in self.errors)


def load_stored_run_ids(repository: Repository, thread_id: str) -> set[str]:
    """Returns the ids that the thread's stored runs have on a legacy service."""
    return {run.remote_id for run in leases.list_runs(repository, thread_id) if run.remote_id}


def fetch_history(
    client: LegacyClient,
    remote_thread_id: str,
    stored_run_ids: Collection[str],
    *,
    oldest_message_id: str | None = None,
    ended_run_id: str | None = None,
) -> RemoteHistory:
    """Blocks to fetch the thread. Raises BackendError if its messages cannot be listed, and records any other error.

    With `oldest_message_id`, only the newest runs are listed, and earlier messages only if a new run belongs among them.
    Runs are listed before messages, so that the messages of a finished run are complete. `ended_run_id` is a run that
    is known to have ended, so everything is requested at once. A client with a retry policy is shared by a pool of
    workers, and sends one request at a time.
    """
    history = RemoteHistory([])

    def fetch_runs() -> None:
        stop_ids = stored_run_ids if oldest_message_id else ()
        result = _capture_error(partial(_fetch_list, client, "threads", remote_thread_id, "runs", stop_ids=stop_ids))
        if isinstance(result, BackendError):
            history.run_list_error = result
        else:
            history.runs = result

    def fetch_messages(oldest_id: str | None) -> None:
        history.messages = client.wait_for(fetch_messages_from(client, remote_thread_id, oldest_id))

    def fetch_steps(run_id: str) -> None:
        result = _capture_error(partial(_fetch_list, client, "threads", remote_thread_id, "runs", run_id, "steps"))
        if isinstance(result, BackendError):
            history.run_errors[run_id] = result
        else:
            history.steps[run_id] = result

    def list_new_run_ids() -> set[str]:
        return {run["id"] for run in history.runs} - {*stored_run_ids, *history.active_run_ids}

    fetch_recent_messages = partial(fetch_messages, oldest_message_id)
    if ended_run_id:
        _run_tasks(client, [fetch_runs, fetch_recent_messages, partial(fetch_steps, ended_run_id)])
        _run_tasks(client, [partial(fetch_steps, id) for id in list_new_run_ids() - {ended_run_id}])
    else:
        fetch_runs()
        _run_tasks(client, [fetch_recent_messages, *(partial(fetch_steps, id) for id in list_new_run_ids())])
    if oldest_message_id and history.steps.keys() - {message.get("run_id") for message in history.messages}:
        fetch_messages(None)
    return history


def find_deleted_messages(
    client: LegacyClient, remote_thread_id: str, unlisted_ids: list[str]
) -> tuple[set[str], str | None]:
    """Returns the `unlisted_ids` that return a 404, and a reason to doubt the list that lacks them, if there is one."""
    deleted_ids, problem = set(), None
    for id in unlisted_ids:
        try:
            client.wait_for(client.get("threads", remote_thread_id, "messages", id))
            problem = f"The service's list of its messages is incomplete: it lacks {id}."
        except BackendError as error:
            if error.is_missing_object:
                deleted_ids.add(id)
            elif error.is_transient:
                problem = f"The list lacks the message {id}, which could not be fetched. {error}"
    if deleted_ids:  # Every message returns a 404 once the thread itself is gone.
        client.wait_for(client.get("threads", remote_thread_id))
    return deleted_ids, problem


async def fetch_messages_from(client: LegacyClient, remote_thread_id: str, oldest_id: str | None) -> list[Json]:
    """Returns the remote messages from `oldest_id` on, oldest first, or all of them if none has that id."""
    if oldest_id is None:
        return [message async for message in client.iterate_messages(remote_thread_id, "asc")]
    remote_messages = []
    async for message in client.iterate_messages(remote_thread_id, "desc"):
        remote_messages.append(message)
        if message["id"] == oldest_id:
            break
    return remote_messages[::-1]


def _fetch_list(client: LegacyClient, *path: str, stop_ids: Collection[str] = ()) -> list[Json]:
    """Returns the list, oldest first. With `stop_ids`, it starts at the newest page that has one of them."""
    paginator, items = Paginator(partial(client.get, *path, order="desc" if stop_ids else "asc")), []
    while (page := client.wait_for(paginator.fetch_next_page())) is not None:
        items += page
        if any(item["id"] in stop_ids for item in page):
            break
    return items[::-1] if stop_ids else items


def _capture_error(fetch: Callable[[], T]) -> T | BackendError:
    try:
        return fetch()
    except ServiceShutDownError:
        raise
    except BackendError as error:
        return error


def _run_tasks(client: LegacyClient, tasks: list[Callable[[], None]]) -> None:
    if client.retry_policy or len(tasks) < 2:
        for task in tasks:
            task()
        return
    pool = ExitSafeExecutor(_MAX_CONCURRENT_REQUESTS, thread_name_prefix="shim-history")
    try:
        for future in [pool.submit(task) for task in tasks]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def build_rows(history: RemoteHistory, messages: list[Message], thread_id: str, remote: RemoteThread) -> list[Row]:
    """Returns the rows of `messages`, which are parsed from `history`, with those of its new runs and their steps.

    Adds a malformed run to `history.run_errors`. A list has no `status` for a message that is still being written, so
    the last message is stored as incomplete if its run is active.
    """
    if messages and messages[-1].run_id in history.active_run_ids:
        messages = [*messages[:-1], replace(messages[-1], status="incomplete", incomplete_reason="run_failed")]
    run_rows, locator, listed_ids = [], _StepLocator(messages), {message["id"] for message in history.messages}
    rows_by_position: list[list[Row]] = [[] for _ in range(len(messages) + 1)]
    for remote_run in history.runs:
        if (remote_steps := history.steps.get(remote_run["id"])) is None:
            continue
        try:
            run = run_parsing.parse_run(remote_run, thread_id, remote.backend_name)
            steps = [run_parsing.parse_finished_step(remote_step, run, remote.id) for remote_step in remote_steps]
            run_row, step_rows = _build_row(run), list(map(_build_row, _exclude_orphaned_steps(steps, listed_ids)))
        except (ValueError, TypeError, LookupError, AttributeError, StoreError) as error:
            history.run_errors[remote_run["id"]] = BackendError(f"It cannot be read: {error}.")
            continue
        run_rows.append(run_row)
        for position, row in zip(locator.locate_steps(run, steps), step_rows, strict=True):
            rows_by_position[position].append(row)
    for rows, message in zip(rows_by_position, messages, strict=False):
        rows.append(bulk.build_message_row(message))
    return run_rows + [row for rows in rows_by_position for row in rows]


def _exclude_orphaned_steps(steps: list[Step], listed_message_ids: set[str]) -> list[Step]:
    """Excludes a run's calls from later runs if its messages have been deleted, as a deletion in the store does."""
    message_ids = {step.message_id for step in steps if step.message_id}
    if not message_ids or message_ids & listed_message_ids:
        return steps
    return [replace(step, is_excluded_from_history=bool(step.calls)) for step in steps]


def _build_row(value: Run | Step) -> Row:
    """Raises StoreError if the document cannot be read back, since it would then block its thread."""
    document = dump_document(value)
    load_document(type(value), document)
    if isinstance(value, Run):
        return Row(value.id, "run", None, document)
    return Row(value.id, value.type, value.run_id, document)


class _StepLocator:
    """Finds the positions of steps among a thread's messages. Timestamps are too coarse to be the first criterion."""

    def __init__(self, messages: list[Message]) -> None:
        self._indexes_by_id = {message.id: index for index, message in enumerate(messages)}
        self._first_indexes_by_run = {message.run_id: index for index, message in reversed(list(enumerate(messages)))}
        self._times = list(accumulate((message.created_at for message in messages), max))

    def locate_steps(self, run: Run, steps: list[Step]) -> list[int]:
        """Returns for each step the index of the message that it precedes: the next one that its run created."""
        indexes = [self._indexes_by_id.get(step.message_id or "") for step in steps]
        if known_indexes := [index for index in indexes if index is not None]:
            position = known_indexes[-1] + 1
        else:
            position = self._first_indexes_by_run.get(run.id, bisect_right(self._times, run.created_at))
        positions = []
        for index in reversed(indexes):
            position = position if index is None else index
            positions.append(position)
        return positions[::-1]
