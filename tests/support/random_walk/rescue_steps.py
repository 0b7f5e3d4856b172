"""The steps that run a rescue, and those in which other code changes the legacy service."""

import re
from contextlib import closing, suppress
from functools import partial
from itertools import takewhile

from tests.support.random_walk.apps import CommandLine
from tests.support.random_walk.deployment import RECOVERY_SECONDS
from tests.support.random_walk.expected_state import ExpectedThread, is_message
from tests.support.random_walk.processes import ForkedProcess, ProcessKilledError
from tests.support.random_walk.service import find_markers
from tests.support.random_walk.verification import Verifier

_REQUESTS_PER_THREAD = 6


class RescueSteps:
    """The service must not have an outage."""

    def __init__(self, deployment):
        self.deployment, self.verifier = deployment, Verifier(deployment)
        self.random, self.service, self.state = deployment.random, deployment.service, deployment.state

    def create_project_history(self):
        """Creates what the service had before shim. An empty list proves no deletion, so some of it is permanent."""
        storage = self.service.storage
        file_id = storage.add_file(b"permanent")
        self.state.optional_ids |= {file_id, storage.add_vector_store(file_id), self.service.add_thread("permanent")}
        self.create_thread_with_file()

    # Rescues

    def run_rescue(self):
        had_active_run = bool(self.service.list_active_runs())
        status, output = self.run_import_command()
        has_missing_id = not self.service.is_foundry and self.state.directly_deleted_ids
        assert status == 0 or (status == 1 and (had_active_run or has_missing_id)), output
        for thread in self.state.threads.values():
            thread.has_backup = True
            if not thread.pending_run:
                self.state.unrescued_markers -= set(thread.markers)

    def kill_rescue(self):
        with suppress(ProcessKilledError):
            self.run_import_command(ForkedProcess.kill)
        self.deployment.advance_clock(RECOVERY_SECONDS)

    def run_import_command(self, action=None):
        """Returns the exit status and the output. Calls `action(process)` at a random request, if it is reached."""
        arguments = "import", "--from", self.service.url, *self._build_source_arguments()
        with closing(self.deployment.start_process(CommandLine)) as process:
            if action:
                request_count = _REQUESTS_PER_THREAD * len(self.service.threads)
                self.deployment.set_breakpoint(
                    request_count, partial(action, process), is_kill=action is ForkedProcess.kill
                )
            try:
                status, output = process.call("run_command", *arguments)
            finally:
                if action:
                    self.service.clear_breakpoint()
        print(f"  the rescue exits with {status}", *re.findall(r"^[A-Z][\w ]+: .*", output, re.MULTILINE), sep="\n    ")
        assert status in (0, 1), output
        return status, output

    def _build_source_arguments(self):
        if self.service.is_foundry:
            return "--key-env", "PROJECT_TOKEN", "--all"
        remote_ids = {*self.service.threads, *self.service.assistants}
        ids = [id for id in (*self.state.agent_names, *self.state.threads) if id in remote_ids]
        return "--key-env", "OPENAI_API_KEY", *ids, *self.state.directly_deleted_ids

    # Direct writes

    def create_thread_directly(self):
        markers = [self.state.create_marker(role) for role in ("user", "assistant")]
        thread = ExpectedThread(self.service.add_thread(*markers), has_backup=False)
        print(f"  created {thread.id}")
        self.state.threads[thread.id] = thread
        self.state.optional_ids.add(thread.id)
        self.state.acknowledge_markers(thread, *markers)
        return thread

    def create_thread_with_file(self):
        """Creates a thread with an attachment and a finished tool round, and rescues it."""
        thread = self.create_thread_directly()
        document, question, output = map(self.state.create_marker, ("document", "user", "output"))
        file_id = self.service.storage.add_file(f"report {document}".encode())
        self.state.file_markers[file_id], thread.attachments[question] = document, file_id
        arguments, answer = self.service.add_tool_round(thread.id, self.deployment.agent_id, question, file_id, output)
        self.state.acknowledge_markers(thread, question, arguments, output, answer)
        self.run_rescue()

    def create_message_directly(self):
        if not (thread := self._choose_idle_thread()):
            return
        marker = self.state.create_marker("user")
        print(f"  {marker} in {thread.id}")
        self.deployment.advance_clock(2)  # The service's timestamps have a resolution of one second.
        self.service.append_message(thread.id, "user", marker)
        self.deployment.advance_clock(2)
        self.state.acknowledge_markers(thread, marker)
        self.state.direct_markers.add(marker)
        self.state.unrescued_markers.add(marker)

    def _choose_idle_thread(self):
        active_thread_ids = {run["thread_id"] for run in self.service.list_active_runs()}
        idle_ids = self.service.threads.keys() - active_thread_ids
        threads = [thread for id, thread in self.state.threads.items() if id in idle_ids and not thread.pending_run]
        return self.random.choice(threads) if threads else None

    # Direct deletions. Each is followed by a rescue, which must not delete what the store has changed.

    def delete_thread_directly(self):
        if not (thread := self._choose_idle_thread()):
            return
        self.state.optional_markers |= self.state.unrescued_markers & set(thread.markers)
        self._delete_and_rescue(self.service.threads, thread.id)
        is_retained = thread.may_be_changed_in_store and self.verifier.has_object("thread", thread.id)
        if not is_retained and not thread.has_run_on_target:
            self.state.remove_object("thread", thread.id)

    def delete_agent_directly(self):
        if ids := [id for id in list(self.state.agent_names)[1:] if id in self.service.assistants]:
            id = self.random.choice(ids)
            self._delete_and_rescue(self.service.assistants, id)
            if id not in self.state.possibly_changed_agent_ids or not self.verifier.has_object("agent", id):
                self.state.remove_object("agent", id)

    def delete_file_directly(self):
        # A run fails, naming the file, if a message that it responds to attaches one that shim has never had.
        unanswered_ids = {
            thread.attachments.get(marker)
            for thread in self.state.threads.values()
            for marker in takewhile(lambda marker: marker.startswith("user"), reversed(thread.markers))
        }
        if ids := [
            id for id in self.state.file_markers if self.service.is_legacy_file(id) and id not in unanswered_ids
        ]:
            id = self.random.choice(ids)
            self._delete_and_rescue(self.service.files, id)
            self.state.remove_object("file", id)

    def delete_message_directly(self):
        thread = self._choose_idle_thread()
        messages = self.service.messages[thread.id] if thread else []
        candidates = [(item, marker) for item in messages for marker in find_markers(item) if is_message(marker)]
        if len(candidates) < 2:
            return
        message, marker = self.random.choice(candidates)
        print(f"  {marker} in {thread.id}")
        messages.remove(message)
        self.state.remove_message(thread, marker)
        if thread.may_be_changed_in_store:
            self.state.deleted_markers.remove(marker)
            self.state.optional_markers.add(marker)
        self.run_rescue()

    def _delete_and_rescue(self, table, id):
        print(f"  {id}")
        del table[id]
        self.state.directly_deleted_ids.append(id)
        self.run_rescue()
