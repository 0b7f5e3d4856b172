"""`shim threads`, and the queries behind it."""

import json
import time
import unicodedata
from pathlib import Path

import pytest
import time_machine
from hypothesis import given, settings
from hypothesis import strategies as st

import shim
from shim.admin import reports, thread_sql, threads
from shim.admin.reports import StoreReader
from shim.settings.loading import load_settings
from shim.store import schema
from shim.testing import Call, HttpError
from tests.support import version_1
from tests.support.app import Chat, build_tool_outputs
from tests.support.commands import run_python, run_shim_command
from tests.support.foundry import run_streamed_turn
from tests.support.foundry_rollout import create_migrated_thread
from tests.support.legacy_service import LegacyService
from tests.support.rollout import reply_with_message_count, set_flag
from tests.support.sql import execute_sql
from tests.support.threads import SECONDS_PER_DAY, create_thread, list_thread_ids


def test_each_filter_finds_its_threads(sync_client, backend):
    with time_machine.travel(time.time() - 40 * SECONDS_PER_DAY):
        idle, resumed = (
            create_thread(sync_client, "ПРИВЕТ, 100% мир", user="1"),
            create_thread(sync_client, user="12", plan="pro"),
        )
    sync_client.beta.threads.messages.create(resumed, role="user", content="Back again")
    chat = Chat(sync_client)
    backend.reply(HttpError(400, "No."))
    chat.stream_run()
    chat_with_failed_metadata = Chat(sync_client)
    backend.reply(Call("get_weather", {"city": "Paris"}))
    chat_with_failed_metadata.stream_run(metadata={"status": "failed"})

    assert list_thread_ids() == [chat_with_failed_metadata.id, chat.id, resumed, idle]
    assert (
        list_thread_ids("--metadata", "user=1")
        == list_thread_ids("--older-than", "30d")
        == list_thread_ids("--text", "привет, 100%")
        == [idle]
    )
    assert list_thread_ids("--metadata", "user=12", "--metadata", "plan=pro", "--text", "BACK") == [resumed]
    assert list_thread_ids("--newer-than", "1h") == [chat_with_failed_metadata.id, chat.id]
    assert (list_thread_ids("--failed"), list_thread_ids("--text", "paris")) == (
        [chat.id],
        [chat_with_failed_metadata.id],
    )
    assert (
        list_thread_ids("--text", "annotations")
        == list_thread_ids("--text", "H_")
        == list_thread_ids("--metadata", "user=%")
        == []
    )


@pytest.mark.slow
@settings(max_examples=80)
@given(
    is_escaped=st.booleans(),
    text=st.text(min_size=1, max_size=12).filter(str.strip),
    key=st.text('ab"%_\\é', min_size=1, max_size=4),
)
def test_any_text_and_any_metadata_can_be_found(sync_client, text, key, is_escaped):
    id = create_thread(sync_client, json.dumps(text) if is_escaped else f"<{text}>", **{f"k{key}": text})
    thread_filter = threads.ThreadFilter(text=text, metadata={f"k{key}": text})
    assert threads.search_threads(StoreReader(load_settings()), thread_filter, 1).summaries[0].thread.id == id


def test_pagination_returns_every_matching_thread_once(sync_client, monkeypatch):
    monkeypatch.setattr(threads, "_INITIAL_BATCH_SIZE", 2)
    monkeypatch.setattr(threads, "_MAX_BATCH_SIZE", 2)
    ids = [create_thread(sync_client, "odd" if number % 2 else "even") for number in range(8)][::-1]
    reader = StoreReader(load_settings())
    for thread_filter, expected in ((threads.ThreadFilter(), ids), (threads.ThreadFilter(text="even"), ids[1::2])):
        for seconds in (0, 60):
            pages = [threads.search_threads(reader, thread_filter, 3, timeout_seconds=seconds)]
            while pages[-1].next_cursor:
                pages.append(threads.search_threads(reader, thread_filter, 3, pages[-1].next_cursor, seconds))
            assert [summary.thread.id for page in pages for summary in page.summaries] == expected


