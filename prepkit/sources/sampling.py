"""From a slice's records to a recipe's examples: the held-out split, --map and bad records."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import RecordError
from prepkit.sources.fields.kept import Kept
from prepkit.sources.fields.lookup import NoColumnError, has_column, is_null, optional_value
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.fields.usage import KEPT, Roles
from prepkit.sources.holdout import Holdout, Shared, key_of, keys_of
from prepkit.sources.read import SliceReader
from prepkit.sources.records import Fields, File, Piece, Record, SizedSlice, Slice
from prepkit.sources.split_column import SPLIT_COLUMN
from prepkit.steps.map_function import Mapper, load_mapper
from prepkit.store.paths import SaveDir

SKIPPED = "malformed"
SKIP_ADVICE = " Mend it, or add --skip-bad."
_PEEKED_FILES, _PEEKED_BYTES = 16, 16 << 20
PEEKED_RECORDS = 100
FindShared = Callable[[Fields], Shared]


class EveryRecordError(RecordError):
    """All of the first records have a fault, so it is their reading that is wrong."""


class Selection(Struct, frozen=True, omit_defaults=True):
    """What happens to a split's records around its recipe."""

    mapper: Mapper | None = None
    holdout: Holdout | None = None
    skip_bad: bool = False
    kept: tuple[Kept, ...] = ()
    tested: tuple[str, ...] = ()  # the columns of --where
    split_key: str | None = None
    has_split_column: bool = False

    @property
    def roles(self) -> Roles:
        key = [(self.split_key, "split key")] if self.split_key else []
        if self.has_split_column:
            key.append((SPLIT_COLUMN, "split"))
        tested = ((name, "condition") for name in self.tested)
        return (*key, *tested, *((column.name, KEPT) for column in self.kept))

    def columns(self, wanted: list[str]) -> list[str] | None:
        """Those to read of a table; None for all."""
        return [*wanted, *(name for name, _ in self.roles)] if wanted and not self.mapper else None


class Outcome(Struct, gc=False):
    """What one record gave: its examples (None for one with no text), or why it was skipped."""

    examples: list[Any]
    skipped: str | None = None
    kept: list[list[Any]] | None = None  # for each example, the cells of its kept columns
    fields: Fields | None = None  # the record itself, before --map


def holdout_key(
    holdout: Holdout, fields: Fields, samples: list[Fields], find_shared: FindShared
) -> int | None:
    """Return the key that draws a record's side. Its samples stay together, with the first."""
    if holdout.key:
        for source in (fields, *samples[:1]):
            value = optional_value(source, holdout.key)
            if not is_null(value) and value != "":
                is_whole = isinstance(value, float) and value.is_integer()
                return key_of(str(int(value) if is_whole else value))  # 7, 7.0 and "7" are one
        if samples:
            raise RecordError(f"it has no value in {holdout.key!r}, which --split-key names")
        return None
    keys = keys_of(find_shared(samples[0]), holdout.common) if samples else []
    return keys[0] if keys else None


def _kept_cells(kept: tuple[Kept, ...], fields: Fields, sample: Fields) -> list[Any]:
    """From the record itself, where --map has left a column out."""
    return [column.cell(sample if has_column(sample, column.name) else fields) for column in kept]


def skipping(record: Record, error: RecordError, selection: Selection) -> str:
    """What to say of a bad record. Without --skip-bad, that is raised."""
    where = record.origin.describe(record.number, quickly=selection.skip_bad)
    message = f"{where}: {str(error).removesuffix('.')}."
    if isinstance(error, NoColumnError) and record.origin.advice:
        message += f" {record.origin.advice}"
    if not selection.skip_bad:
        raise RecordError(message + SKIP_ADVICE) from error
    return message


def outcomes(
    records: Iterable[Record],
    selection: Selection,
    read: Callable[[Fields], Any],
    find_shared: FindShared | None = None,
) -> Iterator[Outcome | None]:
    """Each record's outcome, or None where it belongs to the other side of the held-out split."""
    apply = load_mapper(selection.mapper) if selection.mapper else None
    holdout, kept = selection.holdout, selection.kept
    for record in records:
        side = "train"  # a record that has no side is counted once, there
        try:
            fields = fields_of(record)
            # A function may change the record that it is given.
            samples = apply(dict(fields)) if apply else [fields]
            if holdout:
                assert find_shared
                key = holdout_key(holdout, fields, samples, find_shared)
                side = side if key is None else holdout.side_of(key)
            if holdout and side != holdout.side:
                yield None
                continue
            cells = [_kept_cells(kept, fields, sample) for sample in samples] if kept else None
            yield Outcome(list(map(read, samples)), None, cells, fields)
        except RecordError as error:
            message = skipping(record, error, selection)
            yield None if holdout and side != holdout.side else Outcome([], message)


@dataclass(frozen=True)
class SlicedData:
    """A user's dataset, as a recipe may look at it before the run."""

    options: dict[str, Any]  # those that were given
    files: dict[str, list[File]]
    splits: dict[str, list[SizedSlice]]
    selection: Selection
    save_dir: SaveDir
    mirror: Path | None = None

    def heads(self, files: list[File], most: int = PEEKED_RECORDS) -> Iterator[Record]:
        """The first records of the first files, with all their columns."""
        limit = self.options.get("limit")
        for file in files[: 1 if limit else _PEEKED_FILES]:
            head = Slice((Piece(file),), document=self.options.get("document", "line"))
            reader = SliceReader(head, None, self.save_dir.cuts)
            for record in islice(reader, min(limit or most, most)):
                yield record
                if reader.size > _PEEKED_BYTES:
                    break

    def peek(self, files: list[File], read: Callable[[Fields], object]) -> list[Fields]:
        """Read the first records, so that a wrong column queues nothing. Return the good ones."""
        sample = list[Fields]()

        def read_and_keep(fields: Fields) -> object:
            example = read(fields)
            sample.append(fields)
            return example

        lenient = replace(self.selection, skip_bad=True, holdout=None)
        found = [o for o in outcomes(self.heads(files), lenient, read_and_keep) if o]
        problems = [outcome.skipped for outcome in found if outcome.skipped]
        # Blank records are no sign that the reading is right.
        is_all = problems and not any(example for outcome in found for example in outcome.examples)
        if is_all and (len(problems) >= PEEKED_RECORDS or not self.selection.skip_bad):
            count = f" All of the first {len(problems)} records are bad." * (len(problems) > 1)
            raise EveryRecordError(problems[0] + count)
        if problems and not self.selection.skip_bad:
            raise RecordError(problems[0] + SKIP_ADVICE)
        return sample

    def first_records(self, *, everywhere: bool = False) -> list[Fields]:
        """Those of the first file, or of the first files of every split. Bad ones are left out."""
        groups = list(self.files.values())
        lenient = replace(self.selection, skip_bad=True, holdout=None, kept=())
        sample: list[Fields] = []
        for files in groups if everywhere else [groups[0][:1]]:
            found = list(outcomes(self.heads(files), lenient, sample.append))
            if all(outcome and outcome.skipped for outcome in found):
                self.peek(files, lambda _: True)  # which says what is wrong
        return sample
