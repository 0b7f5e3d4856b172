"""Exclusions: the input that a request omits or rewrites because the backend rejects it.

`translation.filters` applies them. This module also names the header that marks a probe request.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from shim.model.credential import compute_digest
from shim.model.objects import Json, SearchProgress, StoredExclusions, Thread

ExclusionRecord = TypeVar("ExclusionRecord", StoredExclusions, SearchProgress)

OptionalPart = Literal[
    "prompt_cache_key", "prompt_cache_breakpoint",
    "metadata", "truncation", "temperature", "top_p", "top_k", "enable_thinking",
    "reasoning.encrypted_content", "code_interpreter_call.outputs", "file_search_call.results",
    "web_search_call.action.sources",
]  # fmt: skip
"""The parameters, and values of `include`, that a request may omit."""

WILDCARD_KEY = "*"
"""The key that matches everything of its kind, including future entries."""

PARAMETER = "parameter"
"""An optional part of the request, by its key in `translation.request.list_optional_parts`."""
REPEATED_ROLES = "repeated roles"
"""The boundary between consecutive messages of one role, which some chat templates reject."""
BACKEND_ITEMS = "backend items"
"""Backend-specific items, such as encrypted reasoning, by the id of their entry."""
UNREADABLE_ITEMS = "unreadable items"
"""All existing backend-specific items, which the backend reports that it cannot decrypt."""
FOUNDRY_CALLS = "foundry calls"
"""All the earlier calls of Foundry's hosted tools."""
CALL = "call"
"""The form of a step's function calls, by the step's id. The calls and their outputs are sent as plain messages."""
SOURCE = "source"
"""An earlier image or file, or the thread's vector store."""
ENTRY = "entry"
"""An earlier message or step, by its id."""


class Exclusion(NamedTuple):
    """One excluded part of a request."""

    kind: str
    key: str = WILDCARD_KEY


def build_source_exclusion(source: str) -> Exclusion:
    """Returns the exclusion of a file id or URL. A URL may be very long or secret, so the key is a digest."""
    return Exclusion(SOURCE, compute_digest("source", source))


@dataclass(frozen=True)
class ExclusionSet:
    """A set of exclusions, and a token budget for the remaining input."""

    items: frozenset[Exclusion] = frozenset()
    token_budget: float = math.inf
    """The request's maximum estimated tokens."""

    def __bool__(self) -> bool:
        return bool(self.items) or self.token_budget < math.inf

    def union(self, items: Iterable[Exclusion] = (), token_budget: float = math.inf) -> "ExclusionSet":
        return ExclusionSet(self.items.union(items), min(self.token_budget, token_budget))

    def difference(self, items: Iterable[Exclusion]) -> "ExclusionSet":
        return ExclusionSet(self.items.difference(items), self.token_budget)

    def contains(self, kind: str, key: str = WILDCARD_KEY) -> bool:
        return (kind, key) in self.items or (kind, WILDCARD_KEY) in self.items

    def contains_source(self, source: str) -> bool:
        return bool(self.items) and build_source_exclusion(source) in self.items

    def list_keys(self, kind: str) -> list[str]:
        return sorted(item.key for item in self.items if item.kind == kind)

    def serialize(self) -> tuple[Json, int | None]:
        """Returns the `keys` and `token_budget` of a stored record."""
        keys = {kind: self.list_keys(kind) for kind in {item.kind for item in self.items}}
        return keys, math.ceil(self.token_budget) if self.token_budget < math.inf else None


def generalize_exclusions(exclusions: ExclusionSet, earlier: ExclusionSet) -> ExclusionSet:
    """Returns `exclusions`, extended to every call or backend item if it adds one of a kind that `earlier` has too.

    A second rejection of one of these kinds shows that the backend accepts none. Neither loses any message text.
    """
    added = exclusions.difference(earlier.items)
    return exclusions.union(
        Exclusion(kind) for kind in (CALL, BACKEND_ITEMS) if added.list_keys(kind) and earlier.list_keys(kind)
    )


def get_stored_exclusions(thread: Thread, backend_model_key: str) -> ExclusionSet:
    """Returns the thread's exclusions for `backend_model_key`, including expired ones."""
    return _deserialize_record(find_record(thread.exclusions, backend_model_key))


def get_unexpired_exclusions(thread: Thread, backend_model_key: str, now: float) -> ExclusionSet:
    record = find_record(thread.exclusions, backend_model_key)
    return _deserialize_record(record) if record and now < record.expires_at else ExclusionSet()


def get_earlier_findings(thread: Thread, backend_model_key: str) -> ExclusionSet:
    """Returns a bisection's initial findings: an unfinished one's progress, or else the last confirmed exclusions."""
    if progress := find_record(thread.search_progress, backend_model_key):
        return _deserialize_record(progress)
    record = find_record(thread.exclusions, backend_model_key)
    return _deserialize_record(record if record and record.is_confirmed else None)


def find_record(records: list[ExclusionRecord], backend_model_key: str) -> ExclusionRecord | None:
    return next((record for record in records if record.backend_model_key == backend_model_key), None)


def _deserialize_record(record: StoredExclusions | SearchProgress | None) -> ExclusionSet:
    if record is None:
        return ExclusionSet()
    items = (Exclusion(kind, key) for kind, keys in record.keys.items() for key in keys)
    return ExclusionSet(frozenset(items), record.token_budget or math.inf)


PROBE_HEADER = "x-shim-probe"
"""The header of a request whose failure shim tolerates: detection, a probe, or a container created in advance."""
