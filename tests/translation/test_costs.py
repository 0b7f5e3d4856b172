"""The billed tokens of a long conversation: truncation, token estimates and prompt caching."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shim
from shim.testing import Backend, Call, HttpError, Item, Reasoning, Text
from tests.support.app import Chat, build_sse_response, build_tool_outputs, get_input_texts, get_message_text
from tests.support.hosted import build_file_search_call
from tests.support.threads import fill_thread, get_message_numbers, stream_final_run

CONTEXT_TOKENS = 5000
LONG_INSTRUCTIONS = "Be kind. " * 600


def estimate_tokens(items):
    return len(json.dumps(items)) // 4


def count_common_prefix_tokens(previous_input, current_input):
    return estimate_tokens(
        [
            item
            for item, _ in itertools.takewhile(
                lambda pair: pair[0] == pair[1], zip(current_input, previous_input, strict=False)
            )
        ]
    )


@pytest.mark.slow
def test_truncated_thread_reuses_90_percent_of_its_prefix_across_clients_and_warns_per_truncation(
    backend, store_url, caplog
):
    def build_client():
        return shim.OpenAI(base_url=backend.url, api_key="k", context_tokens=CONTEXT_TOKENS)

    backend.default = lambda request: Text("a" * 240)
    chat, clients = Chat(build_client(), "First.", tools=[]), itertools.cycle([build_client(), build_client()])
    for number in range(100):
        chat.client = next(clients)
        stream_final_run(chat, f"{number} " + "q" * 240)
    inputs = [request.body["input"] for request in backend.requests]
    pairs = list(itertools.pairwise(inputs))
    truncation_indexes = [
        number
        for number, (previous_input, current_input) in enumerate(pairs)
        if current_input[: len(previous_input)] != previous_input
    ]
    truncated_pairs = pairs[truncation_indexes[0] : truncation_indexes[-1]]
    sent_tokens = sum(estimate_tokens(current_input) for _, current_input in truncated_pairs)
    assert (
        sum(itertools.starmap(count_common_prefix_tokens, truncated_pairs)) / sent_tokens > 0.9
        and sent_tokens / len(truncated_pairs) > 0.6 * CONTEXT_TOKENS
    )
    assert max(map(estimate_tokens, inputs)) < 1.02 * CONTEXT_TOKENS and {items[0]["content"] for items in inputs} == {
        "First."
    }
    assert len(caplog.messages) == len(truncation_indexes) > 2


def test_first_run_sends_all_messages_within_the_token_budget(create_client, backend):
    backend.reply("Fine.")
    chat = Chat(create_client(context_tokens=CONTEXT_TOKENS), tools=[])
    fill_thread(chat, 500)
    chat.run_and_wait()
    assert len(get_message_numbers(backend.requests[0])) == CONTEXT_TOKENS // 30  # Each message is about 30 tokens.


def test_explicit_truncation_strategy_ignores_the_truncation_point(create_client, backend):
    backend.default = lambda request: "Fine."
    chat = Chat(create_client(context_tokens=CONTEXT_TOKENS), tools=[])
    fill_thread(chat, 500)
    stream_final_run(chat, "One?"), stream_final_run(chat, "Two?")
    assert len(get_input_texts(backend.requests[-1])) < 60
    for _ in range(2):
        stream_final_run(chat, "More?", truncation_strategy={"type": "last_messages", "last_messages": 80})
        assert len(get_input_texts(backend.requests[-1])) == 80


def test_larger_context_discards_the_truncation_point(create_client, backend):
    backend.default = lambda request: "Fine."
    chat = Chat(create_client(context_tokens=CONTEXT_TOKENS))
    fill_thread(chat, 500)
    stream_final_run(chat, "One?"), stream_final_run(chat, "Two?")
    chat.client = create_client()
    stream_final_run(chat, "Three?")
    assert get_message_numbers(backend.requests[-1]) == list(range(500))


class TestTruncationPoint:
    @pytest.fixture
    def chat(self, create_client, backend):
        """A chat whose thread uses half of the token budget."""
        backend.default = lambda request: "Fine."
        chat = Chat(create_client(context_tokens=CONTEXT_TOKENS))
        fill_thread(chat, 80)
        chat.run_and_wait()
        return chat

    def test_a_large_tool_output_displaces_messages_only_within_its_run(self, chat, backend):
        backend.reply(Call("get_weather"))
        run = stream_final_run(chat, "Weather?")
        list(chat.submit_outputs(run, build_tool_outputs(run, "x" * 16_000), stream=True))
        stream_final_run(chat, "Thanks.")
        assert [len(get_message_numbers(request)) == 80 for request in backend.requests[-2:]] == [False, True]

    def test_large_message_displaces_others_only_until_it_is_deleted(self, chat, backend):
        large_message = chat.add_message("x" * 16_000)
        chat.run_and_wait()
        chat.messages.delete(large_message.id, thread_id=chat.id)
        stream_final_run(chat, "Sorry.")
        assert [len(get_message_numbers(request)) == 80 for request in backend.requests[-2:]] == [False, True]

    def test_truncation_does_not_split_a_question_of_several_messages(self, chat, backend):
        for _ in range(5):
            chat.add_message("Chapter. " * 300)
        stream_final_run(chat, "Summarise them.")
        assert sum(line.startswith("Chapter") for line in get_input_texts(backend.requests[-1])) == 5

    def test_deleting_the_message_at_the_truncation_point_removes_no_other(self, chat, backend):
        for number in range(80, 115):
            stream_final_run(chat, f"{number} " + "word " * 80)
        _, oldest, *rest = get_message_numbers(backend.requests[-1])
        messages = chat.messages.list(chat.id, limit=100)
        chat.messages.delete(
            next(message.id for message in messages if get_message_text(message).startswith(f"{oldest} ")),
            thread_id=chat.id,
        )
        stream_final_run(chat, "More?")
        assert oldest > 1 and get_message_numbers(backend.requests[-1]) == [0, *rest]

    def test_each_token_budget_has_a_separate_truncation_point(self, chat, backend):
        for budget in (2400, 3600) * 3:
            stream_final_run(chat, "More?", max_prompt_tokens=budget)
        starts = [get_message_numbers(request)[1:2] for request in backend.requests[-6:]]
        assert starts == starts[:2] * 3

    @pytest.mark.parametrize(("has_image", "reported_tokens"), [(True, 9000), (False, 50)])
    def test_unrepresentative_usage_does_not_correct_the_estimate(self, chat, backend, has_image, reported_tokens):
        chat.add_message(
            [{"type": "text", "text": "Hi."}, *[{"type": "image_url", "image_url": {"url": "data:,"}}] * has_image]
        )
        backend.reply(
            build_sse_response({"type": "response.completed", "response": {"usage": {"input_tokens": reported_tokens}}})
        )
        chat.run_and_wait()
        stream_final_run(chat, "word " * (100 if has_image else 3000))
        assert (len(get_message_numbers(backend.requests[-1])) == 80) == has_image


def test_old_tool_outputs_are_dropped_before_messages(create_client, backend):
    chat = Chat(create_client(context_tokens=CONTEXT_TOKENS), question=None)
    for number in range(12):
        backend.reply(Reasoning(), Call("get_weather")), backend.reply("Sunny.")
        run = stream_final_run(chat, f"{number} Weather?")
        list(chat.submit_outputs(run, build_tool_outputs(run, "x" * 3600), stream=True))
    last = backend.requests[-1]
    outputs = [len(item["output"]) for item in last.body["input"] if item["type"] == "function_call_output"]
    assert get_message_numbers(last) == list(range(12)) and outputs == sorted(outputs) and 1 < outputs.count(3600) < 6
    assert get_input_texts(last).count("reasoning") == outputs.count(3600)


def test_search_results_are_replayed_only_within_their_run(sync_client, backend):
    tools = [{"type": "file_search"}, {"type": "function", "function": {"name": "f"}}]
    chat = Chat(sync_client, tools=tools, tool_resources={"file_search": {"vector_store_ids": ["vs_1"]}})
    backend.default = lambda request: (
        [build_file_search_call(request), Call("f")] if len(request["input"]) == 1 else "Fine."
    )
    chat.wait_for_run(chat.submit_outputs(chat.run_and_wait()))
    stream_final_run(chat, "More?")
    searches = [request.body["input"][1] for request in backend.requests[1:]]
    assert [(item["queries"], "results" in item) for item in searches] == [(["q"], True), (["q"], False)]


def test_replayed_reasoning_counts_against_the_budget(sync_chat, backend):
    backend.default = lambda request: [Item({**Reasoning().data, "encrypted_content": "g" * 3000}), "Short."]
    runs = [stream_final_run(sync_chat, "Why?", max_prompt_tokens=2000) for _ in range(6)]
    assert (
        max(run.usage.prompt_tokens for run in runs) <= 2000
        and get_input_texts(backend.requests[-1]).count("Why?") == 6
    )


@pytest.mark.parametrize(("character", "tokens_per_character"), [("汉", 1.25), ("7", 1)])
def test_the_estimate_is_corrected_from_the_reported_usage(create_client, backend, character, tokens_per_character):
    def count_actual_tokens(request):
        return int(sum(item["content"].count(character) * tokens_per_character + 4 for item in request["input"]))

    def respond(request):
        usage = {"input_tokens": count_actual_tokens(request), "output_tokens": 1}
        delta = {"type": "response.output_text.delta", "delta": "a"}
        return build_sse_response(delta, {"type": "response.completed", "response": {"usage": usage}})

    backend.default = respond
    chat = Chat(create_client(context_tokens=CONTEXT_TOKENS), question=None, tools=[])
    for _ in range(30):
        stream_final_run(chat, character * int(250 / tokens_per_character))
    assert (
        0.9 * CONTEXT_TOKENS
        < max(count_actual_tokens(request.body) for request in backend.requests)
        <= 1.01 * CONTEXT_TOKENS
    )


def test_the_default_input_stays_under_the_point_where_the_price_doubles(sync_client, backend):
    backend.reply("Fine.")
    chat = Chat(sync_client, model="gpt-6-luna")
    fill_thread(chat, 40, "word " * 8000)
    assert 230_000 < chat.run_and_wait().usage.prompt_tokens < 272_000


class TestCacheControls:
    def list_cache_keys(self, backend):
        return [request.body["prompt_cache_key"] for request in backend.requests]

    def test_each_thread_has_a_stable_cache_key_that_exposes_no_id(self, sync_chat, backend):
        backend.default = lambda request: "Fine."
        sync_chat.run_and_wait(), sync_chat.run_and_wait()
        Chat(sync_chat.client).run_and_wait()
        first_key, second_key, third_key = self.list_cache_keys(backend)
        assert first_key == second_key != third_key and first_key not in sync_chat.id + sync_chat.assistant.id

    @pytest.mark.parametrize(("model", "first_role"), [("gpt-6-luna", "developer"), ("gpt-4.1", "user")])
    def test_short_threads_share_long_instructions(self, create_client, backend, model, first_role):
        backend.default = lambda request: "Fine."
        chat = Chat(create_client(profile="openai"), model=model, instructions=LONG_INSTRUCTIONS)
        for length in (1, 2, 100):
            fill_thread(chat, length)
            chat.run_and_wait()
        first_key, second_key, third_key = self.list_cache_keys(backend)
        assert first_key == second_key != third_key and backend.requests[0].body["instructions"] == LONG_INSTRUCTIONS
        assert {request.body["input"][0]["role"] for request in backend.requests} == {first_role}

    @pytest.mark.parametrize("control", ["prompt_cache_key", "prompt_cache_breakpoint"])
    def test_only_the_rejected_cache_control_is_excluded(self, create_client, backend, control):
        backend.default = lambda request: HttpError(400, "Nope.") if control in str(request) else "Fine."
        assert (
            Chat(create_client(profile="openai"), model="gpt-6", instructions=LONG_INSTRUCTIONS).run_and_wait().status
            == "completed"
        )
        assert str(backend.requests[-1].body).count("prompt_cache") == 1

    def test_model_studio_cache_header_is_sent_until_last_messages_truncates(self, create_client, backend):
        backend.default = lambda request: "Fine."
        chat = Chat(create_client(profile="model-studio"))
        for _ in range(2):
            stream_final_run(chat, "More?", truncation_strategy={"type": "last_messages", "last_messages": 3})
        assert [request.headers.get("x-dashscope-session-cache") for request in backend.requests] == ["enable", None]
        assert "prompt_cache_key" not in backend.requests[0].body


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 2400), st.integers(0, 4000), st.booleans()), min_size=4, max_size=14))
@pytest.mark.slow
def test_any_conversation_fits_keeps_its_newest_messages_and_pairs_its_calls(turns):
    with Backend() as backend:
        chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k", store="sqlite://", context_tokens=2400), None)
        user_messages = {}
        for number, (length, output, should_delete) in enumerate(turns):
            user_messages[number] = chat.add_message(f"{number} " + "q" * length)
            if output:
                backend.reply(Reasoning(), Call("get_weather"))
            backend.reply(Reasoning(), "Fine.")
            run = chat.stream_run()[-1].data
            if output:
                run = list(chat.submit_outputs(run, build_tool_outputs(run, "x" * output), stream=True))[-1].data
            assert run.status == "completed"  # The backend rejects an unpaired call or reasoning item.
            sent, undeleted_numbers = get_message_numbers(backend.requests[-1]), list(user_messages)
            assert sent[1:] == undeleted_numbers[len(undeleted_numbers) - len(sent) + 1 :] and sent[-1] == number
            assert estimate_tokens(backend.requests[-1].body["input"]) < 2400 * 1.25
            if should_delete:
                chat.messages.delete(user_messages.pop(sent[len(sent) // 2]).id, thread_id=chat.id)
