"""What the report says of outputs. Counts come from manifests, and the rest from a few parts."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prepkit.errors import InputError, explain
from prepkit.kernels.columns import Array
from prepkit.loading.order import permute
from prepkit.loading.packing import PACKERS, pieces_of
from prepkit.loading.stored import Column, StoredSplit
from prepkit.loading.views import View, open_view
from prepkit.loading.views.packed import why_not_packable
from prepkit.review.dropped import Dropped, first_dropped
from prepkit.review.facts import (
    PARTS_MEASURED,
    Facts,
    Sample,
    binned,
    facts_of,
    lengths_in,
    main_split,
)
from prepkit.review.report.scores import ScoreBar, score_bars
from prepkit.review.samples import find_tokenizer, samples_of, text_samples, texts_of
from prepkit.sources.origins import is_cheap_to_read
from prepkit.steps import RULES
from prepkit.store.index import brief_manifest
from prepkit.store.manifest import Manifest, added_up, trained_tokens, unknown_share
from prepkit.store.parts import read_receipt
from prepkit.store.paths import OutputDir
from prepkit.tokenize.references import Reference, StandIn

log = logging.getLogger("prepkit")

MAX_DETAILED = 100  # outputs
_PARTS_IN_ALL, _PARTS_FOR_EXAMPLES = 256, 8
_EXAMPLES, _SAMPLE_ROWS, _MAX_BARS, _BINS = 2, 3, 12, 40
_PIECES_PACKED, _ROWS_GROUPED, _TOKENS_COMPARED = 20_000, 200_000, 20_000

Bars = list[tuple[str, float]]


class Histogram(NamedTuple):
    """Places are shares of the plot's width."""

    bins: list[tuple[int, int, int]]  # the shortest, the longest, and their rows
    cut_off: float
    is_logarithmic: bool
    ticks: list[tuple[float, int]]


class Rule(NamedTuple):
    reason: str
    dropped: int
    left: int


class Compared(NamedTuple):
    tokenizer: str
    tokens: int
    bytes_a_token: float | None
    unknown_share: float


@dataclass
class Output:
    name: str
    folder: OutputDir
    manifest: Manifest
    facts: Facts | None = None
    split: str = ""
    training_rows: int = 0  # of that split
    parts: int = 0
    parts_measured: int = 0
    parts_searched: int = 0  # for examples
    problem: str | None = None
    histogram: Histogram | None = None
    packing: Bars = field(default_factory=list)
    rows_packed: int = 0
    by_column: dict[str, Bars] = field(default_factory=dict)
    rows_grouped: int = 0
    examples: list[Dropped] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    tokenizer: Reference | None = None
    texts: list[str] = field(default_factory=list)  # some rows, decoded

    def total(self, name: str) -> int:
        return sum(getattr(info, name) for info in self.manifest.splits.values())

    @property
    def unknown_share(self) -> float:
        return unknown_share(self.manifest.splits.values())

    @property
    def rules(self) -> list[Rule]:
        """In the order in which they are applied, over all splits."""
        counts = added_up(info.dropped for info in self.manifest.splits.values())
        order = {reason: at for at, reason in enumerate(("malformed", "filtered", "empty", *RULES))}
        left, found = self.total("records"), []
        for reason in sorted(
            counts, key=lambda reason: order.get(reason, order["min_tokens"] - 0.5)
        ):
            left -= counts[reason]
            found.append(Rule(reason, counts[reason], left))
        return found

    @property
    def scores(self) -> dict[str, list[ScoreBar]]:
        return score_bars(self.manifest)

    @property
    def labels(self) -> Bars:
        return largest(self.manifest.splits[self.split].label_counts)


class Survey(NamedTuple):
    outputs: list[Output]
    tokens: dict[str, Bars]  # of the training splits: by tokenizer, then by dataset
    compared: dict[str, list[Compared]]  # by dataset
    bytes_compared: dict[str, int]


