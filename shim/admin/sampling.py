"""Selects the turns that `shim compare` replays: the newest ones whose original input can be reproduced."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache, partial

from shim.admin import comparison_sql, thread_sql
from shim.admin.comparison_sql import PositionedEntry
from shim.admin.reports import MAX_FAILED_RUNS, has_failed
from shim.admin.stored_turns import StoredTurn, build_imported_turn, extract_text, split_into_turns
from shim.engine import declared
from shim.engine.context import CallContext
from shim.engine.operations import runs
from shim.engine.runner.request import ThreadSnapshot
from shim.model.content import build_code_resources, get_code_file_ids, uses_tool
from shim.model.inputs import NewRun, OptionChanges
from shim.model.objects import Entry, Message, Run, Step, Thread
from shim.store.repository import Repository
from shim.translation.foundry_tools import FOUNDRY_TOOLS
from shim.translation.tool_calls import to_model_output

MAX_SCANNED_ENTRIES = 20_000
"""The maximum number of assistant messages and steps to scan, newest first."""

MAX_SKIPPED_TURNS = 2000
"""The maximum number of turns to load and then skip before the scan ends."""

DELETED_REASON = "a message in or before the turn has been deleted"

_RUN_WITHOUT_OVERRIDES = NewRun(
    assistant_id="", options=OptionChanges(), stream=False, metadata={}, parallel_tool_calls=True, last_messages=None
)


@dataclass(frozen=True, kw_only=True)
class SampleFilter:
    """The size of a sample, and the conditions that its turns must all meet."""

    turn_count: int
    assistant_id: str | None = None
    thread_id: str | None = None
    max_age_hours: float | None = None
    max_turns_per_thread: int | None = None


@dataclass(frozen=True)
class SampledTurn:
    """A stored turn, and its input."""

    stored: StoredTurn
    snapshot: ThreadSnapshot
    question: str
    may_have_been_truncated: bool
    """Whether the thread has a truncation point that may be older or newer than the turn."""


@dataclass
class Sample:
    """The selected turns, newest first."""

    turns: list[SampledTurn] = field(default_factory=list)
    skip_counts: Counter[str] = field(default_factory=Counter)
    """The number of matching turns that were skipped, by reason."""
    reached_limit: bool = False
    """Whether the scan ended at `MAX_SCANNED_ENTRIES` or `MAX_SKIPPED_TURNS`, before it reached older turns."""


def select_sample(context: CallContext, sample_filter: SampleFilter) -> Sample:
    """Returns the newest replayable turns that match `sample_filter`.

    Raises NotFoundError if its thread does not exist.
    """
    with context.begin_read() as repository:
        if sample_filter.thread_id:
            repository.get(Thread, sample_filter.thread_id)
        return _Sampler(context, repository, sample_filter).select_turns()


class _Sampler:
    """Builds one sample."""

    def __init__(self, context: CallContext, repository: Repository, sample_filter: SampleFilter) -> None:
        self._context = context
        self._repository = repository
        self._filter = sample_filter
        self._since = 0 if sample_filter.max_age_hours is None else time.time() - sample_filter.max_age_hours * 3600
        self._sample = Sample()
        self._counts_by_thread: Counter[str] = Counter()
        self._full_thread_ids: set[str] = set()
        self._skipped_count = 0
        self._find_assistant = cache(partial(declared.find_assistant, context, repository))
        self._find_first_deletion = cache(partial(comparison_sql.get_first_deleted_position, repository))
        self._list_messages_with_attachments = cache(partial(comparison_sql.list_messages_with_attachments, repository))

    def select_turns(self) -> Sample:
        sample, sample_filter, seen_keys = self._sample, self._filter, set[tuple[str, str]]()
        oldest_scanned_at = self._since
        newest_entries = comparison_sql.iter_newest_model_entries(
            self._repository, sample_filter.assistant_id, sample_filter.thread_id, self._full_thread_ids
        )
        for index, positioned_entry in enumerate(newest_entries):
            entry = positioned_entry.entry
            key = entry.thread_id, entry.run_id or entry.id
            if key not in seen_keys and self._matches_filter(entry) and self._has_capacity(entry.thread_id):
                seen_keys.add(key)
                for turn in reversed(self._load_turns(positioned_entry)):
                    self._add_if_replayable(turn)
            is_full = len(sample.turns) == sample_filter.turn_count
            sample.reached_limit = not is_full and (
                index + 1 >= MAX_SCANNED_ENTRIES or self._skipped_count >= MAX_SKIPPED_TURNS
            )
            if is_full or sample.reached_limit:
                oldest_scanned_at = max(oldest_scanned_at, entry.created_at)
                break
        self._count_runs_without_output(oldest_scanned_at)
        return sample

    def _matches_filter(self, entry: Entry) -> bool:
        is_model_output = isinstance(entry, Step) or entry.role == "assistant"
        return (
            is_model_output
            and entry.created_at >= self._since
            and self._filter.assistant_id in (None, entry.assistant_id)
        )

    def _has_capacity(self, thread_id: str) -> bool:
        return len(self._sample.turns) < self._filter.turn_count and thread_id not in self._full_thread_ids

    def _load_turns(self, positioned_entry: PositionedEntry) -> list[StoredTurn]:
        """Returns the turns of the run that created `positioned_entry`."""
        repository, entry = self._repository, positioned_entry.entry
        thread_id, run_id = entry.thread_id, entry.run_id
        if run_id and (run := repository.find(Run, run_id, thread_id=thread_id)):
            # A run that was copied from a legacy service does not record the tool resources that it inherited.
            if run.id == run.remote_id and (assistant := self._find_assistant(run.assistant_id)):
                run = replace(run, tool_resources=assistant.tool_resources | run.run_tool_resources)
            return split_into_turns(run, comparison_sql.list_run_entries(repository, thread_id, run_id))
        if not entry.assistant_id:
            self._sample.skip_counts["the answer was imported or added by the app, and names no assistant"] += 1
            return []
        if not (assistant := self._find_assistant(entry.assistant_id)):
            self._sample.skip_counts[f"the assistant {entry.assistant_id} is neither stored nor declared"] += 1
            return []
        run = runs.build_run(self._context, thread_id, assistant, _RUN_WITHOUT_OVERRIDES)
        return [
            build_imported_turn(
                run, comparison_sql.list_run_entries(repository, thread_id, run_id) if run_id else [positioned_entry]
            )
        ]

    def _add_if_replayable(self, turn: StoredTurn) -> None:
        thread_id = turn.run.thread_id
        if not self._has_capacity(thread_id):
            return
        previous_entry = next(
            iter(thread_sql.list_entries_before(self._repository, thread_id, turn.start_position, 1)), (0, None)
        )[1]
        thread = self._repository.get(Thread, thread_id)
        if reason := self._find_skip_reason(turn, previous_entry) or self._find_file_skip_reason(turn, thread):
            self._sample.skip_counts[reason] += 1
            self._skipped_count += 1
            return
        # A truncation point has no timestamp, so it is known to apply only to the thread's last run.
        is_last_run = any(
            run.id == turn.run.id
            for _, run in thread_sql.list_runs_before(self._repository, thread_id, thread_sql.MAX_SEQ, 1)
        )
        past_thread = replace(self._remove_later_files(turn, thread), container=None, exclusions=[])
        past = ThreadSnapshot(
            past_thread if is_last_run else replace(past_thread, truncation_points=[]), turn.start_position
        )
        self._sample.turns.append(
            SampledTurn(
                turn, past, _format_question(previous_entry), bool(thread.truncation_points) and not is_last_run
            )
        )
        self._counts_by_thread[thread_id] += 1
        if self._counts_by_thread[thread_id] == self._filter.max_turns_per_thread:
            self._full_thread_ids.add(thread_id)

    def _find_skip_reason(self, turn: StoredTurn, previous_entry: Entry | None) -> str | None:
        run = turn.run
        if turn.has_deleted_message or self._find_first_deletion(run.thread_id) < turn.end_position:
            return DELETED_REASON
        if not turn.is_finished:
            return "the stored answer failed, was cancelled or is still being written"
        if turn.is_imported and not (isinstance(previous_entry, Message) and previous_entry.role == "user"):
            return "the imported answer follows no question"
        for tool in FOUNDRY_TOOLS.values():
            if tool.has_side_effects and uses_tool(run, tool.type) and run.tool_choice != "none":
                return f"the backend could call the run's '{tool.type}' tool, which may change something"
        return None

    def _find_file_skip_reason(self, turn: StoredTurn, thread: Thread) -> str | None:
        if not uses_tool(turn.run, "file_search") or turn.run.tool_choice == "none":
            return None
        later_file_ids, unindexed_file_ids = (
            self._find_later_attachments(turn, "file_search"),
            set(thread.unindexed_file_ids),
        )
        if later_file_ids - unindexed_file_ids:
            return "file search would find a file that was attached later"
        return "an attached file is in no vector store yet" if unindexed_file_ids - later_file_ids else None

    def _remove_later_files(self, turn: StoredTurn, thread: Thread) -> Thread:
        resources = thread.tool_resources
        if thread.attached_file_ids and (later_file_ids := self._find_later_attachments(turn, "code_interpreter")):
            resources = resources | build_code_resources(
                [id for id in get_code_file_ids(resources) if id not in later_file_ids]
            )
        return replace(thread, tool_resources=resources, unindexed_file_ids=[])

    def _find_later_attachments(self, turn: StoredTurn, tool_type: str) -> set[str]:
        """Returns the ids of the files that were first attached for `tool_type` after `turn`."""
        attachments = [
            (position, attachment.get("file_id", ""))
            for position, message in self._list_messages_with_attachments(turn.run.thread_id)
            for attachment in message.attachments
            if {"type": tool_type} in attachment.get("tools", [])
        ]
        return {id for _, id in attachments} - {id for position, id in attachments if position < turn.start_position}

    def _count_runs_without_output(self, since: float) -> None:
        """Counts the runs that failed before any output as skipped. They have no entry for the scan to find."""
        scope = {"thread_id": self._filter.thread_id} if self._filter.thread_id else {}
        for run in filter(
            has_failed, thread_sql.iter_failed_run_candidates(self._repository, MAX_FAILED_RUNS, **scope)
        ):
            matches_filter = run.created_at >= since and self._filter.assistant_id in (None, run.assistant_id)
            if matches_filter and not run.first_output_at and run.thread_id not in self._full_thread_ids:
                self._sample.skip_counts["the run failed before it wrote anything"] += 1


def _format_question(previous_entry: Entry | None) -> str:
    if isinstance(previous_entry, Step):
        return "\n".join(
            f"{call.name} returned: {to_model_output(call)}" for call in previous_entry.calls if not call.is_hosted
        )
    return extract_text([previous_entry]) if previous_entry else ""
