"""Validation of a response against its request, for backends that ignore a parameter and report success."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from pydantic_core import from_json

from shim.backends.profiles import Profile
from shim.model.errors import BackendError
from shim.model.objects import Json, Run, Usage
from shim.translation.items import OutputItem
from shim.translation.request import compute_max_output_tokens, get_tool_choice, requires_json

_MAX_EMPTY_MESSAGE_TOKENS = 10  # An empty message still uses its delimiter tokens.


@dataclass(frozen=True)
class ResponseValidator:
    """The constraints that one request puts on its response. Each `check_*` method raises BackendError."""

    max_output_tokens: int | None = None
    context_tokens: int | None = None
    estimated_input_tokens: int | None = None
    reports_truncated_output: bool = False
    truncates_input_silently: bool = False
    requires_json: bool = False
    strict_schema: Json | None = None
    forbids_calls: bool = False
    requires_call: bool = False
    required_function: str | None = None
    hosted_tools: Collection[str] = ()
    """The types of the request's hosted tools, except any that is also the name of one of its functions."""

    @classmethod
    def from_request(cls, run: Run, body: Json, profile: Profile, estimated_input_tokens: int | None) -> Self:
        tools, choice = body.get("tools", []), get_tool_choice(run)
        return cls(
            compute_max_output_tokens(run),
            profile.context_tokens,
            estimated_input_tokens,
            profile.reports_truncated_output,
            profile.cuts_input_silently,
            requires_json(run),
            _get_strict_schema(run),
            forbids_calls=choice == "none",
            requires_call=body.get("tool_choice", "auto") not in ("auto", "none"),
            required_function=choice.get("function", {}).get("name") if isinstance(choice, dict) else None,
            hosted_tools={tool["type"] for tool in tools} - {"function", *(tool.get("name") for tool in tools)},
        )

    def has_reached_limit(self, usage: Usage) -> bool:
        """Returns whether a response reported as complete stopped at `max_output_tokens` or `context_tokens`."""
        is_context_full = self.context_tokens is not None and usage.input + usage.output >= self.context_tokens
        return not self.reports_truncated_output and (usage.output == self.max_output_tokens or is_context_full)

    def check_input(self, usage: Usage) -> None:
        if self.truncates_input_silently and self.context_tokens and usage.input >= self.context_tokens:
            raise build_context_length_error(self.context_tokens)

    def check_call(self, name: str) -> None:
        if self.forbids_calls or self.required_function not in (None, name):
            raise BackendError(
                f"The backend ignored 'tool_choice': the model called '{name}'.", reason="tool_choice_ignored"
            )
        if name in self.hosted_tools:
            raise BackendError(
                f"The backend does not run the '{name}' tool: it offered the tool to the model as a function.",
                code="invalid_prompt",
                reason="missing_tool",
            )

    def check_output(self, items: list[OutputItem], usage: Usage) -> None:
        """Validates the `items` of a response that was not truncated."""
        has_call = any(item.type.endswith("_call") for item in items)
        messages = [item for item in items if item.type == "message" and item.fragments]
        if any(item.get_text("refusal") for item in messages):
            return
        if self.requires_call and not has_call:
            raise BackendError(
                "The backend ignored 'tool_choice': expected a tool call, but the response has none.",
                reason="tool_choice_ignored",
            )
        output_tokens = usage.output - usage.reasoning
        # Some servers count reasoning as ordinary output, so their token count does not indicate dropped output.
        has_uncounted_reasoning = not usage.reasoning and any(item.type != "message" for item in items)
        if not (has_call or messages or has_uncounted_reasoning) and output_tokens > _MAX_EMPTY_MESSAGE_TOKENS:
            raise BackendError(
                f"The model wrote {output_tokens} tokens, and the backend returned none of them. "
                "It has probably dropped a call of a function that the run does not have, or a malformed call.",
                reason="output_dropped",
            )
        is_final = not any(item.type == "function_call" for item in items)
        if self.requires_json and is_final:
            final_messages = [item for item in messages if item.data.get("phase") != "commentary"] or messages
            self._check_json(final_messages[-1].get_text("text") if final_messages else "")

    def _check_json(self, text: str) -> None:
        try:
            instance = from_json(text, allow_inf_nan=False)
        except ValueError:
            raise BackendError(
                "The backend ignored 'response_format': the message had to be JSON, and is not.",
                reason="response_format_ignored",
            ) from None
        if self.strict_schema is None:
            return
        from shim.translation.schema_validation import find_violation

        if violation := find_violation(self.strict_schema, instance):
            raise BackendError(
                f"The message violates the strict JSON schema in 'response_format': {violation}.",
                reason="response_format_ignored",
            )


def build_context_length_error(context_tokens: int) -> BackendError:
    """Returns the error for required input that the backend truncates, or would truncate, instead of rejecting."""
    return BackendError(
        f"The instructions, the question and this run's tool outputs do not fit in the model's context of "
        f"{context_tokens:,} tokens, and the backend truncates such input silently. Shorten it, or give the model a "
        "larger context.",
        code="context_length_exceeded",
    )


def _get_strict_schema(run: Run) -> Json | None:
    definition = run.response_format.get("json_schema") if isinstance(run.response_format, dict) else None
    return definition.get("schema") if definition and definition.get("strict") else None
