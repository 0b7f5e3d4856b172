"""Foundry's hosted tools, through the real azure-ai-agents SDK and a scripted project endpoint."""

import ast
import json
import logging
from dataclasses import replace

import pytest
from azure.ai.agents import models
from azure.core.exceptions import HttpResponseError

import shim
from shim.engine.runner import heartbeat
from shim.model.objects import Assistant, Thread
from shim.store.database import open_database
from shim.store.repository import open_repository
from shim.testing import Annotation, Call, Cut, HttpError, Incomplete, Pause, Reasoning, Text
from tests.support.app import PENDING_STATUSES, WEATHER_TOOL, get_input_texts, wait_until
from tests.support.app import get_text_deltas as deltas_of
from tests.support.dashscope_app import dump_sdk_object
from tests.support.foundry import build_agents_client, build_project_url
from tests.support.foundry_tools import (
    CALL_ARGUMENTS,
    CALL_OUTPUT,
    CONNECTION_ID,
    OPENAPI_SPEC,
    OPENAPI_TOOL,
    build_call_and_output,
)

slow = pytest.mark.slow

PROJECT_CONNECTION = {"project_connection_id": CONNECTION_ID}
MARKER = "【3:0†source】"
QUEUE = models.AzureFunctionStorageQueue(storage_service_endpoint="https://queues.example", queue_name="q")
BINDING = {
    "type": "storage_queue",
    "storage_queue": {"queue_service_endpoint": "https://queues.example", "queue_name": "q"},
}
FUNCTION = {"name": "order", "description": "Orders tea", "parameters": {"type": "object", "properties": {}}}
EXPECTED_SEARCH_OUTPUT = {
    "summary": "Retrieved 1 documents.",
    "metadata": {
        "urls": ["https://s.example/"],
        "titles": ["Tom's tea"],
        "get_urls": ["https://s.example/docs/7"],
        "ids": ["7"],
    },
}
NAMED_CALL = {"name": "order", "arguments": CALL_ARGUMENTS, "output": CALL_OUTPUT}

HAS_PREVIEWS = hasattr(models, "FabricTool")  # 1.1.0 lacks three of the tools.
BING_TOOL = models.BingGroundingTool(CONNECTION_ID, count=3)
SEARCH_TOOL = models.AzureAISearchTool(CONNECTION_ID, "teas")

# The SDK's tool, the Responses tool's type and settings, and the fields of the step's call.
TOOLS = {
    "bing_grounding": (
        BING_TOOL,
        "bing_grounding",
        {"search_configurations": [{**PROJECT_CONNECTION, "count": 3}]},
        {"requesturl": "https://api.bing.microsoft.com/v7.0/search?q=tea %26 cake", "response_metadata": "{}"},
    ),
    "bing_custom_search": (
        HAS_PREVIEWS and models.BingCustomSearchTool(CONNECTION_ID, "mine"),
        "bing_custom_search_preview",
        {"search_configurations": [{**PROJECT_CONNECTION, "instance_name": "mine", "count": 5}]},
        {"requesturl": "https://api.bing.microsoft.com/v7.0/custom/search?q=tea %26 cake", "response_metadata": "{}"},
    ),
    "azure_ai_search": (
        SEARCH_TOOL,
        "azure_ai_search",
        {"indexes": [{**PROJECT_CONNECTION, "index_name": "teas", "query_type": "simple", "top_k": 5}]},
        {"input": "tea & cake", "output": repr(EXPECTED_SEARCH_OUTPUT)},
    ),
    "openapi": (
        OPENAPI_TOOL,
        "openapi",
        {
            "name": "shop",
            "description": "A shop",
            "spec": OPENAPI_SPEC,
            "default_params": [],
            "auth": {"type": "project_connection", "security_scheme": PROJECT_CONNECTION},
        },
        NAMED_CALL,
    ),
    "azure_function": (
        models.AzureFunctionTool(**FUNCTION, input_queue=QUEUE, output_queue=QUEUE),
        "azure_function",
        {"function": FUNCTION, "input_binding": BINDING, "output_binding": BINDING},
        NAMED_CALL,
    ),
    "sharepoint_grounding": (
        HAS_PREVIEWS and models.SharepointTool(CONNECTION_ID),
        "sharepoint_grounding_preview",
        {"project_connections": [PROJECT_CONNECTION]},
        {"input": "tea & cake", "output": CALL_OUTPUT},
    ),
    "fabric_dataagent": (
        HAS_PREVIEWS and models.FabricTool(CONNECTION_ID),
        "fabric_dataagent_preview",
        {"project_connections": [PROJECT_CONNECTION]},
        {"input": "tea & cake", "output": CALL_OUTPUT},
    ),
}
TOOLS = {type: row for type, row in TOOLS.items() if row[0]}


