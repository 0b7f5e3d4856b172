"""Objects that the real SDKs build and serialize are imported with all their fields."""

import dataclasses
import json

import pytest
from azure.ai.agents import models as azure
from openai.pagination import SyncCursorPage
from openai.types import FileObject
from openai.types.beta import Assistant, Thread
from openai.types.beta.threads import Message, Run
from openai.types.beta.threads.runs import RunStep

from tests.transfer.samples import START_TIME, run_import

# openai 1.30 has no model for `json_schema` or a refusal part.
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")

SCHEMA = {"type": "object", "properties": {"cityName": {"default": None}, "schema_": {"type": "string"}}}
FUNCTION = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": False}}
RANKING = {"ranker": "auto", "score_threshold": 0.5, "hybrid_search": {"embedding_weight": 1, "text_weight": 2}}
RESOURCES = {"code_interpreter": {"file_ids": ["file-1"]}, "file_search": {"vector_store_ids": ["vs_1"]}}
ASSISTANT = {
    "id": "asst_1", "object": "assistant", "created_at": START_TIME, "model": "m", "metadata": {"userId": "7"},
    "tools": [FUNCTION, {"type": "code_interpreter"}, {"type": "file_search", "file_search": {"ranking_options": RANKING}}],
    "tool_resources": RESOURCES,
    "response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA, "strict": False}},
}  # fmt: skip
THREAD = {
    "id": "thread_1", "object": "thread", "created_at": START_TIME, "metadata": {"userId": "7"},
    "tool_resources": RESOURCES,
}  # fmt: skip
CITATIONS = [
    {"type": type, "text": "[1]", "start_index": 0, "end_index": 3, type: {"file_id": "file-2"}}
    for type in ("file_citation", "file_path")
]
MESSAGE = {
    "id": "msg_1", "object": "thread.message", "created_at": START_TIME, "thread_id": "thread_1", "role": "assistant",
    "assistant_id": "asst_1", "run_id": "run_1", "metadata": {"userId": "7"},
    "status": "incomplete", "incomplete_details": {"reason": "max_tokens"},
    "attachments": [{"file_id": "file-2", "tools": [{"type": "file_search"}]}],
    "content": [
        {"type": "text", "text": {"value": "[1]", "annotations": CITATIONS}},
        {"type": "image_file", "image_file": {"file_id": "file-3"}},
        {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
        {"type": "refusal", "refusal": "No."},
    ],
}  # fmt: skip
RUN = {"id": "run_1", "object": "thread.run", "thread_id": "thread_1", "assistant_id": "asst_1", "tools": []}
STEP_DETAILS = {"type": "message_creation", "message_creation": {"message_id": "msg_1"}}
STEP = {**RUN, "id": "step_1", "object": "thread.run.step", "run_id": "run_1", "step_details": STEP_DETAILS}
FILE = {"id": "file-1", "object": "file", "filename": "a.csv"}

OPENAI_SERIALIZERS = {
    "model_dump": lambda model: model.model_dump(),
    "model_dump_json": lambda model: json.loads(model.model_dump_json()),
    "model_dump_json as a string": lambda model: model.model_dump_json(),
    "to_dict": lambda model: model.to_dict(),
    "to_dict with attribute names": lambda model: model.to_dict(use_api_names=False, exclude_unset=False),
}


def import_objects(tmp_path, objects, **dump_options):
    status, output = run_import(tmp_path, json.dumps(objects, **dump_options))
    assert status == 0 and "1 assistants, 1 threads, 1 messages" in output, output
    assert "Skipped 1 thread.run objects" in output and "Skipped 1 thread.run.step objects" in output


def assert_has_fields(actual, expected):
    assert {key: actual[key] for key in expected} == expected


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("serializer", OPENAI_SERIALIZERS)
def test_openai_objects_round_trip(sync_client, tmp_path, serializer, is_paged):
    fields = {Assistant: ASSISTANT, Thread: THREAD, Message: MESSAGE, Run: RUN, RunStep: STEP, FileObject: FILE}
    models = [
        SyncCursorPage[model].construct(data=[values], has_more=False) if is_paged else model.construct(**values)
        for model, values in fields.items()
    ]
    import_objects(tmp_path, list(map(OPENAI_SERIALIZERS[serializer], models)))
    beta = sync_client.beta
    assert_has_fields(beta.assistants.retrieve("asst_1").to_dict(exclude_none=True), ASSISTANT)
    assert_has_fields(beta.threads.retrieve("thread_1").to_dict(exclude_none=True), THREAD)
    assert_has_fields(beta.threads.messages.retrieve("msg_1", thread_id="thread_1").to_dict(exclude_none=True), MESSAGE)


def test_azure_objects_round_trip(sync_agents, tmp_path):
    spec = {"paths": {"/cityNames/{cityId}": {"get": {"operationId": "getCity", "default": None}}}}
    queue = azure.AzureFunctionStorageQueue(storage_service_endpoint="https://example.com", queue_name="q")
    function = azure.AzureFunctionDefinition(
        function=azure.FunctionDefinition(name="g", parameters=SCHEMA),
        input_binding=azure.AzureFunctionBinding(storage_queue=queue),
        output_binding=azure.AzureFunctionBinding(storage_queue=queue),
    )
    api = azure.OpenApiFunctionDefinition(name="cities", spec=spec, auth=azure.OpenApiAnonymousAuthDetails())
    tools = [
        azure.OpenApiToolDefinition(openapi=api),
        azure.AzureFunctionToolDefinition(azure_function=function),
        azure.AzureAISearchToolDefinition(),
    ]
    if hasattr(azure, "ToolConnection"):  # Only the SDK's beta releases have these tools.
        connections = [azure.ToolConnection(connection_id="connection")]
        fabric = azure.FabricDataAgentToolParameters(connection_list=connections)
        sharepoint = azure.SharepointGroundingToolParameters(connection_list=connections)
        tools.append(azure.MicrosoftFabricToolDefinition(fabric_dataagent=fabric))
        tools.append(azure.SharepointToolDefinition(sharepoint_grounding=sharepoint))
    search = azure.AzureAISearchToolResource(index_list=[azure.AISearchIndexResource(index_name="cities")])
    agent = azure.Agent({**ASSISTANT, "tools": [tool.as_dict() for tool in tools]})
    agent.tool_resources = azure.ToolResources(azure_ai_search=search)
    thread = azure.AgentThread(THREAD)
    message = azure.ThreadMessage({**MESSAGE, "content": MESSAGE["content"][:-1]})  # Foundry has no refusal part.
    models = [agent, thread, message, azure.ThreadRun(RUN), azure.RunStep(STEP)]
    import_objects(tmp_path, [model.as_dict() for model in models])
    assert_has_fields(sync_agents.get_agent("asst_1").as_dict(), agent.as_dict())
    assert_has_fields(sync_agents.threads.get("thread_1").as_dict(), THREAD)
    assert_has_fields(sync_agents.messages.get("thread_1", "msg_1").as_dict(), message.as_dict())


@pytest.mark.parametrize("serialize", [vars, dataclasses.asdict])
def test_dashscope_objects_round_trip(dashscope, tmp_path, serialize):
    response = {"status_code": 200, "request_id": "r", "created_at": START_TIME * 1000, "metadata": {"userId": "7"}}
    tools = [{"type": "code_interpreter"}, {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    content = [{"type": "text", "text": {"value": "你好", "annotations": []}}]
    models = [
        dashscope.Assistant(
            id="asst_a-1", model="m", tools=tools, file_ids=[], top_k=5, code="", message="", **response
        ),
        dashscope.Thread(id="thread_1", **response),
        dashscope.ThreadMessage(id="message_1", thread_id="thread_1", role="user", content=content, **response),
        dashscope.Run(status="completed", **RUN, **response),
        dashscope.RunStep(status="completed", type="message_creation", **STEP, **response),
    ]
    import_objects(tmp_path, models, default=serialize)
    assistant, message = dashscope.Assistants.get("asst_a-1"), dashscope.Messages.list("thread_1").data[0]
    assert (assistant.top_k, assistant.tools[1].function.parameters) == (5, SCHEMA)
    assert (message.id, message.created_at, message.content[0].text.value) == ("message_1", START_TIME * 1000, "你好")
    assert dashscope.Threads.get("thread_1").metadata == {"userId": "7"}
