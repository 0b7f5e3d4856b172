"""Reads and edits assistants, whether stored or declared in the settings.

A declared assistant is the process's declaration, overlaid with the changes made through the API. Several apps, or two
versions of one, may declare the same id over one store, so no declaration is ever read from the store. The id's row is
a placeholder, which gives the assistant its position in lists and stores its `changes`:

    {field: {digest of the declared value that was changed: the new value}}

A change therefore applies only while, and wherever, that field has the same declared value. Each tool's resources count
as a separate field.
"""

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import replace

from shim.backends.client import BackendClient
from shim.engine.context import CallContext
from shim.model.content import get_vector_store_ids
from shim.model.credential import compute_digest
from shim.model.inputs import NewAssistant
from shim.model.objects import Assistant, Json
from shim.store.repository import Repository, build_not_found_error
from shim.store.vector_stores import filter_deleted_resources

_FIELDS = (
    "model", "name", "description", "instructions", "tools", "metadata",
    "temperature", "top_p", "top_k", "max_tokens", "reasoning_effort", "response_format",
)  # fmt: skip
_RESOURCES_PREFIX = "tool_resources."


def add_placeholders(context: CallContext) -> None:
    """Inserts a placeholder row for each declared id, once per tenant and per load of the settings."""
    declarations = context.declarations
    if not declarations.assistants or context.tenant in declarations.tenants_with_placeholders:
        return
    with context.begin_write() as repository:
        for id, declaration in sorted(declarations.assistants.items()):  # Every process locks in one order.
            repository.lock_id(id)
            row = repository.find(Assistant, id)
            if row is None or _is_version_1_row(row, declaration):
                _put_changes(repository, id, declaration, row, _get_stored_changes(row, declaration))
    declarations.tenants_with_placeholders.add(context.tenant)


def resolve_declaration(id: str, declaration: NewAssistant, row: Assistant | None) -> Assistant:
    """Returns the assistant built from `declaration`, with the changes in `row` applied."""
    declared = declaration.build_assistant(id, row.created_at if row else time.time())
    values = _flatten_fields(declared)
    for name, values_by_digest in _get_stored_changes(row, declaration).items():
        if (key := _hash_value(values.get(name))) in values_by_digest:
            values[name] = values_by_digest[key]
    resources = {
        name.removeprefix(_RESOURCES_PREFIX): value
        for name, value in values.items()
        if name.startswith(_RESOURCES_PREFIX)
    }
    fields = {name: values[name] for name in _FIELDS}
    if row:
        fields |= {"remote_assistant_ids": row.remote_assistant_ids, "vector_store_backends": row.vector_store_backends}
    return replace(declared, tool_resources=resources, **fields)


def save_changes(repository: Repository, declaration: NewAssistant, row: Assistant | None, updated: Assistant) -> None:
    """Stores the differences between `updated` and `declaration`. Retains changes to other declarations of the id."""
    changes = _compute_changes(updated, declaration, _get_stored_changes(row, declaration))
    _put_changes(
        repository,
        updated.id,
        declaration,
        row and replace(row, vector_store_backends=updated.vector_store_backends),
        changes,
    )


def _compute_changes(
    updated: Assistant, declaration: NewAssistant, previous_changes: dict[str, Json]
) -> dict[str, Json]:
    declared, values = _flatten_fields(declaration.build_assistant(updated.id, 0)), _flatten_fields(updated)
    changes = {}
    for name in values | previous_changes:
        key = _hash_value(declared.get(name))
        changes[name] = {other: value for other, value in previous_changes.get(name, {}).items() if other != key}
        if values.get(name) != declared.get(name):
            changes[name][key] = values.get(name)
    return {name: values_by_digest for name, values_by_digest in changes.items() if values_by_digest}


def _get_stored_changes(row: Assistant | None, declaration: NewAssistant) -> dict[str, Json]:
    if row and _is_version_1_row(row, declaration):
        return _compute_changes(row, declaration, {})
    return (row.changes if row else None) or {}


def _is_version_1_row(row: Assistant, declaration: NewAssistant) -> bool:
    """Returns whether `row` is from store version 1, which stored this `declaration` with its changes applied."""
    return row.changes is None and row.declaration == _hash_declaration(declaration)


def _put_changes(
    repository: Repository, id: str, declaration: NewAssistant, row: Assistant | None, changes: dict[str, Json]
) -> None:
    if row:
        repository.update(replace(row, changes=changes))
    else:
        digest = _hash_declaration(declaration)
        repository.put(
            replace(declaration.build_assistant(id, time.time()), declaration=digest, changes=changes), owner=None
        )


def _flatten_fields(assistant: Assistant) -> Json:
    resources = {_RESOURCES_PREFIX + tool: value for tool, value in assistant.tool_resources.items()}
    return {name: getattr(assistant, name) for name in _FIELDS} | resources


def _hash_declaration(declaration: NewAssistant) -> str:
    return _hash_value(declaration.details.to_dict())


def _hash_value(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def find_assistant(context: CallContext, repository: Repository, id: str) -> Assistant | None:
    assistant = resolve_assistant(context, id, repository.find(Assistant, id))
    return assistant and filter_deleted_resources(repository, assistant)


def resolve_assistant(context: CallContext, id: str, row: Assistant | None) -> Assistant | None:
    """Returns the assistant that this process serves as `id`, given its stored `row`, or None."""
    if (context.tenant, id) in context.declarations.deleted:
        return None
    if declaration := context.declarations.assistants.get(id):
        return resolve_declaration(id, declaration, row)
    return None if row is None or row.is_placeholder else row


def require_assistant(context: CallContext, repository: Repository, id: str) -> Assistant:
    """Returns the assistant `id`. Raises NotFoundError, with advice on declaring an id from a legacy service."""
    if assistant := find_assistant(context, repository, id):
        return assistant
    raise build_not_found_error("assistant", id)


def edit_assistant(
    context: CallContext, id: str, transform: Callable[[Assistant], Assistant], *, by_app: bool = True
) -> Assistant:
    """Replaces the assistant with `transform(assistant)`, in one transaction."""
    with context.begin_write() as repository:
        repository.lock_id(id)
        previous = require_assistant(context, repository, id)
        assistant = record_vector_store_backends(context, transform(previous), previous, by_app=by_app)
        if declaration := context.declarations.assistants.get(id):
            save_changes(repository, declaration, repository.find(Assistant, id), assistant)
        else:
            repository.update(assistant)
    return assistant


def record_vector_store_backends(
    context: CallContext, assistant: Assistant, previous: Assistant | None, *, by_app: bool = True
) -> Assistant:
    """Returns `assistant` with the caller's backend digest recorded for each vector store that `previous` lacks.

    If `by_app` is false, none is recorded, since an operator's key may belong to another account than the app's.
    """
    ids, previous_ids = (
        get_vector_store_ids(assistant.tool_resources),
        get_vector_store_ids(previous.tool_resources) if previous else [],
    )
    backend_digests = {
        id: backend_digest
        for id, backend_digest in assistant.vector_store_backends.items()
        if id in ids and id in previous_ids
    }
    if by_app:
        backend_digests |= {
            id: compute_backend_digest(context.create_backend_client()) for id in ids if id not in previous_ids
        }
    return replace(assistant, vector_store_backends=backend_digests)


def compute_backend_digest(backend: BackendClient) -> str:
    return compute_digest("place", f"{backend.endpoint.name} {backend.endpoint.key}")
