"""Every setting, with its default and its limits."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import platformdirs
import sqlalchemy
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PrivateAttr,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from shim.model.exclusions import OptionalPart
from shim.model.objects import Json
from shim.model.outcomes import RolloutState
from shim.settings.environment import Environment

DEFAULT_BACKEND, LEGACY_BACKEND = "default", "legacy"
"""The built-in backends: the Responses API and the legacy service at the client's base URL."""


def _build_default_store_url() -> str:
    """Returns the URL of a file in the user's data directory. `?default` prevents its creation on an ephemeral disk."""
    return f"sqlite:///{platformdirs.user_data_path('assistants-shim', appauthor=False) / 'store.db'}?default=true"


class ModelOverride(BaseModel, extra="forbid", frozen=True):
    """The model and parameters that are sent to the backend instead of a model that the app requests."""

    model: str = Field(min_length=1)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    max_tokens: int | None = Field(default=None, ge=16)
    context_tokens: int | None = Field(default=None, ge=256)

    @model_validator(mode="before")
    @classmethod
    def _expand_model_name(cls, value: object) -> object:
        if isinstance(value, dict) and "model" not in value and any(key[:1].isdigit() for key in value):
            raise ValueError('a model name with a dot needs quotes, as in "gpt-4.1" = "..."')
        return {"model": value} if isinstance(value, str) else value


def _find_best_match(models: dict[str, ModelOverride], name: str) -> ModelOverride | None:
    """Returns the entry of `models` with exactly `name`, or else the one with the longest matching glob."""
    patterns = [pattern for pattern in models if fnmatchcase(name, pattern)]
    return models.get(name) or (models[max(patterns, key=len)] if patterns else None)


