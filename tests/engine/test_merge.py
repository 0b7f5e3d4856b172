"""Properties of the merge planner, on conversations with few distinct texts and many equal timestamps."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from shim.engine.matching import IdentityKey
from shim.engine.merge import MergeMode, interleave_rows, plan_merge
from shim.engine.remote_copies import QUOTATION_PREFIX
from shim.model.content import build_text_part
from shim.model.objects import Message, RemoteThread
from shim.store.bulk import build_message_row
from shim.store.documents import load_document
from shim.store.repository import make_tombstone, serialize_tombstone_content

THREAD_ID = "thread_1"
REMOTE = RemoteThread("legacy", "thread_remote")
NOW = 1000.5


def check_property(**strategies):
    return lambda test: seed(565)(settings(max_examples=100, deadline=None, database=None)(given(**strategies)(test)))


def build_message(id, text="yes", created_at=100, role="user", **fields):
    return Message(
        id=id, thread_id=THREAD_ID, created_at=created_at, role=role, content=[build_text_part(text)], **fields
    )


def build_tombstone(message):
    digest = make_tombstone(THREAD_ID, message.created_at, serialize_tombstone_content(message.role, message.content))
    return build_message_row(message)._replace(doc=None, trace=digest)


def build_rows(messages):
    return list(map(build_message_row, messages))


def assign_generated_ids(messages):
    return [replace(message, id=f"msg_{index:024x}") for index, message in enumerate(messages)]


def build_remote_copies(messages, is_quoted=False):
    copies = []
    for message in messages:
        id, role, text = f"copy_of_{message.id}", message.role, message.content[0]["text"]["value"]
        if is_quoted and role == "assistant":
            role, text = "user", QUOTATION_PREFIX + text
        copies.append(build_message(id, text, 500, role, remote_ids={REMOTE.id: id}))
    return copies


@st.composite
def generate_conversation(draw):
    """Draws messages with a service's ids, oldest first."""
    fields = st.tuples(st.sampled_from(["yes", "no"]), st.integers(100, 102), st.sampled_from(["user", "assistant"]))
    drawn = sorted(draw(st.lists(fields, max_size=10)), key=lambda values: values[1])
    return [build_message(f"msg_service{index}", *values) for index, values in enumerate(drawn)]


def draw_subsequence(data, items):
    return [item for item in items if data.draw(st.booleans())]


def draw_stored_rows(data, conversation):
    """Draws some of the messages, each either live or a tombstone."""
    messages = draw_subsequence(data, conversation)
    return [
        build_tombstone(message) if data.draw(st.booleans()) else build_message_row(message) for message in messages
    ]


def merge_rows(stored, incoming, mode=MergeMode.APPEND, remote=None):
    """Returns the rows that result from the plan's inserts and deletes."""
    plan = plan_merge(stored, incoming, mode, remote=remote, now=NOW)
    return [row for row in interleave_rows(stored, plan.sequence) if row.id not in plan.deletes]


def list_ids(items):
    return [item.id for item in items]


def count_contents(messages):
    return Counter((message.created_at, message.role, message.content[0]["text"]["value"]) for message in messages)


def load_live_messages(rows):
    return [load_document(Message, row.doc) for row in rows if row.doc]


@check_property(conversation=generate_conversation(), mode=st.sampled_from(MergeMode), data=st.data())
def test_merge_is_idempotent(conversation, mode, data):
    incoming = draw_subsequence(data, conversation)
    incoming = build_rows(assign_generated_ids(incoming) if data.draw(st.booleans()) else incoming)
    merged = merge_rows(draw_stored_rows(data, conversation), incoming, mode)
    plan = plan_merge(merged, incoming, mode, now=NOW)
    assert (plan.inserts, plan.updates, plan.deletes) == ([], [], [])


@check_property(conversation=generate_conversation(), mode=st.sampled_from(MergeMode), data=st.data())
def test_messages_with_service_ids_are_neither_lost_nor_duplicated(conversation, mode, data):
    stored, incoming = draw_subsequence(data, conversation), draw_subsequence(data, conversation)
    expected = set(list_ids(incoming if mode is MergeMode.MIRROR else stored + incoming))
    assert sorted(list_ids(merge_rows(build_rows(stored), build_rows(incoming), mode))) == sorted(expected)


