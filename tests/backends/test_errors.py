"""The classification of each backend's errors."""

import json
import logging

import pytest

import shim
from shim.model.errors import BackendError
from shim.testing import Fail, HttpError, Raw
from tests.support.app import Chat, build_sse_response, get_input_texts
from tests.support.probes import list_probes
from tests.support.threads import fill_thread

FAILED_WITH_NO_CAUSE = {"type": "response.failed", "response": {"status": "failed", "error": None}}
CONTENT_FILTER_FAILURE = Fail(
    "server_error", "<400> InternalError.Algo.DataInspectionFailed: Input may be inappropriate."
)


def build_error_event(type, code, message="Slow down."):
    return {"type": "error", "error": {"type": type, "code": code, "message": message}}


def build_model_studio_frame(status, code):
    return Raw(f"event:error\n:HTTP_STATUS/{status}\ndata:{json.dumps({'code': code, 'message': 'No.'})}\n\n".encode())


@pytest.mark.parametrize(
    ("message", "seconds"),
    [
        ("Please try again in 3s.", 3),
        ("Please try again in 1m3.5s.", 63.5),
        ("Please try again in 20ms.", 0.02),
        ("Please try again in 2h1m.", 7260),
        ("Please retry after 6 seconds.", 6),
        ("Please try again in a while.", None),
    ],
)
def test_retry_delay_is_parsed_from_the_error_message(message, seconds):
    assert BackendError.from_body({"message": message}).retry_after == seconds


@pytest.mark.parametrize(
    "rejection",
    [
        build_sse_response(build_error_event("tokens", "rate_limit_exceeded")),
        build_sse_response(build_error_event("too_many_requests", "no_capacity")),
        build_sse_response(FAILED_WITH_NO_CAUSE, build_error_event("too_many_requests", "rate_limit_exceeded")),
        build_model_studio_frame(429, "Unheard.Of"),
        Fail("Throttling.RateQuota"),
        HttpError(429, code="insufficient_quota"),
    ],
)
def test_a_rate_limit_is_retried_and_then_reported_as_one(backend, rejection):
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k", profile="model-studio", max_retries=1))
    backend.reply(rejection), backend.reply(rejection)
    error = chat.run_and_wait().last_error
    assert (error.code, len(backend.requests), list_probes(backend)) == ("rate_limit_exceeded", 2, [])
    assert error.message.startswith("Rate limit is exceeded.")


def test_retry_delay_in_a_stream_error_is_honored(sync_chat, backend, caplog):
    caplog.set_level(logging.INFO, "shim")
    backend.reply(build_sse_response(build_error_event("tokens", "rate_limit_exceeded", "Please try again in 100ms.")))
    backend.reply("Fine.")
    assert sync_chat.run_and_wait().status == "completed"
    assert "Retrying in 0.1 s after rate_limit_exceeded, tokens" in caplog.messages


def test_retry_delay_in_stream_headers_is_reported(create_client, backend, monkeypatch):
    send_head = shim.testing.server._Handler._send_head
    monkeypatch.setattr(
        shim.testing.server._Handler,
        "_send_head",
        lambda self, status, headers: send_head(self, status, {**headers, "retry-after": "500"}),
    )
    backend.reply(build_sse_response(build_error_event("too_many_requests", "no_capacity")))
    assert "Try again in 500 seconds." in Chat(create_client()).run_and_wait().last_error.message


def test_a_failure_with_no_cause_is_still_a_failure(sync_chat, backend):
    backend.reply(build_sse_response(FAILED_WITH_NO_CAUSE))
    assert "gave no reason" in sync_chat.run_and_wait().last_error.message


@pytest.mark.parametrize(
    ("later_events", "cause"), [([], "no reason"), ([build_error_event("x", "no_capacity")], "Rate limit")]
)
def test_translate_takes_the_failure_cause_from_a_later_event(later_events, cause):
    *_, last = shim.translate([FAILED_WITH_NO_CAUSE, *later_events])
    assert last.event == "thread.run.failed" and cause in last.data.last_error.message


@pytest.mark.parametrize(
    "rejection",
    [
        CONTENT_FILTER_FAILURE,
        build_model_studio_frame(400, "DataInspectionFailed"),
        HttpError(400, "The response was filtered.", "content_filter"),
        HttpError(500, "litellm.ContentPolicyViolationError: blocked"),
    ],
)
def test_content_filter_rejection_is_not_retried(create_client, backend, rejection):
    chat = Chat(create_client(profile="openai"))
    chat.add_message("Earlier.", role="assistant"), chat.add_message("Bad words.")
    backend.default = lambda request: rejection
    assert chat.run_and_wait().last_error.code == "invalid_prompt"
    assert (len(backend.requests), list_probes(backend)) == (1, [])


def test_filtered_message_is_excluded_from_later_runs(sync_chat, backend):
    backend.default = lambda request: CONTENT_FILTER_FAILURE if "Bad words" in str(request) else "Fine."
    statuses = [
        sync_chat.add_message(text) and sync_chat.run_and_wait().status
        for text in ("Good.", "Bad words.", "Sorry.", "Well?")
    ]
    assert statuses == ["completed", "failed", "completed", "completed"]
    assert get_input_texts(backend.requests[-1]) == ["Hello?", "Good.", "Fine.", "Sorry.", "Fine.", "Well?"]


@pytest.mark.parametrize(
    ("rejection", "context_tokens"),
    [
        (Fail("rate_limit_exceeded", "Request too large for gpt-4o on tokens per min (TPM): Limit 30000."), None),
        (HttpError(400, "Invalid 'input': array too long. Expected an array with maximum length 16384."), None),
        (HttpError(400, "<400> InternalError.Algo.InvalidParameter: Range of input length should be [1, 900]"), 900),
        (HttpError(400, "The engine prompt length 4100 exceeds the max_model_len 900."), 900),
        (HttpError(400, "This model's maximum prompt length is 900 but the request contains 4100 tokens."), 900),
        (HttpError(500, "request (3978 tokens) exceeds the available context size (900 tokens)"), 900),
    ],
)
def test_known_overflow_error_needs_no_probe_and_its_context_size_is_cached(
    create_client, backend, rejection, context_tokens
):
    backend.default = lambda request: rejection if len(request["input"]) > 30 else "Fine."
    chat = Chat(create_client(profile="openai"))
    for _ in range(2):
        fill_thread(chat, 50)
        assert chat.run_and_wait().status == "completed"
    assert (len(backend.requests), list_probes(backend)) == (3 if context_tokens else 4, [])
