"""Environment variables from the process and, at lower precedence, from `.env`. `os.environ` is never modified."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from pydantic_settings import BaseSettings, DotEnvSettingsSource

from shim.model.errors import SettingsError
from shim.settings.startup_environment import (
    SDK_KEY_VARIABLES,
    get_startup_value,
    had_startup_value,
    was_set_at_startup,
)


@dataclass(frozen=True)
class Environment:
    """The live `os.environ`, over a snapshot of one `.env` file."""

    dotenv_path: Path
    dotenv_text: str = field(default="", repr=False)
    dotenv_variables: Mapping[str, str] = field(default_factory=dict, repr=False)

    def get_variable(self, name: str) -> str:
        """Returns the stripped value, or "". As with `load_dotenv`, an empty process variable overrides the file's."""
        return os.environ.get(name, self.dotenv_variables.get(name, "")).strip()

    def describe_missing_variable(self, name: str) -> str | None:
        """Returns the error text for a key variable that is unset or empty, or None if it has a value."""
        if self.get_variable(name):
            return None
        is_name = re.fullmatch(r"[A-Z][A-Z0-9_]*", name)  # Otherwise it may be the key itself, which is not printed.
        return f"the environment variable {name} is not set" if is_name else "it must name a variable that is set"

    def is_operator_key(self, key: str, extra_names: Collection[str]) -> bool:
        """Returns whether `key` is an operator key. `extra_names` are key variables in addition to the SDKs'."""
        names = (*SDK_KEY_VARIABLES, *extra_names)
        # A running app continues to use the key that it loaded from `.env`, so the file's first version counts too.
        first_version = _first_environments.get(self.dotenv_path, self)
        return bool(key) and (
            any(had_startup_value(name, key) for name in names)
            or key in self.list_operator_keys(extra_names) | first_version.list_operator_keys(extra_names)
        )

    def list_operator_keys(self, extra_names: Collection[str]) -> set[str]:
        """Returns the values that the key variables had at start-up, or have in this version of `.env`."""
        keys = set()
        for name in (*SDK_KEY_VARIABLES, *extra_names):
            dotenv_value = self.dotenv_variables.get(name, "")
            if was_set_at_startup(name):  # The value that it overrides may be a public placeholder.
                keys.add(get_startup_value(name).strip())
            elif dotenv_value in self.dotenv_text:  # `${NAME}` may have expanded to a customer's key.
                keys.add(dotenv_value.strip())
        return keys - {""}


_first_environments: dict[Path, Environment] = {}
"""The first version of each `.env` file that this process has read."""


def get_dotenv_path() -> Path:
    return Path(".env").absolute()


def load_environment(dotenv_path: Path | None = None) -> Environment:
    """Reads `dotenv_path`, by default `.env` in the working directory. Raises SettingsError if it is unreadable."""
    path = dotenv_path or get_dotenv_path()
    try:
        return _parse_dotenv(path, read_text_file(path)) if os.path.isfile(path) else Environment(path)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error}") from None


def read_text_file(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SettingsError(f"Cannot read {path}: it is not UTF-8. Save it again as UTF-8.") from None


@lru_cache(maxsize=4)  # Some apps create a client for each request.
def _parse_dotenv(path: Path, text: str) -> Environment:
    source = DotEnvSettingsSource(BaseSettings, env_file=path, env_file_encoding="utf-8-sig", case_sensitive=True)
    environment = Environment(path, text, {name: value for name, value in source.env_vars.items() if value is not None})
    _first_environments.setdefault(path, environment)
    return environment
