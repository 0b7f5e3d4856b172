"""The providers' retirement dates, and the lines of shim.toml that replace their models."""

import json
from datetime import date
from pathlib import Path

import pytest

import shim
from shim.backends.models import AZURE_MODELS, MODEL_STUDIO_MODELS, OPENAI_MODELS
from tests.support.app import Chat
from tests.support.reference import REFERENCE_DIRECTORY, needs_reference

parametrize_tables = pytest.mark.parametrize(
    "table", [OPENAI_MODELS, AZURE_MODELS, MODEL_STUDIO_MODELS], ids=lambda table: table.provider
)


def get_sent_models(backend, table, models):
    """Maps `models` to their successors in `table`, runs each, and returns the model and effort of each request."""
    lines = [f'"{model}" = {table.find_successor(model)}' for model in models]
    Path("shim.toml").write_text("\n".join(["[models]", *lines]))
    backend.default = lambda request: "Hello."
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="sk-first-key"))
    assert {chat.stream_run(model=model)[-1].data.status for model in models} == {"completed"}
    return [(request.body["model"], request.body.get("reasoning", {}).get("effort")) for request in backend.requests]


@parametrize_tables
def test_every_successor_is_a_valid_setting_and_has_no_retirement_date(backend, table):
    models = sorted({*table.retirements, *table.successors})
    sent = get_sent_models(backend, table, models)
    assert len(sent) == len(models)
    assert {(table.find_retirement_date(model), table.find_successor(model)) for model, _ in sent} == {(None, None)}


@pytest.mark.parametrize(
    ("table", "model", "successor", "effort"),
    [
        (OPENAI_MODELS, "gpt-4o-2024-08-06", "gpt-6-sol", "none"),
        (OPENAI_MODELS, "gpt-4o-mini", "gpt-6-luna", "none"),
        (OPENAI_MODELS, "gpt-3.5-turbo-0125", "gpt-6-luna", "none"),
        (OPENAI_MODELS, "o3", "gpt-6.1-sol", None),
        (OPENAI_MODELS, "o3-pro", "gpt-6.1-sol", "high"),
        (OPENAI_MODELS, "o4-mini", "gpt-6.1-terra", None),
        (OPENAI_MODELS, "gpt-5-nano", "gpt-6-luna", None),
        (AZURE_MODELS, "gpt-4o", "gpt-5.6-sol", "none"),
        (AZURE_MODELS, "gpt-35-turbo", "gpt-5.6-luna", "none"),
        (AZURE_MODELS, "o3-mini", "gpt-5.6-terra", None),
        (MODEL_STUDIO_MODELS, "qwen-turbo", "qwen3.7-flash", "none"),
        (MODEL_STUDIO_MODELS, "qwen-max-latest", "qwen3.7-max", "none"),
        (MODEL_STUDIO_MODELS, "qwq-plus", "qwen3.7-plus", "medium"),
    ],
)
def test_a_successor_is_of_the_same_tier_and_kind(backend, table, model, successor, effort):
    assert get_sent_models(backend, table, [model]) == [(successor, effort)]


@pytest.mark.parametrize(
    ("table", "model", "expected"),
    [
        (OPENAI_MODELS, "gpt-4o-2024-11-20", date(2027, 1, 14)),
        (OPENAI_MODELS, "gpt-4o-2024-05-13", date(2026, 10, 23)),
        (OPENAI_MODELS, "gpt-5-mini", date(2026, 12, 11)),
        (AZURE_MODELS, "gpt-4o", date(2027, 4, 14)),
        (AZURE_MODELS, "gpt-5-mini", date(2027, 2, 9)),
        (MODEL_STUDIO_MODELS, "qwen-turbo", date(2026, 10, 10)),
        (MODEL_STUDIO_MODELS, "qwen-plus", None),
    ],
)
def test_retirement_dates_differ_by_provider(table, model, expected):
    assert table.find_retirement_date(model) == expected


@parametrize_tables
@pytest.mark.parametrize("model", ["", "support-bot", "gpt-4o-support", "llama3"])
def test_unlisted_model_has_no_retirement_date_or_successor(table, model):
    assert (table.find_retirement_date(model), table.find_successor(model)) == (None, None)


@needs_reference
def test_openai_retirement_dates_match_its_sdk():
    announced = json.loads((REFERENCE_DIRECTORY / "contracts/model-shutdowns.json").read_text())
    other_kinds = ("audio", "codex", "computer-use", "search")  # The Assistants API ran none of these.
    chat_models = {model: day for model, day in announced.items() if not any(kind in model for kind in other_kinds)}
    assert {model: str(OPENAI_MODELS.find_retirement_date(model)) for model in chat_models} == chat_models
