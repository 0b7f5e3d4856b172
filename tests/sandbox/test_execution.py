"""Code execution in a sandbox, and its results."""

import sys

import pytest

from shim.sandbox import ExecutionResult, sandboxes
from shim.settings.schema import SandboxSettings

pytestmark = pytest.mark.slow
PNG = b"\x89PNG\r\n\x1a\n"


def test_calls_behave_like_notebook_cells(sandbox):
    assert sandbox.run_code("x = 20\ndef double(n): return 2 * n") == ExecutionResult("")
    assert sandbox.run_code("print('答案')\ndouble(x) + 2").logs == "答案\n42\n"
    assert [sandbox.run_code(code).logs for code in ("'a'", "None", "x;", "", "# only words")] == [
        "'a'\n",
        "",
        "",
        "",
        "",
    ]
    assert (
        sandbox.run_code("import pickle; pickle.loads(pickle.dumps(double))(4), __name__").logs == "(8, '__main__')\n"
    )


def test_exception_prints_only_user_frames_and_retains_variables(sandbox):
    logs = sandbox.run_code("x = 1\nprint('before')\nraise KeyError('k')").logs
    assert logs.splitlines() == [
        "before",
        "Traceback (most recent call last):",
        '  File "<call 1>", line 3, in <module>',
        "    raise KeyError('k')",
        "KeyError: 'k'",
    ]
    for code, error in [("1 +", "SyntaxError"), ("raise SystemExit(2)", "SystemExit: 2"), ("input()", "EOFError")]:
        assert sandbox.run_code(code).logs.splitlines()[-1].startswith(error)
    assert sandbox.run_code("x").logs == "1\n"


def test_output_of_all_streams_is_ordered_and_does_not_corrupt_frames(sandbox):
    code = r"import os; print('a'); os.write(1, b'J\0\xff\n'); os.system('echo c; echo d >&2; cat'); os.write(2, b'e');"
    assert sandbox.run_code(code).logs == "a\nJ\ufffd\ufffd\nc\nd\ne"
    for code in (
        "import sys; sys.stdout.close(); os.closerange(0, 100)",
        "import io; sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "if os.fork(): os.wait()",
    ):
        assert sandbox.run_code(code).logs == ""
        assert sandbox.run_code("1 + 1").logs == "2\n"


@pytest.mark.parametrize(
    ("code", "reason"), [("os._exit(3)", "it exited with status 3"), ("os.abort()", "its Python died of SIGABRT")]
)
def test_runner_crash_is_reported_in_the_result(sandbox, code, reason):
    note = "All variables are lost, and so are the files that the code made."
    assert (
        sandbox.run_code(f"import os; print('last'); {code}").logs == f"last\n[The sandbox ended: {reason}. {note}]\n"
    )
    assert not sandbox.is_alive
    assert reason in sandbox.run_code("1").logs


def test_pandas_reads_files_and_matplotlib_charts_are_captured(pandas_sandbox_setting):
    sandbox = sandboxes.get_or_start(("a",), SandboxSettings(**pandas_sandbox_setting))
    path = sandbox.put_file("file-1", "sales.csv", [b"city,sales\nOslo,3\n", b"Oslo,4\nRome,5\n"])
    code = f"import pandas; sums = pandas.read_csv({path!r}).groupby('city').sales.sum(); sums.to_csv('sums.csv')"
    assert sandbox.run_code(code) == ExecutionResult("", [], ["/mnt/data/sums.csv"])
    assert b"".join(sandbox.fetch_file("/mnt/data/sums.csv")) == b"city,sales\nOslo,7\nRome,5\n"

    result = sandbox.run_code("""
import matplotlib; matplotlib.use("Agg")
import matplotlib.pyplot as plt
sums.plot.bar(); plt.show()
plt.plot([1, 2]); plt.gcf().show()
plt.plot([3, 1]); plt.savefig("closed.png"); plt.close()
plt.pie([1, 2]); plt.figure();
""")
    assert [image[:8] for image in set(result.images)] == [PNG] * 3
    assert result.changed_paths == ["/mnt/data/closed.png"]
    assert "Warning" not in result.logs
    assert sandbox.run_code("plt.plot([1]); 1 / 0").images == sandbox.run_code("1").images == []

    result = sandbox.run_code("for n in range(11): plt.figure(figsize=(1, 1)).text(0, 0, n)")
    assert (len(result.images), result.logs) == (10, "[Some charts are left out: a call shows 10, of 4 MB each.]\n")


def test_app_pandas_works_with_only_its_dependencies_mounted(pandas_sandbox_setting, monkeypatch):
    monkeypatch.setattr(sys, "executable", pandas_sandbox_setting["python"] or sys.executable)
    result = sandboxes.get_or_start(("a",), SandboxSettings()).run_code("import pandas; pandas.Series([1, 2]).plot();")
    assert [image[:8] for image in result.images] == [PNG], result.logs
