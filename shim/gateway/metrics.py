"""Prometheus metrics. Those of several worker processes are aggregated through PROMETHEUS_MULTIPROC_DIR."""

import os

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess

from shim.model import outcomes
from shim.model.outcomes import Outcome

_registry = CollectorRegistry()
_runs = Counter("shim_runs", "Runs that have ended.", ["side", "outcome"], registry=_registry)
_fallbacks = Counter(
    "shim_fallbacks",
    "Runs that failed on this backend and fell back to the rollout's source.",
    ["side"],
    registry=_registry,
)
_tokens = Counter("shim_tokens", "Tokens that runs have used.", ["side", "kind"], registry=_registry)
# These are subsets of input and output, so as kinds of `shim_tokens` they would count twice in its sum. Models and
# assistants are not labels: their cardinality is unbounded, and every tenant can read the metrics.
_cached_tokens = Counter(
    "shim_cached_tokens", "Input tokens that were read from a cache.", ["side"], registry=_registry
)
_reasoning_tokens = Counter("shim_reasoning_tokens", "Output tokens spent on reasoning.", ["side"], registry=_registry)
_retries = Counter("shim_retries", "Requests to a backend that were sent again.", registry=_registry)
_first_token_seconds = Histogram(
    "shim_first_token_seconds",
    "From a run's creation to its first output.",
    ["side"],
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60),
    registry=_registry,
)


def _record_outcome(outcome: Outcome) -> None:
    _runs.labels(outcome.backend_name, outcome.status).inc()
    _fallbacks.labels(outcome.backend_name).inc(outcome.fell_back)
    _tokens.labels(outcome.backend_name, "input").inc(outcome.input_tokens)
    _tokens.labels(outcome.backend_name, "output").inc(outcome.output_tokens)
    _cached_tokens.labels(outcome.backend_name).inc(outcome.cached_tokens)
    _reasoning_tokens.labels(outcome.backend_name).inc(outcome.reasoning_tokens)
    if outcome.first_output_seconds is not None:
        _first_token_seconds.labels(outcome.backend_name).observe(outcome.first_output_seconds)


def subscribe_to_outcomes() -> None:
    outcomes.run_ended.subscribe(_record_outcome)
    outcomes.request_retried.subscribe(_retries.inc)


def render_metrics() -> bytes:
    registry = _registry
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)
