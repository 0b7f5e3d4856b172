"""Agent Framework's client for classic agents, without and then with streaming. It does not import shim."""

import asyncio
import os

from agent_framework_azure_ai import AzureAIAgentClient
from azure.identity.aio import DefaultAzureCredential


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"sunny in {city}"


async def main():
    client = AzureAIAgentClient(
        project_endpoint=os.environ["PROJECT_ENDPOINT"],
        model_deployment_name="gpt-4o",
        credential=DefaultAzureCredential(),
    )
    async with client.as_agent(name="Weather", instructions="Be brief.", tools=[get_weather]) as agent:
        for stream in (False, True):
            session = agent.create_session()
            for question in ("What is the weather in Paris?", "What did I ask?"):
                if stream:
                    print("".join([update.text async for update in agent.run(question, session=session, stream=True)]))
                else:
                    print((await agent.run(question, session=session)).text)


asyncio.run(main())
