"""The console's ASGI application: routing, form parsing and error pages."""

from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from shim.admin.playground import Playground
from shim.admin.reports import StoreReader
from shim.app.application import App
from shim.console import editor, pages
from shim.console.access import AuthMiddleware, PageContext
from shim.console.rendering import render_template
from shim.model.errors import InvalidRequestError, ShimError

PageHandler = Callable[[PageContext], Response]

MAX_FORM_BYTES = 8 * 1024 * 1024
_MAX_FORM_FIELDS = 1000

_ROUTES: list[tuple[str, str, PageHandler]] = [
    ("GET", "/", pages.search_threads),
    ("GET", "/threads", pages.search_threads),
    ("GET", "/threads/{id:path}", pages.show_thread),
    ("GET", "/files/{id:path}", pages.download_file),
    ("GET", "/assistants", editor.list_assistants),
    ("GET", "/assistants/{id:path}", editor.show_editor),
    ("POST", "/assistants/{id:path}", editor.save_assistant),
    ("GET", "/playground/{id:path}", pages.show_playground),
    ("POST", "/playground/{id:path}", pages.handle_playground_form),
    ("GET", "/failures", pages.show_failures),
    ("GET", "/rollout", pages.show_rollout),
    ("GET", "/comparisons", pages.list_comparisons),
    ("GET", "/comparisons/{id:path}", pages.show_comparison),
]


def create_app(app: App, token: str, *, has_samples: bool = False) -> ASGIApp:
    reader = StoreReader(app.settings)
    playground = Playground(app, reader)

    def build_route(method: str, path: str, handler: PageHandler) -> Route:
        async def endpoint(request: Request) -> Response:
            id, form = request.path_params.get("id", ""), await _parse_form(request)
            page_context = PageContext(app, reader, playground, has_samples, id, request.query_params, form)
            return await run_in_threadpool(_call_handler, handler, page_context)

        return Route(path, endpoint, methods=[method])

    def handle_http_exception(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = "The console has no page at this address." if error.status_code == 404 else error.detail
        # Omit the footer, which names the store: a missing static file can be requested without the token.
        return render_template(
            "error.html", error.status_code, title=HTTPStatus(error.status_code).phrase, message=message
        )

    static = Mount("/static", StaticFiles(packages=[("shim.console", "static")]))
    routes = [*(build_route(*route) for route in _ROUTES), static]
    return AuthMiddleware(Starlette(routes=routes, exception_handlers={HTTPException: handle_http_exception}), token)


def _call_handler(handler: PageHandler, page_context: PageContext) -> Response:
    try:
        return handler(page_context)
    except ShimError as error:
        return _render_error_page(
            page_context, error.status if isinstance(error, InvalidRequestError) else 503, str(error)
        )
    finally:
        page_context.reader.close()  # An idle console has no open file, so it detects a store that has been replaced.


def _render_error_page(page_context: PageContext, status: int, message: str) -> Response:
    title = {404: "Not found", 503: "The store cannot be read"}.get(status, "That did not work")
    return page_context.render_page("error.html", status, title=title, message=message)


async def _parse_form(request: Request) -> dict[str, str]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_FORM_BYTES:
            raise HTTPException(413, f"The form is over the limit of {MAX_FORM_BYTES:,} bytes.")
    try:
        return dict(parse_qsl(body.decode(), keep_blank_values=True, max_num_fields=_MAX_FORM_FIELDS))
    except ValueError:
        raise HTTPException(400, f"Invalid form: expected UTF-8 with at most {_MAX_FORM_FIELDS:,} fields.") from None
