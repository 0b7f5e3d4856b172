"""An operator's read-only access to the store, and reports on assistants, comparisons, failures, files and outcomes."""

import math
import re
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import NamedTuple

from shim.admin import comparison_sql, thread_sql
from shim.admin.comparison_sql import ComparedTurn, ComparisonSummary
from shim.engine.context import CallContext
from shim.engine.declared import require_assistant
from shim.model.errors import StoreError
from shim.model.inputs import Page, Paging
from shim.model.objects import Assistant, File, Run
from shim.model.outcomes import RolloutState
from shim.settings.schema import Settings
from shim.store import files, outcomes
from shim.store.accounts import list_assistant_page
from shim.store.database import Database, open_database, open_existing_database
from shim.store.outcomes import UsedRollout
from shim.store.repository import Repository, open_repository


class StoreReader:
    """Read-only access to one tenant's objects. A store that does not exist reads as empty."""

    def __init__(self, settings: Settings) -> None:
        self.name = open_database(settings.store).name
        self._store_url, self._tenant = settings.store, settings.tenant or ""
        self._database: Database | None = None
        self._empty_database = open_database("sqlite://", shares_memory=False)

    def has_store(self) -> bool:
        """Returns whether the store exists. Raises StoreError if it needs a migration."""
        self._database = self._database or open_existing_database(self._store_url)
        return self._database is not None

    def require_store(self) -> None:
        if not self.has_store():
            raise StoreError(f"There is no store at {self.name}. Check `store`.")

    @property
    def database(self) -> Database:
        """The store or, while it does not exist, this reader's private in-memory database."""
        self.has_store()
        return self._database or self._empty_database

    @contextmanager
    def begin_read(self) -> Iterator[Repository]:
        with open_repository(self.database, self._tenant, write=False) as repository:
            yield repository

    def close(self) -> None:
        if self._database:
            self._database.close()


def list_declared_assistants(reader: StoreReader, context: CallContext) -> list[Assistant]:
    """Returns the assistants declared in the settings, with their changes. Works without a store."""
    return [get_assistant(reader, context, id) for id in context.declarations.assistants]


def list_stored_assistants(reader: StoreReader, context: CallContext, limit: int, after: str | None) -> Page[Assistant]:
    """Returns one page of the assistants that are not declared, newest first."""
    with reader.begin_read() as repository:
        return list_assistant_page(
            repository, Paging(limit, after=after), None, [], list(context.declarations.assistants)
        )


def get_assistant(reader: StoreReader, context: CallContext, id: str) -> Assistant:
    """Returns the declared or stored assistant `id`. Raises NotFoundError."""
    with reader.begin_read() as repository:
        return require_assistant(context, repository, id)


def list_newest_comparisons(reader: StoreReader, limit: int) -> list[ComparisonSummary]:
    with reader.begin_read() as repository:
        return comparison_sql.list_newest_comparisons(repository, limit)


def list_compared_turns(reader: StoreReader, comparison_id: str) -> list[ComparedTurn]:
    """Returns the comparison's turns, the most severe differences first."""
    with reader.begin_read() as repository:
        return comparison_sql.list_compared_turns(repository, comparison_id)


MAX_FAILED_RUNS = 1000
"""The number of newest failed runs that `group_failures_by_cause` reads."""

# Ids, counts and durations differ between two failures with one cause. An HTTP status and a model name do not.
_VARIABLE_TEXT_PATTERN = re.compile(
    r"\b(?:(?:thread|run|msg|step|call|req|resp|rs|fc|cntr)_\w+|[0-9a-f]{8}-[0-9a-f-]{27})|(?<![\w.:-])(?<!HTTP )\d[\d,.]*\w*"
)


class FailureGroup(NamedTuple):
    """The runs that failed with one cause, newest first."""

    code: str
    message: str
    """The error message of the newest run."""
    runs: list[Run]


def has_failed(run: Run) -> bool:
    return run.status in ("failed", "expired")


def get_failure_cause(run: Run) -> tuple[str, str] | None:
    """Returns the code and message for why `run` failed, expired or is incomplete, or else None."""
    if run.error:
        return run.error.code, run.error.message
    if run.status == "expired":
        return "expired", "The run passed its expiry, waiting for the model or for the app's tool outputs."
    return (run.incomplete_reason, "The run reached a token limit.") if run.incomplete_reason else None


def count_failures_by_backend(reader: StoreReader, since: float) -> dict[str, dict[str, int]]:
    """Returns each backend's failure counts, including runs that fell back, were proxied or have been deleted."""
    with reader.begin_read() as repository:
        return outcomes.get_failure_totals(repository, since, math.inf)


def group_failures_by_cause(reader: StoreReader) -> list[FailureGroup]:
    """Returns the newest failed runs grouped by cause, the largest group first."""
    causes: dict[tuple[str, str], FailureGroup] = {}
    with reader.begin_read() as repository:
        for run in filter(has_failed, thread_sql.iter_failed_run_candidates(repository, MAX_FAILED_RUNS)):
            code, message = get_failure_cause(run) or ("failed", "No cause was recorded.")
            causes.setdefault(
                (code, _VARIABLE_TEXT_PATTERN.sub("", message[:300])), FailureGroup(code, message, [])
            ).runs.append(run)
    return sorted(causes.values(), key=lambda cause: -len(cause.runs))


