"""`history`: a thread as Responses input, for code that continues a conversation without shim."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Coroutine
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, cast, overload

import openai

from shim.backends.endpoints import build_path
from shim.clients import installation
from shim.clients.drop_in import wrap
from shim.model.errors import ShimError

if TYPE_CHECKING:
    from shim.sdk.openai_types import ResponseInputItemParam


class _HistoryResponse(TypedDict):
    """The body of `GET /threads/{id}/history`."""

    data: list[ResponseInputItemParam]


class _AgentsClient(Protocol):
    def __enter__(self) -> object: ...
    def send_request(self, request: Any) -> object: ...


class _AsyncAgentsClient(Protocol):
    async def __aenter__(self) -> object: ...
    def send_request(self, request: Any) -> object: ...


@overload
def history(
    client: openai.AsyncOpenAI | _AsyncAgentsClient, thread_id: str
) -> Coroutine[Any, Any, list[ResponseInputItemParam]]: ...
@overload
def history(client: openai.OpenAI | ModuleType | _AgentsClient, thread_id: str) -> list[ResponseInputItemParam]: ...
def history(client: Any, thread_id: str) -> list[ResponseInputItemParam] | Awaitable[list[ResponseInputItemParam]]:
    """Returns the thread's messages and completed function calls, oldest first. Await the result for an async client.

    `client` is an openai client, with or without shim. After `shim.install()` it can be the `dashscope` module, or an
    `AgentsClient`.
    """
    path = build_path("threads", thread_id, "history")
    if getattr(client, "__name__", None) == "dashscope":
        return _fetch_dashscope_items(path)
    if hasattr(client, "send_request"):
        return _fetch_foundry_items(client, path)
    if not installation.get_installed_app() and not hasattr(client, "_shim"):
        client = wrap(client.copy())  # `wrap` mutates its argument.
    response = client.get(path, cast_to=object)
    if inspect.isawaitable(response):
        return _await_items(response)
    return cast(_HistoryResponse, response)["data"]


async def _await_items(response: Awaitable[_HistoryResponse]) -> list[ResponseInputItemParam]:
    return (await response)["data"]


def _fetch_foundry_items(
    client: Any, path: str
) -> list[ResponseInputItemParam] | Awaitable[list[ResponseInputItemParam]]:
    from azure.core.rest import HttpRequest

    def parse_items(response: Any) -> list[ResponseInputItemParam]:
        response.raise_for_status()
        return cast(_HistoryResponse, response.json())["data"]

    async def await_items() -> list[ResponseInputItemParam]:
        return parse_items(await response)

    if not installation.get_installed_app():
        raise ShimError("Call shim.install() before you give an AgentsClient to shim.history.")
    response = client.send_request(HttpRequest("GET", path))
    return await_items() if inspect.isawaitable(response) else parse_items(response)


def _fetch_dashscope_items(path: str) -> list[ResponseInputItemParam]:
    from shim.sdk import dashscope_sdk

    if not installation.get_installed_app():
        raise ShimError("Call shim.install() before shim.history(dashscope, ...).")
    response = dashscope_sdk.send_get_request(path.lstrip("/"))
    if response["status_code"] != 200:
        raise ShimError(response["message"])
    return cast(_HistoryResponse, response)["data"]
