"""Converts a source record, which is a CSV row or a JSON object, to a staged message, thread or assistant.

An envelope is an object in which an export script wraps the SDK's objects: `{"thread": ..., "messages": [...]}`.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypeVar

from shim.legacy import serialization
from shim.model.objects import Json
from shim.store.documents import dump_document
from shim.transfer import fields, message_ids
from shim.transfer.fields import (
    THREAD_ROLES,
    find_aliased_fields,
    find_role,
    is_null,
    normalize_field_names,
    parse_content_parts,
    parse_deletion_flag,
    reject_ambiguous_names,
    replace_surrogates,
    to_api_format,
)
from shim.transfer.models import InvalidRecordError, SourceRecord
from shim.transfer.readers import JSON_START_PATTERN, read_json_text
from shim.transfer.staging import DELETION_MARKER, StagedAssistant, StagedRecord, Staging
from shim.transfer.timestamps import TimestampParser, parse_time_in_any_order

_OBJECT_TYPES = ("assistant", "thread", "thread.message")


def find_embedded_object(record: Json, name: str) -> tuple[str, Json] | None:
    """Returns the key and the value of the record's field `name`, if that is an object or its JSON text, with an id."""
    for key in (name, name.title(), name.upper()):
        value = record.get(key)
        if isinstance(value, str) and value.startswith("{") and JSON_START_PATTERN.match(value):
            value = json.loads(value)
        if isinstance(value, dict) and not fields.find_aliased_fields(value).isdisjoint(("id", "thread_id")):
            return key, value
    return None


def contains_records(value: object) -> bool:
    """Returns whether `value` is an assistant, a thread or a message, or contains one at any depth."""
    if isinstance(value, list):
        return any(map(contains_records, value))
    if not isinstance(value, dict):
        return False
    if value.get("object") in _OBJECT_TYPES or fields.find_aliased_fields(value) >= {"role", "content"}:
        return True
    return any(map(contains_records, value.values()))


def contains_record_list(value: object) -> bool:
    """Returns whether `value` is a list that contains records, or contains such a list at any depth."""
    if isinstance(value, dict):
        return any(map(contains_record_list, value.values()))
    return isinstance(value, list) and contains_records(value)


def read_embedded_records(
    value: object, envelope: SourceRecord, parent_records: tuple[Json, ...]
) -> Iterator[SourceRecord]:
    """Yields the records in `value`, a field of `envelope`, with `parent_records` appended to their parents."""
    for source_record in read_json_text(json.dumps(value), envelope.line):
        yield source_record._replace(parent_records=(*source_record.parent_records, *parent_records))


T = TypeVar("T")

_KIND_BY_ID_PREFIX = {"asst": "assistant", "thread": "thread", "run": "thread.run", "step": "thread.run.step"}
_API_KINDS = ("thread.message", *_KIND_BY_ID_PREFIX.values())
# Fields that SDKs add to an object, and the API to a page. They are not user data, so the report omits them.
_WRAPPER_FIELDS = {"object", "status_code", "request_id", "_request_id", "first_id", "last_id", "has_more"}
_COMMON_FIELDS = {"id", "created_at", "metadata", "deleted", *_WRAPPER_FIELDS}
_IMPORTED_FIELDS_BY_KIND = {
    "thread.message": {*_COMMON_FIELDS, *serialization.MESSAGE_KEYS, "thread_id"},
    "thread": {*_COMMON_FIELDS, "thread_id", "tool_resources"},
    "assistant": {*_COMMON_FIELDS, *serialization.ASSISTANT_KEYS, "temperature", "top_p", "file_ids"},
    "list": {*_WRAPPER_FIELDS, "uuid"},
}
UNRECOGNIZED_RECORD_ERROR = "this is not an assistant, a thread, a message, or a row with thread_id, role and content"
UNRECOGNIZED_ENTRIES = "entries that are not a message, a thread or an assistant"
_UNRECOGNIZED = "unrecognized"
# A date outside this range is the default of a column that cannot be null, such as 1900-01-01 or 9999-12-31.
_MIN_DELETION_TIME = datetime(1971, 1, 1, tzinfo=UTC).timestamp()
_MAX_DELETION_TIME = datetime(2100, 1, 1, tzinfo=UTC).timestamp()


