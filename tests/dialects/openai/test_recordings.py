"""Replays recorded Responses streams, and compares the output with the legacy service's recorded traffic."""

import itertools
import json
import re
from contextlib import suppress

import openai
import pytest

import shim
from shim.testing import Call, Incomplete, Raw, Text
from tests.support.app import Chat, get_message_text, get_required_tool_calls
from tests.support.blocking import create_recording_handler, get_callback_arguments
from tests.support.reference import REFERENCE_DIRECTORY, check_schema, needs_reference, parse_sse_frames, read_recording

pytestmark = needs_reference

MARKER = re.compile(r"【\d+:\d+†.+?】")
PORTABLE_ITEM_TYPES = ("message", "function_call", "function_call_output")
RECORDING_NAMES = sorted(path.stem for path in REFERENCE_DIRECTORY.glob("recordings/responses/*.sse"))


def get_expected_outcome(name):
    """Returns the expected texts, calls and status, derived from the recording's finished items, not its deltas."""
    events = [data for _, data in parse_sse_frames(read_recording(f"responses/{name}.sse"))]
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    messages = [item for item in items if item["type"] == "message" and item.get("phase") != "commentary"]
    texts = [
        "".join(part.get("text") or part.get("refusal") or "" for part in message["content"]) for message in messages
    ]
    calls = [(item["call_id"], item["name"], item["arguments"]) for item in items if item["type"] == "function_call"]
    status = events[-1]["type"].removeprefix("response.")
    if "max-output-tokens" in name:
        status = "incomplete"
    elif status == "completed" and calls:
        status = "requires_action"
    return [text for text in texts if text], calls, status


def get_texts_without_markers(messages):
    return [text for message in messages if (text := MARKER.sub("", get_message_text(message)))]


def check_outcome(name, handler, run):
    texts, calls, status = get_expected_outcome(name)
    assert run.status == status
    assert (
        get_texts_without_markers(message for (message,) in get_callback_arguments(handler, "on_message_done")) == texts
    )
    if "refusal" not in name:
        assert MARKER.sub(
            "", "".join(delta.value for delta, _ in get_callback_arguments(handler, "on_text_delta"))
        ) == "".join(texts)
    if status == "requires_action":
        done = {
            call.id: call.function
            for (call,) in get_callback_arguments(handler, "on_tool_call_done")
            if call.type == "function"
        }
        assert [(id, function.name, function.arguments) for id, function in done.items()] == calls
        assert [(call.function.name, call.function.arguments) for call in get_required_tool_calls(run)] == [
            c[1:] for c in calls
        ]
    else:
        assert run.required_action is None


def get_max_output_tokens(name):
    """Returns the recording's `max_output_tokens`. llama.cpp signals truncation only by using exactly that many."""
    *_, (_, last) = parse_sse_frames(read_recording(f"responses/{name}.sse"))
    return last["response"]["usage"]["output_tokens"] if name == "llamacpp-max-output-tokens" else None


@pytest.mark.parametrize("name", RECORDING_NAMES)
def test_each_recording_drives_a_handler_through_dispatch(create_client, backend, name):
    backend.reply(Raw(read_recording(f"responses/{name}.sse")))
    backend.validator.find_error = lambda request: None  # llama.cpp allows a limit below OpenAI's minimum.
    client = create_client(openai)
    body = {"model": "m", "input": "Hi", "stream": True, "max_output_tokens": get_max_output_tokens(name)}
    stream_class = openai.AsyncStream if create_client.is_async else openai.Stream
    stream = client.post("/responses", body=body, cast_to=object, stream=True, stream_cls=stream_class[object])
    handler = create_recording_handler(client)
    if create_client.is_async:
        client.loop.run(shim.dispatch(stream.target, handler))
    else:
        shim.dispatch(stream, handler)
    check_outcome(name, handler, handler.current_run)
    backend.requests.clear()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RECORDING_NAMES if name != "llamacpp-max-output-tokens"])
