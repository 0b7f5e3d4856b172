import re

import openai
import pytest

from shim.testing import HttpError, Reasoning, Text
from tests.support.app import Chat, get_input_texts, get_text_deltas
from tests.support.blocking import create_recording_handler, get_callback_arguments
from tests.support.hosted import build_file_citation, build_file_search_call
from tests.support.tools import FILE_SEARCH_TOOLS, build_attachments, build_search_resources

INCLUDE_CONTENT = {"extra_query": {"include[]": "step_details.tool_calls[*].file_search.results[*].content"}}


def test_both_vector_stores_are_searched_with_the_ranking_options(client, backend, hosted_tools):
    options = {"max_num_results": 3, "ranking_options": {"ranker": "default_2024_08_21", "score_threshold": 0.5}}
    chat = Chat(
        client, tools=[{"type": "file_search", "file_search": options}], tool_resources=build_search_resources("vs_a")
    )
    client.beta.threads.update(chat.id, tool_resources=build_search_resources("vs_t"))
    backend.reply("Fine.")
    chat.run_and_wait(tool_choice={"type": "file_search"})
    body = backend.requests[-1].body
    ranking = {"ranker": "auto", "score_threshold": 0.5}
    tool = {
        "type": "file_search",
        "vector_store_ids": ["vs_a", "vs_t"],
        "max_num_results": 3,
        "ranking_options": ranking,
    }
    assert (body["tools"], body["tool_choice"]) == ([tool], {"type": "file_search"})


def test_tool_is_not_declared_without_a_vector_store(client, backend):
    backend.reply("Plain.")
    chat = Chat(client, tools=FILE_SEARCH_TOOLS)
    assert chat.assistant.tool_resources.file_search.vector_store_ids == []
    assert chat.run_and_wait(tool_choice={"type": "file_search"}).status == "completed"
    assert "tools" not in backend.requests[0].body


def test_inline_vector_stores_are_created_and_the_threads_is_awaited_and_deleted_with_it(client, backend, hosted_tools):
    def build_inline_resources(file_id):
        return {"file_search": {"vector_stores": [{"file_ids": [file_id]}]}}

    assistant = client.beta.assistants.create(
        model="m", tools=FILE_SEARCH_TOOLS, tool_resources=build_inline_resources("file-a")
    )
    assert assistant.tool_resources.file_search.vector_store_ids == ["vs_1"]
    backend.default = lambda request: " ".join(hosted_tools.list_searchable_files(request))
    thread = {"messages": [{"role": "user", "content": "Hi"}], "tool_resources": build_inline_resources("file-t")}
    events = list(client.beta.threads.create_and_run(assistant_id=assistant.id, thread=thread, stream=True))
    assert (events[0].data.tool_resources.file_search.vector_store_ids, get_text_deltas(events)) == (
        ["vs_2"],
        ["file-t"],
    )
    client.beta.threads.delete(events[0].data.id)

    with pytest.raises(openai.NotFoundError, match="No assistant"):
        client.beta.threads.create_and_run(assistant_id="asst_x", thread=thread)
    with pytest.raises(openai.NotFoundError, match="file-gone"):
        client.beta.threads.create(tool_resources=build_inline_resources("file-gone"))
    assert list(hosted_tools.vector_stores) == ["vs_1"]


def test_attachments_are_indexed_before_the_run_and_stay_searchable(client, backend, hosted_tools):
    backend.default = lambda request: " ".join(hosted_tools.list_searchable_files(request))
    chat = Chat(client, question=None, tools=FILE_SEARCH_TOOLS)
    for attachments in (build_attachments("file-1"), {}, build_attachments("file-2", "file-1")):
        assert chat.add_message("Read this", **attachments).to_dict()["attachments"] == attachments.get(
            "attachments", []
        )
        chat.run_and_wait()
    assert chat.get_transcript()[1::2] == ["file-1", "file-1", "file-1 file-2"]
    assert client.beta.threads.retrieve(chat.id).tool_resources.file_search.vector_store_ids == ["vs_1"]
    client.beta.threads.delete(chat.id)
    assert hosted_tools.vector_stores == {}


def test_app_vector_store_receives_attachments_and_outlives_the_thread(sync_client, backend, hosted_tools):
    hosted_tools.vector_stores["vs_mine"] = {}
    backend.reply("Fine.")
    chat = Chat(sync_client, tools=FILE_SEARCH_TOOLS)
    sync_client.beta.threads.update(chat.id, tool_resources=build_search_resources("vs_mine"))
    chat.run_and_wait(additional_messages=[{"role": "user", "content": "Read this", **build_attachments("file-1")}])
    sync_client.beta.threads.delete(chat.id)
    assert hosted_tools.vector_stores == {"vs_mine": {"file-1": "completed"}}


