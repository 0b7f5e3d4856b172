"""Each row of the three tables in Alibaba's streaming reference, as the real SDK presents it."""

import json
import operator

import pytest

import shim
from shim.testing import Call, Cut, Incomplete, Pause, Text
from tests.support.app import WEATHER_TOOL
from tests.support.dashscope_app import (
    CODE_INTERPRETER_CALL,
    IMAGE_PATH,
    IMAGE_REPLY,
    WEB_SEARCH_CALL,
    DashScopeChat,
    dump_sdk_object,
    get_event_payloads,
    join_tool_deltas,
)

IMAGE_ARGUMENTS = {"model": "m", "prompt": "猫", "negative_prompt": "狗", "style": "ink", "size": "1024*1024", "n": 1}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("id", lambda id: id.startswith("message_")),
        ("object", "thread.message.delta"),
        ("delta", lambda delta: set(vars(delta)) == {"content", "role", "file_ids"}),
        ("delta.role", "assistant"),
        ("delta.file_ids", []),
        ("delta.content", lambda content: set(vars(content)) == {"type", "text"}),
        ("delta.content.type", "text"),
        ("delta.content.text", lambda text: set(vars(text)) == {"value", "annotations"}),
        ("delta.content.text.annotations", []),
        ("delta.content.text.value", "好"),
        ("request_id", lambda id: len(id) == 36),
        ("status_code", 200),
    ],
)
def test_message_delta(dashscope, backend, field, value):
    backend.reply(Text("你", "好"))
    delta = get_event_payloads(DashScopeChat(dashscope).stream_run(), "message.delta")[1]
    assert set(vars(delta)) == {"id", "object", "delta", "request_id", "status_code"}
    actual = operator.attrgetter(field)(delta)
    assert value(actual) if callable(value) else actual == value


@pytest.fixture
def tool_events(dashscope, backend):
    backend.on("POST", IMAGE_PATH, lambda request: IMAGE_REPLY)
    backend.reply(
        CODE_INTERPRETER_CALL,
        WEB_SEARCH_CALL,
        Call("calculator", {"payload__input__text": "6 x 7"}),
        Call("text_to_image", IMAGE_ARGUMENTS),
    )
    backend.reply("好了")
    return DashScopeChat(
        dashscope, "你好", "code_interpreter", "quark_search", "calculator", "text_to_image"
    ).stream_run()


@pytest.mark.parametrize(
    ("field", "check"),
    [
        ("id", lambda id: id.startswith("step_")),
        ("object", lambda name: name == "thread.run.step.delta"),
        ("delta", lambda delta: set(vars(delta)) == {"step_details"}),
        ("delta.step_details", lambda details: set(vars(details)) == {"type", "tool_calls"}),
        ("delta.step_details.type", lambda type: type == "tool_calls"),
        ("delta.step_details.tool_calls", lambda calls: set(dump_sdk_object(calls[0])) == {"type", calls[0]["type"]}),
        ("status_code", lambda status: status == 200),
    ],
)
def test_step_delta(tool_events, field, check):
    deltas = get_event_payloads(tool_events, "run.step.delta")
    assert deltas and all(check(operator.attrgetter(field)(delta)) for delta in deltas)


def test_step_delta_tool_types(tool_events):
    types = {
        data.delta.step_details.tool_calls[0]["type"] for data in get_event_payloads(tool_events, "run.step.delta")
    }
    assert types == {"code_interpreter", "quark_search", "text_to_image", "calculator"}


def test_message_creation_rows(tool_events):
    """These fields are on the step, not on a delta. A delta without `tool_calls` would crash Alibaba's sample."""
    step, (message,) = (
        get_event_payloads(tool_events, "run.step.created")[-1],
        get_event_payloads(tool_events, "message.created"),
    )
    assert dump_sdk_object(step.step_details) == {
        "type": "message_creation",
        "message_creation": {"type": "message_creation", "message_id": message.id},
    }


def test_code_interpreter_rows(tool_events):
    assert join_tool_deltas(tool_events, "code_interpreter") == ("```py\nprint(6*7)\n```", "42")


