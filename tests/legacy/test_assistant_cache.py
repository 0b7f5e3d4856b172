"""The cache of a remote assistant, when the legacy service fails or the assistant changes remotely."""

import time

import openai
import pytest
import time_machine

import shim
from shim.testing import HttpError
from tests.support.dashscope_app import DashScopeChat
from tests.support.legacy_service import LegacyService
from tests.support.rollout import (
    create_legacy_chat,
    create_migrated_chat,
    intercept_once,
    reply_with_message_count,
    set_flag,
)


def test_fetch_failure_is_not_reported_as_not_found(backend):
    service, chat = create_legacy_chat(backend)
    chat.assistant.id = service.add_assistant(model="m")["id"]  # It is not cached.
    chat.add_message("Hello?")
    set_flag(100)
    intercept_once(backend, "GET", "/v1/assistants/.+", lambda request: HttpError(503, "Try later."))
    with pytest.raises(openai.InternalServerError, match="Try later"):
        chat.start_run()
    assert chat.stream_run()[-1].data.status == "completed"


def test_remotely_deleted_assistant_is_evicted_after_ttl(backend):
    service, chat = create_migrated_chat(backend)
    set_flag(100)
    service.assistants.clear()
    with time_machine.travel(time.time() + 61), pytest.raises(openai.NotFoundError, match="No assistant found"):
        chat.start_run()


def test_file_added_to_remote_assistant_is_used_by_next_run_on_new_backend(dashscope, backend):
    from dashscope.assistants.files import Files

    service = LegacyService(backend, "dashscope")
    backend.default = reply_with_message_count
    set_flag(100)
    shim.install(tenant="t")
    chat = DashScopeChat(dashscope)
    assert chat.stream_run()[-1][1].file_ids == []

    def add_file(request, id):
        service.assistants[id]["file_ids"] = [request.body["file_id"]]
        return {"id": request.body["file_id"], "assistant_id": id}

    backend.on("POST", "/api/v1/assistants/([^/]+)/files", add_file)
    Files.create(chat.assistant.id, file_id="file-table")
    assert chat.stream_run()[-1][1].file_ids == ["file-table"]
