"""Runs the unedited samples of azure-ai-agents under `shim run`, and counts those that finish: `make samples`.

The project is the scripted backend, so this shows that shim accepts the samples' calls, not that Azure's tools work.
"""

import base64
import itertools
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from compat.environments import create_environment
from shim.testing import Backend, Call
from tests.support.foundry import configure_as_project

SDK = "azure-ai-agents==1.2.0b6"
PINS = f"{SDK} azure-ai-projects==1.0.0 aiohttp jsonref pyyaml opentelemetry-sdk azure-core-tracing-opentelemetry"
SKIPPED_SAMPLES = {"sample_agents_logic_apps.py": "not run: it calls Azure's management API itself"}

CONNECTION_ID = (
    "/subscriptions/s/resourceGroups/g/providers/Microsoft.CognitiveServices/accounts/a/projects/p/connections/c"
)
VARIABLE_NAMES = """AZURE_DATASET_NAME AZURE_DATASET_VERSION AZURE_PLAYWRIGHT_CONNECTION_NAME BING_CONFIGURATION_NAME
BING_CONNECTION_NAME BING_CUSTOM_CONNECTION_NAME BING_RESOURCE_NAME DEEP_RESEARCH_MODEL_DEPLOYMENT_NAME
FABRIC_CONNECTION_NAME MODEL_DEPLOYMENT_NAME PROJECT_OPENAPI_CONNECTION_NAME SHAREPOINT_CONNECTION_NAME
APPLICATIONINSIGHTS_CONNECTION_STRING AZURE_BLOB_URI STORAGE_QUEUE_URI STORAGE_SERVICE_ENDPONT"""
VARIABLES = {**dict.fromkeys(VARIABLE_NAMES.split(), "sample"), "AZURE_PLAYWRIGHT_CONNECTION_ID": CONNECTION_ID}

# The source distribution lacks the samples' data files.
IMAGE = base64.b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==")
SPEC = json.dumps({"openapi": "3.1.0", "info": {"title": "Sample", "version": "1"}, "paths": {}}).encode()
TEAM_KEYS = """TEAM_LEADER_INSTRUCTIONS TEAM_LEADER_INITIAL_REQUEST TEAM_LEADER_TASK_COMPLETENESS_CHECK_INSTRUCTIONS
TEAM_MEMBER_CAN_DELEGATE_INSTRUCTIONS TEAM_MEMBER_NO_DELEGATE_INSTRUCTIONS TEAM_LEADER_MODEL"""
DATA_FILES = {
    **{f"assets/{name}": IMAGE for name in ("image_file.png", "cua_screenshot.jpg", "cua_screenshot_next.jpg")},
    **{f"assets/{name}.json": SPEC for name in ("countries", "weather_openapi", "tripadvisor_openapi")},
    "assets/synthetic_500_quarterly_results.csv": b"quarter,sales\n1,2\n",
    "agents_multiagent/utils/agent_team_config.yaml": json.dumps(dict.fromkeys(TEAM_KEYS.split(), "sample")).encode(),
}


def build_example(schema, definitions):
    """Returns a value that is valid against the JSON schema `schema`."""
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    if "properties" in schema:
        return {name: build_example(subschema, definitions) for name, subschema in schema["properties"].items()}
    by_type = {"string": "sample", "integer": 1, "number": 1, "boolean": True, "array": []}
    return schema["enum"][0] if "enum" in schema else by_type.get(str(schema.get("type")), {})


def generate_reply(request):
    """Calls the first function once, and then responds in the requested format."""
    functions = [tool for tool in request.get("tools", []) if tool["type"] == "function"]
    # A team would delegate forever.
    functions = [function for function in functions if "create_task" not in function["name"]]
    if functions and request["input"][-1].get("role") == "user":
        return Call(functions[0]["name"], build_example(functions[0]["parameters"], {}))
    text_format = request.get("text", {}).get("format", {"type": "text"})
    schema = text_format.get("schema", {})
    return "An answer." if text_format["type"] == "text" else json.dumps(build_example(schema, schema.get("$defs")))


