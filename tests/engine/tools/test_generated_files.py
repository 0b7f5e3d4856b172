"""A cancelled write of a file leaves no chunk rows."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from shim.app.application import App
from shim.app.environment import build_environment_connection
from shim.dialects.registry import OPENAI
from shim.engine.files import uploads
from shim.engine.tools import run_files
from shim.runtime.event_loop import LoopRuntime
from shim.store import files

CHUNK = b"x" * uploads.CHUNK_BYTES


@pytest.fixture
def call_context(backend, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-first-key")
    return App().create_context(OPENAI, build_environment_connection())


def count_chunks(context):
    with context.database.transaction(write=True) as connection:  # On SQLite, this waits for any write in progress.
        return connection.exec_driver_sql("select count(*) from shim_file_chunks").scalar()


@pytest.mark.parametrize("cancels_during_write", [False, True])
def test_cancelled_save_leaves_no_chunks(call_context, sync_chat, monkeypatch, cancels_during_write):
    write_chunk, write_started, may_write = files.write_chunk, threading.Event(), threading.Event()

    def write_when_released(*arguments):
        write_started.set()
        assert may_write.wait(10)
        write_chunk(*arguments)

    async def cancel_save():
        chunk_written = asyncio.Event()

        async def stream_content():
            yield CHUNK
            chunk_written.set()
            await asyncio.Event().wait()

        backend = SimpleNamespace(runtime=LoopRuntime(None, asyncio.get_running_loop()))
        context = SimpleNamespace(
            call_context=call_context, backend=backend, run=SimpleNamespace(thread_id=sync_chat.id)
        )
        task = asyncio.create_task(run_files.save_generated_file(context, "out.csv", stream_content()))
        await asyncio.to_thread(write_started.wait, 10)
        if not cancels_during_write:
            may_write.set()
            await chunk_written.wait()
        task.cancel()
        await asyncio.sleep(0)
        may_write.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    monkeypatch.setattr(files, "write_chunk", write_when_released)
    asyncio.run(cancel_save())
    assert count_chunks(call_context) == 0


def test_interrupted_upload_leaves_no_chunks(call_context):
    def stream_content():
        yield CHUNK
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        uploads.create_upload(call_context, stream_content(), parse_fields=None)
    assert count_chunks(call_context) == 0