def find_file(reader: StoreReader, id: str) -> File | None:
    with reader.begin_read() as repository:
        file = repository.find(File, id)
    return None if file and file.expires_at and file.expires_at <= time.time() else file


def read_file_content(reader: StoreReader, file: File) -> Iterator[bytes]:
    return files.read_chunks(reader.database, file)


def count_unknown_outcomes(reader: StoreReader, since: float) -> dict[str, int]:
    with reader.begin_read() as repository:
        return outcomes.count_unknown_outcomes(repository, since)


def list_used_rollouts(reader: StoreReader, since: float) -> list[UsedRollout]:
    with reader.begin_read() as repository:
        return outcomes.list_used_rollouts(repository, since)


def describe_rollouts(used_rollouts: list[UsedRollout], configured: RolloutState) -> list[str]:
    """Returns sentences on the rollout settings that recent runs used, and on `configured` if the latest run's differ.

    There are several used settings after a change, and while processes have different settings.
    """
    if not used_rollouts:
        return [f"In the settings here: {configured.format_summary()}."]
    latest = used_rollouts[0].state
    if len(used_rollouts) == 1 and latest == configured:
        return [f"{configured.format_summary()}."]
    sentences = []
    for state, run_count, last_run_at in used_rollouts:
        label = "the latest run" if state == latest else "other recent runs"
        runs = f"{run_count:,} run{'' if run_count == 1 else 's'}"
        last_time = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(last_run_at))
        sentences.append(f"Used by {label}: {state.format_summary()} ({runs}, the last at {last_time}).")
    if latest != configured:
        sentences.append(f"In the settings here: {configured.format_summary()}.")
    return sentences


@dataclass
class RunMetrics:
    """The totals of a set of runs on one backend."""

    runs: int = 0
    failures: int = 0
    fallbacks: int = 0
    completed_runs: int = 0
    completed_input_tokens: int = 0
    completed_output_tokens: int = 0
    timed: int = 0
    """The number of runs that have a first-token latency."""
    latency_samples: list[tuple[float, float]] = field(default_factory=list)
    """Sampled first-token latencies in seconds, each with the number of runs that it represents."""

    @property
    def input_tokens_per_run(self) -> float | None:
        return outcomes.compute_average(self.completed_input_tokens, self.completed_runs)

    @property
    def output_tokens_per_run(self) -> float | None:
        return outcomes.compute_average(self.completed_output_tokens, self.completed_runs)

    def get_latency_percentile(self, percentile: int) -> float | None:
        if not self.latency_samples:
            return None
        self.latency_samples.sort(key=itemgetter(0))
        cumulative_run_counts = list(accumulate(map(itemgetter(1), self.latency_samples)))
        return self.latency_samples[bisect_right(cumulative_run_counts, cumulative_run_counts[-1] * percentile / 100)][
            0
        ]

    def add(self, other: "RunMetrics") -> None:
        self.runs += other.runs
        self.failures += other.failures
        self.fallbacks += other.fallbacks
        self.completed_runs += other.completed_runs
        self.completed_input_tokens += other.completed_input_tokens
        self.completed_output_tokens += other.completed_output_tokens
        self.timed += other.timed
        self.latency_samples += other.latency_samples


class Period(NamedTuple):
    """A time interval, and the metrics of each backend that had runs in it."""

    start: float
    metrics_by_backend: dict[str, RunMetrics]


class Timeline(NamedTuple):
    """Periods of equal length, oldest first, and each backend's totals over all of them."""

    periods: list[Period]
    totals: dict[str, RunMetrics]


def build_timeline(
    reader: StoreReader, since: float, period_seconds: float, period_count: int, max_samples: int
) -> Timeline:
    """Returns `period_count` periods of `period_seconds` each, starting at `since`.

    Every run is counted, and at most `max_samples` latencies are sampled per backend and period. The last period has no
    end, as in `shim status`, since another machine's clock may be ahead.
    """
    periods, totals = [], defaultdict[str, RunMetrics](RunMetrics)
    for start, end in pairwise([*(since + index * period_seconds for index in range(period_count)), math.inf]):
        metrics_by_backend = {}
        with reader.begin_read() as repository:
            for backend_name, counts in outcomes.get_period_totals(repository, start, end).items():
                timed_count = counts["timed"]
                latencies = (
                    outcomes.sample_latencies(
                        repository, start, end, backend_name, math.ceil(timed_count / max_samples)
                    )
                    if timed_count
                    else []
                )
                metrics_by_backend[backend_name] = RunMetrics(
                    **counts, latency_samples=[(latency, timed_count / len(latencies)) for latency in latencies]
                )
                totals[backend_name].add(metrics_by_backend[backend_name])
        periods.append(Period(start, metrics_by_backend))
    return Timeline(periods, dict(totals))
