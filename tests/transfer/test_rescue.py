"""`shim import --from PROJECT_URL`, read back through the real azure-ai-agents SDK."""

import os
import re
import subprocess
import sys
import threading
import time

import pytest
from azure.core.exceptions import HttpResponseError

import shim
from shim.testing import Call, HttpError, Text
from tests.support.commands import run_shim_command
from tests.support.foundry import build_agents_client, delete_message, list_message_texts, run_streamed_turn
from tests.support.rescue import parse_status_row, rescue_project, run_rescue_command
from tests.support.rollout import set_flag
from tests.support.settings import write_settings

slow = pytest.mark.slow


def read_file_content(agents, file_id):
    return b"".join(agents.files.get_content(file_id))


def test_objects_are_readable_by_original_id_after_shutdown(project, sync_agents, backend, identity):
    agent = project.add_assistant(
        "gpt-4o", name="Helper", instructions="Be brief.", tools=[{"type": "code_interpreter"}]
    )
    thread = project.add_thread("q1", plan="pro")
    asset = {"data_source": {"uri": "azureml://data/x", "type": "uri_asset"}, "tools": [{"type": "file_search"}]}
    project.messages[thread][0]["attachments"] = [
        {"file_id": "assistant-up", "tools": [{"type": "file_search"}]},
        asset,
    ]
    chart = project.add_chart(thread, "assistant-png", b"PNG")
    project.files["assistant-csv"] = b""
    span = {"text": "A", "start_index": 0, "end_index": 1}
    chart["content"][0]["text"]["annotations"] = [
        {"type": "url_citation", **span, "url_citation": {"url": "https://example.com", "title": "Example"}},
        {"type": "file_path", **span, "file_path": {"file_id": "assistant-csv"}},
    ]

    output = rescue_project(project)
    assert "Imported 1 assistants, 1 threads, 2 messages, 2 files" in output
    assert [parse_status_row(output, kind)[:2] for kind in ("Agents", "Threads", "Messages", "Files")] == [
        [1, 1]
    ] * 2 + [[2, 2]] * 2
    assert identity.scopes == ["https://ai.azure.com/.default"]
    assert {(item.method, item.headers["authorization"]) for item in backend.requests} == {("GET", "Bearer entra-1")}

    project.shut_down()
    assert [(item.id, item.instructions) for item in sync_agents.list_agents()] == [(agent["id"], "Be brief.")]
    assert sync_agents.threads.get(thread).metadata == {"plan": "pro"}
    for stored_message, remote_message in zip(
        sync_agents.messages.list(thread, order="asc"), project.messages[thread], strict=True
    ):
        assert {key: stored_message.as_dict()[key] for key in remote_message} == remote_message
    assert (read_file_content(sync_agents, "assistant-png"), read_file_content(sync_agents, "assistant-csv")) == (
        b"PNG",
        b"",
    )
    backend.reply("Go on.")
    run_streamed_turn(sync_agents, thread, sync_agents.create_agent(model="m").id, "q2")
    assert "attached to this message is no longer available" in str(backend.requests[-1].body["input"][0])


@slow
def test_large_file_is_complete_and_accessible_only_to_its_project(project, sync_agents, backend, tmp_path):
    agent, thread, content = project.add_assistant("gpt-4o"), project.add_thread("q1"), os.urandom(2_500_000)
    project.add_chart(thread, "assistant-png", content)
    rescue_project(project)
    project.shut_down()
    sync_agents.files.save("assistant-png", "saved.png", tmp_path)
    assert (tmp_path / "saved.png").read_bytes() == content

    other = build_agents_client(backend, "other")
    assert list(other.list_agents()) == []
    for read, id in ((other.get_agent, agent["id"]), (other.threads.get, thread), (other.files.get, "assistant-png")):
        with pytest.raises(HttpResponseError) as raised:
            read(id)
        assert raised.value.status_code in (403, 404)


@slow
def test_long_lists_are_read_completely_and_concurrently(project, sync_agents):
    threads = [project.add_thread("q") for _ in range(120)]
    long_thread = project.add_thread(*map(str, range(200)))
    barrier = threading.Barrier(8)
    project.intercept = lambda request: any(f"/{id}/" in request.path for id in threads[-8:]) and barrier.wait(10) < 0
    output = rescue_project(project, "--all", "--parallel", 8)
    assert (parse_status_row(output, "Threads"), parse_status_row(output, "Messages")) == (
        [121, 121, 0, 0, 0],
        [320, 320, 0, 0, 0],
    )
    assert list_message_texts(sync_agents, long_thread) == list(map(str, range(200)))


