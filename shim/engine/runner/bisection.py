"""Finds the input that a backend rejects by bisection with probe requests, without reading the error's message.

While the request is rejected, the bisection finds one more cause. It tests these cases in order:

1. The question is rejected without any earlier entry: the cause is an optional parameter or a part of the run's input.
2. An earlier entry is rejected with the question alone. Bisection finds it, and an accepted entry is not sent again.
3. Entries are rejected only together. Bisection finds the newest entry that cannot be added to the newer ones. If
   accepted text of the same size is rejected too, the cause is the length. Otherwise it is that entry, in combination.

Bisection only proposes a cause, and a random error can mislead it. The invariants are:

- An exclusion is added only after `RequestProber.confirm_difference` on two requests that differ in that exclusion
  alone. The one exception is the rule in `generalize_exclusions`.
- The result has been accepted, and has been rejected with any one of its exclusions removed.
- The budget is checked only after a finding, so every run on a consistent backend makes progress.

A probe request is a variant of the turn's request that tests whether the backend accepts it, closed at the first output.

One acceptance proves that a body is valid. One rejection proves nothing, because a backend also fails at random. So a
cause is established only by `RequestProber.confirm_difference`, a randomized experiment.
"""

import hashlib
import itertools
import math
import random
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from pydantic_core import to_json

from shim.backends.client import BackendClient
from shim.backends.detection import as_probe_client
from shim.backends.sse import build_incomplete_stream_error, read_events
from shim.engine.runner.request import TurnRequest
from shim.model.errors import BackendError
from shim.model.exclusions import (
    BACKEND_ITEMS,
    CALL,
    ENTRY,
    FOUNDRY_CALLS,
    PARAMETER,
    REPEATED_ROLES,
    Exclusion,
    ExclusionSet,
    build_source_exclusion,
    generalize_exclusions,
)
from shim.model.objects import Entry, Json, Step
from shim.translation.foundry_tools import disable_side_effects
from shim.translation.history import build_text_message, get_item_text
from shim.translation.items import indicates_acceptance
from shim.translation.request import (
    NEUTRAL_VALUES,
    get_part_name,
    has_free_form_value,
    list_optional_parts,
    merge_repeated_roles,
)

SendProbe = Callable[[Json], Awaitable[BackendError | None]]
"""A function that sends a body once, and returns the backend's rejection, or None if the body was accepted."""

_MAX_RETRIES = 6  # For outages and rate limits. Probes count against a rate limit too.
_MAX_CONSECUTIVE_SERVER_ERRORS = 5
"""The number of consecutive transient server errors that counts as a rejection of the body."""


class _SampleSizes(NamedTuple):
    """How often an experiment sends each body. Controls are fewer, since only accepted input is billed."""

    rejections: int
    controls: int


_SERVER_ERROR_SAMPLE_SIZES = _SampleSizes(24, 8)  # 10,518,300 orders
_CLIENT_ERROR_SAMPLE_SIZES = _SampleSizes(12, 4)  # 1,820 orders
_CONTENT_BLOCK_SAMPLE_SIZES = _SampleSizes(2, 2)  # The error names the cause, and repeats may flag the account.


class InconsistentBackendError(Exception):
    """A result that contradicts an earlier one, so the backend's errors do not depend on the request alone."""


