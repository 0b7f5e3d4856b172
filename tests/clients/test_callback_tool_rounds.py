"""`submit_tool_outputs` continues the Responses request that `translate` or `dispatch` was given."""

import asyncio
import importlib.util
import itertools
import time
from pathlib import Path

import openai
import pytest
import time_machine
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import shim
from shim.app.standalone import registry
from shim.testing import Annotation, Backend, Call, Cut, HttpError, Item, Pause, Reasoning, Text
from tests.support.app import get_event_names, get_required_tool_calls, get_text_deltas, wait_until
from tests.support.blocking import BlockingProxy
from tests.support.rollout import build_sse_frames

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("openai.resources.responses"), reason="this SDK has no client.responses"
)

TOOL = {"type": "function", "name": "get_weather", "parameters": {"type": "object", "properties": {}}, "strict": False}
REQUEST = {"model": "m", "input": "Weather?", "tools": [TOOL]}
CODE_CALL = {
    "type": "code_interpreter_call",
    "id": "ci_1",
    "status": "completed",
    "container_id": "cntr_1",
    "code": "1",
}
CITATION = {
    "type": "container_file_citation",
    "container_id": "cntr_1",
    "filename": "a.csv",
    "start_index": 0,
    "end_index": 1,
}


@pytest.fixture(autouse=True)
def default_answer(backend):
    backend.default = lambda request: "Sunny."


def build_outputs(run):
    return [{"tool_call_id": call.id, "output": "sunny"} for call in get_required_tool_calls(run)]


def translate_request(client, translation=None, **options):
    stream = client.responses.create(**REQUEST | options, stream=True)
    if isinstance(stream, BlockingProxy):
        return list(BlockingProxy(shim.translate(stream.target, **translation or {}), stream.loop))
    return list(shim.translate(stream, **translation or {}))


def start_waiting_run(client, backend, *parts, **options):
    backend.reply(*parts or [Call("get_weather")])
    return translate_request(client, **options)[-1].data


def submit_outputs(client, run, **options):
    runs = client.beta.threads.runs
    return runs.submit_tool_outputs(run.id, thread_id=run.thread_id, tool_outputs=build_outputs(run), **options)


def list_item_types(request):
    return [item.get("type") for item in request.body["input"]]


def reply_with_two_rounds(backend):
    backend.reply(Reasoning(), Call("get_weather", {"city": "Paris"}), Call("get_weather", {"city": "Oslo"}))
    backend.reply("One more.", Call("get_weather", {"city": "Rome"}))
    backend.reply("Sunny.")


def assert_one_run(events, backend):
    runs = [event.data for event in events if event.data.object == "thread.run"]
    turn = ["queued", "in_progress", "requires_action"]
    assert [run.status for run in runs] == ["queued", *turn, *turn, "queued", "in_progress", "completed"]
    assert len({(run.id, run.thread_id) for run in runs}) == 1
    step_usages = [event.data.usage for event in events if event.event == "thread.run.step.completed"]
    assert (
        runs[-1].usage.total_tokens == sum(usage.total_tokens for usage in step_usages) > step_usages[-1].total_tokens
    )
    first, _, last = backend.requests
    call, output = "function_call", "function_call_output"
    assert list_item_types(last) == ["message", "reasoning", call, call, output, output, "message", call, output]
    assert {**last.body, "input": "Weather?"} == first.body


@pytest.mark.parametrize("entry_point", ["client", "wrap", "install"])
def test_unedited_handler_completes_two_rounds_without_a_store(backend, request, store_url, entry_point):
    options, events = {"base_url": backend.url, "api_key": "k"}, []
    if entry_point == "install":
        request.getfixturevalue("installed_shim")
    client = shim.OpenAI(**options) if entry_point == "client" else openai.OpenAI(**options)
    client = shim.wrap(client) if entry_point == "wrap" else client

    class Handler(openai.AssistantEventHandler):
        def on_event(self, event):
            events.append(event)
            if event.event == "thread.run.requires_action":
                with client.beta.threads.runs.submit_tool_outputs_stream(
                    thread_id=self.current_run.thread_id,
                    run_id=self.current_run.id,
                    tool_outputs=build_outputs(event.data),
                    event_handler=Handler(),
                ) as stream:
                    stream.until_done()

    reply_with_two_rounds(backend)
    shim.dispatch(client.responses.create(**REQUEST, stream=True), Handler())
    assert_one_run(events, backend)
    assert not Path(store_url.removeprefix("sqlite:///")).exists()


