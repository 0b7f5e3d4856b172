"""`shim check SOURCE`, which recovers assistants from code and logs."""

import base64
import csv
import gzip
import io
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from pprint import pformat

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.beta import Assistant

from shim.cli.check.report import check_source
from shim.dialects.registry import parse_declared_assistants
from shim.discovery import records
from shim.discovery.toml_output import escape_toml, render_declaration, select_valid_fields
from shim.settings.loading import load_settings
from tests.support.commands import run_python, run_shim_command

ID, OTHER_ID = "asst_" + "a" * 24, "asst_" + "b" * 24
INSTRUCTIONS = 'You\'re a "tutor" {of} math) in C:\\new, für Anfänger.\n' + "Be brief. " * 20
SCHEMA = {"type": "object", "properties": {"model": {"enum": ["a", None], "default": None}}}
TOOLS = [{"type": "function", "function": {"name": "quiz", "parameters": SCHEMA, "strict": False}}]
FIELDS = {"created_at": 1736341020, "model": "gpt-6-luna", "instructions": INSTRUCTIONS, "tools": TOOLS}
ASSISTANT = {"id": ID, "object": "assistant", "name": "Tutor", "description": None, **FIELDS}
RUN = {"id": "run_1", "object": "thread.run", "assistant_id": ID, "metadata": {"customer": "7"}, **FIELDS}
BODY = json.dumps(ASSISTANT)


def load_assistants(toml):
    """Returns the assistants that the settings in `toml` declare, by id."""
    Path("pasted.toml").write_text(toml, encoding="utf-8")
    return {
        id: item.build_assistant(id, 0)
        for id, item in parse_declared_assistants(load_settings(Path("pasted.toml"))).items()
    }


def recover_from_files(files):
    """Returns the assistants that the printed TOML declares, and the details of all findings."""
    Path("app").mkdir()
    for name, content in files.items():
        Path("app", name).write_bytes(content if isinstance(content, bytes) else content.encode())
    findings = check_source(Path("app"), {}).findings
    return load_assistants("\n".join(item.fix for item in findings)), " ".join(item.detail for item in findings)


def format_csv_row(*cells):
    csv.writer(text := io.StringIO()).writerow(cells)
    return text.getvalue()


def format_notebook(source, output=""):
    outputs = [{"data": {"text/plain": output.splitlines(keepends=True)}}]
    return json.dumps({"cells": [{"cell_type": "code", "source": [source], "outputs": outputs}]}, indent=1)


def format_copy_dump(*values):
    rows = "".join("1\t" + value.replace("\\", "\\\\").replace("\n", "\\n") + "\n" for value in values)
    return f"COPY public.t (n, doc) FROM stdin;\n{rows}\\.\n"


def format_insert_dump(*values):
    rows = ",\n".join("\t(1, 'it''s (', '" + value.replace("'", "''") + "')" for value in values)
    return f"INSERT INTO t VALUES\n{rows};\n"


def format_mysql_dump(value):
    return (
        "INSERT INTO `t` VALUES (1,'it\\'s','"
        + json.dumps(value, ensure_ascii=False)[1:-1].replace("'", "\\'")
        + "');\n"
    )


def format_docker_log(text):
    parts = [line[start : start + 99] for line in (text + "\n").splitlines(True) for start in range(0, len(line), 99)]
    return "".join(json.dumps({"log": part, "stream": "stdout"}) + "\n" for part in parts)


def format_compose_log(text, prefix="web-1  | 2026-01-02T03:04:05.6Z "):
    return "".join(f"{prefix}{line}\n" for line in text.split("\n"))


def format_kubernetes_log(text):
    parts = [line[start : start + 99] for line in (text + "\n").splitlines(True) for start in range(0, len(line), 99)]
    records = (f"F {part}" if part.endswith("\n") else f"P {part}\n" for part in parts)
    return "".join(f"2026-01-02T03:04:05.6+01:00 stdout {record}" for record in records)


