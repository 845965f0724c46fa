"""What the report says of outputs. Counts come from manifests, and the rest from a few parts."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prepkit.errors import InputError, explain
from prepkit.kernels.columns import Array
from prepkit.loading.mapped_columns import MappedColumn
from prepkit.loading.stored import StoredSplit
from prepkit.loading.views import View, open_view
from prepkit.loading.views.packed import why_not_packable
from prepkit.review.dropped import Dropped, first_dropped
from prepkit.review.facts import (
    PARTS_MEASURED,
    DecodedRow,
    Facts,
    facts_of,
    lengths_in,
    main_split,
    random_indices,
)
from prepkit.review.report.plots import (
    Bars,
    Histogram,
    histogram,
    largest,
    padding_by_packer,
    tokens_by_value,
)
from prepkit.review.report.scores import ScoreBar, score_bars
from prepkit.review.samples import Decode, find_tokenizer, samples_of, text_samples, texts_of
from prepkit.sources.origins import is_cheap_to_read
from prepkit.steps import RULES
from prepkit.store.index import brief_manifest
from prepkit.store.manifest import Manifest, added_up, trained_tokens, unknown_share
from prepkit.store.parts import read_receipt
from prepkit.store.paths import OutputDir, PartDir
from prepkit.tokenize.references import Reference, StandIn

log = logging.getLogger("prepkit")

MAX_DETAILED = 100  # outputs that get a section of their own
# These keep a report quick, however large its outputs are.
_MAX_PARTS_IN_ALL = 256
_MAX_PARTS_FOR_EXAMPLES = 8  # of each split
_MAX_PIECES_PACKED = 20_000
_MAX_ROWS_GROUPED = 200_000
_MAX_TOKENS_COMPARED = 20_000
_EXAMPLES_PER_REASON = 2
_SAMPLE_ROWS = 3

_LoadedTokenizers = dict[str, tuple[Reference, list[int]]]  # with their special ids, by digest


class DropCount(NamedTuple):
    """How many records were dropped for one reason, and how many were left after it."""

    reason: str
    dropped: int
    left: int


class TokenizerFigures(NamedTuple):
    """How well one tokenizer suits a dataset."""

    tokenizer: str
    tokens: int
    bytes_per_token: float | None
    unknown_share: float


class TokenizerComparison(NamedTuple):
    """The tokenizers of one dataset, side by side."""

    tokenizers: list[TokenizerFigures]
    sampled_bytes: int  # of the text that each of them encoded


@dataclass
class OutputSection:
    """All that the page shows of one output. What needs its parts is filled in bit by bit."""

    name: str
    folder: OutputDir
    manifest: Manifest
    split: str  # the one whose rows are measured and shown
    facts: Facts | None = None
    training_rows: int = 0  # of that split
    parts: int = 0
    parts_measured: int = 0
    parts_searched: int = 0  # for examples
    problem: str | None = None  # why the rest could not be filled in
    histogram: Histogram | None = None
    packing: Bars = field(default_factory=list)
    rows_packed: int = 0
    by_column: dict[str, Bars] = field(default_factory=dict)
    rows_grouped: int = 0
    examples: list[Dropped] = field(default_factory=list)
    samples: list[DecodedRow] = field(default_factory=list)
    tokenizer: Reference | None = None
    texts: list[str] = field(default_factory=list)  # some rows, decoded

    def total(self, name: str) -> int:
        """Add up one of the splits' counts, such as "records"."""
        return sum(getattr(info, name) for info in self.manifest.splits.values())

    @property
    def unknown_share(self) -> float:
        return unknown_share(self.manifest.splits.values())

    @property
    def drop_counts(self) -> list[DropCount]:
        """The drops of all splits together, in the order in which their rules are applied."""
        counts = added_up(info.dropped for info in self.manifest.splits.values())
        ranks = {name: rank for rank, name in enumerate(("malformed", "filtered", "empty", *RULES))}
        recipes_rank = ranks["min_tokens"] - 0.5  # a recipe's own reasons come just before that
        left = self.total("records")
        drop_counts = []
        for reason in sorted(counts, key=lambda reason: ranks.get(reason, recipes_rank)):
            left -= counts[reason]
            drop_counts.append(DropCount(reason, counts[reason], left))
        return drop_counts

    @property
    def scores(self) -> dict[str, list[ScoreBar]]:
        return score_bars(self.manifest)

    @property
    def labels(self) -> Bars:
        return largest(self.manifest.splits[self.split].label_counts)


