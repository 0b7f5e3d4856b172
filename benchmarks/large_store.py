"""Measures commands, endpoints and console pages on stores of 1,000,000 messages or threads, and memory over many runs.

Usage: large_store.py [transfers] [endpoints] [memory] [commands] [console] [thread_list]

`endpoints` needs the store that `transfers` imports. Two environment variables are optional:

- BENCH_STORE_PATH: a file from store_builder.py. `commands` and `console` copy it instead of building a store.
- BENCH_EMPTY_STORE_URL: an empty store, such as a PostgreSQL database, for `thread_list`.
"""

import gc
import html
import http.cookiejar
import io
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, redirect_stdout
from functools import partial
from unittest import mock

import psutil
import store_builder
from bench import QUESTION, drain_stream, main, measure_medians, report_result
from store_builder import LONG_THREAD_ID, RARE_WORD, THREAD_COUNTS_BY_TENANT

import shim
from shim.model.inputs import Paging
from shim.model.objects import Thread
from shim.store import listing
from shim.store.database import open_database
from shim.store.repository import open_repository

LIST_OPTIONS = [
    "",
    "--metadata customer=0",
    "--metadata plan=pro",
    "--metadata plan=none",
    "--older-than 30d",
    "--older-than 365d",
    "--newer-than 30d",
    "--failed",
    "--failed --metadata customer=0",
    "--text invoice",
    LONG_THREAD_ID,
    f"{LONG_THREAD_ID} --after 1450000_460000",
]
FULL_SCAN_OPTIONS = [f"--text {RARE_WORD}", "--text Привет", "--text annotations", "--text 'invoice ma card'"]
"""A rare word, non-Latin text, a stored field's name, and common words that are never adjacent."""
ERASE_OPTIONS = ["--older-than 80d", "--older-than 80d --yes --no-vacuum", "--metadata customer=9000 --yes"]

LONG_THREAD_PATH = f"/threads/{LONG_THREAD_ID}"
CONSOLE_PATHS = [
    "/threads", "/threads?metadata=customer%3D0", "/threads?metadata=plan%3Dpro", "/threads?age=newer-30d",
    "/threads?age=older-30d", "/threads?failed=yes", "/threads?text=refund", f"/threads/thread_{0:024}",
    LONG_THREAD_PATH, "/assistants", "/assistants/asst_0", "/playground/asst_0", "/failures",
    "/rollout?span=hour", "/rollout?span=day", "/rollout?span=week", "/rollout?span=month",
    "/comparisons", "/comparisons/comparison_0",
]  # fmt: skip
PAGINATED_PATHS = ["/threads", LONG_THREAD_PATH]
FULL_SCAN_PATH = f"/threads?text={RARE_WORD}"

# label: (owners, order, the cursor's position as a fraction of the threads)
THREAD_LIST_CASES = {
    "first page": (["caller"], "desc", None),
    "from the middle": (["caller"], "asc", 0.5),
    "among threads of one second": (["caller"], "desc", 0.2),
    "past deleted threads": (["caller"], "asc", 0.6),
    "a project with few threads": (["rare"], "desc", None),
    "all owners": (None, "asc", 0.5),
}


def time_call(function, *arguments):
    """Returns the duration of the call in milliseconds."""
    start = time.perf_counter()
    function(*arguments)
    return (time.perf_counter() - start) * 1000


def profile_subprocess(store_path, *arguments):
    """Runs `shim` with `arguments`. Returns its duration in seconds and its peak memory in megabytes."""
    start = time.perf_counter()
    environment = {**os.environ, "SHIM_STORE": f"sqlite:///{store_path}"}
    process = subprocess.Popen([sys.executable, "-m", "shim", *arguments], env=environment, stdout=subprocess.DEVNULL)
    peak_bytes = 0
    while process.poll() is None:  # `ru_maxrss` would include this process's memory at the fork.
        peak_bytes = max(peak_bytes, psutil.Process(process.pid).memory_info().rss)
        time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - start, peak_bytes / 1e6


