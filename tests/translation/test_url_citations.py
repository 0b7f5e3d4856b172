"""Citation markers of Foundry's tools, for any timing of their annotations."""

import time

from hypothesis import given, settings
from hypothesis import strategies as st

from shim.model.events import Change, TextDelta
from shim.model.objects import Message, Run, Step, ToolCall
from shim.testing import Annotation, Text
from shim.testing.script import generate_response_events
from shim.translation.citations import remove_citation_markers
from shim.translation.response_validation import ResponseValidator
from shim.translation.stream import ResponseStreamTranslator
from shim.translation.tool_calls import PreviousTurns

IDS = {"id": "r", "thread_id": "t", "assistant_id": "a", "created_at": 0, "expires_at": 1}
RUN = Run(**IDS, model="m", status="in_progress", tools=[{"type": "bing_grounding"}])
EMULATED_SEARCH_CALL = ToolCall(id="c", type="file_search", name="file_search", results=[{"number": 1, "file_id": "f"}])
TURNS_WITH_SEARCH = PreviousTurns([Step(**IDS, run_id="r", calls=[EMULATED_SEARCH_CALL])])
WORDS, MARKERS = ["Tea", " 😀", "【热】"], ["【3:0†source】", "【3:1†source】"]


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from(WORDS + MARKERS), st.sampled_from(["now", "late", "never"])), min_size=1, max_size=6
    ),
    st.booleans(),
)
def test_delta_boundaries_are_preserved_and_each_citation_covers_its_marker(fragments, has_emulated_search):
    pieces, late_annotations, spans, length = [], [], {}, 0
    for text, timing in fragments:
        pieces.append(text)
        if text in MARKERS and timing != "never":
            url, spans[f"u{length}"] = f"u{length}", (length, length + len(text))
            citation = {"type": "url_citation", "url": url, "start_index": length, "end_index": length + len(text)}
            (pieces if timing == "now" else late_annotations).append(Annotation(citation))
        length += len(text)
    previous_turns = TURNS_WITH_SEARCH if has_emulated_search else PreviousTurns()
    translator = ResponseStreamTranslator(
        RUN,
        time.time,
        str,
        supported_output_types=("annotations", "bing_grounding"),
        validator=ResponseValidator(),
        previous_turns=previous_turns,
    )

    events = []
    for event in generate_response_events([Text(*pieces, *late_annotations, "")], {"input": []}):
        events += (new_events := translator.translate_event(event))
        if event.get("delta") in WORDS:
            assert new_events[-1].text == event["delta"]

    assert [item.text for item in events if isinstance(item, TextDelta) and item.text] == [
        text for text, _ in fragments
    ]
    message = [item.subject for item in events if isinstance(item, Change) and isinstance(item.subject, Message)][-1]
    text = message.content[0]["text"]
    assert {
        item["url_citation"]["url"]: (item["start_index"], item["end_index"]) for item in text["annotations"]
    } == spans
    assert remove_citation_markers(text, is_from_run=True) == "".join(word for word, _ in fragments if word in WORDS)
