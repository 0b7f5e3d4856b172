"""The interface of a tool, the contexts that its methods receive, and the `function` tool."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

from pydantic_core import from_json

from shim.backends.client import BackendClient
from shim.backends.profiles import Profile
from shim.engine.context import CallContext
from shim.engine.files.copies import FileAvailability
from shim.engine.files.locations import FileLocations
from shim.model.errors import BackendError
from shim.model.exclusions import ExclusionSet, build_source_exclusion, get_unexpired_exclusions
from shim.model.objects import Json, Run, Thread, ToolCall, apply_model_override
from shim.settings.schema import Settings
from shim.translation.filters import filter_tool_resources
from shim.translation.tool_calls import PreviousTurns


def build_backend_model_key(backend: BackendClient, run: Run) -> str:
    """Returns the key of `run`'s model on `backend`. Backend items and exclusions are scoped to this key."""
    return f"{backend.endpoint.name} {apply_model_override(run).model}"


@dataclass(frozen=True)
class RequestContext:
    """The inputs of `Tool.build_definitions`."""

    run: Run
    thread: Thread
    profile: Profile
    settings: Settings
    container_id: str | None = None
    """The thread's container, if this request can use it."""
    file_names: Mapping[str, str] = field(default_factory=dict)
    """The filenames of the code interpreter's local files, by file id."""

    def hosts_tool(self, hosted_type: str | None) -> bool:
        """Returns whether the backend hosts `hosted_type`. None, which requires no hosting, gives True."""
        return hosted_type is None or hosted_type in (self.profile.hosted_tools or ())


@dataclass(eq=False)
class RunContext:
    """The resources of a tool while its run has a worker. The runner updates `backend` and `run` during the run."""

    call_context: CallContext
    backend: BackendClient
    run: Run
    """The run as last saved."""
    availability: FileAvailability = field(default_factory=FileAvailability)

    @property
    def locations(self) -> FileLocations:
        return FileLocations(self.call_context, self.backend.runtime, self.availability.copy_ids)

    async def read_thread(self) -> Thread:
        return await self.backend.runtime.run_in_database_pool(self.call_context.read_thread, self.run.thread_id)

    async def read_filtered_thread(self) -> Thread:
        """Returns the thread without the files and the vector store that `backend` has rejected. Do not save the
        result.
        """
        thread = self.exclude_unreadable_files(await self.read_thread())
        return filter_tool_resources(
            thread, get_unexpired_exclusions(thread, build_backend_model_key(self.backend, self.run), time.time())
        )

    def exclude_unreadable_files(self, thread: Thread) -> Thread:
        exclusions = map(build_source_exclusion, self.availability.unreadable_ids)
        return filter_tool_resources(thread, ExclusionSet().union(exclusions))

    async def edit_thread(self, edit: Callable[[Thread], Thread]) -> Thread:
        return await self.backend.runtime.run_in_database_pool(self.call_context.edit_thread, self.run.thread_id, edit)


