"""`shim compare`: prints the plan, prompts for confirmation, shows progress, and prints the results."""

import json
import statistics
import sys
from collections import Counter
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shim.admin.compare import Comparison
from shim.admin.comparison_sql import ComparedTurn, Difference, ModelResponse, sort_by_severity
from shim.admin.sampling import SampleFilter
from shim.app.application import App
from shim.app.environment import reject_unconfigured_backend
from shim.cli.output import create_console, format_single_line, replace_control_characters, show_progress
from shim.cli.threads import open_reader
from shim.model.errors import ShimError
from shim.model.objects import Json

_DIFFERENCE_LABELS: dict[Difference, str] = {
    "error": "Failed",
    "calls": "Different tool calls",
    "text": "Different text",
    "none": "The same",
}
_MAX_QUESTION_LENGTH = 300
_INTERRUPTED_EXIT_STATUS = 130


def run_compare(
    backend_name: str | None, model: str | None, sample_filter: SampleFilter, yes: bool, as_json: bool
) -> int:
    """Runs the comparison and returns the exit status. Only the results are written to standard output."""
    app, error_console = App(), create_console(stderr=True)
    # Fails on a missing or outdated store, which the call context would create or migrate.
    with open_reader(app.settings):
        context = app.create_operator_context()
    with (
        error_console.status("Choosing turns and counting their tokens") if error_console.is_terminal else nullcontext()
    ):
        comparison = Comparison(context, backend_name, model, sample_filter)
    reject_unconfigured_backend(context.create_backend_client(comparison.backend_name).endpoint)
    _print_plan(error_console, comparison)
    status, stop_reason = 0, None
    try:
        if comparison.unsent_count and not (yes or _prompt_for_confirmation(error_console)):
            status, stop_reason = 1, "Nothing was sent. To send without being asked, add --yes."
        elif comparison.unsent_count:
            _run_with_progress(error_console, comparison)
    except KeyboardInterrupt:
        status, stop_reason = (
            _INTERRUPTED_EXIT_STATUS,
            f"Interrupted, with {_format_turn_count(comparison.unsent_count)} not replayed.",
        )
    except ShimError as error:
        status, stop_reason = 1, f"Stopped, with {_format_turn_count(comparison.unsent_count)} not replayed. {error}"
    if as_json:
        print(json.dumps(_build_json_report(comparison, stop_reason), indent=2))
    elif comparison.results:
        _print_results(create_console(), comparison)
    if stop_reason:
        error_console.print(replace_control_characters(stop_reason), style="red")
    return status


def _print_plan(error_console: Console, comparison: Comparison) -> None:
    sample, tokens = comparison.sample, comparison.estimate_tokens_by_model()
    for reason, count in sample.skip_counts.most_common():
        error_console.print(format_single_line(f"Left out {_format_turn_count(count)}: {reason}."))
    if sample.reached_limit:
        error_console.print("The search ended at its limit. To reach older turns, add --assistant or --thread.")
    if not sample.turns:
        error_console.print("There is no turn to replay.")
        return
    destination = f"'{comparison.backend_name}' at {comparison.url}"
    error_console.print(
        format_single_line(
            f"This sends {_format_turn_count(len(sample.turns))}, about {tokens.total():,} input tokens, to {destination}:"
        )
    )
    for model, count in tokens.most_common():
        error_console.print(f"  {format_single_line(model)}: about {count:,}")
    output_token_count = sum(turn.stored.response.usage.output for turn in sample.turns)
    output_note = f" The stored answers took {output_token_count:,} output tokens." if output_token_count else ""
    error_console.print(f"Output, images and what the backend's own tools find cost more.{output_note}")


