"""No history makes a thread unusable, whatever error message the backend rejects it with."""

import itertools
import json
import os
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shim
from shim.backends.detection import get_model_constraints
from shim.engine.runner import bisection
from shim.model.objects import StoredExclusions, Thread
from shim.store.database import open_database
from shim.store.repository import open_repository
from shim.testing import Backend, Call, Fail, HttpError, Reasoning
from tests.support.app import Chat, build_sse_response, build_tool_outputs, get_input_texts
from tests.support.threads import fill_thread, get_message_numbers
from tests.support.timeouts import set_timeouts

REJECTION = HttpError(400, "Nope.")


def build_image_content(name):
    return [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {"url": f"data:image/png,{name}"}}]


def list_probes(backend):
    return [probe for probe in backend.probes if probe.path == "/v1/responses"]


def open_store(write=False):
    return open_repository(open_database(os.environ["SHIM_STORE"]), "", write=write)


def read_thread(chat):
    with open_store() as repository:
        return repository.get(Thread, chat.id)


def build_rejecting_model(is_rejected, rejection=REJECTION):
    return lambda body: rejection if is_rejected(body) else [Reasoning(), "Fine."]


def build_text_matcher(text):
    return lambda body: text in json.dumps(body)


def has_repeated_role(body):
    roles = [item["role"] for item in body["input"] if "role" in item]
    return any(previous == current for previous, current in zip(["assistant", *roles], roles, strict=False))


def run_turn(chat, question="And now?", **options):
    chat.add_message(question)
    return chat.stream_run(**options)[-1].data


@pytest.fixture
def chat(sync_client, backend):
    """A thread with two images, two function calls, reasoning and plain messages."""
    chat = Chat(sync_client, question=None, temperature=0.5)
    for name in ("one", "two"):
        backend.reply(Reasoning(), Call("get_weather", {"city": f"city-{name}"}))
        backend.reply(Reasoning(), f"answer-{name}")
        run = run_turn(chat, build_image_content(f"image-{name}"))
        assert list(chat.submit_outputs(run, stream=True))[-1].data.status == "completed"
    return chat


MARKERS = [
    "temperature",
    "reasoning.encrypted",
    "sealed",
    "image-one",
    "image-two",
    "answer-one",
    "answer-two",
    "city-",
]


@pytest.mark.parametrize(
    ("marker", "expected_log"),
    [
        ("temperature", "rejects temperature=0.5 (HTTP 400)"),
        ("reasoning.encrypted", "rejects reasoning.encrypted_content"),
        ("image-one", "(HTTP 400). It is sent without 1 earlier image"),
        ("image-two", "without 1 earlier image"),
        ("answer-one", "without 1 earlier message"),
    ],
)
def test_minimal_exclusion_is_logged_and_reused(chat, backend, caplog, marker, expected_log):
    backend.default = build_rejecting_model(build_text_matcher(marker))
    assert run_turn(chat).status == "completed"
    assert [candidate for candidate in MARKERS if not build_text_matcher(candidate)(backend.requests[-1].body)] == [
        marker
    ]
    (line,) = caplog.messages
    assert expected_log in line and "Nope" not in line
    counts = len(backend.requests) + 1, len(backend.probes)
    assert run_turn(chat).status == "completed"
    assert (len(backend.requests), len(backend.probes)) == counts


def test_rejected_function_call_is_converted_to_text(chat, backend):
    backend.default = build_rejecting_model(
        lambda body: any("city-one" in item.get("arguments", "") for item in body["input"])
    )
    assert run_turn(chat).status == "completed"
    sent = get_input_texts(backend.requests[-1])
    assert sent[1:3] == ['[Called get_weather with {"city": "city-one"}]', "[get_weather returned: sunny]"]
    assert sent.count("function_call") == 1


@pytest.mark.parametrize("type", ["function_call", "reasoning"])
def test_item_type_is_excluded_entirely_after_two_bisections(sync_chat, backend, type):
    def respond(body):
        if any(item["type"] == type for item in body["input"]):
            return REJECTION
        return [Reasoning(), Call("get_weather") if get_last_content(body) == "And now?" else "Fine."]

    def get_last_content(body):
        return body["input"][-1].get("content")

    backend.default, bisection_flags = respond, []
    for _ in range(4):
        initial_probe_count = len(list_probes(backend))
        assert list(sync_chat.submit_outputs(run_turn(sync_chat), stream=True))[-1].data.status == "completed"
        bisection_flags.append(len(list_probes(backend)) > initial_probe_count)
    assert bisection_flags == [True, True, False, False]


