"""Threads inside envelopes, and entries that are not messages."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.transfer.samples import (
    API_MESSAGES,
    CONVERSATION,
    ROWS,
    START_TIME,
    build_list_page,
    format_csv,
    format_json_lines,
    list_texts,
    omit_key,
    run_import,
)

TEXTS = [text for _, text in CONVERSATION]
THREAD = {"id": "thread_1", "object": "thread", "created_at": START_TIME - 5, "metadata": {"customer": "17"}}
AMBIGUOUS_FIELDS = {"date": "2025-03-31", "time": "14:05"}
EXPORT_FIELDS = {"created_at": START_TIME + 999, "metadata": {"exporter": "2"}}
MESSAGES_WITHOUT_THREAD_ID = omit_key("thread_id", ROWS)
SKIPPED = "entries that are not a message, a thread or an assistant"
ENVELOPES = {
    "sibling messages": {"thread": THREAD, **EXPORT_FIELDS, "messages": API_MESSAGES},
    "messages first": {"messages": MESSAGES_WITHOUT_THREAD_ID, "Thread": THREAD},
    "list page": {"thread": THREAD, "messages": build_list_page(API_MESSAGES[::-1]), "runs": [{"id": "run_1"}]},
    "thread_id too": {"thread_id": "thread_1", "thread": THREAD, "messages": MESSAGES_WITHOUT_THREAD_ID},
    "nested messages": {"thread": {**THREAD, "messages": MESSAGES_WITHOUT_THREAD_ID}, "runs": [{"id": "run_1"}]},
    "database row": {"thread": {**THREAD, "id": 7, "openai_thread_id": "thread_1"}, "messages": API_MESSAGES},
    "JSON strings": {"thread": json.dumps(THREAD), "messages": list(map(json.dumps, API_MESSAGES))},
    "JSON string of a page": {"thread": THREAD, "messages": json.dumps(build_list_page(API_MESSAGES[::-1]))},
    "unknown wrapper": {"id": 3, "result": {"items": [{"thread": THREAD, "messages": API_MESSAGES}]}},
    "envelope with ambiguous keys": {**AMBIGUOUS_FIELDS, "thread": THREAD, "messages": API_MESSAGES},
    "list with ambiguous keys": {**AMBIGUOUS_FIELDS, "threads": [THREAD], "messages": API_MESSAGES},
    "wrapper with ambiguous keys": {**AMBIGUOUS_FIELDS, "result": [THREAD, *API_MESSAGES]},
    "map by id": {"thread_1": {**THREAD, "messages": MESSAGES_WITHOUT_THREAD_ID}},
    "preview of last message": [{**THREAD, "last_message": ROWS[-1]}, *ROWS],
    "thread in each message": [THREAD, *({**row, "thread": THREAD} for row in MESSAGES_WITHOUT_THREAD_ID)],
}


@pytest.mark.parametrize("name", ENVELOPES)
def test_envelope_yields_its_thread_and_messages(sync_client, tmp_path, name):
    status, output = run_import(tmp_path, json.dumps(ENVELOPES[name], indent=1))
    assert status == 0 and "0 assistants, 1 threads, 4 messages" in output and SKIPPED not in output, output
    thread = sync_client.beta.threads.retrieve("thread_1")
    assert (thread.created_at, thread.metadata, list_texts(sync_client)) == (START_TIME - 5, {"customer": "17"}, TEXTS)


def test_envelope_yields_its_assistant_and_reports_other_keys(sync_client, tmp_path):
    envelopes = [
        {"assistant": {"id": "asst_1", "model": "m", "name": "Billing"}, "thread": THREAD, "fetched_at": START_TIME},
        {"assistant": {"id": "asst_2"}, "thread": {"id": "thread_2"}, "messages": [], "deleted": True},
    ]
    output = run_import(tmp_path, format_json_lines(envelopes))[1]
    assert "1 assistants, 1 threads, 0 messages" in output and "Ignored keys: fetched_at (1), assistant (1)." in output
    assert sync_client.beta.assistants.retrieve("asst_1").name == "Billing"


OTHER_ENTRIES = [
    None,
    7,
    "end of page",
    {},
    {"error": {"message": "Not found"}},
    {"type": "image_file", "file_id": "file-1"},
    {"id": "vs_1", "object": "vector_store"},
    {"id": "msg_0", "object": "thread.message.delta", "delta": {}},
    {"thread_id": "thread_1", "role": None, "content": None},
]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from(OTHER_ENTRIES)), min_size=1, max_size=5), st.booleans())
def test_other_entries_are_counted_at_any_index(tmp_path, insertions, is_in_thread):
    entries = list(API_MESSAGES)
    for index, entry in insertions:
        entries.insert(index, entry)
    document = {"id": "thread_1", "messages": entries} if is_in_thread else [API_MESSAGES[0], *entries]
    status, output = run_import(tmp_path, json.dumps(document), "--dry-run")
    assert status == 0 and "1 threads, 4 messages" in output, output
    assert f"Skipped {len(insertions)} {SKIPPED}" in output


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (format_json_lines([*ROWS, {"level": "info", "message": "Export finished"}]), 5),
        (format_json_lines([*ROWS, {**AMBIGUOUS_FIELDS, "level": "info"}]), 5),
        (format_json_lines([{"name": "Ada", "role": "admin"}, *ROWS]), 1),
        (json.dumps([None, *ROWS]), 1),
        (format_json_lines([{"messages": [*ROWS, {"thread_id": "thread_2", "event": "handoff"}]}]), 1),
        (format_csv() + "thread_2,,,\n", 7),
    ],
)
def test_skipped_entry_is_reported_with_its_line(sync_client, tmp_path, text, line):
    output = run_import(tmp_path, text)[1]
    assert "1 threads, 4 messages" in output and f"Skipped 1 {SKIPPED} (first: old, line {line})." in output
    assert list_texts(sync_client) == TEXTS


@pytest.mark.parametrize(
    ("entry", "expected_error"),
    [
        ({"messages": [{"text": "Hi"}], "id": "thread_1"}, "the role is None"),
        ({"messages": [{"role": "user"}], "id": "thread_1"}, "the content must be text"),
        ({"thread_id": "thread_1", "content": "Hi"}, "the role is None"),
        ({"thread_id": "thread_1", "role": None, "content": None, "sender": "user", "text": "Hi"}, "the role is None"),
        ({"id": "msg_9", "content": "Hi"}, "'thread_id' is missing"),
        ({"id": 3, "payload": {"role": "user", "content": "Hi"}}, "'thread_id' is missing"),
        (
            {"thread": THREAD, "history": build_list_page(API_MESSAGES)},
            "this thread has no 'messages', but 'history' contains",
        ),
        ({**THREAD, "history": build_list_page(API_MESSAGES)}, "this thread has no 'messages', but 'history' contains"),
        ({"thread_id": "thread_1", "role": "user", "content": "Hi", **AMBIGUOUS_FIELDS}, "both 'date' and 'time'"),
        ({"id": "thread_2", **AMBIGUOUS_FIELDS}, "both 'date' and 'time'"),
        ({"thread": {"id": "thread_2", **AMBIGUOUS_FIELDS}}, "both 'date' and 'time'"),
        ({"id": 1, "ID": 2, "messages": MESSAGES_WITHOUT_THREAD_ID}, "both 'ID' and 'id'"),
        (json.dumps(API_MESSAGES[0])[:-1], "in embedded JSON text, the file ends"),
    ],
)
def test_malformed_message_is_an_error(tmp_path, entry, expected_error):
    status, output = run_import(tmp_path, format_json_lines([*ROWS, entry]))
    assert status == 1 and f"old, line 5: {expected_error}" in output, output


def test_input_with_only_unrecognized_entries_is_an_error(tmp_path):
    status, output = run_import(tmp_path, format_json_lines([{"id": "thread_1", "messages": [["user", "Hi"]]}]))
    assert status == 1 and "line 1: this is not an assistant" in output and "has no message or assistant" in output
