"""No valid message is excluded from a completed run, and repeated runs complete, whatever errors the backend has."""

import random
import re
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shim
from shim.engine.runner import fallbacks
from shim.engine.runner.bisection import (
    Bisection,
    InconsistentBackendError,
    ProbeBudgetExhaustedError,
    QuestionRejectedError,
    RequestProber,
)
from shim.model.errors import BackendError
from shim.model.exclusions import ENTRY, ExclusionSet
from shim.model.objects import Message, Run, Thread
from shim.runtime.base import run_without_loop
from shim.testing import Backend, HttpError
from shim.translation.history import InputItemBuilder
from shim.translation.truncation import HistoryTruncator, TokenEstimator, estimate_tokens
from tests.support.app import Chat

NOISY_RUN_COUNT = 3
"""The number of runs during which the backend has random errors."""


class FlakyModel:
    """A model that rejects some messages, and fails at `error_rate` in bursts of a mean `burst_length`."""

    def __init__(self, rejected_indexes, status, error_rate, burst_length, seed):
        self.rejected_indexes = rejected_indexes
        self.status = status
        self.error_rate = error_rate
        self.burst_length = burst_length
        self.generator = random.Random(seed)
        self.is_failing = False

    def get_error_status(self, body):
        if not self.error_rate or self.generator.random() < 1 / self.burst_length:
            self.is_failing = self.generator.random() < self.error_rate
        if self.is_failing:
            return 500
        return self.status if find_sent_indexes(body) & self.rejected_indexes else None


def find_sent_indexes(body):
    return set(map(int, re.findall(r"message-(\d+)\.", str(body["input"]))))


@st.composite
def generate_scenario(draw, max_message_count, max_rejected_count):
    message_count = draw(st.integers(1, max_message_count))
    return message_count, FlakyModel(
        rejected_indexes=draw(st.sets(st.integers(0, message_count - 1), max_size=max_rejected_count)),
        status=draw(st.sampled_from([400, 403, 422, 500, 502])),
        error_rate=draw(st.sampled_from([0, 0.05, 0.3, 0.5, 0.7, 0.9])),
        burst_length=draw(st.sampled_from([1, 5, 20])),
        seed=draw(st.integers(0, 2**32)),
    )


def check_runs(message_count, model, run_turn):
    """`run_turn` returns the body that a run completed with, or None if the run failed."""
    valid_indexes = set(range(message_count)) - model.rejected_indexes
    for _ in range(NOISY_RUN_COUNT):
        body = run_turn()
        assert body is None or find_sent_indexes(body) == valid_indexes
    model.error_rate = 0
    body = next(filter(None, (run_turn() for _ in range(len(model.rejected_indexes) + 1))), None)
    assert body and find_sent_indexes(body) == valid_indexes


class InMemoryThread:
    """A thread whose turns run the bisection with no store and no HTTP."""

    def __init__(self, message_count, get_error_status):
        self.get_error_status = get_error_status
        self.progress = ExclusionSet()
        self.generator = random.Random(0)
        self.thread = Thread(id="thread", created_at=0)
        self.messages = [
            Message(id=text, thread_id="thread", created_at=0, role="user", content=[build_text_part(text)])
            for text in [*(f"message-{index}." for index in range(message_count)), "Question?"]
        ]
        self.histories_by_budget = {}

    async def build_request(self, exclusions):
        estimator = TokenEstimator("origin", estimate_tokens)
        if exclusions.token_budget not in self.histories_by_budget:
            run = Run(id="run", model="m", thread_id="thread", assistant_id="assistant", created_at=0, expires_at=0)
            truncator = HistoryTruncator(run, exclusions.token_budget, estimator, [])
            self.histories_by_budget[exclusions.token_budget] = truncator.select_entries(
                reversed(self.messages), lambda: None, allows_large_step=False
            )
        history = self.histories_by_budget[exclusions.token_budget]
        entries = [entry for entry in history.entries if not exclusions.contains(ENTRY, entry.id)]
        return SimpleNamespace(
            body={"input": InputItemBuilder(entries, self.thread).items},
            history=history,
            exclusions=exclusions,
            thread=self.thread,
            estimator=estimator,
            prompt_overhead_tokens=0,
            entry_ids_with_backend_items=[],
            has_foundry_calls=False,
            list_earlier_sources=list,
        )

    async def send_probe(self, body):
        status = self.get_error_status(body)
        return status and BackendError.from_body("Rejected.", status)

    async def save_progress(self, findings):
        self.progress = findings

    def run_turn(self):
        bisection = Bisection(self.build_request, RequestProber(self.send_probe, self.generator), self.save_progress)
        with suppress(ProbeBudgetExhaustedError, InconsistentBackendError, QuestionRejectedError):
            return run_without_loop(
                self.build_request(run_without_loop(bisection.find_minimal_exclusions(self.progress)))
            ).body
        return None


