"""The records that gave an output no row, each beside what caused that."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from prepkit.errors import DamagedError, unknown
from prepkit.recipes import AnyRecipe
from prepkit.sources.origins import RecordLocation, UsedText, find_records, is_cheap_to_read
from prepkit.sources.parts import excerpt_of
from prepkit.steps import RULES
from prepkit.store import older
from prepkit.store.drops import Cause, Drop, read_drops
from prepkit.store.manifest import Manifest
from prepkit.store.parts import Receipt, read_receipt
from prepkit.store.paths import OutputDir, PartDir

log = logging.getLogger("prepkit")

_LOOKUP_BATCH_SIZE = 100_000  # the sources are read once for this many dropped records
_NOT_LOOKED_UP = RecordLocation(origin="a record that was not looked up", excerpt="")


class _ListedDrop(NamedTuple):
    """A dropped record as its part lists it, with what it takes to find it in the source."""

    split: str
    slice: str  # as JSON, so that it can be a key
    lines: tuple[int, int] | None  # of the slice's first and last record, if its file was cut
    drop: Drop


class Dropped(Struct, frozen=True, omit_defaults=True):
    """A dropped record as the user sees it. The fields are those of `dropped --json`."""

    split: str
    reason: str
    origin: str  # its file and line
    because: str  # the kept record, the benchmark's item, or the rule
    text: str
    kept_in: str | None = None  # for a duplicate: the kept record's dataset and split
    kept_text: str | None = None
    similarity: float | None = None

    @property
    def why(self) -> str:
        if self.kept_in:
            return f"it is {self.similarity:.0%} like {self.because}, in {self.kept_in}"
        return self.because


def chosen_reasons(named: list[str], present: Collection[str]) -> list[str]:
    """Return those of an output's reasons that the user named, by themselves or by their rule.

    If none is named, all are chosen.
    """
    known = dict.fromkeys((*present, *RULES, *RULES.values(), "empty", "malformed", "filtered"))
    for name in named:
        if name not in known:
            raise unknown("reason", name, known)
    if not named:
        return list(present)
    return [reason for reason in present if reason in named or RULES.get(reason) in named]


def _drops_of(part: PartDir, receipt: Receipt, manifest: Manifest) -> list[Drop]:
    if receipt.drops_size:
        return read_drops(part.drops)
    if not receipt.dropped:
        return []
    drops = older.dropped_records(part, receipt, manifest)
    if drops is None:
        log.warning(
            "An earlier release built %s, and listed no drops. Prepare it again.", part.root
        )
        return []
    return drops


def _list_drops(
    parts: Iterable[tuple[str, PartDir]], manifest: Manifest, reasons: set[str]
) -> Iterator[_ListedDrop]:
    """Yield what these parts, each given with its split, dropped for any of these reasons."""
    for split, part in parts:
        receipt = read_receipt(part)
        if receipt is None:
            raise DamagedError(f"{part.root} has lost a file. Run the command that made it again.")
        if reasons.isdisjoint(receipt.dropped):
            continue
        slice_ = json.dumps(receipt.slice)
        for drop in _drops_of(part, receipt, manifest):
            if drop.reason in reasons:
                yield _ListedDrop(split, slice_, receipt.lines, drop)


def _excerpt_reader(recipe: dict[str, Any] | None) -> UsedText | None:
    """Return a function that gives the start of the text that a stored recipe takes of a record."""
    try:
        reader = msgspec.convert(recipe, AnyRecipe).as_reader()
    except msgspec.ValidationError:  # then which fields it used is not known
        return None
    return lambda fields: excerpt_of(reader.parts(fields))


def _is_duplicate(drop: Drop) -> bool:
    """Return whether a drop has an original. Then `because` is a Cause, and `place` a position."""
    return drop.place >= 0


def _look_up(
    listed: list[_ListedDrop], manifest: Manifest, *, only_cheap: bool = False
) -> Iterator[Dropped]:
    """Find dropped records again in their sources, and the originals of the duplicates.

    What a rewrite was to change is never quoted from the source. With `only_cheap`, a slice that
    is remote or slow to read is passed by.
    """
    causes_as_json = {entry.drop.because for entry in listed if _is_duplicate(entry.drop)}
    causes = {text: msgspec.json.decode(text, type=Cause) for text in causes_as_json}
    slice_of_cause = {text: json.dumps(cause.slice) for text, cause in causes.items()}

    # These are by slice.
    lines = {entry.slice: entry.lines for entry in listed}
    readers = {slice_of_cause[text]: _excerpt_reader(causes[text].recipe) for text in causes}
    own_reader = None if older.is_rewritten(manifest) else _excerpt_reader(manifest.recipe)
    readers |= dict.fromkeys(lines, own_reader)
    positions = defaultdict[str, set[int]](set)
    for entry in listed:
        positions[entry.slice].add(entry.drop.position)
        if _is_duplicate(entry.drop):
            positions[slice_of_cause[entry.drop.because]].add(entry.drop.place)

    records = {}  # by slice and position
    for slice_, slice_positions in positions.items():
        stored_slice = json.loads(slice_)
        slice_lines = lines.get(slice_)
        if only_cheap and not is_cheap_to_read(stored_slice, slice_lines):
            records[slice_] = dict.fromkeys(slice_positions, _NOT_LOOKED_UP)
        else:
            reader = readers[slice_]
            records[slice_] = find_records(stored_slice, slice_positions, slice_lines, reader)

    for split, slice_, _, drop in listed:
        record = records[slice_][drop.position]
        text = drop.excerpt or record.excerpt
        if _is_duplicate(drop):
            cause = causes[drop.because]
            original = records[slice_of_cause[drop.because]][drop.place]
            yield Dropped(
                split,
                drop.reason,
                record.origin,
                because=original.origin,
                text=text,
                kept_in=f"{cause.dataset} {cause.split}",
                kept_text=original.excerpt or None,
                similarity=round(drop.value, 3),
            )
        else:
            because = drop.because
            if not math.isnan(drop.value):
                because = f"{drop.value:.4g} {because}"
            yield Dropped(split, drop.reason, record.origin, because or drop.reason, text)


def dropped_records(
    output: OutputDir, manifest: Manifest, splits: list[str], reasons: set[str], most: int | None
) -> Iterator[Dropped]:
    """Yield the records that these splits lost for these reasons: all, or the first `most`."""
    parts = (
        (split, output.part(split, part.name))
        for split in splits
        for part in manifest.splits[split].parts
    )
    listed = islice(_list_drops(parts, manifest, reasons), most)
    while batch := list(islice(listed, _LOOKUP_BATCH_SIZE)):
        yield from _look_up(batch, manifest)


def first_dropped(
    parts: list[tuple[str, PartDir]], manifest: Manifest, per_reason: int
) -> list[Dropped]:
    """Return a few records for each reason, from those parts whose source is quick to read."""
    reasons = {reason for info in manifest.splits.values() for reason in info.dropped}
    examples: dict[str, list[_ListedDrop]] = {reason: [] for reason in reasons}
    for split, part in parts:
        receipt = read_receipt(part)
        if not (receipt and is_cheap_to_read(receipt.slice, receipt.lines)):
            continue
        unfilled = {reason for reason in reasons if len(examples[reason]) < per_reason}
        for entry in _list_drops([(split, part)], manifest, unfilled):
            if len(examples[entry.drop.reason]) < per_reason:
                examples[entry.drop.reason].append(entry)
    listed = [entry for entries in examples.values() for entry in entries]
    return list(_look_up(listed, manifest, only_cheap=True))
