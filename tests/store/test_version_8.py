"""Stores (schema 8) and exports (format 3) of release 565d4f9 open without data loss."""

import json
import shutil
from pathlib import Path

import openai
import pytest
import time_machine

import shim
from tests.support.app import wait_until
from tests.support.commands import run_shim_command
from tests.support.hosted_files import HostedFiles
from tests.support.sql import execute_sql

DATA_DIRECTORY = Path(__file__).absolute().with_name("version_8")


@pytest.fixture(params=["store", "export", "export of the migrated store"])
def expected(request, store_url, backend, monkeypatch):
    """Loads the released data into the test's store, and yields that release's responses."""
    database = "sqlite"
    if request.param == "store" and store_url.startswith("sqlite"):
        shutil.copyfile(DATA_DIRECTORY / "store.sqlite", store_url.removeprefix("sqlite:///"))
    elif request.param == "store":
        import psycopg

        database = "postgresql"
        with psycopg.connect(store_url, client_encoding="utf8") as connection:
            connection.execute((DATA_DIRECTORY / "store.sql").read_text(encoding="utf-8"))
    recorded = json.loads((DATA_DIRECTORY / f"{database}.json").read_text(encoding="utf-8"))
    created_at = recorded["responses"][f"/vector_stores/{recorded['vector_store_id']}"]["created_at"]
    with time_machine.travel(created_at + 3600):  # Before the thread's vector store expires.
        if request.param != "store":
            for tenant, name in (("", "export.jsonl"), ("billing", "export_billing.jsonl")):
                with monkeypatch.context() as patch:
                    patch.setenv("SHIM_TENANT", tenant)
                    export_path = DATA_DIRECTORY / name if request.param == "export" else export_migrated_store(name)
                    assert run_shim_command("import", export_path)[0] == 0
        yield recorded


def export_migrated_store(name):
    shutil.copyfile(DATA_DIRECTORY / "store.sqlite", source := f"{name}.db")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHIM_STORE", f"sqlite:///{source}")
        assert run_shim_command("migrate")[0] == 0
        assert run_shim_command("export", name)[0] == 0
    return name


def read_response(client, path):
    content = client.get(path, cast_to=bytes)
    return content.hex() if path.endswith("/content") else json.loads(content)


def test_every_response_is_unchanged_and_the_vector_store_is_searchable(expected, backend):
    backend.hosted = False
    client = shim.OpenAI(base_url=backend.url, api_key="sk-first-key", trust_all_keys=True)
    vector_store_path = f"/vector_stores/{expected['vector_store_id']}"
    wait_until(lambda: read_response(client, vector_store_path)["status"] == "completed")  # An import indexes it again.
    assert {path: read_response(client, path) for path in expected["responses"]} == expected["responses"]
    assert client.post(f"{vector_store_path}/search", body={"query": "tacos"}, cast_to=object) == expected["search"]


def test_owners_accounts_and_grants_are_retained(expected, backend, hosted_tools):
    backend.projects = {"sk-rotated": "proj_a", "sk-other": "proj_b"}
    thread_path = next(path for path in expected["responses"] if path.startswith("/threads/"))
    rotated, other = (shim.OpenAI(base_url=backend.url, api_key=key) for key in backend.projects)
    assert read_response(rotated, thread_path) == expected["responses"][thread_path]
    with pytest.raises(openai.NotFoundError):
        read_response(other, thread_path)
    HostedFiles(backend, hosted_tools).ids.append("file-billing")
    for tenant, file_ids in (("billing", ["file-billing"]), ("support", [])):
        client = shim.OpenAI(api_key="k", tenant=tenant, backend_url=backend.url, backend_key="sk-other")
        assert [file.id for file in client.files.list().data] == file_ids


@pytest.mark.parametrize("expected", ["store"], indirect=True)
def test_migration_backfills_created_at_of_version_1_rows(expected, store_url):
    query = "select id, created_at from shim_threads where doc is not null order by seq"
    dated_rows = execute_sql(store_url, query)
    execute_sql(store_url, "update shim_threads set created_at = null")
    assert run_shim_command("migrate")[0] == 0
    assert execute_sql(store_url, query) == dated_rows != []
