"""Behaviour that is specific to the emulated tools."""

import base64

import pytest

from shim.sandbox import sandbox as pool
from shim.testing import Backend, Call, Cut, Pause, Text
from tests.support.app import (
    WEATHER_TOOL,
    Chat,
    get_input_texts,
    get_required_tool_calls,
    get_text_deltas,
    read_events_until,
    wait_until,
)
from tests.support.hosted import PNG
from tests.support.kinds import emulate_server
from tests.support.sandbox import sandbox_setting  # noqa: F401
from tests.support.tools import CODE_INTERPRETER_TOOLS, DOCUMENT_TEXT, FILE_SEARCH_TOOLS


@pytest.fixture(autouse=True)
def backend_without_hosted_tools(backend):
    backend.hosted = False


def create_chat_with_attachment(client, text=DOCUMENT_TEXT, **assistant_options):
    file = client.files.create(file=("notes.txt", text.encode()), purpose="assistants")
    chat = Chat(client, question=None, **{"tools": FILE_SEARCH_TOOLS, **assistant_options})
    chat.add_message("The door code?", attachments=[{"file_id": file.id, "tools": FILE_SEARCH_TOOLS}])
    return chat


def run_tool_call(chat, backend, call, **options):
    """Completes a run in which the model makes `call`, and returns the output that is sent to the model."""
    backend.reply(call), backend.reply("Done.")
    run = chat.run_and_wait(**options)
    assert (run.status, run.last_error) == ("completed", None)
    return backend.requests[-1].body["input"][-1]["output"]


