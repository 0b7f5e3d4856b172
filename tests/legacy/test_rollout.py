"""The rollout from a legacy service to Responses ("legacy"), and from one model to another ("model")."""

import itertools
import logging
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import openai
import pytest
import time_machine

import shim
from shim.engine.operations import rollout as rollout_operations
from shim.settings.schema import Rollout
from shim.testing import Backend, Call, Cut, HttpError, Reasoning, Text
from tests.support.app import Chat, get_event_names, get_input_texts, get_text_deltas
from tests.support.commands import run_shim_command
from tests.support.dashscope_app import DashScopeChat, get_event_payloads
from tests.support.legacy_service import LegacyService
from tests.support.rollout import get_rollout_status, reply_with_message_count, run_turn, set_flag
from tests.support.settings import write_settings


@pytest.fixture
def legacy_service(backend):
    backend.default = reply_with_message_count
    set_flag(0)
    return LegacyService(backend)


@pytest.fixture(params=["legacy", "model"])
def rollout_kind(request, backend):
    if request.param == "legacy":
        request.getfixturevalue("legacy_service")
    else:
        backend.default = lambda body: reply_with_message_count(body, "new" if body["model"] == "new" else "old")
        set_flag(0, rollout_kind="model")
    return request.param


@pytest.mark.timeout(900)
@pytest.mark.parametrize("count", [12, pytest.param(400, marks=pytest.mark.slow)])
def test_rollout_and_rollback_preserve_every_transcript(backend, rollout_kind, request, count):
    client = shim.OpenAI(base_url=backend.url, api_key="k")
    chat = Chat(client, question=None)
    transcripts = {client.beta.threads.create().id: [] for _ in range(count)}
    moved_ids = []
    for step, percent in enumerate([0, 10, 50, 100, 0]):
        set_flag(percent, rollout_kind=rollout_kind)
        moved_ids.append(set())
        for chat.id, transcript in transcripts.items():
            output_text = run_turn(chat, f"Question {step}")
            assert output_text[3:] == f" saw {2 * step + 1}"
            transcript += [f"Question {step}", output_text]
            if output_text.startswith("new"):
                moved_ids[-1].add(chat.id)

    assert moved_ids[0] == moved_ids[4] == set() and moved_ids[1] <= moved_ids[2] <= moved_ids[3] == set(transcripts)
    if count == 400:
        assert 12 < len(moved_ids[1]) < 72 and 150 < len(moved_ids[2]) < 250
    for chat.id, transcript in transcripts.items():
        assert chat.get_transcript() == transcript
        assert (
            rollout_kind == "model" or request.getfixturevalue("legacy_service").get_transcript(chat.id) == transcript
        )
    assert [metrics["runs"] for metrics in get_rollout_status().values()] == [
        5 * count - sum(map(len, moved_ids)),
        sum(map(len, moved_ids)),
    ]


def test_backend_selection_is_stable_across_processes_and_releases():
    def list_moved_indexes(percent):
        rollout = Rollout(percent=percent)
        return [
            index
            for index in range(20)
            if rollout_operations.select_backend(rollout, rollout_operations.Candidate(f"thread_{index}", "", {}), None)
            == "default"
        ]

    assert (list_moved_indexes(0), list_moved_indexes(30), list_moved_indexes(100)) == (
        [],
        [1, 5, 9, 10, 16, 17],
        list(range(20)),
    )


@pytest.mark.parametrize(("first_percent", "second_percent", "backend_label"), [(0, 100, "old"), (100, 0, "new")])
@pytest.mark.parametrize("has_moved", [False, True])
def test_run_finishes_on_backend_where_it_started(
    create_client, rollout_kind, first_percent, second_percent, backend_label, has_moved
):
    chat = Chat(create_client(), question=None)
    if has_moved:
        set_flag(100, rollout_kind=rollout_kind)
        run_turn(chat)
    set_flag(first_percent, rollout_kind=rollout_kind)
    chat.add_message("call it")
    run = chat.stream_run()[-1].data
    set_flag(second_percent, rollout_kind=rollout_kind)
    with pytest.raises(openai.BadRequestError, match="already has an active run"):
        chat.start_run()
    events = list(chat.submit_outputs(run, stream=True))
    assert ("".join(get_text_deltas(events)), events[-1].data.id, events[-1].data.status) == (
        f"{backend_label} got sunny",
        run.id,
        "completed",
    )
    has_quoted_call = rollout_kind == "legacy" and second_percent == 0
    assert run_turn(chat) == f"{'new' if second_percent else 'old'} saw {3 + 2 * has_moved + has_quoted_call}"
    assert chat.get_run(run).status == "completed"