@slow
def test_second_rescue_is_incremental(project, sync_agents, backend):
    agent, thread = (
        project.add_assistant("gpt-4o", instructions="Old.", temperature=0),
        project.add_thread("q1", plan="free"),
    )
    project.add_chart(thread, "assistant-png", b"PNG")
    unfinished = project.append_turn_message(thread, "assistant", "Ha", status="in_progress")
    assert "Messages in progress" in rescue_project(project)
    assert "Imported 0 assistants, 0 threads, 0 messages, 0 files" in rescue_project(project)

    unfinished["content"][0]["text"]["value"], unfinished["status"] = "Half and half", "completed"
    project.append_turn_message(thread, "user", "q2")
    agent["instructions"], project.threads[thread]["metadata"] = "New.", {"plan": "pro"}
    new_thread = project.add_thread("hello")
    assert "1 threads, 2 messages, 0 files" in rescue_project(project)
    assert list_message_texts(sync_agents, thread) == ["q1", "A chart.", "Half and half", "q2"]
    assert sync_agents.messages.get(thread, unfinished["id"]).status in (None, "completed")
    assert list_message_texts(sync_agents, new_thread) == ["hello"]
    assert sync_agents.get_agent(agent["id"]).instructions == "New."
    assert sync_agents.threads.get(thread).metadata == {"plan": "pro"}
    assert sum("/content" in item.path for item in backend.requests) == 1


@slow
@pytest.mark.parametrize("is_restored", [False, True])
def test_local_updates_and_deletions_are_preserved(project, sync_agents, backend, is_restored, tmp_path, monkeypatch):
    agent, deleted_agent = project.add_assistant("gpt-4o", instructions="Old."), project.add_assistant("gpt-4o")
    thread, deleted_thread = project.add_thread("q1", "a1", plan="free"), project.add_thread("q")
    project.add_chart(deleted_thread, "assistant-of-deleted-thread", b"1")
    project.add_chart(thread, "assistant-deleted", b"2")
    project.add_chart(thread, "assistant-kept", b"3")
    rescue_project(project)
    sync_agents.update_agent(agent["id"], instructions="Ours.")
    sync_agents.threads.update(thread, metadata={"plan": "ours"})
    sync_agents.delete_agent(deleted_agent["id"])
    sync_agents.threads.delete(deleted_thread)
    delete_message(sync_agents, thread, project.messages[thread][1]["id"])
    sync_agents.files.delete("assistant-deleted")
    backend.reply(Text("a2"))
    run_streamed_turn(sync_agents, thread, agent["id"], "q2")
    if is_restored:
        assert run_shim_command("export", "backup.jsonl")[0] == 0
        monkeypatch.setenv("SHIM_STORE", f"sqlite:///{tmp_path / 'restored.db'}")
        assert run_shim_command("import", "backup.jsonl")[0] == 0
        shim.uninstall()
        shim.install()
        sync_agents = build_agents_client(backend)

    agent["instructions"], project.threads[thread]["metadata"] = "Theirs.", {"plan": "theirs"}
    project.append_turn_message(thread, "user", "direct")["created_at"] += 5
    output = rescue_project(project)
    assert "Imported 0 assistants, 0 threads, 1 messages, 0 files" in output
    assert [parse_status_row(output, kind)[:3] for kind in ("Agents", "Threads", "Files")] == [[2, 1, 1]] * 3
    assert [(item.id, item.instructions) for item in sync_agents.list_agents()] == [(agent["id"], "Ours.")]
    assert sync_agents.threads.get(thread).metadata == {"plan": "ours"}
    assert list_message_texts(sync_agents, thread) == ["q1", "A chart.", "A chart.", "q2", "a2", "direct"]
    assert read_file_content(sync_agents, "assistant-kept") == b"3"
    with pytest.raises(HttpResponseError):
        sync_agents.files.get("assistant-deleted")


