"""Definitions, resources and replies for file search and the code interpreter."""

from shim.testing import Text
from tests.support.hosted import build_container_file_citation, build_file_citation

CODE_INTERPRETER_TOOLS = [{"type": "code_interpreter"}]
GENERATED_FILE_PATH = "sandbox:/mnt/data/out.csv"
FILE_SEARCH_TOOLS = [{"type": "file_search"}]
DOCUMENT_TEXT = "The door code of the Lisbon office is 7391."


def build_text_with_file_citations():
    prefix = "🌮 See [it]("
    return Text(
        "🌮",
        build_file_citation(),
        f" See [it]({GENERATED_FILE_PATH}).",
        build_container_file_citation("chart.png"),
        build_container_file_citation("out.csv", len(prefix), len(prefix + GENERATED_FILE_PATH)),
    )


def build_attachments(*file_ids, tools=FILE_SEARCH_TOOLS):
    return {"attachments": [{"file_id": id, "tools": tools} for id in file_ids]}


def build_search_resources(*ids):
    return {"file_search": {"vector_store_ids": list(ids)}}
