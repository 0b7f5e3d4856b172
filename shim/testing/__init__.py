"""A scripted Responses backend on loopback, for tests that need no key and no model.

with Backend() as backend:
    backend.reply(Call("get_weather", {"city": "Paris"}))
    backend.reply("It is sunny.")
    client = shim.OpenAI(base_url=backend.url, api_key="test", store="sqlite://")
"""

from shim.testing.script import (
    Annotation,
    Call,
    Cut,
    Fail,
    HttpError,
    Incomplete,
    Item,
    Pause,
    Raw,
    Reasoning,
    Text,
    Together,
)
from shim.testing.server import Backend, Received

__all__ = [
    "Annotation",
    "Backend",
    "Call",
    "Cut",
    "Fail",
    "HttpError",
    "Incomplete",
    "Item",
    "Pause",
    "Raw",
    "Reasoning",
    "Received",
    "Text",
    "Together",
]