def test_unmoved_threads_are_forwarded_byte_for_byte_at_zero_percent(create_client, backend, legacy_service):
    assistant = create_client().beta.assistants.create(model="m")
    exchanges = []
    for package in (openai, shim):
        legacy_service.id_counter = itertools.count(100)
        backend.requests.clear()
        threads = create_client(package, default_query={"a b": "é"}).beta.threads
        raw, streaming, question = (
            threads.with_raw_response,
            threads.with_streaming_response,
            {"role": "user", "content": "é"},
        )
        with time_machine.travel(1e9, tick=False):
            response_bodies = [
                raw.create(messages=[question]).content,
                raw.messages.list("thread_old100", limit=1).content,
            ]
            for response_manager in (
                streaming.runs.create("thread_old100", assistant_id=assistant.id, stream=True),
                streaming.create_and_run(assistant_id=assistant.id, thread={"messages": [question]}, stream=True),
            ):
                with response_manager as response:
                    response_bodies.append(response.read())
        exchanges.append(
            (
                response_bodies,
                [(request.method, request.path, request.headers, request.content) for request in backend.requests],
            )
        )
    (expected_bodies, expected_requests), (bodies, requests) = exchanges
    assert bodies == expected_bodies
    assert [request for request in requests if request in expected_requests] == expected_requests
    assert {request[0] for request in requests if request not in expected_requests} == {"GET"}  # For the backups.


PROGRAM = """
import sys, shim
client = shim.OpenAI(base_url=sys.argv[1], api_key="k")
list(client.beta.threads.runs.create(sys.argv[2], assistant_id=sys.argv[3], stream=True))
"""


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["in", "back"])
def test_a_kill_during_a_copy_loses_and_duplicates_nothing(backend, legacy_service, direction):
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k"), question=None)
    expected = ["Same", run_turn(chat, "Same")]
    set_flag(100)
    reached, killed = threading.Event(), threading.Event()

    def block_until_killed(response):
        if not reached.is_set():
            reached.set()
            killed.wait(60)
        return response

    if direction == "back":
        for _ in range(3):
            expected += ["Same", run_turn(chat, "Same")]
        set_flag(0)
        # The service stores the third copy, but the process is killed before it receives the response.
        legacy_service.on_message_created = lambda message: (
            block_until_killed(None) if len(legacy_service.messages[chat.id]) == 5 else None
        )
    else:
        page = legacy_service.get_page
        legacy_service.get_page = lambda request, items: (
            block_until_killed(page(request, items)) if "messages" in request.path else page(request, items)
        )
    chat.add_message("Same")
    with subprocess.Popen([sys.executable, "-c", PROGRAM, backend.url, chat.id, chat.assistant.id]) as process:
        assert reached.wait(60)
        process.kill()
    killed.set()

    with time_machine.travel(time.time() + 30):
        run = chat.wait_for_run(chat.runs.list(chat.id).data[0]) if direction == "back" else chat.run_and_wait()
        expected += ["Same", f"{'old' if direction == 'back' else 'new'} saw {len(expected) + 1}"]
        assert (run.status, chat.get_transcript()) == ("completed", expected)
        set_flag(0)
        expected += ["Last", run_turn(chat, "Last")]
    assert chat.get_transcript() == legacy_service.get_transcript(chat.id) == expected