def test_each_recording_runs_through_the_client_and_leaves_a_usable_thread(sync_client, backend, name):
    backend.reply(Raw(read_recording(f"responses/{name}.sse")))
    backend.on("GET", "/v1/containers/.+/content", lambda request: b"A generated file")
    chat = Chat(sync_client.with_options(max_retries=0))
    handler = create_recording_handler(sync_client)
    run = chat.stream_with_handler(handler).get_final_run()
    check_outcome(name, handler, run)
    assert (
        get_texts_without_markers(chat.messages.list(chat.id, order="asc", run_id=run.id))
        == get_expected_outcome(name)[0]
    )

    if run.status == "requires_action":
        backend.reply("Thanks.")
        assert chat.wait_for_run(chat.submit_outputs(run)).status == "completed"
    chat.assert_usable(backend)
    for request in backend.requests:  # Hidden items are replayed unchanged, and some are outside OpenAI's schema.
        request.refusal = request.refusal if name.startswith("openai-") else None  # Other backends have other rules.
        request.body["input"] = [item for item in request.body.get("input", []) if item["type"] in PORTABLE_ITEM_TYPES]


def read_validated_events(response):
    with response as opened:
        body = opened.read()
    assert body.endswith(b"event: done\ndata: [DONE]\n\n")
    events = list(parse_sse_frames(body))
    for name, data in events:
        check_schema("AssistantStreamEvent", {"event": name, "data": data})
    return events


