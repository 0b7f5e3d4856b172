"""Writes an agent that a rescue has fetched to the store."""

import time
from dataclasses import replace

from shim.legacy import serialization
from shim.model.errors import InvalidRequestError, StoreError
from shim.model.objects import Assistant, Json
from shim.store import outages
from shim.store.documents import dump_document, load_document
from shim.store.repository import Repository
from shim.transfer.rescue import references
from shim.transfer.rescue.context import RescueContext
from shim.transfer.rescue.queue import Origin
from shim.transfer.rescue.verification import RescueItem
from shim.transfer.staging import StagedAssistant


def save_agent(context: RescueContext, repository: Repository, remote_agent: Json) -> RescueItem:
    """Inserts or updates the agent. If it is malformed, raises one of `PARSE_ERRORS` before any write."""
    id, source, writer = remote_agent["id"], context.source, context.writer
    if serialization.is_proxy_assistant(remote_agent):
        return RescueItem("agent", id, outcome="copy")
    fetched = replace(_parse_agent(context, remote_agent), backup_of=source.backend_name, source_digest=source.digest)
    writer.lock_id(repository, id)
    stored = repository.find(Assistant, id)
    is_deleted = stored is None and repository.contains_id(Assistant, id)
    if stored is None or stored.is_placeholder:
        writer.add_assistant(repository, id, StagedAssistant(fetched, source.owner))
    else:
        selected = _select_version(context, repository, stored, fetched)
        if (updated := replace(selected, fetched_at=None, backup_of=source.backend_name)) != stored:
            writer.apply_write(repository.update, updated)
    if not is_deleted:
        references.enqueue_references(context, [fetched], Origin.REFERENCE)
    return RescueItem("agent", id)


def has_local_changes(repository: Repository, stored: Assistant) -> bool:
    """Returns whether the agent has been modified in the store since it was fetched."""
    is_modified = serialization.compute_assistant_digest(stored) != stored.fetched_digest
    return is_modified or bool(outages.find_ids_with_entries(repository, [stored.id]))


def _parse_agent(context: RescueContext, remote_agent: Json) -> Assistant:
    id, now = remote_agent["id"], time.time()
    agent = serialization.parse_remote_assistant(remote_agent, id, now, keep_unparsed=True)
    try:
        load_document(Assistant, dump_document(agent))
    except StoreError as error:  # A document that cannot be read back would break every list of agents.
        raise ValueError(str(error)) from None
    try:
        serialization.parse_remote_assistant(remote_agent, id, now)
    except InvalidRequestError as error:
        context.result.validation_errors[id] = str(error)
    return agent


def _select_version(context: RescueContext, repository: Repository, stored: Assistant, fetched: Assistant) -> Assistant:
    report = context.report
    if fetched.fetched_digest in (serialization.compute_assistant_digest(stored), stored.fetched_digest):
        report.existing_count += 1  # The remote agent is unchanged.
        return replace(stored, fetched_digest=fetched.fetched_digest, source_digest=fetched.source_digest)
    if (stored.fetched_at or stored.checked_at) > context.started_at:  # A rollout may have seen a later version.
        report.existing_count += 1
        return stored
    if has_local_changes(repository, stored):
        report.add_note("Agents with a different stored version, which is retained", fetched.id)
        return stored
    report.add_note("Agents that have been updated from the service", fetched.id)
    return replace(fetched.inherit_stored_fields(stored), source_digest=fetched.source_digest)
