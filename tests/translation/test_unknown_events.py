"""Unknown events, items, parts and annotations are dropped with one warning per type, and the run continues."""

import json
import logging
import re

import pytest

import shim
from shim.testing import Annotation, Item, Raw, Text
from shim.testing.script import generate_response_events
from shim.translation import items
from tests.support.app import Chat, build_sse_response, get_message_text, get_text_deltas
from tests.support.legacy_service import LegacyService
from tests.support.reference import REFERENCE_DIRECTORY, needs_reference, parse_sse_frames

MESSAGE_TEXT, PRIVATE_TEXT = "The answer.", "Private words."
UNREQUESTED_TOOL_PATTERN = re.compile(r"'(response\.)?(mcp_|apply_patch_|tool_search_|program')")


def build_stream(*parts):
    return list(generate_response_events(parts, {"input": []}))


def build_stream_with_event(type):
    events = build_stream(MESSAGE_TEXT)
    return [*events[:5], *[{"type": type, "delta": PRIVATE_TEXT}] * 2, *events[5:]]


def build_stream_with_item(type):
    item = Item({"type": type, "text": PRIVATE_TEXT})
    return build_stream(item, MESSAGE_TEXT, item)


def build_stream_with_final_item(type):
    events = build_stream(MESSAGE_TEXT)
    events[-1]["response"]["output"] += [{"type": type, "text": PRIVATE_TEXT}] * 2
    return events


def build_stream_with_part(type):
    part = {"type": type, "text": PRIVATE_TEXT}
    return build_stream(
        Item({"type": "message", "content": [part, {"type": "output_text", "text": MESSAGE_TEXT}, part]})
    )


def build_stream_with_annotation(type):
    annotation = Annotation({"type": type, "title": PRIVATE_TEXT})
    return build_stream(Text(MESSAGE_TEXT, annotation, annotation))


KINDS_BY_BUILDER = {
    build_stream_with_event: "event",
    build_stream_with_item: "output item",
    build_stream_with_final_item: "output item",
    build_stream_with_part: "content part",
    build_stream_with_annotation: "annotation",
}


@pytest.fixture(autouse=True)
def empty_warning_cache():
    items._warn_once.cache_clear()


@pytest.fixture(params=["drop-in", "translate"])
def translate_events(request):
    if request.param == "translate":
        return lambda events: list(shim.translate(events))
    backend, client = request.getfixturevalue("backend"), request.getfixturevalue("sync_client")

    def stream_through_backend(events):
        backend.reply(build_sse_response(*events))
        return Chat(client).stream_run()  # A used thread would replay its unknown items.

    return stream_through_backend


def build_warning_record(kind, type):
    return "shim", logging.WARNING, f"The backend sent an unknown {kind}, {type!r}. The app is not shown it"


def assert_run_completed(events, expected_text=MESSAGE_TEXT):
    assert events[-1].event == "thread.run.completed"
    assert "".join(get_text_deltas(events)) == expected_text
    assert [get_message_text(event.data) for event in events if event.event == "thread.message.completed"] == [
        expected_text
    ]
    assert PRIVATE_TEXT not in repr(events)


def test_each_unknown_type_is_dropped_with_one_warning(translate_events, caplog):
    for stream_builder in [*KINDS_BY_BUILDER] * 2:
        assert_run_completed(translate_events(stream_builder(stream_builder.__name__)))
    assert caplog.record_tuples == [
        build_warning_record(kind, stream_builder.__name__) for stream_builder, kind in KINDS_BY_BUILDER.items()
    ]


@pytest.mark.parametrize(
    "type",
    [
        pytest.param("a\nERROR forged\r\u2028\x1b[2J", id="newlines"),
        pytest.param("x" * 100_000, id="huge"),
        7,
        None,
        ["a"],
        {"a": 1},
    ],
)
def test_malformed_type_is_logged_on_one_short_line(translate_events, caplog, type):
    for stream_builder in KINDS_BY_BUILDER:
        items._warn_once.cache_clear()
        caplog.clear()
        assert_run_completed(translate_events(stream_builder(type)))
        (line,) = caplog.messages
        assert line.isprintable() and len(line) < 200


@pytest.mark.parametrize(
    "name",
    [
        "thread.novelty",
        "thread.run.novelty",
        "thread.novelty.delta",
        "thread.message.novelty",
    ],
)
def test_unknown_legacy_service_event_is_dropped_with_one_warning(backend, caplog, name):
    class NewerService(LegacyService):
        def _build_run_response(self, body, run, events):
            first, *rest = super()._build_run_response(body, run, events)
            unknown = Raw(f"event:{name}\ndata:{json.dumps({'id': 'new_1', 'text': PRIVATE_TEXT})}\n\n".encode())
            return [first, unknown, unknown, *rest]

    NewerService(backend)
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k"))  # Only a stored thread's events are translated.
    chat.client = shim.OpenAI(base_url=backend.url, api_key="k", rollout=0)
    assert_run_completed(chat.stream_run(), "old saw 1")
    assert caplog.record_tuples == [build_warning_record("event", name)]


@needs_reference
def test_recordings_contain_no_unknown_types_except_unrequested_tools(caplog):
    for path in (REFERENCE_DIRECTORY / "recordings/responses").glob("*.sse"):
        list(shim.translate(event for _, event in parse_sse_frames(path.read_bytes())))
    assert caplog.messages, "the recordings of such tools were not read"
    assert [line for line in caplog.messages if not UNREQUESTED_TOOL_PATTERN.search(line)] == []
