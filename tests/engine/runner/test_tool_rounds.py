"""Function calls and their outputs, in the cases that are reported to fail after a manual migration."""

import time

import openai
import pytest
import time_machine

from shim.testing import Call, Pause, Reasoning, Together
from tests.support.app import Chat, build_tool_outputs, get_input_texts, get_required_tool_calls
from tests.support.blocking import create_recording_handler, get_callback_arguments


@pytest.mark.parametrize("ending", ["cancel", "expire", "restart"])
def test_thread_stays_usable_after_a_call_without_output(chat, backend, create_client, ending):
    backend.reply(Reasoning(), Call("get_weather"))
    run = chat.run_and_wait()
    assert run.status == "requires_action"
    if ending == "restart":
        chat.client = create_client(api_key="sk-second-key", trust_all_keys=True)
    if ending != "expire":
        chat.cancel_run(run)
    with time_machine.travel(time.time() + (601 if ending == "expire" else 0)):
        chat.assert_usable(backend)
    assert get_input_texts(backend.requests[-1]) == ["Hello?", "Are you there?"]


def test_outputs_of_parallel_calls_are_submitted_together_and_once(chat, backend):
    backend.reply(Call("get_weather", {"city": "Oslo"}), Call("get_weather", {"city": "Rome"}))
    backend.reply("Done.")
    run = chat.run_and_wait()
    first, second = (call.id for call in get_required_tool_calls(run))
    outputs = [{"tool_call_id": second, "output": "hot"}, {"tool_call_id": first, "output": "cold"}]

    with pytest.raises(openai.BadRequestError) as rejection:
        chat.submit_outputs(run, outputs[:1])
    assert rejection.value.body["message"] == f"Expected tool outputs for call_ids {[first, second]}, got {[second]}"
    assert chat.get_run(run) == run

    assert chat.wait_for_run(chat.submit_outputs(run, outputs)).status == "completed"
    with pytest.raises(openai.BadRequestError, match="do not accept tool outputs"):
        chat.submit_outputs(run, outputs)
    assert len(backend.requests) == 2
    sent = backend.requests[1].body["input"][-2:]
    assert [(item["call_id"], item["output"]) for item in sent] == [(first, "cold"), (second, "hot")]


def test_reasoning_is_replayed_with_its_call_or_message(chat, backend):
    for _ in range(2):
        backend.reply(Reasoning(), Call("get_weather"))
    backend.reply(Reasoning(), "Sunny.")
    assert (
        chat.wait_for_run(chat.submit_outputs(chat.wait_for_run(chat.submit_outputs(chat.run_and_wait())))).status
        == "completed"
    )
    round_items = ["reasoning", "function_call", "function_call_output"]
    history = ["Hello?", *round_items, *round_items, "reasoning", "Sunny."]

    pause = Pause()
    backend.reply(Reasoning(), pause)
    chat.add_message("Again?")
    run = chat.start_run()
    assert pause.reached.wait(10)
    assert chat.wait_for_run(chat.cancel_run(run)).status == "cancelled"

    backend.reply("Yes.")
    backend.reply("Yes.")
    chat.run_and_wait()
    assert get_input_texts(backend.requests[-1]) == [*history, "Again?"]
    chat.run_and_wait(truncation_strategy={"type": "last_messages", "last_messages": 3})
    assert get_input_texts(backend.requests[-1]) == ["reasoning", "Sunny.", "Again?", "Yes."]
    assert chat.get_transcript() == ["Hello?", "Sunny.", "Again?", "Yes.", "Yes."]


@pytest.mark.parametrize("round_count", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_outputs_can_be_submitted_from_inside_the_callback(create_client, backend, round_count):
    backend.default = lambda request: Call("get_weather") if request["input"][-1].get("role") else "Done."
    chat = Chat(create_client(), question=None)
    runs = chat.runs.target if create_client.is_async else chat.runs
    final_statuses = []

    def submit(run):
        return runs.submit_tool_outputs_stream(thread_id=chat.id, run_id=run.id, tool_outputs=build_tool_outputs(run))

    class Handler(openai.AssistantEventHandler):
        def on_event(self, event):
            if event.event == "thread.run.requires_action":
                with submit(event.data) as stream:
                    final_statuses.append(stream.get_final_run().status)

    class AsyncHandler(openai.AsyncAssistantEventHandler):
        async def on_event(self, event):
            if event.event == "thread.run.requires_action":
                async with submit(event.data) as stream:
                    final_statuses.append((await stream.get_final_run()).status)

    for _ in range(round_count):
        chat.add_message("Weather?")
        chat.stream_with_handler(
            AsyncHandler() if create_client.is_async else Handler(),
            truncation_strategy={"type": "last_messages", "last_messages": 1},
        )
    assert final_statuses == ["completed"] * round_count


@pytest.mark.parametrize(
    ("choice", "sent"),
    [
        ("required", "required"),
        ({"type": "function", "function": {"name": "get_weather"}}, {"type": "function", "name": "get_weather"}),
    ],
)
def test_forced_tool_choice_applies_to_the_first_turn_only(chat, backend, choice, sent):
    backend.reply(Call("get_weather"))
    backend.reply("Done.")
    run = chat.wait_for_run(chat.submit_outputs(chat.run_and_wait(tool_choice=choice)))
    assert run.to_dict()["tool_choice"] == choice
    assert [request.body["tool_choice"] for request in backend.requests] == [sent, "auto"]


def test_interleaved_calls_are_streamed_sequentially(chat, backend):
    backend.reply(Reasoning(), Together(Call("get_weather", '{"city"', ':"Oslo"', "}"), Call("other", "{", '"a":1}')))
    handler = create_recording_handler(chat.client)
    stream = chat.stream_with_handler(handler)

    fragments = [delta.step_details.tool_calls[0] for delta, _ in get_callback_arguments(handler, "on_run_step_delta")]
    assert [(fragment.index, fragment.function.name, fragment.function.arguments) for fragment in fragments] == [
        (0, "get_weather", ""), (0, None, '{"city"'), (0, None, ':"Oslo"'), (0, None, "}"),
        (1, "other", ""), (1, None, "{"), (1, None, '"a":1}'),
    ]  # fmt: skip
    assert len(get_callback_arguments(handler, "on_tool_call_created")) == 2

    def summarize_calls(calls):
        return [(call.id, call.function.name, call.function.arguments) for call in calls]

    (step,) = stream.get_final_run_steps()
    assert summarize_calls(step.step_details.tool_calls) == summarize_calls(
        get_required_tool_calls(stream.get_final_run())
    )
