"""`shim erase`: deletion of threads and of the uploads that only they use, with a warning for each retained object.

An upload is deleted just before the last of its threads, so repeating an interrupted erasure finds it again. An upload
that shim cannot prove to be unreferenced is retained, and a warning contains its id.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from pydantic_core import to_json

from shim.admin import thread_sql
from shim.engine.context import CallContext
from shim.engine.files import providers, uploads
from shim.engine.files.backend_provider import BackendProvider
from shim.engine.files.locations import FileLocations
from shim.engine.operations import threads
from shim.model.content import (
    get_code_file_ids,
    get_vector_store_ids,
    is_local_file_id,
    is_local_id,
    list_message_sources,
)
from shim.model.credential import Credential
from shim.model.errors import BackendError, NotFoundError
from shim.model.files import VectorStore
from shim.model.objects import Container, File, Message, Thread
from shim.settings.schema import Settings
from shim.store import accounts, backups, vector_stores
from shim.store.repository import Repository

_REASON_IN_USE = "are retained, since another thread, an assistant or a vector store uses them"
_REASON_LEGACY_SERVICE = "are retained, since objects on the legacy service may use them"
_REASON_OTHER_OWNER = (
    "are retained, since another API key or one of several tenants created the thread, and may not own them"
)
_REASON_UNLISTED = "are retained, since the backend did not list the files of vector store {}, which may use them"
_REASON_NOT_FOUND = "were not found, so they are deleted already or in another account"


class UploadReferences:
    """The uploads of the threads to erase, and the references to them from other stored or declared objects."""

    def __init__(self, repository: Repository, settings: Settings, thread_ids: Iterable[str]) -> None:
        self.threads_by_upload: defaultdict[str, set[str]] = defaultdict(set)
        self._vector_stores_by_upload: defaultdict[str, set[str]] = defaultdict(set)
        self.parent_ids: set[str] = set()
        """The threads to erase, and the vector stores that shim created or copied for them."""
        for thread in _iterate_with_children(repository, thread_ids):
            attached_ids = [id for id in get_vector_store_ids(thread.tool_resources) if not is_local_id(id)]
            copy_ids = [copy.id for copy in backups.find_objects(repository, VectorStore, attached_ids)]
            vector_store_ids = [*thread.managed_vector_stores, *copy_ids]
            self.parent_ids.update([thread.id, *vector_store_ids])
            for file_id in list_thread_uploads(repository, thread):
                self.threads_by_upload[file_id].add(thread.id)
                self._vector_stores_by_upload[file_id].update(vector_store_ids)
        scanned_ids = set(self.threads_by_upload).union(*self._vector_stores_by_upload.values())
        self.scanner = thread_sql.ReferenceScanner(scanned_ids, self.parent_ids)
        self._declarations_json = to_json(settings.assistants).decode()
        if self.threads_by_upload:
            self.scanner.scan_new_rows(repository)

    def is_exclusive(self, file_id: str) -> bool:
        """Returns whether no other object refers to `file_id`, or to a vector store of one of its threads."""
        ids = (file_id, *self._vector_stores_by_upload.get(file_id, ()))
        is_referenced = any(id in self.scanner.referenced_ids or f'"{id}"' in self._declarations_json for id in ids)
        return file_id in self.threads_by_upload and not is_referenced

    def list_exclusive_uploads(self) -> list[str]:
        return list(filter(self.is_exclusive, self.threads_by_upload))


def _iterate_with_children(repository: Repository, thread_ids: Iterable[str]) -> Iterator[Thread]:
    for thread_id in thread_ids:
        if thread := repository.find(Thread, thread_id):
            yield thread
            yield from filter(None, (repository.find(Thread, child_id) for child_id in thread.child_threads))


def list_thread_uploads(repository: Repository, thread: Thread) -> list[str]:
    """Returns the ids of the uploads in the thread's messages, tool resources and shim-created vector stores."""
    messages = (
        entry for entry in repository.iter_history(thread.id) if isinstance(entry, Message) and not entry.run_id
    )
    ids = [source for message in messages for source in list_message_sources(message) if ":" not in source]
    ids += [*get_code_file_ids(thread.tool_resources), *thread.unindexed_file_ids]
    for vector_store_id in thread.managed_vector_stores:
        ids += thread.managed_vector_store_files.get(vector_store_id, {})
        ids += [file.id for file in vector_stores.iterate_files(repository, store_id=vector_store_id)]
    return list(dict.fromkeys(ids))


class _IndexedFiles(NamedTuple):
    """The files in one backend's vector stores, except those of the threads to erase."""

    file_ids: set[str]
    unlisted_vector_store_ids: list[str]
    """The vector stores whose file list the backend rejected. Each may contain any file."""


