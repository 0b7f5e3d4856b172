"""Synchronization of the remote thread before a remote run, and the requests that the legacy service rejects."""

import openai
import pytest

from shim.testing import HttpError
from tests.support.rollout import (
    MESSAGES_PATH_PATTERN,
    RUNS_PATH_PATTERN,
    create_migrated_chat,
    intercept_once,
    run_turn,
)
from tests.support.timeouts import set_timeouts


@pytest.mark.parametrize("has_just_ended", [False, True])
def test_orphaned_remote_run_is_cancelled_first(backend, monkeypatch, has_just_ended):
    set_timeouts(monkeypatch, legacy_cancel_poll=0.001)
    service, chat = create_migrated_chat(backend)
    orphaned_run = {"id": "run_left", "status": "requires_action"}
    service.runs[chat.id].append(orphaned_run)
    if has_just_ended:
        rejection = HttpError(400, "Cannot cancel run with status 'expired'.")
        backend.on(
            "POST",
            f"{RUNS_PATH_PATTERN}/run_left/cancel",
            lambda request, id: orphaned_run.update(status="expired") or rejection,
        )
    assert run_turn(chat, "q2") == "old saw 3"
    assert orphaned_run["status"] == ("expired" if has_just_ended else "cancelled")


def test_failure_to_cancel_orphaned_run_fails_new_run_with_cause(backend):
    service, chat = create_migrated_chat(backend)
    service.runs[chat.id].append({"id": "run_left", "status": "requires_action"})
    backend.on(
        "POST", f"{RUNS_PATH_PATTERN}/run_left/cancel", lambda request, id: HttpError(403, "This key may not cancel.")
    )
    run = chat.stream_run()[-1].data
    assert run.status == "failed" and "This key may not cancel." in run.last_error.message
    assert service.get_transcript(chat.id) == ["q1"]


def delete_first_message(chat):
    chat.messages.delete(chat.messages.list(chat.id, order="asc").data[0].id, thread_id=chat.id)


@pytest.mark.parametrize("status", [404, 405])
def test_message_stays_deleted_locally_if_service_cannot_delete_it(backend, status):
    _, chat = create_migrated_chat(backend)
    backend.on("DELETE", f"{MESSAGES_PATH_PATTERN}/.+", lambda request, id: HttpError(status))
    delete_first_message(chat)
    output_texts = [run_turn(chat, "q2"), run_turn(chat, "q3")]
    assert chat.get_transcript() == ["new saw 1", "q2", output_texts[0], "q3", output_texts[1]]


def test_failed_deletion_fails_run_and_is_retried_by_next_run(backend):
    service, chat = create_migrated_chat(backend)
    service.intercept = lambda request: request.method == "DELETE" and HttpError(500, "Try later.")
    delete_first_message(chat)
    assert "Try later." in chat.stream_run()[-1].data.last_error.message
    service.intercept = lambda request: None
    assert service.runs[chat.id] == []
    run_turn(chat, "q2")
    assert chat.get_transcript() == service.get_transcript(chat.id) == ["new saw 1", "q2", "old saw 2"]


def test_message_deleted_during_sync_is_deleted_remotely_by_next_run(backend):
    service, chat = create_migrated_chat(backend)
    secret = chat.add_message("A secret")

    def delete_original(copy):
        if copy["content"][0]["text"]["value"] == "A secret":
            chat.messages.delete(secret.id, thread_id=chat.id)

    service.on_message_created = delete_original
    output_texts = [run_turn(chat, "q2"), run_turn(chat, "q3")]
    assert (
        chat.get_transcript()
        == service.get_transcript(chat.id)
        == ["q1", "new saw 1", "q2", output_texts[0], "q3", output_texts[1]]
    )


def test_rejected_user_message_fails_run_and_is_not_resent_as_quotation(backend):
    service, chat = create_migrated_chat(backend)
    run_turn(chat, "q2")
    intercept_once(
        backend, "POST", MESSAGES_PATH_PATTERN, lambda request, id: HttpError(400, "The message is too long.")
    )
    chat.add_message("q3")
    error = chat.stream_run()[-1].data.last_error
    assert error.code == "invalid_prompt" and "The message is too long." in error.message
    assert service.get_transcript(chat.id) == ["q1", "new saw 1", "q2", "old saw 3"]


@pytest.mark.parametrize("status", [404, 410])
def test_thread_deletion_succeeds_if_remote_thread_is_missing(backend, status):
    _, chat = create_migrated_chat(backend)
    backend.on("DELETE", "/v1/threads/[^/]+", lambda request: HttpError(status))
    assert chat.client.beta.threads.delete(chat.id).deleted
    with pytest.raises(openai.NotFoundError, match="No thread found"):
        chat.get_transcript()


def test_thread_is_retained_if_remote_deletion_is_rejected(backend):
    service, chat = create_migrated_chat(backend)
    intercept_once(backend, "DELETE", "/v1/threads/[^/]+", lambda request: HttpError(403, "Not with this key."))
    with pytest.raises(openai.PermissionDeniedError, match="Not with this key"):
        chat.client.beta.threads.delete(chat.id)
    assert chat.get_transcript() == ["q1", "new saw 1"]
    assert chat.client.beta.threads.delete(chat.id).deleted and service.threads == {}
