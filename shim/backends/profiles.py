"""The kinds of backend: how each is recognized, and how it deviates from OpenAI's documented Responses API.

To handle a new deviation, add a field to `Profile` whose default is safe on an unknown server, and set it in the
`KINDS` entries that differ. Other modules test a profile's fields, never its kind.

Each `fetch_*_fields` function takes a model's name and its entry in GET /models, and returns model-specific values for
fields of `Profile`. It may raise LookupError, TypeError or ValueError if the server's JSON has another shape, in which
case the kind's defaults apply.
"""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Protocol
from urllib.parse import urlsplit

from shim.backends import endpoints
from shim.backends.models import AZURE_MODELS, MODEL_STUDIO_MODELS, OPENAI_MODELS, ModelTable
from shim.model.objects import Json

_PROVIDER_URLS = {"openai": "https://api.openai.com/v1", "xai": "https://api.x.ai/v1"}


class RequestFunction(Protocol):
    """Sends a GET, or a POST if `body` is given, to `path` under the server's root. Returns {} on an error."""

    async def __call__(self, path: str, body: Json | None = None) -> Json: ...


async def fetch_llama_cpp_fields(send_request: RequestFunction, model: str, entry: Json) -> Json:
    return {"context_tokens": int(entry["meta"]["n_ctx"])}


async def fetch_vllm_fields(send_request: RequestFunction, model: str, entry: Json) -> Json:
    return {"context_tokens": int(entry["max_model_len"])}


async def fetch_ollama_fields(send_request: RequestFunction, model: str, entry: Json) -> Json:
    """Loads `model` if it is not running, because Ollama determines the context size at load time."""

    async def fetch_context_sizes() -> list[int]:
        running = (await send_request("/api/ps"))["models"]
        return [int(item["context_length"]) for item in running if item["name"] in (model, f"{model}:latest")]

    if not (sizes := await fetch_context_sizes()):
        # A cloud model is never loaded.
        if "remote_host" in (details := await send_request("/api/show", {"model": model})):
            sizes = [int(size) for name, size in details["model_info"].items() if name.endswith(".context_length")]
        else:
            await send_request("/api/generate", {"model": model})  # With no prompt, nothing is generated.
            sizes = await fetch_context_sizes()
    return {"context_tokens": sizes[0]}


async def fetch_litellm_fields(
    send_request: RequestFunction, model: str, find_hosted_tools: Callable[[str], frozenset[str] | None]
) -> Json:
    """Derives the fields from the routes of `model`: LiteLLM may serve vector stores that this model cannot use."""
    entries = (await send_request("/model/info"))["data"]
    routes = [item["litellm_params"] for item in entries if item["model_name"] == model or not model]
    if not routes:
        return {}
    upstream_urls = [_find_passthrough_url(route) for route in routes]
    tools = [find_hosted_tools(url) if url else None for url in upstream_urls]
    if not model and any(tools):  # An upload has no model, and some of these routes could use it.
        return {}
    if all(tools):
        return {
            "hosted_tools": frozenset.intersection(*filter(None, tools)),
            "json_format": "text",
            "extends_last_answer": False,
        }
    # A self-hosted server may be llama.cpp, which accepts a format only in the Chat Completions shape.
    return {"hosted_tools": frozenset(), "json_format": "chat_in_extra_body" if all(upstream_urls) else "schema"}


def _find_passthrough_url(route: Json) -> str | None:
    """Returns the URL to which `route` forwards a Responses request unchanged, or None if it translates it."""
    model = re.sub(r"^(?=gpt-|o\d)", "openai/", route["model"])  # OpenAI's model names need no prefix.
    provider = route.get("custom_llm_provider") or model.partition("/")[0]
    if route.get("use_chat_completions_api") or provider not in ("azure", *_PROVIDER_URLS):
        return None
    return route.get("api_base") or _PROVIDER_URLS.get(provider)


ALL_TOOLS = frozenset({"file_search", "code_interpreter", "web_search", "image_generation"})
NO_TOOLS: frozenset[str] = frozenset()

_LITELLM_CREATED_TIMESTAMP = 1677610602  # LiteLLM reports it for every model.


@dataclass(frozen=True)
class ModelList:
    """A backend's response to GET /models. An error response has headers and no models."""

    headers: Mapping[str, str]
    models: list[Json]

    def has_owner(self, *owners: str) -> bool:
        return any(model.get("owned_by") in owners for model in self.models)


