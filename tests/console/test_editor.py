"""The console's assistant editor."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shim
from shim.console.editor import normalize_form_text, restore_line_endings
from shim.model.objects import Assistant
from shim.store.database import open_database
from shim.store.repository import open_repository
from tests.support.console import BING_TOOL, parse_form


@pytest.fixture
def stored_assistant(store_url):
    """Returns a function that loads the assistant `id` from the store, after saving it with `fields`, if any."""

    def stored(id, **fields):
        with open_repository(open_database(store_url), "", write=True) as repository:
            if fields:
                repository.put(Assistant(id=id, created_at=1, model="m", **fields))
            return repository.get(Assistant, id)

    return stored


def submit_edit(console, id, **fields):
    return console.post(f"/assistants/{id}", data=parse_form(console.get(f"/assistants/{id}")) | fields)


@given(st.text("ab\r\n"), st.text("ab"))
def test_lines_that_were_not_edited_keep_their_endings(original, added):
    submitted = normalize_form_text(original).replace("\n", "\r\n")
    assert restore_line_endings(submitted + added, original) == original + added


def test_new_line_gets_the_most_common_line_ending():
    assert restore_line_endings("a\r\nnew\r\nb", "a\nb") == "a\nnew\nb"
    assert restore_line_endings("a\r\nnew\r\nb", "a\r\nb") == "a\r\nnew\r\nb"


def test_only_edited_fields_are_saved(open_console, stored_assistant):
    unusual_fields = {"tools": [{"type": "from_the_future"}], "context_tokens": 999, "unknown_fields": {"later": 1}}
    before = stored_assistant("asst_1", instructions="a\nb", temperature=0.0, top_p=0.5, **unusual_fields)
    assert "Saved." in submit_edit(open_console(), "asst_1", name="New", top_p="").text
    assert stored_assistant("asst_1") == replace(before, name="New", top_p=None)


def test_concurrent_change_is_preserved_or_reported_as_a_conflict(open_console, stored_assistant):
    stored_assistant("asst_1", name="Old")
    console = open_console()
    form = parse_form(console.get("/assistants/asst_1")) | {"name": "Mine"}
    stored_assistant("asst_1", name="Theirs", instructions="Theirs")
    conflict_response = console.post("/assistants/asst_1", data=form)
    assert conflict_response.status_code == 409 and stored_assistant("asst_1").name == "Theirs"
    console.post("/assistants/asst_1", data=parse_form(conflict_response))
    assert (stored_assistant("asst_1").name, stored_assistant("asst_1").instructions) == ("Mine", "Theirs")


def test_invalid_value_saves_nothing_and_preserves_form_input(open_console, stored_assistant):
    before, console = stored_assistant("asst_1", name="Old"), open_console()
    invalid_values = [
        ("model", ""),
        ("top_p", "x"),
        ("top_p", "NaN"),
        ("tools", "[{"),
        ("tools", '[{"type": "x"}]'),
        ("metadata", "[]"),
    ]
    for name, text in invalid_values:
        page = submit_edit(console, "asst_1", instructions="Typed\r\nat length", **{name: text})
        assert page.status_code == 400 and re.search(f'name="{name}" aria-invalid', page.text)
        assert (parse_form(page)[name], parse_form(page)["instructions"]) == (text, "Typed\r\nat length")
    assert stored_assistant("asst_1") == before


def test_emptied_tool_resources_are_cleared(open_console, stored_assistant):
    stored_assistant("asst_1", tool_resources={"file_search": {"vector_store_ids": ["vs_1"]}})
    submit_edit(open_console(), "asst_1", tool_resources="")
    assert stored_assistant("asst_1").tool_resources == {"file_search": {"vector_store_ids": []}}


def test_edit_is_validated_in_the_assistants_dialect(open_console, stored_assistant):
    console = open_console()
    stored_assistant("asst_dash-scope", top_k=5)
    assert submit_edit(console, "asst_dash-scope", tools='[{"type": "calculator"}]', top_k="7").status_code == 200
    assert (stored_assistant("asst_dash-scope").tools, stored_assistant("asst_dash-scope").top_k) == (
        [{"type": "calculator"}],
        7,
    )
    assert "cannot be emptied" in submit_edit(console, "asst_dash-scope", top_k="").text
    stored_assistant("asst_foundry", tools=[BING_TOOL])
    assert submit_edit(console, "asst_foundry", response_format="none").status_code == 200
    stored_assistant("asst_openai", name="x")
    assert submit_edit(console, "asst_openai", response_format="none").status_code == 400


def test_ambiguous_assistant_is_validated_as_foundry_when_selected(open_console, stored_assistant):
    stored_assistant("asst_1", name="x")
    console, tools = open_console(), json.dumps([BING_TOOL])
    assert submit_edit(console, "asst_1", tools=tools, dialect="openai").status_code == 400
    assert submit_edit(console, "asst_1", top_k="5", dialect="dashscope").url.params["saved"] == "nothing"
    rejected = submit_edit(console, "asst_1", tools=tools, top_p="7", dialect="foundry")
    assert rejected.status_code == 400 and '"foundry" selected' in rejected.text
    saved = submit_edit(console, "asst_1", tools=tools, dialect="foundry")
    assert stored_assistant("asst_1").tools == [BING_TOOL] and 'value="openai"' not in saved.text


def test_an_edit_of_a_declared_assistant_reaches_the_app(open_console):
    declared = {"asst_1": {"model": "m", "instructions": "Declared"}}
    page = submit_edit(open_console(assistants=declared), "asst_1", instructions="Edited")
    assert "different from the declaration: Instructions." in page.text
    assert shim.OpenAI(api_key="k", assistants=declared).beta.assistants.retrieve("asst_1").instructions == "Edited"


def test_cached_legacy_assistant_is_read_only(open_console, stored_assistant, backend):
    before = stored_assistant("asst_1", fetched_at=1)
    page = submit_edit(open_console(rollout=50), "asst_1", name="New")
    assert page.status_code == 409 and "readonly" in page.text
    assert stored_assistant("asst_1") == before and backend.requests == []


@pytest.mark.parametrize("declared", [{}, {"asst_1": {"model": "m"}}])
def test_vector_store_added_in_the_editor_has_no_recorded_backend(open_console, stored_assistant, declared):
    def build_resources(*ids):
        return {"file_search": {"vector_store_ids": list(ids)}}

    if not declared:
        stored_assistant("asst_1", name="x")
    assistants = shim.OpenAI(api_key="k", assistants=declared).beta.assistants
    assistants.update("asst_1", tool_resources=build_resources("vs_apps"))
    console, vector_store_backends = open_console(assistants=declared), stored_assistant("asst_1").vector_store_backends
    submit_edit(console, "asst_1", name="New")
    assert stored_assistant("asst_1").vector_store_backends == vector_store_backends and list(
        vector_store_backends
    ) == ["vs_apps"]
    submit_edit(console, "asst_1", tool_resources=json.dumps(build_resources("vs_operators")))
    assert assistants.retrieve("asst_1").tool_resources.file_search.vector_store_ids == ["vs_operators"]
    assert stored_assistant("asst_1").vector_store_backends == {}


def test_a_save_that_creates_the_store_warns_before_and_after(open_console, tmp_path):
    path = tmp_path / "typo.db"
    console = open_console(store="sqlite:///typo.db", assistants={"asst_1": {"model": "m"}})
    assert f"There is no store at <code>sqlite:///{path}<" in submit_edit(console, "asst_1").text and not path.exists()
    assert f"created a new store at <code>sqlite:///{path}<" in submit_edit(console, "asst_1", name="New").text
    assert "store at" not in submit_edit(console, "asst_1", name="Newer").text
