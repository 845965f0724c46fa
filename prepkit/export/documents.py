"""The kept documents of an output or a mixture as JSONL or Parquet shards, with a dataset card.

A text output holds its documents. Any other is read again from its source, in a form that its
recipe takes to the same rows.
"""

import heapq
import json
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, islice
from operator import itemgetter
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prepkit.errors import InputError, NotReadyError, RecordError, unknown
from prepkit.export.card import dataset_card
from prepkit.export.destination import Destination
from prepkit.export.for_trainers import TRAINER_FORMATS, ExportedFile, Place
from prepkit.kernels.columns import Array, from_numpy
from prepkit.kernels.repeats import repeated_order
from prepkit.loading.tables import SOURCE
from prepkit.recipes import AnyRecipe
from prepkit.sources.fields.kept import Kept
from prepkit.sources.kept_documents import KeptDocuments
from prepkit.sources.records import Fields
from prepkit.steps.selection import HAS_VALUE
from prepkit.store import older
from prepkit.store.column_files import ColumnFile
from prepkit.store.commit import new_file
from prepkit.store.integrity import require_undamaged
from prepkit.store.manifest import Manifest, PartInfo, read_manifest, step_column_name
from prepkit.store.parts import map_part
from prepkit.store.paths import OutputDir, PartDir

log = logging.getLogger("prepkit")

FORMATS = ("jsonl", "parquet")
DEFAULT_SHARD_BYTES = 256 << 20
_ROWS_PER_BATCH = 1000
_ROW_GROUP_BYTES = 32 << 20
_UNFINISHED = ".unfinished-export"  # a mark, so that the same command can go on after a kill

_encode = msgspec.json.Encoder(enc_hook=str).encode


def _stored_rows(part: PartDir, info: PartInfo) -> Iterator[Fields]:
    for batch in map_part(part.data, info.chunks, info.size)[1]:
        for start in range(0, batch.num_rows, _ROWS_PER_BATCH):
            yield from batch.slice(start, _ROWS_PER_BATCH).to_pylist()


class _Documents:
    """Reads an output's documents, split by split."""

    def __init__(self, output: OutputDir, manifest: Manifest, cuts: Path) -> None:
        self._output = output
        self._manifest = manifest
        self._cuts = cuts
        self._reader = msgspec.convert(manifest.recipe, AnyRecipe).as_reader()
        self._kept = [name for name, column in manifest.columns.items() if column.meaning == "kept"]
        self._kept = [name for name in self._kept if name not in manifest.step_columns]

    def _kept_columns(self, part: PartDir, info: PartInfo) -> list[Kept]:
        schema = map_part(part.data, info.chunks, info.size)[0]
        return [Kept.of_type(name, schema.field(name).type) for name in self._kept]

    def _from_source(self, part: PartDir, info: PartInfo) -> Iterator[Fields]:
        try:
            kept = KeptDocuments(part, is_rewritten=older.is_rewritten(self._manifest))
            files = {
                n: ColumnFile(kept.cached_file(f)) for n, f in kept.receipt.step_columns.items()
            }
            for removals in kept.receipt.removals:
                ColumnFile(kept.cached_file(removals))
        except (InputError, NotReadyError) as error:
            raise InputError(
                f"{self._output.root} holds ids, so its text is read again, and "
                f"{str(error).rstrip('.')}. Prepare it again with --rebuild, and then export it."
            ) from None
        columns = self._kept_columns(part, info)
        text_column = self._reader.document_column or ""
        for documents in kept.trained_batches(self._cuts, self._kept, text_column):
            stored = {name: file.take(documents.rows) for name, file in files.items()}
            of_steps = {
                step_column_name(name, self._kept): from_numpy(
                    rows[name], rows[HAS_VALUE]
                ).to_pylist()
                for name, rows in stored.items()
            }
            for index, fields in enumerate(documents.contents):
                if not isinstance(fields, dict):
                    raise InputError(
                        f"{kept.slice.describe()} has changed since the output was made."
                    )
                row = self._reader.exported(fields)
                for column in columns:
                    row.setdefault(
                        column.name, column.cell(documents.holder_of(index, column.name))
                    )
                for name, values in of_steps.items():
                    row.setdefault(name, values[index])
                yield row

    def rows(self, split: str) -> Iterator[Fields]:
        read = _stored_rows if self._manifest.layout == "text" else self._from_source
        repeats = self._manifest.splits[split].repeats
        for info in self._manifest.splits[split].parts:
            rows = read(self._output.part(split, info.name), info)
            if repeats:  # each is written as often as it comes, so the column would mislead
                once = list(rows)
                order = repeated_order(np.array([row.pop(repeats.column) for row in once]))
                rows = map(once.__getitem__, order.tolist())
            yield from rows


