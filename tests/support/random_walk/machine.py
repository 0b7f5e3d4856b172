"""A state machine that follows the rollout guide in random order. It uses only shim's documented interfaces."""

from contextlib import suppress
from functools import partial

from shim.testing import HttpError
from tests.support.random_walk.app_steps import AppSteps
from tests.support.random_walk.apps import ApiError
from tests.support.random_walk.deployment import RECOVERY_SECONDS
from tests.support.random_walk.processes import ProcessKilledError
from tests.support.random_walk.rescue_steps import RescueSteps
from tests.support.random_walk.service import RUN_LIFETIME_SECONDS
from tests.support.random_walk.verification import Verifier

_MAX_REQUESTS_PER_APP_STEP = 4
_MAX_WRITES_PER_APP_STEP = 2
_OUTAGE_END_PROBABILITY = 0.15


class RolloutMachine:
    """Runs steps in proportion to their weights. Each step is printed, so a failed test shows how it got there."""

    def __init__(self, deployment):
        self.deployment, self.verifier = deployment, Verifier(deployment)
        self.random, self.service, self.state = deployment.random, deployment.service, deployment.state
        self._app_steps = app = AppSteps(deployment)
        self._rescue_steps = rescue = RescueSteps(deployment)
        self._app_weights = {
            app.create_thread: 7,
            app.create_thread_and_run: 2,
            app.update_thread: 2,
            app.delete_thread: 2,
            app.create_message: 5,
            app.attach_file: 6,
            app.delete_message: 6,
            app.delete_file: 4,
            app.change_agent: 5,
            app.run_turn: 12,
            app.start_tool_round: 10,
            app.finish_tool_round: 6,
        }
        self._outage_weights = self._app_weights | {
            self.change_rollout: 16,
            self.verify_backups: 10,
            self.advance_clock: 4,
            self.verifier.verify_state: 5,
            rescue.create_thread_directly: 1,
            rescue.create_message_directly: 4,
        }
        self._weights = self._outage_weights | {
            self.start_outage: 3,
            self.roll_back_thread: 6,
            self.kill_app: 18,
            self.read_during_app_step: 5,
            self.rescue_during_app_step: 2,
            self.write_during_rescue: 2,
            rescue.run_rescue: 2,
            rescue.kill_rescue: 2,
            rescue.create_thread_with_file: 1,
            rescue.delete_thread_directly: 1,
            rescue.delete_message_directly: 2,
            rescue.delete_file_directly: 1,
            rescue.delete_agent_directly: 1,
        }

    def run_steps(self, step_count):
        self._rescue_steps.create_project_history()
        for _ in range(step_count):
            self.deployment.choose_app()
            self._run_random_step(self._outage_weights if self.service.outage else self._weights)
            if self.service.outage and self.random.random() < _OUTAGE_END_PROBABILITY:
                self._end_outage()

    def shut_down_and_verify(self):
        """Shuts the service down, with or without a last rescue. Verifies the app at 100%, then with no rollout."""
        deployment = self.deployment
        self._end_outage()
        if self.random.random() < 0.5:
            self._rescue_steps.run_rescue()
        print("shut_down")
        self.service.shut_down()
        deployment.is_shut_down = True
        self.state.threads = {thread.id: thread for thread in deployment.list_available_threads()}
        for percent in self.random.choice([(100, None), (None,)]):
            deployment.set_rollout(percent)
            deployment.choose_app()
            self.verifier.verify_state()
            for thread in self.state.threads.values():
                if thread.pending_run:
                    self._run_step(partial(self._app_steps.finish_run, thread))
                    thread.pending_run = None
                self._app_steps.run_thread(thread, "find ")
                self.verifier.verify_search(thread, self.service.turns[-1])
        self.verifier.verify_state()

    def change_rollout(self):
        self.deployment.set_rollout(self.random.choice([0, 0, 0, 0, 50, 100, 100, None]))

    def advance_clock(self):
        self.deployment.advance_clock(self.random.choice([2, 2, 61, RUN_LIFETIME_SECONDS + 1]))

    def start_outage(self):
        self.service.outage = HttpError(503, headers={"retry-after-ms": "1"})

    def verify_backups(self):
        """Verifies what the app would see if the rollout ended at this point. A later rescue would hide a gap."""
        percent = self.deployment.percent
        self.deployment.set_rollout(None)
        self.verifier.verify_state()
        self.deployment.set_rollout(percent)

    def roll_back_thread(self):
        """Runs a thread on the target backend and then at 0%, where a kill may interrupt the copying."""
        self.deployment.set_rollout(100)
        thread = self._app_steps.choose_thread()
        self._app_steps.run_thread(thread, "call ")
        self._app_steps.finish_run(thread)
        self.deployment.set_rollout(0)
        if self.random.random() < 0.5:
            self._kill_app_during(partial(self._app_steps.run_thread, thread), counts_reads=False)
        self._app_steps.run_thread(thread)

    def kill_app(self):
        self._kill_app_during(partial(self._run_random_step, self._app_weights), self.random.random() < 0.6)

    def _kill_app_during(self, step, counts_reads):
        request_count = _MAX_REQUESTS_PER_APP_STEP if counts_reads else _MAX_WRITES_PER_APP_STEP
        kill = self.deployment.app.process.kill
        self.deployment.set_breakpoint(request_count, kill, is_kill=True, counts_reads=counts_reads)
        with suppress(ProcessKilledError):
            step()
        self._app_steps.recover_from_kill()

    def read_during_app_step(self):
        """The other process reads every thread, which makes it pull messages and refresh backups."""
        thread_ids = [thread.id for thread in self.deployment.list_available_threads()]
        self._interleave_with_app_step(
            partial(self.verifier.verify_no_duplicates, self.deployment.other_app, thread_ids)
        )

    def rescue_during_app_step(self):
        self._interleave_with_app_step(self._rescue_steps.run_import_command)

    def write_during_rescue(self):
        self._rescue_steps.run_import_command(lambda process: self._run_random_step(self._app_weights))

    def _interleave_with_app_step(self, action):
        """Runs `action` while one of an app step's requests is waiting for its response."""
        self.deployment.set_breakpoint(_MAX_REQUESTS_PER_APP_STEP, action)
        self._run_random_step(self._app_weights)
        self.service.clear_breakpoint()

    def _end_outage(self):
        print("end_outage")
        self.service.outage = None
        self.deployment.advance_clock(RECOVERY_SECONDS)

    def _run_random_step(self, weights):
        (step,) = self.random.choices(list(weights), list(weights.values()))
        print(step.__name__)
        self._run_step(step)

    def _run_step(self, step):
        """A step may fail during an outage. The failed request must then have no effect."""
        try:
            step()
        except ApiError as error:
            print(f"  failed: {error}")
            if not self.deployment.may_fail:
                raise
        finally:
            self.deployment.is_finishing_legacy_run = False
