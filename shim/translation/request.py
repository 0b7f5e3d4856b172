"""Builds the body of POST /responses from a run and its input items, including the prompt cache controls.

It also names the body's optional parts, which can be excluded if the backend rejects them. A part's key is a
parameter's name, a value of `include`, or `name=value`. A backend that rejects one temperature may accept another, so
a key with a value matches only that value. A value that is the app's data appears as a digest.
"""

from collections.abc import Collection
from typing import get_args

from shim.backends.profiles import Profile
from shim.model.credential import compute_digest
from shim.model.exclusions import OptionalPart
from shim.model.objects import Json, Run
from shim.translation.foundry_tools import FOUNDRY_TOOLS, TOOLS_BY_RESPONSES_TYPE
from shim.translation.history import build_input_text, build_output_text, build_text_message
from shim.translation.tool_calls import INCLUDE_BY_TOOL_TYPE
from shim.translation.truncation import TruncatedHistory

MIN_OUTPUT_TOKENS = 16
"""The smallest `max_output_tokens` that Responses accepts."""


def compute_max_output_tokens(run: Run) -> int | None:
    """Returns the next turn's output limit: `run.max_tokens`, capped by the unused `run.max_completion_tokens`."""
    turn_limit = run.max_tokens and max(run.max_tokens, MIN_OUTPUT_TOKENS)
    remaining = run.max_completion_tokens and run.max_completion_tokens - run.usage.output
    return min((limit for limit in (turn_limit, remaining) if limit is not None), default=None)


def get_tool_choice(run: Run) -> Json | str:
    """Returns the next turn's `tool_choice`. Only the first turn forces a call, or the run would never end."""
    return run.tool_choice if run.rounds == 0 or run.tool_choice == "none" else "auto"


def requires_json(run: Run) -> bool:
    return isinstance(run.response_format, dict) and run.response_format["type"] != "text"


def build_request_body(run: Run, items: list[Json], tools: list[Json], profile: Profile) -> Json:
    included_outputs = sorted(
        {INCLUDE_BY_TOOL_TYPE[tool["type"]] for tool in tools if tool["type"] in INCLUDE_BY_TOOL_TYPE}
    )
    body = {
        "model": run.model,
        "instructions": run.instructions or None,
        "input": _add_required_messages(run, items, profile),
        **_build_tool_fields(run, tools, profile),
        "include": ["reasoning.encrypted_content", *included_outputs],
        **_build_format_fields(run, profile),
        "temperature": run.temperature,
        "top_p": run.top_p,
        "top_k": run.top_k,
        "reasoning": run.reasoning_effort and {"effort": run.reasoning_effort},
        "max_output_tokens": compute_max_output_tokens(run),
        # DashScope's metadata can be any JSON. Only the app reads it, so it can be omitted.
        "metadata": run.metadata if _is_valid_metadata(run.metadata) else None,
        # Only the backend can truncate to fit its hosted tools' results. Otherwise shim truncates, and logs it.
        "truncation": "auto"
        if included_outputs or any(tool["type"] in TOOLS_BY_RESPONSES_TYPE for tool in tools)
        else None,
        "store": False,
        "stream": True,
    }
    if body.get("enable_thinking") and run.reasoning_effort == "none":  # That effort would disable thinking again.
        del body["reasoning"]
    return {key: value for key, value in body.items() if value is not None}


def _build_tool_fields(run: Run, tools: list[Json], profile: Profile) -> Json:
    if not tools:
        return {}
    choice = get_tool_choice(run)
    if isinstance(choice, dict):
        foundry_tool = FOUNDRY_TOOLS.get(choice["type"])  # A Responses `tool_choice` can name none of these.
        choice = {"type": foundry_tool.responses_type if foundry_tool else choice["type"], **choice.get("function", {})}
        matching_tools = [tool for tool in tools if tool.items() >= choice.items()]
        if not matching_tools:  # File search with no vector store.
            choice = "auto"
        elif foundry_tool or not profile.takes_named_tool_choice:
            tools, choice = matching_tools, "required"
    fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": run.parallel_tool_calls}
    if profile.needs_thinking_for_code and any(tool["type"] == "code_interpreter" for tool in tools):
        fields["enable_thinking"] = True
    return fields


def _is_valid_metadata(metadata: Json) -> bool:
    """Returns whether `metadata` is non-empty and within the limits of the Responses API."""
    if not 0 < len(metadata) <= 16:
        return False
    return all(len(key) <= 64 and isinstance(value, str) and len(value) <= 512 for key, value in metadata.items())


def _add_required_messages(run: Run, items: list[Json], profile: Profile) -> list[Json]:
    if not items:  # The Assistants API responded to instructions alone; Responses needs some input.
        items = [build_text_message("user", "Begin.")]
    elif profile.extends_last_answer and items[-1].get("role") == "assistant":
        items = [*items, build_text_message("user", "Continue.")]
    if isinstance(run.response_format, dict) and run.response_format["type"] == "json_object":
        # JSON mode needs the word in the input, where some chat templates allow no second system message.
        items = [build_text_message("user", "Answer in JSON."), *items]
    return items


