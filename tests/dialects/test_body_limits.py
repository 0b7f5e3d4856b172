"""A body that is too large or has many errors is rejected with bounded time and memory."""

import json
import tracemalloc

import openai
import pytest
from pydantic import ValidationError

from shim.api.http import parse_json
from shim.dialects import base, dashscope_requests, openai_requests
from shim.model.errors import InvalidRequestError

INVALID_ITEMS = [7] * 1000
MESSAGE = {"role": "user", "content": "x"}
UNKNOWN_FIELDS = {f"key{number}": 7 for number in range(1000)}


def test_too_many_values_are_rejected_before_parsing():
    content = b'{"metadata":{"a":[' + b"{}," * 600_000 + b"{}]}}"
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequestError, match="over the limit of 1,000,000 JSON values"):
            parse_json(content)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(content)
    finally:
        tracemalloc.stop()


def test_delimiters_inside_strings_are_not_counted(monkeypatch):
    monkeypatch.setattr(base, "MAX_VALUES", 10)
    monkeypatch.setattr(base, "_SLICE_BYTES", 7)
    texts = ['{"a": [1, 2], "b\\": {}}' * 5, "ends in \\"] * 5
    assert parse_json(json.dumps(texts).encode()) == texts
    with pytest.raises(InvalidRequestError, match="JSON values"):
        parse_json(json.dumps([*texts, 1]).encode())


def test_too_many_messages_are_rejected_before_item_validation(sync_client, dashscope):
    messages = [7] * 100_001
    with pytest.raises(openai.BadRequestError) as raised:
        sync_client.post("/threads", body={"messages": messages}, cast_to=object)
    assert (raised.value.code, raised.value.param) == ("array_above_max_length", "messages")
    assert "maximum length 100000" in dashscope.Threads.create(messages=messages).message


def test_lists_have_a_default_maximum_length(sync_chat):
    body = {**MESSAGE, "attachments": [{"file_id": "file-a"}] * 10_001}
    with pytest.raises(openai.BadRequestError, match=r"maximum length 10000, but got an array with length 10001"):
        sync_chat.client.post(f"/threads/{sync_chat.id}/messages", body=body, cast_to=object)


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (openai_requests.NewThread, {"messages": INVALID_ITEMS}),
        (openai_requests.NewThread, UNKNOWN_FIELDS),
        (openai_requests.NewThread, {"metadata": UNKNOWN_FIELDS}),
        (openai_requests.NewRun, {"assistant_id": "a", "additional_messages": INVALID_ITEMS}),
        (openai_requests.NewRun, {"assistant_id": "a", "tools": INVALID_ITEMS}),
        (openai_requests.NewMessage, {**MESSAGE, "content": INVALID_ITEMS}),
        (openai_requests.NewMessage, {**MESSAGE, "attachments": INVALID_ITEMS}),
        (openai_requests.Attachment, {"file_id": "f", "tools": INVALID_ITEMS}),
        (openai_requests.InlineVectorStore, {"file_ids": INVALID_ITEMS}),
        (openai_requests.CodeResources, {"file_ids": INVALID_ITEMS}),
        (openai_requests.ToolOutputs, {"tool_outputs": INVALID_ITEMS}),
        (dashscope_requests.NewThread, {"messages": INVALID_ITEMS}),
        (dashscope_requests.NewMessage, {**MESSAGE, "file_ids": INVALID_ITEMS}),
        (dashscope_requests.Function, {"name": "f", "required": INVALID_ITEMS}),
        (dashscope_requests.Retrieval, {"pipeline_id": INVALID_ITEMS}),
        (dashscope_requests.ToolOutputs, {"tool_outputs": INVALID_ITEMS}),
    ],
)
def test_validation_collects_only_the_first_error(model, body):
    with pytest.raises(ValidationError) as raised:
        model.model_validate(body)
    assert raised.value.error_count() == 1
