"""Finds the Python calls that create or update an assistant, and evaluates their arguments statically.

No code is executed. The evaluator also parses the `repr` of SDK objects, which `ast.literal_eval` rejects.
"""

import ast
import inspect
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from shim.model.objects import Json

MAX_CODE_CHARACTERS = 2_000_000
"""The maximum size of parsed code. A syntax tree needs hundreds of times the memory of its text."""

_TEXT_METHODS: dict[str, Callable[[str], str]] = {"strip": str.strip, "lstrip": str.lstrip, "rstrip": str.rstrip}
_TEXT_FUNCTIONS: dict[str, Callable[[str], str]] = {"dedent": textwrap.dedent, "cleandoc": inspect.cleandoc}
_NODE_COST = 10


class NotLiteralError(Exception):
    """The text is not valid Python, or cannot be evaluated statically."""


def _parse_module(code: str) -> ast.Module:
    """Returns the syntax tree of `code`. Raises NotLiteralError."""
    if len(code) > MAX_CODE_CHARACTERS:
        raise NotLiteralError(f"it is over {MAX_CODE_CHARACTERS:,} characters long")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as those about "\d".
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise NotLiteralError("this Python cannot parse it") from None


def parse_repr(text: str) -> Any:
    """Returns the value whose `repr` is `text`, with each SDK object as a dict. Raises NotLiteralError."""
    match _parse_module(text).body:
        case [ast.Expr(value=node)]:
            return _StaticEvaluator({}, len(text), reads_objects=True).evaluate(node)
    raise NotLiteralError


def _get_last_name(node: ast.AST) -> str:
    """Returns the `c` of `a.b.c`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


class _StaticEvaluator:
    """Evaluates expressions in a module of `size` characters, resolving names through `constants`."""

    def __init__(self, constants: Mapping[str, ast.expr], size: int, *, reads_objects: bool = False) -> None:
        self._constants = constants
        self._reads_objects = reads_objects
        self._remaining_budget = 100 * size  # Constants that refer to each other can grow exponentially.

    def evaluate(self, node: ast.expr) -> Any:
        """Returns the value of `node`. Raises NotLiteralError."""
        try:
            value = self._evaluate_node(node)
        except (RecursionError, TypeError):
            raise NotLiteralError from None
        self._consume_budget(len(value) if isinstance(value, str) else 0)
        return value

    def _consume_budget(self, characters: int) -> None:
        self._remaining_budget -= characters
        if self._remaining_budget < 0:
            raise NotLiteralError

    def _evaluate_node(self, node: ast.expr) -> Any:
        self._consume_budget(_NODE_COST)
        match node:
            case ast.Constant(value=str() | int() | float() | None as value):
                return value
            case ast.Constant(value=bytes(data)):
                return data.decode(errors="replace")
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self.evaluate(operand)
            case ast.Name(id=name) if name in self._constants:
                return self.evaluate(self._constants[name])
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self.evaluate(item) for item in items]
            case ast.Dict(keys=keys, values=values):
                return self._evaluate_mapping([str(self.evaluate(key)) if key else None for key in keys], values)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return self.evaluate(left) + self.evaluate(right)
            case ast.JoinedStr(values=parts):
                return "".join(str(self.evaluate(part)) for part in parts)
            case ast.FormattedValue(value=inner, conversion=-1, format_spec=None):
                return self.evaluate(inner)
            case ast.Call():
                return self._evaluate_call(node)
        raise NotLiteralError

    def _evaluate_call(self, call: ast.Call) -> Any:
        name = _get_last_name(call.func)
        match call:
            case ast.Call(func=ast.Attribute(value=text), args=[], keywords=[]) if name in _TEXT_METHODS:
                return _TEXT_METHODS[name](self._evaluate_string(text))
            case ast.Call(args=[text], keywords=[]) if name in _TEXT_FUNCTIONS:
                return _TEXT_FUNCTIONS[name](self._evaluate_string(text))
            case ast.Call(func=ast.Attribute(value=separator, attr="join"), args=[items], keywords=[]):
                delimiter, parts = self._evaluate_string(separator), self.evaluate(items)
                self._consume_budget(len(delimiter) * len(parts))
                return delimiter.join(parts)
            case ast.Call(args=[], keywords=keywords) if name == "dict" or self._reads_objects:
                return self._evaluate_mapping([item.arg for item in keywords], [item.value for item in keywords])
        raise NotLiteralError

    def _evaluate_string(self, node: ast.expr) -> str:
        if not isinstance(text := self.evaluate(node), str):
            raise NotLiteralError
        return text

    def _evaluate_mapping(self, names: list[str | None], values: list[ast.expr]) -> Json:
        """Returns the dict of `names` and `values`. A name of None represents `**`."""
        fields: Json = {}
        for name, value in zip(names, values, strict=True):
            fields.update({**self.evaluate(value)} if name is None else {name: self.evaluate(value)})
        return fields


CALL_PATTERN = re.compile(r"\b(?:[aA]ssistants\s{0,99}\.\s{0,99}(create|update)|(create|update)(?:_a|A)gent)\s{0,99}\(")

_MUTATING_METHODS = {"append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}


def find_assistant_calls(code: str) -> Iterator[tuple[Literal["create", "update"], int, Json, list[str]]]:
    """Yields (kind, line, arguments, unresolved argument names) for each call. Raises NotLiteralError."""
    tree = _parse_module(code)
    evaluator = _StaticEvaluator(_find_constants(tree), len(code))
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and _is_assistant_call(node)]
    for call in sorted(calls, key=lambda call: call.lineno):
        is_update = _get_last_name(call.func).startswith("update")
        arguments: Json = {}
        unresolved = []
        # DashScope's create takes the model by position too.
        for name, node in [
            *(("assistant_id" if is_update else "model", argument) for argument in call.args[:1]),
            *((keyword.arg, keyword.value) for keyword in call.keywords),
        ]:
            try:
                arguments.update({name: evaluator.evaluate(node)} if name else {**evaluator.evaluate(node)})
            except (NotLiteralError, TypeError):
                unresolved.append(name or f"**{_get_last_name(node)}")
        yield "update" if is_update else "create", call.lineno, arguments, unresolved


def _is_assistant_call(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(value=receiver, attr="create" | "update")):
            return _get_last_name(receiver).lower() == "assistants"
        case ast.Call(func=ast.Attribute(attr="create_agent" | "update_agent"), keywords=keywords):
            return any(keyword.arg in ("instructions", None) for keyword in keywords)  # Frameworks use this name too.
    return False


def _find_constants(tree: ast.Module) -> dict[str, ast.expr]:
    """Returns the value of each name that is assigned once, and is never rebound or mutated."""
    values_by_name: dict[str, ast.expr] = {}
    write_counts: Counter[str] = Counter()
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                values_by_name[name] = value
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                values_by_name[name] = value
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                write_counts[name] += 1
            case ast.alias():
                write_counts[node.asname or node.name] += 1
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                write_counts[_get_root_name(node)] += 1
            case ast.Call(func=ast.Attribute(value=receiver, attr=method)) if method in _MUTATING_METHODS:
                write_counts[_get_root_name(receiver)] += 1
    return {name: value for name, value in values_by_name.items() if write_counts[name] == 1}


def _get_root_name(node: ast.expr) -> str:
    """Returns the `a` of `a[0]["b"]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""
