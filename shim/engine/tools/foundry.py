"""Foundry's tools: the hosted ones that `translation/foundry_tools.py` lists, and `connected_agent`."""

import logging
import re
from dataclasses import replace

from shim.engine.context import CallContext
from shim.engine.tools.base import (
    LocalTool,
    RequestContext,
    RunContext,
    Tool,
    ToolCallContext,
    build_function_definition,
    get_app_function_names,
    parse_call_arguments,
)
from shim.model.content import get_part_text
from shim.model.errors import BackendError, InvalidRequestError, NotFoundError
from shim.model.objects import Json, Message, Run, Thread, ToolCall
from shim.translation.citations import remove_citation_markers
from shim.translation.foundry_tools import FOUNDRY_TOOLS, UNSUPPORTED_TOOLS, FoundryTool

logger = logging.getLogger("shim")

_QUERY_SCHEMA = {
    "type": "string",
    "description": "The whole request. The agent sees nothing else of this conversation.",
}
_PARAMETERS_SCHEMA = {"type": "object", "properties": {"query": _QUERY_SCHEMA}, "required": ["query"]}
_MAX_FUNCTION_NAME_LENGTH = 64


class ProjectTool(Tool):
    """A tool that only a Foundry project hosts, since it works through that project's connections."""

    def __init__(self, spec: FoundryTool) -> None:
        self.type = spec.type
        self._spec = spec

    def build_definitions(self, options: Json, context: RequestContext) -> list[Json]:
        if context.run.tool_choice == "none":
            return []
        if not context.profile.has_foundry_tools:
            raise _build_tool_error(
                f"The backend is {context.profile.name}, and only a Foundry project has the '{self.type}' tool. "
                'Remove the tool. If the backend is a proxy for a project, add to shim.toml:\nprofile = "foundry"'
            )
        settings = _get_search_resource(context) if self.type == "azure_ai_search" else options.get(self.type) or {}
        return [self._spec.build_definition(settings)]


PROJECT_TOOLS = [ProjectTool(spec) for spec in FOUNDRY_TOOLS.values()]


def _get_search_resource(context: RequestContext) -> Json:
    """Returns the resource of the run, or else the thread, or else the agent. The tool accepts only one index."""
    for resources in (context.run.run_tool_resources, context.thread.tool_resources, context.run.tool_resources):
        resource: Json = resources.get("azure_ai_search") or {}
        if resource.get("indexes"):
            return resource
    raise _build_tool_error("The 'azure_ai_search' tool has no index. Add one to the tool_resources of the agent.")


def reject_unsupported_tools(run: Run, thread: Thread) -> None:
    """Raises BackendError for an imported tool or resource that the API rejects."""
    for tool in run.tools:
        if tool["type"] in UNSUPPORTED_TOOLS:
            raise _build_tool_error(
                f"shim does not support the '{tool['type']}' tool. Remove it from agent {run.assistant_id}."
            )
    for id, resources in ((run.assistant_id, run.tool_resources), (thread.id, thread.tool_resources)):
        if _has_data_sources(resources):
            raise _build_tool_error(
                f"shim does not support 'data_sources', which the tool_resources of {id} have. "
                "Upload the files, and pass their ids instead."
            )


def _has_data_sources(resources: Json) -> bool:
    vector_stores = (resources.get("file_search") or {}).get("vector_stores") or []
    sections = [
        resources.get("code_interpreter"),
        *(vector_store.get("configuration") for vector_store in vector_stores),
    ]
    return any(section and section.get("data_sources") for section in sections)


def _build_tool_error(message: str) -> BackendError:
    return BackendError(message, code="invalid_prompt", reason="unusable_tool")


