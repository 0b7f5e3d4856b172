"""Saves the exclusions with which a rejected request was accepted, each at the scope where it applies.

- An optional parameter, or one value of it, applies to the model. The process retains it for all threads.
- Items that the backend cannot decrypt are excluded from the thread permanently.
- Any other exclusion applies to one thread on one model, and expires after `EXCLUSION_TTL_SECONDS`, because a URL or a
  limit may have been fixed. If the full request is then rejected again, bisection starts from the expired exclusions.
- The findings of an unfinished bisection are stored with the thread until a request is accepted.
"""

import logging
import math
import time
from dataclasses import replace

from shim.engine.runner.request import TurnRequest
from shim.engine.tools.base import RunContext
from shim.model.exclusions import (
    BACKEND_ITEMS,
    CALL,
    ENTRY,
    FOUNDRY_CALLS,
    PARAMETER,
    REPEATED_ROLES,
    SOURCE,
    UNREADABLE_ITEMS,
    Exclusion,
    ExclusionRecord,
    ExclusionSet,
    find_record,
    generalize_exclusions,
    get_stored_exclusions,
    get_unexpired_exclusions,
)
from shim.model.objects import SearchProgress, StoredExclusions, Thread

logger = logging.getLogger("shim")

EXCLUSION_TTL_SECONDS = 3600

_MAX_OTHER_MODELS = 4
_DESCRIPTIONS = {
    REPEATED_ROLES: "with consecutive messages of one role merged",
    UNREADABLE_ITEMS: "without its earlier reasoning, which the backend cannot decrypt",
    BACKEND_ITEMS: "without the reasoning or hosted call of {count} message(s) or step(s)",
    FOUNDRY_CALLS: "without its earlier calls of Foundry's tools",
    CALL: "with {count} tool step(s) converted to text",
    SOURCE: "without {count} earlier image(s), file(s) or vector store(s)",
    ENTRY: "without {count} earlier message(s) or tool step(s), such as {last}",
}


def has_bisection_progress(request: TurnRequest) -> bool:
    return find_record(request.thread.search_progress, request.backend_model_key) is not None


def has_obsolete_records(request: TurnRequest) -> bool:
    """Returns whether the thread has expired exclusions or bisection progress, which an acceptance makes obsolete."""
    return _has_expired_exclusions(request.thread, request.backend_model_key) or has_bisection_progress(request)


async def save_exclusions(context: RunContext, request: TurnRequest, exclusions: ExclusionSet, cause: str) -> None:
    """Saves and logs `exclusions`, and deletes the thread's obsolete records. `cause` names the rejections."""
    parameters = {item for item in exclusions.items if item.kind == PARAMETER}
    if names := " and ".join(sorted(item.key for item in parameters.difference(request.model_constraints.exclusions))):
        logger.warning("Model %s rejects %s (%s); later requests exclude it", request.run.model, names, cause)
    request.model_constraints.add_exclusions(parameters)
    if thread_exclusions := exclusions.difference(parameters):
        description = _format_exclusions(thread_exclusions)
        logger.warning("The backend rejected thread %s (%s). It is sent %s", request.thread.id, cause, description)
    await context.edit_thread(lambda thread: _add_exclusions(thread, request.backend_model_key, thread_exclusions))


async def save_bisection_progress(context: RunContext, backend_model_key: str, findings: ExclusionSet) -> None:
    """Stores `findings` with the thread, so that a later run in any process can resume the bisection."""
    progress = SearchProgress(backend_model_key, *findings.serialize())

    def set_progress(thread: Thread) -> Thread:
        return replace(
            thread,
            search_progress=[*_select_records_of_other_models(thread.search_progress, backend_model_key), progress],
        )

    await context.edit_thread(set_progress)


def _has_expired_exclusions(thread: Thread, backend_model_key: str) -> bool:
    return bool(get_stored_exclusions(thread, backend_model_key)) and not get_unexpired_exclusions(
        thread, backend_model_key, time.time()
    )


def _add_exclusions(thread: Thread, backend_model_key: str, exclusions: ExclusionSet) -> Thread:
    now = time.time()
    unexpired = get_unexpired_exclusions(thread, backend_model_key, now)
    thread = replace(thread, search_progress=_select_records_of_other_models(thread.search_progress, backend_model_key))
    if exclusions.contains(UNREADABLE_ITEMS):
        thread, exclusions = (
            replace(thread, backend_items_since=now),
            exclusions.difference([Exclusion(UNREADABLE_ITEMS)]),
        )
    other_records = _select_records_of_other_models(thread.exclusions, backend_model_key)
    if not exclusions:
        return (
            replace(thread, exclusions=other_records) if _has_expired_exclusions(thread, backend_model_key) else thread
        )
    is_confirmed = not unexpired or any(
        record.is_confirmed for record in thread.exclusions if record.backend_model_key == backend_model_key
    )
    keys, token_budget = generalize_exclusions(
        unexpired.union(exclusions.items, exclusions.token_budget), unexpired
    ).serialize()
    record = StoredExclusions(backend_model_key, now + EXCLUSION_TTL_SECONDS, keys, token_budget, is_confirmed)
    return replace(thread, exclusions=[*other_records, record])


def _select_records_of_other_models(records: list[ExclusionRecord], backend_model_key: str) -> list[ExclusionRecord]:
    return [record for record in records if record.backend_model_key != backend_model_key][-_MAX_OTHER_MODELS:]


def _format_exclusions(exclusions: ExclusionSet) -> str:
    phrases = [
        template.format(count=len(keys), last=keys[-1])
        for kind, template in _DESCRIPTIONS.items()
        if (keys := exclusions.list_keys(kind))
    ]
    if exclusions.token_budget < math.inf:
        phrases.append(f"with a budget of about {exclusions.token_budget:,.0f} tokens")
    return " and ".join(phrases)
