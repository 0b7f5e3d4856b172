"""Chooses the next request after a backend has rejected a turn's request. It tries these in order:

1. The exclusions that the error names, by its message or codes. This saves the probe requests of a bisection.
2. A new container if the thread's has expired, or no vector store or code file of the thread that is missing.
3. Bisection with probe requests, starting from the thread's earlier findings (`bisection`).

No part of the run's question is excluded. Exclusions are saved (`stored_exclusions`) only after the backend has
accepted the real request with them.

The Assistants API detached a deleted vector store from every assistant and thread. A backend also returns 404 for
another account's vector store, so one is detached only if the app attached it with the same backend and key.
"""

import logging
import re
from dataclasses import replace
from functools import partial

from shim.backends.client import BackendClient
from shim.backends.detection import as_probe_client
from shim.engine import declared
from shim.engine.runner import stored_exclusions
from shim.engine.runner.availability import is_file_missing
from shim.engine.runner.bisection import (
    Bisection,
    InconsistentBackendError,
    ProbeBudgetExhaustedError,
    QuestionRejectedError,
    RequestProber,
    send_probe,
)
from shim.engine.runner.request import (
    TurnRequest,
    build_turn_request,
    excludes_any_part,
    list_image_parts,
    load_previous_run,
    load_question_sources,
    select_question,
)
from shim.engine.runner.turn_context import TurnContext
from shim.engine.tools import code_interpreter
from shim.model.content import build_file_search_resources, get_code_file_ids, get_image_source, get_vector_store_ids
from shim.model.errors import BackendError
from shim.model.events import Change
from shim.model.exclusions import (
    BACKEND_ITEMS,
    FOUNDRY_CALLS,
    PARAMETER,
    SOURCE,
    UNREADABLE_ITEMS,
    Exclusion,
    ExclusionSet,
    build_source_exclusion,
    get_earlier_findings,
)
from shim.model.objects import Assistant, Json
from shim.translation.request import get_part_name, has_free_form_value, list_optional_parts
from shim.translation.truncation import ESTIMATE_MARGIN

_ENCRYPTED_REASONING = "reasoning.encrypted_content"
_UNSUPPORTED_PATTERN = re.compile(r"unsupported|not support|unknown parameter|unrecognized", re.IGNORECASE)
_UNSUPPORTED_NAME_PATTERN = re.compile(
    r"(unsupported|unknown|unrecognized) (request )?(parameter|argument)(?! value)|(parameter|argument) not supported",
    re.IGNORECASE,
)
_TEXT_ONLY_MODEL_PATTERN = re.compile(
    r"image input is not supported|not support image input|not a multimodal model"
    r"|image_url is only supported by certain models",
    re.IGNORECASE,
)
_DECRYPTION_FAILURE_PATTERN = re.compile(r"encrypted.content.{0,200}could not be (verified|decrypted)", re.IGNORECASE)


def derive_exclusions(request: TurnRequest, error: BackendError) -> ExclusionSet:
    """Returns the exclusions that `error` names. Each removes input from `request`, so a loop over them terminates."""
    if error.is_content_block:
        return ExclusionSet()
    if error.is_context_overflow:
        return _reduce_token_budget(request, error)
    return ExclusionSet().union(
        _select_parameters(request, error)
        or _select_undecryptable_items(request, error)
        or _select_foundry_items(request, error)
        or _select_images(request, error)
        or _select_named_sources(request, error)
    )


def _reduce_token_budget(request: TurnRequest, error: BackendError) -> ExclusionSet:
    if not request.history.earlier_entries:
        return ExclusionSet()
    estimated_tokens = request.history.tokens + request.prompt_overhead_tokens
    if error.reported_context_tokens and estimated_tokens > error.reported_context_tokens:
        return ExclusionSet(
            token_budget=error.reported_context_tokens * ESTIMATE_MARGIN
        )  # The margin is reserved for the output.
    return ExclusionSet(token_budget=estimated_tokens / 2)  # The context size is unknown, or the estimate is too low.


