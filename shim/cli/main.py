"""The `shim` command. Each subcommand imports its dependencies lazily, so that `--help` starts quickly."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from shim.cli.output import create_console, replace_control_characters
from shim.model.errors import ShimError
from shim.sdk.extras import require_extra
from shim.transfer.models import DateOrder, ImportOptions, MessageOrder


class _ErrorReportingGroup(TyperGroup):
    """Prints a ShimError from any command as one line, without a traceback, and exits with status 1."""

    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except ShimError as error:
            create_console(stderr=True).print(replace_control_characters(f"Error: {error}"), style="red")
            raise typer.Exit(1) from None


app = typer.Typer(
    cls=_ErrorReportingGroup,
    help="Run code written for the Assistants API on any Responses API backend.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]

# The filters of `threads` and `erase`.
MetadataOption = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="Match this metadata entry. Can be repeated.")
]
OlderThanOption = Annotated[
    str | None, typer.Option(metavar="AGE", help="No message or run for this long, such as 90d.")
]
NewerThanOption = Annotated[str | None, typer.Option(metavar="AGE", help="Started within this long, such as 2h.")]
TextOption = Annotated[str | None, typer.Option(help="A message or tool call contains this text, ignoring case.")]
FailedOption = Annotated[bool, typer.Option("--failed", help="A run has failed or expired.")]


def _require_valid_unicode(*values: str | None) -> None:
    """Raises ShimError if any of `values` contains a surrogate.

    Python decodes invalid bytes in arguments as surrogates, which the store can neither save nor match.
    """
    try:
        "".join(filter(None, values)).encode()
    except UnicodeEncodeError:
        raise ShimError(
            "An argument has bytes that are not text. Check the encoding of your terminal or script."
        ) from None


@app.command()
def demo(
    live: Annotated[bool, typer.Option("--live", help="Use the configured backend. This spends tokens.")] = False,
    model: Annotated[str, typer.Option(help="The model to use with --live.")] = "gpt-6-luna",
    in_console: Annotated[bool, typer.Option("--console", help="Open the console on sample conversations.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port for --console. 0 picks one.")] = 0,
) -> None:
    """Stream text and a tool round through an ordinary AssistantEventHandler."""
    from shim.cli.console import run_sample_console
    from shim.cli.demo import run_live_demo, run_scripted_demo

    if live and in_console:
        raise typer.BadParameter("--console shows samples. For your own backend and store, run `shim console`.")
    if in_console:
        run_sample_console(port)
    else:
        run_live_demo(create_console(), model) if live else run_scripted_demo(create_console())


@app.command("console")
def console_(port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8765) -> None:
    """Read threads, edit and try assistants, and monitor a rollout, in a browser."""
    from shim.cli.console import run_console

    run_console(port)


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(help="app.py ..., -m package ..., or -- any command ...")],
) -> None:
    """Run a program, and its Python children, with shim installed. No edit is needed."""
    from shim.cli.run import exec_program

    exec_program(command)


@app.command()
def check(
    source: Annotated[
        Path | None, typer.Argument(exists=True, help="Code and logs to recover assistants from.")
    ] = None,
    live: Annotated[
        bool,
        typer.Option("--live", help="Run each assistant once, with its instructions and tools. This spends tokens."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check the settings, the store, the backend and every assistant. Exits with 1 on a problem."""
    from shim.cli.check.report import run_check

    raise typer.Exit(0 if run_check(source, live, as_json) else 1)


@app.command("import")
def import_(
    sources: Annotated[
        list[str] | None, typer.Argument(help="JSON, JSON Lines or CSV files or directories; ids with --from.")
    ] = None,
    service: Annotated[
        str | None, typer.Option("--from", help="The base URL of an Assistants service, or a Foundry project's.")
    ] = None,
    takes_all: Annotated[bool, typer.Option("--all", help="Import everything in the Foundry project.")] = False,
    parallel: Annotated[int, typer.Option(min=1, max=100, help="Maximum concurrent requests to the service.")] = 64,
    key_env: Annotated[str | None, typer.Option(help="The environment variable with that service's API key.")] = None,
    order: Annotated[
        MessageOrder | None, typer.Option(help="The message order, where timestamps are ambiguous.")
    ] = None,
    dates: Annotated[DateOrder | None, typer.Option(help="How to read a date such as 01/02/25.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The files' text encoding, such as cp1252.")] = None,
    no_quoting: Annotated[bool, typer.Option("--no-quoting", help="Read every quote in a CSV file as text.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and count, but write nothing.")] = False,
) -> None:
    """Import assistants, threads and messages under their original ids."""
    from shim.cli.transfer import run_import, run_rescue
    from shim.transfer.rescue.connection import Address

    if bool(sources) == takes_all or (takes_all and not service):
        raise typer.BadParameter("Give files, or --from URL with either ids or --all.")
    if service:
        run_rescue(Address.parse(service), sources or [], key_env, parallel, dry_run)
    else:
        run_import(sources or [], ImportOptions(order, dates, encoding, not no_quoting), dry_run)


