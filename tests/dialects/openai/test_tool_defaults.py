"""The default values that the legacy service added to a tool definition."""

import openai

import shim
from shim.dialects import openai_rendering
from shim.model.objects import Assistant
from tests.support.app import WEATHER_TOOL, Chat

MINIMAL_TOOL = {"type": "function", "function": {"name": "now"}}
NO_PARAMETERS = {"type": "object", "properties": {}}
TOOL_WITH_DEFAULTS = {
    "type": "function",
    "function": {"name": "now", "description": None, "parameters": NO_PARAMETERS, "strict": False},
}


def get_tools(value):
    return value.to_dict()["tools"]


def test_assistants_and_runs_include_function_defaults(client, backend):
    backend.reply("Noon.")
    chat = Chat(client, tools=[MINIMAL_TOOL])
    assistants = client.beta.assistants
    streamed = [event.data for event in chat.stream_run() if event.data.object == "thread.run"]
    objects = [
        chat.assistant,
        assistants.retrieve(chat.assistant.id),
        assistants.update(chat.assistant.id, name="Clock"),
        assistants.list().data[0],
        *streamed,
        chat.get_run(streamed[0]),
        chat.runs.list(chat.id).data[0],
    ]
    assert [get_tools(value) for value in objects] == [[TOOL_WITH_DEFAULTS]] * 10


def test_run_tools_get_defaults_and_retain_explicit_values(sync_chat, backend):
    backend.reply("Noon.")
    strict = {"type": "function", "function": {**WEATHER_TOOL["function"], "strict": True}}
    empty = {"type": "function", "function": {"name": "today", "description": "", "parameters": {}, "strict": False}}
    assert get_tools(sync_chat.run_and_wait(tools=[MINIMAL_TOOL, strict, empty])) == [TOOL_WITH_DEFAULTS, strict, empty]


def test_translate_includes_function_defaults(backend):
    backend.reply("Noon.")
    body = {"model": "m", "input": "Hi", "stream": True}
    tools = [{"type": "function", "name": "now", "parameters": None, "strict": None}]
    stream = openai.OpenAI(base_url=backend.url, api_key="k").post(
        "/responses", body={**body, "tools": tools}, cast_to=object, stream=True, stream_cls=openai.Stream[object]
    )
    assert get_tools(list(shim.translate(stream))[-1].data) == [TOOL_WITH_DEFAULTS]


def test_file_search_defaults_round_trip(sync_client):
    assistants = sync_client.beta.assistants
    created = assistants.create(model="m", tools=[{"type": "file_search"}, MINIMAL_TOOL])
    ranking = {"ranker": "default_2024_08_21", "score_threshold": 0.0, "hybrid_search": None}
    assert get_tools(created) == [
        {"type": "file_search", "file_search": {"ranking_options": ranking}},
        TOOL_WITH_DEFAULTS,
    ]
    assert get_tools(assistants.update(created.id, tools=get_tools(created))) == get_tools(created)


def test_rendering_does_not_mutate_a_tool():
    assistant = Assistant(
        id="asst_1", created_at=0, model="m", tools=[{"type": "function", "function": {"name": "now"}}]
    )
    assert openai_rendering.render_assistant(assistant)["tools"] == [TOOL_WITH_DEFAULTS]
    assert assistant.tools == [MINIMAL_TOOL]