FORMATTERS = [
    format_copy_dump,
    format_insert_dump,
    format_mysql_dump,
    format_docker_log,
    format_compose_log,
    format_kubernetes_log,
    format_csv_row,
]

CONTENT_BY_FILENAME = {
    "list.json": json.dumps({"data": [ASSISTANT]}, indent=2),
    "windows.json": json.dumps(ASSISTANT, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16"),
    "prefix.log": f"12:00 it's a 5\" {{ cut (\n{BODY[:150]}\n12:01 [INFO] (api) the user's body={BODY} took 3 ms\n",
    "quoted.log": f'level=info body="{BODY}"',
    "nested.jsonl": json.dumps({"log": "got " + json.dumps({"body": BODY})}),
    "bytes.log": f"DEBUG {json.dumps(ASSISTANT, indent=2).encode()!r}",
    "str.log": f"DEBUG {BODY!r}",
    "dict.log": pformat(ASSISTANT),
    "repr.log": f"Made {Assistant.model_validate(ASSISTANT)!r}",
    "print.log": f"Made {Assistant.model_validate(ASSISTANT)}",
    "stream.sse": f"event: thread.run.created\ndata: {json.dumps(RUN)}\n\n",
    "named.log": format_compose_log(json.dumps(ASSISTANT, indent=2), "web  | "),
    "coloured.log": format_compose_log(json.dumps(ASSISTANT, indent=2), "\x1b[36mweb-1  | \x1b[0m"),
    "pod.log": format_kubernetes_log(BODY),
    "table.csv": format_csv_row("1", BODY, ""),
    "dump.sql": "INSERT INTO t VALUES (1, '" + BODY.replace("'", "''") + "');",
    "web.har": json.dumps({"content": {"encoding": "base64", "text": base64.b64encode(BODY.encode()).decode()}}),
    "cassette.yaml": yaml.dump({"body": {"string": BODY}}),
    "gzip.yaml": yaml.dump({"body": {"string": gzip.compress(BODY.encode())}}),
    "old.log.gz": gzip.compress(BODY.encode()),
    "book.ipynb": format_notebook("show(assistant)", pformat(ASSISTANT)),
}


@pytest.mark.parametrize("name", CONTENT_BY_FILENAME)
def test_saved_object_is_found_in_each_format(name):
    assistants, details = recover_from_files({name: CONTENT_BY_FILENAME[name]})
    assert (assistants[ID].instructions, assistants[ID].tools, assistants[ID].metadata) == (INSTRUCTIONS, TOOLS, {})
    assert f" in app/{name}, " in details and "differs" not in details


@pytest.mark.slow
@pytest.mark.parametrize("formatter", FORMATTERS)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*"'\"\\\n\t你);,n", "''", "C:\\new", "\\u4f60"])).map("".join))
def test_instructions_round_trip_through_dumps_and_logs(formatter, text):
    item = {**ASSISTANT, "instructions": f"a{text}"}
    body, path = json.dumps(item), Path("table.csv" if formatter is format_csv_row else "backup")
    for saved in body, json.dumps(item, indent=2), json.dumps({"body": body}), repr(Assistant.model_validate(item)):
        path.write_text(formatter(saved), encoding="utf-8")
        assert [assistant.instructions for assistant in check_source(path, {}).assistants] == [f"a{text}"]


@pytest.mark.parametrize("dump", [format_copy_dump, format_insert_dump])
def test_sql_decoding_ends_with_the_statement(dump):
    text = dump("x" * 300, json.dumps(ASSISTANT, indent=1))
    assistants, details = recover_from_files({"dump": text + BODY.replace(ID, OTHER_ID)})
    assert (assistants[ID].instructions, assistants[OTHER_ID].instructions) == (INSTRUCTIONS, INSTRUCTIONS)
    assert f"assistant in app/dump, line {len(text.splitlines()) + 1}." in details


