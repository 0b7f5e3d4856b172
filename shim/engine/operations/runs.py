"""Operations on runs and their steps."""

import time
from dataclasses import dataclass, fields, replace

from shim.engine import declared
from shim.engine.context import CallContext
from shim.engine.files import vector_stores
from shim.engine.operations import assistants, messages, rollout, threads
from shim.engine.operations.messages import lock_idle_thread
from shim.engine.runner import persistence, tracing
from shim.engine.runner.recovery import recover_run
from shim.engine.runner.worker import Worker
from shim.model.errors import InvalidRequestError
from shim.model.events import Change, Event, build_creation_events, build_status_event
from shim.model.inputs import (
    NewRun,
    NewThreadAndRun,
    Page,
    Paging,
    ToolOutput,
    ToolOutputs,
    get_value_or_default,
)
from shim.model.lifecycle import TRANSITIONS, needs_worker, transition_run
from shim.model.objects import Ancestor, Assistant, Json, Options, Run, Step, Thread
from shim.model.outcomes import build_outcome
from shim.runtime.base import EventQueue
from shim.settings.schema import DEFAULT_BACKEND, Settings
from shim.store import outcomes
from shim.store.leases import find_latest_run
from shim.store.repository import Repository

_INHERITED_OPTIONS = [option.name for option in fields(Options) if option.name != "unknown_fields"]


@dataclass(frozen=True)
class StartedRun:
    """A run that has been queued, and the queue of its events if it is streamed."""

    run: Run
    queue: EventQueue | None


def create_run(context: CallContext, thread_id: str, request: NewRun, *, is_new_thread: bool = False) -> StartedRun:
    """Starts a run. With `is_new_thread`, its stream opens with `thread.created`."""
    require_assistant(context, request.assistant_id)
    vector_stores.require_reference_access(context, request.options.tool_resources, request.additional_messages)
    backend_name = _choose_backend(context, thread_id, request.assistant_id, new_metadata=None)
    with lock_idle_thread(context, thread_id, "Thread {thread} already has an active run {run}.") as (
        repository,
        thread,
    ):
        worker = queue_run(context, repository, thread_id, backend_name, request)
    initial_events = [Change(thread, "created")] if is_new_thread else []
    return _start_worker(worker, [*initial_events, *build_creation_events(worker.queued_run)])


def create_thread_and_run(context: CallContext, request: NewThreadAndRun) -> StartedRun:
    thread_id = context.generate_id("thread")
    require_assistant(context, request.run.assistant_id)
    vector_stores.require_reference_access(context, request.run.options.tool_resources)
    backend_name = _choose_backend(context, thread_id, request.run.assistant_id, new_metadata=request.thread.metadata)
    with threads.begin_thread_creation(context, thread_id, request.thread) as (repository, thread):
        worker = queue_run(context, repository, thread_id, backend_name, request.run)
    return _start_worker(worker, [Change(thread, "created"), *build_creation_events(worker.queued_run)])


def require_assistant(context: CallContext, id: str) -> None:
    assistants.require_assistant_access(context, id)
    context.legacy_service.refresh_assistant(context, id)


def _choose_backend(context: CallContext, thread_id: str, assistant_id: str, *, new_metadata: Json | None) -> str:
    """Returns the backend name for a new run. `new_metadata` is the metadata of a thread that is not stored yet.

    No transaction may be open: this can call the app's rollout function.
    """
    if context.settings.rollout is None:
        return DEFAULT_BACKEND
    if context.backend_name:
        return context.backend_name
    metadata, latest = new_metadata, None
    if metadata is None:
        with context.begin_read() as repository:
            metadata, latest = repository.get(Thread, thread_id).metadata, find_latest_run(repository, thread_id)
    candidate = rollout.Candidate(thread_id, assistant_id, metadata)
    return rollout.select_backend(context.settings.rollout, candidate, latest.run.backend_name if latest else None)


