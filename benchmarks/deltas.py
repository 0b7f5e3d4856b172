"""Measures CPU time per delta through each entry point."""

import importlib.util
import os
from functools import partial

import openai
from bench import IS_OPENAI_3, LITELLM_OFFLINE, QUESTION, drain_stream, main, measure_medians, report_result

import shim

BURST, PACED = (5000, 0, 11), (150, 50, 3)  # (delta count, deltas per second, round count)
BURST_TARGET = 0.75 if IS_OPENAI_3 else 0.35
CLIENT_KINDS = ("sync", "async")


def measure_per_delta(bench, count, round_count, baseline, candidate, model=None):
    """Returns the CPU microseconds per delta of `baseline` and `candidate`. With a `model`, `candidate` gets a run's
    ids.
    """

    def sample_candidate():
        ids = bench.prepare_run(model) if model else {}
        return bench.measure_cpu(lambda: candidate(**ids))

    return [
        seconds / count * 1e6
        for seconds in measure_medians(round_count, lambda: bench.measure_cpu(baseline), sample_candidate)
    ]


def compare_streams(bench, kind, delta_type, count, rate, round_count):
    sdk_client, client = bench.create_clients(kind)
    model = f"{delta_type}-{count}-{rate}"
    return measure_per_delta(
        bench,
        count,
        round_count,
        lambda: drain_stream(sdk_client.responses.create(model=model, input="Go.", stream=True)),
        lambda **ids: drain_stream(client.beta.threads.runs.create(stream=True, **ids)),
        model,
    )


def measure_burst(bench, shape=BURST, label="burst", target=BURST_TARGET):
    for kind in CLIENT_KINDS:
        for delta_type in ("text", "call"):
            costs = compare_streams(bench, kind, delta_type, *shape)
            report_result("Stream", f"{kind}, {delta_type}, {label}", "µs", *costs, max_ratio=target)


def measure_paced(bench):
    count, rate, round_count = PACED
    measure_burst(bench, (count, rate, 9), "paced", target=0.95)  # One round's ratio can vary by 25%.
    sdk_client = bench.create_clients("sync")[0]

    def read_bytes():
        with sdk_client.responses.with_streaming_response.create(
            model=f"text-{count}-{rate}", input="", stream=True
        ) as response:
            drain_stream(response.iter_bytes())

    (seconds,) = measure_medians(round_count, lambda: bench.measure_cpu(read_bytes))
    report_result("Reading the bytes alone", "sync, paced", "µs", seconds / count * 1e6, None)


def measure_lengths(bench):
    for count, round_count in ((500, 21), (50_000, 3)):
        report_result(
            "Stream",
            f"sync, text, {count:,} deltas",
            "µs",
            *compare_streams(bench, "sync", "text", count, 0, round_count),
        )


def stream_with_handler(client, **ids):
    """Streams a run through the SDK's event handler."""

    async def stream_async():
        async with client.beta.threads.runs.stream(**ids) as stream:
            await stream.until_done()

    if isinstance(client, openai.AsyncOpenAI):
        return stream_async()
    with client.beta.threads.runs.stream(**ids) as stream:
        return stream.until_done()


def dispatch_stream(client, model):
    async def dispatch_async():
        await shim.dispatch(await stream, openai.AsyncAssistantEventHandler())

    stream = client.responses.create(model=model, input="Go.", stream=True)
    return (
        dispatch_async()
        if isinstance(client, openai.AsyncOpenAI)
        else shim.dispatch(stream, openai.AssistantEventHandler())
    )


def compare_callbacks(bench, kind, label, count, rate, round_count):
    sdk_client, client = bench.create_clients(kind)
    model, case = f"text-{count}-{rate}", f"{kind}, {label}"

    def stream_prerendered():
        return stream_with_handler(sdk_client, thread_id="thread", assistant_id=model)

    def stream_responses(wrap_stream=lambda stream: stream):
        return drain_stream(sdk_client.responses.create(model=model, input="Go.", stream=True), wrap_stream)

    def sample_handler():
        ids = bench.prepare_run(model)
        return bench.measure_cpu(lambda: stream_with_handler(client, **ids))

    others = (
        stream_prerendered,
        lambda: dispatch_stream(sdk_client, model),
        stream_responses,
        lambda: stream_responses(shim.translate),
    )
    seconds = measure_medians(
        round_count, sample_handler, *(partial(bench.measure_cpu, function) for function in others)
    )
    handler_cost, prerendered_cost, dispatch_cost, responses_cost, translate_cost = (
        cost / count * 1e6 for cost in seconds
    )
    report_result("Handler", case, "µs", prerendered_cost, handler_cost, max_ratio=1 if IS_OPENAI_3 else 0.6)
    report_result("`dispatch`", case, "µs", prerendered_cost, dispatch_cost, max_added=10)
    report_result("`translate`", case, "µs", responses_cost, translate_cost, max_added=10)


