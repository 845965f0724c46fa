"""--dedup and --against: the options, and the conditions on what duplicate_search finds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from msgspec.structs import replace

from prepkit.declarations import Option, flag
from prepkit.errors import InputError, blaming, unknown
from prepkit.kernels.columns import Array
from prepkit.kernels.minhash import MIN_SIMILARITY
from prepkit.sources.fields.lookup import split_commas
from prepkit.steps.base import Compare, Condition, Group, Options, Report, Role, StepContext
from prepkit.steps.duplicate_search import (
    COPY_GROUP,
    PREFERENCE,
    RECORD_HASH,
    RECORD_POSITION,
    RESULT,
    SIGNATURE,
    DuplicateSearch,
    Mode,
)
from prepkit.store.column_files import Notes
from prepkit.store.manifest import SplitInfo

DUPLICATE = "duplicate"
NEAR_DUPLICATE = "near_duplicate"
DEFAULT_SIMILARITY = 0.8
LINES = "lines"
LINES_REMOVED = "repeated lines removed"  # a column of that mode's step
_MODES = ("exact", "near", LINES)


def dedup_modes(options: Options) -> list[str]:
    return split_commas(options.get("dedup"))


def copy_mode(options: Options) -> Mode | None:
    """Return which copies of whole documents are dropped."""
    modes = dedup_modes(options)
    return "near" if "near" in modes else "exact" if "exact" in modes else None


def _of_whole_job(name: str, values: set[Any]) -> Any:
    if len(values) > 1:
        raise InputError(f"A job's datasets are compared together, so give one {flag(name)}.")
    return next(iter(values), None)


class Duplicates(Compare, frozen=True, kw_only=True, tag="duplicates"):
    options: ClassVar = (
        Option(
            "dedup",
            list[str],
            "Drop copies across all of the job's splits and datasets: exact or near ones, and with "
            "lines, as in near,lines, the lines that repeat. The first of each stays.",
        ),
        Option(
            "similarity",
            float,
            "How alike near duplicates are, from 0.6 to 1, by runs of five words. Default: 0.8.",
        ),
        Option(
            "against",
            list[str],
            "Earlier outputs. A record that one of them holds is dropped as a copy.",
            is_path=True,
            takes_many=True,
        ),
    )
    version: ClassVar = 2
    rules: ClassVar = {DUPLICATE: DUPLICATE, NEAR_DUPLICATE: NEAR_DUPLICATE}
    not_in_key: ClassVar = ("against",)  # their parts are inputs, as any earlier slice is
    rounds: ClassVar = ("sort", "match", "verify", "decide")
    spans_datasets: ClassVar = True
    megabytes_per_second: ClassVar = 100

    mode: Mode
    similarity: float | None  # of the whole job. None: it looks only for exact copies
    against: tuple[str, ...]
    is_ordered: bool = False  # whether any of the job's datasets says which copy it prefers
    keys: tuple[str, ...] = ()  # its dataset's own: COPY_GROUP, PREFERENCE, both or none

    @classmethod
    def check(cls, options: Options) -> None:
        for mode in dedup_modes(options):
            if mode not in _MODES:
                raise unknown("--dedup", mode, _MODES)
        if "similarity" not in options:
            return
        with blaming("similarity"):
            if copy_mode(options) != "near":
                raise InputError("--similarity goes with --dedup near.")
            if not MIN_SIMILARITY <= options["similarity"] <= 1:
                raise InputError(
                    f"--similarity must be from 0.6 to 1, not {options['similarity']}."
                )

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        compared = [
            other for other in context.job_options if copy_mode(other) or "against" in other
        ]
        if options not in compared:
            return None
        near = [other for other in compared if copy_mode(other) == "near"]
        limits = {float(other.get("similarity", DEFAULT_SIMILARITY)) for other in near}
        earlier = {tuple(split_commas(other.get("against"))) for other in compared}
        keys = {"dedup_within": COPY_GROUP, "prefer": PREFERENCE}
        return cls(
            mode=copy_mode(options) or "against",
            is_ordered=any("prefer" in other for other in compared),
            keys=tuple(column for name, column in keys.items() if name in options),
            similarity=_of_whole_job("similarity", limits),
            against=_of_whole_job("against", earlier),
        )

    def for_split(self, split: str, role: Role) -> Self | None:
        if role == "held_out" and self.mode == "against":
            return None
        if role not in ("earlier", "held_out"):
            return self
        keys = (COPY_GROUP,) if COPY_GROUP in self.keys and role == "held_out" else ()
        return replace(self, mode="original", keys=keys)

    @property
    def looks_only_back(self) -> bool:
        return not self.is_ordered

    def require_fit(self, output: Path, row_length: int | None) -> None:
        if output in (Path(path).expanduser().resolve() for path in self.against):
            raise InputError(f"--against {output} is the output being built. Give another --name.")

    @property
    def has_conditions(self) -> bool:
        return self.mode != "original"

    @property
    def earlier_outputs(self) -> tuple[str, ...]:
        return self.against

    @property
    def is_lenient(self) -> bool:
        return self.similarity is not None

    @property
    def columns(self) -> np.dtype[Any]:
        return RESULT

    @property
    def reads(self) -> tuple[str, ...]:
        return SIGNATURE, RECORD_HASH, RECORD_POSITION, *self.keys

    def compare(self, round_name: str, group: Group) -> None:
        getattr(DuplicateSearch(group, self.similarity, self.is_ordered), round_name)()

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        def causes(rows: Array) -> list[str]:
            return [notes["causes"][number] for number in columns["original_slice"][rows].tolist()]

        similarity = columns["similarity"]
        for reason, fails in ((DUPLICATE, similarity == 1), (NEAR_DUPLICATE, similarity > 0)):
            yield Condition(reason, fails, causes, similarity, columns["original_position"])

    def report(self, findings: list[Any], splits: dict[str, SplitInfo]) -> Report:
        if any(info.dropped.keys() & self.rules.keys() for info in splits.values()):
            return Report()
        return Report(notices=("no duplicate was found",))