@slow
def test_rescued_thread_survives_rollout_and_rollback(project, sync_agents, backend):
    agent, thread = project.add_assistant("gpt-4o")["id"], project.add_thread("q1", "a1")
    rescue_project(project)
    backend.default = lambda body: Text(f"new saw {len(body['input'])}")
    for percent, question in ((100, "q2"), (0, "q3"), (100, "q4")):
        set_flag(percent)
        run_streamed_turn(sync_agents, thread, agent, question)
    transcript = ["q1", "a1", "q2", "new saw 3", "q3", "old saw 5", "q4", "new saw 7"]
    assert (list(project.threads), project.get_transcript(thread)) == ([thread], transcript[:6])

    project.append_turn_message(thread, "user", "q4")  # Simulates a sync that was interrupted after one copy.
    output = rescue_project(project)
    assert (parse_status_row(output, "Messages"), list_message_texts(sync_agents, thread)) == (
        [7, 7, 0, 0, 0],
        transcript,
    )


@slow
def test_rollout_copies_are_not_duplicated(project, sync_agents, backend):
    agent = sync_agents.create_agent(model="gpt-4o").id
    thread, deleted = sync_agents.threads.create().id, sync_agents.threads.create().id
    set_flag(0)
    for id in (thread, deleted):
        run_streamed_turn(sync_agents, id, agent, "q1")
    write_settings("adopt_threads = false")  # With no rollout, a deletion does not reach the service.
    sync_agents.threads.delete(deleted)
    copy, _ = project.threads
    project.append_turn_message(copy, "user", "direct")

    output = rescue_project(project)
    assert "Imported 0 assistants, 0 threads, 1 messages" in output
    assert (parse_status_row(output, "Agents"), parse_status_row(output, "Threads")) == (
        [1, 0, 0, 1, 0],
        [2, 0, 1, 1, 0],
    )
    assert list_message_texts(sync_agents, thread) == ["q1", "old saw 1", "direct"]


@slow
def test_invalid_objects_are_reported_without_stopping_rescue(project, sync_agents):
    mcp = {"type": "mcp", "server_label": "docs", "server_url": "https://example.com/mcp"}
    unsupported_agent, broken_agent = (
        project.add_assistant("gpt-4o", tools=[mcp]),
        project.add_assistant("gpt-4o", name=5),
    )
    good, failing, deleted = (project.add_thread("q1", "a1") for _ in range(3))
    malformed_message = project.append_turn_message(good, "assistant", "")
    malformed_message["role"] = "narrator"
    project.add_chart(good, "assistant-locked", b"1")
    project.add_chart(good, "assistant-expired", b"2")
    del project.files["assistant-expired"]
    errors = {failing: HttpError(500), deleted: HttpError(404), "assistant-locked": HttpError(400, "Not allowed.")}
    project.intercept = lambda request: next(
        (errors[id] for id in errors if re.search(rf"/{id}\b", request.path)), None
    )

    status, output = run_rescue_command(project)
    missing_ids = re.findall(r"Missing: \w+ ([\w-]+)", output)
    assert (status, missing_ids) == (1, [broken_agent["id"], failing, malformed_message["id"], "assistant-locked"])
    assert re.search(f"Agent {unsupported_agent['id']} is stored.*mcp", output, re.IGNORECASE)
    assert [item.as_dict()["tools"] for item in sync_agents.list_agents()] == [[mcp]]
    assert list_message_texts(sync_agents, good) == ["q1", "a1", "A chart.", "A chart."]

    errors.clear()
    malformed_message["role"], broken_agent["name"] = "assistant", "Mended"
    assert "Imported 1 assistants, 2 threads, 5 messages, 1 files" in rescue_project(project)


@slow
def test_unreadable_thread_or_file_is_reported_missing(project):
    unreadable, thread = project.add_thread("q1"), project.add_thread("q1")
    project.add_chart(thread, "assistant-png", b"PNG")
    project.intercept = lambda request: re.search(f"/{unreadable}/messages|/content", request.path) and HttpError(404)
    status, output = run_rescue_command(project)
    assert (status, re.findall(r"Missing: \w+ ([\w-]+)", output)) == (1, [unreadable, "assistant-png"])


@slow
def test_messages_imported_from_file_are_not_duplicated(project, sync_agents, tmp_path):
    thread = project.add_thread("q1", "a1")
    created_at = project.messages[thread][0]["created_at"]
    (tmp_path / "rows.csv").write_text(f"thread_id,role,content,created_at\n{thread},user,q1,{created_at}\n")
    assert run_shim_command("import", "rows.csv")[0] == 0
    assert (parse_status_row(rescue_project(project), "Messages"), list_message_texts(sync_agents, thread)) == (
        [2, 2, 0, 0, 0],
        ["q1", "a1"],
    )


