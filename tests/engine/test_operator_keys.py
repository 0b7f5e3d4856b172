"""Which API keys are the operator's, and what such a key accesses."""

import subprocess
import sys
from pathlib import Path

import openai
import pytest

import shim
from shim.settings.loading import load_settings
from tests.support.app import Chat
from tests.support.commands import run_python, run_shim_command

# Prints the operator's keys of a worker process. The parent first assigns a customer's key to one of the variables.
APP_SCRIPT = """
import multiprocessing, os, subprocess, sys

def print_keys():
    from shim.settings.loading import load_settings
    settings = load_settings(operator_key_envs="TEAM_KEY")
    print(*filter(settings.is_operator_key, ["sk-sdk", "sk-team", "sk-customer", "created_at"]))

if __name__ == "__main__":
    start_method, import_order = sys.argv[1:]
    if import_order == "before":
        import shim
    os.environ["OPENAI_API_KEY"] = "sk-customer"
    if import_order == "after":
        import shim
    if start_method == "subprocess":
        subprocess.run([sys.executable, "-c", "import app; app.print_keys()"])
    else:
        worker = multiprocessing.get_context(start_method).Process(target=print_keys)
        worker.start()
        worker.join()
"""


@pytest.fixture
def create_client(backend):
    return lambda key, **settings: shim.OpenAI(base_url=backend.url, api_key=key, max_retries=0, **settings)


def list_assistant_ids(client):
    return [assistant.id for assistant in client.beta.assistants.list(order="asc")]


def write_dotenv(**variables):
    Path(".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux records a process's initial environment")
@pytest.mark.parametrize(
    ("start_method", "import_order"),
    [
        *((method, order) for method in ("fork", "forkserver", "spawn") for order in ("before", "after", "never")),
        ("subprocess", "before"),
        ("subprocess", "after"),
    ],
)
def test_a_key_that_the_app_sets_is_not_the_operators_in_a_child_process(start_method, import_order):
    Path("app.py").write_text(APP_SCRIPT)
    variables = {"OPENAI_API_KEY": "sk-sdk", "TEAM_KEY": "sk-team", "SORT_KEY": "created_at"}
    assert run_python("app.py", start_method, import_order, **variables) == (0, "sk-sdk sk-team\n")


@pytest.mark.slow
def test_a_key_that_a_launcher_script_exports_under_shim_run_is_the_operators():
    program = "from shim.settings.loading import load_settings; print(*load_settings().list_operator_keys())"
    script = f"export OPENAI_API_KEY=sk-from-vault; exec {sys.executable} -c '{program}'"
    command = [sys.executable, "-m", "shim", "run", "sh", "-c", script]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "sk-from-vault\n"


def test_only_the_sdks_variables_and_the_named_ones_count(monkeypatch):
    write_dotenv(OPENAI_API_KEY="sk-sdk", TEAM_KEY="sk-team", SORT_KEY="created_at", SHIM_BACKEND_KEY="sk-backend")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "set-after-start-up")
    assert load_settings().list_operator_keys() == {"sk-sdk"}
    monkeypatch.setenv("SHIM_OPERATOR_KEY_ENVS", "TEAM_KEY, UNSET_KEY")
    assert load_settings().list_operator_keys() == {"sk-sdk", "sk-team"}


def test_a_dotenv_reference_to_a_variable_that_the_app_sets_is_not_the_operators_key(monkeypatch):
    write_dotenv(OPENAI_API_KEY="${OPENAI_API_KEY}")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-customer")
    assert load_settings().list_operator_keys() == set()