@dataclass(frozen=True)
class ToolCallContext:
    """The inputs of `LocalTool.execute_call`."""

    run_context: RunContext
    previous_turns: PreviousTurns
    """The run's previous turns, and the completed calls of the current turn."""
    token_budget: int
    """The maximum token count of the call's output."""
    estimate_tokens: Callable[[str], int]

    def truncate_output(self, text: str) -> str:
        """Removes the middle of `text` if it exceeds `token_budget`. An error or a result is usually at one end."""
        if (token_count := self.estimate_tokens(text)) <= self.token_budget:
            return text
        half_length = max(len(text) * self.token_budget // token_count // 2, 1)
        return (
            f"{text[:half_length]}\n[{len(text) - 2 * half_length:,} characters are left out.]\n{text[-half_length:]}"
        )


class Tool(ABC):
    """One type of tool. An instance is stateless, and serves every run."""

    type: str
    """The `type` of the tool's entry in `run.tools`."""
    hosted_type: ClassVar[str | None] = None
    """The type of Responses tool that the backend must host for this tool, if any."""

    @abstractmethod
    def build_definitions(self, options: Json, context: RequestContext) -> list[Json]:
        """Returns the Responses tools for `options`, an entry of `run.tools`. Raises BackendError if unsupported."""

    def is_in_use(self, run: Run, thread: Thread) -> bool:
        """Returns whether `run` or `thread` has resources for the tool. A backend need not host an unused tool."""
        return True

    def rewrite_instructions(self, instructions: str) -> str:
        return instructions

    async def prepare_resources(self, context: RunContext) -> None:
        """Makes the thread's files available to the tool. Called before each turn."""
        return

    def release_resources(self, context: CallContext, thread: Thread) -> None:
        """Deletes the resources that the tool created for `thread`. Called before the thread is deleted."""
        return


class LocalTool(Tool):
    """A tool that shim executes between two turns. It is declared to the model as a function."""

    @property
    def call_type(self) -> str:
        """The `type` of the tool's calls, which selects their format in each dialect."""
        return self.type

    async def start_call(self, call: ToolCall, context: RunContext) -> ToolCall:
        """Starts the background work of `call`. Called for all of a turn's calls before the first `execute_call`."""
        return call

    @abstractmethod
    async def execute_call(self, call: ToolCall, context: ToolCallContext) -> ToolCall:
        """Returns `call` with its output. A failure that the model can explain or correct is reported in the output."""

    def get_function_name(self, run: Run) -> str:
        """Returns the function name that the model gets: `call_type`, prefixed if an app function has that name."""
        return f"builtin_{self.call_type}" if self.call_type in get_app_function_names(run) else self.call_type

    def list_function_names(self, run: Run) -> list[str]:
        """Returns all of the tool's function names. A tool that is declared as several functions overrides this."""
        return [self.get_function_name(run)]


class EmulatedTool(LocalTool):
    """shim's implementation of a hosted tool. It has the hosted tool's `type`."""

    @abstractmethod
    def should_emulate(self, context: RequestContext) -> bool:
        """Returns whether this tool replaces the hosted one. Raises BackendError if neither is usable."""


def get_app_function_names(run: Run) -> set[str]:
    return {tool["function"]["name"] for tool in run.tools if tool["type"] == "function"}


def parse_call_arguments(call: ToolCall) -> Json:
    """Returns `call.arguments` parsed, or `{}` if malformed, so that the tool reports a missing argument."""
    with suppress(ValueError, TypeError):
        return dict(from_json(call.arguments))
    return {}


def build_missing_tool_error(type: str, profile: Profile, remedy: str, required_tools: set[str]) -> BackendError:
    """Returns the error for a tool that neither shim nor the backend can run.

    `required_tools` contains the hosted types that the run uses.
    """
    hosted_tools_setting = json.dumps(sorted(required_tools.union(profile.hosted_tools or ())))
    return BackendError(
        f"The backend is {profile.name}, and has no '{type}' tool that shim can find. {remedy}\n"
        f"If the backend does have the tool, add to shim.toml:\nprofile.hosted_tools = {hosted_tools_setting}",
        code="invalid_prompt",
        reason="missing_tool",
    )


class FunctionTool(Tool):
    """A function that the app executes. A call pauses the run in `requires_action` until the app submits the output."""

    type = "function"

    def build_definitions(self, options: Json, context: RequestContext) -> list[Json]:
        return [build_function_definition(options["function"], context.profile)]


def build_function_definition(function: Json, profile: Profile) -> Json:
    """Converts `function` from the Assistants API's format to a Responses tool."""
    default_description = function["name"] if profile.needs_function_descriptions else ""
    return {
        "type": "function",
        "name": function["name"],
        "description": function.get("description") or default_description,
        "parameters": function.get("parameters") or {"type": "object", "properties": {}},
        # If this is omitted, Responses enables strict mode and fills optional arguments with blanks.
        "strict": bool(function.get("strict")),
    }
