"""Each turn sends a long thread's current history, which is read from the store in batches."""

import json

import pytest

from shim.testing import Call
from tests.support.app import Chat, get_input_texts
from tests.support.commands import run_shim_command
from tests.support.threads import fill_thread, get_message_numbers, stream_final_run


@pytest.fixture
def chat(sync_chat, backend):
    backend.default = lambda request: "Fine."
    fill_thread(sync_chat, 150)
    sync_chat.run_and_wait()
    return sync_chat


def test_later_turns_send_the_whole_history(chat, backend):
    backend.reply("One moment.", Call("get_weather"))
    list(chat.submit_outputs(stream_final_run(chat, "Weather?"), stream=True))
    stream_final_run(chat, "Thanks.")
    tail = ["Fine.", "Weather?", "One moment.", "function_call", "function_call_output", "Fine.", "Thanks."]
    assert (get_message_numbers(backend.requests[-1]), get_input_texts(backend.requests[-1])[150:]) == (
        list(range(150)),
        tail,
    )


@pytest.mark.parametrize("number", [0, 75, 149])
def test_a_deleted_message_is_not_sent_again(chat, backend, number):
    messages = list(chat.messages.list(chat.id, order="asc", limit=100))
    chat.messages.delete(messages[number].id, thread_id=chat.id)
    stream_final_run(chat, "And now?")
    assert get_message_numbers(backend.requests[-1]) == [index for index in range(150) if index != number]


def test_an_imported_message_with_an_earlier_timestamp_is_sent(chat, backend, tmp_path):
    chat.messages.delete(chat.get_newest_message().id, thread_id=chat.id)
    row = {"thread_id": chat.id, "role": "user", "content": "From long ago.", "created_at": 1_600_000_000}
    (tmp_path / "old.json").write_text(json.dumps([row]))
    assert run_shim_command("import", "old.json")[0] == 0
    stream_final_run(chat, "And now?")
    assert (
        get_input_texts(backend.requests[-1]) == chat.get_transcript()[:-1]
        and "From long ago." in chat.get_transcript()
    )


def test_truncation_of_one_run_does_not_limit_the_next(create_client, backend):
    backend.default = lambda request: "Fine."
    chat = Chat(create_client())
    fill_thread(chat, 700)
    chat.run_and_wait(truncation_strategy={"type": "last_messages", "last_messages": 120})
    stream_final_run(chat, "And now?")
    assert get_message_numbers(backend.requests[-1]) == list(range(700))
