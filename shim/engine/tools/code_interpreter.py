"""The `code_interpreter` tool: hosted in a backend's container, or emulated in a sandbox. A thread has one of each.

Sandbox methods block, so each call runs in a separate thread while the run polls, which a cancellation can interrupt.
"""

import logging
import re
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import unquote

from shim.backends.client import BackendClient
from shim.backends.detection import as_probe_client
from shim.backends.endpoints import build_path
from shim.engine.context import CallContext
from shim.engine.files import providers, uploads
from shim.engine.tools import run_files
from shim.engine.tools.base import (
    EmulatedTool,
    RequestContext,
    RunContext,
    Tool,
    ToolCallContext,
    build_function_definition,
)
from shim.model.content import get_code_file_ids, uses_tool
from shim.model.errors import BackendError
from shim.model.objects import Container, Json, Run, Thread, ToolCall
from shim.runtime.base import Runtime, as_async_iterator
from shim.sandbox import ExecutionResult, Sandbox, SandboxError, SandboxFileError, sandboxes
from shim.translation.citations import AnnotationTranslator, list_finished_items

logger = logging.getLogger("shim")


_CONTAINER_EXPIRED_PATTERN = re.compile(r"container.*(expired|not found|not running)", re.IGNORECASE)

T = TypeVar("T")

MAX_LINKED_FILES = 20

# In a Markdown link, a path may contain spaces and parentheses. A bare path excludes spaces and trailing punctuation.
_SANDBOX_LINK_PATTERN = re.compile(
    r"(?<=\]\()sandbox:/mnt/data/(?:[^()\n]|\([^()\n]*\)){1,500}(?=\))|sandbox:/mnt/data/[^\s<>()\"'`]*[\w]"
)
_INITIAL_POLL_INTERVAL_SECONDS, _MAX_POLL_INTERVAL_SECONDS = 0.001, 0.05


_DESCRIPTION = (
    "Runs Python and returns what it prints. Variables last between calls, and there is no network. "
    "The user is shown each matplotlib chart. To give the user a file, save it in /mnt/data and link to it, "
    "as in [name](sandbox:/mnt/data/name.csv)."
)
_MAX_REPORTED_FILES = 10


class CodeInterpreter(Tool):
    """The hosted tool. A thread's runs share one container, so that variables persist between runs."""

    type = "code_interpreter"
    hosted_type = "code_interpreter"

    def build_definitions(self, options: Json, context: RequestContext) -> list[Json]:
        file_ids = list_code_file_ids(context.run, context.thread)
        if context.profile.has_containers:
            return [{"type": self.type, "container": context.container_id or {"type": "auto", "file_ids": file_ids}}]
        if file_ids:
            raise BackendError(
                f"{context.profile.name}'s code interpreter takes no files, "
                f"so it cannot read {', '.join(file_ids)} ('file_ids').",
                code="invalid_prompt",
                reason="unreadable_file",
            )
        return [{"type": self.type}]

    async def prepare_resources(self, context: RunContext) -> None:
        if context.backend.profile.has_containers:
            await _ensure_container(context)

    def release_resources(self, context: CallContext, thread: Thread) -> None:
        if thread.container:
            backend = context.create_backend_client()
            backend.run_coroutine(_delete_container(thread.container, backend))


async def replace_expired_container(context: RunContext, container_id: str, rejection: BackendError) -> bool:
    """Handles the `rejection` of a request: replaces `container_id` if it has expired. Returns whether it did."""
    if not _CONTAINER_EXPIRED_PATTERN.search(rejection.message):
        try:
            state = await as_probe_client(context.backend).request_json("GET", "containers", container_id)
            if state.get("status") not in ("expired", "deleted"):
                return False
        except BackendError as error:
            if not error.is_missing_object:
                return False
    logger.info("The container of thread %s has expired; starting a new one", context.run.thread_id)
    await context.edit_thread(lambda thread: replace(thread, container=None))
    await _ensure_container(context)
    return True


async def _ensure_container(context: RunContext) -> None:
    """Sets `thread.container` to a container with exactly the run's files, or to None if the backend creates none.

    A request without a container id uses an automatic container. OpenAI bills that for each request, and reports its id
    only if code ran.
    """
    backend, thread = context.backend, await context.read_filtered_thread()
    file_ids = list_code_file_ids(context.run, thread)
    previous_container = thread.container
    container = (
        await _add_missing_files(context, previous_container, file_ids)
        if previous_container and previous_container.backend == backend.endpoint.name
        else None
    )
    if container is None:
        if previous_container:
            await _delete_container(previous_container, backend)
        backend_file_ids = [id for id in file_ids if id not in context.availability.code_copy_ids]
        if container := await _create_container(thread.id, backend_file_ids, backend):
            container = await _add_missing_files(context, container, file_ids)
    if container != previous_container:
        await context.edit_thread(lambda thread: replace(thread, container=container))


