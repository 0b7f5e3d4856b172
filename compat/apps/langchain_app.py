"""LangChain's classic runnable in an AgentExecutor, and its V2 runnable, sync and async. It does not import shim."""

import asyncio
import importlib
import importlib.util

from langchain_community.agents.openai_assistant import OpenAIAssistantV2Runnable
from langchain_core.tools import tool

package = "langchain_classic" if importlib.util.find_spec("langchain_classic") else "langchain"
AgentExecutor = importlib.import_module(f"{package}.agents").AgentExecutor
OpenAIAssistantRunnable = importlib.import_module(f"{package}.agents.openai_assistant").OpenAIAssistantRunnable


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"sunny in {city}"


def create_executor(runnable):
    agent = runnable.create_assistant("Weather", "Be brief.", [get_weather], "gpt-4o", as_agent=True, check_every_ms=20)
    return AgentExecutor(agent=agent, tools=[get_weather])


def run_conversation(invoke):
    first = invoke({"content": "What is the weather in Paris?"})
    print(first["output"])
    print(invoke({"content": "What did I ask?", "thread_id": first["thread_id"]})["output"])


run_conversation(create_executor(OpenAIAssistantRunnable).invoke)
run_conversation(create_executor(OpenAIAssistantV2Runnable).invoke)
async_executor = create_executor(OpenAIAssistantV2Runnable)
run_conversation(lambda question: asyncio.run(async_executor.ainvoke(question)))
