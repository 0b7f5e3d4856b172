"""Resolves the backend accounts that an API key belongs to.

OpenAI reports the account in a response header. On Azure, the URL identifies it.

A key's account is resolved with a token-free request when the key creates its first object, and is stored by the key's
fingerprint. If that request fails, a later call by the same key repeats it. The response to each run confirms it.

Invariants:

1. An account is stored for a key only if the host that the key was given for reported it, in a response to that key.
2. A key is sent only during its own call. No process retains another caller's key.
3. An outage never locks out a key whose account is stored, and never fails a creation.
"""

import base64
import json
import re
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import parse_qsl, urlsplit

from shim.backends.client import BackendClient
from shim.backends.detection import as_probe_client
from shim.backends.endpoints import get_canonical_host
from shim.engine.context import CallContext
from shim.model.credential import Account, Credential, KeyRecord, compute_digest
from shim.model.errors import BackendError, StoreError
from shim.sdk.http import HttpxResponse
from shim.store import accounts as stored_accounts
from shim.store.database import Database

REJECTION_STATUSES = (401, 403)
_OUTAGE_STATUSES = (408, 429, 500, 502, 503, 504)
# These use no tokens. A restricted key may be rejected for the first, and OpenAI reports the account on a 404 too.
_OPENAI_PROBE_PATHS = ("/files?limit=1", "/responses/resp_none")
_SUCCESS_PROBE_PATHS = ("/files?limit=1", "/models")


def compute_host_digest(credential: Credential) -> str:
    return compute_digest("host", get_canonical_host(credential.client_url))


def get_url_account(credential: Credential) -> Account | None:
    """Returns the Azure resource or project in the client's URL, or None. Does not verify the key."""
    if not credential.is_azure:
        return None
    url = urlsplit(credential.client_url)
    project = re.match(r"/api/projects/[^/]+", url.path)
    resource = f"{get_canonical_host(credential.client_url)}:{url.port or 443}"
    return _build_account(f"azure {resource}{project[0] if project else ''}", credential)


def parse_jwt_subject(token: str) -> str | None:
    """Returns the issuer and subject of the JWT `token`, or None. Does not verify it."""
    with suppress(ValueError, LookupError, TypeError):
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return f"{claims['iss']} {claims['sub']}"
    return None


def _get_token_account(credential: Credential) -> Account | None:
    """Returns the account of a JWT from the app's provider function, or None."""
    subject = credential.is_from_provider and parse_jwt_subject(credential.key)
    return _build_account(f"subject {subject}", credential) if subject else None


def get_response_account(credential: Credential, response: HttpxResponse) -> Account | None:
    """Returns the account of `credential` that `response` proves, or None."""
    name = response.headers.get("openai-project")  # An Azure URL may be a proxy with a project for each key.
    if credential.is_azure and not name:  # A proxy may return 404 for any key, so only a success counts.
        return get_url_account(credential) if response.is_success else None
    name = name or response.headers.get("openai-organization")
    if not name:
        return _get_token_account(credential) if response.is_success else None
    return _build_account(f"openai {name}", credential) if response.status_code not in REJECTION_STATUSES else None


async def fetch_account(backend: BackendClient, credential: Credential) -> Account | None:
    """Returns the account of `credential`, or None if none is reported. Raises BackendError on a rejection or an
    outage.
    """
    backend = as_probe_client(backend)
    rejection, token_account = None, _get_token_account(credential)
    needs_success = credential.is_azure or token_account
    for path in _SUCCESS_PROBE_PATHS if needs_success else _OPENAI_PROBE_PATHS:
        try:
            account: Account | None = await backend.create_retrier()(_fetch_account_once, backend, credential, path)
        except BackendError as error:
            if error.status not in REJECTION_STATUSES:
                raise
            rejection = rejection or error
            continue
        if account and not (rejection and account == token_account):  # Some servers list models without a key.
            return account
        if not needs_success and not rejection:
            break
    if rejection:
        raise rejection
    return None


