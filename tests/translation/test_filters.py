"""`filter_history` and `filter_body` apply exclusions without modifying their arguments."""

import copy

from shim.model.content import build_text_part
from shim.model.exclusions import (
    CALL,
    ENTRY,
    PARAMETER,
    REPEATED_ROLES,
    Exclusion,
    ExclusionSet,
    build_source_exclusion,
)
from shim.model.objects import Message, Step, Thread, ToolCall
from shim.translation.filters import filter_body, filter_history
from shim.translation.history import InputItemBuilder, build_input_text, build_text_message
from shim.translation.request import CACHE_BREAKPOINT
from shim.translation.truncation import TruncatedHistory

IMAGE_URL = "https://example.com/image.png"


def create_message(id, *parts):
    return Message(id=id, thread_id="thread", created_at=0, role="user", content=[build_text_part(id), *parts])


def build_items(entries, *exclusions):
    """Returns the input items of `entries` after `exclusions`. The last entry is the question."""
    window = TruncatedHistory(entries, tokens=0, required_count=1, required_tokens=0)
    original_entries = copy.deepcopy(entries)
    filtered = filter_history(window, ExclusionSet().union(exclusions))
    assert entries == original_entries
    return InputItemBuilder(filtered, Thread(id="thread", created_at=0)).items


def test_entry_exclusion_never_removes_the_question():
    entries = [create_message("first"), create_message("second"), create_message("question")]
    items = build_items(entries, Exclusion(ENTRY, "first"), Exclusion(ENTRY, "question"))
    assert items == [build_text_message("user", "second"), build_text_message("user", "question")]


def test_excluded_image_is_replaced_by_a_placeholder():
    image = {"type": "image_url", "image_url": {"url": IMAGE_URL}}
    items = build_items([create_message("first", image), create_message("question")], build_source_exclusion(IMAGE_URL))
    assert items[0]["content"] == [
        build_input_text("first"),
        build_input_text("[An image that is no longer available]"),
    ]


def test_excluded_call_is_sent_as_two_messages():
    call = ToolCall(id="call", name="get_weather", arguments="{}", output="Sunny")
    step = Step(
        id="step", thread_id="thread", run_id="run", assistant_id="assistant", created_at=0, expires_at=0, calls=[call]
    )
    assert build_items([step], Exclusion(CALL, "step")) == [
        build_text_message("assistant", "[Called get_weather with {}]"),
        build_text_message("user", "[get_weather returned: Sunny]"),
    ]


def test_cache_breakpoint_stays_first_when_roles_are_merged():
    breakpoint_item = {
        "type": "message",
        "role": "developer",
        "content": [{**build_input_text("."), CACHE_BREAKPOINT: {}}],
    }
    body = {"input": [breakpoint_item, build_text_message("user", "a"), build_text_message("user", "b")], "top_p": 0.5}
    original_body = copy.deepcopy(body)
    filtered = filter_body(body, ExclusionSet().union([Exclusion(REPEATED_ROLES), Exclusion(PARAMETER, "top_p")]))
    merged_item = {"type": "message", "role": "user", "content": [build_input_text("a"), build_input_text("b")]}
    assert filtered == {"input": [breakpoint_item, merged_item]}
    assert body == original_body
