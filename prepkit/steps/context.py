"""What planning tells a step about its dataset and its job."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from prepkit.declarations import flag
from prepkit.errors import InputError
from prepkit.sources.parts import DocumentPart
from prepkit.sources.records import Fields, Slice
from prepkit.sources.sampling import SlicedData


class Benchmark(NamedTuple):
    """Where the test items are, for one name that the user gave to --decontaminate."""

    slices: list[Slice]
    text_fields: list[str]  # the columns of a catalogue task. It is empty for a user's files


@dataclass(frozen=True, kw_only=True)
class StepContext:
    """What a step may know and do as it is planned for one dataset, on the head node."""

    dataset: str
    data: SlicedData
    job_options: list[dict[str, Any]]  # the step options of each of the job's datasets
    find_benchmark: Callable[[str], Benchmark]
    job_cache: dict[Any, Any]  # shared by the job's datasets, so that work is done only once
    pinned_files: dict[Path, bytes]  # a step adds those that the run must write before it starts
    has_text: bool  # False if the data holds only token ids
    text_column: str | None  # the column that is all of a document, if its recipe has one
    has_offsets: bool  # whether the recipe's labels point into its text
    has_linked_rows: bool  # whether a row refers to other rows by their position
    # A rewrite is planned before the recipe is fitted to the data, so it gets these defaults.
    sample: list[Fields] = field(default_factory=list)
    parts_of: Callable[[Fields], list[DocumentPart]] = lambda _: []
    recipe_fields: list[str] = field(default_factory=list)
    recipe_key: str = ""
    may_give_no_row: bool = False  # whether the recipe can drop a document that has text
    step_columns: dict[str, np.dtype[Any]] = field(default_factory=dict)  # the public ones

    def require_text(self, option: str) -> None:
        """Raise InputError if the dataset has no text for this option to work on."""
        if not self.has_text:
            raise InputError(f"{flag(option)} judges text, and {self.dataset} holds only ids.")

    def require_documents(self, option_and_value: str) -> None:
        """Raise InputError unless each record is one plain text, from which lines can go."""
        if not self.text_column:
            raise InputError(
                f"{option_and_value} removes lines from plain documents, so it goes with the "
                f"recipes lm, clm, mlm, span and text. {self.dataset} uses another recipe."
            )