def _select_parameters(request: TurnRequest, error: BackendError) -> list[Exclusion]:
    if not _UNSUPPORTED_PATTERN.search(error.message):
        return []
    keys_by_name = {get_part_name(key): key for key in list_optional_parts(request.body)}
    parameter = error.details.get("param")
    names = {str(parameter)} if parameter else set(re.findall(r"\w+(?:\.\w+)*", error.message))
    if "encrypted content" in error.message.lower():
        names = {_ENCRYPTED_REASONING}
    names = (names & keys_by_name.keys()) - {"tool_choice", "parallel_tool_calls"}
    if not _UNSUPPORTED_NAME_PATTERN.search(error.message):  # The backend may accept another value.
        return [Exclusion(PARAMETER, keys_by_name[name]) for name in names]
    return [Exclusion(PARAMETER, name) for name in names]


def _select_undecryptable_items(request: TurnRequest, error: BackendError) -> list[Exclusion]:
    is_undecryptable = "invalid_encrypted_content" in error.codes or _DECRYPTION_FAILURE_PATTERN.search(error.message)
    return [Exclusion(UNREADABLE_ITEMS)] if request.entry_ids_with_backend_items and is_undecryptable else []


def _select_foundry_items(request: TurnRequest, error: BackendError) -> list[Exclusion]:
    """Selects reasoning items, the cause that users report, or else Foundry's calls. The error names no item."""
    if "invalid_payload" not in error.codes:
        return []
    reasoning = [Exclusion(BACKEND_ITEMS, id) for id in request.entry_ids_with_backend_items]
    return reasoning or [Exclusion(FOUNDRY_CALLS)] * request.has_foundry_calls


def _select_images(request: TurnRequest, error: BackendError) -> list[Exclusion]:
    """Selects every earlier image if the model is text-only. Bisection would confirm them singly, over several runs."""
    if not _TEXT_ONLY_MODEL_PATTERN.search(error.message):
        return []
    images = set(map(get_image_source, list_image_parts(request.history.earlier_entries)))
    return [build_source_exclusion(source) for source in request.list_earlier_sources() if source in images]


def _select_named_sources(request: TurnRequest, error: BackendError) -> list[Exclusion]:
    return [
        build_source_exclusion(source)
        for source in request.list_earlier_sources()
        if re.search(rf"{re.escape(source[:500])}(?![\w-])", error.message)
    ]


logger = logging.getLogger("shim")


async def detach_deleted_vector_store(context: TurnContext, request: TurnRequest) -> bool:
    """Detaches one deleted vector store from the assistant and the run. Returns whether there was one."""
    backend, run = context.backend, context.run
    for id in _select_referenced_ids(request, run.tool_resources):
        is_missing = await _fetch_status(backend, id) == "missing"
        if is_missing and await backend.runtime.run_in_database_pool(_detach_from_assistant, context, id):
            logger.warning("Vector store %s has been deleted; detached it from assistant %s", id, run.assistant_id)
            run = replace(run, tool_resources=_remove_vector_store(run.tool_resources, id))
            await context.commit_events([Change(run, None)])
            return True
    return False


async def find_unavailable_vector_stores(backend: BackendClient, request: TurnRequest) -> list[Exclusion]:
    """Returns the exclusion of the thread's vector store if that is missing or expired. It stays attached to the
    thread.
    """
    ids = _select_referenced_ids(request, request.thread.tool_resources)
    return [build_source_exclusion(id) for id in ids if await _fetch_status(backend, id) in ("missing", "expired")]


async def find_missing_code_files(context: TurnContext, request: TurnRequest) -> list[Exclusion]:
    """Returns the exclusions of the thread's files that the requested container lacks, except the question's."""
    containers = [tool.get("container") for tool in request.body.get("tools", [])]
    requested_ids = {id for container in containers if isinstance(container, dict) for id in container["file_ids"]}
    if ids := requested_ids.intersection(get_code_file_ids(request.thread.tool_resources)):
        ids.difference_update(await load_question_sources(context))
    return [build_source_exclusion(id) for id in sorted(ids) if await is_file_missing(context.backend, id)]


