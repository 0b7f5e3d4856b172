"""What the app has been told: the model against which the state machine checks each list and each model input."""

import itertools
from collections import Counter
from dataclasses import dataclass, field


def is_message(marker):
    return marker.startswith(("user", "assistant"))


@dataclass
class ExpectedThread:
    id: str
    markers: list = field(default_factory=list)
    """The acknowledged messages, function arguments and function outputs, oldest first."""
    metadata: dict = field(default_factory=dict)
    attachments: dict = field(default_factory=dict)
    """The attached file's id, by the marker of its message."""
    vector_store_id: str | None = None
    pending_run: dict | None = None
    """The run that is waiting for a tool output."""
    is_pending_on_service: bool = False
    has_backup: bool = True
    """False for a thread that was created without shim, until it is rescued."""
    may_be_changed_in_store: bool = False
    has_run_on_target: bool = False


class ExpectedState:
    def __init__(self):
        self.threads = {}
        self.agent_names = {}
        self.file_markers = {}
        self.file_ids_by_vector_store = {}
        self.deleted_ids = {"thread": [], "agent": [], "file": [], "vector_store": []}
        self.deleted_markers = set()
        """The messages that the app has deleted, by themselves or with their thread."""
        self.optional_markers = set()
        """Unacknowledged writes, which may be present or absent."""
        self.optional_ids = set()
        """Objects that were created without shim, which a list may contain before they are expected."""
        self.direct_markers = set()
        """Messages that other code has written to the service."""
        self.unrescued_markers = set()
        """The `direct_markers` that no rescue has had the chance to fetch."""
        self.possibly_changed_agent_ids = set()
        self.directly_deleted_ids = []
        self._marker_counter = itertools.count()

    def create_marker(self, kind):
        marker = f"{kind}#{next(self._marker_counter)}"
        self.optional_markers.add(marker)
        return marker

    def acknowledge_markers(self, thread, *markers):
        self.optional_markers -= set(markers)
        thread.markers += markers

    def remove_message(self, thread, marker):
        self.optional_markers |= _list_dependent_calls(thread.markers, marker)
        self.optional_markers.discard(marker)
        self.deleted_markers.add(marker)
        thread.markers = [item for item in thread.markers if item != marker]

    def remove_object(self, kind, id):
        tables = {"thread": self.threads, "agent": self.agent_names, "file": self.file_markers}
        removed = tables.get(kind, self.file_ids_by_vector_store).pop(id)
        self.deleted_ids[kind].append(id)
        if kind == "thread":
            self.deleted_markers |= set(removed.markers)

    def list_documents(self, thread):
        """Returns the markers in the files that a search of `thread` must find."""
        file_ids = [id for marker, id in thread.attachments.items() if marker in thread.markers]
        if thread.vector_store_id in self.deleted_ids["vector_store"]:
            return set()  # It may have contained the attachments.
        file_ids += self.file_ids_by_vector_store.get(thread.vector_store_id, [])
        return {self.file_markers[id] for id in file_ids if id in self.file_markers}

    def assert_markers(self, label, actual, expected, optional=()):
        """Asserts that `actual` has no duplicate, and equals `expected` apart from the optional markers."""
        duplicates = [marker for marker, count in Counter(actual).items() if count > 1]
        assert not duplicates, f"{label} has {duplicates} more than once: {actual}"
        ignored = self.optional_markers | set(optional)
        actual, expected = ([marker for marker in markers if marker not in ignored] for markers in (actual, expected))
        missing, unexpected = sorted(set(expected) - set(actual)), sorted(set(actual) - set(expected))
        assert actual == expected, f"{label} lacks {missing} and should not have {unexpected}: {actual} != {expected}"


def _list_dependent_calls(markers, message_marker):
    """Returns the function calls of a message's turn. They may quote the message, so its deletion may exclude them."""
    if message_marker in markers:
        index = markers.index(message_marker)
        if message_marker.startswith("user"):
            markers = itertools.takewhile(lambda marker: not marker.startswith("user"), markers[index + 1 :])
        else:
            markers = markers[max(index - 2, 0) : index]
    return {marker for marker in markers if marker.startswith(("arguments", "output"))}
