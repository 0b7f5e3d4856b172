"""Connected agents, through the real azure-ai-agents SDK. Each agent's instructions are its name."""

import asyncio
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import time_machine
from azure.ai.agents import aio
from azure.core.exceptions import ResourceNotFoundError

from shim.engine.operations import child_runs
from shim.engine.runner import heartbeat
from shim.runtime import base
from shim.testing import Call, HttpError, Incomplete, Pause, Text
from tests.support.app import wait_until
from tests.support.foundry import (
    AllowHttpPolicy,
    FakeAsyncCredential,
    build_agents_client,
    build_project_url,
    wait_for_agent_run,
)
from tests.support.foundry_tools import (
    OPENAPI_TOOL,
    build_agent_tool,
    build_call_and_output,
    create_agent_thread,
    create_connected_agent,
    run_agent,
    start_agent_run,
)
from tests.support.settings import write_settings

slow = pytest.mark.slow
LOOK_UP_TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object", "properties": {}}}}


@pytest.fixture(autouse=True)
def agent_responses(backend):
    """Scripted responses by agent name. An agent without one calls each of its functions, then echoes the outputs."""
    replies = {}

    def respond(request):
        name, items = request["instructions"], request["input"]
        if outputs := [item["output"] for item in items if item["type"] == "function_call_output"]:
            return f"{name}({' + '.join(outputs)})"
        calls = (Call(tool["name"], {"query": f"From {name}"}) for tool in request.get("tools", []))
        return replies.get(name) or list(calls) or name

    backend.default = respond
    return replies


def list_message_texts(agents, thread_id):
    return [message.content[0].text.value for message in agents.messages.list(thread_id, order="asc")]


def list_agent_calls(agents, thread_id, run_id):
    steps = agents.run_steps.list(thread_id, run_id, order="asc")
    tool_calls = [call for step in steps if step.type == "tool_calls" for call in step.step_details.tool_calls]
    # 1.1.0 has no class for these calls, and shows them as dictionaries.
    details = [call.as_dict()["connected_agent"] for call in tool_calls if call.type == "connected_agent"]
    return [SimpleNamespace(**fields) for fields in details]


def wait_for_started_call(agents, thread_id, run_id):
    return wait_until(lambda: [call for call in list_agent_calls(agents, thread_id, run_id) if call.run_id])[0]


def assert_unlocked(agents, *thread_ids):
    for id in thread_ids:
        assert agents.messages.create(id, role="user", content="More?").id


def test_connected_agent_runs_on_a_separate_thread(agents, backend):
    child = create_connected_agent(agents, "child")
    run = run_agent(agents, create_connected_agent(agents, "top", child))
    assert (run.status, list_message_texts(agents, run.thread_id)) == ("completed", ["Hello?", "top(child)"])
    (call,) = list_agent_calls(agents, run.thread_id, run.id)
    assert set(vars(call)) == {"name", "arguments", "output", "run_id", "thread_id", "assistant_id"}
    assert (call.name, call.arguments, call.output) == ("child", '{"query": "From top"}', "child")
    child_run = agents.runs.get(call.thread_id, call.run_id)
    assert (child_run.status, child_run.agent_id, call.assistant_id) == ("completed", *[child.connected_agent.id] * 2)
    assert list_message_texts(agents, call.thread_id) == ["From top", "child"]
    assert backend.requests[0].body["tools"][0]["description"] == "Asks child."
    parent_step_tokens = sum(step.usage.total_tokens for step in agents.run_steps.list(run.thread_id, run.id))
    assert run.usage.total_tokens == parent_step_tokens and child_run.usage.total_tokens > 0


@slow
def test_a_stream_shows_the_call_and_none_of_the_childs_events(agents):
    parent, thread_id = (
        create_connected_agent(
            agents, "top", create_connected_agent(agents, "child", create_connected_agent(agents, "grandchild"))
        ),
        create_agent_thread(agents),
    )
    with agents.runs.stream(thread_id, agent_id=parent.connected_agent.id) as stream:
        events = [(name, data) for name, data, _ in stream]
    assert "".join(data.text for name, data in events if name == "thread.message.delta") == "top(child(grandchild))"
    assert {data["thread_id"] for _, data in events if "thread_id" in data} == {thread_id}
    step = next(data for name, data in events if name == "thread.run.step.completed")
    assert step.step_details.tool_calls[0]["connected_agent"]["output"] == "child(grandchild)"
    assert [name for name, _ in events[-2:]] == ["thread.run.completed", "done"]


