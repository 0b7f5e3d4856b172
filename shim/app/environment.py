"""The backend connection that commands and the gateway take from the SDKs' environment variables."""

from shim.backends import endpoints
from shim.backends.endpoints import Endpoint
from shim.engine.context import ClientConnection
from shim.model.errors import InvalidRequestError
from shim.runtime.threads import ThreadRuntime, get_shared_http_client
from shim.settings.environment import Environment, load_environment

DEFAULT_URL = "https://api.openai.com/v1"

_ProviderEndpoints = tuple[Endpoint, str]
"""A provider's Assistants API endpoint, and the base URL of its Responses API."""


def build_environment_connection(dialect: str = "openai", environment: Environment | None = None) -> ClientConnection:
    """Returns the connection that the SDKs' environment variables configure.

    The variables of the provider of `dialect` take precedence, and then OpenAI's, Azure's and DashScope's.
    """
    endpoint, responses_url = _select_provider_endpoints(dialect, environment or load_environment())
    return ClientConnection(endpoint, responses_url, lambda streamed: ThreadRuntime(get_shared_http_client()))


def reject_unconfigured_backend(endpoint: Endpoint) -> None:
    """Raises InvalidRequestError if `endpoint` is `DEFAULT_URL` with no key, since nobody selected that provider."""
    if endpoint.url == DEFAULT_URL and not endpoint.key:
        raise InvalidRequestError(
            f"Nothing was sent: the backend would be {DEFAULT_URL}, with no key. Set what your app uses: OPENAI_API_KEY "
            "or OPENAI_BASE_URL, AZURE_OPENAI_ENDPOINT, DASHSCOPE_API_KEY, or the settings backend_url and backend_key."
        )


def _select_provider_endpoints(dialect: str, environment: Environment) -> _ProviderEndpoints:
    get_variable = environment.get_variable
    azure_url, has_dashscope_key = get_variable("AZURE_OPENAI_ENDPOINT"), get_variable("DASHSCOPE_API_KEY")
    if dialect == "dashscope" and (has_dashscope_key or get_variable("DASHSCOPE_HTTP_BASE_URL")):
        return _build_dashscope_endpoints(environment)
    has_openai = get_variable("OPENAI_API_KEY") or get_variable("OPENAI_BASE_URL")
    if azure_url and (dialect == "foundry" or not has_openai):
        return _build_azure_endpoints(environment, azure_url)
    return (
        _build_dashscope_endpoints(environment)
        if has_dashscope_key and not has_openai
        else _build_openai_endpoints(environment)
    )


def _build_openai_endpoints(environment: Environment) -> _ProviderEndpoints:
    url = (environment.get_variable("OPENAI_BASE_URL") or DEFAULT_URL).rstrip("/")
    return Endpoint(url, _build_bearer_headers(environment.get_variable("OPENAI_API_KEY"))), url


def _build_azure_endpoints(environment: Environment, resource_url: str) -> _ProviderEndpoints:
    key, url = environment.get_variable("AZURE_OPENAI_API_KEY"), f"{resource_url.rstrip('/')}/openai"
    headers = {"api-key": key} if key else _build_bearer_headers(environment.get_variable("AZURE_OPENAI_AD_TOKEN"))
    return Endpoint(url, headers), endpoints.build_azure_responses_url(url)


def _build_dashscope_endpoints(environment: Environment) -> _ProviderEndpoints:
    url = (environment.get_variable("DASHSCOPE_HTTP_BASE_URL") or "https://dashscope.aliyuncs.com/api/v1").rstrip("/")
    headers = _build_bearer_headers(environment.get_variable("DASHSCOPE_API_KEY"))
    return Endpoint(url, headers), endpoints.build_model_studio_responses_url(url)


def _build_bearer_headers(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}
