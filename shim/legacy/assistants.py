"""Where an assistant is defined, and the proxy assistants with which a local one runs on the legacy service."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto

from shim.backends.client import BackendClient
from shim.engine import declared
from shim.engine.context import CallContext
from shim.legacy import serialization
from shim.model.errors import BackendError
from shim.model.objects import Assistant, Run, apply_model_override
from shim.store import outages


class AssistantOrigin(Enum):
    """The source of an assistant's definition."""

    LOCAL = auto()
    """The store. The assistant was created there or imported, or it is a backup that has been modified there."""
    DECLARED = auto()
    """This process's settings."""
    PLACEHOLDER = auto()
    """The settings of any process that declares the id. The stored row contains only the changes made by API."""
    CACHED = auto()
    """The legacy service. The stored row is a cache entry, which a 404 from the service deletes."""
    BACKUP = auto()
    """The legacy service. The stored row is an unmodified rescued copy, which a 404 does not delete."""

    @property
    def is_remote(self) -> bool:
        return self in (AssistantOrigin.CACHED, AssistantOrigin.BACKUP)


def get_origin(context: CallContext, assistant: Assistant) -> AssistantOrigin:
    """Classifies a stored row, or an assistant as `find_assistant` returns it."""
    if assistant.is_placeholder:
        return AssistantOrigin.PLACEHOLDER
    if assistant.fetched_at is not None:
        return AssistantOrigin.CACHED
    rollout = context.settings.rollout
    is_rescued = rollout is not None and assistant.backup_of == rollout.old
    if is_rescued and serialization.compute_assistant_digest(assistant) == assistant.fetched_digest:
        return AssistantOrigin.BACKUP
    return AssistantOrigin.DECLARED if assistant.id in context.declarations.assistants else AssistantOrigin.LOCAL


def is_local(context: CallContext, assistant: Assistant | None) -> bool:
    """Returns whether `assistant` exists and is defined by the store or the settings."""
    return assistant is not None and not get_origin(context, assistant).is_remote


def find_assistant(context: CallContext, id: str) -> Assistant | None:
    with context.begin_read() as repository:
        return declared.find_assistant(context, repository, id)


def update_assistant(context: CallContext, id: str, update: Callable[[Assistant], Assistant]) -> None:
    """Replaces the stored row, if there is one, with `update(row)` under the row's lock."""
    with context.begin_write() as repository:
        repository.lock_id(id)
        if stored := repository.find(Assistant, id):
            repository.update(update(stored))


def has_unsent_changes(context: CallContext, id: str) -> bool:
    """Returns whether the outbox contains an update or a deletion of the assistant."""
    with context.begin_read() as repository:
        return bool(outages.find_ids_with_entries(repository, [id]))


async def resolve_remote_assistant(context: CallContext, backend: BackendClient, run: Run) -> Assistant:
    """Returns the remote assistant for `run`, with the settings that it is known to have on the legacy service.

    That is the run's assistant if the service has its current version, and otherwise a proxy assistant.
    """
    run = apply_model_override(run)
    stored = await backend.runtime.run_in_database_pool(find_assistant, context, run.assistant_id)
    run = replace(
        run, tool_resources=serialization.select_inherited_resources(run, run.tool_resources, context.dialect)
    )
    if (
        stored
        and get_origin(context, stored).is_remote
        and serialization.select_inherited_resources(run, stored.tool_resources, context.dialect) == run.tool_resources
        and not await backend.runtime.run_in_database_pool(has_unsent_changes, context, stored.id)
    ):
        return stored
    key = hashlib.sha256(json.dumps([backend.endpoint.name, run.tool_resources]).encode()).hexdigest()[:16]
    proxy_id = stored.remote_assistant_ids.get(key) if stored else None
    if proxy_id is None:
        proxy_id = str(
            (
                await backend.request_json_once(
                    "POST", "/assistants", serialization.build_proxy_assistant(run, context.dialect)
                )
            )["id"]
        )
        new_entry = {key: proxy_id}
        await backend.runtime.run_in_database_pool(
            update_assistant,
            context,
            run.assistant_id,
            lambda row: replace(row, remote_assistant_ids=row.remote_assistant_ids | new_entry),
        )
    return Assistant(id=proxy_id, created_at=0, model="")


def remove_missing_proxy_id(context: CallContext, run: Run, error: BackendError) -> bool:
    """Removes the id of the proxy assistant that a 404 names. Returns False if `error` has another cause."""
    stored = find_assistant(context, run.assistant_id) if error.status == 404 else None
    missing_ids = {id for id in stored.remote_assistant_ids.values() if id in error.message} if stored else set()

    def remove_missing_ids(row: Assistant) -> Assistant:
        return replace(
            row, remote_assistant_ids={key: id for key, id in row.remote_assistant_ids.items() if id not in missing_ids}
        )

    if missing_ids:
        update_assistant(context, run.assistant_id, remove_missing_ids)
    return bool(missing_ids)
