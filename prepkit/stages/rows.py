"""Turning a slice's records into rows, a batch at a time."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prepkit.curation.rules import MAX_TOKENS, MIN_TOKENS
from prepkit.errors import RecordError
from prepkit.kernels.columns import Array, as_numpy
from prepkit.kernels.minhash import utf8
from prepkit.plan.plan import PartTask
from prepkit.sources.fields.parsing import fields_of, parsed
from prepkit.sources.fields.usage import FieldTracker
from prepkit.sources.origins import EXCERPT_LENGTH
from prepkit.sources.read import Batch, SliceReader
from prepkit.sources.records import Record, Slice
from prepkit.sources.sampling import SKIPPED, Outcome, Selection, outcomes
from prepkit.stages.curate.verdicts import Verdicts
from prepkit.steps.map_function import load_mapper
from prepkit.steps.opened_files import Versions
from prepkit.store.manifest import Reading
from prepkit.store.parts import PartCounts
from prepkit.tokenize.encoder import Encoder

_EXAMPLES_A_CALL = 4096  # --map may make many of one record
_GLANCED_PIECES, _GLANCED_ROWS = 16, 256
Rows = tuple[pa.RecordBatch, Array]  # with the position in the slice of each row's record

DroppedRecord = tuple[int, str, str]  # a record that gave no row: its position, the reason, and why


class _Encoded(NamedTuple):
    rows: Rows
    sources: Array  # each row's example
    reasons: dict[int, tuple[str, str]]  # by record: why an example gave no row


class BatchResult(NamedTuple):
    """What one batch of records gave."""

    rows: list[Rows]
    losses: list[DroppedRecord]
    tally: PartCounts
    reading: Reading | None
    opened_files: Versions
    excerpts: dict[int, str]


def _groups(stream: Iterable[tuple[int, Outcome | None]]) -> Iterator[list[tuple[int, Outcome]]]:
    group, examples = list[tuple[int, Outcome]](), 0
    for position, outcome in stream:
        if outcome is not None:
            group.append((position, outcome))
            examples += len(outcome.examples)
            if examples >= _EXAMPLES_A_CALL:
                yield group
                group, examples = [], 0
    yield group


def tokens_by_record(rows: Rows) -> tuple[Array, Array]:
    """The records that have rows, and the tokens that are stored for each."""
    ids, starts = rows[0]["input_ids"], np.flatnonzero(np.diff(rows[1], prepend=-1))
    edges = np.append(starts, len(ids))
    while pa.types.is_large_list(ids.type):
        edges, ids = as_numpy(ids.offsets)[edges], ids.values
    return rows[1][starts], np.diff(edges)


class PartBuilder:
    """Turns batches of records into rows. Every record is kept, or is a DroppedRecord."""

    def __init__(self, unit: PartTask, encoder: Encoder, verdicts: Verdicts, careful: bool) -> None:
        split, recipe = unit.output.splits[unit.split], unit.recipe
        self._encoder, self._verdicts = encoder, verdicts
        self._selection, self._amounts = split.selection, split.amounts
        self._recipe = recipe.without_shortcuts() if careful else recipe
        self._ledger = FieldTracker(self._selection.roles) if unit.output.reading else None
        self._read = self._recipe.accounted(self._ledger) if self._ledger else self._recipe.read
        self._losses: list[DroppedRecord] = []

    def _out_of_bounds(self, rows: Rows) -> dict[int, tuple[str, str]]:
        least, most = self._amounts.min_tokens or 0, self._amounts.max_tokens or 1 << 62
        records, tokens = tokens_by_record(rows)
        is_out = (tokens < least) | (tokens > most)
        return {
            record: (MIN_TOKENS if count < least else MAX_TOKENS, f"it has {count:,} tokens")
            for record, count in zip(records[is_out].tolist(), tokens[is_out].tolist(), strict=True)
        }

    def _encode(self, examples: list[Any], owners: Array) -> _Encoded:
        encoder, info = self._encoder, self._encoder.staged.info
        tally, encoder.tally = encoder.tally, PartCounts()
        encoded = self._recipe.encode(examples, encoder)
        sources = np.array(encoded.origins, np.int64)
        rows = encoded.batch(self._recipe.columns(info), info), owners[sources]
        reasons = {int(owners[at]): (reason, "") for at, reason in encoded.dropped.items()}
        own, encoder.tally = encoder.tally, tally
        if out := self._out_of_bounds(rows):  # the others again, so that only they are counted
            others = np.flatnonzero(~np.isin(owners, list(out)))
            again = self._encode([examples[at] for at in others.tolist()], owners[others])
            return _Encoded(again.rows, others[again.sources], reasons | out)
        tally.add(own)
        return _Encoded(rows, sources, reasons)

    def one_by_one(self, group: list[tuple[int, Outcome]]) -> Rows:
        tally = self._encoder.tally
        examples = [e for _, outcome in group for e in outcome.examples if e is not None]
        owners = [at for at, outcome in group for e in outcome.examples if e is not None]
        (table, origins), sources, reasons = self._encode(examples, np.array(owners, np.int64))
        kept = set(origins.tolist())
        tally.kept += len(kept)
        samples = sum(len(outcome.examples) for at, outcome in group if at in kept)
        tally.counts["dropped_samples"] += samples - len(set(sources))  # --map may give several
        for position, outcome in group:
            if outcome.skipped:
                self._losses.append((position, SKIPPED, outcome.skipped))
            elif not outcome.examples:
                self._losses.append((position, "filtered", "--map gave nothing for it"))
            elif position not in kept:
                self._losses.append((position, *reasons.get(position, ("empty", ""))))
        pairs = (pair for _, o in group if o.kept for pair in zip(o.examples, o.kept, strict=True))
        cells = [own for example, own in pairs if example is not None]
        for place, column in enumerate(self._selection.kept):
            values = column.column([cells[index][place] for index in sources.tolist()])
            table = table.append_column(column.name, values)
        return table, origins

    def _at_once(self, records: list[Record], positions: Array) -> Rows | None:
        """The usual case: each record is good, and is one example or none."""
        selection = self._selection
        if selection.mapper or selection.holdout or selection.kept:
            return None
        if (fields := parsed(records)) is None:
            return None
        try:
            examples = self._recipe.read_all(fields, self._ledger)
        except RecordError:
            self._take_reading()  # they are read again
            return None
        owners = positions[[example is not None for example in examples]]
        if len(owners) < len(examples):
            examples = [example for example in examples if example is not None]
        rows, _, reasons = self._encode(examples, owners)
        lost = positions[~np.isin(positions, rows[1], kind="table")].tolist()
        self._encoder.tally.kept += len(positions) - len(lost)
        self._losses += [(position, *reasons.get(position, ("empty", ""))) for position in lost]
        return rows

    def _take_reading(self) -> Reading | None:
        """With the forms that were counted since the last time."""
        if not self._ledger:
            return None
        reading = self._ledger.reading()
        self._ledger.forms.clear()
        return reading

    def _excerpts(self, batch: Batch) -> dict[int, str]:
        """Return the start of each dropped record's text, as --map left it."""
        positions = self._verdicts.dropped_for_their_text(batch.start, len(batch.records)).tolist()
        positions += [at for at, reason, _ in self._losses if reason not in (SKIPPED, "filtered")]
        records = (batch.records[position - batch.start] for position in positions)
        selection = Selection(self._selection.mapper, skip_bad=True)
        texts = outcomes(records, selection, self._recipe.text)
        return {
            position: utf8("\n\n".join(outcome.examples)[:EXCERPT_LENGTH]).decode(errors="replace")
            for position, outcome in zip(positions, texts, strict=True)
            if outcome
        }

    def make(self, batch: Batch) -> BatchResult:
        self._encoder.tally, self._losses = PartCounts(), []
        records, positions = batch.records, self._verdicts.staying(batch.start, len(batch.records))
        if len(positions) < len(records):
            records = [records[at] for at in (positions - batch.start).tolist()]
        if rows := self._at_once(records, positions):
            made = [rows]
        else:
            stream = outcomes(records, self._selection, self._read, self._recipe.shared)
            made = list(map(self.one_by_one, _groups(zip(positions.tolist(), stream, strict=True))))
        mapper = self._selection.mapper
        excerpts = self._excerpts(batch) if mapper else {}
        opened = load_mapper(mapper).watch.take() if mapper else {}
        reading = self._take_reading()
        return BatchResult(made, self._losses, self._encoder.tally, reading, opened, excerpts)

    def glance(self, slice_: Slice, cuts: Path) -> Reading | None:
        """Of a table only the columns in use are read, so the others are seen in its first rows."""
        is_partial = self._ledger and self._selection.columns(self._recipe.fields)
        for piece in slice_.pieces[:_GLANCED_PIECES] if is_partial else ():
            if piece.file.format in ("parquet", "arrow"):
                rows = min(slice_.limit or _GLANCED_ROWS, _GLANCED_ROWS)
                for record in islice(SliceReader(Slice((piece,)), None, cuts), rows):
                    with suppress(RecordError):
                        self._read(fields_of(record))
        return self._take_reading()
