"""The check that the store contains each remote object that a rescue has processed."""

from typing import Literal, NamedTuple, get_args

from shim.model.files import VectorStore
from shim.model.objects import Assistant, File, Message, Run, Step, Thread
from shim.store import bulk
from shim.store.repository import Repository

Kind = Literal["agent", "thread", "message", "run", "step", "file", "vector store"]
KINDS: tuple[Kind, ...] = get_args(Kind)

Status = Literal["stored", "deleted", "copy", "missing"]
"""The result of verification. "deleted" means deleted in the store, and "copy" means created by a rollout."""

MODEL_CLASSES: dict[Kind, type] = {
    "agent": Assistant,
    "thread": Thread,
    "message": Message,
    "run": Run,
    "step": Step,
    "file": File,
    "vector store": VectorStore,
}
_MAX_IDS_PER_QUERY = 500


class RescueItem(NamedTuple):
    """One remote object."""

    kind: Kind
    id: str
    thread_id: str = ""
    """For a message, a run, a step or a generated file, the id of its thread in the store."""
    stored_id: str | None = None
    """The object's id in the store, if that differs from `id`."""
    outcome: Literal["expected", "copy"] = "expected"
    """Whether the store is expected to contain the object, or the object is a rollout's copy of a stored one."""
    problem: str | None = None
    """The error message, if the object could not be fetched, parsed or written."""

    def mark_unreadable(self, error: Exception) -> "RescueItem":
        return self._replace(problem=f"It cannot be read: {error}.")

    def format_remark(self, heading: str, detail: str) -> str:
        location = f" of {self.thread_id}" if self.thread_id else ""
        return f"{heading}: {self.kind} {self.id}{location}. {detail}"


def verify_items(
    repository: Repository, items: list[RescueItem], *, is_dry_run: bool
) -> list[tuple[RescueItem, Status]]:
    """Returns each item with its status. In a dry run, an item without a problem counts as stored."""
    results = []
    for kind in KINDS:
        items_of_kind = [item for item in items if item.kind == kind]
        for start in range(0, len(items_of_kind), _MAX_IDS_PER_QUERY):
            batch = items_of_kind[start : start + _MAX_IDS_PER_QUERY]
            for item, is_live in zip(batch, _load_states(repository, kind, batch), strict=True):
                results.append((item, _derive_status(item, is_live, is_dry_run)))
    return results


def _load_states(repository: Repository, kind: Kind, items: list[RescueItem]) -> list[bool | None]:
    """Returns for each item True if it is stored, False if it or its thread is deleted, and otherwise None."""
    ids = [item.stored_id or item.id for item in items]
    if kind in ("message", "run", "step"):
        keys = [(item.thread_id, id) for item, id in zip(items, ids, strict=True)]
        states = list(map(bulk.get_live_states_in_threads(repository, MODEL_CLASSES[kind], keys).get, keys))
    else:
        states = list(map(bulk.get_live_states(repository, MODEL_CLASSES[kind], ids).get, ids))
    thread_states = bulk.get_live_states(repository, Thread, list({item.thread_id for item in items}))
    return [
        False if thread_states.get(item.thread_id) is False else state
        for item, state in zip(items, states, strict=True)
    ]


def _derive_status(item: RescueItem, is_live: bool | None, is_dry_run: bool) -> Status:
    if is_live is False:
        return "deleted"
    if item.problem:  # The store may contain an outdated version, or part of a thread.
        return "missing"
    if item.outcome == "copy":
        return "copy"
    return "stored" if is_live or is_dry_run else "missing"
