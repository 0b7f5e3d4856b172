"""Validation of a model's JSON output against a strict schema. Import this module lazily: jsonschema is slow to load.

A valid instance must never fail. So a rule that cannot be evaluated exactly counts as satisfied: a remote `$ref`, which
is never fetched, a dynamic reference, whose result cannot be memoized, an unsupported `pattern`, and
`patternProperties`, for which jsonschema uses Python's `re`.

A `pattern` is in ECMA-262 syntax. Python's `re` rejects Unicode property escapes and `(?<name>...)`, and can backtrack
for minutes while it holds the GIL. So patterns run on pydantic-core's Rust engine, in linear time. That engine has no
lookaround or backreferences, and the syntax that it interprets differently is rewritten first.
"""

import json
import logging
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry
from referencing.exceptions import Unresolvable

from shim.model.objects import Json

logger = logging.getLogger("shim")

_ESCAPE = r"\\[pP]\{[^}]*\}|\\u\{[^}]*\}|\\."
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]|\{{\d+(?:,\d*)?\}}|.", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_AMBIGUOUS_CLASS = re.compile(r"^\[\^?\]|--|-\\[dDwWsSpP]|\\b")
_CLASS_MEMBERS = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\t-\r\p{Zs}\u2028\u2029\ufeff"}
_EQUIVALENT_ESCAPES = "fnrtvxupP"


class UnsupportedPattern(Exception):
    """A pattern that is invalid, or that the engine cannot evaluate as ECMA-262 defines it."""


def matches_pattern(pattern: str, text: str) -> bool:
    """Returns whether `pattern` matches anywhere in `text`. Raises UnsupportedPattern."""
    return _compile_pattern(pattern).isinstance_python(text)


@lru_cache(maxsize=128)
def _compile_pattern(pattern: str) -> SchemaValidator:
    translated = "".join(map(_translate_token, _TOKEN.findall(pattern)))
    try:
        return SchemaValidator(core_schema.str_schema(pattern=translated))
    except SchemaError:
        raise UnsupportedPattern from None


def _translate_token(token: str) -> str:
    if token in ("{", "[") or (token.startswith("[") and _AMBIGUOUS_CLASS.search(token)):
        raise UnsupportedPattern
    if token.startswith("["):
        return "[" + "".join(map(_translate_class_member, _CLASS_TOKEN.findall(token[1:-1]))) + "]"
    return _translate_escape(token) if token.startswith("\\") else token


def _translate_class_member(token: str) -> str:
    if token in ("[", "&", "~"):  # The engine has nested classes and set operators.
        return "\\" + token
    return _translate_escape(token) if token.startswith("\\") else token


def _translate_escape(token: str) -> str:
    character = token[1:2]
    if members := _CLASS_MEMBERS.get(character.lower()):
        return f"[^{members}]" if character.isupper() else f"[{members}]"
    if character == "b":
        return r"(?-u:\b)"
    if character and character in _EQUIVALENT_ESCAPES:
        return token
    if not character or character.isalnum():
        raise UnsupportedPattern
    return rf"\x{{{ord(character):x}}}"  # The engine reads some escaped punctuation, such as `\<`, as an assertion.


_NON_MONOTONIC_KEYWORDS = ("not", "oneOf", "if", "maxContains", "unevaluatedProperties", "unevaluatedItems")
"""The keywords under which a skipped rule can make a valid instance fail."""

_MAX_REFERENCE_DEPTH = 64  # A cycle of references must end before the interpreter's recursion limit.


def find_violation(schema: Json, instance: object) -> str | None:
    """Returns the path in `instance` and the violated rule of `schema`, or None. The path can quote its keys."""
    try:
        error = _Validation(schema).find_error(instance)
    except Exception as failure:  # A malformed schema raises many types, whose messages quote the instance.
        logger.warning("A message was not validated: its JSON schema cannot be evaluated (%s)", type(failure).__name__)
        return None
    if error is None:
        return None
    rule = json.dumps({error.validator: error.validator_value}, ensure_ascii=False) if error.validator else "false"
    return f"the value at {error.json_path} does not satisfy {rule[:300]}"


