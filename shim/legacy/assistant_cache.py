"""The store's cache of a legacy service's assistants and of their list.

Runs on a Responses backend read their assistant from it, and calls on assistants fall back to it during an outage.
A backup is refreshed like a cache entry, but only the app's request deletes it.
"""

import itertools
import logging
import time
from contextlib import nullcontext, suppress
from dataclasses import replace

from shim.engine import access
from shim.engine.context import CallContext
from shim.legacy import assistants, circuit_breaker, serialization
from shim.legacy.assistants import AssistantOrigin, get_origin
from shim.legacy.client import LegacyClient
from shim.model.errors import BackendError, StoreError
from shim.model.objects import Assistant, Json
from shim.store import outages
from shim.store.outages import CachedList
from shim.store.repository import Repository

logger = logging.getLogger("shim")

_TTL_SECONDS = 60
_MAX_LIST_LENGTH = 1000
_OVERSIZED_LIST_TTL_SECONDS = 24 * 3600
"""How long a list that exceeds `_MAX_LIST_LENGTH` is not fetched again."""


def refresh_stale_assistant(context: CallContext, backend_name: str, id: str) -> None:
    """Fetches the assistant if it is not stored, or if it is remote and `_TTL_SECONDS` have passed."""
    stored = assistants.find_assistant(context, id)
    if stored and (assistants.is_local(context, stored) or time.time() - _get_validation_time(stored) < _TTL_SECONDS):
        return
    if not assistants.has_unsent_changes(context, id):
        refresh_assistant(context, backend_name, id, is_cached=stored is not None)


def refresh_assistant(context: CallContext, backend_name: str, id: str, *, is_cached: bool) -> None:
    """Fetches and caches the assistant. If `is_cached`, a failure extends the entry's lifetime and raises nothing."""
    client = LegacyClient(context.create_backend_client(backend_name))
    try:
        with (
            circuit_breaker.connect_with_short_timeout(context, backend_name) if is_cached else nullcontext(client)
        ) as client:
            cache_assistant(context, id, client.wait_for(client.get("assistants", id)))
    except BackendError as error:
        if not is_cached:
            if error.status != 404:
                raise
            return
        if error.status == 404 and client.wait_for(client.probe_assistant_list()) == 200:
            evict_assistant(context, id, include_backup=False)
        # Otherwise every run would wait for the failing service.
        assistants.update_assistant(context, id, lambda row: _set_validation_time(context, row, time.time()))
    else:
        warm_list_cache(context, backend_name)


def cache_assistant(context: CallContext, id: str, remote_assistant: Json) -> None:
    owner = access.get_owner_for_new_object(context)
    with context.begin_write() as repository:
        repository.lock_id(id)
        _write_entry(context, repository, id, remote_assistant, time.time(), owner)


def evict_assistant(context: CallContext, id: str, *, include_backup: bool) -> None:
    with context.begin_write() as repository:
        repository.lock_id(id)
        _delete_entry(context, repository, id, include_backup=include_backup)


def convert_to_local(repository: Repository, id: str) -> None:
    """Converts a cache entry to a local assistant, which no refresh overwrites."""
    if stored := repository.find(Assistant, id):
        repository.update(replace(stored, fetched_at=None))


def warm_list_cache(context: CallContext, backend_name: str) -> None:
    """Caches the list if it has never been cached, in case an outage precedes the app's first list request."""
    if not _find_cached_list(context, context.create_backend_client(backend_name).endpoint.name):
        with suppress(BackendError), circuit_breaker.connect_with_short_timeout(context, backend_name) as client:
            refresh_stale_list(context, client)


