"""Stored documents have the same meaning in every release, and retain the keys that a later release added."""

import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shim.model import objects
from shim.model.errors import StoreError
from shim.model.objects import Document, Message, Run, Step
from shim.store.documents import STORED_KEYS, WHEN_MISSING, dump_document, get_stored_fields, load_document
from shim.testing import Call, Reasoning
from tests.support import version_1
from tests.support.app import Chat
from tests.support.commands import run_shim_command
from tests.support.sql import execute_sql

CLASSES = [value for value in vars(objects).values() if isinstance(value, type) and issubclass(value, Document)]
KINDS = {f"shim.{kind.__name__.lower()}": kind for kind in CLASSES}
DOCUMENTS = [
    (KINDS[kind], record["value"])
    for (kind, _), record in version_1.read_export_records(version_1.EXPORTS[""]).items()
    if "value" in record
]
NESTED_KEYS = ("usage", "error", "native", "container", "twin", "calls", "pending_calls")
TABLES = ("shim_assistants", "shim_threads", "shim_runs", "shim_entries")

json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def iter_nested_objects(document):
    yield document
    for key in NESTED_KEYS:
        inner = document.get(key)
        for child in inner if isinstance(inner, list) else [inner]:
            if isinstance(child, dict):
                yield from iter_nested_objects(child)


@settings(max_examples=150)
@given(st.sampled_from(DOCUMENTS), st.data())
def test_unknown_keys_survive_at_any_depth(sample, data):
    kind, document = sample[0], json.loads(json.dumps(sample[1]))
    for nested in list(iter_nested_objects(document)):
        nested.update(data.draw(st.dictionaries(st.sampled_from(["later", "新"]), json_values)))
    changed = dataclasses.replace(load_document(kind, json.dumps(document)), created_at=1.5)
    assert json.loads(dump_document(changed)) == {**document, "created_at": 1.5}


def test_unknown_keys_survive_updates_a_tool_round_and_an_export(sync_client, backend, store_url):
    chat = Chat(sync_client)
    question = chat.get_newest_message()
    backend.reply(Reasoning(), Call("get_weather"))
    run = chat.run_and_wait()
    tagged_ids = set()
    for table in TABLES:
        for id, text in execute_sql(store_url, f"select id, doc from {table}"):
            document = json.loads(text)
            for item in [document, *document.get("calls", [])]:
                item["later"] = id
            execute_sql(store_url, f"update {table} set doc = :doc where id = :id", doc=json.dumps(document), id=id)
            tagged_ids.add(id)

    backend.reply("Sunny.")
    assert chat.wait_for_run(chat.submit_outputs(run)).status == "completed"
    sync_client.beta.assistants.update(chat.assistant.id, name="New")
    sync_client.beta.threads.update(chat.id, metadata={"a": "b"})
    chat.messages.update(question.id, thread_id=chat.id, metadata={"a": "b"})
    chat.assert_usable(backend)
    assert run_shim_command("export", "all.jsonl")[0] == 0

    exported = [record["value"] for record in version_1.read_export_records("all.jsonl").values()]
    assert {item["id"]: item["later"] for item in exported if "later" in item} == {id: id for id in tagged_ids}
    assert [call["later"] for item in exported for call in item.get("calls", [])] == [chat.list_steps(run)[0].id]


def test_a_changed_default_changes_no_stored_value(monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class LaterRun(Run):
        parallel_tool_calls: bool = False
        rounds: int = 7
        temperature: float | None = 0.5

    monkeypatch.setitem(WHEN_MISSING, LaterRun, WHEN_MISSING[Run])
    required = {"id": "r", "thread_id": "t", "assistant_id": "a", "model": "m", "created_at": 1, "expires_at": 2}

    def get_values(run):
        return run.parallel_tool_calls, run.rounds, run.temperature

    assert get_values(load_document(LaterRun, dump_document(Run(**required)))) == (True, 0, None)
    assert get_values(load_document(Run, dump_document(LaterRun(**required)))) == (False, 7, 0.5)


@pytest.mark.parametrize("kind", CLASSES)
def test_every_non_empty_default_is_in_when_missing(kind):
    """If this fails, add the field to WHEN_MISSING, with the value that documents without the key have."""
    fields = dataclasses.fields(kind)
    not_empty = {
        field.name for field in fields if field.default not in (dataclasses.MISSING, None, "", 0, objects.Usage())
    }
    assert not_empty <= set(WHEN_MISSING.get(kind, {})) <= {field.name for field in fields}
    assert set(STORED_KEYS.get(kind, {})) <= {field.name for field in fields}
    assert len({field.key for field in get_stored_fields(kind)}) == len(fields) - 1


@pytest.mark.parametrize(("kind", "document"), [(Message, '{"id": "m", "content": "secret"}'), (Step, "secret")])
def test_the_error_for_a_corrupt_document_omits_its_text(kind, document):
    with pytest.raises(StoreError, match=f"A stored {kind.__name__.lower()} is damaged") as error:
        load_document(kind, document)
    assert "secret" not in str(error.value)
