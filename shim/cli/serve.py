"""`shim serve`: runs the gateway under uvicorn."""

import copy
import gc
import math
import os
import sys
import tempfile
from contextlib import ExitStack

import uvicorn
from starlette.applications import Starlette
from uvicorn.config import LOGGING_CONFIG

from shim.app.application import App
from shim.gateway.asgi import create_app
from shim.gateway.auth import KeyRegistry


def run_gateway(address: str, port: int, workers: int) -> None:
    # Report configuration errors once here, instead of once per worker.
    app = App()
    KeyRegistry(app.settings).validate_keys()
    app.database.ping()
    app.database.close()  # With several workers, the parent process does not use the database.
    log_config = copy.deepcopy(LOGGING_CONFIG)
    log_config["formatters"]["default"]["fmt"] = "%(asctime)s %(levelname)s %(message)s"
    log_config["loggers"]["shim"] = {"handlers": ["default"], "level": "INFO", "propagate": False}
    with ExitStack() as cleanup:
        if workers > 1:
            os.environ.setdefault("PROMETHEUS_MULTIPROC_DIR", cleanup.enter_context(tempfile.TemporaryDirectory()))
        uvicorn.run(
            f"{__name__}:create_worker_app",
            factory=True,
            host=address,
            port=port,
            workers=workers,
            log_config=log_config,
            access_log=False,
            # Longer than the idle timeouts of clients and proxies, so that none reuses a connection as it closes.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=math.ceil(app.settings.gateway.drain_seconds),
        )


def create_worker_app() -> Starlette:
    app = create_app()
    gc.freeze()  # Otherwise each full garbage collection traverses every imported module, and blocks all streams.
    # A full collection also traverses every open stream (120 ms for 500), by default every few seconds.
    gc.set_threshold(2000, 3, 100)
    sys.setswitchinterval(0.0005)  # Otherwise the event loop waits 5 ms for each thread that is using the store.
    return app