def _build_format_fields(run: Run, profile: Profile) -> Json:
    response_format = run.response_format
    if not isinstance(response_format, dict):
        return {}
    if response_format["type"] == "text" or (
        response_format["type"] == "json_object" and profile.json_format == "text"
    ):
        return {"text": {"format": response_format}}
    schema = {"name": "answer", "schema": {"type": "object"}, "strict": False} | response_format.get("json_schema", {})
    fields: Json = {"text": {"format": {"type": "json_schema", **schema}}}
    chat_fields: Json = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema["schema"]}}
    }
    return fields | {"chat": chat_fields, "chat_in_extra_body": {"extra_body": chat_fields}}.get(
        profile.json_format, {}
    )


def merge_repeated_roles(items: list[Json]) -> list[Json]:
    """Returns `items` with consecutive messages of one role merged, and with a user message first."""
    merged_items = [build_text_message("user", "Begin.")] if items[0].get("role") != "user" else []
    for item in items:
        if not merged_items or "role" not in item or item["role"] != merged_items[-1].get("role"):
            merged_items.append(dict(item))
            continue
        last_item = merged_items[-1]
        last_item.pop("id", None)  # The merged message differs from the backend's item with that id.
        last_item["content"] = _get_content_parts(last_item)
        last_item["content"] += _get_content_parts(item)
    return merged_items


def _get_content_parts(message: Json) -> list[Json]:
    content: str | list[Json] = message["content"]
    if not isinstance(content, str):
        return content
    is_assistant_message = message["role"] == "assistant"
    return [build_output_text(content) if is_assistant_message else build_input_text(content)]


CACHE_BREAKPOINT = "prompt_cache_breakpoint"

_MIN_CACHED_TOKENS = 1024


def add_cache_controls(
    body: Json, run: Run, history: TruncatedHistory, prompt_overhead_tokens: int, profile: Profile
) -> Json:
    """Returns `body` with a cache key, and with a breakpoint after long instructions.

    The key is a digest of the assistant's id while a cacheable prefix outweighs the history, and then of the thread's.
    """
    is_prefix_cacheable = prompt_overhead_tokens >= _MIN_CACHED_TOKENS
    # A cache key has a request rate limit, so a thread gets a separate key once its history exceeds the overhead.
    shares_key = is_prefix_cacheable and history.tokens < prompt_overhead_tokens
    body = {**body, "prompt_cache_key": compute_digest("cache", run.assistant_id if shares_key else run.thread_id)}
    if is_prefix_cacheable and run.model.startswith(profile.cache_breakpoint_models):
        # These models share a prefix between threads only up to a breakpoint, and `instructions` cannot contain one.
        breakpoint_part = {
            "type": "input_text",
            "text": "The conversation follows.",
            CACHE_BREAKPOINT: {"mode": "explicit"},
        }
        body["input"] = [{"type": "message", "role": "developer", "content": [breakpoint_part]}, *body["input"]]
    return body


def has_breakpoint(body: Json) -> bool:
    content = body["input"][0].get("content")
    return isinstance(content, list) and any(CACHE_BREAKPOINT in part for part in content)


def build_cache_headers(history: TruncatedHistory, profile: Profile) -> dict[str, str]:
    """Returns the cache headers, or none for a sliding history, which would pay for cache writes and get no hits."""
    return {} if history.is_sliding else dict(profile.cache_headers)


_OPTIONAL_PART_NAMES: tuple[str, ...] = get_args(OptionalPart)
_DEFAULTS = {"tool_choice": "auto", "parallel_tool_calls": True}

NEUTRAL_VALUES: Json = {"metadata": {"key": "value"}, "prompt_cache_key": "key"}
"""For each free-form parameter, a value that a backend rejects only if it rejects the parameter itself."""


def list_optional_parts(body: Json) -> list[str]:
    """Returns the keys of the optional parts of `body`, in ascending order of importance to the app."""
    defaults = [_build_part_key(name, value) for name, value in _DEFAULTS.items() if body.get(name) == value]
    present = [name for name in _OPTIONAL_PART_NAMES if name in body or name in body.get("include", ())]
    return (
        defaults
        + [CACHE_BREAKPOINT] * has_breakpoint(body)
        + [_build_part_key(name, body.get(name)) for name in present]
    )


def remove_parts(body: Json, keys: Collection[str]) -> Json:
    if not keys:
        return body
    filtered = {
        name: value for name, value in body.items() if name not in keys and _build_part_key(name, value) not in keys
    }
    if CACHE_BREAKPOINT in keys and has_breakpoint(body):
        filtered["input"] = body["input"][1:]
    included = [value for value in filtered.pop("include", ()) if value not in keys]
    return {**filtered, "include": included} if included else filtered


def get_part_name(key: str) -> str:
    return key.partition("=")[0]


def has_free_form_value(key: str) -> bool:
    """Returns whether `key` identifies one value of a parameter in `NEUTRAL_VALUES`."""
    return key not in NEUTRAL_VALUES and get_part_name(key) in NEUTRAL_VALUES


def _build_part_key(name: str, value: object) -> str:
    if name in NEUTRAL_VALUES:
        return f"{name}={compute_digest(name, repr(value))}"
    return f"{name}={value}" if isinstance(value, int | float) or name in _DEFAULTS else name