@pytest.mark.parametrize("projects", [None, {"sk-first": "proj_a", "sk-rotated": "proj_b", "sk-customer": "proj_c"}])
def test_a_rotated_key_lists_the_objects_of_earlier_operator_keys_and_no_customers(create_client, backend, projects):
    backend.projects = projects
    write_dotenv(OPENAI_API_KEY="sk-first")
    operators_chat, customers_chat = Chat(create_client("sk-first")), Chat(create_client("sk-customer"))
    write_dotenv(OPENAI_API_KEY="sk-rotated")
    rotated = create_client("sk-rotated")
    assert list_assistant_ids(rotated) == [operators_chat.assistant.id]
    assert rotated.beta.threads.retrieve(customers_chat.id).id == customers_chat.id
    assert list_assistant_ids(customers_chat.client) == [customers_chat.assistant.id]
    # Until it restarts, the app still uses the key that it loaded.
    assert operators_chat.client.beta.threads.retrieve(customers_chat.id).id == customers_chat.id


def test_two_apps_on_one_store_keep_separate_lists(create_client, backend, monkeypatch, tmp_path):
    backend.projects, chats = {"sk-a": "proj_a", "sk-b": "proj_b"}, []
    for key in backend.projects:
        (tmp_path / key).mkdir()
        monkeypatch.chdir(tmp_path / key)
        write_dotenv(OPENAI_API_KEY=key)
        chats.append(Chat(create_client(key)))
    assert [list_assistant_ids(chat.client) for chat in chats] == [[chat.assistant.id] for chat in chats]


@pytest.mark.slow
@pytest.mark.parametrize("startup_value", ["sk-real", ""])
def test_a_dotenv_value_that_the_environment_overrides_is_not_the_operators(startup_value):
    write_dotenv(OPENAI_API_KEY="changeme")
    check = "from shim.settings.loading import load_settings; print(load_settings().is_operator_key('changeme'))"
    program = f"""
import os, subprocess, sys, shim
os.environ["OPENAI_API_KEY"] = "changeme"  # A customer's input.
subprocess.run([sys.executable, "-c", {check!r}])
{check}
"""
    assert run_python("-c", program, OPENAI_API_KEY=startup_value) == (0, "False\nFalse\n")


def test_a_rotation_in_dotenv_applies_to_a_running_installation(backend):
    write_dotenv(OPENAI_API_KEY="sk-first")
    shim.install()
    try:
        chat = Chat(openai.OpenAI(base_url=backend.url, api_key="sk-first"))
        write_dotenv(OPENAI_API_KEY="sk-rotated")
        assert list_assistant_ids(openai.OpenAI(base_url=backend.url, api_key="sk-rotated")) == [chat.assistant.id]
    finally:
        shim.uninstall()


@pytest.mark.parametrize(("projects", "expected_count"), [(None, 2), ({"sk-old": "proj_a", "sk-new": "proj_b"}, 1)])
def test_two_configured_keys_share_a_list_unless_their_accounts_differ(
    create_client, backend, projects, expected_count
):
    backend.projects = projects
    write_dotenv(OPENAI_API_KEY="sk-new", OLD_KEY="sk-old", SHIM_OPERATOR_KEY_ENVS="OLD_KEY")
    chats = [Chat(create_client(key)) for key in ("sk-old", "sk-new")]
    assert list_assistant_ids(chats[1].client) == [chat.assistant.id for chat in chats[-expected_count:]]


def test_trust_all_keys_lists_the_objects_of_earlier_operator_keys(create_client):
    write_dotenv(OPENAI_API_KEY="sk-first")
    chat, _ = Chat(create_client("sk-first")), Chat(create_client("sk-other"))
    write_dotenv()
    assert list_assistant_ids(create_client("sk-rotated")) == []
    assert list_assistant_ids(create_client("sk-rotated", trust_all_keys=True)) == [chat.assistant.id]


def test_an_export_records_which_keys_were_the_operators(create_client, monkeypatch):
    write_dotenv(OPENAI_API_KEY="sk-first")
    chat = Chat(create_client("sk-first"))
    assert run_shim_command("export", "backup.jsonl")[0] == 0
    monkeypatch.setenv("SHIM_STORE", "sqlite:///restored.db")
    write_dotenv(OPENAI_API_KEY="sk-rotated")
    assert run_shim_command("import", "backup.jsonl")[0] == 0
    assert list_assistant_ids(create_client("sk-rotated")) == [chat.assistant.id]