def queue_run(
    context: CallContext,
    repository: Repository,
    thread_id: str,
    backend_name: str,
    request: NewRun,
    parent: Run | None = None,
) -> Worker:
    """Saves a new run, with its lease and outcome, and returns the worker that is to be started after the commit."""
    assistant = declared.require_assistant(context, repository, request.assistant_id)
    messages.append_messages(context, repository, thread_id, request.additional_messages)
    run = assign_backend(build_run(context, thread_id, assistant, request), backend_name, context.settings)
    if parent:
        ancestors = [*parent.ancestors, Ancestor(parent.thread_id, parent.id, parent.assistant_id)]
        run = replace(run, ancestors=ancestors, expires_at=parent.expires_at, fallback=None)
    _validate_tool_choice(run)
    if not run.instructions and not repository.get_message_count(thread_id):
        raise InvalidRequestError(
            "Run creation requires a Thread with a user message or an assistant with instructions.",
            code="invalid_thread",
        )
    worker = Worker(context, run, streamed=request.stream)
    repository.add(worker.run, **worker.build_lease().to_columns())
    outcomes.insert_outcome(repository, build_outcome(worker.run, context.settings.rollout_state))
    return worker


def build_run(context: CallContext, thread_id: str, assistant: Assistant, request: NewRun) -> Run:
    now = time.time()
    run = Run(
        id=context.generate_id("run"),
        thread_id=thread_id,
        assistant_id=assistant.id,
        created_at=now,
        expires_at=now + context.settings.run_expiry,
        dialect=context.dialect,
        metadata=request.metadata,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        last_messages=request.last_messages,
        max_prompt_tokens=request.max_prompt_tokens,
        max_completion_tokens=request.max_completion_tokens,
        run_tool_resources=request.options.tool_resources or {},
        streams_search_text=request.streams_search_text,
        **{name: getattr(assistant, name) for name in _INHERITED_OPTIONS},
    )
    run = request.options.apply_to(run)
    if request.additional_instructions:
        run = replace(run, instructions="\n\n".join(filter(None, [run.instructions, request.additional_instructions])))
    return run


def assign_backend(run: Run, backend_name: str, settings: Settings) -> Run:
    """Returns `run` with `backend_name` and that backend's model override, and the same for its rollout fallback."""

    def get_model_override(name: str) -> Json:
        choice = settings.find_model_override(name, run.model)
        return choice.model_dump(exclude_none=True) if choice else {}

    rollout_settings, fallback = settings.rollout, None
    if rollout_settings and rollout_settings.fallback and backend_name == rollout_settings.new:
        fallback = {"side": rollout_settings.old, "target": get_model_override(rollout_settings.old)}
    return replace(run, backend_name=backend_name, model_override=get_model_override(backend_name), fallback=fallback)


def _validate_tool_choice(run: Run) -> None:
    choice = run.tool_choice
    if choice == "required" and not run.tools:
        raise InvalidRequestError("Invalid 'tool_choice': 'required' needs at least one tool.", param="tool_choice")
    if isinstance(choice, dict) and _get_tool_name(choice) not in map(_get_tool_name, run.tools):
        raise InvalidRequestError(
            f"Invalid 'tool_choice': the run has no tool '{_get_tool_name(choice)}'.", param="tool_choice"
        )


def _get_tool_name(tool: Json) -> str:
    return str(tool["function"]["name"] if tool["type"] == "function" else tool["type"])


def _start_worker(worker: Worker, initial_events: list[Event]) -> StartedRun:
    if worker.queue:
        worker.queue.put([*initial_events, build_status_event(worker.run)])
    worker.start()
    return StartedRun(worker.queued_run, worker.queue)