def test_deletions_updates_cancellations_and_direct_writes_are_synchronized(create_client, legacy_service):
    chat = Chat(create_client(), question=None)
    secret = chat.add_message("A secret")
    set_flag(100)
    assert run_turn(chat) == "new saw 2"
    chat.messages.delete(secret.id, thread_id=chat.id)
    chat.client.beta.threads.update(chat.id, metadata={"a": "b"})
    with time_machine.travel(time.time() + 2):
        create_client(openai).beta.threads.messages.create(chat.id, role="user", content="Direct")
    set_flag(0)
    chat.add_message("call it")
    assert (
        chat.wait_for_run(chat.cancel_run(chat.run_and_wait())).status
        == legacy_service.runs[chat.id][-1]["status"]
        == "cancelled"
    )
    assert (
        sorted(chat.get_transcript())
        == sorted(legacy_service.get_transcript(chat.id))
        == ["Direct", "Hello?", "call it", "new saw 2"]
    )
    assert legacy_service.threads[chat.id]["metadata"] == {"a": "b"}
    chat.client.beta.threads.delete(chat.id)
    assert legacy_service.threads == {}


def test_local_thread_and_assistant_can_run_on_legacy_service(create_client, legacy_service):
    declared = '[assistants.asst_ours]\nmodel = "m"\ninstructions = "Ours."'
    set_flag(100, declared)
    chat = Chat(create_client(), question=None)
    chat.assistant = chat.client.beta.assistants.retrieve("asst_ours")
    assert (run_turn(chat), legacy_service.threads) == ("new saw 1", {})
    set_flag(0, declared)
    assert (run_turn(chat), run_turn(chat)) == ("old saw 3", "old saw 5")
    ((remote_id, _),) = legacy_service.threads.items()
    assert legacy_service.runs[remote_id][0]["asked"]["instructions"] == "Ours." and len(legacy_service.assistants) == 1
    assert {message.thread_id for message in chat.messages.list(chat.id)} == {chat.id}

    chat.id = chat.client.beta.threads.create().id
    assert run_turn(chat) == "old saw 1"


def test_new_backend_uses_updates_to_remote_assistant(create_client, backend, legacy_service):
    chat = Chat(create_client(), instructions="First.")
    set_flag(100)
    chat.run_and_wait()
    chat.client.beta.assistants.update(chat.assistant.id, instructions="Second.")
    chat.run_and_wait()
    assert [request.body["instructions"] for request in backend.requests if request.path == "/v1/responses"] == [
        "First.",
        "Second.",
    ]
    assert legacy_service.assistants[chat.assistant.id]["instructions"] == "Second."


def test_rotated_key_uses_cached_assistant(create_client, backend, legacy_service):
    backend.projects = dict.fromkeys(["sk-first-key", "sk-rotated"], "proj_a")
    chat = Chat(create_client())
    set_flag(100)
    chat.run_and_wait()
    before = len(backend.requests)
    runs = create_client(api_key="sk-rotated").beta.threads.runs
    assert runs.create_and_poll(thread_id=chat.id, assistant_id=chat.assistant.id).status == "completed"
    paths = [request.path.partition("?")[0] for request in backend.requests[before:]]
    assert paths == [f"/v1/threads/{chat.id}/messages", "/v1/responses"]
    assert backend.probes[-1].path == "/v1/files?limit=1"


def test_create_and_run_selects_backend_by_new_thread_id(create_client, legacy_service):
    chat = Chat(create_client(), question=None)
    set_flag(50)
    backend_counts = Counter()
    for _ in range(10):
        thread = {"messages": [{"role": "user", "content": "Hi"}]}
        events = list(
            chat.client.beta.threads.create_and_run(assistant_id=chat.assistant.id, thread=thread, stream=True)
        )
        assert get_event_names(events)[:2] == ["created", "run.created"]
        chat.id, backend_label = events[0].data.id, get_text_deltas(events)[0][:3]
        assert run_turn(chat) == f"{backend_label} saw 3"
        backend_counts[backend_label] += 1
    assert len(backend_counts) == 2