class RecordConverter:
    """Stages the records of `staging.sources[-1]`, except those of an export. Its methods raise ValueError."""

    def __init__(self, staging: Staging, timestamp_parser: TimestampParser) -> None:
        self._staging = staging
        self._report = staging.report
        self._source_index = len(staging.sources) - 1
        self._source = staging.sources[-1]
        self._timestamp_parser = timestamp_parser
        self._previous_time: float | None = None
        self._has_messages = False
        self._first_ambiguous_line: int | None = None

    def add_record(self, source_record: SourceRecord) -> None:
        record = self._replace_surrogates(to_api_format(_normalize_names(source_record.fields)), source_record)
        parent_records = list(map(_normalize_names, source_record.parent_records))
        kind = _detect_kind(record, source_record)
        if kind == _UNRECOGNIZED:
            self._add_unrecognized_entry(source_record, record)
            return
        if kind in ("thread", "list"):
            reject_ambiguous_names(tuple(source_record.fields), ("id", "thread_id"))
            source_record, record = self._extract_assistant(source_record, record)
            if embedded_thread := find_embedded_object(source_record.fields, "thread"):
                self._add_thread_envelope(source_record, record, *embedded_thread)
                return
        if kind != "list":  # Only the ids of a list or an envelope are imported.
            reject_ambiguous_names(tuple(source_record.fields))
        if kind.endswith(".deleted") or any(map(_is_marked_deleted, (record, *parent_records))):
            self._skip_record("records that are marked as deleted", source_record)
            with suppress(ValueError):  # The record is skipped, so it may be incomplete.
                self._add_deletion(source_record, record, parent_records, kind.removesuffix(".deleted"))
            return
        if kind == "thread.message":
            self._add_message(source_record, record, parent_records)
        elif kind == "thread":
            self._add_thread(source_record, record)
        elif kind == "assistant":
            self._add_assistant(source_record, record)
        elif kind != "list":
            self._skip_record(f"{kind} objects", source_record)
            return
        self._count_ignored_fields(source_record, record, _IMPORTED_FIELDS_BY_KIND[kind])

    def finish_source(self) -> None:
        # Otherwise, rows with a thread id and only unrecognized fields would all be imported as empty threads.
        if self._first_ambiguous_line and not self._has_messages:
            raise InvalidRecordError(UNRECOGNIZED_RECORD_ERROR, self._first_ambiguous_line)

    def _add_unrecognized_entry(self, source_record: SourceRecord, record: Json) -> None:
        """Reads the records that the entry wraps, or skips the entry if there are none."""
        keys = [key for key, value in source_record.fields.items() if contains_records(value)]
        if not keys:
            self._skip_record(UNRECOGNIZED_ENTRIES, source_record)
            return
        # Only the deletion flag is inherited: the wrapper's `id` is not known to be a thread's.
        parent_records = ({"deleted": record.get("deleted")}, *source_record.parent_records)
        for key in keys:
            self._add_embedded_records(source_record.fields[key], source_record, parent_records)
        self._count_ignored_fields(
            *_omit_keys(source_record, record, keys), _IMPORTED_FIELDS_BY_KIND["list"] | {"deleted"}
        )

    def _extract_assistant(self, source_record: SourceRecord, record: Json) -> tuple[SourceRecord, Json]:
        """Reads an envelope's `assistant` object, and returns the envelope without it."""
        key, assistant = find_embedded_object(source_record.fields, "assistant") or ("", {})
        if not normalize_field_names(assistant).get("model"):  # Without `model`, it is only a reference.
            return source_record, record
        self._add_embedded_records({"object": "assistant", **assistant}, source_record, ())
        return _omit_keys(source_record, record, [key])

    def _add_thread_envelope(self, source_record: SourceRecord, record: Json, key: str, thread: Json) -> None:
        """Reads the `thread` object under `key`. The envelope's own `created_at` and `metadata` are not the thread's."""
        reject_ambiguous_names(tuple(thread))
        fields = {
            **normalize_field_names(thread),
            "object": "thread",
            "thread_id": _select_thread_id(_list_id_candidates(record)),
        }
        self._add_embedded_records(fields, source_record, (source_record.fields, *source_record.parent_records))
        source_record, record = _omit_keys(source_record, record, [key])
        if not source_record.is_parent and "messages" not in fields:
            _reject_unread_messages(record)
        self._count_ignored_fields(source_record, record, _IMPORTED_FIELDS_BY_KIND["list"] | {"thread_id", "deleted"})

    def _add_embedded_records(self, value: object, envelope: SourceRecord, parent_records: tuple[Json, ...]) -> None:
        for source_record in read_embedded_records(value, envelope, parent_records):
            self.add_record(source_record)

    def _replace_surrogates(self, value: T, source_record: SourceRecord) -> T:
        replaced = replace_surrogates(value)
        if replaced is not value and replaced != value:
            self._report.add_note(
                "Records in which an unpaired surrogate was replaced by U+FFFD", self._format_location(source_record)
            )
        return replaced

    def _add_message(self, source_record: SourceRecord, record: Json, parent_records: list[Json]) -> None:
        self._has_messages = True
        thread_id = _find_message_thread_id(record, parent_records)
        role = find_role(str(record.get("role")))
        if not role:
            raise ValueError(f"the role is {record.get('role')!r:.50}, and must be 'user' or 'assistant'")
        if role == "assistant" and record.get("content") is None and record.keys() & {"tool_calls", "function_call"}:
            role = "tool"
        if role not in THREAD_ROLES:
            self._skip_record(f"{role} messages, which a thread cannot contain", source_record)
            self._staging.add_record(StagedRecord(thread_id, "mention", self._source_index, source_record.line))
            return

        id, run_id = _parse_optional_id(record, "id"), _parse_optional_id(record, "run_id")
        record["role"] = role
        for key in ("run_id", "assistant_id"):
            if key in record and is_null(record[key]):
                record[key] = None
        if parts := parse_content_parts(record.get("content")):
            record["content"] = self._replace_surrogates(parts, source_record)
            self._report.add_note("Texts that were parsed as JSON content parts", self._format_location(source_record))
        time = self._timestamp_parser.parse_timestamp(record.get("created_at"))
        document = message_ids.serialize_message_body(thread_id, record)
        # An app's id may be only a row number, so it identifies a message only together with the role and the time.
        app_key = f"{id} {role} {int(time)}" if id and time and not message_ids.is_service_id(id) else None
        id_seed = message_ids.compute_id_seed(record, thread_id, id, time, document, is_csv=source_record.is_csv)
        self._staging.add_record(
            StagedRecord(
                thread_id, "message", self._source_index, source_record.line, id, document, time, role, run_id,
                id_seed=id_seed, original_id=id, app_key=app_key,
            )
        )  # fmt: skip
        self._record_order_evidence(time, parent_records)

    def _add_deletion(self, source_record: SourceRecord, record: Json, parent_records: list[Json], kind: str) -> None:
        """Stages the identity of a deleted object, because another file may contain it without the deletion flag."""
        id = _parse_optional_id(record, "id")
        if kind == "thread":
            self._staging.deleted_thread_ids.add(_select_thread_id(_list_id_candidates(record)))
        elif id and kind == "assistant":
            self._staging.deleted_assistant_ids.add(id)
        elif kind == "thread.message":
            has_thread_id = not all(map(is_null, (record.get("thread_id"), *_iter_parent_ids(parent_records))))
            thread_id, document = _find_message_thread_id(record, parent_records) if has_thread_id else None, ""
            if id and message_ids.is_service_id(id):
                self._staging.deleted_message_keys.add((thread_id, id))
            if not thread_id:
                return
            role, content = find_role(str(record.get("role"))), record.get("content")
            if role in THREAD_ROLES and not is_null(content):
                content = replace_surrogates(parse_content_parts(content)) or content
                document = message_ids.serialize_message_body(thread_id, {"role": role, "content": content})
            time = self._timestamp_parser.parse_timestamp(record.get("created_at"))
            self._staging.add_record(
                StagedRecord(thread_id, DELETION_MARKER, self._source_index, source_record.line, id, document, time)
            )

    def _record_order_evidence(self, time: float | None, parent_records: list[Json]) -> None:
        if parent_records and ("has_more" in parent_records[0] or parent_records[0].get("object") == "list"):
            self._source.is_list_page = True
        if time and self._previous_time and time != self._previous_time:
            self._source.trend += 1 if time > self._previous_time else -1
        self._previous_time = time

    def _add_thread(self, source_record: SourceRecord, record: Json) -> None:
        id = _select_thread_id(_list_id_candidates(record))
        is_explicit_thread = source_record.is_parent or "object" in record or record.get("id") == id
        if not is_explicit_thread:
            unknown_values = [value for name, value in record.items() if name not in _IMPORTED_FIELDS_BY_KIND["thread"]]
            if "content" in record or any(value and isinstance(value, list) for value in unknown_values):
                raise ValueError(UNRECOGNIZED_RECORD_ERROR)
            if unknown_values:
                self._first_ambiguous_line = self._first_ambiguous_line or source_record.line
        for name, value in record.items():
            if (
                not source_record.is_parent
                and isinstance(value, list)
                and any(isinstance(item, dict | list) for item in value)
            ):
                raise ValueError(f"this thread has no 'messages' but a list '{name}'. Rename that list or remove it")
        if not source_record.is_parent:
            _reject_unread_messages(record)
        thread = serialization.parse_thread(self._convert_created_at(record), id, self._staging.now)
        has_details = record.get("created_at") or thread.metadata or thread.tool_resources
        kind = "saved thread" if has_details else "mention"
        self._staging.add_record(
            StagedRecord(id, kind, self._source_index, source_record.line, id, dump_document(thread))
        )

    def _add_assistant(self, source_record: SourceRecord, record: Json) -> None:
        id = _parse_id(record.get("id"), "id")
        assistant = serialization.parse_remote_assistant(self._convert_created_at(record), id, self._staging.now)
        self._staging.add_assistant(id, StagedAssistant(assistant), self._format_location(source_record))

    def _convert_created_at(self, record: Json) -> Json:
        return {**record, "created_at": self._timestamp_parser.parse_timestamp(record.get("created_at"))}

    def _count_ignored_fields(self, source_record: SourceRecord, record: Json, imported_fields: set[str]) -> None:
        if record.keys() <= imported_fields:
            return
        ignored_counts = self._report.ignored_columns if source_record.is_csv else self._report.ignored_keys
        for original_name, (name, value) in zip(source_record.fields, record.items(), strict=True):
            if name not in imported_fields and value not in (None, "", [], {}):
                ignored_counts[original_name.strip()] += 1

    def _skip_record(self, description: str, source_record: SourceRecord) -> None:
        self._report.add_skipped(description, self._format_location(source_record))

    def _format_location(self, source_record: SourceRecord) -> str:
        return self._staging.format_location(self._source_index, source_record.line)


