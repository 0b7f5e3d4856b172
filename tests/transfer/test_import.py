"""`shim import`: the formats that it reads, and the input that it rejects or reports."""

import json
import re

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.beta.threads import Message

import shim
from shim.testing import HttpError
from shim.transfer import readers
from tests.support.app import WEATHER_TOOL, Chat
from tests.support.commands import run_shim_command
from tests.transfer.samples import (
    API_MESSAGES,
    CONVERSATION,
    ROWS,
    START_TIME,
    TIMES,
    build_list_page,
    convert_row_times,
    format_csv,
    format_json_lines,
    format_row_times,
    list_messages,
    list_texts,
    omit_key,
    run_import,
)

DOTNET_MESSAGES = [
    {
        "Id": f"msg_{n}",
        "CreatedAt": row["created_at"],
        "ThreadId": "thread_1",
        "Status": {},
        "Role": n % 2,
        "Content": [
            {"ImageUri": None, "ImageFileId": None, "Text": row["content"], "TextAnnotations": [], "Refusal": None}
        ],
    }
    for n, row in enumerate(format_row_times("2025-03-31T14:{minute:02}:00+00:00"))
]
JAVA_MESSAGES = [
    {
        "id": item["id"],
        "threadId": "thread_1",
        "createdAt": item["created_at"],
        "role": {"value": item["role"].upper()},
        "contentItems": [{"text": item["content"][0]["text"]}],
        "object": "thread.message",
    }
    for item in API_MESSAGES
]
FILE_FORMATS = {
    "csv": format_csv(),
    "byte-order mark": "\ufeff" + format_csv(),
    "crlf": format_csv(lineterminator="\r\n"),
    "semicolons": "sep=;\n" + format_csv(delimiter=";"),
    "spaces after commas": re.sub(r",(?! )", ", ", format_csv()),
    "tabs": format_csv(delimiter="\t"),
    "a title, blank lines and padding": "Chat log,,,\n\n"
    + format_csv().replace("Hello.,1743429900\n", "Hello.,1743429900,\n\n,,,\n"),
    "header case": format_csv(header=["Thread ID", " ROLE", "Message", "createdAt"]),
    "role case": format_csv().replace(",user,", ", User ,"),
    "joined files": format_csv(ROWS[:2]) + format_csv(ROWS[2:]),
    "newest first": format_csv(ROWS[::-1]),
    "milliseconds": format_csv(convert_row_times(lambda time: time * 1000)),
    "iso": format_csv(format_row_times("2025-03-31T14:{minute:02}:00Z")),
    "iso with no zone": format_csv(format_row_times("2025-03-31 14:{minute:02}")),
    "postgres": format_csv(format_row_times("2025-03-31 16:{minute:02}:00.000+02")),
    "json lines": "\ufeff" + format_json_lines(ROWS).replace("\n", "\r\n\r\n"),
    "json lines with other key names": format_json_lines(
        dict(zip(("threadId", "Role", "text", "timestamp"), row.values(), strict=True)) for row in ROWS
    ),
    "an array": json.dumps(ROWS, indent=2),
    "objects": format_json_lines(API_MESSAGES),
    "a list page": json.dumps(build_list_page(API_MESSAGES[::-1]), indent=2),
    "overlapping pages": json.dumps([build_list_page(API_MESSAGES[:0:-1]), build_list_page(API_MESSAGES[1::-1])]),
    "a thread with its messages": json.dumps({"messages": omit_key("thread_id", ROWS), "id": "thread_1"}),
    "a thread with a list page": json.dumps(
        {"id": "thread_1", "object": "thread", "messages": build_list_page(API_MESSAGES[::-1])}
    ),
    "a thread with Messages": json.dumps({"id": "thread_1", "Messages": omit_key("thread_id", ROWS)}),
    "dashscope": format_json_lines(
        {**item, "created_at": item["created_at"] * 1000, "file_ids": [], "status": "", "run_id": ""}
        for item in API_MESSAGES
    ),
    "a title in brackets": "[Export] March\n" + format_csv(),
    "other names for roles": format_csv().replace(",user,", ",Human,").replace(",assistant,", ",AI,"),
    "spreadsheet dates": format_csv(format_row_times("3/31/2025 2:{minute:02} PM")),
    "missing ids written as NULL": format_csv([{**row, "id": "NULL", "run_id": "\\N"} for row in ROWS]),
    "other key names beside the usual ones": format_json_lines(
        {**row, "text": text, "message_id": f"msg_{n}"}
        for n, (row, (_, text)) in enumerate(zip(omit_key("content", ROWS), CONVERSATION, strict=True))
    ),
    "an app's own key": json.dumps([{"id": 7, "threadId": "thread_1", "messages": omit_key("thread_id", ROWS)}]),
    "model_dump": format_json_lines(Message.construct(**item).model_dump() for item in API_MESSAGES),
    "a page from Node": json.dumps(
        {
            "options": {"method": "get"},
            "body": build_list_page(API_MESSAGES[::-1]),
            **build_list_page(API_MESSAGES[::-1]),
        }
    ),
    ".NET": json.dumps(DOTNET_MESSAGES),
    "Java": json.dumps(JAVA_MESSAGES),
    "MongoDB": format_json_lines({"_id": {"$oid": f"a{n}"}, **row} for n, row in enumerate(ROWS)),
    "_id beside id": format_json_lines({"_id": f"a{n}", **item} for n, item in enumerate(API_MESSAGES)),
    "the app's thread id beside the service's": format_csv(
        [{**row, "thread_id": 7, "openai_thread_id": "thread_1"} for row in ROWS]
    ),
    "parts in a cell": format_csv(
        [{**row, "content": json.dumps(item["content"])} for row, item in zip(ROWS, API_MESSAGES, strict=True)]
    ),
    "a message's own data, and NaN": format_json_lines({**row, "data": [1, 2], "score": float("nan")} for row in ROWS),
}


