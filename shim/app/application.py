"""`App`: the settings and the store that the calls of one client, installation or gateway share."""

import logging
from typing import Any, NamedTuple

from shim.app.environment import build_environment_connection
from shim.app.image_links import build_local_image_url
from shim.dialects import registry
from shim.dialects.base import Dialect
from shim.engine.context import CallContext, ClientConnection, DeclaredAssistants
from shim.engine.operations import child_runs
from shim.legacy import service as legacy_service
from shim.model.credential import Credential
from shim.model.errors import SettingsError
from shim.settings.environment import get_dotenv_path, load_environment
from shim.settings.loading import get_config_path, load_settings, merge_settings
from shim.settings.schema import Settings
from shim.settings.watching import MAX_SAVE_SECONDS, FileState, WatchedFile
from shim.store.database import Database, open_database

logger = logging.getLogger("shim")


class _LoadedSettings(NamedTuple):
    """Loaded settings, with their declared assistants parsed."""

    settings: Settings
    declarations: DeclaredAssistants


class App:
    """Settings and their store, from which each call's context is created."""

    def __init__(self, previous_app: "App | None" = None, /, **keywords: Any) -> None:
        """`previous_app` is the App that the same client or installation had before it received new settings."""
        self._keywords = keywords
        self._config_file = WatchedFile(get_config_path().absolute())
        self._dotenv_file = WatchedFile(get_dotenv_path())
        self._file_states = self._read_file_states()
        self._loaded = _validate_settings(load_settings(**keywords))
        store = self._loaded.settings.store
        self.database: Database
        if previous_app and previous_app.settings.store == store:
            self.database = previous_app.database
        else:
            # An in-memory store passed as a keyword is private to that client, as an app's tests expect.
            self.database = open_database(store, shares_memory=not keywords.get("store"))

    @property
    def settings(self) -> Settings:
        return self._refresh_settings().settings

    def _refresh_settings(self) -> _LoadedSettings:
        """Returns the current settings, reloading them if shim.toml or `.env` has changed."""
        if (states := self._read_file_states()) != self._file_states:
            try:
                loaded = self._reload_settings(*states)
                if self._read_file_states() != states:  # A file may have been read while it was truncated.
                    return self._loaded
                self._loaded = loaded
            except SettingsError as error:
                logger.error("Keeping the last good settings. %s", error)
            self._file_states = states
        return self._loaded

    def _read_file_states(self) -> tuple[FileState, FileState]:
        return self._config_file.read_state(), self._dotenv_file.read_state()

    def _reload_settings(self, config_state: FileState, dotenv_state: FileState) -> _LoadedSettings:
        # Editors truncate or remove a file while saving it, which must not move every thread to the rollout's target.
        if config_state == "unavailable":
            raise SettingsError(
                f"{self._config_file.path} is missing or empty. It counts as empty after {MAX_SAVE_SECONDS:g} seconds, "
                "if its directory is readable."
            )
        previous = self._loaded.settings
        environment = (
            previous.environment if dotenv_state == "unavailable" else load_environment(self._dotenv_file.path)
        )
        updated = merge_settings(self._config_file.path, environment, self._keywords)
        loaded = _validate_settings(updated)
        if (updated.store, updated.tenant) != (previous.store, previous.tenant):
            logger.warning("A change of store or tenant takes effect at the next start")
        # A run that is waiting for tool outputs may be on a backend that was removed from the settings.
        retained = {
            "store": previous.store,
            "tenant": previous.tenant,
            "backends": previous.backends | updated.backends,
        }
        return loaded._replace(settings=updated.model_copy(update=retained))

    def create_context(
        self, dialect: Dialect, connection: ClientConnection, credential: Credential | None = None
    ) -> CallContext:
        """Returns the context for one call. If `credential` is None, access depends only on the tenant."""
        settings, declarations = self._refresh_settings()
        if dialect.run_expiry and "run_expiry" not in settings.model_fields_set:
            settings = settings.model_copy(update={"run_expiry": dialect.run_expiry})
        return CallContext(
            settings,
            declarations,
            self.database,
            tenant=settings.tenant or "",
            credential=None if settings.tenant else credential,
            generate_id=dialect.rendering.generate_id,
            supported_output_types=dialect.supported_output_types,
            dialect=dialect.name,
            connection=connection,
            legacy_service=legacy_service,
            child_runs=child_runs,
            build_file_url=lambda file: build_local_image_url(self.database, file),
        )

    def create_operator_context(self, dialect: Dialect = registry.OPENAI) -> CallContext:
        """Returns the context of a command or console page, whose backend and key come from the environment."""
        return self.create_context(dialect, build_environment_connection(dialect.name))


def _validate_settings(settings: Settings) -> _LoadedSettings:
    declarations = DeclaredAssistants(registry.parse_declared_assistants(settings))
    for name, backend in settings.backends.items():
        if backend.key_env is not None and (problem := settings.environment.describe_missing_variable(backend.key_env)):
            raise SettingsError(f"Bad value for 'backends.{name}.key_env': {problem}.")
    return _LoadedSettings(settings, declarations)