@dataclass(frozen=True)
class Profile:
    """The capabilities of one kind of backend or, after detection, of one model on one backend.

    Fields that the `profile` setting can override have the same names as its keys.
    """

    name: str

    # Detection
    matches_url: Callable[[str], object] = lambda url: False
    matches_model_list: Callable[[ModelList], bool] = lambda listed: False
    unique_path: tuple[str, str] | None = None
    """A path under the server's root that no other kind serves, and a key in its JSON response."""
    fetch_model_fields: Callable[[RequestFunction, str, Json], Awaitable[Json]] | None = None
    """Fetches the values of the fields that differ between models."""

    # Other APIs, each as a function of the base URL
    deployments_url: Callable[[str], str] | None = None
    """Azure's older APIs."""
    image_api_url: Callable[[str], str] | None = None
    """Model Studio's image API, which replaces the `image_generation` tool."""

    # Tools
    hosted_tools: frozenset[str] | None = None
    """The Responses tool types that it runs. None means that each must be probed."""
    has_foundry_tools: bool = False
    """Whether it runs Bing grounding, AI Search and the other tools that work through a project's connections."""
    has_containers: bool = True
    """Whether its code interpreter runs in a reusable container that accepts files."""
    needs_thinking_for_code: bool = False
    """Whether its models fail a response that has the code interpreter but not `enable_thinking`."""
    searches_one_vector_store_per_tool: bool = False
    needs_function_descriptions: bool = False
    takes_named_tool_choice: bool = True
    obeys_tool_choice_none: bool = False

    # Requests
    json_format: Literal["text", "schema", "chat", "chat_in_extra_body"] = "text"
    """How JSON output is requested: in `text.format`; the same, always with a schema; or as in Chat Completions."""
    refused_parameters: frozenset[str] = frozenset()
    needs_output_after_each_call: bool = False
    """Whether each function call in the input must be followed directly by its output."""
    extends_last_answer: bool = False
    """Whether it continues an assistant message that ends the input, instead of starting a new one."""
    takes_back_own_items: bool = True
    """Whether it accepts output items, such as reasoning, that are replayed as input."""
    ignores_file_ids: bool = False
    """Whether it silently ignores an image that is referenced by file id."""

    # Prompt cache
    cache_breakpoint_models: tuple[str, ...] = ()
    """The name prefixes of the models that accept `prompt_cache_breakpoint`."""
    cache_headers: tuple[tuple[str, str], ...] = ()

    # Limits and errors
    context_tokens: int | None = None
    """The model's context size, which covers input and output."""
    cuts_input_silently: bool = False
    """Whether it truncates input that exceeds the context size without an error."""
    reports_truncated_output: bool = False
    """Whether it reliably marks a response that reached a token limit as incomplete."""
    throttle_codes: frozenset[str] = frozenset()
    """Error codes that mean a transient rate limit here, and something else at OpenAI."""

    # Models
    model_table: ModelTable | None = None
    lists_every_model: bool = True
    """Whether GET /models lists every model name that it accepts."""
    uses_deployment_names: bool = False
    """Whether a request's `model` is a deployment name, which may differ from the model's name."""
    listed_models: tuple[str, ...] = ()


def has_openai_headers(headers: Mapping[str, str]) -> bool:
    """Returns whether `headers` come from OpenAI, which also sends them on error responses."""
    return any(name in headers for name in ("openai-version", "openai-project", "openai-organization"))


def _build_host_matcher(pattern: str) -> Callable[[str], object]:
    return lambda url: re.fullmatch(pattern, urlsplit(url).hostname or "")


def _is_foundry_project_url(url: str) -> bool:
    """Returns whether `url` is a Foundry project's. Behind a proxy, the full path still identifies one."""
    has_full_path = re.search(r"/api/projects/[^/]+/openai/v1$", url)
    return bool(has_full_path) or (endpoints.is_azure_host(url) and "/api/projects/" in url)


_REFERENCE_PROFILE = Profile("", hosted_tools=ALL_TOOLS, obeys_tool_choice_none=True, reports_truncated_output=True)
_AZURE_PROFILE = replace(
    _REFERENCE_PROFILE,
    name="Azure OpenAI",
    matches_url=endpoints.is_azure_host,
    deployments_url=endpoints.build_azure_deployments_url,
    model_table=AZURE_MODELS,
    lists_every_model=False,
    uses_deployment_names=True,
)