def _select_referenced_ids(request: TurnRequest, tool_resources: Json) -> list[str]:
    referenced_ids = {id for tool in request.body.get("tools", []) for id in tool.get("vector_store_ids", [])}
    return [id for id in get_vector_store_ids(tool_resources) if id in referenced_ids]


async def _fetch_status(backend: BackendClient, vector_store_id: str) -> str | None:
    try:
        return (await as_probe_client(backend).request_json("GET", "vector_stores", vector_store_id)).get("status")
    except BackendError as error:
        return "missing" if error.is_missing_object else None


def _detach_from_assistant(context: TurnContext, vector_store_id: str) -> bool:
    """Returns False, and changes nothing, unless the vector store was attached with this backend and key."""
    call_context, assistant_id = context.call_context, context.run.assistant_id
    with call_context.begin_read() as repository:
        assistant = declared.find_assistant(call_context, repository, assistant_id)
    if assistant is None or assistant.vector_store_backends.get(vector_store_id) != declared.compute_backend_digest(
        context.backend
    ):
        return False

    def edit_assistant(stored: Assistant) -> Assistant:
        return replace(stored, tool_resources=_remove_vector_store(stored.tool_resources, vector_store_id))

    declared.edit_assistant(call_context, assistant_id, edit_assistant)
    return True


def _remove_vector_store(tool_resources: Json, vector_store_id: str) -> Json:
    return tool_resources | build_file_search_resources(
        [id for id in get_vector_store_ids(tool_resources) if id != vector_store_id]
    )


