"""The tables. Each object is one JSON document; the other columns exist to filter and order it.

A deleted assistant, thread or message retains its row with a null `doc`: its id still works as a paging cursor, and is
not mistaken for an unknown id.

This is the latest schema version, which a new store gets. Any change here needs a migration in `migrations.py`.
"""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text, text

metadata = MetaData()

MAY_HAVE_FAILED = """(doc LIKE '%"status":"failed"%' OR doc LIKE '%"status":"expired"%')"""
"""Matches every failed or expired run of any release, and also a run whose metadata contains the same text."""


def _define_object_table(name: str, *extra: Column[Any] | Index) -> Table:
    return Table(
        name,
        metadata,
        Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("id", Text, nullable=False),
        Column("doc", Text),
        *extra,
    )


def _define_partial_index(condition: str, name: str, *columns: str) -> Index:
    return Index(name, *columns, sqlite_where=text(condition), postgresql_where=text(condition))


version = Table("shim_version", metadata, Column("version", Integer, nullable=False))
migrations = Table("shim_migrations", metadata, Column("version", Integer, primary_key=True, autoincrement=False))

assistants = _define_object_table(
    "shim_assistants",
    Column("owner", Text),  # The fingerprint of the key that created it. Null: every key of the app has access.
    Column("is_placeholder", Boolean),  # If true, only a process that declares the id lists it.
    Column("created_at", Double),  # Null for a row deleted before schema version 7: see listing.py.
    _define_partial_index("doc IS NOT NULL", "shim_assistants_age", "tenant", "created_at", "seq"),
    Index("shim_assistants_id", "tenant", "id", unique=True),
    Index("shim_assistants_order", "tenant", "seq"),
    Index("shim_assistants_owner", "tenant", "owner"),
)

threads = _define_object_table(
    "shim_threads",
    Column("messages", Integer, nullable=False, default=0),
    Column("owner", Text),  # As for an assistant.
    Column("created_at", Double),  # As for an assistant.
    Column("remote_id", Text),  # The id of the remote thread that shim created on a legacy service, if any.
    Index("shim_threads_id", "tenant", "id", unique=True),
    _define_partial_index("doc IS NOT NULL", "shim_threads_age", "tenant", "created_at", "seq"),
    _define_partial_index("doc IS NOT NULL", "shim_threads_owner", "tenant", "owner", "created_at", "seq"),
    _define_partial_index("remote_id IS NOT NULL", "shim_threads_remote", "tenant", "remote_id"),
)

runs = _define_object_table(
    "shim_runs",
    Column("thread_id", Text, nullable=False),
    Column("worker", Text),  # This and the next four are the lease: see runs.py.
    Column("lease_until", Double, nullable=False, default=0),
    Column("streamed", Boolean, nullable=False, default=False),
    Column("cancelling", Boolean, nullable=False, default=False),
    Column("draft", Text),
    Index("shim_runs_id", "tenant", "thread_id", "id", unique=True),
    Index("shim_runs_order", "tenant", "thread_id", "seq"),
    Index("shim_runs_worker", "worker"),
    _define_partial_index(MAY_HAVE_FAILED, "shim_runs_failed", "tenant", "seq", "thread_id"),
)

# Messages and steps share a table because a thread is replayed in the order in which both were written.
entries = _define_object_table(
    "shim_entries",
    Column("thread_id", Text, nullable=False),
    Column("run_id", Text),
    Column("kind", Text, nullable=False),  # message, message_creation or tool_calls
    Column("trace", Text),  # The tombstone of a deleted message: see records.py.
    Column("app_key", Text),  # For an imported message with an app-assigned id: that id, its role and its time.
    Index("shim_entries_id", "tenant", "thread_id", "id", unique=True),
    Index("shim_entries_order", "tenant", "thread_id", "seq"),
    Index("shim_entries_run", "tenant", "thread_id", "run_id", "seq"),
)

files = _define_object_table(
    "shim_files",
    Column("thread_id", Text, nullable=False),
    Column("owner", Text),  # This and the next two are for uploads, whose `thread_id` is empty.
    Column("purpose", Text),  # Null until the upload is complete.
    Column("expires_at", Double),
    Index("shim_files_id", "id", "tenant", unique=True),
    Index("shim_files_thread", "tenant", "thread_id"),
    Index("shim_files_expiry", "tenant", "expires_at"),
)

vector_stores = _define_object_table(
    "shim_vector_stores",
    Column("owner", Text),  # As for an assistant.
    Index("shim_vector_stores_id", "tenant", "id", unique=True),
)

# A file's membership of one vector store. `id` is the file id.
vector_store_files = _define_object_table(
    "shim_vector_store_files",
    Column("store_id", Text, nullable=False),
    Column("batch_id", Text),
    Column("status", Text),
    Column("usage_bytes", BigInteger, nullable=False, default=0),
    Column("worker", Text),  # This and the next two are the indexing lease: see vector_stores.py.
    Column("lease_until", Double),
    Column("attempts", Integer, nullable=False, default=0),
    Index("shim_vector_store_files_id", "tenant", "id", "store_id", unique=True),
    Index("shim_vector_store_files_order", "tenant", "store_id", "seq"),
    Index("shim_vector_store_files_status", "tenant", "status", "store_id", "seq"),
    Index("shim_vector_store_files_batch", "tenant", "batch_id", "status"),
    Index("shim_vector_store_files_worker", "worker"),
)

