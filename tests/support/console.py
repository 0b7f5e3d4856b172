"""Runs the console in a subprocess, and a browser that can reach only 127.0.0.1."""

import html
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from typing import NamedTuple

from shim.console.editor import normalize_form_text

ORIGIN, TOKEN = "http://127.0.0.1:8765", "the-token"
BING_TOOL = {"type": "bing_grounding", "bing_grounding": {"search_configurations": [{"connection_id": "c"}]}}

CHROMIUM_FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]  # fmt: skip


class RunningConsole(NamedTuple):
    link: str
    origin: str
    token: str


@contextmanager
def start_console(*arguments, cwd=None, port=0, **environment):
    """Runs `shim ARGUMENTS --port PORT`. On exit, asserts that the log contains neither the token nor a traceback."""
    command = [sys.executable, "-m", "shim", *arguments, "--port", str(port)]
    with tempfile.TemporaryFile("w+") as stderr_file:
        options = {"stdout": subprocess.PIPE, "stderr": stderr_file, "text": True}
        with subprocess.Popen(command, cwd=cwd, env=os.environ | environment, **options) as process:
            try:
                match = next(
                    filter(None, (re.search(r"(http://\S+)/\?token=(\S+)", line) for line in process.stdout)), None
                )
                if match:
                    yield RunningConsole(match[0], match[1], match[2])
            finally:
                process.terminate()
            stderr_file.seek(0)
            log = process.stdout.read() + stderr_file.read()
    assert match and match[2] not in log and "Traceback" not in log, log


@contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "The console's tests need chromium on PATH."
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS) as browser,
    ):
        yield browser


def parse_form(page):
    """Returns the form fields of `page` as a browser would submit them."""
    inputs = re.findall(r'<input[^>]* name="([^"]+)"[^>]* value="([^"]*)"', page.text)
    textareas = re.findall(r'<textarea[^>]* name="([^"]+)"[^>]*>\n(.*?)</textarea>', page.text, re.DOTALL)
    return {name: normalize_form_text(html.unescape(text)).replace("\n", "\r\n") for name, text in inputs + textareas}