def _normalize_names(record: Json) -> Json:
    """Returns `record` with canonical field names, and with an embedded `thread` object replaced by its id."""
    if embedded := find_embedded_object(record, "thread"):
        key, thread = embedded
        record = {**record, key: _select_thread_id(_list_id_candidates(normalize_field_names(thread)))}
    return normalize_field_names(record)


def _omit_keys(source_record: SourceRecord, record: Json, keys: list[str]) -> tuple[SourceRecord, Json]:
    """Removes `keys` from `source_record`, and the same fields from `record`, which has their canonical names."""
    fields = [(key, name) for key, name in zip(source_record.fields, record, strict=True) if key not in keys]
    remaining = source_record._replace(fields={key: source_record.fields[key] for key, _ in fields})
    return remaining, {name: record[name] for _, name in fields}


def _reject_unread_messages(thread: Json) -> None:
    for name, value in thread.items():
        if name not in _IMPORTED_FIELDS_BY_KIND["thread"] and contains_record_list(value):
            raise ValueError(f"this thread has no 'messages', but '{name}' contains records. Rename it to 'messages'")


def _is_marked_deleted(record: Json) -> bool:
    value = record.get("deleted")
    if (is_deleted := parse_deletion_flag(value)) is not None:
        return is_deleted
    if (time := parse_time_in_any_order(value)) is not None:
        return _MIN_DELETION_TIME <= time < _MAX_DELETION_TIME
    raise ValueError(f"the 'deleted' value {value!r:.50} is neither a boolean nor a date. Write true, false, 1 or 0")


