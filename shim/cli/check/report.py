"""The report of `shim check`: checks the settings and the store, collects the other findings, and prints them all.

The findings about assistants cover those recovered from a path, and incomplete declarations.
"""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.table import Table

from shim.app.application import App
from shim.cli.check.diagnostics import BackendChecks, Finding, check_sandbox, check_versions
from shim.cli.output import create_console, replace_control_characters
from shim.discovery.recovery import PLACEHOLDER_PREFIX, recover_assistants
from shim.discovery.toml_output import escape_toml
from shim.engine.context import CallContext
from shim.engine.declared import resolve_assistant
from shim.model.content import get_code_file_ids, get_vector_store_ids, uses_tool
from shim.model.errors import ShimError, StoreError
from shim.model.objects import Assistant
from shim.settings.loading import get_config_path
from shim.settings.schema import DEFAULT_BACKEND, Settings
from shim.store import bulk, schema
from shim.store.database import open_existing_database
from shim.store.documents import load_document
from shim.store.repository import open_repository
from shim.transfer.readers import require_import_extra


@dataclass(frozen=True)
class SourceReport:
    """The findings for a source file or directory."""

    findings: list[Finding]
    assistants: list[Assistant]
    """The assistants that the findings declare, except those with a placeholder id or no recovered field."""


def check_source(source: Path, existing: dict[str, Assistant]) -> SourceReport:
    """Scans `source`, and returns a finding with a declaration for each assistant that is not in `existing`."""
    result = recover_assistants(source, existing)
    if result.scan_warnings and not result.has_text:
        return SourceReport(
            [Finding("problem", "source", " ".join(["Nothing was searched.", *result.scan_warnings]))], []
        )
    findings = [Finding("warning", "source", warning) for warning in result.scan_warnings]
    for declaration in result.declarations:
        usage = f"Used in {result.id_locations[declaration.id]}, and not declared."
        findings.append(Finding("problem", declaration.id, " ".join([usage, *declaration.notes]), declaration.toml))
    findings += [Finding("warning", item.id, " ".join(item.notes), item.toml) for item in result.placeholders]
    findings += [Finding("ok", "source", note) for note in result.unresolved_call_notes]
    findings += [Finding("warning", "source", note) for note in result.unmatched_update_notes]
    if not result.declarations:
        findings.append(Finding("ok", "source", f"Assistant ids in {source}: {len(result.id_locations)}, all known."))
    return SourceReport(findings, [item.assistant for item in result.declarations if item.assistant])


def lacks_vector_store(assistant: Assistant) -> bool:
    return uses_tool(assistant, "file_search") and not get_vector_store_ids(assistant.tool_resources)


def validate_declared_assistant(assistant: Assistant) -> Iterator[Finding]:
    """Yields a warning for each missing or inconsistent field of a declared assistant."""
    resources = assistant.tool_resources
    warnings = {
        "This id is a placeholder. Replace it with the id that the app uses.": assistant.id.startswith(
            PLACEHOLDER_PREFIX
        ),
        "It has no instructions.": not (assistant.instructions or "").strip(),
        "It has file_search but no vector store, so it searches only the thread's files. Set "
        'tool_resources.file_search.vector_store_ids = ["vs_..."].': lacks_vector_store(assistant),
        "It has a vector store but no file_search tool.": get_vector_store_ids(resources)
        and not uses_tool(assistant, "file_search"),
        "It has files but no code_interpreter tool.": get_code_file_ids(resources)
        and not uses_tool(assistant, "code_interpreter"),
    }
    return (Finding("warning", assistant.id, warning) for warning, applies in warnings.items() if applies)


_STATUS_COLORS = {"ok": "green", "warning": "yellow", "problem": "red"}
_MIN_WIDTH_FOR_UNWRAPPED_IDS = 70


