"""Loads the settings. In order of precedence: keyword arguments, the environment, `.env`, and shim.toml.

The one exception is a rollout's `percent = 0` in shim.toml, the only source that can be edited in every running app.

It also detects a setting in the wrong table of shim.toml. TOML assigns a key to the nearest table header above it, so a
line appended to the file joins the last table. In a table that accepts any key, such as `[models]`, validation alone
would accept that line and the setting would have no effect.
"""

import difflib
import logging
import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_settings import EnvSettingsSource

from shim.model.errors import SettingsError
from shim.settings import schema
from shim.settings.environment import Environment, load_environment, read_text_file
from shim.settings.schema import Settings

logger = logging.getLogger("shim")

TablePath = tuple[str, ...]

_SCHEMAS: dict[str, type[BaseModel]] = {
    "": schema.Settings,
    "rollout": schema.Rollout,
    "rollout.allow": schema.ThreadSelector,
    "rollout.deny": schema.ThreadSelector,
    "gateway": schema.Gateway,
    "gateway.tenants.NAME": schema.Tenant,
    "sandbox": schema.SandboxSettings,
    "profile": schema.ProfileSettings,
    "backends.NAME": schema.BackendSettings,
    "backends.NAME.profile": schema.ProfileSettings,
    "models.NAME": schema.ModelOverride,
    "backends.NAME.models.NAME": schema.ModelOverride,
}
_KEYS_BY_TABLE = {
    table: {field.alias or name for name, field in schema.model_fields.items()} for table, schema in _SCHEMAS.items()
}
# A declared assistant is validated by its dialect. These are its fields that are also names of settings.
_KEYS_BY_TABLE["assistants.NAME"] = {*schema.ModelOverride.model_fields, "metadata"}
_NAME_KEYED_TABLES = ("models", "assistants", "backends", "backends.NAME.models", "gateway.tenants")


def describe_misplaced_setting(document: dict[str, Any], text: str) -> str | None:
    """Returns the error text for the first misplaced setting in `document`, which was parsed from `text`."""
    text_below_header = "".join(re.split(r"^[ \t]*\[", text, maxsplit=1, flags=re.MULTILINE)[1:])
    for path, pattern, key, value in _iterate_keys(document, (), ""):
        expected_table = next((table for table, keys in _KEYS_BY_TABLE.items() if key in keys), None)
        if expected_table is None:
            continue
        hint = ""
        if pattern in _KEYS_BY_TABLE:
            is_misplaced = key not in _KEYS_BY_TABLE[pattern]
        elif pattern in _NAME_KEYED_TABLES:
            is_misplaced = not isinstance(value, dict)  # A backend or tenant may be named "sandbox".
        else:
            is_bare_line = re.search(rf"^[ \t]*{key}[ \t]*=", text_below_header, re.MULTILINE)
            is_misplaced = bool(is_bare_line) and _is_top_level_setting(key, value)
            hint = f' If it is data of that table, quote the key: "{key}".'
        if is_misplaced:
            actual = f"under [{'.'.join(path)}]" if path else "at the top level"
            expected = (
                f"under [{expected_table}]" if expected_table else "at the top of the file, above the first [table]"
            )
            return f"the setting '{key}' is {actual}, but belongs {expected}.{hint}"
    return None


def _iterate_keys(table: dict[str, Any], path: TablePath, pattern: str) -> Iterator[tuple[TablePath, str, str, Any]]:
    """Yields each key and value with its table's path, and with that path as a pattern that has NAME for user names."""
    for key, value in table.items():
        yield path, pattern, key, value
        child_pattern = f"{pattern}.{'NAME' if pattern in _NAME_KEYED_TABLES else key}".removeprefix(".")
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, dict):
                yield from _iterate_keys(child, (*path, key), child_pattern)


def _is_top_level_setting(key: str, value: object) -> bool:
    """Whether an entry of free-form data, such as metadata or a JSON schema, is valid as a top-level setting."""
    if isinstance(value, dict):
        return False
    try:
        schema.Settings.model_validate({key: {"percent": value} if key == "rollout" else value})
    except ValidationError:
        return False
    return True


_VARIABLE_PREFIX = "SHIM_"
_TARGET_SELECTION_KEYS = {"percent", "decide", "allow"}
"""The keys of a rollout that can send a thread to its target backend."""


def get_config_path(environment: Environment | None = None) -> Path:
    return Path((environment or load_environment()).get_variable("SHIM_CONFIG") or "shim.toml")


def load_settings(path: Path | None = None, /, **keywords: Any) -> Settings:
    """Loads the settings of the working directory. Raises SettingsError."""
    environment = load_environment()
    settings = merge_settings(path or get_config_path(environment), environment, keywords)
    _reject_misspelt_variables(settings)
    return settings