class ReportContents(NamedTuple):
    """All that the page shows of its outputs."""

    outputs: list[OutputSection]
    tokens: dict[str, Bars]  # of the training splits: by tokenizer, then by dataset
    comparisons: dict[str, TokenizerComparison]  # by dataset


def _add_packing(output: OutputSection, lengths: Array, seq_len: int) -> None:
    """Try the packers on as many random rows as give about _MAX_PIECES_PACKED pieces."""
    indices = random_indices(len(lengths), _MAX_PIECES_PACKED)
    pieces_so_far = np.cumsum(np.ceil(lengths[indices] / seq_len))
    output.rows_packed = max(int(pieces_so_far.searchsorted(_MAX_PIECES_PACKED)), 1)
    in_stored_order = np.sort(indices[: output.rows_packed])
    output.packing = padding_by_packer(lengths[in_stored_order], seq_len)


def _add_plots(output: OutputSection, view: View, batches: list[pa.RecordBatch]) -> None:
    """Fill in the plots of the rows' lengths, their packing and their kept columns."""
    lengths = lengths_in(batches)
    output.histogram = histogram(lengths, view.seq_len)
    if not why_not_packable(view):
        _add_packing(output, lengths, view.seq_len)
    kept = [name for name, column in view.stored_columns.items() if column.meaning == "kept"]
    if kept:
        rows = np.arange(0, len(lengths), step=ceil(len(lengths) / _MAX_ROWS_GROUPED))
        table = pa.Table.from_batches(batches).select(kept).take(rows)
        output.by_column = {name: tokens_by_value(table[name], lengths[rows]) for name in kept}
        output.rows_grouped = len(table)


def _decode_first_rows(
    batches: list[pa.RecordBatch], tokenizer: Reference, special_ids: list[int]
) -> list[str]:
    """Return the first rows of each sampled part as text, without special tokens."""
    texts = []
    for batch in batches:
        column = MappedColumn(batch["input_ids"])
        tokens_left = _MAX_TOKENS_COMPARED // len(batches)
        for row in range(batch.num_rows):
            cell = column.cell(row)
            ids = cell[0] if isinstance(cell, list) else cell  # of several choices, the first
            ids = ids[:tokens_left]
            texts.append(tokenizer.decode(ids[~np.isin(ids, special_ids)].tolist()))
            tokens_left -= len(ids)
            if tokens_left <= 0:
                break
    return texts


def _parts_to_search(output: OutputSection, max_parts: int) -> list[tuple[str, PartDir]]:
    """Return the first few parts of each split that has dropped anything."""
    parts = []
    for split, info in output.manifest.splits.items():
        stored = StoredSplit(output.folder, split, info, output.manifest.fingerprint)
        if info.dropped:
            count = min(stored.part_count, max(max_parts, 3), _MAX_PARTS_FOR_EXAMPLES)
            parts += [(split, stored.part(number)) for number in range(count)]
    return parts


def _first_rows(view: View, split: str, decode: Decode) -> list[DecodedRow]:
    """Return the first training rows, with their files and lines if those are quick to find."""
    rows = range(min(len(view), _SAMPLE_ROWS))
    first_part = view.stored.part(view.stored.part_at(0)[0])
    receipt = read_receipt(first_part)
    if receipt and is_cheap_to_read(receipt.slice, receipt.lines):
        return samples_of(view, split, rows, decode)
    return [
        DecodedRow(split, row, origin="", texts=texts_of(view, row, decode), origins=[])
        for row in rows
    ]


