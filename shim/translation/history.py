"""Converts messages and tool steps to Responses input items.

A call is sent together with its output and its reasoning or not at all, since backends reject any one of them alone.
"""

import re
from collections.abc import Collection, Iterable, Mapping

from pydantic_core import from_json, to_json

from shim.model.content import get_part_text, list_message_sources
from shim.model.objects import BackendItem, Entry, Json, Message, Step, Thread
from shim.translation.citations import remove_citation_markers
from shim.translation.foundry_tools import FOUNDRY_TOOLS, build_replay_items
from shim.translation.tool_calls import build_replay_item, to_model_arguments, to_model_output

_INVALID_NAME_CHARACTER = re.compile(r"[^a-zA-Z0-9_-]")


def is_replayed(entry: Entry) -> bool:
    """Returns whether `entry` produces an input item: a completed call, text, or a user message's files."""
    if isinstance(entry, Step):
        return entry.status == "completed" and bool(entry.calls)
    for part in entry.content:  # This runs for every message of every turn, and `any` would take twice as long.
        if get_part_text(part):
            return True
    return entry.role == "user" and bool(list_message_sources(entry))


def is_foundry_call(step: Step) -> bool:
    """Returns whether `step` is a call of a tool that a Foundry project hosts."""
    return step.calls[0].type in FOUNDRY_TOOLS and not step.ends_turn


class InputItemBuilder:
    """Builds the Responses input items for `entries`, in `items`.

    A `BackendItem` is included only if it came from `backend_model_key`, and code only if it ran in `container_id`.
    Without `includes_backend_items`, only Foundry's calls are included. With `pairs_calls`, each output directly
    follows its call. `function_names` are the names that the request declares. `image_urls` contains the data URLs of
    local images, by file id.
    """

    def __init__(
        self,
        entries: Iterable[Entry],
        thread: Thread,
        backend_model_key: str | None = None,
        *,
        includes_backend_items: bool = True,
        function_names: Collection[str] = (),
        image_urls: Mapping[str, str] | None = None,
        container_id: str | None = None,
        pairs_calls: bool = False,
    ) -> None:
        self.items: list[Json] = []
        self.entry_ids_with_backend_items: dict[str, None] = {}
        self.has_foundry_calls = False
        self._thread = thread
        self._backend_model_key = backend_model_key
        self._includes_backend_items = includes_backend_items
        self._function_names = function_names
        self._image_urls = image_urls or {}
        self._container_id = container_id
        self._pairs_calls = pairs_calls
        self._call_ids: set[str] = set()
        for entry in entries:
            if isinstance(entry, Step) and entry.ends_turn:
                self._add_function_calls(entry)
            elif isinstance(entry, Step) and is_foundry_call(entry):
                self._add_foundry_call(entry)
            elif isinstance(entry, Step):
                self._add_hosted_call(entry)
            elif entry.role == "assistant":
                self._add_assistant_message(entry)
            else:
                self._add_user_message(entry)

    def _add_user_message(self, message: Message) -> None:
        parts = message.content
        has_notes = message.attachments or message.asset_attachments or message.unsupported_parts
        if len(parts) == 1 and parts[0]["type"] == "text" and not has_notes:
            self.items.append(build_text_message("user", get_part_text(parts[0])))
            return
        content = [_build_user_part(part, self._image_urls) for part in parts]
        if attachment_ids := [attachment["file_id"] for attachment in message.attachments]:
            # The files go to the tools. This tells the model what "this file" means.
            content.append(build_input_text(f"[Files attached to this message: {', '.join(attachment_ids)}]"))
        if message.asset_attachments:
            content.append(build_input_text("[A file that was attached to this message is no longer available]"))
        if message.unsupported_parts:
            content.append(build_input_text("[Part of this message is in a format that cannot be shown]"))
        self.items.append({"type": "message", "role": "user", "content": content})

    def _add_assistant_message(self, message: Message) -> None:
        text = "\n\n".join(filter(None, (_get_text_without_markers(part, message) for part in message.content)))
        item = build_text_message("assistant", text)
        if backend_item := self._select_backend_item(message.backend_item, message):
            self.items += backend_item.preceding_hidden_items
            item |= backend_item.fields
            # The id links the item to its reasoning item, so it is invalid without one.
            if backend_item.preceding_hidden_items and "id" in item:
                item |= {"status": "completed", "content": [build_output_text(text)]}
            else:
                item.pop("id", None)
        self.items.append(item)

    def _add_function_calls(self, step: Step) -> None:
        outputs: list[Json] = []
        has_hidden_items = False
        for call in (call for call in step.calls if not call.is_hosted):
            # Models invent names such as `multi_tool_use.parallel`, which the same backend then rejects.
            name = call.name if call.name in self._function_names else _INVALID_NAME_CHARACTER.sub("_", call.name)[:64]
            item = {
                "type": "function_call",
                "call_id": call.id,
                "name": name,
                "arguments": _wrap_malformed_json(to_model_arguments(call)),
            }
            if backend_item := self._select_backend_item(call.backend_item, step):
                self.items += backend_item.preceding_hidden_items
                item |= backend_item.fields
                has_hidden_items = has_hidden_items or bool(backend_item.preceding_hidden_items)
                if not has_hidden_items:
                    item.pop("id", None)
            if item["call_id"] in self._call_ids:
                item["call_id"] = f"{item['call_id'][:50]}_{len(self._call_ids)}"
            self._call_ids.add(item["call_id"])
            self.items.append(item)
            output = {"type": "function_call_output", "call_id": item["call_id"], "output": to_model_output(call)}
            if self._pairs_calls:
                self.items.append(output)
            else:
                outputs.append(output)
        self.items += outputs

    def _add_hosted_call(self, step: Step) -> None:
        call = step.calls[0]
        call_container_id = call.backend_item.fields.get("container_id", "") if call.backend_item else ""
        if call.type == "code_interpreter" and call_container_id != self._container_id:
            return
        if backend_item := self._select_backend_item(call.backend_item, step):
            self.items += [*backend_item.preceding_hidden_items, build_replay_item(call, backend_item.fields)]
            self.entry_ids_with_backend_items[step.id] = None

    def _add_foundry_call(self, step: Step) -> None:
        """Adds the call even without `includes_backend_items`: a project rejects only its reasoning items."""
        call = step.calls[0]
        if not call.backend_item or call.backend_item.backend_model_key != self._backend_model_key:
            return
        self.items += build_replay_items(call)
        self.has_foundry_calls = True

    def _select_backend_item(self, backend_item: BackendItem | None, entry: Entry) -> BackendItem | None:
        if (
            backend_item is None
            or backend_item.backend_model_key != self._backend_model_key
            or entry.created_at < self._thread.backend_items_since
            or not self._includes_backend_items
        ):
            return None
        if backend_item.preceding_hidden_items or "phase" in backend_item.fields:
            self.entry_ids_with_backend_items[entry.id] = None
        return backend_item


