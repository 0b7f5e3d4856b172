"""Access to the transport in an Azure client's pipeline, regardless of when or how the client was created."""

from collections.abc import Callable
from typing import Any, NamedTuple

PIPELINE_CLIENT_ATTRIBUTE = "_client"
"""The attribute through which a client and each of its operation groups send every request."""


class ClientSettings(NamedTuple):
    """The configuration that a client was created with."""

    endpoint: str
    transport: Any
    retries: int
    uses_environment: bool


def build_transport_wrapping_property(
    is_wrapped: Callable[[object], bool], wrap: Callable[[ClientSettings], object]
) -> property:
    """Returns a property for `PIPELINE_CLIENT_ATTRIBUTE` that replaces the transport with `wrap(...)` on first use."""

    def get_client(instance: Any) -> Any:
        if PIPELINE_CLIENT_ATTRIBUTE not in vars(instance):
            raise AttributeError(PIPELINE_CLIENT_ATTRIBUTE)
        client = vars(instance)[PIPELINE_CLIENT_ATTRIBUTE]
        container, name = _locate_transport(client._pipeline)
        if not is_wrapped(transport := getattr(container, name)):
            policies = client._pipeline._impl_policies
            retries = next((policy.total_retries for policy in policies if hasattr(policy, "total_retries")), 0)
            uses_environment = getattr(transport, "_use_env_settings", True)
            setattr(
                container, name, wrap(ClientSettings(instance._config.endpoint, transport, retries, uses_environment))
            )
        return client

    def set_client(instance: Any, client: object) -> None:
        vars(instance)[PIPELINE_CLIENT_ATTRIBUTE] = client

    return property(get_client, set_client)


def _locate_transport(pipeline: Any) -> tuple[object, str]:
    """Returns the object and attribute name of the transport that receives the requests of `pipeline`."""
    if not pipeline._impl_policies:
        return pipeline, "_transport"
    # A policy that several clients share links to the newest client's pipeline, so the chain must be traversed.
    node = pipeline._impl_policies[0]
    while not hasattr(node, "_sender"):
        node = node.next
    return node, "_sender"
