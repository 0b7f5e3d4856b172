"""The tools that only a Foundry project hosts, and their conversion between classic agents and Responses.

A call is two output items, `X_call` and `X_call_output`, where X is the type of the Responses tool. The stored
`ToolCall` contains their arguments and output unchanged, so that they can be replayed.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote

from pydantic_core import from_json

from shim.model.content import uses_tool
from shim.model.objects import Json, Run, ToolCall

_CONNECTION_KEYS = ("connection_id", "index_connection_id")
_BING_BASE_URL = "https://api.bing.microsoft.com/v7.0"


@dataclass(frozen=True)
class FoundryTool:
    """The conversions for one tool in `FOUNDRY_TOOLS`."""

    type: str
    """The classic type of the tool, and of its calls."""
    responses_type: str
    convert_settings: Callable[[Json], Json]
    """Converts the classic settings to those of the Responses tool."""
    render_arguments: Callable[[str], Json]
    """Converts the backend's arguments to fields of the classic call."""
    render_output: Callable[[str], Json]
    """Converts the backend's output to fields of the classic call."""
    has_side_effects: bool = False
    """Whether a call runs the user's code, which may have side effects."""

    def build_definition(self, classic_settings: Json) -> Json:
        return {"type": self.responses_type, self.responses_type: self.convert_settings(classic_settings)}


# Settings


def _normalize_settings(settings: Json) -> Json:
    """Returns the non-empty `settings` under their Responses keys. The classic SDK sends "" for an unset value."""
    non_empty = {key: value for key, value in settings.items() if value not in ("", None)}
    return {"project_connection_id" if key in _CONNECTION_KEYS else key: value for key, value in non_empty.items()}


def _convert_settings_list(classic_key: str, responses_key: str, settings: Json) -> Json:
    return {responses_key: list(map(_normalize_settings, settings.get(classic_key) or []))}


_convert_searches = partial(_convert_settings_list, "search_configurations", "search_configurations")
_convert_indexes = partial(_convert_settings_list, "indexes", "indexes")
_convert_connections = partial(_convert_settings_list, "connections", "project_connections")


def _convert_openapi_settings(settings: Json) -> Json:
    settings = _normalize_settings({**settings, "functions": None})  # The service derives these from the spec.
    if (auth := settings.get("auth", {})).get("type") == "connection":
        settings["auth"] = {
            "type": "project_connection",
            "security_scheme": _normalize_settings(auth.get("security_scheme") or {}),
        }
    return settings


# Calls


def _parse_json_object(text: str) -> Json:
    with suppress(ValueError):
        if isinstance(value := from_json(text), dict):
            return value
    return {}


def _parse_query(arguments: str) -> str:
    return str(_parse_json_object(arguments).get("query", arguments))


def _render_request_url(path: str, arguments: str) -> Json:
    # The legacy service did not escape spaces or letters. Only characters that would change the query are escaped.
    query = re.sub(r"[%&#+\x00-\x1f]", lambda match: quote(match[0]), _parse_query(arguments))
    return {"requesturl": arguments and f"{_BING_BASE_URL}/{path}?q={query}"}


def _render_input(arguments: str) -> Json:
    return {"input": _parse_query(arguments)}


def _render_arguments(arguments: str) -> Json:
    return {"arguments": arguments}


def _render_output(output: str) -> Json:
    return {"output": output}


def _render_empty_metadata(output: str) -> Json:
    return {"response_metadata": "{}"}


def _render_documents(output: str) -> Json:
    """Renders AI Search results as a Python `repr`, which the legacy service sent and Agent Framework parses."""
    search_output = _parse_json_object(output)
    if not isinstance(search_output.get("documents"), list):
        return _render_output(output)
    documents = [document for document in search_output["documents"] if isinstance(document, dict)]
    urls, titles, ids = ([document.get(key) or "" for document in documents] for key in ("url", "title", "id"))
    metadata = {"urls": urls, "titles": titles, "get_urls": search_output.get("get_urls") or [], "ids": ids}
    return _render_output(repr({"summary": f"Retrieved {len(documents)} documents.", "metadata": metadata}))


_render_web_search = partial(_render_request_url, "search")
_render_custom_search = partial(_render_request_url, "custom/search")

FOUNDRY_TOOLS = {
    tool.type: tool
    for tool in (
        FoundryTool("bing_grounding", "bing_grounding", _convert_searches, _render_web_search, _render_empty_metadata),
        FoundryTool(
            "bing_custom_search",
            "bing_custom_search_preview",
            _convert_searches,
            _render_custom_search,
            _render_empty_metadata,
        ),
        FoundryTool("azure_ai_search", "azure_ai_search", _convert_indexes, _render_input, _render_documents),
        FoundryTool(
            "openapi", "openapi", _convert_openapi_settings, _render_arguments, _render_output, has_side_effects=True
        ),
        FoundryTool("azure_function", "azure_function", dict, _render_arguments, _render_output, has_side_effects=True),
        FoundryTool(
            "sharepoint_grounding", "sharepoint_grounding_preview", _convert_connections, _render_input, _render_output
        ),
        FoundryTool(
            "fabric_dataagent", "fabric_dataagent_preview", _convert_connections, _render_input, _render_output
        ),
    )
}

TOOLS_BY_RESPONSES_TYPE = {tool.responses_type: tool for tool in FOUNDRY_TOOLS.values()}
FOUNDRY_CALL_TYPES = {f"{tool.responses_type}_call": tool.type for tool in FOUNDRY_TOOLS.values()}
"""The call type for each output item type that starts a call."""
SIDE_EFFECT_ITEM_TYPES = {item for item, type in FOUNDRY_CALL_TYPES.items() if FOUNDRY_TOOLS[type].has_side_effects}
FOUNDRY_OUTPUT_ITEM_TYPES = {f"{item}_output" for item in FOUNDRY_CALL_TYPES}

UNSUPPORTED_TOOLS = ("mcp", "deep_research", "browser_automation", "computer_use_preview")
"""The classic tools that shim does not support. An imported agent may still have one."""


def build_replay_items(call: ToolCall) -> list[Json]:
    """Returns `call` as two input items. They omit `id`, which would link them to reasoning that is not sent."""
    type = f"{FOUNDRY_TOOLS[call.type].responses_type}_call"
    shared = {"call_id": call.id, **call.options, "status": "failed" if call.failed else "completed"}
    return [
        {"type": type, **shared, "arguments": call.arguments},
        {"type": f"{type}_output", **shared, "output": call.output or ""},
    ]


def can_have_side_effects(run: Run) -> bool:
    """Returns whether `run` can call a tool that runs the user's code."""
    return run.tool_choice != "none" and any(
        tool.has_side_effects and uses_tool(run, tool.type) for tool in FOUNDRY_TOOLS.values()
    )


def disable_side_effects(body: Json) -> Json:
    """Returns `body` made safe for a probe request: a backend can still run a call after the client disconnects."""
    tools = (TOOLS_BY_RESPONSES_TYPE.get(tool["type"]) for tool in body.get("tools", ()))
    return {**body, "tool_choice": "none"} if any(tool and tool.has_side_effects for tool in tools) else body