class TestSearch:
    def test_passages_are_numbered_consecutively_within_a_run(self, sync_client, backend):
        backend.reply(Call("file_search", {"query": "door"}))
        output = run_tool_call(create_chat_with_attachment(sync_client), backend, Call("file_search", {"q": "Lisbon"}))
        assert output == f"[doc2] notes.txt\n{DOCUMENT_TEXT}"

    @pytest.mark.parametrize(("arguments", "expected_output"), [({}, "no 'query'"), ({"query": "zebra"}, "No passage")])
    def test_search_without_results_reports_the_reason(self, sync_client, backend, arguments, expected_output):
        assert expected_output in run_tool_call(
            create_chat_with_attachment(sync_client), backend, Call("file_search", arguments)
        )

    def test_oversized_result_is_truncated_around_the_query_words(self, sync_client, backend):
        emulate_server(backend, "llama.cpp")
        filler = "The canteen opens at nine and closes at three on every working day. "
        chat = create_chat_with_attachment(sync_client, filler * 50 + DOCUMENT_TEXT + " " + filler * 200, model="smol")
        output = run_tool_call(chat, backend, Call("file_search", {"query": "Lisbon door code"}))
        assert "7391" in output and len(output) // 4 < 2048 / 2

    def test_forced_search_is_renamed_if_an_app_function_has_its_name(self, sync_client, backend):
        chat = create_chat_with_attachment(
            sync_client, tools=[*FILE_SEARCH_TOOLS, {"type": "function", "function": {"name": "file_search"}}]
        )
        assert "7391" in run_tool_call(
            chat, backend, Call("builtin_file_search", {"query": "door"}), tool_choice=FILE_SEARCH_TOOLS[0]
        )
        assert backend.requests[-2].body["tool_choice"] == {"type": "function", "name": "builtin_file_search"}

    def test_a_search_and_an_apps_function_in_one_turn(self, sync_client, backend):
        chat = create_chat_with_attachment(sync_client, tools=[*FILE_SEARCH_TOOLS, WEATHER_TOOL])
        backend.reply(Call("file_search", {"query": "door"}), Call("get_weather")), backend.reply("Sunny [doc1]")
        run = chat.run_and_wait()
        assert (
            len(get_required_tool_calls(run)) == 1 and chat.wait_for_run(chat.submit_outputs(run)).status == "completed"
        )
        assert len(chat.get_newest_message().content[0].text.annotations) == 1

    @pytest.mark.slow
    @pytest.mark.parametrize("ending", ["failed", "cancelled"])
    def test_partial_marker_is_retained_when_the_response_ends_early(self, sync_client, backend, ending):
        chat = create_chat_with_attachment(sync_client)
        backend.reply(Call("file_search", {"query": "door"}))
        backend.reply(Text("It is", " 7391 [do", Cut() if ending == "failed" else Pause()))
        events = []
        for event in chat.start_run(stream=True):
            events.append(event)
            if ending == "cancelled" and get_text_deltas([event]) == [" 7391 "]:
                chat.cancel_run(events[0].data)
        assert (get_text_deltas(events), events[-1].data.status) == (["It is", " 7391 ", "[do"], ending)
        assert chat.get_newest_message().content[0].text.value == "It is 7391 [do"

    def test_file_of_a_previous_backend_fails_only_the_run_for_its_message(self, sync_client, backend):
        chat = create_chat_with_attachment(sync_client)
        chat.add_message("And this?", attachments=[{"file_id": "file-old", "tools": FILE_SEARCH_TOOLS}])
        assert "file-old is not one" in chat.run_and_wait().last_error.message
        sync_client.beta.threads.update(chat.id, tool_resources={"file_search": {"vector_store_ids": ["vs_old"]}})
        assert "7391" in run_tool_call(chat, backend, Call("file_search", {"queries": ["door", "code"]}))

    def test_search_without_a_vector_store_is_not_passed_to_the_app(self, sync_client, backend):
        assert "No passage" in run_tool_call(
            Chat(sync_client, tools=FILE_SEARCH_TOOLS), backend, Call("file_search", {"query": "a"})
        )

    def test_local_vector_stores_are_searched_after_a_switch_to_a_hosting_backend(self, create_client, backend):
        chat = create_chat_with_attachment(create_client())
        run_tool_call(chat, backend, Call("file_search", {"query": "door"}))
        chat.client = create_client(profile="openai")
        assert "7391" in run_tool_call(chat, backend, Call("file_search", {"query": "door"}))

    @pytest.mark.parametrize("hosted_tools", [False, True])
    def test_vector_store_on_the_client_backend_is_searched_there(self, create_client, backend, hosted_tools):
        content = [{"type": "text", "text": DOCUMENT_TEXT}]
        search_response = {"data": [{"file_id": "file-1", "filename": "notes.txt", "score": 0.9, "content": content}]}
        backend.hosted = True
        backend.on("POST", "/v1/vector_stores/vs_1/search", lambda request: search_response)
        backend.on("GET", "/v1/vector_stores/vs_1", lambda request: {"status": "completed"})
        with Backend(hosted=hosted_tools) as new_backend:
            client = create_client(backends={"new": {"url": new_backend.url}}, rollout={"from": "default", "to": "new"})
            chat = Chat(client, tools=FILE_SEARCH_TOOLS, tool_resources={"file_search": {"vector_store_ids": ["vs_1"]}})
            assert "7391" in run_tool_call(chat, new_backend, Call("file_search", {"query": "door"}))
        assert not any("authorization" in request.headers for request in new_backend.requests + new_backend.probes)
        # If both backends host vector stores, each of the two turns and the search make one lookup.
        assert [request.method for request in backend.requests].count("GET") == 3 * hosted_tools


def test_a_stored_image_reaches_the_model_as_data_until_it_is_deleted(sync_chat, backend):
    file = sync_chat.client.files.create(file=("a.png", PNG), purpose="vision")
    sync_chat.add_message([{"type": "image_file", "image_file": {"file_id": file.id}}])
    backend.reply("A chart.")
    sync_chat.run_and_wait()
    (part,) = backend.requests[-1].body["input"][1]["content"]
    assert part["image_url"] == f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    sync_chat.client.files.delete(file.id)
    sync_chat.assert_usable(backend)
    assert get_input_texts(backend.requests[-1])[1] == "[An image that is no longer available]"


def test_oversized_image_fails_only_the_run_for_its_message(sync_chat, backend, monkeypatch):
    monkeypatch.setattr("shim.engine.tools.run_files.MAX_IMAGE_BYTES", 5)
    file = sync_chat.client.files.create(file=("a.png", PNG), purpose="vision")
    sync_chat.add_message([{"type": "image_file", "image_file": {"file_id": file.id}}])
    assert file.id in sync_chat.run_and_wait().last_error.message
    sync_chat.assert_usable(backend)