@pytest.mark.parametrize("form", FILE_FORMATS)
def test_each_format_yields_the_same_messages_idempotently(sync_client, tmp_path, form):
    status, output = run_import(tmp_path, FILE_FORMATS[form])
    assert status == 0 and "1 threads, 4 messages" in output, output
    assert "0 threads, 0 messages" in run_import(tmp_path, FILE_FORMATS[form])[1]
    assert list_messages(sync_client) == [(*message, time) for message, time in zip(CONVERSATION, TIMES, strict=True)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_csv() + "thread_1,guest,x,1743429999\n", "old, line 7: the role is 'guest'"),
        (format_csv() + "thread_1,user,x,01/02/2025\n", "line 7: the date '01/02/2025' could start with the day or"),
        (format_csv() + "thread_1,user,x,1.74E+09\n", "line 7: the time '1.74E+09'"),
        (format_csv() + "thread_1,user,x,\n", "line 7: this message has no time"),
        (format_csv() + "thread_1,user,Well, no,1743429999\n", "line 7: this row has more cells than the header"),
        (format_csv() + 'thread_1,user,"open\nthread_1,user,x\n', "line 7: this row has a stray or unclosed quote"),
        (format_csv() + ",user,x,1743429999\n", "line 7: 'thread_id' is missing"),
        (format_csv(omit_key("created_at", ROWS[::-1])), "Pass --order newest-first or --order oldest-first"),
        ("a,b\n1,2\n", "line 1: this is neither JSON nor CSV with a header"),
        ("thread_id,role,message,text\n", "line 1: both 'message' and 'text' could be 'content'"),
        (
            format_json_lines([API_MESSAGES[0], {**API_MESSAGES[1], "id": "msg_0"}]),
            "line 2: msg_0 is also the id of a different message",
        ),
        (format_json_lines([{"thread_id": "thread_1", "question": "Q"}]), "line 1: this is not an assistant, a thread"),
        (
            format_json_lines([*ROWS, {"thread_id": "thread_2", "turns": ROWS}]),
            "line 5: this is not an assistant, a thread",
        ),
        (
            format_json_lines([{"id": "thread_1", "history": ROWS}]),
            "line 1: this thread has no 'messages' but a list 'history'",
        ),
        (
            format_json_lines([{"id": 17, "conversations": [{"messages": omit_key("thread_id", ROWS)}]}]),
            "'thread_id' is missing",
        ),
        (" \n", "old is empty"),
        (format_json_lines(ROWS) + '{"role": "user" "x"}\n', "line 5: this is not valid JSON"),
        (
            format_json_lines(ROWS) + '{"object": "assistant", "id": "asst_1"}',
            "line 5: Missing required parameter: 'model'",
        ),
        (
            json.dumps(build_list_page([API_MESSAGES[0], {**API_MESSAGES[1], "content": [7]}]), indent=0),
            "line 22: a content part is not",
        ),
        (format_json_lines([{**API_MESSAGES[0], "run_id": "run_\0"}]), "line 1: 'run_\\x00' is not a valid 'run_id'"),
        (json.dumps(ROWS)[:-1], "so it is truncated"),
        (json.dumps(build_list_page(API_MESSAGES))[:-1], "so it is truncated"),
        (
            format_json_lines(ROWS) + json.dumps(build_list_page([{**ROWS[0], "role": "guest"}]), indent=1),
            "line 8: the role is 'guest'",
        ),
        (
            format_json_lines(ROWS) + '{"a":' * 101 + "1" + "}" * 101,
            "line 5: this value cannot be read: it is nested more than 100",
        ),
        (bytes(range(256)), "old is not text"),
        ("[" * 100_000, "nested more than 10 deep"),
        ('{"a":' * 100_000, "line 1: this value cannot be read"),
        ('{"object": "shim.export", "version": 99}', "upgrade shim"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_invalid_record_is_reported_and_nothing_is_written(tmp_path, text, message):
    (tmp_path / "good.jsonl").write_text(
        format_json_lines([{"id": "asst_1", "model": "m"}, {**ROWS[0], "thread_id": "thread_0"}])
    )
    status, output = run_import(tmp_path, text, "good.jsonl")
    assert status == 1 and message in output, output
    assert run_shim_command("export", "all")[1].startswith("Error: There is no store")


NUMBERED_ROWS = [{**row, "id": number} for number, row in enumerate(ROWS, 1)]


@pytest.mark.parametrize(
    "files",
    [
        (format_csv(ROWS[:2]), format_csv(ROWS)),
        (format_csv(ROWS), format_json_lines(API_MESSAGES[1:])),
        (format_csv(omit_key("created_at", ROWS[:2])), format_csv(omit_key("created_at", ROWS))),
        (format_csv(NUMBERED_ROWS[:3]), format_csv(NUMBERED_ROWS[1:])),
        (json.dumps(build_list_page(API_MESSAGES[:0:-1])), json.dumps(build_list_page(API_MESSAGES[:1]))),
        (json.dumps(build_list_page(API_MESSAGES[:1])), json.dumps(build_list_page(API_MESSAGES[:0:-1]))),
        (json.dumps(build_list_page(API_MESSAGES[3:])), json.dumps(build_list_page(API_MESSAGES[2::-1]))),
    ],
)
def test_thread_split_across_files_is_imported_once_and_in_order(sync_client, tmp_path, files):
    for name, text in zip("ab", files, strict=True):
        (tmp_path / name).write_text(text)
    assert run_shim_command("import", "a", "b")[0] == 0
    assert [message[:2] for message in list_messages(sync_client)] == CONVERSATION


@pytest.mark.parametrize(("rows", "options"), [(ROWS, []), (ROWS[::-1], ["--order", "newest-first"])])
def test_rows_without_timestamps_are_imported_only_into_a_new_thread(sync_client, tmp_path, rows, options):
    text = format_csv([{**row, "mood": "fine"} for row in omit_key("created_at", rows)])
    assert "Would import 0 assistants, 1 threads, 4" in run_import(tmp_path, text, "--dry-run", *options)[1]
    with pytest.raises(openai.NotFoundError):
        list_messages(sync_client)
    assert "Ignored columns: mood (4)." in run_import(tmp_path, text, *options)[1]
    assert [message[:2] for message in list_messages(sync_client)] == CONVERSATION
    assert "no timestamps to order them by" in run_import(tmp_path, "thread_id,role,content\nthread_1,user,More")[1]


def test_import_into_adopted_thread_prepends_messages_and_retains_deletions(backend, tmp_path):
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k", adopt_threads=True))
    chat.id = "thread_1"
    chat.assert_usable(backend)
    run_import(tmp_path, format_json_lines(API_MESSAGES))
    chat.messages.delete("msg_0", thread_id=chat.id)
    run_import(tmp_path, format_json_lines(API_MESSAGES))
    assert chat.get_transcript() == ["Hello.", "Yes", "Yes", "Are you there?", "Still here."]


def test_assistants_and_threads_retain_their_ids_and_fields(sync_client, dashscope, tmp_path):
    original = sync_client.beta.assistants.create(
        model="gpt-4", name="Old", tools=[WEATHER_TOOL], metadata={"a": "b"}, top_p=0.5
    )
    records = [
        {**original.model_dump(), "id": "asst_old"},
        {
            "id": "asst_v1",
            "object": "assistant",
            "model": "m",
            "tools": [{"type": "retrieval"}],
            "file_ids": ["file-1"],
        },
        {"id": "asst_a-b", "object": "assistant", "model": "m", "tools": [{"type": "calculator"}], "status_code": 200},
        {
            "id": "thread_1",
            "object": "thread",
            "created_at": START_TIME,
            "metadata": {"user": "7"},
            "tool_resources": {"file_search": None},
        },
        {"id": "run_1", "object": "thread.run", "thread_id": "thread_1"},
    ]
    assert "Skipped 1 thread.run objects" in run_import(tmp_path, format_json_lines(records))[1]
    assistants = sync_client.with_options(api_key="sk-second-key").beta.assistants
    assert assistants.retrieve("asst_old").to_dict() == {**original.to_dict(), "id": "asst_old"}
    assert (assistants.retrieve("asst_v1").tools[0].type, len(assistants.list().data)) == ("file_search", 3)
    assert dashscope.Assistants.get("asst_a-b").tools == [{"type": "calculator"}]
    thread = sync_client.beta.threads.retrieve("thread_1")
    assert (thread.created_at, thread.metadata) == (START_TIME, {"user": "7"})


def test_objects_are_fetched_by_id_from_a_legacy_service(sync_client, backend, monkeypatch):
    def list_remote_messages(request):
        return (
            build_list_page(API_MESSAGES[2:])
            if "after=msg_1" in request.path
            else {**build_list_page(API_MESSAGES[:2]), "has_more": True}
        )

    backend.on("GET", "/v1/assistants", lambda request: build_list_page([]))
    backend.on("GET", "/v1/assistants/asst_1", lambda request: {"id": "asst_1", "model": "m", "name": "Pulled"})
    backend.on("GET", "/v1/threads/thread_1", lambda request: {"id": "thread_1", "created_at": START_TIME})
    backend.on("GET", "/v1/threads/thread_1/messages", list_remote_messages)
    backend.on("GET", "/v1/threads/thread_1/runs", lambda request: build_list_page([]))
    monkeypatch.setenv("OLD_KEY", "sk-old-key")
    arguments = ["import", "--from", backend.url, "--key-env", "OLD_KEY", "asst_1"]
    status, output = run_shim_command(*arguments, "thread_2", "thread_1")
    assert status == 1 and "Missing: thread thread_2. The backend returned HTTP 404" in output
    assert "Imported 1 assistants, 1 threads, 4 messages" in output
    assert [message[:2] for message in list_messages(sync_client)] == CONVERSATION
    assert {request.headers["authorization"] for request in backend.requests} == {"Bearer sk-old-key"}
    backend.on("GET", ".*", lambda request: HttpError(404))
    assert "has shut down" in run_shim_command(*arguments)[1]


record_lists = st.lists(
    st.dictionaries(st.sampled_from(["a", "é"]), st.text() | st.integers() | st.lists(st.none())), max_size=6
)


@settings(max_examples=60)
@given(record_lists, st.sampled_from([None, 0, 2]))
def test_list_page_yields_its_records_with_any_indentation(records, indent):
    parsed = readers.read_json_text(json.dumps({"data": records}, indent=indent), 1)
    assert [item.fields for item in parsed if item.parent_records] == records


@pytest.mark.parametrize("serialize", [format_csv, format_json_lines])
def test_skipped_records_and_ignored_fields_are_reported(sync_client, tmp_path, serialize):
    rows = [{"id": f"msg_{n}", **row, "mood": "fine", "is_deleted": "false"} for n, row in enumerate(ROWS)]
    rows += [rows[1], {**rows[0], "role": "system"}, {**rows[0], "role": "tool"}]
    rows += [{**rows[0], "id": "msg_9", "is_deleted": "true"}]
    first_line = 7 if serialize is format_csv else 5  # A CSV file has a header, and one of the texts takes two lines.
    output = run_import(tmp_path, serialize(rows))[1]
    assert f"Skipped 1 repeated messages (first: old, line {first_line})." in output
    for kind in ("system messages", "tool messages", "records that are marked as deleted"):
        assert f"Skipped 1 {kind}" in output
    assert f"Ignored {'columns' if serialize is format_csv else 'keys'}: mood (7)." in output
    assert list_texts(sync_client) == [text for _, text in CONVERSATION]


def test_directory_is_read_in_natural_order_and_other_files_are_reported(sync_client, tmp_path):
    (tmp_path / "kept").mkdir()
    for name in ("2.csv", "10.csv", "notes.txt"):
        (tmp_path / "kept" / name).write_text(f"thread_id,role,content\nthread_1,user,{name}\n")
    output = run_shim_command("import", "kept")[1]
    assert "(first: kept/notes.txt)" in output and "no timestamp or overlap confirms: 1" in output
    assert list_texts(sync_client) == ["2.csv", "10.csv"]


@pytest.mark.parametrize(
    ("encoding", "text", "options"),
    [
        ("utf-8", '<meta charset="cp1251"> \x1b$B ~{ab~} +AGE- é', []),
        ("utf-16", "Grüße 你好", []),
        ("utf-16-le", "Grüße 你好", []),
        ("cp1252", "It’s “fine” – €5 for the café", []),
        ("gbk", "你好，请问我的订单什么时候发货？", []),
        ("cp1251", "Привет, когда придёт мой заказ?", []),
        ("cp850", "é", ["--encoding", "cp850"]),
    ],
)
def test_encoding_is_detected_from_text_late_in_the_file(sync_client, tmp_path, encoding, text, options):
    rows = [{**ROWS[0], "content": "plain " * 40_000}, {**ROWS[3], "content": text}]
    output = run_import(tmp_path, format_csv(rows).encode(encoding), *options)[1]
    assert list_texts(sync_client)[1] == text
    assert ("is a guess" in output) == (not options and "utf" not in encoding)


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1252", "café"), ("cp1252", "it’s"), ("gbk", "你好"), ("ascii", "~{ab~}")]
)
def test_ascii_rows_do_not_bias_encoding_detection(sync_client, tmp_path, encoding, text):
    rows = [{**ROWS[0], "content": f"Hello, how can I help you with order {number}?"} for number in range(60)]
    run_import(tmp_path, format_csv([*rows, {**ROWS[3], "content": text}]).encode(encoding))
    assert sync_client.beta.threads.messages.list("thread_1").data[0].content[0].text.value == text


