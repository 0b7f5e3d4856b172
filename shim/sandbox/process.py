"""The host's interface to one sandbox process: its lifecycle, its captured output and the request channel.

`runner.py` describes the protocol that `Channel` implements.
"""

import errno
import json
import os
import selectors
import signal
import struct
import subprocess
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from shim.model.errors import ShimError
from shim.runtime.process import register_at_fork

MB = 1024 * 1024
POLL_INTERVAL_SECONDS = 0.1

_processes: "weakref.WeakSet[SandboxProcess]" = weakref.WeakSet()


class SandboxProcess:
    """A subprocess that a dedicated thread starts, monitors and kills.

    Linux sends the signal for bubblewrap's `--die-with-parent` when the spawning thread exits, so the caller's thread
    cannot be used. No exit handler is needed: the runner exits when its standard input is closed.
    """

    def __init__(self) -> None:
        self.termination_reason: str | None = None
        """Why the process ended, as a clause for an error message. None while it is alive."""
        self._pipes: list[IO[bytes]] = []
        self._pipes_lock = threading.Lock()
        self._started, self._termination_requested, self._exited = (
            threading.Event(),
            threading.Event(),
            threading.Event(),
        )

    def start(
        self, command: Sequence[str], clear_environment: bool, find_termination_reason: Callable[[int], str | None]
    ) -> None:
        """Starts `command`, and polls `find_termination_reason` with its pid until that returns a reason to kill it."""
        _processes.add(self)
        threading.Thread(
            target=self._supervise_child,
            args=(command, clear_environment, find_termination_reason),
            name="shim-sandbox",
            daemon=True,
        ).start()
        self._started.wait()

    @contextmanager
    def lock_streams(self) -> Iterator[tuple[int, int, int] | None]:
        """Yields the standard streams' descriptors, which stay open inside the block, or None if they are closed."""
        with self._pipes_lock:
            yield (self._pipes[0].fileno(), self._pipes[1].fileno(), self._pipes[2].fileno()) if self._pipes else None

    def terminate(self, reason: str) -> None:
        """Requests termination without waiting. Only the first `reason` is recorded."""
        self.termination_reason = self.termination_reason or reason
        self._termination_requested.set()

    def wait(self) -> str:
        """Waits for a terminating process to exit, and returns the termination reason."""
        if self._started.is_set():
            self._exited.wait(5)
        return self.termination_reason or "it was stopped"

    def detach(self) -> None:
        """Closes the pipes in a forked child, whose copies would hide the parent's exit from the runner."""
        self._close_pipes()
        self.termination_reason = "it belongs to the process that this one was forked from"
        self._pipes_lock, self._started, self._termination_requested = (
            threading.Lock(),
            threading.Event(),
            threading.Event(),
        )

    def _supervise_child(
        self, command: Sequence[str], clear_environment: bool, find_termination_reason: Callable[[int], str | None]
    ) -> None:
        child = None
        try:
            pipe = subprocess.PIPE
            child = subprocess.Popen(
                command,
                0,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env={} if clear_environment else None,
                start_new_session=True,
            )
            self._pipes = [stream for stream in (child.stdin, child.stdout, child.stderr) if stream]
            for stream in self._pipes:
                os.set_blocking(stream.fileno(), False)
            self._started.set()
            while not self._termination_requested.wait(POLL_INTERVAL_SECONDS):
                if (
                    reason := find_termination_reason(child.pid)
                    if child.poll() is None
                    else _describe_exit_status(child.returncode)
                ):
                    self.terminate(reason)
        except (OSError, ValueError) as error:
            self.terminate(f"{command[0]} could not be run ({getattr(error, 'strerror', error)})")
        finally:
            self.terminate("it could not be monitored")
            if child:
                with suppress(OSError):
                    os.killpg(child.pid, signal.SIGKILL)
                with self._pipes_lock:
                    self._close_pipes()
                child.wait()
            self._started.set()
            self._exited.set()

    def _close_pipes(self) -> None:
        while self._pipes:
            self._pipes.pop().close()


def _describe_exit_status(status: int) -> str:
    if status == errno.ENOMEM:
        return "the code ran out of memory"
    signal_number = -status if status < 0 else status - 128
    if signal_number == signal.SIGKILL:
        return "its Python was killed, perhaps for lack of memory"
    if signal_number in set(signal.Signals):
        return f"its Python died of {signal.Signals(signal_number).name}"
    return f"it exited with status {status}"


def _detach_processes() -> None:
    for process in list(_processes):
        process.detach()
    _processes.clear()


register_at_fork(after_in_child=_detach_processes)


