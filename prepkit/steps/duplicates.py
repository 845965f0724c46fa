"""--dedup and --against: the options, and the conditions on what the search finds."""

import json
from collections import Counter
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
from prepkit.steps.base import Compare, Condition, Options, Role, StepReport
from prepkit.steps.context import StepContext
from prepkit.steps.duplicate_candidates import send_candidate_pairs, send_keys
from prepkit.steps.duplicate_decisions import publish_edges, write_duplicates
from prepkit.steps.duplicate_search import (
    COPY_GROUP,
    PREFERENCE,
    RECORD_HASH,
    RECORD_POSITION,
    RESULT,
    SIGNATURE,
    Mode,
)
from prepkit.steps.groups import SliceGroup
from prepkit.store.column_files import Notes
from prepkit.store.manifest import SplitInfo, added_up

DUPLICATE = "duplicate"
NEAR_DUPLICATE = "near_duplicate"
DEFAULT_SIMILARITY = 0.8
LINES = "lines"
LINES_REMOVED = "repeated lines removed"  # a column of that mode's step
PROMPT = "prompt"
_MODE_NAMES = ("exact", "near", PROMPT, LINES)


def dedup_modes(options: Options) -> list[str]:
    return split_commas(options.get("dedup"))


def copy_mode(options: Options) -> Mode | None:
    """Return "near" or "exact" if such duplicates of whole documents are to be dropped."""
    modes = dedup_modes(options)
    if "near" in modes:
        return "near"
    return "exact" if "exact" in modes else None


def drops_copies(options: Options) -> bool:
    """Return whether --dedup drops whole documents, by their text or by their prompt."""
    return bool(copy_mode(options)) or PROMPT in dedup_modes(options)


def key_columns(options: Options) -> tuple[str, ...]:
    """Return the columns that --dedup-within and --prefer add to the search, if they are given."""
    columns = {"dedup_within": COPY_GROUP, "prefer": PREFERENCE}
    return tuple(column for name, column in columns.items() if name in options)


def _one_for_whole_job(name: str, values: set[Any]) -> Any:
    """Return the value that all of a job's datasets give an option, or None if they give none."""
    if len(values) > 1:
        raise InputError(f"A job's datasets are compared together, so give one {flag(name)}.")
    return next(iter(values), None)


class CopySearch(Compare, frozen=True, kw_only=True):
    """Drops the documents whose signature an earlier one has. Its columns are those of RESULT."""

    rounds: ClassVar = ("sort", "match", "verify", "decide")
    spans_datasets: ClassVar = True
    megabytes_per_second: ClassVar = 100
    signature_column: ClassVar[str] = SIGNATURE

    mode: Mode
    similarity: float | None  # of the whole job. None: it looks only for exact copies
    is_ordered: bool = False  # whether any of the job's datasets says which copy it prefers
    keys: tuple[str, ...] = ()  # those of COPY_GROUP and PREFERENCE that its dataset has

    def for_split(self, split: str, role: Role) -> Self | None:
        if role == "held_out" and self.mode == "against":
            return None
        if role not in ("earlier", "held_out"):
            return self
        # Such a split loses nothing, and only supplies originals.
        keys = (COPY_GROUP,) if COPY_GROUP in self.keys and role == "held_out" else ()
        return replace(self, mode="original", keys=keys)

    @property
    def looks_only_back(self) -> bool:
        return not self.is_ordered

    @property
    def has_conditions(self) -> bool:
        return self.mode != "original"

    @property
    def reads(self) -> tuple[str, ...]:
        return self.signature_column, RECORD_HASH, RECORD_POSITION, *self.keys

    def compare(self, round_name: str, group: SliceGroup) -> None:
        if round_name == "sort":
            send_keys(group, self.similarity, is_ordered=self.is_ordered)
        elif round_name == "match":
            send_candidate_pairs(group, is_ordered=self.is_ordered)
        elif round_name == "verify":
            publish_edges(group, is_ordered=self.is_ordered)
        else:
            write_duplicates(group)

    def _results(self, columns: Array) -> dict[str, Array]:
        """Return the step's columns under RESULT's names, which a subclass may store otherwise."""
        names = zip(RESULT.names or (), self.columns.names or (), strict=True)
        return {name: columns[stored_name] for name, stored_name in names}

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        results = self._results(columns)

        def causes(rows: Array) -> list[str]:
            return [notes["causes"][number] for number in results["original_slice"][rows].tolist()]

        similarity = results["similarity"]
        # Its first reason is for exact copies, and its second, if it has one, for near ones.
        for reason, fails in zip(self.rules, (similarity == 1, similarity > 0), strict=False):
            yield Condition(
                reason,
                fails,
                because=causes,
                values=similarity,
                original_positions=results["original_position"],
            )

    def findings(self, columns: Array, notes: Notes, reached: Array) -> dict[str, int]:
        """Count the copies by the dataset and split that hold their originals."""
        results = self._results(columns)
        slices = results["original_slice"][reached & (results["similarity"] > 0)]
        copies = Counter[str]()
        for number, count in zip(*np.unique(slices, return_counts=True), strict=True):
            cause = json.loads(notes["causes"][number])
            copies[f"{cause['dataset']}, {cause['split']}"] += int(count)
        return dict(copies)

    def report(self, findings: list[Any], splits: dict[str, SplitInfo]) -> StepReport:
        if any(info.dropped.keys() & self.rules.keys() for info in splits.values()):
            return StepReport(originals=tuple(added_up(filter(None, findings)).items()))
        first_reason = next(iter(self.rules))
        return StepReport(notices=(f"no {first_reason.replace('_', ' ')} was found",))


class Duplicates(CopySearch, frozen=True, kw_only=True, tag="duplicates"):
    """Drops exact or near duplicates, within the job and of the outputs that --against names."""

    options: ClassVar = (
        Option(
            "dedup",
            list[str],
            "Drop copies across all of the job's splits and datasets: exact or near ones, chats "
            "with the same prompt, or lines that repeat, as in near,lines. The first stays.",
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

    against: tuple[str, ...]

    @classmethod
    def check(cls, options: Options) -> None:
        for mode in dedup_modes(options):
            if mode not in _MODE_NAMES:
                raise unknown("--dedup", mode, _MODE_NAMES)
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
        similarities = {float(other.get("similarity", DEFAULT_SIMILARITY)) for other in near}
        earlier = {tuple(split_commas(other.get("against"))) for other in compared}
        return cls(
            mode=copy_mode(options) or "against",
            is_ordered=any("prefer" in other for other in compared),
            keys=key_columns(options),
            similarity=_one_for_whole_job("similarity", similarities),
            against=_one_for_whole_job("against", earlier),
        )

    def require_fit(self, output: Path, row_length: int | None) -> None:
        if output in (Path(path).expanduser().resolve() for path in self.against):
            raise InputError(f"--against {output} is the output being built. Give another --name.")

    @property
    def earlier_outputs(self) -> tuple[str, ...]:
        return self.against

    @property
    def is_lenient(self) -> bool:
        return self.similarity is not None

    @property
    def columns(self) -> np.dtype[Any]:
        return RESULT
