"""An import never loses, duplicates or reorders a message without reporting it."""

import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.commands import run_shim_command
from tests.transfer.samples import START_TIME, build_list_page, format_csv, format_json_lines, list_texts, run_import


def build_rows(*threads):
    """Returns the rows of `threads`, each a string of tokens such as Q1@5: a user message with the text Q1, at minute
    5.
    """
    result = []
    for number, thread in enumerate(threads, 1):
        for word in thread.split():
            text, _, minute = word.partition("@")
            row = {"thread_id": f"thread_{number}", "role": "user" if text[0] == "Q" else "assistant", "content": text}
            result.append(row | {"created_at": START_TIME + 60 * int(minute)} if minute else row)
    return result


@pytest.mark.parametrize(
    ("threads", "expected"),
    [
        (["Q1@2 A1@2", "Q1@1 A1@1"], "Q1 A1"),
        (["A2@2 Q2@2 A1@1 Q1@1"], "Q1 A1 Q2 A2"),
        (["Q2@3 A1@3 Q1@3", "A1@2 Q1@1"], "Q1 A1 Q2"),
        (["A0@1 Q1@1", "Q1@2 A1@3"], "A0 Q1"),
        (["Q2@2 A2@2 Q1@1 A1@1"], None),
        (["Q1@2 A1@2 Q2@2", "Q1@1"], None),
        (["Q1@3 A1@3", "A1@2 Q1@1"], None),
    ],
)
def test_order_is_inferred_per_thread_or_reported_as_ambiguous(sync_client, tmp_path, threads, expected):
    status, output = run_import(tmp_path, format_csv(build_rows(*threads)))
    if expected:
        assert list_texts(sync_client) == expected.split()
    else:
        assert status == 1 and "thread_1 do not determine its order" in output


def test_descending_ids_imply_newest_first(sync_client, tmp_path):
    run_import(tmp_path, format_csv([{**row, "id": 9 - number} for number, row in enumerate(build_rows("Q2 A1 Q1"))]))
    assert list_texts(sync_client) == ["Q1", "A1", "Q2"]


@pytest.mark.parametrize(
    ("listing", "ids"), [("A1@1 Q1@1 A2@5 Q2@5", "2143"), ("Q1 A2 Q2 A1", "1432"), ("Q2@5 A2@5 Q1@1 A1@1", "3412")]
)
def test_shuffled_ids_break_timestamp_ties(sync_client, tmp_path, listing, ids):
    output = run_import(
        tmp_path, format_csv([{**row, "id": id} for row, id in zip(build_rows(listing), ids, strict=True)])
    )[1]
    assert list_texts(sync_client) == ["Q1", "A1", "Q2", "A2"] and "ties were sorted by id" in output


def test_a_later_import_fills_gaps_between_ties(sync_client, tmp_path):
    run_import(tmp_path, format_csv(build_rows("A1@1 A2@1")))
    run_import(tmp_path, format_csv(build_rows("Q1@1 A1@1 Q2@1 A2@1")))
    assert list_texts(sync_client) == ["Q1", "A1", "Q2", "A2"]


def test_different_stored_order_is_retained_and_reported(tmp_path):
    run_import(tmp_path, format_csv(build_rows("Q1@1 A1@1")), "--order", "newest-first")
    assert (
        "different order in the store, which is retained: 1 (first: thread_1)"
        in run_import(tmp_path, format_csv(build_rows("Q1@1 A1@1")))[1]
    )


# Each message is (minutes since the previous one, text). There are few texts, so that they repeat.
message_specs = st.lists(
    st.tuples(st.sampled_from([0, 0, 1]), st.sampled_from(["yes", "no", 'a, "b"\nc'])), min_size=1, max_size=6
)
SERIALIZERS = {
    "csv": format_csv,
    "lines": format_json_lines,
    "array": json.dumps,
    "page": lambda rows: json.dumps(build_list_page(rows)),
}
LISTINGS = {
    "oldest first": lambda threads: [row for thread in threads for row in thread],
    "newest thread first": lambda threads: [row for thread in threads[::-1] for row in thread],
    "newest first": lambda threads: [row for thread in threads[::-1] for row in thread[::-1]],
    "interleaved": lambda threads: [row for group in itertools.zip_longest(*threads) for row in group if row],
}
example_counter = itertools.count()


def build_conversation(thread_id, specs, start, has_times, has_ids):
    minutes = itertools.accumulate(gap for gap, _ in specs)
    result = []
    for number, (minute, (_, text)) in enumerate(zip(minutes, specs, strict=True)):
        row = {"thread_id": thread_id, "role": ("user", "assistant")[number % 2], "content": text}
        row |= {"created_at": start + 60 * minute} if has_times else {}
        result.append(row | {"id": f"msg_{number}"} if has_ids else row)
    return result


@settings(max_examples=40)
@given(
    thread_specs=st.lists(message_specs, min_size=1, max_size=3),
    form=st.sampled_from(list(SERIALIZERS)),
    listing=st.sampled_from(list(LISTINGS)),
    has_times=st.booleans(),
    has_ids=st.booleans(),
    has_copy=st.booleans(),
)
@pytest.mark.slow
def test_any_listing_is_imported_once_and_in_order_or_reported(
    sync_client, tmp_path, thread_specs, form, listing, has_times, has_ids, has_copy
):
    example = next(example_counter)  # The examples share a store.
    ids = [f"thread_{example}_{number}" for number in range(len(thread_specs))]
    threads = [
        build_conversation(id, thread_specs[n], START_TIME + 3600 * n, has_times, has_ids) for n, id in enumerate(ids)
    ]
    files = ["kept", "copy"] if has_copy else ["kept"]
    for name in files:
        (tmp_path / name).write_text(SERIALIZERS[form](LISTINGS[listing](threads)))

    status, output = run_shim_command("import", *files)
    if status:
        assert "Pass --order" in output
        files += ["--order", "newest-first" if listing == "newest first" else "oldest-first"]
        status, output = run_shim_command("import", *files)
    total = sum(map(len, threads))
    assert status == 0 and f"{len(threads)} threads, {total} messages" in output
    assert (f"Skipped {total} repeated messages" in output) == has_copy
    assert "0 threads, 0 messages" in run_shim_command("import", *files)[1]
    reversed_ids = set()
    for id, thread in zip(ids, threads, strict=True):
        expected, actual = [row["content"] for row in thread], list_texts(sync_client, id)
        if actual != expected:
            assert actual == expected[::-1]
            reversed_ids.add(id)
    # A note names its first thread and only counts the others.
    notes = re.findall(r"\(see --order\): (\d+) \(first: (\w+)\)", output)
    noted_ids = {id for _, id in notes}
    assert len(reversed_ids - noted_ids) <= sum(int(count) - 1 for count, _ in notes)