def test_logged_statement_is_read_and_doubled_backslashes_are_reported():
    escaped_row = json.dumps({**ASSISTANT, "id": OTHER_ID, "instructions": "a\nb"}).replace("\\", "\\\\")
    assistants, details = recover_from_files({"a.log": "LOG: " + CONTENT_BY_FILENAME["dump.sql"], "rows": escaped_row})
    assert assistants[ID].instructions == INSTRUCTIONS and details.count("contain literal escapes") == 1


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        (["Help.", "Help. Anna.", "Help. Anna. 912."], "Help."),
        (["Old.", "Help.\n\nBe kind.\n\nFor Bob.", "Help.\n\nBe kind.\n\nFor Anna."], "Help.\n\nBe kind."),
        (["Help. For Bob.", "Help. For Anna. 1", "Help. For Anna. 2"], "Help."),
        (["Help. Old.", "Help. New. For Anna.", "Help. New."], "Help. New."),
        (["", "Help Bob.", "Help all."], "Help all."),
    ],
)
def test_additional_instructions_are_excluded(runs, expected):
    log = "\n".join(json.dumps({**RUN, "instructions": text}) for text in runs)
    assistants, details = recover_from_files({"a.log": log})
    assert assistants[ID].instructions == expected and "Anna" not in details
    assert ("shares with other runs" in details) == (expected != runs[-1])


def test_an_update_call_is_applied_over_the_create_call():
    code = f"""ID = {ID!r}
assistants.create(name="Old", instructions="Draft", description="Stale")
assistants.update(ID, instructions="Real", description=input())
assistants.update(made.id, name="New")"""
    assistants, details = recover_from_files({"a.py": code})
    assert [(item.name, item.instructions, item.description) for item in assistants.values()] == [("Old", "Real", None)]
    assert "evaluated statically: description." in details
    assert "line 4, whose id cannot be evaluated. It sets: name." in details


def test_update_call_is_applied_only_without_a_saved_object():
    code = f"a.update_agent(agent_id={OTHER_ID!r}, instructions='Hi')\nassistants.update(assistant_id={ID!r}, name='B')"
    assistants, details = recover_from_files({"a.py": code, "a.json": BODY})
    assert (assistants[OTHER_ID].instructions, assistants[ID].name) == ("Hi", "Tutor")
    assert "Compare it with the update call in app/a.py, line 2" in details


@pytest.mark.skipif(os.name == "nt", reason="Windows has no /dev/fd.")
def test_a_pipe_is_read():
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor, "rb"):
        with open(write_descriptor, "w") as pipe:
            pipe.write(BODY)
        assert [item.instructions for item in check_source(Path(f"/dev/fd/{read_descriptor}"), {}).assistants] == [
            INSTRUCTIONS
        ]


@pytest.mark.parametrize("name", ["a.zip", "a.gz", "a.db"])
def test_a_source_that_cannot_be_read_at_all_is_a_problem(name):
    with closing(sqlite3.connect(name)) as database:
        database.execute("CREATE TABLE t (doc)")
    assert [item.status for item in check_source(Path(name), {}).findings] == ["problem"]


def test_guessed_encoding_is_reported():
    assistants, details = recover_from_files({"a.json": json.dumps(ASSISTANT, ensure_ascii=False).encode("cp1252")})
    assert assistants[ID].instructions == INSTRUCTIONS and "which is a guess" in details


def test_multiline_object_is_reported_at_its_first_line():
    assistants, details = recover_from_files({"big.log": "noise\n" * 99 + json.dumps(ASSISTANT, indent=2)})
    assert assistants[ID].instructions == INSTRUCTIONS and "assistant in app/big.log, line 100." in details


@pytest.mark.parametrize("formatter", [format_docker_log, format_compose_log, format_kubernetes_log])
@pytest.mark.parametrize("indent", [None, 0, 2])
def test_container_log_entry_is_reported_at_its_first_line(formatter, indent):
    preceding = formatter("noise " * 50 + "\nmore noise")
    assistants, details = recover_from_files({"a.log": preceding + formatter(json.dumps(ASSISTANT, indent=indent))})
    assert assistants[ID].instructions == INSTRUCTIONS
    assert f"assistant in app/a.log, line {len(preceding.splitlines()) + 1}." in details


