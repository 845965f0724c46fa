"""Files that hold several splits, with a column that says which one each record is in."""

from collections.abc import Iterator

from prepkit.errors import RecordError
from prepkit.sources.fields.lookup import is_null, optional_value
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.records import Fields, Record, SplitFilter
from prepkit.sources.split_names import TRAIN, usual_name

SPLIT_COLUMN = "split"


def split_of(fields: Fields) -> str:
    """Return the split that a record names. One that names none is for training."""
    value = optional_value(fields, SPLIT_COLUMN)
    if is_null(value):
        return TRAIN
    return usual_name(str(value)) or TRAIN


def of_split(records: Iterator[Record], split_filter: SplitFilter) -> Iterator[Record]:
    """Yield the records of one split, and the bad ones too if that split is to report them."""
    for record in records:
        try:
            split = split_of(fields_of(record))
        except RecordError:
            if split_filter.takes_bad_records:
                yield record
            continue
        is_unforeseen = bool(split_filter.known) and split not in split_filter.known
        if split == split_filter.split:
            yield record
        elif split_filter.takes_bad_records and is_unforeseen:
            listed = ",".join([*split_filter.known, split])
            problem = (
                f"its split is {split!r}, which the first records do not have. Name the splits "
                f"to prepare, as in --splits {listed}"
            )
            yield Record(problem, record.origin, record.number)
