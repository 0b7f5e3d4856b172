"""`shim status`: run metrics for each backend, and token usage by backend, model and assistant."""

import json
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from rich.table import Table

from shim.admin.reports import StoreReader, describe_rollouts
from shim.cli.output import create_console, format_single_line, replace_control_characters
from shim.model.objects import Json
from shim.model.outcomes import RolloutState
from shim.settings.loading import load_settings
from shim.settings.schema import DEFAULT_BACKEND
from shim.store import outcomes
from shim.store.repository import Repository

_format_count, _format_percentage = "{:,}".format, "{:.1%}".format
_METRICS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "runs": ("Runs", _format_count),
    "failures": ("Failures", _format_count),
    "failure_rate": ("Failure rate", _format_percentage),
    "fallbacks": ("Fallbacks", _format_count),
    "unknown_outcomes": ("Outcome unknown", _format_count),
    "first_token_p50_seconds": ("First token, median", lambda seconds: f"{seconds * 1000:,.0f} ms"),
    "first_token_p95_seconds": ("First token, p95", lambda seconds: f"{seconds * 1000:,.0f} ms"),
    "input_tokens_per_run": ("Input tokens a completed run", "{:,.0f}".format),
    "output_tokens_per_run": ("Output tokens a completed run", "{:,.0f}".format),
    "input_tokens": ("Input tokens", _format_count),
    "cached_tokens": ("Cached tokens", _format_count),
    "cached_share": ("Cached share", _format_percentage),
    "output_tokens": ("Output tokens", _format_count),
    "reasoning_tokens": ("Reasoning tokens", _format_count),
}
_BREAKDOWN_KEY_LABELS = {"side": "Backend", "model": "Model", "assistant_id": "Assistant"}
_BREAKDOWN_METRIC_LABELS = {
    "runs": "Runs",
    "input_tokens": "Input",
    "cached_tokens": "Cached",
    "cached_share": "Cached share",
    "output_tokens": "Output",
    "reasoning_tokens": "Reasoning",
}
_MAX_BREAKDOWN_ROWS = 20
_OUTPUT_WIDTH = 1000


def run_status(hours: float, as_json: bool) -> None:
    settings = load_settings()
    since = time.time() - hours * 3600
    with closing(StoreReader(settings)) as reader, reader.begin_read() as repository:
        used_rollouts = outcomes.list_used_rollouts(repository, since)
        rollout = used_rollouts[0].state if used_rollouts else settings.rollout_state
        metrics_by_backend = _load_metrics(repository, since, rollout)
        breakdown = outcomes.get_usage_breakdown(repository, since)
    if as_json:
        status = {
            "rollout": rollout.to_json(),
            "configured_rollout": settings.rollout_state.to_json(),
            "used_rollouts": [
                {"rollout": used.state.to_json(), "runs": used.run_count, "last_run_at": used.last_run_at}
                for used in used_rollouts
            ],
            "hours": hours,
            "sides": metrics_by_backend,
            "breakdown": breakdown,
        }
        print(json.dumps(status, indent=2))
        return
    output = create_console()
    output.width = _OUTPUT_WIDTH  # Otherwise rich truncates ids and numbers to fit a narrow terminal or a pipe.
    for sentence in describe_rollouts(used_rollouts, settings.rollout_state):
        output.print(format_single_line(sentence))
    output.print(f"\nRuns of the last {hours:g} hours:\n", _build_backend_table(metrics_by_backend), sep="")
    if breakdown:
        output.print(
            "\nTokens by backend, model and assistant:\n",
            _build_breakdown_table(breakdown[:_MAX_BREAKDOWN_ROWS]),
            sep="",
        )
    if len(breakdown) > _MAX_BREAKDOWN_ROWS:
        output.print(f"These are the largest {_MAX_BREAKDOWN_ROWS} of {len(breakdown):,}. --json has them all.")


def _load_metrics(repository: Repository, since: float, rollout: RolloutState) -> dict[str, Json]:
    """Returns the `_METRICS` of the backends of `rollout`, and of each other backend that has runs from `since` on."""
    summaries = outcomes.summarize_outcomes(repository, since)
    unknown_counts = outcomes.count_unknown_outcomes(repository, since)
    empty_metrics = {key: None if key.endswith(("rate", "seconds", "share", "per_run")) else 0 for key in _METRICS}
    rollout_names = (rollout.source, rollout.target) if rollout.source and rollout.target else (DEFAULT_BACKEND,)
    return {
        name: summaries.get(name, empty_metrics) | {"unknown_outcomes": unknown_counts.get(name, 0)}
        for name in (*rollout_names, *summaries, *unknown_counts)
    }


def _build_backend_table(metrics_by_backend: dict[str, Json]) -> Table:
    table = Table("", box=None, pad_edge=False)
    for backend_name in metrics_by_backend:
        table.add_column(replace_control_characters(backend_name), justify="right")
    for key, (label, _) in _METRICS.items():
        table.add_row(label, *(_format_metric(metrics, key) for metrics in metrics_by_backend.values()))
    return table


def _build_breakdown_table(rows: list[Json]) -> Table:
    table = Table(*_BREAKDOWN_KEY_LABELS.values(), box=None, pad_edge=False)
    for label in _BREAKDOWN_METRIC_LABELS.values():
        table.add_column(label, justify="right")
    for row in rows:
        names = (format_single_line(row[key] or "-") for key in _BREAKDOWN_KEY_LABELS)
        table.add_row(*names, *(_format_metric(row, key) for key in _BREAKDOWN_METRIC_LABELS))
    return table


def _format_metric(metrics: Json, key: str) -> str:
    _, format_value = _METRICS[key]
    return "-" if metrics[key] is None else format_value(metrics[key])
