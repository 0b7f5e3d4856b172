"""The last step of an import or a rescue: inserts the objects that the store lacks, and reports the rest.

A deleted object is never restored. Messages are merged into a stored thread by `engine.merge`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import ParamSpec

from pydantic_core import from_json

from shim.engine.matching import Match, has_same_text
from shim.engine.merge import MergeMode, MergePlan, apply_merge, plan_merge
from shim.engine.operations.messages import MAX_CODE_FILES, add_attachments, find_active_run
from shim.model.content import build_code_attachment, get_code_file_ids
from shim.model.credential import Account, KeyRecord
from shim.model.errors import InvalidRequestError, NotFoundError, TransferError
from shim.model.files import FileBatch, VectorStore, VectorStoreFile
from shim.model.inputs import MAX_MESSAGES
from shim.model.objects import Assistant, File, Json, RemoteThread, Thread
from shim.store import bulk, files, outages, vector_stores
from shim.store.accounts import add_grant, find_grants, merge_key_record, select_preferred_accounts
from shim.store.backups import NO_COPY_ERROR
from shim.store.database import Database
from shim.store.documents import dump_document, load_document
from shim.store.repository import Repository, open_repository
from shim.transfer.assembly import DELETED_MESSAGES, AssembledThread
from shim.transfer.models import ImportReport
from shim.transfer.staging import StagedAssistant, StagedFile, StagedVectorStore, merge_assistants

P = ParamSpec("P")

_CODE_TOOL, _SEARCH_TOOL = {"type": "code_interpreter"}, {"type": "file_search"}
_DELETED_ONLY_IN_EXPORT = "Objects that are deleted in the export, but that the store retains"
_FOREIGN_THREADS = (
    "threads whose id another account owns in the store (if all the keys are yours, set trust_all_keys = true)"
)


class ImportWriter:
    """One pass over an import's objects. With `write=False` it is a dry run, which makes the same checks and report."""

    def __init__(
        self, database: Database, tenant: str, report: ImportReport, *, write: bool, trusts_all_keys: bool = False
    ) -> None:
        self._trusts_all_keys = trusts_all_keys
        self._database = database
        self._tenant = tenant
        self._report = report
        self.is_write_enabled = write
        self._deleted_thread_ids: set[str] = set()
        self._foreign_thread_ids: set[str] = set()
        self._accounts: defaultdict[str | None, dict[Account, int]] = defaultdict(dict)
        """By key fingerprint, the accounts in the store and in the import."""
        with self.begin_transaction() as repository:
            self._cache_accounts(bulk.list_accounts(repository))

    def begin_transaction(self) -> AbstractContextManager[Repository]:
        return open_repository(self._database, self._tenant, write=self.is_write_enabled, is_bulk=True)

    def begin_read(self) -> AbstractContextManager[Repository]:
        return open_repository(self._database, self._tenant, write=False)

    def apply_write(self, operation: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Calls `operation`, unless this is a dry run. Every change to the store goes through this method."""
        if self.is_write_enabled:
            operation(*args, **kwargs)

    def lock_id(self, repository: Repository, id: str) -> None:
        self.apply_write(repository.lock_id, id)

    def find_thread(self, repository: Repository, id: str) -> Thread | None:
        """Returns the stored thread, which is locked unless this is a dry run."""
        try:
            return self._lock_thread(repository, id)
        except NotFoundError:
            return None

    def _lock_thread(self, repository: Repository, id: str) -> Thread:
        return repository.lock_thread_preserving_backup(id) if self.is_write_enabled else repository.get(Thread, id)

    def add_owners(self, grants: dict[str, str | None], accounts: list[Json], operator_apps: dict[str, str]) -> None:
        """Adds the tenant's grants for backend files and vector stores, and the accounts of keys."""
        self._cache_accounts(accounts)
        for id, owner in grants.items():
            with self.begin_transaction() as repository:
                grant = find_grants(repository, [id]).get(id)
                if grant and grant.tenant != self._tenant:
                    self._report.add_skipped("backend files and vector stores that another tenant owns", id)
                else:
                    self.apply_write(add_grant, repository, id, owner)
        if accounts or operator_apps:
            with self.begin_transaction() as repository:
                self.apply_write(bulk.add_accounts, repository, accounts)
                for fingerprint, app in operator_apps.items():
                    self.apply_write(merge_key_record, repository, fingerprint, KeyRecord(operator_app=app))

    def _cache_accounts(self, rows: list[Json]) -> None:
        for row in rows:
            self._accounts[row["fingerprint"]][Account(row["account"], row["host"])] = row["confirmed_at"]

    def has_other_owner(self, repository: Repository, stored: Thread, owner: str, remote: RemoteThread | None) -> bool:
        """Returns whether an account other than that of `owner` may own `stored`.

        With `adopt_threads`, any account can create a thread with any id.
        """
        if self._trusts_all_keys or (remote and stored.remote and remote.id == stored.remote.id):
            return False
        stored_owner = repository.get_owner(Thread, stored.id)
        if stored_owner in (None, owner):
            return False
        return not select_preferred_accounts(self._accounts[owner]) & select_preferred_accounts(
            self._accounts[stored_owner]
        )

    def add_assistants(self, assistants: dict[str, StagedAssistant]) -> None:
        for id, assistant in assistants.items():
            with self.begin_transaction() as repository:
                self.lock_id(repository, id)
                self.add_assistant(repository, id, assistant)

    def add_assistant(self, repository: Repository, id: str, staged: StagedAssistant) -> None:
        """Adds or merges the assistant. The caller has locked `id`."""
        incoming, stored = staged.value, repository.find(Assistant, id)
        if incoming is None:
            if stored:
                self._report.add_note(_DELETED_ONLY_IN_EXPORT, id)
            elif not repository.contains_id(Assistant, id):
                self.apply_write(bulk.insert_deleted_assistant, repository, id)
        elif not stored and repository.contains_id(Assistant, id):
            self._report.add_skipped("assistants that have been deleted", id)
        elif (merged := self._merge_assistant(repository, stored, incoming) if stored else incoming) == stored:
            self._report.existing_count += 1
        else:
            self._report.new_counts["assistants"] += 1
            if stored and incoming.is_placeholder:
                self.apply_write(repository.update, merged)
            else:
                self.apply_write(repository.put, merged, owner=staged.owner)

    def _merge_assistant(self, repository: Repository, stored: Assistant, incoming: Assistant) -> Assistant:
        if stored.fetched_at and not incoming.fetched_at and not incoming.is_placeholder:
            # The import replaces a rollout's cached copy, unless that copy has changes in the outbox.
            has_pending_changes = outages.find_ids_with_entries(repository, [stored.id])
            return replace(stored, fetched_at=None) if has_pending_changes else incoming.inherit_stored_fields(stored)
        return merge_assistants(stored, incoming, self._report)

    def add_threads(self, batch: list[AssembledThread]) -> None:
        with self.begin_transaction() as repository:
            self.merge_threads(repository, batch, MergeMode.APPEND)

    def merge_threads(
        self, repository: Repository, batch: list[AssembledThread], mode: MergeMode
    ) -> dict[str, dict[str, Match]]:
        """Inserts new threads and merges the others. Returns the `MergePlan.matches` of each merged thread, by id."""
        is_live = bulk.get_live_states(repository, Thread, [thread.id for thread in batch])
        new_threads = []
        matches = {}
        for thread in batch:
            if is_live.get(thread.id):
                matches[thread.id] = self._merge_thread(repository, thread, mode)
            elif thread.doc and thread.id not in is_live:
                new_threads.append(self._build_new_thread(thread, thread.doc))
            else:
                self._skip_deleted_thread(thread)
                if thread.id not in is_live:
                    new_threads.append(bulk.ThreadRows(thread.id, None, thread.owner, []))
        self.apply_write(bulk.insert_threads, repository, new_threads)
        return matches

    def _skip_deleted_thread(self, thread: AssembledThread) -> None:
        self._deleted_thread_ids.add(thread.id)
        message_count = bulk.count_messages(thread.rows)
        if thread.doc or message_count:
            self._report.add_skipped("threads that have been deleted", thread.id)
        if message_count:
            self._report.add_skipped(DELETED_MESSAGES, thread.location, message_count)

    def _build_new_thread(self, thread: AssembledThread, document: str) -> bulk.ThreadRows:
        self._report.new_counts["threads"] += 1
        self._report.new_counts["messages"] += bulk.count_messages(thread.rows)
        if not thread.id.startswith("thread_"):
            self._report.add_note("Threads whose id does not start with 'thread_'", thread.id)
        if attachments := _list_attachments(thread, thread.rows):
            document = dump_document(
                _add_attachments_within_limit(load_document(Thread, document), attachments, self._report)
            )
        return bulk.ThreadRows(thread.id, document, thread.owner, thread.rows)

    def _merge_thread(self, repository: Repository, thread: AssembledThread, mode: MergeMode) -> dict[str, Match]:
        """Merges the rows into the stored thread. Raises TransferError if there is a conflict."""
        if thread.doc is None:
            self._report.add_note(_DELETED_ONLY_IN_EXPORT, thread.id)
            return {}
        stored, incoming = self._lock_thread(repository, thread.id), load_document(Thread, thread.doc)
        if thread.owner and self.has_other_owner(repository, stored, thread.owner, incoming.remote):
            self._report.add_skipped(_FOREIGN_THREADS, thread.id)
            self._foreign_thread_ids.add(thread.id)
            return {}
        stored_rows = bulk.load_rows(repository, thread.id, with_runs=any(row.kind == "run" for row in thread.rows))
        plan = plan_merge(stored_rows, thread.rows, mode, remote=stored.remote)
        if conflict := _find_merge_conflict(repository, thread, stored_rows, plan):
            raise TransferError(f"{thread.location}: {thread.id} {conflict}.")
        self._report_plan(thread, stored_rows, plan)

        updated = _add_attachments_within_limit(stored, _list_attachments(thread, plan.inserts), self._report)
        if plan.inserts and not incoming.backed_up_at:  # The legacy service may lack the inserted rows.
            updated = replace(updated, backed_up_at=None)
        self.apply_write(apply_merge, repository, thread.id, plan)
        if updated != stored:
            self.apply_write(repository.update, updated)
        return plan.matches

    def _report_plan(self, thread: AssembledThread, stored_rows: list[bulk.Row], plan: MergePlan) -> None:
        report, updated_ids = self._report, {message.id for message in plan.updates}
        insert_count, deleted_count = bulk.count_messages(plan.inserts), 0
        for message in plan.updates:
            report.add_note("Unfinished messages that were updated", message.id)
        for match in plan.matches.values():
            incoming, stored = match.incoming, match.stored
            if stored.kind != "message" or match.is_remote_copy or stored.id in updated_ids:
                continue
            if incoming.doc and not stored.doc:
                deleted_count += 1
                report.add_skipped(DELETED_MESSAGES, thread.location)
            elif stored.doc and not incoming.doc:
                report.add_note(_DELETED_ONLY_IN_EXPORT, stored.id)
            elif incoming.doc and stored.doc and not has_same_text(incoming.doc, stored.doc):
                report.add_note("Messages with different text in the store, which is retained", stored.id)
        report.new_counts["messages"] += insert_count
        report.existing_count += 1 + bulk.count_messages(thread.rows) - insert_count - deleted_count

        common_ids = dict.fromkeys(row.id for row in plan.sequence if row.kind == "message")
        stored_order = [row.id for row in stored_rows if row.id in common_ids]
        stored_ids = set(stored_order)
        if stored_order != [id for id in common_ids if id in stored_ids]:
            report.add_note("Threads with a different order in the store, which is retained", thread.id)

    def add_file(self, id: str, staged: StagedFile, chunks: Iterable[tuple[int, bytes]]) -> None:
        with self.begin_transaction() as repository:
            if (file := staged.value) is None:
                if repository.find(File, id):
                    self._report.add_note(_DELETED_ONLY_IN_EXPORT, id)
                elif not repository.contains_id(File, id):
                    self.apply_write(files.reserve_upload, repository, id, purpose="assistants")
            elif file.thread_id in self._deleted_thread_ids or self._is_thread_deleted(repository, file.thread_id):
                self._report.add_skipped("files of threads that have been deleted", file.id)
            elif file.thread_id in self._foreign_thread_ids:
                self._report.add_skipped("files of threads whose id another account owns in the store", file.id)
            elif repository.find(File, file.id):
                self._report.existing_count += 1
            elif repository.contains_id(File, id):
                self._report.add_skipped("files that have been deleted", id)
            else:
                self._report.new_counts["files"] += 1
                self.apply_write(_insert_file, repository, file, staged.owner, chunks)

    def _is_thread_deleted(self, repository: Repository, id: str) -> bool:
        return bool(id) and not self.find_thread(repository, id) and repository.contains_id(Thread, id)

    def add_vector_store(self, id: str, staged: StagedVectorStore) -> None:
        """Adds the vector store, or its missing files and batches. Call it after `add_file` for those files."""
        with self.begin_transaction() as repository:
            self.lock_id(repository, id)
            is_new = not repository.contains_id(VectorStore, id)
            if staged.value is None:
                if is_new:
                    self.apply_write(vector_stores.add_tombstone, repository, id)
                return
            if is_new:
                self._report.new_counts["vector stores"] += 1
                self.apply_write(repository.add, staged.value, owner=staged.owner)
            elif repository.find(VectorStore, id):
                self._report.existing_count += 1
            else:
                self._report.add_skipped("vector stores that have been deleted", id)
                return
            self.apply_write(_insert_vector_store_contents, repository, id, staged)


def _insert_file(repository: Repository, file: File, owner: str | None, chunks: Iterable[tuple[int, bytes]]) -> None:
    for number, data in chunks:
        files.write_chunk(repository, file, number, data)
    repository.add(file, owner=owner)


def _insert_vector_store_contents(repository: Repository, vector_store_id: str, staged: StagedVectorStore) -> None:
    """Inserts the missing batches and files. An export has no search index, so indexed files become `in_progress`."""
    for batch in staged.batches.values():
        if not repository.contains_id(FileBatch, batch.id, store_id=vector_store_id):
            repository.add(batch)
    for file in staged.files.values():
        is_restorable = file.error == NO_COPY_ERROR or repository.find(File, file.id)
        if is_restorable and not repository.contains_id(VectorStoreFile, file.id, store_id=vector_store_id):
            unindexed = replace(file, status="in_progress", usage_bytes=0, embedding_model=None)
            repository.add(unindexed if file.status == "completed" else file)


def _find_merge_conflict(
    repository: Repository, thread: AssembledThread, stored_rows: list[bulk.Row], plan: MergePlan
) -> str | None:
    """Returns the reason why the plan's inserts cannot be applied, or None."""
    if not plan.inserts:
        return None
    if find_active_run(repository, thread.id):
        return "has an active run. Try again when it has ended"
    if not thread.has_times and len({match.stored.id for match in plan.matches.values()}) < len(stored_rows):
        return "already has other messages, and these have no timestamps to order them by. Add a created_at column"
    if bulk.count_messages(stored_rows + plan.inserts) > MAX_MESSAGES:
        return f"would have more than {MAX_MESSAGES:,} messages"
    return None


def _list_attachments(thread: AssembledThread, rows: list[bulk.Row]) -> list[Json]:
    """Returns the attachments of the `rows` that are not from an export, whose thread would include them already."""
    documents = (row.doc for row in rows if row.doc and '"attachments":' in row.doc and row.id in thread.non_export_ids)
    return [attachment for document in documents for attachment in from_json(document).get("attachments", [])]


def _add_attachments_within_limit(thread: Thread, attachments: list[Json], report: ImportReport) -> Thread:
    """Returns the thread with the attachments added to its tools. Beyond `MAX_CODE_FILES`, the newest take precedence."""
    newest_first = attachments[::-1]
    for attachment in newest_first:
        if _CODE_TOOL not in attachment["tools"] and _SEARCH_TOOL not in attachment["tools"]:
            report.add_note("Attachments without a tool", attachment["file_id"])

    code_file_ids = set(get_code_file_ids(thread.tool_resources))
    accepted = [{**item, "tools": [_SEARCH_TOOL]} for item in newest_first if _SEARCH_TOOL in item["tools"]]
    for id in dict.fromkeys(item["file_id"] for item in newest_first if _CODE_TOOL in item["tools"]):
        if id in code_file_ids or len(code_file_ids) < MAX_CODE_FILES:
            code_file_ids.add(id)
            accepted.append(build_code_attachment(id))
        else:
            report.add_note(f"Attachments over the code interpreter's limit of {MAX_CODE_FILES} files", id)
    try:
        return add_attachments(thread, accepted) if accepted else thread
    except InvalidRequestError:
        report.add_note(
            f"Threads with over {MAX_CODE_FILES} code interpreter files, whose tools were not updated", thread.id
        )
        return thread
