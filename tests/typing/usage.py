"""A user's code, which must pass a strict type check on every supported openai. It is never run.

Each `type: ignore` asserts an error, because strict mode reports an ignore that is not needed.
"""

from collections.abc import AsyncIterator, Iterator
from typing import Any, assert_type

import dashscope
import openai
from openai.types.beta import AssistantStreamEvent, Thread
from starlette.applications import Starlette

import shim
import shim.gateway
from shim.settings.keywords import RolloutThread, SettingsKeywords


def is_beta_thread(thread: RolloutThread) -> bool:
    return thread.metadata.get("plan") == "beta"


async def is_beta_thread_async(thread: RolloutThread) -> bool:
    return True


def check_clients_accept_sdk_keywords_and_settings() -> None:
    assert_type(shim.OpenAI(), shim.OpenAI)
    assert_type(shim.OpenAI(api_key="k", timeout=openai.Timeout(5), max_retries=0), shim.OpenAI)
    assert_type(shim.OpenAI(http_client=openai.DefaultHttpxClient(), store="sqlite://"), shim.OpenAI)
    assert_type(shim.OpenAI(base_url=openai.OpenAI().base_url, timeout=openai.NOT_GIVEN, tenant="t"), shim.OpenAI)
    assert_type(shim.AsyncOpenAI(http_client=openai.DefaultAsyncHttpxClient(), tenant="t"), shim.AsyncOpenAI)
    assert_type(shim.AzureOpenAI(azure_endpoint="https://a", api_version="v", tenant="t"), shim.AzureOpenAI)
    assert_type(shim.AzureOpenAI(base_url="https://a", azure_ad_token_provider=lambda: "token"), shim.AzureOpenAI)
    assert_type(shim.AsyncAzureOpenAI(azure_deployment="d", azure_ad_token="t", rollout=10), shim.AsyncAzureOpenAI)


def check_documented_setting_forms(names: dict[str, str], shared: SettingsKeywords) -> None:
    shim.OpenAI(rollout=10)
    shim.OpenAI(rollout=0.5)
    shim.OpenAI(rollout=is_beta_thread)
    shim.OpenAI(rollout=lambda thread: thread.id.endswith("0"))
    shim.OpenAI(rollout={"from": "default", "to": "local", "decide": is_beta_thread, "fallback": True})
    shim.OpenAI(rollout={"percent": 10, "allow": {"threads": ["thread_a"], "metadata": {"plan": "beta"}}})
    shim.OpenAI(models={"a": "b", "gpt-4*": {"model": "c", "reasoning_effort": "none"}})
    shim.OpenAI(models=names)
    shim.OpenAI(backends={"local": {"url": "http://127.0.0.1:8080/v1", "models": {"*": "qwen3"}}})
    shim.OpenAI(assistants={"asst_a": {"model": "m", "tools": [{"type": "file_search"}]}})
    shim.OpenAI(store=None, rollout=None, models=None, adopt_threads=None, run_expiry=None)
    shim.OpenAI(api_key="k", **shared)


def check_misspelt_keywords_are_errors() -> None:
    shim.OpenAI(api_kye="k")  # type: ignore[call-overload]
    shim.OpenAI(api_kye="k", tenant="t")  # type: ignore[call-overload]
    shim.OpenAI(api_key="k", tenat="t")  # type: ignore[call-overload]
    shim.OpenAI(azure_endpoint="https://a")  # type: ignore[call-overload]
    shim.AsyncOpenAI(api_kye="k")  # type: ignore[call-overload]
    shim.AsyncOpenAI(api_kye="k", tenant="t")  # type: ignore[call-overload]
    shim.AzureOpenAI(azure_endpiont="https://a")  # type: ignore[call-overload]
    shim.AzureOpenAI(azure_endpoint="https://a", tenat="t")  # type: ignore[call-overload]
    shim.AsyncAzureOpenAI(azure_endpiont="https://a")  # type: ignore[call-overload]
    shim.AsyncAzureOpenAI(azure_endpoint="https://a", tenat="t")  # type: ignore[call-overload]
    shim.OpenAI(rollout={"precent": 10})  # type: ignore[call-overload]


