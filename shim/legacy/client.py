"""The client of a legacy service, for the rollout, the import and the rescue. Every dialect has these endpoints.

A rollout retries as the app's SDK does. An import or a rescue has its own retry policy, because its worker threads share
one rate limit and one token.
"""

import tempfile
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Protocol, TypeVar

import tenacity

from shim.backends.client import BackendClient
from shim.backends.endpoints import build_path, build_project_credential
from shim.backends.pagination import Paginator, RemoteCursor, fetch_page
from shim.engine.files.uploads import CHUNK_BYTES, MAX_BYTES
from shim.model.credential import compute_digest
from shim.model.errors import BackendError, ServiceShutDownError, TransferError
from shim.model.objects import Json
from shim.model.outcomes import ACTIVE_STATUSES

T = TypeVar("T")
SendRequest = Callable[[BackendClient], Awaitable[T]]
"""Makes one attempt at a request through the given client."""

_MAX_ATTEMPTS = 5
_INITIAL_BACKOFF_SECONDS = 0.5
_DEFAULT_PAUSE_SECONDS = 1
_MAX_CONSECUTIVE_PAUSES = 60
_MAX_CONSECUTIVE_CONNECTION_FAILURES = 20


class TokenProvider(Protocol):
    """A source of bearer tokens."""

    rejection_hint: str
    """What the operator can do if the service rejects every token."""

    def get_token(self, rejected_token: str | None) -> str:
        """Returns a token, which differs from `rejected_token` if renewal is possible."""


class BulkRetryPolicy:
    """Retries for many concurrent requests. A rate limit or a `Retry-After` header pauses all of them."""

    def __init__(self, token_provider: TokenProvider | None) -> None:
        self._token_provider = token_provider
        self._lock = threading.Lock()
        self._paused_until = 0.0
        self._consecutive_pauses = 0
        self._consecutive_connection_failures = 0

    @property
    def remaining_pause_seconds(self) -> float:
        return max(self._paused_until - time.monotonic(), 0)

    async def send_request(self, send: SendRequest[T], backend: BackendClient) -> T:
        """Calls `send` up to `_MAX_ATTEMPTS` times, not counting attempts that are rate limited.

        Raises BackendError if only this request failed, and TransferError if no other request can succeed either.
        """
        rejected_token: str | None = None

        async def send_authorized() -> T:
            nonlocal rejected_token
            await self._wait_for_pause_end(backend)
            token = self._token_provider.get_token(rejected_token) if self._token_provider else None
            try:
                return await send(backend.with_headers({"authorization": f"Bearer {token}"} if token else {}))
            except BackendError as error:
                rejected_token = token if error.status == 401 else None
                if error.is_rate_limit or error.retry_after:
                    self._start_pause(error)
                raise

        retry_rate_limits = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_rate_limit), sleep=backend.runtime.sleep
        )
        retry_failures = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_retryable),
            wait=_compute_backoff,
            stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
            sleep=backend.runtime.sleep,
            reraise=True,
        )
        try:
            result: T = await retry_failures(retry_rate_limits.wraps(send_authorized))
        except BackendError as error:
            self._raise_if_fatal(error)
            raise
        self._consecutive_pauses = self._consecutive_connection_failures = 0
        return result

    async def _wait_for_pause_end(self, backend: BackendClient) -> None:
        backend.runtime.raise_if_interrupted()
        while seconds := self.remaining_pause_seconds:
            await backend.runtime.sleep(seconds)

    def _start_pause(self, error: BackendError) -> None:
        with self._lock:
            if not self.remaining_pause_seconds:
                self._consecutive_pauses += 1
            pause_end = time.monotonic() + (error.retry_after or _DEFAULT_PAUSE_SECONDS)
            self._paused_until = max(self._paused_until, pause_end)
        if self._consecutive_pauses > _MAX_CONSECUTIVE_PAUSES:
            raise TransferError(f"Requests are still rate limited after {self._consecutive_pauses} pauses. {error}")

    def _raise_if_fatal(self, error: BackendError) -> None:
        """Raises TransferError if `error`, the last one of a request, implies that other requests will fail too."""
        if isinstance(error, ServiceShutDownError):
            raise TransferError(error.message) from None
        if error.status == 401:
            if not self._token_provider:
                raise TransferError(f"The service requires a key. {error} Pass --key-env.") from None
            hint = self._token_provider.rejection_hint
            raise TransferError(f"The service rejects the token. {error} {hint}") from None
        if "connection_error" in error.codes:
            with self._lock:
                self._consecutive_connection_failures += 1
        if self._consecutive_connection_failures >= _MAX_CONSECUTIVE_CONNECTION_FAILURES:
            raise TransferError(f"The service has stopped responding. {error}") from None


def _is_rate_limit(error: BaseException) -> bool:
    return isinstance(error, BackendError) and error.is_rate_limit


def _is_retryable(error: BaseException) -> bool:
    return isinstance(error, BackendError) and (error.is_transient or error.status == 401)


def _compute_backoff(state: tenacity.RetryCallState) -> float:
    """Returns an exponential delay with jitter, or 0 after a 401, for which the token is renewed instead."""
    error = state.outcome and state.outcome.exception()
    if isinstance(error, BackendError) and error.status == 401:
        return 0
    half_delay = _INITIAL_BACKOFF_SECONDS / 2
    return (tenacity.wait_exponential(half_delay) + tenacity.wait_random_exponential(half_delay))(state)


