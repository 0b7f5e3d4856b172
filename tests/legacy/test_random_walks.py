"""A seeded state machine drives a rollout and rescues in random order, and then shuts the legacy service down.

Every acknowledged message, function call and file must be present once and in order, nothing deleted may be present,
and every thread must still run. TEST_RANDOM_WALK_SEEDS=200 runs more seeds. A failure prints the steps that led to it.
"""

import os
import random
import tempfile
import time
from contextlib import closing
from functools import partial

import pytest

from tests.support.gateway import BACKEND_KEY
from tests.support.random_walk.apps import FoundryProcess, GatewayApp
from tests.support.random_walk.deployment import Deployment
from tests.support.random_walk.machine import RolloutMachine
from tests.support.random_walk.processes import Clock, ForkedProcess, start_fork_server

pytestmark = pytest.mark.slow

STEP_COUNT = 50
KEYS = {"OPENAI_API_KEY": BACKEND_KEY, "PROJECT_TOKEN": "token-rescue"}


def list_seeds(default_count):
    return range(int(os.environ.get("TEST_RANDOM_WALK_SEEDS", default_count)))


@pytest.fixture(scope="module")
def fork_server():
    """The paths of the server's socket and log."""
    with tempfile.TemporaryDirectory() as directory:  # A socket's path is limited to about 100 bytes.
        paths = f"{directory}/socket", f"{directory}/log"
        with start_fork_server(*paths, **KEYS):
            yield paths


@pytest.fixture
def clock(monkeypatch, tmp_path):
    clock = Clock(tmp_path / "clock")
    clock.path.touch()
    monkeypatch.setattr(time, "time", clock.get_time)
    return clock


@pytest.fixture
def start_process(fork_server, backend, clock, monkeypatch):
    socket_path, log_path = fork_server
    for name, value in {**KEYS, "OPENAI_BASE_URL": backend.url}.items():
        monkeypatch.setenv(name, value)
    os.truncate(log_path, 0)
    yield partial(ForkedProcess, socket_path, clock.path)
    with open(log_path) as log_file:
        print(log_file.read())


@pytest.fixture
def run_machine(backend, clock, start_process):
    def run_machine(dialect, seed, start_app):
        with closing(Deployment(backend, dialect, clock, random.Random(seed), start_process, start_app)) as deployment:
            machine = RolloutMachine(deployment)
            machine.run_steps(STEP_COUNT)
            machine.shut_down_and_verify()

    return run_machine


@pytest.mark.sqlite
@pytest.mark.parametrize("seed", list_seeds(5))
def test_project_loses_nothing_in_process(backend, run_machine, start_process, seed):
    run_machine("foundry", seed, partial(FoundryProcess, start_process, backend.url))


@pytest.mark.parametrize("seed", list_seeds(2))
def test_service_loses_nothing_through_gateway(run_machine, start_process, seed):
    """The gateway does not serve Foundry's dialect, so this uses OpenAI's, and rescues objects by id."""
    run_machine("openai", seed, partial(GatewayApp, start_process))
