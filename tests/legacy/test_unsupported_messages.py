"""A remote message that shim cannot represent completely does not block its thread."""

import pytest

from tests.support.rollout import create_legacy_chat, create_migrated_chat, run_turn, set_flag


@pytest.mark.parametrize("create_chat", [create_legacy_chat, create_migrated_chat])
def test_parts_of_unknown_types_are_returned_to_the_app_and_logged(backend, caplog, create_chat):
    service, chat = create_chat(backend)
    earlier_texts = chat.get_transcript()
    mixed = service.append_message(chat.id, "user", "Listen")
    mixed["content"].insert(0, {"type": "audio", "audio": {"transcript": "confidential"}})
    service.append_message(chat.id, "user", "")["content"] = [{"type": "video"}]
    invalid = service.append_message(chat.id, "system", "confidential")
    set_flag(100)
    assert run_turn(chat, "q2") == f"new saw {len(earlier_texts) + 2}"

    messages = chat.messages.list(chat.id, order="asc").data[len(earlier_texts) :]
    assert [[part.type for part in message.content] for message in messages[:3]] == [
        ["text", "audio"],
        ["video"],
        ["text"],
    ]
    assert (messages[0].content[0].text.value, messages[0].content[1].audio) == (
        "Listen",
        {"transcript": "confidential"},
    )
    assert f"{mixed['id']} of thread {chat.id} has a content part of type 'audio'" in caplog.text
    assert f"message {invalid['id']} of thread {chat.id}: the role is 'system'" in caplog.text
    assert "confidential" not in caplog.text
    assert run_turn(chat, "q3") == f"new saw {len(earlier_texts) + 4}"
