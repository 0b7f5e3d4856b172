"""The work queue of a rescue. It is a temporary SQLite file, so that memory use does not grow with the project."""

import sqlite3
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from shim.transfer.rescue.verification import KINDS, Kind, RescueItem


class Origin(IntEnum):
    """Where the rescue found an id, which determines what a 404 for it means. The lowest value applies."""

    ARGUMENT = 0
    """The command line. The service or the store must have the object."""
    LIST = 1
    """A list page. The app may have deleted the object since."""
    REFERENCE = 2
    """A remote object, which can name a file or vector store that has been deleted or has expired."""
    STORE = 3
    """The store: a backup that a list lacks, or an id in a stored object, which can be another backend's."""


class Task(NamedTuple):
    """An agent, thread, file or vector store to fetch and save."""

    item: RescueItem
    origin: Origin
    listed_json: str | None = None
    """The object as a list page contained it, which saves one request."""


class Priority(IntEnum):
    """The order of tasks. After a crash, the objects that the store lacks are fetched first."""

    MISSING = 0
    STORED = 1
    FILE = 2


class RescueQueue:
    """The ids that one rescue has seen, with the pending task of each, and what it must delete or report at its end."""

    def __init__(self) -> None:
        self._connection = sqlite3.connect("")  # SQLite deletes this file when the connection closes.
        # `priority` is null unless the task is pending.
        self._connection.executescript("""
            create table tasks (kind, id, thread_id, origin, listed_json, priority, primary key (kind, id));
            create index pending_tasks on tasks (priority) where priority is not null;
            create table listed_ids (kind, id, primary key (kind, id));
            create table members (file_id, vector_store_id, primary key (file_id, vector_store_id));
            create table absent_items (kind, id, thread_id, primary key (kind, id, thread_id));
            create table missing_items (kind, id, thread_id, problem);
            create table remarks (text);
        """)
        self.task_count = 0

    def close(self) -> None:
        self._connection.close()

    def mark_seen(self, item: RescueItem) -> bool:
        """Records an object without queueing a task. Returns False if it was seen before."""
        return self._insert_task(Task(item, Origin.LIST), None)

    def put(self, task: Task, priority: Priority = Priority.MISSING) -> None:
        """Queues `task`. If its object was seen before, only adds the origin and thread id to the earlier task."""
        item = task.item
        if self._insert_task(task, Priority.FILE if item.kind == "file" else priority):
            self.task_count += 1
        else:
            self._connection.execute(
                "update tasks set origin = min(origin, ?), thread_id = coalesce(nullif(thread_id, ''), ?)"
                " where kind = ? and id = ?",
                (task.origin, item.thread_id, item.kind, item.id),
            )

    def pop_tasks(self, max_count: int, max_priority: Priority) -> list[Task]:
        rows = self._connection.execute(
            "select kind, id, thread_id, origin, listed_json from tasks"
            " where priority is not null and priority <= ? order by priority, rowid limit ?",
            (max_priority, max_count),
        ).fetchall()
        self._connection.executemany(
            "update tasks set priority = null, listed_json = null where kind = ? and id = ?", (row[:2] for row in rows)
        )
        return [Task(RescueItem(*row[:3]), Origin(row[3]), row[4]) for row in rows]

    def add_listed_ids(self, kind: Kind, ids: list[str]) -> None:
        self._connection.executemany("insert or ignore into listed_ids values (?, ?)", ((kind, id) for id in ids))

    def is_listed(self, kind: Kind, id: str) -> bool:
        query = "select 1 from listed_ids where kind = ? and id = ?"
        return self._connection.execute(query, (kind, id)).fetchone() is not None

    def has_listed_ids(self, kind: Kind) -> bool:
        return self._connection.execute("select 1 from listed_ids where kind = ?", (kind,)).fetchone() is not None

    def iterate_skipped_ids(self, kind: Kind) -> Iterator[str]:
        """Yields the listed ids that never had a task."""
        query = "select id from listed_ids where kind = ? except select id from tasks where kind = ?"
        return (id for (id,) in self._connection.execute(query, (kind, kind)))

    def add_members(self, vector_store_id: str, file_ids: list[str]) -> None:
        rows = ((file_id, vector_store_id) for file_id in file_ids)
        self._connection.executemany("insert or ignore into members values (?, ?)", rows)

    def list_vector_store_ids(self, file_id: str) -> list[str]:
        query = "select vector_store_id from members where file_id = ?"
        return [id for (id,) in self._connection.execute(query, (file_id,))]

    def add_absent_item(self, item: RescueItem) -> None:
        """Records a stored object that the service seems to lack."""
        self._connection.execute(
            "insert or ignore into absent_items values (?, ?, ?)", (item.kind, item.id, item.thread_id)
        )

    def iterate_absent_items(self) -> Iterator[RescueItem]:
        """Yields vector stores before files, and files before agents and threads."""
        for kind in reversed(KINDS):
            for id, thread_id in self._connection.execute(
                "select id, thread_id from absent_items where kind = ?", (kind,)
            ):
                yield RescueItem(kind, id, thread_id)

    def add_missing_item(self, item: RescueItem) -> None:
        values = (item.kind, item.id, item.thread_id, item.problem)
        self._connection.execute("insert into missing_items values (?, ?, ?, ?)", values)

    def iterate_missing_items(self) -> Iterator[RescueItem]:
        """Yields the missing items by kind, and within a kind by thread."""
        query = "select id, thread_id, problem from missing_items where kind = ? order by thread_id, rowid"
        for kind in KINDS:
            for id, thread_id, problem in self._connection.execute(query, (kind,)):
                yield RescueItem(kind, id, thread_id, problem=problem)

    def add_remark(self, heading: str, item: RescueItem, detail: str) -> None:
        """Records one line of output about `item`."""
        self._connection.execute("insert into remarks values (?)", (item.format_remark(heading, detail),))

    def iterate_remarks(self) -> Iterator[str]:
        return (text for (text,) in self._connection.execute("select text from remarks order by text"))

    def _insert_task(self, task: Task, priority: Priority | None) -> bool:
        item = task.item
        values = (item.kind, item.id, item.thread_id, task.origin, task.listed_json, priority)
        return bool(self._connection.execute("insert or ignore into tasks values (?, ?, ?, ?, ?, ?)", values).rowcount)
