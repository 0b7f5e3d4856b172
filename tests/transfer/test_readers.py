"""The JSON reader streams a file, and its records do not depend on the buffer's boundaries."""

import io
import json

import pytest

from shim.transfer import readers
from shim.transfer.models import ImportOptions, ImportReport, InvalidRecordError

ROW = {"thread_id": "thread_1", "role": "user", "content": 'é \U0001f600 "quoted"', "created_at": 1743429900.25}


def read_records(binary):
    return readers.read_records("file", lambda path: binary, ImportOptions(), ImportReport())


def read_until_error(text):
    """Returns the records, followed by the message and the line of any error."""
    results = []
    try:
        results.extend(read_records(io.BytesIO(text.encode())))
    except InvalidRecordError as error:
        results.append((str(error), error.line))
    return results


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([ROW, 1.25e100, float("-inf"), None, json.dumps(ROW), [ROW]], indent=1),
        json.dumps({"data": [ROW, {"messages": [ROW, ROW], "id": "thread_1"}], "has_more": False}, indent=1) * 2,
        f"{json.dumps(ROW)}\n" * 3 + '{"content": nothing}\n' + json.dumps(ROW),
        json.dumps([ROW, ROW], indent=1)[:-40],
    ],
    ids=["array", "list pages", "invalid", "truncated"],
)
def test_records_and_errors_do_not_depend_on_the_read_size(monkeypatch, text):
    expected = read_until_error(text)
    assert len(expected) > 1
    for size in range(1, 60):
        monkeypatch.setattr(readers, "_MIN_READ_CHARACTERS", size)
        assert read_until_error(text) == expected


def test_first_record_of_an_array_is_yielded_before_the_file_is_read():
    data = json.dumps([ROW] * 50_000, ensure_ascii=False).encode()
    binary = io.BytesIO(data)
    records = read_records(binary)
    assert next(records).fields == ROW
    assert binary.tell() < len(data) / 2
