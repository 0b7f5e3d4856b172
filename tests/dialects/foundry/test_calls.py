"""Agents, threads, messages, runs and steps, through the real SDK."""

import datetime
import io
import json

import pytest
from azure.ai.agents import models
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError

import shim
from shim.testing import Call, HttpError, Pause, Text
from tests.support.blocking import BlockingProxy
from tests.support.foundry import build_agents_client, list_first_texts
from tests.support.timeouts import set_timeouts

QUESTION = {"role": "user", "content": "Hi"}
ASSET = {"uri": "azureai://a", "type": "uri_asset"}


def get_weather(city: str) -> str:
    """Gets the weather.

    :param city: The city.
    """
    return f"sunny in {city}"


def create_agent_and_thread(agents, **fields):
    """Creates an agent and a thread, and returns their ids as keyword arguments for a run."""
    return {
        "agent_id": agents.create_agent(model="m", **fields).id,
        "thread_id": agents.threads.create(messages=[QUESTION]).id,
    }


def test_stream_delivers_each_delta_and_survives_an_idle_period(agents, backend, monkeypatch):
    set_timeouts(monkeypatch, stream_keepalive=0.005)
    ids, pause, deltas, names = create_agent_and_thread(agents), Pause(), [], []
    backend.reply(Text("Hello", pause, Pause(0.03), " there"))
    with agents.runs.stream(**ids) as stream:
        for name, data, _ in stream:
            names.append(name)
            if name == "thread.message.delta":
                deltas.append(data.text)
                pause.release()
    assert (deltas, names[-2:]) == (["Hello", " there"], ["thread.run.completed", "done"])
    (request,) = backend.requests
    assert (request.path, request.headers["authorization"]) == ("/api/projects/p/openai/v1/responses", "Bearer token-3")
    assert list_first_texts(agents, ids["thread_id"]) == ["Hi", "Hello there"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_toolset_is_called_automatically(agents, backend, streamed):
    is_async = isinstance(agents, BlockingProxy)
    toolset = models.AsyncToolSet() if is_async else models.ToolSet()
    toolset.add((models.AsyncFunctionTool if is_async else models.FunctionTool)({get_weather}))
    agents.enable_auto_function_calls(toolset)
    backend.reply(Call("get_weather", {"city": "Paris"}))
    backend.reply("Sunny.")
    if streamed:
        ids = create_agent_and_thread(agents, toolset=toolset)
        with agents.runs.stream(**ids) as stream:
            stream.until_done()
    else:
        ids = create_agent_and_thread(agents)
        agents.runs.create_and_process(**ids, toolset=toolset, polling_interval=0.01)
    (run,) = agents.runs.list(ids["thread_id"])
    tool_step, message_step = agents.run_steps.list(run.thread_id, run.id, order="asc")
    assert (run.status, message_step.type, list_first_texts(agents, run.thread_id)) == (
        "completed",
        "message_creation",
        ["Hi", "Sunny."],
    )
    (call,) = agents.run_steps.get(run.thread_id, run.id, tool_step.id).step_details.tool_calls
    assert call.function["output"] == backend.requests[1].body["input"][-1]["output"] == "sunny in Paris"


def test_each_object_is_created_read_updated_listed_and_deleted(sync_agents, backend):
    agents, backend.default = sync_agents, lambda request: "Hello."
    ids = [agents.create_agent(model="m", name=f"n{number}", response_format="none").id for number in range(3)]
    assert [agent.id for agent in agents.list_agents(limit=2, order="asc")] == ids
    agents.update_agent(ids[0], instructions="Be brief.")
    assert (agents.get_agent(ids[0]).instructions, agents.get_agent(ids[0]).response_format) == ("Be brief.", "none")

    run = agents.create_thread_and_process_run(agent_id=ids[0], thread={"messages": [QUESTION]}, polling_interval=0.01)
    assert (run.status, run.agent_id, "text" in backend.requests[0].body) == ("completed", ids[0], False)
    assert agents.runs.update(run.thread_id, run.id, metadata={"a": "b"}).metadata == {"a": "b"}
    agents.threads.update(run.thread_id, metadata={"c": "d"})
    assert agents.threads.get(run.thread_id).metadata == {"c": "d"}
    message = agents.messages.create(run.thread_id, role="user", content=[models.MessageInputTextBlock(text="More")])
    agents.messages.update(run.thread_id, message.id, metadata={"e": "f"})
    assert agents.messages.get(run.thread_id, message.id).metadata == {"e": "f"}
    assert agents.messages.get_last_message_text_by_role(run.thread_id, "assistant").text.value == "Hello."

    agents.threads.delete(run.thread_id)
    agents.delete_agent(ids[0])
    for get_deleted_object in (lambda: agents.threads.get(run.thread_id), lambda: agents.get_agent(ids[0])):
        with pytest.raises(ResourceNotFoundError, match="found with id"):
            get_deleted_object()


def test_tool_output_submission_cancellation_and_failure(sync_agents, backend):
    agents = sync_agents
    ids = create_agent_and_thread(agents, tools=models.FunctionTool({get_weather}).definitions)
    for reply in (Call("get_weather"), Call("get_weather"), HttpError(400, "No good.")):
        backend.reply(reply)

    def wait_for_run(run):
        while run.status in ("queued", "in_progress"):
            run = agents.runs.get(run.thread_id, run.id)
        return run

    run = wait_for_run(agents.runs.create(**ids))
    (call,) = run.required_action.submit_tool_outputs.tool_calls
    outputs = [models.ToolOutput(tool_call_id=call.id, output="sunny")]
    assert (
        wait_for_run(agents.runs.submit_tool_outputs(run.thread_id, run.id, tool_outputs=outputs)).status
        == "requires_action"
    )
    agents.runs.cancel(run.thread_id, run.id)
    assert agents.runs.get(run.thread_id, run.id).status == "cancelled"
    assert "No good." in wait_for_run(agents.runs.create(**ids)).last_error.message


def test_run_expiry_defaults_to_thirty_minutes(sync_agents, backend):
    backend.default = lambda request: Pause()
    for minutes in (30, 10):
        run = sync_agents.runs.create(**create_agent_and_thread(sync_agents))
        assert run.expires_at - run.created_at == datetime.timedelta(minutes=minutes)
        shim.install(run_expiry=600)


@pytest.mark.parametrize("has_backend_url", [False, True])
def test_projects_are_isolated(backend, installed_shim, has_backend_url):
    if has_backend_url:
        shim.install(backend_url=backend.url.replace("127.0.0.1", "localhost"))
    first, second, same = (build_agents_client(backend, name) for name in ("first", "second", "First/"))
    ids = create_agent_and_thread(first)
    second_ids = create_agent_and_thread(second)
    assert [agent.id for agent in second.list_agents()] == [second_ids["agent_id"]]
    assert list_first_texts(same, ids["thread_id"]) == ["Hi"]
    for access_other_project in (
        lambda: list_first_texts(second, ids["thread_id"]),
        lambda: second.get_agent(ids["agent_id"]),
        lambda: second.runs.create(second_ids["thread_id"], agent_id=ids["agent_id"]),
    ):
        with pytest.raises(ResourceNotFoundError):
            access_other_project()


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *(
            (type, {"tools": [{"type": type}]})
            for type in ("mcp", "deep_research", "browser_automation", "computer_use_preview")
        ),
        ("mcp", {"tool_resources": {"mcp": [{"server_label": "a", "headers": {}}]}}),
        ("data_sources", {"tool_resources": {"code_interpreter": {"data_sources": [ASSET]}}}),
        (
            "data_sources",
            {"tool_resources": {"file_search": {"vector_stores": [{"configuration": {"data_sources": [ASSET]}}]}}},
        ),
    ],
)
def test_unsupported_features_are_rejected_by_name(sync_agents, name, fields):
    ids = create_agent_and_thread(sync_agents)
    with pytest.raises(HttpResponseError, match=f"does not support.*'{name}'"):
        sync_agents.create_agent({"model": "m", **fields})
    with pytest.raises(HttpResponseError, match=f"does not support.*'{name}'"):
        sync_agents.runs.create(ids["thread_id"], {"assistant_id": ids["agent_id"], **fields})