class ConnectedAgent(LocalTool):
    """Other assistants, each declared as a function. A call starts a run on a new thread."""

    type = "connected_agent"

    def list_function_names(self, run: Run) -> list[str]:
        return list(_map_functions_to_agents(run))

    def build_definitions(self, options: Json, context: RequestContext) -> list[Json]:
        """Returns the functions for all of the run's agents, since each name depends on the others."""
        return [
            build_function_definition(
                {"name": name, "description": agent.get("description"), "parameters": _PARAMETERS_SCHEMA},
                context.profile,
            )
            for name, agent in _map_functions_to_agents(context.run).items()
        ]

    async def start_call(self, call: ToolCall, context: RunContext) -> ToolCall:
        call_context, run = context.call_context, context.run
        agent, query = _map_functions_to_agents(run)[call.name], parse_call_arguments(call).get("query")
        call = replace(call, options={"name": agent["name"], "assistant_id": agent["id"]})
        if not isinstance(query, str) or not query.strip():
            return _fail_call(call, run, "The call has no 'query' text.")
        try:
            child_run = await context.backend.runtime.run_in_request_pool(
                call_context.child_runs.start_child_run, call_context, run, agent["id"], query
            )
        except NotFoundError:  # Another project's agent must be indistinguishable from a nonexistent one.
            return _fail_call(call, run, f"No agent has the id '{agent['id']}'.")
        except (InvalidRequestError, BackendError) as error:
            return _fail_call(call, run, str(error))
        return replace(call, options={**call.options, "thread_id": child_run.thread_id, "run_id": child_run.id})

    async def execute_call(self, call: ToolCall, context: ToolCallContext) -> ToolCall:
        if call.failed:
            return call
        run_context = context.run_context
        call_context, runtime = run_context.call_context, run_context.backend.runtime
        try:
            child_run = await call_context.child_runs.wait_for_child_run(
                call_context, runtime, call.options["thread_id"], call.options["run_id"]
            )
        except NotFoundError:
            return _fail_call(call, run_context.run, "Its thread was deleted.")
        if child_run.status not in ("completed", "incomplete"):
            return _fail_call(call, run_context.run, _describe_failure(child_run))
        text = context.truncate_output(await runtime.run_in_database_pool(_read_run_text, call_context, child_run))
        if child_run.status == "incomplete":
            text = f"{text}\n[The answer was cut short: {child_run.incomplete_reason}.]".lstrip()
        return replace(call, output=text or "[The agent's answer has no text.]")


def _map_functions_to_agents(run: Run) -> dict[str, Json]:
    """Returns the run's agents by function name: the agent's name, changed to be valid and unique."""
    types = {tool["type"] for tool in run.tools}
    reserved_names = get_app_function_names(run) | types | {f"builtin_{type}" for type in types}
    agents: dict[str, Json] = {}
    for agent in (tool["connected_agent"] for tool in run.tools if tool["type"] == ConnectedAgent.type):
        name = base_name = re.sub(r"[^a-zA-Z0-9_-]", "_", agent["name"])[:_MAX_FUNCTION_NAME_LENGTH] or "agent"
        number = 1
        while name in reserved_names or name in agents:
            number += 1
            name = f"{base_name[: _MAX_FUNCTION_NAME_LENGTH - len(str(number)) - 1]}_{number}"
        agents[name] = agent
    return agents


def _fail_call(call: ToolCall, run: Run, reason: str) -> ToolCall:
    # `reason` is not logged, since a backend's error may quote the user's message.
    logger.warning("Run %s got no response from the connected agent %r; its step has the reason", run.id, call.name)
    return replace(call, failed=True, output=f"The agent '{call.options['name']}' gave no answer. {reason}")


def _describe_failure(child_run: Run) -> str:
    if child_run.status == "requires_action":
        names = ", ".join(dict.fromkeys(f"'{call.name}'" for call in child_run.pending_calls))
        return f"It called {names}, and a connected agent cannot call the app's functions."
    if child_run.error:
        return f"Its run failed: {child_run.error.message}"
    return "Its run expired." if child_run.status == "expired" else "Its run was cancelled."


def _read_run_text(context: CallContext, run: Run) -> str:
    """Returns the run's text without citation markers, which have no targets in the parent thread."""
    with context.begin_read() as repository:
        entries = repository.list_run_entries(run.thread_id, run.id)
    parts = [part for entry in entries if isinstance(entry, Message) for part in entry.content]
    texts = (
        remove_citation_markers(part["text"], is_from_run=True) if part["type"] == "text" else get_part_text(part)
        for part in parts
    )
    return "\n\n".join(filter(None, texts))
