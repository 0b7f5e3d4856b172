"""Measures latency: time to first token, completion of a polled run, and import time."""

import subprocess
import sys
import time

from bench import drain_stream, main, measure_medians, report_result

TEXT = "Could you tell me why my invoice for March shows two charges, and when the second will be refunded? "


def build_history(length):
    return [{"role": ("assistant", "user")[(length - n) % 2], "content": f"{TEXT}{n}"} for n in range(length)]


def time_first_delta(bench, open_stream, is_async):
    """Returns the milliseconds to the first delta. The rest of the stream is read but not timed."""
    arrival_times = []

    def record_arrival(event):
        if not arrival_times and (getattr(event, "event", None) or event.type).endswith(".delta"):
            arrival_times.append(time.perf_counter())

    async def drain_async():
        async for event in await open_stream():
            record_arrival(event)

    start = time.perf_counter()
    bench.loop.run_until_complete(drain_async()) if is_async else drain_stream(map(record_arrival, open_stream()))
    return (arrival_times[0] - start) * 1000


def compare_first_token(bench, kind, length, round_count):
    sdk_client, client = bench.create_clients(kind)
    # The delay after each delta prevents later deltas from competing with the first for CPU.
    model, messages, is_async = "text-2-200", build_history(length), kind == "async"

    def sample_shim():
        ids = bench.prepare_run(model, messages)
        return time_first_delta(bench, lambda: client.beta.threads.runs.create(stream=True, **ids), is_async)

    def sample_direct():
        return time_first_delta(
            bench, lambda: sdk_client.responses.create(model=model, input=messages, stream=True), is_async
        )

    # Both include the backend's 5 ms delay before the first delta.
    return [milliseconds - 5 for milliseconds in measure_medians(round_count, sample_direct, sample_shim)]


def measure_first_token(bench):
    for kind in ("sync", "async"):
        report_result(
            "First token", f"{kind}, 20 messages", "ms", *compare_first_token(bench, kind, 20, 51), max_added=3
        )
        latencies = compare_first_token(bench, kind, 2000, 9)
        report_result("First token", f"{kind}, 2,000 messages", "ms", *latencies, max_ratio=0.5)


def report_polling_lag(bench, kind):
    client = bench.create_clients(kind)[1]

    def sample_lag(delta_count):
        ids = bench.prepare_run(f"clock-{delta_count}-70")
        run = client.beta.threads.runs.create_and_poll(**ids)
        run = bench.loop.run_until_complete(run) if kind == "async" else run
        return_time = time.time()
        text = bench.setup_client.beta.threads.messages.list(run.thread_id, limit=1).data[0].content[0].text.value
        return (return_time - float(text[-18:])) * 1000

    lags = sorted([sample_lag(delta_count) for delta_count in range(2, 23)][1:])
    report_result("Polled run seen after", f"{kind}, median", "ms", None, lags[len(lags) // 2], maximum=50)
    report_result("Polled run seen after", f"{kind}, worst of 20", "ms", None, lags[-1], maximum=50)


def measure_polling(bench):
    for kind in ("sync", "async"):
        report_polling_lag(bench, kind)


def measure_startup(bench):
    def build_sampler(code):
        program = f"import time; start = time.perf_counter(); {code}; print(time.perf_counter() - start)"
        return lambda: float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", program])) * 1000

    for code in ("import shim, openai", "from shim import OpenAI"):
        report_result(
            "Import",
            f"`{code}`",
            "ms",
            *measure_medians(9, build_sampler("import openai"), build_sampler(code)),
            max_added=50,
        )
    baseline = "import openai; openai.OpenAI(api_key='k').beta.threads"
    first_use = f"import shim; shim.OpenAI(api_key='k', store='{bench.store}').beta.threads.create()"
    report_result(
        "Import", "and the first call", "ms", *measure_medians(5, build_sampler(baseline), build_sampler(first_use))
    )


if __name__ == "__main__":
    main(measure_first_token, measure_polling, measure_startup)
