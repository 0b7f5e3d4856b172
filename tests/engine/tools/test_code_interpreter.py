import tracemalloc

import openai
import pytest

import shim
from shim.engine.files import uploads
from shim.testing import HttpError, Text
from tests.support.app import Chat, get_input_texts
from tests.support.blocking import create_recording_handler, get_callback_arguments
from tests.support.dashscope_app import DashScopeChat
from tests.support.hosted import PNG, build_container_file_citation
from tests.support.tools import (
    CODE_INTERPRETER_TOOLS,
    GENERATED_FILE_PATH,
    build_attachments,
    build_text_with_file_citations,
)


@pytest.fixture
def code_chat(client, backend, hosted_tools):
    backend.default = hosted_tools.build_code_reply
    return Chat(client, tools=CODE_INTERPRETER_TOOLS, tool_resources={"code_interpreter": {"file_ids": ["file-a"]}})


def test_logs_reach_deltas_and_steps_streamed_and_polled(code_chat):
    handler = create_recording_handler(code_chat.client)
    streamed = code_chat.stream_with_handler(handler).get_final_run()
    parts = [delta.code_interpreter.to_dict() for delta, _ in get_callback_arguments(handler, "on_tool_call_delta")]
    assert parts == [{"input": "print(42)"}, {"outputs": [{"index": 0, "type": "logs", "logs": "42"}]}]
    for run in (streamed, code_chat.run_and_wait()):
        (call,) = code_chat.list_steps(run)[0].step_details.tool_calls
        assert call.code_interpreter.to_dict() == {"input": "print(42)", "outputs": [{"type": "logs", "logs": "42"}]}


@pytest.mark.parametrize("has_attachment", [False, True])
def test_container_is_reused_gets_new_files_and_is_replaced_after_expiry(
    code_chat, backend, hosted_tools, has_attachment
):
    for name in ("file-b", "file-c"):
        code_chat.add_message("Use this", **build_attachments(name, tools=CODE_INTERPRETER_TOOLS))
        code_chat.run_and_wait()
    assert hosted_tools.containers == {"cntr_1": ["file-a", "file-b", "file-c"]}
    assert "code_interpreter_call" in get_input_texts(backend.requests[-1])

    hosted_tools.expired_ids.add("cntr_1")
    code_chat.add_message("Again", **build_attachments(*["file-d"] * has_attachment, tools=CODE_INTERPRETER_TOOLS))
    assert code_chat.run_and_wait().status == "completed"
    assert hosted_tools.containers["cntr_2"] == ["file-a", "file-b", "file-c", *["file-d"] * has_attachment]
    code_chat.client.beta.threads.delete(code_chat.id)
    assert "cntr_2" not in hosted_tools.containers


def test_removed_file_is_not_in_the_next_container(code_chat, hosted_tools):
    code_chat.run_and_wait()
    code_chat.client.beta.assistants.update(
        code_chat.assistant.id, tool_resources={"code_interpreter": {"file_ids": []}}
    )
    code_chat.run_and_wait()
    assert hosted_tools.containers == {"cntr_2": []}


def test_turns_that_run_no_code_share_one_container(code_chat, backend, hosted_tools):
    backend.default = lambda request: "No code needed."
    for _ in range(3):
        code_chat.run_and_wait()
    assert [request.body["tools"][0]["container"] for request in backend.requests] == ["cntr_1"] * 3
    assert hosted_tools.containers == {"cntr_1": ["file-a"]}


def test_container_is_replaced_only_if_expired_regardless_of_the_error_message(code_chat, backend, hosted_tools):
    backend.default = lambda request: HttpError(400, "Nope.") if "cntr_1" in str(request) else "Fine."
    assert (code_chat.run_and_wait().status, list(hosted_tools.containers)) == ("failed", ["cntr_1"])
    hosted_tools.expired_ids.add("cntr_1")
    assert code_chat.run_and_wait().status == "completed"
    assert backend.requests[-1].body["tools"][0]["container"] == "cntr_2"