def merge_settings(path: Path, environment: Environment, keywords: Mapping[str, Any]) -> Settings:
    """Combines and validates the TOML file at `path`, `environment` and `keywords`. Raises SettingsError."""
    variables_by_source = _get_variables_by_source(environment)
    file_source = f"in {path}"
    sources = {
        file_source: _read_config_file(path) if path.exists() or environment.get_variable("SHIM_CONFIG") else {},
        **{source: _parse_variables(variables) for source, variables in variables_by_source.items()},
        "given as a keyword": {name: value for name, value in keywords.items() if value is not None},
    }
    settings = _validate_sources(sources, variables_by_source)
    if _is_rolled_back(sources[file_source]):
        for source, values in sources.items():
            rollout = _expand_rollout(values.get("rollout", {}))
            if source != file_source and rollout.keys() & _TARGET_SELECTION_KEYS:
                values["rollout"] = {key: rollout[key] for key in rollout.keys() - _TARGET_SELECTION_KEYS}
        requested_rollout, settings = settings.rollout, _validate_sources(sources, variables_by_source)
        if settings.rollout != requested_rollout:
            _warn_of_rollback_once(path.absolute())
    settings.bind_environment(environment)
    return settings


def _is_rolled_back(file_values: Mapping[str, Any]) -> bool:
    """Returns whether the file sets the rollout's `percent` to 0."""
    try:
        return schema.Rollout(percent=_expand_rollout(file_values["rollout"])["percent"]).percent == 0
    except (KeyError, ValidationError):
        return False


@cache  # Some apps create a client for each request.
def _warn_of_rollback_once(path: Path) -> None:
    logger.warning(
        "The rollout's percent = 0 in %s overrides SHIM_ROLLOUT and the rollout keyword. Remove that line to use them.",
        path,
    )


def _validate_sources(sources: dict[str, dict[str, Any]], variable_sources: Collection[str]) -> Settings:
    """Merges `sources`, of which the last takes precedence. `variable_sources` names those that are variables."""
    merged = {name: value for values in sources.values() for name, value in values.items()}
    # A percentage or a function overrides only that key of the file's table.
    if tables := [_expand_rollout(values["rollout"]) for values in sources.values() if "rollout" in values]:
        merged["rollout"] = {key: value for table in tables for key, value in table.items()}
    try:
        return Settings.model_validate(merged)
    except ValidationError as error:
        problem = error.errors()[0]
        source = next(source for source, values in reversed(sources.items()) if problem["loc"][0] in values)
        if problem["loc"][0] == "rollout" and problem["loc"][1:] != ("percent",):
            source = next(source for source, values in sources.items() if "rollout" in values)
        name = ".".join(map(str, problem["loc"]))
        name = _VARIABLE_PREFIX + name.upper().removesuffix(".PERCENT") if source in variable_sources else name
        # The message and its cause omit the value, which may contain a password.
        if problem["type"] == "extra_forbidden":
            raise SettingsError(f"Unknown setting '{name}' {source}.") from None
        raise SettingsError(
            f"Bad value for '{name}' {source}: {problem['msg'].removeprefix('Value error, ')}."
        ) from None


def _expand_rollout(value: Any) -> dict[str, Any]:
    """Returns the table for a `rollout` setting, which is a percentage, a function or a table."""
    return value if isinstance(value, dict) else {"decide" if callable(value) else "percent": value}


def _read_config_file(path: Path) -> dict[str, Any]:
    try:
        text = read_text_file(path)
        values = tomllib.loads(text)
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise SettingsError(f"Cannot read {path}: {error}") from None
    if problem := describe_misplaced_setting(values, text):
        raise SettingsError(f"In {path}, {problem}")
    # A relative SQLite path is resolved against the file's directory, not the working directory.
    database_path = str(values.get("store", "")).partition("sqlite:///")[2]
    if database_path and database_path != ":memory:":
        values["store"] = f"sqlite:///{path.absolute().parent / Path(database_path).expanduser()}"
    return values


def _get_variables_by_source(environment: Environment) -> dict[str, dict[str, str]]:
    """Returns the SHIM_ variables of `.env` that the process does not override, and then those of the process."""
    from_process = {name: os.environ[name] for name in os.environ if name.upper().startswith(_VARIABLE_PREFIX)}
    from_dotenv = {
        name: value
        for name, value in environment.dotenv_variables.items()
        if name.upper().startswith(_VARIABLE_PREFIX) and name not in from_process
    }
    return {f"in {environment.dotenv_path}": from_dotenv, "in the environment": from_process}


def _parse_variables(variables: Mapping[str, str]) -> dict[str, Any]:
    if not variables:
        return {}
    source = EnvSettingsSource(Settings)
    source.env_vars = {name.lower(): value for name, value in variables.items() if value}
    try:
        return source()
    except ValueError as error:
        raise SettingsError(f"A SHIM_ variable that contains a table must be JSON: {error}.") from None


def _reject_misspelt_variables(settings: Settings) -> None:
    """Raises SettingsError for a SHIM_ variable that resembles a setting's name and that no setting refers to.

    Other programs use the SHIM_ prefix too, so other unknown names are ignored.
    """
    valid_names = ["CONFIG", *map(str.upper, Settings.model_fields)]
    for source, variables in _get_variables_by_source(settings.environment).items():
        for variable in variables.keys() - settings.list_key_variables():
            name = variable.removeprefix(_VARIABLE_PREFIX)
            if name not in valid_names and (matches := difflib.get_close_matches(name, valid_names, n=1, cutoff=0.7)):
                raise SettingsError(
                    f"Unknown setting '{variable}' {source}. Did you mean {_VARIABLE_PREFIX}{matches[0]}?"
                )