def _detect_kind(record: Json, source_record: SourceRecord) -> str:
    """Returns the API's `object` value for `record`, "list" if it only contains records, or `_UNRECOGNIZED`.

    An entry with any two of a role, content and a thread is a message, so an incomplete one is an error, not skipped.
    """
    if record.keys() >= {"role", "content"}:
        is_blank = not any(record.get(name) for name in ("role", "content", "id"))  # As in a row of an outer join.
        if is_blank and "content" not in find_aliased_fields(
            key for key, value in source_record.fields.items() if value
        ):
            return _UNRECOGNIZED
        return "thread.message"
    has_thread_id = not is_null(record.get("thread_id"))
    is_in_thread = not source_record.is_parent and (has_thread_id or source_record.is_in_messages)
    if source_record.is_csv or ("role" in record and is_in_thread):
        return "thread.message"
    id_prefix = str(record.get("id")).partition("_")[0]
    kind = record.get("object") or _KIND_BY_ID_PREFIX.get(id_prefix)
    if kind in _API_KINDS or (isinstance(kind, str) and kind.endswith(".deleted")):
        return str(kind)
    if record.get("content") and is_in_thread:
        return "thread.message"
    if id_prefix == "msg" and not kind and not record.keys().isdisjoint(("role", "content", "deleted")):
        return "thread.message"
    if has_thread_id and not kind and (source_record.is_parent or not source_record.is_in_messages):
        return "thread"
    return "list" if source_record.is_parent else _UNRECOGNIZED