class UploadEraser:
    """Deletes uploads during one `shim erase` of `thread_ids`. With `keeps_uploads` it only reports their ids."""

    def __init__(self, context: CallContext, thread_ids: Iterable[str], *, keeps_uploads: bool) -> None:
        self.deleted_count = 0
        self._context = context
        self._should_retain_uploads = keeps_uploads
        self._locations = FileLocations(context)
        self._indexed_files_by_backend: dict[str, _IndexedFiles] = {}
        with context.begin_read() as repository:
            self._references = UploadReferences(repository, context.settings, () if keeps_uploads else thread_ids)

    def erase_uploads(self, thread: Thread) -> list[str]:
        """Deletes the uploads that only `thread` still uses, and returns warnings that name the others.

        Raises BackendError if a backend rejects a request.
        """
        references = self._references
        with self._context.begin_read() as repository:
            upload_ids = list_thread_uploads(repository, thread)
            if references.threads_by_upload:  # The app may have attached one elsewhere since the last scan.
                references.scanner.scan_new_rows(repository, deleted_next=[thread.id, *thread.managed_vector_stores])
        ids_by_reason: defaultdict[str, list[str]] = defaultdict(list)
        for id in upload_ids:
            if not references.is_exclusive(id):
                ids_by_reason["are retained" if self._should_retain_uploads else _REASON_IN_USE].append(id)
            elif self._is_last_reference(thread.id, id) and (reason := self._try_delete_upload(thread, id)):
                ids_by_reason[reason].append(id)
        return [f"Uploads of {thread.id} that {reason}: {', '.join(ids)}." for reason, ids in ids_by_reason.items()]

    def _is_last_reference(self, thread_id: str, file_id: str) -> bool:
        """Returns whether the file's other threads are all erased. A skipped or failed thread still exists."""
        thread_ids = self._references.threads_by_upload[file_id]
        with self._context.begin_read() as repository:
            while (other_id := next((id for id in thread_ids if id != thread_id), None)) is not None:
                if repository.find(Thread, other_id):
                    return False
                thread_ids.remove(other_id)
        return True

    def _try_delete_upload(self, thread: Thread, file_id: str) -> str | None:
        """Returns None, or the reason why the upload was not deleted."""
        if is_local_file_id(file_id):
            with suppress(NotFoundError):
                uploads.delete_file(self._context, file_id)
                self.deleted_count += 1
            return None
        reason = self._try_delete_from_backend(thread, file_id)
        is_on_backend = reason not in (None, _REASON_NOT_FOUND)
        if reason != _REASON_IN_USE and self._delete_copy(thread, file_id, is_on_backend=is_on_backend):
            if is_on_backend:
                return f"{reason} (the copies in the store are deleted)"
            reason = None
        self.deleted_count += reason is None
        return reason

    def _delete_copy(self, thread: Thread, file_id: str, *, is_on_backend: bool) -> bool:
        """Deletes the store's copy of a backend's file, unless it is another owner's. Returns whether it did."""
        with self._context.begin_read() as repository:
            if not (file := repository.find(File, file_id)):
                return False
            has_same_owner = repository.get_owner(File, file_id) in (None, repository.get_owner(Thread, thread.id))
        if not has_same_owner and not self._may_own_file(thread, file_id):
            return False
        with self._context.begin_write() as repository:
            if is_on_backend:  # An object that has not been rescued may use it.
                backups.erase_file(repository, file)
            else:
                backups.delete_file(repository, file_id)
        return True

    def _try_delete_from_backend(self, thread: Thread, file_id: str) -> str | None:
        locations, wait_for = self._locations, self._locations.runtime.run_coroutine
        if locations.has_legacy_service:
            return _REASON_LEGACY_SERVICE
        if not self._may_own_file(thread, file_id):
            return _REASON_OTHER_OWNER
        backend_name = wait_for(locations.locate_object("files", file_id))
        if backend_name not in self._indexed_files_by_backend:
            self._indexed_files_by_backend[backend_name] = wait_for(self._list_indexed_files(backend_name))
        indexed_files = self._indexed_files_by_backend[backend_name]
        if file_id in indexed_files.file_ids:
            return _REASON_IN_USE
        if indexed_files.unlisted_vector_store_ids:
            return _REASON_UNLISTED.format(indexed_files.unlisted_vector_store_ids[0])
        try:
            wait_for(locations.connect(backend_name).request_json("DELETE", "files", file_id))
        except BackendError as error:
            if locations.is_not_found_status(backend_name, error.status):
                return _REASON_NOT_FOUND
            raise
        return None

    def _may_own_file(self, thread: Thread, file_id: str) -> bool:
        """Returns whether the owner of `thread` may be treated as the owner of `file_id`.

        A customer's message can name any id, and the command's key would delete the operator's file of that id.
        """
        endpoint = self._context.connection.endpoint
        with self._context.begin_read() as repository:
            owner = repository.get_owner(Thread, thread.id)
            if accounts.find_grants(repository, [file_id]).get(file_id) == (repository.tenant, owner):
                return True
            if owner is None:
                return not accounts.has_other_tenant(repository, Thread)
            return (
                owner == Credential(endpoint.key, endpoint.url).fingerprint
                or self._context.settings.trust_all_keys
                or accounts.get_key_record(repository, owner).operator_app is not None
            )

    async def _list_indexed_files(self, backend_name: str) -> _IndexedFiles:
        if not await self._locations.hosts_files(backend_name):
            return _IndexedFiles(set(), [])
        provider = BackendProvider(self._locations.connect(backend_name), backend_name)
        file_ids: set[str] = set()
        unlisted_ids = []
        for id, vector_store in (await provider.list_vector_stores()).items():
            is_empty = (vector_store.get("file_counts") or {}).get("total") == 0
            if is_empty or id in self._references.parent_ids:
                continue
            if (states := await provider.list_files(id)) is not None:
                file_ids.update(states)
            elif vector_store.get("status") != "expired":  # An expired vector store cannot be searched again.
                unlisted_ids.append(id)
        if unlisted_ids:  # A 404 can mean a concurrent deletion, or a backend that lacks the endpoint.
            existing_vector_stores = await provider.list_vector_stores()
            unlisted_ids = [id for id in unlisted_ids if id in existing_vector_stores]
        return _IndexedFiles(file_ids, unlisted_ids)