class OutputBuffer:
    """The head and tail of a process's output, up to `max_bytes` in total. The tail contains any traceback."""

    def __init__(self, max_bytes: int, end_marker: bytes = b"") -> None:
        self._half_size, self._end_marker = max_bytes // 2, end_marker
        self._buffer, self._dropped_byte_count = bytearray(), 0
        self.is_complete = not end_marker
        """Whether `end_marker` has been received. Always True if there is no marker."""

    def append(self, data: bytes) -> None:
        self._buffer += data
        if not self.is_complete and self._end_marker in self._buffer:
            self._buffer, self.is_complete = self._buffer.replace(self._end_marker, b""), True
        self._truncate_middle(extra_bytes=len(self._end_marker))  # The marker may be split across two reads.

    def to_text(self) -> str:
        self._truncate_middle(extra_bytes=0)
        truncation_notice = (
            f"\n[{self._dropped_byte_count} bytes of output are left out here.]\n".encode()
            if self._dropped_byte_count
            else b""
        )
        content = self._buffer[: self._half_size] + truncation_notice + self._buffer[self._half_size :]
        return content.decode(errors="replace").replace("\0", "\ufffd")  # PostgreSQL cannot store NUL.

    def _truncate_middle(self, extra_bytes: int) -> None:
        if (excess := len(self._buffer) - 2 * self._half_size - extra_bytes) > 0:
            del self._buffer[self._half_size : self._half_size + excess]
            self._dropped_byte_count += excess


MAX_FRAME_BYTES = 4 * MB
_FRAME_HEADER = struct.Struct(">cI")
_PROTOCOL_ERROR_REASON = "it sent an invalid response"


class SandboxError(ShimError):
    """The sandbox is unavailable. A failure of the executed code is reported in `ExecutionResult` instead."""


class SandboxFileError(SandboxError):
    """A file cannot be written to or read from the sandbox."""


class SandboxTerminatedError(Exception):
    """The sandbox terminated before it responded. The message is the reason, as a clause."""


class Channel:
    """One request to the runner and its response."""

    def __init__(self, process: SandboxProcess, logs: OutputBuffer, max_frames: int = 0) -> None:
        self._process, self._logs, self._max_frames = process, logs, max_frames
        self._received = bytearray()
        self._response: dict[str, Any] | None = None
        self.data_frames: list[bytes] = []
        """The payloads of the DATA frames that preceded the JSON response."""

    def send_request(
        self, request: dict[str, Any], data: bytes, timeout_seconds: float, timeout_reason: str
    ) -> dict[str, Any]:
        """Returns the response to `request`. A timeout, protocol error or exception terminates the sandbox."""
        text = json.dumps(request).encode()
        unsent = memoryview(
            b"".join([_FRAME_HEADER.pack(b"J", len(text)), text, _FRAME_HEADER.pack(b"D", len(data)), data])
        )
        try:
            with self._process.lock_streams() as streams:
                if (
                    streams
                    and (response := self._exchange_frames(streams, unsent, timeout_seconds, timeout_reason))
                    is not None
                ):
                    return response
        except SandboxTerminatedError as error:
            self._process.terminate(str(error))
        except BaseException:
            self._process.terminate("a call was interrupted")  # The next request would receive this response.
            raise
        raise SandboxTerminatedError(self._process.wait())

    def _exchange_frames(
        self, streams: tuple[int, int, int], unsent: memoryview, timeout_seconds: float, timeout_reason: str
    ) -> dict[str, Any] | None:
        """Returns the response, or None if the process terminates first."""
        request_fd, response_fd, output_fd = streams
        deadline = time.monotonic() + timeout_seconds
        with selectors.DefaultSelector() as selector:
            selector.register(request_fd, selectors.EVENT_WRITE)
            selector.register(response_fd, selectors.EVENT_READ)
            selector.register(output_fd, selectors.EVENT_READ)
            while unsent or self._response is None or not self._logs.is_complete:
                if self._process.termination_reason:
                    with suppress(BlockingIOError):
                        self._logs.append(os.read(output_fd, MB))  # Drains the remaining output.
                    return None
                if time.monotonic() > deadline:
                    raise SandboxTerminatedError(timeout_reason)
                for key, _ in selector.select(0.05):
                    if key.fd == request_fd:
                        if not (unsent := _write_nonblocking(request_fd, unsent)):
                            selector.unregister(request_fd)
                    elif not (chunk := os.read(key.fd, MB)):
                        selector.unregister(key.fd)
                    elif key.fd == output_fd:
                        self._logs.append(chunk)
                    else:
                        self._receive_chunk(chunk)
        return self._response

    def _receive_chunk(self, chunk: bytes) -> None:
        self._received += chunk
        while len(self._received) >= _FRAME_HEADER.size:
            kind, size = _FRAME_HEADER.unpack_from(self._received)
            is_expected = kind == b"J" or (kind == b"D" and len(self.data_frames) < self._max_frames)
            if not is_expected or size > MAX_FRAME_BYTES or self._response is not None:
                raise SandboxTerminatedError(_PROTOCOL_ERROR_REASON)
            if len(self._received) < (end := _FRAME_HEADER.size + size):
                return
            frame = bytes(self._received[_FRAME_HEADER.size : end])
            del self._received[:end]
            if kind == b"D":
                self.data_frames.append(frame)
            else:
                self._response = _parse_response(frame)


def _write_nonblocking(fd: int, unsent: memoryview) -> memoryview:
    """Writes as much of `unsent` as the pipe accepts, and returns the remainder."""
    try:
        return unsent[os.write(fd, unsent) :]
    except BlockingIOError:
        return unsent
    except BrokenPipeError:
        return unsent[:0]  # The exit status reports the cause.


def _parse_response(frame: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(response := json.loads(frame), dict):
            return response
    raise SandboxTerminatedError(_PROTOCOL_ERROR_REASON)
