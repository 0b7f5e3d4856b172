"""Measures the time to first token on a thread that fills llama.cpp's context. Usage: full_thread.py BASE_URL

The server has one slot, so samples are not interleaved: each client would evict the other's prompt cache.
"""

import logging
import statistics
import sys
import time
import warnings

import openai
from bench import report_result
from latency import build_history

import shim

TURN_COUNT = 24
TOKEN_BUDGET = 1536  # shim's input budget for a context of 2,048 tokens.
OPTIONS = {"model": "smol", "instructions": "You are a helpful assistant.", "temperature": 0}
MAX_OUTPUT_TOKENS = 24


def time_first_text(stream, start, get_text):
    """Returns the seconds from `start` to the first text delta, and the complete text."""
    arrivals = [(time.perf_counter(), text) for event in stream if (text := get_text(event))]
    return arrivals[0][0] - start, "".join(text for _, text in arrivals)


def run_manual_rewrite(url):
    client, messages = openai.OpenAI(base_url=url, api_key="k"), build_history(61)[:-1]
    for question in build_history(2 * TURN_COUNT - 1)[::2]:
        messages.append(question)
        while sum(len(message["content"]) // 4 + 4 for message in messages) > TOKEN_BUDGET:
            del messages[:2]
        start, items = time.perf_counter(), [{"type": "message", **message} for message in messages]
        stream = client.responses.create(input=items, max_output_tokens=MAX_OUTPUT_TOKENS, stream=True, **OPTIONS)
        latency, text = time_first_text(stream, start, lambda event: getattr(event, "delta", None))
        messages.append({"role": "assistant", "content": text})
        yield latency


def run_with_shim(url):
    client = shim.OpenAI(base_url=url, api_key="k", store="sqlite://")
    assistant, threads = client.beta.assistants.create(**OPTIONS), client.beta.threads
    thread = threads.create(messages=build_history(61)[:-1])

    def get_delta_text(event):
        return event.event == "thread.message.delta" and event.data.delta.content[0].text.value

    for question in build_history(2 * TURN_COUNT - 1)[::2]:
        threads.messages.create(thread.id, **question)
        start = time.perf_counter()
        stream = threads.runs.create(
            thread.id, assistant_id=assistant.id, max_completion_tokens=MAX_OUTPUT_TOKENS, stream=True
        )
        yield time_first_text(stream, start, get_delta_text)[0]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("shim").setLevel(logging.ERROR)
    latencies = [list(run_turns(sys.argv[1])) for run_turns in (run_manual_rewrite, run_with_shim)]
    report_result(
        "First token on a full thread", "llama.cpp, median", "s", *map(statistics.median, latencies), max_ratio=0.2
    )
    report_result("First token on a full thread", "llama.cpp, mean", "s", *map(statistics.mean, latencies))