def test_quark_search_rows(tool_events):
    arguments, output = join_tool_deltas(tool_events, "quark_search")
    assert arguments == '{"query": "杭州天气"}'
    result = {
        "title": "",
        "url": "https://a.cn",
        "desc": "",
        "type": "url",
        "original": "",
        "query": "杭州天气",
        "source": "",
    }
    envelope = {"success": True, "errorCode": "", "errorMsg": "", "data": [result], "requestId": "", "failed": False}
    assert json.loads(output) == envelope


def test_calculator_rows(tool_events):
    assert join_tool_deltas(tool_events, "calculator") == (
        '{"payload__input__text": "6 x 7"}',
        '{"equations": ["6*7"], "results": [42]}',
    )


def test_text_to_image_rows(tool_events):
    arguments, output = map(json.loads, join_tool_deltas(tool_events, "text_to_image"))
    task = output.pop("output")
    assert (arguments, output) == (IMAGE_ARGUMENTS, {"request_id": "r1", "usage": {"image_count": 1}})
    assert task.pop("submit_time") <= task.pop("end_time")
    assert task == {
        "task_id": "",
        "task_status": "SUCCEEDED",
        "scheduled_time": "",
        "results": [{"url": "https://a.cn/1.png"}],
        "task_metrics": {"TOTAL": 1, "SUCCEEDED": 1, "FAILED": 0},
    }


def run_scenario(scenario, dashscope, backend):
    replies = {
        "text": ["好"],
        "function": [Call("get_weather")],
        "code": [CODE_INTERPRETER_CALL, "好"],
        "disconnect": [Text("半", Cut())],
    }
    backend.reply(*{**replies, "limit": ["半", Incomplete()]}.get(scenario, [Text("半", Pause())]))
    if scenario == "expire":
        shim.install(run_expiry=1)
    assistant = dashscope.Assistants.create(model="m", tools=[WEATHER_TOOL, {"type": "code_interpreter"}])
    thread = {"messages": [{"role": "user", "content": "你好"}]}
    events = []
    for name, data in dashscope.Runs.create_thread_and_run(assistant_id=assistant.id, thread=thread, stream=True):
        events.append((name, data))
        if name == "thread.message.delta" and scenario == "cancel":
            assert dashscope.Runs.cancel(events[1][1].id, thread_id=events[0][1].id).status == "cancelling"
        if name == "thread.message.delta" and scenario == "store failure":
            with shim.store.database.open_database(shim.settings.loading.load_settings().store).transaction(
                write=True
            ) as sql:
                sql.exec_driver_sql("drop table shim_entries")
            backend.close()
    return events


@pytest.mark.parametrize(
    ("event", "class_name", "scenario"),
    [
        ("thread.created", "Thread", "text"),
        *((f"thread.run.{name}", "Run", "text") for name in ("created", "queued", "in_progress", "completed")),
        ("thread.run.requires_action", "Run", "function"),
        ("thread.run.failed", "Run", "disconnect"),
        ("thread.run.cancelled", "Run", "cancel"),
        ("thread.run.expired", "Run", "expire"),
        *((f"thread.run.step.{name}", "RunStep", "code") for name in ("created", "in_progress", "completed")),
        ("thread.run.step.delta", "RunStepDelta", "code"),
        ("thread.run.step.failed", "RunStep", "disconnect"),
        ("thread.run.step.cancelled", "RunStep", "cancel"),
        ("thread.run.step.expired", "RunStep", "expire"),
        *((f"thread.message.{name}", "ThreadMessage", "text") for name in ("created", "in_progress", "completed")),
        ("thread.message.delta", "ThreadMessageDelta", "text"),
        ("thread.message.incomplete", "ThreadMessage", "limit"),
        ("error", "AssistantError", "store failure"),
    ],
)
def test_each_event_is_parsed_as_its_sdk_class(dashscope, backend, event, class_name, scenario):
    events = run_scenario(scenario, dashscope, backend)
    assert type(dict(events)[event]).__name__ == class_name
    assert not [name for name, data in events if isinstance(data, dict)], "the SDK does not recognize these events"
    assert len({data.request_id for _, data in events}) == 1
    if event == "error":
        assert events[-1][1].code == "InternalError" and "shim_entries" in events[-1][1].message