def test_dashscope_rollout_and_rollback(dashscope, backend):
    service = LegacyService(backend, "dashscope")
    backend.default = reply_with_message_count
    set_flag(0)
    shim.install(tenant="t")
    chat = DashScopeChat(dashscope, "一")
    results = []
    for percent, question in ((0, "二"), (100, "call it"), (0, None)):
        set_flag(percent)
        events = chat.stream_run()
        if question:
            chat.add_message(question)
        else:
            events = chat.submit_outputs(events[-1][1], [{"output": "晴"}])
        results.append("".join(data.delta.content.text.value for data in get_event_payloads(events, "message.delta")))
    assert results == ["old saw 1", "new saw 3", "old got 晴"]
    listed = [message.content[0].text.value for message in dashscope.Messages.list(chat.id, order="asc").data]
    assert listed == ["一", "old saw 1", "二", "new saw 3", "call it", "old got 晴"]
    assert [text.rpartition("\n")[2] for text in service.get_transcript(chat.id)] == listed
    assert [item.get("output") or item.get("content") for item in shim.history(dashscope, chat.id)][-2:] == [
        "晴",
        "old got 晴",
    ]


@pytest.mark.parametrize(
    ("percent", "rules", "backend_label"),
    [
        (0, 'allow.threads = ["{thread}"]', "new"),
        (0, 'allow.assistants = "{assistant}"', "new"),
        (0, 'allow.metadata.plan = ["beta", "staff"]', "new"),
        (0, 'allow.metadata.plan = "staff"', "old"),
        (100, 'deny.metadata.plan = "beta"', "old"),
        (100, 'allow.assistants = ["{assistant}"]\ndeny.threads = ["{thread}"]', "old"),
    ],
)
def test_allow_and_deny_lists(backend, rollout_kind, percent, rules, backend_label):
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k"), question=None)
    chat.client.beta.threads.update(chat.id, metadata={"plan": "beta"})
    set_flag(percent, rules.format(thread=chat.id, assistant=chat.assistant.id), rollout_kind)
    assert run_turn(chat) == f"{backend_label} saw 1"


def test_rollout_function_is_called_once_per_run_and_failure_retains_last_backend(create_client, rollout_kind, caplog):
    results, calls = [KeyError("down"), True, KeyError("down"), "false", False], []

    def select_backend(thread):
        calls.append((thread.id, thread.assistant_id, thread.metadata))
        if isinstance(result := results.pop(0), Exception):
            raise result
        return result

    set_flag(1, rollout_kind=rollout_kind)
    chat = Chat(create_client(rollout=select_backend), question=None)
    with caplog.at_level(logging.ERROR, "shim"):
        assert [run_turn(chat)[:3] for _ in range(5)] == ["old", "new", "new", "new", "old"]
    assert calls == [(chat.id, chat.assistant.id, {})] * 5
    assert len(caplog.records) == 3 and "KeyError('down')" in caplog.text


@pytest.mark.parametrize("edit", ["[rollout", "[rollout]\npercent = 101", '[rollout]\nto = "typo"', "", None])
def test_invalid_edit_retains_last_valid_settings(backend, rollout_kind, caplog, edit):
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k"), question=None)
    Path("shim.toml").unlink() if edit is None else write_settings(edit)
    with caplog.at_level(logging.ERROR, "shim"):
        assert [run_turn(chat), run_turn(chat)] == ["old saw 1", "old saw 3"]
    assert len(caplog.records) == 1 and "Keeping the last good settings" in caplog.text
    set_flag(100, rollout_kind=rollout_kind)
    assert run_turn(chat) == "new saw 5"


def test_environment_overrides_percentage_but_not_backends(backend, rollout_kind, monkeypatch):
    set_flag(1, rollout_kind=rollout_kind)
    monkeypatch.setenv("SHIM_ROLLOUT", "100%")
    assert run_turn(Chat(shim.OpenAI(base_url=backend.url, api_key="k"), question=None)) == "new saw 1"
    monkeypatch.setenv("SHIM_ROLLOUT", "lots")
    with pytest.raises(shim.SettingsError, match="'SHIM_ROLLOUT' in the environment"):
        shim.OpenAI(api_key="k")