def test_thread_is_retained_if_its_vector_store_cannot_be_deleted(sync_client, backend, hosted_tools):
    thread = sync_client.beta.threads.create(tool_resources={"file_search": {"vector_stores": [{"file_ids": []}]}})
    backend.on("DELETE", ".*", lambda request: HttpError(401, "Bad key sk-first-key"))
    with pytest.raises(openai.AuthenticationError, match=r"Bad key \[redacted\]"):
        sync_client.beta.threads.delete(thread.id)
    assert sync_client.beta.threads.retrieve(thread.id).id == thread.id


def test_a_file_that_cannot_be_indexed_fails_one_run_unless_the_interpreter_has_it(sync_client, backend, hosted_tools):
    both_tools = [*FILE_SEARCH_TOOLS, {"type": "code_interpreter"}]
    chat = Chat(sync_client, tools=both_tools)
    chat.add_message("Read this", **build_attachments("file-bad"))
    assert "file-bad could not be indexed for file_search. The file type" in chat.run_and_wait().last_error.message
    chat.add_message("And this", **build_attachments("file-bad-csv", tools=both_tools))
    chat.assert_usable(backend)


def test_citations_get_distinct_markers_at_offsets_that_slice_to_them(client, backend):
    backend.reply(
        Text(
            "Café 🌮 is",
            build_file_citation("a.txt"),
            build_file_citation("a.txt"),
            " good",
            build_file_citation("b é.pdf"),
            ".",
        )
    )
    chat, handler = Chat(client, tools=FILE_SEARCH_TOOLS), create_recording_handler(client)
    chat.stream_with_handler(handler)
    text = chat.get_newest_message().content[0].text
    markers = [annotation.text for annotation in text.annotations]
    assert len(set(markers)) == 3 and all(re.fullmatch("【.+†.+】", marker) for marker in markers)
    assert [text.value[a.start_index : a.end_index] for a in text.annotations] == markers
    assert [a.file_citation.file_id for a in text.annotations] == ["file-a.txt", "file-a.txt", "file-b é.pdf"]

    streamed = get_callback_arguments(handler, "on_text_delta")
    assert [(delta.value, delta.annotations[0].text) for delta, _ in streamed if delta.annotations] == [
        (m, m) for m in markers
    ]
    assert "".join(delta.value for delta, _ in streamed) == streamed[-1][1].value == text.value
    assert [a.end_index for a in streamed[-1][1].annotations] == [a.end_index for a in text.annotations]

    chat.assert_usable(backend)
    assert get_input_texts(backend.requests[-1])[1] == "Café 🌮 is good."


def test_result_text_is_shown_only_when_included(sync_client, backend):
    backend.default = lambda request: [Reasoning(), build_file_search_call(request), "Tacos."]
    chat = Chat(sync_client, tools=FILE_SEARCH_TOOLS, tool_resources=build_search_resources("vs_a"))

    def get_first_result(step):
        return step.to_dict(warnings=False)["step_details"]["tool_calls"][0]["file_search"]["results"][0]

    result_without_content = {"file_id": "file-a", "file_name": "a.txt", "score": 0.5, "attributes": {}}
    result_with_content = {**result_without_content, "content": [{"type": "text", "text": "Tacos."}]}
    for options, expected in (({}, result_without_content), (INCLUDE_CONTENT, result_with_content)):
        events = chat.stream_run(**options)
        step, run = next(e.data for e in events if e.event == "thread.run.step.completed"), events[-1].data
        retrieved = chat.runs.steps.retrieve(step.id, thread_id=chat.id, run_id=run.id, **options)
        assert (
            get_first_result(step)
            == get_first_result(chat.list_steps(run, **options)[0])
            == get_first_result(retrieved)
            == expected
        )
        assert get_first_result(chat.list_steps(run, **INCLUDE_CONTENT)[0]) == result_with_content
    with pytest.raises(openai.BadRequestError, match="Supported values"):
        chat.start_run(extra_query={"include[]": "everything"})


def test_rejected_vector_store_fails_each_run_and_stays_on_the_thread(sync_client, backend):
    backend.default = lambda request: HttpError(404, "Vector store vs_mine not found.")
    chat = Chat(sync_client, tools=FILE_SEARCH_TOOLS)
    sync_client.beta.threads.update(chat.id, tool_resources=build_search_resources("vs_mine"))
    assert [chat.run_and_wait().status, chat.run_and_wait().status] == ["failed", "failed"]
    assert sync_client.beta.threads.retrieve(chat.id).tool_resources.file_search.vector_store_ids == ["vs_mine"]


def test_missing_managed_vector_store_is_replaced_for_the_next_attachment(sync_client, backend, hosted_tools):
    backend.default = lambda request: " ".join(hosted_tools.list_searchable_files(request))
    chat = Chat(sync_client, tools=FILE_SEARCH_TOOLS)
    chat.add_message("Read this", **build_attachments("file-1"))
    chat.run_and_wait()
    backend.on("POST", "/v1/vector_stores/vs_1/files", lambda request: HttpError(404, "No vector store 'vs_1'."))
    chat.add_message("And this", **build_attachments("file-2"))
    assert (chat.run_and_wait().status, chat.get_transcript()[-1]) == ("completed", "file-2")
