"""The rollout settings that `shim status` shows, and its token usage by backend, model and assistant."""

import json
import time

import pytest
import sqlalchemy as sa

import shim
from shim.store import migrations, schema
from shim.testing import HttpError
from tests.support import version_1
from tests.support.app import Chat
from tests.support.commands import run_shim_command
from tests.support.legacy_service import LegacyService
from tests.support.response_events import build_reply_with_usage
from tests.support.rollout import (
    RUNS_PATH_PATTERN,
    build_sse_frames,
    create_legacy_chat,
    create_migrated_chat,
    reply_with_message_count,
    run_turn,
    set_flag,
)
from tests.support.settings import write_settings
from tests.support.sql import create_store_engine, execute_sql

TOKEN_KEYS = ("input_tokens", "cached_tokens", "cached_share", "output_tokens", "reasoning_tokens")
FUNCTION_CALL_ITEM = {
    "type": "function_call",
    "id": "fc_1",
    "call_id": "call_1",
    "name": "get_weather",
    "arguments": "{}",
}


def get_status(*options):
    return json.loads(run_shim_command("status", "--json", *options)[1])


def get_breakdown(*options):
    keys = ("side", "model", "assistant_id", "runs", *TOKEN_KEYS)
    return [tuple(row[key] for key in keys) for row in get_status(*options)["breakdown"]]


def get_output_lines():
    return [" ".join(line.split()) for line in run_shim_command("status")[1].splitlines()]


def insert_outcomes(store_url, *rows):
    """Inserts outcomes that have only the columns of schema version 1 and those in `rows`."""
    common = {"tenant": "", "side": "default", "created_at": time.time(), "status": "completed", "fell_back": False}
    with create_store_engine(store_url).begin() as connection:
        connection.execute(sa.insert(schema.outcomes), [{**common, "output_tokens": 0, **row} for row in rows])


def test_tokens_are_summed_over_turns_and_shown_under_the_model_that_was_sent(create_client, backend):
    write_settings('[backends.default]\nmodels = { "retired" = "current" }\n')
    small, large = Chat(create_client(), model="other"), Chat(create_client(), model="retired")
    backend.reply(build_reply_with_usage(1000, 0, 10, 0))
    backend.reply(build_reply_with_usage(1000, 600, 50, 30, FUNCTION_CALL_ITEM))
    backend.reply(build_reply_with_usage(2000, 1800, 40, 20))
    assert [small.run_and_wait().status, large.wait_for_run(large.submit_outputs(large.run_and_wait())).status] == [
        "completed"
    ] * 2
    assert backend.requests[-1].body["model"] == "current"

    assert [get_status()["sides"]["default"][key] for key in TOKEN_KEYS] == [4000, 2400, 0.6, 100, 50]
    assert get_breakdown() == [
        ("default", "current", large.assistant.id, 1, 3000, 2400, 0.8, 90, 50),
        ("default", "other", small.assistant.id, 1, 1000, 0, 0.0, 10, 0),
    ]
    assert get_output_lines()[-11:] == [
        "Input tokens 4,000",
        "Cached tokens 2,400",
        "Cached share 60.0%",
        "Output tokens 100",
        "Reasoning tokens 50",
        "",
        "Tokens by backend, model and assistant:",
        "",
        "Backend Model Assistant Runs Input Cached Cached share Output Reasoning",
        f"default current {large.assistant.id} 1 3,000 2,400 80.0% 90 50",
        f"default other {small.assistant.id} 1 1,000 0 0.0% 10 0",
    ]


def test_tokens_per_run_are_averaged_over_completed_runs(sync_chat, backend):
    keys = ("runs", "input_tokens_per_run", "output_tokens_per_run")
    backend.reply(HttpError(401))
    assert sync_chat.run_and_wait().status == "failed"
    assert [get_status()["sides"]["default"][key] for key in keys] == [1, None, None]
    for input_tokens in (1000, 3000):
        backend.reply(build_reply_with_usage(input_tokens, 0, 10, 0))
        assert sync_chat.run_and_wait().status == "completed"
    assert [get_status()["sides"]["default"][key] for key in keys] == [3, 2000, 10]
    assert "Input tokens a completed run 2,000" in get_output_lines()


def build_rollout_json(percent):
    return {"from": "legacy", "to": "default", "percent": percent}


def test_rollout_is_that_of_recent_runs_and_not_of_the_operators_settings(backend):
    LegacyService(backend)
    backend.default = reply_with_message_count
    assert get_output_lines()[0] == "In the settings here: No rollout."
    for rollout in (100, 0, lambda thread: True, 0):
        run_turn(Chat(shim.OpenAI(base_url=backend.url, api_key="k", rollout=rollout)))

    status = get_status()
    assert (status["rollout"], status["configured_rollout"]) == (build_rollout_json(0), None)
    assert [(used["rollout"], used["runs"]) for used in status["used_rollouts"]] == [
        (build_rollout_json(0), 2),
        (build_rollout_json(None), 1),
        (build_rollout_json(100), 1),
    ]
    assert [line.partition(", the last at")[0] for line in get_output_lines()[:4]] == [
        "Used by the latest run: 0% of threads go from 'legacy' to 'default' (2 runs",
        "Used by other recent runs: A function decides which threads go from 'legacy' to 'default' (1 run",
        "Used by other recent runs: 100% of threads go from 'legacy' to 'default' (1 run",
        "In the settings here: No rollout.",
    ]


def test_rollout_is_shown_once_if_runs_and_settings_agree(create_client, backend):
    set_flag(100, "fallback = true", rollout_kind="model")
    backend.reply(HttpError(401))
    backend.reply("Hi.")
    assert Chat(create_client()).run_and_wait().status == "completed"
    assert get_output_lines()[:2] == ["100% of threads go from 'default' to 'next'.", ""]
    assert [used["runs"] for used in get_status()["used_rollouts"]] == [1]