def _normalize_base_url(value: str) -> str:
    parts = urlsplit(value.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.port == 0:
        raise ValueError("expected a base URL, such as http://127.0.0.1:8080/v1")
    return parts.geturl().rstrip("/")


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


BaseUrl = Annotated[str, AfterValidator(_normalize_base_url)]
StringSet = Annotated[frozenset[str], BeforeValidator(_as_list)]


BackendKind = Literal[
    "openai", "azure", "foundry", "model-studio", "xai", "vllm", "llama.cpp", "ollama", "litellm", "ogx", "standard"
]
HostedTool = Literal["file_search", "code_interpreter", "web_search", "image_generation"]
JsonFormat = Literal["text", "schema", "chat", "chat_in_extra_body"]


class ProfileSettings(BaseModel, extra="forbid", frozen=True):
    """A backend's kind, and overrides for fields of its `Profile`. A field that is None is detected."""

    kind: BackendKind | None = None
    hosted_tools: Annotated[frozenset[HostedTool], BeforeValidator(_as_list)] | None = None
    context_tokens: int | None = Field(default=None, ge=256)
    refused_parameters: Annotated[frozenset[OptionalPart], BeforeValidator(_as_list)] | None = None
    json_format: JsonFormat | None = None
    takes_named_tool_choice: bool | None = None
    takes_back_own_items: bool | None = None
    extends_last_answer: bool | None = None
    cuts_input_silently: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_kind_name(cls, value: object) -> object:
        return {"kind": value.strip().lower()} if isinstance(value, str) else value


class BackendSettings(BaseModel, extra="forbid", frozen=True):
    """A named backend.

    Without `url` it uses the client's base URL. Without `key_env` it uses the client's credentials, but only if it is
    on the client's host.
    """

    url: BaseUrl | None = None
    key_env: str | None = None
    api: Literal["responses", "assistants"] = "responses"
    models: dict[str, ModelOverride] = {}
    profile: ProfileSettings | None = None

    @model_validator(mode="after")
    def _validate_models(self) -> "BackendSettings":
        if self.models and self.api == "assistants":
            raise ValueError("'models' is not allowed with api = 'assistants': a legacy service gets the app's models")
        return self


_BUILT_IN_BACKENDS = {DEFAULT_BACKEND: BackendSettings(), LEGACY_BACKEND: BackendSettings(api="assistants")}


class ThreadSelector(BaseModel, extra="forbid", frozen=True):
    """The threads that a rollout always (`allow`) or never (`deny`) routes to its `to` backend."""

    threads: StringSet = frozenset()
    assistants: StringSet = frozenset()
    metadata: dict[str, StringSet] = {}


class Rollout(BaseModel, extra="forbid", frozen=True):
    """The feature flag: two backends, and the rule that routes each thread to one of them."""

    old: str = Field(default=LEGACY_BACKEND, alias="from")
    new: str = Field(default=DEFAULT_BACKEND, alias="to")
    percent: float = Field(default=100, ge=0, le=100)
    allow: ThreadSelector = ThreadSelector()
    deny: ThreadSelector = ThreadSelector()
    decide: Callable[[Any], object] | None = None
    fallback: bool = False

    @field_validator("percent", mode="before")
    @classmethod
    def _strip_percent_sign(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("expected a number from 0 to 100")
        return value.strip().removesuffix("%") if isinstance(value, str) else value

    @property
    def is_complete(self) -> bool:
        """Whether every thread is routed to the `to` backend."""
        return self.percent == 100 and not self.decide and self.deny == ThreadSelector()

    @property
    def is_off(self) -> bool:
        """Whether every thread stays on the `from` backend."""
        return self.percent == 0 and not self.decide and self.allow == ThreadSelector()

    @property
    def reads_metadata(self) -> bool:
        return bool(self.decide or self.allow.metadata or self.deny.metadata)


class Tenant(BaseModel, extra="forbid", frozen=True):
    """One of the gateway's customers."""

    key_envs: StringSet
    owns: StringSet = frozenset()
    """Globs for the ids of backend files and vector stores that the tenant created before using the gateway."""


class Gateway(BaseModel, extra="forbid", frozen=True):
    """The gateway's tenants and limits."""

    tenants: dict[str, Tenant] = {}
    public_url: BaseUrl | None = None
    max_body_bytes: int = Field(default=32 * 1024 * 1024, ge=1024)
    max_upload_bytes: int = Field(default=520 * 1024 * 1024, ge=1024)
    max_runs: int = Field(default=1000, ge=1)
    drain_seconds: float = Field(default=30, ge=0)


class SandboxSettings(BaseModel, extra="forbid", frozen=True):
    """The command that the emulated code interpreter runs code in, and its resource limits."""

    command: Literal["bubblewrap"] | tuple[str, ...] = "bubblewrap"
    python: str | None = Field(default=None, min_length=1)
    seconds: float = Field(default=120, gt=0, le=86_400)
    memory_mb: int = Field(default=2048, ge=64, le=2**30)
    processes: int = Field(default=32, ge=1, le=2**20)
    disk_mb: int = Field(default=256, ge=1, le=2**30)
    file_mb: int = Field(default=100, ge=1)
    output_bytes: int = Field(default=20_000, ge=100)
    max_alive: int = Field(default=8, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _expand_command(cls, value: object) -> object:
        table = value if isinstance(value, dict) else {"command": value}
        command = table.get("command", "bubblewrap")
        if command == "bubblewrap":
            return table
        if not (
            isinstance(command, list | tuple) and command and all(isinstance(argument, str) for argument in command)
        ):
            raise ValueError('expected "bubblewrap", or a command as a list of strings')
        if unused := [name for name in ("python", "processes") if table.get(name) is not None]:
            raise ValueError(f"'{unused[0]}' is only for bubblewrap; a custom command must set that itself")
        return table


class Settings(BaseSettings):
    """All settings, validated. `loading.load_settings` creates an instance."""

    model_config = SettingsConfigDict(env_prefix="SHIM_", env_ignore_empty=True, extra="forbid", frozen=True)

    store: str = Field(default_factory=_build_default_store_url, repr=False)
    tenant: str | None = Field(default=None, min_length=1)
    backend_url: BaseUrl | None = None
    backend_key: SecretStr | None = None
    profile: ProfileSettings | None = None
    models: dict[str, ModelOverride] = {}
    assistants: dict[str, dict[str, Any]] = {}
    backends: dict[str, BackendSettings] = {}
    rollout: Rollout | None = None
    gateway: Gateway = Gateway()
    adopt_threads: bool = False
    trust_all_keys: bool = False
    operator_key_envs: frozenset[str] | None = None
    context_tokens: int | None = Field(default=None, ge=256)
    image_model: str = "qwen-image-2.0-pro"
    sandbox: SandboxSettings | None = None
    embedding_model: str | None = Field(default=None, min_length=1)
    run_expiry: float = Field(default=600, gt=0, allow_inf_nan=False)
    stall_timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)

    _environment: Environment = PrivateAttr(default=Environment(Path(".env")))

    @classmethod
    def settings_customise_sources(cls, settings_cls: Any, init_settings: Any, *_: Any, **__: Any) -> tuple[Any, ...]:
        return (init_settings,)  # `load_settings` reads the other sources, to report which one had an invalid value.

    @field_validator("store")
    @classmethod
    def _validate_store_url(cls, value: str) -> str:
        try:
            sqlalchemy.make_url(value)
        except (sqlalchemy.exc.ArgumentError, ValueError):
            raise ValueError("expected a SQLAlchemy URL, such as sqlite:///shim.db") from None
        return value

    @field_validator("operator_key_envs", mode="before")
    @classmethod
    def _split_variable_names(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("rollout")
    @classmethod
    def _validate_rollout_backends(cls, rollout: Rollout | None, info: ValidationInfo) -> Rollout | None:
        if rollout and "backends" in info.data:
            backends = {**_BUILT_IN_BACKENDS, **info.data["backends"]}
            for backend_name in (rollout.old, rollout.new):
                if backend_name not in backends:
                    raise ValueError(f"there is no backend '{backend_name}'; choose from {', '.join(backends)}")
            if rollout.old == rollout.new or backends[rollout.new].api != "responses":
                raise ValueError("'to' must be a Responses backend, and must differ from 'from'")
        return rollout

    @field_validator("gateway")
    @classmethod
    def _validate_tenant_count(cls, gateway: Gateway, info: ValidationInfo) -> Gateway:
        rollout = info.data.get("rollout")
        source = rollout and {**_BUILT_IN_BACKENDS, **info.data.get("backends", {})}.get(rollout.old)
        if source and source.api == "assistants" and len(gateway.tenants) > 1:
            raise ValueError("a legacy service cannot isolate tenants, so a rollout from one allows a single tenant")
        return gateway

    def bind_environment(self, environment: Environment) -> None:
        """Makes these settings look up key variables in `environment`."""
        self._environment = environment

    @property
    def environment(self) -> Environment:
        return self._environment

    @property
    def rollout_state(self) -> RolloutState:
        if (rollout := self.rollout) is None:
            return RolloutState()
        return RolloutState(rollout.old, rollout.new, None if rollout.decide else rollout.percent)

    def is_operator_key(self, key: str) -> bool:
        return self._environment.is_operator_key(key, self.operator_key_envs or ())

    def list_operator_keys(self) -> set[str]:
        return self._environment.list_operator_keys(self.operator_key_envs or ())

    def list_key_variables(self) -> set[str]:
        """Returns the names of the environment variables that the settings refer to."""
        names = {name for tenant in self.gateway.tenants.values() for name in tenant.key_envs}
        names |= {backend.key_env for backend in self.backends.values() if backend.key_env}
        return names | (self.operator_key_envs or set())

    def find_backend(self, name: str) -> BackendSettings | None:
        return self.backends.get(name) or _BUILT_IN_BACKENDS.get(name)

    def is_legacy_service(self, name: str) -> bool:
        """Returns whether the backend `name` serves the Assistants API."""
        return (backend := self.find_backend(name)) is not None and backend.api == "assistants"

    def get_profile_overrides(self, backend_name: str) -> Json:
        """Returns the configured profile fields. The top-level `profile` applies only to a backend without a `url`."""
        backend = self.find_backend(backend_name)
        profile = backend and (backend.profile or (None if backend.url else self.profile))
        return profile.model_dump(exclude_none=True) if profile else {}

    def find_model_override(self, backend_name: str, model: str) -> ModelOverride | None:
        """Returns the configured replacement for `model` on the backend `backend_name`, if any.

        The backend's `models` takes precedence. The top-level `[models]` lists successor models, so it does not apply
        to a legacy service.
        """
        backend = self.find_backend(backend_name)
        override = _find_best_match(backend.models, model) if backend else None
        return override or (None if self.is_legacy_service(backend_name) else _find_best_match(self.models, model))
