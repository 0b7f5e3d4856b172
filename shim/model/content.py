"""Accessors and builders for the JSON values in objects: content parts, attachments, tools, tool resources and ids."""

import secrets
import string

from shim.model.inputs import NewMessage
from shim.model.objects import Json, Message, Options


def get_code_file_ids(tool_resources: Json) -> list[str]:
    """Returns the code interpreter's file ids in `tool_resources`."""
    return list(tool_resources.get("code_interpreter", {}).get("file_ids", []))


def get_vector_store_ids(tool_resources: Json) -> list[str]:
    """Returns file search's vector store ids in `tool_resources`."""
    return list(tool_resources.get("file_search", {}).get("vector_store_ids", []))


def build_code_attachment(file_id: str) -> Json:
    return {"file_id": file_id, "tools": [{"type": "code_interpreter"}]}


def get_image_source(part: Json) -> str | None:
    """Returns the file id or URL of an image `part`, or None for any other part."""
    image = part.get("image_file") or part.get("image_url") or {}
    return image.get("file_id") or image.get("url")


def list_message_sources(message: Message | NewMessage) -> list[str]:
    """Returns the file ids and image URLs in the content and attachments of `message`."""
    # An imported Foundry attachment may have none.
    file_ids = (attachment.get("file_id") for attachment in message.attachments)
    return [*filter(None, map(get_image_source, message.content)), *filter(None, file_ids)]


def list_generated_file_ids(message: Message) -> list[str]:
    """Returns the file ids of an assistant message's images and `file_path` annotations."""
    ids = []
    for part in message.content if message.role == "assistant" else ():
        links = [annotation.get("file_path") for annotation in part.get("text", {}).get("annotations", [])]
        ids += [file.get("file_id") for file in (part.get("image_file"), *links) if isinstance(file, dict)]
    return [id for id in ids if isinstance(id, str) and id]


def build_code_resources(file_ids: list[str]) -> Json:
    """Returns tool resources that pass `file_ids`, deduplicated, to the code interpreter."""
    return {"code_interpreter": {"file_ids": list(dict.fromkeys(file_ids))}}


def build_text_part(value: str) -> Json:
    return {"type": "text", "text": {"value": value, "annotations": []}}


def get_part_text(part: Json) -> str:
    """Returns the text of a text or refusal `part`, or "" for an image."""
    return str(part["text"]["value"] if part["type"] == "text" else part.get("refusal", ""))


def build_file_search_resources(vector_store_ids: list[str]) -> Json:
    """Returns tool resources that pass `vector_store_ids` to file search."""
    return {"file_search": {"vector_store_ids": vector_store_ids}}


def uses_tool(options: Options, tool_type: str) -> bool:
    return any(tool["type"] == tool_type for tool in options.tools)


def get_file_search_options(options: Options) -> Json:
    """Returns the options of the `file_search` tool in `options.tools`, or {} if there are none."""
    return next((tool.get("file_search", {}) for tool in options.tools if tool["type"] == "file_search"), {})


FILE_PREFIX = "file-shim"
"""The id prefix of local files, which distinguishes them from a backend's files without a query."""
UPLOAD_PREFIX = f"{FILE_PREFIX}-"
"""The id prefix of uploaded local files. Runs generate all other local files."""
VECTOR_STORE_PREFIX = "vs_shim"
BATCH_PREFIX = "vsfb_shim"

_BYTE_TO_ALPHANUMERIC = ((string.ascii_letters + string.digits).encode() * 5)[:256]


def generate_id_suffix() -> str:
    return secrets.token_bytes(24).translate(_BYTE_TO_ALPHANUMERIC).decode()


def generate_file_id() -> str:
    return FILE_PREFIX + generate_id_suffix()


def is_local_file_id(id: str) -> bool:
    """Returns whether `id` is that of an uploaded or generated file in the store, not on a backend."""
    return id.startswith(FILE_PREFIX)


def is_generated_file_id(id: str) -> bool:
    return is_local_file_id(id) and not id.startswith(UPLOAD_PREFIX)


def is_local_vector_store_id(id: str) -> bool:
    """Returns whether `id` is that of a vector store in the store, not on a backend."""
    return id.startswith(VECTOR_STORE_PREFIX)


def is_local_id(id: str) -> bool:
    """Returns whether shim assigned the file or vector store `id`. The store may also have a copy of a backend's."""
    return is_local_file_id(id) or is_local_vector_store_id(id)
