"""`Sandbox`, which executes code and transfers files, and the per-process pool of live sandboxes."""

import os
import posixpath
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import chain, count
from typing import Any

from shim.runtime.process import cache_per_process
from shim.sandbox import bubblewrap
from shim.sandbox.bubblewrap import UsageMonitor
from shim.sandbox.process import (
    MAX_FRAME_BYTES,
    MB,
    Channel,
    OutputBuffer,
    SandboxError,
    SandboxFileError,
    SandboxProcess,
    SandboxTerminatedError,
)
from shim.settings.schema import SandboxSettings

DATA_DIRECTORY = "/mnt/data"
IDLE_TIMEOUT_SECONDS = 20 * 60
RESPONSE_TIMEOUT_SECONDS = 60
"""The timeout for start-up, and for transferring one chunk of a file."""
GRACE_SECONDS = 3
"""Extra time for the runner to interrupt code that has timed out, which preserves the variables."""
MAX_IMAGES = 10
MAX_CHANGED_PATHS = 200

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_STATE_RETAINED_NOTE = "Variables and files are kept."
_STATE_LOST_NOTE = "All variables are lost, and so are the files that the code made."


@dataclass(frozen=True)
class ExecutionResult:
    """The outcome of one `Sandbox.run_code` call."""

    logs: str
    """The code's output, followed by the reason for any failure, worded for the model."""
    images: list[bytes] = field(default_factory=list)
    """The charts, in PNG format."""
    changed_paths: list[str] = field(default_factory=list)
    """The paths under /mnt/data of the files that the code created or modified."""


