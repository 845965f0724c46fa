"""The last two rounds of the search for duplicates, which decide from the pairs what is dropped.

An *edge* leads from a document to an earlier one that it is like. duplicate_search.py describes
the whole search.
"""

from contextlib import closing
from functools import lru_cache
from math import ceil

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.kernels.minhash import similarity_of
from prepkit.kernels.sorting import starts_of_runs
from prepkit.steps.duplicate_search import INDEX_BITS, INDEX_MASK, PAIR, RESULT, rows_of
from prepkit.steps.groups import SliceGroup
from prepkit.store.spill import Spill

# `is_itself` marks one record that two datasets both train on, which is no duplicate.
_EDGE = np.dtype([("other", "<i8"), ("similarity", "<f8"), ("is_itself", "?")])
_EDGE_RANGE = np.dtype([("start", "<i8"), ("count", "<i8")])  # of each member's edges
_MEMBERS_PER_BATCH = 1 << 16
_PAIRS_PER_BATCH = 1 << 14
_MAX_REMEMBERED = 1 << 20


def _look_up(group: SliceGroup, name: str, ids: Array) -> Array:
    """Return the row for each id, from the file of this name that the id's group has published."""
    groups = ids >> INDEX_BITS
    indices = ids & INDEX_MASK
    order = np.argsort(groups, kind="stable")
    group_starts = np.flatnonzero(np.diff(groups[order])) + 1
    if not len(group_starts):  # all are in one group, or there are none
        number = int(groups[0]) if len(ids) else group.number
        return group.published(name, number).take(indices)
    pieces = [
        group.published(name, int(groups[positions[0]])).take(indices[positions])
        for positions in np.split(order, group_starts)
    ]
    return np.concatenate(pieces).take(np.argsort(order))


def _compare(group: SliceGroup, documents: Array, others: Array) -> Array:
    """Return an edge for each pair of ids. Its similarity is 0 if they are no duplicates."""
    later = _look_up(group, "members", documents)
    earlier = _look_up(group, "members", others)
    similarity = similarity_of(
        _look_up(group, "signatures", documents), _look_up(group, "signatures", others)
    )
    is_duplicate = similarity >= later["min_similarity"]
    is_duplicate &= later["takes_any_original"] | earlier["is_earlier"]
    # Two datasets may train on one file. A test set or an earlier output is another matter.
    is_itself = later["record_hash"] == earlier["record_hash"]
    is_itself &= later["dataset_hash"] != earlier["dataset_hash"]
    is_itself &= later["is_trained"] & earlier["is_trained"]
    similarity = np.where(is_duplicate, similarity, 0)
    return rows_of(_EDGE, other=others, similarity=similarity, is_itself=is_itself)


def _sorted_edges(group: SliceGroup, pairs: Array, *, is_ordered: bool) -> tuple[Array, Array]:
    """Return the pairs that are alike: each one's index among the members, and its edge.

    They are sorted by member. A member's exact originals come first, and then the earliest.
    """
    # In this order, the other groups' files are read from start to end.
    pairs = pairs[np.lexsort((pairs["document"], pairs["other"]))]
    pairs = pairs[starts_of_runs(pairs)]
    batches = np.split(pairs, range(_PAIRS_PER_BATCH, len(pairs), _PAIRS_PER_BATCH))
    edges = np.concatenate(
        [_compare(group, batch["document"], batch["other"]) for batch in batches]
    )
    is_alike = edges["similarity"] > 0
    edges = edges[is_alike]
    indices = pairs["document"][is_alike] & INDEX_MASK
    sort_keys = [edges["other"], edges["similarity"] < 1, indices]  # the last counts most
    if is_ordered:
        sort_keys.insert(1, _look_up(group, "members", edges["other"])["order"])
    order = np.lexsort(sort_keys)
    return indices[order], edges[order]