def _drawn(documents: _Documents, split: str, times: Array) -> Iterator[Fields]:
    """Yield each document so many times, pass after pass."""
    for done in range(int(times.max(initial=0))):
        yield from compress(documents.rows(split), times > done)


def _interleaved(streams: list[tuple[Iterator[Fields], int]]) -> Iterator[Fields]:
    """Spread streams of known lengths evenly among each other."""

    def timed(rows: Iterator[Fields], length: int) -> Iterator[tuple[float, Fields]]:
        return (((place + 0.5) / max(length, 1), row) for place, row in enumerate(rows))

    merged = heapq.merge(*(timed(*stream) for stream in streams), key=itemgetter(0))
    return map(itemgetter(1), merged)


def _batches(rows: Iterable[Fields]) -> Iterator[list[Fields]]:
    stream = iter(rows)
    return iter(lambda: list(islice(stream, _ROWS_PER_BATCH)), [])


class _Layout:
    """What a first pass finds: one schema for all rows, and where each shard ends."""

    def __init__(self, shard_bytes: int) -> None:
        self._shard_bytes = shard_bytes
        self._types: dict[str, pa.DataType] = {}
        self.as_json = set[str]()  # the columns whose values no one type holds
        self.shard_rows: dict[str, list[int]] = {}

    def _add_types(self, batch: list[Fields]) -> None:
        for name in dict.fromkeys(name for row in batch for name in row):
            known = pa.schema([(name, self._types.setdefault(name, pa.null()))])
            try:
                found = pa.schema([(name, pa.infer_type([row.get(name) for row in batch]))])
                self._types[name] = pa.unify_schemas([known, found], promote_options="permissive")[
                    0
                ].type
                pa.array([row.get(name) for row in batch], self._types[name])
            except (pa.ArrowException, OverflowError, TypeError):
                self.as_json.add(name)

    def add(self, split: str, rows: Iterable[Fields]) -> None:
        counts = self.shard_rows[split] = []
        size = 0
        for batch in _batches(rows):
            self._add_types(batch)
            for length in (len(_encode(row)) + 1 for row in batch):
                if not counts or size + length > self._shard_bytes:
                    counts.append(0)
                    size = 0
                counts[-1] += 1
                size += length

    @property
    def schema(self) -> pa.Schema:
        def stored(name: str, kind: pa.DataType) -> pa.DataType:
            return pa.string() if name in self.as_json or pa.types.is_null(kind) else kind

        return pa.schema([(name, stored(name, kind)) for name, kind in self._types.items()])

    def conformed(self, row: Fields) -> Fields:
        """Return a row with every column."""
        row = {name: row.get(name) for name in self._types}
        for name in self.as_json:
            if not isinstance(row[name], str | None):
                row[name] = json.dumps(row[name], ensure_ascii=False, default=str)
        return row


def _write_jsonl(path: Path, rows: Iterable[Fields], schema: pa.Schema) -> None:
    with path.open("wb") as file:
        file.writelines(_encode(row) + b"\n" for row in rows)


