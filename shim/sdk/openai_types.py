"""The types of the openai package that differ between its versions, for type checkers.

Python's types cannot add keywords to another function's signature, so the keywords of the SDK's constructors are
listed here, as openai 3.77 has them. Their types are imported from the installed SDK wherever it has a name for them.
tests/clients/test_typed_clients.py compares the lists with the installed SDK.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    # The two clients, Timeout and URL are the classes of httpx, or of httpx2 from openai 3 on.
    from openai import DefaultAsyncHttpxClient, DefaultHttpxClient, NotGiven, Timeout
    from openai._base_client import URL  # type: ignore[attr-defined, unused-ignore]
    from openai._models import FinalRequestOptions as FinalRequestOptions
    from openai.lib.azure import AsyncAzureADTokenProvider, AzureADTokenProvider

    # isort: split
    # Older SDKs lack these names. A type checker then treats each as Any, and reports nothing in an installed package.
    from openai._data_residency import DataResidency
    from openai._provider import _Provider
    from openai._retry import AsyncCallFinishedCallback, AsyncRetryCallback, CallFinishedCallback, RetryCallback
    from openai.auth import WorkloadIdentity, X509WorkloadIdentity
    from openai.types.responses import ResponseInputItemParam as ResponseInputItemParam


class CommonKeywords(TypedDict, total=False):
    """The keywords of all four clients."""

    admin_api_key: str | None
    workload_identity: WorkloadIdentity | X509WorkloadIdentity | None
    organization: str | None
    project: str | None
    webhook_secret: str | None
    websocket_base_url: str | URL | None
    timeout: float | Timeout | NotGiven | None
    max_retries: int
    default_headers: Mapping[str, str] | None
    default_query: Mapping[str, object] | None
    _strict_response_validation: bool
    _enforce_credentials: bool


class SyncKeywords(CommonKeywords, total=False):
    """The keywords of both sync clients."""

    api_key: str | Callable[[], str] | None
    on_retry: RetryCallback | None
    on_call_finished: CallFinishedCallback | None
    http_client: DefaultHttpxClient | None


class AsyncKeywords(CommonKeywords, total=False):
    """The keywords of both async clients."""

    api_key: str | Callable[[], Awaitable[str]] | None
    on_retry: AsyncRetryCallback | None
    on_call_finished: AsyncCallFinishedCallback | None
    http_client: DefaultAsyncHttpxClient | None


class OpenAIEndpointKeywords(TypedDict, total=False):
    """The keywords that select the endpoint of `OpenAI` and `AsyncOpenAI`."""

    base_url: str | URL | NotGiven | None
    provider: _Provider | None
    data_residency: DataResidency | None


class AzureEndpointKeywords(TypedDict, total=False):
    """The keywords that select the endpoint of the two Azure clients."""

    azure_endpoint: str | None
    azure_deployment: str | None
    api_version: str | None
    base_url: str | None


class SyncAzureTokenKeywords(TypedDict, total=False):
    """The Entra keywords of `AzureOpenAI`."""

    azure_ad_token: str | None
    azure_ad_token_provider: AzureADTokenProvider | None


class AsyncAzureTokenKeywords(TypedDict, total=False):
    """The Entra keywords of `AsyncAzureOpenAI`."""

    azure_ad_token: str | None
    azure_ad_token_provider: AsyncAzureADTokenProvider | None
