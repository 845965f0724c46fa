"""From training rows back to the records that they were made of."""

from collections import defaultdict
from typing import Any

from prepkit.loading.feed import RowIndices, RowSampler

Origin = dict[str, Any]


def origins_of(feed: RowSampler, picks: RowIndices) -> list[Origin]:
    """Each record of each row, in order."""
    from prepkit.sources.origins import origins_in  # only this needs the readers

    found, by_part = list[Origin](), defaultdict(list)
    for place, (source, row) in enumerate(
        zip(picks.sources.tolist(), picks.rows.tolist(), strict=True)
    ):
        view = feed.views[source]
        kept = [name for name, column in view.stored_columns.items() if column.meaning == "kept"]
        for stored in view.stored_rows(row, picks.keys[place : place + 1]):
            part, place_in_part = view.stored.place_in_file(stored)
            columns = view.stored.values(stored, kept) if kept else {}
            named = {"source": feed.names[source]} if feed.names[source] else {}
            found.append(named | {"row": row, "stored_row": stored, "columns": columns})
            by_part[view.stored.part(part)].append((found[-1], place_in_part))
    for folder, own in by_part.items():
        for (entry, _), record in zip(own, origins_in(folder, [at for _, at in own]), strict=True):
            entry |= {"origin": record.origin, "file": record.file, "line": record.line}
    return found
