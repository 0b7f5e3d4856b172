"""Foundry's hosted tools: validation of their definitions in a request, and rendering of their calls in a step.

`translation/foundry_tools.py` has the table of these tools.
"""

from pydantic import create_model

from shim.dialects.base import Array, BodyModel
from shim.dialects.openai_requests import TypedObject
from shim.model.events import ArgumentsDelta, CallProgress
from shim.model.objects import Json, ToolCall
from shim.translation.foundry_tools import FOUNDRY_TOOLS


class ToolSettings(BodyModel, extra="allow"):
    """A tool's settings. shim validates the fields that it rewrites; the project validates the rest during a run."""


class SearchSettings(ToolSettings):
    search_configurations: Array[Json]


class ConnectionSettings(ToolSettings):
    connections: Array[Json] | None = None


class Auth(ToolSettings):
    type: str
    security_scheme: Json | None = None


class OpenApiSettings(ToolSettings):
    auth: Auth


class SearchIndexes(BodyModel):
    """The `azure_ai_search` part of `tool_resources`."""

    indexes: Array[Json] = []


def _create_definition_model(name: str, settings: type[ToolSettings]) -> type[BodyModel]:
    fields: Json = {name: (settings, ...)}
    return create_model(name, __base__=TypedObject, **fields)


_SETTINGS_MODELS: dict[str, type[ToolSettings]] = {
    "bing_grounding": SearchSettings,
    "bing_custom_search": SearchSettings,
    "openapi": OpenApiSettings,
    "azure_function": ToolSettings,
    "sharepoint_grounding": ConnectionSettings,
    "fabric_dataagent": ConnectionSettings,
}

DEFINITION_MODELS = {
    type: _create_definition_model(type, _SETTINGS_MODELS[type]) if type in _SETTINGS_MODELS else TypedObject
    for type in FOUNDRY_TOOLS
}
"""The model of each tool's definition, by type."""


def render_hosted_call(call: ToolCall) -> Json | None:
    """Returns the JSON of `call` in a step, or None if its type is not in `FOUNDRY_TOOLS`."""
    if not (tool := FOUNDRY_TOOLS.get(call.type)):
        return None
    output = dict.fromkeys(tool.render_output("")) if call.output is None else tool.render_output(call.output)
    return _render_call_fields(call, tool.render_arguments(call.arguments) | output)


def render_hosted_call_delta(event: ArgumentsDelta | CallProgress) -> Json | None:
    """Returns only the fields that `event` adds to its call, or None. Frameworks report every field in a delta."""
    call, tool = event.call, FOUNDRY_TOOLS[event.call.type]
    if isinstance(event, ArgumentsDelta):
        return _render_call_fields(call, tool.render_arguments(event.text))
    if event.stage == "output":
        return _render_call_fields(call, tool.render_output(call.output or ""))
    return render_hosted_call(call) if event.stage == "opened" else None


def _render_call_fields(call: ToolCall, fields: Json) -> Json:
    fields = call.options | fields
    # The SDK declares an OpenAPI call's fields under its type, and Semantic Kernel reads them under `function`.
    keys = (call.type, "function") if call.type == "openapi" else (call.type,)
    return {"id": call.id, "type": call.type, **dict.fromkeys(keys, fields)}