def check_wrong_types_are_errors() -> None:
    shim.OpenAI("k")  # type: ignore[call-overload]
    shim.OpenAI(max_retries="2")  # type: ignore[call-overload]
    shim.OpenAI(max_retries="2", tenant="t")  # type: ignore[call-overload]
    shim.OpenAI(base_url=8080, tenant="t")  # type: ignore[call-overload]
    shim.OpenAI(http_client=openai.DefaultAsyncHttpxClient(), tenant="t")  # type: ignore[call-overload]
    shim.AsyncOpenAI(http_client=openai.DefaultHttpxClient())  # type: ignore[call-overload]
    shim.AzureOpenAI(api_version=2024, tenant="t")  # type: ignore[call-overload]
    shim.AsyncAzureOpenAI(adopt_threads="yes")  # type: ignore[call-overload]
    shim.OpenAI(rollout=is_beta_thread_async)  # type: ignore[arg-type]
    shim.OpenAI(models={"a": 1})  # type: ignore[dict-item]


class Subclass(shim.OpenAI):
    def __init__(self, tenant: str) -> None:
        super().__init__(max_retries=0, tenant=tenant)


class InheritsConstructor(shim.AsyncAzureOpenAI):
    pass


def check_clients_subclass_sdk_clients(unknown: object) -> openai.OpenAI:
    assert_type(shim.OpenAI().beta.threads.create(), Thread)
    assert_type(shim.AsyncOpenAI().with_options(timeout=3), shim.AsyncOpenAI)
    assert_type(Subclass("t").with_options(timeout=3), Subclass)
    assert_type(InheritsConstructor(api_version="v", tenant="t"), InheritsConstructor)
    InheritsConstructor(tenat="t")  # type: ignore[call-overload]
    shim.OpenAI().with_options(tenant="t")  # type: ignore[call-arg]
    if isinstance(unknown, shim.OpenAI):
        assert_type(unknown, shim.OpenAI)
    return shim.AzureOpenAI()


def check_wrap_and_install() -> None:
    assert_type(shim.wrap(openai.OpenAI(), rollout=10), openai.OpenAI)
    assert_type(shim.wrap(openai.AsyncAzureOpenAI()), openai.AsyncAzureOpenAI)
    shim.wrap("sk-key")  # type: ignore[type-var]
    shim.wrap(openai.OpenAI(), api_key="k")  # type: ignore[call-arg]
    shim.install(store="sqlite://", models={"a": "b"})
    shim.install(stor="sqlite://")  # type: ignore[call-arg]
    shim.install(run_expiry="600")  # type: ignore[arg-type]


class Handler(openai.AssistantEventHandler):
    pass


class AsyncHandler(openai.AsyncAssistantEventHandler):
    pass


def check_sync_callbacks(stream: Iterator[dict[str, Any]]) -> None:
    with shim.translate(stream, thread_id="thread_a") as events:
        assert_type(next(events), AssistantStreamEvent)
    for pair in shim.translate(stream, dialect="dashscope"):
        assert_type(pair, tuple[str, Any])
    shim.translate(stream, dialect="azure")  # type: ignore[call-overload]

    assert_type(shim.dispatch(stream, Handler(), thread_id="thread_a", assistant_id="asst_a"), Handler)
    shim.dispatch(stream, Handler(), thread="thread_a")  # type: ignore[call-overload]
    shim.dispatch(stream, AsyncHandler())  # type: ignore[call-overload]


async def check_async_callbacks(stream: AsyncIterator[dict[str, Any]]) -> None:
    async with shim.translate(stream) as events:
        async for event in events:
            assert_type(event, AssistantStreamEvent)
    async for pair in shim.translate(stream, dialect="dashscope"):
        assert_type(pair, tuple[str, Any])
    assert_type(await shim.dispatch(stream, AsyncHandler()), AsyncHandler)


async def check_history_returns_list() -> None:
    shim.history(shim.OpenAI(), "thread_a").append({"role": "user", "content": "Go on."})
    shim.history(dashscope, "thread_a").clear()
    (await shim.history(openai.AsyncOpenAI(), "thread_a")).clear()
    shim.history("thread_a", "thread_a")  # type: ignore[call-overload]


def check_gateway() -> None:
    assert_type(shim.gateway.app, Starlette)
    assert_type(shim.gateway.create_app(gateway={"tenants": {"a": {"key_envs": ["A_KEY"]}}}), Starlette)
    shim.gateway.create_app(stor="sqlite://")  # type: ignore[call-arg]


def check_misspelt_names_are_errors() -> None:
    shim.OpenAi()  # type: ignore[attr-defined]
    shim.gateway.make_app()  # type: ignore[attr-defined]
