"""`percent = 0` in shim.toml stops a rollout, whichever source started it."""

from pathlib import Path

import pytest

import shim
from shim.app.application import App
from shim.settings.loading import load_settings
from tests.support.settings import write_settings


@pytest.mark.parametrize("text", ["[rollout]\npercent = 0", 'rollout.percent = "0%"', "rollout = 0"])
@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("environment", "10"),
        ("environment", '{"percent": 10, "allow": {"threads": ["thread_1"]}}'),
        ("dotenv", "10"),
        ("keyword", 10),
        ("keyword", lambda thread: True),
        ("keyword", {"decide": lambda thread: True, "allow": {"assistants": ["asst_1"]}}),
    ],
)
def test_zero_in_the_file_stops_a_running_rollout(monkeypatch, caplog, text, source, value):
    if source == "environment":
        monkeypatch.setenv("SHIM_ROLLOUT", value)
    elif source == "dotenv":
        Path(".env").write_text(f"SHIM_ROLLOUT={value}")
    keywords = {"rollout": value} if source == "keyword" else {}
    app = App(**keywords)
    started_rollout = app.settings.rollout
    assert not started_rollout.is_off

    write_settings(text)
    assert app.settings.rollout.is_off and App(**keywords).settings.rollout.is_off
    assert sum("overrides SHIM_ROLLOUT" in message for message in caplog.messages) == 1
    write_settings("[rollout]")
    assert app.settings.rollout == started_rollout


def test_zero_retains_the_files_allow_and_the_keywords_backends():
    write_settings('[backends.next]\n[rollout]\npercent = 0\nallow.threads = ["thread_file"]')
    table = {"from": "default", "to": "next", "percent": 50, "allow": {"threads": ["thread_keyword"]}}
    rollout = load_settings(rollout=table).rollout
    assert (rollout.old, rollout.new, rollout.percent, rollout.allow.threads) == ("default", "next", 0, {"thread_file"})


def test_any_other_percentage_in_the_file_is_overridden(monkeypatch, caplog):
    write_settings("[rollout]\npercent = 5")
    monkeypatch.setenv("SHIM_ROLLOUT", "50")
    assert (load_settings().rollout.percent, load_settings(rollout=0).rollout.percent) == (50, 0)
    assert not caplog.messages


def test_overridden_variable_is_still_validated(monkeypatch):
    write_settings("[rollout]\npercent = 0")
    monkeypatch.setenv("SHIM_ROLLOUT", "lots")
    with pytest.raises(shim.SettingsError, match="'SHIM_ROLLOUT' in the environment"):
        load_settings()