def build_text_part(text):
    return {"type": "text", "text": {"value": text, "annotations": []}}


@settings(max_examples=150)
@given(generate_scenario(max_message_count=120, max_rejected_count=12))
def test_bisection_excludes_exactly_the_rejected_messages(scenario):
    message_count, model = scenario
    thread = InMemoryThread(message_count, model.get_error_status)
    check_runs(message_count, model, thread.run_turn)


@settings(max_examples=30)
@given(st.sets(st.integers(0, 39), min_size=2, max_size=5), st.sampled_from([400, 500]))
def test_only_the_oldest_message_of_a_rejected_combination_is_excluded(combination, status):
    thread = InMemoryThread(40, lambda body: status if combination <= find_sent_indexes(body) else None)
    assert find_sent_indexes(thread.run_turn()) == set(range(40)) - {min(combination)}


@settings(max_examples=30)
@given(st.integers(3, 39), st.sampled_from([400, 500]))
def test_a_length_limit_keeps_all_the_newest_messages_that_fit(retained_count, status):
    thread = InMemoryThread(40, lambda body: status if len(body["input"]) > retained_count + 1 else None)
    assert find_sent_indexes(thread.run_turn()) == set(range(40 - retained_count, 40))
    assert thread.progress.list_keys(ENTRY) == []


@pytest.mark.parametrize("error_rate", [0.5, 0.75, 0.9])
@pytest.mark.parametrize("burst_length", [1, 8, 24])
def test_random_server_errors_confirm_nothing(error_rate, burst_length):
    model = FlakyModel(set(), 500, error_rate, burst_length, seed=0)
    prober = RequestProber(InMemoryThread(0, model.get_error_status).send_probe, random.Random(1))
    for _ in range(2000):
        with pytest.raises(InconsistentBackendError):
            run_without_loop(prober.confirm_difference({"input": ["a"]}, {"input": []}))


@settings(max_examples=4)
@given(generate_scenario(max_message_count=20, max_rejected_count=2))
@example((40, FlakyModel({4, 22, 38}, 400, error_rate=0.1, burst_length=1, seed=0)))
def test_completed_runs_of_the_sdk_send_exactly_the_valid_messages(scenario):
    message_count, model = scenario

    def respond(body):
        return HttpError(status, "Rejected.") if (status := model.get_error_status(body)) else "Answer."

    create_seeded_prober = partial(RequestProber, generator=random.Random(0))
    with Backend(respond) as backend, mock.patch.object(fallbacks, "RequestProber", create_seeded_prober):
        chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k", store="sqlite://", max_retries=0), question=None)
        for index in range(message_count):
            chat.add_message(f"message-{index}.", role=("assistant", "user")[(message_count - index + 1) % 2])

        def run_turn():
            chat.add_message("Question?")
            return backend.requests[-1].body if chat.stream_run()[-1].data.status == "completed" else None

        check_runs(message_count, model, run_turn)
