"""Finding the copies among all of a job's documents, in four rounds over groups of slices.

sort sends each document's keys to the group that their value names. match pairs each document with
the first and with the nearest earlier one that has the same key. verify keeps the pairs whose
signatures are alike. decide drops a document only for a *kept* one that it is like, so no chain of
small edits can take a collection.

A document's id is its group and its place among that group's members, so a lower id is earlier.
Where some copies are preferred, a document also has an *order*, which counts before its id.
Every round works in pieces of a fixed size, whatever the number of copies of one text.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import lru_cache, partial
from math import ceil
from typing import Literal

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.kernels.minhash import NEARLY_ONE, candidate_keys, signature_type, similarity_of
from prepkit.steps.base import ComparedSlice, Group
from prepkit.store.spill import Spill

# What a split drops: nothing; what earlier outputs hold; any exact copy; or any near one too.
Mode = Literal["original", "against", "exact", "near"]

# The columns that the search reads.
SIGNATURE = "signature"
RECORD_HASH = "record_hash"  # of its place in its file, which is the same in every dataset
RECORD_POSITION = "record_position"
COPY_GROUP = "copy_group"
PREFERENCE = "preference"  # the lowest stays
LAST = np.uint64(2**64 - 1)

ORIGINAL_HASH = "original_hash"  # the RECORD_HASH of a copy's original
RESULT = np.dtype(
    [
        ("similarity", "<f4"),
        ("original_slice", "<u4"),
        ("original_position", "<u4"),
        (ORIGINAL_HASH, "<u8"),
    ]
)
_MEMBER = np.dtype(
    [
        ("slice", "<u4"),  # in its group
        ("row", "<u4"),
        ("position", "<u4"),
        ("record_hash", "<u8"),
        ("dataset_hash", "<u4"),
        ("is_trained", "?"),
        ("is_earlier", "?"),
        ("takes_any_original", "?"),
        ("min_similarity", "<f8"),
        ("order", "<u8"),
    ]
)
_KEY = np.dtype([("key", "<u8"), ("document", "<i8")])
_ORDERED_KEY = np.dtype([*_KEY.descr, ("order", "<u8")])
_PAIR = np.dtype([("document", "<i8"), ("other", "<i8")])
_EDGE = np.dtype([("other", "<i8"), ("similarity", "<f8"), ("is_itself", "?")])
_EDGE_RANGE = np.dtype([("start", "<i8"), ("count", "<i8")])  # of each member

_PRECEDENCE_BITS = np.uint64(3)  # the first of an order
_PLACE_BITS = 40
_PLACE_MASK = (1 << _PLACE_BITS) - 1
_KEYS_PER_BATCH = 1 << 21
_KEYS_PER_SORT = 2 * _KEYS_PER_BATCH
_SAMPLING_STEP = 1024
_MEMBERS_PER_BATCH = 1 << 16
_PAIRS_PER_BATCH = 1 << 14
_MAX_REMEMBERED = 1 << 20


def _rows_of(dtype: np.dtype[np.void], *columns: Array) -> Array:
    rows = np.empty(len(columns[0]), dtype)
    for name, values in zip(dtype.names or (), columns, strict=True):
        rows[name] = values
    return rows


def _pairs_by_key(pieces: Iterable[Array]) -> Iterator[Array]:
    """Yield each document with its key's first and latest earlier document. They come in order."""
    carried = np.empty(0, _KEY)  # of each key so far, the first document and the last
    pending: list[Array] = []

    def pairs(*, carries: bool) -> Array:
        nonlocal carried
        rows = np.concatenate([carried, *pending])
        pending.clear()
        order = np.argsort(rows["key"], kind="stable")
        keys = rows["key"][order]
        documents = rows["document"][order]
        is_first = np.append(True, keys[1:] != keys[:-1])[: len(keys)]
        firsts = np.flatnonzero(is_first)
        later = np.flatnonzero(~is_first & (order >= len(carried)))
        heads = firsts[firsts.searchsorted(later) - 1]
        further = later[later - heads > 1]
        if carries:
            is_end = is_first | np.append(is_first[1:], True)
            carried = _rows_of(_KEY, keys[is_end], documents[is_end])
        ours = documents[np.append(later, further)]
        theirs = documents[np.append(heads, further - 1)]
        return np.asarray(_rows_of(_PAIR, ours, theirs)[theirs != ours])

    for piece in pieces:
        if sum(map(len, pending)) >= _KEYS_PER_BATCH:
            yield pairs(carries=True)
        pending.append(piece)
    yield pairs(carries=False)