def test_id_in_an_indented_block_is_reported_at_its_line():
    _, details = recover_from_files({"a.py": f"def main():\n    pass\n    run({ID!r})\n"})
    assert "Used in app/a.py, line 3," in details


@pytest.mark.parametrize("separator", ["", "\n "])
def test_oversized_record_is_split_with_a_warning(monkeypatch, separator):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 1000)
    assistants, details = recover_from_files({"a.log": separator.join(["x" * 100] * 15) + "\n" + BODY})
    assert "app/a.log, line 1: the record exceeds 1,000 characters" in details
    assert assistants[ID].instructions == INSTRUCTIONS


def test_record_limit_applies_to_each_row_of_a_copy_statement(monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 1000)
    assistants, details = recover_from_files({"dump": format_copy_dump(*["x" * 100] * 50, BODY)})
    assert assistants[ID].instructions == INSTRUCTIONS
    assert "assistant in app/dump, line 52." in details and "exceeds" not in details


def test_log_with_null_bytes_in_a_later_line_is_searched():
    text = "INFO The request was handled in 5 ms.\n" * 99 + "\0" * 4096 + f"\n{BODY}\n"
    assistants, _ = recover_from_files({"a.log": text})
    assert assistants[ID].instructions == INSTRUCTIONS


def test_assistant_has_precedence_over_run_and_newer_run_over_older():
    later = {**RUN, "created_at": 1800000000, "instructions": "Later."}
    objects = [ASSISTANT, later, {**later, "assistant_id": OTHER_ID}, {**RUN, "assistant_id": OTHER_ID}]
    assistants, details = recover_from_files({"a.log": "\n".join(map(json.dumps, objects))})
    assert (assistants[ID].instructions, assistants[OTHER_ID].instructions) == (INSTRUCTIONS, "Later.")
    assert all(f"differs in instructions from the saved run in app/a.log, line {line}." in details for line in (2, 4))


def test_rejected_fields_are_excluded_and_reported():
    v1_assistant = {**ASSISTANT, "tools": [{"type": "retrieval"}, {"type": "teleport"}, *TOOLS], "file_ids": ["file-1"]}
    assistants, details = recover_from_files({"a.json": json.dumps(v1_assistant)})
    assert [tool["type"] for tool in assistants[ID].tools] == ["file_search", "function"]
    assert 'Excluded the tool {"type": "teleport"}' in details and "Put the files in a vector store" in details


CODE = f"""
import textwrap
open("ran", "w")
SUBJECT = "math"
PROMPT: str = textwrap.dedent(f'''
    Teach {{SUBJECT}}.''').strip() + " Now."
SHARED = dict(model="gpt-6-luna", tools={TOOLS!r})
notes = {{}}
notes["a"] = "b"
CALL(name="Tutor", instructions=PROMPT, metadata=notes, description=input(), api_key="sk-secret", **SHARED)
"""


@pytest.mark.parametrize("call", ["client.beta.assistants.create", "Assistants.create", "project.agents.create_agent"])
def test_a_create_call_is_read_and_not_run(call):
    assistants, details = recover_from_files({"make.py": CODE.replace("CALL", call), ".env": f"ID={ID}"})
    assert (assistants[ID].name, assistants[ID].instructions, assistants[ID].tools) == (
        "Tutor",
        "Teach math. Now.",
        TOOLS,
    )
    assert "a guess" in details and "evaluated statically: metadata, description." in details
    assert not Path("ran").exists() and "sk-secret" not in Path("pasted.toml").read_text()


def test_create_call_matches_a_run_by_instructions_or_gets_a_placeholder():
    calls = f"!pip install x\nassistants.create(name='Tutor', instructions={INSTRUCTIONS!r})\n"
    calls += "assistants.create(instructions='Hi')"
    assistants, _ = recover_from_files(
        {"a.ipynb": format_notebook(calls), "run.json": json.dumps(RUN), ".env": OTHER_ID}
    )
    assert (assistants.pop(ID).name, assistants.pop(OTHER_ID).instructions) == ("Tutor", "")
    assert [(id[:13], item.instructions) for id, item in assistants.items()] == [("asst_REPLACE_", "Hi")]


