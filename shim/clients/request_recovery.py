"""Recovers the Responses request that opened a stream, so that its run can continue after a function call."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import openai
from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, from_json, to_json

from shim.backends.endpoints import Endpoint
from shim.model.objects import Json
from shim.sdk import openai_sdk

_PER_REQUEST_HEADERS = {"host", "content-length", "idempotency-key", "accept-encoding", "x-stainless-retry-count"}
_SDK_OPTIONS = {"extra_body", "extra_headers", "extra_query", "timeout"}


def recover_request(stream: Any, keywords: Mapping[str, object] | None) -> tuple[Json, Endpoint | None]:
    """Returns the request's body, or an empty dict, and its endpoint, if `stream` is an SDK's and so shows it.

    `keywords` are those of `responses.create`, and take precedence. llama.cpp does not echo the request in its events,
    so only this body shows that a token limit was reached.
    """
    body: Json = {}
    endpoint = None
    with suppress(AttributeError, RuntimeError, ValueError, TypeError):
        request = openai_sdk.get_stream_response(stream).request
        body = dict(from_json(request.content))
        url = str(request.url).partition("?")[0]
        if request.method == "POST" and url.endswith("/responses"):
            endpoint = Endpoint(
                url.removesuffix("/responses"),
                {name: value for name, value in request.headers.items() if name not in _PER_REQUEST_HEADERS},
                request.extensions["timeout"],
                query=request.url.params.multi_items(),
            )
    return _convert_keywords(keywords) if keywords else body, endpoint


def _convert_keywords(keywords: Mapping[str, Any]) -> Json:
    omitted_types = tuple(getattr(openai, name) for name in ("NotGiven", "Omit") if hasattr(openai, name))
    body = {
        name: value
        for name, value in keywords.items()
        if name not in _SDK_OPTIONS and not isinstance(value, omitted_types)
    }
    body = dict(_convert_value(body | dict(keywords.get("extra_body") or {})))
    for name, value in body.items():
        try:
            to_json(value)
        except PydanticSerializationError:
            raise TypeError(f"request[{name!r}] is not JSON data. Pass it as responses.create takes it.") from None
    return body


def _convert_value(value: Any) -> Any:
    """Returns a copy of `value` as JSON data, since the app may change its own lists afterwards."""
    if isinstance(value, BaseModel):
        return openai_sdk.dump_request_model(value)
    if isinstance(value, Mapping):
        return {key: _convert_value(item) for key, item in value.items()}
    return list(map(_convert_value, value)) if isinstance(value, list | tuple) else value