def _prompt_for_confirmation(error_console: Console) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    error_console.print("Send them? [y/N] ", end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _run_with_progress(error_console: Console, comparison: Comparison) -> None:
    """Runs `comparison` with a progress bar, or with one line per turn if standard error is not a terminal."""
    total = comparison.unsent_count
    columns = (bars.TextColumn("Replaying"), bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn())
    with show_progress(*columns) as bar:
        task = bar.add_task("", total=total)

        def report_progress() -> None:
            bar.advance(task)
            if not error_console.is_terminal:
                error_console.print(f"Replayed {total - comparison.unsent_count:,} of {total:,}.")

        comparison.replay_turns(report_progress)


def _build_json_report(comparison: Comparison, stop_reason: str | None) -> Json:
    def drop_unknown_fields(pairs: list[tuple[str, Any]]) -> Json:
        return {name: value for name, value in pairs if name != "unknown_fields"}

    counts = Counter(turn.difference for turn in comparison.results)
    return {
        "id": comparison.id if comparison.results else None,
        "backend": comparison.backend_name,
        "url": comparison.url,
        "estimated_input_tokens": comparison.estimate_tokens_by_model().total(),
        "left_out": comparison.sample.skip_counts,
        "search_reached_limit": comparison.sample.reached_limit,
        "not_replayed": comparison.unsent_count,
        "stopped": stop_reason,
        "differences": {kind: counts[kind] for kind in _DIFFERENCE_LABELS},
        "turns": [asdict(turn, dict_factory=drop_unknown_fields) for turn in sort_by_severity(comparison.results)],
    }


def _print_results(output: Console, comparison: Comparison) -> None:
    turns = sort_by_severity(comparison.results)
    for turn in turns:
        output.print(
            format_single_line(f"{_DIFFERENCE_LABELS[turn.difference]}: {turn.thread_id} {turn.run_id}"), style="bold"
        )
        output.print(f"Given: {format_single_line(turn.question, _MAX_QUESTION_LENGTH)}")
        for note in turn.notes:
            output.print(f"Note: {note}")
        output.print(_build_turn_table(turn), "", soft_wrap=False)
    counts = Counter(turn.difference for turn in turns)
    output.print(f"Comparison {comparison.id}, of {_format_turn_count(len(turns))}", style="bold")
    output.print(". ".join(f"{label}: {counts[kind]:,}" for kind, label in _DIFFERENCE_LABELS.items()) + ".")
    if skipped_count := comparison.sample.skip_counts.total():
        output.print(f"Left out: {skipped_count:,}.")
    output.print(_build_totals_table(turns))


def _build_turn_table(turn: ComparedTurn) -> Table:
    """Returns a table of the stored and the replayed response.

    The borders prevent message text from being mistaken for a heading or for the other response.
    """
    table = Table(box=box.SQUARE, expand=True)
    responses = {"Stored": turn.stored, "Replayed": turn.replayed}
    for name, response in responses.items():
        table.add_column(
            Text(format_single_line(f"{name}: {response.side} {response.model}")), ratio=1, overflow="fold"
        )
    table.add_row(*map(_format_content, responses.values()), end_section=True)
    table.add_row(*map(_format_metrics, responses.values()), style="dim")
    return table


def _format_content(response: ModelResponse) -> Text:
    parts = [(f"Calls {call.name or call.type}({call.arguments})", "cyan") for call in response.calls]
    parts += [(response.text, ""), (response.error or "", "red")]
    return Text("\n").join(Text(replace_control_characters(text), style=style) for text, style in parts if text)


def _format_metrics(response: ModelResponse) -> str:
    usage = response.usage
    tokens = f"{usage.input:,} in, {usage.output:,} out" if usage.input or usage.output else "-"
    first_token_time, total_time = map(_format_milliseconds, (response.first_token_seconds, response.seconds))
    return f"First token {first_token_time}, whole {total_time}\nTokens {tokens}"


def _build_totals_table(turns: list[ComparedTurn]) -> Table:
    """Returns the summary table. Each row covers only the turns that have its metric in both responses."""
    table = Table("", box=None, pad_edge=False)
    for heading in ("Stored", "Replayed", "Turns"):
        table.add_column(heading, justify="right")
    pairs = [(turn.stored, turn.replayed) for turn in turns]
    for label, name in (("First token, median", "first_token_seconds"), ("Whole answer, median", "seconds")):
        if times := [values for pair in pairs if None not in (values := [getattr(item, name) for item in pair])]:
            table.add_row(
                label,
                *(_format_milliseconds(statistics.median(column)) for column in zip(*times, strict=True)),
                f"{len(times):,}",
            )
    pairs_with_usage = [pair for pair in pairs if all(item.usage.input for item in pair)]
    for name in ("input", "output") if pairs_with_usage else ():
        sums = (sum(getattr(item.usage, name) for item in column) for column in zip(*pairs_with_usage, strict=True))
        table.add_row(f"{name.capitalize()} tokens", *(f"{item:,}" for item in sums), f"{len(pairs_with_usage):,}")
    if len(pairs_with_usage) < len(pairs):
        total_tokens = sum(replayed.usage.input + replayed.usage.output for _, replayed in pairs)
        table.add_row("All tokens spent", "-", f"{total_tokens:,}", f"{len(pairs):,}")
    return table


def _format_milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.0f} ms"


def _format_turn_count(count: int) -> str:
    return f"{count:,} turn{'s' * (count != 1)}"