class RequestProber:
    """Sends and counts the probe requests of one turn."""

    def __init__(self, send: SendProbe, generator: random.Random | None = None) -> None:
        self.request_count = 0
        self._send = send
        self._generator = generator or random.Random()
        self._accepted_digests: set[bytes] = set()

    async def is_accepted(self, body: Json) -> bool:
        """Returns whether the backend accepts `body`. An acceptance is cached, so that it is billed once."""
        digest = hashlib.sha256(to_json(body)).digest()
        if digest not in self._accepted_digests and await self._find_rejection(body) is None:
            self._accepted_digests.add(digest)
        return digest in self._accepted_digests

    async def confirm_difference(self, rejected: Json, control: Json) -> None:
        """Raises InconsistentBackendError unless the backend rejects `rejected` and accepts `control` every time.

        The bodies are sent in a shuffled order. Errors that do not depend on the body match that order with a
        probability of at most 1 / comb(rejections + controls, controls), at any error rate and in bursts too.
        """
        if (first_error := await self._find_rejection(rejected)) is None:
            raise InconsistentBackendError
        sizes = _get_sample_sizes(first_error)
        is_server_error = sizes is _SERVER_ERROR_SAMPLE_SIZES
        # While a client error is being confirmed, a server error is retried. Otherwise every response counts.
        send = self._send_once if is_server_error else self._find_rejection
        schedule = [True] * sizes.controls + [False] * sizes.rejections
        self._generator.shuffle(schedule)
        for is_control in schedule:
            error = await send(control if is_control else rejected)
            is_rejected = error is not None and _get_sample_sizes(error) is sizes
            if not (error is None if is_control else is_rejected):
                raise InconsistentBackendError

    async def _find_rejection(self, body: Json) -> BackendError | None:
        """Returns the rejection of `body`, or None. A transient 5xx is retried, so it does not count against a 4xx."""
        for _ in range(_MAX_CONSECUTIVE_SERVER_ERRORS):
            error = await self._send_once(body)
            if error is None or not error.is_transient:
                break
        return error

    async def _send_once(self, body: Json) -> BackendError | None:
        self.request_count += 1
        return await self._send(body)


def _get_sample_sizes(error: BackendError) -> _SampleSizes:
    if error.is_content_block:
        return _CONTENT_BLOCK_SAMPLE_SIZES
    is_client_error = error.status < 500 if error.status else error.as_run_error().code == "invalid_prompt"
    return _CLIENT_ERROR_SAMPLE_SIZES if is_client_error else _SERVER_ERROR_SAMPLE_SIZES


async def send_probe(backend: BackendClient, body: Json) -> BackendError | None:
    """Implements `SendProbe` for `backend`. Raises an outage or a rate limit error that persists after the retries."""
    backend = as_probe_client(backend).with_endpoint(retries=_MAX_RETRIES)
    try:
        await backend.create_retrier(lambda error: not error.is_possible_input_error)(
            _send_until_first_output, backend, disable_side_effects(body)
        )
    except BackendError as error:
        if not error.is_possible_input_error:
            raise
        return error
    return None


async def _send_until_first_output(backend: BackendClient, body: Json) -> None:
    failure = build_incomplete_stream_error()
    async with backend.open_response("POST", "/responses", body) as response:
        async for event in read_events(backend.runtime.iter_chunks(response)):
            if indicates_acceptance(event):
                return
            if reported := event.get("error") or (event.get("response") or {}).get("error"):
                raise BackendError.from_body(reported)
            if event.get("type") in ("error", "response.failed"):
                failure = BackendError.from_body(event)
        backend.runtime.raise_if_interrupted()
        raise failure


MAX_PROBE_REQUESTS = 200
"""The number of probe requests after which a turn stops searching for further causes."""


class QuestionRejectedError(Exception):
    """A rejection of the question with nothing optional left in the request, which no exclusion can resolve."""


class ProbeBudgetExhaustedError(Exception):
    """The end of a bisection that has sent `MAX_PROBE_REQUESTS` requests while the request is still rejected."""


