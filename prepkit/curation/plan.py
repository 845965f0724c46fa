"""A job's curation as its plan holds it: the slices in the order in which copies are kept."""

from pathlib import Path

from msgspec import Struct

from prepkit.curation.rules import Filters
from prepkit.recipes import AnyRecipe
from prepkit.sources.records import Slice
from prepkit.sources.sampling import Selection
from prepkit.store.paths import SaveDir


class Source(Struct, frozen=True, omit_defaults=True):
    """One split of a dataset, or of an output that --against names."""

    name: str
    split: str
    recipe: AnyRecipe
    selection: Selection
    outputs: list[str] = []  # those that are built from it in this run
    filters: Filters = Filters()
    dedup: str | None = None  # exact or near; "against" drops only what earlier outputs hold
    is_earlier: bool = False  # then all its records stay
    is_held_out: bool = False  # its records stay too, and their copies in other splits go
    decoder: str | None = None  # a staged tokenizer, if its texts come from its ids


class Share(Struct, frozen=True, omit_defaults=True):
    """One slice of a source, with the names of what is worked out for it."""

    source: int
    slice: Slice
    weight: int
    screening: str | None = None
    signatures: str | None = None
    copies: str | None = None  # the list of its records that are copies
    part: str | None = None  # the folder of an earlier output's part, which says what was kept
    missing: tuple[str, ...] = ()  # those of the names whose files were not there


class Benchmark(Struct, frozen=True):
    items: int
    too_short: int


class Curation(Struct, frozen=True):
    sources: list[Source]
    shares: list[Share]
    similarity: float | None  # None: only exact copies are looked for
    groups: list[int]  # where each group of shares starts, and the last one ends
    benchmarks: dict[str, dict[str, Benchmark]] = {}  # by the file of their items


def kept_file(save_dir: SaveDir, name: str) -> Path:
    """Signatures, screenings and verdicts stay from run to run."""
    return save_dir.curation / name[:2] / name