def serve_project(backend):
    """Serves connections, datasets, and files and vector stores that are ready immediately."""
    id_counter = itertools.count()

    def handle_file_request(request, *path):
        id = path[-1] if request.method != "POST" and "_" in path[-1] else f"ready_{next(id_counter)}"
        counts = {"in_progress": 0, "completed": 1, "failed": 0, "cancelled": 0, "total": 1}
        status = "processed" if path[0] == "files" else "completed"
        return {"id": id, "status": status, "deleted": True, "filename": "sample.md", "file_counts": counts, "data": []}

    for method in ("GET", "POST", "DELETE"):
        backend.on(method, r".*/openai/v1/(files|vector_stores|containers)/?(?:.*/)?(.*)", handle_file_request)
    connection = {
        "id": CONNECTION_ID,
        "name": "c",
        "type": "CognitiveSearch",
        "isDefault": True,
        "credentials": {"type": "AAD"},
    }
    backend.on("GET", ".*/connections", lambda request: {"value": [connection]})
    backend.on("GET", ".*/connections/.+", lambda request: connection)
    backend.on(
        "GET", ".*/datasets/.+", lambda request: {"id": "azureai://sample", "type": "uri_file", "dataUri": "sample"}
    )


def run_sample(sample, environment, samples):
    if sample.name in SKIPPED_SAMPLES:
        return SKIPPED_SAMPLES[sample.name]
    with tempfile.TemporaryDirectory() as directory, Backend(generate_reply) as backend:
        serve_project(backend)
        variables = {
            **VARIABLES,
            **configure_as_project(backend, Path(directory)),
            "SHIM_STORE": f"sqlite:///{directory}/store.db",
        }
        variables["PYTHONPATH"] += f"{os.pathsep}{samples.parent}"

        def run_shim(*arguments, stdin_text=""):
            command = [environment / "bin/shim", *arguments]
            return subprocess.run(
                command, input=stdin_text, env=variables, cwd=directory, capture_output=True, text=True, timeout=300
            )

        result = run_shim("run", sample, stdin_text="4\nSample\nquit\n")  # The team samples prompt for input.
        if result.returncode:
            return result.stderr.strip().splitlines()[-1].removeprefix("Message: ")
        # Most samples exit with 0 after a failed run, so this matches shim's log line.
        if failure := re.search(r"Run run_\w+ .*fail.*", result.stderr):
            return failure[0]
        return (
            "ran to the end"
            if any(request.path.endswith("/responses") for request in backend.requests)
            else "made no run"
        )


def main():
    environment = create_environment("foundry-samples", PINS)
    with tempfile.TemporaryDirectory() as directory:
        download = ["pip", "download", "-q", "--no-deps", "--no-binary", "azure-ai-agents", "-d", directory, SDK]
        subprocess.run([sys.executable, "-m", *download], check=True)
        with tarfile.open(next(Path(directory).glob("*.tar.gz"))) as archive:
            archive.extractall(directory, filter="data")
        samples = next(Path(directory).glob("*/samples"))
        for package in samples.parent.glob("azure*"):  # Prevents the source tree from shadowing the installed SDK.
            package.rename(package.with_name(f"unused-{package.name}"))
        for name, content in DATA_FILES.items():
            (samples / name).write_bytes(content)
        paths = sorted(path for path in samples.rglob("sample_*.py") if all(word in path.name for word in sys.argv[1:]))
        with ThreadPoolExecutor(4) as pool:
            outcomes = list(pool.map(lambda path: run_sample(path, environment, samples), paths))
    for outcome, count in Counter(outcomes).most_common():
        names = [path.stem for path, path_outcome in zip(paths, outcomes, strict=True) if path_outcome == outcome]
        print(f"{count:3} of {len(paths)}: {outcome}", *([] if outcome == "ran to the end" else names), sep="\n      ")


if __name__ == "__main__":
    main()
