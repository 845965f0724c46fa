"""What the curating stages share: a slice's texts, and the arrays that are kept for it."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from prepkit.curation.plan import Curation, Share, Source, kept_file
from prepkit.kernels.columns import Array
from prepkit.plan.plan import Plan
from prepkit.sources.read import SliceReader
from prepkit.sources.records import Fields, Record
from prepkit.sources.sampling import Outcome, outcomes
from prepkit.stages.base import Item, NotReadyError, Stage
from prepkit.store.commit import look_again
from prepkit.store.digest import is_whole_array


def read_array(path: Path) -> Array:
    """Mapped. Raises NotReadyError."""
    if not is_whole_array(path):
        look_again(path)
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (FileNotFoundError, EOFError, ValueError):
        raise NotReadyError(f"{path} is not there, or is cut short.") from None


def read_share(
    plan: Plan,
    share: Share,
    source: Source,
    read: Callable[[Fields], Any],
    also: Iterable[str] = (),
) -> Iterator[tuple[list[Record], list[Outcome | None]]]:
    """In batches, each record with what `read` made of its samples."""
    selection, recipe = replace(source.selection, kept=(), tested=tuple(also)), source.recipe
    columns = selection.columns(["input_ids"] if source.decoder else recipe.fields)

    for _, records in SliceReader(share.slice, columns, plan.save_dir.cuts).batches():
        yield records, list(outcomes(records, selection, read, recipe.shared))


class CuratingStage(Stage):
    """An item's name is that of the array that it writes."""

    @cached_property
    def curation(self) -> Curation:
        return self.plan.curation or Curation([], [], None, [0])

    @cached_property
    def compared_outputs(self) -> list[str]:
        sources = (source for source in self.curation.sources if source.dedup)
        return sorted({output for source in sources for output in source.outputs})

    def path(self, name: str | None) -> Path:
        return kept_file(self.plan.save_dir, str(name))

    def is_done(self, item: Item) -> bool:
        return is_whole_array(self.scratch_file(item) if self.scratch else self.path(item.name))

    def share_item(self, share: Share, name: str, megabytes_a_second: float) -> Item:
        source = self.curation.sources[share.source]
        outputs = self.compared_outputs if share.signatures else source.outputs
        label = f"{source.name} {source.split} from {share.slice.describe()}"
        seconds = 0.05 + share.weight / 1e6 / megabytes_a_second
        return Item(name, label, outputs, seconds, share, share.weight)
