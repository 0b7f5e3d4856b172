"""An async client's access checks, which can wait for the network, stay out of the database pool."""

import threading

import openai
import pytest

import shim
from shim.engine import access
from shim.runtime import base
from tests.support.app import Chat
from tests.support.blocking import BlockingProxy

PNG = b"\x89PNG\r\n\x1a\n"


@pytest.fixture
def async_client(backend, loop):
    options = {"base_url": backend.url, "api_key": "k", "profile": "vllm"}
    return BlockingProxy(shim.AsyncOpenAI(http_client=openai.DefaultAsyncHttpxClient(), **options), loop)


@pytest.mark.parametrize("file_use", ["image", "attachment"])
def test_a_run_checks_access_to_a_file_outside_the_database_pool(async_client, backend, monkeypatch, file_use):
    chat = Chat(async_client, tools=[{"type": "file_search"}])
    if file_use == "image":
        file = async_client.files.create(file=("a.png", PNG), purpose="vision")
        chat.add_message([{"type": "image_file", "image_file": {"file_id": file.id}}])
    else:
        file = async_client.files.create(file=("a.txt", b"Some text."), purpose="assistants")
        chat.add_message("Read this.", attachments=[{"file_id": file.id, "tools": [{"type": "file_search"}]}])
    thread_names, require_access = [], access.require_access

    def record_thread_name(context, kind, id):
        if id == file.id:
            thread_names.append(threading.current_thread().name)
        require_access(context, kind, id)

    monkeypatch.setattr(access, "require_access", record_thread_name)
    backend.reply("Done.")
    assert chat.stream_run()[-1].data.status == "completed"
    assert thread_names and not any(name.startswith("shim-store") for name in thread_names)


def test_a_call_that_creates_or_deletes_a_vector_store_needs_one_pool_thread(async_client, monkeypatch):
    pools, get_executor = [], base._get_executor
    monkeypatch.setattr(base, "_get_executor", lambda pool: pools.append(pool) or get_executor(pool))
    thread = async_client.beta.threads.create(tool_resources={"file_search": {"vector_stores": [{"file_ids": []}]}})
    async_client.beta.threads.delete(thread.id)
    assert pools.count("calls") == 2
