"""The retry policy for transient errors. Requests bypass the SDK's retries, so these are the only ones.

`BackendError.is_transient` decides which errors are retried. A request is retried at most `max_retries` times, the value
on the app's client, after the delay that the server asks for or else an exponential backoff. No delay may end later
than `_RETRY_TIMEOUT_SECONDS` after the first attempt. `engine/runner/turn.py` shows where retries fit in a turn.
"""

import asyncio
import logging
import traceback
from collections.abc import Callable
from typing import Any

import tenacity

from shim.model import outcomes
from shim.model.errors import BackendError
from shim.runtime.base import Interrupted, Runtime

logger = logging.getLogger("shim")


_RETRY_TIMEOUT_SECONDS = 120
_compute_backoff = tenacity.wait_exponential(multiplier=0.25, max=8) + tenacity.wait_random(0, 0.25)


class _Retrying(tenacity.AsyncRetrying):
    """A retry loop that leaves no reference cycle, which would retain a run until a full garbage collection."""

    async def __call__(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:  # type: ignore[override]
        try:
            return await super().__call__(function, *arguments, **keywords)
        except (BackendError, Interrupted, asyncio.CancelledError) as error:
            traceback.clear_frames(error.__traceback__)  # tenacity's frames reference the error.
            raise
        finally:
            self.iter_state.reset()


def create_retrier(
    max_retries: int, runtime: Runtime, is_retry_safe: Callable[[BackendError], bool]
) -> tenacity.AsyncRetrying:
    def should_retry(error: BaseException) -> bool:
        return isinstance(error, BackendError) and error.is_transient and is_retry_safe(error)

    return _Retrying(
        retry=tenacity.retry_if_exception(should_retry),
        wait=_compute_delay,
        stop=tenacity.stop_after_attempt(max_retries + 1) | tenacity.stop_before_delay(_RETRY_TIMEOUT_SECONDS),
        sleep=runtime.sleep,
        before_sleep=_report_retry,
        reraise=True,
    )


def _get_error(state: tenacity.RetryCallState) -> BackendError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, BackendError)
    return error


def _compute_delay(state: tenacity.RetryCallState) -> float:
    return _get_error(state).retry_after or _compute_backoff(state)


def _report_retry(state: tenacity.RetryCallState) -> None:
    logger.info("Retrying in %.1f s after %s", state.upcoming_sleep, _get_error(state).label)
    outcomes.request_retried.fire()
