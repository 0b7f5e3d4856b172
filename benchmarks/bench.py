"""Shared benchmark code: clients on a new store, interleaved sampling, and the format of results."""

import asyncio
import inspect
import statistics
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import backend
import openai

import shim

IS_OPENAI_3 = int(openai.__version__.partition(".")[0]) >= 3
QUESTION = {"role": "user", "content": "Go."}
# Disables LiteLLM's telemetry and its download of the cost map.
LITELLM_OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "LITELLM_LOG": "ERROR"}


class Bench:
    def __init__(self, url, directory):
        self.url = url
        self.directory = directory
        self.store = f"sqlite:///{directory}/store.db"
        self.loop = asyncio.new_event_loop()
        self.setup_client = shim.OpenAI(base_url=url, api_key="k", store=self.store)

    def create_clients(self, kind):
        """Returns an openai client and a shim client. `kind` is "sync" or "async"."""
        name = "AsyncOpenAI" if kind == "async" else "OpenAI"
        options = {"base_url": self.url, "api_key": "k"}
        return getattr(openai, name)(**options), getattr(shim, name)(store=self.store, **options)

    def prepare_run(self, model, messages=(QUESTION,)):
        """Creates a thread and an assistant, and returns their ids as keyword arguments for `runs.create`."""
        thread = self.setup_client.post("/threads", body={"messages": list(messages)}, cast_to=object)
        return {
            "thread_id": thread["id"],
            "assistant_id": self.setup_client.beta.assistants.create(model=model, instructions="Be brief.").id,
        }

    def measure_cpu(self, function):
        """Returns the process's CPU seconds during `function`, including background threads and the store."""
        start = time.process_time()
        if inspect.isawaitable(result := function()):
            self.loop.run_until_complete(result)
        return time.process_time() - start


def drain_stream(stream, wrap_stream=lambda stream: stream):
    """Reads `stream` to its end. If `stream` is awaitable, returns a coroutine that does so."""

    async def drain_async():
        async for _ in wrap_stream(await stream):
            pass

    if inspect.isawaitable(stream):
        return drain_async()
    for _ in wrap_stream(stream):
        pass
    return None


def measure_medians(round_count, *samplers):
    """Returns each sampler's median, after a warm-up round. Samples are interleaved so that load affects all alike."""
    samples = [[sample() for sample in samplers] for _ in range(round_count + 1)][1:]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def report_result(title, case, unit, baseline, measured, *, max_ratio=None, max_added=None, maximum=None):
    """Prints one table row. Pass at most one target: `max_ratio` or `max_added` (over `baseline`), or `maximum`."""
    limit = baseline * max_ratio if max_ratio else baseline + max_added if max_added else maximum
    target = (
        f"{max_ratio}x"
        if max_ratio
        else f"+{max_added} {unit}"
        if max_added
        else f"{maximum} {unit}"
        if maximum
        else ""
    )
    result = (
        f"{measured - baseline:+,.1f} {unit}"
        if max_added
        else f"{measured / baseline:.2f}x"
        if baseline and measured
        else ""
    )
    verdict = "" if limit is None else "met" if measured <= limit else "**missed**"
    cells = [f"{value:,.1f} {unit}" if value is not None else "" for value in (baseline, measured)]
    print("|", " | ".join([title, case, *cells, result, target, verdict]), "|", flush=True)


@contextmanager
def open_bench():
    warnings.simplefilter("ignore")
    with backend.start_backend() as url, tempfile.TemporaryDirectory() as directory:
        yield Bench(url, Path(directory))


def main(*benchmarks):
    """Runs the `benchmarks` named on the command line, without their "measure_" prefix, or all of them."""
    with open_bench() as shared:
        for benchmark in benchmarks:
            if benchmark.__name__.removeprefix("measure_") in sys.argv[1:] or not sys.argv[1:]:
                benchmark(shared)
