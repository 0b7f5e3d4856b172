"""Node SDKs and a schema fuzzer against `shim serve`. Run with `make compat`."""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from shim.testing import Backend, Call, HttpError, Incomplete, Pause, Text
from tests.support.gateway import GatewayProcess
from tests.support.reference import ROOT, load_specification, needs_reference

pytestmark = pytest.mark.timeout(600)


def generate_reply(request):
    last = request["input"][-1]
    if last["type"] == "function_call_output":
        return f"It is {last['output']}."
    letters = Text(*(piece for letter in "ABCDE" for piece in (Pause(0.02), letter)))
    replies = {
        "weather": Call("get_weather", {"city": "Paris"}),
        "too long": ["Half", Incomplete()],
        "letters": letters,
    }
    return replies.get(str(last.get("content")), "Fine.")


@pytest.fixture
def gateway(tmp_path):
    with Backend(generate_reply) as backend:
        backend.on("POST", "/v1/vector_stores", lambda request: {"id": "vs_1"})
        backend.on("DELETE", "/v1/.*", lambda request: HttpError(404))
        store = f"sqlite:///{tmp_path}/store.db"
        with GatewayProcess(SHIM_BACKEND_URL=backend.url, SHIM_BACKEND_KEY="key", SHIM_STORE=store) as gateway:
            yield gateway
            assert "Traceback" not in gateway.read_log()


@pytest.mark.parametrize(("package", "version"), [("openai-4", "4.46.0"), ("openai-newest", "latest")])
def test_node_sdk_completes_runs(gateway, package, version):
    directory = ROOT / ".venvs" / f"node-{package}"
    directory.mkdir(parents=True, exist_ok=True)
    packages = [f"{package}@npm:openai@{version}", "ai@4.3", "zod@3"]
    subprocess.run(
        ["npm", "install", "--silent", "--no-audit", "--no-fund", "--prefix", directory, *packages], check=True
    )
    variables = {"PATH": os.environ["PATH"], "OPENAI_API_KEY": "key", "OPENAI_BASE_URL": f"{gateway.origin}/v1"}
    command = ["node", shutil.copy(ROOT / "compat/apps/node_app.mjs", directory), package]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "toolRound": "It is sunny.",
        "polled": "completed",
        "slowReader": "ABCDE",
        "tokenLimit": "incomplete",
        "vercel weather": "It is sunny.",
        "vercel letters": "ABCDE",
    }


@needs_reference
def test_schemathesis_gets_no_5xx(gateway, tmp_path):
    """Half of the generated ids exist, so that requests get past the 404 check."""
    beta = openai.OpenAI(base_url=f"{gateway.origin}/v1", api_key="key").beta
    thread = {"messages": [{"role": "user", "content": "weather"}]}
    run = beta.threads.create_and_run_poll(assistant_id=beta.assistants.create(model="m").id, thread=thread)
    idle_thread = beta.threads.create(**thread)
    existing_ids = {
        "assistant_id": [run.assistant_id],
        "thread_id": [run.thread_id, idle_thread.id],
        "run_id": [run.id],
        "message_id": [beta.threads.messages.list(idle_thread.id).data[0].id],
        "step_id": [beta.threads.runs.steps.list(run.id, thread_id=run.thread_id).data[0].id],
    }
    spec = copy.deepcopy(load_specification())
    spec["servers"] = []
    spec["paths"] = {path: item for path, item in spec["paths"].items() if path.startswith(("/assistants", "/threads"))}
    operations = [operation for item in spec["paths"].values() for operation in item.values()]
    for parameter in (parameter for operation in operations for parameter in operation.get("parameters", [])):
        if parameter["in"] == "path":
            parameter["schema"] = {"anyOf": [{"enum": existing_ids[parameter["name"]]}, parameter["schema"]]}
    for name in ("CreateRunRequest", "CreateThreadAndRunRequest"):
        spec["components"]["schemas"][name]["properties"]["assistant_id"] = {"enum": existing_ids["assistant_id"]}
    (tmp_path / "spec.json").write_text(json.dumps(spec))

    command = [Path(sys.executable).with_name("schemathesis"), "run", "spec.json", "--url", f"{gateway.origin}/v1"]
    command += [
        "-H",
        "Authorization: Bearer key",
        "--checks",
        "not_a_server_error",
        "--seed",
        "1",
        "--max-examples",
        "30",
    ]
    command += ["--phases", "coverage,fuzzing", "--suppress-health-check", "all"]
    reports = []
    for choice in ("--exclude-method", "--include-method"):  # Deletes run last, because they remove those objects.
        result = subprocess.run([*command, choice, "DELETE"], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-5000:]
        reports.append(result.stdout)
    print(*reports)
    assert len(operations) == 23 and "Tested: 20" in reports[0] and "Tested: 3" in reports[1]
