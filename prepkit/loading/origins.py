"""From training rows back to the records that they were made of."""

from collections import defaultdict
from typing import Any

from prepkit.loading.sampler import RowIndices, RowSampler

RecordOrigin = dict[str, Any]


def origins_of(sampler: RowSampler, indices: RowIndices) -> list[RecordOrigin]:
    """Return where each record of each row came from, in order."""
    from prepkit.sources.origins import origins_in  # only this needs the readers

    origins: list[RecordOrigin] = []
    by_part = defaultdict(list)  # each origin with its row in the part's file
    for number, row in enumerate(indices.rows.tolist()):
        source = int(indices.sources[number])
        view = sampler.views[source]
        kept_columns = view.stored_columns_meaning("kept")
        for stored_row in view.stored_rows(row, indices.keys[number : number + 1]):
            origin: RecordOrigin = (
                {"source": sampler.names[source]} if sampler.names[source] else {}
            )
            origin["row"] = row
            origin["stored_row"] = stored_row
            origin["columns"] = view.stored.values(stored_row, kept_columns) if kept_columns else {}
            origins.append(origin)
            part, file_row = view.stored.place_in_file(stored_row)
            by_part[view.stored.part(part)].append((origin, file_row))
    for folder, entries in by_part.items():
        records = origins_in(folder, [file_row for _, file_row in entries])
        for (origin, _), record in zip(entries, records, strict=True):
            origin |= {"origin": record.origin, "file": record.file, "line": record.line}
    return origins
