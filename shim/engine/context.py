"""The context of one call: the caller's identity and the resources that the call may use.

This module resolves a backend name to a URL and credentials, and sends a credential only to the host that it was
configured for. Its protocols let the engine call the packages that import it.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Protocol
from urllib.parse import urlsplit

from shim.backends import detection
from shim.backends.client import BackendClient
from shim.backends.endpoints import ASSISTANTS_HEADERS, Endpoint
from shim.model.credential import Credential
from shim.model.errors import InvalidRequestError
from shim.model.events import Event
from shim.model.inputs import NewAssistant
from shim.model.objects import File, IdGenerator, Json, Run, Thread
from shim.runtime.base import Runtime
from shim.sdk.http import HttpxResponse
from shim.settings.schema import DEFAULT_BACKEND, BackendSettings, Settings
from shim.store.database import Database
from shim.store.repository import Repository, open_repository
from shim.store.vector_stores import filter_deleted_resources
from shim.translation.items import Translator

PER_CALL_QUERY_PARAMETERS = {"include[]", "include", "limit", "order", "after", "before", "run_id", "purpose", "filter"}
"""The query parameters that belong to one Assistants call. The others are the client's defaults."""

_PER_CALL_HEADERS = {"host", "content-length", "idempotency-key"}
_ASSISTANTS_API_HEADERS = {"content-type", "accept", "accept-encoding", "connection", "openai-beta"}
_MAX_STALL_SECONDS = 300.0


@dataclass(frozen=True)
class ClientConnection:
    """The URLs, credentials and runtime with which the app's client reaches its provider."""

    endpoint: Endpoint
    """The client's Assistants API, with the headers and query of the current call."""
    responses_url: str
    """The base URL of the same provider's Responses API."""
    create_runtime: Callable[[bool], Runtime]
    """Creates a runtime. The argument is whether the app will read a stream from that runtime."""

    def has_client_key(self, endpoint: Endpoint) -> bool:
        """Returns whether requests to `endpoint` carry the caller's key, rather than a configured key or none."""
        return endpoint.is_client_host and endpoint.key == self.endpoint.key

    def build_assistants_endpoint(self) -> Endpoint:
        return _remove_parameters(self.endpoint, _PER_CALL_HEADERS, PER_CALL_QUERY_PARAMETERS)

    def build_responses_endpoint(self) -> Endpoint:
        endpoint = _remove_parameters(
            self.endpoint, _PER_CALL_HEADERS | _ASSISTANTS_API_HEADERS, PER_CALL_QUERY_PARAMETERS | {"api-version"}
        )
        return replace(endpoint, url=self.responses_url)


def resolve_endpoint(backend_name: str, settings: Settings, connection: ClientConnection, streamed: bool) -> Endpoint:
    """Returns the URL, credentials and timeouts of a backend. Raises InvalidRequestError if it is not configured."""
    backend = settings.find_backend(backend_name)
    if backend is None:
        raise InvalidRequestError(f"This needs the backend '{backend_name}', which is no longer in the settings.")
    endpoint = _resolve_address(backend, settings, connection)
    if backend.key_env:
        endpoint = _replace_key(endpoint, settings.environment.get_variable(backend.key_env))
    # Only a streaming app's read timeout allows for the gaps in a model's output.
    client_timeout = endpoint.timeout.get("read") if streamed else None
    stall_timeout = settings.stall_timeout or min(client_timeout or _MAX_STALL_SECONDS, _MAX_STALL_SECONDS)
    return replace(endpoint, timeout={**endpoint.timeout, "read": stall_timeout})


def _resolve_address(backend: BackendSettings, settings: Settings, connection: ClientConnection) -> Endpoint:
    if backend.api == "assistants":
        endpoint = _replace_url(connection.build_assistants_endpoint(), backend.url)
        if endpoint.is_client_host:
            return endpoint
        return replace(endpoint, headers={**ASSISTANTS_HEADERS, **endpoint.headers})
    if backend.url:
        return _replace_url(connection.build_responses_endpoint(), backend.url)
    endpoint = _replace_url(connection.build_responses_endpoint(), settings.backend_url)
    return _replace_key(endpoint, settings.backend_key.get_secret_value()) if settings.backend_key else endpoint


def _replace_url(client_endpoint: Endpoint, url: str | None) -> Endpoint:
    if not url or urlsplit(url)[:2] == urlsplit(client_endpoint.url)[:2]:
        return replace(client_endpoint, url=url or client_endpoint.url)
    # Any header or query parameter may be a credential, so none is sent to another host.
    return Endpoint(url, {}, client_endpoint.timeout, client_endpoint.retries)


def _replace_key(endpoint: Endpoint, key: str | None) -> Endpoint:
    if not key:
        return endpoint
    headers = {**_remove_parameters(endpoint, {"api-key"}, set()).headers, "authorization": f"Bearer {key.strip()}"}
    return replace(endpoint, headers=headers, send_options={"auth": None})


def _remove_parameters(endpoint: Endpoint, headers: set[str], query: set[str]) -> Endpoint:
    return replace(
        endpoint,
        headers={name: value for name, value in endpoint.headers.items() if name not in headers},
        query=[(name, value) for name, value in endpoint.query if name not in query],
    )


