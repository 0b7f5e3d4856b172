"""Each process serves its declaration of an assistant, and changes through the API are stored per field."""

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shim
from tests.support import version_1

ASSISTANT_ID = "asst_abc"
FILE_SEARCH_RESOURCES = {"file_search": {"vector_store_ids": ["vs_1"]}}


def create_assistants_client(tenant=None, **declared):
    assistants = {ASSISTANT_ID: {"model": "m", **declared}} if declared else {}
    return shim.OpenAI(api_key="k", assistants=assistants, tenant=tenant).beta.assistants


def test_two_apps_serve_separate_declarations_and_a_third_serves_neither(backend):
    backend.default = lambda request: "Hi."
    production = shim.OpenAI(
        base_url=backend.url, api_key="k", assistants={ASSISTANT_ID: {"model": "m", "instructions": "Live."}}
    )
    created_at = production.beta.assistants.retrieve(ASSISTANT_ID).created_at
    staging, third = create_assistants_client(instructions="Draft."), create_assistants_client()
    staging.update(ASSISTANT_ID, instructions="Another draft.")
    assert [(assistant.instructions, assistant.created_at) for assistant in staging.list()] == [
        ("Another draft.", created_at)
    ]
    assert staging.delete(ASSISTANT_ID).deleted
    for assistants in (staging, third):
        assert list(assistants.list()) == []
        with pytest.raises(openai.NotFoundError, match="declare it"):
            assistants.delete(ASSISTANT_ID)
    production.beta.threads.create_and_run_poll(assistant_id=ASSISTANT_ID)
    assert backend.requests[0].body["instructions"] == "Live."
    assert create_assistants_client(instructions="Draft.").retrieve(ASSISTANT_ID).instructions == "Draft."


def test_an_edit_replaces_only_the_changes_to_the_fields_that_it_touches():
    files = {"code_interpreter": {"file_ids": ["file-1"]}}
    create_assistants_client(instructions="Helo", name="Old", temperature=0.5).update(
        ASSISTANT_ID, tool_resources=FILE_SEARCH_RESOURCES, name="Set", temperature=None
    )
    edited = create_assistants_client(instructions="Hello", name="New", temperature=0.5, tool_resources=files).retrieve(
        ASSISTANT_ID
    )
    assert (edited.instructions, edited.name, edited.temperature) == ("Hello", "New", 1.0)
    assert edited.tool_resources.to_dict() == {**files, **FILE_SEARCH_RESOURCES}


def test_declared_assistants_are_paginated_with_stored_ones():
    first = create_assistants_client().create(model="m").id
    assistants = create_assistants_client(name="Declared")
    last = assistants.create(model="m").id
    assert [assistant.id for assistant in assistants.list(limit=1, order="asc")] == [first, ASSISTANT_ID, last]


def test_version_1s_update_survives_a_later_edit_of_the_declaration(backend, store_url, tmp_path):
    version_1.restore_store(store_url)
    assert (
        version_1.create_redirected_client(backend).beta.assistants.retrieve("asst_declared").instructions
        == "Updated through the API."
    )
    version_1.copy_settings()
    version_1.create_redirected_client(backend).beta.assistants.retrieve("asst_declared")
    settings = tmp_path / "shim.toml"
    settings.write_bytes(
        settings.read_bytes().replace(b"[assistants.asst_declared]", b"[assistants.asst_declared]\ntop_p = 0.3")
    )
    edited = version_1.create_redirected_client(backend).beta.assistants.retrieve("asst_declared")
    assert (edited.instructions, edited.top_p) == ("Updated through the API.", 0.3)


def test_an_update_to_a_field_applies_to_every_app_that_declares_the_same_value():
    tenants = map(str, range(10**6))
    values = st.fixed_dictionaries({"name": st.sampled_from("ab"), "description": st.sampled_from("ab")})
    updates = st.tuples(st.integers(0, 1), st.sampled_from(["name", "description"]), st.sampled_from("abxy"))

    @settings(max_examples=15)
    @given(st.tuples(values, values), st.lists(updates, max_size=5))
    def check_updates(declarations, updates):
        tenant = next(tenants)
        apps, expected = (
            [create_assistants_client(tenant, **item) for item in declarations],
            [dict(item) for item in declarations],
        )
        for app_index, field, value in updates:
            apps[app_index].update(ASSISTANT_ID, **{field: value})
            for declared, expected_fields in zip(declarations, expected, strict=True):
                if declared[field] == declarations[app_index][field]:
                    expected_fields[field] = value
        served = [item.retrieve(ASSISTANT_ID) for item in apps]
        assert [{"name": item.name, "description": item.description} for item in served] == expected

    check_updates()
