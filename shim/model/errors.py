"""The exception classes, by source: the caller, the settings, the store or the backend."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from shim.model.objects import Json, RunError


class ShimError(Exception):
    """The base of every error that shim raises."""


class SettingsError(ShimError):
    """An unknown setting, or an invalid value."""


class StoreError(ShimError):
    """A failure to read or write the store. The transaction was rolled back."""


class TransferError(ShimError):
    """A reason why an import or export cannot proceed."""


class InvalidRequestError(ShimError):
    """A request that the Assistants API rejects, with the fields of that API's error."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status


class NotFoundError(InvalidRequestError):
    """A request that names an object which does not exist."""

    def __init__(self, kind: str, id: str, hint: str = "") -> None:
        super().__init__(f"No {kind} found with id '{id}'.{hint}", status=404)
        self.kind = kind


_TRANSIENT_CODES = {"server_error", "server_is_overloaded", "service_unavailable_error", "connection_error"}
_RATE_LIMIT_CODES = {
    "rate_limit_exceeded", "slow_down", "too_many_requests", "no_capacity", "limit_requests", "limit_burst_rate",
}  # fmt: skip
_PROMPT_CODES = {"invalid_prompt", "invalid_request_error"}
_CONTENT_BLOCK_CODES = {
    "content_filter", "content_policy_violation", "bio_policy", "DataInspectionFailed", "data_inspection_failed",
}  # fmt: skip
_UNKNOWN_MODEL_CODES = {"model_not_found", "DeploymentNotFound"}
_OVERFLOW_CODES = {"context_length_exceeded", "exceed_context_size_error"}
# The input may cause any other status: a firewall may return 403, 406 or 502 for a text, and a chat template 500.
_INPUT_INDEPENDENT_STATUSES = (401, 402, 408, 409, 429, 503, 504, 529)

_UNKNOWN_MODEL_PATTERN = re.compile(
    r"\bmodel\b.{0,100}?(not exist|not found|deprecated|retired|decommissioned)|(unsupported|unknown|invalid) model",
    re.IGNORECASE,
)
_CONTENT_BLOCK_PATTERN = re.compile(
    r"DataInspectionFailed|ContentPolicyViolation|content management policy|violating our usage policy"
)
_OVERFLOW_PATTERN = re.compile(
    r"(maximum|exceeds|greater than|longer than)[\w' ]{0,30}(context (length|size|window)|prompt length|max_model_len)"
    r"|Range of input length|Request too large|'input': array too long|prompt is too long|ContextWindowExceeded",
    re.IGNORECASE,
)
_CONTEXT_SIZE_PATTERN = re.compile(
    r"(?:available context size \(|maximum (?:context|prompt) length is |max_model_len |should be \[1, )(\d{3,8})\b"
)
_STATUS_PREFIX_PATTERN = re.compile(r"\s*<([45]\d\d)>")
_RETRY_DELAY_PATTERN = re.compile(
    r"(?:try again in|retry after) (?:(\d+)h)?(?:(\d+)m(?!s))?(?:(\d+(?:\.\d+)?) ?(ms|s))?", re.IGNORECASE
)
_IDENTIFIER_PATTERN = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
# Azure support requires `apim-request-id`, which Azure sends in addition to `x-request-id`.
_REQUEST_ID_HEADERS = ("apim-request-id", "x-request-id", "x-dashscope-request-id")


def sanitize_identifier(value: object) -> str | None:
    """Returns `value` if it has the form of an id or code, else None. Other text may quote a message or break a log
    line.
    """
    return value if isinstance(value, str) and _IDENTIFIER_PATTERN.fullmatch(value) else None


def find_request_id(headers: Mapping[str, str]) -> str | None:
    return next(filter(None, (sanitize_identifier(headers.get(name)) for name in _REQUEST_ID_HEADERS)), None)


