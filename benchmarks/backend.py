"""The benchmarks' backend, which runs in a subprocess and sends one realistic event per HTTP chunk.

A script name anywhere in the request selects the response. "text-500-0" is 500 text deltas with no delay, and
"call-200-50" is a function call whose arguments arrive in 200 deltas at 50 per second. Each delta of "clock" is its
send time. A run on an Assistants path gets the same deltas as a prerendered stream in that dialect.
"""

import asyncio
import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache

from shim.dialects import dashscope_rendering as dashscope
from shim.dialects import openai_rendering as openai
from shim.testing.script import Call, Text, generate_response_events
from shim.translation.standalone import StandaloneRun

WORDS = re.findall(r" \S+", " The quick brown fox, jumping over 12 lazy dogs, said héllo.")
TIMESTAMP_PLACEHOLDER = "#" * 18
SCRIPT_PATTERN = re.compile(rb"(text|call|clock)-(\d+)-(\d+)")


def encode_json(value):
    return json.dumps(value, separators=(",", ":")).encode()


@cache
def build_chunks(kind, count, dialect):
    words = [TIMESTAMP_PLACEHOLDER if kind == "clock" else WORDS[index % len(WORDS)] for index in range(count)]
    part = Call("note", '{"text":"', *words[2:], '"}') if kind == "call" else Text(*words, "")
    events = [
        event for event in generate_response_events([part], {"model": "bench", "input": ""}) if event.get("delta") != ""
    ]
    if dialect is None:
        frames = [
            openai.format_sse_frame(e["type"], encode_json({**e, "sequence_number": n})) for n, e in enumerate(events)
        ]
    else:
        run = StandaloneRun({}, time.time, dialect.generate_id, (), "", "")
        rendered = filter(
            None,
            (dialect.render_event(run_event, "r" * 36) for event in events for run_event in run.translate_event(event)),
        )
        frames = [
            *(dialect.format_sse_frame(name, encode_json(data)) for name, data in rendered),
            dialect.format_sse_frame("done", b"[DONE]"),
        ]
    return [b"%x\r\n%s\r\n" % (len(frame), frame) for frame in frames]


async def handle_connection(reader, writer):
    try:
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            if not head.startswith(b"post"):  # LiteLLM requests the list of models.
                writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
                continue
            body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            kind, count, rate = SCRIPT_PATTERN.search(body).groups()
            dialect = None if b"/responses" in head else dashscope if b"/api/v1" in head else openai
            await send_chunks(writer, build_chunks(kind.decode(), int(count), dialect), int(rate), kind == b"clock")
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def send_chunks(writer, chunks, rate, has_timestamps):
    writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
    for chunk in chunks:
        if rate and b".delta\n" in chunk:
            await asyncio.sleep(1 / rate)
        writer.write(
            chunk.replace(TIMESTAMP_PLACEHOLDER.encode(), b"%18.6f" % time.time()) if has_timestamps else chunk
        )
    writer.write(b"0\r\n\r\n")
    await writer.drain()


async def serve_requests():
    server = await asyncio.start_server(handle_connection, "127.0.0.1", 0, backlog=1024, limit=2**24)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # Returns when the parent process exits.


@contextmanager
def start_backend():
    """Yields the base URL."""
    with subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        finally:
            process.kill()


if __name__ == "__main__":
    import uvloop

    uvloop.run(serve_requests())