def test_runs_without_a_rollout_are_not_shown_with_the_operators_rollout(sync_chat, backend):
    backend.reply("Hi.")
    sync_chat.run_and_wait()
    set_flag(10)
    status = get_status()
    assert (status["rollout"], status["configured_rollout"]) == (None, build_rollout_json(10))


def test_fallback_is_counted_under_each_backends_model(create_client, backend):
    set_flag(100, "fallback = true", rollout_kind="model")
    backend.default = lambda request: (
        HttpError(401) if request["model"] == "new" else build_reply_with_usage(10, 5, 2, 1)
    )
    chat = Chat(create_client())
    assert chat.run_and_wait().status == "completed"
    assert get_breakdown() == [
        ("default", "test-model", chat.assistant.id, 1, 10, 5, 0.5, 2, 1),
        ("next", "new", chat.assistant.id, 1, 0, 0, None, 0, 0),
    ]


@pytest.mark.parametrize("make_chat", [create_legacy_chat, create_migrated_chat])
@pytest.mark.parametrize(
    ("details", "expected"),
    [
        ({"prompt_token_details": {"cached_tokens": 4}, "completion_tokens_details": {"reasoning_tokens": 2}}, (4, 2)),
        ({"prompt_tokens_details": {"cached_tokens": 4}}, (4, 0)),
        ({"prompt_token_details": "none", "completion_tokens_details": {"reasoning_tokens": None}}, (0, 0)),
    ],
)
def test_legacy_service_runs_are_counted_with_the_reported_usage(backend, make_chat, details, expected):
    _, chat = make_chat(backend)
    usage = {"prompt_tokens": 8, "completion_tokens": 3, **details}
    run = {"id": "run_1", "status": "completed", "model": "test-model", "assistant_id": chat.assistant.id}
    events = build_sse_frames(
        ("thread.run.created", {"id": "run_1"}), ("thread.run.completed", {**run, "usage": usage})
    )
    backend.on("POST", RUNS_PATH_PATTERN, lambda request, id: events)
    chat.add_message("Hello?")
    assert chat.stream_run()[-1].data.status == "completed"
    cached, reasoning = expected
    assert ("legacy", "test-model", chat.assistant.id, 1, 8, cached, cached / 8, 3, reasoning) in get_breakdown()


def test_legacy_service_run_without_a_model_is_counted(create_client, backend):
    LegacyService(backend)
    set_flag(0)
    run = {"id": "run_1", "status": "completed", "usage": {"prompt_tokens": 7, "completion_tokens": 3}}
    backend.on("POST", RUNS_PATH_PATTERN, lambda request, id: build_sse_frames(("thread.run.completed", run)))
    Chat(create_client()).stream_run()
    assert get_breakdown() == [("legacy", None, None, 1, 7, 0, 0.0, 3, 0)]


def test_rows_of_an_older_release_do_not_lower_the_cached_share(sync_chat, backend, store_url):
    backend.reply(build_reply_with_usage(100, 50, 10, 5))
    sync_chat.run_and_wait()
    insert_outcomes(store_url, {"run_id": "run_old", "input_tokens": 900})
    assert [get_status()["sides"]["default"][key] for key in TOKEN_KEYS] == [1000, 50, 0.5, 10, 5]
    assert get_breakdown()[0] == ("default", None, None, 1, 900, None, None, 0, None)
    assert "default - - 1 900 - - 0 -" in get_output_lines()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_outcomes_from_an_older_schema_are_shown_after_migration(store_url, version):
    version_1.restore_store(store_url)
    with pytest.MonkeyPatch.context() as patch, create_store_engine(store_url).begin() as connection:
        if version > 1:
            patch.setattr(migrations, "MIGRATIONS", migrations.MIGRATIONS[: version - 1])
            migrations.apply_migrations(connection, "the store")
    insert_outcomes(store_url, {"run_id": "run_old", "side": "own", "input_tokens": 900})
    assert run_shim_command("migrate")[0] == 0
    assert ("own", None, None, 1, 900, None, None, 0, None) in get_breakdown("--hours", 1e6)
    assert "own - - 1 900 - - 0 -" in get_output_lines()


def test_breakdown_table_is_limited_to_the_largest_rows(sync_chat, store_url):
    rows = [{"run_id": f"run_{n}", "assistant_id": f"asst_{n}", "model": "m", "input_tokens": n} for n in range(3000)]
    insert_outcomes(store_url, *rows)
    insert_outcomes(store_url, {"run_id": "run_theirs", "tenant": "another", "input_tokens": 9999})
    insert_outcomes(store_url, {"run_id": "run_earlier", "created_at": 1, "input_tokens": 9999})
    assert [row[2] for row in get_breakdown()] == [f"asst_{n}" for n in reversed(range(3000))]
    *table_lines, last = get_output_lines()[-21:]
    assert [line.split()[2] for line in table_lines] == [f"asst_{n}" for n in range(2999, 2979, -1)]
    assert last == "These are the largest 20 of 3,000. --json has them all."


def test_any_model_name_is_stored_and_printed_escaped_and_untruncated(backend, store_url):
    backend.reply(build_reply_with_usage(1_234_567_890, 0, 1, 0))
    name = "[red]a\x1b[2J\n\0" + "b" * 200
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k"), model=name)
    assert chat.run_and_wait().status == "completed"
    assert execute_sql(store_url, "select model from shim_outcomes") == [(name.replace("\0", "?"),)]
    assert (
        get_output_lines()[-1] == f"default [red]a\ufffd[2J ?{'b' * 200} {chat.assistant.id} 1 1,234,567,890 0 0.0% 1 0"
    )
