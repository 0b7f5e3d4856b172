"""Deletion flags, names that collide after normalization, and unpaired surrogates."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shim.transfer.fields import normalize_field_names
from tests.transfer.samples import API_MESSAGES, ROWS, START_TIME, format_csv, format_json_lines, list_texts, run_import

ROW = {**ROWS[0], "content": "Hi"}
SAME_ID_ROWS = [{**ROW, "id": "msg_1", "thread_id": thread_id} for thread_id in ("thread_1", "thread_2")]


@pytest.mark.parametrize(
    "deletion",
    [
        {**SAME_ID_ROWS[0], "deleted": True},
        {"thread_id": "thread_1", "id": "msg_1", "deleted": True},
        {"id": "thread_1", "messages": [{"id": "msg_1", "object": "thread.message.deleted"}]},
    ],
)
def test_deletion_applies_only_to_the_specified_thread(sync_client, tmp_path, deletion):
    run_import(tmp_path, format_json_lines([*SAME_ID_ROWS, {**ROW, "content": "Kept"}, deletion]))
    assert (list_texts(sync_client), list_texts(sync_client, "thread_2")) == (["Kept"], ["Hi"])


def test_deletion_without_thread_id_must_match_one_thread(tmp_path):
    status, output = run_import(
        tmp_path, format_json_lines([*SAME_ID_ROWS, {"id": "msg_1", "object": "thread.message.deleted"}])
    )
    assert status == 1 and "several threads have a message msg_1" in output


def test_deleted_assistant_does_not_delete_thread_with_same_id(sync_client, tmp_path):
    run_import(tmp_path, format_json_lines([{**ROW, "thread_id": "7"}, {"id": "7", "object": "assistant.deleted"}]))
    assert list_texts(sync_client, "7") == ["Hi"]


@pytest.mark.parametrize(
    ("value", "is_deleted"),
    [
        *(
            (value, True)
            for value in (
                True,
                1,
                -1,
                "TRUE",
                "y",
                START_TIME,
                "2025-03-31",
                "01/02/2025",
                {"$date": START_TIME * 1000},
            )
        ),
        *((value, False) for value in (False, 0, None, "No", "off", "\0", "1970-01-01 00:00:00", "9999-12-31")),
    ],
)
def test_deleted_accepts_booleans_and_dates(tmp_path, value, is_deleted):
    status, output = run_import(tmp_path, format_json_lines([{**ROW, "deleted": value}]), "--dry-run")
    assert status == 0 and f"{int(not is_deleted)} messages" in output


@pytest.mark.parametrize(
    "date",
    ["1/1/0001 12:00:00 AM", "0001-01-01T00:00:00Z", "0000-00-00 00:00:00", "1900-01-01", "01/01/1970", "31.12.9999"],
)
def test_placeholder_date_does_not_change_the_deleted_flag(sync_client, tmp_path, date):
    rows = [{**ROW, "content": flag, "deleted": flag, "deleted_at": date} for flag in ("false", "true")]
    run_import(tmp_path, format_csv(rows))
    assert list_texts(sync_client) == ["false"]


@pytest.mark.parametrize(
    "text",
    [
        format_csv([{**ROW, "deleted": "FALSCH"}]),
        format_csv([{**ROW, "deleted": "0", "deleted_at": "never"}]),
        format_json_lines([{**ROW, "is_deleted": 2}]),
        format_json_lines([{"id": "thread_1", "deleted": "active", "messages": [ROW]}]),
    ],
)
def test_unknown_deleted_value_is_an_error(tmp_path, text):
    status, output = run_import(tmp_path, text)
    assert status == 1 and "is neither a boolean nor a date" in output


@pytest.mark.parametrize("serialize", [format_csv, format_json_lines])
def test_colliding_names_are_reported_and_snake_case_is_used(sync_client, tmp_path, serialize):
    row = {**ROW, "userName": "a", "user_name": "b", "metadata": '{"a": "1"}', "Metadata": '{"a": "2"}'}
    assert "userName (1), user_name (1), Metadata (1)." in run_import(tmp_path, serialize([row]))[1]
    assert sync_client.beta.threads.messages.list("thread_1").data[0].metadata == {"a": "1"}


@given(st.dictionaries(st.text("aAbB_ ", max_size=4), st.integers()))
def test_name_normalization_retains_every_value(record):
    assert list(normalize_field_names(record).values()) == list(record.values())


TRUNCATED_TEXT = "😀 \ud83d"


@pytest.mark.parametrize(
    "text",
    [
        format_json_lines([{**ROW, "content": TRUNCATED_TEXT}]),
        format_json_lines([{**API_MESSAGES[0], "content": [{"type": "text", "text": {"value": TRUNCATED_TEXT}}]}]),
        format_csv([{**ROW, "content": json.dumps([{"type": "text", "text": TRUNCATED_TEXT}])}]),
    ],
)
def test_unpaired_surrogate_in_content_is_replaced_and_reported(sync_client, tmp_path, text):
    assert "an unpaired surrogate was replaced by U+FFFD: 1" in run_import(tmp_path, text)[1]
    assert list_texts(sync_client) == ["😀 \ufffd"]


def test_unpaired_surrogate_in_other_fields_is_replaced(sync_client, tmp_path):
    records = [{"id": "asst_1", "model": "m", "name": "\udc00"}, {"id": "thread_1", "metadata": {"\ud83d": "a"}}]
    run_import(tmp_path, format_json_lines(records))
    assert sync_client.beta.assistants.retrieve("asst_1").name == "\ufffd"
    assert sync_client.beta.threads.retrieve("thread_1").metadata == {"\ufffd": "a"}
