"""Ids from a legacy service: declared assistants, and imported or adopted threads."""

import logging

import openai
import pytest

import shim
from tests.support.app import Chat, get_input_texts
from tests.support.commands import run_python

DECLARATION = """
[assistants.asst_abc123]
model = "gpt-4o"
instructions = "You answer billing questions."

[[assistants.asst_abc123.tools]]
type = "function"
function = { name = "get_invoice", parameters = { type = "object" } }
"""


def test_a_declared_id_works_with_no_call_to_a_legacy_service(create_client, backend, tmp_path):
    (tmp_path / "shim.toml").write_text(DECLARATION)
    chat = Chat(create_client())
    chat.assistant = chat.client.beta.assistants.retrieve("asst_abc123")
    backend.reply("Hi.")
    assert chat.run_and_wait().assistant_id == "asst_abc123"
    (request,) = backend.requests
    assert (request.body["instructions"], request.body["tools"][0]["name"]) == (
        "You answer billing questions.",
        "get_invoice",
    )
    assert [assistant.id for assistant in create_client(api_key="sk-second-key").beta.assistants.list()] == [
        "asst_abc123"
    ]
    with pytest.raises(openai.NotFoundError, match=r"declare it in shim\.toml under \[assistants\.asst_other\]"):
        chat.client.beta.assistants.retrieve("asst_other")


def test_an_update_applies_until_the_declaration_changes(create_client, tmp_path):
    (tmp_path / "shim.toml").write_text(DECLARATION)
    create_client().beta.assistants.update("asst_abc123", instructions="Updated.")
    assert create_client().beta.assistants.retrieve("asst_abc123").instructions == "Updated."
    (tmp_path / "shim.toml").write_text(DECLARATION.replace("billing", "all"))
    assert create_client().beta.assistants.retrieve("asst_abc123").instructions == "You answer all questions."


def test_a_dashscope_assistant_can_be_declared(dashscope):
    shim.install(assistants={"asst_1": {"model": "qwen-max", "tools": [{"type": "calculator"}]}})
    assert dashscope.Assistants.get("asst_1").tools == [{"type": "calculator"}]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (
            '[assistants.asst_1]\nmodel = "m"\ninstruction = "x"',
            r"\[assistants.asst_1\]: Unknown parameter: 'instruction'",
        ),
        ('[assistants.asst_1]\nname = "x"', "Missing required parameter: 'model'"),
        ('[models]\ngpt-4.1 = "x"', "a model name with a dot needs quotes"),
        ('[models]\n"a" = { model = "b", effort = "none" }', "Unknown setting 'models.a.effort'"),
    ],
)
def test_an_invalid_declaration_or_mapping_raises_at_startup(tmp_path, file, message):
    (tmp_path / "shim.toml").write_text(file)
    with pytest.raises(shim.SettingsError, match=message):
        shim.OpenAI(api_key="k")


@pytest.mark.slow
def test_an_imported_thread_continues_in_another_process(sync_chat, backend, tmp_path):
    (tmp_path / "old.csv").write_text(
        "thread_id,role,content\nthread_old,user,My name is Zed.\nthread_old,assistant,Hi.\n"
    )
    assert run_python("-m", "shim", "import", "old.csv")[0] == 0
    sync_chat.id = "thread_old"
    sync_chat.assert_usable(backend)
    assert get_input_texts(backend.requests[0]) == ["My name is Zed.", "Hi.", "Are you there?"]


def test_an_unknown_thread_is_a_404_unless_adoption_is_on(create_client, backend, caplog):
    with pytest.raises(openai.NotFoundError):
        create_client().beta.threads.retrieve("thread_lost")
    chat = Chat(create_client(adopt_threads=True))
    chat.id = "thread_lost"
    with caplog.at_level(logging.WARNING, "shim"):
        chat.assert_usable(backend)
    assert len(caplog.records) == 1 and "thread_lost is not in the store; it starts empty" in caplog.text
    chat.client.beta.threads.delete(chat.id)
    for id in ("thread_lost", "undefined"):
        with pytest.raises(openai.NotFoundError):
            chat.client.beta.threads.retrieve(id)


@pytest.mark.parametrize("id", ["asst_billing", "asst_billing-bot", "asst_0b1c2d3e-4f50-6172-8394-a5b6c7d8e9f0"])
@pytest.mark.parametrize("tool", ["file_search", "quark_search"])
def test_an_id_does_not_decide_which_tools_may_be_declared(create_client, id, tool):
    declared = {"model": "m", "tools": [{"type": tool}]}
    assert create_client(assistants={id: declared}).beta.assistants.retrieve(id).tools[0].type == tool
    with pytest.raises(shim.SettingsError, match="Unknown parameter: 'instruction'"):
        create_client(assistants={id: {**declared, "instruction": "A typo."}})


def test_an_ambiguous_declaration_is_parsed_in_the_dialect_of_its_id(create_client):
    function = {"name": "get weather", "parameters": {"type": "dict"}}
    declared = {"model": "m", "tools": [{"type": "function", "function": function}]}
    (tool,) = create_client(assistants={"asst_v1.2-bot": declared}).beta.assistants.retrieve("asst_v1.2-bot").tools
    assert tool.function.parameters == {"type": "object"}
    with pytest.raises(shim.SettingsError, match=r"tools\[0\].function.name"):
        create_client(assistants={"asst_1": declared})
