"""Objects that live in forked processes, so that a test can kill one and replace it without paying for imports.

The parent of those processes is a single-threaded server, `python -m tests.support.random_walk.processes SOCKET_PATH`.
"""

import gc
import importlib
import inspect
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path

PRELOADED_MODULES = (
    "azure.ai.agents",
    "shim.cli.serve",
    "shim.cli.transfer",
    "shim.clients.installation",
    "sqlalchemy.dialects.sqlite",
    "tests.support.random_walk.apps",
)


class ProcessKilledError(Exception):
    """The process that was handling a call received SIGKILL."""


class Clock:
    """`time.time` plus an offset that all processes share: the size of the file `path`, which changes atomically."""

    def __init__(self, path=None):
        self.path, self._get_real_time = path, time.time

    def get_time(self):
        return self._get_real_time() + (os.stat(self.path).st_size if self.path else 0)

    def advance(self, seconds):
        os.truncate(self.path, os.stat(self.path).st_size + seconds)


class ForkedProcess:
    """A process that contains `factory(*arguments)`. It has the caller's working directory and environment."""

    def __init__(self, socket_path, clock_path, factory, *arguments):
        self.is_killed = False
        self._connection = Client(socket_path)
        self._pid = self._connection.recv()
        self._connection.send((os.getcwd(), dict(os.environ), clock_path, factory, arguments))

    def call(self, method_name, *arguments):
        """Returns the method's result or raises its exception. A generator's items arrive as they are produced."""
        with self._detect_kill():
            self._connection.send((method_name, arguments))
        kind, value = self._receive_message()
        return self._receive_items() if kind == "generator" else value

    def kill(self):
        if not self.is_killed:
            self.is_killed = True
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def close(self):
        self.kill()
        self._connection.close()

    def _receive_items(self):
        while (message := self._receive_message())[0] == "item":
            yield message[1]

    def _receive_message(self):
        with self._detect_kill():
            kind, value = self._connection.recv()
        if kind == "error":
            raise value
        return kind, value

    @contextmanager
    def _detect_kill(self):
        try:
            yield
        except (EOFError, ConnectionError):
            if self.is_killed:
                raise ProcessKilledError from None
            raise


@contextmanager
def start_fork_server(socket_path, log_path, **environment):
    """`environment` contains the variables that shim must find at start-up. All processes write to `log_path`."""
    command = [sys.executable, "-m", __name__, socket_path]
    options = {"cwd": Path(__file__).parents[3], "env": {**os.environ, **environment}, "stdout": subprocess.PIPE}
    with open(log_path, "a") as log_file, subprocess.Popen(command, stderr=log_file, **options) as server:
        try:
            assert server.stdout.readline() == b"ready\n", Path(log_path).read_text()
            yield
        finally:
            server.kill()


def _serve_forks(socket_path):
    clock = Clock()
    time.time = clock.get_time  # Before the imports, some of which store a reference to this function.
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    if os.environ.get("TEST_POSTGRES_URL"):
        importlib.import_module("sqlalchemy.dialects.postgresql")
        importlib.import_module("psycopg")
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the children.
    with Listener(socket_path) as listener:
        print("ready", flush=True)
        while True:
            with listener.accept() as connection:
                if os.fork() == 0:
                    _run_child(connection, clock)


def _run_child(connection, clock):
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        connection.send(os.getpid())
        directory, environment, clock.path, factory, arguments = connection.recv()
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        target = factory(*arguments)
        while True:
            method_name, arguments = connection.recv()
            _handle_call(connection, getattr(target, method_name), arguments)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _handle_call(connection, method, arguments):
    try:
        result = method(*arguments)
        if inspect.isgenerator(result):
            connection.send(("generator", None))
            for item in result:
                connection.send(("item", item))
            result = None
        connection.send(("result", result))
    except Exception as error:
        error.add_note(traceback.format_exc())
        connection.send(("error", error))


if __name__ == "__main__":
    _serve_forks(sys.argv[1])
