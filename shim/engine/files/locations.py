"""The backends that may have files and vector stores, and the selection among them.

A new object goes to the backend that serves runs, or to the store if that backend hosts no files. Until a rollout is
complete, that is the legacy service: the new backend can search its vector stores, but not the reverse.

An id does not identify its backend. If there are several, each is queried in order, with its credentials.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

from shim.backends import detection
from shim.backends.client import BackendClient
from shim.engine.context import CallContext
from shim.model.content import is_local_id
from shim.model.errors import BackendError
from shim.runtime.base import Runtime
from shim.settings.schema import DEFAULT_BACKEND, BackendSettings

CollectionName = Literal["files", "vector_stores"]

NOT_FOUND_STATUSES = (400, 404, 405, 410)

CLIENT_BACKEND_NAME = "(client)"
"""The backend name of the provider that the app's client is configured for, even if no run uses it."""


class FileLocations:
    """The backends that may have the files of one request or run. All requests to them use `runtime`."""

    def __init__(self, context: CallContext, runtime: Runtime | None = None, copy_ids: Collection[str] = ()) -> None:
        self.context = context
        self.copy_ids = copy_ids
        """The ids of backends that the store's copies serve."""
        self.runtime = runtime or context.connection.create_runtime(False)
        rollout = context.settings.rollout
        self.run_backend_names = [DEFAULT_BACKEND]
        """The names of the backends that serve runs. The first receives new uploads."""
        if rollout:
            self.run_backend_names = [rollout.new, rollout.old] if rollout.is_complete else [rollout.old, rollout.new]

    @property
    def has_legacy_service(self) -> bool:
        """Whether a rollout from a legacy service is in progress."""
        return any(map(self.context.settings.is_legacy_service, self.run_backend_names))

    def is_local(self, id: str) -> bool:
        """Returns whether the store serves the file or vector store `id`."""
        return is_local_id(id) or id in self.copy_ids

    def connect(self, backend_name: str) -> BackendClient:
        context = self.context
        if backend_name == CLIENT_BACKEND_NAME or context.settings.find_backend(backend_name) == BackendSettings(
            api="assistants"
        ):
            endpoint = context.connection.build_responses_endpoint()
            return BackendClient(endpoint, self.runtime, detection.get_static_profile(endpoint.url, {}))
        backend = context.create_backend_client(
            backend_name if context.settings.find_backend(backend_name) else DEFAULT_BACKEND
        )
        headers = {name: value for name, value in backend.endpoint.headers.items() if name != "content-type"}
        return replace(backend.with_endpoint(headers=headers), runtime=self.runtime)

    def is_same_endpoint(self, backend_name: str, other_name: str) -> bool:
        """Returns whether both backends have the same URL and key."""
        return backend_name == other_name or self._get_url_and_key(backend_name) == self._get_url_and_key(other_name)

    def list_backends(self, preferred_backend: str | None = None) -> list[str]:
        """Returns one name for each distinct URL and key, the most likely first."""
        # The gateway has no client, and must not use an account that no setting names.
        client_names = [CLIENT_BACKEND_NAME] if self.context.connection.endpoint.is_client_host else []
        names_by_endpoint: dict[tuple[str, str], str] = {}
        preferred_names = [preferred_backend] if preferred_backend else []
        for backend_name in (*preferred_names, *self.run_backend_names, DEFAULT_BACKEND, *client_names):
            names_by_endpoint.setdefault(self._get_url_and_key(backend_name), backend_name)
        return list(names_by_endpoint.values())

    async def select_backend_for_new_object(self) -> str | None:
        """Returns the backend for a new upload or vector store, or None if it is to be local."""
        return self.run_backend_names[0] if await self.hosts_files(self.run_backend_names[0]) else None

    async def list_hosting_backends(self, preferred_backend: str | None = None) -> list[str]:
        """Returns the backends that may have a non-local object. The list is never empty."""
        backend_names = self.list_backends(preferred_backend)
        if len(backend_names) == 1:
            return backend_names
        # `CLIENT_BACKEND_NAME` is last, so it gets no request unless every other backend lacks the object.
        return [
            name for name in backend_names if name == CLIENT_BACKEND_NAME or await self.hosts_files(name)
        ] or backend_names[:1]

    async def hosts_files(self, backend_name: str) -> bool:
        """Returns whether the backend hosts files, or True if detection fails, so the next request reports why."""
        settings = self.context.settings
        if settings.is_legacy_service(backend_name):
            return True
        is_redirected = backend_name == CLIENT_BACKEND_NAME and settings.backend_url
        profile_overrides = (
            {}
            if is_redirected
            else settings.get_profile_overrides(
                DEFAULT_BACKEND if backend_name == CLIENT_BACKEND_NAME else backend_name
            )
        )
        try:
            return await detection.hosts_vector_stores(self.connect(backend_name), profile_overrides)
        except BackendError:
            return True

    async def locate_object(self, collection: str, id: str, preferred_backend: str | None = None) -> str:
        """Returns the backend that has `id` in `collection` or, if none has, the most likely one."""
        backend_names = await self.list_hosting_backends(preferred_backend)
        if len(backend_names) == 1:
            return backend_names[0]
        return await self.find_backend(collection, id, preferred_backend) or backend_names[0]

    async def find_backend(self, collection: str, id: str, preferred_backend: str | None = None) -> str | None:
        """Returns the backend that has `id` in `collection`, or None."""
        for backend_name in await self.list_hosting_backends(preferred_backend):
            if await self.has_object(backend_name, collection, id):
                return backend_name
        return None

    async def has_object(self, backend_name: str, collection: str, id: str) -> bool:
        try:
            await self.connect(backend_name).request_json("GET", collection, id)
        except BackendError as error:
            if not self.is_not_found_status(backend_name, error.status):
                raise
            return False
        return True

    def is_not_found_status(self, backend_name: str, status: int | None) -> bool:
        """Returns whether `status` means that the backend lacks the object.

        401 and 403 count for a backend that no run uses, since the client may have a dummy key.
        """
        return status in NOT_FOUND_STATUSES or (status in (401, 403) and backend_name not in self.run_backend_names)

    def _get_url_and_key(self, backend_name: str) -> tuple[str, str]:
        endpoint = self.connect(backend_name).endpoint
        return endpoint.url, endpoint.key
