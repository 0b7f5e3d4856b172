"""A rollout that starts after a rescue, through the real azure-ai-agents SDK."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError

from shim.runtime import base
from shim.testing import HttpError
from tests.support.foundry import build_agents_client, delete_message, list_message_texts, run_streamed_turn
from tests.support.legacy_service import LegacyService
from tests.support.rescue import FakeIdentity, rescue_project
from tests.support.rollout import end_rollout, reply_with_message_count, set_flag
from tests.support.timeouts import set_timeouts

CODE_INTERPRETER_TOOL = {"type": "code_interpreter"}


@pytest.fixture
def project(backend, monkeypatch):
    FakeIdentity(monkeypatch)
    backend.default = reply_with_message_count
    return LegacyService(backend, "foundry")


def get_ids(objects):
    return [item.id for item in objects]


def intercept_rescue_request(project, path, action):
    """Calls `action` before the rescue's next request for `path` is handled."""
    actions = [action]

    def run_action_once(request):
        if actions and path in request.path and "entra" in request.headers["authorization"]:
            actions.pop()()

    project.intercept = run_action_once


@pytest.mark.parametrize("is_denied", [False, True])
def test_requests_on_backups_are_forwarded_unchanged(project, sync_agents, is_denied):
    tools = [{"type": "mcp", "server_label": "docs", "server_url": "https://example.com/mcp"}]
    agent, thread = project.add_assistant("gpt-4o", tools=tools)["id"], project.add_thread("q1", "a1")
    set_flag(100 if is_denied else 0, f'deny = {{ assistants = ["{agent}"] }}' if is_denied else "")
    run_streamed_turn(sync_agents, thread, agent, "q2")
    rescue_project(project)

    project.is_foundry = True  # Makes the mock accept a run's `tool_resources`.
    asset = {"data_source": {"uri": "azureml://data/x", "type": "uri_asset"}, "tools": [{"type": "file_search"}]}
    sync_agents.messages.create(thread, body={"role": "user", "content": "q3", "attachments": [asset]})
    body = {"assistant_id": agent, "tool_resources": {"mcp": [{"server_label": "docs", "require_approval": "never"}]}}
    sync_agents.runs.create(thread, body=body)
    assert project.runs[thread][-1]["asked"] == body
    assert get_ids(sync_agents.runs.list(thread, order="asc")) == [run["id"] for run in project.runs[thread]]
    sync_agents.update_agent(agent, body={"name": "Ours", "tools": tools})

    project.assistants[agent]["instructions"], project.threads[thread]["metadata"] = "Portal.", {"by": "portal"}
    assert sync_agents.get_agent(agent).instructions == "Portal."
    assert [(item.name, item.instructions) for item in sync_agents.list_agents()] == [("Ours", "Portal.")]
    assert [(item.id, item.metadata) for item in sync_agents.threads.list()] == [(thread, {"by": "portal"})]
    assert (list(project.assistants), list(project.threads)) == ([agent], [thread])


def test_move_refreshes_backup(project, sync_agents, backend):
    agent, thread = (
        project.add_assistant("gpt-4o", instructions="Old."),
        project.add_thread("q1", "a1", "q2", "bad", step="1"),
    )
    rescue_project(project)
    agent["instructions"] = "New."
    resources = {"code_interpreter": {"file_ids": ["assistant-A"]}}
    project.threads[thread] |= {"metadata": {"step": "2"}, "tool_resources": resources}
    project.messages[thread][0]["metadata"] = {"rating": "5"}
    project.messages[thread].pop()
    project.append_turn_message(thread, "assistant", "good")

    set_flag(100)
    run_streamed_turn(sync_agents, thread, agent["id"], "q3")
    assert [item.body["instructions"] for item in backend.requests if "/responses" in item.path] == ["New."]
    set_flag(0)
    run_streamed_turn(sync_agents, thread, agent["id"], "q4")
    assert list(project.assistants) == [agent["id"]]

    end_rollout()
    assert list_message_texts(sync_agents, thread) == ["q1", "a1", "q2", "good", "q3", "new saw 5", "q4", "old saw 7"]
    assert sync_agents.messages.get(thread, project.messages[thread][0]["id"]).metadata == {"rating": "5"}
    stored = sync_agents.threads.get(thread)
    assert (stored.metadata, stored.tool_resources.as_dict()) == ({"step": "2"}, resources)


