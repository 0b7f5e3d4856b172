"""`translate` and `dispatch` on streams that the user opened."""

import importlib.util

import openai
import pytest

import shim
from shim.testing import Call, Cut, Fail, Incomplete, Raw, Reasoning, Text
from tests.support.app import Chat, get_event_names, get_required_tool_calls, get_text_deltas
from tests.support.blocking import BlockingProxy, create_recording_handler

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("openai.resources.responses"), reason="this SDK has no client.responses"
)


@pytest.fixture
def sdk_client(create_client):
    return create_client(openai)


def create_response(client, **options):
    return client.responses.create(**{"model": "test-model", "input": "Hello?", "stream": True, **options})


def translate_stream(stream, **options):
    if isinstance(stream, BlockingProxy):
        return BlockingProxy(shim.translate(stream.target, **options), stream.loop)
    return shim.translate(stream, **options)


def dispatch_stream(stream, handler):
    if isinstance(stream, BlockingProxy):
        return BlockingProxy(stream.loop.run(shim.dispatch(stream.target, handler)), stream.loop)
    return shim.dispatch(stream, handler)


def strip_volatile_fields(value):
    """Returns `value` without the fields that differ between runs."""
    if hasattr(value, "to_dict"):
        return strip_volatile_fields(value.to_dict(warnings=False))
    if isinstance(value, dict):
        volatile_suffixes = ("id", "_at", "usage", "metadata", "tools")
        return {key: strip_volatile_fields(item) for key, item in value.items() if not key.endswith(volatile_suffixes)}
    return [strip_volatile_fields(item) for item in value] if isinstance(value, list | tuple) else value


@pytest.mark.parametrize(
    "parts",
    [
        [Reasoning(), "Hello there.", "Another message."],
        ["Let me look.", Call("get_weather", {"city": "Oslo"}), Call("get_weather")],
        [Text("I cannot.", refusal=True)],
        ["Once upon", Incomplete()],
        ["Half", Fail()],
    ],
)
def test_dispatch_calls_the_same_callbacks_as_runs_stream(sdk_client, client, backend, parts, tmp_path):
    backend.reply(*parts)
    backend.reply(*parts)
    dispatch_recorder, stream_recorder = create_recording_handler(sdk_client), create_recording_handler(client)
    dispatched = dispatch_stream(create_response(sdk_client), dispatch_recorder)
    streamed = Chat(client).stream_with_handler(stream_recorder)
    assert strip_volatile_fields(dispatch_recorder.calls) == strip_volatile_fields(stream_recorder.calls)
    assert dispatch_recorder.calls[-1] == ("on_end",)
    for getter in ("get_final_run", "get_final_messages", "get_final_run_steps"):
        assert strip_volatile_fields(getattr(dispatched, getter)()) == strip_volatile_fields(
            getattr(streamed, getter)()
        )


def test_translate_needs_no_store_and_exposes_call_and_response_ids(sdk_client, backend, tmp_path):
    backend.reply(Call("get_weather", call_id="call_theirs"))
    run = list(translate_stream(create_response(sdk_client), thread_id="thread_mine"))[-1].data
    assert (get_required_tool_calls(run)[0].id, run.thread_id, run.model) == (
        "call_theirs",
        "thread_mine",
        "test-model",
    )
    assert run.metadata["response_id"].startswith("resp_")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Cut(), "dropped the connection"),
        (Cut(clean=True), "ended before"),
        (Raw(b'event: error\ndata: {"type":"error","error":{"message":"Nested."}}\n\n'), "Nested."),
        (Raw(b'event: error\ndata: {"type":"error","code":"server_error","message":"Flat."}\n\n'), "Flat."),
    ],
)
def test_a_broken_stream_ends_as_a_failed_run(sdk_client, backend, fault, cause, started):
    backend.reply(Text("Half", fault))
    stream = create_response(sdk_client)
    if started:  # The SDK then parses the events, and raises its own exceptions.
        next(stream)
    events = list(translate_stream(stream))
    assert get_event_names(events)[-3:] == ["message.incomplete", "run.step.failed", "run.failed"]
    assert cause in events[-1].data.last_error.message
    assert get_text_deltas(events) == ["Half"]


def test_translate_accepts_any_iterable_of_events(sync_client, backend):
    backend.reply(Reasoning(), "One two", Call("get_weather"))
    sdk_events = list(create_response(sync_client))
    for source in (sdk_events, (event.to_dict() for event in sdk_events)):
        events = list(shim.translate(source))
        assert (get_text_deltas(events), events[-1].event) == (["One", " two"], "thread.run.requires_action")


def test_closing_the_events_closes_the_stream(sdk_client, backend):
    backend.reply(Text("Half", shim.testing.Pause()))
    with translate_stream(create_response(sdk_client)) as events:
        next(events)
    assert backend.requests[0].disconnected.wait(10)


def test_an_error_in_a_callback_reaches_the_caller(sync_client, backend):
    class Broken(openai.AssistantEventHandler):
        def on_text_delta(self, delta, snapshot):
            raise KeyError("mine")

    backend.reply(Text("Half", shim.testing.Pause()))
    with pytest.raises(KeyError, match="mine"):
        shim.dispatch(create_response(sync_client), Broken())
    assert backend.requests[0].disconnected.wait(10)


def test_wrong_argument_types_raise_type_error(sync_client, backend):
    backend.reply("Hi.")
    with pytest.raises(TypeError, match="Pass stream=True"):
        shim.translate(create_response(sync_client, stream=False))
    with pytest.raises(TypeError, match="needs an instance of AssistantEventHandler"):
        shim.dispatch([], openai.AsyncAssistantEventHandler())
