"""A thread's managed vector store expires, and is rebuilt when a run needs it."""

import subprocess
import sys
import time

import pytest
import time_machine

from shim.engine.runner import heartbeat
from shim.testing import HttpError, Pause
from tests.support import version_1
from tests.support.app import Chat
from tests.support.commands import run_shim_command
from tests.support.legacy_service import LegacyService
from tests.support.rollout import intercept_once, set_flag
from tests.support.tools import FILE_SEARCH_TOOLS, build_attachments, build_search_resources

WEEK_EXPIRY = {"anchor": "last_active_at", "days": 7}
CHUNKING_STRATEGY = {"type": "static", "static": {"max_chunk_size_tokens": 200, "chunk_overlap_tokens": 50}}
INLINE_VECTOR_STORE = {
    "file_ids": ["file-1", "file-2"],
    "chunking_strategy": CHUNKING_STRATEGY,
    "metadata": {"topic": "lunch"},
}
ALL_FILE_IDS = "file-1 file-2 file-3"
EXPIRED_FILES_PATH = "/v1/vector_stores/vs_1/files"


@pytest.fixture(autouse=True)
def searchable_files_responder(backend, hosted_tools):
    backend.default = lambda request: " ".join(sorted(hosted_tools.list_searchable_files(request))) or "Nothing."


def create_expired_chat(client, hosted):
    """Returns a chat whose vector store, vs_1, has expired. It has two inline files and one attachment."""
    chat = Chat(client, question=None, tools=FILE_SEARCH_TOOLS)
    chat.id = client.beta.threads.create(tool_resources={"file_search": {"vector_stores": [INLINE_VECTOR_STORE]}}).id
    assert run_search(chat, "file-3") == ALL_FILE_IDS
    hosted.expired_ids.add("vs_1")
    return chat


@pytest.fixture
def chat(client, hosted_tools):
    return create_expired_chat(client, hosted_tools)


def run_search(chat, *file_ids):
    chat.add_message("Read this", **build_attachments(*file_ids))
    run = chat.run_and_wait()
    assert (run.status, run.last_error) == ("completed", None)
    return chat.get_transcript()[-1]


def get_vector_store_ids(chat):
    return chat.client.beta.threads.retrieve(chat.id).tool_resources.file_search.vector_store_ids


def pause_at_second_file(backend):
    """Pauses a rebuild when vs_2 has all the files and has indexed the first."""
    pause = Pause(20)
    intercept_once(backend, "GET", "/v1/vector_stores/vs_2/files/file-2", lambda request: [pause, HttpError(500)])
    return pause


def test_thread_vector_store_expires_and_assistant_vector_store_does_not(client, hosted_tools):
    inline = {"file_search": {"vector_stores": [{"file_ids": ["file-1"]}]}}
    chat = Chat(client, tools=FILE_SEARCH_TOOLS, tool_resources=inline)
    run_search(chat, "file-2")
    client.beta.threads.create(tool_resources=inline)
    assert [settings.get("expires_after") for settings in hosted_tools.vector_store_settings.values()] == [
        None,
        WEEK_EXPIRY,
        WEEK_EXPIRY,
    ]


def test_vector_store_is_created_without_expiry_if_the_backend_rejects_it(sync_client, backend, hosted_tools, caplog):
    intercept_once(
        backend, "POST", "/v1/vector_stores", lambda request: HttpError(400, "Unknown parameter: 'expires_after'.")
    )
    chat = Chat(sync_client, tools=FILE_SEARCH_TOOLS)
    assert (run_search(chat, "file-1"), hosted_tools.vector_store_settings) == ("file-1", {"vs_1": {"name": chat.id}})
    assert "rejects expires_after" in caplog.text


@pytest.mark.parametrize("new_file_ids", [[], ["file-4"]])
@pytest.mark.parametrize("listing", ["given", HttpError(400, "It is expired."), {"data": []}, {"data": None}])
def test_expired_vector_store_is_rebuilt_with_its_files_and_chunking(
    chat, backend, hosted_tools, listing, new_file_ids
):
    for expired_id, replacement_id in (("vs_1", "vs_2"), ("vs_2", "vs_3")):
        hosted_tools.expired_ids.add(expired_id)
        if listing != "given":
            backend.on("GET", f"/v1/vector_stores/{expired_id}/files", lambda request: listing)
        assert run_search(chat, *(new_file_ids if expired_id == "vs_1" else [])) == " ".join(
            [ALL_FILE_IDS, *new_file_ids]
        )
        assert get_vector_store_ids(chat) == list(hosted_tools.vector_stores) == [replacement_id]
        assert hosted_tools.vector_store_settings[replacement_id] == {
            "expires_after": WEEK_EXPIRY,
            "metadata": {"topic": "lunch"},
        }
        chunking = [
            hosted_tools.file_options[replacement_id, id].get("chunking_strategy") for id in ALL_FILE_IDS.split()
        ]
        assert chunking == [CHUNKING_STRATEGY, CHUNKING_STRATEGY, None]
    chat.client.beta.threads.delete(chat.id)
    assert hosted_tools.vector_stores == {}


