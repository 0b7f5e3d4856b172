"""Writes this directory's stores (schema 8), exports (format 3) and expected responses, with the release 565d4f9.

    PYTHONPATH=CHECKOUT TEST_POSTGRES_URL=postgresql://... python tests/store/version_8/write.py

It needs that checkout's `test` extra, pg_dump and an empty database. No test imports it. If a test of these files
fails, a user's store would fail too: fix the code, and leave the files unchanged.
"""

import json
import os
import re
import sqlite3
import subprocess
import tempfile
from contextlib import chdir, closing
from pathlib import Path

import openai
import pytest
from tests.support.classic_project import ClassicProject, FakeIdentity

import shim
from shim.testing import Backend, Call, HttpError, Reasoning
from tests.support.app import Chat
from tests.support.commands import shim_command
from tests.support.gateway import in_thread
from tests.support.hosted import PNG, Hosted

OUTPUT_DIRECTORY = Path(__file__).absolute().parent
FILE_SEARCH, CODE_INTERPRETER = {"type": "file_search"}, {"type": "code_interpreter"}


def list_thread_paths(chat):
    """Returns the path of every GET on the chat's assistant and thread."""
    thread = f"/threads/{chat.id}"
    steps = [f"{thread}/runs/{run.id}/steps" for run in chat.runs.list(chat.id)]
    return [f"/assistants/{chat.assistant.id}", thread, f"{thread}/messages", f"{thread}/runs", *steps]


def write_conversations(backend, client):
    """Writes a tool round, a deleted message, a failed run, an excluded message and a generated file."""
    hosted, chat = Hosted(backend), Chat(client, "Weather in Köln? 天气", instructions="Be brief.", metadata={"a": "b"})
    backend.reply(Reasoning(), Call("get_weather", {"city": "Köln"}))
    backend.reply("Sunny.")
    assert chat.wait(chat.submit(chat.run())).status == "completed"
    chat.messages.delete(chat.say("Deleted.").id, thread_id=chat.id)
    backend.reply(HttpError(401, "Wrong key."))
    assert chat.run().status == "failed"
    chat.say("Rejected.")
    chat.say("Noted.", role="assistant")
    chat.say("And tomorrow?")
    backend.default = lambda request: HttpError(400) if "Rejected." in str(request["input"]) else "Rain."
    assert chat.run().status == "completed"

    chart_chat = Chat(client, "Draw it.", tools=[CODE_INTERPRETER])
    backend.default = lambda request: hosted.code(request, "A chart.", chart=True)
    assert chart_chat.run().status == "completed"
    chart = f"/files/{chart_chat.newest().content[0].image_file.file_id}"
    return [*list_thread_paths(chat), *list_thread_paths(chart_chat), chart, f"{chart}/content"]


def write_vector_store(client):
    """Writes an upload, a deleted upload, an indexed vector store with a batch, and a thread with an attachment."""
    upload = client.files.create(file=("menu.txt", b"Tacos are served on Tuesday."), purpose="assistants")
    client.files.delete(client.files.create(file=("deleted.txt", b"Deleted."), purpose="assistants").id)
    store = client.vector_stores.create(name="Menus", metadata={"a": "b"})
    batch = client.vector_stores.file_batches.create_and_poll(store.id, file_ids=[upload.id], poll_interval_ms=50)
    chat = Chat(client, None, tools=[FILE_SEARCH], tool_resources={"file_search": {"vector_store_ids": [store.id]}})
    chat.say("When are tacos?", attachments=[{"file_id": upload.id, "tools": [FILE_SEARCH]}])
    assert chat.run().status == batch.status == "completed"
    paths = [f"/vector_stores/{store.id}{rest}" for rest in ("", "/files", f"/file_batches/{batch.id}")]
    return store.id, [*list_thread_paths(chat), f"/files/{upload.id}", f"/files/{upload.id}/content", *paths]


def write_rescued_thread(backend, patch):
    FakeIdentity(patch)
    project = ClassicProject(backend)
    agent_id, thread_id = project.add_agent(name="Rescued")["id"], project.add_thread("Hello?", "Hi.", customer="17")
    project.add_chart(thread_id, "assistant-chart", PNG)
    assert project.rescue()[0] == 0
    thread = f"/threads/{thread_id}"
    return [f"/assistants/{agent_id}", thread, f"{thread}/messages", "/files/assistant-chart/content"]


def write_grant(backend, patch):
    backend.on("POST", "/v1/files", lambda request: {"id": "file-billing"})
    patch.setenv("BILLING_KEY", "sk-billing")
    tenants = {"billing": {"key_envs": "BILLING_KEY"}}
    with in_thread(backend_url=backend.url, backend_key="sk-first-key", gateway={"tenants": tenants}) as origin:
        openai.OpenAI(base_url=f"{origin}/v1", api_key="sk-billing").files.create(file=b"a", purpose="assistants")


def read_response(client, path):
    content = client.get(path, cast_to=bytes)
    return content.hex() if path.endswith("/content") else json.loads(content)


def write_store(name, store_url):
    with (
        pytest.MonkeyPatch.context() as patch,
        Backend() as backend,
        Backend(lambda request: "Tuesday.", hosted=False) as local,
    ):
        patch.setenv("SHIM_STORE", store_url)
        backend.projects = {"sk-first-key": "proj_a"}
        paths = write_conversations(backend, shim.OpenAI(base_url=backend.url, api_key="sk-first-key"))
        backend.projects = None
        client = shim.OpenAI(base_url=local.url, api_key="sk-first-key", trust_all_keys=True)
        vector_store_id, store_paths = write_vector_store(client)
        paths += [*store_paths, *write_rescued_thread(backend, patch)]
        write_grant(backend, patch)
        search = client.post(f"/vector_stores/{vector_store_id}/search", body={"query": "tacos"}, cast_to=object)
        responses = {path: read_response(client, path) for path in paths}
        expected = {"vector_store_id": vector_store_id, "search": search, "responses": responses}
        (OUTPUT_DIRECTORY / f"{name}.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n")
        if name == "sqlite":
            assert shim_command("export", OUTPUT_DIRECTORY / "export.jsonl")[0] == 0
            patch.setenv("SHIM_TENANT", "billing")
            assert shim_command("export", OUTPUT_DIRECTORY / "export_billing.jsonl")[0] == 0


def main():
    checkout = Path(shim.__file__).parent.parent
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty", "--exclude=*"], cwd=checkout, text=True)
    assert re.fullmatch(r"565d4f9\w*\n", commit), f"{checkout} is not a clean checkout of 565d4f9."
    for path in OUTPUT_DIRECTORY.iterdir():
        if path.is_file() and path.suffix != ".py":
            path.unlink()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_store("sqlite", f"sqlite:///{directory}/store.db")
        with closing(sqlite3.connect("store.db")) as connection:
            connection.execute("pragma page_size = 1024")
            connection.execute("vacuum into ?", [str(OUTPUT_DIRECTORY / "store.sqlite")])
        write_store("postgresql", os.environ["TEST_POSTGRES_URL"])
    command = ["pg_dump", "--no-owner", "--no-privileges", "--inserts", os.environ["TEST_POSTGRES_URL"]]
    dump = subprocess.check_output(command, text=True).replace("public.", "")
    statements = [
        line for line in dump.splitlines() if not re.match(r"--|\\|SET |SELECT pg_catalog.set_config|$", line)
    ]
    (OUTPUT_DIRECTORY / "store.sql").write_text("\n".join(statements) + "\n")


if __name__ == "__main__":
    main()
