"""Foundry's request bodies, defined as subclasses of OpenAI's."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from shim.dialects import foundry_tools
from shim.dialects import openai_requests as openai
from shim.dialects.base import Array, BodyModel, Messages, RequestModels, build_tagged_union
from shim.model import inputs
from shim.translation.foundry_tools import UNSUPPORTED_TOOLS

_UPLOAD_HINT = "Upload the file, and pass its id instead."
_UNSUPPORTED_FIELD_HINTS = {
    "data_source": _UPLOAD_HINT,
    "data_sources": _UPLOAD_HINT,
    "mcp": "It has no MCP tool.",
    "tool_approvals": "It has no MCP tool.",
}


def remove_unsupported_fields(fields: object) -> object:
    """Returns `fields` without unsupported ones, which the SDK sends empty. Raises ValueError if one has a value."""
    if not isinstance(fields, dict):
        return fields
    for name, hint in _UNSUPPORTED_FIELD_HINTS.items():
        if fields.get(name):
            raise ValueError(f"shim does not support '{name}'. {hint}")
    return {name: value for name, value in fields.items() if name not in _UNSUPPORTED_FIELD_HINTS}


class UnsupportedFieldFilter(BodyModel):
    """A base for objects in which Foundry accepted fields that shim does not support."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported_fields(cls, value: object) -> object:
        return remove_unsupported_fields(value)


class UnsupportedTool(openai.TypedObject):
    @model_validator(mode="before")
    @classmethod
    def _reject_tool(cls, value: Any) -> None:
        raise ValueError(f"shim does not support the tool '{value['type']}'.")


class ConnectedAgent(BodyModel):
    id: openai.Id
    name: openai.Name
    description: str


class ConnectedAgentTool(openai.TypedObject):
    connected_agent: ConnectedAgent


_UNSUPPORTED_TOOL_MODELS = dict.fromkeys(UNSUPPORTED_TOOLS, UnsupportedTool)

Tool: Any = build_tagged_union(
    **openai.TOOLS, **foundry_tools.DEFINITION_MODELS, connected_agent=ConnectedAgentTool, **_UNSUPPORTED_TOOL_MODELS
)
ToolChoice: Any = build_tagged_union(
    **openai.TOOL_CHOICES,
    **dict.fromkeys([*foundry_tools.DEFINITION_MODELS, "connected_agent"], openai.TypedObject),
    **_UNSUPPORTED_TOOL_MODELS,
)
ResponseFormat: Any = build_tagged_union(text=Literal["auto", "none"], **openai.RESPONSE_FORMATS)


class CodeResources(UnsupportedFieldFilter, openai.CodeResources):
    pass


class SearchResources(openai.SearchResources):
    @model_validator(mode="before")
    @classmethod
    def _reject_inline_vector_stores(cls, value: object) -> object:
        """Rejects `vector_stores`: Foundry creates an inline vector store only from `data_sources`."""
        if not isinstance(value, dict):
            return value
        remove_unsupported_fields({"data_sources": value.get("vector_stores")})
        return {name: field for name, field in value.items() if name != "vector_stores"}


class ToolResources(UnsupportedFieldFilter, openai.ToolResources):
    code_interpreter: CodeResources | None = None
    file_search: SearchResources | None = None
    azure_ai_search: foundry_tools.SearchIndexes | None = None


class Attachment(UnsupportedFieldFilter, openai.Attachment):
    pass


class NewMessage(openai.NewMessage):
    attachments: Array[Attachment] = []  # type: ignore[assignment]


class ThreadChanges(openai.ThreadChanges):
    tool_resources: ToolResources | None = None


class NewThread(openai.NewThread):
    tool_resources: ToolResources | None = None  # type: ignore[assignment]
    messages: Messages[NewMessage] = []  # type: ignore[assignment]


class Options(openai.Options):
    """The fields that an agent and a run have in common."""

    tools: Annotated[list[Tool], Field(max_length=openai.MAX_TOOLS)] | None = None
    response_format: ResponseFormat | None = None


class NewAssistant(Options, openai.AssistantDeclaration):
    model: str = Field(min_length=1)
    tool_resources: ToolResources | None = None


class AssistantChanges(Options, openai.AssistantChanges):
    tool_resources: ToolResources | None = None


class NewRun(Options, openai.NewRun):
    tool_choice: ToolChoice = "auto"
    tool_resources: ToolResources | None = None
    additional_messages: Messages[NewMessage] = []  # type: ignore[assignment]

    def to_input(self) -> inputs.NewRun:
        return replace(super().to_input(), options=self._build_options(self.tool_resources))


class NewThreadAndRun(Options, openai.NewThreadAndRun):
    tool_choice: ToolChoice = "auto"
    tool_resources: ToolResources | None = None
    thread: NewThread | None = None


class ToolOutput(openai.ToolOutput):
    type: Literal["function_call_output"] | None = None


class ToolOutputs(UnsupportedFieldFilter, openai.ToolOutputs):
    tool_outputs: Array[ToolOutput]  # type: ignore[assignment]


MODELS = RequestModels(
    new_assistant=NewAssistant,
    assistant_declaration=NewAssistant,
    assistant_changes=AssistantChanges,
    new_thread=NewThread,
    thread_changes=ThreadChanges,
    new_message=NewMessage,
    new_run=NewRun,
    new_thread_and_run=NewThreadAndRun,
    tool_outputs=ToolOutputs,
    metadata_change=openai.MetadataChange,
)