def test_dry_run_shows_words_in_the_guessed_encoding(tmp_path):
    rows = [{**ROWS[0], "content": "Привет, когда придёт мой заказ?"}]
    output = run_import(tmp_path, format_csv(rows).encode("cp1251"), "--dry-run")[1]
    assert "with Привет, когда, придёт, мой, заказ?" in output


def test_byte_order_mark_before_a_quoted_column_name_does_not_shift_columns(sync_client, tmp_path):
    run_import(tmp_path, '\ufeff"last, first",thread_id,role,content\nAda,thread_1,user,Hi\n', "--encoding", "utf-8")
    assert list_texts(sync_client) == ["Hi"]


def test_invalid_bytes_and_unknown_encoding_are_errors(tmp_path):
    text = (format_csv(ROWS[1:]) + "thread_1,user,é,1743429999").encode("cp1252")
    assert "old, line 5: this is not utf-8 text" in run_import(tmp_path, text, "--encoding", "utf-8")[1]
    assert "no text encoding called 'latin-99'" in run_import(tmp_path, text, "--encoding", "latin-99")[1]


def test_decoding_error_names_its_line_in_a_large_file(tmp_path):
    text = (format_json_lines(ROWS) * 500).encode() + b'{"content": "\xe9"}'
    assert "old, line 2001: this is not utf-8 text" in run_import(tmp_path, text, "--encoding", "utf-8")[1]


