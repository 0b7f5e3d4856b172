"""The page handlers for threads, comparisons, failures, file downloads, the playground and the rollout.

A handler takes a `PageContext` and returns a response. It runs in a thread pool, so it may block.
"""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple
from urllib.parse import quote

from starlette.responses import RedirectResponse, Response, StreamingResponse

from shim.admin import reports, threads
from shim.admin.reports import RunMetrics, build_timeline
from shim.admin.threads import ThreadFilter, ThreadPage
from shim.console import editor
from shim.console.access import PageContext
from shim.console.rendering import build_line_chart, build_url, format_duration, format_time
from shim.engine.operations.runs import StartedRun
from shim.model.errors import InvalidRequestError, NotFoundError, ShimError
from shim.model.events import ArgumentsDelta, StreamError, TextDelta
from shim.model.lifecycle import is_active
from shim.model.objects import Json, Run
from shim.runtime.base import ThreadQueue

THREADS_PER_PAGE, ITEMS_PER_PAGE = 25, 100
SEARCH_TIMEOUT_SECONDS = 2

_NEWER_THAN_LABELS = {
    "1h": "in the last hour",
    "1d": "in the last day",
    "1w": "in the last week",
    "30d": "in the last 30 days",
}
_OLDER_THAN_LABELS = {"1w": "a week", "30d": "30 days", "365d": "a year"}
_AGE_OPTIONS = {
    **{f"newer-{age}": f"Started {label}" for age, label in _NEWER_THAN_LABELS.items()},
    **{f"older-{age}": f"Idle for {label}" for age, label in _OLDER_THAN_LABELS.items()},
}


def search_threads(page_context: PageContext) -> Response:
    filters = {name: page_context.query.get(name, "").strip() for name in ("text", "metadata", "age", "failed")}
    if filters["text"] and threads.find_matching_thread(page_context.reader, ThreadFilter(), filters["text"]):
        return RedirectResponse(build_url("threads", filters["text"]), 303)
    page, error_message = ThreadPage([], None), None
    try:
        page = threads.search_threads(
            page_context.reader,
            _parse_thread_filter(filters),
            THREADS_PER_PAGE,
            page_context.query.get("after"),
            SEARCH_TIMEOUT_SECONDS,
        )
    except InvalidRequestError as error:
        error_message = str(error)
    return page_context.render_page(
        "threads.html",
        400 if error_message else 200,
        filters=filters,
        page=page,
        error=error_message,
        age_options=_AGE_OPTIONS,
        timed_out_after=SEARCH_TIMEOUT_SECONDS if page.next_cursor and len(page.summaries) < THREADS_PER_PAGE else None,
        has_store=page_context.reader.has_store(),
    )


def _parse_thread_filter(filters: dict[str, str]) -> ThreadFilter:
    direction, _, age = filters["age"].partition("-")
    if filters["age"] and filters["age"] not in _AGE_OPTIONS:
        raise InvalidRequestError(f"Invalid age {filters['age']!r}: expected one of {', '.join(_AGE_OPTIONS)}.")
    return ThreadFilter.parse(
        metadata=[filters["metadata"]] if filters["metadata"] else [],
        older_than=age if direction == "older" else None,
        newer_than=age if direction == "newer" else None,
        text=filters["text"] or None,
        failed=bool(filters["failed"]),
    )


def show_thread(page_context: PageContext) -> Response:
    thread_transcript = threads.get_transcript(
        page_context.reader, page_context.id, ITEMS_PER_PAGE, page_context.query.get("before")
    )
    return page_context.render_page(
        "thread.html", transcript=thread_transcript, find_file=cache(partial(reports.find_file, page_context.reader))
    )


MAX_COMPARISONS, TURNS_PER_PAGE = 50, 25
_DIFFERENCE_LABELS = {"error": "Failed", "calls": "Different tool calls", "text": "Different text", "none": "The same"}


def list_comparisons(page_context: PageContext) -> Response:
    comparisons = reports.list_newest_comparisons(page_context.reader, MAX_COMPARISONS)
    return page_context.render_page(
        "comparisons.html", comparisons=comparisons, labels=_DIFFERENCE_LABELS, max_comparisons=MAX_COMPARISONS
    )


def show_comparison(page_context: PageContext) -> Response:
    if not (turns := reports.list_compared_turns(page_context.reader, page_context.id)):
        raise NotFoundError("comparison", page_context.id)
    try:
        start = max(int(page_context.query.get("start", 0)), 0)
    except ValueError:
        raise InvalidRequestError(f"Invalid start {page_context.query['start']!r}: expected an integer.") from None
    end = start + TURNS_PER_PAGE
    return page_context.render_page(
        "comparison.html",
        first_turn=turns[0],
        turns=turns[start:end],
        next_start=end if end < len(turns) else None,
        differences=Counter(turn.difference for turn in turns),
        labels=_DIFFERENCE_LABELS,
    )


