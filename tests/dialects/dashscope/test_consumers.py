"""The access patterns of Alibaba's samples and of public clients, none of which checks for missing fields."""

import json
import re
import time

import openai
import pytest

import shim
from shim.testing import Call, HttpError, Incomplete, Pause, Raw, Reasoning, Text
from tests.support.app import WEATHER_TOOL, get_input_texts, get_required_tool_calls, wait_until
from tests.support.dashscope_app import (
    CODE_INTERPRETER_CALL,
    WEB_SEARCH_CALL,
    DashScopeChat,
    dump_sdk_object,
    get_event_payloads,
    join_tool_deltas,
)
from tests.support.reference import needs_reference, read_recording


def test_refusal_deltas_are_readable_as_text(dashscope, backend):
    backend.reply(Text("不", "行", refusal=True))
    chat = DashScopeChat(dashscope)
    assert [data.delta.content.text.value for data in get_event_payloads(chat.stream_run(), "message.delta")] == [
        "不",
        "行",
    ]
    assert chat.get_newest_text() == "不行"


def test_step_deltas_are_read_by_attribute_character_by_character(dashscope, backend):
    backend.reply(CODE_INTERPRETER_CALL, Call("get_weather"))
    printed = []
    for data in get_event_payloads(
        DashScopeChat(dashscope, "你好", "code_interpreter", tools=[WEATHER_TOOL]).stream_run(), "run.step.delta"
    ):
        call = data.delta.step_details.tool_calls[0]
        assert getattr(call, "type", "") == call["type"] == "code_interpreter"
        printed += [*getattr(call.code_interpreter, "arguments", ""), *getattr(call.code_interpreter, "output", "")]
    assert "".join(printed) == "```py\nprint(6*7)\n```42"


def test_polled_steps_contain_json_outputs(dashscope, backend):
    backend.reply(WEB_SEARCH_CALL, Call("calculator", {"payload__input__text": "1+1"}))
    backend.reply("2")
    chat = DashScopeChat(dashscope, "你好", "quark_search", "calculator")
    steps = chat.list_steps(chat.run_and_wait(), order="asc")
    search, calculator = (step.step_details.tool_calls[0] for step in steps if step.type == "tool_calls")
    outputs = [json.loads(call[call["type"]]["output"]) for call in (search, calculator)]
    assert (outputs[0]["success"], outputs[1]["results"]) == (True, [2])


def test_only_finished_steps_are_listed(dashscope, backend):
    pause = Pause()
    backend.reply(CODE_INTERPRETER_CALL, Text("答", pause, "案"))
    chat = DashScopeChat(dashscope, "你好", "code_interpreter")
    run = chat.start_run()
    wait_until(lambda: dashscope.Messages.list(chat.id).data[0].role == "assistant")
    (step,) = chat.list_steps(run, limit=1)
    assert step.step_details.tool_calls[0].code_interpreter.output == "42"
    pause.release()
    message_id = chat.list_steps(chat.wait_for_run(run))[0].step_details.message_creation.message_id
    assert dashscope.Messages.retrieve(message_id, thread_id=chat.id).content[0].text.value == "答案"


def test_the_last_streamed_item_is_the_run(dashscope, backend):
    backend.reply("好")
    _, run = DashScopeChat(dashscope).stream_run()[-1]
    assert (run.id[:4], run.status_code, run.status, bool(run.required_action)) == ("run_", 200, "completed", False)


@pytest.mark.parametrize("id", [{}, {"tool_call_id": ""}])
def test_outputs_are_submitted_from_inside_the_loop_and_matched_by_position(dashscope, backend, id):
    backend.reply(Call("get_weather", {"city": "杭州"}), Call("get_weather", {"city": "北京"}))
    backend.reply("晴")
    chat = DashScopeChat(dashscope, tools=[WEATHER_TOOL])
    for event, run in chat.start_run(stream=True):
        if event == "thread.run.requires_action":
            assert run.required_action
            events = chat.submit_outputs(run, [{**id, "output": "晴"}, {**id, "output": "雨"}])
            break
    assert [name for name, _ in events[:3]] == [
        "thread.run.step.completed",
        "thread.run.queued",
        "thread.run.in_progress",
    ]
    assert dashscope.Messages.list(chat.id)["data"][0]["content"][0]["text"]["value"] == chat.get_newest_text() == "晴"
    # Model Studio requires each output directly after its call.
    input_items = backend.requests[1].body["input"][1:]
    assert [item.get("output") or json.loads(item["arguments"])["city"] for item in input_items] == [
        "杭州",
        "晴",
        "北京",
        "雨",
    ]


