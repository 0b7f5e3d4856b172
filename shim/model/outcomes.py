"""The outcome of a run on one backend, for `shim status`, and the hooks through which metrics observe the engine.

A hook about stored data fires after the commit.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, ParamSpec

from shim.model.lifecycle import TRANSITIONS
from shim.model.objects import Json, Run, apply_model_override

ACTIVE_STATUSES = tuple(status for status, successors in TRANSITIONS.items() if successors)


class RolloutState(NamedTuple):
    """The rollout settings with which a process routed a run. With no rollout, every field is None."""

    source: str | None = None
    target: str | None = None
    percent: float | None = None
    """None if the app's function decides."""

    def to_json(self) -> Json | None:
        return None if self.source is None else {"from": self.source, "to": self.target, "percent": self.percent}

    def format_summary(self) -> str:
        if self.source is None:
            return "No rollout"
        threads = "A function decides which threads" if self.percent is None else f"{self.percent:g}% of threads"
        return f"{threads} go from '{self.source}' to '{self.target}'"


class Outcome(NamedTuple):
    """The last known status, latency and token counts of one run on one backend. It contains no message text."""

    run_id: str
    backend_name: str
    created_at: float
    status: str
    first_output_seconds: float | None
    input_tokens: int
    output_tokens: int
    fell_back: bool = False
    """Whether the run failed on this backend and continued on the fallback backend."""
    remote_thread_id: str | None = None
    """The thread of a run that was proxied to a legacy service, and so is not in the store. "" once deleted."""
    cached_tokens: int = 0
    """A part of `input_tokens`."""
    reasoning_tokens: int = 0
    """A part of `output_tokens`."""
    model: str | None = None
    """The model name sent to the backend, after any override in the settings."""
    assistant_id: str | None = None
    expires_at: float | None = None
    """The time from which an active run counts as expired. None if its expiry cannot be inferred, or it has ended."""
    rollout: RolloutState | None = None
    """None if it is not known."""


def build_outcome(run: Run, rollout: RolloutState | None = None) -> Outcome:
    return Outcome(
        run_id=run.id,
        backend_name=run.backend_name,
        created_at=run.created_at,
        status=run.status,
        first_output_seconds=None if run.first_output_at is None else run.first_output_at - run.created_at,
        input_tokens=run.usage.input,
        output_tokens=run.usage.output,
        cached_tokens=run.usage.cached,
        reasoning_tokens=run.usage.reasoning,
        model=apply_model_override(run).model,
        assistant_id=run.assistant_id,
        expires_at=run.expires_at if "expired" in TRANSITIONS[run.status] else None,
        rollout=rollout,
    )


P = ParamSpec("P")


class Hook(Generic[P]):
    """A set of listeners that all take the parameters `P`."""

    def __init__(self) -> None:
        self._listeners: list[Callable[P, None]] = []

    def subscribe(self, listener: Callable[P, None]) -> None:
        if listener not in self._listeners:
            self._listeners.append(listener)

    def fire(self, *arguments: P.args, **keywords: P.kwargs) -> None:
        for listener in self._listeners:
            listener(*arguments, **keywords)


run_ended: Hook[[Outcome]] = Hook()
"""Fired once for each backend on which a run ends."""

request_retried: Hook[[]] = Hook()
"""Fired before each backoff delay of a backend request."""
