"""Planning --validation-fraction: what must be known of the data before a record has a side."""

from contextlib import suppress
from itertools import islice

import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError, RecordError
from prepkit.job.options import Data
from prepkit.kernels.columns import Array
from prepkit.recipes.base import Recipe
from prepkit.sources.fields.lookup import require_column
from prepkit.sources.holdout import Holdout, Shared, common_keys, keys_of
from prepkit.sources.read import SliceReader
from prepkit.sources.records import Fields, Slice
from prepkit.sources.sampling import PEEKED_RECORDS, SlicedData, holdout_key, outcomes
from prepkit.sources.slicing import uncut
from prepkit.store.arrays import write_array
from prepkit.store.digest import digest, is_whole_array
from prepkit.store.manifest import BUILD_VERSION
from prepkit.store.waiting import still_working

MAX_SCANNED_BYTES = 2 << 30
_SAMPLED_RECORDS = 2000
_MIN_RECORDS_TO_JUDGE = 100

Sample = list[tuple[Fields, Fields]]  # each record, and the first that --map makes of it


def _sample(data: SlicedData) -> Sample:
    files = data.files["train"]
    heads = data.heads(files, max(_SAMPLED_RECORDS // len(files), PEEKED_RECORDS))
    lenient = replace(data.selection, skip_bad=True, kept=())
    results = outcomes(islice(heads, _SAMPLED_RECORDS), lenient, lambda fields: fields)
    return [(r.fields, r.examples[0]) for r in results if r and r.fields and r.examples]


def _links(data: SlicedData, slice_: Slice, recipe: Recipe, common: tuple[int, ...]) -> Array:
    """Return rows of two keys: each record's first, beside each of its own."""
    mapper = data.selection.mapper
    name = digest(
        *("links", BUILD_VERSION, slice_.identity(), slice_.change_times(), common),
        *(recipe.as_reader(), mapper and (mapper.identity, mapper.opened)),
    )
    cached = data.save_dir.scans / f"{name[:32]}.npy"
    if data.options.get("rebuild") or not is_whole_array(cached):
        lenient = replace(data.selection, skip_bad=True, kept=())
        reader = SliceReader(slice_, lenient.columns(recipe.fields), data.save_dir.cuts)
        batches = []
        for _, records in reader.batches():
            results = outcomes(records, lenient, lambda f: keys_of(recipe.shared(f), common))
            all_keys = (result.examples[0] for result in results if result and result.examples)
            pairs = [(keys[0], key) for keys in all_keys for key in keys]
            batches.append(np.array(pairs, np.uint64).ravel())
        write_array(cached, np.dtype("<u8"), batches)
    return np.asarray(np.load(cached)).reshape(-1, 2)


def _first_of_each_group(edges: Array, nodes: int) -> Array:
    """Return, for each node, the lowest node that a chain of edges joins it to."""
    groups = np.arange(nodes)
    while True:
        ends = groups[edges]
        if (ends[:, 0] == ends[:, 1]).all():
            return groups
        np.minimum.at(groups, ends.max(axis=1), ends.min(axis=1))
        while not np.array_equal(groups[groups], groups):
            groups = groups[groups]


def _moved_keys(links: Array, fraction: float) -> bytes:
    """Return the keys that are drawn otherwise than their group.

    A group goes by its earliest record, so a file that is added at the end moves no other.
    """
    keys, first_seen, key_of_end = np.unique(links.ravel(), return_index=True, return_inverse=True)
    order = np.argsort(first_seen)
    keys = keys[order]
    edges = np.argsort(order)[key_of_end].reshape(-1, 2)
    groups = _first_of_each_group(edges, len(keys))
    records = edges[edges[:, 0] == edges[:, 1], 0]
    largest = np.bincount(groups[records]).max(initial=0)
    if len(records) >= _MIN_RECORDS_TO_JUDGE and 2 * largest > len(records):
        raise InputError(
            f"--validation-fraction: shared queries and passages link {largest:,} of the "
            f"{len(records):,} records, so no fair split keeps them all apart. Name the one column "
            "to keep apart with --split-key."
        )
    is_drawn = np.array([key < fraction * 2**64 for key in keys.tolist()], bool)
    deciding = np.unique(records)
    moved = deciding[is_drawn[deciding] != is_drawn[groups[deciding]]]
    return bytes(np.sort(keys[moved]).astype("<u8").tobytes())


def _by_content(holdout: Holdout, recipe: Recipe, data: SlicedData, sample: Sample) -> Holdout:
    shared = list[Shared]()
    for _, fields in sample:
        with suppress(RecordError):  # it is reported when it is read
            shared.append(recipe.shared(fields))
    holdout = replace(holdout, common=common_keys(shared))
    if all(len(keys_of(record, holdout.common)) < 2 for record in shared):
        return holdout
    slices = data.splits["train"]
    if sum(weight for _, weight in slices) > MAX_SCANNED_BYTES:
        if any(len(record.texts) > 1 for record in shared):
            raise InputError(
                f"--validation-fraction: the data is over {MAX_SCANNED_BYTES >> 30} GB, too much "
                "to read here for the queries and passages that its records share. Name the one "
                "column to keep apart with --split-key."
            )
        return holdout  # a prompt that holds its passage goes where the passage goes
    with still_working("reading what the records share"):
        links = [_links(data, slice_, recipe, holdout.common) for slice_ in uncut(slices)]
    return replace(holdout, moved=_moved_keys(np.concatenate(links), holdout.fraction))


def _first_draws(holdout: Holdout, recipe: Recipe, sample: Sample) -> dict[str, str]:
    draws = {}
    for fields, mapped in sample[:PEEKED_RECORDS]:
        with suppress(RecordError):
            if (key := holdout_key(holdout, fields, [mapped], recipe.shared)) is not None:
                draws[digest(ascii(fields))[:8]] = f"{key >> 48:04x}{holdout.side_of(key)[0]}"
    return draws


def plan_holdout(options: Data, recipe: Recipe, data: SlicedData) -> tuple[Holdout, dict[str, str]]:
    """Return how the records are drawn, and the first ones' draws, for `Description.draws`."""
    assert options.validation_fraction
    if "validation" in data.splits or "train" not in data.splits:
        raise InputError(
            "--validation-fraction needs a train split and no validation split, and the data has "
            f"{', '.join(data.splits)}. Leave it out, or choose among them with --splits."
        )
    holdout = Holdout(options.validation_fraction, "train", options.split_key)
    sample = _sample(data)
    if options.split_key:
        require_column("--split-key", options.split_key, [f for pair in sample for f in pair])
    else:
        holdout = _by_content(holdout, recipe, data, sample)
    return holdout, _first_draws(holdout, recipe, sample)
