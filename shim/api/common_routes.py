"""The endpoints that every dialect has, parameterized by the dialect's `requests` and `rendering`."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from shim.api.http import Request, RouteResult, Routes
from shim.dialects.base import Rendering, RequestModels, parse_paging, parse_request
from shim.engine.context import CallContext
from shim.engine.operations import assistants, messages, runs, threads
from shim.model.errors import InvalidRequestError
from shim.model.inputs import Page
from shim.model.objects import Json
from shim.runtime.base import EventQueue

T = TypeVar("T")

_SEARCH_TEXT_INCLUDE = "step_details.tool_calls[*].file_search.results[*].content"
POLL_INTERVAL_HEADERS = {"openai-poll-after-ms": "25"}


def render_page(page: Page[T], render: Callable[[T], Json]) -> Json:
    data = [render(item) for item in page.items]
    ids = [item["id"] for item in data] or [None]
    return {"object": "list", "data": data, "first_id": ids[0], "last_id": ids[-1], "has_more": page.has_more}


def render_deletion(id: str, kind: str) -> Json:
    return {"id": id, "object": f"{kind}.deleted", "deleted": True}


def includes_search_text(request: Request) -> bool:
    """Returns whether `include` requests the text of file search results.

    Raises InvalidRequestError for other values.
    """
    include = request.query.get("include[]") or request.query.get("include")
    if include not in (None, _SEARCH_TEXT_INCLUDE):
        raise InvalidRequestError(
            f"Invalid value: {include!r}. Supported values are: '{_SEARCH_TEXT_INCLUDE}'.", param="include"
        )
    return include is not None


def build_common_routes(models: RequestModels, rendering: Rendering) -> Routes:
    route = Routes()

    def render_started_run(result: runs.StartedRun) -> Json | EventQueue:
        return result.queue or rendering.render_run(result.run)

    @route("POST", "/assistants")
    def create_assistant(context: CallContext, request: Request) -> Json:
        return rendering.render_assistant(
            assistants.create_assistant(context, parse_request(models.new_assistant, request.json()))
        )

    @route("GET", "/assistants")
    def list_assistants(context: CallContext, request: Request) -> Json:
        return render_page(assistants.list_assistants(context, parse_paging(request.query)), rendering.render_assistant)

    @route("GET", "/assistants/{}")
    def get_assistant(context: CallContext, request: Request, id: str) -> Json:
        return rendering.render_assistant(assistants.get_assistant(context, id))

    @route("POST", "/assistants/{}")
    def update_assistant(context: CallContext, request: Request, id: str) -> Json:
        return rendering.render_assistant(
            assistants.update_assistant(context, id, parse_request(models.assistant_changes, request.json()))
        )

    @route("DELETE", "/assistants/{}")
    def delete_assistant(context: CallContext, request: Request, id: str) -> Json:
        assistants.delete_assistant(context, id)
        return render_deletion(id, "assistant")

    @route("POST", "/threads")
    def create_thread(context: CallContext, request: Request) -> Json:
        return rendering.render_thread(threads.create_thread(context, parse_request(models.new_thread, request.json())))

    @route("POST", "/threads/runs")  # Must precede /threads/{}, which also matches this path.
    def create_thread_and_run(context: CallContext, request: Request) -> Json | EventQueue:
        return render_started_run(
            runs.create_thread_and_run(context, parse_request(models.new_thread_and_run, request.json()))
        )

    @route("POST", "/threads/{}")
    def update_thread(context: CallContext, request: Request, id: str) -> Json:
        return rendering.render_thread(
            threads.update_thread(context, id, parse_request(models.thread_changes, request.json()))
        )

    @route("DELETE", "/threads/{}")
    def delete_thread(context: CallContext, request: Request, id: str) -> Json:
        threads.delete_thread(context, id)
        return render_deletion(id, "thread")

    @route("POST", "/threads/{}/messages")
    def create_message(context: CallContext, request: Request, thread_id: str) -> Json:
        return rendering.render_message(
            messages.create_message(context, thread_id, parse_request(models.new_message, request.json()))
        )

    @route("GET", "/threads/{}/messages")
    def list_messages(context: CallContext, request: Request, thread_id: str) -> Json:
        page = messages.list_messages(context, thread_id, parse_paging(request.query), request.query.get("run_id"))
        return render_page(page, rendering.render_message)

    @route("GET", "/threads/{}/messages/{}")
    def get_message(context: CallContext, request: Request, thread_id: str, id: str) -> Json:
        return rendering.render_message(messages.get_message(context, thread_id, id))

    @route("POST", "/threads/{}/messages/{}")
    def update_message(context: CallContext, request: Request, thread_id: str, id: str) -> Json:
        return rendering.render_message(
            messages.update_message(context, thread_id, id, parse_request(models.metadata_change, request.json()))
        )

    @route("GET", "/threads/{}/history")
    def get_history(context: CallContext, request: Request, thread_id: str) -> Json:
        return {"object": "list", "data": threads.get_history(context, thread_id)}

    @route("POST", "/threads/{}/runs")
    def create_run(context: CallContext, request: Request, thread_id: str) -> Json | EventQueue:
        new_run = replace(
            parse_request(models.new_run, request.json()), streams_search_text=includes_search_text(request)
        )
        return render_started_run(runs.create_run(context, thread_id, new_run))

    @route("GET", "/threads/{}/runs")
    def list_runs(context: CallContext, request: Request, thread_id: str) -> Json:
        return render_page(runs.list_runs(context, thread_id, parse_paging(request.query)), rendering.render_run)

    @route("GET", "/threads/{}/runs/{}")
    def get_run(context: CallContext, request: Request, thread_id: str, id: str) -> RouteResult:
        return RouteResult(rendering.render_run(runs.get_run(context, thread_id, id)), headers=POLL_INTERVAL_HEADERS)

    @route("POST", "/threads/{}/runs/{}")
    def update_run(context: CallContext, request: Request, thread_id: str, id: str) -> Json:
        return rendering.render_run(
            runs.update_run(context, thread_id, id, parse_request(models.metadata_change, request.json()))
        )

    @route("POST", "/threads/{}/runs/{}/cancel")
    def cancel_run(context: CallContext, request: Request, thread_id: str, id: str) -> Json:
        return rendering.render_run(runs.cancel_run(context, thread_id, id))

    @route("POST", "/threads/{}/runs/{}/submit_tool_outputs")
    def submit_tool_outputs(context: CallContext, request: Request, thread_id: str, id: str) -> Json | EventQueue:
        return render_started_run(
            runs.submit_tool_outputs(context, thread_id, id, parse_request(models.tool_outputs, request.json()))
        )

    return route
