"""CSV and TSV with a header. Every value stays text: no `007` becomes 7, no `NA` nothing."""

import csv
from collections.abc import Iterator

from prepkit.errors import InputError
from prepkit.sources.lines import not_utf8, numbered_lines
from prepkit.sources.records import MAX_RECORD_BYTES, File, Origin, Record
from prepkit.sources.streams import open_bytes


def _record(header: list[str], values: list[str], origin: Origin, line: int) -> Record:
    if len(values) != len(header):
        problem = f"it has {len(values)} fields, and the header has {len(header)}"
        return Record(problem, origin, line)
    try:
        "".join(values).encode(errors="surrogateescape").decode()
    except UnicodeDecodeError as error:
        return Record(not_utf8(error), origin, line)
    return Record(dict(zip(header, values, strict=True)), origin, line)


def read_delimited(file: File) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    origin = Origin(file.path)
    with open_bytes(file) as stream:
        lines = (
            line.decode(errors="surrogateescape").replace("\r\n", "\n")
            for _, line in numbered_lines(stream, origin)
        )
        if file.format == "tsv":  # with quoting on, one stray quote would silently merge rows
            rows = csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
        else:
            rows = csv.reader(lines, strict=True)
        header: list[str] = []
        line = 1
        try:
            for values in rows:
                if header and values:
                    yield _record(header, values, origin, line)
                elif values:
                    header = values
                    if isinstance(problem := _record(header, values, origin, line).payload, str):
                        raise InputError(f"{origin.describe(line)}: {problem}.")
                    named = [name for name in header if name]
                    if len(set(named)) < len(named):
                        raise csv.Error("the header names a column twice")
                line = rows.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{origin.describe(line)}: broken {file.format.upper()} ({error}). "
                "Mend the quotes or the line there."
            ) from error
