"""`shim demo`: an unmodified Assistants program that streams text and handles a function call."""

import json
import warnings
from typing import Any

import openai
from rich.console import Console

from shim.app.environment import build_environment_connection
from shim.cli.output import replace_control_characters
from shim.clients.drop_in import OpenAI
from shim.model.errors import ShimError
from shim.settings.loading import load_settings
from shim.testing import Backend, Call, Pause, Text

_WEATHER_TOOL: Any = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
_QUESTIONS = ("What is the capital of France?", "What is the weather in Paris?")


def run_scripted_demo(console: Console) -> None:
    console.print("The backend is scripted: no model is called. Use --live for a real one.", style="yellow")
    with Backend() as backend:
        backend.reply(_build_delayed_text("The capital of France is Paris."))
        backend.reply(Call("get_weather", {"city": "Paris"}))
        backend.reply(_build_delayed_text("It is 18 °C and sunny in Paris."))
        client = OpenAI(
            base_url=backend.url, api_key="demo", backend_url=backend.url, backend_key="demo", store="sqlite://"
        )
        _run_conversation(console, client, "scripted")


def run_live_demo(console: Console, model: str) -> None:
    settings, endpoint = load_settings(), build_environment_connection().build_responses_endpoint()
    key = endpoint.key
    if not (
        key or settings.backend_url or settings.backend_key or settings.environment.get_variable("OPENAI_BASE_URL")
    ):
        raise ShimError("--live needs a backend. Set OPENAI_API_KEY, or SHIM_BACKEND_URL and perhaps SHIM_BACKEND_KEY.")
    console.print(f"Live, with model {model}. The weather tool returns a fixed value.", style="yellow")
    _run_conversation(console, OpenAI(base_url=endpoint.url, api_key=key or "unused", store="sqlite://"), model)


def _build_delayed_text(text: str) -> Text:
    return Text(*(fragment for word in Text(text).fragments for fragment in (word, Pause(0.03))))


def _run_conversation(console: Console, client: openai.OpenAI, model: str) -> None:
    warnings.filterwarnings("ignore", "The Assistants API is deprecated|deprecated", DeprecationWarning)
    assistant = client.beta.assistants.create(
        model=model, instructions="You are a helpful assistant.", tools=[_WEATHER_TOOL], temperature=0
    )
    thread = client.beta.threads.create()
    for question in _QUESTIONS:
        console.print(f"\nyou > {question}", style="bold")
        client.beta.threads.messages.create(thread.id, role="user", content=question)
        with client.beta.threads.runs.stream(
            thread_id=thread.id,
            assistant_id=assistant.id,
            max_completion_tokens=2000,
            event_handler=_PrintingEventHandler(console, client),
        ) as stream:
            stream.until_done()


class _PrintingEventHandler(openai.AssistantEventHandler):
    """An event handler that prints the assistant's text and submits an output for each function call."""

    def __init__(self, console: Console, client: openai.OpenAI) -> None:
        super().__init__()
        self._console = console
        self._client = client

    def on_text_created(self, text: Any) -> None:
        self._console.print("assistant > ", style="cyan", end="")

    def on_text_delta(self, delta: Any, snapshot: Any) -> None:
        self._console.print(replace_control_characters(delta.value), end="")

    def on_text_done(self, text: Any) -> None:
        self._console.print()

    def on_event(self, event: Any) -> None:
        if event.event == "thread.run.requires_action":
            self._submit_tool_outputs(event.data)
        elif event.event == "thread.run.failed":
            raise ShimError(f"The run failed. {event.data.last_error.message}")
        elif event.event in ("thread.run.incomplete", "thread.run.expired"):
            raise ShimError(f"The run ended as {event.data.status}.")

    def _submit_tool_outputs(self, run: Any) -> None:
        output = json.dumps({"celsius": 18, "sky": "sunny"})
        calls = run.required_action.submit_tool_outputs.tool_calls
        for call in calls:
            self._console.print(
                replace_control_characters(f"tool > {call.function.name}({call.function.arguments}) = {output}")
            )
        with self._client.beta.threads.runs.submit_tool_outputs_stream(
            thread_id=run.thread_id,
            run_id=run.id,
            tool_outputs=[{"tool_call_id": call.id, "output": output} for call in calls],
            event_handler=_PrintingEventHandler(self._console, self._client),
        ) as stream:
            stream.until_done()
