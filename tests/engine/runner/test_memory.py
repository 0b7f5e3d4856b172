"""The gateway rarely runs a full garbage collection, so reference counting must free a finished run."""

import gc
import weakref

import pytest

from shim.engine.runner import heartbeat
from shim.testing import Pause, Text
from tests.support.app import read_events_until, wait_until


@pytest.mark.parametrize("create_client", ["async"], indirect=True)  # The gateway's runs are tasks on a loop.
@pytest.mark.parametrize("ending", ["completed", "cancelled"])
def test_a_finished_run_is_freed_without_the_garbage_collector(chat, backend, ending):
    backend.reply(Text("One", pause := Pause(), " two"))
    gc.disable()
    try:
        stream = chat.start_run(stream=True)
        run = read_events_until(stream, "thread.message.delta")[0].data
        (worker,) = map(weakref.ref, heartbeat._list_workers())
        if ending == "cancelled":
            chat.cancel_run(run)
        else:
            pause.release()
        assert list(stream)[-1].data.status == ending
        wait_until(lambda: worker() is None)
    finally:
        gc.enable()