def build_url_citation(start, length=None, url="https://tea.example"):
    end = start + (len(MARKER) if length is None else length)
    return Annotation({"type": "url_citation", "url": url, "title": "Tea", "start_index": start, "end_index": end})


class AgentChat:
    """One agent and one thread."""

    def __init__(self, agents, tool=BING_TOOL, extra_tools=(), **thread_options):
        self.agents = agents
        tools = [*tool.definitions, *extra_tools]
        self.agent = agents.create_agent(model="m", tools=tools, tool_resources=tool.resources)
        self.id = agents.threads.create(**thread_options).id
        agents.messages.create(self.id, role="user", content="Tea?")

    def run_agent(self, **options):
        return self.wait_for_run(self.agents.runs.create(self.id, agent_id=self.agent.id, **options))

    def wait_for_run(self, run):
        return wait_until(
            lambda: (
                (current_run := self.agents.runs.get(self.id, run.id)).status not in PENDING_STATUSES and current_run
            )
        )

    def stream_events(self):
        with self.agents.runs.stream(self.id, agent_id=self.agent.id) as stream:
            for name, data, _ in stream:
                yield name.removeprefix("thread."), data

    def list_steps(self, run):
        return list(self.agents.run_steps.list(self.id, run.id, order="asc"))

    def get_last_text(self):
        return next(iter(self.agents.messages.list(self.id))).content[0].text


def has_item(body, type):
    return any(item["type"] == type for item in body["input"])


def extract_text_deltas(events):
    texts = [data.delta.content[0].text for name, data in events if name == "message.delta"]
    return [(text.value, *(annotation["text"] for annotation in text.annotations or [])) for text in texts]


@slow
@pytest.mark.parametrize("type", TOOLS)
def test_a_tool_is_declared_streamed_and_listed(sync_agents, backend, type, caplog):
    tool, hosted_type, settings, fields = TOOLS[type]
    backend.reply(*build_call_and_output(hosted_type), "Hot.")
    chat = AgentChat(sync_agents, tool)
    events = list(chat.stream_events())

    assert backend.requests[0].body["tools"] == [{"type": hosted_type, hosted_type: settings}]
    assert backend.probes == []
    names = [name.removeprefix("run.step.") for name, _ in events[3:]]
    assert names[:7] == ["created", "in_progress", "delta", "delta", "delta", "completed", "created"]
    deltas = [data.delta.step_details.tool_calls[0] for name, data in events if name == "run.step.delta"]
    streamed = [(key, value) for delta in deltas for key, value in delta[type].items() if value and key != "name"]
    assert streamed == [(key, value) for key, value in fields.items() if key != "name"]

    step, _ = chat.list_steps(events[0][1])
    (call,) = step.step_details.tool_calls
    assert call.as_dict() == {
        "id": deltas[0].id,
        "type": type,
        type: fields,
        **({"function": fields} if type == "openapi" else {}),
    }
    assert events[8][1].step_details == step.step_details
    assert "unknown" not in caplog.text