@slow
def test_agents_of_one_turn_run_concurrently(agents, agent_responses):
    pauses = Pause(), Pause()
    agent_responses.update(a=[pauses[0], "A"], b=[pauses[1], "B"])
    run = start_agent_run(
        agents,
        create_connected_agent(agents, "top", create_connected_agent(agents, "a"), create_connected_agent(agents, "b")),
    )
    assert all(pause.reached.wait(10) for pause in pauses)
    for pause in reversed(pauses):
        pause.release()
    wait_for_agent_run(agents, run.thread_id, run.id)
    assert list_message_texts(agents, run.thread_id)[-1] == "top(A + B)"


@slow
def test_more_parents_can_wait_on_one_loop_than_its_pools_have_threads(
    sync_agents, backend, agent_responses, monkeypatch
):
    pools = {name: base.ExitSafeExecutor(1) for name in ("calls", "store")}
    monkeypatch.setattr(base, "_get_executor", pools.get)
    agent_responses["child"] = [pause := Pause(), "child"]
    parent = create_connected_agent(sync_agents, "top", create_connected_agent(sync_agents, "child"))

    async def read_stream_text(client, thread_id):
        async with await client.runs.stream(thread_id, agent_id=parent.connected_agent.id) as stream:
            return "".join([data.text async for name, data, _ in stream if name == "thread.message.delta"])

    async def run_parents(threads):
        url = build_project_url(backend)
        async with aio.AgentsClient(url, FakeAsyncCredential(), per_call_policies=[AllowHttpPolicy()]) as client:
            stream_texts = asyncio.gather(*(read_stream_text(client, id) for id in threads))
            while len(backend.requests) < 2 * len(threads):
                await asyncio.sleep(0.01)
            pause.release()
            return await stream_texts

    threads = [create_agent_thread(sync_agents) for _ in range(4)]
    assert asyncio.run(asyncio.wait_for(run_parents(threads), 20)) == ["top(child)"] * 4


@slow
def test_colliding_function_names_are_made_unique_and_routed(sync_agents, backend):
    agents = sync_agents
    first, second = (
        build_agent_tool(create_connected_agent(agents, name).connected_agent.id, "look_up") for name in "ab"
    )
    run = run_agent(agents, create_connected_agent(agents, "top", first, LOOK_UP_TOOL, second))
    assert [tool["name"] for tool in backend.requests[0].body["tools"]] == ["look_up", "look_up_2", "look_up_3"]
    (pending,) = run.required_action.submit_tool_outputs.tool_calls
    agents.runs.submit_tool_outputs(run.thread_id, run.id, tool_outputs=[{"tool_call_id": pending.id, "output": "app"}])
    wait_for_agent_run(agents, run.thread_id, run.id)
    assert list_message_texts(agents, run.thread_id)[-1] == "top(app + a + b)"
    assert [call.name for call in list_agent_calls(agents, run.thread_id, run.id)] == ["look_up", "look_up"]


@slow
@pytest.mark.parametrize(
    ("names", "expected_tool_choice"), [("a", {"type": "function", "name": "a"}), ("ab", "required")]
)
def test_tool_choice_forces_one_of_the_agents(sync_agents, backend, agent_responses, names, expected_tool_choice):
    agent_responses["top"] = [Call("a", {"query": "Well?"})]
    parent = create_connected_agent(
        sync_agents, "top", LOOK_UP_TOOL, *(create_connected_agent(sync_agents, name) for name in names)
    )
    assert run_agent(sync_agents, parent, tool_choice={"type": "connected_agent"}).status == "completed"
    first, last = backend.requests[0].body, backend.requests[-1].body
    assert first["tool_choice"] == expected_tool_choice and len(last["tools"]) == len(names) + 1
    assert expected_tool_choice != "required" or [tool["name"] for tool in first["tools"]] == ["a", "b"]


