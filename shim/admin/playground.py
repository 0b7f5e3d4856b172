"""Test conversations with the app's assistants, which write no thread, run or outcome to the app's store."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from shim.admin import reports
from shim.admin.reports import StoreReader
from shim.app import image_links
from shim.app.application import App
from shim.app.environment import reject_unconfigured_backend
from shim.dialects import registry
from shim.dialects.base import Dialect, parse_request
from shim.engine.context import CallContext, DeclaredAssistants
from shim.engine.operations import runs
from shim.model.content import get_code_file_ids
from shim.model.errors import InvalidRequestError, NotFoundError
from shim.model.objects import Assistant, File
from shim.settings.schema import DEFAULT_BACKEND


class Playground:
    """Threads in an in-memory database, run with the app's settings and with copies of its assistants."""

    def __init__(self, app: App, app_reader: StoreReader) -> None:
        self._app, self._app_reader = app, app_reader
        self.reader = StoreReader(app.settings.model_copy(update={"store": "sqlite://"}))

    def list_backend_names(self) -> list[str]:
        """Returns the names of the Responses backends, the rollout's target first. Excludes legacy services."""
        settings, rollout = self._app.settings, self._app.settings.rollout
        names = [*((rollout.new, rollout.old) if rollout else (DEFAULT_BACKEND,)), *settings.backends]
        return [name for name in dict.fromkeys(names) if not settings.is_legacy_service(name)]

    def get_backend_urls(self, assistant: Assistant) -> dict[str, str]:
        """Returns, by backend name, the URL to which runs of `assistant` would be sent."""
        dialect = registry.infer_assistant_dialect(assistant)
        return {
            backend_name: self._create_context(dialect, backend_name).create_backend_client().endpoint.name
            for backend_name in self.list_backend_names()
        }

    def start_run(
        self, assistant: Assistant, backend_name: str, thread_id: str | None, user_message: str
    ) -> runs.StartedRun:
        """Starts a streamed run, on a new thread if `thread_id` is None."""
        dialect = registry.infer_assistant_dialect(assistant)
        context = self._create_context(dialect, backend_name)
        reject_unconfigured_backend(context.create_backend_client().endpoint)
        self._copy_assistant(context, assistant, set())
        messages = [{"role": "user", "content": user_message}]
        body = {"assistant_id": assistant.id, "stream": True}
        if thread_id:
            return runs.create_run(
                context, thread_id, parse_request(dialect.requests.new_run, body | {"additional_messages": messages})
            )
        request = parse_request(dialect.requests.new_thread_and_run, body | {"thread": {"messages": messages}})
        return runs.create_thread_and_run(context, request)

    def submit_tool_outputs(
        self, assistant: Assistant, backend_name: str, thread_id: str, run_id: str, outputs: dict[str, str]
    ) -> runs.StartedRun:
        """Submits `outputs`, keyed by call id, to the run `run_id`."""
        dialect = registry.infer_assistant_dialect(assistant)
        body = {"tool_outputs": [{"tool_call_id": id, "output": text} for id, text in outputs.items()], "stream": True}
        return runs.submit_tool_outputs(
            self._create_context(dialect, backend_name),
            thread_id,
            run_id,
            parse_request(dialect.requests.tool_outputs, body),
        )

    def cancel_run(self, assistant: Assistant, backend_name: str, thread_id: str, run_id: str) -> None:
        with suppress(InvalidRequestError):  # It has ended already.
            runs.cancel_run(
                self._create_context(registry.infer_assistant_dialect(assistant), backend_name), thread_id, run_id
            )

    def _create_context(self, dialect: Dialect, backend_name: str) -> CallContext:
        if backend_name not in self.list_backend_names():
            raise InvalidRequestError(f"The settings have no Responses backend named '{backend_name}'.")
        app_context = self._app.create_operator_context(dialect)
        # With one backend and no rollout, neither a fallback nor a file lookup can reach a legacy service.
        settings = app_context.settings.model_copy(
            update={"rollout": None, "backends": {DEFAULT_BACKEND: app_context.settings.find_backend(backend_name)}}
        )
        return replace(
            app_context,
            settings=settings,
            declarations=DeclaredAssistants({}),
            database=self.reader.database,
            build_file_url=partial(image_links.build_local_image_url, self.reader.database),
            file_context=replace(app_context, settings=settings) if self._app_reader.has_store() else None,
        )

    def _copy_assistant(self, context: CallContext, assistant: Assistant, copied_ids: set[str]) -> None:
        """Copies `assistant`, its connected agents and its files' metadata into the in-memory database."""
        copied_ids.add(assistant.id)
        uploads = [
            file
            for id in get_code_file_ids(assistant.tool_resources)
            if (file := reports.find_file(self._app_reader, id))
        ]
        with context.begin_write() as repository:
            repository.put(replace(assistant, declaration=None, changes=None), owner=None)
            for file in uploads:
                if not repository.contains_id(File, file.id):
                    repository.add(file)
        app_context = self._app.create_context(registry.infer_assistant_dialect(assistant), context.connection)
        for tool in assistant.tools:
            if tool["type"] == "connected_agent" and (id := tool["connected_agent"]["id"]) not in copied_ids:
                with suppress(NotFoundError):  # The run reports the missing agent, if it calls it.
                    self._copy_assistant(context, reports.get_assistant(self._app_reader, app_context, id), copied_ids)
