"""The assistant list and the assistant editor.

`AssistantForm` converts an assistant to text fields, and submitted fields to an update. Each field is rendered with a
digest of its text, so that the update contains only edited fields and a concurrent modification is detected. Browsers
submit every line ending as CRLF, so the original line endings are restored before saving.
"""

import hashlib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Literal, NamedTuple

from pydantic_core import from_json
from starlette.responses import RedirectResponse, Response

from shim.admin import reports
from shim.console.access import PageContext
from shim.console.rendering import as_text, build_url
from shim.dialects import registry
from shim.dialects.base import BodyModel, parse_request
from shim.dialects.registry import FOUNDRY, OPENAI
from shim.engine.context import CallContext
from shim.engine.operations import assistants as operations
from shim.legacy.assistants import is_local
from shim.legacy.service import get_legacy_backend_name
from shim.model.errors import InvalidRequestError, ShimError
from shim.model.inputs import AssistantChanges
from shim.model.objects import Assistant, Json

_LINE_ENDING_PATTERN = re.compile(r"(\r\n|\r|\n)")


def normalize_form_text(text: str) -> str:
    """Returns `text` with LF line endings and with NUL replaced, since an HTML form preserves neither."""
    return _LINE_ENDING_PATTERN.sub("\n", text).replace("\0", "\N{REPLACEMENT CHARACTER}")


def restore_line_endings(submitted: str, original: str) -> str:
    """Returns `submitted` with the line endings of `original`. A new line gets the most common ending in `original`."""
    parts = _LINE_ENDING_PATTERN.split(original)
    default_ending = max((counts := Counter(parts[1::2])), key=counts.__getitem__, default="\n")
    original_lines: defaultdict[str, deque[str]] = defaultdict(deque)
    for line, ending in zip(parts[::2], parts[1::2], strict=False):
        original_lines[normalize_form_text(line)].append(line + ending)
    *lines, last_line = normalize_form_text(submitted).split("\n")
    return (
        "".join(original_lines[line].popleft() if original_lines[line] else line + default_ending for line in lines)
        + last_line
    )


class Field(NamedTuple):
    """The definition of a form field. `name` is the assistant's attribute in the API."""

    name: str
    label: str
    kind: Literal["text", "number", "json"]
    rows: int = 1
    hint: str = ""


class BoundField(NamedTuple):
    """A field with its current text in the form."""

    field: Field
    text: str
    digest: str
    """A digest of the stored text on which the edit is based."""


_FIELDS = [
    Field("name", "Name", "text"),
    Field("model", "Model", "text"),
    Field("description", "Description", "text"),
    Field("instructions", "Instructions", "text", 10),
    Field("temperature", "Temperature", "number"),
    Field("top_p", "Top p", "number"),
    Field("top_k", "Top k", "number"),
    Field("max_tokens", "Max tokens", "number"),
    Field("reasoning_effort", "Reasoning effort", "text"),
    Field("tools", "Tools", "json", 8, 'JSON, such as [{"type": "code_interpreter"}]'),
    Field(
        "tool_resources", "Tool resources", "json", 3, 'JSON, such as {"file_search": {"vector_store_ids": ["vs_1"]}}'
    ),
    Field("response_format", "Response format", "json", 2, 'JSON, such as {"type": "json_object"}'),
    Field("metadata", "Metadata", "json", 3, 'JSON, such as {"team": "support"}'),
]
_EMPTY_VALUES: Json = {
    "name": "",
    "description": "",
    "instructions": "",
    "tools": [],
    "tool_resources": {},
    "metadata": {},
}


class AssistantForm:
    """The form of one assistant, with the fields of its dialect. `form_data` contains the submitted fields, if any."""

    def __init__(self, assistant: Assistant, form_data: Mapping[str, str]) -> None:
        self._assistant, self._form_data = assistant, form_data
        inferred_dialect = registry.infer_assistant_dialect(assistant)
        # A stored Foundry agent is indistinguishable from an OpenAI assistant unless it has a Foundry tool or option.
        self.dialects = [OPENAI, FOUNDRY] if inferred_dialect is OPENAI else [inferred_dialect]
        self.dialect = next(
            (dialect for dialect in self.dialects if dialect.name == form_data.get("dialect")), inferred_dialect
        )
        model: type = self.dialect.requests.assistant_changes
        assert issubclass(model, BodyModel)
        self._cleared_by_null = model.cleared_by_null
        self._fields = [field for field in _FIELDS if field.name in model.model_fields]

    def bind_fields(self) -> list[BoundField]:
        """Returns each field with its submitted text if it was edited, or else with its stored value."""
        return [
            BoundField(
                field,
                self._form_data[field.name] if self._is_edited(field) else self._get_stored_text(field),
                _hash_text(self._get_stored_text(field)),
            )
            for field in self._fields
        ]

    def parse_changes(self) -> AssistantChanges | None:
        """Returns the update, or None if nothing was edited.

        Raises InvalidRequestError if it is invalid or conflicts.
        """
        edited = list(filter(self._is_edited, self._fields))
        if stale := [
            field for field in edited if self._get_base_digest(field) != _hash_text(self._get_stored_text(field))
        ]:
            raise InvalidRequestError(
                f"Changed by someone else since you opened this page: {', '.join(field.label for field in stale)}. "
                "Save again to replace that with yours.",
                param=stale[0].name,
                status=409,
            )
        changes = parse_request(
            self.dialect.requests.assistant_changes, {field.name: self._parse_value(field) for field in edited}
        )
        for field in edited:
            if field.name not in changes.to_dict() and field.name not in changes.cleared:
                raise InvalidRequestError(f"{field.label} cannot be emptied. Give it a value.", param=field.name)
        return changes if edited else None

    def _get_stored_text(self, field: Field) -> str:
        value = getattr(self._assistant, field.name)
        return "" if value in (None, [], {}) else as_text(value, indent=2)

    def _get_base_digest(self, field: Field) -> str:
        return self._form_data.get(f"was.{field.name}") or _hash_text(self._get_stored_text(field))

    def _is_edited(self, field: Field) -> bool:
        return field.name in self._form_data and _hash_text(self._form_data[field.name]) != self._get_base_digest(field)

    def _parse_value(self, field: Field) -> object:
        submitted = self._form_data[field.name]
        value: object
        if not submitted.strip():
            value = None if field.name in self._cleared_by_null else _EMPTY_VALUES.get(field.name)
        elif field.kind == "text":
            value = restore_line_endings(submitted, self._get_stored_text(field))
        elif field.name == "response_format" and submitted.strip().isalpha():
            value = submitted.strip()
        else:
            value = _parse_number_or_json(field, submitted)
        if field.name == "tool_resources" and isinstance(value, dict):
            # An update retains the resources of tools that it omits, so clear those explicitly.
            return {tool: {} for tool in self._assistant.tool_resources} | value
        return value


