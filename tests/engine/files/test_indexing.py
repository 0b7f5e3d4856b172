"""Background indexing: cancellation, expired leases, process exit, embeddings, and restoring an export."""

import threading
import time
from pathlib import Path

import openai
import pytest
import time_machine

import shim
from shim.engine.files import indexing
from shim.search import extraction
from shim.store import vector_stores
from shim.store.database import open_database
from shim.store.repository import open_repository
from shim.testing import HttpError
from tests.support.app import wait_until
from tests.support.commands import run_python, run_shim_command
from tests.support.stores import (
    create_indexed_vector_store,
    get_vector_stores_resource,
    search_filenames,
    upload_file,
    wait_for_indexing,
)
from tests.support.timeouts import set_timeouts

pytestmark = pytest.mark.usefixtures("non_hosting_backend")


@pytest.fixture
def resume_event(monkeypatch):
    """An event that blocks the extraction of slow.txt, after its first batch of chunks, until it is set."""
    original_extract_chunks, event = extraction.extract_chunks, threading.Event()
    event.reached = threading.Event()

    def extract_blocking(filename, *arguments):
        if filename == "slow.txt":
            yield from [extraction.Chunk("early tacos", {"taco": 1})] * 64
            event.reached.set()
            event.wait(20)
        yield from original_extract_chunks(filename, *arguments)

    monkeypatch.setattr(extraction, "extract_chunks", extract_blocking)
    yield event
    event.set()
    indexing.wait_for_indexing()


def create_pending_vector_store(client, monkeypatch, *texts):
    """Returns the id of a new vector store whose files no worker has leased."""
    with monkeypatch.context() as patch:
        patch.setattr(indexing, "enqueue_if_pending", lambda context, id: None)
        return (
            get_vector_stores_resource(client)
            .create(file_ids=[upload_file(client, text, text).id for text in texts])
            .id
        )


def simulate_crashed_worker(store_url, id, lease_until=0):
    with open_repository(open_database(store_url), "", write=True) as repository:
        return [
            lease.file.filename
            for lease in vector_stores.lease_files(repository, id, "dead", time.time(), lease_until, 1)
        ]


def test_batch_is_cancelled_during_indexing(sync_client, resume_event):
    vector_stores_api = get_vector_stores_resource(sync_client)
    id = vector_stores_api.create().id
    ids = [upload_file(sync_client, "tacos", name).id for name in ("done.txt", "slow.txt", "last.txt")]
    batch = vector_stores_api.file_batches.create(id, file_ids=ids)
    assert (batch.status, resume_event.reached.wait(20)) == ("in_progress", True)
    assert (vector_stores_api.retrieve(id).status, search_filenames(sync_client, id, "tacos")) == (
        "in_progress",
        ["done.txt"],
    )
    assert vector_stores_api.file_batches.cancel(batch.id, vector_store_id=id).status == "cancelled"
    resume_event.set()
    indexing.wait_for_indexing()
    counts = vector_stores_api.file_batches.retrieve(batch.id, vector_store_id=id).file_counts
    assert (counts.completed, counts.cancelled, search_filenames(sync_client, id, "tacos")) == (1, 2, ["done.txt"])
    assert vector_stores_api.files.create_and_poll(ids[2], vector_store_id=id).status == "completed"


def test_file_deleted_during_indexing_is_not_searchable(sync_client, resume_event):
    ids = [upload_file(sync_client, "tacos", name).id for name in ("slow.txt", "next.txt", "kept.txt")]
    id = get_vector_stores_resource(sync_client).create(file_ids=ids).id
    assert resume_event.reached.wait(20)
    sync_client.files.delete(ids[0])
    sync_client.files.delete(ids[1])
    resume_event.set()
    assert (wait_for_indexing(sync_client, id).file_counts.total, search_filenames(sync_client, id, "tacos")) == (
        1,
        ["kept.txt"],
    )


