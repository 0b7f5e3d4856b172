"""DashScope's request bodies. Where Alibaba states no limit, OpenAI's applies."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from shim.dialects import openai_requests as openai
from shim.dialects.base import Array, BodyModel, Messages, RequestModels, build_tagged_union
from shim.model import inputs
from shim.model.content import build_code_attachment, build_code_resources, build_text_part
from shim.model.objects import Json

DEFAULT_LAST_MESSAGES = 10
MAX_FILES = 20

FileIds = Annotated[list[str], Field(max_length=MAX_FILES)]

_PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


class Plugin(BodyModel):
    type: str
    description: str | None = None


class Function(BodyModel):
    name: str = Field(min_length=1, max_length=64)
    description: str | None = None
    parameters: Json | None = None
    required: Array[str] | None = None

    @model_validator(mode="after")
    def _normalize_parameters(self) -> "Function":
        if self.parameters:
            # DashScope also accepted `required` outside the schema.
            required = {"required": self.required} if self.required else {}
            self.parameters = _normalize_schema_types(required | self.parameters)
        return self


def _normalize_schema_types(schema: Any) -> Any:
    """Returns `schema` with JSON Schema type names. DashScope also accepted Python's, such as "str"."""
    if not isinstance(schema, dict):
        return schema
    normalized = dict(schema)
    if isinstance(schema.get("type"), str):
        normalized["type"] = _PYTHON_TYPES.get(schema["type"], schema["type"])
    if "items" in schema:
        normalized["items"] = _normalize_schema_types(schema["items"])
    if isinstance(schema.get("properties"), dict):
        normalized["properties"] = {
            name: _normalize_schema_types(subschema) for name, subschema in schema["properties"].items()
        }
    return normalized


class FunctionTool(BodyModel):
    type: str
    function: Function


class Retrieval(BodyModel):
    pipeline_id: Annotated[Array[str], Field(min_length=1)]
    multiknowledge_rerank_top_n: int | None = Field(None, ge=1, le=50)
    rerank_top_n: int | None = Field(None, ge=1, le=50)
    parameters: Json | None = None

    @field_validator("pipeline_id", mode="before")
    @classmethod
    def _coerce_to_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value


class Rag(Plugin):
    prompt_ra: Retrieval


Tool: Any = build_tagged_union(
    function=FunctionTool,
    code_interpreter=Plugin,
    quark_search=Plugin,
    calculator=Plugin,
    text_to_image=Plugin,
    rag=Rag,
)


class MetadataFields(BodyModel):
    metadata: Json | None = None


class MetadataChange(MetadataFields):
    def to_input(self) -> Json | None:
        return self.metadata


class NewMessage(MetadataFields):
    role: Literal["user", "assistant"] = "user"
    content: openai.Text
    file_ids: FileIds = []

    def to_input(self) -> inputs.NewMessage:
        return inputs.NewMessage(
            role=self.role,
            content=[build_text_part(self.content)],
            attachments=[build_code_attachment(id) for id in self.file_ids],
            metadata=self.metadata or {},
        )


class NewThread(MetadataFields):
    messages: Messages[NewMessage] = []

    def to_input(self) -> inputs.NewThread:
        return inputs.NewThread(
            metadata=self.metadata or {}, messages=[message.to_input() for message in self.messages]
        )


class ThreadChanges(MetadataFields):
    def to_input(self) -> inputs.ThreadChanges:
        return inputs.ThreadChanges(metadata=self.metadata)


class Options(openai.CommonOptions):
    """The fields that an assistant and a run have in common."""

    metadata: Json | None = None
    tools: Annotated[list[Tool], Field(max_length=openai.MAX_TOOLS)] | None = None
    top_k: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=1)

    def _build_options(self, file_ids: list[str]) -> inputs.OptionChanges:
        return replace(
            self._build_common_options(),
            tool_resources=build_code_resources(file_ids) if file_ids else None,
            top_k=self.top_k,
            max_tokens=self.max_tokens,
        )


class AssistantFields(Options):
    name: str | None = Field(None, max_length=256)
    description: str | None = Field(None, max_length=512)
    file_ids: FileIds = []

    def _build_changes(self) -> inputs.AssistantChanges:
        # The SDK sends empty `file_ids` and `metadata` with every update, so empty means unchanged.
        return inputs.AssistantChanges(
            options=self._build_options(self.file_ids),
            name=self.name,
            description=self.description,
            metadata=self.metadata or None,
        )


class AssistantChanges(AssistantFields):
    def to_input(self) -> inputs.AssistantChanges:
        return self._build_changes()


class NewAssistant(AssistantFields):
    model: str = Field(min_length=1)

    def to_input(self) -> inputs.NewAssistant:
        return inputs.NewAssistant(self.model, self._build_changes())


class NewFile(BodyModel):
    file_id: str = Field(min_length=1)

    def to_input(self) -> str:
        return self.file_id


class AdditionalMessage(NewMessage):
    """A message in a run request. The Java SDK also serializes its request options here, at their defaults."""

    security_check: Literal[False] = Field(False, alias="securityCheck")
    parameters: BodyModel | None = None
    headers: BodyModel | None = None


ToolChoice: Any = build_tagged_union(
    text=Literal["none", "auto", "required"], function=openai.FunctionChoice, code_interpreter=openai.TypedObject
)


class RunFields(openai.CommonRunFields, Options):
    additional_instructions: openai.Instructions | None = None
    additional_messages: Messages[AdditionalMessage] = []
    tool_choice: ToolChoice = "auto"
    # It has no effect: the Java SDK sends it with every run, and Alibaba's Java samples expect prose.
    response_format: Literal["json_object"] | None = None

    def _build_run_with_additions(self) -> inputs.NewRun:
        run = self._build_run(self._build_options([]), self.metadata)
        return replace(
            run,
            last_messages=run.last_messages if self.truncation_strategy else DEFAULT_LAST_MESSAGES,
            additional_instructions=self.additional_instructions,
            additional_messages=[message.to_input() for message in self.additional_messages],
        )


class NewRun(RunFields):
    def to_input(self) -> inputs.NewRun:
        return self._build_run_with_additions()


class NewThreadAndRun(RunFields):
    thread: NewThread | None = None

    def to_input(self) -> inputs.NewThreadAndRun:
        return inputs.NewThreadAndRun(
            self.thread.to_input() if self.thread else inputs.NewThread(), self._build_run_with_additions()
        )


class ToolOutput(openai.ToolOutput):
    tool_call_id: str = ""


class ToolOutputs(openai.ToolOutputs):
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
    metadata_change=MetadataChange,
)