def measure_transfers(bench):
    def measure_command(label, store_name, *arguments):
        seconds, megabytes = profile_subprocess(bench.directory / store_name, *arguments)
        report_result("1,000,000 messages", label, "s", None, seconds, maximum=60)
        report_result("1,000,000 messages", f"{label}, memory", "MB", None, megabytes, maximum=300)

    data_path = bench.directory / "data"
    for label, write_rows, store_name in (
        ("import CSV", store_builder.write_csv, "large.db"),
        ("import one JSON array", store_builder.write_json, "json.db"),
    ):
        with data_path.open("w", newline="") as file:
            write_rows(file)
        measure_command(label, store_name, "import", data_path)
    measure_command("export", "large.db", "export", data_path)


def build_operations(client, thread_id):
    beta = client.beta
    assistant = beta.assistants.create(model="text-3-0")
    ids = {"thread_id": thread_id, "assistant_id": assistant.id}
    message = beta.threads.messages.create(thread_id, **QUESTION)
    run = beta.threads.runs.create_and_poll(**ids)
    last_ten = {"type": "last_messages", "last_messages": 10}

    def add_message():
        return beta.threads.messages.create(thread_id, **QUESTION)

    return {
        "add a message": add_message,
        "list a page": lambda: beta.threads.messages.list(thread_id),
        "retrieve a run": lambda: beta.threads.runs.retrieve(run.id, thread_id=thread_id),
        "list a run's messages": lambda: beta.threads.messages.list(thread_id, run_id=run.id),
        "list steps": lambda: beta.threads.runs.steps.list(run.id, thread_id=thread_id),
        "list runs": lambda: beta.threads.runs.list(thread_id, limit=1),
        "list assistants": lambda: beta.assistants.list(limit=1),
        "update a message": lambda: beta.threads.messages.update(message.id, thread_id=thread_id, metadata={}),
        "add and delete a message": lambda: beta.threads.messages.delete(add_message().id, thread_id=thread_id),
        "create and delete a thread": lambda: beta.threads.delete(beta.threads.create(messages=[QUESTION]).id),
        "a run on the last 10": lambda: drain_stream(
            beta.threads.runs.create(stream=True, truncation_strategy=last_ten, **ids)
        ),
    }


def measure_endpoints(bench):
    large_client = shim.OpenAI(base_url=bench.url, api_key="k", store=f"sqlite:///{bench.directory}/large.db")
    small_operations = build_operations(
        bench.setup_client, bench.setup_client.beta.threads.create(messages=[QUESTION] * 20).id
    )
    large_operations = build_operations(large_client, LONG_THREAD_ID)
    for label in small_operations:
        samplers = (partial(time_call, operations[label]) for operations in (small_operations, large_operations))
        report_result("Large store", label, "ms", *measure_medians(41, *samplers), max_ratio=2)
    durations = (profile_subprocess(bench.directory / name, "status")[0] for name in ("store.db", "large.db"))
    report_result("Large store", "`shim status`", "s", *durations, max_ratio=2)


def measure_memory(bench):
    assistant = bench.setup_client.beta.assistants.create(model="text-20-0")
    megabytes = []
    for run_count in (1000, 9000):
        for _ in range(run_count):
            drain_stream(
                bench.setup_client.beta.threads.create_and_run(
                    assistant_id=assistant.id, thread={"messages": [QUESTION]}, stream=True
                )
            )
        gc.collect()
        megabytes.append(psutil.Process().memory_info().rss / 1e6)
    report_result("Memory", "after 10,000 runs, against 1,000", "MB", *megabytes, max_ratio=1.05)


def copy_realistic_store(bench, name):
    """Returns the URL of a new copy of the realistic store, which is built on first use."""
    source_path = os.environ.get("BENCH_STORE_PATH") or bench.directory / "realistic.db"
    if not os.path.exists(source_path):
        store_builder.build_realistic_store(source_path)
    return f"sqlite:///{shutil.copyfile(source_path, bench.directory / name)}"


