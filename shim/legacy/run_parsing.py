"""Parses a legacy service's runs and steps, in any dialect. A malformed field raises the built-in error that it causes."""

from dataclasses import replace
from typing import Any, get_args

from shim.legacy.client import ACTIVE_RUN_STATUSES
from shim.legacy.serialization import parse_timestamp, parse_usage
from shim.model.errors import BackendError
from shim.model.objects import Json, Run, RunError, Step, ToolCall

_RUN_KEYS = (
    "instructions", "tools", "temperature", "top_p", "top_k", "max_tokens", "reasoning_effort", "response_format",
    "metadata", "tool_choice", "parallel_tool_calls", "max_prompt_tokens", "max_completion_tokens",
)  # fmt: skip
_RUN_ERROR_CODES = get_args(RunError.__annotations__["code"])
STEP_TYPES = ("message_creation", "tool_calls")
"""The types whose details a `Step` has fields for."""


def parse_run(remote_run: Json, thread_id: str, backend_name: str) -> Run:
    """Parses a finished or abandoned run as a run of the stored thread `thread_id`."""
    created_at = parse_timestamp(remote_run.get("created_at")) or 0
    resources = remote_run.get("tool_resources") or {}
    return Run(
        id=remote_run["id"],
        remote_id=remote_run["id"],
        thread_id=thread_id,
        assistant_id=remote_run.get("assistant_id") or "",
        model=remote_run.get("model") or "",
        backend_name=backend_name,
        status="expired" if remote_run["status"] in ACTIVE_RUN_STATUSES else remote_run["status"],
        created_at=created_at,
        expires_at=parse_timestamp(remote_run.get("expires_at")) or created_at,
        started_at=parse_timestamp(remote_run.get("started_at")),
        ended_at=_parse_end_time(remote_run),
        run_tool_resources={tool: resource for tool, resource in resources.items() if resource},
        last_messages=(remote_run.get("truncation_strategy") or {}).get("last_messages"),
        incomplete_reason=(remote_run.get("incomplete_details") or {}).get("reason"),
        usage=parse_usage(remote_run.get("usage")),
        error=_parse_last_error(remote_run),
        **{key: remote_run[key] for key in _RUN_KEYS if remote_run.get(key) is not None},
    )


def parse_step(remote_step: Json, run: Run, remote_thread_id: str, now: float) -> Step:
    """Parses a step of `run`, with the status `in_progress` and each call as the service's JSON."""
    details = remote_step.get("step_details") or {}
    if find_unknown_step_type(remote_step):  # It becomes a hosted call, which retains the service's JSON.
        details = {"tool_calls": [{"id": f"call_{remote_step['id']}", **details}]}
    return Step(
        id=remote_step["id"],
        thread_id=run.thread_id,
        run_id=run.id,
        assistant_id=run.assistant_id,
        created_at=parse_timestamp(remote_step.get("created_at")) or now,
        expires_at=run.expires_at,
        message_id=(details.get("message_creation") or {}).get("message_id"),
        calls=[ToolCall(id=raw.get("id") or "", type="legacy", raw=raw) for raw in details.get("tool_calls") or []],
        usage=parse_usage(remote_step.get("usage")),
        error=_parse_last_error(remote_step),
        remote_ids={remote_thread_id: remote_step["id"]},
    )


def find_unknown_step_type(remote_step: Json) -> object:
    """Returns the type of the step's details if it is not one of `STEP_TYPES`, and otherwise None."""
    details = remote_step.get("step_details")
    return details.get("type") if isinstance(details, dict) and details.get("type") not in STEP_TYPES else None


def parse_finished_step(remote_step: Json, run: Run, remote_thread_id: str) -> Step:
    """Parses a step of a finished run. Its function calls are parsed too, so that later runs can replay them."""
    step = parse_step(remote_step, run, remote_thread_id, run.created_at)
    calls = [_parse_function_call(call, f"call_{step.id}_{index}") for index, call in enumerate(step.calls)]
    status: Any = remote_step.get("status")
    if status in (None, "", "in_progress"):  # DashScope's finished steps can have these.
        has_outputs = bool(calls) and all(call.output is not None for call in calls)
        status = "completed" if has_outputs or run.status == "incomplete" else run.status
    return replace(step, calls=calls, status=status, ended_at=_parse_end_time(remote_step) or run.ended_at)


def _parse_function_call(call: ToolCall, default_id: str) -> ToolCall:
    """Returns a function call with its own fields, and any other call unchanged. DashScope's ids are empty."""
    match call.raw:
        case {"type": "function", "function": {"name": str(name)} as function} if name:
            arguments, output = function.get("arguments") or "", function.get("output")
            return ToolCall(id=call.id or default_id, name=name, arguments=arguments, output=output)
    return call


def _parse_end_time(remote_object: Json) -> float | None:
    times = (remote_object.get(f"{status}_at") for status in ("completed", "failed", "cancelled", "expired"))
    return next(filter(None, map(parse_timestamp, times)), None)


def _parse_last_error(remote_object: Json) -> RunError | None:
    error = remote_object.get("last_error")
    if not error or not any(error.values()):  # DashScope sends empty strings for "not set".
        return None
    if error.get("code") in _RUN_ERROR_CODES:
        return RunError(error["code"], error.get("message") or "")
    return BackendError.from_body(error).as_run_error()
