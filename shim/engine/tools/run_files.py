"""The files that a run reads, and those that its tools generate.

A generated file is saved locally, since a backend's copy expires.
"""

import base64
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import IO, Any

from shim.backends.client import BackendClient
from shim.backends.endpoints import build_path
from shim.engine.context import CallContext
from shim.engine.files import copies, providers, uploads
from shim.engine.tools.base import RunContext
from shim.model.content import generate_file_id, is_local_file_id
from shim.model.errors import BackendError, InvalidRequestError
from shim.model.objects import Container, File, Json
from shim.runtime.base import as_async_iterator
from shim.runtime.event_loop import LoopRuntime
from shim.sdk import openai_sdk
from shim.store import backups
from shim.translation.citations import AnnotationTranslator, GeneratedFileSource, list_finished_items

MAX_IMAGE_BYTES = 20 * 1024 * 1024

_IMAGE_FORMATS_BY_SIGNATURE = {b"\x89PNG\r\n\x1a\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}


class InterpreterOutputSaver:
    """Saves the hosted code interpreter's container id and files as the events of one turn reference them."""

    def __init__(self, context: RunContext, request_body: Json, annotator: AnnotationTranslator | None) -> None:
        self._context = context
        self._annotator = annotator
        self._new_container_file_ids: list[str] | None = None
        """The `file_ids` of the requested automatic container, until an event reports its id."""
        for tool in request_body.get("tools", []):
            if isinstance(tool.get("container"), dict):
                self._new_container_file_ids = tool["container"]["file_ids"]

    async def save_outputs(self, event: Json) -> None:
        """Saves the container id and files in `event`. Call it before translation, so that the app gets no unsaved
        file.
        """
        for item in list_finished_items(event):
            if self._new_container_file_ids is not None and item.get("container_id"):
                await self._record_container(item["container_id"], self._new_container_file_ids)
                self._new_container_file_ids = None
        if self._annotator:
            for source in self._annotator.iter_unsaved_files(event):
                self._annotator.saved_file_ids[source.key] = (await self._save_source(source)).id

    async def _record_container(self, id: str, file_ids: list[str]) -> None:
        container = Container(self._context.backend.endpoint.name, id, file_ids)
        await self._context.edit_thread(lambda thread: replace(thread, container=container))

    async def _save_source(self, source: GeneratedFileSource) -> File:
        if source.container_id is None:
            content = base64.b64decode(source.key.partition(",")[2])
            return await save_generated_file(self._context, source.filename, as_async_iterator([content]))
        path = build_path("containers", source.container_id, "files", source.key, "content")
        try:
            file: File = await self._context.backend.create_retrier()(self._download_file, source.filename, path)
        except BackendError as error:
            raise BackendError(
                f"The generated file '{source.filename}' could not be saved. {error.message}", reason="file_not_saved"
            ) from None
        return file

    async def _download_file(self, filename: str, path: str) -> File:
        backend = self._context.backend
        async with backend.open_response("GET", path) as response:
            return await save_generated_file(self._context, filename, backend.runtime.iter_chunks(response))


async def save_generated_file(
    context: RunContext, filename: str, content: AsyncIterator[bytes], *, is_linked: bool = False
) -> File:
    """Saves `content` as a file of the run's thread. Raises BackendError if it exceeds `uploads.MAX_BYTES`."""
    runtime, thread_id = context.backend.runtime, context.run.thread_id
    file = File(
        id=generate_file_id(), thread_id=thread_id, created_at=time.time(), filename=filename, is_linked=is_linked
    )
    writer = uploads.ChunkWriter(context.call_context, file)
    try:
        async for data in content:
            try:
                writer.append(data)
            except InvalidRequestError as error:
                raise BackendError(str(error)) from None
            if writer.is_buffer_full:
                await runtime.run_in_database_pool(writer.flush)
        return await runtime.run_in_database_pool(writer.commit, file)
    except GeneratorExit:  # A coroutine that is being closed cannot await.
        raise
    except BaseException:
        await runtime.run_in_database_pool(writer.discard)
        raise


async def read_file(context: RunContext, file_id: str) -> tuple[str, AsyncIterator[bytes]]:
    """Returns the file's name, which is untrusted text, and its content. A BackendError names `file_id`."""
    try:
        if any(map(copies.has_original_bytes, await copies.load_copies(context.locations, "files", [file_id]))):
            return await providers.get_provider(context.locations, None).read_file(file_id)
        provider = await providers.resolve_provider(context.locations, "files", file_id, context.run.backend_name)
        return await provider.read_file(file_id)
    except BackendError as error:
        error.message = f"File {file_id} could not be read. {error.message}"
        raise


@asynccontextmanager
async def open_temporary_copy(context: RunContext, file_id: str) -> AsyncIterator[tuple[str, IO[bytes]]]:
    """Yields the result of `read_file`, with the content in a temporary file."""
    filename, chunks = await read_file(context, file_id)
    with tempfile.TemporaryFile() as content:
        async for chunk in chunks:
            content.write(chunk)
        content.seek(0)
        yield filename, content


async def post_file(backend: BackendClient, path: str, filename: str, content: IO[bytes]) -> None:
    """Streams `content` to `path` as the `file` part of a form. Raises BackendError unless it is accepted."""
    form = openai_sdk.get_httpx_module(backend.runtime.http).Request("POST", "/", files={"file": (filename, content)})
    backend = backend.with_headers({name: form.headers[name] for name in ("content-type", "content-length")})
    body: Any = as_async_iterator(form.stream) if isinstance(backend.runtime, LoopRuntime) else iter(form.stream)
    response = await backend.send_request("POST", path, body, backend.endpoint.query)
    try:
        if not response.is_success:
            raise await backend.read_error(response)
    finally:
        await backend.runtime.close(response)


def read_local_filenames(context: CallContext, ids: list[str]) -> dict[str, str]:
    """Returns the filename of each local file or copy in `ids`, by id. Blocks, and no transaction may be open."""
    files = [copy for copy in copies.find_accessible_copies(context, "files", ids) if isinstance(copy, File)]
    if local_ids := list(filter(is_local_file_id, ids)):
        with context.begin_read() as repository:
            files += backups.find_objects(repository, File, local_ids)
    return {file.id: file.filename for file in files}


def read_image_data_url(context: CallContext, id: str) -> str | None:
    """Returns a local image or a copy as a `data:` URL. Blocks, and no transaction may be open.

    Returns None if the store lacks the file, or if it is inaccessible, is not an image or exceeds `MAX_IMAGE_BYTES`.
    The runner then fails the run if the image is in the current question, and otherwise sends a placeholder text.
    """
    try:
        file = uploads.get_file(context, id)
        chunks = uploads.read_content(context, file)
    except InvalidRequestError:
        return None
    first_chunk = next(chunks, b"")
    image_format = next(
        (
            image_format
            for signature, image_format in _IMAGE_FORMATS_BY_SIGNATURE.items()
            if first_chunk.startswith(signature)
        ),
        None,
    )
    if first_chunk[:4] == b"RIFF" and first_chunk[8:12] == b"WEBP":
        image_format = "webp"
    if image_format is None or file.size > MAX_IMAGE_BYTES:
        return None
    return f"data:image/{image_format};base64,{base64.b64encode(b''.join([first_chunk, *chunks])).decode()}"
