"""How a context overflow error limits later requests."""

import json

from shim.testing import Fail, HttpError
from tests.support.hosted import build_file_search_call
from tests.support.threads import CONTEXT_OVERFLOW_ERROR, fill_thread, get_message_numbers


class ContextExceededError(HttpError):
    """llama.cpp's rejection, which reports its context size and the prompt's token count."""

    def __init__(self, context_tokens, prompt_tokens):
        super().__init__(400, "The request exceeds the available context size.", type="exceed_context_size_error")
        self.sizes = {"n_ctx": context_tokens, "n_prompt_tokens": prompt_tokens}

    def to_body(self):
        return {"error": {**super().to_body()["error"], **self.sizes}}


def estimate_input_tokens(request):
    return len(json.dumps(request["input"])) // 4


def test_reported_context_size_prevents_a_second_overflow(sync_chat, backend):
    backend.default = lambda body: (
        ContextExceededError(1000, estimate_input_tokens(body)) if estimate_input_tokens(body) > 1000 else "Fine."
    )
    fill_thread(sync_chat, 40, "word " * 100)
    assert [sync_chat.stream_run()[-1].data.status for _ in range(2)] == ["completed", "completed"]
    assert [estimate_input_tokens(request.body) > 1000 for request in backend.requests] == [True, False, False]
    assert get_message_numbers(backend.requests[1])[-3:] == [37, 38, 39]


def test_overflow_truncates_later_runs_of_only_that_thread(sync_chat, backend):
    backend.reply(HttpError(400, *CONTEXT_OVERFLOW_ERROR))
    backend.default = lambda body: "Fine."
    for run_count in (2, 1):
        fill_thread(sync_chat, 20, "word " * 4000)
        assert [sync_chat.stream_run()[-1].data.status for _ in range(run_count)] == ["completed"] * run_count
    assert [len(get_message_numbers(request)) for request in backend.requests] == [20, 9, 9, 20]


def test_reported_context_size_is_cached_only_if_the_retry_succeeds(sync_chat, backend):
    backend.default = lambda body: ContextExceededError(1000, 5000)
    fill_thread(sync_chat, 40, "word " * 100)
    assert sync_chat.run_and_wait().status == "failed"
    backend.default = lambda body: "Fine."
    sync_chat.run_and_wait()
    assert len(get_message_numbers(backend.requests[-1])) == 40


def test_overflow_after_published_search_output_truncates_the_next_run(sync_chat, backend):
    def respond(body):
        return [
            build_file_search_call(body),
            Fail(*reversed(CONTEXT_OVERFLOW_ERROR)) if len(body["input"]) > 15 else "Fine.",
        ]

    backend.default = respond
    fill_thread(sync_chat, 20, "word " * 100)
    sync_chat.client.beta.threads.update(sync_chat.id, tool_resources={"file_search": {"vector_store_ids": ["vs_1"]}})
    runs = [sync_chat.run_and_wait(tools=[{"type": "file_search"}]) for _ in range(2)]
    assert [run.status for run in runs] == ["failed", "completed"]