def test_turn_requests_the_vector_store_once(chat, backend):
    run_search(chat)
    backend.requests.clear()
    run_search(chat)
    assert [request.path for request in backend.requests] == ["/v1/vector_stores/vs_2", "/v1/responses"]


def test_rebuild_retains_the_apps_changes_to_the_vector_store(chat, hosted_tools):
    day_expiry = {**WEEK_EXPIRY, "days": 1}
    hosted_tools.vector_store_settings["vs_1"] |= {"expires_after": day_expiry, "name": "Menus"}
    del hosted_tools.vector_stores["vs_1"]["file-1"]
    hosted_tools.vector_stores["vs_1"]["file-own"] = "completed"
    hosted_tools.file_options["vs_1", "file-own"] = {
        "attributes": {"year": 2020},
        "chunking_strategy": {"type": "other"},
    }
    assert run_search(chat) == "file-2 file-3 file-own"
    assert hosted_tools.file_options["vs_2", "file-own"] == {"attributes": {"year": 2020}}
    assert hosted_tools.vector_store_settings["vs_2"] == {
        "expires_after": day_expiry,
        "name": "Menus",
        "metadata": {"topic": "lunch"},
    }


def test_rebuild_logs_and_skips_a_deleted_file(chat, backend, hosted_tools, caplog):
    hosted_tools.deleted_files.add("file-1")
    backend.on("GET", "/v1/vector_stores/vs_2/files/file-2", lambda request: HttpError(404, "No file 'file-2'."))
    assert run_search(chat) == "file-3"
    assert caplog.messages == [
        f"File {id} is deleted or cannot be indexed, so the new vector store of thread {chat.id} lacks it"
        for id in ("file-1", "file-2")
    ]


def test_rebuild_retries_a_file_after_a_server_error(chat, backend):
    failed = {"status": "failed", "last_error": {"code": "server_error", "message": "Oops."}}
    intercept_once(backend, "GET", "/v1/vector_stores/vs_2/files/file-2", lambda request: failed)
    assert run_search(chat) == ALL_FILE_IDS


@pytest.mark.parametrize(
    ("method", "path"),
    [("GET", "/vs_1"), ("GET", "/vs_1/files"), ("POST", ""), ("POST", "/vs_2/files"), ("GET", "/vs_2/files/file-3")],
)
def test_an_outage_fails_one_run_and_loses_nothing(create_client, backend, hosted_tools, method, path):
    chat = create_expired_chat(create_client(max_retries=0), hosted_tools)
    outage = HttpError(503, headers={"x-should-retry": "false"})
    intercept_once(backend, method, "/v1/vector_stores" + path, lambda request: outage)
    chat.add_message("And this", **build_attachments("file-4"))
    assert (chat.run_and_wait().status, get_vector_store_ids(chat)) == ("failed", ["vs_1"])
    assert (run_search(chat), list(hosted_tools.vector_stores)) == (f"{ALL_FILE_IDS} file-4", ["vs_2"])


@pytest.mark.parametrize("intervening_change", ["nothing", "expiry", "removal", "deletion"])
def test_a_cancelled_rebuild_is_finished_by_the_next_run(chat, backend, hosted_tools, intervening_change):
    pause = pause_at_second_file(backend)
    run = chat.start_run()
    assert pause.reached.wait(20)
    chat.cancel_run(run)
    assert (chat.wait_for_run(run).status, get_vector_store_ids(chat)) == ("cancelled", ["vs_1"])
    backend.requests.clear()
    if intervening_change == "nothing":
        assert (run_search(chat), list(hosted_tools.vector_stores)) == (ALL_FILE_IDS, ["vs_2"])
        assert [request.path for request in backend.requests if request.method == "POST"] == ["/v1/responses"]
    elif intervening_change == "expiry":
        hosted_tools.expired_ids.add("vs_2")
        assert (run_search(chat), list(hosted_tools.vector_stores)) == (ALL_FILE_IDS, ["vs_3"])
    elif intervening_change == "removal":
        del hosted_tools.vector_stores["vs_1"]["file-1"]
        assert (run_search(chat), list(hosted_tools.vector_stores)) == ("file-2 file-3", ["vs_3"])
    chat.client.beta.threads.delete(chat.id)
    assert hosted_tools.vector_stores == {}


