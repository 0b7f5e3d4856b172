"""The code and citations of emulated tools, for any split of the model's output into deltas."""

import itertools
import json
import time

from hypothesis import given
from hypothesis import strategies as st

from shim.model.events import TextDelta
from shim.model.objects import Run, Step, ToolCall
from shim.translation.response_validation import ResponseValidator
from shim.translation.stream import ResponseStreamTranslator
from shim.translation.tool_calls import CodeArgumentParser, PreviousTurns

IDS = {"thread_id": "t", "assistant_id": "a", "created_at": 0, "expires_at": 0}
RESULTS = [{"number": number, "file_id": f"file-{number}", "filename": f"{number}.txt"} for number in (1, 2)]
TURNS_WITH_SEARCH = PreviousTurns([Step(id="s", run_id="r", calls=[ToolCall(id="c", results=RESULTS)], **IDS)])
CITED_FILES_BY_FRAGMENT = {
    "[doc1]": ["file-1"],
    "【Doc2】": ["file-2"],
    "[doc1, doc2]": ["file-1", "file-2"],
    "[doc9]": None,
    "[docs](x) ": None,
    "a[0] 🌮": None,
    " [do ": None,
}


def split_text(text, offsets):
    boundaries = sorted({0, len(text), *(offset % (len(text) + 1) for offset in offsets)})
    return [text[start:end] for start, end in itertools.pairwise(boundaries)]


def translate_deltas(fragments, output_types=("annotations",)):
    """Returns the text that is emitted for each of `fragments` and at completion, and the final text part."""
    run = Run(id="r", model="m", status="in_progress", **IDS)
    translator = ResponseStreamTranslator(
        run,
        time.time,
        str,
        supported_output_types=output_types,
        validator=ResponseValidator(),
        previous_turns=TURNS_WITH_SEARCH,
    )
    batches = [
        translator.translate_event({"type": "response.output_text.delta", "delta": fragment}) for fragment in fragments
    ]
    batches.append(final_events := translator.translate_event({"type": "response.completed", "response": {}}))
    (message,) = (event.subject for event in final_events if getattr(event, "name", "") == "thread.message.completed")
    return [
        "".join(event.text for event in batch if isinstance(event, TextDelta)) for batch in batches
    ], message.content[0]["text"]


@given(st.text(), st.booleans(), st.lists(st.integers(0, 999)))
def test_code_is_read_exactly_wherever_its_json_is_split(code, is_escaped, offsets):
    reader, arguments = CodeArgumentParser(), json.dumps({"code": code, "more": "x"}, ensure_ascii=is_escaped)
    assert "".join(map(reader.parse_chunk, split_text(arguments, offsets))) == code


def test_invalid_json_escapes_are_retained_or_replaced():
    assert CodeArgumentParser().parse_chunk(r'{"code": "\d+ C:\users \uZ! \ud83c end"}') == r"\d+ C:\users \uZ! ? end"


@given(
    st.lists(st.sampled_from(sorted(CITED_FILES_BY_FRAGMENT)), min_size=1, max_size=6), st.lists(st.integers(0, 999))
)
def test_citations_are_exact_wherever_the_text_is_split_and_an_invented_one_is_plain_text(fragments, offsets):
    sent, text = translate_deltas(split_text("".join(fragments), offsets))
    assert "".join(sent) == text["value"]
    cited = [annotation["file_citation"]["file_id"] for annotation in text["annotations"]]
    assert cited == [id for fragment in fragments for id in CITED_FILES_BY_FRAGMENT[fragment] or []]
    rest = text["value"]
    for annotation in reversed(text["annotations"]):
        assert rest[annotation["start_index"] : annotation["end_index"]] == annotation["text"]
        rest = rest[: annotation["start_index"]] + rest[annotation["end_index"] :]
    assert rest == "".join(fragment for fragment in fragments if not CITED_FILES_BY_FRAGMENT[fragment])


def test_only_a_possible_marker_prefix_is_buffered():
    sent, _ = translate_deltas(["See", " a[", "0] [doc", "1] or [d"])
    assert sent == ["See", " a", "[0] ", "【2:0†1.txt】 or ", "[d"]


def test_a_dialect_with_no_annotations_gets_no_markers():
    assert translate_deltas(["Yes[doc1]."], output_types=())[1] == {"value": "Yes.", "annotations": []}
