"""Conversion between tool calls as the backend represents them and `ToolCall`, which has the app's representation.

- A hosted call is an output item. Each type has its own fields for arguments and results, and its own replay format.
- To the model, an emulated file search or code interpreter is a function with JSON arguments and a text output. To the
  app, it is the hosted tool.
- `format_image_output` builds the output of a `text_to_image` call.
- `PreviousTurns` extracts what the next turn needs from a run's earlier calls.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone

from pydantic_core import from_json

from shim.model.objects import Entry, Json, Step, ToolCall
from shim.translation.foundry_tools import FOUNDRY_TOOLS

HOSTED_CALL_TYPES = {
    "code_interpreter_call": "code_interpreter",
    "file_search_call": "file_search",
    "web_search_call": "web_search",
    "image_generation_call": "text_to_image",
}
"""The call type for each output item type. Foundry's are in `foundry_tools`."""

INCLUDE_BY_TOOL_TYPE = {
    "code_interpreter": "code_interpreter_call.outputs",
    "file_search": "file_search_call.results",
    "web_search": "web_search_call.action.sources",
}
"""The `include` value that a request needs for each Responses tool type. Without it, calls have no output."""

_CODE_FENCE_PATTERN = re.compile(r"```\w*\n(.*?)\n?```\s*", re.DOTALL)


def get_item_arguments(item: Json) -> str:
    match item.get("type"):
        case "code_interpreter_call":
            return str(item.get("code") or "")
        case "file_search_call":
            return format_spaced_json({"queries": item.get("queries") or []})
        case "image_generation_call":
            return format_spaced_json({"prompt": item.get("revised_prompt") or "", "size": item.get("size") or ""})
        case "web_search_call" if "arguments" not in item:  # xAI uses a function call's fields.
            return format_spaced_json({"query": get_web_search_query(item)})
    arguments = item.get("arguments")
    return arguments if isinstance(arguments, str) else ""


def get_web_search_query(item: Json) -> str:
    action = item.get("action") or {}
    return "; ".join(action.get("queries") or []) or action.get("query") or ""


def add_call_results(call: ToolCall, item: Json, saved_files: Mapping[str, str | None]) -> ToolCall:
    """Returns a copy of `call` with the results from its finished `item`."""
    if call.type in FOUNDRY_TOOLS:
        output = item["output"] if isinstance(item["output"], str) else format_spaced_json(item["output"])
        return replace(call, output=output, options=get_function_options(item), failed=item.get("status") == "failed")
    results: list[Json]
    if call.type == "code_interpreter":
        results = []
        for output in item.get("outputs") or []:
            if output.get("type") == "logs":
                results.append(_parse_logs_output(output, item))
            elif file_id := saved_files.get(output.get("url")):
                results.append({"type": "image", "image": {"file_id": file_id}})
    elif call.type == "web_search":
        action = item.get("action") or {}
        sources = action.get("sources") or ([{"url": action["url"]}] if action.get("url") else [])
        results = [{**source, "query": get_web_search_query(item)} for source in sources]
    elif call.type == "text_to_image":
        url = f"data:image/{item.get('output_format') or 'png'};base64,{item.get('result')}"
        results = [{"url": url}] if item.get("result") else []
    else:
        results = item.get("results") or []
    return replace(call, results=results, failed=item.get("status") == "failed")


def get_function_options(item: Json) -> Json:
    """Returns the name of an OpenAPI operation or Azure Function as call options.

    `ToolCall.name` is reserved for the app's functions.
    """
    return {"name": item["name"]} if item.get("name") else {}


def _parse_logs_output(output: Json, item: Json) -> Json:
    logs = output.get("logs") or ""
    # Model Studio, recognizable by a `container_id` equal to the item's `id`, wraps logs in a Markdown fence.
    fenced = _CODE_FENCE_PATTERN.fullmatch(logs) if item.get("container_id") == item.get("id") else None
    return {"type": "logs", "logs": fenced[1] if fenced else logs}


def build_replay_item(call: ToolCall, backend_fields: Json) -> Json:
    """Returns the hosted `call` as a Responses input item."""
    item = {"type": f"{call.type}_call", "status": "failed" if call.failed else "completed", **backend_fields}
    if call.type == "code_interpreter":
        return {
            **item,
            "code": call.arguments,
            "outputs": [result for result in call.results if result["type"] == "logs"],
        }
    if call.type == "file_search":
        return {"queries": [], **item, **({"results": call.results} if call.results else {})}
    return item


def format_spaced_json(value: object) -> str:
    """Serializes `value` as DashScope did: with spaces after separators, and non-ASCII characters unescaped."""
    return json.dumps(value, ensure_ascii=False)


FILE_SEARCH, CODE_INTERPRETER = "file_search", "code_interpreter"

_CODE_FIELD_PATTERN = re.compile(r'"code"\s*:\s*"')
# The complete characters of a partial JSON string. A high surrogate matches only once the next character has arrived.
_COMPLETE_CHARACTERS_PATTERN = re.compile(
    r'(?:[^"\\]+|(?:\\u[dD][89abAB]\w\w)(?=[^\\]|\\[^u]|\\u\w{4})|\\u(?![dD][89abAB])\w{4}|\\[^u]|\\u(?=\w{0,3}\W))*'
)
_ESCAPES_PATTERN = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


