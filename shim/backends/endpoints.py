"""A backend's URL and credentials, and the base URLs of the Azure, Foundry and Model Studio APIs.

Other providers serve every API under one base URL.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlsplit

from shim.model.credential import Credential

ASSISTANTS_HEADERS = {"openai-beta": "assistants=v2"}
"""The headers that a legacy service requires on each request. An SDK adds them to the requests that it sends."""

_SECRET_NAME_KEYWORDS = ("authorization", "key", "token", "secret", "cookie")
_MIN_SECRET_LENGTH = 8
_JWT_PATTERN = re.compile(r"(?<![\w-])eyJ[\w-]+\.eyJ[\w-]+\.[\w-]*")


@dataclass(frozen=True, repr=False)
class Endpoint:
    """A backend's base URL, and the headers, query and options of each request to it."""

    url: str
    """The base URL, with no trailing slash."""
    headers: Mapping[str, str]
    timeout: Mapping[str, float | None] = field(
        default_factory=lambda: {"connect": 5, "read": 300, "write": 60, "pool": 60}
    )
    """The connect, read, write and pool timeouts in seconds, in httpx's format."""
    retries: int = 2
    query: list[tuple[str, str]] = field(default_factory=list)
    send_options: Mapping[str, Any] = field(default_factory=lambda: {"auth": None})
    """Keywords for httpx's `send`. The default disables the `auth` of the app's HTTP client."""
    is_client_host: bool = False
    """Whether the app's client was created for this host, which may therefore receive the client's credentials."""

    @property
    def name(self) -> str:
        """The URL without any user name and password."""
        parts = urlsplit(self.url)
        return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()

    @property
    def key(self) -> str:
        return self.headers.get("api-key") or self.headers.get("authorization", "").removeprefix("Bearer ")

    def redact(self, text: str) -> str:
        """Returns `text` without this endpoint's credentials. Some backends quote a key that they reject."""
        for name, value in [*self.headers.items(), *self.query]:
            secret = value.rpartition(" ")[2]
            if len(secret) >= _MIN_SECRET_LENGTH and any(keyword in name.lower() for keyword in _SECRET_NAME_KEYWORDS):
                text = text.replace(secret, "[redacted]")
        return _JWT_PATTERN.sub("[redacted]", text)  # A request may have used a newer token than the one in `headers`.


def build_path(*segments: str) -> str:
    """Returns a URL path in which each of `segments` is escaped, so that it stays one segment."""
    return "".join(f"/{quote(segment, safe='')}" for segment in segments)


_AZURE_RESPONSES_PATH = "/openai/v1"
_AZURE_RESOURCE_HOST = re.compile(r"\.(openai|services\.ai|cognitiveservices)\.azure\.(com|us|cn)$")
_MODEL_STUDIO_RESPONSES_PATH = "/compatible-mode/v1"
_MODEL_STUDIO_NATIVE_PATH = "/api/v1"


def has_azure_path(responses_url: str) -> bool:
    return responses_url.endswith(_AZURE_RESPONSES_PATH)


def is_azure_host(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    return bool(_AZURE_RESOURCE_HOST.search(host)) or host.endswith(".api.cognitive.microsoft.com")


def get_canonical_host(url: str) -> str:
    """Returns the host name of `url`. The three host names of an Azure resource map to the same value."""
    return _AZURE_RESOURCE_HOST.sub(r".openai.azure.\2", urlsplit(url).hostname or "")


def identifies_azure_resource(url: str, *, is_azure_client: bool) -> bool:
    """Returns whether `url` is one Azure resource or a proxy for one. Azure's regional hosts serve many accounts."""
    host = urlsplit(url).hostname or ""
    return ".api.cognitive." not in host and (is_azure_client or bool(_AZURE_RESOURCE_HOST.search(host)))


def build_azure_responses_url(client_url: str) -> str:
    """Returns the base URL of Azure's Responses API, which has no deployment in its path and no api-version."""
    return re.sub(r"(/deployments/[^/]+|/v1)$", "", client_url) + "/v1"


def build_project_responses_url(project_url: str) -> str:
    """Returns the base URL of a Foundry project's Responses API, files and vector stores."""
    return project_url + _AZURE_RESPONSES_PATH


def build_project_credential(project_url: str, token: str = "") -> Credential:
    """Returns the credential of a Foundry project's caller. The project owns the objects, because tokens rotate."""
    path = urlsplit(project_url).path.rstrip("/")
    port = urlsplit(project_url).port or 443
    address = f"https://{get_canonical_host(project_url)}:{port}{path}".lower()
    return Credential(token, address, is_from_provider=True, is_azure=True)


def build_azure_deployments_url(responses_url: str) -> str:
    """Returns the base URL of Azure's older APIs, which take an api-version."""
    return responses_url.removesuffix("/v1")


def is_model_studio(responses_url: str) -> bool:
    return responses_url.endswith(_MODEL_STUDIO_RESPONSES_PATH)


def build_model_studio_responses_url(native_url: str) -> str:
    """Returns the base URL of Model Studio's Responses API, given the dashscope SDK's `native_url`."""
    return native_url.removesuffix(_MODEL_STUDIO_NATIVE_PATH) + _MODEL_STUDIO_RESPONSES_PATH


def build_model_studio_native_url(responses_url: str) -> str:
    """Returns the base URL that the dashscope SDK uses on the host of `responses_url`."""
    return re.sub(r"(/compatible-mode)?/v1$", "", responses_url) + _MODEL_STUDIO_NATIVE_PATH
