"""Semantic Kernel's assistant agent, polled and then streamed. It does not import shim."""

import asyncio

from semantic_kernel.agents import OpenAIAssistantAgent
from semantic_kernel.functions import kernel_function


class Weather:
    @kernel_function(description="Get the weather in a city.")
    def get_weather(self, city: str) -> str:
        return f"sunny in {city}"


async def main():
    client = OpenAIAssistantAgent.create_client(ai_model_id="gpt-4o")
    definition = await client.beta.assistants.create(model="gpt-4o", name="Weather", instructions="Be brief.")
    agent = OpenAIAssistantAgent(client=client, definition=definition, plugins=[Weather()])
    for invoke in (agent.invoke, agent.invoke_stream):
        thread = None
        for question in ("What is the weather in Paris?", "What did I ask?"):
            async for response in invoke(messages=question, thread=thread):
                print(response.content, end="")
                thread = response.thread
            print()
        await thread.delete()


asyncio.run(main())
