"""The Jinja environment with its filters, and the geometry of the line charts that `rollout.html` draws as SVG."""

import itertools
import json
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import jinja2
from starlette.responses import HTMLResponse

from shim.admin.reports import get_failure_cause
from shim.admin.threads import stringify_metadata
from shim.model.objects import Json, Message, Run, apply_model_override
from shim.translation.citations import CITATION_MARKER_PATTERN


def render_template(template: str, status: int = 200, /, **values: object) -> HTMLResponse:
    return HTMLResponse(_environment.get_template(template).render(values).encode(errors="replace"), status)


def build_url(section: str, id: str | None = None, /, **query: object) -> str:
    """Returns the URL of a console page. Empty `query` parameters are omitted."""
    path = f"/{section}/{quote(id, safe='')}" if id else f"/{section}"
    parameters = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(parameters)}" if parameters else path


def format_time(timestamp: float, pattern: str = "%Y-%m-%d %H:%M") -> str:
    """Formats `timestamp` in the local time zone."""
    try:
        return time.strftime(pattern, time.localtime(timestamp))
    except (OverflowError, OSError, ValueError):
        return "an unknown time"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def as_text(value: object, indent: int | None = None) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent)


def _split_at_citations(text: Json) -> list[str | int]:
    """Splits the text part `text` into strings, with each citation marker replaced by the citation's number."""
    value, segments, position = text["value"], list[str | int](), 0
    for number, annotation in enumerate(text.get("annotations") or [], 1):
        start = annotation.get("start_index") if isinstance(annotation, dict) else None
        if isinstance(start, int) and start >= position and (marker := CITATION_MARKER_PATTERN.match(value, start)):
            segments += [value[position:start], number]
            position = marker.end()
    return [*segments, value[position:]]


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[:max_length]}…"


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _is_http_url(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"https?://[^\s/\\]\S*", value, re.IGNORECASE) is not None


class _JsonAwareEnvironment(jinja2.Environment):
    """An environment in which a missing key of JSON data is falsy and renders as empty, since imports may lack any key.

    An undefined variable, or a missing attribute of any other object, still raises `jinja2.UndefinedError`.
    """

    def getattr(self, obj: Any, attribute: str) -> Any:
        return _allow_missing_json_key(obj, super().getattr(obj, attribute))

    def getitem(self, obj: Any, argument: Any) -> Any:
        return _allow_missing_json_key(obj, super().getitem(obj, argument))


def _allow_missing_json_key(container: object, value: object) -> object:
    if isinstance(value, jinja2.StrictUndefined) and isinstance(container, Mapping | list | str | int | float | None):
        return jinja2.ChainableUndefined()
    return value


_environment = _JsonAwareEnvironment(
    loader=jinja2.PackageLoader("shim.console"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals |= {
    "build_url": build_url,
    "get_cause": get_failure_cause,
    "apply_model_override": apply_model_override,
}
_environment.filters |= {
    "format_time": format_time,
    "format_duration": format_duration,
    "as_text": as_text,
    "stringify_metadata": stringify_metadata,
    "split_at_citations": _split_at_citations,
    "truncate_text": _truncate_text,
    "format_count": _format_count,
    "format_number": "{:,}".format,
}
_environment.tests |= {
    "http_url": _is_http_url,
    "run": lambda value: isinstance(value, Run),
    "message": lambda value: isinstance(value, Message),
}


LEFT, RIGHT, TOP, BOTTOM = 56, 408, 10, 160
"""The edges of the plot, in the units of the SVG's view box."""


class Point(NamedTuple):
    """A position in the SVG's view box, with its label."""

    x: float
    y: float
    label: str


class Chart(NamedTuple):
    """One metric over time, with a line for each backend."""

    title: str
    lines: dict[str, list[list[Point]]]
    """The contiguous segments of each backend's line. A period with no value is a gap, not a zero."""
    y_ticks: list[Point]
    x_ticks: list[Point]


def build_line_chart(
    title: str,
    time_labels: list[str],
    values: dict[str, list[float | None]],
    format_value: Callable[[float], str],
    min_axis_top: float,
) -> Chart:
    """Returns a chart of `values`, which has one value per time label for each backend.

    The y axis ranges from 0 to at least `min_axis_top`.
    """
    top = _round_up_axis_limit(max([min_axis_top, *(value or 0 for line in values.values() for value in line)]))

    def build_point(index: int, value: float, label: str) -> Point:
        x = LEFT + (RIGHT - LEFT) * index / (len(time_labels) - 1)
        return Point(round(x, 1), round(BOTTOM - (BOTTOM - TOP) * value / top, 1), label)

    def split_segments(line: list[float | None]) -> list[list[Point]]:
        points = (
            None if value is None else build_point(i, value, f"{time_labels[i]}: {format_value(value)}")
            for i, value in enumerate(line)
        )
        return [list(filter(None, segment)) for has_values, segment in itertools.groupby(points, bool) if has_values]

    return Chart(
        title,
        {backend_name: split_segments(line) for backend_name, line in values.items()},
        [build_point(0, level, format_value(level)) for level in (0, top / 2, top)],
        [build_point(index, 0, time_labels[index]) for index in (0, len(time_labels) // 2, len(time_labels) - 1)],
    )


def _round_up_axis_limit(value: float) -> float:
    """Rounds `value` up to 1, 2, 4, 6 or 8 times a power of ten, so that the middle tick is a round number too."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 4, 6, 8, 10) if step * unit >= value)
