"""The fast delta parser, compared with the parser of azure-ai-agents."""

import json
from collections.abc import Mapping

from azure.ai.agents.models import _patch
from hypothesis import given
from hypothesis import strategies as st

from shim.sdk.azure_deltas import build_fast_delta_parser
from shim.testing import Call

SDK_PARSER = _patch._parse_event

texts = st.text(st.characters(), max_size=8)
citation = {"index": 0, "type": "url_citation", "url_citation": {"url": "https://example.com"}}
parts = st.fixed_dictionaries(
    {
        "index": st.integers(0, 2),
        "type": st.sampled_from(["text", "text", "image_file"]),
        "text": st.fixed_dictionaries({"value": texts}, optional={"annotations": st.just([citation])}) | st.none(),
    }
)
calls = st.fixed_dictionaries(
    {
        "index": st.integers(0, 2),
        "type": st.sampled_from(["function", "function", "code_interpreter"]),
        "function": st.fixed_dictionaries({"arguments": texts}, optional={"name": texts}) | st.none(),
    },
    optional={"id": texts},
)
message_deltas = st.fixed_dictionaries(
    {"content": st.lists(parts, min_size=1, max_size=2)}, optional={"role": st.just("assistant")}
)
step_deltas = st.fixed_dictionaries(
    {"step_details": st.fixed_dictionaries({"type": st.just("tool_calls"), "tool_calls": st.lists(calls, max_size=2)})}
)


def annotate_types(value):
    if isinstance(value, Mapping):
        return type(value), [(key, annotate_types(child)) for key, child in value.items()]
    return [annotate_types(child) for child in value] if isinstance(value, list) else value


@given(
    st.tuples(st.just("thread.message.delta"), message_deltas)
    | st.tuples(st.just("thread.run.step.delta"), step_deltas),
    st.sampled_from([{}, {}, {"unknown": 1}]),
)
def test_any_delta_parses_to_the_same_object_as_in_the_sdk(named_delta, extra_fields):
    name, delta = named_delta
    event = f"event: {name}\ndata: {json.dumps({'id': 'x', 'object': name, 'delta': delta, **extra_fields})}"
    actual, expected = build_fast_delta_parser(SDK_PARSER)(event), SDK_PARSER(event)
    assert (actual[0], annotate_types(actual[1])) == (expected[0], annotate_types(expected[1]))


def test_deltas_after_the_first_of_each_kind_use_the_fast_path(agents, backend, monkeypatch):
    def instantiate(model_class, *arguments, **keywords):
        built_by_sdk.append(model_class.__name__)
        return sdk_instantiate(model_class, *arguments, **keywords)

    built_by_sdk, sdk_instantiate = [], _patch._safe_instantiate
    monkeypatch.setattr(_patch, "_safe_instantiate", instantiate)
    backend.reply("One two three four.", Call("look_up", {"city": "Paris", "days": 3}))
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    agent = agents.create_agent(model="m", instructions="Be brief.", tools=tools)
    ids = {"thread_id": agents.threads.create().id, "agent_id": agent.id}
    with agents.runs.stream(**ids) as stream:
        deltas = [data for name, data, _ in stream if name.endswith(".delta")]
    assert "".join(getattr(delta, "text", "") for delta in deltas) == "One two three four."
    assert len(deltas) > 4
    assert [name for name in built_by_sdk if "Delta" in name] == ["MessageDeltaChunk", "RunStepDeltaChunk"]
