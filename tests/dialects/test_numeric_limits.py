"""The error for a number outside its limits names the field's type and the exact limit."""

import pytest

from shim.dialects import openai_files, openai_requests
from shim.dialects.base import parse_request
from shim.model.errors import InvalidRequestError

UPLOAD_FORM = {"file": "a.png", "purpose": "vision", "expires_after[seconds]": "2592001"}


def build_assistant(**ranking_options):
    return {"model": "m", "tools": [{"type": "file_search", "file_search": {"ranking_options": ranking_options}}]}


@pytest.mark.parametrize(
    ("model", "body", "expected_code", "expected_text"),
    [
        (
            openai_requests.NewAssistant,
            build_assistant(score_threshold=1.5),
            "decimal_above_max_value",
            "<= 1, but got 1.5",
        ),
        (
            openai_requests.NewAssistant,
            build_assistant(score_threshold=-1),
            "decimal_below_min_value",
            ">= 0, but got -1",
        ),
        (openai_files.NewFile, UPLOAD_FORM, "integer_above_max_value", "<= 2592000,"),
    ],
)
def test_error_names_type_and_limit(model, body, expected_code, expected_text):
    with pytest.raises(InvalidRequestError, match=expected_text) as raised:
        parse_request(model, body)
    assert raised.value.code == expected_code
