"""A sync app on gunicorn's gevent worker, whenever the monkey-patching happens, with an HTTPS backend."""

import ast
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
import trustme

from shim.testing import Call, Pause, Text
from tests.support.app import wait_until
from tests.support.network import enable_tls
from tests.support.reference import ROOT
from tests.support.sql import create_store_engine, execute_sql

APP_MODULE = "tests.support.gevent_app"
REQUEST_COUNT = 8  # More than the number of workers, so that a worker must serve several at once.
MODES = ["preload", "no_preload", "preload_patched_before_import", "no_fork"]
SLOW_MODES = [pytest.param(mode, marks=pytest.mark.slow) for mode in MODES]


class Server:
    """The app's process group, and a client for it."""

    def __init__(self, mode, environment):
        self.log_path = Path("server.log")
        with socket.create_server(("127.0.0.1", 0)) as listener, self.log_path.open("w") as log_file:
            self._address, descriptor = listener.getsockname(), listener.fileno()
            arguments = ["gunicorn", "-k", "gevent", "-w", "2", "-b", f"fd://{descriptor}", f"{APP_MODULE}:app"]
            if mode == "no_fork":
                arguments = [APP_MODULE, str(descriptor)]
            elif mode != "no_preload":
                arguments.append("--preload")
            if mode == "preload_patched_before_import":
                environment["PATCH_BEFORE_IMPORT"] = "1"
            self.process = subprocess.Popen(
                [sys.executable, "-W", "ignore", "-m", *arguments],
                env={**os.environ, **environment},
                pass_fds=[descriptor],
                stderr=log_file,
                start_new_session=True,
            )

    def call(self, function_name, *arguments):
        with closing(http.client.HTTPConnection(*self._address, timeout=60)) as connection:
            connection.request("POST", f"/{function_name}", json.dumps(arguments))
            response = connection.getresponse()
            assert response.status == 200
            return json.load(response)

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.log_path.read_text())


@pytest.fixture
def pauses(backend):
    """The `Pause` of each response. Except in the warm-up, the model calls a tool and then pauses in its message."""
    pauses = []

    def respond(body):
        if "Warm-up" in json.dumps(body["input"]):
            return "Ready."
        if "Weather?" in json.dumps(body["input"]) and body["input"][-1]["type"] != "function_call_output":
            return Call("get_weather", {"city": "Oslo"})
        pauses.append(pause := Pause())
        return Text("It is", pause, " sunny.")

    backend.default = respond
    return pauses


@pytest.fixture
def executor():
    with ThreadPoolExecutor(REQUEST_COUNT) as executor:
        yield executor


@pytest.fixture
def server(request, backend, pauses, executor, tmp_path):
    enable_tls(backend, authority := trustme.CA())
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    environment = {
        "OPENAI_BASE_URL": backend.url.replace("http:", "https:"),
        "SSL_CERT_FILE": str(tmp_path / "authority.pem"),
        "PYTHONPATH": str(ROOT),
        "HOME": str(tmp_path),  # For gunicorn's control socket.
        "XDG_RUNTIME_DIR": str(tmp_path),
    }
    with closing(Server(request.param, environment)) as server:
        server.call("create_thread", "Started?")
        yield server


@pytest.mark.parametrize("server", SLOW_MODES, indirect=True)
def test_streamed_and_polled_runs_with_a_tool_round_are_concurrent(server, pauses, executor):
    function_names = ["poll_run", "stream_run"] * (REQUEST_COUNT // 2)
    statuses = [executor.submit(server.call, name, "Weather?") for name in function_names]
    wait_until(lambda: sum(pause.reached.is_set() for pause in pauses) == REQUEST_COUNT, 60)
    for pause in pauses:
        pause.release()
    assert [status.result() for status in statuses] == ["completed"] * REQUEST_COUNT


@pytest.mark.parametrize("server", SLOW_MODES, indirect=True)
def test_writes_that_wait_for_another_process_block_no_read(server, executor, store_url, tmp_path):
    thread_id = server.call("create_thread", "First")
    with create_store_engine(store_url).connect() as other_writer:
        other_writer.exec_driver_sql("update shim_threads set messages = messages")
        writes = [executor.submit(server.call, "add_message", thread_id) for _ in range(REQUEST_COUNT)]
        wait_until(lambda: len(list(tmp_path.glob("write-started-*"))) == REQUEST_COUNT)
        assert server.call("count_messages", thread_id) == 1
        assert not any(write.done() for write in writes)
    assert len({write.result() for write in writes}) == REQUEST_COUNT
    assert server.call("count_messages", thread_id) == 1 + REQUEST_COUNT


@pytest.mark.parametrize("server", SLOW_MODES, indirect=True)
def test_a_cancel_closes_the_backend_request(server, backend, pauses):
    runs = [server.call("start_run", "Hello?") for _ in range(3)]
    wait_until(lambda: sum(pause.reached.is_set() for pause in pauses) == len(runs))
    assert [server.call("cancel_run", *run) for run in runs] == ["cancelled"] * len(runs)
    wait_until(lambda: sum(request.disconnected.is_set() for request in backend.requests) == len(runs))


@pytest.mark.parametrize("server", SLOW_MODES[:3], indirect=True)
def test_a_worker_finishes_its_runs_after_sigterm(server, pauses, store_url):
    _, run_id = server.call("start_run", "Hello?")
    wait_until(lambda: pauses and pauses[0].reached.is_set())
    server.process.terminate()
    wait_until(lambda: "Waiting for 1 run(s)" in server.log_path.read_text())
    pauses[0].release()
    assert server.process.wait(30) == 0
    ((document,),) = execute_sql(store_url, "select doc from shim_runs where id = :id", id=run_id)
    assert json.loads(document)["status"] == "completed"


def find_import_time_primitives(node):
    """Yields the line of each use of `threading` or `queue` that is evaluated at import, apart from annotations."""
    match node:
        case ast.ImportFrom(module="threading" | "queue") | ast.Attribute(value=ast.Name(id="threading" | "queue")):
            yield node.lineno
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                if child is not getattr(node, "annotation", None):
                    yield from find_import_time_primitives(child)


def test_no_module_captures_a_threading_primitive_at_import():
    locations = [
        f"{path.relative_to(ROOT)}:{line_number}"
        for path in (ROOT / "shim").rglob("*.py")
        for line_number in find_import_time_primitives(ast.parse(path.read_text(encoding="utf-8")))
    ]
    assert locations == [], "Create it inside a function that `cache_per_process` wraps: see shim/runtime/process.py."
