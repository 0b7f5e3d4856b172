"""Converts between the model's objects and a legacy service's JSON, in any dialect.

The parsers read the service's responses, and the saved objects of an import. The renderers build request bodies.
"""

import json
import logging
import re
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from pydantic import TypeAdapter

from shim.dialects.registry import DIALECTS, parse_assistant, replace_retrieval_tool
from shim.engine.remote_copies import SOURCE_ID_KEY, get_plain_text
from shim.model.content import (
    build_code_attachment,
    build_code_resources,
    build_text_part,
    get_code_file_ids,
    get_part_text,
)
from shim.model.credential import compute_digest
from shim.model.errors import InvalidRequestError
from shim.model.objects import Assistant, Json, Message, Options, Run, Step, Thread, Usage, apply_model_override

logger = logging.getLogger("shim")

_DATETIME_ADAPTER = TypeAdapter(datetime)
_UNIX_TIME_PATTERN = re.compile(r"\d{9,}([.,]\d+)?")
_MAX_UNIX_SECONDS = 1e11
"""A time in the year 5138. A larger value is in a finer unit than seconds."""
ASSISTANT_KEYS = (
    "model", "name", "description", "instructions", "tools", "tool_resources", "metadata",
    "reasoning_effort", "response_format", "max_tokens", "top_k",
)  # fmt: skip
MESSAGE_KEYS = (
    "role", "content", "assistant_id", "run_id", "metadata", "attachments", "file_ids", "status", "incomplete_details",
)  # fmt: skip


def parse_timestamp(value: object) -> float | None:
    """Returns `value` as Unix seconds, or None if it is unset. Raises ValueError.

    Accepts Unix time in seconds or any finer unit, and ISO 8601, whose time zone defaults to UTC.
    """
    if isinstance(value, str):
        text = value.strip()
        if not text:
            return None
        if not _UNIX_TIME_PATTERN.fullmatch(text):
            return _parse_iso_timestamp(text)
        value = float(text.replace(",", "."))
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not value < 1e20:
        raise ValueError(f"{value!r:.50} is not a time")
    while value > _MAX_UNIX_SECONDS:
        value /= 1000
    return value if value > 0 else None  # DashScope writes 0 or -1 for "not set".


def _parse_iso_timestamp(text: str) -> float:
    try:
        if not re.match(r"\d{4}-", text):
            raise ValueError
        # Databases write the zone as "+00", " +0200" or " UTC".
        parsed = _DATETIME_ADAPTER.validate_python(
            re.sub(r"(?<=:\d\d)(\.\d+)? ?(?:UTC|([+-]\d\d):?(\d\d)?)$", _normalize_utc_offset, text)
        )
    except ValueError:
        raise ValueError(
            f"the time {text!r:.50} is neither Unix time nor ISO 8601, such as 2025-03-31 14:05:00"
        ) from None
    return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()


def _normalize_utc_offset(match: re.Match[str]) -> str:
    return f"{match[1] or ''}{match[2] or '+00'}:{match[3] or '00'}"


def parse_message(remote_message: Json, thread_id: str, remote_thread_id: str, now: float) -> Message:
    """Parses a message of the remote thread `remote_thread_id` as one of the stored `thread_id`. Raises ValueError."""
    content, unsupported_parts = remote_message.get("content") or [], []
    if isinstance(content, list):
        unsupported_parts = [part for part in content if not _is_supported_part(part)]
        content = [part for part in content if part not in unsupported_parts]
    return Message(
        id=remote_message["id"],
        thread_id=thread_id,
        created_at=parse_timestamp(remote_message.get("created_at")) or now,
        remote_ids={remote_thread_id: remote_message["id"]},
        unsupported_parts=[part if isinstance(part, dict) else {"value": part} for part in unsupported_parts],
        **parse_message_fields({**remote_message, "content": content}),
    )