def test_async_handler_completes_two_rounds_on_one_connection(backend):
    events = []

    async def run_app():
        limits = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=1)
        http_client = openai.DefaultAsyncHttpxClient(limits=limits)
        async with shim.AsyncOpenAI(base_url=backend.url, api_key="k", http_client=http_client) as client:

            class Handler(openai.AsyncAssistantEventHandler):
                async def on_event(self, event):
                    events.append(event)
                    if event.event == "thread.run.requires_action":
                        async with client.beta.threads.runs.submit_tool_outputs_stream(
                            thread_id=event.data.thread_id,
                            run_id=event.data.id,
                            tool_outputs=build_outputs(event.data),
                            event_handler=Handler(),
                        ) as stream:
                            await stream.until_done()

            await shim.dispatch(await client.responses.create(**REQUEST, stream=True), Handler())

    reply_with_two_rounds(backend)
    asyncio.run(run_app())
    assert_one_run(events, backend)


def test_dashscope_continues_a_request_to_another_host(dashscope):
    with Backend() as other_backend:
        other_backend.reply(Call("get_weather"))
        other_backend.reply("Sunny.")
        client = openai.OpenAI(base_url=other_backend.url, api_key=dashscope.api_key, default_query={"a": "b"})
        *_, (_, run) = shim.translate(client.responses.create(**REQUEST, stream=True), dialect="dashscope")
        outputs = [{"output": "sunny"}]
        events = list(
            dashscope.Runs.submit_tool_outputs(run.id, thread_id=run.thread_id, tool_outputs=outputs, stream=True)
        )
    assert [data.delta.content.text.value for name, data in events if name == "thread.message.delta"] == ["Sunny."]
    assert (events[-1][0], events[-1][1].id) == ("thread.run.completed", run.id)
    assert other_backend.requests[-1].path == "/v1/responses?a=b"


def test_polled_round_has_messages_and_steps(client, backend):
    run = start_waiting_run(client, backend)
    backend.reply("Sunny.")
    threads, ids = client.beta.threads, {"thread_id": run.thread_id, "run_id": run.id}
    assert threads.runs.submit_tool_outputs_and_poll(tool_outputs=build_outputs(run), **ids).status == "completed"
    assert [message.content[0].text.value for message in threads.messages.list(run.thread_id)] == ["Sunny."]
    call_step, message_step = threads.runs.steps.list(order="asc", limit=1, **ids)
    assert (call_step.step_details.tool_calls[0].function.output, message_step.status) == ("sunny", "completed")


@pytest.mark.parametrize(
    ("options", "expected_changes", "expected_types"),
    [
        ({"conversation": "conv_1"}, {}, ["function_call_output"]),
        ({"previous_response_id": "resp_0", "store": False}, {}, ["message", "function_call", "function_call_output"]),
        ({"tool_choice": "required"}, {"tool_choice": "auto"}, None),
        ({"tool_choice": {"type": "function", "name": "get_weather"}}, {"tool_choice": "auto"}, None),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [TOOL]}},
            {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [TOOL]}},
            None,
        ),
    ],
)
def test_next_request_has_the_first_ones_options(sync_client, backend, options, expected_changes, expected_types):
    bodies, item = (
        [],
        {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "get_weather", "arguments": "{}"},
    )
    event = {"type": "response.completed", "response": {"id": "resp_1", "status": "completed", "output": [item]}}
    backend.on(
        "POST", "/v1/responses", lambda request: bodies.append(request.body) or build_sse_frames((event["type"], event))
    )
    list(submit_outputs(sync_client, translate_request(sync_client, extra_body=options)[-1].data, stream=True))
    assert {**bodies[1], "input": "Weather?"} == bodies[0] | expected_changes
    assert expected_types in (None, [item["type"] for item in bodies[1]["input"]])


@pytest.mark.parametrize(
    ("is_stored", "reasoning_fields", "is_replayed"),
    [(True, {}, True), (False, {"encrypted_content": "x"}, True), (False, {}, False)],
)
def test_reasoning_is_replayed_if_the_backend_can_read_it(
    sync_client, backend, is_stored, reasoning_fields, is_replayed
):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], **reasoning_fields}
    run = start_waiting_run(sync_client, backend, Item(reasoning), Call("get_weather"), store=is_stored)
    list(submit_outputs(sync_client, run, stream=True))
    items = backend.requests[-1].body["input"]
    assert (reasoning in items, "id" in items[-2]) == (is_replayed, is_replayed)