@slow
def test_a_polled_search_is_read_as_agent_framework_reads_it(agents, backend):
    backend.reply(*build_call_and_output("azure_ai_search"), Text("Hot", MARKER, build_url_citation(3), "."))
    chat = AgentChat(agents, SEARCH_TOOL)
    output = chat.list_steps(chat.run_agent())[0].step_details.tool_calls[0].azure_ai_search["output"]
    assert ast.literal_eval(output)["metadata"]["get_urls"] == ["https://s.example/docs/7"]
    message_text = chat.get_last_text()
    assert isinstance(message_text.annotations[0], models.MessageTextUrlCitationAnnotation)
    assert message_text.as_dict() == {
        "value": f"Hot{MARKER}.",
        "annotations": [
            {
                "type": "url_citation",
                "text": MARKER,
                "start_index": 3,
                "end_index": 15,
                "url_citation": {"url": "https://tea.example", "title": "Tea"},
            }
        ],
    }


@slow
def test_search_index_precedence_is_run_then_thread_then_agent(sync_agents, backend):
    backend.default = lambda request: ["Hot."]
    thread_tool, run_tool = (models.AzureAISearchTool(CONNECTION_ID, name) for name in ("thread's", "run's"))
    chat = AgentChat(sync_agents, SEARCH_TOOL, tool_resources=thread_tool.resources)
    chat.run_agent(), chat.run_agent(tool_resources=run_tool.resources), AgentChat(sync_agents, SEARCH_TOOL).run_agent()
    sent = [request.body["tools"][0]["azure_ai_search"]["indexes"] for request in backend.requests]
    assert [index["index_name"] for (index,) in sent] == ["thread's", "run's", "teas"]
    run = AgentChat(sync_agents).run_agent(tools=SEARCH_TOOL.definitions)
    assert (run.status, "'azure_ai_search' tool has no index" in run.last_error.message) == ("failed", True)


@slow
def test_tool_choice_restricts_the_declared_tools(sync_agents, backend):
    chat = AgentChat(sync_agents, SEARCH_TOOL, [*BING_TOOL.definitions, WEATHER_TOOL])
    backend.reply(*build_call_and_output("azure_ai_search"), "Hot.")
    backend.reply("Cold.")
    assert chat.run_agent(tool_choice=models.AgentsNamedToolChoice(type="azure_ai_search")).status == "completed"
    assert chat.run_agent(tool_choice="none").status == "completed"
    declared = [
        ([tool["type"] for tool in request.body["tools"]], request.body["tool_choice"]) for request in backend.requests
    ]
    assert declared == [(["azure_ai_search"], "required"), (["function"], "none")]


@slow
@pytest.mark.parametrize(
    "tool",
    [
        {"type": "bing_grounding", "bing_grounding": {"search_configurations": ["c"]}},
        {"type": "sharepoint_grounding", "sharepoint_grounding": {"connections": 1}},
        {"type": "openapi", "openapi": {"name": "shop", "spec": {}, "auth": "key"}},
    ],
)
def test_malformed_definition_is_rejected_at_agent_creation(sync_agents, tool):
    with pytest.raises(HttpResponseError, match=rf"tools\[0\]\.{tool['type']}\.") as caught:
        sync_agents.create_agent(model="m", tools=[tool])
    assert caught.value.status_code == 400