def test_errors_are_flat_and_are_returned(dashscope, backend):
    missing = dashscope.Runs.wait("run_x", thread_id="thread_x")
    assert (missing.status_code, missing.code) == (404, "NotFound")
    assert missing.message.startswith("No thread found with id 'thread_x'.")
    assert missing.request_id
    rejected = dashscope.Assistants.create(model="m", tools=[{"type": "generate_qrcode"}])
    assert (rejected.status_code, rejected.code) == (
        400,
        "InvalidParameter",
    ) and "'generate_qrcode'" in rejected.message
    backend.reply(HttpError(401, "Invalid API-key provided."))
    assert "Invalid API-key" in DashScopeChat(dashscope).run_and_wait().last_error["message"]


def test_objects_dump_with_dashscopes_ids_times_and_usage(dashscope, backend):
    backend.reply("好")
    chat = DashScopeChat(dashscope)
    run = chat.run_and_wait()
    objects = [chat.assistant, dashscope.Threads.retrieve(chat.id), dashscope.Messages.list(chat.id).data[0], run]
    dumps = [json.loads(json.dumps(dump_sdk_object(value))) for value in [*objects, *chat.list_steps(run)]]
    prefixes = [re.fullmatch(r"([a-z]+)_[0-9a-f-]{36}", dump["id"])[1] for dump in dumps]
    assert prefixes == ["asst", "thread", "message", "run", "step"]
    assert all(abs(dump["created_at"] - time.time() * 1000) < 120_000 for dump in dumps)
    assert set(run.usage) == {"input_tokens", "output_tokens", "total_tokens"} and run.usage == dumps[-1]["usage"]


@pytest.mark.parametrize(
    ("parts", "status"), [(["半"], "completed"), ([Reasoning()], "failed"), ([Call("get_weather", '{"c')], "failed")]
)
def test_runs_wait_returns_when_a_token_limit_is_reached(dashscope, backend, parts, status):
    backend.reply(*parts, Incomplete())
    chat = DashScopeChat(dashscope, tools=[WEATHER_TOOL], max_tokens=50)
    event, run = chat.stream_run()[-1]
    assert (event, chat.wait_for_run(run).status) == (f"thread.run.{status}", status)
    assert backend.requests[0].body["max_output_tokens"] == 50
    if status == "completed":
        assert dashscope.Messages.list(chat.id).data[0].incomplete_details == {"reason": "max_tokens"}
    else:
        assert "max_tokens" in run.last_error["message"]


def test_the_history_default_is_ten_messages(dashscope, backend):
    backend.default = lambda request: "好"
    chat = DashScopeChat(dashscope)
    for number in range(14):
        chat.add_message(str(number))
    assert chat.run_and_wait().truncation_strategy is None
    chat.run_and_wait(extra_body={"truncation_strategy": {"type": "last_messages", "last_messages": 12}})
    assert get_input_texts(backend.requests[0]) == [str(number) for number in range(4, 14)]
    assert len(get_input_texts(backend.requests[1])) == 12


def test_update_retains_files_and_metadata_that_the_sdk_sends_empty(dashscope):
    created = dashscope.Assistants.create(model="m", file_ids=["file-1"], metadata={"n": 1}, top_k=5)
    updated = dashscope.Assistants.update(created.id, name="新")
    assert (updated.name, updated.file_ids, updated.metadata, updated.top_k) == ("新", ["file-1"], {"n": 1}, 5)
    assert [assistant.id for assistant in dashscope.Assistants.list().data] == [created.id]
    assert dashscope.Assistants.delete(created.id).deleted and dashscope.Assistants.get(created.id).status_code == 404


def test_metadata_updates_run_listing_step_retrieval_and_thread_deletion(dashscope, backend):
    backend.reply("好")
    chat = DashScopeChat(dashscope)
    run, ids, tags = chat.run_and_wait(), {"thread_id": chat.id}, {"metadata": {"a": "b"}}
    message, (step,) = dashscope.Messages.list(chat.id).data[0], chat.list_steps(run)
    changed = [
        dashscope.Threads.update(chat.id, **tags),
        dashscope.Messages.update(message.id, **ids, **tags),
        dashscope.Runs.update(run.id, **ids, **tags),
    ]
    assert [value.metadata for value in changed] == [{"a": "b"}] * 3
    assert [listed.id for listed in dashscope.Runs.list(chat.id).data] == [run.id]
    assert dashscope.Steps.retrieve(step.id, run_id=run.id, **ids).id == step.id
    assert dashscope.Threads.delete(chat.id).deleted