def test_unreadable_files_are_reported():
    files = {"a.zip": b"PK", "b.gz": b"no", "c.py": "assistants.create(", "d.ts": "openai.beta.assistants.create({})"}
    _, details = recover_from_files(files)
    assert all(f"app/{name}" in details for name in files)


@pytest.mark.slow
def test_scan_terminates_on_exponential_or_unclosed_input():
    doubling = "a0 = 'x'\n" + "".join(f"a{n + 1} = a{n} + a{n}\n" for n in range(80))
    opening = f'{{"id": "{ID}", "model": "m", "tools": '
    files = {
        "a.py": doubling + "loop = loop\nassistants.create(instructions=a80, name=loop)",
        "b.log": opening * 20_000 + "[]" + "}" * 20_000,
        "c.log": ID + ' "' + '\\"' * 500_000 + "({'" * 100_000,
        "e.sql": "INSERT x\n" * 100_000,
        "d.yaml": "[" * 200_000 + ID,
    }
    assistants, details = recover_from_files(files)
    assert list(assistants) == [ID] and "evaluated statically: instructions, name." in details


texts = st.text(st.characters(codec="utf-8") | st.sampled_from("\"'\\\r\n\t \x1b\x9b\u202e#[]"))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True)
@given(texts, st.dictionaries(texts, values, max_size=3), st.booleans())
def test_text_and_schema_round_trip_through_toml(text, schema, ascii_only):
    tools = [{"type": "function", "function": {"name": "f", "description": text, "parameters": schema, "strict": True}}]
    fields, exclusion_notes = select_valid_fields(
        ID, {"model": "m", "name": text[:200], "instructions": text, "tools": tools}
    )
    toml = escape_toml(render_declaration(ID, fields, [text]), ascii_only=ascii_only)
    assistant = load_assistants(toml)[ID]
    assert (assistant.name, assistant.instructions, assistant.tools, exclusion_notes) == (text[:200], text, tools, [])
    assert toml.replace("\n", "").isprintable() and " \n" not in toml


class TestCommand:
    @pytest.fixture(autouse=True)
    def command_environment(self, backend, monkeypatch):
        monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-check-key")

    def test_v1_declaration_gets_warnings_and_candidate_vector_stores(self, backend):
        pages = [
            {
                "data": [{"id": "vs_gone", "status": "expired"}, {"id": "vs_t", "expires_after": {"days": 7}}],
                "has_more": True,
            },
            {"data": [{"id": "vs_faq", "name": "FAQ", "file_counts": {"completed": 3}}]},
        ]
        backend.on("GET", "/v1/vector_stores", lambda request: pages.pop(0))
        declaration = f'[assistants.{ID}]\nmodel = "m"\ntools = [{{type = "retrieval"}}]\n'
        Path("shim.toml").write_text(declaration)
        status, output = run_shim_command("check")
        assert status == 0 and "no instructions" in output and "but no vector store" in output
        assert '"FAQ" is on the backend. Files: 3.' in output and "Not shown: 1" in output and "vs_gone" not in output
        Path("shim.toml").write_text(declaration + 'file_ids = ["file-1"]')
        status, output = run_shim_command("check")
        assert status == 1 and "Put the files in a vector store" in output

    @pytest.mark.slow
    @pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
    def test_output_is_valid_toml_in_a_narrow_terminal_of_any_encoding(self, encoding):
        text = INSTRUCTIONS + "\x1b[2J\t中文 \n"
        Path("日志.log").write_text(json.dumps({**RUN, "model": "gpt-4", "instructions": text + "\ud83d"}))
        _, output = run_python(
            "-m", "shim", "check", "日志.log", COLUMNS="30", FORCE_COLOR="1", PYTHONIOENCODING=encoding
        )
        toml = output.partition("Add to shim.toml:")[2]
        assert load_assistants(toml)[ID].instructions == text + "\ufffd" and "[models]" in toml
