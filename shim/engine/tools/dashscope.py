"""DashScope's `text_to_image`, `calculator` and `quark_search` tools."""

import base64
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from shim.engine.tools import run_files
from shim.engine.tools.base import (
    LocalTool,
    RequestContext,
    RunContext,
    Tool,
    ToolCallContext,
    build_function_definition,
    parse_call_arguments,
)
from shim.model.errors import BackendError, ShimError
from shim.model.objects import Json, ToolCall, apply_model_override
from shim.runtime.base import as_async_iterator
from shim.sdk.extras import require_extra
from shim.translation.tool_calls import format_image_output, format_spaced_json

MAX_IMAGES = 4

_FORMULA_ARGUMENT = "payload__input__text"  # DashScope's name, so that argument deltas need no translation.
_OPENAI_SIZES = ("1024x1024", "1024x1536", "1536x1024")


class _GeneratedImage(NamedTuple):
    """A generated image's URL, and the id of the request that generated it."""

    url: str
    request_id: str


class TextToImage(LocalTool):
    """Generates images with Model Studio's image API, or with another backend's `image_generation` tool."""

    type = "text_to_image"
    hosted_type = "image_generation"

    def build_definitions(self, options: Json, context: RequestContext) -> list[Json]:
        # The argument names are DashScope's, so that argument deltas need no translation.
        properties = {
            "model": {"type": "string", "enum": [context.settings.image_model]},
            "prompt": {"type": "string", "description": "What the image shows."},
            "negative_prompt": {"type": "string", "description": "What it must not show."},
            "style": {"type": "string"},
            "size": {"type": "string", "description": "Width and height, such as 1024*1024. Best left out."},
            "n": {"type": "integer", "minimum": 1, "maximum": MAX_IMAGES},
        }
        function = {
            "name": self.get_function_name(context.run),
            "description": "Draws images from a description and returns their URLs. Show them to the user as Markdown.",
            "parameters": {"type": "object", "properties": properties, "required": ["model", "prompt"]},
        }
        return [build_function_definition(function, context.profile)]

    async def execute_call(self, call: ToolCall, context: ToolCallContext) -> ToolCall:
        return replace(call, output=await self._build_output(parse_call_arguments(call), context.run_context))

    async def _build_output(self, arguments: Json, context: RunContext) -> str:
        requested_count = arguments.get("n")
        image_count = min(max(requested_count, 1), MAX_IMAGES) if isinstance(requested_count, int) else 1
        build_api_url = context.backend.profile.image_api_url
        generate_image = (
            partial(_generate_with_image_api, build_api_url(context.backend.endpoint.url))
            if build_api_url
            else _generate_with_hosted_tool
        )
        started_at, error = time.time(), ""
        images: list[_GeneratedImage] = []
        try:
            if not arguments.get("prompt"):
                raise BackendError("The call has no 'prompt'.")
            for _ in range(image_count):
                images.append(await context.backend.create_retrier()(generate_image, arguments, context))
        except BackendError as failure:
            error = failure.message
        return format_image_output(
            [image.url for image in images],
            failure_count=image_count - len(images),
            error=error,
            request_id=images[-1].request_id if images else "",
            started_at=started_at,
            ended_at=time.time(),
        )


def _build_prompt(arguments: Json, **labels: str) -> str:
    """Returns the prompt with a labelled line for each argument that the image API has no parameter for."""
    extras = [f"{label}: {arguments[key]}" for key, label in labels.items() if arguments.get(key)]
    return "\n".join([str(arguments["prompt"]), *extras])


async def _generate_with_image_api(url: str, arguments: Json, context: RunContext) -> _GeneratedImage:
    backend = context.backend.with_endpoint(url=url)
    body = {
        "model": context.call_context.settings.image_model,
        "input": {"messages": [{"role": "user", "content": [{"text": _build_prompt(arguments, style="Style")}]}]},
        "parameters": {key: arguments[key] for key in ("size", "negative_prompt") if arguments.get(key)},
    }
    response = await backend.request_json_once("POST", "/services/aigc/multimodal-generation/generation", body)
    try:
        return _GeneratedImage(
            response["output"]["choices"][0]["message"]["content"][0]["image"], response.get("request_id", "")
        )
    except (LookupError, TypeError):
        raise BackendError("Model Studio's image API returned no image.") from None


async def _generate_with_hosted_tool(arguments: Json, context: RunContext) -> _GeneratedImage:
    size = str(arguments.get("size")).replace("*", "x")
    tool = {"type": "image_generation", "output_format": "png", "size": size if size in _OPENAI_SIZES else "auto"}
    body = {
        "model": apply_model_override(context.run).model,
        "input": _build_prompt(arguments, style="Style", negative_prompt="Must not show", size="Size"),
        "tools": [tool],
        "tool_choice": {"type": "image_generation"},
        "store": False,
    }
    response = await context.backend.request_json_once("POST", "/responses", body)
    results = [
        item.get("result") for item in response.get("output") or [] if item.get("type") == "image_generation_call"
    ]
    if not results or not results[0]:
        raise BackendError("The backend returned no image. It may have no image_generation tool.")
    file = await run_files.save_generated_file(
        context, "image.png", as_async_iterator([base64.b64decode(results[0])]), is_linked=True
    )
    return _GeneratedImage(context.call_context.build_file_url(file), response.get("id", ""))


class Calculator(LocalTool):
    """Arithmetic, evaluated by shim."""

    type = "calculator"

    def build_definitions(self, options: Json, context: RequestContext) -> list[Json]:
        try:
            require_extra("dashscope", "simpleeval")
        except ShimError as error:
            message = f"The 'calculator' tool cannot run. {error}"
            raise BackendError(message, code="invalid_prompt", reason="missing_tool") from None
        example = "For example (3 + 4.5) * 2 ** 10 or sqrt(2) * sin(pi / 4). Angles are in radians."
        function = {
            "name": self.get_function_name(context.run),
            "description": "Evaluates an arithmetic expression exactly. Use it for any calculation.",
            "parameters": {
                "type": "object",
                "properties": {_FORMULA_ARGUMENT: {"type": "string", "description": example}},
                "required": [_FORMULA_ARGUMENT],
            },
        }
        return [build_function_definition(function, context.profile)]

    async def execute_call(self, call: ToolCall, context: ToolCallContext) -> ToolCall:
        return replace(call, output=self._build_output(parse_call_arguments(call)))

    def _build_output(self, arguments: Json) -> str:
        from shim.engine.tools.arithmetic import evaluate_formula

        try:
            if _FORMULA_ARGUMENT not in arguments:
                raise ValueError(f"the call has no '{_FORMULA_ARGUMENT}'")
            equation, result = evaluate_formula(str(arguments[_FORMULA_ARGUMENT]))
        except ValueError as error:
            return format_spaced_json({"equations": [], "results": [], "error": f"Cannot calculate: {error}."})
        return format_spaced_json({"equations": [equation], "results": [result]})


class QuarkSearch(Tool):
    """A web search, executed by the backend's `web_search` tool."""

    type = "quark_search"
    hosted_type = "web_search"

    def build_definitions(self, options: Json, context: RequestContext) -> list[Json]:
        return [{"type": "web_search"}]