def describe_structure(value, key=""):
    """Returns the keys and JSON types of `value`, without its contents."""
    if key in ("tools", "metadata", "instructions"):
        return "user-defined"
    if isinstance(value, dict):
        return {key: describe_structure(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [describe_structure(item) for item in value]
    return value if key in ("object", "status", "type", "role") else type(value).__name__


def describe_event_structures(events):
    distinct = []
    for name, data in events:
        if (structure := (name, describe_structure(data))) not in distinct[-1:]:
            distinct.append(structure)
    return distinct


def load_legacy_events(name):
    return list(parse_sse_frames(read_recording(f"assistants/{name}.sse")))


def test_a_text_run_has_the_recorded_order_and_keys(sync_chat, backend):
    backend.reply("Hello there, friend.")
    runs = sync_chat.runs.with_streaming_response
    events = read_validated_events(runs.create(sync_chat.id, assistant_id=sync_chat.assistant.id, stream=True))
    assert describe_event_structures(events) == describe_event_structures(load_legacy_events("text"))


def test_a_function_round_has_the_recorded_order_and_keys(sync_chat, backend):
    backend.reply(Call("get_weather", {"city": "Paris"}))
    backend.reply("It is sunny.")
    threads = sync_chat.client.beta.threads.with_streaming_response
    thread = {"messages": [{"role": "user", "content": "Weather?"}]}
    events = read_validated_events(
        threads.create_and_run(assistant_id=sync_chat.assistant.id, thread=thread, stream=True)
    )
    assert describe_event_structures(events) == describe_event_structures(load_legacy_events("create-and-run-function"))

    run = events[-1][1]
    outputs = [{"tool_call_id": run["required_action"]["submit_tool_outputs"]["tool_calls"][0]["id"], "output": "x"}]
    events = read_validated_events(
        threads.runs.submit_tool_outputs(run["id"], thread_id=run["thread_id"], tool_outputs=outputs, stream=True)
    )
    assert describe_event_structures(events) == describe_event_structures(
        load_legacy_events("create-and-run-function-submit")
    )
    steps = [data["usage"]["total_tokens"] for name, data in events if name == "thread.run.step.completed"]
    assert events[-1][1]["usage"]["total_tokens"] == sum(steps) > max(steps)


def test_a_token_limit_has_the_recorded_order_and_keys(sync_client, backend):
    backend.reply(Text("Sure, I can"), Incomplete())
    chat = Chat(sync_client)
    limits = {"max_completion_tokens": 16, "max_prompt_tokens": 256}
    runs = chat.runs.with_streaming_response
    events = read_validated_events(runs.create(chat.id, assistant_id=chat.assistant.id, stream=True, **limits))
    # The recording predates the `thread.run.incomplete` event and the keys in `newer_keys`.
    legacy_json = json.dumps(events).replace("thread.run.incomplete", "thread.run.completed")
    newer_keys = ("reasoning_effort", "parallel_tool_calls", "prompt_token_details", "completion_tokens_details")
    events = json.loads(legacy_json, object_hook=lambda value: {k: v for k, v in value.items() if k not in newer_keys})
    assert (events[-1][1]["status"], backend.requests[0].body["max_output_tokens"]) == ("incomplete", 16)
    assert describe_event_structures(events) == describe_event_structures(load_legacy_events("incomplete"))


def list_event_order(events):
    return [name for name, _ in itertools.groupby(name for name, _ in events if name != "thread.created")]


@pytest.mark.parametrize(
    ("responses_recording", "legacy_recording", "compares_keys"),
    [
        ("openai-file-search-foods", "file-search-results", True),
        ("openai-file-search-results", "file-search-results", True),
        ("openai-file-search", "file-search-chinese", False),
        ("dashscope-code-interpreter", "code-interpreter-logs", False),
        ("openai-code-interpreter-image", "code-interpreter-logs", False),
        ("openai-code-interpreter-between-messages", "code-interpreter-between-messages-v1", False),
        ("openai-code-interpreter-input-files", "code-interpreter-image-v1", False),
        ("openai-code-interpreter-null-outputs", "code-interpreter-no-outputs", True),
        ("openai-code-interpreter-logs-file", "code-interpreter-logs", False),
    ],
)
@pytest.mark.slow
def test_hosted_tool_event_order_matches_the_legacy_service(
    sync_client, backend, responses_recording, legacy_recording, compares_keys
):
    backend.on("GET", "/v1/containers/.+/content", lambda request: b"A generated file")
    backend.reply(Raw(read_recording(f"responses/{responses_recording}.sse")))
    chat = Chat(sync_client, tools=[{"type": "file_search"}, {"type": "code_interpreter"}])
    runs = chat.runs.with_streaming_response
    events, legacy_events = (
        read_validated_events(runs.create(chat.id, assistant_id=chat.assistant.id, stream=True)),
        load_legacy_events(legacy_recording),
    )
    tool_step = " ".join(f"thread.run.step.{verb}" for verb in ("created", "in_progress", "delta", "completed"))
    # Some Responses recordings have three consecutive code calls where the legacy recording has one.
    assert re.sub(f"({tool_step} )+", r"\1", " ".join(list_event_order(events))) == " ".join(
        list_event_order(legacy_events)
    )
    if compares_keys:
        assert {
            json.dumps(structure, sort_keys=True)
            for structure in describe_event_structures(events)
            if structure[0].endswith("delta")
        } == {
            json.dumps(structure, sort_keys=True)
            for structure in describe_event_structures(legacy_events)
            if structure[0].endswith("delta")
        }
    for message in chat.messages.list(chat.id):
        for text in (part.text for part in message.content if part.type == "text"):
            assert all(text.value[a.start_index : a.end_index] == a.text for a in text.annotations)
            assert all(a.text.startswith(("【", "sandbox:/mnt/data/")) for a in text.annotations)
    kinds = [part.type for part in chat.get_newest_message().content]
    assert kinds.count("image_file") == (
        responses_recording in ("openai-code-interpreter-image", "openai-code-interpreter-input-files")
    )


ID_PATTERN = re.compile(r"\b(?:asst|thread|msg|run|step|call)_[A-Za-z0-9]{24}\b")
SCHEMAS = {
    "assistant": "AssistantObject",
    "thread": "ThreadObject",
    "thread.message": "MessageObject",
    "thread.run": "RunObject",
    "assistant.deleted": "DeleteAssistantResponse",
    "thread.deleted": "DeleteThreadResponse",
    "thread.message.deleted": "DeleteMessageResponse",
}


def normalize_object(value):
    """Returns `value` with timestamps and token counts reduced to their types."""
    if isinstance(value, list):
        return [normalize_object(item) for item in value]
    if not isinstance(value, dict):
        return value
    value = {
        key: describe_structure(v) if key.endswith("_at") or key == "usage" else normalize_object(v)
        for key, v in value.items()
    }
    if value.pop("file_ids", None) == [] and value.get("object") == "thread.message":  # One response has the v1 format.
        value["attachments"] = []
    return value


@pytest.mark.parametrize(
    "name",
    [
        "assistants-crud", "threads-crud", "messages-crud", "messages-roles", "thread-initial-messages",
        "thread-image-message", "response-format", "pagination-assistants", "run-poll-text", "run-poll-function",
    ],
)  # fmt: skip
def test_recorded_rest_requests_get_the_recorded_responses(sync_client, backend, name):
    if name == "run-poll-function":
        backend.reply(Call("get_favorite_food_for_day_of_week", '{"day_of_week":"Thursday"}'))
        backend.reply("You should eat tacos on Thursday! 🌮")
    backend.default = lambda request: "Hello! How can I assist you today?"
    id_map = {}

    def replace_ids(value):
        return json.loads(ID_PATTERN.sub(lambda match: id_map.get(match[0], match[0]), json.dumps(value)))

    def send_request(method, path, body):
        options = {"body": replace_ids(body)} if method == "POST" else {}
        return getattr(sync_client, method.lower())(replace_ids(path.removeprefix("/v1")), cast_to=object, **options)

    compared_count = 0
    for exchange in json.loads(read_recording(f"assistants/rest/{name}.json")):
        expected, request = exchange["response"], (exchange["method"], exchange["path"], exchange["request"])
        expected_items = expected.get("data", [expected])
        is_read = exchange["method"] == "GET"
        if is_read and any(item.get("status") in ("queued", "in_progress") for item in expected_items):
            continue  # A transient state of a run.
        if (
            is_read
            and name == "run-poll-text"
            and len(id_map) == 4
            and [item.get("role") for item in expected_items] == ["user"]
        ):
            continue
        response = send_request(*request)
        while is_read and response.get("status") in ("queued", "in_progress"):
            response = send_request(*request)
        if "/assistants" in exchange["path"] and "data" in expected:  # The recorded account had other assistants too.
            mapped_items = [item for item in expected_items if item["id"] in id_map]
            if mapped_items != expected_items or expected["has_more"] != response["has_more"]:
                assert normalize_object(response["data"]) == normalize_object(replace_ids(mapped_items))
                assert not response["has_more"]
                continue
        recorded_ids = ID_PATTERN.findall(json.dumps(normalize_object(expected), sort_keys=True))
        actual_ids = ID_PATTERN.findall(json.dumps(normalize_object(response), sort_keys=True))
        for recorded_id, actual_id in zip(recorded_ids, actual_ids, strict=True):
            id_map.setdefault(recorded_id, actual_id)
        assert normalize_object(response) == normalize_object(replace_ids(expected))
        for item in response.get("data", [response]):
            check_schema(SCHEMAS[item["object"]], item)
        compared_count += 1
    assert compared_count >= 2


def iter_accepted_requests():
    """Yields the path and body of each recorded request that the legacy service accepted."""
    for path in sorted(REFERENCE_DIRECTORY.glob("recordings/assistants/*.request.json")):
        body = json.loads(path.read_text())
        if "tool_outputs" in body:
            yield "/v1/threads/t/runs/r/submit_tool_outputs", body
        else:
            yield "/v1/threads/runs" if "thread" in body else "/v1/threads/t/runs", body
    for path in sorted(REFERENCE_DIRECTORY.glob("recordings/assistants/rest/*.json")):
        for exchange in json.loads(path.read_text()):
            if (exchange["method"], exchange["status"]) == ("POST", 200) and "-v1" not in path.name:
                yield exchange["path"], exchange["request"]


def test_no_request_that_the_legacy_service_accepted_is_rejected(sync_client, backend):
    requests = [
        (path, body) for path, body in iter_accepted_requests() if path.startswith(("/v1/assistants", "/v1/threads"))
    ]
    assert len(requests) > 40
    for path, body in requests:
        with suppress(openai.NotFoundError):  # A body is validated before its ids are looked up.
            sync_client.post(path.removeprefix("/v1"), body=body, cast_to=object)
