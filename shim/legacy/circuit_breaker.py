"""A circuit breaker for each legacy service, so that calls which can fall back to the store do not all time out.

An outage opens the circuit, and such calls then fail immediately. After `OPEN_SECONDS`, one call is attempted.
Any response that is not an outage closes the circuit. The state is per process and per store.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

from shim.engine.context import CallContext
from shim.legacy.client import LegacyClient
from shim.model.errors import BackendError, ServiceShutDownError
from shim.store.database import Database

logger = logging.getLogger("shim")

REQUEST_TIMEOUT_SECONDS = 5.0
"""The timeout of legacy requests that can fall back to the store."""
OPEN_SECONDS = 30
"""How long the circuit stays open after a failed request."""
OUTAGE_STATUSES = (502, 503, 504)


class _Outage(NamedTuple):
    """The state of a circuit that is not closed."""

    last_attempt_at: float
    is_shut_down: bool


_outages_by_database: WeakKeyDictionary[Database, dict[str, _Outage]] = WeakKeyDictionary()


def is_outage(error: BackendError) -> bool:
    return "connection_error" in error.codes or error.status in OUTAGE_STATUSES


def is_open(context: CallContext, address: str) -> bool:
    outage = _get_outages(context).get(address)
    return outage is not None and time.time() - outage.last_attempt_at < OPEN_SECONDS


def close_circuit(context: CallContext, address: str) -> None:
    _get_outages(context).pop(address, None)


@contextmanager
def connect_with_short_timeout(
    context: CallContext, backend_name: str, *, ignore_open_circuit: bool = False
) -> Iterator[LegacyClient]:
    """Yields a client with `REQUEST_TIMEOUT_SECONDS` and no retries. Raises BackendError if the circuit is open."""
    client = LegacyClient(
        context.create_backend_client(backend_name).with_endpoint(retries=0).with_timeout(REQUEST_TIMEOUT_SECONDS)
    )
    address, outages = client.address, _get_outages(context)
    if (outage := outages.get(address)) and not ignore_open_circuit:
        if is_open(context, address):
            if outage.is_shut_down:
                raise ServiceShutDownError(address)
            raise BackendError.from_connection_failure(f"The legacy service at {address} is not responding.")
        outages[address] = outage._replace(last_attempt_at=time.time())  # It stays open for concurrent calls.
    try:
        yield client
    except BackendError as error:
        if is_outage(error) or isinstance(error, ServiceShutDownError):
            if not outage:
                logger.warning("The legacy service '%s' is not responding (%s)", backend_name, error.label)
            outages[address] = _Outage(time.time(), isinstance(error, ServiceShutDownError))
        else:
            close_circuit(context, address)
        raise
    close_circuit(context, address)


@contextmanager
def connect_with_client_timeout(context: CallContext, backend_name: str) -> Iterator[LegacyClient]:
    """Yields a client for a call that has no fallback. It has the app's timeout, or the short one during an outage."""
    client = LegacyClient(context.create_backend_client(backend_name, streamed=True))
    has_outage = client.address in _get_outages(context)
    with connect_with_short_timeout(context, backend_name, ignore_open_circuit=True) as short_timeout_client:
        yield short_timeout_client if has_outage else client


def _get_outages(context: CallContext) -> dict[str, _Outage]:
    """Returns the current outages by service address."""
    return _outages_by_database.setdefault(context.database, {})
