"""Ownership tables: the accounts of each key, by fingerprint, and the grants on a shared backend.

A grant records the tenant and the key that created a file or vector store there.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from shim.model.credential import Account, Grant, KeyRecord
from shim.model.inputs import Page, Paging
from shim.model.objects import Assistant
from shim.store import schema
from shim.store.database import acquire_advisory_lock
from shim.store.repository import OwnedObject, Repository, get_table

_account_columns = schema.accounts.c
_assistant_columns = schema.assistants.c
_key_columns = schema.keys.c


def get_key_accounts(repository: Repository, fingerprint: str) -> dict[Account, int]:
    """Returns the key's accounts, each with the time at which the backend last accepted the key for it, or 0."""
    query = sa.select(_account_columns.account, _account_columns.host, _account_columns.confirmed_at).filter_by(
        fingerprint=fingerprint
    )
    return {Account(name, host): confirmed_at for name, host, confirmed_at in repository.connection.execute(query)}


def select_preferred_accounts(accounts: dict[Account, int]) -> set[Account]:
    """Returns the accounts that a backend has confirmed or, if there are none, those derived from the key's URL."""
    return {account for account, confirmed_at in accounts.items() if confirmed_at} or set(accounts)


def add_account(repository: Repository, fingerprint: str, account: Account, confirmed_at: int) -> None:
    acquire_advisory_lock(repository.connection, f"account {fingerprint}")
    key = {"fingerprint": fingerprint, "account": account.name, "host": account.host}
    if account not in get_key_accounts(repository, fingerprint):
        repository.connection.execute(schema.accounts.insert(), {**key, "confirmed_at": confirmed_at})
    elif confirmed_at:
        repository.connection.execute(schema.accounts.update().filter_by(**key).values(confirmed_at=confirmed_at))


def find_keys_by_accounts(repository: Repository, accounts: Collection[Account]) -> dict[str, set[Account]]:
    """Maps the fingerprint of each key in any of `accounts` to all the preferred accounts of that key."""
    fingerprints = sa.select(_account_columns.fingerprint).where(
        _account_columns.account.in_([account.name for account in accounts])
    )
    accounts_by_key: dict[str, dict[Account, int]] = defaultdict(dict)
    for row in repository.connection.execute(
        sa.select(schema.accounts).where(_account_columns.fingerprint.in_(fingerprints))
    ):
        accounts_by_key[row.fingerprint][Account(row.account, row.host)] = row.confirmed_at
    return {
        fingerprint: select_preferred_accounts(key_accounts) for fingerprint, key_accounts in accounts_by_key.items()
    }


def get_key_record(repository: Repository, fingerprint: str) -> KeyRecord:
    query = sa.select(_key_columns.operator_app, _key_columns.is_resolved).filter_by(fingerprint=fingerprint)
    return KeyRecord(*repository.connection.execute(query).first() or ())


def merge_key_record(repository: Repository, fingerprint: str, incoming: KeyRecord) -> None:
    """Stores the fields of `incoming` that are not set yet."""
    acquire_advisory_lock(repository.connection, f"account {fingerprint}")
    stored = get_key_record(repository, fingerprint)
    merged = KeyRecord(stored.operator_app or incoming.operator_app, stored.is_resolved or incoming.is_resolved)
    repository.connection.execute(schema.keys.delete().filter_by(fingerprint=fingerprint))
    repository.connection.execute(schema.keys.insert(), {"fingerprint": fingerprint, **merged._asdict()})


def get_operator_apps(repository: Repository) -> dict[str, str]:
    """Returns the `operator_app` of each key that owns objects and has been an operator's, by fingerprint."""
    query = sa.select(_key_columns.fingerprint, _key_columns.operator_app).where(_key_columns.operator_app.is_not(None))
    return {
        row.fingerprint: row.operator_app
        for row in repository.connection.execute(query.order_by(_key_columns.fingerprint))
    }


def has_owner(repository: Repository, kind: type, owners: Collection[str]) -> bool:
    """Returns whether any of `owners` owns an object of type `kind`."""
    table = get_table(kind)
    return bool(
        repository.connection.scalar(_build_owner_select(repository, table).where(table.c.owner.in_(owners)).limit(1))
    )


def has_other_owner(repository: Repository, kind: type, owners: Collection[str]) -> bool:
    """Returns whether a key that is not in `owners` owns an object of type `kind`. Each query is one index lookup."""
    table = get_table(kind)
    query = (
        _build_owner_select(repository, table)
        .where(table.c.owner > sa.bindparam("after"))
        .order_by(table.c.owner)
        .limit(1)
    )
    owner = ""
    while owner := repository.connection.scalar(query, {"after": owner}):
        if owner not in owners:
            return True
    return False


def _build_owner_select(repository: Repository, table: sa.Table) -> sa.Select[Any]:
    query = sa.select(table.c.owner).where(table.c.tenant == repository.tenant, table.c.owner.is_not(None))
    return query.where(table.c.doc.is_not(None)) if "doc" in table.c else query


def build_owner_condition(kind: type[OwnedObject], owners: Collection[str] | None) -> sa.ColumnElement[bool]:
    """Returns the SQL condition that an object's owner is null or in `owners`. It is always true if `owners` is None."""
    owner = get_table(kind).c.owner
    return sa.true() if owners is None else owner.is_(None) | owner.in_(owners)


def build_assistant_condition(owners: Collection[str] | None, declared_ids: Collection[str]) -> sa.ColumnElement[bool]:
    """Returns the SQL condition for assistants that `owners` own, have no owner, or are in `declared_ids`."""
    return (
        _assistant_columns.is_placeholder.is_not(True) & build_owner_condition(Assistant, owners)
    ) | _assistant_columns.id.in_(declared_ids)


def list_assistant_page(
    repository: Repository,
    paging: Paging,
    owners: Collection[str] | None,
    declared_ids: Collection[str],
    hidden_ids: Collection[str],
) -> Page[Assistant]:
    return repository.list_page(
        Assistant, paging, build_assistant_condition(owners, declared_ids), _assistant_columns.id.not_in(hidden_ids)
    )


_grant_columns = schema.grants.c


def add_grant(repository: Repository, id: str, owner: str | None) -> None:
    """Grants the object to the tenant and `owner`, unless it has a grant already."""
    repository.lock_id(id)
    if not find_grants(repository, [id]):
        repository.connection.execute(schema.grants.insert(), {"id": id, "tenant": repository.tenant, "owner": owner})


def find_grants(repository: Repository, ids: list[str]) -> dict[str, Grant]:
    """Returns the grant of each id that has one, in any tenant."""
    query = sa.select(schema.grants).where(_grant_columns.id.in_([id for id in ids if "\0" not in id]))
    return {row.id: Grant(row.tenant, row.owner) for row in repository.connection.execute(query)}


def has_other_tenant(repository: Repository, kind: type) -> bool:
    """Returns whether another tenant has an object of type `kind`, including a deleted one."""
    tenant = get_table(kind).c.tenant
    is_other_tenant = (tenant < repository.tenant) | (tenant > repository.tenant)  # Unlike `!=`, it uses the index.
    return repository.connection.execute(sa.select(tenant).where(is_other_tenant).limit(1)).first() is not None
