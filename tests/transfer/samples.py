"""One sample conversation in several formats, with helpers that import it and list its messages."""

import csv
import io
import json

from tests.support.app import get_message_text
from tests.support.commands import run_shim_command

START_TIME = 1743429900  # 2025-03-31 14:05:00 UTC
CONVERSATION = [("user", 'Hi, "you"; é\nsecond line'), ("assistant", "Hello."), ("user", "Yes"), ("assistant", "Yes")]
TIMES = [START_TIME, START_TIME, START_TIME + 60, START_TIME + 60]
ROWS = [
    {"thread_id": "thread_1", "role": r, "content": c, "created_at": t}
    for (r, c), t in zip(CONVERSATION, TIMES, strict=True)
]
API_MESSAGES = [
    {**row, "id": f"msg_{n}", "object": "thread.message", "status": None, "attachments": None,
     "content": [{"type": "text", "text": {"value": row["content"], "annotations": []}}]}
    for n, row in enumerate(ROWS)
]  # fmt: skip


def format_csv(rows=ROWS, header=None, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **options}).writerows(
        [header or rows[0], *(row.values() for row in rows)]
    )
    return buffer.getvalue()


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def convert_row_times(convert):
    return [{**row, "created_at": convert(row["created_at"])} for row in ROWS]


def format_row_times(template):
    return convert_row_times(lambda time: template.format(minute=5 + (time - START_TIME) // 60))


def build_list_page(objects):
    return {"object": "list", "data": objects, "has_more": False}


def omit_key(key, records):
    return [{name: value for name, value in record.items() if name != key} for record in records]


def run_import(tmp_path, text, *options):
    (tmp_path / "old").write_bytes(text if isinstance(text, bytes) else text.encode())
    return run_shim_command("import", "old", *options)


def list_messages(client, id="thread_1"):
    return [
        (message.role, get_message_text(message), message.created_at)
        for message in client.beta.threads.messages.list(id, order="asc")
    ]


def list_texts(client, id="thread_1"):
    return [text for _, text, _ in list_messages(client, id)]
