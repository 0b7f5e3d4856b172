"""Helpers that migrate a thread from a legacy service and script that service's responses."""

import json

import shim
from shim.testing import Call, Raw
from tests.support.app import Chat, get_text_deltas
from tests.support.commands import run_shim_command
from tests.support.legacy_service import LegacyService
from tests.support.settings import write_settings

ROLLOUT_SETTINGS = {
    "legacy": "[rollout]\n",
    "model": '[backends.next]\nmodels = { "*" = "new" }\n[rollout]\nfrom = "default"\nto = "next"\n',
}

RUNS_PATH_PATTERN = "/v1/threads/([^/]+)/runs"
MESSAGES_PATH_PATTERN = "/v1/threads/([^/]+)/messages"


def create_legacy_chat(backend):
    """Returns the legacy service and a chat whose empty thread is on that service."""
    backend.default = reply_with_message_count
    set_flag(0)
    legacy_service = LegacyService(backend)
    return legacy_service, Chat(shim.OpenAI(base_url=backend.url, api_key="k", max_retries=0), question=None)


def create_migrated_chat(backend):
    """Returns the legacy service and a chat that had one turn on the new backend. Leaves the flag at 0."""
    legacy_service, chat = create_legacy_chat(backend)
    set_flag(100)
    assert run_turn(chat, "q1") == "new saw 1"
    set_flag(0)
    return legacy_service, chat


def intercept_once(backend, method, path, handler):
    """Routes the next matching request to `handler`, and later ones to the previous handler."""

    def handle_first_request(request, *ids):
        backend._routes.remove((method, path, handle_first_request))
        return handler(request, *ids)

    backend.on(method, path, handle_first_request)


def build_sse_frames(*events):
    return [Raw(f"event: {name}\ndata: {json.dumps(data)}\n\n".encode()) for name, data in events]


def build_partial_stream():
    """Returns the frames of a legacy service's stream, up to the text delta "Half"."""
    step = {"id": "step_half", "step_details": {"message_creation": {"message_id": "msg_half"}}}
    message = {"id": "msg_half", "role": "assistant", "status": "in_progress", "content": []}
    delta = {"content": [{"index": 0, "type": "text", "text": {"value": "Half"}}]}
    return build_sse_frames(
        ("thread.run.created", {"id": "run_half"}),
        ("thread.run.queued", {"id": "run_half"}),
        ("thread.run.in_progress", {"id": "run_half"}),
        ("thread.run.step.created", step),
        ("thread.run.step.in_progress", step),
        ("thread.message.created", message),
        ("thread.message.in_progress", message),
        ("thread.message.delta", {"id": "msg_half", "object": "thread.message.delta", "delta": delta}),
    )


def set_flag(percent, extra_settings="", rollout_kind="legacy"):
    write_settings(f"{ROLLOUT_SETTINGS[rollout_kind]}percent = {percent}\n{extra_settings}")


def reply_with_message_count(request, name="new"):
    """Replies "`name` saw N" for N input messages, as the legacy service does. "call ..." gets a function call."""
    messages = [item for item in request["input"] if item["type"] == "message"]
    if request["input"][-1]["type"] == "function_call_output":
        return f"{name} got {request['input'][-1]['output']}"
    return Call("f") if str(messages[-1]["content"]).startswith("call") else f"{name} saw {len(messages)}"


def run_turn(chat, question="Hello?"):
    chat.add_message(question)
    return "".join(get_text_deltas(chat.stream_run()))


def get_rollout_status():
    return json.loads(run_shim_command("status", "--json")[1])["sides"]


def end_rollout():
    write_settings("adopt_threads = false")
