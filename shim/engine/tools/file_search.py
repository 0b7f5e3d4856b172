"""The `file_search` tool and DashScope's `rag` tool, each in a hosted and an emulated version."""

import re
from abc import abstractmethod
from dataclasses import replace

from shim.backends.profiles import Profile
from shim.engine.context import CallContext
from shim.engine.files import copies, providers, vector_stores
from shim.engine.files.locations import FileLocations
from shim.engine.tools import thread_vector_stores
from shim.engine.tools.base import (
    EmulatedTool,
    RequestContext,
    RunContext,
    Tool,
    ToolCallContext,
    build_function_definition,
)
from shim.model.content import get_file_search_options, get_vector_store_ids
from shim.model.files import SearchRequest
from shim.model.objects import Json, Run, Thread, ToolCall
from shim.translation.tool_calls import FILE_SEARCH, get_search_query

DEFAULT_RESULT_COUNT = 20

MAX_RESULT_TOKENS = 16_000
"""The legacy service's limit on the results of one search."""

_RESULT_OVERHEAD_TOKENS = 16  # The result's number and filename.
_DESCRIPTION = (
    "Searches the user's files and returns the passages that match best. Use it whenever the files may hold the answer. "
    "Give keywords, in the language of the files. Cite each passage that you use by its label, such as [doc1]."
)
_DOCUMENTS_PLACEHOLDER_PATTERN = re.compile(r"\$\{document\w*\}")


class FileSearch(Tool):
    """The hosted search of the assistant's and the thread's vector stores."""

    type = "file_search"
    hosted_type = "file_search"

    def build_definitions(self, options: Json, context: RequestContext) -> list[Json]:
        run = context.run
        if not (vector_store_ids := list_vector_store_ids(run, context.thread)):
            return []
        run_options = get_file_search_options(run)
        # Ranker names differ between the two APIs, as does the default result count: 10 in Responses, 20 in Assistants.
        ranking = {**run_options.get("ranking_options", {}), "ranker": "auto"}
        hosted_options = {
            "max_num_results": run_options.get("max_num_results", DEFAULT_RESULT_COUNT),
            "ranking_options": ranking,
        }
        return build_search_tools(vector_store_ids, hosted_options, context.profile)

    def is_in_use(self, run: Run, thread: Thread) -> bool:
        return bool(thread.unindexed_file_ids or list_vector_store_ids(run, thread))

    async def prepare_resources(self, context: RunContext) -> None:
        await thread_vector_stores.prepare_vector_stores(context)

    def release_resources(self, context: CallContext, thread: Thread) -> None:
        # A vector store is billed until it is deleted, so a failed deletion is raised to the app.
        for id, backend_name in thread.managed_vector_stores.items():
            provider = providers.bind_to_current_thread(providers.get_provider(FileLocations(context), backend_name))
            provider.runtime.run_coroutine(providers.delete_vector_store(provider, id))
        for copy in copies.find_copies(context, "vector_stores", thread.managed_vector_stores):
            vector_stores.delete_vector_store(context, copy.id)


def list_vector_store_ids(run: Run, thread: Thread) -> list[str]:
    return list(dict.fromkeys(get_vector_store_ids(run.tool_resources) + get_vector_store_ids(thread.tool_resources)))


def build_search_tools(vector_store_ids: list[str], options: Json, profile: Profile) -> list[Json]:
    """Returns the Responses tools that search `vector_store_ids`."""
    groups = [[id] for id in vector_store_ids] if profile.searches_one_vector_store_per_tool else [vector_store_ids]
    return [{"type": "file_search", "vector_store_ids": ids, **options} for ids in groups]


class Rag(Tool):
    """A search of knowledge bases, executed by the backend's `file_search` tool with their ids as vector store ids."""

    type = "rag"
    hosted_type = "file_search"

    def build_definitions(self, options: Json, context: RequestContext) -> list[Json]:
        return build_search_tools(*parse_rag_options(options), context.profile)

    def rewrite_instructions(self, instructions: str) -> str:
        # DashScope replaces the placeholder with the retrieved text. Here the model retrieves it with a tool call.
        return _DOCUMENTS_PLACEHOLDER_PATTERN.sub("(the documents that the file_search tool finds)", instructions)


def parse_rag_options(options: Json) -> tuple[list[str], Json]:
    """Returns the knowledge base ids in `options`, and the equivalent `file_search` options."""
    retrieval = options["prompt_ra"]
    limit = retrieval.get("multiknowledge_rerank_top_n") or retrieval.get("rerank_top_n")
    return retrieval["pipeline_id"], {"max_num_results": limit} if limit else {}