@pytest.mark.parametrize("serialize", [format_csv, format_json_lines])
def test_byte_order_mark_is_ignored_with_explicit_encoding(sync_client, tmp_path, serialize):
    run_import(tmp_path, "\ufeff" + serialize(ROWS), "--encoding", "utf-8")
    assert list_texts(sync_client) == [text for _, text in CONVERSATION]


def test_unbalanced_quotes_do_not_merge_rows(sync_client, tmp_path):
    text = 'thread_id\trole\tcontent\nthread_1\tuser\t"Hi\nthread_1\tassistant\tIt is 7"\n'
    assert "line 2: unbalanced quote: the field spans later rows" in run_import(tmp_path, text)[1]
    run_import(tmp_path, text, "--no-quoting")
    assert list_texts(sync_client) == ['"Hi', 'It is 7"']


def test_thread_id_after_the_message_list_is_used(sync_client, tmp_path):
    conversations = [
        {"id": 7, "messages": omit_key("thread_id", ROWS), "threadId": "thread_1"},
        {"thread_id": "thread_2"},
    ]
    assert "2 threads, 4 messages" in run_import(tmp_path, json.dumps(conversations))[1]
    assert (list_texts(sync_client), list_texts(sync_client, "thread_2")) == ([text for _, text in CONVERSATION], [])


