"""Conformance checks for a backend. The first line of each test's docstring is its title in the result table.

No check evaluates the model's prose. A check is skipped if the model's behavior makes it inconclusive.
"""

import base64
import json
from contextlib import ExitStack, closing, suppress

import dashscope
import openai
import pytest

import shim
from live.server import (
    ASSISTANT_OPTIONS,
    KEY,
    QUESTION,
    URL,
    format_run_status,
    is_failure_about,
    require_usage,
    token_usage,
    xfail_if_rejected,
)
from tests.support.app import WEATHER_TOOL, build_tool_outputs, get_required_tool_calls, get_text_deltas
from tests.support.blocking import BlockingProxy, LoopThread
from tests.support.commands import run_python
from tests.support.dashscope_app import DashScopeChat, get_event_payloads

pytestmark = pytest.mark.timeout(600)  # A large model on a CPU takes minutes to process a long thread.

WEATHER_QUESTION = "What is the weather in Paris?"
FORECAST = "18 degrees and sunny"
TIME_TOOL = {
    "type": "function",
    "function": WEATHER_TOOL["function"] | {"name": "get_time", "description": "Get a city's time"},
}
STORY_PROMPT = "Write a very long story about a dragon."
STORY_INSTRUCTIONS = "You write long stories."
MIN_OUTPUT_TOKENS = 16  # The Responses API's minimum.
# Exceeds the default context of small servers, 4,096 tokens, because every word is at least one token.
LONG_WORD_COUNT = 5000
FILLER = "the wind came in from the sea and all the boats had to stay in port for one more day"
FILLER_COUNT = LONG_WORD_COUNT // len(FILLER.split())
MAX_TOOL_ROUNDS = 3
FUNCTION_CALL_RUN_KEY = pytest.StashKey()


def parse_json_object(text):
    """Returns `text` parsed as a JSON object, or None."""
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    return None


def assert_calls(run, name):
    for call in get_required_tool_calls(run):
        assert call.function.name == name, f"a call to {call.function.name!r}, not {name}"
        assert parse_json_object(call.function.arguments) is not None, (
            f"a call with the arguments {call.function.arguments!r}"
        )


def start_weather_call(converse):
    """Returns a conversation and its run, which requires the output of `get_weather`."""
    chat = converse(tools=[WEATHER_TOOL])
    run = chat.run_turn(WEATHER_QUESTION)
    if run.status != "requires_action":
        chat.require_text(run)
        pytest.skip("the model would not call a function")
    assert_calls(run, "get_weather")
    return chat, run


def finish_tool_rounds(chat, run):
    for _ in range(MAX_TOOL_ROUNDS):
        run = list(chat.submit_outputs(run, build_tool_outputs(run, FORECAST), stream=True))[-1].data
        if run.status != "requires_action":
            chat.require_text(run)
            return run
    pytest.skip("the model would not stop calling the function")


@pytest.fixture
def function_call_run(create_conversation, request):
    """A cached run in which the model called a function. Skips the check if the model calls none."""
    stash = request.config.stash
    if FUNCTION_CALL_RUN_KEY not in stash:
        chat, run = start_weather_call(create_conversation)
        chat.cancel_run(run)
        stash[FUNCTION_CALL_RUN_KEY] = chat.wait_for_run(run)
    return stash[FUNCTION_CALL_RUN_KEY]


def assert_stream_matches_message(chat):
    events = chat.stream_run()
    text, streamed = chat.require_text(events[-1].data), "".join(get_text_deltas(events))
    assert streamed == text, f"it streamed {streamed!r} and stored {text!r}"


@pytest.mark.core
def test_text(create_conversation):
    """Streamed text"""
    assert_stream_matches_message(create_conversation(QUESTION))


def test_second_turn(create_conversation):
    """A second turn"""
    chat = create_conversation()
    chat.require_text(first := chat.run_turn(QUESTION))
    chat.require_text(second := chat.run_turn(QUESTION))
    assert require_usage(second).prompt_tokens > require_usage(first).prompt_tokens, (
        "the server did not read the first turn"
    )


@pytest.fixture
def loop():
    with closing(LoopThread()) as loop:
        yield loop


