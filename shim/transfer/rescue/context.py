"""The state that the parts of one rescue share, and its result."""

import time
from collections import Counter
from dataclasses import dataclass, field

from shim.model.errors import InvalidRequestError
from shim.transfer.models import ImportReport
from shim.transfer.rescue.queue import RescueQueue
from shim.transfer.rescue.verification import KINDS, Kind, Status
from shim.transfer.writer import ImportWriter

PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, InvalidRequestError)
"""The exceptions that parsing a malformed remote object can raise."""

StatusCounts = dict[Kind, Counter[Status]]


@dataclass(frozen=True)
class Source:
    """The legacy service and account that a rescue reads."""

    backend_name: str
    """Objects are stored as backups of this backend, so a rollout still forwards their requests to it."""
    digest: str
    """The value of `compute_source_digest`."""
    owner: str | None
    """The fingerprint of a Foundry project. The objects of any other service belong to the app."""


@dataclass
class RescueResult:
    """What a rescue wrote, and the status of the remote objects in the store."""

    report: ImportReport = field(default_factory=ImportReport)
    counts: StatusCounts = field(default_factory=lambda: {kind: Counter() for kind in KINDS})
    validation_errors: dict[str, str] = field(default_factory=dict)
    """By agent id, the error with which shim would reject the creation of that agent."""
    listing_errors: list[str] = field(default_factory=list)
    """One message for each list that failed before its last page. `counts` omits the unlisted objects."""
    parsed_text_count: int = 0
    """The number of files that the store has only as parsed text."""
    has_fetched_objects: bool = False
    """Whether the service has returned any agent or thread."""
    has_fetched_messages: bool = False

    @property
    def is_complete(self) -> bool:
        return not self.listing_errors and not any(counts["missing"] for counts in self.counts.values())


@dataclass(frozen=True)
class RescueContext:
    """Only the main thread may use it."""

    source: Source
    writer: ImportWriter
    queue: RescueQueue
    result: RescueResult
    started_at: float = field(default_factory=time.time)
    list_states: dict[Kind, bool] = field(default_factory=dict)
    """Whether each list has been read to its end. A rescue by id has no lists."""

    @property
    def report(self) -> ImportReport:
        return self.result.report
