"""Four stages that find the copies, each as an array over groups of slices.

sort deals a group's keys out by their value. match pairs each record with the first and with the
nearest earlier one that has the same key. compare keeps the pairs whose signatures are alike.
decide drops a record only for a *kept* record that it is like, so no chain of matches can take a
collection. A record's number is its share and its position, and a lower one is earlier.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

import numpy as np

from prepkit.curation.plan import Share
from prepkit.kernels.columns import Array, offsets_of
from prepkit.kernels.minhash import keys_of, likeness
from prepkit.stages.base import Item, NotReadyError
from prepkit.stages.curate.screen import PASSED, by_record
from prepkit.stages.curate.shares import CuratingStage, read_array
from prepkit.store.arrays import write_array
from prepkit.store.digest import digest, is_whole_array
from prepkit.store.parts import read_receipt
from prepkit.store.paths import PartDir

PAIRS = np.dtype([("record", "<i8"), ("other", "<i8"), ("likeness", "<f8")])
POSITION_BITS = 32
_AT_ONCE = 1 << 14  # signatures
_OPEN_FILES = 200


def _write_dealt(path: Path, rows: Array, hands: Array, count: int) -> None:
    """Rows of two numbers, by hand, after a table of where each hand starts."""
    order = np.argsort(hands.astype(np.min_scalar_type(count)), kind="stable")
    starts = count + 1 + 2 * offsets_of(np.bincount(hands, minlength=count))
    pieces = (rows[order[at : at + (1 << 20)]].ravel() for at in range(0, len(rows), 1 << 20))
    write_array(path, np.dtype("<i8"), (piece for some in ([starts], pieces) for piece in some))


def _read_hand(paths: Iterator[Path], hand: int) -> Array:
    found = (np.array(whole[whole[hand] : whole[hand + 1]]) for whole in map(read_array, paths))
    return np.concatenate(list(found)).reshape(-1, 2)


class _OverGroups(CuratingStage):
    scratch = "matches"
    seconds_a_gigabyte: ClassVar = 10

    @cached_property
    def _last(self) -> int:
        """The last share with no verdict. Later ones cannot be the cause of any."""
        shares = enumerate(self.curation.shares)
        return max((at for at, share in shares if share.copies in share.missing), default=-1)

    @cached_property
    def groups(self) -> list[range]:
        spans = (range(a, min(b, self._last + 1)) for a, b in pairwise(self.curation.groups))
        return list(filter(None, spans))

    @cached_property
    def _of_run(self) -> str:
        return digest(self.curation.shares[self._last].copies, self.curation.groups)[:24]

    def file(self, stage: str, group: int) -> Path:
        return (
            self.plan.save_dir.private / _OverGroups.scratch / f"{self._of_run}-{stage}-{group}.npy"
        )

    def list_items(self) -> list[Item]:
        shares, count = self.curation.shares, len(self.groups)
        return [
            Item(
                self.file(self.name, number).name,
                f"group {number + 1} of {count}",
                self.compared_outputs,
                0.1 + sum(shares[at].weight for at in group) / 1e9 * self.seconds_a_gigabyte,
                number,
            )
            for number, group in enumerate(self.groups)
        ]

    def group_of(self, records: Array) -> Array:
        return np.searchsorted(self.curation.groups, records >> POSITION_BITS, "right") - 1

    def signatures(self, records: Array) -> Array:
        order = np.argsort(records)
        shares, starts = np.unique(records[order] >> POSITION_BITS, return_index=True)
        found = [
            _mapped(self.path(self.curation.shares[share].signatures))[own & 0xFFFFFFFF]
            for share, own in zip(
                shares.tolist(), np.split(records[order], starts[1:]), strict=True
            )
        ]
        return np.concatenate(found)[np.argsort(order)]

    def likeness(self, records: Array, others: Array) -> Array:
        """Zero where the first is no copy of the second, by its dataset's own options."""
        found = likeness(self.signatures(records), self.signatures(others))
        ours, theirs = (
            self._options[records >> POSITION_BITS],
            self._options[others >> POSITION_BITS],
        )
        is_copy = (found >= ours["least"]) & (ours["takes_any"] | theirs["is_earlier"])
        return np.where(is_copy, found, 0)

    @cached_property
    def _options(self) -> Array:
        """By share. Only the same text has a likeness of 1."""
        near = min(self.curation.similarity or 1, 0.9999)
        least = {"near": near, "exact": 1, "against": 1, None: np.inf}
        sources = (self.curation.sources[share.source] for share in self.curation.shares)
        rows = [(least[own.dedup], own.dedup != "against", own.is_earlier) for own in sources]
        return np.array(rows, [("least", "f8"), ("takes_any", "?"), ("is_earlier", "?")])


_mapped = lru_cache(_OPEN_FILES)(read_array)