def build_portable_items(entries: Iterable[Entry], thread: Thread) -> list[Json]:
    """Returns `entries` as input items that any Responses backend accepts."""
    replayed = (
        entry
        for entry in entries
        if is_replayed(entry) and not (isinstance(entry, Step) and entry.is_excluded_from_history)
    )
    return InputItemBuilder(replayed, thread, pairs_calls=True).items


def build_text_message(role: str, text: str) -> Json:
    return {"type": "message", "role": role, "content": text}


def get_item_text(item: Json) -> str:
    """Returns the text of an input item: a message's content, a call's arguments or its output."""
    content = item.get("content") or item.get("output") or item.get("arguments") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def build_output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _get_text_without_markers(part: Json, message: Message) -> str:
    text = get_part_text(part)
    has_markers = "【" in text and part["type"] == "text"
    return remove_citation_markers(part["text"], is_from_run=bool(message.run_id)) if has_markers else text


def build_input_text(text: str) -> Json:
    return {"type": "input_text", "text": text}


def _build_user_part(part: Json, image_urls: Mapping[str, str]) -> Json:
    if part["type"] not in ("image_url", "image_file"):
        return build_input_text(get_part_text(part))
    image = part[part["type"]]
    url = image.get("url") or image_urls.get(image["file_id"])
    source = {"image_url": url} if url else {"file_id": image["file_id"]}
    return {"type": "input_image", **source, "detail": image.get("detail", "auto")}


def _wrap_malformed_json(arguments: str) -> str:
    """Returns `arguments`, wrapped in an object if they are not JSON. llama.cpp returns HTTP 500 otherwise."""
    try:
        from_json(arguments)
    except ValueError:
        return to_json({"malformed_arguments": arguments}).decode()
    return arguments