async def _create_container(thread_id: str, file_ids: list[str], backend: BackendClient) -> Container | None:
    try:
        response = await as_probe_client(backend).request_json_once(
            "POST", "/containers", {"name": thread_id, "file_ids": file_ids}
        )
    except BackendError as error:
        if error.status not in (400, 404, 405):  # An invalid file also fails the model request, which handles it.
            logger.warning(
                "The backend did not create a container (%s), and may bill an automatic one for this turn", error.label
            )
        return None
    return Container(backend.endpoint.name, response["id"], file_ids) if "id" in response else None


async def _delete_container(container: Container, backend: BackendClient) -> None:
    if container.backend == backend.endpoint.name:
        with suppress(BackendError):  # An undeleted container expires automatically.
            await backend.request_json("DELETE", "containers", container.id)


def find_usable_container_id(run: Run, thread: Thread, backend_url: str) -> str | None:
    """Returns the id of the thread's container, if `run` has the tool and the container is at `backend_url`."""
    container = thread.container
    if container and container.backend == backend_url and uses_tool(run, CodeInterpreter.type):
        return container.id
    return None


def list_code_file_ids(run: Run, thread: Thread) -> list[str]:
    """Returns the ids of the `code_interpreter` files of `run` and `thread`, without duplicates."""
    return list(dict.fromkeys(get_code_file_ids(run.tool_resources) + get_code_file_ids(thread.tool_resources)))


async def _add_missing_files(context: RunContext, container: Container, file_ids: list[str]) -> Container | None:
    """Adds the missing `file_ids` to `container`. Returns None if a new container is needed."""
    if not set(container.file_ids) <= set(file_ids):  # It contains a file that this run must not read.
        return None
    try:
        for id in file_ids:
            if id in container.file_ids:
                continue
            if id in context.availability.code_copy_ids:
                await context.backend.create_retrier()(_upload_copy, context, container.id, id)
            else:
                await context.backend.request_json("POST", "containers", container.id, "files", body={"file_id": id})
    except BackendError as error:  # It has probably expired.
        if error.is_transient and context.availability.code_copy_ids:  # An automatic container would lack the copies.
            raise
        return None
    return replace(container, file_ids=file_ids)


async def _upload_copy(context: RunContext, container_id: str, file_id: str) -> None:
    async with run_files.open_temporary_copy(context, file_id) as (filename, content):
        await run_files.post_file(context.backend, build_path("containers", container_id, "files"), filename, content)


async def run_code(context: RunContext, code: str, file_ids: list[str]) -> tuple[ExecutionResult, list[str]]:
    """Returns the result, and a note for the model about each file that could not be copied to the sandbox."""
    key, sandbox_settings = (
        _build_sandbox_key(context.call_context, context.run.thread_id),
        context.call_context.settings.sandbox,
    )
    assert sandbox_settings
    runtime = context.backend.runtime
    try:
        sandbox = await _call_and_poll(runtime, sandboxes.get_or_start, key, sandbox_settings)
        if not set(sandbox.paths_by_file_id) <= set(file_ids):  # It contains a file that this run must not read.
            await _call_and_poll(runtime, sandboxes.discard, key)
            sandbox = await _call_and_poll(runtime, sandboxes.get_or_start, key, sandbox_settings)
    except SandboxError as error:
        raise BackendError(f"The code_interpreter tool could not run. {error}", reason="sandbox_failed") from None
    try:
        notes = [
            note
            for id in file_ids
            if id not in sandbox.paths_by_file_id and (note := await _copy_to_sandbox(context, sandbox, id))
        ]
        return await _call_and_poll(runtime, sandbox.run_code, code), notes
    except BaseException:  # Usually a cancellation, an expiry, or an event loop that is closing.
        _start_thread(sandbox.kill)
        raise


async def _copy_to_sandbox(context: RunContext, sandbox: Sandbox, id: str) -> str | None:
    """Returns a note for the model on failure, so that a deleted file does not fail every later call."""
    try:
        async with run_files.open_temporary_copy(context, id) as (name, content):
            chunks = iter(partial(content.read, uploads.CHUNK_BYTES), b"")
            await _call_and_poll(context.backend.runtime, sandbox.put_file, id, name, chunks)
    except (BackendError, SandboxFileError) as error:
        if isinstance(error, BackendError) and error.is_transient:
            raise
        logger.warning("File %s could not be copied to the sandbox of thread %s", id, context.run.thread_id)
        return f"File {id} is not in /mnt/data. Tell the user so. {error}"
    return None


