"""A setting under the wrong table of shim.toml is an error that says where it belongs."""

from pathlib import Path

import pytest

import shim
from shim.settings.loading import load_settings

ASSISTANT = '[assistants.asst_1]\nmodel = "m"\n'
LAST_TABLES = [
    '[models]\n"*" = "qwen3"\n',
    '[models."gpt-4"]\nmodel = "qwen3"\n',
    "[assistants]\n",
    ASSISTANT,
    ASSISTANT + '[assistants.asst_1.metadata]\nteam = "a"\n',
    ASSISTANT + '[[assistants.asst_1.tools]]\ntype = "function"\n[assistants.asst_1.tools.function.parameters]\n',
    "[backends]\n",
    '[backends.local.models]\n"*" = "qwen3"\n',
    "[rollout]\n",
    "[rollout.allow.metadata]\n",
    "[gateway.tenants]\n",
    "[sandbox]\n",
]


@pytest.mark.parametrize("table", LAST_TABLES)
@pytest.mark.parametrize(
    "line",
    [
        'backend_url = "http://127.0.0.1:8080/v1"',
        'store = "sqlite:///a.db"',
        'sandbox = "bubblewrap"',
        "rollout = 10",
        'tenant = "a"',
    ],
)
def test_a_top_level_setting_appended_to_any_table_is_rejected(table, line):
    Path("shim.toml").write_text(table + line)
    with pytest.raises(shim.SettingsError, match=rf"'{line.split()[0]}' is under \[.*belongs at the top of the file"):
        load_settings()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[models]\nfrom = "legacy"', r"'from' is under \[models\], but belongs under \[rollout\]"),
        ('[models]\nkey_env = "KEY"', r"belongs under \[backends.NAME\]"),
        ("percent = 10", r"'percent' is at the top level, but belongs under \[rollout\]"),
        ("[rollout]\nmax_runs = 5", r"belongs under \[gateway\]"),
    ],
)
def test_the_error_names_the_settings_table(text, message):
    Path("shim.toml").write_text(text)
    with pytest.raises(shim.SettingsError, match=message):
        load_settings()


def test_data_and_names_that_resemble_settings_are_accepted():
    Path("shim.toml").write_text("""
        image_model = "a"
        [backends.gateway]
        url = "http://127.0.0.1:9/v1"
        [rollout.allow.metadata]
        "tenant" = "acme"
        [assistants.asst_1]
        model = "m"
        temperature = 0.5
        [assistants.asst_1.metadata]
        store = "Paris"
        "image_model" = "b"
        [[assistants.asst_1.tools]]
        type = "function"
        function.name = "find_stock"
        [assistants.asst_1.tools.function.parameters.properties]
        store = { type = "string" }
        url = { type = "string" }
    """)
    assistant = shim.OpenAI(api_key="k").beta.assistants.retrieve("asst_1")
    assert assistant.metadata == {"store": "Paris", "image_model": "b"}
