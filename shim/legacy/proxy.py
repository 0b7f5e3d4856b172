"""Forwards requests to a legacy service unchanged, and records the outcomes of the runs in its responses."""

import logging
import re
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from urllib.parse import urlencode

from pydantic_core import from_json, to_json

from shim.api.http import Request, RouteResult
from shim.backends.client import BackendClient, classify_network_failure, forward_request, parse_error_response
from shim.engine.context import PER_CALL_QUERY_PARAMETERS, CallContext
from shim.legacy import backups, circuit_breaker
from shim.legacy.client import LegacyClient
from shim.legacy.outcomes import OutcomeRecorder
from shim.model.errors import BackendError, StoreError
from shim.model.objects import Json
from shim.model.outcomes import ACTIVE_STATUSES
from shim.runtime.base import HttpResponse, Runtime, StreamingBody
from shim.sdk.http import HttpxResponse

logger = logging.getLogger("shim")

_RUN_EVENT_PATTERN = re.compile(rb"event: ?thread\.run\.\w+\r?\ndata: ?(.*)")
_LAST_EVENT_PATTERN = re.compile(
    rb"event: ?thread\.run\.(?:completed|incomplete|failed|cancelled|expired|requires_action)\r?\n"
)
_OVERLAP_BYTES = 40
"""More than the length of a match of `_LAST_EVENT_PATTERN`, which may span chunks."""
_EVENT_END_PATTERN = re.compile(rb"\n\r?\n")
_RUN_REQUEST_PATTERN = re.compile(r"^POST .*/runs(/|$)|/runs/[^/]+$")
"""Matches the method and path of each request whose response is a run."""
_RUN_LIST_PATTERN = re.compile(r"/threads/([^/]+)/runs")
_SUBMISSION_PATH_PATTERN = re.compile(r"/runs/([^/]+)/submit_tool_outputs$")
_TAIL_BYTES = 2_000_000


class ProxyConnectionError(BackendError):
    """A network failure of a forwarded request. The app's SDK decides whether to retry."""


def proxy_request(
    context: CallContext,
    backend_name: str,
    request: Request,
    first_event: bytes = b"",
    *,
    backend: BackendClient | None = None,
) -> RouteResult:
    """Forwards `request` and returns the legacy service's response.

    `first_event` announces a thread that shim created for this call. It is prepended to a streamed response.
    """
    backend = backend or context.create_backend_client(backend_name, streamed=True)
    recorder = _RunRecorder(context, backend_name, backend, request, is_new_thread=bool(first_event))
    query = request.raw_query
    if not backend.endpoint.is_client_host:  # The client's other query parameters may be credentials.
        query = urlencode({name: value for name, value in request.query.items() if name in PER_CALL_QUERY_PARAMETERS})
    path = f"{request.path}?{query}" if query else request.path
    send = partial(forward_request, backend, request.method, path, request.content or None, should_stream=_is_sse)
    # A retry by the SDK would repeat the whole call and create a second thread.
    response = backend.run_coroutine(_send_with_retries(backend, send) if first_event else _send_once(send))
    if response.status < 300:
        circuit_breaker.close_circuit(context, backend.endpoint.name)
    body, recorder.outcomes.request_id = response.body, backend.get_request_id(response.headers)
    if isinstance(body, StreamingBody):
        if match := _SUBMISSION_PATH_PATTERN.search(request.path):  # If the stream is lost, the run has not expired.
            recorder.record_run(to_json({"id": match[1], "status": "queued"}))
        body = _RecordedStream(body, first_event, recorder, backend.runtime)
    elif response.status >= 300:
        backend.run_coroutine(LegacyClient(backend).raise_if_shut_down(response.status))
    elif _RUN_REQUEST_PATTERN.search(f"{request.method} {request.path}"):
        recorder.record_run(body)
    elif match := _RUN_LIST_PATTERN.fullmatch(request.path):
        with _log_recording_failure(backend_name):
            record_listed_runs(context, backend_name, backend, match[1], from_json(body)["data"])
    return RouteResult(body, response.status, response.headers)


def record_listed_runs(
    context: CallContext, backend_name: str, backend: BackendClient, thread_id: str, runs: list[Json]
) -> None:
    """Records the state of the thread's forwarded runs among `runs`, and refreshes its backup if one has ended."""
    with _log_recording_failure(backend_name):
        if OutcomeRecorder(context, backend_name, backend).update_outcomes(thread_id, runs):
            backups.refresh_backup(context, backend_name, thread_id)


@contextmanager
def _log_recording_failure(backend_name: str) -> Iterator[None]:
    """Statistics must not fail the call."""
    try:
        yield
    except (ValueError, LookupError, TypeError, StoreError) as error:
        logger.warning("Cannot record the outcome of a run on '%s': %s", backend_name, type(error).__name__)