@pytest.mark.parametrize("run_mode", ["streamed", "polled", "only read"])
def test_backup_receives_app_messages_and_remote_run_output(project, agents, run_mode):
    agent, thread = project.add_assistant("gpt-4o")["id"], project.add_thread("q1")
    partial_message = project.append_turn_message(thread, "assistant", "a", status="in_progress")
    rescue_project(project)
    partial_message["status"], partial_message["content"][0]["text"]["value"] = "completed", "a1"
    project.append_turn_message(thread, "user", "direct")
    set_flag(0)
    if run_mode == "streamed":
        run_streamed_turn(agents, thread, agent, "q2")
    else:
        agents.messages.create(thread, role="user", content="q2")
        run = agents.runs.create(thread, agent_id=agent)
        agents.runs.get(thread, run.id) if run_mode == "polled" else list_message_texts(agents, thread)
    agents.messages.create(thread, role="user", content="q3")
    project.threads[thread]["metadata"] = {"by": "portal"}
    assert agents.threads.get(thread).metadata == {"by": "portal"}  # It is still only a backup.
    project.shut_down()
    assert list_message_texts(agents, thread) == ["q1", "a1", "direct", "q2", "old saw 4", "q3"]


def test_listing_refreshes_backup_for_partial_message_but_not_for_empty_one(project, sync_agents, backend):
    thread = project.add_thread("q1")
    partial_message = project.append_turn_message(thread, "assistant", "a", status="in_progress")
    rescue_project(project)
    set_flag(0)
    partial_message["status"], partial_message["content"][0]["text"]["value"] = "completed", "a1"
    project.append_turn_message(thread, "assistant", "", status="incomplete")["content"] = []
    for expected in (3, 1):
        previous_request_count = len(backend.requests)
        next(iter(sync_agents.messages.list(thread)))
        assert len(backend.requests) - previous_request_count == expected
    project.shut_down()
    assert list_message_texts(sync_agents, thread) == ["q1", "a1"]


def test_backup_refreshes_do_not_block_database_pool(project, installed_shim, backend, loop, caplog):
    count = base._POOL_SIZES["store"] + 1
    agent, threads = project.add_assistant("gpt-4o")["id"], [project.add_thread("q1", "a1") for _ in range(count)]
    rescue_project(project)
    set_flag(0)
    barrier = threading.Barrier(count, timeout=20)

    def wait_at_barrier(request):
        if request.method == "GET" and "/messages" in request.path:
            barrier.wait()

    project.intercept = wait_at_barrier
    with build_agents_client(backend, loop=loop) as agents, ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda thread: run_streamed_turn(agents, thread, agent, "q2"), threads))
    assert "could not be updated" not in caplog.text


def test_fetched_message_precedes_concurrent_message_of_same_second(project, sync_agents):
    thread = project.add_thread("q1")
    rescue_project(project)
    set_flag(0)
    assistant_message = project.append_turn_message(thread, "assistant", "a1")
    project.on_message_created = lambda message: message.update(created_at=assistant_message["created_at"])

    def create_message_during_fetch(request):
        if "order=desc" not in request.path:
            return None
        page = project.get_page(request, list(project.messages[thread]))
        sync_agents.messages.create(thread, role="user", content="q2")
        return page

    project.intercept = create_message_during_fetch
    next(iter(sync_agents.messages.list(thread)))
    end_rollout()
    assert list_message_texts(sync_agents, thread) == ["q1", "a1", "q2"]


def test_failed_backup_refresh_is_logged_and_retried_after_next_run(project, sync_agents, caplog):
    agent, thread = project.add_assistant("gpt-4o")["id"], project.add_thread("q1", "a1")
    rescue_project(project)
    set_flag(0)
    project.intercept = lambda request: request.method == "GET" and "/messages" in request.path and HttpError(500)
    run_streamed_turn(sync_agents, thread, agent, "q2")
    assert f"The backup of thread {thread} could not be updated" in caplog.text
    project.intercept = lambda request: None
    run_streamed_turn(sync_agents, thread, agent, "q3")
    end_rollout()
    assert list_message_texts(sync_agents, thread) == ["q1", "a1", "q2", "old saw 3", "q3", "old saw 5"]


def test_rescue_inserts_message_before_later_stored_message_of_same_second(project, sync_agents):
    thread = project.add_thread("q1")
    rescue_project(project)
    set_flag(0)
    direct = project.append_turn_message(thread, "user", "direct")
    project.on_message_created = lambda message: message.update(created_at=direct["created_at"])
    sync_agents.messages.create(thread, role="user", content="q2")
    rescue_project(project)
    end_rollout()
    assert list_message_texts(sync_agents, thread) == ["q1", "direct", "q2"]


