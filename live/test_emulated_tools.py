"""Runs each emulated tool with the server's model making the call. A small model verifies only the integration."""

from functools import partial

import pytest

import shim
from live.server import format_run_status, xfail_if_rejected
from tests.support.sandbox import sandbox_setting  # noqa: F401

pytestmark = pytest.mark.timeout(600)

DOCUMENT_CONTENT = b"The door code of the Lisbon office is 7391."


def build_emulating_factory(**settings):
    return partial(shim.OpenAI, profile={"hosted_tools": []}, **settings)


def run_forced_tool_call(chat, tool):
    """Runs a turn that must call `tool` and then respond. Returns the details of the first call."""
    run = chat.run_turn(tool_choice={"type": tool})
    xfail_if_rejected(run, "tool_choice")
    steps = [step for step in chat.list_steps(run) if step.type == "tool_calls" and step.status == "completed"]
    if not steps:
        assert run.status == "incomplete", format_run_status(run)
        pytest.skip("the output limit was reached before the call")
    chat.require_text(run)
    return steps[0].step_details.to_dict(warnings=False)["tool_calls"][0][tool]


def test_emulated_file_search(create_conversation, record_detail):
    """Emulated file search"""
    chat = create_conversation(client_factory=build_emulating_factory(), tools=[{"type": "file_search"}])
    file = chat.client.files.create(file=("notes.txt", DOCUMENT_CONTENT), purpose="assistants")
    vector_store_id = chat.client.vector_stores.create().id
    chat.client.vector_stores.files.create_and_poll(file.id, vector_store_id=vector_store_id)
    chat.client.beta.threads.update(chat.id, tool_resources={"file_search": {"vector_store_ids": [vector_store_id]}})
    chat.add_message("Find the door code of the Lisbon office.")
    if not (results := run_forced_tool_call(chat, "file_search")["results"]):
        pytest.skip("the model searched for words that the file does not have")
    assert [(result["file_id"], result["file_name"]) for result in results] == [(file.id, "notes.txt")]
    record_detail(chat.get_transcript()[-1])


def test_emulated_code_interpreter(create_conversation, sandbox_setting, record_detail):  # noqa: F811
    """Emulated code interpreter"""
    question = "What is the result in print(6 * 7)?"
    call = run_forced_tool_call(
        create_conversation(
            question,
            client_factory=build_emulating_factory(sandbox=sandbox_setting),
            tools=[{"type": "code_interpreter"}],
        ),
        "code_interpreter",
    )
    if not call["outputs"]:
        pytest.skip("the model's code printed nothing")
    logs = call["outputs"][0]["logs"]
    assert "42" in logs or "6 * 7" not in call["input"] or "Error" in logs
    record_detail(f"{call['input']!r} gave {logs[-60:]!r}")
