"""The tokenize stage. Its items are the parts, or in a large run bundles of them."""

import multiprocessing
from collections import Counter
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from prepkit.plan.bundles import files_to_cut, parts_of, receipts_of, receipts_path
from prepkit.plan.plan import Bundle, OutputPlan, PartTask
from prepkit.sources.cuts import cut_path
from prepkit.sources.storage.streams import local_path
from prepkit.stages.base import Item, Stage
from prepkit.stages.part import build_part
from prepkit.store.commit import names_in, write_json
from prepkit.store.manifest import DOCUMENT_LAYOUTS
from prepkit.store.parts import read_receipt
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.references import hide_torch

# Megabytes a CPU-second, all in.
_SPEEDS = {"fastokens": 25, "gigatoken": 8, "tokie": 5, "word-bpe": 2, "transformers": 0.2}
_REFERENCE_SPEED = 0.7
_SHORT_ROWS_SPEED = 3
# For less text than this, the reference is done before the engine would have loaded.
_LITTLE_TEXT, _LITTLE_FOR_A_LARGE_VOCABULARY, _LARGE_VOCABULARY = 1 << 15, 1 << 20, 2**16
_BYTES_A_HELPER = 2 << 20


class _Bundled(NamedTuple):
    output: OutputPlan
    split: str
    bundle: Bundle


class Tokenize(Stage):
    name, verb, is_main = "tokenize", "Built", True
    _encoder: Encoder | None = None

    def _seconds(self, output: OutputPlan, parts: int, weight: int) -> float:
        staged, recipe = self.plan.tokenizers[output.tokenizer], output.recipe
        speed = _SPEEDS.get(staged.engine or staged.reference, _REFERENCE_SPEED)
        if recipe.layout not in DOCUMENT_LAYOUTS:
            speed = min(speed, _REFERENCE_SPEED if recipe.needs_offsets else _SHORT_ROWS_SPEED)
        return 0.05 * parts + weight / 1e6 / speed

    def item(self, unit: PartTask) -> Item:
        output, split, part = unit
        label = f"{output.path} {split} {part.name[:12]} from {part.slice.describe()}"
        seconds = self._seconds(output, 1, part.weight)
        return Item(part.name, label, [output.path], seconds, unit, part.weight)

    def _bundle_item(self, work: _Bundled) -> Item:
        output, split, bundle = work
        label = f"{output.path} {split} bundle {bundle.number} of {bundle.missing} parts"
        parts, weight = bundle.missing, bundle.missing_weight
        name = receipts_path(self.folder, bundle).name
        return Item(
            name, label, [output.path], self._seconds(output, parts, weight), work, weight, parts
        )

    def list_items(self) -> list[Item]:
        return [*map(self.item, self.plan.units())] + [
            self._bundle_item(_Bundled(output, split, bundle))
            for output in self.plan.stale
            for split, planned in output.splits.items()
            for bundle in planned.bundles
            if bundle.missing
        ]

    def is_done(self, item: Item) -> bool:
        if isinstance(item.work, _Bundled):
            return bool(receipts_of(self.folder, item.work.bundle))
        return read_receipt(self.plan.part_dir(item.work)) is not None

    def unfinished(self, items: list[Item]) -> list[Item]:
        """One listing a split, however many parts it has; or one of the built bundles."""
        if items and isinstance(items[0].work, _Bundled):
            built = names_in(receipts_path(self.folder, items[0].work.bundle).parent)
            return [item for item in items if item.name not in built]
        splits = {(item.outputs[0], item.work.split) for item in items}
        present = {split: names_in(Path(self.plan.root, *split)) for split in splits}
        return [
            item
            for item in items
            if item.name not in present[item.outputs[0], item.work.split]
            or (item.work.part.damaged and not self.is_done(item))
        ]

    def worker_megabytes(self) -> int:
        """Memory does not grow with the input, but a worker holds the vocabulary twice."""
        is_large = any(staged.info.vocab_size > 2**17 for staged in self.plan.tokenizers.values())
        return 2048 if is_large else 1024

    @cached_property
    def _has_map(self) -> bool:
        return any(s.selection.mapper for o in self.plan.stale for s in o.splits.values())

    @cached_property
    def _weights(self) -> Counter[str]:
        """Each tokenizer's bytes, built or not, so that a resumed run chooses as the first did."""
        weights = Counter[str]()
        for output in self.plan.outputs:
            weights[output.tokenizer] += output.weight
        return weights

    def encoder_for(self, unit: PartTask) -> Encoder:
        staged = self.plan.tokenizers[unit.output.tokenizer]
        # Only a worker can do without torch for good, and --map may want it.
        if multiprocessing.parent_process() and not self._has_map:
            hide_torch()
        if self._encoder is None or self._encoder.staged is not staged:
            self._encoder = None  # so that two are never in memory
            staged.require_whole()
            self._encoder = Encoder(staged)
        return self._encoder

    def _build(self, unit: PartTask) -> None:
        encoder = self.encoder_for(unit)
        is_large = encoder.staged.info.vocab_size > _LARGE_VOCABULARY
        little = _LITTLE_FOR_A_LARGE_VOCABULARY if is_large else _LITTLE_TEXT
        use_engine = self._weights[unit.output.tokenizer] >= little
        processes = min(self.cpus_an_item, unit.part.weight // _BYTES_A_HELPER)
        if not processes or not all(local_path(piece.file) for piece in unit.part.slice.pieces):
            processes = 1
        build_part(self.plan, unit, encoder, processes=processes, use_engine=use_engine)

    def _build_bundle(self, output: OutputPlan, split: str, bundle: Bundle) -> None:
        shared, receipts = {(cut.file, cut.document) for cut in self.plan.cuts or []}, {}
        for files, parts in groupby(parts_of(self.folder, bundle), lambda p: {*files_to_cut([p])}):
            for unit in (PartTask(output, split, part) for part in parts):
                if not read_receipt(self.plan.part_dir(unit)):
                    self._build(unit)
                    self.on_progress()
                receipts[unit.part.name] = read_receipt(self.plan.part_dir(unit))
            for file in files - shared:
                cut_path(self.plan.save_dir.cuts, *file).unlink(missing_ok=True)
        write_json(receipts_path(self.folder, bundle), receipts, indent=-1)

    def run(self, item: Item) -> None:
        if isinstance(item.work, _Bundled):
            self._build_bundle(*item.work)
        else:
            self._build(item.work)
