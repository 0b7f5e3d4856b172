"""The run outcomes from which `shim status` and the metrics are computed."""

import time

import pytest
import time_machine

from shim.model.errors import StoreError
from shim.model.outcomes import Hook, Outcome
from shim.store import outcomes
from shim.store.database import open_database
from shim.store.repository import open_repository
from shim.testing import Call, HttpError
from tests.support.app import Chat
from tests.support.legacy_service import LegacyService
from tests.support.rollout import create_legacy_chat, get_rollout_status, reply_with_message_count, run_turn, set_flag
from tests.support.sql import execute_sql, snapshot_store


def get_counts(backend_name="default"):
    """Returns the backend's numbers of ended runs, failures and unknown outcomes."""
    metrics = get_rollout_status()[backend_name]
    return metrics["runs"], metrics["failures"], metrics["unknown_outcomes"]


def travel_past_expiry():
    return time_machine.travel(time.time() + 601)


def poll_forwarded_run(service, chat, status):
    """Makes the app retrieve a run of the legacy service that has `status`, and expires in 10 minutes."""
    run = {"id": "run_1", "thread_id": chat.id, "status": status, "expires_at": int(time.time()) + 600}
    service.runs[chat.id] = [run]
    assert chat.runs.retrieve("run_1", thread_id=chat.id).status == status


def test_an_outcome_that_is_rolled_back_is_not_reported(sync_chat, backend, monkeypatch):
    reported, add = [], outcomes.add_outcome
    monkeypatch.setattr(outcomes, "run_ended", Hook())
    outcomes.run_ended.subscribe(lambda outcome: reported.append(outcome.status))

    def add_and_fail(repository, outcome):
        add(repository, outcome)
        if outcome.status == "completed":
            raise StoreError("The commit failed.")

    monkeypatch.setattr(outcomes, "add_outcome", add_and_fail)
    backend.reply("Hi.")
    assert [sync_chat.stream_run()[-1].data.status] == reported == ["failed"]


def test_deleting_a_thread_retains_its_outcomes_without_its_id(create_client, backend, store_url):
    backend.default = reply_with_message_count
    LegacyService(backend)
    set_flag(0)
    retained, proxied, moved = (Chat(create_client()) for _ in range(3))
    assert [run_turn(chat) for chat in (retained, proxied, moved)] == ["old saw 2"] * 3
    set_flag(100)
    assert run_turn(moved) == "new saw 4"
    expected = get_rollout_status()
    assert (expected["legacy"]["runs"], expected["default"]["runs"]) == (3, 1)
    for chat in (proxied, moved):
        chat.client.beta.threads.delete(chat.id)
    assert get_rollout_status() == expected
    values = {value for row in execute_sql(store_url, "select * from shim_outcomes") for value in row}
    assert values & {retained.id, proxied.id, moved.id} == {retained.id}


def test_run_that_expires_unread_is_counted_once_without_a_write(sync_chat, backend, store_url):
    backend.reply(Call("f"))
    run = sync_chat.run_and_wait()
    assert get_counts() == (0, 0, 1)
    with travel_past_expiry():
        before, expected = snapshot_store(store_url), get_rollout_status()
        assert get_counts() == (1, 1, 0) and expected["default"]["input_tokens"] > 0
        assert snapshot_store(store_url) == before
        assert sync_chat.get_run(run).status == "expired"
        assert get_rollout_status() == expected


def test_run_that_gets_its_tool_outputs_does_not_expire(sync_chat, backend):
    backend.reply(Call("f"))
    backend.reply("Sunny.")
    assert sync_chat.wait_for_run(sync_chat.submit_outputs(sync_chat.run_and_wait())).status == "completed"
    with travel_past_expiry():
        assert get_counts() == (1, 0, 0)


def test_run_whose_worker_died_is_counted_once_it_expires(sync_chat, monkeypatch):
    monkeypatch.setattr("shim.engine.runner.worker.Worker.start", lambda worker: None)
    sync_chat.start_run()
    assert get_counts() == (0, 0, 1)
    with travel_past_expiry():
        assert get_counts() == (1, 1, 0)


def test_run_that_fell_back_expires_on_the_source_backend(create_client, backend):
    set_flag(100, "fallback = true", rollout_kind="model")
    backend.default = lambda request: HttpError(401) if request["model"] == "new" else Call("f")
    assert Chat(create_client()).run_and_wait().status == "requires_action"
    assert (get_counts("next"), get_counts()) == ((1, 1, 0), (0, 0, 1))
    with travel_past_expiry():
        assert (get_counts("next"), get_counts()) == ((1, 1, 0), (1, 1, 0))


@pytest.mark.parametrize("is_forwarded", [False, True])
@pytest.mark.parametrize(("delay_seconds", "expected_failures"), [(0, 0), (601, 1)])
def test_deleting_a_thread_ends_its_waiting_run(backend, is_forwarded, delay_seconds, expected_failures):
    service, chat = create_legacy_chat(backend)
    if is_forwarded:
        poll_forwarded_run(service, chat, "requires_action")
    else:
        set_flag(100)
        run_turn(chat, "call it")
    with time_machine.travel(time.time() + delay_seconds):
        chat.client.beta.threads.delete(chat.id)
    with travel_past_expiry():
        assert get_counts("legacy" if is_forwarded else "default") == (1, expected_failures, 0)


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        (["queued", "in_progress"], (0, 0, 1)),
        (["queued", "requires_action"], (1, 1, 0)),
        (["requires_action", "queued"], (0, 0, 1)),
        (["requires_action", "cancelling"], (0, 0, 1)),
        (["requires_action", "completed"], (1, 0, 0)),
        (["completed", "requires_action"], (1, 0, 0)),
    ],
)
def test_forwarded_run_expires_only_if_last_seen_waiting_for_tool_outputs(backend, statuses, expected):
    service, chat = create_legacy_chat(backend)
    for status in statuses:
        poll_forwarded_run(service, chat, status)
    with travel_past_expiry():
        assert get_counts("legacy") == expected


def test_polling_a_forwarded_run_does_not_write(backend, store_url):
    service, chat = create_legacy_chat(backend)
    poll_forwarded_run(service, chat, "queued")
    before = snapshot_store(store_url)
    poll_forwarded_run(service, chat, "in_progress")
    assert snapshot_store(store_url) == before


def test_run_that_continues_on_another_backend_does_not_expire_on_the_first(store_url):
    waiting = Outcome("run_1", "legacy", time.time(), "requires_action", None, 0, 0, expires_at=1)
    with open_repository(open_database(store_url), "", write=True) as repository:
        outcomes.add_outcome(repository, waiting)
        outcomes.add_outcome(repository, waiting._replace(backend_name="default", status="completed"))
    assert (list(get_rollout_status()), get_counts()) == (["default"], (1, 0, 0))