class SandboxLinkAnnotator:
    """Saves the sandbox files that one turn's assistant messages link to, and annotates each link.

    The annotations have the hosted code interpreter's format, so the same code translates both.
    """

    def __init__(self, context: RunContext, annotator: AnnotationTranslator) -> None:
        self._context = context
        self._annotator = annotator
        self._file_ids_by_path: dict[str, str | None] = {}

    async def annotate_links(self, event: Json) -> None:
        for item in list_finished_items(event):
            for part in (item.get("content") or []) if item.get("type") == "message" else []:
                for link in _SANDBOX_LINK_PATTERN.finditer(part.get("text") or ""):
                    if id := await self._save_file_once(link[0].removeprefix("sandbox:")):
                        self._annotator.saved_file_ids[id] = id
                        indexes = {"start_index": link.start(), "end_index": link.end()}
                        annotation = {"type": "container_file_citation", "file_id": id, **indexes}
                        part["annotations"] = [*(part.get("annotations") or []), annotation]

    async def _save_file_once(self, path: str) -> str | None:
        """Returns the saved file's id, or None if the sandbox has no file at `path`, as when the model invents a link."""
        if path not in self._file_ids_by_path and len(self._file_ids_by_path) < MAX_LINKED_FILES:
            self._file_ids_by_path[path] = await self._save_from_sandbox(unquote(path)) or (
                await self._save_from_sandbox(path) if "%" in path else None
            )
        return self._file_ids_by_path.get(path)

    async def _save_from_sandbox(self, path: str) -> str | None:
        context, runtime = self._context, self._context.backend.runtime
        if not (sandbox := sandboxes.find(_build_sandbox_key(context.call_context, context.run.thread_id))):
            logger.warning(
                "An assistant message in thread %s links to a file, but its sandbox has ended", context.run.thread_id
            )
            return None

        async def stream_content() -> AsyncIterator[bytes]:
            chunks = await _call_and_poll(runtime, sandbox.fetch_file, path)
            while (chunk := await _call_and_poll(runtime, next, chunks, None)) is not None:
                yield chunk

        try:
            return (await run_files.save_generated_file(context, PurePosixPath(path).name, stream_content())).id
        except SandboxFileError:
            logger.warning(
                "An assistant message in thread %s links to a file that its sandbox cannot read", context.run.thread_id
            )
            return None


def _build_sandbox_key(context: CallContext, thread_id: str) -> tuple[str, ...]:
    return context.database.name, context.tenant, thread_id


async def _call_and_poll(runtime: Runtime, function: Callable[..., T], *arguments: Any) -> T:
    future, interval = _start_thread(function, *arguments), _INITIAL_POLL_INTERVAL_SECONDS
    while not future.done():
        await runtime.sleep(interval)
        interval = min(interval * 2, _MAX_POLL_INTERVAL_SECONDS)
    return future.result()


def _start_thread(function: Callable[..., T], *arguments: Any) -> "Future[T]":
    """Calls `function` in a daemon thread, so that Ctrl-C does not wait for the sandboxed code."""
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="shim-sandbox", daemon=True).start()
    return future


class EmulatedCodeInterpreter(EmulatedTool):
    """Emulates `code_interpreter` if the backend lacks it or cannot read the run's files."""

    type = CodeInterpreter.type

    def should_emulate(self, context: RequestContext) -> bool:
        file_ids, is_hosted = (
            list_code_file_ids(context.run, context.thread),
            context.hosts_tool(CodeInterpreter.hosted_type),
        )
        local_file_id = providers.find_local_id(file_ids)
        if context.settings.sandbox:
            return bool(not is_hosted or local_file_id or (file_ids and not context.profile.has_containers))
        if is_hosted and local_file_id:
            raise BackendError(
                f"File {local_file_id} is in shim's store, where the backend's code_interpreter cannot read it. "
                'Delete it and upload it again or, to have shim run the code, add to shim.toml:\nsandbox = "bubblewrap"',
                code="invalid_prompt",
                reason="unreadable_file",
            )
        return False

    def build_definitions(self, options: Json, context: RequestContext) -> list[Json]:
        description = _DESCRIPTION
        if file_ids := list_code_file_ids(context.run, context.thread):
            names = (f"{context.file_names[id]} ({id})" if id in context.file_names else id for id in file_ids)
            description += f" These files are in /mnt/data, each under its own name: {', '.join(names)}."
        parameters = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
        function = {"name": self.get_function_name(context.run), "description": description, "parameters": parameters}
        return [build_function_definition(function, context.profile)]

    async def execute_call(self, call: ToolCall, context: ToolCallContext) -> ToolCall:
        if not call.arguments.strip():
            return replace(call, output="The call has no 'code'.")
        run_context = context.run_context
        file_ids = list_code_file_ids(run_context.run, await run_context.read_thread())
        result, notes = await run_code(run_context, call.arguments, file_ids)
        results: list[Json] = [{"type": "logs", "logs": result.logs}] if result.logs else []
        for image in result.images:
            file = await run_files.save_generated_file(run_context, "image.png", as_async_iterator([image]))
            results.append({"type": "image", "image": {"file_id": file.id}})
        if result.images:
            notes.append(f"The user is shown {len(result.images)} chart(s).")
        if result.changed_paths:
            notes.append(f"Files written: {', '.join(result.changed_paths[:_MAX_REPORTED_FILES])}")
        lines = [context.truncate_output(result.logs).rstrip("\n"), *(f"[{note}]" for note in notes)]
        return replace(call, results=results, output="\n".join(filter(None, lines)) or "[The code printed nothing.]")

    def release_resources(self, context: CallContext, thread: Thread) -> None:
        sandboxes.discard(_build_sandbox_key(context, thread.id))
