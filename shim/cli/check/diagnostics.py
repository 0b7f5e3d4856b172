"""The diagnostics of `shim check`, each of which produces `Finding` objects.

`BackendChecks` checks one backend, and each assistant's model, tools and resources on it. The other checks cover the
sandbox and the installed openai version. No check writes to the store or starts indexing. Only `LiveRunChecker` (`--live`)
consumes tokens.
"""

import re
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Literal

import openai

from shim.backends import detection
from shim.backends.client import BackendClient
from shim.backends.endpoints import build_path
from shim.backends.model_advice import find_retirement_date, format_model_mapping
from shim.backends.profiles import Profile
from shim.engine.context import CallContext, DeclaredAssistants
from shim.engine.files.locations import NOT_FOUND_STATUSES, FileLocations
from shim.engine.operations import runs, threads
from shim.engine.tools import registry as tools
from shim.engine.tools.base import LocalTool, RequestContext
from shim.model.content import (
    build_text_part,
    get_code_file_ids,
    get_vector_store_ids,
    is_local_id,
)
from shim.model.errors import BackendError
from shim.model.files import VectorStore, get_vector_store_status
from shim.model.inputs import NewMessage, NewRun, NewThread, NewThreadAndRun, OptionChanges
from shim.model.lifecycle import needs_worker
from shim.model.objects import Assistant, File, Json, Run, Thread
from shim.sandbox import Sandbox, SandboxError
from shim.settings.loading import get_config_path
from shim.settings.schema import DEFAULT_BACKEND, SandboxSettings, Settings
from shim.store import backups, vector_stores
from shim.store.database import open_database, open_existing_database
from shim.store.repository import Repository, open_repository


@dataclass(frozen=True)
class Finding:
    """The result of one check, printed as one row of the report."""

    status: Literal["ok", "warning", "problem"]
    subject: str
    detail: str
    fix: str = ""
    """TOML lines to add to shim.toml, or an empty string."""


MAX_OUTPUT_TOKENS = 256

_POLL_INTERVAL_SECONDS = 0.05
_TEST_MESSAGE = NewMessage(role="user", content=[build_text_part("Say OK.")], attachments=[], metadata={})


class LiveRunChecker:
    """Runs each assistant once on one backend, in a temporary in-memory store.

    Assistants that would send identical requests share one run.
    """

    def __init__(self, context: CallContext, backend_name: str) -> None:
        self._context = context
        self._backend_name = backend_name
        self._runs: dict[str, Run] = {}

    def check_assistant(self, assistant: Assistant, model: str) -> Finding:
        # With no recorded vector store backends, a missing vector store fails the run instead of being excluded.
        normalized = replace(assistant, id="asst_live", created_at=0, name=None, description=None, metadata={})
        normalized = replace(
            normalized,
            declaration=None,
            changes=None,
            fetched_at=None,
            remote_assistant_ids={},
            vector_store_backends={},
        )
        if repr(normalized) not in self._runs:
            self._runs[repr(normalized)] = self._execute_run(normalized)
        run = self._runs[repr(normalized)]
        if run.error or run.status == "expired":
            return Finding("problem", assistant.id, run.error.message if run.error else "A live run expired.")
        if run.status == "incomplete":
            detail = f"{model} accepted the request, but its response was incomplete after {MAX_OUTPUT_TOKENS} tokens."
            return Finding("warning", assistant.id, detail)
        return Finding("ok", assistant.id, f"{model} answered a request with the assistant's tools and format.")

    def _execute_run(self, assistant: Assistant) -> Run:
        settings = self._context.settings
        # Disable fallback, so that the rollout's source backend cannot respond instead of the one being checked.
        rollout = settings.rollout and settings.rollout.model_copy(update={"fallback": False, "old": DEFAULT_BACKEND})
        context = replace(
            self._context,
            settings=settings.model_copy(update={"rollout": rollout}),
            declarations=DeclaredAssistants({}),
            database=open_database("sqlite://", shares_memory=False),
            backend_name=self._backend_name,
        )
        with context.begin_write() as repository:
            repository.add(assistant, owner=None)
        request = NewRun(
            assistant_id=assistant.id,
            options=OptionChanges(),
            stream=False,
            metadata={},
            parallel_tool_calls=True,
            last_messages=None,
            max_completion_tokens=MAX_OUTPUT_TOKENS,
        )
        run = runs.create_thread_and_run(context, NewThreadAndRun(NewThread(messages=[_TEST_MESSAGE]), request)).run
        while needs_worker(run):
            time.sleep(_POLL_INTERVAL_SECONDS)
            run = runs.get_run(context, run.thread_id, run.id)
        threads.delete_thread(context, run.thread_id)  # This deletes the run's container too.
        return run


