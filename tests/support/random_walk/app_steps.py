"""The steps in which the app writes through shim. Each records what was acknowledged, as soon as it is."""

from tests.support.app import PENDING_STATUSES, wait_until
from tests.support.random_walk.apps import ApiError
from tests.support.random_walk.expected_state import ExpectedThread
from tests.support.random_walk.processes import ProcessKilledError
from tests.support.random_walk.service import find_markers
from tests.support.random_walk.verification import Verifier


class AppSteps:
    def __init__(self, deployment):
        self.deployment, self.verifier = deployment, Verifier(deployment)
        self.random, self.service, self.state = deployment.random, deployment.service, deployment.state

    def _send_write(self, name, *arguments, markers=()):
        print(f"  {name}{arguments}")
        try:
            return self.deployment.send_request(name, *arguments)
        except ApiError:
            self.state.optional_markers -= set(markers)
            raise

    def _send_idempotent_write(self, name, *arguments):
        """Repeats the request if the process is killed. A 404 then confirms a deletion."""
        try:
            self._send_write(name, *arguments)
        except ProcessKilledError:
            self.recover_from_kill()
            try:
                self._send_write(name, *arguments)
            except ApiError as error:
                if error.status != 404 or not name.startswith("delete_"):
                    raise

    def choose_thread(self, *, allow_pending=False):
        """Returns a thread that is about to be written. If it has a tool round, that may be finished first."""
        if not self.deployment.list_available_threads():
            self.create_thread()
        threads = self.deployment.list_available_threads()
        thread = self.random.choice([item for item in threads if allow_pending or not item.pending_run] or threads)
        self._mark_write(thread)
        if thread.pending_run and not allow_pending:
            self.finish_run(thread)
        return thread

    def _mark_write(self, thread):
        thread.may_be_changed_in_store |= self.deployment.percent != 0 or not self.deployment.is_service_reachable

    # Threads, messages, files and agents

    def create_thread(self, *, with_run=False):
        marker = self.state.create_marker("user")
        body, vector_store_id = {"messages": [{"role": "user", "content": marker}]}, None
        if self.random.random() < 0.3:
            vector_store_id = self._create_vector_store()
            body["tool_resources"] = {"file_search": {"vector_store_ids": [vector_store_id]}}
        self.service.turns.clear()
        request = ("create_thread_and_run", self.deployment.agent_id, body) if with_run else ("create_thread", body)
        result = self._send_write(*request, markers=[marker])
        thread = ExpectedThread(result["thread_id" if with_run else "id"], vector_store_id=vector_store_id)
        print(f"  created {thread.id}")
        self.state.threads[thread.id] = thread
        self.state.acknowledge_markers(thread, marker)
        self._mark_write(thread)
        if with_run:
            self._follow_run(thread, [result])

    def create_thread_and_run(self):
        self.create_thread(with_run=True)

    def update_thread(self):
        thread, metadata = self.choose_thread(), {"note": str(self.random.random())}
        self._send_idempotent_write("update_thread", thread.id, metadata)
        thread.metadata = metadata

    def delete_thread(self):
        if len(self.deployment.list_available_threads()) > 1:
            self._delete_object("thread", self.choose_thread(allow_pending=True).id)

    def create_message(self):
        self._create_message(self.choose_thread())

    def attach_file(self):
        thread = self.choose_thread()
        reuses_file = self.state.file_markers and self.random.random() < 0.3
        file_id = self.random.choice(list(self.state.file_markers)) if reuses_file else self._upload_file()
        self._create_message(thread, file_id=file_id)

    def _create_message(self, thread, prefix="", file_id=None):
        marker = self.state.create_marker("user")
        body = {"role": "user", "content": prefix + marker}
        if file_id:
            body["attachments"] = [{"file_id": file_id, "tools": [{"type": "file_search"}]}]
            thread.attachments[marker] = file_id
        self._send_write("create_message", thread.id, body, markers=[marker])
        self.state.acknowledge_markers(thread, marker)

    def delete_message(self):
        thread = self.choose_thread()
        if messages := [
            item for item in self.deployment.send_request("list_messages", thread.id) if find_markers(item)
        ]:
            message = self.random.choice(messages)
            (marker,) = find_markers(message)
            print(f"  deleting {marker}")
            self._send_idempotent_write("delete_message", thread.id, message["id"])
            self.state.remove_message(thread, marker)
            self.verifier.verify_deletions_reached_service()

    def _upload_file(self):
        marker = self.state.create_marker("document")
        file_id = self._send_write("upload_file", f"report {marker}".encode())["id"]
        print(f"  created {file_id}")
        self.state.file_markers[file_id] = marker
        return file_id

    def _create_vector_store(self):
        file_ids = [self._upload_file()]
        vector_store_id = self._send_write("create_vector_store", file_ids)["id"]
        self.state.file_ids_by_vector_store[vector_store_id] = file_ids
        return vector_store_id

    def delete_file(self):
        """Deletes a file or a vector store."""
        objects = [("file", id) for id in self.state.file_markers]
        objects += [("vector_store", id) for id in self.state.file_ids_by_vector_store]
        if objects:
            self._delete_object(*self.random.choice(objects))

    def change_agent(self):
        id, name = self.random.choice(list(self.state.agent_names)), f"agent {self.random.random()}"
        match self.random.choice(["create", "update", "delete"]):
            case "create":
                self.state.agent_names[self._send_write("create_agent", name)["id"]] = name
            case "delete" if id != self.deployment.agent_id:
                self._delete_object("agent", id)
            case _:
                self._send_idempotent_write("update_agent", id, name)
                self.state.agent_names[id] = name
                if self.deployment.percent != 0 or not self.deployment.is_service_reachable:
                    self.state.possibly_changed_agent_ids.add(id)

    def _delete_object(self, kind, id):
        self._send_idempotent_write(f"delete_{kind}", id)
        self.state.remove_object(kind, id)
        self.verifier.verify_deletions_reached_service()

    # Runs

    def run_turn(self):
        self.run_thread(self.choose_thread())

    def start_tool_round(self):
        thread = self.choose_thread()
        self.run_thread(thread, "call ")
        if thread.pending_run and self.random.random() < 0.5:
            self.finish_run(thread)

    def finish_tool_round(self):
        if threads := [thread for thread in self.deployment.list_available_threads() if thread.pending_run]:
            self.finish_run(self.random.choice(threads))

    def run_thread(self, thread, prefix=""):
        self._create_message(thread, prefix)
        self.service.turns.clear()
        if self.random.random() < 0.5:
            self._follow_run(thread, self._send_write("stream_run", thread.id, self.deployment.agent_id))
        else:
            self._follow_run(thread, [self._send_write("create_run", thread.id, self.deployment.agent_id)])

    def finish_run(self, thread):
        self._mark_write(thread)
        run, self.deployment.is_finishing_legacy_run = thread.pending_run, thread.is_pending_on_service
        if self.random.random() < 0.2:
            self._cancel_run(run)
            thread.pending_run = None
            return
        (call,) = run["required_action"]["submit_tool_outputs"]["tool_calls"]
        markers = [*find_markers(call), self.state.create_marker("output")]
        arguments = thread.id, run["id"], [{"tool_call_id": call["id"], "output": markers[1]}]
        self.service.turns.clear()
        if self.random.random() < 0.5:
            runs = self._send_write("stream_tool_outputs", *arguments, markers=markers[1:])
        else:
            runs = [self._send_write("submit_tool_outputs", *arguments, markers=markers[1:])]
        self._follow_run(thread, runs, markers)

    def _cancel_run(self, run):
        self._send_write("cancel_run", run["thread_id"], run["id"])
        assert self._wait_for_run(run)["status"] == "cancelled"

    def _follow_run(self, thread, runs, submitted_markers=()):
        """Records each acknowledgement in `runs`, a stream or one response, when it arrives. Then polls if necessary."""
        run = None
        for run in runs:
            self.state.acknowledge_markers(thread, *submitted_markers)
            submitted_markers, thread.pending_run = (), None
            if run["status"] not in PENDING_STATUSES:
                self._record_run_result(thread, run)
        assert run, "The stream has no run event."
        if run["status"] in PENDING_STATUSES:
            assert isinstance(runs, list), f"The stream ended with the status {run['status']}."
            self._record_run_result(thread, self._wait_for_run(run))

    def _wait_for_run(self, run):
        def get_settled_run():
            current = self.deployment.send_request("get_run", run["thread_id"], run["id"])
            return current["status"] not in PENDING_STATUSES and current

        return wait_until(get_settled_run)

    def _record_run_result(self, thread, run):
        turns = self.service.turns
        print(f"  {run['id']} is {run['status']} after {[(turn.is_legacy, turn.output_marker) for turn in turns]}")
        if run["status"] not in ("completed", "requires_action"):
            assert self.deployment.may_fail, f"Run {run['id']} is {run['status']}: {run.get('last_error')}"
            return
        self.verifier.verify_model_input(thread, turns[-1])
        thread.has_run_on_target |= not turns[-1].is_legacy
        if run["status"] == "completed":
            self.state.acknowledge_markers(thread, turns[-1].output_marker)
        else:
            thread.pending_run, thread.is_pending_on_service = run, turns[-1].is_legacy

    # Kills

    def recover_from_kill(self):
        """Replaces the app's process if it was killed. The app then ends each run whose state it does not know."""
        if self.deployment.replace_killed_app():
            for thread in self.deployment.list_available_threads():
                self._end_unknown_run(thread)

    def _end_unknown_run(self, thread):
        run_id = thread.pending_run and thread.pending_run["id"]
        runs = [thread.pending_run] if run_id else self.deployment.send_request("list_runs", thread.id)[:1]
        for run in map(self._wait_for_run, runs):
            if run["status"] != "requires_action":
                thread.pending_run = None
            elif not run_id:
                self._cancel_run(run)
