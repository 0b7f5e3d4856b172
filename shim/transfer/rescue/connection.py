"""The connection of `shim import --from`: its URL, its bearer tokens and its client."""

import importlib
import ipaddress
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

import openai

from shim.backends.client import BackendClient
from shim.backends.endpoints import ASSISTANTS_HEADERS, Endpoint
from shim.legacy.client import BulkRetryPolicy, LegacyClient, TokenProvider
from shim.model.errors import TransferError
from shim.runtime.threads import ThreadRuntime

_PROJECT_PATH_PATTERN = re.compile(r"/api/projects/[^/]+$")
_HUB_PATTERN = re.compile(
    r"^[^/;]+;[^;]+;[^;]+;[^;]+$|/agents/v1\.0/subscriptions/|\.api\.azureml\.\w+([:/]|$)", re.IGNORECASE
)
_EXAMPLE_URL = "https://ACCOUNT.services.ai.azure.com/api/projects/NAME"
_ENTRA_SCOPE = "https://ai.azure.com/.default"
_RENEWAL_MARGIN_SECONDS = 60


@dataclass(frozen=True)
class Address:
    """A legacy service's base URL, and the query parameters for every request."""

    url: str
    query: list[tuple[str, str]]

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Parses the value of `--from`. Raises TransferError if it is invalid."""
        if _HUB_PATTERN.search(text):
            raise TransferError(
                f"Hub-based projects are not supported. --from takes a Foundry project, {_EXAMPLE_URL}."
            )
        try:
            parts = urlsplit(text.strip())
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise TransferError("--from takes a URL that starts with https:// or http://.")
        return cls(parts._replace(query="", fragment="").geturl().rstrip("/"), parse_qsl(parts.query))

    @property
    def is_project(self) -> bool:
        return bool(_PROJECT_PATH_PATTERN.search(urlsplit(self.url).path))

    @property
    def is_https(self) -> bool:
        return urlsplit(self.url).scheme == "https"

    @property
    def is_loopback(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    def require_project(self) -> None:
        """Raises TransferError unless the URL is that of a Foundry project."""
        if not self.is_project:
            raise TransferError(f"Only a Foundry project lists its threads, so --all needs a URL like {_EXAMPLE_URL}.")


class StaticToken:
    """A key or token from `--key-env`."""

    rejection_hint = "A token from --key-env cannot be renewed: set a new value, or omit the option for a project."

    def __init__(self, token: str) -> None:
        self._token = token

    def get_token(self, rejected_token: str | None) -> str:
        return self._token


class EntraTokenProvider:
    """Tokens from azure-identity's default credential, shared by all worker threads."""

    rejection_hint = "Check that you are signed in to the project's tenant."

    def __init__(self) -> None:
        try:
            identity = importlib.import_module("azure.identity")
        except ImportError:
            raise TransferError(
                "Signing in to a Foundry project needs the foundry extra. Install it with: "
                "pip install 'assistants-shim[foundry]'. Or pass a token with --key-env."
            ) from None
        self._credential = identity.DefaultAzureCredential()
        self._lock = threading.Lock()
        self._token, self._expires_at = "", 0.0
        self._error_message: str | None = None

    def get_token(self, rejected_token: str | None) -> str:
        """Returns the token, renewed if it is about to expire or equals `rejected_token`. Raises TransferError."""
        with self._lock:
            needs_renewal = self._token == rejected_token or time.time() > self._expires_at - _RENEWAL_MARGIN_SECONDS
            # A failed sign-in is slow, so other workers do not repeat it.
            if needs_renewal and not self._error_message:
                try:
                    access_token = self._credential.get_token(_ENTRA_SCOPE)
                    self._token, self._expires_at = access_token.token, access_token.expires_on
                except Exception as error:  # Each credential type raises different exception classes.
                    self._error_message = f"azure-identity returned no token: {error}"
            if self._error_message:
                raise TransferError(self._error_message)
            return self._token


@contextmanager
def open_legacy_client(address: Address, key: str | None) -> Iterator[LegacyClient]:
    """Yields a thread-safe client for `address`. If `key` is None, a Foundry project is accessed with Entra tokens.

    Raises TransferError, before any sign-in, if a credential would cross the network unencrypted.
    """
    has_credential = key is not None or address.is_project
    is_unencrypted_credential = has_credential and not address.is_https
    if is_unencrypted_credential and not address.is_loopback:
        raise TransferError(
            "A key or token is sent over plain HTTP only to a loopback address. Pass an https:// URL to --from."
        )
    token_provider: TokenProvider | None = None
    if has_credential:
        token_provider = StaticToken(key) if key is not None else EntraTokenProvider()
    if address.is_project:
        endpoint = Endpoint(address.url, {}, query=list(({"api-version": "v1"} | dict(address.query)).items()))
    else:
        endpoint = Endpoint(address.url, ASSISTANTS_HEADERS, query=address.query)
    # A proxy from the environment could read an unencrypted credential.
    with openai.DefaultHttpxClient(trust_env=not is_unencrypted_credential) as http:
        yield LegacyClient(BackendClient(endpoint, ThreadRuntime(http)), BulkRetryPolicy(token_provider))