def test_invalid_function_name_is_sanitized_without_a_rejection(sync_chat, backend):
    backend.reply(Call("multi_tool_use.parallel"))
    backend.reply("Fine.")
    sync_chat.wait_for_run(sync_chat.submit_outputs(sync_chat.run_and_wait()))
    assert backend.requests[1].body["input"][1]["name"] == "multi_tool_use_parallel"


def test_merging_repeated_roles_preserves_all_text(sync_chat, backend):
    backend.default = lambda body: REJECTION if has_repeated_role(body) else "Fine."
    assert run_turn(sync_chat).status == "completed"
    assert get_input_texts(backend.requests[-1]) == ["Hello?And now?"]


def test_consecutive_assistant_messages_are_not_mistaken_for_a_length_limit():
    def has_consecutive_assistant_messages(body):
        return any(
            first["role"] == second["role"] == "assistant" for first, second in itertools.pairwise(body["input"])
        )

    with Backend(lambda body: REJECTION if has_consecutive_assistant_messages(body) else "Fine.") as backend:
        chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k"))
        chat.add_message("One.", role="assistant")
        chat.add_message("Two.", role="assistant")
        chat.add_message("Three.")
        assert run_turn(chat).status == "completed"
    assert get_input_texts(backend.requests[-1]) == ["Hello?", "One.Two.", "Three.And now?"]


@pytest.mark.parametrize("limit", [7, 40, 150])
def test_unrecognized_length_error_truncates_only_that_thread(sync_chat, backend, limit):
    backend.default = lambda body: REJECTION if json.dumps(body).count("word") > limit * 20 else "Fine."
    fill_thread(sync_chat, 200)
    assert run_turn(sync_chat).status == "completed"
    sent = get_message_numbers(backend.requests[-1])
    assert sent[-1] == 199 and limit - 2 <= len(sent) <= limit
    initial_probe_count = len(list_probes(backend))
    assert run_turn(sync_chat).status == "completed" and len(list_probes(backend)) == initial_probe_count <= 50

    backend.default = lambda body: "Fine."
    fill_thread(sync_chat, 200)
    run_turn(sync_chat)
    assert len(get_message_numbers(backend.requests[-1])) == 200


@pytest.mark.parametrize("rejected_numbers", [[0], [199], [20, 110, 190]])
def test_rejected_messages_are_found_in_a_long_thread(sync_chat, backend, rejected_numbers):
    backend.default = build_rejecting_model(
        lambda body: any(build_text_matcher(f'"{number} word')(body) for number in rejected_numbers)
    )
    fill_thread(sync_chat, 200)
    sync_chat.add_message("An answer.", role="assistant")
    assert run_turn(sync_chat).status == "completed"
    excluded = set(range(200)) - set(get_message_numbers(backend.requests[-1]))
    assert excluded == set(rejected_numbers)
    accepted = [probe.body for probe in list_probes(backend) if backend.default(probe.body) is not REJECTION]
    assert len(json.dumps([body["input"] for body in accepted])) < 2.2 * len(json.dumps(backend.requests[0].body))


def test_of_two_messages_that_are_rejected_only_together_the_older_is_excluded(sync_chat, backend):
    backend.default = build_rejecting_model(
        lambda body: build_text_matcher('"3 word')(body) and build_text_matcher('"15 word')(body)
    )
    fill_thread(sync_chat, 20)
    sync_chat.add_message("An answer.", role="assistant")
    assert run_turn(sync_chat).status == "completed"
    assert set(range(20)) - set(get_message_numbers(backend.requests[-1])) == {3}


def test_exhausted_probe_budget_fails_the_run_and_later_runs_resume(chat, backend, monkeypatch, caplog):
    monkeypatch.setattr(bisection, "MAX_PROBE_REQUESTS", 1)
    rejected_markers = ["image-one", "answer-one", "answer-two"]
    backend.default = build_rejecting_model(
        lambda body: any(build_text_matcher(mark)(body) for mark in rejected_markers)
    )
    for _ in range(2):
        error = run_turn(chat).last_error
        assert error.code == "server_error" and "Nope." in error.message and "continues the search" in error.message
        assert read_thread(chat).exclusions == [] != read_thread(chat).search_progress
    assert run_turn(chat).status == "completed"
    assert [
        candidate for candidate in MARKERS if not build_text_matcher(candidate)(backend.requests[-1].body)
    ] == rejected_markers
    assert read_thread(chat).search_progress == []
    assert "HTTP 400, trial_budget_exhausted" in caplog.text and "Nope" not in caplog.text