def test_nested_keys_are_normalized_except_in_metadata_and_schemas(sync_client, tmp_path):
    schema = {"type": "object", "properties": {"cityName": {"type": "string"}}}
    citation = {"InputFileId": "file-2", "OutputFileId": None, "StartIndex": 0, "EndIndex": 3, "TextToReplace": "[1]"}
    records = [
        {
            "Id": "asst_1",
            "Model": "m",
            "TopP": 0.5,
            "Metadata": {"userId": "7"},
            "Tools": [{"Type": "function", "Function": {"Name": "f", "Parameters": schema}}],
            "ToolResources": {"CodeInterpreter": {"FileIds": ["file-1"]}, "FileSearch": None},
        },
        {**DOTNET_MESSAGES[1], "Content": [{"Text": "[1]", "TextAnnotations": [citation]}, {"ImageFileId": "file-3"}]},
    ]
    assert run_import(tmp_path, format_json_lines(records))[0] == 0
    assistant = sync_client.beta.assistants.retrieve("asst_1")
    assert (assistant.top_p, assistant.metadata, assistant.tools[0].function.parameters) == (
        0.5,
        {"userId": "7"},
        schema,
    )
    assert assistant.tool_resources.code_interpreter.file_ids == ["file-1"]
    text, image = sync_client.beta.threads.messages.list("thread_1").data[0].content
    assert (text.text.annotations[0].file_citation.file_id, image.image_file.file_id) == ("file-2", "file-3")


