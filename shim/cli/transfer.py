"""`shim import` and `shim export`: selects the input files, shows progress and prints the reports."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from shim.app.application import App
from shim.backends.endpoints import build_project_credential
from shim.cli.output import create_console, replace_control_characters, show_progress
from shim.engine.files import indexing
from shim.legacy.client import compute_source_digest
from shim.legacy.service import get_legacy_backend_name
from shim.model.errors import ShimError, StoreError, TransferError
from shim.search import require_search_extra
from shim.settings.environment import load_environment
from shim.settings.loading import load_settings
from shim.settings.schema import LEGACY_BACKEND, Settings
from shim.store.database import Database, open_database, open_existing_database
from shim.transfer.export import export_tenant
from shim.transfer.importer import ImportJob
from shim.transfer.models import ImportOptions, ImportReport
from shim.transfer.rescue.connection import Address, open_legacy_client
from shim.transfer.rescue.context import Source, StatusCounts
from shim.transfer.rescue.job import RescueJob, RescueProgress
from shim.transfer.rescue.verification import Status

_INPUT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_PROGRESS_LOG_INTERVAL_SECONDS = 10
_STATUS_HEADINGS: dict[Status, str] = {
    "stored": "In the store",
    "deleted": "Deleted in it",
    "copy": "Rollout copies",
    "missing": "Missing",
}


def run_import(sources: list[str], options: ImportOptions, dry_run: bool) -> None:
    """Imports the files and directories in `sources`."""
    settings = load_settings()
    database = open_database(settings.store)
    database.require_writable()
    job = ImportJob(settings.tenant or "", options, trusts_all_keys=settings.trust_all_keys)
    with show_progress() as progress:
        read_task = progress.add_task("Reading")
        for path in _list_input_files(sources, job.staging.report):
            job.read_file(path, lambda path: progress.open(path, "rb", task_id=read_task))

        def finish_import(database: Database, *, write: bool) -> ImportReport:
            task = progress.add_task("Writing" if write else "Checking", total=job.staging.record_count)
            return job.merge_into_store(database, write=write, on_progress=lambda size: progress.advance(task, size))

        if not dry_run:
            _migrate_existing_store(settings, database)
        with _open_store_read_only(settings) as read_only_database:
            report = finish_import(read_only_database, write=False)
        if not dry_run:
            report = finish_import(database, write=True)

    _print_report(report, database, dry_run)
    if job.staging.vector_stores and not dry_run:
        _print_line(_rebuild_index())


def run_rescue(address: Address, ids: list[str], key_env: str | None, worker_count: int, dry_run: bool) -> None:
    """Copies the objects in `ids`, or a whole Foundry project if it is empty. Raises TransferError if any is missing."""
    if not ids:
        address.require_project()
    settings = load_settings()
    database = open_database(settings.store)
    database.require_writable()
    key = _read_key(key_env)
    source = Source(
        backend_name=get_legacy_backend_name(settings) or LEGACY_BACKEND,
        digest=compute_source_digest(address.url, key or ""),
        owner=build_project_credential(address.url).fingerprint if address.is_project else None,
    )
    with open_legacy_client(address, key) as client, _show_rescue_progress() as on_progress:
        try:
            with _open_store_read_only(settings) if dry_run else nullcontext(database) as target:
                rescue = RescueJob(client, target, settings.tenant or "", source, write=not dry_run)
                result = rescue.run(ids, worker_count, on_progress, _print_line)
        except (TransferError, StoreError) as error:
            raise TransferError(f"{error}\nThe rescue has stopped. Run the same command again to resume.") from None

    _print_report(result.report, database, dry_run)
    for id, message in result.validation_errors.items():
        _print_line(f"Agent {id} is stored, but has a value that shim rejects: {message}")
    if result.counts["vector store"]["stored"] and not dry_run:
        _print_line(_rebuild_index())
    create_console().print(_build_status_table(result.counts, dry_run))
    if not result.is_complete:
        summary = (
            "The store lacks part of what was requested. Run the same command again if a cause above is temporary."
        )
        raise TransferError("\n".join([*result.listing_errors, summary]))
    if result.parsed_text_count:
        _print_line(f"Only the original bytes of {result.parsed_text_count:,} files are missing.")
    elif not dry_run:
        _print_line("Nothing is missing.")


def run_export(path: Path) -> None:
    settings = load_settings()
    database = open_existing_database(settings.store)
    if database is None:
        name = open_database(settings.store).name
        raise TransferError(f"There is no store at {name}, so nothing was exported. Check `store`.")
    with closing(database):
        counts = export_tenant(database, settings.tenant or "", path)
    summary = ", ".join(f"{counts[kind]:,} {kind}s" for kind in ("assistant", "thread", "message", "run", "file"))
    if counts["vector_store"]:
        summary += f", {counts['vector_store']:,} vector stores"
    _print_line(f"Exported {summary} to {path}.")


def _migrate_existing_store(settings: Settings, database: Database) -> None:
    """Applies pending migrations, which the read-only check requires. A missing store is not created."""
    try:
        open_existing_database(settings.store)
    except StoreError:
        database.ping()


def _open_store_read_only(settings: Settings) -> "closing[Database]":
    """Opens the store without creating or migrating it. If it does not exist, returns an empty in-memory store."""
    return closing(open_existing_database(settings.store) or open_database("sqlite://", shares_memory=False))


def _read_key(key_env: str | None) -> str | None:
    """Returns the value of the environment variable `key_env`, if one is named. Raises TransferError if it is unset."""
    if not key_env:
        return None
    if not (key := load_environment().get_variable(key_env)):
        raise TransferError(f"The environment variable {key_env} is not set.")
    return key


def _list_input_files(sources: list[str], report: ImportReport) -> list[Path]:
    """Returns the files in `sources`, and the files under its directories that have one of `_INPUT_SUFFIXES`."""
    input_files, directory_files = [], []
    for source in map(Path, sources):
        descendants = sorted((path for path in source.rglob("*") if path.is_file()), key=_build_natural_sort_key)
        input_files += [path for path in descendants if path.suffix.lower() in _INPUT_SUFFIXES] or [source]
        directory_files += descendants
    for path in sorted(set(directory_files) - set(input_files)):
        report.add_skipped(f"files whose names do not end in {', '.join(_INPUT_SUFFIXES)}", str(path))
    return list(dict.fromkeys(input_files))


def _build_natural_sort_key(path: Path) -> str:
    """Returns a key that sorts page2 before page10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))