def publish_edges(group: SliceGroup, *, is_ordered: bool) -> None:
    """Compare the pairs that a group received, and publish each of its members' edges."""
    member_count = len(group.published("members", group.number))
    buckets = ceil(member_count / _MEMBERS_PER_BATCH)
    _, received = group.received("pairs")
    with (
        closing(Spill(PAIR, buckets)) as spill,
        group.publish("edges", _EDGE) as edge_writer,
        group.publish("edge_ranges", _EDGE_RANGE) as range_writer,
    ):
        for pairs in received:
            spill.add(pairs, (pairs["document"] & INDEX_MASK) // _MEMBERS_PER_BATCH)
        for bucket in range(buckets):
            pairs = np.concatenate(list(spill.read(bucket)))
            indices, edges = _sorted_edges(group, pairs, is_ordered=is_ordered)
            first_index = bucket * _MEMBERS_PER_BATCH
            members_here = min(member_count - first_index, _MEMBERS_PER_BATCH)
            counts = np.bincount(indices - first_index, minlength=members_here)
            starts = edge_writer.rows + np.cumsum(counts) - counts
            range_writer.write(rows_of(_EDGE_RANGE, start=starts, count=counts))
            edge_writer.write(edges)


def _edges_of(group: SliceGroup, document: int) -> list[tuple[int, float, bool]]:
    number = document >> INDEX_BITS
    index = document & INDEX_MASK
    start, count = group.published("edge_ranges", number).read(index, index + 1).item()
    return list(group.published("edges", number).read(start, start + count).tolist())


def _find_original(group: SliceGroup, document: int) -> tuple[int, float]:
    """Return the kept document that one is a duplicate of, and their similarity.

    If it is kept itself, return its own id and 0. That depends on whether the documents that it is
    like are kept, so those are decided first.
    """
    # A chain of duplicates runs through many groups, which would each follow it from its start.
    decided: dict[int, tuple[int, float]] = group.memory
    if len(decided) > _MAX_REMEMBERED:
        decided.clear()

    @lru_cache(maxsize=_PAIRS_PER_BATCH)
    def compare(later: int, earlier: int) -> tuple[float, bool]:
        _, similarity, is_itself = _compare(group, np.array([later]), np.array([earlier])).item()
        return similarity, is_itself

    stack = [document]
    while stack:
        current = stack[-1]
        decision = (current, 0.0)
        for other, similarity, is_itself in _edges_of(group, current):
            if other not in decided:
                stack.append(other)
                break
            kept, _ = decided[other]
            if kept != other:  # the other one is dropped, so what counts is its original
                similarity, is_itself = compare(current, kept)
            if similarity and not is_itself:
                decision = (kept, similarity)
                break
        if stack[-1] == current:
            decided[stack.pop()] = decision
    return decided[document]


def _duplicates_among(group: SliceGroup, start: int, stop: int) -> tuple[Array, Array, Array]:
    """Return the indices, originals and similarities of the duplicates in a range of members."""
    ranges = group.published("edge_ranges", group.number).read(start, stop)
    with_edges = np.flatnonzero(ranges["count"])
    first_edges = group.published("edges", group.number).take(ranges["start"][with_edges])
    indices = start + with_edges
    originals = first_edges["other"].copy()
    similarities = first_edges["similarity"].copy()
    # Most first edges lead to a document that has none, and so is kept. The rest need a search.
    may_be_dropped = _look_up(group, "edge_ranges", originals)["count"] > 0
    for position in np.flatnonzero(first_edges["is_itself"] | may_be_dropped).tolist():
        document = (group.number << INDEX_BITS) | int(indices[position])
        originals[position], similarities[position] = _find_original(group, document)
    is_duplicate = similarities > 0
    return indices[is_duplicate], originals[is_duplicate], similarities[is_duplicate]


def write_duplicates(group: SliceGroup) -> None:
    """Store, for each of a group's slices, its duplicates and where their originals are."""
    members = group.published("members", group.number)
    offsets = [*members.notes["starts"], len(members)]
    for number, slice_ in enumerate(group.slices()):
        if not slice_.needs_result:
            continue
        start, stop = offsets[number : number + 2]
        batches = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
        for first in range(start, stop, _MEMBERS_PER_BATCH):
            batches.append(_duplicates_among(group, first, min(first + _MEMBERS_PER_BATCH, stop)))
        indices, original_ids, similarities = map(np.concatenate, zip(*batches, strict=True))
        originals = _look_up(group, "members", original_ids)
        # A slice's id is made as a document's is, from its group and its number there.
        slice_ids = (original_ids & ~INDEX_MASK) | originals["slice"]
        distinct_slices, slice_numbers = np.unique(slice_ids, return_inverse=True)
        causes = _look_up(group, "causes", distinct_slices)["cause"].tolist()
        results = rows_of(
            RESULT,
            similarity=similarities,
            original_slice=slice_numbers,
            original_position=originals["position"],
            original_hash=originals["record_hash"],
        )
        slice_.write(
            members.take(indices)["row"],
            results.view(slice_.step.columns),
            notes={"causes": [cause.decode() for cause in causes]},
        )