def test_file_is_leased_again_only_after_its_lease_expires(sync_client, monkeypatch, store_url):
    id = create_pending_vector_store(sync_client, monkeypatch, "tacos")
    simulate_crashed_worker(store_url, id, lease_until=time.time() + 15)
    get_vector_stores_resource(sync_client).retrieve(id)
    indexing.wait_for_indexing()
    assert get_vector_stores_resource(sync_client).retrieve(id).status == "in_progress"
    with time_machine.travel(time.time() + 16):
        assert wait_for_indexing(sync_client, id).file_counts.completed == 1


def test_only_the_file_that_repeatedly_crashes_its_worker_fails(sync_client, monkeypatch, store_url):
    id = create_pending_vector_store(sync_client, monkeypatch, "poison", "tacos")
    assert [simulate_crashed_worker(store_url, id) for _ in range(3)] == [["poison"]] * 3
    wait_for_indexing(sync_client, id)
    completed_file, failed_file = get_vector_stores_resource(sync_client).files.list(id)
    assert (completed_file.status, failed_file.status, failed_file.last_error.code) == (
        "completed",
        "failed",
        "server_error",
    )
    assert "interrupted 3 times" in failed_file.last_error.message


def test_gateway_sweeper_resumes_indexing_and_commands_do_not(sync_client, monkeypatch, start_gateway):
    id = create_pending_vector_store(sync_client, monkeypatch, "tacos")
    sync_client.beta.assistants.create(model="m", tool_resources={"file_search": {"vector_store_ids": [id]}})
    for command in (["status"], ["export", "backup"], ["check"]):
        run_shim_command(*command)
    indexing.wait_for_indexing()
    assert f"{id} is in_progress in shim's store" in run_shim_command("check")[1]
    set_timeouts(monkeypatch, gateway_sweep=0.02)
    start_gateway()
    wait_until(lambda: f"{id} is completed" in run_shim_command("check")[1])


