"""Access control: an object belongs to the account of the key that created it.

A context with no credential, at the gateway or with `tenant` set, is exempt. Otherwise a call may access an object if
the object has no owner, if the caller's key is the owner, or if that key is the operator's. Failing those, the two keys
must belong to one account, which `key_accounts` resolves.

A key that owns the object needs no backend request. A 404 means another account. If an account cannot be resolved, the
status is 403, since apps handle a 404 by starting a new thread.
"""

from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

from shim.engine import key_accounts
from shim.engine.context import CallContext
from shim.model.credential import Account, Credential, Grant
from shim.model.errors import BackendError, InvalidRequestError, StoreError
from shim.store import accounts as stored_accounts
from shim.store.database import Database
from shim.store.repository import OwnedObject, build_not_found_error, get_display_name

OPERATOR_KEY_ADVICE = (
    "If this key is yours, put it in the SDK's own environment variable, or in one that operator_key_envs names. "
    "If every key that this app uses is yours, set trust_all_keys = true in shim.toml."
)

_ownership_cache: WeakKeyDictionary[Database, dict[tuple[type, str, str], None]] = WeakKeyDictionary()
"""The kind, id and owner of objects that this process created or checked. An owner never changes."""


def get_owner_for_new_object(context: CallContext) -> str | None:
    """Registers the caller's key, and returns the `owner` for a new object. No transaction may be open."""
    if context.credential is None:
        return None
    key_accounts.register_owner(context, context.credential)
    return context.credential.fingerprint


def cache_ownership(context: CallContext, kind: type[OwnedObject], id: str) -> None:
    """Caches that `context.credential` owns `(kind, id)`, so that `require_access` skips the owner query."""
    if context.credential:
        key_accounts.set_cache_entry(
            _ownership_cache.setdefault(context.database, {}), (kind, id, context.credential.fingerprint), None
        )


def require_access(context: CallContext, kind: type[OwnedObject], id: str) -> None:
    """Raises unless the caller may access the object, or it does not exist. No transaction may be open."""
    credential = context.credential
    if credential is None or (kind, id, credential.fingerprint) in _ownership_cache.get(context.database, ()):
        return
    with context.begin_read() as repository:
        owner = repository.get_owner(kind, id)
    require_owner_access(context, owner, get_display_name(kind), id)
    if owner == credential.fingerprint:
        cache_ownership(context, kind, id)


def require_owner_access(context: CallContext, owner: str | None, noun: str, id: str) -> None:
    """Raises unless the caller may access an object of `owner`. `noun` and `id` are for the error message."""
    if (credential := context.credential) is None or owner is None:
        return
    if owner == credential.fingerprint:
        _register_existing_owner(context, credential)
    elif not key_accounts.is_operator(context):
        _require_same_account(context, credential, owner, noun, id)


def can_access_owner(context: CallContext, owner: str | None) -> bool:
    """Returns whether the caller may access the objects of `owner`. No transaction may be open."""
    try:
        require_owner_access(context, owner, "object", "")
    except (InvalidRequestError, BackendError):
        return False
    return True


def _register_existing_owner(context: CallContext, credential: Credential) -> None:
    with suppress(StoreError):  # A read must not fail on a full disk.
        key_accounts.register_owner(context, credential)


def _require_same_account(context: CallContext, credential: Credential, owner: str, noun: str, id: str) -> None:
    if owner in _get_caller_fingerprints(credential):
        return
    caller_accounts = key_accounts.resolve_caller_accounts(context, credential)
    owner_accounts = key_accounts.get_owner_accounts(context, credential, owner) if caller_accounts else set()
    if _covers_accounts(caller_accounts, owner_accounts):
        return
    if (
        not caller_accounts
        and credential.is_from_provider
        and (url_account := key_accounts.get_url_account(credential))
    ):
        # A token is never confirmed if its runs use another backend. Its URL still rules out other accounts.
        caller_accounts = {url_account}
        owner_accounts = key_accounts.get_owner_accounts(context, credential, owner)
    if (
        owner_accounts
        and not _get_account_names(owner_accounts) & _get_account_names(caller_accounts)
        and not _shares_azure_url(context, owner, caller_accounts | owner_accounts)
    ):
        raise build_not_found_error(noun, id)
    cause = "that key's account is not known" if caller_accounts else "the backend reports no account for this key"
    raise InvalidRequestError(
        f"The {noun} '{id}' was created with another API key, and {cause}. {OPERATOR_KEY_ADVICE}",
        code="unknown_account",
        status=403,
    )