@slow
def test_a_thread_with_an_active_run_in_the_store_waits_for_the_next_rescue(project, sync_agents, backend):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    agent, thread = project.add_assistant("gpt-4o", tools=[tool])["id"], project.add_thread("q1")
    rescue_project(project)
    backend.reply(Call("f"))
    run_streamed_turn(sync_agents, thread, agent, "q2")
    project.append_turn_message(thread, "user", "direct")["created_at"] += 5
    status, output = run_rescue_command(project)
    assert (status, f"{thread} has an active run" in output) == (1, True)
    sync_agents.runs.cancel(thread, next(iter(sync_agents.runs.list(thread))).id)
    rescue_project(project)
    assert list_message_texts(sync_agents, thread) == ["q1", "q2", "direct"]


@slow
def test_a_list_that_cannot_be_read_is_a_failure(project):
    project.add_assistant("gpt-4o")
    project.intercept = lambda request: "/threads" in request.path and HttpError(403, "No role.")
    status, output = run_rescue_command(project)
    assert (status, parse_status_row(output, "Agents")[1]) == (1, 1)
    assert "The threads could not be listed" in output
    project.shut_down()
    assert "has shut down" in run_rescue_command(project)[1]


@slow
def test_every_worker_obeys_retry_after(project):
    threads = [project.add_thread("q") for _ in range(12)]
    arrivals, in_flight = [], threading.Barrier(4)

    def throttle_request(request):
        if "/messages" not in request.path:
            return None
        arrivals.append(time.monotonic())
        if len(arrivals) <= 4:
            if in_flight.wait(10) == 0:
                return HttpError(429, headers={"retry-after": "1"})
            time.sleep(0.4)
        return None

    project.intercept = throttle_request
    assert parse_status_row(rescue_project(project, "--all", "--parallel", 4), "Threads")[:2] == [len(threads)] * 2
    assert min(arrivals[4:]) - arrivals[3] >= 1


@slow
def test_token_is_renewed_when_rejected_or_about_to_expire(project, identity, backend):
    project.add_thread("q")
    project.intercept = lambda request: request.headers["authorization"] == "Bearer entra-1" and HttpError(401)
    rescue_project(project)
    assert len(identity.scopes) == 2
    identity.lifetime = 30
    backend.requests.clear()
    rescue_project(project)
    assert len({item.headers["authorization"] for item in backend.requests}) == len(backend.requests) == 6

    project.intercept = lambda request: HttpError(401, f"Bad: {request.headers['authorization']}")
    identity.scopes += [""] * 100  # Lengthens the token, since a short one is not redacted.
    status, output = run_rescue_command(project)
    assert (status, "rejects the token" in output, "entra-" in output) == (1, True, False)


@slow
def test_rescue_after_kill_fetches_missing_threads_first(project, sync_agents, backend, monkeypatch):
    threads = [project.add_thread(f"q{number}", "a") for number in range(30)]
    halfway, killed = threading.Event(), threading.Event()
    project.intercept = lambda request: f"/{threads[14]}/" in request.path and (halfway.set() or not killed.wait(30))
    monkeypatch.setenv("TOKEN", "token-from-environment")
    arguments = ["--all", "--key-env", "TOKEN", "--parallel", "1"]
    with subprocess.Popen([sys.executable, "-m", "shim", "import", "--from", project.url, *arguments]) as process:
        assert halfway.wait(30)
        process.kill()
    killed.set()
    backend.requests.clear()

    output = rescue_project(project, *arguments)
    imported_count = int(re.search(r"(\d+) threads", output)[1])
    requested_ids = [
        match[1] for item in backend.requests if (match := re.search(r"/threads/(\w+)/messages", item.path))
    ]
    assert 15 <= imported_count < 30
    assert set(requested_ids[:imported_count]) == set(threads[:imported_count])
    assert [list_message_texts(sync_agents, id) for id in threads] == [[f"q{number}", "a"] for number in range(30)]


@slow
@pytest.mark.sqlite
def test_a_dry_run_writes_nothing(project, tmp_path):
    agent, thread = project.add_assistant("gpt-4o"), project.add_thread("q1")
    project.add_chart(thread, "assistant-png", b"PNG")
    assert "Would import 1 assistants, 1 threads, 2 messages, 1 files" in rescue_project(project, "--all", "--dry-run")
    assert list(tmp_path.iterdir()) == []

    rescue_project(project)
    run_shim_command("export", "before")
    agent["name"], project.threads[thread]["metadata"] = "New", {"new": "yes"}
    project.append_turn_message(thread, "user", "q2")
    assert "Would import 0 assistants, 0 threads, 1 messages, 0 files" in rescue_project(project, "--all", "--dry-run")
    run_shim_command("export", "after")
    assert (tmp_path / "before").read_text() == (tmp_path / "after").read_text()


