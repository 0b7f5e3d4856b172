"""Runs and steps that the real Assistants API returned are served unchanged after a rescue."""

import json

import pytest

import shim
from shim.testing import HttpError
from tests.support.legacy_service import LegacyService
from tests.support.reference import needs_reference, parse_sse_frames, read_recording
from tests.support.rescue import rescue_project

RUN_KEYS = (
    "id created_at assistant_id status started_at completed_at last_error model instructions tools metadata temperature "
    "top_p max_completion_tokens truncation_strategy incomplete_details response_format tool_choice parallel_tool_calls"
)
STEP_KEYS = "id created_at run_id assistant_id type status completed_at last_error step_details"


def load_objects(name):
    """Returns the last state of each object in the recording."""
    content = read_recording(f"assistants/{name}")
    if name.endswith(".sse"):
        bodies = [data for _, data in parse_sse_frames(content)]
    else:
        bodies = [
            item
            for exchange in json.loads(content)
            for item in exchange["response"].get("data", [exchange["response"]])
        ]
    return list({body["id"]: body for body in bodies if not body["object"].endswith("delta")}.values())


def select_keys(value, keys):
    return {key: value.get(key) for key in keys.split()}


@needs_reference
@pytest.mark.parametrize(
    "name",
    [
        "rest/run-poll-file-search.json",
        "rest/run-steps-code-interpreter.json",
        "create-and-run-function-submit.sse",
        "code-interpreter-logs.sse",
        "file-search-results.sse",
        "incomplete.sse",
    ],
)
def test_recorded_run_is_served_unchanged(backend, name):
    objects, service = load_objects(name), LegacyService(backend)
    (run,), steps, messages = (
        [item for item in objects if item["object"] == f"thread.{kind}"] for kind in ("run", "run.step", "message")
    )
    thread_id = service.add_thread()
    service.runs[thread_id] = [run]
    service.steps[run["id"]] = steps = sorted(steps, key=lambda step: step["created_at"])
    service.messages[thread_id] = sorted(messages, key=lambda message: message["created_at"])
    backend.on("GET", "/v1/files/.+", lambda request: HttpError(404, "No such File object."))
    rescue_project(service, thread_id)
    service.shut_down()

    runs = shim.OpenAI(base_url=backend.url, api_key="k").beta.threads.runs
    (stored_run,) = json.loads(runs.with_raw_response.list(thread_id).content)["data"]
    recorded_keys = " ".join(key for key in RUN_KEYS.split() if key in run)
    assert select_keys(stored_run, recorded_keys) == select_keys(run, recorded_keys)
    assert stored_run["usage"]["total_tokens"] == run["usage"]["total_tokens"]
    response = runs.steps.with_raw_response.list(thread_id=thread_id, run_id=run["id"], order="asc")
    assert steps and [select_keys(step, STEP_KEYS) for step in json.loads(response.content)["data"]] == [
        select_keys(step, STEP_KEYS) for step in steps
    ]