class CodeArgumentParser:
    """An incremental parser that extracts the code from streamed `{"code": "..."}` arguments."""

    def __init__(self) -> None:
        self._buffer = ""
        self._is_in_code = False

    def parse_chunk(self, chunk: str) -> str:
        """Returns the code that can be decoded once `chunk` is appended."""
        self._buffer += chunk
        if not self._is_in_code:
            if not (opening := _CODE_FIELD_PATTERN.search(self._buffer)):
                return ""
            self._is_in_code, self._buffer = True, self._buffer[opening.end() :]
        complete = _COMPLETE_CHARACTERS_PATTERN.match(self._buffer)
        assert complete
        self._buffer = self._buffer[complete.end() :]
        # An invalid JSON escape is left unchanged: small models write regular expressions with them.
        return _ESCAPES_PATTERN.sub(_decode_escapes, complete[0])


def _decode_escapes(escapes: re.Match[str]) -> str:
    return str(json.loads(f'"{escapes[0]}"')).encode(errors="replace").decode()


def to_app_arguments(type: str, raw_arguments: str) -> str:
    """Converts the model's `raw_arguments` to the format of the hosted tool `type`."""
    if type == CODE_INTERPRETER:
        return CodeArgumentParser().parse_chunk(raw_arguments)
    return format_spaced_json({"queries": [_parse_query(raw_arguments)]}) if type == FILE_SEARCH else raw_arguments


def _parse_query(raw_arguments: str) -> str:
    with suppress(ValueError, AttributeError):
        values = from_json(raw_arguments)
        # A small model may use any name for the single parameter.
        query = next(filter(None, [values.get("query"), *values.values()]), "")
        return " ".join(map(str, query)) if isinstance(query, list) else str(query)
    return ""


def get_search_query(call: ToolCall) -> str:
    return str(from_json(call.arguments)["queries"][0])


def to_model_arguments(call: ToolCall) -> str:
    """Returns the arguments of `call` in the format in which they are replayed to the model."""
    if call.type == CODE_INTERPRETER:
        return format_spaced_json({"code": call.arguments})
    return format_spaced_json({"query": get_search_query(call)}) if call.type == FILE_SEARCH else call.arguments


def to_model_output(call: ToolCall) -> str:
    """Returns the output of `call` for the model. A search's is built from `results`, so its text is stored once."""
    if call.type != FILE_SEARCH or call.output:
        return call.output or ""
    return (
        "\n\n".join(map(_format_passage, call.results))
        or "[The passages are no longer shown. Search again if need be.]"
    )


def _format_passage(result: Json) -> str:
    return f"[doc{result['number']}] {result['filename']}\n{result['text']}"


_BEIJING_TIMEZONE = timezone(timedelta(hours=8))


def format_image_output(
    urls: list[str],
    *,
    failure_count: int = 0,
    error: str = "",
    request_id: str = "",
    started_at: float = 0,
    ended_at: float = 0,
) -> str:
    """Returns JSON in Model Studio's image task format. No backend supplies `task_id` or `scheduled_time`."""
    task = {
        "task_id": "",
        "task_status": "SUCCEEDED" if urls else "FAILED",
        "submit_time": _format_time(started_at),
        "scheduled_time": "",
        "end_time": _format_time(ended_at),
        "results": [{"url": url} for url in urls],
        "task_metrics": {"TOTAL": len(urls) + failure_count, "SUCCEEDED": len(urls), "FAILED": failure_count},
        **({"message": error} if error else {}),
    }
    return format_spaced_json({"request_id": request_id, "output": task, "usage": {"image_count": len(urls)}})


def _format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, _BEIJING_TIMEZONE).strftime("%Y-%m-%d %H:%M:%S.%f")[:-3] if seconds else ""


@dataclass(frozen=True)
class PreviousTurns:
    """The messages and tool steps that the run has created so far, oldest first."""

    entries: Sequence[Entry] = ()

    def list_call_ids(self) -> list[str]:
        return [call.id for call in _list_calls(self.entries)]

    def get_search_results(self) -> dict[int, Json]:
        """Returns the results of emulated file searches, by citation number."""
        return {
            result["number"]: result
            for call in _list_calls(self.entries)
            for result in call.results
            if "number" in result
        }

    def list_pending_chart_ids(self) -> list[str]:
        """Returns the file ids of the code interpreter images generated since the last message."""
        steps = list(itertools.takewhile(lambda entry: isinstance(entry, Step), reversed(self.entries)))
        return [id for call in _list_calls(steps[::-1]) for id in list_chart_ids(call)]


def list_chart_ids(call: ToolCall) -> list[str]:
    return [result["image"]["file_id"] for result in call.results if "image" in result]


def _list_calls(entries: Sequence[Entry]) -> list[ToolCall]:
    return [call for entry in entries if isinstance(entry, Step) for call in entry.calls]
