"""Applies exclusions to a request: `filter_history` before its input items are built, and `filter_body` afterwards.

Both are pure functions, so the history builder and the tools have no knowledge of exclusions.
"""

from dataclasses import replace

from shim.model.content import (
    build_code_resources,
    build_file_search_resources,
    build_text_part,
    get_code_file_ids,
    get_image_source,
    get_vector_store_ids,
)
from shim.model.exclusions import (
    BACKEND_ITEMS,
    CALL,
    ENTRY,
    FOUNDRY_CALLS,
    PARAMETER,
    REPEATED_ROLES,
    UNREADABLE_ITEMS,
    ExclusionSet,
)
from shim.model.objects import Entry, Json, Message, Step, Thread
from shim.translation.history import is_foundry_call
from shim.translation.request import has_breakpoint, merge_repeated_roles, remove_parts
from shim.translation.tool_calls import to_model_arguments, to_model_output
from shim.translation.truncation import TruncatedHistory

_IMAGE_PLACEHOLDER = "[An image that is no longer available]"


def filter_history(history: TruncatedHistory, exclusions: ExclusionSet) -> list[Entry]:
    """Returns the entries of `history` with `exclusions` applied. A required entry is at most rewritten."""
    if all(item.kind in (PARAMETER, REPEATED_ROLES) for item in exclusions.items):
        return history.entries
    earlier_entries = [entry for entry in history.earlier_entries if not exclusions.contains(ENTRY, entry.id)]
    filtered: list[Entry] = []
    for entry in earlier_entries + history.required_entries:
        if isinstance(entry, Message):
            filtered.append(_filter_message(entry, exclusions))
        else:
            filtered += _filter_step(entry, exclusions)
    return filtered


def filter_body(body: Json, exclusions: ExclusionSet) -> Json:
    """Returns `body` without the excluded parameters, and with repeated roles merged if those are excluded."""
    if not exclusions.items:
        return body
    if exclusions.contains(REPEATED_ROLES):
        start = 1 if has_breakpoint(body) else 0  # The cache breakpoint must remain the first item.
        body = {**body, "input": body["input"][:start] + merge_repeated_roles(body["input"][start:])}
    return remove_parts(body, exclusions.list_keys(PARAMETER))


def filter_tool_resources(thread: Thread, exclusions: ExclusionSet) -> Thread:
    """Returns `thread` without the excluded files and vector store in its tool resources."""
    if not exclusions.items:
        return thread
    resources = thread.tool_resources
    file_ids = [id for id in get_code_file_ids(resources) if not exclusions.contains_source(id)]
    vector_store_ids = [id for id in get_vector_store_ids(resources) if not exclusions.contains_source(id)]
    return replace(
        thread,
        tool_resources=resources | build_code_resources(file_ids) | build_file_search_resources(vector_store_ids),
    )


def _filter_message(message: Message, exclusions: ExclusionSet) -> Message:
    if message.role == "assistant":
        is_stripped = message.backend_item and _excludes_backend_items(exclusions, message)
        return replace(message, backend_item=None) if is_stripped else message
    content = [
        build_text_part(_IMAGE_PLACEHOLDER)
        if (source := get_image_source(part)) and exclusions.contains_source(source)
        else part
        for part in message.content
    ]
    attachments = [
        attachment for attachment in message.attachments if not exclusions.contains_source(attachment["file_id"])
    ]
    if content == message.content and attachments == message.attachments:
        return message
    return replace(message, content=content, attachments=attachments)


def _filter_step(step: Step, exclusions: ExclusionSet) -> list[Entry]:
    if step.ends_turn and exclusions.contains(CALL, step.id):
        return _convert_calls_to_messages(step)
    if is_foundry_call(step):  # A project rejects only its reasoning items, so `BACKEND_ITEMS` does not apply.
        return [] if exclusions.contains(FOUNDRY_CALLS) or exclusions.contains(UNREADABLE_ITEMS) else [step]
    if _excludes_backend_items(exclusions, step):
        return [replace(step, calls=[replace(call, backend_item=None) for call in step.calls])]
    return [step]


def _excludes_backend_items(exclusions: ExclusionSet, entry: Entry) -> bool:
    return exclusions.contains(BACKEND_ITEMS, entry.id) or exclusions.contains(UNREADABLE_ITEMS)


def _convert_calls_to_messages(step: Step) -> list[Entry]:
    """Returns the function calls of `step` as an assistant message, and their outputs as a user message."""
    calls = [call for call in step.calls if not call.is_hosted]
    text_by_role = {
        "assistant": "\n".join(f"[Called {call.name} with {to_model_arguments(call)}]" for call in calls),
        "user": "\n".join(f"[{call.name} returned: {to_model_output(call)}]" for call in calls),
    }
    return [
        Message(
            id=step.id, thread_id=step.thread_id, created_at=step.created_at, role=role, content=[build_text_part(text)]
        )
        for role, text in text_by_role.items()
    ]
