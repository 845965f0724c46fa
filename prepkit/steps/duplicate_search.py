"""The search for duplicates among all of a job's documents: its plan, and the rows that it uses.

It has four rounds over groups of slices. The first two are in duplicate_candidates.py:

- sort sends each of a document's keys to the group that the key is hashed to.
- match pairs each document with the first and the nearest earlier one that have the same key.

The other two are in duplicate_decisions.py:

- verify keeps the pairs whose signatures are alike.
- decide drops a document only for a *kept* one that it is like, so that no chain of small edits
  can take a whole collection.

A group's documents are its *members*. A document's id packs its group's number and its index among
the members, so a lower id is earlier. With --prefer, a document also has an *order*, which counts
before its id. Every round works in batches of a fixed size, however many duplicates a text has.
"""

from typing import Literal

import numpy as np

from prepkit.kernels.columns import Array

# What a split drops: nothing; what earlier outputs hold; any exact duplicate; or any near one too.
Mode = Literal["original", "against", "exact", "near"]

# The columns that the search reads.
SIGNATURE = "signature"
RECORD_HASH = "record_hash"  # of its place in its file, which is the same in every dataset
RECORD_POSITION = "record_position"
COPY_GROUP = "copy_group"  # the hash of its value of --dedup-within
PREFERENCE = "preference"  # the lowest stays
LEAST_PREFERRED = np.uint64(2**64 - 1)

# The columns that it writes, for each duplicate.
ORIGINAL_HASH = "original_hash"  # the RECORD_HASH of its original
RESULT = np.dtype(
    [
        ("similarity", "<f4"),
        ("original_slice", "<u4"),  # an index into the note "causes"
        ("original_position", "<u4"),
        (ORIGINAL_HASH, "<u8"),
    ]
)

# The rows that the rounds pass on.
MEMBER = np.dtype(
    [
        ("slice", "<u4"),  # in its group
        ("row", "<u4"),
        ("position", "<u4"),
        ("record_hash", "<u8"),
        ("dataset_hash", "<u4"),
        ("is_trained", "?"),
        ("is_earlier", "?"),  # whether it is from an output that --against names
        ("takes_any_original", "?"),  # if not, it can be a duplicate only of such a document
        ("min_similarity", "<f8"),
        ("order", "<u8"),
    ]
)
PAIR = np.dtype([("document", "<i8"), ("other", "<i8")])  # ids. The other one comes first

# A document's id is `(group << INDEX_BITS) | index`.
INDEX_BITS = 40
INDEX_MASK = (1 << INDEX_BITS) - 1


def rows_of(dtype: np.dtype[np.void], **columns: Array | float) -> Array:
    """Return rows of a type, from an array or one value for each field. The first is an array."""
    assert dtype.names
    rows = np.empty(np.shape(columns[dtype.names[0]]), dtype)
    for name in dtype.names:
        rows[name] = columns[name]
    return rows