def erase_thread(context: CallContext, thread: Thread, upload_eraser: UploadEraser) -> list[str]:
    """Deletes the thread and those of its connected agents, which contain its text too. Returns warnings.

    Raises BackendError or InvalidRequestError, and retains the thread, if a backend rejects a request.
    """
    warnings = []
    for id in (*thread.child_threads, thread.id):
        with suppress(NotFoundError):
            erased_thread = context.read_thread(id)
            warnings += (
                _describe_unreachable_objects(context, erased_thread)
                + _describe_retained_vector_stores(erased_thread)
                + upload_eraser.erase_uploads(erased_thread)
            )
            threads.delete_thread(context, id)
            if erased_thread.container and not _is_container_deleted(context, erased_thread.container):
                warnings.append(f"Container {erased_thread.container.id} of {id} could not be deleted. It will expire.")
    return warnings


def _describe_unreachable_objects(context: CallContext, thread: Thread) -> list[str]:
    """Returns a warning for each object of `thread` that the command cannot find or will not delete.

    The command's URL or key may differ from the app's, and then a deletion gets the same 404 as a repeated one.
    """
    warnings = []
    for id, backend_name in thread.managed_vector_stores.items():
        provider = providers.bind_to_current_thread(providers.get_provider(FileLocations(context), backend_name))
        if not provider.runtime.run_coroutine(providers.find_vector_store(provider, id)):
            warnings.append(
                f"Vector store {id} of {thread.id} was not found. It is deleted already, or in another account."
            )
        elif not provider.is_local:
            states = provider.runtime.run_coroutine(provider.list_files(id))
            if states is None:
                warnings.append(
                    f"The backend did not list the files of vector store {id}. Any that the app added are retained."
                )
            file_ids = set(states or ())
            with context.begin_read() as repository:
                file_ids.difference_update(list_thread_uploads(repository, thread))
            if file_ids:
                warnings.append(
                    f"Files that the app added to vector store {id} are retained: {', '.join(sorted(file_ids))}."
                )
    if thread.remote and not _exists_on_legacy_service(context, thread.remote.backend_name, thread.remote.id):
        warnings.append(
            f"Thread {thread.remote.id} was not found on its legacy service. If that still runs, delete it there."
        )
    return warnings


def _describe_retained_vector_stores(thread: Thread) -> list[str]:
    """Returns a warning for the vector stores that the app created, which it may attach to later threads."""
    ids = [id for id in get_vector_store_ids(thread.tool_resources) if id not in thread.managed_vector_stores]
    return [f"Vector stores that the app attached to {thread.id} are retained: {', '.join(ids)}."] if ids else []


def _is_container_deleted(context: CallContext, container: Container) -> bool:
    backend = context.create_backend_client()
    if container.backend != backend.endpoint.name:
        return False
    try:
        return backend.run_coroutine(backend.request_json("GET", "containers", container.id)).get("status") in (
            "expired",
            "deleted",
        )
    except BackendError as error:
        return error.status == 404


def _exists_on_legacy_service(context: CallContext, backend_name: str, id: str) -> bool:
    rollout = context.settings.rollout
    if rollout and rollout.old == backend_name:
        backend = context.create_backend_client(backend_name)
        with suppress(BackendError):
            return bool(backend.run_coroutine(backend.request_json("GET", "threads", id)))
    return False
