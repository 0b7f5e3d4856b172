"""One turn of a run: one accepted model request, and the local tool calls in its response.

The send path reads from top to bottom. Each layer repeats the one below it for one kind of error:

    _send_handling_rollout_fallback   any error on the rollout's `to` backend: switch to its `from` backend
    send_handling_rejections          an error that the input may have caused: exclude part of the input
    _send_handling_retries            a transient error: wait
    _send_single_request              build the request from the store, send it and consume its stream

No layer repeats a request after its first output has been published. An error then terminates the run.
"""

import logging
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Generic, TypeVar

from shim.engine import key_accounts
from shim.engine.context import TurnResult
from shim.engine.runner import stored_exclusions
from shim.engine.runner.fallbacks import RejectionHandler
from shim.engine.runner.local_calls import PendingLocalCalls, execute_local_calls
from shim.engine.runner.persistence import log_run_problem
from shim.engine.runner.preflight import ProfileResolver, validate_request
from shim.engine.runner.request import TurnRequest, build_turn_request
from shim.engine.runner.turn_context import TurnContext
from shim.engine.tools import registry
from shim.engine.tools.base import RequestContext, RunContext
from shim.engine.tools.code_interpreter import SandboxLinkAnnotator
from shim.engine.tools.run_files import InterpreterOutputSaver
from shim.model.errors import BackendError
from shim.model.events import Change, build_status_event
from shim.model.exclusions import ExclusionSet
from shim.model.lifecycle import transition_run
from shim.model.objects import Json
from shim.model.outcomes import build_outcome
from shim.translation.items import indicates_acceptance
from shim.translation.request import build_cache_headers
from shim.translation.tool_calls import CODE_INTERPRETER
from shim.translation.truncation import add_truncation_point

logger = logging.getLogger("shim")

T = TypeVar("T")
SendResult = TurnResult | PendingLocalCalls


async def execute_turn(context: TurnContext) -> TurnResult:
    result = await _send_handling_rollout_fallback(context)
    if isinstance(result, TurnResult):
        return result
    with context.backend.translate_errors():
        return await execute_local_calls(context, result)


async def _send_handling_rollout_fallback(context: TurnContext) -> SendResult:
    while True:
        context.reset_turn()
        try:
            with context.backend.translate_errors():
                if context.call_context.settings.is_legacy_service(context.run.backend_name):
                    return await context.call_context.legacy_service.execute_turn(context)
                return await _TurnSender(context).send_turn()
        except BackendError as error:
            if not context.run.fallback or context.run.first_output_at or not context.is_retry_safe():
                raise
            await _switch_backend(context, context.run.fallback, error)


class RequestSender(ABC, Generic[T]):
    """The two middle layers of the send path, which a run shares with a replay by `shim compare`."""

    def __init__(self, context: RunContext, exclusions: ExclusionSet) -> None:
        self.profile_resolver = ProfileResolver(context)
        self.run_context = context
        self._exclusions = exclusions
        self._request: TurnRequest | None = None
        """The request that `_send_single_request` built last."""

    async def send_handling_rejections(self) -> T:
        while True:
            try:
                return await self._send_handling_retries()
            except BackendError as error:
                if self._request is None or not error.is_possible_input_error:
                    raise
                self._exclusions = await self._handle_rejection(self._request, error)

    async def _send_handling_retries(self) -> T:
        retrying = self.run_context.backend.create_retrier(lambda _: self._is_retry_safe())
        result: T = await retrying(self._send_single_request)
        return result

    @abstractmethod
    async def _send_single_request(self) -> T:
        """Builds `_request` with `_exclusions`, sends it once and consumes the response."""

    @abstractmethod
    async def _handle_rejection(self, request: TurnRequest, error: BackendError) -> ExclusionSet:
        """Returns the exclusions for the next request. Raises BackendError if no further request can succeed."""

    @abstractmethod
    def _is_retry_safe(self) -> bool:
        """Returns whether the response has produced no output yet."""


