"""A library that runs code written for the Assistants API on any Responses API backend."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shim import testing
    from shim.clients.callbacks import dispatch, translate
    from shim.clients.drop_in import AsyncAzureOpenAI, AsyncOpenAI, AzureOpenAI, OpenAI, wrap
    from shim.clients.history import history
    from shim.clients.installation import install, uninstall
    from shim.model.errors import SettingsError, ShimError

__all__ = [
    "AsyncAzureOpenAI",
    "AsyncOpenAI",
    "AzureOpenAI",
    "OpenAI",
    "SettingsError",
    "ShimError",
    "dispatch",
    "history",
    "install",
    "testing",
    "translate",
    "uninstall",
    "wrap",
]

importlib.import_module("shim.settings.startup_environment")  # Snapshots `os.environ` before the app changes it.

# Each name is imported on first use, to keep `import shim` fast.
_NAMES_BY_MODULE = {
    "shim.clients.callbacks": ("dispatch", "translate"),
    "shim.clients.drop_in": ("AsyncAzureOpenAI", "AsyncOpenAI", "AzureOpenAI", "OpenAI", "wrap"),
    "shim.clients.history": ("history",),
    "shim.clients.installation": ("install", "uninstall"),
    "shim.model.errors": ("SettingsError", "ShimError"),
}

# A type checker would accept every misspelled name if `__getattr__` were visible to it.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "testing":
            return importlib.import_module("shim.testing")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = getattr(importlib.import_module(module), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module 'shim' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__


importlib.import_module("concurrent.futures.thread")  # Python rejects this import inside an exit handler.