@slow
class TestCallOutputPairing:
    def test_parallel_calls_are_paired_with_their_outputs(self, sync_agents, backend):
        (first, first_output), (second, second_output) = (
            build_call_and_output("openapi", "c1", "one"),
            build_call_and_output("openapi", "c2", "two"),
        )
        backend.reply(first, second, second_output, first_output, "Hot.")
        chat = AgentChat(sync_agents, OPENAPI_TOOL)
        steps = chat.list_steps(chat.run_agent())[:-1]
        assert [step.step_details.tool_calls[0]["function"]["output"] for step in steps] == ["one", "two"]

    def test_text_does_not_wait_for_an_output_that_never_comes(self, sync_agents, backend):
        backend.reply(build_call_and_output("bing_grounding")[0], Text("Hot", pause := Pause(), "."))
        events = AgentChat(sync_agents).stream_events()
        assert next(data.text for name, data in events if name == "message.delta") == "Hot"
        pause.release()
        assert "run.completed" in dict(events)

    def test_call_truncated_before_its_output_fails_its_step(self, sync_agents, backend):
        backend.reply(build_call_and_output("openapi")[0], Incomplete())
        chat = AgentChat(sync_agents, OPENAPI_TOOL)
        run = chat.run_agent()
        assert (run.status, [step.status for step in chat.list_steps(run)]) == ("incomplete", ["failed"])

    @pytest.mark.parametrize("ending", ["failed", "cancelled"])
    def test_executed_call_is_retained_when_its_run_ends_early(self, sync_agents, backend, ending):
        backend.reply(*build_call_and_output("openapi", output="Ordered"), Cut() if ending == "failed" else Pause())
        backend.reply("It is on its way.")
        chat, events = AgentChat(sync_agents, OPENAPI_TOOL), {}
        for name, data in chat.stream_events():
            events[name] = data
            if ending == "cancelled" and name == "run.step.delta" and "Ordered" in str(data):
                sync_agents.runs.cancel(chat.id, events["run.created"].id)
        assert "run.step.completed" in events
        assert [step.status for step in chat.list_steps(events[f"run.{ending}"])] == ["completed"]
        chat.run_agent()
        assert backend.requests[-1].body["input"][-1]["output"] == "Ordered"

    def test_finished_search_is_completed_when_the_stream_disconnects(self, sync_agents, backend):
        backend.reply(*build_call_and_output("bing_grounding"), Cut())
        chat = AgentChat(sync_agents)
        assert [step.status for step in chat.list_steps(dict(chat.stream_events())["run.failed"])] == ["completed"]

    def test_call_with_side_effects_is_retained_when_the_worker_is_lost(self, sync_agents, backend):
        backend.reply(*build_call_and_output("openapi", output="Ordered"), Pause())
        backend.reply("It is on its way.")
        chat, events = AgentChat(sync_agents, OPENAPI_TOOL), {}
        for name, data in chat.stream_events():
            events[name] = data
            if name == "run.step.delta" and "Ordered" in str(data):
                for worker in heartbeat._list_workers():
                    worker.release_lease()
                    worker.runtime.interrupt()
        assert [step.status for step in chat.list_steps(events["run.failed"])] == ["completed"]
        chat.run_agent()
        assert backend.requests[-1].body["input"][-1]["output"] == "Ordered"


SECOND_MARKER = "【3:1†source】"


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        pytest.param(
            ["Hot", MARKER, build_url_citation(3), SECOND_MARKER, build_url_citation(15), "."],
            [("Hot",), (MARKER, MARKER), (SECOND_MARKER, SECOND_MARKER), (".",)],
            id="together",
        ),
        pytest.param(
            ["Hot", MARKER, ".", SECOND_MARKER],
            [("Hot",), (MARKER,), (".",), (SECOND_MARKER,)],
            id="no annotation",
            marks=slow,
        ),
        pytest.param(
            [MARKER, "a", MARKER, "b", build_url_citation(13)],
            [(MARKER,), ("a",), (MARKER,), ("b",), ("", MARKER)],
            id="late",
            marks=slow,
        ),
        pytest.param(
            [MARKER, SECOND_MARKER, build_url_citation(0), build_url_citation(12)],
            [(MARKER,), ("", MARKER), (SECOND_MARKER, SECOND_MARKER)],
            id="both",
            marks=slow,
        ),
        pytest.param(
            ["See [it](u)", build_url_citation(4, 7)], [("See [it](u)",), ("", "[it](u)")], id="link", marks=slow
        ),
        pytest.param(["Hot", MARKER, Cut()], [("Hot",), (MARKER,)], id="cut", marks=slow),
        pytest.param(["Hot", build_url_citation(3, 0)], [("Hot",), ("【1:0†source】",) * 2], id="no text", marks=slow),
    ],
)
def test_markers_are_streamed_with_their_annotations(sync_agents, backend, pieces, expected):
    backend.reply(Text(*pieces))
    chat = AgentChat(sync_agents)
    assert extract_text_deltas(chat.stream_events()) == expected
    message_text = chat.get_last_text()
    assert message_text.value == "".join(delta[0] for delta in expected)
    assert [
        message_text.value[annotation.start_index : annotation.end_index] for annotation in message_text.annotations
    ] == [text for delta in expected for text in delta[1:]]
    expected_start_indexes = [piece.data["start_index"] for piece in pieces if isinstance(piece, Annotation)]
    assert [annotation.start_index for annotation in message_text.annotations] == expected_start_indexes


