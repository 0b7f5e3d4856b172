"""The constructor keywords that a type checker sees agree with the installed SDK.

Annotations are compared as text, because some of their names exist only for type checkers.
"""

import ast
import inspect
import re

import openai
import pytest

from shim.clients import typed_clients
from shim.settings.keywords import SettingsKeywords

LISTED_VERSION = (3, 77)
"""The version whose keywords shim/sdk/openai_types.py lists."""

INSTALLED_VERSION = tuple(int(part) for part in openai.__version__.split(".")[:2])
ALIASES = {"DefaultHttpxClient": "Client", "DefaultAsyncHttpxClient": "AsyncClient"}

pytestmark = pytest.mark.parametrize("client", ["OpenAI", "AsyncOpenAI", "AzureOpenAI", "AsyncAzureOpenAI"])


def parse_union_members(annotation):
    """Returns the unqualified member names of the union `annotation`, in either `|` or `Union` syntax."""
    match ast.parse(annotation, mode="eval").body:
        case ast.BinOp(left=left, right=right):
            members = [left, right]
        case ast.Subscript(value=ast.Name(id="Union"), slice=ast.Tuple(elts=members)):
            pass
        case _:
            name = re.sub(r"\w+\.", "", annotation)
            return {ALIASES.get(name, name)}
    return set().union(*(parse_union_members(ast.unparse(member)) for member in members))


def get_sdk_keywords(client):
    parameters = inspect.signature(getattr(openai, client)).parameters
    return {name: parse_union_members(parameter.annotation) for name, parameter in parameters.items()}


def get_listed_keywords(client):
    annotations = getattr(typed_clients, f"{client}Keywords").__annotations__
    names = annotations.keys() - SettingsKeywords.__annotations__.keys()
    return {name: parse_union_members(annotations[name].__forward_arg__) for name in names}


def test_every_keyword_of_the_sdk_is_listed(client):
    missing = get_sdk_keywords(client).keys() - get_listed_keywords(client).keys()
    assert not missing, f"Add these keywords of {client} to shim/sdk/openai_types.py."


def test_every_type_that_the_sdk_takes_is_listed(client):
    sdk, listed = get_sdk_keywords(client), get_listed_keywords(client)
    for name in sdk.keys() & listed.keys():
        assert sdk[name] <= listed[name], name


@pytest.mark.skipif(INSTALLED_VERSION < LISTED_VERSION, reason="an older SDK takes less than is listed")
def test_nothing_is_listed_that_the_sdk_does_not_take(client):
    sdk = get_sdk_keywords(client)
    for name, types in get_listed_keywords(client).items():
        assert types <= sdk.get(name, set()), name


def test_no_setting_shadows_a_keyword_of_the_sdk(client):
    assert not get_sdk_keywords(client).keys() & SettingsKeywords.__annotations__.keys()
