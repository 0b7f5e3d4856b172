"""The host's handling of invalid responses from a fake runner."""

import json
import struct
import sys

import pytest

from shim.sandbox import ExecutionResult, Sandbox, SandboxFileError
from shim.settings.schema import SandboxSettings

pytestmark = pytest.mark.slow

FAKE_RUNNER_SCRIPT = """
import json, struct, sys
def receive():
    return sys.stdin.buffer.read(struct.unpack(">cI", sys.stdin.buffer.read(5))[1])
while True:
    request, _ = json.loads(receive()), receive()
    sys.stdout.buffer.write(b"J\\0\\0\\0\\2{}" if request["method"] == "start" else open("frames", "rb").read())
    sys.stdout.flush()
    print(request.get("end_marker", ""), end="", file=sys.stderr, flush=True)
"""


def build_frame(kind, data):
    return struct.pack(">cI", kind, len(data)) + data


@pytest.fixture
def answering(tmp_path):
    sandbox = Sandbox(SandboxSettings(command=[sys.executable, "-c", FAKE_RUNNER_SCRIPT], file_mb=2))

    def start_with_response(response):
        (tmp_path / "frames").write_bytes(response)
        sandbox.start()
        return sandbox

    yield start_with_response
    sandbox.kill()


INVALID_RESPONSES = {
    "text": b"hello there",
    "too long": b"D\xff\xff\xff\xff",
    "too many": build_frame(b"D", b"") * 11,
    "not an object": build_frame(b"J", b"[]"),
    "too deep": build_frame(b"J", b"[" * 100_000),
    "twice": build_frame(b"J", b"{}") * 2,
}


@pytest.mark.parametrize("name", INVALID_RESPONSES)
def test_invalid_response_terminates_the_sandbox(answering, name):
    sandbox = answering(INVALID_RESPONSES[name])
    assert "The sandbox ended: it sent an invalid response." in sandbox.run_code("1").logs
    assert not sandbox.is_alive


def test_only_png_images_and_data_directory_paths_are_returned(answering):
    paths = ["/tmp/a", "/mnt/data/../a", "/mnt/data/\0", "/mnt/data/\ud800", 5, *["/mnt/data/a"] * 1000]
    response = build_frame(b"D", b"<svg>") + build_frame(b"J", json.dumps({"changed": paths, "failure": {}}).encode())
    assert answering(response).run_code("1") == ExecutionResult("", [], ["/mnt/data/a"] * 195)
    assert answering(build_frame(b"J", b'{"changed": 5}')).run_code("1") == ExecutionResult("")


def test_unbounded_file_is_rejected_at_the_size_limit(answering):
    sandbox = answering(build_frame(b"D", bytes(2**20)) + build_frame(b"J", b'{"size": 1}'))
    with pytest.raises(SandboxFileError, match="limit of 2 MB"):
        list(sandbox.fetch_file("/mnt/data/a"))
