"""`install` and `uninstall`: process-wide patches that make every SDK client handle Assistants requests.

Each SDK is patched when it is imported, so a program loads only the SDKs that it uses.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

import wrapt

from shim.sdk import azure_clients, dashscope_hooks

if TYPE_CHECKING:
    from typing import Unpack

    from shim.app.application import App
    from shim.settings.keywords import SettingsKeywords

_get_app: Callable[[], App] | None = None
"""The function that returns the process's App, or None while shim is not installed."""

_explicit_app: App | None = None
"""The App that `install` last created, which a later call with new settings replaces."""

_originals: dict[tuple[object, str], object] = {}
"""The value that each patch replaced, by the patched class or module and the attribute's name."""

_INHERITED = object()
"""The entry in `_originals` for an attribute that the patched class did not define itself."""


def install(**settings: Unpack[SettingsKeywords]) -> None:
    """Makes every openai, dashscope and azure-ai-agents client in the process handle Assistants requests.

    A second call retains the settings of the first, unless `settings` are passed.
    """
    global _explicit_app
    if settings or _get_app is None:
        app = _create_app(_explicit_app, **settings)
        _explicit_app = app
        _register_import_hooks(lambda: app)


def install_lazily() -> None:
    """Installs shim, but loads the settings at the first request, after the program has loaded its .env file."""
    _register_import_hooks(cache(_create_app))


def uninstall() -> None:
    """Reverts `install`. Active runs continue, and clients from `shim.OpenAI` or `shim.wrap` are unaffected."""
    global _get_app, _explicit_app
    _get_app = _explicit_app = None
    while _originals:
        (target, name), original = _originals.popitem()
        if original is _INHERITED:
            delattr(target, name)
        else:
            setattr(target, name, original)


def get_installed_app() -> App | None:
    """Returns the process's App, or None while shim is not installed."""
    return _get_app() if _get_app else None


def _create_app(previous_app: App | None = None, /, **settings: Unpack[SettingsKeywords]) -> App:
    from shim.app.application import App

    return App(previous_app, **settings)


def _register_import_hooks(get_app: Callable[[], App]) -> None:
    global _get_app
    _get_app = get_app
    wrapt.register_post_import_hook(_patch_openai, "openai")
    for name in dashscope_hooks.HTTP_MODULES:
        wrapt.register_post_import_hook(_patch_dashscope, name)
    for name in ("azure.ai.agents", "azure.ai.agents.aio"):
        wrapt.register_post_import_hook(_patch_foundry, name)
    for name in ("azure.ai.projects", "azure.ai.projects.aio"):
        wrapt.register_post_import_hook(_patch_foundry_hubs, name)
    wrapt.register_post_import_hook(_patch_foundry_parser, "azure.ai.agents")


def _patch_openai(openai: ModuleType) -> None:
    from shim.clients.interception import build_interceptors

    for client_class in (openai.OpenAI, openai.AsyncOpenAI):
        for name, method in build_interceptors(client_class, lambda client: get_installed_app()).items():
            _patch_attribute(client_class, name, method)


def _patch_dashscope(module: ModuleType) -> None:
    from shim.clients.dashscope_transport import RequestsModuleProxy

    _patch_attribute(module, dashscope_hooks.REQUESTS_GLOBAL, RequestsModuleProxy(get_installed_app))


def _patch_foundry(module: ModuleType) -> None:
    operation_classes = [getattr(module.operations, name) for name in module.operations.__all__]
    _wrap_transports(module, module.AgentsClient, *operation_classes)


def _patch_foundry_hubs(module: ModuleType) -> None:
    """Patches hub-based project clients, so that shim can reject their requests.

    Other project clients create an `AgentsClient`, which `_patch_foundry` covers.
    """
    if hasattr(module.AIProjectClient, "from_connection_string"):
        _wrap_transports(module, module.operations.AgentsOperations)


def _wrap_transports(module: ModuleType, *classes: type) -> None:
    def get_transport_class() -> Any:
        from shim.clients import foundry_transport

        return foundry_transport.AsyncTransport if module.__name__.endswith(".aio") else foundry_transport.Transport

    attribute = azure_clients.build_transport_wrapping_property(
        is_wrapped=lambda transport: isinstance(transport, get_transport_class()),
        wrap=lambda client: get_transport_class()(get_installed_app, client),
    )
    for target in classes:
        _patch_attribute(target, azure_clients.PIPELINE_CLIENT_ATTRIBUTE, attribute)


def _patch_foundry_parser(module: ModuleType) -> None:
    from shim.sdk.azure_deltas import PARSER_MODULE, PARSER_NAME, build_fast_delta_parser

    if sdk_parser := getattr(PARSER_MODULE, PARSER_NAME, None):
        _patch_attribute(PARSER_MODULE, PARSER_NAME, build_fast_delta_parser(sdk_parser))


def _patch_attribute(target: object, name: str, value: object) -> None:
    # An import hook cannot be unregistered, so it may run after `uninstall`, or once for each `install`.
    if _get_app is None or (target, name) in _originals:
        return
    _originals[target, name] = vars(target).get(name, _INHERITED)
    setattr(target, name, value)
