"""The entry points of tracing. They import `spans`, and so OpenTelemetry, only if the app has set a tracer provider.

- A run may wait in `requires_action` for minutes and resume in another process, so no span stays open meanwhile. Each
  worker has one `invoke_agent` span, with a `chat` span per model request and an `execute_tool` span per tool call.
- The stored run has a `TraceCheckpoint`, with which a later worker joins the same trace. The spans of the app's
  functions are created retroactively, when their outputs are submitted.
- Spans are derived from committed events. Deltas never reach the tracer.

Invariants:

1. No span contains message text, arguments, outputs or an error's message.
2. When a worker finishes, for any reason, all of its spans have ended.
3. No exception from the app's processor, sampler or exporter reaches a run.
"""

import atexit
import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache

from shim.backends.client import BackendClient
from shim.engine.runner import heartbeat
from shim.engine.runner.tracer import NO_OP_TRACER, RunTracer
from shim.model.objects import Run, TraceCheckpoint


def is_enabled() -> bool:
    if "opentelemetry.trace" not in sys.modules and "OTEL_PYTHON_TRACER_PROVIDER" not in os.environ:
        return False  # Nothing can have set a provider.
    with suppress(Exception):  # The variable may name a provider that is not installed.
        from opentelemetry import trace

        return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return False


def get_current_checkpoint() -> TraceCheckpoint | None:
    if not is_enabled():
        return None
    from shim.engine.runner import spans

    return spans.get_current_checkpoint()


def create_tracer(run: Run, backend: BackendClient, *, for_caller: bool) -> RunTracer:
    """Starts the span of a worker. With `for_caller`, the current span is its parent."""
    if not is_enabled():
        return NO_OP_TRACER
    from shim.engine.runner import spans

    _register_exit_handler()
    return spans.OpenTelemetryTracer(run, backend, for_caller=for_caller)


@cache
def _register_exit_handler() -> None:
    """Runs must finish before the provider's exit handler shuts it down, and later handlers run first."""
    atexit.register(heartbeat.wait_for_all_workers)


def flush_spans() -> None:
    """Exports the spans that have ended, for a process that will skip its exit handlers. Blocks."""
    if is_enabled():
        from opentelemetry import trace

        if force_flush := getattr(trace.get_tracer_provider(), "force_flush", None):  # Only the SDK's provider has it.
            force_flush()


def trace_function_calls(waiting_run: Run) -> None:
    """Creates the spans of the app's functions that the run was waiting for."""
    if is_enabled():
        from shim.engine.runner import spans

        spans.add_function_spans(waiting_run)


def trace_termination(run: Run, status: str, cause: str | None) -> None:
    """Creates the last spans of a run that ends without a worker. `run` is its state before the termination."""
    if is_enabled():
        from shim.engine.runner import spans

        spans.add_termination_spans(run, status, cause)


def continue_trace(headers: Mapping[str, str]) -> AbstractContextManager[None]:
    """Returns a context manager that makes the span in the `traceparent` of `headers` the caller's span."""
    if not is_enabled():
        return nullcontext()
    from shim.engine.runner import spans

    return spans.continue_trace(headers)
