"""The console's read-only pages."""

import html
import re
import time

import pytest

from shim.admin.reports import StoreReader, build_timeline
from shim.console import pages
from shim.console.rendering import build_url
from shim.model.objects import Thread
from shim.model.outcomes import Outcome, RolloutState
from shim.settings.loading import load_settings
from shim.store import outcomes, schema
from shim.store.database import open_database
from shim.store.outcomes import build_outcome_row
from shim.store.repository import open_repository
from tests.support import hostile, version_1
from tests.support.sql import snapshot_store
from tests.support.timeouts import set_timeouts

LIST_PATHS = ["/", "/threads?text=x&failed=yes", "/assistants", "/failures", "/rollout", "/comparisons"]


def find_next_link(page):
    match = re.search(r'href="([^"]+)" rel="next"', page.text)
    return match and html.unescape(match[1])


def test_get_requests_do_not_modify_the_store(open_console, store_url, backend):
    hostile.populate_store(store_url)
    before, console = snapshot_store(store_url), open_console(assistants={"asst_1": {"model": "m"}})
    pages = [
        build_url("threads", hostile.THREAD_ID),
        build_url("comparisons", hostile.COMPARISON_ID),
        "/files/file-svg",
    ]
    for path in [
        *LIST_PATHS,
        *pages,
        build_url("assistants", hostile.ASSISTANT_ID),
        "/assistants/asst_1",
        "/playground/asst_1",
    ]:
        page = console.get(path)
        assert page.status_code == 200 and "<x-hit" not in page.text
    assert snapshot_store(store_url) == before and backend.requests == backend.probes == []


def test_missing_store_is_not_created_and_declared_assistants_are_shown(open_console, store_url):
    console = open_console(assistants={"asst_1": {"model": "m", "name": "Declared one"}})
    assert {console.get(path).status_code for path in LIST_PATHS} == {200}
    for path in ("/assistants", "/assistants/asst_1", "/playground/asst_1"):
        assert "Declared one" in console.get(path).text
    assert snapshot_store(store_url) == {}


def test_outdated_store_is_not_migrated(open_console, store_url):
    version_1.restore_store(store_url)
    before, console = snapshot_store(store_url), open_console(assistants={"asst_1": {"model": "m"}})
    for page in [*map(console.get, LIST_PATHS), console.post("/assistants/asst_1", data={"name": "x"})]:
        assert page.status_code == 503 and "shim migrate" in page.text
    assert snapshot_store(store_url) == before


def test_invalid_requests_get_4xx_statuses(open_console, store_url):
    hostile.populate_store(store_url)
    console, thread = open_console(), build_url("threads", hostile.THREAD_ID)
    invalid_paths = ["/?metadata=x", "/?age=x", "/?after=x", f"{thread}?before=x", "/rollout?span=x"]
    assert {
        console.get(path).status_code
        for path in [*invalid_paths, build_url("comparisons", hostile.COMPARISON_ID, start="x")]
    } == {400}
    missing = ["/threads/%00", "/assistants/x", "/assistants?after=x", "/files/x", "/comparisons/x", "/playground/x"]
    assert {console.get(path).status_code for path in missing} == {404}
    assert console.post("/assistants/x", content=b"x" * 9_000_000).status_code == 413


def test_timed_out_search_resumes_from_its_cursor(open_console, sync_client, monkeypatch):
    threads = [sync_client.beta.threads.create(messages=[{"role": "user", "content": text}]) for text in "xyzz"]
    set_timeouts(monkeypatch, console_search=1e-9)
    console = open_console()
    page = console.get("/threads?text=x")
    assert "Go on searching" in page.text and threads[0].id not in page.text
    while link := find_next_link(page):
        page = console.get(link)
    assert threads[0].id in page.text and threads[1].id not in page.text
    assert console.get(f"/threads?text={threads[1].id}").url.path == f"/threads/{threads[1].id}"


def test_rollout_totals_match_shim_status(open_console, store_url):
    now = time.time()
    with open_repository(open_database(store_url), "", write=True) as repository:
        for n in range(60):
            status = ("completed", "failed", "expired", "requires_action", "completed")[n % 5]
            outcomes.add_outcome(
                repository, Outcome(f"r{n}", "ab"[n % 2], now - 1 - n * 600, status, n % 7 or None, n, 2, n % 3 == 0)
            )
        expected = outcomes.summarize_outcomes(repository, 0)
    run_timeline = build_timeline(StoreReader(load_settings()), now - 86_400, 3600, 24, 500)
    for backend_name, totals in run_timeline.totals.items():
        keys = "runs", "failures", "fallbacks", "input_tokens_per_run"
        keys += "first_token_p50_seconds", "first_token_p95_seconds"
        actual = [
            totals.runs,
            totals.failures,
            totals.fallbacks,
            totals.input_tokens_per_run,
            totals.get_latency_percentile(50),
            totals.get_latency_percentile(95),
        ]
        assert actual == [expected[backend_name][key] for key in keys]
    assert [bool(period.metrics_by_backend) for period in run_timeline.periods] == [False] * 14 + [True] * 10
    assert "from a sample" not in open_console().get("/rollout").text


