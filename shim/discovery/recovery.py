"""Builds a declaration for each assistant that a scan has found and shim does not have.

A saved assistant has precedence over a saved run, and a run over a call. Each assumption is recorded as a note.
"""

import json
import re
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from shim.dialects.registry import parse_declaration
from shim.discovery.scanner import ID_ARGUMENTS, AssistantOccurrences, Definition, scan_source
from shim.discovery.toml_output import render_declaration, select_valid_fields
from shim.model.credential import compute_digest
from shim.model.objects import Assistant, Json

PLACEHOLDER_PREFIX = "asst_REPLACE_"

_LITERAL_ESCAPE = re.compile(r"\\(?:n|u[0-9a-f]{4})")
_COMPLETE_SENTENCES = re.compile(r".*(?:\n|[.!?](?=\s)|[\u3002\uff01\uff1f])", re.DOTALL)


@dataclass(frozen=True)
class RecoveredDeclaration:
    """A table for shim.toml."""

    id: str
    notes: list[str]
    toml: str
    assistant: Assistant | None
    """The assistant that `toml` declares, or None if no field was recovered."""


@dataclass
class RecoveryResult:
    """The declarations that could be recovered from a file or directory."""

    id_locations: dict[str, str]
    has_text: bool
    scan_warnings: list[str]
    declarations: list[RecoveredDeclaration] = field(default_factory=list)
    """One for each id that shim does not have."""
    placeholders: list[RecoveredDeclaration] = field(default_factory=list)
    """The create calls that match no id, each with a placeholder id."""
    unresolved_call_notes: list[str] = field(default_factory=list)
    """One for each create call whose instructions and tools cannot be evaluated."""
    unmatched_update_notes: list[str] = field(default_factory=list)
    """One for each update call whose id cannot be evaluated."""


def recover_assistants(source: Path, existing: Mapping[str, Assistant]) -> RecoveryResult:
    """Scans `source`, and recovers the assistants that are not in `existing`.

    If there is exactly one create call and one id, they are paired and reported as a guess. An update call is applied
    over the create call, or alone. It is only reported if there is a saved object or its id cannot be evaluated.
    """
    scan = scan_source(source)
    result = RecoveryResult(scan.id_locations, scan.has_text, scan.warnings)
    calls = _deduplicate_calls(scan.create_calls)
    calls_by_instructions = _group_by_instructions(calls)
    instructions = {id: _infer_instructions(item, calls_by_instructions) for id, item in scan.occurrences.items()}
    used_instructions = {assistant.instructions for assistant in existing.values()} | set(instructions.values())
    unmatched_calls = [call for call in calls if not call.instructions or call.instructions not in used_instructions]

    for id in (id for id in scan.id_locations if id not in existing):
        updates = scan.update_calls.get(id, [])
        if occurrences := scan.occurrences.get(id):
            matching_calls = calls_by_instructions.get(instructions[id], [])
            fields, notes = _merge_saved_objects(occurrences, instructions[id], matching_calls)
            notes += [f"Compare it with {update.origin}, which may have run since." for update in updates]
        elif len(scan.id_locations) == 1 and len(calls) == 1:
            notes = _describe_call(calls[0])
            notes.insert(1, "That is a guess: it is the only create call, and this is the only id.")
            fields, notes = _apply_updates(calls[0].fields, notes, updates)
            unmatched_calls = []
        elif updates:
            notes = ["No create call matches this id, so check the model and the other fields."]
            fields, notes = _apply_updates({}, notes, updates)
        else:
            fields, notes = {}, ["No definition was found. Fill in its name, model, instructions and tools."]
        result.declarations.append(_build_declaration(id, fields, notes))

    for call in unmatched_calls:
        _add_unmatched_call(result, call, existing)
    if result.declarations or unmatched_calls:
        result.unmatched_update_notes = list(map(_describe_unmatched_update, scan.update_calls.get(None, [])))
    return result


def _build_declaration(id: str, fields: Json, notes: list[str]) -> RecoveredDeclaration:
    valid_fields, exclusion_notes = select_valid_fields(id, fields)
    notes = notes + exclusion_notes
    assistant = parse_declaration(id, valid_fields).build_assistant(id, 0) if fields else None
    return RecoveredDeclaration(id, notes, render_declaration(id, valid_fields, notes), assistant)


def _deduplicate_calls(calls: list[Definition]) -> list[Definition]:
    return list({json.dumps([call.fields, call.unresolved_arguments], sort_keys=True): call for call in calls}.values())


def _group_by_instructions(calls: list[Definition]) -> dict[str, list[Definition]]:
    groups: dict[str, list[Definition]] = {}
    for call in calls:
        if call.instructions:
            groups.setdefault(call.instructions, []).append(call)
    return groups