def parse_json_body(result: RouteResult) -> Json:
    assert isinstance(result.body, bytes)
    return dict(from_json(result.body))


async def _send_once(send: Callable[[], Awaitable[HttpResponse]]) -> HttpResponse:
    try:
        return await send()
    except BackendError as error:
        if classify_network_failure(error):
            raise ProxyConnectionError.from_connection_failure(error.message) from error.__cause__
        raise


async def _send_with_retries(backend: BackendClient, send: Callable[[], Awaitable[HttpResponse]]) -> HttpResponse:
    """Returns the last attempt's response, with a header that disables the SDK's retries."""
    responses: list[HttpResponse] = []

    async def send_attempt() -> None:
        responses.append(response := await send())
        if response.status >= 400 and isinstance(response.body, bytes):
            raise parse_error_response(response.status, response.headers, response.body)

    try:
        await backend.create_retrier()(send_attempt)
    except BackendError as error:
        if error.status is None:
            raise
    return replace(responses[-1], headers={**responses[-1].headers, "x-should-retry": "false"})


def _is_sse(response: HttpxResponse) -> bool:
    return "event-stream" in response.headers.get("content-type", "")


class _RunRecorder:
    """Records the run in the response to one forwarded request: its outcome, and the backup of its thread."""

    def __init__(
        self, context: CallContext, backend_name: str, backend: BackendClient, request: Request, *, is_new_thread: bool
    ) -> None:
        self._context = context
        self._backend_name = backend_name
        self._request = request
        self._is_new_thread = is_new_thread
        self.outcomes = OutcomeRecorder(context, backend_name, backend)

    def record_run(self, run_json: bytes) -> None:
        with _log_recording_failure(self._backend_name):
            run = from_json(run_json)
            self.outcomes.record_outcome(run)
            has_ended = run["status"] not in ACTIVE_STATUSES
            context, backend_name, thread_id = self._context, self._backend_name, run.get("thread_id")
            has_created_thread = self._request.path == "/threads/runs"
            if thread_id and has_created_thread:
                backups.fetch_and_add_backup(context, backend_name, thread_id, self._request.content)
            if thread_id and (
                has_ended or has_created_thread or self._is_new_thread or self._has_additional_messages()
            ):
                backups.refresh_backup(context, backend_name, thread_id, run["id"] if has_ended else None)

    def _has_additional_messages(self) -> bool:
        body = self._request.json() if self._request.content else None
        return isinstance(body, dict) and bool(body.get("additional_messages"))


class _RecordedStream(StreamingBody):
    """A legacy event stream, forwarded unparsed. Its last `_TAIL_BYTES` are searched for the run's last state.

    The event that ends the run is withheld until the run is recorded, so that the backup has whatever the app has seen.
    """

    def __init__(self, body: StreamingBody, first_event: bytes, recorder: _RunRecorder, runtime: Runtime) -> None:
        self._body = body
        self._first_event = first_event
        self._recorder = recorder
        self._runtime = runtime
        self._tail: deque[bytes] = deque()
        self._tail_size = 0

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._first_event:
            yield self._first_event
        overlap = withheld = b""
        async for chunk in self._body:
            self._recorder.outcomes.record_chunk(chunk)
            self._append_to_tail(chunk)
            split_index = 0 if withheld else len(chunk)
            if not withheld and (match := _LAST_EVENT_PATTERN.search(overlap + chunk)):
                split_index = max(match.start() - len(overlap), 0)
            overlap, withheld = (overlap + chunk)[-_OVERLAP_BYTES:], withheld + chunk[split_index:]
            if split_index:
                yield chunk[:split_index]
            if _EVENT_END_PATTERN.search(withheld):
                await self._record_last_state()
                yield withheld
                overlap = withheld = b""
        await self.aclose()
        if withheld:
            yield withheld

    def _append_to_tail(self, chunk: bytes) -> None:
        self._tail.append(chunk)
        self._tail_size += len(chunk)
        while self._tail_size - len(self._tail[0]) > _TAIL_BYTES:
            self._tail_size -= len(self._tail.popleft())

    async def aclose(self) -> None:
        await self._body.aclose()
        await self._record_last_state()

    async def _record_last_state(self) -> None:
        if run_events := _RUN_EVENT_PATTERN.findall(b"".join(self._tail)):
            await self._runtime.run_in_request_pool(self._recorder.record_run, run_events[-1])
        # Cleared last: a disconnect cancels the await above, and the next `aclose` must then record the run.
        self._tail, self._tail_size = deque(), 0