@slow
class TestLaterTurns:
    def test_calls_are_replayed_only_to_the_same_model_without_markers_or_earlier_results(self, sync_agents, backend):
        chat = AgentChat(sync_agents, SEARCH_TOOL, [WEATHER_TOOL])
        backend.reply(Reasoning(), *build_call_and_output("azure_ai_search"), Call("get_weather", call_id="w"))
        backend.reply(Text("Hot", MARKER, build_url_citation(3), SECOND_MARKER, "."))
        backend.default = lambda request: ["Yes."]
        outputs = [{"tool_call_id": "w", "output": "sunny"}]
        chat.wait_for_run(sync_agents.runs.submit_tool_outputs(chat.id, chat.run_agent().id, tool_outputs=outputs))
        chat.run_agent(), chat.run_agent(model="another")

        _, same_run, later, other_model = backend.requests
        search, function = (
            ["azure_ai_search_call", "azure_ai_search_call_output"],
            ["function_call", "function_call_output"],
        )
        assert get_input_texts(later) == ["Tea?", *search, *function, "Hot."] == [*get_input_texts(same_run), "Hot."]
        assert get_input_texts(other_model) == ["Tea?", *function, "Hot.", "Yes."]
        call, output = same_run.body["input"][1:3]
        assert (call["arguments"], output["output"], output["call_id"]) == (
            CALL_ARGUMENTS,
            CALL_OUTPUT,
            call["call_id"],
        )
        assert "Tea is hot" not in json.dumps(later.body)

    @pytest.mark.parametrize("code", ["invalid_payload", "unheard_of"])
    def test_rejected_calls_are_excluded(self, sync_agents, backend, code, caplog):
        caplog.set_level(logging.DEBUG, "shim")
        chat = AgentChat(sync_agents, OPENAPI_TOOL)
        backend.reply(*build_call_and_output("openapi"), "Hot.")
        chat.run_agent()
        backend.default = lambda request: [HttpError(400, "No.", code) if has_item(request, "openapi_call") else "Yes."]
        assert chat.run_agent().status == "completed"
        request_count = len(backend.requests)
        assert (chat.run_agent().status, len(backend.requests)) == ("completed", request_count + 1)
        assert get_input_texts(backend.requests[-1]) == ["Tea?", "Hot.", "Yes."]

        probe_tool_choices = [
            request.body["tool_choice"]
            for request in backend.requests + backend.probes
            if "x-shim-probe" in request.headers
        ]
        assert set(probe_tool_choices) == (set() if code == "invalid_payload" else {"none"})
        assert "without its earlier calls of Foundry's tools" in caplog.text
        assert not any(
            secret in caplog.text for secret in ("secret-in-the-spec", CONNECTION_ID, "token-", "Tea is hot")
        )

    @pytest.mark.parametrize(("profile", "rejection_count"), [({}, 0), ({"takes_back_own_items": True}, 1)])
    def test_reasoning_outside_the_schema_is_excluded(self, backend, installed_shim, profile, rejection_count):
        shim.install(profile=profile)
        agents = build_agents_client(backend)
        chat = AgentChat(agents, BING_TOOL, [WEATHER_TOOL])
        backend.reply(Reasoning(), Call("get_weather", call_id="w"))
        rejection = HttpError(400, "The provided data does not match the expected schema", "invalid_payload")
        backend.default = lambda request: [rejection if has_item(request, "reasoning") else "Sunny."]
        outputs = [{"tool_call_id": "w", "output": "sunny"}]
        run = chat.wait_for_run(agents.runs.submit_tool_outputs(chat.id, chat.run_agent().id, tool_outputs=outputs))
        assert (run.status, len(backend.requests)) == ("completed", 2 + rejection_count)


DATA_SOURCES = [{"uri": "azureml://secret-asset", "type": "uri_asset"}]


