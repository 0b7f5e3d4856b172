"""Outages of a legacy service, and recovery from them."""

import time

import openai
import pytest
import time_machine

import shim
from shim.legacy import assistant_cache
from shim.testing import HttpError, Pause
from tests.support.commands import run_shim_command
from tests.support.legacy_service import LegacyService
from tests.support.rollout import create_migrated_chat, end_rollout, intercept_once, run_turn, set_flag
from tests.support.timeouts import set_timeouts


def advance_clock():
    return time_machine.travel(time.time() + 100)


def list_names(assistants):
    return [assistant.name for assistant in assistants.list(order="asc")]


@pytest.mark.parametrize("percent", [50, 100])
@pytest.mark.parametrize("outage", [HttpError(503), [Pause(30)]])
def test_outage_costs_one_timeout_and_changes_are_sent_after_recovery(backend, monkeypatch, outage, percent):
    service, chat = create_migrated_chat(backend)
    set_flag(percent, f'allow.threads = "{chat.id}"')
    assistants, id = chat.client.beta.assistants, chat.assistant.id
    deleted_id = assistants.create(model="m", name="Unwanted").id
    backend.requests.clear()
    service.outage = outage
    with monkeypatch.context() as patch:
        set_timeouts(patch, legacy_request=0.2)
        assert list_names(assistants) == [None, "Unwanted"]
    assistants.update(id, name="First", instructions="New.")
    assert assistants.update(id, name="Second").name == assistants.retrieve(id).name == "Second"
    assert assistants.delete(deleted_id).deleted and list_names(assistants) == ["Second"]
    assert (run_turn(chat), backend.requests[-1].body["instructions"]) == ("new saw 3", "New.")
    assert chat.client.beta.threads.delete(chat.id).deleted
    assert [request.path.partition("?")[0] for request in backend.requests] == ["/v1/assistants", "/v1/responses"]

    service.outage = None
    with advance_clock():
        assert list_names(assistants) == ["Second"]
    assert (list(service.assistants), service.assistants[id]["instructions"], service.threads) == ([id], "New.", {})


def test_stale_cache_entry_with_unsent_change_is_not_overwritten(backend):
    service, chat = create_migrated_chat(backend)
    set_flag(100)
    backend.on("POST", "/v1/assistants/.+", lambda request: HttpError(503))
    chat.client.beta.assistants.update(chat.assistant.id, name="New", instructions="New.")
    backend.on("POST", "/v1/assistants/.+", lambda request: HttpError(429))
    with advance_clock():
        assert list_names(chat.client.beta.assistants) == ["New"]
        run_turn(chat)
        assert backend.requests[-1].body["instructions"] == "New."
        set_flag(0)
        run_turn(chat)
    assert service.runs[chat.id][-1]["asked"]["instructions"] == "New."


def test_outbox_is_sent_before_forwarded_run_despite_open_circuit(backend):
    service, chat = create_migrated_chat(backend)
    chat.id = chat.client.beta.threads.create(messages=[{"role": "user", "content": "Hi"}]).id
    intercept_once(backend, "POST", "/v1/assistants/.+", lambda request: HttpError(503))
    chat.client.beta.assistants.update(chat.assistant.id, name="New")
    chat.start_run()
    assert [request.path for request in backend.requests if request.method == "POST"][-2:] == [
        f"/v1/assistants/{chat.assistant.id}",
        f"/v1/threads/{chat.id}/runs",
    ]
    assert service.assistants[chat.assistant.id]["name"] == "New"


def test_rejected_outbox_change_is_retained_and_logged(backend, caplog):
    _, chat = create_migrated_chat(backend)
    assistants = chat.client.beta.assistants
    backend.on("POST", "/v1/assistants/.+", lambda request: HttpError(400, "No such model."))
    intercept_once(backend, "POST", "/v1/assistants/.+", lambda request: HttpError(503))
    assistants.update(chat.assistant.id, model="other")
    with advance_clock():
        assert (
            [assistant.model for assistant in assistants.list()]
            == [assistants.retrieve(chat.assistant.id).model]
            == ["other"]
        )
    assert "applies only to the store" in caplog.text


def test_only_key_of_same_account_sends_queued_deletion(backend):
    backend.projects = {"k": "proj_a", "rotated": "proj_a", "stranger": "proj_b"}
    service, chat = create_migrated_chat(backend)
    intercept_once(backend, "DELETE", "/v1/threads/.+", lambda request: HttpError(500))
    chat.client.beta.threads.delete(chat.id)
    for key, expected_ids in (("stranger", [chat.id]), ("rotated", [])):
        shim.OpenAI(base_url=backend.url, api_key=key).beta.assistants.list()
        assert list(service.threads) == expected_ids


@pytest.mark.parametrize("cause", ["never listed", "too long"])
def test_listing_fails_during_outage_without_cached_list(backend, monkeypatch, cause):
    service = LegacyService(backend)
    set_flag(100, '[assistants.asst_ours]\nmodel = "m"')
    service.add_assistant(model="m")
    assistants = shim.OpenAI(base_url=backend.url, api_key="k", max_retries=0).beta.assistants
    if cause == "too long":
        monkeypatch.setattr(assistant_cache, "_MAX_LIST_LENGTH", 0)
        assert len(list_names(assistants)) == 2
    service.outage = HttpError(503)
    with pytest.raises(openai.InternalServerError, match="lacks the service's whole list"):
        assistants.list()


def test_cached_list_reflects_remote_creations_and_deletions(backend):
    service, chat = create_migrated_chat(backend)
    service.assistants.clear()
    service.add_assistant(model="m", name="Direct")
    with advance_clock():
        assert list_names(chat.client.beta.assistants) == ["Direct"]
        service.outage = HttpError(503)
        assert list_names(chat.client.beta.assistants) == ["Direct"]


def test_assistant_is_created_without_the_service_at_full_rollout_and_runs_there_after_rollback(backend):
    service, chat = create_migrated_chat(backend)
    set_flag(100)
    service.outage = HttpError(403, "Assistants are disabled.")
    chat.assistant = chat.client.beta.assistants.create(model="m", name="Once")
    service.outage = None
    assert list_names(chat.client.beta.assistants) == [None, "Once"]
    set_flag(0)
    assert run_turn(chat) == "old saw 3"


@pytest.mark.parametrize(("has_waiting_change", "name"), [(False, "Theirs"), (True, "Ours")])
def test_import_replaces_cache_entry_unless_it_has_unsent_change(backend, has_waiting_change, name):
    service, chat = create_migrated_chat(backend)
    assistants, id = chat.client.beta.assistants, chat.assistant.id
    service.assistants[id]["name"] = "Theirs"
    if has_waiting_change:
        intercept_once(backend, "POST", "/v1/assistants/.+", lambda request: HttpError(503))
        assistants.update(id, name="Ours")
    assert run_shim_command("import", "--from", backend.url, id)[0] == 0
    end_rollout()
    assert list_names(assistants) == [name]
