"""The method overrides that make an openai client class handle Assistants requests.

This module runs inside `import openai`, so it imports the rest of shim only when a request needs it.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from shim.app.paths import is_file_path, is_local_path
from shim.runtime import client_refcount
from shim.sdk import pools

if TYPE_CHECKING:
    from shim.app.application import App
    from shim.sdk.openai_sdk import SdkClient
    from shim.sdk.openai_types import FinalRequestOptions


def build_interceptors(
    base: type[SdkClient], get_app: Callable[[SdkClient], App | None]
) -> dict[str, Callable[..., object]]:
    """Returns replacements for methods of `base`, by method name.

    `get_app` returns a client's App, or None if that client's requests should be sent over the network.
    """
    sdk_request: Callable[..., object] = base.request
    sdk_close: Callable[..., Awaitable[None] | None] = base.close
    sdk_is_closed: Callable[..., bool] = base.is_closed

    def request(
        self: SdkClient, cast_to: type, options: FinalRequestOptions, *arguments: object, **keywords: object
    ) -> object:
        pools.partition_pools(
            _get_http_client(self)
        )  # On every request, since runs share the pool with the app's other requests.
        client = self
        if (is_local := is_local_path(options.url)) or is_file_path(options.url):
            from shim.clients.openai_transport import FileCall, LocalCall
            from shim.sdk import openai_sdk

            # A client view is already handled locally. It reaches this code when a base class is patched too.
            if not openai_sdk.is_client_view(self) and (app := get_app(self)):
                client = (LocalCall if is_local else FileCall)(app, self, options).sdk_client
        return sdk_request(client, cast_to, options, *arguments, **keywords)

    def close(self: SdkClient) -> Awaitable[None] | None:
        """Closes the HTTP client now or, if runs are using it, when the last of those runs ends."""
        pools.partition_pools(_get_http_client(self))
        if not client_refcount.defer_close(_get_http_client(self)):
            return sdk_close(self)
        is_async = inspect.iscoroutinefunction(self.post)
        return asyncio.sleep(0) if is_async else None  # An async caller needs something to await.

    def is_closed(self: SdkClient) -> bool:
        return client_refcount.is_close_deferred(_get_http_client(self)) or sdk_is_closed(self)

    return {"request": request, "close": close, "is_closed": is_closed}


def _get_http_client(client: SdkClient) -> object:
    from shim.sdk import openai_sdk

    return openai_sdk.get_http_client(client)