def check_local_resource(context: CallContext, assistant: Assistant, resource_id: str) -> Finding:
    """Checks that the local file or local vector store `resource_id` exists and has not expired."""
    status = "missing"
    if database := open_existing_database(context.settings.store):
        with closing(database), open_repository(database, context.tenant, write=False) as repository:
            status = _get_local_resource_status(repository, resource_id)
    if status == "deleted":
        return Finding("warning", assistant.id, f"{resource_id} has been deleted, and is no longer searched.")
    is_usable = status not in ("missing", "expired")
    return Finding("ok" if is_usable else "problem", assistant.id, f"{resource_id} is {status} in shim's store.")


def _get_local_resource_status(repository: Repository, resource_id: str) -> str:
    if repository.find(File, resource_id):
        return "there"
    if vector_store := repository.find(VectorStore, resource_id):
        return get_vector_store_status(
            vector_store, vector_stores.count_files(repository, store_id=resource_id), time.time()
        )
    return "deleted" if vector_stores.is_deleted(repository, resource_id) else "missing"


_VECTOR_STORES_SUBJECT = "vector stores"
_MAX_PAGES = 20
_UNSUPPORTED_API_STATUSES = (404, 405, 501)


def list_backend_vector_stores(backend: BackendClient) -> Iterator[Finding]:
    """Yields a finding for each unexpired vector store on `backend`, so that the user can match them to assistants.

    Unnamed vector stores with an expiration policy probably belong to threads, so they are only counted.
    """
    query = {"limit": "100"}
    thread_vector_store_count = 0
    for _ in range(_MAX_PAGES):
        try:
            page = backend.run_coroutine(_fetch_vector_store_page(backend, query))
        except BackendError as error:
            if error.status not in _UNSUPPORTED_API_STATUSES:
                yield Finding("warning", _VECTOR_STORES_SUBJECT, f"They could not be listed. {error.message}")
            break
        vector_stores_page = [item for item in page.get("data") or [] if isinstance(item, dict) and item.get("id")]
        for vector_store in (item for item in vector_stores_page if item.get("status") != "expired"):
            if vector_store.get("expires_after") and not vector_store.get("name"):
                thread_vector_store_count += 1
            else:
                yield Finding("ok", str(vector_store["id"]), _describe_vector_store(vector_store))
        if not (vector_stores_page and page.get("has_more")):
            break
        query["after"] = str(vector_stores_page[-1]["id"])
    else:
        yield Finding("warning", _VECTOR_STORES_SUBJECT, f"Only the first {_MAX_PAGES} pages were listed.")
    if thread_vector_store_count:
        yield Finding(
            "ok",
            _VECTOR_STORES_SUBJECT,
            f"Not shown: {thread_vector_store_count} that have no name and will expire, as a thread's does.",
        )


async def _fetch_vector_store_page(backend: BackendClient, query: dict[str, str]) -> Json:
    response = await backend.send_request("GET", "/vector_stores", None, [*backend.endpoint.query, *query.items()])
    if response.is_success:
        return await backend.read_json(response)
    try:
        with backend.translate_errors():
            raise await backend.read_error(response)
    finally:
        await backend.runtime.close(response)


def _describe_vector_store(vector_store: Json) -> str:
    name = f'"{vector_store["name"]}"' if vector_store.get("name") else "with no name"
    file_count = (vector_store.get("file_counts") or {}).get("completed")
    return f"Vector store {name} is on the backend." + ("" if file_count is None else f" Files: {file_count}.")


_EMPTY_THREAD = Thread(id="", created_at=0)


