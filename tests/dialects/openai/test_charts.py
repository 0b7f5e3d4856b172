"""The order of an event handler's callbacks for a chart and for the text that follows it."""

import base64

import pytest

from shim.testing import Incomplete, Item, Text
from tests.support.app import Chat
from tests.support.blocking import create_recording_handler
from tests.support.hosted import PNG, build_file_citation


def build_chart_call(count):
    urls = [f"data:image/png;base64,{base64.b64encode(PNG + bytes([n])).decode()}" for n in range(count)]
    call = {"type": "code_interpreter_call", "status": "completed", "code": "plot()", "container_id": "cntr_1"}
    return Item({**call, "outputs": [{"type": "image", "url": url} for url in urls]})


@pytest.fixture
def chat(client):
    return Chat(client, tools=[{"type": "code_interpreter"}])


def run_and_record_callbacks(chat):
    """Runs the thread and returns the handler's message callbacks, with each chart as its index."""
    handler = create_recording_handler(chat.client)
    chat.stream_with_handler(handler)
    callbacks = []
    for name, *arguments in handler.calls:
        if name == "on_image_file_done":
            callbacks.append(chat.client.files.content(arguments[0].file_id).content[-1])
        elif name == "on_text_created":
            callbacks.append("created")
        elif name == "on_text_delta" and arguments[0].value:
            callbacks.append(arguments[0].value)
        elif name == "on_text_done":
            callbacks.append(f"done: {arguments[0].value}")
    return callbacks


def get_stored_parts(chat):
    return [part.text.value if part.type == "text" else part.type for part in chat.get_newest_message().content]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_charts_come_after_the_text_is_created_and_before_its_first_word(chat, backend, count):
    backend.reply(build_chart_call(count), Text("Here", " it is."))
    assert run_and_record_callbacks(chat) == ["created", *range(count), "Here", " it is.", "done: Here it is."]
    assert get_stored_parts(chat) == ["image_file"] * count + ["Here it is."]


def test_the_charts_of_several_calls_share_a_message(chat, backend):
    backend.reply(build_chart_call(1), build_chart_call(1), Text("Twice."))
    assert run_and_record_callbacks(chat) == ["created", 0, 0, "Twice.", "done: Twice."]


def test_a_chart_shares_its_delta_with_an_empty_text(chat, backend):
    backend.reply(build_chart_call(1), Text("Here"))
    deltas = [
        event.data.delta.to_dict()["content"] for event in chat.stream_run() if event.event == "thread.message.delta"
    ]
    image = {"file_id": chat.get_newest_message().content[0].image_file.file_id}
    assert deltas == [
        [
            {"index": 0, "type": "image_file", "image_file": image},
            {"index": 1, "type": "text", "text": {"value": "", "annotations": []}},
        ],
        [{"index": 1, "type": "text", "text": {"value": "Here"}}],
    ]


def test_a_citation_after_a_chart_counts_from_the_start_of_the_text(chat, backend):
    backend.reply(build_chart_call(1), Text("See", build_file_citation()))
    assert run_and_record_callbacks(chat) == ["created", 0, "See", "【2:0†a.txt】", "done: See【2:0†a.txt】"]
    (annotation,) = chat.get_newest_message().content[1].text.annotations
    assert (annotation.start_index, annotation.end_index) == (3, 14)


def test_a_truncated_message_retains_its_chart(chat, backend):
    backend.reply(build_chart_call(1), Text("Her"), Incomplete())
    assert run_and_record_callbacks(chat) == ["created", 0, "Her", "done: Her"]
    assert get_stored_parts(chat) == ["image_file", "Her"]


def test_a_chart_without_text_has_an_empty_text_part(chat, backend):
    backend.reply(build_chart_call(2))
    assert run_and_record_callbacks(chat) == ["created", 0, 1, "done: "]
    assert get_stored_parts(chat) == ["image_file", "image_file", ""]
    chat.assert_usable(backend)


def test_a_chart_after_the_last_text_gets_a_separate_message(chat, backend):
    backend.reply(Text("Drawing."), build_chart_call(1))
    assert [callback for callback in run_and_record_callbacks(chat) if not str(callback).startswith("done")] == [
        "created",
        "Drawing.",
        "created",
        0,
    ]
    assert (chat.get_transcript(), get_stored_parts(chat)) == (["Hello?", "Drawing.", ""], ["image_file", ""])
    chat.assert_usable(backend)
