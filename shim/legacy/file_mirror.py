"""Applies to the store the changes that a backend has accepted from the app, so that copies stay current.

During a rollout from a legacy service, every upload and vector store gets a copy, since the service may never return an
upload's bytes. At other times only existing copies change.

A deletion that cannot be applied fails the app's call, which can be repeated. Any other failure is only logged.
Every function blocks, and no transaction may be open.
"""

import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic_core import from_json

from shim.api.http import MultipartForm, Request
from shim.engine import access
from shim.engine.context import CallContext
from shim.engine.files import providers
from shim.engine.files.backend_provider import BackendProvider
from shim.engine.files.copies import find_foreign_file_ids, suppress_backup_failure
from shim.engine.files.locations import FileLocations
from shim.engine.files.ownership import BackendAccessControl
from shim.engine.files.uploads import CHUNK_BYTES, LOCAL_PURPOSES, MAX_BYTES
from shim.legacy import files
from shim.legacy.client import LegacyClient
from shim.model.content import is_local_id
from shim.model.errors import BackendError, InvalidRequestError, NotFoundError, TransferError
from shim.model.files import VectorStore, VectorStoreFile
from shim.model.objects import Json
from shim.store import backups, vector_stores


@dataclass(frozen=True)
class AcceptedRequest:
    """A POST that `backend_name` has accepted."""

    request: Request
    path_ids: list[str]
    backend_name: str
    response_body: bytes
    """Empty unless the request created an object."""


def apply_deletion(context: CallContext, path: str, path_ids: list[str]) -> None:
    """Applies `DELETE path`. It leaves a tombstone, so that a concurrent rescue cannot restore the object."""
    with context.begin_write() as repository:
        if path.startswith("/files/"):
            backups.delete_file(repository, path_ids[0])
        elif len(path_ids) == 1:
            backups.delete_vector_store(repository, path_ids[0])
        else:
            repository.lock_id(path_ids[0])
            if member := repository.find(VectorStoreFile, path_ids[1], store_id=path_ids[0]):
                vector_stores.remove_file(repository, member)


def apply_write(context: CallContext, accepted: AcceptedRequest) -> None:
    request = accepted.request
    with suppress_backup_failure(f"POST {request.path}"):
        if request.form:
            _back_up_upload(context, request.form, from_json(accepted.response_body), accepted.backend_name)
        elif request.path.startswith("/vector_stores") and not request.path.endswith(("/search", "/cancel")):
            _back_up_vector_store(context, accepted)


def _back_up_upload(context: CallContext, form: MultipartForm, body: Json, backend_name: str) -> None:
    if body.get("purpose") not in (None, *LOCAL_PURPOSES):
        return
    with tempfile.SpooledTemporaryFile(CHUNK_BYTES) as content:
        for chunk in form.iter_file_content():
            content.write(chunk)
            if content.tell() > MAX_BYTES:
                raise TransferError(f"The file is over the limit of {MAX_BYTES:,} bytes.")
        file = files.parse_file(body["id"], {"filename": form.filename, **form.fields, **body})
        file = replace(file, source_digest=_find_source_digest(context, backend_name))
        owner = access.get_owner_for_new_object(context)
        with context.begin_write() as repository:
            files.save_file(repository, files.RemoteFile(file, content), owner)


