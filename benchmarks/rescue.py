"""`shim import --all` on a fake project of 10,000 threads, killed halfway and run again, against one thread at a time.

Each thread has two runs, one of which calls a function, and so takes four requests.

Every response takes 300 ms. After 1,400 requests in a ten-second window, the project responds with 429 and a
`Retry-After` for the rest of the window. It runs in a subprocess, `rescue.py serve THREAD_COUNT`, because a child's
peak memory would include that of the process that started it.
"""

import base64
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import ProxyHandler, build_opener

from bench import report_result

from shim.testing import Backend, HttpError

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.legacy_runs import add_tool_round
from tests.support.legacy_service import LegacyService

THREAD_COUNT = 10_000
BASELINE_THREAD_COUNT = 100
AGENT_COUNT = 20
THREADS_PER_FILE = 100
FIRST_CREATED_AT = 1_750_000_000
RESPONSE_SECONDS = 0.3
WINDOW_SECONDS = 10
MAX_REQUESTS_PER_WINDOW = 1400


def generate_project(backend, thread_count):
    """Returns a project whose ids and contents depend only on `thread_count`."""
    project = LegacyService(backend, "foundry")
    agent_ids = [project.add_assistant("gpt-4o")["id"] for _ in range(AGENT_COUNT)]
    for number in range(thread_count):
        thread_id, agent_id = project.add_thread(f"Question {number}. " * 30), agent_ids[number % AGENT_COUNT]
        project.create_run({"assistant_id": agent_id}, thread_id)
        add_tool_round(project, thread_id, agent_id, f"Output {number}. " * 30)
        if number % THREADS_PER_FILE == 0:
            file_id = f"assistant-{number}"
            project.add_chart(thread_id, file_id, file_id.encode() * 5000)
        runs = project.runs[thread_id]
        steps = [step for run in runs for step in project.steps[run["id"]]]
        for item in [project.threads[thread_id], *project.messages[thread_id], *runs, *steps]:
            item["created_at"] = FIRST_CREATED_AT + number
    return project


class RateLimiter:
    """Delays and throttles requests, and counts the message lists that are not throttled."""

    def __init__(self):
        self.statistics = {"throttled": 0, "threads": 0, "first_time": None, "last_time": None}
        self._request_counts = Counter()
        self._lock = threading.Lock()

    def intercept_request(self, request):
        window, elapsed_seconds = divmod(time.monotonic(), WINDOW_SECONDS)
        with self._lock:
            self._request_counts[window] += 1
            is_throttled = self._request_counts[window] > MAX_REQUESTS_PER_WINDOW
        time.sleep(RESPONSE_SECONDS)
        with self._lock:
            if is_throttled:
                self.statistics["throttled"] += 1
                retry_after = max(math.ceil(WINDOW_SECONDS - elapsed_seconds - RESPONSE_SECONDS), 1)
                return HttpError(429, "Rate limit exceeded.", headers={"retry-after": str(retry_after)})
            if "/messages" in request.path:
                self.statistics["threads"] += 1
                self.statistics["last_time"] = time.time()
                self.statistics["first_time"] = self.statistics["first_time"] or time.time()
        return None


def serve_project(thread_count):
    """Prints the project's URL, and serves it until stdin is closed."""
    with Backend() as backend:
        project, limiter = generate_project(backend, thread_count), RateLimiter()
        project.intercept = limiter.intercept_request
        backend.on("GET", "/statistics", lambda request: limiter.statistics)
        print(project.url, flush=True)
        sys.stdin.read()


@contextmanager
def start_project(thread_count):
    """Yields the project's URL and a directory for the store."""
    command = [sys.executable, __file__, "serve", str(thread_count)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server,
        tempfile.TemporaryDirectory() as directory,
    ):
        yield server.stdout.readline().strip(), directory


def fetch_statistics(url):
    with build_opener(ProxyHandler({})).open(urljoin(url, "/statistics")) as response:
        return json.load(response)


def start_shim(directory, *arguments):
    environment = {**os.environ, "SHIM_STORE": f"sqlite:///{directory}/store.db", "TOKEN": "token-for-benchmark"}
    command = [sys.executable, "-m", "shim", *arguments]
    return subprocess.Popen(command, cwd=directory, env=environment, stdout=sys.stderr)


def start_rescue(url, directory, *options):
    return start_shim(directory, "import", "--from", url, "--all", "--key-env", "TOKEN", *options)


def measure_seconds_per_thread():
    """Sends one request at a time. Start-up, lists and files are excluded, which favours this baseline."""
    with start_project(BASELINE_THREAD_COUNT) as (url, directory):
        assert start_rescue(url, directory, "--parallel", "1").wait() == 0
        statistics = fetch_statistics(url)
        return (statistics["last_time"] - statistics["first_time"]) / (BASELINE_THREAD_COUNT - 1)


def verify_store(directory):
    """Asserts that an export contains exactly the project's objects: each once, and messages in order."""
    assert start_shim(directory, "export", "export.jsonl").wait() == 0
    exported = {
        "shim.assistant": [],
        "shim.thread": [],
        "shim.message": [],
        "shim.run": [],
        "shim.step": [],
        "shim.chunk": [],
    }
    for record in map(json.loads, Path(directory, "export.jsonl").read_text().splitlines()):
        exported.get(record["object"], []).append(record.get("value", record))
    with Backend() as backend:
        project = generate_project(backend, THREAD_COUNT)

    assert sorted(assistant["id"] for assistant in exported["shim.assistant"]) == sorted(project.assistants)
    assert sorted(thread["id"] for thread in exported["shim.thread"]) == sorted(project.threads)
    expected_messages = [message for id in sorted(project.threads) for message in project.messages[id]]
    actual_messages = sorted(exported["shim.message"], key=lambda message: message["thread_id"])
    for actual, expected in zip(actual_messages, expected_messages, strict=True):
        assert all(actual[key] == expected[key] for key in ("id", "thread_id", "created_at", "role", "content")), actual
    assert sorted(run["id"] for run in exported["shim.run"]) == sorted(project.steps)
    expected_step_ids = [step["id"] for steps in project.steps.values() for step in steps]
    assert sorted(step["id"] for step in exported["shim.step"]) == sorted(expected_step_ids)
    outputs = [call["output"] for step in exported["shim.step"] for call in step.get("calls", [])]
    assert sorted(outputs) == sorted(f"Output {number}. " * 30 for number in range(THREAD_COUNT))
    files = sorted((chunk["file_id"], base64.b64decode(chunk["base64"])) for chunk in exported["shim.chunk"])
    assert files == sorted(project.files.items())


def main():
    baseline = measure_seconds_per_thread() * THREAD_COUNT
    with start_project(THREAD_COUNT) as (url, directory):
        start = time.perf_counter()
        first_rescue = start_rescue(url, directory)
        while fetch_statistics(url)["threads"] < THREAD_COUNT / 2:
            assert first_rescue.poll() is None
            time.sleep(0.1)
        first_rescue.kill()
        first_rescue.wait()
        _, status, usage = os.wait4(start_rescue(url, directory).pid, 0)
        seconds = time.perf_counter() - start
        assert status == 0
        throttled_count = fetch_statistics(url)["throttled"]
        verify_store(directory)
    case = f"{THREAD_COUNT:,} threads, a kill and {throttled_count:,} throttled requests; none lost or duplicated"
    report_result("Rescue, against one at a time", case, "s", baseline, seconds, max_ratio=0.05)
    report_result("Rescue, peak memory", "the run after the kill", "MB", None, usage.ru_maxrss / 1024)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve_project(int(sys.argv[2]))
    else:
        main()
