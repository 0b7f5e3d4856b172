"""Semantic Kernel's Azure AI agent, polled and then streamed. It does not import shim."""

import asyncio
import os

from azure.identity.aio import DefaultAzureCredential
from semantic_kernel.agents import AzureAIAgent
from semantic_kernel.functions import kernel_function


class Weather:
    @kernel_function(description="Get the weather in a city.")
    def get_weather(self, city: str) -> str:
        return f"sunny in {city}"


async def main():
    async with AzureAIAgent.create_client(DefaultAzureCredential(), os.environ["PROJECT_ENDPOINT"]) as client:
        definition = await client.agents.create_agent(model="gpt-4o", name="Weather", instructions="Be brief.")
        agent = AzureAIAgent(client=client, definition=definition, plugins=[Weather()])
        for invoke in (agent.invoke, agent.invoke_stream):
            thread = None
            for question in ("What is the weather in Paris?", "What did I ask?"):
                async for response in invoke(messages=question, thread=thread):
                    print(response.content, end="")
                    thread = response.thread
                print()
            await thread.delete()


asyncio.run(main())
