"""A request body that can be read again after it has been sent, even if the app's file cannot seek."""

import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial

from shim.engine.files.uploads import CHUNK_BYTES
from shim.model.errors import StoreError
from shim.runtime.base import StreamingBody


class ReplayableBody(StreamingBody):
    """Copies `source` to a temporary file as it is read. A failure to write that file affects only `replay_chunks`."""

    def __init__(self, source: Iterable[bytes]) -> None:
        self._source = source
        self._recording = tempfile.SpooledTemporaryFile(CHUNK_BYTES)  # noqa: SIM115
        self._has_started = self._is_recorded = False

    def __iter__(self) -> Iterator[bytes]:
        self._has_started, self._is_recorded, has_failed = True, False, False
        self._recording.seek(0)
        self._recording.truncate()
        for chunk in self._source:
            try:
                self._recording.write(chunk)
            except OSError:
                has_failed = True
            yield chunk
        self._is_recorded = not has_failed

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk

    def replay_chunks(self) -> Iterator[bytes]:
        """Yields the body as it was sent or, if it has not been sent, from `source`."""
        if not self._has_started:
            yield from self._source
        elif self._is_recorded:
            self._recording.seek(0)
            yield from iter(partial(self._recording.read, CHUNK_BYTES), b"")
        else:
            raise StoreError("The upload could not be written to a temporary file.")

    def close_recording(self) -> None:
        self._recording.close()
