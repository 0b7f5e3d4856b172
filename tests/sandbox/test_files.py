"""File transfer to and from a sandbox."""

import os

import pytest

from shim.sandbox import SandboxFileError
from shim.sandbox.process import MB

pytestmark = pytest.mark.slow


def test_file_content_round_trips(sandbox):
    for size in (0, MB, 2 * MB + 5):
        content = os.urandom(size)
        assert b"".join(sandbox.fetch_file(sandbox.put_file(str(size), "a.bin", [content[:7], content[7:]]))) == content
    assert list(sandbox.paths_by_file_id.values()) == ["/mnt/data/a.bin", "/mnt/data/a-2.bin", "/mnt/data/a-3.bin"]
    assert sandbox.put_file("0", "other", [b"x"]) == "/mnt/data/a.bin"
    assert not sandbox.is_busy


def test_file_name_is_sanitized_into_the_data_directory(sandbox):
    names = {
        "../../tmp/x.csv": "x.csv",
        "C:\\a\\报告.txt": "报告.txt",
        "..": "file",
        "a\0\nb": "ab",
        "é" * 300: "é" * 100,
    }
    for name, expected in names.items():
        assert sandbox.put_file(name, name, [b"1"]) == f"/mnt/data/{expected}"


def test_changed_paths_are_the_regular_files_that_the_call_wrote(sandbox):
    for name in ("same", "edited"):
        sandbox.put_file(name, name, [b"1"])
    code = """
import os
os.mkdir("d"); os.symlink("same", "link")
for path in ("edited", "d/new", "/tmp/elsewhere"): open(path, "w").write("22")
"""
    assert sandbox.run_code(code).changed_paths == ["/mnt/data/d/new", "/mnt/data/edited"]
    assert sandbox.run_code("1").changed_paths == []


def test_fetch_rejects_missing_linked_special_oversized_and_outside_files(start_sandbox):
    sandbox = start_sandbox(file_mb=1)
    sandbox.run_code("""
import os
open("/tmp/a", "w").write("a"); open("big", "wb").write(bytes(2**20 + 1))
os.symlink("/tmp/a", "link"); os.symlink("/tmp", "directory"); os.mkfifo("pipe")
""")
    for path, reason in {
        "/mnt/data/missing": "No such file",
        "/mnt/data/link": "it is a link",
        "/mnt/data/directory/a": "is behind one",
        "/mnt/data/pipe": "not a regular file",
        "/mnt/data/big": "limit of 1 MB",
        "/mnt/data/../../tmp/a": "not under /mnt/data",
    }.items():
        with pytest.raises(SandboxFileError, match=reason):
            sandbox.fetch_file(path)
    assert (sandbox.is_alive, sandbox.is_busy) == (True, False)


@pytest.mark.parametrize(("limit", "reason"), [("file_mb", "limit of 1 MB"), ("disk_mb", "too large|No space")])
def test_oversized_file_leaves_no_partial_file(start_sandbox, limit, reason):
    sandbox = start_sandbox(**{limit: 1})
    with pytest.raises(SandboxFileError, match=reason):
        sandbox.put_file("file-1", "big", [bytes(MB), b"x"])
    assert (sandbox.paths_by_file_id, sandbox.run_code("import os; os.listdir()").logs) == ({}, "[]\n")
