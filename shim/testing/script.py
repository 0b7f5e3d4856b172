"""The parts of a scripted response, and the Responses events that they generate."""

import itertools
import json
import re
import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shim.model.objects import Json


@dataclass
class Pause:
    """A delay of `seconds`, or until `release()`. As the first part of a response, it delays the headers."""

    seconds: float = 600
    reached: threading.Event = field(default_factory=lambda: threading.Event(), init=False)
    released: threading.Event = field(default_factory=lambda: threading.Event(), init=False)

    def release(self) -> None:
        self.released.set()


@dataclass
class Cut:
    """A dropped connection or, if `clean`, a body that is terminated correctly but early."""

    clean: bool = False


@dataclass
class Raw:
    """Bytes sent verbatim. A response that starts with them has no generated events, which suits recordings."""

    data: bytes


@dataclass
class Fail:
    """A `response.failed` terminal event."""

    code: str = "server_error"
    message: str = "The scripted backend failed."


@dataclass
class Incomplete:
    """A `response.incomplete` terminal event."""

    reason: str = "max_output_tokens"


@dataclass
class HttpError:
    """An HTTP error response."""

    status: int
    message: str = "The scripted backend rejected the request."
    code: str | None = None
    type: str = "invalid_request_error"
    param: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def to_body(self) -> Json:
        return {"error": {"message": self.message, "type": self.type, "param": self.param, "code": self.code}}


@dataclass
class Annotation:
    """An annotation between the deltas of a `Text`. Its `index` defaults to the length of the preceding text."""

    data: Json


Fragment = str | Annotation | Pause | Cut | Raw
Action = Json | Pause | Cut | Raw


class Text:
    """An assistant message. Each string is one delta; a single string is split into words."""

    def __init__(self, *fragments: Fragment, phase: str | None = None, refusal: bool = False) -> None:
        single_fragment = fragments[0] if len(fragments) == 1 else None
        self.fragments: Sequence[Fragment] = (
            re.findall(r"\s*\S+|\s+", single_fragment) if isinstance(single_fragment, str) else fragments
        )
        self.phase = phase
        self.refusal = refusal

    def generate_events(self, index: int) -> Iterator[Action]:
        item = {
            "id": _generate_id("msg"),
            "type": "message",
            "role": "assistant",
            **({"phase": self.phase} if self.phase else {}),
        }
        location = {"item_id": item["id"], "output_index": index, "content_index": 0}
        kind, key = ("refusal", "refusal") if self.refusal else ("output_text", "text")
        empty_part: Json = {"type": kind, key: "", **({} if self.refusal else {"annotations": [], "logprobs": []})}
        fragments = [
            Annotation({"index": len(_join_text(self.fragments[:position])), **fragment.data})
            if isinstance(fragment, Annotation)
            else fragment
            for position, fragment in enumerate(self.fragments)
        ]
        annotations = [fragment.data for fragment in fragments if isinstance(fragment, Annotation)]
        part = {**empty_part, key: _join_text(fragments), **({"annotations": annotations} if annotations else {})}
        yield _build_item_event("added", index, {**item, "status": "in_progress", "content": []})
        yield {"type": "response.content_part.added", **location, "part": empty_part}
        yield from _generate_deltas(fragments, kind, {**location, "logprobs": []})
        yield {"type": f"response.{kind}.done", **location, key: part[key], "logprobs": []}
        yield {"type": "response.content_part.done", **location, "part": part}
        yield _build_item_event("done", index, {**item, "status": "completed", "content": [part]})


class Call:
    """A function call. The arguments are a dict, or the deltas of their JSON text."""

    def __init__(self, name: str, *arguments: Json | Fragment, call_id: str | None = None) -> None:
        self.name = name
        self.call_id = call_id
        self.fragments: list[Fragment] = []
        for fragment in arguments or ({},):
            self.fragments += re.findall(r".{1,4}", json.dumps(fragment)) if isinstance(fragment, dict) else [fragment]

    def generate_events(self, index: int) -> Iterator[Action]:
        item = {
            "id": _generate_id("fc"),
            "type": "function_call",
            "call_id": self.call_id or _generate_id("call"),
            "name": self.name,
        }
        location = {"item_id": item["id"], "output_index": index}
        arguments = _join_text(self.fragments)
        yield _build_item_event("added", index, {**item, "status": "in_progress", "arguments": ""})
        yield from _generate_deltas(self.fragments, "function_call_arguments", location)
        yield {"type": "response.function_call_arguments.done", **location, "name": self.name, "arguments": arguments}
        yield _build_item_event("done", index, {**item, "status": "completed", "arguments": arguments})


