"""The interface through which a worker reports its progress to a trace."""

from collections.abc import Mapping
from typing import Any

from shim.backends.client import BackendClient
from shim.model.events import Event
from shim.model.objects import Run, ToolCall, TraceCheckpoint
from shim.translation.items import Translator


class RunTracer:
    """The no-op tracer. `spans.OpenTelemetryTracer` overrides every method."""

    def get_checkpoint(self) -> TraceCheckpoint | None:
        """Returns the trace context of the run's span, which is stored with the run."""
        return None

    def activate_run_span(self) -> None:
        """Makes the run's span the current span."""

    def start_request_span(self, run: Run, backend: BackendClient, body: Mapping[str, Any]) -> None:
        """Starts and activates the span of one model request."""

    def end_request_span(self, translator: Translator | None, request_id: str | None, cause: str | None = None) -> None:
        """Ends the open request span, if any. `translator` is None if no stream began."""

    def activate_local_call_span(self, call: ToolCall) -> None:
        """Makes the span of `call` the current span, starting it if necessary."""

    def observe_events(self, events: list[Event]) -> None:
        """Ends the spans of the tool calls that the committed `events` complete."""

    def end_run_span(self, run: Run, status: str, translator: Translator | None, cause: str | None) -> None:
        """Ends every open span. `status` is the run's, or "lost" if the worker could not save a final status."""


NO_OP_TRACER = RunTracer()
