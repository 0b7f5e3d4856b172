"""The checks before a request is sent: which profile the backend has, and whether it would silently ignore input."""

import logging
from dataclasses import replace
from functools import lru_cache

from shim.backends import detection
from shim.engine.files.locations import CollectionName
from shim.engine.runner import availability
from shim.engine.runner.request import (
    TurnRequest,
    list_image_parts,
    load_previous_run,
    load_question_sources,
    select_question,
)
from shim.engine.tools import registry
from shim.engine.tools.base import RunContext, build_missing_tool_error
from shim.engine.tools.file_search import EmulatedFileSearch, EmulatedRag
from shim.model.content import (
    get_image_source,
    get_vector_store_ids,
    is_local_file_id,
    is_local_vector_store_id,
    uses_tool,
)
from shim.model.errors import BackendError
from shim.model.objects import Run, Thread, apply_model_override
from shim.translation.history import build_portable_items, build_text_message, get_item_text
from shim.translation.request import MIN_OUTPUT_TOKENS
from shim.translation.response_validation import build_context_length_error

logger = logging.getLogger("shim")

_ESTIMATE_ERROR_FACTOR = 2  # For any tokenizer, the conservative estimate is within about this factor of the count.


class ProfileResolver:
    """Sets the profile of `context.backend` for one turn."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._required_hosted_tools: set[str] = set()
        self._emulated_tools: set[str] = set()
        """The hosted tools that cannot read this run's files."""

    async def resolve_profile(self) -> None:
        context, run = self._context, apply_model_override(self._context.run)
        configured_profile = context.call_context.settings.get_profile_overrides(run.backend_name)
        profile = await detection.detect_profile(
            context.backend, run.model, configured_profile, self._required_hosted_tools
        )
        if self._emulated_tools and profile.hosted_tools:
            profile = replace(profile, hosted_tools=profile.hosted_tools - self._emulated_tools)
        context.backend = replace(context.backend, profile=profile)

    async def resolve_profile_for_tools(self, thread: Thread) -> None:
        """Also detects the hosted tools that the run needs. Raises BackendError if its documents are unreachable."""
        context = self._context
        self._required_hosted_tools = registry.get_required_hosted_types(context.run, thread)
        await context.backend.create_retrier()(self.resolve_profile)
        if "code_interpreter" in self._required_hosted_tools.intersection(context.backend.profile.hosted_tools or ()):
            await availability.resolve_code_files(context, thread)
            if context.availability.code_copy_ids and context.call_context.settings.sandbox:
                self._emulated_tools.add("code_interpreter")
        if "file_search" in self._required_hosted_tools:
            if thread.unindexed_file_ids:
                context.availability.question_sources = await load_question_sources(context)
            for collection, ids in _list_remote_documents(context.run, thread).items():
                await availability.resolve_search_copies(context, collection, ids)
            backend_names = await self._locate_documents(thread)
            if context.availability.copy_ids or not all(
                context.locations.is_same_endpoint(name, context.run.backend_name) for name in backend_names
            ):
                self._emulated_tools.add("file_search")
        if self._emulated_tools:
            await self.resolve_profile()

    async def _locate_documents(self, thread: Thread) -> set[str]:
        """Returns the names of the backends that have the run's remote vector stores and attachments.

        Raises BackendError if no backend can have an assistant's vector store or a file of the question. The thread's
        vector store and its older files are skipped instead, or every later run on the thread would fail too.
        """
        context = self._context
        locations, backend_names = context.locations, set()
        documents = _list_remote_documents(context.run, thread).items()
        for collection, id in [(name, id) for name, ids in documents for id in ids if not locations.is_local(id)]:
            is_required = collection == "vector_stores" or id in context.availability.question_sources
            if is_required or len(await locations.list_hosting_backends(context.run.backend_name)) == 1:
                backend_name = await locations.locate_object(collection, id, context.run.backend_name)
            elif located_name := await locations.find_backend(collection, id, context.run.backend_name):
                backend_name = located_name
            else:  # It must not select the backend on which the other attachments are indexed.
                context.availability.unsearchable_ids.add(id)
                continue
            backend_names.add(backend_name)
            if id in get_vector_store_ids(thread.tool_resources) or await locations.hosts_files(backend_name):
                continue
            if is_required:
                remedy = (
                    f"shim can search only files that are uploaded through it, and {id} is not one. Upload them again."
                )
                tool_type = (
                    EmulatedFileSearch.type if uses_tool(context.run, EmulatedFileSearch.type) else EmulatedRag.type
                )
                raise build_missing_tool_error(tool_type, context.backend.profile, remedy, self._required_hosted_tools)
        return backend_names


