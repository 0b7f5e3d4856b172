"""Detects a backend's profile with requests that consume no tokens, and caches each model's constraints.

1. The kind comes from the settings, or else from the URL. A hosted service needs no request.
2. Any other server's model list is requested. It identifies most kinds, even through a proxy.
3. The kind's `fetch_model_fields` adds model-specific fields, such as the context size.
4. If the kind does not declare its hosted tools, each tool that a run requests is probed: see `_probe_collection`.

Results are cached for `CACHE_TTL_SECONDS`, since a server may be restarted with another model. A result that depends on
a rejected key applies only to that key, and a result obtained during an outage is not cached.

`ModelConstraints` records what a model's rejections have revealed, so that later requests succeed on the first attempt.
"""

import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from shim.backends import profiles
from shim.backends.client import BackendClient, classify_network_failure
from shim.backends.profiles import ModelList, Profile
from shim.model.credential import compute_digest
from shim.model.errors import BackendError
from shim.model.exclusions import PROBE_HEADER, Exclusion
from shim.model.objects import Json

MAX_CACHED_MODELS = 1000
"""Callers choose the model names, so the caches that are keyed by them must be bounded."""
MAX_EXCLUSIONS = 256
"""Callers also choose parameter values, and each rejected value is one exclusion."""


@dataclass
class ModelConstraints:
    """The known limits of one model on one backend. All runs on that model share and update one instance."""

    exclusions: tuple[Exclusion, ...] = ()
    context_tokens: int | None = None
    """The model's context size, if a rejection has stated it."""

    def add_exclusions(self, exclusions: Iterable[Exclusion]) -> None:
        """Adds `exclusions`, and evicts the oldest beyond `MAX_EXCLUSIONS`."""
        self.exclusions = tuple(dict.fromkeys([*self.exclusions, *exclusions]))[-MAX_EXCLUSIONS:]


@lru_cache(maxsize=MAX_CACHED_MODELS)
def get_model_constraints(backend_url: str, model: str, reasoning_effort: str | None) -> ModelConstraints:
    """Returns the shared instance. `reasoning_effort` is in the key because it affects the accepted parameters."""
    return ModelConstraints()


CACHE_TTL_SECONDS = 300

_TIMEOUT_SECONDS = 10
_OUTAGE_STATUSES = (408, 429, 502, 503, 504)
_SERVER_ERROR_STATUSES = (500, 502, 503, 504)
_AUTH_ERROR_STATUSES = (401, 403)


class _ProbeResponse(NamedTuple):
    """The result of a probe request. `body` is empty unless the response is successful and a JSON object."""

    headers: Mapping[str, str]
    body: Json
    error: BackendError | None = None


@dataclass
class _DetectionCacheEntry:
    """The detection results for one model on one backend, shared by all runs on that model."""

    profile: Profile | None = None
    expires_at: float = 0
    key_digest: str | None = None
    """If set, `profile` is valid only for the key with this digest, which the backend rejected."""
    collection_support: dict[str, bool] = field(default_factory=dict)
    """Whether the backend serves each collection path that has been probed."""


@lru_cache(maxsize=MAX_CACHED_MODELS)
def get_detection_cache_entry(backend_name: str, model: str, kind: str | None) -> _DetectionCacheEntry:
    return _DetectionCacheEntry()


def get_static_profile(url: str, overrides: Json) -> Profile:
    """Returns the profile implied by `url` and the `profile` setting `overrides`, without sending a request."""
    return _apply_overrides(_find_static_kind(url, overrides) or profiles.get_fallback_profile(url), overrides)


