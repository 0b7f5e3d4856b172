"""Test modules are independent: code that they share is in tests/support, which must match the package."""

import ast
import importlib
from pathlib import Path

import pytest

from tests.support.timeouts import TIMEOUT_CONSTANTS

TESTS_DIRECTORY = Path(__file__).parent


def find_test_module_imports(source):
    """Returns the import statements in `source` that name a test module or a conftest."""
    statements = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted_names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            if any(part == "conftest" or part.startswith("test_") for part in ".".join(dotted_names).split(".")):
                statements.append(ast.unparse(node))
    return statements


def test_no_module_imports_a_test_module_or_a_conftest():
    imports_by_path = {
        str(path.relative_to(TESTS_DIRECTORY)): statements
        for path in TESTS_DIRECTORY.rglob("*.py")
        if (statements := find_test_module_imports(path.read_bytes()))
    }
    assert imports_by_path == {}, "Move the imported names to tests/support."


@pytest.mark.parametrize(
    "statement",
    [
        "import tests.cli.test_run",
        "from tests.cli import test_run",
        "from tests.cli.test_run import helper",
        "from .test_run import helper",
        "from tests.gateway.conftest import KEY",
    ],
)
def test_each_form_of_import_is_detected(statement):
    assert find_test_module_imports(f"import json\ndef function():\n    {statement}") == [statement]


@pytest.mark.parametrize("name", TIMEOUT_CONSTANTS)
def test_each_timeout_name_refers_to_a_constant(name):
    module_name, _, constant = TIMEOUT_CONSTANTS[name].rpartition(".")
    assert getattr(importlib.import_module(module_name), constant) > 0