class Bisection:
    """One turn's bisection. `save_progress` is called with all the findings so far, after each new one."""

    def __init__(
        self,
        build_request: Callable[[ExclusionSet], Awaitable[TurnRequest]],
        prober: RequestProber,
        save_progress: Callable[[ExclusionSet], Awaitable[None]],
    ) -> None:
        self._build_request = build_request
        self._prober = prober
        self._save_progress = save_progress
        self._accepted_entry_ids: set[str] = set()

    async def find_minimal_exclusions(self, earlier_findings: ExclusionSet) -> ExclusionSet:
        """Returns exclusions with which the request is accepted, retaining only the necessary `earlier_findings`.

        Raises QuestionRejectedError, ProbeBudgetExhaustedError or InconsistentBackendError.
        """
        findings = earlier_findings
        request = await self._build_request(findings)
        question_alone = _exclude_entries(findings, request.history.earlier_entries)
        if not await self._is_accepted(question_alone.union(_list_suspects(await self._build_request(question_alone)))):
            raise QuestionRejectedError
        while not await self._is_accepted(findings):
            if findings != earlier_findings and self._prober.request_count >= MAX_PROBE_REQUESTS:
                raise ProbeBudgetExhaustedError
            if extended := await self._add_finding(findings):
                findings = generalize_exclusions(extended, findings)
                await self._save_progress(findings)
        return await self._remove_unneeded_exclusions(findings)

    async def _add_finding(self, findings: ExclusionSet) -> ExclusionSet | None:
        """Returns `findings` with one more, or None if the request is accepted after all.

        Each rejected message or image is a separate finding.
        """
        request = await self._build_request(findings)
        entries = [
            entry for entry in request.history.earlier_entries if not request.exclusions.contains(ENTRY, entry.id)
        ]
        question_alone = _exclude_entries(findings, entries)
        if not await self._is_accepted(question_alone):
            suspects = _list_suspects(await self._build_request(question_alone))
            return findings.union([await self._find_necessary_exclusion(suspects, question_alone)])
        if entry := await self._find_rejected_entry(entries, question_alone):
            return findings.union([await self._confirm_entry(entry, question_alone)])
        if await self._is_accepted(findings):  # The next step is expensive, so a random error must not start it.
            return None
        count = await self._find_shortest_accepted_prefix(findings, _to_exclusions(entries))
        entry, accepted = entries[count - 1], _exclude_entries(findings, entries[:count])
        if count < len(entries) and await self._confirm_length_limit(entry, accepted):
            return findings.union(token_budget=_estimate_tokens_after(request, entry))
        return findings.union([await self._confirm_entry(entry, accepted)])

    async def _find_rejected_entry(self, entries: list[Entry], question_alone: ExclusionSet) -> Entry | None:
        """Returns an entry that is rejected without the other entries, if bisection reaches one."""
        suspects = [entry for entry in entries if entry.id not in self._accepted_entry_ids]
        while suspects:
            middle = len(suspects) // 2
            older, newer = suspects[:middle], suspects[middle:]
            if await self._is_accepted(question_alone.difference(_to_exclusions(newer))):
                self._accepted_entry_ids.update(entry.id for entry in newer)
                suspects = older
            elif older:
                suspects = newer
            else:
                return newer[0]
        return None

    async def _confirm_entry(self, entry: Entry, accepted: ExclusionSet) -> Exclusion:
        """Returns the smallest exclusion that resolves the rejection of `accepted` with `entry` restored."""
        whole_entry = Exclusion(ENTRY, entry.id)
        rejected = accepted.difference([whole_entry])
        other_suspects = set(_list_suspects(await self._build_request(accepted))) - {Exclusion(REPEATED_ROLES)}
        parts = [
            suspect for suspect in _list_suspects(await self._build_request(rejected)) if suspect not in other_suspects
        ]
        if await self._is_accepted(rejected.union(parts)):
            return await self._find_necessary_exclusion(parts, rejected)
        await self._prober.confirm_difference(await self._build_body(rejected), await self._build_body(accepted))
        return whole_entry

    async def _find_necessary_exclusion(self, suspects: list[Exclusion], rejected: ExclusionSet) -> Exclusion:
        """Returns one necessary exclusion among `suspects`, all of which together resolve the rejection."""
        if not suspects:  # The same request has been both accepted and rejected.
            raise InconsistentBackendError
        count = await self._find_shortest_accepted_prefix(rejected, suspects)
        cause = suspects[count - 1]
        body = await self._build_body(rejected.union(suspects[: count - 1]))
        if cause.kind == PARAMETER and has_free_form_value(cause.key):
            name = get_part_name(cause.key)
            neutral_body = {**body, name: NEUTRAL_VALUES[name]}
            if not await self._prober.is_accepted(neutral_body):
                cause, body = Exclusion(PARAMETER, name), neutral_body
        await self._prober.confirm_difference(body, await self._build_body(rejected.union(suspects[:count])))
        return cause

    async def _confirm_length_limit(self, entry: Entry, accepted: ExclusionSet) -> bool:
        """Returns whether `accepted` is also rejected with filler of the size of `entry`, while the filler alone is
        not.
        """
        control = await self._build_body(accepted)
        with_entry = await self._build_body(accepted.difference([Exclusion(ENTRY, entry.id)]))
        filler = _build_filler(control["input"], with_entry["input"])
        padded = {**control, "input": [*filler, *control["input"]]}
        filler_alone = {**control, "input": merge_repeated_roles([*filler, build_text_message("user", "Continue.")])}
        if await self._prober.is_accepted(padded) or not await self._prober.is_accepted(filler_alone):
            return False
        await self._prober.confirm_difference(padded, control)
        return True

    async def _find_shortest_accepted_prefix(self, rejected: ExclusionSet, suspects: list[Exclusion]) -> int:
        """Returns how many leading `suspects` must be added to `rejected`. Adding all is assumed to be sufficient."""
        rejected_count, accepted_count = 0, len(suspects)
        while accepted_count - rejected_count > 1:
            middle = (rejected_count + accepted_count) // 2
            if await self._is_accepted(rejected.union(suspects[:middle])):
                accepted_count = middle
            else:
                rejected_count = middle
        return accepted_count

    async def _remove_unneeded_exclusions(self, findings: ExclusionSet) -> ExclusionSet:
        """Returns `findings` without those that a later finding, or a change in the backend, has made unnecessary."""
        for exclusion in sorted(findings.items):
            if await self._is_accepted(findings.difference([exclusion])):
                findings = findings.difference([exclusion])
        unlimited = ExclusionSet(findings.items)
        return unlimited if await self._is_accepted(unlimited) else findings

    async def _is_accepted(self, exclusions: ExclusionSet) -> bool:
        return await self._prober.is_accepted(await self._build_body(exclusions))

    async def _build_body(self, exclusions: ExclusionSet) -> Json:
        return (await self._build_request(exclusions)).body


