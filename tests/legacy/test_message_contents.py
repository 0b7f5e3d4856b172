"""Images, attachments, metadata and refusals survive a move to the store and a sync to the legacy service."""

import shim
from shim.testing import Text
from tests.support.app import get_input_texts
from tests.support.dashscope_app import DashScopeChat
from tests.support.legacy_service import LegacyService
from tests.support.rollout import MESSAGES_PATH_PATTERN, create_legacy_chat, reply_with_message_count, set_flag

IMAGES = [
    {"type": "image_file", "image_file": {"file_id": "file-cat", "detail": "low"}},
    {"type": "image_url", "image_url": {"url": "https://example.com/dog.png", "detail": "high"}},
]
ATTACHMENTS = [{"file_id": "file-table", "tools": [{"type": "code_interpreter"}]}]


def test_move_preserves_images_attachments_metadata_and_refusals(backend):
    service, chat = create_legacy_chat(backend)
    user_message = service.append_message(chat.id, "user", "Which?", attachments=ATTACHMENTS, metadata={"from": "web"})
    user_message["content"] += IMAGES
    refusal = service.append_message(chat.id, "assistant", "")
    refusal["content"] = [{"type": "refusal", "refusal": "No."}]
    set_flag(100)
    assert chat.stream_run()[-1].data.status == "completed"

    (model_request,) = (request for request in backend.requests if request.path == "/v1/responses")
    assert get_input_texts(model_request)[-1] == "No."
    assert [part for part in model_request.body["input"][0]["content"] if part["type"] == "input_image"] == [
        {"type": "input_image", "file_id": "file-cat", "detail": "low"},
        {"type": "input_image", "image_url": "https://example.com/dog.png", "detail": "high"},
    ]
    service.messages.clear()
    first, second, _ = (message.to_dict(warnings=False) for message in chat.messages.list(chat.id, order="asc"))
    assert (first["content"], first["attachments"], first["metadata"]) == (
        user_message["content"],
        ATTACHMENTS,
        {"from": "web"},
    )
    assert second["content"] == refusal["content"]


def test_sync_preserves_images_attachments_metadata_and_refusals(backend):
    service, chat = create_legacy_chat(backend)
    set_flag(100)
    backend.reply(Text("No.", refusal=True))
    chat.add_message("q1")
    chat.stream_run()
    content = [{"type": "text", "text": "Which?"}, *IMAGES]
    chat.add_message(content, attachments=ATTACHMENTS, metadata={"from": "web"})
    copies = []
    backend.on(
        "POST",
        MESSAGES_PATH_PATTERN,
        lambda request, id: copies.append(request.body) or service.append_message(id, "user", "A copy"),
    )
    set_flag(0)
    assert chat.stream_run()[-1].data.status == "completed"
    refusal, question = ({"shim_copy_of": message.id} for message in chat.messages.list(chat.id, order="asc").data[1:3])
    assert copies == [
        {"role": "assistant", "content": "No.", "metadata": refusal},
        {"role": "user", "content": content, "attachments": ATTACHMENTS, "metadata": {"from": "web", **question}},
    ]


def test_move_preserves_dashscope_file_ids(dashscope, backend):
    service = LegacyService(backend, "dashscope")
    backend.default = reply_with_message_count
    set_flag(0)
    shim.install(tenant="t")
    chat = DashScopeChat(dashscope)
    (user_message,) = service.messages[chat.id]
    user_message["file_ids"] = ["file-table"]
    set_flag(100)
    assert chat.stream_run()[-1][0] == "thread.run.completed"
    assert dashscope.Messages.retrieve(user_message["id"], thread_id=chat.id).file_ids == ["file-table"]
