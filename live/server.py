"""Configuration of the server under test, and the assertions that several checks share."""

import os
import re
from collections import Counter

import pytest

from tests.support.app import PENDING_STATUSES, Chat, get_message_text

URL = os.environ.get("LIVE_BACKEND_URL")
KEY = os.environ.get("LIVE_BACKEND_KEY") or "none"
QUESTION = "What is the capital of France?"
ASSISTANT_OPTIONS = {"instructions": "You are a helpful assistant. Answer briefly.", "temperature": 0, "tools": []}

token_usage = Counter()


class Conversation(Chat):
    def run_turn(self, question=None, **options):
        """Returns the run after its stream ends. Streaming avoids the polling timeout on a slow server."""
        if question:
            self.add_message(question)
        return self.stream_run(**options)[-1].data

    def get_run_text(self, run):
        return "".join(map(get_message_text, self.messages.list(self.id, run_id=run.id, order="asc")))

    def require_text(self, run):
        """Returns the text of `run`, which must not have failed. The output limit may have truncated it."""
        assert run.status in ("completed", "incomplete"), format_run_status(run)
        if (text := self.get_run_text(run)).strip():
            return text
        if run.status == "incomplete":
            pytest.skip("the output limit was reached before any text; raise LIVE_MAX_TOKENS")
        assert require_usage(run).completion_tokens <= 2, (
            f"an empty message, despite {run.usage.completion_tokens} tokens"
        )
        pytest.skip("the model produced no text")

    def close(self):
        for run in self.runs.list(self.id):
            if run.status in PENDING_STATUSES:
                self.cancel_run(run)
            elif run.usage:
                token_usage.update(input=run.usage.prompt_tokens, output=run.usage.completion_tokens)


def format_run_status(run):
    return f"the run is {run.status}" + (f": {run.last_error.message}" if run.last_error else "")


def require_usage(run):
    if not (run.usage and run.usage.prompt_tokens):
        pytest.skip("the server reports no token usage")
    return run.usage


def is_failure_about(run, subject):
    """Returns whether `run` failed. If so, asserts that its error message matches the pattern `subject`."""
    if run.status == "failed":
        assert re.search(subject, run.last_error.message, re.IGNORECASE), (
            f"the error omits {subject}; {format_run_status(run)}"
        )
    return run.status == "failed"


def xfail_if_rejected(run, subject):
    """Ends the check with the result `refused` if `run` failed with an error that matches `subject`."""
    if is_failure_about(run, subject):
        pytest.xfail(run.last_error.message)
