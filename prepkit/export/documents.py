"""The export of an output's or a mixture's kept documents, as shards with a dataset card."""

import heapq
import logging
import math
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from pathlib import Path

import pyarrow as pa

from prepkit.errors import InputError, RecordError, unknown
from prepkit.export.card import dataset_card
from prepkit.export.destination import Destination
from prepkit.export.document_shards import ShardLayout, write_jsonl, write_parquet
from prepkit.export.for_trainers import TRAINER_FORMATS, ExportedFile, Row, RowSource
from prepkit.export.output_documents import OutputDocuments
from prepkit.kernels.columns import Array
from prepkit.loading.tables import SOURCE
from prepkit.store.commit import new_file
from prepkit.store.integrity import require_undamaged
from prepkit.store.manifest import Manifest, read_manifest, step_column_name
from prepkit.store.paths import OutputDir

log = logging.getLogger("prepkit")

FORMATS = ("jsonl", "parquet")
DEFAULT_SHARD_BYTES = 256 << 20
_UNFINISHED = ".unfinished-export"  # a mark, so that the same command can go on after a kill

ShardsBySplit = dict[str, dict[str, int]]  # each split's file names, with their numbers of rows


def _interleaved(streams: list[tuple[Iterator[Row], int]]) -> Iterator[Row]:
    """Spread streams of rows evenly among each other. Each comes with its length."""

    def with_progress(rows: Iterator[Row], length: int) -> Iterator[tuple[float, Row]]:
        return (((index + 0.5) / max(length, 1), row) for index, row in enumerate(rows))

    merged = heapq.merge(*(with_progress(*stream) for stream in streams), key=itemgetter(0))
    return (row for _, row in merged)


def _with_source(rows: Iterator[Row], column: str, source: str) -> Iterator[Row]:
    """Add to each row a column with its source's name, renamed if the row has such a column."""
    return ({**row, step_column_name(column, row): source} for row in rows)


