"""Advice for a user whose model the backend does not serve, or will soon retire."""

import json
from datetime import date

from shim.backends.profiles import Profile
from shim.model.objects import Run

_MAX_SUGGESTED_MODELS = 10


def find_retirement_date(model: str, profile: Profile) -> date | None:
    return profile.model_table.find_retirement_date(model) if profile.model_table else None


def format_model_mapping(model: str, profile: Profile, *, current_target: str | None = None) -> str:
    """Returns the shim.toml lines that map `model` to another. `current_target` is its existing mapping, if any."""
    successor = profile.model_table and profile.model_table.find_successor(current_target or model)
    listed_models = profile.listed_models if profile.lists_every_model else ()
    if successor and (not listed_models or any(json.dumps(name) in successor for name in listed_models)):
        value = successor + ("  # Deploy it first, under this name." if profile.uses_deployment_names else "")
    elif names := list(map(json.dumps, profile.listed_models[:_MAX_SUGGESTED_MODELS] if listed_models else ())):
        value = names[0] + (f"  # Or {', '.join(names[1:])}." if names[1:] else "")
    else:
        value = '"MODEL"  # Fill in one that the backend serves.'
    return f"[models]\n{json.dumps(model)} = {value}"


def format_model_advice(run: Run, profile: Profile) -> str:
    """Returns the sentences to append to the error when the backend rejects the model of `run`."""
    if run.model_override:
        return f" Your [models] settings map '{run.model}' to '{run.model_override['model']}'; choose a model that it serves."
    table, retires_on = profile.model_table, find_retirement_date(run.model, profile)
    notice = (
        f" {table.provider} retired '{run.model}' on {retires_on}."
        if table and retires_on and retires_on <= date.today()
        else ""
    )
    lines = format_model_mapping(run.model, profile)
    return f"{notice} To use another model without changing the app, add this to shim.toml:\n{lines}"