@slow
@pytest.mark.parametrize(
    ("response", "status", "expected_output"),
    [
        ([HttpError(403, "Not today.")], "failed", "Its run failed: "),
        ([Call("look_up", {})], "cancelled", "It called 'look_up', and a connected agent cannot call the app's"),
        (["Half", Incomplete()], "incomplete", "Half\n[The answer was cut short: max_completion_tokens.]"),
    ],
)
def test_call_output_reports_why_a_child_run_did_not_complete(
    agents, agent_responses, response, status, expected_output
):
    agent_responses["child"] = response
    run = run_agent(
        agents, create_connected_agent(agents, "top", create_connected_agent(agents, "child", LOOK_UP_TOOL))
    )
    (call,) = list_agent_calls(agents, run.thread_id, run.id)
    assert (
        run.status == "completed"
        and expected_output in call.output
        and expected_output in list_message_texts(agents, run.thread_id)[-1]
    )
    assert agents.runs.get(call.thread_id, call.run_id).status == status
    assert_unlocked(agents, run.thread_id, call.thread_id)


@slow
def test_agents_and_child_runs_are_isolated_by_project(sync_agents, backend):
    other_project_client = build_agents_client(backend, "other")
    other_project_agent = create_connected_agent(other_project_client, "theirs")
    assert run_agent(other_project_client, other_project_agent).status == "completed"
    run = run_agent(
        sync_agents,
        create_connected_agent(
            sync_agents,
            "top",
            other_project_agent,
            build_agent_tool("asst_gone", "gone"),
            create_connected_agent(sync_agents, "ours"),
        ),
    )
    foreign_call, missing_call, same_project_call = list_agent_calls(sync_agents, run.thread_id, run.id)
    for call in foreign_call, missing_call:
        assert call.output == f"The agent '{call.name}' gave no answer. No agent has the id '{call.assistant_id}'."
        assert "thread_id" not in vars(call)
    with pytest.raises(ResourceNotFoundError):
        other_project_client.runs.get(same_project_call.thread_id, same_project_call.run_id)


@slow
@pytest.mark.parametrize("arguments", ["words", '{"query": " "}', '{"query": 3}', "[]"])
def test_a_call_with_no_query_starts_nothing(sync_agents, backend, agent_responses, arguments):
    agent_responses["top"] = [Call("child", arguments)]
    run = run_agent(
        sync_agents, create_connected_agent(sync_agents, "top", create_connected_agent(sync_agents, "child"))
    )
    assert "no 'query'" in list_message_texts(sync_agents, run.thread_id)[-1] and len(backend.requests) == 2


@slow
def test_oversized_output_is_truncated_for_the_parent_and_complete_on_the_child_thread(sync_agents, agent_responses):
    write_settings("context_tokens = 2000\n")
    agent_responses["child"] = [Text("Start ", "word " * 5000, "end")]
    run = run_agent(
        sync_agents, create_connected_agent(sync_agents, "top", create_connected_agent(sync_agents, "child"))
    )
    (call,) = list_agent_calls(sync_agents, run.thread_id, run.id)
    assert call.output.startswith("Start") and call.output.endswith("end") and "are left out" in call.output
    assert list_message_texts(sync_agents, call.thread_id)[-1].count("word") == 5000


@slow
def test_cycles_and_depth_are_bounded(sync_agents):
    agents, a = sync_agents, create_connected_agent(sync_agents, "a")
    agents.update_agent(a.connected_agent.id, tools=[create_connected_agent(agents, "b", a)])
    text = list_message_texts(agents, run_agent(agents, a).thread_id)[-1]
    assert text == "a(b(The agent 'a' gave no answer. It is itself waiting for this answer.))"
    parent = create_connected_agent(agents, "e")
    for name in "dcba":
        parent = create_connected_agent(agents, name, parent)
    text = list_message_texts(agents, run_agent(agents, parent).thread_id)[-1]
    assert text == "a(b(c(d(The agent 'e' gave no answer. Connected agents may be at most 3 levels deep.))))"


@slow
def test_descendant_runs_share_one_limit(sync_agents, backend, monkeypatch):
    monkeypatch.setattr(child_runs, "MAX_DESCENDANTS", 5)
    agents = sync_agents
    leaves = [create_connected_agent(agents, name) for name in "xyz"]
    parent = create_connected_agent(
        agents, "top", create_connected_agent(agents, "a", *leaves), create_connected_agent(agents, "b", *leaves)
    )
    run = run_agent(agents, parent)
    assert list_message_texts(agents, run.thread_id)[-1].count("at most 5 times in all") == 3
    assert sum(len(request.body["input"]) == 1 for request in backend.requests) == 1 + 5