def parse_messages(remote_messages: list[Json], thread_id: str, remote_thread_id: str, now: float) -> list[Message]:
    """Parses `remote_messages`. Logs and skips an invalid one, since raising would block its thread permanently."""
    parsed = []
    for remote_message in remote_messages:
        try:
            parsed.append(message := parse_message(remote_message, thread_id, remote_thread_id, now))
        except ValueError as error:
            logger.warning("Skipped remote message %s of thread %s: %s", remote_message["id"], thread_id, error)
            continue
        for part in message.unsupported_parts:
            template = "Message %s of thread %s has a content part of type %.100r, which the model cannot read"
            logger.warning(template, message.id, thread_id, part.get("type"))
    return parsed


def _is_supported_part(part: object) -> bool:
    try:
        _parse_content_part(part)
    except ValueError:
        return False
    return True


def parse_usage(remote_usage: Json | None) -> Usage:
    remote_usage = remote_usage or {}
    return Usage(
        remote_usage.get("prompt_tokens") or remote_usage.get("input_tokens") or 0,
        remote_usage.get("completion_tokens") or remote_usage.get("output_tokens") or 0,
        # OpenAI's runs had "token" in the singular here, unlike its other APIs.
        _get_detail_count(
            remote_usage, "cached_tokens", "prompt_token_details", "prompt_tokens_details", "input_tokens_details"
        ),
        _get_detail_count(remote_usage, "reasoning_tokens", "completion_tokens_details", "output_tokens_details"),
    )


def _get_detail_count(usage: Json, name: str, *groups: str) -> int:
    """Returns the count `name` from the first of the `groups` in `usage` that has it, or 0."""
    counts = (usage[group].get(name) for group in groups if isinstance(usage.get(group), dict))
    return next((count for count in counts if isinstance(count, int)), 0)


def parse_remote_assistant(remote_assistant: Json, id: str, now: float, *, keep_unparsed: bool = False) -> Assistant:
    """Parses `remote_assistant` as a creation request with its fields. Raises InvalidRequestError or ValueError.

    With `keep_unparsed`, fields that every dialect rejects are retained without validation. That is for a live service,
    which has already validated the assistant and may have tools that shim lacks.
    """
    fields, created_at = (
        extract_assistant_fields(remote_assistant),
        parse_timestamp(remote_assistant.get("created_at")) or now,
    )
    try:
        parsed = parse_assistant(id, fields).build_assistant(id, created_at)
    except InvalidRequestError:
        if not keep_unparsed:
            raise
        # Nulls in a function's schema may be significant.
        tools = [tool if tool["type"] == "function" else _remove_nulls(tool) for tool in fields.get("tools", [])]
        fields |= {"tools": tools, "tool_resources": _remove_nulls(fields.get("tool_resources", {}))}
        parsed = Assistant(id=id, created_at=created_at, **fields)
    file_ids = remote_assistant.get("file_ids") or []  # From DashScope, or from the first version of OpenAI's API.
    if not isinstance(file_ids, list) or not all(isinstance(file_id, str) for file_id in file_ids):
        raise ValueError("'file_ids' must be a list of ids")
    if file_ids:
        parsed = replace(parsed, tool_resources=parsed.tool_resources | build_code_resources(file_ids))
    return replace(parsed, fetched_digest=compute_assistant_digest(parsed)) if keep_unparsed else parsed


def compute_assistant_digest(value: Assistant) -> str:
    """Returns a digest of the assistant's fields that an app can modify."""
    fields = {key: getattr(value, key) for key in (*ASSISTANT_KEYS, "temperature", "top_p")}
    normalized_fields = json.loads(json.dumps(fields), parse_int=float)  # A temperature of 0 is read back as 0.0.
    return compute_digest("assistant", json.dumps(normalized_fields, sort_keys=True))


def extract_assistant_fields(remote_assistant: Json) -> Json:
    """Returns the `assistants.create` parameters, except `file_ids`, that recreate `remote_assistant`."""
    fields = {key: remote_assistant[key] for key in ASSISTANT_KEYS if remote_assistant.get(key)}
    # A legacy service reports the default of 1 whether or not the app set it.
    fields |= {
        key: remote_assistant[key] for key in ("temperature", "top_p") if remote_assistant.get(key) not in (None, 1)
    }
    if isinstance(tools := fields.get("tools"), list):
        fields["tools"] = replace_retrieval_tool(tools)
    return fields