def test_async(loop, create_conversation):
    """The async client"""
    assert_stream_matches_message(
        create_conversation(
            QUESTION, client_factory=lambda **settings: BlockingProxy(shim.AsyncOpenAI(**settings), loop)
        )
    )


@pytest.mark.core
def test_function_round(create_conversation):
    """A function round"""
    chat, run = start_weather_call(create_conversation)
    steps = [step.type for step in chat.list_steps(finish_tool_rounds(chat, run))]
    assert "tool_calls" in steps and steps[-1] == "message_creation", f"the steps are {steps}"


@pytest.mark.usefixtures("function_call_run")
def test_tool_choice_none(create_conversation):
    """tool_choice: none"""
    run = create_conversation(tools=[WEATHER_TOOL]).run_turn(WEATHER_QUESTION, tool_choice="none")
    xfail_if_rejected(run, "tool_choice")
    assert run.status in ("completed", "incomplete"), format_run_status(run)


def assert_forced_call(run, name):
    xfail_if_rejected(run, "tool_choice")
    if run.status == "incomplete":
        pytest.skip("the run reported reaching the output limit before a call")
    assert run.status == "requires_action", f"no call; {format_run_status(run)}"
    assert_calls(run, name)


def test_tool_choice_required(create_conversation):
    """tool_choice: required

    The message gives the model no reason to call a function.
    """
    assert_forced_call(
        create_conversation(tools=[WEATHER_TOOL]).run_turn(
            "Thank you, that is all. Say goodbye.", tool_choice="required"
        ),
        "get_weather",
    )


def test_tool_choice_named(create_conversation):
    """tool_choice: a named function

    Without `tool_choice`, the model would call `get_weather`.
    """
    choice = {"type": "function", "function": {"name": "get_time"}}
    assert_forced_call(
        create_conversation(tools=[WEATHER_TOOL, TIME_TOOL]).run_turn(WEATHER_QUESTION, tool_choice=choice), "get_time"
    )


def test_cancel(create_conversation):
    """A thread is usable after a cancel"""
    chat = create_conversation(STORY_PROMPT)
    events = chat.start_run(stream=True, instructions=STORY_INSTRUCTIONS)
    run = next(events).data
    next((event for event in events if event.event == "thread.message.delta"), None)
    try:
        chat.cancel_run(run)
    except openai.BadRequestError:
        chat.require_text(chat.get_run(run))
        pytest.skip("the run ended before it could be cancelled")
    run = list(events)[-1].data
    assert run.status == "cancelled", format_run_status(run)
    chat.require_text(chat.run_turn(QUESTION))


@pytest.mark.core
def test_token_limit(create_conversation):
    """A token limit gives incomplete"""
    run = create_conversation(max_tokens=MIN_OUTPUT_TOKENS, instructions=STORY_INSTRUCTIONS).run_turn(STORY_PROMPT)
    if run.status == "completed" and require_usage(run).completion_tokens < MIN_OUTPUT_TOKENS:
        pytest.skip("the model stopped before the limit")
    assert run.status == "incomplete", f"at a limit of {MIN_OUTPUT_TOKENS} tokens, {format_run_status(run)}"