async def detect_profile(
    backend: BackendClient, model: str, overrides: Json, requested_tools: Collection[str], *, read_only: bool = False
) -> Profile:
    """Returns the profile, with `hosted_tools` accurate for `requested_tools`. `overrides` is the `profile` setting.

    With `read_only`, no model is loaded to determine its context size, so the result is not cached.
    """
    kind = _find_static_kind(backend.endpoint.url, overrides)
    cache_entry = (
        _DetectionCacheEntry()
        if read_only
        else get_detection_cache_entry(backend.endpoint.name, model, overrides.get("kind"))
    )
    detector = _ProfileDetector(backend, read_only)
    profile = kind if kind and not kind.fetch_model_fields else await detector.get_profile(cache_entry, kind, model)
    profile = _apply_overrides(profile, overrides)
    if profile.hosted_tools is None:
        hosted = [tool for tool in requested_tools if await detector.hosts_tool(cache_entry, tool)]
        profile = replace(profile, hosted_tools=frozenset(hosted))
    return profile


async def hosts_vector_stores(backend: BackendClient, overrides: Json) -> bool:
    """Returns whether the backend hosts files and vector stores for any model. Raises BackendError if inconclusive."""
    profile = get_static_profile(backend.endpoint.url, overrides)
    if profile.hosted_tools is None:
        cache_entry, detector = (
            get_detection_cache_entry(backend.endpoint.name, "", overrides.get("kind")),
            _ProfileDetector(backend, read_only=True),
        )
        profile = await detector.get_profile(cache_entry, _find_static_kind(backend.endpoint.url, overrides), "")
        if profile.hosted_tools is None:
            return await detector.hosts_tool(cache_entry, "file_search")
    return "file_search" in profile.hosted_tools


def as_probe_client(backend: BackendClient) -> BackendClient:
    """Returns a copy of `backend` whose requests have `PROBE_HEADER`."""
    return backend.with_headers({PROBE_HEADER: "true"})


def _find_static_kind(url: str, overrides: Json) -> Profile | None:
    return profiles.KINDS[overrides["kind"]] if "kind" in overrides else profiles.find_profile_by_url(url)


def _apply_overrides(profile: Profile, overrides: Json) -> Profile:
    changes: dict[str, Any] = {name: value for name, value in overrides.items() if name != "kind"}
    return replace(profile, **changes) if changes else profile