class _TurnSender(RequestSender[SendResult]):
    """Sends one turn of a run to a Responses backend."""

    def __init__(self, context: TurnContext) -> None:
        super().__init__(context, ExclusionSet())
        self._context = context
        self._rejection_handler: RejectionHandler | None = None
        """Created at the first rejection."""
        self._has_saved_exclusions = False

    async def send_turn(self) -> SendResult:
        if registry.has_hosted_tool(self._context.run):
            await self._prepare_tools()
        return await self.send_handling_rejections()

    async def _send_single_request(self) -> SendResult:
        context, call_context = self._context, self._context.call_context
        await self.profile_resolver.resolve_profile()  # On every attempt, since detection fails during an outage.
        request = self._request = await context.backend.runtime.run_in_request_pool(
            build_turn_request, call_context, context.backend, context.run, self._exclusions, None, context.availability
        )
        if budget_name := request.find_exhausted_budget():
            run = transition_run(context.run, "incomplete", time.time(), incomplete_reason=budget_name)
            return await context.commit_events([build_status_event(run)])
        await validate_request(context, request)
        if request.history.is_newly_truncated:
            await _record_truncation(context, request)

        profile = context.backend.profile
        translator = request.create_translator(
            context.run, profile, call_context.generate_id, call_context.supported_output_types
        )
        runs_code_locally = any(tool.call_type == CODE_INTERPRETER for tool in request.local_tools.values())
        if runs_code_locally and translator.annotator:
            prepare_files = SandboxLinkAnnotator(context, translator.annotator).annotate_links
        else:
            prepare_files = InterpreterOutputSaver(context, request.body, translator.annotator).save_outputs

        async def prepare_event(event: Json) -> None:
            if not self._has_saved_exclusions and indicates_acceptance(event):
                await self._save_exclusions(request)
            await prepare_files(event)

        backend = context.backend.with_headers(build_cache_headers(request.history, profile))
        with context.trace_request(request.body):
            async with backend.open_response("POST", "/responses", request.body) as response:
                await key_accounts.save_response_account(call_context, context.backend, response)
                result = await context.consume_stream(response, translator, prepare_event)
        if result is TurnResult.RUN_AGAIN and translator.local_call_step:
            return PendingLocalCalls(request, translator.run, translator.local_call_step)
        return result

    async def _handle_rejection(self, request: TurnRequest, error: BackendError) -> ExclusionSet:
        self._rejection_handler = self._rejection_handler or RejectionHandler(self._context)
        return await self._rejection_handler.handle_rejection(request, error)

    def _is_retry_safe(self) -> bool:
        return self._context.is_retry_safe()

    async def _prepare_tools(self) -> None:
        context, thread = self._context, await self._context.read_thread()
        await self.profile_resolver.resolve_profile_for_tools(thread)
        thread = context.exclude_unreadable_files(thread)
        request_context = RequestContext(context.run, thread, context.backend.profile, context.call_context.settings)
        tools = registry.RunTools(request_context)
        if context.run.tool_choice != "none":
            for tool in tools.tools_by_type.values():
                await tool.prepare_resources(context)

    async def _save_exclusions(self, accepted_request: TurnRequest) -> None:
        self._has_saved_exclusions = True
        if self._rejection_handler:
            await self._rejection_handler.handle_acceptance(accepted_request)
        elif stored_exclusions.has_obsolete_records(accepted_request):
            await stored_exclusions.save_exclusions(self._context, accepted_request, ExclusionSet(), cause="")


async def _switch_backend(context: TurnContext, fallback: Json, error: BackendError) -> None:
    """Moves the run to the rollout's `from` backend, which `fallback` describes."""
    run, backend_name = context.run, fallback["side"]
    log_run_problem(replace(run, request_id=error.request_id), "failed", error.cause, f"It goes to '{backend_name}'")
    failed_outcome = build_outcome(run)._replace(status="failed", fell_back=True)
    context.reset_turn()
    backend = context.call_context.create_backend_client(backend_name, streamed=context.queue is not None)
    run = replace(
        run,
        fallback=None,
        backend_name=backend_name,
        backend_url=backend.endpoint.name,
        model_override=fallback["target"],
    )
    await context.commit_events([Change(run, None)], failed_outcome)
    context.backend = replace(backend, runtime=context.backend.runtime)


async def _record_truncation(context: TurnContext, request: TurnRequest) -> None:
    """Logs that the history does not fit, and stores the truncation point if later runs are to reuse it."""
    message = "Run %s truncates the history of thread %s to fit the token budget. The stored thread is unchanged"
    logger.warning(message, request.run.id, request.thread.id)
    if truncation_point := request.history.new_truncation_point:
        await context.edit_thread(
            lambda thread: replace(
                thread, truncation_points=add_truncation_point(thread.truncation_points, truncation_point)
            )
        )
