"""The types of the settings as keyword arguments, for type checkers.

`Settings` contains validated values. These TypedDicts describe the input before validation, such as a model name
instead of its table. tests/settings/test_keywords.py checks that both have the same names.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, Protocol, Required, TypedDict

from pydantic import SecretStr

from shim.model.exclusions import OptionalPart
from shim.settings.schema import BackendKind, HostedTool, JsonFormat


class ModelKeywords(TypedDict, total=False):
    """An entry of `models`: the model that is sent to the backend, and parameters that override the app's."""

    model: Required[str]
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    context_tokens: int | None


class ProfileKeywords(TypedDict, total=False):
    """The `profile` table: a backend's kind, and overrides for that kind's defaults."""

    kind: BackendKind | None
    hosted_tools: HostedTool | Collection[HostedTool] | None
    context_tokens: int | None
    refused_parameters: OptionalPart | Collection[OptionalPart] | None
    json_format: JsonFormat | None
    takes_named_tool_choice: bool | None
    takes_back_own_items: bool | None
    extends_last_answer: bool | None
    cuts_input_silently: bool | None


class BackendKeywords(TypedDict, total=False):
    """An entry of `backends`: a server that a rollout can name."""

    url: str | None
    key_env: str | None
    api: Literal["responses", "assistants"]
    models: Mapping[str, str | ModelKeywords]
    profile: BackendKind | ProfileKeywords | None


class SelectionKeywords(TypedDict, total=False):
    """A rollout's `allow` or `deny`: threads chosen by id, by assistant or by metadata."""

    threads: str | Collection[str]
    assistants: str | Collection[str]
    metadata: Mapping[str, str | Collection[str]]


class RolloutThread(Protocol):
    """The argument of a rollout function: the thread to be routed."""

    @property
    def id(self) -> str: ...
    @property
    def assistant_id(self) -> str: ...
    @property
    def metadata(self) -> dict[str, Any]: ...


RolloutFunction = Callable[[RolloutThread], bool | None]

# The class syntax cannot declare a key named `from`.
RolloutKeywords = TypedDict(
    "RolloutKeywords",
    {
        "from": str,
        "to": str,
        "percent": float,
        "allow": SelectionKeywords,
        "deny": SelectionKeywords,
        "decide": RolloutFunction | None,
        "fallback": bool,
    },
    total=False,
)


class TenantKeywords(TypedDict, total=False):
    """An entry of the gateway's `tenants`."""

    key_envs: Required[str | Collection[str]]
    owns: str | Collection[str]


class GatewayKeywords(TypedDict, total=False):
    """The `gateway` table."""

    tenants: Mapping[str, TenantKeywords]
    public_url: str | None
    max_body_bytes: int
    max_upload_bytes: int
    max_runs: int
    drain_seconds: float


SandboxCommand = Literal["bubblewrap"] | list[str] | tuple[str, ...]


class SandboxKeywords(TypedDict, total=False):
    """The `sandbox` table: the command that runs code, and its resource limits."""

    command: SandboxCommand
    python: str | None
    seconds: float
    memory_mb: int
    processes: int
    disk_mb: int
    file_mb: int
    output_bytes: int
    max_alive: int


class SettingsKeywords(TypedDict, total=False):
    """Every setting as a keyword. None falls back to the environment, shim.toml or the default."""

    store: str | None
    tenant: str | None
    backend_url: str | None
    backend_key: str | SecretStr | None
    profile: BackendKind | ProfileKeywords | None
    models: Mapping[str, str | ModelKeywords] | None
    assistants: Mapping[str, Mapping[str, object]] | None
    backends: Mapping[str, BackendKeywords] | None
    rollout: float | RolloutFunction | RolloutKeywords | None
    gateway: GatewayKeywords | None
    adopt_threads: bool | None
    trust_all_keys: bool | None
    operator_key_envs: str | Collection[str] | None
    context_tokens: int | None
    image_model: str | None
    sandbox: SandboxCommand | SandboxKeywords | None
    embedding_model: str | None
    run_expiry: float | None
    stall_timeout: float | None
