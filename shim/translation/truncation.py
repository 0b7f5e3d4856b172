"""Selects the entries of a thread that fit in a request's token budget.

A backend's prompt cache serves only a request with the same prefix as an earlier one. So a history that exceeds its
budget is truncated once, by a large step, and the truncation point is stored with the thread. Later requests,
in any process, start at that point until the budget is exceeded again.

Truncation first removes the tool outputs and reasoning of the oldest entries, and only then the oldest messages. The
thread's first message is retained, as in the Assistants API, unless the run has `last_messages` or that message would
take over half of the remaining budget.

All sizes are estimates, since shim has no tokenizer. The usage that the backend reports corrects them.
"""

import itertools
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from pydantic_core import to_json

from shim.model.content import get_part_text
from shim.model.objects import BackendItem, Entry, Message, Run, Step, ToolCall, TruncationPoint, Usage
from shim.translation.foundry_tools import FOUNDRY_TOOLS
from shim.translation.history import is_replayed

ESTIMATE_MARGIN = 0.75
"""The fraction of a hard token limit that an estimate may use."""

_BYTES_PER_TOKEN = 4
_TOKENS_PER_ITEM = 4
_TOKENS_PER_IMAGE = 85  # The minimum cost of an image.
_LETTERS = (string.ascii_letters + " ").encode()
_MIN_MEASURED_TOKENS = 200  # In a smaller request, the chat template's tokens distort the ratio.
_MAX_TOKEN_RATIO = 4


@dataclass(frozen=True)
class TokenEstimator:
    """Estimates token counts for one model on one backend, before correction by `compute_token_ratio`."""

    backend_model_key: str
    estimate_text: Callable[[str], int]
    """`estimate_tokens` or `estimate_tokens_conservatively`."""

    def estimate_prompt_overhead(self, run: Run) -> int:
        """Returns the tokens of the instructions, tools and response format, which every request of `run` contains."""
        return self.estimate_text((run.instructions or "") + to_json([run.tools, run.response_format]).decode())

    def estimate_entry(self, entry: Entry) -> int:
        if not isinstance(entry, Message):
            return sum(map(self._estimate_call, entry.calls))
        total = self._estimate_hidden_items(entry.backend_item) if entry.backend_item else 0
        for part in entry.content:
            total += _TOKENS_PER_IMAGE if "image" in part["type"] else self.estimate_text(get_part_text(part))
        return total

    def _estimate_call(self, call: ToolCall) -> int:
        output = call.output or to_json(call.results).decode()
        return (
            self.estimate_text(call.name + call.arguments)
            + self.estimate_text(output)
            + self._estimate_hidden_items(call.backend_item)
        )

    def _estimate_hidden_items(self, item: BackendItem | None) -> int:
        """Returns the tokens of replayed reasoning, which newer models count as input, at 4 bytes per token."""
        if item and item.preceding_hidden_items and item.backend_model_key == self.backend_model_key:
            return len(to_json(item.preceding_hidden_items)) // _BYTES_PER_TOKEN
        return 0

    def list_backend_items(self, entries: Iterable[Entry]) -> list[BackendItem]:
        """Returns the backend items of `entries` that this model produced."""
        outputs = (output for entry in entries for output in ([entry] if isinstance(entry, Message) else entry.calls))
        return [
            item
            for output in outputs
            if (item := output.backend_item) and item.backend_model_key == self.backend_model_key
        ]


def compute_token_ratio(estimate: int | None, usage: Usage) -> float | None:
    """Returns `usage.input / estimate`, clamped to 1..`_MAX_TOKEN_RATIO`, or None if the request is too small to
    measure.

    Later estimates are multiplied by the ratio of a recent response that had no images or hosted calls.
    """
    if not estimate or estimate < _MIN_MEASURED_TOKENS or not usage.input:
        return None
    # Never below 1: a low count may omit cached tokens, or input that the backend truncated.
    return round(min(max(usage.input / estimate, 1), _MAX_TOKEN_RATIO), 2)


