"""Builds the Responses request for a run's next turn from the store, the backend's profile and the exclusions.

The run's *question* is the user messages that it responds to. No part of it is ever excluded from a request.
"""

import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial

from shim.backends.client import BackendClient
from shim.backends.detection import ModelConstraints, get_model_constraints
from shim.backends.profiles import Profile, get_default_input_tokens
from shim.engine.context import CallContext
from shim.engine.files.copies import FileAvailability
from shim.engine.tools import foundry, run_files
from shim.engine.tools.base import LocalTool, RequestContext, RunContext, build_backend_model_key
from shim.engine.tools.code_interpreter import find_usable_container_id, list_code_file_ids
from shim.engine.tools.registry import RunTools
from shim.model.content import (
    get_code_file_ids,
    get_image_source,
    get_vector_store_ids,
    is_local_file_id,
    list_message_sources,
    uses_tool,
)
from shim.model.exclusions import (
    ENTRY,
    PARAMETER,
    Exclusion,
    ExclusionSet,
    build_source_exclusion,
    get_unexpired_exclusions,
)
from shim.model.inputs import Paging
from shim.model.objects import Entry, File, Json, Message, Run, Thread, apply_model_override
from shim.store.bulk import get_live_states
from shim.store.repository import Repository
from shim.store.vector_stores import filter_deleted_resources
from shim.translation.filters import filter_body, filter_history, filter_tool_resources
from shim.translation.history import InputItemBuilder
from shim.translation.request import (
    MIN_OUTPUT_TOKENS,
    add_cache_controls,
    build_request_body,
    compute_max_output_tokens,
)
from shim.translation.response_validation import ResponseValidator
from shim.translation.stream import ResponseStreamTranslator
from shim.translation.tool_calls import PreviousTurns
from shim.translation.truncation import (
    ESTIMATE_MARGIN,
    HistoryTruncator,
    TokenEstimator,
    TruncatedHistory,
    estimate_tokens,
    estimate_tokens_conservatively,
)

_RECENT_ENTRY_COUNT = 32
_MAX_NOTED_IDS = 10
_EXCLUDED_NOTE = "[{count} file(s) or vector store(s) of this conversation are unavailable. Say so if one is needed.]"
_UNREADABLE_NOTE = "[The code interpreter cannot read {count} file(s) of this conversation. Use file search for them.]"
_UNSEARCHABLE_NOTE = "[File search cannot read these files or vector stores: {ids}. Say so if one is needed.]"


@dataclass(frozen=True)
class TurnRequest:
    """The body of one POST /responses, and the values that the body was built from."""

    body: Json
    run: Run
    """The run with the model and parameters that the backend is sent."""
    thread: Thread
    history: TruncatedHistory
    """The entries that fit the token budget, before exclusions."""
    token_budget: float
    """The token budget of `history`."""
    local_tools: dict[str, LocalTool]
    """The tools that shim runs, by the function name that the model sees."""
    estimator: TokenEstimator
    token_ratio: float
    """Actual tokens per estimated token, from the usage of the last response."""
    prompt_overhead_tokens: int
    exclusions: ExclusionSet
    """All exclusions: from the profile, from earlier turns' rejections and from this turn's."""
    model_constraints: ModelConstraints
    unreadable_images: list[str]
    """The ids of the images that are excluded because the backend would ignore them or because they are unavailable."""
    has_images: bool
    has_foundry_calls: bool
    backend_model_key: str
    container_id: str | None
    entry_ids_with_backend_items: list[str]
    """The ids of the entries whose backend items are in the body."""

    def create_translator(
        self, run: Run, profile: Profile, generate_id: Callable[[str], str], supported_output_types: Collection[str]
    ) -> ResponseStreamTranslator:
        """Returns a translator for this request's response. Calls of `supported_output_types` become steps."""
        return ResponseStreamTranslator(
            run,
            time.time,
            generate_id,
            supported_output_types=supported_output_types,
            validator=ResponseValidator.from_request(self.run, self.body, profile, self.estimate_input_tokens()),
            backend_model_key=self.backend_model_key,
            previous_turns=self.get_previous_turns(),
            local_functions={name: tool.call_type for name, tool in self.local_tools.items()},
        )

    def find_exhausted_budget(self) -> str | None:
        """Returns the name of the run's token limit that is too small for this turn, if there is one."""
        run, max_output_tokens = self.run, compute_max_output_tokens(self.run)
        if max_output_tokens is not None and max_output_tokens < MIN_OUTPUT_TOKENS:
            return "max_completion_tokens"
        required_tokens = (
            run.usage.input + (self.prompt_overhead_tokens + self.history.required_tokens) * self.token_ratio
        )
        if run.max_prompt_tokens is not None and required_tokens > run.max_prompt_tokens:
            return "max_prompt_tokens"
        return None

    def estimate_input_tokens(self) -> int | None:
        """Returns the estimate to compare with the backend's count, or None if images or exclusions distort it."""
        return (
            None
            if self.has_images or self.exclusions.list_keys(ENTRY)
            else self.prompt_overhead_tokens + self.history.tokens
        )

    def get_previous_turns(self) -> PreviousTurns:
        return PreviousTurns([entry for entry in self.history.required_entries if entry.run_id == self.run.id])

    def get_remaining_tokens(self) -> float:
        """Returns the part of the token budget that the required entries do not use."""
        return self.token_budget - self.history.required_tokens

    def list_earlier_sources(self) -> list[str]:
        """Returns the request's file ids and image URLs that belong to messages before the newest user message."""
        messages = [entry for entry in self.history.entries if isinstance(entry, Message) and entry.role == "user"]
        newest_sources = set(list_message_sources(messages[-1])) if messages else set()
        sent_messages = [message for message in messages if not self.exclusions.contains(ENTRY, message.id)]
        images = [source for message in sent_messages for part in message.content if (source := get_image_source(part))]
        sources = dict.fromkeys(images + self.thread.attached_file_ids)
        return [
            source for source in sources if source not in newest_sources and not self.exclusions.contains_source(source)
        ]