def _back_up_vector_store(context: CallContext, accepted: AcceptedRequest) -> None:
    request, path_ids, now = accepted.request, accepted.path_ids, time.time()
    id = path_ids[0] if path_ids else from_json(accepted.response_body)["id"]
    body: Json = request.json()  # type: ignore[assignment]
    members = [files.parse_file_state(id, state, now) for state in list_added_files(request)]
    client, owner = (
        LegacyClient(FileLocations(context).connect(accepted.backend_name)),
        access.get_owner_for_new_object(context),
    )
    foreign_ids = find_foreign_file_ids(context, client.backend, [member.id for member in members])
    members = [member for member in members if member.id not in foreign_ids]
    with context.begin_read() as repository:
        has_copy = repository.contains_id(VectorStore, id)
    remote = files.RemoteVectorStore(files.parse_vector_store(id, body, now), [], is_complete=False)
    if path_ids and not has_copy:  # It predates the rollout.
        remote = client.wait_for(files.fetch_vector_store(client, id)).exclude_files(foreign_ids)
    with context.begin_write() as repository:
        if not has_copy:
            vector_store = replace(
                remote.vector_store, source_digest=_find_source_digest(context, accepted.backend_name)
            )
            files.save_vector_store(repository, replace(remote, vector_store=vector_store), owner)
        repository.lock_id(id)
        stored = repository.get(VectorStore, id)
        for member in members:
            backups.put_member(repository, member)
        if request.path.count("/") == 2:
            names = body.keys() & {"name", "description", "metadata"}
            fields = {name: getattr(remote.vector_store, name) for name in names}
            repository.update(replace(stored, **fields, backed_up_at=stored.backed_up_at and now))
        elif len(path_ids) == 2 and (updated := repository.find(VectorStoreFile, path_ids[1], store_id=id)):
            repository.update(replace(updated, attributes=body.get("attributes") or {}, backed_up_at=now))
    for member in members:
        with suppress_backup_failure(member.id):
            files.copy_file(context, client, member.id, [id])


def _find_source_digest(context: CallContext, backend_name: str) -> str | None:
    """Returns the digest with which a rescue recognizes an object of the backend, if that is a legacy service."""
    is_legacy = context.settings.is_legacy_service(backend_name)
    return LegacyClient(context.create_backend_client(backend_name)).source_digest if is_legacy else None


def list_added_files(request: Request) -> list[Json]:
    """Returns the `id`, `attributes` and `chunking_strategy` of each file that `request` adds to a vector store."""
    segments = request.path.split("/")[1:]
    if (
        request.method == "POST"
        and segments[0] == "vector_stores"
        and segments[2:] in ([], ["files"], ["file_batches"])
    ):
        with suppress(InvalidRequestError, TypeError, AttributeError):  # The destination rejects a malformed body.
            body: Json = request.json()  # type: ignore[assignment]
            items = [*({**body, "file_id": id} for id in body.get("file_ids") or []), body, *(body.get("files") or [])]
            return [{**item, "id": item["file_id"]} for item in items if isinstance(item.get("file_id"), str)]
    return []


def copy_backend_files(context: CallContext, file_ids: list[str]) -> None:
    """Copies the `file_ids` that only a backend has, so that a vector store in the store can contain them.

    Raises InvalidRequestError or BackendError, which names the file.
    """
    with context.begin_read() as repository:
        backend_ids = (id for id in dict.fromkeys(file_ids) if not is_local_id(id))
        missing_ids = [id for id in backend_ids if files.get_file_state(repository, id) == "missing"]
    if (access_control := BackendAccessControl(context)).is_enforced():
        access_control.require_access(None, *missing_ids)
    locations = FileLocations(context)
    for id in missing_ids:
        if not (backend_name := locations.runtime.run_coroutine(locations.find_backend("files", id))):
            raise NotFoundError("file", id)
        client = LegacyClient(locations.connect(backend_name))
        try:
            files.copy_file(context, client, id)
        except BackendError as error:
            if error.reason != files.CONTENT_WITHHELD:
                raise
            _copy_parsed_text(context, BackendProvider(client.backend, backend_name), id)


def _copy_parsed_text(context: CallContext, provider: BackendProvider, file_id: str) -> None:
    """Has the backend parse the file in a temporary vector store."""
    wait_for = provider.runtime.run_coroutine
    id = wait_for(providers.create_expiring_vector_store(provider, {"name": f"shim copy of {file_id}"}))
    try:
        wait_for(providers.wait_for_file(provider, id, file_id, wait_for(provider.add_file(id, file_id, {}))))
        files.copy_file(context, LegacyClient(provider.backend), file_id, [id])
    finally:
        with suppress(BackendError):
            wait_for(provider.delete_vector_store(id))
