"""A WSGI app that creates and uses its client at import. Each request calls the function that its path names.

As a script, it patches after the import and serves without a fork, on the socket whose descriptor is its argument.
"""

import json
import os
import socket
import sys
import tempfile

if os.environ.get("PATCH_BEFORE_IMPORT"):
    import gevent.monkey

    gevent.monkey.patch_all()

import shim
from tests.support.app import WEATHER_TOOL, build_tool_outputs

client = shim.OpenAI(api_key="sk-first-key", max_retries=0)
threads = client.beta.threads
assistant_id = client.beta.assistants.create(model="test-model", tools=[WEATHER_TOOL]).id


def create_thread(content):
    return threads.create(messages=[{"role": "user", "content": content}]).id


def poll_run(content):
    thread_id = create_thread(content)
    run = threads.runs.create_and_poll(thread_id=thread_id, assistant_id=assistant_id, poll_interval_ms=50)
    if run.status == "requires_action":
        run = threads.runs.submit_tool_outputs_and_poll(
            run_id=run.id, thread_id=thread_id, tool_outputs=build_tool_outputs(run), poll_interval_ms=50
        )
    return run.status


def stream_run(content):
    thread_id = create_thread(content)
    run = list(threads.runs.create(thread_id, assistant_id=assistant_id, stream=True))[-1].data
    if run.status == "requires_action":
        events = threads.runs.submit_tool_outputs(
            run.id, thread_id=thread_id, tool_outputs=build_tool_outputs(run), stream=True
        )
        run = list(events)[-1].data
    return run.status


def start_run(content):
    run = threads.runs.create(create_thread(content), assistant_id=assistant_id)
    return [run.thread_id, run.id]


def cancel_run(thread_id, run_id):
    threads.runs.cancel(run_id, thread_id=thread_id)
    return threads.runs.poll(run_id, thread_id=thread_id, poll_interval_ms=50).status


def add_message(thread_id):
    os.close(tempfile.mkstemp(prefix="write-started-", dir=".")[0])
    return threads.messages.create(thread_id, role="user", content="Concurrent").id


def count_messages(thread_id):
    return len(threads.messages.list(thread_id, limit=100).data)


def app(environ, start_response):
    arguments = json.loads(environ["wsgi.input"].read())
    body = json.dumps(globals()[environ["PATH_INFO"][1:]](*arguments)).encode()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


assert poll_run("Warm-up") == "completed"  # Creates the locks, pools and connections that the patch makes unusable.

if __name__ == "__main__":
    import gevent.monkey

    gevent.monkey.patch_all()
    from gevent.pywsgi import WSGIServer

    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.setblocking(False)
    WSGIServer(listener, app).serve_forever()