@dataclass
class Item:
    """Any output item. Its `added` and `done` events are sent consecutively."""

    data: Json

    def generate_events(self, index: int) -> Iterator[Action]:
        item = {"id": _generate_id("item"), **self.data}
        yield _build_item_event("added", index, item)
        yield _build_item_event("done", index, item)


class Reasoning(Item):
    """An encrypted reasoning item. Later requests must send it directly before the item that followed it."""

    def __init__(self) -> None:
        super().__init__(
            {"id": _generate_id("rs"), "type": "reasoning", "summary": [], "encrypted_content": _generate_id("sealed")}
        )


class Together:
    """Items whose events are interleaved."""

    def __init__(self, *items: Text | Call | Item) -> None:
        self.items = items


Part = str | Text | Call | Item | Together | Pause | Cut | Raw | Fail | Incomplete | HttpError


def generate_response_events(parts: Sequence[Part], request: Json) -> Iterator[Action]:
    """Yields the events for `parts`. Usage counts one token per four input characters, and one per delta."""
    response = {
        "id": _generate_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        **{key: request.get(key) for key in ("model", "instructions", "max_output_tokens", "temperature", "top_p")},
        "tools": request.get("tools", []),
        "tool_choice": request.get("tool_choice", "auto"),
        "parallel_tool_calls": request.get("parallel_tool_calls", True),
    }
    yield {"type": "response.created", "response": response}
    yield {"type": "response.in_progress", "response": response}

    output: dict[int, Json] = {}
    delta_count = 0
    for action in _generate_output_actions(parts):
        if isinstance(action, dict):
            delta_count += "delta" in action
            if action["type"] == "response.output_item.done":
                output[action["output_index"]] = action["item"]
        yield action

    input_tokens = len(json.dumps([request.get("instructions"), request["input"]])) // 4
    usage = {
        "input_tokens": input_tokens,
        "output_tokens": delta_count,
        "total_tokens": input_tokens + delta_count,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    final = {**response, "status": "completed", "output": [output[index] for index in sorted(output)], "usage": usage}
    for part in parts:
        if isinstance(part, Incomplete):
            final |= {"status": "incomplete", "incomplete_details": {"reason": part.reason}}
        elif isinstance(part, Fail):
            final |= {"status": "failed", "error": {"code": part.code, "message": part.message}, "usage": None}
    yield {"type": f"response.{final['status']}", "response": final}


def _generate_output_actions(parts: Sequence[Part]) -> Iterator[Action]:
    indexes = itertools.count()
    for part in parts:
        if isinstance(part, str | Text | Call | Item):
            yield from (Text(part) if isinstance(part, str) else part).generate_events(next(indexes))
        elif isinstance(part, Together):
            interleaved = itertools.zip_longest(*(item.generate_events(next(indexes)) for item in part.items))
            yield from filter(None, itertools.chain.from_iterable(interleaved))
        elif isinstance(part, Pause | Cut | Raw):
            yield part


def _generate_deltas(fragments: Sequence[Fragment], kind: str, location: Json) -> Iterator[Action]:
    for fragment in fragments:
        if isinstance(fragment, str):
            yield {"type": f"response.{kind}.delta", **location, "delta": fragment, "obfuscation": "padding0pad"}
        elif isinstance(fragment, Annotation):
            yield {"type": "response.output_text.annotation.added", **location, "annotation": fragment.data}
        else:
            yield fragment


def _build_item_event(stage: str, index: int, item: Json) -> Json:
    return {"type": f"response.output_item.{stage}", "output_index": index, "item": item}


def _join_text(fragments: Sequence[Fragment]) -> str:
    return "".join(fragment for fragment in fragments if isinstance(fragment, str))


def _generate_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