def test_backup_adds_attachments_to_tool_resources(project, sync_agents):
    thread, attachments = project.add_thread("q1"), [{"file_id": "assistant-A", "tools": [CODE_INTERPRETER_TOOL]}]
    rescue_project(project)
    set_flag(0)
    project.on_message_created = lambda message: message.update(attachments=attachments)
    sync_agents.messages.create(thread, body={"role": "user", "content": "q2", "attachments": attachments})
    end_rollout()
    assert sync_agents.threads.get(thread).tool_resources.code_interpreter.file_ids == ["assistant-A"]


def test_deletions_are_applied_to_backups(project, sync_agents):
    agent, thread, deleted = (
        project.add_assistant("gpt-4o")["id"],
        project.add_thread("q1", "secret"),
        project.add_thread("q"),
    )
    rescue_project(project)
    set_flag(0)
    sync_agents.delete_agent(agent)
    sync_agents.threads.delete(deleted)
    delete_message(sync_agents, thread, project.messages[thread][1]["id"])
    assert (project.assistants, list(project.threads), project.get_transcript(thread)) == ({}, [thread], ["q1"])
    end_rollout()
    assert (get_ids(sync_agents.list_agents()), get_ids(sync_agents.threads.list())) == ([], [thread])
    assert list_message_texts(sync_agents, thread) == ["q1"]


def test_rescue_skips_message_deleted_after_fetch(project, sync_agents):
    thread = project.add_thread("q1")
    rescue_project(project)
    set_flag(0)
    secret = project.append_turn_message(thread, "user", "secret")
    delete_message(sync_agents, thread, secret["id"])
    project.messages[thread].append(secret)  # Simulates a response that was in flight during the deletion.
    rescue_project(project)
    end_rollout()
    assert list_message_texts(sync_agents, thread) == ["q1"]


def test_404_does_not_delete_backup(project, sync_agents, monkeypatch):
    set_timeouts(monkeypatch, legacy_assistant_ttl=0)
    agent, thread = project.add_assistant("gpt-4o")["id"], project.add_thread("q1")
    rescue_project(project)
    set_flag(100)
    assert get_ids(sync_agents.list_agents()) == [agent]
    project.assistants.clear()
    project.threads.clear()
    assert (get_ids(sync_agents.list_agents()), get_ids(sync_agents.threads.list())) == ([], [])
    with pytest.raises(ResourceNotFoundError):
        sync_agents.get_agent(agent)
    with pytest.raises(ResourceNotFoundError):
        sync_agents.runs.create(thread, agent_id=agent)
    run_streamed_turn(sync_agents, sync_agents.threads.create().id, agent, "q")
    end_rollout()
    assert (get_ids(sync_agents.list_agents()), list_message_texts(sync_agents, thread)) == ([agent], ["q1"])


@pytest.mark.parametrize("percent", [0, 100])
def test_the_backup_serves_once_the_service_has_shut_down(project, sync_agents, percent):
    agent, thread = project.add_assistant("gpt-4o", name="Kept")["id"], project.add_thread("q1", "a1")
    rescue_project(project)
    project.shut_down()
    set_flag(percent, f'allow = {{ threads = ["{thread}"] }}')
    assert (sync_agents.get_agent(agent).name, list_message_texts(sync_agents, thread)) == ("Kept", ["q1", "a1"])
    run_streamed_turn(sync_agents, thread, agent, "q2")
    assert list_message_texts(sync_agents, thread) == ["q1", "a1", "q2", "new saw 3"]


def test_backup_rejects_writes_during_outage(project, sync_agents):
    agent, thread = project.add_assistant("gpt-4o")["id"], project.add_thread("q1")
    rescue_project(project)
    set_flag(100)
    project.intercept = lambda request: HttpError(503)
    with pytest.raises(HttpResponseError):
        sync_agents.messages.create(thread, role="user", content="q2", retry_total=0)
    new_thread = sync_agents.threads.create().id
    run_streamed_turn(sync_agents, new_thread, agent, "q")
    assert list_message_texts(sync_agents, new_thread) == ["q", "new saw 1"]


