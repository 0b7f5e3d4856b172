"""`shim compare`: replays stored turns on another backend or model, and saves each pair of responses.

1. `sampling` selects the newest turns whose original history can be reproduced. `stored_turns` builds them from entries.
2. `replay` builds each turn's request with the runner's request builder, first to estimate its tokens and then to send it.
3. `Comparison` pairs each new response with the stored one, and saves the pair.

Invariants:

1. No request is sent, not even a probe, before `Comparison.replay_turns`.
2. A replay is one turn, with no worker and no `Tool.prepare_resources`. It executes no call and writes no thread.
3. A request that declares a tool with side effects is never sent, since the backend would execute that tool.
4. The only writes are the results, and no result contains deleted text.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from shim.admin import comparison_sql, sampling
from shim.admin.comparison_sql import ComparedTurn
from shim.admin.replay import TurnReplay
from shim.admin.sampling import SampledTurn, SampleFilter
from shim.admin.stored_turns import classify_difference
from shim.engine.context import CallContext
from shim.engine.operations import runs
from shim.model.content import generate_id_suffix
from shim.model.errors import BackendError, InvalidRequestError
from shim.model.objects import Thread, apply_model_override
from shim.settings.schema import DEFAULT_BACKEND, Settings
from shim.store.repository import Repository


class Comparison:
    """A sample of turns to replay. The constructor sends no request and writes nothing."""

    def __init__(
        self, context: CallContext, backend_name: str | None, model: str | None, sample_filter: SampleFilter
    ) -> None:
        """Selects the sample. `model` bypasses the settings' model mapping.

        Raises InvalidRequestError for an invalid `backend_name` or `model`.
        """
        arguments = {
            "backend": backend_name,
            "model": model,
            "assistant": sample_filter.assistant_id,
            "thread": sample_filter.thread_id,
        }
        for name, value in arguments.items():
            if value is not None and not value.strip():  # A script's unset variable must not mean every thread.
                raise InvalidRequestError(f"The '{name}' option is empty: expected a name or an id.")
        self.id = f"cmp_{generate_id_suffix()}"
        self.backend_name = _resolve_backend_name(context.settings, backend_name)
        self.url = context.create_backend_client(self.backend_name).endpoint.name
        self.sample = sampling.select_sample(context, sample_filter)
        self.results: list[ComparedTurn] = []
        self.unsent_count = len(self.sample.turns)
        self._context = context
        self._created_at = time.time()
        self._replays = [self._plan_replay(turn, model) for turn in self.sample.turns]

    def estimate_tokens_by_model(self) -> Counter[str]:
        """Returns the estimated input token count of all replays, by model."""
        tokens: Counter[str] = Counter()
        for replay in self._replays:
            tokens[apply_model_override(replay.run).model] += replay.input_tokens
        return tokens

    def replay_turns(self, on_progress: Callable[[], None]) -> None:
        """Replays the turns sequentially, so that none affects the latency of another.

        Raises StoreError, or BackendError if the backend rejects the key. After any exception, `results` contains the
        completed turns.
        """
        self._context.database.require_writable()
        for turn, replay in zip(self.sample.turns, self._replays, strict=True):
            with self._context.begin_read() as repository:
                is_intact = _is_intact(repository, turn)
            if not (is_intact and self._save_result(turn, self._compare_turn(turn, replay))):
                self.sample.skip_counts[sampling.DELETED_REASON] += 1
                self.unsent_count -= not is_intact
            on_progress()

    def _plan_replay(self, turn: SampledTurn, model: str | None) -> TurnReplay:
        run = runs.assign_backend(turn.stored.run, self.backend_name, self._context.settings)
        replay = TurnReplay(
            self._context, replace(run, model_override={"model": model}) if model else run, turn.snapshot
        )
        replay.plan_request()
        return replay

    def _compare_turn(self, turn: SampledTurn, replay: TurnReplay) -> ComparedTurn:
        stored, replayed = turn.stored, replay.replay_turn()
        if replay.error and self._is_key_rejected(replay.error):
            raise replay.error
        return ComparedTurn(
            comparison_id=self.id,
            created_at=self._created_at,
            thread_id=stored.run.thread_id,
            run_id=stored.positioned_entries[0].entry.run_id or "",
            question=turn.question,
            stored=stored.response,
            replayed=replayed,
            difference=classify_difference(stored.response, replayed),
            notes=_list_notes(turn) + replay.notes,
        )

    def _is_key_rejected(self, error: BackendError) -> bool:
        """Returns whether `error` rejects the API key.

        A firewall may return 403 for one turn's text, so 403 counts only if no request has succeeded yet.
        """
        has_succeeded = any(not result.replayed.error for result in self.results)
        return error.status in (401, 402) or error.is_quota_exceeded or (error.status == 403 and not has_succeeded)

    def _save_result(self, turn: SampledTurn, result: ComparedTurn) -> bool:
        """Saves `result`, unless some of its text has been deleted since sampling. Returns whether it did."""
        self.results.append(result)  # Before the write, so that it is reported even if the store fails.
        self.unsent_count -= 1
        with self._context.begin_write() as repository:
            if repository.find(Thread, result.thread_id):
                repository.lock_thread_preserving_backup(result.thread_id)
            if is_intact := _is_intact(repository, turn):
                comparison_sql.add_compared_turn(repository, result)
            else:
                self.results.pop()
        return is_intact


def _resolve_backend_name(settings: Settings, backend_name: str | None) -> str:
    if backend_name is None:
        return settings.rollout.new if settings.rollout else DEFAULT_BACKEND
    names = [
        name for name in dict.fromkeys([DEFAULT_BACKEND, *settings.backends]) if not settings.is_legacy_service(name)
    ]
    if backend_name not in names:
        problem = (
            f"'{backend_name}' is a legacy Assistants service"
            if settings.find_backend(backend_name)
            else f"There is no backend '{backend_name}'"
        )
        raise InvalidRequestError(f"{problem}. Choose from {', '.join(names)}, or add [backends.NAME] to shim.toml.")
    return backend_name


def _is_intact(repository: Repository, turn: SampledTurn) -> bool:
    """Returns whether the thread of `turn` exists, with no deleted message in or before the turn."""
    thread_id = turn.snapshot.thread.id
    return (
        repository.find(Thread, thread_id) is not None
        and comparison_sql.get_first_deleted_position(repository, thread_id) > turn.stored.end_position
    )


def _list_notes(turn: SampledTurn) -> list[str]:
    notes = []
    if turn.stored.is_imported:
        notes.append(
            "The stored response has no run, so the replay used the assistant's current instructions and tools."
        )
    if turn.may_have_been_truncated:
        notes.append("The thread exceeds the token budget, so the stored turn may have had a shorter history.")
    return notes