def refresh_stale_list(context: CallContext, client: LegacyClient) -> None:
    """Caches all remote assistants and the list of their ids, unless the cached list is within its lifetime."""
    fetched_at, previous = time.time(), _find_cached_list(context, client.address)
    if previous:
        ttl_seconds = _OVERSIZED_LIST_TTL_SECONDS if previous.ids is None else _TTL_SECONDS
        if fetched_at - previous.fetched_at < ttl_seconds:
            return
    remote_assistants = list(itertools.islice(client.iterate_collection("assistants", "asc"), _MAX_LIST_LENGTH + 1))
    try:
        if len(remote_assistants) > _MAX_LIST_LENGTH:
            with context.begin_write() as repository:
                outages.put_cached_list(
                    repository, client.address, _get_list_owner(context), CachedList(fetched_at, None)
                )
        else:
            previous_ids = previous.ids if previous and previous.ids else []
            _write_list(context, client.address, remote_assistants, previous_ids, fetched_at)
    except (StoreError, ValueError) as error:  # The app's call does not depend on the cache.
        logger.warning("The legacy service's assistant list could not be cached: %s", type(error).__name__)


def _find_cached_list(context: CallContext, address: str) -> CachedList | None:
    with context.begin_read() as repository:
        return outages.find_cached_list(repository, address, [_get_list_owner(context)])


def _get_list_owner(context: CallContext) -> str:
    return context.credential.fingerprint if context.credential else ""


def _write_list(
    context: CallContext, address: str, remote_assistants: list[Json], previous_ids: list[str], fetched_at: float
) -> None:
    assistants_by_id = {item["id"]: item for item in remote_assistants if not serialization.is_proxy_assistant(item)}
    removed_ids = set(previous_ids) - assistants_by_id.keys()
    owner = access.get_owner_for_new_object(context)
    with context.begin_write() as repository:
        for id in sorted(assistants_by_id.keys() | removed_ids):  # A fixed lock order prevents deadlocks.
            repository.lock_id(id)
        for id, remote_assistant in assistants_by_id.items():
            # The app may have deleted it while the list request was in flight.
            is_deleted = repository.contains_id(Assistant, id) and not repository.find(Assistant, id)
            if not is_deleted and id not in context.declarations.assistants:
                _write_entry(context, repository, id, remote_assistant, fetched_at, owner)
        for id in removed_ids:
            _delete_entry(context, repository, id, include_backup=False)
        outages.put_cached_list(repository, address, owner or "", CachedList(fetched_at, list(assistants_by_id)))


def _write_entry(
    context: CallContext, repository: Repository, id: str, remote_assistant: Json, fetched_at: float, owner: str | None
) -> None:
    """Stores `remote_assistant`, unless the stored row is local, is newer or has changes in the outbox."""
    parsed = serialization.parse_remote_assistant(remote_assistant, id, fetched_at, keep_unparsed=True)
    if outages.find_ids_with_entries(repository, [id]):
        return
    stored = repository.find(Assistant, id)
    if stored is None or (origin := get_origin(context, stored)) is AssistantOrigin.PLACEHOLDER:
        repository.put(replace(parsed, fetched_at=fetched_at).inherit_stored_fields(stored), owner=owner)
    elif origin.is_remote and _get_validation_time(stored) <= fetched_at:
        if origin is AssistantOrigin.BACKUP:
            entry = replace(
                parsed, backup_of=stored.backup_of, source_digest=stored.source_digest, checked_at=fetched_at
            )
        else:
            entry = replace(parsed, fetched_at=fetched_at)
        repository.update(entry.inherit_stored_fields(stored))


def _delete_entry(context: CallContext, repository: Repository, id: str, *, include_backup: bool) -> None:
    if stored := repository.find(Assistant, id):
        origin = get_origin(context, stored)
        if origin is AssistantOrigin.CACHED or (include_backup and origin is AssistantOrigin.BACKUP):
            repository.delete(stored)


def _get_validation_time(assistant: Assistant) -> float:
    """Returns the time of the last request to the legacy service for a cache entry or a backup."""
    return assistant.fetched_at or assistant.checked_at


def _set_validation_time(context: CallContext, assistant: Assistant, timestamp: float) -> Assistant:
    match get_origin(context, assistant):
        case AssistantOrigin.CACHED:
            return replace(assistant, fetched_at=timestamp)
        case AssistantOrigin.BACKUP:
            return replace(assistant, checked_at=timestamp)
    return assistant