def largest(amounts: dict[str, int]) -> Bars:
    ranked = sorted(amounts.items(), key=itemgetter(1), reverse=True)
    if len(ranked) <= _MAX_BARS:
        return list(ranked)
    rest = ranked[_MAX_BARS - 1 :]
    return [*ranked[: _MAX_BARS - 1], (f"{len(rest):,} others", sum(n for _, n in rest))]


def histogram(lengths: Array, seq_len: int) -> Histogram:
    edges, found, is_logarithmic = binned(lengths, seq_len, _BINS)
    if edges[-1] < seq_len:  # an empty bin, so that the plot shows the cut-off
        edges, found = np.append(edges, seq_len), np.append(found, 0)
    counts = found.tolist()
    bins = list(
        zip(
            [int(min(lengths.min(), edges[0])), *(edges[:-1] + 1).tolist()],
            edges.tolist(),
            counts,
            strict=True,
        )
    )
    ticks = [
        ((at + 1) / len(bins), bins[at][1])
        for at in range(len(bins) - 1, 0, -max(len(bins) // 5, 1))
    ]
    return Histogram(
        bins, (int(edges.searchsorted(seq_len)) + 1) / len(bins), is_logarithmic, ticks
    )


def _packing(lengths: Array, seq_len: int) -> Bars:
    """The share of padding."""
    pieces, found = pieces_of(lengths, seq_len), list[tuple[str, float]]()
    for name, packer in PACKERS.items():
        rows = np.concatenate(list(packer(lambda: [pieces], seq_len))).max() + 1
        found.append((name, float(1 - lengths.sum() / (rows * seq_len))))
    return found


def _tokens_by(values: pa.ChunkedArray, lengths: Array) -> Bars:
    """Nothing for a column such as an id, in which nearly every row has a value of its own."""
    if pa.types.is_nested(values.type):
        return []
    names = values.to_pylist()
    distinct = len(set(names))
    if distinct > _MAX_BARS and pa.types.is_floating(values.type):
        numbers = np.array(names, float)
        is_known = np.isfinite(numbers)
        sums, edges = np.histogram(numbers[is_known], _MAX_BARS - 2, weights=lengths[is_known])
        bars = [
            (f"{a:.4g} to {b:.4g}", int(n)) for a, b, n in zip(edges, edges[1:], sums, strict=False)
        ]
        return [*bars, *[("(none)", int(lengths[~is_known].sum()))] * (not is_known.all())]
    if distinct > max(_MAX_BARS, 0.9 * len(names)):
        return []
    tokens = Counter[str]()
    for name, length in zip(names, lengths.tolist(), strict=True):
        tokens["(none)" if name is None else str(name)] += length
    return largest(tokens)


def _measure(output: Output, view: View, batches: list[pa.RecordBatch]) -> None:
    lengths = lengths_in(batches)
    output.histogram = histogram(lengths, view.seq_len)
    if not why_not_packable(view):
        drawn = permute(np.arange(min(len(lengths), _PIECES_PACKED)), len(lengths), 0, 0)
        output.rows_packed = max(
            int(np.cumsum(-(-lengths[drawn] // view.seq_len)).searchsorted(_PIECES_PACKED)), 1
        )
        output.packing = _packing(lengths[np.sort(drawn[: output.rows_packed])], view.seq_len)
    if kept := [name for name, column in view.stored_columns.items() if column.meaning == "kept"]:
        step = -(-len(lengths) // _ROWS_GROUPED)
        table = pa.Table.from_batches(batches).select(kept).take(np.arange(0, len(lengths), step))
        output.by_column = {name: _tokens_by(table[name], lengths[::step]) for name in kept}
        output.rows_grouped = len(table)


def _decoded(batches: list[pa.RecordBatch], tokenizer: Reference, control: list[int]) -> list[str]:
    """The first rows of each sampled part, without special tokens."""
    texts = []
    for batch in batches:
        column, room = Column(batch["input_ids"]), _TOKENS_COMPARED // len(batches)
        for row in range(batch.num_rows):
            cell = column.cell(row)
            ids = (cell[0] if isinstance(cell, list) else cell)[:room]
            texts.append(tokenizer.decode(ids[~np.isin(ids, control)].tolist()))
            if (room := room - len(ids)) <= 0:
                break
    return texts


def _look_into(
    output: Output, parts: int, tokenizers: dict[str, tuple[Reference, list[int]]]
) -> None:
    folder, manifest, split = output.folder, output.manifest, output.split
    output.facts = facts_of(folder, manifest, split, None, parts)
    searched = []
    for name, info in manifest.splits.items():
        stored = StoredSplit(folder, name, info, manifest.fingerprint)
        first = min(stored.part_count, max(parts, 3), _PARTS_FOR_EXAMPLES) * bool(info.dropped)
        searched += [(name, stored.part(number)) for number in range(first)]
    output.examples, output.parts_searched = (
        first_dropped(searched, manifest, _EXAMPLES),
        len(searched),
    )

    if manifest.layout == "text":
        output.samples = text_samples(folder, manifest, split, range(_SAMPLE_ROWS))
        return
    view = open_view(folder, manifest, split)
    batches, output.parts = view.stored.spread(parts), view.stored.part_count
    output.parts_measured, output.training_rows = min(len(batches), parts), len(view)
    _measure(output, view, batches)
    if manifest.tokenizer.digest not in tokenizers:
        tokenizers[manifest.tokenizer.digest] = find_tokenizer(folder, manifest, None)
    output.tokenizer, control = tokenizers[manifest.tokenizer.digest]
    decode, rows = output.tokenizer.decode, range(min(len(view), _SAMPLE_ROWS))
    receipt = read_receipt(view.stored.part(view.stored.part_at(0)[0]))
    if receipt and is_cheap_to_read(receipt.slice, receipt.lines):
        output.samples = samples_of(view, split, rows, decode)
    else:
        output.samples = [Sample(split, row, "", texts_of(view, row, decode), []) for row in rows]
    if not isinstance(output.tokenizer, StandIn):
        output.texts = _decoded(batches, output.tokenizer, control)


def _compare(outputs: list[Output]) -> tuple[list[Compared], int]:
    """Each tokenizer encodes the same text: the rows of the one that loses least of it."""
    texts = min(
        outputs,
        key=lambda o: (not o.texts, o.unknown_share, o.manifest.tokenizer.family != "causal"),
    ).texts
    size, found = sum(len(text.encode(errors="replace")) for text in texts), []
    for output in outputs:
        rows = output.tokenizer.encode(texts) if output.tokenizer and output.texts else []
        tokens = sum(map(len, rows))
        own = output.total("tokens"), size / tokens if tokens else None, output.unknown_share
        found.append(Compared(output.manifest.model, *own))
    return found, size


def survey(folders: list[OutputDir]) -> Survey:
    manifests = {folder: brief_manifest(folder) for folder in folders}
    names = {folder: f"{own.model}/{own.task}" for folder, own in manifests.items()}
    are_distinct = len(set(names.values())) == len(names)
    outputs = [
        Output(
            names[folder] if are_distinct else str(folder.root), folder, own, split=main_split(own)
        )
        for folder, own in manifests.items()
    ]
    parts = min(max(_PARTS_IN_ALL // len(outputs), 2), PARTS_MEASURED)
    tokenizers = dict[str, tuple[Reference, list[int]]]()
    for output in outputs[:MAX_DETAILED]:
        try:
            _look_into(output, parts, tokenizers)
        except (InputError, OSError) as error:
            output.problem = explain(error)
            log.warning("The report on %s is not whole. %s", output.name, output.problem)
    by_model, by_task = defaultdict[str, Counter[str]](Counter), defaultdict(list)
    for output in (output for output in outputs if output.manifest.layout != "text"):
        if tokens := trained_tokens(output.manifest.splits.values()):
            by_model[output.manifest.model][output.manifest.task] += tokens
        by_task[output.manifest.task].append(output)
    compared = {task: _compare(own) for task, own in by_task.items() if own[1:] and own[0].facts}
    return Survey(
        outputs,
        {model: largest(tokens) for model, tokens in by_model.items()},
        {task: own for task, (own, _) in compared.items()},
        {task: size for task, (_, size) in compared.items()},
    )
