"""A failed `text_to_image` call reports the cause to the model, and a cancellation stops the remaining calls."""

import json

import pytest

import shim
from shim.engine.runner import heartbeat
from shim.testing import Call
from tests.support.dashscope_app import IMAGE_PATH, IMAGE_REPLY, DashScopeChat


def run_failing_image_call(dashscope, backend):
    backend.reply("画不了")
    chat = DashScopeChat(dashscope, "画猫", "text_to_image")
    assert (chat.stream_run()[-1][0], chat.get_newest_text()) == ("thread.run.completed", "画不了")
    task = json.loads(backend.requests[-1].body["input"][-1]["output"])["output"]
    assert (task["task_status"], task["results"]) == ("FAILED", [])
    return task["message"]


@pytest.mark.parametrize("arguments", ["{prompt: cat}", "7"])
def test_malformed_arguments_are_reported_to_the_model(dashscope, backend, arguments):
    backend.reply(Call("text_to_image", arguments))
    assert run_failing_image_call(dashscope, backend) == "The call has no 'prompt'."
    assert len(backend.requests) == 2


def test_model_studio_response_without_an_image_is_reported_to_the_model(dashscope, backend):
    backend.on("POST", IMAGE_PATH, lambda request: {"output": {"choices": []}})
    backend.reply(Call("text_to_image", {"prompt": "猫"}))
    assert "returned no image" in run_failing_image_call(dashscope, backend)


def test_text_response_instead_of_an_image_is_reported_to_the_model(dashscope, backend):
    shim.install(backend_url=backend.url)
    backend.reply(Call("text_to_image", {"prompt": "猫"}))
    backend.reply("I cannot draw.")
    assert "may have no image_generation tool" in run_failing_image_call(dashscope, backend)


def test_cancel_from_another_process_stops_the_next_image_call(dashscope, backend, monkeypatch):
    monkeypatch.setattr(
        heartbeat, "interrupt_worker", lambda token: None
    )  # Another process can only write to the store.
    chat, prompts = DashScopeChat(dashscope, "画猫和狗", "text_to_image"), []

    def cancel_run_and_respond(request):
        prompts.append(request.body["input"]["messages"][0]["content"][0]["text"])
        dashscope.Runs.cancel(dashscope.Runs.list(chat.id).data[0].id, thread_id=chat.id)
        return IMAGE_REPLY

    backend.on("POST", IMAGE_PATH, cancel_run_and_respond)
    backend.reply(Call("text_to_image", {"prompt": "猫"}), Call("text_to_image", {"prompt": "狗"}))
    name, run = chat.stream_run()[-1]
    assert (name, [step.status for step in chat.list_steps(run)], prompts) == (
        "thread.run.cancelled",
        ["cancelled"],
        ["猫"],
    )