batches = _define_object_table(
    "shim_file_batches",
    Column("store_id", Text, nullable=False),
    Index("shim_file_batches_id", "tenant", "store_id", "id", unique=True),
)

# A file is written and read a chunk at a time. Its row in `files` is written last.
chunks = Table(
    "shim_file_chunks",
    metadata,
    Column("file_id", Text, primary_key=True),
    Column("tenant", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("thread_id", Text, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("shim_file_chunks_thread", "tenant", "thread_id"),
)

# The result of `shim compare` for one turn. It contains text of the thread, and so is deleted with the thread.
compared_turns = Table(
    "shim_compared_turns",
    metadata,
    Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("comparison_id", Text, nullable=False),
    Column("thread_id", Text, nullable=False),
    Column("difference", Text, nullable=False),
    Column("doc", Text, nullable=False),
    Index("shim_compared_turns_order", "tenant", "comparison_id", "seq"),
    Index("shim_compared_turns_thread", "tenant", "thread_id"),
)

# The outcome of each run on each backend that it used, including legacy services: see outcomes.py.
outcomes = Table(
    "shim_outcomes",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("run_id", Text, primary_key=True),
    Column("side", Text, primary_key=True),
    Column("created_at", Double, nullable=False),
    Column("status", Text, nullable=False),
    Column("fell_back", Boolean, nullable=False),
    Column("first_output_seconds", Double),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("remote_thread_id", Text),
    # This and the next three are null in rows written before schema version 4.
    Column("cached_tokens", BigInteger),
    Column("reasoning_tokens", BigInteger),
    Column("model", Text),
    Column("assistant_id", Text),
    Column("expires_at", Double),
    Column("rollout", Text),  # The JSON array [from, to, percent]. Null if it is not known.
    # A covering index for the console's rollout page.
    Index(
        "shim_outcomes_figures",
        "tenant",
        "created_at",
        "side",
        "status",
        "fell_back",
        "first_output_seconds",
        "input_tokens",
        "output_tokens",
        "expires_at",
    ),
    Index("shim_outcomes_thread", "tenant", "remote_thread_id"),
)

# Which tenant and key created each file and vector store on a backend whose one account all callers share.
grants = Table(
    "shim_grants",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("owner", Text),  # The fingerprint of the key. Null if access depends only on the tenant.
    Index("shim_grants_owner", "tenant", "owner"),
)

# The keys that own objects, by fingerprint. The columns are the fields of `KeyRecord`.
keys = Table(
    "shim_keys",
    metadata,
    Column("fingerprint", Text, primary_key=True),
    Column("operator_app", Text),
    Column("is_resolved", Boolean, nullable=False),
)

# The accounts that a backend has reported for each key. Both are stored as digests.
accounts = Table(
    "shim_accounts",
    metadata,
    Column("fingerprint", Text, primary_key=True),
    Column("account", Text, primary_key=True),
    Column("host", Text, primary_key=True),  # The host that reported the account. It is valid only with that host.
    Column("confirmed_at", BigInteger, nullable=False),  # 0 if derived from the URL alone, with the key unverified.
)

# The outbox of calls that a legacy service missed during an outage: see outages.py.
pending_calls = Table(
    "shim_pending_calls",
    metadata,
    Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("address", Text, nullable=False),  # The legacy service's URL.
    Column("owner", Text),  # The fingerprint of the key that made the call.
    Column("collection", Text, nullable=False),  # assistants or threads
    Column("object_id", Text, nullable=False),
    Column("method", Text, nullable=False),
    Column("path", Text, nullable=False),
    Column("content", LargeBinary, nullable=False),
    Column("claimed_until", Double, nullable=False),
    Index("shim_pending_calls_order", "tenant", "address", "collection", "seq"),
    Index("shim_pending_calls_object", "tenant", "object_id", "seq"),
)

# The ids of all the assistants that a legacy service last listed for a key. The store has a copy of each.
legacy_lists = Table(
    "shim_old_lists",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("address", Text, primary_key=True),
    Column("owner", Text, primary_key=True),  # Empty for a caller with no credential.
    Column("fetched_at", Double, nullable=False),
    Column("ids", Text, nullable=False),
)

# The index of local file search: see search_index.py. A segment's id is unique among all tenants.
search_segments = Table(
    "shim_search_segments",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("store_id", Text, nullable=False),
    Column("slots", LargeBinary, nullable=False),
    Index("shim_search_segments_store", "tenant", "store_id", "id"),
)

search_chunks = Table(
    "shim_search_chunks",
    metadata,
    Column("segment", BigInteger, primary_key=True),
    Column("slot", Integer, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("store_id", Text, nullable=False),
    Column("file_id", Text, nullable=False),
    Column("number", Integer, nullable=False),
    Column("text", Text, nullable=False),
    Index("shim_search_chunks_file", "file_id", "store_id", "tenant", "number", unique=True),
)

search_postings = Table(
    "shim_search_postings",
    metadata,
    Column("segment", BigInteger, primary_key=True),
    Column("bucket", Integer, primary_key=True),  # Negative for an unbucketed row.
    Column("data", LargeBinary, nullable=False),
)

# A row has the vectors of consecutive slots, all of one file.
search_vectors = Table(
    "shim_search_vectors",
    metadata,
    Column("segment", BigInteger, primary_key=True),
    Column("first_slot", Integer, primary_key=True),
    Column("count", Integer, nullable=False),
    Column("model", Text, nullable=False),
    Column("data", LargeBinary, nullable=False),
)
