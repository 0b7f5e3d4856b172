"""Sends one stored turn to another backend or model, with the runner's request builder and send path."""

import logging
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, get_args

from shim.admin.comparison_sql import ModelResponse
from shim.admin.stored_turns import extract_calls, extract_text
from shim.backends import detection
from shim.backends.sse import build_incomplete_stream_error, read_events
from shim.engine.context import CallContext
from shim.engine.runner.fallbacks import derive_exclusions
from shim.engine.runner.preflight import validate_request
from shim.engine.runner.request import ThreadSnapshot, TurnRequest, build_turn_request
from shim.engine.runner.turn import RequestSender
from shim.engine.tools.base import RunContext
from shim.model.errors import BackendError
from shim.model.events import Change
from shim.model.exclusions import PARAMETER, SOURCE, ExclusionSet
from shim.model.objects import Container, Entry, Message, Run, Step, Usage, apply_model_override
from shim.settings.schema import HostedTool
from shim.translation.foundry_tools import FOUNDRY_TOOLS
from shim.translation.request import build_cache_headers
from shim.translation.stream import ResponseStreamTranslator
from shim.translation.tool_calls import HOSTED_CALL_TYPES
from shim.translation.truncation import TokenEstimator

logger = logging.getLogger("shim")

_ALL_CALL_TYPES = {*HOSTED_CALL_TYPES.values(), *FOUNDRY_TOOLS}


class _HistorySize(NamedTuple):
    """A token estimate, and the estimator that produced it."""

    tokens: int
    estimator: TokenEstimator


