"""Lists that merge the legacy service's objects with the store's."""

import random
import time

import openai
import pytest
import time_machine

import shim
from shim.legacy import listing
from shim.testing import HttpError
from tests.support.commands import run_shim_command
from tests.support.legacy_service import LegacyService
from tests.support.rollout import create_migrated_chat, reply_with_message_count, run_turn, set_flag


def create_mixed_assistants(backend, seed, count=14):
    """Returns a legacy service, a client's `assistants`, and the local and remote ids, oldest first.

    Many of the assistants have the same creation second.
    """
    service, rng, created = LegacyService(backend), random.Random(seed), []
    assistants = shim.OpenAI(base_url=backend.url, api_key="k", max_retries=0).beta.assistants
    second = 1_700_000_000
    for number in range(count):
        second += rng.choice([0, 0, 1, 5])
        with time_machine.travel(second + number / 1000, tick=False):
            is_local = rng.random() < 0.5
            id = assistants.create(model="m").id if is_local else service.add_assistant(model="m")["id"]
        created.append((second, is_local, number, id))
    set_flag(50)
    return service, assistants, [id for *_, id in sorted(created)]


def get_ids(page):
    return [item.id for item in page]


@pytest.mark.parametrize("seed", range(2))
def test_pages_are_consistent_after_index_miss_and_during_outage(backend, seed):
    service, assistants, oldest_first = create_mixed_assistants(backend, seed)
    rng = random.Random(seed)
    assert get_ids(assistants.list(order="asc", limit=3)) == oldest_first
    for attempt in range(30):
        if attempt % 2:
            listing._get_indexes().clear()  # As in another process.
        if attempt == 20:
            service.outage = HttpError(503)
        order, limit = rng.choice(["asc", "desc"]), rng.randint(1, 5)
        ordered_ids = oldest_first if order == "asc" else oldest_first[::-1]
        first, last = sorted(rng.sample(range(len(ordered_ids)), 2))
        cursors, ids_in_range = rng.choice(
            [
                ({"after": ordered_ids[first]}, ordered_ids[first + 1 :]),
                ({"before": ordered_ids[last]}, ordered_ids[:last]),
                ({"after": ordered_ids[first], "before": ordered_ids[last]}, ordered_ids[first + 1 : last]),
            ]
        )
        page = assistants.list(order=order, limit=limit, **cursors)
        expected = ids_in_range[:limit] if "after" in cursors else ids_in_range[-limit:]
        assert (get_ids(page.data), page.has_more) == (expected, len(ids_in_range) > limit)


@pytest.mark.parametrize(
    ("order", "share", "is_lenient"), [("asc", 1, False), ("desc", 0.6, False), ("desc", 0.6, True)]
)
def test_deleting_during_pagination_lists_each_assistant_once(backend, order, share, is_lenient):
    service, assistants, oldest_first = create_mixed_assistants(backend, seed=5)
    service.accepts_deleted_cursors = is_lenient
    rng, listed_ids, remaining_ids = random.Random(0), [], []
    for assistant in assistants.list(order=order, limit=2):
        listed_ids.append(assistant.id)
        assistants.delete(assistant.id) if rng.random() < share else remaining_ids.append(assistant.id)
    assert listed_ids == (oldest_first if order == "asc" else oldest_first[::-1])
    assert get_ids(assistants.list(order=order)) == remaining_ids


def test_unknown_cursor_is_rejected(backend):
    _, assistants, _ = create_mixed_assistants(backend, seed=0, count=2)
    with pytest.raises(openai.NotFoundError, match="list again from the start"):
        assistants.list(after="asst_gone")


@pytest.mark.slow
def test_a_late_page_of_a_long_list_takes_few_requests(backend):
    service = LegacyService(backend)
    set_flag(50)
    for number in range(500):
        service.add_assistant(created_at=1_700_000_000 + number)
    page, counts = shim.OpenAI(base_url=backend.url, api_key="k").beta.assistants.list(limit=100), []
    while page.has_more:
        backend.requests.clear()
        page = page.get_next_page()
        counts.append(len(backend.requests))
    assert (len(counts), max(counts), page.data[-1].id) == (4, 2, "asst_old0")