def _list_suspects(request: TurnRequest) -> list[Exclusion]:
    """Returns the possible exclusions for `request`, apart from whole entries.

    A suspect is tested with all the earlier ones excluded. Parameters come last, because a finding about one applies to
    other threads and so must not depend on this thread's history.
    """
    steps = [entry for entry in request.history.entries if isinstance(entry, Step) and entry.ends_turn]
    suspects = [Exclusion(REPEATED_ROLES)]
    suspects += [Exclusion(BACKEND_ITEMS, id) for id in request.entry_ids_with_backend_items]
    suspects += [Exclusion(FOUNDRY_CALLS)] * request.has_foundry_calls
    suspects += [Exclusion(CALL, step.id) for step in steps if not request.exclusions.contains(ENTRY, step.id)]
    suspects += map(build_source_exclusion, request.list_earlier_sources())
    suspects += [Exclusion(PARAMETER, key) for key in list_optional_parts(request.body)]
    return [suspect for suspect in suspects if not request.exclusions.contains(*suspect)]


def _build_filler(shorter: list[Json], longer: list[Json]) -> list[Json]:
    """Returns exchanges of text from `shorter`, with the extra items of `longer` and twice its extra bytes."""
    exchange_count = max(1, math.ceil((len(longer) - len(shorter)) / 2))
    byte_count = max(1, (len(to_json(longer)) - len(to_json(shorter))) // exchange_count)
    sample = (" ".join(map(get_item_text, shorter)) + " and ").encode()
    text = (sample * math.ceil(byte_count / len(sample)))[:byte_count].decode(errors="ignore")
    # A chat template may reject repeated roles, so the filler continues the alternation of `shorter`.
    roles = ("user", "assistant") if shorter[0].get("role") == "user" else ("assistant", "user")
    return [build_text_message(role, text) for role in roles] * exchange_count


def _estimate_tokens_after(request: TurnRequest, entry: Entry) -> int:
    """Returns the estimated tokens of `request` with only the entries that are newer than `entry`."""
    newer = itertools.takewhile(lambda other: other.id != entry.id, reversed(request.history.entries))
    return request.prompt_overhead_tokens + sum(map(request.estimator.estimate_entry, newer))


def _exclude_entries(exclusions: ExclusionSet, entries: list[Entry]) -> ExclusionSet:
    return exclusions.union(_to_exclusions(entries))


def _to_exclusions(entries: list[Entry]) -> list[Exclusion]:
    return [Exclusion(ENTRY, entry.id) for entry in entries]
