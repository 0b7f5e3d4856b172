"""The settings that a type checker sees are the settings that shim validates."""

from typing import get_type_hints

import pytest

from shim.engine.operations.rollout import Candidate
from shim.settings import keywords, schema

TABLES = [
    (keywords.SettingsKeywords, schema.Settings),
    (keywords.ModelKeywords, schema.ModelOverride),
    (keywords.BackendKeywords, schema.BackendSettings),
    (keywords.ProfileKeywords, schema.ProfileSettings),
    (keywords.SandboxKeywords, schema.SandboxSettings),
    (keywords.SelectionKeywords, schema.ThreadSelector),
    (keywords.RolloutKeywords, schema.Rollout),
    (keywords.TenantKeywords, schema.Tenant),
    (keywords.GatewayKeywords, schema.Gateway),
]


@pytest.mark.parametrize(("typed_dict", "model"), TABLES)
def test_the_keywords_are_the_models_fields(typed_dict, model):
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    assert set(typed_dict.__annotations__) == set(fields)
    assert typed_dict.__required_keys__ == {name for name, field in fields.items() if field.is_required()}


def test_the_choices_of_a_keyword_are_those_of_its_field():
    for typed_dict, model, name in [
        (keywords.ModelKeywords, schema.ModelOverride, "reasoning_effort"),
        (keywords.BackendKeywords, schema.BackendSettings, "api"),
    ]:
        assert get_type_hints(typed_dict)[name] == model.model_fields[name].annotation


def test_rollout_function_argument_matches_its_protocol():
    members = vars(keywords.RolloutThread).items()
    declared_types = {
        name: get_type_hints(member.fget)["return"] for name, member in members if isinstance(member, property)
    }
    assert declared_types == get_type_hints(Candidate)