def _rebuild_index() -> str:
    """Indexes the imported vector stores if possible. Returns a status message."""
    context = App().create_operator_context()
    deferred_message = "Each vector store will be indexed when the app or the gateway first uses it."
    if context.settings.embedding_model:  # Only the app determines which backend may receive its documents.
        return deferred_message
    try:
        require_search_extra()
    except ShimError as error:
        return f"{deferred_message} {error}"
    indexing.enqueue_all_pending(context)
    indexing.wait_for_indexing()
    return "The vector stores have been indexed."


def _print_report(report: ImportReport, database: Database, dry_run: bool) -> None:
    counts = ", ".join(f"{report.new_counts[kind]:,} {kind}" for kind in ("assistants", "threads", "messages", "files"))
    summary = f"{'Would import' if dry_run else 'Imported'} {counts} into {database.name}."
    _print_line("\n".join([summary, *report.format_remarks()]))
    if vector_store_count := report.new_counts["vector stores"]:
        create_console().print(f"Vector stores: {vector_store_count:,}.")


def _print_line(text: str) -> None:
    create_console().print(replace_control_characters(text))


def _build_status_table(counts: StatusCounts, dry_run: bool) -> Table:
    headings = _STATUS_HEADINGS | {"stored": "To be stored"} if dry_run else _STATUS_HEADINGS
    table = Table("", box=None, pad_edge=False)
    for heading in ("On the service", *headings.values()):
        table.add_column(heading, justify="right")
    for kind, status_counts in counts.items():
        row = [status_counts.total(), *(status_counts[status] for status in _STATUS_HEADINGS)]
        table.add_row(f"{kind.capitalize()}s", *(f"{count:,}" for count in row))
    return table


@contextmanager
def _show_rescue_progress() -> Iterator[Callable[[RescueProgress], None]]:
    """Yields a callback that updates a progress bar or, if standard error is not a terminal, prints periodically."""
    next_log_time = time.monotonic() + _PROGRESS_LOG_INTERVAL_SECONDS
    with show_progress(TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()) as bar:
        task = bar.add_task("Listing", total=None)

        def update_progress(progress: RescueProgress) -> None:
            nonlocal next_log_time
            description = f"Fetched {progress.completed_count:,} of {progress.task_count:,}"
            if progress.is_listing:
                description += " so far"
            if progress.remaining_pause_seconds >= 1:
                description += f", paused for {progress.remaining_pause_seconds:.0f} s by the service's rate limit"
            bar.update(
                task, description=description, completed=progress.completed_count, total=progress.task_count or None
            )
            if not bar.console.is_terminal and time.monotonic() >= next_log_time:
                next_log_time = time.monotonic() + _PROGRESS_LOG_INTERVAL_SECONDS
                bar.console.print(f"{description}.")

        yield update_progress
