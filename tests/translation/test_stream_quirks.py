"""Each deviation of real backends from the Responses stream format, in a minimal stream."""

import json

import pytest

import shim
from shim.testing import Raw
from tests.support.app import build_sse_response, get_event_names, get_required_tool_calls
from tests.support.response_events import (
    build_event,
    build_item_added,
    build_item_done,
    build_message_item,
    build_response_completed,
    build_text_delta,
)


def build_call(arguments="", **fields):
    return {"type": "function_call", "call_id": "call_1", "name": "f", "arguments": arguments, **fields}


def build_arguments_delta(index, delta, **fields):
    return build_event("function_call_arguments.delta", index, delta=delta, **fields)


REASONING = {"type": "reasoning", "id": "msg_r", "summary": [{"type": "summary_text", "text": "Hmm"}]}
ARGUMENTS = '{"a":1}'

# name: (stream, the deltas of each message, the arguments of each call)
QUIRKS = {
    "ids change between events": (
        [
            build_item_added(0, build_message_item(id="1")),
            build_text_delta(0, "a", item_id="2"),
            build_text_delta(0, "b", item_id="3"),
            build_item_done(0, build_message_item("ab", id="4")),
            build_response_completed(build_message_item("ab", id="5")),
        ],
        [["a", "b"]],
        [],
    ),
    "no indexes or item ids": (
        [
            build_item_added(None, build_call()),
            build_arguments_delta(None, ARGUMENTS, item_id="call_1"),
            build_item_added(None, build_call(call_id="call_2")),
            build_arguments_delta(None, "{}", item_id="call_2"),
            build_item_done(None, build_call(ARGUMENTS)),
            build_item_done(None, build_call("{}", call_id="call_2")),
            build_response_completed(build_call(ARGUMENTS), build_call("{}", call_id="call_2")),
        ],
        [],
        [ARGUMENTS, "{}"],
    ),
    "the index changes between added and done": (
        [
            build_item_added(0, build_message_item(id="m")),
            build_text_delta(0, "a"),
            build_item_done(1, build_message_item("a", id="m")),
            build_response_completed(),
        ],
        [["a"]],
        [],
    ),
    "an id prefix of another item type": (
        [
            build_item_added(0, build_call(id="msg_1")),
            build_item_done(0, build_call(ARGUMENTS, id="msg_1")),
            build_response_completed(),
        ],
        [],
        [ARGUMENTS],
    ),
    "the first part has index 1": (
        [
            build_item_added(0, build_message_item()),
            build_text_delta(0, "a", content_index=1),
            build_response_completed(),
        ],
        [["a"]],
        [],
    ),
    "the final output is empty": (
        [
            build_item_added(0, build_message_item()),
            build_text_delta(0, "a"),
            build_item_done(0, build_message_item("a")),
            build_response_completed(),
        ],
        [["a"]],
        [],
    ),
    "an item is finished only at the end": (
        [
            build_item_added(0, build_message_item()),
            build_text_delta(0, "a"),
            build_item_added(1, build_call()),
            build_response_completed(build_message_item("ab"), build_call(ARGUMENTS)),
        ],
        [["a", "b"]],
        [ARGUMENTS],
    ),
    "only the terminal event": (
        [build_response_completed(REASONING, build_message_item("a"), build_call(ARGUMENTS))],
        [["a"]],
        [ARGUMENTS],
    ),
    "arguments only when done": (
        [
            build_item_added(0, build_call()),
            build_event("function_call_arguments.done", 0, arguments=ARGUMENTS),
            build_response_completed(),
        ],
        [],
        [ARGUMENTS],
    ),
    "no arguments at all": (
        [build_item_added(0, build_call()), build_item_done(0, build_call()), build_response_completed()],
        [],
        ["{}"],
    ),
    "a delta before its item": (
        [
            build_arguments_delta(0, ARGUMENTS),
            build_item_added(0, build_call()),
            build_item_done(0, build_call(ARGUMENTS)),
            build_response_completed(),
        ],
        [],
        [ARGUMENTS],
    ),
    "a done call still in progress": (
        [build_item_done(0, build_call(ARGUMENTS, status="in_progress")), build_response_completed()],
        [],
        [ARGUMENTS],
    ),
    "reasoning opens inside a message": (
        [
            build_item_added(0, build_message_item()),
            build_text_delta(0, "a"),
            build_item_added(1, REASONING),
            build_text_delta(0, "b"),
            build_item_done(0, build_message_item("ab")),
            build_item_done(1, REASONING),
            build_response_completed(REASONING, build_message_item("ab")),
        ],
        [["a", "b"]],
        [],
    ),
    "two messages overlap": (
        [
            build_item_added(0, build_message_item()),
            build_item_added(1, build_message_item()),
            build_text_delta(0, "a"),
            build_text_delta(1, "x"),
            build_text_delta(0, "b"),
            build_item_done(0, build_message_item("ab")),
            build_text_delta(1, "y"),
            build_response_completed(),
        ],
        [["a", "b"], ["x", "y"]],
        [],
    ),
    "resumed in the middle of a message": (
        [build_text_delta(3, "b", item_id="m"), build_response_completed(build_message_item("ab", id="m"))],
        [["b"]],
        [],
    ),
    "queued, with a float time": (
        [
            build_event("created", response={"status": "queued", "created_at": 1.5, "completed_at": 2}),
            build_event("queued"),
            build_response_completed(build_message_item("a")),
        ],
        [["a"]],
        [],
    ),
    "empty deltas and an empty second message": (
        [
            build_item_added(0, build_message_item()),
            build_text_delta(0, ""),
            build_text_delta(0, "a"),
            build_item_done(0, build_message_item("a")),
            build_item_done(1, build_message_item("")),
            build_response_completed(),
        ],
        [["a"]],
        [],
    ),
    "no output at all": ([build_response_completed()], [[]], []),
    "only an item with no Assistants equivalent": (
        [build_item_done(0, {"type": "mcp_approval_request"}), build_response_completed()],
        [[]],
        [],
    ),
    "reasoning in every style": (
        [
            build_item_added(0, REASONING),
            build_event("reasoning_summary_text.delta", 0, delta="x"),
            build_event("reasoning_text.delta", 0, delta="x"),
            build_event("reasoning_part.added", 0),
            build_event("content_part.added", 0, part={"type": "reasoning_text"}),
            build_response_completed(REASONING, build_message_item("a")),
        ],
        [["a"]],
        [],
    ),
    "commentary before the final message": (
        [
            build_item_added(0, build_message_item(phase="commentary")),
            build_text_delta(0, "to=f"),
            build_item_done(0, build_message_item("to=f")),
            build_item_done(1, build_message_item("a")),
            build_response_completed(),
        ],
        [["a"]],
        [],
    ),
    "commentary and nothing else": (
        [
            build_item_added(0, build_message_item(phase="commentary")),
            build_text_delta(0, "a"),
            build_response_completed(),
        ],
        [["a"]],
        [],
    ),
    "a citation with only a url": (
        [
            build_text_delta(0, "a"),
            build_event("output_text.annotation.added", 0, annotation={"type": "url_citation", "url": "u"}),
            build_response_completed(),
        ],
        [["a"]],
        [],
    ),
    "keepalives": (
        [
            {"type": "keepalive"},
            build_text_delta(0, "a", obfuscation="zz"),
            {"type": "keepalive"},
            build_response_completed(),
        ],
        [["a"]],
        [],
    ),
}


