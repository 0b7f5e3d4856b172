"""The program that runs inside a sandbox. It is passed as source text and needs only Python 3.9's standard library.

A frame is a kind byte, a length and a payload. A request is one JSON frame and one DATA frame. A response is any number
of DATA frames and one JSON frame. All output of the executed code goes to standard error, so that it cannot corrupt the
frames and the host still receives it if the runner crashes.
"""

from __future__ import annotations

import ast
import contextlib
import errno
import fcntl
import importlib.machinery
import io
import json
import linecache
import os
import resource
import select
import signal
import stat
import struct
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any

DATA_DIRECTORY = "/mnt/data"


class TimeLimit(BaseException):
    """Raised when a call times out. It is not an `Exception`, because the executed code often catches those."""


class ChartCollector:
    """The PNG images of one call, and the import hook that patches `pyplot.show` to capture them."""

    def __init__(self) -> None:
        self.images: list[bytes] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "matplotlib.pyplot" else None
        if spec:
            exec_module = spec.loader.exec_module

            def load_and_patch(pyplot: Any) -> None:
                exec_module(pyplot)
                pyplot.show = lambda *_, **__: self.capture_open_figures()
                pyplot.Figure.show = lambda figure, *_, **__: self.capture_figure(figure)

            spec.loader.exec_module = load_and_patch
        return spec

    def capture_figure(self, figure: Any) -> None:
        sys.modules["matplotlib.pyplot"].close(figure)  # First, so that an unrenderable figure fails only once.
        if figure.axes or figure.images or figure.texts or figure.artists:
            image = io.BytesIO()
            figure.savefig(image, format="png", bbox_inches="tight")
            self.images.append(image.getvalue())

    def capture_open_figures(self) -> None:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            for number in pyplot.get_fignums():
                self.capture_figure(pyplot.figure(number))


