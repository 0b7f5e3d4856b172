"""A response that violates a strict JSON schema fails the run, and a valid response never does."""

import logging
import subprocess
import sys
from unittest import mock

import pytest

from shim.testing import Call, Incomplete, Text
from shim.translation import schema_validation
from shim.translation.schema_validation import find_violation

DECISION_SCHEMA = {"type": "object", "properties": {"approved": {"type": "boolean"}}, "required": ["approved"]}
TREE_SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {"name": {"$ref": "#/$defs/name"}, "children": {"type": "array", "items": {"$ref": "#"}}},
    "$defs": {"name": {"type": "string", "pattern": r"^\p{L}+$"}},
}


def build_response_format(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": strict, "schema": schema}}


def test_a_violation_fails_the_run_with_the_path_and_the_rule_and_logs_no_text(chat, backend, caplog):
    caplog.set_level(logging.DEBUG, "shim")
    backend.reply('{"secret_key": "secret value"}')
    run = chat.run_and_wait(response_format=build_response_format({"additionalProperties": {"type": "boolean"}}))
    assert (run.status, chat.get_newest_message().status) == ("failed", "incomplete")
    assert '$.secret_key does not satisfy {"type": "boolean"}' in run.last_error.message
    assert "response_format_ignored" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize(
    ("response", "is_strict", "status"),
    [
        (['{"approved": true}'], True, "completed"),
        (["{}"], True, "failed"),
        (["{}"], False, "completed"),
        ([Text("I cannot.", refusal=True)], True, "completed"),
        (["{}", Incomplete()], True, "incomplete"),
        (["{}", Call("get_weather")], True, "requires_action"),
        ([Text("{}", phase="commentary"), '{"approved": true}'], True, "completed"),
        (['{"approved": true}', Text("Done.", phase="commentary")], True, "completed"),
    ],
)
def test_only_a_complete_final_message_with_a_strict_schema_is_validated(
    sync_chat, backend, response, is_strict, status
):
    backend.reply(*response)
    assert sync_chat.run_and_wait(response_format=build_response_format(DECISION_SCHEMA, is_strict)).status == status


def test_a_recursive_schema_is_applied_at_every_depth():
    assert find_violation(TREE_SCHEMA, {"name": "é", "children": [{"children": [{"name": "ß"}]}]}) is None
    assert "$.children[0].children[0].name" in find_violation(
        TREE_SCHEMA, {"children": [{"children": [{"name": "1"}]}]}
    )


@pytest.mark.parametrize(("leaf", "is_valid"), [(1, True), ("text", False)])
def test_a_recursive_union_is_validated_in_linear_time(leaf, is_valid):
    operators, depth = ["add", "subtract", "multiply"], 6
    branches = [
        {"type": "object", "properties": {"operand": {"$ref": "#"}, "operator": {"pattern": operator}}}
        for operator in operators
    ]
    instance = leaf
    for _ in range(depth):
        instance = {"operand": instance, "operator": "multiply"}
    with mock.patch.object(schema_validation, "matches_pattern", wraps=schema_validation.matches_pattern) as matcher:
        violation = find_violation({"anyOf": [*branches, {"type": "number"}]}, instance)
    assert (violation is None) == is_valid
    assert matcher.call_count <= depth * len(operators) ** 2


def test_a_remote_reference_is_not_fetched_and_the_other_rules_apply(backend):
    schema = {"properties": {"a": {"$ref": f"{backend.url}/schema.json"}, "b": {"type": "string"}}}
    assert find_violation(schema, {"a": 1}) is None
    assert "$.b" in find_violation(schema, {"a": 1, "b": 1})
    assert backend.requests == []


@pytest.mark.parametrize("schema", [{"type": "text"}, {"required": 1}, {"$ref": "#"}, {"$schema": []}])
def test_invalid_schema_is_logged_and_reports_no_violation(schema, caplog):
    assert find_violation(schema, {"secret": 1}) is None
    assert "not validated" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"^\p{Lu}\P{Lu}$", "Éa", "éa"),
        (r"^(?<year>\d{4})$", "2027", "٢٠٢٧"),
        (r"^\W\D$", "é٢", "e2"),
        (r"^\s\S$", "\ufeff\x85", "a "),
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"^[^\d\s]+$", "٢", "2"),
        (r"^[[a&&b~~]+$", "[&~", "c"),
        (r"^\<\/\u{1F600}\u00e9$", "</😀é", "/😀é"),
        (r"a\b", "aé", "ab"),
        (r"^a$", "a", "a\n"),
        (r"^(a+)+$", "aa", "a" * 100 + "b"),
    ],
)
def test_a_pattern_has_its_ecma_meaning(pattern, valid, invalid):
    assert find_violation({"pattern": pattern}, valid) is None
    assert "pattern" in find_violation({"pattern": pattern}, invalid)


@pytest.mark.parametrize(
    ("schema", "instance"),
    [
        ({"pattern": "^[^]$"}, "\n"),
        ({"pattern": "^a{,2}$"}, "a{,2}"),
        ({"pattern": r"^(a)?\1b$"}, "b"),
        ({"pattern": r"^\cJ\A$"}, "\nA"),
        ({"pattern": r"^[+-\d]$"}, "-"),
        ({"pattern": r"^\ud83d\ude00$"}, "😀"),
        ({"not": {"pattern": "(?=a)"}}, "b"),
        ({"oneOf": [{"pattern": "(?=a)"}, {"pattern": "(?=b)"}]}, "b"),
        ({"patternProperties": {r"^\W$": {}}, "additionalProperties": False}, {"é": 1}),
        ({"multipleOf": 0.01}, 19.99),
        ({"type": "string", "nullable": True}, None),
    ],
)
def test_valid_instance_passes_where_jsonschema_alone_would_reject_it(schema, instance, caplog):
    assert find_violation(schema, instance) is None
    assert caplog.messages == []


def test_other_rules_apply_despite_an_unsupported_pattern():
    assert "maxLength" in find_violation({"pattern": "(?=a)", "maxLength": 1}, "ab")


def test_jsonschema_is_not_imported_at_start_up():
    code = "import sys, shim.translation.response_validation; sys.exit('jsonschema' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
