"""DashScope accepted Python type names in function schemas, which a Responses backend rejects."""

from tests.support.dashscope_app import DashScopeChat


def build_schema(object, array, string, number):
    stop = {"type": object, "properties": {"type": {"type": string, "enum": ["str"]}, "km": {"type": number}}}
    others = {"anything": True, "note": {"type": ["string", "null"]}, "untyped": {"description": "str"}}
    return {"type": object, "properties": {"days": {"type": array, "items": {"type": array, "items": stop}}, **others}}


def test_type_names_are_translated_at_every_depth_and_nothing_else_is(dashscope, backend):
    function = {"name": "plan", "parameters": build_schema("dict", "list", "str", "float")}
    backend.reply("好")
    DashScopeChat(dashscope, tools=[{"type": "function", "function": function}]).stream_run()
    assert backend.requests[0].body["tools"][0]["parameters"] == build_schema("object", "array", "string", "number")
