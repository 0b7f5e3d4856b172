"""A fast delta parser for azure-ai-agents, whose parser costs three times as much as shim's entire translation.

The SDK's models wrap a dict, and their constructors resolve the type of each value on every call. Text deltas and
function argument deltas, which make up nearly all of a stream, are wrapped directly. Other events go to the SDK's
parser.
"""

from collections.abc import Callable
from typing import Any

from azure.ai.agents import models
from pydantic_core import from_json

Parser = Callable[[str], tuple[str, object]]
"""A function from one server-sent event to its name and the SDK's object."""

PARSER_MODULE: Any = models._patch
PARSER_NAME = "_parse_event"


def build_fast_delta_parser(sdk_parser: Parser) -> Parser:
    """Returns a parser that produces the same objects as `sdk_parser`."""
    if vars(models.MessageDelta({})) != {"_data": {}}:
        return sdk_parser  # This SDK version stores a model's values elsewhere.

    def parse_event(event: str) -> tuple[str, object]:
        first_line, _, data = event.partition("\ndata: ")
        name = first_line.removeprefix("event: ")
        if build_chunk := _BUILDERS.get(name):
            try:
                chunk = from_json(data)
                if tuple(chunk) == ("id", "object", "delta"):
                    return name, build_chunk(chunk)
            except (ValueError, LookupError, TypeError):
                pass  # The SDK's parser handles other shapes.
        return sdk_parser(event)

    return parse_event


def _build_text_chunk(chunk: Any) -> object:
    (part,) = chunk["delta"]["content"]
    if part["type"] != "text" or tuple(part["text"]) != ("value",):
        raise ValueError("not plain text")
    part["text"] = _wrap_in_model(models.MessageDeltaTextContentObject, part["text"])
    chunk["delta"]["content"] = [_wrap_in_model(models.MessageDeltaTextContent, part)]
    chunk["delta"] = _wrap_in_model(models.MessageDelta, chunk["delta"])
    return _wrap_in_model(models.MessageDeltaChunk, chunk)


def _build_arguments_chunk(chunk: Any) -> object:
    details = chunk["delta"]["step_details"]
    (call,) = details["tool_calls"]
    if call["type"] != "function" or tuple(call["function"]) != ("arguments",):
        raise ValueError("not a function's arguments")
    call["function"] = _wrap_in_model(models.RunStepDeltaFunction, call["function"])
    details["tool_calls"] = [_wrap_in_model(models.RunStepDeltaFunctionToolCall, call)]
    chunk["delta"]["step_details"] = _wrap_in_model(models.RunStepDeltaToolCallObject, details)
    chunk["delta"] = _wrap_in_model(models.RunStepDelta, chunk["delta"])
    return _wrap_in_model(models.RunStepDeltaChunk, chunk)


def _wrap_in_model(model_class: Any, data: object) -> object:
    model = model_class.__new__(model_class)
    model._data = data
    return model


_BUILDERS = {"thread.message.delta": _build_text_chunk, "thread.run.step.delta": _build_arguments_chunk}