def measure_commands(bench):
    """Runs `shim threads` and `shim erase` in this process, which excludes Python's startup time."""
    from shim.cli.main import app  # A top-level import would raise the baseline of `measure_memory`.

    def time_command(command):
        with redirect_stdout(io.StringIO()):
            return time_call(run_command, command)

    def run_command(command):
        assert not app(shlex.split(command), standalone_mode=False)

    with mock.patch.dict(os.environ, SHIM_STORE=copy_realistic_store(bench, "commands.db")):
        for options in LIST_OPTIONS:
            median = statistics.median(time_command(f"threads {options}") for _ in range(5))
            report_result("`shim threads`", options, "ms", None, median, maximum=200)
        for options in FULL_SCAN_OPTIONS:
            report_result("`shim threads`", options, "ms", None, time_command(f"threads {options}"))
        for options in ERASE_OPTIONS:
            report_result("`shim erase`", options, "ms", None, time_command(f"erase {options}"))


def measure_console(bench):
    store_url = copy_realistic_store(bench, "console.db")
    store_builder.add_comparisons(store_url)
    command = [sys.executable, "-m", "shim", "console", "--port", "0"]
    environment = os.environ | {"SHIM_STORE": store_url}
    with subprocess.Popen(command, cwd=bench.directory, env=environment, stdout=subprocess.PIPE, text=True) as console:
        try:
            time_console_pages(console.stdout.readline().split()[1])
        finally:
            console.terminate()


def time_console_pages(login_url):
    from shim.console.pages import (
        SEARCH_TIMEOUT_SECONDS,
    )  # A top-level import would raise the baseline of `measure_memory`.

    cookies = urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar())
    opener, origin = urllib.request.build_opener(cookies, urllib.request.ProxyHandler({})), login_url.partition("/?")[0]
    opener.open(login_url).read()

    def fetch_page(path):
        return opener.open(origin + path).read().decode()

    def time_page(path, round_count=5):
        return measure_medians(round_count, partial(time_call, fetch_page, path))[0]

    for path in CONSOLE_PATHS:
        report_result("Console", f"`{path}`", "ms", None, time_page(path), maximum=200)
    for path in PAGINATED_PATHS:
        next_path = html.unescape(re.search(r'href="([^"]+)" rel="(?:next|prev)"', fetch_page(path))[1])
        report_result("Console", f"`{path}`, second page", "ms", None, time_page(next_path), maximum=200)
    label = f"`{FULL_SCAN_PATH}`, which stops after {SEARCH_TIMEOUT_SECONDS} s"
    report_result("Console", label, "ms", None, time_page(FULL_SCAN_PATH, 1))


def measure_thread_list(bench):
    """Compares one page of the thread list among 1,000 threads and among 1,000,000."""

    def read_page(tenant, owners, paging):
        with open_repository(database, tenant, write=False) as repository:
            assert len(listing.list_page(repository, Thread, listing.build_owner_groups(owners), paging).items) == 20

    def time_page(tenant, owners, order, fraction):
        """Returns the minimum of 5 samples, because a page takes less time than one scheduler time slice."""
        paging = Paging(20, order, after=fraction and f"thread_{int(fraction * THREAD_COUNTS_BY_TENANT[tenant])}")
        return min(time_call(read_page, tenant, owners, paging) for _ in range(5))

    store_url = os.environ.get("BENCH_EMPTY_STORE_URL") or f"sqlite:///{bench.directory}/threads.db"
    with closing(open_database(store_url)) as database:
        store_builder.add_empty_threads(database)
        for label, case in THREAD_LIST_CASES.items():
            samplers = (partial(time_page, tenant, *case) for tenant in THREAD_COUNTS_BY_TENANT)
            report_result("A page of threads", label, "ms", *measure_medians(30, *samplers), max_ratio=2)


if __name__ == "__main__":
    main(measure_transfers, measure_endpoints, measure_memory, measure_commands, measure_console, measure_thread_list)
