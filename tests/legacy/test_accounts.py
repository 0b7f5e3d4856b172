"""Stored copies grant a key no more access than the legacy service does."""

import openai
import pytest

import shim
from tests.support.legacy_service import build_not_found_error
from tests.support.rollout import create_migrated_chat, run_turn, set_flag


def test_other_account_cannot_access_moved_thread_or_cached_assistant(backend):
    backend.projects = {"k": "proj_a", "rotated": "proj_a", "stranger": "proj_b"}
    service, chat = create_migrated_chat(backend)
    set_flag(100)

    def get_assistant(request, id):
        return (
            build_not_found_error("assistant", id)
            if "stranger" in request.headers["authorization"]
            else service.assistants[id]
        )

    backend.on("GET", "/v1/assistants/([^/]+)", get_assistant)
    other_account_threads = shim.OpenAI(base_url=backend.url, api_key="stranger").beta.threads
    with pytest.raises(openai.NotFoundError):
        other_account_threads.messages.list(chat.id)
    with pytest.raises(openai.NotFoundError):
        other_account_threads.runs.create(other_account_threads.create().id, assistant_id=chat.assistant.id)
    chat.client = shim.OpenAI(base_url=backend.url, api_key="rotated")
    assert run_turn(chat) == "new saw 3"
