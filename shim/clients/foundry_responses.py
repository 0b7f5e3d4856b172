"""Conversion of shim's responses to azure-core's sync and async response types."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from http.client import responses as reasons
from typing import Any, TypeVar

from azure.core import rest
from azure.core.exceptions import (
    HttpResponseError,
    IncompleteReadError,
    ResponseNotReadError,
    ServiceRequestError,
    ServiceResponseError,
)
from azure.core.utils import case_insensitive_dict
from pydantic_core import from_json

from shim.app.handler import NETWORK_FAILURE_HEADER
from shim.runtime.base import HttpResponse, as_async_iterator
from shim.sdk import openai_sdk


class _BaseResponse:
    """The base of the sync and async response classes."""

    # azure-core declares these as abstract properties, which only a class attribute overrides.
    request: Any = None
    url = reason = ""
    status_code = 0
    headers: Any = None
    content_type: str | None = None
    encoding: str | None = "utf-8"
    is_closed = is_stream_consumed = False

    def __init__(self, request: Any, source: HttpResponse) -> None:
        self.request, self.url = request, request.url
        self.status_code, self.reason = source.status, reasons.get(source.status, "")
        self.headers = case_insensitive_dict(source.headers)
        self.content_type = self.headers.get("content-type")
        self._body = source.body

    @property
    def content(self) -> bytes:
        if not isinstance(self._body, bytes):
            raise ResponseNotReadError(self)
        return self._body

    def body(self) -> bytes:
        """Returns `content`. azure-core's response classes have this legacy accessor too."""
        return self.content

    def text(self, encoding: str | None = None) -> str:
        return self.content.decode(encoding or self.encoding or "utf-8")

    def json(self) -> Any:
        return json.loads(self.content)

    def raise_for_status(self) -> None:
        if self.status_code >= 400:
            raise HttpResponseError(response=self)

    @contextmanager
    def _convert_stream_errors(self) -> Iterator[None]:
        """Converts a transport error during streaming to the SDK's exception."""
        self.is_stream_consumed = True
        try:
            yield
        except openai_sdk.get_transport_error_types() as error:
            error_class = ServiceResponseError if type(error).__name__ == "ReadTimeout" else IncompleteReadError
            raise error_class(str(error), error=error) from error


class Response(_BaseResponse, rest.HttpResponse):
    def iter_bytes(self, **options: Any) -> Iterator[bytes]:
        with self, self._convert_stream_errors():
            yield from [self._body] if isinstance(self._body, bytes) else self._body

    iter_raw = iter_bytes

    def read(self) -> bytes:
        self._body = b"".join(self.iter_bytes())
        return self._body

    def close(self) -> None:
        self.is_closed = True
        if not isinstance(self._body, bytes):
            self._body.close()

    def __enter__(self) -> "Response":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncResponse(_BaseResponse, rest.AsyncHttpResponse):
    async def iter_bytes(self, **options: Any) -> AsyncIterator[bytes]:
        async with self:
            with self._convert_stream_errors():
                async for chunk in as_async_iterator([self._body]) if isinstance(self._body, bytes) else self._body:
                    yield chunk

    iter_raw = iter_bytes

    async def read(self) -> bytes:
        self._body = b"".join([chunk async for chunk in self.iter_bytes()])
        return self._body

    async def close(self) -> None:
        self.is_closed = True
        if not isinstance(self._body, bytes):
            await self._body.aclose()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


AnyResponse = TypeVar("AnyResponse", Response, AsyncResponse)


def convert_response(response_class: type[AnyResponse], request: Any, source: HttpResponse) -> AnyResponse:
    """Returns `source` as a `response_class`, or raises the SDK's exception for a network or final failure.

    azure-core retries a POST after a 500 but not after an exception, so a failure that must not be retried is raised.
    """
    response = response_class(request, source)
    if failure := source.headers.get(NETWORK_FAILURE_HEADER):
        error_class = ServiceResponseError if failure == "timeout" else ServiceRequestError
        raise error_class(from_json(response.content)["error"]["message"])
    if request.method == "POST" and source.status >= 500 and source.headers.get("x-should-retry") == "false":
        response.raise_for_status()
    return response