class RunChain:
    """A run that waits for a child, which waits for a grandchild, which waits for the backend."""

    def __init__(self, agents, backend, replies, start=start_agent_run):
        self.pause = Pause()
        replies["grandchild"] = [self.pause, "grandchild"]
        run = start(
            agents,
            create_connected_agent(
                agents, "top", create_connected_agent(agents, "child", create_connected_agent(agents, "grandchild"))
            ),
        )
        assert self.pause.reached.wait(20)
        self.request = backend.requests[-1]
        child = wait_for_started_call(agents, run.thread_id, run.id)
        grandchild = wait_for_started_call(agents, child.thread_id, child.run_id)
        self.run_keys = [(run.thread_id, run.id), *((call.thread_id, call.run_id) for call in (child, grandchild))]
        self.thread_ids = [thread_id for thread_id, _ in self.run_keys]
        self._agents = agents

    def wait_for_statuses(self):
        return [wait_for_agent_run(self._agents, *ids).status for ids in self.run_keys]

    def assert_stopped(self):
        assert self.request.disconnected.wait(10)
        wait_until(lambda: not heartbeat.has_active_workers())


def start_streamed_run(agents, parent):
    stream = agents.runs.stream(create_agent_thread(agents), agent_id=parent.connected_agent.id).__enter__()
    return next(iter(stream))[1]


def start_app_process(backend, code):
    """Runs `code` in a subprocess, in which `agents` is a client of `backend`."""
    setup_code = (
        "import types, shim; from tests.support.foundry import build_agents_client; shim.install();"
        f"agents = build_agents_client(types.SimpleNamespace(url={backend.url!r}));"
    )
    return subprocess.Popen([sys.executable, "-c", setup_code + code], cwd=Path(__file__).parents[3])


@slow
@pytest.mark.parametrize("start", [start_agent_run, start_streamed_run])
def test_a_cancel_reaches_the_grandchild_without_the_heartbeat(agents, backend, agent_responses, monkeypatch, start):
    monkeypatch.setattr(heartbeat, "_check_workers", lambda *_: None)
    chain = RunChain(agents, backend, agent_responses, start)
    agents.runs.cancel(*chain.run_keys[0])
    assert chain.wait_for_statuses() == ["cancelled"] * 3
    chain.assert_stopped()
    assert_unlocked(agents, *chain.thread_ids)
    assert len(backend.requests) == 3


@slow
def test_a_cancel_from_another_process_reaches_the_grandchild(sync_agents, backend, agent_responses):
    chain = RunChain(sync_agents, backend, agent_responses)
    assert start_app_process(backend, f"agents.runs.cancel(*{chain.run_keys[0]})").wait(60) == 0
    assert chain.wait_for_statuses() == ["cancelled"] * 3
    chain.assert_stopped()


@slow
@pytest.mark.parametrize("start", [start_agent_run, start_streamed_run])
def test_the_children_end_when_the_parent_expires(agents, backend, agent_responses, start):
    chain = RunChain(agents, backend, agent_responses, start)
    (expiry,) = {agents.runs.get(*ids).expires_at.timestamp() for ids in chain.run_keys}
    with time_machine.travel(expiry + 2):
        parent_status, *descendant_statuses = chain.wait_for_statuses()
    assert parent_status == "expired" and set(descendant_statuses) <= {"expired", "cancelled"}
    chain.assert_stopped()


@slow
@pytest.mark.parametrize("start", [start_agent_run, start_streamed_run])
def test_deleting_the_parent_thread_stops_all_descendant_runs(agents, backend, agent_responses, start):
    chain = RunChain(agents, backend, agent_responses, start)
    agents.threads.delete(chain.thread_ids[0])
    chain.assert_stopped()
    assert [thread.id for thread in agents.threads.list(order="asc")] == chain.thread_ids[1:]
    assert len(backend.requests) == 3


@slow
@pytest.mark.parametrize("expected_output", ["Its run was cancelled.", "Its thread was deleted."])
def test_parent_continues_when_the_app_stops_only_the_child(sync_agents, backend, agent_responses, expected_output):
    agents, chain = sync_agents, RunChain(sync_agents, backend, agent_responses)
    agents.runs.cancel(*chain.run_keys[1]) if "cancelled" in expected_output else agents.threads.delete(
        chain.thread_ids[1]
    )
    chain.assert_stopped()
    assert (
        list_message_texts(agents, chain.thread_ids[0])[-1]
        == f"top(The agent 'child' gave no answer. {expected_output})"
    )