def test_serialized_sdk_list_pages_round_trip(sync_client, dashscope, tmp_path, monkeypatch):
    messages = [{"role": role, "content": text} for role, text in CONVERSATION]
    ids = sync_client.beta.threads.create(messages=messages).id, dashscope.Threads.create(messages=messages).id
    listing = sync_client.beta.threads.messages.list(ids[0])
    dumps = [
        (ids[0], listing.model_dump_json()),
        (ids[0], listing.to_json()),
        (ids[1], json.dumps(dashscope.Messages.list(ids[1]), default=vars)),
    ]
    for number, (id, text) in enumerate(dumps):
        monkeypatch.setenv("SHIM_STORE", f"sqlite:///{number}.db")
        assert run_import(tmp_path, text)[0] == 0
        assert list_texts(shim.OpenAI(api_key="k"), id) == [text for _, text in CONVERSATION]


def test_conversations_of_one_user_become_separate_threads(sync_client, tmp_path):
    conversations = [{"uuid": id, "messages": [{"role": "user", "content": id}]} for id in ("c1", "c2")]
    run_import(tmp_path, format_json_lines([{"id": 17, "conversations": conversations}]))
    assert (list_texts(sync_client, "c1"), list_texts(sync_client, "c2")) == (["c1"], ["c2"])


