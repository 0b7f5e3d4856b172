"""A rescue takes runs, steps, uploads and vector stores, or names what it could not take."""

import re

import pytest

from shim.testing import HttpError
from tests.support.foundry import delete_message, list_message_texts, run_streamed_turn
from tests.support.legacy_runs import add_tool_round
from tests.support.rescue import list_remark_ids, parse_status_row, rescue_project, run_rescue_command

slow = pytest.mark.slow
COMPLETE = "Nothing is missing."


def count_requests(backend, pattern):
    return sum(bool(re.search(pattern, request.path)) for request in backend.requests)


@slow
def test_function_calls_are_fetched_once_and_reach_the_model(project, sync_agents, backend):
    agent, thread = project.add_assistant("gpt-4o")["id"], project.add_thread()
    run = add_tool_round(project, thread, agent, "parcel 7")
    for _ in range(2):
        output = rescue_project(project)
        assert [parse_status_row(output, kind) for kind in ("Runs", "Steps")] == [[1, 1, 0, 0, 0], [2, 2, 0, 0, 0]]
    assert (count_requests(backend, "/steps"), COMPLETE in output) == (1, True)

    project.shut_down()
    step = next(iter(sync_agents.run_steps.list(thread, run["id"], order="asc")))
    assert step.step_details.tool_calls[0].function["output"] == "parcel 7"
    backend.reply("Soon.")
    run_streamed_turn(sync_agents, thread, agent, "When?")
    outputs = [item["output"] for item in backend.requests[-1].body["input"] if "output" in item]
    assert outputs == ["parcel 7"]


@slow
def test_active_run_is_missing_until_it_ends(project):
    agent, thread = project.add_assistant("gpt-4o")["id"], project.add_thread()
    run = add_tool_round(project, thread, agent, None)
    status, output = run_rescue_command(project)
    assert (status, list_remark_ids(output, "Missing"), COMPLETE in output) == (1, [run["id"]], False)
    assert "not yet complete" in output
    run["status"] = "expired"
    assert parse_status_row(rescue_project(project), "Runs") == [1, 1, 0, 0, 0]


@slow
@pytest.mark.parametrize(("path", "kind"), [("/steps", "run"), ("/runs?", "thread")])
def test_unreadable_runs_are_missing_and_messages_are_stored(project, sync_agents, path, kind):
    agent, thread = project.add_assistant("gpt-4o")["id"], project.add_thread()
    add_tool_round(project, thread, agent)
    project.intercept = lambda request: path in request.path and HttpError(403, "No role.")
    status, output = run_rescue_command(project)
    assert (status, re.findall(r"Missing: (\w+)", output)) == (1, [kind])
    assert list_message_texts(sync_agents, thread) == ["call f", "old got shipped"]
    project.intercept = lambda request: None
    assert parse_status_row(rescue_project(project), "Steps") == [2, 2, 0, 0, 0]


@slow
def test_unknown_types_are_stored_and_reported(project, sync_agents, backend):
    agent, thread = project.add_assistant("gpt-4o")["id"], project.add_thread()
    run = add_tool_round(project, thread, agent)
    message, step = project.messages[thread][-1], project.steps[run["id"]][0]
    message["content"].append({"type": "hologram", "hologram": {}})
    step |= {"type": "activities", "step_details": {"type": "activities", "activities": ["searched"]}}
    output = rescue_project(project)
    assert list_remark_ids(output, "Unknown type") == [message["id"], step["id"]]
    assert "'hologram'" in output and "'activities'" in output
    assert "searched" in str(list(sync_agents.run_steps.list(thread, run["id"])))
    backend.reply("a2")
    run_streamed_turn(sync_agents, thread, agent, "q2")
    assert "old got shipped" in str(backend.requests[-1].body["input"])


@slow
def test_rescue_by_id_takes_named_files_and_all_takes_listed_ones(project, backend):
    storage = project.storage
    document, attachment, code_file, _ = (storage.add_file(b"Refunds take 14 days.") for _ in range(4))
    resources = {
        "file_search": {"vector_store_ids": [storage.add_vector_store(document)]},
        "code_interpreter": {"file_ids": [code_file]},
    }
    storage.add_vector_store()
    storage.add_file(b"{}", purpose="fine-tune")
    agent, thread = project.add_assistant("gpt-4o", tool_resources=resources)["id"], project.add_thread()
    project.append_message(thread, "user", "q1", attachments=[{"file_id": attachment, "tools": []}])

    output = rescue_project(project, agent, thread)
    assert [parse_status_row(output, kind)[:2] for kind in ("Files", "Vector stores")] == [[3, 3], [1, 1]]
    assert "The vector stores have been indexed." in output
    output = rescue_project(project)
    assert [parse_status_row(output, kind)[:2] for kind in ("Files", "Vector stores")] == [[4, 4], [2, 2]]
    assert (count_requests(backend, "/content"), "Skipped 1 files" in output) == (4, True)


@slow
@pytest.mark.parametrize("is_by_id", [False, True])
def test_files_that_a_stored_thread_names_are_taken(project, sync_agents, is_by_id):
    project.add_assistant("gpt-4o")
    file, thread = project.storage.add_file(b"Notes.", purpose="user_data"), sync_agents.threads.create().id
    attachments = [{"file_id": id, "tools": [{"type": "code_interpreter"}]} for id in (file, "file-elsewhere")]
    sync_agents.messages.create(thread, role="user", content="q1", attachments=attachments)
    output = rescue_project(project, thread if is_by_id else "--all")
    assert parse_status_row(output, "Files") == [1, 1, 0, 0, 0]


@slow
def test_withheld_file_is_taken_as_parsed_text_or_is_missing(project):
    storage = project.storage
    document, spreadsheet = storage.add_file(b"Refunds take 14 days."), storage.add_file(b"1,2")
    storage.add_vector_store(document)
    storage.allows_upload_download = False
    status, output = run_rescue_command(project)
    assert (status, list_remark_ids(output, "Missing")) == (1, [spreadsheet])
    assert list_remark_ids(output, "Parsed text only") == [document]

    del project.files[spreadsheet]
    output = rescue_project(project)
    assert (list_remark_ids(output, "Parsed text only"), COMPLETE in output) == ([document], False)
    storage.allows_upload_download = True
    assert COMPLETE in rescue_project(project)


def test_list_of_exactly_one_page_of_files_is_complete(project, monkeypatch):
    monkeypatch.setattr("shim.backends.pagination.PAGE_SIZE", 2)
    for _ in range(2):
        project.storage.add_file(b"Notes.")
    assert parse_status_row(rescue_project(project), "Files") == [2, 2, 0, 0, 0]


@slow
@pytest.mark.parametrize("deleted_index", [0, 1])
def test_steps_of_a_message_that_the_store_deleted_earlier_are_excluded(project, sync_agents, backend, deleted_index):
    agent, thread = project.add_assistant("gpt-4o")["id"], project.add_thread()
    add_tool_round(project, thread, agent, "4111")
    project.messages[thread][1]["content"][0]["text"]["value"] = "Done."
    project.intercept = lambda request: "/steps" in request.path and HttpError(403, "No role.")
    run_rescue_command(project)
    delete_message(sync_agents, thread, project.messages[thread][deleted_index]["id"])
    project.intercept = lambda request: None
    assert parse_status_row(rescue_project(project), "Steps")[:2] == [2, 2]
    backend.reply("a2")
    run_streamed_turn(sync_agents, thread, agent, "q2")
    assert "4111" not in str(backend.requests[-1].body["input"])