def parse_thread(remote_thread: Json, id: str, now: float) -> Thread:
    """Parses `remote_thread` as the stored thread `id`. Raises ValueError."""
    resources = {
        tool: _remove_nulls(resource)
        for tool, resource in _get_object_field(remote_thread, "tool_resources").items()
        if resource
    }
    created_at = parse_timestamp(remote_thread.get("created_at")) or now
    return Thread(
        id=id, created_at=created_at, metadata=_get_object_field(remote_thread, "metadata"), tool_resources=resources
    )


def parse_message_fields(remote_message: Json) -> Json:
    """Returns the fields of a `Message`, except `id`, `thread_id` and `created_at`. Raises ValueError."""
    role, content = str(remote_message.get("role")).strip().lower(), remote_message.get("content")
    if role not in ("user", "assistant"):
        raise ValueError(f"the role is {remote_message.get('role')!r:.50}, and must be 'user' or 'assistant'")
    if not isinstance(content, str | list):
        raise ValueError("the content must be text or a list of parts")
    fields: Json = {
        "role": role,
        "content": [build_text_part(content)] if isinstance(content, str) else list(map(_parse_content_part, content)),
    }
    for key in ("assistant_id", "run_id"):
        if id := str(remote_message.get(key) or "").strip():
            fields[key] = id
    if remote_message.get("metadata"):
        fields["metadata"] = _get_object_field(remote_message, "metadata")
    if remote_message.get("attachments") or remote_message.get("file_ids"):
        fields["attachments"] = _parse_attachments(remote_message)
    if assets := [
        _remove_nulls(attachment)
        for attachment in _get_list_field(remote_message, "attachments")
        if _is_asset(attachment)
    ]:
        fields["asset_attachments"] = assets
    if remote_message.get("status") in ("incomplete", "in_progress"):
        reason = _get_object_field(remote_message, "incomplete_details").get("reason") or "run_failed"
        fields |= {"status": "incomplete", "incomplete_reason": str(reason)}
    return fields


def _parse_content_part(part: Any) -> Json:
    match _remove_nulls(part):
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return build_text_part(text)
        case {"type": "text", "text": {"value": str(value)} as text}:
            annotations = [
                annotation for annotation in _get_list_field(text, "annotations") if isinstance(annotation, dict)
            ]
            return {"type": "text", "text": {"value": value, "annotations": annotations}}
        case {"type": "image_file", "image_file": {"file_id": str()} as image}:
            return {"type": "image_file", "image_file": image}
        case {"type": "image_url", "image_url": {"url": str()} as image}:
            return {"type": "image_url", "image_url": image}
        case {"type": "refusal", "refusal": str(refusal)}:
            return {"type": "refusal", "refusal": refusal}
    raise ValueError("a content part is not text, image_file, image_url or refusal in the Assistants API's shape")


def _parse_attachments(remote_message: Json) -> list[Json]:
    try:
        files = [item for item in _get_list_field(remote_message, "attachments") if not _is_asset(item)]
        attachments = [{"file_id": str(item["file_id"]), "tools": _get_list_field(item, "tools")} for item in files]
        return attachments + [build_code_attachment(str(id)) for id in _get_list_field(remote_message, "file_ids")]
    except (KeyError, TypeError):
        raise ValueError("each attachment must be an object with a file_id") from None


def _is_asset(attachment: Any) -> bool:
    """Returns whether `attachment` names an Azure asset instead of a file, as Foundry allows."""
    return isinstance(attachment, dict) and bool(attachment.get("data_source")) and not attachment.get("file_id")


def _get_object_field(remote_object: Json, key: str) -> Json:
    value = remote_object.get(key) or {}
    if not isinstance(value, dict):
        raise ValueError(f"'{key}' must be an object")
    return value


def _get_list_field(remote_object: Json, key: str) -> list[Any]:
    value = remote_object.get(key) or []
    if not isinstance(value, list):
        raise ValueError(f"'{key}' must be a list")
    return value


def _remove_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_remove_nulls, value)) if isinstance(value, list) else value