@slow
def test_explicit_ids_are_fetched_with_api_version_from_url(project, backend, identity, monkeypatch):
    agent, thread, _ = project.add_assistant("gpt-4o"), project.add_thread("q1"), project.add_thread("q1")
    monkeypatch.setenv("TOKEN", "token-from-environment")
    project.url += "/?api-version=2025-05-15-preview"
    status, output = run_rescue_command(project, "--key-env", "TOKEN", agent["id"], thread, "thread_unknown")
    assert (status, parse_status_row(output, "Agents")[1], parse_status_row(output, "Threads")) == (
        1,
        1,
        [2, 1, 0, 0, 1],
    )
    assert {tuple(re.findall("api-version=([^&]+)", item.path)) for item in backend.requests} == {
        ("2025-05-15-preview",)
    }
    assert ({item.headers["authorization"] for item in backend.requests}, identity.scopes) == (
        {"Bearer token-from-environment"},
        [],
    )


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("eastus.hub.invalid;subscription;group;project", "Hub-based"),
        ("https://hub.invalid/agents/v1.0/subscriptions/s/resourceGroups/g", "Hub-based"),
        ("http://project.invalid/api/projects/p", "plain HTTP"),
        ("https://service.invalid/v1", "Only a Foundry project"),
        ("project.invalid/api/projects/p", "takes a URL"),
    ],
)
def test_invalid_address_is_rejected_before_sign_in(url, cause, identity, monkeypatch):
    monkeypatch.setattr("shim.transfer.rescue.connection.BackendClient", None)  # No request is possible.
    status, output = run_shim_command("import", "--from", url, "--all")
    assert (status, cause in output, identity.scopes) == (1, True, [])


def test_a_missing_extra_is_named(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "azure.identity", None)
    assert "pip install 'assistants-shim[foundry]'" in run_rescue_command(project)[1]


@slow
@pytest.mark.parametrize("gives_empty_page", [False, True])
@pytest.mark.parametrize("deleted", [1, 3])
def test_deleting_end_of_page_does_not_truncate_list(project, sync_agents, monkeypatch, gives_empty_page, deleted):
    monkeypatch.setattr("shim.backends.pagination.PAGE_SIZE", 3)
    ids = [project.add_thread("q") for _ in range(9)]
    project.accepts_deleted_cursors = gives_empty_page

    def delete_before_the_second_page(request):
        for id in ids[6 : 6 + deleted] if f"after={ids[6]}" in request.path else ():
            project.threads.pop(id, None)

    project.intercept = delete_before_the_second_page
    rescue_project(project)
    assert {thread.id for thread in sync_agents.threads.list()} >= set(project.threads) >= set(ids[:6])


@slow
def test_lone_surrogate_is_replaced(project, sync_agents):
    thread = project.add_thread("Cut \ud83d and whole \U0001f600", note="\ud83d")
    rescue_project(project)
    assert list_message_texts(sync_agents, thread) == ["Cut \ufffd and whole \U0001f600"]


@slow
def test_thread_id_adopted_by_another_project_is_reported_missing_and_not_merged(project, backend, installed_shim):
    thread = project.add_thread("secret")
    write_settings("adopt_threads = true")
    build_agents_client(backend).threads.create()  # Records this project's account in the store.
    other_project_agents = build_agents_client(backend, "other")
    other_project_agents.messages.create(thread, role="user", content="mine")
    status, output = run_rescue_command(project)
    assert list_message_texts(other_project_agents, thread) == ["mine"]
    assert status == 1 and "belongs to another project" in output
    assert parse_status_row(output, "Threads") == [1, 0, 0, 0, 1]


def test_file_cited_by_two_threads_is_downloaded_and_counted_once(project, backend):
    for _ in range(2):
        project.add_chart(project.add_thread("q"), "assistant-png", b"PNG")
    assert parse_status_row(rescue_project(project, "--all", "--parallel", 1), "Files") == [1, 1, 0, 0, 0]
    assert sum("/content" in request.path for request in backend.requests) == 1