def test_automatic_container_is_requested_once_if_container_creation_is_unsupported(code_chat, backend, hosted_tools):
    backend.on("POST", "/v1/containers", lambda request: HttpError(404))
    code_chat.run_and_wait(), code_chat.run_and_wait()
    requested_containers = [request.body["tools"][0]["container"] for request in backend.requests]
    assert requested_containers == [{"type": "auto", "file_ids": ["file-a"]}, "cntr_1"]


def test_missing_file_fails_only_the_run_for_its_message(code_chat):
    code_chat.add_message("Use this", **build_attachments("file-gone", tools=CODE_INTERPRETER_TOOLS))
    assert "file-gone" in code_chat.run_and_wait().last_error.message
    code_chat.add_message("Never mind")
    assert code_chat.run_and_wait().status == "completed"
    assert code_chat.client.beta.threads.retrieve(code_chat.id).tool_resources.code_interpreter.file_ids == [
        "file-gone"
    ]


def test_a_cited_file_is_not_mistaken_for_the_chart_and_cannot_be_sent_back_by_id(code_chat, backend, hosted_tools):
    hosted_tools.downloads = {"data.csv": b"1"}
    text = Text("Done.", build_container_file_citation("data.csv"), build_container_file_citation("chart.png"))
    backend.default = lambda request: hosted_tools.build_code_reply(request, text, chart=True)
    code_chat.run_and_wait()
    message = code_chat.get_newest_message()
    assert ([part.type for part in message.content], len(message.attachments)) == (["image_file", "text"], 1)
    with pytest.raises(openai.BadRequestError, match="Upload a copy"):
        code_chat.add_message(
            "Again", **build_attachments(message.attachments[0].file_id, tools=CODE_INTERPRETER_TOOLS)
        )


@pytest.mark.parametrize(
    ("url", "error_message"),
    [
        ("https://example.com/a.png?x=1", "Error while downloading {}."),
        ("data:image/png;base64,AA", "Not a valid image."),
    ],
)
def test_invalid_image_fails_only_the_run_for_its_message(sync_chat, backend, url, error_message):
    backend.default = lambda request: HttpError(400, error_message.format(url)) if url in str(request) else "Hi."
    sync_chat.add_message([{"type": "image_url", "image_url": {"url": url}}])
    assert sync_chat.run_and_wait().status == "failed"
    sync_chat.add_message("Never mind")
    assert sync_chat.run_and_wait().status == "completed"


@pytest.mark.parametrize("inline_chart", [True, False])
def test_generated_files_are_available_during_the_stream_and_after_container_expiry(
    code_chat, backend, hosted_tools, create_client, inline_chart
):
    hosted_tools.downloads = {"out.csv": b"a,b\n1,2\n", "chart.png": PNG}
    backend.default = lambda request: hosted_tools.build_code_reply(
        request, build_text_with_file_citations(), chart=inline_chart
    )
    downloaded = {}
    for event in code_chat.start_run(stream=True):
        part = event.data.delta.content[0] if event.event == "thread.message.delta" else None
        if part and part.type == "image_file":
            downloaded[part.image_file.file_id] = code_chat.client.files.content(part.image_file.file_id).content
        for annotation in (part and part.type == "text" and part.text.annotations) or []:
            if annotation.type == "file_path":
                id = annotation.file_path.file_id
                downloaded[id] = code_chat.client.files.with_raw_response.content(id).content
    assert sorted(downloaded.values()) == sorted(hosted_tools.downloads.values())

    message = code_chat.get_newest_message()
    image, text = message.content if inline_chart else reversed(message.content)
    path = text.text.annotations[1]
    assert path.text == text.text.value[path.start_index : path.end_index] == GENERATED_FILE_PATH
    assert [attachment.file_id for attachment in message.attachments] == [path.file_path.file_id]
    if inline_chart:
        outputs = code_chat.list_steps(event.data)[0].step_details.tool_calls[0].code_interpreter.outputs
        assert outputs[1].image.file_id == image.image_file.file_id

    hosted_tools.expired_ids.add("cntr_1")
    files_api = create_client(api_key="sk-second-key", trust_all_keys=True).files
    assert {id: files_api.content(id).content for id in downloaded} == downloaded
    csv = files_api.retrieve(path.file_path.file_id)
    assert (csv.filename, csv.bytes, csv.purpose) == ("out.csv", 8, "assistants_output")
    with pytest.raises(openai.NotFoundError):
        create_client(tenant="other").files.content(csv.id)
    assert files_api.delete(csv.id).deleted
    code_chat.client.beta.threads.delete(code_chat.id)
    for id in downloaded:
        with pytest.raises(openai.NotFoundError, match="No file found"):
            files_api.content(id)
    assert not [request for request in backend.requests if request.path.startswith("/v1/files")]


