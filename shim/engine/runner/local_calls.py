"""Executes the calls that a turn made to local tools, and commits their outputs."""

import time
from dataclasses import replace
from typing import NamedTuple

from shim.engine.context import TurnResult
from shim.engine.runner.request import TurnRequest
from shim.engine.runner.turn_context import TurnContext
from shim.engine.tools.base import ToolCallContext
from shim.engine.tools.foundry import ConnectedAgent
from shim.engine.tools.registry import MAX_LOCAL_TOOL_TURNS
from shim.model.errors import BackendError
from shim.model.events import CallProgress, Change, build_status_event
from shim.model.lifecycle import transition_run
from shim.model.objects import Run, Step, ToolCall
from shim.translation.tool_calls import PreviousTurns

MAX_CALLS_PER_TURN = 20

_OUTPUT_BUDGET_FRACTION = 0.5  # Of the remaining tokens. The rest is for earlier messages and later turns' outputs.
_MIN_OUTPUT_TOKENS = 64


class PendingLocalCalls(NamedTuple):
    """A model response that has called at least one local tool."""

    request: TurnRequest
    run: Run
    """The run with the response's usage, which is not saved yet."""
    step: Step


async def execute_local_calls(context: TurnContext, pending: PendingLocalCalls) -> TurnResult:
    """Commits the output of each local call. If the step has function calls too, the run then requires action."""
    request, run, step = pending
    local_calls = [(index, call) for index, call in enumerate(step.calls) if call.is_local]
    if run.local_rounds >= MAX_LOCAL_TOOL_TURNS or len(local_calls) > MAX_CALLS_PER_TURN:
        _, first_call = local_calls[0]
        raise BackendError(
            f"The model kept calling '{first_call.type}'. A run may call local tools in at most "
            f"{MAX_LOCAL_TOOL_TURNS} turns, at most {MAX_CALLS_PER_TURN} times in each.",
            reason="too_many_tool_calls",
        )
    remaining_tokens = request.get_remaining_tokens() - request.estimator.estimate_entry(step)
    token_budget = max(int(remaining_tokens * _OUTPUT_BUDGET_FRACTION / len(local_calls)), _MIN_OUTPUT_TOKENS)

    for index, call in local_calls:
        context.backend.runtime.raise_if_interrupted()
        if call.type == ConnectedAgent.type:  # It starts in `start_call`; other tools, in `execute_call`.
            context.tracer.activate_local_call_span(call)
        if (started_call := await request.local_tools[call.name].start_call(call, context)) is not call:
            step = _replace_call(step, index, started_call)
            await context.commit_events([Change(step, None)])
    for index, call in local_calls:
        context.backend.runtime.raise_if_interrupted()
        context.tracer.activate_local_call_span(call)
        earlier_turns = PreviousTurns([*request.get_previous_turns().entries, step])
        tool_call_context = ToolCallContext(context, earlier_turns, token_budget, request.estimator.estimate_text)
        completed_call = await request.local_tools[call.name].execute_call(step.calls[index], tool_call_context)
        step = _replace_call(step, index, completed_call)
        await context.commit_events([Change(step, None), CallProgress(step.id, index, completed_call, "output")])

    now = time.time()
    run = replace(run, local_rounds=run.local_rounds + 1)
    if function_calls := [call for call in step.calls if not call.is_local]:
        return await context.commit_events(
            [build_status_event(transition_run(run, "requires_action", now, pending_calls=function_calls))]
        )
    step = replace(step, status="completed", ended_at=now)
    return await context.commit_events([build_status_event(step), Change(replace(run, rounds=run.rounds + 1), None)])


def _replace_call(step: Step, index: int, call: ToolCall) -> Step:
    return replace(step, calls=[*step.calls[:index], call, *step.calls[index + 1 :]])