class RejectionHandler:
    """The rejections of one turn, and the exclusions that they have led to."""

    def __init__(self, context: TurnContext) -> None:
        self._context = context
        self._exclusions = ExclusionSet()
        self._first_error: BackendError | None = None
        """The first rejection that no parameter explains. The run fails with it if no exclusion resolves it."""
        self._causes: dict[str, None] = {}
        """An ordered set of the rejections' labels, for the log."""
        self._reported_context_tokens: int | None = None
        self._has_bisected = self._has_replaced_container = False
        self._unavailable_sources: list[Exclusion] = []

    async def handle_rejection(self, request: TurnRequest, error: BackendError) -> ExclusionSet:
        """Returns the exclusions for the next request. Raises the error that fails the run if none can help."""
        self._causes["too long" if error.is_context_overflow else error.label] = None
        if error.is_context_overflow and error.reported_context_tokens:
            self._reported_context_tokens = error.reported_context_tokens
        if not self._context.is_retry_safe():
            # A hosted tool's results can overflow the context in mid-response. Only later runs can avoid that.
            if error.is_context_overflow and (reduced_budget := derive_exclusions(request, error)):
                await self._save_exclusions(request, reduced_budget)
            raise error
        if self._has_bisected:
            raise error if error.is_transient else self._first_error or error
        if not await self._apply_known_fix(request, error):
            self._exclusions = await self._bisect_request(request, error)
        return self._exclusions

    async def handle_acceptance(self, request: TurnRequest) -> None:
        """Saves the exclusions and the reported context size, after the backend has accepted `request`."""
        request.model_constraints.context_tokens = (
            self._reported_context_tokens or request.model_constraints.context_tokens
        )
        if self._exclusions or stored_exclusions.has_obsolete_records(request):
            await self._save_exclusions(request, self._exclusions)

    async def _apply_known_fix(self, request: TurnRequest, error: BackendError) -> bool:
        """Changes the next request without probing, if possible. Returns whether it did."""
        context, exclusions = self._context, derive_exclusions(request, error)
        if any(map(has_free_form_value, exclusions.list_keys(PARAMETER))):
            return False  # Only a probe can show whether the backend rejects every other value too.
        if exclusions.list_keys(SOURCE):
            question_messages = select_question(request.history, await load_previous_run(context))
            if excludes_any_part(exclusions, question_messages):
                return False
        if not exclusions:
            if await self._replace_expired_container(request, error):
                return True
            if await detach_deleted_vector_store(context, request):
                return True
            self._unavailable_sources += await find_unavailable_vector_stores(context.backend, request)
            self._unavailable_sources += await find_missing_code_files(context, request)
            exclusions = ExclusionSet().union(self._unavailable_sources).difference(request.exclusions.items)
        if exclusions and not exclusions.list_keys(PARAMETER):
            self._first_error = self._first_error or error
        self._exclusions = self._exclusions.union(exclusions.items, exclusions.token_budget)
        return bool(exclusions)

    async def _replace_expired_container(self, request: TurnRequest, error: BackendError) -> bool:
        if not request.container_id or self._has_replaced_container:
            return False
        self._has_replaced_container = await code_interpreter.replace_expired_container(
            self._context, request.container_id, error
        )
        return self._has_replaced_container

    async def _bisect_request(self, request: TurnRequest, error: BackendError) -> ExclusionSet:
        """Returns the exclusions with which a probe was accepted. Raises the error that fails the run if there are
        none.
        """
        first_error = self._first_error = self._first_error or error
        self._has_bisected = True
        previous_run = await load_previous_run(self._context)
        # Blocked content is not resent, unless a second blocked run suggests that an earlier message is the cause.
        was_blocked = previous_run and previous_run.error and previous_run.error.code == "invalid_prompt"
        if error.is_content_block and not (was_blocked or stored_exclusions.has_bisection_progress(request)):
            raise error
        exclusions = await self._run_bisection(request, first_error)
        if excludes_any_part(exclusions, select_question(request.history, previous_run)):
            raise first_error
        return exclusions

    async def _run_bisection(self, request: TurnRequest, error: BackendError) -> ExclusionSet:
        context = self._context
        # A known fix that did not help may have excluded input needlessly. Only these exclusions are certain.
        parameters = [Exclusion(PARAMETER, key) for key in self._exclusions.list_keys(PARAMETER)]
        confirmed = ExclusionSet().union([*parameters, *self._unavailable_sources])

        async def build_request(findings: ExclusionSet) -> TurnRequest:
            exclusions = confirmed.union(findings.items, findings.token_budget)
            return await context.backend.runtime.run_in_request_pool(
                build_turn_request,
                context.call_context,
                context.backend,
                context.run,
                exclusions,
                None,
                context.availability,
            )

        prober = RequestProber(partial(send_probe, context.backend))
        save_progress = partial(stored_exclusions.save_bisection_progress, context, request.backend_model_key)
        bisection = Bisection(build_request, prober, save_progress)
        try:
            findings = await bisection.find_minimal_exclusions(
                get_earlier_findings(request.thread, request.backend_model_key)
            )
        except QuestionRejectedError:
            raise error from None
        except InconsistentBackendError:
            detail = "Identical probe requests were both accepted and rejected, so shim excluded nothing."
            raise _build_bisection_error(error, detail, "inconsistent_backend") from None
        except ProbeBudgetExhaustedError:
            detail = (
                f"shim sent {prober.request_count} probe requests and has not yet found all the input that the backend "
                "rejects. The next run on this thread continues the search."
            )
            raise _build_bisection_error(error, detail, "trial_budget_exhausted") from None
        return confirmed.union(findings.items, findings.token_budget)

    async def _save_exclusions(self, request: TurnRequest, exclusions: ExclusionSet) -> None:
        await stored_exclusions.save_exclusions(self._context, request, exclusions, ", ".join(self._causes))


def _build_bisection_error(rejection: BackendError, detail: str, reason: str) -> BackendError:
    """Returns the error of an inconclusive bisection. It is a `server_error`, since another run may succeed."""
    error = BackendError(f"{rejection.message} {detail}", code="server_error", reason=f"{rejection.label}, {reason}")
    error.request_id = rejection.request_id
    return error