def run_check(source: Path | None, live: bool, as_json: bool) -> bool:
    """Prints the report. Returns False if any finding has the status "problem"."""
    if source:
        require_import_extra()
    findings = [*check_versions(), *_collect_findings(source, live)]
    is_ok = all(finding.status != "problem" for finding in findings)
    if as_json:
        print(json.dumps({"ok": is_ok, "findings": list(map(asdict, findings))}, indent=2))
        return is_ok
    table = Table("", "Subject", "Finding", box=None, pad_edge=False)
    table.columns[1].no_wrap = create_console().width >= _MIN_WIDTH_FOR_UNWRAPPED_IDS
    for column in table.columns:
        column.overflow = "fold"
    for finding in findings:
        cells = map(replace_control_characters, (finding.status, finding.subject, finding.detail))
        table.add_row(*cells, style=_STATUS_COLORS[finding.status])
    create_console().print(table, soft_wrap=False)
    if snippets := _build_toml_snippets(findings):
        # shim.toml is UTF-8, so output in any other encoding is valid there only if it is ASCII.
        is_utf_8 = create_console().encoding.startswith("utf")
        print("\nAdd to shim.toml:\n\n" + escape_toml("\n\n".join(snippets), ascii_only=not is_utf_8))
    return is_ok


def _build_toml_snippets(findings: list[Finding]) -> list[str]:
    """Returns the distinct fixes in `findings`. Model mappings are merged, because TOML allows one [models] table."""
    fixes = list(dict.fromkeys(finding.fix for finding in findings if finding.fix))
    mappings = [fix.removeprefix("[models]\n") for fix in fixes if fix.startswith("[models]")]
    other_fixes = [fix for fix in fixes if not fix.startswith("[models]")]
    heading = "[models]  # If shim.toml has this table already, add these lines to it."
    return ["\n".join([heading, *mappings]), *other_fixes] if mappings else other_fixes


def _collect_findings(source: Path | None, live: bool) -> Iterator[Finding]:
    subject = "settings"
    try:
        context = App().create_operator_context()
        yield Finding(
            "ok", subject, f"Read {get_config_path()}." if get_config_path().exists() else "There is no shim.toml."
        )
        subject = "store"
        stored = _load_stored_assistants(context)
        assistants = _resolve_assistants(context, stored or {})
        yield _check_store(context, stored is not None, len(assistants))
    except ShimError as error:
        yield Finding("problem", subject, str(error))
        return
    yield from check_sandbox(context.settings)
    recovered = check_source(source, assistants) if source else SourceReport([], [])
    declared = [item for id, item in assistants.items() if id in context.declarations.assistants]
    for assistant in (*declared, *recovered.assistants):
        yield from validate_declared_assistant(assistant)
    for backend_name in _list_active_backends(context.settings):
        checks = BackendChecks(context, backend_name)
        yield checks.check_connection()
        for assistant in assistants.values():
            yield from checks.check_assistant(assistant, live)
        for assistant in recovered.assistants:
            yield from (finding for finding in checks.check_assistant(assistant, live=False) if finding.status != "ok")
        if source or any(map(lacks_vector_store, declared)):
            yield from checks.list_vector_stores()
    yield from recovered.findings


def _list_active_backends(settings: Settings) -> list[str]:
    """Returns the names of the Responses backends that can receive runs."""
    if not (rollout := settings.rollout):
        return [DEFAULT_BACKEND]
    uses_source_backend = (rollout.fallback or not rollout.is_complete) and not settings.is_legacy_service(rollout.old)
    return [rollout.new, rollout.old] if uses_source_backend else [rollout.new]


def _check_store(context: CallContext, exists: bool, assistant_count: int) -> Finding:
    try:
        context.database.require_writable()
    except StoreError as error:
        return Finding("problem", "store", str(error))
    state = "can be written" if exists else "does not exist yet, and can be created"
    return Finding("ok", "store", f"{context.database.name} {state}. Assistants: {assistant_count}.")


def _resolve_assistants(context: CallContext, stored: dict[str, Assistant]) -> dict[str, Assistant]:
    """Returns the `stored` and the declared assistants by id, as an app with these settings would retrieve them."""
    ids = [*stored, *context.declarations.assistants]
    return {id: served for id in ids if (served := resolve_assistant(context, id, stored.get(id)))}


def _load_stored_assistants(context: CallContext) -> dict[str, Assistant] | None:
    """Returns the tenant's stored assistants by id, or None if the store does not exist."""
    if not (database := open_existing_database(context.settings.store)):
        return None
    with closing(database), open_repository(database, context.tenant, write=False) as repository:
        stored = [load_document(Assistant, doc) for (doc,) in bulk.scan_table(repository, schema.assistants, "doc")]
    return {assistant.id: assistant for assistant in stored}
