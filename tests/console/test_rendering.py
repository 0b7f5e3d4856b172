"""Undefined names in templates."""

import jinja2
import pytest

from shim.console import rendering
from shim.model.objects import Thread


def render_source(source, **values):
    return rendering._environment.from_string(source).render(values)


@pytest.mark.parametrize("source", ["{{ missing }}", "{{ thread.missing }}", "{% if thread.missing %}{% endif %}"])
def test_undefined_variable_or_attribute_raises(source):
    with pytest.raises(jinja2.UndefinedError, match="missing"):
        render_source(source, thread=Thread(id="thread_1", created_at=1))


@pytest.mark.parametrize("tool", [{}, {"function": {}}, {"function": None}, {"function": "text"}])
def test_missing_json_key_renders_as_empty(tool):
    assert render_source("{{ tool.function.name }}{{ tool['function']['name'] or '-' }}", tool=tool) == "-"
