"""The two apps that the state machine drives. They have the same methods, and return JSON objects."""

import io
import socket
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import openai
from azure.ai.agents.models import AgentEventHandler
from azure.core.exceptions import HttpResponseError
from azure.core.rest import HttpRequest

import shim
from shim.cli.main import app as cli_app
from tests.support.app import wait_until
from tests.support.commands import run_shim_command
from tests.support.foundry import build_agents_client
from tests.support.gateway import create_openai_client
from tests.support.random_walk.processes import ProcessKilledError

AGENT_TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}},
    {"type": "file_search"},
]


class ApiError(Exception):
    """An error response or an `error` event. `args` is the status and the message."""

    @property
    def status(self):
        return self.args[0]


class FoundryApp:
    """An azure-ai-agents program with shim installed. It runs in a `ForkedProcess`."""

    def __init__(self, backend_url):
        shim.install()
        self._agents, self._other_project_agents = (
            build_agents_client(SimpleNamespace(url=backend_url), project, retry_total=0) for project in ("p", "other")
        )

    def send_request(self, name, arguments, is_other_project=False):
        """Calls the operation `name`. For a stream, returns a generator of the runs in its events."""
        operation = self._build_operations(self._other_project_agents if is_other_project else self._agents)[name]
        with self._convert_errors():
            result = operation(*arguments)
            if name.startswith("stream_"):
                return self._read_runs(result)
            if name.startswith("list_"):
                return [item.as_dict() for item in result]
            return result.as_dict() if hasattr(result, "as_dict") else result

    def _build_operations(self, agents):
        threads, messages, runs, files = agents.threads, agents.messages, agents.runs, agents.files

        def delete_message(thread_id, id):  # azure-ai-agents 1.1.0 has no such method.
            request = HttpRequest("DELETE", f"/threads/{thread_id}/messages/{id}", params={"api-version": "v1"})
            agents.send_request(request).raise_for_status()

        def submit_tool_outputs(thread_id, run_id, outputs):
            return runs.submit_tool_outputs(thread_id, run_id, tool_outputs=outputs)

        def stream_tool_outputs(thread_id, run_id, outputs):
            handler = AgentEventHandler()
            handler.initialize(iter(()), lambda *arguments: None)
            runs.submit_tool_outputs_stream(thread_id, run_id, tool_outputs=outputs, event_handler=handler)
            return handler

        return {
            "create_agent": lambda name: agents.create_agent(model="gpt-4o", name=name, tools=AGENT_TOOLS),
            "update_agent": lambda id, name: agents.update_agent(id, name=name),
            "get_agent": agents.get_agent,
            "delete_agent": agents.delete_agent,
            "list_agents": agents.list_agents,
            "create_thread": lambda body: threads.create(**body),
            "update_thread": lambda id, metadata: threads.update(id, metadata=metadata),
            "get_thread": threads.get,
            "delete_thread": threads.delete,
            "list_threads": partial(threads.list, limit=2),
            "create_message": lambda thread_id, body: messages.create(thread_id, **body),
            "delete_message": delete_message,
            "list_messages": partial(messages.list, order="asc"),
            "create_thread_and_run": lambda id, body: agents.create_thread_and_run(agent_id=id, thread=body),
            "create_run": lambda thread_id, id: runs.create(thread_id, agent_id=id),
            "stream_run": lambda thread_id, id: runs.stream(thread_id, agent_id=id).event_handler,
            "submit_tool_outputs": submit_tool_outputs,
            "stream_tool_outputs": stream_tool_outputs,
            "get_run": runs.get,
            "cancel_run": runs.cancel,
            "list_runs": runs.list,
            "upload_file": lambda content: files.upload(file=("notes.txt", io.BytesIO(content)), purpose="assistants"),
            "get_file": files.get,
            "get_file_content": lambda id: b"".join(files.get_content(id)),
            "delete_file": files.delete,
            "list_files": lambda: files.list().data,
            "create_vector_store": lambda file_ids: agents.vector_stores.create(file_ids=file_ids),
            "get_vector_store": agents.vector_stores.get,
            "delete_vector_store": agents.vector_stores.delete,
            "list_vector_store_files": agents.vector_store_files.list,
        }

    def _read_runs(self, events):
        with self._convert_errors():
            for name, data, _ in events:
                if name == "error":
                    raise ApiError(500, str(data))
                if name.startswith("thread.run.") and ".step." not in name:
                    yield data.as_dict()

    @contextmanager
    def _convert_errors(self):
        try:
            yield
        except HttpResponseError as error:
            raise ApiError(error.status_code, error.message.splitlines()[0]) from None