def _by_order(read: Callable[[], Iterable[Array]]) -> Iterator[Array]:
    """Yield keys by their documents' order. Too many for memory are read again, half at a time."""
    held = [np.empty(0, _ORDERED_KEY)]
    samples = []
    for rows in read():
        samples.append(rows["order"][::_SAMPLING_STEP].copy())
        if sum(map(len, held)) <= _KEYS_PER_SORT:
            held.append(rows)
    if sum(map(len, held)) <= _KEYS_PER_SORT:
        rows = np.concatenate(held)
        yield rows.take(np.argsort(rows["order"], kind="stable"))
        return
    held.clear()
    orders = np.sort(np.concatenate(samples))
    middle = orders[len(orders) // 2]
    yield from _by_order(lambda: (rows[rows["order"] < middle] for rows in read()))
    yield from (rows[rows["order"] == middle] for rows in read())
    yield from _by_order(lambda: (rows[rows["order"] > middle] for rows in read()))


def _orders(slice_: ComparedSlice, columns: dict[str, Array]) -> Array:
    preferences = columns.get(PREFERENCE, np.full(len(columns[RECORD_HASH]), LAST))
    precedence = np.uint64(slice_.precedence) << np.uint64(64) - _PRECEDENCE_BITS
    return np.asarray(precedence | preferences >> _PRECEDENCE_BITS)


class DuplicateSearch:
    def __init__(self, group: Group, similarity: float | None, is_ordered: bool) -> None:
        self._is_ordered = is_ordered
        self._key_type = _ORDERED_KEY if is_ordered else _KEY
        self._group = group
        self._similarity = similarity
        self._signature_type = signature_type(similarity is not None)
        self._first_id = group.number << _PLACE_BITS
        # For a document that has been settled: its original and their similarity, or itself.
        # A chain of copies runs through many groups, which would each follow it from its start.
        self._originals: dict[int, tuple[int, float]] = group.memory

    def _take(self, name: str, ids: Array) -> Array:
        """Return any documents' rows of what each group has published."""
        groups = ids >> _PLACE_BITS
        order = np.argsort(groups, kind="stable")
        starts = np.flatnonzero(np.diff(groups[order])) + 1
        if not len(starts):
            number = int(groups[0]) if len(ids) else self._group.number
            return self._group.published(name, number).take(ids & _PLACE_MASK)
        pieces = [
            self._group.published(name, int(groups[places[0]])).take(ids[places] & _PLACE_MASK)
            for places in np.split(order, starts)
        ]
        return np.concatenate(pieces).take(np.argsort(order))

    def sort(self) -> None:
        group = self._group
        near = min(self._similarity or 1, NEARLY_ONE)
        min_similarity = {"original": np.inf, "against": 1, "exact": 1, "near": near}
        causes = []
        with (
            group.publish("members", _MEMBER) as members,
            group.publish("signatures", self._signature_type) as signatures,
            group.send("keys", self._key_type) as outbox,
        ):
            members.notes["starts"] = []
            for number, slice_ in enumerate(group.slices()):
                causes.append(slice_.cause().encode())
                members.notes["starts"].append(members.rows)
                for rows, columns in slice_.selected(*slice_.step.reads):
                    signed = np.ascontiguousarray(columns[slice_.step.signature_column])
                    signed = signed.view(self._signature_type)
                    if COPY_GROUP in columns:  # documents of two groups then have nothing in common
                        signed["hash"] ^= columns[COPY_GROUP][:, None]
                        if self._similarity is not None:
                            signed["frame"] ^= columns[COPY_GROUP]
                    keys, owners = candidate_keys(signed, self._similarity)
                    orders = _orders(slice_, columns)
                    sent = [keys, self._first_id + members.rows + owners]
                    if self._is_ordered:
                        sent.append(orders[owners])
                    outbox.add(_rows_of(self._key_type, *sent), keys % np.uint64(group.count))
                    signatures.write(signed)
                    members.write(
                        _rows_of(
                            _MEMBER,
                            np.full(len(rows), number),
                            rows,
                            columns[RECORD_POSITION],
                            columns[RECORD_HASH],
                            np.array(zlib.crc32(slice_.dataset.encode())),
                            np.array(slice_.role == "train"),
                            np.array(slice_.role == "earlier"),
                            np.array(slice_.step.mode != "against"),
                            np.array(min_similarity[slice_.step.mode]),
                            orders,
                        )
                    )
        cause_type = np.dtype([("cause", f"S{max(map(len, causes))}")])
        with group.publish("causes", cause_type) as writer:
            writer.write(np.array([(cause,) for cause in causes], cause_type))

    def match(self) -> None:
        count, received = self._group.received("keys")
        buckets = max(ceil(count / _KEYS_PER_BATCH), 1)
        with (
            closing(Spill(self._key_type, buckets)) as spill,
            self._group.send("pairs", _PAIR) as outbox,
        ):
            for rows in received:
                spill.add(rows, (rows["key"] >> np.uint64(32)) % np.uint64(buckets))
            for bucket in range(buckets):
                keys = spill.read(bucket)
                if self._is_ordered:
                    ordered = _by_order(partial(spill.read, bucket))
                    keys = (_rows_of(_KEY, rows["key"], rows["document"]) for rows in ordered)
                for pairs in _pairs_by_key(keys):
                    outbox.add(pairs, pairs["document"] >> _PLACE_BITS)

    def _edges(self, documents: Array, others: Array) -> Array:
        """Compare pairs. The similarity is 0 where a document's options take it for no copy."""
        ours = self._take("members", documents)
        theirs = self._take("members", others)
        similarity = similarity_of(
            self._take("signatures", documents), self._take("signatures", others)
        )
        is_copy = similarity >= ours["min_similarity"]
        is_copy &= ours["takes_any_original"] | theirs["is_earlier"]
        # Two datasets may train on one file. A test set or an earlier output is another matter.
        is_itself = ours["record_hash"] == theirs["record_hash"]
        is_itself &= ours["dataset_hash"] != theirs["dataset_hash"]
        is_itself &= ours["is_trained"] & theirs["is_trained"]
        return _rows_of(_EDGE, others, np.where(is_copy, similarity, 0), is_itself)

    def verify(self) -> None:
        group = self._group
        members = len(group.published("members", group.number))
        buckets = ceil(members / _MEMBERS_PER_BATCH)
        with (
            closing(Spill(_PAIR, buckets)) as spill,
            group.publish("edges", _EDGE) as edges,
            group.publish("edge_ranges", _EDGE_RANGE) as ranges,
        ):
            for pairs in group.received("pairs")[1]:
                spill.add(pairs, (pairs["document"] & _PLACE_MASK) // _MEMBERS_PER_BATCH)
            for bucket in range(buckets):
                pairs = np.concatenate(list(spill.read(bucket)))
                pairs = pairs[np.lexsort((pairs["document"], pairs["other"]))]  # as they are read
                pairs = pairs[np.append(True, pairs[1:] != pairs[:-1])[: len(pairs)]]
                batches = np.split(pairs, range(_PAIRS_PER_BATCH, len(pairs), _PAIRS_PER_BATCH))
                compared = np.concatenate([self._edges(b["document"], b["other"]) for b in batches])
                is_alike = compared["similarity"] > 0
                compared = compared[is_alike]
                first = bucket * _MEMBERS_PER_BATCH
                places = (pairs["document"][is_alike] & _PLACE_MASK) - first
                counts = np.bincount(places, minlength=min(members - first, _MEMBERS_PER_BATCH))
                ranges.write(_rows_of(_EDGE_RANGE, edges.rows + np.cumsum(counts) - counts, counts))
                # A document's exact originals come first, and then the earliest.
                keys = [compared["other"], compared["similarity"] < 1, places]
                if self._is_ordered:
                    keys.insert(1, self._take("members", compared["other"])["order"])
                edges.write(compared[np.lexsort(keys)])

    def _edges_of(self, document: int) -> list[tuple[int, float, bool]]:
        number = document >> _PLACE_BITS
        place = document & _PLACE_MASK
        ((start, count),) = (
            self._group.published("edge_ranges", number).read(place, place + 1).tolist()
        )
        return list(self._group.published("edges", number).read(start, start + count).tolist())

    def _compare(self, document: int, other: int) -> tuple[float, bool]:
        ((_, similarity, is_itself),) = self._edges(
            np.array([document]), np.array([other])
        ).tolist()
        return similarity, is_itself

    def _settle(self, document: int) -> tuple[int, float]:
        """Return a document's original and their similarity, or itself if it is kept."""
        if len(self._originals) > _MAX_REMEMBERED:
            self._originals.clear()
        pending = [document]
        compare = lru_cache(maxsize=_PAIRS_PER_BATCH)(self._compare)
        while pending:
            ours = pending[-1]
            result = (ours, 0.0)
            for other, similarity, is_itself in self._edges_of(ours):
                if other not in self._originals:
                    pending.append(other)
                    break
                if (kept := self._originals[other][0]) != other:
                    similarity, is_itself = compare(ours, kept)
                if similarity and not is_itself:
                    result = kept, similarity
                    break
            if pending[-1] == ours:
                self._originals[pending.pop()] = result
        return self._originals[document]

    def _copies(self, start: int, stop: int) -> tuple[Array, Array, Array]:
        """Return the copies among some of the group's members, their originals and similarities."""
        group = self._group
        ranges = group.published("edge_ranges", group.number).read(start, stop)
        places = np.flatnonzero(ranges["count"])
        firsts = group.published("edges", group.number).take(ranges["start"][places])
        originals = firsts["other"].copy()
        similarities = firsts["similarity"].copy()
        # Most are first like a document that is like no other, and so is kept.
        is_open = firsts["is_itself"] | (self._take("edge_ranges", originals)["count"] > 0)
        for index in np.flatnonzero(is_open).tolist():
            originals[index], similarities[index] = self._settle(
                self._first_id + start + int(places[index])
            )
        is_copy = similarities > 0
        return start + places[is_copy], originals[is_copy], similarities[is_copy]

    def decide(self) -> None:
        members = self._group.published("members", self._group.number)
        edges = [*members.notes["starts"], len(members)]
        for number, slice_ in enumerate(self._group.slices()):
            if not slice_.needs_result:
                continue
            start, stop = edges[number : number + 2]
            found = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
            for first in range(start, stop, _MEMBERS_PER_BATCH):
                found.append(self._copies(first, min(first + _MEMBERS_PER_BATCH, stop)))
            places, originals, similarities = map(np.concatenate, zip(*found, strict=True))
            kept = self._take("members", originals)
            slices, slice_of_copy = np.unique(
                originals & ~_PLACE_MASK | kept["slice"], return_inverse=True
            )
            causes = [cause.decode() for cause in self._take("causes", slices)["cause"].tolist()]
            columns = _rows_of(
                slice_.step.columns,
                similarities,
                slice_of_copy,
                kept["position"],
                kept["record_hash"],
            )
            slice_.write(members.take(places)["row"], columns, {"causes": causes})