def test_files_of_assistants_and_messages(dashscope):
    from dashscope.assistants.files import Files as AssistantFiles
    from dashscope.threads.messages.files import Files as MessageFiles

    chat = DashScopeChat(dashscope, file_ids=["file-1"])
    id = chat.assistant.id
    assert AssistantFiles.create(id, file_id="file-2").assistant_id == id
    assert [file.id for file in AssistantFiles.list(id).data] == ["file-2", "file-1"]
    assert [file.id for file in AssistantFiles.list(id, order="asc", after="file-1").data] == ["file-2"]
    assert AssistantFiles.delete("file-1", assistant_id=id).deleted
    assert [AssistantFiles.retrieve(file, assistant_id=id).status_code for file in ("file-1", "file-2")] == [404, 200]

    message = chat.add_message("看这个", file_ids=["file-3"])
    assert [file.id for file in MessageFiles.list(message.id, thread_id=chat.id).data] == message.file_ids == ["file-3"]
    assert MessageFiles.retrieve("file-3", message_id=message.id, thread_id=chat.id).message_id == message.id


def test_runs_use_the_sdks_host_and_key_and_other_apis_pass_through(dashscope, backend):
    backend.reply("好")
    DashScopeChat(dashscope).run_and_wait(workspace="ws-1")
    dashscope.Generation.call(model="m", prompt="你好")
    dashscope.Files.list()
    shim.uninstall()
    dashscope.Threads.create()
    assert [request.path.partition("?")[0] for request in backend.requests] == [
        "/compatible-mode/v1/responses",
        "/api/v1/services/aigc/text-generation/generation",
        "/api/v1/files",
        "/api/v1/threads",
    ]
    expected = {"authorization": "Bearer sk-dashscope-key", "x-dashscope-workspace": "ws-1"}
    assert backend.requests[0].headers.items() >= expected.items()


def normalize_events(events):
    def remove_variable_fields(value):
        if isinstance(value, dict):
            variable_suffixes = ("id", "_at", "metadata", "tools", "usage")
            return {
                key: remove_variable_fields(item) for key, item in value.items() if not key.endswith(variable_suffixes)
            }
        return [remove_variable_fields(item) for item in value] if isinstance(value, list) else value

    return [(name, type(data), remove_variable_fields(dump_sdk_object(data))) for name, data in events]


def open_response_stream(backend, client_class=openai.OpenAI):
    stream_class = openai.Stream if client_class is openai.OpenAI else openai.AsyncStream
    body = {"model": "qwen4-max", "input": "你好", "stream": True}
    client = client_class(base_url=backend.url, api_key="k")
    return client.post("/responses", body=body, cast_to=object, stream=True, stream_cls=stream_class[object])


def test_translate_yields_the_same_pairs(dashscope, backend, loop):
    backend.default = lambda request: [CODE_INTERPRETER_CALL, WEB_SEARCH_CALL, "好 了", Call("get_weather")]
    expected = normalize_events(
        DashScopeChat(dashscope, "你好", "code_interpreter", "quark_search", tools=[WEATHER_TOOL]).stream_run()
    )
    assert normalize_events(shim.translate(open_response_stream(backend), dialect="dashscope")) == expected

    async def collect_events():
        return [
            pair
            async for pair in shim.translate(
                await open_response_stream(backend, openai.AsyncOpenAI), dialect="dashscope"
            )
        ]

    assert normalize_events(loop.run(collect_events())) == expected


@needs_reference
@pytest.mark.parametrize("entry_point", ["install", "translate"])
def test_model_studios_recorded_streams(dashscope, backend, entry_point):
    def replay_recording(name):
        backend.reply(Raw(read_recording(f"responses/{name}.sse")))
        if entry_point == "translate":
            return list(shim.translate(open_response_stream(backend), dialect="dashscope"))
        return DashScopeChat(dashscope, "你好", "code_interpreter", tools=[WEATHER_TOOL]).stream_run()

    events = replay_recording("dashscope-text")
    text = "".join(data.delta.content.text.value for data in get_event_payloads(events, "message.delta"))
    assert text and text == get_event_payloads(events, "message.completed")[0].content[0].text.value
    assert events[-1][1].usage["total_tokens"] > 0

    (call,) = get_required_tool_calls(replay_recording("dashscope-function")[-1][1])
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})

    events = replay_recording("dashscope-code-interpreter")
    assert join_tool_deltas(events, "code_interpreter") == (
        '```py\nimport hashlib\nhashlib.sha256(b"hello").hexdigest()\n```',
        "'2cf24dba5fb0a30e26e83b2ac5b9e29e1b161e5c1fa7425e73043362938b9824'",
    )
    assert events[-1][0] == "thread.run.completed"

    if entry_point == "translate":
        arguments, output = join_tool_deltas(replay_recording("azure-image-generation"), "text_to_image")
        assert json.loads(arguments)["prompt"] and "data:image/png;base64,iVBOR" in output
        assert (
            json.loads(join_tool_deltas(replay_recording("xai-web-search"), "quark_search")[0])["query"]
            == "what is xAI"
        )