def _write_parquet(path: Path, rows: Iterable[Fields], schema: pa.Schema) -> None:
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        pending: list[pa.RecordBatch] = []
        for batch in _batches(rows):
            pending.append(pa.RecordBatch.from_pylist(batch, schema))
            if sum(each.nbytes for each in pending) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(pending))
                pending = []
        if pending:
            writer.write_table(pa.Table.from_batches(pending))


@dataclass(frozen=True)
class DocumentExport:
    format: str
    to: Destination
    splits: list[str]
    shard_bytes: int
    overwrite: bool
    is_mixture: bool = False
    # For the train split of a weighted mixture: how often each source's documents come.
    times: dict[str, Array] | None = None

    @property
    def _suffix(self) -> str:
        return (
            TRAINER_FORMATS[self.format].suffix if self.format in TRAINER_FORMATS else self.format
        )

    def _make_room(self, names: list[str], splits: list[str]) -> None:
        folder = self.to.path
        may_replace = self.overwrite or self.to.holds(folder / _UNFINISHED)
        for name in names:
            self.to.require_free(folder / name, overwrite=may_replace)
        shard = re.compile(
            rf"({'|'.join(map(re.escape, splits))})-\d+-of-\d+\.({'|'.join(FORMATS)})"
        )
        others = [
            p for p in self.to.files_in(folder) if shard.fullmatch(p.name) and p.name not in names
        ]
        if others and not may_replace:
            raise InputError(
                f"{self.to.name_of(others[0])} is of an export with other shards, and would pass "
                "for part of this one. Add --overwrite to replace it, or choose another --to."
            )
        (folder / _UNFINISHED).touch()
        self.to.finish(folder / _UNFINISHED)
        for path in (*others, *(folder / name for name in names)):  # so no kill leaves a mixture
            if self.to.holds(path):
                self.to.remove(path)

    def _open(self, path: Path) -> tuple[OutputDir, Manifest]:
        output = OutputDir(path.expanduser().resolve())
        manifest = read_manifest(output)
        if self.to.path.resolve().is_relative_to(output.root):
            raise InputError(f"{self.to.path} is inside the output. Choose another --to.")
        if self.to.path.suffix[1:] in FORMATS and not self.to.path.is_dir():
            raise InputError("Documents are written as shards with a card, so --to takes a folder.")
        if manifest.layout == "text":
            require_undamaged(output, manifest)
        if manifest.synthetic:
            log.warning("These rows are SYNTHETIC, and their card says so.")
        return output, manifest

    def _require_recipe(self, manifests: list[Manifest]) -> None:
        recipes = sorted({manifest.recipe["name"] for manifest in manifests})
        if len(recipes) > 1:
            raise InputError(
                f"This mixture has the recipes {' and '.join(recipes)}, whose documents make no "
                "one dataset. Export each output by itself."
            )
        if self.format in TRAINER_FORMATS:
            taken = TRAINER_FORMATS[self.format].recipes
            if recipes[0] not in taken:
                raise InputError(
                    f"--format {self.format} takes an output of --recipe {' or '.join(taken)}, and "
                    f"this is of {recipes[0]}. --format jsonl takes any."
                )

    def _of_source(
        self, name: str, documents: _Documents, manifest: Manifest, split: str
    ) -> Iterator[Fields]:
        times = self.times[name] if self.times and split == "train" else None
        rows = documents.rows(split) if times is None else _drawn(documents, split, times)
        for index, row in enumerate(rows):
            if self.format in TRAINER_FORMATS:
                try:
                    row = TRAINER_FORMATS[self.format].convert(row, Place(manifest, split))
                except RecordError as error:
                    raise InputError(
                        f"{self.format} cannot take row {index:,} of {name}'s {split} split: "
                        f"{error}. Change or leave out such records with --map, or give --format "
                        "jsonl."
                    ) from None
            yield row

    def _rows(
        self, sources: dict[str, tuple[_Documents, Manifest]], split: str
    ) -> Iterator[Fields]:
        column = step_column_name(SOURCE, [n for _, m in sources.values() for n in m.columns])

        def named(name: str, rows: Iterator[Fields]) -> Iterator[Fields]:
            return ({**row, step_column_name(column, row): name} for row in rows)

        streams = []
        for name, (documents, manifest) in sources.items():
            if (info := manifest.splits.get(split)) is None:
                continue
            length = info.repeats.rows if info.repeats else info.kept
            if self.times and split == "train":
                length = int(self.times[name].sum())
            rows = self._of_source(name, documents, manifest, split)
            streams.append((named(name, rows) if self.is_mixture else rows, length))
        if self.format != "verl":
            return _interleaved(streams)
        # verl tells its prompts apart by this number.
        return (
            row | {"extra_info": row["extra_info"] | {"index": index}}
            for index, row in enumerate(_interleaved(streams))
        )

    def _shard_names(self, split: str, shards: int) -> list[str]:
        if self.format in TRAINER_FORMATS:
            return [f"{split}.{self._suffix}"]
        return [f"{split}-{at:05d}-of-{shards:05d}.{self.format}" for at in range(shards)]

    def _texts(
        self, manifests: list[Manifest], schema: pa.Schema, shards: dict[str, dict[str, int]]
    ) -> dict[str, str]:
        """Return the files that describe the shards."""
        texts = {"README.md": dataset_card(manifests, schema, shards)}
        if self.format not in TRAINER_FORMATS:
            return texts
        held_out = {s for m in manifests for s, info in m.splits.items() if info.is_for_evaluation}
        files = [
            ExportedFile(name, self.to.full_name_of(self.to.path / name), split, split in held_out)
            for split, names in shards.items()
            for name in names
        ]
        settings = TRAINER_FORMATS[self.format].settings
        return settings(manifests[0].recipe["name"], schema.names, files) | texts

    def write(self, paths: dict[str, Path]) -> Iterator[tuple[str, int]]:
        """Export outputs, which come by their names. Yield each file's name and size."""
        opened = {name: self._open(path) for name, path in paths.items()}
        manifests = [manifest for _, manifest in opened.values()]
        self._require_recipe(manifests)
        known = list(dict.fromkeys(split for manifest in manifests for split in manifest.splits))
        for name in self.splits:
            if name not in known:
                raise unknown("split", name, known)

        with tempfile.TemporaryDirectory(prefix="prepkit-") as cuts:
            sources = {
                name: (_Documents(output, manifest, Path(cuts)), manifest)
                for name, (output, manifest) in opened.items()
            }
            layout = _Layout(2**62 if self.format in TRAINER_FORMATS else self.shard_bytes)
            splits = self.splits or known
            for split in splits:
                layout.add(split, self._rows(sources, split))
                if not layout.shard_rows[split]:
                    log.warning("The %s split is empty, and gets no file.", split)
            for name in sorted(layout.as_json):
                log.warning(
                    "The values of %r have several types, so they are written as text.", name
                )
            shards = {
                split: dict(zip(self._shard_names(split, len(counts)), counts, strict=True))
                for split, counts in layout.shard_rows.items()
                if counts
            }
            texts = self._texts(manifests, layout.schema, shards)
            self._make_room(
                [*texts, *(name for names in shards.values() for name in names)], splits
            )
            write = _write_jsonl if self._suffix == "jsonl" else _write_parquet
            for split, counts in shards.items():
                rows = map(layout.conformed, self._rows(sources, split))
                for name, count in counts.items():
                    with new_file(self.to.path / name) as draft:
                        write(draft, islice(rows, count), layout.schema)
                    yield self.to.finish(self.to.path / name)
        for name, text in texts.items():
            with new_file(self.to.path / name) as draft:
                draft.write_text(text, "utf-8")
            yield self.to.finish(self.to.path / name)
        self.to.remove(self.to.path / _UNFINISHED)
