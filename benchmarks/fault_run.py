"""Fault injection against two gateways that share one PostgreSQL database. Usage: fault_run.py [RUNS]

The script starts the database, and repeatedly kills and restarts it and the gateways. Meanwhile the backend
disconnects, stalls and throttles. Afterwards every acknowledged message must be stored exactly once, every run must
have ended, and every thread must accept a new run.
"""

import itertools
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import openai

from shim.sdk import openai_sdk
from shim.testing import Backend, Call, Cut, HttpError, Pause, Reasoning, Text

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.gateway import GatewayProcess

CLIENT_COUNT, RUNS_PER_THREAD, KILL_INTERVAL_SECONDS, TIMEOUT_SECONDS = 48, 10, 25, 1800
RESTART_INTERVAL_SECONDS = 18
POSTGRES_SCRIPT = Path(__file__).parents[1] / ".ci/postgres"
ACTIVE_STATUSES = ("queued", "in_progress", "cancelling", "requires_action")
TOOLS = [{"type": "function", "function": {"name": "lookup"}}]

counts = Counter()
counts_lock = threading.Lock()
deadline = time.monotonic() + TIMEOUT_SECONDS
rng = random.Random(1)
faults_disabled = threading.Event()


def increment_count(name):
    with counts_lock:
        counts[name] += 1


def generate_reply(request):
    faults = {
        "backend: throttled": [HttpError(429, headers={"retry-after-ms": "50"})],
        "backend: disconnected before output": [Reasoning(), Cut()],
        "backend: disconnected in text": [Text("Half", Cut())],
        "backend: disconnected in a call": [Call("lookup", '{"a', Cut())],
        "backend: stalled": [Text("Half", Pause(5))],
    }
    if rng.random() < 0.06 and not faults_disabled.is_set():
        increment_count(name := rng.choice(list(faults)))
        return faults[name]
    if request["input"][-1]["type"] == "function_call_output":
        return [Reasoning(), Text("An", Pause(0.02), f" answer {uuid.uuid4()}")]
    return [Reasoning(), Call("lookup", {"a": 1})]


class Conversation:
    def __init__(self, clients, assistant_id):
        self._clients = clients
        self._assistant_id = assistant_id
        self.acknowledged = {}
        self.id = self.retry_request(lambda threads: threads.create()).id

    def try_request(self, call):
        """Runs `call` against a random gateway. Returns None if the outcome is unknown."""
        assert time.monotonic() < deadline, f"Timed out after {TIMEOUT_SECONDS} seconds."
        try:
            return call(rng.choice(self._clients).beta.threads)
        except (openai.APIConnectionError, *openai_sdk.get_transport_error_types()):
            increment_count("client: connections lost or refused")
        except openai.APIError as error:  # A 500, or a stream's error event.
            if "cannot be used" not in error.message:
                raise
            increment_count("client: store unavailable errors")
        time.sleep(0.05)
        return None

    def retry_request(self, call):
        while (result := self.try_request(call)) is None:
            pass
        return result

    def get_latest_run(self):
        return next(iter(self.retry_request(lambda threads: threads.runs.list(self.id, limit=1)).data), None)

    def consume_stream(self, response):
        for event in response if isinstance(response, openai.Stream) else []:
            if event.event == "thread.message.completed":
                self.acknowledged[event.data.id] = event.data.content[0].text.value
        return True

    def run_turn(self):
        message = self.retry_request(
            lambda threads: threads.messages.create(self.id, role="user", content=str(uuid.uuid4()))
        )
        self.acknowledged[message.id] = message.content[0].text.value
        stream, previous_run = rng.random() < 0.5, self.get_latest_run()
        while (run := self.get_latest_run()) == previous_run:
            self.try_request(
                lambda threads: self.consume_stream(
                    threads.runs.create(self.id, assistant_id=self._assistant_id, stream=stream)
                )
            )
        while run.status in ACTIVE_STATUSES:
            if run.status == "requires_action":
                self.submit_outputs(run, stream)
            else:
                time.sleep(0.3)
            run = self.get_latest_run()
        return run.status

    def submit_outputs(self, run, stream):
        outputs = [
            {"tool_call_id": call.id, "output": "1"} for call in run.required_action.submit_tool_outputs.tool_calls
        ]
        self.try_request(
            lambda threads: self.consume_stream(
                threads.runs.submit_tool_outputs(run.id, thread_id=self.id, tool_outputs=outputs, stream=stream)
            )
        )

    def audit_thread(self):
        stored = [
            (message.id, message.content[0].text.value)
            for message in self.retry_request(lambda threads: list(threads.messages.list(self.id)))
        ]
        texts = Counter(text for _, text in stored)
        for pair in self.acknowledged.items():
            increment_count(
                "acknowledged messages: "
                + ("LOST" if pair not in stored else "stored once" if texts[pair[1]] == 1 else "DUPLICATED")
            )
        for run in self.retry_request(lambda threads: list(threads.runs.list(self.id))):
            increment_count(f"runs: {'NOT ENDED' if run.status in ACTIVE_STATUSES else run.status}")
        increment_count(f"threads: {'still work' if self.run_turn() == 'completed' else 'STUCK'}")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start_gateway(port, settings):
    """Starts a gateway, and retries like a supervisor if it exits because the database is restarting."""
    for _ in range(3):
        with suppress(AssertionError):
            return GatewayProcess(port=port, **settings).__enter__()
        increment_count("gateways that failed to start")
    return GatewayProcess(port=port, **settings).__enter__()