class BackendChecks:
    """The checks of one backend. Call `check_connection` before the other methods."""

    def __init__(self, context: CallContext, backend_name: str) -> None:
        self._context = context
        self._settings = context.settings
        self._backend_name = backend_name
        self._backend = context.create_backend_client(backend_name).with_timeout(30)
        self._live_run_checker = LiveRunChecker(context, backend_name)
        self._model_entries: dict[str, Json] = {}
        self._profiles: dict[tuple[str, ...], Profile] = {}
        self._is_reachable = False

    def check_connection(self) -> Finding:
        name = self._backend.endpoint.name
        try:
            models = self._backend.run_coroutine(self._backend.request_json_once("GET", "/models")).get("data") or []
        except BackendError as error:
            if error.status != 404:
                return Finding("problem", "backend", error.message)
            models = None
        self._is_reachable = True
        summary = f"{name} answers. It is {self._get_profile('').name}"
        if models is None:
            return Finding("warning", "backend", f"{summary}, and lists no models. Use --live to try a request.")
        if not isinstance(models, list):
            return Finding("warning", "backend", f"{summary}, and 'data' in its /models response is not an array.")
        entries = [entry for entry in models if isinstance(entry, dict) and isinstance(entry.get("id"), str)]
        self._model_entries = {entry["id"]: entry for entry in entries}
        if invalid_count := len(models) - len(entries):
            detail = f"{summary}. Ignored {invalid_count} of {len(models)} entries in /models that have no string 'id'."
            return Finding("warning", "backend", detail)
        return Finding("ok", "backend", f"{summary}.")

    def check_assistant(self, assistant: Assistant, live: bool) -> Iterator[Finding]:
        override = self._settings.find_model_override(self._backend_name, assistant.model)
        model = override.model if override else assistant.model
        yield self._check_model(assistant, model, self._get_profile(model))
        if not self._is_reachable:
            return
        if assistant.tools:
            yield (finding := self._check_tools(assistant, model))
            live = live and finding.status != "problem"
        yield from (
            self._check_resource(assistant, "vector_stores", id)
            for id in get_vector_store_ids(assistant.tool_resources)
        )
        yield from (self._check_resource(assistant, "files", id) for id in get_code_file_ids(assistant.tool_resources))
        if live:
            yield self._live_run_checker.check_assistant(assistant, model)

    def list_vector_stores(self) -> Iterator[Finding]:
        return list_backend_vector_stores(self._backend) if self._is_reachable else iter(())

    def _get_profile(self, model: str, needed_tools: Collection[str] = ()) -> Profile:
        if not self._is_reachable:
            return self._backend.profile
        if (key := (model, *sorted(needed_tools))) not in self._profiles:
            overrides = self._settings.get_profile_overrides(self._backend_name)
            detection_coroutine = detection.detect_profile(
                self._backend, model, overrides, needed_tools, read_only=True
            )
            self._profiles[key] = self._backend.run_coroutine(detection_coroutine)
        return self._profiles[key]

    def _check_model(self, assistant: Assistant, model: str, profile: Profile) -> Finding:
        name = f"Model {model}" + (f" (for {assistant.model})" if model != assistant.model else "")
        fix = format_model_mapping(assistant.model, profile, current_target=model)
        listed_models = profile.listed_models if profile.lists_every_model else ()
        is_listed = model.removesuffix(":latest") in listed_models
        entry, reported_date, invalid_date = self._model_entries.get(model, {}), None, None
        try:
            reported_date = _parse_shutdown_date(entry)
        except (ValueError, TypeError, LookupError, OverflowError, OSError):
            invalid_date = entry["shutdown_date"]
        retirement_date = reported_date or find_retirement_date(model, profile)
        if retirement_date and retirement_date <= date.today():
            # A deployment can keep the name of a model that it does not serve.
            if profile.uses_deployment_names and not reported_date:
                return Finding(
                    "warning", assistant.id, f"{name} was retired on {retirement_date}, if that is its model.", fix
                )
            if is_listed and not reported_date:
                return Finding(
                    "warning", assistant.id, f"{name} was retired on {retirement_date}, but this backend lists it."
                )
            return Finding("problem", assistant.id, f"{name} was retired on {retirement_date}.", fix)
        if listed_models and not is_listed:
            return Finding("problem", assistant.id, f"{name} is not among the backend's models.", fix)
        if retirement_date:
            return Finding("warning", assistant.id, f"{name} retires on {retirement_date}.", fix)
        if invalid_date is not None:
            return Finding("warning", assistant.id, f"{name} has an invalid 'shutdown_date': {invalid_date!r:.50}.")
        return Finding("ok", assistant.id, f"{name} has no known retirement date.")

    def _check_tools(self, assistant: Assistant, model: str) -> Finding:
        run = Run(id="", thread_id="", assistant_id=assistant.id, created_at=0, expires_at=0, model=model)
        run = replace(run, tools=assistant.tools, tool_resources=assistant.tool_resources)
        try:
            profile = self._get_profile(model, tools.get_required_hosted_types(run, _EMPTY_THREAD))
            run_tools = tools.RunTools(RequestContext(run, _EMPTY_THREAD, profile, self._settings))
            run_tools.build_definitions()
        except BackendError as error:
            return Finding("problem", assistant.id, error.message)
        types = (
            type + " (run by shim)" * isinstance(tool, LocalTool) for type, tool in run_tools.tools_by_type.items()
        )
        return Finding("ok", assistant.id, f"Tools: {', '.join(types)}.")

    def _check_resource(self, assistant: Assistant, kind: str, resource_id: str) -> Finding:
        if is_local_id(resource_id):
            return check_local_resource(self._context, assistant, resource_id)
        locations = FileLocations(self._context, self._backend.runtime)
        try:
            backend = locations.connect(
                self._backend.run_coroutine(locations.locate_object(kind, resource_id, self._backend_name))
            ).with_timeout(30)
            status = backend.run_coroutine(backend.request_json_once("GET", build_path(kind, resource_id))).get(
                "status"
            )
        except BackendError as error:
            if error.status in NOT_FOUND_STATUSES and (finding := self._check_copy(assistant, resource_id)):
                return finding
            return Finding("problem", assistant.id, f"{resource_id}: {error.message}")
        return Finding(
            "problem" if status == "expired" else "ok", assistant.id, f"{resource_id} is {status or 'there'}."
        )

    def _check_copy(self, assistant: Assistant, resource_id: str) -> Finding | None:
        """Checks the store's copy of an object that no backend has. Returns None if there is no copy."""
        if not (database := open_existing_database(self._settings.store)):
            return None
        with closing(database), open_repository(database, self._context.tenant, write=False) as repository:
            if not repository.find(File, resource_id) and not repository.find(VectorStore, resource_id):
                return None
            uncopied_ids = backups.list_uncopied_file_ids(repository, resource_id)
        message = f"{resource_id} is not on the backend, so its copy in shim's store is used."
        if uncopied_ids:
            return Finding("warning", assistant.id, f"{message} It lacks {', '.join(uncopied_ids)}.")
        return Finding("ok", assistant.id, message)


