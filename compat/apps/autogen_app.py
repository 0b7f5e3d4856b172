"""AutoGen's assistant agent. It does not import shim."""

import asyncio

from autogen_agentchat.messages import TextMessage
from autogen_core import CancellationToken
from autogen_ext.agents.openai import OpenAIAssistantAgent
from openai import AsyncOpenAI


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"sunny in {city}"


async def main():
    agent = OpenAIAssistantAgent("weather", "Weather", AsyncOpenAI(), "gpt-4o", "Be brief.", tools=[get_weather])
    for question in ("What is the weather in Paris?", "What did I ask?"):
        response = await agent.on_messages([TextMessage(source="user", content=question)], CancellationToken())
        print(response.chat_message.content)
    await agent.on_reset(CancellationToken())
    await agent.delete_assistant(CancellationToken())


asyncio.run(main())