def control_postgres(action, directory):
    return subprocess.check_output([POSTGRES_SCRIPT, action, directory], text=True).strip()


def crash_database(directory):
    while not faults_disabled.wait(RESTART_INTERVAL_SECONDS):
        control_postgres("restart", directory)
        increment_count("database crashes")


def run_workload(store, directory, run_count):
    with Backend(generate_reply) as backend:
        settings = {
            "SHIM_STORE": store,
            "SHIM_BACKEND_URL": backend.url,
            "SHIM_BACKEND_KEY": "key",
            "SHIM_STALL_TIMEOUT": "2",
        }
        ports = [find_free_port(), find_free_port()]
        gateways = [GatewayProcess(port=port, **settings).__enter__() for port in ports]
        clients = [openai.OpenAI(base_url=f"{gateway.origin}/v1", api_key="key", max_retries=0) for gateway in gateways]
        assistant = clients[0].beta.assistants.create(model="m", tools=TOOLS)

        def kill_gateways():
            for index in itertools.cycle([0, 1]):
                if faults_disabled.wait(KILL_INTERVAL_SECONDS):
                    return
                gateways[index].process.kill()
                gateways[index].__exit__()
                increment_count("gateways killed")
                gateways[index] = start_gateway(ports[index], settings)

        def run_conversation(_):
            conversation = Conversation(clients, assistant.id)
            for _ in range(RUNS_PER_THREAD):
                conversation.run_turn()
            return conversation

        def stop_faults():
            faults_disabled.set()
            for thread in fault_threads:
                thread.join()

        fault_threads = [
            threading.Thread(target=kill_gateways),
            threading.Thread(target=crash_database, args=[directory]),
        ]
        for thread in fault_threads:
            thread.start()
        try:
            with ThreadPoolExecutor(CLIENT_COUNT) as pool:
                conversations = list(pool.map(run_conversation, range(run_count // RUNS_PER_THREAD)))
            stop_faults()
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(Conversation.audit_thread, conversations))
        finally:
            stop_faults()
            for gateway in gateways:
                with suppress(OSError):
                    gateway.__exit__()
        counts["requests rejected by the backend"] = sum(bool(request.refusal) for request in backend.requests)


def main(run_count=10_000):
    warnings.simplefilter("ignore", DeprecationWarning)
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        store = control_postgres("start", directory)
        try:
            run_workload(store, directory, int(run_count))
        finally:
            control_postgres("stop", directory)
    print(*(f"| {name} | {number:,} |" for name, number in sorted(counts.items())), sep="\n")
    print(f"{time.monotonic() - start:.0f} seconds")
    has_failed = any(word in name for name in counts for word in ("LOST", "DUPLICATED", "NOT ENDED", "STUCK"))
    return has_failed or counts["requests rejected by the backend"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
