"""Building one part: read, tokenize, write, commit."""

import gc
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from prepkit.kernels.columns import Array
from prepkit.plan.plan import PartTask, Plan
from prepkit.sources.fields.usage import merged
from prepkit.sources.read import SliceReader, content_hash
from prepkit.sources.sampling import SKIPPED
from prepkit.stages.curate.verdicts import Verdicts
from prepkit.stages.helpers import shared_map
from prepkit.stages.rows import (
    DroppedRecord,
    PartBuilder,
    tokens_by_record,
)
from prepkit.steps.opened_files import Versions
from prepkit.store.commit import commit_draft, discard, sync, temporary_folder
from prepkit.store.drops import Drops
from prepkit.store.manifest import DOCUMENT_LAYOUTS
from prepkit.store.parts import PartCounts, PartWriter, Receipt, read_receipt
from prepkit.store.paths import PartDir
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.engines import EngineError

_LISTED = 100  # malformed records in a receipt
_PLACE = re.compile(r".*?, (line|row) \d+( after byte \d+)?: ")

T = TypeVar("T")


def _columns(unit: PartTask) -> list[str] | None:
    return unit.output.splits[unit.split].selection.columns(unit.output.recipe.fields)


def _reader(plan: Plan, unit: PartTask) -> SliceReader:
    return SliceReader(unit.part.slice, _columns(unit), plan.save_dir.cuts)


def _note(losses: list[DroppedRecord], drops: Drops) -> None:
    for reason in dict.fromkeys(reason for _, reason, _ in losses):
        own = [loss for loss in losses if loss[1] == reason]
        # A malformed record's place is found again, so only its cause is stored.
        told = [_PLACE.sub("", why, 1) if reason == SKIPPED else why for *_, why in own]
        drops.add(np.array([position for position, *_ in own]), reason, told)


def _write(
    plan: Plan,
    unit: PartTask,
    encoder: Encoder,
    draft: Callable[[], PartDir],
    processes: int,
    warnings: list[str],
) -> None:
    verdicts, reader = Verdicts(plan, unit), _reader(plan, unit)
    maker, tally = (
        PartBuilder(unit, encoder, verdicts, bool(warnings)),
        PartCounts(counts=verdicts.counts),
    )
    writer, readings = PartWriter(lambda: draft().data, maker.one_by_one([])[0].schema), []
    origins, drops, skipped = [np.empty(0, np.int64)], verdicts.drops, list[str]()
    opened_files: Versions = {}
    longest_row = 0
    for made in shared_map(maker.make, reader.batches(), processes):
        opened_files |= made.opened_files
        drops.excerpts |= made.excerpts
        tally.add(made.tally)
        readings.append(made.reading)
        _note(made.losses, drops)
        skipped = [*skipped, *(why for _, reason, why in made.losses if reason == SKIPPED)][
            :_LISTED
        ]
        for rows, positions in made.rows:
            writer.write(rows)
            origins.append(positions)
            if unit.recipe.is_held_out and unit.recipe.layout not in DOCUMENT_LAYOUTS:
                longest_row = max(longest_row, unit.recipe.longest_row(rows, encoder.staged.info))
    readings.append(maker.glance(unit.part.slice, plan.save_dir.cuts))
    sha256, part, positions = writer.finish(), draft(), np.concatenate(origins)
    if not np.array_equal(positions, np.arange(len(positions))):
        np.save(part.origins, positions.astype(np.min_scalar_type(positions[-1])))
    if dropped := drops.counts():
        drops.write(part.drops)
    receipt = Receipt(
        slice=msgspec.to_builtins(unit.part.slice.identity()),
        input_sha256=reader.sha256,
        change_times=unit.part.slice.change_times(),
        opened_files=opened_files,
        engine=encoder.name,
        records=tally.kept + sum(dropped.values()),
        kept=tally.kept,
        dropped=dropped,
        counts=dict(+tally.counts),
        label_counts=dict(tally.labels),
        warnings=warnings,
        skipped=skipped,
        chunks=writer.chunks,
        size=part.data.stat().st_size,
        sha256=sha256,
        longest_row=longest_row,
        origins_size=part.origins.stat().st_size if part.origins.exists() else 0,
        lines=None if unit.output.splits[unit.split].selection.holdout else reader.lines,
        drops_size=part.drops.stat().st_size if dropped else 0,
        found_items=verdicts.found_items,
        reading=merged(filter(None, readings)) if unit.output.reading else None,
    )
    part.receipt.write_bytes(msgspec.json.encode(receipt))


