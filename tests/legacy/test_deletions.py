"""A deletion that shim confirms reaches the legacy service."""

import time

import openai
import pytest
import time_machine

from shim.testing import HttpError
from tests.support.rollout import create_legacy_chat, create_migrated_chat, end_rollout, run_turn, set_flag


def delete_first_message(chat):
    chat.messages.delete(chat.messages.list(chat.id, order="asc").data[0].id, thread_id=chat.id)


def test_message_of_a_moved_thread_is_deleted_on_the_service_at_once(backend):
    service, chat = create_migrated_chat(backend)
    set_flag(100)
    delete_first_message(chat)
    assert service.messages[chat.id] == []


def test_message_deletion_is_sent_after_an_outage(backend):
    service, chat = create_migrated_chat(backend)
    set_flag(100)
    service.outage = HttpError(503)
    delete_first_message(chat)
    service.outage = None
    with time_machine.travel(time.time() + 31):
        assert chat.get_transcript() == ["new saw 1"]
    assert service.messages[chat.id] == []


def test_deletions_with_no_rollout_are_sent_only_if_it_resumes(backend):
    service, chat = create_legacy_chat(backend)
    run_turn(chat, "q1")
    beta = chat.client.beta
    other_thread_id = beta.threads.create().id
    end_rollout()
    request_count = len(backend.requests)
    delete_first_message(chat)
    beta.threads.delete(other_thread_id)
    beta.assistants.delete(chat.assistant.id)
    assert len(backend.requests) == request_count

    set_flag(0)
    with pytest.raises(openai.NotFoundError):
        beta.assistants.retrieve(chat.assistant.id)
    assert (list(service.threads), service.assistants) == ([chat.id], {})
    assert service.get_transcript(chat.id) == chat.get_transcript() == ["old saw 1"]


def test_assistant_change_with_no_rollout_reaches_the_service_before_its_next_run(backend):
    service, chat = create_legacy_chat(backend)
    end_rollout()
    chat.client.beta.assistants.update(chat.assistant.id, instructions="New.")
    set_flag(0)
    run_turn(chat)
    assert service.assistants[chat.assistant.id]["instructions"] == "New."
