"""Requests that are concurrent with a thread's move to the store, and `create_and_run` during a rollout."""

import openai
import pytest

from shim.testing import HttpError
from tests.support.hosted import PNG
from tests.support.rollout import MESSAGES_PATH_PATTERN, create_legacy_chat, intercept_once, run_turn, set_flag

THREAD = {"messages": [{"role": "user", "content": "Hi"}]}


def test_remote_message_created_during_move_is_stored(backend):
    service, chat = create_legacy_chat(backend)
    chat.add_message("q1")

    def list_then_receive(request, id):
        page = service.get_page(request, service.messages[id])
        service.append_message(id, "user", "Late")
        return page

    intercept_once(backend, "GET", MESSAGES_PATH_PATTERN, list_then_receive)
    set_flag(100)
    chat.stream_run()
    assert chat.get_transcript() == ["q1", "Late", "new saw 2"]


def test_message_in_flight_throughout_move_is_stored_once(backend):
    service, chat = create_legacy_chat(backend)
    chat.add_message("q1")
    set_flag(100)

    def move_then_receive(request, id):
        chat.stream_run()
        return service.create_message(request, id)

    intercept_once(backend, "POST", MESSAGES_PATH_PATTERN, move_then_receive)
    late_message = chat.add_message("Late")
    assert chat.messages.retrieve(late_message.id, thread_id=chat.id).content == late_message.content
    set_flag(0)
    assert run_turn(chat, "q2") == "old saw 4"
    assert (
        sorted(chat.get_transcript())
        == sorted(service.get_transcript(chat.id))
        == ["Late", "new saw 1", "old saw 4", "q1", "q2"]
    )


def test_message_completed_during_move_is_stored_complete(backend):
    service, chat = create_legacy_chat(backend)
    chat.add_message("q1")
    assistant_message = service.append_message(chat.id, "assistant", "Half", status="in_progress")

    def list_then_finish(request, id):
        page = service.get_page(request, service.messages[id])
        complete_content = [{"type": "text", "text": {"value": "Half and half", "annotations": []}}]
        service.messages[id][-1] = {**assistant_message, "status": "completed", "content": complete_content}
        return page

    intercept_once(backend, "GET", MESSAGES_PATH_PATTERN, list_then_finish)
    set_flag(100)
    chat.stream_run()
    assert chat.get_transcript() == ["q1", "Half and half", "new saw 2"]
    assert chat.messages.retrieve(assistant_message["id"], thread_id=chat.id).incomplete_details is None


def test_move_copies_every_page(backend):
    service, chat = create_legacy_chat(backend)
    for number in range(101):
        service.append_message(chat.id, "user", str(number))
    set_flag(100)
    chat.stream_run()
    assert chat.get_transcript() == [*map(str, range(101)), "new saw 101"]


def test_create_and_run_forwards_rejection_of_thread(backend):
    service, chat = create_legacy_chat(backend)
    set_flag(50)
    backend.on("POST", "/v1/threads", lambda request: HttpError(400, "Too many messages."))
    with pytest.raises(openai.BadRequestError, match="Too many messages"):
        chat.client.beta.threads.create_and_run(assistant_id=chat.assistant.id, thread=THREAD)
    assert service.runs == {chat.id: []}


def test_create_and_run_at_zero_percent_accepts_local_assistant(backend):
    service, chat = create_legacy_chat(backend)
    set_flag(0, '[assistants.asst_ours]\nmodel = "m"')
    events = list(chat.client.beta.threads.create_and_run(assistant_id="asst_ours", thread=THREAD, stream=True))
    chat.id = events[0].data.id
    assert (events[-1].data.assistant_id, chat.get_transcript()) == ("asst_ours", ["Hi", "old saw 1"])
    assert service.get_transcript(list(service.threads)[-1]) == ["Hi", "old saw 1"]


def test_file_generated_on_new_backend_is_readable_after_rollback(backend, hosted_tools):
    _, chat = create_legacy_chat(backend)
    backend.default = lambda request: hosted_tools.build_code_reply(request, chart=True)
    set_flag(100)
    chat.add_message("Draw it.")
    chat.stream_run(tools=[{"type": "code_interpreter"}])
    set_flag(0)
    assert chat.client.files.content(chat.get_newest_message().content[0].image_file.file_id).content == PNG