@slow
@pytest.mark.parametrize(
    ("kind", "changes", "name"),
    [
        *((Assistant, {"tools": [{"type": type}]}, type) for type in ("mcp", "deep_research", "browser_automation")),
        (Assistant, {"tools": [{"type": "computer_use_preview"}]}, "computer_use_preview"),
        (Assistant, {"tool_resources": {"code_interpreter": {"data_sources": DATA_SOURCES}}}, "data_sources"),
        (
            Thread,
            {"tool_resources": {"file_search": {"vector_stores": [{"configuration": {"data_sources": DATA_SOURCES}}]}}},
            "data_sources",
        ),
    ],
)
def test_unsupported_imported_tool_or_resource_fails_the_run_and_is_named(
    sync_agents, backend, store_url, kind, changes, name
):
    chat = AgentChat(sync_agents)
    id = chat.agent.id if kind is Assistant else chat.id
    with open_repository(open_database(store_url), "", write=True) as repository:
        repository.update(replace(repository.get(kind, id), **changes))
    error = chat.run_agent().last_error.message
    assert (f"'{name}'" in error, id in error, "secret" in error, backend.requests) == (True, True, False, [])


@slow
def test_other_dialects_render_foundry_calls_in_their_formats(backend, dashscope):
    shim.install(trust_all_keys=True)
    backend.reply(*build_call_and_output("bing_grounding"), Text("Hot", MARKER, build_url_citation(3)))
    chat = AgentChat(build_agents_client(backend))
    run = chat.run_agent()
    function = {"name": "bing_grounding", "arguments": CALL_ARGUMENTS, "output": CALL_OUTPUT}

    threads = shim.OpenAI(
        base_url=f"{build_project_url(backend)}/openai/v1", api_key="k", trust_all_keys=True
    ).beta.threads
    assert threads.messages.list(chat.id).data[0].content[0].text.to_dict() == {
        "value": f"Hot{MARKER}",
        "annotations": [],
    }
    (call,) = threads.runs.steps.list(run.id, thread_id=chat.id).data[-1].step_details.tool_calls
    assert (call.type, call.function.to_dict()) == ("function", function)
    (step,) = (item for item in dashscope.Steps.list(run.id, thread_id=chat.id).data if item.type == "tool_calls")
    assert dump_sdk_object(step.step_details.tool_calls) == [{"id": call.id, "type": "function", "function": function}]

    backend.reply(*build_call_and_output("bing_grounding"), Text("Hot", MARKER, build_url_citation(3)))
    events = list(threads.runs.create(chat.id, assistant_id=chat.agent.id, stream=True))
    assert (deltas_of(events), events[-1].event) == (["Hot", MARKER], "thread.run.completed")
    assert {item.data.type for item in events if item.event == "thread.run.step.created"} == {"message_creation"}


@slow
@pytest.mark.parametrize(
    ("type", "status", "request_count"), [("openapi", "failed", 1), ("bing_grounding", "completed", 2)]
)
def test_a_call_that_a_dialect_hides_is_repeated_only_if_it_is_a_search(
    backend, installed_shim, type, status, request_count
):
    shim.install(trust_all_keys=True)
    backend.reply(*build_call_and_output(type), Cut())
    backend.reply(*build_call_and_output(type), "Done.")
    chat = AgentChat(build_agents_client(backend), TOOLS[type][0])
    threads = shim.OpenAI(
        base_url=f"{build_project_url(backend)}/openai/v1", api_key="k", trust_all_keys=True
    ).beta.threads
    run = list(threads.runs.create(chat.id, assistant_id=chat.agent.id, stream=True))[-1].data
    assert (run.status, len(backend.requests)) == (status, request_count)


@slow
def test_non_foundry_backend_fails_the_run_and_names_the_tool(backend, installed_shim):
    shim.install(profile="openai")
    run = AgentChat(build_agents_client(backend)).run_agent()
    assert (run.status, backend.requests) == ("failed", [])
    assert "The backend is OpenAI, and only a Foundry project has the 'bing_grounding' tool" in run.last_error.message
