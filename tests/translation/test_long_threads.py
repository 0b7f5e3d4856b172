import json

import pytest

from shim.store import repository
from shim.testing import Call, Fail, HttpError, Reasoning
from tests.support.app import Chat, build_sse_response, build_tool_outputs, get_input_texts
from tests.support.threads import CONTEXT_OVERFLOW_ERROR, fill_thread, get_message_numbers


@pytest.mark.parametrize(
    "rejection", [HttpError(400, *CONTEXT_OVERFLOW_ERROR), Fail(*reversed(CONTEXT_OVERFLOW_ERROR))]
)
def test_oversized_thread_is_truncated_and_respects_last_messages_and_deletions(chat, backend, rejection):
    backend.default = lambda request: rejection if len(json.dumps(request["input"])) > 5000 else "Fine."
    fill_thread(chat, 200)
    assert chat.run_and_wait().status == "completed"
    sent = get_message_numbers(backend.requests[-1])
    assert sent == [0, *range(sent[1], 200)] and 10 < len(sent) < 40

    secret = chat.add_message("A secret")
    chat.add_message("Last")
    truncation_options = {"truncation_strategy": {"type": "last_messages", "last_messages": 2}}
    chat.messages.delete(chat.add_message("Another secret").id, thread_id=chat.id)
    chat.run_and_wait(**truncation_options)
    assert get_input_texts(backend.requests[-1]) == ["A secret", "Last"]
    chat.messages.delete(secret.id, thread_id=chat.id)
    chat.run_and_wait()
    assert "secret" not in str(backend.requests[-1].body)
    assert len(chat.get_transcript()) == 204


def test_a_question_that_alone_is_too_long_fails_with_the_cause(sync_chat, backend):
    backend.default = lambda request: HttpError(400, *CONTEXT_OVERFLOW_ERROR)
    sync_chat.add_message("word " * 1000)
    run = sync_chat.run_and_wait()
    assert run.last_error.code == "invalid_prompt" and "context window" in run.last_error.message
    assert len(backend.requests) == 2


@pytest.mark.parametrize(
    "context_tokens", [256, 293, *(pytest.param(context, marks=pytest.mark.slow) for context in range(330, 520, 37))]
)
def test_calls_outputs_and_reasoning_are_kept_or_dropped_together(backend, create_client, context_tokens):
    chat = Chat(create_client(context_tokens=context_tokens))
    for _ in range(4):
        backend.reply(Reasoning(), Call("get_weather"), Call("get_weather"))
        backend.reply(Reasoning(), "word " * 20)
        chat.add_message("word " * 30)
        assert (
            chat.wait_for_run(chat.submit_outputs(chat.run_and_wait())).status == "completed"
        )  # The backend rejects an incomplete group.
    chat.add_message("word " * 150)
    chat.assert_usable(backend)
    assert get_input_texts(backend.requests[-1]).count("function_call") < 8


@pytest.mark.slow
def test_a_run_on_100000_messages_reads_and_sends_only_what_fits(sync_chat, backend, monkeypatch):
    fill_thread(sync_chat, 99_999)
    loaded = []
    load = repository.load_document
    monkeypatch.setattr(repository, "load_document", lambda *arguments: loaded.append(None) or load(*arguments))
    backend.reply("Fine.")
    assert sync_chat.stream_run()[-1].data.status == "completed"
    sent = get_message_numbers(backend.requests[0])
    assert (sent[0], sent[-1]) == (0, 99_998) and 3500 < len(sent) < len(loaded) < 4500


def simulate_llama_cpp(backend, context_tokens):
    backend.server_name = "llama.cpp"
    backend.on("GET", "/v1/models", lambda request: {"data": [{"id": "smol", "meta": {"n_ctx": context_tokens}}]})


def test_output_tokens_are_reserved_in_the_llama_cpp_context(sync_chat, backend):
    simulate_llama_cpp(backend, 2048)
    backend.default = lambda request: "Fine."
    fill_thread(sync_chat, 65)
    assert sync_chat.run_and_wait().usage.prompt_tokens > 0
    assert len(get_message_numbers(backend.requests[-1])) < 55


def test_response_that_fills_the_llama_cpp_context_is_incomplete(sync_chat, backend):
    simulate_llama_cpp(backend, 2048)
    usage = {"input_tokens": 48, "output_tokens": 2000}
    backend.reply(
        build_sse_response(
            {"type": "response.output_text.delta", "delta": "a"},
            {"type": "response.completed", "response": {"usage": usage}},
        )
    )
    assert sync_chat.run_and_wait().status == "incomplete"


@pytest.mark.parametrize("tool", ["code_interpreter", "file_search"])
def test_a_tool_that_llama_cpp_would_ignore_fails_the_run_by_name(sync_client, backend, tool):
    simulate_llama_cpp(backend, 2048)
    backend.reply("I pretend.")
    chat = Chat(sync_client, tools=[{"type": tool}], tool_resources={"file_search": {"vector_store_ids": ["vs_1"]}})
    assert f"has no '{tool}' tool" in chat.run_and_wait().last_error.message
    assert chat.get_transcript() == ["Hello?"]


def test_one_huge_output_does_not_hide_the_conversation_before_it(create_client, backend):
    chat = Chat(create_client(context_tokens=2000))
    chat.add_message("My name is Zed.")
    backend.reply(Call("get_weather"))
    backend.reply("Noted.")
    run = chat.run_and_wait()
    chat.wait_for_run(chat.submit_outputs(run, build_tool_outputs(run, "x" * 9000)))
    chat.assert_usable(backend)
    assert get_input_texts(backend.requests[-1]) == [
        "Hello?",
        "My name is Zed.",
        "function_call",
        "function_call_output",
        "Noted.",
        "Are you there?",
    ]
    assert backend.requests[-1].body["input"][3]["output"] == "[This old output is no longer shown.]"
