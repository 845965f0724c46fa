"""An output's kept documents, as rows for an export.

A text output holds its documents. Any other is read again from its source, in a form that its
recipe takes to the same rows.
"""

from collections.abc import Iterator
from itertools import compress
from pathlib import Path

import msgspec
import numpy as np

from prepkit.errors import InputError, NotReadyError
from prepkit.kernels.columns import Array, from_numpy
from prepkit.kernels.repeats import repeated_order
from prepkit.recipes import AnyRecipe
from prepkit.sources.fields.kept import KeptColumn
from prepkit.sources.kept_documents import KeptDocuments
from prepkit.sources.records import Fields
from prepkit.steps.selection import HAS_VALUE
from prepkit.store import older
from prepkit.store.column_files import ColumnFile
from prepkit.store.manifest import Manifest, PartInfo, step_column_name
from prepkit.store.parts import map_part
from prepkit.store.paths import OutputDir, PartDir

_ROWS_PER_BATCH = 1000


def _stored_rows(part: PartDir, info: PartInfo) -> Iterator[Fields]:
    _, batches = map_part(part.data, info.chunks, info.size)
    for batch in batches:
        for start in range(0, batch.num_rows, _ROWS_PER_BATCH):
            yield from batch.slice(start, _ROWS_PER_BATCH).to_pylist()


class OutputDocuments:
    """Reads an output's documents, split by split. `scratch` is a folder for cut source files."""

    def __init__(self, output: OutputDir, manifest: Manifest, scratch: Path) -> None:
        self.manifest = manifest
        self._output = output
        self._scratch = scratch
        self._reader = msgspec.convert(manifest.recipe, AnyRecipe).as_reader()
        self._kept_names = [
            name
            for name, column in manifest.columns.items()
            if column.meaning == "kept" and name not in manifest.step_columns
        ]

    def _kept_columns(self, part: PartDir, info: PartInfo) -> list[KeptColumn]:
        schema, _ = map_part(part.data, info.chunks, info.size)
        return [KeptColumn.of_type(name, schema.field(name).type) for name in self._kept_names]

    def _open_source(self, part: PartDir) -> tuple[KeptDocuments, dict[str, ColumnFile]]:
        """Return a part's documents in their source, and the files of the steps' columns."""
        try:
            source = KeptDocuments(part, is_rewritten=older.is_rewritten(self.manifest))
            step_files = {
                name: ColumnFile(source.cached_file(file))
                for name, file in source.receipt.step_columns.items()
            }
            for removals in source.receipt.removals:
                ColumnFile(source.cached_file(removals))  # to find out now if it is gone
        except (InputError, NotReadyError) as error:
            raise InputError(
                f"{self._output.root} holds ids, so its text is read again, and "
                f"{str(error).rstrip('.')}. Prepare it again with --rebuild, and then export it."
            ) from None
        return source, step_files

    def _source_rows(self, part: PartDir, info: PartInfo) -> Iterator[Fields]:
        """Yield a part's documents from their source, with the kept and the steps' columns."""
        source, step_files = self._open_source(part)
        kept_columns = self._kept_columns(part, info)
        text_column = self._reader.document_column or ""
        for documents in source.trained_batches(self._scratch, self._kept_names, text_column):
            step_values = {}
            for name, file in step_files.items():
                stored = file.take(documents.rows)
                values = from_numpy(stored[name], stored[HAS_VALUE]).to_pylist()
                step_values[step_column_name(name, self._kept_names)] = values
            for index, fields in enumerate(documents.contents):
                if not isinstance(fields, dict):
                    raise InputError(
                        f"{source.slice.describe()} has changed since the output was made."
                    )
                row = self._reader.exported(fields)
                for column in kept_columns:
                    cell = column.cell(documents.holder_of(index, column.name))
                    row.setdefault(column.name, cell)
                for name, values in step_values.items():
                    row.setdefault(name, values[index])
                yield row

    def rows(self, split: str) -> Iterator[Fields]:
        """Yield a split's documents, each as often as --repeat says."""
        read = _stored_rows if self.manifest.layout == "text" else self._source_rows
        repeats = self.manifest.splits[split].repeats
        for info in self.manifest.splits[split].parts:
            rows = read(self._output.part(split, info.name), info)
            if not repeats:
                yield from rows
                continue
            distinct_rows = list(rows)
            # Each is written as often as it comes, so the column of repeats would mislead.
            times = np.array([row.pop(repeats.column) for row in distinct_rows])
            for index in repeated_order(times).tolist():
                yield distinct_rows[index]

    def drawn_rows(self, split: str, times: Array) -> Iterator[Fields]:
        """Yield each of a split's rows as often as `times` says, pass after pass."""
        for passes_done in range(int(times.max(initial=0))):
            yield from compress(self.rows(split), times > passes_done)
