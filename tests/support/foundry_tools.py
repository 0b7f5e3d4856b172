"""Definitions and output items of Foundry's hosted tools, and helpers for connected agents."""

import json

from azure.ai.agents import models
from azure.ai.agents.models import ConnectedAgentTool, ThreadMessageOptions

from shim.testing import Item
from tests.support.foundry import wait_for_agent_run

CONNECTION_ID = (
    "/subscriptions/s/resourceGroups/g/providers/Microsoft.CognitiveServices/accounts/a/projects/p/connections/c"
)
OPENAPI_SPEC = {"openapi": "3.1.0", "paths": {}, "x-keys": {"connection_id": "", "key": "secret-in-the-spec"}}
CALL_ARGUMENTS = '{"query":"tea & cake"}'
CALL_OUTPUT = json.dumps(
    {"documents": [{"id": "7", "content": "Tea is hot.", "title": "Tom's tea", "url": "https://s.example/"}],
     "get_urls": ["https://s.example/docs/7"]}
)  # fmt: skip
OPENAPI_AUTH = models.OpenApiConnectionAuthDetails(
    security_scheme=models.OpenApiConnectionSecurityScheme(connection_id=CONNECTION_ID)
)
OPENAPI_TOOL = models.OpenApiTool("shop", "A shop", OPENAPI_SPEC, OPENAPI_AUTH)


class PlaceholderItem(Item):
    """An item whose `added` event has placeholder arguments and output, as in Foundry."""

    def generate_events(self, index):
        added, done = super().generate_events(index)
        blanks = {key: blank for key, blank in {"arguments": "", "output": "[]"}.items() if key in self.data}
        yield {**added, "item": {**added["item"], **blanks, "status": "in_progress"}}
        yield done


def build_call_and_output(tool_type, call_id="c1", output=CALL_OUTPUT):
    shared = {"call_id": call_id, "status": "completed"}
    if tool_type in ("openapi", "azure_function"):
        shared["name"] = "order"
    return [
        PlaceholderItem({"type": f"{tool_type}_call", **shared, "arguments": CALL_ARGUMENTS}),
        PlaceholderItem({"type": f"{tool_type}_call_output", **shared, "output": output}),
    ]


def build_agent_tool(id, name):
    return ConnectedAgentTool(id=id, name=name, description=f"Asks {name}.").definitions[0]


def create_connected_agent(agents, name, *tools):
    """Creates an agent, and returns the tool that connects it."""
    return build_agent_tool(agents.create_agent(model="m", instructions=name, tools=list(tools)).id, name)


def create_agent_thread(agents):
    return agents.threads.create(messages=[ThreadMessageOptions(role="user", content="Hello?")]).id


def start_agent_run(agents, agent_tool, **options):
    return agents.runs.create(create_agent_thread(agents), agent_id=agent_tool.connected_agent.id, **options)


def run_agent(agents, agent_tool, **options):
    run = start_agent_run(agents, agent_tool, **options)
    return wait_for_agent_run(agents, run.thread_id, run.id)
