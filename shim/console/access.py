"""The console's authentication and security headers, and the `PageContext` that each page handler receives."""

import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shim.admin.playground import Playground
from shim.admin.reports import StoreReader
from shim.app.application import App
from shim.console.rendering import render_template
from shim.engine.context import CallContext

# Any port is accepted, for SSH tunnels. These names cannot be used for DNS rebinding.
_LOOPBACK_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|\[::1\]|([a-z0-9-]+\.)?localhost)(:\d{1,5})?", re.ASCII)
_SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "referrer-policy": "same-origin",  # With "no-referrer", the console's own forms would send `Origin: null`.
    "cross-origin-resource-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
    "cache-control": "no-store",
}


def generate_secret() -> str:
    return secrets.token_urlsafe(32)


class AuthMiddleware:
    """Validates the host, token and origin of every request, and adds the security headers to every response.

    A browser would send a cookie to every port of the host, so it receives none: `static/token.js` adds the token to
    each of its requests. Other clients run no script, so they receive a session cookie that substitutes for the token.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token
        self._cookie_value = generate_secret()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, cookie_name = Request(scope), f"shim_console_{scope['server'][1]}"
        has_token = _matches_secret(request.query_params.get("token"), self._token)
        rejection = _check_access(
            request, has_token or _matches_secret(request.cookies.get(cookie_name), self._cookie_value)
        )

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
                if has_token and not rejection and not _is_browser(request):
                    headers["set-cookie"] = f"{cookie_name}={self._cookie_value}; Path=/; HttpOnly; SameSite=Strict"
            await send(message)

        await (rejection or self._app)(scope, receive, send_with_headers)


def _check_access(request: Request, is_authenticated: bool) -> Response | None:
    """Returns the error response that rejects `request`, or None if it is allowed."""
    host = request.headers.get("host", "")
    if not _LOOPBACK_HOST_PATTERN.fullmatch(host):
        return _render_rejection(403, "Wrong address", "The console answers only at 127.0.0.1 and localhost.")
    if request.method not in ("GET", "HEAD") and request.headers.get("origin") != f"http://{host}":
        return _render_rejection(403, "Change rejected", "A change must come from one of the console's own pages.")
    if not is_authenticated and not request.scope["path"].startswith("/static/"):
        return _render_rejection(
            401, "The link is needed", "Open the link that the console printed. It is new at each start."
        )
    return None


def _render_rejection(status: int, title: str, message: str) -> Response:
    return render_template("error.html", status, title=title, message=message, needs_token=status == 401)


def _is_browser(request: Request) -> bool:
    return request.headers.get("user-agent", "").startswith("Mozilla/")  # True of all browsers, including Safari.


def _matches_secret(candidate: str | None, secret: str) -> bool:
    return secrets.compare_digest((candidate or "").encode(errors="replace"), secret.encode())


@dataclass(frozen=True)
class PageContext:
    """The parameters of one request, and the objects that all requests share."""

    app: App
    reader: StoreReader
    playground: Playground
    has_samples: bool
    id: str
    """The id in the path, if the page has one."""
    query: Mapping[str, str]
    form: Mapping[str, str]

    def create_call_context(self) -> CallContext:
        """Returns the operator's call context, with access to all of the tenant's objects. Does not open the store."""
        return self.app.create_operator_context()

    def render_page(self, template: str, status: int = 200, /, **values: object) -> Response:
        environment = {"store": self.reader.name, "tenant": self.app.settings.tenant, "time_zone": time.strftime("%Z")}
        return render_template(
            template, status, environment=environment, has_samples=self.has_samples, query=self.query, **values
        )
