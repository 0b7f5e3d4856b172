"""The rollout from Foundry's classic service, through the real azure-ai-agents SDK."""

import time

import pytest
import time_machine
from azure.core.exceptions import HttpResponseError

from shim.testing import Call, HttpError
from tests.support.foundry_rollout import (
    FUNCTION_TOOL,
    create_migrated_thread,
    get_transcript,
    run_polled_turn,
    wait_for_run,
)
from tests.support.legacy_service import CITATION, HOSTED_CALLS, LegacyService
from tests.support.rollout import build_sse_frames, intercept_once, reply_with_message_count, set_flag

RESOURCES = {"code_interpreter": {"file_ids": ["assistant-1"]}}


@pytest.fixture
def legacy_service(backend):
    backend.default = reply_with_message_count
    set_flag(0)
    return LegacyService(backend, "foundry")


@pytest.mark.slow
def test_threads_with_tool_calls_survive_rollout_and_rollback_and_are_listed_once(legacy_service, agents, backend):
    agent = agents.create_agent(model="m", tools=[FUNCTION_TOOL])
    ids = [agents.threads.create().id for _ in range(3)]
    for percent, backend_labels in ((0, {"old"}), (50, {"old", "new"}), (100, {"new"}), (0, {"old"})):
        set_flag(percent)
        if percent == 100:
            with time_machine.travel(time.time() + 5):
                ids.append(agents.threads.create().id)
        assert {run_polled_turn(agents, agent, id, "call it") for id in ids} == {
            f"{label} got sun" for label in backend_labels
        }
        assert [thread.id for thread in agents.threads.list(order="asc", limit=2)] == ids
    assert len(legacy_service.threads) == 4 and ids[-1] not in legacy_service.threads
    assert [get_transcript(agents, id) for id in ids] == [
        [text for text in legacy_service.get_transcript(id) if "called the function" not in text]
        for id in legacy_service.threads
    ]
    assert [item.id for item in agents.list_agents()] == [agent.id]
    tokens = [request.headers["authorization"] for request in backend.requests]
    assert tokens[0] != tokens[-1]


def test_threads_that_move_or_are_deleted_while_the_app_pages_are_listed_once(legacy_service, sync_agents):
    agents = sync_agents
    agent, ids = agents.create_agent(model="m"), [agents.threads.create().id for _ in range(6)]
    set_flag(100)
    listed_ids = []
    for thread in agents.threads.list(limit=1):
        listed_ids.append(thread.id)
        if len(listed_ids) % 3:
            run_polled_turn(agents, agent, thread.id)
        if len(listed_ids) % 2:
            agents.threads.delete(thread.id)
    assert listed_ids == ids[::-1]
    assert [thread.id for thread in agents.threads.list()] == listed_ids[1::2]


def test_legacy_hosted_calls_and_citations_are_streamed_and_stored(legacy_service, agents):
    agent, id = create_migrated_thread(agents)
    agents.messages.create(id, role="user", content="search")
    with agents.runs.stream(id, agent_id=agent.id) as stream:
        events = {name: data for name, data, _ in stream}
    streamed_calls = events["thread.run.step.delta"].delta.step_details.tool_calls
    assert [call.type for call in streamed_calls] == ["bing_grounding", "connected_agent"]
    assert events["thread.message.delta"].delta.content[0].text.annotations[0].url_citation.title == "News"
    step = next(iter(agents.run_steps.list(id, events["thread.run.completed"].id, order="asc")))
    assert [call.as_dict() for call in step.step_details.tool_calls] == HOSTED_CALLS
    assert [item.as_dict() for item in next(iter(agents.messages.list(id))).url_citation_annotations] == [CITATION]
    set_flag(100)
    assert run_polled_turn(agents, agent, id) == "new saw 5"


def test_run_tool_resources_are_sent_without_proxy_assistant(legacy_service, agents):
    agent, id = create_migrated_thread(agents)
    assert run_polled_turn(agents, agent, id, tool_resources=RESOURCES) == "old saw 3"
    set_flag(0, 'allow.threads = "thread_other"')
    thread = {"messages": [{"role": "user", "content": "Hi"}]}
    run = agents.create_thread_and_run(agent_id=agent.id, thread=thread, tool_resources=RESOURCES)
    assert [legacy_service.runs[item][-1]["asked"]["tool_resources"] for item in (id, run.thread_id)] == [RESOURCES] * 2
    assert list(legacy_service.assistants) == [agent.id]


def test_approval_request_fails_run_with_action_type(legacy_service, sync_agents, backend):
    agent, id = create_migrated_thread(sync_agents)
    remote_run = {"id": "run_1", "required_action": {"type": "submit_tool_approval", "submit_tool_approval": {}}}
    intercept_once(
        backend, "POST", ".*/runs", lambda request: build_sse_frames(("thread.run.requires_action", remote_run))
    )
    run = wait_for_run(sync_agents, sync_agents.runs.create(id, agent_id=agent.id))
    assert "'submit_tool_approval'" in run.last_error.message


def test_outage_allows_agent_listing_and_updates_but_fails_thread_listing(legacy_service, agents):
    agent, id = create_migrated_thread(agents)
    legacy_service.outage = HttpError(503)
    agents.update_agent(agent.id, name="New")
    agents.threads.delete(id)
    assert [item.name for item in agents.list_agents()] == ["New"]
    with pytest.raises(HttpResponseError, match="503"):
        list(agents.threads.list())
    legacy_service.outage = None
    assert list(agents.threads.list()) == []
    assert [item.name for item in agents.list_agents()] == ["New"]
    assert (legacy_service.assistants[agent.id]["name"], legacy_service.threads) == ("New", {})


def test_new_backend_runs_remote_connected_agent(legacy_service, sync_agents, backend):
    child = legacy_service.add_assistant(model="m", instructions="Count.")
    tool = {
        "type": "connected_agent",
        "connected_agent": {"id": child["id"], "name": "helper", "description": "Counts"},
    }
    agent, thread = sync_agents.create_agent(model="m", tools=[tool]), sync_agents.threads.create()
    set_flag(100)
    backend.reply(Call("helper", {"query": "How many?"}))
    assert run_polled_turn(sync_agents, agent, thread.id) == "new got new saw 1"