@seed(24)
@settings(max_examples=25, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.sampled_from(["call_0", "call_1", ""]), min_size=1, max_size=3), min_size=1, max_size=4))
def test_each_call_is_paired_with_its_own_output_whatever_ids_the_backend_repeats(sync_client, backend, rounds):
    numbers = itertools.count()
    for ids in rounds:
        fields = {"type": "function_call", "name": "get_weather", "status": "completed"}
        backend.reply(
            *(Item(fields | {"id": f"fc_{(n := next(numbers))}", "call_id": id, "arguments": str(n)}) for id in ids)
        )
    backend.reply("Done.")
    run = translate_request(sync_client)[-1].data
    while run.status == "requires_action":
        outputs = [
            {"tool_call_id": call.id, "output": call.function.arguments} for call in get_required_tool_calls(run)
        ]
        stream = sync_client.beta.threads.runs.submit_tool_outputs(
            run.id, thread_id=run.thread_id, tool_outputs=outputs, stream=True
        )
        run = list(stream)[-1].data
    items = backend.requests[-1].body["input"]
    arguments, outputs = (
        {item["call_id"]: item[key] for item in items if key in item} for key in ("arguments", "output")
    )
    assert (run.status, arguments, len(outputs)) == ("completed", outputs, sum(map(len, rounds)))


def test_stream_that_hides_its_request_needs_the_request_argument(sync_client, backend):
    def start_run(**translation):
        backend.reply(Call("get_weather"))
        return list(shim.translate(list(sync_client.responses.create(**REQUEST, stream=True)), **translation))[-1].data

    with pytest.raises(openai.BadRequestError, match=r"as request=\{\.\.\.\}"):
        submit_outputs(sync_client, start_run())
    conversation = [{"role": "user", "content": "Weather?"}]
    keywords = REQUEST | {"input": conversation, "top_p": openai.NOT_GIVEN, "timeout": 5, "extra_body": {"top_k": 3}}
    run = start_run(request=keywords)
    conversation.clear()
    backend.reply("Sunny.")
    assert get_text_deltas(list(submit_outputs(sync_client, run, stream=True))) == ["Sunny."]
    body = backend.requests[-1].body
    assert (set(body), body["input"][0]["content"]) == ({*REQUEST, "top_k", "stream"}, "Weather?")


def test_request_argument_is_serialized_as_by_the_sdk(sync_client, backend):
    backend.reply(Call("get_weather"))
    with sync_client.responses.stream(**REQUEST) as stream:
        (call,) = stream.get_final_response().output
    earlier_items = [call, {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}]
    backend.reply(Item(call.to_dict() | {"id": "fc_2", "parsed_arguments": None}))  # It repeats the call id.
    run = translate_request(sync_client, {"request": REQUEST | {"input": earlier_items}})[-1].data
    list(submit_outputs(sync_client, run, stream=True))
    items = backend.requests[-1].body["input"]
    assert "parsed_arguments" not in items[0] and len({item["call_id"] for item in items}) == 2
    with pytest.raises(TypeError, match="request\\['text_format'\\]"):
        shim.translate([], request={"text_format": openai.BaseModel})


def test_required_action_does_not_wait_for_the_stream_to_close():
    def generate_events():
        item = {"type": "function_call", "call_id": "call_1", "name": "get_weather", "arguments": "{}"}
        yield {"type": "response.completed", "response": {"output": [item]}}
        pytest.fail("The stream was read beyond its last event.")

    with shim.translate(generate_events()) as events:
        assert "thread.run.requires_action" in (event.event for event in events)


def test_reused_thread_id_lists_the_newest_runs_messages(sync_client, backend):
    run = start_waiting_run(sync_client, backend)
    list(submit_outputs(sync_client, run, stream=True))
    backend.reply("Second.")
    translate_request(sync_client, {"thread_id": run.thread_id})
    assert sync_client.beta.threads.messages.list(run.thread_id).data[0].content[0].text.value == "Second."


def test_stream_helper_of_the_sdk_shows_its_request(sync_client, backend):
    backend.reply(Call("get_weather"))
    backend.reply("Sunny.")
    with sync_client.responses.stream(**REQUEST) as stream:
        run = list(shim.translate(stream))[-1].data
    assert get_text_deltas(list(submit_outputs(sync_client, run, stream=True))) == ["Sunny."]


