"""A `response_format` or `tool_choice` that must be rewritten for the backend."""

import pytest

from tests.support.app import WEATHER_TOOL, Chat

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


@pytest.mark.parametrize(
    ("response_format", "schema"),
    [
        ({"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}, SCHEMA),
        ({"type": "json_object"}, {"type": "object"}),
        ({"type": "text"}, None),
    ],
)
def test_llama_cpp_gets_the_format_in_chat_completions_syntax(sync_chat, backend, response_format, schema):
    backend.server_name = "llama.cpp"
    backend.default = lambda request: "{}" if "response_format" in request else "Prose."
    sync_chat.stream_run(response_format=response_format)
    expected = schema and {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    assert backend.requests[-1].body.get("response_format") == expected
    assert sync_chat.get_transcript() == ["Hello?", "{}" if schema else "Prose."]


def test_forced_file_search_without_a_vector_store_becomes_auto(sync_client, backend):
    chat = Chat(sync_client, tools=[{"type": "file_search"}, WEATHER_TOOL])
    backend.reply("There are no files.")
    assert chat.stream_run(tool_choice={"type": "file_search"})[-1].data.status == "completed"
    body = backend.requests[0].body
    assert (body["tool_choice"], [tool["type"] for tool in body["tools"]]) == ("auto", ["function"])
