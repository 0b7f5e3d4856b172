"""Helpers that drive the Assistant API through the DashScope SDK."""

from shim.testing import Item
from tests.support.app import PENDING_STATUSES, wait_until

CODE_INTERPRETER_CALL = Item(
    {"type": "code_interpreter_call", "code": "print(6*7)", "outputs": [{"type": "logs", "logs": "42"}]}
)
WEB_SEARCH_CALL = Item(
    {"type": "web_search_call", "action": {"query": "杭州天气", "sources": [{"type": "url", "url": "https://a.cn"}]}}
)
IMAGE_REPLY = {"request_id": "r1", "output": {"choices": [{"message": {"content": [{"image": "https://a.cn/1.png"}]}}]}}
IMAGE_PATH = "/api/v1/services/aigc/multimodal-generation/generation"


def get_event_payloads(events, name):
    return [data for event, data in events if event == f"thread.{name}"]


def dump_sdk_object(value):
    """Converts an SDK object to dicts and lists, as Alibaba's samples do."""
    if isinstance(value, list):
        return [dump_sdk_object(item) for item in value]
    fields = vars(value) if hasattr(value, "__dict__") else value
    return {key: dump_sdk_object(item) for key, item in fields.items()} if isinstance(fields, dict) else value


def join_tool_deltas(events, tool):
    """Returns the concatenated arguments and output of `tool`. Asserts that the arguments were streamed first."""
    calls = [data.delta.step_details.tool_calls[0] for data in get_event_payloads(events, "run.step.delta")]
    chunks = [(call[tool]["arguments"], call[tool]["output"]) for call in calls if call["type"] == tool]
    assert chunks[0][1] == "" and chunks[-1][0] == ""
    return tuple("".join(column) for column in zip(*chunks, strict=True))


class DashScopeChat:
    def __init__(self, sdk, question="你好", *plugins, **assistant):
        self.sdk = sdk
        tools = [{"type": plugin} for plugin in plugins] + assistant.pop("tools", [])
        self.assistant = sdk.Assistants.create(**{"model": "qwen4-max", "tools": tools, **assistant})
        assert self.assistant.status_code == 200, self.assistant.message
        self.id = sdk.Threads.create().id
        self.add_message(question)

    def add_message(self, content, **options):
        return self.sdk.Messages.create(self.id, content=content, **options)

    def start_run(self, **options):
        return self.sdk.Runs.create(self.id, assistant_id=self.assistant.id, **options)

    def stream_run(self, **options):
        return list(self.start_run(stream=True, **options))

    def wait_for_run(self, run):
        wait_until(lambda: self.sdk.Runs.retrieve(run.id, thread_id=self.id).status not in PENDING_STATUSES)
        return self.sdk.Runs.wait(run.id, thread_id=self.id, timeout_seconds=5)  # It sleeps a second per poll.

    def run_and_wait(self, **options):
        return self.wait_for_run(self.start_run(**options))

    def submit_outputs(self, run, outputs):
        return list(self.sdk.Runs.submit_tool_outputs(run.id, thread_id=self.id, tool_outputs=outputs, stream=True))

    def list_steps(self, run, **options):
        return self.sdk.Steps.list(run.id, thread_id=self.id, **options).data

    def get_newest_text(self):
        return self.sdk.Messages.list(self.id).data[0].content[0].text.value
