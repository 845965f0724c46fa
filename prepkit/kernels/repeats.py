"""The order of rows that come several times."""

import numpy as np

from prepkit.kernels.columns import Array, offsets_of


def repeated_order(repeats: Array) -> Array:
    """Return each row's index as often as it comes. A row's repeats are evenly far apart."""
    count = len(repeats)
    times = repeats.astype(np.int64)
    rows = np.arange(count).repeat(times)
    repeat_numbers = np.arange(len(rows)) - offsets_of(times)[rows]  # from 0, for each row
    positions = (rows + repeat_numbers * count / times[rows]) % max(count, 1)
    return np.asarray(rows[np.lexsort((repeat_numbers, positions))])
