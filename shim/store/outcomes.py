"""The outcome of each run, and its aggregation over a period by backend, model and assistant.

A run gets its row when it starts, and the row is updated until its status is final. The row outlives the run's thread.
No process watches an abandoned run, so the queries count an active run as expired once its `expires_at` has passed. Any
other active run has an unknown outcome, and is counted only by `count_unknown_outcomes`.
"""

import json
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from shim.model.objects import Json
from shim.model.outcomes import ACTIVE_STATUSES, Outcome, RolloutState, run_ended
from shim.store import schema
from shim.store.repository import Repository, build_column_conditions

FAILURE_STATUSES = ("failed", "expired")
RECENT_RUN_COUNT = 1000
"""The number of newest runs that `list_used_rollouts` reads."""
_MAX_NAME_LENGTH = 256

_columns = schema.outcomes.c
_TOKEN_COLUMNS = ("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")
# Unlike IN, this is compiled once and not at each execution.
_IS_ACTIVE = sa.or_(*(_columns.status == status for status in ACTIVE_STATUSES))
_OUTCOME_KEY_CONDITIONS = build_column_conditions(schema.outcomes, "run_id", "side")
_INSERT_OUTCOME = schema.outcomes.insert()
_SELECT_STATUS = sa.select(_columns.status).where(*_OUTCOME_KEY_CONDITIONS)
_SELECT_FORWARDED_RUN = (
    sa.select(_columns.run_id).where(*build_column_conditions(schema.outcomes), _columns.remote_thread_id > "").limit(1)
)
_SELECT_ACTIVE_RUN_IDS = sa.select(_columns.run_id).where(
    *build_column_conditions(schema.outcomes, "remote_thread_id"), _IS_ACTIVE
)
_DELETE_ACTIVE_OUTCOMES = schema.outcomes.delete().where(
    *build_column_conditions(schema.outcomes, "run_id"), _IS_ACTIVE
)
_UPDATE_ACTIVE_OUTCOME = (
    schema.outcomes.update()
    .where(*_OUTCOME_KEY_CONDITIONS, _IS_ACTIVE)
    .values(
        **{name: sa.bindparam(f"{name}_") for name in ("status", "fell_back", "expires_at", *_TOKEN_COLUMNS)},
        **{name: sa.func.coalesce(sa.bindparam(f"{name}_"), _columns[name]) for name in ("model", "assistant_id")},
        # The first output after tool outputs is not the run's first.
        first_output_seconds=sa.case(
            (_columns.status == "requires_action", _columns.first_output_seconds),
            else_=sa.func.coalesce(_columns.first_output_seconds, sa.bindparam("first_output_seconds_")),
        ),
    )
)

_IS_OVERDUE = _columns.expires_at <= sa.bindparam("now", callable_=lambda: time.time(), type_=sa.Double)
_HAS_ENDED = _columns.status.not_in(ACTIVE_STATUSES) | _IS_OVERDUE
_HAS_FAILED = _columns.status.in_(FAILURE_STATUSES) | _IS_OVERDUE
_IS_COMPLETED = _columns.status == "completed"
_AGGREGATES: dict[str, sa.ColumnElement[Any]] = {
    "runs": sa.func.count(),
    "failures": sa.func.count(sa.case((_HAS_FAILED, 1))),
    "overdue": sa.func.count(sa.case((_IS_OVERDUE, 1))),
    "fallbacks": sa.func.count(sa.case((_columns.fell_back, 1))),
    "passed_through": sa.func.count(_columns.remote_thread_id),
    "timed": sa.func.count(_columns.first_output_seconds),
    **{name: sa.func.sum(_columns[name]) for name in _TOKEN_COLUMNS},
    # The denominator of the cached share, which a run with unknown cached tokens must not lower.
    "known_input": sa.func.sum(sa.case((_columns.cached_tokens.is_not(None), _columns.input_tokens))),
    "completed_runs": sa.func.count(sa.case((_IS_COMPLETED, 1))),
    "completed_input_tokens": sa.func.sum(sa.case((_IS_COMPLETED, _columns.input_tokens), else_=0)),
    "completed_output_tokens": sa.func.sum(sa.case((_IS_COMPLETED, _columns.output_tokens), else_=0)),
}
_USAGE_AGGREGATES = ("runs", *_TOKEN_COLUMNS, "known_input")
_COMPLETED_AGGREGATES = ("completed_runs", "completed_input_tokens", "completed_output_tokens")