class _Classification(NamedTuple):
    """What the text of a backend's error indicates."""

    is_context_overflow: bool
    is_content_block: bool
    is_unknown_model: bool
    context_tokens: int | None


def _classify_message(message: str) -> _Classification:
    context_match = _CONTEXT_SIZE_PATTERN.search(message)
    return _Classification(
        is_context_overflow=bool(_OVERFLOW_PATTERN.search(message)),
        is_content_block=bool(_CONTENT_BLOCK_PATTERN.search(message)),
        is_unknown_model=bool(_UNKNOWN_MODEL_PATTERN.search(message)),
        context_tokens=int(context_match[1]) if context_match else None,
    )


class BackendError(ShimError):
    """A failed backend request: a rejection, a reported failure, a timeout or an unusable response.

    The message is classified once, at construction. Redacting it or adding context later does not change the result.
    """

    def __init__(self, message: str, *, status: int | None = None, reason: str = "", **details: Any) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        """The name in logs and traces of a failure that shim detected. It is constant text."""
        self.request_id: str | None = None
        self.details = details
        self.headers: Mapping[str, str] = {}
        self.retry_after: float | None = None
        self.should_retry: bool | None = None
        self.codes = {str(details[key]) for key in ("code", "type") if details.get(key)}
        self.is_backend_reported = False
        """Whether the backend itself reported the error."""
        self._classification = _classify_message(message)

    @property
    def message(self) -> str:
        return str(self)

    @message.setter
    def message(self, text: str) -> None:
        self.args = (text,)  # Replaces the original, so that redaction leaves no copy.

    @classmethod
    def from_body(cls, body: object, status: int | None = None) -> "BackendError":
        """Parses an error object, flat or nested under `error`."""
        request_id = body.get("request_id") if isinstance(body, dict) else None  # Model Studio's
        if isinstance(body, dict) and body.get("error"):
            body = body["error"]
        fields = body if isinstance(body, dict) else {"message": body}
        details = {key: fields[key] for key in ("code", "type", "param", "n_ctx") if key in fields}
        message = str(fields.get("message") or fields.get("detail") or "It gave no reason.")[:2000]
        status = _parse_status(fields, message, status)
        prefix = f"The backend returned HTTP {status}" if status else "The backend reported an error"
        label = fields.get("code") if isinstance(fields.get("code"), str) else fields.get("type")
        if label:
            prefix += f" ({label})"
        error = cls(f"{prefix}: {message}", status=status, reason="", **details)
        error.is_backend_reported, error.retry_after = True, _parse_retry_delay(message)
        error.request_id = sanitize_identifier(request_id or fields.get("request_id"))
        return error

    @classmethod
    def from_connection_failure(cls, message: str, reason: str = "") -> "BackendError":
        return cls(message, code="connection_error", reason=reason)

    @property
    def label(self) -> str:
        """The status or codes, for a log. The message is never logged: it can quote the conversation."""
        return f"HTTP {self.status}" if self.status else ", ".join(self._list_loggable_codes()) or "no code"

    @property
    def cause(self) -> str:
        """The only description of the error that a log or a trace may contain."""
        status = [f"HTTP {self.status}"] if self.status else []
        return ", ".join(status + ([self.reason] if self.reason else self._list_loggable_codes())) or "backend_error"

    def _list_loggable_codes(self) -> list[str]:
        return sorted(filter(sanitize_identifier, self.codes))

    @property
    def is_quota_exceeded(self) -> bool:
        return any(
            code in ("insufficient_quota", "credit_balance_exhausted")
            or code.endswith(("spend_limit_exceeded", "usage_limit_exceeded"))
            for code in self.codes
        )

    @property
    def is_rate_limit(self) -> bool:
        return self.status == 429 or any(
            code in _RATE_LIMIT_CODES or code.startswith("Throttling") for code in self.codes
        )

    @property
    def is_context_overflow(self) -> bool:
        return bool(
            self.codes & _OVERFLOW_CODES or (self.is_backend_reported and self._classification.is_context_overflow)
        )

    @property
    def reported_context_tokens(self) -> int | None:
        """The model's context size in tokens, if the error reports it."""
        size = self._classification.context_tokens or self.details.get("n_ctx")
        return size if isinstance(size, int) and size > 0 else None

    @property
    def is_content_block(self) -> bool:
        return bool(self.codes & _CONTENT_BLOCK_CODES or self._classification.is_content_block)

    @property
    def is_missing_object(self) -> bool:
        """Whether this is the API's 404 for an object, rather than a proxy's 404 for an unknown path."""
        return self.status == 404 and bool(self.codes) and "Invalid URL" not in self.message

    @property
    def is_unknown_model(self) -> bool:
        return bool(self.codes & _UNKNOWN_MODEL_CODES or self._classification.is_unknown_model)

    @property
    def is_transient(self) -> bool:
        if self.is_quota_exceeded or self.is_context_overflow or self.is_content_block:
            return False
        if self.should_retry is not None:
            return self.should_retry
        if self.status:
            return self.status in (408, 409, 429) or self.status >= 500
        return self.is_rate_limit or bool(self.codes & _TRANSIENT_CODES)

    @property
    def is_possible_input_error(self) -> bool:
        """Whether the backend might accept the request with some of its input excluded."""
        if not self.is_backend_reported or self.is_context_overflow:
            return self.is_backend_reported
        if self.is_quota_exceeded or self.is_rate_limit:
            return False
        if self.status:
            return self.status >= 400 and self.status not in _INPUT_INDEPENDENT_STATUSES
        return not self.codes & (_TRANSIENT_CODES - {"server_error"})

    def as_run_error(self) -> RunError:
        # Frameworks decide whether to retry by matching the Assistants API's message prefixes.
        if self.is_quota_exceeded or (self.is_rate_limit and self.is_context_overflow):
            return RunError("rate_limit_exceeded", self.message)
        if self.is_rate_limit:
            retry_hint = f" Try again in {math.ceil(self.retry_after)} seconds." if self.retry_after else ""
            return RunError("rate_limit_exceeded", f"Rate limit is exceeded.{retry_hint} {self.message}")
        if self.is_transient:
            return RunError("server_error", f"Sorry, something went wrong. {self.message}")
        return RunError("invalid_prompt" if self._is_request_error() else "server_error", self.message)

    def _is_request_error(self) -> bool:
        if self.is_context_overflow or self.is_content_block:
            return True
        return self.status in (400, 413, 422) if self.status else bool(self.codes & _PROMPT_CODES)


def _parse_status(fields: Json, message: str, status: int | None) -> int | None:
    """Returns the error's effective HTTP status. Model Studio puts it in `message`, and a stream error in `fields`."""
    if match := _STATUS_PREFIX_PATTERN.match(message):
        return int(match[1])
    candidates = (str(fields.get(key)) for key in ("http_status", "code"))
    return status or next((int(value) for value in candidates if re.fullmatch(r"[45]\d\d", value)), None)


def _parse_retry_delay(message: str) -> float | None:
    """Returns the delay in seconds from a phrase such as "try again in 1m3.5s"."""
    if not (match := _RETRY_DELAY_PATTERN.search(message)):
        return None
    hours, minutes, remainder = (float(number or 0) for number in match.groups()[:3])
    delay_seconds = hours * 3600 + minutes * 60 + (remainder / 1000 if match[4] == "ms" else remainder)
    return delay_seconds if 0 < delay_seconds < math.inf else None


class ServiceShutDownError(BackendError):
    """A legacy service's response that it no longer serves the Assistants API."""

    def __init__(self, url: str) -> None:
        super().__init__(
            f"The Assistants service at {url} has shut down: it no longer serves that API.",
            status=410,
            reason="service_shut_down",
        )
