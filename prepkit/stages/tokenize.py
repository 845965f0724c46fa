"""The tokenize stage. Its items are bundles of parts, which in a small run hold one each."""

from itertools import groupby
from typing import NamedTuple

from prepkit.plan.bundles import built_mark, files_to_cut, parts_of
from prepkit.plan.plan import Bundle, OutputPlan, PartTask
from prepkit.sources.cuts import cut_path
from prepkit.sources.storage.streams import local_path
from prepkit.stages.base import Item, Stage
from prepkit.stages.part import build_part
from prepkit.steps.base import Resources
from prepkit.store.commit import leave_mark, write_json
from prepkit.store.manifest import DOCUMENT_LAYOUTS
from prepkit.store.network import names_in
from prepkit.store.parts import read_receipt

# Megabytes a CPU-second, all in.
_SPEEDS = {"fastokens": 25, "gigatoken": 8, "tokie": 5, "word-bpe": 2, "transformers": 0.2}
_REFERENCE_SPEED = 0.7
_SHORT_ROWS_SPEED = 3
_TEXT_SPEED = 30
_SECONDS_PER_PART = 0.05
_BYTES_PER_HELPER = 2 << 20


class _BundleOfSplit(NamedTuple):
    output: OutputPlan
    split: str
    bundle: Bundle


class Tokenize(Stage):
    name = "tokenize"
    verb = "Built"
    is_main = True

    _last_read: tuple[_BundleOfSplit | None, list[PartTask]] = None, []

    def _speed(self, output: OutputPlan) -> float:
        """Return a cautious guess at how many megabytes of an output a CPU-second builds."""
        if not output.tokenizer:
            return _TEXT_SPEED
        staged = self.plan.tokenizers[output.tokenizer]
        speed = _SPEEDS.get(staged.engine or staged.reference, _REFERENCE_SPEED)
        if output.recipe.layout in DOCUMENT_LAYOUTS:
            return speed
        return min(speed, _REFERENCE_SPEED if output.recipe.needs_offsets else _SHORT_ROWS_SPEED)

    def _item(self, work: _BundleOfSplit) -> Item:
        output, split, bundle = work
        label = bundle.label or f"bundle {bundle.number} of {bundle.missing} parts"
        seconds = _SECONDS_PER_PART * bundle.missing
        seconds += bundle.missing_weight / 1e6 / self._speed(output)
        return Item(
            built_mark(self.folder, bundle).name,
            f"{output.path} {split} {label}",
            [output.path],
            seconds,
            work,
            bundle.missing_weight,
            bundle.missing,
        )

    def list_items(self) -> list[Item]:
        return [
            self._item(_BundleOfSplit(output, split, bundle))
            for output in self.plan.stale
            for split, planned in output.splits.items()
            for bundle in planned.bundles
            if bundle.missing
        ]

    def _tasks(self, work: _BundleOfSplit) -> list[PartTask]:
        """Return a bundle's parts. Those of the last bundle are kept, to save reading it again."""
        if self._last_read[0] is not work:
            parts = parts_of(self.folder, work.bundle)
            self._last_read = work, [PartTask(work.output, work.split, part) for part in parts]
        return self._last_read[1]

    def is_done(self, item: Item) -> bool:
        """Look at the parts as well as the bundle's mark, as one may have been lost since."""
        return built_mark(self.folder, item.work.bundle).exists() and self._has_parts(item)

    def _has_parts(self, item: Item) -> bool:
        return all(read_receipt(self.plan.part_dir(task)) for task in self._tasks(item.work))

    def adopt(self, item: Item) -> bool:
        if not self._has_parts(item):
            return False
        if not built_mark(self.folder, item.work.bundle).exists():
            self.run(item)  # which only marks it
        return True

    def unfinished(self, items: list[Item]) -> list[Item]:
        if not items:
            return []
        built = names_in(built_mark(self.folder, items[0].work.bundle).parent)
        return [item for item in items if item.name not in built]

    def resources(self) -> Resources:
        """Ask for memory by the vocabulary, which a worker holds twice, and not by the input."""
        is_large = any(staged.info.vocab_size > 2**17 for staged in self.plan.tokenizers.values())
        return Resources(megabytes=2048 if is_large else 1024)

    def _build(self, task: PartTask) -> None:
        processes = min(self.cpus_an_item, task.part.weight // _BYTES_PER_HELPER)
        if not processes or not all(local_path(piece.file) for piece in task.part.slice.pieces):
            processes = 1
        build_part(self.plan, task, processes=processes)

    def run(self, item: Item) -> None:
        """Build a bundle's missing parts, and remove each cut file that only they needed."""
        shared = {(cut.file, cut.document) for cut in self.plan.cuts or []}
        tasks = self._tasks(item.work)
        receipts = {}
        for files, of_files in groupby(tasks, lambda task: set(files_to_cut([task.part.slice]))):
            for task in of_files:
                receipt = read_receipt(self.plan.part_dir(task))
                if not receipt:
                    self._build(task)
                    self.on_progress()
                if len(tasks) > 1:
                    receipts[task.part.name] = receipt or read_receipt(self.plan.part_dir(task))
            for file in files - shared:
                cut_path(self.plan.save_dir.cuts, *file).unlink(missing_ok=True)
        mark = built_mark(self.folder, item.work.bundle)
        if receipts:  # so that sealing need not read each part's
            write_json(mark, receipts, indent=-1)
        else:
            leave_mark(mark)