class Runner:
    """The request loop. Each public method except `serve` handles the requests whose `method` is its name."""

    def __init__(self) -> None:
        # High descriptors avoid accidental writes by the code, and close-on-exec hides them from its subprocesses.
        reader, writer, self._output_fd = (fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 200) for fd in (0, 1, 2))
        self._reader, self._writer = os.fdopen(reader, "rb"), os.fdopen(writer, "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._pid, self._call_count, self._charts = os.getpid(), 0, ChartCollector()
        self._code_module = types.ModuleType("__main__")

    def serve(self) -> None:
        while True:
            request, data = json.loads(self._read_frame()), self._read_frame()
            try:
                response = getattr(self, request.pop("method"))(data, **request)
            except OSError as error:
                response = {"error": error.strerror or str(error)}
            self._write_frame(b"J", json.dumps(response or {}).encode())

    def start(self, _: bytes, limits: dict[str, int]) -> dict[str, Any]:
        if not os.access(DATA_DIRECTORY, os.W_OK):
            raise OSError(f"it has no writable directory {DATA_DIRECTORY}")
        os.chdir(DATA_DIRECTORY)
        for name, limit in limits.items():
            hard_limit = resource.getrlimit(getattr(resource, name))[1]
            limit = limit if hard_limit == resource.RLIM_INFINITY else min(limit, hard_limit)
            resource.setrlimit(getattr(resource, name), (limit, limit))
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # The OOM killer selects this process before the app.
        # Each thread of a numeric library counts against the limits on memory and processes.
        os.environ.update(MPLBACKEND="Agg", OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", MALLOC_ARENA_MAX="2")
        sys.path[:] = [*filter(None, sys.path), DATA_DIRECTORY]  # Last, so that an attachment cannot replace a library.
        sys.meta_path.insert(0, self._charts)
        self._runner_module = sys.modules["__main__"]  # This reference keeps the runner's globals alive.
        sys.modules["__main__"] = self._code_module  # pickle looks up the code's functions there.
        return {}

    def write(self, data: bytes, path: str, is_first: bool) -> None:
        if is_first:
            self.remove(b"", path)
        with open(path, "ab") as file:
            file.write(data)

    def remove(self, _: bytes, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

    def read(self, _: bytes, path: str, offset: int, count: int) -> dict[str, Any]:
        if os.path.realpath(path) != path:
            raise OSError("it is a link, or is behind one")
        if not stat.S_ISREG(os.lstat(path).st_mode):
            raise OSError("it is not a regular file")
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            file.seek(offset)
            self._write_frame(b"D", file.read(count))
            return {"size": os.fstat(file.fileno()).st_size}

    def run(self, code: bytes, timeout_seconds: float, end_marker: str, limits: dict[str, int]) -> dict[str, Any]:
        previous_states = dict(_iter_file_states())
        os.dup2(self._output_fd, 1)  # The previous call may have closed or replaced these descriptors.
        os.dup2(self._output_fd, 2)
        stream = io.FileIO(1, "w", closefd=False)
        sys.stdout = sys.stderr = io.TextIOWrapper(stream, "utf-8", "backslashreplace", write_through=True)
        failure = self._execute_with_timeout(code.decode(errors="replace"), timeout_seconds)
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        images, self._charts.images = self._charts.images, []
        sent_images = [image for image in images if len(image) <= limits["image_bytes"]][: limits["images"]]
        for image in sent_images:
            self._write_frame(b"D", image)
        changed = sorted(path for path, state in _iter_file_states() if previous_states.get(path) != state)
        os.write(self._output_fd, end_marker.encode())
        return {
            "changed": changed[: limits["changed"]],
            "failure": failure,
            "lacks_images": len(sent_images) < len(images),
        }

    def _execute_with_timeout(self, code: str, timeout_seconds: float) -> str | None:
        """Runs `code` and captures its charts. Returns "time" or "memory" if that limit stopped it, otherwise None."""
        signal.signal(signal.SIGALRM, _raise_time_limit)
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
                self._execute_code(code)
                self._charts.capture_open_figures()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
                if os.getpid() != self._pid:  # A child that the code forked must not also respond.
                    os._exit(0)
        except BaseException as error:
            self._print_traceback(error)
            with contextlib.suppress(Exception):  # A partial chart would appear in the next call.
                sys.modules["matplotlib.pyplot"].close("all")
            return "time" if isinstance(error, TimeLimit) else "memory" if isinstance(error, MemoryError) else None
        return None

    def _execute_code(self, code: str) -> None:
        self._call_count += 1
        name = f"<call {self._call_count}>"
        linecache.cache[name] = (len(code), None, code.splitlines(True), name)
        tree: Any = compile(code, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        ends_in_expression = tree.body and isinstance(tree.body[-1], ast.Expr) and not code.rstrip().endswith(";")
        last_expression = ast.Expression(tree.body.pop().value) if ends_in_expression else None
        exec(compile(tree, name, "exec", dont_inherit=True), vars(self._code_module))
        if (
            last_expression
            and (value := eval(compile(last_expression, name, "eval", dont_inherit=True), vars(self._code_module)))
            is not None
        ):
            print(repr(value))

    def _print_traceback(self, error: BaseException) -> None:
        """Prints the traceback of `error` without the runner's frames."""
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if frame.filename != "<string>"]
        with open(self._output_fd, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as output:
            output.writelines(report.format())

    def _read_frame(self) -> bytes:
        if len(header := self._reader.read(5)) < 5:
            os._exit(0)
        return self._reader.read(struct.unpack(">cI", header)[1])

    def _write_frame(self, kind: bytes, data: bytes) -> None:
        self._writer.write(struct.pack(">cI", kind, len(data)) + data)
        self._writer.flush()


def _raise_time_limit(*_: object) -> None:
    raise TimeLimit


def _iter_file_states() -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields each regular file under `DATA_DIRECTORY`, with the `stat` fields that reveal a modification."""
    for directory, subdirectories, names in os.walk(DATA_DIRECTORY):
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        for path in (os.path.join(directory, name) for name in names):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := os.lstat(path)).st_mode):
                    yield path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _supervise_runner(runner_pid: int) -> None:
    """Exits when the runner exits, and kills the runner when the host closes standard input.

    Killing a client such as `docker run` leaves its container running, and CPU-bound code could starve a monitoring
    thread inside the runner's process.
    """

    def kill_on_disconnect() -> None:
        poll = select.poll()
        poll.register(0, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
        poll.poll()
        os.killpg(0, signal.SIGKILL)
        os._exit(1)  # PID 1 of a container does not receive that signal.

    threading.Thread(target=kill_on_disconnect, daemon=True).start()
    while (wait_result := os.wait())[0] != runner_pid:
        pass
    status = os.waitstatus_to_exitcode(wait_result[1])
    os._exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    with contextlib.suppress(OSError):
        os.setpgid(0, 0)
    if child := os.fork():
        _supervise_runner(child)
    try:
        Runner().serve()
    except MemoryError:  # The code's variables leave too little memory to build a response.
        os._exit(errno.ENOMEM)