def test_an_attached_data_source_is_rejected_by_name(sync_agents):
    with pytest.raises(HttpResponseError, match="does not support 'data_source'"):
        sync_agents.threads.create(messages=[{**QUESTION, "attachments": [{"data_source": ASSET, "tools": []}]}])


def test_an_agent_with_foundrys_tools_can_be_declared(backend, installed_shim, tmp_path):
    tool_toml = '{ type = "connected_agent", connected_agent = { id = "asst_b", name = "b", description = "B" } }'
    (tmp_path / "shim.toml").write_text(f'[assistants.asst_a]\nmodel = "m"\ntools = [{tool_toml}]')
    assert build_agents_client(backend).get_agent("asst_a").tools[0].connected_agent.id == "asst_b"


def test_history_returns_a_thread_as_responses_input(agents):
    thread_id = agents.threads.create(messages=[QUESTION]).id
    items = (
        agents.loop.run(shim.history(agents.target, thread_id))
        if isinstance(agents, BlockingProxy)
        else shim.history(agents, thread_id)
    )
    assert items == [{"type": "message", **QUESTION}]


def test_a_body_may_be_a_file(agents):
    thread = agents.threads.create(io.BytesIO(json.dumps({"messages": [QUESTION]}).encode()))
    assert list_first_texts(agents, thread.id) == ["Hi"]
    with pytest.raises(HttpResponseError) as raised:
        agents.threads.create(io.BytesIO(b"{"))
    assert b"could not parse" in raised.value.response.body()


def test_a_citation_marker_written_by_the_app_reaches_the_model(sync_agents, backend):
    backend.reply("Yes.")
    example = {"role": "assistant", "content": "Cite like 【4:0†policy.pdf】."}
    agent_id, thread = sync_agents.create_agent(model="m").id, {"messages": [example, QUESTION]}
    sync_agents.create_thread_and_process_run(agent_id=agent_id, thread=thread, polling_interval=0.01)
    assert backend.requests[0].body["input"][0]["content"] == example["content"]


def test_a_refusal_is_rendered_as_text(sync_agents, backend):
    ids = create_agent_and_thread(sync_agents)
    backend.reply(Text("I will not.", refusal=True))
    with sync_agents.runs.stream(**ids) as stream:
        deltas = [data.text for name, data, _ in stream if name == "thread.message.delta"]
    assert (deltas, list_first_texts(sync_agents, ids["thread_id"])) == (["I", " will", " not."], ["Hi", "I will not."])