FAILURE_WINDOW_DAYS = 30


def show_failures(page_context: PageContext) -> Response:
    causes = reports.group_failures_by_cause(page_context.reader)
    total = sum(len(cause.runs) for cause in causes)
    failures_by_backend = reports.count_failures_by_backend(
        page_context.reader, time.time() - FAILURE_WINDOW_DAYS * 86_400
    )
    return page_context.render_page(
        "failures.html",
        causes=causes,
        total=total,
        max_runs=reports.MAX_FAILED_RUNS,
        failures_by_backend=failures_by_backend,
        days=FAILURE_WINDOW_DAYS,
    )


def download_file(page_context: PageContext) -> Response:
    """Serves a file as an untyped attachment. An `<img>` displays a PNG or JPEG, but HTML and SVG never render."""
    for reader in (page_context.reader, page_context.playground.reader):
        if file := reports.find_file(reader, page_context.id):
            headers = {
                "content-disposition": f"attachment; filename*=UTF-8''{quote(file.filename[-200:], safe='')}",
                "content-length": str(file.size),
                "content-security-policy": "default-src 'none'; sandbox",
            }
            return StreamingResponse(reports.read_file_content(reader, file), 200, headers, "application/octet-stream")
    raise NotFoundError("file", page_context.id)


_KEEPALIVE_SECONDS = 1.0


def show_playground(page_context: PageContext, error: ShimError | None = None) -> Response:
    playground, thread_id = page_context.playground, page_context.query.get("thread")
    thread_transcript = None
    if thread_id:
        try:
            thread_transcript = threads.get_transcript(
                playground.reader, thread_id, ITEMS_PER_PAGE, page_context.query.get("before")
            )
        except NotFoundError:
            error = InvalidRequestError("That conversation ended when the console stopped. Start a new one.")
    runs = [item for item in thread_transcript.items if isinstance(item, Run)] if thread_transcript else []
    assistant = reports.get_assistant(page_context.reader, page_context.create_call_context(), page_context.id)
    return page_context.render_page(
        "playground.html",
        400 if error else 200,
        assistant=assistant,
        is_playground=True,
        backend_urls=playground.get_backend_urls(assistant),
        transcript=thread_transcript,
        active_run=next(filter(is_active, runs), None),
        find_file=cache(
            lambda id: reports.find_file(page_context.reader, id) or reports.find_file(playground.reader, id)
        ),
        form=page_context.form,
        error=error,
    )


def handle_playground_form(page_context: PageContext) -> Response:
    """Sends a message, submits tool outputs, or cancels a run.

    If the form has a `stream` field, which the page's script adds, the run is streamed. Otherwise this waits for the
    run and redirects.
    """
    playground, form = page_context.playground, page_context.form
    assistant = reports.get_assistant(page_context.reader, page_context.create_call_context(), page_context.id)
    backend_name, thread_id, run_id = form.get("side", ""), page_context.query.get("thread", ""), form.get("run", "")
    try:
        if "cancel" in form:
            playground.cancel_run(assistant, backend_name, thread_id, run_id)
            return RedirectResponse(build_url("playground", assistant.id, thread=thread_id, side=backend_name), 303)
        if run_id:
            output_fields = (
                (name.removeprefix("output."), text) for name, text in form.items() if name.startswith("output.")
            )
            outputs = {call_id: editor.normalize_form_text(text) for call_id, text in output_fields}
            started = playground.submit_tool_outputs(assistant, backend_name, thread_id, run_id, outputs)
        else:
            started = playground.start_run(
                assistant, backend_name, thread_id, editor.normalize_form_text(form.get("question", ""))
            )
    except ShimError as error:
        return show_playground(page_context, error)
    page_url = build_url("playground", assistant.id, thread=started.run.thread_id, side=backend_name)
    lines = _stream_json_lines(started, page_url)
    if "stream" in form:
        return StreamingResponse(lines, media_type="application/x-ndjson")
    for _ in lines:
        pass
    return RedirectResponse(page_url, 303)