@dataclass(frozen=True)
class DocumentExport:
    """An export of documents, with the options that `prepkit export` was given."""

    format: str
    to: Destination
    splits: list[str]
    shard_bytes: int
    overwrite: bool
    is_mixture: bool = False
    # For the train split of a weighted mixture: how often each document comes, by source.
    times_drawn: dict[str, Array] | None = None

    @property
    def _suffix(self) -> str:
        if self.format in TRAINER_FORMATS:
            return TRAINER_FORMATS[self.format].suffix
        return self.format

    def _make_room(self, names: list[str], splits: list[str]) -> None:
        """Remove the files of these names, and the splits' earlier shards, or refuse to."""
        folder = self.to.path
        may_replace = self.overwrite or self.to.holds(folder / _UNFINISHED)
        for name in names:
            self.to.require_free(folder / name, overwrite=may_replace)
        any_split = "|".join(map(re.escape, splits))
        shard_name = re.compile(rf"({any_split})-\d+-of-\d+\.({'|'.join(FORMATS)})")
        stale = [
            path
            for path in self.to.files_in(folder)
            if shard_name.fullmatch(path.name) and path.name not in names
        ]
        if stale and not may_replace:
            raise self.to.stale_file_error(stale[0])
        (folder / _UNFINISHED).touch()
        self.to.finish(folder / _UNFINISHED)
        # They all go first, so that a kill cannot leave old files among new ones.
        for path in (*stale, *(folder / name for name in names)):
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

    def _require_one_recipe(self, manifests: list[Manifest]) -> None:
        """Raise InputError unless the outputs share a recipe that the format takes."""
        recipes = sorted({manifest.recipe["name"] for manifest in manifests})
        if len(recipes) > 1:
            raise InputError(
                f"This mixture has the recipes {' and '.join(recipes)}, whose documents do not fit "
                "in one dataset. Export each output by itself."
            )
        if self.format in TRAINER_FORMATS:
            allowed = TRAINER_FORMATS[self.format].recipes
            if recipes[0] not in allowed:
                raise InputError(
                    f"--format {self.format} takes an output of --recipe {' or '.join(allowed)}, "
                    f"and this one was made by {recipes[0]}. --format jsonl takes any."
                )

    def _converted(self, rows: Iterator[Row], name: str, source: RowSource) -> Iterator[Row]:
        """Yield the rows of the output `name` as the format's trainer reads them."""
        convert = TRAINER_FORMATS[self.format].convert
        for index, row in enumerate(rows):
            try:
                yield convert(row, source)
            except RecordError as error:
                raise InputError(
                    f"{self.format} cannot take row {index:,} of {name}'s {source.split} split: "
                    f"{error}. Change or leave out such records with --map, or give --format jsonl."
                ) from None

    def _rows(self, sources: dict[str, OutputDocuments], split: str) -> Iterator[Row]:
        """Yield a split's rows from all the sources, as they are to be written."""
        used_names = [name for source in sources.values() for name in source.manifest.columns]
        source_column = step_column_name(SOURCE, used_names)
        streams = []
        for name, source in sources.items():
            info = source.manifest.splits.get(split)
            if info is None:
                continue
            if self.times_drawn and split == "train":
                rows = source.drawn_rows(split, self.times_drawn[name])
                length = int(self.times_drawn[name].sum())
            else:
                rows = source.rows(split)
                length = info.repeats.rows if info.repeats else info.kept
            if self.format in TRAINER_FORMATS:
                rows = self._converted(rows, name, RowSource(source.manifest, split))
            if self.is_mixture:
                rows = _with_source(rows, source_column, name)
            streams.append((rows, length))
        for index, row in enumerate(_interleaved(streams)):
            if self.format == "verl":  # it tells its prompts apart by this number
                row = row | {"extra_info": row["extra_info"] | {"index": index}}
            yield row

    def _layout(self, sources: dict[str, OutputDocuments], splits: list[str]) -> ShardLayout:
        """Read all the rows once, for their schema and their shards."""
        layout = ShardLayout(math.inf if self.format in TRAINER_FORMATS else self.shard_bytes)
        for split in splits:
            layout.add_split(split, self._rows(sources, split))
            if not layout.shard_rows[split]:
                log.warning("The %s split is empty, and gets no file.", split)
        for name in sorted(layout.mixed_columns):
            log.warning("The values of %r have several types, so they are written as text.", name)
        return layout

    def _shard_names(self, split: str, count: int) -> list[str]:
        if self.format in TRAINER_FORMATS:
            return [f"{split}.{self._suffix}"]
        return [f"{split}-{number:05d}-of-{count:05d}.{self.format}" for number in range(count)]

    def _descriptions(
        self, manifests: list[Manifest], schema: pa.Schema, shards: ShardsBySplit
    ) -> dict[str, str]:
        """Return the texts of the card and of any trainer's settings, by their file names."""
        card = {"README.md": dataset_card(manifests, schema, shards)}
        if self.format not in TRAINER_FORMATS:
            return card
        held_out = {
            split
            for manifest in manifests
            for split, info in manifest.splits.items()
            if info.is_for_evaluation
        }
        files = [
            ExportedFile(name, self.to.full_name_of(self.to.path / name), split, split in held_out)
            for split, names in shards.items()
            for name in names
        ]
        settings = TRAINER_FORMATS[self.format].settings
        return settings(manifests[0].recipe["name"], schema.names, files) | card

    def write(self, paths: dict[str, Path]) -> Iterator[tuple[str, int]]:
        """Export outputs, which come by their names. Yield each file's name and size."""
        opened = {name: self._open(path) for name, path in paths.items()}
        manifests = [manifest for _, manifest in opened.values()]
        self._require_one_recipe(manifests)
        known = list(dict.fromkeys(split for manifest in manifests for split in manifest.splits))
        for name in self.splits:
            if name not in known:
                raise unknown("split", name, known)
        splits = self.splits or known

        with tempfile.TemporaryDirectory(prefix="prepkit-") as scratch:
            sources = {
                name: OutputDocuments(output, manifest, Path(scratch))
                for name, (output, manifest) in opened.items()
            }
            layout = self._layout(sources, splits)
            shards = {
                split: dict(zip(self._shard_names(split, len(counts)), counts, strict=True))
                for split, counts in layout.shard_rows.items()
                if counts
            }
            descriptions = self._descriptions(manifests, layout.schema, shards)
            shard_names = [name for names in shards.values() for name in names]
            self._make_room([*descriptions, *shard_names], splits)
            write_shard = write_jsonl if self._suffix == "jsonl" else write_parquet
            for split, row_counts in shards.items():
                rows = map(layout.conformed, self._rows(sources, split))
                for name, row_count in row_counts.items():
                    with new_file(self.to.path / name) as draft:
                        write_shard(draft, islice(rows, row_count), layout.schema)
                    yield self.to.finish(self.to.path / name)
        for name, text in descriptions.items():
            yield self.to.write_text(self.to.path / name, text)
        self.to.remove(self.to.path / _UNFINISHED)