def test_truncated_call(create_conversation, function_call_run):
    """A truncated call is not offered"""
    max_tokens = max(MIN_OUTPUT_TOKENS, require_usage(function_call_run).completion_tokens * 2 // 3)
    run = create_conversation(max_tokens=max_tokens, tools=[WEATHER_TOOL]).run_turn(WEATHER_QUESTION)
    if run.status == "requires_action":
        assert_calls(run, "get_weather")
        # A server may close the braces of truncated arguments.
        for call in get_required_tool_calls(run):
            city = str(parse_json_object(call.function.arguments).get("city", ""))
            assert not "Pari".startswith(city), f"a truncated call was offered as {call.function.arguments}"
        pytest.skip("the complete call fit within the limit")
    if run.status == "completed" and require_usage(run).completion_tokens < max_tokens:
        pytest.skip("the model stopped before the limit")
    assert run.status == "incomplete", f"at a limit of {max_tokens} tokens, {format_run_status(run)}"


def request_json_object(chat):
    run = chat.run_turn(QUESTION)
    xfail_if_rejected(run, "JSON")
    text = chat.require_text(run)
    if run.status == "incomplete":
        pytest.skip(f"the run reported truncation at the output limit: {text[:40]!r}")
    value = parse_json_object(text)
    assert value is not None, f"it completed with {text[:80]!r}"
    return value


def test_json_object(create_conversation):
    """json_object"""
    request_json_object(create_conversation(response_format={"type": "json_object"}))


@pytest.mark.core
def test_json_schema(create_conversation):
    """json_schema

    The schema allows only short values, so that no model reaches the output limit.
    """
    cities = ["Paris", "Rome"]
    properties = {"city": {"type": "string", "enum": cities}}
    schema = {"type": "object", "properties": properties, "required": ["city"], "additionalProperties": False}
    format = {"type": "json_schema", "json_schema": {"name": "capital", "schema": schema, "strict": True}}
    value = request_json_object(create_conversation(response_format=format))
    assert value in [{"city": city} for city in cities], f"{value} does not match the schema"


def test_trailing_assistant_message(create_conversation):
    """A trailing assistant message is not continued

    Some servers treat that message as a prefill. The prompt then grows by only its one word, whereas a new turn also
    adds the tokens that delimit messages.
    """
    baseline_chat = create_conversation()
    baseline_chat.require_text(baseline := baseline_chat.run_turn(QUESTION))
    chat = create_conversation(QUESTION)
    chat.add_message("Well", role="assistant")
    run = chat.run_turn()
    text = chat.require_text(run)
    assert require_usage(run).prompt_tokens - require_usage(baseline).prompt_tokens > 2, (
        f"it continued from 'Well': {text[:60]!r}"
    )


@pytest.mark.core
def test_long_thread(create_conversation, record_detail):
    """Two turns on a long thread"""
    chat = create_conversation()
    for index in range(FILLER_COUNT // 5):
        chat.add_message(f"Day {index}: " + f"{FILLER}. " * 5, role=("user", "assistant")[index % 2])
    chat.require_text(chat.run_turn(QUESTION))
    chat.require_text(run := chat.run_turn("What is the capital of Italy?"))
    if run.usage:
        record_detail(f"the server read {run.usage.prompt_tokens:,} tokens of {LONG_WORD_COUNT:,} words")


def test_long_question(create_conversation):
    """A long message is read in full or rejected"""
    chat = create_conversation()
    run = chat.run_turn(f"{FILLER}. " * FILLER_COUNT + QUESTION)
    if not is_failure_about(run, "context"):
        token_count = require_usage(run).prompt_tokens
        assert token_count >= LONG_WORD_COUNT, (
            f"the server read {token_count:,} tokens of {LONG_WORD_COUNT:,} words, and {format_run_status(run)}"
        )
        chat.require_text(run)
    next_run = chat.run_turn("What is the capital of Italy?")
    assert next_run.status != "failed", f"at the next question, {format_run_status(next_run)}"
    chat.require_text(next_run)
    xfail_if_rejected(run, "context")


def test_unreadable_image_in_history(create_conversation):
    """An unreadable image in the history"""
    url = "data:image/png;base64," + base64.b64encode(b"No model can read this as a picture.").decode()
    chat = create_conversation(
        [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": url}}]
    )
    chat.run_turn()  # The turn that contains the image may fail.
    chat.require_text(chat.run_turn(QUESTION))


def test_removed_function_in_history(create_conversation):
    """A removed function's call in the history"""
    chat, run = start_weather_call(create_conversation)
    finish_tool_rounds(chat, run)
    chat.client.beta.assistants.update(chat.assistant.id, tools=[])
    chat.require_text(chat.run_turn(QUESTION))


def assert_uses_tool(tool, question, converse, **assistant):
    def is_tool_called(**options):
        chat = converse(tools=[{"type": tool}], **assistant)
        run = chat.run_turn(question, **options)
        xfail_if_rejected(run, tool)
        assert run.status in ("completed", "incomplete"), format_run_status(run)
        calls = [
            call for step in chat.list_steps(run) if step.type == "tool_calls" for call in step.step_details.tool_calls
        ]
        if any(call.type == tool for call in calls):
            return True
        chat.require_text(run)
        return False

    if is_tool_called():
        return
    # The missing call is attributed to the model only if the server runs the tool when it is forced.
    has_tool = False
    with suppress(AssertionError, pytest.xfail.Exception, pytest.skip.Exception):
        has_tool = is_tool_called(tool_choice={"type": tool})
    assert has_tool, f"it responded without {tool}"
    pytest.skip("the server has the tool, but the model uses it only when forced")


@pytest.fixture
def vector_store():
    """The id of a vector store with one small file, or a fake id if the server has no vector stores."""
    client = openai.OpenAI(max_retries=0)
    with ExitStack() as stack:
        try:
            id = client.vector_stores.create(name="shim-live", expires_after={"anchor": "last_active_at", "days": 1}).id
        except openai.APIStatusError:
            yield "vs_none"  # Without any vector store, shim would omit the tool.
            return
        stack.callback(client.vector_stores.delete, id)
        file = client.files.create(file=("harbour.txt", b"The harbour gate's code is 7391."), purpose="assistants")
        stack.callback(client.files.delete, file.id)
        client.vector_stores.files.create_and_poll(file.id, vector_store_id=id)
        yield id


def test_file_search(create_conversation, vector_store):
    """file_search"""
    resources = {"file_search": {"vector_store_ids": [vector_store]}}
    assert_uses_tool(
        "file_search", "Search the files for the harbour gate's code.", create_conversation, tool_resources=resources
    )


def test_code_interpreter(create_conversation):
    """code_interpreter"""
    assert_uses_tool("code_interpreter", "Run Python code to work out 7391 ** 5.", create_conversation)


@pytest.fixture
def dashscope_chat(model, max_tokens, monkeypatch):
    monkeypatch.setattr(dashscope, "api_key", KEY)
    monkeypatch.setattr(dashscope, "base_http_api_url", URL)  # Prevents any request to Alibaba.
    shim.install(backend_url=URL, backend_key=KEY)
    yield lambda question, **options: DashScopeChat(
        dashscope, question, model=model, max_tokens=max_tokens, **ASSISTANT_OPTIONS | options
    )
    shim.uninstall()


def assert_dashscope_text(chat, events):
    run = events[-1][1]
    assert run.status == "completed", format_run_status(run)
    token_usage.update(input=run.usage["input_tokens"], output=run.usage["output_tokens"])
    streamed = "".join(data.delta.content.text.value for data in get_event_payloads(events, "message.delta"))
    assert streamed and streamed.endswith(chat.get_newest_text()), (
        f"it streamed {streamed!r} and stored {chat.get_newest_text()!r}"
    )


def test_dashscope_text(dashscope_chat):
    """DashScope: streamed text"""
    chat = dashscope_chat(QUESTION)
    assert_dashscope_text(chat, chat.stream_run())


def test_dashscope_function_round(dashscope_chat):
    """DashScope: a function round"""
    chat = dashscope_chat(WEATHER_QUESTION, tools=[WEATHER_TOOL])
    events = chat.stream_run()
    if (run := events[-1][1]).status != "requires_action":
        assert_dashscope_text(chat, events)
        pytest.skip("the model would not call a function")
    assert_calls(run, "get_weather")
    events = chat.submit_outputs(run, build_tool_outputs(run, FORECAST))
    if events[-1][1].status == "requires_action":
        pytest.skip("the model called the function again")
    assert_dashscope_text(chat, events)


def test_check_command(model, tmp_path, monkeypatch):
    """shim check --live"""
    settings = tmp_path / "shim.toml"
    settings.write_text(f"[assistants.asst_live]\nmodel = {json.dumps(model)}\n")
    monkeypatch.setenv("SHIM_CONFIG", str(settings))
    monkeypatch.setenv("SHIM_STORE", f"sqlite:///{tmp_path / 'store.db'}")  # Without the other checks' assistants.

    def list_findings(*options):
        status, output = run_python("-m", "shim", "check", "--json", *options)
        results = json.JSONDecoder().raw_decode(output)[0]["findings"]
        assert status == 0, " ".join(finding["detail"] for finding in results if finding["status"] == "problem")
        return results

    assert list_findings("--live") != list_findings(), "--live added nothing to the report"