def insert_outcome(repository: Repository, outcome: Outcome) -> None:
    """Inserts `outcome`, whose run must have none on that backend."""
    repository.connection.execute(_INSERT_OUTCOME, build_outcome_row(repository.tenant, outcome))


def add_outcome(repository: Repository, outcome: Outcome) -> bool:
    """Records `outcome` unless its run has already ended on that backend. Returns whether this call recorded it.

    An update retains the row's `created_at`, `remote_thread_id` and `rollout`.
    """
    if not repository.execute(_UPDATE_ACTIVE_OUTCOME, **build_outcome_row(repository.tenant, outcome)).rowcount:
        if find_status(repository, outcome.run_id, outcome.backend_name):
            return False
        # A run that continues on this backend must not expire on the one where it began.
        repository.execute(_DELETE_ACTIVE_OUTCOMES, run_id=outcome.run_id)
        insert_outcome(repository, outcome)
    if outcome.status not in ACTIVE_STATUSES:
        repository.after_commit.append(partial(run_ended.fire, outcome))
    return True


def find_status(repository: Repository, run_id: str, backend_name: str) -> str | None:
    """Returns the run's last recorded status on that backend."""
    status: str | None = repository.execute(_SELECT_STATUS, run_id=run_id, side=backend_name).scalar()
    return status


def has_forwarded_runs(repository: Repository) -> bool:
    """Returns whether a run of an existing thread has ever been forwarded to a legacy service."""
    return repository.execute(_SELECT_FORWARDED_RUN).first() is not None


def list_active_run_ids(repository: Repository, remote_thread_id: str) -> set[str]:
    """Returns the thread's forwarded runs whose end has not been recorded."""
    return set(repository.execute(_SELECT_ACTIVE_RUN_IDS, remote_thread_id=remote_thread_id).scalars())


def build_outcome_row(tenant: str, outcome: Outcome) -> Json:
    """Returns the column values of `outcome`. The column `side` has the backend's name."""
    names = {"model": _sanitize_name(outcome.model), "assistant_id": _sanitize_name(outcome.assistant_id)}
    row = {"tenant": tenant, **outcome._asdict(), **names}
    row["side"] = row.pop("backend_name")
    row["rollout"] = None if outcome.rollout is None else json.dumps(outcome.rollout)
    if outcome.status not in ACTIVE_STATUSES:
        row["expires_at"] = None
    return row


def _sanitize_name(name: object) -> str | None:
    """Returns `name` as text that is valid in a column, or None. An invalid name must not stop a run from ending."""
    if not isinstance(name, str) or not name:
        return None
    return name[:_MAX_NAME_LENGTH].replace("\0", "?").encode(errors="replace").decode()


