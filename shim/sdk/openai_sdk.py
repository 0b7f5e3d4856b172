"""The code that depends on the openai package's version or on its private names."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache
from types import ModuleType
from typing import Any, TypeVar, get_args

import openai
from openai._base_client import AsyncHttpxClientWrapper, SyncHttpxClientWrapper
from openai._models import construct_type
from openai.types.beta import AssistantStreamEvent
from pydantic import BaseModel
from pydantic_core import SchemaValidator, core_schema

from shim.model.objects import Json
from shim.sdk import pools

SdkClient = openai.OpenAI | openai.AsyncOpenAI
Client = TypeVar("Client", bound=SdkClient)

_HTTP_PACKAGES = ("httpx", "httpx2")


def _get_literal_value(model: type[BaseModel], field: str) -> str:
    """Returns the single value that the `Literal` `field` of `model` allows."""
    value: str = get_args(model.model_fields[field].annotation)[0]
    return value


_EVENT_UNION = get_args(AssistantStreamEvent)[0]  # The SDK wraps the union in `Annotated`.
_EVENT_CLASSES = {_get_literal_value(cls, "event"): cls for cls in get_args(_EVENT_UNION)}


def build_event(name: str, data: Json) -> AssistantStreamEvent:
    """Returns the object that the SDK would build from this event, without trying every event class."""
    if name == "thread.run.incomplete" and not _handler_supports_incomplete_event():
        name = "thread.run.completed"  # Older SDKs expect this event, with the status "incomplete".
    value = {"event": name, "data": data}
    try:
        return _get_event_validator(name)(value)
    except ValueError:  # Some wire data does not match the SDK's types, and the SDK accepts it too.
        return construct_type(type_=_EVENT_CLASSES[name], value=value)  # type: ignore[return-value]


@cache
def _get_event_validator(name: str) -> Callable[[Json], AssistantStreamEvent]:
    """Returns the function that builds events called `name`. Deltas occur once per token, so they get a faster one."""
    cls = _EVENT_CLASSES[name]
    if name.endswith(".delta"):
        cls.model_rebuild()  # The SDK defers building its schemas until first use.
        with suppress(TypeError):  # An older pydantic has no `_use_prebuilt`.
            return SchemaValidator(
                _convert_to_tagged_unions(cls.__pydantic_core_schema__), _use_prebuilt=False
            ).validate_python
    return cls.__pydantic_validator__.validate_python  # type: ignore[no-any-return]


def _convert_to_tagged_unions(schema: Any) -> Any:
    """Returns a copy of the pydantic `schema` in which each union of models is discriminated by its `type` field.

    The SDK's unions try each model in sequence. A discriminated union takes 60% of that time.
    """
    if isinstance(schema, list):
        return [_convert_to_tagged_unions(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: _convert_to_tagged_unions(value) for key, value in schema.items()}
    if schema.get("type") == "union" and all("cls" in choice for choice in schema["choices"]):
        choices = {_get_literal_value(choice["cls"], "type"): choice for choice in schema["choices"]}
        return core_schema.tagged_union_schema(choices, "type")
    return schema


@cache
def _handler_supports_incomplete_event() -> bool:
    """Returns whether the SDK's event handler treats `thread.run.incomplete` as the end of a run."""
    emit_event = inspect.unwrap(openai.AssistantEventHandler._emit_sse_event)
    return "thread.run.incomplete" in emit_event.__code__.co_consts


def dump_request_model(model: BaseModel) -> dict[str, Any]:
    """Returns `model` as the SDK sends it in a request, without the fields that its parsing helpers added."""
    excluded_fields = getattr(model, "__api_exclude__", None)
    return model.model_dump(mode="json", exclude_unset=True, by_alias=True, exclude=excluded_fields, warnings=False)


def get_stream_response(stream: Any) -> Any:
    """Returns the HTTP response of an SDK's stream. In openai 1.x, that of `responses.stream` is private."""
    return getattr(stream, "response", None) or stream._response


