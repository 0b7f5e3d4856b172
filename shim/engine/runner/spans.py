"""A run as OpenTelemetry spans, following the GenAI semantic conventions. Only `tracing` imports this module."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import context, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shim.backends.client import BackendClient
from shim.backends.profiles import KINDS
from shim.engine.runner.tracer import RunTracer
from shim.engine.tools.base import get_app_function_names
from shim.model.errors import sanitize_identifier
from shim.model.events import CallProgress, Change, Event
from shim.model.objects import Run, Step, ToolCall, TraceCheckpoint, Usage, apply_model_override
from shim.translation.items import Translator
from shim.translation.stream import ResponseStreamTranslator

logger = logging.getLogger("shim")

Attributes = dict[str, Any]

_PROPAGATOR = TraceContextTextMapPropagator()
_STANDARD_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "foundry": "azure.ai.openai",
    "xai": "x_ai",
    "standard": "openai",
}
_PROVIDER_NAMES = {profile.name: _STANDARD_PROVIDER_NAMES.get(kind, kind) for kind, profile in KINDS.items()}
_DATASTORE_TOOL_TYPES = ("file_search", "rag", "azure_ai_search")
_FINISH_REASONS = {"completed": "stop", "incomplete": "length"}


class OpenTelemetryTracer(RunTracer):
    """The spans of one worker.

    The worker's thread or task has a separate OpenTelemetry context, which ends with it. So a span is made current
    there and never detached. An instrumented HTTP client's spans and a connected agent's run thus get the right parent.
    """

    def __init__(self, run: Run, backend: BackendClient, *, for_caller: bool) -> None:
        self._initial_run = run
        """The run when the worker started."""
        attributes = {**_build_run_attributes(run), "gen_ai.provider.name": _get_provider_name(backend)}
        self._run_span = _start_span(
            "invoke_agent", None, _get_parent_span(run, for_caller), attributes, linked_span=_get_checkpoint_span(run)
        )
        self._request_span: Span | None = None
        """The span of the request to the model that is in progress."""
        self._last_request_span = self._run_span
        self._usage_before = run.usage
        self._local_call_spans: dict[str, Span] = {}
        self._step_start_times: dict[str, float] = {}

    def get_checkpoint(self) -> TraceCheckpoint | None:
        return _build_checkpoint(self._run_span)

    def activate_run_span(self) -> None:
        _activate_span(self._run_span)

    def start_request_span(self, run: Run, backend: BackendClient, body: Mapping[str, Any]) -> None:
        model, address = apply_model_override(run).model, urlsplit(backend.endpoint.url)
        attributes = {
            "gen_ai.provider.name": _get_provider_name(backend),
            "gen_ai.conversation.id": run.thread_id,
            "gen_ai.request.model": model,
            "gen_ai.request.stream": True,
            "gen_ai.request.temperature": body.get("temperature"),
            "gen_ai.request.top_p": body.get("top_p"),
            "gen_ai.request.max_tokens": body.get("max_output_tokens"),
            "server.address": address.hostname,
            "server.port": address.port or (443 if address.scheme == "https" else 80),
            "shim.side": run.backend_name,
        }
        self._usage_before = run.usage
        self._request_span = self._last_request_span = _start_span(
            "chat", model, self._run_span, attributes, kind=SpanKind.CLIENT
        )
        _activate_span(self._request_span)

    def end_request_span(self, translator: Translator | None, request_id: str | None, cause: str | None = None) -> None:
        span, self._request_span = self._request_span, None
        if span is None:
            return
        attributes: Attributes = {"shim.request_id": request_id}
        if translator:
            attributes |= _build_usage_attributes(translator.run.usage, self._usage_before)
            if translator.has_ended:
                reason = _FINISH_REASONS.get(translator.run.status, "tool_calls")
                attributes["gen_ai.response.finish_reasons"] = [reason]
        if isinstance(translator, ResponseStreamTranslator):
            attributes["gen_ai.response.id"] = sanitize_identifier(translator.response_id)
        _end_span(span, attributes, cause)

    def activate_local_call_span(self, call: ToolCall) -> None:
        if call.id not in self._local_call_spans:
            self._local_call_spans[call.id] = _start_tool_span(call, call.name, self._run_span)
        _activate_span(self._local_call_spans[call.id])

    def observe_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Change) and isinstance(event.subject, Step):
                self._observe_step(event.subject, event.verb)
            elif isinstance(event, CallProgress) and (span := self._local_call_spans.pop(event.call.id, None)):
                _end_span(span, {}, "tool_error" if event.call.failed else None)

    def _observe_step(self, step: Step, verb: str | None) -> None:
        """Creates a hosted call's span when its step ends, since a legacy service names the call only then."""
        if verb == "created":
            self._step_start_times[step.id] = time.time()
        elif (step.status != "in_progress" or step.ends_turn) and (
            started_at := self._step_start_times.pop(step.id, None)
        ):
            for call in step.calls:
                name = call.raw.get("type") if call.raw else call.type
                if call.is_hosted and name != "function":
                    cause = "tool_error" if call.failed or step.status == "failed" else _get_expiry_cause(step.status)
                    _end_span(_start_tool_span(call, name, self._last_request_span, started_at), {}, cause)

    def end_run_span(self, run: Run, status: str, translator: Translator | None, cause: str | None) -> None:
        cause = cause if status in ("failed", "lost") else _get_expiry_cause(status)
        self.end_request_span(translator, run.request_id, cause)
        for id in list(self._local_call_spans):
            if span := self._local_call_spans.pop(id, None):
                _end_span(span, {}, cause)
        attributes = {
            **_build_run_attributes(run),
            **_build_usage_attributes(run.usage, self._initial_run.usage),
            "shim.run.status": status,
        }
        _end_span(self._run_span, {**attributes, "shim.request_id": run.request_id}, cause)