class FoundryProcess:
    """Starts a `FoundryApp` and forwards requests to it."""

    def __init__(self, start_process, backend_url):
        self.process = start_process(FoundryApp, backend_url)

    def send_request(self, name, *arguments, is_other_project=False):
        return self.process.call("send_request", name, arguments, is_other_project)

    def close(self):
        self.process.close()


class GatewayApp:
    """Starts `shim serve`, and sends requests to it with the openai SDK."""

    def __init__(self, start_process):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._address = listener.getsockname()
        self.process = start_process(serve_gateway, self._address[1])
        self._client = create_openai_client("http://{}:{}".format(*self._address))
        wait_until(self._accepts_connections, 60)

    def send_request(self, name, *arguments):
        with self._convert_errors():
            result = self._build_operations()[name](*arguments)
            if name.startswith("stream_"):
                return self._read_runs(result)
            if name.startswith("list_"):
                return [item.to_dict(warnings=False) for item in result]
            return result if isinstance(result, bytes) else result.to_dict(warnings=False)

    def close(self):
        self._client.close()
        self.process.close()

    def _accepts_connections(self):
        with suppress(ConnectionError), socket.create_connection(self._address):
            return True
        return False

    def _build_operations(self):
        client = self._client
        assistants, threads, files = client.beta.assistants, client.beta.threads, client.files
        messages, runs = threads.messages, threads.runs
        vector_stores = getattr(client, "vector_stores", None) or client.beta.vector_stores  # Moved in openai 1.66.

        def submit_tool_outputs(thread_id, run_id, outputs, **options):
            return runs.submit_tool_outputs(run_id, thread_id=thread_id, tool_outputs=outputs, **options)

        return {
            "create_agent": lambda name: assistants.create(model="gpt-4o", name=name, tools=AGENT_TOOLS),
            "update_agent": lambda id, name: assistants.update(id, name=name),
            "get_agent": assistants.retrieve,
            "delete_agent": assistants.delete,
            "list_agents": assistants.list,
            "create_thread": lambda body: threads.create(**body),
            "update_thread": lambda id, metadata: threads.update(id, metadata=metadata),
            "get_thread": threads.retrieve,
            "delete_thread": threads.delete,
            "create_message": lambda thread_id, body: messages.create(thread_id, **body),
            "delete_message": lambda thread_id, id: messages.delete(id, thread_id=thread_id),
            "list_messages": partial(messages.list, order="asc"),
            "create_thread_and_run": lambda id, body: threads.create_and_run(assistant_id=id, thread=body),
            "create_run": lambda thread_id, id: runs.create(thread_id, assistant_id=id),
            "stream_run": lambda thread_id, id: runs.create(thread_id, assistant_id=id, stream=True),
            "submit_tool_outputs": submit_tool_outputs,
            "stream_tool_outputs": partial(submit_tool_outputs, stream=True),
            "get_run": lambda thread_id, id: runs.retrieve(id, thread_id=thread_id),
            "cancel_run": lambda thread_id, id: runs.cancel(id, thread_id=thread_id),
            "list_runs": runs.list,
            "upload_file": lambda content: files.create(file=("notes.txt", content), purpose="assistants"),
            "get_file": files.retrieve,
            "get_file_content": lambda id: files.content(id).read(),
            "delete_file": files.delete,
            "list_files": lambda: files.list().data,
            "create_vector_store": lambda file_ids: vector_stores.create(file_ids=file_ids),
            "get_vector_store": vector_stores.retrieve,
            "delete_vector_store": vector_stores.delete,
            "list_vector_store_files": vector_stores.files.list,
        }

    def _read_runs(self, stream):
        with self._convert_errors(), stream:
            for event in stream:
                if event.event.startswith("thread.run.") and ".step." not in event.event:
                    yield event.data.to_dict(warnings=False)

    @contextmanager
    def _convert_errors(self):
        try:
            yield
        except Exception as error:
            if self.process.is_killed:
                raise ProcessKilledError from None
            if isinstance(error, openai.APIError) and not isinstance(error, openai.APIConnectionError):
                raise ApiError(getattr(error, "status_code", 500), error.message) from None
            raise


def serve_gateway(port):
    cli_app(["serve", "--port", str(port)])


class CommandLine:
    """Runs a `shim` command in a `ForkedProcess`."""

    def run_command(self, *arguments):
        return run_shim_command(*arguments)
