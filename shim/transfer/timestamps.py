"""Converts the timestamps in an import file to Unix time.

A value is a number, ISO 8601, or a written date, which dateutil parses. Three guards prevent dateutil from returning
a wrong time: `_ZONE_NAME_BESIDE_OFFSET`, `_resolve_zone` and `_DEFAULT_DATES`.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import partial

from shim.legacy import serialization
from shim.model.objects import Json
from shim.sdk.extras import require_extra
from shim.transfer.fields import is_null
from shim.transfer.models import DateOrder

_NUMBER = re.compile(r"\d+([.,]\d+)?")
# `fromisoformat` accepts any separator after the date, so it would read the offset in 2025-03-31+02:00 as a time.
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d|$)")
_COMPACT_DATE = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?")  # 20250331140500
_NUMERIC_DATE = re.compile(r"(?<![\d:./-])(\d\d?)([./ -]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])")  # 31/03/25
_CHINESE_DATE = re.compile(r"(\d{4})年(\d\d?)月(\d\d?)日")
# JavaScript writes "GMT+0200 (Central European Time)". dateutil inverts the sign of an offset after a zone name.
_ZONE_NAME_BESIDE_OFFSET = re.compile(r"(?:GMT|UTC) ?(?=[+-]\d)|(?<=\d{4}) \([^()]*\)$")
# dateutil takes missing fields from a default. Only a complete date gives the same result with both of these.
_DEFAULT_DATES = (datetime(2004, 1, 1), datetime(2008, 3, 2))

_SPREADSHEET_DAYS_TO_1970 = 25_569
_DOTNET_SECONDS_TO_1970 = 62_135_596_800

_DateCandidates = dict[DateOrder, tuple[int, int, int]]
"""The (year, month, day) of a numeric date in each order in which it is valid."""


class TimestampParser:
    """The parser of one file's timestamps, which must all have the same `DateOrder`."""

    def __init__(self, order: DateOrder | None, read_all_values: Callable[[], Iterable[object]]) -> None:
        """Creates the parser. `read_all_values` rereads the column, at most once, to resolve an ambiguous date."""
        self._orders = [order] if order else list(DateOrder)
        self._read_all_values = read_all_values
        self._has_read_all_values = False

    def parse_timestamp(self, value: object) -> float | None:
        """Returns `value` as Unix time, or None if it is null. The default zone is UTC. Raises ValueError."""
        if is_null(value):
            return None
        if isinstance(value, dict):  # From MongoDB or Firestore.
            for key in ("$date", "$numberLong", "_seconds", "seconds"):
                if key in value:
                    whole_seconds = self.parse_timestamp(value[key])
                    return whole_seconds and whole_seconds + _parse_fraction(value)
        text = str(value).strip()
        if _COMPACT_DATE.fullmatch(text):
            return self._parse_written_date(text)
        if _NUMBER.fullmatch(text):
            return _parse_number(value, float(text.replace(",", ".")))
        if not isinstance(value, str):
            return serialization.parse_timestamp(value)
        if _ISO_DATE.match(text):
            with suppress(ValueError):
                parsed = datetime.fromisoformat(text)
                return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
        return self._parse_written_date(text)

    def _parse_written_date(self, text: str) -> float:
        try:
            order = self._resolve_order(text)
        except ValueError:
            _parse_with_dateutil(text, None)  # An unsupported format has precedence, since --dates would not fix it.
            raise
        return _parse_with_dateutil(text, order)

    def _resolve_order(self, text: str) -> DateOrder | None:
        """Returns the order of the numeric date in `text`, if any. Raises ValueError if it is ambiguous."""
        candidates = _list_date_candidates(text)
        if not candidates:
            return None
        if self._is_ambiguous(candidates):
            self._infer_order_from_column()
        valid_orders = [order for order in self._orders if order in candidates]
        if not valid_orders:
            raise ValueError(
                f"the date {text!r:.50} is {_format_orders(candidates)}, "
                f"but the file's dates are {_format_orders(self._orders)}"
            )
        if self._is_ambiguous(candidates):
            first_fields = " or the ".join(order.value.removesuffix("-first") for order in valid_orders)
            raise ValueError(
                f"the date {text!r:.50} could start with the {first_fields}, and no other date in the file resolves that. "
                f"Pass {_format_orders(valid_orders, '--dates ')}"
            )
        self._orders = valid_orders
        return valid_orders[0]

    def _is_ambiguous(self, candidates: _DateCandidates) -> bool:
        return len({candidates[order] for order in self._orders if order in candidates}) > 1

    def _infer_order_from_column(self) -> None:
        if self._has_read_all_values:
            return
        self._has_read_all_values = True
        for value in self._read_all_values():
            candidates = _list_date_candidates(value) if isinstance(value, str) else {}
            # A date that is valid in none of the orders is rejected when its line is read.
            self._orders = [order for order in self._orders if order in candidates] or self._orders
            if len(self._orders) == 1:
                return


