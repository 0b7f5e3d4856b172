"""The drop-in clients: subclasses of the openai SDK's clients that handle Assistants requests in process.

The rest of shim is imported when a client is constructed, so that importing this module is fast.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import openai

from shim.clients.interception import build_interceptors

if TYPE_CHECKING:
    from typing import Unpack

    from shim.app.application import App
    from shim.settings.keywords import SettingsKeywords

__all__ = ["AsyncAzureOpenAI", "AsyncOpenAI", "AzureOpenAI", "OpenAI", "wrap"]

Client = TypeVar("Client", bound=openai.OpenAI | openai.AsyncOpenAI)


@cache
def _get_drop_in_class(base: type) -> type:
    """Returns the subclass of the SDK client class `base` that handles Assistants requests.

    A mixin would be simpler, but `wrap` assigns `__class__`, and Python rejects that for a class with a mixin.
    """

    class Shimmed(base):  # type: ignore[misc]
        """The SDK's client with a working `beta.assistants` and `beta.threads`. Also takes shim's settings."""

        def __init__(self, *, _shim: App | None = None, **options: Any) -> None:
            from shim.app.application import App
            from shim.settings.schema import Settings

            settings = {}
            for name in Settings.model_fields:
                if name in options:
                    settings[name] = options.pop(name)
            self._shim = _shim or App(**settings)
            super().__init__(**options)

        def copy(self, **options: Any) -> Any:
            """Returns a client with different SDK `options` and the same settings and store."""
            from shim.sdk import openai_sdk

            return super().copy(**openai_sdk.add_constructor_keywords(options, _shim=self._shim))

        with_options = copy  # The inherited alias is bound to the base class's `copy`.

    for name, method in build_interceptors(base, lambda client: vars(client)["_shim"]).items():
        setattr(Shimmed, name, method)
    Shimmed.__name__ = Shimmed.__qualname__ = base.__name__  # The SDK puts the name in its User-Agent header.
    return Shimmed


if TYPE_CHECKING:
    from shim.clients.typed_clients import AsyncAzureOpenAI, AsyncOpenAI, AzureOpenAI, OpenAI
else:
    OpenAI = _get_drop_in_class(openai.OpenAI)
    AsyncOpenAI = _get_drop_in_class(openai.AsyncOpenAI)
    AzureOpenAI = _get_drop_in_class(openai.AzureOpenAI)
    AsyncAzureOpenAI = _get_drop_in_class(openai.AsyncAzureOpenAI)


def wrap(client: Client, **settings: Unpack[SettingsKeywords]) -> Client:
    """Makes `client` handle Assistants requests, and returns the same object.

    A client that is already wrapped retains its settings, unless `settings` are passed.
    """
    from shim.app.application import App
    from shim.sdk import openai_sdk, pools

    if not isinstance(client, openai.OpenAI | openai.AsyncOpenAI):
        raise TypeError(f"shim.wrap takes an openai.OpenAI or openai.AsyncOpenAI, not {type(client).__name__}.")
    pools.partition_pools(
        openai_sdk.get_http_client(client)
    )  # The pool may contain connections inherited from a parent process.
    is_wrapped = "_shim" in vars(client)
    if settings or not is_wrapped:
        vars(client)["_shim"] = App(vars(client).get("_shim"), **settings)
    if not is_wrapped:
        sdk_class: type = type(client)
        client.__class__ = _get_drop_in_class(sdk_class)
    return client
