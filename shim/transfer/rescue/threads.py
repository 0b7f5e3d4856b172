"""Writes a thread that a rescue has fetched to the store, with its messages, runs and steps."""

import time
from dataclasses import replace
from itertools import chain

from shim.engine.matching import Match, has_same_text
from shim.engine.merge import MergeMode, MergePlan, apply_merge
from shim.legacy import serialization
from shim.legacy.history import build_rows
from shim.legacy.run_parsing import STEP_TYPES, find_unknown_step_type
from shim.legacy.threads import merge_thread_fields
from shim.model.errors import TransferError
from shim.model.objects import Message, RemoteThread, Run, Step, Thread
from shim.store import bulk
from shim.store.bulk import Row
from shim.store.documents import dump_document, load_document
from shim.store.repository import Repository
from shim.transfer.assembly import AssembledThread
from shim.transfer.rescue import deletions, references
from shim.transfer.rescue.context import PARSE_ERRORS, RescueContext
from shim.transfer.rescue.queue import Origin
from shim.transfer.rescue.thread_fetching import FetchedThread, ThreadSnapshot
from shim.transfer.rescue.verification import RescueItem


class ThreadSaver:
    """Saves one fetched thread in the transaction of `repository`."""

    def __init__(self, context: RescueContext, repository: Repository, fetched: FetchedThread) -> None:
        self._context = context
        self._writer = context.writer
        self._repository = repository
        self._fetched = fetched
        self._history = fetched.history
        self._remote_id: str = fetched.body["id"]
        self._id = fetched.snapshot.thread.id if fetched.snapshot else self._remote_id

    def save(self) -> list[RescueItem]:
        """Returns the items to verify. If the thread object is malformed, raises one of `PARSE_ERRORS` first."""
        thread_item = RescueItem("thread", self._remote_id, problem=self._fetched.problem)
        if self._id != self._remote_id:
            thread_item = thread_item._replace(stored_id=self._id, outcome="copy")
        thread = serialization.parse_thread(self._fetched.body, self._id, time.time())
        messages, malformed_items = self._parse_messages()
        self._context.result.has_fetched_messages |= bool(messages)
        try:
            return [thread_item, *malformed_items, *self._merge_thread(thread, messages)]
        except TransferError as error:
            return [thread_item._replace(problem=str(error)), *malformed_items]

    def _parse_messages(self) -> tuple[list[Message], list[RescueItem]]:
        """Returns the parsed messages, and an item with a `problem` for each malformed one."""
        messages, malformed_items = [], []
        for remote_message in self._history.messages:
            item = RescueItem("message", remote_message["id"], self._id)
            try:
                messages.append(serialization.parse_message(remote_message, self._id, self._remote_id, time.time()))
            except PARSE_ERRORS as error:
                malformed_items.append(item.mark_unreadable(error))
            if remote_message.get("status") == "in_progress":
                self._context.report.add_note("Messages in progress, which the next rescue completes", item.id)
        return messages, malformed_items

    def _report_unknown_type(self, item: RescueItem, type_name: object) -> None:
        detail = f"Its content of type {type_name!r:.100} is stored, but is not sent to the model."
        self._context.queue.add_remark("Unknown type", item, detail)

    def _merge_thread(self, thread: Thread, messages: list[Message]) -> list[RescueItem]:
        """Raises TransferError, before any write, if the rows cannot be merged into the stored thread."""
        repository, source = self._repository, self._context.source
        newest_id = messages[-1].id if messages else None
        remote = RemoteThread(source.backend_name, self._remote_id, newest_id, source_digest=source.digest)
        self._writer.lock_id(repository, self._id)
        stored = self._writer.find_thread(repository, self._id)
        if stored and source.owner and self._writer.has_other_owner(repository, stored, source.owner, remote):
            raise TransferError("The store's thread with this id belongs to another project. Use another store.")
        is_deleted = stored is None and repository.contains_id(Thread, self._id)
        stored_rows = bulk.load_rows(repository, self._id, with_runs=True) if stored else []

        for remote_step in chain.from_iterable(self._history.steps.values()):
            if type_name := find_unknown_step_type(remote_step):
                self._report_unknown_type(RescueItem("step", remote_step["id"], self._id), type_name)
        backup = AssembledThread(
            id=self._id,
            doc=dump_document(replace(thread, remote=remote, backed_up_at=time.time())),
            owner=source.owner,
            rows=_exclude_steps_of_deleted_messages(build_rows(self._history, messages, self._id, remote), stored_rows),
            non_export_ids={message.id for message in messages},
            has_times=True,
            location=self._id,
        )
        matches = self._writer.merge_threads(repository, [backup], MergeMode.REFRESH).get(self._id, {})
        if stored and stored.remote is None:
            self._link_thread(thread, remote, stored_rows, matches)
        elif stored and self._fetched.snapshot:
            self._apply_remote_changes(thread, messages, self._fetched.snapshot)

        items, live_messages = self._list_message_items(stored, messages, matches)
        items += self._list_run_items(stored_rows, backup.rows)
        if is_deleted:
            return items
        for message in live_messages:
            for part in message.unsupported_parts:
                self._report_unknown_type(RescueItem("message", message.id, self._id), part.get("type"))
        # Stored steps count too, since a rescue may have been killed before it fetched their files.
        steps = references.load_entries_with_files([row for row in stored_rows + backup.rows if row.kind != "message"])
        live_steps = [step for step in steps if isinstance(step, Step) and not step.is_excluded_from_history]
        references.enqueue_references(self._context, [thread, *live_messages, *live_steps], Origin.REFERENCE)
        return items

    def _link_thread(
        self, fetched: Thread, remote: RemoteThread, stored_rows: list[Row], matches: dict[str, Match]
    ) -> None:
        """Links an imported thread to its original: as a backup if the service has all of it, and otherwise as moved."""
        self._context.report.add_note("Stored threads that have been linked to their originals", self._id)
        remote_ids = {match.stored.id: id for id, match in matches.items() if match.stored.kind == "message"}
        for row in stored_rows:
            if row.is_live_message and row.id not in remote_ids:
                deletions.report_decision(
                    self._context, RescueItem("message", row.id, self._id), deletions.OTHER_SOURCE
                )
        if not self._writer.is_write_enabled:
            return
        plan = MergePlan(MergeMode.REFRESH, remote_thread_id=remote.id, remote_ids=remote_ids)
        deleted_remote_ids = apply_merge(self._repository, self._id, plan).orphaned_remote_ids
        thread = self._repository.get(Thread, self._id)
        has_only_remote_rows = all(row.id in matches and _is_unmodified(matches[row.id]) for row in stored_rows)
        if has_only_remote_rows and merge_thread_fields(thread, fetched) == thread:
            thread = replace(thread, remote=remote, backed_up_at=time.time())
        else:
            remote = replace(remote, last_synced_message_id=None, pending_deletions=deleted_remote_ids)
            thread = replace(thread, remote=remote)
        self._repository.update(thread)

    def _apply_remote_changes(self, fetched: Thread, messages: list[Message], snapshot: ThreadSnapshot) -> None:
        """Applies the service's deletions and changes of metadata, where the store has not changed the object."""
        stored = updated = self._repository.get(Thread, self._id)
        if not stored.remote or stored.remote.id != self._remote_id:
            return
        # A source that has every stored message is the origin too, as after the rotation of a key.
        if snapshot.messages and not self._fetched.unlisted_ids:
            updated = replace(stored, remote=replace(stored.remote, source_digest=self._context.source.digest))
        is_unchanged_backup = stored.backed_up_at and stored.backed_up_at == snapshot.thread.backed_up_at
        if is_unchanged_backup and (merged := merge_thread_fields(updated, fetched)) != updated:
            heading = "Threads whose metadata or tool resources have been updated from the service"
            self._context.report.add_note(heading, self._id)
            updated = replace(merged, backed_up_at=time.time())
        if updated != stored:
            self._writer.apply_write(self._repository.update, updated)

        reason = deletions.find_thread_retention_reason(self._context, self._repository, updated)
        self._update_message_metadata(messages, snapshot, can_update=reason is None)
        self._delete_messages(snapshot, reason)

    def _update_message_metadata(self, messages: list[Message], snapshot: ThreadSnapshot, *, can_update: bool) -> None:
        report = self._context.report
        for message in messages:
            previous = snapshot.messages.get(message.id)
            if previous is None or previous.id != message.id or previous.metadata == message.metadata:
                continue
            stored = self._repository.find(Message, message.id, thread_id=self._id)
            if stored and can_update and stored.metadata == previous.metadata:
                report.add_note("Messages whose metadata has been updated from the service", message.id)
                self._writer.apply_write(self._repository.update, replace(stored, metadata=message.metadata))
            elif stored and stored.metadata != message.metadata:
                report.add_note("Messages with different metadata in the store, which is retained", message.id)

    def _delete_messages(self, snapshot: ThreadSnapshot, thread_retention_reason: str | None) -> None:
        plan = MergePlan(MergeMode.REFRESH)
        for remote_id in self._fetched.unlisted_ids:
            id = snapshot.messages[remote_id].id
            if not self._repository.find(Message, id, thread_id=self._id):
                continue
            is_proven = remote_id in self._fetched.deleted_ids
            reason = thread_retention_reason or (None if is_proven else deletions.UNCONFIRMED)
            item = RescueItem("message", id, self._id)
            if reason is None and not self._history.messages:  # The service may have erased every thread's messages.
                self._context.queue.add_absent_item(item)
                continue
            deletions.report_decision(self._context, item, reason)
            if reason is None:
                plan.deletes.append(id)
        self._writer.apply_write(apply_merge, self._repository, self._id, plan)

    def _list_message_items(
        self, stored: Thread | None, messages: list[Message], matches: dict[str, Match]
    ) -> tuple[list[RescueItem], list[Message]]:
        """Returns an item for each message, and the messages that are not deleted in the store."""
        # The legacy service can retain the copy of a deleted message until the thread's next run there.
        pending_deletions = set(stored.remote.pending_deletions if stored and stored.remote else ())
        items, live_messages = [], []
        for message in messages:
            match = matches.get(message.id)
            is_quotation = match is not None and match.stored.kind != "message"
            if is_quotation or (match is None and message.id in pending_deletions):
                items.append(RescueItem("message", message.id, self._id, outcome="copy"))
                continue
            items.append(RescueItem("message", message.id, self._id, match.stored.id if match else None))
            if match is None or match.stored.doc:
                live_messages.append(message)
        return items, live_messages

    def _list_run_items(self, stored_rows: list[Row], fetched_rows: list[Row]) -> list[RescueItem]:
        """Returns an item for each remote run and its steps. A stored run's steps are counted from the store."""
        stored_runs = (load_document(Run, row.doc) for row in stored_rows if row.kind == "run" and row.doc)
        stored_ids = {run.remote_id or run.id: run.id for run in stored_runs}
        items = []
        for run in self._history.runs:
            item = RescueItem("run", run["id"], self._id, stored_ids.get(run["id"]))
            if run["id"] in self._history.active_run_ids:
                item = item._replace(problem=f"It is not yet complete: its status is {run['status']}.")
            elif item.stored_id is None and (error := self._history.run_errors.get(run["id"])):
                item = item._replace(problem=error.message)
            items.append(item)
        listed_stored_ids = {item.stored_id for item in items if item.stored_id}
        step_rows = [row for row in stored_rows if row.kind in STEP_TYPES and row.run_id in listed_stored_ids]
        step_rows += [row for row in fetched_rows if row.kind in STEP_TYPES and row.run_id not in stored_ids]
        return items + [RescueItem("step", row.id, self._id) for row in step_rows]


