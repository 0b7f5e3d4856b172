import os
from contextlib import ExitStack, closing

import openai
import pytest

import shim
from live import table
from live.server import ASSISTANT_OPTIONS, KEY, QUESTION, URL, Conversation, format_run_status

DEFAULT_MAX_TOKENS = 96
REASONING_MAX_TOKENS = 2048


def pytest_configure(config):
    if not URL:
        raise pytest.UsageError("URL is required: make live URL=http://127.0.0.1:8080/v1 MODEL=name")
    config.pluginmanager.register(table)


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Uses a temporary store and clears the user's settings and keys. Retains the proxy, which the server may need."""
    directory = tmp_path_factory.mktemp("live")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith(("SHIM_", "OPENAI_", "AZURE_", "DASHSCOPE_")):
                patch.delenv(name)
        patch.setenv("SHIM_STORE", f"sqlite:///{directory / 'store.db'}")
        patch.setenv("OPENAI_BASE_URL", URL)
        patch.setenv("OPENAI_API_KEY", KEY)
        patch.chdir(directory)
        yield


@pytest.fixture(scope="session")
def model():
    if name := os.environ.get("LIVE_MODEL"):
        return name
    names = [model.id for model in openai.OpenAI().models.list()]
    if len(names) != 1:
        pytest.exit(f"The server lists {len(names)} models. Select one with MODEL=name.", pytest.ExitCode.USAGE_ERROR)
    return names[0]


def create_limited_client(model, max_tokens, client_factory=shim.OpenAI):
    # A run's `max_completion_tokens` must be at least 256, so the limit is a model setting.
    return client_factory(models={model: {"model": model, "max_tokens": max_tokens}})


@pytest.fixture(scope="session")
def max_tokens(model):
    """The output token limit per request. An initial run detects a reasoning model, which needs a much higher one."""
    if configured := os.environ.get("LIVE_MAX_TOKENS"):
        return int(configured)
    with closing(
        Conversation(create_limited_client(model, DEFAULT_MAX_TOKENS), QUESTION, model=model, **ASSISTANT_OPTIONS)
    ) as chat:
        run = chat.run_turn()
        assert run.status != "failed", format_run_status(run)
        has_hidden_tokens = run.usage and run.usage.completion_tokens > len(chat.get_run_text(run)) + 2
        return REASONING_MAX_TOKENS if has_hidden_tokens else DEFAULT_MAX_TOKENS


@pytest.fixture
def create_conversation(model, max_tokens):
    """A factory of `Conversation` objects, each with a new assistant and thread."""
    with ExitStack() as stack:

        def create_conversation(question=None, *, max_tokens=max_tokens, client_factory=shim.OpenAI, **assistant):
            chat = Conversation(
                create_limited_client(model, max_tokens, client_factory),
                question,
                model=model,
                **ASSISTANT_OPTIONS | assistant,
            )
            return stack.enter_context(closing(chat))

        yield create_conversation


@pytest.fixture
def record_detail(record_property):
    """A function that sets the detail column of a passing check."""
    return lambda detail: record_property("detail", detail)