def test_an_inconsistent_backend_fails_the_run_as_a_server_error_and_nothing_is_excluded(chat, backend):
    rejection_counter = itertools.count()
    backend.default = build_rejecting_model(
        lambda body: build_text_matcher("answer-one")(body) and next(rejection_counter) < 10
    )
    error = run_turn(chat).last_error
    assert error.code == "server_error" and "both accepted and rejected" in error.message
    assert read_thread(chat).exclusions == read_thread(chat).search_progress == []


def test_server_error_after_a_successful_bisection_is_reported(create_client, backend):
    chat = Chat(create_client(max_retries=0), temperature=0.5)
    model = build_rejecting_model(build_text_matcher("temperature"))
    backend.default = lambda body: HttpError(500) if len(backend.requests) == 2 else model(body)
    assert run_turn(chat).last_error.code == "server_error"


def test_an_expired_exclusion_is_not_renewed_once_its_message_is_accepted(chat, backend, monkeypatch):
    set_timeouts(monkeypatch, exclusion_ttl=0)
    backend.default = build_rejecting_model(
        lambda body: build_text_matcher("answer-one")(body) or build_text_matcher("answer-two")(body)
    )
    run_turn(chat)
    backend.default = build_rejecting_model(build_text_matcher("answer-two"))
    assert run_turn(chat).status == "completed"
    assert [candidate for candidate in MARKERS if not build_text_matcher(candidate)(backend.requests[-1].body)] == [
        "answer-two"
    ]


def test_unconfirmed_exclusions_of_an_earlier_release_apply_until_they_expire(chat, backend):
    backend.default = build_rejecting_model(build_text_matcher("answer-one"))
    run_turn(chat)
    (record,) = read_thread(chat).exclusions
    assistant_message_ids = [message.id for message in chat.messages.list(chat.id) if message.role == "assistant"]
    for expires_at, expected in [(record.expires_at, ["answer-one", "answer-two"]), (1, ["answer-one"])]:
        thread = replace(
            read_thread(chat),
            exclusions=[StoredExclusions(record.backend_model_key, expires_at, {"entry": assistant_message_ids})],
        )
        with open_store(write=True) as repository:
            repository.update(thread)
        assert run_turn(chat).status == "completed"
        assert [
            candidate for candidate in MARKERS if not build_text_matcher(candidate)(backend.requests[-1].body)
        ] == expected


@pytest.mark.parametrize("rejection", [HttpError(403, "Blocked."), HttpError(400, "Unsupported text in metadata.")])
def test_one_rejected_metadata_value_does_not_drop_another(sync_chat, backend, caplog, rejection):
    backend.default = build_rejecting_model(build_text_matcher("DROP TABLE"), rejection)
    values = [{"note": "DROP TABLE"}, {"note": "valid"}]
    assert [run_turn(sync_chat, metadata=value).status for value in values] == ["completed"] * 2
    assert [request.body.get("metadata") for request in backend.requests] == [values[0], None, values[1]]
    assert "DROP TABLE" not in caplog.text


@pytest.mark.parametrize("message", ["Nope.", "Argument not supported: metadata", "We do not support metadata."])
def test_metadata_that_is_rejected_with_any_value_is_dropped_for_the_model(sync_chat, backend, message):
    backend.default = build_rejecting_model(lambda body: "metadata" in body, HttpError(400, message))
    assert [run_turn(sync_chat, metadata={"user": name}).status for name in "ab"] == ["completed"] * 2
    assert ["metadata" in request.body for request in backend.requests] == [True, False, False]


def test_rejected_question_fails_with_the_first_error_after_one_probe(chat, backend, caplog):
    messages = iter(["First words.", "Other words."])
    backend.default = lambda body: HttpError(400, next(messages))
    assert "First words." in run_turn(chat).last_error.message and len(list_probes(backend)) == 1
    backend.default = build_rejecting_model(lambda body: False)
    run_turn(chat)
    assert all(build_text_matcher(mark)(backend.requests[-1].body) for mark in MARKERS)


@pytest.mark.parametrize(
    "error_message", ["Unsupported parameter: 'temperature'.", "Encrypted content could not be verified."]
)
def test_known_rejection_is_stored_only_if_the_retry_succeeds(chat, backend, error_message):
    backend.default = lambda body: HttpError(400, error_message)
    assert run_turn(chat).status == "failed"
    backend.default = build_rejecting_model(lambda body: False)
    run_turn(chat)
    assert all(build_text_matcher(mark)(backend.requests[-1].body) for mark in MARKERS)


def test_transient_rejection_excludes_nothing(chat, backend, caplog):
    verdicts = iter([True, False, True])  # The request, the question alone, and one more probe.
    backend.default = build_rejecting_model(
        lambda body: next(verdicts, False), HttpError(400, "Invalid 'input[3]': bad item.")
    )
    assert run_turn(chat).status == "completed"
    assert all(build_text_matcher(mark)(backend.requests[-1].body) for mark in MARKERS) and caplog.messages == []