def test_a_transcript_has_calls_causes_the_real_model_and_tokens(backend):
    chat = Chat(
        shim.OpenAI(base_url=backend.url, api_key="k", models={"test-model": "successor"}), "Hi\x1b[2J\nrun_x completed"
    )
    for reply in (
        Call("get_weather", {"city": "Paris"}),
        "Sunny.",
        HttpError(429, "Pay up.", "insufficient_quota", headers={"x-request-id": "req_1"}),
    ):
        backend.reply(reply)
    run = chat.stream_run()[-1].data
    list(chat.runs.submit_tool_outputs(run.id, thread_id=chat.id, tool_outputs=build_tool_outputs(run), stream=True))
    chat.add_message("More")
    chat.stream_run()

    output = run_shim_command("threads", chat.id)[1]
    for expected in (
        '{"city": "Paris"}\n  -> sunny',
        "successor (for test-model) on 'default'",
        backend.url,
        "Pay up.",
        "req_1",
    ):
        assert expected in output
    assert "  Hi\ufffd[2J\n  run_x completed" in output

    all_items = json.loads(run_shim_command("threads", chat.id, "--json")[1])["items"]
    assert [item["type"] for item in all_items] == ["message", "step", "message", "run", "message", "run"]
    assert all_items[3]["tokens"]["input"] == chat.runs.retrieve(run.id, thread_id=chat.id).usage.prompt_tokens > 0
    assert all_items[5]["cause"]["code"] == "rate_limit_exceeded"
    paged_items, cursor = [], []
    while cursor != ["--after", None]:
        page = json.loads(run_shim_command("threads", chat.id, "--json", "--limit", 1, *cursor)[1])
        paged_items, cursor = page["items"] + paged_items, ["--after", page["next"]]
    assert paged_items == all_items


def test_failures_are_grouped_by_cause_ignoring_numbers(sync_chat, backend):
    for status, message in (
        (403, "Call req_a1 is 20s late."),
        (403, "Call req_b2 is 3.5s late."),
        (401, "Call is late."),
    ):
        backend.reply(HttpError(status, message))
        sync_chat.stream_run()
    causes = reports.group_failures_by_cause(StoreReader(load_settings()))
    assert [(len(cause.runs), "3.5s" in cause.message) for cause in causes] == [(2, True), (1, False)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--older-than", "6m"], "Invalid age"),
        (["--older-than", ""], "Invalid age"),
        (["--metadata", "user="], "KEY=VALUE"),
        (["--metadata", "a=1", "--metadata", "a=2"], "one value for each key"),
        (["--text", ""], "is empty"),
        (["--text", "M\udcfcller"], "not text"),
        (["--metadata", "name=M\udcfcller"], "not text"),
        (["thread_\udcff"], "not text"),
        (["--after", "x"], "Invalid cursor"),
        (["thread_none"], "No thread found"),
    ],
)
def test_invalid_arguments_are_reported(sync_chat, arguments, cause):
    status, output = run_shim_command("threads", *arguments)
    assert status == 1 and cause in output


def test_missing_or_outdated_store_is_reported(store_url):
    assert "There is no store at" in run_shim_command("threads")[1]
    version_1.restore_store(store_url)
    assert "Run `shim migrate` first" in run_shim_command("threads")[1]
    run_shim_command("migrate")
    assert all(run_shim_command("threads", id)[0] == 0 for id in list_thread_ids()) and list_thread_ids()


def test_only_the_tenants_threads_are_listed(backend, monkeypatch):
    ours, _ = (create_thread(shim.OpenAI(api_key="k", tenant=tenant)) for tenant in ("ours", "theirs"))
    monkeypatch.setenv("SHIM_TENANT", "ours")
    assert list_thread_ids() == list_thread_ids("--text", "hi") == [ours]


