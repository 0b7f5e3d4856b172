"""docs/reference/events.md is checked against the code. llamacpp.sse has the page's two recorded streams."""

import json
import re
from itertools import islice
from pathlib import Path

import pytest

import shim
from shim.sdk.openai_sdk import _handler_supports_incomplete_event
from shim.testing import Annotation, Call, Fail, HttpError, Incomplete, Item, Pause, Text
from shim.testing.script import generate_response_events
from shim.translation import items
from shim.translation.items import DELTA_EVENTS, HIDDEN_ITEM_TYPES, IGNORED_EVENTS, TEXT_DONE_EVENTS
from shim.translation.stream import EVENT_HANDLERS
from shim.translation.tool_calls import HOSTED_CALL_TYPES
from tests.support.app import Chat, build_sse_response, build_tool_outputs
from tests.support.dashscope_app import DashScopeChat, dump_sdk_object
from tests.support.hosted import build_container_file_citation, build_file_citation
from tests.support.reference import ROOT, parse_sse_frames

PAGE = (ROOT / "docs/reference/events.md").read_text(encoding="utf-8")
TABLES = {
    section.partition("\n")[0]: [row.split(" | ") for row in rows[1:]]
    for section in re.split(r"^#+ ", PAGE, flags=re.MULTILINE)
    if (rows := re.findall(r"^\| (.*) \|$", section, flags=re.MULTILINE))
}
OPENINGS, IGNORED = TABLES.pop("Before the backend answers"), TABLES.pop("Ignored on purpose")


def build_events(*parts):
    return list(generate_response_events(parts, {"input": []}))


def build_hosted_call_events(type, **fields):
    return build_events(Item({"type": type, "status": "completed", **fields}), "Next.")


def build_code_call_events():
    events = build_hosted_call_events("code_interpreter_call", code="1", outputs=[{"type": "logs", "logs": "1"}])
    events[2]["item"] = {**events[2]["item"], "code": "", "outputs": None}
    events[3:3] = [
        {"type": "response.code_interpreter_call_code.delta", "output_index": 0, "delta": "1"},
        {"type": "response.code_interpreter_call_code.done", "output_index": 0, "code": "1"},
    ]
    return events


ITEMS = {
    "Message": build_events(
        Text("See ", "a.csv", build_file_citation(), build_container_file_citation("a.csv", 4, 9)), "Next."
    ),
    "Refusal": build_events(Text("No.", refusal=True), "Next."),
    "Function call": build_events(Call("f", "{}"), Call("g")),
    "Code interpreter": build_code_call_events(),
    "File search": build_hosted_call_events("file_search_call", queries=["q"]),
    "Web search": build_hosted_call_events("web_search_call", action={"query": "q"}),
    "Image generation": build_hosted_call_events("image_generation_call", result="AAAA"),
}
TRUNCATED_TEXT_EVENTS = build_events("Hello there.")[:5]
ENDINGS = {
    "`response.completed` after text": build_events("Hi."),
    "`response.completed` after a function call": build_events(Call("f")),
    "`response.completed` with no answer": build_events(),
    "`response.incomplete` at the token limit, in text": build_events("Hi", Incomplete()),
    "`response.incomplete` at the token limit, in a call": build_events(Call("f", '{"a'), Incomplete()),
    "`response.incomplete` for the content filter": build_events("Hi", Incomplete("content_filter")),
    "`response.failed` in text": [*TRUNCATED_TEXT_EVENTS, *build_events(Fail())[-1:]],
    "`error` in text": [*TRUNCATED_TEXT_EVENTS, {"type": "error", "message": "It broke."}],
    "The stream stops in text": TRUNCATED_TEXT_EVENTS,
}
RECORDED_EVENTS = [event for _, event in parse_sse_frames(Path(__file__).with_name("llamacpp.sse").read_bytes())]
RECORDED_STREAMS = {"A text answer": RECORDED_EVENTS[:15], "A call to a function": RECORDED_EVENTS[15:]}


@pytest.fixture(params=["openai", "dashscope"])
def dialect(request):
    return request.param


@pytest.fixture
def create_chat(request, dialect):
    if dialect == "openai":
        client = request.getfixturevalue("sync_client")
        return lambda: Chat(client)
    sdk = request.getfixturevalue("dashscope")
    return lambda: DashScopeChat(sdk)


def find_code_spans(cell):
    return re.findall(r"`(.+?)`", cell)


def get_expected_names(row, dialect):
    names = find_code_spans(row[1] if dialect == "openai" or row[2].startswith("Same") else row[2])
    if not _handler_supports_incomplete_event():
        names = [name.replace("run.incomplete", "run.completed") for name in names]
    return [f"thread.{name}" for name in names]


def get_expected_trace(heading, dialect):
    trace = []
    for row in TABLES[heading]:
        times = re.search(r"(\d+) times", row[0])
        trace += [(find_code_spans(row[0])[0], get_expected_names(row, dialect))] * (int(times[1]) if times else 1)
    return trace


def get_event_name(event):
    return event[0] if isinstance(event, tuple) else event.event


def trace_translation(events, dialect):
    """Returns (Responses event type, Assistants event names) pairs. The last pair has None, for the stream's end."""
    trace = []

    def generate_upstream_events():
        for event in [{"type": "ping"}, *events]:  # The run opens at the first event, whatever that is.
            trace.append((event["type"], []))
            yield event
        trace.append((None, []))

    for event in shim.translate(generate_upstream_events(), dialect=dialect):
        trace[-1][1].append(get_event_name(event))
    assert trace[0][1] == get_expected_names(OPENINGS[0], dialect)
    return trace[1:]


