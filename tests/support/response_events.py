"""Builders of Responses API stream events."""

from tests.support.app import build_sse_response

TEXT_ITEM = {"type": "message", "id": "m_1", "role": "assistant", "content": [{"type": "output_text", "text": "Hi."}]}


def build_reply_with_usage(input, cached, output, reasoning, item=TEXT_ITEM):
    usage = {
        "input_tokens": input,
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning},
    }
    return build_sse_response(
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": {"status": "completed", "output": [item], "usage": usage}},
    )


def build_event(type, index=None, **fields):
    return {"type": f"response.{type}", **({} if index is None else {"output_index": index}), **fields}


def build_message_item(text=None, **fields):
    content = [] if text is None else [{"type": "output_text", "text": text}]
    return {"type": "message", "role": "assistant", "content": content, **fields}


def build_item_added(index, item):
    return build_event("output_item.added", index, item=item)


def build_item_done(index, item):
    return build_event("output_item.done", index, item=item)


def build_text_delta(index, delta, **fields):
    return build_event("output_text.delta", index, delta=delta, **fields)


def build_response_completed(*output, **fields):
    return build_event("completed", response={"output": list(output), **fields})