@pytest.mark.parametrize("write", ["add", "delete", "update message", "update thread", "run"])
def test_local_writes_before_rollout_take_precedence(project, sync_agents, write):
    agent, thread = project.add_assistant("gpt-4o", name="Old")["id"], project.add_thread("q1", "a1")
    rescue_project(project)
    first = project.messages[thread][0]["id"]
    {
        "add": lambda: sync_agents.messages.create(thread, role="user", content="q2"),
        "delete": lambda: delete_message(sync_agents, thread, first),
        "update message": lambda: sync_agents.messages.update(thread, first, metadata={"a": "b"}),
        "update thread": lambda: sync_agents.threads.update(thread, metadata={"a": "b"}),
        "run": lambda: sync_agents.runs.create_and_process(thread, agent_id=agent, polling_interval=0.01),
    }[write]()
    sync_agents.update_agent(agent, name="Ours")

    def read_state():
        return sync_agents.threads.get(thread), list(sync_agents.messages.list(thread)), sync_agents.get_agent(agent)

    before = read_state()
    rescue_project(project)
    set_flag(0)
    assert read_state() == before


def test_remote_copy_has_explicit_resources_and_rescuing_it_changes_nothing(project, sync_agents, backend):
    agent = project.add_assistant("gpt-4o")["id"]
    backend.on("GET", r"/api/projects/p/openai/v1/files/([^/]+)", lambda request, id: {"id": id, "filename": "a.csv"})
    resources = {"file_search": {"vector_store_ids": ["vs_1"]}, "code_interpreter": {"file_ids": ["assistant-A"]}}
    thread = sync_agents.threads.create(body={"tool_resources": resources, "metadata": {"a": "b"}}).id
    attachments = [{"file_id": "assistant-B", "tools": [CODE_INTERPRETER_TOOL]}]
    sync_agents.messages.create(thread, body={"role": "user", "content": "q1", "attachments": attachments})
    set_flag(0)
    run_streamed_turn(sync_agents, thread, agent, "q2")
    creation_bodies = [item.body for item in backend.requests if item.method == "POST" and "/threads?" in item.path]
    assert creation_bodies == [{"tool_resources": resources, "metadata": {"a": "b"}}]

    before = sync_agents.threads.get(thread)
    next(iter(project.threads.values()))["metadata"] = {}
    rescue_project(project)
    assert sync_agents.threads.get(thread) == before


@pytest.mark.parametrize("state", ["backup", "outdated backup", "moved"])
def test_rescue_does_not_overwrite_concurrent_thread_update(project, sync_agents, state):
    agent, thread = project.add_assistant("gpt-4o")["id"], project.add_thread("q1", step="1")
    rescue_project(project)
    if state == "outdated backup":
        project.threads[thread]["metadata"] = {"step": "2"}
    if state == "moved":
        set_flag(100)
        run_streamed_turn(sync_agents, thread, agent, "q2")
    set_flag(0)

    def update_and_run_thread():
        sync_agents.threads.update(thread, metadata={"step": "3"})
        run_streamed_turn(sync_agents, thread, agent, "q3")

    intercept_rescue_request(project, f"/{thread}/messages", update_and_run_thread)
    rescue_project(project)
    end_rollout()
    assert sync_agents.threads.get(thread).metadata == {"step": "3"}


def test_concurrent_update_stays_visible_and_next_rescue_refetches_only_that_thread(project, sync_agents, backend):
    thread, _ = project.add_thread("q1", step="1"), project.add_thread("q1")
    set_flag(0)
    intercept_rescue_request(
        project, f"/{thread}/messages", lambda: sync_agents.threads.update(thread, metadata={"step": "2"})
    )
    rescue_project(project)
    assert sync_agents.threads.get(thread).metadata == {"step": "2"}

    backend.requests.clear()
    rescue_project(project)
    last_parts = [item.path.partition("?")[0].rpartition("/")[2] for item in backend.requests]
    assert [part for part in last_parts if part.startswith("thread_")] == [thread]
    end_rollout()
    assert sync_agents.threads.get(thread).metadata == {"step": "2"}


def test_rescue_does_not_overwrite_concurrent_agent_update(project, sync_agents):
    agent = project.add_assistant("gpt-4o", name="Old")
    rescue_project(project)
    set_flag(0)

    def rename_agent():
        sync_agents.update_agent(agent["id"], name="New")
        project.assistants[agent["id"]] = agent  # Simulates a response that was in flight during the update.

    intercept_rescue_request(project, "/assistants", rename_agent)
    rescue_project(project)
    end_rollout()
    assert sync_agents.get_agent(agent["id"]).name == "New"