class _EmulatedSearch(EmulatedTool):
    """The base of the emulated search tools. The model calls a function, and shim queries each provider."""

    @property
    def call_type(self) -> str:
        return FILE_SEARCH

    @abstractmethod
    def get_search_parameters(self, run: Run, thread: Thread) -> tuple[list[str], Json]:
        """Returns the vector store ids, and options in the format of the `file_search` tool."""

    def should_emulate(self, context: RequestContext) -> bool:
        vector_store_ids, _ = self.get_search_parameters(context.run, context.thread)
        local_id = providers.find_local_id([*vector_store_ids, *context.thread.unindexed_file_ids])
        return local_id is not None or not context.hosts_tool("file_search")

    def build_definitions(self, options: Json, context: RequestContext) -> list[Json]:
        parameters = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
        function = {"name": self.get_function_name(context.run), "description": _DESCRIPTION, "parameters": parameters}
        return [build_function_definition(function, context.profile)]

    async def execute_call(self, call: ToolCall, context: ToolCallContext) -> ToolCall:
        run_context, query = context.run_context, get_search_query(call).strip()
        if not query:
            return replace(call, output="The call has no 'query'.")
        thread = await run_context.read_thread()
        vector_store_ids, options = self.get_search_parameters(run_context.run, thread)
        threshold = options.get("ranking_options", {}).get("score_threshold") or 0
        limit = options.get("max_num_results") or DEFAULT_RESULT_COUNT
        passages, skipped_ids = await providers.search_vector_stores(
            run_context.locations,
            vector_store_ids,
            SearchRequest([query], limit, threshold),
            run_context.run.backend_name,
            optional_ids=get_vector_store_ids(
                thread.tool_resources
            ),  # A thread stays usable after its vector store is deleted.
        )
        run_context.availability.unsearchable_ids.update(skipped_ids)
        passages = _fit_to_token_budget(passages, query, context)
        first_number = len(context.previous_turns.get_search_results()) + 1
        results = [{**passage, "number": number} for number, passage in enumerate(passages, first_number)]
        return replace(call, results=results, output="" if results else "No passage matches. Try other words.")


class EmulatedFileSearch(_EmulatedSearch):
    """Emulates `file_search` if the backend lacks it, or if a vector store or attachment is local."""

    type = FileSearch.type

    def get_search_parameters(self, run: Run, thread: Thread) -> tuple[list[str], Json]:
        return list_vector_store_ids(run, thread), get_file_search_options(run)

    async def prepare_resources(self, context: RunContext) -> None:
        await thread_vector_stores.prepare_vector_stores(context)


class EmulatedRag(_EmulatedSearch):
    """Emulates DashScope's `rag`, with vector stores as its knowledge bases."""

    type = Rag.type

    def get_search_parameters(self, run: Run, thread: Thread) -> tuple[list[str], Json]:
        searches = [parse_rag_options(options) for options in run.tools if options["type"] == self.type]
        return [id for ids, _ in searches for id in ids], searches[0][1]

    def rewrite_instructions(self, instructions: str) -> str:
        return Rag().rewrite_instructions(instructions)


def _fit_to_token_budget(results: list[Json], query: str, context: ToolCallContext) -> list[Json]:
    """Returns the leading `results` within the token budget. If the first exceeds it, returns an excerpt of that one."""
    token_budget = min(context.token_budget, MAX_RESULT_TOKENS)
    selected_results: list[Json] = []
    for result in results:
        token_count = context.estimate_tokens(result["text"]) + _RESULT_OVERHEAD_TOKENS
        if token_count > token_budget:
            return selected_results or [
                {**result, "text": _select_best_excerpt(result["text"], query, token_budget / token_count)}
            ]
        selected_results.append(result)
        token_budget -= token_count
    return selected_results


def _select_best_excerpt(text: str, query: str, fraction: float) -> str:
    length = max(int(len(text) * fraction), 1)
    # Trigrams, since some languages have no spaces between words.
    trigrams = set(re.findall(r"(?=(\w{3}))", query.casefold())) or {query.casefold()}
    excerpts = (text[start : start + length] for start in range(0, len(text), max(length // 4, 1)))
    return max(excerpts, key=lambda excerpt: sum(trigram in excerpt.casefold() for trigram in trigrams))