def test_wrong_and_repeated_outputs_are_rejected(client, backend):
    run = start_waiting_run(client, backend)
    with pytest.raises(openai.BadRequestError, match="Expected tool outputs for call_ids"):
        client.beta.threads.runs.submit_tool_outputs(run.id, thread_id=run.thread_id, tool_outputs=[])
    list(submit_outputs(client, run, stream=True))
    with pytest.raises(openai.BadRequestError, match='status "completed" do not accept'):
        submit_outputs(client, run)
    assert len(backend.requests) == 2


@pytest.mark.parametrize(
    ("responses", "expected_status"),
    [
        ([[HttpError(429)], ["Sunny."]], "completed"),
        ([[HttpError(400)]], "failed"),
        ([[Text("Half", Cut())]], "failed"),
    ],
)
def test_later_turn_is_retried_only_before_it_starts(client, backend, responses, expected_status):
    run = start_waiting_run(client, backend)
    for parts in responses:
        backend.reply(*parts)
    assert get_event_names(list(submit_outputs(client, run, stream=True)))[-1] == f"run.{expected_status}"
    assert len(backend.requests) == 1 + len(responses)


@pytest.mark.parametrize("is_submitted", [False, True])
def test_run_can_be_cancelled(client, backend, is_submitted):
    run, runs = start_waiting_run(client, backend), client.beta.threads.runs
    if is_submitted:
        backend.reply(Text("Half", Pause(30)))
        stream = submit_outputs(client, run, stream=True)
        wait_until(lambda: len(backend.requests) == 2)
    assert runs.cancel(run.id, thread_id=run.thread_id).status == "cancelled"
    if is_submitted:
        assert get_event_names(list(stream))[-1] == "run.cancelled"
        assert backend.requests[-1].disconnected.wait(20)
    with pytest.raises(openai.BadRequestError, match='status "cancelled"'):
        submit_outputs(client, run)


def test_waiting_run_expires_and_is_then_removed(sync_client, backend):
    run = start_waiting_run(sync_client, backend)
    with time_machine.travel(time.time() + 601), pytest.raises(openai.BadRequestError, match='status "expired"'):
        submit_outputs(sync_client, run)
    with time_machine.travel(time.time() + 1201), pytest.raises(openai.NotFoundError):
        submit_outputs(sync_client, run)


@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_RUN_COUNT", 2), ("MAX_TOTAL_BYTES", 25_000)])
def test_oldest_run_is_evicted_at_a_limit(sync_client, backend, monkeypatch, limit_name, limit):
    monkeypatch.setattr(registry, limit_name, limit)
    oldest, *others = [start_waiting_run(sync_client, backend, input="x" * 10_000) for _ in range(3)]
    with pytest.raises(openai.NotFoundError):
        submit_outputs(sync_client, oldest)
    assert [list(submit_outputs(sync_client, run, stream=True))[-1].data.status for run in others] == ["completed"] * 2


def test_another_key_cannot_continue_a_run(sync_client, backend):
    run = start_waiting_run(sync_client, backend)
    with pytest.raises(openai.PermissionDeniedError, match="another API key"):
        submit_outputs(shim.OpenAI(base_url=backend.url, api_key="sk-other"), run)
    assert len(backend.requests) == 1


def test_generated_file_is_downloadable_as_soon_as_it_is_announced(sync_client, backend):
    backend.on("GET", "/v1/containers/cntr_1/files/cfile_1", lambda request: {"id": "cfile_1", "bytes": 3})
    backend.on("GET", "/v1/containers/cntr_1/files/cfile_1/content", lambda request: b"1,2")
    backend.reply(Item(CODE_CALL), Text("a", Annotation(CITATION | {"file_id": "cfile_1"})))
    downloads = []

    class Handler(openai.AssistantEventHandler):
        def on_text_delta(self, delta, snapshot):
            for id in (annotation.file_path.file_id for annotation in delta.annotations or []):
                downloads.append((sync_client.files.retrieve(id).filename, sync_client.files.content(id).read()))

    handler = shim.dispatch(sync_client.responses.create(model="m", input="Save.", stream=True), Handler())
    assert (downloads, handler.get_final_run().metadata["container_id"]) == ([("a.csv", b"1,2")], "cntr_1")
