import asyncio
import itertools
import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shim
from shim.backends.sse import read_events
from shim.model.lifecycle import TRANSITIONS
from shim.runtime.base import as_async_iterator
from shim.testing import Backend, Call, Cut, Fail, Incomplete, Pause, Raw, Reasoning, Text, Together
from shim.testing.script import generate_response_events
from tests.support.app import Chat, get_text_deltas

pieces = st.lists(st.text(min_size=1, max_size=6), min_size=1, max_size=5)
texts = pieces.map(lambda pieces: Text(*pieces))
calls = st.dictionaries(st.text(max_size=3), st.text(max_size=3), max_size=2).map(lambda args: Call("f", args))
items = st.one_of(texts, calls, st.builds(Reasoning))
outputs = st.lists(st.one_of(items, st.builds(Together, texts | calls, texts | calls)), max_size=4)
FINAL_STATUSES = {status for status, moves in TRANSITIONS.items() if not moves} | {"requires_action"}


@given(outputs, st.sampled_from(["\n", "\r\n", "\r"]), st.data())
def test_any_split_of_the_bytes_gives_the_same_events(parts, newline, data):
    events = list(generate_response_events(parts, {"input": ""}))
    frames = (f"event: {e['type']}\ndata: {json.dumps(e, ensure_ascii=False)}\n\n" for e in events)
    body = "".join(frames).replace("\n", newline).encode()
    step = data.draw(st.integers(1, 300))
    boundaries = sorted({0, len(body), *range(0, len(body), step), *data.draw(st.lists(st.integers(0, len(body))))})

    async def read_all_events():
        return [
            event
            async for event in read_events(as_async_iterator(body[a:b] for a, b in itertools.pairwise(boundaries)))
        ]

    assert asyncio.run(read_all_events()) == events


@given(outputs, st.data())
def test_stream_truncated_anywhere_ends_once_and_satisfies_the_sdk_handler(parts, data):
    upstream = list(generate_response_events(parts, {"input": ""}))
    length = data.draw(st.integers(0, len(upstream)))
    event_names = []

    class Handler(openai.AssistantEventHandler):
        def on_event(self, event):
            event_names.append(event.event)

    run = shim.dispatch(upstream[:length], Handler()).get_final_run()
    assert [name for name in event_names if name.removeprefix("thread.run.") in FINAL_STATUSES] == event_names[-1:]
    assert (run.status == "failed") == (length < len(upstream))


def test_joined_deltas_equal_the_stored_message(sync_client, backend):
    @settings(max_examples=40)
    @given(st.lists(pieces, min_size=1, max_size=3))
    def check_deltas(messages):
        backend.reply(*(Text(*pieces, Raw(b"")) for pieces in messages))
        chat = Chat(sync_client)
        assert get_text_deltas(chat.stream_run()) == list(itertools.chain(*messages))
        assert chat.get_transcript()[1:] == ["".join(pieces) for pieces in messages]

    check_deltas()


@pytest.mark.slow
def test_any_sequence_of_calls_cancels_and_disconnects_leaves_a_usable_thread(create_client):
    endings = st.sampled_from(["finish", "finish", "cut", "fail", "limit", "cancel", "race"])
    turns = st.lists(st.tuples(outputs, endings, st.sampled_from(["submit", "cancel", "delete"])), max_size=4)

    @settings(max_examples=30)
    @given(turns)
    def check_thread(turns):
        with Backend() as backend:
            chat = Chat(create_client(base_url=backend.url, max_retries=0))
            run = None
            for parts, ending, then in turns:
                pause = Pause()
                tail = {"cut": [Cut()], "fail": [Fail()], "limit": [Incomplete()], "cancel": [pause]}.get(ending, [])
                backend.default = lambda request, reply=(*parts, *tail): reply
                run = chat.submit_outputs(run) if run and run.status == "requires_action" else chat.start_run()
                if ending == "race" or (ending == "cancel" and pause.reached.wait(10)):
                    try:
                        chat.cancel_run(run)
                    except openai.BadRequestError:
                        assert chat.get_run(run).status == "completed"
                    else:
                        assert chat.wait_for_run(run).status == "cancelled"
                run = chat.wait_for_run(run)
                if then != "submit" and run.status == "requires_action":
                    run = chat.wait_for_run(chat.cancel_run(run))
                if then == "delete" and chat.get_newest_message().role == "assistant":
                    chat.messages.delete(chat.get_newest_message().id, thread_id=chat.id)
                if run.status != "requires_action":
                    assert "in_progress" not in [step.status for step in chat.list_steps(run)]
            if run and run.status == "requires_action":
                chat.cancel_run(run)
            backend.default = lambda request: "Still here."
            chat.assert_usable(backend)
            assert [request.refusal for request in backend.requests if request.refusal] == []

    check_thread()
