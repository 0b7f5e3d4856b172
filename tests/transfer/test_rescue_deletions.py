"""A later rescue applies the service's deletions to the store, but only on proof."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from shim.model.files import VectorStore
from shim.model.objects import Assistant, File, Thread
from shim.settings.loading import load_settings
from shim.store.database import open_database
from shim.store.repository import open_repository
from shim.testing import Backend, HttpError
from tests.support.commands import run_shim_command
from tests.support.foundry import list_message_texts, run_streamed_turn
from tests.support.legacy_runs import add_tool_round
from tests.support.legacy_service import LegacyService
from tests.support.rescue import list_remark_ids, rescue_project, run_rescue_command

slow = pytest.mark.slow
DELETED = "Deleted on the service"


def export_store():
    assert run_shim_command("export", "export.jsonl")[0] == 0
    return Path("export.jsonl").read_text()


def add_objects(project, label):
    """Adds an agent, a thread, a vector store and a file that each contain `label`, and returns their ids."""
    file = project.storage.add_file(b"Notes.", f"{label}.txt")
    vector_store = project.storage.add_vector_store(file, name=label)
    resources = {"file_search": {"vector_store_ids": [vector_store]}}
    agent = project.add_assistant("gpt-4o", name=label, tools=[{"type": "file_search"}], tool_resources=resources)
    return [agent["id"], project.add_thread(label, "a1"), vector_store, file]


def delete_objects(project, ids):
    for table in (project.assistants, project.threads, project.storage.vector_stores, project.files):
        for id in ids:
            table.pop(id, None)


@slow
@pytest.mark.parametrize("is_by_id", [False, True])
def test_deleted_objects_are_deleted_and_dry_run_reports_the_same(project, is_by_id):
    retained_ids, deleted_ids = add_objects(project, "retained"), add_objects(project, "erased")
    message = project.append_message(retained_ids[1], "user", "erased")
    arguments = [*retained_ids[:2], *deleted_ids[:2], deleted_ids[3]] if is_by_id else ["--all"]
    rescue_project(project, *arguments)
    delete_objects(project, deleted_ids)
    project.messages[retained_ids[1]].remove(message)

    before = export_store()
    dry_run_output = rescue_project(project, *arguments, "--dry-run")
    assert export_store() == before
    output = rescue_project(project, *arguments)
    assert list_remark_ids(dry_run_output, DELETED) == list_remark_ids(output, DELETED)
    assert sorted(list_remark_ids(output, DELETED)) == sorted([*deleted_ids, message["id"]])
    after = export_store()
    assert (after.count("erased"), after.count("retained")) == (0, before.count("retained"))


@slow
def test_deleting_a_message_excludes_its_tool_steps(project, sync_agents, backend):
    agent, thread = project.add_assistant("gpt-4o")["id"], project.add_thread("q1", "a1")
    add_tool_round(project, thread, agent, "4111")
    rescue_project(project)
    del project.messages[thread][2:]
    rescue_project(project)
    backend.reply("a2")
    run_streamed_turn(sync_agents, thread, agent, "q2")
    assert list_message_texts(sync_agents, thread) == ["q1", "a1", "q2", "a2"]
    assert "4111" not in str(backend.requests[-1].body["input"])


@slow
def test_messages_of_a_cleared_thread_are_deleted(project, sync_agents):
    ids = [project.add_thread("q1", "a1") for _ in range(3)]
    rescue_project(project)
    project.messages[ids[1]].clear()
    assert len(list_remark_ids(rescue_project(project), DELETED)) == 2
    assert [list_message_texts(sync_agents, id) for id in ids] == [["q1", "a1"], [], ["q1", "a1"]]


def erase_data(project):
    delete_objects(project, [*project.assistants, *project.threads, *project.storage.vector_stores, *project.files])


def omit_from_lists(project):
    get_page = project.get_page
    project.get_page = lambda request, items: get_page(request, items[:1])


def fail_lists(project):
    delete_objects(project, [list(table)[-1] for table in (project.assistants, project.threads, project.files)])
    project.intercept = lambda request: re.search(r"/p/\w+\?", request.path) and HttpError(403, "No role.")


def fail_after_lists(project):
    delete_objects(project, [list(table)[-1] for table in (project.assistants, project.threads, project.files)])
    project.intercept = lambda request: (
        "order=" not in request.path and "assistants?" in request.path and HttpError(503)
    )


def empty_message_lists(project):
    for messages in project.messages.values():
        messages.clear()


@slow
@pytest.mark.parametrize(
    "break_service",
    [erase_data, omit_from_lists, fail_lists, fail_after_lists, empty_message_lists, LegacyService.shut_down],
)
def test_backups_survive_a_broken_service(project, break_service):
    ids = add_objects(project, "first") + add_objects(project, "second")
    rescue_project(project)
    before = export_store()
    break_service(project)
    for arguments in (["--all"], ids) if break_service is not fail_lists else (["--all"],):
        assert list_remark_ids(run_rescue_command(project, *arguments)[1], DELETED) == []
    after = export_store()
    assert [after.count(text) for text in ("first", "second", '"a1"')] == [
        before.count(text) for text in ("first", "second", '"a1"')
    ]


@slow
def test_another_project_deletes_nothing(project):
    ids = add_objects(project, "first")
    rescue_project(project)
    with Backend() as other_backend:
        other = LegacyService(other_backend, "foundry")
        for _ in range(100):
            next(other.id_counter)
        add_objects(other, "other")
        assert "from this service and account, which are retained: 1" in rescue_project(other)
        output = rescue_project(other, *ids)
    assert (list_remark_ids(output, DELETED), sorted(list_remark_ids(output, "Retained"))) == ([], sorted(ids))


@slow
def test_objects_that_the_store_has_changed_are_retained_and_reported(project, sync_agents):
    add_objects(project, "other")
    agent, thread, *_ = add_objects(project, "changed")
    continued = project.add_thread("q1", "a1")
    rescue_project(project)
    sync_agents.update_agent(agent, instructions="Ours.")
    for id in (thread, continued):
        sync_agents.messages.create(id, role="user", content="q2")
    delete_objects(project, [agent, thread])
    message = project.messages[continued].pop()
    project.messages[continued][0]["metadata"] = {"rating": "5"}

    output = rescue_project(project)
    assert list_remark_ids(output, "Retained") == [agent, message["id"], thread]
    assert "Messages with different metadata in the store, which is retained: 1" in output
    assert sync_agents.get_agent(agent).instructions == "Ours."
    assert list_message_texts(sync_agents, thread) == ["changed", "a1", "q2"]
    assert list_message_texts(sync_agents, continued) == ["q1", "a1", "q2"]


@slow
def test_thread_that_is_written_after_its_404_is_retained(project, sync_agents):
    project.add_assistant("gpt-4o")
    _, thread = project.add_thread("q"), project.add_thread("q1")
    rescue_project(project)
    del project.threads[thread]

    def write_during_last_request(request):
        if "assistants?" in request.path and "limit=1&" in f"{request.path}&":
            sync_agents.messages.create(thread, role="user", content="q2")

    project.intercept = write_during_last_request
    assert list_remark_ids(rescue_project(project), "Retained") == [thread]
    assert list_message_texts(sync_agents, thread) == ["q1", "q2"]


@slow
def test_message_that_is_stored_after_the_fetch_began_is_not_deleted(project, sync_agents):
    thread = project.add_thread("q1")
    rescue_project(project)

    def rescue_newer_message(request):
        if "/messages" in request.path:
            project.intercept = lambda request: None
            stale_page = project.get_page(request, list(project.messages[thread]))
            project.append_message(thread, "user", "q2")
            rescue_project(project)
            return stale_page
        return None

    project.intercept = rescue_newer_message
    rescue_project(project)
    assert list_message_texts(sync_agents, thread) == ["q1", "q2"]


@slow
def test_message_metadata_converges(project, sync_agents):
    thread = project.add_thread("q1")
    rescue_project(project)
    (message,) = project.messages[thread]
    message["metadata"] = {"rating": "5"}
    rescue_project(project)
    assert sync_agents.messages.get(thread, message["id"]).metadata == {"rating": "5"}


@slow
def test_owner_proves_the_source_only_of_agents_and_threads_without_a_digest(project):
    add_objects(project, "other")
    agent, thread, vector_store, file = ids = add_objects(project, "erased")
    rescue_project(project)
    with open_repository(open_database(load_settings().store), "", write=True) as repository:
        stored = repository.get(Thread, thread)
        repository.update(replace(stored, remote=replace(stored.remote, source_digest=None)))
        for kind, id in ((Assistant, agent), (VectorStore, vector_store), (File, file)):
            repository.update(replace(repository.get(kind, id), source_digest=None))
    delete_objects(project, ids)
    assert list_remark_ids(rescue_project(project), DELETED) == [agent, thread]
