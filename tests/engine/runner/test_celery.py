"""Runs in a real Celery worker, whose child processes exit without running `atexit` handlers."""

import subprocess
import sys

import pytest

from shim.testing import Pause, Text
from tests.support.app import wait_until

TASKS_SOURCE = """
import celery, shim
config = {"data_folder_in": "broker", "data_folder_out": "broker", "control_folder": "control", "polling_interval": 0.1}
app = celery.Celery(broker="filesystem://", broker_transport_options=config)

@app.task(name="ask")
def ask(url, thread_id, assistant_id):
    shim.OpenAI(base_url=url, api_key="sk-first-key").beta.threads.runs.create(thread_id, assistant_id=assistant_id)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["recycled", "shut down"])
def test_child_process_finishes_the_turn_that_its_task_started(sync_chat, backend, tmp_path, ending):
    (tmp_path / "tasks.py").write_text(TASKS_SOURCE)
    (tmp_path / "broker").mkdir()
    backend.reply(Text("One", pause := Pause(3), " two"))
    enqueue_script = f"import tasks; tasks.ask.delay('{backend.url}', '{sync_chat.id}', '{sync_chat.assistant.id}')"
    subprocess.run([sys.executable, "-c", enqueue_script], check=True)
    options = ["--max-tasks-per-child=1"] if ending == "recycled" else []
    with subprocess.Popen([sys.executable, "-m", "celery", "-A", "tasks", "worker", "-c1", *options]) as worker:
        try:
            assert pause.reached.wait(60)
            if ending == "shut down":
                worker.terminate()
            wait_until(lambda: sync_chat.get_transcript()[-1] == "One two")
        finally:
            worker.terminate()
    assert len(backend.requests) == 1