@pytest.mark.parametrize("inline_chart", [True, False])
def test_handler_receives_the_text_and_the_chart_once_each(code_chat, backend, hosted_tools, inline_chart):
    hosted_tools.downloads = {"out.csv": b"", "chart.png": PNG}
    backend.default = lambda request: hosted_tools.build_code_reply(
        request, build_text_with_file_citations(), chart=inline_chart
    )
    handler = create_recording_handler(code_chat.client)
    code_chat.stream_with_handler(handler)
    assert len(get_callback_arguments(handler, "on_image_file_done")) == 1
    ((text,),) = get_callback_arguments(handler, "on_text_done")
    assert [annotation.type for annotation in text.annotations] == ["file_citation", "file_path"]


def test_other_file_ids_pass_through(client, backend):
    backend.on("GET", "/v1/files/file-abc/content", lambda request: b"theirs")
    assert client.files.content("file-abc").content == b"theirs"


def test_large_file_is_never_fully_loaded_into_memory(code_chat, backend, hosted_tools):
    hosted_tools.downloads = {"big.bin": bytes(range(256)) * 100_000}
    backend.default = lambda request: hosted_tools.build_code_reply(
        request, Text("Done.", build_container_file_citation("big.bin"))
    )
    code_chat.add_message("Warm up")
    tracemalloc.start()
    try:
        code_chat.run_and_wait()
        with code_chat.client.files.with_streaming_response.content(
            code_chat.get_newest_message().attachments[0].file_id
        ) as response:
            size = sum(len(chunk) for chunk in response.iter_bytes())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 25_600_000 and peak < size / 2


@pytest.mark.parametrize(("downloads", "cause"), [({"out.csv": b"x" * 300_000}, "over the limit"), ({}, "HTTP 404")])
def test_file_that_cannot_be_saved_fails_the_run_and_leaves_no_chunks(
    code_chat, backend, hosted_tools, monkeypatch, downloads, cause
):
    monkeypatch.setattr(uploads, "MAX_BYTES", 200_000)
    monkeypatch.setattr(uploads, "CHUNK_BYTES", 1000)
    hosted_tools.downloads = downloads
    backend.default = lambda request: hosted_tools.build_code_reply(
        request, Text("Done.", build_container_file_citation("out.csv"))
    )
    message = code_chat.run_and_wait().last_error.message
    assert "'out.csv' could not be saved" in message and cause in message
    assert code_chat.get_transcript()[-1] == "Done."
    with code_chat.client._shim.database.transaction(write=False) as connection:
        assert connection.exec_driver_sql("select count(*) from shim_file_chunks").scalar() == 0


def test_thread_accepts_at_most_twenty_code_files(sync_chat):
    sync_chat.add_message("These", **build_attachments(*(f"file-{n}" for n in range(20)), tools=CODE_INTERPRETER_TOOLS))
    with pytest.raises(openai.BadRequestError, match="at most 20"):
        sync_chat.add_message("One more", **build_attachments("file-20", tools=CODE_INTERPRETER_TOOLS))
    assert sync_chat.get_transcript() == ["Hello?", "These"]


def test_dashscope_files_are_added_to_a_container_and_rejected_on_model_studio(dashscope, backend, hosted_tools):
    chat = DashScopeChat(dashscope, "你好", "code_interpreter")
    chat.add_message("看这个", file_ids=["file-1"])
    assert "cannot read file-1 ('file_ids')" in chat.run_and_wait().last_error["message"]
    shim.install(backend_url=backend.url)
    backend.default = hosted_tools.build_code_reply
    assert chat.run_and_wait().status == "completed" and hosted_tools.containers == {"cntr_1": ["file-1"]}

    shim.install()
    backend.reply("好")
    chat.add_message("算了")
    assert chat.run_and_wait().status == "completed"