@pytest.mark.parametrize("name", QUIRKS)
def test_nonstandard_stream_is_translated(name):
    stream, messages, calls = QUIRKS[name]
    events = list(shim.translate(stream))
    finished = [event.data for event in events if event.event == "thread.message.completed"]
    text_deltas = [event.data for event in events if event.event == "thread.message.delta"]
    assert [[d.delta.content[0].text.value for d in text_deltas if d.id == m.id] for m in finished] == messages
    assert [m.content[0].text.value for m in finished] == ["".join(pieces) for pieces in messages]
    assert {delta.delta.content[0].index for delta in text_deltas} <= {0}
    run = events[-1].data
    assert run.status == ("requires_action" if calls else "completed")
    assert [call.function.arguments for call in (get_required_tool_calls(run) if calls else [])] == calls


def test_a_call_id_that_changes_at_the_end(sync_chat, backend):
    stream = [
        build_item_added(0, build_call(id="fc")),
        build_item_done(0, build_call(ARGUMENTS, id=None)),
        build_response_completed(build_call(ARGUMENTS, call_id="final", id="other")),
    ]
    assert get_required_tool_calls(list(shim.translate(stream))[-1].data)[0].id == "final"

    backend.reply(build_sse_response(*stream))
    backend.reply("Done.")
    run = sync_chat.run_and_wait()
    assert get_required_tool_calls(run)[0].id == "call_1"
    sync_chat.wait_for_run(sync_chat.submit_outputs(run))
    assert [item["call_id"] for item in backend.requests[1].body["input"][1:]] == ["final", "final"]


def test_truncated_response_that_llama_cpp_reports_as_completed_is_incomplete(sync_chat, backend):
    backend.reply(
        build_sse_response(
            build_text_delta(None, "a"),
            build_item_done(None, build_message_item("a")),
            build_response_completed(usage={"output_tokens": 256}),
        )
    )
    events = sync_chat.stream_run(max_completion_tokens=256)
    assert (get_event_names(events)[-3], events[-1].data.status) == ("message.incomplete", "incomplete")


def test_refusal_is_a_separate_part_and_is_replayed_as_text(sync_chat, backend):
    backend.reply(build_sse_response(build_event("refusal.delta", 0, delta="No."), build_response_completed()))
    (delta,) = (event.data for event in sync_chat.stream_run() if event.event == "thread.message.delta")
    assert delta.to_dict(warnings=False)["delta"]["content"] == [{"index": 0, "type": "refusal", "refusal": "No."}]
    assert sync_chat.get_newest_message().to_dict(warnings=False)["content"] == [{"type": "refusal", "refusal": "No."}]
    backend.reply("Fine.")
    sync_chat.run_and_wait()
    assert backend.requests[1].body["input"][1] == {"type": "message", "role": "assistant", "content": "No."}


@pytest.mark.parametrize(
    "frame",
    [
        "data: {}\n\n: comment\n\n",
        "id:1\nevent:anything\n:HTTP_STATUS/200\ndata:{}\n\n: comment\n\n",
        "event: anything\r\ndata: {}\r\n\r\n",
    ],
)
def test_sse_framing_variants_are_parsed(sync_chat, backend, frame):
    body = "".join(
        frame.format(json.dumps(event)) for event in (build_text_delta(0, "a\u2028b"), build_response_completed())
    )
    backend.reply(Raw(f"{body}data: [DONE]\n\n".encode()))
    assert sync_chat.run_and_wait().status == "completed"
    assert sync_chat.get_transcript()[-1] == "a\u2028b"


def test_model_studio_run_completes_when_reasoning_exceeds_the_token_limit(sync_chat, backend):
    backend.reply(build_sse_response(build_text_delta(0, "a"), build_response_completed(usage={"output_tokens": 400})))
    assert sync_chat.run_and_wait(max_completion_tokens=256).status == "completed"
