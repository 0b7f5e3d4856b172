"""`shim threads`, which lists threads or prints a transcript, and `shim erase`, which deletes threads.

Both select threads with a `ThreadFilter` through a read-only connection, so neither creates or migrates a store.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from datetime import datetime

from rich.console import Console
from rich.table import Table

from shim.admin import erasure, threads
from shim.admin.erasure import UploadEraser, UploadReferences
from shim.admin.reports import StoreReader, get_failure_cause
from shim.admin.threads import ThreadFilter, ThreadSummary, get_transcript
from shim.app.application import App
from shim.cli.output import create_console, format_single_line, replace_control_characters, show_progress
from shim.legacy.service import get_legacy_backend_name
from shim.legacy.threads import is_backup
from shim.model.content import get_image_source, get_part_text
from shim.model.errors import BackendError, InvalidRequestError, ShimError
from shim.model.objects import Entry, Json, Message, Run, Step, Thread, ToolCall, apply_model_override
from shim.settings.loading import load_settings
from shim.settings.schema import Settings


@contextmanager
def open_reader(settings: Settings) -> Iterator[StoreReader]:
    """Opens the store read-only. Raises StoreError if it does not exist."""
    with closing(StoreReader(settings)) as reader:
        reader.require_store()
        if settings.gateway.tenants and not settings.tenant:  # Otherwise a retention job would silently match nothing.
            names = ", ".join(settings.gateway.tenants)
            create_console(stderr=True).print(
                format_single_line(f"The gateway's threads are not included. Set SHIM_TENANT to one of: {names}.")
            )
        yield reader


_MAX_CELL_LENGTH = 48
_OUTPUT_WIDTH = 1000


def list_threads(thread_filter: ThreadFilter, limit: int, after: str | None, as_json: bool) -> None:
    with open_reader(load_settings()) as reader:
        page = threads.search_threads(reader, thread_filter, limit, after)
    if as_json:
        print(json.dumps({"threads": list(map(serialize_summary, page.summaries)), "next": page.next_cursor}, indent=2))
    elif page.summaries:
        print_summaries(page.summaries)
        if page.next_cursor:
            create_console().print(f"There are more. Add: --after {page.next_cursor}")
    else:
        create_console().print(
            "No thread matches." if after or thread_filter != ThreadFilter() else "There are no threads yet."
        )


def print_summaries(summaries: list[ThreadSummary]) -> None:
    table = Table(
        "Thread", "Last active", "Messages", "Last run", "Metadata", "First message", box=None, pad_edge=False
    )
    table.columns[2].justify = "right"
    for summary in summaries:
        metadata = " ".join(
            f"{key}={value}" for key, value in threads.stringify_metadata(summary.thread.metadata).items()
        )
        table.add_row(
            format_single_line(summary.thread.id),
            _format_local_time(summary.active_at),
            f"{summary.message_count:,}",
            summary.last_run.status if summary.last_run else "-",
            *(format_single_line(text, _MAX_CELL_LENGTH) for text in (metadata, summary.first_message_text)),
        )
    output = create_console()
    output.width = _OUTPUT_WIDTH  # Otherwise rich truncates ids to fit a narrow terminal or a pipe.
    output.print(table)


def serialize_summary(summary: ThreadSummary) -> Json:
    return {
        "id": summary.thread.id,
        "created_at": summary.thread.created_at,
        "active_at": summary.active_at,
        "metadata": summary.thread.metadata,
        "messages": summary.message_count,
        "opening": summary.first_message_text,
        "last_run": summary.last_run and _serialize_item(summary.last_run),
    }


def show_thread(thread_id: str, limit: int, before: str | None, as_json: bool) -> None:
    with open_reader(load_settings()) as reader:
        thread, message_count, items, previous_cursor = get_transcript(reader, thread_id, limit, before)
    if as_json:
        heading = {
            "id": thread.id,
            "created_at": thread.created_at,
            "metadata": thread.metadata,
            "messages": message_count,
        }
        print(json.dumps({**heading, "items": list(map(_serialize_item, items)), "next": previous_cursor}, indent=2))
        return
    output = create_console()
    output.print(
        format_single_line(
            f"{thread.id}, started {_format_local_time(thread.created_at)}. Messages: {message_count:,}."
        ),
        style="bold",
    )
    for key, value in threads.stringify_metadata(thread.metadata).items():
        output.print(format_single_line(f"{key} = {value}"))
    if previous_cursor:
        output.print(f"For what came earlier, add: --after {previous_cursor}")
    for item in items:
        if isinstance(item, Message):
            _print_message(output, item)
        elif isinstance(item, Step):
            _print_step(output, item)
        else:
            _print_run(output, item)


def _print_message(output: Console, message: Message) -> None:
    state = "" if message.status == "completed" else f" ({message.status})"
    output.print(
        "\n" + format_single_line(f"{message.role}{state}, {_format_local_time(message.created_at)}"), style="cyan"
    )
    for part in message.content:
        image = get_image_source(part)
        _print_indented(output, f"[image {format_single_line(image, 100)}]" if image else get_part_text(part))
        for annotation in part.get("text", {}).get("annotations", []):
            source = annotation.get(annotation.get("type")) or {}
            _print_indented(output, f"[{annotation.get('text')} is {source.get('url') or source.get('file_id')}]")
    for attachment in message.attachments:
        _print_indented(output, f"[attached: {attachment['file_id']}]")


def _print_step(output: Console, step: Step) -> None:
    for call in step.calls:
        output.print("\n" + format_single_line(f"call of {call.name or call.type} ({step.status})"), style="magenta")
        _print_indented(output, call.arguments or json.dumps(call.raw or {}, ensure_ascii=False))
        if result := call.output or (call.results and json.dumps(call.results, ensure_ascii=False)):
            _print_indented(output, f"-> {result}")


def _print_run(output: Console, run: Run) -> None:
    fields, usage = _serialize_item(run), run.usage
    model = fields["model"] if fields["model"] == run.model else f"{fields['model']} (for {run.model})"
    line = (
        f"{run.id} {run.status}: {run.assistant_id}, {model} on '{run.backend_name}' ({run.backend_url or 'address unknown'}), "
        f"{usage.input:,} tokens in ({usage.cached:,} cached) and {usage.output:,} out"
    )
    output.print("\n" + format_single_line(line), style="red" if fields["cause"] else "dim")
    if cause := fields["cause"]:
        _print_indented(output, f"{cause['code']}: {cause['message']}")
        if run.request_id:
            _print_indented(output, f"The backend's id for the request is {run.request_id}.")


def _print_indented(output: Console, text: str) -> None:
    """Prints `text` indented, so that stored text cannot be mistaken for a heading."""
    output.print("\n".join(f"  {replace_control_characters(line)}" for line in text.splitlines()))


def _serialize_item(item: Entry | Run) -> Json:
    common_fields = {"id": item.id, "created_at": item.created_at, "status": item.status}
    if isinstance(item, Message):
        fields = ("role", "content", "attachments", "metadata", "run_id")
        return {"type": "message", **common_fields, **{name: getattr(item, name) for name in fields}}
    if isinstance(item, Step):
        return {
            "type": "step",
            **common_fields,
            "run_id": item.run_id,
            "calls": list(map(_serialize_tool_call, item.calls)),
        }
    cause = get_failure_cause(item)
    return {
        "type": "run",
        **common_fields,
        "ended_at": item.ended_at,
        "assistant_id": item.assistant_id,
        "side": item.backend_name,
        "backend_url": item.backend_url,
        "request_id": item.request_id,
        "model": apply_model_override(item).model,
        "asked_model": item.model,
        "tokens": {name: count for name, count in asdict(item.usage).items() if name != "unknown_fields"},
        "cause": cause and {"code": cause[0], "message": cause[1]},
    }


def _serialize_tool_call(call: ToolCall) -> Json:
    return {name: getattr(call, name) for name in ("id", "type", "name", "arguments", "output", "results", "raw")}


def _format_local_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M")


_MAX_PREVIEW_ITEMS = 20


def run_erase(
    ids: list[str], thread_filter: ThreadFilter, *, is_confirmed: bool, vacuums: bool, keeps_uploads: bool
) -> None:
    """Erases the selected threads, or prints a preview unless `is_confirmed`. Raises ShimError if any erasure fails."""
    if not ids and thread_filter == ThreadFilter():
        raise ShimError("Say which threads to erase: give their ids, or a filter such as --older-than 90d.")
    settings = load_settings()
    with open_reader(settings) as reader:
        with reader.begin_read() as repository:
            if unknown_ids := [id for id in ids if not repository.contains_id(Thread, id)]:
                raise ShimError(f"The store has never had {', '.join(map(repr, unknown_ids))}, so nothing was erased.")
        summaries = _iter_matching_threads(reader, thread_filter, ids)
        if thread_filter.idle_since is not None and (backend_name := get_legacy_backend_name(settings)):
            summaries = _exclude_backups(summaries, backend_name)
        if is_confirmed:
            _erase_threads(reader, thread_filter, [summary.thread.id for summary in summaries], vacuums, keeps_uploads)
        else:
            _print_erase_preview(reader, settings, summaries, keeps_uploads)


def _iter_matching_threads(reader: StoreReader, thread_filter: ThreadFilter, ids: list[str]) -> Iterator[ThreadSummary]:
    if not ids:
        yield from threads.iter_matching_threads(reader, thread_filter)
    for id in dict.fromkeys(ids):
        if summary := threads.find_matching_thread(reader, thread_filter, id):
            yield summary
        else:
            create_console(stderr=True).print(
                format_single_line(f"{id} has been deleted already, or does not match the filters.")
            )


def _exclude_backups(summaries: Iterator[ThreadSummary], backend_name: str) -> Iterator[ThreadSummary]:
    """Yields the `summaries` that are not backups of threads on the legacy service `backend_name`.

    A backup lacks messages that were added remotely after the rescue, so an active thread can appear idle.
    """
    backup_count = 0
    for summary in summaries:
        if is_backup(summary.thread, backend_name):
            backup_count += 1
        else:
            yield summary
    if backup_count:
        create_console(stderr=True).print(
            f"Rescued threads that are left out: {backup_count:,}. The legacy service still serves them, so the store "
            "cannot tell whether they are idle. To erase one, give its id without --older-than."
        )


def _print_erase_preview(
    reader: StoreReader, settings: Settings, summaries: Iterator[ThreadSummary], keeps_uploads: bool
) -> None:
    if not (first_summaries := list(itertools.islice(summaries, _MAX_PREVIEW_ITEMS))):
        create_console().print("No thread matches, so nothing would be erased.")
        return
    print_summaries(first_summaries)
    ids, child_ids, totals = set[str](), set[str](), Counter[str]()
    for summary in itertools.chain(first_summaries, summaries):
        thread = summary.thread
        ids.add(thread.id)
        child_ids.update(thread.child_threads)
        totals.update(
            {"Threads": 1, "Messages": summary.message_count, "Vector stores": len(thread.managed_vector_stores)}
        )
        totals["Containers"] += bool(thread.container)
    if len(ids) > _MAX_PREVIEW_ITEMS:
        create_console().print(
            f"And {len(ids) - _MAX_PREVIEW_ITEMS:,} more. `shim threads` with the same filters lists them all."
        )
    totals["Further threads, of connected agents"] = len(child_ids - ids)
    with reader.begin_read() as repository:
        upload_ids = [] if keeps_uploads else UploadReferences(repository, settings, ids).list_exclusive_uploads()
    if upload_ids:
        shown_ids = ", ".join(sorted(upload_ids)[:_MAX_PREVIEW_ITEMS]) + (
            ", ..." if len(upload_ids) > _MAX_PREVIEW_ITEMS else ""
        )
        create_console().print(format_single_line(f"Uploads that nothing else in the store uses: {shown_ids}"))
    totals["Uploads, at most"] = len(upload_ids)
    totals_text = " ".join(f"{name}: {number:,}." for name, number in totals.items() if number)
    create_console().print(
        f"\nThese would be erased. {totals_text}\nNothing has been deleted. Add --yes to delete them for good."
    )


def _erase_threads(
    reader: StoreReader, thread_filter: ThreadFilter, ids: list[str], vacuums: bool, keeps_uploads: bool
) -> None:
    context = App().create_operator_context()
    upload_eraser = UploadEraser(context, ids, keeps_uploads=keeps_uploads)
    erased_count = failed_count = 0
    with show_progress() as progress:
        for id in progress.track(ids, description="Erasing"):
            # Apply the filter again: the thread may have become active since the search.
            if not (summary := threads.find_matching_thread(reader, thread_filter, id)):
                continue
            try:
                for notice in erasure.erase_thread(context, summary.thread, upload_eraser):
                    progress.console.print(format_single_line(notice))
                erased_count += 1
            except (BackendError, InvalidRequestError) as error:
                progress.console.print(
                    format_single_line(f"{id} was kept, so that what it has on a backend can still be deleted. {error}")
                )
                failed_count += 1
    create_console().print(replace_control_characters(f"Threads erased from {reader.name}: {erased_count:,}."))
    if upload_eraser.deleted_count:
        create_console().print(f"Uploads deleted with them: {upload_eraser.deleted_count:,}.")
    if vacuums:  # Even if nothing was erased, since an earlier erase may have been interrupted before its vacuum.
        context.database.vacuum()
    if failed_count:
        raise ShimError(
            f"Threads that could not be erased: {failed_count:,}. Give this command the app's key, and run it again."
        )