def summarize_outcomes(repository: Repository, since: float) -> dict[str, Json]:
    """Returns each backend's totals and first-token percentiles, over the finished runs created from `since` on."""
    period = _build_period_condition(repository, since, math.inf)
    latency = _columns.first_output_seconds
    summaries = {}
    names = ("failures", "fallbacks", "timed", *_USAGE_AGGREGATES, *_COMPLETED_AGGREGATES)
    for row in _aggregate_outcomes(repository, period, names):
        latencies = sa.select(latency).where(period, _columns.side == row["side"], latency.is_not(None))
        latencies = latencies.order_by(latency).limit(1)
        summaries[row["side"]] = {
            **_extract_usage(row),
            "failures": row["failures"],
            "fallbacks": row["fallbacks"],
            "failure_rate": row["failures"] / row["runs"],
            "first_token_p50_seconds": repository.connection.scalar(latencies.offset(row["timed"] // 2)),
            "first_token_p95_seconds": repository.connection.scalar(latencies.offset(row["timed"] * 95 // 100)),
            "input_tokens_per_run": compute_average(row["completed_input_tokens"], row["completed_runs"]),
            "output_tokens_per_run": compute_average(row["completed_output_tokens"], row["completed_runs"]),
        }
    return summaries


def compute_average(total: int, run_count: int) -> float | None:
    return total / run_count if run_count else None


def count_unknown_outcomes(repository: Repository, since: float) -> dict[str, int]:
    """Returns each backend's number of runs from `since` on that are active, or whose end shim has not seen."""
    is_unknown = _IS_ACTIVE & (_columns.expires_at.is_(None) | ~_IS_OVERDUE)
    condition = _build_creation_condition(repository, since, math.inf) & is_unknown
    return {row["side"]: row["runs"] for row in _aggregate_outcomes(repository, condition, ("runs",))}


class UsedRollout(NamedTuple):
    """Rollout settings, and the recent runs that started with them."""

    state: RolloutState
    run_count: int
    last_run_at: float


def list_used_rollouts(repository: Repository, since: float) -> list[UsedRollout]:
    """Returns the distinct rollout settings of the newest runs from `since` on, the most recently used first."""
    recent = (
        sa.select(_columns.rollout, _columns.created_at)
        .where(_build_creation_condition(repository, since, math.inf), ~_columns.fell_back)
        .order_by(_columns.created_at.desc())
        .limit(RECENT_RUN_COUNT)
        .subquery()
    )
    last_run_at = sa.func.max(recent.c.created_at)
    query = sa.select(recent.c.rollout, sa.func.count(), last_run_at).where(recent.c.rollout.is_not(None))
    rows = repository.connection.execute(query.group_by(recent.c.rollout).order_by(last_run_at.desc()))
    return [UsedRollout(RolloutState(*json.loads(state)), run_count, used_at) for state, run_count, used_at in rows]


def get_usage_breakdown(repository: Repository, since: float) -> list[Json]:
    """Returns run and token counts from `since` on, by backend, model and assistant, in descending order of tokens."""
    keys = ("side", "model", "assistant_id")
    rows = _aggregate_outcomes(
        repository, _build_period_condition(repository, since, math.inf), _USAGE_AGGREGATES, keys
    )
    # Sorted here, because the databases order nulls and text differently.
    rows.sort(key=lambda row: (-row["input_tokens"] - row["output_tokens"], [row[key] or "" for key in keys]))
    return [{key: row[key] for key in keys} | _extract_usage(row) for row in rows]


def get_period_totals(repository: Repository, start: float, end: float) -> dict[str, Json]:
    """Returns each backend's totals from `start` to `end`. The index shim_outcomes_figures covers these columns."""
    names = ("runs", "failures", "fallbacks", "timed", *_COMPLETED_AGGREGATES)
    return {
        row.pop("side"): row
        for row in _aggregate_outcomes(repository, _build_period_condition(repository, start, end), names)
    }


def get_failure_totals(repository: Repository, start: float, end: float) -> dict[str, Json]:
    """Returns each backend's failure count, and how many fell back, were proxied, or expired without being read."""
    condition = _build_period_condition(repository, start, end) & _HAS_FAILED
    return {
        row.pop("side"): row
        for row in _aggregate_outcomes(repository, condition, ("failures", "fallbacks", "passed_through", "overdue"))
    }


def sample_latencies(repository: Repository, start: float, end: float, backend_name: str, step: int) -> Sequence[float]:
    """Returns the first-token latency, in seconds, of every `step`th run on the backend that has one."""
    latency = _columns.first_output_seconds
    numbered = (
        sa.select(latency, sa.func.row_number().over(order_by=_columns.created_at).label("number"))
        .where(_build_period_condition(repository, start, end), _columns.side == backend_name, latency.is_not(None))
        .subquery()
    )
    query = sa.select(numbered.c.first_output_seconds).where(numbered.c.number % step == 0)
    return repository.connection.scalars(query).all()


def _build_period_condition(repository: Repository, start: float, end: float) -> sa.ColumnElement[bool]:
    """Returns the condition for the tenant's finished runs with `start <= created_at < end`."""
    return _build_creation_condition(repository, start, end) & _HAS_ENDED


def _build_creation_condition(repository: Repository, start: float, end: float) -> sa.ColumnElement[bool]:
    return sa.and_(_columns.tenant == repository.tenant, _columns.created_at >= start, _columns.created_at < end)


def _aggregate_outcomes(
    repository: Repository, condition: sa.ColumnElement[bool], names: Sequence[str], keys: Sequence[str] = ("side",)
) -> list[Json]:
    """Returns the `_AGGREGATES` in `names` for each group of `keys`. A sum is None if all its values are null."""
    group = [_columns[key] for key in keys]
    # PostgreSQL's sums are decimals.
    aggregates = [sa.cast(_AGGREGATES[name], sa.BigInteger).label(name) for name in names]
    query = sa.select(*group, *aggregates).where(condition).group_by(*group)
    return [dict(row) for row in repository.connection.execute(query).mappings()]


def _extract_usage(row: Json) -> Json:
    cached_share = row["cached_tokens"] / row["known_input"] if row["known_input"] else None
    return {**{name: row[name] for name in ("runs", *_TOKEN_COLUMNS)}, "cached_share": cached_share}
