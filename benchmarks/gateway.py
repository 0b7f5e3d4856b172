"""Compares the gateway with LiteLLM's proxy on the same backend, and measures it under 500 concurrent streams."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import uvloop
from bench import LITELLM_OFFLINE, QUESTION, main, measure_medians, report_result
from latency import build_history

KEY = "sk-bench-" + "0123456789abcdef" * 2
STREAM_COUNT, DELTAS_PER_SECOND, STREAM_SECONDS = 500, 20, 20


@contextmanager
def start_server(*command, **environment):
    """Yields the process and its port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [Path(sys.executable).with_name(command[0]), *command[1:], "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env={**os.environ, **environment}, **quiet) as process:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                assert process.poll() is None, f"{command[0]} did not start"
                time.sleep(0.2)
            yield psutil.Process(process.pid), port
        finally:
            process.kill()


def start_gateway(bench):
    return start_server("shim", "serve", SHIM_BACKEND_URL=bench.url, SHIM_BACKEND_KEY=KEY, SHIM_STORE=bench.store)


def start_litellm_proxy(bench):
    model = {"model": "openai/responses/gpt-4o", "api_base": bench.url, "api_key": "k"}
    config = bench.directory / "litellm.yaml"
    config.write_text(json.dumps({"model_list": [{"model_name": "m", "litellm_params": model}]}))
    return start_server("litellm", "--config", config, LITELLM_MASTER_KEY=KEY, **LITELLM_OFFLINE)


async def stream_request(port, path, body, on_data):
    """Posts `body` and passes each chunk to `on_data`. Uses a raw socket to minimize the client's CPU time."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = json.dumps({**body, "stream": True}).encode()
    head = f"POST /v1{path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {KEY}\r\ncontent-type: application/json\r\n"
    writer.write(f"{head}content-length: {len(content)}\r\n\r\n".encode() + content)
    assert b" 200 " in await reader.readline()
    while data := await reader.read(2**20):
        on_data(data)
        if data.endswith(b"0\r\n\r\n"):
            break
    writer.close()


def build_run_request(bench, model, messages=(QUESTION,)):
    ids = bench.prepare_run(model, messages)
    return f"/threads/{ids['thread_id']}/runs", {"assistant_id": ids["assistant_id"]}


def time_first_token(port, path, body):
    arrival_times = []
    start = time.perf_counter()
    uvloop.run(
        stream_request(port, path, body, lambda data: b' The"' in data and arrival_times.append(time.perf_counter()))
    )
    return (arrival_times[0] - start) * 1000


def measure_request_cpu(process, port, path, body):
    def read_cpu_seconds():
        return (
            sum(int(line.read_text().split()[0]) for line in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
            / 1e9
        )

    before = read_cpu_seconds()
    uvloop.run(stream_request(port, path, body, lambda data: None))
    time.sleep(0.5)  # Work that follows the last byte counts too.
    return read_cpu_seconds() - before


def measure_against_litellm(bench):
    with (
        start_gateway(bench) as (gateway_process, gateway_port),
        start_litellm_proxy(bench) as (litellm_process, litellm_port),
    ):
        model = "text-2-200"
        messages = [*build_history(20)[:-1], {**QUESTION, "content": model}]
        direct, *proxied = measure_medians(
            31,
            lambda: time_first_token(urlsplit(bench.url).port, "/responses", {"input": messages}),
            lambda: time_first_token(litellm_port, "/chat/completions", {"model": "m", "messages": messages}),
            lambda: time_first_token(gateway_port, *build_run_request(bench, model, messages)),
        )
        report_result(
            "Gateway against LiteLLM", "added to the first token", "ms", *(ms - direct for ms in proxied), max_ratio=0.5
        )

        def compare_cpu(label, count, rate):
            model = f"text-{count}-{rate}"
            chat = {"model": "m", "messages": [{**QUESTION, "content": model}]}
            costs = measure_medians(
                3,
                lambda: measure_request_cpu(litellm_process, litellm_port, "/chat/completions", chat),
                lambda: measure_request_cpu(gateway_process, gateway_port, *build_run_request(bench, model)),
            )
            report_result(
                "Gateway against LiteLLM",
                f"CPU per delta, {label}",
                "µs",
                *(s / count * 1e6 for s in costs),
                max_ratio=0.1,
            )

        compare_cpu("burst", 5000, 0)
        compare_cpu("paced", 200, 50)


def measure_under_load(bench):
    count = DELTAS_PER_SECOND * STREAM_SECONDS
    timestamp_pattern = re.compile(rb'(?:"delta":"|"text":\{"value":") *(\d+\.\d{6})"')

    async def generate_load(port, requests):
        delays = []

        def record_delays(data):
            now = time.time()
            delays.extend(now - float(sent) for sent in timestamp_pattern.findall(data))

        async def start_stream(index, path, body):
            await asyncio.sleep(index / 100)  # The streams start over 5 seconds and then overlap.
            await stream_request(port, path, body, record_delays)

        await asyncio.gather(*(start_stream(index, *request) for index, request in enumerate(requests)))
        return sorted(delays)[len(delays) * 99 // 100] * 1000, len(delays)

    model = f"clock-{count}-{DELTAS_PER_SECOND}"
    direct, _ = uvloop.run(generate_load(urlsplit(bench.url).port, [("/responses", {"model": model})] * STREAM_COUNT))
    with start_gateway(bench) as (process, port):
        uvloop.run(generate_load(port, [build_run_request(bench, "clock-2-0")]))
        p99, received = uvloop.run(generate_load(port, [build_run_request(bench, model) for _ in range(STREAM_COUNT)]))
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1000
    case = f"{STREAM_COUNT} streams at {DELTAS_PER_SECOND} a second"
    assert received == STREAM_COUNT * count, f"{STREAM_COUNT * count - received} deltas were lost"
    report_result("Gateway, one worker", f"{case}, none lost: p99 delay", "ms", direct, p99, maximum=25)
    report_result("Gateway, one worker", f"{case}: peak memory", "MB", None, peak, maximum=300)


if __name__ == "__main__":
    main(measure_against_litellm, measure_under_load)