def add_outcomes(store_url, outcomes):
    with open_repository(open_database(store_url), "", write=True) as repository:
        rows = [build_outcome_row("", outcome) for outcome in outcomes]
        repository.connection.execute(schema.outcomes.insert(), rows)


def get_page_text(page):
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", page.text)).split())


def test_sampling_does_not_hide_an_outage_early_in_a_busy_period(open_console, store_url):
    now = time.time()
    busy = [
        Outcome(f"r{n}", "a", now - 3000 + n / 2, "failed" if n < 1500 else "completed", 9 - n / 1000, n, 2, n < 700)
        for n in range(4000)
    ]
    # These are near both ends of the day: the page covers the same range as `shim status --hours 24`.
    quiet = [Outcome(f"q{n}", "a", now - 86_300, "completed", 0.1, 0, 2) for n in range(499)]
    add_outcomes(store_url, [*busy, *quiet, Outcome("ahead", "a", now + 60, "completed", None, 0, 2)])
    text = get_page_text(open_console().get("/rollout"))
    assert "Runs 4,500 Failure rate 33.3% Fallbacks 700" in text and "Input tokens a run 2,291" in text
    assert "from a sample" in text
    totals = build_timeline(
        reader := StoreReader(load_settings()), now - 86_400, 3600, 24, pages.MAX_LATENCY_SAMPLES_PER_PERIOD
    ).totals["a"]
    with reader.begin_read() as repository:
        exact = outcomes.summarize_outcomes(repository, 0)["a"]
    assert len(totals.latency_samples) == 999
    for percentile in (50, 95):  # Samples must be weighted by the run count of their period.
        assert totals.get_latency_percentile(percentile) == pytest.approx(
            exact[f"first_token_p{percentile}_seconds"], abs=0.02
        )


def test_failures_without_a_stored_run_are_counted(open_console, store_url):
    now, console = time.time(), open_console()
    add_outcomes(store_url, [Outcome("r0", "old", now, "completed", 1, 0, 0, remote_thread_id="t")])
    assert "No run has failed" in console.get("/failures").text
    fell_back = [Outcome(f"r{n}", "new", now, "failed", None, 0, 0, True) for n in range(3)]
    proxied = Outcome("p", "old", now, "expired", None, 0, 0, remote_thread_id="t")
    add_outcomes(store_url, [*fell_back, proxied, Outcome("deleted", "old", now, "failed", None, 0, 0)])
    text = get_page_text(console.get("/failures"))
    assert "Backend new 3 failures 3 fell back Backend old 2 failures 1 passed through" in text
    assert "Look in the log" in text and "No run has failed" not in text


def test_pages_count_unread_expired_runs_and_show_the_used_rollout(open_console, store_url):
    now, rollout = time.time(), RolloutState("old", "<new>", 25)
    waiting = Outcome("r0", "<new>", now - 60, "requires_action", 1, 5, 5, rollout=rollout)
    expired = waiting._replace(run_id="r1", expires_at=now - 1)
    add_outcomes(store_url, [waiting._replace(expires_at=now + 600), expired])
    console = open_console()
    assert "Backend <new> 1 failure 1 expired unread" in get_page_text(console.get("/failures"))
    text = get_page_text(console.get("/rollout"))
    assert "Runs 1 Failure rate 100.0%" in text and "Outcome unknown: 1 run on <new>" in text
    assert "Used by the latest run: 25% of threads go from 'old' to '<new>' (2 runs" in text
    assert "In the settings here: No rollout." in text


def test_displayed_metadata_is_a_valid_filter(open_console, store_url):
    with open_repository(open_database(store_url), "", write=True) as repository:
        repository.add(Thread(id="thread_1", created_at=1, metadata={"k": {"a": [1, True]}}))
    console = open_console()
    key, value = re.search("<bdi>(.*?)</bdi>=<bdi>(.*?)</bdi>", html.unescape(console.get("/threads").text)).groups()
    assert "thread_1" in console.get(build_url("threads", metadata=f"{key}={value}")).text
