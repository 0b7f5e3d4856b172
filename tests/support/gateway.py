"""Runs the gateway on a real socket, in a thread or as a `shim serve` subprocess."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import openai
import uvicorn

from shim.gateway import create_app
from tests.support.app import wait_until

BACKEND_KEY = "sk-backend-key"


@contextmanager
def serve_in_thread(**settings):
    """Yields the gateway's origin."""
    config = uvicorn.Config(create_app(**settings), log_config=None, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield origin
        finally:
            server.should_exit = True
            thread.join()


class GatewayProcess:
    def __init__(self, *arguments, port=0, **environment):
        self._log_path = Path(tempfile.mkstemp(prefix="gateway-")[1])
        with self._log_path.open("w") as log_file:
            command = [sys.executable, "-m", "shim", "serve", "--port", str(port), *arguments]
            self.process = subprocess.Popen(command, env={**os.environ, **environment}, stderr=log_file)

    def read_log(self):
        return self._log_path.read_text()

    def __enter__(self):
        def match_startup_log():
            assert self.process.poll() is None, self.read_log()
            return "startup complete" in self.read_log() and re.search(r"running on (http://\S+)", self.read_log())

        self.origin = wait_until(match_startup_log, 60)[1]
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        try:
            self.process.wait(10)
        finally:
            self.process.kill()
            self._log_path.unlink()


def create_openai_client(origin, key=BACKEND_KEY):
    return openai.OpenAI(base_url=f"{origin}/v1", api_key=key, max_retries=0)