class _ProfileDetector:
    """Sends one run's detection requests to a backend, and records how they failed."""

    def __init__(self, backend: BackendClient, read_only: bool) -> None:
        self._backend = backend
        self._read_only = read_only
        self._had_outage = False
        self._was_key_rejected = False

    async def get_profile(self, cache_entry: _DetectionCacheEntry, kind: Profile | None, model: str) -> Profile:
        is_valid_for_key = cache_entry.key_digest is None or cache_entry.key_digest == self._compute_key_digest()
        if cache_entry.profile and time.monotonic() < cache_entry.expires_at and is_valid_for_key:
            return cache_entry.profile
        profile = await self._fetch_profile(kind, model)
        if self._had_outage:
            return cache_entry.profile or profile
        cache_entry.profile, cache_entry.collection_support = profile, {}
        cache_entry.expires_at = time.monotonic() + CACHE_TTL_SECONDS
        cache_entry.key_digest = self._compute_key_digest() if self._was_key_rejected else None
        return profile

    async def _fetch_profile(self, kind: Profile | None, model: str) -> Profile:
        response = await self._send_with_retries("/models")
        data = response.body.get("data")
        models = [item for item in data if isinstance(item, dict) and "id" in item] if isinstance(data, list) else []
        model_list = ModelList(response.headers, models)
        kind = kind or profiles.find_profile_by_model_list(model_list) or await self._identify_by_unique_path()
        profile = kind or profiles.get_fallback_profile(self._backend.endpoint.url, model_list)
        names = tuple(str(item["id"]).removesuffix(":latest") for item in models)
        profile = replace(profile, listed_models=names)
        if profile.fetch_model_fields:
            entry = next((item for item in models if item["id"] == model), models[0] if models else {})
            with suppress(LookupError, TypeError, ValueError, AttributeError):
                profile = replace(profile, **await profile.fetch_model_fields(self._request_root_path, model, entry))
        return profile

    async def _identify_by_unique_path(self) -> Profile | None:
        """Identifies a server that `/models` does not, by requesting each kind's `unique_path`: Ollama's `/api/ps`."""
        for kind in profiles.KINDS.values():
            if (
                kind.unique_path
                and not self._had_outage
                and kind.unique_path[1] in await self._request_root_path(kind.unique_path[0])
            ):
                return kind
        return None

    async def hosts_tool(self, cache_entry: _DetectionCacheEntry, tool: str) -> bool:
        # Only a full implementation of OpenAI's API has containers, so they also imply the tools without a collection.
        collection = "/vector_stores" if tool == "file_search" else "/containers"
        if (
            is_served := cache_entry.collection_support.get(collection)
        ) is None or time.monotonic() >= cache_entry.expires_at:
            is_served = await self._probe_collection(collection, tool)
            if is_served or not self._was_key_rejected:
                cache_entry.collection_support[collection] = is_served
        return is_served

    async def _probe_collection(self, collection: str, tool: str) -> bool:
        """Returns whether the backend lists `collection`, or is OpenAI behind a proxy that forwards only /responses.

        Raises BackendError on an outage or an authentication error, since neither proves that `tool` is missing.
        """
        listing = await self._send_with_retries(collection, limit="1")
        if isinstance(listing.body.get("data"), list) or profiles.has_openai_headers(listing.headers):
            return True
        fallback_response = await self._send_probe(self._backend, "/responses/resp_none")
        if profiles.has_openai_headers(fallback_response.headers):
            return True
        if (error := listing.error) and (_is_outage(error) or error.status in (*_AUTH_ERROR_STATUSES, 500)):
            error.message = f"shim could not detect whether the backend has the '{tool}' tool. {error.message}"
            error.message += " Set profile.hosted_tools to skip detection." * (error.status != 401)
            error.should_retry = (
                None if classify_network_failure(error) else False
            )  # A server error has already been retried.
            raise error
        return False

    async def _request_root_path(self, path: str, body: Json | None = None) -> Json:
        if body and self._read_only:
            return {}
        root = self._backend.with_endpoint(url=self._backend.endpoint.url.removesuffix("/v1"))
        return (await self._send_probe(root, path, body)).body

    async def _send_with_retries(self, path: str, **query: str) -> _ProbeResponse:
        """Retries server errors, which may be transient. The run's model request reports connection errors."""

        async def send_once() -> _ProbeResponse:
            self._had_outage = False
            response = await self._send_probe(self._backend, path, None, **query)
            if response.error and response.error.status in _SERVER_ERROR_STATUSES:
                raise response.error
            return response

        try:
            response: _ProbeResponse = await self._backend.create_retrier()(send_once)
        except BackendError as error:
            return _ProbeResponse(error.headers, {}, error)
        return response

    async def _send_probe(
        self, backend: BackendClient, path: str, body: Json | None = None, **query: str
    ) -> _ProbeResponse:
        backend = as_probe_client(backend).with_endpoint(query=[*backend.endpoint.query, *query.items()])
        if body is None:  # A POST may wait for a model to load.
            read_timeout = min(backend.endpoint.timeout["read"] or _TIMEOUT_SECONDS, _TIMEOUT_SECONDS)
            backend = backend.with_endpoint(timeout={**backend.endpoint.timeout, "read": read_timeout})
        headers: Mapping[str, str] = {}
        try:
            async with backend.open_response("GET" if body is None else "POST", path, body) as response:
                headers = response.headers
                return _ProbeResponse(headers, await backend.read_json(response))
        except BackendError as error:
            self._had_outage = self._had_outage or _is_outage(error)
            self._was_key_rejected = self._was_key_rejected or error.status in _AUTH_ERROR_STATUSES
            # The traceback would retain the entire run in a reference cycle.
            return _ProbeResponse(headers or error.headers, {}, error.with_traceback(None))

    def _compute_key_digest(self) -> str:
        return compute_digest("probe", self._backend.endpoint.key)


def _is_outage(error: BackendError) -> bool:
    """Excludes timeouts: a server that hangs on an unknown path is up, and must not be probed again on every run."""
    return error.status in _OUTAGE_STATUSES or classify_network_failure(error) == "connection"