def parse_time_in_any_order(value: object) -> float | None:
    """Returns the Unix time in the first valid `DateOrder`. Any other value, such as a status code, gives None."""
    for order in DateOrder:
        with suppress(ValueError):
            return TimestampParser(order, list).parse_timestamp(value if isinstance(value, dict) else str(value))
    return None


def _parse_with_dateutil(text: str, order: DateOrder | None) -> float:
    require_extra("import", "dateutil")
    from dateutil import parser

    normalized = _CHINESE_DATE.sub(r"\1-\2-\3 ", _ZONE_NAME_BESIDE_OFFSET.sub("", text))
    day_first, year_first = order == DateOrder.day_first, order == DateOrder.year_first
    parse = partial(parser.parse, normalized, dayfirst=day_first, yearfirst=year_first, tzinfos=_resolve_zone)
    default, other_default = _DEFAULT_DATES
    try:
        parsed: datetime = parse(default=default)
        may_be_partial = parsed.day == default.day or parsed.year == default.year
        if may_be_partial and parsed != parse(default=other_default):
            raise ValueError("incomplete date")
        return parsed.timestamp()
    except (ValueError, ArithmeticError):
        raise _build_format_error(text) from None


def _list_date_candidates(text: str) -> _DateCandidates:
    match = _NUMERIC_DATE.search(text)
    if not match:
        return {}
    first, second, third = int(match[1]), int(match[3]), int(match[4])
    dates = {DateOrder.day_first: (third, second, first), DateOrder.month_first: (third, first, second)}
    if len(match[1]) == len(match[4]) == 2:
        dates[DateOrder.year_first] = (first, second, third)
    return {order: date for order, date in dates.items() if 1 <= date[1] <= 12 and 1 <= date[2] <= 31}


def _format_orders(orders: Iterable[DateOrder], prefix: str = "") -> str:
    return " or ".join(prefix + order.value for order in orders)


def _parse_fraction(timestamp: Json) -> float:
    """Returns the fractional second of a Firestore or Protocol Buffers timestamp."""
    nanoseconds = timestamp.get("_nanoseconds") or timestamp.get("nanoseconds") or timestamp.get("nanos") or 0
    if not str(nanoseconds).isdecimal():
        raise _build_format_error(timestamp)
    return int(nanoseconds) / 1e9


def _parse_number(value: object, number: float) -> float | None:
    """Infers the unit from the magnitude. For dates of this century, the ranges of the units do not overlap."""
    if 36_526 <= number < 73_051:  # A spreadsheet's day number.
        return round((number - _SPREADSHEET_DAYS_TO_1970) * 86_400, 3)
    if 6.3e17 < number < 6.7e17:  # .NET ticks, which would otherwise be read as nanoseconds in 1990.
        return number / 1e7 - _DOTNET_SECONDS_TO_1970
    try:
        return serialization.parse_timestamp(value)
    except ValueError:
        raise _build_format_error(value) from None


def _resolve_zone(name: str | None, offset: int | None) -> tzinfo:
    # By default, dateutil uses the local zone and ignores an unknown name.
    if name and offset is None:
        raise ValueError("a zone name such as CST is ambiguous")
    return timezone(timedelta(seconds=offset or 0))


def _build_format_error(value: object) -> ValueError:
    return ValueError(
        f"the time {value!r:.50} is neither Unix time nor a complete date in a supported format. "
        "Write it as 2025-03-31 14:05:00, with any zone as an offset such as -05:00"
    )