def _exclude_steps_of_deleted_messages(rows: list[Row], stored_rows: list[Row]) -> list[Row]:
    """Excludes the tool steps that a deletion in the store would have excluded, had they been stored before it."""
    deleted_ids = {row.id for row in stored_rows if row.doc is None}
    messages = [row for row in rows if row.kind == "message"]
    deleted_run_ids = {row.run_id for row in messages} - {row.run_id for row in messages if row.id not in deleted_ids}
    result, is_input_deleted = [], False
    for row in rows:
        if row.kind == "message" and row.run_id is None:
            is_input_deleted = row.id in deleted_ids
        if row.kind == "tool_calls" and row.doc and (is_input_deleted or row.run_id in deleted_run_ids):
            step = replace(load_document(Step, row.doc), is_excluded_from_history=True)
            result.append(row._replace(doc=dump_document(step)))
        else:
            result.append(row)
    return result


def _is_unmodified(match: Match) -> bool:
    """Returns whether the stored row is live, and has the text and metadata of the incoming one."""
    stored, incoming = match.stored.doc, match.incoming.doc
    if not stored or not incoming or match.stored.kind != "message":
        return bool(stored)
    has_same_metadata = load_document(Message, stored).metadata == load_document(Message, incoming).metadata
    return has_same_metadata and has_same_text(stored, incoming)