KINDS = {
    "openai": replace(
        _REFERENCE_PROFILE,
        name="OpenAI",
        matches_url=_build_host_matcher(r"(\w+\.)?api\.openai\.com"),
        matches_model_list=lambda listed: has_openai_headers(listed.headers) or listed.has_owner("openai-internal"),
        cache_breakpoint_models=("gpt-5.6", "gpt-6"),
        model_table=OPENAI_MODELS,
    ),
    "foundry": replace(
        _AZURE_PROFILE,
        name="Azure AI Foundry",
        matches_url=_is_foundry_project_url,
        has_foundry_tools=True,
        takes_back_own_items=False,
    ),
    "azure": _AZURE_PROFILE,
    "model-studio": Profile(
        "Model Studio",
        matches_url=endpoints.is_model_studio,
        image_api_url=endpoints.build_model_studio_native_url,
        hosted_tools=ALL_TOOLS,
        has_containers=False,
        needs_thinking_for_code=True,
        searches_one_vector_store_per_tool=True,
        needs_function_descriptions=True,
        takes_named_tool_choice=False,
        obeys_tool_choice_none=True,
        needs_output_after_each_call=True,
        refused_parameters=frozenset({"prompt_cache_key"}),
        cache_headers=(("x-dashscope-session-cache", "enable"),),
        throttle_codes=frozenset({"insufficient_quota"}),
        model_table=MODEL_STUDIO_MODELS,
        lists_every_model=False,
    ),
    "xai": Profile(
        "xAI",
        matches_url=_build_host_matcher(r"([\w-]+\.)?api\.x\.ai"),
        matches_model_list=lambda listed: listed.has_owner("xai"),
        hosted_tools=frozenset({"file_search", "code_interpreter", "web_search"}),
        has_containers=False,
        refused_parameters=frozenset({"metadata"}),
        lists_every_model=False,  # Aliases are not listed.
    ),
    "vllm": Profile(
        "vLLM",
        matches_model_list=lambda listed: listed.has_owner("vllm"),
        fetch_model_fields=fetch_vllm_fields,
        hosted_tools=NO_TOOLS,
        takes_named_tool_choice=False,
        json_format="schema",
    ),
    "llama.cpp": Profile(
        "llama.cpp",
        matches_model_list=lambda listed: listed.has_owner("llamacpp") or listed.headers.get("server") == "llama.cpp",
        fetch_model_fields=fetch_llama_cpp_fields,
        hosted_tools=NO_TOOLS,
        takes_named_tool_choice=False,
        json_format="chat",
        extends_last_answer=True,
        lists_every_model=False,  # It accepts any model name.
    ),
    "ollama": Profile(
        "Ollama",
        matches_model_list=lambda listed: listed.has_owner("library"),
        unique_path=("/api/ps", "models"),
        fetch_model_fields=fetch_ollama_fields,
        hosted_tools=NO_TOOLS,
        takes_named_tool_choice=False,
        json_format="schema",
        extends_last_answer=True,
        ignores_file_ids=True,
        context_tokens=4096,  # Its smallest default, for a proxy that hides the real size.
        cuts_input_silently=True,
    ),
    "litellm": Profile(
        "LiteLLM",
        matches_model_list=lambda listed: (
            bool(listed.models) and all(item.get("created") == _LITELLM_CREATED_TIMESTAMP for item in listed.models)
        ),
        fetch_model_fields=lambda send_request, model, entry: fetch_litellm_fields(
            send_request, model, _find_hosted_tools
        ),
        takes_named_tool_choice=False,
        json_format="schema",
        extends_last_answer=True,
        lists_every_model=False,  # A route may have a wildcard.
    ),
    "ogx": Profile(
        "OGX",
        matches_model_list=lambda listed: listed.has_owner("ogx", "llama_stack"),
        takes_named_tool_choice=False,
        json_format="schema",
        extends_last_answer=True,
    ),
    "standard": Profile("a server of no known kind", model_table=OPENAI_MODELS),
}
"""Each kind's profile by its name in the `profile` setting. Detection selects the first match."""


def find_profile_by_url(url: str) -> Profile | None:
    return next((kind for kind in KINDS.values() if kind.matches_url(url)), None)


def find_profile_by_model_list(model_list: ModelList) -> Profile | None:
    return next((kind for kind in KINDS.values() if kind.matches_model_list(model_list)), None)


def get_fallback_profile(url: str, model_list: ModelList | None = None) -> Profile:
    """Returns the profile of a server whose kind is unrecognized or not yet probed."""
    has_owners = model_list and any("owned_by" in model for model in model_list.models)
    if endpoints.has_azure_path(url) and not has_owners:  # Probably a proxy for Azure, which omits `owned_by`.
        return replace(_AZURE_PROFILE, hosted_tools=None, obeys_tool_choice_none=False, reports_truncated_output=False)
    return KINDS["standard"]


def _find_hosted_tools(url: str) -> frozenset[str] | None:
    """Returns the tools of the hosted service at `url`, or None if `url` matches no hosted service."""
    return kind.hosted_tools if (kind := find_profile_by_url(url)) else None


def get_default_input_tokens(model: str) -> int:
    """Returns the input token limit for a `model` whose server does not report its context size."""
    if model.startswith(("gpt-5", "gpt-6")):
        return 250_000  # Above 272,000, a request is rejected or costs double. The margin covers estimation error.
    return 1_000_000 if model.startswith("gpt-4.1") else 112_000  # Most models allow 128,000, including output.
