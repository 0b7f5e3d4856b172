"""The requests of a rescue. The main thread prepares each task from the store, and a worker thread runs it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from pydantic_core import from_json

from shim.backends import pagination
from shim.backends.pagination import RemoteCursor
from shim.legacy import files
from shim.legacy.client import LegacyClient
from shim.legacy.files import RemoteFile, RemoteVectorStore
from shim.model.objects import Json
from shim.store.repository import Repository
from shim.transfer.rescue.context import RescueContext
from shim.transfer.rescue.queue import Task
from shim.transfer.rescue.thread_fetching import FetchedThread, fetch_thread, load_snapshot
from shim.transfer.rescue.verification import Kind

COLLECTIONS: dict[Kind, str] = {
    "agent": "assistants",
    "thread": "threads",
    "vector store": "vector_stores",
    "file": "files",
}


class FetchedAgent(NamedTuple):
    body: Json


Fetched = FetchedAgent | FetchedThread | RemoteFile | RemoteVectorStore | None
"""None is for a file that the service has, and that the store has already saved or deleted."""
Page = tuple[list[Json], RemoteCursor | None]


def fetch_page(client: LegacyClient, kind: Kind, cursor: RemoteCursor) -> Page:
    if kind == "file" and not cursor:
        body = client.wait_for(client.get("files"))

        async def get_body(**query: str) -> Json:
            return body

        if not body.get("has_more"):  # Foundry returns all files at once, and ignores a cursor.
            return client.wait_for(pagination.fetch_page(get_body, ()))[0], None
    # Newest first, so that a copy which a rollout creates during the rescue is never listed.
    return client.wait_for(client.fetch_page(COLLECTIONS[kind], order="desc", cursor=cursor))


def prepare_fetch(
    context: RescueContext, repository: Repository, client: LegacyClient, task: Task
) -> Callable[[], Fetched]:
    """Returns a function that sends the requests of `task`, and raises BackendError. It does not use the store."""
    id = task.item.id
    if task.item.kind == "agent":
        return partial(_fetch_agent, client, task)
    if task.item.kind == "thread":
        return partial(fetch_thread, client, task, load_snapshot(repository, id))
    if task.item.kind == "vector store":
        return lambda: client.wait_for(files.fetch_vector_store(client, id))
    state = files.get_file_state(repository, id)
    if state in ("missing", "parsed_text"):
        vector_store_ids = context.queue.list_vector_store_ids(id) if state == "missing" else []
        return lambda: client.wait_for(files.fetch_file(client, id, vector_store_ids))
    if state == "deleted" or context.queue.is_listed("file", id):
        return lambda: None
    return partial(_require_file, client, id)


def _fetch_agent(client: LegacyClient, task: Task) -> FetchedAgent:
    if task.listed_json:
        return FetchedAgent(from_json(task.listed_json))
    return FetchedAgent({**client.wait_for(client.get("assistants", task.item.id)), "id": task.item.id})


def _require_file(client: LegacyClient, id: str) -> None:
    client.wait_for(client.get("files", id))
