"""Generated message ids never change, so a file that release 565d4f9 imported adds nothing when imported again."""

import pytest

from tests.transfer.samples import format_json_lines, list_texts, run_import

# Each file's text, and the ids that the release generated for its two messages.
RELEASED_IDS = {
    "plain": (
        "thread_id,role,content\nthread_1,user,yes\nthread_1,assistant,Sure?\n",
        ["msg_10dfc83278690835d0eb4fa9", "msg_3bc676e724ded1211637238a"],
    ),
    "times and row numbers": (
        "thread_id,role,content,id,date\n"
        "thread_1,User,yes,1,2025-03-31 14:05\n"
        "thread_1,assistant,Sure?,2,2025-03-31 14:06\n",
        ["msg_51be4611a68aabb4cf4035f6", "msg_f367433795c507e2e85b73f9"],
    ),
    "NULL": (
        "thread_id,role,content,id,run_id\nthread_1,user,yes,NULL,NULL\nthread_1,assistant,Sure?,NULL,NULL\n",
        ["msg_10dfc83278690835d0eb4fa9", "msg_3bc676e724ded1211637238a"],
    ),
    "sent_at": (
        "thread_id,role,content,sent_at\nthread_1,user,yes,1743429900\nthread_1,assistant,Sure?,1743429960\n",
        ["msg_f8217e66c107761a2ac23d46", "msg_1894c2afde0befe4a1a518c7"],
    ),
    "packed": (
        "thread_id,role,content,created_at\n"
        "thread_1,user,yes,20250331140500\n"
        "thread_1,assistant,Sure?,20250331140600\n",
        ["msg_f8217e66c107761a2ac23d46", "msg_1894c2afde0befe4a1a518c7"],
    ),
    "message_id": (
        '{"thread_id":"thread_1","role":"user","content":"yes","created_at":1743429900,"message_id":"msg_a"}\n'
        '{"thread_id":"thread_1","role":"assistant","content":"Sure?","created_at":1743429960,"message_id":"msg_b"}\n',
        ["msg_a", "msg_b"],
    ),
}


def test_an_id_does_not_depend_on_a_cells_line_endings(sync_client, tmp_path):
    run_import(tmp_path, 'thread_id,role,content\r\nthread_1,user,"a\r\nb"\r\n')
    assert sync_client.beta.threads.messages.list("thread_1").data[0].id == "msg_72c9f3be02566138b50706d2"


@pytest.mark.parametrize("name", RELEASED_IDS)
def test_messages_match_their_released_ids_even_when_deleted(sync_client, tmp_path, name):
    text, (user_message_id, assistant_message_id) = RELEASED_IDS[name]
    stored = [
        {"thread_id": "thread_1", "id": user_message_id, "role": "user", "content": "yes"},
        {"thread_id": "thread_1", "id": assistant_message_id, "role": "assistant", "content": "Sure?"},
    ]
    run_import(tmp_path, format_json_lines(stored))
    sync_client.beta.threads.messages.delete(user_message_id, thread_id="thread_1")
    output = run_import(tmp_path, text)[1]
    assert "0 threads, 0 messages" in output and "Skipped 1 messages that have been deleted" in output
    assert list_texts(sync_client) == ["Sure?"]
