"""Responses that do not conform to the Responses API."""

import openai
import pytest

from shim.testing import Backend, HttpError, Raw
from tests.support.app import build_sse_response, get_text_deltas


@pytest.mark.parametrize("body", [b"<html>Please sign in.</html>", b"7"])
def test_error_for_a_non_object_body_names_the_request(sync_client, backend, body):
    backend.on("POST", "/v1/vector_stores", lambda request: body)
    threads = sync_client.with_options(max_retries=0).beta.threads
    with pytest.raises(openai.APIStatusError, match="response to POST /v1/vector_stores is not a JSON object"):
        threads.create(tool_resources={"file_search": {"vector_stores": [{"file_ids": ["file-1"]}]}})


def test_redirect_is_not_followed(sync_chat, backend):
    with Backend(lambda request: "Hi.") as other:
        backend.reply(HttpError(307, headers={"location": f"{other.url}/responses"}))
        run = sync_chat.stream_run()[-1].data
    assert (run.status, other.requests) == ("failed", [])
    assert f"It redirects to {other.url}/responses" in run.last_error.message


@pytest.mark.parametrize(("code", "has_url_hint"), [(None, True), ("model_not_found", False)])
def test_only_a_404_without_an_error_code_adds_a_url_hint(sync_chat, backend, code, has_url_hint):
    backend.reply(HttpError(404, "Not Found", code, type=None))
    message = sync_chat.stream_run()[-1].data.last_error.message
    assert "Not Found" in message and ("Does the backend serve /v1/responses?" in message) == has_url_hint


def test_json_body_instead_of_a_stream_fails_the_run_without_retry(sync_chat, backend):
    backend.on("POST", "/v1/responses", lambda request: {"status": "completed", "output": []})
    message = sync_chat.stream_run()[-1].data.last_error.message
    assert "responded with application/json, not with a stream" in message and len(backend.requests) == 1


def test_frames_without_a_json_object_are_skipped(sync_chat, backend):
    delta = {"type": "response.output_text.delta", "delta": "Hi."}
    backend.reply(Raw(b"data: null\n\n"), build_sse_response("ping", delta, [1], {"type": "response.completed"}))
    events = sync_chat.stream_run()
    assert (get_text_deltas(events), events[-1].data.status) == (["Hi."], "completed")
