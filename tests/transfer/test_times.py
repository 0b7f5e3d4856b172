"""Timestamp formats of SDKs, databases and spreadsheets."""

import re

import pytest

from shim.transfer.timestamps import TimestampParser
from tests.transfer.samples import ROWS, START_TIME, format_csv, list_messages, run_import

FEBRUARY_1, JANUARY_2 = 1738368000, 1735776000


@pytest.mark.parametrize(
    "value",
    [
        "3/31/2025 14:05", "3/31/25 2:05:00 PM", "31.03.2025 14:05:00", "31-03-2025 14:05", "2025/03/31 14:05",
        "31 Mar 2025 14:05", "March 31, 2025 at 2:05 PM", "31-MAR-25 14:05:00", "2025年3月31日 14:05",
        "Mon, 31 Mar 2025 14:05:00 GMT", "Mon Mar 31 2025 16:05:00 GMT+0200 (Central European Summer Time)",
        "2025-03-31 09:05:00.0000000 -05:00", "20250331140500", 202503311405, "20250331T140500Z",
        "45747.5868055556", 638790267000000000, {"$date": "2025-03-31T14:05:00Z"},
        {"_seconds": START_TIME, "_nanoseconds": 0}, START_TIME * 10**9, "2025-03-31 16:05:00 UTC +02:00",
        "2025-03-31 14:05:00 UTC", "2025-03-31 16:05:00+02", "2025-03-31 16:05:00 +0200",
    ],
    ids=str,
)  # fmt: skip
def test_timestamp_is_parsed(value):
    assert TimestampParser(None, list).parse_timestamp(value) == START_TIME


@pytest.mark.parametrize(
    "value", ["14:05", "March 2025", "31 March", "2025-03-31 14:05 CST", "31/31/2025", "soon", True]
)
def test_partial_or_ambiguous_timestamp_is_rejected(value):
    with pytest.raises(ValueError, match="time"):
        TimestampParser(None, list).parse_timestamp(value)


@pytest.mark.parametrize(
    "value",
    [
        "/Date(1743429900000)/",
        "31-MAR-25 02.05.00.000000000 PM",
        "2025-03-31 22:05:00 +0800 CST",
        "2025-03-31 14:05:00 +0000 UTC",
        "2025-03-31T16:05+02:00[Europe/Paris]",
        "2025-03-31+02:00",
    ],
)
def test_unsupported_format_is_rejected_with_its_value(value):
    with pytest.raises(ValueError, match=f"{re.escape(value)}.*Write it as 2025-03-31 14:05:00"):
        TimestampParser(None, list).parse_timestamp(value)


@pytest.mark.parametrize(
    ("other", "options", "expected"),
    [
        ("31/03/2025", [], FEBRUARY_1),
        ("03/31/2025", [], JANUARY_2),
        ("04/04/2025", ["--dates", "day-first"], FEBRUARY_1),
        ("04/04/2025", ["--dates", "month-first"], JANUARY_2),
    ],
)
def test_column_or_option_determines_date_order(sync_client, tmp_path, other, options, expected):
    rows = [{**ROWS[2], "created_at": "01/02/2025"}, {**ROWS[3], "created_at": other}]
    run_import(tmp_path, format_csv(rows), *options)
    assert list_messages(sync_client)[0] == ("user", "Yes", expected)


def test_nanoseconds_are_included():
    assert (
        TimestampParser(None, list).parse_timestamp({"_seconds": START_TIME, "_nanoseconds": 250_000_000})
        == START_TIME + 0.25
    )


def test_leading_two_digit_year_requires_the_dates_option(sync_client, tmp_path):
    text = format_csv([{**ROWS[2], "created_at": "25/03/31 14:05"}, {**ROWS[3], "created_at": "25/04/01 14:05"}])
    assert "Pass --dates day-first or --dates year-first" in run_import(tmp_path, text)[1]
    run_import(tmp_path, text, "--dates", "year-first")
    assert [time for *_, time in list_messages(sync_client)] == [START_TIME, START_TIME + 86_400]


def test_a_column_with_both_orders_is_rejected(tmp_path):
    rows = [{**ROWS[2], "created_at": date} for date in ("31/03/2025", "03/31/2025")]
    assert "line 3: the date '03/31/2025' is month-first, but" in run_import(tmp_path, format_csv(rows))[1]