class Sandbox:
    """A Python process that retains its variables and files between calls. Concurrent calls are serialized."""

    def __init__(self, settings: SandboxSettings) -> None:
        self.settings = settings
        self.paths_by_file_id: dict[str, str] = {}
        """The path of each file written by `put_file`."""
        self.last_used_at = time.monotonic()
        self._process = SandboxProcess()
        self._usage_monitor = UsageMonitor(settings) if settings.command == "bubblewrap" else None
        self._call_lock = threading.RLock()
        self._active_calls: list[None] = []  # A lock-free counter: `append` and `pop` are atomic.
        self._is_started = self._is_running_code = False

    @property
    def is_alive(self) -> bool:
        return self._process.termination_reason is None

    @property
    def is_busy(self) -> bool:
        return bool(self._active_calls)

    def start(self) -> None:
        """Starts the process unless it is already started."""
        self.last_used_at = time.monotonic()
        if self._is_started:
            return
        with self._mark_busy(), self._call_lock:
            if not self._is_started:
                if reason := self._process.termination_reason:
                    raise SandboxError(f"The sandbox cannot start: {reason}.")
                try:
                    self._start_process()
                except BaseException:
                    self._process.terminate("it failed for another caller")
                    raise
                self._is_started = True

    def run_code(self, code: str) -> ExecutionResult:
        """Runs `code` like a notebook cell. Every failure is reported in the result's `logs`."""
        timeout_seconds, end_marker = self.settings.seconds, secrets.token_hex(16)
        logs = OutputBuffer(self.settings.output_bytes, end_marker.encode())
        channel = Channel(self._process, logs, MAX_IMAGES)
        limits = {"images": MAX_IMAGES, "image_bytes": MAX_FRAME_BYTES, "changed": MAX_CHANGED_PATHS}
        request = {"method": "run", "timeout_seconds": timeout_seconds, "end_marker": end_marker, "limits": limits}
        timeout_reason = f"the code passed the time limit of {timeout_seconds:g} seconds"
        with self._mark_busy(), self._call_lock:
            self._is_running_code = True
            try:
                response = channel.send_request(
                    request, code.encode(errors="replace"), timeout_seconds + GRACE_SECONDS, timeout_reason
                )
            except SandboxTerminatedError as reason:
                return ExecutionResult(_format_logs(logs, [f"The sandbox ended: {reason}. {_STATE_LOST_NOTE}"]))
            finally:
                self._is_running_code = False
        notes = []
        if response.get("failure") == "time":
            notes.append(f"Stopped: {timeout_reason}. {_STATE_RETAINED_NOTE}")
        if response.get("failure") == "memory":
            notes.append(
                f"Stopped: the code ran out of memory, of which it has {self.settings.memory_mb} MB. {_STATE_RETAINED_NOTE}"
            )
        if response.get("lacks_images"):
            notes.append(f"Some charts are left out: a call shows {MAX_IMAGES}, of {MAX_FRAME_BYTES // MB} MB each.")
        changed = response.get("changed")
        paths = list(filter(_is_data_path, changed[:MAX_CHANGED_PATHS])) if isinstance(changed, list) else []
        return ExecutionResult(
            _format_logs(logs, notes),
            [image for image in channel.data_frames if image.startswith(_PNG_SIGNATURE)],
            paths,
        )

    def put_file(self, file_id: str, name: str, content: Iterable[bytes]) -> str:
        """Writes `content` under /mnt/data unless `file_id` is already there, and returns the file's path."""
        with self._mark_busy(), self._call_lock:
            if file_id not in self.paths_by_file_id:
                path = self._find_unused_path(name)
                try:
                    self._write_file(path, content)
                except Exception:
                    with suppress(SandboxFileError):
                        self._send_file_request(path, "remove")
                    raise
                self.paths_by_file_id[file_id] = path
            return self.paths_by_file_id[file_id]

    def fetch_file(self, path: str) -> Iterator[bytes]:
        """Returns the chunks of a regular file under /mnt/data. If it is unreadable, raises before iteration."""
        chunks = self._read_file(posixpath.normpath(posixpath.join(DATA_DIRECTORY, path)))
        return chain([next(chunks)], chunks)

    def kill(self) -> None:
        """Kills the process immediately. Thread-safe."""
        self._process.terminate("it was stopped")
        self._process.wait()

    def _start_process(self) -> None:
        settings = self.settings
        limits = {"RLIMIT_AS": settings.memory_mb * MB, "RLIMIT_FSIZE": settings.disk_mb * MB}
        limits |= {"RLIMIT_CORE": 0, "RLIMIT_NOFILE": 1024}
        if settings.command == "bubblewrap":
            command = bubblewrap.build_command(settings)
            # Only for bubblewrap: containers without a user namespace would share one process count.
            limits["RLIMIT_NPROC"] = settings.processes + bubblewrap.OVERHEAD_TASK_COUNT
        elif os.name == "posix":
            command = list(settings.command)
        else:
            raise SandboxError("The sandbox cannot start on Windows. Run the app under WSL or in a Linux container.")
        runner_source = files(__package__).joinpath("runner.py").read_text(encoding="utf-8")
        logs = OutputBuffer(2000)
        self._process.start(
            [*command, "-c", runner_source], settings.command == "bubblewrap", self._find_termination_reason
        )
        try:
            timeout_reason = f"it did not respond in {RESPONSE_TIMEOUT_SECONDS} seconds"
            response = Channel(self._process, logs).send_request(
                {"method": "start", "limits": limits}, b"", RESPONSE_TIMEOUT_SECONDS, timeout_reason
            )
            if "error" in response:
                raise SandboxTerminatedError(_sanitize_text(response["error"]))
        except SandboxTerminatedError as reason:
            output = logs.to_text().strip()
            advice = bubblewrap.get_startup_advice(output) if settings.command == "bubblewrap" else _COMMAND_ADVICE
            cause = f"{reason}, with the output: {output.rstrip('.')}" if output else reason
            raise SandboxError(f"The sandbox cannot start: {cause}. {advice}") from None

    def _find_termination_reason(self, pid: int) -> str | None:
        if not self.is_busy and time.monotonic() - self.last_used_at > IDLE_TIMEOUT_SECONDS:
            return "it was idle for too long"
        return (
            self._usage_monitor.find_exceeded_limit(pid, self._is_running_code or not self._is_started)
            if self._usage_monitor
            else None
        )

    @contextmanager
    def _mark_busy(self) -> Iterator[None]:
        self._active_calls.append(None)
        try:
            yield
        finally:
            self.last_used_at = time.monotonic()
            self._active_calls.pop()

    def _find_unused_path(self, name: str) -> str:
        """Returns a path with the base name of `name`, with a numeric suffix if another file id uses that path."""
        name = "".join(filter(str.isprintable, name.replace("\\", "/").rpartition("/")[2]))
        stem, extension = posixpath.splitext(name if name.strip(". ") else "file")
        stem, extension = stem.encode()[:200].decode(errors="ignore"), extension[:10]
        paths = (f"{DATA_DIRECTORY}/{stem}{f'-{number}' if number > 1 else ''}{extension}" for number in count(1))
        return next(path for path in paths if path not in self.paths_by_file_id.values())

    def _write_file(self, path: str, content: Iterable[bytes]) -> None:
        self._send_file_request(path, "write", is_first=True)
        size = 0
        for chunk in content:
            size += len(chunk)
            self._validate_file_size(path, size)
            for start in range(0, len(chunk), MB):
                self._send_file_request(path, "write", chunk[start : start + MB], is_first=False)

    def _read_file(self, path: str) -> Iterator[bytes]:
        if not _is_data_path(path):
            raise SandboxFileError(
                f"Cannot read {_sanitize_text(path)} in the sandbox: it is not under {DATA_DIRECTORY}."
            )
        with self._mark_busy():
            for offset in count(0, MB):
                response, chunk = self._send_file_request(path, "read", offset=offset, count=MB)
                reported_size = response.get("size")
                self._validate_file_size(
                    path, max(offset + len(chunk), reported_size if isinstance(reported_size, int) else 0)
                )
                yield chunk[:MB]
                if len(chunk) < MB:
                    return

    def _validate_file_size(self, path: str, size: int) -> None:
        if size > self.settings.file_mb * MB:
            raise SandboxFileError(f"{path} is over the sandbox's limit of {self.settings.file_mb} MB (file_mb).")

    def _send_file_request(
        self, path: str, method: str, data: bytes = b"", **arguments: Any
    ) -> tuple[dict[str, Any], bytes]:
        """Calls the runner's `method` on `path`, and returns the JSON response and its data."""
        channel = Channel(self._process, OutputBuffer(0), max_frames=1)
        try:
            with self._call_lock:
                response = channel.send_request(
                    {"method": method, "path": path, **arguments}, data, RESPONSE_TIMEOUT_SECONDS, "it did not respond"
                )
        except SandboxTerminatedError as reason:
            raise SandboxFileError(f"Cannot {method} {path}, because the sandbox ended: {reason}.") from None
        if "error" in response:
            raise SandboxFileError(f"Cannot {method} {path} in the sandbox: {_sanitize_text(response['error'])}.")
        return response, b"".join(channel.data_frames)