@pytest.mark.slow
def test_a_killed_rebuild_loses_nothing(sync_client, backend, hosted_tools):
    chat, pause = create_expired_chat(sync_client, hosted_tools), pause_at_second_file(backend)
    chat.add_message("Again")
    runs = f"shim.OpenAI(base_url={backend.url!r}, api_key='sk-first-key').beta.threads.runs"
    program = f"import shim; list({runs}.create({chat.id!r}, assistant_id={chat.assistant.id!r}, stream=True))"
    with subprocess.Popen([sys.executable, "-Wignore", "-c", program]) as process:
        reached = pause.reached.wait(60)
        process.kill()
    assert reached and get_vector_store_ids(chat) == ["vs_1"]
    with time_machine.travel(time.time() + heartbeat.LEASE_SECONDS + 1):
        chat.wait_for_run(chat.runs.list(chat.id).data[0])
        assert (run_search(chat), list(hosted_tools.vector_stores)) == (ALL_FILE_IDS, ["vs_2"])


def test_vector_store_that_the_app_sets_during_a_rebuild_is_retained(chat, backend, hosted_tools):
    hosted_tools.vector_stores["vs_mine"] = {"file-mine": "completed"}
    pause = pause_at_second_file(backend)
    run = chat.start_run()
    assert pause.reached.wait(20)
    chat.client.beta.threads.update(chat.id, tool_resources=build_search_resources("vs_mine"))
    pause.released.set()
    assert (chat.wait_for_run(run).status, chat.get_transcript()[-1]) == ("completed", "file-mine")
    assert (get_vector_store_ids(chat), list(hosted_tools.vector_stores)) == (["vs_mine"], ["vs_1", "vs_mine"])


def test_undeletable_expired_vector_store_is_deleted_with_the_thread(chat, backend, hosted_tools):
    intercept_once(backend, "DELETE", "/v1/vector_stores/vs_1", lambda request: HttpError(403))
    assert (run_search(chat), list(hosted_tools.vector_stores)) == (ALL_FILE_IDS, ["vs_1", "vs_2"])
    chat.client.beta.threads.delete(chat.id)
    assert hosted_tools.vector_stores == {}


def test_vector_store_that_expires_during_attachment_indexing_is_rebuilt(chat, backend):
    intercept_once(backend, "GET", "/v1/vector_stores/vs_1", lambda request: {"status": "completed"})
    assert run_search(chat, "file-4") == f"{ALL_FILE_IDS} file-4"


def test_vector_store_that_the_app_deleted_is_not_rebuilt(chat, backend, hosted_tools):
    del hosted_tools.vector_stores["vs_1"]
    assert (run_search(chat), hosted_tools.vector_stores) == ("Nothing.", {})
    assert run_search(chat, "file-4") == "file-4"


def test_expired_app_vector_store_is_not_replaced(client, hosted_tools):
    hosted_tools.vector_stores["vs_mine"] = {"file-1": "completed"}
    hosted_tools.expired_ids.add("vs_mine")
    chat = Chat(client, tools=FILE_SEARCH_TOOLS)
    client.beta.threads.update(chat.id, tool_resources=build_search_resources("vs_mine"))
    chat.run_and_wait()
    chat.add_message("Read this", **build_attachments("file-2"))
    assert chat.run_and_wait().status == "completed"
    assert get_vector_store_ids(chat) == list(hosted_tools.vector_stores) == ["vs_mine", "vs_1"]
    assert list(hosted_tools.vector_stores["vs_1"]) == ["file-2"]


def test_the_record_of_the_files_survives_an_export(chat, create_client, backend, monkeypatch):
    assert run_shim_command("export", "backup.jsonl")[0] == 0
    monkeypatch.setenv("SHIM_STORE", "sqlite:///restored.db")
    assert run_shim_command("import", "backup.jsonl")[0] == 0
    backend.on("GET", EXPIRED_FILES_PATH, lambda request: HttpError(404))
    chat.client = create_client()
    assert run_search(chat) == ALL_FILE_IDS


def test_remote_thread_is_updated_with_the_replacement_vector_store(create_client, backend, hosted_tools):
    legacy_service = LegacyService(backend)
    set_flag(100)
    chat = create_expired_chat(create_client(), hosted_tools)
    for percent in (0, 100, 0):
        set_flag(percent)
        run_search(chat)
    assert [thread["tool_resources"] for thread in legacy_service.threads.values()] == [build_search_resources("vs_2")]


def test_version_1_vector_store_is_rebuilt_from_message_attachments(backend, hosted_tools, store_url):
    version_1.copy_settings()
    version_1.restore_store(store_url)
    hosted_tools.vector_stores["vs_1"], hosted_tools.containers["cntr_2"] = {"file-menu": "completed"}, []
    next(hosted_tools._id_counter)
    backend.on("GET", EXPIRED_FILES_PATH, lambda request: HttpError(404))
    with version_1.freeze_at_recording_time():
        chat = Chat(version_1.create_redirected_client(backend), question=None, tools=FILE_SEARCH_TOOLS)
        chat.id = version_1.IDS["tools_thread"]
        before = run_search(chat, "file-new")
        hosted_tools.expired_ids.add("vs_1")
        assert run_search(chat) == before and {"file-menu", "file-new"} <= set(before.split())
        assert get_vector_store_ids(chat) == list(hosted_tools.vector_stores) == ["vs_2"]
