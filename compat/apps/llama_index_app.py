"""LlamaIndex's agent with its default model, which is retired. It does not import shim."""

from llama_index.agent.openai import OpenAIAssistantAgent
from llama_index.core.tools import FunctionTool


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"sunny in {city}"


agent = OpenAIAssistantAgent.from_new("Weather", "Be brief.", tools=[FunctionTool.from_defaults(get_weather)])
print(agent.chat("What is the weather in Paris?"))
print(agent.chat("What did I ask?"))
assert agent.assistant.model == "gpt-4-1106-preview"