def test_missing_sandbox_fails_the_run_and_names_the_setting(sync_client, backend):
    run = Chat(sync_client, tools=CODE_INTERPRETER_TOOLS).run_and_wait()
    assert '\nsandbox = "bubblewrap"\n' in run.last_error.message and not backend.requests


@pytest.mark.slow
class TestCode:
    @pytest.fixture
    def chat(self, create_client, sandbox_setting):  # noqa: F811
        return Chat(create_client(sandbox=sandbox_setting), tools=CODE_INTERPRETER_TOOLS)

    def run_code(self, chat, backend, code):
        return run_tool_call(chat, backend, Call("code_interpreter", {"code": code}))

    def test_variables_persist_per_thread_and_errors_are_sent_to_the_model(self, chat, backend):
        self.run_code(chat, backend, "x = 21")
        assert self.run_code(chat, backend, "x * 2") == "42"
        assert "NameError" in self.run_code(Chat(chat.client, tools=CODE_INTERPRETER_TOOLS), backend, "x * 2")

    def test_a_cancel_kills_the_code_and_deleting_the_thread_ends_its_sandbox(self, chat, backend):
        self.run_code(chat, backend, "x = 1")
        (sandbox,) = pool._get_pool_state().by_key.values()
        backend.reply(Call("code_interpreter", {"code": "import time; time.sleep(50)"}))
        stream = chat.start_run(stream=True)
        run = read_events_until(stream, "thread.run.step.delta")[0].data
        wait_until(lambda: sandbox.is_busy)
        chat.cancel_run(run)
        assert list(stream)[-1].data.status == "cancelled"
        wait_until(lambda: not sandbox.is_alive)
        assert self.run_code(chat, backend, "1 + 1") == "2"
        chat.client.beta.threads.delete(chat.id)
        assert not pool._get_pool_state().by_key

    def test_filenames_are_sent_to_the_model_and_deleted_files_are_removed(self, chat, backend):
        file = chat.client.files.create(file=("n.csv", b"7"), purpose="assistants")
        update = chat.client.beta.assistants.update
        update(chat.assistant.id, tool_resources={"code_interpreter": {"file_ids": [file.id]}})
        assert self.run_code(chat, backend, "print(open('n.csv').read())") == "7"
        assert f"n.csv ({file.id})" in backend.requests[-1].body["tools"][0]["description"]
        chat.client.files.delete(file.id)
        assert chat.client.beta.assistants.retrieve(chat.assistant.id).tool_resources.code_interpreter.file_ids == []
        assert "FileNotFoundError" in self.run_code(chat, backend, "open('n.csv')")

    def test_link_to_a_missing_file_gets_no_annotation(self, chat, backend):
        backend.reply(Call("code_interpreter", {"code": "open('a (1).csv', 'w').close()"}))
        backend.reply("[a](sandbox:/mnt/data/a (1).csv), sandbox:/mnt/data/b.csv, sandbox:/mnt/data/../../etc/passwd")
        chat.run_and_wait()
        assert [annotation.text for annotation in chat.get_newest_message().content[0].text.annotations] == [
            "sandbox:/mnt/data/a (1).csv"
        ]

    def test_long_logs_are_truncated_for_the_model_and_complete_for_the_app(self, chat, backend):
        emulate_server(backend, "llama.cpp")
        output = self.run_code(chat, backend, "print('start', 'x' * 9000, 'end')")
        assert output.startswith("start") and output.endswith("end") and len(output) < 4000
        run = chat.runs.list(chat.id).data[0]
        assert len(chat.list_steps(run)[0].step_details.tool_calls[0].code_interpreter.outputs[0].logs) == 9011

    def test_a_sandbox_that_cannot_start_fails_the_run(self, create_client, backend):
        backend.reply(Call("code_interpreter", {"code": "1"}))
        assert (
            "cannot start"
            in Chat(create_client(sandbox=["false"]), tools=CODE_INTERPRETER_TOOLS).run_and_wait().last_error.message
        )