def _list_remote_documents(run: Run, thread: Thread) -> dict[CollectionName, list[str]]:
    """Returns the vector stores and unindexed attachments that have a backend's id."""
    tools = [tool for tool in (EmulatedFileSearch(), EmulatedRag()) if uses_tool(run, tool.type)]
    vector_store_ids = [
        id for tool in tools for id in tool.get_search_parameters(run, thread)[0] if not is_local_vector_store_id(id)
    ]
    file_ids = [
        id for id in thread.unindexed_file_ids if not is_local_file_id(id) and uses_tool(run, EmulatedFileSearch.type)
    ]
    return {"vector_stores": vector_store_ids, "files": file_ids}


async def validate_request(context: RunContext, request: TurnRequest) -> None:
    """Raises BackendError if the backend would accept `request` but ignore an image or truncate the question."""
    profile = context.backend.profile
    if request.unreadable_images:
        await _require_question_images(context, request)
        _warn_of_excluded_images(request.thread.id)
    if profile.cuts_input_silently and (context_tokens := profile.context_tokens):
        estimate = request.prompt_overhead_tokens + request.history.required_tokens
        # The response's usage reveals a truncated single message, but not a question truncated before a tool output.
        is_uncertain = request.history.required_count > 1 and estimate * _ESTIMATE_ERROR_FACTOR > context_tokens
        if estimate > context_tokens * _ESTIMATE_ERROR_FACTOR or (
            is_uncertain and await _count_required_tokens(context, request) >= context_tokens
        ):
            raise build_context_length_error(context_tokens)


async def _require_question_images(context: RunContext, request: TurnRequest) -> None:
    question_messages = select_question(request.history, await load_previous_run(context))
    required_images = set(
        map(get_image_source, list_image_parts([*question_messages, *request.history.required_entries]))
    )
    for id in request.unreadable_images:
        if id in required_images:
            reason = (
                "it has been deleted, is not an image, or exceeds 20 MiB"
                if is_local_file_id(id) or not context.backend.profile.ignores_file_ids
                else f"{context.backend.profile.name} cannot read another host's 'image_file'"
            )
            message = f"The model would respond without the image {id}: {reason}. Upload the image again."
            raise BackendError(message, code="invalid_prompt", reason="unreadable_image")


async def _count_required_tokens(context: RunContext, request: TurnRequest) -> int:
    """Returns the backend's token count of the required entries, sent as one message so that none is dropped whole."""
    items = build_portable_items(request.history.required_entries, request.thread)
    text = "\n\n".join(f"{item['type']} {item.get('call_id', '')}\n{get_item_text(item)}" for item in items)
    body = {
        **request.body,
        "input": [build_text_message("user", text)],
        "max_output_tokens": MIN_OUTPUT_TOKENS,
        "stream": False,
    }
    response = await detection.as_probe_client(context.backend).request_json_once("POST", "/responses", body)
    return int((response.get("usage") or {}).get("input_tokens") or 0)


@lru_cache(maxsize=1000)  # Once per thread.
def _warn_of_excluded_images(thread_id: str) -> None:
    logger.warning("Requests for thread %s exclude earlier images that cannot be sent to the backend", thread_id)
