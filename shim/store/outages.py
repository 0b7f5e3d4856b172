"""The tables for outages of a legacy service: the outbox of unsent requests, and the cached assistant lists."""

import time
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa
from pydantic_core import from_json, to_json

from shim.store import schema
from shim.store.repository import Repository

_outbox = schema.pending_calls.c
_lists = schema.legacy_lists.c


class OutboxEntry(NamedTuple):
    """An update or deletion that was acknowledged to the app and has not reached the legacy service."""

    seq: int
    owner: str | None
    collection: str
    object_id: str
    method: str
    path: str
    content: bytes


class CachedList(NamedTuple):
    """The assistant ids that a legacy service listed for one key."""

    fetched_at: float
    ids: list[str] | None
    """Oldest first. None if the list was too long to cache."""


def add_entry(repository: Repository, address: str, entry: OutboxEntry) -> None:
    """Appends `entry` to the outbox. Its `seq` is ignored."""
    values = {name: value for name, value in entry._asdict().items() if name != "seq"}
    repository.connection.execute(
        schema.pending_calls.insert(), {**values, "tenant": repository.tenant, "address": address, "claimed_until": 0}
    )


def list_entry_owners(repository: Repository, address: str) -> list[str | None]:
    query = sa.select(_outbox.owner).filter_by(tenant=repository.tenant, address=address)
    return list(repository.connection.scalars(query.distinct()))


def find_next_entry(
    repository: Repository, address: str, collection: str, owners: Collection[str | None]
) -> OutboxEntry | None:
    """Returns the oldest entry of `owners` that is not leased and is the first one for its object."""
    earlier = schema.pending_calls.alias().c
    has_predecessor = sa.exists().where(
        earlier.tenant == _outbox.tenant, earlier.object_id == _outbox.object_id, earlier.seq < _outbox.seq
    )
    query = sa.select(*(_outbox[name] for name in OutboxEntry._fields))
    query = query.filter_by(tenant=repository.tenant, address=address, collection=collection)
    has_owner = sa.or_(sa.false(), *(_outbox.owner == owner for owner in owners))
    query = query.where(has_owner, _outbox.claimed_until <= time.time(), ~has_predecessor)
    row = repository.connection.execute(query.order_by(_outbox.seq).limit(1)).first()
    return OutboxEntry(*row) if row else None


def lease_entry(repository: Repository, entry: OutboxEntry, seconds: float) -> bool:
    """Reserves `entry` for `seconds`. Returns False if another caller has leased it."""
    update = schema.pending_calls.update().where(_outbox.seq == entry.seq, _outbox.claimed_until <= time.time())
    return bool(repository.connection.execute(update.values(claimed_until=time.time() + seconds)).rowcount)


def release_entry(repository: Repository, entry: OutboxEntry) -> None:
    repository.connection.execute(schema.pending_calls.update().filter_by(seq=entry.seq).values(claimed_until=0))


def remove_entry(repository: Repository, entry: OutboxEntry) -> None:
    repository.connection.execute(schema.pending_calls.delete().filter_by(seq=entry.seq, object_id=entry.object_id))


def find_ids_with_entries(repository: Repository, ids: Collection[str]) -> set[str]:
    """Returns the `ids` that have an outbox entry."""
    query = sa.select(_outbox.object_id).filter_by(tenant=repository.tenant)
    return set(repository.connection.scalars(query.where(_outbox.object_id.in_([id for id in ids if "\0" not in id]))))


def find_cached_list(repository: Repository, address: str, owners: Collection[str] | None) -> CachedList | None:
    """Returns the newest list of `owners`, or of any owner if `owners` is None."""
    query = sa.select(_lists.fetched_at, _lists.ids).filter_by(tenant=repository.tenant, address=address)
    query = query.where(sa.true() if owners is None else _lists.owner.in_(owners))
    row = repository.connection.execute(query.order_by(_lists.fetched_at.desc()).limit(1)).first()
    return CachedList(row.fetched_at, from_json(row.ids)) if row else None


def put_cached_list(repository: Repository, address: str, owner: str, cached_list: CachedList) -> None:
    repository.lock_id(f"list {address} {owner}")
    key = {"tenant": repository.tenant, "address": address, "owner": owner}
    repository.connection.execute(schema.legacy_lists.delete().filter_by(**key))
    values = {**key, "fetched_at": cached_list.fetched_at, "ids": to_json(cached_list.ids).decode()}
    repository.connection.execute(schema.legacy_lists.insert(), values)