SCRIPT = """
import os, sys, time, shim
from shim.engine.files import indexing
from shim.search import extraction
indexing.LEASE_SECONDS, indexing.EXIT_TIMEOUT_SECONDS = float(sys.argv[2]), float(sys.argv[3])
def extract_chunks(*arguments):
    yield from [extraction.Chunk("stale tacos", {"taco": 1})] * 64
    os.kill(os.getpid(), 9) if sys.argv[1] == "killed" else time.sleep(60)
if sys.argv[1] != "quick":
    extraction.extract_chunks = extract_chunks
client = shim.OpenAI(api_key="sk-first-key", profile="vllm")
file = client.files.create(file=("a.txt", b"tacos"), purpose="assistants")
client.post("/vector_stores", cast_to=object, body={"file_ids": [file.id]})
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exit_mode", "lease_seconds", "exit_timeout_seconds"), [("quick", 600, 30), ("slow", 600, 2), ("killed", 0.5, 30)]
)
def test_indexing_completes_or_resumes_after_process_termination(
    sync_client, backend, exit_mode, lease_seconds, exit_timeout_seconds, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    status, output = run_python(
        "-c", SCRIPT, exit_mode, str(lease_seconds), str(exit_timeout_seconds), OPENAI_BASE_URL=backend.url
    )
    assert (status, "still to be indexed" in output) == (-9 if exit_mode == "killed" else 0, exit_mode == "slow")
    (vector_store,) = get_vector_stores_resource(sync_client).list()
    assert vector_store.status == ("completed" if exit_mode == "quick" else "in_progress")
    wait_for_indexing(sync_client, vector_store.id)
    assert search_filenames(sync_client, vector_store.id, "tacos") == ["a.txt"]
    wait_until(lambda: not list(tmp_path.glob("shim-*")))


@pytest.mark.slow
def test_a_lease_is_renewed_during_a_long_read(sync_client, resume_event, monkeypatch, store_url):
    wait_until(lambda: not any(thread.name.startswith("shim-index") for thread in threading.enumerate()))
    set_timeouts(monkeypatch, indexing_lease=1)
    id = get_vector_stores_resource(sync_client).create(file_ids=[upload_file(sync_client, name="slow.txt").id]).id
    assert resume_event.reached.wait(20)
    time.sleep(1.5)
    assert simulate_crashed_worker(store_url, id) == []


def respond_with_embeddings(request):
    def embed_text(text):
        return [1, 0] if "car" in text or "automobile" in text else [0, 1]

    return {
        "data": [{"index": index, "embedding": embed_text(text)} for index, text in enumerate(request.body["input"])]
    }


def test_search_uses_embeddings(create_entry_point_client, backend):
    backend.on("POST", "/v1/embeddings", respond_with_embeddings)
    client = create_entry_point_client(embedding_model="small")
    id = create_indexed_vector_store(client, "soup", "a red car").id
    assert search_filenames(client, id, "automobile")[0] == "1.txt"
    sent_inputs = [(request.body["model"], request.body["input"]) for request in backend.requests]
    assert sent_inputs == [("small", ["soup"]), ("small", ["a red car"]), ("small", ["automobile"])]


@pytest.mark.parametrize("response", [HttpError(503, "Down."), {"data": [{"embedding": []}]}])
def test_embedding_failure_falls_back_to_keyword_search(backend, response, caplog):
    backend.on("POST", "/v1/embeddings", lambda request: response)
    client = shim.OpenAI(base_url=backend.url, api_key="k", embedding_model="small", max_retries=0)
    vector_store = create_indexed_vector_store(client, "a red car", "soup")
    assert (vector_store.file_counts.completed, search_filenames(client, vector_store.id, "car")) == (2, ["0.txt"])
    assert (len(backend.requests), "only keyword search until added again" in caplog.text) == (2, True)
    backend.on("POST", "/v1/embeddings", respond_with_embeddings)
    assert search_filenames(client, vector_store.id, "automobile") == []
    ids = [file.id for file in client.files.list()]
    get_vector_stores_resource(client).file_batches.create_and_poll(vector_store.id, file_ids=ids)
    assert search_filenames(client, vector_store.id, "automobile")[0] == "0.txt"


def test_export_restores_files_and_vector_stores(sync_client, backend, monkeypatch):
    vector_stores_api = get_vector_stores_resource(sync_client)
    vector_store, deleted_vector_store = (
        create_indexed_vector_store(sync_client, "tacos", "", name="Menus"),
        create_indexed_vector_store(sync_client, "secret"),
    )
    soup = upload_file(sync_client, "soup", "soup.txt")
    batch = vector_stores_api.file_batches.create(
        vector_store.id, file_ids=[soup.id], extra_body={"attributes": {"hot": True}}
    )
    wait_for_indexing(sync_client, vector_store.id)
    run_shim_command("export", "earlier")
    sync_client.files.delete(vector_stores_api.files.list(deleted_vector_store.id).data[0].id)
    vector_stores_api.delete(deleted_vector_store.id)

    def list_all_objects(client):
        vector_stores_api = get_vector_stores_resource(client)
        objects = [*client.files.list(), *vector_stores_api.list(), *vector_stores_api.files.list(vector_store.id)]
        return [*objects, vector_stores_api.file_batches.retrieve(batch.id, vector_store_id=vector_store.id)]

    assert "3 files, 1 vector stores to backup" in run_shim_command("export", "backup")[1]
    assert "secret" not in Path("backup").read_text()
    monkeypatch.setenv("SHIM_STORE", "sqlite:///second.db")
    assert "have been indexed" in run_shim_command("import", "backup")[1]
    assert "Skipped 1 vector stores that have been deleted" in run_shim_command("import", "earlier")[1]
    restored = shim.OpenAI(base_url=backend.url, api_key="sk-first-key")
    assert list_all_objects(restored) == list_all_objects(sync_client)
    assert (search_filenames(restored, vector_store.id, "soup"), restored.files.content(soup.id).content) == (
        ["soup.txt"],
        b"soup",
    )
    with pytest.raises(openai.PermissionDeniedError, match="trust_all_keys"):
        restored.with_options(api_key="sk-another-key").files.content(soup.id)