def get_listable_owners(context: CallContext, kind: type[OwnedObject | Grant]) -> set[str] | None:
    """Returns the owners whose objects of `kind` the caller may list, or None for all. No transaction may be open."""
    credential = context.credential
    if credential is None:
        return None
    caller_fingerprints = _get_caller_fingerprints(credential)
    with context.begin_read() as repository:
        caller_has_objects = stored_accounts.has_owner(repository, kind, caller_fingerprints)
        others_have_objects = stored_accounts.has_other_owner(repository, kind, caller_fingerprints)
    if caller_has_objects:
        _register_existing_owner(context, credential)
    if not others_have_objects:
        return caller_fingerprints
    try:
        caller_accounts = key_accounts.resolve_caller_accounts(context, credential)
    except BackendError:
        operator_owners = _list_operator_owners(context, credential, set())
        # An empty list would make the app create its assistants again.
        if not caller_has_objects and not operator_owners:
            raise
        return caller_fingerprints | operator_owners
    if not caller_accounts and credential.is_from_provider and context.settings.trust_all_keys:
        return None  # Each token from a provider function would otherwise start with no assistants.
    with context.begin_read() as repository:
        keys = stored_accounts.find_keys_by_accounts(repository, caller_accounts)
    if key_accounts.get_url_account(credential) in caller_accounts:
        caller_fingerprints.add(credential.url_fingerprint)
    same_account = {
        fingerprint for fingerprint, accounts in keys.items() if _covers_accounts(caller_accounts, accounts)
    }
    return caller_fingerprints | same_account | _list_operator_owners(context, credential, caller_accounts)


def _list_operator_owners(context: CallContext, credential: Credential, caller_accounts: set[Account]) -> set[str]:
    """Returns the further owners whose objects an operator's key lists: the keys that it may have replaced.

    If neither key has a known account, any operator's key counts. Otherwise it counts only if this app used it and no
    longer does, so that two apps on one store, or one app with a key for each provider, keep separate lists.
    """
    if not key_accounts.is_operator(context):
        return set()
    app_digest = key_accounts.compute_app_digest(context)
    keys = context.settings.list_operator_keys()
    configured_fingerprints = {replace(credential, key=key, is_from_provider=False).fingerprint for key in keys}
    with context.begin_read() as repository:
        return {
            owner
            for owner, owner_app_digest in stored_accounts.get_operator_apps(repository).items()
            if (owner_app_digest == app_digest and owner not in configured_fingerprints)
            or not (caller_accounts or stored_accounts.get_key_accounts(repository, owner))
        }


def get_listable_thread_owners(context: CallContext) -> set[str] | None:
    """Returns the owners whose threads the caller may list, or None for all.

    Only Foundry lists threads, and there a project is one owner.
    """
    return _get_caller_fingerprints(context.credential) if context.credential else None


def _get_caller_fingerprints(credential: Credential) -> set[str]:
    if credential.is_from_provider:
        return {credential.fingerprint, credential.url_fingerprint}
    return {credential.fingerprint}


def _shares_azure_url(context: CallContext, owner: str, accounts: set[Account]) -> bool:
    """Returns whether both keys use one Azure URL, whose proxy has reported the project of only one of them."""
    url_account = context.credential and key_accounts.get_url_account(context.credential)
    if url_account not in accounts:
        return False
    with context.begin_read() as repository:
        return url_account in stored_accounts.get_key_accounts(repository, owner)


def _covers_accounts(caller_accounts: set[Account], owner_accounts: set[Account]) -> bool:
    """Returns whether `caller_accounts` include all `owner_accounts`. One key may be in several projects."""
    return bool(owner_accounts) and _get_account_names(owner_accounts) == _get_account_names(
        owner_accounts & caller_accounts
    )


def _get_account_names(accounts: set[Account]) -> set[str]:
    return {account.name for account in accounts}
