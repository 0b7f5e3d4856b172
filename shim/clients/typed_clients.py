"""Type declarations of the four drop-in clients. The runtime classes are built in `drop_in`.

Each constructor has two overloads. The first accepts the SDK keywords that shim declares, together with shim's
settings. The second is the installed SDK's signature, so that a keyword newer than shim is accepted too.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, Unpack, overload

import openai

from shim.sdk.openai_types import (
    AsyncAzureTokenKeywords,
    AsyncKeywords,
    AzureEndpointKeywords,
    OpenAIEndpointKeywords,
    SyncAzureTokenKeywords,
    SyncKeywords,
)
from shim.settings.keywords import SettingsKeywords


class OpenAIKeywords(SyncKeywords, OpenAIEndpointKeywords, SettingsKeywords):
    """The keywords of `shim.OpenAI`."""


class AsyncOpenAIKeywords(AsyncKeywords, OpenAIEndpointKeywords, SettingsKeywords):
    """The keywords of `shim.AsyncOpenAI`."""


class AzureOpenAIKeywords(SyncKeywords, AzureEndpointKeywords, SyncAzureTokenKeywords, SettingsKeywords):
    """The keywords of `shim.AzureOpenAI`."""


class AsyncAzureOpenAIKeywords(AsyncKeywords, AzureEndpointKeywords, AsyncAzureTokenKeywords, SettingsKeywords):
    """The keywords of `shim.AsyncAzureOpenAI`."""


if TYPE_CHECKING:
    Parameters = ParamSpec("Parameters")

    def _copy_signature(original: Callable[Parameters, None]) -> Callable[[object], Callable[Parameters, None]]:
        """Returns a decorator that gives a function the parameters of `original`."""

    class OpenAI(openai.OpenAI):
        """`openai.OpenAI` with a working `beta.assistants` and `beta.threads`. Also takes shim's settings."""

        @overload
        def __init__(self, **keywords: Unpack[OpenAIKeywords]) -> None: ...
        @overload
        @_copy_signature(openai.OpenAI.__init__)
        def __init__(self) -> None: ...
        def __init__(self, **keywords: object) -> None: ...

    class AsyncOpenAI(openai.AsyncOpenAI):
        """`openai.AsyncOpenAI` with a working `beta.assistants` and `beta.threads`. Also takes shim's settings."""

        @overload
        def __init__(self, **keywords: Unpack[AsyncOpenAIKeywords]) -> None: ...
        @overload
        @_copy_signature(openai.AsyncOpenAI.__init__)
        def __init__(self) -> None: ...
        def __init__(self, **keywords: object) -> None: ...

    class AzureOpenAI(openai.AzureOpenAI):
        """`openai.AzureOpenAI` with a working `beta.assistants` and `beta.threads`. Also takes shim's settings."""

        @overload
        def __init__(self, **keywords: Unpack[AzureOpenAIKeywords]) -> None: ...
        @overload
        @_copy_signature(openai.AzureOpenAI.__init__)
        def __init__(self) -> None: ...
        def __init__(self, **keywords: object) -> None: ...

    class AsyncAzureOpenAI(openai.AsyncAzureOpenAI):
        """`openai.AsyncAzureOpenAI` with a working `beta.assistants` and `beta.threads`. Also takes shim's settings."""

        @overload
        def __init__(self, **keywords: Unpack[AsyncAzureOpenAIKeywords]) -> None: ...
        @overload
        @_copy_signature(openai.AsyncAzureOpenAI.__init__)
        def __init__(self) -> None: ...
        def __init__(self, **keywords: object) -> None: ...