def estimate_tokens(text: str) -> int:
    """Estimates prose at 4 bytes per token, or at 1 token per character in 3-byte scripts such as Chinese."""
    byte_count = len(text) if text.isascii() else len(text.encode())
    return (len(text) if byte_count > 2 * len(text) else byte_count // _BYTES_PER_TOKEN) + _TOKENS_PER_ITEM


def estimate_tokens_conservatively(text: str) -> int:
    """Returns a high estimate, for a backend that truncates input silently. Each digit or symbol counts as a token."""
    byte_count, ascii_bytes = len(text.encode()), text.encode("ascii", "ignore")
    symbol_count = len(ascii_bytes.translate(None, _LETTERS))
    return (
        (len(ascii_bytes) - symbol_count) // _BYTES_PER_TOKEN
        + symbol_count
        + (byte_count - len(ascii_bytes)) // 2
        + _TOKENS_PER_ITEM
    )


RETAINED_FRACTION = 0.35
"""The fraction of the token budget in use after a large step. Less loses too much history; more truncates too often."""

OUTPUT_PLACEHOLDER = "[This old output is no longer shown.]"

_MESSAGE_DROP_THRESHOLD = 0.65  # Messages are dropped only above this fraction of the budget.
_MIN_BUDGET_FOR_STEPS = 1024  # Hosted backends cache nothing shorter.
_MESSAGES_PER_EXCHANGE = 2
_SIMILAR_BUDGET_FACTOR = 1.25
_MAX_TRUNCATION_POINTS = 4
_MAX_RETAINED_ARGUMENT_CHARACTERS = 1000


@dataclass(frozen=True)
class TruncatedHistory:
    """The entries selected for a request, oldest first, and their estimated tokens."""

    entries: list[Entry]
    tokens: int
    required_count: int
    """The number of newest entries that cannot be dropped: the question and this run's output."""
    required_tokens: int
    is_newly_truncated: bool = False
    """Whether the history exceeded the budget, counted from the stored truncation point if there is one."""
    new_truncation_point: TruncationPoint | None = None
    """The truncation point to store for later runs, if any."""
    is_sliding: bool = False
    """Whether `last_messages` determined the oldest entry, which then changes with every run."""

    @property
    def earlier_entries(self) -> list[Entry]:
        """The entries before the question."""
        return self.entries[: len(self.entries) - self.required_count]

    @property
    def required_entries(self) -> list[Entry]:
        """The question and this run's output."""
        return self.entries[len(self.entries) - self.required_count :]


class _StopReason(Enum):
    """Why `_read_entries` stopped."""

    AT_START = auto()
    """It reached the start of the thread, or the stored truncation point."""
    AT_LAST_MESSAGES = auto()
    OVER_BUDGET = auto()
    """The entries would not fit even without their tool outputs."""


def find_truncation_point(token_budget: float, truncation_points: list[TruncationPoint]) -> TruncationPoint | None:
    """Returns the stored point for a budget similar to `token_budget`. Budgets may differ within a thread."""
    return next(
        (
            point
            for point in truncation_points
            if token_budget / _SIMILAR_BUDGET_FACTOR < point.token_budget < token_budget * _SIMILAR_BUDGET_FACTOR
        ),
        None,
    )


def add_truncation_point(truncation_points: list[TruncationPoint], new_point: TruncationPoint) -> list[TruncationPoint]:
    replaced = find_truncation_point(new_point.token_budget, truncation_points)
    return [new_point, *(point for point in truncation_points if point is not replaced)][:_MAX_TRUNCATION_POINTS]


class HistoryTruncator:
    """Selects the entries for one request. Its lists are ordered newest first."""

    def __init__(
        self, run: Run, token_budget: float, estimator: TokenEstimator, truncation_points: list[TruncationPoint]
    ) -> None:
        self._stored_point = (
            run.last_messages is None and find_truncation_point(token_budget, truncation_points)
        ) or TruncationPoint(token_budget=0)
        self._run = run
        self._token_budget = token_budget
        self._estimate_entry = estimator.estimate_entry
        self._entries: list[Entry] = []
        self._token_counts: list[int] = []
        self._required_count = 0
        self._retained_first_message: list[Entry] = []
        """The thread's first message, if it is retained separately from `_entries`. At most one element."""

    def select_entries(
        self,
        newest_first: Iterable[Entry],
        find_first_message: Callable[[], Message | None],
        *,
        allows_large_step: bool,
    ) -> TruncatedHistory:
        """Returns the entries that fit the token budget, and reads `newest_first` no further than necessary.

        Truncation removes only the minimum, instead of a large step, in a run's later turns, with `last_messages`, for
        a question over 35% of the budget, with a budget under 1,024 tokens, and without `allows_large_step` (as in a
        thread's first run on a model).
        """
        run, token_budget = self._run, self._token_budget
        stop_reason = self._read_entries(_iterate_replayed_entries(newest_first, run))
        is_over_budget, required_count = stop_reason is _StopReason.OVER_BUDGET, self._required_count
        required_tokens = sum(self._token_counts[:required_count])
        if run.last_messages is None and (
            is_over_budget or self._stored_point.oldest_id or sum(self._token_counts) > token_budget
        ):
            self._retain_first_message(find_first_message())
        first_tokens = sum(map(self._estimate_entry, self._retained_first_message))
        is_truncated = is_over_budget or (
            sum(self._token_counts) + first_tokens > token_budget and len(self._entries) > required_count
        )
        new_point = None
        if is_truncated:
            # A temporary excess, such as this run's tool outputs, must not truncate the history of later runs.
            is_persistent = (
                run.last_messages is None and not run.rounds and required_tokens <= token_budget * RETAINED_FRACTION
            )
            point = self._truncate_entries(
                token_budget - first_tokens,
                is_over_budget,
                allows_large_step and is_persistent and token_budget >= _MIN_BUDGET_FOR_STEPS,
            )
            new_point = point if is_persistent else None
        entries, tokens = self._retained_first_message + self._entries[::-1], sum(self._token_counts) + first_tokens
        return TruncatedHistory(
            entries,
            tokens,
            required_count,
            required_tokens,
            is_truncated,
            new_point,
            stop_reason is _StopReason.AT_LAST_MESSAGES,
        )

    def _read_entries(self, newest_first: Iterator[Entry]) -> _StopReason:
        run, point, estimate_entry = self._run, self._stored_point, self._estimate_entry
        message_count = shortened_tokens = 0
        should_shorten = False
        for entry in newest_first:
            if message_count == run.last_messages:
                return _StopReason.AT_LAST_MESSAGES
            should_shorten = should_shorten or entry.id == point.last_shortened_id
            is_required = message_count == 0
            shortened = entry if is_required else _shorten_entry(entry)
            shortened_size = estimate_entry(shortened) if shortened else 0
            shortened_tokens += shortened_size
            if shortened_tokens > self._token_budget and not is_required:
                return _StopReason.OVER_BUDGET
            if selected := shortened if should_shorten else entry:
                self._entries.append(selected)
                self._token_counts.append(shortened_size if selected is shortened else estimate_entry(selected))
            self._required_count += is_required
            message_count += isinstance(entry, Message) and entry.run_id != run.id
            if entry.id == point.oldest_id:
                break
        return _StopReason.AT_START

    def _retain_first_message(self, first: Message | None) -> None:
        """Retains the thread's `first` message if it uses at most half of the remaining budget."""
        required_entries = self._entries[: self._required_count]
        shortened = (
            first
            and is_replayed(first)
            and all(entry.id != first.id for entry in required_entries)
            and _shorten_entry(first)
        )
        if (
            shortened
            and self._estimate_entry(shortened)
            <= (self._token_budget - sum(self._token_counts[: len(required_entries)])) / 2
        ):
            self._retained_first_message = [shortened]
            if self._entries[-1].id == shortened.id:
                del self._entries[-1], self._token_counts[-1]

    def _truncate_entries(self, token_budget: float, is_over_budget: bool, allows_large_step: bool) -> TruncationPoint:
        """Removes tool outputs and reasoning, oldest first, and then the oldest messages if necessary.

        With `allows_large_step`, messages are dropped if more than 65% of the budget is still used, down to 35%.
        """
        target_tokens = token_budget * RETAINED_FRACTION if allows_large_step else token_budget
        last_shortened_id = (
            self._shorten_oldest_entries(0 if is_over_budget else target_tokens) or self._stored_point.last_shortened_id
        )
        oldest_id = self._stored_point.oldest_id
        if is_over_budget or sum(self._token_counts) > (
            token_budget * _MESSAGE_DROP_THRESHOLD if allows_large_step else token_budget
        ):
            oldest_id = self._drop_oldest_entries(target_tokens, token_budget, allows_large_step)
        return TruncationPoint(
            token_budget=round(self._token_budget), oldest_id=oldest_id, last_shortened_id=last_shortened_id
        )

    def _shorten_oldest_entries(self, target_tokens: float) -> str | None:
        """Removes outputs and reasoning down to `target_tokens`, and returns the id of the newest shortened entry."""
        tokens, newest_id = sum(self._token_counts), None
        for index in reversed(range(self._required_count, len(self._entries))):
            if tokens <= target_tokens:
                break
            entry = self._entries[index]
            shortened, newest_id = _shorten_entry(entry), entry.id
            size = self._estimate_entry(shortened) if shortened else 0
            tokens -= self._token_counts[index] - size
            self._entries[index : index + 1] = [shortened] if shortened else []
            self._token_counts[index : index + 1] = [size] if shortened else []
        return newest_id

    def _drop_oldest_entries(self, target_tokens: float, token_budget: float, allows_large_step: bool) -> str:
        """Drops entries, oldest first, and returns the id of the oldest remaining one.

        The question, which may be several user messages, and the exchange before it are retained if they fit.
        """
        entries, tokens = self._entries, sum(self._token_counts)
        message_count = sum(isinstance(entry, Message) for entry in entries[self._required_count :])
        # A large step must not split a question that consists of several messages.
        earlier_entries = entries[self._required_count :]
        question = itertools.takewhile(
            lambda entry: isinstance(entry, Message) and entry.role == "user", earlier_entries
        )
        min_message_count = sum(1 for _ in question) + _MESSAGES_PER_EXCHANGE
        while len(entries) > self._required_count:
            oldest = entries[-1]
            starts_exchange = isinstance(oldest, Message) and oldest.role == "user"
            is_step_complete = (tokens <= target_tokens and starts_exchange) or message_count <= min_message_count
            if tokens <= token_budget and (is_step_complete or not allows_large_step):
                break
            message_count -= isinstance(entries.pop(), Message)
            tokens -= self._token_counts.pop()
        return entries[-1].id


def _iterate_replayed_entries(newest_first: Iterable[Entry], run: Run) -> Iterator[Entry]:
    for entry in filter(is_replayed, newest_first):
        if isinstance(entry, Message) or entry.run_id == run.id:
            yield entry
        elif not entry.is_excluded_from_history:
            yield replace(entry, calls=list(map(_remove_search_results, entry.calls)))


def _remove_search_results(call: ToolCall) -> ToolCall:
    """Returns `call` without search results. The assistant message has the relevant part, and the model can search
    again.
    """
    if (tool := FOUNDRY_TOOLS.get(call.type)) and not tool.has_side_effects:
        return replace(call, output=call.output and OUTPUT_PLACEHOLDER)
    return replace(call, results=[]) if call.type.endswith("_search") else call


def _shorten_entry(entry: Entry) -> Entry | None:
    """Returns `entry` without reasoning and tool outputs, or None if nothing useful would remain.

    A function call is retained, with a placeholder output, unless its arguments exceed 1,000 characters. A model that
    sees assistant messages without their calls learns to respond without calling.
    """
    if isinstance(entry, Message):
        item = entry.backend_item
        return (
            replace(entry, backend_item=_remove_hidden_items(item)) if item and item.preceding_hidden_items else entry
        )
    if not entry.ends_turn or any(len(call.arguments) > _MAX_RETAINED_ARGUMENT_CHARACTERS for call in entry.calls):
        return None
    return _remove_outputs(entry)


def _remove_outputs(step: Step) -> Step:
    calls = [
        replace(
            call,
            output=min(call.output or "", OUTPUT_PLACEHOLDER, key=len),
            backend_item=_remove_hidden_items(call.backend_item),
        )
        for call in step.calls
    ]
    return replace(step, calls=calls)


def _remove_hidden_items(item: BackendItem | None) -> BackendItem | None:
    return item and replace(item, preceding_hidden_items=[])