def _list_id_candidates(conversation: Json) -> list[object]:
    return [conversation.get("thread_id"), conversation.get("id"), conversation.get("uuid")]


def _find_message_thread_id(message: Json, parent_records: list[Json]) -> str:
    return _select_thread_id([message.get("thread_id"), *_iter_parent_ids(parent_records)])


def _iter_parent_ids(parent_records: list[Json]) -> Iterator[object]:
    """Yields the candidates for a message's thread id. A parent of whole conversations, such as a user, is not a
    thread.
    """
    is_above_thread = False
    for depth, parent in enumerate(parent_records):
        is_above_thread = is_above_thread or (depth > 0 and not parent.keys().isdisjoint(("threads", "conversations")))
        yield from (id for id in _list_id_candidates(parent) if not is_above_thread or str(id).startswith("thread_"))
        is_above_thread = is_above_thread or "messages" in parent


def _select_thread_id(candidates: Iterable[object]) -> str:
    """Returns the first candidate with the prefix `thread_`, or else the first. A record often has an app's key too."""
    non_null_ids = [id for id in candidates if not is_null(id)]
    for id in non_null_ids:
        if isinstance(id, str) and id.strip().startswith("thread_"):
            return _parse_id(id, "thread_id")
    return _parse_id(non_null_ids[0] if non_null_ids else None, "thread_id")


def _parse_optional_id(record: Json, key: str) -> str | None:
    value = record.get(key)
    return None if not value or is_null(value) else _parse_id(value, key)


def _parse_id(value: object, key: str) -> str:
    if isinstance(value, dict):  # From MongoDB.
        value = value.get("$oid") or value.get("$numberLong") or value.get("$numberInt")
    id = str(value).strip() if isinstance(value, str | int) else ""
    if not id:
        raise ValueError(f"'{key}' is missing")
    if len(id) > 256 or "/" in id or not id.isprintable():
        raise ValueError(f"{id!r:.50} is not a valid '{key}': expected at most 256 printable characters and no '/'")
    return id