@dataclass(frozen=True)
class ThreadSnapshot:
    """The state of a thread at an earlier turn."""

    thread: Thread
    position: int
    """The position of the turn's first entry. The entries before it were the turn's history."""


def build_turn_request(
    context: CallContext,
    backend: BackendClient,
    run: Run,
    turn_exclusions: ExclusionSet,
    snapshot: ThreadSnapshot | None = None,
    availability: FileAvailability | None = None,
) -> TurnRequest:
    """Builds the request for the next turn of `run`, or for the earlier turn in `snapshot`.

    Blocks on the store, and on the backend for an image's access check. Raises BackendError for a tool that cannot be
    declared.
    """
    run, backend_url, profile = apply_model_override(run), backend.endpoint.name, backend.profile
    constraints = get_model_constraints(backend_url, run.model, run.reasoning_effort)
    backend_model_key = build_backend_model_key(backend, run)
    estimator = TokenEstimator(
        backend_model_key, estimate_tokens_conservatively if profile.cuts_input_silently else estimate_tokens
    )
    overhead_tokens = estimator.estimate_prompt_overhead(run)
    with context.begin_read() as repository:
        thread = filter_deleted_resources(
            repository, snapshot.thread if snapshot else repository.get(Thread, run.thread_id)
        )
        stored_exclusions = get_unexpired_exclusions(thread, backend_model_key, time.time())
        history = (
            repository.iter_history(thread.id, snapshot.position) if snapshot else repository.iter_history(thread.id)
        )
        recent_entries = list(itertools.islice(history, _RECENT_ENTRY_COUNT))
        backend_items = estimator.list_backend_items(recent_entries)
        ratio = next((item.token_ratio for item in backend_items if item.token_ratio), 1)
        token_budget = (
            min(
                turn_exclusions.token_budget,
                stored_exclusions.token_budget,
                _compute_token_budget(context, run, profile, constraints) / ratio,
            )
            - overhead_tokens
        )
        # A large truncation step helps only if later turns have the same budget. Some apps never reuse a thread.
        allows_large_step = bool(backend_items) and turn_exclusions.token_budget == math.inf
        truncator = HistoryTruncator(run, token_budget, estimator, thread.truncation_points)
        truncated_history = truncator.select_entries(
            itertools.chain(recent_entries, history),
            partial(_find_first_message, repository, run),
            allows_large_step=allows_large_step,
        )
        images, attachment_ids = list_image_parts(truncated_history.entries), _list_attachment_ids(truncated_history)
        image_ids = [part["image_file"]["file_id"] for part in images if "image_file" in part]
        file_ids = list({*image_ids, *attachment_ids})
        is_live = get_live_states(repository, File, file_ids) if file_ids else {}
    foundry.reject_unsupported_tools(run, thread)
    availability = availability or FileAvailability()
    deleted_ids = {id for id in file_ids if is_live.get(id) is False}
    image_urls = {
        id: url for id in image_ids if is_live.get(id) and (url := run_files.read_image_data_url(context, id))
    }
    unreadable_ids = [
        id
        for id in image_ids
        if id not in image_urls and (is_local_file_id(id) or id in deleted_ids or profile.ignores_file_ids)
    ]
    unsupported_parameters = [Exclusion(PARAMETER, name) for name in profile.refused_parameters]
    exclusions = turn_exclusions.union(
        [
            *stored_exclusions.items,
            *constraints.exclusions,
            *unsupported_parameters,
            *map(build_source_exclusion, {*unreadable_ids, *deleted_ids, *availability.unreadable_ids}),
        ],
        stored_exclusions.token_budget,
    )

    container_id = find_usable_container_id(run, thread, backend_url)
    filtered_thread = filter_tool_resources(thread, exclusions)
    file_names = run_files.read_local_filenames(context, list_code_file_ids(run, filtered_thread))
    run_tools = RunTools(RequestContext(run, filtered_thread, profile, context.settings, container_id, file_names))
    tools, run = run_tools.build_definitions(), run_tools.rewrite_run()
    resources = thread.tool_resources
    source_ids = {*attachment_ids, *get_code_file_ids(resources), *get_vector_store_ids(resources)}
    excluded_ids = set(filter(exclusions.contains_source, source_ids))
    # Excluding a code file removes it from the container, but not from the thread's vector store.
    search_only_ids = {id for id in get_code_file_ids(resources) if id in excluded_ids and is_live.get(id)}
    search_only_ids &= _select_searchable_ids(run, filtered_thread, truncated_history, availability)
    run = _add_availability_notes(run, excluded_ids - search_only_ids, len(search_only_ids), availability)
    builder = InputItemBuilder(
        filter_history(truncated_history, exclusions),
        thread,
        backend_model_key,
        includes_backend_items=profile.takes_back_own_items,
        function_names={tool.get("name", "") for tool in tools},
        image_urls=image_urls,
        container_id=container_id,
        pairs_calls=profile.needs_output_after_each_call,
    )
    body = add_cache_controls(
        build_request_body(run, builder.items, tools, profile), run, truncated_history, overhead_tokens, profile
    )
    return TurnRequest(
        body=filter_body(body, exclusions),
        run=run,
        thread=thread,
        history=truncated_history,
        token_budget=token_budget,
        local_tools=run_tools.get_local_tools(),
        estimator=estimator,
        token_ratio=ratio,
        prompt_overhead_tokens=overhead_tokens,
        exclusions=exclusions,
        model_constraints=constraints,
        unreadable_images=unreadable_ids,
        has_images=bool(images),
        has_foundry_calls=builder.has_foundry_calls,
        backend_model_key=backend_model_key,
        container_id=container_id,
        entry_ids_with_backend_items=list(builder.entry_ids_with_backend_items),
    )


