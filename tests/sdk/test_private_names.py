"""Only shim/sdk uses other packages' private names, so that a dependency upgrade affects one package."""

import ast
import re

import pytest

from tests.support.reference import ROOT

PRIVATE_NAME_PATTERN = re.compile(r"_[a-z]\w*")
NAMED_TUPLE_METHODS = {"_asdict", "_make", "_fields", "_replace"}  # Public, despite the underscore.
OS_FUNCTIONS = {"_exit"}  # Also public.


def get_used_private_names(node):
    match node:
        case ast.Attribute(attr=name):
            names = [name]
        case ast.ImportFrom(module=module, names=aliases):
            names = [*module.split("."), *(alias.name for alias in aliases)]
        case ast.Import(names=aliases):
            names = [part for alias in aliases for part in alias.name.split(".")]
        case ast.keyword(arg=str(name)):
            names = [name]
        case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(value=name), *_]):
            names = [name]
        case _:
            names = []
    return set(filter(PRIVATE_NAME_PATTERN.fullmatch, names))


def get_defined_name(node):
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.arg(arg=name):
            return name
        case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
            return name
    return None


def find_external_private_names(directory):
    """Returns the private names that the package in `directory` uses but does not define."""
    nodes = [node for path in directory.rglob("*.py") for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    used = {name for node in nodes for name in get_used_private_names(node)}
    return used - set(map(get_defined_name, nodes)) - NAMED_TUPLE_METHODS - OS_FUNCTIONS


@pytest.mark.slow
def test_only_the_sdk_package_uses_external_private_names():
    packages = [path for path in (ROOT / "shim").iterdir() if (path / "__init__.py").exists()]
    names_by_package = {package.name: names for package in packages if (names := find_external_private_names(package))}
    assert list(names_by_package) == ["sdk"], names_by_package
