"""Updates the remote thread of a stored thread, before a run on the legacy service.

Nothing in a thread's past may block that run. So a remote thread that no longer exists is created again, and whatever
the service rejects, such as a deleted file or an expired vector store, is removed from the copy.
"""

import logging
import re
import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile

from shim.backends.client import BackendClient
from shim.backends.endpoints import build_path
from shim.engine.context import CallContext
from shim.engine.merge import MergeMode, MergePlan, plan_merge
from shim.engine.remote_copies import QUOTATION_PREFIX, get_plain_text
from shim.legacy import serialization, threads
from shim.legacy.client import LegacyClient
from shim.legacy.history import fetch_messages_from
from shim.model.content import (
    build_text_part,
    get_code_file_ids,
    get_image_source,
    get_vector_store_ids,
    list_message_sources,
)
from shim.model.errors import BackendError, ServiceShutDownError
from shim.model.objects import Json, Message, RemoteThread, Run, Thread
from shim.store import bulk
from shim.store.bulk import Row

logger = logging.getLogger("shim")

_CANCEL_POLL_SECONDS = 0.2
_REJECTION_STATUSES = (400, 404, 413, 422)
_MIN_SHORTENED_LENGTH = 2000
_MISSING_FILE_NOTE = "[A file that was part of this message is no longer available]"
_SHORTENED_NOTE = "[The rest of this message is too long to be shown]"


class RemoteThreadSync:
    """One attempt to update the remote thread of a run's thread.

    1. Find or create the remote thread, and send its pending deletions and changes.
    2. Plan the merge of the remote messages, from the sync cursor on.
    3. Send the plan's unsent messages, oldest first.
    4. Apply the plan, with the ids of the new copies, in one transaction.

    A request that creates a message is never retried, since it may have succeeded. The caller repeats the whole attempt
    instead, as it does after a crash, and step 2 then matches the unrecorded copies.
    """

    def __init__(self, context: CallContext, backend: BackendClient, run: Run) -> None:
        self._context = context
        self._client = LegacyClient(backend)
        self._runtime = backend.runtime
        self._run = run

    async def synchronize_thread(self) -> str:
        """Performs the four steps, and returns the remote thread's id."""
        thread, rows = await self._runtime.run_in_database_pool(self._load_thread)
        remote = await self._prepare_remote_thread(thread)
        await self._delete_messages(remote, remote.pending_deletions)
        if remote.pending_changes:
            await self._post_thread(remote.id, body=remote.pending_changes)
        remote_messages = await fetch_messages_from(self._client, remote.id, threads.find_remote_cursor(rows, remote))
        now = time.time()
        incoming = serialization.parse_messages(
            [message for message in remote_messages if message.get("content")], thread.id, remote.id, now
        )
        plan = plan_merge(rows, list(map(bulk.build_message_row, incoming)), MergeMode.SYNC, remote=remote, now=now)
        for message in plan.unsent:
            plan.remote_ids[message.id] = await self._send_message(remote, message)
        orphaned_remote_ids = await self._runtime.run_in_database_pool(
            self._commit_plan, remote, plan, _find_sync_cursor(rows, plan)
        )
        await self._delete_messages(remote, orphaned_remote_ids)
        return remote.id

    async def detach_rejected_resources(self, error: BackendError) -> bool:
        """Removes from the remote thread the files and vector stores that `error` names. Returns False if it names none."""
        remote = (await self._runtime.run_in_database_pool(self._context.read_thread, self._run.thread_id)).remote
        if not remote or not _is_rejection(error):
            return False
        remote_thread = await self._client.get("threads", remote.id)
        resources = serialization.parse_thread(remote_thread, remote.id, 0).tool_resources
        rejected_ids = _select_named_ids(_list_resource_ids(resources), error)
        if rejected_ids:
            await self._post_thread(remote.id, body={"tool_resources": self._remove_resources(resources, rejected_ids)})
        return bool(rejected_ids)

    def _load_thread(self) -> tuple[Thread, list[Row]]:
        with self._context.begin_read() as repository:
            return repository.get(Thread, self._run.thread_id), bulk.load_rows(repository, self._run.thread_id)

    async def _prepare_remote_thread(self, thread: Thread) -> RemoteThread:
        if thread.remote and thread.remote.backend_name == self._run.backend_name:
            try:
                await self._cancel_orphaned_run(thread.remote)
                return thread.remote
            except BackendError as error:
                if not error.is_missing_object:
                    raise
                logger.warning("The legacy service no longer has thread %s, so it gets a new copy", thread.id)
        response = await self._post_thread(body=serialization.render_thread(thread))
        created = RemoteThread(self._run.backend_name, response["id"])
        await self._runtime.run_in_database_pool(
            self._context.edit_thread, thread.id, lambda stored: replace(stored, remote=created)
        )
        return created

    async def _cancel_orphaned_run(self, remote: RemoteThread) -> None:
        """Cancels any active remote run, which locks the thread. One remains if a run expires or loses its worker."""
        while run := await self._client.find_active_run(remote.id):
            if run["status"] != "cancelling":
                await self._client.cancel_run(remote.id, run["id"])
            await self._runtime.sleep(_CANCEL_POLL_SECONDS)

    async def _delete_messages(self, remote: RemoteThread, remote_ids: list[str]) -> None:
        for id in remote_ids:
            await self._client.delete("threads", remote.id, "messages", id)

    async def _post_thread(self, *path: str, body: Json) -> Json:
        """Creates or updates the remote thread, without the tool resources that the service rejects."""
        while True:
            try:
                return await self._post_json("threads", *path, body=body)
            except BackendError as error:
                resources = body.get("tool_resources") or {}
                if not _is_rejection(error) or not (ids := _list_resource_ids(resources)):
                    raise
                body = {
                    **body,
                    "tool_resources": self._remove_resources(resources, _select_named_ids(ids, error) or ids),
                }

    def _remove_resources(self, resources: Json, ids: list[str]) -> Json:
        logger.warning(
            "The legacy service rejects %s, so the remote thread of run %s omits them", ", ".join(ids), self._run.id
        )
        return _remove_resource_ids(resources, ids)

    async def _send_message(self, remote: RemoteThread, message: Message) -> str:
        """Creates a remote copy of as much of `message` as the service accepts, and returns its id."""
        has_repeated = False
        while True:
            body = serialization.render_message(message, self._context.dialect)
            try:
                return str((await self._post_json("threads", remote.id, "messages", body=body))["id"])
            except BackendError as error:
                if not _is_rejection(error) or not (reduced := _reduce_message(message, error)):
                    raise
                if reduced.role == message.role:  # Content is removed only if nothing else explains the rejection.
                    if await self._client.find_active_run(remote.id):
                        raise
                    if not has_repeated:
                        has_repeated = True
                        continue
                    logger.warning(
                        "The legacy service rejects message %s (%s), so its copy is partial", message.id, error.label
                    )
                message = reduced

    async def _post_json(self, *path: str, body: Json) -> Json:
        return await self._client.backend.request_json_once("POST", build_path(*path), body)

    def _commit_plan(self, sent_state: RemoteThread, plan: MergePlan, sync_cursor: str | None) -> list[str]:
        """Applies `plan`, and clears the pending deletions and changes in `sent_state`. Later ones remain pending."""
        with self._context.begin_write() as repository:
            thread = repository.lock_thread(self._run.thread_id)
            assert thread.remote
            changes, sent_deletions = thread.remote.pending_changes, set(sent_state.pending_deletions)
            remote = replace(
                thread.remote,
                last_synced_message_id=sync_cursor,
                pending_deletions=[id for id in thread.remote.pending_deletions if id not in sent_deletions],
                pending_changes={} if changes == sent_state.pending_changes else changes,
            )
            return threads.apply_plan(self._context, repository, replace(thread, remote=remote), plan)


