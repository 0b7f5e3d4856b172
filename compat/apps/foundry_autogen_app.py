"""AutoGen's Azure AI agent. It does not import shim."""

import asyncio
import os

from autogen_agentchat.messages import TextMessage
from autogen_ext.agents.azure import AzureAIAgent
from azure.ai.projects.aio import AIProjectClient
from azure.identity.aio import DefaultAzureCredential


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"sunny in {city}"


async def main():
    async with AIProjectClient(os.environ["PROJECT_ENDPOINT"], DefaultAzureCredential()) as client:
        agent = AzureAIAgent("weather", "Weather", client, "gpt-4o", "Be brief.", tools=[get_weather])
        for question in ("What is the weather in Paris?", "What did I ask?"):
            response = await agent.on_messages([TextMessage(source="user", content=question)])
            print(response.chat_message.content)


asyncio.run(main())
