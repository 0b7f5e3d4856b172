"""DashScope's JSON for objects and events. It follows Alibaba's reference, limited to what the SDK can parse."""

import uuid

from shim.dialects.dashscope_requests import DEFAULT_LAST_MESSAGES
from shim.model.content import get_code_file_ids, get_part_text
from shim.model.errors import InvalidRequestError, StoreError
from shim.model.events import ArgumentsDelta, CallProgress, Change, Event, ImageDelta, RawEvent, StreamError, TextDelta
from shim.model.lifecycle import is_active
from shim.model.objects import Assistant, Json, Message, Options, Run, RunError, Step, Thread, ToolCall, Usage
from shim.translation.foundry_tools import FOUNDRY_TOOLS
from shim.translation.tool_calls import format_image_output, format_spaced_json

_TOOL_NAMES = {"web_search": "quark_search", "file_search": "rag"}
_STREAMING_TOOLS = ("code_interpreter", "web_search", "text_to_image", "calculator")
# The reference formats code as its language followed by the source.
_CODE_FENCE_START, _CODE_FENCE_END = "```py\n", "\n```"


def generate_id(kind: str) -> str:
    return f"{'asst' if kind == 'assistant' else kind}_{uuid.uuid4()}"


def render_assistant(assistant: Assistant) -> Json:
    return {
        **_render_common_fields(assistant, "assistant"),
        "name": assistant.name,
        "description": assistant.description,
        **_render_options(assistant),
        "metadata": assistant.metadata,
    }


def render_thread(thread: Thread) -> Json:
    return {**_render_common_fields(thread, "thread"), "metadata": thread.metadata}


def render_message(message: Message) -> Json:
    return {
        **_render_common_fields(message, "thread.message"),
        "thread_id": message.thread_id,
        "role": message.role,
        "content": [_render_text_part(get_part_text(part)) for part in message.content if "image" not in part["type"]],
        "assistant_id": message.assistant_id,
        "run_id": message.run_id,
        "file_ids": [attachment["file_id"] for attachment in message.attachments],
        "metadata": message.metadata,
        "status": message.status,
        "incomplete_details": {"reason": message.incomplete_reason} if message.incomplete_reason else None,
        **_render_end_times(message.status, message.ended_at, "completed", "incomplete"),
    }


def render_run(run: Run) -> Json:
    status, last_error = run.status, run.error
    if status == "incomplete":  # `Runs.wait` would poll this status forever. The message reports it.
        status, last_error = (
            ("completed", None) if run.has_partial_message else ("failed", _build_token_limit_error(run))
        )
    calls = [_render_call(call) for call in run.pending_calls]
    action = {"type": "submit_tool_outputs", "submit_tool_outputs": {"tool_calls": calls}}
    is_default = run.last_messages in (DEFAULT_LAST_MESSAGES, None)
    return {
        **_render_common_fields(run, "thread.run"),
        "thread_id": run.thread_id,
        "assistant_id": run.assistant_id,
        "status": status,
        "required_action": action if calls else None,
        "last_error": _render_last_error(last_error),
        "expires_at": _to_milliseconds(run.expires_at),
        "started_at": _to_milliseconds(run.started_at),
        **_render_end_times(status, run.ended_at, "cancelled", "failed", "completed"),
        **_render_options(run),
        "metadata": run.metadata,
        "usage": None if is_active(run) else _render_usage(run.usage),
        "truncation_strategy": None if is_default else {"type": "last_messages", "last_messages": run.last_messages},
    }


def _build_token_limit_error(run: Run) -> RunError:
    """Returns the error of a run that reached a token limit with no message. It names the limits that may apply."""
    if run.incomplete_reason == "max_prompt_tokens":
        return RunError("server_error", "The thread does not fit the run's token limit (max_prompt_tokens).")
    limit_names = [name for name in ("max_tokens", "max_completion_tokens") if getattr(run, name)]
    limits = " or ".join(limit_names) or "max_tokens"
    return RunError("server_error", f"The model reached its token limit ({limits}) before it wrote a message.")


def render_step(step: Step) -> Json:
    kind = step.type
    details = {"type": kind, "message_id": step.message_id} if step.message_id else list(map(_render_call, step.calls))
    return {
        **_render_common_fields(step, "thread.run.step"),
        "assistant_id": step.assistant_id,
        "thread_id": step.thread_id,
        "run_id": step.run_id,
        "type": kind,
        "status": step.status,
        "step_details": {"type": kind, kind: details},
        "last_error": _render_last_error(step.error),
        **_render_end_times(step.status, step.ended_at, "expired", "cancelled", "failed", "completed"),
        "metadata": {},
        "usage": None if step.status == "in_progress" else _render_usage(step.usage),
    }


def render_file(id: str, parent: Assistant | Message) -> Json:
    kind, key = ("assistant", "assistant_id") if isinstance(parent, Assistant) else ("thread.message", "message_id")
    return {**_render_common_fields(parent, f"{kind}.file"), "id": id, key: parent.id}


