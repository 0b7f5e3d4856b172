"""The code that depends on the dashscope package's version or on its private names."""

import importlib
from typing import Any

from shim.model.objects import Json

try:
    dashscope = importlib.import_module("dashscope")
except ImportError as error:
    raise ImportError("The DashScope dialect needs the dashscope package: pip install dashscope") from error


def build_event(name: str, data: Json) -> tuple[str, Any]:
    """Returns the pair that `Runs.create(stream=True)` would yield for this event."""
    return name, dashscope.Runs.convert_stream_object(name, {**data, "status_code": 200})


def send_get_request(path: str) -> Json:
    """Sends a GET with the SDK's base URL and API key. A failure is returned as `status_code` and `message`."""
    # The mixin's module differs between versions, and `Threads.get` overrides its method with one that takes no path.
    (mixin,) = (cls for cls in dashscope.Threads.__mro__ if cls.__name__ == "GetStatusMixin")
    unbound_get = mixin.get.__func__
    return dict(unbound_get(dashscope.Threads, "", path=path, flattened_output=True))
