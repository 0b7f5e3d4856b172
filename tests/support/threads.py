"""Helpers that create, fill and list threads."""

import json

from tests.support.app import get_input_texts
from tests.support.commands import run_shim_command

SECONDS_PER_DAY = 86400
CONTEXT_OVERFLOW_ERROR = ("Your input exceeds the context window of this model.", "context_length_exceeded")


def list_thread_ids(*options):
    status, output = run_shim_command("threads", "--json", *options)
    assert status == 0, output
    return [thread["id"] for thread in json.loads(output)["threads"]]


def create_thread(client, text="Hi", **metadata):
    return client.beta.threads.create(messages=[{"role": "user", "content": text}], metadata=metadata).id


def stream_final_run(chat, question, **options):
    chat.add_message(question)
    return chat.stream_run(**options)[-1].data


def fill_thread(chat, count, text="word " * 20):
    chat.id = chat.client.post(
        "/threads",
        cast_to=object,
        body={"messages": [{"role": "user", "content": f"{n} {text}"} for n in range(count)]},
    )["id"]


def get_message_numbers(request):
    return [int(line.split()[0]) for line in get_input_texts(request) if line[0].isdigit()]
