"""Operations on assistants."""

import time
from collections.abc import Callable
from dataclasses import replace

from shim.engine import access, declared
from shim.engine.context import CallContext
from shim.engine.files import vector_stores
from shim.engine.files.providers import create_inline_vector_stores
from shim.model.content import build_code_resources, get_code_file_ids
from shim.model.errors import InvalidRequestError
from shim.model.inputs import AssistantChanges, NewAssistant, Page, Paging
from shim.model.objects import Assistant
from shim.store.accounts import list_assistant_page
from shim.store.vector_stores import filter_deleted_resources


def create_assistant(context: CallContext, request: NewAssistant) -> Assistant:
    assistant = request.build_assistant(context.generate_id("assistant"), time.time())
    vector_stores.require_reference_access(context, assistant.tool_resources)
    owner = access.get_owner_for_new_object(context)
    with (
        create_inline_vector_stores(context, assistant.tool_resources, for_thread=False) as inlined,
        context.begin_write() as repository,
    ):
        assistant = declared.record_vector_store_backends(
            context, replace(assistant, tool_resources=inlined.resources), None
        )
        repository.add(assistant, owner=owner)
    access.cache_ownership(context, Assistant, assistant.id)
    return assistant


def require_assistant_access(context: CallContext, id: str) -> None:
    """Raises unless the caller may access the assistant. Every key of the app may access a declared one."""
    if id in context.declarations.assistants:
        return
    try:
        access.require_access(context, Assistant, id)
    except InvalidRequestError as error:
        # A cached copy is owned by whichever key fetched it, which must not lock out the account's other keys.
        if error.code != "unknown_account" or not context.legacy_service.is_assistant_retrievable(context, id):
            raise
        access.cache_ownership(context, Assistant, id)


def get_assistant(context: CallContext, id: str) -> Assistant:
    with context.begin_read() as repository:
        return declared.require_assistant(context, repository, id)


def list_assistants(context: CallContext, paging: Paging) -> Page[Assistant]:
    owners, declarations = access.get_listable_owners(context, Assistant), context.declarations
    deleted_ids = [id for id in declarations.assistants if (context.tenant, id) in declarations.deleted]
    with context.begin_read() as repository:
        rows = list_assistant_page(repository, paging, owners, list(declarations.assistants), deleted_ids)
        assistants = [declared.resolve_assistant(context, row.id, row) or row for row in rows.items]
        return Page([filter_deleted_resources(repository, assistant) for assistant in assistants], rows.has_more)


def update_assistant(context: CallContext, id: str, changes: AssistantChanges, *, by_app: bool = True) -> Assistant:
    vector_stores.require_reference_access(context, changes.options.tool_resources)
    return declared.edit_assistant(context, id, changes.apply_to, by_app=by_app)


def edit_code_file_ids(context: CallContext, id: str, edit: Callable[[list[str]], list[str]]) -> Assistant:
    """Replaces the code interpreter's file ids with `edit(ids)`, in one transaction."""

    def apply_edit(assistant: Assistant) -> Assistant:
        resources = assistant.tool_resources
        return replace(assistant, tool_resources=resources | build_code_resources(edit(get_code_file_ids(resources))))

    return declared.edit_assistant(context, id, apply_edit)


def delete_assistant(context: CallContext, id: str) -> None:
    """Deletes an assistant. A declared one loses its changes, and reappears when the settings are next loaded."""
    if declaration := context.declarations.assistants.get(id):
        declared.edit_assistant(context, id, lambda current: declaration.build_assistant(id, current.created_at))
        context.declarations.deleted.add((context.tenant, id))
        return
    with context.begin_write() as repository:
        repository.lock_id(id)
        repository.delete(declared.require_assistant(context, repository, id))
