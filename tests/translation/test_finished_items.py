"""Item data that a backend sends only in `output_item.done`, or sends twice."""

import shim
from tests.support.app import get_text_deltas
from tests.support.response_events import (
    build_item_added,
    build_item_done,
    build_message_item,
    build_response_completed,
    build_text_delta,
)


def translate_message(*stream):
    """Returns the text deltas of `stream`, and the text of its only completed message."""
    events = list(shim.translate(stream))
    (finished,) = (event.data for event in events if event.event == "thread.message.completed")
    return get_text_deltas(events), finished.content[0].text


def build_annotated_message(value, annotation):
    return build_message_item(content=[{"type": "output_text", "text": value, "annotations": [annotation]}])


def test_an_item_that_is_done_twice_is_shown_once():
    item = build_message_item("a", id="m")
    text_deltas, final_text = translate_message(
        build_item_added(0, build_message_item(id="m")),
        build_item_done(0, item),
        build_item_done(0, item),
        build_response_completed(item),
    )
    assert (text_deltas, final_text.value) == (["a"], "a")


def test_a_citation_that_comes_only_with_the_finished_item_is_kept():
    item = build_annotated_message(
        "Tacos.", {"type": "file_citation", "file_id": "file-a", "filename": "a.txt", "index": 6}
    )
    text_deltas, final_text = translate_message(
        build_item_added(0, build_message_item()),
        build_text_delta(0, "Tacos."),
        build_item_done(0, item),
        build_response_completed(item),
    )
    (citation,) = final_text.annotations
    assert citation.file_citation.file_id == "file-a"
    assert "".join(text_deltas) == final_text.value == f"Tacos.{citation.text}"
    assert final_text.value[citation.start_index : citation.end_index] == citation.text


def test_an_annotation_of_an_unknown_type_leaves_the_text_as_it_is():
    item = build_annotated_message("Tacos.", {"type": "recipe_citation", "index": 6})
    text_deltas, final_text = translate_message(build_item_done(0, item), build_response_completed(item))
    assert (text_deltas, final_text.value, final_text.annotations) == (["Tacos."], "Tacos.", [])