def test_named_backends_receive_only_their_configured_keys(create_client, backend, monkeypatch):
    monkeypatch.setenv("OLD_KEY", "old-key")
    with Backend() as service, Backend(reply_with_message_count) as local:
        LegacyService(service)
        legacy_settings = (
            f'from = "old"\nto = "local"\n[backends.old]\nurl = "{service.url}"\n'
            'api = "assistants"\nkey_env = "OLD_KEY"\n'
        )
        backend_settings = f'{legacy_settings}[backends.local]\nurl = "{local.url}"\nmodels = {{ "*" = "qwen3" }}'
        set_flag(0, backend_settings)
        chat = Chat(create_client(default_query={"key": "sk-first-key"}), question=None)
        assert run_turn(chat) == "old saw 1"
        set_flag(100, backend_settings)
        assert run_turn(chat) == "new saw 3"
    assert {(request.headers["authorization"], request.headers["openai-beta"]) for request in service.requests} == {
        ("Bearer old-key", "assistants=v2")
    }
    assert (local.requests[0].body["model"], backend.requests) == ("qwen3", [])
    assert "sk-first-key" not in str(service.requests + local.requests)
    monkeypatch.delenv("OLD_KEY")
    with pytest.raises(shim.SettingsError, match="OLD_KEY is not set"):
        create_client()


def test_fallback_happens_only_before_any_output_and_is_counted(create_client, backend, rollout_kind):
    chat = Chat(create_client(max_retries=0), question=None)
    set_flag(100, "fallback = true", rollout_kind)
    backend.reply(HttpError(500))
    chat.add_message("Hello?")
    events = chat.stream_run()
    assert ("".join(get_text_deltas(events)), get_event_names(events).count("run.created"), events[-1].data.status) == (
        "old saw 1",
        1,
        "completed",
    )
    backend.reply(Text("Half", Cut()))
    assert chat.run_and_wait().status == "failed"
    set_flag(100, rollout_kind=rollout_kind)
    backend.reply(HttpError(500))
    assert chat.run_and_wait().status == "failed"
    assert run_turn(chat) == "new saw 4"

    old_metrics, new_metrics = get_rollout_status().values()
    assert (old_metrics["runs"], old_metrics["failure_rate"], old_metrics["output_tokens"]) == (1, 0, 3)
    assert (new_metrics["runs"], new_metrics["failure_rate"], new_metrics["fallbacks"]) == (4, 0.75, 1)
    assert 0 < new_metrics["first_token_p50_seconds"] <= new_metrics["first_token_p95_seconds"]
    assert ["Failure", "rate", "0.0%", "75.0%"] in [line.split() for line in run_shim_command("status")[1].splitlines()]


def test_forwarded_runs_are_counted_once(create_client, legacy_service):
    chat = Chat(create_client(), "call it")
    run = chat.stream_run()[-1].data
    assert get_rollout_status()["legacy"]["runs"] == 0
    chat.wait_for_run(chat.submit_outputs(run))
    chat.get_run(run)
    metrics = get_rollout_status()["legacy"]
    assert (metrics["runs"], metrics["input_tokens"]) == (1, 7) and metrics["first_token_p50_seconds"] > 0


@pytest.mark.parametrize("status", [404, 410])
def test_errors_report_service_shutdown(create_client, backend, legacy_service, status):
    moved, unmoved = Chat(create_client()), Chat(create_client())
    unmoved.id = legacy_service.add_thread("Hello?")  # It has no backup.
    with pytest.raises(openai.NotFoundError, match="No thread found"):
        unmoved.client.beta.threads.retrieve("thread_x")
    set_flag(100)
    moved.run_and_wait()
    for method in ("GET", "POST"):
        backend.on(method, "/v1/(?:assistants|threads).*", lambda request: HttpError(status, "Not found."))

    with time_machine.travel(time.time() + 100):
        assert run_turn(moved) == "new saw 3" and run_turn(Chat(create_client(), question=None)) == "new saw 1"
        with pytest.raises(openai.NotFoundError, match=r"No thread found .* has shut down"):
            unmoved.get_transcript()
        set_flag(0)
        with pytest.raises(openai.APIStatusError, match="has shut down"):
            unmoved.get_transcript()
        assert "has shut down" in moved.run_and_wait().last_error.message