class _Validation:
    """One validation. It overrides the keywords for which jsonschema could reject a valid instance."""

    def __init__(self, schema: Json) -> None:
        self._draft: Any = validators.validator_for(schema, default=Draft202012Validator)
        self._schema = _remove_draft_declarations(schema)
        self._has_skipped_rule = False
        self._reference_depth = 0
        self._reference_errors: dict[tuple[int, int], ValidationError | None] = {}

    def find_error(self, instance: object) -> ValidationError | None:
        self._draft.check_schema(self._schema, format_checker=None)
        keywords = {
            "$dynamicRef": self._skip_rule,
            "$recursiveRef": self._skip_rule,
            "$ref": self._check_reference,
            "additionalProperties": self._check_additional_properties,
            "multipleOf": self._check_multiple,
            "pattern": self._check_pattern,
            "patternProperties": self._skip_rule,
            "type": self._check_type,
        }
        validator_class = validators.extend(self._draft, keywords)  # type: ignore[no-untyped-call]
        # The default registry would download a remote reference.
        errors = list(validator_class(self._schema, registry=Registry()).iter_errors(instance))
        if self._has_skipped_rule and any(
            f'"{keyword}":' in json.dumps(self._schema) for keyword in _NON_MONOTONIC_KEYWORDS
        ):
            return None
        error: ValidationError | None = best_match(errors)
        return error

    def _skip_rule(self, *arguments: object) -> None:
        self._has_skipped_rule = True

    def _check_reference(
        self, validator: Any, reference: str, value: object, schema: Json
    ) -> Iterator[ValidationError]:
        """Validates a `$ref` with memoization. jsonschema visits every union branch, exponentially if recursive."""
        key = id(schema), id(value)
        if key not in self._reference_errors:
            self._reference_errors[key] = self._find_reference_error(validator, reference, value, schema)
        if error := self._reference_errors[key]:  # A copy is yielded, because each caller prepends to its path.
            yield ValidationError(
                error.message,
                validator=error.validator,
                validator_value=error.validator_value,
                instance=error.instance,
                schema=error.schema,
                path=error.absolute_path,
            )

    def _find_reference_error(
        self, validator: Any, reference: str, value: object, schema: Json
    ) -> ValidationError | None:
        error: ValidationError | None = None
        self._reference_depth += 1
        try:
            if self._reference_depth > _MAX_REFERENCE_DEPTH:
                raise RecursionError
            error = best_match(self._draft.VALIDATORS["$ref"](validator, reference, value, schema))
        except Unresolvable:
            self._skip_rule()
        self._reference_depth -= 1
        return error

    def _check_additional_properties(
        self, validator: Any, rule: object, value: object, schema: Json
    ) -> Iterator[ValidationError]:
        if "patternProperties" not in schema:
            yield from self._draft.VALIDATORS["additionalProperties"](validator, rule, value, schema)

    def _check_multiple(self, validator: Any, divisor: float, value: object, schema: Json) -> Iterator[ValidationError]:
        """Divides the decimal values: in binary floating point, 0.3 is not a multiple of 0.1."""
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
            yield ValidationError("multipleOf")

    def _check_pattern(self, validator: Any, pattern: str, value: object, schema: Json) -> Iterator[ValidationError]:
        try:
            if isinstance(value, str) and not matches_pattern(pattern, value):
                yield ValidationError("pattern")
        except UnsupportedPattern:
            self._skip_rule()

    def _check_type(self, validator: Any, types: object, value: object, schema: Json) -> Iterator[ValidationError]:
        """Accepts OpenAPI's `nullable`, which some schema generators write in place of the type `null`."""
        if not (value is None and schema.get("nullable")):
            yield from self._draft.VALIDATORS["type"](validator, types, value, schema)


def _remove_draft_declarations(node: Any) -> Any:
    """Returns `node` without `$schema` keys, at which jsonschema would revert to its default keywords."""
    if isinstance(node, list):
        return list(map(_remove_draft_declarations, node))
    if not isinstance(node, dict):
        return node
    return {
        key: _remove_draft_declarations(value)
        for key, value in node.items()
        if not (key == "$schema" and isinstance(value, str))
    }