def compute_source_digest(url: str, key: str) -> str:
    """Returns a digest of a legacy service and account. A Foundry project is its own account, and its tokens rotate."""
    address, account = build_project_credential(url).client_url, "" if "/api/projects/" in url else key
    return "-".join((compute_digest("service", address), compute_digest("source", f"{address} {account}")))


def is_same_service(source_digest: str, other_digest: str) -> bool:
    """Returns whether two results of `compute_source_digest` have the same URL, whatever their accounts."""
    return source_digest.partition("-")[0] == other_digest.partition("-")[0]


@dataclass
class Download:
    """A remote file object, and its bytes in a temporary file that the caller closes."""

    remote_file: Json
    content: IO[bytes]
    size: int


@dataclass(frozen=True)
class LegacyClient:
    """Requests to one legacy service. Methods raise BackendError, or its subclass ServiceShutDownError if the API is
    gone.
    """

    backend: BackendClient
    retry_policy: BulkRetryPolicy | None = None
    """If None, requests are retried as `backend.endpoint.retries` specifies."""

    @property
    def address(self) -> str:
        """The base URL without credentials, which identifies the service in caches and in the store."""
        return self.backend.endpoint.name

    @property
    def source_digest(self) -> str:
        """The digest of the service and of the key in `backend.endpoint`."""
        return compute_source_digest(self.backend.endpoint.url, self.backend.endpoint.key)

    def wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs one of this client's coroutines from blocking code."""
        return self.backend.run_coroutine(coroutine)

    async def get(self, *path: str, **query: str) -> Json:
        async def send(backend: BackendClient) -> Json:
            try:
                with_query = backend.with_endpoint(query=[*backend.endpoint.query, *query.items()])
                return await with_query.request_json_once("GET", build_path(*path))
            except BackendError as error:
                await LegacyClient(backend).raise_if_shut_down(error.status)
                raise

        return await self._send_with_retries(send)

    async def delete(self, *path: str) -> None:
        """Deletes an object. Succeeds if it is already deleted, or if the service cannot delete its type."""
        try:
            await self._send_with_retries(lambda backend: backend.request_json_once("DELETE", build_path(*path)))
        except BackendError as error:
            if error.status == 410:
                raise ServiceShutDownError(self.address) from None
            if error.status not in (404, 405):  # DashScope cannot delete a message.
                raise

    async def fetch_page(self, *path: str, order: str, cursor: RemoteCursor) -> tuple[list[Json], RemoteCursor | None]:
        """Returns the objects after `cursor`, and the next cursor or None. An earlier page's object may recur."""
        return await fetch_page(partial(self.get, *path, order=order), cursor)

    async def iterate_messages(self, thread_id: str, order: str) -> AsyncIterator[Json]:
        """Yields each message of the thread once, and fetches pages on demand."""
        paginator = Paginator(partial(self.get, "threads", thread_id, "messages", order=order))
        while (page := await paginator.fetch_next_page()) is not None:
            for message in page:
                yield message

    def iterate_collection(self, collection: str, order: str, cursor: RemoteCursor = ()) -> Iterator[Json]:
        """Yields each assistant or thread after `cursor` once, and blocks to fetch pages on demand."""
        paginator = Paginator(partial(self.get, collection, order=order), cursor)
        while (page := self.wait_for(paginator.fetch_next_page())) is not None:
            yield from page

    async def find_active_run(self, thread_id: str) -> Json | None:
        runs = (await self.get("threads", thread_id, "runs", limit="1"))["data"]
        return runs[0] if runs and runs[0]["status"] in ACTIVE_STATUSES else None

    async def cancel_run(self, thread_id: str, run_id: str) -> None:
        path = build_path("threads", thread_id, "runs", run_id, "cancel")
        try:
            await self._send_with_retries(lambda backend: backend.request_json_once("POST", path))
        except BackendError as error:
            if error.status != 400:  # A 400 means that the run has already ended.
                raise

    async def download_file(self, file_id: str) -> Download:
        remote_file = await self.get("files", file_id)

        async def send(backend: BackendClient) -> Download:
            content = tempfile.SpooledTemporaryFile(CHUNK_BYTES)  # noqa: SIM115
            try:
                async with backend.open_response("GET", build_path("files", file_id, "content")) as response:
                    async for chunk in backend.runtime.iter_chunks(response):
                        content.write(chunk)
                        if content.tell() > MAX_BYTES:
                            raise BackendError(f"The file exceeds the limit of {MAX_BYTES:,} bytes.")
            except BaseException:
                content.close()
                raise
            return Download(remote_file, content, content.tell())

        return await self._send_with_retries(send)

    async def raise_if_shut_down(self, status: int | None) -> None:
        """Raises ServiceShutDownError if `status` is 410, or if it is 404 and the assistant list is missing too."""
        if status == 410 or (status == 404 and await self.probe_assistant_list() in (404, 410)):
            raise ServiceShutDownError(self.address)

    async def probe_assistant_list(self) -> int | None:
        """Returns the HTTP status of one `GET /assistants`, or None if there is no response."""
        try:
            await self.backend.request_json_once("GET", "/assistants")
        except BackendError as error:
            return error.status
        return 200

    async def _send_with_retries(self, send: SendRequest[T]) -> T:
        if self.retry_policy:
            return await self.retry_policy.send_request(send, self.backend)

        async def send_once() -> T:  # tenacity awaits only a function that is declared `async`.
            return await send(self.backend)

        result: T = await self.backend.create_retrier()(send_once)
        return result
