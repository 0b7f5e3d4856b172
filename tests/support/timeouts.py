"""The only test module that names the constants behind the timeouts and intervals that tests change."""

TIMEOUT_CONSTANTS = {
    "account_confirmation": "shim.engine.key_accounts.CONFIRMATION_TTL_SECONDS",
    "account_retry": "shim.engine.key_accounts.RETRY_INTERVAL_SECONDS",
    "backend_detection_ttl": "shim.backends.detection.CACHE_TTL_SECONDS",
    "console_search": "shim.console.pages.SEARCH_TIMEOUT_SECONDS",
    "exclusion_ttl": "shim.engine.runner.stored_exclusions.EXCLUSION_TTL_SECONDS",
    "gateway_sweep": "shim.gateway.asgi.SWEEP_INTERVAL_SECONDS",
    "heartbeat_tick": "shim.engine.runner.heartbeat.TICK_INTERVAL_SECONDS",
    "indexing_lease": "shim.engine.files.indexing.LEASE_SECONDS",
    "lease": "shim.engine.runner.heartbeat.LEASE_SECONDS",
    "lease_renewal": "shim.engine.runner.heartbeat.RENEWAL_INTERVAL_SECONDS",
    "legacy_assistant_ttl": "shim.legacy.assistant_cache._TTL_SECONDS",
    "legacy_cancel_poll": "shim.legacy.sync._CANCEL_POLL_SECONDS",
    "legacy_cooldown": "shim.legacy.circuit_breaker.OPEN_SECONDS",
    "legacy_request": "shim.legacy.circuit_breaker.REQUEST_TIMEOUT_SECONDS",
    "postgres_lock": "shim.store.postgres.LOCK_TIMEOUT_SECONDS",
    "postgres_read_idle": "shim.store.postgres.READ_IDLE_TIMEOUT_SECONDS",
    "postgres_write_idle": "shim.store.postgres.WRITE_IDLE_TIMEOUT_SECONDS",
    "rescue_backoff": "shim.legacy.client._INITIAL_BACKOFF_SECONDS",
    "sandbox_eviction_age": "shim.sandbox.sandbox.MIN_IDLE_SECONDS",
    "sandbox_grace": "shim.sandbox.sandbox.GRACE_SECONDS",
    "sandbox_idle": "shim.sandbox.sandbox.IDLE_TIMEOUT_SECONDS",
    "sandbox_pool_wait": "shim.sandbox.sandbox.POOL_TIMEOUT_SECONDS",
    "sqlite_busy": "shim.store.sqlite.BUSY_TIMEOUT_SECONDS",
    "sqlite_wait_after_delete": "shim.store.sqlite._DELETE_CHECKPOINT_TIMEOUT_SECONDS",
    "stalled_reader": "shim.gateway.transport.STALLED_READER_TIMEOUT_SECONDS",
    "stream_keepalive": "shim.api.http.KEEP_ALIVE_INTERVAL_SECONDS",
}


def set_timeouts(monkeypatch, **seconds_by_name):
    """Sets timeouts until `monkeypatch` is undone. Each keyword is a key of `TIMEOUT_CONSTANTS`."""
    for name, seconds in seconds_by_name.items():
        monkeypatch.setattr(TIMEOUT_CONSTANTS[name], seconds)


def disable_retry_backoff(monkeypatch):
    """Makes shim retry a backend request immediately, unless the response has a Retry-After."""
    monkeypatch.setattr("shim.backends.retries._compute_backoff", lambda state: 0)
