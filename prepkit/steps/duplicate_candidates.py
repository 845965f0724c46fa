"""The first two rounds of the search for duplicates, which pair the documents that share a key.

duplicate_search.py describes the whole search.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from math import ceil

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.kernels.minhash import NEARLY_ONE, candidate_keys, signature_type
from prepkit.kernels.sorting import starts_of_runs
from prepkit.steps.duplicate_search import (
    COPY_GROUP,
    INDEX_BITS,
    LEAST_PREFERRED,
    MEMBER,
    PAIR,
    PREFERENCE,
    RECORD_HASH,
    RECORD_POSITION,
    Mode,
    rows_of,
)
from prepkit.steps.groups import ComparedSlice, SliceGroup
from prepkit.store.spill import Spill

_KEY = np.dtype([("key", "<u8"), ("document", "<i8")])
_ORDERED_KEY = np.dtype([*_KEY.descr, ("order", "<u8")])
_PRECEDENCE_BITS = np.uint64(3)  # the highest of an order
_KEYS_PER_BATCH = 1 << 21
_KEYS_PER_SORT = 2 * _KEYS_PER_BATCH
_SAMPLING_STEP = 1024


def _orders(slice_: ComparedSlice, columns: dict[str, Array]) -> Array:
    """Return each document's order: its split's precedence, and then its own preference."""
    preferences = columns.get(PREFERENCE, np.full(len(columns[RECORD_HASH]), LEAST_PREFERRED))
    precedence = np.uint64(slice_.precedence) << (np.uint64(64) - _PRECEDENCE_BITS)
    return np.asarray(precedence | (preferences >> _PRECEDENCE_BITS))


def _min_similarity(mode: Mode, job_similarity: float | None) -> float:
    """Return how alike a document must be to an earlier one for its split to drop it."""
    if mode == "original":
        return np.inf
    if mode == "near":
        return min(job_similarity or 1, NEARLY_ONE)
    return 1


def _signatures(slice_: ComparedSlice, columns: dict[str, Array], has_minhash: bool) -> Array:
    """Return the documents' signatures. Those with other values of --dedup-within never match."""
    stored = np.ascontiguousarray(columns[slice_.step.signature_column])
    signatures = stored.view(signature_type(has_minhash))
    if COPY_GROUP in columns:
        signatures["hash"] ^= columns[COPY_GROUP][:, None]
        if has_minhash:
            signatures["frame"] ^= columns[COPY_GROUP]
    return signatures


def _publish_causes(group: SliceGroup) -> None:
    """Publish, for each slice, how a dropped duplicate is to name it."""
    causes = [slice_.cause().encode() for slice_ in group.slices()]
    cause_type = np.dtype([("cause", f"S{max(map(len, causes))}")])
    with group.publish("causes", cause_type) as writer:
        writer.write(np.array([(cause,) for cause in causes], cause_type))


def send_keys(group: SliceGroup, similarity: float | None, *, is_ordered: bool) -> None:
    """Publish a group's members and their signatures, and send out each member's keys.

    With no `similarity`, the job looks only for exact duplicates.
    """
    has_minhash = similarity is not None
    key_type = _ORDERED_KEY if is_ordered else _KEY
    first_id = group.number << INDEX_BITS
    with (
        group.publish("members", MEMBER) as member_writer,
        group.publish("signatures", signature_type(has_minhash)) as signature_writer,
        group.send("keys", key_type) as outbox,
    ):
        member_writer.notes["starts"] = []  # of each slice among the members
        for number, slice_ in enumerate(group.slices()):
            member_writer.notes["starts"].append(member_writer.rows)
            for rows, columns in slice_.selected(*slice_.step.reads):
                signatures = _signatures(slice_, columns, has_minhash)
                orders = _orders(slice_, columns)
                keys, indices = candidate_keys(signatures, similarity)
                ids = first_id + member_writer.rows + indices
                key_rows = rows_of(key_type, key=keys, document=ids, order=orders[indices])
                outbox.add(key_rows, keys % np.uint64(group.count))
                signature_writer.write(signatures)
                members = rows_of(
                    MEMBER,
                    slice=np.full(len(rows), number),
                    row=rows,
                    position=columns[RECORD_POSITION],
                    record_hash=columns[RECORD_HASH],
                    dataset_hash=zlib.crc32(slice_.dataset.encode()),
                    is_trained=slice_.role == "train",
                    is_earlier=slice_.role == "earlier",
                    takes_any_original=slice_.step.mode != "against",
                    min_similarity=_min_similarity(slice_.step.mode, similarity),
                    order=orders,
                )
                member_writer.write(members)
    _publish_causes(group)