@pytest.mark.parametrize("package", [shim, openai])
def test_history_is_valid_responses_input(chat, create_client, backend, package):
    backend.reply(Reasoning(), Call("get_weather", {"city": "Oslo"}))
    backend.reply(Reasoning(), "Sunny.")
    chat.wait_for_run(chat.submit_outputs(chat.run_and_wait()))
    client = create_client(package)
    items = (
        client.loop.run(shim.history(client.target, chat.id))
        if create_client.is_async
        else shim.history(client, chat.id)
    )
    backend.reply("Taken over.")
    create_client(openai).post("/responses", cast_to=object, body={"model": "other", "input": items})
    assert get_input_texts(backend.requests[-1]) == ["Hello?", "function_call", "function_call_output", "Sunny."]


def test_history_of_unmoved_thread(backend, legacy_service):
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k"), question=None)
    run_turn(chat)
    assert [item["content"] for item in shim.history(chat.client, chat.id)] == ["Hello?", "old saw 1"]


@pytest.fixture
def moved_conversation(backend, legacy_service):
    """A thread that has moved to the store, with the rollout reset to 0 percent."""
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="sk-first-key"), question=None)
    set_flag(100)
    run_turn(chat, "q1")
    set_flag(0)
    return chat


@pytest.mark.parametrize("delivered_frame_count", [None, 0, 3])
def test_message_of_dropped_response_is_pulled_once_complete_and_in_order(
    backend, legacy_service, moved_conversation, delivered_frame_count
):
    def drop_response(request, id):
        del backend._routes[0]
        frames = legacy_service.create_run(request.body, id)
        return HttpError(502) if delivered_frame_count is None else [*frames[:delivered_frame_count], Cut()]

    backend.on("POST", "/v1/threads/([^/]+)/runs", drop_response)
    moved_conversation.add_message("q2")
    assert moved_conversation.run_and_wait().status == "failed"
    run_turn(moved_conversation, "q3")
    assert (
        moved_conversation.get_transcript()
        == legacy_service.get_transcript(moved_conversation.id)
        == ["q1", "new saw 1", "q2", "old saw 3", "q3", "old saw 5"]
    )


def test_import_does_not_duplicate_synchronized_messages(backend, moved_conversation):
    run_turn(moved_conversation, "q2")
    assert run_shim_command("import", "--from", backend.url, moved_conversation.id)[0] == 0
    assert moved_conversation.get_transcript() == ["q1", "new saw 1", "q2", "old saw 3"]


def test_deleting_imported_thread_deletes_remote_thread(create_client, backend, legacy_service):
    chat = Chat(create_client())
    assert run_shim_command("import", "--from", backend.url, chat.id)[0] == 0
    chat.client.beta.threads.delete(chat.id)
    assert legacy_service.threads == {}


def test_thread_does_not_move_during_remote_run(create_client, backend, legacy_service):
    chat = Chat(create_client())

    def start_concurrent_run(request, id):
        del backend._routes[0]
        legacy_service.append_message(id, "assistant", "", status="in_progress")
        legacy_service.runs[id].append({"id": "run_other", "status": "in_progress"})
        return {"data": []}

    backend.on("GET", "/v1/threads/([^/]+)/runs", start_concurrent_run)
    set_flag(100)
    with pytest.raises(openai.BadRequestError, match="already has an active run run_other"):
        chat.start_run()


def test_unconfirmed_404_does_not_evict_cached_assistant(backend, moved_conversation):
    set_flag(100)
    backend.on("GET", "/v1/assistants/.*", lambda request: HttpError(404))
    backend.on("GET", "/v1/assistants", lambda request: HttpError(503))
    with time_machine.travel(time.time() + 100):
        assert run_turn(moved_conversation) == "new saw 3"


def test_assistant_requests_fall_back_to_store_during_outage_at_100_percent(create_client, moved_conversation):
    with Backend() as stopped_backend:
        set_flag(100, f'[backends.legacy]\napi = "assistants"\nurl = "{stopped_backend.url}"')
    beta = create_client(max_retries=0).beta
    assert beta.assistants.retrieve(moved_conversation.assistant.id).id == moved_conversation.assistant.id
    assert beta.assistants.retrieve(beta.assistants.create(model="x").id).model == "x"
    with pytest.raises(openai.APIConnectionError):
        beta.threads.retrieve("thread_that_never_moved")


