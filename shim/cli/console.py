"""`shim console` and `shim demo --console`: serve the web console on a loopback port."""

import signal
import socket
import sys
from contextlib import suppress

from shim.app.application import App
from shim.cli.output import create_console
from shim.model.errors import ShimError
from shim.sdk.extras import require_extra

_CONSOLE_MODULES = ("jinja2", "starlette", "uvicorn")


def run_console(port: int) -> None:
    require_extra("console", *_CONSOLE_MODULES)
    with _create_listener(port) as listener:
        _serve_console(App(), listener, has_samples=False)


def run_sample_console(port: int) -> None:
    require_extra("console", *_CONSOLE_MODULES)
    from shim.console.demo import open_sample_app

    create_console().print("Making sample conversations on the scripted backend. No model is called.", style="yellow")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Exit normally, so that the temporary directory is removed.
    with _create_listener(port) as listener, open_sample_app() as app:
        _serve_console(app, listener, has_samples=True)


def _create_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise ShimError(f"Port {port} cannot be used: {error.strerror}. Pass --port 0 to pick a free one.") from None
    # Accepted sockets inherit it, so deltas are not delayed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _serve_console(app: App, listener: socket.socket, *, has_samples: bool) -> None:
    import uvicorn

    from shim.console.access import generate_secret
    from shim.console.app import create_app

    token = generate_secret()
    asgi_app = create_app(app, token, has_samples=has_samples)
    # The access log is disabled because it would contain the token and search queries.
    config = uvicorn.Config(
        asgi_app, access_log=False, log_level="warning", ws="none", proxy_headers=False, timeout_graceful_shutdown=1
    )
    print(f"Open http://127.0.0.1:{listener.getsockname()[1]}/?token={token}\nCtrl-C stops the console.", flush=True)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
