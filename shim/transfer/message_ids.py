"""The ids of imported messages. A message without a service's id gets one that is derived from the message itself.

A repeated import matches messages by id, so this derivation must never change.
"""

import hashlib
import re
from collections import Counter

from pydantic_core import to_json

from shim.legacy import serialization
from shim.model.objects import Json
from shim.transfer.staging import StagedRecord


def serialize_message_body(thread_id: str, record: Json) -> str:
    """Returns a message's document without `id` and `created_at`, which are added when its thread is assembled."""
    return to_json({"thread_id": thread_id, **serialization.parse_message_fields(record)}).decode()


def is_service_id(id: str | None) -> bool:
    return bool(id and id.startswith(("msg_", "message_")))


def compute_id_seed(
    record: Json, thread_id: str, id: str | None, time: float | None, body: str, *, is_csv: bool
) -> str:
    """Returns `id` if a service issued it. Otherwise returns `<kind>:<sha256>`, where kind is `id`, `time` or `index`.

    The kind names the value that distinguishes the message from others with the same `body`.
    """
    if id and is_service_id(id):
        return id
    if is_csv and "\\r" in body:  # The id does not depend on a CSV file's line endings.
        body = serialize_message_body(thread_id, _normalize_line_endings(record))
    digest = hashlib.sha256(f"{id} {time and float(time)} {body}".encode()).hexdigest()
    kind = "id" if id else "time" if time else "index"
    return f"{kind}:{digest}"


def derive_message_ids(messages: list[StagedRecord]) -> list[str]:
    """Returns the id of each of a thread's messages. Two records with the same id are the same message."""
    occurrences: Counter[tuple[str, int]] = Counter()
    return [_derive_id(message.id_seed, message.source, occurrences) for message in messages]


def _derive_id(seed: str, source: int, occurrences: Counter[tuple[str, int]]) -> str:
    if is_service_id(seed):
        return seed
    kind, _, digest = seed.partition(":")
    # Equal messages are numbered. Those with a time are numbered per source, so that sources can overlap.
    key = digest, source if kind == "time" else 0
    occurrences[key] = 1 if kind == "id" else occurrences[key] + 1
    return "msg_" + hashlib.sha256(b"%s%d" % (bytes.fromhex(digest), occurrences[key])).hexdigest()[:24]


def _normalize_line_endings(row: Json) -> Json:
    return {name: re.sub(r"\r\n?", "\n", cell) if isinstance(cell, str) else cell for name, cell in row.items()}