@pytest.mark.parametrize("message", ["Nope.", "Unsupported value: 'temperature' does not support 1.5 with this model."])
def test_one_rejected_temperature_does_not_drop_another(sync_chat, backend, message):
    backend.default = build_rejecting_model(lambda body: body.get("temperature", 0) > 1, HttpError(400, message))
    assert [run_turn(sync_chat, temperature=value).status for value in (1.5, 0.5)] == ["completed"] * 2
    assert [request.body.get("temperature") for request in backend.requests] == [1.5, None, 0.5]


def test_only_the_rejected_value_of_include_is_dropped(sync_client, backend):
    rejection = HttpError(400, "Encrypted content is not supported with this model.", param="include")
    backend.default = lambda body: rejection if build_text_matcher("reasoning.encrypted")(body) else "Fine."
    assert Chat(sync_client, tools=[{"type": "code_interpreter"}]).run_and_wait().status == "completed"
    assert (backend.requests[-1].body["include"], list_probes(backend)) == (["code_interpreter_call.outputs"], [])


def test_full_input_is_sent_again_after_exclusions_expire(chat, backend, monkeypatch):
    set_timeouts(monkeypatch, exclusion_ttl=0)
    backend.default = build_rejecting_model(build_text_matcher("image-one"))
    run_turn(chat)
    initial_probe_count = len(list_probes(backend))
    assert run_turn(chat).status == "completed" and len(list_probes(backend)) == initial_probe_count + 3
    backend.default = build_rejecting_model(lambda body: False)
    run_turn(chat)
    assert [build_text_matcher("image-one")(request.body) for request in backend.requests[-3:]] == [True, False, True]


def test_exclusions_do_not_apply_to_another_model(chat, backend):
    backend.default = build_rejecting_model(
        lambda body: body["model"] != "vision" and build_text_matcher("image-")(body)
    )
    assert run_turn(chat).status == run_turn(chat, model="vision").status == "completed"
    assert [build_text_matcher("image-one")(request.body) for request in backend.requests[-2:]] == [False, True]


@pytest.mark.parametrize(
    "rejection",
    [
        HttpError(500, "image input is not supported - hint: you may need to provide the mmproj"),
        HttpError(400, "this model does not support image input"),
        HttpError(400, "test-model is not a multimodal model"),
        HttpError(400, "Invalid content type. image_url is only supported by certain models."),
    ],
)
def test_text_only_model_excludes_all_earlier_images_without_probes(create_client, backend, rejection):
    backend.default = build_rejecting_model(build_text_matcher("input_image"), rejection)
    chat = Chat(create_client(max_retries=0), question=None)
    for index in range(10):
        chat.add_message(build_image_content(f"image-{index}"))
        chat.add_message(f"answer-{index}", role="assistant")
    assert (run_turn(chat).status, list_probes(backend)) == ("completed", [])
    assert json.dumps(backend.requests[-1].body).count("Look.") == 10
    assert run_turn(chat, build_image_content("image-in-question")).status == "failed"


def test_findings_are_stored_per_model(chat, backend):
    backend.default = build_rejecting_model(build_text_matcher("image-one"))
    counts = [run_turn(chat, model=model) and len(list_probes(backend)) for model in "abab"]
    assert counts[0] < counts[1] == counts[3]


@pytest.mark.parametrize("fault", [HttpError(500), HttpError(429, headers={"retry-after-ms": "1"})])
@pytest.mark.parametrize("every", [2, 3])
def test_transient_probe_errors_do_not_change_the_findings(chat, backend, fault, every):
    count, model = itertools.count(1), build_rejecting_model(build_text_matcher("answer-one"))
    backend.default = lambda body: fault if next(count) % every == 0 else model(body)
    assert run_turn(chat).status == "completed"
    assert [candidate for candidate in MARKERS if not build_text_matcher(candidate)(backend.requests[-1].body)] == [
        "answer-one"
    ]


def test_persistent_rate_limit_during_bisection_is_the_run_error(chat, backend):
    responses = iter([REJECTION])
    backend.default = lambda body: next(responses, HttpError(429, headers={"retry-after": "180"}))
    assert run_turn(chat).last_error.code == "rate_limit_exceeded"


def test_rejection_after_an_empty_output_item_is_handled(chat, backend):
    opening = {"type": "response.output_item.added", "item": {"type": "message"}}
    backend.default = build_rejecting_model(
        build_text_matcher("image-one"), build_sse_response(opening, {"type": "error", "error": {"message": "Nope."}})
    )
    assert run_turn(chat).status == "completed"


