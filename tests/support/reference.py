"""Loads recorded traffic and OpenAI's schemas, which are third-party data and therefore outside the repository.

If they are missing, the checks that need them are skipped. With TEST_REQUIRE_REFERENCE=1, pytest fails instead.
"""

import json
from functools import cache
from pathlib import Path

import jsonschema
import pytest

ROOT = Path(__file__).parents[2]
REFERENCE_DIRECTORY = ROOT.parent / "shared"
HAS_REFERENCE = (REFERENCE_DIRECTORY / "contracts").is_dir() and (REFERENCE_DIRECTORY / "recordings").is_dir()
MISSING_REFERENCE_REASON = f"the directories contracts and recordings are not in {REFERENCE_DIRECTORY}"
needs_reference = pytest.mark.skipif(not HAS_REFERENCE, reason=MISSING_REFERENCE_REASON)

# Validation is slow, and the requests of a long test or a long thread repeat the same structures.
MAX_VALIDATED_REQUESTS = 20
MAX_VALIDATED_INPUT_ITEMS = 29

# Keys that the schema requires and that the recorded service did not send.
UNSENT_REQUIRED_KEYS = {
    "MessageObject": {"status", "incomplete_details", "completed_at", "incomplete_at"},
    "RunStepObject": {"expired_at", "metadata"},
}


def read_recording(name):
    return (REFERENCE_DIRECTORY / "recordings" / name).read_bytes()


def parse_sse_frames(data):
    """Yields an (event name, parsed JSON) pair for each frame of the SSE body `data`."""
    name = None
    for line in data.decode().split("\n"):
        field, _, value = line.partition(":")
        if field == "event":
            name = value.strip()
        elif field == "data" and value.strip() != "[DONE]":
            yield name, json.loads(value)


def _as_json_schema(node):
    if isinstance(node, list):
        return [_as_json_schema(item) for item in node]
    if not isinstance(node, dict):
        return node
    nullable = node.get("nullable") is True or {"nullable": True} in node.get("allOf", [])
    node = {"anyOf" if key == "oneOf" else key: _as_json_schema(value) for key, value in node.items()}
    return {"anyOf": [node, {"type": "null"}]} if nullable else node


@cache
def load_specification():
    spec = json.loads((REFERENCE_DIRECTORY / "contracts/openapi-subset.json").read_text())
    schemas = spec["components"]["schemas"]
    for name, keys in UNSENT_REQUIRED_KEYS.items():
        schemas[name]["required"] = [key for key in schemas[name]["required"] if key not in keys]
    schemas["RunObject"]["properties"]["instructions"]["nullable"] = True  # Recorded as null.
    schemas["RunObject"]["properties"]["max_completion_tokens"]["minimum"] = 16  # Recorded as 16.
    return spec


@cache
def _get_validator(schema):
    components = _as_json_schema(load_specification()["components"])
    return jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{schema}", "components": components})


def check_schema(schema, value):
    error = jsonschema.exceptions.best_match(_get_validator(schema).iter_errors(value))
    assert error is None, f"{schema}: {error.message[:300]} at {error.json_path}"


def check_request_schemas(requests):
    """Validates the bodies of the Responses requests among `requests` against OpenAI's schema."""
    for request in requests[:MAX_VALIDATED_REQUESTS]:
        if request.path == "/v1/responses" and len(request.body["input"]) <= MAX_VALIDATED_INPUT_ITEMS:
            check_schema("CreateResponse", request.body)
