"""Access control for the files and vector stores on a shared backend, in process and at the gateway.

A backend is shared if requests to it carry a configured key, or none, in place of the caller's. It cannot tell callers
apart, so shim stores a grant for each object that is created through it, and applies `engine.access` to the grant.

An object with no grant predates shim, or was created without it. It is accessible if a declared assistant or the
tenant's `owns` names it, to the owner of its copy, to the operator's key, and to a caller that is the store's only one.
"""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Protocol

from shim.backends.client import BackendClient
from shim.engine import access, key_accounts
from shim.engine.context import CallContext
from shim.engine.files.copies import find_accessible_copies
from shim.engine.files.locations import FileLocations
from shim.model.content import get_code_file_ids, get_vector_store_ids, is_local_id
from shim.model.credential import Grant
from shim.model.errors import BackendError, InvalidRequestError, NotFoundError
from shim.model.objects import Assistant, Json, Thread
from shim.store.accounts import add_grant, find_grants, has_other_owner, has_other_tenant

_MAX_IDS = 10_000
_OBJECT_TYPE_NAME = "file or vector store"
_TENANT_ADVICE = "If it is this tenant's, add its id to `owns` under [gateway.tenants.NAME] in shim.toml."
_ID_FIELDS = {
    "file_id", "file_ids", "vector_store_id", "vector_store_ids", "pipeline_id",
    "container", "container_id", "previous_response_id", "conversation", "skill_id",
}  # fmt: skip
_FREE_FORM_FIELDS = {"metadata", "attributes", "schema"}
_FUNCTION_FIELDS = {"function", "functions", "tools"}
_FILE_URI_PATTERN = re.compile(r"fileid://([^\s,]+)")  # How Model Studio's chat names a file.


class BackendAccessControl:
    """One caller's access to objects on shared backends. Every method blocks, and no transaction may be open."""

    def __init__(self, context: CallContext) -> None:
        self._context = context
        is_in_process = context.connection.endpoint.is_client_host
        self._policy: _AccessPolicy = _InProcessPolicy(context) if is_in_process else _GatewayPolicy(context)

    def is_enforced(self) -> bool:
        """Returns whether the ids in a request need an access check."""
        return self._policy.is_enforced()

    def require_store(self) -> None:
        """Raises StoreError if the store cannot be opened. An object created then would have no grant."""
        with self._context.begin_read():
            pass

    def record_grants(self, ids: Iterable[str], thread_id: str | None = None) -> None:
        """Grants the new objects `ids` to the owner of `thread_id` or, if that is None, to the caller."""
        context = self._context
        if not self._policy.should_record_grants():
            return
        owner = None if thread_id else access.get_owner_for_new_object(context)
        with context.begin_write() as repository:
            for id in ids:
                add_grant(repository, id, repository.get_owner(Thread, thread_id) if thread_id else owner)

    def require_access(self, body: object, *path_ids: str) -> None:
        """Raises unless the caller may access every backend object that `body` or `path_ids` names."""
        ids = sorted({id for id in (*path_ids, *_find_ids(body)) if not is_local_id(id)})
        if len(ids) > _MAX_IDS:
            raise InvalidRequestError(
                f"A request may name at most {_MAX_IDS:,} files and vector stores, not {len(ids):,}."
            )
        grants = self._find_grants(ids)
        for id in ids:
            if self._policy.is_declared(id):
                continue
            if (grant := grants.get(id)) is None:
                if not self._can_access_without_grant(id) and not self._select_copied_ids([id]):
                    self._policy.handle_ungranted_id(id)
            elif grant.tenant != self._context.tenant:
                raise NotFoundError(_OBJECT_TYPE_NAME, id[:256])
            else:
                access.require_owner_access(self._context, grant.owner, _OBJECT_TYPE_NAME, id)

    def require_file_read_access(self, file_id: str) -> None:
        """Calls `require_access`, but also allows a file in a declared vector store, which any run may cite."""
        try:
            self.require_access(None, file_id)
        except InvalidRequestError:
            if not self._policy.is_in_declared_vector_store(file_id):
                raise

    def select_listable_ids(self, ids: list[str]) -> set[str]:
        """Returns the subset of a shared backend's `ids` that the caller may list."""
        grants, owners = self._find_grants(ids), self._listed_owners

        def is_listed(id: str) -> bool:
            if (grant := grants.get(id)) is None:
                return self._can_access_without_grant(id)
            has_listed_owner = owners is None or grant.owner is None or grant.owner in owners
            return grant.tenant == self._context.tenant and has_listed_owner

        listed_ids = {id for id in ids if is_listed(id) or self._policy.is_declared(id)}
        return listed_ids | self._select_copied_ids([id for id in ids if id not in listed_ids and id not in grants])

    def _find_grants(self, ids: list[str]) -> dict[str, Grant]:
        if not ids:
            return {}
        with self._context.begin_read() as repository:
            return find_grants(repository, ids)

    def _is_owned_by_setting(self, id: str) -> bool:
        tenant = self._context.settings.gateway.tenants.get(self._context.tenant)
        return tenant is not None and any(fnmatchcase(id, pattern) for pattern in tenant.owns)

    def _can_access_without_grant(self, id: str) -> bool:
        return self._is_owned_by_setting(id) or self._policy.can_access_ungranted_objects()

    def _select_copied_ids(self, ids: list[str]) -> set[str]:
        """Returns the `ids` whose copies the caller may access."""
        file_copies = find_accessible_copies(self._context, "files", ids)
        return {copy.id for copy in file_copies + find_accessible_copies(self._context, "vector_stores", ids)}

    @cached_property
    def _listed_owners(self) -> set[str] | None:
        return access.get_listable_owners(self._context, Grant)


