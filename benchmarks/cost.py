"""Compares the input tokens of a long conversation with those of a manual rewrite that sends the newest items that fit.

The backend is scripted. A token is 4 bytes of JSON, and counts as cached if it is in the prefix shared with the
previous request.
"""

import itertools
import json
import logging
import random
import warnings

import openai
from bench import report_result

import shim
from shim.testing import Backend, Call, Item, Text

TURN_COUNT = 100
CONTEXT_TOKENS = 32_000
CACHE_READ_PRICE, CACHE_WRITE_PRICE = 0.1, 1.25  # OpenAI's since gpt-5.6, relative to the base price.
WORDS = ("invoice", "refund", "account", "charge", "order", "the", "a", "of", "and", "was", "with", "month")
FUNCTION = {"name": "look_up", "parameters": {"type": "object", "properties": {}}}


def count_tokens(items):
    return len(json.dumps(items)) // 4


def generate_text(seed, min_tokens, max_tokens):
    rng = random.Random(seed)
    return " ".join(rng.choices(WORDS, k=rng.randint(min_tokens, max_tokens) * 4 // 6))


def generate_question(index, with_tools):
    kind = random.Random(index).choice(["search", "call", "plain", "plain"]) if with_tools else "plain"
    return f"{kind} {index} {generate_text(f'q{index}', 20, 200)}"


def generate_reply(body):
    last = body["input"][-1]
    user_text = next(item["content"] for item in reversed(body["input"]) if item.get("role") == "user")
    text = Text(generate_text(user_text, 100, 900), "")
    if last.get("role") == "user" and user_text.startswith("call"):
        return Call("look_up")
    if user_text.startswith("search"):
        results = [
            {"file_id": "file-1", "filename": "a.pdf", "score": 0.5, "text": generate_text(n, 800, 800)}
            for n in range(20)
        ]
        results = results if "file_search_call.results" in body.get("include", []) else None
        return [Item({"type": "file_search_call", "status": "completed", "queries": ["q"], "results": results}), text]
    return text


def run_with_shim(url, with_tools):
    client = shim.OpenAI(base_url=url, api_key="k", store="sqlite://", context_tokens=CONTEXT_TOKENS)
    assistant = client.beta.assistants.create(
        model="bench",
        tools=[{"type": "file_search"}, {"type": "function", "function": FUNCTION}],
        tool_resources={"file_search": {"vector_store_ids": ["vs_1"]}},
    )
    threads = client.beta.threads
    thread = threads.create()
    for index in range(TURN_COUNT):
        threads.messages.create(thread.id, role="user", content=generate_question(index, with_tools))
        run = list(threads.runs.create(thread.id, assistant_id=assistant.id, stream=True))[-1].data
        if run.required_action:
            (call,) = run.required_action.submit_tool_outputs.tool_calls
            outputs = [{"tool_call_id": call.id, "output": generate_text(index, 300, 3000)}]
            list(threads.runs.submit_tool_outputs(run.id, thread_id=thread.id, tool_outputs=outputs, stream=True))


def run_manual_rewrite(url, with_tools):
    """Runs the conversation on the Responses API. It requests no search results, so it replays none."""
    client = openai.OpenAI(base_url=url, api_key="k")
    exchanges = []

    def request_response():
        while count_tokens(exchanges) > CONTEXT_TOKENS:
            del exchanges[0]
        output = client.responses.create(model="bench", input=list(itertools.chain(*exchanges)), store=False).output
        for item in output:
            is_message = item.type == "message"
            message = {"type": "message", "role": "assistant", "content": item.content[0].text} if is_message else None
            exchanges[-1].append(message or item.to_dict(exclude_none=True))
        return output[-1]

    for index in range(TURN_COUNT):
        exchanges.append([{"type": "message", "role": "user", "content": generate_question(index, with_tools)}])
        if (last := request_response()).type == "function_call":
            output = generate_text(index, 300, 3000)
            exchanges[-1].append({"type": "function_call_output", "call_id": last.call_id, "output": output})
            request_response()


def count_request_tokens(run_conversation, with_tools):
    """Returns (total tokens, tokens in the prefix shared with the previous request) for each request."""
    with Backend(generate_reply) as backend:
        run_conversation(backend.url, with_tools)
    inputs = [request.body["input"] for request in backend.requests]
    rows = []
    for previous, current in itertools.pairwise([[], *inputs]):
        shared_prefix = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(previous, current, strict=False))
        rows.append((count_tokens(current), count_tokens([item for item, _ in shared_prefix])))
    return rows


def compute_totals(rows):
    sent, cached = map(sum, zip(*rows, strict=True))
    return sent, cached, cached * CACHE_READ_PRICE + (sent - cached) * CACHE_WRITE_PRICE


def measure_conversation(title, with_tools):
    results = [
        count_request_tokens(run_conversation, with_tools) for run_conversation in (run_manual_rewrite, run_with_shim)
    ]
    first_full_index = next(index for index, (sent, _) in enumerate(results[0]) if sent > 0.9 * CONTEXT_TOKENS)
    overall_totals, full_context_totals = (
        [compute_totals(rows[start:]) for rows in results] for start in (0, first_full_index)
    )
    request_count = len(results[0]) - first_full_index
    report_result(title, "tokens sent", "k", *(sent / 1000 for sent, _, _ in overall_totals))
    report_result(
        title,
        "input cost, in tokens at the base price",
        "k",
        *(cost / 1000 for _, _, cost in overall_totals),
        max_ratio=1,
    )
    report_result(
        title,
        "full context: input not cached",
        "%",
        *(100 - 100 * cached / sent for sent, cached, _ in full_context_totals),
        maximum=10,
    )
    report_result(
        title,
        "full context: capacity unused",
        "%",
        *(100 - sent / request_count / CONTEXT_TOKENS * 100 for sent, *_ in full_context_totals),
        maximum=40,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("shim").setLevel(logging.ERROR)
    measure_conversation(f"{TURN_COUNT} turns of text", with_tools=False)
    measure_conversation(f"{TURN_COUNT} turns with tools", with_tools=True)
