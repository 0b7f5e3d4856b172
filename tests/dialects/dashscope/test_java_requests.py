"""The fields of a run that Alibaba's Java SDK has and its Python SDK lacks. `extra_body` sends them here."""

import pytest

from shim.testing import Call, Incomplete
from tests.support.app import WEATHER_TOOL, get_input_texts
from tests.support.dashscope_app import DashScopeChat

JAVA_MESSAGE = {"role": "user", "content": "几点？", "securityCheck": False, "parameters": {}, "headers": {}}


@pytest.fixture
def chat(dashscope):
    return DashScopeChat(dashscope, tools=[WEATHER_TOOL])


def test_the_default_response_format_does_not_request_json(chat, backend):
    backend.reply("中午。")
    assert chat.run_and_wait(extra_body={"response_format": "json_object"}).status == "completed"
    assert chat.get_newest_text() == "中午。"
    assert not {"text", "response_format"} & backend.requests[0].body.keys()


def test_additional_messages_are_appended_to_the_thread(chat, backend):
    backend.reply("中午。")
    chat.run_and_wait(extra_body={"additional_messages": [JAVA_MESSAGE]})
    assert get_input_texts(backend.requests[0]) == ["你好", "几点？"]
    listed = chat.sdk.Messages.list(chat.id, order="asc").data
    assert [message.content[0].text.value for message in listed] == ["你好", "几点？", "中午。"]


@pytest.mark.parametrize(
    ("choice", "expected_tools"),
    [("required", ["get_weather", "now"]), ({"type": "function", "function": {"name": "now"}}, ["now"])],
)
def test_a_tool_choice_reaches_the_backend(chat, backend, choice, expected_tools):
    """Model Studio accepts no named `tool_choice`, so the request contains only the chosen tool."""
    backend.reply(Call("now", {}))
    tools = [WEATHER_TOOL, {"type": "function", "function": {"name": "now"}}]
    assert chat.run_and_wait(tools=tools, extra_body={"tool_choice": choice}).status == "requires_action"
    request_body = backend.requests[0].body
    assert (request_body["tool_choice"], [tool["name"] for tool in request_body["tools"]]) == (
        "required",
        expected_tools,
    )


def test_error_names_exhausted_max_completion_tokens(chat, backend):
    backend.reply(Incomplete())
    run = chat.run_and_wait(extra_body={"max_completion_tokens": 16})
    assert backend.requests[0].body["max_output_tokens"] == 16
    assert run.status == "failed"
    assert "(max_completion_tokens)" in run.last_error["message"]


def test_error_names_exceeded_max_prompt_tokens(chat, backend):
    chat.add_message("Far too long. " * 500)
    run = chat.run_and_wait(extra_body={"max_prompt_tokens": 256})
    assert (run.status, backend.requests) == ("failed", [])
    assert "(max_prompt_tokens)" in run.last_error["message"]


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"response_format": {"type": "json_object"}}, "Supported values are: 'json_object'"),
        ({"tool_choice": {"type": "quark_search"}}, "'tool_choice': got 'quark_search'"),
        ({"max_completion_tokens": 15}, "'max_completion_tokens'"),
        ({"additional_messages": [JAVA_MESSAGE | {"parameters": {"x": 1}}]}, "'additional_messages[0].parameters.x'"),
    ],
)
def test_unsupported_field_values_are_rejected(chat, fields, expected_message):
    rejected = chat.start_run(extra_body=fields)
    assert (rejected.status_code, rejected.code) == (400, "InvalidParameter")
    assert expected_message in rejected.message
