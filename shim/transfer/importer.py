"""Runs an import: stages and validates the whole input, then writes it in batches of complete threads."""

import copy
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from shim.model.errors import InvalidRequestError, StoreError, TransferError
from shim.store.database import Database
from shim.transfer.assembly import DELETED_BY_MARKER, AssembledThread, assemble_thread, exclude_deleted_records
from shim.transfer.export import ExportReader
from shim.transfer.fields import normalize_field_names
from shim.transfer.models import ImportOptions, ImportReport, InvalidRecordError, SourceRecord
from shim.transfer.readers import FileOpener, read_records
from shim.transfer.records import UNRECOGNIZED_ENTRIES, UNRECOGNIZED_RECORD_ERROR, RecordConverter
from shim.transfer.staging import Source, StagedAssistant, Staging
from shim.transfer.timestamps import TimestampParser
from shim.transfer.writer import ImportWriter

_MAX_BATCH_ROWS = 20_000
_MAX_BATCH_THREADS = 5_000
_MAX_BATCH_BYTES = 16_000_000


class ImportJob:
    """One run of `shim import`. Sources are read into `staging`, which `merge_into_store` validates and writes."""

    def __init__(self, tenant: str, options: ImportOptions, *, trusts_all_keys: bool) -> None:
        self.staging = Staging()
        self._tenant = tenant
        self._options = options
        self._trusts_all_keys = trusts_all_keys

    def read_file(self, path: Path, opener: FileOpener) -> None:
        def iterate_timestamps() -> Iterator[object]:
            for source_record in read_records(path, lambda path: path.open("rb"), self._options, ImportReport()):
                yield normalize_field_names(source_record.fields).get("created_at")

        records = read_records(path, opener, self._options, self.staging.report)
        try:
            self._stage_records(Source(str(path)), records, TimestampParser(self._options.dates, iterate_timestamps))
        except OSError as error:
            raise TransferError(f"Cannot read {path}: {error.strerror or error}.") from None

    def _stage_records(self, source: Source, records: Iterable[SourceRecord], time_column: TimestampParser) -> None:
        self.staging.sources.append(source)
        saved, exported = RecordConverter(self.staging, time_column), ExportReader(self.staging)
        line = 1
        try:
            with _convert_staging_errors():
                for source_record in records:
                    line, kind = source_record.line, source_record.fields.get("object")
                    if isinstance(kind, str) and kind.startswith("shim."):
                        exported.add_record(line, kind.removeprefix("shim."), source_record.fields)
                    else:
                        saved.add_record(source_record)
            saved.finish_source()
            exported.finish_source()
        except (ValueError, RecursionError, InvalidRequestError, StoreError) as error:
            line = error.line if isinstance(error, InvalidRecordError) else line
            raise TransferError(f"{source.name}, line {line}: {str(error).rstrip('.')}.") from None

    def merge_into_store(self, database: Database, *, write: bool, on_progress: Callable[[int], None]) -> ImportReport:
        """Merges the staged objects into the store, and returns the report. With `write=False` it only validates."""
        self._require_recognized_input()
        report = copy.deepcopy(self.staging.report)
        writer = ImportWriter(database, self._tenant, report, write=write, trusts_all_keys=self._trusts_all_keys)
        with _convert_staging_errors():
            # Owners are written first, so that an interrupted restore leaves no object inaccessible to its owner.
            writer.add_owners(self.staging.grants, self.staging.accounts, self.staging.operator_apps)
            writer.add_assistants(self._list_live_assistants(report))
            for batch, record_count in self._assemble_batches(report):
                writer.add_threads(batch)
                on_progress(record_count)
            for id, file in self.staging.files.items():
                writer.add_file(id, file, self.staging.read_chunks(id))
            for id, vector_store in self.staging.vector_stores.items():
                writer.add_vector_store(id, vector_store)
        return report

    def _require_recognized_input(self) -> None:
        """Raises TransferError if entries were skipped and nothing else was read, which indicates an unknown format."""
        location = self.staging.report.first_locations.get(UNRECOGNIZED_ENTRIES)
        with _convert_staging_errors():
            if location and not self.staging.assistants and not self.staging.has_messages():
                raise TransferError(
                    f"{location}: {UNRECOGNIZED_RECORD_ERROR}, and the input has no message or assistant."
                )

    def _list_live_assistants(self, report: ImportReport) -> dict[str, StagedAssistant]:
        deleted_ids = self.staging.assistants.keys() & self.staging.deleted_assistant_ids
        for id in sorted(deleted_ids):
            report.add_skipped(DELETED_BY_MARKER, id)
        return {id: assistant for id, assistant in self.staging.assistants.items() if id not in deleted_ids}

    def _assemble_batches(self, report: ImportReport) -> Iterator[tuple[list[AssembledThread], int]]:
        """Yields each batch of assembled threads with its number of staged records."""
        batch: list[AssembledThread] = []
        row_count = byte_count = 0
        for records in self.staging.read_threads():
            if remaining := exclude_deleted_records(self.staging, records, report):
                batch.append(assemble_thread(self.staging, remaining, self._options.order, report))
            row_count += len(records)
            byte_count += sum(len(record.doc or "") for record in records)
            if row_count >= _MAX_BATCH_ROWS or byte_count >= _MAX_BATCH_BYTES or len(batch) >= _MAX_BATCH_THREADS:
                yield batch, row_count
                batch, row_count, byte_count = [], 0, 0
        yield batch, row_count


@contextmanager
def _convert_staging_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise TransferError(f"Cannot stage the import in the temporary directory: {error}.") from None
