"""Queries on leases, which record which worker may write a run, and until when.

`engine/runner/__init__.py` describes the protocol.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sa

from shim.model.objects import Document, Entry, Json, Message, Run
from shim.store import schema
from shim.store.documents import dump_document, load_document
from shim.store.repository import Repository, build_column_conditions

_runs = schema.runs.c
_SELECT_LATEST_RUN = (
    sa.select(_runs.doc, _runs.worker, _runs.lease_until, _runs.streamed, _runs.draft)
    .where(*build_column_conditions(schema.runs, "thread_id"))
    .order_by(_runs.seq.desc())
    .limit(1)
)
_SELECT_HELD_LEASES = sa.select(_runs.worker, _runs.cancelling).where(
    _runs.worker.in_(sa.bindparam("workers", expanding=True))
)
_RENEW_LEASE = schema.runs.update().where(_runs.worker == sa.bindparam("worker_"))
_entries = schema.entries.c
_IS_DELETED = sa.exists().where(
    _entries.tenant == _runs.tenant,
    _entries.thread_id == _runs.thread_id,
    _entries.id == sa.bindparam("message_"),
    _entries.doc.is_(None),
)
# The app may have deleted the message that the model is still writing.
_RENEW_LEASE = _RENEW_LEASE.values(draft=sa.case((~_IS_DELETED, sa.bindparam("draft_", type_=sa.Text))))
_MAX_ORPHANED_THREADS = 1000


@dataclass(frozen=True)
class Lease:
    """A worker's right to write one run."""

    worker: str | None
    """The token of the worker that holds the lease. None in `NO_LEASE`, and "" in `RELEASED_LEASE`."""
    expires_at: float = 0
    """The time after which the worker is considered dead."""
    streamed: bool = False
    """Whether the run is streamed, so that the app may have received text that is not yet saved."""
    partial_output: list[Message] = field(default_factory=list)
    """The open message of a streamed run, with the text that it had at the last renewal."""

    def to_columns(self) -> Json:
        return {"worker": self.worker, "lease_until": self.expires_at, "streamed": self.streamed, "draft": None}


NO_LEASE = Lease(worker=None)
"""The lease of a run that has ended, or that is waiting for tool outputs."""

RELEASED_LEASE = Lease(worker="")
"""The lease of a run that its worker released. It is already expired, so the next reader recovers the run."""


class LeasedRun(NamedTuple):
    """A run together with its lease."""

    run: Run
    lease: Lease


@dataclass(frozen=True)
class _PartialOutput(Document):
    """The document in the `draft` column."""

    messages: list[Message] = field(default_factory=list)


def find_latest_run(repository: Repository, thread_id: str) -> LeasedRun | None:
    """Returns the thread's newest run, which is the only one that can be active, with its lease."""
    row = repository.execute(_SELECT_LATEST_RUN, thread_id=thread_id).first()
    if row is None:
        return None
    partial_output = load_document(_PartialOutput, row.draft).messages if row.draft else []
    return LeasedRun(load_document(Run, row.doc), Lease(row.worker, row.lease_until, row.streamed, partial_output))


def list_runs(repository: Repository, thread_id: str) -> list[Run]:
    """Returns all runs of the thread, in no particular order."""
    query = sa.select(_runs.doc).where(*build_column_conditions(schema.runs, "thread_id"))
    return [load_document(Run, document) for document in repository.execute(query, thread_id=thread_id).scalars()]


def list_orphaned_threads(connection: sa.Connection, now: float, tenants: set[str]) -> list[tuple[str, str]]:
    """Returns the tenant and id of each thread whose run needs a worker and has an expired lease."""
    needs_worker = _runs.worker >= ""  # Unlike IS NOT NULL, this uses the index.
    query = sa.select(_runs.tenant, _runs.thread_id)
    query = query.where(needs_worker, _runs.lease_until < now, _runs.tenant.in_(tenants)).limit(_MAX_ORPHANED_THREADS)
    return [(row.tenant, row.thread_id) for row in connection.execute(query)]


def select_valid_leases(connection: sa.Connection, workers: list[str]) -> set[str]:
    """Returns the tokens in `workers` that still hold the lease of a run that is not being cancelled."""
    return {row.worker for row in connection.execute(_SELECT_HELD_LEASES, {"workers": workers}) if not row.cancelling}


def renew_leases(connection: sa.Connection, expires_at: float, entries_by_worker: dict[str, list[Entry]]) -> None:
    """Extends each lease in `entries_by_worker` to `expires_at`, and saves the worker's messages as partial output."""
    rows = []
    for worker, entries in entries_by_worker.items():
        partial_output = _PartialOutput([entry for entry in entries if isinstance(entry, Message)])
        open_message_id = partial_output.messages[0].id if partial_output.messages else ""
        rows.append(
            {
                "worker_": worker,
                "lease_until": expires_at,
                "draft_": dump_document(partial_output),
                "message_": open_message_id,
            }
        )
    connection.execute(_RENEW_LEASE, rows)
