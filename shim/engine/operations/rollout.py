"""Selects the backend of a thread's next run from the rollout settings."""

import hashlib
import inspect
import logging
from dataclasses import dataclass

from shim.model.objects import Json
from shim.settings.schema import Rollout, ThreadSelector

logger = logging.getLogger("shim")


@dataclass(frozen=True)
class Candidate:
    """The thread that is passed to the app's rollout function."""

    id: str
    assistant_id: str
    metadata: Json


def select_backend(rollout: Rollout, thread: Candidate, last_backend_name: str | None) -> str:
    """Returns the backend name for the next run. `thread` stays on `last_backend_name` if `rollout.decide` fails."""
    if _matches_selector(rollout.deny, thread):
        return rollout.old
    if _matches_selector(rollout.allow, thread):
        return rollout.new
    if rollout.decide is None:
        return rollout.new if _hash_to_percent(thread.id) < rollout.percent else rollout.old
    try:
        decision = rollout.decide(thread)
        if inspect.isawaitable(decision) or decision not in (True, False, None):
            raise TypeError(f"it must return True or False, not {type(decision).__name__}")
    except Exception as error:
        backend_name = rollout.new if last_backend_name == rollout.new else rollout.old
        logger.error("The rollout function failed, so thread %s stays on '%s': %r", thread.id, backend_name, error)
        return backend_name
    return rollout.new if decision else rollout.old


def _hash_to_percent(thread_id: str) -> float:
    """Hashes `thread_id` to a number in [0, 100). The formula must never change, since that would move threads."""
    return int.from_bytes(hashlib.sha256(thread_id.encode()).digest()[:4], "big") / 2**32 * 100


def _matches_selector(selector: ThreadSelector, thread: Candidate) -> bool:
    if thread.id in selector.threads or thread.assistant_id in selector.assistants:
        return True
    return any(str(value) in selector.metadata.get(key, ()) for key, value in thread.metadata.items())
