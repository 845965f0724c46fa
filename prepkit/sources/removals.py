"""Stretches that steps remove from documents' texts. They are stored in place of a new text."""

from itertools import groupby
from operator import itemgetter

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.sources.documents import Documents
from prepkit.sources.fields.lookup import change_value, has_column, joined_text
from prepkit.store.cleaning import Cleaning

# Characters of the text that the step was given. They are in order, and do not overlap.
REMOVAL = np.dtype([("row", "<u4"), ("start", "<u4"), ("stop", "<u4")])


def without_stretches(text: str, stretches: list[tuple[int, int]]) -> str:
    """Return a text without some stretches, which are in order and do not overlap."""
    pieces = []
    kept_from = 0
    for start, stop in stretches:
        pieces.append(text[kept_from:start])
        kept_from = stop
    return "".join([*pieces, text[kept_from:]])


def remove(documents: Documents, removals: Array, column: str) -> Cleaning:
    """Take their stretches out of some documents' texts, in place, and say what that changed."""
    cleaning = Cleaning()
    if not len(documents):
        return cleaning
    first, last = removals["row"].searchsorted([documents.rows[0], documents.rows[-1] + 1])
    index_of_row = {row: index for index, row in enumerate(documents.rows.tolist())}
    for row, row_removals in groupby(removals[first:last].tolist(), itemgetter(0)):
        index = index_of_row.get(row)
        if index is None:  # an earlier step dropped the document
            continue
        fields = documents.contents[index]
        assert isinstance(fields, dict)
        stretches = [(start, stop) for _, start, stop in row_removals]
        before = joined_text(fields, column) or ""
        after = without_stretches(before, stretches)
        if has_column(fields, column):
            change_value(fields, column, lambda _, text=after: text)  # type: ignore[misc]
        else:  # several columns, which are read as one under their joint name
            fields[column] = after
        documents.records[index].payload = fields
        cleaning.count(len(stretches), len(before) - len(after))
        if before[slice(*stretches[0])].strip():  # a blank line would make a poor example
            cleaning.show(before, after)
    return cleaning
