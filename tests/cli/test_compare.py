"""`shim compare`: turns that a real SDK stored on one scripted backend are replayed on a second one."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from azure.ai.agents import models
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import shim
from shim.admin import reports, sampling
from shim.admin.comparison_sql import ModelResponse
from shim.admin.reports import StoreReader
from shim.admin.stored_turns import classify_difference, extract_calls
from shim.cli.main import app
from shim.engine.runner import request
from shim.model.objects import Step, ToolCall
from shim.settings.loading import load_settings
from shim.testing import Backend, Call, Cut, HttpError, Incomplete, Pause, Reasoning, Text
from tests.support.app import Chat, get_input_texts, get_required_tool_calls
from tests.support.commands import run_shim_command
from tests.support.foundry import build_agents_client
from tests.support.hosted import HostedTools, build_file_citation, build_file_search_call
from tests.support.rollout import create_legacy_chat, create_migrated_chat
from tests.support.sql import execute_sql, inspect_schema

slow = pytest.mark.slow
COMMAND = [sys.executable, "-m", "shim", "compare", "--backend", "other"]


@pytest.fixture
def other_backend(backend, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-first-key")
    with Backend(lambda request: "New.") as other:
        Path("shim.toml").write_text(f'[backends.other]\nurl = "{other.url}"\nmodels = {{ test-model = "mapped" }}\n')
        yield other
    assert [request.refusal for request in other.requests if request.refusal] == []


def run_compare(*arguments, backend_name="other", expected_exit_code=0):
    result = CliRunner().invoke(app, ["compare", "--backend", backend_name, "--yes", "--json", *map(str, arguments)])
    assert result.exit_code == expected_exit_code, (result.output, result.exception)
    return json.loads(
        result.stdout[result.stdout.index("{\n") : result.stdout.rindex("}") + 1]
    )  # Older clicks mix in stderr.


def run_turns(chat, backend, *responses):
    for number, response in enumerate(responses):
        if number:
            chat.add_message(f"Question {number}")
        backend.reply(response)
        chat.run_and_wait()


def load_compared_turns(comparison_id):
    with closing(StoreReader(load_settings())) as reader:
        return reports.list_compared_turns(reader, comparison_id)


def dump_tables(store_url):
    names = set(inspect_schema(store_url)) - {"shim_compared_turns"}
    return {name: execute_sql(store_url, f"select * from {name}") for name in names}


def test_replay_repeats_each_original_request_and_writes_only_results(sync_chat, backend, other_backend, store_url):
    backend.reply(Reasoning(), Call("get_weather", {"city": "Paris"}), "Let me look.")
    backend.reply(Reasoning(), "Sunny.")
    tool_choice = {"type": "function", "function": {"name": "get_weather"}}
    run = sync_chat.run_and_wait(
        instructions="Be brief.", tool_choice=tool_choice, max_completion_tokens=500, temperature=0.5
    )
    sync_chat.wait_for_run(sync_chat.submit_outputs(run))
    sync_chat.add_message("And in JSON?")
    backend.reply('{"a": 1}')
    sync_chat.run_and_wait(
        response_format={"type": "json_object"}, truncation_strategy={"type": "last_messages", "last_messages": 1}
    )
    sync_chat.add_message("Later.")
    sync_chat.client.beta.assistants.update(sync_chat.assistant.id, instructions="Changed.", tools=[])
    original_bodies, original_tables = [request.body for request in backend.requests], dump_tables(store_url)

    backend.reply('{"a": 1}')
    backend.reply("Cloudy.")
    backend.reply("Let me look.", Call("get_weather", '{ "city" :"Paris" }'))
    report = run_compare(backend_name="default")

    assert [request.body for request in backend.requests[3:]] == original_bodies[::-1]
    assert [turn["difference"] for turn in report["turns"]] == ["text", "none", "none"]
    assert report["turns"][0]["question"] == "get_weather returned: sunny"
    assert sum(turn["stored"]["usage"]["input"] for turn in report["turns"]) == sum(
        turn["replayed"]["usage"]["input"] for turn in report["turns"]
    )
    assert dump_tables(store_url) == original_tables
    assert [turn.replayed.text for turn in load_compared_turns(report["id"])] == ["Cloudy.", '{"a": 1}', "Let me look."]


def test_target_backend_gets_its_mapped_model_and_no_source_items_or_key(sync_chat, backend, other_backend):
    backend.reply(Reasoning(), "One.")
    sync_chat.run_and_wait()
    run_turns(sync_chat, backend, "Two.")
    run_compare("--turns", 1)
    run_compare("--turns", 1, "--model", "chosen")
    assert [request.body["model"] for request in other_backend.requests] == ["mapped", "chosen"]
    assert get_input_texts(other_backend.requests[0]) == ["Hello?", "One."]
    assert all("authorization" not in request.headers for request in other_backend.requests + other_backend.probes)


def test_without_a_terminal_the_cost_is_printed_and_nothing_is_sent(sync_chat, backend, other_backend):
    run_turns(sync_chat, backend, "One.")
    status, output = run_shim_command("compare", "--backend", "other")
    assert status == 1 and f"input tokens, to 'other' at {other_backend.url}" in output and "--yes" in output
    assert other_backend.requests == other_backend.probes == []


@slow
@pytest.mark.parametrize(("typed", "sent"), [(b"\n", 0), (b"y\n", 1)])
def test_terminal_prompts_for_confirmation(sync_chat, backend, other_backend, typed, sent):
    run_turns(sync_chat, backend, "One.")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)
    process = subprocess.run(COMMAND, stdin=terminal, capture_output=True, text=True)
    os.close(keyboard), os.close(terminal)
    assert "Send them?" in process.stderr and len(other_backend.requests) == sent and process.returncode == 1 - sent


@slow
def test_failures_are_listed_first_and_untrusted_text_is_escaped(sync_chat, backend, other_backend):
    untrusted_text = "[red]x[/red] :smile: \x1b]0;title\x07\nFailed: forged"
    run_turns(sync_chat, backend, untrusted_text, "Two.", "Three.", "Four.")
    other_backend.reply("Four.")
    other_backend.reply(Call("get_weather", {"city": "\x1b[2J"}))
    other_backend.reply(Text("Half", Cut()))
    status, output = run_shim_command("compare", "--backend", "other", "--yes")
    headings = [line.partition(":")[0] for line in output.splitlines() if f": {sync_chat.id}" in line]
    assert status == 0 and headings == ["Failed", "Different tool calls", "Different text", "The same"]
    assert "[red]x[/red] :smile:" in output and "\x1b" not in output and "\nFailed: forged" not in output
    assert "Half" in output and "Replayed 4 of 4." in output


@slow
@pytest.mark.parametrize("rejection", [HttpError(401), HttpError(429, code="insufficient_quota")])
def test_rejected_key_stops_the_comparison(sync_chat, backend, other_backend, rejection):
    run_turns(sync_chat, backend, "One.", "Two.", "Three.")
    other_backend.reply("Three.")
    other_backend.reply(rejection)
    report = run_compare(expected_exit_code=1)
    assert (
        len(other_backend.requests) == 2 and report["not_replayed"] == 2 and str(rejection.status) in report["stopped"]
    )
    assert len(load_compared_turns(report["id"])) == 1


@slow
def test_rejected_parameter_is_excluded_from_all_later_turns(sync_client, backend, other_backend):
    run_turns(Chat(sync_client, temperature=0.5), backend, "One.", "Two.")
    other_backend.reply(HttpError(400, "Unsupported parameter: 'temperature'.", param="temperature"))
    other_backend.reply("Tw", Incomplete())
    report = run_compare()
    assert ["temperature" in request.body for request in other_backend.requests] == [True, False, False]
    assert report["differences"]["text"] == 2 and report["turns"][0]["notes"] == ["The replay reached a token limit."]


@slow
def test_sigint_saves_and_prints_completed_turns_and_deletes_the_container(
    sync_client, backend, other_backend, hosted_tools
):
    run_turns(Chat(sync_client, tools=[{"type": "code_interpreter"}]), backend, "One.", "Two.", "Three.")
    containers, pause = HostedTools(other_backend).containers, Pause()
    other_backend.reply("Paid for.")
    other_backend.reply(pause)
    with subprocess.Popen([*COMMAND, "--yes", "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert pause.reached.wait(30) and len(containers) == 1
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate(timeout=30)[0])
    assert process.returncode == 130 and report["not_replayed"] == 2 and containers == {}
    assert [turn["replayed"]["text"] for turn in report["turns"]] == ["Paid for."] and len(
        load_compared_turns(report["id"])
    ) == 1


@slow
def test_code_runs_in_a_temporary_container_without_later_files(sync_client, backend, other_backend, hosted_tools):
    def build_code_attachments(id):
        return [{"file_id": id, "tools": [{"type": "code_interpreter"}]}]

    chat = Chat(sync_client, None, tools=[{"type": "code_interpreter"}])
    chat.add_message("Sum it.", attachments=build_code_attachments("file-early"))
    backend.default = hosted_tools.build_code_reply
    chat.run_and_wait()
    chat.add_message("And this.", attachments=build_code_attachments("file-late"))
    original_containers = {id: list(files) for id, files in hosted_tools.containers.items()}
    (turn,) = run_compare(backend_name="default")["turns"]
    container_requests = [
        request.body for request in backend.probes if (request.method, request.path) == ("POST", "/v1/containers")
    ]
    assert container_requests[-1]["file_ids"] == ["file-early"] and hosted_tools.containers == original_containers
    assert backend.requests[-1].body["tools"][0]["container"] not in original_containers
    assert turn["difference"] == "none" and turn["replayed"]["calls"][0]["arguments"] == "print(42)"


@slow
def test_file_search_is_replayed_unless_it_would_find_a_later_file(sync_client, backend, other_backend, hosted_tools):
    chat = Chat(sync_client, None, tools=[{"type": "file_search"}])
    backend.default = lambda request: [build_file_search_call(request), Text("Tacos.", build_file_citation())]
    for name in ("a", "b"):
        chat.add_message("Lunch?", attachments=[{"file_id": f"file-{name}", "tools": [{"type": "file_search"}]}])
        chat.run_and_wait()
    report = run_compare(backend_name="default")
    assert report["left_out"] == {"file search would find a file that was attached later": 1}
    assert [turn["difference"] for turn in report["turns"]] == ["none"] and len(hosted_tools.vector_stores) == 1

    other_backend.reply(
        Call("file_search", {"query": "lunch"})
    )  # This backend lacks the vector store, so it is emulated.
    (turn,) = run_compare()["turns"]
    assert turn["difference"] == "calls" and "shim would run" in turn["notes"][0]
    assert not any(request.path.endswith("/search") for request in backend.requests + backend.probes)


@slow
def test_tools_with_side_effects_are_skipped_and_connected_agents_are_not_run(
    backend, other_backend, installed_shim, store_url
):
    Path("shim.toml").write_text(f'profile = "foundry"\n{Path("shim.toml").read_text()}')
    agents, backend.default = build_agents_client(backend), lambda request: "Done."
    shop = models.OpenApiTool("shop", "A shop", {"openapi": "3.1.0"}, models.OpenApiAnonymousAuthDetails())
    child_agent = agents.create_agent(model="m", tools=shop.definitions)
    parent_agent = agents.create_agent(
        model="m", tools=models.ConnectedAgentTool(child_agent.id, "clerk", "Buys").definitions
    )
    for agent in (child_agent, parent_agent):
        thread = agents.threads.create(messages=[models.ThreadMessageOptions(role="user", content="Buy.")])
        assert agents.runs.create_and_process(thread.id, agent_id=agent.id, polling_interval=0.01).status == "completed"
    original_tables = dump_tables(store_url)
    other_backend.reply(Call("clerk", {"query": "Buy."}))
    report = run_compare()
    assert report["left_out"] == {"the backend could call the run's 'openapi' tool, which may change something": 1}
    assert (
        report["differences"]["calls"] == len(other_backend.requests) == 1 and dump_tables(store_url) == original_tables
    )


@slow
def test_imported_messages_are_replayed_with_their_assistant(sync_client, other_backend):
    assistant = sync_client.beta.assistants.create(model="test-model", instructions="Be kind.")
    rows = [
        ("user", None),
        ("assistant", assistant.id),
        ("user", None),
        ("assistant", None),
        ("assistant", "asst_gone"),
    ]
    lines = (
        {"thread_id": "thread_old", "role": role, "content": f"Text {n}", "created_at": 1.7e9 + n, "assistant_id": id}
        for n, (role, id) in enumerate(rows)
    )
    Path("old.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert run_shim_command("import", "old.jsonl")[0] == 0
    report = run_compare()
    (request,), (turn,) = other_backend.requests, report["turns"]
    assert get_input_texts(request) == ["Text 0"] and request.body["instructions"] == "Be kind."
    assert (turn["stored"]["side"], turn["stored"]["text"]) == ("imported", "Text 1")
    assert list(report["left_out"].values()) == [1, 1] and "asst_gone" in str(report["left_out"])
    assert run_compare("--hours", 24)["turns"] == []


@slow
def test_legacy_service_turns_are_replayed_on_the_responses_backend(backend, other_backend):
    _, chat = create_migrated_chat(backend)
    chat.add_message("call f")
    chat.wait_for_run(chat.submit_outputs(chat.run_and_wait()))
    turns = run_compare("--turns", 2, backend_name="default")["turns"]
    assert [(turn["stored"]["side"], turn["difference"]) for turn in turns] == [("legacy", "text"), ("legacy", "none")]
    assert turns[0]["replayed"]["text"] == "new got sunny"


def test_copied_run_is_replayed_with_its_assistants_vector_store(backend, other_backend):
    service, chat = create_legacy_chat(backend)
    resources = {"file_search": {"vector_store_ids": ["vs_1"]}}
    chat.assistant = chat.client.beta.assistants.update(chat.assistant.id, tool_resources=resources)
    chat.add_message("call f")
    run = chat.run_and_wait()
    service.runs[chat.id][0]["tools"] = [{"type": "file_search"}]
    chat.submit_outputs(run)
    turns = run_compare("--turns", 2, backend_name="default")["turns"]
    assert [(turn["replayed"]["text"], turn["stored"]["first_token_seconds"]) for turn in turns] == [
        ("new got sunny", None),
        ("", None),
    ]
    assert backend.requests[-1].body["tools"][0]["vector_store_ids"] == ["vs_1"]


def test_legacy_hosted_call_type_is_read_from_raw():
    call = ToolCall(id="c", type="legacy", raw={"type": "file_search"})
    step = Step(id="s", thread_id="t", run_id="r", assistant_id="a", created_at=0, expires_at=0, calls=[call])
    assert extract_calls([step]) == [ToolCall(id="c", type="file_search")]


@slow
def test_oversized_history_is_truncated_with_a_note(sync_chat, backend, other_backend):
    run_turns(sync_chat, backend, *["word " * 300] * 3)
    other_backend.reply(HttpError(400, code="context_length_exceeded"))
    (turn,) = run_compare("--turns", 1)["turns"]
    assert (
        len(get_input_texts(other_backend.requests[1])) < len(get_input_texts(other_backend.requests[0]))
        and "part of the thread" in turn["notes"][0]
    )


@slow
def test_skipped_turns_are_counted_by_reason(sync_chat, backend, other_backend):
    run_turns(sync_chat, backend, "One.", Text("Half", Cut()), HttpError(401), "Four.")
    sync_chat.messages.delete(sync_chat.get_newest_message().id, thread_id=sync_chat.id)
    sync_chat.add_message("Weather?")
    run_turns(sync_chat, backend, "Five.")
    report = run_compare()
    assert [turn["stored"]["text"] for turn in report["turns"]] == ["One."]
    assert report["left_out"] == {
        sampling.DELETED_REASON: 2,
        "the stored answer failed, was cancelled or is still being written": 1,
        "the run failed before it wrote anything": 1,
    }


@slow
def test_text_that_is_deleted_meanwhile_is_neither_sent_nor_saved(sync_chat, backend, other_backend, store_url):
    run_turns(sync_chat, backend, "One.", "Two.")
    other_backend.default = lambda request: sync_chat.client.beta.threads.delete(sync_chat.id) and "New."
    report = run_compare()
    assert (report["turns"], report["left_out"], report["not_replayed"]) == ([], {sampling.DELETED_REASON: 2}, 0)
    assert len(other_backend.requests) == 1 and execute_sql(store_url, "select * from shim_compared_turns") == []


@slow
def test_later_truncation_point_does_not_apply_to_an_earlier_turn(backend, other_backend, monkeypatch):
    monkeypatch.setenv("SHIM_CONTEXT_TOKENS", "1500")
    chat = Chat(shim.OpenAI(), tools=[])
    run_turns(chat, backend, *(f"{number} {'word ' * 200}" for number in range(7)))
    original_inputs = [get_input_texts(request) for request in backend.requests]
    assert len(original_inputs[-1]) < 13 and len(original_inputs[5]) == 11
    backend.default = lambda request: "New."
    run_compare(backend_name="default")
    assert [get_input_texts(request) for request in backend.requests[7:]] == original_inputs[::-1]


def measure_input_tokens(backend_name):
    report = run_compare("--turns", 1, backend_name=backend_name)
    return report["estimated_input_tokens"], report["turns"][0]["replayed"]["usage"]["input"]


@slow
def test_token_estimate_is_accurate_for_a_truncated_thread(sync_client, backend, other_backend, monkeypatch):
    run_turns(Chat(sync_client, tools=[]), backend, *["word " * 400] * 9)
    backend.default = other_backend.default
    monkeypatch.setenv("SHIM_CONTEXT_TOKENS", "4000")
    estimated_tokens, sent_tokens = measure_input_tokens("default")
    assert sent_tokens == pytest.approx(estimated_tokens, rel=0.1) and sent_tokens > 3000


@slow
def test_token_estimate_is_accurate_if_the_detected_context_invalidates_the_truncation_point(
    backend, other_backend, monkeypatch
):
    monkeypatch.setattr(request, "get_default_input_tokens", lambda model: 4000)
    run_turns(Chat(shim.OpenAI(), tools=[]), backend, *["word " * 400] * 9)
    model_info = {"id": "mapped", "owned_by": "vllm", "max_model_len": 4000}
    other_backend.on("GET", "/v1/models", lambda request: {"data": [model_info]})
    estimated_tokens, sent_tokens = measure_input_tokens("other")
    assert sent_tokens == pytest.approx(estimated_tokens, rel=0.1) and sent_tokens < 1500


@slow
def test_sample_contains_the_newest_turns_that_match_the_filter(sync_client, backend, other_backend, monkeypatch):
    first, second = Chat(sync_client), Chat(sync_client)
    run_turns(first, backend, "A1", "A2")
    run_turns(second, backend, "B1", Call("get_weather", {"city": "Rome"}))
    run_turns(Chat(shim.OpenAI(tenant="another")), backend, "Not ours")

    def list_sampled_texts(*arguments):
        return sorted(turn["stored"]["text"] or "call" for turn in run_compare(*arguments)["turns"])

    assert list_sampled_texts("--turns", 3) == ["A2", "B1", "call"]
    assert list_sampled_texts("--per-thread", 1) == ["A2", "call"]
    assert (
        list_sampled_texts("--assistant", first.assistant.id)
        == list_sampled_texts("--thread", first.id, "--hours", 1)
        == ["A1", "A2"]
    )
    assert len(get_required_tool_calls(second.runs.list(second.id).data[0])) == 1  # The run still waits for the app.
    monkeypatch.setattr(sampling, "MAX_SCANNED_ENTRIES", 1)
    assert run_compare()["search_reached_limit"]


@slow
@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--backend", "typo"], "There is no backend 'typo'. Choose from default, other"),
        (["--backend", "legacy"], "legacy Assistants service"),
        (["--thread", "thread_none"], "No thread found"),
        *(([option, ""], "empty") for option in ("--model", "--backend", "--assistant", "--thread")),
    ],
)
def test_invalid_option_is_reported(sync_chat, other_backend, arguments, expected_message):
    status, output = run_shim_command("compare", "--yes", *arguments)
    assert status == 1 and expected_message in output


def test_missing_store_is_not_created():
    assert "There is no store" in run_shim_command("compare")[1] and not Path("store.db").exists()


def build_response_with_calls(*arguments):
    return ModelResponse(
        side="", model="", calls=[ToolCall(id="", name="f", arguments=call_arguments) for call_arguments in arguments]
    )


@slow
@given(
    st.dictionaries(st.text(max_size=2), st.dictionaries(st.text(max_size=2), st.integers(), max_size=2), max_size=3)
)
def test_argument_key_order_and_spacing_are_ignored(value):
    assert (
        classify_difference(
            build_response_with_calls(json.dumps(value)),
            build_response_with_calls(json.dumps(value, sort_keys=True, indent=1)),
        )
        == "none"
    )


@pytest.mark.parametrize(
    ("first_arguments", "second_arguments"),
    [
        ("[1, 2]", "[2, 1]"),
        ("1", "true"),
        ('"a b"', '"a  b"'),
        ("0.10000000000000000001", "0.1"),
        ("{", "{{"),
        ('"a"', "'a'"),
    ],
)
def test_different_arguments_are_reported_regardless_of_call_order(first_arguments, second_arguments):
    assert (
        classify_difference(build_response_with_calls(first_arguments), build_response_with_calls(second_arguments))
        == "calls"
    )
    assert (
        classify_difference(
            build_response_with_calls(first_arguments, second_arguments),
            build_response_with_calls(second_arguments, first_arguments),
        )
        == "none"
    )