def test_declared_and_imported_assistants_are_listed_once_and_proxies_are_hidden(backend, tmp_path):
    service, chat = create_migrated_chat(backend)
    assistants = chat.client.beta.assistants
    imported, redeclared = (assistants.create(model="m").id for _ in range(2))
    assert run_shim_command("import", "--from", backend.url, imported)[0] == 0
    set_flag(0, f'[assistants.asst_ours]\nmodel = "m"\n[assistants.{redeclared}]\nmodel = "declared"')
    expected = {chat.assistant.id: "test-model", imported: "m", redeclared: "declared", "asst_ours": "m"}
    chat.assistant = assistants.retrieve("asst_ours")
    assert (run_turn(chat), len(service.assistants)) == ("old saw 3", 4)
    assert sorted((item.id, item.model) for item in assistants.list(limit=1)) == sorted(expected.items())

    assistants.update(imported, name="Both")
    assert service.assistants[imported]["name"] == "Both"
    for id in (imported, redeclared):
        assistants.delete(id)
    assert len(get_ids(assistants.list())) == 2 and imported not in service.assistants


def test_cached_assistant_is_accessible_to_any_key_that_service_accepts(backend):
    _, chat = create_migrated_chat(backend)
    set_flag(100)
    chat.client = shim.OpenAI(base_url=backend.url, api_key="second")
    chat.id = chat.client.beta.threads.create().id
    assert run_turn(chat) == "new saw 1"


def test_dashscope_lists_local_and_remote_assistants(dashscope, backend):
    LegacyService(backend, "dashscope")
    backend.default = reply_with_message_count
    with time_machine.travel(time.time() - 10):
        local = dashscope.Assistants.create(model="m").id
    set_flag(50)
    shim.install(tenant=None)
    remote = dashscope.Assistants.create(model="m").id
    assert "old" in remote and get_ids(dashscope.Assistants.list().data) == [remote, local]
    assert get_ids(dashscope.Assistants.list(order="asc", after=local).data) == [remote]


def test_cursor_uses_stored_creation_time_if_remote_time_differs(backend):
    service, assistants, oldest_first = create_mixed_assistants(backend, seed=1, count=6)
    service.assistants = {
        "asst_both": {"id": "asst_both", "created_at": 1_600_000_000, "model": "m"},
        **service.assistants,
    }
    set_flag(50, '[assistants.asst_both]\nmodel = "m"')
    assert get_ids(assistants.list()) == ["asst_both", *oldest_first[::-1]]
    assistants.delete("asst_both")
    assert get_ids(assistants.list(after="asst_both")) == oldest_first[::-1]


def create_remote_assistants(backend, count):
    """Returns a legacy service with one assistant per second, a client's `assistants`, and the ids, oldest first."""
    legacy_service = LegacyService(backend)
    for index in range(count):
        legacy_service.add_assistant(created_at=1_700_000_000 + index)
    set_flag(50)
    assistants = shim.OpenAI(base_url=backend.url, api_key="k", max_retries=0).beta.assistants
    return legacy_service, assistants, list(legacy_service.assistants)


def test_later_page_reflects_changes_made_after_first_page(backend):
    _, assistants, remote_ids = create_remote_assistants(backend, 5)
    first_page = assistants.list(order="asc", limit=2)
    assistants.delete(remote_ids[2])
    assistants.update(remote_ids[3], name="Renamed")
    second_page = first_page.get_next_page().data
    assert (get_ids(second_page), second_page[0].name) == (remote_ids[3:], "Renamed")


@pytest.mark.parametrize("accepts_deleted_cursors", [False, True])
def test_deleted_cursor_survives_another_listing_and_a_delay(backend, accepts_deleted_cursors):
    legacy_service, assistants, remote_ids = create_remote_assistants(backend, 8)
    legacy_service.accepts_deleted_cursors = accepts_deleted_cursors
    first_page = assistants.list(order="asc", limit=5)
    for id in remote_ids[2:5]:
        del legacy_service.assistants[id]
    assistants.list(order="asc", limit=1)
    with time_machine.travel(time.time() + 3600):
        assert get_ids(first_page.get_next_page().data) == remote_ids[5:]