@pytest.mark.parametrize("first_half", ["The bad-part of it.", build_image_content("bad-part")])
@pytest.mark.parametrize("error_message", ["Nope.", "Cannot read data:image/png,bad-part"])
def test_no_part_of_a_two_message_question_is_excluded(chat, backend, first_half, error_message):
    backend.default = build_rejecting_model(build_text_matcher("bad-part"), HttpError(400, error_message))
    chat.add_message(first_half)
    assert [run_turn(chat).status for _ in range(2)] == ["failed", "completed"]


def test_rejected_schema_fails_the_run_and_other_schemas_stay_enforced(sync_chat, backend):
    backend.server_name = "llama.cpp"
    backend.default = lambda body: (
        HttpError(400, "Bad pattern.") if "pattern" in str(body.get("response_format")) else "{}"
    )
    formats = [
        {"type": "json_schema", "json_schema": {"name": "a", "schema": candidate}}
        for candidate in ({"pattern": "a"}, {})
    ]
    assert "Bad pattern." in run_turn(sync_chat, response_format=formats[0]).last_error.message
    assert run_turn(sync_chat, response_format=formats[1]).status == "completed"
    assert "response_format" in backend.requests[-1].body


def test_probes_do_not_consume_replies(sync_chat, backend):
    backend.reply(REJECTION), backend.reply("Fine.")
    assert [sync_chat.run_and_wait().status for _ in range(2)] == ["failed", "completed"] and len(backend.requests) == 2


def build_item_type_matcher(type):
    return lambda body: any(item["type"] == type for item in body["input"])


REJECTION_RULES = {
    "images": build_text_matcher("input_image"),
    "one image": build_text_matcher("image-1"),
    "one message": build_text_matcher("text-1"),
    "one output": build_text_matcher("output-1"),
    "calls": build_item_type_matcher("function_call"),
    "reasoning": build_item_type_matcher("reasoning"),
    "include": lambda body: "include" in body,
    "temperature": lambda body: "temperature" in body,
    "metadata": lambda body: "metadata" in body,
    "roles": has_repeated_role,
    "items": lambda body: len(body["input"]) > 4,
    "size": lambda body: len(json.dumps(body["input"])) > 1500,
}
MISLEADING_MESSAGES = [
    "maximum context length is 4097",
    "Unsupported parameter: 'temperature'",
    "container expired",
    "image-0",
]
rejections = st.builds(
    lambda message, status: HttpError(status, message) if status else Fail("odd", message),
    st.one_of(st.text(max_size=30), st.sampled_from(MISLEADING_MESSAGES)),
    st.sampled_from([400, 403, 404, 406, 413, 422, 451, 500, 502, None]),
)


@settings(max_examples=40)
@given(
    history=st.lists(st.sampled_from(["text", "long", "image", "call", "unanswered"]), min_size=1, max_size=7),
    faults=st.lists(st.sampled_from(sorted(REJECTION_RULES)), min_size=1, max_size=3, unique=True),
    error=rejections,
)
@pytest.mark.slow
def test_thread_stays_usable_after_any_rejection(history, faults, error):
    get_model_constraints.cache_clear()
    with Backend(build_rejecting_model(lambda body: False)) as backend:
        client = shim.OpenAI(base_url=backend.url, api_key="k", store="sqlite://", max_retries=0)
        chat = Chat(client, question=None, temperature=0.5)
        for number, kind in enumerate(history):
            if kind == "call":
                backend.reply(Reasoning(), Call("get_weather"))
                run = run_turn(chat)
                list(chat.submit_outputs(run, build_tool_outputs(run, f"output-{number}"), stream=True))
            elif kind == "unanswered":
                chat.add_message(f"text-{number}")
            else:
                run_turn(
                    chat,
                    build_image_content(f"image-{number}")
                    if kind == "image"
                    else f"text-{number} " * (1 + 99 * (kind == "long")),
                )
        chat.add_message("An answer.", role="assistant")
        message_count = len(chat.get_transcript())

        backend.default = build_rejecting_model(lambda body: any(REJECTION_RULES[name](body) for name in faults), error)
        for question in ("First?", "Second?"):
            for _ in range(10):
                run = run_turn(chat, question, metadata={"a": "b"})
                if "continues the search" not in str(run.last_error):
                    break
                message_count += 1
            assert (run.status, run.last_error) == ("completed", None)
            assert get_input_texts(backend.requests[-1])[-1].endswith(question)
        assert len(chat.get_transcript()) == message_count + 4
