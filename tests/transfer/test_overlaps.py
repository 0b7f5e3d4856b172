"""A message that occurs in several sources is imported once, and never if it has been deleted."""

import pytest

import shim
from tests.support.commands import run_shim_command
from tests.transfer.samples import (
    API_MESSAGES,
    CONVERSATION,
    ROWS,
    START_TIME,
    format_csv,
    format_json_lines,
    list_texts,
    omit_key,
    run_import,
)

NUMBERED_ROWS = [{**row, "id": number} for number, row in enumerate(ROWS, 1)]
EDITED_ROWS = [NUMBERED_ROWS[0], {**NUMBERED_ROWS[1], "content": "Edited."}, *NUMBERED_ROWS[2:]]
TEXTS = [text for _, text in CONVERSATION]
TEXTS_WITHOUT_SECOND = [TEXTS[0], *TEXTS[2:]]
COPIES = {
    "ids": format_csv(NUMBERED_ROWS),
    "runs": format_csv([{**row, "run_id": "run_1"} for row in ROWS]),
    "objects": format_json_lines(API_MESSAGES),
}


def import_files(tmp_path, *files):
    for number, text in enumerate(files):
        (tmp_path / str(number)).write_text(text)
    return run_shim_command("import", *map(str, range(len(files))))[1]


def delete_second_message(client):
    messages = client.beta.threads.messages
    messages.delete(messages.list("thread_1", order="asc").data[1].id, thread_id="thread_1")


def test_copies_with_different_columns_are_imported_once_with_service_ids(sync_client, tmp_path):
    assert "Skipped 12 repeated messages" in import_files(tmp_path, format_csv(), *COPIES.values())
    stored = sync_client.beta.threads.messages.list("thread_1", order="asc")
    assert [message.id for message in stored] == [item["id"] for item in API_MESSAGES]


def test_copies_without_timestamps_are_imported_once(sync_client, tmp_path):
    import_files(tmp_path, format_csv(omit_key("created_at", ROWS)), format_csv(omit_key("created_at", NUMBERED_ROWS)))
    assert list_texts(sync_client) == TEXTS


def test_later_file_overrides_earlier_text_but_not_stored_text(sync_client, tmp_path):
    assert "Skipped 1 versions of messages" in import_files(
        tmp_path, format_csv(NUMBERED_ROWS), format_csv(EDITED_ROWS)
    )
    assert "different text in the store, which is retained: 1" in run_import(tmp_path, format_csv(NUMBERED_ROWS))[1]
    assert list_texts(sync_client) == [row["content"] for row in EDITED_ROWS]


def test_reused_row_numbers_are_not_duplicates(sync_client, tmp_path):
    import_files(
        tmp_path, format_csv(NUMBERED_ROWS[:2]), format_csv([{**row, "id": row["id"] - 2} for row in NUMBERED_ROWS[2:]])
    )
    assert list_texts(sync_client) == TEXTS


def test_deleted_message_is_not_reimported_in_any_format_or_after_a_restore(
    sync_client, backend, tmp_path, monkeypatch
):
    run_import(tmp_path, format_csv(NUMBERED_ROWS))
    delete_second_message(sync_client)
    run_shim_command("export", "backup")
    assert "Hello." not in (tmp_path / "backup").read_text()
    for copy in (format_csv(), COPIES["objects"], format_csv(EDITED_ROWS)):
        assert "Skipped 1 messages that have been deleted" in run_import(tmp_path, copy)[1]
    assert list_texts(sync_client) == TEXTS_WITHOUT_SECOND

    monkeypatch.setenv("SHIM_STORE", "sqlite:///second.db")
    run_shim_command("import", "backup", "old")
    run_import(tmp_path, format_csv())
    assert list_texts(shim.OpenAI(base_url=backend.url, api_key="k")) == TEXTS_WITHOUT_SECOND


def test_api_deletion_excludes_only_the_matching_log_row(sync_client, tmp_path):
    threads = sync_client.beta.threads
    id = threads.create(messages=[{"role": "user", "content": "yes"}]).id
    (deleted_message,) = threads.messages.list(id)
    threads.messages.delete(deleted_message.id, thread_id=id)
    texts_and_offsets = [("yes", -60), ("no", 0), ("yes", 0), ("yes", 0)]
    log = [
        {"thread_id": id, "role": "user", "content": text, "time": deleted_message.created_at + offset}
        for text, offset in texts_and_offsets
    ]
    assert "Skipped 1 messages that have been deleted" in run_import(tmp_path, format_csv(log))[1]
    assert list_texts(sync_client, id) == ["yes", "no", "yes"]


@pytest.mark.parametrize(
    ("unmarked", "marked"),
    [
        (NUMBERED_ROWS, {**NUMBERED_ROWS[1], "content": "", "is_deleted": 1}),
        (API_MESSAGES, {**ROWS[1], "deleted": "", "deleted_at": START_TIME}),
        (API_MESSAGES, {"id": "msg_1", "object": "thread.message.deleted", "deleted": True}),
    ],
)
def test_message_deletion_marker_applies_to_other_files(sync_client, tmp_path, unmarked, marked):
    assert "1 records that are marked as deleted in another" in import_files(
        tmp_path, format_json_lines(unmarked), format_json_lines([marked])
    )
    assert list_texts(sync_client) == TEXTS_WITHOUT_SECOND


def test_thread_and_assistant_deletion_markers_apply_to_other_files(tmp_path):
    markers = format_json_lines({"id": id, "deleted": True} for id in ("thread_1", "asst_1"))
    output = import_files(tmp_path, format_json_lines([*ROWS, {"id": "asst_1", "model": "m"}]), markers)
    assert "Imported 0 assistants, 0 threads, 0 messages" in output