@check_property(conversation=generate_conversation(), data=st.data())
def test_messages_with_generated_ids_match_one_to_one(conversation, data):
    first, second = draw_subsequence(data, conversation), assign_generated_ids(draw_subsequence(data, conversation))
    for stored, incoming in ((first, second), (second, first)):
        merged = load_live_messages(merge_rows(build_rows(stored), build_rows(incoming)))
        assert count_contents(merged) == count_contents(stored) | count_contents(incoming)


@check_property(conversation=generate_conversation(), mode=st.sampled_from(MergeMode), data=st.data())
def test_deleted_message_is_not_resurrected_under_any_id(conversation, mode, data):
    deleted = draw_subsequence(data, conversation)
    stored = [
        build_tombstone(message) if message in deleted else build_message_row(message) for message in conversation
    ]
    for incoming in (conversation, assign_generated_ids(conversation)):
        plan = plan_merge(stored, build_rows(incoming), mode, now=NOW)
        assert (plan.inserts, plan.updates, plan.deletes) == ([], [], [])


@check_property(conversation=generate_conversation(), mode=st.sampled_from(MergeMode), data=st.data())
def test_copy_with_pending_deletion_is_not_inserted(conversation, mode, data):
    copies = build_remote_copies(conversation)
    remote = replace(REMOTE, pending_deletions=list_ids(draw_subsequence(data, copies)))
    merged = merge_rows([], build_rows(copies), mode, remote)
    assert list_ids(merged) == [id for id in list_ids(copies) if id not in remote.pending_deletions]


@check_property(conversation=generate_conversation(), mode=st.sampled_from(MergeMode), data=st.data())
def test_merging_the_whole_conversation_restores_its_order(conversation, mode, data):
    merged = merge_rows(draw_stored_rows(data, conversation), build_rows(conversation), mode)
    assert list_ids(merged) == list_ids(conversation)


@check_property(conversation=generate_conversation(), data=st.data())
def test_stored_rows_and_inserts_retain_their_relative_order(conversation, data):
    stored = data.draw(st.permutations(draw_stored_rows(data, conversation)))
    incoming = build_rows(data.draw(st.permutations(draw_subsequence(data, conversation))))
    merged, stored_ids = merge_rows(stored, incoming), list_ids(stored)
    assert [row for row in merged if row.id in stored_ids] == stored
    assert [row for row in merged if row.id not in stored_ids] == [row for row in incoming if row.id not in stored_ids]


@check_property(conversation=generate_conversation(), is_quoted=st.booleans(), data=st.data())
def test_interrupted_push_resumes_after_the_last_copy(conversation, is_quoted, data):
    sent_count = data.draw(st.integers(0, len(conversation)))
    recorded_count = data.draw(st.integers(0, sent_count))
    copies = build_remote_copies(conversation[:sent_count], is_quoted)
    recorded = [replace(conversation[index], remote_ids=copies[index].remote_ids) for index in range(recorded_count)]
    stored = build_rows(recorded + conversation[recorded_count:])
    plan = plan_merge(stored, build_rows(copies), MergeMode.SYNC, remote=REMOTE, now=NOW)
    assert (plan.inserts, plan.unsent) == ([], conversation[sent_count:])
    assert plan.remote_ids == {conversation[index].id: copies[index].id for index in range(recorded_count, sent_count)}


def test_app_key_matches_an_edited_message():
    stored, incoming = (
        build_message_row(build_message(id, id))._replace(app_key="7 user 100") for id in ("msg_a", "msg_b")
    )
    plan = plan_merge([stored], [incoming], MergeMode.APPEND)
    assert (plan.matches["msg_b"].key, plan.inserts, plan.updates) == (IdentityKey.APP_KEY, [], [])


@pytest.mark.parametrize(
    ("mode", "run_id", "is_completed"),
    [
        (MergeMode.REFRESH, "run_1", True),
        (MergeMode.SYNC, "run_1", True),
        (MergeMode.SYNC, None, False),
        (MergeMode.APPEND, "run_1", False),
    ],
)
def test_unfinished_message_is_completed_only_by_remote_run_output(mode, run_id, is_completed):
    fields = {"role": "assistant", "remote_ids": {REMOTE.id: "msg_remote"}}
    stored = build_message("msg_stored", "Hel", status="incomplete", incomplete_reason="run_failed", **fields)
    incoming = build_message("msg_remote", "Hello.", run_id=run_id, **fields)
    plan = plan_merge([build_message_row(stored)], [build_message_row(incoming)], mode, remote=REMOTE, now=NOW)
    assert plan.updates == ([build_message("msg_stored", "Hello.", **fields)] if is_completed else [])
