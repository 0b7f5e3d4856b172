"""The edits of shim.toml and `.env` that a running app applies late, or not at all."""

import logging
import shutil
import time
from pathlib import Path

import openai
import pytest
import time_machine

import shim
from shim.app import application
from shim.app.application import App
from shim.settings.watching import MAX_SAVE_SECONDS
from tests.support.app import Chat
from tests.support.settings import write_settings


def test_a_new_tenant_takes_effect_only_at_the_next_start(backend, caplog):
    write_settings('tenant = "a"')
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k"))
    write_settings('tenant = "b"')
    with caplog.at_level(logging.WARNING, "shim"):
        assert chat.get_transcript() == ["Hello?"]
    assert "A change of store or tenant takes effect at the next start" in caplog.messages
    chat.client = shim.OpenAI(base_url=backend.url, api_key="k")
    with pytest.raises(openai.NotFoundError):
        chat.get_transcript()


def travel_past_save():
    return time_machine.travel(time.time() + MAX_SAVE_SECONDS + 1)


@pytest.mark.parametrize("is_read_meanwhile", [False, True])
@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize(("name", "text"), [("shim.toml", "rollout = 10"), (".env", "SHIM_ROLLOUT=10")])
def test_file_that_stays_empty_or_deleted_ends_the_rollout(name, text, is_deleted, is_read_meanwhile):
    Path(name).write_text(text)
    app = App()
    Path(name).unlink() if is_deleted else Path(name).write_text("")
    if is_read_meanwhile:
        assert app.settings.rollout.percent == 10
    with travel_past_save():
        assert app.settings.rollout is None
        Path(name).write_text(text)
        assert app.settings.rollout.percent == 10


def test_file_that_is_truncated_during_a_reload_is_not_applied(monkeypatch):
    write_settings("rollout = 10")
    app, merge_settings = App(), application.merge_settings

    def truncate_and_merge(*arguments):
        write_settings("")
        return merge_settings(*arguments)

    monkeypatch.setattr(application, "merge_settings", truncate_and_merge)
    write_settings("rollout = 20")
    assert [app.settings.rollout.percent for _ in range(2)] == [10, 10]


def test_settings_are_retained_if_their_directory_is_removed(tmp_path, monkeypatch):
    (release_directory := tmp_path / "release").mkdir()
    monkeypatch.chdir(release_directory)
    write_settings("rollout = 10")
    app = App()
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(release_directory)
    with travel_past_save():
        assert app.settings.rollout.percent == 10


def test_settings_are_retained_if_the_file_of_shim_config_is_deleted(monkeypatch):
    monkeypatch.setenv("SHIM_CONFIG", "shim.toml")
    write_settings("rollout = 10")
    app = App()
    Path("shim.toml").unlink()
    with travel_past_save():
        assert app.settings.rollout.percent == 10
