"""Helpers that run turns through azure-ai-agents during a rollout."""

import time

from tests.support.rollout import set_flag

FUNCTION_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}


def wait_for_run(agents, run):
    while run.status in ("queued", "in_progress"):
        time.sleep(0.01)
        run = agents.runs.get(run.thread_id, run.id)
    return run


def get_transcript(agents, thread_id):
    return [message.content[0].text.value for message in agents.messages.list(thread_id, order="asc")]


def run_polled_turn(agents, agent, thread_id, question="Hi", **options):
    agents.messages.create(thread_id, role="user", content=question)
    run = wait_for_run(agents, agents.runs.create(thread_id, agent_id=agent.id, **options))
    if run.status == "requires_action":
        (call,) = run.required_action.submit_tool_outputs.tool_calls
        outputs = [{"tool_call_id": call.id, "output": "sun"}]
        run = wait_for_run(agents, agents.runs.submit_tool_outputs(thread_id, run.id, tool_outputs=outputs))
    assert (run.status, run.get("last_error")) == ("completed", None)
    return get_transcript(agents, thread_id)[-1]


def create_migrated_thread(agents, **options):
    """Returns an agent and the id of a thread that had one turn on the new backend. Leaves the flag at 0."""
    agent, thread = agents.create_agent(model="m", tools=[FUNCTION_TOOL], **options), agents.threads.create()
    set_flag(100)
    assert run_polled_turn(agents, agent, thread.id) == "new saw 1"
    set_flag(0)
    return agent, thread.id
