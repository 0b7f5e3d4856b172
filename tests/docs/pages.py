"""Parses the manual's Markdown pages into code blocks and `shim` commands."""

import re
import shlex
from dataclasses import dataclass
from itertools import takewhile

from tests.support.reference import ROOT

PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

FENCE_PATTERN = re.compile(r'^```(?P<language>\w*)(?: title="(?P<title>.+?)")?\n(?P<text>.*?)^```\n', re.M | re.S)
OUTPUT_PATTERN = re.compile(r"\n```text\n(.*?)^```\n", re.M | re.S)
ASSIGNMENT_PATTERN = re.compile(r"[A-Z_]+=")


@dataclass
class Block:
    """A fenced code block. `output` is the content of the `text` block that follows it directly, if there is one."""

    language: str
    title: str | None
    text: str
    line_number: int
    output: str


@dataclass
class Command:
    """A `shim` command line. `exit_status` is 0, unless the line has a comment such as `# Exits with 1.`"""

    environment: dict[str, str]
    arguments: list[str]
    exit_status: int


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def parse_blocks(markdown):
    blocks = []
    for fence in FENCE_PATTERN.finditer(markdown):
        output = OUTPUT_PATTERN.match(markdown, fence.end())
        line_number = markdown.count("\n", 0, fence.start()) + 1
        blocks.append(Block(**fence.groupdict(), line_number=line_number, output=output[1] if output else ""))
    return blocks


def list_blocks(page, language):
    return [block for block in parse_blocks(read_page(page)) if block.language == language]


def parse_commands(script):
    """Returns the `shim` commands in a shell script, and ignores the lines that run other programs."""
    commands = []
    for line in script.splitlines():
        words = shlex.split(line, comments=True)
        assignments = list(takewhile(ASSIGNMENT_PATTERN.match, words))
        if words[len(assignments) :][:1] == ["shim"]:
            environment = dict(assignment.split("=", 1) for assignment in assignments)
            exit_comment = re.search(r"# Exits with (\d+)", line)
            exit_status = int(exit_comment[1]) if exit_comment else 0
            commands.append(Command(environment, words[len(assignments) + 1 :], exit_status))
    return commands


def replace_all(text, replacements):
    for original, replacement in replacements.items():
        text = text.replace(original, replacement)
    return text
