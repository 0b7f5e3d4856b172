"""What the legacy service has lost or rejects does not block a thread's runs there."""

import pytest

from shim.testing import HttpError
from tests.support.rollout import create_migrated_chat, run_turn, set_flag

NOTE = "[A file that was part of this message is no longer available]"


def build_attachments(*file_ids):
    return [{"file_id": id, "tools": [{"type": "code_interpreter"}]} for id in file_ids]


@pytest.fixture
def migrated(backend):
    service, chat = create_migrated_chat(backend)
    service.storage.validates_references = True
    return service, chat


def test_copy_omits_only_the_deleted_files_and_says_so(migrated):
    service, chat = migrated
    retained_id = service.storage.add_file(b"1")
    image = {"type": "image_file", "image_file": {"file_id": "file-image"}}
    chat.add_message(
        [{"type": "text", "text": "Compare."}, image], attachments=build_attachments("file-table", retained_id)
    )
    assert chat.stream_run()[-1].data.status == "completed"
    copy = service.messages[chat.id][2]
    assert (copy["content"][0]["text"]["value"], copy["attachments"]) == (
        f"Compare.\n\n{NOTE}",
        build_attachments(retained_id),
    )
    assert run_turn(chat) == "old saw 5"
    stored = chat.messages.list(chat.id, order="asc").data[2]
    assert (len(stored.content), len(stored.attachments)) == (2, 2)


def test_copy_of_an_overlong_message_is_shortened(migrated):
    service, chat = migrated
    service.intercept = lambda request: len(request.content) > 9000 and HttpError(400, "The content is too long.")
    assert (run_turn(chat, "x" * 30_000), run_turn(chat)) == ("old saw 3", "old saw 5")
    assert service.get_transcript(chat.id)[2].endswith("x\n\n[The rest of this message is too long to be shown]")
    assert chat.get_transcript()[2] == "x" * 30_000


def test_unrelated_rejection_does_not_shorten_a_copy(migrated):
    service, chat = migrated
    errors = iter([HttpError(400, "Can't add messages while a run is active.")])
    service.intercept = lambda request: len(request.content) > 5000 and next(errors, None)
    run_turn(chat, "x" * 5000)
    assert service.get_transcript(chat.id)[2] == "x" * 5000


@pytest.mark.parametrize("origin", ["creation", "update", "earlier run"])
def test_run_continues_without_a_vector_store_that_is_gone(migrated, origin):
    service, chat = migrated
    threads, file_id, vector_store_id = (
        chat.client.beta.threads,
        service.storage.add_file(b"1"),
        service.storage.add_vector_store(),
    )
    resources = {"file_search": {"vector_store_ids": [vector_store_id]}, "code_interpreter": {"file_ids": [file_id]}}
    if origin == "creation":
        set_flag(100)
        chat.id = threads.create(tool_resources=resources).id
        set_flag(0)
    else:
        threads.update(chat.id, tool_resources=resources)
    if origin == "earlier run":
        run_turn(chat)
    service.storage.vector_stores.clear()
    assert run_turn(chat).startswith("old saw")
    assert list(service.threads.values())[-1]["tool_resources"] == resources | {"file_search": {"vector_store_ids": []}}


def test_thread_that_the_service_has_lost_is_copied_again(migrated):
    service, chat = migrated
    run_turn(chat, "q2")
    del service.threads[chat.id]
    assert run_turn(chat, "q3") == "old saw 5"
    (remote_id,) = service.threads
    assert service.get_transcript(remote_id) == chat.get_transcript()
    chat.client.beta.threads.delete(chat.id)
    assert service.threads == {}


def test_no_message_is_duplicated_after_the_sync_cursor_is_deleted_on_the_service(migrated):
    service, chat = migrated
    for question in ("q2", "q3", "q4"):
        run_turn(chat, question)
    expected_texts = chat.get_transcript()
    del service.messages[chat.id][4:]
    assert run_turn(chat, "q5") == "old saw 5"
    assert chat.get_transcript() == [*expected_texts, "q5", "old saw 5"]
