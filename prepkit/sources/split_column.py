"""Files that hold several splits, with a column that says which one each record is in."""

from collections.abc import Iterator

from prepkit.errors import RecordError
from prepkit.sources.fields.lookup import is_null, optional_value
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.records import Fields, Record, SplitFilter
from prepkit.sources.split_names import TRAIN, usual_name

SPLIT_COLUMN = "split"


def split_of(fields: Fields) -> str:
    value = optional_value(fields, SPLIT_COLUMN)
    return TRAIN if is_null(value) else usual_name(str(value)) or TRAIN


def of_split(records: Iterator[Record], wanted: SplitFilter) -> Iterator[Record]:
    for record in records:
        try:
            split = split_of(fields_of(record))
        except RecordError:
            if wanted.takes_bad_records:
                yield record
            continue
        if split == wanted.split:
            yield record
        elif wanted.takes_bad_records and wanted.known and split not in wanted.known:
            listed = ",".join([*wanted.known, split])
            problem = (
                f"its split is {split!r}, which the first records do not have. Name the splits "
                f"to prepare, as in --splits {listed}"
            )
            yield Record(problem, record.origin, record.number)
