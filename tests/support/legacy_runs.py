"""Adds runs to a `LegacyService` without a request. benchmarks/rescue.py imports it, without test dependencies."""

import types


def add_tool_round(service, thread_id, agent_id, output="shipped"):
    """Adds a user message and a run that calls a function. If `output` is None, the run waits for it."""
    service.append_message(thread_id, "user", "call f")
    run = service.create_run({"assistant_id": agent_id}, thread_id)
    if output is not None:
        outputs = [{"tool_call_id": "" if service.is_dashscope else "call_old", "output": output}]
        service._submit_tool_outputs(types.SimpleNamespace(body={"tool_outputs": outputs}), thread_id, run["id"])
    return run