def _infer_instructions(occurrences: AssistantOccurrences, call_instructions: Container[str]) -> str:
    """Returns the best object's instructions, without a run's probable `additional_instructions`."""
    best = occurrences.preferred
    if best.kind == "run" and best.instructions not in call_instructions:
        return _find_common_prefix(best.instructions, occurrences.run_instructions)
    return best.instructions


def _find_common_prefix(newest_instructions: str, run_instructions: Collection[str]) -> str:
    """Returns the prefix that `newest_instructions` shares with other runs, or all of it if there is none.

    The prefix is another run's complete instructions or, failing that, the leading sentences and lines that are shared.
    Of several prefixes it returns the shortest, since a longer one may be common only to one customer's runs.
    """
    other_instructions = [text for text in run_instructions if text.strip() and text != newest_instructions]
    if prefixes := [text for text in other_instructions if newest_instructions.startswith(text)]:
        return min(prefixes, key=len)
    if any(text.startswith(newest_instructions) for text in other_instructions):
        return newest_instructions
    matches = (
        _COMPLETE_SENTENCES.match(newest_instructions, 0, _find_first_difference(newest_instructions, text))
        for text in other_instructions
    )
    return min(
        (match[0].rstrip() for match in matches if match and match[0].strip()), key=len, default=newest_instructions
    )


def _find_first_difference(first: str, second: str) -> int:
    """Returns the length of the common prefix."""
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)


def _merge_saved_objects(
    occurrences: AssistantOccurrences, instructions: str, calls: list[Definition]
) -> tuple[Json, list[str]]:
    """Returns the fields and notes of an assistant with saved objects.

    `calls` are the create calls with the same `instructions`. If there is exactly one, it supplies the fields that a
    saved run lacks, such as the name.
    """
    best = occurrences.preferred
    fields, notes = best.fields, [f"From {best.origin}."]
    conflicts = occurrences.find_conflicts()
    if instructions != best.instructions:
        fields = fields | {"instructions": instructions}
        conflicts.pop("instructions", None)
        notes.append(
            "The instructions are only the prefix that it shares with other runs. "
            "Read the rest there: it may be for one customer, or an edit to keep."
        )
    if "\n" not in instructions and _LITERAL_ESCAPE.search(instructions):
        notes.append("The instructions contain literal escapes. Check that the file has not doubled their backslashes.")
    if best.kind == "run" and len(calls) == 1:
        fields = calls[0].fields | fields
        notes.append(f"The fields that a run lacks are from {calls[0].origin}, which has the same instructions.")
        notes += _describe_unresolved(name for name in calls[0].unresolved_arguments if name not in fields)
    elif best.kind == "run":
        notes.append("A run has no name or vector stores, and may have replaced or added to the instructions.")
    names_by_origin: dict[str, list[str]] = {}
    for name, origin in conflicts.items():
        names_by_origin.setdefault(origin, []).append(name)
    notes += [f"It differs in {', '.join(names)} from {origin}." for origin, names in names_by_origin.items()]
    return fields, notes


def _apply_updates(fields: Json, notes: list[str], updates: list[Definition]) -> tuple[Json, list[str]]:
    """Returns the fields and notes after `updates`. A field that is set to an unresolved value is removed."""
    for update in updates:
        fields = {name: value for name, value in fields.items() if name not in update.unresolved_arguments}
        fields |= update.fields
        notes = [*notes, f"With the changes of {update.origin}.", *_describe_unresolved(update.unresolved_arguments)]
    return fields, notes


def _add_unmatched_call(result: RecoveryResult, call: Definition, existing_ids: Container[str]) -> None:
    if not call.instructions and "tools" not in call.fields:
        for note in _describe_unresolved(call.unresolved_arguments):
            result.unresolved_call_notes.append(f"Nothing to recover from {call.origin}. {note}")
        return
    id = PLACEHOLDER_PREFIX + compute_digest("call", json.dumps(call.fields, sort_keys=True))[-8:]
    if id not in existing_ids:
        advice = "Replace the placeholder with the assistant's id. If the app still makes this call, omit this table."
        result.placeholders.append(_build_declaration(id, call.fields, [*_describe_call(call), advice]))


def _describe_call(call: Definition) -> list[str]:
    return [f"From {call.origin}.", *_describe_unresolved(call.unresolved_arguments)]


def _describe_unresolved(argument_names: Iterable[str]) -> list[str]:
    names = ", ".join(argument_names)
    return [f"Fill in the arguments that cannot be evaluated statically: {names}."] if names else []


def _describe_unmatched_update(update: Definition) -> str:
    names = ", ".join(name for name in (*update.fields, *update.unresolved_arguments) if name not in ID_ARGUMENTS)
    return f"Compare the recovered fields with {update.origin}, whose id cannot be evaluated. It sets: {names}."