def _fill_in(output: OutputSection, max_parts: int, tokenizers: _LoadedTokenizers) -> None:
    """Add to a section what only the output's parts can tell, from up to `max_parts` of them."""
    folder = output.folder
    manifest = output.manifest
    split = output.split
    output.facts = facts_of(folder, manifest, split, damage=None, max_parts=max_parts)
    searched = _parts_to_search(output, max_parts)
    output.examples = first_dropped(searched, manifest, _EXAMPLES_PER_REASON)
    output.parts_searched = len(searched)
    if manifest.layout == "text":
        output.samples = text_samples(folder, manifest, split, range(_SAMPLE_ROWS))
        return

    view = open_view(folder, manifest, split)
    batches = view.stored.sample_of_parts(max_parts)
    output.parts = view.stored.part_count
    output.parts_measured = min(len(batches), max_parts)
    output.training_rows = len(view)
    _add_plots(output, view, batches)

    if manifest.tokenizer.digest not in tokenizers:
        tokenizers[manifest.tokenizer.digest] = find_tokenizer(folder, manifest, named=None)
    tokenizer, special_ids = tokenizers[manifest.tokenizer.digest]
    output.tokenizer = tokenizer
    output.samples = _first_rows(view, split, tokenizer.decode)
    if not isinstance(tokenizer, StandIn):
        output.texts = _decode_first_rows(batches, tokenizer, special_ids)


def _compare_tokenizers(outputs: list[OutputSection]) -> TokenizerComparison:
    """Have the tokenizers of one dataset's outputs all encode the same text."""

    def decoding_loss(output: OutputSection) -> tuple[bool, float, bool]:
        # A causal model's tokenizer is the likeliest to keep case and spacing.
        return not output.texts, output.unknown_share, output.manifest.tokenizer.family != "causal"

    texts = min(outputs, key=decoding_loss).texts
    text_bytes = sum(len(text.encode(errors="replace")) for text in texts)
    figures = []
    for output in outputs:
        rows = output.tokenizer.encode(texts) if output.tokenizer and output.texts else []
        sampled_tokens = sum(len(row) for row in rows)
        figures.append(
            TokenizerFigures(
                tokenizer=output.manifest.model,
                tokens=output.total("tokens"),
                bytes_per_token=text_bytes / sampled_tokens if sampled_tokens else None,
                unknown_share=output.unknown_share,
            )
        )
    return TokenizerComparison(figures, text_bytes)


def _new_sections(folders: list[OutputDir]) -> list[OutputSection]:
    """Return a section for each output, named MODEL/TASK, or by its path if those names clash."""
    manifests = {folder: brief_manifest(folder) for folder in folders}
    names = {folder: f"{manifest.model}/{manifest.task}" for folder, manifest in manifests.items()}
    if len(set(names.values())) < len(names):
        names = {folder: str(folder.root) for folder in manifests}
    return [
        OutputSection(names[folder], folder, manifest, main_split(manifest))
        for folder, manifest in manifests.items()
    ]


def report_contents(folders: list[OutputDir]) -> ReportContents:
    """Gather what the report shows of these outputs. One that is damaged is shown in part."""
    outputs = _new_sections(folders)
    max_parts = min(max(_MAX_PARTS_IN_ALL // len(outputs), 2), PARTS_MEASURED)
    tokenizers: _LoadedTokenizers = {}
    for output in outputs[:MAX_DETAILED]:
        try:
            _fill_in(output, max_parts, tokenizers)
        except (InputError, OSError) as error:
            output.problem = explain(error)
            log.warning("The report on %s is incomplete. %s", output.name, output.problem)

    tokens_by_model = defaultdict[str, Counter[str]](Counter)
    outputs_by_task = defaultdict(list)
    for output in outputs:
        manifest = output.manifest
        if manifest.layout == "text":
            continue
        if tokens := trained_tokens(manifest.splits.values()):
            tokens_by_model[manifest.model][manifest.task] += tokens
        outputs_by_task[manifest.task].append(output)
    return ReportContents(
        outputs,
        tokens={model: largest(tokens) for model, tokens in tokens_by_model.items()},
        comparisons={
            task: _compare_tokenizers(task_outputs)
            for task, task_outputs in outputs_by_task.items()
            if len(task_outputs) > 1 and task_outputs[0].facts
        },
    )