def add_function_spans(waiting_run: Run, cause: str | None = None, *, for_caller: bool = True) -> None:
    declared, parent = get_app_function_names(waiting_run), _get_parent_span(waiting_run, for_caller)
    for call in waiting_run.pending_calls:
        name = call.name if call.name in declared else None  # An undeclared name is model output.
        _end_span(
            _start_tool_span(call, name, parent, waiting_run.trace.saved_at if waiting_run.trace else None), {}, cause
        )


def add_termination_spans(run: Run, status: str, cause: str | None) -> None:
    error = cause if status == "failed" else _get_expiry_cause(status)
    add_function_spans(run, error, for_caller=False)
    attributes = {**_build_run_attributes(run), "shim.run.status": status, "shim.request_id": run.request_id}
    _end_span(_start_span("invoke_agent", None, _get_checkpoint_span(run), attributes), {}, error)


# Finding a span's parent


@contextmanager
def continue_trace(headers: Mapping[str, str]) -> Iterator[None]:
    """Activates the trace context in `headers`, unless middleware has already opened a span in the caller's trace."""
    has_span = trace.get_current_span().get_span_context().is_valid
    token = context.attach(context.get_current() if has_span else _PROPAGATOR.extract(headers, context.get_current()))
    try:
        yield
    finally:
        context.detach(token)


def get_current_checkpoint() -> TraceCheckpoint | None:
    return _build_checkpoint(trace.get_current_span())


def _build_checkpoint(span: Span) -> TraceCheckpoint | None:
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers, trace.set_span_in_context(span))
    return TraceCheckpoint(headers["traceparent"], time.time()) if headers else None


def _get_checkpoint_span(run: Run) -> Span:
    return trace.get_current_span(_PROPAGATOR.extract({"traceparent": run.trace.parent} if run.trace else {}))


def _get_parent_span(run: Run, for_caller: bool) -> Span:
    """Returns the current span if `for_caller` is set and there is one, and otherwise the span in `run.trace`."""
    current = trace.get_current_span()
    return current if for_caller and current.get_span_context().is_valid else _get_checkpoint_span(run)


def _activate_span(span: Span) -> None:
    context.attach(trace.set_span_in_context(span))


# Attributes


def _get_provider_name(backend: BackendClient) -> str:
    return _PROVIDER_NAMES.get(backend.profile.name, "openai")


def _build_run_attributes(run: Run) -> Attributes:
    return {
        "gen_ai.agent.id": run.assistant_id,
        "gen_ai.conversation.id": run.thread_id,
        "gen_ai.request.model": apply_model_override(run).model,
        "shim.run.id": run.id,
        "shim.side": run.backend_name,
    }


def _build_usage_attributes(after: Usage, before: Usage) -> Attributes:
    if after == before:
        return {}  # The backend reported no usage, which differs from zero usage.
    return {
        "gen_ai.usage.input_tokens": after.input - before.input,
        "gen_ai.usage.output_tokens": after.output - before.output,
        "gen_ai.usage.cache_read.input_tokens": after.cached - before.cached,
        "gen_ai.usage.reasoning.output_tokens": after.reasoning - before.reasoning,
    }


def _get_expiry_cause(status: str) -> str | None:
    """Returns the `error.type` of a span that ends with `status`. A cancellation is not an error."""
    return "expired" if status == "expired" else None


# The calls that reach the app's sampler and processors


def _start_tool_span(call: ToolCall, name: object, parent: Span, started_at: float | None = None) -> Span:
    name = sanitize_identifier(name) or "unknown"
    type = "function" if call.type == "function" else "datastore" if call.type in _DATASTORE_TOOL_TYPES else "extension"
    attributes = {
        "gen_ai.tool.name": name,
        "gen_ai.tool.type": type,
        "gen_ai.tool.call.id": sanitize_identifier(call.id),
    }
    return _start_span("execute_tool", name, parent, attributes, started_at=started_at)


def _start_span(
    operation: str,
    subject: str | None,
    parent: Span,
    attributes: Attributes,
    *,
    kind: SpanKind = SpanKind.INTERNAL,
    started_at: float | None = None,
    linked_span: Span = trace.INVALID_SPAN,
) -> Span:
    """Starts a span with a link to `linked_span`, unless that is `parent`."""
    linked_context = linked_span.get_span_context()
    try:
        return trace.get_tracer("shim").start_span(
            f"{operation} {subject}" if subject else operation,
            trace.set_span_in_context(parent),
            kind,
            _drop_none_values({"gen_ai.operation.name": operation, **attributes}),
            [Link(linked_context)]
            if linked_context.is_valid and linked_context.span_id != parent.get_span_context().span_id
            else [],
            int(started_at * 1e9) if started_at else None,
        )
    except Exception as error:
        _log_provider_error(type(error).__name__)
        return trace.NonRecordingSpan(parent.get_span_context())


def _end_span(span: Span, attributes: Attributes, cause: str | None) -> None:
    try:
        span.set_attributes(_drop_none_values({**attributes, "error.type": cause}))
        if cause:
            span.set_status(StatusCode.ERROR)
        span.end()
    except Exception as error:
        _log_provider_error(type(error).__name__)


def _drop_none_values(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


@cache
def _log_provider_error(error_type: str) -> None:
    logger.warning("The tracer provider raised %s, so spans may be missing. Runs continue", error_type)
