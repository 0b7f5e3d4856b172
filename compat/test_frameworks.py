"""Runs unedited framework programs under `shim run`, each in a separate environment. Run with `make compat`."""

import os
import subprocess

import pytest

from compat.environments import ROOT, create_environment
from shim.testing import Backend, Call, HttpError
from tests.support.foundry import configure_as_project

# name: (program, conversation count, pinned requirements)
FRAMEWORKS = {
    "langchain-1": ("langchain_app", 3, "langchain-classic==1.1.0 langchain-community==0.4.2 langchain-openai==1.8.11"),
    "langchain-0.3": ("langchain_app", 3, "langchain==0.3.30 langchain-community==0.3.31 langchain-openai==0.3.35"),
    "llama-index": ("llama_index_app", 1, "llama-index-agent-openai==0.4.12"),
    "autogen": ("autogen_app", 1, "autogen-ext[openai]==0.7.5 autogen-agentchat==0.7.5"),
    "semantic-kernel": ("semantic_kernel_app", 2, "semantic-kernel==1.45.0"),
    "agency-swarm": ("agency_swarm_app", 2, "agency-swarm==0.7.2 openai<2"),
}
CLASSIC_SDKS = "azure-ai-agents==1.2.0b6 azure-ai-projects==1.0.0"
FOUNDRY_FRAMEWORKS = {
    "foundry-semantic-kernel": ("foundry_semantic_kernel_app", 2, f"semantic-kernel==1.45.0 {CLASSIC_SDKS}"),
    "foundry-autogen": (
        "foundry_autogen_app",
        1,
        f"autogen-ext==0.7.5 autogen-agentchat==0.7.5 aiohttp {CLASSIC_SDKS}",
    ),
    "agent-framework": (
        "agent_framework_app",
        2,
        "agent-framework-azure-ai==1.0.0rc6 agent-framework-core==1.0.0rc6 agent-framework-openai==1.0.0rc6 "
        "azure-ai-agents==1.2.0b5 azure-ai-projects==2.0.1",
    ),
}

# The newest Python of each framework that cannot run on the version in .python-version.
PYTHON_VERSIONS = {
    # These require openai 1.x, which crashes on Python 3.14.
    "llama-index": "3.13",
    "agency-swarm": "3.13",
    # From Python 3.14, importing its `Chain` class raises TypeError: the `dict` method shadows the type in annotations.
    "langchain-0.3": "3.13",
    # On Python 3.14, `kernel_function` raises TypeError for a union annotation. Its pydantic has no wheel for 3.15.
    "semantic-kernel": "3.13",
    "foundry-semantic-kernel": "3.13",
}


def generate_reply(request):
    """Serves only the model "successor", which rejects `temperature`. The reply is derived from the input."""
    if request["model"] != "successor":
        return HttpError(404, f"The model `{request['model']}` does not exist.", "model_not_found")
    if "temperature" in request:
        return HttpError(400, "Unsupported parameter: 'temperature'.", param="temperature")
    first, *_, last = [request["input"][0], *request["input"]]
    if last["type"] == "function_call_output":
        return f"It is {last['output']}."
    if "weather" in str(last["content"]):
        return Call(request["tools"][0]["name"], {"city": "Paris"})
    return f"You asked: {first['content']}"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", [*FRAMEWORKS, *FOUNDRY_FRAMEWORKS])
def test_framework_completes_tool_round_and_second_turn(name, tmp_path):
    program, conversation_count, pins = (FRAMEWORKS | FOUNDRY_FRAMEWORKS)[name]
    environment = create_environment(name, pins, PYTHON_VERSIONS.get(name))
    (tmp_path / "shim.toml").write_text('store = "sqlite:///store.db"\n[models]\n"gpt-4*" = "successor"\n')

    with Backend(generate_reply) as backend:
        variables, path = {"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": backend.url}, "/v1/responses"
        if name in FOUNDRY_FRAMEWORKS:
            variables, path = configure_as_project(backend, tmp_path), "/api/projects/p/openai/v1/responses"
        variables |= {"PATH": os.environ["PATH"], "HOME": tmp_path}
        command = [environment / "bin/shim", "run", ROOT / f"compat/apps/{program}.py"]
        result = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    replies = [line for line in result.stdout.splitlines() if line.startswith(("It is", "You asked"))]
    assert replies == ["It is sunny in Paris.", "You asked: What is the weather in Paris?"] * conversation_count
    assert {(request.path, request.refusal) for request in backend.requests} == {(path, None)}