def _parse_shutdown_date(model_entry: Json) -> date | None:
    value = model_entry.get("shutdown_date")
    if isinstance(value, int | float):
        return datetime.fromtimestamp(value, UTC).date()
    return date.fromisoformat(value[:10]) if value else None


_LIST_READABLE_PATHS_CODE = "import os; print(', '.join(path for path in {paths!r} if os.access(path, os.R_OK)))"
_HAS_NETWORK_ROUTE_CODE = "os.path.exists('/proc/net/route') and len(open('/proc/net/route').readlines()) > 1"


def check_sandbox(settings: Settings) -> Iterator[Finding]:
    """Checks that the sandbox starts, cannot read host files, has no network route, and has pandas and matplotlib."""
    if not settings.sandbox:
        return
    sandbox = Sandbox(settings.sandbox)
    try:
        sandbox.start()
        yield from _check_running_sandbox(sandbox, settings.sandbox, settings.store)
    except SandboxError as error:
        yield Finding("problem", "sandbox", str(error))
    finally:
        sandbox.kill()


def _check_running_sandbox(sandbox: Sandbox, sandbox_settings: SandboxSettings, store_url: str) -> Iterator[Finding]:
    def run_code(code: str) -> str:
        logs = sandbox.run_code(code).logs.strip()
        if not sandbox.is_alive:
            raise SandboxError(f"The sandbox starts, but cannot run code. {logs}")
        return logs

    version = run_code("import sys; print(sys.version.split()[0])")
    with tempfile.NamedTemporaryFile(prefix="shim-check-") as file:
        host_paths = [
            Path(file.name),
            get_config_path(),
            Path(".env"),
            Path(store_url.partition("sqlite:///")[2].partition("?")[0]),
        ]
        readable_paths = run_code(
            _LIST_READABLE_PATHS_CODE.format(paths=[str(path.resolve()) for path in host_paths if path.is_file()])
        )
    if readable_paths:
        yield Finding("problem", "sandbox", f"Code in the sandbox can read this machine's files: {readable_paths}.")
    elif run_code(_HAS_NETWORK_ROUTE_CODE) == "True":
        yield Finding("problem", "sandbox", "The sandbox has a network. Start it with none, as with `--network=none`.")
    else:
        yield Finding("ok", "sandbox", f"It runs code, in Python {version}.")
    location = (
        f"for {sandbox_settings.python or 'the Python of the app'}"
        if sandbox_settings.command == "bubblewrap"
        else "in its image"
    )
    for name in ("pandas", "matplotlib"):
        lines = run_code(f"import {name}; print('imported')").splitlines() or ["no output"]
        if lines[-1] != "imported":
            detail = f"{name}, which models expect, cannot be imported there ({lines[-1]}). Install it {location}."
            yield Finding("warning", "sandbox", detail)


# openai before 2.7.2 sets `__discriminator__` on a `typing.Union` when a response does not match its declared types.
# From Python 3.14 a union takes no attributes, so the SDK raises AttributeError.
_FIRST_AFFECTED_PYTHON = (3, 14)
_FIRST_FIXED_OPENAI = (2, 7, 2)
_PYTHON_VERSION = sys.version_info[:2]


def check_versions() -> Iterator[Finding]:
    """Yields a problem if the installed openai package crashes on the running interpreter."""
    openai_version = tuple(int(number) for number in re.findall(r"\d+", openai.__version__)[:3])
    if _PYTHON_VERSION >= _FIRST_AFFECTED_PYTHON and openai_version < _FIRST_FIXED_OPENAI:
        major, minor = _PYTHON_VERSION
        yield Finding(
            "problem",
            "versions",
            f"openai {openai.__version__} crashes on Python {major}.{minor}: parsing some responses raises "
            "AttributeError for '__discriminator__'. Run `pip install 'openai>=2.7.2'`, or use Python 3.11 to 3.13.",
        )