@slow
def test_child_run_completes_when_the_script_exits_immediately(sync_agents, backend, agent_responses):
    agent_responses["top"] = [Pause(0.3), Call("child", {"query": "Well?"})]  # By then Python 3.12 starts no thread.
    parent, thread_id = (
        create_connected_agent(sync_agents, "top", create_connected_agent(sync_agents, "child")),
        create_agent_thread(sync_agents),
    )
    assert (
        start_app_process(backend, f"agents.runs.create({thread_id!r}, agent_id={parent.connected_agent.id!r})").wait(
            60
        )
        == 0
    )
    assert list_message_texts(sync_agents, thread_id)[-1] == "top(child)"


@contextmanager
def kill_process_on_exit(backend):
    """Yields a function that starts a run in a subprocess, which is killed at the end of the block."""
    processes = []

    def start_in_subprocess(agents, parent):
        thread_id = create_agent_thread(agents)
        code = f"agents.runs.create({thread_id!r}, agent_id={parent.connected_agent.id!r})"
        processes.append(start_app_process(backend, f"{code}; import time; time.sleep(60)"))
        return wait_until(lambda: list(agents.runs.list(thread_id)), 60)[0]

    try:
        yield start_in_subprocess
    finally:
        for process in processes:
            process.kill()
            process.wait()


@slow
@pytest.mark.parametrize("is_a_child", [False, True])
def test_call_with_side_effects_is_not_repeated_after_a_kill(sync_agents, backend, agent_responses, is_a_child):
    agent_responses["shop"] = [*build_call_and_output("openapi"), pause := Pause(), "Ordered."]
    shop = create_connected_agent(sync_agents, "shop", *OPENAPI_TOOL.definitions)
    with kill_process_on_exit(backend) as start_in_subprocess:
        run = start_in_subprocess(sync_agents, create_connected_agent(sync_agents, "top", shop) if is_a_child else shop)
        assert pause.reached.wait(20)
    pause.release()
    with time_machine.travel(time.time() + heartbeat.LEASE_SECONDS + 1):
        run = wait_for_agent_run(sync_agents, run.thread_id, run.id)
    assert [request.body["instructions"] for request in backend.requests].count("shop") == 1
    assert "may already have called an OpenAPI tool" in run.last_error.message
    assert_unlocked(sync_agents, run.thread_id)


@slow
def test_parent_retries_after_a_kill_and_orphaned_children_are_not_resumed(sync_agents, backend, agent_responses):
    agents = sync_agents
    with kill_process_on_exit(backend) as start_in_subprocess:
        chain = RunChain(agents, backend, agent_responses, start_in_subprocess)
    chain.pause.release()
    with time_machine.travel(time.time() + heartbeat.LEASE_SECONDS + 1):
        assert wait_for_agent_run(agents, *chain.run_keys[2]).status == "failed"  # Read first, it is not restarted.
        assert chain.wait_for_statuses() == ["completed", "cancelled", "failed"]
    assert list_message_texts(agents, chain.thread_ids[0]) == ["Hello?", "top(child(grandchild))"]
    assert len(backend.requests) == 3 + 5


@slow
def test_children_use_the_parent_backend_regardless_of_thread_id(sync_agents, backend):
    rollout_settings = (
        '[backends.next]\nmodels = { "*" = "new" }\n[rollout]\nfrom = "default"\nto = "next"\npercent = 50\n'
    )
    write_settings(rollout_settings)
    parent = create_connected_agent(
        sync_agents, "top", *(create_connected_agent(sync_agents, name) for name in "abcdefghij")
    )
    assert run_agent(sync_agents, parent).status == "completed"
    assert len(backend.requests) == 12 and len({request.body["model"] for request in backend.requests}) == 1


@slow
@pytest.mark.parametrize("start", [start_agent_run, start_streamed_run])
def test_child_agent_is_loaded_from_the_legacy_service(agents, backend, start):
    parent = create_connected_agent(agents, "top", build_agent_tool("asst_old", "child"))
    remote_assistant = {
        "id": "asst_old",
        "object": "assistant",
        "created_at": 1,
        "model": "m",
        "instructions": "old",
        "tools": [],
    }
    backend.on("GET", "/api/projects/p/assistants/asst_old", lambda request: remote_assistant)
    write_settings("[rollout]\npercent = 100\n")
    run = start(agents, parent)
    assert wait_for_agent_run(agents, run.thread_id, run.id).status == "completed"
    assert list_message_texts(agents, run.thread_id)[-1] == "top(old)"
