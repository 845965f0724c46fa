"""A mixture as one table: its sources' tables end to end, and the order of its rows in them."""

import numpy as np
import pyarrow as pa

from prepkit.errors import InputError
from prepkit.kernels.columns import Array, offsets_of
from prepkit.loading.order import Shuffle
from prepkit.loading.sampler import RowSampler
from prepkit.loading.views.rows import any_column
from prepkit.store.manifest import step_column_name

SOURCE = "source"
_ORDER_BATCH_SIZE = 1 << 16


def _with_one_type(tables: list[pa.Table], name: str) -> list[pa.Table]:
    """Return the tables with a copy of one column, in a type that holds all of their values."""
    cells: list[object] = []
    for table in tables:
        cells += table[name].to_pylist() if name in table.column_names else [None] * len(table)
    if name == "prompt" and len({isinstance(cell, str) for cell in cells}) > 1:
        raise InputError(
            "Some sources' prompts are chats and others' are text, and a trainer takes one kind. "
            "Prepare all of them with the same --chat-template."
        )
    column = any_column(cells)
    retyped = []
    start = 0
    for table in tables:
        others = table.select([other for other in table.column_names if other != name])
        retyped.append(others.append_column(name, column.slice(start, len(table))))
        start += len(table)
    return retyped


def joined_table(sampler: RowSampler, epoch: int) -> pa.Table:
    """Return every source's rows once, each with its source's name.

    Only a column whose type differs among the sources, such as an id, is copied.
    """
    tables = [view.table(epoch) for view in sampler.views]
    names = list(dict.fromkeys(name for table in tables for name in table.column_names))
    for name in names:
        types = {table.schema.field(name).type for table in tables if name in table.column_names}
        if len(types) > 1:
            tables = _with_one_type(tables, name)
    source_column = step_column_name(SOURCE, names)
    with_sources = [
        table.append_column(source_column, pa.repeat(name, len(table)))
        for name, table in zip(sampler.names, tables, strict=True)
    ]
    return pa.concat_tables(with_sources, promote_options="default")


def row_order(sampler: RowSampler, rows: int, epoch: int) -> Array:
    """Return where a mixture's first rows lie in the table that `joined_table` makes."""
    first_rows = offsets_of(list(map(len, sampler.views)))
    order = [np.empty(0, np.int64)]
    for start in range(0, rows, _ORDER_BATCH_SIZE):
        stop = min(start + _ORDER_BATCH_SIZE, rows)
        indices = sampler.indices_between(start, stop, epoch, Shuffle(enabled=True))
        order.append(first_rows[indices.sources] + indices.rows)
    return np.concatenate(order)