class _AccessPolicy(Protocol):
    """The rules that differ between an in-process caller and a tenant of the gateway."""

    def is_enforced(self) -> bool: ...
    def should_record_grants(self) -> bool: ...
    def can_access_ungranted_objects(self) -> bool: ...

    def handle_ungranted_id(self, id: str) -> None:
        """Handles an `id` that has no grant and that no rule allows.

        Raises InvalidRequestError to reject the request.
        """

    def is_declared(self, id: str) -> bool:
        """Returns whether `id` is accessible because a declared assistant names it."""

    def is_in_declared_vector_store(self, file_id: str) -> bool: ...


class _GatewayPolicy:
    """The policy in which only the tenant determines access."""

    def __init__(self, context: CallContext) -> None:
        self._context = context
        self._tenants = context.settings.gateway.tenants

    def is_enforced(self) -> bool:
        """Returns True for several tenants. A tenant that was removed from the settings counts if it has grants."""
        if len(self._tenants) != 1:
            return len(self._tenants) > 1
        with self._context.begin_read() as repository:
            return has_other_tenant(repository, Grant)

    def should_record_grants(self) -> bool:
        return self._context.tenant in self._tenants

    def can_access_ungranted_objects(self) -> bool:
        return False

    def handle_ungranted_id(self, id: str) -> None:
        raise NotFoundError(_OBJECT_TYPE_NAME, id[:256])

    def is_declared(self, id: str) -> bool:
        return False

    def is_in_declared_vector_store(self, file_id: str) -> bool:
        return False


class _InProcessPolicy:
    """The policy in which the caller's key determines access. Any key may use a declared assistant's resources."""

    def __init__(self, context: CallContext) -> None:
        self._context = context

    def is_enforced(self) -> bool:
        settings = self._context.settings
        return bool(settings.backend_url or settings.backend_key or settings.backends)

    def should_record_grants(self) -> bool:
        return self.is_enforced()

    def can_access_ungranted_objects(self) -> bool:
        return key_accounts.is_operator(self._context) or self._is_only_caller

    def handle_ungranted_id(self, id: str) -> None:
        # An id that no shared backend has may be in the account of the caller's key.
        if self._exists_on_shared_backend(("files", id), ("vector_stores", id)):
            advice = access.OPERATOR_KEY_ADVICE if self._context.credential else _TENANT_ADVICE
            raise InvalidRequestError(
                f"The {_OBJECT_TYPE_NAME} '{id[:256]}' was not created through shim, and this store has several API keys or "
                f"tenants, so its owner is not known. {advice}",
                code="unknown_account",
                status=403,
            )

    def is_declared(self, id: str) -> bool:
        return id in self._declared_ids

    def is_in_declared_vector_store(self, file_id: str) -> bool:
        ids = [id for resources in self._declared_resources for id in get_vector_store_ids(resources)]
        return self._exists_on_shared_backend(*(("vector_stores", id, "files", file_id) for id in ids))

    def _exists_on_shared_backend(self, *paths: tuple[str, ...]) -> bool:
        locations = FileLocations(self._context)
        wait_for = locations.runtime.run_coroutine
        return any(
            wait_for(_has_object(backend, path))
            for path in paths
            for backend_name in locations.list_backends()
            if not self._context.connection.has_client_key((backend := locations.connect(backend_name)).endpoint)
            and wait_for(locations.hosts_files(backend_name))
        )

    @cached_property
    def _declared_resources(self) -> list[Json]:
        return [
            assistant.build_assistant(id, 0).tool_resources
            for id, assistant in self._context.declarations.assistants.items()
        ]

    @cached_property
    def _declared_ids(self) -> set[str]:
        return {
            id
            for resources in self._declared_resources
            for id in (*get_code_file_ids(resources), *get_vector_store_ids(resources))
        }

    @cached_property
    def _is_only_caller(self) -> bool:
        return is_only_caller(self._context)


def is_only_caller(context: CallContext) -> bool:
    """Returns whether no other tenant or key has created an assistant, a thread or a grant. Blocks."""
    credential = context.credential
    with context.begin_read() as repository:
        return not any(
            has_other_tenant(repository, kind)
            or (credential and has_other_owner(repository, kind, {credential.fingerprint}))
            for kind in (Grant, Assistant, Thread)
        )


async def _has_object(backend: BackendClient, path: tuple[str, ...]) -> bool:
    try:
        await backend.request_json("GET", *path)
    except BackendError as error:
        if error.status not in (400, 404, 410):
            raise
        return False
    return True


def _find_ids(value: object, field: str = "") -> Iterator[str]:
    """Yields every id of a backend object that a request body names, at any depth."""
    if isinstance(value, str):
        yield from [value] if field in _ID_FIELDS else _FILE_URI_PATTERN.findall(value)
    elif isinstance(value, list):
        for item in value:
            yield from _find_ids(item, field)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in _FREE_FORM_FIELDS and not (key == "parameters" and field in _FUNCTION_FIELDS):
                yield from _find_ids(item, field if key == "id" else key)
