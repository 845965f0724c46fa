"""A mixture as one table: its sources' tables end to end, and the order of its rows in them."""

import numpy as np
import pyarrow as pa

from prepkit.errors import InputError
from prepkit.kernels.columns import Array, offsets_of
from prepkit.loading.feed import RowSampler
from prepkit.loading.order import Shuffle
from prepkit.loading.views.rows import any_column
from prepkit.store.manifest import step_column_name

SOURCE = "source"
_ROWS_PER_PICK = 1 << 16


def _with_one_type(tables: list[pa.Table], name: str) -> list[pa.Table]:
    """Only a column whose type differs among the sources, such as an id, is copied."""
    cells = [t[name].to_pylist() if name in t.column_names else [None] * len(t) for t in tables]
    if name == "prompt" and len({isinstance(c, str) for some in cells for c in some}) > 1:
        raise InputError(
            "Some sources' prompts are chats and others' are text, and a trainer takes one kind. "
            "Prepare all of them with the same --chat-template."
        )
    column = any_column([cell for some in cells for cell in some])
    starts = offsets_of(list(map(len, tables))).tolist()
    return [
        table.select([other for other in table.column_names if other != name]).append_column(
            name, column.slice(start, len(table))
        )
        for table, start in zip(tables, starts, strict=False)
    ]


def joined_table(feed: RowSampler, epoch: int) -> pa.Table:
    """Return every source's rows once, each with its source's name."""
    tables = [view.table(epoch) for view in feed.views]
    names = list(dict.fromkeys(name for table in tables for name in table.column_names))
    for name in names:
        if len({t.schema.field(name).type for t in tables if name in t.column_names}) > 1:
            tables = _with_one_type(tables, name)
    column = step_column_name(SOURCE, names)
    named = [
        table.append_column(column, pa.repeat(name, len(table)))
        for name, table in zip(feed.names, tables, strict=True)
    ]
    return pa.concat_tables(named, promote_options="default")


def row_order(feed: RowSampler, rows: int, epoch: int) -> Array:
    """Return where a mixture's first rows lie in `joined_table`."""
    firsts = offsets_of(list(map(len, feed.views)))
    order = [np.empty(0, np.int64)]
    for start in range(0, rows, _ROWS_PER_PICK):
        picks = feed.picks(start, min(start + _ROWS_PER_PICK, rows), epoch, Shuffle(enabled=True))
        order.append(firsts[picks.sources] + picks.rows)
    return np.concatenate(order)