def _parse_number_or_json(field: Field, submitted: str) -> object:
    try:
        return (
            float(submitted)
            if field.kind == "number" and "." in submitted
            else from_json(submitted, allow_inf_nan=False)
        )
    except ValueError as error:
        problem = "must be a number" if field.kind == "number" else f"is not valid JSON: {error}"
        raise InvalidRequestError(f"{field.label} {problem}.", param=field.name) from None


def _hash_text(text: str) -> str:
    return hashlib.sha256(normalize_form_text(text).encode(errors="replace")).hexdigest()[:32]


ASSISTANTS_PER_PAGE = 50


def list_assistants(page_context: PageContext) -> Response:
    context, after = page_context.create_call_context(), page_context.query.get("after")
    stored = reports.list_stored_assistants(page_context.reader, context, ASSISTANTS_PER_PAGE, after)
    declared = [] if after else reports.list_declared_assistants(page_context.reader, context)
    return page_context.render_page(
        "assistants.html",
        assistants=[*declared, *stored.items],
        has_more=stored.has_more,
        get_source=partial(_get_assistant_source, context),
    )


def show_editor(page_context: PageContext) -> Response:
    return _render_editor(
        page_context,
        reports.get_assistant(page_context.reader, page_context.create_call_context(), page_context.id),
        None,
        bool(page_context.query.get("new_store")),
    )


def save_assistant(page_context: PageContext) -> Response:
    context, had_store = page_context.create_call_context(), page_context.reader.has_store()
    assistant = reports.get_assistant(page_context.reader, context, page_context.id)
    try:
        if _get_assistant_source(context, assistant) == "legacy":
            raise InvalidRequestError(
                "This is a copy of an assistant on the legacy service. Change it there.", status=409
            )
        if changes := AssistantForm(assistant, page_context.form).parse_changes():
            with closing(context.database):
                operations.update_assistant(context, assistant.id, changes, by_app=False)
    except ShimError as error:
        # Looking up a file or vector store that the edit names creates the store too.
        return _render_editor(page_context, assistant, error, not had_store and page_context.reader.has_store())
    saved, new_store = "yes" if changes else "nothing", "yes" if changes and not had_store else None
    return RedirectResponse(build_url("assistants", assistant.id, saved=saved, new_store=new_store), 303)


def _render_editor(
    page_context: PageContext, assistant: Assistant, error: ShimError | None, is_store_new: bool
) -> Response:
    context, form = page_context.create_call_context(), AssistantForm(assistant, page_context.form)
    declaration = context.declarations.assistants.get(assistant.id)
    declared_assistant = declaration.build_assistant(assistant.id, 0) if declaration else assistant
    fields, validation_error = form.bind_fields(), error if isinstance(error, InvalidRequestError) else None
    return page_context.render_page(
        "assistant.html",
        validation_error.status if validation_error else 503 if error else 200,
        assistant=assistant,
        source=_get_assistant_source(context, assistant),
        is_also_on_legacy_service=bool(assistant.fetched_digest and get_legacy_backend_name(context.settings)),
        dialect=form.dialect,
        dialects=form.dialects,
        fields=fields,
        overridden=[
            bound.field.label
            for bound in fields
            if getattr(assistant, bound.field.name) != getattr(declared_assistant, bound.field.name)
        ],
        has_store=page_context.reader.has_store(),
        is_store_new=is_store_new,
        error=error,
        invalid_field=re.split(r"[.\[]", validation_error.param or "")[0] if validation_error else None,
    )


def _get_assistant_source(context: CallContext, assistant: Assistant) -> Literal["declared", "legacy", "store"]:
    """Returns the source of truth for `assistant`. A legacy service would overwrite any edit of its cached copy."""
    if assistant.id in context.declarations.assistants:
        return "declared"
    return "legacy" if get_legacy_backend_name(context.settings) and not is_local(context, assistant) else "store"