_COMMAND_ADVICE = (
    "The `sandbox` command must end in Python 3.9 or later, pass standard input on (`docker run -i`), "
    f"use no terminal, and have a writable directory {DATA_DIRECTORY}."
)


def _is_data_path(path: object) -> bool:
    if not isinstance(path, str) or len(path) > 1024 or not path.isprintable():
        return False
    return path.startswith(f"{DATA_DIRECTORY}/") and posixpath.normpath(path) == path


def _sanitize_text(text: object) -> str:
    return "".join(filter(str.isprintable, text[:200])) if isinstance(text, str) else "no reason was given"


def _format_logs(logs: OutputBuffer, notes: list[str]) -> str:
    text = logs.to_text()
    separator = "\n" if notes and text and not text.endswith("\n") else ""
    return text + separator + "".join(f"[{note}]\n" for note in notes)


MIN_IDLE_SECONDS = 5
"""The minimum idle time before a sandbox can be evicted, since its caller often makes another call at once."""
POOL_TIMEOUT_SECONDS = 15
"""The maximum wait for a free slot when `max_alive` sandboxes exist."""


@dataclass
class _PoolState:
    """One process's sandboxes."""

    by_key: dict[tuple[str, ...], Sandbox] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=lambda: threading.Lock())


_get_pool_state = cache_per_process(_PoolState)


class SandboxPool:
    """The live sandboxes by key. A sandbox is never shared between keys or reused for another key."""

    def get_or_start(self, key: tuple[str, ...], settings: SandboxSettings) -> Sandbox:
        """Returns the sandbox for `key`. Starts an empty one if the previous one ended or `settings` changed."""
        deadline = time.monotonic() + POOL_TIMEOUT_SECONDS
        while not (sandbox := self._find_or_add_sandbox(key, settings)):
            if time.monotonic() > deadline:
                raise SandboxError(
                    f"All {settings.max_alive} sandboxes are busy. Try again, or raise `max_alive` under [sandbox]."
                )
            time.sleep(0.05)
        sandbox.start()
        return sandbox

    def find(self, key: tuple[str, ...]) -> Sandbox | None:
        """Returns the sandbox for `key`, if any, without starting one."""
        return _get_pool_state().by_key.get(key)

    def discard(self, key: tuple[str, ...]) -> None:
        """Kills the sandbox for `key`, if any, even if it is busy."""
        with _get_pool_state().lock:
            sandbox = _get_pool_state().by_key.pop(key, None)
        if sandbox:
            sandbox.kill()

    def _find_or_add_sandbox(self, key: tuple[str, ...], settings: SandboxSettings) -> Sandbox | None:
        """Returns the sandbox for `key`, possibly not yet started, or None if the pool is full."""
        state = _get_pool_state()
        with state.lock:
            by_key = state.by_key = {key: sandbox for key, sandbox in state.by_key.items() if sandbox.is_alive}
            if existing := by_key.get(key):
                if existing.settings == settings or existing.is_busy:
                    existing.last_used_at = time.monotonic()
                    return existing
                by_key.pop(key).kill()
            while len(by_key) >= settings.max_alive:
                idle_cutoff = time.monotonic() - MIN_IDLE_SECONDS
                idle_keys = [
                    key
                    for key, sandbox in by_key.items()
                    if not sandbox.is_busy and sandbox.last_used_at <= idle_cutoff
                ]
                if not idle_keys:
                    return None
                by_key.pop(min(idle_keys, key=lambda key: by_key[key].last_used_at)).kill()
            by_key[key] = Sandbox(settings)
            return by_key[key]


sandboxes = SandboxPool()
