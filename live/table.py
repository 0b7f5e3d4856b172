"""A pytest plugin that prints a table with one verdict for each check."""

import os

import pytest
from rich.console import Console
from rich.table import Table
from rich.text import Text

from live.server import token_usage

VERDICT_COLORS = {"works": "green", "refused": "cyan", "skipped": "yellow", "FAILED": "red"}
MAX_DETAIL_LENGTH = 400

rows = {}


def get_verdict(item, error):
    if error is None:
        return "works", dict(item.user_properties).get("detail", "")
    if isinstance(error, pytest.xfail.Exception):
        return "refused", error.msg
    if isinstance(error, pytest.skip.Exception):
        return "skipped", error.msg
    if isinstance(error, AssertionError):
        return "FAILED", str(error).partition("\nassert ")[0]
    return "FAILED", f"{type(error).__name__}: {error}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when != "call" and not call.excinfo:
        return report
    verdict, detail = get_verdict(item, call.excinfo and call.excinfo.value)
    if verdict in ("refused", "skipped") and item.get_closest_marker("core") and os.environ.get("LIVE_REQUIRE_CORE"):
        verdict, detail = "FAILED", f"a core check was {verdict}: {detail}"
        report.outcome, report.longrepr = "failed", detail
        vars(report).pop("wasxfail", None)  # With it, pytest would not count the failure.
    title = item.function.__doc__.splitlines()[0].format(**getattr(getattr(item, "callspec", None), "params", {}))
    if title not in rows or rows[title][0] != "FAILED":
        rows[title] = verdict, " ".join(detail.split())[:MAX_DETAIL_LENGTH]
    return report


def pytest_terminal_summary(terminalreporter):
    if not rows:
        return
    table = Table("Check", "Result", "Detail", box=None, pad_edge=False)
    table.columns[0].no_wrap, table.columns[1].no_wrap, table.columns[2].overflow = True, True, "fold"
    for title, (verdict, detail) in rows.items():
        table.add_row(title, Text(verdict, VERDICT_COLORS[verdict]), Text(detail))
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160
    with console.capture() as printed:
        console.print(table)
        console.print(f"\nThe server reported {token_usage['input']:,} tokens in and {token_usage['output']:,} out.")
    for line in ["", *printed.get().splitlines()]:
        terminalreporter.write_line(line.rstrip())