@dataclass(frozen=True)
class DeclaredAssistants:
    """The declared assistants by id, and this process's changes to them since the settings were loaded."""

    assistants: dict[str, NewAssistant]
    tenants_with_placeholders: set[str] = field(default_factory=set)
    """The tenants for which the store has a placeholder row for every declared id."""
    deleted: set[tuple[str, str]] = field(default_factory=set)
    """The tenant and id of each declared assistant that the app has deleted. Other processes continue to serve it."""


class TurnResult(Enum):
    """What a run needs after a turn."""

    RUN_AGAIN = auto()
    """The run is still `in_progress`."""
    WAIT_FOR_TOOL_OUTPUTS = auto()
    """The run is in `requires_action`. Submitting the outputs starts a new worker."""
    FINISHED = auto()
    """The run has a final status."""


class LegacyTurnContext(Protocol):
    """The part of `TurnContext`, which imports this module, that a turn on a legacy service uses."""

    call_context: "CallContext"
    backend: BackendClient
    run: Run
    translator: Translator | None

    def trace_request(self, body: Json) -> AbstractContextManager[None]: ...
    async def consume_stream(self, response: HttpxResponse, translator: Translator) -> TurnResult: ...
    async def commit_events(self, events: list[Event]) -> TurnResult: ...


class LegacyService(Protocol):
    """The engine's interface to a legacy service. `shim.legacy.service` implements it."""

    def refresh_assistant(self, context: "CallContext", id: str) -> None:
        """Ensures that the store has a recent copy of assistant `id`, if the assistant is on the legacy service."""

    def is_assistant_retrievable(self, context: "CallContext", id: str) -> bool:
        """Returns whether assistant `id` is a cached copy of a remote assistant that the caller can retrieve."""

    async def execute_turn(self, context: LegacyTurnContext) -> TurnResult:
        """Executes one turn of a run whose backend is a legacy service."""

    def cancel_run(self, context: "CallContext", run: Run) -> None:
        """Cancels the remote run, if there is one."""

    def delete_thread(self, context: "CallContext", thread: Thread) -> None:
        """Deletes the remote thread, if there is one."""

    def enqueue_message_deletions(
        self, context: "CallContext", repository: Repository, thread: Thread, remote_ids: list[str]
    ) -> Thread:
        """Queues the deletion of messages of the locked thread's remote thread. Returns `thread`, to be saved."""


class ChildRuns(Protocol):
    """The interface through which a tool runs another assistant. `shim.engine.operations.child_runs` implements it."""

    def start_child_run(self, context: "CallContext", parent: Run, assistant_id: str, question: str) -> Run:
        """Starts a run on a new thread. Blocks, and raises InvalidRequestError or BackendError on failure."""

    async def wait_for_child_run(self, context: "CallContext", runtime: Runtime, thread_id: str, id: str) -> Run:
        """Waits for the run's worker, and cancels the run if it is active. Raises NotFoundError if it is deleted."""


@dataclass(frozen=True)
class CallContext:
    """The settings, store, identity and connection of one call. A run retains that of the call that started it."""

    settings: Settings
    declarations: DeclaredAssistants
    database: Database
    tenant: str
    credential: Credential | None
    """The caller's key. None if the tenant alone determines what the call may access."""
    dialect: str
    generate_id: IdGenerator
    """The dialect's id generator."""
    supported_output_types: Collection[str]
    """The outputs that the dialect can represent: the types of hosted calls, and "annotations"."""
    connection: ClientConnection
    legacy_service: LegacyService
    child_runs: ChildRuns
    build_file_url: Callable[[File], str]
    """Returns a URL at which the caller can fetch a generated file."""
    backend_name: str | None = None
    """The backend name of the run that this call starts, if the rollout flag has been read already."""
    file_context: "CallContext | None" = None
    """The context whose store contains the assistants' uploads and vector stores, if it is a different store."""

    def create_backend_client(self, backend_name: str = DEFAULT_BACKEND, *, streamed: bool = False) -> BackendClient:
        endpoint = resolve_endpoint(backend_name, self.settings, self.connection, streamed)
        profile = detection.get_static_profile(endpoint.url, self.settings.get_profile_overrides(backend_name))
        return BackendClient(endpoint, self.connection.create_runtime(streamed), profile)

    def begin_read(self) -> AbstractContextManager[Repository]:
        return open_repository(self.database, self.tenant, write=False)

    def begin_write(self) -> AbstractContextManager[Repository]:
        return open_repository(self.database, self.tenant, write=True)

    def read_thread(self, id: str) -> Thread:
        with self.begin_read() as repository:
            return filter_deleted_resources(repository, repository.get(Thread, id))

    def edit_thread(self, id: str, edit: Callable[[Thread], Thread]) -> Thread:
        """Replaces the thread with `edit(thread)`, under the thread's lock."""
        with self.begin_write() as repository:
            thread = edit(filter_deleted_resources(repository, repository.lock_thread(id)))
            repository.update(thread)
        return thread