@app.command()
def export(file: Annotated[Path, typer.Argument(dir_okay=False, help="The JSON Lines file to write.")]) -> None:
    """Export all of the tenant's data to a file that `shim import` can restore."""
    from shim.cli.transfer import run_export

    run_export(file)


@app.command()
def threads(
    id: Annotated[str | None, typer.Argument(help="The thread to show. Without one, threads are listed.")] = None,
    metadata: MetadataOption = None,
    older_than: OlderThanOption = None,
    newer_than: NewerThanOption = None,
    text: TextOption = None,
    failed: FailedOption = False,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="Maximum threads, or items of one thread.")] = 50,
    after: Annotated[str | None, typer.Option(help="The cursor printed by the previous page.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List threads, newest first, or show one with its tool calls, runs and errors."""
    from shim.admin.threads import ThreadFilter
    from shim.cli.threads import list_threads, show_thread

    _require_valid_unicode(id, text, *metadata or [])
    thread_filter = ThreadFilter.parse(metadata or [], older_than, newer_than, text, failed)
    if id is None:
        list_threads(thread_filter, limit, after, as_json)
    elif thread_filter == ThreadFilter():
        show_thread(id, limit, after, as_json)
    else:
        raise typer.BadParameter("Give either a thread's id or filters.")


@app.command()
def erase(
    ids: Annotated[list[str] | None, typer.Argument(help="Threads to erase, if they match the filters too.")] = None,
    metadata: MetadataOption = None,
    older_than: OlderThanOption = None,
    newer_than: NewerThanOption = None,
    text: TextOption = None,
    failed: FailedOption = False,
    yes: Annotated[bool, typer.Option("--yes", help="Delete. Without this, only a preview is printed.")] = False,
    vacuum: Annotated[
        bool, typer.Option(help="Rewrite a SQLite file afterwards. The app's writes wait for it.")
    ] = True,
    keep_uploads: Annotated[bool, typer.Option("--keep-uploads", help="Delete no uploaded file.")] = False,
) -> None:
    """Permanently delete threads, the uploads that only they use, and their resources on the backend."""
    from shim.admin.threads import ThreadFilter
    from shim.cli.threads import run_erase

    _require_valid_unicode(*ids or [], text, *metadata or [])
    thread_filter = ThreadFilter.parse(metadata or [], older_than, newer_than, text, failed)
    run_erase(ids or [], thread_filter, is_confirmed=yes, vacuums=vacuum, keeps_uploads=keep_uploads)


@app.command()
def migrate() -> None:
    """Create the store's tables, or upgrade them. Any process that opens the store does the same."""
    from shim.settings.loading import load_settings
    from shim.store.database import open_database

    database = open_database(load_settings().store)
    database.ping()
    create_console().print(replace_control_characters(f"{database.name} is up to date."))


@app.command()
def status(
    hours: Annotated[float, typer.Option(min=0, help="The time range, in hours.")] = 24, as_json: JsonOption = False
) -> None:
    """Show run counts, failures, latency and tokens for each backend of a rollout."""
    from shim.cli.status import run_status

    run_status(hours, as_json)


@app.command()
def compare(
    backend: Annotated[
        str | None, typer.Option(help="A backend's name in the settings. By default, the one that new runs go to.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model to use. By default, as the settings map it.")] = None,
    turns: Annotated[int, typer.Option(min=1, max=1000, help="How many of the newest turns to replay.")] = 20,
    assistant: Annotated[str | None, typer.Option(help="Only this assistant's turns.")] = None,
    thread: Annotated[str | None, typer.Option(help="Only this thread's turns.")] = None,
    hours: Annotated[float | None, typer.Option(min=0, help="The time range, in hours.")] = None,
    per_thread: Annotated[int | None, typer.Option(min=1, help="Maximum turns from one thread.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Send without asking.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Replay stored turns on another backend or model, and compare the responses. This spends tokens."""
    from shim.admin.sampling import SampleFilter
    from shim.cli.compare import run_compare

    sample_filter = SampleFilter(
        turn_count=turns, assistant_id=assistant, thread_id=thread, max_age_hours=hours, max_turns_per_thread=per_thread
    )
    _require_valid_unicode(backend, model, assistant, thread)
    raise typer.Exit(run_compare(backend, model, sample_filter, yes, as_json))


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    workers: Annotated[int, typer.Option(min=1, help="The number of worker processes.")] = 1,
) -> None:
    """Serve the Assistants APIs over HTTP, for apps in any language."""
    require_extra("gateway", "aiohttp", "prometheus_client", "starlette", "uvicorn")
    from shim.cli.serve import run_gateway

    run_gateway(host, port, workers)
