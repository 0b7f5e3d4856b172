"""The part of usage.py that needs the newest openai: Responses and the newer constructor keywords."""

from typing import assert_type

import httpx2
import openai
from openai.types.beta import AssistantStreamEvent
from openai.types.responses import ResponseInputItemParam

import shim


async def get_key_async() -> str:
    return "k"


def check_newer_keywords() -> None:
    shim.OpenAI(api_key=lambda: "k", webhook_secret="s", data_residency="eu", tenant="t")
    shim.OpenAI(http_client=httpx2.Client(), base_url=httpx2.URL("https://a"), tenant="t")
    shim.AsyncOpenAI(api_key=get_key_async, on_retry=lambda event: None, tenant="t")
    shim.OpenAI(api_key=get_key_async, tenant="t")  # type: ignore[arg-type]
    shim.OpenAI(data_residency="moon", tenant="t")  # type: ignore[call-overload]
    shim.AzureOpenAI(on_retry=3, tenant="t")  # type: ignore[call-overload]


def check_responses(client: openai.OpenAI) -> None:
    conversation = shim.history(client, "thread_a")
    assert_type(conversation, list[ResponseInputItemParam])
    stream = client.responses.create(model="m", input=conversation, stream=True)
    assert_type(next(shim.translate(stream)), AssistantStreamEvent)
    not_streamed = client.responses.create(model="m", input="Hi")
    shim.translate(not_streamed)  # type: ignore[arg-type]


async def check_async_responses(client: openai.AsyncOpenAI) -> None:
    stream = await client.responses.create(model="m", input=await shim.history(client, "thread_a"), stream=True)
    assert_type(await anext(shim.translate(stream)), AssistantStreamEvent)