def submit_tool_outputs(context: CallContext, thread_id: str, id: str, request: ToolOutputs) -> StartedRun:
    """Saves the outputs of the run's pending calls, and starts its next turn."""
    recover_run(context, thread_id)
    with context.begin_write() as repository:
        run = _lock_run(repository, thread_id, id)
        require_pending_outputs(run)
        outputs, now = index_outputs(run, request.outputs), time.time()
        (step,) = persistence.list_open_entries(repository, run)
        assert isinstance(step, Step)
        calls = [replace(call, output=outputs.get(call.id, call.output)) for call in step.calls]
        step = replace(step, status="completed", ended_at=now, calls=calls)
        persistence.save_events(repository, [build_status_event(step)])
        worker = Worker(context, transition_run(run, "queued", now, rounds=run.rounds + 1), streamed=request.stream)
        repository.update(worker.run, **worker.build_lease().to_columns())
    tracing.trace_function_calls(run)
    return _start_worker(worker, [build_status_event(step), build_status_event(worker.queued_run)])


def require_pending_outputs(run: Run) -> None:
    if run.status != "requires_action":
        raise InvalidRequestError(f'Runs in status "{run.status}" do not accept tool outputs.')


def require_cancellable(run: Run) -> None:
    if "cancelling" not in TRANSITIONS[run.status]:
        raise InvalidRequestError(f"Cannot cancel run with status '{run.status}'.")


def index_outputs(run: Run, outputs: list[ToolOutput]) -> dict[str, str]:
    """Returns the outputs by call id. Raises InvalidRequestError unless each pending call has exactly one."""
    expected = [call.id for call in run.pending_calls]
    named_ids = {output.call_id for output in outputs}
    unnamed_ids = (call_id for call_id in expected if call_id not in named_ids)
    submitted = [output.call_id or next(unnamed_ids, "") for output in outputs]
    if sorted(expected) != sorted(submitted):
        raise InvalidRequestError(f"Expected tool outputs for call_ids {expected}, got {submitted}")
    return {call_id: output.output for call_id, output in zip(submitted, outputs, strict=True)}


def cancel_run(context: CallContext, thread_id: str, id: str) -> Run:
    """Returns the run as `cancelling`. If the run has a worker, the worker terminates it."""
    recover_run(context, thread_id)
    with context.begin_write() as repository:
        run = _lock_run(repository, thread_id, id)
        require_cancellable(run)
        run = persistence.request_cancellation(repository, run)
    context.legacy_service.cancel_run(context, run)
    return run


def update_run(context: CallContext, thread_id: str, id: str, metadata: Json | None) -> Run:
    recover_run(context, thread_id)
    with context.begin_write() as repository:
        run = _lock_run(repository, thread_id, id)
        if needs_worker(run):
            raise InvalidRequestError(f"Cannot update run with status '{run.status}'.")
        run = replace(run, metadata=get_value_or_default(metadata, run.metadata))
        repository.update(run)
    return run


def _lock_run(repository: Repository, thread_id: str, id: str) -> Run:
    repository.lock_thread(thread_id)
    return repository.get(Run, id, thread_id=thread_id)


def get_run(context: CallContext, thread_id: str, id: str) -> Run:
    recover_run(context, thread_id)
    with context.begin_read() as repository:
        return repository.get(Run, id, thread_id=thread_id)


def list_runs(context: CallContext, thread_id: str, paging: Paging) -> Page[Run]:
    recover_run(context, thread_id)
    with context.begin_read() as repository:
        return repository.list_page(Run, paging, thread_id=thread_id)


def get_step(context: CallContext, thread_id: str, run_id: str, id: str) -> Step:
    get_run(context, thread_id, run_id)
    with context.begin_read() as repository:
        return repository.get(Step, id, thread_id=thread_id, run_id=run_id)


def list_steps(context: CallContext, thread_id: str, run_id: str, paging: Paging) -> Page[Step]:
    get_run(context, thread_id, run_id)
    with context.begin_read() as repository:
        return repository.list_page(Step, paging, thread_id=thread_id, run_id=run_id)