def test_service_message_id_takes_precedence_over_app_id(sync_client, tmp_path):
    run_import(tmp_path, format_csv([{**ROWS[0], "id": 1, "openai_message_id": "msg_abc"}]))
    assert [message.id for message in sync_client.beta.threads.messages.list("thread_1")] == ["msg_abc"]


def test_cell_is_imported_verbatim_and_possible_escapes_are_reported(sync_client, tmp_path):
    cells = ["a\r\nb\rc", '[{"type": "invoice"}]', r"one\ntwo", r"\N"]
    rows = [{**row, "content": cell} for row, cell in zip(ROWS, cells, strict=True)]
    assert "use COPY with FORMAT csv): 2" in run_import(tmp_path, format_csv(rows, delimiter="\t"))[1]
    assert list_texts(sync_client) == cells


@pytest.mark.sqlite
def test_a_dry_run_fails_where_the_store_cannot_be_created(tmp_path, monkeypatch):
    monkeypatch.setenv("SHIM_STORE", "sqlite:///old/store.db")
    status, output = run_import(tmp_path, format_csv(), "--dry-run")
    assert status == 1 and "old is not a directory" in output


def test_attachments_are_added_to_their_tools(sync_client, backend, hosted_tools, tmp_path):
    def build_message_with_attachments(number, tool, *ids):
        return {**API_MESSAGES[number], "attachments": [{"file_id": id, "tools": [{"type": tool}]} for id in ids]}

    file_ids = [f"file-{number}" for number in range(21)]
    output = run_import(
        tmp_path, format_json_lines([build_message_with_attachments(0, "code_interpreter", *file_ids)])
    )[1]
    assert "over the code interpreter's limit of 20 files: 1 (first: file-0)" in output
    run_import(tmp_path, format_json_lines([build_message_with_attachments(2, "file_search", "file-manual")]))
    chat = Chat(sync_client, tools=[{"type": "code_interpreter"}, {"type": "file_search"}])
    chat.id = "thread_1"
    chat.assert_usable(backend)
    body = backend.requests[-1].body
    assert hosted_tools.list_searchable_files(body) == ["file-manual"]
    assert set(hosted_tools.containers[body["tools"][0]["container"]]) == set(file_ids[1:])


def test_a_message_with_empty_content_takes_its_text_from_its_parts(sync_client, tmp_path):
    rows = [
        {**row, "content": "", "parts": [{"type": "step-start"}, {"type": "text", "text": row["content"]}]}
        for row in ROWS
    ]
    assert "Ignored keys: parts" in run_import(tmp_path, format_json_lines(rows))[1]
    assert list_texts(sync_client) == [row["content"] for row in ROWS]
