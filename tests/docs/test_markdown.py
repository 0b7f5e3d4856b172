"""Checks the manual's links, settings and command lines against the repository and the code."""

import re
from pathlib import Path

import pytest
import typer

import shim
from shim.cli.main import app
from shim.settings.keywords import SettingsKeywords
from tests.docs.pages import FENCE_PATTERN, PAGES, list_blocks, parse_blocks, parse_commands, read_page
from tests.support.reference import ROOT

COMMANDS = typer.main.get_command(app).commands


def read_prose(page):
    return FENCE_PATTERN.sub("", read_page(page))


def list_anchors(page):
    """Returns the anchor that GitHub generates for each heading."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def is_link_valid(page, link):
    path, _, anchor = link.partition("#")
    target = (ROOT / page).parent / path if path else ROOT / page
    return target.exists() and (not anchor or anchor in list_anchors(target))


def list_options(command):
    names = [name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)]
    return {name for name in names if name.startswith("--")}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    links = re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', read_prose(page))
    assert [link for link in links if not is_link_valid(page, link)] == []


def test_cited_source_paths_exist():
    paths = [path for page in PAGES for path in re.findall(r"`((?:shim|tests|benchmarks)/[\w/.]+)`", read_prose(page))]
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_readme_links_to_every_page():
    assert [page for page in PAGES if page != "README.md" and f"({page})" not in read_page("README.md")] == []


def test_code_blocks_cannot_escape_the_checks():
    """A block would go unchecked if it were indented, or had a language such as `py` or `bash`."""
    for page in PAGES:
        languages = {block.language for block in parse_blocks(read_page(page))}
        assert languages <= {"", "python", "toml", "sh", "text", "log", "csv", "json", "jsonl"}, page
        assert "```" not in read_prose(page), page


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(block.text, id=f"{page}:{block.line_number}")
        for page in PAGES
        for block in list_blocks(page, "toml")
    ],
)
def test_toml_blocks_are_valid_settings(settings, monkeypatch):
    monkeypatch.setenv("LOCAL_KEY", "sk-local")  # A `key_env` must name a variable that is set.
    Path("shim.toml").write_text(settings, encoding="utf-8")
    assert shim.OpenAI(api_key="sk-manual").beta.assistants  # The constructor raises SettingsError.


def test_command_lines_parse():
    scripts = [block.text for page in PAGES for block in list_blocks(page, "sh")]
    command_lines = [command.arguments for script in scripts for command in parse_commands(script)]
    for name, *arguments in command_lines:
        if "--help" not in (name, *arguments):
            COMMANDS[name].make_context(name, arguments)  # Raises on an unknown option or an invalid value.
    assert {name for name, *_ in command_lines} >= set(COMMANDS)


def test_commands_in_prose_have_only_existing_options():
    for page in set(PAGES) - {"CHANGELOG.md"}:
        for name, arguments in re.findall(r"`shim (\w+)([^`]*)`", read_prose(page)):
            assert name in COMMANDS, page
            assert set(re.findall(r"--\w[\w-]*", arguments)) <= list_options(COMMANDS[name]), page


def test_command_line_reference_has_every_command_and_option():
    sections = re.findall(r"^## shim (\w+)\n(.*?)(?=^## |\Z)", read_prose("docs/reference/cli.md"), re.M | re.S)
    documented_options = {name: set(re.findall(r"`(--\w[\w-]*)", text)) for name, text in sections}
    assert documented_options == {name: list_options(command) for name, command in COMMANDS.items()}


def test_settings_reference_has_every_setting_and_its_variable():
    rows = re.findall(r"^\| `(\w+)` \| `(SHIM_\w+)`", read_page("docs/reference/settings.md"), re.M)
    assert dict(rows) == {name: f"SHIM_{name.upper()}" for name in SettingsKeywords.__annotations__}


def test_manual_mentions_every_public_name():
    manual = "".join(read_page(page) for page in PAGES if page != "CHANGELOG.md")
    assert [name for name in shim.__all__ if f"shim.{name}" not in manual] == []
    testing_guide = read_page("docs/guides/testing.md")
    assert [name for name in shim.testing.__all__ if not re.search(rf"`{name}\b", testing_guide)] == []
