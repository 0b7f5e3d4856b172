"""Execution of DashScope's tools."""

import base64
import json
import math
import subprocess
import sys
import threading

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

import shim
from shim.engine.tools.arithmetic import evaluate_formula
from shim.sdk.extras import require_extra
from shim.testing import Call, HttpError, Item, Reasoning
from tests.support.app import WEATHER_TOOL, get_input_texts, get_required_tool_calls
from tests.support.dashscope_app import (
    CODE_INTERPRETER_CALL,
    IMAGE_PATH,
    IMAGE_REPLY,
    WEB_SEARCH_CALL,
    DashScopeChat,
    get_event_payloads,
    join_tool_deltas,
)


def build_calculator_call(formula):
    return Call("calculator", {"payload__input__text": formula})


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("12313 x 13232", 162925616), ("（3＋4）×2＝？", 14), ("2^10 ÷ 4", 256), ("3²", 9), ("-2**2", -4), ("exp(0)", 1),
        ("3×10⁸", 300_000_000), ("2²³", 2**23), ("10⁻²", 0.01), ("10x10", 100), ("1.0x10", 10), ("0 x 10", 0),
        ("sqrt(2) * sin(π / 4)", pytest.approx(1)), ("max(1, 2) % 3", 2), ("factorial(25)", math.factorial(25)),
    ],
)  # fmt: skip
def test_formula_is_evaluated(formula, expected):
    assert evaluate_formula(formula)[1] == expected


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        ("9**9**9", "more than 1000 digits"), ("pow(9, 9**9)", "1000 digits"), ("factorial(10**9)", "1000 digits"),
        ("10**999 * 10**999", "1000 digits"), ("1e308 * 10", "1000 digits"), ("1+" * 600 + "1", "longer than 1000"),
        ("1/0", "division by zero"), ("(-1)**0.5", "not a real number"), ("'a' * 9", "only real numbers"),
        ("1 << 9999", "does not exist"), ("open('x')", "not defined"), ("pi.real", "not available"), ("1 +", "syntax"),
        ("1,000 + 1", "not available"), ("sqrt", "only real numbers"),
        ("1½", "with a slash"), ("round(number=1)", "not available"),
        ("0x10 + 1", "hexadecimal"), ("2 * ０X1f", "hexadecimal"), ("50% - 10", "modulo operator"),
    ],
)  # fmt: skip
def test_invalid_formula_is_rejected(formula, reason):
    with pytest.raises(ValueError, match=reason):
        evaluate_formula(formula)


@given(st.lists(st.sampled_from([*"0123456789+-*/%^().,x e'\0", "**", "99", "round(", "factorial(", "gcd(", "log("])))
def test_any_formula_returns_a_number_or_raises_value_error(tokens):
    try:
        _, value = evaluate_formula("".join(tokens))
    except ValueError as error:
        assert str(error)
    else:
        assert type(value) in (int, float) and json.loads(json.dumps(value, allow_nan=False)) == value


def test_calculator_without_simpleeval_fails_the_run_and_names_the_extra(dashscope, backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "simpleeval", None)
    require_extra.cache_clear()
    run = DashScopeChat(dashscope, "你好", "calculator").run_and_wait()
    assert (run.status, backend.requests) == ("failed", [])
    assert "pip install 'assistants-shim[dashscope]'" in run.last_error["message"]


def test_tool_registry_imports_without_simpleeval():
    script = "import sys; sys.modules['simpleeval'] = None; import shim.engine.tools.registry"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_run_continues_by_itself_and_a_tool_error_goes_to_the_model(dashscope, backend):
    backend.reply(Reasoning(), build_calculator_call("9**9**9"))
    backend.reply(build_calculator_call("9**9"))
    backend.reply("387420489")
    chat = DashScopeChat(dashscope, "你好", "calculator")
    events = chat.stream_run()
    run_events = [name.removeprefix("thread.run.") for name, data in events if data.object == "thread.run"]
    assert run_events == ["created", "queued", "in_progress", "completed"]
    error, result = (json.loads(item["output"]) for item in backend.requests[2].body["input"] if "output" in item)
    assert "more than 1000 digits" in error["error"] and result["results"] == [387420489]
    assert events[-1][1].usage["total_tokens"] == sum(s.usage["total_tokens"] for s in chat.list_steps(events[-1][1]))


def test_plugins_and_the_users_functions_mix_in_one_response(dashscope, backend):
    app_function = {"type": "function", "function": {"name": "calculator"}}
    backend.reply(Call("get_weather"), Call("builtin_calculator", {"payload__input__text": "1+1"}), Call("calculator"))
    backend.reply("好")
    chat = DashScopeChat(dashscope, "你好", "calculator", tools=[WEATHER_TOOL, app_function])
    events = chat.stream_run()
    assert json.loads(join_tool_deltas(events, "calculator")[1])["results"] == [2]
    assert [call.function.name for call in get_required_tool_calls(events[-1][1])] == ["get_weather", "calculator"]
    assert chat.submit_outputs(events[-1][1], [{"output": "晴"}, {"output": "mine"}])[-1][0] == "thread.run.completed"
    outputs = [item["output"] for item in backend.requests[1].body["input"] if "output" in item]
    assert outputs == ["晴", '{"equations": ["1+1"], "results": [2]}', "mine"]


