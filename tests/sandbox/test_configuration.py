"""The `sandbox` setting, a sandbox that cannot start, and `shim check`."""

import json
import os
import sys

import pytest

from shim import SettingsError
from shim.sandbox import SandboxError, bubblewrap, sandboxes
from shim.settings.loading import load_settings
from shim.settings.schema import SandboxSettings
from tests.support.commands import run_shim_command


def test_sandbox_setting_accepts_a_name_a_command_or_a_table(monkeypatch, tmp_path):
    assert load_settings().sandbox is None
    (tmp_path / "shim.toml").write_text('[sandbox]\npython = "/opt/box/bin/python"\nseconds = 5')
    assert load_settings().sandbox == SandboxSettings(command="bubblewrap", python="/opt/box/bin/python", seconds=5)
    for text, command in [
        ("bubblewrap",) * 2,
        ('["box", "python"]', ("box", "python")),
        ('{"command": ["a"]}', ("a",)),
    ]:
        monkeypatch.setenv("SHIM_SANDBOX", text)
        assert load_settings().sandbox.command == command
    assert load_settings(sandbox=["b"]).sandbox.command == ("b",)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *((value, 'expected "bubblewrap", or a command') for value in ("docker run x", [], [1], True, False)),
        ({"command": ["box"], "processes": 5}, "'processes' is only for bubblewrap"),
        ({"seconds": 0}, "sandbox.seconds"),
        ({"memory": 5}, "Unknown setting 'sandbox.memory'"),
    ],
)
def test_invalid_sandbox_setting_is_rejected(value, message):
    with pytest.raises(SettingsError, match=message):
        load_settings(sandbox=value)


@pytest.mark.parametrize(("platform", "message"), [("darwin", "needs Linux"), ("linux", "apt-get install bubblewrap")])
def test_missing_bubblewrap_is_reported(monkeypatch, platform, message):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(SandboxError, match=message):
        sandboxes.get_or_start(("a",), SandboxSettings())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("output", "advice"),
    [
        ("bwrap: No permissions to create new namespace", "seccomp"),
        ("bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted", "AppArmor"),
        ("bwrap: Unknown option --disable-userns", "0.8 or later"),
    ],
)
def test_bubblewrap_failure_includes_advice(sandbox_setting, monkeypatch, tmp_path, output, advice):
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho '{output}' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(SandboxError, match=f"status 1, with the output: {output}.*{advice}"):
        sandboxes.get_or_start(("a",), SandboxSettings())


@pytest.mark.slow
def test_missing_executable_or_data_directory_is_reported(start_sandbox):
    with pytest.raises(SandboxError, match=r"\./missing cannot be run \(No such file"):
        start_sandbox(python="./missing")
    with pytest.raises(SandboxError, match=r"\./missing could not be run \(No such file.*must end in Python"):
        start_sandbox(command=["./missing"])
    command = [argument.replace("/mnt/data", "/mnt/other") for argument in bubblewrap.build_command(SandboxSettings())]
    with pytest.raises(SandboxError, match="it has no writable directory /mnt/data"):
        start_sandbox(command=command)


@pytest.fixture
def check(backend, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-check-key")

    def run_check(setting):
        monkeypatch.setenv("SHIM_SANDBOX", json.dumps(setting) if setting else "")
        findings = json.loads(run_shim_command("check", "--json")[1])["findings"]
        return [f"{finding['status']}: {finding['detail']}" for finding in findings if finding["subject"] == "sandbox"]

    return run_check


def test_check_omits_an_unconfigured_sandbox(check):
    assert check(None) == []


@pytest.mark.slow
def test_check_accepts_a_working_sandbox(check, pandas_sandbox_setting):
    (finding,) = check(pandas_sandbox_setting)
    assert finding.startswith("ok: It runs code, in Python 3.")


@pytest.mark.slow
def test_check_reports_broken_and_unisolated_sandboxes(check, sandbox_setting, tmp_path):
    (finding,) = check(["./missing"])
    assert finding.startswith("problem: The sandbox cannot start")

    (tmp_path / ".env").touch()
    command = bubblewrap.build_command(SandboxSettings())
    index = command.index("--remount-ro")
    problem, *warnings = check([*command[:index], "--dir", str(tmp_path / ".env"), *command[index:], "-S"])
    assert problem == f"problem: Code in the sandbox can read this machine's files: {tmp_path / '.env'}."
    assert [warning.partition(",")[0] for warning in warnings] == ["warning: pandas", "warning: matplotlib"]
