"""OpenAI's request bodies, with the legacy service's limits. Each class validates one JSON object."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from shim.dialects.base import (
    MAX_TEXT_LENGTH,
    Array,
    BodyModel,
    Messages,
    RequestModels,
    build_tagged_union,
    limit_length,
    to_stored_json,
)
from shim.model import inputs
from shim.model.content import build_text_part
from shim.model.objects import Json
from shim.translation.request import MIN_OUTPUT_TOKENS

MAX_TOOLS = 128

Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], limit_length(16)
]
Instructions = Annotated[str, Field(max_length=256_000)]
Name = Annotated[str, Field(max_length=64, pattern=r"^[a-zA-Z0-9_-]+$")]
Id = Annotated[str, Field(min_length=1, max_length=256)]
Detail = Literal["auto", "low", "high"]
PromptBudget = Annotated[int, Field(ge=256)]
CompletionBudget = Annotated[int, Field(ge=MIN_OUTPUT_TOKENS)]  # The schema said 256, but the service accepted 16.


def _require_non_empty(text: str) -> str:
    if not text:
        raise ValueError("Message content must be non-empty.")
    return text


Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH), AfterValidator(_require_non_empty)]


class Function(BodyModel):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class FunctionTool(BodyModel):
    type: str
    function: Function


class TypedObject(BodyModel):
    type: str


class RankingOptions(BodyModel):
    ranker: Literal["auto", "default_2024_08_21"] = "default_2024_08_21"
    score_threshold: float = Field(0.0, ge=0, le=1)
    hybrid_search: Json | None = None


class SearchOptions(BodyModel):
    max_num_results: int | None = Field(None, ge=1, le=50)
    ranking_options: RankingOptions = Field(default_factory=lambda: RankingOptions.model_validate({}))


class SearchTool(TypedObject):
    file_search: SearchOptions = Field(default_factory=lambda: SearchOptions.model_validate({}))


TOOLS: Json = {"function": FunctionTool, "code_interpreter": TypedObject, "file_search": SearchTool}
Tool: Any = build_tagged_union(**TOOLS)


class CodeResources(BodyModel):
    file_ids: list[Id] = Field([], max_length=20)


class SearchResources(BodyModel):
    vector_store_ids: list[Id] = Field([], max_length=1)


class ToolResources(BodyModel):
    code_interpreter: CodeResources | None = None
    file_search: SearchResources | None = None


class ChunkSizes(BodyModel):
    max_chunk_size_tokens: int = Field(ge=100, le=4096)
    chunk_overlap_tokens: int = Field(ge=0)

    @model_validator(mode="after")
    def _check_overlap(self) -> "ChunkSizes":
        if self.chunk_overlap_tokens * 2 > self.max_chunk_size_tokens:
            raise ValueError("'chunk_overlap_tokens' must not exceed half of 'max_chunk_size_tokens'.")
        return self


class StaticChunking(TypedObject):
    static: ChunkSizes


ChunkingStrategy: Any = build_tagged_union(auto=TypedObject, static=StaticChunking)


class InlineVectorStore(BodyModel):
    file_ids: Array[Id] | None = None
    chunking_strategy: ChunkingStrategy | None = None
    metadata: Metadata | None = None


class NewSearchResources(SearchResources):
    vector_stores: Annotated[list[InlineVectorStore], Field(max_length=1)] | None = None

    @model_validator(mode="after")
    def _check_single_vector_store(self) -> "NewSearchResources":
        if self.vector_stores and self.vector_store_ids:
            raise ValueError("Specify either 'vector_store_ids' or 'vector_stores', not both.")
        self.vector_stores = self.vector_stores or None
        return self


class NewToolResources(ToolResources):
    file_search: NewSearchResources | None = None


class JsonSchema(BodyModel):
    name: Name
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool = False


class JsonSchemaFormat(TypedObject):
    json_schema: JsonSchema


RESPONSE_FORMATS: Json = {"text_": TypedObject, "json_object": TypedObject, "json_schema": JsonSchemaFormat}
ResponseFormat: Any = build_tagged_union(text=Literal["auto"], **RESPONSE_FORMATS)


class TextPart(TypedObject):
    text: Text


class ImageUrl(BodyModel):
    url: str = Field(max_length=2 * MAX_TEXT_LENGTH)
    detail: Detail = "auto"


class ImageUrlPart(TypedObject):
    image_url: ImageUrl


class ImageFile(BodyModel):
    file_id: str
    detail: Detail = "auto"


class ImageFilePart(TypedObject):
    image_file: ImageFile


Part: Any = build_tagged_union(text_=TextPart, image_url=ImageUrlPart, image_file=ImageFilePart)
Content: Any = build_tagged_union(text=Text, array=Annotated[Array[Part], Field(min_length=1)])


class AttachedTool(BodyModel):
    type: Literal["code_interpreter", "file_search"]


class Attachment(BodyModel):
    file_id: Id
    tools: Array[AttachedTool] = []


class MetadataFields(BodyModel):
    metadata: Metadata | None = None


class MetadataChange(MetadataFields):
    def to_input(self) -> Json | None:
        return self.metadata


class NewMessage(MetadataFields):
    role: Literal["user", "assistant"]
    content: Content
    attachments: Array[Attachment] = []

    @model_validator(mode="after")
    def _check_images(self) -> "NewMessage":
        parts = self.content if isinstance(self.content, list) else []
        if self.role == "assistant" and any(part.type != "text" for part in parts):
            raise ValueError("Invalid 'content': only messages with role 'user' can contain images.")
        return self

    def to_input(self) -> inputs.NewMessage:
        if isinstance(self.content, str):
            content = [build_text_part(self.content)]
        else:
            content = [
                build_text_part(part.text) if isinstance(part, TextPart) else part.as_json() for part in self.content
            ]
        attachments = [attachment.as_json() for attachment in self.attachments]
        return inputs.NewMessage(role=self.role, content=content, attachments=attachments, metadata=self.metadata or {})


class ThreadChanges(MetadataFields):
    tool_resources: ToolResources | None = None

    def to_input(self) -> inputs.ThreadChanges:
        return inputs.ThreadChanges(metadata=self.metadata, tool_resources=to_stored_json(self.tool_resources))


class NewThread(MetadataFields):
    tool_resources: NewToolResources | None = None
    messages: Messages[NewMessage] = []

    def to_input(self) -> inputs.NewThread:
        return inputs.NewThread(
            metadata=self.metadata or {},
            tool_resources=to_stored_json(self.tool_resources) or {},
            messages=[message.to_input() for message in self.messages],
        )


class CommonOptions(MetadataFields):
    """The fields that an assistant and a run have in every dialect."""

    model: str | None = Field(None, min_length=1)
    instructions: Instructions | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)

    def _build_common_options(self) -> inputs.OptionChanges:
        return inputs.OptionChanges(
            model=self.model,
            instructions=self.instructions,
            tools=None if self.tools is None else [tool.as_json() for tool in self.tools],
            temperature=self.temperature,
            top_p=self.top_p,
        )


class Options(CommonOptions):
    """The fields that an assistant and a run have in common."""

    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    response_format: ResponseFormat | None = None

    def _build_options(self, resources: ToolResources | None) -> inputs.OptionChanges:
        return replace(
            self._build_common_options(),
            tool_resources=to_stored_json(resources),
            reasoning_effort=self.reasoning_effort,
            response_format=to_stored_json(self.response_format),
        )


class AssistantFields(Options):
    name: str | None = Field(None, max_length=256)
    description: str | None = Field(None, max_length=512)
    tool_resources: ToolResources | None = None

    def _build_changes(self) -> inputs.AssistantChanges:
        null_fields = {name for name in self.model_fields_set if getattr(self, name) is None}
        return inputs.AssistantChanges(
            options=self._build_options(self.tool_resources),
            name=self.name,
            description=self.description,
            metadata=self.metadata,
            cleared=frozenset(null_fields),
        )


class AssistantDeclaration(AssistantFields):
    """An assistant in the settings or in a file. Unlike a request, a declaration cannot create a vector store."""

    model: str = Field(min_length=1)

    def to_input(self) -> inputs.NewAssistant:
        return inputs.NewAssistant(self.model, self._build_changes())


class NewAssistant(AssistantDeclaration):
    tool_resources: NewToolResources | None = None


class AssistantChanges(AssistantFields):
    cleared_by_null = (
        "name", "description", "instructions", "temperature", "top_p", "reasoning_effort", "response_format"
    )  # fmt: skip

    def to_input(self) -> inputs.AssistantChanges:
        return self._build_changes()


class ChosenFunction(BodyModel):
    name: str


class FunctionChoice(TypedObject):
    function: ChosenFunction


TOOL_CHOICES: Json = {
    "text": Literal["none", "auto", "required"],
    "function": FunctionChoice,
    "code_interpreter": TypedObject,
    "file_search": TypedObject,
}
ToolChoice: Any = build_tagged_union(**TOOL_CHOICES)


class Truncation(BodyModel):
    type: Literal["auto", "last_messages"]
    last_messages: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _check_count(self) -> "Truncation":
        if self.type == "last_messages" and self.last_messages is None:
            raise ValueError("Missing required parameter: 'truncation_strategy.last_messages'.")
        return self

    def get_message_limit(self) -> int | None:
        return self.last_messages if self.type == "last_messages" else None


class CommonRunFields(BodyModel):
    """The fields that a run has in every dialect and that an assistant does not have."""

    assistant_id: str
    stream: bool = False
    max_prompt_tokens: PromptBudget | None = None
    max_completion_tokens: CompletionBudget | None = None
    truncation_strategy: Truncation | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def _build_run(self, options: inputs.OptionChanges, metadata: Json | None) -> inputs.NewRun:
        return inputs.NewRun(
            assistant_id=self.assistant_id,
            options=options,
            stream=self.stream,
            metadata=metadata or {},
            parallel_tool_calls=self.parallel_tool_calls,
            last_messages=self.truncation_strategy.get_message_limit() if self.truncation_strategy else None,
            tool_choice=to_stored_json(self.tool_choice),
            max_prompt_tokens=self.max_prompt_tokens,
            max_completion_tokens=self.max_completion_tokens,
        )


class NewRun(CommonRunFields, Options):
    additional_instructions: Instructions | None = None
    additional_messages: Messages[NewMessage] = []

    def to_input(self) -> inputs.NewRun:
        return replace(
            self._build_run(self._build_options(None), self.metadata),
            additional_instructions=self.additional_instructions,
            additional_messages=[message.to_input() for message in self.additional_messages],
        )


class NewThreadAndRun(CommonRunFields, Options):
    thread: NewThread | None = None
    tool_resources: ToolResources | None = None

    def to_input(self) -> inputs.NewThreadAndRun:
        thread = self.thread.to_input() if self.thread else inputs.NewThread()
        return inputs.NewThreadAndRun(thread, self._build_run(self._build_options(self.tool_resources), self.metadata))


class ToolOutput(BodyModel):
    tool_call_id: str = Field(min_length=1)
    output: str = Field("", max_length=MAX_TEXT_LENGTH)


class ToolOutputs(BodyModel):
    tool_outputs: Array[ToolOutput]
    stream: bool = False

    def to_input(self) -> inputs.ToolOutputs:
        outputs = [inputs.ToolOutput(output.tool_call_id, output.output) for output in self.tool_outputs]
        return inputs.ToolOutputs(outputs, self.stream)


MODELS = RequestModels(
    new_assistant=NewAssistant,
    assistant_declaration=AssistantDeclaration,
    assistant_changes=AssistantChanges,
    new_thread=NewThread,
    thread_changes=ThreadChanges,
    new_message=NewMessage,
    new_run=NewRun,
    new_thread_and_run=NewThreadAndRun,
    tool_outputs=ToolOutputs,
    metadata_change=MetadataChange,
)
