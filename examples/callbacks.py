"""Calls the Responses API directly, and dispatches each stream to an unchanged AssistantEventHandler.

Needs OPENAI_API_KEY, and OPENAI_BASE_URL for a backend other than OpenAI. MODEL names the model.
"""

import os
import warnings

from openai import AssistantEventHandler, OpenAI

import shim

warnings.filterwarnings("ignore", "The Assistants API is deprecated")


class Handler(AssistantEventHandler):
    def on_text_delta(self, delta, snapshot):
        print(delta.value, end="", flush=True)

    def on_text_done(self, text):
        print()

    def on_tool_call_created(self, tool_call):
        print(f"[calling {tool_call.function.name}]")

    def on_event(self, event):
        if event.event == "thread.run.requires_action":
            calls = event.data.required_action.submit_tool_outputs.tool_calls
            with client.beta.threads.runs.submit_tool_outputs_stream(
                thread_id=event.data.thread_id,
                run_id=event.data.id,
                tool_outputs=[{"tool_call_id": call.id, "output": "18 degrees and sunny"} for call in calls],
                event_handler=Handler(),
            ) as stream:
                stream.until_done()
        elif event.event in ("thread.run.failed", "thread.run.incomplete"):
            raise SystemExit(
                f"The run is {event.data.status}: {event.data.last_error or event.data.incomplete_details}"
            )


WEATHER_TOOL = {
    "type": "function",
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    "strict": False,
}

client = shim.wrap(OpenAI())
stream = client.responses.create(
    model=os.environ.get("MODEL", "gpt-6-luna"),
    instructions="You are a helpful assistant.",
    input=[{"role": "user", "content": "What is the weather in Paris?"}],
    tools=[WEATHER_TOOL],
    stream=True,
)
shim.dispatch(stream, Handler())