async def _fetch_account_once(backend: BackendClient, credential: Credential, path: str) -> Account | None:
    path, _, query = path.partition("?")
    response = await backend.send_request("GET", path, None, [*backend.endpoint.query, *parse_qsl(query)])
    try:
        account = get_response_account(credential, response)
        if account is None and response.status_code in (*REJECTION_STATUSES, *_OUTAGE_STATUSES):
            with backend.translate_errors():
                raise await backend.read_error(response)
        with suppress(BackendError):  # Reading the body keeps the connection open for the first run.
            await backend.read_body(response)
        return account
    finally:
        await backend.runtime.close(response)


def _build_account(name: str, credential: Credential) -> Account:
    return Account(compute_digest("account", name), compute_host_digest(credential))


K = TypeVar("K")
V = TypeVar("V")

CONFIRMATION_TTL_SECONDS = 15 * 60
"""How long one response confirms that a key is in its account. After that the key may have been revoked."""

RETRY_INTERVAL_SECONDS = 60
"""The minimum time between two attempts to resolve the account of an owner's key during an outage."""

_REGISTRATION_TIMEOUT_SECONDS = 3
_MAX_CACHE_ENTRIES = 10_000


@dataclass
class _KeyCache:
    """This process's cache about the keys used with one store."""

    key_records: dict[str, KeyRecord] = field(default_factory=dict)
    """The stored record of each key, by fingerprint. A field is never cleared, so a stale entry only repeats work."""
    attempted_at: dict[str, float] = field(default_factory=dict)
    """When `register_owner` last tried to resolve each key's account, by fingerprint."""
    saved_accounts: dict[tuple[str, Account], int] = field(default_factory=dict)
    """The confirmation time of each row that this process has saved in `shim_accounts`."""
    unresolved_keys: dict[tuple[str, str], float] = field(default_factory=dict)
    """When a backend last reported no account for a key, by the key's fingerprint and the backend's URL."""


_key_caches: weakref.WeakKeyDictionary[Database, _KeyCache] = weakref.WeakKeyDictionary()


def is_operator(context: CallContext) -> bool:
    """Returns whether the caller's key may access every object by id."""
    credential, settings = context.credential, context.settings
    return settings.trust_all_keys or (credential is not None and settings.is_operator_key(credential.key))


def compute_app_digest(context: CallContext) -> str:
    """Returns a digest of the app's working directory, which distinguishes apps that share the store."""
    return compute_digest("app", ascii(str(context.settings.environment.dotenv_path.parent)))


def register_owner(context: CallContext, credential: Credential) -> None:
    """Stores what other keys need in order to access this key's objects: its account, and whether it is the operator's.

    No transaction may be open.
    """
    cache, fingerprint = _get_key_cache(context), credential.fingerprint
    if url_account := get_url_account(credential):
        _save_account(context, credential, url_account, confirmed_at=0)
    if fingerprint == credential.url_fingerprint:  # The owner is the Azure URL itself.
        return
    if (stored := cache.key_records.get(fingerprint)) is None:
        with context.begin_read() as repository:
            stored = stored_accounts.get_key_record(repository, fingerprint)
    record = stored._replace(is_resolved=stored.is_resolved or _try_resolve_account(context, credential))
    if not record.operator_app and context.settings.is_operator_key(credential.key):
        record = record._replace(operator_app=compute_app_digest(context))
    if record != stored:
        with context.begin_write() as repository:
            stored_accounts.merge_key_record(repository, fingerprint, record)
    set_cache_entry(cache.key_records, fingerprint, record)


def _try_resolve_account(context: CallContext, credential: Credential) -> bool:
    """Returns whether the backend responded: with an account, with none, or with a rejection of the key."""
    attempted_at = _get_key_cache(context).attempted_at
    if time.time() - attempted_at.get(credential.fingerprint, 0) < RETRY_INTERVAL_SECONDS:
        return False
    set_cache_entry(attempted_at, credential.fingerprint, time.time())
    if (backend := _find_backend_for_caller_key(context)) is None:
        return False
    try:
        _fetch_and_save_account(context, backend.with_endpoint(retries=0), credential, _REGISTRATION_TIMEOUT_SECONDS)
    except BackendError as error:
        return error.status in REJECTION_STATUSES
    return True