def measure_callbacks(bench):
    for kind in CLIENT_KINDS:
        compare_callbacks(bench, kind, "burst", 5000, 0, 5)
        compare_callbacks(bench, kind, "paced", 100, 50, 3)


def compare_dashscope(bench, label, count, rate, round_count):
    import dashscope

    dashscope.api_key, dashscope.base_http_api_url = "k", bench.url.replace("/v1", "/api/v1")
    model = f"text-{count}-{rate}"

    def stream_prerendered():
        shim.uninstall()
        return bench.measure_cpu(lambda: drain_stream(dashscope.Runs.create("thread", assistant_id=model, stream=True)))

    def sample_shim():
        shim.install(store=bench.store)
        ids = bench.prepare_run(model)
        return bench.measure_cpu(lambda: drain_stream(dashscope.Runs.create(stream=True, **ids)))

    report_result(
        "DashScope",
        label,
        "µs",
        *(cost / count * 1e6 for cost in measure_medians(round_count, stream_prerendered, sample_shim)),
        max_added=10,
    )
    shim.uninstall()


def measure_dashscope(bench):
    compare_dashscope(bench, "burst", *BURST)
    compare_dashscope(bench, "paced", *PACED)


def compare_foundry(bench, label, delta_type, count, rate, round_count):
    from azure.ai.agents import AgentsClient
    from azure.core.pipeline.policies import SansIOHTTPPolicy

    model, sdk_client = f"{delta_type}-{count}-{rate}", bench.create_clients("sync")[0]
    url = bench.url.replace("/v1", "/api/projects/p")
    agents = AgentsClient(url, "unused", authentication_policy=SansIOHTTPPolicy())
    agent_id = agents.create_agent(model=model, instructions="Be brief.").id

    def stream_run(thread_id):
        with agents.runs.stream(thread_id, agent_id=agent_id) as stream:
            stream.until_done()

    def sample_shim():
        thread_id = agents.threads.create(messages=[QUESTION]).id
        return bench.measure_cpu(lambda: stream_run(thread_id))

    def sample_rewrite():
        return bench.measure_cpu(
            lambda: drain_stream(sdk_client.responses.create(model=model, input="Go.", stream=True))
        )

    costs = (cost / count * 1e6 for cost in measure_medians(round_count, sample_rewrite, sample_shim))
    report_result("Foundry", f"{delta_type}, {label}", "µs", *costs, max_ratio=1 if rate else BURST_TARGET)


def measure_foundry(bench):
    shim.install(store=bench.store)
    for delta_type in ("text", "call"):
        compare_foundry(bench, "burst", delta_type, *BURST)
        compare_foundry(bench, "paced", delta_type, *PACED[:2], 9)
    shim.uninstall()


def compare_litellm(bench, label, count, rate, round_count):
    import litellm

    litellm.telemetry = False
    model = f"text-{count}-{rate}"
    client = bench.create_clients("async")[1]
    # LiteLLM simulates streaming for an unknown model, so the script name is in the message instead.
    options = {"model": "openai/responses/gpt-4o", "api_base": bench.url, "api_key": "k", "stream": True}
    costs = measure_per_delta(
        bench,
        count,
        round_count,
        lambda: drain_stream(litellm.acompletion(messages=[{**QUESTION, "content": model}], **options)),
        lambda **ids: drain_stream(client.beta.threads.runs.create(stream=True, **ids)),
        model,
    )
    report_result("Against LiteLLM", f"async, text, {label}", "µs", *costs, max_ratio=0.1)


def measure_litellm(bench):
    if importlib.util.find_spec("litellm"):
        os.environ.update(LITELLM_OFFLINE)
        compare_litellm(bench, "burst", 5000, 0, 5)
        compare_litellm(bench, "paced", *PACED)


if __name__ == "__main__":
    main(
        measure_burst,
        measure_paced,
        measure_lengths,
        measure_callbacks,
        measure_dashscope,
        measure_foundry,
        measure_litellm,
    )
