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
from prepkit.sources.origins import Found, UsedText, find_records, is_cheap_to_read
from prepkit.sources.parts import excerpt_of
from prepkit.steps import RULES
from prepkit.store import older
from prepkit.store.drops import Cause, Drop, read_drops
from prepkit.store.manifest import Manifest
from prepkit.store.parts import Receipt, read_receipt
from prepkit.store.paths import OutputDir, PartDir

log = logging.getLogger("prepkit")

_AT_ONCE = 100_000  # the sources are read once for so many


class Listed(NamedTuple):
    split: str
    slice: str  # as JSON
    lines: tuple[int, int] | None
    entry: Drop


class Dropped(Struct, frozen=True, omit_defaults=True):
    split: str
    reason: str
    origin: str
    because: str  # the kept record, the benchmark's item, or the rule
    text: str
    kept_in: str | None = None  # for a copy: the kept record's dataset and split
    kept_text: str | None = None
    similarity: float | None = None

    @property
    def why(self) -> str:
        if self.kept_in:
            return f"it is {self.similarity:.0%} like {self.because}, in {self.kept_in}"
        return self.because


def chosen_reasons(named: list[str], present: Collection[str]) -> list[str]:
    known = dict.fromkeys((*present, *RULES, *RULES.values(), "empty", "malformed", "filtered"))
    for name in named:
        if name not in known:
            raise unknown("reason", name, known)
    return [r for r in present if not named or r in named or RULES.get(r) in named]


def _entries(part: PartDir, receipt: Receipt, manifest: Manifest) -> list[Drop]:
    if receipt.drops_size or not receipt.dropped:
        return read_drops(part.drops) if receipt.drops_size else []
    entries = older.dropped_records(part, receipt, manifest)
    if entries is None:
        log.warning(
            "An earlier release built %s, and listed no drops. Prepare it again.", part.root
        )
    return entries or []


def _listed(
    parts: Iterable[tuple[str, PartDir]], manifest: Manifest, reasons: set[str]
) -> Iterator[Listed]:
    for split, part in parts:
        if (receipt := read_receipt(part)) is None:
            raise DamagedError(f"{part.root} has lost a file. Run the command that made it.")
        if not reasons.isdisjoint(receipt.dropped):
            slice_, entries = json.dumps(receipt.slice), _entries(part, receipt, manifest)
            chosen = (entry for entry in entries if entry.reason in reasons)
            yield from (Listed(split, slice_, receipt.lines, entry) for entry in chosen)


def _used_text(recipe: dict[str, Any] | None) -> UsedText | None:
    try:
        reader = msgspec.convert(recipe, AnyRecipe).as_reader()
    except msgspec.ValidationError:  # then which fields it used is not known
        return None
    return lambda fields: excerpt_of(reader.parts(fields))


def _looked_up(
    listed: list[Listed], manifest: Manifest, *, only_near: bool = False
) -> Iterator[Dropped]:
    """Find the records again. What --map was to change is never quoted from the source."""
    entries = [record.entry for record in listed]
    reasons_of_copies = {entry.because for entry in entries if entry.place >= 0}
    causes = {text: msgspec.json.decode(text, type=Cause) for text in reasons_of_copies}
    holders = {text: json.dumps(cause.slice) for text, cause in causes.items()}
    lines = {record.slice: record.lines for record in listed}
    readers = {holders[text]: _used_text(cause.recipe) for text, cause in causes.items()}
    is_mapped = older.is_rewritten(manifest)
    readers |= dict.fromkeys(lines, None if is_mapped else _used_text(manifest.recipe))
    wanted = defaultdict(set)
    for record in listed:
        wanted[record.slice].add(record.entry.position)
        if record.entry.place >= 0:
            wanted[holders[record.entry.because]].add(record.entry.place)
    located = {
        slice_: dict.fromkeys(positions, Found("a record that was not looked up", ""))
        if only_near and not is_cheap_to_read(json.loads(slice_), lines.get(slice_))
        else find_records(json.loads(slice_), positions, lines.get(slice_), readers[slice_])
        for slice_, positions in wanted.items()
    }
    for split, slice_, _, (position, reason, because, value, place, excerpt, _) in listed:
        origin = located[slice_][position].origin
        text = excerpt or located[slice_][position].excerpt
        if place >= 0:
            cause = causes[because]
            kept = located[holders[because]][place]
            where = f"{cause.dataset} {cause.split}"
            yield Dropped(
                split,
                reason,
                origin,
                kept.origin,
                text,
                where,
                kept.excerpt or None,
                round(value, 3),
            )
        else:
            because = because if math.isnan(value) else f"{value:.4g} {because}"
            yield Dropped(split, reason, origin, because or reason, text)


def dropped_records(
    output: OutputDir, manifest: Manifest, splits: list[str], reasons: set[str], most: int | None
) -> Iterator[Dropped]:
    parts = ((s, output.part(s, info.name)) for s in splits for info in manifest.splits[s].parts)
    listed = islice(_listed(parts, manifest, reasons), most)
    while some := list(islice(listed, _AT_ONCE)):
        yield from _looked_up(some, manifest)


def first_dropped(parts: list[tuple[str, PartDir]], manifest: Manifest, most: int) -> list[Dropped]:
    """A few records for each reason, of those that are quick to find again."""
    reasons = {reason for info in manifest.splits.values() for reason in info.dropped}
    chosen = defaultdict[str, list[Listed]](list)
    for split, part in parts:
        receipt, wanted = read_receipt(part), {r for r in reasons if len(chosen[r]) < most}
        if receipt and is_cheap_to_read(receipt.slice, receipt.lines):
            for record in _listed([(split, part)], manifest, wanted):
                if len(chosen[record.entry.reason]) < most:
                    chosen[record.entry.reason].append(record)
    records = [record for of_reason in chosen.values() for record in of_reason]
    return list(_looked_up(records, manifest, only_near=True))