async def save_response_account(context: CallContext, backend: BackendClient, response: HttpxResponse) -> None:
    """Stores the account that a successful `response` reports, if the request carried the caller's key."""
    credential = context.credential
    if credential is None or not context.connection.has_client_key(backend.endpoint):
        return
    account = get_response_account(credential, response)
    if account and not _is_recent(_get_key_cache(context).saved_accounts.get((credential.fingerprint, account), 0)):
        with suppress(StoreError):  # The next run tries again.
            await backend.runtime.run_in_database_pool(_save_account, context, credential, account, int(time.time()))


def resolve_caller_accounts(context: CallContext, credential: Credential) -> set[Account]:
    """Returns the accounts in which the caller's key was accepted. Raises BackendError on a rejection or an outage."""
    with context.begin_read() as repository:
        stored = stored_accounts.get_key_accounts(repository, credential.fingerprint)
    confirmed = {account for account, confirmed_at in stored.items() if confirmed_at}
    confirmation_times = [stored[account] for account in confirmed if account.host == compute_host_digest(credential)]
    backend = _find_backend_for_caller_key(context)
    if backend is None or any(map(_is_recent, confirmation_times)):
        return confirmed
    unresolved_keys, cache_key = _get_key_cache(context).unresolved_keys, (credential.fingerprint, backend.endpoint.url)
    if _is_recent(unresolved_keys.get(cache_key, 0)):
        return confirmed
    try:
        account = _fetch_and_save_account(
            context, backend.with_endpoint(retries=0) if confirmation_times else backend, credential
        )
    except BackendError as error:
        if not confirmation_times or error.status == 401:
            raise
        account = None
    if account is None:
        set_cache_entry(unresolved_keys, cache_key, time.time())
    return confirmed | {account} if account else confirmed


def get_owner_accounts(context: CallContext, caller: Credential, owner: str) -> set[Account]:
    """Returns the stored accounts of the key whose fingerprint is `owner`."""
    with context.begin_read() as repository:
        stored = stored_accounts.get_key_accounts(repository, owner)
    if owner == caller.url_fingerprint and (url_account := get_url_account(caller)):
        stored.setdefault(url_account, 0)
    return stored_accounts.select_preferred_accounts(stored)


def _fetch_and_save_account(
    context: CallContext, backend: BackendClient, credential: Credential, timeout: float = 10
) -> Account | None:
    account = backend.run_coroutine(fetch_account(backend.with_timeout(timeout), credential))
    if account:
        _save_account(context, credential, account, int(time.time()))
    return account


def _find_backend_for_caller_key(context: CallContext) -> BackendClient | None:
    """Returns the default backend, or None if the settings give it another host or key than the caller's."""
    backend = context.create_backend_client()
    return backend if context.connection.has_client_key(backend.endpoint) else None


def _is_recent(timestamp: float) -> bool:
    return time.time() - timestamp < CONFIRMATION_TTL_SECONDS


def _save_account(context: CallContext, credential: Credential, account: Account, confirmed_at: int) -> None:
    row, saved_accounts = (credential.fingerprint, account), _get_key_cache(context).saved_accounts
    if saved_accounts.get(row, -1) < confirmed_at:
        with context.begin_read() as repository:  # A call that only reads should seldom wait for the write lock.
            stored_at = stored_accounts.get_key_accounts(repository, credential.fingerprint).get(account, -1)
        if stored_at < confirmed_at:
            with context.begin_write() as repository:
                stored_accounts.add_account(repository, credential.fingerprint, account, confirmed_at)
        set_cache_entry(saved_accounts, row, confirmed_at)


def _get_key_cache(context: CallContext) -> _KeyCache:
    return _key_caches.get(context.database) or _key_caches.setdefault(context.database, _KeyCache())


def set_cache_entry(cache: dict[K, V], key: K, value: V) -> None:
    """Sets `cache[key]`, first clearing `cache` if it has `_MAX_CACHE_ENTRIES` entries."""
    if len(cache) >= _MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value
