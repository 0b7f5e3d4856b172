"""Foundry's JSON for objects and events. It differs from OpenAI's only in refusals and in Foundry's tools."""

from dataclasses import replace

from shim.dialects import openai_rendering as openai
from shim.dialects.foundry_tools import DEFINITION_MODELS, render_hosted_call, render_hosted_call_delta
from shim.dialects.openai_rendering import (
    format_sse_frame,
    generate_id,
    render_assistant,
    render_error,
    render_run,
    render_thread,
)
from shim.model.content import build_text_part
from shim.model.events import ArgumentsDelta, CallProgress, Change, Event, TextDelta
from shim.model.objects import Json, Message, Step, ToolCall

__all__ = [
    "format_sse_frame",
    "generate_id",
    "render_assistant",
    "render_error",
    "render_event",
    "render_message",
    "render_run",
    "render_step",
    "render_thread",
]


def render_message(message: Message, *, streamed: bool = False) -> Json:
    # The SDK has no model for a refusal part, and would show an empty message.
    content = [build_text_part(part["refusal"]) if part["type"] == "refusal" else part for part in message.content]
    return {**openai.render_message(message, streamed=streamed), "content": content + message.unsupported_parts}


def render_step(step: Step, *, with_search_text: bool = False) -> Json:
    return openai.render_step(_prerender_calls(step), with_search_text=with_search_text)


def render_event(event: Event, request_id: str = "") -> tuple[str, Json] | None:
    if isinstance(event, TextDelta):  # The most frequent event type.
        return openai.render_event(replace(event, is_refusal=False) if event.is_refusal else event)
    if isinstance(event, ArgumentsDelta | CallProgress) and event.call.type in DEFINITION_MODELS:
        return openai.render_step_delta(event, call_delta) if (call_delta := render_hosted_call_delta(event)) else None
    if isinstance(event, Change) and isinstance(event.subject, Message) and event.verb:
        return event.name, render_message(event.subject, streamed=True)
    if isinstance(event, Change) and isinstance(event.subject, Step):
        event = Change(_prerender_calls(event.subject), event.verb)
    elif isinstance(event, CallProgress) and (call_json := _render_foundry_call(event.call)):
        return None if event.stage == "arguments done" else openai.render_step_delta(event, call_json)
    return openai.render_event(event)


def _prerender_calls(step: Step) -> Step:
    """Returns `step` with `raw` set on each Foundry-specific call. OpenAI's renderer outputs `raw` unchanged."""
    return replace(step, calls=[replace(call, raw=call.raw or _render_foundry_call(call)) for call in step.calls])


def _render_foundry_call(call: ToolCall) -> Json | None:
    """Returns the JSON of a Foundry-specific `call`, or None if it is of a type that OpenAI's dialect has."""
    if call.type == "connected_agent":
        details = {"name": call.name, "arguments": call.arguments, "output": call.output, **call.options}
        return {"id": call.id, "type": call.type, call.type: details}
    return render_hosted_call(call)