def attach_stream(handler: openai.AssistantEventHandler | openai.AsyncAssistantEventHandler, events: object) -> None:
    """Sets `events` as the stream of `handler`, as `runs.stream` does on entry."""
    handler._init(events)  # type: ignore[arg-type]  # The handler only iterates over it and closes it.


def replace_events(stream: openai.Stream[Any] | openai.AsyncStream[Any], events: object) -> None:
    """Makes the SDK `stream` yield the objects in `events` instead of parsing its response."""
    vars(stream)["_iterator"] = events


def add_constructor_keywords(copy_options: Mapping[str, Any], **keywords: object) -> dict[str, Any]:
    """Returns `copy_options` extended so that a client's `copy` passes `keywords` to the constructor."""
    extra_keywords = dict(copy_options.get("_extra_kwargs", {}), **keywords)
    return {**copy_options, "_extra_kwargs": extra_keywords}


def get_http_client(client: SdkClient) -> Any:
    """Returns the httpx or httpx2 client that `client` sends its requests with."""
    return client._client


def has_key_provider(client: SdkClient) -> bool:
    """Returns whether `client` gets its key or token from a function instead of a fixed string."""
    providers = ("_azure_ad_token_provider", "_api_key_provider", "workload_identity")
    return any(getattr(client, name, None) for name in providers)


def is_default_http_client(http: object) -> bool:
    """Returns whether the SDK created `http`, which then has no user-supplied proxy, certificate or hook."""
    return type(http) in (SyncHttpxClientWrapper, AsyncHttpxClientWrapper)


def has_app_customizations(http: Any) -> bool:
    """Returns whether the async client `http` has an app-defined hook, `auth`, subclass or transport."""
    httpx = get_httpx_module(http)
    has_plain_transports = all(type(transport) is httpx.AsyncHTTPTransport for transport in pools.list_transports(http))
    is_plain_client = type(http) in (httpx.AsyncClient, openai.DefaultAsyncHttpxClient)
    return bool(http.auth or any(http.event_hooks.values())) or not (is_plain_client and has_plain_transports)


def set_zero_elapsed(response: Any) -> Any:
    """Sets `response.elapsed` and returns `response`. httpx sets it only on send, and raises if it is read unset."""
    response.elapsed = timedelta(0)
    return response


def get_httpx_module(value: object) -> ModuleType:
    """Returns the module that defines the instance or class `value`: httpx, or httpx2 from openai 3 on."""
    cls = value if isinstance(value, type) else type(value)
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        if package in _HTTP_PACKAGES:
            return sys.modules[package]
    raise TypeError(f"{cls.__name__} belongs to neither httpx nor httpx2.")


def get_transport_error_types() -> tuple[type[Exception], ...]:
    """Returns the base class of network errors in each imported HTTP library."""
    return tuple(sys.modules[name].RequestError for name in _HTTP_PACKAGES if name in sys.modules)


def create_client_view(client: Client, send: Callable[..., object]) -> Client:
    """Returns a view of `client` that shares all its state but passes requests to `send` instead of the network."""
    client_class: type = type(client)
    view: Client = object.__new__(_get_view_class(client_class))
    view.__dict__ = client.__dict__
    view._local_http = _HttpClientProxy(client._client, send)  # type: ignore[union-attr]
    return view


def is_client_view(client: object) -> bool:
    """Returns whether `create_client_view` created `client`."""
    return hasattr(type(client), "_local_http")


@cache
def _get_view_class(base: type) -> type:
    """Returns the subclass of `base` whose HTTP client is the view's `_HttpClientProxy`."""
    members = {
        "__slots__": ("_local_http",),  # A slot, because the view shares its `__dict__` with the real client.
        "_client": property(lambda view: view._local_http),
    }
    return type(base.__name__, (base,), members)  # The SDK puts the name in its User-Agent header.


class _HttpClientProxy:
    """A proxy for an HTTP client that replaces only its `send` method."""

    def __init__(self, http: object, send: Callable[..., object]) -> None:
        self._http = http
        self.send = send

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # openai 3 distinguishes httpx from httpx2 with isinstance.
        return type(self._http)

    def __getattr__(self, name: str) -> object:
        return getattr(self._http, name)