def _list_attachment_ids(history: TruncatedHistory) -> list[str]:
    messages = (entry for entry in history.entries if isinstance(entry, Message))
    return [id for message in messages for attachment in message.attachments if (id := attachment.get("file_id"))]


def _select_searchable_ids(
    run: Run, thread: Thread, history: TruncatedHistory, availability: FileAvailability
) -> set[str]:
    """Returns the attachments in `history` that the run's file search covers."""
    vector_store_ids = set(get_vector_store_ids(thread.tool_resources)) - availability.lost_vector_store_ids
    if not vector_store_ids or not uses_tool(run, "file_search"):
        return set()
    attachments = [item for entry in history.entries if isinstance(entry, Message) for item in entry.attachments]
    file_ids = {item["file_id"] for item in attachments if {"type": "file_search"} in item["tools"]}
    return file_ids.difference(availability.unsearchable_ids, thread.unindexed_file_ids)


def _add_availability_notes(
    run: Run, excluded_ids: set[str], search_only_count: int, availability: FileAvailability
) -> Run:
    """Returns `run` with instructions that tell the model which files and vector stores it lacks."""
    # An excluded id appears nowhere in the request, so it would mean nothing to the model.
    notes = [_EXCLUDED_NOTE.format(count=len(excluded_ids))] if excluded_ids else []
    if search_only_count:
        notes.append(_UNREADABLE_NOTE.format(count=search_only_count))
    if ids := sorted(availability.unsearchable_ids - excluded_ids):
        remainder = f" and {len(ids) - _MAX_NOTED_IDS:,} more" if len(ids) > _MAX_NOTED_IDS else ""
        notes.append(_UNSEARCHABLE_NOTE.format(ids=", ".join(ids[:_MAX_NOTED_IDS]) + remainder))
    return replace(run, instructions="\n\n".join(filter(None, [run.instructions, *notes]))) if notes else run