def test_page_names_every_event_and_item_and_has_no_unchecked_row():
    first_cells = [find_code_spans(row[0]) for rows in TABLES.values() for row in rows]
    assert {cell[0] for cell in first_cells if cell} - IGNORED_EVENTS == {
        *DELTA_EVENTS,
        *TEXT_DONE_EVENTS,
        *EVENT_HANDLERS,
    }
    assert set(re.findall(r"`(response\.[\w.]+)`", PAGE)) <= {
        *DELTA_EVENTS,
        *TEXT_DONE_EVENTS,
        *EVENT_HANDLERS,
        *IGNORED_EVENTS,
    }
    assert {name for row in IGNORED if row[0] == "Event" for name in find_code_spans(row[1])} == IGNORED_EVENTS
    assert {name for row in IGNORED if row[0] == "Output item" for name in find_code_spans(row[1])} == HIDDEN_ITEM_TYPES
    assert {name for cell in first_cells for name in cell[1:]} >= set(HOSTED_CALL_TYPES)
    assert list(TABLES) == [*ITEMS, "Endings", *RECORDED_STREAMS]
    assert [row[0] for row in TABLES["Endings"]] == list(ENDINGS)


def test_opening_events_are_sent_before_the_backend_responds(backend, create_chat, dialect):
    chat = create_chat()
    runs = chat.runs if dialect == "openai" else chat.sdk.Runs
    create_and_run = chat.client.beta.threads.create_and_run if dialect == "openai" else runs.create_thread_and_run
    thread = {"messages": [{"role": "user", "content": "Hello?"}]}
    waiting_chat = create_chat()
    backend.reply(Call("f"))
    run = waiting_chat.run_and_wait()
    calls = {
        "Create a run": lambda: chat.start_run(stream=True),
        "Create a thread and a run": lambda: create_and_run(assistant_id=chat.assistant.id, thread=thread, stream=True),
        "Submit tool outputs": lambda: runs.submit_tool_outputs(
            run.id, thread_id=waiting_chat.id, tool_outputs=build_tool_outputs(run), stream=True
        ),
    }
    for row in OPENINGS:
        backend.reply(pause := Pause(10), HttpError(400))
        names, expected = map(get_event_name, calls[row[0]]()), get_expected_names(row, dialect)
        assert list(islice(names, len(expected))) == expected
        pause.release()
        assert list(names) == ["thread.run.failed"]


def test_output_item_tables_match_the_translation(dialect):
    for heading, events in ITEMS.items():
        trace = [
            (type, names) for type, names in trace_translation(events, dialect) if names or type not in IGNORED_EVENTS
        ]
        _, next_item = (index for index, (type, _) in enumerate(trace) if type == "response.output_item.added")
        assert trace[: next_item + 1] == get_expected_trace(heading, dialect), heading


def test_endings_table_matches_the_translation(dialect):
    for row in TABLES["Endings"]:
        type, names = [step for step in trace_translation(ENDINGS[row[0]], dialect) if step[1]][-1]
        assert ([type] if type else [], names) == (find_code_spans(row[0]), get_expected_names(row, dialect)), row[0]


def test_recorded_stream_tables_match_the_translation(dialect):
    for heading, events in RECORDED_STREAMS.items():
        assert trace_translation(events, dialect) == [*get_expected_trace(heading, dialect), (None, [])], heading


def test_stored_run_emits_the_same_events_as_translate(backend, hosted_tools, create_chat, dialect):
    hosted_tools.downloads["a.csv"] = b"1,2"
    for title, events in {**ITEMS, **ENDINGS, **RECORDED_STREAMS}.items():
        backend.reply(build_sse_response(*events))
        expected = list(map(get_event_name, shim.translate(events, dialect=dialect)))
        assert list(map(get_event_name, create_chat().stream_run())) == expected, title


def test_ignored_types_emit_no_event_and_no_log_record(dialect, caplog):
    items._warn_once.cache_clear()
    text_events = build_events("Hi.")
    streams = {
        "Event": lambda type: [*text_events[:5], {"type": type, "delta": "Hidden."}, *text_events[5:]],
        "Output item": lambda type: build_events(Item({"type": type}), "Hi."),
        "Content part": lambda type: build_events(
            Item({"type": "message", "content": [{"type": type, "text": "x"}]}), "Hi."
        ),
        "Annotation": lambda type: build_events(Text("Hi.", Annotation({"type": type}))),
    }
    expected = list(map(get_event_name, shim.translate(text_events, dialect=dialect)))
    for kind, types, _ in IGNORED:
        for type in find_code_spans(types):
            assert list(map(get_event_name, shim.translate(streams[kind](type), dialect=dialect))) == expected, type
    assert caplog.messages == []


def test_unknown_item_logs_the_documented_warning(caplog):
    items._warn_once.cache_clear()
    list(shim.translate(build_events(Item({"type": "mcp_call"}))))
    assert caplog.messages == re.findall(r"```log\n(.*)\n```", PAGE)


def test_documented_delta_payloads_match_both_dialects():
    responses_delta, openai_delta, dashscope_delta = map(
        json.loads, re.findall(r"```json\n(.*?)```", PAGE, flags=re.DOTALL)
    )
    events = RECORDED_STREAMS["A text answer"]
    assert [event for event in events if "delta" in event][5] == responses_delta

    data = [event.data for event in shim.translate(events) if event.event == "thread.message.delta"][5].to_dict()
    assert {**data, "id": re.sub("_.*", "_…", data["id"])} == openai_delta

    pairs = shim.translate(events, dialect="dashscope")
    data = dump_sdk_object([data for name, data in pairs if name == "thread.message.delta"][5])
    assert data.pop("status_code") == 200  # The SDK adds it.
    assert {**data, "id": re.sub("_.*", "_…", data["id"]), "request_id": data["request_id"] and "…"} == dashscope_delta
