"""The system under test: two app processes on one store, their settings, the legacy service and the clock."""

import time

from tests.support.random_walk.apps import AGENT_TOOLS
from tests.support.random_walk.expected_state import ExpectedState
from tests.support.random_walk.service import RUN_LIFETIME_SECONDS, Breakpoint, RecordingService
from tests.support.rollout import end_rollout, set_flag

RECOVERY_SECONDS = 31
"""Longer than the documented lease of a run, and than the time for which calls skip a service after an outage."""
_EXPIRY_MARGIN_SECONDS = 150
"""Longer than any test's real duration."""


class Deployment:
    def __init__(self, backend, dialect, clock, random, start_process, start_app):
        self.random, self.start_process = random, start_process
        self._clock, self._start_app = clock, start_app
        self.state = ExpectedState()
        self.service = RecordingService(backend, dialect, self.state.create_marker)
        self.agent_id = self.service.add_assistant("gpt-4o", tools=AGENT_TOOLS)["id"]
        self.state.agent_names[self.agent_id] = None
        self.is_shut_down = self.is_finishing_legacy_run = False
        self.kill_count = 0
        self.set_rollout(0)
        self.app, self.other_app = start_app(), start_app()

    @property
    def is_service_reachable(self):
        return self.percent is not None and not self.service.outage and not self.is_shut_down

    @property
    def may_fail(self):
        """Whether the current step can depend on a legacy service that is unavailable."""
        if self.is_finishing_legacy_run:
            return bool(self.service.outage) or self.is_shut_down
        return self.percent is not None and bool(self.service.outage)

    def close(self):
        self.app.close()
        self.other_app.close()

    def choose_app(self):
        if self.random.random() < 0.5:
            self.app, self.other_app = self.other_app, self.app

    def send_request(self, name, *arguments, **options):
        return self.app.send_request(name, *arguments, **options)

    def replace_killed_app(self):
        """Returns False if the app is still running."""
        self.service.clear_breakpoint()
        if not self.app.process.is_killed:
            return False
        print("  killed")
        self.kill_count += 1
        self.app.close()
        self.app = self._start_app()
        self.advance_clock(RECOVERY_SECONDS)
        return True

    def set_rollout(self, percent):
        """None removes `[rollout]`."""
        print(f"  percent = {percent}")
        self.percent = percent
        if percent is None:
            end_rollout()
        else:
            set_flag(percent)

    def set_breakpoint(self, max_request_count, action, *, is_kill=False, counts_reads=True):
        """Calls `action` at a random one of the next `max_request_count` requests."""
        skipped_request_count, is_after_handling = self.random.randrange(max_request_count), self.random.random() < 0.7
        breakpoint = Breakpoint(skipped_request_count, counts_reads, is_after_handling, is_kill, action)
        print(f"  {breakpoint}")
        self.service.breakpoint = breakpoint

    def advance_clock(self, seconds):
        """If a tool round would then be close to its expiry, advances further, until all have expired."""
        self._clock.advance(seconds)
        threads = [thread for thread in self.state.threads.values() if thread.pending_run]
        if any(time.time() > thread.pending_run["expires_at"] - _EXPIRY_MARGIN_SECONDS for thread in threads):
            print("  the tool rounds expire")
            self._clock.advance(RUN_LIFETIME_SECONDS + 1)
            for thread in threads:
                thread.pending_run = None

    def list_available_threads(self):
        """With no rollout, a thread that was created without shim is unknown until it is rescued."""
        is_rescue_required = self.percent is None or self.is_shut_down
        return [thread for thread in self.state.threads.values() if thread.has_backup or not is_rescue_required]