_RUN_OVERRIDE_FIELDS = (
    "model",
    "instructions",
    "tools",
    "temperature",
    "top_p",
    "top_k",
    "max_tokens",
    "reasoning_effort",
    "response_format",
)
_MAX_METADATA_KEYS = 16
_PROXY_NAME_PREFIX = "shim's stand-in for "


def render_thread(thread: Thread) -> Json:
    """Returns the body that creates an empty thread. Attached files are omitted, since their messages add them."""
    resources = dict(thread.tool_resources)
    if thread.attached_file_ids:
        explicit_file_ids = [id for id in get_code_file_ids(resources) if id not in thread.attached_file_ids]
        resources.pop("code_interpreter", None)
        resources |= build_code_resources(explicit_file_ids) if explicit_file_ids else {}
    return _remove_empty_fields({"metadata": thread.metadata, "tool_resources": resources})


def render_message(message: Message, dialect: str) -> Json:
    """Returns the body that creates `message`. Omits generated files, which the legacy service cannot read."""
    is_user_message = message.role == "user"
    attachments = message.attachments if is_user_message else []
    metadata = dict(islice(message.metadata.items(), _MAX_METADATA_KEYS - 1)) | {SOURCE_ID_KEY: message.id}
    body: Json = {"role": message.role, "content": get_plain_text(message), "metadata": metadata}
    if DIALECTS[dialect].attaches_by_file_ids:
        return _remove_empty_fields({**body, "file_ids": [attachment["file_id"] for attachment in attachments]})
    if is_user_message and any(part["type"] != "text" for part in message.content):
        body["content"] = [
            {"type": "text", "text": get_part_text(part)} if part["type"] == "text" else part
            for part in message.content
        ]
    return _remove_empty_fields({**body, "attachments": attachments})


def select_inherited_resources(value: Run, resources: Json, dialect: str) -> Json:
    """Returns the `resources` that the run must inherit from its assistant, since its request cannot specify them."""
    run_resources = value.run_tool_resources if DIALECTS[dialect].has_run_resources else {}
    return {tool: resource for tool, resource in resources.items() if tool not in run_resources}


def build_proxy_assistant(value: Run, dialect: str) -> Json:
    """Returns the body that creates a proxy assistant with the run's tool resources, which a run cannot always
    override.
    """
    resources = value.tool_resources
    files = (
        {"file_ids": get_code_file_ids(resources)}
        if DIALECTS[dialect].attaches_by_file_ids
        else {"tool_resources": resources}
    )
    return _remove_empty_fields({"model": value.model, "name": _PROXY_NAME_PREFIX + value.assistant_id, **files})


def is_proxy_assistant(remote_assistant: Json) -> bool:
    """Detects a proxy assistant by its name, since its creator may have crashed before storing the id."""
    return str(remote_assistant.get("name")).startswith(_PROXY_NAME_PREFIX)


def render_run(value: Run, assistant: Assistant, dialect: str) -> Json:
    """Returns the body that creates the run. Omits default values, since each dialect rejects the others' fields."""
    options: Options = apply_model_override(value)
    overrides = {
        name: getattr(options, name)
        for name in _RUN_OVERRIDE_FIELDS
        if getattr(options, name) != getattr(assistant, name)
    }
    strategy = value.last_messages and {"type": "last_messages", "last_messages": value.last_messages}
    body = {
        "assistant_id": assistant.id,
        "metadata": value.metadata or None,
        "max_prompt_tokens": value.max_prompt_tokens,
        "max_completion_tokens": value.max_completion_tokens,
        "truncation_strategy": strategy,
        "tool_choice": None if value.tool_choice == "auto" else value.tool_choice,
        "parallel_tool_calls": None if value.parallel_tool_calls else False,
        "tool_resources": (value.run_tool_resources or None) if DIALECTS[dialect].has_run_resources else None,
        **overrides,
    }
    return {name: field for name, field in body.items() if field is not None}


def render_tool_outputs(step: Step) -> Json:
    outputs = [
        {"tool_call_id": call.backend_item.fields["call_id"], "output": call.output}
        for call in step.calls
        if call.backend_item
    ]
    return {"tool_outputs": outputs}


def _remove_empty_fields(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}
