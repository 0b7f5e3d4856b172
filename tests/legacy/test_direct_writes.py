"""Messages that are written directly to a moved thread's remote thread, bypassing shim."""

import pytest

from shim.testing import HttpError, Pause
from tests.support.app import get_input_texts
from tests.support.rollout import MESSAGES_PATH_PATTERN, create_migrated_chat, intercept_once, run_turn, set_flag
from tests.support.timeouts import set_timeouts


@pytest.mark.parametrize("is_listed_first", [False, True])
@pytest.mark.parametrize("percents", [(100, 100, 0, 0), (0, 100, 0, 100)])
def test_direct_writes_appear_once_and_in_order_on_either_backend(backend, percents, is_listed_first):
    service, chat = create_migrated_chat(backend)
    expected = chat.get_transcript()
    for number, percent in enumerate(percents):
        set_flag(percent)
        expected.append(f"direct {number}")
        service.append_message(chat.id, "user", expected[-1])
        if is_listed_first:
            assert chat.get_transcript() == expected
        expected += ["q", run_turn(chat, "q")]
        assert expected[-1] == f"{'new' if percent else 'old'} saw {len(expected) - 1}"
        assert not percent or get_input_texts(backend.requests[-1]) == expected[:-1]
    assert chat.get_transcript() == expected


def test_run_without_direct_writes_makes_one_legacy_request(backend):
    service, chat = create_migrated_chat(backend)
    set_flag(100)
    service.append_message(chat.id, "user", "direct")
    run_turn(chat)
    backend.requests.clear()
    run_turn(chat)
    paths = [request.path for request in backend.requests]
    assert paths == [f"/v1/threads/{chat.id}/messages?order=desc&limit=1", "/v1/responses"]


def test_message_is_pulled_only_when_complete_and_deleted_message_stays_deleted(backend):
    service, chat = create_migrated_chat(backend)
    user_message = service.append_message(chat.id, "user", "direct")
    assistant_message = service.append_message(chat.id, "assistant", "Half", status="in_progress", run_id="run_direct")
    assert chat.get_transcript()[2:] == ["direct"]
    chat.messages.delete(user_message["id"], thread_id=chat.id)
    assistant_message["status"], assistant_message["content"][0]["text"]["value"] = "completed", "Whole"
    assert sorted(chat.get_transcript()) == ["Whole", "new saw 1", "q1"]


def test_direct_write_between_two_copies_is_pulled(backend):
    service, chat = create_migrated_chat(backend)

    def write_once(message):
        service.on_message_created = lambda message: None
        service.append_message(chat.id, "user", "direct")

    service.on_message_created = write_once
    run_turn(chat, "q2")
    assert sorted(chat.get_transcript()) == sorted(service.get_transcript(chat.id))


def test_listing_during_sync_does_not_pull_copies(backend):
    service, chat = create_migrated_chat(backend)
    transcripts = []
    service.on_message_created = lambda message: transcripts.append(chat.get_transcript())
    run_turn(chat, "q2")
    assert transcripts == [["q1", "new saw 1", "q2"]] * 2 and chat.get_transcript() == service.get_transcript(chat.id)


@pytest.mark.parametrize("failure", [HttpError(500), HttpError(404), [Pause(30)]])
def test_failed_pull_delays_message_without_failing_run(backend, monkeypatch, failure):
    set_timeouts(monkeypatch, legacy_request=0.3, legacy_cooldown=0)
    service, chat = create_migrated_chat(backend)
    set_flag(100)
    service.append_message(chat.id, "user", "direct")
    intercept_once(backend, "GET", MESSAGES_PATH_PATTERN, lambda request, id: failure)
    assert run_turn(chat) == "new saw 3"
    set_timeouts(monkeypatch, legacy_request=5)
    assert run_turn(chat) == "new saw 6"
