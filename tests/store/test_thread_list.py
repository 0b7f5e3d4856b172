"""`threads.list` from the store, and the migration that backfills `created_at`."""

import json
import random

import pytest
import time_machine
from azure.core.exceptions import ResourceNotFoundError

from tests.support import version_1
from tests.support.commands import run_shim_command
from tests.support.sql import execute_sql

pytestmark = pytest.mark.slow


def list_thread_ids(agents, **options):
    return [thread.id for thread in agents.threads.list(**options)]


def test_list_is_ordered_by_creation_time_and_has_only_owned_and_unowned_threads(create_agents_client, tmp_path):
    with create_agents_client() as agents, create_agents_client("other") as other:
        generator, created = random.Random(0), []
        for number in range(6):
            with time_machine.travel(second := 1_700_000_000 + 2 * generator.randrange(3), tick=False):
                created.append((second, number, agents.threads.create().id))
        (tmp_path / "old.csv").write_text("thread_id,role,content,created_at\nthread_in,user,Hi,1700000001\n")
        assert run_shim_command("import", "old.csv")[0] == 0
        expected_ids = [id for *_, id in sorted([*created, (1_700_000_001, 0, "thread_in")])]
        other_thread_id = other.threads.create().id

        assert list_thread_ids(agents, order="asc", limit=2) == expected_ids == list_thread_ids(agents, limit=3)[::-1]
        assert list_thread_ids(other) == [other_thread_id, "thread_in"]
        assert list_thread_ids(agents, order="asc", before=expected_ids[4]) == expected_ids[:4]
        assert list_thread_ids(agents, before=expected_ids[1], limit=2) == expected_ids[3:1:-1]
        with pytest.raises(ResourceNotFoundError):
            list_thread_ids(agents, before=other_thread_id)

        deleted = []
        for thread in agents.threads.list(limit=2):
            agents.threads.delete(thread.id)
            deleted.append(thread.id)
        assert (deleted, list_thread_ids(agents)) == (expected_ids[::-1], [])


def test_migration_backfills_created_at_and_remote_id(store_url, sync_agents):
    version_1.restore_store(store_url)
    unusual_documents = {
        "thread_nul": json.dumps({"id": "thread_nul", "created_at": 5.5, "metadata": {"a": "\0"}}),
        "thread_copied": json.dumps({"id": "thread_copied", "created_at": 6, "twin": {"side": "s", "id": "thread_x"}}),
        "thread_damaged": "{",
    }
    for id, doc in unusual_documents.items():
        execute_sql(
            store_url,
            "insert into shim_threads (tenant, id, doc, messages) values ('odd', :id, :doc, 0)",
            id=id,
            doc=doc,
        )
    assert run_shim_command("migrate")[0] == 0
    rows = execute_sql(store_url, "select created_at, remote_id from shim_threads where tenant = 'odd' order by seq")
    assert rows == [(5.5, None), (6, "thread_x"), (0, None)]
    for table in ("shim_threads", "shim_assistants"):
        rows = execute_sql(store_url, f"select created_at, doc from {table} where tenant != 'odd' and doc is not null")
        assert rows and all(created_at == json.loads(doc)["created_at"] for created_at, doc in rows)


def test_a_thread_that_was_deleted_before_the_upgrade_works_as_a_cursor(store_url, sync_agents):
    first, deleted, last = (sync_agents.threads.create().id for _ in range(3))
    sync_agents.threads.delete(deleted)
    execute_sql(store_url, "update shim_threads set created_at = null where id = :id", id=deleted)
    assert (
        list_thread_ids(sync_agents, order="asc", before=deleted),
        list_thread_ids(sync_agents, before=deleted),
    ) == ([first], [last])
