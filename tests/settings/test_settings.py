import pytest

import shim
from shim.settings.loading import load_settings


def test_precedence_is_keywords_then_environment_then_file(tmp_path, monkeypatch):
    (tmp_path / "shim.toml").write_text('tenant = "file"\nrun_expiry = 5')
    assert load_settings().tenant == "file"
    monkeypatch.setenv("SHIM_TENANT", "environment")
    assert load_settings().tenant == "environment"
    assert (load_settings(tenant="keyword").tenant, load_settings().run_expiry) == ("keyword", 5)


def test_file_with_bom_and_crlf_is_parsed(tmp_path, monkeypatch):
    (tmp_path / "other.toml").write_bytes('\ufeff# Ours\r\n\r\ntenant = "é"\r\n'.encode())
    monkeypatch.setenv("SHIM_CONFIG", "other.toml")
    assert load_settings().tenant == "é"


@pytest.mark.parametrize(
    ("file", "environment", "message"),
    [
        (b'stor = "x"', {}, "Unknown setting 'stor' in shim.toml."),
        (b"run_expiry = -1", {}, "Bad value for 'run_expiry' in shim.toml"),
        (b"tenant = ", {}, r"Cannot read shim.toml: Invalid value"),
        ('tenant = "a"'.encode("utf-16"), {}, "it is not UTF-8"),
        (b"", {"SHIM_STOR": "x"}, "Unknown setting 'SHIM_STOR' in the environment. Did you mean SHIM_STORE"),
        (b"", {"SHIM_STORE": "data.db"}, "'SHIM_STORE' in the environment: expected a SQLAlchemy URL"),
        (b"", {"SHIM_BACKEND_URL": "localhost:8080"}, "'SHIM_BACKEND_URL' in the environment: expected a base URL"),
        (b"", {"SHIM_CONFIG": "missing.toml"}, "Cannot read missing.toml"),
    ],
)
def test_invalid_setting_is_reported_at_client_creation(tmp_path, monkeypatch, file, environment, message):
    (tmp_path / "shim.toml").write_bytes(file)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(shim.SettingsError, match=message):
        shim.OpenAI(api_key="k")


def test_other_programs_variables_are_ignored(monkeypatch):
    monkeypatch.setenv("SHIM_MCCOMPAT", "0x810000001")  # Set by Windows.
    assert load_settings().tenant is None
