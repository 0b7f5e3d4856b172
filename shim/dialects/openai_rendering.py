"""OpenAI's JSON for objects and events. Where the legacy service's schema and traffic differ, this follows traffic."""

from shim.model.content import build_text_part, generate_id_suffix
from shim.model.errors import InvalidRequestError, StoreError
from shim.model.events import ArgumentsDelta, CallProgress, Event, ImageDelta, RawEvent, StreamError, TextDelta
from shim.model.lifecycle import is_active
from shim.model.objects import Assistant, File, Json, Message, Options, Run, RunError, Step, Thread, ToolCall, Usage

_EMPTY_RESOURCES: Json = {"code_interpreter": {"file_ids": []}, "file_search": {"vector_store_ids": []}}
_ID_PREFIXES = {"assistant": "asst", "message": "msg"}


def generate_id(kind: str) -> str:
    """Returns an id with an alphanumeric suffix. Frameworks extract ids from error messages with such patterns."""
    return f"{_ID_PREFIXES.get(kind, kind)}_{generate_id_suffix()}"


def render_assistant(assistant: Assistant) -> Json:
    tool_types = [tool["type"] for tool in assistant.tools]
    return {
        "id": assistant.id,
        "object": "assistant",
        "created_at": int(assistant.created_at),
        "name": assistant.name,
        "description": assistant.description,
        **_render_options(assistant),
        "tool_resources": {
            **{tool: empty for tool, empty in _EMPTY_RESOURCES.items() if tool in tool_types},
            **assistant.tool_resources,
        },
        "metadata": assistant.metadata,
    }


def render_thread(thread: Thread, *, with_defaults: bool = False) -> Json:
    return {
        "id": thread.id,
        "object": "thread",
        "created_at": int(thread.created_at),
        "metadata": thread.metadata,
        "tool_resources": _render_tool_resources(thread.tool_resources, with_defaults),
    }


def render_message(message: Message, *, streamed: bool = False) -> Json:
    data = {
        "id": message.id,
        "object": "thread.message",
        "created_at": int(message.created_at),
        "assistant_id": message.assistant_id,
        "thread_id": message.thread_id,
        "run_id": message.run_id,
        "role": message.role,
        "content": [*map(_remove_url_citations, message.content), *message.unsupported_parts],
        "attachments": message.attachments + message.asset_attachments,
        "metadata": message.metadata,
    }
    # The legacy service's REST responses had no `status`. It is included anyway unless the message is completed.
    if streamed or message.status != "completed":
        data |= {
            "status": message.status,
            "incomplete_details": _render_incomplete_details(message.incomplete_reason),
            "incomplete_at": _get_end_time(message, "incomplete"),
            "completed_at": _get_end_time(message, "completed"),
        }
    return data


def render_run(run: Run, *, streamed: bool = False) -> Json:
    calls = [_render_function_call(call) for call in run.pending_calls]
    action = {"type": "submit_tool_outputs", "submit_tool_outputs": {"tool_calls": calls}}
    return {
        "id": run.id,
        "object": "thread.run",
        "created_at": int(run.created_at),
        "assistant_id": run.assistant_id,
        "thread_id": run.thread_id,
        "status": run.status,
        "started_at": run.started_at and int(run.started_at),
        "expires_at": int(run.expires_at) if is_active(run) or run.status == "expired" else None,
        "cancelled_at": _get_end_time(run, "cancelled"),
        "failed_at": _get_end_time(run, "failed"),
        "completed_at": _get_end_time(run, "completed", "incomplete"),
        "required_action": action if calls else None,
        "last_error": _render_last_error(run.error),
        **_render_options(run),
        "tool_resources": _render_tool_resources(run.run_tool_resources, streamed),
        "metadata": run.metadata,
        "max_completion_tokens": run.max_completion_tokens,
        "max_prompt_tokens": run.max_prompt_tokens,
        "truncation_strategy": {
            "type": "last_messages" if run.last_messages else "auto",
            "last_messages": run.last_messages,
        },
        "incomplete_details": _render_incomplete_details(run.incomplete_reason),
        "usage": None if is_active(run) else _render_usage(run.usage),
        "tool_choice": run.tool_choice,
        "parallel_tool_calls": run.parallel_tool_calls,
    }


