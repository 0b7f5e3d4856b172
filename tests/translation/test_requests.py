"""The body of the Responses request that a run sends."""

import logging

import pytest

from shim.testing import Backend, Call, HttpError, Item, Reasoning, Text
from tests.support.app import Chat, get_input_texts, get_required_tool_calls

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def test_a_plain_run_sends_no_choice_that_the_user_did_not_make(sync_client, backend):
    backend.reply("Hi.")
    Chat(sync_client, tools=[]).run_and_wait()
    assert len(backend.requests[0].body.pop("prompt_cache_key")) == 16
    assert backend.requests[0].body == {
        "model": "test-model",
        "input": [{"type": "message", "role": "user", "content": "Hello?"}],
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "stream": True,
    }


@pytest.mark.parametrize(
    ("run_options", "expected_fields"),
    [
        ({"model": "other"}, {"model": "other"}),
        ({"instructions": "Own."}, {"instructions": "Own."}),
        ({"temperature": 0, "top_p": 0.5}, {"temperature": 0, "top_p": 0.5}),
        ({"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}}),
        ({"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
        ({"tool_choice": "none"}, {"tools": None}),
        ({"tools": []}, {"tools": None}),
        ({"metadata": {"a": "b"}}, {"metadata": {"a": "b"}}),
        ({"response_format": "auto"}, {"text": None}),
        ({"response_format": {"type": "text"}}, {"text": {"format": {"type": "text"}}}),
        ({"response_format": {"type": "json_object"}}, {"text": {"format": {"type": "json_object"}}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
            {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA, "strict": False}}},
        ),
    ],
)
def test_each_parameter_is_translated(sync_client, backend, run_options, expected_fields):
    backend.reply("{}")
    assert (
        Chat(sync_client, instructions="Write JSON.", temperature=1.5).run_and_wait(extra_body=run_options).status
        == "completed"
    )
    assert {key: backend.requests[0].body.get(key) for key in expected_fields} == expected_fields


def test_images_and_additional_messages(sync_chat, backend):
    backend.reply("Cats.")
    content = [
        {"type": "text", "text": "Compare"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "image_file", "image_file": {"file_id": "file-1", "detail": "low"}},
    ]
    sync_chat.run_and_wait(additional_messages=[{"role": "user", "content": content}])
    assert backend.requests[0].body["input"][1]["content"] == [
        {"type": "input_text", "text": "Compare"},
        {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"},
        {"type": "input_image", "file_id": "file-1", "detail": "low"},
    ]
    assert sync_chat.get_transcript() == ["Hello?", "Compare", "Cats."]


def test_instructions_alone_are_enough_for_a_run(sync_client, backend):
    backend.reply("Welcome!")
    chat = Chat(sync_client, question=None, instructions="Greet the user.")
    assert chat.run_and_wait().status == "completed"
    assert chat.get_transcript() == ["Welcome!"]


def test_the_completion_budget_covers_the_whole_run(sync_chat, backend):
    backend.reply(Text(*["word "] * 99), Call("get_weather", "{}"))
    backend.reply(Text(*["word "] * 149), Call("get_weather", "{}"))
    run = sync_chat.wait_for_run(sync_chat.submit_outputs(sync_chat.run_and_wait(max_completion_tokens=256)))
    run = sync_chat.wait_for_run(sync_chat.submit_outputs(run))
    assert [request.body["max_output_tokens"] for request in backend.requests] == [256, 156]
    assert (run.status, run.incomplete_details.reason) == ("incomplete", "max_completion_tokens")
    assert run.usage.completion_tokens == 250


def test_the_prompt_budget_drops_the_middle_of_the_thread(sync_chat, backend):
    for number in range(40):
        sync_chat.add_message(f"{number} " + "word " * 20)
    backend.reply("Fine.")
    run = sync_chat.run_and_wait(max_prompt_tokens=500)
    sent = get_input_texts(backend.requests[0])
    assert run.status == "completed" and run.usage.prompt_tokens <= 500
    assert (sent[0], sent[-1][:2]) == ("Hello?", "39") and 3 < len(sent) < 20

    sync_chat.add_message("word " * 1000)
    run = sync_chat.run_and_wait(max_prompt_tokens=500)
    assert (run.status, run.incomplete_details.reason, len(backend.requests)) == ("incomplete", "max_prompt_tokens", 1)


def test_commentary_is_hidden_and_replayed(sync_chat, backend):
    backend.reply(Reasoning(), Text("to=get_weather", phase="commentary"), Call("get_weather"))
    backend.reply(Text("Sunny.", phase="final_answer"))
    sync_chat.wait_for_run(sync_chat.submit_outputs(sync_chat.run_and_wait()))
    sync_chat.assert_usable(backend)
    assert sync_chat.get_transcript()[:2] == ["Hello?", "Sunny."]
    sent = backend.requests[-1].body["input"]
    assert [item.get("phase") for item in sent if item.get("role") == "assistant"] == ["commentary", "final_answer"]


def test_native_items_go_only_to_the_backend_and_model_that_made_them(sync_chat, backend):
    backend.reply(Reasoning(), Item({"type": "clock_call"}), Call("get_weather"))
    backend.reply(Reasoning(), Text("Sunny.", phase="final_answer"))
    backend.reply("Other model.")
    sync_chat.wait_for_run(sync_chat.submit_outputs(sync_chat.run_and_wait()))
    assert get_input_texts(backend.requests.pop())[1:3] == ["reasoning", "clock_call"]
    sync_chat.run_and_wait(model="other")
    with Backend(lambda request: "Other backend.") as other:
        sync_chat.client = sync_chat.client.with_options(base_url=other.url)
        assert sync_chat.run_and_wait().status == "completed"
    for request in (backend.requests[-1], other.requests[0]):
        assert get_input_texts(request)[:4] == ["Hello?", "function_call", "function_call_output", "Sunny."]
        assert not any({"id", "phase"} & set(item) for item in request.body["input"])


def test_rejected_encrypted_reasoning_is_excluded_from_later_requests(sync_chat, backend):
    backend.reply(Reasoning(), "Hi.")
    sync_chat.run_and_wait()
    backend.reply(HttpError(400, "The encrypted content could not be verified.", "invalid_encrypted_content"))
    sync_chat.assert_usable(backend)
    sync_chat.assert_usable(backend)
    assert ["reasoning" in get_input_texts(request) for request in backend.requests] == [False, True, False, False]


def test_rejected_sampling_parameter_is_excluded_with_one_warning(sync_client, backend, caplog):
    rejection = HttpError(400, "Unsupported parameter: 'temperature' is not supported.", param="temperature")
    backend.default = lambda request: rejection if "temperature" in request and request["model"] != "old" else "Hi."
    chat = Chat(sync_client, temperature=0.3, top_p=1)
    with caplog.at_level(logging.WARNING, "shim"):
        assert [chat.run_and_wait().status, chat.run_and_wait().status, chat.run_and_wait(model="old").status] == [
            "completed"
        ] * 3
    assert ["temperature" in request.body for request in backend.requests] == [True, False, False, True]
    assert all("top_p" in request.body for request in backend.requests)
    assert [record.getMessage() for record in caplog.records] == [
        "Model test-model rejects temperature (HTTP 400); later requests exclude it"
    ]


def test_a_parameter_is_dropped_from_input_that_starts_with_reasoning_without_content(sync_chat, backend):
    reasoning = Reasoning()
    reasoning.data["content"] = []
    backend.reply(reasoning, "First answer.")
    sync_chat.run_and_wait()
    sync_chat.add_message("Second question.")
    backend.reply(HttpError(400, "Unsupported parameter: 'temperature'."))
    backend.reply("Second answer.")
    run = sync_chat.run_and_wait(temperature=0.5, truncation_strategy={"type": "last_messages", "last_messages": 2})
    assert (run.status, backend.requests[-1].body["input"][0]["content"]) == ("completed", [])


def test_duplicate_call_ids_are_made_unique(sync_chat, backend):
    backend.reply(Call("get_weather", call_id="call_0"))
    backend.reply(Call("get_weather", call_id="call_0"))
    backend.reply("Done.")
    first = sync_chat.run_and_wait()
    second = sync_chat.wait_for_run(sync_chat.submit_outputs(first))
    assert get_required_tool_calls(first)[0].id == "call_0" != get_required_tool_calls(second)[0].id
    sync_chat.wait_for_run(sync_chat.submit_outputs(second))
    first_call_id, first_output_id, second_call_id, second_output_id = (
        item["call_id"] for item in backend.requests[-1].body["input"][1:]
    )
    assert first_call_id == first_output_id != second_call_id == second_output_id


def test_malformed_arguments_reach_the_app_but_not_the_next_request(sync_chat, backend):
    backend.reply(Call("get_weather", "{city: Paris}"))
    backend.reply("Sorry.")
    run = sync_chat.run_and_wait()
    assert get_required_tool_calls(run)[0].function.arguments == "{city: Paris}"
    sync_chat.wait_for_run(sync_chat.submit_outputs(run, [{"tool_call_id": get_required_tool_calls(run)[0].id}]))
    call, output = backend.requests[1].body["input"][1:]
    assert (call["arguments"], output["output"]) == ('{"malformed_arguments":"{city: Paris}"}', "")


def test_text_after_a_call_is_replayed_before_the_outputs(sync_chat, backend):
    backend.reply(Call("get_weather"), "One moment.")
    backend.reply("Sunny.")
    sync_chat.wait_for_run(sync_chat.submit_outputs(sync_chat.run_and_wait()))
    assert get_input_texts(backend.requests[1]) == ["Hello?", "One moment.", "function_call", "function_call_output"]


def test_llama_cpp_does_not_continue_the_last_assistant_message(sync_chat, backend):
    backend.server_name = "llama.cpp"
    backend.default = lambda request: "New." if request["input"][-1]["role"] == "user" else "Old and more."
    sync_chat.add_message("Old", role="assistant")
    sync_chat.run_and_wait()
    assert sync_chat.get_transcript() == ["Hello?", "Old", "New."]


def test_llama_cpp_is_made_to_call_the_named_function(sync_chat, backend):
    backend.server_name = "llama.cpp"
    backend.default = lambda request: Call(request["tools"][0]["name"])
    tools = [{"type": "function", "function": {"name": name}} for name in "ab"]
    run = sync_chat.run_and_wait(tools=tools, tool_choice=tools[1])
    assert (get_required_tool_calls(run)[0].function.name, backend.requests[-1].body["tool_choice"]) == (
        "b",
        "required",
    )


def test_effort_specific_or_unrelated_rejection_changes_no_other_request(sync_client, backend):
    rejection = HttpError(400, "Unsupported parameter: 'temperature'.")
    backend.default = lambda request: rejection if "temperature" in request and "reasoning" in request else "Hi."
    chat = Chat(sync_client, temperature=0)
    assert chat.run_and_wait(extra_body={"reasoning_effort": "high"}).status == "completed"
    backend.reply(HttpError(400, "Unsupported format. Supported formats include png."))
    assert [chat.run_and_wait().status, chat.run_and_wait().status] == ["failed", "completed"]
    assert {"temperature", "include"} <= set(backend.requests[-1].body)


@pytest.mark.parametrize("deleted", ["Hello?", "Sunny."])
def test_deleting_a_user_or_assistant_message_excludes_the_calls_between_them(sync_chat, backend, deleted):
    for text in ("Sunny.", "Rainy."):
        backend.reply(Call("get_weather"))
        backend.reply(text)
        sync_chat.wait_for_run(sync_chat.submit_outputs(sync_chat.run_and_wait()))
        sync_chat.add_message("And now?")
    (message,) = (item for item in sync_chat.messages.list(sync_chat.id) if item.content[0].text.value == deleted)
    sync_chat.messages.delete(message.id, thread_id=sync_chat.id)
    sync_chat.assert_usable(backend)
    assert get_input_texts(backend.requests[-1])[1:5] == ["And now?", "function_call", "function_call_output", "Rainy."]


def test_each_request_has_the_instructions_of_its_run(client, backend):
    chat = Chat(client, instructions="Be brief.")
    backend.default = lambda request: "Fine."
    chat.run_and_wait()
    backend.reply(Call("get_weather"))
    chat.wait_for_run(chat.submit_outputs(chat.run_and_wait(additional_instructions="Use French.")))
    client.beta.assistants.update(chat.assistant.id, instructions="Be kind.")
    chat.run_and_wait()
    french = "Be brief.\n\nUse French."
    assert [r.body["instructions"] for r in backend.requests] == ["Be brief.", french, french, "Be kind."]
    assert [[tool["name"] for tool in r.body["tools"]] for r in backend.requests] == [["get_weather"]] * 4


def test_requests_use_no_backend_state(chat, backend):
    backend.reply("Hi.")
    chat.run_and_wait()
    chat.assert_usable(backend)
    body = backend.requests[1].body
    assert get_input_texts(backend.requests[1]) == ["Hello?", "Hi.", "Are you there?"]
    assert body["store"] is False
    assert not {"previous_response_id", "conversation"} & set(body)
    assert not any("id" in item for item in body["input"])


def test_seeded_assistant_messages_are_accepted_and_listed_unchanged(chat, backend):
    chat.add_message("A string.", role="assistant")
    blocks = chat.add_message([{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}], role="assistant")
    chat.assert_usable(backend)
    assert get_input_texts(backend.requests[0]) == ["Hello?", "A string.", "One.\n\nTwo.", "Are you there?"]
    listed = chat.messages.retrieve(blocks.id, thread_id=chat.id)
    assert [part.text.value for part in listed.content] == ["One.", "Two."]


def test_strict_mode_is_enabled_only_on_request(client, backend):
    schema = {"type": "object", "properties": {"a": {"type": "string", "default": None}, "b": {}}, "required": ["a"]}
    variants = [{}, {"strict": None}, {"strict": False}, {"strict": True}]
    functions = [{"name": f"f-{n}", "parameters": schema, **strict} for n, strict in enumerate(variants)]
    backend.reply("Fine.")
    Chat(client, tools=[{"type": "function", "function": function} for function in functions]).run_and_wait()
    tools = backend.requests[0].body["tools"]
    assert [tool["strict"] for tool in tools] == [False, False, False, True]
    assert [tool["parameters"] for tool in tools] == [schema] * 4