def _stream_json_lines(started: StartedRun, page_url: str) -> Iterator[str]:
    """Yields the run as JSON Lines: `page_url` and the run id, then each delta. An empty line is a keepalive."""
    queue = started.queue
    assert isinstance(queue, ThreadQueue)
    try:
        yield json.dumps({"page": page_url, "run": started.run.id}) + "\n"
        while (batch := queue.get(_KEEPALIVE_SECONDS)) is not None:
            items: list[Json] = []
            for event in batch:
                if isinstance(event, TextDelta):
                    items.append({"into": event.message_id, "kind": "assistant", "text": event.text})
                elif isinstance(event, ArgumentsDelta):
                    name = event.call.name or event.call.type
                    items.append({"into": event.call.id, "kind": "call", "name": name, "text": event.text})
                elif isinstance(event, StreamError):
                    items.append({"error": event.message})
            yield "\n".join(map(json.dumps, items)) + "\n"
    finally:
        queue.close()


MAX_LATENCY_SAMPLES_PER_PERIOD = 500


class _TimeRange(NamedTuple):
    """A selectable time range of the rollout page, divided into equal periods."""

    label: str
    period_count: int
    period_seconds: int
    time_format: str


class _Metric(NamedTuple):
    """A column of the rollout tables. A metric that has a `min_axis_top` also gets a chart."""

    title: str
    get_value: Callable[[RunMetrics], float | None]
    format_value: Callable[[float], str]
    min_axis_top: float | None = None
    empty_period_value: float | None = None
    """The value in a period that has no runs. None leaves a gap in the line."""

    def format_cell(self, figures: RunMetrics) -> str:
        value = self.get_value(figures)
        return "–" if value is None else self.format_value(value)


_TIME_RANGES = {
    "hour": _TimeRange("Hour", 30, 120, "%H:%M"),
    "day": _TimeRange("Day", 24, 3600, "%a %H:%M"),
    "week": _TimeRange("Week", 28, 6 * 3600, "%a %H:%M"),
    "month": _TimeRange("30 days", 30, 86_400, "%b %d"),
}
_format_count = "{:,.0f}".format
_METRICS = [
    _Metric("Runs", lambda totals: totals.runs, _format_count, 2, empty_period_value=0),
    _Metric("Failure rate", lambda totals: totals.failures / totals.runs, "{:.1%}".format, 0.02),
    _Metric("Fallbacks", lambda totals: totals.fallbacks, _format_count),
    _Metric("First token, median", lambda totals: totals.get_latency_percentile(50), format_duration, 0.01),
    _Metric("First token, p95", lambda totals: totals.get_latency_percentile(95), format_duration, 0.01),
    _Metric("Input tokens a run", lambda totals: totals.input_tokens_per_run, _format_count, 2),
    _Metric("Output tokens a run", lambda totals: totals.output_tokens_per_run, _format_count, 2),
]


def show_rollout(page_context: PageContext) -> Response:
    key = page_context.query.get("span", "day")
    if not (time_range := _TIME_RANGES.get(key)):
        raise InvalidRequestError(f"The span must be one of: {', '.join(_TIME_RANGES)}.")
    since = time.time() - time_range.period_count * time_range.period_seconds
    run_timeline = build_timeline(
        page_context.reader, since, time_range.period_seconds, time_range.period_count, MAX_LATENCY_SAMPLES_PER_PERIOD
    )
    settings = page_context.app.settings
    used_rollouts = reports.list_used_rollouts(page_context.reader, since)
    rollout = used_rollouts[0].state if used_rollouts else settings.rollout_state
    backend_names = [
        backend_name
        for backend_name in dict.fromkeys([rollout.source, rollout.target, *sorted(run_timeline.totals)])
        if backend_name in run_timeline.totals
    ]
    time_labels = [format_time(period.start, time_range.time_format) for period in run_timeline.periods]

    def get_series(metric: _Metric) -> dict[str, list[float | None]]:
        return {
            backend_name: [
                metric.get_value(period.metrics_by_backend[backend_name])
                if backend_name in period.metrics_by_backend
                else metric.empty_period_value
                for period in run_timeline.periods
            ]
            for backend_name in backend_names
        }

    return page_context.render_page(
        "rollout.html",
        configured_rollout=settings.rollout,
        has_rollout=rollout.source is not None,
        rollout_sentences=reports.describe_rollouts(used_rollouts, settings.rollout_state),
        unknown_counts=reports.count_unknown_outcomes(page_context.reader, since),
        span=key,
        time_ranges=_TIME_RANGES,
        timeline=run_timeline,
        backend_names=backend_names,
        metrics=_METRICS,
        charts=[
            build_line_chart(metric.title, time_labels, get_series(metric), metric.format_value, metric.min_axis_top)
            for metric in _METRICS
            if metric.min_axis_top
        ],
        is_latency_sampled=any(len(totals.latency_samples) < totals.timed for totals in run_timeline.totals.values()),
        max_samples=MAX_LATENCY_SAMPLES_PER_PERIOD,
    )