def render_step(step: Step, *, streamed: bool = False, with_search_text: bool = False) -> Json:
    kind = step.type
    details = (
        {"message_id": step.message_id}
        if step.message_id
        else [_render_call(call, with_search_text) for call in step.calls]
    )
    last_error = _render_last_error(step.error)
    if last_error and last_error["code"] == "invalid_prompt":  # A step has no such code.
        last_error["code"] = "server_error"
    is_open = step.status == "in_progress"
    return {
        "id": step.id,
        "object": "thread.run.step",
        "created_at": int(step.created_at),
        "run_id": step.run_id,
        "assistant_id": step.assistant_id,
        "thread_id": step.thread_id,
        "type": kind,
        "status": step.status,
        "cancelled_at": _get_end_time(step, "cancelled"),
        "completed_at": _get_end_time(step, "completed"),
        "expires_at": int(step.expires_at) if streamed or is_open else None,
        **({"expired_at": _get_end_time(step, "expired")} if step.status == "expired" else {}),
        "failed_at": _get_end_time(step, "failed"),
        "last_error": last_error,
        "step_details": {"type": kind, kind: details},
        "usage": None if is_open else _render_usage(step.usage),
    }


def render_file(file: File) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "created_at": int(file.created_at),
        "filename": file.filename,
        "bytes": file.original_size or file.size,
        "purpose": file.purpose or "assistants_output",
        "status": "processed",
        **({"expires_at": int(file.expires_at)} if file.expires_at else {}),
    }


def render_event(event: Event, request_id: str = "") -> tuple[str, Json] | None:
    if isinstance(event, TextDelta):
        if event.is_refusal:
            return _render_message_delta(event, {"index": event.index, "type": "refusal", "refusal": event.text})
        text: Json = {"value": event.text}
        if event.opens_part or event.annotation:
            text["annotations"] = [_render_streamed_annotation(event.annotation)] if event.annotation else []
        return _render_message_delta(event, {"index": event.index, "type": "text", "text": text})
    if isinstance(event, ArgumentsDelta):
        if event.call.type == "function":
            return render_step_delta(event, {"type": "function", "function": {"arguments": event.text}})
        return _render_code_delta(event, {"input": event.text})
    if isinstance(event, CallProgress):
        if event.stage == "opened":
            return render_step_delta(event, _render_call(event.call))
        outputs = [{"index": index, **output} for index, output in enumerate(event.call.results)]
        return _render_code_delta(event, {"outputs": outputs}) if event.stage == "output" and outputs else None
    if isinstance(event, ImageDelta):
        parts: list[Json] = [{"type": "image_file", "image_file": {"file_id": id}} for id in event.file_ids]
        if event.opens_text:
            parts.append(build_text_part(""))
        return _render_message_delta(
            event, *({"index": index, **part} for index, part in enumerate(parts, event.index))
        )
    if isinstance(event, RawEvent):
        return event.name, event.data
    if isinstance(event, StreamError):
        return "error", render_error(StoreError(event.message))
    match event.subject:
        case _ if event.verb is None:
            return None
        case Thread():
            return event.name, render_thread(event.subject, with_defaults=True)
        case Run():
            return event.name, render_run(event.subject, streamed=True)
        case Step():
            return event.name, render_step(
                event.subject, streamed=True, with_search_text=event.subject.streams_search_text
            )
        case Message():
            return event.name, render_message(event.subject, streamed=True)


def format_sse_frame(name: str, data: bytes) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), data)


def render_error(error: InvalidRequestError | StoreError) -> Json:
    if isinstance(error, StoreError):
        return {"error": {"message": str(error), "type": "server_error", "param": None, "code": None}}
    return {"error": {"message": str(error), "type": "invalid_request_error", "param": error.param, "code": error.code}}


def _render_message_delta(event: TextDelta | ImageDelta, *parts: Json) -> tuple[str, Json]:
    name = "thread.message.delta"
    return name, {"id": event.message_id, "object": name, "delta": {"content": list(parts)}}


