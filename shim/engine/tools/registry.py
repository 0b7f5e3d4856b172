"""The registry of tools, and functions that apply the `Tool` interface to all the tools of a run."""

from dataclasses import replace

from shim.engine.context import CallContext
from shim.engine.tools.base import EmulatedTool, FunctionTool, LocalTool, RequestContext, Tool, build_missing_tool_error
from shim.engine.tools.code_interpreter import CodeInterpreter, EmulatedCodeInterpreter
from shim.engine.tools.dashscope import Calculator, QuarkSearch, TextToImage
from shim.engine.tools.file_search import EmulatedFileSearch, EmulatedRag, FileSearch, Rag
from shim.engine.tools.foundry import PROJECT_TOOLS, ConnectedAgent
from shim.model.content import uses_tool
from shim.model.errors import BackendError
from shim.model.objects import Json, Run, Thread
from shim.translation.request import get_tool_choice

TOOLS: dict[str, Tool] = {
    tool.type: tool
    for tool in (
        FunctionTool(),
        FileSearch(),
        CodeInterpreter(),
        QuarkSearch(),
        Rag(),
        Calculator(),
        TextToImage(),
        ConnectedAgent(),
    )
}
TOOLS |= {tool.type: tool for tool in PROJECT_TOOLS}
EMULATED_TOOLS: dict[str, EmulatedTool] = {
    tool.type: tool for tool in (EmulatedFileSearch(), EmulatedRag(), EmulatedCodeInterpreter())
}

MAX_LOCAL_TOOL_TURNS = 10
"""The maximum number of a run's turns that may call local tools. Later requests do not declare those tools."""


def has_hosted_tool(run: Run) -> bool:
    return any(tool.hosted_type for tool in _list_tools(run))


def get_required_hosted_types(run: Run, thread: Thread) -> set[str]:
    """Returns the types of Responses tool that the backend must host for `run`, unless shim emulates them."""
    return {tool.hosted_type for tool in _list_tools(run) if tool.hosted_type and _is_needed(tool, run, thread)}


class RunTools:
    """The tools of one run on one backend: for each type, the hosted tool or the emulated one.

    Raises BackendError for a tool that the backend would reject or silently ignore.
    """

    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self.tools_by_type = {tool.type: self._select_tool(tool) for tool in _list_tools(context.run)}

    def _select_tool(self, tool: Tool) -> Tool:
        context = self._context
        if not _is_needed(tool, context.run, context.thread):
            return tool
        if (emulated_tool := EMULATED_TOOLS.get(tool.type)) and emulated_tool.should_emulate(context):
            return emulated_tool
        if context.hosts_tool(tool.hosted_type):
            return tool
        remedy = (
            'To have shim run the code, add to shim.toml:\nsandbox = "bubblewrap"'
            if emulated_tool
            else "Remove the tool."
        )
        raise build_missing_tool_error(
            tool.type, context.profile, remedy, get_required_hosted_types(context.run, context.thread)
        )

    def get_local_tools(self) -> dict[str, LocalTool]:
        """Returns the tools that shim executes, by the function name that is sent to the model."""
        run, tools = self._context.run, [*self.tools_by_type.values()]
        # A model may repeat an earlier search after the last vector store is removed. That call must not reach the app.
        tools += [EMULATED_TOOLS[tool.type] for tool in tools if not tool.is_in_use(run, self._context.thread)]
        return {name: tool for tool in tools if isinstance(tool, LocalTool) for name in tool.list_function_names(run)}

    def build_definitions(self) -> list[Json]:
        """Returns the `tools` of a Responses request."""
        context, run = self._context, self._context.run
        if run.tool_choice == "none" and not (context.profile.obeys_tool_choice_none and not has_hosted_tool(run)):
            return []
        definitions: list[Json] = []
        local_definitions: dict[str, list[Json]] = {}  # By type, since function names must be unique.
        for options in run.tools:
            tool = self.tools_by_type.get(options["type"])
            if tool is None:
                raise BackendError(
                    f"Responses has no equivalent of the tool '{options['type']}'.",
                    code="invalid_prompt",
                    reason="missing_tool",
                )
            if not isinstance(tool, LocalTool):
                definitions += tool.build_definitions(options, context)
            elif run.local_rounds < MAX_LOCAL_TOOL_TURNS:
                local_definitions[tool.type] = tool.build_definitions(options, context)
        if (
            isinstance(choice := get_tool_choice(run), dict)
            and len(forced_definitions := local_definitions.get(choice["type"], [])) > 1
        ):
            return forced_definitions  # `tool_choice` can name only one function, so only these are declared.
        return definitions + [function for functions in local_definitions.values() for function in functions]

    def rewrite_run(self) -> Run:
        """Returns the run with `instructions` and `tool_choice` rewritten for the selected tools."""
        run, instructions = self._context.run, self._context.run.instructions or ""
        for tool in self.tools_by_type.values():
            instructions = tool.rewrite_instructions(instructions)
        choice = run.tool_choice
        if isinstance(choice, dict) and isinstance(forced_tool := self.tools_by_type.get(choice["type"]), LocalTool):
            first_name, *other_names = forced_tool.list_function_names(run)
            choice = "required" if other_names else {"type": "function", "function": {"name": first_name}}
        return replace(run, instructions=instructions, tool_choice=choice)


def release_thread_resources(context: CallContext, thread: Thread) -> None:
    for tool in (*TOOLS.values(), *EMULATED_TOOLS.values()):
        tool.release_resources(context, thread)


def _is_needed(tool: Tool, run: Run, thread: Thread) -> bool:
    return run.tool_choice != "none" and tool.is_in_use(run, thread)


def _list_tools(run: Run) -> list[Tool]:
    return [tool for tool in TOOLS.values() if uses_tool(run, tool.type)]
