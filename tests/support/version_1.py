"""What release 0.1.0 (ed3ba29) stored, exported and answered. tests/store/version_1/write.py tells the story."""

import json
import shutil
from pathlib import Path

import openai
import time_machine

import shim

FOLDER = Path(__file__).absolute().parent.parent / "store" / "version_1"
EXPORTS = {"": FOLDER / "export.jsonl", "second": FOLDER / "export_second.jsonl"}
"""By tenant."""

RECORDED = json.loads((FOLDER / "answers.json").read_text(encoding="utf-8"))
IDS, KEYS = RECORDED["ids"], RECORDED["setting"]["keys"]


def load(store_url):
    """Puts the store in a new SQLite file or an empty PostgreSQL schema, without shim's help."""
    if store_url.startswith("sqlite:///"):
        shutil.copyfile(FOLDER / "store.sqlite", store_url.removeprefix("sqlite:///"))
        return
    import psycopg

    with psycopg.connect(store_url, client_encoding="utf8") as connection:
        connection.execute((FOLDER / "store.sql").read_text(encoding="utf-8"))


def use_settings():
    """Puts the shim.toml that it was written with in the working directory."""
    shutil.copyfile(FOLDER / "shim.toml", "shim.toml")


def when_recorded():
    """Stops the clock where the answers were recorded: the dead process's leases have lapsed, but not its runs."""
    return time_machine.travel(RECORDED["setting"]["read_at"], tick=False)


def connect(backend, key="first", **settings):
    """A client of the address that the store knows its backend by, whose requests all go to `backend`."""

    def redirect(request):
        request.url = request.url.join(backend.url).copy_with(raw_path=request.url.raw_path)

    return shim.OpenAI(
        base_url=RECORDED["setting"]["url"],
        api_key=KEYS[key],
        http_client=openai.DefaultHttpxClient(event_hooks={"request": [redirect]}),
        max_retries=0,
        **({"tenant": key} if key in EXPORTS else {}),
        **settings,
    )


def records(export):
    """An export's records, by kind and id, of the kinds that version 1 had."""
    lines = [json.loads(line) for line in Path(export).read_bytes().splitlines()[1:-1]]
    lines = [line for line in lines if "value" in line or "base64" in line]
    found = {
        (line["object"], line["value"]["id"] if "value" in line else (line["file_id"], line["number"])): line
        for line in lines
    }
    assert len(found) == len(lines)
    return found