def _is_rejection(error: BackendError) -> bool:
    return error.status in _REJECTION_STATUSES and not isinstance(error, ServiceShutDownError)


def _remove_resource_ids(resources: Json, ids: list[str]) -> Json:
    remaining = dict(resources)
    for tool, key in (("code_interpreter", "file_ids"), ("file_search", "vector_store_ids")):
        if key in resources.get(tool, {}):
            remaining[tool] = {**resources[tool], key: [id for id in resources[tool][key] if id not in ids]}
    return remaining


def _list_resource_ids(resources: Json) -> list[str]:
    return get_code_file_ids(resources) + get_vector_store_ids(resources)


def _select_named_ids(ids: Iterable[str], error: BackendError) -> list[str]:
    return [id for id in ids if re.search(rf"{re.escape(id)}(?![\w-])", error.message)]


def _reduce_message(message: Message, error: BackendError) -> Message | None:
    """Returns the next form to try of a message that the service rejected with `error`, or None if there is none."""
    text = get_plain_text(message)
    if message.role != "user":  # DashScope documents only the role `user`.
        return replace(message, role="user", content=[build_text_part(QUOTATION_PREFIX + text)], attachments=[])
    if sources := list_message_sources(message):
        rejected, note = _select_named_ids(sources, error) or sources, build_text_part(_MISSING_FILE_NOTE)
        parts = [part for part in message.content if get_image_source(part) not in rejected and part != note]
        attachments = [attachment for attachment in message.attachments if attachment["file_id"] not in rejected]
        return replace(message, content=[*parts, note], attachments=attachments)
    if len(text) > _MIN_SHORTENED_LENGTH:
        return replace(message, content=[build_text_part(text[: len(text) // 2]), build_text_part(_SHORTENED_NOTE)])
    return None


def _find_sync_cursor(rows: list[Row], plan: MergePlan) -> str | None:
    """Returns the stored id of the newest matched remote message that precedes every unsent message.

    An unsent message is never the cursor, because a direct write may reach the remote thread before its copy.
    """
    first_unsent_id = plan.unsent[0].id if plan.unsent else None
    synced_ids = {row.id for row in takewhile(lambda row: row.id != first_unsent_id, rows) if row.doc}
    return next((match.stored.id for match in reversed(plan.matches.values()) if match.stored.id in synced_ids), None)
