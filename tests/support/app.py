"""Helpers that drive the Assistants API through the openai SDK."""

import importlib.util
import itertools
import json
import time
from unittest import mock

from shim.engine.runner import heartbeat
from shim.testing import Raw

HAS_RESPONSES = importlib.util.find_spec("openai.resources.responses")

WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
PENDING_STATUSES = ("queued", "in_progress", "cancelling")


def wait_until(condition, timeout_seconds=20):
    """Polls `condition` and returns its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} seconds."
        time.sleep(0.01)
    return value


def get_event_names(events):
    """Returns the event names without the "thread." prefix. Consecutive duplicates are collapsed."""
    return [name.removeprefix("thread.") for name, _ in itertools.groupby(event.event for event in events)]


def get_text_deltas(events):
    return [event.data.delta.content[0].text.value for event in events if event.event == "thread.message.delta"]


def get_message_text(message):
    parts = message.to_dict(warnings=False)["content"]
    return "".join(part.get("refusal") or part["text"]["value"] for part in parts if "image" not in part["type"])


def get_required_tool_calls(run):
    return run.required_action.submit_tool_outputs.tool_calls


def build_tool_outputs(run, output="sunny"):
    return [{"tool_call_id": call.id, "output": output} for call in get_required_tool_calls(run)]


def read_events_until(stream, event_name):
    """Returns the events of `stream` up to and including the first named `event_name`."""
    events = [next(stream)]
    while events[-1].event != event_name:
        events.append(next(stream))
    return events


def build_sse_response(*events):
    return Raw("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())


def get_input_texts(request):
    """Returns one string for each input item of `request`: a message's text, or any other item's type."""

    def format_item(item):
        if item["type"] != "message":
            return item["type"]
        content = item["content"]
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)

    return [format_item(item) for item in request.body["input"]]


class Chat:
    """One assistant and one thread."""

    def __init__(self, client, question="Hello?", **assistant):
        self.client = client
        self.assistant = client.beta.assistants.create(**{"model": "test-model", "tools": [WEATHER_TOOL], **assistant})
        self.id = client.beta.threads.create().id
        if question:
            self.add_message(question)

    @property
    def runs(self):
        return self.client.beta.threads.runs

    @property
    def messages(self):
        return self.client.beta.threads.messages

    def add_message(self, content, role="user", **options):
        return self.messages.create(self.id, role=role, content=content, **options)

    def start_run(self, **options):
        return self.runs.create(self.id, assistant_id=self.assistant.id, **options)

    def stream_run(self, **options):
        return list(self.start_run(stream=True, **options))

    def run_and_wait(self, **options):
        return self.wait_for_run(self.start_run(**options))

    def stream_with_handler(self, handler, **options):
        with self.runs.stream(
            thread_id=self.id, assistant_id=self.assistant.id, event_handler=handler, **options
        ) as stream:
            stream.until_done()
            return stream

    def get_run(self, run):
        return self.runs.retrieve(run.id, thread_id=self.id)

    def wait_for_run(self, run):
        return wait_until(lambda: (current := self.get_run(run)).status not in PENDING_STATUSES and current)

    def submit_outputs(self, run, outputs=None, **options):
        outputs = build_tool_outputs(run) if outputs is None else outputs
        return self.runs.submit_tool_outputs(run.id, thread_id=self.id, tool_outputs=outputs, **options)

    def cancel_run(self, run):
        return self.runs.cancel(run.id, thread_id=self.id)

    def list_steps(self, run, **options):
        return list(self.runs.steps.list(run.id, thread_id=self.id, order="asc", **options))

    def get_newest_message(self):
        return self.messages.list(self.id, limit=1).data[0]

    def get_transcript(self):
        return [get_message_text(message) for message in self.messages.list(self.id, order="asc", limit=100)]

    def assert_usable(self, backend):
        backend.reply("Still here.")
        self.add_message("Are you there?")
        run = self.run_and_wait()
        assert (run.status, run.last_error) == ("completed", None)
        assert self.get_transcript()[-2:] == ["Are you there?", "Still here."]


def simulate_other_process():
    """Returns a context manager in which calls see this process's workers only through their leases."""
    return mock.patch.object(heartbeat, "has_live_worker", lambda token: False)
