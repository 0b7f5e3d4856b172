"""Evaluation of the `calculator` tool's formulas. Importing this module requires simpleeval.

A formula is untrusted model output, so its length and every intermediate result are bounded.
"""

import ast
import math
import operator
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import simpleeval

MAX_FORMULA_LENGTH = 1000
MAX_DIGITS = 1000

_MAX_MAGNITUDE = 10**MAX_DIGITS
_OVERFLOW_MESSAGE = f"the result would have more than {MAX_DIGITS} digits"
_SUBSTITUTIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"×|(?<=[\d)])\s*[xX]\s*(?=[\d(.-])", "*"),
        (r"÷", "/"),
        (r"−", "-"),
        (r"\^", "**"),
        (r"π", "pi"),
        (r"\s*=\s*\??$", ""),
    )
]
_SUPERSCRIPT_PATTERN = re.compile("[⁺⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_FRACTION_PATTERN = re.compile("[¼-¾⅐-⅞]")
_AMBIGUOUS_NOTATIONS = {
    # `_SUBSTITUTIONS` would turn 0x10 into 0*10.
    re.compile(r"(?<![\w.])0[xX][\da-fA-F]"): "hexadecimal is not supported; write decimal numbers, and * to multiply",
    # Python would evaluate 50% - 10 as 50 modulo -10.
    re.compile(r"\d%\s*[-+−]"): "% is the modulo operator; write a percentage as a division, as in 50/100",
}
_ALLOWED_NODE_TYPES = (ast.Expr, ast.Constant, ast.Name, ast.UnaryOp, ast.BinOp, ast.Call)


def _add_bounds_checks(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` to reject any argument or result that is not a real number, and any oversized result."""

    def call_with_bounds_checks(*arguments: Any) -> Any:
        if not all(type(argument) in (int, float) for argument in arguments):
            raise ValueError("only real numbers are allowed")
        result = function(*arguments)
        if type(result) not in (int, float):
            raise ValueError("the result is not a real number")
        if not abs(result) < _MAX_MAGNITUDE:
            raise ValueError(_OVERFLOW_MESSAGE)
        return result

    return call_with_bounds_checks


def _compute_power(base: float, exponent: float) -> Any:
    if abs(base) > 1 and exponent > MAX_DIGITS / math.log10(abs(base)):
        raise ValueError(_OVERFLOW_MESSAGE)
    return base**exponent


def _compute_factorial(number: int) -> int:
    if number > MAX_DIGITS:
        raise ValueError(_OVERFLOW_MESSAGE)
    return math.factorial(number)


def _round_number(number: float, digits: int = 0) -> float:
    return round(number, max(digits, -MAX_DIGITS))


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _compute_power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_MATH_FUNCTION_NAMES = (
    "sqrt exp log log2 log10 sin cos tan asin acos atan sinh cosh tanh degrees radians floor ceil gcd"
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _MATH_FUNCTION_NAMES.split()},
    "ln": math.log,
    "abs": abs,
    "min": min,
    "max": max,
    "round": _round_number,
    "pow": _compute_power,
    "factorial": _compute_factorial,
}


def evaluate_formula(formula: str) -> tuple[str, float]:
    """Returns the normalized `formula` and its value. Raises ValueError with a message for the model."""
    if len(formula) > MAX_FORMULA_LENGTH:
        raise ValueError(f"the formula is longer than {MAX_FORMULA_LENGTH} characters")
    if _FRACTION_PATTERN.search(formula):  # Normalising would turn 1½ into 11/2.
        raise ValueError("write fractions with a slash, as in 1 + 1/2")
    formula = unicodedata.normalize("NFKC", _SUPERSCRIPT_PATTERN.sub(r"**(\g<0>)", formula)).strip()
    for pattern, reason in _AMBIGUOUS_NOTATIONS.items():
        if pattern.search(formula):
            raise ValueError(reason)
    for pattern, replacement in _SUBSTITUTIONS:
        formula = pattern.sub(replacement, formula)
    evaluator = simpleeval.SimpleEval(
        operators={node: _add_bounds_checks(function) for node, function in _OPERATORS.items()},
        functions={name: _add_bounds_checks(function) for name, function in _FUNCTIONS.items()},
        names={"pi": math.pi, "e": math.e},
    )
    evaluator.nodes = {node: evaluator.nodes[node] for node in _ALLOWED_NODE_TYPES}
    try:
        tree = ast.parse(formula, mode="eval").body
        return formula, _add_bounds_checks(operator.pos)(evaluator.eval(formula, tree))
    except (
        simpleeval.InvalidExpression,
        SyntaxError,
        ArithmeticError,
        TypeError,
        RecursionError,
        MemoryError,
    ) as error:
        raise ValueError(str(error)) from None
