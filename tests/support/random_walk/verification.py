"""The assertions of the state machine: what the app, the models and the legacy service must contain."""

from contextlib import suppress

import pytest

from tests.support.random_walk.apps import ApiError
from tests.support.random_walk.expected_state import is_message
from tests.support.random_walk.service import find_markers

_MAX_OUTBOX_CALL_COUNT = 5


class Verifier:
    def __init__(self, deployment):
        self._deployment, self._state, self._service = deployment, deployment.state, deployment.service
        self._send_request = deployment.send_request

    def verify_state(self):
        self._verify_agents()
        for thread in self._deployment.list_available_threads():
            self._verify_thread(thread)
        self._verify_files()
        for kind, ids in self._state.deleted_ids.items():
            for id in ids:
                assert not self.has_object(kind, id), f"The deleted {kind} {id} is served."
        if self._service.is_foundry:
            self._verify_thread_list()
            self._verify_other_project()
        self.verify_deletions_reached_service()

    def has_object(self, kind, id):
        try:
            self._send_request(f"get_{kind}", id)
        except ApiError as error:
            if error.status != 404:
                raise
            return False
        return True

    def verify_model_input(self, thread, turn):
        actual, expected = turn.input_markers, thread.markers
        label = f"The input of the {'legacy' if turn.is_legacy else 'target'} model for {thread.id}"
        if self._deployment.percent in (0, 100, None) and not thread.pending_run and actual[-1].startswith("user"):
            assert turn.is_legacy == (self._deployment.percent == 0), f"{label} is on the wrong backend."
        if turn.is_legacy:
            # The service can only append, so a direct write precedes the copies of older messages.
            direct_markers = self._state.direct_markers
            assert set(expected) & direct_markers - self._state.optional_markers <= set(actual), f"{label}: {actual}"
            self._state.assert_markers(label, actual, expected, direct_markers & set(expected))
        else:
            is_delayed = actual[-1].startswith("output")
            self._state.assert_markers(label, actual, expected, self._list_unpulled_markers(actual, is_delayed))

    def verify_no_duplicates(self, app, thread_ids):
        """The only check that holds while another process is writing. That process may have deleted a thread."""
        for id in thread_ids:
            with suppress(ApiError):
                markers = find_markers(app.send_request("list_messages", id))
                assert len(set(markers)) == len(markers), f"The list of {id} is {markers}."

    def verify_search(self, thread, turn):
        documents, expected = set(turn.searched_documents), self._state.list_documents(thread)
        assert expected <= documents, f"A search of {thread.id} finds {documents}, expected {expected}."
        deleted_documents = documents - set(self._state.file_markers.values())
        assert not deleted_documents, f"A search of {thread.id} finds the deleted {deleted_documents}."

    def verify_deletions_reached_service(self):
        """A deletion that was confirmed during an outage, or with no rollout, is sent with the app's later calls."""
        if not self._deployment.is_service_reachable:
            return
        for _ in range(_MAX_OUTBOX_CALL_COUNT):
            if not self._list_undeleted_objects():
                return
            self._send_request("list_agents")
            for thread in self._state.threads.values():
                self._send_request("list_messages", thread.id)
            self._send_request("list_files")
        assert not self._list_undeleted_objects(), f"The service still has {self._list_undeleted_objects()}."

    def _list_undeleted_objects(self):
        service = self._service
        with service.lock:
            contents = {*service.threads, *service.assistants, *service.files, *service.storage.vector_stores}
        contents.update(service.list_stored_markers())
        return contents & self._state.deleted_markers.union(*self._state.deleted_ids.values())

    def _list_unpulled_markers(self, actual, is_delayed):
        """A direct write may be absent while the service is unreachable or a run is active."""
        is_required = self._deployment.is_service_reachable and not is_delayed
        return set() if is_required else self._state.unrescued_markers - set(actual)

    def _verify_thread(self, thread):
        messages = self._send_request("list_messages", thread.id)
        actual = find_markers(messages)
        expected = list(filter(is_message, thread.markers))
        optional = self._list_unpulled_markers(actual, bool(thread.pending_run))
        self._state.assert_markers(f"The list of {thread.id}", actual, expected, optional)
        for message in messages:
            for marker in find_markers(message):
                assert marker.startswith(message["role"]), f"{marker} is listed in {message}."
                if (file_id := thread.attachments.get(marker)) in self._state.file_markers:
                    assert [item["file_id"] for item in message["attachments"]] == [file_id]
        assert self._send_request("get_thread", thread.id)["metadata"] == thread.metadata

    def _verify_agents(self):
        agents = self._send_request("list_agents")
        self._verify_list("agent", agents, self._state.agent_names)
        names = {agent["id"]: agent.get("name") for agent in agents if agent["id"] in self._state.agent_names}
        assert names == self._state.agent_names

    def _verify_thread_list(self):
        expected_ids = [thread.id for thread in self._deployment.list_available_threads()]
        threads = self._send_request("list_threads")
        self._verify_list("thread", threads, expected_ids)

    def _verify_files(self):
        for id, marker in self._state.file_markers.items():
            assert self._send_request("get_file", id)["filename"] == "notes.txt"
            assert self._send_request("get_file_content", id) == f"report {marker}".encode()
        self._verify_list("file", self._send_request("list_files"), self._state.file_markers)
        for id, file_ids in self._state.file_ids_by_vector_store.items():
            listed_ids = [item["id"] for item in self._send_request("list_vector_store_files", id)]
            assert len(set(listed_ids)) == len(listed_ids), f"Vector store {id} lists {listed_ids}."
            assert set(file_ids) & set(self._state.file_markers) <= set(listed_ids), f"{id} lists {listed_ids}."
            assert not set(listed_ids) & set(self._state.deleted_ids["file"]), f"{id} lists {listed_ids}."

    def _verify_list(self, kind, items, expected_ids):
        """Each kill can leave one object whose creation was not acknowledged."""
        ids = [item["id"] for item in items]
        label = f"The {kind} list is {ids}, expected {list(expected_ids)}."
        assert len(set(ids)) == len(ids) and set(expected_ids) <= set(ids), label
        assert not set(ids) & set(self._state.deleted_ids[kind]), label
        assert len(set(ids) - {*expected_ids, *self._state.optional_ids}) <= self._deployment.kill_count, label

    def _verify_other_project(self):
        for id in self._state.threads:
            with pytest.raises(ApiError):
                self._send_request("get_thread", id, is_other_project=True)
        if self._deployment.is_shut_down:
            for name in ("list_threads", "list_agents"):
                assert self._send_request(name, is_other_project=True) == []