class Sort(_OverGroups):
    name, verb = "sort", "Sorted"

    def _taking_part(self, share: Share, signatures: Array) -> Array:
        is_in = np.asarray(signatures["hash"].any(axis=1))
        if share.screening:
            is_in &= by_record(read_array(self.path(share.screening)))["reason"] == PASSED
        if share.part:
            part = PartDir(Path(share.part))
            if (receipt := read_receipt(part)) is None:
                raise NotReadyError(f"{part.root} is lost or cut short.")
            rows = np.arange(sum(count for count, _ in receipt.chunks))
            is_in &= np.isin(
                np.arange(len(is_in)), np.load(part.origins) if part.origins.exists() else rows
            )
        return np.flatnonzero(is_in)

    def run(self, item: Item) -> None:
        found = [np.empty((0, 2), np.int64)]
        for number in self.groups[item.work]:
            if (share := self.curation.shares[number]).signatures:
                signatures = read_array(self.path(share.signatures))
                places = self._taking_part(share, signatures)
                for some in (places[at : at + _AT_ONCE] for at in range(0, len(places), _AT_ONCE)):
                    keys, owners = keys_of(signatures[some], self.curation.similarity)
                    records = number << POSITION_BITS | some[owners]
                    found.append(np.stack([keys.astype(np.int64), records], axis=1))
        rows, count = np.concatenate(found), len(self.groups)
        found.clear()
        _write_dealt(self.scratch_file(item), rows, rows[:, 0] % count, count)


class Match(_OverGroups):
    name, verb = "match", "Matched"

    def run(self, item: Item) -> None:
        count = len(self.groups)
        rows = _read_hand((self.file(Sort.name, group) for group in range(count)), item.work)
        rows = rows[np.argsort(rows[:, 0], kind="stable")]  # so each key's records stay in order
        is_first = np.append(True, rows[1:, 0] != rows[:-1, 0])[: len(rows)]
        later, firsts = np.flatnonzero(~is_first), np.flatnonzero(is_first)
        heads, records = firsts[firsts.searchsorted(later) - 1], rows[:, 1]
        further = later[later - heads > 1]
        ours, theirs = np.append(later, further), np.append(heads, further - 1)
        pairs = np.stack([records[ours], records[theirs]], axis=1)
        pairs = pairs[pairs[:, 1] < pairs[:, 0]]
        _write_dealt(self.scratch_file(item), pairs, self.group_of(pairs[:, 0]), count)


class Compare(_OverGroups):
    name, verb = "compare", "Compared"

    def run(self, item: Item) -> None:
        _mapped.cache_clear()
        files = (self.file(Match.name, group) for group in range(len(self.groups)))
        rows = _read_hand(files, item.work)
        rows = rows[np.lexsort(rows.T)]  # by the earlier record, so that each file is read once
        rows = rows[np.append(True, (rows[1:] != rows[:-1]).any(axis=1))[: len(rows)]]
        pairs = np.zeros(len(rows), PAIRS)
        pairs["record"], pairs["other"] = rows.T
        for some in (pairs[at : at + _AT_ONCE] for at in range(0, len(pairs), _AT_ONCE)):
            some["likeness"] = self.likeness(some["record"], some["other"])
        pairs = pairs[pairs["likeness"] > 0]
        order = np.lexsort((pairs["other"], pairs["likeness"] < 1, pairs["record"]))
        write_array(self.scratch_file(item), PAIRS, [pairs[order]])


class Decide(_OverGroups):
    name, verb, scratch = "decide", "Decided", ""

    def _undecided(self, group: int) -> dict[int, Path]:
        shares = ((at, self.curation.shares[at]) for at in self.groups[group])
        return {
            at: self.path(share.copies) for at, share in shares if share.copies in share.missing
        }

    def list_items(self) -> list[Item]:
        return [item for item in super().list_items() if self._undecided(item.work)]

    def is_done(self, item: Item) -> bool:
        return all(map(is_whole_array, self._undecided(item.work).values()))

    def _pairs(self, first: int, end: int) -> Array:
        """Those of a range of records in one group."""
        group = bisect_right(self.curation.groups, first >> POSITION_BITS) - 1
        pairs = _mapped(self.file(Compare.name, group))
        start, stop = (bisect_left(pairs["record"], edge) for edge in (first, end))
        return pairs[start:stop]

    def _settle(self, record: int, causes: dict[int, tuple[int, float]]) -> None:
        """A record's cause is a kept record and their likeness, or itself if it is kept."""
        pending = [record]
        while pending:
            ours, cause = pending[-1], None
            for _, other, alike in self._pairs(ours, ours + 1).tolist():
                if other not in causes:
                    pending.append(other)
                    break
                if (kept := causes[other][0]) != other:
                    alike = float(self.likeness(np.array([ours]), np.array([kept]))[0])
                if alike:
                    cause = kept, alike
                    break
            if pending[-1] == ours:
                causes[pending.pop()] = cause or (ours, 0)

    def run(self, item: Item) -> None:
        _mapped.cache_clear()
        causes: dict[int, tuple[int, float]] = {}
        for share, path in self._undecided(item.work).items():
            own = self._pairs(share << POSITION_BITS, share + 1 << POSITION_BITS)
            records = np.unique(own["record"]).tolist()
            for record in records:
                self._settle(record, causes)
            copies = [
                (record, *causes[record]) for record in records if causes[record][0] != record
            ]
            write_array(path, PAIRS, [self._portable(np.array(copies, PAIRS))])

    @cached_property
    def _ranks(self) -> Array:
        return offsets_of([bool(share.signatures) for share in self.curation.shares])

    def _portable(self, copies: Array) -> Array:
        """Verdicts outlast a run, so they count only the shares that are compared."""
        ranks, others = self._ranks, copies["other"]
        copies["other"] = ranks[others >> POSITION_BITS] << POSITION_BITS | others & 0xFFFFFFFF
        copies["record"] &= 0xFFFFFFFF
        return copies
