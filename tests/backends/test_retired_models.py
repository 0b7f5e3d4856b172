"""Retired models, and the settings that map them to others."""

import json

from shim.backends.models import OPENAI_MODELS
from shim.testing import Call, HttpError
from tests.support.app import Chat
from tests.support.reference import REFERENCE_DIRECTORY, needs_reference


def test_retired_model_error_suggests_a_working_mapping(create_client, backend, tmp_path):
    backend.default = serve_only_successor
    chat = Chat(create_client(), model="gpt-4-1106-preview")
    explanation, lines = chat.run_and_wait().last_error.message.split("add this to shim.toml:\n")
    assert "OpenAI retired 'gpt-4-1106-preview' on 2026-10-23" in explanation

    (tmp_path / "shim.toml").write_text(lines)
    chat.client = create_client()
    run = chat.run_and_wait()
    assert (run.status, run.model, chat.assistant.model) == ("completed", "gpt-4-1106-preview", "gpt-4-1106-preview")
    assert backend.requests[-1].body["reasoning"] == {"effort": "none"}


def test_error_for_a_missing_target_model_names_the_mapping(create_client, backend):
    backend.default = serve_only_successor
    assert "map 'test-model' to 'typo'" in Chat(create_client(models={"*": "typo"})).run_and_wait().last_error.message


def test_most_specific_mapping_applies_to_every_turn_of_the_run(create_client, backend):
    models = {"*": "any", "gpt-4*": {"model": "four", "temperature": 0.1}, "gpt-4o-m*": "mini", "gpt-4": "exact"}
    chat = Chat(create_client(models=models), temperature=0.9)
    backend.default = lambda request: "Hi."
    for name in ("o1", "gpt-4o-mini", "gpt-4"):
        chat.run_and_wait(model=name)
    backend.reply(Call("get_weather"))
    run = chat.run_and_wait(model="gpt-4o")
    chat.client = create_client()
    assert chat.wait_for_run(chat.submit_outputs(run)).temperature == 0.9
    sent = [(request.body["model"], request.body["temperature"]) for request in backend.requests]
    assert sent == [("any", 0.9), ("mini", 0.9), ("exact", 0.9), ("four", 0.1), ("four", 0.1)]


@needs_reference
def test_retirement_dates_agree_with_the_sdks():
    dates = json.loads((REFERENCE_DIRECTORY / "contracts/model-shutdowns.json").read_text())
    unsupported_kinds = ("audio", "search", "codex", "computer")
    dates = {model: day for model, day in dates.items() if not any(kind in model for kind in unsupported_kinds)}
    assert {model: str(OPENAI_MODELS.find_retirement_date(model)) for model in dates} == dates


def serve_only_successor(request):
    if request["model"] == "gpt-6-sol":
        return "Hi."
    return HttpError(
        404, f"The model `{request['model']}` does not exist or you do not have access.", "model_not_found"
    )
