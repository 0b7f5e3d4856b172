"""The gateway as an ASGI app: `uvicorn shim.gateway:app`, or `create_app(**settings)`."""

from typing import TYPE_CHECKING

from starlette.applications import Starlette

from shim.gateway.asgi import create_app

__all__ = ["create_app"]

app: Starlette
"""The gateway, configured by the environment and shim.toml. It is created lazily, since the settings may be invalid."""


# A type checker that saw `__getattr__` would accept every misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Starlette:
        if name != "app":
            raise AttributeError(f"module 'shim.gateway' has no attribute '{name}'")
        global app
        app = create_app()
        return app