def test_gateway_tenants_are_listed_unless_one_is_selected(sync_chat, monkeypatch):
    Path("shim.toml").write_text('[gateway.tenants.billing]\nkey_envs = ["BILLING_KEY"]')
    for command in (["threads"], ["erase", "--older-than", "90d"]):
        assert "Set SHIM_TENANT to one of: billing." in run_shim_command(*command)[1]
    monkeypatch.setenv("SHIM_TENANT", "billing")
    assert "SHIM_TENANT" not in run_shim_command("threads")[1]


def test_greek_search_is_case_insensitive(sync_client):
    ids = [create_thread(sync_client, text) for text in ("ΝΙΚΟΣ", "Νικος", "νικοσ123")][::-1]
    assert list_thread_ids("--text", "ΝΙΚΟΣ") == list_thread_ids("--text", "νικος") == ids


def test_search_matches_any_unicode_normalization_form(sync_client):
    forms = [unicodedata.normalize(form, "Zoë Йорк 한글") for form in ("NFC", "NFD")]
    ids = [create_thread(sync_client, text) for text in (*forms, *map(json.dumps, forms))][::-1]
    assert [list_thread_ids("--text", form.upper()) for form in forms] == [ids, ids]
    id = create_thread(sync_client, "STRAẞE ǅ 10 k\N{OHM SIGN}")
    assert list_thread_ids("--text", "straße ǆ 10 kω") == [id]


@pytest.mark.slow
def test_long_escape_sequence_does_not_stall_a_search(sync_client):
    """A quadratic scan, restarting at each "n" or "e" in the sequence, would take many minutes."""
    create_thread(sync_client, "\n" * 250_000 + "x a")
    id = create_thread(sync_client, json.dumps("я" + "ю" * 40_000) + " the mail, N/A")
    assert (list_thread_ids("--text", "n/a"), list_thread_ids("--text", "e n/a")) == ([id], [])


def test_sql_prefilter_excludes_field_names_ids_and_nonadjacent_words(sync_client):
    id = create_thread(sync_client, 'Say "send the\ninvoice" to Иван, not to Пётр')
    with StoreReader(load_settings()).begin_read() as repository:
        for text in ("annotations", "user", id, "send invoice", "ИВАН пётр"):
            assert thread_sql.prefilter_threads_by_text(repository, [id], text) == set()
        for text in ("THE INVOICE", "to иван"):
            assert thread_sql.prefilter_threads_by_text(repository, [id], text) == {id}


@pytest.mark.slow
def test_hosted_call_on_a_legacy_service_is_searched(backend, sync_agents):
    backend.default = reply_with_message_count
    set_flag(0)
    LegacyService(backend, "foundry")
    agent, id = create_migrated_thread(sync_agents)
    run_streamed_turn(sync_agents, id, agent.id, "search")
    assert (list_thread_ids("--text", "42"), list_thread_ids("--text", "connected_agent")) == ([id], [])


def test_search_matches_across_escapes_and_line_breaks(sync_client):
    id = create_thread(sync_client, json.dumps({"names": 'MÜLLER, 张伟, "John\nSmith"'}) + " O\\u0027Brien of\r\nCork")
    for text in ("müller", "张伟", '"john smith"', "O'Brien of Cork"):
        assert list_thread_ids("--text", text) == [id]
    assert list_thread_ids("--text", "möller") == list_thread_ids("--text", "john cork") == []


@pytest.mark.slow
def test_non_utf_8_output_escapes_unencodable_text(sync_client):
    status, output = run_python("-m", "shim", "threads", create_thread(sync_client, "张"), PYTHONIOENCODING="ascii")
    assert status == 0 and "\\u5f20" in output


@pytest.mark.sqlite
def test_failed_run_query_uses_its_index_regardless_of_creation_order(sync_chat, store_url):
    execute_sql(store_url, "create index made_last on shim_runs (tenant, thread_id)")
    with StoreReader(load_settings()).begin_read() as repository:
        query = schema.threads.select().where(thread_sql.build_failed_run_prefilter(repository))
        statement = query.compile(repository.connection, compile_kwargs={"literal_binds": True})
        assert "shim_runs_failed" in str(repository.connection.exec_driver_sql(f"explain query plan {statement}").all())
