"""The check that an optional dependency is installed, before the code that needs it is imported."""

from functools import cache
from importlib.util import find_spec

from shim.model.errors import ShimError


@cache
def require_extra(extra: str, *modules: str) -> None:
    """Raises ShimError, with the command that installs `extra`, if a top-level module is missing. Imports none."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ShimError(
            f"This feature needs the {extra} extra (missing: {', '.join(missing)}). "
            f"Install it with: pip install 'assistants-shim[{extra}]'"
        )