def render_event(event: Event, request_id: str) -> tuple[str, Json] | None:
    if isinstance(event, TextDelta):
        name = "thread.message.delta"
        delta = {"content": [_render_text_part(event.text)], "role": "assistant", "file_ids": []}
        return name, {"id": event.message_id, "object": name, "delta": delta, "request_id": request_id}
    if isinstance(event, ArgumentsDelta | CallProgress):
        return _render_step_delta(event, request_id)
    if isinstance(event, RawEvent):
        return event.name, event.data
    if isinstance(event, StreamError):
        return "error", {**render_error(StoreError(event.message)), "request_id": request_id}
    if isinstance(event, ImageDelta) or event.verb in (None, "cancelling"):
        return None
    data = _render_subject(event)
    name = f"thread.run.{data['status']}" if event.name == "thread.run.incomplete" else event.name
    return name, {**data, "request_id": request_id}


def format_sse_frame(name: str, data: bytes) -> bytes:
    """Encodes one server-sent event. With a space after the colon, the SDK would not parse `done` and `error`."""
    return b"event:%s\ndata:%s\n\n" % (name.encode(), data)


def render_error(error: InvalidRequestError | StoreError) -> Json:
    code = "NotFound" if getattr(error, "status", None) == 404 else "InvalidParameter"
    return {"code": "InternalError" if isinstance(error, StoreError) else code, "message": str(error)}


def _render_subject(event: Change) -> Json:
    match event.subject:
        case Thread():
            return render_thread(event.subject)
        case Run():
            return render_run(event.subject)
        case Step():
            return render_step(event.subject)
        case Message():
            return render_message(event.subject)


def _render_step_delta(event: ArgumentsDelta | CallProgress, request_id: str) -> tuple[str, Json] | None:
    call = event.call
    if call.type not in _STREAMING_TOOLS:
        return None
    if isinstance(event, ArgumentsDelta):
        payload = _render_builtin_call(call, event.text, "")
    elif event.stage == "output":
        payload = _render_builtin_call(call, "", _format_call_output(call))
    elif call.type == "code_interpreter":
        payload = _render_builtin_call(call, _CODE_FENCE_START if event.stage == "opened" else _CODE_FENCE_END, "")
    else:
        return None
    name = "thread.run.step.delta"
    delta = {"step_details": {"type": "tool_calls", "tool_calls": [payload]}}
    return name, {"id": event.step_id, "object": name, "delta": delta, "request_id": request_id}


def _render_call(call: ToolCall) -> Json:
    if call.raw:
        return call.raw
    if call.type == "function" or call.type in FOUNDRY_TOOLS:
        function = {"name": call.name or call.type, "arguments": call.arguments, "output": call.output}
        return {"id": call.id, "type": "function", "function": function}
    arguments = (
        _CODE_FENCE_START + call.arguments + _CODE_FENCE_END if call.type == "code_interpreter" else call.arguments
    )
    return {"id": call.id, **_render_builtin_call(call, arguments, _format_call_output(call))}


def _render_builtin_call(call: ToolCall, arguments: str, output: str) -> Json:
    """Renders a built-in tool's call. `arguments` and `output` are strings: clients iterate over their characters."""
    tool = _TOOL_NAMES.get(call.type, call.type)
    return {"type": tool, tool: {"arguments": arguments, "output": output}}


def _format_call_output(call: ToolCall) -> str:
    if call.type == "code_interpreter":
        return "\n".join(result["logs"] for result in call.results if result["type"] == "logs")
    if call.type == "file_search":
        return format_spaced_json(
            [{key: value for key, value in result.items() if key != "number"} for result in call.results]
        )
    if call.is_local:
        return call.output or ""
    if call.type == "text_to_image":
        return format_image_output([result["url"] for result in call.results], failure_count=int(not call.results))
    keys = ("title", "url", "desc", "type", "original", "query", "source")
    return format_spaced_json(
        {
            "success": not call.failed,
            "errorCode": "",
            "errorMsg": "The backend reported that the search failed." if call.failed else "",
            "data": [{key: result.get(key) or "" for key in keys} for result in call.results],
            "requestId": "",
            "failed": call.failed,
        }
    )


def _render_common_fields(subject: Assistant | Thread | Message | Run | Step, kind: str) -> Json:
    return {"id": subject.id, "object": kind, "created_at": _to_milliseconds(subject.created_at)}


def _render_options(options: Options) -> Json:
    names = ("model", "instructions", "tools", "temperature", "top_p", "top_k", "max_tokens")
    return {**{name: getattr(options, name) for name in names}, "file_ids": get_code_file_ids(options.tool_resources)}


def _render_text_part(value: str) -> Json:
    return {"type": "text", "text": {"value": value, "annotations": []}}


def _to_milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)


def _render_end_times(status: str, ended_at: float | None, *statuses: str) -> Json:
    """Returns a `<name>_at` key for each of `statuses`. Only the key for `status` is non-null."""
    return {f"{name}_at": _to_milliseconds(ended_at) if name == status else None for name in statuses}


def _render_last_error(run_error: RunError | None) -> Json | None:
    return {"code": run_error.code, "message": run_error.message} if run_error else None


def _render_usage(usage: Usage) -> Json:
    return {"input_tokens": usage.input, "output_tokens": usage.output, "total_tokens": usage.input + usage.output}