@pytest.mark.parametrize("respects_tool_list", [True, False])
def test_local_tool_turns_are_bounded(dashscope, backend, respects_tool_list):
    backend.default = lambda request: (
        "好" if respects_tool_list and "tools" not in request else build_calculator_call("1+1")
    )
    chat = DashScopeChat(dashscope, "你好", "calculator")
    run = chat.run_and_wait()
    assert (run.status, len(backend.requests)) == ("completed" if respects_tool_list else "failed", 11)
    assert respects_tool_list or "kept calling 'calculator'" in run.last_error["message"]
    backend.reply("还在")
    assert chat.run_and_wait().status == "completed"


def test_images_are_generated_with_the_model_studio_image_api(dashscope, backend):
    responses = [HttpError(400, "Inappropriate content."), IMAGE_REPLY]
    backend.on("POST", IMAGE_PATH, lambda request: responses.pop())
    backend.reply(Call("text_to_image", {"prompt": "猫", "negative_prompt": "狗", "style": "水墨", "n": 2}))
    backend.reply("![](https://a.cn/1.png)")
    chat = DashScopeChat(dashscope, "画猫", "text_to_image")
    task = json.loads(join_tool_deltas(chat.stream_run(), "text_to_image")[1])["output"]
    assert task["task_metrics"] == {"TOTAL": 2, "SUCCEEDED": 1, "FAILED": 1} and "Inappropriate" in task["message"]
    assert backend.requests[1].body == {
        "model": "qwen-image-2.0-pro",
        "input": {"messages": [{"role": "user", "content": [{"text": "猫\nStyle: 水墨"}]}]},
        "parameters": {"negative_prompt": "狗"},
    }
    assert (
        "https://a.cn/1.png" in backend.requests[-1].body["input"][-1]["output"] and "1.png" in chat.get_newest_text()
    )


def test_an_image_from_another_backend_can_be_fetched_until_its_thread_is_deleted(dashscope, backend):
    shim.install(backend_url=backend.url)
    png = b"\x89PNG" + bytes(range(256)) * 5000
    backend.reply(Call("text_to_image", {"prompt": "猫"}))
    backend.reply(Item({"type": "image_generation_call", "result": base64.b64encode(png).decode()}))
    backend.reply("好")
    chat = DashScopeChat(dashscope, "画猫", "text_to_image")
    url = json.loads(join_tool_deltas(chat.stream_run(), "text_to_image")[1])["output"]["results"][0]["url"]
    assert backend.requests[1].body["tool_choice"] == {"type": "image_generation"}
    assert requests.get(url).content == png
    dashscope.Threads.delete(chat.id)
    assert requests.get(url).status_code == 404


def test_cancel_interrupts_image_generation(dashscope, backend):
    started, released = threading.Event(), threading.Event()
    backend.on("POST", IMAGE_PATH, lambda request: (started.set(), released.wait(30), IMAGE_REPLY)[-1])
    backend.reply(Call("text_to_image", {"prompt": "猫"}))
    chat = DashScopeChat(dashscope, "画猫", "text_to_image")
    run = chat.start_run()
    assert started.wait(10)
    dashscope.Runs.cancel(run.id, thread_id=chat.id)
    assert chat.wait_for_run(run).status == chat.list_steps(run)[0].status == "cancelled"
    released.set()


def test_tools_are_translated_for_model_studio(dashscope, backend):
    rag = {
        "type": "rag",
        "prompt_ra": {"pipeline_id": ["kb1", "kb2"], "rerank_top_n": 5, "parameters": {"type": "object"}},
    }
    function = {
        "name": "f",
        "description": "",
        "required": ["type"],
        "parameters": {"type": "object", "properties": {"type": {"type": "str"}}},
    }
    search_call = Item({"type": "file_search_call", "queries": ["问"], "results": [{"file_id": "f", "text": "答"}]})
    backend.reply(Reasoning(), CODE_INTERPRETER_CALL, WEB_SEARCH_CALL, search_call, "好")
    backend.reply("好")
    tools = [rag, {"type": "function", "function": function}]
    chat = DashScopeChat(
        dashscope, "你好", "code_interpreter", "quark_search", tools=tools, instructions="用 ${documents}"
    )
    run = chat.run_and_wait(top_k=3, metadata={"n": 1})
    body = backend.requests[0].body
    assert "metadata" not in body and run.metadata == {"n": 1}
    assert body["tools"] == [
        {"type": "code_interpreter"},
        {"type": "web_search"},
        {"type": "file_search", "vector_store_ids": ["kb1"], "max_num_results": 5},
        {"type": "file_search", "vector_store_ids": ["kb2"], "max_num_results": 5},
        {"type": "function", "name": "f", "description": "f", "strict": False,
         "parameters": {"type": "object", "required": ["type"], "properties": {"type": {"type": "string"}}}},
    ]  # fmt: skip
    assert (body["enable_thinking"], body["top_k"], "$" in body["instructions"]) == (True, 3, False)
    assert json.loads(chat.list_steps(run)[1].step_details.tool_calls[0]["rag"]["output"]) == [
        {"file_id": "f", "text": "答"}
    ]
    chat.run_and_wait()
    assert "code_interpreter_call" not in get_input_texts(backend.requests[1]) and "web_search_call" in get_input_texts(
        backend.requests[1]
    )


@pytest.mark.parametrize("plugin", ["code_interpreter", "quark_search", "text_to_image"])
def test_a_plugin_that_llama_cpp_would_ignore_fails_the_run_by_name(dashscope, backend, plugin):
    shim.install(backend_url=backend.url)
    backend.server_name = "llama.cpp"
    backend.reply("I pretend.")
    events = DashScopeChat(dashscope, "你好", plugin).stream_run()
    assert f"has no '{plugin}' tool" in events[-1][1].last_error["message"] and not get_event_payloads(
        events, "message.delta"
    )