def _pairs_by_key(batches: Iterable[Array]) -> Iterator[Array]:
    """Pair each document with the first and the nearest earlier one that have its key.

    The rows of _KEY come in their documents' order.
    """
    carried = np.empty(0, _KEY)  # of each key so far, the first document and the last
    pending: list[Array] = []

    def pair_pending(*, is_more_to_come: bool) -> Array:
        nonlocal carried
        rows = np.concatenate([carried, *pending])
        pending.clear()
        order = np.argsort(rows["key"], kind="stable")
        keys = rows["key"][order]
        documents = rows["document"][order]
        is_first = starts_of_runs(keys)
        is_new = order >= len(carried)
        firsts = np.flatnonzero(is_first)
        repeats = np.flatnonzero(~is_first & is_new)
        first_of_repeat = firsts[firsts.searchsorted(repeats) - 1]
        # For a key's second document, the nearest earlier one is the first.
        later_repeats = repeats[repeats - first_of_repeat > 1]
        if is_more_to_come:
            is_first_or_last = is_first | np.append(is_first[1:], True)
            carried = rows_of(
                _KEY, key=keys[is_first_or_last], document=documents[is_first_or_last]
            )
        later = documents[np.append(repeats, later_repeats)]
        earlier = documents[np.append(first_of_repeat, later_repeats - 1)]
        return np.asarray(rows_of(PAIR, document=later, other=earlier)[earlier != later])

    for batch in batches:
        if sum(map(len, pending)) >= _KEYS_PER_BATCH:
            yield pair_pending(is_more_to_come=True)
        pending.append(batch)
    yield pair_pending(is_more_to_come=False)


def _sorted_by_order(read: Callable[[], Iterable[Array]]) -> Iterator[Array]:
    """Yield the rows that `read` gives, sorted by their order.

    If they are too many for memory, they are read again: first those below the median, and so on.
    """
    in_memory = [np.empty(0, _ORDERED_KEY)]
    samples = []
    for rows in read():
        samples.append(rows["order"][::_SAMPLING_STEP].copy())
        if sum(map(len, in_memory)) <= _KEYS_PER_SORT:
            in_memory.append(rows)
    if sum(map(len, in_memory)) <= _KEYS_PER_SORT:
        rows = np.concatenate(in_memory)
        yield rows.take(np.argsort(rows["order"], kind="stable"))
        return
    in_memory.clear()
    orders = np.sort(np.concatenate(samples))
    median = orders[len(orders) // 2]
    yield from _sorted_by_order(lambda: (rows[rows["order"] < median] for rows in read()))
    yield from (rows[rows["order"] == median] for rows in read())
    yield from _sorted_by_order(lambda: (rows[rows["order"] > median] for rows in read()))


def send_candidate_pairs(group: SliceGroup, *, is_ordered: bool) -> None:
    """Pair the documents whose keys a group received. Each pair goes to its later one's group."""
    count, received = group.received("keys")
    buckets = max(ceil(count / _KEYS_PER_BATCH), 1)
    with (
        closing(Spill(_ORDERED_KEY if is_ordered else _KEY, buckets)) as spill,
        group.send("pairs", PAIR) as outbox,
    ):
        for rows in received:
            spill.add(rows, (rows["key"] >> np.uint64(32)) % np.uint64(buckets))
        for bucket in range(buckets):
            batches = spill.read(bucket)
            if is_ordered:
                batches = (
                    rows_of(_KEY, key=rows["key"], document=rows["document"])
                    for rows in _sorted_by_order(partial(spill.read, bucket))
                )
            for pairs in _pairs_by_key(batches):
                outbox.add(pairs, pairs["document"] >> INDEX_BITS)