def _with_fallback(
    work: Callable[[list[str]], T], unit: PartTask, encoder: Encoder, use_engine: bool = True
) -> T:
    """`work` gets the warnings so far, and is done again on the reference if an engine fails."""
    recipe, usual = unit.recipe, gc.get_threshold()
    start_part = partial(
        encoder.start_part,
        seed=unit.part.name,
        as_text=recipe.splits_special_tokens,
        live_tokens=recipe.live_tokens or (),
    )
    gc.set_threshold(100_000)  # or it would visit a batch's thousands of objects many times
    try:
        start_part(PartCounts(), use_engine=use_engine)
        return work([])
    except EngineError as error:
        why = f"A part was rebuilt on the reference, because {encoder.name} failed: {error}."
        start_part(PartCounts(), use_engine=False)
        return work([why])
    finally:
        gc.set_threshold(*usual)


def weigh_part(
    plan: Plan, unit: PartTask, encoder: Encoder, verdicts: Verdicts
) -> tuple[Array, Array]:
    """The records that would give rows, and the tokens of each. Nothing is written."""

    def weigh(warnings: list[str]) -> tuple[Array, Array]:
        made = map(
            PartBuilder(unit, encoder, verdicts, bool(warnings)).make, _reader(plan, unit).batches()
        )
        found = [np.stack(tokens_by_record(rows)) for own in made for rows in own.rows]
        positions, tokens = np.concatenate([np.empty((2, 0), np.int64), *found], axis=1)
        return positions, tokens

    return _with_fallback(weigh, unit, encoder)


def _keep_earlier(plan: Plan, unit: PartTask, draft: Callable[[], PartDir]) -> bool:
    """Link an earlier part's files into the draft, if its input has not been edited after all."""
    if unit.part.earlier is None:
        return False
    earlier = plan.output_dir(unit.output).part(unit.split, unit.part.earlier)
    receipt = read_receipt(earlier)
    slice_ = unit.part.slice
    if not receipt or receipt.input_sha256 != content_hash(
        slice_, _columns(unit), plan.save_dir.cuts
    ):
        return False
    for file in filter(Path.exists, (earlier.data, earlier.origins, earlier.drops)):
        try:
            (draft().root / file.name).hardlink_to(file)
        except OSError:  # the file system has no hard links, or the file is another user's
            shutil.copyfile(file, draft().root / file.name)
    receipt = replace(receipt, change_times=slice_.change_times())
    draft().receipt.write_bytes(msgspec.json.encode(receipt))
    return True


def build_part(
    plan: Plan, unit: PartTask, encoder: Encoder, *, processes: int = 1, use_engine: bool = True
) -> None:
    target = plan.part_dir(unit)
    with ExitStack() as stack:
        draft = cache(lambda: PartDir(stack.enter_context(temporary_folder(target.root))))

        def write(warnings: list[str]) -> None:
            _write(plan, unit, encoder, draft, 1 if warnings else processes, warnings)

        if not _keep_earlier(plan, unit, draft):
            _with_fallback(write, unit, encoder, use_engine)
        for file in draft().root.iterdir():
            sync(file)
        if target.root.exists() and not read_receipt(target):
            discard(target.root)
        commit_draft(draft().root, target.root, lambda: read_receipt(target) is not None)