class TurnReplay(RequestSender[TurnRequest]):
    """The replay of one turn. `run` has the target's `backend_name` and `model_override`."""

    def __init__(self, context: CallContext, run: Run, snapshot: ThreadSnapshot) -> None:
        # With any finite token budget, truncation removes the minimum. A run removes more, for the prompt cache.
        super().__init__(
            RunContext(context, context.create_backend_client(run.backend_name), run),
            ExclusionSet(token_budget=sys.maxsize),
        )
        self.run = run
        self.input_tokens = 0
        """The estimate that `plan_request` made."""
        self.error: BackendError | None = None
        self.notes: list[str] = []
        self._snapshot = snapshot
        self._planned_history: _HistorySize | None = None
        self._translator: ResponseStreamTranslator | None = None
        self._output_entries: dict[str, Entry] = {}
        self._sent_at = self._ended_at = 0.0

    def plan_request(self) -> None:
        """Estimates `input_tokens` without network access, using only the profile that the settings imply."""
        context, backend = self.run_context.call_context, self.run_context.backend
        if backend.profile.hosted_tools is None:
            backend = replace(backend, profile=replace(backend.profile, hosted_tools=frozenset(get_args(HostedTool))))
        try:
            request = build_turn_request(context, backend, self.run, self._exclusions, self._snapshot)
        except BackendError as error:
            self.error = error
            return
        self.input_tokens = round((request.prompt_overhead_tokens + request.history.tokens) * request.token_ratio)
        # The detected context window may be larger, but the request must not exceed the size that the user confirmed.
        self._exclusions = ExclusionSet(token_budget=request.token_budget + request.prompt_overhead_tokens)
        self._planned_history = _HistorySize(request.history.tokens, request.estimator)

    def replay_turn(self) -> ModelResponse:
        """Sends the turn. A failure is reported in the result and in `error`."""
        backend = self.run_context.backend
        if not self.error:
            try:
                with backend.translate_errors():
                    backend.run_coroutine(self._send_turn())
            except BackendError as error:
                self.error = error
        result = ModelResponse(
            side=self.run.backend_name,
            model=apply_model_override(self.run).model,
            error=self.error.message if self.error else None,
        )
        if not (translator := self._translator):
            return result
        open_entries = [] if translator.has_ended else translator.list_unfinished_entries()
        entries = list((self._output_entries | {entry.id: entry for entry in open_entries}).values())
        first_output_at = translator.run.first_output_at
        return replace(
            result,
            text=extract_text(entries),
            calls=extract_calls(entries),
            first_token_seconds=first_output_at and first_output_at - self._sent_at,
            seconds=self._ended_at - self._sent_at if translator.has_ended else None,
            usage=translator.run.usage,
        )

    async def _send_turn(self) -> None:
        await self.profile_resolver.resolve_profile_for_tools(self._snapshot.thread)
        async with self._use_temporary_container():
            request = await self.send_handling_rejections()
        request.model_constraints.add_exclusions(item for item in self._exclusions.items if item.kind == PARAMETER)
        if request.history.is_newly_truncated:
            self.notes.append("The replay was sent only the part of the thread that fits.")
        if request.unreadable_images:
            self.notes.append("The replay was sent no earlier images that this backend cannot read.")
        if self._translator and self._translator.run.status == "incomplete":
            self.notes.append("The replay reached a token limit.")
        if self._translator and self._translator.local_call_step:
            self.notes.append("The replay ends at its call of a tool that shim would run.")

    async def _send_single_request(self) -> TurnRequest:
        run_context = self.run_context
        request = self._request = self._build_request()
        if budget_name := request.find_exhausted_budget():
            raise BackendError(f"The run's '{budget_name}' is exhausted before this turn.")
        await validate_request(run_context, request)
        run, profile = replace(self.run, usage=Usage(), first_output_at=None), run_context.backend.profile
        translator = self._translator = request.create_translator(
            run, profile, run_context.call_context.generate_id, _ALL_CALL_TYPES
        )
        backend = run_context.backend.with_headers(build_cache_headers(request.history, profile))
        self._sent_at = time.time()
        async with backend.open_response("POST", "/responses", request.body) as response:
            async for backend_event in read_events(backend.runtime.iter_chunks(response)):
                for event in translator.translate_event(backend_event):
                    if isinstance(event, Change) and isinstance(event.subject, Message | Step):
                        self._output_entries[event.subject.id] = event.subject
                if translator.has_ended:
                    self._ended_at = time.time()
                    return request
            raise translator.deferred_error or build_incomplete_stream_error(response.headers.get("content-type"))

    async def _handle_rejection(self, request: TurnRequest, error: BackendError) -> ExclusionSet:
        """Applies only the exclusions that `error` names. Bisection would spend tokens that the plan did not include."""
        exclusions = derive_exclusions(request, error)
        if not exclusions or exclusions.list_keys(SOURCE) or not self._is_retry_safe():
            raise error
        return self._exclusions.union(exclusions.items, exclusions.token_budget)

    def _is_retry_safe(self) -> bool:
        return not (self._translator and self._translator.has_output)

    def _build_request(self) -> TurnRequest:
        """Limits the history to the planned size, since a smaller detected context can invalidate a truncation point."""
        run_context = self.run_context
        build_request = partial(
            build_turn_request,
            run_context.call_context,
            run_context.backend,
            self.run,
            snapshot=self._snapshot,
            availability=run_context.availability,
        )
        request, planned_history = build_request(self._exclusions), self._planned_history
        if (
            planned_history
            and (tokens := sum(map(planned_history.estimator.estimate_entry, request.history.entries)))
            > planned_history.tokens
        ):
            token_budget = request.prompt_overhead_tokens + request.history.tokens * planned_history.tokens / tokens
            request = build_request(self._exclusions.union(token_budget=token_budget))
        return request

    @asynccontextmanager
    async def _use_temporary_container(self) -> AsyncIterator[None]:
        """Creates a container if the turn needs one. The thread's would be modified, and an automatic one would leak."""
        backend = detection.as_probe_client(self.run_context.backend)
        tools = self._build_request().body.get("tools", [])
        options = next((tool["container"] for tool in tools if "container" in tool), None)
        if not options:
            yield
            return
        response = await backend.request_json_once(
            "POST", "/containers", {"name": "shim compare", "file_ids": options["file_ids"]}
        )
        if "id" not in response:
            raise BackendError("The backend did not create a container for the code interpreter.")
        container = Container(backend.endpoint.name, response["id"], options["file_ids"])
        try:
            self._snapshot = replace(self._snapshot, thread=replace(self._snapshot.thread, container=container))
            self.notes.append("The replay's code interpreter had the files, but no variables from earlier turns.")
            yield
        finally:
            try:
                await backend.request_json("DELETE", "containers", container.id)
            except BackendError as error:
                logger.warning(
                    "Container %r could not be deleted (%s), and is left to expire", container.id, error.label
                )
