"""Builds the request that continues the app's own Responses request with function outputs.

The input is extended with the response's items, rather than replaced by a `previous_response_id`, because many servers
store no responses. The request's own `previous_response_id` and `store` are retained. A `conversation` already has
the earlier items, so it gets only the outputs.
"""

from shim.model.objects import Json, ToolCall
from shim.translation.history import build_output_text, build_text_message
from shim.translation.items import OutputItem

_FORCED_CHOICE_EXCEPTIONS = (None, "auto", "none")


def build_next_request(
    request: Json, output_items: list[OutputItem], calls: list[ToolCall], *, is_stored: bool
) -> Json:
    """Returns the request after `request`, whose response had `output_items`. `calls` have their ids and outputs.

    `is_stored` is whether the backend can look up an item of that response by its id.
    """
    call_items = (item.data for item in output_items if item.type == "function_call")
    items = [
        {"type": "function_call_output", "call_id": call.id, "output": call.output}
        | ({"caller": call_item["caller"]} if call_item.get("caller") else {})  # A program that waits for the output.
        for call, call_item in zip(calls, call_items, strict=True)
    ]
    if not request.get("conversation"):
        earlier_input = request.get("input") or []
        earlier_items = [build_text_message("user", earlier_input)] if isinstance(earlier_input, str) else earlier_input
        items = [*earlier_items, *_convert_output_items(output_items, calls, is_stored), *items]
    next_request = {**request, "input": items, "stream": True}
    if (choice := request.get("tool_choice")) not in _FORCED_CHOICE_EXCEPTIONS:  # The run would never end.
        is_subset = isinstance(choice, dict) and choice.get("type") == "allowed_tools"
        next_request["tool_choice"] = {**choice, "mode": "auto"} if is_subset else "auto"
    return next_request


def list_replayed_call_ids(request: Json) -> set[str]:
    """Returns the ids of the calls in `request` that the next request contains too."""
    items = request.get("input") if not request.get("conversation") else None
    return {item["call_id"] for item in items if "call_id" in item} if isinstance(items, list) else set()


def _convert_output_items(output_items: list[OutputItem], calls: list[ToolCall], is_stored: bool) -> list[Json]:
    remaining_calls, items, lacks_reasoning = iter(calls), [], False
    for output_item in output_items:
        item = {key: value for key, value in output_item.data.items() if value is not None}
        if output_item.type == "reasoning" and not (is_stored or item.get("encrypted_content") or item.get("content")):
            lacks_reasoning = True
            continue
        if output_item.type == "function_call":
            call = next(remaining_calls)
            item |= {"type": "function_call", "call_id": call.id, "arguments": call.arguments}
        elif output_item.type == "message" and not item.get("content"):  # The backend sent only deltas.
            item |= {
                "type": "message",
                "role": "assistant",
                "content": [build_output_text(output_item.get_text("text"))],
            }
        if lacks_reasoning and output_item.type in ("message", "function_call"):
            item.pop("id", None)  # The id links the item to its reasoning item, so it is invalid without one.
        items.append(item)
    return items
