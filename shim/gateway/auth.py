"""Authentication: maps the API keys that the gateway accepts to tenants."""

import hashlib
import hmac
from collections import defaultdict
from collections.abc import Iterator, Mapping

from shim.app.environment import build_environment_connection
from shim.engine.context import resolve_endpoint
from shim.model.errors import InvalidRequestError, SettingsError
from shim.settings.schema import DEFAULT_BACKEND, Settings


class KeyRegistry:
    """The tenant of each accepted key, for one version of the settings.

    An invalid key is skipped and reported in `problems` instead of raising, so that an error in an edit of the settings
    cannot leave a revoked key valid.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.problems: list[str] = []
        self.tenants = set(settings.gateway.tenants) or {settings.tenant or ""}
        tenants_by_digest: defaultdict[bytes, set[str]] = defaultdict(set)
        for key, tenant in self._iter_tenant_keys():
            tenants_by_digest[_hash_key(key)].add(tenant)
        self._digests = [(digest, tenants.pop()) for digest, tenants in tenants_by_digest.items() if len(tenants) == 1]
        if len(self._digests) < len(tenants_by_digest):
            self.problems.append("Bad value for 'gateway.tenants': two tenants have the same key.")

    def validate_keys(self) -> "KeyRegistry":
        """Returns `self`, or raises SettingsError for the first entry of `problems`."""
        if self.problems:
            raise SettingsError(self.problems[0])
        return self

    def _iter_tenant_keys(self) -> Iterator[tuple[str, str]]:
        settings = self.settings
        for name, tenant in settings.gateway.tenants.items():
            for variable in tenant.key_envs:
                if problem := settings.environment.describe_missing_variable(variable):
                    self.problems.append(f"Bad value for 'gateway.tenants.{name}.key_envs': {problem}.")
                else:
                    yield settings.environment.get_variable(variable), name
        if settings.gateway.tenants:
            return
        if backend_key := resolve_endpoint(
            DEFAULT_BACKEND, settings, build_environment_connection(environment=settings.environment), False
        ).key:
            yield backend_key, settings.tenant or ""
        else:
            self.problems.append(
                "The gateway requires an API key. Set the backend's (SHIM_BACKEND_KEY, or OPENAI_API_KEY if the "
                "backend is OpenAI), or configure tenant keys under [gateway.tenants] in shim.toml."
            )

    def authenticate_tenant(self, headers: Mapping[str, str]) -> str:
        """Returns the tenant of the API key in `headers`.

        Raises InvalidRequestError (401) if the key is not accepted.
        """
        scheme, _, token = headers.get("authorization", "").partition(" ")
        request_digest = _hash_key(headers.get("api-key") or (token if scheme.lower() == "bearer" else ""))
        # Constant-time comparison: digests have equal lengths, and there is no early exit.
        matches = [tenant for digest, tenant in self._digests if hmac.compare_digest(digest, request_digest)]
        if not matches:
            raise InvalidRequestError("Incorrect or missing API key.", code="invalid_api_key", status=401)
        return matches[0]


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode()).digest()