def _find_first_message(repository: Repository, run: Run) -> Message | None:
    oldest = repository.list_page(Message, Paging(1, "asc"), thread_id=run.thread_id).items
    return oldest[0] if oldest else None


def _compute_token_budget(context: CallContext, run: Run, profile: Profile, constraints: ModelConstraints) -> float:
    """Returns the maximum input tokens that the model's context and `run.max_prompt_tokens` allow."""
    model_context = profile.context_tokens or constraints.context_tokens
    model_limit = model_context and model_context * ESTIMATE_MARGIN  # The context must contain the output too.
    limit = run.context_tokens or context.settings.context_tokens or model_limit or get_default_input_tokens(run.model)
    if model_limit and profile.cuts_input_silently:
        limit = min(limit, model_limit)
    remaining_tokens = math.inf if run.max_prompt_tokens is None else run.max_prompt_tokens - run.usage.input
    return min(limit, remaining_tokens * ESTIMATE_MARGIN)


def list_image_parts(entries: list[Entry]) -> list[Json]:
    """Returns the image parts of the user messages in `entries`, whether files or URLs."""
    messages = (entry for entry in entries if isinstance(entry, Message) and entry.role == "user")
    return [part for message in messages for part in message.content if "image" in part["type"]]


def select_question(history: TruncatedHistory, previous_run: Run | None) -> list[Message]:
    return _extract_question(reversed(history.entries[: len(history.earlier_entries) + 1]), previous_run)


def excludes_any_part(exclusions: ExclusionSet, messages: list[Message]) -> bool:
    """Returns whether `exclusions` contains one of `messages`, or one of their images or attachments."""
    return any(
        exclusions.contains(ENTRY, message.id) or any(map(exclusions.contains_source, list_message_sources(message)))
        for message in messages
    )


async def load_previous_run(context: RunContext) -> Run | None:
    def read_run() -> Run | None:
        with context.call_context.begin_read() as repository:
            return _find_previous_run(repository, context.run)

    return await context.backend.runtime.run_in_database_pool(read_run)


async def load_question_sources(context: RunContext) -> list[str]:
    """Returns the file ids and image URLs in the question, except the files that the app has since deleted."""

    def read_sources() -> list[str]:
        with context.call_context.begin_read() as repository:
            previous_run = _find_previous_run(repository, context.run)
            messages = _extract_question(repository.iter_history(context.run.thread_id), previous_run)
            sources = [source for message in messages for source in list_message_sources(message)]
            file_ids = [source for source in sources if "/" not in source]
            is_live = get_live_states(repository, File, file_ids) if file_ids else {}
        return [source for source in sources if is_live.get(source) is not False]

    return await context.backend.runtime.run_in_database_pool(read_sources)


def _find_previous_run(repository: Repository, run: Run) -> Run | None:
    newest_runs = repository.list_page(Run, Paging(2, "desc"), thread_id=run.thread_id).items
    return newest_runs[1] if len(newest_runs) > 1 else None


def _extract_question(newest_first: Iterable[Entry], previous_run: Run | None) -> list[Message]:
    """Returns the trailing user messages, except those that already existed when `previous_run` was created."""
    created_after = previous_run.created_at if previous_run else -1
    trailing = itertools.takewhile(lambda entry: isinstance(entry, Message) and entry.role == "user", newest_first)
    return [entry for entry in trailing if isinstance(entry, Message) and entry.created_at > created_after]
