"""Caller identity: the credential of an in-process call, the backend account of its key, and ownership records."""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Credential:
    """The API key or token of one call. Only its fingerprint is stored."""

    key: str = field(repr=False)
    client_url: str
    """The client's base URL."""
    is_from_provider: bool = False
    """Whether the app's provider function supplied `key`, which may then be a rotating token."""
    is_azure: bool = False
    """Whether `client_url` identifies the account, as the URL of an Azure resource does."""

    @property
    def fingerprint(self) -> str:
        """The `owner` value of the objects that this call creates."""
        if self.is_from_provider and self.is_azure:
            return self.url_fingerprint
        # The "token" prefix stops a key that is a URL from colliding with `url_fingerprint`.
        return compute_digest("token" if self.is_from_provider or "://" in self.key else "owner", self.key)

    @property
    def url_fingerprint(self) -> str:
        """The `owner` value shared by all tokens that the app's provider issues for `client_url`."""
        return compute_digest("owner", self.client_url)


def compute_digest(kind: str, text: str) -> str:
    """Returns a 16-digit hash of `kind` and `text` that is safe to store. Stored owners depend on this formula."""
    return hashlib.sha256(f"shim {kind} {text}".encode()).hexdigest()[:16]


class Account(NamedTuple):
    """An OpenAI project, or an Azure resource or project. Both fields are digests."""

    name: str
    host: str
    """The host that reported `name`. Any server can report any name, so a name is valid only with its host."""


class KeyRecord(NamedTuple):
    """What the store records about an API key that owns objects."""

    operator_app: str | None = None
    """If it has been an operator's key, a digest of the working directory of the app that first used it as one."""
    is_resolved: bool = False
    """Whether the backend has responded to a request for the key's account, even with no account name."""


class Grant(NamedTuple):
    """The creator of a file or vector store on a shared backend."""

    tenant: str
    owner: str | None
    """The fingerprint of the key, or None if access depends only on the tenant."""