def test_vector_store_is_deleted_on_backend_that_created_it(create_client, backend):
    with Backend() as other:
        set_flag(100, f'from = "default"\nto = "next"\n[backends.next]\nurl = "{backend.url}"')
        backend.reply("Found.")
        backend.on("GET", "/v1/files/file-1", lambda request: {"id": "file-1"})
        backend.on("POST", "/v1/vector_stores.*", lambda request: {"id": "vs_1", "status": "completed"})
        chat = Chat(create_client(backend_url=other.url), tools=[{"type": "file_search"}])
        chat.add_message("Read it.", attachments=[{"file_id": "file-1", "tools": [{"type": "file_search"}]}])
        assert chat.run_and_wait().status == "completed"
        chat.client.beta.threads.delete(chat.id)
    assert (backend.requests[-1].method, other.requests) == ("DELETE", [])


def test_check_covers_every_backend_in_use(backend, monkeypatch):
    monkeypatch.setenv("SHIM_BACKEND_URL", backend.url)
    backend.on("GET", "/v1/models", lambda request: {"data": [{"id": "new"}]})
    for percent, exit_status in ((10, 1), (100, 0)):
        set_flag(percent, '[assistants.asst_1]\nmodel = "gone"', "model")
        assert run_shim_command("check")[0] == exit_status


@pytest.mark.parametrize("cause", ["a minute passes", "an update"])
def test_proxy_assistant_is_reused_after_cache_refresh(backend, legacy_service, cause):
    client = shim.OpenAI(base_url=backend.url, api_key="k")
    id = client.beta.assistants.create(model="m").id

    def run_with_tool_resources():
        thread, resources = {"messages": [{"role": "user", "content": "Hi"}]}, {"code_interpreter": {"file_ids": ["f"]}}
        return client.beta.threads.create_and_run_poll(assistant_id=id, thread=thread, tool_resources=resources)

    set_flag(0, 'allow = { threads = "thread_other" }')
    assert (run_with_tool_resources().status, len(legacy_service.assistants)) == ("completed", 2)
    if cause == "an update":
        client.beta.assistants.update(id, instructions="New.")
    with time_machine.travel(time.time() + 61):
        assert (run_with_tool_resources().status, len(legacy_service.assistants)) == ("completed", 2)


def test_deleted_assistant_is_evicted_immediately(backend, legacy_service, moved_conversation):
    set_flag(100)
    moved_conversation.client.beta.assistants.delete(moved_conversation.assistant.id)
    with pytest.raises(openai.NotFoundError, match="No assistant found"):
        moved_conversation.start_run()


def test_cached_dashscope_assistant_has_valid_schemas_and_retains_unsupported_tools(dashscope, backend):
    service = LegacyService(backend, "dashscope")
    backend.default = lambda request: "Hi."
    set_flag(100)
    shim.install(run_expiry=60)
    function = {"name": "f", "parameters": {"type": "dict", "properties": {"city": {"type": "str"}}}}

    def run_with_tool(tool):
        id = service.add_assistant(tools=[tool])["id"]
        thread = dashscope.Threads.create(messages=[{"role": "user", "content": "Hi"}])
        return list(dashscope.Runs.create(thread.id, assistant_id=id, stream=True))[-1][1]

    assert run_with_tool({"type": "function", "function": function}).status == "completed"
    assert backend.requests[-1].body["tools"][0]["parameters"]["properties"] == {"city": {"type": "string"}}
    assert "'wanx'" in run_with_tool({"type": "wanx"}).last_error["message"]


def test_deleted_proxy_assistant_is_recreated(backend, legacy_service):
    set_flag(0, '[assistants.asst_ours]\nmodel = "m"')
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k"), question=None)
    chat.assistant = chat.client.beta.assistants.retrieve("asst_ours")
    assert run_turn(chat) == "old saw 1"
    legacy_service.assistants.clear()
    assert (run_turn(chat), run_turn(chat), len(legacy_service.assistants)) == ("old saw 3", "old saw 5", 1)
