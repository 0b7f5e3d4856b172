"""The route table of each dialect. Each extends `common_routes.py`.

- OpenAI has the 23 Assistants endpoints, and the endpoints for local files and vector stores.
- Foundry has OpenAI's endpoints, and one that lists threads.
- DashScope adds its variants of the thread and step endpoints, and the files of assistants and messages.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from shim.api import file_routes
from shim.api.common_routes import build_common_routes, includes_search_text, render_deletion, render_page
from shim.api.http import Request, Routes
from shim.dialects import (
    dashscope_rendering,
    dashscope_requests,
    foundry_rendering,
    foundry_requests,
    openai_rendering,
    openai_requests,
)
from shim.dialects.base import Dialect, Rendering, RequestModels, parse_paging, parse_request
from shim.engine.context import CallContext
from shim.engine.operations import assistants, messages, runs, threads
from shim.model.content import get_code_file_ids
from shim.model.errors import InvalidRequestError, NotFoundError
from shim.model.inputs import Page
from shim.model.objects import Assistant, Json, Message


def build_openai_routes(models: RequestModels, rendering: Rendering, render_step: Callable[..., Json]) -> Routes:
    """Returns the endpoints of OpenAI's dialect, or of a dialect that extends it."""
    route = build_common_routes(models, rendering)
    route.include_routes(file_routes.route)

    @route("GET", "/threads/{}")
    def get_thread(context: CallContext, request: Request, id: str) -> Json:
        return openai_rendering.render_thread(threads.get_thread(context, id), with_defaults=True)

    @route("DELETE", "/threads/{}/messages/{}")
    def delete_message(context: CallContext, request: Request, thread_id: str, id: str) -> Json:
        messages.delete_message(context, thread_id, id)
        return render_deletion(id, "thread.message")

    @route("GET", "/threads/{}/runs/{}/steps")
    def list_steps(context: CallContext, request: Request, thread_id: str, run_id: str) -> Json:
        render = partial(render_step, with_search_text=includes_search_text(request))
        return render_page(runs.list_steps(context, thread_id, run_id, parse_paging(request.query)), render)

    @route("GET", "/threads/{}/runs/{}/steps/{}")
    def get_step(context: CallContext, request: Request, thread_id: str, run_id: str, id: str) -> Json:
        return render_step(
            runs.get_step(context, thread_id, run_id, id), with_search_text=includes_search_text(request)
        )

    return route


OPENAI_ROUTES = build_openai_routes(openai_requests.MODELS, openai_rendering, openai_rendering.render_step)


FOUNDRY_ROUTES = build_openai_routes(foundry_requests.MODELS, foundry_rendering, foundry_rendering.render_step)


@FOUNDRY_ROUTES("GET", "/threads")
def list_threads(context: CallContext, request: Request) -> Json:
    return render_page(threads.list_threads(context, parse_paging(request.query)), foundry_rendering.render_thread)


DASHSCOPE_ROUTES = build_common_routes(dashscope_requests.MODELS, dashscope_rendering)

_MAX_OPEN_STEPS = 2


@DASHSCOPE_ROUTES("GET", "/threads/{}")
def get_thread(context: CallContext, request: Request, id: str) -> Json:
    return dashscope_rendering.render_thread(threads.get_thread(context, id))


@DASHSCOPE_ROUTES("GET", "/threads/{}/runs/{}/steps")
def list_steps(context: CallContext, request: Request, thread_id: str, run_id: str) -> Json:
    """Lists only finished steps: Alibaba's polling sample reads each step once, when it first appears."""
    pagination = parse_paging(request.query)
    page = runs.list_steps(context, thread_id, run_id, replace(pagination, limit=pagination.limit + _MAX_OPEN_STEPS))
    steps = [step for step in page.items if step.status != "in_progress"]
    return render_page(
        Page(pagination.slice_page(steps), page.has_more or len(steps) > pagination.limit),
        dashscope_rendering.render_step,
    )


@DASHSCOPE_ROUTES("GET", "/threads/{}/runs/{}/steps/{}")
def get_step(context: CallContext, request: Request, thread_id: str, run_id: str, id: str) -> Json:
    return dashscope_rendering.render_step(runs.get_step(context, thread_id, run_id, id))


@DASHSCOPE_ROUTES("POST", "/assistants/{}/files")
def add_assistant_file(context: CallContext, request: Request, assistant_id: str) -> Json:
    id = parse_request(dashscope_requests.NewFile, request.json())

    def append_file_id(ids: list[str]) -> list[str]:
        if len({*ids, id}) > dashscope_requests.MAX_FILES:
            raise InvalidRequestError(f"An assistant can have at most {dashscope_requests.MAX_FILES} files.")
        return [*ids, id]

    return dashscope_rendering.render_file(id, assistants.edit_code_file_ids(context, assistant_id, append_file_id))


@DASHSCOPE_ROUTES("DELETE", "/assistants/{}/files/{}")
def remove_assistant_file(context: CallContext, request: Request, assistant_id: str, id: str) -> Json:
    _render_attached_file(assistants.get_assistant(context, assistant_id), id)
    assistants.edit_code_file_ids(context, assistant_id, lambda ids: [other for other in ids if other != id])
    return render_deletion(id, "assistant.file")


@DASHSCOPE_ROUTES("GET", "/assistants/{}/files")
def list_assistant_files(context: CallContext, request: Request, assistant_id: str) -> Json:
    return _render_attached_files(assistants.get_assistant(context, assistant_id), request)


@DASHSCOPE_ROUTES("GET", "/assistants/{}/files/{}")
def get_assistant_file(context: CallContext, request: Request, assistant_id: str, id: str) -> Json:
    return _render_attached_file(assistants.get_assistant(context, assistant_id), id)


@DASHSCOPE_ROUTES("GET", "/threads/{}/messages/{}/files")
def list_message_files(context: CallContext, request: Request, thread_id: str, message_id: str) -> Json:
    return _render_attached_files(messages.get_message(context, thread_id, message_id), request)


@DASHSCOPE_ROUTES("GET", "/threads/{}/messages/{}/files/{}")
def get_message_file(context: CallContext, request: Request, thread_id: str, message_id: str, id: str) -> Json:
    return _render_attached_file(messages.get_message(context, thread_id, message_id), id)


def _list_file_ids(parent: Assistant | Message) -> list[str]:
    if isinstance(parent, Assistant):
        return get_code_file_ids(parent.tool_resources)
    return [attachment["file_id"] for attachment in parent.attachments]


def _render_attached_file(parent: Assistant | Message, id: str) -> Json:
    """Renders the file `id` of `parent`. Raises NotFoundError if it is not attached."""
    if id not in _list_file_ids(parent):
        raise NotFoundError("file", id)
    return dashscope_rendering.render_file(id, parent)


def _render_attached_files(parent: Assistant | Message, request: Request) -> Json:
    page = parse_paging(request.query).select_page({id: id for id in _list_file_ids(parent)}, "file")
    return render_page(page, lambda id: dashscope_rendering.render_file(id, parent))


_ROUTES_BY_DIALECT = {"openai": OPENAI_ROUTES, "dashscope": DASHSCOPE_ROUTES, "foundry": FOUNDRY_ROUTES}


def get_routes(dialect: Dialect) -> Routes:
    """Returns the endpoints that `dialect` serves."""
    return _ROUTES_BY_DIALECT[dialect.name]
