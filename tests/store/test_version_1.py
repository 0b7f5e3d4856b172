"""Stores and exports of release 0.1.0 open without data loss."""

import base64
import copy
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
import time_machine

import shim
from tests.support import version_1
from tests.support.app import Chat, get_input_texts
from tests.support.commands import run_shim_command
from tests.support.gateway import serve_in_thread
from tests.support.hosted import PNG
from tests.support.legacy_service import LegacyService
from tests.support.sql import snapshot_store
from tests.support.version_1 import EXPORTS, IDS, KEYS, RECORDED, create_redirected_client, read_export_records

store_only = pytest.mark.parametrize("source", ["store"], indirect=True)
export_only = pytest.mark.parametrize("source", ["export"], indirect=True)


@pytest.fixture(params=["store", "export"], autouse=True)
def source(request, isolated_environment, store_url):
    version_1.copy_settings()
    with version_1.freeze_at_recording_time():
        if request.param == "store":
            version_1.restore_store(store_url)
        else:
            for tenant, export in EXPORTS.items():
                run_command(tenant, "import", export)
        yield request.param


def run_command(tenant, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHIM_TENANT", tenant)
        status, output = run_shim_command(*arguments)
    assert status == 0, output
    return output


def export_records(tenant=""):
    run_command(tenant, "migrate")
    run_command(tenant, "export", f"again-{tenant}.jsonl")
    return read_export_records(f"again-{tenant}.jsonl")


def load_export_with_owners(export):
    """Returns the records of `export`, in which a thread has the owner of the first owned assistant that ran on it."""
    export_by_key = read_export_records(export)
    runs = [record["value"] for (kind, _), record in export_by_key.items() if kind == "shim.run"]
    for (kind, id), record in export_by_key.items():
        if kind == "shim.thread":
            assistants = [
                export_by_key.get(("shim.assistant", run["assistant_id"]), {}) for run in runs if run["thread_id"] == id
            ]
            record["owner"] = next((assistant["owner"] for assistant in assistants if assistant.get("owner")), None)
    return export_by_key


def get_exported_value(kind, id):
    return read_export_records(EXPORTS[""])[f"shim.{kind}", id]["value"]


def build_chat(client, name):
    chat = Chat.__new__(Chat)
    chat.client, chat.id, chat.assistant = client, IDS[f"{name}_thread"], SimpleNamespace(id=IDS[f"{name}_assistant"])
    return chat


def assert_responses(responses, client, get_response):
    assert responses
    for request_key, expected in responses.items():
        kind, _, id = request_key.partition(" ")
        if kind == "history":
            assert shim.history(client, id) == expected, request_key
        elif kind == "content":
            assert client.files.content(id).content == base64.b64decode(expected), request_key
        else:
            assert get_response(request_key) == expected, request_key
            path, separator, query = request_key.partition("?")
            for item in expected.get("data", []):
                assert get_response(f"{path}/{item['id']}{separator}{query}") == item, request_key


def add_tool_defaults(response):
    """Returns the recorded `response` with the tool keys that release 0.1.0 omitted."""

    def set_defaults(value):
        for tool in value.get("tools", []) if value.get("object") in ("assistant", "thread.run") else []:
            if tool["type"] == "function":
                tool["function"].setdefault("description", None)
                tool["function"].setdefault("parameters", {"type": "object", "properties": {}})
            elif tool["type"] == "file_search":
                tool["file_search"]["ranking_options"].setdefault("hybrid_search", None)
        return value

    return json.loads(json.dumps(response), object_hook=set_defaults)


def test_every_recorded_response_is_reproduced(source, backend):
    # An export has no leases or partial output. The last test covers those runs.
    excluded_ids = [IDS["killed_thread"], IDS["cancelling_thread"]] if source == "export" else []
    for key in ("first", "other", "second"):
        # Some threads were run with another key's assistant, so that key owns them after the migration.
        client = create_redirected_client(backend, key, trust_all_keys=True)
        responses = {
            request_key: response
            for request_key, response in RECORDED[key].items()
            if not any(id in request_key for id in excluded_ids)
        }
        assert_responses(
            add_tool_defaults(responses), client, lambda path, client=client: client.get(path, cast_to=object)
        )
    assert {request.method for request in backend.requests} <= {"GET"}


def test_every_recorded_dashscope_response_is_reproduced(dashscope):
    (mixin,) = (cls for cls in dashscope.Threads.__mro__ if cls.__name__ == "GetStatusMixin")

    def get_response(path):
        """Returns the raw JSON, because the SDK's objects differ between its versions."""
        response = mixin.get.__func__(dashscope.Threads, "", path=path[1:], flattened_output=True)
        return {name: value for name, value in response.items() if name not in ("status_code", "request_id")}

    assert dashscope.api_key == KEYS["dashscope"]
    assert_responses(RECORDED["dashscope"], dashscope, get_response)


def test_documents_export_unchanged_and_retain_other_keys_on_update(backend):
    expected = load_export_with_owners(EXPORTS[""])
    assert expected["shim.thread", IDS["open_thread"]]["owner"]
    assert (export_records(), export_records("second")) == (expected, load_export_with_owners(EXPORTS["second"]))

    Path("shim.toml").unlink()  # A process that declares an assistant stores changes beside its document, not in it.
    client, metadata = create_redirected_client(backend, trust_all_keys=True), {"rewritten": "yes"}
    paths = {
        "shim.assistant": "/assistants/{id}",
        "shim.thread": "/threads/{id}",
        "shim.message": "/threads/{thread_id}/messages/{id}",
        "shim.run": "/threads/{thread_id}/runs/{id}",
    }
    for (kind, _), record in expected.items():
        if kind in paths and not (kind == "shim.run" and record["value"]["status"] in ("in_progress", "cancelling")):
            client.post(paths[kind].format(**record["value"]), body={"metadata": metadata}, cast_to=object)
            record["value"]["metadata"] = metadata
    expected["shim.thread", IDS["moved_thread"]]["value"]["twin"]["changes"]["metadata"] = metadata
    assert export_records() == expected


def test_pending_tool_calls_complete_and_declared_assistants_retain_updates(backend):
    chat = build_chat(create_redirected_client(backend), "open")
    backend.reply('{"sky": "sunny"}')
    run = list(chat.submit_outputs(chat.get_run(SimpleNamespace(id=IDS["open_run"])), stream=True))[-1].data
    assert (run.id, run.status, chat.get_transcript()[-1]) == (IDS["open_run"], "completed", '{"sky": "sunny"}')

    (request,) = backend.requests
    calls = ["function_call"] * 2 + ["function_call_output"] * 2
    assert get_input_texts(request) == ["reasoning", "Noted.", "Oslo and Lima?", "reasoning", *calls]
    (reasoning,) = get_exported_value("run", run.id)["pending_calls"][0]["native"]["lead"]
    assert request.body["input"][3] == reasoning and reasoning["encrypted_content"]
    parameters = [request.body[name] for name in ("model", "instructions", "temperature", "parallel_tool_calls")]
    assert parameters == ["test-model", "Be brief.\n\nUse Celsius.", 0.4, False]

    assistants = chat.client.beta.assistants
    assert assistants.retrieve("asst_declared").instructions == "Updated through the API."
    assert assistants.retrieve("asst_declared-dashscope").name == "已更新"


def test_generated_files_container_and_vector_store_are_retained(backend, hosted_tools):
    chat = build_chat(create_redirected_client(backend), "tools")
    assert [chat.client.files.content(IDS[name]).content for name in ("chart", "table")] == [PNG, b"a,b\n1,2\n\x00\xff"]

    hosted_tools.vector_stores["vs_1"], hosted_tools.containers["cntr_2"] = (
        {"file-menu": "completed"},
        ["file-a", "file-data"],
    )
    backend.reply("Done.")
    assert chat.stream_run()[-1].data.status == "completed"
    request = backend.requests[-1]
    assert {"reasoning", "file_search_call", "code_interpreter_call"} <= set(get_input_texts(request))
    assert {"type": "code_interpreter", "container": "cntr_2"} in request.body["tools"]
    assert hosted_tools.list_searchable_files(request.body) == ["file-menu", "file-later"]
    chat.client.beta.threads.delete(chat.id)
    assert (hosted_tools.vector_stores, hosted_tools.containers) == ({}, {})


def test_moved_thread_still_syncs_with_the_legacy_service(backend):
    legacy_service = LegacyService(backend)
    vars(legacy_service).update(copy.deepcopy(RECORDED["old_service"]), id_counter=itertools.count(1000))
    chat = build_chat(create_redirected_client(backend, rollout=0), "moved")
    before, proxy_assistant_id = (
        legacy_service.get_transcript(chat.id),
        legacy_service.runs[chat.id][-1]["asked"]["assistant_id"],
    )
    chat.assistant.id = "asst_declared"
    assert chat.stream_run()[-1].data.status == "completed"

    assert before[0] == "First."
    assert chat.get_transcript() == [*before[1:], "Not copied yet.", "old saw 9"]
    *copied_texts, quotation, question, answer = legacy_service.get_transcript(chat.id)
    assert [*copied_texts, question, answer] == chat.get_transcript() and quotation.endswith("returned:]\nsunny")
    assert legacy_service.threads[chat.id]["metadata"] == {"pending": "yes"}
    assert legacy_service.runs[chat.id][-1]["asked"]["assistant_id"] == proxy_assistant_id
    assert legacy_service.assistants == RECORDED["old_service"]["assistants"]


@store_only
def test_export_and_dry_run_require_migration(store_url):
    before = snapshot_store(store_url)
    for arguments in (["export", "again.jsonl"], ["import", "--dry-run", EXPORTS[""]]):
        status, output = run_shim_command(*arguments)
        assert status == 1 and "Run `shim migrate` first" in output
    assert not Path("again.jsonl").exists()
    assert snapshot_store(store_url) == before


@store_only
def test_import_migrates_the_store():
    assert "Imported 0 assistants, 0 threads, 0 messages" in run_command("", "import", EXPORTS[""])


@store_only
def test_a_declared_assistant_is_restored_with_its_update_after_the_app_has_started(backend, monkeypatch):
    monkeypatch.setenv("SHIM_STORE", "sqlite:///new.db")
    assistants = create_redirected_client(backend).beta.assistants
    assistants.retrieve("asst_declared")
    run_command("", "import", EXPORTS[""])
    assert assistants.retrieve("asst_declared").instructions == "Updated through the API."


@store_only
def test_outcome_counts_are_unchanged():
    run_command("", "migrate")
    unknown = dict.fromkeys(("cached_tokens", "cached_share", "reasoning_tokens"))
    for tenant, recorded in RECORDED["status"].items():
        status = json.loads(run_command(tenant, "status", "--json"))
        metrics_by_backend = recorded["sides"]
        assert {(row["side"], row["model"], row["assistant_id"], row["runs"]) for row in status.pop("breakdown")} == {
            (name, None, None, metrics["runs"]) for name, metrics in metrics_by_backend.items() if metrics["runs"]
        }
        for name, metrics in status["sides"].items():
            assert {key: metrics[key] for key in unknown} == unknown or not metrics_by_backend[name]["runs"]
            assert metrics_by_backend[name].items() <= metrics.items()
        assert (status["rollout"], status["sides"].keys()) == (recorded["rollout"], metrics_by_backend.keys())


@store_only
def test_active_runs_are_counted_once_they_expire():
    run_command("", "migrate")

    def get_counts():
        metrics = json.loads(run_command("", "status", "--json", "--hours", "1000000"))["sides"]["default"]
        return metrics["failures"], metrics["unknown_outcomes"], metrics["input_tokens"]

    assert get_counts() == (3, 3, 866)
    with time_machine.travel(5_000_000_000):  # After the expiry of the run that is waiting for tool outputs.
        assert get_counts() == (5, 1, 866 + 149)


@store_only
def test_deleted_objects_remain_deleted_and_work_as_cursors(backend):
    client = create_redirected_client(backend, adopt_threads=True)
    messages = f"/threads/{IDS['open_thread']}/messages"
    for path in (
        f"/assistants/{IDS['deleted_assistant']}",
        f"/threads/{IDS['deleted_thread']}",
        f"{messages}/{IDS['deleted_message']}",
    ):
        with pytest.raises(openai.NotFoundError):
            client.get(path, cast_to=object)
    with pytest.raises(openai.NotFoundError):
        client.beta.threads.messages.create(IDS["deleted_thread"], role="user", content="Adopt me.")
    page = client.get(f"{messages}?order=asc&after={IDS['deleted_message']}", cast_to=object)
    assert page["data"] == RECORDED["first"][messages]["data"][::-1]


@store_only
def test_gateway_enforces_migrated_file_grants(backend, monkeypatch):
    keys = {"second": KEYS["second"], "third": "sk-third-key"}
    for tenant, key in keys.items():
        monkeypatch.setenv(f"KEY_{tenant.upper()}", key)
    gateway = {"drain_seconds": 0, "tenants": {tenant: {"key_envs": f"KEY_{tenant.upper()}"} for tenant in keys}}
    backend.on("GET", f"/v1/files/{IDS['uploaded']}/content", lambda request: b"a")
    with serve_in_thread(backend_url=backend.url, backend_key="sk-backend-key", gateway=gateway) as origin:
        second, third = (openai.OpenAI(base_url=f"{origin}/v1", api_key=key, max_retries=0) for key in keys.values())
        assert second.files.content(IDS["uploaded"]).content == b"a"
        with pytest.raises(openai.NotFoundError):
            third.files.content(IDS["uploaded"])


@export_only
def test_runs_exported_while_active_terminate_and_unlock_their_threads(backend):
    backend.default = lambda request: "Again."
    client = create_redirected_client(backend)
    for name, terminal_statuses in (("killed", ("completed", "failed")), ("cancelling", ("cancelled",))):
        chat = build_chat(client, name)
        assert chat.wait_for_run(chat.runs.list(chat.id).data[0]).status in terminal_statuses
        assert chat.get_transcript()[0] == "Hello?"
        chat.assert_usable(backend)