def _remove_url_citations(part: Json) -> Json:
    """Returns `part` without `url_citation` annotations, which only Foundry's dialect has."""
    if part["type"] != "text" or not (annotations := part["text"].get("annotations")):
        return part
    retained = [annotation for annotation in annotations if annotation.get("type") != "url_citation"]
    return {**part, "text": {**part["text"], "annotations": retained}}


def _render_streamed_annotation(annotation: Json) -> Json:
    citation = annotation.get("file_citation")
    return {**annotation, "file_citation": {**citation, "quote": ""}} if citation else annotation


def _render_code_delta(event: ArgumentsDelta | CallProgress, part: Json) -> tuple[str, Json] | None:
    """Renders a code interpreter delta. The other built-in tool, file search, has no deltas after its first."""
    is_code = event.call.type == "code_interpreter"
    return render_step_delta(event, {"type": "code_interpreter", "code_interpreter": part}) if is_code else None


def render_step_delta(event: ArgumentsDelta | CallProgress, call: Json) -> tuple[str, Json]:
    name = "thread.run.step.delta"
    details = {"type": "tool_calls", "tool_calls": [{"index": event.index, **call}]}
    return name, {"id": event.step_id, "object": name, "delta": {"step_details": details}}


def _render_call(call: ToolCall, with_search_text: bool = False) -> Json:
    if call.raw:
        return call.raw
    if call.type == "code_interpreter":
        details: Json = {"input": call.arguments, "outputs": call.results}
    elif call.type == "file_search":
        ranking = {"ranker": "default_2024_08_21", "score_threshold": 0.0, **call.options.get("ranking_options", {})}
        details = {
            "ranking_options": ranking,
            "results": [_render_search_result(result, with_search_text) for result in call.results],
        }
    else:
        return _render_function_call(call, output=call.output)
    return {"id": call.id, "type": call.type, call.type: details}


def _render_search_result(result: Json, with_text: bool) -> Json:
    return {
        "file_id": result.get("file_id") or "",
        "file_name": result.get("filename") or "",
        "score": result.get("score") or 0.0,
        "attributes": result.get("attributes") or {},
        **({"content": [{"type": "text", "text": result.get("text") or ""}]} if with_text else {}),
    }


def _render_function_call(call: ToolCall, **extra_fields: str | None) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name or call.type, "arguments": call.arguments, **extra_fields},
    }


def _render_options(options: Options) -> Json:
    return {
        "model": options.model,
        "instructions": options.instructions,
        "tools": list(map(_render_tool, options.tools)),
        "temperature": 1.0 if options.temperature is None else options.temperature,
        "top_p": 1.0 if options.top_p is None else options.top_p,
        "reasoning_effort": options.reasoning_effort,
        "response_format": options.response_format or "auto",
    }


def _render_tool(tool: Json) -> Json:
    """Returns `tool` with the keys that the legacy service always sent. Some clients assume that they exist."""
    if function := tool.get("function"):
        defaults = {"description": None, "parameters": {"type": "object", "properties": {}}, "strict": False}
        return {**tool, "function": _apply_defaults(function, defaults)}
    search = tool.get("file_search") or {}
    if ranking := search.get("ranking_options"):
        return {**tool, "file_search": {**search, "ranking_options": _apply_defaults(ranking, {"hybrid_search": None})}}
    return tool


def _apply_defaults(fields: Json, defaults: Json) -> Json:
    return fields | {key: default for key, default in defaults.items() if fields.get(key) is None}


def _render_tool_resources(resources: Json, with_defaults: bool) -> Json:
    """Returns `resources`. `with_defaults` adds an empty `code_interpreter`, which some clients assume to exist."""
    return {"code_interpreter": {"file_ids": []}, **resources} if with_defaults else resources


def _get_end_time(subject: Run | Step | Message, *statuses: str) -> int | None:
    return int(subject.ended_at or subject.created_at) if subject.status in statuses else None


def _render_incomplete_details(reason: str | None) -> Json | None:
    return {"reason": reason} if reason else None


def _render_last_error(run_error: RunError | None) -> Json | None:
    return {"code": run_error.code, "message": run_error.message} if run_error else None


def _render_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_token_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
